"""First-order learners: gradient descent that needs no tuning, and any optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Values, as_array, as_optional_positive, as_positive, cast, divide, expect, overrides
from .._compiled import precise
from .._primitives import WithDerivative
from .._status import StepInfo
from ..domains._domain import Domain
from ._learner import AffineLoss, Learner, Params, Rounds, info_of, unprojected_rounds


class GradientDescentState(NamedTuple):
    rounds: Int[Array, ""]
    peak: Float[Array, ""]


class GradientDescent(Learner):
    """Projected gradient descent with the step size `step_size` / (t + delay)^power in round t = 1, 2, ...

    With no `step_size` it is one over the largest curvature that an `AffineLoss` has had so far, which
    cannot overshoot at any scale of the signals.
    """

    step_size: Float[Array, ""] | None
    power: Float[Array, ""]
    delay: Float[Array, ""]

    def __init__(self, step_size: Values | None = None, *, power: Values = 0.5, delay: Values = 0.0) -> None:
        self.step_size = as_optional_positive(step_size, "step_size")
        self.power, self.delay = (
            as_positive(power, "power", or_zero=True),
            as_positive(delay, "delay", or_zero=True),
        )

    @property
    def self_tuning(self) -> bool:
        return self.step_size is None

    def init(self, params: Params) -> GradientDescentState:
        return GradientDescentState(jnp.int32(0), jnp.zeros((), params.dtype))

    @precise
    def update(self, state: Any, params: Params, loss: Any, domain: Domain) -> tuple[Params, Any, StepInfo]:
        path, state = self._unprojected(state, params, jax.tree.map(lambda leaf: leaf[None], loss))
        projection = domain.nearest(path[0])
        return projection.point, state, info_of(projection)

    @precise
    def update_many(self, state: Any, params: Params, losses: Any, domain: Domain) -> Rounds:
        if overrides(self, GradientDescent, "update"):
            return super().update_many(state, params, losses, domain)
        return unprojected_rounds(*self._unprojected(state, params, losses), domain)

    def _unprojected(self, state: GradientDescentState, params: Params, losses: Any) -> tuple[Array, Any]:
        own, count = cast(self, params.dtype), max((len(leaf) for leaf in jax.tree.leaves(losses)), default=1)
        rounds = state.rounds + jnp.arange(1, count + 1, dtype=jnp.int32)
        rates, peak = (rounds.astype(params.dtype) + own.delay) ** -own.power, state.peak
        if own.step_size is None:
            peaks = jnp.maximum(peak, lax.cummax(jax.vmap(_curvature)(losses)))
            rates, peak = divide(rates, peaks), peaks[-1]
        else:
            rates = rates * own.step_size

        # Under vmap, indexing here is much quicker than scanning over the losses, which would transpose them.
        def step(z: Array, index: Array) -> tuple[Array, Array]:
            loss = jax.tree.map(lambda leaf: leaf[index], losses)
            z = z - rates[index] * jax.grad(loss)(z.reshape(params.shape)).ravel()
            return z, z

        path = lax.scan(step, params.ravel(), jnp.arange(count))[1]
        return path.reshape(count, *params.shape), GradientDescentState(rounds[-1], peak)


def _curvature(loss: AffineLoss) -> Float[Array, ""]:
    present = jnp.sum(loss.whitened() ** 2)
    return loss.cost.spread() * (present if loss.energy is None else jnp.maximum(present, loss.energy.sum()))


class Optax(Learner):
    """An optax optimiser followed by a Euclidean projection.

    Pass the factory and its arguments, as in `Optax(optax.adam, learning_rate=0.01)`: real arguments then
    sweep without recompiling and take gradients. A finished transformation works too.
    """

    factory: Any = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)
    hyperparameters: dict[str, Array]

    def __init__(self, optimizer: Callable[..., Any] | optax.GradientTransformation, **arguments: Any) -> None:
        finished = isinstance(optimizer, optax.GradientTransformation)
        if not (finished or callable(optimizer)) or (finished and arguments):
            raise ValueError("optimizer must be an optax factory and its arguments, or a transformation alone")
        real = {name for name, value in arguments.items() if isinstance(value, float) or eqx.is_inexact_array(value)}
        self.factory = optimizer
        self.options = tuple((name, value) for name, value in arguments.items() if name not in real)
        self.hyperparameters = {name: as_array(arguments[name], name) for name in sorted(real)}

    def _transformation(self, dtype: jnp.dtype) -> Any:
        if isinstance(self.factory, optax.GradientTransformation):
            return self.factory
        return self.factory(**dict(self.options), **cast(self.hyperparameters, dtype))

    def init(self, params: Params) -> Any:
        return cast(jax.tree.map(jnp.asarray, self._transformation(params.dtype).init(params)), params.dtype)

    @precise
    def update(self, state: Any, params: Params, loss: Any, domain: Domain) -> tuple[Params, Any, StepInfo]:
        params, state = _step(jax.grad(loss)(params), self, state, params)
        projection = domain.nearest(params)
        return projection.point, state, info_of(projection)


def as_learner(learner: Any) -> Learner:
    if learner is None:
        return GradientDescent()
    if isinstance(learner, optax.GradientTransformation):
        return Optax(learner)
    expect(learner, Learner, "learner", "a learner such as SemiONS() or Optax(optax.adam, learning_rate=0.01)")
    return learner


def _plain_step(gradient: Params, learner: Optax, state: Any, params: Params) -> tuple[Params, Any]:
    change, state = learner._transformation(params.dtype).update(gradient, state, params)
    return cast((params + change, state), params.dtype)


_step = WithDerivative(_plain_step)


@_step.defjvp
def _step_rule(primals: Any, tangents: Any) -> Any:
    # Adam and its kin take the root of a sum of squared gradients, whose derivative at zero is infinite.
    # Taking the derivative just beside zero makes it finite and leaves the values alone.
    gradient, *rest = primals
    nudge = float(jnp.finfo(gradient.dtype).tiny) ** 0.35
    nudged = jnp.where(abs(gradient) < nudge, nudge, gradient)
    return _step(*primals), jax.jvp(_plain_step, (nudged, *rest), tangents)[1]
