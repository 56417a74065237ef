"""The size of an exploring input, steered so that exploring about doubles the cost."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import select
from ..core._arrays import divide, safe_sqrt
from ..core._linalg import Scalar
from ..core._stages import Stage, dense

_SPELL = 32  # Steps between changes to the size.
_QUIET_SPELLS = 4  # Their mean cost is the yardstick; the probe is still too faint to add to it.
_RAMP_SPELLS = 9  # The variance starts at 4^-9 of what would double the cost through u alone.

RAMP_STEPS = _SPELL * _RAMP_SPELLS


class Probe(NamedTuple):
    clock: Int[Array, ""]  # Steps explored. It waits for a disturbance to set their size by.
    std: Float[Array, " du"]
    spent: Scalar  # The cost of this spell so far.
    usual: Scalar  # The cost of a quiet spell.
    record: Float[Array, "exploration width"]  # Rows of [y; u; omega; uex].

    def noting(self, row: Float[Array, " width"]) -> "Probe":
        record = lax.dynamic_update_index_in_dim(self.record, row, self.clock, 0)
        return self._replace(clock=self.clock + 1, record=record)

    def resized(self, cost: Stage, v: Float[Array, " p"]) -> "Probe":
        """After a step that has been noted."""
        spent = self.spent + cost(v)
        spells = self.clock // _SPELL
        quiet = spells <= _QUIET_SPELLS
        mean = self.usual + (spent - self.usual) / jnp.maximum(spells, 1).astype(v.dtype)
        usual = jnp.where(quiet, mean, self.usual)

        faint = self._doubling_std(cost, usual) * jnp.exp2((spells - _RAMP_SPELLS).astype(v.dtype))
        steered = self.std * jnp.clip(divide(2 * usual, spent), 0.25, 2)
        ramping = quiet & ((spells == 1) | (spent < 8 * self.usual))
        at_the_end = jnp.where(ramping, faint, steered), 0 * spent, usual
        within = self.std, spent, self.usual
        std, spent, usual = select(self.clock % _SPELL == 0, at_the_end, within)
        undisturbed = (spent == 0) & (usual == 0)
        return Probe(jnp.where(undisturbed, 0, self.clock), std, spent, usual, self.record)

    def _doubling_std(self, cost: Stage, usual: Scalar) -> Float[Array, " du"]:
        du = len(self.std)
        weights = jnp.sum(dense(cost.root) ** 2, 0) / 2
        # An input that costs nothing is sized as if it had the units of the output.
        on_inputs = jnp.where(weights[-du:] > 0, weights[-du:], weights.max())
        return safe_sqrt(divide(usual / (_SPELL * du), on_inputs))
