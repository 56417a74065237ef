"""The regret bounds of the parameter-free learners, with their constants."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from .._backend import compiled, in_float64
from ..core._arrays import Values, as_numpy, as_positive, as_record
from ..domains._metrics import Diagonal
from ._geometry import Geometry
from ._parameter_free import ParameterFree, clip_gradient


def _size(value: Values, name: str) -> float:
    as_positive(value, name, or_zero=True)
    return float(as_numpy(value, name))


def coin_bound(length: Values, energy: Values, initial_wealth: Values = 1.0) -> float:
    """Bound the regret of a `CoinBettor`.

    Args:
        length: The size of the comparator.
        energy: The sum of the squared gradients.
        initial_wealth: The bettor's.

    Returns:
        The bound.
    """
    r = _size(length, "length")
    V = _size(energy, "energy")
    wealth = _size(initial_wealth, "initial_wealth")
    log = np.log(np.e + r * (7 + 4 * V) / wealth)
    return float(wealth + 2 * r * max(np.sqrt((3 + 3 * V) * log), 2 * log))


def ftrl_bound(length: Values, energy: Values) -> float:
    """Bound the regret of `VaryingNormFTRL`.

    Args:
        length: The comparator's norm in the last round, at most 1.
        energy: The sum of the squared dual norms of the gradients.

    Returns:
        The bound.
    """
    r = _size(length, "length")
    S = _size(energy, "energy")
    return float((r**2 * np.sqrt(1 + S) + np.sqrt(S)) / np.sqrt(2))


def reduction_bound(
    length: Values, energy: Values, initial_wealth: Values = 1.0, *, constrained: bool = False
) -> float:
    """Bound the regret of a bettor that picks the length and FTRL that picks the direction.

    Args:
        length: The comparator's norm in the last round, of any size.
        energy: The sum of the squared dual norms of the gradients.
        initial_wealth: The bettor's.
        constrained: Whether there is a domain, which doubles the bound.

    Returns:
        The bound.
    """
    r = _size(length, "length")
    S = _size(energy, "energy")
    return (1 + constrained) * (coin_bound(r, S, initial_wealth) + r * math.sqrt(2 * (1 + S)))


def energy_bound(geometry: str, gradients: Values) -> float:
    """Bound the sum of the squared dual norms of some gradients, in closed form.

    Args:
        geometry: "full", "adagrad", "diagonal" or "static".
        gradients: An array of shape (rounds, d), whose rows have length at most 1.

    Returns:
        The bound, for the `energy` of `reduction_bound`.
    """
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
    """Bound the regret of `parameter_free` on a given sequence.

    Args:
        geometry: The learner's.
        gradients: Those that it met, of shape (rounds, d).
        comparator: The fixed point to compete with, measured from the initial parameters.
        initial_wealth: The learner's.
        lipschitz: The learner's.
        constrained: Whether it had a domain.
        distance: A bound on how far any iterate was from the comparator, such as the domain's
            diameter. It pays for clipping, so it is needed unless no gradient passed `lipschitz`.

    Returns:
        The bound.
    """
    gradients = as_record(gradients, "gradients")
    comparator = as_numpy(comparator, "comparator").ravel()
    if len(comparator) != gradients.shape[1]:
        raise ValueError(
            f"comparator has {len(comparator)} entries, but gradients has shape {gradients.shape}"
        )
    learner = ParameterFree(geometry, initial_wealth=initial_wealth, lipschitz=lipschitz)
    scales, energy, length = in_float64(_replay, np.float64, learner, gradients, comparator)
    scales = np.asarray(scales)
    wealth = _size(initial_wealth, "initial_wealth")
    if not scales.any():
        return 0.0
    first = scales[scales > 0][0]
    clipped = scales[-1] - scales[0]
    if distance is None and clipped > 1e-6 * scales[-1]:
        raise ValueError(
            "distance is needed, since gradients were clipped: pass the domain's diameter"
        )
    # The bound is proportional to the scale, so working in its units keeps it within range.
    bound = first * reduction_bound(
        np.asarray(length) / first, energy, wealth, constrained=constrained
    )
    deposits = (1 + constrained) * wealth * (scales[-1] - first)
    return float(
        bound + deposits + clipped * (0 if distance is None else _size(distance, "distance"))
    )


@compiled
def _replay(
    learner: ParameterFree, gradients: Array, comparator: Array
) -> tuple[Array, Array, Float[Array, ""]]:
    """Every scale, the sum of squared dual norms, and the comparator's norm in the last round."""
    start = learner.init(comparator)
    geometry = learner.geometry

    def step(carry: PyTree, gradient: Array) -> tuple[PyTree, tuple[Array, Array]]:
        scale, norms, _ = carry
        metric = geometry.metric(norms)
        gradient, raised, shrink = clip_gradient(gradient, scale, metric)
        energy = jnp.sum(metric.whiten(gradient) ** 2)
        return (raised, geometry.update(norms, gradient, shrink), metric), (raised, energy)

    first = start.scale, start.norms, geometry.metric(start.norms)
    (_, _, metric), (scales, energies) = lax.scan(step, first, gradients)
    scales = jnp.concatenate([start.scale[None], scales])
    rooted = (
        jnp.sqrt(metric.weights) * comparator
        if isinstance(metric, Diagonal)
        else metric.root() @ comparator
    )
    return scales, energies.sum(), scales[-2] * jnp.linalg.norm(rooted)
