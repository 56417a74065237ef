"""What a disturbance or a reference must supply, and how signals add, scale and are drawn."""

import abc
import functools
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import Packed, cast, depends_on_key, pack, precise, stored
from ._arrays import Values, as_array, expect, overrides, shortest

# Noise is drawn this many steps at a time, with a key for each draw. It defines every stream.
DRAW_LENGTH = 32

Times = Int[Array, " n"]
Like = Float[Array, " size"]  # An array with the signal's size and dtype.
Samples = Float[Array, "n size"]
Term = tuple[Array | None, "Source"]  # A gain, if any, and what it multiplies.


class Seen(NamedTuple):
    """What an adversary sees. On the sensor, `y` and `u` are those of the step before.

    Attributes:
        t: The step.
        x: The plant's state.
        y: The measurement.
        u: The input that was applied.
    """

    t: Int[Array, ""]
    x: Float[Array, " dx"]
    y: Float[Array, " dy"]
    u: Float[Array, " du"]


class Parts(NamedTuple):
    """A signal is its `values` plus the running sum of its `increments`."""

    values: Samples
    increments: Samples


class Signal(eqx.Module):
    """A vector signal, whose number of channels comes from where it is used.

    Signals add, subtract and scale, by a number or by one number per channel. For a kind of your
    own, subclass `Source`.

    Examples:
        >>> wind = 2 * jc.Sinusoid(period=30) + jc.Gaussian(0.1)
        >>> on_the_second_state = wind.through([0.0, 1.0])
    """

    __array_ufunc__ = None  # NumPy arrays then defer to __rmul__ and __radd__.

    @abc.abstractmethod
    def terms(self) -> Iterator[Term]:
        """The signal as a sum of gains times sources."""

    def __add__(self, other: "Signal | Values") -> "Signal":
        other = other if isinstance(other, Signal) else Constant(other)
        return Sum((*self.terms(), *other.terms()))

    def __mul__(self, factor: Values) -> "Signal":
        factor = per_channel(factor, "a signal's factor")
        return Sum(tuple((scaled(gain, factor), source) for gain, source in self.terms()))

    def __neg__(self) -> "Signal":
        return self * -1.0

    def __sub__(self, other: "Signal | Values") -> "Signal":
        return self + -(other if isinstance(other, Signal) else Constant(other))

    def __truediv__(self, divisor: Values) -> "Signal":
        return self * (1 / per_channel(divisor, "a signal's divisor"))

    __radd__ = __add__
    __rmul__ = __mul__

    def through(self, matrix: Values) -> "Signal":
        """Map the signal to other channels.

        Args:
            matrix: One row per new channel, such as `plant.B` for a disturbance that enters with
                the input. A vector is a column.

        Returns:
            The matrix times this signal.
        """
        matrix = as_array(matrix, "matrix")
        if matrix.ndim not in (1, 2):
            raise ValueError(f"matrix must have one row per channel, but has shape {matrix.shape}")
        if self.is_adaptive:
            raise ValueError("an Adversary cannot go through a matrix: apply it inside the policy")
        return Mapped(self, matrix.reshape(len(matrix), -1))

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends. A longer run is refused."""
        return shortest(source.duration for _, source in self.terms())

    def check(self, name: str, size: int, steps: int = 0) -> None:
        """Raise `ValueError` for a use that this signal cannot serve.

        Args:
            name: What to call the signal in the message.
            size: The number of channels needed.
            steps: The length of the run.
        """
        for gain, source in self.terms():
            check_channels(gain, f"{name}'s factor", size)
            source.check(name, size, steps)

    # The rest is the library's own.

    @property
    def is_adaptive(self) -> bool:
        return any(overrides(source, Source, "react") for _, source in self.terms())

    @property
    def walks(self) -> bool:
        return any(source.walks for _, source in self.terms())

    def is_random(self, size: int) -> bool:
        """Whether its values depend on the key. Tracing tells, and also checks their shapes."""
        return _reads_its_key.eval_shape(pack(self), size) is not None

    @precise
    def parts(self, key: PRNGKeyArray, times: Times, like: Like) -> Parts:
        """One draw, less any adversary's part."""
        zeros = jnp.zeros((len(times), len(like)), like.dtype)
        total = Parts(zeros, zeros)
        for index, (gain, source) in enumerate(self.terms()):
            own = source.own_parts(jax.random.fold_in(key, index), times, like)
            values = total.values + scaled(gain, own.values)
            total = Parts(values, total.increments + scaled(gain, own.increments))
        return total

    def at(self, times: Times, like: Like) -> Samples:
        """The values of a signal that is neither random nor adaptive."""
        return self.parts(jax.random.key(0), times, like).values

    @precise
    def reaction(self, seen: Seen, like: Like) -> Like:
        """The part that depends on the loop."""
        total = jnp.zeros_like(like)
        for gain, source in self.terms():
            if not source.is_adaptive:
                continue
            value = jnp.asarray(source.react(seen), like.dtype)
            if value.shape != like.shape and (value.ndim or len(like) > 1):
                raise ValueError(
                    f"an Adversary's policy must return shape {like.shape}, not {value.shape}"
                )
            total += scaled(gain, value)
        return total


class Source(Signal):
    """One term of a signal. Subclass it and define `values`, or `react`, for a kind of your own.

    A source that uses its key is random, and a run on it needs one. If it ends, define `duration`.

    Examples:
        >>> class Uniform(jc.Source):
        ...     def values(self, key, times, like):
        ...         return jax.random.uniform(key, (len(times), len(like)), like.dtype, -1, 1)
        >>> task = jc.Task(jc.LinearSystem(0.5, 1.0), jc.Quadratic(1.0, 1.0), 0.1 * Uniform())
        >>> run = jc.simulate(task, jc.static_feedback(0.0), steps=100, key=0)
        >>> bool(abs(run.w).max() <= 0.1)
        True
    """

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Values:
        """The signal at some steps. By default it is zero.

        Args:
            key: This source's own random key, which is new for every 32 steps.
            times: Consecutive steps, as integers. They may run on past the end of a run.
            like: An array with the signal's number of channels and dtype.

        Returns:
            An array that broadcasts to (len(times), len(like)).
        """
        return jnp.zeros_like(like)

    def react(self, seen: Seen) -> Values:
        """A part that depends on the loop, and is added to `values`. By default there is none.

        Args:
            seen: The loop at this step.

        Returns:
            One value per channel.
        """
        return 0.0

    @property
    def duration(self) -> int | None:
        return None

    def check(self, name: str, size: int, steps: int = 0) -> None:
        if self.duration is not None and self.duration < steps:
            raise ValueError(
                f"{name} is too short: it has {self.duration} steps, but {steps} are needed"
            )

    def terms(self) -> Iterator[Term]:
        yield None, self

    @property
    def walks(self) -> bool:
        """Whether `values` are the increments of a running sum."""
        return False

    def own_parts(self, key: PRNGKeyArray, times: Times, like: Like) -> Parts:
        def draw(key: PRNGKeyArray) -> Samples:
            return _as_samples(self, self.values(key, times, like), (len(times), len(like)))

        values = draw(key).astype(like.dtype)
        if not depends_on_key(draw):  # Lanes share such values, and should share the work too.
            values = stored(values)
        zeros = jnp.zeros_like(values)
        return Parts(zeros, values) if self.walks else Parts(values, zeros)


class Sum(Signal):
    summands: tuple[tuple[Array | None, Source], ...]

    def terms(self) -> Iterator[Term]:
        return iter(self.summands)


class Mapped(Source):
    inner: Signal
    matrix: Float[Array, "size inner"]

    @property
    def duration(self) -> int | None:
        return self.inner.duration

    @property
    def walks(self) -> bool:
        return self.inner.walks

    def check(self, name: str, size: int, steps: int = 0) -> None:
        if len(self.matrix) != size:
            raise ValueError(
                f"{name} goes through a matrix of shape {self.matrix.shape}, but needs {size} rows"
            )
        self.inner.check(name, self.matrix.shape[1], steps)

    def own_parts(self, key: PRNGKeyArray, times: Times, like: Like) -> Parts:
        values, increments = self.inner.parts(key, times, self.matrix[0])
        return Parts(values @ self.matrix.T, increments @ self.matrix.T)


class Constant(Source):
    """A signal that never changes.

    Args:
        value: A number, or one number per channel.
    """

    value: Float[Array, "..."]

    def __init__(self, value: Values) -> None:
        self.value = per_channel(value, "value")

    def values(self, key: PRNGKeyArray, times: Times, like: Like) -> Array:
        return self.value

    def check(self, name: str, size: int, steps: int = 0) -> None:
        check_channels(self.value, f"{name}'s value", size)


class DrawnInFloat32(Signal):
    """A float32 run's signal, for use in float64, where a user's source may draw other numbers."""

    inner: Signal
    x64: bool = eqx.field(static=True)  # JAX's setting during the run.

    def terms(self) -> Iterator[Term]:
        return self.inner.terms()

    def parts(self, key: PRNGKeyArray, times: Times, like: Like) -> Parts:
        inner, narrow = cast((self.inner, like), jnp.float32)
        with jax.enable_x64(self.x64):
            parts = inner.parts(key, times, narrow)
        return cast(parts, like.dtype)


def as_signal(signal: Signal | None, name: str) -> Signal:
    """The signal itself, or silence for None."""
    if signal is None:
        return Sum(())
    expect(signal, Signal, name, "a signal such as Gaussian(0.1), Constant(1.0) or Replay(values)")
    return signal


def draw(
    signal: Signal, key: PRNGKeyArray, times: Int[Array, "draws n"], level: Like
) -> tuple[Float[Array, "steps size"], Float[Array, "draws size"]]:
    """Consecutive draws of a signal whose random walks are at `level`, and the level after each."""

    def one(times: Times) -> Parts:
        return signal.parts(jax.random.fold_in(key, times[0] // DRAW_LENGTH), times, level)

    values, increments = (part.reshape(times.size, -1) for part in jax.vmap(one)(times))
    if not signal.walks:
        return values, jnp.broadcast_to(level, (len(times), len(level)))
    walk = level[None] + jnp.cumsum(increments, axis=0)
    return values + walk, walk[DRAW_LENGTH - 1 :: DRAW_LENGTH]


def scaled(gain: Array | None, values: Array) -> Array:
    """The values, with channels last, times a gain for all channels or for each."""
    if gain is None:
        return values
    return gain.astype(values.dtype).reshape((1,) * (values.ndim - gain.ndim) + gain.shape) * values


def per_channel(value: Values, name: str) -> Float[Array, "..."]:
    array = as_array(value, name)
    if array.ndim > 1:
        raise ValueError(
            f"{name} must be a number or one number per channel, but has shape {array.shape}"
        )
    return array


def check_channels(value: Array | None, name: str, size: int) -> None:
    if value is not None and value.ndim == 1 and len(value) != size:
        raise ValueError(f"{name} has {len(value)} channels, but {size} are needed")


def _as_samples(source: Source, values: Values, shape: tuple[int, int]) -> Array:
    try:
        return jnp.broadcast_to(jnp.asarray(values), shape)
    except (TypeError, ValueError):
        found = getattr(values, "shape", type(values).__name__)
        raise ValueError(
            f"{type(source).__name__}.values must return an array that broadcasts to (len(times), "
            f"len(like)) = {shape}, but returns {found}: for one value a step, use times[:, None]"
        ) from None


@functools.partial(jax.jit, static_argnums=1)
def _reads_its_key(signal: Packed[Signal], size: int) -> tuple[()] | None:
    """None if it does not. Under `jit`, each kind of signal is traced once."""
    # With as many times as channels, a value for each time would pass as one for each channel.
    times = jnp.arange(DRAW_LENGTH + (size == DRAW_LENGTH), dtype=jnp.int32)
    own = cast(signal.unpack(), jnp.zeros(()).dtype)
    return () if depends_on_key(lambda key: own.parts(key, times, jnp.zeros(size))) else None
