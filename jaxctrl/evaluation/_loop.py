"""The quick form of the plain loop: chapters of pages, each page taken in one leap where that is exact."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arrays import cast, select
from .._compiled import compiled
from .._controller import Controller
from .._lanes import any_lane, rarely, rematerialised
from .._primitives import in_float64
from .._signals import PAGE
from .._status import Fault, Status, StepInfo, fault_if
from ..systems._plant import is_linear
from ..systems._rounding import unrounded
from ._audit import TOLERANCE, Audit
from ._plain_loop import Loop, initial_loop, step
from ._plan import Choice, Plan, Route, linear_part
from ._records import LoopState, Outcome, Signals, Steps
from ._review import Review
from ._task import Task, scan_pages
from ._thinning import Entries, Thinning

SIGNALS = ("cost", "y", "u", "w", "e", "projected")
SUMMED = ("cost", "projected")

_CHAPTER = 16  # Pages whose noise is drawn together.
_KEPT_NUMBERS = 25_000_000


def rested(task: Task, controller: Controller, key: Array) -> LoopState:
    plant, loop = task.plant, initial_loop(task, controller, key)
    scale = abs(plant.observe(plant.x0)).max()
    audit = None
    if is_linear(plant) and plant.dtype == jnp.float32:
        audit = Audit.initial(plant.dx + len(linear_part(plant, controller).A))
    return LoopState(jnp.int32(0), key, *loop, task.rested_levels(), scale, 0 * scale, Status.fine(), audit)


def advance(
    task: Task, controller: Controller, state: LoopState, stop: Int[Array, ""], plan: Plan
) -> tuple[LoopState, Signals]:
    """Run `plan.steps` steps, or until the time `stop` if that comes first.

    Each saved signal has an entry per `plan.every` steps: their sum if it is in SUMMED, else their last value.
    """
    after, saved = _advance(task, controller, state, stop, plan)
    if not plan.route.rehearsed:
        return after, saved

    # The audit takes the extra inputs as given, and so misses a learner that feeds on an observer's round-off.
    def differs() -> Bool[Array, ""]:
        arguments = lax.stop_gradient((task.for_float64(), controller, state, stop))
        exact = in_float64(_rehearsed_cost, jnp.float32, *arguments, plan.steps)
        return abs(after.spent - exact) > TOLERANCE * abs(exact)

    wrong = rarely(state.t == 0, differs, jnp.bool_(False))
    status = after.status.record(fault_if(wrong, Fault.NEEDS_FLOAT64)[None], state.t[None])
    cost = jnp.where(wrong & after.status.ok, jnp.nan, saved["cost"])
    return after._replace(status=status), saved | dict(cost=cost)


@compiled
def _rehearsed_cost(task: Task, controller: Any, state: LoopState, stop: Array, steps: int) -> Float[Array, ""]:
    task, controller = unrounded((task, controller))
    return _advance(task, controller, state._replace(audit=None), stop, Plan(steps, Route(), every=steps))[0].spent


def _advance(
    task: Task, controller: Controller, state: LoopState, stop: Int[Array, ""], plan: Plan
) -> tuple[LoopState, Signals]:
    pages = math.ceil(plan.steps / PAGE)
    chapters = math.ceil(pages / _CHAPTER)
    length = PAGE * math.ceil(pages / chapters)
    run = _Run(task, cast(controller, task.plant.dtype), plan.route, stop)
    stop = jnp.minimum(stop, state.t + plan.steps)  # Whole chapters may hold more steps than the plan.
    start = state.t

    def chapter(state: LoopState, done: Int[Array, ""]) -> tuple[LoopState, Signals]:
        begin = start + done
        state, signals = run.chapter(state, begin, jnp.minimum(begin + length, stop), length, plan.aligned)
        return state, {name: signals[name] for name in plan.save}

    # A second checkpoint costs reverse mode one more pass, so it is only for runs whose pages would fill memory.
    kept_per_page = sum(leaf.size for leaf in jax.tree.leaves(state)) + 4 * PAGE * (task.plant.dx + len(state.v))
    roomy = chapters <= 16 or pages * kept_per_page <= _KEPT_NUMBERS
    checkpointed = chapter if roomy else jax.checkpoint(chapter)
    offsets = length * jnp.arange(chapters, dtype=jnp.int32)
    if plan.every == 1:
        state, saved = lax.scan(checkpointed, state, offsets)
        return state, {name: values.reshape(-1, *values.shape[2:])[: plan.steps] for name, values in saved.items()}

    thinning = Thinning(plan.steps, length, plan.every)

    def thinned(carry: tuple[LoopState, dict[str, Entries]], done: Int[Array, ""]) -> tuple[Any, None]:
        before, entries = carry
        after, signals = checkpointed(before, done)
        taken = after.t - before.t
        return (after, {name: thinning.add(entries[name], signals[name], done, taken) for name in signals}), None

    blank = {name: thinning.blank(*entry_type(task, name), name in SUMMED) for name in plan.save}
    (state, entries), _ = lax.scan(thinned, (state, blank), offsets)
    return state, {name: thinning.result(entries[name]) for name in plan.save}


def entry_type(task: Task, name: str) -> tuple[tuple[int, ...], jnp.dtype]:
    """The shape and dtype of one step of a signal."""
    plant = task.plant
    shapes = dict(y=(plant.dy,), u=(plant.du,), w=(plant.dx,), e=(plant.dy,))
    return shapes.get(name, ()), jnp.dtype(jnp.int32) if name == "projected" else plant.dtype


class _Run:
    """A controller on a task, while it is being traced."""

    def __init__(self, task: Task, controller: Controller, route: Route, stop: Int[Array, ""]) -> None:
        plant = task.plant
        self.task = task
        self.controller = controller
        self.route = route
        self.cost = task.cost.schedule(plant.dy, plant.du, plant.dtype)
        self.leap = None if route.leaps is False else controller.shortcut(plant)
        self.review = Review(task, controller, self.cost, route, stop)

    def chapter(
        self, state: LoopState, begin: Int[Array, ""], end: Int[Array, ""], length: int, aligned: bool
    ) -> tuple[LoopState, Signals]:
        """The steps from `begin` to `end`, and signals for `length` steps from `begin`."""
        pages = length // PAGE + (not aligned)
        times, w, e, levels = self.task.draw(state.key, begin // PAGE, pages, state.levels)
        steps = Steps(times, w, e, (times >= begin) & (times < end))
        loop = Loop(state.x, state.controller, state.v)
        first_page = Steps(*(leaf[0] for leaf in steps))
        page = functools.partial(self.page, self.route.leaps & self.review.allows_leaps(state, first_page))
        # The checkpoint keeps one state per page for reverse mode, in place of every step's intermediates.
        (loop, _), outcome = scan_pages(rematerialised(page), (loop, state.status.ok), steps)
        steps, outcome = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (steps, outcome))
        if outcome.met is not None:
            steps = steps._replace(w=outcome.met[0], e=outcome.met[1])

        state, signals = self.review.finish(state, loop, steps, outcome)
        finished_pages = jnp.maximum(end, begin) // PAGE - begin // PAGE
        reached = jax.tree.map(lambda level: level[finished_pages - 1], levels)
        state = state._replace(t=jnp.maximum(end, state.t), levels=select(finished_pages > 0, reached, state.levels))
        if not aligned:
            signals = {name: lax.dynamic_slice_in_dim(values, begin % PAGE, length) for name, values in signals.items()}
        return state, signals

    def page(
        self, leaps: Choice, carry: tuple[Loop, Array], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Loop, Array], Outcome]:
        """A leap is tried first. If it does not count in some lane that is still alive, all take the steps."""
        loop, alive = carry
        steps = Steps(*inputs)

        def stepwise() -> tuple[Loop, Outcome]:
            return lax.scan(self.step_if_active, loop, steps)

        if self.leap is None:
            after, outcome = stepwise()
            return (after, alive), outcome

        leap = self.leap(loop.controller, loop.x, steps.w, steps.e, steps.times, self.cost)
        # Within a page, a value that overflows would spread to earlier steps and hide when it happened.
        counts = leap.exact & leaps & jnp.isfinite(leap.v).all()
        if self.task.input_limits is not None:
            u = leap.v[:, self.task.plant.dy :]
            counts &= (jnp.clip(u, *self.task.input_limits[:, None]) == u).all()
        leapt = Outcome(leap.v, leap.info, None, None if self.route.audited is False else leap.extra)

        needs_steps = any_lane(~steps.active.all() | (alive & ~counts))
        way = jnp.where(any_lane(steps.active.any()), needs_steps.astype(jnp.int32), 2)
        ways = lambda: (Loop(leap.x, leap.state, leap.v[-1]), leapt), rematerialised(stepwise), lambda: (loop, leapt)
        after, outcome = lax.switch(way, ways)
        return (after, alive & jnp.isfinite(after.v).all()), outcome

    def step_if_active(self, loop: Loop, inputs: Steps) -> tuple[Loop, Outcome]:
        def outcome(v: Array, w: Array, e: Array, info: StepInfo) -> Outcome:
            return Outcome(v, info, (w, e) if self.task.is_adaptive else None, self.review.extra(loop, v))

        def taken() -> tuple[Loop, Outcome]:
            after, record = step(self.task, self.controller, self.cost, loop, inputs.times, inputs.w, inputs.e)
            return after, outcome(*record)

        def skipped() -> tuple[Loop, Outcome]:
            return loop, outcome(jnp.zeros_like(loop.v), inputs.w, inputs.e, StepInfo.quiet())

        return lax.cond(inputs.active, taken, skipped)
