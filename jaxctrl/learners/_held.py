"""A wrapper that holds any learner's parameters between updates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._backend import entry, stack_of_one
from ..core._status import StepInfo
from ..domains._domain import Domain
from ._cadence import Cadence
from ._learner import AffineLoss, Learner, Params, Updates, take_rounds


class HeldState(NamedTuple):
    inner: PyTree
    iterate: Params  # The inner learner's.
    published: Params  # What that was at the last update.


class Held(Learner[HeldState]):
    """The inner learner meets every loss, but its parameters are played as the cadence says."""

    inner: Learner[Any]
    cadence: Cadence

    @property
    def holds(self) -> bool:
        return True

    def init(self, params: Params) -> HeldState:
        return HeldState(self.inner.init(params), params, params)

    def renewed(self, state: HeldState, params: Params) -> HeldState:
        """An update that is on its way still arrives."""
        return state._replace(inner=self.inner.init(state.iterate))

    def update(
        self, state: HeldState, params: Params, loss: AffineLoss, domain: Domain
    ) -> tuple[Params, HeldState, StepInfo]:
        updates = self.update_many(state, params, stack_of_one(loss), domain)
        return updates.path[0], updates.state, entry(updates.info, 0)

    def update_many(
        self, state: HeldState, params: Params, losses: AffineLoss, domain: Domain
    ) -> Updates:
        inner = take_rounds(self.inner, state.inner, state.iterate, losses, domain)
        iterate = inner.path[-1]
        done = steps_done(losses)
        if self.inner.holds:
            due = self.cadence.may_update(done)
        else:
            due = self.cadence.is_update(done, done.astype(params.dtype))
        published = jnp.where(due[-1], iterate, state.published)

        played = published
        if self.cadence.latency:
            switches = self.cadence.is_switch(done)
            played = jnp.where(switches[-1], state.published, params)
            due = due | switches
        after = HeldState(inner.state, iterate, published)
        path = held_path(params, played, len(done))
        return Updates(path, after, inner.info, inner.exact & ~due[:-1].any())


def held(learner: Learner[Any], cadence: Cadence | None) -> Learner[Any]:
    if cadence is None or (learner.holds and not cadence.latency):
        return learner
    return Held(learner, cadence)


def steps_done(losses: AffineLoss) -> Int[Array, " rounds"]:
    """On the run's clock, after each round."""
    if losses.time is None:
        raise ValueError(
            "update_every needs each loss's time, but a learner has handed on a loss without one: "
            "change a loss with dataclasses.replace"
        )
    return losses.time + 1


def held_path(first: Params, last: Params, rounds: int) -> Float[Array, "rounds ..."]:
    """The path of rounds in which only the last changes the parameters."""
    return jnp.concatenate([jnp.broadcast_to(first, (rounds - 1, *first.shape)), last[None]])
