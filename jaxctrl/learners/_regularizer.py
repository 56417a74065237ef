"""Semi-ONS's regulariser: fixed, or following the scale of the signals; with optional forgetting.

The metric is held as Lam = scale * (VV')^-1. Multiplying it by a number then costs nothing, and V
stays near 1 whatever the signals' units. docs/settings.md states the rule.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import rarely
from ..core._arrays import divide
from ..core._linalg import Scalar, Vector, identity_like
from ..domains._domain import Domain
from ..domains._metrics import Factor, add_diagonal
from ._cadence import LARGE

PERIOD = 32  # The regulariser changes only when this many rounds have passed, or on a restart.
SETTLING_PERIOD = 2  # Periods after a (re)start at which it first drops.
REFINING_PERIOD = 8  # The same for the second drop.
SETTLED = 1 / 16  # Its size after the first drop, as a share of the peak energy.
LEAST_SHARE = 1e-6  # Keeps a channel that carries only round-off from being amplified.
JUMP = 16.0  # The rise in energy that restarts it.
_SETTLING_ROUNDS = 16, 64  # For a held filter, the rounds that the first drop is spread over.
_REFINING_ROUNDS = 128, 1024  # The same for the second.
_PARAMETERS_PER_STRETCH = 32  # Each this many more than LARGE add those lengths once more.
LONGEST_FADE = 0.99  # Under stronger forgetting than this, the peaks still fade no faster.

Groups = Float[Array, " groups"]  # One number for each pair of an input and a feature channel.
Flag = Bool[Array, ""]


class Ridge(NamedTuple):
    """The regulariser is unit * decay * diagonal."""

    diagonal: Groups
    unit: Scalar
    decay: Scalar  # What forgetting has left since the last change.
    peak: Groups  # The largest energy so far.
    ceiling: Groups  # An energy above it restarts the metric.
    period: Int[Array, ""]  # Since the last restart.
    rounds: Int[Array, ""]


class Prepared(NamedTuple):
    """The metric, ready for some rounds."""

    V: Factor
    ridge: Ridge
    scales: Float[Array, " rounds"]
    interrupted: Flag  # Whether it must change after the first, so that they cannot go together.


class _Events(NamedTuple):
    """What happens to the regulariser before a round. At most one does."""

    restart: Flag  # The metric begins anew.
    settle: Flag  # Its rows and columns are scaled, to lower the regulariser.
    replace: Flag  # The regulariser in it is swapped for another.

    @property
    def any(self) -> Flag:
        return self.restart | self.settle | self.replace


class Regularizer(eqx.Module):
    value: Scalar | None
    caution: Scalar
    forgetting: Scalar | None
    units: Groups | None = None  # The square of each group's unit, where they are known to differ.

    def init(self, size: int, groups: int, dtype: DTypeLike) -> tuple[Factor, Ridge]:
        one = jnp.ones((), dtype)
        value = one if self.value is None else self.value.astype(dtype)
        ridge = Ridge(
            diagonal=jnp.full(groups, value),
            unit=one,
            decay=one,
            peak=jnp.zeros(groups, dtype),
            ceiling=jnp.full(groups, jnp.inf, dtype),
            period=jnp.int32(0),
            rounds=jnp.int32(0),
        )
        return jnp.eye(size, dtype=dtype) / jnp.sqrt(value), ridge

    def advance(
        self,
        V: Factor,
        ridge: Ridge,
        energy: Float[Array, "rounds groups"],
        spread: Scalar,
        refined: float,
    ) -> Prepared:
        """Prepare the metric for rounds of these energies.

        The Hessian may be `spread` times the metric's. `refined` is SETTLED's successor.
        """
        count = len(energy)
        if self.value is None:
            prepared = self._follow_energy(V, ridge, energy, spread, refined)
        else:
            prepared = self._keep_value(V, ridge, self.value, count)
        crosses_a_period = ridge.rounds % PERIOD + count > PERIOD
        return prepared._replace(
            ridge=prepared.ridge._replace(rounds=ridge.rounds + count),
            interrupted=prepared.interrupted | crosses_a_period,
        )

    def _keep_value(self, V: Factor, ridge: Ridge, value: Scalar, count: int) -> Prepared:
        """A fixed regulariser, topped up whenever forgetting has halved it."""
        decay = ridge.decay
        if self.forgetting is not None:
            worn = _is_worn(ridge)
            lost = jnp.full(len(V), value * (1 - decay))
            V = rarely(worn, functools.partial(add_diagonal, V, lost, decay), V)
            decay = jnp.where(worn, 1, decay)
        decays = decay * self.fading(count)
        return Prepared(V, ridge._replace(decay=decays[-1]), decays, jnp.bool_(False))

    def _follow_energy(
        self, V: Factor, ridge: Ridge, energy: Array, spread: Scalar, refined: float
    ) -> Prepared:
        peaks = self._peaks(ridge.peak, energy)
        units = self._units(ridge.peak)
        totals = jax.vmap(self.total)(peaks)
        total = totals[0]
        events, period = self._events(ridge, energy[0], silent=total == 0)

        shares = self._shares(peaks[0], total)
        level = SETTLED
        if self.forgetting is None:
            level = jnp.where(events.settle, SETTLED, refined).astype(V.dtype)
        # A Hessian up to `spread` times the metric's would overshoot without the second term.
        diagonal = (
            jnp.where(events.restart, self.caution * units, level * shares) + (spread - 1) * units
        )
        V = rarely(events.any, functools.partial(_changed, V, ridge, events, diagonal, total), V)

        # While warming up, the unit follows the peak in every round, and nothing is forgotten.
        warming = period < SETTLING_PERIOD
        scales = jnp.where(warming, totals, jnp.where(events.any, total, ridge.unit))
        decay = jnp.where(events.any, 1, ridge.decay)
        decays = jnp.where(warming, 1, decay * self.fading(len(energy)))
        ceiling = jnp.where(events.any, JUMP * shares * total, ridge.ceiling)
        ceiling = jnp.where(events.restart, jnp.inf, ceiling)

        jumps_later = (energy[1:] > ceiling[None]).any()
        falls_silent = (period > 0) & (totals[-1] == 0)
        after = ridge._replace(
            diagonal=jnp.where(events.any, diagonal, ridge.diagonal),
            unit=scales[-1],
            decay=decays[-1],
            peak=peaks[-1],
            ceiling=ceiling,
            period=period,
        )
        return Prepared(V, after, scales * decays, jumps_later | falls_silent)

    def _events(self, ridge: Ridge, energy: Groups, silent: Flag) -> tuple[_Events, Array]:
        """What happens before this round, and the period that it is in."""
        jumped = (energy > ridge.ceiling).any()
        restart = (ridge.rounds == 0) | jumped | (silent & (ridge.period > 0))
        turning = _is_turning(ridge)
        period = jnp.where(restart | silent, 0, ridge.period + turning.astype(jnp.int32))
        if self.forgetting is None:
            replace = turning & (period == REFINING_PERIOD)
        else:
            replace = _is_worn(ridge) & (period > SETTLING_PERIOD)
        return _Events(restart, turning & (period == SETTLING_PERIOD), replace), period

    def fading(self, count: int) -> Float[Array, " rounds"]:
        """What forgetting leaves of the metric after each of the next rounds."""
        ahead = jnp.arange(1, count + 1, dtype=self.caution.dtype)
        return jnp.ones_like(ahead) if self.forgetting is None else self.forgetting**ahead

    def at_age(
        self, age: Int[Array, ""], peak: Groups, size: int, refined: float
    ) -> tuple[Groups, Groups]:
        """The regulariser for a metric that is formed anew, and the ceiling that goes with it.

        It falls to the same levels, but smoothly, since a drop would make a held filter jump. For
        many parameters it falls later, since a fit to about as many rounds is wild.
        """
        if self.value is not None:
            return jnp.full_like(peak, self.value), jnp.full_like(peak, jnp.inf)
        total = self.total(peak)
        shares = self._shares(peak, total)
        rounds = age.astype(peak.dtype) / max(1, 1 + (size - LARGE) / _PARAMETERS_PER_STRETCH)
        settled = _progress(rounds, *_SETTLING_ROUNDS)
        diagonal = (self.caution * self._units(peak)) ** (1 - settled) * (
            SETTLED * shares
        ) ** settled
        if self.forgetting is None:
            diagonal *= (refined / SETTLED) ** _progress(rounds, *_REFINING_ROUNDS)
        return total * diagonal, jnp.where(settled < 1, jnp.inf, JUMP * shares * total)

    def total(self, peak: Groups) -> Scalar:
        return _audible(jnp.sum(peak / self._units(peak)))

    def _shares(self, peak: Groups, total: Scalar) -> Groups:
        return jnp.maximum(divide(peak, total), LEAST_SHARE * self._units(peak))

    def _units(self, like: Groups) -> Groups:
        return jnp.ones_like(like) if self.units is None else self.units

    def _peaks(self, peak: Groups, energy: Array) -> Float[Array, "rounds groups"]:
        lasting = self._lasting(len(energy))
        return lasting * jnp.maximum(peak[None], lax.cummax(energy / lasting))

    def first_and_last_peaks(self, peak: Groups, energy: Array) -> tuple[Groups, Groups]:
        lasting = self._lasting(len(energy))
        first = jnp.maximum(lasting[0] * peak, energy[0])
        return first, lasting[-1] * jnp.maximum(peak, jnp.max(energy / lasting, 0))

    def _lasting(self, count: int) -> Float[Array, "rounds 1"]:
        """With forgetting, peaks fade too, so that a disturbance after a silence is a jump."""
        ahead = jnp.arange(1, count + 1, dtype=self.caution.dtype)[:, None]
        if self.forgetting is None:
            return jnp.ones_like(ahead)
        return jnp.maximum(self.forgetting, LONGEST_FADE) ** ahead


def refined_level(domain: Domain) -> float:
    """A bound does the regulariser's job, and projecting is quicker in a rounder metric."""
    return SETTLED / (16 if domain.bounded else 1024)


def _progress(rounds: Scalar, first: int, last: int) -> Scalar:
    """From 0 to 1 between these rounds, evenly in the logarithm."""
    share = jnp.log(jnp.maximum(rounds, first) / first) / math.log(last / first)
    return jnp.where(rounds < last, share, 1)


def _is_turning(ridge: Ridge) -> Flag:
    return (ridge.rounds % PERIOD == 0) & (ridge.rounds > 0)


def _is_worn(ridge: Ridge) -> Flag:
    return _is_turning(ridge) & (ridge.decay < 0.5)


def _audible(energy: Array) -> Array:
    """Zero where the energy is too faint to divide by."""
    kind = jnp.finfo(energy.dtype)
    return jnp.where(energy < kind.tiny / kind.eps, 0, energy)


def _changed(V: Factor, ridge: Ridge, events: _Events, diagonal: Groups, unit: Scalar) -> Factor:
    """The factor once the regulariser is unit * diagonal. It is finite whichever event holds."""

    def per_parameter(groups: Groups) -> Vector:
        return jnp.tile(groups, len(V) // len(groups))

    start = jnp.where(events.restart, identity_like(V), V)
    ratio = jnp.where(events.restart, 1, ridge.diagonal) / diagonal
    rescaled = start * per_parameter(jnp.sqrt(ratio))[:, None]

    keep = jnp.where(events.replace, divide(ridge.unit * ridge.decay, unit), 1)
    added = per_parameter(jnp.where(events.replace, diagonal - keep * ridge.diagonal, 0))
    return rarely(events.replace, lambda: add_diagonal(V, added, keep), rescaled)
