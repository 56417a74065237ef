"""The losses that learners meet, and the interface that they share."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._compiled import precise
from .._lanes import rarely
from .._linalg import sum_taps
from .._stages import Stage, weigh
from .._status import Fault, StepInfo, fault_if
from ..domains._domain import Domain, Projection

Params = Float[Array, "*shape"]


class AffineLoss(eqx.Module):
    """params -> cost(offset + matrix @ params.ravel()).

    `energy`, if given, is what `energies` will come to once a delayed response has played out.
    """

    cost: Stage
    offset: Float[Array, " p"]
    matrix: Float[Array, "p d"]
    energy: Float[Array, " groups"] | None = None

    @precise
    def __call__(self, params: Params) -> Float[Array, ""]:
        return self.cost(self.offset + self.matrix @ params.ravel())

    def whitened(self) -> Float[Array, "p d"]:
        return weigh(self.cost.root, self.matrix)

    @precise
    def energies(self, rows: Float[Array, "p d"], taps: int) -> Float[Array, " groups"]:
        """The squared size of `rows`, summed over the parameters' first axis, which has length `taps`."""
        present = sum_taps(sum_taps(rows * rows).reshape(taps, -1))
        return present if self.energy is None else jnp.maximum(present, self.energy)


class Rounds(NamedTuple):
    """Several updates at once. They count only if `exact`; otherwise they must be made one at a time."""

    path: Float[Array, "rounds *shape"]  # The parameters after each round.
    state: Any
    info: StepInfo
    exact: Bool[Array, ""]


class Learner(eqx.Module):
    """An online learner. `loss` is a differentiable function of the parameters, such as an `AffineLoss`."""

    @property
    def self_tuning(self) -> bool:
        """Whether it sets its own pace. If the user sets it, a controller leaves the consequences alone."""
        return False

    @abc.abstractmethod
    def init(self, params: Params) -> Any:
        """The state before the first round."""

    @abc.abstractmethod
    def update(self, state: Any, params: Params, loss: Any, domain: Domain) -> tuple[Params, Any, StepInfo]:
        """The parameters for the next round, the new state, and a report."""

    @precise
    def update_many(self, state: Any, params: Params, losses: Any, domain: Domain) -> Rounds:
        """`update` for each of a stack of losses. Override it where there is a quicker way."""

        def step(carry: tuple[Params, Any], loss: Any) -> tuple[tuple[Params, Any], tuple[Params, StepInfo]]:
            params, state, info = self.update(carry[1], carry[0], loss, domain)
            return (params, state), (params, info)

        (_, state), (path, info) = lax.scan(step, (params, state), losses)
        return Rounds(path, state, info, jnp.bool_(True))


def unprojected_rounds(path: Array, state: Any, domain: Domain, interrupted: Array | bool = False) -> Rounds:
    """Rounds taken without projecting, which are exact if they never left the domain."""
    far = jnp.sum(path.reshape(len(path), -1) ** 2, 1).max() >= domain.inradius(path.shape[1:]) ** 2
    left = rarely(far, lambda: jax.vmap(domain.may_exclude)(path).any(), jnp.bool_(False))
    return Rounds(path, state, StepInfo.quiet(len(path)), ~(left | interrupted))


def info_of(projection: Projection) -> StepInfo:
    return StepInfo(fault_if(~projection.report.converged, Fault.PROJECTION_FAILED), projection.report.active)


def taps_of(params: Params) -> int:
    return len(params) if params.ndim else 1
