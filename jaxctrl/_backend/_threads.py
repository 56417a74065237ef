"""JAX's settings are per thread, so a worker takes on those of the thread that gave it work."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

import jax

T = TypeVar("T")
P = ParamSpec("P")

# `thread_guard` names one thread as the only one to talk to other processes, which workers never
# do.
_SETTINGS = [
    setting
    for name, setting in vars(jax).items()
    if isinstance(setting, type(jax.enable_x64)) and name != "thread_guard"
]


def with_callers_settings(function: Callable[P, T]) -> Callable[P, T]:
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
