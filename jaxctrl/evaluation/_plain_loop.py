"""The definition of a run. Every quicker way to run one must give what this gives, up to rounding."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import cast
from .._compiled import compiled
from .._controller import Controller
from .._costs import Schedule
from .._signals import PAGE, Seen
from .._status import StepInfo
from ._task import Task


class Loop(NamedTuple):
    """What one step hands to the next."""

    x: Float[Array, " dx"]
    controller: Any
    v: Float[Array, " p"]  # The last [y; u].


class Record(NamedTuple):
    """One step's signals. The disturbances include an adversary's part."""

    v: Float[Array, " p"]
    w: Float[Array, " dx"]
    e: Float[Array, " dy"]
    info: StepInfo


def initial_loop(task: Task, controller: Controller, key: Array) -> Loop:
    plant = task.plant
    return Loop(plant.x0, cast(controller, plant.dtype).init(key), jnp.zeros(plant.dy + plant.du, plant.dtype))


def step(
    task: Task, controller: Controller, cost: Schedule, loop: Loop, t: Int[Array, ""], w: Array, e: Array
) -> tuple[Loop, Record]:
    """Measure, act, limit, update, advance."""
    plant = task.plant
    last_y, last_u = jnp.split(loop.v, [plant.dy])
    e = e + task.sensor.react(Seen(t, loop.x, last_y, last_u), e)
    y = plant.observe(loop.x) + e

    u, state = controller.act(loop.controller, y)
    if u.shape != (plant.du,):
        raise ValueError(f"the controller's act must return u of shape ({plant.du},), not {u.shape}")
    u = u.astype(y.dtype)
    if task.input_limits is not None:
        u = jnp.clip(u, *task.input_limits)
    state, info = controller.update(state, u, cost)

    w = w + task.process.react(Seen(t, loop.x, y, u), w)
    x = plant.advance(loop.x, u) + w
    v = jnp.concatenate([y, u])
    return Loop(x, state, v), Record(v, w, e, info if isinstance(info, StepInfo) else StepInfo.quiet())


@compiled
def plain_run(task: Task, controller: Controller, steps: int, key: Array) -> tuple[Float[Array, " steps"], Record]:
    """Each step's cost and signals."""
    plant = task.plant
    controller = cast(controller, plant.dtype)
    cost = task.cost.schedule(plant.dy, plant.du, plant.dtype)
    by_page = task.draw(key, jnp.int32(0), math.ceil(steps / PAGE), task.rested_levels())[:3]
    times, w, e = (values.reshape(-1, *values.shape[2:])[:steps] for values in by_page)
    start = initial_loop(task, controller, key)
    _, records = lax.scan(lambda loop, inputs: step(task, controller, cost, loop, *inputs), start, (times, w, e))
    return cost.evaluate(times, records.v), records
