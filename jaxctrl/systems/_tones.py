"""Finding the steady tones in y that u did not cause, such as a fan's or the mains'.

A noise model cancels a tone only roughly, so a search that is not told of one gives the plant an
undamped pole to carry it.
"""

import numpy as np
import scipy
from jaxtyping import Float

from ._regression import RESOLUTION, Rows, Signal, coefficients

_MAX_TONES = 8
_STEPS_PER_TONE = 32
_LINE = 40.0  # A peak's power over the median around it. Chance gives this once in 10**12 bins.
_AROUND = 20  # Bins on each side.
_LEAST_CYCLES = 8
_OVERSAMPLING = 4


def tones(disturbance: Float[np.ndarray, " steps"], u: Float[np.ndarray, "du steps"]) -> Signal:
    """The frequencies, in radians a step, of the lines in the disturbance that are not in u."""
    steps = len(disturbance)
    measured = np.isfinite(disturbance)
    left = np.where(measured, disturbance - np.nanmean(disturbance), 0)
    allowed = np.max([_prominence(signal) for signal in u], 0) < _LINE / 2
    allowed[: _LEAST_CYCLES * _OVERSAMPLING] = False
    bin_width = 2 * np.pi / (steps * _OVERSAMPLING)
    found = []
    while len(found) < min(_MAX_TONES, measured.sum() // _STEPS_PER_TONE):
        prominence = allowed * _prominence(left)
        peak = int(prominence.argmax())
        if prominence[peak] < _LINE:
            break
        found.append(_sharpened(left, peak * bin_width, _OVERSAMPLING * bin_width))
        allowed[max(peak - 2 * _OVERSAMPLING, 0) : peak + 2 * _OVERSAMPLING] = False
        signals = background(np.array(found), steps) * measured
        left -= coefficients(np.vstack([signals, left])) @ signals
    return np.array(found, float)


def background(frequencies: Signal, steps: int) -> Rows:
    """A constant, and each tone with its ramp, which absorbs a small error in the frequency."""
    phases = np.outer(frequencies, np.arange(steps))
    waves = np.vstack([np.cos(phases), np.sin(phases)])
    return np.vstack([np.ones(steps), waves, waves * np.linspace(-1, 1, steps)])


def _tapered(signal: Signal) -> Signal:
    return (signal - signal.mean()) * np.hanning(len(signal))


def _prominence(signal: Signal) -> Signal:
    """The power at each frequency, over the median power around it."""
    power = np.abs(np.fft.rfft(_tapered(signal), _OVERSAMPLING * len(signal))) ** 2
    usual = scipy.ndimage.median_filter(power[::_OVERSAMPLING], 2 * _AROUND + 1, mode="mirror")
    usual = np.repeat(usual, _OVERSAMPLING)[: len(power)]
    return power / (usual + len(signal) * RESOLUTION**2)


def _sharpened(signal: Signal, frequency: float, within: float) -> float:
    tapered = _tapered(signal)
    time = np.arange(len(signal))
    weakness = lambda shift: -abs(tapered @ np.exp(1j * (frequency + shift * within) * time))
    best = scipy.optimize.minimize_scalar(weakness, bounds=(-1, 1), options={"xatol": 1e-7})
    return float(frequency + best.x * within)
