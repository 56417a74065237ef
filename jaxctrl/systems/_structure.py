"""Choosing the order and the lags of one output's model, and which samples to disbelieve."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.ndimage
import scipy.special
from jaxtyping import Bool, Float

from ._outliers import without_outliers
from ._prediction_error import (
    NOISE_ORDER,
    Fit,
    Model,
    Record,
    refined,
    started,
    through_poles,
    usable_steps,
)
from ._regression import (
    RESOLUTION,
    autoregression,
    correlations,
    delayed,
    orthonormal,
    solve,
    triangular,
)

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_COEFFICIENTS = 2560
MAX_ENTRIES = 2**26  # Of one regression.
_FEW = 48  # Coefficients: beyond these, a numerator is a long response rather than a short formula.
SIGNIFICANT = 25.0  # A chi-square that chance does not reach in a few thousand lags.


def excess(fit: Fit, other: Fit) -> float:
    """How much worse the first model is than the second, counting both misfit and complexity."""
    return fit.misfit_over(other) + _complexity(fit) - _complexity(other)


def _price(records: Sequence[Record]) -> float:
    """What Schwarz's criterion charges for a parameter."""
    return float(np.log(sum(len(record.y) for record in records)))


def _complexity(fit: Fit) -> float:
    """Schwarz's penalty, but near Akaike's for the many small taps of a long response."""
    model = fit.model
    taps = int(model.support.sum())
    few = min(taps, _FEW)
    poles = model.order * (1 + len(fit.records))  # Each has an initial state in every record.
    late_starts = np.nonzero(model.support[:, 2:] & ~model.support[:, 1:-1])[1]
    places = 2 * np.log(2 + late_starts[:8]).sum()
    # Models are compared on the steps that both predict, so one must not win by skipping many.
    skipped = len(fit.records) * model.reach
    places += 0.5 * skipped**2 / sum(len(record.y) for record in fit.records)
    cheap = taps - few + len(model.whitening)
    return _price(fit.records) * (poles + few) + 2.5 * cheap + float(places)


def _best(fits: Sequence[Fit]) -> Fit:
    best = fits[0]
    for fit in fits[1:]:
        if excess(fit, best) < 0:
            best = fit
    return best


def widened(support: Bool[np.ndarray, "du lags"], by: int, first: int) -> Bool[np.ndarray, "du lags"]:
    """The lags within `by` of these, from lag `first` on."""
    wider = scipy.ndimage.maximum_filter1d(support, 2 * by + 1, mode="constant")
    wider[:, :first] = False
    return wider


def affordable(model: Model, records: Sequence[Record]) -> bool:
    """Whether there is data enough, and memory enough, to fit a model of this structure."""
    size = int(model.support.sum()) + model.order * (1 + len(records))
    steps = sum(len(record.y) for record in records)
    return (
        2 * size + 8 <= usable_steps(model, records)
        and size <= MAX_COEFFICIENTS
        and size * steps <= MAX_ENTRIES
    )


class Search:
    """Finds models for one output, with a numerator between lags `first` and `longest`."""

    def __init__(self, records: Sequence[Record], first: int, longest: int, order: int | None):
        self.records = records
        self.first = first
        self.lags = np.arange(longest + 1)
        self.order = order
        self.surprises = surprises(records)
        shape = (len(records[0].u), longest + 1)
        blank = Model(np.zeros(shape), np.zeros(shape, bool), np.ones(1), np.ones(1))
        self.blank = Fit(blank, records).rewhitened()

    def fits(self) -> list[Fit]:
        """The best model, and then all the others that were tried."""
        compact: list[Fit] = []
        long: list[Fit] = []
        for fit in self._rising_orders():
            compact.append(fit)
            if self.order is not None:
                continue
            stalled = _best(compact) not in compact[-2:]
            incomplete = self.unexplained(fit).any()
            if not long and (fit.model.order >= 8 or (stalled and incomplete)):
                long.append(self._grown(self.blank))
            if stalled and (fit.model.order >= 8 or not incomplete):
                break
            # A response with no short formula: more poles hardly close the gap to plain taps.
            if long and fit.model.order >= 8:
                if excess(fit, long[0]) > 8 * max(excess(compact[-2], fit), 0):
                    break
        if self.order is not None:
            return compact[-1:] or [self.blank]
        best = _best([self.blank, *compact])
        if self.unexplained(best).any():
            long = long or [self._grown(self.blank)]
            echoes = best.model.support | self.unexplained(best)
            if echoes.sum() < 0.7 * long[0].model.support.sum() or self.unexplained(long[0]).any():
                long.append(self._grown(best))
        fits = [self.blank, *compact, *long]
        best = self._pruned(_best(fits))
        return [best, *(fit for fit in fits if fit is not best)]

    def _rising_orders(self) -> Iterator[Fit]:
        """Models of rising order, each with a dead time per input and as many taps as poles."""
        significant = self.evidence(self.blank) > SIGNIFICANT
        delays = np.maximum(significant.argmax(1), self.first)
        last = self.order or ORDERS[-1]
        previous = self.blank
        for order in [*(order for order in ORDERS if order < last), last]:
            fit = self._fit_of_order(order, delays, previous)
            if fit is None:
                return
            for _ in range(4 if order <= 4 else 1):
                proposed = self._likeliest_delays(fit, delays)
                if (proposed == delays).all():
                    break
                moved = self._fit_of_order(order, proposed, fit)
                if moved is None or excess(moved, fit) > 0:
                    break
                fit = moved
                delays = proposed
            previous = fit
            yield fit

    def _width(self, order: int) -> int:
        return order + 1 - self.first

    def _fit_of_order(self, order: int, delays: np.ndarray, previous: Fit) -> Fit | None:
        offsets = self.lags - delays[:, None]
        model = previous.model.on((offsets >= 0) & (offsets < self._width(order)))
        model = model._replace(denominator=np.pad(model.denominator, (0, order - model.order)))
        if not affordable(model, self.records):
            return None
        starts = [started(model, self.records, 3)]
        if len(model.whitening) > 1:
            # A model that is too simple leaves part of the response in its noise model.
            starts.append(started(model._replace(whitening=np.ones(1)), self.records, 3))
        return refined(_best(starts), 8 if order <= 8 else 4)

    def _likeliest_delays(self, fit: Fit, delays: np.ndarray) -> np.ndarray:
        """For each input, where its taps would explain most, by the linearised fit."""
        model = fit.model
        width = self._width(model.order)
        longest = len(self.lags) - 1
        if model.order > 2:
            longest = min(longest, model.reach + 32)
        rows = fit.regression()
        owners = np.nonzero(model.support)[0]
        owners = np.concatenate([np.full(len(rows) - 1 - len(owners), -1), owners])
        edges = np.cumsum([0] + [len(run.scored) for run in fit.runs])
        delays = delays.copy()
        if width > longest - self.first:
            return delays
        windows = np.arange(self.first, longest - width + 2)[:, None] + np.arange(width)
        for channel in range(len(delays)):
            taps = model.numerator[channel, model.support[channel]]
            others = orthonormal(rows[:-1][owners != channel])
            target = rows[-1] + taps @ rows[:-1][owners == channel]
            target -= (others @ target) @ others
            products = np.zeros((longest + 1, width))
            overlaps = []
            shared = np.zeros((len(others) + 1, longest + 1))
            for run, begin, end in zip(fit.runs, edges, edges[1:], strict=False):
                signal = through_poles(model.denominator, run.u[channel])
                signal = np.convolve(signal, model.whitening)[: len(signal)]
                signal[: len(model.whitening) - 1] = 0
                known = np.vstack([target[begin:end], others[:, begin:end], orthonormal(run.whitened_free)])
                found = correlations(np.pad(known, ((0, 0), (run.start, 0))), signal, longest)
                shared += found[: len(shared)]
                overlaps.append(found[len(shared) :])
                scored = np.pad(run.scored, (run.start, 0)).astype(float)
                for gap, earlier in enumerate(delayed(signal, width - 1)):
                    products[:, gap] += correlations(scored[None], signal * earlier, longest)[0]
            overlap = np.vstack([shared[1:], *overlaps]).T[windows]
            nearer = np.minimum(windows[:, :, None], windows[:, None])
            gram = products[nearer, abs(windows[0, :, None] - windows[0])] - overlap @ overlap.mT
            gram += (1e-11 * products[:, 0].max() + RESOLUTION**2) * np.eye(width)
            along = shared[0][windows]
            gains = (along * np.linalg.solve(gram, along[..., None])[..., 0]).sum(1)
            gains[gains > 1.01 * target @ target] = 0
            left = np.maximum(target @ target - gains, 0) + len(target) * RESOLUTION**2
            costs = len(target) * np.log(left) + 2 * np.log(windows[:, 0] + 1)
            costs += 0.5 * (len(fit.records) * windows[:, 0]) ** 2 / len(target)
            delays[channel] = windows[np.argmin(costs), 0]
        return delays

    def evidence(self, fit: Fit) -> Float[np.ndarray, "du lags"]:
        """For each lag, a chi-square of one degree if the input there tells nothing of the miss."""
        longest = len(self.lags) - 1
        sums = np.zeros(fit.model.support.shape)
        variances = np.full(sums.shape, RESOLUTION**2)
        for index, run in zip(fit.used, fit.runs, strict=True):
            miss = np.pad(np.clip(run.innovations, -fit.limit, fit.limit), (run.start, 0))[None]
            scored = np.pad(run.scored, (run.start, 0))[None].astype(float)
            for channel, surprise in enumerate(self.surprises[index]):
                sums[channel] += correlations(miss, surprise, longest)[0]
                variances[channel] += abs(correlations(scored, surprise**2, longest)[0])
        variance = np.mean(np.minimum(fit.innovations**2, fit.limit**2)) + RESOLUTION**2
        return sums**2 / (variances * variance) * (self.lags >= self.first)

    def unexplained(self, fit: Fit) -> Bool[np.ndarray, "du lags"]:
        """The stretches of lags, short or long, at which the input still tells of the miss."""
        evidence = self.evidence(fit)
        found = np.zeros(evidence.shape, bool)
        for radius in (0, 4, 16, 64):
            width = 2 * radius + 1
            total = width * scipy.ndimage.uniform_filter1d(
                np.minimum(evidence, 2 * SIGNIFICANT if radius < 16 else 9), width, mode="constant"
            )
            chance = scipy.special.chdtri(width, 1e-6)
            found |= widened(total > chance, radius + 2, self.first)
        return found

    def _grown(self, fit: Fit) -> Fit:
        for _ in range(6):
            support = fit.model.support | self.unexplained(fit)
            model = fit.model.on(support)
            if (support == fit.model.support).all() or not affordable(model, self.records):
                break
            wider = Fit(model._replace(whitening=np.ones(1)), self.records)
            wider = wider.moved(wider.step()[0]).rewhitened()
            if wider.model.order or len(wider.model.whitening) > 1:
                wider = refined(wider, 2)
            if excess(wider, fit) > 0:
                break
            fit = wider
        return fit

    def _pruned(self, fit: Fit) -> Fit:
        """Without the taps that do not pay for themselves, removed one by one."""
        model = fit.model
        places = np.argwhere(model.support)
        if not 1 < len(places) <= 4 * _FEW:
            return fit
        size = model.order + len(places)
        factor = triangular(fit.regression())[-size - 1 :, -size - 1 :]
        variance = factor[-1, -1] ** 2 / len(fit.innovations) + RESOLUTION**2
        root = solve(factor[:-1, :-1], np.eye(size))
        values = np.concatenate([model.denominator[1:], model.numerator[model.support]])
        change = np.zeros(size)
        kept = np.ones(len(places), bool)
        while kept.sum() > 1:
            variances = variance * (root**2).sum(1) + 1e-300
            scores = np.where(kept, ((values + change) ** 2 / variances)[model.order :], np.inf)
            if scores.min() > 4:
                break
            kept[scores.argmin()] = False
            index = model.order + scores.argmin()
            direction = root[index] / np.linalg.norm(root[index])
            coupling = root @ direction
            change -= coupling * (values + change)[index] / coupling[index]
            root -= np.outer(coupling, direction)
        if kept.all():
            return fit
        support = model.support.copy()
        support[tuple(places[~kept].T)] = False
        lean = refined(Fit(fit.moved(change).model.on(support), self.records), 8)
        return lean if lean.misfit_over(fit) < _price(self.records) * (~kept).sum() else fit


def surprises(records: Sequence[Record]) -> list[np.ndarray]:
    """For each record, the part of each input that its own past does not predict."""
    found = [np.zeros(record.u.shape) for record in records]
    for channel in range(len(records[0].u)):
        signals = [record.u[channel] - record.u[channel].mean() for record in records]
        taps = autoregression(signals, NOISE_ORDER)
        for signal, surprise in zip(signals, found, strict=True):
            surprise[channel, len(taps) - 1 :] = np.convolve(signal, taps)[len(taps) - 1 : len(signal)]
    return found


def fit_output(records: Sequence[Record], first: int, longest: int, order: int | None) -> list[Fit]:
    """The best model of one output, and then its rivals, all fitted without the outliers."""
    fits = Search(records, first, longest, order).fits()
    for _ in range(2):
        records = without_outliers(fits[0], records)
        cleaner = Fit(fits[0].model, records).rewhitened()
        if cleaner.innovations.std() > 0.9 * fits[0].innovations.std():
            break
        fits = Search(records, first, longest, order).fits()
    return fits
