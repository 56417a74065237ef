"""A wrapper that holds any learner to very many convex limits at once.

Projecting onto thousands of limits in every round would cost too much. Instead the learner's own
iterate is moved onto one half-space that contains them all, in its own metric, which brings it no
further from any point that meets them. What is played is that iterate, scaled down by what excess
is left.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import if_any_lane, precise
from ..core._arrays import divide, norm
from ..core._linalg import Scalar, Vector
from ..core._status import StepInfo, as_info
from ..domains._convex_set import Jacobian, Point
from ..domains._domain import Domain, Projection
from ..domains._metrics import Diagonal, Metric
from ._learner import Learner, Params, Updates


class Limits(eqx.Module):
    """Seminorms of the parameters, each of which must stay at most 1."""

    @abc.abstractmethod
    def __call__(self, params: Params) -> Float[Array, " limits"]: ...


class LimitedState(NamedTuple):
    inner: PyTree
    iterate: Params  # The inner learner's. Handing it the scaled one would compound the scalings.


class Limited(Learner[LimitedState]):
    """The inner learner, whose every result meets the limits. Its domain must hold zero."""

    inner: Learner[Any]
    limits: Limits

    def init(self, params: Params) -> LimitedState:
        return LimitedState(self.inner.init(params), params)

    @precise
    def update(
        self, state: LimitedState, params: Params, loss: Any, domain: Domain
    ) -> tuple[Params, LimitedState, StepInfo]:
        cutting = _Cutting(domain, self.limits)
        iterate, inner, info = self.inner.update(state.inner, state.iterate, loss, cutting)
        params, info = self._scaled(iterate, as_info(info))
        return params, LimitedState(inner, iterate), info

    @precise
    def update_many(
        self, state: LimitedState, params: Params, losses: PyTree, domain: Domain
    ) -> Updates:
        cutting = _Cutting(domain, self.limits)
        updates = Updates(*self.inner.update_many(state.inner, state.iterate, losses, cutting))
        path, info = jax.vmap(self._scaled)(updates.path, updates.info)
        return Updates(path, LimitedState(updates.state, updates.path[-1]), info, updates.exact)

    def _scaled(self, iterate: Params, info: StepInfo) -> tuple[Params, StepInfo]:
        worst = self.limits(iterate).max()
        info = info._replace(projected=info.projected | (worst > 1))
        return iterate / jnp.maximum(worst, 1), info


class _Cutting(Domain):
    """A domain whose `nearest` first steps towards the limits. Its geometry is the domain's own."""

    domain: Domain
    limits: Limits

    @precise
    def nearest(
        self, point: Point, metric: Metric | None = None, hint: Array | None = None
    ) -> Projection:
        def cut() -> tuple[Point, Vector]:
            euclidean = Diagonal(jnp.ones(point.size, point.dtype))
            return _cut(self.limits, point, euclidean if metric is None else metric)

        exceeds = self._exceeds(point)
        moved, multiplier = if_any_lane(exceeds, cut, (point, jnp.zeros_like(point).ravel()))
        member, report = self.domain.nearest(moved, metric, hint)
        report = report._replace(
            active=report.active | exceeds, multiplier=report.multiplier + multiplier
        )
        return Projection(member, report)

    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        return self.domain.may_exclude(point) | self._exceeds(point)

    def _exceeds(self, point: Point) -> Bool[Array, ""]:
        return self.limits(point).max() > 1

    @property
    def bounded(self) -> bool:
        return self.domain.bounded

    def clip(self, point: Point) -> tuple[Point, PyTree]:
        return self.domain.clip(point)

    def jacobian(self, clipped: PyTree) -> Jacobian:
        return self.domain.jacobian(clipped)

    def drift(self, clipped: PyTree, change: PyTree) -> Vector:
        return self.domain.drift(clipped, change.domain)

    def support(self, direction: Point) -> Scalar:
        return self.domain.support(direction)

    def diameter(self, shape: tuple[int, ...]) -> Scalar:
        return self.domain.diameter(shape)


def _cut(limits: Limits, point: Point, metric: Metric) -> tuple[Point, Vector]:
    """The projection onto the tangents of the broken limits, summed, and its multiplier.

    Each tangent is weighted by its excess. Taking only the worst would make the result jump where
    two tie, so that rounding could change a run.
    """
    values, pull_back = jax.vjp(limits, point)
    excess = jnp.maximum(values - 1, 0)
    weights = divide(excess, excess.max())
    normal = pull_back(weights)[0].ravel()
    length = norm(metric.whiten(normal))
    multiplier = divide(weights @ excess, length) * divide(normal, length)
    return point - metric.solve(multiplier).reshape(point.shape), multiplier
