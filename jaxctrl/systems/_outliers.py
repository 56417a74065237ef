"""Finding the samples of y to disbelieve, which then count as gaps."""

from collections.abc import Sequence

import numpy as np
import scipy.ndimage
from jaxtyping import Float

from ._prediction_error import Fit, Record, spread
from ._regression import Whitener

_OUTLIER = 5.5  # Standard deviations.


def without_outliers(fit: Fit, records: Sequence[Record]) -> list[Record]:
    """The records, with gaps where y is far from what the model and the samples around it say."""
    cleaned = list(records)
    taps = fit.model.whitening
    limit = _OUTLIER * max(spread(fit.innovations), 1e-6)
    for index, run in zip(fit.used, fit.runs, strict=True):
        y = records[index].y.copy()
        cleaned[index] = Record(records[index].u, y)
        tail = y[run.start :]
        disturbance = tail - run.output - run.offset
        missing = np.isnan(tail)
        for _ in range(8):
            innovations = Whitener(taps, missing)(np.nan_to_num(disturbance)[None])[0]
            blame = abs(np.convolve(innovations, taps[::-1])[len(taps) - 1 :]) / np.linalg.norm(taps)
            worst = blame >= scipy.ndimage.maximum_filter1d(blame, 2 * len(taps) - 1)
            wild = worst & (blame > limit) & ~missing
            if not wild.any():
                break
            missing |= wild
        tail[missing] = np.nan
    return cleaned


def without_spikes(
    u: Float[np.ndarray, "du steps"], y: Float[np.ndarray, "dy steps"]
) -> Float[np.ndarray, "dy steps"]:
    """y with gaps at the spikes that are far sharper than any in u, which needs no model."""
    limit = max(8, 2 * max(_crests(signal).max() for signal in u))
    return np.array([np.where(_crests(signal) > limit, np.nan, signal) for signal in y])


def _crests(signal: np.ndarray) -> np.ndarray:
    """Each sample's distance from the median of its neighbours, over the usual distance."""
    known = np.flatnonzero(np.isfinite(signal))
    sizes = np.zeros(len(signal))
    if len(known):
        rough = signal[known] - scipy.ndimage.median_filter(signal[known], 9, mode="mirror")
        sizes[known] = abs(rough) / max(spread(rough), 0.01)
    return sizes
