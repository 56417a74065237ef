"""The quick form of the plain loop.

A run is cut into chunks, whose noise is drawn and whose faults are judged together. A chunk is cut
into blocks, each taken at once where that is exact, and otherwise step by step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from .._backend import (
    BLOCK,
    any_lane,
    cast,
    compiled,
    detached,
    entry,
    in_float64,
    rarely,
    rematerialised,
    select,
)
from ..controllers._drc import with_responses
from ..core._controller import Controller
from ..core._linalg import Scalar
from ..core._signal import DRAW_LENGTH
from ..core._status import Fault, GuardStatus, Status, fault_if
from ..systems._plant import has_matrices
from ..systems._rounding import unrounded
from ._audit import TOLERANCE, Audit
from ._blocks import Block, TakeBlock, block_taker
from ._plain_loop import Loop, initial_loop
from ._plan import Choice, Plan, Route, linear_part
from ._records import LoopState, Outcome, Signals, Steps
from ._review import Review
from ._stepwise import Stepper, with_lifted_model
from ._task import Task
from ._thinning import Entries, Thinning

SIGNALS = ("cost", "y", "u", "w", "e", "projected")
SAVABLE = (*SIGNALS, *GuardStatus._fields)
SUMMED = ("cost", "projected")

_CHUNK = 512  # The most steps in a chunk.
_KEPT_NUMBERS = 25_000_000  # What reverse mode may store before it checkpoints chunks too.

# A way to take a whole block, which also says whether it was exact.
Attempt = Callable[[Loop, Steps], tuple[Loop, Outcome, Bool[Array, ""]]]


def whole_blocks(steps: float) -> int:
    """The steps, rounded up to whole blocks and whole draws of noise."""
    unit = math.lcm(BLOCK, DRAW_LENGTH)
    return unit * math.ceil(steps / unit)


def equal_parts(steps: int, longest: int) -> int:
    """The length of the fewest equal parts, of whole blocks, that cover these steps."""
    return whole_blocks(steps / math.ceil(steps / longest))


def initial_state(task: Task, controller: Controller[Any], key: PRNGKeyArray) -> LoopState:
    plant = task.plant
    loop = initial_loop(task, controller, key)
    scale = abs(jnp.asarray(plant.at(jnp.int32(0)).observe(loop.x), plant.dtype)).max()
    audit = None
    if has_matrices(plant) and plant.dtype == jnp.float32:
        audit = Audit.initial(plant.dx + len(linear_part(plant, controller).A))
    levels = task.initial_levels()
    return LoopState(jnp.int32(0), key, *loop, levels, scale, 0 * scale, Status.fine(), audit)


def advance(
    task: Task, controller: Controller[Any], state: LoopState, stop: Int[Array, ""], plan: Plan
) -> tuple[LoopState, Signals]:
    """Run `plan.steps` steps, or until the time `stop` if that comes first.

    Each saved signal has an entry per `plan.every` steps: their sum if it is in SUMMED, and
    otherwise their last value.
    """
    after, saved = _advance(task, controller, state, stop, plan)
    if not plan.route.rehearsed:
        return after, saved

    # The audit takes the extra inputs as given, so it misses a learner that feeds on round-off.
    def differs() -> Bool[Array, ""]:
        arguments = detached((task.for_float64(), controller, state, stop))
        exact = in_float64(_rehearsed_cost, jnp.float32, *arguments, plan.steps)
        return abs(after.spent - exact) > TOLERANCE * abs(exact)

    wrong = rarely(state.t == 0, differs, jnp.bool_(False))
    status = after.status.record(fault_if(wrong, Fault.NEEDS_FLOAT64)[None], state.t[None])
    cost = jnp.where(wrong & after.status.ok, jnp.nan, saved["cost"])
    return after._replace(status=status), saved | dict(cost=cost)


@compiled
def _rehearsed_cost(
    task: Task, controller: Controller[Any], state: LoopState, stop: Array, steps: int
) -> Scalar:
    task, controller = unrounded((task, controller))
    plan = Plan(steps, Route(), every=steps)
    return _advance(task, controller, state._replace(audit=None), stop, plan)[0].spent


def _advance(
    task: Task, controller: Controller[Any], state: LoopState, stop: Int[Array, ""], plan: Plan
) -> tuple[LoopState, Signals]:
    length = equal_parts(plan.steps, _CHUNK)
    offsets = length * jnp.arange(math.ceil(plan.steps / length), dtype=jnp.int32)
    run = _Run(task, cast(controller, task.plant.dtype), plan, stop)
    start = state.t
    last = jnp.minimum(stop, start + plan.steps)  # Whole chunks may hold more steps than the plan.

    def chunk(state: LoopState, done: Int[Array, ""]) -> tuple[LoopState, Signals]:
        begin = start + done
        state, signals = run.chunk(state, begin, jnp.minimum(begin + length, last), length)
        return state, {name: signals[name] for name in plan.save}

    # A second checkpoint costs reverse mode one more pass, so it is only for the longest runs.
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    kept = plan.steps * (state_size / BLOCK + 4 * (task.plant.dx + len(state.v)))
    take = jax.checkpoint(chunk) if len(offsets) > 16 and kept > _KEPT_NUMBERS else chunk
    if plan.every == 1:
        state, saved = lax.scan(take, state, offsets)
        return state, jax.tree.map(lambda values: _joined(values)[: plan.steps], saved)

    thinning = Thinning(plan.steps, length, plan.every)

    def thinned(carry: tuple[LoopState, dict[str, Entries]], done: Array) -> tuple[PyTree, None]:
        before, entries = carry
        after, signals = take(before, done)
        taken = after.t - before.t
        entries = {
            name: thinning.add(entries[name], signals[name], done, taken) for name in signals
        }
        return (after, entries), None

    blank = {name: thinning.blank(*entry_type(task, name), name in SUMMED) for name in plan.save}
    (state, entries), _ = lax.scan(thinned, (state, blank), offsets)
    return state, {name: thinning.result(entries[name]) for name in plan.save}


def entry_type(task: Task, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of one step of a signal."""
    plant = task.plant
    shapes = dict(y=(plant.dy,), u=(plant.du,), w=(plant.dx,), e=(plant.dy,))
    whole = name in ("projected", "phase", "alarms", "strikes")
    return shapes.get(name, ()), np.dtype(np.int32) if whole else plant.dtype


def in_blocks(values: Array) -> Array:
    return values.reshape(len(values) // BLOCK, BLOCK, *values.shape[1:])


def _joined(parts: Array) -> Array:
    return parts.reshape(-1, *parts.shape[2:])


class _Run:
    """A controller on a task, while it is being traced."""

    def __init__(
        self, task: Task, controller: Controller[Any], plan: Plan, stop: Int[Array, ""]
    ) -> None:
        self.task = task
        self.controller = controller
        self.route = plan.route
        self.aligned = plan.aligned
        self.cost = task.schedule()
        self.review = Review(task, controller, self.cost, plan.route, stop)
        reports_guard = not set(plan.save).isdisjoint(GuardStatus._fields)
        self.stepper = Stepper(task, controller, self.cost, self.review, reports_guard)
        self.attempt: Attempt | None = None
        self.stepwise = self.stepper.plainly  # Seldom needed, it is not worth compiling twice.
        if plan.route.learns_afterwards:
            student = (
                with_lifted_model(controller)
                if plan.route.lifts_model
                else with_responses(controller)
            )
            self.attempt = functools.partial(self.stepper.learning_afterwards, student)
            return
        if plan.route.blocked is not False:
            take_block = block_taker(task.plant, controller, self.cost, reports_guard)
            self.attempt = functools.partial(self.at_once, take_block)
        if plan.route.blocked is False or task.input_limits is not None:
            self.stepwise = self.stepper.quickly

    def chunk(
        self, state: LoopState, begin: Int[Array, ""], end: Int[Array, ""], length: int
    ) -> tuple[LoopState, Signals]:
        """The steps from `begin` to `end`, and signals for `length` steps from `begin`."""
        first_draw = begin // DRAW_LENGTH
        drawn_length = length if self.aligned else whole_blocks(length + DRAW_LENGTH)
        drawn = self.task.draw(state.key, DRAW_LENGTH * first_draw, drawn_length, state.levels)
        steps = Steps(drawn.times, drawn.w, drawn.e, (drawn.times >= begin) & (drawn.times < end))

        allowed = self.route.learns_afterwards or self.route.blocked & self.review.allows_blocks(
            state, steps
        )
        # Reverse mode then keeps one state a block, in place of every step's intermediates.
        block = rematerialised(functools.partial(self.block, allowed))
        start = Loop(state.x, state.controller, state.v), state.status.ok
        (loop, _), outcome = lax.scan(block, start, jax.tree.map(in_blocks, steps))
        outcome = jax.tree.map(_joined, outcome)
        if outcome.met is not None:
            steps = steps._replace(w=outcome.met[0], e=outcome.met[1])

        state, signals = self.review.finish(state, loop, steps, outcome)
        finished_draws = jnp.maximum(end, begin) // DRAW_LENGTH - first_draw
        levels = select(finished_draws > 0, entry(drawn.levels, finished_draws - 1), state.levels)
        if not self.aligned:
            own_part = lambda values: lax.dynamic_slice_in_dim(values, begin % DRAW_LENGTH, length)
            signals = jax.tree.map(own_part, signals)
        return state._replace(t=jnp.maximum(end, state.t), levels=levels), signals

    def block(
        self, allowed: Choice, carry: tuple[Loop, Array], steps: Steps
    ) -> tuple[tuple[Loop, Array], Outcome]:
        """It is tried at once. If that does not count in some live lane, all take the steps."""
        loop, alive = carry
        if self.attempt is None:
            after, outcome = self.stepwise(loop, steps)
            return (after, alive), outcome

        whole, at_once, exact = self.attempt(loop, steps)
        # Within a block, an overflow would spread to earlier steps and hide when it happened.
        counts = exact & allowed & jnp.isfinite(at_once.v).all()
        needs_steps = any_lane(~steps.active.all() | (alive & ~counts))
        past_the_end = ~any_lane(steps.active.any())
        way = jnp.where(past_the_end, 2, needs_steps.astype(jnp.int32))
        stepwise = rematerialised(lambda: self.stepwise(loop, steps))
        after, outcome = lax.switch(
            way, (lambda: (whole, at_once), stepwise, lambda: (loop, at_once))
        )
        return (after, alive & jnp.isfinite(after.v).all()), outcome

    def at_once(
        self, take_block: TakeBlock, loop: Loop, steps: Steps
    ) -> tuple[Loop, Outcome, Bool[Array, ""]]:
        block = take_block(loop, steps)
        extra = None if self.route.audited is False else block.extra
        outcome = Outcome(block.v, block.info, None, extra, block.guard)
        return block.loop, outcome, block.exact & self.within_limits(block)

    def within_limits(self, block: Block) -> Choice:
        if self.task.input_limits is None:
            return True
        u = block.v[:, self.task.plant.dy :]
        return (jnp.clip(u, *self.task.input_limits[:, None]) == u).all()
