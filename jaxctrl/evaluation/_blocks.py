"""A block of closed-loop steps at once, for the controllers that allow it.

With an exact model the natural signals do not depend on the filter. So a block of them comes
first, then all its updates, and then the effect of the extra inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._backend import BLOCK
from ..controllers._drc import DRC, Played
from ..core._controller import Controller
from ..core._cost import Schedule
from ..core._status import StepInfo
from ..systems._linear_controller import (
    LinearController,
    LinearState,
    disturbance_response,
    input_response,
)
from ..systems._plant import LinearSystem
from ..systems._response import Lifted
from ._plain_loop import Loop
from ._records import Steps


class Block(NamedTuple):
    """It counts only if it is `exact`."""

    loop: Loop
    v: Float[Array, "n p"]
    extra: Float[Array, "n du"]  # u less the linear part's.
    info: StepInfo
    exact: Bool[Array, ""]


TakeBlock = Callable[[Loop, Steps], Block]


def model_for_blocks(plant: LinearSystem, controller: Controller[Any]) -> LinearSystem | None:
    """What the plant has to equal for blocks to hold, or None if they never do."""
    if controller.linear_part() is None:
        return None
    if isinstance(controller, LinearController):
        return plant
    if isinstance(controller, DRC) and isinstance(controller.core.model, LinearSystem):
        return controller.core.model
    return None


def block_taker(plant: LinearSystem, controller: Controller[Any], cost: Schedule) -> TakeBlock:
    """For a controller that has a `model_for_blocks`.

    The products' matrices are made here, once.
    """
    if isinstance(controller, LinearController):
        return _linear_blocks(plant, controller)
    assert isinstance(controller, DRC)
    return _drc_blocks(plant, controller, cost)


def _linear_blocks(plant: LinearSystem, controller: LinearController) -> TakeBlock:
    closed_loop = Lifted.in_pieces(disturbance_response(plant, controller), plant.dy + plant.du)

    def take(loop: Loop, steps: Steps) -> Block:
        joint = jnp.concatenate([loop.x, loop.controller.s])
        joint, v = closed_loop.run(joint, jnp.concatenate([steps.w, steps.e], 1))
        x, s = jnp.split(joint, [plant.dx])
        after = Loop(x, LinearState(s, v[-1, : plant.dy]), v[-1])
        extra = jnp.zeros((len(v), plant.du), v.dtype)
        return Block(after, v, extra, StepInfo.quiet(len(v)), jnp.bool_(True))

    return take


def lifted_responses(plant: LinearSystem, nominal: LinearController) -> tuple[Lifted, Lifted]:
    """The nominal loop's responses to the disturbances and to the extra input."""
    disturbed = disturbance_response(plant, nominal)
    driven = Lifted(input_response(plant, nominal), BLOCK, plant.dy + plant.du)
    return Lifted.in_pieces(disturbed, len(disturbed.C)), driven


def _drc_blocks(plant: LinearSystem, controller: DRC[Any], cost: Schedule) -> TakeBlock:
    disturbed, driven = lifted_responses(plant, controller.nominal)
    controller = eqx.tree_at(lambda drc: drc.core.model, controller, driven)

    def take(loop: Loop, steps: Steps) -> Block:
        state = loop.controller
        costs = cost.over(steps.times)
        joint = jnp.concatenate([loop.x, state.core.nominal])
        joint, observed = disturbed.run(joint, jnp.concatenate([steps.w, steps.e], 1))

        rounds = controller.recover(state, steps.times, observed)
        learned = controller.learn(state, rounds, costs)
        extra = controller.play(state, rounds, learned.filters)

        response, effect = driven.run(state.core.response, extra)
        # The earlier extra inputs' share of `response` is in `joint` already.
        joint = (joint - driven.power @ state.core.response) + response
        x, nominal = jnp.split(joint, [plant.dx])
        played = Played(rounds.natural + effect, nominal, response)
        state, exact = controller.record(learned.state, rounds, costs, played)
        after = Loop(x, state, played.v[-1])
        return Block(after, played.v, extra, learned.info, exact & learned.exact)

    return take
