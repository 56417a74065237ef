"""Any function of named axes, evaluated on their whole grid."""

import hashlib
import heapq
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import xarray as xr

from .._arrays import as_callable, as_count, as_host
from .._compiled import compiled, on_cpu, precise
from .._status import Status
from ..evaluation._simulate import Rollout
from ._axes import Axis, Group
from ._batches import (
    Arrays,
    across_lanes,
    batch_size_for,
    check_result_size,
    exchange,
    progress_bar,
    run_batches,
)
from ._checkpoints import Checkpoints
from ._storage import FAULT_FLAGS, describe, provenance, save_results, unskippable

_MAX_POINTS, _MAX_LANE_BYTES = 10**8, 16 * 2**30
_LAPACK = {value for value in vars(jax.lax.linalg).values() if isinstance(value, jax.extend.core.Primitive)}


def sweep(
    fn: Callable[..., Any],
    *,
    folder: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **axes: Any,
) -> xr.Dataset:
    """Evaluate `fn(**point)` at every point of the grid, on all cores, devices and processes.

    An axis is a list, range or array, or a dict of labels and values. Numbers, arrays and modules of one shape
    share a compiled program; sizes, strings and other shapes get one each. `seed=n` means `range(n)`.

    Args:
        fn: A JAX function that returns a number or array (stored as `value`), a `Rollout` (as `total_cost`
            and its fault), or a dict of these.
        folder: Keeps each finished batch, so that the same call resumes, and at the end `results.nc`.

    Returns:
        The outputs over the axes, and `failed`, which marks a fault or an output that is not finite. NaN is
        stored as infinity, so that no mean can skip it.
    """
    if not axes:
        raise ValueError("sweep needs at least one axis, such as seed=range(100)")
    fn, grid = as_callable(fn, "fn"), [Axis(name, values) for name, values in axes.items()]
    shape = tuple(map(len, grid))
    count = as_count(math.prod(shape), "the number of points on the axes", most=_MAX_POINTS)
    blocks = _blocks(fn, grid)
    outputs = blocks[0].outputs
    if any(jax.tree.map(jnp.shape, block.outputs) != jax.tree.map(jnp.shape, outputs) for block in blocks):
        raise ValueError("fn must return the same names and shapes at every point of the axes")
    if clash := outputs.keys() & {*axes, "failed"}:
        raise ValueError(f"fn returns {sorted(clash)}, which also names an axis or is reserved: rename it")
    dtypes = {name: np.result_type(*(block.outputs[name].dtype for block in blocks)) for name in outputs}
    check_result_size(
        count * sum(out.size * dtypes[name].itemsize for name, out in outputs.items()), "return less from fn"
    )
    results = {name: np.zeros((count, *out.shape), dtypes[name]) for name, out in outputs.items()}
    done = np.zeros(count, bool)

    def keep(points: np.ndarray, found: Arrays) -> None:
        for name, values in found.items():
            results[name][points] = values
        done[points] = True

    checkpoints = None if folder is None else Checkpoints(folder, _fingerprint(blocks, grid))
    if checkpoints is not None:
        finished = list(checkpoints.finished())
        for points, found in itertools.chain(*exchange(finished)) if jax.process_count() > 1 else finished:
            keep(points, found)
    with progress_bar(count - done.sum(), "point", progress) as tick:
        for block in blocks:
            block.run(shape, done, batch_size, tick, keep, checkpoints)

    dataset = _dataset(results, grid)
    dataset.attrs = provenance(dict(fn=fn, axes={axis.name: describe(axis.values) for axis in grid}))
    if checkpoints is not None and jax.process_index() == 0:
        save_results(dataset, checkpoints.folder / "results.nc")
    return dataset


class _Block:
    """The part of the grid that one compiled program serves."""

    def __init__(self, fn: Callable[..., Any], groups: dict[str, Group]) -> None:
        self.groups = groups
        self.stacked = {name: group.stacked for name, group in groups.items()}
        leaves, structure = jax.tree.flatten({name: group.static for name, group in groups.items()})
        self.static, self.fn = (tuple(leaves), structure), fn
        self.traced = precise(_point.trace)(self.static, self.fn, self.stacked, {name: np.int32(0) for name in groups})
        self.outputs: dict[str, Any] = self.traced.out_info

    def run(
        self,
        shape: tuple[int, ...],
        done: np.ndarray,
        batch_size: int | None,
        tick: Any,
        keep: Any,
        checkpoints: Checkpoints | None,
    ) -> None:
        positions = [group.positions for group in self.groups.values()]
        points = np.ravel_multi_index(np.ix_(*positions), shape).ravel()
        waiting = np.flatnonzero(~done[points])
        if not len(waiting):
            return
        jaxpr = self.traced.jaxpr.jaxpr
        sizes = (value.aval.size * value.aval.dtype.itemsize for step in _equations(jaxpr) for value in step.outvars)
        # On a CPU, batched LAPACK calls in fn could deadlock; the library's own are already taken lane by lane.
        in_turn = on_cpu() and any(step.primitive in _LAPACK for step in _equations(jaxpr, "custom_vmap_call"))
        lane = sum(heapq.nlargest(8, sizes)) + 1024
        if lane > _MAX_LANE_BYTES:
            raise ValueError(f"fn needs about {lane / 2**30:.3g} GB at one point, past the limit of 16 GB")

        def work(batch: np.ndarray, tick: Any) -> Arrays:
            within = np.array(np.unravel_index(batch, tuple(map(len, positions))), np.int32)
            indices = dict(zip(self.groups, within, strict=True))
            found = jax.device_get(_points(self.static, self.fn, self.stacked, indices, in_turn))
            if checkpoints is not None:
                checkpoints.add(points[batch], found)
            tick(1)
            return found

        # From the whole block, so that a resumed sweep has the same batches, and so the same round-off.
        size = batch_size_for(len(points), lane, 2**17, batch_size)
        run_batches(work, waiting, size, tick, lambda batch, found: keep(points[batch], found))


def _blocks(fn: Callable[..., Any], grid: list[Axis]) -> list[_Block]:
    def blocks(sizes: set[str]) -> Iterator[_Block]:
        for groups in itertools.product(*(axis.groups(axis.name in sizes) for axis in grid)):
            yield _Block(fn, {axis.name: group for axis, group in zip(grid, groups, strict=True)})

    def traces(sizes: set[str]) -> bool:
        try:
            next(blocks(sizes))
        except (TypeError, ValueError, IndexError, KeyError):
            return False
        return True

    # An axis of whole numbers is a size if fn cannot be traced without knowing it.
    whole = {axis.name for axis in grid if axis.whole}
    if not whole or traces(set()):
        return list(blocks(set()))
    return list(blocks({name for name in whole if len(whole) == 1 or not traces(whole - {name})}))


def _evaluate(static: Any, fn: Any, stacked: dict[str, Any], indices: dict[str, Any]) -> dict[str, Any]:
    fixed = jax.tree.unflatten(static[1], static[0])
    picked = {
        name: jax.tree.map(lambda leaf, index=index: leaf[index], stacked[name]) for name, index in indices.items()
    }
    point = {name: value if fixed[name] is None else eqx.combine(value, fixed[name]) for name, value in picked.items()}
    return _named(fn(**point))


_point = jax.jit(precise(_evaluate), static_argnums=0)


@compiled
def _points(static: Any, fn: Any, stacked: Any, indices: Any, in_turn: bool) -> Any:
    return across_lanes(lambda index: _point(static, fn, stacked, index), in_turn)(indices)


def _named(output: Any, name: str = "") -> dict[str, Any]:
    prefix = name and f"{name}_"
    if isinstance(output, Rollout):
        return {f"{prefix}total_cost": output.cost.sum()} | _named(output.status, name)
    if isinstance(output, Status):
        return {f"{prefix}fault": output.fault, f"{prefix}fault_step": output.step}
    if isinstance(output, Mapping) and output:
        return {key: value for part, item in output.items() for key, value in _named(item, f"{prefix}{part}").items()}
    if not eqx.is_array_like(output):
        raise ValueError(
            f"fn must return a number, an array, a Rollout or a dict of them, not a {type(output).__name__}"
        )
    return {name or "value": jnp.asarray(output)}


def _equations(jaxpr: Any, closed: str = "") -> Iterator[Any]:
    """Every operation of a program, apart from those inside the primitive named `closed`."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params) if equation.primitive.name != closed else ():
            yield from _equations(inner, closed)


def _fingerprint(blocks: list[_Block], grid: list[Axis]) -> str:
    """A hash of the programs and of every number that goes into them, also those that fn closes over."""
    digest = hashlib.sha256(repr([(axis.name, np.asarray(axis.coordinate()).tolist()) for axis in grid]).encode())
    for block in blocks:
        digest.update(block.traced.lower().as_text().encode())
        for leaf in jax.tree.leaves(
            (
                block.traced.jaxpr.consts,
                block.fn,
                block.stacked,
                [group.positions for group in block.groups.values()],
            )
        ):
            digest.update(as_host(leaf).tobytes())
    return digest.hexdigest()


def _dataset(results: Arrays, grid: list[Axis]) -> xr.Dataset:
    shape, names = tuple(map(len, grid)), tuple(axis.name for axis in grid)
    failed, variables = np.zeros(math.prod(shape), bool), {}
    for name, values in results.items():
        is_fault = name.rpartition("_")[2] == "fault"
        failed |= (values != 0 if is_fault else ~np.isfinite(values)).reshape(len(values), -1).any(1)
        dims = (*names, *(f"{name}_dim{axis}" for axis in range(values.ndim - 1)))
        variables[name] = (
            dims,
            unskippable(values).reshape(*shape, *values.shape[1:]),
            FAULT_FLAGS if is_fault else {},
        )
    variables["failed"] = names, failed.reshape(shape), {}
    return xr.Dataset(variables, {axis.name: axis.coordinate() for axis in grid})
