"""A Box-Jenkins model of one output, and its free run along a record.

The model is y = B(q) u / F(q) + background + transient + e / D(q), with white e. The background is
an offset and any tones. Each record has its own background and transient, which are projected out.
B may use any set of lags, so dead times, echoes and long finite responses are all of this form.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float

from ._regression import (
    Polynomial,
    Rows,
    Signal,
    coefficients,
    delayed,
    orthonormal,
    through_poles,
)
from ._whitening import Whitener

Lags = Bool[np.ndarray, "du lags"]


class Start(Enum):
    """What the inputs were before each record."""

    UNKNOWN = "anything"
    STEADY = "at their first recorded values"
    OFF = "zero"


class Record(NamedTuple):
    """Inputs without gaps, and one output in which NaN marks them."""

    u: Float[np.ndarray, "du steps"]
    y: Float[np.ndarray, " steps"]
    logged: Float[np.ndarray, " steps"]  # y before any model has cast doubt on its samples.
    off: Float[np.ndarray, " du"]  # The user's u = 0, in the units of this u.
    background: Float[np.ndarray, "_ steps"]  # Signals that y may hold in any mixture.


class Model(NamedTuple):
    """B, the lags at which it may differ from zero, F, D, and how the records begin."""

    numerator: Float[np.ndarray, "du lags"]
    support: Lags
    denominator: Polynomial
    whitening: Polynomial
    start: Start

    @property
    def order(self) -> int:
        return len(self.denominator) - 1

    @property
    def size(self) -> int:
        """The number of coefficients in F and B."""
        return self.order + int(self.support.sum())

    @property
    def reach(self) -> int:
        """The longest lag of B."""
        return int(np.flatnonzero(self.support.any(0)).max(initial=0))

    @property
    def skipped(self) -> int:
        """How many of a record's first outputs depend, through B, on unknown inputs."""
        return self.reach if self.start is Start.UNKNOWN else 0

    @property
    def unknown_states(self) -> int:
        """The number of initial states to fit in each record."""
        return self.order if self.start is Start.UNKNOWN else 0

    @property
    def time_constants(self) -> Signal:
        """Those of the poles, in steps."""
        return 1 / np.maximum(1 - abs(np.roots(self.denominator)), 1e-6)

    def on(self, support: Lags) -> "Model":
        return self._replace(numerator=self.numerator * support, support=support)

    def with_white_noise(self) -> "Model":
        return self._replace(whitening=np.ones(1))

    def response(self, length: int) -> Float[np.ndarray, "du _"]:
        padded = np.pad(self.numerator, ((0, 0), (0, length)))[:, :length]
        return through_poles(self.denominator, padded)


class Run:
    """A model's free run along one record, from the first step whose inputs are all known.

    Attributes:
        u: The inputs, from `model.reach` steps before the run begins.
        forced: The response to them.
        output: That, with the transient.
        disturbance: What is left of y without that and the background. It is NaN in the gaps.
        innovations: The disturbance, whitened.
        whitened_free: The background's signals and then the transient's, whitened.
    """

    def __init__(self, model: Model, record: Record) -> None:
        self.model = model
        self.u = _known_inputs(model, record)
        y = record.y[model.skipped :]
        self.measured = np.isfinite(y)
        self.whitener = Whitener(model.whitening, ~self.measured)

        drive = np.zeros(len(y))
        for signal, taps in zip(self.u, model.numerator[:, : model.reach + 1], strict=True):
            drive += scipy.signal.convolve(signal, taps, "valid")
        self.forced = through_poles(model.denominator, drive)
        background = record.background[:, model.skipped :]
        transients = _transients(model, len(y))
        miss = np.where(self.measured, y - self.forced, 0)
        whitened = self.whitener(np.vstack([background, transients, miss]))
        loadings = coefficients(whitened)
        on_background, on_transients = np.split(loadings, [len(background)])

        self.output = self.forced + on_transients @ transients
        self.disturbance = y - self.output - on_background @ background
        self.whitened_free = whitened[:-1]
        self.innovations = whitened[-1] - loadings @ self.whitened_free

    def regression(self, limit: float, *, equation_error: bool = False) -> Rows:
        """The innovations' derivatives, negated, by D, F and B in turn; then the innovations.

        Steps whose innovation is past `limit` have less weight. With `equation_error`, D is fixed
        and the measured output stands in for the model's, which makes a step that of Steiglitz and
        McBride. It needs no good starting point.
        """
        model = self.model
        disturbance = self.whitener.filled(self.disturbance)
        output = self.output + disturbance if equation_error else self.output
        noise_order = 0 if equation_error else self.whitener.order
        by_noise = delayed(disturbance, noise_order)[1:] * self.measured
        by_noise[:, :noise_order] = 0
        by_poles = -delayed(through_poles(model.denominator, output), model.order)[1:]
        filtered = through_poles(model.denominator, self.u)
        by_taps = [
            delayed(signal, model.reach)[np.flatnonzero(lags), model.reach :]
            for signal, lags in zip(filtered, model.support, strict=True)
        ]
        rows = np.vstack([by_noise, *map(self.whitener, [by_poles, *by_taps]), self.innovations])
        weights = np.sqrt(limit / np.maximum(abs(self.innovations), limit))
        rows *= weights
        free = orthonormal(self.whitened_free * weights)
        rows -= (rows @ free.T) @ free
        return rows

    def on_record(self, values: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Values along this run, padded with zeros to line up with `u`."""
        padding = np.zeros((*values.shape[:-1], self.model.reach))
        return np.concatenate([padding, values], -1)


def _known_inputs(model: Model, record: Record) -> Rows:
    if model.start is Start.UNKNOWN:
        return record.u
    before = record.u[:, 0] if model.start is Start.STEADY else record.off
    return np.pad(record.u - before[:, None], ((0, 0), (model.reach, 0)))


def _transients(model: Model, length: int) -> Rows:
    """Orthogonal signals of unit mean square that span the responses to an initial state."""
    if not model.unknown_states:
        return np.zeros((0, length))
    ringing: Signal = through_poles(model.denominator, np.eye(1, length)[0])
    return np.sqrt(length) * orthonormal(delayed(ringing, model.order - 1).copy())
