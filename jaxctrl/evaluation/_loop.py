"""The compiled closed loop: pages of steps, each taken in one leap where that is exact."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import cast, is_traced, select
from .._controller import Controller
from .._lanes import any_lane, rematerialised
from .._signals import PAGE, Seen
from .._stages import weigh
from .._status import Fault, Status, StepInfo, fault_if
from ..systems._plant import LinearSystem
from ._task import Levels, Task, scan_pages

SIGNALS = ("cost", "y", "u", "w", "e", "projected")
SUMMED = ("cost", "projected")

_CHAPTER = 16  # Pages whose noise is drawn together.
_KEPT_NUMBERS = 25_000_000
_RUNAWAY = 1e10
_BLUR = 1e-4  # The share of the cost that round-off in y may reach.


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


class Plan(NamedTuple):
    """The static part of a run."""

    steps: int
    save: tuple[str, ...] = ("cost",)
    every: int = 1
    aligned: bool = True  # Whether the run starts on a page boundary.
    # Whether the controller's model is the plant: True, False, or None if only a run can tell.
    exact_model: bool | None = False


def rested(task: Task, controller: Controller, key: Array) -> LoopState:
    plant = task.plant
    v, scale = jnp.zeros(plant.dy + plant.du, plant.dtype), abs(plant.observe(plant.x0)).max()
    state = cast(controller, plant.dtype).init(key)
    return LoopState(jnp.int32(0), key, plant.x0, state, v, task.rested_levels(), scale, 0 * scale, Status.fine())


def advance(
    task: Task, controller: Controller, state: LoopState, stop: Int[Array, ""], plan: Plan
) -> tuple[LoopState, dict[str, Array]]:
    """Run `plan.steps` steps, or until the time `stop` if that comes first.

    Each saved signal has an entry per `plan.every` steps: their sum if it is in SUMMED, else their last value.
    """
    loop = _Loop(task, cast(controller, task.plant.dtype), plan.exact_model)
    pages = math.ceil(plan.steps / PAGE)
    chapters = math.ceil(pages / _CHAPTER)
    length = PAGE * math.ceil(pages / chapters)
    grain = math.gcd(plan.every, length)
    stop = jnp.minimum(stop, state.t + plan.steps)  # Whole chapters may hold more steps than the plan.

    def chapter(state: LoopState, begin: Array) -> tuple[LoopState, dict[str, Array]]:
        end = jnp.minimum(begin + length, stop)
        times, w, e, levels = task.draw(state.key, begin // PAGE, length // PAGE + (not plan.aligned), state.levels)
        active = (times >= begin) & (times < end)
        # The checkpoint keeps one state per page for reverse mode, in place of every step's intermediates.
        inner = state.x, state.controller, state.v, state.status.ok
        (x, controller, v, _), (vs, met, info) = scan_pages(rematerialised(loop.page), inner, (times, w, e, active))
        times, vs, (w, e), info, active = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (times, vs, met or (w, e), info, active)
        )
        scale, spent, status, signals = loop.review(state, x, times, vs, w, e, info, active)
        whole = jnp.maximum(end, begin) // PAGE - begin // PAGE
        levels = select(whole > 0, jax.tree.map(lambda level: level[whole - 1], levels), state.levels)
        saved = {name: _thin(name, signals[name], begin, end, length, grain, plan.aligned) for name in plan.save}
        return LoopState(jnp.maximum(end, state.t), state.key, x, controller, v, levels, scale, spent, status), saved

    begins = state.t + length * jnp.arange(chapters, dtype=jnp.int32)
    # A second checkpoint costs reverse mode one more pass, so it is only for runs whose pages would fill memory.
    kept = sum(leaf.size for leaf in jax.tree.leaves(state)) + 4 * PAGE * (task.plant.dx + len(state.v))
    roomy = chapters <= 16 or pages * kept <= _KEPT_NUMBERS
    state, saved = lax.scan(chapter if roomy else jax.checkpoint(chapter), state, begins)
    return state, {name: _gather(name, values, plan, grain) for name, values in saved.items()}


def _thin(name: str, values: Array, begin: Array, end: Array, length: int, grain: int, aligned: bool) -> Array:
    if not aligned:
        values = lax.dynamic_slice_in_dim(values, begin % PAGE, length)
    if grain == 1:
        return values
    if name in SUMMED:
        return values.reshape(-1, grain).sum(1, dtype=values.dtype)
    return values[jnp.clip(jnp.arange(grain - 1, length, grain, dtype=jnp.int32), 0, end - begin - 1)]


def _gather(name: str, values: Array, plan: Plan, grain: int) -> Array:
    values = values.reshape(-1, *values.shape[2:])[: math.ceil(plan.steps / grain)]
    group, count = plan.every // grain, math.ceil(plan.steps / plan.every)
    if group == 1:
        return values
    if name in SUMMED:
        return jnp.pad(values, (0, count * group - len(values))).reshape(count, group).sum(1, dtype=values.dtype)
    return values[jnp.minimum(group * jnp.arange(1, count + 1), len(values)) - 1]


class _Loop:
    def __init__(self, task: Task, controller: Controller, exact_model: bool | None) -> None:
        plant = task.plant
        self.task, self.controller = task, controller
        self.cost = task.cost.schedule(plant.dy, plant.du, plant.dtype)
        self.trusted = jnp.bool_(True)
        assumed: Any = plant
        if exact_model is not False:
            assumed = controller.model  # pyright: ignore[reportAttributeAccessIssue]
            if exact_model is None:
                self.trusted = _coincide(matrices(assumed), matrices(plant)) > 0
        leaps = isinstance(controller, Controller) and not task.is_adaptive
        self.leap = controller.shortcut(assumed) if leaps else None

    def step(self, carry: Any, t: Array, w: Array, e: Array) -> tuple[Any, Any]:
        task, dy, (x, state, v) = self.task, self.task.plant.dy, carry
        e = e + task.sensor.react(Seen(t, x, v[:dy], v[dy:]), e)
        y = task.plant.observe(x) + e
        u, state = self.controller.act(state, y)
        if u.shape != (task.plant.du,):
            raise ValueError(f"the controller's act must return u of shape ({task.plant.du},), not {u.shape}")
        u = u.astype(y.dtype) if task.input_limits is None else jnp.clip(u, *task.input_limits)
        state, info = self.controller.update(state, u, self.cost)
        w, v = w + task.process.react(Seen(t, x, y, u), w), jnp.concatenate([y, u])
        info = info if isinstance(info, StepInfo) else StepInfo.quiet()
        return (task.plant.advance(x, u) + w, state, v), (v, self.met(w, e), info)

    def met(self, w: Array, e: Array) -> tuple[Array, Array] | None:
        """The disturbances, where they can differ from those drawn."""
        return (w, e) if self.task.is_adaptive else None

    def page(self, carry: Any, inputs: tuple[Array, Array, Array, Array]) -> tuple[Any, Any]:
        (x, state, v, alive), (times, w, e, active) = carry, inputs

        def masked(carry: Any, inputs: Any) -> tuple[Any, Any]:
            t, w, e, active = inputs
            idle = lambda: (carry, (jnp.zeros_like(v), self.met(w, e), StepInfo.quiet()))
            return lax.cond(active, lambda: self.step(carry, t, w, e), idle)

        stepwise = lambda: lax.scan(masked, (x, state, v), inputs)
        if self.leap is None:
            carry, outputs = stepwise()
            return (*carry, alive), outputs
        leap = self.leap(state, x, w, e, times, self.cost)
        # Within a page, a value that overflows would spread to earlier steps and hide when it happened.
        exact = leap.exact & self.trusted & jnp.isfinite(leap.v).all()
        if self.task.input_limits is not None:
            u = leap.v[:, self.task.plant.dy :]
            exact &= (jnp.clip(u, *self.task.input_limits[:, None]) == u).all()
        ending = lambda *carry: lambda: (carry, (leap.v, None, leap.info))
        ways = ending(leap.x, leap.state, leap.v[-1]), rematerialised(stepwise), ending(x, state, v)
        way = jnp.where(any_lane(active.any()), any_lane(~active.all() | (alive & ~exact)).astype(jnp.int32), 2)
        carry, outputs = lax.switch(way, ways)
        return (*carry, alive & jnp.isfinite(carry[2]).all()), outputs

    def review(
        self, state: LoopState, x: Array, times: Array, v: Array, w: Array, e: Array, info: StepInfo, active: Array
    ) -> tuple[Array, Array, Status, dict[str, Array]]:
        """Costs and faults of finished steps. From a fault on the cost is NaN, so that it cannot pass as fine."""
        plant, cost = self.task.plant, self.cost.evaluate(times, v)
        C = abs(plant.C) if isinstance(plant, LinearSystem) else jnp.eye(plant.dy, plant.dx, dtype=x.dtype)
        gain, targets = C.max(), self.cost.over(times).target
        causes = [gain * abs(w).max(), abs(e).max(), gain * abs(plant.x0).max(), abs(targets).max()]
        scale = lax.stop_gradient(jnp.fmax(state.scale, jnp.stack(causes).max()))
        bound = jnp.where(scale > 0, _RUNAWAY * scale, jnp.inf)
        sound = jnp.isfinite(cost) & (abs(v[:, : plant.dy]) <= bound).all(1)
        faults = jnp.where(info.fault > 0, info.fault, fault_if(~sound, Fault.DIVERGED))
        status = state.status.record(jnp.where(active, faults, 0), times)
        spent = lax.stop_gradient(state.spent + jnp.where(active, cost, 0).sum())
        if isinstance(plant, LinearSystem) and x.dtype == jnp.float32:
            # An output that is the small difference of large states is lost in their round-off.
            stage, blur = self.cost.at(state.t), jnp.pad(jnp.finfo(x.dtype).eps * C @ abs(x), (0, plant.du))
            blurred = active.sum(dtype=x.dtype) * jnp.sum(weigh(stage.root, blur) ** 2) > _BLUR * spent
            status = status.record(fault_if(blurred & (spent > 0), Fault.NEEDS_FLOAT64)[None], state.t[None])
        cost = jnp.where(active, jnp.where(status.ok | (times < status.step), cost, jnp.nan), 0)
        projected = (info.projected & active).astype(jnp.int32)
        return (
            scale,
            spent,
            status,
            dict(cost=cost, y=v[:, : plant.dy], u=v[:, plant.dy :], w=w, e=e, projected=projected),
        )


def matrices(plant: Any) -> tuple[Array, Array, Array]:
    return plant.A, plant.B, plant.C


def exact_model(task: Task, controller: Any) -> bool | None:
    """Whether the controller's model is the task's plant; None if only a run can tell."""
    model = getattr(controller, "model", None)
    if not (isinstance(model, LinearSystem) and isinstance(task.plant, LinearSystem)):
        return False
    pairs = [(a, b) for a, b in zip(matrices(model), matrices(task.plant), strict=True) if a is not b]
    if any(a.shape != b.shape for a, b in pairs):
        return False
    return None if is_traced(pairs) else all(np.array_equal(a, b) for a, b in pairs)


@jax.custom_jvp
def _coincide(model: Any, plant: Any) -> Float[Array, ""]:
    """1 if the matrices are equal, unless they are being differentiated: a change to one parts them."""
    return jnp.stack([(a == b).all() for a, b in zip(model, plant, strict=True)]).all().astype(jnp.float32)


_coincide.defjvp(lambda primals, tangents: (jnp.float32(0), jnp.float32(0)))
