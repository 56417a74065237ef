"""Semi-ONS (Simchowitz 2020, Algorithm 1), with a square root of the inverse metric."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._arrays import Values, as_optional_positive, as_positive, cast, divide, known, overrides, safe_sqrt
from .._compiled import on_cpu, precise
from .._lanes import when_batched
from .._linalg import transposed
from .._stages import QuadraticStage, Stage
from .._status import StepInfo
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import Factor, Factored, add_rows, check_dense
from ._learner import AffineLoss, Learner, Params, Rounds, info_of, taps_of, unprojected_rounds
from ._regularizer import SETTLED, Regularizer, Ridge

Vector = Float[Array, " d"]

# Up to this many parameters, a batch is quickest one row at a time, with no LAPACK call.
_ROWWISE_LIMIT = 32


class SemiONSState(NamedTuple):
    V: Factor
    ridge: Ridge
    multiplier: Vector


class SemiONS(Learner):
    """Lam += H'WH;  z <- the projection in Lam of z - step_size * Lam^-1 gradient, on `AffineLoss`es.

    Weighted, W is the cost's curvature and the default step size is 1. Unweighted, as in the paper, W = I and
    the default is 1 / alpha. With no `regularizer`, it follows the scale of H, starting at `caution` times the
    peak of trace(H'WH). `forgetting` multiplies Lam every round.
    """

    step_size: Float[Array, ""] | None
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
        self.step_size, self.weighted = as_optional_positive(step_size, "step_size"), bool(weighted)
        forgetting = as_optional_positive(forgetting, "forgetting")
        if forgetting is not None and (value := known(forgetting)) is not None and not 0.8 <= value <= 1:
            raise ValueError(f"forgetting must be from 0.8 to 1, such as 0.99, but is {value}")
        self.regularizer = Regularizer(
            as_optional_positive(regularizer, "regularizer"), as_positive(caution, "caution"), forgetting
        )

    @property
    def self_tuning(self) -> bool:
        return self.regularizer.value is None and self.step_size is None

    def wary_of(self, settling: Float[Array, ""]) -> "SemiONS":
        """For losses whose effects take `settling` rounds to show: early rounds mislead, so start slower."""
        caution = self.regularizer.caution
        return eqx.tree_at(
            lambda s: s.regularizer.caution,
            self,
            caution * jnp.clip(cast(settling, caution.dtype) / 8, 0.5, 2.5),
        )

    def init(self, params: Params) -> SemiONSState:
        check_dense(params.size, "Semi-ONS", "lower memory, or use a first-order learner")
        V, ridge = self.regularizer.init(params.size, params.size // taps_of(params), params.dtype)
        return SemiONSState(V, ridge, jnp.zeros(params.size, params.dtype))

    @precise
    def update(
        self, state: SemiONSState, params: Params, loss: AffineLoss, domain: Domain
    ) -> tuple[Params, SemiONSState, StepInfo]:
        losses = jax.tree.map(lambda leaf: leaf[None], loss)
        path, new, _ = self._unprojected(state, params, losses, domain)
        projection = domain.nearest(path[0], Factored(new.V), state.multiplier)
        return projection.point, new._replace(multiplier=projection.report.multiplier), info_of(projection)

    @precise
    def update_many(self, state: SemiONSState, params: Params, losses: AffineLoss, domain: Domain) -> Rounds:
        if overrides(self, SemiONS, "update"):
            return super().update_many(state, params, losses, domain)
        path, state, interrupted = self._unprojected(state, params, losses, domain)
        return unprojected_rounds(path, state, domain, interrupted)

    def _unprojected(
        self, state: SemiONSState, params: Params, losses: AffineLoss, domain: Domain
    ) -> tuple[Float[Array, "rounds *shape"], SemiONSState, Bool[Array, ""]]:
        own = cast(self, params.dtype)
        alpha, beta = jax.vmap(lambda cost: cost.curvature())(losses.cost)
        if self.weighted:
            rows, spread = (
                jax.vmap(AffineLoss.whitened)(losses),
                jax.vmap(lambda cost: cost.spread())(losses.cost),
            )
            default_step = jnp.ones_like(alpha)
        else:
            rows, spread, default_step = losses.matrix, beta / alpha, 1 / alpha
        energy = jax.vmap(lambda loss, rows: loss.energies(rows, taps_of(params)))(losses, rows)
        # A constraint does the regulariser's job, and its projection is quicker in a better conditioned metric.
        refined = SETTLED / (1024 if isinstance(domain, Unconstrained) else 16)
        V, ridge, scale, interrupted = own.regularizer.advance(state.V, state.ridge, energy, spread[0], refined)

        # Rounds that will be discarded are muted, to keep them and their derivatives finite.
        weight = divide(1.0, safe_sqrt(scale))
        weight = jnp.where(interrupted, 0, weight) if len(weight) > 1 else weight
        step = default_step if own.step_size is None else jnp.broadcast_to(own.step_size, weight.shape)
        least_squares = self.weighted and self.step_size is None and isinstance(losses.cost, QuadraticStage)
        residuals = _Residuals(losses.cost, losses.offset, weight, step, self.weighted, least_squares)
        V, path = _descend(V, params.ravel(), weight[:, None, None] * rows, residuals)
        return (
            path.reshape(-1, *params.shape),
            SemiONSState(V, ridge, jnp.zeros_like(state.multiplier)),
            interrupted,
        )


class _Residuals(eqx.Module):
    """A round's step is -Lam^-1 rows' residual, where the residual depends on rows @ z."""

    cost: Stage
    offset: Float[Array, " p"]
    weight: Float[Array, ""]
    step: Float[Array, ""]
    weighted: bool = eqx.field(static=True)
    least_squares: bool = eqx.field(static=True)  # The residual is then rows @ z plus a constant.

    def __call__(self, prediction: Float[Array, " p"]) -> Float[Array, " p"]:
        if self.least_squares:
            return self.weight * self.cost.whitened_gradient(self.offset, jnp.zeros_like(prediction)) + prediction
        effect = divide(prediction, self.weight)
        if self.weighted:
            return self.step * self.weight * self.cost.whitened_gradient(self.offset, effect)
        return self.step * self.weight * jax.grad(self.cost)(self.offset + effect)


def _fold(V: Factor, z: Vector, rows: Float[Array, "f p d"], residuals: _Residuals) -> tuple[Factor, Array]:
    """f rounds from one Cholesky factor. H does not depend on z, so all their gains are known up front."""
    f, p, d = rows.shape
    V, lower, inverted, gains = add_rows(V, rows.reshape(f * p, d))
    predictions = rows @ z
    if residuals.least_squares or f == 1:
        innovations = (inverted @ jax.vmap(_Residuals.__call__)(residuals, predictions).ravel()).reshape(f, p)
    else:

        def step(predictions: Array, inputs: Any) -> tuple[Array, Array]:
            index, residual, column, diagonal = inputs
            innovation = diagonal @ residual(predictions[index])
            return predictions - column @ innovation, innovation

        index = jnp.arange(f)
        columns = lower.reshape(f, p, f, p).transpose(2, 0, 1, 3)
        diagonals = inverted.reshape(f, p, f, p)[index, :, index]
        innovations = lax.scan(step, predictions, (index, residuals, columns, diagonals))[1]
    so_far = (jnp.tri(f, dtype=z.dtype).T[:, None] * innovations[:, :, None]).reshape(f * p, f)
    return V, z[None] - transposed(gains @ so_far)


def _by_folds(V: Factor, z: Vector, rows: Float[Array, "rounds p d"], residuals: _Residuals) -> tuple[Factor, Array]:
    count, p, d = rows.shape
    # Folds of about this many rows balance the products with V against the cubic cost of factoring.
    most = max(40, min(d // 4, 128)) if on_cpu() else 128
    f = max(size for size in range(1, count + 1) if count % size == 0 and (size == 1 or size * p <= most))
    if f == count:
        return _fold(V, z, rows, residuals)

    def step(carry: tuple[Factor, Vector], fold: Any) -> tuple[tuple[Factor, Vector], Array]:
        V, path = _fold(*carry, *fold)
        return (V, path[-1]), path

    folds = jax.tree.map(lambda leaf: leaf.reshape(count // f, f, *leaf.shape[1:]), (rows, residuals))
    (V, _), path = lax.scan(step, (V, z), folds)
    return V, path.reshape(count, d)


def _by_rows(V: Factor, z: Vector, rows: Float[Array, "rounds p d"], residuals: _Residuals) -> tuple[Factor, Array]:
    def step(carry: tuple[Factor, Vector], inputs: tuple[Array, _Residuals]) -> tuple[Any, Vector]:
        (V, z), (rows, residual) = carry, inputs
        predictions = jnp.zeros(len(rows), z.dtype) if residual.least_squares else rows @ z  # They would cancel.
        targets = predictions - residual(predictions)
        for row, target in zip(rows, targets, strict=True):
            V, _, inverted, gains = add_rows(V, row[None])
            z = z - (inverted[0, 0] * (row @ z - target)) * gains[:, 0]
        return (V, z), z

    (V, _), path = lax.scan(step, (V, z), (rows, residuals))
    return V, path


def _descend(V: Factor, z: Vector, rows: Float[Array, "rounds p d"], residuals: _Residuals) -> tuple[Factor, Array]:
    """The factor after these rounds, and the iterate after each."""
    if len(z) <= _ROWWISE_LIMIT and rows.shape[1] <= 8:
        batch = jax.vmap(_by_rows)
    else:  # On a CPU, one lane at a time keeps its V in cache.
        batch = functools.partial(_map_lanes, _by_folds) if on_cpu() else jax.vmap(_by_folds)
    return when_batched(_by_folds, batch)(V, z, rows, residuals)


def _map_lanes(function: Any, *args: Any) -> Any:
    return lax.map(lambda lane: function(*lane), args)
