"""Telling from a cost and a model that the outputs, or the inputs, are in very different units.

Unequal weights alone may be a preference, and unequal gains alone a fact of the plant. Only where
the weights undo the gains are they taken for units.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._arrays import divide
from ..systems._response import Response
from ._features import Features

_LAGS = 256  # Of the response, from which the gains are read.
_NOTABLE = 16.0  # Units that all lie within this factor count as equal.


def units_of(
    response: Response, root: Float[Array, "p p"], features: Features
) -> Float[Array, "du channels"]:
    """The relative effect on the cost of each entry of a tap. `root` is that of its curvature."""
    du = response.direct.shape[1]
    dy = len(root) - du
    weights = jnp.sum(root**2, 0)
    gains = jnp.sum(response.markov(_LAGS)[:, :dy] ** 2, 0)
    equal_cost = divide(1.0, weights)  # The squared sizes at which all signals cost the same.
    per_output = _agreed(equal_cost[:dy], gains @ equal_cost[dy:])
    per_input = _agreed(weights[dy:], weights[:dy] @ gains)

    channels = [per_output] if features.reference is None else [per_output, per_output]
    if features.bias is not None:
        channels.append(jnp.ones(1, root.dtype))
    return jnp.outer(per_input, jnp.concatenate(channels))


def _agreed(first: Float[Array, " n"], second: Float[Array, " n"]) -> Float[Array, " n"]:
    """Relative sizes, as far as two estimates of their squares agree. A zero is no estimate."""
    known = (first > 0) & (second > 0)

    def centred(squares: Array) -> Array:
        logarithms = jnp.log(jnp.where(known, squares, 1)) / 2
        mean = logarithms.sum() / jnp.maximum(known.sum(dtype=first.dtype), 1)
        return jnp.where(known, logarithms - mean, 0)

    sizes = jnp.exp(jnp.median(jnp.stack([centred(first), centred(second), 0 * first]), 0))
    return jnp.where(sizes.max() > _NOTABLE * sizes.min(), sizes, 1)
