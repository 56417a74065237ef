"""A block of closed-loop steps, one after another: for any plant, disturbance and controller."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._backend import BLOCK, branch, entry, scan_in_one_kernel
from ..controllers._drc import DRC, Lessons, with_responses
from ..core._controller import Controller
from ..core._cost import Schedule
from ..core._status import StepInfo
from ..systems._response import Lifted, StateSpace
from ._plain_loop import Loop, Record, step
from ._records import Outcome, Steps
from ._review import Review
from ._task import Task


class Stepper:
    """For a run that is being traced."""

    def __init__(
        self,
        task: Task,
        controller: Controller[Any],
        cost: Schedule,
        review: Review,
        reports_guard: bool,
    ) -> None:
        self.task = task
        self.controller = with_responses(controller)
        self.cost = cost
        self.review = review
        self.reports_guard = reports_guard

    def plainly(self, loop: Loop, steps: Steps) -> tuple[Loop, Outcome]:
        def step_if_active(loop: Loop, inputs: Steps) -> tuple[Loop, Outcome]:
            return lax.cond(inputs.active, self._taken, self._passed, loop, inputs)

        return lax.scan(step_if_active, loop, steps)

    def quickly(self, loop: Loop, steps: Steps) -> tuple[Loop, Outcome]:
        """The same as one kernel, which takes longer to compile."""

        def step_if_active(loop: Loop, inputs: Steps) -> tuple[Loop, Outcome]:
            taken = functools.partial(self._taken, loop, inputs)
            return branch(inputs.active, taken, self._passed(loop, inputs))

        return scan_in_one_kernel(step_if_active, loop, steps)

    def learning_afterwards(
        self, student: Any, loop: Loop, steps: Steps
    ) -> tuple[Loop, Outcome, Bool[Array, ""]]:
        """Play a held filter through the steps, and then learn from them all at once.

        It counts if the filter was to stay as it was. `student` is the controller to learn with.
        """

        def play(loop: Loop, inputs: Steps) -> tuple[Loop, tuple[Outcome, Lessons]]:
            after, outcome = self._taken(loop, inputs)
            y = outcome.v[: self.task.plant.dy]
            return after, (outcome, entry(drc.lessons(loop.controller, inputs.times, y), 0))

        drc: Any = self.controller
        before = loop.controller.core
        idle = loop._replace(controller=loop.controller.with_core(before.without_learner()))
        after, (outcome, lessons) = scan_in_one_kernel(play, idle, steps)

        learned = student.core.study(before, lessons, self.cost.over(steps.times))
        core = after.controller.core.with_learner_of(learned.state)
        after = after._replace(controller=after.controller.with_core(core))
        was_held = (learned.filters == before.params[None]).all()
        return after, outcome._replace(info=learned.info), learned.exact & was_held

    def _taken(self, loop: Loop, inputs: Steps) -> tuple[Loop, Outcome]:
        t, w, e, _ = inputs
        after, record = step(self.task, self.controller, self.cost, loop, t, w, e)
        return after, self._outcome(loop, after, record)

    def _passed(self, loop: Loop, inputs: Steps) -> tuple[Loop, Outcome]:
        nothing = Record(jnp.zeros_like(loop.v), inputs.w, inputs.e, StepInfo.quiet())
        return loop, self._outcome(loop, loop, nothing)

    def _outcome(self, before: Loop, after: Loop, record: Record) -> Outcome:
        met = (record.w, record.e) if self.task.is_adaptive else None
        guard = self.controller.guard_status(after.controller) if self.reports_guard else None
        return Outcome(record.v, record.info, met, self.review.extra(before, record.v), guard)


def with_lifted_model(controller: Controller[Any]) -> Controller[Any]:
    """For learning from whole blocks."""
    assert isinstance(controller, DRC)
    dy, du, _ = controller.signature
    response = controller.core.response
    assert isinstance(response, StateSpace)
    return eqx.tree_at(lambda drc: drc.core.model, controller, Lifted(response, BLOCK, dy + du))
