"""When a held filter is updated, and when the update takes effect."""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..core._arrays import as_count

AUTO_SHARE = 8  # "auto" waits for about this fraction of the rounds so far.
LARGE = 160  # With more parameters than this, a solve outlasts a fast loop's sample time.
_SQUARES_PER_STEP = 1024  # A large filter's latency is its size squared, over this,
_MOST_LATENCY = 4096  # up to this many steps.

Steps = Int[Array, "*rounds"]


class Cadence(eqx.Module):
    """An update comes after `every` steps, or if that is None after a share of those so far.

    Its filter is played from `latency` steps later. Both go by the run's clock, so that all lanes
    update together, and at the ends of blocks.
    """

    every: int | None = eqx.field(static=True)
    latency: int = eqx.field(static=True)

    @property
    def grain(self) -> int:
        """Updates come only when a multiple of this many steps are done."""
        return max(self.every or 1, self.latency)

    def may_update(self, done: Steps) -> Bool[Array, "*rounds"]:
        return done % self.grain == 0

    def is_update(self, done: Steps, age: Float[Array, "*rounds"]) -> Bool[Array, "*rounds"]:
        """`age` counts the rounds that the learner remembers."""
        if self.every is not None:
            return self.may_update(done)
        _, exponent = jnp.frexp(age * (math.sqrt(0.5) / AUTO_SHARE))
        nearest_power_of_two = jnp.int32(1) << jnp.maximum(exponent, 0)
        return done & (jnp.maximum(nearest_power_of_two, self.grain) - 1) == 0

    def is_switch(self, done: Steps) -> Bool[Array, "*rounds"]:
        return self.may_update(done - self.latency)


def cadence_of(update_every: int | str, parameters: int) -> Cadence | None:
    """None for an update in every step."""
    if isinstance(update_every, str):
        if update_every != "auto":
            raise ValueError(f'update_every must be a count or "auto", but is {update_every!r}')
        return Cadence(None, _latency_of(parameters))
    every = as_count(update_every, "update_every")
    return None if every == 1 else Cadence(every, _latency_of(parameters))


def _latency_of(parameters: int) -> int:
    if parameters <= LARGE:
        return 0
    return min(2 ** math.ceil(math.log2(parameters**2 / _SQUARES_PER_STEP)), _MOST_LATENCY)
