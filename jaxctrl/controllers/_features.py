"""What a DRC filter acts on: recent values of omega, the reference and a constant."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._backend import windows
from ..core._arrays import as_array, as_count
from ..core._signal import Signal


class Features(eqx.Module):
    """`memory` lags of each channel, or as many mixtures of more lags: the rows of `basis`."""

    memory: int = eqx.field(static=True)
    basis: Float[Array, "memory lags"] | None
    reference: Signal | None
    bias: Float[Array, ""] | None

    @property
    def lags(self) -> int:
        return self.memory if self.basis is None else self.basis.shape[-1]

    @property
    def duration(self) -> int | None:
        return None if self.reference is None else self.reference.duration

    def channels(self, dy: int) -> int:
        return dy * (1 + (self.reference is not None)) + (self.bias is not None)

    def signals(
        self, omega: Float[Array, "n dy"], times: Int[Array, " n"]
    ) -> Float[Array, "n channels"]:
        columns = [omega]
        if self.reference is not None:
            columns.append(self.reference.at(times, omega[0]))
        if self.bias is not None:
            columns.append(jnp.full((len(omega), 1), self.bias))
        return jnp.concatenate(columns, 1)

    def window(
        self, history: Float[Array, "past ..."], new: Float[Array, "n ..."], axis: int = 1
    ) -> tuple[Array, Array]:
        """The history after the new samples, and each one's `memory` features, along `axis`."""
        history, lagged = windows(history, new, axis)
        if self.basis is None:
            return history, lagged
        return history, jnp.moveaxis(jnp.tensordot(self.basis, lagged, (1, axis)), 0, axis)


def spectral_basis(count: int, lags: int) -> Float[Array, "count lags"]:
    """The spectral filters of Hazan, Singh and Zhang (2017), for `drc(..., basis=...)`.

    They are the top eigenvectors of the Hankel matrix 2 / ((i + j)^3 - (i + j)). A few of them
    span every decay a^k with 0 <= a <= 1, so they stand in for a long memory.

    Args:
        count: The number of filters.
        lags: Their length.

    Returns:
        One filter in each row.
    """
    lags = as_count(lags, "lags", most=4096)
    count = as_count(count, "count", most=lags)
    sums = np.add.outer(np.arange(1.0, lags + 1), np.arange(1.0, lags + 1))
    vectors = np.linalg.eigh(2 / (sums**3 - sums))[1][:, ::-1][:, :count]
    return as_array((vectors * np.where(vectors[0] < 0, -1, 1)).T, "basis")
