"""Rival controllers on one task, over many seeds."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from .._arrays import as_count
from .._compiled import compiled, in_float64
from .._signals import PAGE, Replay
from .._status import Fault
from ..controllers._builders import drc
from ..controllers._drc import DRC
from ..evaluation._best_filter import Problem, best_filter
from ..evaluation._hindsight import family_of, without_limits
from ..evaluation._loop import SUMMED, LoopState, Plan, advance, exact_model, rested
from ..evaluation._simulate import as_saved, check_run, check_saved_size
from ..evaluation._task import Task
from ._batches import Arrays, Tick, across_lanes, batch_size_for, check_result_size, progress_bar, run_batches
from ._storage import FAULT_FLAGS, describe, provenance, unskippable

_SEGMENT = 8192  # Steps per compiled call. Between calls the host reports progress and sums in float64.
_CURVE_POINTS = 1024
_CHANNELS = {"y": "output", "u": "input", "w": "state", "e": "output"}


def compare(
    task: Task,
    controllers: Mapping[str, Any],
    *,
    steps: int,
    seeds: int | Sequence[int],
    regret: bool = True,
    comparator: Any = None,
    every: int | None = None,
    save: Sequence[str] = (),
    batch_size: int | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run every controller on every seed, on all cores and devices. Seed i is `jax.random.key(i)` for all.

    Args:
        seeds: How many, or which.
        regret: Whether to find each seed's best filter in hindsight.
        comparator: A DRC controller whose class all regret is against; by default the first among the rivals.
        every: Steps per point of the curves; by default a power of two that gives at most 1024 points.
        save: More curves to keep, from "y", "u", "w", "e" and "projected".
        batch_size: Seeds per compiled call; by default what fits.
        progress: Whether to show a progress bar; by default in a terminal or notebook.

    Returns:
        `total_cost`, `failed`, `fault` and `fault_step` over controller and seed; `cost` (the mean over each
        interval) and `regret` (cumulative) over time too; `total_regret`, and the comparator's certified `gap`.
        A failed run's cost is infinite from its fault on, so that no mean can skip it.
    """
    steps, seed_values, save = as_count(steps, "steps"), _as_seeds(seeds), as_saved(save)
    if not isinstance(controllers, Mapping) or not controllers:
        raise ValueError('controllers must be a non-empty dict of names and controllers, such as {"LQG": lqg(...)}')
    for controller in controllers.values():
        check_run(task, controller, steps)
    automatic: int = 2 ** max(0, math.ceil(math.log2(steps / _CURVE_POINTS)))
    every = automatic if every is None else as_count(every, "every")
    family = _family(task, controllers, comparator) if regret else None
    if family is not None and task.is_adaptive:
        check_saved_size(task, ("w", "e"), steps)
    widths = sum({"y": task.plant.dy, "u": task.plant.du, "w": task.plant.dx}.get(name, 1) for name in save)
    points = len(controllers) * len(seed_values) * math.ceil(steps / every)
    check_result_size(8 * points * (widths + 2 * regret + 1), "raise every, or lower seeds")

    shared = family is not None and not task.is_adaptive
    work = steps * len(seed_values) * (len(controllers) + shared)
    with progress_bar(work, "step", progress) as tick:
        study = _Study(task, steps, min(every, steps), seed_values, batch_size, tick)
        timed = [study.run(rival, save, None if shared else family) for rival in controllers.values()]
        best = study.run(None, ("cost",), family)[0] if shared else {}
    runs = {name: np.stack([(results | best)[name] for results, _ in timed]) for name in timed[0][0] | best}
    results = _dataset(runs, [str(name) for name in controllers], seed_values, steps, study.every)
    results.attrs = provenance(dict(task=task, controllers=dict(controllers), steps=steps, every=study.every))
    results.attrs["steps_per_second"] = np.array([steps * len(seed_values) / seconds for _, seconds in timed])
    if family is not None:
        results.attrs["comparator"] = _name_of(family)
    return results


class _Study:
    def __init__(self, task: Task, steps: int, every: int, seeds: np.ndarray, batch_size: int | None, tick: Tick):
        self.task, self.steps, self.every, self.seeds = task, steps, every, seeds
        self.batch_size, self.tick = batch_size, tick
        pages = math.ceil(steps / math.ceil(steps / _SEGMENT) / PAGE)
        self.length = PAGE * pages

    def run(self, rival: Any, save: tuple[str, ...], family: DRC | None) -> tuple[Arrays, float]:
        """One rival and the best filter of a family (either may be None) on all seeds, and the seconds taken."""
        task, count = self.task, len(self.seeds)
        recorded = rival is not None and family is not None
        lane, hot = _footprint(task, family if rival is None else rival, self.length)
        lane += recorded * 6 * self.steps * (task.plant.dx + task.plant.dy) * task.plant.dtype.itemsize
        size = batch_size_for(count, lane, hot, self.batch_size)
        results: Arrays = {}

        def work(lanes: np.ndarray, tick: Tick) -> Arrays:
            seeds, found, recording = self.seeds[lanes], {}, None
            if rival is not None:
                found, recording = self.follow(task, rival, seeds, None, save, recorded, tick)
            if family is not None:
                found |= self.hindsight(family, seeds, recording, (lambda _: None) if recorded else tick)
            return found

        def keep(lanes: np.ndarray, found: Arrays) -> None:
            for name, values in found.items():
                results.setdefault(name, np.empty((count, *values.shape[1:]), values.dtype))[lanes] = values

        if rival is not None:  # Compile first, so that the seconds are those of running.
            state = _begin(task, rival, np.resize(self.seeds, size), None)
            plan = self.plan(task, rival, save, recorded)
            _segment.lower(task, rival, state, None, np.int32(self.steps), plan).compile()  # pyright: ignore
        started = time.perf_counter()
        run_batches(work, np.arange(count), size, self.tick, keep)
        return results, time.perf_counter() - started

    def plan(self, task: Task, controller: Any, save: tuple[str, ...], recorded: bool) -> Plan:
        grain = 1 if recorded else math.gcd(self.every, self.length, 256)
        names = as_saved((*save, "w", "e")) if recorded else save
        return Plan(self.length, names, grain, True, exact_model(task, controller))

    def follow(
        self,
        task: Task,
        controller: Any,
        seeds: np.ndarray,
        own: Any,
        save: tuple[str, ...],
        recorded: bool,
        tick: Tick,
    ) -> tuple[Arrays, Any]:
        """A batch's curves and faults, and if `recorded` its disturbances. `own` is what differs by lane."""
        plan, state = self.plan(task, controller, save, recorded), _begin(task, controller, seeds, own)
        points, curves, recording = math.ceil(self.steps / self.every), {}, []
        for begin in range(0, self.steps, self.length):
            state, saved = _segment(task, controller, state, own, np.int32(self.steps), plan)
            end = min(begin + self.length, self.steps)
            bins = np.arange(begin, end, plan.every) // self.every
            saved = {name: np.asarray(values)[:, : len(bins)] for name, values in saved.items()}
            firsts = np.flatnonzero(np.diff(bins, prepend=-1))
            for name in save:
                values = saved[name]
                shape, dtype = (
                    (len(seeds), points, *values.shape[2:]),
                    float if name in SUMMED else values.dtype,
                )
                curve = curves.setdefault(name, np.zeros(shape, dtype))[:, bins[0] : bins[-1] + 1]
                if name not in SUMMED:
                    curve[:] = values[:, np.append(firsts[1:], len(bins)) - 1]
                else:
                    curve += values if len(firsts) == len(bins) else np.add.reduceat(values, firsts, 1, float)
            if recorded:
                recording.append((saved["w"], saved["e"]))
            tick(end - begin)
        curves |= dict(fault=np.asarray(state.status.fault), fault_step=np.asarray(state.status.step))
        return curves, tuple(np.concatenate(part, 1) for part in zip(*recording, strict=True)) or None

    def hindsight(self, family: DRC, seeds: np.ndarray, recording: Any, tick: Tick) -> Arrays:
        task = without_limits(self.task)
        if recording is not None:
            task = Task(task.plant, task.cost)
        params, gap = in_float64(_best_filters, task.plant.dtype, task, family, seeds, recording, self.steps)
        curves, _ = self.follow(task, family, seeds, (params, recording), ("cost",), False, tick)
        return dict(best=curves["cost"], gap=np.asarray(gap, float))


def _specialise(task: Task, controller: Any, own: Any) -> tuple[Task, Any]:
    """One lane's own filter and recorded disturbances."""
    params, recording = own or (None, None)
    if recording is not None:
        task = eqx.tree_at(lambda task: (task.process, task.sensor), task, tuple(map(Replay, recording)))
    return task, controller if params is None else controller.frozen(params)


@compiled
def _begin(task: Task, controller: Any, seeds: Any, own: Any) -> LoopState:
    state = across_lanes(lambda lane: rested(*_specialise(task, controller, lane[1]), jax.random.key(lane[0])))(
        (seeds, own)
    )
    return state._replace(t=jnp.int32(0))


@compiled
def _segment(task: Task, controller: Any, state: LoopState, own: Any, stop: Any, plan: Plan) -> Any:
    # All lanes share one clock, so whatever depends on time alone is computed once.
    def run(lane: tuple[Any, Any]) -> Any:
        after, saved = advance(*_specialise(task, controller, lane[1]), lane[0]._replace(t=state.t), stop, plan)
        return after._replace(t=None), saved  # pyright: ignore[reportArgumentType]

    after, saved = across_lanes(run)((state._replace(t=None), own))  # pyright: ignore[reportArgumentType]
    return after._replace(t=state.t + plan.steps), saved


@compiled
def _best_filters(task: Task, family: DRC, seeds: Any, recordings: Any, steps: int) -> Any:
    def solve(lane: tuple[Any, Any]) -> Any:
        own = _specialise(task, family, (None, lane[1]))[0]
        return best_filter(Problem(own, family, jax.random.key(lane[0]), jnp.int32(steps)), steps)

    return across_lanes(solve)((seeds, recordings))


def _footprint(task: Task, controller: Any, length: int) -> tuple[float, float]:
    """Rough bytes that a lane needs in all, and that it touches on every page."""
    plant = task.plant
    shapes = jax.tree.leaves(_initial_state.eval_shape(eqx.filter(controller, eqx.is_array), task))
    state, p = sum(math.prod(leaf.shape) for leaf in shapes), plant.dy + plant.du
    d = math.prod(getattr(controller, "shape", (1,)))
    hot = state + PAGE * (3 * p * d + 2 * (plant.dx + p))
    return 4.0 * (8 * hot + 6 * d * d + (8 * 512 + length) * (plant.dx + 2 * p)), 4.0 * hot


_initial_state = jax.jit(lambda controller, task: controller.init(jax.random.key(0)))


def _as_seeds(seeds: Any) -> np.ndarray:
    if np.ndim(seeds) == 0:
        return np.arange(as_count(seeds, "seeds", most=10**8), dtype=np.uint32)
    values = np.asarray(seeds)
    if (
        values.ndim != 1
        or not len(values)
        or values.dtype.kind not in "iu"
        or not 0 <= values.min() <= values.max() < 2**32
    ):
        raise ValueError("seeds must be a count, or a non-empty list of integers from 0 to 2^32 - 1")
    if len(np.unique(values)) < len(values):
        raise ValueError("seeds must not repeat")
    return values.astype(np.uint32)


def _family(task: Task, controllers: Mapping[str, Any], comparator: Any) -> DRC:
    if comparator is None:
        comparator = next((rival for rival in controllers.values() if hasattr(rival, "family")), None)
    if comparator is None and hasattr(task.plant, "A"):
        comparator = drc(task.plant, task.cost)  # pyright: ignore[reportArgumentType]
    return family_of(task, controllers.get(comparator, comparator) if isinstance(comparator, str) else comparator)


def _name_of(family: DRC) -> str:
    domain = describe(family.domain)
    limits = ", ".join(f"{name} {np.round(value, 6)}" for name, value in domain.items() if name != "type")
    nominal = "dynamic" if len(family.nominal.A) else "static"
    constraint = f"{domain['type']} of {limits}" if limits else "unconstrained"
    return f"best {family.shape[0]}-tap filter, {constraint}, on a {nominal} nominal controller"


def _dataset(runs: Arrays, names: list[str], seeds: np.ndarray, steps: int, every: int) -> xr.Dataset:
    lanes, curve = ("controller", "seed"), ("controller", "seed", "time")
    times = np.minimum(np.arange(every, steps + every, every), steps)
    lengths = np.diff(times, prepend=0)
    cost = unskippable(runs["cost"])
    variables: dict[str, Any] = dict(
        total_cost=(lanes, cost.sum(-1)),
        cost=(curve, cost / lengths),
        failed=(lanes, runs["fault"] != Fault.NONE),
        fault=(lanes, runs["fault"], FAULT_FLAGS),
        fault_step=(lanes, runs["fault_step"]),
    )
    if "best" in runs:
        regret = unskippable(np.cumsum(cost - runs["best"], -1))
        variables |= dict(regret=(curve, regret), total_regret=(lanes, regret[..., -1]), gap=(lanes, runs["gap"]))
    if "projected" in runs:
        variables["projected"] = curve, runs["projected"] / lengths
    variables |= {name: ((*curve, channel), runs[name]) for name, channel in _CHANNELS.items() if name in runs}
    return xr.Dataset(variables, dict(controller=names, seed=seeds.astype(np.int64), time=times))
