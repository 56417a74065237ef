"""What a controller faces."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import cast
from ..core._arrays import Values, as_limits, shortest
from ..core._cost import Cost, Schedule, check_cost, check_sizes
from ..core._signal import DRAW_LENGTH, DrawnInFloat32, Signal, as_signal, draw
from ..systems._plant import Plant, check_plant

Levels = tuple[Float[Array, " dx"], Float[Array, " dy"]]  # Where the random walks stand.

# A run's key is folded with each of these, so that the three are independent.
PROCESS_STREAM = 0
SENSOR_STREAM = 1
CONTROLLER_STREAM = 2


class Drawn(NamedTuple):
    """Disturbances without an adversary's part, and the random walks' levels after each draw."""

    times: Int[Array, " n"]
    w: Float[Array, "n dx"]
    e: Float[Array, "n dy"]
    levels: tuple[Float[Array, "draws dx"], Float[Array, "draws dy"]]


class Task(eqx.Module):
    """A plant, a cost and the disturbances.

    Args:
        plant: What is controlled.
        cost: What each step costs.
        process: The disturbance w on the state; by default none.
        sensor: The disturbance e on the measurement; by default none.
        input_limits: A tuple (lower, upper), or one number for both signs. The actuator clips u.

    Examples:
        >>> plant = jc.LinearSystem(0.8, 1.0)
        >>> wind = jc.Sinusoid(30) + jc.Gaussian(0.1)
        >>> task = jc.Task(plant, jc.Quadratic(1.0, 0.1), wind, input_limits=(-2.0, 2.0))
    """

    plant: Any  # A Plant. Most code that reads it has checked that it is linear.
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
        check_plant(plant)
        check_cost(cost)
        self.plant = plant
        self.cost = cast(cost, plant.dtype)
        self.process = cast(as_signal(process, "process"), plant.dtype)
        self.sensor = cast(as_signal(sensor, "sensor"), plant.dtype)
        self.input_limits = cast(as_limits(input_limits, plant.du), plant.dtype)
        self.check(0)
        check_sizes(self.cost, plant.dy, plant.du)
        _ = self.is_random  # Finding out checks the shapes of what the sources give.

    @property
    def is_random(self) -> bool:
        """Whether a run on it needs a key."""
        return self.process.is_random(self.plant.dx) | self.sensor.is_random(self.plant.dy)

    @property
    def is_adaptive(self) -> bool:
        """Whether a disturbance reacts to the loop."""
        return self.process.is_adaptive or self.sensor.is_adaptive

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends."""
        return shortest(part.duration for part in (self.process, self.sensor, self.cost))

    def check(self, steps: int) -> None:
        self.process.check("process", self.plant.dx, steps)
        self.sensor.check("sensor", self.plant.dy, steps)
        self.cost.check(self.plant.dy, steps)

    def schedule(self) -> Schedule:
        return self.cost.schedule(self.plant.dy, self.plant.du, self.plant.dtype)

    def for_float64(self) -> "Task":
        """A task that can be cast to float64, and still draws this one's disturbances."""
        if self.plant.dtype == jnp.float64:
            return self
        x64 = jax.enable_x64.value
        signals = [DrawnInFloat32(signal, x64) for signal in (self.process, self.sensor)]
        return eqx.tree_at(lambda task: [task.process, task.sensor], self, signals)

    def initial_levels(self) -> Levels:
        plant = self.plant
        return jnp.zeros(plant.dx, plant.dtype), jnp.zeros(plant.dy, plant.dtype)

    def draw(self, key: PRNGKeyArray, begin: Int[Array, ""], steps: int, levels: Levels) -> Drawn:
        """The disturbances from the time `begin`. It and `steps` are multiples of DRAW_LENGTH.

        They depend on the key and the time alone, so rivals and resumed runs share them.
        """
        times = begin + jnp.arange(steps, dtype=jnp.int32)
        by_draw = times.reshape(-1, DRAW_LENGTH)
        process_key = jax.random.fold_in(key, PROCESS_STREAM)
        sensor_key = jax.random.fold_in(key, SENSOR_STREAM)
        w, process_levels = draw(self.process, process_key, by_draw, levels[0])
        e, sensor_levels = draw(self.sensor, sensor_key, by_draw, levels[1])
        return Drawn(times, w, e, (process_levels, sensor_levels))

    def draw_from_start(self, key: PRNGKeyArray, steps: int) -> tuple[Array, Array, Array]:
        """The times, w and e of a whole run."""
        whole_draws = DRAW_LENGTH * math.ceil(steps / DRAW_LENGTH)
        times, w, e, _ = self.draw(key, jnp.int32(0), whole_draws, self.initial_levels())
        return times[:steps], w[:steps], e[:steps]
