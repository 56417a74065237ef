"""What a controller faces."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Values, as_limits, cast, expect, shortest
from .._costs import Cost, check_cost
from .._signals import PAGE, DrawnInFloat32, Signal, as_signal, draw
from ..systems._plant import Plant

Levels = tuple[Float[Array, " dx"], Float[Array, " dy"]]


class Task(eqx.Module):
    """A plant, a cost, and disturbances on the state (`process`) and on the measurement (`sensor`).

    `input_limits` is a tuple (lower, upper), or one number for both signs: the actuator clips u to it.
    """

    plant: Any  # A LinearSystem or a NonlinearSystem.
    cost: Cost
    process: Signal
    sensor: Signal
    input_limits: Float[Array, "2 du"] | None

    def __init__(
        self,
        plant: Plant,
        cost: Cost,
        process: Signal | None = None,
        sensor: Signal | None = None,
        *,
        input_limits: Values | None = None,
    ) -> None:
        expect(plant, Plant, "plant", "a LinearSystem or a NonlinearSystem")
        check_cost(cost)
        self.plant = plant
        parts = (
            cost,
            as_signal(process, "process"),
            as_signal(sensor, "sensor"),
            as_limits(input_limits, plant.du),
        )
        self.cost, self.process, self.sensor, self.input_limits = cast(parts, plant.dtype)
        self.check(0)
        self.cost.check_sizes(plant.dy, plant.du)

    @property
    def is_random(self) -> bool:
        return self.process.is_random or self.sensor.is_random

    @property
    def is_adaptive(self) -> bool:
        return self.process.is_adaptive or self.sensor.is_adaptive

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends."""
        return shortest(part.duration for part in (self.process, self.sensor, self.cost))

    def check(self, steps: int) -> None:
        self.process.check("process", self.plant.dx, steps)
        self.sensor.check("sensor", self.plant.dy, steps)
        self.cost.check(self.plant.dy, steps)

    def for_float64(self) -> "Task":
        """A task that can be cast to float64, and still draws the disturbances that this one does."""
        if self.plant.dtype == jnp.float64:
            return self
        signals = [DrawnInFloat32(signal, jax.enable_x64.value) for signal in (self.process, self.sensor)]
        return eqx.tree_at(lambda task: [task.process, task.sensor], self, signals)

    def rested_levels(self) -> Levels:
        return jnp.zeros(self.plant.dx, self.plant.dtype), jnp.zeros(self.plant.dy, self.plant.dtype)

    def draw(
        self, key: Array, first_page: Int[Array, ""], pages: int, levels: Levels
    ) -> tuple[Array, Array, Array, Any]:
        """Times, w and e (without an adversary's part) by page, and the random walks' levels after each.

        The noise depends on the key, the stream and the time alone, so rivals and resumed runs share it.
        """
        times = PAGE * first_page + jnp.arange(pages * PAGE, dtype=jnp.int32).reshape(pages, PAGE)
        w, process_levels = draw(self.process, jax.random.fold_in(key, 0), times, levels[0])
        e, sensor_levels = draw(self.sensor, jax.random.fold_in(key, 1), times, levels[1])
        return times, w, e, (process_levels, sensor_levels)


def scan_pages(page: Callable[[Any, Any], Any], carry: Any, inputs: tuple[Array, ...]) -> Any:
    """`lax.scan`, with each page's inputs held flat, so that the loops that draw them vectorise."""
    shaped = lambda flat: tuple(part.reshape(whole.shape[1:]) for part, whole in zip(flat, inputs, strict=True))
    flat = [whole.reshape(len(whole), -1) for whole in inputs]
    return lax.scan(lambda carry, flat: page(carry, shaped(flat)), carry, flat)
