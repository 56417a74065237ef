"""Pytrees that mix arrays with plain Python values, as users' modules do."""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def at_once_if_known(*trees: PyTree) -> contextlib.AbstractContextManager[None]:
    """Compute now, even while a program is being traced, unless these trees are traced."""
    return contextlib.nullcontext() if is_traced(trees) else jax.core.eval_context()


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Every floating-point array of the tree in one dtype."""

    def convert(leaf: object) -> object:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) and eqx.is_inexact_array(leaf):
            return leaf if leaf.dtype == dtype else jnp.asarray(leaf, dtype)
        return leaf

    with at_once_if_known(tree):
        return jax.tree.map(convert, tree)


def select[T](condition: Bool[ArrayLike, ""], chosen: T, other: T) -> T:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, other)


def detached[T](tree: T) -> T:
    """The tree as a constant for derivatives."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


def stack_of_one[T](tree: T) -> T:
    """With a leading axis of length 1 on every leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def entry[T](tree: T, index: Int[Array, ""] | int) -> T:
    """One entry of every leaf's leading axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


class _Skeleton:
    """A pytree less its arrays. It hashes once, since `jit` looks it up on every call."""

    def __init__(self, structure: Hashable, plain: tuple[object, ...]) -> None:
        self.structure: Any = structure
        self.plain = plain  # None where an array was.
        self._identity = structure, plain, tuple(map(type, plain))  # 1, 1.0 and True differ.
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Skeleton) and self._identity == other._identity)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed[T]:
    """Any pytree as one whose leaves are all arrays, so that it can cross `jit` and `scan`."""

    arrays: list[Any]
    skeleton: _Skeleton = dataclasses.field(metadata=dict(static=True))

    def unpack(self) -> T:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.skeleton.plain]
        return self.skeleton.structure.unflatten(leaves)


def pack[T](tree: T) -> Packed[T]:
    leaves, structure = jax.tree.flatten(tree)
    plain = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return Packed([leaf for leaf in leaves if eqx.is_array(leaf)], _Skeleton(structure, plain))
