"""Keeping a DRC filter stable on other plants than its model, by the small-gain theorem.

On a variant, the controller recovers omega + D uex in place of omega, where D is the variant's
response from the extra input to omega, less the model's. That closes a loop through the filter M,
which is stable if the gain of D M is under 1 at every frequency.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from .._backend import at_once_if_known, compiled, in_float64, is_traced, precise
from ..core._arrays import as_array, as_count, expect, safe_sqrt
from ..domains._domain import Domain
from ..learners._learner import Learner
from ..learners._limited import Limited, Limits
from ..systems._design import check_stabilises
from ..systems._frequency import Frequencies, Transfer, nominal_loop, resolving_grid, share_seen
from ..systems._identification import IdentifiedModel
from ..systems._linear_controller import LinearController, input_response
from ..systems._plant import LinearSystem, is_linear
from ._features import Features

Variants = Sequence[LinearSystem | IdentifiedModel]

# Stability needs under 1. A third also keeps a variant's mismatch from amplifying by over 3.5 dB.
LOOP_GAIN = 1 / 3
MAX_VARIANTS = 256
MAX_ENTRIES = 2**25  # In any one table over the grid.
_SPACING = 1.0  # The grid then shows at least 96.9% of any peak.


class LoopGains(Limits):
    """A bound on the gain of D M for each variant and frequency, as a share of what is allowed.

    The loop is cut at omega or, transposed, at the inputs: see `_cuts_at_inputs`. A leading axis of
    two holds real and imaginary parts, since TPUs lack complex128.
    """

    variants: tuple[LinearSystem, ...]  # They identify the controller in stored states.
    differences: Float[Array, "2 few many variants frequencies"]  # Each row is over its unit.
    units: Float[Array, " few"]
    features: Float[Array, "2 memory frequencies"]  # Each one's response to omega.
    dy: int = eqx.field(static=True)

    @precise
    def __call__(self, params: Float[Array, "memory du channels"]) -> Float[Array, " limits"]:
        # The other channels hold the reference and the bias, which are outside the loop.
        taps = params[:, :, : self.dy]
        if _cuts_at_inputs(self.dy, du=taps.shape[1]):
            taps = taps.mT
        response = jnp.einsum("lmk,clf->cmkf", taps * self.units[None, None], self.features)
        loop = _product(self.differences, response[:, :, :, None])
        return _largest_singular_value_bound(loop).ravel()


def _cuts_at_inputs(dy: int, du: int) -> bool:
    """The bound is tighter and cheaper where the loop has fewer channels.

    A tie goes to the inputs, since a bound there also covers a guard that rescales them every step.
    """
    return du <= dy


def _product(
    left: Float[Array, "2 rows inner ..."], right: Float[Array, "2 inner columns ..."]
) -> Float[Array, "2 rows columns ..."]:
    """Of small complex matrices, whose long axes come last so that they vectorise."""
    times = lambda a, b: jnp.sum(a[:, :, None] * b[None], 1)
    real = times(left[0], right[0]) - times(left[1], right[1])
    imaginary = times(left[0], right[1]) + times(left[1], right[0])
    return jnp.stack([real, imaginary])


def _largest_singular_value_bound(
    matrices: Float[Array, "2 k k *points"],
) -> Float[Array, "*points"]:
    """The 4-norm of the singular values: smooth, and at most k^(1/4) times the largest."""
    if matrices.shape[1] == 1:
        return safe_sqrt(matrices[0, 0, 0] ** 2 + matrices[1, 0, 0] ** 2)
    adjoint = jnp.stack([matrices[0], -matrices[1]]).swapaxes(1, 2)
    gram = _product(adjoint, matrices)
    return safe_sqrt(safe_sqrt(jnp.sum(gram**2, (0, 1, 2))))


def stable_on(
    variants: Variants | None,
    learner: Learner[Any],
    plant: LinearSystem,
    nominal: LinearController,
    horizon: int | None,
    features: Features,
    domain: Domain,
) -> Learner[Any]:
    """The learner, held to filters whose loop gain is at most `LOOP_GAIN` on every variant."""
    if variants is None:
        return learner
    expect(variants, list | tuple, "variants", "a list of plants")
    as_count(len(variants), "the number of variants", most=MAX_VARIANTS)
    needed = dict(variants=variants, plant=plant, nominal=nominal, basis=features.basis)
    for name, value in needed.items():
        if is_traced(value):
            raise ValueError(
                f"variants needs the values of {name}, which is traced: build the controller "
                "outside jit, vmap or grad, and give a sweep an axis of whole controllers"
            )
    _check_holds_zero(domain, (features.memory, plant.du, features.channels(plant.dy)))
    with at_once_if_known():
        plants = tuple(
            _as_variant(variant, f"variants[{index}]", nominal)
            for index, variant in enumerate(variants)
        )
        return Limited(learner, _loop_gains(plants, plant, nominal, horizon, features))


def _check_holds_zero(domain: Domain, shape: tuple[int, ...]) -> None:
    if is_traced(domain):
        return
    with at_once_if_known(domain):
        if domain.clip(jnp.zeros(shape))[0].any():
            raise ValueError(
                "domain must hold the zero filter, since variants scales filters towards it"
            )


def _as_variant(variant: object, name: str, nominal: LinearController) -> LinearSystem:
    if isinstance(variant, IdentifiedModel):
        variant = variant.as_system()
    if not is_linear(variant):
        raise ValueError(
            f"{name} must be a LinearSystem with no dynamics of its own or an IdentifiedModel, "
            f"but is of type {type(variant).__name__}"
        )
    dy, du, _ = nominal.signature
    if (variant.dy, variant.du) != (dy, du):
        raise ValueError(
            f"{name} must have the model's {dy} outputs and {du} inputs, but has {variant.dy} "
            f"and {variant.du}"
        )
    try:
        check_stabilises(variant, nominal)
    except ValueError as error:
        raise ValueError(f"on {name}, {error}") from None
    return variant


def _loop_gains(
    variants: tuple[LinearSystem, ...],
    plant: LinearSystem,
    nominal: LinearController,
    horizon: int | None,
    features: Features,
) -> LoopGains:
    # A truncated model differs from the plant that it came from, which is then a variant too.
    plants = variants if horizon is None else (*variants, plant)
    delay = features.lags - 1 + (horizon or 0)
    width = 2 * max(features.lags, len(plants) * plant.dy * plant.du)
    states = max(each.dx for each in plants) + len(nominal.A)
    _check_size(int(np.pi * (states + delay) / _SPACING), width)  # No grid has fewer points.

    loops = [_to_omega(each, nominal) for each in plants]
    model = _to_omega(plant, nominal) if horizon is None else None
    shared_poles = np.zeros(0) if model is None else model.poles
    pole_sets = [np.concatenate([loop.poles, shared_poles]) for loop in loops]
    grid = resolving_grid(pole_sets, delay, _SPACING)
    _check_size(len(grid), width)

    if model is None:
        taps = np.asarray(in_float64(_taps_to_omega, np.float64, plant, nominal, horizon))
        modelled = np.polynomial.polynomial.polyval(np.exp(-1j * grid), taps).transpose(2, 0, 1)
    else:
        modelled = model.at(grid)
    differences = np.stack([loop.at(grid) - modelled for loop in loops]).transpose(2, 3, 0, 1)
    if _cuts_at_inputs(plant.dy, plant.du):
        differences = differences.swapaxes(0, 1)
    # Rescaling the loop's channels leaves its stability alone, and frees the bound of their units.
    units = abs(differences).max((1, 2, 3))
    differences /= np.where(units > 0, units, 1)[:, None, None, None]
    return LoopGains(
        variants,
        _in_parts(differences),
        as_array(units / (LOOP_GAIN * share_seen(_SPACING)), "the variants' response"),
        _in_parts(_feature_response(features, grid)),
        plant.dy,
    )


def _to_omega(plant: LinearSystem, nominal: LinearController) -> Transfer:
    loop = nominal_loop(plant, nominal)
    return Transfer.of(loop.A, loop.B, loop.C[-plant.dy :], loop.D[-plant.dy :])


@compiled
def _taps_to_omega(
    plant: LinearSystem, nominal: LinearController, horizon: int
) -> Float[Array, "taps dy du"]:
    return input_response(plant, nominal).part(slice(-plant.dy, None)).markov(horizon)


def _feature_response(
    features: Features, grid: Frequencies
) -> Complex[np.ndarray, "memory frequencies"]:
    delays = np.exp(-1j * np.outer(np.arange(features.lags), grid))
    return delays if features.basis is None else np.asarray(features.basis, float) @ delays


def _in_parts(values: Complex[np.ndarray, "*shape"]) -> Float[Array, "2 *shape"]:
    return as_array(np.stack([np.real(values), np.imag(values)]), "the variants' response")


def _check_size(frequencies: int, width: int) -> None:
    if frequencies * width > MAX_ENTRIES:
        raise ValueError(
            f"variants needs {width:,} numbers at each of {frequencies:,} frequencies or more, "
            f"past the limit of {MAX_ENTRIES:,} in all: give fewer or smaller variants, or lower "
            "memory or horizon"
        )
