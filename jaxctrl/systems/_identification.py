"""From recorded inputs and outputs to a response model with an error estimate."""

import equinox as eqx
import numpy as np
import scipy.signal
from jaxtyping import Array, Float

from ..core._arrays import Values, as_array, as_count, as_record
from ._identifiability import LEAST_ORDER, Experiment, check_frequencies, check_length
from ._plant import MAX_STATES, LinearSystem
from ._prediction_error import Fit
from ._records import Logs, as_logs
from ._structure import Search
from ._criterion import SIGNIFICANT, excess
from ._cleaning import fit_output
from ._whitening import surprises
from ._uncertainty import tap_errors

_MAX_ORDER = 512
_COVERAGE = 2.5  # Standard errors in `error`.
_FOLLOWED = 6  # Responses are followed this many times as far as the longest horizon.
_FEEDTHROUGH = 0.02  # Of y's spread. Any less is counted in `error` rather than refused.


class IdentifiedModel(eqx.Module):
    """y_t = sum_i markov[i] u_{t-i}, with markov[0] = 0. `drc_ons` takes it in place of a plant.

    Attributes:
        markov: The impulse response, of shape (taps, dy, du).
        error: An estimate of the sum over all lags of the norm of its error. A filter of radius
            under 1 / error keeps the loop stable.
    """

    markov: Float[Array, "taps dy du"]
    error: Float[Array, ""]

    @property
    def horizon(self) -> int:
        return len(self.markov) - 1

    def as_system(self) -> LinearSystem:
        """The same response as a plant whose state is the last `horizon` inputs."""
        taps, dy, du = self.markov.shape
        size = (taps - 1) * du
        dtype = self.markov.dtype
        C = self.markov[1:].swapaxes(0, 1).reshape(dy, size)
        return LinearSystem(np.eye(size, k=-du, dtype=dtype), np.eye(size, du, dtype=dtype), C)

    def predict(self, u: Values) -> Float[np.ndarray, "steps dy"]:
        """Run the model from rest.

        Args:
            u: Inputs, with time first.

        Returns:
            The outputs that they cause.
        """
        u = as_record(u, "u")
        du = self.markov.shape[2]
        if u.shape[1] != du:
            raise ValueError(f"u must have shape (steps, {du}), but has shape {u.shape}")
        return _convolve(np.asarray(self.markov, float), u)


def identify(
    u: Values, y: Values, *, order: int | None = None, horizon: int | None = None
) -> IdentifiedModel:
    """Estimate a stable plant's response from records in which u[t] first affects y[t + 1].

    Args:
        u: The inputs, with time first.
        y: The outputs, with time first.
        order: How many past inputs and outputs predict the next output. By default the data
            decide, up to 32.
        horizon: The longest lag to keep. The response ends sooner if it sinks into its own error.

    Returns:
        The model, with an estimate of its error.

    Examples:
        >>> u, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> model = jc.identify(u, y=0.5 * np.roll(u, 1) + 0.01 * noise)
        >>> round(model.markov[1].item(), 2)
        0.5
    """
    logs = as_logs(u, y)
    du = len(logs.u_scale)
    most = MAX_STATES // du
    horizon = as_count(most if horizon is None else horizon, "horizon", most=most)
    order = None if order is None else as_count(order, "order", most=_MAX_ORDER)
    check_length(logs.outputs, du, order or LEAST_ORDER)
    check_frequencies(logs.bridged, order or LEAST_ORDER)
    experiment = Experiment(logs.inputs, logs.outputs)
    experiment.check_excitation()
    first = int(experiment.feeds_back_at_once())
    DEBUG.append((first, round(experiment.fastest_growth(),4)))

    found = [_response(logs, channel, first, order) for channel in range(len(logs.y_scale))]
    taps, errors = np.transpose(found, (1, 3, 0, 2))
    _check_response(taps, errors, most)

    units = logs.y_scale[:, None] / logs.u_scale
    sizes = np.linalg.norm(taps * units, 2, (1, 2))
    error = _COVERAGE * np.linalg.norm(errors * units, 2, (1, 2)).sum()
    last = min(horizon, _last_lag(taps, errors))
    error += sizes[last + 1 :].sum()
    markov = as_array(taps[: last + 1] * units, "markov")
    # Rounding the taps to their dtype is an error too.
    error += np.finfo(markov.dtype).eps * sizes.sum()
    return IdentifiedModel(markov, as_array(error, "error"))


def _response(logs: Logs, channel: int, first: int, order: int | None) -> np.ndarray:
    """One output's taps and their typical errors. Lag 0 is tried too if `first` is 0."""
    most = MAX_STATES // len(logs.u_scale)
    longest = min(most, max(u.shape[1] for u in logs.inputs) // 2)
    best, *rivals = fit_output(logs.of_output(channel), first, longest, order)
    if best.model.support[:, 0].any():
        direct = best
        best, *rivals = Search(direct.records, 1, longest, order).fits()
        _check_feedthrough(direct, best, logs, channel)
        rivals.append(direct)
    length = _FOLLOWED * most
    return np.array([best.model.response(length), tap_errors(best, rivals, first, length)])


def _check_feedthrough(direct: Fit, causal: Fit, logs: Logs, channel: int) -> None:
    # An input that is predictable from its past lets later taps stand in for feedthrough.
    gains = direct.model.numerator[:, 0]
    unpredictable = np.concatenate([gains @ u for u in surprises([r.u for r in direct.records])]).std()
    if excess(causal, direct) > SIGNIFICANT and unpredictable > _FEEDTHROUGH:
        in_units = gains * logs.y_scale[channel] / logs.u_scale
        raise ValueError(
            f"y has direct feedthrough: channel {channel} responds to u in the same step, with "
            f"gains {np.array2string(in_units, precision=3)}. Subtract that from y, or delay y by "
            "a step, as in identify(u[1:], y[:-1])"
        )


def _check_response(taps: np.ndarray, errors: np.ndarray, most: int) -> None:
    if not taps.any():
        raise ValueError(
            "y shows no response to u above its noise: record more steps, or use larger inputs"
        )
    sizes = np.linalg.norm(taps, axis=(1, 2))
    if sizes[most + 1 :].sum() > sizes[: most + 1].sum():
        raise ValueError(
            f"the response of y to u does not decay within {most} steps. If the plant is unstable "
            "or integrates, stabilise it and record the extra input as u, or use drc_ons_unknown "
            "with a stabilising nominal controller. If it is only slow, sample it less often"
        )


def _last_lag(taps: np.ndarray, errors: np.ndarray) -> int:
    """Where to end the response, so that what is left out is small beside every entry's error."""
    tails = np.cumsum(abs(taps[::-1]), 0)[::-1]
    allowed = 0.1 * np.minimum(errors.sum(0), 0.1 * tails[0]) + 1e-9
    return max(int((tails > allowed).any((1, 2)).sum()) - 1, 1)

DEBUG=[]

def _convolve(taps: np.ndarray, u: np.ndarray) -> np.ndarray:
    return scipy.signal.fftconvolve(u[:, None], taps, axes=0)[: len(u)].sum(-1)
