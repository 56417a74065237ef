"""Least squares on recorded signals with gaps, in float64 on the host.

A regression is stored with time last, so that each regressor is contiguous.
"""

from collections.abc import Sequence

import numpy as np
import scipy.fft
import scipy.linalg

import scipy.sparse
from jaxtyping import Bool, Float

# Signals have unit spread, and anything under this is rounding.
RESOLUTION = 1e-10
_ROWS_PER_LAG = 20


def triangular(rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k k"]:
    """The upper triangular R with R'R = rows rows', plus a ridge that keeps it invertible."""
    gram = rows @ rows.T
    sizes = np.sqrt(np.diag(gram)) + RESOLUTION
    factor, failed = scipy.linalg.lapack.dpotrf(gram / np.outer(sizes, sizes))  # pyright: ignore
    if not failed and np.diag(factor).min(initial=1) > 1e-4:
        return factor * sizes
    # The quick way squares the condition number, which slow poles make large.
    padded = np.hstack([rows, np.diag(1e-12 * sizes)]).T
    block = min(32, len(rows))
    factor = scipy.linalg.lapack.dgeqrt(block, padded, overwrite_a=True)[0]  # pyright: ignore
    return np.triu(factor[: len(rows)])


def solve(
    factor: Float[np.ndarray, "k k"], right: Float[np.ndarray, "k ..."], *, transposed: bool = False
) -> Float[np.ndarray, "k ..."]:
    """Divide by an upper triangular matrix, or by its transpose."""
    return scipy.linalg.solve_triangular(factor, right, trans=int(transposed), check_finite=False)


def orthonormal(rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k steps"]:
    """Orthonormal rows with the same span. Those that add nothing come out near zero."""
    return solve(triangular(rows), np.eye(len(rows))).T @ rows


def delayed(signal: Float[np.ndarray, " steps"], most: int) -> Float[np.ndarray, "lags steps"]:
    """A view whose row k is the signal k steps earlier, with zeros before its start."""
    padded = np.concatenate([np.zeros(most), signal])
    return np.lib.stride_tricks.sliding_window_view(padded, len(signal))[::-1]


def autoregression(
    signals: Sequence[Float[np.ndarray, " _"]], most: int, *, choose: bool = True
) -> Float[np.ndarray, " lags"]:
    """The monic filter that best whitens signals in which NaN marks gaps.

    Its order is at most `most`, and is lower if the gaps leave too few unbroken stretches or, with
    `choose`, if the Hannan-Quinn criterion prefers that.
    """
    rows = np.hstack([delayed(signal, most)[:, most:] for signal in signals])
    unbroken = np.logical_and.accumulate(np.isfinite(rows))
    counts = unbroken.sum(1)
    supported = (counts >= _ROWS_PER_LAG * np.arange(most + 1)) & (counts >= counts[0] / 8)
    order = int(supported.sum()) - 1
    if order < 1:
        return np.ones(1)
    rows = rows[: order + 1] if unbroken.all() else rows[: order + 1, unbroken[order]]
    count = rows.shape[1]
    factor = triangular(np.roll(rows, -1, 0))
    if choose:
        misfits = np.cumsum(factor[::-1, -1] ** 2)[::-1] + count * RESOLUTION**2
        penalties = 2 * np.log(np.log(count)) * np.arange(order + 1)
        order = int(np.argmin(count * np.log(misfits) + penalties))
    return np.concatenate([[1.0], -solve(factor[:order, :order], factor[:order, -1])])


class Whitener:
    """Filters signals, choosing their missing samples to make the result as small as possible.

    For autoregressive noise this is exact generalised least squares, so a gap costs only its own
    samples. The first `order` steps lack a past, and come out as zero.
    """

    def __init__(self, taps: Float[np.ndarray, " lags"], missing: Bool[np.ndarray, " steps"]):
        self.taps = taps
        self.order = len(taps) - 1
        self.gaps = np.flatnonzero(missing)
        # What each gap adds to minus twice the log likelihood.
        self.volume = np.zeros(len(missing))
        if not len(self.gaps):
            return
        steps = self.gaps[:, None] + np.arange(len(taps))
        gap, lag = np.nonzero((steps >= self.order) & (steps < len(missing)))
        shape = (len(self.gaps), len(missing))
        self.effects = scipy.sparse.csr_array((taps[lag], (gap, steps[gap, lag])), shape)
        gram = self.effects @ self.effects.T
        bands = np.zeros((min(len(taps), len(self.gaps)), len(self.gaps)))
        for offset, band in enumerate(bands):
            band[: len(band) - offset] = gram.diagonal(offset)
        bands[0] += 1e-12 * taps @ taps
        self.factor = scipy.linalg.cholesky_banded(bands, lower=True)
        self.volume[self.gaps] = 2 * np.log(np.maximum(self.factor[0], 1))

    def __call__(self, rows: Float[np.ndarray, "k steps"]) -> Float[np.ndarray, "k steps"]:
        filtered = self._filtered(rows)
        if len(self.gaps):
            filtered -= (self.effects.T @ self._excess(filtered)).T
        return filtered

    def filled(self, signal: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
        """The signal with the likeliest values in its gaps."""
        signal = signal.copy()
        if len(self.gaps):
            signal[self.gaps] = 0
            signal[self.gaps] = -self._excess(self._filtered(signal[None]))[:, 0]
        return signal

    def _filtered(self, rows: np.ndarray) -> np.ndarray:
        filtered = np.zeros(rows.shape)
        if rows.shape[1] > self.order:
            for row, result in zip(rows, filtered, strict=True):
                result[self.order :] = np.convolve(row, self.taps, "valid")
        return filtered

    def _excess(self, filtered: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve_banded((self.factor, True), self.effects @ filtered.T)


def correlations(
    rows: Float[np.ndarray, "k steps"], signal: Float[np.ndarray, " steps"], most: int
) -> Float[np.ndarray, "k lags"]:
    """Each row's inner product with the signal, delayed by 0 to `most` steps."""
    size = scipy.fft.next_fast_len(len(signal) + most, real=True)
    spectra = np.fft.rfft(rows, size) * np.fft.rfft(signal, size).conj()
    return np.fft.irfft(spectra, size)[:, : most + 1]
