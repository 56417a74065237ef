"""The sum of H'H over the rounds, where each lag of H is the one before it from a round earlier."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import in_one_kernel, sum_over_rows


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

    def above(below: Array, columns: Float[Array, "p k"]) -> tuple[Array, Array]:
        shifted = jnp.pad(below[:, k:], ((0, 0), (0, k)))
        return forgetting * shifted + sum_over_rows(columns, final), below

    of_lag_before = jnp.roll(final, k, 1).reshape(len(final), -1, k).swapaxes(0, 1)
    _, rows = in_one_kernel(lambda: lax.scan(above, bottom, of_lag_before, reverse=True))
    return rows.reshape(d, d)
