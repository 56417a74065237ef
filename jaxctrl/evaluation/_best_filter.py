"""Minimising the total cost of a fixed filter over a run's disturbances, with a certified gap."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import divide, norm, precise, select
from .._signals import PAGE
from .._stages import QuadraticStage
from ..controllers._drc import DRC, Filter, PagedLoop
from ..domains._domain import Unconstrained
from ..domains._metrics import Factored, factor
from ..learners._learner import AffineLoss
from ._task import Task

Matrix = Float[Array, "d d"]

_CHAPTER = 8  # Pages whose noise is drawn together.


class Problem(NamedTuple):
    """Find the best filter of `family`, whose model is the task's plant, for the first `horizon` steps."""

    task: Task
    family: DRC
    key: Array
    horizon: Int[Array, ""]


class _Expansion(NamedTuple):
    """The total cost near a filter. `bound` is sum H'WH, which is the Hessian if the cost is quadratic."""

    value: Float[Array, ""]
    gradient: Float[Array, " d"]
    bound: Matrix | None
    hessian: Matrix | None


def _expand(problem: Problem, steps: int, z: Float[Array, " d"], curvature: bool) -> _Expansion:
    """One pass over the run, in constant memory."""
    task, family, key, horizon = problem
    plant: Any = task.plant
    paged, cost = PagedLoop(family, plant), task.cost.schedule(plant.dy, plant.du, plant.dtype)

    def page(carry: Any, inputs: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (state, regressors, total), (times, w, e) = carry, inputs
        state, natural, signals = paged.natural(state, w, e, times)
        regressors, H = paged.filtered(regressors, signals)
        H, costs = H.swapaxes(1, 2).reshape(*natural.shape, -1), cost.over(times)
        counted = (times < horizon).astype(z.dtype)
        v, H = natural + H @ z, counted[:, None, None] * H
        values, slopes = jax.vmap(lambda cost, v: jax.value_and_grad(cost)(v))(costs, v)
        bound = hessian = None
        if curvature:
            rows = jax.vmap(AffineLoss.whitened)(AffineLoss(costs, natural, H))
            bound = jnp.tensordot(rows, rows, ((0, 1), (0, 1)))
            if not isinstance(costs, QuadraticStage):
                bent = jax.vmap(lambda cost, v: jax.hessian(cost)(v))(costs, v) @ H
                hessian = jnp.tensordot(H, bent, ((0, 1), (0, 1)))
        part = _Expansion(counted @ values, jnp.tensordot(slopes, H, 2), bound, hessian)
        return (state, regressors, jax.tree.map(jnp.add, total, part)), None

    square = jnp.zeros((len(z), len(z)), z.dtype) if curvature else None
    zero = _Expansion(z[0] * 0, z * 0, square, None if isinstance(cost.stages, QuadraticStage) else square)
    pages = min(_CHAPTER, math.ceil(steps / PAGE))

    def chapter(carry: Any, first_page: Array) -> tuple[Any, None]:
        state, regressors, levels, total = carry
        *inputs, levels = task.draw(key, first_page, pages, levels)
        # Summing in two levels keeps long float32 runs accurate.
        state, regressors, part = lax.scan(page, (state, regressors, zero), tuple(inputs))[0]
        return (state, regressors, (levels[0][-1], levels[1][-1]), jax.tree.map(jnp.add, total, part)), None

    joint = jnp.concatenate([plant.x0, family.nominal.init().s])
    start = joint, family.rested_regressors(), task.rested_levels(), zero
    return lax.scan(jax.checkpoint(chapter), start, jnp.arange(0, math.ceil(steps / PAGE), pages, jnp.int32))[0][3]


class _Search(NamedTuple):
    z: Float[Array, " d"]
    at: _Expansion
    gap: Float[Array, ""]
    damping: Float[Array, ""]
    multiplier: Float[Array, " d"]
    misses: Int[Array, ""]
    rounds: Int[Array, ""]


def _search(problem: Problem, steps: int) -> tuple[Filter, Float[Array, ""], Factored]:
    """Damped Newton steps, each a projection in the Hessian's metric. Also returns the undamped metric."""
    domain, shape, dtype = problem.family.domain, problem.family.shape, problem.task.plant.dtype
    eps, free = jnp.finfo(dtype).eps, isinstance(domain, Unconstrained)
    start = domain.nearest(jnp.zeros(shape, dtype)).point.ravel()
    first = _expand(problem, steps, start, True)
    bound: Any = first.bound
    quadratic = first.hessian is None

    # Along a direction that no signal excites, the ridge picks a small filter.
    scales = jnp.where(jnp.diag(bound) > 0, jnp.diag(bound), 1)
    least = 64 * eps if dtype == jnp.float64 else 8 * eps
    inverse_bound = factor(bound + least * jnp.diag(scales))
    if not free:
        size = jnp.trace(bound) + divide(norm(first.gradient), domain.diameter(shape).astype(dtype))
        scales, least = jnp.full_like(scales, jnp.where(size > 0, size, 1)), max(1e-12, eps)

    def metric(at: _Expansion, damping: Array | float) -> Factored:
        if at.hessian is None:
            return factor(bound + damping * jnp.diag(scales))
        return factor(at.hessian + damping * bound + jnp.maximum(1e-3 * jnp.minimum(damping, 1), least) * jnp.diag(scales))

    def expand(z: Array) -> _Expansion:
        if not quadratic:
            return _expand(problem, steps, z, True)._replace(bound=None)
        gradient = first.gradient + bound @ (z - start)
        return _Expansion(first.value + (first.gradient + gradient) @ (z - start) / 2, gradient, None, None)

    def gap_of(z: Array, at: _Expansion) -> Array:
        gap = at.gradient @ z + domain.support(-at.gradient.reshape(shape))
        if problem.task.cost.strongly_convex:
            gap = jnp.minimum(gap, jnp.sum(inverse_bound.whiten(at.gradient) ** 2) / 2)
        return jnp.maximum(gap, 0)

    def step(last: _Search) -> _Search:
        local = metric(last.at, last.damping)
        point, report = domain.nearest((last.z - local.solve(last.at.gradient)).reshape(shape), local, last.multiplier)
        z = point.ravel()
        at = expand(z)
        gap, noise = gap_of(z, at), 16 * eps * abs(first.value)
        better = (at.value < last.at.value - noise) | ((at.value <= last.at.value + noise) & (gap < last.gap))
        kept = select(better, (z, at, gap), (last.z, last.at, last.gap))
        damping = jnp.maximum(last.damping * jnp.where(better, 0.1, 10).astype(dtype), least)
        return _Search(*kept, damping, report.multiplier, jnp.where(better, 0, last.misses + 1), last.rounds + 1)

    def unfinished(last: _Search) -> Array:
        close = last.gap <= (1e-11 if dtype == jnp.float64 else 1e-7) * abs(last.at.value)
        return ~close & jnp.isfinite(last.gap) & (last.misses < (3 if quadratic else 12)) & (last.rounds < 80)

    damping = jnp.asarray(1.0 if not quadratic else least if free else 1e-3, dtype)
    origin = first._replace(bound=None)
    begin = _Search(start, origin, gap_of(start, origin), damping, 0 * start, jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(unfinished, step, begin)
    return end.z.reshape(shape), end.gap, metric(end.at, least)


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
