"""Control flow that stays cheap under `vmap`, whose batch elements are called lanes here."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, PyTree

from ._compiler import is_unoptimised, on_cpu, precise
from ._kernels import Traced
from ._primitives import WithDerivative
from ._trees import Packed, entry, pack, select

# The trace whose rare branches are being left out, and a list for their conditions.
_SKIPPING: ContextVar[tuple[object, list[Array]] | None] = ContextVar("skipping", default=None)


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
        return _if_light(needed, work, otherwise)
    # Without the checkpoint, reverse mode would fill the residuals of `work` on every idle call.
    return lax.cond(any_lane(needed), rematerialised(work), lambda: otherwise)


def _if_light[T](needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """Keep a rare branch that fits a kernel, once its own rare branches are left out."""
    light = Traced(functools.partial(_lightened, work))
    if light.fits_a_kernel:
        return _branch_within(any_lane(needed), light, otherwise)
    _left_out().append(needed)
    return otherwise


def branch[T](flag: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """`lax.cond`, through which rare work can be left out."""
    if not is_skipping():
        return lax.cond(flag, work, lambda: otherwise)
    return _branch_within(flag, Traced(functools.partial(_lightened, work)), otherwise)


def _branch_within[T](flag: Array, light: Traced[tuple[T, list[Array]]], otherwise: T) -> T:
    none_needed = [jnp.bool_(False)] * len(light.shapes[1])
    result, needed = lax.cond(flag, lambda: light(), lambda: (otherwise, none_needed))
    _left_out().extend(needed)
    return result


def _lightened[T](work: Callable[..., T], *args: PyTree) -> tuple[T, list[Array]]:
    with skipping_rare_work() as needed:
        return work(*args), needed


def _left_out() -> list[Array]:
    skipping = _SKIPPING.get()
    assert skipping is not None
    return skipping[1]


def scan_in_one_kernel[T](
    step: Callable[[T, Any], tuple[T, PyTree]], start: T, inputs: PyTree
) -> tuple[T, PyTree]:
    """`lax.scan`, tried as one kernel without the rare work that fits none.

    If that was needed after all, the scan is taken again as usual.
    """

    def light_step(carry: T, each: PyTree) -> tuple[T, PyTree]:
        (carry, outputs), needed = _lightened(step, carry, each)
        return carry, (outputs, [jnp.array(needed).any()] if needed else [])

    if not on_cpu() or is_unoptimised():
        return lax.scan(step, start, inputs)
    light = Traced(lambda: lax.scan(light_step, start, inputs))
    if not light.fits_a_kernel:
        return lax.scan(step, start, inputs)
    _, (_, leaves_work_out) = light.shapes
    if not leaves_work_out:
        end, (outputs, _) = light.as_kernel()
        return end, outputs
    usual = Traced(lambda: lax.scan(step, start, inputs))

    def tried_first() -> tuple[T, PyTree]:
        end, (outputs, (needed,)) = light.as_kernel()
        return lax.cond(any_lane(needed.any()), lambda: usual(), lambda: (end, outputs))

    return usual.unless_tuned(tried_first)


@contextlib.contextmanager
def skipping_rare_work() -> Iterator[list[Array]]:
    """Leave out this trace's rare branches that fit no kernel.

    The list receives whether each was needed.
    """
    skipped = []
    token = _SKIPPING.set((get_opaque_trace_state(), skipped))
    try:
        yield skipped
    finally:
        _SKIPPING.reset(token)


def is_skipping() -> bool:
    skipping = _SKIPPING.get()
    return skipping is not None and skipping[0] == get_opaque_trace_state()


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
