"""At which lags the inputs act: dead times, and the stretches that a model has yet to explain."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int

from ._box_jenkins import Lags
from ._criterion import SIGNIFICANT
from ._prediction_error import Fit
from ._regression import (
    RESOLUTION,
    Rows,
    Signal,
    correlations,
    delayed,
    orthonormal,
    through_poles,
)

Delays = Int[np.ndarray, " du"]

# Half-widths of the stretches that are tested, and the most that one lag may add to each. Without
# the cap, one strong lag would claim a whole wide stretch.
_STRETCHES = {0: 2 * SIGNIFICANT, 4: 2 * SIGNIFICANT, 16: 9.0, 64: 9.0}
_FALSE_ALARM = 1e-6


def widened(support: Lags, by: int, first: int = 1) -> Lags:
    """The lags within `by` of these, from lag `first` on."""
    wider = scipy.ndimage.maximum_filter1d(support, 2 * by + 1, mode="constant")
    wider[:, :first] = False
    return wider


def evidence(fit: Fit, surprises: Sequence[Rows]) -> Float[np.ndarray, "du lags"]:
    """For each lag, a chi-square of one degree if the input there tells nothing of the miss."""
    sums = np.zeros(fit.model.support.shape)
    energies = np.full(sums.shape, RESOLUTION**2)
    longest = len(sums[0]) - 1
    skipped = (fit.model.skipped, 0)
    for index, run in zip(fit.used, fit.runs, strict=True):
        miss = np.pad(np.clip(run.innovations, -fit.limit, fit.limit), skipped)
        measured = np.pad(run.measured, skipped).astype(float)
        for channel, surprise in enumerate(surprises[index]):
            sums[channel] += correlations(miss[None], surprise, longest)[0]
            energies[channel] += abs(correlations(measured[None], surprise**2, longest)[0])
    sums[:, 0] = 0
    return sums**2 / (energies * fit.variance)


def unexplained(fit: Fit, surprises: Sequence[Rows]) -> Lags:
    """The stretches of lags, short or long, at which the input still tells of the miss."""
    chi_squares = evidence(fit, surprises)
    found = np.zeros(chi_squares.shape, bool)
    for radius, cap in _STRETCHES.items():
        width = 2 * radius + 1
        means = scipy.ndimage.uniform_filter1d(np.minimum(chi_squares, cap), width, mode="constant")
        significant = width * means > scipy.special.chdtri(width, _FALSE_ALARM)
        found |= widened(significant, radius + 2)
    return found


def likeliest_delays(fit: Fit, starts: range, width: int) -> Delays:
    """For each input, where among `starts` its `width` taps explain most, by the linearised fit."""
    model = fit.model
    regression = fit.regression()
    rows = regression[:-1]
    owners = np.nonzero(model.support)[0]
    owners = np.append(np.full(len(rows) - len(owners), -1), owners)
    steps = rows.shape[1]
    candidates = np.array(starts)
    # The parts of the criterion's penalty that depend on the delay.
    penalties = 2 * np.log(candidates + 1) + 0.5 * (len(fit.records) * candidates) ** 2 / steps
    delays = []
    for channel, lags in enumerate(model.support):
        others = orthonormal(rows[owners != channel])
        target = regression[-1] + model.numerator[channel, lags] @ rows[owners == channel]
        target -= (others @ target) @ others
        misses = _misses(fit, channel, target, others, candidates[:, None] + np.arange(width))
        delays.append(starts[np.argmin(steps * np.log(misses) + penalties)])
    return np.array(delays)


def _misses(
    fit: Fit, channel: int, target: Signal, others: Rows, windows: Int[np.ndarray, "count width"]
) -> Float[np.ndarray, " count"]:
    """The squared miss of the target that each window of an input's lags leaves, beside `others`.

    The windows' normal equations are made of the same few correlations, so all are solved at once.
    """
    longest = int(windows.max())
    width = windows.shape[1]
    products = np.zeros((longest + 1, width))  # Of the input at each lag, and a few lags earlier.
    with_known = np.zeros((1 + len(others), longest + 1))
    with_free = []
    edges = np.cumsum([len(run.measured) for run in fit.runs])[:-1]
    parts = np.split(np.vstack([target, others]), edges, 1)
    for run, known in zip(fit.runs, parts, strict=True):
        signal = through_poles(fit.model.denominator, run.u[channel])
        signal = np.convolve(signal, fit.model.whitening)[: len(signal)]
        signal[: run.whitener.order] = 0
        with_known += correlations(run.on_record(known), signal, longest)
        free = orthonormal(run.whitened_free)
        with_free.append(correlations(run.on_record(free), signal, longest))
        measured = run.on_record(run.measured.astype(float))[None]
        for gap, earlier in enumerate(delayed(signal, width - 1)):
            products[:, gap] += correlations(measured, signal * earlier, longest)[0]

    nearer = np.minimum(windows[:, :, None], windows[:, None])
    apart = abs(windows[0, :, None] - windows[0])
    overlaps = np.vstack([with_known[1:], *with_free]).T[windows]
    grams = products[nearer, apart] - overlaps @ overlaps.mT
    grams += (1e-11 * products[:, 0].max() + RESOLUTION**2) * np.eye(width)
    along = with_known[0][windows][..., None]
    explained = (along.mT @ np.linalg.solve(grams, along))[:, 0, 0]
    total = target @ target
    explained[explained > 1.01 * total] = 0  # The correlations are inexact at the ends and in gaps.
    return np.maximum(total - explained, 0) + len(target) * RESOLUTION**2
