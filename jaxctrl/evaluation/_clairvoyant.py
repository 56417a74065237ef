"""The best input sequence for a quadratic cost, given the whole disturbance in advance."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._backend import compiled, in_float64, inverse
from ..core._arrays import Values, as_count, as_key, expect
from ..core._controller import Controller, Signature, compiled_act, compiled_update
from ..core._cost import Cost, Schedule
from ..core._costs import is_quadratic
from ..core._linalg import identity_like, symmetric
from ..core._stages import dense
from ..core._status import StepInfo
from ..systems._design import check_design, lqg
from ..systems._linear_controller import LinearController, LinearState
from ..systems._plant import is_linear
from ._task import Task

_MAX_ENTRIES = 2**28


class ClairvoyantState(NamedTuple):
    plan: Float[Array, "steps p"]  # The optimal [y; u].
    t: Int[Array, ""]
    tracker: LinearState


class Clairvoyant(Controller[ClairvoyantState]):
    """Plays the optimal inputs for the noise of the run's `key`, or else of the one given to
    `init`.

    `tracker` acts on departures from the plan, so that round-off cannot grow on an unstable plant.
    """

    task: Task
    tracker: LinearController
    steps: int = eqx.field(static=True)
    key: Array | None = None

    @property
    def signature(self) -> Signature:
        return self.tracker.signature

    def check(self, dy: int, du: int, steps: int) -> None:
        super().check(dy, du, steps)
        if steps > self.steps:
            raise ValueError(
                f"steps is {steps}, but the clairvoyant controller planned for {self.steps}"
            )

    def init(self, key: PRNGKeyArray | None = None) -> ClairvoyantState:
        key = key if self.key is None else self.key
        arguments = self.task.for_float64(), as_key(0 if key is None else key), self.steps
        plan = in_float64(_plan, self.task.plant.dtype, *arguments)
        return ClairvoyantState(plan, jnp.int32(0), self.tracker.init())

    def resumed(self, state: PyTree) -> PyTree:
        if not isinstance(state, ClairvoyantState):
            return state
        return state._replace(plan=self.init().plan)

    @compiled_act
    def act(
        self, state: ClairvoyantState, y: Values
    ) -> tuple[Float[Array, " du"], ClairvoyantState]:
        planned_y, planned_u = jnp.split(state.plan[state.t], [len(y)])
        correction, tracker = self.tracker.act(state.tracker, y - planned_y)
        return planned_u + correction, state._replace(tracker=tracker)

    @compiled_update
    def update(
        self, state: ClairvoyantState, u_applied: Values, cost: Cost | Schedule
    ) -> tuple[ClairvoyantState, StepInfo]:
        correction = u_applied - state.plan[state.t, -len(u_applied) :]
        tracker, info = self.tracker.update(state.tracker, correction, cost)
        after = ClairvoyantState(state.plan, state.t + 1, tracker)
        return after, info.ending_at(self.steps, state.t)


def foreseeing(controller: Controller[Any], key: PRNGKeyArray) -> Controller[Any]:
    """With the run's key in any clairvoyant controller inside. No other may know the noise."""
    is_clairvoyant = lambda node: isinstance(node, Clairvoyant)
    tell = lambda node: dataclasses.replace(node, key=key) if is_clairvoyant(node) else node
    return jax.tree.map(tell, controller, is_leaf=is_clairvoyant)


def clairvoyant(task: Task, *, steps: int) -> Clairvoyant:
    """Build the controller that knows the task's disturbances in advance.

    Args:
        task: A linear plant and a quadratic cost, with no input limits and no adversary.
        steps: The length of the run.

    Returns:
        A controller than which none costs less over those steps.
    """
    expect(task, Task, "task", "a Task")
    plant = task.plant
    check_design(plant, task.cost)
    if not is_linear(plant):
        raise ValueError(
            "the task's plant must be linear, but its class overrides advance or observe"
        )
    if not is_quadratic(task.cost):
        raise ValueError(f"the task's cost must be quadratic, but is a {type(task.cost).__name__}")
    if task.is_adaptive or task.input_limits is not None:
        raise ValueError(
            "task must have no input limits and no Adversary: give a run's w and e as Replay "
            "signals"
        )
    steps = as_count(steps, "steps", most=_MAX_ENTRIES // ((plant.dx + 1) * (plant.du + 2)))
    task.check(steps)
    return Clairvoyant(task, lqg(plant, task.cost), steps)


@compiled
def _plan(task: Task, key: Array, steps: int) -> Float[Array, "steps p"]:
    plant = task.plant
    A = plant.dense().A
    B = plant.B
    C = plant.C
    dy = plant.dy
    cost = task.schedule()
    times, w, e = task.draw_from_start(key, steps)

    def backward(value: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        """The cost to go is x'Px + 2 slope'x."""
        P, slope = value
        t, w, e = inputs
        stage: Any = cost.at(t)
        Q = dense(stage.weight)[:dy, :dy]
        R = dense(stage.weight)[dy:, dy:]
        curvature = R + B.T @ P @ B
        pull = P @ w + slope
        # A free input that no longer reaches any cost would make this singular.
        lift = jnp.finfo(A.dtype).eps * jnp.trace(curvature)
        solve = inverse(curvature + jnp.where(lift > 0, lift, 1) * identity_like(R)) @ B.T
        gain = -solve @ P @ A
        offset = -solve @ pull
        loop = A + B @ gain
        earlier = C.T @ Q @ C + gain.T @ R @ gain + loop.T @ P @ loop
        return (symmetric(earlier), C.T @ Q @ (e - stage.target[:dy]) + loop.T @ pull), (
            gain,
            offset,
        )

    def forward(x: Array, inputs: PyTree) -> tuple[Array, Array]:
        (gain, offset), w, e = inputs
        u = gain @ x + offset
        return plant.advance(x, u) + w, jnp.concatenate([C @ x + e, u])

    policy = lax.scan(
        backward, (jnp.zeros_like(A), jnp.zeros_like(plant.x0)), (times, w, e), reverse=True
    )[1]
    return lax.scan(forward, plant.x0, (policy, w, e))[1]
