"""What a joint autoregression of u and y says about the experiment, before any model is fitted."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ._regression import solve, triangular

LEAST_ORDER = 6
_MOST_ORDER = 16
_MOST_ROWS = 20_000
_ROWS_PER_COEFFICIENT = 4
_MOST_COEFFICIENTS = 512
_FLOOR = 1e-7  # Of a channel's spread: what a float32 log cannot resolve.


class Experiment:
    """The records' unbroken stretches, of as many lags as the gaps and the length allow."""

    def __init__(
        self,
        inputs: Sequence[Float[np.ndarray, "du _"]],
        outputs: Sequence[Float[np.ndarray, "dy _"]],
    ):
        self.dy = len(outputs[0])
        self.du = len(inputs[0])
        self.windows = _stretches([np.vstack(pair) for pair in zip(outputs, inputs, strict=True)])
        self.order = len(self.windows) - 1
        self.y = self.windows[:, : self.dy]
        self.u = self.windows[:, self.dy :]

    def check_excitation(self) -> None:
        """Refuse an input that is nothing but feedback."""
        alone = np.diag(_factor(self.u[1:], self.u[:1]))[-self.du :]
        given_y = np.diag(_factor(self.windows[1:], self.y[:1], self.u[:1]))[-self.du :]
        if (abs(given_y) + _FLOOR * self.u.shape[2] ** 0.5 < 1e-3 * abs(alone)).any():
            raise ValueError(
                "u is poorly exciting: it is a fixed feedback of y, so add an independent signal "
                "to it. (A y with direct feedthrough and no noise looks the same.)"
            )

    def feeds_back_at_once(self) -> bool:
        """Whether y[t] acts on u[t], rather than u[t] on y[t].

        With enough lags both accounts fit equally well, so the one that needs fewer is believed.
        """
        past = self.windows[1:]
        nothing = self.u[:0]
        u_first = min(_cost(self.u[0], nothing, lags) for lags in (past, self.u[1:]))
        u_first += _cost(self.y[0], self.u[:1], past)
        y_first = _cost(self.y[0], nothing, past) + _cost(self.u[0], self.y[:1], past)
        return y_first < u_first

    def fastest_growth(self) -> float:
        """The size of the largest pole of y's autoregression on the past of y and u."""
        if not self.order:
            return 0.0
        factor = _factor(self.windows[1:], self.y[:1])
        blocks = solve(factor[: -self.dy, : -self.dy], factor[: -self.dy, -self.dy :])
        on_y = blocks.reshape(self.order, -1, self.dy)[:, : self.dy].reshape(-1, self.dy)
        companion = np.hstack([on_y, np.eye(len(on_y), len(on_y) - self.dy)])
        return float(abs(np.linalg.eigvals(companion)).max())


def check_frequencies(inputs: Sequence[Float[np.ndarray, "du _"]], least: int) -> None:
    """Refuse inputs whose last `least` values are linearly dependent."""
    rows = _windows(inputs, least)
    rows = rows.reshape(-1, rows.shape[2])
    novel = abs(np.diag(triangular(rows)))
    fresh = novel > 1e-4 * np.linalg.norm(rows, axis=1) + _FLOOR
    excited = int(np.cumprod(fresh).sum()) // len(inputs[0])
    if excited < least:
        raise ValueError(
            f"u is poorly exciting: it supports a model of order {excited}, but order {least} is "
            "needed. Use inputs that are independent of each other and hold many frequencies, "
            "such as white noise"
        )


def check_length(outputs: Sequence[Float[np.ndarray, "dy _"]], du: int, least: int) -> None:
    """Refuse records with too few measured outputs for a model of the `least` order."""
    width = du + len(outputs[0])
    needed = least * (_ROWS_PER_COEFFICIENT * width + 1)
    steps = int(np.isfinite(np.hstack(outputs)).sum(1).min())
    if steps < needed:
        raise ValueError(
            f"u and y are too short: they have {steps} steps, but order {least} needs {needed}"
        )


def _windows(records: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Stretches without gaps, as (lag, channel, stretch), less each record's mean."""
    parts = [np.zeros((length, len(records[0]), 0))]
    stride = -(-sum(record.shape[1] for record in records) // _MOST_ROWS)
    for record in records:
        if record.shape[1] >= length:
            view = np.lib.stride_tricks.sliding_window_view(record, length, 1)[:, ::stride, ::-1]
            whole = view[:, np.isfinite(view).all((0, 2))].transpose(2, 0, 1)
            parts += [whole - whole.mean(2, keepdims=True)] if whole.size else []
    return np.concatenate(parts, 2)


def _stretches(records: Sequence[np.ndarray]) -> np.ndarray:
    """The longest windows of which the gaps leave enough."""
    width = len(records[0])
    order = min(_MOST_ORDER, _MOST_COEFFICIENTS // width)
    while True:
        windows = _windows(records, order + 1)
        if windows.shape[2] >= 2 * _ROWS_PER_COEFFICIENT * width * (order + 1) or order == 0:
            return windows
        order //= 2


def _factor(*blocks: np.ndarray) -> np.ndarray:
    rows = [block.reshape(block.shape[0] * block.shape[1], block.shape[2]) for block in blocks]
    return triangular(np.vstack(rows))


def _cost(target: np.ndarray, present: np.ndarray, past: np.ndarray) -> float:
    """Schwarz's criterion for predicting the target, at the best number of lags."""
    channels, count = target.shape
    loadings = _factor(present, past, target[None])[:, -channels:]
    costs = []
    for order in range(len(past) + 1):
        used = len(present) * present.shape[1] + order * past.shape[1]
        covariance = loadings[used:].T @ loadings[used:] + count * _FLOOR**2 * np.eye(channels)
        costs.append(count * np.linalg.slogdet(covariance)[1] + np.log(count + 1) * used * channels)
    return float(min(costs))
