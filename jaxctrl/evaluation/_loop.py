"""The quick form of the plain loop: chapters of pages, each page taken in one leap where that is exact."""

import functools
import math
from typing import Any, NamedTuple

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
from .._stages import Stage, weigh
from .._status import Fault, Status, StepInfo, fault_if
from ..systems._conditioning import NOTICEABLE
from ..systems._plant import LinearSystem, is_linear
from ..systems._rounding import unrounded
from ._audit import TOLERANCE, Audit, Stretch, audited, exposure
from ._plain_loop import Loop, initial_loop, step
from ._plan import Choice, Plan, Route, linear_part
from ._task import Levels, Task, scan_pages
from ._thinning import Entries, Thinning

SIGNALS = ("cost", "y", "u", "w", "e", "projected")
SUMMED = ("cost", "projected")

_CHAPTER = 16  # Pages whose noise is drawn together.
_KEPT_NUMBERS = 25_000_000
_RUNAWAY = 1e10
_BLUR = 1e-4  # The share of the cost that round-off in y may reach.
_VERDICT = 8192  # The audit judges a run at its end, and after each this many steps.
_MOST_EXPOSED = 100.0  # Up to this exposure, a delicate loop is no worse in leaps than in steps.

Signals = dict[str, Array]


class LoopState(NamedTuple):
    """Everything needed to resume a run."""

    t: Int[Array, ""]
    key: Array
    x: Float[Array, " dx"]
    controller: Any
    v: Float[Array, " p"]  # The last [y; u].
    levels: Levels  # The random walks at the start of the current page.
    scale: Float[Array, ""]  # The largest disturbance so far, in the units of y.
    spent: Float[Array, ""]  # The total cost, roughly.
    status: Status
    audit: Audit | None  # For linear plants in float32.


class _Steps(NamedTuple):
    """What drives some steps. Only the `active` ones are taken."""

    times: Int[Array, " n"]
    w: Float[Array, "n dx"]
    e: Float[Array, "n dy"]
    active: Bool[Array, " n"]


class _Outcome(NamedTuple):
    """What came of them. A part that no one reads is None."""

    v: Float[Array, "n p"]
    info: StepInfo
    met: tuple[Array, Array] | None  # w and e, where an adversary adds to those drawn.
    extra: Float[Array, "n du"] | None  # u less the linear part's, for the audit.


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


def _early_gain(plant: LinearSystem) -> Float[Array, ""]:
    """The most that a unit change of a state moves y, in the first steps. C alone is tiny in a companion form."""
    A, C = lax.stop_gradient((plant.A, plant.C))
    _, gains = lax.scan(lambda seen, _: (seen @ A, abs(seen).max()), C, length=min(4 * plant.dx, 32))
    return gains.max()


class _Run:
    """A controller on a task, while it is being traced."""

    def __init__(self, task: Task, controller: Controller, route: Route, stop: Int[Array, ""]) -> None:
        plant = task.plant
        self.task = task
        self.controller = controller
        self.route = route
        self.stop = stop
        self.cost = task.cost.schedule(plant.dy, plant.du, plant.dtype)
        self.leap = None if route.leaps is False else controller.shortcut(plant)
        self.nominal = None if route.audited is False else linear_part(plant, controller)
        self.gain = _early_gain(plant) if is_linear(plant) else 1

    def chapter(
        self, state: LoopState, begin: Int[Array, ""], end: Int[Array, ""], length: int, aligned: bool
    ) -> tuple[LoopState, Signals]:
        """The steps from `begin` to `end`, and signals for `length` steps from `begin`."""
        pages = length // PAGE + (not aligned)
        times, w, e, levels = self.task.draw(state.key, begin // PAGE, pages, state.levels)
        steps = _Steps(times, w, e, (times >= begin) & (times < end))
        loop = Loop(state.x, state.controller, state.v)
        leaps = self.route.leaps
        if self.nominal is not None:
            # A leap folds the feedback into its matrices, which then no longer cancel an operating point exactly.
            exposed = self.exposure(state, state.x, _Steps(*(leaf[0] for leaf in steps)))
            leaps &= (exposed < _MOST_EXPOSED) | (self.route.error * exposed < NOTICEABLE)
        page = functools.partial(self.page, leaps)
        # The checkpoint keeps one state per page for reverse mode, in place of every step's intermediates.
        (loop, _), outcome = scan_pages(rematerialised(page), (loop, state.status.ok), steps)
        steps, outcome = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (steps, outcome))
        if outcome.met is not None:
            steps = steps._replace(w=outcome.met[0], e=outcome.met[1])

        state, signals = self.review(state, loop, steps, outcome)
        finished_pages = jnp.maximum(end, begin) // PAGE - begin // PAGE
        reached = jax.tree.map(lambda level: level[finished_pages - 1], levels)
        state = state._replace(t=jnp.maximum(end, state.t), levels=select(finished_pages > 0, reached, state.levels))
        if not aligned:
            signals = {name: lax.dynamic_slice_in_dim(values, begin % PAGE, length) for name, values in signals.items()}
        return state, signals

    def page(
        self, leaps: Choice, carry: tuple[Loop, Array], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Loop, Array], _Outcome]:
        """A leap is tried first. If it does not count in some lane that is still alive, all take the steps."""
        loop, alive = carry
        steps = _Steps(*inputs)

        def stepwise() -> tuple[Loop, _Outcome]:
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
        leapt = _Outcome(leap.v, leap.info, None, None if self.nominal is None else leap.extra)

        needs_steps = any_lane(~steps.active.all() | (alive & ~counts))
        way = jnp.where(any_lane(steps.active.any()), needs_steps.astype(jnp.int32), 2)
        ways = lambda: (Loop(leap.x, leap.state, leap.v[-1]), leapt), rematerialised(stepwise), lambda: (loop, leapt)
        after, outcome = lax.switch(way, ways)
        return (after, alive & jnp.isfinite(after.v).all()), outcome

    def step_if_active(self, loop: Loop, inputs: _Steps) -> tuple[Loop, _Outcome]:
        dy = self.task.plant.dy

        def outcome(v: Array, w: Array, e: Array, info: StepInfo) -> _Outcome:
            extra = None if self.nominal is None else v[dy:] - self.nominal.feedback(self.linear_state(loop), v[:dy])
            return _Outcome(v, info, (w, e) if self.task.is_adaptive else None, extra)

        def taken() -> tuple[Loop, _Outcome]:
            after, record = step(self.task, self.controller, self.cost, loop, inputs.times, inputs.w, inputs.e)
            return after, outcome(*record)

        def skipped() -> tuple[Loop, _Outcome]:
            return loop, outcome(jnp.zeros_like(loop.v), inputs.w, inputs.e, StepInfo.quiet())

        return lax.cond(inputs.active, taken, skipped)

    def linear_state(self, loop: Loop | LoopState) -> Float[Array, " ds"]:
        has_state = self.nominal is not None and len(self.nominal.A) > 0
        return self.controller.linear_state(loop.controller) if has_state else loop.x[:0]

    def review(self, before: LoopState, loop: Loop, steps: _Steps, outcome: _Outcome) -> tuple[LoopState, Signals]:
        """Costs and faults of finished steps. From a fault on the cost is NaN, so that it cannot pass as fine."""
        times, active = steps.times, steps.active
        y, u = jnp.split(outcome.v, [self.task.plant.dy], 1)
        stages = self.cost.over(times)
        cost = self.cost.evaluate(times, outcome.v)
        scale = self.scale(before, steps, stages)
        spent = lax.stop_gradient(before.spent + jnp.where(active, cost, 0).sum())
        audit, inaccurate = self.audit(before, loop, steps, outcome, stages)

        bounded = (abs(y) <= jnp.where(scale > 0, _RUNAWAY * scale, jnp.inf)).all(1)
        faults = fault_if(~(jnp.isfinite(cost) & bounded), Fault.DIVERGED)
        judged = (faults > 0) | (times == self.stop - 1) | (times % _VERDICT == _VERDICT - 1)
        faults = jnp.where(inaccurate & judged, jnp.int32(Fault.NEEDS_FLOAT64), faults)
        reported = outcome.info.ending_at(self.task.duration, times).fault
        faults = jnp.where(reported > 0, reported, faults)
        status = before.status.record(jnp.where(active, faults, 0), times)
        if before.audit is not None and self.route.audited is not True:
            blurred = self.is_blurred(before.t, loop.x, outcome.v, active, spent) & ~jnp.asarray(self.route.audited)
            status = status.record(fault_if(blurred, Fault.NEEDS_FLOAT64)[None], before.t[None])

        cost = jnp.where(status.ok | (times < status.step), cost, jnp.nan)
        projected = (outcome.info.projected & active).astype(jnp.int32)
        signals = dict(cost=jnp.where(active, cost, 0), y=y, u=u, w=steps.w, e=steps.e, projected=projected)
        return before._replace(**loop._asdict(), scale=scale, spent=spent, status=status, audit=audit), signals

    def scale(self, before: LoopState, steps: _Steps, stages: Stage) -> Float[Array, ""]:
        on_state = jnp.maximum(abs(steps.w).max(), abs(self.task.plant.x0).max())
        causes = [self.gain * on_state, abs(steps.e).max(), abs(stages.target).max()]
        return lax.stop_gradient(jnp.fmax(before.scale, jnp.stack(causes).max()))

    def audit(
        self, before: LoopState, loop: Loop, steps: _Steps, outcome: _Outcome, stages: Stage
    ) -> tuple[Audit | None, Bool[Array, " n"]]:
        audit, nominal, fine = before.audit, self.nominal, jnp.zeros_like(steps.active)
        if audit is None or nominal is None or outcome.extra is None:
            return audit, fine
        ends = [jnp.concatenate([end.x, self.linear_state(end)]) for end in (before, loop)]
        stretch = Stretch(ends[0], ends[1], steps.w, steps.e, outcome.extra, outcome.v, steps.active)
        first_page = _Steps(*(leaf[:PAGE] for leaf in steps))
        exposed = jnp.maximum(self.exposure(before, before.x, first_page), self.exposure(before, loop.x, first_page))
        needed = (audit.size > 0) | ~(self.route.error * jnp.maximum(exposed, 1) < NOTICEABLE)
        work = lambda: audited(audit, self.task.plant, nominal, stages, stretch, before.spent)
        return rarely(needed & self.route.audited, work, (audit, fine))

    def exposure(self, before: LoopState, x: Array, page: _Steps) -> Float[Array, ""]:
        # The weights of a cost with kinks are not in the units of its value.
        mean_cost = (not self.task.cost.kinked) * before.spent / jnp.maximum(before.t, 1).astype(x.dtype)
        return exposure(self.task.plant, x, self.cost.over(page.times), page.w, page.e, mean_cost)

    def is_blurred(self, t: Array, x: Array, v: Array, active: Array, spent: Float[Array, ""]) -> Bool[Array, ""]:
        """Without an audit: an output that is the small difference of large states is lost in their round-off."""
        plant, stage = self.task.plant, self.cost.at(t)
        blur = jnp.pad(jnp.finfo(x.dtype).eps * abs(plant.C) @ abs(x), (0, plant.du))
        if self.task.cost.kinked:
            spent = jnp.sum(weigh(stage.root, jnp.where(active[:, None], v - stage.target[None], 0).T) ** 2)
        return (spent > 0) & (active.sum(dtype=x.dtype) * jnp.sum(weigh(stage.root, blur) ** 2) > _BLUR * spent)
