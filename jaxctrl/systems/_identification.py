"""From recorded inputs and outputs to a response model with an error estimate."""

import equinox as eqx
import numpy as np
import scipy.signal
from jaxtyping import Array, Float

from .._backend import compiled, in_float64
from ..core._arrays import Values, as_array, as_count, as_record
from ._estimation import fit_loop
from ._linear_controller import static_feedback
from ._plant import MAX_STATES, LinearSystem

_ORDER = 32
_LEAST_ORDER = 6
_ROWS_PER_COEFFICIENT = 4
_MAX_ENTRIES = 2**27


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
    u = as_record(u, "u")
    y = as_record(y, "y")
    for name, record in (("u", u), ("y", y)):
        if record.shape[1] > len(record):
            raise ValueError(
                f"{name} has shape {record.shape}, but time must be first: it looks transposed"
            )
    if len(u) != len(y):
        raise ValueError(
            f"u and y must have the same number of steps, but have {len(u)} and {len(y)}"
        )
    du = u.shape[1]
    dy = y.shape[1]
    longest = MAX_STATES // du
    horizon = as_count(min(longest, 1024) if horizon is None else horizon, "horizon", most=longest)
    orders = _orders(
        u, y, None if order is None else as_count(order, "order", most=MAX_STATES // (4 * dy))
    )

    # In units of each channel's spread, so that the cut does not depend on the user's units.
    u_scale = u.std(0)
    y_scale = np.where(y.std(0) > 0, y.std(0), 1)
    scaled = (u - u.mean(0)) / u_scale, (y - y.mean(0)) / y_scale
    taps, last, error = _best_fit(*scaled, orders, horizon)
    if last == 0:
        raise ValueError(
            "y shows no response to u above its noise: record more steps, or use larger inputs"
        )
    sizes = np.linalg.norm(taps, axis=(1, 2))
    if (
        last == horizon
        and horizon >= 64
        and sizes[-horizon // 4 :].sum() > 0.99 * sizes[: horizon // 4].sum()
    ):
        raise ValueError(
            "the response of y to u does not decay, so the plant is unstable or integrates: "
            "stabilise it and record the extra input as u, or use drc_ons_unknown with a "
            "stabilising nominal controller"
        )
    units = y_scale[:, None] / u_scale[None]
    return IdentifiedModel(
        as_array(taps[: last + 1] * units, "markov"), as_array(error * units.max(), "error")
    )


def _best_fit(u: np.ndarray, y: np.ndarray, orders: range, horizon: int) -> list[np.ndarray]:
    def fit(most: int) -> list[np.ndarray]:
        found = in_float64(_fit, np.float64, u, y, orders[-1], np.minimum(orders, most), horizon)
        return [np.asarray(part) for part in found]

    fits = [fit(orders[-1])]
    if fits[0][2] > 0.25 * np.linalg.norm(fits[0][0], axis=(1, 2)).sum():
        # An input with few frequencies leaves a high order free to do anything at the others. Take
        # the most certain of the models that, run freely, follow the record about as well as any.
        fits += [fit(most) for most in (4, 6, 8, 12, 16, 24) if most in orders]
    misses = np.array([(y - _convolve(taps, u))[len(y) // 2 :].std() for taps, _, _ in fits])
    return min(
        (fit for fit, miss in zip(fits, misses, strict=True) if miss <= 1.05 * misses.min()),
        key=lambda fit: fit[2],
    )


def _convolve(taps: np.ndarray, u: np.ndarray) -> np.ndarray:
    return scipy.signal.fftconvolve(u[:, None], taps, axes=0)[: len(u)].sum(-1)


@compiled
def _fit(
    u: Array, y: Array, order: int, choices: Array, horizon: int
) -> tuple[Array, Array, Array]:
    dy = y.shape[1]
    open_loop = static_feedback(np.zeros((u.shape[1], y.shape[1])))
    estimate = fit_loop(u, y, u, open_loop, order, choices, 2 * horizon)
    taps, last = estimate.trusted(horizon, slice(dy))
    return taps[:, :dy], last, estimate.error_up_to(last, slice(dy))


def _orders(u: np.ndarray, y: np.ndarray, order: int | None) -> range:
    """The model orders that the records are long and rich enough for."""
    steps, du = u.shape
    width = u.shape[1] + y.shape[1]
    per_lag = _ROWS_PER_COEFFICIENT * width + 1
    least = order or _LEAST_ORDER
    most = min(order or _ORDER, steps // per_lag)
    if most < least:
        raise ValueError(
            f"u and y are too short: they have {steps} steps, but order {least} needs "
            f"{least * per_lag}"
        )
    if steps * most * width > _MAX_ENTRIES:
        raise ValueError(
            f"u and y are too long: the limit at this order is {_MAX_ENTRIES // (most * width):,} "
            "steps"
        )

    def fresh(columns: np.ndarray) -> np.ndarray:
        """Whether each column holds more than a trace of what the ones before it do not."""
        centred = columns - columns.mean(0)
        novel = abs(np.diag(np.linalg.qr(centred, mode="r")))
        return novel > 1e-4 * np.linalg.norm(centred, axis=0) + 1e-12 * np.linalg.norm(
            columns, axis=0
        )

    history = np.lib.stride_tricks.sliding_window_view(u, most, 0).mT.reshape(-1, most * du)
    excited = int(np.cumprod(fresh(history)).sum()) // du
    if excited < least:
        raise ValueError(
            f"u is poorly exciting: it supports a model of order {excited}, but order {least} is "
            "needed. Use inputs that are independent of each other and hold many frequencies, "
            "such as white noise"
        )
    if not fresh(np.concatenate([y, u], 1))[-du:].all():
        raise ValueError(
            "u is poorly exciting: it is a fixed feedback of y, so add an independent signal to it"
        )
    return range(order or 1, excited + 1)
