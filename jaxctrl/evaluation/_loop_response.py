"""The frequency response and the margins of the loop that a controller closes with a plant."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from jaxtyping import Complex, Float

from .._backend import cast, float64_now, is_traced
from ..controllers._as_linear import as_linear_controller
from ..controllers._drc import DRC, HasCore
from ..core._arrays import Values, as_count, as_numpy
from ..core._controller import Controller
from ..systems._frequency import Frequencies, Transfer, nominal_loop
from ..systems._identification import IdentifiedModel
from ..systems._linear_controller import LinearController
from ..systems._margins import Margins, Sampled, classical_margins, disk_margins, grid_for, peak_of
from ..systems._plant import MAX_STATES, LinearSystem, is_linear
from ._simulate import Rollout

MAX_ENTRIES = 2**26  # In a response over all frequencies.
_POINTS_PER_STATE = 16  # About what the margins' grid has.
_MARGINAL = 1e-9  # A pole this near the unit circle cannot be told from one on it.


@dataclasses.dataclass(frozen=True)
class LoopResponse:
    """A loop that is broken at one place. An unstable one has no margins and an infinite peak.

    Attributes:
        stable: Whether every pole of the closed loop is inside the unit circle.
        spectral_radius: The size of its largest pole.
        broken_at: The plant's "output" or its "input".
        peak_sensitivity: The largest singular value of the sensitivity at any frequency.
        peak_frequency: Where that is, in radians per step.
        margins: "classical" if the loop has one channel there, and the margins are exact. Otherwise
            "disk": they are guaranteed for all channels changing at once and independently.
        gain_margin: The least and the greatest factor on the gain between which it stays stable.
        phase_margin: The change of phase that it bears either way, in degrees.
        frequencies: In radians per step, so that pi is the Nyquist frequency.
        loop: The open loop L at each, in the sign of negative feedback: -PK at the output and -KP
            at the input.
        sensitivity: (I + L)^-1 at each.
    """

    stable: bool
    spectral_radius: float
    broken_at: Literal["output", "input"]
    peak_sensitivity: float
    peak_frequency: float
    margins: Literal["classical", "disk"]
    gain_margin: tuple[float, float]
    phase_margin: float
    frequencies: Float[np.ndarray, " frequencies"] = dataclasses.field(repr=False)
    loop: Complex[np.ndarray, "frequencies k k"] = dataclasses.field(repr=False)
    sensitivity: Complex[np.ndarray, "frequencies k k"] = dataclasses.field(repr=False)

    @property
    def peak_sensitivity_db(self) -> float:
        """The peak sensitivity in decibels."""
        return 20 * math.log10(self.peak_sensitivity)


def loop_response(
    plant: LinearSystem | IdentifiedModel,
    controller: Controller[Any],
    params: Rollout | Values | None = None,
    *,
    broken_at: Literal["output", "input"] | None = None,
    frequencies: Values | None = None,
) -> LoopResponse:
    """Find a loop's frequency response, peak sensitivity and margins, in float64.

    Args:
        plant: Any linear plant, which need not be the controller's model.
        controller: A `LinearController`, or a DRC controller with its nominal and its model.
        params: A DRC controller's filter, or a run that ended with one. It is taken in full,
            whatever a guard would allow. A `frozen` controller needs none.
        broken_at: The plant's "output" or its "input". By default the output, unless only the input
            has a single channel.
        frequencies: Where to give the response, in radians per step. By default a grid that
            resolves every resonance. The peak and the margins do not depend on them.

    Returns:
        The response, with the loop's stability and margins.

    Examples:
        >>> response = jc.loop_response(jc.LinearSystem(1.0, 1.0), jc.static_feedback(-0.5))
        >>> response.stable, round(response.gain_margin[1], 3), round(response.phase_margin, 1)
        (True, 4.0, 75.5)
    """
    if isinstance(params, Rollout):
        if not isinstance(params.final.controller, HasCore):
            raise ValueError(
                "params must be a filter or a run of a controller from drc_ons, drc or gpc, but is "
                "a run of another kind"
            )
        params = params.params
    for name, value in dict(plant=plant, controller=controller, params=params).items():
        if is_traced(value):
            raise ValueError(f"{name} is traced: call loop_response outside jit, vmap or grad")
    with float64_now():
        plant = _as_plant(plant)
        linear = _as_linear(controller, params)
    linear.check(plant.dy, plant.du, 0)
    if broken_at is None:
        broken_at = "input" if plant.du == 1 < plant.dy else "output"
    if broken_at not in ("output", "input"):
        raise ValueError(f'broken_at must be "output" or "input", but is {broken_at!r}')
    frequencies = None if frequencies is None else _as_frequencies(frequencies)
    _check_size(plant, linear, frequencies)
    with np.errstate(divide="ignore", invalid="ignore"):  # At a pole on the unit circle.
        return _response(plant, linear, broken_at, frequencies)


def _as_plant(plant: object) -> LinearSystem:
    plant = plant.as_system() if isinstance(plant, IdentifiedModel) else plant
    if not is_linear(plant):
        raise ValueError(
            "plant must be a LinearSystem with no dynamics of its own or an IdentifiedModel, but "
            f"is of type {type(plant).__name__}: see NonlinearSystem.linearize"
        )
    return plant


def _as_linear(controller: object, params: Values | None) -> LinearController:
    if isinstance(controller, LinearController) and controller.is_linear:
        if params is not None:
            raise ValueError("params is for a DRC controller, but controller is a linear one")
        return controller
    if not isinstance(controller, DRC) or controller.linear_part() is None:
        raise ValueError(
            "controller must be a LinearController or come from drc_ons, drc or gpc, with no "
            f"steps of its own, but is of type {type(controller).__name__}"
        )
    if params is None and controller.core.learner is not None:
        raise ValueError("params is needed, since controller learns: pass a filter or a run")
    fixed = controller.core if params is None else controller.frozen(params)
    taps = np.array(fixed.init().params, float)
    taps[:, :, controller.signature.dy :] = 0  # The reference and the bias are outside the loop.
    return as_linear_controller(cast(fixed, np.float64), taps)


def _as_frequencies(values: Values) -> Frequencies:
    frequencies = np.atleast_1d(as_numpy(values, "frequencies")).astype(float)
    if frequencies.ndim != 1 or not len(frequencies):
        raise ValueError(f"frequencies must be a vector, but has shape {frequencies.shape}")
    if frequencies.min() < 0 or frequencies.max() > np.pi * (1 + 1e-6):
        raise ValueError(
            "frequencies must be from 0 to pi, in radians per step (2 pi dt times those in hertz), "
            f"but run from {frequencies.min():g} to {frequencies.max():g}"
        )
    return frequencies


def _check_size(
    plant: LinearSystem, controller: LinearController, frequencies: Frequencies | None
) -> None:
    name = "the number of states in plant and controller"
    states = as_count(plant.dx + len(controller.A), name, most=MAX_STATES)
    points = max(_POINTS_PER_STATE * states, 0 if frequencies is None else len(frequencies))
    name = "the number of frequencies times that of pairs of channels"
    as_count(points * max(plant.dy, plant.du) ** 2, name, most=MAX_ENTRIES)


def _response(
    plant: LinearSystem,
    controller: LinearController,
    broken_at: Literal["output", "input"],
    frequencies: Frequencies | None,
) -> LoopResponse:
    transfer = _sensitivity(plant, controller, broken_at)
    grid = grid_for(transfer)
    sampled = Sampled(transfer, grid, transfer.at(grid))
    radius = float(abs(transfer.poles).max())
    stable = radius < 1 - _MARGINAL
    single = len(transfer.D) == 1
    if stable:
        peak, peak_frequency = peak_of(sampled)
        margins = classical_margins(sampled) if single else disk_margins(sampled)
    else:
        peak = math.inf
        peak_frequency = math.nan
        margins = Margins((1.0, 1.0), 0.0)

    if frequencies is None:  # Zero is left out, since an integrator is infinite there.
        frequencies = grid[1:]
        sensitivity = sampled.values[1:]
    else:
        sensitivity = transfer.at(frequencies)
    P = Transfer.of(plant.A, plant.B, plant.C, np.zeros((plant.dy, plant.du))).at(frequencies)
    K = Transfer.of(controller.A, controller.B, controller.C, controller.D).at(frequencies)
    return LoopResponse(
        stable=stable,
        spectral_radius=radius,
        broken_at=broken_at,
        peak_sensitivity=peak,
        peak_frequency=peak_frequency,
        margins="classical" if single else "disk",
        gain_margin=margins.gain,
        phase_margin=margins.phase,
        frequencies=frequencies,
        loop=-P @ K if broken_at == "output" else -K @ P,
        sensitivity=sensitivity,
    )


def _sensitivity(plant: LinearSystem, controller: LinearController, broken_at: str) -> Transfer:
    """From a signal that is added at the break, unknown to the controller, to the sum there."""
    closed = nominal_loop(plant, controller)
    y, u, _ = np.split(np.asarray(closed.C), [plant.dy, plant.dy + plant.du])
    B = np.asarray(plant.B, float)
    if broken_at == "input":
        entry = np.concatenate([B, np.zeros(controller.Bu.shape)])
        return Transfer.of(closed.A, entry, u, np.eye(plant.du))
    entry = np.concatenate([B @ np.asarray(controller.D, float), np.asarray(controller.B, float)])
    return Transfer.of(closed.A, entry, y, np.eye(plant.dy))
