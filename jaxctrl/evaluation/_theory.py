"""The parameter choices and the regret bound of Simchowitz (2020), computed for a given problem."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ..core._arrays import Values, as_count, as_positive, expect
from ..core._cost import Cost
from ..domains._domain import Domain
from ..domains._operator_norm import OperatorNormBall
from ..learners._memory import AffineMemory
from ..systems._analysis import decay, invertibility_modulus, markov_parameters
from ..systems._design import check_design
from ..systems._linear_controller import LinearController
from ..systems._plant import LinearSystem


class Theorem(NamedTuple):
    """A theorem's settings for the unweighted form.

    Attributes:
        step_size: Semi-ONS's.
        regularizer: Semi-ONS's.
        horizon: Where to truncate the response.
        bound: Theorem 2.1's on the regret. It is None where the model is inexact, since those
            theorems leave their constants unstated.
        exploration_steps: For an unknown plant.
    """

    step_size: float
    regularizer: float
    horizon: int
    bound: float | None
    exploration_steps: int | None = None


def semi_ons_theorem(
    problem: AffineMemory, domain: Domain, *, model_error: Values | None = None
) -> Theorem:
    """Compute Theorem 2.1's settings for `play` with `SemiONS(weighted=False)`.

    Args:
        problem: The losses.
        domain: A bounded set that holds zero.
        model_error: Gives Theorem 2.2's, for a response with this error in l1-operator norm.

    Returns:
        The settings, and the bound on regret.
    """
    expect(problem, AffineMemory, "problem", "an AffineMemory")
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")
    steps, k, *shape = problem.contexts.shape
    offsets = np.asarray(problem.offsets)
    context = float(
        np.linalg.norm(np.asarray(problem.contexts).reshape(steps, k, -1), 2, axis=(1, 2)).max()
    )
    diameter = float(domain.diameter(tuple(shape)))
    if not math.isfinite(diameter) or domain.may_exclude(0 * problem.contexts[0, 0]):
        raise ValueError("domain must be bounded and hold zero")
    sizes = _Sizes(
        steps,
        math.prod(shape),
        diameter,
        context,
        np.linalg.norm(offsets, axis=1).max(),
        context * diameter,
    )
    response = np.asarray(problem.response)
    return _theorem(
        response,
        len(response) - 1,
        _curvature(problem.cost, offsets.shape[1], 0),
        sizes,
        model_error,
    )


def drc_ons_theorem(
    plant: LinearSystem,
    cost: Cost,
    nominal: LinearController,
    *,
    steps: int,
    memory: int,
    radius: Values,
    signal_bound: Values,
    model_error: Values | None = None,
    failure_probability: Values | None = None,
) -> Theorem:
    """Settings for `drc_ons(..., weighted=False)`, and the bound on its regret.

    Args:
        plant: The plant.
        cost: A strongly convex cost, with no reference.
        nominal: A linear controller that stabilises the plant.
        steps: The length of the run.
        memory: The number of taps of the filter.
        radius: The bound on the sum of their operator norms.
        signal_bound: R_nat, a bound on |[y; u]| and |omega| under the nominal controller.
        model_error: Gives Theorem 2.2's settings for a model with this error in l1-operator norm.
        failure_probability: Gives Theorem 3.2b's settings for `drc_ons_unknown(...,
            estimator="paper")`.

    Returns:
        The settings, and the bound on regret.
    """
    check_design(plant, cost)
    steps = as_count(steps, "steps")
    memory = as_count(memory, "memory")
    domain = OperatorNormBall(radius)
    size = float(as_positive(signal_bound, "signal_bound"))
    shape = (memory, plant.du, plant.dy)
    response = markov_parameters(plant, nominal)
    tails = np.append(decay(response), 0)
    gain = max(1.0, tails[0])
    allowed = gain / (math.sqrt(steps) if failure_probability is None else steps)
    horizon = max(1, int(np.argmax(tails[1:] <= allowed)))
    diameter = float(domain.diameter(shape))
    largest_input = float(domain.radius) * size
    sizes = _Sizes(steps, math.prod(shape), diameter, math.sqrt(memory) * size, size, largest_input)
    curvature = _curvature(cost, plant.dy, plant.du)
    if failure_probability is None:
        return _theorem(response, horizon, curvature, sizes, model_error)
    delta = float(as_positive(failure_probability, "failure_probability"))
    if delta >= 1 / steps:
        raise ValueError(f"failure_probability must be below 1 / steps, but is {delta}")
    regularizer = size**2 * math.log(1 / delta) * math.sqrt(steps) + horizon * gain**2
    exploration = math.ceil(horizon**2 * math.sqrt(steps) * (plant.dy + plant.du))
    return Theorem(3 / curvature[0], float(regularizer), horizon, None, exploration)


def policy_class(
    steps: int, scale: Values, rate: Values, nominal_gain: Values = 0.0
) -> tuple[int, float]:
    """Size a class of filters that competes with linear controllers (Theorem 3.1a).

    Args:
        steps: The length of the run.
        scale: With `rate`, it names the controllers: their loops' responses are within
            scale * rate^i.
        rate: A number below 1.
        nominal_gain: The norm of the static nominal controller's gain.

    Returns:
        The `memory` and the `radius`.
    """
    rate = float(as_positive(rate, "rate"))
    scale = float(as_positive(scale, "scale"))
    if rate >= 1:
        raise ValueError(f"rate must be below 1, but is {rate}")
    gain = float(as_positive(nominal_gain, "nominal_gain", or_zero=True))
    return max(1, math.ceil(math.log(as_count(steps, "steps")) / (1 - rate))), (
        1 + gain
    ) * scale / (1 - rate)


class _Sizes(NamedTuple):
    steps: int
    dimension: int
    diameter: float
    context: float  # R_Y
    offset: float  # R_v
    largest_input: float  # R_{Y,C}, the largest |Y z| over the domain


def _curvature(cost: Cost, dy: int, du: int) -> tuple[float, float]:
    if cost.reference is not None:
        raise ValueError(
            "cost must have no reference: the theorems' constants assume a minimum at zero"
        )
    alpha, beta = jax.vmap(lambda stage: stage.curvature())(cost.schedule(dy, du, float).stages)
    if not alpha.min() > 0:
        raise ValueError(
            "cost must be strongly convex in every output and input for the theorems to apply"
        )
    return float(alpha.min()), float(beta.max())


def _theorem(
    response: np.ndarray,
    h: int,
    curvature: tuple[float, float],
    sizes: _Sizes,
    model_error: Values | None,
) -> Theorem:
    alpha, beta = curvature
    gain = max(1.0, float(decay(response)[0]))
    h = max(h, 1)
    if model_error is not None:
        error = float(as_positive(model_error, "model_error", or_zero=True))
        return Theorem(3 / alpha, sizes.steps * error**2 + h * gain**2, h, None)
    lipschitz = beta * max(1.0, float(sizes.offset) + gain * sizes.largest_input)
    kappa = invertibility_modulus(response)
    start = 3 * alpha * h * (sizes.diameter * gain * sizes.context) ** 2
    growth = (
        3 * sizes.dimension * (h * lipschitz) ** 2 * gain / (alpha * math.sqrt(kappa))
        if kappa
        else math.inf
    )
    return Theorem(
        1 / alpha,
        6 * h * (sizes.context * gain) ** 2,
        h,
        start + growth * math.log(1 + sizes.steps),
    )
