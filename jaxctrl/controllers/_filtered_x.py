"""Normalised filtered-x LMS, the standard controller of active noise control."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend import cast
from ..core._arrays import Values, as_count, as_positive, divide, expect
from ..core._controller import Controller, Signature, compiled_act, compiled_update
from ..core._cost import Cost, Schedule
from ..core._status import StepInfo
from ..systems._design import check_stabilises
from ..systems._linear_controller import static_feedback
from ..systems._plant import LinearSystem
from ._builders import MAX_MEMORY


class FilteredXState(NamedTuple):
    weights: Float[Array, " taps"]
    references: Float[Array, " taps"]
    filtered: Float[Array, " taps"]
    paths: Float[Array, "dx 2"]  # The model's state under the inputs, and under the reference.
    power: Float[Array, ""]
    y: Float[Array, " dy"]


class FilteredXLMS(Controller[FilteredXState]):
    """Normalised filtered-x LMS for one loudspeaker. It ignores the cost.

    Args:
        plant: A stable model with one input. It also removes the loudspeaker's own sound from the
            reference.
        taps: The length of the filter.
        step_size: The step, over the recent peak of the filtered reference's energy.
        error: The index of the output to silence.
        reference: The index of the output that drives the filter.
    """

    model: LinearSystem
    step_size: Float[Array, ""]
    taps: int = eqx.field(static=True)
    error: int = eqx.field(static=True)
    reference: int = eqx.field(static=True)

    def __init__(
        self,
        plant: LinearSystem,
        *,
        taps: int = 32,
        step_size: Values = 0.05,
        error: int = 0,
        reference: int = -1,
    ) -> None:
        expect(plant, LinearSystem, "plant", "a LinearSystem")
        if plant.du != 1:
            raise ValueError(f"plant must have one input, but has {plant.du}")
        check_stabilises(plant, static_feedback(np.zeros((1, plant.dy))))
        self.model = plant
        self.step_size = cast(as_positive(step_size, "step_size"), plant.dtype)
        self.taps = as_count(taps, "taps", most=MAX_MEMORY)
        self.error = as_count(error, "error", least=-plant.dy, most=plant.dy - 1)
        self.reference = as_count(reference, "reference", least=-plant.dy, most=plant.dy - 1)

    @property
    def signature(self) -> Signature:
        return Signature(self.model.dy, 1, self.model.dtype)

    def init(self, key: Array | None = None) -> FilteredXState:
        zeros = lambda *shape: jnp.zeros(shape, self.model.dtype)
        taps = zeros(self.taps)
        return FilteredXState(
            taps, taps, taps, zeros(self.model.dx, 2), zeros(), zeros(self.model.dy)
        )

    @compiled_act
    def act(self, state: FilteredXState, y: Values) -> tuple[Float[Array, " du"], FilteredXState]:
        return (state.weights @ self._references(state, y))[None], state._replace(y=y)

    @compiled_update
    def update(
        self, state: FilteredXState, u_applied: Values, cost: Cost | Schedule
    ) -> tuple[FilteredXState, StepInfo]:
        model = self.model
        error = state.y[self.error]
        references = self._references(state, state.y)
        filtered = jnp.append(model.C[self.error] @ state.paths[:, 1], state.filtered[:-1])
        power = jnp.maximum(0.999 * state.power, filtered @ filtered + error**2)
        weights = state.weights - divide(self.step_size * error, power) * filtered
        paths = model.A @ state.paths + model.B * jnp.append(u_applied, references[0])[None]
        after = FilteredXState(weights, references, filtered, paths, power, state.y)
        return after, StepInfo.quiet()

    def _references(self, state: FilteredXState, y: Array) -> Float[Array, " taps"]:
        own_sound = self.model.C[self.reference] @ state.paths[:, 0]
        return jnp.append(y[self.reference] - own_sound, state.references[:-1])
