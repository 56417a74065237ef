"""A large held filter's learning, on another thread than the loop's.

The loop only plays, and notes each step's lesson. Lessons go to the other thread in batches, and
an update comes back at the step that the cadence sets. So no result depends on the threads' pace.
"""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._backend import BLOCK, compiled, one_blas_thread, select, with_callers_settings
from ..controllers._drc import DRC, DRCState, Lessons, PlainDRC, with_responses
from ..core._arrays import overrides
from ..core._controller import STEP_METHODS, Controller
from ..core._cost import Schedule
from ..core._status import Fault, fault_if
from ..learners._cadence import Cadence
from ..learners._held import Held

# One for all loops, since it limits BLAS's threads for the whole process while it works.
_WORKER = ThreadPoolExecutor(1, thread_name_prefix="jaxctrl")

Count = Int[Array, ""]


class Studied(NamedTuple):
    state: DRCState
    published: np.ndarray  # The filter of the last update.
    fault: int  # The first since the update before it.


def background_cadence(controller: Controller[Any]) -> Cadence | None:
    """That of a controller whose updates leave the time to learn in the background."""
    if not isinstance(controller, DRC) or overrides(controller, DRC, *STEP_METHODS):
        return None
    learner = controller.core.learner
    return learner.cadence if isinstance(learner, Held) and learner.cadence.latency else None


def row_size(controller: Any) -> int:
    dy, du, _ = controller.signature
    return 1 + dy + du + controller.shape[2]


def as_row(lesson: Lessons) -> Float[Array, " width"]:
    renewal = jnp.zeros(1, bool) if lesson.renewals is None else lesson.renewals
    return jnp.concatenate([renewal.astype(lesson.natural.dtype), *lesson.natural, *lesson.signals])


class Background:
    def __init__(self, controller: PlainDRC, cadence: Cadence, cost: Schedule) -> None:
        self._controller = with_responses(controller)
        self._cost = cost
        self._grain = cadence.grain
        self._latency = cadence.latency
        self._shape = cadence.latency, row_size(controller)
        self._dtype = controller.signature.dtype
        self._study: Any = compiled(self._studied, jax.jit)
        self._work = with_callers_settings(self._worked)

    def start(self, state: DRCState, steps: int) -> None:
        """From this state, after this many steps. It compiles if it has not yet."""
        self._steps = steps
        self._rows = np.zeros(self._shape, self._dtype)
        self._count = 0
        self._latest: Future[Studied] = Future()
        self._latest.set_result(Studied(state, np.asarray(state.learner.published), 0))
        self.hand_over()
        self._latest.result()
        self._update = self._latest

    def note(self, lesson: np.ndarray) -> Studied | None:
        """After a finished step. Gives the update whose filter is to be played from now, if any."""
        self._rows[self._count] = lesson
        self._count += 1
        self._steps += 1
        steps = self._steps
        arrived = self._update.result() if (steps - self._latency) % self._grain == 0 else None
        if steps % self._grain == 0:
            self.hand_over()
            self._update = self._latest
        elif steps % self._latency == 0:
            self.hand_over()
        return arrived

    def hand_over(self) -> None:
        self._latest = self._submitted(self._rows)
        self._rows = np.zeros(self._shape, self._dtype)
        self._count = 0

    def state(self) -> DRCState:
        """After all steps so far. Looking changes nothing."""
        return self._submitted(self._rows.copy()).result().state

    def _submitted(self, rows: np.ndarray) -> Future[Studied]:
        first = self._steps - self._count
        return _WORKER.submit(self._work, self._latest, rows, first, self._count)

    def _worked(self, last: Future[Studied], rows: np.ndarray, first: int, count: int) -> Studied:
        before = last.result()
        with one_blas_thread(busy_workers=2):
            state, fault = self._study(before.state, rows, np.int32(first), np.int32(count))
            fault = int(fault)
        earlier = 0 if first % self._grain == 0 else before.fault
        return Studied(state, np.asarray(state.learner.published), earlier or fault)

    def _studied(
        self, state: DRCState, rows: Array, first: Count, count: Count
    ) -> tuple[DRCState, Count]:
        """Whole blocks go together where that is exact. After a fault the learner begins anew."""
        controller = self._controller
        p = sum(controller.signature[:2])

        def taken(state: DRCState, index: Count, n: int) -> tuple[PyTree, Bool[Array, ""]]:
            renewals, natural, signals = jnp.split(
                lax.dynamic_slice_in_dim(rows, index, n), [1, 1 + p], 1
            )
            times = first + index + jnp.arange(n, dtype=jnp.int32)
            lessons = Lessons(times, natural, signals, renewals[:, 0] > 0)
            learned = controller.study(state, lessons, self._cost.over(times))
            return (learned.state, index + n, learned.info.fault.max()), learned.exact

        def advance(carry: tuple[DRCState, Count, Count]) -> tuple[DRCState, Count, Count]:
            state, index, earlier = carry
            whole = ((first + index) % BLOCK == 0) & (count - index >= BLOCK)
            block = lambda: taken(state, index, BLOCK)
            after, exact = lax.cond(whole, block, lambda: (carry, jnp.bool_(False)))
            state, index, fault = lax.cond(exact, lambda: after, lambda: taken(state, index, 1)[0])
            return state, index, jnp.where(earlier > 0, earlier, fault)

        start = state, jnp.int32(0), jnp.int32(0)
        after, _, fault = lax.while_loop(lambda carry: carry[1] < count, advance, start)
        leaves = jax.tree.leaves(eqx.filter(after, eqx.is_inexact_array))
        broken = jnp.array([jnp.isnan(leaf).any() for leaf in leaves]).any()
        fault = jnp.where(fault > 0, fault, fault_if(broken, Fault.DIVERGED))
        return select(fault > 0, self._afresh(state)._replace(history=after.history), after), fault

    def _afresh(self, state: DRCState) -> DRCState:
        """With the filter of the last sound update."""
        published = state.learner.published
        fresh = dataclasses.replace(self._controller, initial=published).init()
        return state.with_learner_of(fresh)
