"""A wrapper that holds any learner to very many convex limits at once.

Projecting onto thousands of limits in every round would cost too much. Instead the learner's own
iterate takes one step towards them, in its own metric, which brings it no further from any point
that meets them all. What is played is that iterate, scaled down by what excess is left.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import if_any_lane, precise, rarely
from ..core._arrays import divide, norm
from ..core._linalg import Scalar, Vector
from ..core._status import StepInfo, as_info
from ..domains._convex_set import Jacobian, Point
from ..domains._domain import Domain, Projection
from ..domains._metrics import Diagonal, Metric
from ._held import held_path
from ._learner import Learner, Params, Updates

_HELD_CUTS = 32  # Steps towards the limits in a held update, which stands for many rounds.
_POWER_ITERATIONS = 2  # The step is stable if the estimate is at least half of the truth.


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
        iterate, inner, info = self.inner.update(
            state.inner, state.iterate, loss, self._cutting(domain)
        )
        scaled = lambda: self._scaled(iterate, as_info(info))
        if self.holds:  # Evaluating the limits takes far longer than a held step.
            params, info = rarely((iterate != state.iterate).any(), scaled, (params, as_info(info)))
        else:
            params, info = scaled()
        return params, LimitedState(inner, iterate), info

    @precise
    def update_many(
        self, state: LimitedState, params: Params, losses: PyTree, domain: Domain
    ) -> Updates:
        updates = Updates(
            *self.inner.update_many(state.inner, state.iterate, losses, self._cutting(domain))
        )
        after = LimitedState(updates.state, updates.path[-1])
        if not self.holds:
            path, info = jax.vmap(self._scaled)(updates.path, updates.info)
            return Updates(path, after, info, updates.exact)

        count = len(updates.path)
        moved = (updates.path != state.iterate[None]).reshape(count, -1).any(1)
        scaled = lambda: self._scaled(after.iterate, StepInfo.quiet())
        last, report = rarely(moved[-1], scaled, (params, StepInfo.quiet()))
        info = updates.info._replace(projected=updates.info.projected | (moved & report.projected))
        return Updates(
            held_path(params, last, count), after, info, updates.exact & ~moved[:-1].any()
        )

    def _cutting(self, domain: Domain) -> Domain:
        return _Cutting(domain, self.limits, _HELD_CUTS if self.holds else 1)

    def _scaled(self, iterate: Params, info: StepInfo) -> tuple[Params, StepInfo]:
        worst = self.limits(iterate).max()
        info = info._replace(projected=info.projected | (worst > 1))
        return iterate / jnp.maximum(worst, 1), info


class _Cutting(Domain):
    """A domain whose `nearest` first steps towards the limits. Its geometry is the domain's own."""

    domain: Domain
    limits: Limits
    cuts: int = eqx.field(static=True)

    @precise
    def nearest(
        self, point: Point, metric: Metric | None = None, hint: Array | None = None
    ) -> Projection:
        def cut() -> tuple[Point, Vector]:
            euclidean = Diagonal(jnp.ones(point.size, point.dtype))
            step = lambda point, _: _cut(
                self.limits, point, euclidean if metric is None else metric
            )
            moved, multipliers = lax.scan(step, point, length=self.cuts)
            return moved, multipliers.sum(0)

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
    """A gradient step, in the metric, on the sum of the cubed excesses; and its multiplier.

    Cubes give a curvature that does not jump as a limit breaks. The step never passes the weighted
    sum of the broken limits' tangents: a half-space that holds every point within the limits.
    """
    excess_at = lambda flat: jnp.maximum(limits(flat.reshape(point.shape)) - 1, 0)
    # The step does not depend on this unit, which keeps the cubes from overflowing.
    unit = lax.stop_gradient(excess_at(point.ravel()).max())
    penalty = lambda flat: jnp.sum(divide(excess_at(flat), unit) ** 3)
    (value, normal), tangent = jax.linearize(jax.value_and_grad(penalty), point.ravel())
    to_half_space = divide(norm(metric.whiten(normal)) ** 2, 3 * value)
    # A longer step would overshoot in the stiffest direction, and amplify rounding in every round.
    stiffness = _largest_curvature(lambda change: tangent(change)[1], metric, normal)
    multiplier = divide(normal, jnp.maximum(to_half_space, stiffness))
    return point - metric.solve(multiplier).reshape(point.shape), multiplier


def _largest_curvature(hessian: Callable[[Vector], Vector], metric: Metric, like: Vector) -> Scalar:
    """An estimate by power iteration, in the metric."""
    # The gradient would be a poor start: it lacks just the directions that have been kept calm.
    vector = jnp.asarray(np.cos(np.arange(1.0, like.size + 1) ** 2), like.dtype)
    length = norm(metric.whiten(vector))
    for _ in range(_POWER_ITERATIONS):
        vector = hessian(metric.solve(divide(vector, length)))
        length = norm(metric.whiten(vector))
    return length
