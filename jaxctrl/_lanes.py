"""Control flow that stays cheap under `vmap`, whose batch elements are called lanes here."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool

from ._arrays import select
from ._compiled import on_cpu, precise
from ._primitives import WithDerivative

T = TypeVar("T")

# The trace whose rare branches are being left out, and their conditions.
_SKIPPING: ContextVar[tuple[Any, Any]] = ContextVar("skipping", default=(None, None))


def any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """True if the flag holds in some lane. A `lax.cond` on it stays a branch under `vmap`."""
    return unvmap_any(flag)


def kept(tree: T) -> T:
    """Mark the result of an iterative solve, so that `rematerialised` code does not solve again."""
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, "solved"), tree)


def rematerialised(function: Callable[..., T]) -> Callable[..., T]:
    """In reverse mode, compute the intermediates again rather than store them, apart from what is `kept`."""
    return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names("solved"))


def rarely(needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """`work()` where needed, at no cost when no lane needs it. `work` must be finite in the other lanes."""
    return if_any_lane(needed, lambda: select(needed, work(), otherwise), otherwise)


def if_any_lane(needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """`work()` in every lane, if some lane needs it."""
    trace, skipped = _SKIPPING.get()
    if trace is not None and trace == get_opaque_trace_state():
        skipped.append(needed)
        return otherwise
    # Without the checkpoint, reverse mode would fill the residuals of `work` on every idle call.
    return lax.cond(any_lane(needed), rematerialised(work), lambda: otherwise)


def without_rare_work(function: Callable[..., T]) -> Callable[..., tuple[T, Bool[Array, ""]]]:
    """The function less its outermost rare branches, and whether one was needed, which voids the result.

    A compiled call pays for every buffer of its program, in branches not taken too.
    """

    def hopeful(*args: Any) -> tuple[T, Bool[Array, ""]]:
        skipped = [jnp.bool_(False)]
        token = _SKIPPING.set((get_opaque_trace_state(), skipped))
        try:
            return function(*args), jnp.stack(skipped).any()
        finally:
            _SKIPPING.reset(token)

    return hopeful


def per_lane(function: Callable[..., T]) -> Callable[..., T]:
    """Run lanes one after another on a CPU. The caller supplies the derivative rule.

    Batched LAPACK calls wait on XLA's thread pool, and deadlock when the pool's own threads all make one.
    """
    return sequential_vmap(function) if on_cpu() else function


def only_where(needed: Bool[Array, ""], work: Callable[..., T], otherwise: T, *args: Any) -> T:
    """`work(*args)` where needed; a CPU visits just those lanes. The caller supplies the derivative rule."""

    def branch(needed: Array, otherwise: T, args: Any) -> T:
        return lax.cond(needed, lambda: precise(work)(*args), lambda: otherwise)

    if not on_cpu():
        return branch(needed, otherwise, args)
    gated = custom_vmap(branch)

    @gated.def_vmap
    def _visit(size: int, batched: Any, *operands: Any) -> Any:
        needed, results = _broadcast(size, tuple(batched[:2]), operands[:2])

        def visit(state: tuple[Array, Any]) -> tuple[Array, Any]:
            waiting, results = state
            lane = jnp.argmax(waiting)
            own = jax.tree.map(lambda x, varies: x[lane] if varies else x, operands[2], batched[2])
            result = gated(waiting[lane], jax.tree.map(lambda x: x[lane], results), own)
            return waiting.at[lane].set(False), jax.tree.map(lambda x, r: x.at[lane].set(r), results, result)

        results = lax.while_loop(lambda state: state[0].any(), visit, (needed, results))[1]
        return results, jax.tree.map(lambda _: True, results)

    return gated(needed, otherwise, args)


def when_batched(single: Callable[..., T], batch: Callable[..., T]) -> Callable[..., T]:
    """`single`, evaluated under `vmap` by `batch`, which takes and returns a leading lane axis."""
    switched = custom_vmap(single)

    @switched.def_vmap
    def _batch(size: int, batched: Any, *args: Any) -> Any:
        results = precise(batch)(*_broadcast(size, tuple(batched), args))
        return results, jax.tree.map(lambda _: True, results)

    function = WithDerivative(lambda *args: switched(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(single, primals, tangents))
    return function


def _broadcast(size: int, batched: Any, tree: Any) -> Any:
    return jax.tree.map(lambda x, varies: x if varies else jnp.broadcast_to(x, (size, *x.shape)), tree, batched)
