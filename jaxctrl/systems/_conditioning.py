"""How much a linear loop amplifies round-off, whatever the units of its states."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import BLOCK, Square, cast, compiled, in_float64
from ..core._arrays import divide, norm
from ..core._linalg import cancellation
from ._linear_controller import LinearController, disturbance_response
from ._loops import driven_loop
from ._plant import LinearSystem
from ._response import StateSpace

_LONGEST = 2**30  # Steps. No run is much longer.
NOTICEABLE = 2e-3  # An estimate of the relative error, at which the true one is still far under 1%.


class Conditioning(NamedTuple):
    liftable: Bool[
        Array, ""
    ]  # Whether a block of steps as one product is about as accurate as the steps.
    error: Float[
        Array, ""
    ]  # An estimate of the steps' error, as a share of the state. It stops at NOTICEABLE.


class _Powers(NamedTuple):
    steps: Int[Array, ""]
    power: Square  # A^steps
    peak: Float[Array, ""]  # The largest cancellation within a block.
    total: Float[Array, ""]  # Roughly, the sum of the cancellations of all powers so far.


@compiled
def conditioning(plant: LinearSystem, nominal: LinearController) -> Conditioning:
    A = lax.stop_gradient(disturbance_response(plant, cast(nominal, plant.dtype)).A)
    eps = float(jnp.finfo(A.dtype).eps)
    per_step = eps * jnp.maximum(cancellation(A), 1)

    def double(last: _Powers) -> _Powers:
        power = last.power @ last.power
        size = cancellation(power)
        peak = jnp.where(last.steps < BLOCK, jnp.maximum(last.peak, size), last.peak)
        return _Powers(2 * last.steps, power, peak, last.total + last.steps.astype(A.dtype) * size)

    def undecided(last: _Powers) -> Array:
        # A long delay in a loop shows only once the powers have gone round it.
        alive = (cancellation(last.power) > 1e-3) | ((last.steps < len(A)) & last.power.any())
        return (last.steps < BLOCK) | (
            alive & (last.steps < _LONGEST) & (per_step * last.total < NOTICEABLE)
        )

    powers = lax.while_loop(
        undecided, double, _Powers(jnp.int32(1), A, cancellation(A), cancellation(A))
    )
    # A block's error is about eps * peak^2: its product cancels that much, and the next block
    # amplifies the result.
    return Conditioning(
        powers.peak < eps**-0.2, jnp.fmin(per_step * jnp.maximum(powers.total, 1), NOTICEABLE)
    )


def check_rounding(model: LinearSystem | None, nominal: LinearController) -> None:
    """Refuse a controller whose response float32 has changed by over 1%, on its model or else by
    itself.
    """
    if (
        nominal.D.dtype == jnp.float32
        and in_float64(_rounding_error, jnp.float32, model, nominal) > 0.01
    ):
        raise ValueError(
            "controller needs float64: rounding its matrices changes its response by over 1%. "
            'Call jax.config.update("jax_enable_x64", True) before building it'
        )


@compiled
def _rounding_error(model: LinearSystem | None, nominal: LinearController) -> Float[Array, ""]:
    def response(model: LinearSystem | None, own: LinearController) -> Array:
        system = (
            StateSpace(own.A, own.B, own.C, own.D) if model is None else driven_loop(model, own)
        )
        work_per_lag = 1 + len(system.zero_state()) ** 2 * system.direct.shape[1]
        return system.markov(min(4096, 2**31 // work_per_lag))[1:]

    exact = response(None if model is None else model.unrounded(), nominal.unrounded())
    return divide(norm(response(model, nominal) - exact), norm(exact))
