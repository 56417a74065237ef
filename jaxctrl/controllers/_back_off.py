"""A wrapper that pauses and scales down a DRC filter when it makes things worse."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..core._stages import Stage, each_cost
from ._drc import DRC, DRCState, Filter, Filters, Learned, PlainDRC, Played, Rounds
from ._watch import WINDOW, Watch


class BackOffState(NamedTuple):
    inner: Any
    watch: Watch

    @property
    def core(self) -> DRCState:
        return self.inner.core

    def with_core(self, core: DRCState) -> "BackOffState":
        return self._replace(inner=self.inner.with_core(core))

    @property
    def params(self) -> Filter:
        return self.core.params


class BackOff(DRC[BackOffState]):
    """The inner controller, with its extra input times the gain of a `Watch`."""

    inner: DRC[Any]

    @property
    def core(self) -> PlainDRC:
        return self.inner.core

    def init(self, key: PRNGKeyArray | None = None) -> BackOffState:
        return BackOffState(self.inner.init(key), Watch.rested(self.signature.dtype))

    def recover(
        self, state: BackOffState, times: Int[Array, " n"], observed: Float[Array, "n q"]
    ) -> Rounds:
        return self.inner.recover(state.inner, times, observed)

    def play(self, state: BackOffState, rounds: Rounds, filters: Filters) -> Float[Array, "n du"]:
        return state.watch.gain * self.inner.play(state.inner, rounds, filters)

    def learn(self, state: BackOffState, rounds: Rounds, costs: Stage) -> Learned:
        learned = self.inner.learn(state.inner, rounds, costs)
        return learned._replace(state=state._replace(inner=learned.state))

    def record(
        self, state: BackOffState, rounds: Rounds, costs: Stage, played: Played
    ) -> tuple[BackOffState, Bool[Array, ""]]:
        inner, exact = self.inner.record(state.inner, rounds, costs, played)
        t = rounds.times[0]
        real = each_cost(costs, played.v)
        watch, suspect = state.watch.observe(t, real, each_cost(costs, rounds.natural))
        within_a_window = t % WINDOW + len(real) <= WINDOW
        return BackOffState(inner, watch), exact & within_a_window & ~suspect
