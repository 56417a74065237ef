"""The best input sequence for a quadratic cost, given the whole disturbance in advance."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import as_count, as_key, expect
from .._compiled import compiled
from .._controller import CompiledController
from .._costs import Quadratic, Schedule, VaryingQuadratic
from .._linalg import identity_like, inverse, symmetric
from .._primitives import in_float64
from .._signals import PAGE
from .._stages import dense
from .._status import StepInfo
from ..systems._design import check_design, lqg
from ..systems._linear_controller import LinearController, LinearState
from ..systems._plant import is_linear
from ._task import Task

_MAX_ENTRIES = 2**28


class ClairvoyantState(NamedTuple):
    plan: Float[Array, "steps p"]  # The optimal [y; u].
    t: Int[Array, ""]
    tracker: LinearState


class Clairvoyant(CompiledController):
    """Plays the optimal inputs for the noise of the key given to `init`. Build one with `clairvoyant`.

    `tracker` acts on departures from the plan, so that round-off cannot grow on an unstable plant.
    """

    task: Task
    tracker: LinearController
    steps: int = eqx.field(static=True)

    @property
    def signature(self) -> tuple[int, int, Any]:
        return self.tracker.signature

    def check(self, dy: int, du: int, steps: int) -> None:
        super().check(dy, du, steps)
        if steps > self.steps:
            raise ValueError(f"steps is {steps}, but the clairvoyant controller planned for {self.steps}")

    def init(self, key: Array | None = None) -> ClairvoyantState:
        key = as_key(0 if key is None else key)
        plan = in_float64(_plan, self.task.plant.dtype, self.task.for_float64(), key, self.steps)
        return ClairvoyantState(plan, jnp.int32(0), self.tracker.init())

    def resumed(self, state: Any, key: Array) -> Any:
        return state._replace(plan=self.init(key).plan) if isinstance(state, ClairvoyantState) else state

    def _act(self, state: ClairvoyantState, y: Array) -> tuple[Array, dict[str, Any]]:
        planned = state.plan[state.t]
        u, changes = self.tracker._act(state.tracker, y - planned[: len(y)])
        return planned[len(y) :] + u, {"tracker": state.tracker._replace(**changes)}

    def _update(self, state: ClairvoyantState, u: Array, cost: Schedule) -> tuple[ClairvoyantState, StepInfo]:
        tracker, info = self.tracker._update(state.tracker, u - state.plan[state.t, -len(u) :], cost)
        return ClairvoyantState(state.plan, state.t + 1, tracker), info.ending_at(self.steps, state.t)


def clairvoyant(task: Task, *, steps: int) -> Clairvoyant:
    """The controller that knows the task's disturbances in advance. No controller costs less over `steps`."""
    expect(task, Task, "task", "a Task")
    plant = task.plant
    check_design(plant, task.cost)
    if not is_linear(plant):
        raise ValueError("the task's plant must be linear, but its class overrides advance or observe")
    expect(task.cost, Quadratic | VaryingQuadratic, "the task's cost", "quadratic")
    if task.is_adaptive or task.input_limits is not None:
        raise ValueError("task must have no input limits and no Adversary: give a run's w and e as Replay signals")
    steps = as_count(steps, "steps", most=_MAX_ENTRIES // ((plant.dx + 1) * (plant.du + 2)))
    task.check(steps)
    return Clairvoyant(task, lqg(plant, task.cost), steps)


@compiled
def _plan(task: Task, key: Array, steps: int) -> Float[Array, "steps p"]:
    plant = task.plant
    A, B, C, dy = plant.A, plant.B, plant.C, plant.dy
    cost = task.cost.schedule(dy, plant.du, plant.dtype)
    drawn = task.draw(key, jnp.int32(0), math.ceil(steps / PAGE), task.rested_levels())[:3]
    times, w, e = (values.reshape(-1, *values.shape[2:])[:steps] for values in drawn)

    def backward(value: tuple[Array, Array], inputs: Any) -> Any:
        """The cost to go is x'Px + 2 slope'x."""
        (P, slope), (t, w, e) = value, inputs
        stage: Any = cost.at(t)
        Q, R = dense(stage.weight)[:dy, :dy], dense(stage.weight)[dy:, dy:]
        curvature, pull = R + B.T @ P @ B, P @ w + slope
        # A free input that no longer reaches any cost would make this singular.
        lift = jnp.finfo(A.dtype).eps * jnp.trace(curvature)
        solve = inverse(curvature + jnp.where(lift > 0, lift, 1) * identity_like(R)) @ B.T
        gain, offset = -solve @ P @ A, -solve @ pull
        loop = A + B @ gain
        earlier = C.T @ Q @ C + gain.T @ R @ gain + loop.T @ P @ loop
        return (symmetric(earlier), C.T @ Q @ (e - stage.target[:dy]) + loop.T @ pull), (gain, offset)

    def forward(x: Array, inputs: Any) -> tuple[Array, Array]:
        (gain, offset), w, e = inputs
        u = gain @ x + offset
        return plant.advance(x, u) + w, jnp.concatenate([C @ x + e, u])

    policy = lax.scan(backward, (jnp.zeros_like(A), jnp.zeros_like(plant.x0)), (times, w, e), reverse=True)[1]
    return lax.scan(forward, plant.x0, (policy, w, e))[1]
