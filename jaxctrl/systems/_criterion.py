"""Which of two fitted models to believe, and which models the data and the memory can bear."""

from collections.abc import Sequence

import numpy as np

from ._box_jenkins import Model, Record, Run
from ._prediction_error import Fit, usable_steps
from ._regression import triangular

SIGNIFICANT = 25.0  # A chi-square that chance does not reach in a few thousand lags.
FEW_TAPS = 48  # Beyond these, a numerator is a long response rather than a short formula.
_MAX_COEFFICIENTS = 2560
_MAX_ENTRIES = 2**26  # Of one regression.
_SMALL_PRICE = 2.5  # Akaike's price for a coefficient is 2.


def excess(fit: Fit, other: Fit) -> float:
    """How much worse the first model is: about minus twice the log of their posterior odds."""
    return fit.misfit_over(other) + _penalty(fit) - _penalty(other)


def best_of(fits: Sequence[Fit]) -> Fit:
    best = fits[0]
    for fit in fits[1:]:
        if excess(fit, best) < 0:
            best = fit
    return best


def price(records: Sequence[Record]) -> float:
    """What Schwarz's criterion charges for a parameter."""
    return float(np.log(total_steps(records)))


def affordable(model: Model, records: Sequence[Record]) -> bool:
    """Whether there is data enough, and memory enough, to fit a model of this structure."""
    unknowns = model.size + model.unknown_states * len(records)
    return (
        2 * unknowns + 8 <= sum(usable_steps(model, record) for record in records)
        and model.size <= _MAX_COEFFICIENTS
        and model.size * total_steps(records) <= _MAX_ENTRIES
    )


def total_steps(records: Sequence[Record]) -> int:
    return sum(len(record.y) for record in records)


def _penalty(fit: Fit) -> float:
    """Schwarz's, but near Akaike's for D and for the many small taps of a long response."""
    model = fit.model
    taps = int(model.support.sum())
    few = min(taps, FEW_TAPS)
    coefficients = price(fit.records) * (model.order + few)
    coefficients += _SMALL_PRICE * (taps - few + len(model.whitening))
    # Naming the lag at which a stretch of taps begins costs its logarithm.
    late_starts = np.nonzero(model.support[:, 2:] & ~model.support[:, 1:-1])[1]
    places = 2 * np.log(2 + late_starts[:8]).sum()
    # Models are compared on the steps that both predict, so one must not win by skipping many.
    skipping = 0.5 * (len(fit.records) * model.skipped) ** 2 / total_steps(fit.records)
    states = sum(_price_of_state(run, fit.variance) for run in fit.runs)
    return float(coefficients + places + skipping + states)


def _price_of_state(run: Run, variance: float) -> float:
    """Occam's factor for a transient and a background that might have been as large as y."""
    count = len(run.whitened_free)
    root = triangular(np.hstack([run.whitened_free / variance**0.5, np.eye(count)]))
    return float(2 * np.log(abs(np.diag(root))).sum())
