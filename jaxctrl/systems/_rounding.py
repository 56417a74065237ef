"""Keeping what float32 drops from a system's matrices, so that a run can tell how much that matters."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._arrays import Values, as_array, is_traced

RoundOff = Float[Array, " entries"]


def round_off_of(given: Sequence[Values | None], stored: Sequence[Array]) -> RoundOff:
    """The given matrices less the stored ones, flattened. It is zero for one that is traced or was not given."""
    parts = [
        np.zeros(matrix.size)
        if value is None or is_traced(value)
        else np.asarray(value, float).ravel() - np.asarray(matrix, float).ravel()
        for value, matrix in zip(given, stored, strict=True)
    ]
    return as_array(np.concatenate(parts).astype(stored[0].dtype), "round-off")


def lost_in(dtype: DTypeLike, matrices: Sequence[Array]) -> RoundOff:
    """What rounding to `dtype` would take from matrices that are being computed."""
    exact = lax.stop_gradient(jnp.concatenate([matrix.ravel() for matrix in matrices]))
    kind = jnp.finfo(dtype)
    return exact - lax.reduce_precision(exact, kind.nexp, kind.nmant)  # XLA would drop a conversion there and back.


def restored(matrices: Sequence[Array], round_off: RoundOff | None) -> list[Array]:
    """The matrices, already in float64, with their round-off put back."""
    if round_off is None:
        return list(matrices)
    parts = jnp.split(round_off, np.cumsum([matrix.size for matrix in matrices])[:-1])
    return [matrix + part.reshape(matrix.shape) for matrix, part in zip(matrices, parts, strict=True)]
