"""How far each tap of a fitted response may be from the truth."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float

from ._box_jenkins import Lags, Model
from ._criterion import affordable, excess
from ._lags import unexplained, widened
from ._prediction_error import Fit
from ._regression import RESOLUTION, Rows, solve, through_poles, triangular
from ._whitening import surprises

_FOLDS = 6
_DRAWS = 24
_UNBOUNDED = 1e4  # Of y's spread over u's.
# A rival counts for less the further it is behind, and not at all past this. The posterior odds
# fall far faster, but they take the model's form on trust.
_RULED_OUT = 30.0

Taps = Float[np.ndarray, "du length"]


def tap_errors(best: Fit, rivals: Sequence[Fit], first: int, length: int) -> Taps:
    """The typical error of each tap of the best model's response.

    The choice of structure is uncertain too. So the error is that of a model with more taps, or
    the distance to a rival that the data do not rule out, whichever is larger.
    """
    missing = unexplained(best, surprises([record.u for record in best.records]))
    errors = _own_errors(best, missing, missing, first, length)
    if missing.any() and errors.sum() > _UNBOUNDED:
        # The records say nothing of some of the missing lags, so fitting them gives no bound.
        errors = _own_errors(best, np.zeros_like(missing), missing, first, length)
    response = best.model.response(length)
    for rival in rivals:
        # A spare slow pole can always follow drift, which is no evidence for it.
        behind = excess(rival, best) + max(best.straying - rival.straying, 0)
        weight = np.clip(1 - behind / _RULED_OUT, 0, 1) ** 2
        if weight:
            errors = np.maximum(errors, weight * abs(rival.model.response(length) - response))
    return errors


def _own_errors(best: Fit, extra: Lags, missing: Lags, first: int, length: int) -> Taps:
    """The errors with taps fitted at the `extra` lags, and a bound at the other `missing` ones."""
    richer = _with_more_taps(best, extra, first)
    errors = np.hypot(*_cross_validated(richer, length))
    left_out = missing & ~richer.model.support
    if left_out.any():
        # Between them they may cause all of the miss, as u has unit spread.
        errors[np.nonzero(left_out)] += best.free_run_miss / np.sqrt(left_out.sum())
    return errors


def _with_more_taps(fit: Fit, extra: Lags, first: int) -> Fit:
    model = fit.model
    if not model.size:
        # A slow response is the kind that noise hides best.
        length = max(len(record.y) for record in fit.records)
        model = model._replace(denominator=np.array([1, -np.exp(-8 / length)]))
    support = model.support.copy()
    support[~support.any(1), 1] = True
    margin = 2 + int(support.sum(1).max()) // 8
    wider = widened(support, margin, first)
    for lags in (wider | extra, wider, support):
        if affordable(model.on(lags), fit.records):
            return Fit(model.on(lags), fit.records)
    return fit


def _cross_validated(fit: Fit, length: int) -> tuple[Taps, Taps]:
    """What one more step of fitting would add to each tap, and each tap's standard error.

    The model is fitted again, to first order, without each stretch of the data in turn. The
    standard error is the larger of the spread of those fits, and of what their misses on the
    held-out stretches imply.
    """
    model = fit.model
    if not model.size:
        return model.response(length), model.response(length)
    folds = [triangular(part).T for part in np.array_split(fit.regression(), _FOLDS, 1)]
    factor = triangular(np.hstack(folds))
    root = factor[:-1, :-1]
    explained = factor[:-1, -1]
    # The shifts and the draws are in coordinates in which the regressors are orthonormal.
    shifts = []
    held_out_miss = 0.0
    for fold in folds:
        basis = solve(root, fold[:-1], transposed=True)
        miss = fold[-1] - explained @ basis
        # The ridge bounds the shift along a direction that only this stretch excites.
        others = 1.05 * np.eye(len(basis)) - basis @ basis.T
        shift = -scipy.linalg.cho_solve(scipy.linalg.cho_factor(others), basis @ miss)
        held_out_miss += np.sum((miss - shift @ basis) ** 2)
        shifts.append(shift)
    deviation = np.sqrt(held_out_miss / len(fit.innovations)) + RESOLUTION
    draws = deviation * np.random.default_rng(0).standard_normal((_DRAWS, len(root)))
    changes = solve(root, np.vstack([explained, shifts, draws]).T)[-model.size :].T
    of_step, of_shifts, of_draws = np.split(_effects(model, changes, length), [1, 1 + _FOLDS])
    jackknife = (_FOLDS - 1) * np.mean(of_shifts**2, 0)
    in_theory = np.mean(of_draws**2, 0)
    return of_step[0], np.sqrt(np.maximum(in_theory, jackknife))


def _effects(model: Model, changes: Rows, length: int) -> Float[np.ndarray, "_ du length"]:
    """What changes of F and B do to the response, to first order."""
    drives = np.zeros((len(changes), len(model.support), length))
    channels, lags = np.nonzero(model.support)
    drives[:, channels, lags] = changes[:, model.order :]
    if model.order:
        by_poles = np.pad(changes[:, None, : model.order], ((0, 0), (0, 0), (1, 0)))
        response = model.response(length)[None]
        drives -= scipy.signal.fftconvolve(by_poles, response, axes=2)[..., :length]
    return through_poles(model.denominator, drives)
