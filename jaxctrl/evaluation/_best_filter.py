"""The total cost of a fixed filter over a run's disturbances, as an objective to minimise."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import entry
from ..controllers._drc import PlainDRC, Regressors
from ..core._linalg import Scalar, Vector
from ..core._stages import weigh
from ..learners._learner import AffineLoss
from ..learners._offline import Expansion, Objective, expand_losses
from ..learners._shifts import from_last_lag
from ..systems._loops import disturbed_loop
from ._blocks import lifted_responses
from ._loop import in_blocks, whole_blocks
from ._plan import Route, lifts_in_float64
from ._task import Levels, Task

_CHUNK = 256  # Steps whose noise is drawn together.


class _Sums(NamedTuple):
    expansion: Expansion
    final: Float[Array, "p d"] | None  # The last step's H.


class _Pass(NamedTuple):
    joint: Float[Array, " states"]  # [x; s] under the nominal controller alone.
    history: Float[Array, "past channels"]
    regressors: Regressors
    sums: _Sums


class FilterCost(Objective):
    """The cost of one of these `filters` on the task, over the first `count` of `steps` steps.

    Build it in the run's own precision. Minimise it, and play the result, `unrounded` and in
    float64. Rounding spoils an observer, which puts faint false signals into the features, and a
    large filter amplifies round-off.
    """

    task: Task
    filters: PlainDRC
    key: Array
    steps: int = eqx.field(static=True)
    liftable: bool = eqx.field(static=True)

    def __init__(self, task: Task, filters: PlainDRC, key: PRNGKeyArray, steps: int) -> None:
        self.single = task.plant.dtype == jnp.float32
        self.task = task.for_float64()
        self.filters = filters
        self.key = key
        self.count = jnp.int32(steps)
        self.steps = steps
        self.liftable = lifts_in_float64(task.plant, filters.nominal)
        self.domain = filters.domain
        self.shape = filters.shape
        self.strongly_convex = task.cost.strongly_convex
        self.kinked = task.cost.kinked

    @property
    def route(self) -> Route:
        return Route(blocked=self.liftable)

    def expand(self, z: Vector, softness: Scalar) -> Expansion:
        """One pass over the run, in constant memory."""
        plant = self.task.plant
        cost = self.task.schedule()
        controller = self.filters
        disturbed = disturbed_loop(plant, controller.nominal)
        if self.liftable:
            disturbed, driven = lifted_responses(plant, controller.nominal)
            controller = dataclasses.replace(controller, model=driven)
        at_rest = controller.init()

        # With constant weights and plain lags, the last lag's rows determine all of `bound`.
        constant = len(cost.stages.root) == 1 and not self.kinked
        shifts = constant and controller.features.basis is None
        skipped = len(z) - len(z) // self.shape[0] if shifts else 0
        nothing = self._no_sums(z, skipped, cost.is_quadratic, shifts)

        def sums_of(losses: AffineLoss, times: Array) -> _Sums:
            counted = (times < self.count).astype(z.dtype)
            last = losses.matrix[(self.count - 1) % len(times)]
            final = jnp.where((times == self.count - 1).any(), last, 0) if shifts else None
            return _Sums(expand_losses(losses, counted, z, softness, skipped), final)

        def block(last: _Pass, inputs: tuple[Array, Array, Array]) -> tuple[_Pass, None]:
            times, w, e = inputs
            joint, observed = disturbed.run(last.joint, jnp.concatenate([w, e], 1))
            rounds = controller.recover(at_rest._replace(history=last.history), times, observed)
            regressors, losses = controller.losses(last.regressors, rounds, cost.over(times))
            sums = _added(last.sums, sums_of(losses, times))
            return _Pass(joint, rounds.history, regressors, sums), None

        def chunk(carry: tuple[_Pass, Levels], begin: Array) -> tuple[tuple[_Pass, Levels], None]:
            last, levels = carry
            drawn = self.task.draw(self.key, begin, length, levels)
            # Summing in two levels keeps long runs accurate.
            blocks = jax.tree.map(in_blocks, (drawn.times, drawn.w, drawn.e))
            after, _ = lax.scan(block, last._replace(sums=nothing), blocks)
            after = after._replace(sums=_added(last.sums, after.sums))
            return (after, entry(drawn.levels, -1)), None

        length = whole_blocks(min(_CHUNK, self.steps))
        joint = jnp.concatenate([plant.x0, at_rest.nominal])
        start = _Pass(joint, at_rest.history, controller.initial_regressors(), nothing)
        begins = jnp.arange(0, self.steps, length, jnp.int32)
        (end, _), _ = lax.scan(jax.checkpoint(chunk), (start, self.task.initial_levels()), begins)
        total, final = end.sums
        if final is None:
            return total
        lower = jnp.tril(from_last_lag(total.bound, weigh(cost.stages.root[0], final)))
        return total._replace(bound=lower + jnp.tril(lower, -1).T)

    def _no_sums(self, z: Vector, skipped: int, quadratic: bool, shifts: bool) -> _Sums:
        zeros = lambda *shape: jnp.zeros(shape, z.dtype)
        d = len(z)
        hessian = None if quadratic else zeros(d, d)
        expansion = Expansion(zeros(), zeros(), zeros(), zeros(d), zeros(d - skipped, d), hessian)
        return _Sums(
            expansion, zeros(self.task.plant.dy + self.task.plant.du, d) if shifts else None
        )


def _added(first: _Sums, second: _Sums) -> _Sums:
    return jax.tree.map(jnp.add, first, second)
