"""The compiled programs that evaluate a function on a grid. Each serves one block of the points."""

import hashlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.extend
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from .._backend import across_lanes, as_own_call, compiled, equations, must_take_turns, precise
from ..core._arrays import as_host
from ._axes import Axis, Group
from ._batches import Arrays, batch_size_for
from ._layout import Layout, Output
from ._outputs import Returned, named_outputs
from ._storage import widened
from ._whole_numbers import unsafe_axes

Function = Callable[..., object]

_MAX_LANE_BYTES = 16 * 2**30
_MAX_PROGRAMS_FOR_OVERFLOW = 2048
# What a function raises when it is given a tracer where it needs a Python int.
_NEEDS_INT = (TypeError, ValueError, IndexError, KeyError, AttributeError, OverflowError)


class _Static(NamedTuple):
    """What a block's points have in common, apart from arrays."""

    leaves: tuple[object, ...]
    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    whole: tuple[str, ...]  # The axes whose whole numbers are arguments.


class Block:
    """The part of the grid that one compiled program serves."""

    def __init__(self, fn: Function, groups: dict[str, Group]) -> None:
        self.fn = fn
        self.groups = groups
        self.shape = tuple(len(group.positions) for group in groups.values())
        self.stacked = {name: group.stacked for name, group in groups.items()}
        self.whole = {
            name: group.whole for name, group in groups.items() if group.whole is not None
        }
        leaves, structure = jax.tree.flatten({name: group.static for name, group in groups.items()})
        self.static = _Static(tuple(leaves), structure, tuple(self.whole))
        first = {name: np.int32(0) for name in groups}
        whole, others = jax.eval_shape(
            lambda *arrays: _pick(self.static, *arrays), self.stacked, first
        )
        self.traced = as_own_call(_point.trace)(self.static, whole, others, fn)
        self.jaxpr: Jaxpr = self.traced.jaxpr.jaxpr
        self.returned: dict[str, Returned] = self.traced.out_info

    def outputs(self) -> dict[str, Output]:
        outputs = {}
        for name, returned in self.returned.items():
            array = returned.on_host() if returned.array is None else returned.array
            outputs[name] = Output(array.shape, np.dtype(array.dtype), returned.role)
        return outputs

    def points(self, shape: tuple[int, ...]) -> np.ndarray:
        """The number in the whole grid of each of this block's lanes."""
        return np.ravel_multi_index(
            np.ix_(*(group.positions for group in self.groups.values())), shape
        ).ravel()

    def batch_size(self, requested: int | None) -> int:
        avals: list[Any] = [value.aval for step in equations(self.jaxpr) for value in step.outvars]
        lane = sum(heapq.nlargest(8, (aval.size * aval.dtype.itemsize for aval in avals))) + 1024
        if lane > _MAX_LANE_BYTES:
            raise ValueError(
                f"fn needs about {lane / 2**30:.3g} GB at one point, past the limit of 16 GB"
            )
        return batch_size_for(math.prod(self.shape), lane, 2**17, requested)

    def evaluator(self) -> Callable[[np.ndarray], Arrays]:
        """A function from lanes of this block to their results."""
        in_turn = must_take_turns(self.jaxpr)
        spread = not _uses_the_mesh(self.jaxpr)

        def evaluate(lanes: np.ndarray) -> Arrays:
            within = np.array(np.unravel_index(lanes, self.shape), np.int32)
            indices = jax.device_put(dict(zip(self.groups, within, strict=True)))
            found = jax.device_get(
                _points(self.static, self.fn, self.stacked, indices, in_turn, spread)
            )
            results = {}
            for name, returned in found.items():
                values = (
                    np.full(len(lanes), returned.on_host())
                    if returned.array is None
                    else returned.array
                )
                results[name] = values.astype(widened(values.dtype), copy=False)
            return results

        return evaluate


def blocks_of(fn: Function, grid: list[Axis]) -> list[Block]:
    """As few programs as compute what a Python loop over the grid would."""
    names = [axis.name for axis in grid]
    choices = itertools.product(*(axis.groups() for axis in grid))
    return [
        block for groups in choices for block in _blocks(fn, dict(zip(names, groups, strict=True)))
    ]


def layout_of(blocks: list[Block], grid: list[Axis]) -> Layout:
    each = [block.outputs() for block in blocks]
    forms = [
        {name: (output.shape, output.role) for name, output in outputs.items()} for outputs in each
    ]
    if any(form != forms[0] for form in forms):
        raise ValueError("fn must return the same names and shapes at every point of the axes")
    merged = {}
    for name, output in each[0].items():
        dtypes = {outputs[name].dtype for outputs in each}
        merged[name] = (
            output
            if len(dtypes) == 1
            else output._replace(dtype=np.result_type(*map(widened, dtypes)))
        )
    return Layout({axis.name: axis.coordinate() for axis in grid}, merged)


def fingerprint_of(blocks: list[Block]) -> str:
    """A hash of the programs and of every number that goes into them, also those that fn closes
    over.
    """
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block.traced.lower().as_text().encode())
        digest.update(repr([returned.constant for returned in block.returned.values()]).encode())
        positions = [group.positions for group in block.groups.values()]
        for leaf in jax.tree.leaves(
            (block.traced.jaxpr.consts, block.fn, block.stacked, positions)
        ):
            digest.update(as_host(leaf).tobytes())
    return digest.hexdigest()


def _blocks(fn: Function, groups: dict[str, Group]) -> Iterator[Block]:
    try:
        block = Block(fn, groups)
    except _NEEDS_INT as error:
        constants = _sizes(fn, groups, error)
        if not constants:
            raise
    else:
        unsafe = unsafe_axes(block.jaxpr, block.whole)
        if not unsafe:
            yield block
            return
        # With the shortest of them as constants, the others may well be safe.
        constants = [min(sorted(unsafe), key=lambda name: len(block.whole[name]))]
        _check_few(constants[0], groups[constants[0]])
    for parts in itertools.product(*(groups[name].one_by_one() for name in constants)):
        yield from _blocks(fn, groups | dict(zip(constants, parts, strict=True)))


def _sizes(fn: Function, groups: dict[str, Group], error: Exception) -> list[str]:
    """The axes of whole numbers that fn cannot be traced without knowing, given its error when it
    knew none.
    """
    whole = {name: group.whole for name, group in groups.items() if group.whole is not None}
    firsts = {
        name: Group(groups[name].positions[:1], None, int(values[0]))
        for name, values in whole.items()
    }

    def error_without(name: str) -> Exception | None:
        try:
            Block(fn, groups | firsts | {name: groups[name]})
        except _NEEDS_INT as found:
            return found
        return None

    sizes = []
    for name in whole:
        cause = error if len(whole) == 1 else error_without(name)
        if isinstance(cause, OverflowError):
            _check_few(name, groups[name])
            sizes.append(name)
        elif cause is not None and name != "seed":  # A program per seed is never what was meant.
            sizes.append(name)
    # If each is harmless alone, it is their meeting that fails.
    return sizes or [name for name in whole if name != "seed"]


def _check_few(name: str, group: Group) -> None:
    if len(group.positions) > _MAX_PROGRAMS_FOR_OVERFLOW:
        raise ValueError(
            f"fn's arithmetic on the axis {name} could overflow JAX's integers or leave them, and "
            f"its {len(group.positions):,} values are too many to compile one by one: make them "
            "floats, or enable x64"
        )


def _pick(
    static: _Static, stacked: dict[str, PyTree], indices: dict[str, jax.Array]
) -> tuple[list[jax.Array], PyTree]:
    """One point's arrays.

    The whole numbers come first, so that `unsafe_axes` can find them in the program.
    """
    picked = {
        name: jax.tree.map(lambda leaf, name=name: leaf[indices[name]], stacked[name])
        for name in stacked
    }
    return [picked.pop(name) for name in static.whole], picked


def _evaluate(
    static: _Static, whole: list[jax.Array], others: dict[str, PyTree], fn: Function
) -> dict[str, Returned]:
    fixed = jax.tree.unflatten(static.structure, static.leaves)
    point = {
        name: value if fixed[name] is None else eqx.combine(value, fixed[name])
        for name, value in others.items()
    }
    for name, number in zip(static.whole, whole, strict=True):
        # Weakly typed like the 0, a number takes on the dtype of the arrays that it meets, as
        # Python's do.
        point[name] = jax.lax.full_like(0, number) if number.dtype.kind == "i" else number
    return named_outputs(fn(**point))


_point = jax.jit(precise(_evaluate), static_argnums=0)


@compiled
def _points(
    static: _Static,
    fn: Function,
    stacked: dict[str, PyTree],
    indices: dict[str, jax.Array],
    in_turn: bool,
    spread: bool,
) -> dict[str, Returned]:
    return across_lanes(
        lambda index: _point(static, *_pick(static, stacked, index), fn), in_turn, spread
    )(indices)


def _uses_the_mesh(jaxpr: Jaxpr) -> bool:
    """Whether fn shards its own arrays over the caller's mesh, which then has no axis left for the
    lanes.
    """
    shards = any(
        step.primitive.name in ("shard_map", "sharding_constraint") for step in equations(jaxpr)
    )
    return shards and not jax.sharding.get_abstract_mesh().empty
