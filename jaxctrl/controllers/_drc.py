"""Disturbance response control: a learned filter of what the loop would have measured without it.

It is three steps over a leading axis of rounds: recover the natural signals, play the filter, and
learn. `act` and `update` are the case of one round, and the blocked loop is that of many.

In shapes, n counts the rounds, p = dy + du is the length of [y; u], and q that of [y; u; omega].
"""

import abc
import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._backend import cast, entry, precise, rarely
from ..core._arrays import Values, as_array, as_key, overrides
from ..core._context import Context
from ..core._controller import (
    STEP_METHODS,
    Controller,
    Signature,
    as_state,
    compiled_act,
    compiled_update,
)
from ..core._cost import Schedule
from ..core._linalg import identity_like
from ..core._stages import Stage, dense
from ..core._status import StepInfo
from ..domains._domain import Domain
from ..learners._learner import AffineLoss, Learner, take_rounds
from ..systems._linear_controller import LinearController
from ..systems._loops import driven_loop
from ..systems._plant import LinearSystem
from ..systems._response import Response
from ._features import Features

Filter = Float[Array, "memory du channels"]
Filters = Float[Array, "n memory du channels"]


class Reach(NamedTuple):
    """Each input's total squared effect on [y; u], which tells a learner the signals' scale."""

    weighted: Float[Array, " du"]  # By the cost's curvature.
    unweighted: Float[Array, " du"]


class Regressors(NamedTuple):
    """H is the features filtered by the response, and a lag of it is an earlier value of it.

    So only one signal per pair of channel and input is filtered, and its recent values are kept.
    """

    filtering: Float[Array, "du channels states"]
    history: Float[Array, "past p du channels"]


class DRCState(NamedTuple):
    params: Filter
    learner: PyTree
    t: Int[Array, ""]
    nominal: Float[Array, " ds"]
    response: Float[Array, " states"]  # The model's state under the extra inputs so far.
    history: Float[Array, "past channels"]  # Of the signals that the filter reads.
    regressors: Regressors | None
    y: Float[Array, " dy"]  # From `act`, for `update`.
    key: Array | None  # For a learner that draws random numbers.

    @property
    def core(self) -> "DRCState":
        return self

    def with_core(self, core: "DRCState") -> "DRCState":
        return core

    def without_learner(self) -> "DRCState":
        """A state from which steps play the filter and learn nothing."""
        return self._replace(learner=None, regressors=None)

    def with_learner_of(self, other: "DRCState") -> "DRCState":
        return self._replace(
            params=other.params, learner=other.learner, regressors=other.regressors
        )


@runtime_checkable
class HasCore(Protocol):
    """A `DRCState`, or a wrapper's state around one."""

    @property
    def core(self) -> DRCState: ...

    def with_core(self, core: DRCState) -> Any: ...


class Rounds(NamedTuple):
    """What the loop would have seen without the extra input."""

    times: Int[Array, " n"]
    natural: Float[Array, "n p"]  # [y; u]
    signals: Float[Array, "n channels"]  # omega, then any reference and bias.
    features: Float[Array, "n memory channels"]  # What the filter multiplies.
    history: Float[Array, "past channels"]  # After the last of them.
    renewals: Bool[Array, " n"] | None = None  # Whether the learner is to start afresh first.


class Lessons(NamedTuple):
    """What must be kept of some rounds to learn from them later."""

    times: Int[Array, " n"]
    natural: Float[Array, "n p"]
    signals: Float[Array, "n channels"]
    renewals: Bool[Array, " n"] | None


class Learned(NamedTuple):
    state: Any
    filters: Filters  # The one in force in each round.
    info: StepInfo
    exact: Bool[Array, ""]  # If not, the rounds must be taken again one at a time.


class Played(NamedTuple):
    """What really happened in some rounds, once the filter's output had met any limits."""

    filters: Filters
    extra: Float[Array, "n du"]  # u less the nominal controller's.
    v: Float[Array, "n p"]
    nominal: Float[Array, " ds"]  # The nominal controller's state after them.
    response: Float[Array, " states"]  # The same for the model.


class DRC[State: HasCore](Controller[State]):
    """u = nominal(y) + sum_i M[i] omega[t - i]. Build one with `drc_ons`, `drc` or `gpc`.

    omega is what the nominal controller would have seen without the extra input. The state's
    `params` is the filter M.
    """

    @property
    @abc.abstractmethod
    def core(self) -> "PlainDRC":
        """The controller inside any wrappers."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the filter M: (memory, inputs, channels)."""
        dy, du, _ = self.signature
        return self.core.features.memory, du, self.core.features.channels(dy)

    @property
    def nominal(self) -> LinearController:
        """The stabilising linear controller."""
        return self.core.nominal_controller

    @property
    def holds(self) -> bool:
        """Whether it has an `update_every`."""
        return self.core.learner is not None and self.core.learner.holds

    def frozen(self, params: Values) -> "DRC[DRCState]":
        """Stop learning.

        Args:
            params: A filter, such as a run's `params`.

        Returns:
            The controller that always plays it, with no guard.
        """
        params = as_array(params, "params")
        if params.shape != self.shape:
            raise ValueError(f"params must have shape {self.shape}, but has shape {params.shape}")
        initial = cast(params, self.signature.dtype)
        return dataclasses.replace(self.core, learner=None, initial=initial)

    # One step, from the parts below.

    def inform(self, state: State, context: Context) -> State:
        return state.with_core(state.core._replace(t=context.t))

    @compiled_act
    def act(self, state: State, y: Values) -> tuple[Float[Array, " du"], State]:
        state = self.resumed(state)  # A frozen filter may be handed the learning one's state.
        state = state.with_core(state.core._replace(y=y))
        extra = self.play(state, self._this_round(state), state.core.params[None])[0]
        return self.nominal.feedback(state.core.nominal, y) + extra, state

    @compiled_update
    def update(self, state: State, u_applied: Values, cost: Any) -> tuple[State, StepInfo]:
        assert isinstance(cost, Schedule)  # `compiled_update` has fitted it to the sizes.
        state = self.resumed(state)
        t = cost.clock(state.core.t)
        rounds = self._this_round(state)
        costs = cost.over(t[None])
        learned = self.learn(state, rounds, costs)
        played = self.core.played(state.core, u_applied)
        state, _ = self.record(learned.state, rounds, costs, played)
        return state, entry(learned.info, 0).ending_at(cost.duration, t)

    def lessons(self, state: State, t: Int[Array, ""], y: Float[Array, " dy"]) -> Lessons:
        """Of the step at the time t, which measures y."""
        rounds = self._this_round(state.with_core(state.core._replace(t=t, y=y)))
        return Lessons(rounds.times, rounds.natural, rounds.signals, rounds.renewals)

    def _this_round(self, state: State) -> Rounds:
        core = state.core
        feedback = self.nominal.feedback(core.nominal, core.y)
        observed = jnp.concatenate([core.y, feedback, self.nominal.omega(core.nominal, core.y)])
        return self.recover(state, core.t[None], observed[None])

    # The parts, each for any number of rounds.

    @abc.abstractmethod
    def recover(
        self, state: State, times: Int[Array, " n"], observed: Float[Array, "n q"]
    ) -> Rounds:
        """The natural signals: what the loop would have seen had nothing ever been added.

        `observed` is the [y; u; omega] of these rounds if nothing more is added from now on.
        """

    @abc.abstractmethod
    def play(self, state: State, rounds: Rounds, filters: Filters) -> Float[Array, "n du"]:
        """The extra input in each round."""

    @abc.abstractmethod
    def learn(self, state: State, rounds: Rounds, costs: Stage) -> Learned:
        """Update the filter after each round. What was played does not enter."""

    @abc.abstractmethod
    def record(
        self, state: State, rounds: Rounds, costs: Stage, played: Played
    ) -> tuple[State, Bool[Array, ""]]:
        """The state after the rounds, and whether taking them together was exact."""

    # What the rest of the library asks.

    @property
    def signature(self) -> Signature:
        return self.nominal.signature

    def check(self, dy: int, du: int, steps: int) -> None:
        super().check(dy, du, steps)
        if self.core.features.reference is not None:
            self.core.features.reference.check("the controller's reference", dy, steps)

    def linear_part(self) -> LinearController | None:
        return None if overrides(self, DRC, *STEP_METHODS) else self.nominal

    def linear_state(self, state: State) -> Float[Array, " ds"]:
        return state.core.nominal

    def comparator_class(self) -> "PlainDRC":
        return self.core


class PlainDRC(DRC[DRCState]):
    """`model` is the plant, or the nominal loop's response to the extra input.

    With no `learner`, the filter stays at `initial`.
    """

    model: LinearSystem | Response
    nominal_controller: LinearController
    features: Features
    domain: Domain
    learner: Learner[Any] | None
    reach: Reach
    initial: Filter | None = None

    @property
    def core(self) -> "PlainDRC":
        return self

    @property
    @precise
    def response(self) -> Response:
        if isinstance(self.model, Response):
            return self.model
        return driven_loop(self.model, self.nominal)

    @precise
    def init(self, key: PRNGKeyArray | None = None) -> DRCState:
        dy, _, dtype = self.signature
        params = self._first_filter()
        learner = self.learner
        draws = learner is not None and learner.is_random
        return DRCState(
            params=params,
            learner=None if learner is None else as_state(learner.init(params), dtype),
            t=jnp.int32(0),
            nominal=self.nominal.init().s,
            response=self.response.zero_state(),
            history=jnp.zeros((self.features.lags - 1, self.shape[2]), dtype),
            regressors=None if learner is None else self.initial_regressors(),
            y=jnp.zeros(dy, dtype),
            key=as_key(0 if key is None else key) if draws else None,
        )

    def recover(
        self, state: DRCState, times: Int[Array, " n"], observed: Float[Array, "n q"]
    ) -> Rounds:
        dy, du, _ = self.signature
        natural = observed - self.response.free(state.response, len(times))
        signals = self.features.signals(natural[:, dy + du :], times)
        history, features = self.features.window(state.history, signals)
        return Rounds(times, natural[:, : dy + du], signals, features, history)

    def play(self, state: DRCState, rounds: Rounds, filters: Filters) -> Float[Array, "n du"]:
        return jnp.sum(filters * rounds.features[:, :, None], (1, 3))

    def learn(self, state: DRCState, rounds: Rounds, costs: Stage) -> Learned:
        count = len(rounds.times)
        if self.learner is None or state.regressors is None:
            filters = jnp.broadcast_to(state.params, (count, *self.shape))
            learned = Learned(state, filters, StepInfo.quiet(count), jnp.bool_(True))
        else:
            learned = self._updated(self.learner, state, state.regressors, rounds, costs)
        return learned._replace(info=learned.info.ending_at(self.features.duration, rounds.times))

    def study(self, state: DRCState, lessons: Lessons, costs: Stage) -> Learned:
        """`learn`, from rounds that were played since this state. Its history moves on too."""
        history, features = self.features.window(state.history, lessons.signals)
        rounds = Rounds(features=features, history=history, **lessons._asdict())
        return self.learn(state._replace(history=history), rounds, costs)

    def _updated(
        self,
        learner: Learner[Any],
        state: DRCState,
        regressors: Regressors,
        rounds: Rounds,
        costs: Stage,
    ) -> Learned:
        memory = state.learner
        exact = jnp.bool_(True)
        if rounds.renewals is not None:
            renewed = lambda: as_state(learner.renewed(memory, state.params), state.params.dtype)
            memory = rarely(rounds.renewals[0], renewed, memory)
            exact = ~rounds.renewals[1:].any()
        regressors, losses = self.losses(regressors, rounds, costs, state.key)
        updates = take_rounds(learner, memory, state.params, losses, self.domain)
        after = state._replace(
            params=updates.path[-1], learner=updates.state, regressors=regressors
        )
        return Learned(after, updates.played(state.params), updates.info, exact & updates.exact)

    def losses(
        self, regressors: Regressors, rounds: Rounds, costs: Stage, key: Array | None = None
    ) -> tuple[Regressors, AffineLoss]:
        """What each round would have cost under any fixed filter, and the regressors after them."""
        count, p = rounds.natural.shape
        filtering, newest = self.response.run_each(regressors.filtering, rounds.signals)
        history, H = self.features.window(regressors.history, newest[:, :p], axis=2)

        powers = jnp.sum(rounds.features**2, 1)
        energies = [
            (reach[None, :, None] * powers[:, None]).reshape(count, -1) for reach in self.reach
        ]
        keys = None if key is None else jax.vmap(lambda t: jax.random.fold_in(key, t))(rounds.times)
        matrix = H.reshape(count, p, -1)
        losses = AffineLoss(costs, rounds.natural, matrix, *energies, key=keys, time=rounds.times)
        return Regressors(filtering, history), losses

    def played(self, state: DRCState, u: Float[Array, " du"]) -> Played:
        """One round in which the plant received u."""
        extra = u - self.nominal.feedback(state.nominal, state.y)
        return Played(
            filters=state.params[None],
            extra=extra[None],
            v=jnp.concatenate([state.y, u])[None],
            nominal=self.nominal.advance(state.nominal, state.y, extra),
            response=self.response.push(state.response, extra),
        )

    def record(
        self, state: DRCState, rounds: Rounds, costs: Stage, played: Played
    ) -> tuple[DRCState, Bool[Array, ""]]:
        after = state._replace(
            t=rounds.times[-1] + 1,
            nominal=played.nominal,
            response=played.response,
            history=rounds.history,
            y=played.v[-1, : len(state.y)],
        )
        return after, jnp.bool_(True)

    def resumed(self, state: PyTree) -> PyTree:
        """A fixed filter is the controller's own, and needs nothing of a learner or a guard."""
        if self.learner is not None or not isinstance(state, HasCore):
            return state
        params = self._first_filter()
        return state.core._replace(params=params, learner=None, regressors=None, key=None)

    def fixed_filters(self, plant: LinearSystem) -> "PlainDRC":
        """The comparator class, on the true plant."""
        return dataclasses.replace(self, model=plant, learner=None, initial=None)

    def initial_regressors(self) -> Regressors:
        dy, du, dtype = self.signature
        channels = self.shape[2]
        history = jnp.zeros((self.features.lags - 1, dy + du, du, channels), dtype)
        return Regressors(self.response.zero_state(du, channels), history)

    def _first_filter(self) -> Filter:
        return jnp.zeros(self.shape, self.signature.dtype) if self.initial is None else self.initial


def with_responses[AnyController: Controller[Any]](controller: AnyController) -> AnyController:
    """With the loop of each DRC inside worked out now, and not in every step."""
    is_plain = lambda node: isinstance(node, PlainDRC)
    resolved = lambda node: (
        dataclasses.replace(node, model=node.response) if is_plain(node) else node
    )
    return jax.tree.map(resolved, controller, is_leaf=is_plain)


def reach_of(response: Response, cost: Schedule) -> Reach:
    root = largest_root(cost)
    return Reach(*lax.map(response.energy, jnp.stack([root, identity_like(root)])))


def largest_root(cost: Schedule) -> Float[Array, "p p"]:
    """The root of the cost's curvature, in the round with the largest weights."""
    roots = cost.stages.root
    return dense(roots[jnp.argmax(jnp.sum(roots.reshape(len(roots), -1) ** 2, 1))])
