"""Least-squares estimates of a response, with their uncertainty. Everything here jits and differentiates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arrays import divide, norm, safe_sqrt
from .._linalg import cholesky, identity_like, windows
from ._linear_controller import LinearController, input_response
from ._plant import LinearSystem

_DRAWS = 8  # Models drawn from the fit's sampling distribution, whose spread is the error estimate.


class Estimate(NamedTuple):
    """Markov parameters, and draws of what else the data would allow."""

    taps: Float[Array, "taps q du"]
    draws: Float[Array, "draws taps q du"]

    def errors(self, outputs: slice = slice(None)) -> Float[Array, " taps"]:
        """Each tap's standard error, in the Frobenius norm."""
        return norm((self.draws - self.taps[None])[:, :, outputs], (0, 2, 3)) / _DRAWS**0.5

    def trusted(self, horizon: int, outputs: slice) -> tuple[Float[Array, "horizon+1 q du"], Int[Array, ""]]:
        """The taps, zeroed from where those of `outputs` sink into their error, and the last lag kept."""
        # Mallows' criterion: keeping a tap adds its variance and removes its square, less that variance.
        risk = jnp.cumsum(2 * self.errors(outputs) ** 2 - jnp.sum(self.taps[:, outputs] ** 2, (1, 2)))
        last = jnp.argmin(jnp.nan_to_num(risk, nan=jnp.inf, neginf=jnp.inf)[: horizon + 1])
        return jnp.where((jnp.arange(horizon + 1) <= last)[:, None, None], self.taps[: horizon + 1], 0), last

    def error_up_to(self, last: Int[Array, ""], outputs: slice) -> Float[Array, ""]:
        """The expected sum over lags of the error's norm, if the taps end at `last`."""
        lags, sizes = jnp.arange(len(self.taps)), norm(self.taps[:, outputs], (1, 2))
        return jnp.where(lags <= last, self.errors(outputs), jnp.where(lags <= 2 * last + 1, sizes, 0)).sum()


def lagged(signal: Float[Array, "steps c"], lags: int) -> Float[Array, "steps-lags lags*c"]:
    """For each step from `lags` on, the values at the steps before it, newest first."""
    return windows(signal[: lags - 1], signal[lags - 1 : -1])[1].reshape(len(signal) - lags, -1)


def regress(
    regressors: Float[Array, "n k"], targets: Float[Array, "n q"], sizes: np.ndarray | None = None
) -> Float[Array, "1+draws k q"]:
    """The least-squares coefficients, then draws around them.

    Given `sizes`, only as many leading regressors are used as Akaike's criterion picks from among them.
    """
    n, k = regressors.shape
    eps = jnp.finfo(regressors.dtype).eps
    scales = divide(1.0, norm(regressors, 0))
    basis, to_basis = regressors * scales[None], jnp.diag(scales)
    # Two Cholesky passes are as accurate as QR. The shift leaves out directions that hold only round-off.
    for _ in range(2):
        gram = basis.T @ basis
        whiten = cholesky(gram + 4 * k * eps * identity_like(gram))[1].T
        basis, to_basis = basis @ whiten, to_basis @ whiten
    loadings = basis.T @ targets
    residual = jnp.sum((targets - basis @ loadings) ** 2, 0)
    used = jnp.ones(k, bool)
    if sizes is not None:
        dropped = (np.arange(k)[None] >= sizes[:, None]).astype(loadings.dtype)
        floor = (100 * eps) ** 2 * jnp.sum(targets**2, 0) + jnp.finfo(eps.dtype).tiny
        misfit = jnp.log((residual + floor)[None] + dropped @ loadings**2).sum(1)
        penalty = 2 * targets.shape[1] * sizes / (n - sizes - 1)
        used = jnp.asarray(dropped)[jnp.argmin(misfit + penalty.astype(misfit.dtype))] == 0
    noise = np.random.default_rng(0).standard_normal((1 + _DRAWS, *loadings.shape)).astype(loadings.dtype)
    noise[0] = 0
    spread = safe_sqrt(residual / (n - k))
    return to_basis @ jnp.where(used[None, :, None], loadings[None] + noise * spread[None, None], 0)


def fit_taps(inputs: Float[Array, "steps du"], outputs: Float[Array, "steps q"], horizon: int) -> Estimate:
    """The paper's estimate: outputs regressed on the last `horizon` inputs. Tap 0 is zero."""
    fits = regress(lagged(inputs, horizon), outputs[horizon:])
    taps = jnp.pad(fits.reshape(len(fits), horizon, inputs.shape[1], -1).mT, ((0, 0), (1, 0), (0, 0), (0, 0)))
    return Estimate(taps[0], taps[1:])


def fit_loop(
    u: Float[Array, "steps du"],
    y: Float[Array, "steps dy"],
    nominal: LinearController,
    orders: range,
    length: int,
) -> Estimate:
    """The nominal loop's response from uex to [y; u; omega] up to lag `length`, on an ARX model of the plant.

    Regressing on past outputs too keeps the model short for a slow plant, and whitens the disturbance.
    """
    (_, du), dy, order = u.shape, y.shape[1], orders[-1]
    past = lagged(jnp.concatenate([y, u], 1), order)
    sizes = 1 + (dy + du) * np.array(orders)
    fits = regress(jnp.concatenate([jnp.ones_like(past[:, :1]), past], 1), y[order:], sizes)

    def taps(fit: Array) -> Array:
        # The observer canonical form: block i of the state is what the past adds to y, i steps ahead.
        blocks = fit[1:].reshape(order, dy + du, dy).mT.reshape(order * dy, dy + du)
        shift = jnp.eye(order * dy, (order - 1) * dy, dtype=fit.dtype)
        A, C = jnp.concatenate([blocks[:, :dy], shift], 1), jnp.eye(dy, order * dy, dtype=fit.dtype)
        return input_response(LinearSystem(A, blocks[:, dy:], C), nominal).markov(length)

    responses = jax.vmap(taps)(fits)
    return Estimate(responses[0], responses[1:])
