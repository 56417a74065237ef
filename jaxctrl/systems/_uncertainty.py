"""How far each tap of a fitted response may be from the truth."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.signal
from jaxtyping import Float

from ._box_jenkins import Model
from ._prediction_error import Fit
from ._regression import RESOLUTION, solve, through_poles, triangular
from ._criterion import affordable, excess
from ._lags import widened

_FOLDS = 6
_DRAWS = 24
_PLAUSIBLE = 10.0  # A rival this far behind has a posterior probability under 1%.


def tap_errors(
    best: Fit, rivals: Sequence[Fit], first: int, length: int
) -> Float[np.ndarray, "du length"]:
    """The typical error of each tap of the best model's response.

    The choice of structure is uncertain too, so this is the largest over that model with more
    taps, and the rivals that the data do not rule out.
    """
    support = best.model.support.copy()
    support[~support.any(1), 1] = True
    richer = best.model.on(widened(support, 2 + int(support.sum(1).max()) // 8, first))
    plausible = [fit for fit in rivals if excess(fit, best) < _PLAUSIBLE]
    plausible.append(Fit(richer, best.records) if affordable(richer, best.records) else best)
    response = best.model.response(length)
    errors = np.zeros(response.shape)
    for fit in plausible:
        shift, deviation = _linearised(fit, length)
        distance = fit.model.response(length) - response
        if fit is plausible[-1]:
            distance += shift
        errors = np.maximum(errors, np.hypot(distance, deviation))
    return errors


def _linearised(fit: Fit, length: int) -> tuple[np.ndarray, np.ndarray]:
    """What one more step of fitting would add to each tap, and each tap's standard error.

    The model is fitted again without each stretch of the data in turn. The standard error is the
    larger of the spread of those fits, and of what their misses on the held-out stretches imply.
    """
    model = fit.model
    size = model.order + int(model.support.sum())
    if not size:
        return np.zeros((2, len(model.support), length))
    folds = [triangular(part).T for part in np.array_split(fit.regression(), _FOLDS, 1)]
    factor = triangular(np.hstack(folds))
    root = factor[:-1, :-1]
    explained = factor[:-1, -1]
    shifts = []
    missed = 0.0
    for fold in folds:
        basis = solve(root, fold[:-1], transposed=True)
        miss = fold[-1] - explained @ basis
        # The ridge bounds the shift along a direction that only this stretch excites.
        rest = 1.05 * np.eye(len(basis)) - basis @ basis.T
        shifts.append(-scipy.linalg.cho_solve(scipy.linalg.cho_factor(rest), basis @ miss))
        missed += np.sum((miss - shifts[-1] @ basis) ** 2)
    deviation = np.sqrt(missed / len(fit.innovations)) + RESOLUTION
    draws = deviation * np.random.default_rng(0).standard_normal((_DRAWS, len(root)))
    changes = solve(root, np.vstack([explained, shifts, draws]).T)[-size:].T
    effects = _effects(model, changes, length)
    jackknife = (_FOLDS - 1) * np.mean(effects[1 : 1 + _FOLDS] ** 2, 0)
    in_theory = np.mean(effects[1 + _FOLDS :] ** 2, 0)
    return effects[0], np.sqrt(np.maximum(in_theory, jackknife))


def _effects(model: Model, changes: np.ndarray, length: int) -> np.ndarray:
    """What changes of F and B do to the response, to first order."""
    drives = np.zeros((len(changes), len(model.support), length))
    channels, lags = np.nonzero(model.support)
    drives[:, channels, lags] = changes[:, model.order :]
    if model.order:
        by_poles = np.pad(changes[:, None, : model.order], ((0, 0), (0, 0), (1, 0)))
        drives -= scipy.signal.fftconvolve(by_poles, model.response(length)[None], axes=2)[..., :length]
    return through_poles(model.denominator, drives)
