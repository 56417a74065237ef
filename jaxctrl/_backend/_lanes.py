"""Control flow that stays cheap under `vmap`, whose batch elements are called lanes here."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Bool, PyTree

from ._compiler import on_cpu, precise
from ._light import if_light, is_skipping
from ._primitives import WithDerivative
from ._trees import Packed, entry, pack, select


def any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """True if the flag holds in some lane. A `lax.cond` on it stays a branch under `vmap`."""
    return unvmap_any(flag)


def kept[T](tree: T) -> T:
    """Mark the result of an iterative solve, so that `rematerialised` code does not solve again."""
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, "solved"), tree)


def rematerialised[T](function: Callable[..., T]) -> Callable[..., T]:
    """In reverse mode, compute the intermediates again rather than store them, apart from what is
    `kept`.
    """
    return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names("solved"))


def rarely[T](needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """`work()` where needed, at no cost when no lane needs it.

    `work` must be finite in the other lanes.
    """
    return if_any_lane(needed, lambda: select(needed, work(), otherwise), otherwise)


def if_any_lane[T](needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """`work()` in every lane, if some lane needs it."""
    if is_skipping():
        return if_light(needed, work, otherwise)
    # Without the checkpoint, reverse mode would fill the residuals of `work` on every idle call.
    return lax.cond(any_lane(needed), rematerialised(work), lambda: otherwise)


def per_lane[T](function: Callable[..., T]) -> Callable[..., T]:
    """Run lanes one after another on a CPU. The caller supplies the derivative rule.

    Batched LAPACK calls wait on XLA's thread pool, and deadlock when the pool's own threads all
    make one.
    """
    return sequential_vmap(function) if on_cpu() else function


def map_lanes[T](function: Callable[..., T]) -> Callable[..., T]:
    """Map over a leading axis. On a CPU, one lane at a time keeps its matrices in cache."""
    if not on_cpu():
        return jax.vmap(function)
    return lambda *args: lax.map(lambda lane: function(*lane), args)


def when_batched[T](single: Callable[..., T], batch: Callable[..., T]) -> Callable[..., T]:
    """`single`, evaluated under `vmap` by `batch`, which takes and returns a leading lane axis."""
    switched = custom_vmap(single)

    @switched.def_vmap
    def _batch(size: int, batched: PyTree, *args: PyTree) -> tuple[T, PyTree]:
        results = precise(batch)(*_broadcast(size, tuple(batched), args))
        return results, jax.tree.map(lambda _: True, results)

    function = WithDerivative(lambda *args: switched(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(single, primals, tangents))
    return function


def in_few_lanes[T](
    needed: Bool[Array, ""], work: Callable[..., T], otherwise: T, *args: PyTree
) -> T:
    """`rarely`, for long work that nearly always some lane needs, but few do.

    A CPU then takes just those, one at a time. `work` must close over no traced values.
    """

    def single(needed: Array, otherwise: T, args: Packed[Any]) -> T:
        return rarely(needed, lambda: work(*args.unpack()), otherwise)

    def batch(needed: Array, otherwise: T, args: Packed[Any]) -> T:
        def take_one(carry: tuple[Array, T]) -> tuple[Array, T]:
            waiting, results = carry
            lane = jnp.argmax(waiting)
            result = work(*entry(args, lane).unpack())
            results = jax.tree.map(lambda every, one: every.at[lane].set(one), results, result)
            return waiting.at[lane].set(False), results

        return lax.while_loop(lambda carry: carry[0].any(), take_one, (needed, otherwise))[1]

    return (when_batched(single, batch) if on_cpu() else single)(needed, otherwise, pack(args))


def _broadcast[T](size: int, batched: PyTree, tree: T) -> T:
    def with_lanes(leaf: Array, varies: bool) -> Array:
        return leaf if varies else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return jax.tree.map(with_lanes, tree, batched)
