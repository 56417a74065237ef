"""Any function of named axes, evaluated on their whole grid."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from ..core._arrays import as_callable, as_count
from ..core._files import FilePath
from ._axes import as_grid
from ._batches import Arrays, Tick, progress_bar, run_batches, run_batches_here
from ._checkpoints import Batch, Checkpoints
from ._layout import Table
from ._processes import in_every_process, require_same_experiment
from ._programs import Block, Function, blocks_of, fingerprint_of, layout_of
from ._record import Record
from ._resume import SAMPLE, trusted_batches
from ._storage import check_storable, provenance, save_results, widened


def sweep(
    fn: Callable[..., object],
    *,
    folder: FilePath | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **axes: Any,
) -> xr.Dataset:
    """Evaluate `fn(**point)` at every point of the grid, on all cores, devices and processes.

    Numbers, arrays and modules of one shape share a compiled program. Sizes, strings and other
    shapes get one each, and so do whole numbers whose arithmetic would otherwise differ from
    Python's.

    Args:
        fn: A JAX function that returns a number or array (stored as `value`), a `Rollout` (as
            `total_cost` and its fault), or a dict of these.
        folder: Keeps each finished batch, so that the same call resumes, also after an upgrade, and
            at the end `results.nc`. Another experiment's folder is refused. `load_sweep` reads it
            at any time.
        batch_size: Points per compiled call; by default what fits.
        progress: Whether to show a progress bar; by default in a terminal or notebook.
        **axes: Each a list, range or array, or a dict of labels and values. `seed=n` means
            `range(n)`.

    Returns:
        The outputs over the axes, and `failed`, which marks a fault or an output that is not
        finite. NaN is stored as infinity, so that no mean can skip it.

    Examples:
        >>> grid = jc.sweep(lambda gain, power: gain**power, gain=[1.0, 2.0], power=[2.0, 3.0])
        >>> grid.value.sel(gain=2.0, power=3.0).item()
        8.0
    """
    study = _Sweep(fn, axes, folder, batch_size)
    # Whatever can fail in one process alone happens where the others hear of it.
    in_every_process(study.prepare)
    require_same_experiment(study.identity)
    stored = in_every_process(study.read_folder)
    in_every_process(study.claim_folder)

    table = Table(study.layout)
    for batch in itertools.chain(*stored):
        table.keep(batch.points, batch.results)
    del stored
    with progress_bar(int(np.count_nonzero(~table.done)), "point", progress) as tick:
        for block in study.blocks:
            study.finish(block, table, tick)

    results = table.dataset()
    results.attrs = provenance(
        dict(fn=study.fn, axes={axis.name: axis.values for axis in study.grid})
    )
    in_every_process(lambda: study.save(results))
    return results


class _Sweep:
    """One call of `sweep`, in one process."""

    def __init__(
        self,
        fn: Function,
        axes: Mapping[str, object],
        folder: FilePath | None,
        batch_size: int | None,
    ):
        self.fn = fn
        self.axes = axes
        self.folder = folder
        self.batch_size = batch_size

    def prepare(self) -> None:
        """Trace the programs, and refuse all that can be refused without running them."""
        if not self.axes:
            raise ValueError("sweep needs at least one axis, such as seed=range(100)")
        if self.batch_size is not None:
            self.batch_size = as_count(self.batch_size, "batch_size")
        self.fn = as_callable(self.fn, "fn")
        self.checkpoints = None if self.folder is None else Checkpoints(self.folder)
        self.grid = as_grid(self.axes)
        self.blocks = blocks_of(self.fn, self.grid)
        self.layout = layout_of(self.blocks, self.grid)
        self.layout.check()
        # From the whole block, so that a resumed sweep has the same batches, and so the same
        # round-off.
        self.sizes = {block: block.batch_size(self.batch_size) for block in self.blocks}
        if self.checkpoints is not None:
            check_storable(self.layout.outline())

    @functools.cached_property
    def record(self) -> Record:
        return Record.of(self.layout, fingerprint_of(self.blocks))

    def identity(self) -> str:
        """What all processes must share. Their versions may differ if their programs do not."""
        return dataclasses.replace(self.record, versions={}).text()

    def read_folder(self) -> list[Batch]:
        if self.checkpoints is None:
            return []
        batches = trusted_batches(self.checkpoints, self.record, self.layout, self.compute)
        return [batch._replace(record=None) for batch in batches]

    def claim_folder(self) -> None:
        if self.checkpoints is not None:
            self.checkpoints.claim(self.record, self.layout)

    def compute(self, sample: np.ndarray) -> Arrays:
        """The results at a few points, which are in order. It stores nothing."""
        found = {
            name: np.zeros((len(sample), *output.shape), widened(output.dtype))
            for name, output in self.layout.outputs.items()
        }

        def fill(block: Block) -> None:
            points = block.points(self.layout.shape)
            lanes = np.flatnonzero(np.isin(points, sample))
            evaluate = block.evaluator()

            def keep(batch: np.ndarray, results: Arrays) -> None:
                for name, values in results.items():
                    found[name][np.searchsorted(sample, points[batch])] = values

            size = block.batch_size(min(self.sizes[block], SAMPLE))
            run_batches_here(lambda batch, _: evaluate(batch), lanes, size, lambda _: None, keep)

        for block in self.blocks:
            fill(block)
        return found

    def finish(self, block: Block, table: Table, tick: Tick) -> None:
        """Run the block's points that are not done."""
        points = block.points(self.layout.shape)
        waiting = np.flatnonzero(~table.done[points])
        if not len(waiting):
            return
        evaluate = block.evaluator()

        def work(lanes: np.ndarray, tick: Tick) -> Arrays:
            results = evaluate(lanes)
            if self.checkpoints is not None:
                self.checkpoints.add(points[lanes], results, self.record)
            tick(1)
            return results

        run_batches(
            work,
            waiting,
            self.sizes[block],
            tick,
            lambda lanes, results: table.keep(points[lanes], results),
        )

    def save(self, results: xr.Dataset) -> None:
        if self.checkpoints is not None and jax.process_index() == 0:
            save_results(results, self.checkpoints.results)
