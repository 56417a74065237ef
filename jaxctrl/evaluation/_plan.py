"""How a run is to be taken: the one test for whether pages may be leaps, and whether float32 needs an audit."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._arrays import is_traced
from .._compiled import compiled
from .._controller import Controller
from .._linalg import spectral_radius, squares_badly
from .._primitives import WithDerivative, in_float64
from .._signals import Gaussian
from ..controllers._drc import DRC
from ..systems._conditioning import NOTICEABLE, conditioning
from ..systems._linear_controller import LinearController, disturbance_response, static_feedback
from ..systems._plant import LinearSystem, is_linear
from ._task import Task

# A Python bool is settled before compiling. Traced matrices leave the choice to the run.
Choice = bool | Bool[Array, ""]


class Route(NamedTuple):
    leaps: Choice = False
    audited: Choice = False  # Whether the audit is ready, for the chapters that may need it.
    error: Float[ArrayLike, ""] = np.float32(0)  # See `Conditioning`.
    rehearsed: bool = False  # Whether a learner's first steps are taken in float64 too.


class Plan(NamedTuple):
    steps: int
    route: Route
    save: tuple[str, ...] = ("cost",)
    every: int = 1
    aligned: bool = True  # Whether the run starts on a page boundary.


def route_of(task: Task, controller: Any) -> Route:
    plant = task.plant
    if not is_linear(plant):
        return Route()
    nominal = linear_part(plant, controller)
    traced = is_traced(plant, nominal)
    with contextlib.nullcontext() if traced else jax.core.eval_context():
        liftable, error = conditioning(plant, nominal)
        if not traced:
            liftable, error = bool(liftable), np.asarray(error)
        audited = plant.dtype == jnp.float32 and _can_audit(task, controller, nominal, error)
    exact = _has_exact_shortcut(task, controller)
    # Only an exact model leaves a learner with features that hold nothing but round-off.
    learns = isinstance(controller, DRC) and controller.learner is not None and exact is True
    rehearsed = learns and liftable is False and plant.dtype == jnp.float32
    return Route(_both(liftable, exact), audited, error, rehearsed)


def _can_audit(task: Task, controller: Any, nominal: LinearController, error: Any) -> Choice:
    traced = is_traced(error)
    if not traced and error < np.float32(NOTICEABLE):  # The loop is stable, and only an operating point can hurt.
        offset = task.cost.reference is not None or any(type(term) is not Gaussian for _, term in task.sensor.terms())
        return offset or bool(np.any(np.asarray(task.plant.x0)))
    if nominal is controller and not task.is_adaptive and task.input_limits is None:
        return True
    # Feedback that the twin lacks may be all that holds it together.
    stable = in_float64(_is_stable, task.plant.dtype, task.plant, nominal)
    return stable if traced else bool(stable)


def lifts_in_float64(plant: LinearSystem, nominal: LinearController) -> bool:
    """Traced matrices are taken to. If they do not, the gap of the filter that is found shows it."""
    return is_traced(plant, nominal) or bool(in_float64(conditioning, np.float64, plant, nominal).liftable)


def linear_part(plant: LinearSystem, controller: Any) -> LinearController:
    """The linear feedback that the controller is known to contain."""
    nominal = controller.linear_part() if isinstance(controller, Controller) else None
    return static_feedback(np.zeros((plant.du, plant.dy), plant.dtype)) if nominal is None else nominal


def _has_exact_shortcut(task: Task, controller: Any) -> Choice:
    if task.is_adaptive or not isinstance(controller, Controller):
        return False
    model = controller.shortcut_model(task.plant)
    if model is None:
        return False
    plant = task.plant
    pairs = [pair for pair in ((model.A, plant.A), (model.B, plant.B), (model.C, plant.C)) if pair[0] is not pair[1]]
    if any(assumed.shape != true.shape for assumed, true in pairs):
        return False
    if is_traced(pairs):
        return _coincide(pairs) > 0
    return all(np.array_equal(np.asarray(assumed, true.dtype), true) for assumed, true in pairs)


def _both(first: Choice, second: Choice) -> Choice:
    return False if first is False or second is False else first & second


@compiled
def _is_stable(plant: LinearSystem, nominal: LinearController) -> Bool[Array, ""]:
    """A loop whose powers cannot tell is taken to be: it needs the audit most."""
    A = disturbance_response(plant.unrounded(), nominal.unrounded()).A
    return (spectral_radius(A) < 1 - 1e-8) | squares_badly(A)


@WithDerivative
def _coincide(pairs: list[tuple[Array, Array]]) -> Float[Array, ""]:
    """1 if the matrices are equal, unless they are being differentiated: a change to one parts them."""
    return jnp.stack([(assumed == true).all() for assumed, true in pairs]).all().astype(jnp.float32)


@_coincide.defjvp
def _parted(primals: Any, tangents: Any) -> tuple[Array, Array]:
    zero = 0 * _coincide(*primals)  # Under `vmap`, a rule's results must have the function's lanes.
    return zero, zero
