"""Projection in a metric Lam = S'S = (V'V)^-1, by semismooth Newton steps on the normal map.

Any x splits into a member p = clip(x) and a normal y = sigma (x - p). The pair solves the problem when the
residual S (p - point) + V y vanishes, and the residual's length bounds the distance to the solution.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arrays import divide, norm, select
from .._compiled import precise
from .._lanes import kept, only_where
from .._linalg import identity_like, inverse, solve
from .._primitives import WithDerivative
from ._metrics import Diagonal, Factor, Factored

if TYPE_CHECKING:
    from ._domain import Domain

Vector = Float[Array, " d"]

_FIRST_STEPS, _RESCUE_STEPS, _HALVINGS = 30, 60, 10


class ProjectionReport(NamedTuple):
    """`certificate` bounds the distance to the exact projection, in the metric."""

    converged: Bool[Array, ""]
    active: Bool[Array, ""]
    iterations: Int[Array, ""]
    certificate: Float[Array, ""]
    multiplier: Vector  # metric @ (point - projection)

    @staticmethod
    def exact(point: Array, projection: Array, metric: Diagonal | None = None) -> "ProjectionReport":
        """The report of a projection in closed form."""
        moved = (point - projection).ravel()
        multiplier = moved if metric is None else metric.weights * moved
        certificate = jnp.zeros((), point.dtype)
        return ProjectionReport(jnp.bool_(True), (abs(moved) > 0).any(), jnp.int32(0), certificate, multiplier)


class Jacobian(NamedTuple):
    """The symmetric matrix blockdiag(blocks) - normal normal'."""

    blocks: Float[Array, "count k k"]
    normal: Vector

    @staticmethod
    def diagonal(entries: Vector) -> "Jacobian":
        return Jacobian(entries[:, None, None], jnp.zeros_like(entries))

    @precise
    def times(self, array: Float[Array, "d *columns"]) -> Float[Array, "d *columns"]:
        columns = array.reshape(len(array), -1)
        product = (self.blocks @ columns.reshape(*self.blocks.shape[:2], -1)).reshape(columns.shape)
        return (product - jnp.outer(self.normal, self.normal @ columns)).reshape(array.shape)


class _Iterate(NamedTuple):
    p: Vector
    y: Vector
    error: Float[Array, ""]
    converged: Bool[Array, ""]


class _Trial(NamedTuple):
    iterate: _Iterate
    sigma: Float[Array, ""]
    residual: Vector
    clipped: Any


def _balance(scale: Array, p: Vector, y: Vector) -> Float[Array, ""]:
    """The sigma that gives the member and the normal comparable weight."""
    squares = jnp.stack([y @ y, p @ p])
    ratio = jnp.sqrt(divide(jnp.sqrt(squares[0]), scale * jnp.sqrt(squares[1])))
    return scale * jnp.where(squares[0] > 0, jnp.clip(ratio, 0.01, 1), 0.1)


def _newton_matrix(St: Factor, Vt: Factor, sigma: Array, jacobian: Jacobian) -> Factor:
    """From the transposes of S and V, so that it is built in LAPACK's layout."""
    return (jacobian.times(St - sigma * Vt) + sigma * Vt).T


def _newton(
    domain: "Domain", S: Factor, V: Factor, point: Array, p: Vector, y: Vector, tolerance: Array, first: Array
) -> tuple[_Iterate, Int[Array, ""]]:
    """The best iterate on the way from (p, y), and the number of steps. The `first` attempt is the bolder."""
    limit, boldness = jnp.where(first, _FIRST_STEPS, _RESCUE_STEPS), jnp.where(first, 3, 1).astype(S.dtype)
    target, scale, St, Vt = point.ravel(), norm(S) / norm(V), S.T, V.T
    round_off = 4 * jnp.finfo(S.dtype).eps * norm(S) / len(S) ** 0.5

    def evaluate(x: Vector, sigma: Array) -> _Trial:
        p, clipped = domain.clip(x.reshape(point.shape))
        p = p.ravel()
        y, distance = sigma * (x - p), (p - target) @ St
        residual = distance + y @ Vt
        lengths = norm(jnp.stack([residual, distance, x]), axis=1)
        goal = jnp.maximum(tolerance * lengths[1], round_off * lengths[2])
        return _Trial(_Iterate(p, y, lengths[0], lengths[0] <= goal), sigma, residual, clipped)

    def step(state: tuple[_Trial, _Iterate, Array]) -> tuple[_Trial, _Iterate, Array]:
        current, best, count = state
        p, y, error, _ = current.iterate
        jacobian = domain.jacobian(current.clipped)
        dx = -solve(_newton_matrix(St, Vt, current.sigma, jacobian), current.residual[:, None])[:, 0]
        dp, sigma = jacobian.times(dx), boldness * _balance(scale, p, y)
        start, direction = p + y / sigma, dp + current.sigma / sigma * (dx - dp)

        def rejected(search: tuple[Array, _Trial]) -> Array:
            length, trial = search
            return (length > 2.0**-_HALVINGS) & (trial.iterate.error > (1 - 1e-4 * length) * error)

        # The last trial is taken even if it is worse: that is how kinks are crossed.
        halve = lambda search: (search[0] / 2, evaluate(start + search[0] / 2 * direction, sigma))
        trial = lax.while_loop(rejected, halve, (jnp.full((), 2, S.dtype), current))[1]
        better = trial.iterate.converged | (trial.iterate.error < best.error)
        return trial, select(better, trial.iterate, best), count + 1

    def unfinished(state: tuple[_Trial, _Iterate, Array]) -> Array:
        return (state[2] < limit) & ~state[1].converged & jnp.isfinite(state[0].iterate.error)

    sigma = boldness * _balance(scale, p, y)
    origin = evaluate(p + y / sigma, sigma)
    return lax.while_loop(unfinished, step, (origin, origin.iterate, jnp.int32(0)))[1:]


class _Attempt(NamedTuple):
    """One run of Newton steps, on Lam + ridge I."""

    number: Int[Array, ""]
    ridge: Float[Array, ""]
    p: Vector
    y: Vector
    best: _Iterate
    steps: Int[Array, ""]
    finished: Bool[Array, ""]


def _solve(domain: "Domain", metric: Factored, point: Array, hint: Vector) -> tuple[Array, ProjectionReport]:
    """Newton steps on the problem itself; failing that, on a sequence of ever less regularised ones."""
    S, V, dtype, target = metric.root(), metric.V.T, point.dtype, point.ravel()
    tolerance = jnp.asarray(1e-9 if dtype == jnp.float64 else 1e-4, dtype)

    def regularised(ridge: Array) -> tuple[Factor, Factor]:
        upper = jnp.linalg.qr(jnp.concatenate([S, jnp.sqrt(ridge) * identity_like(S)]), mode="r")
        return upper, inverse(upper).T

    def attempt(last: _Attempt) -> _Attempt:
        first, exact = last.number == 0, last.ridge == 0
        S_now, V_now = lax.cond(exact, lambda _: (S, V), regularised, last.ridge)
        found, steps = _newton(domain, S_now, V_now, point, last.p, last.y, jnp.where(exact, tolerance, 1e-2), first)
        best = select(first | (exact & (found.converged | (found.error < last.best.error))), found, last.best)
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
    return p.reshape(point.shape), ProjectionReport(converged & ~swamped, jnp.bool_(True), end.steps, error, y)


@WithDerivative
def project_weighted(domain: "Domain", metric: Factored, point: Array, hint: Vector) -> tuple[Array, ProjectionReport]:
    outside = (domain.clip(point)[0] != point).any() & jnp.isfinite(point).all()
    inside = point, ProjectionReport.exact(point, point)
    return only_where(outside, _solve, inside, domain, metric, point, jnp.where(outside, hint, 0))


@project_weighted.defjvp
def _implicit_rule(primals: Any, tangents: Any) -> Any:
    """Differentiate the optimality condition p - point + V'V y = 0, not the iterations."""
    domain, metric, point, _ = primals
    d_domain, d_metric, d_point, _ = tangents
    projection, report = kept(project_weighted(*primals))
    S, V, dV = metric.root(), metric.V.T, d_metric.V.T
    p, y = projection.ravel(), report.multiplier
    sigma = lax.stop_gradient(_balance(norm(S) / norm(V), p, y))
    clipped = domain.clip((p + y / sigma).reshape(point.shape))[1]
    jacobian, drift = domain.jacobian(clipped), domain.drift(clipped, d_domain)
    forcing = S @ (d_point.ravel() - (V @ y) @ dV) - dV @ y - (S - sigma * V) @ drift
    dx = inverse(_newton_matrix(S.T, V.T, sigma, jacobian)) @ forcing
    dp = jnp.where(report.active, jacobian.times(dx) + drift, d_point.ravel())
    dy = jnp.where(report.active, sigma * (dx - dp), 0)
    none = np.zeros((), jax.dtypes.float0)
    d_report = ProjectionReport(none, none, none, jnp.zeros_like(report.certificate), dy)  # pyright: ignore
    return (projection, report), (dp.reshape(point.shape), d_report)
