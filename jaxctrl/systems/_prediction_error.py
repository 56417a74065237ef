"""Fitting a model of given structure to all the records, by its prediction error."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from ._box_jenkins import Model, Record, Run
from ._regression import RESOLUTION, Rows, Signal, solve, spread, stable, triangular
from ._whitening import NOISE_ORDER, autoregression

_HUBER = 4.0  # Innovations beyond this many standard deviations count linearly.
_STRAYING_WEIGHT = 20.0
_SLOWNESS_WEIGHT = 12.0
_GOOD_FREE_RUN = 0.1  # Of y's spread.
_WILD = 2.0  # Of y's spread. A miss counts for no more than this.
_SETTLED = 4096  # Steps.
_STEP_FRACTIONS = (1, 1 / 3, 1 / 10, 1 / 50)


class Fit:
    """A model with its runs along all the records that are long enough for it."""

    def __init__(self, model: Model, records: Sequence[Record]) -> None:
        self.model = model
        self.records = records
        self.used = [index for index, record in enumerate(records) if usable_steps(model, record)]
        self.runs = [Run(model, records[index]) for index in self.used]

    @cached_property
    def innovations(self) -> Signal:
        """Those of the measured steps."""
        return np.concatenate([run.innovations[run.measured] for run in self.runs])

    @cached_property
    def limit(self) -> float:
        """Where Huber's loss turns linear."""
        return _HUBER * max(spread(self.innovations), 0.1 * float(self.innovations.std()))

    @cached_property
    def variance(self) -> float:
        """That of the innovations, with the wild ones clipped."""
        return float(np.minimum(self.innovations**2, self.limit**2).mean()) + RESOLUTION**2

    @cached_property
    def free_run_miss(self) -> float:
        """The RMS of the disturbance, and of any transient that the inputs cannot account for."""
        miss = np.concatenate([run.disturbance[run.measured] for run in self.runs])
        square = np.minimum(miss**2, _WILD**2).mean()
        if self.model.unknown_states:
            output = np.concatenate([run.output for run in self.runs])
            square += np.mean((output - np.clip(output, *self._output_range())) ** 2)
        return float(np.sqrt(square))

    @property
    def straying(self) -> float:
        """The part of the misfit that is charged for a poor free run."""
        return float(_STRAYING_WEIGHT * np.log(self.free_run_miss**2 + _GOOD_FREE_RUN**2))

    @cached_property
    def _implausibility(self) -> float:
        """Two prior beliefs about an experiment, which matter only when its records are short.

        One step ahead, a slow response looks much like drift. So a model is favoured if its free
        run follows y, and if it settles within the records.
        """
        slowness = np.minimum(2 * self.model.time_constants / len(self._predicted), 32)
        return float(self.straying + _SLOWNESS_WEIGHT * np.log1p(slowness**2).sum())

    def _output_range(self) -> tuple[float, float]:
        """The least and the most output that inputs within their recorded range can cause."""
        inputs = np.hstack([record.u for record in self.records])
        extremes = np.array([inputs.min(1), inputs.max(1)])
        effects = extremes[:, :, None] * self.model.response(_SETTLED)
        return effects.min(0).sum(), effects.max(0).sum()

    def regression(self, *, equation_error: bool = False) -> Rows:
        """That of `Run`, over all the records."""
        parts = [run.regression(self.limit, equation_error=equation_error) for run in self.runs]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def information(self, *, equation_error: bool = False) -> tuple[Rows, Signal]:
        """The root R of the information on F and B, and R times the Gauss-Newton step."""
        kept = slice(-self.model.size - 1, None)
        factor = triangular(self.regression(equation_error=equation_error))[kept, kept]
        factor /= abs(factor[-1, -1]) / len(self.innovations) ** 0.5 + RESOLUTION
        return factor[:-1, :-1], factor[:-1, -1]

    def step(self, *, equation_error: bool = False) -> tuple[Signal, float]:
        """The Gauss-Newton step in F and B, and the fall in misfit that it promises."""
        root, explained = self.information(equation_error=equation_error)
        return solve(root, explained), float(explained @ explained)

    def moved(self, step: Signal) -> "Fit":
        model = self.model
        numerator = model.numerator.copy()
        numerator[model.support] += step[model.order :]
        denominator = stable(model.denominator + np.append(0, step[: model.order]))
        return Fit(model._replace(numerator=numerator, denominator=denominator), self.records)

    def rewhitened(self, *, choose: bool = True) -> "Fit":
        """With D fitted to this model's disturbance; with `choose`, its order too."""
        disturbances = [run.disturbance for run in self.runs]
        most = NOISE_ORDER if choose else len(self.model.whitening) - 1
        most = min(most, max(map(len, disturbances)) // 4)
        whitening = autoregression(disturbances, most, choose=choose)
        if len(whitening) == len(self.model.whitening) == 1:
            return self
        return Fit(self.model._replace(whitening=whitening), self.records)

    def misfit_over(self, other: "Fit") -> float:
        """The excess in minus twice the log posterior, on the steps that both models predict."""
        shared = self._predicted & other._predicted
        limit = max(self.limit, other.limit)
        return self._misfit(shared, limit) - other._misfit(shared, limit)

    def _misfit(self, shared: Bool[np.ndarray, " steps"], limit: float) -> float:
        measured, innovations, gap_volume = self._ledger
        count = measured[shared].sum() + 1
        clipped = np.minimum(abs(innovations), limit)
        losses = clipped * (2 * abs(innovations) - clipped)
        loss = losses[shared].sum() + count * RESOLUTION**2
        # A bad start must not go unpunished just because the other model skips it.
        allowance = 2 * loss / count * (measured[~shared].sum() + 2)
        loss += max(losses[~shared].sum() - allowance, 0)
        opening_volume = sum(run.whitener.opening_volume for run in self.runs)
        volume = gap_volume[shared].sum() + opening_volume
        return float(count * np.log(loss) + volume + self._implausibility)

    @cached_property
    def _predicted(self) -> Bool[np.ndarray, " steps"]:
        """For every step of every record, whether a run covers it."""
        parts = [np.zeros(len(record.y), bool) for record in self.records]
        for index in self.used:
            parts[index][self.model.skipped :] = True
        return np.concatenate(parts)

    @cached_property
    def _ledger(self) -> Float[np.ndarray, "3 steps"]:
        """For every step of every record: whether it was measured, its innovation, its volume."""
        parts = [(run.measured, run.innovations, run.whitener.gap_volume) for run in self.runs]
        ledger = np.zeros((3, len(self._predicted)))
        ledger[:, self._predicted] = np.hstack(parts)
        return ledger


def usable_steps(model: Model, record: Record) -> int:
    """How many of a record's measured outputs a model of this structure can be fitted to."""
    measured = int(np.isfinite(record.y[model.skipped :]).sum())
    free = model.unknown_states + len(record.background)
    return measured if measured >= 2 * free + 6 else 0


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
        trials = (fit.moved(part * step).rewhitened(choose=False) for part in _STEP_FRACTIONS)
        previous = fit
        fit = next((trial for trial in trials if previous.misfit_over(trial) > 0), previous)
        if previous.misfit_over(fit) < 0.5:
            break
    rewhitened = fit.rewhitened()
    # Least squares does not quite maximise the likelihood, so a new D can be worse.
    added = len(rewhitened.model.whitening) - len(fit.model.whitening)
    return rewhitened if fit.misfit_over(rewhitened) > 2 * added else fit
