"""Finding out whether float32 is good enough for a run, by following its linear part in float64 too.

The twin has the plant's and the nominal controller's matrices before rounding, and is given the run's own
disturbances and extra inputs. It so parts from the run by just the round-off that the loop amplifies.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._compiled import compiled
from .._primitives import in_float64
from .._stages import Stage, weigh
from ..systems._linear_controller import LinearController, disturbance_response, input_response
from ..systems._plant import LinearSystem

_TOLERANCE = 0.01  # Of the signals' size, and of their square, which is what a cost sees.


class Audit(NamedTuple):
    """Squares are in the cost's weights, and summed over the steps so far."""

    drift: Float[Array, " dx+ds"]  # The twin's state less the run's.
    size: Float[Array, ""]  # The square of [y; u].
    error: Float[Array, ""]  # The square of the twin's [y; u] less the run's.
    excess: Float[Array, ""]  # The twin's square less the run's.

    @staticmethod
    def initial(states: int) -> "Audit":
        zero = jnp.zeros((), jnp.float32)
        return Audit(jnp.zeros(states, jnp.float32), zero, zero, zero)


class Stretch(NamedTuple):
    """Steps of a run, of which the `active` ones were taken, between two states [x; s]."""

    before: Float[Array, " dx+ds"]
    after: Float[Array, " dx+ds"]
    w: Float[Array, "n dx"]
    e: Float[Array, "n dy"]
    extra: Float[Array, "n du"]
    v: Float[Array, "n p"]
    active: Bool[Array, " n"]


def audited(
    audit: Audit, plant: LinearSystem, nominal: LinearController, costs: Stage, stretch: Stretch
) -> tuple[Audit, Bool[Array, " n"]]:
    """The audit after these steps, and for each whether the run up to it is off by more than the tolerance."""
    audit, plant, nominal, costs, stretch = lax.stop_gradient((audit, plant, nominal, costs, stretch))
    drift, errors = in_float64(_follow, plant.dtype, plant, nominal, audit.drift, stretch)

    def squares(left: Array, right: Array) -> Float[Array, " n"]:
        products = jax.vmap(weigh)(costs.root, left) * jax.vmap(weigh)(costs.root, right)
        return jnp.where(stretch.active, products.sum(1), 0)

    # A learner that cancels a sensor's disturbance makes y small, but adapts to the plant as it was rounded.
    unsensed = stretch.v - jnp.pad(stretch.e, ((0, 0), (0, plant.du)))
    size = audit.size + jnp.cumsum(jnp.maximum(squares(stretch.v, stretch.v), squares(unsensed, unsensed)))
    error = audit.error + jnp.cumsum(squares(errors, errors))
    excess = audit.excess + jnp.cumsum(squares(errors, 2 * stretch.v + errors))
    wrong = (error > _TOLERANCE**2 * size) | (abs(excess) > _TOLERANCE * size)
    return Audit(drift, size[-1], error[-1], excess[-1]), wrong & (size > 0)


@compiled
def _follow(
    plant: LinearSystem, nominal: LinearController, drift: Array, stretch: Stretch
) -> tuple[Float[Array, " dx+ds"], Float[Array, "n p"]]:
    """How far the twin is from the run: its state after the steps, and its [y; u] at each."""
    exact = plant.unrounded(), nominal.unrounded()
    outputs = slice(plant.dy + plant.du)
    disturbed = disturbance_response(*exact).part(outputs)
    driven = input_response(*exact).part(outputs)
    disturbances = jnp.concatenate([stretch.w, stretch.e], 1)
    pushes = disturbances @ disturbed.B.T + stretch.extra @ driven.B.T

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        push, active = inputs
        return jnp.where(active, disturbed.A @ state + push, state), state

    last, states = lax.scan(step, stretch.before + drift, (pushes, stretch.active))
    v = states @ disturbed.C.T + disturbances @ disturbed.D.T + stretch.extra @ driven.D.T
    return last - stretch.after, v - stretch.v
