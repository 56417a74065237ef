"""Programs that a fast loop calls from Python, with the least delay.

JAX's CPU client hands a program to another thread, which can take longer than a step. So these run
on a client of their own, which does not.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding
from jaxlib.xla_client import make_cpu_client
from jaxtyping import Array, PyTree

from ._compiler import CPU_OPTIONS, as_own_call, may_tune, on_cpu, own_options


def compiled_for[T](function: Callable[..., T], *examples: PyTree) -> Callable[..., T]:
    """`compiled` now, for arguments like these: NumPy arrays, or `for_prompt_calls`."""
    options = CPU_OPTIONS if may_tune() else {}
    program = jax.jit(as_own_call(function), compiler_options=options, out_shardings=_place())
    with own_options(bool(options)):
        jax.block_until_ready(program(*examples))
    return program


def for_prompt_calls[T](tree: T) -> T:
    return _moved(tree, lambda values: jax.device_put(values, _place()))


def after_prompt_calls[T](tree: T) -> T:
    """Results, as arrays that mix with any others."""
    return _moved(tree, jnp.asarray)


def _moved[T](tree: T, put: Callable[[np.ndarray], Array]) -> T:
    def move(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return put(np.asarray(leaf))
        data = put(np.asarray(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))

    return jax.tree.map(move, tree)


def _place() -> Sharding | None:
    return make_single_device_sharding(_device()) if on_cpu() else None


@functools.cache
def _device() -> Any:
    return make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]
