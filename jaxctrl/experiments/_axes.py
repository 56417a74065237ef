"""The axes of a sweep: which of their values can share one compiled program."""

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..core._arrays import as_array, as_count
from ._storage import widened

_MAX_POINTS = 10**8


class Group(NamedTuple):
    """Values of one axis that differ only in their arrays, which are stacked along a first axis."""

    positions: np.ndarray
    stacked: PyTree
    static: PyTree
    whole: np.ndarray | None = (
        None  # The values, if they are whole numbers that the program takes as arguments.
    )

    def one_by_one(self) -> list["Group"]:
        """A group for each whole number, which the program then sees as a Python int."""
        assert self.whole is not None
        return _as_constants(self.positions, self.whole)


class Axis:
    """A named list of values, and the coordinate that stands for them in results."""

    def __init__(self, name: str, values: Any) -> None:
        self.name = name
        self.labels = None
        if isinstance(values, Mapping):
            self.labels = [str(label) for label in values]
            if len(set(self.labels)) < len(self.labels):
                raise ValueError(
                    f"the labels of the axis {name} must differ as text, but are {list(values)}"
                )
            values = list(values.values())
        self.numbers = _as_numbers(name, values)
        self.values: Sequence[object] | np.ndarray | jax.Array
        if self.numbers is not None:
            self.values = self.numbers
        else:
            self.values = values if isinstance(values, jax.Array) else list(values)

    def __len__(self) -> int:
        return len(self.values)

    def coordinate(self) -> np.ndarray:
        if self.labels is not None:
            return np.array(self.labels)
        if self.numbers is not None:
            return self.numbers.astype(widened(self.numbers.dtype), copy=False)
        simple = lambda value: value is None or isinstance(value, str | bool | int | float)
        if isinstance(self.values, list) and all(map(simple, self.values)):
            return np.array([str(value) for value in self.values])
        return np.arange(len(self))

    def groups(self) -> list[Group]:
        everywhere = np.arange(len(self))
        if self.numbers is not None and self.numbers.dtype.kind in "iu":
            return self._whole_groups(everywhere, self.numbers)
        if self.numbers is not None:
            return [Group(everywhere, as_array(self.numbers, f"the axis {self.name}"), None)]
        if isinstance(self.values, jax.Array):
            return [Group(everywhere, self.values, None)]
        return self._groups_by_structure()

    def _whole_groups(self, positions: np.ndarray, numbers: np.ndarray) -> list[Group]:
        for dtype in map(jax.dtypes.canonicalize_dtype, (np.int64, np.uint64)):
            if (
                np.iinfo(dtype).min <= int(numbers.min())
                and int(numbers.max()) <= np.iinfo(dtype).max
            ):
                return [Group(positions, jax.device_put(numbers.astype(dtype)), None, numbers)]
        if (
            self.name == "seed"
        ):  # JAX would drop the upper bits, so that different seeds gave the same run.
            raise ValueError("the axis seed must hold integers of at most 32 bits")
        return _as_constants(positions, numbers)

    def _groups_by_structure(self) -> list[Group]:
        alike: dict[object, list[tuple[int, PyTree, PyTree]]] = {}
        for position, value in enumerate(self.values):
            value = jax.tree.map(
                lambda leaf: as_array(leaf, self.name) if isinstance(leaf, float) else leaf, value
            )
            arrays, rest = eqx.partition(value, eqx.is_array)
            shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arrays))
            kind = (
                jax.tree.structure(arrays),
                shapes,
                tuple((type(leaf), leaf) for leaf in jax.tree.leaves(rest)),
            )
            alike.setdefault(kind, []).append((position, arrays, rest))
        stack = lambda trees: jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
        members = [tuple(zip(*group, strict=True)) for group in alike.values()]
        return [
            Group(np.array(positions), stack(arrays), rests[0])
            for positions, arrays, rests in members
        ]


def as_grid(axes: Mapping[str, Any]) -> list[Axis]:
    """The axes, once it is known that their points are not too many to list."""
    given = {name: _as_sized(name, values) for name, values in axes.items()}
    sizes = [_length(values) for values in given.values()]
    as_count(math.prod(sizes), f"the number of points on the axes {list(given)}", most=_MAX_POINTS)
    return [Axis(name, values) for name, values in given.items()]


def _as_sized(name: str, values: Any) -> Sized:
    if name == "seed" and isinstance(values, int | np.integer):
        values = range(values)
    listed = (
        isinstance(values, Sized) and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
    )
    if not listed or not _length(values):
        raise ValueError(
            f"the axis {name} must be a non-empty list, range, array or dict, but is {values!r}"
        )
    return values


def _length(values: Sized) -> int:
    if isinstance(values, range):  # `len` overflows on a long one.
        return max(0, -((values.start - values.stop) // values.step))
    return len(values)


def _as_numbers(name: str, values: Any) -> np.ndarray | None:
    """The values as one array, if each is a real number."""
    if isinstance(values, np.ndarray | jax.Array) and values.dtype != object:
        real = jnp.issubdtype(values.dtype, jnp.integer) or jnp.issubdtype(
            values.dtype, jnp.floating
        )
        return np.array(values) if real and values.ndim == 1 else None
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**62:
        return values.start + values.step * np.arange(len(values))
    if not all(isinstance(value, int | float | np.integer | np.floating) for value in values):
        return None
    if any(isinstance(value, bool) for value in values):
        return None
    numbers = np.array(list(values))
    if numbers.dtype.kind in "iu":
        return numbers
    if not all(isinstance(value, int | np.integer) for value in values):
        return numbers.astype(float) if numbers.dtype == object else numbers
    # NumPy has made floats or objects of whole numbers that are wide, or of both signed and
    # unsigned types.
    whole = [int(value) for value in values]
    try:
        return np.array(whole, np.int64 if max(whole) < 2**63 else np.uint64)
    except OverflowError:
        raise ValueError(
            f"the axis {name} must hold integers of at most 64 bits: use floats"
        ) from None


def _as_constants(positions: np.ndarray, numbers: np.ndarray) -> list[Group]:
    return [
        Group(positions[index : index + 1], None, number)
        for index, number in enumerate(numbers.tolist())
    ]
