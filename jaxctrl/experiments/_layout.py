"""The names, shapes and dtypes of a sweep's results, and the Dataset that they make."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr

from ._batches import Arrays, check_result_size
from ._storage import role_attrs, unskippable, widened


class Output(NamedTuple):
    """One output at one point, as it is computed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    role: str | None


class Layout(NamedTuple):
    """Points are numbered in the order of the axes, the last running fastest."""

    coordinates: dict[str, np.ndarray]
    outputs: dict[str, Output]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coordinates.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def own_dims(self, name: str) -> list[str]:
        return [f"{name}_dim{axis}" for axis in range(len(self.outputs[name].shape))]

    def meanings(self) -> list[tuple[str, str]]:
        """Each name in the Dataset, and what it stands for."""
        meanings = [("failed", "the variable that marks failed points")]
        meanings += [(name, "an axis") for name in self.coordinates]
        meanings += [(name, "an output of fn") for name in self.outputs]
        meanings += [
            (dim, f"a dimension of the output {name!r}")
            for name in self.outputs
            for dim in self.own_dims(name)
        ]
        return meanings

    def check(self) -> None:
        """Refuse names that collide, and results too large to hold."""
        seen = {}
        for name, meaning in self.meanings():
            if name in seen:
                raise ValueError(f"{name!r} would name both {seen[name]} and {meaning}: rename it")
            seen[name] = meaning
        point = sum(
            math.prod(output.shape) * widened(output.dtype).itemsize
            for output in self.outputs.values()
        )
        check_result_size(self.size * point, "return less from fn")

    def outline(self) -> xr.Dataset:
        """A Dataset of zeros with these names and dtypes, which takes no memory."""
        variables = {}
        for name, output in self.outputs.items():
            zeros = np.broadcast_to(
                np.zeros((), widened(output.dtype)), (*self.shape, *output.shape)
            )
            variables[name] = xr.Variable(
                (*self.coordinates, *self.own_dims(name)), zeros, role_attrs(output.role)
            )
        return xr.Dataset(variables, self.coordinates)


class Table:
    """Results as they come in, with one row per point."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.done = np.zeros(layout.size, bool)
        self.columns = {
            name: np.zeros((layout.size, *output.shape), widened(output.dtype))
            for name, output in layout.outputs.items()
        }

    def keep(self, points: np.ndarray, results: Arrays) -> None:
        for name, values in results.items():
            self.columns[name][points] = values
        self.done[points] = True

    def dataset(self) -> xr.Dataset:
        """The outputs and `failed`.

        A result that is NaN becomes infinite, and a point not done is NaN.
        """
        layout = self.layout
        dataset = layout.outline()
        failed = np.zeros(layout.size, bool)
        for name, values in self.columns.items():
            wrong = values != 0 if layout.outputs[name].role == "fault" else ~np.isfinite(values)
            failed |= wrong.any(tuple(range(1, wrong.ndim)))
            values = unskippable(values)
            if not self.done.all():
                values = values.astype(
                    values.dtype if jnp.issubdtype(values.dtype, jnp.inexact) else float
                )
                values[~self.done] = np.nan
            dataset[name] = dataset.variables[name].copy(data=values.reshape(dataset[name].shape))
        dataset["failed"] = tuple(layout.coordinates), failed.reshape(layout.shape)
        return dataset
