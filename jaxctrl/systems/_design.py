"""Classical designs: LQR, LQG and H-infinity state feedback."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jax.typing import DTypeLike
from jaxtyping import Array

from .._backend import Square, compiled, in_float64, inverse, is_traced
from ..core._arrays import Values, as_positive, expect, known, norm
from ..core._cost import Cost, check_cost
from ..core._costs import as_weight, expand_weight
from ..core._linalg import eigenvalues, identity_like
from ..core._stages import QuadraticStage, dense
from ._linear_controller import LinearController, disturbance_response, static_feedback
from ._loops import DrivenLine
from ._plant import LinearSystem
from ._riccati import optimal_gain, stabilising_solution
from ._rounding import RoundOff, lost_in

_NO_REGULATOR = (
    "plant and cost admit no stabilising controller: (A, B) is not stabilisable, or the cost "
    "does not see a mode on the unit circle, or leaves an input both free and without effect. If "
    "the plant is a finely sampled companion form, even float64 cannot solve for it: give it in "
    "modal or balanced coordinates"
)


def lqr(plant: LinearSystem, cost: Cost) -> LinearController:
    """Design the optimal state feedback.

    Args:
        plant: Its output must determine its state; otherwise use `lqg`.
        cost: A quadratic. Of another cost, its curvature is used.

    Returns:
        The controller u = +Ky.

    Examples:
        >>> controller = jc.lqr(jc.LinearSystem(1.0, 1.0), jc.Quadratic(1.0, 2.0))
        >>> round(controller.D.item(), 4)
        -0.5
    """
    _check_observed(plant, cost, "lqr")
    return static_feedback(
        _solved(in_float64(_lqr, plant.dtype, plant.dense(), cost), _NO_REGULATOR)
    )


def lqg(
    plant: LinearSystem, cost: Cost, process_cov: Values = 1.0, sensor_cov: Values = 1.0
) -> LinearController:
    """Design the optimal controller for white noise. It uses the current measurement too.

    Args:
        plant: The model.
        cost: A quadratic. Of another cost, its curvature is used.
        process_cov: The covariance of w: a scalar, a diagonal or a matrix.
        sensor_cov: The same for e.

    Returns:
        An observer-based controller. As a nominal controller it offers the innovation.

    Examples:
        >>> plant, _, cost, _ = jc.plants.double_integrator()
        >>> controller = jc.lqg(plant, cost, process_cov=0.1, sensor_cov=0.01)
    """
    check_design(plant, cost)
    covariances = as_weight(process_cov, "process_cov"), as_weight(sensor_cov, "sensor_cov")
    F, filter_gain, matrices, round_off = in_float64(
        _lqg, plant.dtype, plant.dense(), cost, *covariances, plant.dtype
    )
    A, B, C, D, Bu, Cw = matrices
    _solved(F, _NO_REGULATOR)
    _solved(
        filter_gain,
        "plant has no stable Kalman filter: (A, C) is not detectable, so no controller "
        "stabilises it, or process_cov misses a mode on the unit circle, or both covariances "
        "leave an output without noise",
    )
    controller = LinearController(A, B, C, D, Bu=Bu, Cw=Cw)
    return eqx.tree_at(lambda controller: controller.round_off, controller, round_off)


def h_infinity(plant: LinearSystem, cost: Cost, gamma: Values | None = None) -> LinearController:
    """Design state feedback whose total cost is under gamma^2 sum |w|^2 for every disturbance w.

    Args:
        plant: Its output must determine its state.
        cost: A quadratic. Of another cost, its curvature is used.
        gamma: By default it is 5% above the least that can be had.

    Returns:
        The controller u = +Ky.
    """
    _check_observed(plant, cost, "h_infinity")
    level = None if gamma is None else as_positive(gamma, "gamma")
    K, least = in_float64(_h_infinity, plant.dtype, plant.dense(), cost, level)
    _solved(least, _NO_REGULATOR)
    return static_feedback(
        _solved(K, f"gamma is too small: the least that this plant allows is {least}")
    )


def check_design(plant: object, cost: object) -> None:
    expect(
        plant,
        LinearSystem,
        "plant",
        "a LinearSystem; see LinearSystem.from_statespace and .linearize()",
    )
    check_cost(cost)


def check_stabilises(plant: LinearSystem, nominal: LinearController, name: str = "nominal") -> None:
    expect(
        nominal,
        LinearController,
        name,
        "a linear controller, such as static_feedback(K) or lqg(...)",
    )
    nominal.check(plant.dy, plant.du, 0)
    if not nominal.is_linear:
        raise ValueError(
            f"{name} must be a linear controller, but its class overrides how it steps"
        )
    if is_traced(plant, nominal) or (radius := loop_radius(plant, nominal)) < 1:
        return
    if loop_radius(plant, nominal, unrounded=True) < 1:
        raise ValueError(
            f"the plant under the {name} controller needs float64: rounding their matrices makes "
            "a stable loop "
            'unstable. Call jax.config.update("jax_enable_x64", True) before building them'
        )
    raise ValueError(
        f"the {name} controller does not stabilise the plant: the closed loop is unstable, with "
        f"spectral radius {radius:.6g}. The sign is u = +Ky; with nominal=None, an LQG controller "
        "is used"
    )


def loop_radius(
    plant: LinearSystem, nominal: LinearController, *, unrounded: bool = False
) -> float:
    """The closed loop's spectral radius.

    Powers of a companion matrix would lose it, even in float64.
    """
    loop = np.asarray(in_float64(_loop_matrix, np.float64, plant, nominal, unrounded))
    return float(abs(np.linalg.eigvals(loop)).max()) + 1e-9  # Covers the estimate's own error.


@compiled
def _loop_matrix(plant: LinearSystem, nominal: LinearController, unrounded: bool) -> Square:
    """For a delay line, the matrix of one entry that has its spectral radius."""
    if unrounded:
        plant = plant.unrounded()
        nominal = nominal.unrounded()
    if plant.is_delay_line:
        return DrivenLine(plant, nominal).spectral_radius().reshape(1, 1)
    return disturbance_response(plant, nominal).A


def _check_observed(plant: LinearSystem, cost: Cost, name: str) -> None:
    check_design(plant, cost)
    C = known(plant.C)
    if plant.dy < plant.dx or (C is not None and np.linalg.matrix_rank(C) < plant.dx):
        raise ValueError(
            f"{name} needs the whole state, but the plant's C does not determine it: use lqg"
        )


def _solved(result: Array, cause: str) -> Array:
    if (values := known(result)) is not None and not np.isfinite(values).all():
        raise ValueError(cause)
    return result


def design_weights(plant: LinearSystem, cost: Cost) -> tuple[Square, Array]:
    """The weights on x and u: a varying cost's mean, or the curvature of a cost that is not
    quadratic.
    """
    stages = cost.schedule(plant.dy, plant.du, plant.dtype).stages
    weight = dense(
        (stages.weight if isinstance(stages, QuadraticStage) else stages.root**2).mean(0)
    )
    return plant.C.T @ weight[: plant.dy, : plant.dy] @ plant.C, weight[plant.dy :, plant.dy :]


def _regulator(A: Square, B: Array, Q: Square, R: Array) -> tuple[Square, Array]:
    X = stabilising_solution(A, B, Q, R, jnp.zeros_like(B))
    return X, optimal_gain(X, A, B, R)


def _on_outputs(F: Array, C: Array) -> Array:
    return F @ (inverse(C) if C.shape[0] == C.shape[1] else inverse(C.T @ C) @ C.T)


@compiled
def _lqr(plant: LinearSystem, cost: Cost) -> Array:
    return _on_outputs(_regulator(plant.A, plant.B, *design_weights(plant, cost))[1], plant.C)


@compiled
def _lqg(
    plant: LinearSystem, cost: Cost, process_cov: Array, sensor_cov: Array, dtype: DTypeLike
) -> tuple[Array, Array, Sequence[Array], RoundOff]:
    """The design for the plant as it will be run, and what that lacks of the design for the plant
    as it was given.
    """
    plants = [plant] if dtype == jnp.float64 else [plant, lax.stop_gradient(plant.unrounded())]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *plants)
    designs = lax.map(lambda plant: _observer_based(plant, cost, process_cov, sensor_cov), stacked)
    F, filter_gain, matrices = jax.tree.map(lambda leaf: leaf[0], designs)
    return F, filter_gain, matrices, lost_in(dtype, matrices, [matrix[-1] for matrix in designs[2]])


def _observer_based(
    plant: LinearSystem, cost: Cost, process_cov: Array, sensor_cov: Array
) -> tuple[Array, Array, Sequence[Array]]:
    A = plant.A
    B = plant.B
    C = plant.C
    F = _regulator(A, B, *design_weights(plant, cost))[1]
    process = dense(expand_weight(process_cov, plant.dx, "process_cov"))
    sensor = dense(expand_weight(sensor_cov, plant.dy, "sensor_cov"))
    P = _regulator(A.T, C.T, process, sensor)[0]
    filter_gain = P @ C.T @ inverse(C @ P @ C.T + sensor)
    corrected = identity_like(A) - filter_gain @ C
    loop = A + B @ F
    return (
        F,
        filter_gain,
        (loop @ corrected, loop @ filter_gain, F @ corrected, F @ filter_gain, B, -C),
    )


@compiled
def _h_infinity(plant: LinearSystem, cost: Cost, gamma: Array | None) -> tuple[Array, Array]:
    A = plant.A
    Q, R = design_weights(plant, cost)
    identity = identity_like(plant.A)

    def game(gamma: Array) -> Array:
        """The minimising player's gain against a maximising disturbance; NaN if gamma cannot be
        had.
        """
        X, gains = _regulator(
            A, jnp.concatenate([plant.B, identity / gamma], 1), Q, block_diag(R, -identity)
        )
        values = eigenvalues(jnp.nan_to_num(X))
        valid = (values[0] >= -(jnp.finfo(A.dtype).eps ** 0.5) * values[-1]) & (
            values[-1] < gamma**2
        )
        return jnp.where(valid, gains[: plant.du], jnp.nan)

    def bisect(bounds: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        middle = jnp.sqrt(bounds[0] * bounds[1])
        feasible = jnp.isfinite(game(middle)).all()
        return (
            jnp.where(feasible, bounds[0], middle),
            jnp.where(feasible, middle, bounds[1]),
        ), None

    # An impulse costs at least what LQR pays for it, which bounds gamma from below.
    low = lax.stop_gradient(jnp.sqrt(norm(_regulator(A, plant.B, Q, R)[0]) / plant.dx))
    least = lax.scan(bisect, (low, 1e8 * low), length=24)[0][1]
    return _on_outputs(game(1.05 * least if gamma is None else gamma), plant.C), least
