"""Cutting many runs into batches, and spreading them over cores, devices and processes."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import joblib
import numpy as np
import scipy.linalg  # noqa: F401
from jax.sharding import AxisType, Mesh, PartitionSpec
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from .._arrays import as_count
from ._processes import in_every_process, own_share
from ._threads import with_callers_settings

Arrays = dict[str, np.ndarray]
Tick = Callable[[float], None]
Work = Callable[[np.ndarray, Tick], Arrays]
Keep = Callable[[np.ndarray, Arrays], None]

MAX_RESULT_BYTES = 8 * 2**30
_HOST_BUDGET = 512 * 2**20  # For all batches in flight.
_CACHE_BUDGET = 5 * 2**20  # A CPU batch is quickest when what it touches per page stays in cache.

# The workers fill the cores already; threads of BLAS's own would triple their time. It is SciPy's that JAX calls.
_BLAS = ThreadpoolController().select(user_api="blas")


def devices() -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    """Where this process's batches run: on the caller's mesh, or else its default device, or else all of its own."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return _devices_without_mesh()
    if mesh.is_multi_process:
        raise ValueError(
            "the mesh spans processes, but each runs batches of its own: set a mesh of jax.local_devices()"
        )
    return list(mesh.devices.flat)


def _devices_without_mesh() -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    default = jax.default_device.value
    return jax.local_devices(backend=default) if default is None or isinstance(default, str) else [default]


def workers() -> int:
    """XLA runs small operations on one core, so each core gets a thread with batches of its own."""
    first, *others = devices()
    return joblib.cpu_count() if first.platform == "cpu" and not others else 1


def batch_size_for(count: int, lane_bytes: float, hot_bytes: float, requested: int | None) -> int:
    """Equal batches that fit in memory and keep every worker busy; a multiple of the device count."""
    first = devices()[0]
    # Under explicit axes, every device holds every lane.
    device_count = 1 if jax.sharding.get_abstract_mesh().explicit_axes else len(devices())
    if requested is not None:
        size = min(as_count(requested, "batch_size"), count)
    else:
        if first.platform == "cpu":
            most = min(_HOST_BUDGET / (workers() * device_count) / lane_bytes, _CACHE_BUDGET / hot_bytes, 128)
        else:
            most = first.memory_stats()["bytes_limit"] / 4 / lane_bytes
        teams = workers() * jax.process_count()
        size = math.ceil(count / (teams * math.ceil(count / (max(int(most), 1) * device_count * teams))))
    return device_count * math.ceil(size / device_count)


def across_lanes(function: Callable[[Any], Any], in_turn: bool = False, spread: bool = True) -> Callable[[Any], Any]:
    """Map over a leading axis, at once or `in_turn`. With `spread`, each device takes some of the lanes."""
    mapped = functools.partial(jax.lax.map, function) if in_turn else jax.vmap(function)
    mesh = jax.sharding.get_abstract_mesh()
    # On explicit axes, `shard_map` refuses a function that closes over any array made under the mesh.
    if not spread or mesh.explicit_axes:
        return mapped
    if mesh.empty:
        mesh = Mesh(np.array(_devices_without_mesh()), ("lanes",), axis_types=(AxisType.Auto,))
    if mesh.size == 1:
        return mapped
    lanes = PartitionSpec(mesh.axis_names)
    return jax.shard_map(mapped, mesh=mesh, in_specs=(lanes,), out_specs=lanes, check_vma=False)


@contextmanager
def progress_bar(total: float, unit: str, show: bool | None) -> Iterator[Tick]:
    """By default, shown in a terminal or a notebook once the work has taken a second."""
    hidden = True if jax.process_index() > 0 else None if show is None else not show
    lock = threading.Lock()
    with tqdm(total=total, unit=unit, unit_scale=True, disable=hidden, delay=0 if show else 1, smoothing=0.05) as bar:

        def tick(amount: float) -> None:
            with lock:
                bar.update(amount)

        yield tick


def run_batches(work: Work, indices: np.ndarray, size: int, tick: Tick, keep: Keep) -> None:
    """Call `work` on batches of exactly `size` indices, and hand every index's results to `keep` once.

    `work` reports progress per lane. Each process takes its share, with a `size` of its own, and receives the
    others' results.
    """
    processes = jax.process_count()
    if processes == 1:
        return run_batches_here(work, indices, size, tick, keep)

    def run_share() -> list[tuple[np.ndarray, Arrays]]:
        finished = []
        tick_for_all = lambda amount: tick(amount * processes)
        run_batches_here(work, own_share(indices), size, tick_for_all, lambda *batch: finished.append(batch))
        return finished

    for share in in_every_process(run_share):
        for batch, results in share:
            keep(batch, results)


def run_batches_here(work: Work, indices: np.ndarray, size: int, tick: Tick, keep: Keep) -> None:
    """`run_batches` in this process alone."""
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    stopping = threading.Event()

    def run(batch: np.ndarray) -> None:
        def report(amount: float) -> None:
            if stopping.is_set():
                raise InterruptedError
            tick(amount * len(batch))

        padded = work(np.resize(batch, size), report)
        keep(batch, {name: values[: len(batch)] for name, values in padded.items()})

    pool = ThreadPoolExecutor(workers())
    try:
        with _BLAS.limit(limits=1 if min(workers(), len(batches)) > 1 else None):
            list(pool.map(with_callers_settings(run), batches))
    finally:  # So that Ctrl-C or one batch's error stops the others.
        stopping.set()
        pool.shutdown(cancel_futures=True)


def check_result_size(size: float, advice: str) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"the results would take {size / 2**30:.3g} GB, past the limit of {MAX_RESULT_BYTES // 2**30} GB: {advice}"
        )
