"""Fitting one output, and fitting it again without the outliers and tones that the fit reveals."""

from collections.abc import Sequence

import numpy as np

from ._box_jenkins import Record
from ._criterion import FEW_TAPS, total_steps
from ._outliers import outliers
from ._prediction_error import Fit
from ._regression import spread
from ._structure import Search
from ._tones import background, tones
from ._whitening import NOISE_ORDER

_PILOT_STEPS = 24_000
_WORK = 2**23  # Steps times coefficients.
_PASSES = 3
_WORTH_A_SEARCH = 0.9  # The share of the innovations' size that removing outliers must get under.


def fit_output(records: Sequence[Record], longest: int, most_poles: int) -> list[Fit]:
    """The best model of one output, and then its rivals.

    Long records are first tried in part, to learn how much of them the model's size allows.
    """
    steps = total_steps(records)
    if steps <= _PILOT_STEPS:
        return _cleaned_fits(records, longest, most_poles)
    part = lambda count: [_liveliest(record, min(count / steps, 1)) for record in records]
    pilot = _cleaned_fits(part(_PILOT_STEPS), longest, most_poles)
    allowed = min(_WORK // (pilot[0].model.size + NOISE_ORDER), steps)
    if allowed < 2 * _PILOT_STEPS and pilot[0].model.size > FEW_TAPS:
        return pilot
    return _cleaned_fits(part(allowed), longest, most_poles)


def _cleaned_fits(records: Sequence[Record], longest: int, most_poles: int) -> list[Fit]:
    fits = Search(records, longest, most_poles).fits()
    for _ in range(_PASSES - 1):
        best = fits[0]
        cleaner = Fit(best.model, _without_outliers(best)).rewhitened()
        records = _with_tones(cleaner)
        quieter = cleaner.innovations.std() < _WORTH_A_SEARCH * best.innovations.std()
        if not quieter and _background_size(records) == _background_size(best.records):
            break
        fits = Search(records, longest, most_poles).fits()
    return fits


def _liveliest(record: Record, share: float) -> Record:
    """The stretch, of this share of the record's length, in which the inputs move most."""
    length = max(int(share * len(record.y)), 1)
    movement = abs(np.diff(record.u, prepend=record.u[:, :1])).sum(0) * np.isfinite(record.y)
    so_far = np.append(0, np.cumsum(movement))
    begin = int(np.argmax(so_far[length:] - so_far[:-length]))
    kept = slice(begin, begin + length)
    y = record.y[kept]
    return Record(record.u[:, kept], y, y, record.off, record.background[:, kept])


def _without_outliers(fit: Fit) -> list[Record]:
    records = list(fit.records)
    deviation = spread(fit.innovations)
    for index, run in zip(fit.used, fit.runs, strict=True):
        wild = np.pad(outliers(run, deviation), (fit.model.skipped, 0))
        records[index] = records[index]._replace(y=np.where(wild, np.nan, records[index].y))
    return records


def _with_tones(fit: Fit) -> list[Record]:
    records = list(fit.records)
    for index, run in zip(fit.used, fit.runs, strict=True):
        record = records[index]
        skipped = fit.model.skipped
        # The transient is left in, as it may be what carries a tone.
        frequencies = tones(record.y[skipped:] - run.forced, record.u[:, skipped:])
        records[index] = record._replace(background=background(frequencies, len(record.y)))
    return records


def _background_size(records: Sequence[Record]) -> int:
    return sum(len(record.background) for record in records)
