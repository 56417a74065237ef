"""Judging a chunk of steps once it has been taken: its costs, and its faults."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import largest_size, rarely
from ..core._controller import Controller
from ..core._cost import Schedule
from ..core._linalg import Scalar
from ..core._stages import Stage, weigh
from ..core._status import Fault, fault_if, unguarded
from ..systems._conditioning import NOTICEABLE
from ..systems._plant import LinearSystem, has_matrices
from ._audit import Audit, Stretch, audited, exposure
from ._plain_loop import Loop
from ._plan import Choice, Route, linear_part
from ._records import LoopState, Outcome, Signals, Steps
from ._task import Task

_RUNAWAY = 1e10
_BLUR = 1e-4  # The share of the cost that round-off in y may reach.
_VERDICT = 8192  # The audit judges a run at its end, and after each this many steps.
_MOST_EXPOSED = 100.0  # Up to this exposure, a delicate loop is no worse in blocks than in steps.
_GLIMPSE = 32  # The steps from which exposure is judged.


class Review:
    """For a run that is being traced, and ends at the time `stop`."""

    def __init__(
        self,
        task: Task,
        controller: Controller[Any],
        cost: Schedule,
        route: Route,
        stop: Int[Array, ""],
    ) -> None:
        plant = task.plant
        self.task = task
        self.controller = controller
        self.cost = cost
        self.route = route
        self.stop = stop
        self.nominal = None if route.audited is False else linear_part(plant, controller)
        self.gain = _early_gain(plant) if has_matrices(plant) else 1

    def allows_blocks(self, state: LoopState, steps: Steps) -> Choice:
        """A block folds the feedback into its matrices, which then no longer cancel an operating
        point exactly.
        """
        if self.nominal is None:
            return True
        exposed = self.exposure(state, state.x, steps)
        return (exposed < _MOST_EXPOSED) | (self.route.error * exposed < NOTICEABLE)

    def extra(self, before: Loop, v: Float[Array, " p"]) -> Float[Array, " du"] | None:
        """A step's input less the linear part's, if the audit may need it."""
        y, u = jnp.split(v, [self.task.plant.dy])
        return (
            None
            if self.nominal is None
            else u - self.nominal.feedback(self.linear_state(before), y)
        )

    def linear_state(self, loop: Loop | LoopState) -> Float[Array, " ds"]:
        has_state = self.nominal is not None and len(self.nominal.A) > 0
        return self.controller.linear_state(loop.controller) if has_state else loop.x[:0]

    def finish(
        self, before: LoopState, loop: Loop, steps: Steps, outcome: Outcome
    ) -> tuple[LoopState, Signals]:
        """Costs and faults of finished steps.

        From a fault on the cost is NaN, so that it cannot pass as fine.
        """
        times = steps.times
        active = steps.active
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
            blurred = self.is_blurred(before.t, loop.x, outcome.v, active, spent) & ~jnp.asarray(
                self.route.audited
            )
            status = status.record(fault_if(blurred, Fault.NEEDS_FLOAT64)[None], before.t[None])

        cost = jnp.where(status.ok | (times < status.step), cost, jnp.nan)
        projected = (outcome.info.projected & active).astype(jnp.int32)
        signals = dict(
            cost=jnp.where(active, cost, 0), y=y, u=u, w=steps.w, e=steps.e, projected=projected
        )
        guard = unguarded(cost.dtype, len(times)) if outcome.guard is None else outcome.guard
        reviewed = dict(scale=scale, spent=spent, status=status, audit=audit)
        return before._replace(**loop._asdict(), **reviewed), signals | guard._asdict()

    def scale(self, before: LoopState, steps: Steps, stages: Stage) -> Float[Array, ""]:
        on_state = jnp.maximum(largest_size(steps.w), abs(self.task.plant.x0).max())
        causes = [self.gain * on_state, abs(steps.e).max(), abs(stages.target).max()]
        return lax.stop_gradient(jnp.fmax(before.scale, jnp.stack(causes).max()))

    def audit(
        self, before: LoopState, loop: Loop, steps: Steps, outcome: Outcome, stages: Stage
    ) -> tuple[Audit | None, Bool[Array, " n"]]:
        audit = before.audit
        nominal = self.nominal
        fine = jnp.zeros_like(steps.active)
        if audit is None or nominal is None or outcome.extra is None:
            return audit, fine
        ends = [jnp.concatenate([end.x, self.linear_state(end)]) for end in (before, loop)]
        stretch = Stretch(
            ends[0], ends[1], steps.w, steps.e, outcome.extra, outcome.v, steps.active
        )
        exposed = jnp.maximum(
            self.exposure(before, before.x, steps), self.exposure(before, loop.x, steps)
        )
        needed = (audit.size > 0) | ~(self.route.error * jnp.maximum(exposed, 1) < NOTICEABLE)
        work = lambda: audited(audit, self.task.plant, nominal, stages, stretch, before.spent)
        return rarely(needed & self.route.audited, work, (audit, fine))

    def exposure(self, before: LoopState, x: Array, steps: Steps) -> Scalar:
        times, w, e, _ = (leaf[:_GLIMPSE] for leaf in steps)
        # The weights of a cost with kinks are not in the units of its value.
        mean_cost = (
            float(not self.task.cost.kinked)
            * before.spent
            / jnp.maximum(before.t, 1).astype(x.dtype)
        )
        return exposure(self.task.plant, x, self.cost.over(times), w, e, mean_cost)

    def is_blurred(
        self, t: Array, x: Array, v: Array, active: Array, spent: Float[Array, ""]
    ) -> Bool[Array, ""]:
        """Without an audit: an output that is the small difference of large states is lost in their
        round-off.
        """
        plant = self.task.plant
        stage = self.cost.at(t)
        blur = jnp.pad(jnp.finfo(x.dtype).eps * abs(plant.C) @ abs(x), (0, plant.du))
        if self.task.cost.kinked:
            spent = jnp.sum(
                weigh(stage.root, jnp.where(active[:, None], v - stage.target[None], 0).T) ** 2
            )
        return (spent > 0) & (
            active.sum(dtype=x.dtype) * jnp.sum(weigh(stage.root, blur) ** 2) > _BLUR * spent
        )


def _early_gain(plant: LinearSystem) -> Float[Array, ""]:
    """The most that a unit change of a state moves y, in the first steps.

    C alone is tiny in a companion form.
    """
    A, C = lax.stop_gradient((plant.A, plant.C))
    _, gains = lax.scan(
        lambda seen, _: (seen @ A, abs(seen).max()), C, length=min(4 * plant.dx, 32)
    )
    return gains.max()
