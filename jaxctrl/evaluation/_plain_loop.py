"""The definition of a run. Every quicker way must give what this gives, up to rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._backend import cast, compiled
from ..core._arrays import Values
from ..core._controller import Controller, as_state
from ..core._cost import Schedule
from ..core._signal import Seen
from ..core._status import StepInfo, as_info
from ._clairvoyant import foreseeing
from ._task import CONTROLLER_STREAM, Task


class Loop(NamedTuple):
    """What one step hands to the next."""

    x: Float[Array, " dx"]
    controller: PyTree  # Its state.
    v: Float[Array, " p"]  # The last [y; u].


class Record(NamedTuple):
    """One step's signals. The disturbances include an adversary's part."""

    v: Float[Array, " p"]
    w: Float[Array, " dx"]
    e: Float[Array, " dy"]
    info: StepInfo


def step(
    task: Task,
    controller: Controller[Any],
    cost: Schedule,
    loop: Loop,
    t: Int[Array, ""],
    w: Float[Array, " dx"],
    e: Float[Array, " dy"],
) -> tuple[Loop, Record]:
    """Measure, act, limit, update, advance."""
    plant = task.plant.at(t)
    last_y, last_u = jnp.split(loop.v, [len(e)])
    e = e + task.sensor.reaction(Seen(t, loop.x, last_y, last_u), e)
    y = returned(plant.observe(loop.x), e, "the plant's observe") + e

    u, state = controller.act(controller.inform(loop.controller, cost.context(t)), y)
    u = returned(u, last_u, "the controller's act")
    if task.input_limits is not None:
        u = jnp.clip(u, *task.input_limits)
    state, info = controller.update(state, u, cost.of_step(t))
    check_state_kept(loop.controller, state)

    w = w + task.process.reaction(Seen(t, loop.x, y, u), w)
    x = returned(plant.advance(loop.x, u), w, "the plant's advance") + w
    v = jnp.concatenate([y, u])
    return Loop(x, state, v), Record(v, w, e, as_info(info))


@compiled
def plain_run(
    task: Task, controller: Controller[Any], steps: int, key: PRNGKeyArray
) -> tuple[Float[Array, " steps"], Record]:
    """Each step's cost and signals."""
    controller = cast(controller, task.plant.dtype)
    cost = task.schedule()
    times, w, e = task.draw_from_start(key, steps)
    take = lambda loop, inputs: step(task, controller, cost, loop, *inputs)
    _, records = lax.scan(take, initial_loop(task, controller, key), (times, w, e))
    return cost.evaluate(times, records.v), records


def initial_loop(task: Task, controller: Controller[Any], key: PRNGKeyArray) -> Loop:
    plant = task.plant
    state = initial_controller_state(controller, key, plant.dtype)
    return Loop(jnp.asarray(plant.x0), state, jnp.zeros(plant.dy + plant.du, plant.dtype))


def initial_controller_state(
    controller: Controller[Any], key: PRNGKeyArray, dtype: DTypeLike
) -> PyTree:
    """For a run with this key."""
    controller = foreseeing(cast(controller, dtype), key)
    return as_state(controller.init(jax.random.fold_in(key, CONTROLLER_STREAM)), dtype)


def returned(value: Values, like: Array, method: str) -> Array:
    """What a user's method gave, in the run's dtype."""
    value = jnp.asarray(value, like.dtype)
    if value.shape != like.shape:
        raise ValueError(f"{method} must return shape {like.shape}, not {value.shape}")
    return value


def check_state_kept(before: PyTree, after: PyTree) -> None:
    def forms(state: PyTree) -> set[str]:
        return {
            f"state{jax.tree_util.keystr(path)}: {jax.typeof(leaf).dtype}{list(jnp.shape(leaf))}"
            for path, leaf in jax.tree.leaves_with_path(state)
        }

    lost = sorted(forms(before) - forms(after))
    gained = sorted(forms(after) - forms(before))
    if lost or gained or jax.tree.structure(before) != jax.tree.structure(after):
        change = (lost, gained) if lost or gained else map(jax.tree.structure, (before, after))
        raise ValueError(
            "the controller's state must keep the structure, shapes and dtypes that init gave it, "
            "but a step turns {} into {}".format(*change)
        )
