"""What compiled code reports. Faults are recorded as they happen and raised once, afterwards."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import is_traced


class Fault(enum.IntEnum):
    """Why a run failed.

    Attributes:
        NONE: It did not.
        DIVERGED: A signal is not finite, or is 1e10 times the disturbance.
        PROJECTION_FAILED: A projection did not converge.
        IDENTIFICATION_FAILED: Exploring gave no model.
        NEEDS_FLOAT64: Round-off in float32 has changed the run by over 1%.
        OUT_OF_DATA: A recording has ended.
    """

    NONE = 0
    DIVERGED = 1
    PROJECTION_FAILED = 2
    IDENTIFICATION_FAILED = 3
    NEEDS_FLOAT64 = 4
    OUT_OF_DATA = 5


_CAUSES = {
    Fault.DIVERGED: (
        "the run diverged at step {step}: a signal is not finite, or is 1e10 times the "
        "disturbance. Check that the controller stabilises this plant, and lower step_size or set "
        "a radius"
    ),
    Fault.PROJECTION_FAILED: (
        "the projection failed to converge at step {step}. Use float64, a larger regularizer or a "
        "larger radius"
    ),
    Fault.IDENTIFICATION_FAILED: (
        "identification failed at step {step}: the exploration inputs were not exciting enough to "
        "fit a model"
    ),
    Fault.NEEDS_FLOAT64: (
        "the run needs float64: by step {step}, round-off in the matrices or the states of the "
        "plant or the controller has changed it noticeably. Call "
        'jax.config.update("jax_enable_x64", True) before building them'
    ),
    Fault.OUT_OF_DATA: (
        "a recorded disturbance, reference, cost or plan is too short: it has no step {step}"
    ),
}


class RunError(RuntimeError):
    """A run met a fault.

    Args:
        fault: Which one.
        step: When, counting from 0.
    """

    def __init__(self, fault: Fault, step: int) -> None:
        super().__init__(fault, step)
        self.fault = fault
        self.step = step

    def __str__(self) -> str:
        return _CAUSES[self.fault].format(step=self.step)


def fault_if(condition: Bool[Array, "*shape"], fault: Fault) -> Int[Array, "*shape"]:
    return jnp.where(condition, jnp.int32(fault), jnp.int32(Fault.NONE))


class Status(NamedTuple):
    """The first fault of a run.

    Attributes:
        fault: A `Fault` code, which is 0 if there was none.
        step: Its step, or -1.
    """

    fault: Int[Array, ""]
    step: Int[Array, ""]

    @staticmethod
    def fine() -> "Status":
        """The status before any fault."""
        return Status(jnp.int32(Fault.NONE), jnp.int32(-1))

    @property
    def ok(self) -> Bool[Array, "..."]:
        """Whether there was no fault."""
        return self.fault == jnp.int32(Fault.NONE)

    def record(self, faults: Int[Array, " n"], times: Int[Array, " n"]) -> "Status":
        """Keep the earliest fault."""
        first = jnp.where(faults > 0, times, jnp.iinfo(jnp.int32).max).min()
        fault = jnp.where(times == first, faults, 0).max()
        fresh = self.ok & (fault > 0)
        return Status(jnp.where(fresh, fault, self.fault), jnp.where(fresh, first, self.step))

    def throw(self) -> None:
        """Raise `RunError` for the first faulty lane. Does nothing under a transformation."""
        if not is_traced(self):
            faults = np.asarray(self.fault).ravel()
            if faults.any():
                lane = np.flatnonzero(faults)[0]
                raise RunError(Fault(faults[lane]), int(np.asarray(self.step).ravel()[lane]))


class StepInfo(NamedTuple):
    """What one update of a learner or a controller reports.

    Attributes:
        fault: A `Fault` code. Any but 0 ends the run.
        projected: Whether a constraint on the parameters was active.
    """

    fault: Int[Array, ""]
    projected: Bool[Array, ""]

    @staticmethod
    def quiet(*shape: int) -> "StepInfo":
        """A report of nothing.

        Args:
            *shape: The shape of a stack of reports; by default there is one.

        Returns:
            No fault, and no projection.
        """
        return StepInfo(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    def ending_at(self, duration: int | None, t: Int[Array, "*shape"]) -> "StepInfo":
        """With a fault if a recording has ended.

        An index past its end would silently give the last entry.
        """
        if duration is None:
            return self
        return self._replace(
            fault=jnp.where(t >= duration, jnp.int32(Fault.OUT_OF_DATA), self.fault)
        )


def as_info(info: object) -> StepInfo:
    """What a user's `update` reported, in fixed dtypes. Anything but a StepInfo reports nothing."""
    if not isinstance(info, StepInfo):
        return StepInfo.quiet()
    return StepInfo(jnp.asarray(info.fault, jnp.int32), jnp.asarray(info.projected, bool))


class Phase(enum.IntEnum):
    """What a guard is doing.

    Attributes:
        LISTENING: It learns and measures, but adds nothing yet.
        ENGAGING: It fades the filter in.
        ACTIVE: It plays the filter, within the cap.
        PAUSED: After an alarm, the nominal controller acts alone.
    """

    LISTENING = 0
    ENGAGING = 1
    ACTIVE = 2
    PAUSED = 3


class GuardStatus(NamedTuple):
    """A guard after a step. Sizes are in the units of a quadratic cost.

    Attributes:
        phase: A `Phase` code.
        gain: What that step's output of the filter was multiplied by, from 0 to 1.
        level: The nominal controller's largest step cost, as far as the guard trusts it.
        cap: The largest size that the extra input may have.
        alarms: How many pauses there have been.
        strikes: How many of them found the filter at fault, less those forgiven.
    """

    phase: Int[Array, "*steps"]
    gain: Float[Array, "*steps"]
    level: Float[Array, "*steps"]
    cap: Float[Array, "*steps"]
    alarms: Int[Array, "*steps"]
    strikes: Int[Array, "*steps"]


def unguarded(dtype: DTypeLike, *shape: int) -> GuardStatus:
    """What stands for the status of a controller with no guard."""
    none = jnp.zeros(shape, jnp.int32)
    one = jnp.ones(shape, dtype)
    return GuardStatus(none + Phase.ACTIVE.value, one, 0 * one, jnp.inf * one, none, none)
