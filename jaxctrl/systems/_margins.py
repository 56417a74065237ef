"""How far a stable loop is from instability, from its sensitivity S = (I + L)^-1.

S is bounded even where L has integrators, and a grid that resolves the closed loop's poles resolves
it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Complex

from ._frequency import Frequencies, Transfer, resolving_grid, share_seen

_SPACING = 0.25  # The grid then shows at least 99.8% of any peak.
_BISECTIONS = 36
_DECADES_POINTS = 50  # What a logarithmic plot needs in each decade.


class Sampled(NamedTuple):
    """A sensitivity, and its values on a grid that resolves it."""

    transfer: Transfer
    grid: Frequencies
    values: Complex[np.ndarray, "frequencies k k"]


class Margins(NamedTuple):
    gain: tuple[float, float]  # The least and the greatest factor.
    phase: float  # In degrees.


def grid_for(sensitivity: Transfer) -> Frequencies:
    """From 0 to pi. It resolves the poles, and starts two decades under the slowest of them."""
    slowest = np.clip(abs(1 - sensitivity.poles).min(), 1e-8, 0.1)
    decades = math.log10(np.pi / slowest) + 2
    logarithmic = np.geomspace(slowest / 100, np.pi, math.ceil(_DECADES_POINTS * decades))
    return np.union1d(resolving_grid([sensitivity.poles], 0, _SPACING), logarithmic)


def peak_of(sensitivity: Sampled) -> tuple[float, float]:
    """The largest singular value at any frequency, and that frequency."""
    transfer, grid, values = sensitivity
    gains = np.linalg.norm(values, ord=2, axis=(1, 2))
    best = int(gains.argmax())
    lower = grid[max(best - 1, 0)]
    width = grid[min(best + 1, len(grid) - 1)] - lower

    def negated(share: float) -> float:
        return -float(np.linalg.norm(transfer.at(np.array([lower + share * width]))[0], 2))

    refined: Any = scipy.optimize.minimize_scalar(negated, bounds=(0, 1), method="bounded")
    on_grid = float(gains[best]), float(grid[best])
    return max(on_grid, (float(-refined.fun), float(lower + refined.x * width)))


def classical_margins(sensitivity: Sampled) -> Margins:
    """Of a loop with one channel, in which L = (1 - S) / S."""
    # Where S is real so is L, and the factor -1 / L puts a pole on the unit circle.
    ends = sensitivity.values[[0, -1], 0, 0]
    real = np.real(np.concatenate([ends, _at_crossings(sensitivity, np.imag)]))
    real = real[real != 1]
    factors = real / (real - 1)
    lower = factors[(factors > 0) & (factors < 1)].max(initial=0)
    upper = factors[factors > 1].min(initial=np.inf)

    # |L| = 1 where S is as far from 0 as from 1.
    crossovers = _at_crossings(sensitivity, lambda values: np.real(values) - 0.5)
    turns = abs(np.angle((crossovers - 1) / crossovers, deg=True))
    return Margins((float(lower), float(upper)), float(turns.min(initial=np.inf)))


def _at_crossings(
    sensitivity: Sampled, measure: Callable[[np.ndarray], np.ndarray]
) -> Complex[np.ndarray, " crossings"]:
    """S wherever a real function of it changes sign."""
    transfer, grid, values = sensitivity
    positive = measure(values[:, 0, 0]) > 0
    before = np.flatnonzero(positive[:-1] != positive[1:])
    lower = grid[before]
    upper = grid[before + 1]
    for _ in range(_BISECTIONS):
        middle = (lower + upper) / 2
        uncrossed = (measure(transfer.at(middle)[:, 0, 0]) > 0) == positive[before]
        lower = np.where(uncrossed, middle, lower)
        upper = np.where(uncrossed, upper, middle)
    return transfer.at(lower)[:, 0, 0]


def disk_margins(sensitivity: Sampled) -> Margins:
    """What all channels can bear at once, each changing independently.

    By the small-gain theorem each may be multiplied by (2 + d) / (2 - d), for any complex d smaller
    than one over the peak gain of S - I / 2.
    """
    centred = sensitivity.values - np.eye(sensitivity.values.shape[1]) / 2
    # Changes to single channels commute with their units, so any units give a valid bound.
    _, (units, _) = scipy.linalg.matrix_balance(abs(centred).max(0), permute=False, separate=True)
    peak = min(
        np.linalg.matrix_norm(values, ord=2).max()
        for values in (centred, centred * units / units[:, None])
    )
    size = float(share_seen(_SPACING) / peak)  # Under 2, since S tends to I at infinity.
    upper = (2 + size) / (2 - size)
    return Margins((1 / upper, upper), math.degrees(2 * math.atan(size / 2)))
