"""JAX's settings are per thread, so a worker takes on those of the thread that gave it work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import joblib

# `thread_guard` names one thread as the only one to talk to other processes, which workers never
# do.
_SETTINGS = [
    setting
    for name, setting in vars(jax).items()
    if isinstance(setting, type(jax.enable_x64)) and name != "thread_guard"
]


def with_callers_settings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """The function, to be run in any thread under the settings that this thread has now."""
    values = [setting.value for setting in _SETTINGS]
    jit_disabled = jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]
    mesh = jax.sharding.get_mesh()

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with ExitStack() as stack:
            for setting, value in zip(_SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            stack.enter_context(jax.disable_jit(jit_disabled))
            if mesh != jax.sharding.get_mesh():
                stack.enter_context(jax.set_mesh(None if mesh.empty else mesh))
            return function(*args, **kwargs)

    return call


def compile_together(lowerings: Sequence[Callable[[], Any]]) -> None:
    """Lower programs in turn, and compile each on another thread while the next is traced."""
    # XLA spreads each over the cores itself, and each in progress takes hundreds of megabytes.
    with ThreadPoolExecutor(max(joblib.cpu_count() // 2, 1)) as pool:
        compiling = [pool.submit(with_callers_settings(lower().compile)) for lower in lowerings]
    for program in compiling:
        program.result()
