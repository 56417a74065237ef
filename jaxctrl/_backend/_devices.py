"""The devices and cores that batches of lanes run on."""

import contextlib
import functools
from collections.abc import Callable

import jax
import joblib
import numpy as np
import scipy.linalg  # noqa: F401
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import PyTree
from threadpoolctl import ThreadpoolController

_HOST_BUDGET = 512 * 2**20  # Bytes, for all batches in flight.
_CACHE_BUDGET = 5 * 2**20  # A CPU batch is quickest when what a block touches stays in cache.
_MOST_CPU_LANES = 128

_BLAS = ThreadpoolController().select(user_api="blas")  # It is SciPy's that JAX calls.


def devices() -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    """The caller's mesh, or else its default device, or else all of this process's own."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return _devices_without_mesh()
    if mesh.is_multi_process:
        raise ValueError(
            "the mesh spans processes, but each runs batches of its own: set a mesh of "
            "jax.local_devices()"
        )
    return list(mesh.devices.flat)


def _devices_without_mesh() -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def platform_name() -> str:
    return devices()[0].platform


def workers() -> int:
    """XLA runs small operations on one core, so each core gets a thread with batches of its own."""
    return joblib.cpu_count() if platform_name() == "cpu" and len(devices()) == 1 else 1


def sharing_devices() -> int:
    """How many devices share a batch's lanes. Under explicit axes, each holds them all."""
    return 1 if jax.sharding.get_abstract_mesh().explicit_axes else len(devices())


def most_lanes(lane_bytes: float, hot_bytes: float) -> int:
    """How many lanes suit one device, given what one needs in all and touches in every block."""
    if platform_name() == "cpu":
        in_memory = _HOST_BUDGET / (workers() * sharing_devices()) / lane_bytes
        most = min(in_memory, _CACHE_BUDGET / hot_bytes, _MOST_CPU_LANES)
    else:
        most = devices()[0].memory_stats()["bytes_limit"] / 4 / lane_bytes
    return max(int(most), 1)


def one_blas_thread(busy_workers: int) -> contextlib.AbstractContextManager[object]:
    """Where workers fill the cores already, threads of BLAS's own would triple their time."""
    return _BLAS.limit(limits=1 if busy_workers > 1 else None)


def across_lanes[U](
    function: Callable[[PyTree], U], in_turn: bool = False, spread: bool = True
) -> Callable[[PyTree], U]:
    """Map over a leading axis, at once or `in_turn`. With `spread`, each device takes a share."""
    mapped = functools.partial(lax.map, function) if in_turn else jax.vmap(function)
    mesh = jax.sharding.get_abstract_mesh()
    # On explicit axes, `shard_map` refuses a function that closes over an array of the mesh's.
    if not spread or mesh.explicit_axes:
        return mapped
    if mesh.empty:
        mesh = Mesh(np.array(_devices_without_mesh()), ("lanes",), axis_types=(AxisType.Auto,))
    if mesh.size == 1:
        return mapped
    lanes = PartitionSpec(mesh.axis_names)
    return jax.shard_map(mapped, mesh=mesh, in_specs=(lanes,), out_specs=lanes, check_vma=False)
