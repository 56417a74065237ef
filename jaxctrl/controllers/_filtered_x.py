"""Normalised filtered-x LMS, the standard controller of active noise control."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import Values, as_count, as_positive, cast, divide, expect
from .._controller import CompiledController
from .._costs import Schedule
from .._status import StepInfo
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


class FilteredXLMS(CompiledController):
    """One loudspeaker, driven by a filter of the output `reference`, to silence the output `error`.

    The model removes the loudspeaker's own sound from the reference. The step is `step_size` over the recent
    peak of the filtered reference's energy. It ignores the cost.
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
        self.model, self.step_size = plant, cast(as_positive(step_size, "step_size"), plant.dtype)
        self.taps, channels = (
            as_count(taps, "taps", most=MAX_MEMORY),
            dict(least=-plant.dy, most=plant.dy - 1),
        )
        self.error, self.reference = (
            as_count(error, "error", **channels),
            as_count(reference, "reference", **channels),
        )

    @property
    def signature(self) -> tuple[int, int, Any]:
        return self.model.dy, 1, self.model.dtype

    def init(self, key: Array | None = None) -> FilteredXState:
        zeros = lambda *shape: jnp.zeros(shape, self.model.dtype)
        taps = zeros(self.taps)
        return FilteredXState(taps, taps, taps, zeros(self.model.dx, 2), zeros(), zeros(self.model.dy))

    def _references(self, state: FilteredXState, y: Array) -> Float[Array, " taps"]:
        return jnp.append(y[self.reference] - self.model.C[self.reference] @ state.paths[:, 0], state.references[:-1])

    def _act(self, state: FilteredXState, y: Array) -> tuple[Array, dict[str, Any]]:
        return (state.weights @ self._references(state, y))[None], {"y": y}

    def _update(self, state: FilteredXState, u: Array, cost: Schedule) -> tuple[FilteredXState, StepInfo]:
        references = self._references(state, state.y)
        filtered = jnp.append(self.model.C[self.error] @ state.paths[:, 1], state.filtered[:-1])
        power = jnp.maximum(0.999 * state.power, filtered @ filtered + state.y[self.error] ** 2)
        weights = state.weights - divide(self.step_size * state.y[self.error], power) * filtered
        paths = self.model.A @ state.paths + self.model.B * jnp.append(u, references[0])[None]
        return FilteredXState(weights, references, filtered, paths, power, state.y), StepInfo.quiet()
