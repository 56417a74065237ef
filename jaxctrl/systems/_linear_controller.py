"""Linear controllers, and the loop that they close with a plant."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from .._arrays import Values, as_array, as_matrix, cast, overrides
from .._compiled import precise
from .._controller import STEP_METHODS, CompiledController, Leap, Shortcut
from .._costs import Schedule
from .._signals import PAGE
from .._status import StepInfo
from ._plant import LinearSystem
from ._response import Lifted, StateSpace
from ._rounding import RoundOff, restored, round_off_of


class LinearState(NamedTuple):
    s: Float[Array, " ds"]
    y: Float[Array, " dy"]


class LinearController(CompiledController):
    """u = Cs + Dy + uex and s' = As + By + Bu uex, where uex is whatever else reached the plant.

    As a nominal controller it offers omega = Cw s + y to the learner. Bu and Cw are zero unless given.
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
        (du, dy), ds = self.D.shape, int(as_array(A, "A").size ** 0.5)

        def block(value: Values, name: str, *shape: int) -> Array:
            array = as_array(np.zeros(shape, self.D.dtype) if value is None else value, name)
            if array.ndim < 2 and array.size == np.prod(shape) == max(shape):
                array = array.reshape(shape)
            if array.shape != shape:
                raise ValueError(f"the controller's {name} must have shape {shape}, but has shape {array.shape}")
            return cast(array, self.D.dtype)

        self.A, self.B, self.C = block(A, "A", ds, ds), block(B, "B", ds, dy), block(C, "C", du, ds)
        self.Bu, self.Cw = block(Bu, "Bu", ds, du), block(Cw, "Cw", dy, ds)
        self.round_off = round_off_of((A, B, C, D, Bu, Cw), _matrices(self))

    @property
    def signature(self) -> tuple[int, int, Any]:
        return self.D.shape[-1], self.D.shape[-2], self.D.dtype

    def init(self, key: Array | None = None) -> LinearState:
        return LinearState(jnp.zeros(len(self.A), self.D.dtype), jnp.zeros(self.D.shape[1], self.D.dtype))

    @precise
    def feedback(self, s: Array, y: Array) -> Float[Array, " du"]:
        return self.C @ s + self.D @ y

    @precise
    def omega(self, s: Array, y: Array) -> Float[Array, " dy"]:
        return self.Cw @ s + y

    @precise
    def advance(self, s: Array, y: Array, extra: Array) -> Float[Array, " ds"]:
        return self.A @ s + self.B @ y + self.Bu @ extra

    def _act(self, state: LinearState, y: Array) -> tuple[Array, dict[str, Any]]:
        return self.feedback(state.s, y), {"y": y}

    def _update(self, state: LinearState, u: Array, cost: Schedule) -> tuple[LinearState, StepInfo]:
        return state._replace(s=self.advance(*state, u - self.feedback(*state))), StepInfo.quiet()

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

    def shortcut_model(self, plant: LinearSystem) -> LinearSystem | None:
        return plant if self.is_linear else None

    def shortcut(self, plant: LinearSystem) -> Shortcut:
        lifted = Lifted.within(disturbance_response(plant, self).part(slice(plant.dy + plant.du)), PAGE)

        def leap(state: LinearState, x: Array, w: Array, e: Array, times: Array, cost: Schedule) -> Leap:
            joint, v = lifted(jnp.concatenate([x, state.s]), jnp.concatenate([w, e], 1))
            state = LinearState(joint[len(x) :], v[-1, : plant.dy])
            extra = jnp.zeros((PAGE, plant.du), v.dtype)
            return Leap(state, joint[: len(x)], v, extra, StepInfo.quiet(PAGE), jnp.bool_(True))

        return leap


def _matrices(controller: LinearController) -> list[Array]:
    return [controller.A, controller.B, controller.C, controller.D, controller.Bu, controller.Cw]


def static_feedback(K: Values) -> LinearController:
    """u = +Ky, with K of shape (inputs, outputs). python-control's gains have the opposite sign."""
    as_matrix(K, "K")
    return LinearController(np.zeros((0, 0)), None, None, K)


def disturbance_response(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    """From [w; e] to [y; u; omega], on the state [x; s]."""
    c, dtype = nominal, plant.dtype
    identity = jnp.eye(plant.dy, dtype=dtype)
    # Every path from x goes through y = Cx + e.
    into_state, into_output = (
        jnp.concatenate([plant.B @ c.D, c.B]),
        jnp.concatenate([identity, c.D, identity]),
    )
    from_s = jnp.concatenate([jnp.zeros_like(c.Cw), c.C, c.Cw])
    A = block_diag(plant.A, c.A) + jnp.concatenate(
        [into_state @ plant.C, jnp.concatenate([plant.B @ c.C, jnp.zeros_like(c.A)])], 1
    )
    B = jnp.concatenate([jnp.eye(len(A), plant.dx, dtype=dtype), into_state], 1)
    D = jnp.pad(into_output, ((0, 0), (plant.dx, 0)))
    return StateSpace(A, B, jnp.concatenate([into_output @ plant.C, from_s], 1), D)


def input_response(plant: LinearSystem, nominal: LinearController) -> StateSpace:
    """From uex to [y; u; omega], on the state [x; s]."""
    loop = disturbance_response(plant, nominal)
    D = jnp.eye(len(loop.C), plant.du, -plant.dy, dtype=plant.dtype)
    return StateSpace(loop.A, jnp.concatenate([plant.B, nominal.Bu]), loop.C, D)
