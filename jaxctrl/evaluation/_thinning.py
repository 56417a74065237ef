"""Keeping one entry per `every` steps of a signal that arrives in chunks, in no more memory than
the result.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int


class Entries(NamedTuple):
    values: Array
    lost: (
        Array | None
    )  # For sums: what rounding dropped, which over millions of steps would be percents.


class Thinning(NamedTuple):
    """For a run of `steps` steps, in chunks of `length`."""

    steps: int
    length: int
    every: int

    @property
    def size(self) -> int:
        return math.ceil(self.steps / self.every)

    @property
    def touched(self) -> int:
        """The most entries that one chunk has steps in."""
        return math.ceil(self.length / self.every) + 1

    def blank(self, shape: tuple[int, ...], dtype: jnp.dtype, summed: bool) -> Entries:
        # The last chunk may run on past the end.
        zeros = jnp.zeros((self.size + 2 * self.touched, *shape), dtype)
        return Entries(zeros, zeros if summed else None)

    def add(
        self, entries: Entries, chunk: Array, done: Int[Array, ""], taken: Int[Array, ""]
    ) -> Entries:
        """Take in a chunk that starts after `done` steps, and of which `taken` were run."""
        first = done // self.every
        width = min(self.every, self.length)
        opening = jnp.minimum(
            self.every - done % self.every, width
        )  # The chunk's steps in its first entry.

        def read(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, first, self.touched)

        def write(array: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(array, part, first, 0)

        before = read(entries.values)
        if entries.lost is None:
            ends = opening + width * jnp.arange(self.touched, dtype=jnp.int32)
            last = chunk[jnp.minimum(ends, taken) - 1]
            return Entries(write(entries.values, jnp.where(taken > 0, last, before)), None)

        rows = jnp.zeros(self.touched * width, chunk.dtype)
        rows = lax.dynamic_update_slice_in_dim(rows, chunk, width - opening, 0)
        # Kahan's summation.
        addend = rows.reshape(self.touched, width).sum(1, dtype=chunk.dtype) + read(entries.lost)
        after = before + addend
        return Entries(write(entries.values, after), write(entries.lost, addend - (after - before)))

    def result(self, entries: Entries) -> Array:
        return entries.values[: self.size]
