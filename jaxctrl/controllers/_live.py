"""A controller inside a loop that the library does not own."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import Values, as_key, as_limits, as_vector, expect, overrides
from .._compiled import compiled, soon_on_host
from .._controller import CompiledController
from .._costs import Cost, check_cost
from .._files import FilePath
from .._lanes import without_rare_work
from .._status import Fault, RunError, fault_if
from ..systems._conditioning import check_rounding
from ..systems._plant import LinearSystem
from ._settings import Settings, settings_of
from ._states import read_state, write_state

_RETRY = -1  # In place of a fault, where the step needs the whole program.


class Live:
    """Holds a controller's state, and steps it on NumPy arrays: `u = act(y)`, apply u, then `update()`.

    A call that raises leaves the state as it was. `input_limits` is (lower, upper), or a magnitude.
    """

    def __init__(
        self, controller: CompiledController, cost: Cost, *, input_limits: Values | None = None, key: Any = 0
    ) -> None:
        expect(controller, CompiledController, "controller", "one of jaxctrl's controllers, such as drc_ons(...)")
        check_cost(cost)
        if overrides(controller, CompiledController, "act", "update"):
            raise ValueError("controller overrides act or update, which Live does not call: step it with those")
        if (nominal := controller.linear_part()) is not None:
            model = getattr(controller, "model", None)
            check_rounding(model if isinstance(model, LinearSystem) else None, nominal)
        self._controller, self._cost = controller, cost
        self._dy, self._du, self._dtype = controller.signature
        limits = as_limits(np.inf if input_limits is None else input_limits, self._du)
        self._lower, self._upper = np.asarray(limits, self._dtype)
        self.steps, self._ends = 0, False
        try:
            self._check(2**31)
        except ValueError:  # A recorded reference or cost runs out, which then has to be checked at every step.
            self._ends = True
        self._pending: tuple[np.ndarray, np.ndarray] | None = None  # The y and u of a step not yet finished.
        self._compile_for(controller.init(as_key(key)))

    def _compile_for(self, state: object) -> None:
        controller = self._controller
        self._packing = _Packing(state)
        self._packed = self._packing.pack(state)
        # The configuration is compiled in and the state packed, since a call's cost is mostly per argument.
        schedule = self._cost.schedule(*controller.signature)
        examples = self._packed, np.zeros(self._dy, self._dtype), np.zeros(self._du, self._dtype)
        self._act = compiled(functools.partial(_act, controller, self._packing), jax.jit)
        update = functools.partial(_update, controller, schedule, self._packing)
        self._update, self._usual_update = compiled(update, jax.jit), compiled(_or_retry(update), jax.jit)
        first = self._act(*examples[:2]), self._update(*examples), self._usual_update(*examples)
        jax.block_until_ready(first)  # So the first step is on time.

    @property
    def state(self) -> Any:
        """The controller's state after the last `update`."""
        return self._packing.unpack(self._packed)

    def act(self, y: Values) -> Float[np.ndarray, " du"]:
        """The input for this measurement, within the limits."""
        if self._pending is not None:
            raise RuntimeError("act was called twice: call update after applying each input")
        y = as_vector(y, self._dy, "the measurement y", self._dtype)
        u = soon_on_host(self._act(self._packed, y))
        if not all(map(math.isfinite, u.tolist())):
            raise RunError(Fault.DIVERGED, self.steps)
        u = np.minimum(np.maximum(u, self._lower), self._upper)
        self._pending = y, u
        return u.copy()

    def update(self, u_applied: Values | None = None) -> None:
        """Learn from this step. Pass the input that the plant really received, if it was not the one returned.

        If the step cannot be learned from, it is dropped with a `RunError`, and `act` may be called again.
        """
        if self._pending is None:
            raise RuntimeError("update was called before act")
        y, u = self._pending
        u = u if u_applied is None else as_vector(u_applied, self._du, "u_applied", self._dtype)
        if self._ends:
            self._check(self.steps + 1)
        for update in (self._usual_update, self._update):
            packed, code = update(self._packed, y, u)
            if (fault := soon_on_host(code).item()) != _RETRY:
                break
        self._pending = None
        if fault:
            raise RunError(Fault(fault), self.steps)
        self._packed, self.steps = packed, self.steps + 1

    def save(self, path: FilePath) -> None:
        """Write the state, at any point in a step, with the controller's model and settings.

        Args:
            path: The file, which appears whole or not at all. An existing one keeps its mode, and a symbolic
                link is followed.
        """
        write_state(path, self._stored(), self._settings)

    def load(self, path: FilePath) -> None:
        """Continue from a file that a `Live` with the same controller saved.

        Args:
            path: The file. If its controller differs from this one by more than rounding, a `ValueError` names
                the setting, and the state stays as it was.
        """
        stored = read_state(path, self._stored(), self._settings)
        if not self._packing.fits(stored["state"]):  # Its random key is of another implementation.
            self._compile_for(stored["state"])
        self._packed = self._packing.pack(stored["state"])
        self.steps = int(stored["steps"])
        self._pending = (stored["y"], stored["u"]) if stored["pending"] else None

    @functools.cached_property
    def _settings(self) -> Settings:
        return settings_of(self._controller)

    def _check(self, steps: int) -> None:
        self._controller.check(self._dy, self._du, steps)
        self._cost.check(self._dy, steps)

    def _stored(self) -> dict[str, Any]:
        y, u = self._pending or (np.zeros(self._dy, self._dtype), np.zeros(self._du, self._dtype))
        return dict(
            state=self.state,
            steps=np.int32(self.steps),
            pending=np.bool_(self._pending is not None),
            y=y,
            u=u,
        )


class _Packing:
    """A pytree as one array per dtype."""

    def __init__(self, example: Any) -> None:
        self.leaves, self.structure = jax.tree.flatten(example)
        self.dtypes = list(dict.fromkeys(leaf.dtype for leaf in self.leaves))

    def fits(self, tree: object) -> bool:
        return [leaf.dtype for leaf in jax.tree.leaves(tree)] == [leaf.dtype for leaf in self.leaves]

    def pack(self, tree: Any) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype == dtype]) for dtype in self.dtypes]

    def unpack(self, packed: list[Array]) -> Any:
        leaves, used = [], [0] * len(packed)
        for leaf in self.leaves:
            group = self.dtypes.index(leaf.dtype)
            leaves.append(packed[group][used[group] : used[group] + leaf.size].reshape(leaf.shape))
            used[group] += leaf.size
        return self.structure.unflatten(leaves)


def _act(controller: CompiledController, packing: _Packing, packed: list[Array], y: Values) -> Array:
    return controller._act(packing.unpack(packed), y)[0]


def _update(
    controller: CompiledController, cost: Any, packing: _Packing, packed: list[Array], y: Values, u: Values
) -> Any:
    state = packing.unpack(packed)
    state, info = controller._update(state._replace(**controller._act(state, y)[1]), u, cost)
    packed = packing.pack(state)
    broken = jnp.isnan(packed[packing.dtypes.index(y.dtype)]).any() | ~jnp.isfinite(y @ y + u @ u)
    return packed, jnp.where(info.fault > 0, info.fault, fault_if(broken, Fault.DIVERGED))


def _or_retry(update: Any) -> Any:
    def usual(*args: Any) -> Any:
        (packed, fault), void = without_rare_work(update)(*args)
        return packed, jnp.where(void, _RETRY, fault)

    return usual
