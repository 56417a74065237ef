"""Choosing the order and the lags of one output's model."""

from collections.abc import Iterator, Sequence

import numpy as np

from ._box_jenkins import Lags, Model, Record, Start
from ._criterion import FEW_TAPS, SIGNIFICANT, affordable, best_of, excess, price
from ._lags import Delays, evidence, likeliest_delays, unexplained
from ._prediction_error import Fit, refined, started
from ._regression import solve
from ._whitening import surprises

_ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LOW_ORDER = 4  # Up to here a fit is cheap, and its dead time is still in doubt.
_HIGH_ORDER = 8  # From here on, plain taps may do better than more poles.
_HOPELESS = 200.0  # An excess that the wrong start has, and more poles will not remove.
_MANY = 30  # Time constants in a record, past which its start hardly matters.
_SLOW_RATES = np.array([5, 40])  # Of the poles of a first guess, in decays per record.
_NEARBY = 32  # Lags: how far past its present dead time a model of order over 2 looks.


class Search:
    """Finds models for one output, with a numerator between lags 1 and `longest`."""

    def __init__(self, records: Sequence[Record], longest: int, most_poles: int) -> None:
        self.records = records
        self.longest = longest
        self.most_poles = min(most_poles, _ORDERS[-1])
        self.surprises = surprises([record.u for record in records])
        no_taps = np.zeros((len(records[0].u), longest + 1))
        blank = Model(no_taps, no_taps != 0, np.ones(1), np.ones(1), Start.UNKNOWN)
        self.blank = Fit(blank, records).rewhitened()

    def fits(self) -> list[Fit]:
        """The best model, and then all the others that were tried."""
        fits = self._from_any_state()
        fits += self._from_rest(best_of(fits))
        return [_pruned(best_of(fits)), *fits]

    def _from_any_state(self) -> list[Fit]:
        """Raise the order while that helps, and then add taps wherever a response is left."""
        compact = [self.blank]
        plain = None
        for fit in self._rising_orders(self.most_poles, Start.UNKNOWN):
            compact.append(fit)
            stalled = best_of(compact[1:]) not in compact[-2:]
            high = fit.model.order >= _HIGH_ORDER
            if stalled and (high or not self._unexplained(fit).any()):
                break
            if high:
                plain = plain or self._grown(self.blank)
                # A response with no short formula: more poles hardly close the gap to plain taps.
                if excess(fit, plain) > 8 * max(excess(compact[-2], fit), 0):
                    break
        best = best_of(compact)
        missing = self._unexplained(best)
        if not missing.any():
            return [*compact, plain] if plain else compact
        plain = plain or self._grown(self.blank)
        leaner = (best.model.support | missing).sum() < 0.7 * plain.model.support.sum()
        if leaner or self._unexplained(plain).any():
            return [*compact, plain, self._grown(best)]
        return [*compact, plain]

    def _from_rest(self, best: Fit) -> list[Fit]:
        """Models that need no initial state, which in a short record can mimic a slow response."""
        length = min(len(record.y) for record in self.records)
        quick = length > _MANY * best.model.time_constants.max(initial=1)
        if best.model.size > FEW_TAPS or (quick and best.free_run_miss < 0.5):
            return []
        fits = []
        begin_off = all((record.u[:, 0] == record.off).all() for record in self.records)
        for start in [Start.STEADY] if begin_off else [Start.STEADY, Start.OFF]:
            for fit in self._rising_orders(min(self.most_poles, _LOW_ORDER), start):
                fits.append(fit)
                if fit.model.order >= 2 and excess(fit, best) > _HOPELESS:
                    break
        return fits

    def _rising_orders(self, last: int, start: Start) -> Iterator[Fit]:
        """Models of rising order, each with a dead time per input and as many taps as poles."""
        significant = evidence(self.blank, self.surprises) > SIGNIFICANT
        delays = np.maximum(significant.argmax(1), 1)
        model = self.blank.model._replace(start=start)
        for order in [*(order for order in _ORDERS if order < last), last]:
            model = self._shaped(model, order, delays)
            if not affordable(model, self.records):
                return
            fit = self._at_best_delays(model)
            if order <= 2:
                fit = best_of([fit, self._at_best_delays(self._slow_guess(model))])
            model = fit.model
            delays = _delays(model)
            yield fit

    def _shaped(self, model: Model, order: int, delays: Delays) -> Model:
        past_delay = np.arange(self.longest + 1) - delays[:, None]
        model = model.on((past_delay >= 0) & (past_delay < order))
        return model._replace(denominator=np.pad(model.denominator, (0, order - model.order)))

    def _slow_guess(self, model: Model) -> Model:
        """A start for a response too gradual to show its dead time by correlation."""
        length = max(len(record.y) for record in self.records)
        poles = np.exp(-_SLOW_RATES[: model.order] / length)
        model = model._replace(numerator=0 * model.numerator, denominator=np.poly(poles))
        return self._with_likeliest_delays(Fit(model, self.records))

    def _at_best_delays(self, model: Model) -> Fit:
        fit = self._fitted(model)
        for _ in range(4 if model.order <= _LOW_ORDER else 1):
            proposed = self._with_likeliest_delays(fit)
            if (proposed.support == fit.model.support).all():
                break
            moved = self._fitted(proposed)
            if excess(moved, fit) > 0:
                break
            fit = moved
        return fit

    def _fitted(self, model: Model) -> Fit:
        guesses = [started(model, self.records, 3)]
        if len(model.whitening) > 1:
            # A model that is too simple leaves part of the response in its noise model.
            guesses.append(started(model.with_white_noise(), self.records, 5))
        return refined(best_of(guesses), 8 if model.order <= _HIGH_ORDER else 4)

    def _with_likeliest_delays(self, fit: Fit) -> Model:
        model = fit.model
        longest = self.longest if model.order <= 2 else min(self.longest, model.reach + _NEARBY)
        starts = range(1, longest - model.order + 2)
        if len(starts) < 2:
            return model
        moved = self._shaped(model, model.order, likeliest_delays(fit, starts, model.order))
        return moved if affordable(moved, self.records) else model

    def _unexplained(self, fit: Fit) -> Lags:
        return unexplained(fit, self.surprises)

    def _grown(self, fit: Fit) -> Fit:
        """With taps added wherever the input still tells of the miss."""
        for _ in range(6):
            model = fit.model.on(fit.model.support | self._unexplained(fit))
            if model.size == fit.model.size or not affordable(model, self.records):
                break
            wider = Fit(model.with_white_noise(), self.records)
            wider = wider.moved(wider.step()[0]).rewhitened()
            if wider.model.order or len(wider.model.whitening) > 1:
                wider = refined(wider, 2)
            if excess(wider, fit) > 0:
                break
            fit = wider
        return fit


def _delays(model: Model) -> Delays:
    return model.support.argmax(1)


def _pruned(fit: Fit) -> Fit:
    """Without the taps that are within two standard errors of zero, removed one by one."""
    model = fit.model
    places = np.argwhere(model.support)
    if not 1 < len(places) <= 4 * FEW_TAPS:
        return fit
    covariance_root = solve(fit.information()[0], np.eye(model.size))
    original = np.concatenate([model.denominator[1:], model.numerator[model.support]])
    values = original.copy()
    kept = np.ones(len(places), bool)
    while kept.sum() > 1:
        variances = (covariance_root**2).sum(1) + 1e-200
        chi_squares = np.where(kept, (values**2 / variances)[model.order :], np.inf)
        weakest = chi_squares.argmin()
        if chi_squares[weakest] > 4:
            break
        kept[weakest] = False
        # Condition the other coefficients on this one being zero.
        index = model.order + weakest
        direction = covariance_root[index] / np.linalg.norm(covariance_root[index])
        coupling = covariance_root @ direction
        values -= coupling * values[index] / coupling[index]
        covariance_root -= np.outer(coupling, direction)
    if kept.all():
        return fit
    support = model.support.copy()
    support[tuple(places[~kept].T)] = False
    lean = refined(Fit(fit.moved(values - original).model.on(support), fit.records), 8)
    return lean if lean.misfit_over(fit) < price(fit.records) * (~kept).sum() else fit
