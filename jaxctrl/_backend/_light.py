"""Steps that fit a kernel, because their rare factorisations are left out and only flagged."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, PyTree

from ._compiler import is_unoptimised, on_cpu
from ._kernels import Traced

# The trace whose rare branches are being left out, and a list for their conditions.
_SKIPPING: ContextVar[tuple[object, list[Array]] | None] = ContextVar("skipping", default=None)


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


def if_light[T](needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """Keep a rare branch that fits a kernel, once its own rare branches are left out."""
    light = Traced(functools.partial(_lightened, work))
    if light.fits_a_kernel:
        return _branch_within(unvmap_any(needed), light, otherwise)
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
        return lax.cond(unvmap_any(needed.any()), lambda: usual(), lambda: (end, outputs))

    return usual.unless_tuned(tried_first)
