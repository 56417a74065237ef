"""Finding the samples to disbelieve, which then count as gaps."""

import numpy as np
import scipy
from jaxtyping import Bool, Float

from ._box_jenkins import Run
from ._regression import Signal, spread
from ._whitening import Whitener

_OUTLIER = 5.5  # Standard deviations.
_SPIKE = 8.0  # Usual distances from the neighbours.
_ORDINARY = 10.0  # Of a channel's spread, as is the next.
_ABSURD = 30.0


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


def without_glitches(
    u: Float[np.ndarray, "du steps"], y: Float[np.ndarray, "dy steps"]
) -> tuple[Float[np.ndarray, "du steps"], Float[np.ndarray, "dy steps"]]:
    """u and y with gaps where one does what nothing in the other could account for."""
    u_sizes = np.nan_to_num(abs(u))
    y_sizes = np.nan_to_num(abs(y))
    if ((u_sizes > 0).mean(1) < 0.2).any():
        return u, y  # In a test by pulses, the rare samples are the ones that matter.
    if u_sizes.max() < _ORDINARY:
        y = np.where(_rare(y_sizes > _ABSURD), np.nan, y)
    if y_sizes.max() < _ORDINARY:
        u = np.where(_rare(u_sizes > _ABSURD), np.nan, u)
    limit = max(_SPIKE, 2 * max(_crests(signal).max() for signal in u))
    return u, np.array([np.where(_crests(signal) > limit, np.nan, signal) for signal in y])


def _rare(marks: Bool[np.ndarray, "channels steps"]) -> Bool[np.ndarray, "channels steps"]:
    return marks & (marks.mean(1, keepdims=True) < 0.1)


def _crests(signal: Signal) -> Signal:
    """Each sample's distance from the median of its neighbours, over the usual distance."""
    known = np.flatnonzero(np.isfinite(signal))
    sizes = np.zeros(len(signal))
    if len(known):
        rough = signal[known] - scipy.ndimage.median_filter(signal[known], 9, mode="mirror")
        sizes[known] = abs(rough) / max(spread(rough), 0.01)
    return sizes
