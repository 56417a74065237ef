"""State-space matrices for a finite impulse response."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

SHORT = 128  # States. A delay line up to this size is as cheap as anything else.
_HANKEL_ROWS = 256
_NEGLIGIBLE = (1e-6, 1e-7, 1e-9)  # Of the largest singular value, tried in turn.
_FOLLOWED = 6  # A realisation must die away within this many horizons.
_TOLERANCE = 1e-3  # Of each entry's sum of absolute taps.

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
    ranks = {int((values > level * values[0]).sum()) for level in _NEGLIGIBLE}
    for rank in sorted(ranks):
        if not 0 < rank < min(len(values), lags * du // 2):
            break
        roots = np.sqrt(values[:rank])
        A = (left[:, :rank] / roots).T @ hankel[:, du:] @ (right[:rank].T / roots)
        B = roots[:, None] * right[:rank, :du] * u_units
        C = y_units * left[:dy, :rank] * roots
        rounded = A.astype(markov.dtype), B.astype(markov.dtype), C.astype(markov.dtype)
        if _reproduces(rounded, taps, tail):
            return rounded
    return None


def _reproduces(matrices: Matrices, taps: Float[np.ndarray, "lags dy du"], tail: float) -> bool:
    A, B, C = (matrix.astype(float) for matrix in matrices)
    response = np.empty((_FOLLOWED * len(taps), *taps.shape[1:]))
    if abs(np.linalg.eigvals(A)).max() > 0.05 ** (1 / len(response)):
        return False
    for lag in range(len(response)):
        response[lag] = C @ B
        B = A @ B
    miss = abs(response[: len(taps)] - taps).sum(0)
    sizes = abs(taps).sum(0)
    # An entry that is zero is judged against those in its row and column.
    floor = np.outer(sizes.max(1), sizes.max(0)) / sizes.max()
    close = (miss <= _TOLERANCE * np.maximum(sizes, 0.01 * floor)).all()
    return bool(close and np.linalg.norm(response[len(taps) :], 2, (1, 2)).sum() <= tail)
