"""The interface that `simulate` and a hardware loop share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from ._arrays import Values, as_sample, as_vector
from ._compiled import compiled, is_outermost, soon_on_host
from ._costs import Cost, Schedule, check_cost
from ._lanes import without_rare_work
from ._status import StepInfo

T = TypeVar("T")

STEP_METHODS = "act", "update", "_act", "_update"


class Leap(NamedTuple):
    """A page of closed-loop steps computed at once. It counts only if it is `exact`."""

    state: Any
    x: Float[Array, " dx"]
    v: Float[Array, "page p"]
    extra: Float[Array, "page du"]  # u less the linear part's.
    info: StepInfo
    exact: Bool[Array, ""]


# (controller state, x, w, e, times, cost) -> Leap
Shortcut = Callable[[Any, Array, Array, Array, Int[Array, " page"], Schedule], Leap]


class Controller(eqx.Module):
    """Configuration only: what changes from step to step is in the state that `init` returns."""

    @abc.abstractmethod
    def init(self, key: Array | None = None) -> Any:
        """The state before the first step."""

    @abc.abstractmethod
    def act(self, state: Any, y: Values) -> tuple[Float[Array, " du"], Any]:
        """The input to apply on measuring `y`."""

    @abc.abstractmethod
    def update(self, state: Any, u_applied: Values, cost: Cost | Schedule) -> tuple[Any, StepInfo]:
        """Finish the step, given the input that the plant really received and this round's cost."""

    def resumed(self, state: Any, key: Array) -> Any:
        """The state to go on from, given one that may be another controller's and the key of its run."""
        return state

    def linear_part(self) -> Any:
        """The `LinearController` to whose input this controller adds its own, if there is one."""
        return None

    def linear_state(self, state: Any) -> Float[Array, " ds"]:
        """The state of `linear_part`."""
        raise NotImplementedError

    def shortcut_model(self, plant: Any) -> Any:
        """The `LinearSystem` that this linear plant has to equal for `shortcut` to hold, or None if none will do."""
        return None

    def shortcut(self, plant: Any) -> Shortcut:
        """A faster equivalent of a page of `act` and `update` on this plant."""
        raise NotImplementedError

    def check(self, dy: int, du: int, steps: int) -> None:
        """Refuse a run that this controller cannot serve."""


def _quick_method(function: T) -> T:
    """A method that binds to a pytree, as Equinox's do, but without building and checking a module."""

    class Method:
        def __get__(self, module: Any, owner: Any = None) -> Any:
            return function if module is None else Partial(function, module)  # pyright: ignore[reportArgumentType]

    return Method()  # pyright: ignore[reportReturnType]


class CompiledController(Controller):
    """A controller whose steps check their arguments and run compiled, also from a Python loop."""

    @property
    @abc.abstractmethod
    def signature(self) -> tuple[int, int, Any]:
        """The sizes of y and u, and their dtype."""

    @abc.abstractmethod
    def _act(self, state: Any, y: Float[Array, " dy"]) -> tuple[Float[Array, " du"], dict[str, Any]]:
        """The input, and the fields of the state (a NamedTuple) that change."""

    @abc.abstractmethod
    def _update(self, state: Any, u: Float[Array, " du"], cost: Schedule) -> tuple[Any, StepInfo]: ...

    @_quick_method
    def act(self, state: Any, y: Values) -> tuple[Float[Array, " du"], Any]:
        u, changes = _compiled_act(self, state, as_sample(y, "the measurement y"))
        return u, state._replace(**changes)

    @_quick_method
    def update(self, state: Any, u_applied: Values, cost: Cost | Schedule) -> tuple[Any, StepInfo]:
        check_cost(cost)
        arguments = self, state, as_sample(u_applied, "u_applied"), cost
        if is_outermost():
            result, void = _usual_update(*arguments)
            if not soon_on_host(void):
                return result
        return _whole_update(*arguments)

    def check(self, dy: int, du: int, steps: int) -> None:
        own_dy, own_du, _ = self.signature
        if (own_dy, own_du) != (dy, du):
            raise ValueError(
                f"controller has the wrong shape: it maps {own_dy} outputs to {own_du} inputs, "
                f"but the plant has {dy} outputs and {du} inputs"
            )


def _act(controller: CompiledController, state: Any, y: Array) -> tuple[Array, dict[str, Any]]:
    dy, _, dtype = controller.signature
    return controller._act(state, as_vector(y, dy, "the measurement y", dtype))


def _update(controller: CompiledController, state: Any, u: Array, cost: Cost | Schedule) -> tuple[Any, StepInfo]:
    dy, du, dtype = controller.signature
    return controller._update(state, as_vector(u, du, "u_applied", dtype), cost.schedule(dy, du, dtype))


_compiled_act, _whole_update = compiled(_act, jax.jit), compiled(_update, jax.jit)
_usual_update = compiled(without_rare_work(_update), jax.jit)
