"""The axes of a sweep: which of their values can share one compiled program."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import as_array


class Group(NamedTuple):
    """Values of one axis that differ only in their arrays, which are stacked along a first axis."""

    positions: np.ndarray
    stacked: Any
    static: Any


class Axis:
    def __init__(self, name: str, values: Any) -> None:
        self.name, self.labels = name, None
        if isinstance(values, Mapping):
            self.labels, values = [str(label) for label in values], list(values.values())
        elif name == "seed" and isinstance(values, int):
            values = range(values)
        if (
            isinstance(values, str)
            or not hasattr(values, "__len__")
            or getattr(values, "ndim", 1) == 0
            or not len(values)
        ):
            raise ValueError(f"the axis {name} must be a non-empty list, range, array or dict, but is {values!r}")
        self.values = values if isinstance(values, jax.Array) else list(values)
        numeric = lambda value: isinstance(value, int | float | np.number) and not isinstance(value, bool)
        if isinstance(values, jax.Array):
            plain = values.ndim == 1 and jnp.issubdtype(values.dtype, jnp.number)
        else:
            plain = all(map(numeric, self.values))
        self.numbers = np.asarray(self.values) if plain else None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def whole(self) -> bool:
        """Whether the values might be sizes."""
        return self.numbers is not None and self.numbers.dtype.kind in "iu" and self.name != "seed"

    def coordinate(self) -> Any:
        if self.labels is not None or self.numbers is not None:
            return self.labels or self.numbers
        simple = lambda value: value is None or isinstance(value, str | bool | int | float)
        if isinstance(self.values, list) and all(map(simple, self.values)):
            return [str(value) for value in self.values]
        return np.arange(len(self))

    def groups(self, static: bool) -> list[Group]:
        everywhere = np.arange(len(self))
        if self.numbers is None and isinstance(self.values, jax.Array):
            return [Group(everywhere, self.values, None)]
        if self.numbers is not None and not static:
            numbers = self.numbers
            if numbers.dtype.kind == "f":
                return [Group(everywhere, as_array(numbers, f"the axis {self.name}"), None)]
            if not -(2**31) <= numbers.min() <= numbers.max() < 2 ** (31 + (numbers.min() >= 0)):
                raise ValueError(f"the axis {self.name} must hold integers of at most 32 bits")
            return [
                Group(
                    everywhere,
                    jnp.asarray(numbers.astype(np.int32 if numbers.max() < 2**31 else np.uint32)),
                    None,
                )
            ]
        alike: dict[Any, list[tuple[int, Any, Any]]] = {}
        for position, value in enumerate(self.values if self.numbers is None else self.numbers.tolist()):
            value = jax.tree.map(lambda leaf: as_array(leaf, self.name) if isinstance(leaf, float) else leaf, value)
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
        return [Group(np.array(positions), stack(arrays), rests[0]) for positions, arrays, rests in members]
