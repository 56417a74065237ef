"""The best fixed point for a sum of affine losses, with a certified gap."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import divide, norm, select
from .._linalg import transposed
from .._stages import QuadraticStage
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import Factored, factor
from ._learner import AffineLoss, Params

Matrix = Float[Array, "d d"]


class Expansion(NamedTuple):
    """The total loss near a point. `bound` is sum H'WH, which is the Hessian if the cost is quadratic."""

    value: Float[Array, ""]
    gradient: Float[Array, " d"]
    bound: Matrix | None
    hessian: Matrix | None


def expand_losses(
    losses: AffineLoss, counted: Float[Array, " n"], z: Float[Array, " d"], curvature: bool, skipped: int = 0
) -> Expansion:
    """The sum of a stack of losses, each counted once or not at all. `bound` lacks its first `skipped` rows."""
    costs, v, H = losses.cost, losses.offset + losses.matrix @ z, counted[:, None, None] * losses.matrix
    values, slopes = jax.vmap(lambda cost, v: jax.value_and_grad(cost)(v))(costs, v)
    gram = lambda left, right: transposed(left.reshape(-1, left.shape[-1])) @ right.reshape(-1, len(z))
    bound = hessian = None
    if curvature:
        rows = jax.vmap(AffineLoss.whitened)(AffineLoss(costs, v, H))
        bound = gram(rows[..., skipped:], rows)
        if not isinstance(costs, QuadraticStage):
            hessian = gram(H, jax.vmap(lambda cost, v: jax.hessian(cost)(v))(costs, v) @ H)
    return Expansion(counted @ values, slopes.ravel() @ H.reshape(-1, len(z)), bound, hessian)


class _Search(NamedTuple):
    z: Float[Array, " d"]
    at: Expansion
    gap: Float[Array, ""]
    damping: Float[Array, ""]
    multiplier: Float[Array, " d"]
    misses: Int[Array, ""]
    rounds: Int[Array, ""]


def minimise(
    total: Callable[[Float[Array, " d"]], Expansion], domain: Domain, like: Params, strongly_convex: bool
) -> tuple[Params, Float[Array, ""], Factored]:
    """Damped Newton steps, each a projection in the Hessian's metric. Returns the minimiser, a bound on
    how much lower the minimum can be, and the undamped metric."""
    shape, dtype = like.shape, like.dtype
    eps, free = float(jnp.finfo(dtype).eps), isinstance(domain, Unconstrained)
    start = domain.nearest(jnp.zeros(shape, dtype)).point.ravel()
    first = total(start)
    bound: Any = first.bound
    quadratic = first.hessian is None

    # Along a direction that no signal excites, the ridge picks a small filter.
    scales = jnp.where(jnp.diag(bound) > 0, jnp.diag(bound), 1)
    least = 64 * eps if dtype == jnp.float64 else 8 * eps
    inverse_bound = factor(bound + least * jnp.diag(scales))
    if not free:
        size = jnp.trace(bound) + divide(norm(first.gradient), domain.diameter(shape).astype(dtype))
        scales, least = jnp.full_like(scales, jnp.where(size > 0, size, 1)), max(1e-12, eps)

    def metric(at: Expansion, damping: Array | float) -> Factored:
        if at.hessian is None:
            return factor(bound + damping * jnp.diag(scales))
        return factor(
            at.hessian + damping * bound + jnp.maximum(1e-3 * jnp.minimum(damping, 1), least) * jnp.diag(scales)
        )

    def expand(z: Array) -> Expansion:
        if not quadratic:
            return total(z)._replace(bound=None)
        gradient = first.gradient + bound @ (z - start)
        return Expansion(first.value + (first.gradient + gradient) @ (z - start) / 2, gradient, None, None)

    def gap_of(z: Array, at: Expansion) -> Array:
        gap = at.gradient @ z + domain.support(-at.gradient.reshape(shape))
        if strongly_convex:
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
    if quadratic:  # Where the unconstrained minimiser is allowed, it is usually the answer already.
        z = start - inverse_bound.solve(first.gradient)
        at = expand(z)
        allowed = ~domain.may_exclude(z.reshape(shape)) & (at.value < first.value)
        begin = select(allowed, begin._replace(z=z, at=at, gap=gap_of(z, at)), begin)
    end = lax.while_loop(unfinished, step, begin)
    return end.z.reshape(shape), end.gap, metric(end.at, least)
