"""Constructors of disturbance response controllers for a known or identified plant."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from .._backend import at_once_if_known, cast, compiled, in_float64
from ..core._arrays import Values, as_count, as_matrix, as_positive, divide, expect, known
from ..core._cost import Cost, check_sizes
from ..core._linalg import Scalar
from ..domains._domain import Domain, Unconstrained
from ..domains._operator_norm import OperatorNormBall
from ..learners._cadence import cadence_of
from ..learners._held import held
from ..learners._learner import Learner, Setting
from ..learners._optax import as_learner
from ..learners._semi_ons import SemiONS
from ..systems._design import check_design, check_stabilises, lqg, lqr
from ..systems._identification import IdentifiedModel
from ..systems._linear_controller import LinearController, static_feedback
from ..systems._loops import driven_loop
from ..systems._plant import LinearSystem
from ..systems._response import Markov
from ._drc import DRC, PlainDRC, Reach, largest_root, reach_of
from ._features import Features
from ._guard import Guard
from ._monitor import slowness_of
from ._units import units_of
from ._variants import Variants, stable_on

MAX_MEMORY = 8192
MAX_HORIZON = 16384

AnyLearner = Learner[Any] | optax.GradientTransformation | None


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
) -> DRC[Any]:
    """Build DRC-ONS (Simchowitz 2020), which is `drc` with `SemiONS` as its learner.

    Args:
        plant: The model.
        cost: A strongly convex cost.
        nominal: A stabilising linear controller. By default `lqg`, or none for an identified model
            or an impulse response.
        memory: The number of taps of the filter.
        horizon: Truncates the model's response after this many steps. By default it is exact.
        radius: Bounds the sum of the taps' operator norms.
        step_size: By default 1, or 1 / alpha if not `weighted`.
        regularizer: By default it follows the scale of the signals.
        weighted: Whether to weigh by the cost's curvature. False is the paper's form.
        forgetting: A factor from 0.8 to 1, such as 0.99, for disturbances that change.
        **options: The others of `drc`.

    Returns:
        The controller.

    Examples:
        >>> plant = jc.LinearSystem(0.8, 1.0)
        >>> cost = jc.Quadratic(1.0, 0.1)
        >>> task = jc.Task(plant, cost, jc.Sinusoid(period=30))
        >>> controller = jc.drc_ons(plant, cost)
        >>> learned = jc.simulate(task, controller, steps=1000).cost.sum()
        >>> bool(learned < 0.2 * jc.simulate(task, controller.nominal, steps=1000).cost.sum())
        True
    """
    learner = SemiONS(step_size, regularizer, weighted=weighted, forgetting=forgetting)
    sizes: dict[str, Any] = dict(memory=memory, horizon=horizon, radius=radius)
    return drc(plant, cost, learner, nominal=nominal, **sizes, **options)


def drc(
    plant: LinearSystem | IdentifiedModel,
    cost: Cost,
    learner: AnyLearner = None,
    *,
    nominal: LinearController | None = None,
    memory: int = 10,
    horizon: int | None = None,
    radius: Values | None = None,
    domain: Domain | None = None,
    basis: Values | None = None,
    bias: Values | None = None,
    variants: Variants | None = None,
    back_off: bool | None = None,
    listen: int | None = None,
    update_every: int | str = 1,
) -> DRC[Any]:
    """Build a disturbance response controller with any learner.

    Args:
        plant: The model.
        cost: The cost that it is to lower.
        learner: A `Learner` or an optax optimiser; by default `GradientDescent()`.
        nominal: A stabilising linear controller. By default `lqg`, or none for an identified model
            or an impulse response.
        memory: The number of taps of the filter.
        horizon: Truncates the model's response after this many steps. By default it is exact.
        radius: Bounds the sum of the taps' operator norms.
        domain: Any other constraint on the filter.
        basis: (features, lags) mixtures to use in place of `memory` plain lags, such as
            `spectral_basis`.
        bias: Adds a constant feature of this size, in the units of y, for offsets. True means 1.
        variants: Other plants that the loop must stay stable on. Every filter that is played leaves
            each stable even at three times its difference from the model.
        back_off: Whether a guard limits the filter's output, and pauses it when it does harm. By
            default one does, unless the filter is bounded or the learner has a pace set by hand.
        listen: For how many steps the controller learns and measures, but adds nothing. By
            default none, or 128 in `Live` if it is guarded.
        update_every: The filter is held for this many steps, or with "auto" for about an eighth of
            the steps so far. One of over 160 parameters changes some steps after its update.

    Returns:
        The controller.

    Examples:
        >>> plant = jc.LinearSystem(0.8, 1.0)
        >>> controller = jc.drc(plant, jc.Huber(1.0, 0.1), jc.ParameterFree(), memory=4, radius=2.0)
        >>> controller.shape
        (4, 1, 1)
    """
    identified = isinstance(plant, IdentifiedModel)
    if isinstance(plant, IdentifiedModel):
        if horizon is None:
            horizon = plant.horizon * (1 if nominal is None else 2)
        plant = plant.as_system()
    check_design(plant, cost)
    if nominal is None and (identified or plant.is_delay_line):
        nominal = static_feedback(np.zeros((plant.du, plant.dy), plant.dtype))
    check_sizes(cost, plant.dy, plant.du)
    features = make_features(cost, memory, basis, bias)
    shape = features.memory, plant.du, features.channels(plant.dy)
    domain = make_domain(radius, domain, shape)
    learner = as_learner(learner)
    cadence = cadence_of(update_every, math.prod(shape))
    horizon = None if horizon is None else as_count(horizon, "horizon", most=MAX_HORIZON)
    listen = None if listen is None else as_count(listen, "listen", least=0)
    nominal = lqg(plant, cost) if nominal is None else nominal
    check_stabilises(plant, nominal)

    survey = in_float64(_survey, plant.dtype, plant, nominal, cost, features, horizon)
    shifted = has_shifts(cost, features, plant.dy, plant.du)
    known_of_losses = survey.curvature_ratio, survey.settling, survey.units, cadence, shifted
    learner = learner.adapted(Setting(shape, cost.strongly_convex, *known_of_losses))
    learner = stable_on(variants, learner, plant, nominal, horizon, features, domain)
    learner = held(learner, cadence)
    model = plant if survey.truncated is None else survey.truncated
    controller = PlainDRC(model, nominal, features, domain, learner, survey.reach)
    if back_off is None:
        back_off = learner.self_tuning and not domain.bounded
    if back_off or listen:
        controller = Guard(controller, survey.slowness if back_off else None, listen)
    return cast(controller, plant.dtype)


def gpc(
    plant: LinearSystem,
    cost: Cost,
    learner: AnyLearner = None,
    *,
    gain: Values | None = None,
    **options: Any,
) -> DRC[Any]:
    """Build the gradient perturbation controller (Agarwal et al. 2019).

    It plays u = Kx + sum_i M[i] w[t - 1 - i].

    Args:
        plant: A model whose state is observed.
        cost: The cost that it is to lower.
        learner: As for `drc`.
        gain: K; by default that of `lqr`.
        **options: The others of `drc`.

    Returns:
        The controller.
    """
    check_design(plant, cost)
    C = known(plant.C)
    if plant.dy != plant.dx or (C is not None and not np.array_equal(C, np.eye(plant.dx))):
        raise ValueError("gpc needs a plant whose whole state is measured: use drc")
    feedback = lqr(plant, cost) if gain is None else static_feedback(gain)
    feedback.check(plant.dy, plant.du, 0)
    K = cast(feedback.D, plant.dtype)
    # The state predicts x, so that omega = y - s is the last disturbance.
    with at_once_if_known(plant, K):
        loop = plant.dense().A + jnp.matmul(plant.B, K, precision="highest")
    zero = np.zeros(plant.A.shape)
    predictor = LinearController(zero, loop, None, K, Bu=plant.B, Cw=-np.eye(plant.dx))
    return drc(plant, cost, learner, nominal=predictor, **options)


def make_features(cost: Cost, memory: int, basis: Values | None, bias: Values | None) -> Features:
    if basis is not None:
        basis = as_matrix(basis, "basis")
        as_count(basis.shape[1], "the number of lags in basis", most=MAX_MEMORY)
        memory = len(basis)
    bias = None if bias is None or bias is False else as_positive(bias, "bias")
    return Features(as_count(memory, "memory", most=MAX_MEMORY), basis, cost.reference, bias)


def has_shifts(cost: Cost, features: Features, dy: int, du: int) -> bool:
    """See `Setting.shifted`."""
    stages = eqx.filter_eval_shape(lambda cost: cost.schedule(dy, du, float).stages, cost)
    return features.basis is None and stages.root.shape[0] == 1


def make_domain(radius: Values | None, domain: Domain | None, shape: tuple[int, ...]) -> Domain:
    if domain is None:
        return Unconstrained() if radius is None else OperatorNormBall(radius)
    if radius is not None:
        raise ValueError("give radius or domain, not both")
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")
    domain.check(shape)
    return domain


@compiled
def curvature_ratio(cost: Cost, dy: int, du: int) -> Scalar:
    alpha, beta = cost.schedule(dy, du, float).at(jnp.int32(0)).curvature()
    return divide(alpha, beta)


class _Survey(NamedTuple):
    truncated: Markov | None
    reach: Reach
    curvature_ratio: Scalar
    settling: Scalar
    units: Float[Array, "du channels"]
    slowness: Scalar


@compiled
def _survey(
    plant: LinearSystem,
    nominal: LinearController,
    cost: Cost,
    features: Features,
    horizon: int | None,
) -> _Survey:
    exact = driven_loop(plant, nominal)
    truncated = None if horizon is None else Markov(exact.markov(horizon))
    schedule = cost.schedule(plant.dy, plant.du, plant.dtype)
    reach = reach_of(exact if truncated is None else truncated, schedule)
    ratio = curvature_ratio(cost, plant.dy, plant.du)
    root = largest_root(schedule)
    settling = exact.settling()
    slowness = slowness_of(exact.lag(root))
    return _Survey(truncated, reach, ratio, settling, units_of(exact, root, features), slowness)
