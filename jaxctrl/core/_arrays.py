"""Turning users' values into checked arrays, and arithmetic that stays finite at zero."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._backend import is_traced

# Anything `as_array` accepts: numbers, nested lists, NumPy and JAX arrays, pandas columns.
Values = Any
# A `jax.random.key`, a raw `PRNGKey` or an integer seed.
KeyLike = Array | np.ndarray | np.integer | int


def known(array: ArrayLike) -> np.ndarray | None:
    """The array's values, or None under a transformation, where only shapes can be checked."""
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array)


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_host(array: Values) -> np.ndarray:
    """Any array's numbers, a random key's included."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def as_numpy(value: Values, name: str) -> np.ndarray:
    """A finite floating-point NumPy array, or a ValueError that names the argument."""
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind in "cUSMm":
            raise TypeError(f"got {type(value).__name__} of {array.dtype}")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        where = f" at index {index}" if index else ""
        raise ValueError(
            f"{name} must be finite, but holds {array[index]} (NaN or infinity){where}"
        )
    return array


def as_array(value: Values, name: str) -> Float[Array, "..."]:
    """A floating-point JAX array of an explicit dtype, finite if its values are known."""
    if is_traced(value):
        array = jnp.asarray(value)
        return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float)
    host = as_numpy(value, name)
    dtype = jax.dtypes.canonicalize_dtype(host.dtype)
    if host.size and np.abs(host).max() > np.finfo(dtype).max:
        raise ValueError(f"{name} is too large for {dtype}: rescale it or enable float64")
    with jax.core.eval_context():  # Constants stay checkable inside a traced function.
        return jnp.asarray(host, dtype)


def as_matrix(value: Values, name: str, *, vector: str = "row") -> Float[Array, "rows columns"]:
    """A non-empty matrix. A scalar is 1 x 1, and a vector is read as a "row" or a "column"."""
    array = as_array(value, name) if is_traced(value) else as_numpy(value, name)
    if array.ndim > 2 or array.size == 0:
        raise ValueError(f"{name} must be a non-empty matrix, but has shape {array.shape}")
    if array.ndim < 2:
        array = array.reshape((1, -1) if vector == "row" else (-1, 1))
    return as_array(array, name)


def as_record(values: Values, name: str) -> np.ndarray:
    """A recorded signal in float64, time first. A one-dimensional record has one channel."""
    record = as_numpy(values, name)
    if record.ndim not in (1, 2) or record.size == 0:
        raise ValueError(f"{name} must have shape (steps, channels), but has shape {record.shape}")
    return record.reshape(len(record), -1).astype(float)


def as_positive(
    value: Values, name: str, *, or_zero: bool = False, max_ndim: int = 0
) -> Float[Array, "..."]:
    array = as_array(value, name)
    if array.ndim > max_ndim:
        kind = "a number or one number per channel" if max_ndim else "a single number"
        raise ValueError(f"{name} must be {kind}, but has shape {array.shape}")
    values = known(array)
    if values is not None and ((values < 0) if or_zero else (values <= 0)).any():
        raise ValueError(f"{name} must be {'zero or ' if or_zero else ''}positive, but is {values}")
    return array


def as_optional_positive(value: Values | None, name: str) -> Float[Array, ""] | None:
    return None if value is None else as_positive(value, name)


def as_count(value: Values, name: str, *, least: int = 1, most: int = 2**31 - 1024) -> int:
    """A static size. Whole floats such as 1e6 are accepted."""
    try:
        whole: Values = int(value) if isinstance(value, float) and value.is_integer() else value
        count = operator.index(whole)
    except TypeError:
        raise ValueError(
            f"{name} must be a whole number known before tracing, but is {value!r}"
        ) from None
    if isinstance(value, bool) or not least <= count <= most:
        raise ValueError(f"{name} must be from {least} to the limit of {most:,}, but is {value!r}")
    return count


def as_sample(value: Values, name: str) -> Array | np.ndarray:
    """Finite numbers on their way into `jit`.

    NumPy input stays on the host, which is the quicker way in.
    """
    if (
        type(value) is np.ndarray
        and value.dtype.char in "fd"
        and value.ndim == 1
        and math.hypot(*value.tolist()) < 3e38
    ):
        return value  # The usual cases, in a fifth of the time.
    if isinstance(value, float | np.floating) and abs(float(value)) < 3e38:
        return np.array(value)
    if is_traced(value):
        return as_array(value, name)
    array = as_numpy(value, name)
    if (
        array.dtype == np.float64
        and not jax.config.read("jax_enable_x64")
        and abs(array).max(initial=0) > 3e38
    ):
        raise ValueError(f"{name} is too large for float32, at {abs(array).max():.3g}")
    return array


def as_vector(value: Values, size: int, name: str, dtype: DTypeLike) -> Values:
    """A vector of this size, still on the host if it came from there."""
    return as_sized(value, size, name).reshape(size).astype(dtype)


def as_sized(value: Values, size: int, name: str) -> Array | np.ndarray:
    """A sample of this size, which may be a single number if the size is 1."""
    array = as_sample(value, name)
    if array.shape != (size,) and not (size == 1 and array.ndim == 0):
        raise ValueError(f"{name} must have shape ({size},), but has shape {array.shape}")
    return array


def as_limits(limits: Values | None, size: int) -> Float[Array, "2 size"] | None:
    """Lower and upper input limits, from a (lower, upper) tuple or from magnitudes.

    Infinity means none.
    """
    if limits is None:
        return None
    xp: Any = jnp if is_traced(limits) else np
    paired = _is_pair(limits, size)
    try:
        pair = limits if paired else (-xp.asarray(limits, float), limits)
        lower, upper = (xp.broadcast_to(xp.asarray(bound, float), (size,)) for bound in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"input_limits must be (lower, upper) or a magnitude, for {size} inputs, not {limits}"
        ) from None
    if xp is np and not (lower <= upper).all():
        raise ValueError(
            f"input_limits must have lower <= upper and no NaN, but are {lower} and {upper}"
        )
    return jnp.asarray(xp.stack([lower, upper]))


def _is_pair(limits: Values, size: int) -> bool:
    """Whether limits are (lower, upper), rather than one magnitude per input."""
    if isinstance(limits, tuple):
        return True
    listed = isinstance(limits, list)
    if not ((listed or getattr(limits, "ndim", 0) > 0) and len(limits) == 2):
        return False
    first, second = limits
    if size == 2 and np.ndim(first) == np.ndim(second) == 0 and (is_traced(first) or not first < 0):
        raise ValueError(
            f"input_limits {limits} could be (lower, upper) or the magnitudes of two inputs: pass "
            "a tuple (lower, upper), in which each may have one number per input"
        )
    return True


def as_key(key: Values) -> PRNGKeyArray:
    """A typed random key from anything `KeyLike`."""
    shape = getattr(key, "shape", None)
    if is_key(key):
        if shape == ():
            return key
    elif shape == (2,) and key.dtype == np.uint32:
        return jax.random.wrap_key_data(key)
    elif isinstance(key, int) or (shape == () and key.dtype.kind in "iu"):
        return jax.random.key(key)
    raise ValueError(f"key must be one jax.random.key or an integer seed, but is {key!r}")


def as_callable(function: object, name: str) -> Callable[..., Any]:
    """A callable that is a pytree of arrays, so that it can cross `jit` and `scan`."""
    if not callable(function):
        raise ValueError(f"{name} must be a function, but is {function!r}")
    arrays, rest = eqx.partition(function, eqx.is_array)
    if not jax.tree.leaves(rest):
        return function
    leaves, structure = jax.tree.flatten(rest)
    return _Callable(arrays, (tuple(leaves), structure))


class _Callable(eqx.Module):
    arrays: PyTree
    rest: tuple[tuple[object, ...], Any] = eqx.field(static=True)

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves, structure = self.rest
        return eqx.combine(self.arrays, jax.tree.unflatten(structure, leaves))(*args, **kwargs)


def expect(value: object, kind: Any, name: str, example: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {example}, but is of type {type(value).__name__}")


def overrides(value: object, base: type, *methods: str) -> bool:
    """Whether a subclass has its own version of one of these methods, which a quicker equivalent
    would ignore.
    """
    return any(getattr(type(value), method) is not getattr(base, method) for method in methods)


def shortest(durations: Iterable[int | None]) -> int | None:
    """The least of some numbers of steps, where None means no end."""
    return min((duration for duration in durations if duration is not None), default=None)


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """Division by a non-negative number that gives zero, with a zero derivative, at zero."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), 0)


def safe_sqrt(value: Array) -> Array:
    """A square root whose derivative at zero is zero. NaN stays NaN."""
    zero = value <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, value)))


def norm(array: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    return safe_sqrt(jnp.sum(array * array, axis))
