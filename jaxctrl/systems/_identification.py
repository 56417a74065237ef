"""From recorded inputs and outputs to a response model with an error estimate."""

import equinox as eqx
import numpy as np
import scipy
from jaxtyping import Array, Float

from .._backend import is_traced
from ..core._arrays import Values, as_array, as_count, as_record
from ._cleaning import fit_output
from ._identifiability import (
    LEAST_ORDER,
    Experiment,
    check_feedthrough,
    check_frequencies,
    check_length,
    check_response,
)
from ._plant import MAX_STATES, LinearSystem
from ._realisation import SHORT, compact, delay_line
from ._records import as_logs
from ._uncertainty import tap_errors

_MAX_ORDER = 512
_COVERAGE = 2.5  # Standard errors in `error`.
# In longest horizons: how far taps are looked for, and how far responses are followed. A response
# that the model cannot keep must still count towards its error.
_SEARCHED = 4
_FOLLOWED = 6

Taps = Float[np.ndarray, "taps dy du"]


class IdentifiedModel(eqx.Module):
    """y_t = sum_i markov[i] u_{t-i}, with markov[0] = 0. `drc_ons` takes it in place of a plant.

    Attributes:
        markov: The impulse response, of shape (taps, dy, du).
        error: An estimate, on the high side, of the sum over all lags of the norm of its error. A
            filter of radius under 1 / error keeps the loop stable.
    """

    markov: Float[Array, "taps dy du"]
    error: Float[Array, ""]

    @property
    def horizon(self) -> int:
        """The longest lag."""
        return len(self.markov) - 1

    def as_system(self) -> LinearSystem:
        """Give the same response as a plant.

        Returns:
            A plant whose state is the last `horizon` inputs. If that takes over 128 states and far
            fewer give the same taps to 0.1%, a balanced plant with those, whose response dies away
            after `horizon` rather than stopping.
        """
        if self.horizon * self.markov.shape[2] > SHORT and not is_traced(self):
            matrices = compact(np.asarray(self.markov), float(self.error))
            if matrices is not None:
                return LinearSystem(*matrices)
        return LinearSystem(*delay_line(self.markov))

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
        taps = np.asarray(self.markov, float)
        return scipy.signal.fftconvolve(u[:, None], taps, axes=0)[: len(u)].sum(-1)


def identify(
    u: Values, y: Values, *, order: int | None = None, horizon: int | None = None
) -> IdentifiedModel:
    """Estimate a stable plant's response from records in which u[t] first affects y[t + 1].

    Dead times, offsets, initial states, tones and outliers in y are found from the data.

    Args:
        u: The inputs, with time first, or a list of such arrays for several records. NaN marks a
            gap.
        y: The outputs, likewise.
        order: The most poles that each output's response may have. The data decide how many, and
            never take over 32.
        horizon: The longest lag to keep, up to 2048 / du. The response ends sooner if it sinks into
            its own error. What is cut off counts towards the error.

    Returns:
        The model, with an estimate of its error.

    Raises:
        ValueError: If the records are too short or poorly excited, or show direct feedthrough, an
            unstable plant or no response.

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
    order = as_count(_MAX_ORDER if order is None else order, "order", most=_MAX_ORDER)
    check_length(logs.outputs, du, min(order, LEAST_ORDER))
    check_frequencies(logs.bridged, min(order, LEAST_ORDER))
    experiment = Experiment(logs.inputs, logs.outputs)
    experiment.check_excitation()
    # Under feedback, y[t] and u[t] are related whether or not the plant has feedthrough.
    first_lag = int(experiment.feeds_back_at_once())
    experiment.check_stability(first_lag)
    longest = min(_SEARCHED * most, max(record.shape[1] for record in logs.inputs) // 2)

    responses = []
    errors = []
    for channel in range(len(logs.y_scale)):
        best, *rivals = fit_output(logs.of_output(channel), longest, order)
        if first_lag == 0:
            check_feedthrough(best, channel, logs.units[channel])
        responses.append(best.model.response(_FOLLOWED * most).T)
        errors.append(tap_errors(best, rivals, first_lag, _FOLLOWED * most).T)
    taps = np.stack(responses, 1)
    check_response(taps, most)
    return _truncated(taps, np.stack(errors, 1), logs.units, horizon)


def _truncated(
    taps: Taps, errors: Taps, units: Float[np.ndarray, "dy du"], horizon: int
) -> IdentifiedModel:
    """The model in the user's units, with the taps that it leaves out counted as error."""
    last = min(horizon, _last_lag(taps, errors))
    markov = as_array(taps[: last + 1] * units, "markov")
    sizes = np.linalg.norm(taps * units, 2, (1, 2))
    uncertainty = _COVERAGE * np.linalg.norm(errors * units, 2, (1, 2)).sum()
    rounding = np.finfo(markov.dtype).eps * sizes.sum()
    error = uncertainty + sizes[last + 1 :].sum() + rounding
    return IdentifiedModel(markov, as_array(error, "error"))


def _last_lag(taps: Taps, errors: Taps) -> int:
    """Where to end the response, so that what is left out is small beside every entry's error."""
    tails = np.cumsum(abs(taps[::-1]), 0)[::-1]
    allowed = 0.1 * np.minimum(errors.sum(0), 0.05 * tails[0]) + 1e-9
    return max(int((tails > allowed).any((1, 2)).sum()) - 1, 1)
