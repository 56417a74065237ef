"""Compiling the library's programs: their precision, and the compiler's options."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import equinox as eqx
import jax
import jax.core
from jax.extend.core import get_opaque_trace_state
from jax.sharding import (
    NamedSharding,
    PartitionSpec,
    auto_axes,
    get_abstract_mesh,
)
from jaxtyping import PyTree

# The programs are many small loops. These options halve their compile time and memory, and keep XLA
# from handing small work to threads or to a library, which costs more than it saves. An unknown
# option is an error, so each is listed with the first version of JAX that lacks it or is untested.
_OPTIONS = (
    ("xla_backend_optimization_level", 2, (0, 13)),
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", (0, 13)),
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner", (0, 13)),
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT", (0, 13)),
)
CPU_OPTIONS = {name: value for name, value, until in _OPTIONS if jax.__version_info__ < until}

# A CPU's products are in full float32 anyway, and asking for "highest" makes it sum them in order,
# five times slower. Only a program that is sure to stay on the CPU is traced with this.
_CPU_PRECISION = "default"

_OWN_OPTIONS = ContextVar("own options", default=False)

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def precise[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Trace with full-precision products: accelerators round float32 operands by default."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.default_matmul_precision.value == _CPU_PRECISION and on_cpu():
            return function(*args, **kwargs)
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def as_own_call[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`precise`, for a program that will run where it is traced, and so may be tuned to it."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        tuned = on_cpu() and not is_unoptimised()
        with jax.default_matmul_precision(_CPU_PRECISION if tuned else "highest"):
            return function(*args, **kwargs)

    return wrapped


def on_cpu() -> bool:
    """Whether to tune for a CPU. Either answer gives the same results on any backend."""
    device = jax.default_device.value
    return (
        jax.default_backend() if device is None else getattr(device, "platform", device)
    ) == "cpu"


def has_own_options() -> bool:
    """Whether the program that is being lowered will be compiled with the library's options."""
    return _OWN_OPTIONS.get()


def is_outermost() -> bool:
    """Whether a compiled function called now would run at once, outside any transformation."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def compiled[**P, T](
    function: Callable[P, T],
    transform: Callable[..., Any] = eqx.filter_jit,
    *,
    any_mesh: bool = True,
) -> Callable[P, T]:
    """`jit`, with full-precision products. Only an outermost call may choose compiler options."""
    plain = transform(precise(function))
    tuned = transform(as_own_call(function), compiler_options=CPU_OPTIONS)

    def chosen(method: str, *args: object, **kwargs: object) -> Any:
        if not may_tune():
            return getattr(plain, method)(*args, **kwargs)
        with own_options(bool(CPU_OPTIONS)):
            return getattr(tuned, method)(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if any_mesh and not is_outermost():
            return _sharded_by_compiler(plain, args, kwargs)
        return chosen("__call__", *args, **kwargs)

    call.lower = functools.partial(chosen, "lower")  # pyright: ignore[reportAttributeAccessIssue]
    return call


def is_unoptimised() -> bool:
    return jax.config.read("jax_disable_most_optimizations")


def may_tune() -> bool:
    return is_outermost() and not is_unoptimised() and on_cpu()


@contextlib.contextmanager
def own_options(value: bool) -> Iterator[None]:
    token = _OWN_OPTIONS.set(value)
    try:
        yield
    finally:
        _OWN_OPTIONS.reset(token)


def _sharded_by_compiler[T](
    function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
) -> T:
    """Call a function with any explicit mesh made automatic.

    JAX refuses to loop over explicitly sharded lanes.
    """
    arrays, rest = eqx.partition((args, kwargs), lambda leaf: isinstance(leaf, jax.Array))
    meshes = [
        get_abstract_mesh(),
        *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)),
    ]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args, **kwargs)

    def on_arrays(arrays: PyTree) -> T:
        args, kwargs = eqx.combine(arrays, rest)
        return function(*args, **kwargs)

    automatic: Any = auto_axes(
        on_arrays, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, PartitionSpec())
    )
    return automatic(arrays)


def jit[**P, T](
    function: Callable[P, T], *, static_argnames: str | Sequence[str] = ()
) -> Callable[P, T]:
    """`jax.jit` for your own function of the library's calls, with their compiler options.

    JAX takes options only from the outermost `jit`, so apply it last: `jit(jax.grad(f))`.

    Args:
        function: The function to compile.
        static_argnames: As for `jax.jit`.

    Returns:
        The compiled function, which gives the same results as under `jax.jit`.
    """
    if not callable(function):
        raise ValueError(f"function must be a function, but is of type {type(function).__name__}")
    transform = functools.partial(jax.jit, static_argnames=static_argnames)
    return compiled(function, transform, any_mesh=False)
