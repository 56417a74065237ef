"""What makes a controller the one that it is, under names that stored states keep for good.

The names on the left of the table are in users' files. When a class or a field is renamed or moved,
change only the class's name and the paths on the right. A setting that is None is left out, so a
new one that defaults to None leaves older files valid.
"""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._backend import compiled
from ..core._arrays import as_host
from ..domains._domain import Unconstrained
from ..learners._geometry import QuadraticNorms
from ..learners._optax import Optax
from ._drc import PlainDRC
from ._guard import Guard

Settings = dict[str, np.ndarray]
Getter = str | Callable[[Any], object]  # A path of attributes, or a function of the object.

_FLOAT32_ROUNDING = 4e-6
_FLOAT64_ROUNDING = 1e-9
_FLOOR = (
    0.03  # An entry that should be zero may hold this much of the rounding of the matrix's largest.
)
_PROBE = "learner.behaviour"
_PROBE_LEEWAY = 100  # An optimiser's steps amplify rounding.


def _same(*names: str) -> dict[str, Getter]:
    return {name: name for name in names}


def _behaviour(controller: PlainDRC) -> Array | None:
    """What a learner's functions do on fixed inputs.

    The numbers that they close over show nowhere else.
    """
    point = np.linspace(0.5, 1.5, math.prod(controller.shape), dtype=controller.signature.dtype)
    has_functions = lambda node: isinstance(node, Optax | QuadraticNorms)
    found = []
    for part in jax.tree.leaves(controller.learner, has_functions):
        if isinstance(part, Optax):
            found.append(_first_steps(part, point.reshape(controller.shape)).ravel())
        elif isinstance(part, QuadraticNorms):
            norm = jnp.asarray(part.function(jnp.diag(point), jnp.int32(3)), point.dtype)
            found.append(norm if norm.ndim == 1 else jnp.diagonal(norm))
    return jnp.concatenate(found) if found else None


@compiled
def _first_steps(learner: Optax, target: Array | np.ndarray) -> Array:
    def step(
        carry: tuple[Array, optax.OptState], slope: Array
    ) -> tuple[tuple[Array, optax.OptState], Array]:
        params, state = carry
        loss = lambda z: slope * jnp.sum((z - target) ** 2)
        params, state, _ = learner.update(state, params, loss, Unconstrained())
        return (params, state), params.ravel()[:8]

    start = jnp.zeros_like(target)
    slopes = jnp.array([1.0, 0.01, 10.0, 0.1], target.dtype)
    return jax.lax.scan(step, (start, learner.init(start)), slopes)[1]


def _optax_arguments(learner: Optax) -> dict[str, object]:
    return dict(learner.options, **learner.hyperparameters)


def _optax_name(learner: Optax) -> object:
    return (
        "a transformation"
        if isinstance(learner.factory, optax.GradientTransformation)
        else learner.factory
    )


_SEMI_ONS: dict[str, Getter] = {
    "step_size": "step_size",
    "regularizer": "regularizer.value",
    "weighted": "weighted",
    "forgetting": "regularizer.forgetting",
    "caution": "regularizer.caution",
}

# The library's class: (what files call it, {what files call a setting: where it is}). "" adds no
# name of its own.
TABLE: dict[str, tuple[str, dict[str, Getter]]] = {
    "PlainDRC": (
        "drc",
        {
            "model": "model",
            "nominal": "nominal",
            "memory": "features.memory",
            "basis": "features.basis",
            "bias": "features.bias",
            "reference": "features.reference",
            "domain": "domain",
            "learner": "learner",
            _PROBE: _behaviour,
            "params": "initial",
            "reach": "reach.weighted",
        },
    ),
    # `listen` only begins a run, so a state does not depend on it.
    "Guard": ("", {"": "inner", "back_off": lambda guard: guard.slowness is not None or None}),
    "Explorer": (
        "drc_ons_unknown",
        {
            "nominal": "inner.core.nominal",
            "memory": "inner.core.features.memory",
            "reference": "inner.core.features.reference",
            "horizon": lambda explorer: len(explorer.inner.core.model.taps) - 1,
            "domain": "inner.core.domain",
            "basis": "inner.core.features.basis",
            "bias": "inner.core.features.bias",
            "learner": "inner.core.learner",
            _PROBE: lambda explorer: _behaviour(explorer.inner.core),
            "back_off": lambda explorer: isinstance(explorer.inner, Guard) or None,
            "estimator": lambda explorer: "arx" if explorer.order else "paper",
            "exploration_steps": "exploration_steps",
            "exploration_std": "exploration_std",
            "order": "order",
        },
    ),
    "_Adapted": ("", {"": "inner"}),
    "LinearController": ("LinearController", _same("A", "B", "C", "D", "Bu", "Cw")),
    "FilteredXLMS": (
        "FilteredXLMS",
        {
            "model": "model",
            "taps": "taps",
            "step_size": "step_size",
            "error": lambda lms: lms.error % lms.model.dy,
            "reference": lambda lms: lms.reference % lms.model.dy,
        },
    ),
    "Clairvoyant": (
        "clairvoyant",
        {
            "model": "task.plant",
            "model.x0": "task.plant.x0",
            "cost": "task.cost",
            "process": "task.process",
            "sensor": "task.sensor",
            "steps": "steps",
        },
    ),
    # Models. A controller does not use its model's x0.
    "LinearSystem": ("LinearSystem", _same("A", "B", "C")),
    "Shift": ("delay line", {}),
    "StateSpace": ("state-space response", _same("A", "B", "C", "D")),
    "Markov": ("impulse response", {"markov": "taps"}),
    # Learners.
    "SemiONS": ("SemiONS", _SEMI_ONS),
    "HeldSemiONS": ("SemiONS", _SEMI_ONS | {"update_every": "cadence"}),
    "Held": ("", {"": "inner", "update_every": "cadence"}),
    "Cadence": ("", {"": lambda cadence: cadence.every or "auto"}),
    "GradientDescent": ("GradientDescent", _same("step_size", "power", "delay")),
    "OnlineNewtonStep": ("OnlineNewtonStep", _same("step_size", "regularizer")),
    "Optax": ("Optax", {"optimizer": _optax_name, "": _optax_arguments}),
    "ParameterFree": ("ParameterFree", _same("geometry", "initial_wealth", "lipschitz")),
    "Limited": ("", {"": "inner", "variants": "limits.variants"}),
    "_Full": ("full", {}),
    "_AdaGrad": ("adagrad", {}),
    "_Diagonal": ("diagonal", {}),
    "_Static": ("static", {}),
    "QuadraticNorms": ("QuadraticNorms", {}),
    # Domains.
    "Unconstrained": ("Unconstrained", {}),
    "OperatorNormBall": ("OperatorNormBall", _same("radius")),
    "Ball": ("Ball", _same("radius")),
    "Box": ("Box", _same("lower", "upper")),
    # Signals and costs.
    "Constant": ("Constant", _same("value")),
    "Gaussian": ("Gaussian", _same("std")),
    "RandomWalk": ("RandomWalk", _same("std")),
    "Sinusoid": ("Sinusoid", _same("period", "amplitude", "phase")),
    "SquareWave": ("SquareWave", _same("period", "amplitude", "phase")),
    "Replay": ("Replay", {"values": "recording"}),
    "Sum": (
        "sum",
        {"": lambda signal: [dict(factor=gain, signal=source) for gain, source in signal.terms()]},
    ),
    "Mapped": ("through", {"signal": "inner", "matrix": "matrix"}),
    "Quadratic": ("Quadratic", _same("Q", "R", "reference")),
    "VaryingQuadratic": ("VaryingQuadratic", _same("Q", "R", "reference")),
}


def settings_of(controller: object) -> Settings:
    """The controller as a flat table of numbers and words, such as `model.B` and
    `learner.step_size`.
    """
    return {name.removeprefix("."): value for name, value in _entries(controller, "", ())}


def first_difference(stored: Settings, own: Settings) -> str | None:
    """In words, the first setting that differs by more than rounding."""
    for name in own | stored:
        if name in stored and name in own and _agree(stored[name], own[name], name == _PROBE):
            continue
        found = _in_words(stored.get(name))
        needed = _in_words(own.get(name))
        contrast = "has other values" if found == needed else f"is {found}, but should be {needed}"
        return f"its {name or 'kind'} {contrast}"
    return None


def _entries(
    value: object, name: str, enclosing: tuple[int, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    if value is None or id(value) in enclosing:
        return
    if eqx.is_array(value) or isinstance(value, bool | int | float | complex | str):
        yield name, _as_plain(value)
        return
    kind, parts = _parts(value)
    if kind:
        yield name, np.asarray(kind)
    for part, item in parts.items():
        yield from _entries(item, f"{name}.{part}" if part else name, (*enclosing, id(value)))


def _as_plain(value: object) -> np.ndarray:
    """An array of a dtype that NumPy's files hold."""
    array = as_host(value)
    if array.dtype.isbuiltin == 2:  # Such as bfloat16.
        return array.astype(np.float32)
    return array.astype(str) if array.dtype.hasobject else array


def _parts(value: object) -> tuple[str, Mapping[str, object]]:
    """What to call a value, and the values inside it."""
    if isinstance(value, Mapping):
        return "", {str(key): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return "", {str(index): item for index, item in enumerate(value)}
    if isinstance(value, functools.partial):
        return "", {"": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, np.dtype | enum.Enum):
        return value.name, {}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        # A function goes by its bare name, since its module and address change from program to
        # program.
        if hasattr(value, "__name__"):
            return str(getattr(value, "__name__", "")), {}
        attributes = getattr(value, "__dict__", {})
        return type(value).__name__, {
            key: item for key, item in attributes.items() if not key.startswith("_")
        }

    own = type(value)
    fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    listed = next((base for base in own.__mro__ if _is_listed(base)), None)
    if listed is None:
        return own.__name__, fields
    kind, getters = TABLE[listed.__name__]
    parts = {part: _get(getter, value) for part, getter in getters.items()}
    if listed is own:
        return kind, parts
    inherited = {field.name for field in dataclasses.fields(listed)}
    return own.__name__, parts | {
        part: item for part, item in fields.items() if part not in inherited
    }


def _is_listed(kind: type) -> bool:
    return kind.__module__.startswith("jaxctrl.") and kind.__name__ in TABLE


def _get(getter: Getter, value: object) -> object:
    return operator.attrgetter(getter)(value) if isinstance(getter, str) else getter(value)


def _agree(stored: np.ndarray, own: np.ndarray, probed: bool) -> bool:
    if stored.shape != own.shape:
        return False
    if stored.dtype.kind not in "fc" or own.dtype.kind not in "fc":
        return bool(np.array_equal(stored, own))
    coarse = min(np.finfo(stored.dtype).bits, np.finfo(own.dtype).bits) < 64
    rounding = _FLOAT32_ROUNDING if coarse else _FLOAT64_ROUNDING
    if probed:
        rounding *= _PROBE_LEEWAY
    largest = float(np.abs(own[np.isfinite(own)]).max(initial=0))
    return np.allclose(stored, own, rtol=rounding, atol=_FLOOR * rounding * largest, equal_nan=True)


def _in_words(setting: np.ndarray | None) -> str:
    if setting is None:
        return "not set"
    return str(setting.tolist()) if setting.size <= 4 else f"an array of shape {setting.shape}"
