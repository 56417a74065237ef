"""Parameter-free learning with varying norms (Cutkosky 2020): a bettor picks the length, FTRL the
direction.

Everything is held in units of `scale`, the largest gradient so far, so no state depends on the
losses' units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from .._backend import cast, compiled, precise
from ..core._arrays import Values, as_optional_positive, as_positive, divide, expect, norm
from ..core._linalg import Scalar, Vector
from ..core._status import StepInfo
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import Metric
from ._coin import CoinBettor
from ._geometry import Geometry, as_geometry
from ._learner import Learner, Loss, Params


class VaryingNormFTRL(NamedTuple):
    """Follow the regularised leader on the unit ball of a norm that grows (the paper's Lemma 3).

    Attributes:
        total: The sum of the gradients.
        energy: The sum of their squared dual norms.
    """

    total: Vector
    energy: Scalar

    @staticmethod
    def start(like: Vector) -> "VaryingNormFTRL":
        """The learner before its first round.

        Args:
            like: A vector of the gradients' size and dtype.

        Returns:
            A learner that plays zero.
        """
        return VaryingNormFTRL(jnp.zeros_like(like), jnp.zeros((), like.dtype))

    def update(self, gradient: Vector, metric: Metric) -> "VaryingNormFTRL":
        """Take in a gradient.

        Args:
            gradient: Of dual norm at most 1.
            metric: The `Diagonal` or `Factored` that was played in.

        Returns:
            The learner for the next round.
        """
        energy = self.energy + jnp.sum(metric.whiten(gradient) ** 2)
        return VaryingNormFTRL(self.total + gradient, energy)

    def play(self, metric: Metric) -> Vector:
        """Choose this round's point.

        Args:
            metric: This round's norm.

        Returns:
            A point in its unit ball.
        """
        length = norm(metric.whiten(self.total))
        return -metric.solve(self.total) / jnp.maximum(jnp.sqrt(2 * (1 + self.energy)), length)


class ParameterFreeState(NamedTuple):
    origin: Params
    scale: Float[Array, ""]
    norms: PyTree
    bettor: CoinBettor
    leader: VaryingNormFTRL
    direction: Vector
    multiplier: Vector  # The last projection's outward normal.


class ParameterFree(Learner[ParameterFreeState]):
    """A learner with no step size, for any convex loss (Cutkosky 2020).

    Args:
        geometry: "full" (O(d^2) a step), "adagrad" (O(d^3)), "diagonal" or "static" (O(d)), or
            `QuadraticNorms`.
        initial_wealth: The size of the first moves, in the parameters' units. It matters only
            logarithmically.
        lipschitz: A bound on the gradient's norm. A larger gradient is clipped and raises the
            bound. With none, the iterates do not depend on the scale of the loss.
    """

    geometry: Geometry
    initial_wealth: Float[Array, ""]
    lipschitz: Float[Array, ""] | None

    def __init__(
        self,
        geometry: str | Geometry = "full",
        *,
        initial_wealth: Values = 1.0,
        lipschitz: Values | None = None,
    ) -> None:
        self.geometry = as_geometry(geometry)
        self.initial_wealth = as_positive(initial_wealth, "initial_wealth")
        self.lipschitz = as_optional_positive(lipschitz, "lipschitz")

    @property
    def self_tuning(self) -> bool:
        return True

    @precise
    def init(self, params: Params) -> ParameterFreeState:
        own = cast(self, params.dtype)
        zero = jnp.zeros(params.size, params.dtype)
        scale = jnp.zeros((), params.dtype) if own.lipschitz is None else own.lipschitz
        bettor = CoinBettor.start(own.initial_wealth)
        leader = VaryingNormFTRL.start(zero)
        return ParameterFreeState(
            params, scale, self.geometry.init(zero), bettor, leader, zero, zero
        )

    @precise
    def update(
        self, state: ParameterFreeState, params: Params, loss: Loss, domain: Domain
    ) -> tuple[Params, ParameterFreeState, StepInfo]:
        return self.descend(state, jax.grad(loss)(params).ravel(), domain)

    @precise
    def descend(
        self, state: ParameterFreeState, gradient: Vector, domain: Domain
    ) -> tuple[Params, ParameterFreeState, StepInfo]:
        """One round, given the gradient at the last iterate."""
        metric = self.geometry.metric(state.norms)
        gradient, scale, shrink = clip_gradient(gradient, state.scale, metric)
        surrogate = gradient
        if domain.constrains:
            outward = divide(state.multiplier, norm(metric.whiten(state.multiplier)))
            surrogate = (gradient + norm(metric.whiten(gradient)) * outward) / 2

        bettor = state.bettor.update(surrogate @ state.direction)
        leader = state.leader.update(surrogate, metric)
        # The deposit keeps a first gradient of round-off size from leaving the bettor penniless.
        deposit = self.initial_wealth.astype(scale.dtype) * (1 - shrink)
        bettor = bettor._replace(wealth=shrink * bettor.wealth + deposit)
        leader = leader._replace(total=shrink * leader.total)
        norms = self.geometry.update(state.norms, gradient, shrink)

        metric = self.geometry.metric(norms)
        direction = leader.play(metric)
        proposal = state.origin + (bettor.bet * direction).reshape(state.origin.shape)
        projection = domain.nearest(proposal, metric, state.multiplier)
        state = ParameterFreeState(
            state.origin, scale, norms, bettor, leader, direction, projection.report.multiplier
        )
        return projection.point, state, projection.info


def clip_gradient(gradient: Vector, scale: Array, metric: Metric) -> tuple[Vector, Array, Array]:
    """The gradient clipped to the old scale and in its units, the new scale, and the ratio of old
    to new.
    """
    largest = jax.lax.stop_gradient(abs(gradient).max())
    unit = divide(gradient, largest)  # Its square neither overflows nor underflows.
    # Only a user's norm can be smaller than the Euclidean one.
    length = largest * jnp.maximum(
        norm(unit), norm(metric.whiten(unit)) * (1 - 16 * jnp.finfo(unit.dtype).eps)
    )
    raised = jnp.maximum(scale, length)
    shrink = jnp.where(raised == scale, 1, divide(scale, raised))
    return jnp.where(scale == 0, 0, divide(gradient, raised)), raised, shrink


class OptimizerState(NamedTuple):
    learner: ParameterFreeState
    iterate: Params
    fault: Int[
        Array, ""
    ]  # Fault.PROJECTION_FAILED once a projection has failed; the iterates are then NaN.


def parameter_free(
    geometry: str | Geometry,
    *,
    initial_wealth: Values = 1.0,
    lipschitz: Values | None = None,
    domain: Domain | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`ParameterFree` as an optax optimiser, over any pytree. Put it last in a chain.

    Args:
        geometry: As for `ParameterFree`.
        initial_wealth: As for `ParameterFree`.
        lipschitz: As for `ParameterFree`.
        domain: A constraint on the parameters: on the array itself if there is one, else on all
            of them flattened. Parameters that start outside move onto it with the first update.

    Returns:
        A transformation, which ignores extra arguments such as `value`.

    Examples:
        >>> optimizer = jc.parameter_free("full")
        >>> params = jnp.zeros(3)
        >>> state = optimizer.init(params)
        >>> for _ in range(200):
        ...     updates, state = optimizer.update(jnp.sign(params - 2), state, params)
        ...     params = params + updates
        >>> bool(abs(params - 2).max() < 1)
        True
    """
    learner = ParameterFree(geometry, initial_wealth=initial_wealth, lipschitz=lipschitz)
    domain = Unconstrained() if domain is None else domain
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")

    def init(params: PyTree) -> OptimizerState:
        point = _joined(params, "params")
        domain.check(point.shape)
        origin = cast(domain, point.dtype).nearest(point).point
        # A caller may donate the state and the parameters, so no two leaves may share a buffer.
        return jax.tree.map(jnp.copy, OptimizerState(learner.init(origin), point, jnp.int32(0)))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, OptimizerState]:
        return _optimizer_step(learner, domain, updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled
def _optimizer_step(
    learner: ParameterFree, domain: Domain, gradients: PyTree, state: OptimizerState, params: PyTree
) -> tuple[PyTree, OptimizerState]:
    gradient = _joined(gradients, "updates")
    dtype = state.iterate.dtype
    if gradient.shape != state.iterate.shape:
        raise ValueError(
            f"updates hold {gradient.size} numbers, but the parameters held {state.iterate.size}"
        )
    point, inner, info = learner.descend(
        state.learner, gradient.ravel().astype(dtype), cast(domain, dtype)
    )
    fault = jnp.maximum(state.fault, info.fault)
    point = jnp.where((fault == 0) & jnp.isfinite(inner.scale), point, jnp.nan)
    # Stepping from the real parameters keeps their rounding errors from adding up.
    change = point - (state.iterate if params is None else _joined(params, "params").astype(dtype))
    pieces = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), gradients))[1](
        change.ravel()
    )
    like = gradients if params is None else params
    updates = jax.tree.map(lambda piece, leaf: piece.astype(jnp.result_type(leaf)), pieces, like)
    return updates, OptimizerState(inner, point, fault)


def _joined(tree: PyTree, name: str) -> Array:
    """A lone array, or all the leaves flattened, in at least float32."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    if not leaves or not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        raise ValueError(
            f"{name} must hold real floating-point arrays only: see eqx.filter(model, "
            "eqx.is_inexact_array)"
        )
    leaves = cast(
        leaves, jnp.float64 if any(leaf.dtype == jnp.float64 for leaf in leaves) else jnp.float32
    )
    return leaves[0] if len(leaves) == 1 else ravel_pytree(leaves)[0]
