"""Keeping what float32 drops from a system's matrices, so that a run can tell how much that
matters.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._backend import is_traced
from ..core._arrays import Values, as_array

RoundOff = Float[Array, " entries"]


def round_off_of(given: Sequence[Values | None], stored: Sequence[Array]) -> RoundOff:
    """The given matrices less the stored ones, flattened.

    It is zero for one that is traced or was not given.
    """
    parts = [
        np.zeros(matrix.size)
        if value is None or is_traced(value)
        else np.asarray(value, float).ravel() - np.asarray(matrix, float).ravel()
        for value, matrix in zip(given, stored, strict=True)
    ]
    return as_array(np.concatenate(parts).astype(stored[0].dtype), "round-off")


def lost_in(
    dtype: DTypeLike, matrices: Sequence[Array], exact: Sequence[Array] | None = None
) -> RoundOff:
    """What matrices that are being computed will lack once rounded to `dtype`, of themselves or of
    `exact`.
    """
    flat = lambda matrices: lax.stop_gradient(
        jnp.concatenate([matrix.ravel() for matrix in matrices])
    )
    kind = jnp.finfo(dtype)
    rounded = lax.reduce_precision(
        flat(matrices), kind.nexp, kind.nmant
    )  # XLA drops a conversion there and back.
    return jnp.nan_to_num(flat(matrices if exact is None else exact) - rounded)


def restored(matrices: Sequence[Array], round_off: RoundOff | None) -> list[Array]:
    """The matrices, already in float64, with their round-off put back."""
    if round_off is None:
        return list(matrices)
    parts = jnp.split(
        lax.stop_gradient(round_off), np.cumsum([matrix.size for matrix in matrices])[:-1]
    )
    return [
        matrix + part.reshape(matrix.shape) for matrix, part in zip(matrices, parts, strict=True)
    ]


def unrounded[T](tree: T) -> T:
    """With every plant and linear controller in it as float64 would have had it.

    Cast it to float64 first.
    """
    is_system = lambda node: hasattr(node, "unrounded")
    return jax.tree.map(
        lambda node: node.unrounded() if is_system(node) else node, tree, is_leaf=is_system
    )
