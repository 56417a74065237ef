"""Fitting a Box-Jenkins model of given structure to one output, by its prediction error.

The model is y = B(q) u / F(q) + offset + transient + e / D(q), with white e. Each record has its
own offset and transient, which are projected out. B may use any set of lags, so dead times, echoes
and long finite responses are all of this form.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.signal
from jaxtyping import Bool, Float

from ._regression import (
    RESOLUTION,
    Whitener,
    autoregression,
    delayed,
    orthonormal,
    solve,
    triangular,
)

NOISE_ORDER = 32
_LARGEST_POLE = 1 - 1e-6
_HUBER = 4.0  # Innovations beyond this many standard deviations count linearly.


class Record(NamedTuple):
    """Inputs without gaps, and one output in which NaN marks them."""

    u: Float[np.ndarray, "du steps"]
    y: Float[np.ndarray, " steps"]


class Model(NamedTuple):
    """B, the lags at which it may differ from zero, F and D."""

    numerator: Float[np.ndarray, "du lags"]
    support: Bool[np.ndarray, "du lags"]
    denominator: Float[np.ndarray, " _"]
    whitening: Float[np.ndarray, " _"]

    @property
    def order(self) -> int:
        return len(self.denominator) - 1

    @property
    def reach(self) -> int:
        """The longest lag of B. Before this step, y depends on inputs that were not recorded."""
        return int(np.flatnonzero(self.support.any(0)).max(initial=0))

    def on(self, support: Bool[np.ndarray, "du lags"]) -> "Model":
        return self._replace(numerator=self.numerator * support, support=support)

    def response(self, length: int) -> Float[np.ndarray, "du length"]:
        padded = np.pad(self.numerator, ((0, 0), (0, length)))[:, :length]
        return through_poles(self.denominator, padded)


def through_poles(denominator: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """Filter along the last axis by 1 / denominator."""
    if len(denominator) == 1:
        return signals
    # Decaying into subnormal numbers would slow all the arithmetic that follows.
    return np.asarray(scipy.signal.lfilter([1.0], denominator, signals + 1e-100))


def spread(values: Float[np.ndarray, " n"]) -> float:
    """The standard deviation of Gaussian values about zero, unmoved by a tenth of wild ones."""
    return float(np.quantile(abs(values), 0.8) / 1.2816) + RESOLUTION


class Run:
    """A model's free run along one record, from the first step whose inputs are all known."""

    def __init__(self, model: Model, record: Record):
        self.model = model
        self.u = record.u
        self.start = model.reach
        y = record.y[self.start :]
        self.missing = np.isnan(y)
        self.whitener = Whitener(model.whitening, self.missing)
        self.scored = ~self.missing & (np.arange(len(y)) >= self.whitener.order)

        taps = model.numerator[:, : self.start + 1]
        drive = sum(scipy.signal.convolve(*pair, "valid") for pair in zip(self.u, taps, strict=True))
        forced = through_poles(model.denominator, np.asarray(drive))
        ringing = through_poles(model.denominator, scipy.signal.unit_impulse(len(y)))
        free = np.vstack([np.ones(len(y)), delayed(ringing, model.order)[:-1]])
        miss = np.nan_to_num(y - forced)
        whitened = self.whitener(np.vstack([free, miss]))
        factor = triangular(whitened)
        loadings = solve(factor[:-1, :-1], factor[:-1, -1])

        self.whitened_free = whitened[:-1]
        self.output = forced + loadings[1:] @ free[1:]
        self.offset = loadings[0]
        self.disturbance = y - self.output - self.offset
        self.innovations = whitened[-1] - loadings @ whitened[:-1]

    def regression(
        self, limit: float, *, equation_error: bool = False
    ) -> Float[np.ndarray, "k steps"]:
        """The innovations' derivatives, negated, by D, F and B in turn; then the innovations.

        With `equation_error`, D is fixed and the measured output stands in for the model's, which
        makes a step that of Steiglitz and McBride. It needs no good starting point.
        """
        model = self.model
        disturbance = self.whitener.filled(self.disturbance)
        output = self.output + disturbance if equation_error else self.output
        by_poles = -delayed(through_poles(model.denominator, output), model.order)[1:]
        by_taps = [
            delayed(signal, self.start)[np.flatnonzero(lags), self.start :]
            for signal, lags in zip(
                through_poles(model.denominator, self.u), model.support, strict=True
            )
        ]
        by_noise = delayed(disturbance, 0 if equation_error else self.whitener.order)[1:]
        parts = [by_noise * self.scored, *map(self.whitener, [by_poles, *by_taps])]
        rows = np.vstack([*parts, self.innovations])
        weights = np.sqrt(limit / np.maximum(abs(self.innovations), limit))
        rows *= weights
        free = orthonormal(self.whitened_free * weights)
        rows -= (rows @ free.T) @ free
        return rows


class Fit:
    """A model with its runs along all the records that are long enough for it."""

    def __init__(self, model: Model, records: Sequence[Record]):
        self.model = model
        self.records = records
        self.used = [index for index, record in enumerate(records) if _rows(model, record)]
        self.runs = [Run(model, records[index]) for index in self.used]

    @cached_property
    def innovations(self) -> Float[np.ndarray, " n"]:
        return np.concatenate([run.innovations[run.scored] for run in self.runs])

    @cached_property
    def limit(self) -> float:
        """Where Huber's loss turns linear."""
        return _HUBER * max(spread(self.innovations), 0.1 * float(self.innovations.std()))

    @cached_property
    def ledger(self) -> Float[np.ndarray, "3 steps"]:
        """For every step of every record: whether it is scored, its innovation, its volume."""
        parts = [np.zeros((3, len(record.y))) for record in self.records]
        for index, run in zip(self.used, self.runs, strict=True):
            parts[index][:, run.start :] = run.scored, run.innovations, run.whitener.volume
            parts[index][0, : run.start + run.whitener.order] = -1
        for index in set(range(len(parts))) - set(self.used):
            parts[index][0] = -1
        return np.hstack(parts)

    def regression(self, *, equation_error: bool = False) -> Float[np.ndarray, "k steps"]:
        parts = [run.regression(self.limit, equation_error=equation_error) for run in self.runs]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def step(self, *, equation_error: bool = False) -> tuple[Float[np.ndarray, " k"], float]:
        """The Gauss-Newton step in F and B, and the fall in misfit that it promises."""
        size = self.model.order + int(self.model.support.sum())
        factor = triangular(self.regression(equation_error=equation_error))[-size - 1 :, -size - 1 :]
        explained = factor[:-1, -1]
        variance = factor[-1, -1] ** 2 / len(self.innovations) + RESOLUTION**2
        return solve(factor[:-1, :-1], explained), float(explained @ explained / variance)

    def moved(self, step: Float[np.ndarray, " k"]) -> "Fit":
        model = self.model
        numerator = model.numerator.copy()
        numerator[model.support] += step[model.order :]
        denominator = _stable(model.denominator + np.concatenate([[0], step[: model.order]]))
        return Fit(model._replace(numerator=numerator, denominator=denominator), self.records)

    def rewhitened(self, *, choose: bool = True) -> "Fit":
        """With D fitted to this model's disturbance; with `choose`, its order too."""
        most = NOISE_ORDER if choose else len(self.model.whitening) - 1
        most = min(most, min(len(run.disturbance) for run in self.runs) // 4)
        whitening = autoregression([run.disturbance for run in self.runs], most, choose=choose)
        if len(whitening) == len(self.model.whitening) == 1:
            return self
        return Fit(self.model._replace(whitening=whitening), self.records)

    def misfit_over(self, other: "Fit") -> float:
        """The excess in minus twice the log likelihood, on the steps that both models predict."""
        shared = (self.ledger[0] >= 0) & (other.ledger[0] >= 0)
        count = int((self.ledger[0, shared] > 0).sum())
        limit = max(self.limit, other.limit)

        def misfit(fit: Fit) -> float:
            _, innovations, volume = fit.ledger[:, shared]
            clipped = np.minimum(abs(innovations), limit)
            loss = clipped @ (2 * abs(innovations) - clipped)
            return count * np.log(loss + (count + 1) * RESOLUTION**2) + volume.sum()

        return float(misfit(self) - misfit(other))


def usable_steps(model: Model, records: Sequence[Record]) -> int:
    """How many measured outputs a model of this structure can be fitted to."""
    return sum(_rows(model, record) for record in records)


def _rows(model: Model, record: Record) -> int:
    measured = int(np.isfinite(record.y[model.reach :]).sum())
    return measured if measured >= 2 * model.order + 8 else 0


def _stable(denominator: np.ndarray) -> np.ndarray:
    poles = np.roots(denominator)
    sizes = abs(poles)
    if not (sizes > _LARGEST_POLE).any():
        return denominator
    outside = sizes > _LARGEST_POLE
    poles[outside] *= np.minimum(1 / sizes[outside], _LARGEST_POLE) / sizes[outside]
    return np.poly(poles).real


def started(model: Model, records: Sequence[Record], iterations: int) -> Fit:
    """A rough fit from a model that may be far off."""
    fit = Fit(model, records)
    for _ in range(iterations):
        step, promise = fit.step(equation_error=True)
        fit = fit.moved(step)
        if promise < 1:
            break
    return fit.rewhitened()


def refined(fit: Fit, iterations: int) -> Fit:
    """The nearest minimum of the prediction error, by Gauss-Newton steps."""
    for _ in range(iterations):
        step, promise = fit.step()
        if promise < 0.1:
            break
        for fraction in (1, 1 / 3, 1 / 10, 1 / 50):
            trial = fit.moved(fraction * step).rewhitened(choose=False)
            gain = fit.misfit_over(trial)
            if gain > 0:
                fit = trial
                break
        else:
            break
        if gain < 0.5:
            break
    return fit.rewhitened()
