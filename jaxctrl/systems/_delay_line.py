"""The dynamics of a plant that is given by its impulse response, without their matrix."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ..core._arrays import Values, as_array, as_count, as_numpy, known

MAX_TAPS = 2**16


class Shift(eqx.Module):
    """The matrix that moves every entry of a vector up by `step` places."""

    size: int = eqx.field(static=True)
    step: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    def __matmul__(self, x: Float[Array, "size ..."]) -> Float[Array, "size ..."]:
        return jnp.concatenate([x[self.step :], jnp.zeros_like(x[: self.step])])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.eye(self.size, k=self.step, dtype=dtype)


def later_taps(taps: Values, delay: int) -> Values:
    """The delayed response from lag 1 on, of shape (lags, outputs, inputs), with all its digits."""
    delay = as_count(delay, "delay", least=0, most=MAX_TAPS)
    checked = as_array(taps, "taps")
    is_known = known(checked) is not None
    taps = as_numpy(taps, "taps") if is_known else checked
    if taps.ndim not in (1, 3) or taps.size == 0:
        raise ValueError(
            f"taps must have shape (lags,) or (lags, outputs, inputs), but has shape {taps.shape}"
        )
    taps = taps.reshape(-1, 1, 1) if taps.ndim == 1 else taps
    if is_known and not delay and taps[0].any():
        raise ValueError(
            f"taps has direct feedthrough (a first entry of size {abs(taps[0]).max():.3g}), but y "
            "must not depend on the same step's u: pass delay=1, or zero it if it is round-off"
        )
    lags = len(taps) + delay - 1
    if not lags:
        raise ValueError("taps has no entry after its first, so u would never reach y")
    as_count(lags * taps.shape[1], "the number of delayed taps times outputs", most=MAX_TAPS)
    if delay:
        return (np if is_known else jnp).pad(taps, ((delay - 1, 0), (0, 0), (0, 0)))
    # Traced feedthrough cannot be refused, so it ends the run with a fault.
    return taps[1:] if is_known else jnp.where(taps[0].any(), jnp.nan, taps[1:])
