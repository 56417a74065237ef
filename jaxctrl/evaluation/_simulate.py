"""Running one controller on one task."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._backend import cast, compiled
from ..core._arrays import KeyLike, as_count, as_key, expect, known
from ..core._controller import Controller, as_controller
from ..core._signal import DRAW_LENGTH
from ..core._status import Status
from ._clairvoyant import foreseeing
from ._loop import SAVABLE, SIGNALS, advance, entry_type, initial_state
from ._plan import Plan, route_of
from ._records import LoopState, Signals
from ._task import Task

MAX_SAVED_BYTES = 4 * 2**30


class Rollout(eqx.Module):
    """A run's signals, time first. One that was not saved is None.

    With `every` above 1, `cost` and `projected` are sums over each interval, and the rest are its
    last values.

    Attributes:
        final: The state at the end, to pass as `start`. It holds the time `t`, the plant's state
            `x` and the `controller`'s state.
        cost: The cost of each step.
        y: The measurements.
        u: The inputs that were applied.
        w: The process disturbance.
        e: The sensor disturbance.
        projected: Whether the constraint on the filter was active.
        phase: The guard's `Phase` after each step.
        gain: What the guard multiplied the filter's output by.
        level: As in `GuardStatus`.
        cap: As in `GuardStatus`.
        alarms: As in `GuardStatus`.
        strikes: As in `GuardStatus`.
        every: Steps per entry.
        resumed: Whether the run continued another.
    """

    final: LoopState
    cost: Float[Array, "*lanes steps"]
    y: Float[Array, "steps dy"] | None = None
    u: Float[Array, "steps du"] | None = None
    w: Float[Array, "steps dx"] | None = None
    e: Float[Array, "steps dy"] | None = None
    projected: Int[Array, " steps"] | None = None
    phase: Int[Array, " steps"] | None = None
    gain: Float[Array, " steps"] | None = None
    level: Float[Array, " steps"] | None = None
    cap: Float[Array, " steps"] | None = None
    alarms: Int[Array, " steps"] | None = None
    strikes: Int[Array, " steps"] | None = None
    every: int = eqx.field(static=True, default=1)
    resumed: bool = eqx.field(static=True, default=False)

    @property
    def status(self) -> Status:
        """The first fault, if any."""
        return self.final.status

    @property
    def params(self) -> Float[Array, "*lanes memory du channels"]:
        """A DRC controller's filter after the last update."""
        return self.final.controller.params


def simulate(
    task: Task,
    controller: Controller[Any],
    *,
    steps: int,
    key: KeyLike | None = None,
    start: LoopState | None = None,
    save: Sequence[str] = SIGNALS,
    every: int = 1,
    throw: bool = True,
) -> Rollout:
    """Run the closed loop for `steps` steps. It jits, vmaps and differentiates.

    Args:
        task: The plant, the cost and the disturbances.
        controller: Any controller.
        steps: The length of the run.
        key: A random key or an integer seed; needed if a disturbance is random.
        start: An earlier run's `final`, to continue from. The controller may have other settings,
            or be `frozen`.
        save: The signals to keep besides the cost. Any field of `GuardStatus` may be named too.
        every: Keep one entry per this many steps.
        throw: Raise `RunError` on a fault. If False, or under a transformation, the fault is in
            `status` and the cost is NaN from its step on.

    Returns:
        The run.

    Examples:
        >>> task = jc.Task(jc.LinearSystem(0.5, 1.0), jc.Quadratic(1.0, 1.0), jc.Constant(1.0))
        >>> jc.simulate(task, jc.static_feedback(0.0), steps=3).cost.tolist()
        [0.0, 1.0, 2.25]
    """
    controller = as_controller(controller)
    steps = as_count(steps, "steps")
    every = as_count(every, "every")
    begin = 0 if start is None else _begin_of(start, key)
    check_run(task, controller, as_count(steps + (begin or 0), "steps, with those before start,"))
    if start is None and key is None and task.is_random:
        raise ValueError(
            "key is needed, since the task's disturbance is random: pass key=jax.random.key(0)"
        )
    save = as_saved(save)
    check_saved_size(task, save, math.ceil(steps / every))
    aligned = begin is not None and begin % DRAW_LENGTH == 0
    plan = Plan(steps, route_of(task, controller), save, min(every, steps), aligned)
    final, signals = _run(
        task, controller, start, np.uint32(0) if key is None else _as_seed(key), plan
    )
    if throw:
        final.status.throw()
    return Rollout(final, **signals, every=plan.every, resumed=start is not None)


def check_run(task: Task, controller: Controller[Any], steps: int) -> None:
    expect(task, Task, "task", "a Task")
    task.check(steps)
    controller.check(task.plant.dy, task.plant.du, steps)


def as_saved(save: Sequence[str]) -> tuple[str, ...]:
    names = {save} if isinstance(save, str) else set(save)
    if not names <= set(SAVABLE):
        raise ValueError(
            f"save must name signals from {SAVABLE}, but has {sorted(names - set(SAVABLE))}"
        )
    return tuple(name for name in SAVABLE if name == "cost" or name in names)


def saved_width(task: Task, save: Sequence[str]) -> int:
    """How many numbers one entry of these signals has."""
    return sum(math.prod(entry_type(task, name)[0]) for name in save)


def check_saved_size(task: Task, save: Sequence[str], entries: int) -> None:
    size = entries * saved_width(task, save) * task.plant.dtype.itemsize
    if size > MAX_SAVED_BYTES:
        raise ValueError(
            f"these steps would save {size / 2**30:.3g} GB, past the limit of "
            f"{MAX_SAVED_BYTES // 2**30} GB: raise every, or name fewer signals in save"
        )


def _as_seed(key: KeyLike) -> KeyLike:
    return np.uint32(key) if isinstance(key, int) and 0 <= key < 2**32 else as_key(key)


def _begin_of(start: LoopState, key: KeyLike | None) -> int | None:
    expect(start, LoopState, "start", "an earlier run's `final`")
    if key is not None:
        raise ValueError("key must be left out with start: a resumed run continues its own noise")
    t = known(start.t)
    return None if t is None else int(t)


@compiled
def _run(
    task: Task, controller: Controller[Any], start: LoopState | None, key: KeyLike, plan: Plan
) -> tuple[LoopState, Signals]:
    state = (
        initial_state(task, controller, as_key(key))
        if start is None
        else _resumed(task, controller, start)
    )
    return advance(task, controller, state, state.t + plan.steps, plan)


def _resumed(task: Task, controller: Controller[Any], start: LoopState) -> LoopState:
    """The state from which this controller continues a run, or an error if it cannot."""
    fresh = initial_state(task, controller, start.key)
    successor = foreseeing(cast(controller, task.plant.dtype), start.key)
    start = start._replace(controller=successor.resumed(start.controller))
    if _layout((start.x, start.v)) != _layout((fresh.x, fresh.v)) or start.x.dtype != fresh.x.dtype:
        raise ValueError(
            "start is from a plant of other sizes or another precision than the task's"
        )
    if _layout(start.controller) != _layout(fresh.controller):
        raise ValueError(
            "start holds the state of another kind or size of controller, from which this one "
            "cannot go on; a held filter is another kind than one with update_every=1. "
            "To begin from the plant's state alone, build the plant with x0=start.x"
        )
    return (
        start if _layout(start.audit) == _layout(fresh.audit) else start._replace(audit=fresh.audit)
    )


def _layout(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
