"""Frequency responses, and grids of frequencies on which no peak can hide. NumPy, in float64.

For poles a inside the unit circle, let theta(w) be the phase lag of the all-pass filter that has
them. A proper rational function with those poles obeys the Bernstein-Szego inequality: at a
distance d in theta from its peak, its size is still at least cos(d / 2) of the peak. So a grid that
is even in theta bounds the peak, with a number of points that does not depend on how sharp the
resonances are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float, Inexact

from .._backend import compiled, in_float64
from ..core._arrays import Values
from ._linear_controller import LinearController, input_response
from ._plant import LinearSystem
from ._response import StateSpace

Frequencies = Float[np.ndarray, " frequencies"]  # In radians per step.
Poles = Inexact[np.ndarray, " _"]

_ENTRIES_AT_ONCE = 2**22
_FINER = 8  # A grid is picked from one that is this many times as fine.
_CLOSEST = 1e-10  # A pole is taken to be at least this far from the unit circle.


class Transfer(NamedTuple):
    """D + C (zI - A)^-1 B with a triangular A, so that a frequency costs one substitution."""

    A: Complex[np.ndarray, "n n"]
    B: Complex[np.ndarray, "n m"]
    C: Complex[np.ndarray, "q n"]
    D: Float[np.ndarray, "q m"]

    @staticmethod
    def of(A: Values, B: Values, C: Values, D: Values) -> "Transfer":
        A, B, C, D = (np.asarray(matrix, float) for matrix in (A, B, C, D))
        if not len(A):
            return Transfer(A + 0j, B + 0j, C + 0j, D)
        # Without balancing, rotating states of very different sizes would lose the small ones.
        balanced, (units, _) = scipy.linalg.matrix_balance(A, permute=False, separate=True)
        real_form = scipy.linalg.schur(balanced)
        triangular, rotation = scipy.linalg.rsf2csf(real_form[0], real_form[1])
        B = rotation.conj().T @ (B / units[:, None])
        return Transfer(triangular + 0j, B + 0j, (C * units) @ rotation + 0j, D)

    @property
    def poles(self) -> Poles:
        return np.diag(self.A)

    def at(self, frequencies: Frequencies) -> Complex[np.ndarray, "frequencies q m"]:
        pieces = _pieces(frequencies, self.B.size)
        return np.concatenate([self._at(np.exp(1j * piece)) for piece in pieces])

    def _at(self, z: Complex[np.ndarray, " points"]) -> Complex[np.ndarray, "points q m"]:
        size, inputs = self.B.shape
        states = np.zeros((size, len(z), inputs), complex)
        for row in reversed(range(size)):
            driven = self.B[row] + np.tensordot(self.A[row, row + 1 :], states[row + 1 :], 1)
            states[row] = driven / (z - self.A[row, row])[:, None]
        return self.D + np.tensordot(self.C, states, 1).swapaxes(0, 1)


def nominal_loop(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    """`input_response` in float64, whatever the precision in use."""
    return jax.device_get(in_float64(_input_response, np.float64, plant, nominal))


@compiled
def _input_response(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    return input_response(plant, nominal)


def resolving_grid(pole_sets: Sequence[Poles], delay: int, spacing: float) -> Frequencies:
    """Frequencies from 0 to pi, at most `spacing` apart in theta for each set of poles.

    Each set is joined by `delay` poles at zero. A pole outside the circle counts as its mirror
    image, which shapes the gain in the same way.
    """
    fine = np.linspace(0, np.pi, 2 + math.ceil(_FINER * np.pi * delay / spacing))
    pole_sets = [_inside(poles) for poles in pole_sets]
    lags_at = lambda points: np.stack([_lag(poles, points) + delay * points for poles in pole_sets])
    lags = lags_at(fine)
    while True:
        gaps = np.diff(lags).max(0)
        wide = np.flatnonzero(gaps > spacing / _FINER)
        if not len(wide):
            break
        middles = (fine[wide] + fine[wide + 1]) / 2
        fine = np.insert(fine, wide + 1, middles)
        lags = np.insert(lags, wide + 1, lags_at(middles), axis=1)
    # A stride overshoots by at most one fine gap.
    strides = np.cumsum(gaps) // (spacing * (1 - 1 / _FINER))
    picked = 1 + np.flatnonzero(np.diff(strides, prepend=0))
    return np.unique(np.concatenate([[0, np.pi], fine[picked]]))


def share_seen(spacing: float) -> float:
    """The least share of a response's peak that shows on a `resolving_grid` of its poles."""
    return math.cos(spacing / 4)


def _inside(poles: Poles) -> Poles:
    size = abs(poles)
    mirrored = size / np.maximum(size, 1) ** 2
    return np.minimum(mirrored, 1 - _CLOSEST) * np.exp(1j * np.angle(poles))


def _lag(poles: Poles, frequencies: Frequencies) -> Frequencies:
    """theta. It needs no unwrapping, since 1 - a / z stays in the right half plane."""
    turns = [
        np.angle(1 - np.outer(np.exp(-1j * piece), poles)).sum(1)
        for piece in _pieces(frequencies, len(poles))
    ]
    return len(poles) * frequencies + 2 * np.concatenate(turns)


def _pieces(frequencies: Frequencies, entries_each: int) -> list[np.ndarray]:
    return np.array_split(frequencies, 1 + len(frequencies) * entries_each // _ENTRIES_AT_ONCE)
