"""How a run is to be taken: the one test for whether blocks may be taken at once, and whether
float32 needs an audit.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._backend import WithDerivative, at_once_if_known, compiled, in_float64, is_traced
from ..controllers._drc import DRC, PlainDRC
from ..core._arrays import Values, expect
from ..core._controller import Controller
from ..core._linalg import spectral_radius, squares_badly
from ..core._sources import Gaussian
from ..systems._conditioning import NOTICEABLE, conditioning
from ..systems._linear_controller import LinearController, disturbance_response, static_feedback
from ..systems._plant import LinearSystem, has_matrices
from ._blocks import model_for_blocks
from ._task import Task

# A Python bool is settled before compiling. Traced matrices leave the choice to the run.
Choice = bool | Bool[Array, ""]


class Route(NamedTuple):
    blocked: Choice = False
    audited: Choice = False  # Whether the audit is ready, for the chunks that may need it.
    error: Float[ArrayLike, ""] = np.float32(0)  # See `Conditioning`.
    rehearsed: bool = False  # Whether a learner's first steps are taken in float64 too.
    learns_afterwards: bool = False  # Whether a held filter plays a block, and then learns from it.
    lifts_model: bool = False  # Whether that learning takes the block in one product.


class Plan(NamedTuple):
    steps: int
    route: Route
    save: tuple[str, ...] = ("cost",)
    every: int = 1
    aligned: bool = True  # Whether the run starts where a draw of noise does.


def route_of(task: Task, controller: Controller[Any]) -> Route:
    route = _linear_route(task, controller)
    if not isinstance(controller, DRC) or not controller.holds or controller.linear_part() is None:
        return route
    if route.blocked is True and task.input_limits is None:
        return route
    model = controller.core.model
    lifts = False
    if has_matrices(model) and not is_traced(model, controller.nominal):
        with at_once_if_known():
            lifts = bool(conditioning(model, controller.nominal).liftable)
    return route._replace(blocked=False, learns_afterwards=True, lifts_model=lifts)


def _linear_route(task: Task, controller: Controller[Any]) -> Route:
    plant = task.plant
    if not has_matrices(plant):
        return Route()
    nominal = linear_part(plant, controller)
    traced = is_traced(plant, nominal)
    with at_once_if_known(plant, nominal):
        liftable, error = conditioning(plant, nominal)
        if not traced:
            liftable = bool(liftable)
            error = np.asarray(error)
        audited = plant.dtype == jnp.float32 and _can_audit(task, controller, nominal, error)
    exact = _has_exact_model(task, controller)
    # Only an exact model leaves a learner with features that hold nothing but round-off.
    drc = controller.comparator_class()
    learns = exact is True and isinstance(drc, PlainDRC) and drc.learner is not None
    rehearsed = learns and liftable is False and plant.dtype == jnp.float32
    return Route(_both(liftable, exact), audited, error, rehearsed)


def _can_audit(
    task: Task, controller: Controller[Any], nominal: LinearController, error: Values
) -> Choice:
    traced = is_traced(error)
    if not traced and error < np.float32(
        NOTICEABLE
    ):  # The loop is stable, and only an operating point can hurt.
        offset = task.cost.reference is not None or any(
            type(term) is not Gaussian for _, term in task.sensor.terms()
        )
        return offset or bool(np.any(np.asarray(task.plant.x0)))
    if nominal is controller and not task.is_adaptive and task.input_limits is None:
        return True
    # Feedback that the twin lacks may be all that holds it together.
    stable = in_float64(_is_stable, task.plant.dtype, task.plant, nominal)
    return stable if traced else bool(stable)


def lifts_in_float64(plant: LinearSystem, nominal: LinearController) -> bool:
    """Traced matrices are taken to.

    If they do not, the gap of the filter that is found shows it.
    """
    if plant.is_delay_line:
        return False
    return is_traced(plant, nominal) or bool(
        in_float64(conditioning, np.float64, plant, nominal).liftable
    )


def linear_part(plant: LinearSystem, controller: Controller[Any]) -> LinearController:
    """The linear feedback that the controller is known to contain."""
    nominal = controller.linear_part()
    if nominal is None:
        return static_feedback(np.zeros((plant.du, plant.dy), plant.dtype))
    expect(nominal, LinearController, "what linear_part returns", "a LinearController or None")
    return nominal  # pyright: ignore[reportReturnType]


def _has_exact_model(task: Task, controller: Controller[Any]) -> Choice:
    model = None if task.is_adaptive else model_for_blocks(task.plant, controller)
    if model is None:
        return False
    plant = task.plant
    pairs = [
        pair
        for pair in ((model.A, plant.A), (model.B, plant.B), (model.C, plant.C))
        if pair[0] is not pair[1]
    ]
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
    """1 if the matrices are equal, unless they are being differentiated: a change to one parts
    them.
    """
    return jnp.stack([(assumed == true).all() for assumed, true in pairs]).all().astype(jnp.float32)


@_coincide.defjvp
def _parted(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    zero = 0 * _coincide(*primals)  # Under `vmap`, a rule's results must have the function's lanes.
    return zero, zero
