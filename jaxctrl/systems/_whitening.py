"""Autoregressive noise in signals with gaps: fitting it, and filtering it to white."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Bool, Float

from ._regression import RESOLUTION, Polynomial, Rows, Signal, delayed, solve, stable, triangular

NOISE_ORDER = 32
_ROWS_PER_LAG = 20


def autoregression(signals: Sequence[Signal], most: int, *, choose: bool = True) -> Polynomial:
    """The stable filter that best whitens signals in which NaN marks gaps.

    Its order is at most `most`, and is lower if the gaps leave too few unbroken stretches or, with
    `choose`, if the Hannan-Quinn criterion prefers that.
    """
    # Stationary noise looks the same backwards. A transient does not, so it cannot pass for noise.
    both_ways = [*signals, *(signal[::-1] for signal in signals)]
    rows = np.hstack([delayed(signal, most)[:, most:] for signal in both_ways])
    unbroken = np.isfinite(rows)
    for lag in range(1, most + 1):
        unbroken[lag] &= unbroken[lag - 1]
    counts = unbroken.sum(1) // 2
    supported = (counts >= _ROWS_PER_LAG * np.arange(most + 1)) & (counts >= counts[0] / 8)
    order = int(supported.sum()) - 1
    if order < 1:
        return np.ones(1)
    count = counts[order]
    rows = rows[[*range(1, order + 1), 0]]
    factor = triangular(rows if unbroken.all() else rows.compress(unbroken[order], 1))
    if choose:
        misfits = np.cumsum(factor[::-1, -1] ** 2)[::-1] + count * RESOLUTION**2
        penalties = 2 * np.log(np.log(count)) * np.arange(order + 1)
        order = int(np.argmin(count * np.log(misfits) + penalties))
    predictor = solve(factor[:order, :order], factor[:order, -1])
    return stable(np.concatenate([[1.0], -predictor]))


def surprises(inputs: Sequence[Rows]) -> list[Rows]:
    """For each record, the part of each input that its own past does not predict."""
    found = [np.zeros(u.shape) for u in inputs]
    for channel in range(len(inputs[0])):
        signals = [u[channel] - u[channel].mean() for u in inputs]
        taps = autoregression(signals, NOISE_ORDER)
        order = len(taps) - 1
        for signal, surprise in zip(signals, found, strict=True):
            surprise[channel, order:] = np.convolve(signal, taps)[order : len(signal)]
    return found


class Whitener:
    """Filters signals, choosing their missing samples to make the result as small as possible.

    For stationary autoregressive noise this is exact generalised least squares, so a gap costs only
    its own samples.

    Attributes:
        opening_volume: What the first steps, which lack a past, add to minus twice the log
            likelihood.
        gap_volume: What each missing step adds to it.
    """

    def __init__(self, taps: Polynomial, missing: Bool[np.ndarray, " steps"]) -> None:
        self.taps = taps
        self.order = len(taps) - 1
        self.opening = _opening(taps)[: len(missing), : len(missing)]
        self.opening_volume = float(-2 * np.log(np.diag(self.opening)).sum())
        self.gaps = np.flatnonzero(missing)
        self.gap_volume = np.zeros(len(missing))
        if len(self.gaps):
            self.effects = self._effects_of_gaps(len(missing))
            self.transposed_effects = self.effects.T
            self.factor = _banded_cholesky(self.effects @ self.transposed_effects)
            self.gap_volume[self.gaps] = 2 * np.log(self.factor[0])

    def __call__(self, rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k steps"]:
        filtered = self._filtered(rows)
        if len(self.gaps):
            filtered -= (self.transposed_effects @ self._excess_in_gaps(filtered)).T
        return filtered

    def filled(self, signal: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
        """The signal with the likeliest values in its gaps."""
        signal = signal.copy()
        if len(self.gaps):
            signal[self.gaps] = 0
            signal[self.gaps] = -self._excess_in_gaps(self._filtered(signal[None]))[:, 0]
        return signal

    def _filtered(self, rows: Rows) -> Rows:
        filtered = np.empty(rows.shape)
        filtered[:, : self.order] = rows[:, : self.order] @ self.opening.T
        if rows.shape[1] > self.order:
            for row, result in zip(rows, filtered, strict=True):
                result[self.order :] = np.convolve(row, self.taps, "valid")
        return filtered

    def _effects_of_gaps(self, length: int) -> "scipy.sparse.csr_array":
        """For each gap, the filter's response to a unit sample there."""
        steps = self.gaps[:, None] + np.arange(len(self.taps))
        gap, lag = np.nonzero(steps < length)
        step = steps[gap, lag]
        values = self.taps[lag]
        early = step < self.order
        values[early] = self.opening[step[early], self.gaps[gap[early]]]
        row_starts = np.searchsorted(gap, np.arange(len(self.gaps) + 1))
        return scipy.sparse.csr_array((values, step, row_starts), (len(self.gaps), length))

    def _excess_in_gaps(self, filtered: Rows) -> Rows:
        overlaps = self.effects @ filtered.T
        return scipy.linalg.cho_solve_banded((self.factor, True), overlaps, check_finite=False)


def _opening(taps: Polynomial) -> Rows:
    """The matrix that whitens the first steps, by Levinson's recursion run backwards."""
    order = len(taps) - 1
    matrix = np.zeros((order, order))
    scale = 1.0
    for step in reversed(range(order)):
        reflection = min(max(taps[-1], -1 + 1e-9), 1 - 1e-9)
        kept = 1 - reflection**2
        taps = (taps - reflection * taps[::-1])[:-1] / kept
        taps[0] = 1
        scale *= kept**0.5
        matrix[step, : step + 1] = scale * taps[::-1]
    return matrix


def _banded_cholesky(gram: "scipy.sparse.csr_array") -> Rows:
    size = len(gram.indptr) - 1
    rows = np.repeat(np.arange(size), np.diff(gram.indptr))
    offsets = abs(rows - gram.indices)
    bands = np.zeros((offsets.max() + 1, size))
    bands[offsets, np.minimum(rows, gram.indices)] = gram.data
    bands[0] += 1e-12 * bands[0].max()
    return scipy.linalg.cholesky_banded(bands, lower=True, check_finite=False)
