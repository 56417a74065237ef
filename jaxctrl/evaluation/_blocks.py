"""A block of closed-loop steps at once, for the controllers that allow it.

With an exact model the natural signals do not depend on the filter. So a block of them comes
first, then all its updates, and then the effect of the extra inputs. Only that last part goes step
by step, where a guard has to act.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import BLOCK, in_few_lanes, scan_in_one_kernel, stack_of_one
from ..controllers._drc import DRC, Filters, Learned, Played, Rounds
from ..core._controller import Controller
from ..core._cost import Schedule
from ..core._stages import Stage
from ..core._status import GuardStatus, StepInfo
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
    guard: GuardStatus | None  # After each step, if it is asked for.
    exact: Bool[Array, ""]


TakeBlock = Callable[[Loop, Steps], Block]


def model_for_blocks(plant: LinearSystem, controller: Controller[Any]) -> LinearSystem | None:
    """What the plant has to equal for blocks to hold, or None if they never do."""
    if controller.linear_part() is None:
        return None
    if isinstance(controller, LinearController):
        return plant
    if isinstance(controller, DRC) and isinstance(model := controller.core.model, LinearSystem):
        return None if model.is_delay_line else model
    return None


def block_taker(
    plant: LinearSystem, controller: Controller[Any], cost: Schedule, reports_guard: bool
) -> TakeBlock:
    """For a controller that has a `model_for_blocks`.

    The products' matrices are made here, once.
    """
    if isinstance(controller, LinearController):
        return _linear_blocks(plant, controller)
    assert isinstance(controller, DRC)
    return _drc_blocks(plant, controller, cost, reports_guard)


def _linear_blocks(plant: LinearSystem, controller: LinearController) -> TakeBlock:
    closed_loop = Lifted.in_pieces(disturbance_response(plant, controller), plant.dy + plant.du)

    def take(loop: Loop, steps: Steps) -> Block:
        joint = jnp.concatenate([loop.x, loop.controller.s])
        joint, v = closed_loop.run(joint, jnp.concatenate([steps.w, steps.e], 1))
        x, s = jnp.split(joint, [plant.dx])
        after = Loop(x, LinearState(s, v[-1, : plant.dy]), v[-1])
        extra = jnp.zeros((len(v), plant.du), v.dtype)
        return Block(after, v, extra, StepInfo.quiet(len(v)), None, jnp.bool_(True))

    return take


def lifted_responses(plant: LinearSystem, nominal: LinearController) -> tuple[Lifted, Lifted]:
    """The nominal loop's responses to the disturbances and to the extra input."""
    disturbed = disturbance_response(plant, nominal)
    driven = Lifted(input_response(plant, nominal), BLOCK, plant.dy + plant.du)
    return Lifted.in_pieces(disturbed, len(disturbed.C)), driven


class _Playing(NamedTuple):
    """The filters' part in a block."""

    state: PyTree
    extra: Float[Array, "n du"]
    v: Float[Array, "n p"]
    guard: GuardStatus | None


def _drc_blocks(
    plant: LinearSystem, controller: DRC[Any], cost: Schedule, reports_guard: bool
) -> TakeBlock:
    disturbed, driven = lifted_responses(plant, controller.nominal)
    controller = eqx.tree_at(lambda drc: drc.core.model, controller, driven)

    def take(loop: Loop, steps: Steps) -> Block:
        before = loop.controller.core
        costs = cost.over(steps.times)
        joint = jnp.concatenate([loop.x, before.nominal])
        joint, observed = disturbed.run(joint, jnp.concatenate([steps.w, steps.e], 1))

        rounds = controller.recover(loop.controller, steps.times, observed)
        learned = controller.learn(loop.controller, rounds, costs)
        playing = _play(controller, learned, rounds, costs, reports_guard)

        # The earlier extra inputs' share of the response is in `joint` already.
        core = playing.state.core
        joint = (joint - driven.power @ before.response) + core.response
        x, nominal = jnp.split(joint, [plant.dx])
        after = Loop(x, playing.state.with_core(core._replace(nominal=nominal)), playing.v[-1])
        return Block(after, playing.v, playing.extra, learned.info, playing.guard, learned.exact)

    return take


def _play(
    controller: DRC[Any], learned: Learned, rounds: Rounds, costs: Stage, reports_guard: bool
) -> _Playing:
    """Play the filters and record the result, apart from the nominal controller's state."""
    # What playing leaves alone stays out of the branches, which would copy it.
    core = learned.state.core
    state = learned.state.with_core(core.without_learner())
    arguments = state, rounds, costs, learned.filters
    if reports_guard:
        playing = _one_by_one(True, _stepping(controller), *arguments)
    else:
        playing, exact = _together(controller, *arguments)
        if controller.guard_status(state) is not None:
            again = functools.partial(_one_by_one, False)
            playing = in_few_lanes(~exact, again, playing, _stepping(controller), *arguments)
    whole = playing.state.core.with_learner_of(core)
    return playing._replace(state=playing.state.with_core(whole))


def _together(
    controller: DRC[Any], state: PyTree, rounds: Rounds, costs: Stage, filters: Filters
) -> tuple[_Playing, Bool[Array, ""]]:
    extra = controller.play(state, rounds, filters)
    response, effect = controller.core.response.run(state.core.response, extra)
    played = Played(filters, extra, rounds.natural + effect, state.core.nominal, response)
    state, exact = controller.record(state, rounds, costs, played)
    return _Playing(state, extra, played.v, None), exact


def _one_by_one(
    reports_guard: bool,
    controller: DRC[Any],
    state: PyTree,
    rounds: Rounds,
    costs: Stage,
    filters: Filters,
) -> _Playing:
    def step(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        this_round, *rest = stack_of_one(inputs)
        playing, _ = _together(
            controller, state, this_round._replace(history=rounds.history), *rest
        )
        guard = controller.guard_status(playing.state) if reports_guard else None
        return playing.state, (playing.extra[0], playing.v[0], guard)

    inputs = rounds._replace(history=None), costs, filters
    state, outputs = scan_in_one_kernel(step, state, inputs)
    return _Playing(state, *outputs)


def _stepping(controller: DRC[Any]) -> DRC[Any]:
    """The controller with its lifted model as one that gives [y; u] a step at a time."""
    dy, du, _ = controller.signature
    lifted = controller.core.model
    assert isinstance(lifted, Lifted)
    return eqx.tree_at(lambda drc: drc.core.model, controller, lifted.part(slice(dy + du)))
