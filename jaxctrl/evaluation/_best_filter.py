"""Minimising the total cost of a fixed filter over a run's disturbances, with a certified gap."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._compiled import precise
from .._signals import PAGE
from .._stages import QuadraticStage, weigh
from ..controllers._drc import DRC, Filter, PagedLoop
from ..domains._metrics import Factored
from ..learners._learner import AffineLoss
from ..learners._offline import Expansion, expand_losses, minimise
from ._task import Task, scan_pages

_CHAPTER = 8  # Pages whose noise is drawn together.


class Problem(NamedTuple):
    """Find the best filter of `family`, whose model is the task's plant, for the first `horizon` steps."""

    task: Task
    family: DRC
    key: Array
    horizon: Int[Array, ""]


def _expand(problem: Problem, steps: int, z: Float[Array, " d"], curvature: bool) -> Expansion:
    """One pass over the run, in constant memory."""
    task, family, key, horizon = problem
    plant = task.plant
    paged, cost = PagedLoop(family, plant), task.cost.schedule(plant.dy, plant.du, plant.dtype)
    # If the weights are constant and the features are plain lags, the last lag's rows determine the whole `bound`.
    shifts = curvature and family.features.basis is None and len(cost.stages.root) == 1
    skipped = len(z) - len(z) // family.shape[0] if shifts else 0

    def page(carry: Any, inputs: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (state, regressors, total), (times, w, e) = carry, inputs
        state, natural, signals = paged.natural(state, w, e, times)
        regressors, H = paged.filtered(regressors, signals)
        losses = AffineLoss(cost.over(times), natural, H.reshape(*natural.shape, -1))
        part = expand_losses(losses, (times < horizon).astype(z.dtype), z, curvature, skipped)
        last = jnp.where((times == horizon - 1).any(), losses.matrix[(horizon - 1) % PAGE], 0) if shifts else None
        return (state, regressors, jax.tree.map(jnp.add, total, (part, last))), None

    square = jnp.zeros((len(z), len(z)), z.dtype) if curvature else None
    bound = None if square is None else square[skipped:]
    nothing = Expansion(z[0] * 0, z * 0, bound, None if isinstance(cost.stages, QuadraticStage) else square)
    zero = nothing, jnp.zeros((plant.dy + plant.du, len(z)), z.dtype) if shifts else None
    pages = min(_CHAPTER, math.ceil(steps / PAGE))

    def chapter(carry: Any, first_page: Array) -> tuple[Any, None]:
        state, regressors, levels, total = carry
        times, w, e, levels = task.draw(key, first_page, pages, levels)
        # Summing in two levels keeps long float32 runs accurate.
        state, regressors, part = scan_pages(page, (state, regressors, zero), (times, w, e))[0]
        return (state, regressors, (levels[0][-1], levels[1][-1]), jax.tree.map(jnp.add, total, part)), None

    joint = jnp.concatenate([plant.x0, family.nominal.init().s])
    start = joint, family.rested_regressors(), task.rested_levels(), zero
    firsts = jnp.arange(0, math.ceil(steps / PAGE), pages, jnp.int32)
    total, last = lax.scan(jax.checkpoint(chapter), start, firsts)[0][3]
    if last is None or total.bound is None:
        return total
    return total._replace(bound=_from_last_lag(total.bound, weigh(cost.stages.root[0], last)))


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


def _search(problem: Problem, steps: int) -> tuple[Filter, Float[Array, ""], Factored]:
    like = jnp.zeros(problem.family.shape, problem.task.plant.dtype)
    total = lambda z: _expand(problem, steps, z, True)
    return minimise(total, problem.family.domain, like, problem.task.cost.strongly_convex)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def best_filter(problem: Problem, steps: int) -> tuple[Filter, Float[Array, ""]]:
    """The best filter, and a bound on how much less any filter of the class can cost. `steps` >= horizon."""
    return _search(problem, steps)[:2]


@best_filter.defjvp
@precise
def _implicit_rule(steps: int, primals: tuple[Problem], tangents: tuple[Problem]) -> Any:
    """The optimum is a fixed point of an exact projected Newton step, which forgets its starting error."""
    best, gap, metric = _search(lax.stop_gradient(primals[0]), steps)

    def newton_step(problem: Problem) -> Filter:
        gradient = _expand(problem, steps, best.ravel(), False).gradient
        return problem.family.domain.nearest(best - metric.solve(gradient).reshape(best.shape), metric).point

    return (best, gap), (jax.jvp(newton_step, primals, tangents)[1], jnp.zeros_like(gap))
