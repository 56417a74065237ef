"""The one-dimensional coin bettor of Cutkosky (2020, Theorem 11)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Values, as_positive


class CoinBettor(NamedTuple):
    """Plays `bet`, a fraction of its wealth, then takes a gradient in [-1, 1] through `update`."""

    wealth: Float[Array, ""]
    slope: Float[Array, ""]
    curvature: Float[Array, ""]

    @staticmethod
    def start(initial_wealth: Values = 1.0) -> "CoinBettor":
        wealth = as_positive(initial_wealth, "initial_wealth")
        return CoinBettor(wealth, jnp.zeros_like(wealth), jnp.full_like(wealth, 5))

    @property
    def fraction(self) -> Float[Array, ""]:
        return jnp.clip(-self.slope / self.curvature, -0.5, 0.5)

    @property
    def bet(self) -> Float[Array, ""]:
        return self.fraction * self.wealth

    def update(self, gradient: Float[Array, ""] | float) -> "CoinBettor":
        growth = 1 - gradient * self.fraction
        step = gradient / growth
        # Setting winnings aside costs no regret against any comparator small enough to square.
        wealth = jnp.minimum(self.wealth * growth, float(jnp.finfo(self.wealth.dtype).max) ** 0.45)
        return CoinBettor(wealth, self.slope + step, self.curvature + step**2)
