"""Cutting many runs into batches, and spreading them over cores, devices and processes."""

import functools
import math
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import joblib
import numpy as np
import scipy.linalg  # noqa: F401
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from .._arrays import as_count
from .._compiled import on_cpu

Arrays = dict[str, np.ndarray]
Tick = Callable[[float], None]

MAX_RESULT_BYTES = 8 * 2**30
_HOST_BUDGET = 512 * 2**20  # For all batches in flight.
_CACHE_BUDGET = 5 * 2**20  # A CPU batch is quickest when what it touches per page stays in cache.

# The workers fill the cores already; threads of BLAS's own would triple their time. It is SciPy's that JAX calls.
_BLAS = ThreadpoolController().select(user_api="blas")


def workers() -> int:
    """XLA runs small operations on one core, so each core gets a thread with batches of its own."""
    return joblib.cpu_count() if on_cpu() and jax.local_device_count() == 1 else 1


def batch_size_for(count: int, lane_bytes: float, hot_bytes: float, requested: int | None) -> int:
    """Equal batches that fit in memory and keep every worker busy; a multiple of the device count."""
    devices = jax.local_device_count()
    if requested is not None:
        size = min(as_count(requested, "batch_size"), count)
    else:
        if on_cpu():
            most = min(_HOST_BUDGET / (workers() * devices) / lane_bytes, _CACHE_BUDGET / hot_bytes, 128)
        else:
            most = jax.local_devices()[0].memory_stats()["bytes_limit"] / 4 / lane_bytes
        teams = workers() * jax.process_count()
        size = math.ceil(count / (teams * math.ceil(count / (max(int(most), 1) * devices * teams))))
    return devices * math.ceil(size / devices)


def across_lanes(function: Callable[[Any], Any], in_turn: bool = False) -> Callable[[Any], Any]:
    """Map over a leading axis, at once or `in_turn`. It is sharded if there are several devices."""
    mapped = functools.partial(jax.lax.map, function) if in_turn else jax.vmap(function)
    if jax.local_device_count() == 1:
        return mapped
    mesh, lanes = Mesh(np.array(jax.local_devices()), "lanes"), PartitionSpec("lanes")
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


def run_batches(
    work: Callable[[np.ndarray, Tick], Arrays],
    indices: np.ndarray,
    size: int,
    tick: Tick,
    keep: Callable[[np.ndarray, Arrays], None],
) -> None:
    """Call `work` on batches of exactly `size` indices, and hand every index's results to `keep` once.

    `work` reports progress per lane. Each process takes its share and receives the others' results.
    """
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    x64, processes = jax.config.read("jax_enable_x64"), jax.process_count()
    stopping, finished = threading.Event(), []

    def run(batch: np.ndarray) -> None:
        def report(amount: float) -> None:
            if stopping.is_set():
                raise InterruptedError
            tick(amount * len(batch) * processes)

        with jax.enable_x64(x64):  # JAX's settings are per thread.
            results = {name: values[: len(batch)] for name, values in work(np.resize(batch, size), report).items()}
        keep(batch, results)
        if processes > 1:
            finished.append((batch, results))

    pool = ThreadPoolExecutor(workers())
    try:
        with _BLAS.limit(limits=1 if min(workers(), len(batches)) > 1 else None):
            list(pool.map(run, batches[jax.process_index() :: processes]))
    finally:  # So that Ctrl-C or one batch's error stops the others.
        stopping.set()
        pool.shutdown(cancel_futures=True)
    if processes > 1:
        for process, theirs in enumerate(exchange(finished)):
            for batch, results in theirs if process != jax.process_index() else ():
                keep(batch, results)


def exchange(value: Any) -> list[Any]:
    """Every process's value. It travels as bytes, since JAX would round float64 to float32."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    gathered = multihost_utils.process_allgather(np.pad(data, (0, longest - len(data))))
    return [pickle.loads(row.tobytes()) for row in gathered]


def check_result_size(size: float, advice: str) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"the results would take {size / 2**30:.3g} GB, past the limit of {MAX_RESULT_BYTES // 2**30} GB: {advice}"
        )
