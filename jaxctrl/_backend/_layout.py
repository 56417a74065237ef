"""Operations whose plain form XLA's CPU backend lays out badly."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ._lanes import when_batched
from ._light import is_skipping
from ._trees import select
from ._tuning import BLOCK

_FEW_TERMS = 9


def transposed(matrix: Float[Array, "a b"]) -> Float[Array, "b a"]:
    """A transpose that is really carried out, for use in a product.

    XLA folds a plain transpose into the product, and such a product wakes the thread pool, which
    takes several times longer than the arithmetic.
    """
    return lax.optimization_barrier(lax.optimization_barrier(matrix).T)


def product(left: Float[Array, "*leading k"], right: Float[Array, "k n"]) -> Array:
    """left @ right. A step that is to be one kernel cannot hold a product of two matrices."""
    if not is_skipping():
        return left @ right
    rows = left.reshape(math.prod(left.shape[:-1]), len(right))
    if right.shape[1] < 8 <= len(right):  # Only long sums fill the vector registers.
        columns = transposed(right)
        times_right = lambda row: columns @ lax.optimization_barrier(row)
    else:
        times_right = lambda row: lax.optimization_barrier(row) @ right
    results = times_right(rows[0]) if len(rows) == 1 else lax.map(times_right, rows)
    return results.reshape(*left.shape[:-1], right.shape[1])


def sum_over_rows(left: Float[Array, "rows k"], right: Float[Array, "rows n"]) -> Array:
    """left' right."""
    if len(left) > _FEW_TERMS:
        return transposed(left) @ right
    return sum_of_outer_products(left[None], right[None])[0]


def stored(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The array, computed once. XLA repeats cheap work for each reader, but not a division."""
    return array / (1 + jnp.isnan(array).astype(array.dtype))


def switch[T](flag: Bool[Array, ""], chosen: T, other: T) -> T:
    """`select` for many small leaves, each of which would otherwise compute the flag anew."""
    return select(stored(flag.astype(jnp.float32)) > 0, chosen, other)


def largest_size(values: Float[Array, "steps size"]) -> Float[Array, ""]:
    """abs(values).max(), for whole blocks. Maxima vectorise only from block to block."""
    blocks = abs(values).reshape(len(values) // BLOCK, -1)
    return functools.reduce(jnp.maximum, blocks).max()


def standard_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """`jax.random.normal` in float32. Drawn flat, the same numbers come sooner."""
    return jax.random.normal(key, (math.prod(shape),), jnp.float32).reshape(shape)


def sum_of_outer_products(
    left: Float[Array, "batch terms k"], right: Float[Array, "batch terms n"]
) -> Float[Array, "batch k n"]:
    terms = left.shape[1]
    if terms > _FEW_TERMS:
        return jnp.einsum("bti,btj->bij", left, right)
    # Written out, it fuses into one loop.
    products = [left[:, term, :, None] * right[:, term, None] for term in range(terms)]
    return sum(products[1:], products[0])


def windows(
    history: Float[Array, "past *sample"], new: Float[Array, "n *sample"], axis: int = 1
) -> tuple[Float[Array, "past *sample"], Float[Array, "n ..."]]:
    """Append samples to a history, oldest first.

    Returns the history at its old length, and each new sample's window of past + 1 samples,
    newest first along `axis`.
    """
    lags = len(history) + 1
    joined = jnp.concatenate([history, new])
    if len(new) == 1:
        return joined[1:], jnp.moveaxis(joined[::-1], 0, axis - 1)[None]

    # Laid out so, each window is one run of memory, and copying it vectorises.
    leading = new.shape[1:axis]
    trailing = new.shape[axis:]
    width = math.prod(trailing)
    joined = lax.optimization_barrier(joined.reshape(len(joined), math.prod(leading), width))
    rows = lax.optimization_barrier(joined[::-1].swapaxes(0, 1).reshape(joined.shape[1], -1))
    runs = functools.partial(_runs, count=len(new), stride=width, length=lags * width)
    lagged = when_batched(lambda rows: runs(rows[None])[0], runs)(rows)
    history = joined[len(new) :].reshape(history.shape)
    return history, lagged.reshape(len(new), *leading, lags, *trailing)


def _runs(
    rows: Float[Array, "lanes rows entries"], count: int, stride: int, length: int
) -> Float[Array, "lanes count rows length"]:
    """Of each row, `count` runs that begin `stride` apart, the last first.

    One flat gather has the lanes in front, where `vmap`'s would have to be transposed.
    """
    firsts = jnp.arange(0, rows.size, rows.shape[2], jnp.int32).reshape(len(rows), 1, -1)
    starts = firsts + stride * jnp.arange(count, dtype=jnp.int32)[None, ::-1, None]
    flat = rows.ravel()
    runs = jax.vmap(lambda start: lax.dynamic_slice_in_dim(flat, start, length))(starts.ravel())
    return runs.reshape(*starts.shape, length)
