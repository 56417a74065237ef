"""The total cost of a fixed filter over a run's disturbances, as an objective to minimise."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._signals import PAGE
from .._stages import weigh
from ..controllers._drc import DRC, PagedLoop, Regressors
from ..learners._learner import AffineLoss
from ..learners._offline import Expansion, Objective, expand_losses
from ._plan import Route, lifts_in_float64
from ._task import Levels, Task, scan_pages

_CHAPTER = 8  # Pages whose noise is drawn together.


class _Sums(NamedTuple):
    expansion: Expansion
    final: Float[Array, "p d"] | None  # The last step's H.


class _Pass(NamedTuple):
    natural: Float[Array, " dx+ds"]
    regressors: Regressors
    sums: _Sums


class FilterCost(Objective):
    """The cost of a filter of `family`, on the task's plant, over the first `count` of at most `steps` steps.

    Build it in the run's own precision. Minimise it, and play the result, `unrounded` and in float64. Rounding
    spoils an observer, which puts faint false signals into the features, and a large filter amplifies round-off.
    """

    task: Task
    family: DRC
    key: Array
    steps: int = eqx.field(static=True)
    liftable: bool = eqx.field(static=True)

    def __init__(self, task: Task, family: DRC, key: Array, steps: int) -> None:
        self.single = task.plant.dtype == jnp.float32
        self.task = task.for_float64()
        self.family = family
        self.key = key
        self.count = jnp.int32(steps)
        self.steps = steps
        self.liftable = lifts_in_float64(task.plant, family.nominal)
        self.domain = family.domain
        self.shape = family.shape
        self.strongly_convex = task.cost.strongly_convex
        self.kinked = task.cost.kinked

    def expand(self, z: Float[Array, " d"], softness: Float[Array, ""]) -> Expansion:
        """One pass over the run, in constant memory."""
        plant, family = self.task.plant, self.family
        cost = self.task.cost.schedule(plant.dy, plant.du, plant.dtype)
        paged = PagedLoop(family, plant, self.liftable)
        # If the weights are constant and the features are plain lags, the last lag's rows determine all of `bound`.
        constant = len(cost.stages.root) == 1 and not self.kinked
        shifts = constant and family.features.basis is None
        skipped = len(z) - len(z) // family.shape[0] if shifts else 0

        def sums_of(losses: AffineLoss, times: Array) -> _Sums:
            expansion = expand_losses(losses, (times < self.count).astype(z.dtype), z, softness, skipped)
            final = jnp.where((times == self.count - 1).any(), losses.matrix[(self.count - 1) % PAGE], 0)
            return _Sums(expansion, final if shifts else None)

        def page(last: _Pass, inputs: tuple[Array, Array, Array]) -> tuple[_Pass, None]:
            times, w, e = inputs
            natural, v, signals = paged.natural(last.natural, w, e, times)
            regressors, H = paged.filtered(last.regressors, signals)
            sums = sums_of(AffineLoss(cost.over(times), v, H.reshape(*v.shape, -1)), times)
            return _Pass(natural, regressors, _added(last.sums, sums)), None

        def chapter(carry: tuple[_Pass, Levels], first_page: Array) -> tuple[tuple[_Pass, Levels], None]:
            last, levels = carry
            times, w, e, reached = self.task.draw(self.key, first_page, pages, levels)
            # Summing in two levels keeps long runs accurate.
            after = scan_pages(page, last._replace(sums=nothing), (times, w, e))[0]
            levels = reached[0][-1], reached[1][-1]
            return (after._replace(sums=_added(last.sums, after.sums)), levels), None

        p, d = plant.dy + plant.du, len(z)
        zeros = lambda *shape: jnp.zeros(shape, z.dtype)
        hessian = None if cost.is_quadratic else zeros(d, d)
        nothing = _Sums(Expansion(zeros(), zeros(), zeros(), zeros(d), zeros(d - skipped, d), hessian), zeros(p, d))
        nothing = nothing if shifts else nothing._replace(final=None)
        pages = min(_CHAPTER, math.ceil(self.steps / PAGE))
        start = _Pass(jnp.concatenate([plant.x0, family.nominal.init().s]), family.rested_regressors(), nothing)
        first_pages = jnp.arange(0, math.ceil(self.steps / PAGE), pages, jnp.int32)
        (end, _), _ = lax.scan(jax.checkpoint(chapter), (start, self.task.rested_levels()), first_pages)
        total, final = end.sums
        if final is None:
            return total
        return total._replace(bound=_from_last_lag(total.bound, weigh(cost.stages.root[0], final)))

    @property
    def route(self) -> Route:
        return Route(leaps=self.liftable)


def _added(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def _from_last_lag(bottom: Float[Array, "k d"], final: Float[Array, "p d"]) -> Float[Array, "d d"]:
    """The sum of H'H over a run from rest, given its last k rows and the final step's H.

    Block (i, j) sums what block (i + 1, j + 1) does, and the final step too.
    """
    k, d = bottom.shape

    def above(below: Array, extra: Array) -> tuple[Array, Array]:
        rows = jnp.pad(below[:, k:], ((0, 0), (0, k))) + extra
        return rows, rows

    rest = lax.scan(above, bottom, (final.T[: d - k] @ final).reshape(-1, k, d), reverse=True)[1]
    lower = jnp.tril(jnp.concatenate([rest.reshape(-1, d), bottom]))
    return lower + jnp.tril(lower, -1).T
