"""The standard Online Newton Step of Hazan, Agarwal and Kale (2007)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Values, as_count, as_positive, cast
from .._compiled import precise
from .._status import StepInfo
from ..domains._domain import Domain
from ..domains._metrics import Diagonal, Factor, Factored, add_rows, check_dense
from ._learner import Learner, Params, info_of


class OnlineNewtonStep(Learner):
    """Lam += gg';  z <- the projection in Lam of z - step_size * Lam^-1 g, from Lam = regularizer * I."""

    step_size: Float[Array, ""]
    regularizer: Float[Array, ""]

    def __init__(self, step_size: Values, regularizer: Values) -> None:
        self.step_size, self.regularizer = (
            as_positive(step_size, "step_size"),
            as_positive(regularizer, "regularizer"),
        )

    @classmethod
    def tuned(
        cls,
        *,
        lipschitz: Values,
        exp_concavity: Values,
        diameter: Values,
        dimension: int,
        steps: int,
        movement_weight: Values = 0.0,
    ) -> tuple["OnlineNewtonStep", Float[Array, ""]]:
        """The tuning of Simchowitz (2020, Theorem J.1), and its bound on regret + movement_weight * movement."""
        L, D = as_positive(lipschitz, "lipschitz"), as_positive(diameter, "diameter")
        mu, T = as_positive(movement_weight, "movement_weight", or_zero=True), as_count(steps, "steps")
        eta = 2 * jnp.maximum(4 * L * D, 1 / as_positive(exp_concavity, "exp_concavity"))
        J = as_count(dimension, "dimension") * math.log(1 + T)
        ridge = jnp.maximum(L**2, (2 * eta**2 * mu * math.sqrt(T * J) / D**2) ** (2 / 3))
        return cls(eta, ridge), eta * J / 2 + D**2 * ridge / (2 * eta) + eta * mu * jnp.sqrt(T * J / ridge)

    def init(self, params: Params) -> tuple[Factor, Float[Array, " d"]]:
        check_dense(params.size, "Online Newton Step", "use a first-order learner")
        V = jnp.eye(params.size, dtype=params.dtype) / jnp.sqrt(cast(self.regularizer, params.dtype))
        return V, jnp.zeros_like(V[0])

    @precise
    def update(self, state: Any, params: Params, loss: Any, domain: Domain) -> tuple[Params, Any, StepInfo]:
        V, _, inverted, gains = add_rows(state[0], jax.grad(loss)(params).reshape(1, -1))
        step = cast(self.step_size, params.dtype) * (gains * inverted).reshape(params.shape)
        metric = Diagonal(V[0] ** -2) if params.size == 1 else Factored(V)
        projection = domain.nearest(params - step, metric, state[1])
        return projection.point, (V, projection.report.multiplier), info_of(projection)
