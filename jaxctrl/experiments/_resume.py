"""Deciding whether the points in a folder are this experiment's, also when other library versions
stored them.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import xarray as xr

from ._batches import Arrays
from ._checkpoints import Batch, Checkpoints, read_batch
from ._layout import Layout, Output
from ._record import Record
from ._storage import load_results, unskippable, widened

SAMPLE = 64  # Points to compute again, for each other program that has stored some.
_CANDIDATES = 4096
# Noise is drawn in float32 at either precision, and versions of JAX round it differently.
_LEAST_TOLERANCE = 1e-6
_FLOOR = 0.1  # A result near zero may hold the rounding of this fraction of a typical one.


def trusted_batches(
    checkpoints: Checkpoints,
    record: Record,
    layout: Layout,
    compute: Callable[[np.ndarray], Arrays],
) -> list[Batch]:
    """The folder's batches, or a refusal.

    It writes nothing. `compute` gives the results at some points.
    """
    checkpoints.check(record)
    batches = [read_batch(path) for path in checkpoints.batch_paths()]
    foreign: dict[str | None, list[Batch]] = {}
    for batch in batches:
        if batch.record is not None and (difference := record.difference(batch.record)):
            raise checkpoints.refusal(difference)
        if difference := misfit(batch, layout):
            raise checkpoints.refusal(difference)
        fingerprint = None if batch.record is None else batch.record.fingerprint
        if fingerprint != record.fingerprint:
            foreign.setdefault(fingerprint, []).append(batch)

    claims = [claim.record for claim in checkpoints.claims()]
    shared = any(claim is None or claim.fingerprint != record.fingerprint for claim in claims)
    if shared and checkpoints.results.exists():
        foreign["results"] = [_rest_of_results(checkpoints, layout, batches)]
    for group in foreign.values():
        if difference := _disagreement(group, layout, compute):
            raise checkpoints.refusal(difference)
    return batches


def misfit(batch: Batch, layout: Layout) -> str | None:
    """Why the batch cannot be part of these results."""
    if len(batch.points) and not 0 <= batch.points.min() <= batch.points.max() < layout.size:
        last = batch.points.max()
        return f"it has a point numbered {last}, but these axes have only {layout.size} points"
    if batch.results.keys() != layout.outputs.keys():
        return f"its outputs are {sorted(batch.results)}, not {sorted(layout.outputs)}"
    for name, output in layout.outputs.items():
        values = batch.results[name]
        if values.shape != (len(batch.points), *output.shape):
            return f"its output {name} has shape {values.shape[1:]}, not {output.shape}"
        stored = widened(values.dtype)
        own = widened(output.dtype)
        # A batch in format 1 holds the dtype of its own block, which may be an integer beside
        # others' floats.
        if not np.can_cast(stored, own) or (
            batch.record is None and stored.kind in "fc" and stored != own
        ):
            return f"its output {name} is {values.dtype}, not {output.dtype}"
    return None


def has_coordinates(results: xr.Dataset, coordinates: dict[str, np.ndarray]) -> bool:
    if "failed" not in results or results["failed"].dims != tuple(coordinates):
        return False
    return all(np.array_equal(results[name].values, values) for name, values in coordinates.items())


def spread_sample(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """At most `SAMPLE` of these distinct points, with each of their values on each axis as far as
    that allows.
    """
    if len(points) <= SAMPLE:
        return points
    shuffled = np.random.default_rng(0).permutation(points)
    rows = [np.arange(min(len(points), _CANDIDATES))]
    worth = []  # For each axis, of reaching each of its values. Those of a short axis come first.
    for positions, size in zip(np.unravel_index(shuffled, shape), shape, strict=True):
        values, firsts = np.unique(positions, return_index=True)
        wanted = np.linspace(0, len(values) - 1, min(len(values), SAMPLE)).round().astype(int)
        rows.append(firsts[wanted])
        worth.append(np.zeros(size))
        worth[-1][values[wanted]] = 1 / len(wanted)

    candidates = shuffled[np.unique(np.concatenate(rows))]
    axes = list(zip(worth, np.unravel_index(candidates, shape), strict=True))
    chosen = []
    for _ in range(SAMPLE):
        gain = np.stack([values[positions] for values, positions in axes]).sum(0)
        gain[chosen] = -1
        chosen.append(gain.argmax())
        for values, positions in axes:
            values[positions[chosen[-1]]] = 0
    return np.sort(candidates[chosen])


def _rest_of_results(checkpoints: Checkpoints, layout: Layout, batches: list[Batch]) -> Batch:
    """The points that only `results.nc` holds.

    Resuming will replace that file, so they have to agree too.
    """
    results = load_results(checkpoints.results)
    if not has_coordinates(results, layout.coordinates):
        raise checkpoints.refusal(f"its {checkpoints.results.name} has other axes")
    missing = np.ones(layout.size, bool)
    for batch in batches:
        missing[batch.points] = False
    columns = {}
    for name, variable in results.drop_vars("failed").data_vars.items():
        columns[str(name)] = variable.values.reshape(
            layout.size, *variable.shape[len(layout.shape) :]
        )[missing]
    rest = Batch(np.flatnonzero(missing), columns, None)
    if difference := misfit(rest, layout):
        raise checkpoints.refusal(difference)
    return rest


def _disagreement(
    batches: list[Batch], layout: Layout, compute: Callable[[np.ndarray], Arrays]
) -> str | None:
    points, rows = np.unique(np.concatenate([batch.points for batch in batches]), return_index=True)
    sample = spread_sample(points, layout.shape)
    rows = rows[np.searchsorted(points, sample)]
    for name, computed in compute(sample).items():
        stored = np.concatenate([batch.results[name] for batch in batches])[rows].astype(
            computed.dtype
        )
        agrees = _agrees(unskippable(stored), unskippable(computed), layout.outputs[name])
        if not agrees.all():
            entry = tuple(np.argwhere(~agrees)[0])
            positions = zip(
                layout.coordinates.items(),
                np.unravel_index(sample[entry[0]], layout.shape),
                strict=True,
            )
            where = ", ".join(
                f"{axis}={values[position]}" for (axis, values), position in positions
            )
            return f"its {name} at {where} is {stored[entry]}, but fn now gives {computed[entry]}"
    return None


def _agrees(stored: np.ndarray, computed: np.ndarray, output: Output) -> np.ndarray:
    if not jnp.issubdtype(output.dtype, jnp.inexact):
        return stored == computed
    tolerance = max(float(jnp.finfo(output.dtype).eps) ** 0.5, _LEAST_TOLERANCE)
    sizes = np.abs(stored[np.isfinite(stored)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    with np.errstate(over="ignore"):
        return np.isclose(computed, stored, rtol=tolerance, atol=_FLOOR * tolerance * typical)
