"""A pytree as few arrays, since each array that crosses `jit` costs as much as a small step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

_LARGE = 2**14  # Copying a leaf with more entries costs more than passing it by itself.


class Packing:
    """For trees like the example: one vector of `real` numbers, and the leaves that stay apart.

    Flags and 32-bit counts ride along in the vector, as their bits.
    """

    def __init__(self, example: PyTree, real: DTypeLike) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._types: list[Any] = [jax.typeof(leaf) for leaf in leaves]
        self._real = jnp.dtype(real)
        self._whole = jnp.dtype(f"int{8 * self._real.itemsize}")
        self.size = sum(kind.size for kind in self._types if self._is_packed(kind))

    def fits(self, tree: PyTree) -> bool:
        return [leaf.dtype for leaf in jax.tree.leaves(tree)] == [own.dtype for own in self._types]

    def pack(self, tree: PyTree, *more: Array) -> tuple[Array, list[Array]]:
        """The vector ends with `more`."""
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
        parts = [self._as_real(leaf).ravel() for leaf in leaves if self._is_packed(leaf)]
        # Fused with its sources, a concatenation would look up the source of every entry.
        vector = jnp.concatenate(lax.optimization_barrier([*parts, *more]))
        return vector, [leaf for leaf in leaves if not self._is_packed(leaf)]

    def unpack(self, vector: Array, apart: list[Array]) -> PyTree:
        leaves = []
        others = iter(apart)
        used = 0
        for kind in self._types:
            if not self._is_packed(kind):
                leaves.append(next(others))
                continue
            leaf = vector[used : used + kind.size].reshape(kind.shape)
            used += kind.size
            if kind.dtype != self._real:
                leaf = lax.bitcast_convert_type(leaf, self._whole).astype(kind.dtype)
            leaves.append(leaf)
        return self._structure.unflatten(leaves)

    def _is_packed(self, leaf: Any) -> bool:
        return leaf.dtype in (self._real, jnp.bool_, jnp.int32) and leaf.size <= _LARGE

    def _as_real(self, leaf: Array) -> Array:
        if leaf.dtype == self._real:
            return leaf
        return lax.bitcast_convert_type(leaf.astype(self._whole), self._real)
