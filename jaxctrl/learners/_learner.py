"""The losses that learners meet, and the interface that they share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._backend import entry, precise, rarely, stack_of_one
from ..core._linalg import Scalar
from ..core._stages import Stage, weigh
from ..core._status import StepInfo, as_info
from ..domains._domain import Domain
from ._cadence import Cadence

Params = Float[Array, "*shape"]
Loss = Callable[[Array], Array]  # From parameters to one number.


class AffineLoss(eqx.Module):
    """The loss params -> cost(offset + matrix @ params.ravel()), which a controller's learner
    meets.

    Attributes:
        cost: A convex function of the stacked vector [y; u].
        offset: That vector with zero parameters.
        matrix: The effect on it of the flattened parameters.
        energy: If given, what the squares of the matrix, weighted by the cost's curvature and
            summed over its rows and the taps, will come to once a delayed response has played out.
        unweighted_energy: The same without the weights.
        key: A random key for this round, if the learner `is_random`.
        time: The step, if the loss is a controller's.
    """

    cost: Stage
    offset: Float[Array, "*rounds p"]
    matrix: Float[Array, "*rounds p d"]
    energy: Float[Array, "*rounds groups"] | None = None
    unweighted_energy: Float[Array, "*rounds groups"] | None = None
    key: Array | None = None
    time: Int[Array, "*rounds"] | None = None

    @precise
    def __call__(self, params: Params) -> Scalar:
        return self.cost(self.offset + self.matrix @ params.ravel())

    def whitened(self) -> Float[Array, "p d"]:
        """The matrix times the root of the cost's curvature."""
        return weigh(self.cost.root, self.matrix)


class Setting(NamedTuple):
    """What a controller's builder knows of the losses to come. Read it by name.

    Attributes:
        shape: The shape of the parameters.
        strongly_convex: Whether the cost is.
        curvature_ratio: The least eigenvalue of the cost's Hessian over the largest.
        settling: The loop's time constant: about how many rounds a change takes to show.
        units: For each entry of one tap, its relative effect on the cost. They differ from 1 only
            where the cost and the model show signals in very different units.
        cadence: When the filter is updated, or None if it is in every step. A learner may ignore
            it: the builder then holds what the learner gives.
        shifted: Whether each tap's columns of the matrix are the last tap's from a round earlier,
            and the cost's curvature is the same in every round.
    """

    shape: tuple[int, ...]
    strongly_convex: bool
    curvature_ratio: Scalar
    settling: Scalar
    units: Float[Array, "du channels"]
    cadence: Cadence | None = None
    shifted: bool = False


class Updates(NamedTuple):
    """Several rounds of learning.

    Attributes:
        path: The parameters after each round.
        state: The learner's state after the last.
        info: A report for each round.
        exact: Whether they count. If not, the rounds are taken again one at a time.
    """

    path: Float[Array, "rounds *shape"]
    state: PyTree
    info: StepInfo
    exact: Bool[Array, ""]

    def played(self, first: Params) -> Float[Array, "rounds *shape"]:
        """The parameters that each round began with."""
        return jnp.concatenate([first[None], self.path[:-1]])


class Learner[State](eqx.Module):
    """An online learner. Subclass it and define `init` and `update`.

    The other hooks pass through to any learners among the fields, so a wrapper that only forwards
    those two changes nothing.

    Examples:
        >>> class SignDescent(jc.Learner):
        ...     rate: float
        ...
        ...     def init(self, params):
        ...         return ()
        ...
        ...     def update(self, state, params, loss, domain):
        ...         step = self.rate * jnp.sign(jax.grad(loss)(params))
        ...         projection = domain.nearest(params - step)
        ...         return projection.point, state, projection.info
        >>> plant = jc.LinearSystem(0.5, 1.0)
        >>> controller = jc.drc(plant, jc.Quadratic(1.0, 1.0), SignDescent(0.01))
    """

    @abc.abstractmethod
    def init(self, params: Params) -> State:
        """Begin learning.

        Args:
            params: The first parameters.

        Returns:
            The state before the first round: a pytree of arrays, whose shapes and dtypes stay.
        """

    @abc.abstractmethod
    def update(
        self, state: State, params: Params, loss: Any, domain: Domain
    ) -> tuple[Params, State, StepInfo]:
        """Learn from one round.

        Args:
            state: The state so far.
            params: The parameters that were played.
            loss: A differentiable function of the parameters. From a controller or `play` it is
                an `AffineLoss`.
            domain: The set to stay in, with `domain.nearest`.

        Returns:
            The parameters for the next round, the new state, and a report.
        """

    def update_many(self, state: State, params: Params, losses: PyTree, domain: Domain) -> Updates:
        """`update` for each of a stack of losses. Override it where there is a quicker way.

        Args:
            state: The state so far.
            params: The parameters of the first round.
            losses: Losses whose leaves have a leading axis of rounds.
            domain: The set to stay in.

        Returns:
            What `update` would have given, up to rounding.
        """
        return one_by_one(self, state, params, losses, domain)

    def adapted(self, setting: Setting) -> "Learner[State]":
        """Hear from a controller's builder, once. Raise `ValueError` to refuse.

        Args:
            setting: What is known of the losses to come.

        Returns:
            The learner to use.
        """
        adapt = lambda node: node.adapted(setting) if self._wraps(node) else node
        return jax.tree.map(adapt, self, is_leaf=self._wraps)

    @property
    def self_tuning(self) -> bool:
        """Whether it sets its own pace.

        If so, and with no constraint, its controller is guarded.
        """
        inner = self._inner()
        return bool(inner) and all(learner.self_tuning for learner in inner)

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers. If so, each loss has a `key` of its own."""
        return any(learner.is_random for learner in self._inner())

    @property
    def holds(self) -> bool:
        """Whether its parameters change only at the updates that `update_every` asks for.

        A wrapper that moves them by itself returns False, and the builder then holds them.
        """
        inner = self._inner()
        return bool(inner) and all(learner.holds for learner in inner)

    def renewed(self, state: State, params: Params) -> State:
        """Forget what has been learned, as a guard asks when a loud spell is long over.

        Args:
            state: The state so far.
            params: The parameters that are being played.

        Returns:
            The state to go on from. By default it is that of `init`.
        """
        return self.init(params)

    def _wraps(self, node: object) -> bool:
        return isinstance(node, Learner) and node is not self

    def _inner(self) -> list["Learner[Any]"]:
        return [node for node in jax.tree.leaves(self, self._wraps) if self._wraps(node)]


def take_rounds[State](
    learner: Learner[State], state: State, params: Params, losses: PyTree, domain: Domain
) -> Updates:
    """`update` for a stack of one loss, which is always exact, and otherwise `update_many`."""
    if len(jax.tree.leaves(losses)[0]) == 1:
        return one_by_one(learner, state, params, losses, domain)
    return Updates(*learner.update_many(state, params, losses, domain))


@precise
def one_by_one[State](
    learner: Learner[State], state: State, params: Params, losses: PyTree, domain: Domain
) -> Updates:
    """The definition of `update_many`."""

    def step(carry: tuple[Params, State], loss: PyTree) -> tuple[PyTree, PyTree]:
        params, state, info = learner.update(carry[1], carry[0], loss, domain)
        return (params, state), (params, as_info(info))

    if len(jax.tree.leaves(losses)[0]) == 1:  # With no loop, rare branches stay at the top.
        (_, state), outputs = step((params, state), entry(losses, 0))
        path, info = stack_of_one(outputs)
    else:
        (_, state), (path, info) = lax.scan(step, (params, state), losses)
    return Updates(path, state, info, jnp.bool_(True))


def unprojected_updates(
    path: Array, state: PyTree, domain: Domain, interrupted: Array | bool = False
) -> Updates:
    """Rounds taken without projecting, which are exact if they never left the domain."""
    squared_lengths = jnp.sum(path.reshape(len(path), -1) ** 2, 1)
    far = squared_lengths.max() >= domain.inradius(path.shape[1:]) ** 2
    left = rarely(far, lambda: jax.vmap(domain.may_exclude)(path).any(), jnp.bool_(False))
    return Updates(path, state, StepInfo.quiet(len(path)), ~(left | interrupted))
