"""Compiling a loop of small operations into one kernel.

On a CPU, XLA dispatches each operation by itself, which takes longer than a small step's
arithmetic. It has a way to compile a whole call at once, but only for plain operations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ._compiler import has_own_options, is_unoptimised, on_cpu
from ._primitives import Flat, Jaxpr, Results, new_primitive, only, opened_jvp
from ._programs import equations
from ._trees import is_traced

# Anything else may become a call to a library, which is an error inside a kernel.
_PLAIN = frozenset(
    """
    abs add add_any and argmax argmin atan atan2 bitcast_convert_type broadcast_in_dim cbrt ceil
    checkpoint clamp closed_call concatenate cond convert_element_type copy cos cosh cummax cumsum
    custom_jvp_call custom_vjp_call custom_vmap_call div dot_general dynamic_slice
    dynamic_update_slice eq erf erf_inv exp exp2 expm1 floor gather ge gt integer_pow iota is_finite
    jaxctrl_either jaxctrl_sealed jit le log log1p logistic lt max min mul name ne neg nextafter not
    optimization_barrier or pad pow random_bits random_fold_in random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem remat2 reshape
    rev round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh tile transpose unstack
    unvmap_any while xor
    """.split()  # noqa: SIM905
)


def _is_plain(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    operands: list[Any] = [operand.aval for operand in equation.invars]
    results: list[Any] = [result.aval for result in equation.outvars]
    if name not in _PLAIN or any(map(_is_exotic, operands + results)):
        return False
    if name != "dot_general":
        return True
    # XLA hands a product of two matrices to a library.
    left, right = operands
    return min(left.ndim, right.ndim) <= 1 and left.dtype == right.dtype == results[0].dtype


def _is_exotic(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact) and value.dtype not in (
        jnp.float32,
        jnp.float64,
    )


class Traced[T]:
    """A function of no arguments, traced once so that it can be looked into and used again."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)()
        closed_over = self._jaxpr.consts
        positions = [position for position, value in enumerate(closed_over) if is_traced(value)]
        self.operands = [closed_over[position] for position in positions]
        self.flat = only(functools.partial(_evaluate, self._jaxpr.jaxpr), closed_over, positions)

    @property
    def fits_a_kernel(self) -> bool:
        return on_cpu() and all(map(_is_plain, equations(self._jaxpr.jaxpr)))

    def __call__(self) -> T:
        return self.unflattened(self.flat(*self.operands))

    def as_kernel(self) -> T:
        """The kernel takes lanes in turn, each on its own branches."""
        return self.unflattened(_either(self.flat, self.flat, True, *self.operands))

    def unless_tuned(self, tuned: Callable[[], T]) -> T:
        """`tuned()`, which gives the same, where kernels can be used."""
        other = Traced(tuned)
        count = len(self.operands)
        own_flat = self.flat
        other_flat = other.flat
        usual = lambda *operands: own_flat(*operands[:count])
        quick = lambda *operands: other_flat(*operands[count:])
        return self.unflattened(_either(usual, quick, False, *self.operands, *other.operands))

    def unflattened(self, results: Sequence[Array]) -> T:
        return jax.tree.structure(self.shapes).unflatten(results)


def in_one_kernel[T](function: Callable[[], T]) -> T:
    """`function()`, as one kernel if it fits one."""
    traced = Traced(function)
    return traced.as_kernel() if traced.fits_a_kernel else traced()


def kernel_or_else[T](function: Callable[[], T], usual: Callable[[], T]) -> T:
    """`function()` where it can be a kernel, and otherwise `usual()`, which gives the same."""
    if not on_cpu() or is_unoptimised():
        return usual()
    traced = Traced(function)
    return Traced(usual).unless_tuned(traced.as_kernel) if traced.fits_a_kernel else usual()


def _evaluate(jaxpr: Jaxpr, *closed_over: Any) -> Sequence[Array]:
    return [jnp.asarray(result) for result in jax.core.eval_jaxpr(jaxpr, closed_over)]


# Kernels need the library's compiler options, since by default XLA hands large sums to a library
# too. So this primitive holds two programs, and chooses when it is lowered. Derivatives take the
# usual one.

_either_p = new_primitive("jaxctrl_either")


def _either(usual: Flat, tuned: Flat, is_kernel: bool, *operands: Any) -> Sequence[Array]:
    jaxpr = jax.make_jaxpr(usual)(*operands)
    return _either_p.bind(*operands, jaxpr=jaxpr, tuned=tuned, is_kernel=is_kernel)


def _as_usual(*operands: Array, jaxpr: Jaxpr, **_: object) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _on_a_cpu(*operands: Array, jaxpr: Jaxpr, tuned: Flat, is_kernel: bool) -> Sequence[Array]:
    if not has_own_options():
        return jaxpr_as_fun(jaxpr)(*operands)
    return _call_as_kernel(tuned, operands) if is_kernel else tuned(*operands)


def _call_as_kernel(function: Flat, operands: Sequence[Array]) -> Sequence[Array]:
    # XLA aborts on a kernel with an operand that it has left unused. So none is empty, none is a
    # constant that it can see, and all are results too.
    def whole(present: dict[int, Array]) -> tuple[Sequence[Array], dict[int, Array]]:
        empty = lambda operand: jnp.zeros(operand.shape, operand.dtype)
        given = [present[at] if each.size else empty(each) for at, each in enumerate(operands)]
        return function(*given), present

    hidden = lax.optimization_barrier({at: each for at, each in enumerate(operands) if each.size})
    results, _ = jax.jit(whole)(hidden)
    marked: Any = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return marked


def _in_turn(function: Flat, axes: Sequence[int | None], *operands: Array) -> Sequence[Array]:
    varying = {
        position: jnp.moveaxis(operands[position], axis, 0)
        for position, axis in enumerate(axes)
        if axis is not None
    }
    on_lane = lambda lane: function(*(lane.get(*each) for each in enumerate(operands)))
    return lax.map(on_lane, varying)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: Jaxpr,
    tuned: Flat,
    is_kernel: bool,
) -> Results:
    usual = jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))
    tuned = functools.partial(_in_turn, tuned, axes) if is_kernel else jax.vmap(tuned, tuple(axes))
    results = _either(usual, tuned, is_kernel, *operands)
    return results, [0] * len(results)


_either_p.def_impl(_as_usual)
mlir.register_lowering(_either_p, mlir.lower_fun(_as_usual))
mlir.register_lowering(_either_p, mlir.lower_fun(_on_a_cpu), platform="cpu")
batching.primitive_batchers[_either_p] = _batch
ad.primitive_jvps[_either_p] = lambda *pairs, jaxpr, **_: opened_jvp(*pairs, jaxpr=jaxpr)
