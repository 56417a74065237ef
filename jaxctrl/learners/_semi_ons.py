"""Semi-ONS (Simchowitz 2020, Algorithm 1), with a square root of the inverse metric."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._backend import cast, precise, stack_of_one
from ..core._arrays import (
    Values,
    as_optional_positive,
    as_positive,
    divide,
    expect,
    known,
    overrides,
    safe_sqrt,
)
from ..core._linalg import Scalar, Vector
from ..core._stages import QuadraticStage
from ..core._status import StepInfo
from ..domains._domain import Domain
from ..domains._metrics import Factor, Factored, check_dense
from ._descent import Residual, descend
from ._held_semi_ons import HeldSemiONS
from ._learner import AffineLoss, Learner, Params, Setting, Updates, unprojected_updates
from ._regularizer import Regularizer, Ridge, refined_level


class SemiONSState(NamedTuple):
    V: Factor
    ridge: Ridge
    multiplier: Vector  # The last projection's outward normal.


class SemiONS(Learner[SemiONSState]):
    """Lam += H'WH;  z <- the projection in Lam of z - step_size * Lam^-1 gradient.

    It learns from `AffineLoss`es, whose matrix is H.

    Args:
        step_size: By default 1, or 1 / alpha if not `weighted`.
        regularizer: Lam starts at this times the identity. By default it follows the scale of H.
        weighted: Whether W is the cost's curvature. If not it is the identity, as in the paper.
        forgetting: A factor from 0.8 to 1 that multiplies Lam in every round.
        caution: The default regulariser starts at this times the peak of trace(H'WH).
    """

    step_size: Scalar | None
    regularizer: Regularizer
    weighted: bool = eqx.field(static=True)

    def __init__(
        self,
        step_size: Values | None = None,
        regularizer: Values | None = None,
        *,
        weighted: bool = True,
        forgetting: Values | None = None,
        caution: Values = 1.0,
    ) -> None:
        self.step_size = as_optional_positive(step_size, "step_size")
        self.weighted = bool(weighted)
        forgetting = as_optional_positive(forgetting, "forgetting")
        value = None if forgetting is None else known(forgetting)
        if value is not None and not 0.8 <= value <= 1:
            raise ValueError(f"forgetting must be from 0.8 to 1, such as 0.99, but is {value}")
        regularizer = as_optional_positive(regularizer, "regularizer")
        self.regularizer = Regularizer(regularizer, as_positive(caution, "caution"), forgetting)

    @property
    def self_tuning(self) -> bool:
        return self.regularizer.value is None and self.step_size is None

    def adapted(self, setting: Setting) -> Learner[Any]:
        advice = "lower it, or use drc with a first-order learner"
        check_dense(math.prod(setting.shape), "memory is too large: Semi-ONS", advice)
        if not setting.strongly_convex:
            raise ValueError(
                "cost is not strongly convex, which Semi-ONS needs: give it a curvature with "
                "alpha > 0, or use drc(plant, cost, ParameterFree(...), radius=...)"
            )
        ratio = None if self.weighted else known(setting.curvature_ratio)
        if ratio is not None and not ratio > 1e-12:
            raise ValueError(
                "cost has a singular weight, but weighted=False needs Q and R positive definite"
            )
        # Where effects take long to show, early rounds mislead, so start slower.
        caution = self.regularizer.caution
        slowness = jnp.clip(cast(setting.settling, caution.dtype) / 8, 0.5, 2.5)
        units = cast(setting.units, caution.dtype).ravel() ** 2
        regularizer = dataclasses.replace(self.regularizer, caution=caution * slowness, units=units)
        if setting.cadence is None or type(self) is not SemiONS:  # A subclass keeps its own ways.
            return eqx.tree_at(lambda own: own.regularizer, self, regularizer)
        rounding = float(jnp.finfo(setting.settling.dtype).eps)
        return HeldSemiONS(
            self.step_size, regularizer, self.weighted, setting.cadence, setting.shifted, rounding
        )

    def init(self, params: Params) -> SemiONSState:
        check_dense(params.size, "Semi-ONS", "lower memory, or use a first-order learner")
        V, ridge = self.regularizer.init(params.size, params.size // _taps(params), params.dtype)
        return SemiONSState(V, ridge, jnp.zeros(params.size, params.dtype))

    @precise
    def update(
        self, state: SemiONSState, params: Params, loss: AffineLoss, domain: Domain
    ) -> tuple[Params, SemiONSState, StepInfo]:
        expect(loss, AffineLoss, "loss", "an AffineLoss, whose matrix Semi-ONS needs")
        path, after, _ = self._unprojected(state, params, stack_of_one(loss), domain)
        projection = domain.nearest(path[0], Factored(after.V), state.multiplier)
        after = after._replace(multiplier=projection.report.multiplier)
        return projection.point, after, projection.info

    @precise
    def update_many(
        self, state: SemiONSState, params: Params, losses: AffineLoss, domain: Domain
    ) -> Updates:
        if overrides(self, SemiONS, "update"):
            return super().update_many(state, params, losses, domain)
        path, state, interrupted = self._unprojected(state, params, losses, domain)
        return unprojected_updates(path, state, domain, interrupted)

    def _unprojected(
        self, state: SemiONSState, params: Params, losses: AffineLoss, domain: Domain
    ) -> tuple[Float[Array, "rounds ..."], SemiONSState, Bool[Array, ""]]:
        own = cast(self, params.dtype)
        rows, eventual, spread, step = jax.vmap(own._round)(losses)
        energy = jnp.sum(rows * rows, 1).reshape(len(rows), _taps(params), -1).sum(1)
        if eventual is not None:
            energy = jnp.maximum(energy, eventual)
        refined = refined_level(domain)
        metric = own.regularizer.advance(state.V, state.ridge, energy, spread[0], refined)

        weight = divide(1.0, safe_sqrt(metric.scales))
        if len(rows) > 1:  # Rounds that will be discarded are muted, to keep derivatives finite.
            weight = jnp.where(metric.interrupted, 0, weight)
        quadratic = isinstance(losses.cost, QuadraticStage)
        least_squares = quadratic and self.weighted and self.step_size is None
        residuals = Residual(losses.cost, losses.offset, weight, step, self.weighted, least_squares)
        V, path = descend(metric.V, params.ravel(), weight[:, None, None] * rows, residuals)
        after = SemiONSState(V, metric.ridge, jnp.zeros_like(state.multiplier))
        return path.reshape(-1, *params.shape), after, metric.interrupted

    def _round(self, loss: AffineLoss) -> tuple[Array, Array | None, Scalar, Scalar]:
        """W^(1/2) H, the energy that it will come to, the Hessian's spread, and the step size."""
        if self.weighted:
            step = jnp.ones((), loss.offset.dtype) if self.step_size is None else self.step_size
            return loss.whitened(), loss.energy, loss.cost.spread(), step
        alpha, beta = loss.cost.curvature()
        step = 1 / alpha if self.step_size is None else self.step_size
        return loss.matrix, loss.unweighted_energy, beta / alpha, step


def _taps(params: Params) -> int:
    return len(params) if params.ndim else 1
