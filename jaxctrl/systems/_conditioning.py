"""How much a linear loop amplifies round-off, whatever the units of its states."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arrays import cast
from .._compiled import compiled
from .._linalg import Square
from .._signals import PAGE
from ._linear_controller import LinearController, disturbance_response
from ._plant import LinearSystem

_LONGEST = 2**30  # Steps. No run is much longer.
_NOTICEABLE = 2e-3  # An estimate of the relative error, at which the true one is still far under 1%.


class Conditioning(NamedTuple):
    """`liftable`: a page of steps as one product is about as accurate as the steps. `delicate`: even the steps may
    lose a noticeable part of the signals."""

    liftable: Bool[Array, ""]
    delicate: Bool[Array, ""]


class _Powers(NamedTuple):
    steps: Int[Array, ""]
    power: Square  # A^steps
    peak: Float[Array, ""]  # The largest cancellation within a page.
    total: Float[Array, ""]  # Roughly, the sum of the cancellations of all powers so far.


@compiled
def conditioning(plant: LinearSystem, nominal: LinearController) -> Conditioning:
    A = lax.stop_gradient(disturbance_response(plant, cast(nominal, plant.dtype)).A)
    eps = float(jnp.finfo(A.dtype).eps)
    per_step = eps * jnp.maximum(_cancellation(A), 1)

    def double(last: _Powers) -> _Powers:
        power = last.power @ last.power
        size = _cancellation(power)
        peak = jnp.where(last.steps < PAGE, jnp.maximum(last.peak, size), last.peak)
        return _Powers(2 * last.steps, power, peak, last.total + last.steps.astype(A.dtype) * size)

    def undecided(last: _Powers) -> Array:
        # A long delay in a loop shows only once the powers have gone round it.
        alive = (_cancellation(last.power) > 1e-3) | ((last.steps < len(A)) & last.power.any())
        return (last.steps < PAGE) | (alive & (last.steps < _LONGEST) & (per_step * last.total < _NOTICEABLE))

    powers = lax.while_loop(undecided, double, _Powers(jnp.int32(1), A, _cancellation(A), _cancellation(A)))
    # A page's error is about eps * peak^2: its product cancels that much, and the next page amplifies the result.
    return Conditioning(powers.peak < eps**-0.2, ~(per_step * powers.total < _NOTICEABLE))


def _cancellation(matrix: Square) -> Float[Array, ""]:
    """About the spectral radius that the matrix would have if none of its entries cancelled."""
    return jnp.sqrt(jnp.sum(abs(matrix * matrix.T), 1).max())
