"""Linear controllers, and the loop that they close with a plant."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from .._backend import cast, precise
from ..core._arrays import Values, as_array, as_matrix, overrides
from ..core._controller import STEP_METHODS, Controller, Signature, compiled_act, compiled_update
from ..core._cost import Cost, Schedule
from ..core._status import StepInfo
from ._plant import LinearSystem
from ._response import StateSpace
from ._rounding import RoundOff, restored, round_off_of


class LinearState(NamedTuple):
    s: Float[Array, " ds"]
    y: Float[Array, " dy"]


class LinearController(Controller[LinearState]):
    """u = Cs + Dy + uex and s' = As + By + Bu uex, where uex is whatever else reached the plant.

    As a nominal controller it offers omega = Cw s + y to the learner.

    Args:
        A: The dynamics of the state s.
        B: How y enters it.
        C: How it enters u.
        D: How y enters u, of shape (inputs, outputs).
        Bu: How the extra input enters s; zero unless given.
        Cw: How s enters omega; zero unless given.

    Examples:
        >>> proportional_integral = jc.LinearController(A=1.0, B=1.0, C=-0.1, D=-0.5)
    """

    A: Float[Array, "ds ds"]
    B: Float[Array, "ds dy"]
    C: Float[Array, "du ds"]
    D: Float[Array, "du dy"]
    Bu: Float[Array, "ds du"]
    Cw: Float[Array, "dy ds"]
    round_off: RoundOff | None = eqx.field(default=None, kw_only=True, repr=False)

    def __init__(
        self,
        A: Values,
        B: Values,
        C: Values,
        D: Values,
        *,
        Bu: Values | None = None,
        Cw: Values | None = None,
    ) -> None:
        self.D = as_matrix(D, "D")
        du, dy = self.D.shape
        ds = int(as_array(A, "A").size ** 0.5)

        def block(value: Values, name: str, *shape: int) -> Array:
            array = as_array(np.zeros(shape, self.D.dtype) if value is None else value, name)
            if array.ndim < 2 and array.size == np.prod(shape) == max(shape):
                array = array.reshape(shape)
            if array.shape != shape:
                raise ValueError(
                    f"the controller's {name} must have shape {shape}, but has shape {array.shape}"
                )
            return cast(array, self.D.dtype)

        self.A = block(A, "A", ds, ds)
        self.B = block(B, "B", ds, dy)
        self.C = block(C, "C", du, ds)
        self.Bu = block(Bu, "Bu", ds, du)
        self.Cw = block(Cw, "Cw", dy, ds)
        self.round_off = round_off_of((A, B, C, D, Bu, Cw), _matrices(self))

    @property
    def signature(self) -> Signature:
        return Signature(self.D.shape[-1], self.D.shape[-2], self.D.dtype)

    def init(self, key: Array | None = None) -> LinearState:
        return LinearState(
            jnp.zeros(len(self.A), self.D.dtype), jnp.zeros(self.D.shape[1], self.D.dtype)
        )

    @precise
    def feedback(self, s: Array, y: Array) -> Float[Array, " du"]:
        return self.C @ s + self.D @ y

    @precise
    def omega(self, s: Array, y: Array) -> Float[Array, " dy"]:
        return self.Cw @ s + y

    @precise
    def advance(self, s: Array, y: Array, extra: Array) -> Float[Array, " ds"]:
        return self.A @ s + self.B @ y + self.Bu @ extra

    @compiled_act
    def act(self, state: LinearState, y: Values) -> tuple[Float[Array, " du"], LinearState]:
        return self.feedback(state.s, y), state._replace(y=y)

    @compiled_update
    def update(
        self, state: LinearState, u_applied: Values, cost: Cost | Schedule
    ) -> tuple[LinearState, StepInfo]:
        extra = u_applied - self.feedback(state.s, state.y)
        return state._replace(s=self.advance(state.s, state.y, extra)), StepInfo.quiet()

    @property
    def is_linear(self) -> bool:
        """Whether the matrices tell all, which they do not for a subclass with steps of its own."""
        return not overrides(self, LinearController, *STEP_METHODS, "feedback", "omega", "advance")

    def unrounded(self) -> "LinearController":
        """The controller as it was given. Cast it to float64 first."""
        return eqx.tree_at(_matrices, self, restored(_matrices(self), self.round_off))

    def linear_part(self) -> "LinearController | None":
        return self if self.is_linear else None

    def linear_state(self, state: LinearState) -> Float[Array, " ds"]:
        return state.s


def _matrices(controller: LinearController) -> list[Any]:
    return [controller.A, controller.B, controller.C, controller.D, controller.Bu, controller.Cw]


def static_feedback(K: Values) -> LinearController:
    """The controller u = +Ky. python-control's gains have the opposite sign.

    Args:
        K: The gain, of shape (inputs, outputs).

    Returns:
        A controller with no state.
    """
    as_matrix(K, "K")
    return LinearController(np.zeros((0, 0)), None, None, K)


def disturbance_response(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    """From [w; e] to [y; u; omega], on the state [x; s]."""
    plant = plant.dense()
    identity = jnp.eye(plant.dy, dtype=plant.dtype)
    # Every path from x goes through y = Cx + e.
    y_to_state = jnp.concatenate([plant.B @ nominal.D, nominal.B])
    y_to_output = jnp.concatenate([identity, nominal.D, identity])
    s_to_state = jnp.concatenate([plant.B @ nominal.C, jnp.zeros_like(nominal.A)])
    s_to_output = jnp.concatenate([jnp.zeros_like(nominal.Cw), nominal.C, nominal.Cw])

    A = block_diag(plant.A, nominal.A) + jnp.concatenate([y_to_state @ plant.C, s_to_state], 1)
    B = jnp.concatenate([jnp.eye(len(A), plant.dx, dtype=plant.dtype), y_to_state], 1)
    C = jnp.concatenate([y_to_output @ plant.C, s_to_output], 1)
    return StateSpace(A, B, C, jnp.pad(y_to_output, ((0, 0), (plant.dx, 0))))


def input_response(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    """From uex to [y; u; omega], on the state [x; s]."""
    loop = disturbance_response(plant, nominal)
    D = jnp.eye(len(loop.C), plant.du, -plant.dy, dtype=plant.dtype)
    return StateSpace(loop.A, jnp.concatenate([plant.B, nominal.Bu]), loop.C, D)
