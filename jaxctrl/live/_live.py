"""A controller inside a loop that the library does not own."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from .._backend import cast
from ..controllers._drc import DRC
from ..controllers._guard import listening
from ..controllers._settings import Settings, settings_of
from ..controllers._states import read_state, write_state
from ..core._arrays import KeyLike, Values, as_count, as_key, as_limits, as_numpy, as_sized
from ..core._controller import Controller, Signature, as_controller
from ..core._cost import Cost, check_cost
from ..core._files import FilePath, load_arrays
from ..core._status import Fault, GuardStatus, RunError
from ..evaluation._plain_loop import initial_controller_state
from ..systems._conditioning import check_rounding
from ..systems._linear_controller import LinearController
from ..systems._plant import LinearSystem
from ._background import Background, background_cadence
from ._program import Program, Sample, input_count

_LISTEN = 128


class Live:
    """Holds a controller's state, and steps it on NumPy arrays.

    Call `u = step(y)` once a sample; or `u = act(y)`, and `update()` once u is applied. A call that
    raises leaves the state as it was. It compiles when it is built, or for a controller with no
    `signature` on the first step.

    Args:
        controller: Any controller.
        cost: The cost that it learns from.
        input_limits: A tuple (lower, upper), or one number for both signs.
        key: For a controller that draws random numbers, which are then those of `simulate`.
        listen: For how many steps a DRC controller adds nothing, in place of its own setting. A
            guarded one that sets none listens for 128.

    Attributes:
        steps: How many steps have been finished.

    Examples:
        >>> cost = jc.Quadratic(1.0, 0.1)
        >>> live = jc.Live(jc.drc_ons(jc.LinearSystem(0.8, 1.0), cost), cost, input_limits=2.0)
        >>> y = np.zeros(1)
        >>> for t in range(500):
        ...     u = live.step(y)
        ...     y = 0.8 * y + u + np.sin(0.2 * t)  # Stands in for the hardware.
        >>> bool(abs(y) < 0.3)
        True
    """

    def __init__(
        self,
        controller: Controller[Any],
        cost: Cost,
        *,
        input_limits: Values | None = None,
        key: KeyLike = 0,
        listen: int | None = None,
    ) -> None:
        listen = None if listen is None else as_count(listen, "listen", least=0)
        controller = listening(as_controller(controller), listen, _LISTEN)
        check_cost(cost)
        _check_rounding(controller)
        self._dtype = _dtype_of(controller)
        self._controller = cast(controller, self._dtype)
        self._cost = cost
        self._input_limits = np.inf if input_limits is None else input_limits
        self._initial = initial_controller_state(controller, as_key(key), self._dtype)
        self._pending = False  # Whether a step is unfinished.
        self._program: Program | None = None
        self._background: Background | None = None
        self.steps = 0
        if controller.signature is not None:
            self._start(controller.signature[0], self._initial)

    @property
    def state(self) -> PyTree:
        """The controller's state after the last `update`."""
        if self._program is None:
            return self._initial
        state = self._program.state()
        if self._background is None:
            return state
        return state.with_core(state.core.with_learner_of(self._background.state()))

    @property
    def guard(self) -> GuardStatus | None:
        """What the controller's guard is doing, if it has one."""
        if self._program is None:
            return self._controller.guard_status(self._initial)
        return self._program.guard()

    def step(self, y: Values, u_applied: Values | None = None) -> Float[np.ndarray, " du"]:
        """Finish the last step, if there is one, and begin the next: `update`, then `act`.

        Args:
            y: The measurement.
            u_applied: The input that the plant really received in the last step, if not the one
                that was returned for it.

        Returns:
            The input to apply, within the limits.
        """
        program = self._program
        if not self._pending or program is None:
            if u_applied is not None:
                raise RuntimeError("u_applied is the last step's input, but no step is unfinished")
            return self.act(y)
        y = as_sized(y, program.dy, "the measurement y")
        if not self._finish(program, u_applied, y):
            return self.act(y)
        self._pending = True
        return program.u.copy()

    def act(self, y: Values) -> Float[np.ndarray, " du"]:
        """Begin a step.

        Args:
            y: The measurement.

        Returns:
            The input to apply, within the limits.
        """
        if self._pending:
            raise RuntimeError("act was called twice: call update after applying each input")
        program = self._program
        if program is None:
            program = self._start(as_numpy(y, "the measurement y").size, self._initial)
        if not program.begin(as_sized(y, program.dy, "the measurement y")):
            raise RunError(Fault.DIVERGED, self.steps)
        self._pending = True
        return program.u.copy()

    def update(self, u_applied: Values | None = None) -> None:
        """Finish the step, and learn from it.

        A step that cannot be learned from is dropped with a `RunError`, and `act` may follow.

        Args:
            u_applied: The input that the plant really received, if not the one that `act` gave.
        """
        if not self._pending or self._program is None:
            raise RuntimeError("update was called before act")
        self._finish(self._program, u_applied, self._program.y)

    def _finish(self, program: Program, u_applied: Values | None, next_y: Sample) -> bool:
        """Finish a step. True if the program has the input for the next measurement ready."""
        if self._ends:
            self._check(program.dy, program.du, self.steps + 1)
        if u_applied is not None:
            program.u[:] = as_sized(u_applied, program.du, "u_applied")
        fault = program.finish(next_y)
        self._pending = False
        if fault > 0:
            raise RunError(Fault(fault), self.steps)
        self.steps += 1
        update = None if self._background is None else self._background.note(program.lesson)
        if update is None:
            return fault == 0
        program.play(update.published)
        if update.fault:
            raise RunError(Fault(update.fault), self.steps - 1)
        return False

    def save(self, path: FilePath) -> None:
        """Write the state, at any point in a step, with the controller's model and settings.

        Args:
            path: The file, which appears whole or not at all. An existing one keeps its mode, and
                a symbolic link is followed.
        """
        if self._background is not None:  # So that this loop goes on as one that loads will.
            self._background.hand_over()
        sizes = (0, 0) if self._program is None else (self._program.dy, self._program.du)
        write_state(path, self._stored(*sizes), self._settings)

    def load(self, path: FilePath) -> None:
        """Continue from a file that a `Live` with the same controller saved.

        Args:
            path: The file. If its controller differs from this one by more than rounding, a
                `ValueError` names the setting, and the state stays as it was.
        """
        program = self._program
        if self._controller.signature is None:
            arrays = load_arrays(path)
            dy, du = (np.size(arrays.get(name, ())) for name in (".y", ".u"))
        else:
            dy, du, _ = self._controller.signature
        stored = read_state(path, self._stored(dy, du), self._settings)
        state = stored["state"]
        if dy == 0:  # It was saved before its first step.
            self._initial = state
            self._program = None
        else:
            # A stored random key may be of another implementation.
            if program is None or program.dy != dy or not program.fits(self._own_part(state)):
                program = self._start(dy, state)
            self._stand_at(program, int(stored["steps"]), state)
            program.y[:] = stored["y"]
            program.u[:] = stored["u"]
        self.steps = int(stored["steps"])
        self._pending = bool(stored["pending"])

    def _start(self, dy: int, state: PyTree) -> Program:
        """Compile for measurements of this size, and stand at the first step."""
        du = input_count(self._controller, self._cost, state, dy, self._dtype)
        self._check(dy, du, 0)
        limits = np.asarray(as_limits(self._input_limits, du), self._dtype)
        signature = Signature(dy, du, self._dtype)
        cadence = background_cadence(self._controller)
        if cadence is not None and isinstance(self._controller, DRC):
            cost = self._cost.schedule(*signature)
            self._background = Background(self._controller.core, cadence, cost)
        defers = self._background is not None
        own = self._own_part(state)
        program = Program(self._controller, self._cost, own, signature, limits, defers)
        self._ends = False
        try:
            self._check(dy, du, 2**31)
        except ValueError:  # A recorded reference or cost runs out, so every step is checked.
            self._ends = True
        self._stand_at(program, 0, state)
        self._program = program
        return program

    def _stand_at(self, program: Program, steps: int, state: PyTree) -> None:
        program.stand_at(steps, self._own_part(state))
        if self._background is not None:
            self._background.start(state.core, steps)

    def _own_part(self, state: PyTree) -> PyTree:
        """What the loop's thread holds of the state."""
        return state if self._background is None else state.with_core(state.core.without_learner())

    def _check(self, dy: int, du: int, steps: int) -> None:
        self._controller.check(dy, du, steps)
        self._cost.check(dy, steps)

    @functools.cached_property
    def _settings(self) -> Settings:
        return settings_of(self._controller)

    def _stored(self, dy: int, du: int) -> dict[str, Any]:
        y = np.zeros(dy, self._dtype)
        u = np.zeros(du, self._dtype)
        if self._pending and self._program is not None and self._program.dy == dy:
            y[:] = self._program.y
            u[:] = self._program.u
        pending = np.bool_(self._pending)
        return dict(state=self.state, steps=np.int32(self.steps), pending=pending, y=y, u=u)


def _dtype_of(controller: Controller[Any]) -> np.dtype:
    """That of its signature, or else the widest of its arrays, or else JAX's default."""
    if controller.signature is not None:
        return np.dtype(controller.signature[2])
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(eqx.filter(controller, eqx.is_inexact_array))]
    widest = np.result_type(np.float32, *dtypes) if dtypes else float
    return np.dtype(jax.dtypes.canonicalize_dtype(widest))


def _check_rounding(controller: Controller[Any]) -> None:
    nominal = controller.linear_part()
    if not isinstance(nominal, LinearController):
        return
    drc = controller.comparator_class()
    model = drc.core.model if isinstance(drc, DRC) else None
    check_rounding(model if isinstance(model, LinearSystem) else None, nominal)
