"""Finding out whether float32 is good enough for a run, by following its linear part in float64
too.

The twin has the plant's and the nominal controller's matrices before rounding, and is given the
run's own disturbances and extra inputs. It so parts from the run by just the round-off that the
loop amplifies.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import compiled, detached, in_float64
from ..core._stages import Stage, each_cost, weigh
from ..systems._linear_controller import LinearController, disturbance_response, input_response
from ..systems._plant import LinearSystem

TOLERANCE = 0.01  # Of the total cost, and of the signals' size.


class Audit(NamedTuple):
    """Squares are in the cost's weights, and summed over the steps so far."""

    drift: Float[Array, " states"]  # The twin's state less the run's.
    size: Float[Array, ""]  # The square of [y; u].
    error: Float[Array, ""]  # The square of the twin's [y; u] less the run's.
    excess: Float[Array, ""]  # The twin's cost less the run's.

    @staticmethod
    def initial(states: int) -> "Audit":
        zero = jnp.zeros((), jnp.float32)
        return Audit(jnp.zeros(states, jnp.float32), zero, zero, zero)


class Stretch(NamedTuple):
    """Steps of a run, of which the `active` ones were taken, between two states [x; s]."""

    before: Float[Array, " states"]
    after: Float[Array, " states"]
    w: Float[Array, "n dx"]
    e: Float[Array, "n dy"]
    extra: Float[Array, "n du"]
    v: Float[Array, "n p"]
    active: Bool[Array, " n"]


def audited(
    audit: Audit,
    plant: LinearSystem,
    nominal: LinearController,
    costs: Stage,
    stretch: Stretch,
    spent: Array,
) -> tuple[Audit, Bool[Array, " n"]]:
    """The audit after these steps, and for each whether the run up to it is off by more than the
    tolerance.

    `spent` is the run's cost before them.
    """
    audit, plant, nominal, costs, stretch = detached((audit, plant, nominal, costs, stretch))
    drift, errors = in_float64(_follow, plant.dtype, plant, nominal, audit.drift, stretch)

    def so_far(before: Array, values: Float[Array, " n"]) -> Float[Array, " n"]:
        return before + jnp.cumsum(jnp.where(stretch.active, values, 0))

    cost_at = functools.partial(each_cost, costs)
    # A learner that cancels a sensor's disturbance makes y small, but adapts to the plant as it was
    # rounded.
    unsensed = stretch.v - jnp.pad(stretch.e, ((0, 0), (0, plant.du)))
    size = so_far(audit.size, jnp.maximum(_squares(costs, stretch.v), _squares(costs, unsensed)))
    error = so_far(audit.error, _squares(costs, errors))
    excess = so_far(audit.excess, cost_at(stretch.v + errors) - cost_at(stretch.v))
    total = so_far(spent, cost_at(stretch.v))
    wrong = (error > TOLERANCE**2 * size) | (abs(excess) > TOLERANCE * abs(total))
    return Audit(drift, size[-1], error[-1], excess[-1]), wrong


def exposure(
    plant: LinearSystem, x: Array, costs: Stage, w: Array, e: Array, mean_cost: Float[Array, ""]
) -> Float[Array, ""]:
    """How many times larger the terms of y are than the misses that make the cost, in the state x.

    It is large around an operating point, or where an output is the small difference of large
    states.
    """
    plant, x, costs, w, e = detached((plant, x, costs, w, e))
    as_v = lambda y: jnp.pad(jnp.broadcast_to(y, e.shape), ((0, 0), (0, plant.du)))
    terms = _squares(costs, as_v(abs(plant.C) @ abs(x))).mean()
    jolts = (
        w - w.mean(0, keepdims=True)
    ) @ plant.C.T  # What is steady in w may just hold the operating point.
    misses = _squares(costs, as_v(e + (plant.C @ x)[None]) - costs.target) + _squares(
        costs, as_v(jolts)
    )
    level = jnp.maximum(misses.mean(), 2 * mean_cost)
    return jnp.sqrt(terms / jnp.maximum(level, jnp.finfo(level.dtype).tiny))


def _squares(costs: Stage, v: Float[Array, "n p"]) -> Float[Array, " n"]:
    return jnp.sum(jax.vmap(weigh)(costs.root, v) ** 2, 1)


@compiled
def _follow(
    plant: LinearSystem, nominal: LinearController, drift: Array, stretch: Stretch
) -> tuple[Float[Array, " states"], Float[Array, "n p"]]:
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
