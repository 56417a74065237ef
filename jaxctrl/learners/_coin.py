"""The one-dimensional coin bettor of Cutkosky (2020, Theorem 11)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._arrays import Values, as_positive


class CoinBettor(NamedTuple):
    """A learner in one dimension, which bets a fraction of its wealth. Begin with `start`.

    Attributes:
        wealth: What it has to bet with.
        slope: The sum of the gradients of its logarithmic loss.
        curvature: Five plus the sum of their squares.
    """

    wealth: Float[Array, ""]
    slope: Float[Array, ""]
    curvature: Float[Array, ""]

    @staticmethod
    def start(initial_wealth: Values = 1.0) -> "CoinBettor":
        """The bettor before its first round.

        Args:
            initial_wealth: The size of its first bets.

        Returns:
            A bettor whose `bet` is zero.
        """
        wealth = as_positive(initial_wealth, "initial_wealth")
        return CoinBettor(wealth, jnp.zeros_like(wealth), jnp.full_like(wealth, 5))

    @property
    def fraction(self) -> Float[Array, ""]:
        return jnp.clip(-self.slope / self.curvature, -0.5, 0.5)

    @property
    def bet(self) -> Float[Array, ""]:
        """What it plays in this round."""
        return self.fraction * self.wealth

    def update(self, gradient: Float[Array, ""] | float) -> "CoinBettor":
        """Settle the bet.

        Args:
            gradient: The loss's slope at `bet`, from -1 to 1.

        Returns:
            The bettor for the next round.
        """
        growth = 1 - gradient * self.fraction
        step = gradient / growth
        # Setting winnings aside costs no regret against any comparator small enough to square.
        wealth = jnp.minimum(self.wealth * growth, float(jnp.finfo(self.wealth.dtype).max) ** 0.45)
        return CoinBettor(wealth, self.slope + step, self.curvature + step**2)
