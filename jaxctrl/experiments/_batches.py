"""Cutting many runs into batches, and spreading them over cores, devices and processes."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
from tqdm.auto import tqdm

from .._backend import most_lanes, one_blas_thread, sharing_devices, with_callers_settings, workers
from ..core._arrays import as_count
from ._processes import in_every_process, own_share

Arrays = dict[str, np.ndarray]
Tick = Callable[[float], None]
Work = Callable[[np.ndarray, Tick], Arrays]
Keep = Callable[[np.ndarray, Arrays], None]

MAX_RESULT_BYTES = 8 * 2**30


def batch_size_for(count: int, lane_bytes: float, hot_bytes: float, requested: int | None) -> int:
    """Equal batches that fit in memory and keep every worker busy; a multiple of the devices."""
    device_count = sharing_devices()
    if requested is not None:
        size = min(as_count(requested, "batch_size"), count)
    else:
        teams = workers() * jax.process_count()
        turns = math.ceil(count / (most_lanes(lane_bytes, hot_bytes) * device_count * teams))
        size = math.ceil(count / (teams * turns))
    return device_count * math.ceil(size / device_count)


@contextmanager
def progress_bar(total: float, unit: str, show: bool | None) -> Iterator[Tick]:
    """By default, shown in a terminal or a notebook once the work has taken a second."""
    hidden = True if jax.process_index() > 0 else None if show is None else not show
    lock = threading.Lock()
    with tqdm(
        total=total,
        unit=unit,
        unit_scale=True,
        disable=hidden,
        delay=0 if show else 1,
        smoothing=0.05,
    ) as bar:

        def tick(amount: float) -> None:
            with lock:
                bar.update(amount)

        yield tick


def run_batches(work: Work, indices: np.ndarray, size: int, tick: Tick, keep: Keep) -> None:
    """Call `work` on batches of exactly `size` indices, and hand every index's results to `keep`
    once.

    `work` reports progress per lane. Each process takes its share, with a `size` of its own, and
    receives the others' results.
    """
    processes = jax.process_count()
    if processes == 1:
        return run_batches_here(work, indices, size, tick, keep)

    def run_share() -> list[tuple[np.ndarray, Arrays]]:
        finished = []
        tick_for_all = lambda amount: tick(amount * processes)
        run_batches_here(
            work, own_share(indices), size, tick_for_all, lambda *batch: finished.append(batch)
        )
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
        with one_blas_thread(min(workers(), len(batches))):
            list(pool.map(with_callers_settings(run), batches))
    finally:  # So that Ctrl-C or one batch's error stops the others.
        stopping.set()
        pool.shutdown(cancel_futures=True)


def check_result_size(size: float, advice: str) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"the results would take {size / 2**30:.3g} GB, past the limit of "
            f"{MAX_RESULT_BYTES // 2**30} GB: {advice}"
        )
