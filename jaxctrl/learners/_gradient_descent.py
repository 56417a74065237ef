"""Projected gradient descent that needs no tuning."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from .._backend import cast, entry, precise
from ..core._arrays import Values, as_optional_positive, as_positive, divide, overrides
from ..core._linalg import Scalar, Vector
from ..core._status import StepInfo
from ..domains._domain import Domain
from ._learner import AffineLoss, Learner, Loss, Params, Updates, unprojected_updates


class GradientDescentState(NamedTuple):
    rounds: Int[Array, ""]
    peak: Scalar  # The largest curvature so far.


class GradientDescent(Learner[GradientDescentState]):
    """Projected gradient descent, with the step step_size / (t + delay)^power in round t = 1, 2,
    ...

    Args:
        step_size: By default it is one over the largest curvature that an `AffineLoss` has had so
            far, which cannot overshoot at any scale of the signals. Other losses need one.
        power: How fast the steps shrink.
        delay: Rounds added to the count.

    Examples:
        >>> learner = jc.GradientDescent(0.25)
        >>> z = jnp.ones(2)
        >>> z, state, info = learner.update(learner.init(z), z, lambda z: z @ z, jc.Unconstrained())
        >>> z.tolist()
        [0.5, 0.5]
    """

    step_size: Scalar | None
    power: Scalar
    delay: Scalar

    def __init__(
        self, step_size: Values | None = None, *, power: Values = 0.5, delay: Values = 0.0
    ) -> None:
        self.step_size = as_optional_positive(step_size, "step_size")
        self.power = as_positive(power, "power", or_zero=True)
        self.delay = as_positive(delay, "delay", or_zero=True)

    @property
    def self_tuning(self) -> bool:
        return self.step_size is None

    def init(self, params: Params) -> GradientDescentState:
        return GradientDescentState(jnp.int32(0), jnp.zeros((), params.dtype))

    @precise
    def update(
        self, state: GradientDescentState, params: Params, loss: Loss, domain: Domain
    ) -> tuple[Params, GradientDescentState, StepInfo]:
        rates, state = self._rates(state, 1, lambda: _curvature(loss)[None])
        projection = domain.nearest(params - rates[0] * jax.grad(loss)(params))
        return projection.point, state, projection.info

    @precise
    def update_many(
        self, state: GradientDescentState, params: Params, losses: PyTree, domain: Domain
    ) -> Updates:
        if overrides(self, GradientDescent, "update"):
            return super().update_many(state, params, losses, domain)
        count = len(jax.tree.leaves(losses)[0])
        rates, state = self._rates(state, count, lambda: jax.vmap(_curvature)(losses))

        # Under vmap, scanning over the losses would transpose them, which indexing does not.
        def step(z: Vector, index: Int[Array, ""]) -> tuple[Vector, Vector]:
            z = z - rates[index] * jax.grad(entry(losses, index))(z.reshape(params.shape)).ravel()
            return z, z

        _, path = lax.scan(step, params.ravel(), jnp.arange(count))
        return unprojected_updates(path.reshape(count, *params.shape), state, domain)

    def _rates(
        self, state: GradientDescentState, count: int, curvatures: Callable[[], Array]
    ) -> tuple[Float[Array, " rounds"], GradientDescentState]:
        dtype = state.peak.dtype
        own = cast(self, dtype)
        rounds = state.rounds + jnp.arange(1, count + 1, dtype=jnp.int32)
        schedule = (rounds.astype(dtype) + own.delay) ** -own.power
        if own.step_size is not None:
            return own.step_size * schedule, state._replace(rounds=rounds[-1])
        peaks = jnp.maximum(state.peak, lax.cummax(curvatures()))
        return divide(schedule, peaks), GradientDescentState(rounds[-1], peaks[-1])


def _curvature(loss: Loss) -> Scalar:
    if not isinstance(loss, AffineLoss):
        raise ValueError("step_size is needed, since loss is no AffineLoss with a known curvature")
    trace = jnp.sum(loss.whitened() ** 2)
    if loss.energy is not None:
        trace = jnp.maximum(trace, loss.energy.sum())
    return loss.cost.spread() * trace
