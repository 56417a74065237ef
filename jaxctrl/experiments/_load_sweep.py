"""Reading a sweep's folder without running anything."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..core._files import FORMAT, FilePath, LaterFormat
from ._axes import as_grid
from ._checkpoints import Batch, Checkpoints, Claim, read_batch, read_claim
from ._layout import Layout, Output, Table
from ._resume import has_coordinates, misfit
from ._storage import load_results, role_attrs, roles_in_format_1, widened


def load_sweep(folder: FilePath, **axes: Any) -> xr.Dataset:
    """Read the finished points of a sweep, whichever versions wrote them.

    It runs nothing and writes nothing.

    Args:
        folder: The `folder` that `sweep` was given.
        **axes: The sweep's axes, in the same order. Only an unfinished folder in format 1 needs
            them.

    Returns:
        What `sweep` would return, and the boolean `finished` (with underscores after it, if the
        sweep uses that name itself). Where it is False, every output is NaN. A damaged file is left
        out, with a warning.
    """
    checkpoints = Checkpoints(folder)
    if not checkpoints.claim_paths() and not checkpoints.batch_paths():
        raise ValueError(f"folder {folder} holds no sweep")
    coordinates = {axis.name: axis.coordinate() for axis in as_grid(axes)}

    for results in _readable(
        load_results, [checkpoints.results] if checkpoints.results.exists() else []
    ):
        if coordinates and not has_coordinates(results, coordinates):
            raise _other_axes(checkpoints)
        return _marked(results, np.ones(results["failed"].shape, bool))

    batches = _readable(read_batch, checkpoints.batch_paths())
    claims = _readable(read_claim, checkpoints.claim_paths()) + [
        Claim(batch.record, {}) for batch in batches
    ]
    record, long_axes = next(
        (claim for claim in claims if claim.record is not None), Claim(None, {})
    )
    if record is None:
        layout = _layout_in_format_1(checkpoints, coordinates, batches)
    elif coordinates and not record.has_axes(coordinates):
        raise _other_axes(checkpoints)
    else:
        layout = record.layout(long_axes | coordinates)
    layout.check()

    # A batch copied in from another sweep has no claim.
    claimed = {
        claim.record.fingerprint for claim in claims[: len(claims) - len(batches)] if claim.record
    }
    table = Table(layout)
    for batch in batches:
        if difference := misfit(batch, layout):
            raise ValueError(
                f"folder {folder} does not fit these axes, or mixes experiments: {difference}"
            )
        if (
            record
            and batch.record
            and batch.record.fingerprint not in (claimed or {record.fingerprint})
        ):
            raise ValueError(
                f"folder {folder} mixes experiments: one of its batches is from another sweep"
            )
        table.keep(batch.points, batch.results)
    results = table.dataset().assign_attrs(jaxctrl_format=FORMAT)
    if record is not None:
        results.attrs |= dict(
            jaxctrl_version=record.versions["jaxctrl"],
            jax_version=record.versions["jax"],
            backend=record.backend,
            x64=int(record.x64),
        )
    return _marked(results, table.done.reshape(layout.shape))


def _readable[T](read: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
    found = []
    for path in paths:
        try:
            found.append(read(path))
        except LaterFormat:
            raise
        except ValueError as error:
            warnings.warn(f"left out: {error}", stacklevel=3)
    return found


def _other_axes(checkpoints: Checkpoints) -> ValueError:
    return ValueError(
        f"axes differ from those that folder {checkpoints.folder} records: leave them out"
    )


def _layout_in_format_1(
    checkpoints: Checkpoints, coordinates: dict[str, np.ndarray], batches: list[Batch]
) -> Layout:
    if not coordinates:
        raise ValueError(
            f"folder {checkpoints.folder} is in format 1, which does not record its axes: pass "
            "the axes that sweep was given, in the same order"
        )
    shapes = {name: values.shape[1:] for batch in batches for name, values in batch.results.items()}
    dtypes = {
        name: np.result_type(
            *{widened(batch.results[name].dtype) for batch in batches if name in batch.results}
        )
        for name in shapes
    }
    roles = roles_in_format_1(dtypes)
    return Layout(
        coordinates, {name: Output(shapes[name], dtypes[name], roles.get(name)) for name in shapes}
    )


def _marked(results: xr.Dataset, finished: np.ndarray) -> xr.Dataset:
    name = "finished"
    while name in results.variables or name in results.dims:
        name += "_"
    return results.assign({name: (results["failed"].dims, finished, role_attrs("finished"))})
