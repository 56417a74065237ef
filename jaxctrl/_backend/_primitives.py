"""Calls that keep their meaning under JAX's transformations: with a rule, and in float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from ._compiler import precise
from ._trees import Packed, cast, is_traced, pack

Flat = Callable[..., Sequence[Array]]  # From arrays to a list of arrays.
Jaxpr = Any  # Its class differs between the versions of JAX.
Results = tuple[Sequence[Any], Sequence[Any]]  # Values, and their tangents or batch axes.


class WithDerivative[T]:
    """`jax.custom_jvp`, for derivatives of any order.

    There is no derivative with respect to a value that the function closes over.

    Reverse mode drops the rules inside a `scan`, so that a second derivative would be the
    implementation's, which is wrong or impossible. It cannot see into this call.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = jax.custom_jvp(precise(lambda args: function(*args.unpack())))

    def defjvp(self, rule: Callable[..., tuple[T, T]]) -> None:
        """A plain Python value has itself as its tangent, or zero if it is a float."""

        def unpacked(primals: tuple[Packed[Any]], tangents: tuple[Packed[Any]]) -> tuple[T, T]:
            still = lambda leaf: 0.0 if isinstance(leaf, float) else leaf
            return rule(primals[0].unpack(), jax.tree.map(still, tangents[0].unpack()))

        self._function.defjvp(precise(unpacked))

    def __call__(self, *args: PyTree) -> T:
        return _call_flat(_sealed, self._function, (pack(args),))


def jvp_of_arrays[T](function: Callable[..., T], primals: PyTree, tangents: PyTree) -> tuple[T, T]:
    """`jax.jvp` within a `WithDerivative`'s rule, whose arguments may hold plain Python values."""
    packed = pack(primals)
    pairs = zip(jax.tree.leaves(primals), jax.tree.leaves(tangents), strict=True)
    changes = [tangent for primal, tangent in pairs if eqx.is_array(primal)]
    on_arrays = lambda arrays: function(*Packed(arrays, packed.skeleton).unpack())
    return jax.jvp(on_arrays, (packed.arrays,), (changes,))


def in_float64[T](function: Callable[..., T], dtype: DTypeLike, *args: PyTree) -> T:
    """Run a `compiled` function in float64 and round its result to `dtype`, under any
    transformation too.

    Riccati equations and normal equations square the condition number, which float32 cannot afford
    on real plants. A TPU has no float64: there the host does the work, and only a compiled program
    stays in float32.
    """

    def widened(*args: PyTree) -> T:
        widest = jax.dtypes.canonicalize_dtype(jnp.float64)
        return cast(function(*cast(args, widest)), dtype)

    if not is_traced(args):
        return _run_wide(widened, *args)
    return widened(*args) if dtype == jnp.float64 else _call_flat(_wide, widened, args)


@contextlib.contextmanager
def float64_now() -> Iterator[None]:
    """Compute at once, even during tracing, with float64 on a device that has it."""
    with jax.core.eval_context(), jax.enable_x64(True), contextlib.ExitStack() as on_host:
        if jax.default_backend() == "tpu":
            on_host.enter_context(jax.set_mesh(None))
            on_host.enter_context(jax.default_device("cpu"))
        yield


def _call_flat[T](
    call: Callable[..., Sequence[Array]], function: Callable[..., T], args: tuple[PyTree, ...]
) -> T:
    """`function(*args)`, by way of `call` on the traced leaves.

    The others keep their types and digits.
    """
    traced, constant = eqx.partition(args, lambda leaf: isinstance(leaf, jax.core.Tracer))
    operands, structure = jax.tree.flatten(traced)
    result_structures = []

    def flat(*operands: Array) -> list[Array]:
        results, result_structure = jax.tree.flatten(
            function(*eqx.combine(structure.unflatten(operands), constant))
        )
        result_structures.append(result_structure)
        return results

    results = call(flat, *operands)
    return result_structures[0].unflatten(results)


def only(function: Flat, operands: Sequence[Any], positions: Sequence[int]) -> Flat:
    """The function of the operands at these positions, with the others fixed."""

    count = len(operands)
    # Those that are replaced may be tracers, which must not outlive their trace.
    fixed = {at: operand for at, operand in enumerate(operands) if at not in positions}

    def partial(*chosen: Array) -> Sequence[Array]:
        given = fixed | dict(zip(positions, chosen, strict=True))
        return function(*(given[at] for at in range(count)))

    return partial


def _moving(tangents: Sequence[Any]) -> list[int]:
    return [
        position for position, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
    ]


def _still(result: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def new_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.is_high = lambda *avals, **params: (
        False
    )  # Its own lowering expands any high-level primitives inside.
    primitive.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
    return primitive


# A sealed call runs its program as it is. Differentiating it opens it.

_sealed_p = new_primitive("jaxctrl_sealed")


def _sealed(function: Flat, *operands: ArrayLike) -> Sequence[Array]:
    jaxpr = jax.make_jaxpr(function)(*operands)
    if not is_traced(jaxpr.consts):
        return _sealed_p.bind(*operands, jaxpr=jaxpr)
    # A user's function has closed over traced values, which must become operands.
    count = len(jaxpr.consts)
    explicit = lambda *values: jax.core.eval_jaxpr(jaxpr.jaxpr, values[:count], *values[count:])
    return _sealed(explicit, *map(_closed_over, jaxpr.consts), *operands)


@jax.custom_jvp
def _closed_over(value: Array) -> Array:
    return value


@_closed_over.defjvp
def _refuse_derivative(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    raise ValueError(
        "cannot differentiate with respect to a value that a function has closed over: pass it as "
        "an argument, as in Optax(optax.sgd, learning_rate=rate), or hold it in a field of a Cost"
    )


def _open(*operands: Array, jaxpr: Jaxpr) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _sealed_batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Jaxpr
) -> Results:
    results = _sealed(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), *operands)
    return results, [0] * len(results)


def opened_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Jaxpr) -> Results:
    moving = _moving(tangents)
    function = only(jaxpr_as_fun(jaxpr), primals, moving)
    results, changes = jax.jvp(
        function, [primals[i] for i in moving], [tangents[i] for i in moving]
    )
    pairs = zip(results, changes, strict=True)
    return results, [
        change if eqx.is_inexact_array(result) else _still(result) for result, change in pairs
    ]


_sealed_p.def_impl(_open)
mlir.register_lowering(_sealed_p, mlir.lower_fun(_open))
batching.primitive_batchers[_sealed_p] = _sealed_batch
ad.primitive_jvps[_sealed_p] = opened_jvp


# A wide call takes and gives narrow arrays. Its batches and derivatives are wide calls too, since
# JAX would round whatever float64 it met outside `enable_x64`.

_wide_p = new_primitive("jaxctrl_wide")


def _wide(function: Flat, *operands: ArrayLike) -> Sequence[Array]:
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(function)(*operands)
    return _wide_p.bind(*operands, function=function, jaxpr=jaxpr)


def _run_wide[T](function: Callable[..., T], *args: PyTree) -> T:
    with float64_now():
        return function(*(jax.device_get(args) if jax.default_backend() == "tpu" else args))


def _lower_wide(x64: bool, context: Any, *operands: Any, function: Flat, jaxpr: Jaxpr) -> Any:
    # A program exported for several platforms passes the platform's number around, as a default
    # integer.
    integer = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64 if x64 else 32))
    numbers = [stablehlo.convert(integer, number) for number in context.dim_var_values]
    with jax.enable_x64(x64):
        return mlir.lower_fun(function)(context.replace(dim_var_values=numbers), *operands)


def _wide_batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, function: Flat, jaxpr: Jaxpr
) -> Results:
    results = _wide(jax.vmap(function, tuple(axes)), *operands)
    return results, [0] * len(results)


def _wide_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, function: Flat, jaxpr: Jaxpr
) -> Results:
    moving = _moving(tangents)
    count = len(primals)

    def push_forward(*operands: Array) -> list[Array]:
        point = operands[:count]
        direction = operands[count:]
        changes = jax.jvp(
            only(function, point, moving), tuple(point[i] for i in moving), direction
        )[1]
        return [change for change in changes if change.dtype != jax.dtypes.float0]

    results = _wide_p.bind(*primals, function=function, jaxpr=jaxpr)
    changes = iter(_wide(push_forward, *primals, *(tangents[i] for i in moving)))
    return results, [
        next(changes) if eqx.is_inexact_array(result) else _still(result) for result in results
    ]


def _wide_transpose(
    cotangents: Sequence[Any], *operands: Any, function: Flat, jaxpr: Jaxpr
) -> list[Array | None]:
    linear = [
        position for position, operand in enumerate(operands) if ad.is_undefined_primal(operand)
    ]
    given = [position for position in range(len(operands)) if position not in linear]
    shapes = [operands[position].aval for position in linear]
    count = len(operands)

    def pull_back(*values: Array) -> Sequence[Array]:
        point = dict(zip(given, values, strict=False))
        mapping = only(function, [point.get(position) for position in range(count)], linear)
        return jax.linear_transpose(mapping, *shapes)(list(values[len(given) :]))

    pulled = _wide(pull_back, *(operands[i] for i in given), *map(ad.instantiate_zeros, cotangents))
    by_position = dict(zip(linear, pulled, strict=True))
    return [by_position.get(position) for position in range(count)]


_wide_p.def_impl(lambda *operands, function, jaxpr: _run_wide(function, *operands))
mlir.register_lowering(_wide_p, functools.partial(_lower_wide, True))
mlir.register_lowering(_wide_p, functools.partial(_lower_wide, False), platform="tpu")
batching.primitive_batchers[_wide_p] = _wide_batch
ad.primitive_jvps[_wide_p] = _wide_jvp
ad.primitive_transposes[_wide_p] = _wide_transpose
