"""Disturbances and references: signals that add and scale."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ._arrays import Values, as_array, as_callable, as_positive, cast, expect, shortest
from ._compiled import precise
from ._linalg import stored

PAGE = 32  # Noise is drawn, and runs advance, in pages of this many steps on an absolute clock.

Parts = tuple[Float[Array, "n size"], Float[Array, "n size"]]


class Seen(NamedTuple):
    """What an adversary sees. On the sensor, `y` and `u` are those of the step before."""

    t: Int[Array, ""]
    x: Float[Array, " dx"]
    y: Float[Array, " dy"]
    u: Float[Array, " du"]


class Signal(eqx.Module):
    """A vector signal. Its number of channels comes from where it is used."""

    __array_ufunc__ = None  # NumPy arrays then defer to __rmul__ and __radd__.

    @abc.abstractmethod
    def terms(self) -> Iterator[tuple[Any, "Source"]]:
        """The signal as a sum of gains times sources."""

    def __add__(self, other: "Signal | Values") -> "Signal":
        other = other if isinstance(other, Signal) else Constant(other)
        return Sum((*self.terms(), *other.terms()))

    def __mul__(self, factor: Values) -> "Signal":
        factor = _per_channel(factor, "a signal's factor")
        return Sum(tuple((factor if gain is None else gain * factor, source) for gain, source in self.terms()))

    def __neg__(self) -> "Signal":
        return self * -1.0

    def __sub__(self, other: "Signal | Values") -> "Signal":
        return self + -(other if isinstance(other, Signal) else Constant(other))

    def __truediv__(self, divisor: Values) -> "Signal":
        return self * (1 / _per_channel(divisor, "a signal's divisor"))

    __radd__, __rmul__ = __add__, __mul__

    def through(self, matrix: Values) -> "Signal":
        """This signal times a matrix, such as `plant.B` for a disturbance that enters with the input."""
        matrix = as_array(matrix, "matrix")
        if matrix.ndim not in (1, 2):
            raise ValueError(f"matrix must have one row per channel, but has shape {matrix.shape}")
        if self.is_adaptive:
            raise ValueError("an Adversary cannot go through a matrix: apply it inside the policy")
        return Mapped(self, matrix.reshape(len(matrix), -1))

    @property
    def is_random(self) -> bool:
        return any(source.draws_noise() for _, source in self.terms())

    @property
    def is_adaptive(self) -> bool:
        return any(isinstance(source, Adversary) for _, source in self.terms())

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends."""
        return shortest(source.recorded_steps() for _, source in self.terms())

    def check(self, name: str, size: int, steps: int = 0) -> None:
        """Refuse a signal that does not fit `size` channels or ends before `steps`."""
        for gain, source in self.terms():
            _check_channels(gain, f"{name}'s factor", size)
            source.check_source(name, size, steps)

    @precise
    def page(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Parts:
        """For one page of times: the values, and the increments of a random walk to be added to them."""
        values = increments = jnp.zeros((len(times), len(like)), like.dtype)
        for index, (gain, source) in enumerate(self.terms()):
            own = source.parts(jax.random.fold_in(key, index), times, like)
            values, increments = values + _scaled(gain, own[0]), increments + _scaled(gain, own[1])
        return values, increments

    def at(self, times: Int[Array, " n"], like: Float[Array, " size"]) -> Float[Array, "n size"]:
        """The values of a signal that is neither random nor adaptive."""
        return self.page(jax.random.key(0), times, like)[0]

    @precise
    def react(self, seen: Seen, like: Float[Array, " size"]) -> Float[Array, " size"]:
        """The part that depends on the loop."""
        total = jnp.zeros_like(like)
        for gain, source in self.terms():
            if isinstance(source, Adversary):
                value = jnp.asarray(source.policy(seen), like.dtype)
                if value.shape != like.shape and (value.ndim or len(like) > 1):
                    raise ValueError(f"an Adversary's policy must return shape {like.shape}, not {value.shape}")
                total += _scaled(gain, value)
        return total


class Sum(Signal):
    summands: tuple[tuple[Any, "Source"], ...]

    def terms(self) -> Iterator[tuple[Any, "Source"]]:
        return iter(self.summands)


class DrawnInFloat32(Signal):
    """A float32 run's own signal, for use in float64, where a user's source might draw other numbers."""

    inner: Signal
    x64: bool = eqx.field(static=True)  # JAX's setting during the run.

    def terms(self) -> Iterator[tuple[Any, "Source"]]:
        return self.inner.terms()

    def page(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Parts:
        inner, narrow = cast((self.inner, like), jnp.float32)
        with jax.enable_x64(self.x64):
            parts = inner.page(key, times, narrow)
        return cast(parts, like.dtype)


class Source(Signal):
    """One term of a signal. Subclass it and define `values` to add a kind of disturbance."""

    def terms(self) -> Iterator[tuple[Any, "Source"]]:
        yield None, self

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        """Values that broadcast to (n, size). The key is this source's own and differs by page."""
        return jnp.zeros_like(like)

    def parts(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Parts:
        values = jnp.broadcast_to(self.values(key, times, like), (len(times), len(like))).astype(like.dtype)
        # Lanes share what is not random, and should share its computation too.
        return values if self.draws_noise() else stored(values), jnp.zeros_like(values)

    def draws_noise(self) -> bool:
        return False

    def walks(self) -> bool:
        return False

    def recorded_steps(self) -> int | None:
        return None

    def check_source(self, name: str, size: int, steps: int) -> None:
        for field, value in vars(self).items():
            if eqx.is_array(value):
                _check_channels(value, f"{name}'s {field}", size)


class Gaussian(Source):
    """Independent normal noise. Float32 and float64 runs draw the same numbers."""

    std: Float[Array, "*channels"]

    def __init__(self, std: Values = 1.0) -> None:
        self.std = as_positive(std, "std", or_zero=True, max_ndim=1)

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        # Drawn flat, the same numbers come five times sooner and compile ten times sooner.
        normal = jax.random.normal(key, (len(times) * len(like),), jnp.float32)
        return _scaled(self.std, normal.reshape(len(times), len(like)).astype(like.dtype))

    def draws_noise(self) -> bool:
        return True


class RandomWalk(Gaussian):
    """The running sum of normal steps of size `std`."""

    def __init__(self, std: Values = 1.0) -> None:
        super().__init__(std)

    def parts(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Parts:
        steps, zeros = super().parts(key, times, like)
        return zeros, steps

    def walks(self) -> bool:
        return True


class Constant(Source):
    value: Float[Array, "*channels"]

    def __init__(self, value: Values) -> None:
        self.value = _per_channel(value, "value")

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        return self.value


class Sinusoid(Source):
    """amplitude * sin(2 pi t / period + phase), with the period in steps and t from 0."""

    period: Float[Array, "*channels"]
    amplitude: Float[Array, "*channels"]
    phase: Float[Array, "*channels"]

    def __init__(self, period: Values, amplitude: Values = 1.0, phase: Values = 0.0) -> None:
        self.period = as_positive(period, "period", max_ndim=1)
        self.amplitude = _per_channel(amplitude, "amplitude")
        self.phase = _per_channel(phase, "phase")

    def cycles(self, times: Int[Array, " n"]) -> Float[Array, "n channels"]:
        # Reducing the clock first, in two parts that float32 holds exactly, keeps late phases accurate.
        period, low = self.period.reshape(1, -1), times[:, None] % 4096
        high = jnp.fmod((times[:, None] - low).astype(period.dtype), period)
        within = jnp.fmod(high + jnp.fmod(low.astype(period.dtype), period), period)
        return within / period + self.phase.reshape(1, -1) / (2 * jnp.pi)

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        return _scaled(self.amplitude, jnp.sin(2 * jnp.pi * self.cycles(times)))


class SquareWave(Sinusoid):
    """+amplitude for the first half of each period and -amplitude for the second."""

    def __init__(self, period: Values, amplitude: Values = 1.0, phase: Values = 0.0) -> None:
        super().__init__(period, amplitude, phase)

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        return _scaled(self.amplitude, jnp.where(self.cycles(times) % 1 < 0.5, 1.0, -1.0))


class Replay(Source):
    """Recorded values, time first. A one-dimensional record has one channel."""

    recording: Float[Array, "steps channels"]

    def __init__(self, values: Values) -> None:
        recording = as_array(values, "Replay's values")
        if recording.ndim not in (1, 2) or recording.size == 0:
            raise ValueError(f"Replay's values must have shape (steps, channels), not {recording.shape}")
        self.recording = recording.reshape(len(recording), -1)

    def values(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Array:
        return self.recording[jnp.minimum(times, len(self.recording) - 1)]

    def recorded_steps(self) -> int | None:
        return len(self.recording)

    def check_source(self, name: str, size: int, steps: int) -> None:
        length, channels = self.recording.shape
        if channels != size:
            hint = "it looks transposed" if length == size else "map it with .through(matrix)"
            raise ValueError(
                f"{name} replays values of shape {self.recording.shape}, but needs (steps, {size}): {hint}"
            )
        if length < steps:
            raise ValueError(f"{name} is too short: it replays {length} steps, but {steps} are needed")


class Mapped(Source):
    inner: Signal
    matrix: Float[Array, "size inner"]

    def parts(self, key: Array, times: Int[Array, " n"], like: Float[Array, " size"]) -> Parts:
        values, increments = self.inner.page(key, times, self.matrix[0])
        return values @ self.matrix.T, increments @ self.matrix.T

    def draws_noise(self) -> bool:
        return self.inner.is_random

    def walks(self) -> bool:
        return any(source.walks() for _, source in self.inner.terms())

    def recorded_steps(self) -> int | None:
        return self.inner.duration

    def check_source(self, name: str, size: int, steps: int) -> None:
        if len(self.matrix) != size:
            raise ValueError(f"{name} goes through a matrix of shape {self.matrix.shape}, but needs {size} rows")
        self.inner.check(name, self.matrix.shape[1], steps)


class Adversary(Source):
    """A disturbance chosen by `policy(seen)`, a JAX function of the loop's `Seen(t, x, y, u)`."""

    policy: Callable[[Seen], Array]

    def __init__(self, policy: Callable[[Seen], Array]) -> None:
        self.policy = as_callable(policy, "policy")


def as_signal(signal: Any, name: str) -> Signal:
    """The signal itself, or silence for None."""
    if signal is None:
        return Sum(())
    expect(signal, Signal, name, "a signal such as Gaussian(0.1), Constant(1.0) or Replay(values)")
    return signal


def draw(
    signal: Signal, key: Array, times: Int[Array, "pages n"], level: Float[Array, " size"]
) -> tuple[Float[Array, "pages n size"], Float[Array, "pages size"]]:
    """Consecutive whole pages of a signal whose random walks stand at `level`, and their level after each."""
    values, increments = jax.vmap(lambda page: signal.page(jax.random.fold_in(key, page[0] // PAGE), page, level))(
        times
    )
    if not any(source.walks() for _, source in signal.terms()):
        return values, jnp.broadcast_to(level, (len(times), len(level)))
    walk = (level[None] + jnp.cumsum(increments.reshape(-1, len(level)), axis=0)).reshape(values.shape)
    return values + walk, walk[:, -1]


def _scaled(gain: Array | None, values: Array) -> Array:
    if gain is None:
        return values
    return gain.astype(values.dtype).reshape((1,) * (values.ndim - gain.ndim) + gain.shape) * values


def _per_channel(value: Values, name: str) -> Float[Array, "*channels"]:
    array = as_array(value, name)
    if array.ndim > 1:
        raise ValueError(f"{name} must be a number or one number per channel, but has shape {array.shape}")
    return array


def _check_channels(value: Any, name: str, size: int) -> None:
    if value is not None and value.ndim == 1 and len(value) != size:
        raise ValueError(f"{name} has {len(value)} channels, but {size} are needed")
