"""Semi-ONS's regulariser: fixed, or following the scale of the signals; with optional forgetting.

The metric is held as Lam = scale * (VV')^-1. Multiplying it by a number then costs nothing, and V stays
near 1 whatever the signals' units. docs/settings.md states the rule.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arrays import divide
from .._lanes import rarely
from .._linalg import identity_like
from .._signals import PAGE
from ..domains._metrics import Factor, add_diagonal

SETTLE_PAGE, REFINE_PAGE = 2, 8  # Pages after the (re)start at which the regulariser drops.
SETTLED = 1 / 16
GROUP_FLOOR = 1e-6  # Keeps a channel that carries only round-off from being amplified.
JUMP = 16.0


class Ridge(NamedTuple):
    """The regulariser is scale * held, with scale = unit * decay."""

    held: Float[Array, " groups"]
    unit: Float[Array, ""]
    decay: Float[Array, ""]
    peak: Float[Array, " groups"]
    ceiling: Float[Array, " groups"]  # An energy above it restarts the metric.
    page: Int[Array, ""]
    rounds: Int[Array, ""]


class Regularizer(eqx.Module):
    value: Float[Array, ""] | None
    caution: Float[Array, ""]
    forgetting: Float[Array, ""] | None

    def init(self, size: int, groups: int, dtype: jnp.dtype) -> tuple[Factor, Ridge]:
        one, zeros = jnp.ones((), dtype), jnp.zeros(groups, dtype)
        held = one if self.value is None else self.value.astype(dtype)
        ridge = Ridge(zeros + held, one, one, zeros, zeros + jnp.inf, jnp.int32(0), jnp.int32(0))
        return jnp.eye(size, dtype=dtype) / jnp.sqrt(held), ridge

    def advance(
        self, V: Factor, ridge: Ridge, energy: Float[Array, "rounds groups"], spread: Array, refined: float
    ) -> tuple[Factor, Ridge, Float[Array, " rounds"], Bool[Array, ""]]:
        """Prepare the metric for these rounds. Returns each round's scale, and whether the metric has to
        change after the first round, in which case the rounds cannot be taken together."""
        count, dtype = len(energy), V.dtype
        turning = (ridge.rounds % PAGE == 0) & (ridge.rounds > 0)
        interrupted = ridge.rounds % PAGE + count > PAGE
        ahead = jnp.arange(1, count + 1, dtype=dtype)
        fading = jnp.ones_like(ahead) if self.forgetting is None else self.forgetting**ahead
        worn = turning & (ridge.decay < 0.5)
        if self.value is not None:
            if self.forgetting is not None:
                lost = jnp.full(len(V), self.value * (1 - ridge.decay))
                renew = lambda: add_diagonal(V, lost, ridge.decay)
                V, ridge = rarely(worn, renew, V), ridge._replace(decay=jnp.where(worn, 1, ridge.decay))
            decay = ridge.decay * fading
            return V, ridge._replace(decay=decay[-1], rounds=ridge.rounds + count), decay, interrupted

        # With forgetting the peak fades too, so that a disturbance after a long silence counts as a jump.
        lasting = 1.0 if self.forgetting is None else (jnp.maximum(self.forgetting, 0.99) ** ahead)[:, None]
        peaks = lasting * jnp.maximum(ridge.peak[None], lax.cummax(energy / lasting))
        totals = peaks.sum(-1)
        faintest = jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps
        totals = jnp.where(totals < faintest, 0, totals)

        silent = totals[0] == 0
        restart = (ridge.rounds == 0) | (energy[0] > ridge.ceiling).any() | (silent & (ridge.page > 0))
        page = jnp.where(restart | silent, 0, ridge.page + turning.astype(jnp.int32))
        settle = turning & (page == SETTLE_PAGE)
        shift = turning & (page == REFINE_PAGE) if self.forgetting is None else worn & (page > SETTLE_PAGE)

        shares = jnp.maximum(divide(peaks[0], totals[0]), GROUP_FLOOR)
        level = SETTLED if self.forgetting is not None else jnp.where(settle, SETTLED, refined).astype(dtype)
        # A Hessian up to `spread` times the metric's would overshoot without the second term.
        held = jnp.where(restart, self.caution, level * shares) + spread - 1
        per_parameter = lambda groups: jnp.tile(groups, len(V) // len(groups))

        def retune() -> Factor:
            keep = jnp.where(shift, divide(ridge.unit * ridge.decay, totals[0]), 1)
            added = per_parameter(jnp.where(shift, held - keep * ridge.held, 0))
            start = jnp.where(restart, identity_like(V), V)
            rescaled = start * per_parameter(jnp.sqrt(jnp.where(restart, 1, ridge.held) / held))[:, None]
            return rarely(shift, lambda: add_diagonal(V, added, keep), rescaled)

        changed = restart | settle | shift
        ceiling = jnp.where(restart, jnp.inf, jnp.where(changed, JUMP * shares * totals[0], ridge.ceiling))
        warm = page < SETTLE_PAGE
        unit = jnp.where(warm, totals, jnp.where(changed, totals[0], ridge.unit))
        decay = jnp.where(warm, 1, jnp.where(changed, 1, ridge.decay) * fading)
        interrupted |= (energy[1:] > ceiling[None]).any() | ((page > 0) & (totals[-1] == 0))
        held_now = jnp.where(changed, held, ridge.held)
        after = Ridge(held_now, unit[-1], decay[-1], peaks[-1], ceiling, page, ridge.rounds + count)
        return rarely(changed, retune, V), after, unit * decay, interrupted
