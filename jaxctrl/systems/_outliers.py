"""Finding the samples of y to disbelieve, which then count as gaps."""

import numpy as np
import scipy
from jaxtyping import Bool, Float

from ._box_jenkins import Run
from ._regression import Signal, spread
from ._whitening import Whitener

_OUTLIER = 5.5  # Standard deviations.
_SPIKE = 8.0


def outliers(run: Run, deviation: float) -> Bool[np.ndarray, " steps"]:
    """Where y is far from what the model and the samples around it say."""
    taps = run.model.whitening
    disturbance = np.nan_to_num(run.disturbance)
    limit = _OUTLIER * max(deviation, 1e-6)
    ignored = ~run.measured
    for _ in range(8):
        innovations = Whitener(taps, ignored)(disturbance[None])[0]
        # A wild sample leaves a copy of the whitening filter in the innovations.
        matched = np.convolve(innovations, taps[::-1])[len(taps) - 1 :]
        blame = abs(matched) / np.linalg.norm(taps)
        worst = blame >= scipy.ndimage.maximum_filter1d(blame, 2 * len(taps) - 1)
        wild = worst & (blame > limit) & ~ignored
        if not wild.any():
            break
        ignored |= wild
    return ignored & run.measured


def without_spikes(
    u: Float[np.ndarray, "du steps"], y: Float[np.ndarray, "dy steps"]
) -> Float[np.ndarray, "dy steps"]:
    """y with gaps at the spikes that are far sharper than any in u, which needs no model."""
    limit = max(_SPIKE, 2 * max(_crests(signal).max() for signal in u))
    return np.array([np.where(_crests(signal) > limit, np.nan, signal) for signal in y])


def _crests(signal: Signal) -> Signal:
    """Each sample's distance from the median of its neighbours, over the usual distance."""
    known = np.flatnonzero(np.isfinite(signal))
    sizes = np.zeros(len(signal))
    if len(known):
        rough = signal[known] - scipy.ndimage.median_filter(signal[known], 9, mode="mirror")
        sizes[known] = abs(rough) / max(spread(rough), 0.01)
    return sizes
