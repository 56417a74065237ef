"""The constants that the theory asks of a response, and the DRC filter of a linear controller.

A response here is an array of Markov parameters (taps, outputs, inputs); `markov_parameters` makes
one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from .._backend import compiled, in_float64
from ..core._arrays import Values, as_count, as_numpy, expect, known
from ._design import check_stabilises, loop_radius
from ._linear_controller import LinearController, disturbance_response
from ._loops import driven_loop
from ._plant import LinearSystem
from ._response import StateSpace

_MAX_ENTRIES = 2**25


def markov_parameters(
    plant: LinearSystem, nominal: LinearController, horizon: int | None = None
) -> np.ndarray:
    """Compute the response of [y; u] to an extra input, under a nominal controller.

    Args:
        plant: The plant.
        nominal: A linear controller that stabilises it.
        horizon: The last lag. By default it is where the response has decayed by 1e12.

    Returns:
        G[0], ..., G[horizon] in float64, of shape (taps, dy + du, du).
    """
    expect(plant, LinearSystem, "plant", "a LinearSystem")
    check_stabilises(plant, nominal)
    most = _MAX_ENTRIES // (plant.du * (plant.dy + plant.du))
    if horizon is None:
        radius = max(loop_radius(plant, nominal), 0.1)
        horizon = plant.dx + len(nominal.A) + math.ceil(math.log(1e-12) / math.log(radius))
    return np.asarray(
        in_float64(_markov, np.float64, plant, nominal, as_count(horizon, "horizon", most=most))
    )


@compiled
def _markov(plant: LinearSystem, nominal: LinearController, horizon: int) -> Array:
    return driven_loop(plant, nominal).markov(horizon)[:, : plant.dy + plant.du]


def decay(response: Values) -> Float[np.ndarray, " taps"]:
    """Measure how a response dies away.

    Args:
        response: Markov parameters of shape (taps, outputs, inputs), or a vector of scalar taps.

    Returns:
        psi(n), the sum of the operator norms of G[i] over i >= n, for each n.
    """
    return np.cumsum(np.linalg.norm(_as_response(response), 2, axis=(1, 2))[::-1])[::-1]


def l1_operator_norm(response: Values) -> float:
    """Measure a response, or a filter as `radius` does.

    Args:
        response: Markov parameters of shape (taps, outputs, inputs), or a vector of scalar taps.

    Returns:
        The sum of the taps' operator norms.
    """
    return float(decay(response)[0])


def h_infinity_norm(response: Values) -> float:
    """Find a response's peak gain.

    Args:
        response: Markov parameters of shape (taps, outputs, inputs), or a vector of scalar taps.

    Returns:
        The largest singular value at any frequency.
    """
    return -_least_over_frequency(_as_response(response), lambda values: -values[..., 0])


def invertibility_modulus(response: Values) -> float:
    """Measure how well inputs can be told from a response's outputs.

    Args:
        response: Markov parameters of shape (taps, outputs, inputs), or a vector of scalar taps.

    Returns:
        kappa: the least energy that an input of unit energy leaves in the output, capped at 1.
    """
    taps = _as_response(response)
    if taps.shape[1] < taps.shape[2]:
        return 0.0
    return min(1.0, _least_over_frequency(taps, lambda values: values[..., -1]) ** 2)


def _least_over_frequency(taps: np.ndarray, measure: Callable[[np.ndarray], Values]) -> float:
    """The minimum of a function of the singular values: on a grid finer than any resonance, then
    refined.
    """
    points = 8 * max(len(taps), 128)
    values = measure(np.linalg.svd(np.fft.rfft(taps, points, axis=0), compute_uv=False))
    best = np.argmin(values)
    lags = np.arange(len(taps))

    def at(offset: float) -> float:
        phases = np.exp(-2j * np.pi * (best + offset) / points * lags)
        return float(measure(np.linalg.svd(np.tensordot(phases, taps, 1), compute_uv=False)))

    refined: Any = scipy.optimize.minimize_scalar(at, bounds=(-1, 1), method="bounded")
    return float(min(values[best], refined.fun))


def _as_response(response: Values) -> np.ndarray:
    taps = as_numpy(response, "response").astype(float)
    if taps.ndim not in (1, 3) or not taps.size:
        raise ValueError(
            f"response must have shape (taps, outputs, inputs), but has shape {taps.shape}"
        )
    return taps if taps.ndim == 3 else taps[:, None, None]


def as_drc_filter(
    plant: LinearSystem, nominal: LinearController, target: LinearController, memory: int
) -> Float[Array, "memory du dy"]:
    """Find the filter with which DRC acts exactly as a given linear controller does.

    Args:
        plant: The plant.
        nominal: A static gain, or an observer-based controller as from `lqg`.
        target: The stabilising controller to imitate.
        memory: The number of taps.

    Returns:
        The filter's first taps, which decay as the target's loop does.
    """
    expect(plant, LinearSystem, "plant", "a LinearSystem")
    check_stabilises(plant, nominal)
    check_stabilises(plant, target, "target")
    memory = as_count(memory, "memory", most=_MAX_ENTRIES // (plant.du * plant.dy))
    if len(nominal.A):
        mismatch = (
            known(_observer_mismatch(plant, nominal)) if len(nominal.A) == plant.dx else np.inf
        )
        if mismatch is not None and mismatch > 1e-4:
            raise ValueError(
                "nominal must be a static gain, or observer-based on this very plant, as from lqg"
            )
    return in_float64(_filter, plant.dtype, plant, nominal, target, memory)


@compiled
def _observer_mismatch(plant: LinearSystem, c: LinearController) -> Float[Array, ""]:
    terms = plant.dense().A, (plant.B @ c.D - c.B) @ plant.C, plant.B @ c.C, -c.A
    errors = [
        abs(sum(terms[1:], terms[0])).max(),
        abs(c.Bu - plant.B).max(),
        abs(c.Cw + plant.C).max(),
    ]
    scales = [
        jnp.stack([abs(term).max() for term in terms]).max(),
        abs(plant.B).max(),
        abs(plant.C).max(),
    ]
    return (jnp.stack(errors) / jnp.stack(scales)).max()


@compiled
def _filter(
    plant: LinearSystem, nominal: LinearController, target: LinearController, memory: int
) -> Array:
    extra = target.D - nominal.D
    entry = plant.B @ extra
    readout = extra @ plant.C
    if len(nominal.A):
        entry = entry + nominal.B
        readout = readout - nominal.C
    loop = disturbance_response(plant, target).A
    system = StateSpace(
        loop, jnp.concatenate([entry, target.B]), jnp.concatenate([readout, target.C], 1), extra
    )
    return system.markov(memory - 1)
