"""State-space matrices for a finite impulse response."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

SHORT = 128  # States. A delay line up to this size is as cheap as anything else.
_HANKEL_ROWS = 256
_TOLERANCE = 1e-4  # Of each entry's sum of absolute taps.

Matrices = tuple[Any, Any, Any]


def delay_line(markov: Float[Array | np.ndarray, "taps dy du"]) -> Matrices:
    """A, B and C whose state is the last inputs, newest first."""
    taps, dy, du = markov.shape
    size = (taps - 1) * du
    A = np.eye(size, k=-du, dtype=markov.dtype)
    B = np.eye(size, du, dtype=markov.dtype)
    return A, B, markov[1:].swapaxes(0, 1).reshape(dy, size)


def compact(markov: Float[np.ndarray, "taps dy du"], tail: float) -> Matrices | None:
    """A balanced A, B and C of few states with these taps, if there are any (Ho and Kalman, 1966).

    Past the last tap, the norms of its response sum to at most `tail`.
    """
    taps = markov[1:].astype(float)
    lags, dy, du = taps.shape
    # Small channels must keep their relative accuracy.
    y_units = np.linalg.norm(taps, axis=(0, 2))[:, None] + 1e-100
    u_units = np.linalg.norm(taps / y_units, axis=(0, 1)) + 1e-100
    depth = min(_HANKEL_ROWS // dy, lags // 2)
    windows = np.lib.stride_tricks.sliding_window_view(taps / y_units / u_units, depth, 0)
    hankel = windows.transpose(3, 1, 0, 2).reshape(depth * dy, -1)
    left, values, right = np.linalg.svd(hankel[:, :-du], full_matrices=False)
    order = int((values > max(np.finfo(markov.dtype).eps, 1e-12) * values[0]).sum())
    if not 0 < order < min(len(values), lags * du // 2):
        return None
    roots = np.sqrt(values[:order])
    left = left[:, :order]
    right = right[:order]
    A = (left / roots).T @ hankel[:, du:] @ (right.T / roots)
    B = roots[:, None] * right[:, :du] * u_units
    C = y_units * left[:dy] * roots
    matrices = tuple(matrix.astype(markov.dtype) for matrix in (A, B, C))
    return matrices if _reproduces(matrices, taps, tail) else None  # pyright: ignore


def _reproduces(matrices: Matrices, taps: Float[np.ndarray, "lags dy du"], tail: float) -> bool:
    A, B, C = (matrix.astype(float) for matrix in matrices)
    slowest = abs(np.linalg.eigvals(A)).max()
    if slowest ** len(taps) > 0.1:
        return False
    response = np.empty((4 * len(taps), *taps.shape[1:]))
    for tap in response:
        tap[:] = C @ B
        B = A @ B
    miss = abs(response[: len(taps)] - taps).sum(0)
    sizes = abs(taps).sum(0)
    # An entry that is zero is judged against those in its row and column.
    floor = np.outer(sizes.max(1), sizes.max(0)) / sizes.max()
    close = (miss <= _TOLERANCE * np.maximum(sizes, 0.01 * floor)).all()
    return bool(close and np.linalg.norm(response[len(taps) :], 2, (1, 2)).sum() <= tail)
