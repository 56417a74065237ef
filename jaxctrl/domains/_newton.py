"""Projection in a metric Lam = S'S = (V'V)^-1, by semismooth Newton steps on the normal map.

Any x splits into a member p = clip(x) and a normal y = sigma (x - p). The pair solves the problem
when the residual S (p - point) + V y vanishes, and the residual's length bounds the distance to the
solution.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._backend import Packed, WithDerivative, inverse, kept, pack, per_lane, precise, select, solve
from ..core._arrays import divide, norm
from ..core._linalg import Scalar, Vector, identity_like
from ._convex_set import ConvexSet, Jacobian
from ._metrics import Diagonal, Factor, Factored

_FIRST_STEPS = 30
_RESCUE_STEPS = 60
_HALVINGS = 10


class ProjectionReport(NamedTuple):
    """How a projection went.

    Attributes:
        converged: Whether it met its tolerance.
        active: Whether the point was outside.
        iterations: The number of Newton steps.
        certificate: A bound on the distance to the exact projection, in the metric.
        multiplier: metric @ (point - projection), flattened.
    """

    converged: Bool[Array, ""]
    active: Bool[Array, ""]
    iterations: Int[Array, ""]
    certificate: Float[Array, ""]
    multiplier: Vector

    @staticmethod
    def exact(
        point: Array, projection: Array, metric: Diagonal | None = None
    ) -> "ProjectionReport":
        """The report of a projection in closed form."""
        moved = (point - projection).ravel()
        multiplier = moved if metric is None else metric.weights * moved
        certificate = jnp.zeros((), point.dtype)
        return ProjectionReport(
            jnp.bool_(True), (abs(moved) > 0).any(), jnp.int32(0), certificate, multiplier
        )


class _Iterate(NamedTuple):
    p: Vector
    y: Vector
    error: Float[Array, ""]
    converged: Bool[Array, ""]


class _Trial(NamedTuple):
    iterate: _Iterate
    sigma: Float[Array, ""]
    residual: Vector
    clipped: PyTree


def _balance(scale: Array, p: Vector, y: Vector) -> Float[Array, ""]:
    """The sigma that gives the member and the normal comparable weight."""
    squares = jnp.stack([y @ y, p @ p])
    ratio = jnp.sqrt(divide(jnp.sqrt(squares[0]), scale * jnp.sqrt(squares[1])))
    return scale * jnp.where(squares[0] > 0, jnp.clip(ratio, 0.01, 1), 0.1)


def _newton_matrix(St: Factor, Vt: Factor, sigma: Array, jacobian: Jacobian) -> Factor:
    """From the transposes of S and V, so that it is built in LAPACK's layout."""
    return (jacobian.times(St - sigma * Vt) + sigma * Vt).T


class _Progress(NamedTuple):
    current: _Trial
    best: _Iterate
    steps: Int[Array, ""]


def _newton(
    domain: ConvexSet,
    S: Factor,
    V: Factor,
    point: Array,
    p: Vector,
    y: Vector,
    tolerance: Scalar,
    first: Bool[Array, ""],
) -> _Progress:
    """Newton steps from the member p and the normal y. The `first` attempt is the bolder."""
    most_steps = jnp.where(first, _FIRST_STEPS, _RESCUE_STEPS)
    boldness = jnp.where(first, 3, 1).astype(S.dtype)
    target = point.ravel()
    scale = norm(S) / norm(V)
    St = S.T
    Vt = V.T
    round_off = 4 * jnp.finfo(S.dtype).eps * norm(S) / len(S) ** 0.5

    def evaluate(x: Vector, sigma: Scalar) -> _Trial:
        member, clipped = domain.clip(x.reshape(point.shape))
        p = member.ravel()
        y = sigma * (x - p)
        distance = (p - target) @ St
        residual = distance + y @ Vt
        error, moved, size = norm(jnp.stack([residual, distance, x]), axis=1)
        goal = jnp.maximum(tolerance * moved, round_off * size)
        return _Trial(_Iterate(p, y, error, error <= goal), sigma, residual, clipped)

    def step(progress: _Progress) -> _Progress:
        current = progress.current
        p, y, error, _ = current.iterate
        jacobian = domain.jacobian(current.clipped)
        matrix = _newton_matrix(St, Vt, current.sigma, jacobian)
        dx = -solve(matrix, current.residual[:, None])[:, 0]
        dp = jacobian.times(dx)
        # The same pair and the same step, under a new sigma.
        sigma = boldness * _balance(scale, p, y)
        start = p + y / sigma
        direction = dp + current.sigma / sigma * (dx - dp)

        def rejected(search: tuple[Scalar, _Trial]) -> Bool[Array, ""]:
            length, trial = search
            return (length > 2.0**-_HALVINGS) & (trial.iterate.error > (1 - 1e-4 * length) * error)

        def halve(search: tuple[Scalar, _Trial]) -> tuple[Scalar, _Trial]:
            length = search[0] / 2
            return length, evaluate(start + length * direction, sigma)

        # The last trial is taken even if it is worse: that is how kinks are crossed.
        _, trial = lax.while_loop(rejected, halve, (jnp.full((), 2, S.dtype), current))
        better = trial.iterate.converged | (trial.iterate.error < progress.best.error)
        return _Progress(trial, select(better, trial.iterate, progress.best), progress.steps + 1)

    def unfinished(progress: _Progress) -> Bool[Array, ""]:
        hopeful = (progress.steps < most_steps) & jnp.isfinite(progress.current.iterate.error)
        return hopeful & ~progress.best.converged

    sigma = boldness * _balance(scale, p, y)
    origin = evaluate(p + y / sigma, sigma)
    return lax.while_loop(unfinished, step, _Progress(origin, origin.iterate, jnp.int32(0)))


class _Attempt(NamedTuple):
    """One run of Newton steps, on Lam + ridge I."""

    number: Int[Array, ""]
    ridge: Float[Array, ""]
    p: Vector
    y: Vector
    best: _Iterate
    steps: Int[Array, ""]
    finished: Bool[Array, ""]


def _solve(
    domain: ConvexSet, metric: Factored, point: Array, hint: Vector
) -> tuple[Array, ProjectionReport]:
    """Newton steps on the problem itself; failing that, on a sequence of ever less regularised
    ones.
    """
    S = metric.root()
    V = metric.V.T
    dtype = point.dtype
    target = point.ravel()
    tolerance = jnp.asarray(1e-9 if dtype == jnp.float64 else 1e-4, dtype)

    def regularised(ridge: Array) -> tuple[Factor, Factor]:
        upper = jnp.linalg.qr(jnp.concatenate([S, jnp.sqrt(ridge) * identity_like(S)]), mode="r")
        return upper, inverse(upper).T

    def attempt(last: _Attempt) -> _Attempt:
        first = last.number == 0
        exact = last.ridge == 0
        S_now, V_now = lax.cond(exact, lambda _: (S, V), regularised, last.ridge)
        goal = jnp.where(exact, tolerance, 1e-2)
        _, found, steps = _newton(domain, S_now, V_now, point, last.p, last.y, goal, first)
        improved = exact & (found.converged | (found.error < last.best.error))
        best = select(first | improved, found, last.best)
        ridge = jnp.where(first, jnp.sum(S * S) / 100, last.ridge / 10)
        ridge = jnp.where(ridge * jnp.sum(V * V) > 1, ridge, 0)
        p, y = select(first, (target, jnp.zeros_like(target)), (found.p, found.y))
        finished = best.converged | ~jnp.isfinite(found.error) | (exact & ~first)
        return _Attempt(last.number + 1, ridge, p, y, best, last.steps + steps, finished)

    zero = jnp.zeros((), dtype)
    blank = _Iterate(target, hint, zero, jnp.bool_(False))
    start = _Attempt(jnp.int32(0), zero, target, hint, blank, jnp.int32(0), jnp.bool_(False))
    end = lax.while_loop(lambda last: ~last.finished, attempt, start)
    p, y, error, converged = end.best
    # Far enough outside, round-off in x swamps the set itself.
    x = p + y / _balance(norm(S) / norm(V), p, y)
    swamped = jnp.finfo(dtype).eps * norm(x) > 1e-2 * domain.diameter(point.shape).astype(dtype)
    return p.reshape(point.shape), ProjectionReport(
        converged & ~swamped, jnp.bool_(True), end.steps, error, y
    )


@precise
def _solve_if_outside(
    packed: Packed[ConvexSet], metric: Factored, point: Array, hint: Vector
) -> tuple[Array, ProjectionReport]:
    domain = packed.unpack()
    outside = (domain.clip(point)[0] != point).any() & jnp.isfinite(point).all()
    inside = point, ProjectionReport.exact(point, point)
    return lax.cond(outside, lambda: _solve(domain, metric, point, hint), lambda: inside)


@WithDerivative
def project_weighted(
    domain: ConvexSet, metric: Factored, point: Array, hint: Vector
) -> tuple[Array, ProjectionReport]:
    return per_lane(_solve_if_outside)(pack(domain), metric, point, hint)


@project_weighted.defjvp
def _implicit_rule(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """Differentiate the optimality condition p - point + V'V y = 0, not the iterations."""
    domain, metric, point, _ = primals
    d_domain, d_metric, d_point, _ = tangents
    projection, report = kept(project_weighted(*primals))
    S = metric.root()
    V = metric.V.T
    dV = d_metric.V.T
    p = projection.ravel()
    y = report.multiplier
    sigma = lax.stop_gradient(_balance(norm(S) / norm(V), p, y))
    clipped = domain.clip((p + y / sigma).reshape(point.shape))[1]
    jacobian = domain.jacobian(clipped)
    drift = domain.drift(clipped, d_domain)
    forcing = S @ (d_point.ravel() - (V @ y) @ dV) - dV @ y - (S - sigma * V) @ drift
    dx = inverse(_newton_matrix(S.T, V.T, sigma, jacobian)) @ forcing
    dp = jnp.where(report.active, jacobian.times(dx) + drift, d_point.ravel())
    dy = jnp.where(report.active, sigma * (dx - dp), 0)
    none = np.zeros((), jax.dtypes.float0)
    d_report = ProjectionReport(none, none, none, jnp.zeros_like(report.certificate), dy)  # pyright: ignore
    return (projection, report), (dp.reshape(point.shape), d_report)
