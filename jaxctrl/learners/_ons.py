"""The standard Online Newton Step of Hazan, Agarwal and Kale (2007)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import cast, precise
from ..core._arrays import Values, as_count, as_positive
from ..core._linalg import Vector
from ..core._status import StepInfo
from ..domains._domain import Domain
from ..domains._metrics import Diagonal, Factor, Factored, add_rows, check_dense
from ._learner import Learner, Loss, Params


class NewtonState(NamedTuple):
    V: Factor
    multiplier: Vector  # The last projection's outward normal.


class OnlineNewtonStep(Learner[NewtonState]):
    """Lam += gg';  z <- the projection in Lam of z - step_size * Lam^-1 g.

    Args:
        step_size: The size of a step.
        regularizer: Lam starts at this times the identity.
    """

    step_size: Float[Array, ""]
    regularizer: Float[Array, ""]

    def __init__(self, step_size: Values, regularizer: Values) -> None:
        self.step_size = as_positive(step_size, "step_size")
        self.regularizer = as_positive(regularizer, "regularizer")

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
        """The tuning of Simchowitz (2020, Theorem J.1).

        Args:
            lipschitz: A bound on the gradients' length.
            exp_concavity: The losses' constant of exp-concavity.
            diameter: The domain's.
            dimension: The number of parameters.
            steps: The number of rounds.
            movement_weight: The price of moving the parameters.

        Returns:
            The learner, and its bound on regret + movement_weight * movement.
        """
        L = as_positive(lipschitz, "lipschitz")
        D = as_positive(diameter, "diameter")
        mu = as_positive(movement_weight, "movement_weight", or_zero=True)
        T = as_count(steps, "steps")
        eta = 2 * jnp.maximum(4 * L * D, 1 / as_positive(exp_concavity, "exp_concavity"))
        J = as_count(dimension, "dimension") * math.log(1 + T)
        ridge = jnp.maximum(L**2, (2 * eta**2 * mu * math.sqrt(T * J) / D**2) ** (2 / 3))
        regret = eta * J / 2 + D**2 * ridge / (2 * eta)
        movement = eta * jnp.sqrt(T * J / ridge)
        return cls(eta, ridge), regret + mu * movement

    def init(self, params: Params) -> NewtonState:
        check_dense(params.size, "Online Newton Step", "use a first-order learner")
        V = jnp.eye(params.size, dtype=params.dtype) / jnp.sqrt(
            cast(self.regularizer, params.dtype)
        )
        return NewtonState(V, jnp.zeros_like(V[0]))

    @precise
    def update(
        self, state: NewtonState, params: Params, loss: Loss, domain: Domain
    ) -> tuple[Params, NewtonState, StepInfo]:
        V, _, inverted, gains = add_rows(state.V, jax.grad(loss)(params).reshape(1, -1))
        step = cast(self.step_size, params.dtype) * (gains * inverted).reshape(params.shape)
        metric = Diagonal(V[0] ** -2) if params.size == 1 else Factored(V)
        projection = domain.nearest(params - step, metric, state.multiplier)
        return projection.point, NewtonState(V, projection.report.multiplier), projection.info
