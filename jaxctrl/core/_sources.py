"""The usual disturbances."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import standard_normal
from ._arrays import Values, as_array, as_callable, as_positive
from ._signal import Like, Seen, Source, Times, check_channels, per_channel, scaled


class Gaussian(Source):
    """Independent normal noise. Float32 and float64 runs draw the same numbers.

    Args:
        std: The standard deviation: a number, or one number per channel.
    """

    std: Float[Array, "..."]

    def __init__(self, std: Values = 1.0) -> None:
        self.std = as_positive(std, "std", or_zero=True, max_ndim=1)

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Array:
        return scaled(self.std, standard_normal(key, (len(times), len(like))).astype(like.dtype))

    def check(self, name: str, size: int, steps: int = 0) -> None:
        check_channels(self.std, f"{name}'s std", size)


class RandomWalk(Gaussian):
    """The running sum of normal steps.

    Args:
        std: The standard deviation of a step: a number, or one number per channel.
    """

    def __init__(self, std: Values = 1.0) -> None:
        super().__init__(std)

    @property
    def walks(self) -> bool:
        return True


class Sinusoid(Source):
    """amplitude * sin(2 pi t / period + phase), with t from 0.

    Args:
        period: In steps. Like the others, it is a number or one number per channel.
        amplitude: The largest value.
        phase: In radians.
    """

    period: Float[Array, "..."]
    amplitude: Float[Array, "..."]
    phase: Float[Array, "..."]

    def __init__(self, period: Values, amplitude: Values = 1.0, phase: Values = 0.0) -> None:
        self.period = as_positive(period, "period", max_ndim=1)
        self.amplitude = per_channel(amplitude, "amplitude")
        self.phase = per_channel(phase, "phase")

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Array:
        return scaled(self.amplitude, jnp.sin(2 * jnp.pi * self._cycles(times)))

    def check(self, name: str, size: int, steps: int = 0) -> None:
        for field in ("period", "amplitude", "phase"):
            check_channels(getattr(self, field), f"{name}'s {field}", size)

    def _cycles(self, times: Times) -> Float[Array, "n channels"]:
        # Reducing the clock in two parts, which float32 holds exactly, keeps late phases accurate.
        period = self.period.reshape(1, -1)
        low = times[:, None] % 4096
        high = jnp.fmod((times[:, None] - low).astype(period.dtype), period)
        within = jnp.fmod(high + jnp.fmod(low.astype(period.dtype), period), period)
        return within / period + self.phase.reshape(1, -1) / (2 * jnp.pi)


class SquareWave(Sinusoid):
    """+amplitude for the first half of each period, and -amplitude for the second.

    Args:
        period: In steps. Like the others, it is a number or one number per channel.
        amplitude: The largest value.
        phase: In radians.
    """

    def __init__(self, period: Values, amplitude: Values = 1.0, phase: Values = 0.0) -> None:
        super().__init__(period, amplitude, phase)

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Array:
        return scaled(self.amplitude, jnp.where(self._cycles(times) % 1 < 0.5, 1.0, -1.0))


class Replay(Source):
    """A recorded signal.

    Args:
        values: An array of shape (steps, channels). A one-dimensional record has one channel.
    """

    recording: Float[Array, "steps channels"]

    def __init__(self, values: Values) -> None:
        recording = as_array(values, "Replay's values")
        if recording.ndim not in (1, 2) or recording.size == 0:
            raise ValueError(
                f"Replay's values must have shape (steps, channels), not {recording.shape}"
            )
        self.recording = recording.reshape(len(recording), -1)

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Array:
        return self.recording[jnp.minimum(times, len(self.recording) - 1)]

    @property
    def duration(self) -> int | None:
        return len(self.recording)

    def check(self, name: str, size: int, steps: int = 0) -> None:
        length, channels = self.recording.shape
        if channels != size:
            hint = "it looks transposed" if length == size else "map it with .through(matrix)"
            raise ValueError(
                f"{name} replays values of shape {self.recording.shape}, but needs "
                f"(steps, {size}): {hint}"
            )
        super().check(name, size, steps)


class Adversary(Source):
    """A disturbance that is chosen from what the loop does.

    Args:
        policy: A JAX function of a `Seen`, which returns one value per channel.

    Examples:
        >>> push_outwards = jc.Adversary(lambda seen: 0.1 * jnp.sign(seen.x))
    """

    policy: Callable[[Seen], Array]

    def __init__(self, policy: Callable[[Seen], Array]) -> None:
        self.policy = as_callable(policy, "policy")

    def react(self, seen: Seen) -> Values:
        return self.policy(seen)
