"""The experiments that `identify` refuses, each by name."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ._criterion import SIGNIFICANT, affordable, best_of
from ._prediction_error import Fit, refined, started
from ._regression import Rows, solve, triangular
from ._whitening import surprises

LEAST_ORDER = 6
_SHORTEST_RECORD = 12
_MOST_ORDER = 16
_MOST_ROWS = 20_000
_ROWS_PER_COEFFICIENT = 4
_MOST_COEFFICIENTS = 512
_TIE = 4.0  # In Schwarz's criterion. A tie goes to feedthrough, which is then checked.
_FLOOR = 1e-7  # Of a channel's spread: what a float32 log cannot resolve.
_FEEDTHROUGH = 0.02  # Of y's spread. Any less is counted in `error` rather than refused.
_STABILISE = (
    "stabilise it and record the extra input as u, or use drc_ons_unknown with a stabilising "
    "nominal controller"
)

Windows = Float[np.ndarray, "_ _ _"]  # (lag, channel, stretch)


class Experiment:
    """What a joint autoregression of u and y says, before any model is fitted."""

    def __init__(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        self.dy = len(outputs[0])
        self.du = len(inputs[0])
        windows = _longest_windows([np.vstack(pair) for pair in zip(outputs, inputs, strict=True)])
        self.count = windows.shape[2]
        if self.count <= self.dy + self.du:
            raise ValueError("u and y have too many gaps: too few steps hold every channel")
        self.past = windows[1:]
        self.past_u = windows[1:, self.dy :]
        self.y = windows[:1, : self.dy]
        self.u = windows[:1, self.dy :]

    def check_excitation(self) -> None:
        """Refuse an input that is nothing but feedback."""
        novel = abs(np.diag(_factor(self.past_u, self.u))[-self.du :])
        novel_given_y = abs(np.diag(_factor(self.past, self.y, self.u))[-self.du :])
        if (novel_given_y + _FLOOR * self.count**0.5 < 1e-3 * novel).any():
            raise ValueError(
                "u is poorly exciting: it is a fixed feedback of y, so add an independent signal "
                "to it. (A y with direct feedthrough and no noise looks the same.)"
            )

    def check_stability(self, first_lag: int) -> None:
        """Refuse a plant whose regression on the past, and on u from `first_lag` on, diverges."""
        present = self.u[first_lag:]
        factor = _factor(self.past, present, self.y)
        root = factor[: -self.dy, : -self.dy]
        explained = factor[: -self.dy, -self.dy :]
        # Drift and tones have poles on the unit circle, which come out a little to either side.
        limit = 1.002 + 10 / self.count
        growth = self._largest_pole(solve(root, explained))
        if growth <= limit:
            return
        # Poor excitation leaves the poles in doubt, so the regressions nearby must agree.
        noise = factor[-self.dy :, -self.dy :] / self.count**0.5
        draws = np.random.default_rng(0).standard_normal((12, *explained.shape)) @ noise
        nearby = (self._largest_pole(solve(root, explained + draw)) for draw in draws)
        if all(abs(other - growth) < 0.5 * (growth - 1) for other in nearby):
            raise ValueError(
                f"the response of y to u does not decay: the plant is unstable, with a pole of "
                f"size {growth:.3f}. To control it, {_STABILISE}"
            )

    def feeds_back_at_once(self) -> bool:
        """Whether y[t] acts on u[t], rather than u[t] on y[t].

        With enough lags both accounts fit equally well, so the one that needs fewer is believed.
        """
        nothing = self.u[:0]
        u_first = min(_cost(self.u, nothing, past) for past in (self.past, self.past_u))
        u_first += _cost(self.y, self.u, self.past)
        y_first = _cost(self.y, nothing, self.past) + _cost(self.u, self.y, self.past)
        return y_first < u_first - _TIE

    def _largest_pole(self, coefficients: Rows) -> float:
        lags, width, _ = self.past.shape
        blocks = coefficients[: lags * width].reshape(lags, width, self.dy)
        on_y = blocks[:, : self.dy].reshape(lags * self.dy, self.dy)
        companion = np.hstack([on_y, np.eye(len(on_y))])[:, : len(on_y)]
        return float(abs(np.linalg.eigvals(companion)).max(initial=0))


def check_length(outputs: Sequence[Rows], du: int, least: int) -> None:
    """Refuse records with too few measured outputs for a model of the `least` order."""
    width = du + len(outputs[0])
    needed = least * (_ROWS_PER_COEFFICIENT * width + 1)
    measured = np.array([np.isfinite(y).sum(1) for y in outputs])
    steps = int((measured * (measured >= _SHORTEST_RECORD)).sum(0).min())
    if steps < needed:
        raise ValueError(
            f"u and y are too short: they have {steps} steps, but order {least} needs {needed}. "
            f"Gaps, and records of under {_SHORTEST_RECORD} steps, do not count"
        )


def check_frequencies(inputs: Sequence[Rows], least: int) -> None:
    """Refuse inputs whose last `least` values are linearly dependent."""
    du = len(inputs[0])
    rows = _windows(inputs, least).reshape(least * du, -1)
    novel = abs(np.diag(triangular(rows)))
    fresh = novel > 1e-4 * np.linalg.norm(rows, axis=1) + _FLOOR
    excited = int(np.cumprod(fresh).sum()) // du
    if excited < least:
        raise ValueError(
            f"u is poorly exciting: it supports a model of order {excited}, but order {least} is "
            "needed. Use inputs that are independent of each other and hold many frequencies, "
            "such as white noise"
        )


def check_feedthrough(best: Fit, channel: int, units: Float[np.ndarray, " du"]) -> None:
    """Refuse an output that a tap at lag 0 explains clearly better."""
    # Feedthrough of an input that seldom changes looks like outliers, so those are put back.
    records = [record._replace(y=record.logged) for record in best.records]
    support = best.model.support.copy()
    support[:, : 2 + best.model.order] = True
    model = best.model.on(support)
    if not model.order:
        # Feedthrough is noise to a causal model, and may have drowned the rest of the response.
        model = model._replace(denominator=np.array([1.0, 0.0]))
    if not affordable(model, records):
        return
    direct = Fit(model, records)
    if direct.step()[1] < SIGNIFICANT:
        return
    afresh = started(model.with_white_noise(), records, 5)
    direct = refined(best_of([direct, afresh]), 8)
    gains = direct.model.numerator[:, 0]
    # Later taps can stand in for the feedthrough of an input that its own past predicts.
    unpredictable = np.hstack(surprises([record.u for record in records]))
    if (gains @ unpredictable).std() < _FEEDTHROUGH:
        return
    support = support & (np.arange(support.shape[1]) > 0)
    causal = refined(Fit(model.on(support), records), 8)
    if causal.misfit_over(direct) > SIGNIFICANT + 2 * len(gains):
        raise ValueError(
            f"y has direct feedthrough: channel {channel} responds to u in the same step, with "
            f"gains {np.array2string(gains * units, precision=3)}. Subtract that from y, or delay "
            "y by a step, as in identify(u[1:], y[:-1]). (Feedback from y to u, with no "
            "independent signal added, can look the same.)"
        )


def check_response(taps: Float[np.ndarray, "taps dy du"], most: int) -> None:
    """Refuse a response that is absent, or that lies mostly beyond lag `most`."""
    if not taps.any():
        raise ValueError(
            "y shows no response to u above its noise: record more steps, or use larger inputs"
        )
    sizes = np.linalg.norm(taps, axis=(1, 2))
    if sizes[most + 1 :].sum() > sizes[: most + 1].sum():
        raise ValueError(
            f"the response of y to u does not decay within {most} steps. If the plant is unstable "
            f"or integrates, {_STABILISE}. If it is only slow, sample it less often"
        )


def _windows(records: Sequence[Rows], length: int) -> Windows:
    """Stretches without gaps, newest sample first, less each record's mean."""
    parts = [np.zeros((length, len(records[0]), 0))]
    stride = -(-sum(record.shape[1] for record in records) // _MOST_ROWS)
    for record in records:
        if record.shape[1] < length:
            continue
        view = np.lib.stride_tricks.sliding_window_view(record, length, 1)[:, ::stride, ::-1]
        unbroken = view[:, np.isfinite(view).all((0, 2))].transpose(2, 0, 1)
        if unbroken.size:
            parts.append(unbroken - unbroken.mean(2, keepdims=True))
    return np.concatenate(parts, 2)


def _longest_windows(records: Sequence[Rows]) -> Windows:
    """The longest windows of which the gaps leave enough."""
    width = len(records[0])
    order = min(_MOST_ORDER, _MOST_COEFFICIENTS // width)
    while True:
        windows = _windows(records, order + 1)
        if windows.shape[2] >= 2 * _ROWS_PER_COEFFICIENT * width * (order + 1) or order == 0:
            return windows
        order //= 2


def _factor(*blocks: Windows) -> Rows:
    rows = [block.reshape(block.shape[0] * block.shape[1], block.shape[2]) for block in blocks]
    return triangular(np.vstack(rows))


def _cost(target: Windows, present: Windows, past: Windows) -> float:
    """Schwarz's criterion for predicting the target, at the best number of lags."""
    _, channels, count = target.shape
    loadings = _factor(present, past, target)[:, -channels:]
    floor = count * _FLOOR**2 * np.eye(channels)
    costs = []
    for order in range(len(past) + 1):
        used = len(present) * present.shape[1] + order * past.shape[1]
        misfit = count * np.linalg.slogdet(loadings[used:].T @ loadings[used:] + floor)[1]
        costs.append(misfit + np.log(count + 1) * used * channels)
    return float(min(costs))
