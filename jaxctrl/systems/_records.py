"""Turning users' logs into checked records of unit spread, with no gaps in the inputs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..core._arrays import Values
from ._box_jenkins import Record
from ._outliers import without_glitches
from ._regression import Rows, Signal
from ._whitening import NOISE_ORDER, Whitener, autoregression

MAX_STEPS = 500_000
MAX_SAMPLES = 2_000_000
MAX_CHANNELS = 32
MAX_RECORDS = 100
_LONG_GAP = 8  # Steps of unknown input, after which the plant's state is unknown too.
_MAX_CUTS = 8


class Logs(NamedTuple):
    """Records with time last, less their medians and divided by the scales."""

    inputs: list[Float[np.ndarray, "du _"]]
    bridged: list[Float[np.ndarray, "du _"]]  # The inputs with their gaps filled.
    outputs: list[Float[np.ndarray, "dy _"]]
    u_scale: Float[np.ndarray, " du"]
    y_scale: Float[np.ndarray, " dy"]
    off: Float[np.ndarray, " du"]  # The user's u = 0.

    @property
    def units(self) -> Float[np.ndarray, "dy du"]:
        """What turns a response between these records into one in the user's units."""
        return self.y_scale[:, None] / self.u_scale

    def of_output(self, channel: int) -> list[Record]:
        return [
            Record(u, y[channel], y[channel], self.off, np.ones((1, u.shape[1])))
            for u, y in zip(self.bridged, self.outputs, strict=True)
        ]


def as_logs(u: Values, y: Values) -> Logs:
    """Check one record or several, scale them, and bridge or cut out the gaps in u."""
    inputs = _as_records(u, "u")
    outputs = _as_records(y, "y")
    if len(inputs) != len(outputs):
        raise ValueError(
            f"u and y must hold the same number of records, but hold {len(inputs)} and "
            f"{len(outputs)}"
        )
    for index, (one_u, one_y) in enumerate(zip(inputs, outputs, strict=True)):
        if len(one_u) != len(one_y):
            where = f" in record {index}" if len(inputs) > 1 else ""
            raise ValueError(
                f"u and y must have the same number of steps, but have {len(one_u)} and "
                f"{len(one_y)}{where}"
            )
    inputs, u_centre, u_scale = _standardised(inputs, "u")
    outputs, _, y_scale = _standardised(outputs, "y")
    pieces = [
        without_glitches(one_u[:, piece], one_y[:, piece])
        for one_u, one_y in zip(inputs, outputs, strict=True)
        for piece in _between_long_gaps(one_u)
    ]
    if not pieces:
        raise ValueError("u has too many gaps: no stretch of it holds every input")
    inputs = [one_u for one_u, _ in pieces]
    outputs = [one_y for _, one_y in pieces]
    return Logs(inputs, _bridged(inputs), outputs, u_scale, y_scale, -u_centre / u_scale)


def _as_records(values: Values, name: str) -> list[Rows]:
    parts = list(values) if _holds_records(values) else [values]
    if len(parts) > MAX_RECORDS:
        raise ValueError(f"{name} holds {len(parts)} records, but the limit is {MAX_RECORDS}")
    records = [_as_record(part, name) for part in parts]
    channels = sorted({record.shape[1] for record in records})
    if len(channels) > 1:
        raise ValueError(f"the records of {name} must have the same channels, but have {channels}")
    steps = sum(map(len, records))
    if steps > MAX_STEPS:
        raise ValueError(
            f"{name} is too long: it has {steps:,} steps, and the limit is {MAX_STEPS:,}"
        )
    if steps * channels[0] > MAX_SAMPLES:
        raise ValueError(
            f"{name} is too long: with {channels[0]} channels, the limit is "
            f"{MAX_SAMPLES // channels[0]:,} steps"
        )
    if channels[0] > MAX_CHANNELS:
        raise ValueError(f"{name} has {channels[0]} channels, but the limit is {MAX_CHANNELS}")
    return records


def _holds_records(values: Values) -> bool:
    """Whether this is a list of records, rather than one record as a list of its samples."""
    if not isinstance(values, list | tuple) or not values:
        return False
    if not all(getattr(part, "ndim", 0) for part in values):
        return False
    if any(part.ndim > 1 for part in values):
        return True
    # A loop that logs `outputs.append(y)` makes many short vectors.
    return max(map(len, values)) > min(len(values), MAX_CHANNELS)


def _as_record(values: Values, name: str) -> Rows:
    try:
        record = np.asanyarray(values)
        if values is None or record.dtype.kind in "cUSMm":
            raise TypeError(f"got {type(values).__name__} of {record.dtype}")
        record = np.ma.filled(record.astype(float, copy=False), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers, or a list of arrays: {error}"
        ) from None
    if record.ndim not in (1, 2) or record.size == 0:
        raise ValueError(f"{name} must have shape (steps, channels), but has shape {record.shape}")
    record = np.asarray(record).reshape(len(record), -1)
    if record.shape[1] > len(record):
        raise ValueError(
            f"{name} has shape {record.shape}, but time must be first: it looks transposed"
        )
    if np.isinf(record).any():
        step = np.argwhere(np.isinf(record))[0, 0]
        raise ValueError(f"{name} must be finite, or NaN in a gap, but is infinite at step {step}")
    return record


def _standardised(records: list[Rows], name: str) -> tuple[list[Rows], Signal, Signal]:
    """The records with time last, and the centre and the scale that were taken out of them."""
    whole = np.concatenate(records)
    empty = np.flatnonzero(np.isnan(whole).all(0))
    if len(empty):
        raise ValueError(f"channel {empty[0]} of {name} holds only NaN")
    centre = np.nanmedian(whole, 0)
    scale = np.ones(len(centre))
    for channel, sizes in enumerate(abs(whole - centre).T):
        if (sizes > 0).any():
            scale[channel] = np.quantile(sizes[sizes > 0], 0.8)
    scaled = [np.ascontiguousarray(((record - centre) / scale).T) for record in records]
    return scaled, centre, scale


def _between_long_gaps(u: Rows) -> list[slice]:
    unknown = np.isnan(u).any(0)
    gaps = np.flatnonzero(np.diff(unknown, prepend=False, append=False)).reshape(-1, 2)
    lengths = gaps[:, 1] - gaps[:, 0]
    cut = lengths >= _LONG_GAP
    cut[np.argsort(-lengths)[_MAX_CUTS:]] = False
    edges = [0, *gaps[cut].ravel(), u.shape[1]]
    return [slice(start, stop) for start, stop in list(pairwise(edges))[::2] if stop > start]


def _bridged(inputs: list[Rows]) -> list[Rows]:
    """With each gap at its expected value, so that what is left acts as noise and not as bias."""
    inputs = [u.copy() for u in inputs]
    for channel in range(len(inputs[0])):
        signals = [u[channel] for u in inputs]
        whole = np.concatenate(signals)
        if np.isnan(whole).any():
            mean = np.nanmean(whole)
            taps = autoregression([signal - mean for signal in signals], NOISE_ORDER // 4)
            for signal in signals:
                gaps = np.isnan(signal)
                likeliest = mean + Whitener(taps, gaps).filled(signal - mean)
                signal[:] = np.clip(likeliest, np.nanmin(whole), np.nanmax(whole))
    return inputs
