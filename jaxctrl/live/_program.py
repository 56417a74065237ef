"""One controller's step, compiled for the least delay.

A call's time goes mostly on its arguments and buffers. So the settings are compiled in, the state
is packed into a few arrays, and an update first tries a program without its rare branches.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int, PyTree

from .._backend import compiled, skipping_rare_work, soon_on_host
from ..core._context import Context
from ..core._controller import Controller, Signature
from ..core._cost import Cost
from ..core._status import Fault, GuardStatus, as_info, fault_if
from ..evaluation._plain_loop import check_state_kept, returned

Buffers = list[Array]  # The time and the controller's state, as one array for each dtype.
Sample = Array | np.ndarray

_RETRY = -1  # In place of a fault, where the step needs the whole program.


class Program:
    def __init__(
        self, controller: Controller[Any], cost: Cost, state: PyTree, signature: Signature
    ) -> None:
        self.dy, self.du, dtype = signature
        self._controller = controller
        self._cost = cost.schedule(*signature)
        self._leaves, self._structure = jax.tree.flatten((jnp.int32(0), state))
        self._dtypes = list(dict.fromkeys(leaf.dtype for leaf in self._leaves))
        self._act = compiled(lambda buffers, y: self._acted(buffers, y)[0], jax.jit)
        self._guard = compiled(lambda state: controller.guard_status(self.unpack(state)), jax.jit)
        self._whole_update = compiled(self._updated, jax.jit)
        self._usual_update = compiled(self._updated_as_usual, jax.jit)

        # Running each once makes the first real step on time.
        examples = self.pack(0, state), np.zeros(self.dy, dtype), np.zeros(self.du, dtype)
        updates = self._whole_update(*examples), self._usual_update(*examples)
        jax.block_until_ready((self._act(*examples[:2]), self._guard(examples[0]), updates))

    def act(self, buffers: Buffers, y: Sample) -> np.ndarray:
        return soon_on_host(self._act(buffers, y))

    def update(self, buffers: Buffers, y: Sample, u: Sample) -> tuple[Buffers, int]:
        """The state after the step, and its fault."""
        after, code = self._usual_update(buffers, y, u)
        fault = soon_on_host(code).item()
        if fault == _RETRY:
            after, code = self._whole_update(buffers, y, u)
            fault = soon_on_host(code).item()
        return after, fault

    def guard(self, buffers: Buffers) -> GuardStatus | None:
        return self._guard(buffers)

    def fits(self, state: PyTree) -> bool:
        own = [leaf.dtype for leaf in self._leaves[1:]]
        return [leaf.dtype for leaf in jax.tree.leaves(state)] == own

    def pack(self, t: Int[Array, ""] | int, state: PyTree) -> Buffers:
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves((jnp.int32(t), state))]
        alike = lambda dtype: [leaf.ravel() for leaf in leaves if leaf.dtype == dtype]
        return [jnp.concatenate(alike(dtype)) for dtype in self._dtypes]

    def unpack(self, buffers: Buffers) -> PyTree:
        return self._unpacked(buffers)[1]

    def _unpacked(self, buffers: Buffers) -> tuple[Int[Array, ""], PyTree]:
        leaves = []
        used = [0] * len(buffers)
        for leaf in self._leaves:
            group = self._dtypes.index(leaf.dtype)
            leaves.append(buffers[group][used[group] : used[group] + leaf.size].reshape(leaf.shape))
            used[group] += leaf.size
        return self._structure.unflatten(leaves)

    def _acted(self, buffers: Buffers, y: Sample) -> tuple[Array, PyTree]:
        t, state = self._unpacked(buffers)
        u, state = self._controller.act(self._controller.inform(state, self._cost.context(t)), y)
        return returned(u, jnp.zeros(self.du, y.dtype), "the controller's act"), state

    def _updated(self, buffers: Buffers, y: Sample, u: Sample) -> tuple[Buffers, Int[Array, ""]]:
        t, before = self._unpacked(buffers)
        state, info = self._controller.update(self._acted(buffers, y)[1], u, self._cost.of_step(t))
        check_state_kept(before, state)
        buffers = self.pack(t + 1, state)
        broken = ~jnp.isfinite(y @ y + u @ u)
        for buffer in filter(eqx.is_inexact_array, buffers):
            broken |= jnp.isnan(buffer).any()
        fault = as_info(info).fault
        return buffers, jnp.where(fault > 0, fault, fault_if(broken, Fault.DIVERGED))

    def _updated_as_usual(self, buffers: Buffers, y: Sample, u: Sample) -> tuple[Buffers, Array]:
        with skipping_rare_work() as needed:
            buffers, fault = self._updated(buffers, y, u)
        return buffers, jnp.where(jnp.array([False, *needed]).any(), _RETRY, fault)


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
