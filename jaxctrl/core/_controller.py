"""The interface that `simulate` and a hardware loop share."""

import abc
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._backend import (
    Packed,
    changes,
    compiled,
    is_skipping,
    packed_once,
    quick_method,
    with_changes,
)
from ._arrays import Values, as_sample, as_vector
from ._context import Context
from ._cost import Cost, Schedule, check_cost
from ._status import GuardStatus, StepInfo

STEP_METHODS = "inform", "act", "update"


class Signature(NamedTuple):
    """The sizes of y and u, and their dtype."""

    dy: int
    du: int
    dtype: np.dtype


class Controller[State](eqx.Module):
    """A feedback law. Subclass it and define `init`, `act` and `update`.

    The module holds only settings. What changes from step to step is in the state: a pytree of
    arrays whose shapes and dtypes stay those that `init` gave. Each step calls `inform`, `act` and
    `update`, in that order and under `jit`.

    Examples:
        >>> class Proportional(jc.Controller):
        ...     gain: float
        ...
        ...     def init(self, key=None):
        ...         return ()
        ...
        ...     def act(self, state, y):
        ...         return -self.gain * y, state
        ...
        ...     def update(self, state, u_applied, cost):
        ...         return state, jc.StepInfo.quiet()
        >>> task = jc.Task(jc.LinearSystem(0.5, 1.0), jc.Quadratic(1.0, 1.0), jc.Constant(1.0))
        >>> jc.simulate(task, Proportional(0.5), steps=3).u[-1].tolist()
        [-0.5]
    """

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray | None = None) -> State:
        """Begin a run.

        Args:
            key: The controller's own random key, independent of the disturbances. A run or a
                `Live` with the key k passes `jax.random.fold_in(k, 2)`.

        Returns:
            The state before the first step.
        """

    def inform(self, state: State, context: Context) -> State:
        """Take note of the time and the set-point, before `act`. By default it does nothing.

        Args:
            state: The state after the last `update`.
            context: What is known of this step.

        Returns:
            The state for `act`.
        """
        return state

    @abc.abstractmethod
    def act(self, state: State, y: Values) -> tuple[Float[Array, " du"], State]:
        """Choose this step's input.

        Args:
            state: The state so far.
            y: The measurement, a vector.

        Returns:
            The input to apply, a vector, and the state for `update`.
        """

    @abc.abstractmethod
    def update(
        self, state: State, u_applied: Values, cost: Cost | Schedule
    ) -> tuple[State, StepInfo]:
        """Finish the step.

        Args:
            state: The state that `act` returned.
            u_applied: The input that the plant really received, after any limits.
            cost: This step's cost, which can be called and differentiated as `cost(y, u)`. From
                your own loop, pass the task's cost.

        Returns:
            The state for the next step, and a report.
        """

    @property
    def signature(self) -> Signature | None:
        """(dy, du, dtype), if they are fixed. They are then checked, and `Live` compiles early."""
        return None

    def check(self, dy: int, du: int, steps: int) -> None:
        """Raise `ValueError` for a run that this controller cannot serve.

        Args:
            dy: The number of outputs.
            du: The number of inputs.
            steps: The length of the run.
        """
        if self.signature is None:
            return
        own_dy, own_du, _ = self.signature
        if (own_dy, own_du) != (dy, du):
            raise ValueError(
                f"controller has the wrong shape: it maps {own_dy} outputs to {own_du} inputs, "
                f"but the plant has {dy} outputs and {du} inputs"
            )

    def resumed(self, state: PyTree) -> State:
        """Take over a run, as `simulate(..., start=)` does.

        Args:
            state: The state that the run ended with, which may be another controller's.

        Returns:
            The state to go on from. By default it is the same.
        """
        return state

    def linear_part(self) -> "Controller[Any] | None":
        """Name the linear feedback inside, so that a float32 run can be checked against float64.

        Returns:
            The `LinearController` to whose input this controller adds its own, if there is one.
        """
        return None

    def linear_state(self, state: State) -> Float[Array, " ds"]:
        """Needed only with a `linear_part` that has a state.

        Args:
            state: This controller's state.

        Returns:
            The vector s of its linear part.
        """
        raise NotImplementedError

    def guard_status(self, state: State) -> GuardStatus | None:
        """Report on the guard. A wrapper returns that of the controller inside it.

        Args:
            state: This controller's state.

        Returns:
            What its guard is doing, if it has one.
        """
        return None

    def comparator_class(self) -> "Controller[Any] | None":
        """Say what regret is against. A wrapper returns that of the controller inside it.

        Returns:
            The `DRC` whose fixed filters this controller competes with, if there is one.
        """
        return None


class _Adapted(Controller[PyTree]):
    """An object that has the three methods, but is no subclass."""

    inner: Any

    def init(self, key: PRNGKeyArray | None = None) -> PyTree:
        return self.inner.init(key)

    def act(self, state: PyTree, y: Values) -> tuple[Float[Array, " du"], PyTree]:
        return self.inner.act(state, y)

    def update(
        self, state: PyTree, u_applied: Values, cost: Cost | Schedule
    ) -> tuple[PyTree, StepInfo]:
        return self.inner.update(state, u_applied, cost)


def as_controller(controller: object) -> Controller[Any]:
    if isinstance(controller, Controller):
        return controller
    has_methods = all(hasattr(controller, method) for method in ("init", "act", "update"))
    if not has_methods or isinstance(controller, type):
        kind = "a class" if has_methods else f"of type {type(controller).__name__}"
        raise ValueError(f"controller must be an object with init, act and update, but is {kind}")
    return _Adapted(controller)


def as_state(state: PyTree, dtype: DTypeLike) -> PyTree:
    """What a user's `init` returned, with Python's numbers as arrays."""

    def as_leaf(leaf: Values) -> Array:
        if not eqx.is_array_like(leaf):
            raise ValueError(
                "init must return a state of arrays and numbers, but it holds a "
                f"{type(leaf).__name__}"
            )
        return jnp.asarray(leaf, dtype if isinstance(leaf, float) else None)

    return jax.tree.map(as_leaf, state)


def compiled_act[Method](act: Method) -> Method:
    """For the `act` of a controller with a signature: check y, and run compiled from Python too."""
    method: Any = act

    def checked(packed: Packed[Any], state: PyTree, y: Values) -> tuple[Array, PyTree]:
        controller = packed.unpack()
        dy, _, dtype = controller.signature
        u, after = method(controller, state, as_vector(y, dy, "the measurement y", dtype))
        return u, changes(state, after)

    program = compiled(checked, jax.jit)

    @functools.wraps(method)
    def call[State](self: Controller[State], state: State, y: Values) -> tuple[Array, State]:
        arguments = packed_once(self), state, as_sample(y, "the measurement y")
        u, changed = checked(*arguments) if is_skipping() else program(*arguments)
        return u, with_changes(state, changed)

    return quick_method(call)  # pyright: ignore[reportReturnType]


def compiled_update[Method](update: Method) -> Method:
    """The same for `update`, which always receives a `Schedule`."""
    method: Any = update

    def checked(packed: Packed[Any], state: PyTree, u: Values, cost: Packed[Any]) -> object:
        controller = packed.unpack()
        dy, du, dtype = controller.signature
        u = as_vector(u, du, "u_applied", dtype)
        return method(controller, state, u, cost.unpack().schedule(dy, du, dtype))

    program = compiled(checked, jax.jit)

    @functools.wraps(method)
    def call[State](
        self: Controller[State], state: State, u_applied: Values, cost: Cost | Schedule
    ) -> object:
        check_cost(cost)
        arguments = packed_once(self), state, as_sample(u_applied, "u_applied"), packed_once(cost)
        # Rare branches cannot be left out from inside a compiled call.
        return checked(*arguments) if is_skipping() else program(*arguments)

    return quick_method(call)  # pyright: ignore[reportReturnType]
