"""One controller's step, compiled for the least delay.

A call's time goes mostly on its arguments and buffers. So the settings are compiled in, the state
and the sample go in as one vector, and a step is first tried as one kernel, without the rare work
that fits none.
"""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from .._backend import (
    Packing,
    after_prompt_calls,
    compiled_for,
    for_prompt_calls,
    in_one_kernel,
    skipping_rare_work,
)
from ..controllers._drc import DRC, with_responses
from ..core._context import Context
from ..core._controller import Controller, Signature
from ..core._cost import Cost
from ..core._status import Fault, GuardStatus, as_info
from ..evaluation._plain_loop import check_state_kept, returned
from ._background import as_row, row_size

Sample = Array | np.ndarray
Packed = tuple[Array, list[Array]]  # A vector, and the leaves of the state that stay apart.

# A sample this near to overflow would get into the state, and make every later step overflow.
_HEADROOM = 2.0**20
_RETRY = -1  # In place of a fault, where the step needs the whole program.
_BAD_INPUT = -2  # The same, where the step was finished but the next input is not finite.


class Program:
    """It holds the time and the controller's state, in a vector on the host.

    That ends with the parts below, which a call reads and writes in place.

    Attributes:
        y: The measurement of the step that has been begun.
        u: Its input.
        lesson: With `defers`, the state has no learner, and this is what the last step taught.
    """

    def __init__(
        self,
        controller: Controller[Any],
        cost: Cost,
        state: PyTree,
        signature: Signature,
        limits: Float[np.ndarray, "2 du"],
        defers: bool,
    ) -> None:
        self.dy, self.du, dtype = signature
        self._controller = with_responses(controller)
        self._cost = cost.schedule(*signature)
        self._limits = limits
        self._defers = defers
        self._packing = Packing((jnp.int32(0), state), dtype)
        self._leaves_work_out = False
        # Where a state begins with NaN, that is a marker of its own.
        self._is_watched = [
            eqx.is_inexact_array(leaf) and not jnp.isnan(leaf).any()
            for leaf in jax.tree.leaves(state)
        ]

        lesson_size = row_size(controller) if defers else 0
        self._ends = np.cumsum([self._packing.size, self.dy, self.du, self.dy, 1])
        self._vector = np.zeros(self._ends[-1] + lesson_size, dtype)
        self._state, self.y, self.u, self._next_y, _, self.lesson = np.split(
            self._vector, self._ends
        )
        self._fault_place = int(self._ends[-2])
        self.stand_at(0, state)

        examples = self._vector, self._apart
        self._act = compiled_for(self._first_input, *examples)
        self._guard = compiled_for(self._guard_status, *examples)
        self._usual = compiled_for(self._stepped_as_usual, *examples)
        if self._leaves_work_out:
            self._whole = compiled_for(self._stepped, *examples)
        if defers:
            params = np.asarray(state.core.params)
            self._with_filter = compiled_for(self._filter_replaced, *examples, params)

    def stand_at(self, t: int, state: PyTree) -> None:
        self._state[:], apart = self._packing.pack((jnp.int32(t), state))
        self._apart = for_prompt_calls(apart)

    def fits(self, state: PyTree) -> bool:
        return self._packing.fits((jnp.int32(0), state))

    def state(self) -> PyTree:
        return self._packing.unpack(jnp.array(self._state), after_prompt_calls(self._apart))[1]

    def guard(self) -> GuardStatus | None:
        return after_prompt_calls(self._guard(self._vector, self._apart))

    def begin(self, y: Sample) -> bool:
        """Choose the input for this measurement. False if it is not finite."""
        self.y[:] = y
        self.u[:] = self._act(self._vector, self._apart)
        return not math.isnan(sum(self.u.tolist()))

    def finish(self, next_y: Sample) -> int:
        """Finish the step, and begin the next on this measurement. A fault changes nothing.

        Returns the fault, or a negative number if only the next step could not be begun.
        """
        self._next_y[:] = next_y
        vector, apart = self._usual(self._vector, self._apart)
        vector = np.asarray(vector)
        fault = vector.item(self._fault_place)
        if fault == _RETRY:
            vector, apart = self._whole(self._vector, self._apart)
            vector = np.asarray(vector)
            fault = vector.item(self._fault_place)
        if fault <= 0:
            self._vector[:] = vector
            self._apart = apart
        return int(fault)

    def play(self, params: np.ndarray) -> None:
        """From the next step that is begun."""
        self._state[:], self._apart = self._with_filter(self._vector, self._apart, params)

    # The rest is traced.

    def _acted(self, t: Int[Array, ""], state: PyTree, y: Array) -> tuple[Array, PyTree]:
        u, state = self._controller.act(self._controller.inform(state, self._cost.context(t)), y)
        return returned(u, jnp.zeros(self.du, y.dtype), "the controller's act"), state

    def _input(self, t: Int[Array, ""], state: PyTree, y: Array) -> Array:
        u, _ = self._acted(t, state, y)
        lower, upper = self._limits
        return jnp.where(jnp.isfinite(u), jnp.clip(u, lower, upper), jnp.nan)

    def _first_input(self, vector: Array, apart: list[Array]) -> Array:
        def first_input() -> Array:
            t, state = self._packing.unpack(vector, apart)
            return self._input(t, state, vector[self._ends[0] : self._ends[1]])

        return in_one_kernel(first_input)

    def _guard_status(self, vector: Array, apart: list[Array]) -> GuardStatus | None:
        return self._controller.guard_status(self._packing.unpack(vector, apart)[1])

    def _filter_replaced(self, vector: Array, apart: list[Array], params: Array) -> Packed:
        t, state = self._packing.unpack(vector, apart)
        return self._packing.pack((t, state.with_core(state.core._replace(params=params))))

    def _stepped(self, vector: Array, apart: list[Array], needed: Sequence[Array] = ()) -> Packed:
        """`needed` comes to hold whether any work that is left out was needed."""
        _, y, u, next_y, _, lesson = jnp.split(vector, self._ends)
        t, before = self._packing.unpack(vector, apart)
        _, acted = self._acted(t, before, y)
        state, info = self._controller.update(acted, u, self._cost.of_step(t))
        check_state_kept(before, state)
        next_u = self._input(t + 1, state, next_y)
        if self._defers:
            assert isinstance(self._controller, DRC)
            lesson = as_row(self._controller.lessons(before, t, y))

        broken = ~(y @ y + u @ u < float(jnp.finfo(y.dtype).max) / _HEADROOM)
        leaves = zip(*map(jax.tree.leaves, (before, state)), self._is_watched, strict=True)
        for old, new, watched in leaves:
            if watched and new is not old:
                broken |= jnp.isnan(new).any()
        fault = jnp.where(jnp.isnan(next_u).any(), _BAD_INPUT, jnp.int32(Fault.NONE))
        fault = jnp.where(broken, jnp.int32(Fault.DIVERGED), fault)
        fault = jnp.where(as_info(info).fault > 0, as_info(info).fault, fault)
        fault = jnp.where(jnp.array([False, *needed]).any(), _RETRY, fault)
        ending = next_y, next_u, next_y, fault.astype(y.dtype)[None], lesson
        return self._packing.pack((t + 1, state), *ending)

    def _stepped_as_usual(self, vector: Array, apart: list[Array]) -> Packed:
        def lightened() -> Packed:
            with skipping_rare_work() as needed:
                stepped = self._stepped(vector, apart, needed)
            self._leaves_work_out = bool(needed)
            return stepped

        return in_one_kernel(lightened)


def input_count(
    controller: Controller[Any], cost: Cost, state: PyTree, dy: int, dtype: DTypeLike
) -> int:
    if controller.signature is not None:
        return controller.signature[1]
    cost.check(dy, 0)

    def first_input(y: Array) -> Array:
        informed = controller.inform(state, Context(jnp.int32(0), y))
        return jnp.asarray(controller.act(informed, y)[0])

    return jax.eval_shape(first_input, jax.ShapeDtypeStruct((dy,), dtype)).size
