"""The regret bounds of the parameter-free learners, with their constants."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._arrays import Values, as_numpy, as_positive, as_record
from .._compiled import compiled
from .._primitives import in_float64
from ..domains._metrics import Diagonal
from ._geometry import Geometry
from ._parameter_free import ParameterFree, clip_gradient


def _sizes(**values: Values) -> list[float]:
    return [
        float(as_numpy(value, name)) for name, value in values.items() if as_positive(value, name, or_zero=True).size
    ]


def coin_bound(length: Values, energy: Values, initial_wealth: Values = 1.0) -> float:
    """`CoinBettor`'s regret against a comparator of this size, where `energy` sums the squared gradients."""
    r, V, wealth = _sizes(length=length, energy=energy, initial_wealth=initial_wealth)
    log = np.log(np.e + r * (7 + 4 * V) / wealth)
    return float(wealth + 2 * r * max(np.sqrt((3 + 3 * V) * log), 2 * log))


def ftrl_bound(length: Values, energy: Values) -> float:
    """`VaryingNormFTRL`'s regret against a comparator whose last norm is `length`, at most 1.

    `energy` sums the squared dual norms of the gradients.
    """
    r, S = _sizes(length=length, energy=energy)
    return float((r**2 * np.sqrt(1 + S) + np.sqrt(S)) / np.sqrt(2))


def reduction_bound(
    length: Values, energy: Values, initial_wealth: Values = 1.0, *, constrained: bool = False
) -> float:
    """The regret of the two together against a comparator of any length. A constraint doubles it."""
    r, S = _sizes(length=length, energy=energy)
    return (1 + constrained) * (coin_bound(r, S, initial_wealth) + r * float(np.sqrt(2 * (1 + S))))


def energy_bound(geometry: str, gradients: Values) -> float:
    """A closed-form bound on `energy` for a named geometry, on gradients (rounds, d) of length at most 1."""
    gradients = as_record(gradients, "gradients")
    if np.linalg.norm(gradients, axis=1).max() > 1 + 1e-6:
        raise ValueError("gradients must have length at most 1: divide them by the largest")
    bounds = {
        "static": lambda: np.sum(gradients**2),
        "full": lambda: np.linalg.matrix_rank(gradients) * np.log(len(gradients) + 1),
        "adagrad": lambda: 2 * np.linalg.norm(gradients, "nuc"),
        "diagonal": lambda: 2 * np.linalg.norm(gradients, axis=0).sum(),
    }
    if geometry not in bounds:
        raise ValueError(f"geometry must be one of {list(bounds)}, but is {geometry!r}")
    return float(bounds[geometry]())


def parameter_free_bound(
    geometry: str | Geometry,
    gradients: Values,
    comparator: Values,
    *,
    initial_wealth: Values = 1.0,
    lipschitz: Values | None = None,
    constrained: bool = False,
    distance: Values | None = None,
) -> float:
    """A bound on the regret of `parameter_free` against `comparator`, measured from the initial parameters.

    `distance` bounds how far any iterate was from the comparator, such as the domain's diameter. It pays for
    clipping, so it is needed unless every one of the gradients (rounds, d) is within `lipschitz`.
    """
    gradients, comparator = as_record(gradients, "gradients"), as_numpy(comparator, "comparator").ravel()
    if len(comparator) != gradients.shape[1]:
        raise ValueError(f"comparator has {len(comparator)} entries, but gradients has shape {gradients.shape}")
    learner = ParameterFree(geometry, initial_wealth=initial_wealth, lipschitz=lipschitz)
    scales, energy, length = in_float64(_replay, np.float64, learner, gradients, comparator)
    scales, (wealth,) = np.asarray(scales), _sizes(initial_wealth=initial_wealth)
    if not scales.any():
        return 0.0
    first, clipped = scales[scales > 0][0], scales[-1] - scales[0]
    if distance is None and clipped > 1e-6 * scales[-1]:
        raise ValueError("distance is needed, since gradients were clipped: pass the domain's diameter")
    # The bound is proportional to the scale, so working in its units keeps it within range.
    bound = first * reduction_bound(np.asarray(length) / first, energy, wealth, constrained=constrained)
    deposits = (1 + constrained) * wealth * (scales[-1] - first)
    return float(bound + deposits + clipped * (0 if distance is None else _sizes(distance=distance)[0]))


@compiled
def _replay(learner: ParameterFree, gradients: Array, comparator: Array) -> tuple[Array, Array, Float[Array, ""]]:
    """Every scale, the sum of squared dual norms, and the comparator's norm in the last round."""
    start, geometry = learner.init(comparator), learner.geometry

    def step(carry: Any, gradient: Array) -> tuple[Any, tuple[Array, Array]]:
        scale, norms, _ = carry
        metric = geometry.metric(norms)
        gradient, raised, shrink = clip_gradient(gradient, scale, metric)
        return (raised, geometry.update(norms, gradient, shrink), metric), (
            raised,
            jnp.sum(metric.whiten(gradient) ** 2),
        )

    (_, _, metric), (scales, energies) = lax.scan(
        step, (start.scale, start.norms, geometry.metric(start.norms)), gradients
    )
    scales = jnp.concatenate([start.scale[None], scales])
    rooted = jnp.sqrt(metric.weights) * comparator if isinstance(metric, Diagonal) else metric.root() @ comparator
    return scales, energies.sum(), scales[-2] * jnp.linalg.norm(rooted)
