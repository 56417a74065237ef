"""What a convex set must supply, and the projections built from that."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._arrays import Values, as_array, as_numpy, is_traced
from .._compiled import compiled, precise
from .._lanes import if_any_lane
from .._linalg import check_symmetric, symmetric
from .._primitives import WithDerivative, in_float64
from ._metrics import Diagonal, Metric, check_dense, factor
from ._newton import Jacobian, ProjectionReport, project_weighted

Point = Float[Array, "*shape"]


class Projection(NamedTuple):
    point: Point
    report: ProjectionReport


class Domain(eqx.Module):
    """A closed convex set. A subclass gives the Euclidean projection and its Jacobian, and gets the rest."""

    @abc.abstractmethod
    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        """A cheap test that is true for every point outside, and false for NaN."""

    @abc.abstractmethod
    def clip(self, point: Point) -> tuple[Point, Any]:
        """The Euclidean projection, and whatever `jacobian` and `drift` need to know of it."""

    @abc.abstractmethod
    def jacobian(self, clipped: Any) -> Jacobian:
        """The derivative of `clip` with respect to the flattened point."""

    @abc.abstractmethod
    def drift(self, clipped: Any, change: Any) -> Float[Array, " d"]:
        """The derivative of `clip` along `change`, a tangent of this module."""

    @abc.abstractmethod
    def support(self, direction: Point) -> Float[Array, ""]:
        """The largest inner product of the direction with a member."""

    @abc.abstractmethod
    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        """The largest Euclidean distance between members."""

    def inradius(self, shape: tuple[int, ...]) -> Array | float:
        """The radius of a Euclidean ball about zero that lies inside, which makes for the cheapest test."""
        return 0.0

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse points of a shape that this set cannot hold."""

    def nearest_diagonal(self, point: Point, weights: Float[Array, " d"]) -> Point | None:
        """The projection in a diagonal metric, if it needs no dense solve."""
        return None

    @precise
    def nearest(self, point: Point, metric: Metric | None = None, hint: Array | None = None) -> Projection:
        """`project` for learners: no checks, and free when the point is inside in every lane.

        `hint` is the multiplier of an earlier report, as a warm start.
        """
        outside = self.may_exclude(point)
        inside = Projection(point, ProjectionReport.exact(point, point))

        def solve() -> Projection:
            if metric is None:
                result = _clip(self, point)
            elif not isinstance(metric, Diagonal) or (result := self.nearest_diagonal(point, metric.weights)) is None:
                warm = jnp.zeros(point.size, point.dtype) if hint is None else lax.stop_gradient(hint)
                return Projection(*project_weighted(self, metric.factored(), point, warm))
            return Projection(result, ProjectionReport.exact(point, result, metric))

        return if_any_lane(outside, solve, inside)

    def project(self, point: Values, metric: Values | None = None) -> Projection:
        """The member nearest to `point` in the norm x' metric x, and a `ProjectionReport`.

        `metric` is a positive definite matrix over `point.ravel()`, its diagonal, or None for the identity.
        """
        point = as_array(point, "point")
        self.check(point.shape)
        if metric is not None:
            metric = _as_metric(metric, point.size)
        return in_float64(_project, point.dtype, self, point, metric)


class Unconstrained(Domain):
    """The whole space."""

    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        return jnp.bool_(False)

    def clip(self, point: Point) -> tuple[Point, Any]:
        return point, point

    def jacobian(self, clipped: Any) -> Jacobian:
        return Jacobian.diagonal(jnp.ones_like(clipped).ravel())

    def drift(self, clipped: Any, change: Any) -> Float[Array, " d"]:
        return jnp.zeros_like(clipped).ravel()

    def support(self, direction: Point) -> Float[Array, ""]:
        return jnp.full((), jnp.inf, direction.dtype)

    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        return jnp.asarray(jnp.inf)

    def nearest(self, point: Point, metric: Metric | None = None, hint: Array | None = None) -> Projection:
        return Projection(point, ProjectionReport.exact(point, point))


@compiled
def _project(domain: Domain, point: Point, metric: Array | None) -> Projection:
    if metric is None:
        return domain.nearest(point)
    return domain.nearest(point, Diagonal(metric) if metric.ndim == 1 else factor(symmetric(metric)))


def _as_metric(value: Values, size: int) -> Any:
    # A NumPy metric keeps its float64 digits: rounding an ill-conditioned one would move the answer.
    metric: Any = as_array(value, "metric") if is_traced(value) else as_numpy(value, "metric")
    if metric.shape not in ((size,), (size, size)):
        raise ValueError(f"metric must have shape ({size}, {size}) or ({size},), but has shape {metric.shape}")
    if metric.ndim == 2:
        check_dense(size, "metric", "pass its diagonal")
        check_symmetric(metric, "metric", semidefinite=True)
    if not is_traced(metric) and ((np.diag(metric) if metric.ndim == 2 else metric) <= 0).any():
        raise ValueError("metric must be positive definite, but its diagonal is not positive")
    return metric


@WithDerivative
def _clip(domain: Domain, point: Point) -> Point:
    return domain.clip(point)[0]


@_clip.defjvp
def _clip_rule(primals: tuple[Domain, Point], tangents: tuple[Domain, Point]) -> tuple[Point, Point]:
    domain, point = primals
    clipped = domain.clip(point)[1]
    change = domain.jacobian(clipped).times(tangents[1].ravel()) + domain.drift(clipped, tangents[0])
    return _clip(domain, point), change.reshape(point.shape)
