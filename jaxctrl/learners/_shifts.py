"""The sum of H'H over the rounds, where each lag of H is the one before it from a round earlier."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def from_last_lag(
    bottom: Float[Array, "k d"], final: Float[Array, "p d"], forgetting: Array | float = 1.0
) -> Float[Array, "d d"]:
    """The lower triangle of the sum, given its last k rows and the final round's H.

    Block (i, j) sums what block (i + 1, j + 1) does, and the final round too. If the rounds did not
    begin at rest, this gives the sum for a signal that did, one window earlier.
    """
    k, d = bottom.shape
    if k == d:
        return bottom

    def above(below: Array, of_final: Array) -> tuple[Array, Array]:
        rows = forgetting * jnp.pad(below[:, k:], ((0, 0), (0, k))) + of_final
        return rows, below

    of_final = jnp.roll(final.T @ final, k, 0).reshape(-1, k, d)
    return lax.scan(above, bottom, of_final, reverse=True)[1].reshape(d, d)
