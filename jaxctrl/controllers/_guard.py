"""A wrapper that limits a DRC filter's output at every step, and pauses it when it does harm."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..core._controller import Controller
from ..core._linalg import Scalar
from ..core._stages import Stage
from ..core._status import GuardStatus
from ._drc import DRC, DRCState, Filter, Filters, Learned, PlainDRC, Played, Rounds
from ._monitor import Monitor, Sizes
from ._tolerances import BUILDUP_POWER, WINDOW


class GuardState(NamedTuple):
    inner: Any
    monitor: Monitor

    @property
    def core(self) -> DRCState:
        return self.inner.core

    def with_core(self, core: DRCState) -> "GuardState":
        return self._replace(inner=self.inner.with_core(core))

    @property
    def params(self) -> Filter:
        return self.core.params


class Guard(DRC[GuardState]):
    """The inner controller, with its extra input scaled as a `Monitor` allows.

    It measures the signals for the monitor, and the monitor decides. With no `slowness` it only
    listens and engages. `listen` is None where the user has set none.
    """

    inner: DRC[Any]
    slowness: Scalar | None
    listen: int | None = eqx.field(static=True)

    @property
    def core(self) -> PlainDRC:
        return self.inner.core

    def init(self, key: PRNGKeyArray | None = None) -> GuardState:
        monitor = Monitor.initial(self.listen or 0, self.signature.dtype)
        return GuardState(self.inner.init(key), monitor)

    def guard_status(self, state: GuardState) -> GuardStatus:
        status = state.monitor.status
        return status._replace(cap=status.cap + jnp.inf) if self.slowness is None else status

    def recover(
        self, state: GuardState, times: Int[Array, " n"], observed: Float[Array, "n q"]
    ) -> Rounds:
        rounds = self.inner.recover(state.inner, times, observed)
        if self.slowness is None:
            return rounds
        return rounds._replace(renewals=state.monitor.memory.due & (times == times[0]))

    def play(self, state: GuardState, rounds: Rounds, filters: Filters) -> Float[Array, "n du"]:
        wanted = self.inner.play(state.inner, rounds, filters)
        return self._gains(state, wanted)[:, None] * wanted

    def learn(self, state: GuardState, rounds: Rounds, costs: Stage) -> Learned:
        learned = self.inner.learn(state.inner, rounds, costs)
        within_a_window = rounds.times[0] % WINDOW + len(rounds.times) <= WINDOW
        exact = learned.exact & within_a_window
        return learned._replace(state=state._replace(inner=learned.state), exact=exact)

    def record(
        self, state: GuardState, rounds: Rounds, costs: Stage, played: Played
    ) -> tuple[GuardState, Bool[Array, ""]]:
        inner, exact = self.inner.record(state.inner, rounds, costs, played)
        wanted = self.inner.play(state.inner, rounds, played.filters)
        gains = self._gains(state, wanted)
        size = jax.vmap(lambda stage, v: stage.size(v))
        sizes = Sizes(
            real=size(costs, played.v),
            natural=size(costs, rounds.natural),
            wanted=self._size_of(wanted),
            extra=self._size_of(played.extra),
            unasked=self._size_of(played.extra - gains[:, None] * wanted),
        )
        monitor, calm = state.monitor.observe(sizes, rounds.times[-1], self.slowness)
        return GuardState(inner, monitor._replace(gain=gains[-1])), exact & calm

    def _gains(self, state: GuardState, wanted: Float[Array, "n du"]) -> Float[Array, " n"]:
        return state.monitor.gains(self._size_of(wanted), capped=self.slowness is not None)

    def _size_of(self, extra: Float[Array, "n du"]) -> Float[Array, " n"]:
        """What extra inputs can do by the model's account, in the units of `Stage.size`."""
        total_effect = extra**2 @ self.core.reach.weighted / 2
        return total_effect * (1 if self.slowness is None else self.slowness**BUILDUP_POWER)


def listening[AnyController: Controller[Any]](
    controller: AnyController, steps: int | None, default: int
) -> AnyController:
    """The controller, listening for `steps`. If None, guards that set none get `default`."""
    is_guard = lambda node: isinstance(node, Guard)

    def with_listen(node: object) -> object:
        if not isinstance(node, Guard) or (steps is None and node.listen is not None):
            return node
        return dataclasses.replace(node, listen=default if steps is None else steps)

    if any(map(is_guard, jax.tree.leaves(controller, is_guard))):
        return jax.tree.map(with_listen, controller, is_leaf=is_guard)
    if not steps:
        return controller
    if not isinstance(controller, DRC):
        raise ValueError(
            "listen needs a DRC controller, whose filter can wait, but the controller is of type "
            f"{type(controller).__name__}"
        )
    return Guard(controller, None, steps)  # pyright: ignore[reportReturnType]
