"""Least-squares estimates of a response, with their uncertainty.

Everything here jits and differentiates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from .._backend import cholesky, windows
from ..core._arrays import divide, norm, safe_sqrt
from ._linear_controller import LinearController, input_response
from ._plant import LinearSystem

_DRAWS = 8  # Models drawn from the fit's sampling distribution, whose spread is the error estimate.
_WINDOW_LOSS = 35 / 18  # The factor by which a Hann window raises the variance of a fit.


class Estimate(NamedTuple):
    """Markov parameters, and draws of what else the data would allow."""

    taps: Float[Array, "taps q du"]
    draws: Float[Array, "draws taps q du"]

    def errors(self, outputs: slice = slice(None)) -> Float[Array, " taps"]:
        """Each tap's standard error, in the Frobenius norm."""
        return norm((self.draws - self.taps[None])[:, :, outputs], (0, 2, 3)) / _DRAWS**0.5

    def trusted(
        self, horizon: int, outputs: slice
    ) -> tuple[Float[Array, "taps q du"], Int[Array, ""]]:
        """The taps, zeroed from where those of `outputs` sink into their error, and the last lag
        kept.
        """
        # Mallows' criterion: keeping a tap adds its variance and removes its square, less that
        # variance.
        risk = jnp.cumsum(
            2 * self.errors(outputs) ** 2 - jnp.sum(self.taps[:, outputs] ** 2, (1, 2))
        )
        last = jnp.argmin(jnp.nan_to_num(risk, nan=jnp.inf, neginf=jnp.inf)[: horizon + 1])
        return jnp.where(
            (jnp.arange(horizon + 1) <= last)[:, None, None], self.taps[: horizon + 1], 0
        ), last

    def decaying(self, outputs: slice) -> "Estimate":
        """For a response known to be stable: cut off from where a spurious unstable pole takes
        over.
        """
        energies = jnp.nan_to_num(
            jnp.sum(self.taps[:, outputs] ** 2, (1, 2)), nan=jnp.inf, posinf=jnp.inf
        )
        ahead = _neighbours(energies, 16).max(1).at[:16].set(jnp.inf)
        before = jnp.arange(len(energies)) <= jnp.argmin(ahead)
        # If it never decays, no part of it can be trusted.
        kept = (before & (ahead.min() < jnp.where(before, energies, 0).max()))[:, None, None]
        return Estimate(jnp.where(kept, self.taps, 0), jnp.where(kept[None], self.draws, 0))

    def error_up_to(self, last: Int[Array, ""], outputs: slice) -> Float[Array, ""]:
        """The expected sum over lags of the error's norm, if the taps end at `last`."""
        lags = jnp.arange(len(self.taps))
        sizes = norm(self.taps[:, outputs], (1, 2))
        return jnp.where(
            lags <= last, self.errors(outputs), jnp.where(lags <= 2 * last + 1, sizes, 0)
        ).sum()


def lagged(signal: Float[Array, "steps c"], lags: int) -> Float[Array, "rows columns"]:
    """For each step from `lags` on, the values at the steps before it, newest first."""
    return windows(signal[: lags - 1], signal[lags - 1 : -1])[1].reshape(len(signal) - lags, -1)


def regress(
    regressors: Float[Array, "n k"],
    targets: Float[Array, "n q"],
    sizes: Int[Array, " choices"] | None = None,
    inflation: float = 1.0,
) -> Float[Array, "fits k q"]:
    """The least-squares coefficients, then draws around them.

    Given `sizes`, only as many leading regressors are used as Akaike's criterion picks from among
    them. `inflation` multiplies the variance, for rows that are not independent.
    """
    n, k = regressors.shape
    eps = jnp.finfo(regressors.dtype).eps
    scales = divide(1.0, norm(regressors, 0))
    basis = regressors * scales[None]
    to_basis = jnp.eye(k, dtype=scales.dtype)
    # Two Cholesky passes are as accurate as QR. The ridge leaves out directions that hold only
    # round-off, as when there are more outputs than states; fitting those would put wild poles into
    # the model.
    for ridge in (4 * k * eps, 8 * eps):
        whiten = cholesky(basis.T @ basis + ridge * to_basis.T @ to_basis)[1].T
        basis = basis @ whiten
        to_basis = to_basis @ whiten
    to_basis = scales[:, None] * to_basis
    loadings = basis.T @ targets
    residual = jnp.sum((targets - basis @ loadings) ** 2, 0)
    used = jnp.ones(k, bool)
    if sizes is not None:
        dropped = (jnp.arange(k)[None] >= sizes[:, None]).astype(loadings.dtype)
        floor = (100 * eps) ** 2 * jnp.sum(targets**2, 0) + jnp.finfo(eps.dtype).tiny
        misfit = jnp.log((residual + floor)[None] + dropped @ loadings**2).sum(1)
        counts = sizes.astype(misfit.dtype)
        penalty = 2 * inflation * targets.shape[1] * counts / (n - counts - 1)
        used = dropped[jnp.argmin(misfit + penalty)] == 0
    noise = (
        np.random.default_rng(0)
        .standard_normal((1 + _DRAWS, *loadings.shape))
        .astype(loadings.dtype)
    )
    noise[0] = 0
    spread = safe_sqrt(inflation * residual / (n - k))
    return to_basis @ jnp.where(
        used[None, :, None], loadings[None] + (basis.T @ basis) @ noise * spread[None, None], 0
    )


def fit_taps(
    inputs: Float[Array, "steps du"], outputs: Float[Array, "steps q"], horizon: int
) -> Estimate:
    """The paper's estimate: outputs regressed on the last `horizon` inputs. Tap 0 is zero."""
    fits = regress(lagged(inputs, horizon), outputs[horizon:])
    taps = jnp.pad(
        fits.reshape(len(fits), horizon, inputs.shape[1], -1).mT, ((0, 0), (1, 0), (0, 0), (0, 0))
    )
    return Estimate(taps[0], taps[1:])


def _without_tones(
    rows: Float[Array, "n k"], y: Float[Array, "n dy"], probe: Float[Array, "n du"]
) -> Array:
    """A regression's rows in the frequency domain, less the bins where y has a tone that the probe
    lacks.

    Left in, a tonal disturbance draws poles to the unit circle, and spoils the model just where it
    is needed.
    """
    window = np.hanning(len(rows) + 1)[:-1, None].astype(rows.dtype)
    spectrum = lambda signal: jnp.fft.rfft(window * signal, axis=0)

    def prominence(signal: Array) -> Array:
        power = abs(spectrum(lax.stop_gradient(signal))) ** 2
        return divide(power, _median(_neighbours(power, 16))).max(1)

    tones = prominence(y) > 8 * jnp.maximum(_neighbours(prominence(probe), 1).max(1), 1)
    # A constant offset fills the first two bins.
    kept = ~_neighbours(tones, 3).any(1) & (jnp.arange(len(tones)) > 1)
    bins = jnp.where(kept[:, None], spectrum(rows), 0)
    return jnp.concatenate([bins.real, bins.imag])


def _median(windows: Float[Array, "n width c"]) -> Float[Array, "n c"]:
    """Of an odd number of values. For so few, counting is quicker than sorting."""
    values = jnp.moveaxis(windows, 1, 0)
    no_larger = sum((value[None] <= values).astype(jnp.int32) for value in values)
    return jnp.where(no_larger > len(values) // 2, values, jnp.inf).min(0)


def _neighbours(values: Shaped[Array, "n ..."], radius: int) -> Shaped[Array, "n width ..."]:
    return values[
        np.clip(
            abs(np.arange(len(values))[:, None] + np.arange(-radius, radius + 1)),
            0,
            len(values) - 1,
        )
    ]


def fit_loop(
    u: Float[Array, "steps du"],
    y: Float[Array, "steps dy"],
    probe: Float[Array, "steps du"],
    nominal: LinearController,
    order: int,
    choices: Array,
    length: int,
) -> Estimate:
    """The nominal loop's response from uex to [y; u; omega] up to lag `length`, on an ARX model of
    the plant.

    Regressing on past outputs too keeps the model short for a slow plant, and whitens the
    disturbance. Its order is the best of `choices`, which are at most `order`. `probe` is the part
    of u that is not feedback.
    """
    du = u.shape[1]
    dy = y.shape[1]
    rows = jnp.concatenate([y[order:], lagged(jnp.concatenate([y, u], 1), order)], 1)
    rows = _without_tones(rows, y[order:], probe[order:])
    fits = regress(rows[:, dy:], rows[:, :dy], (dy + du) * choices, _WINDOW_LOSS)

    def taps(fit: Array) -> Array:
        # The observer canonical form: block i of the state is what the past adds to y, i steps
        # ahead.
        blocks = fit.reshape(order, dy + du, dy).mT.reshape(order * dy, dy + du)
        shift = jnp.eye(order * dy, (order - 1) * dy, dtype=fit.dtype)
        A = jnp.concatenate([blocks[:, :dy], shift], 1)
        C = jnp.eye(dy, order * dy, dtype=fit.dtype)
        return input_response(LinearSystem(A, blocks[:, dy:], C), nominal).markov(length)

    responses = jax.vmap(taps)(fits)
    return Estimate(responses[0], responses[1:])
