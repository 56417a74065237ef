"""What a swept function returns, as named arrays."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core._arrays import is_key
from ..core._status import Status
from ..evaluation._simulate import Rollout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Returned:
    """One output. A Python int too wide for JAX goes around the program, as `constant`."""

    array: Any  # An array, or while tracing its shape and dtype, or None.
    role: str | None = dataclasses.field(default=None, metadata=dict(static=True))
    constant: int | None = dataclasses.field(default=None, metadata=dict(static=True))

    def on_host(self) -> np.ndarray:
        """The constant."""
        assert self.constant is not None
        return np.asarray(
            self.constant, np.int64 if -(2**63) <= self.constant < 2**63 else np.float64
        )


def named_outputs(output: object) -> dict[str, Returned]:
    named = {}
    for name, returned in _flattened(output, ""):
        if name in named:
            raise ValueError(
                f"fn returns two outputs that are both called {name!r} once flattened: rename one"
            )
        named[name] = returned
    return named


def _flattened(output: object, name: str) -> Iterator[tuple[str, Returned]]:
    prefix = name and f"{name}_"
    if isinstance(output, Rollout):
        yield f"{prefix}total_cost", Returned(output.cost.sum())
        yield from _flattened(output.status, name)
    elif isinstance(output, Status):
        yield f"{prefix}fault", Returned(jnp.asarray(output.fault), "fault")
        yield f"{prefix}fault_step", Returned(jnp.asarray(output.step), "fault_step")
    elif isinstance(output, Mapping) and output:
        for part, item in output.items():
            yield from _flattened(item, f"{prefix}{part}")
    else:
        yield name or "value", _as_returned(output, name or "value")


def _as_returned(output: object, name: str) -> Returned:
    if is_key(output):
        raise ValueError(
            f"fn returns a random key as {name!r}: return jax.random.key_data(key), which is "
            "numbers"
        )
    if not eqx.is_array_like(output):
        raise ValueError(
            "fn must return a number, an array, a Rollout or a dict of them, not a "
            f"{type(output).__name__}"
        )
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    if isinstance(output, int) and not limits.min <= output <= limits.max:
        if abs(output) > float(np.finfo(np.float64).max):
            raise ValueError(
                f"fn returns a whole number as {name!r} that is too large even for float64"
            )
        return Returned(None, constant=output)
    return Returned(jnp.asarray(output))
