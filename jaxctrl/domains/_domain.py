"""What a convex set must supply, and the projections built from that."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import WithDerivative, compiled, if_any_lane, in_float64, is_traced, precise
from ..core._arrays import Values, as_array, as_numpy
from ..core._linalg import Scalar, Vector, check_symmetric, symmetric
from ..core._status import Fault, StepInfo, fault_if
from ._convex_set import ConvexSet, Jacobian, Point
from ._metrics import Diagonal, Metric, check_dense, factor
from ._newton import ProjectionReport, project_weighted


class Projection(NamedTuple):
    """The result of projecting onto a `Domain`.

    Attributes:
        point: The nearest member.
        report: How it was found.
    """

    point: Point
    report: ProjectionReport

    @property
    def info(self) -> StepInfo:
        """The report as a learner's `update` returns it."""
        fault = fault_if(~self.report.converged, Fault.PROJECTION_FAILED)
        return StepInfo(fault, self.report.active)


class Domain(ConvexSet):
    """A closed convex set of parameters.

    A subclass defines `may_exclude`, `clip`, `jacobian`, `drift`, `support` and `diameter`.
    Projection in any metric, hindsight and gradients follow.
    """

    @abc.abstractmethod
    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        """Test a point cheaply.

        Args:
            point: Any point.

        Returns:
            True for every point outside, and False for NaN.
        """

    @abc.abstractmethod
    def support(self, direction: Point) -> Scalar:
        """Evaluate the support function.

        Args:
            direction: An array of the points' shape.

        Returns:
            Its largest inner product with a member.
        """

    @property
    def bounded(self) -> bool:
        """Whether its diameter is finite. A controller on an unbounded one is guarded."""
        return True

    @property
    def constrains(self) -> bool:
        """Whether it excludes any point at all."""
        return True

    def inradius(self, shape: tuple[int, ...]) -> Array | float:
        """The radius of a Euclidean ball about zero that lies inside, for the cheapest test."""
        return 0.0

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` for points of a shape that this set cannot hold."""

    def nearest_diagonal(self, point: Point, weights: Vector) -> Point | None:
        """The projection in a diagonal metric, if it needs no dense solve."""
        return None

    @precise
    def nearest(
        self, point: Point, metric: Metric | None = None, hint: Array | None = None
    ) -> Projection:
        """`project` for learners: no checks, and free when the point is inside in every lane.

        Args:
            point: Any point.
            metric: A `Diagonal` or a `Factored`, or None for the Euclidean norm.
            hint: The `multiplier` of an earlier report, as a warm start.

        Returns:
            The nearest member, and a report.
        """

        def solve() -> Projection:
            if metric is None:
                member = _clip(self, point)
                return Projection(member, ProjectionReport.exact(point, member))
            if isinstance(metric, Diagonal):
                member = self.nearest_diagonal(point, metric.weights)
                if member is not None:
                    return Projection(member, ProjectionReport.exact(point, member, metric))
            warm = jnp.zeros(point.size, point.dtype) if hint is None else lax.stop_gradient(hint)
            return Projection(*project_weighted(self, metric.factored(), point, warm))

        inside = Projection(point, ProjectionReport.exact(point, point))
        return if_any_lane(self.may_exclude(point), solve, inside)

    def project(self, point: Values, metric: Values | None = None) -> Projection:
        """Find the nearest member in the norm x' metric x.

        Args:
            point: Any point.
            metric: A positive definite matrix over `point.ravel()`, its diagonal, or None for the
                identity.

        Returns:
            The nearest member, and a report.

        Examples:
            >>> jc.Box(-1.0, 1.0).project([0.5, 3.0]).point.tolist()
            [0.5, 1.0]
        """
        point = as_array(point, "point")
        self.check(point.shape)
        if metric is not None:
            metric = _as_metric(metric, point.size)
        return in_float64(_project, point.dtype, self, point, metric)


class Unconstrained(Domain):
    """The whole space."""

    @property
    def bounded(self) -> bool:
        return False

    @property
    def constrains(self) -> bool:
        return False

    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        return jnp.bool_(False)

    def clip(self, point: Point) -> tuple[Point, PyTree]:
        return point, point

    def jacobian(self, clipped: PyTree) -> Jacobian:
        return Jacobian.diagonal(jnp.ones_like(clipped).ravel())

    def drift(self, clipped: PyTree, change: PyTree) -> Float[Array, " d"]:
        return jnp.zeros_like(clipped).ravel()

    def support(self, direction: Point) -> Float[Array, ""]:
        return jnp.full((), jnp.inf, direction.dtype)

    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        return jnp.asarray(jnp.inf)

    def nearest(
        self, point: Point, metric: Metric | None = None, hint: Array | None = None
    ) -> Projection:
        return Projection(point, ProjectionReport.exact(point, point))


@compiled
def _project(domain: Domain, point: Point, metric: Array | None) -> Projection:
    if metric is None:
        return domain.nearest(point)
    return domain.nearest(
        point, Diagonal(metric) if metric.ndim == 1 else factor(symmetric(metric))
    )


def _as_metric(value: Values, size: int) -> Values:
    # A NumPy metric keeps its float64 digits: rounding an ill-conditioned one would move the
    # answer.
    metric: Values = as_array(value, "metric") if is_traced(value) else as_numpy(value, "metric")
    if metric.shape not in ((size,), (size, size)):
        raise ValueError(
            f"metric must have shape ({size}, {size}) or ({size},), but has shape {metric.shape}"
        )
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
def _clip_rule(primals: tuple[Domain, Point], tangents: PyTree) -> tuple[Point, Point]:
    domain, point = primals
    clipped = domain.clip(point)[1]
    change = domain.jacobian(clipped).times(tangents[1].ravel()) + domain.drift(
        clipped, tangents[0]
    )
    return _clip(domain, point), change.reshape(point.shape)
