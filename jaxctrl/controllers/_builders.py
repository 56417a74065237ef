"""Constructors of disturbance response controllers for a known or identified plant."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from .._arrays import Values, as_count, as_matrix, as_positive, cast, expect, known
from .._compiled import compiled
from .._costs import Cost, Schedule, check_cost
from .._primitives import in_float64
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import check_dense
from ..domains._operator_norm import OperatorNormBall
from ..learners._first_order import as_learner
from ..learners._learner import Learner
from ..learners._semi_ons import SemiONS
from ..systems._design import check_design, check_stabilises, lqg, lqr
from ..systems._identification import IdentifiedModel
from ..systems._linear_controller import LinearController, input_response, static_feedback
from ..systems._plant import LinearSystem
from ..systems._response import Markov, Response
from ._drc import DRC
from ._features import Features

MAX_MEMORY, MAX_HORIZON = 1024, 16384


def drc_ons(
    plant: LinearSystem | IdentifiedModel,
    cost: Cost,
    *,
    nominal: LinearController | None = None,
    memory: int = 10,
    horizon: int | None = None,
    radius: Values | None = None,
    step_size: Values | None = None,
    regularizer: Values | None = None,
    weighted: bool = True,
    forgetting: Values | None = None,
    **options: Any,
) -> DRC:
    """DRC-ONS (Simchowitz 2020): `drc` with `SemiONS` as its learner. See those two for the arguments.

    `weighted=False` is the paper's form. `options` are `drc`'s `domain`, `basis`, `bias` and `back_off`.
    """
    learner = SemiONS(step_size, regularizer, weighted=weighted, forgetting=forgetting)
    return drc(plant, cost, learner, nominal=nominal, memory=memory, horizon=horizon, radius=radius, **options)


def drc(
    plant: LinearSystem | IdentifiedModel,
    cost: Cost,
    learner: Learner | optax.GradientTransformation | None = None,
    *,
    nominal: LinearController | None = None,
    memory: int = 10,
    horizon: int | None = None,
    radius: Values | None = None,
    domain: Domain | None = None,
    basis: Values | None = None,
    bias: Values | None = None,
    back_off: bool | None = None,
) -> DRC:
    """Disturbance response control with any learner; by default first-order, with `GradientDescent()`.

    Args:
        nominal: A stabilising linear controller. By default `lqg`, or none for an identified model.
        memory: The number of taps of the filter.
        horizon: Truncates the model's response after this many steps. By default it is exact.
        radius: Bounds the sum of the taps' operator norms. `domain` gives any other constraint.
        basis: (features, lags) mixtures to use in place of `memory` plain lags; see `spectral_basis`.
        bias: Adds a constant feature of this size, in the units of y, for offsets. True means 1.
        back_off: Whether to pause and scale down a filter that makes things worse. By default, on unless
            there is a constraint or the learner has a pace set by hand.
    """
    if isinstance(plant, IdentifiedModel):
        if horizon is None:
            horizon = plant.horizon * (1 if nominal is None else 2)
        plant = plant.as_system()
        nominal = static_feedback(np.zeros((plant.du, plant.dy))) if nominal is None else nominal
    check_design(plant, cost)
    features = make_features(cost, memory, basis, bias)
    domain = make_domain(radius, domain)
    learner = as_learner(learner)
    check_learner(learner, cost, features.memory * plant.du * features.channels(plant.dy), plant.dy, plant.du)
    domain.check((features.memory, plant.du, features.channels(plant.dy)))
    nominal = lqg(plant, cost) if nominal is None else nominal
    check_stabilises(plant, nominal)
    horizon = None if horizon is None else as_count(horizon, "horizon", most=MAX_HORIZON)

    weighted = not isinstance(learner, SemiONS) or learner.weighted
    truncated, reach, settling = in_float64(_survey, plant.dtype, plant, nominal, cost, horizon, weighted)
    if isinstance(learner, SemiONS):
        learner = learner.wary_of(settling)
    guarded = isinstance(domain, Unconstrained) and learner.self_tuning if back_off is None else bool(back_off)
    model = plant if truncated is None else truncated
    return cast(DRC(model, nominal, features, domain, learner, reach, guarded), plant.dtype)


def gpc(
    plant: LinearSystem,
    cost: Cost,
    learner: Learner | optax.GradientTransformation | None = None,
    *,
    gain: Values | None = None,
    **options: Any,
) -> DRC:
    """The gradient perturbation controller (Agarwal et al. 2019): u = Kx + sum_i M[i] w[t - 1 - i].

    The plant's state must be observed. `gain` is K, by default LQR's. `options` are those of `drc`.
    """
    check_design(plant, cost)
    C = known(plant.C)
    if plant.dy != plant.dx or (C is not None and not np.array_equal(C, np.eye(plant.dx))):
        raise ValueError("gpc needs a plant whose state is observed (no C): use drc")
    feedback = lqr(plant, cost) if gain is None else static_feedback(gain)
    feedback.check(plant.dy, plant.du, 0)
    K, zero = cast(feedback.D, plant.dtype), np.zeros(plant.A.shape)
    # The state predicts x, so that omega = y - s is the last disturbance.
    loop = plant.A + jnp.matmul(plant.B, K, precision="highest")
    predictor = LinearController(zero, loop, None, K, Bu=plant.B, Cw=-np.eye(plant.dx))
    return drc(plant, cost, learner, nominal=predictor, **options)


def make_features(cost: Cost, memory: int, basis: Values | None = None, bias: Values | None = None) -> Features:
    check_cost(cost)
    if basis is not None:
        basis = as_matrix(basis, "basis")
        as_count(basis.shape[1], "the number of lags in basis", most=4 * MAX_MEMORY)
        memory = len(basis)
    bias = None if bias is None or bias is False else as_positive(bias, "bias")
    return Features(as_count(memory, "memory", most=MAX_MEMORY), basis, cost.reference, bias)


def make_domain(radius: Values | None, domain: Domain | None = None) -> Domain:
    if domain is None:
        return Unconstrained() if radius is None else OperatorNormBall(radius)
    if radius is not None:
        raise ValueError("give radius or domain, not both")
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")
    return domain


def check_learner(learner: Learner, cost: Cost, size: int, dy: int, du: int) -> None:
    if not isinstance(learner, SemiONS):
        return
    check_dense(size, "memory is too large: Semi-ONS", "lower it, or use drc with a first-order learner")
    if not cost.strongly_convex:
        raise ValueError(
            "cost is not strongly convex, which Semi-ONS needs: use drc(plant, cost, ParameterFree(...), radius=...)"
        )
    flatness = None if learner.weighted else known(in_float64(_flatness, jnp.float32, cost, dy, du))
    if flatness is not None and not flatness > 1e-12:
        raise ValueError("cost has a singular weight, but weighted=False needs Q and R positive definite")


@compiled
def _flatness(cost: Cost, dy: int, du: int) -> Float[Array, ""]:
    alpha, beta = cost.schedule(dy, du, float).at(jnp.int32(0)).curvature()
    return alpha / beta


def reach_of(response: Response, cost: Cost | Schedule, dy: int, weighted: bool) -> Float[Array, " du"]:
    """Each input's squared effect on the cost's curvature, or on [y; u] itself if not `weighted`."""
    du, dtype = response.direct.shape[1], response.direct.dtype
    roots = cost.schedule(dy, du, dtype).stages.root
    # For a varying cost, the round with the largest weights.
    root = roots[jnp.argmax(jnp.sum(roots.reshape(len(roots), -1) ** 2, 1))]
    return response.energy(root if weighted else jnp.ones(dy + du, dtype))


@compiled
def _survey(plant: LinearSystem, nominal: LinearController, cost: Cost, horizon: int | None, weighted: bool) -> Any:
    exact = input_response(plant, nominal)
    truncated = None if horizon is None else Markov(exact.markov(horizon))
    return (
        truncated,
        reach_of(exact if truncated is None else truncated, cost, plant.dy, weighted),
        exact.settling(),
    )
