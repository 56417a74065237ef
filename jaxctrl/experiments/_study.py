"""Running a controller, or finding and running the best filters, on many seeds: in batches and in
segments.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, UInt32

from .._backend import BLOCK, Packed, across_lanes, cast, compiled, float64_now, in_float64, pack
from ..controllers._drc import DRC, PlainDRC
from ..core._arrays import Values
from ..core._controller import Controller
from ..core._sources import Replay
from ..evaluation._best_filter import FilterCost
from ..evaluation._hindsight import without_limits
from ..evaluation._loop import SUMMED, advance, equal_parts, initial_state
from ..evaluation._plain_loop import initial_controller_state
from ..evaluation._plan import Plan, Route, route_of
from ..evaluation._records import LoopState, Signals
from ..evaluation._simulate import as_saved
from ..evaluation._task import Task
from ..learners._offline import Solution, minimise
from ..systems._rounding import unrounded
from ._batches import Arrays, Tick, batch_size_for, run_batches

SEGMENT = (
    8192  # Steps per compiled call. Between calls the host reports progress and sums in float64.
)
_LONGEST_SUM = 256  # The most steps that are summed before they reach the host.
_PLAYING_ERROR = 1e-5  # The share of a comparator's cost that float32's round-off may be.

Seeds = UInt32[np.ndarray, " seeds"]
TracedSeeds = UInt32[ArrayLike, " seeds"]
Recording = tuple[Float[ArrayLike, "*lanes steps dx"], Float[ArrayLike, "*lanes steps dy"]]


class _Own(NamedTuple):
    """What differs by lane, besides the seed."""

    params: Float[ArrayLike, "lanes *shape"] | None = None
    recording: Recording | None = None


class Outcome(NamedTuple):
    """Arrays by seed: the rival's, and those of each class's best filter."""

    rival: Arrays
    best: list[Arrays]
    seconds: float


class Job(NamedTuple):
    rival: Controller[Any] | None
    save: tuple[str, ...]
    plan: Plan | None  # The rival's.
    objectives: list[FilterCost]
    routes: list[Route]  # For playing their best filters.
    batch_size: int
    programs: list[Callable[[], object]]  # Each lowers one that the job will call.


class Study:
    def __init__(
        self, task: Task, steps: int, every: int, seeds: Seeds, batch_size: int | None, tick: Tick
    ) -> None:
        self.task = task
        self.steps = steps
        self.every = every
        self.seeds = seeds
        self.batch_size = batch_size
        self.tick = tick
        self.length = equal_parts(steps, SEGMENT)

    def prepare(
        self, rival: Controller[Any] | None, save: tuple[str, ...], classes: Sequence[PlainDRC]
    ) -> Job:
        """To run a rival, if any, and the best filters of some classes.

        Given both, those meet what the rival met.
        """
        task = self.task
        recorded = rival is not None and len(classes) > 0
        players = [*classes] if rival is None else [rival, *classes]
        lane_bytes, hot_bytes = np.max(
            [_footprint(task, player, self.length) for player in players], 0
        )
        lane_bytes += (
            recorded * 6 * self.steps * (task.plant.dx + task.plant.dy) * task.plant.dtype.itemsize
        )
        size = batch_size_for(len(self.seeds), lane_bytes, hot_bytes, self.batch_size)
        plan = None if rival is None else self._plan(route_of(task, rival), save, recorded)
        unlimited = Task(task.plant, task.cost) if recorded else without_limits(task)
        objectives = [
            FilterCost(unlimited, filters, jax.random.key(0), self.steps) for filters in classes
        ]
        routes = [route_of(unlimited, filters) for filters in classes]

        seeds = np.resize(self.seeds, size)
        programs = []
        if rival is not None and plan is not None:
            programs.append(self._program(task, rival, seeds, _Own(), plan))
        else:
            for objective, route in zip(objectives, routes, strict=True):
                own = _Own(np.zeros((size, *objective.shape), task.plant.dtype))
                playing = self._plan(route, ("cost",), False)
                programs.append(functools.partial(_lowered_in_float64, objective, seeds))
                programs.append(
                    self._program(objective.task, objective.filters, seeds, own, playing)
                )
        return Job(rival, save, plan, objectives, routes, size, programs)

    def _program(
        self, task: Task, controller: Controller[Any], seeds: Seeds, own: _Own, plan: Plan
    ) -> Callable[[], object]:
        arguments = task, controller, _begin(task, controller, seeds, own), own
        return functools.partial(_segment.lower, *arguments, np.int32(self.steps), plan)  # pyright: ignore[reportFunctionMemberAccess]

    def run(self, job: Job) -> Outcome:
        """Compile its programs first, so that the seconds are those of running."""
        rival, save, plan, objectives, routes, size, _ = job
        task = self.task
        count = len(self.seeds)
        recorded = rival is not None and len(objectives) > 0
        results: dict[str, np.ndarray] = {}

        def work(lanes: np.ndarray, tick: Tick) -> Arrays:
            found = {}
            recording = None
            if rival is not None and plan is not None:
                found, recording = self._follow(
                    task, rival, self.seeds[lanes], _Own(), plan, save, recorded, tick
                )
            for index, objective in enumerate(objectives):
                progress = (lambda _: None) if recorded else tick
                best = self._hindsight(
                    objective, routes[index], self.seeds[lanes], recording, progress
                )
                found |= {f"{index}/{name}": values for name, values in best.items()}
            return found

        def keep(lanes: np.ndarray, found: Arrays) -> None:
            for name, values in found.items():
                results.setdefault(name, np.empty((count, *values.shape[1:]), values.dtype))[
                    lanes
                ] = values

        started = time.perf_counter()
        run_batches(work, np.arange(count), size, self.tick, keep)
        best = [
            {name: results.pop(f"{index}/{name}") for name in ("cost", "gap")}
            for index in range(len(objectives))
        ]
        return Outcome(results, best, time.perf_counter() - started)

    def _plan(self, route: Route, save: tuple[str, ...], recorded: bool) -> Plan:
        grain = 1 if recorded else math.gcd(self.every, self.length, _LONGEST_SUM)
        names = as_saved((*save, "w", "e")) if recorded else save
        return Plan(self.length, route, names, grain)

    def _follow(
        self,
        task: Task,
        controller: Controller[Any],
        seeds: Seeds,
        own: _Own,
        plan: Plan,
        save: tuple[str, ...],
        recorded: bool,
        tick: Tick,
    ) -> tuple[Arrays, Recording | None]:
        """A batch's curves and faults, and if `recorded` its disturbances."""
        state = _begin(task, controller, seeds, own)
        curves: Arrays = {}
        w = []
        e = []
        for begin in range(0, self.steps, self.length):
            state, saved = _segment(task, controller, state, own, np.int32(self.steps), plan)
            end = min(begin + self.length, self.steps)
            points = np.arange(begin, end, plan.every) // self.every
            saved = {name: np.asarray(values)[:, : len(points)] for name, values in saved.items()}
            for name in save:
                if name not in curves:
                    shape = len(seeds), math.ceil(self.steps / self.every), *saved[name].shape[2:]
                    curves[name] = np.zeros(shape, float if name in SUMMED else saved[name].dtype)
                _extend(curves[name], points, saved[name], name in SUMMED)
            if recorded:
                w.append(saved["w"])
                e.append(saved["e"])
            tick(end - begin)
        curves |= dict(
            fault=np.asarray(state.status.fault), fault_step=np.asarray(state.status.step)
        )
        return curves, (np.concatenate(w, 1), np.concatenate(e, 1)) if recorded else None

    def _hindsight(
        self,
        objective: FilterCost,
        route: Route,
        seeds: Seeds,
        recording: Recording | None,
        tick: Tick,
    ) -> Arrays:
        """The best filters' costs and gaps.

        They are played in the run's precision where that changes nothing.
        """
        best = jax.device_get(in_float64(_best_filters, np.float64, objective, seeds, recording))

        def play(
            objective: FilterCost,
            params: Values,
            recording: Recording | None,
            route: Route,
            tick: Tick,
        ) -> np.ndarray:
            own = _Own(params, recording)
            plan = self._plan(route, ("cost",), False)
            return self._follow(
                objective.task, objective.filters, seeds, own, plan, ("cost",), False, tick
            )[0]["cost"]

        def replay(objective: FilterCost, recording: Recording | None) -> np.ndarray:
            return play(
                unrounded(objective), best.params, recording, objective.route, lambda _: None
            )

        cost = play(
            objective, best.params.astype(objective.task.plant.dtype), recording, route, tick
        )
        faithful = abs(cost.sum(1) - best.cost) <= _PLAYING_ERROR * abs(best.cost)
        if objective.single and not faithful.all():
            exact = in_float64(replay, np.float64, objective, recording)
            cost = np.where(faithful[:, None], cost, exact)
        return dict(cost=cost, gap=best.gap_of(cost.sum(1)))


def _extend(curve: np.ndarray, points: np.ndarray, values: np.ndarray, summed: bool) -> None:
    """Put a segment's values into the points of the curve that they belong to."""
    touched = curve[:, points[0] : points[-1] + 1]
    firsts = np.flatnonzero(np.diff(points, prepend=-1))
    if not summed:
        touched[:] = values[:, np.append(firsts[1:], len(points)) - 1]
    elif len(firsts) == len(points):
        touched += values
    else:
        touched += np.add.reduceat(values, firsts, 1, float)


def _replaying(task: Task, recording: Recording | None) -> Task:
    if recording is None:
        return task
    return eqx.tree_at(
        lambda task: (task.process, task.sensor), task, tuple(map(Replay, recording))
    )


def _specialised(
    task: Task, controller: Controller[Any], own: _Own
) -> tuple[Task, Controller[Any]]:
    if own.params is not None:
        assert isinstance(controller, DRC)
        controller = controller.frozen(own.params)
    return _replaying(task, own.recording), controller


@compiled
def _begin(task: Task, controller: Controller[Any], seeds: TracedSeeds, own: _Own) -> LoopState:
    def begin(lane: tuple[Array, _Own]) -> LoopState:
        seed, own = lane
        return initial_state(*_specialised(task, controller, own), jax.random.key(seed))

    return across_lanes(begin)((seeds, own))._replace(t=jnp.int32(0))


@compiled
def _segment(
    task: Task,
    controller: Controller[Any],
    state: LoopState,
    own: _Own,
    stop: Values,
    plan: Plan,
) -> tuple[LoopState, Signals]:
    # All lanes share one clock, so whatever depends on time alone is computed once.
    def run(lane: tuple[LoopState, _Own]) -> tuple[LoopState, Signals]:
        before, own = lane
        after, saved = advance(
            *_specialised(task, controller, own), before._replace(t=state.t), stop, plan
        )
        return after._replace(t=None), saved  # pyright: ignore[reportArgumentType]

    after, saved = across_lanes(run)((state._replace(t=None), own))  # pyright: ignore[reportArgumentType]
    return after._replace(t=state.t + plan.steps), saved


@compiled
def _best_filters(
    objective: FilterCost, seeds: TracedSeeds, recordings: Recording | None
) -> Solution:
    def solve(lane: tuple[Array, Recording | None]) -> Solution:
        seed, recording = lane
        own = _replaying(objective.task, recording), jax.random.key(seed)
        return minimise(
            unrounded(
                eqx.tree_at(lambda objective: (objective.task, objective.key), objective, own)
            )
        )

    return across_lanes(solve)((seeds, recordings))


def _lowered_in_float64(objective: FilterCost, seeds: Seeds) -> object:
    with float64_now():
        return _best_filters.lower(cast(objective, np.float64), seeds, None)  # pyright: ignore[reportFunctionMemberAccess]


def _footprint(task: Task, controller: Controller[Any], length: int) -> tuple[float, float]:
    """Rough bytes that a lane needs in all, and that it touches on every block."""
    plant = task.plant
    shapes = jax.tree.leaves(_first_state.eval_shape(pack((task, controller))))
    state = sum(math.prod(leaf.shape) for leaf in shapes)
    p = plant.dy + plant.du
    drc = controller.comparator_class()
    d = math.prod(drc.shape) if isinstance(drc, DRC) else 1
    hot = state + BLOCK * (3 * p * d + 2 * (plant.dx + p))
    return 4.0 * (8 * hot + 6 * d * d + (8 * 512 + length) * (plant.dx + 2 * p)), 4.0 * hot


@jax.jit
def _first_state(packed: Packed[tuple[Task, Controller[Any]]]) -> PyTree:
    task, controller = packed.unpack()
    return initial_controller_state(controller, jax.random.key(0), task.plant.dtype)
