"""A DRC controller with a fixed filter, as one linear controller."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import compiled
from ..core._arrays import Values, as_count, expect, known
from ..systems._linear_controller import LinearController
from ..systems._plant import MAX_STATES
from ._drc import DRC, PlainDRC


def as_linear_controller(controller: DRC[Any], params: Values) -> LinearController:
    """Write a DRC controller with a fixed filter as one linear controller.

    Args:
        controller: A DRC controller. Its learner and its guard are left out.
        params: A filter, such as a run's `params`. Its taps on any reference or bias must be zero,
            since a linear controller reads only y.

    Returns:
        The controller that gives the same inputs as `controller.frozen(params)`, under input limits
        too. Its state is the nominal controller's, then the model's, then past values of omega.
    """
    expect(controller, DRC, "controller", "a controller from drc_ons, drc or gpc")
    fixed = controller.frozen(params).core
    assert fixed.initial is not None
    dy = fixed.signature.dy
    values = known(fixed.initial)
    if values is not None and values[:, :, dy:].any():
        raise ValueError(
            "params has taps on the reference or the bias, but a linear controller reads only y: "
            f"set params[:, :, {dy}:] to zero to keep the feedback alone"
        )
    as_count(sum(_sizes(fixed)), "the number of the controller's states", least=0, most=MAX_STATES)
    A, B, C, D, Bu, Cw = _matrices(fixed, fixed.initial[:, :, :dy])
    return LinearController(A, B, C, D, Bu=Bu, Cw=Cw)


def _sizes(controller: PlainDRC) -> tuple[int, int, int]:
    """Of the three parts of the state."""
    past = (controller.features.lags - 1) * controller.signature.dy
    return len(controller.nominal.A), len(controller.response.zero_state()), past


@compiled
def _matrices(controller: PlainDRC, taps: Float[Array, "memory du dy"]) -> tuple[Array, ...]:
    """Each signal is held as the matrix that gives it from [state; y; whatever else is added]."""
    dy, du, dtype = controller.signature
    nominal = controller.nominal
    response = controller.response
    if controller.features.basis is not None:
        taps = jnp.tensordot(controller.features.basis, taps, (0, 0))

    own, modelled, past = _sizes(controller)
    size = own + modelled + past
    identity = jnp.eye(size + dy + du, dtype=dtype)
    s, model, history, y, added = jnp.split(identity, [own, own + modelled, size, size + dy])

    omega = nominal.Cw @ s + y - response.output(model.T).T[-dy:]
    window = jnp.concatenate([omega, history])  # Newest first.
    extra = taps.swapaxes(0, 1).reshape(du, -1) @ window + added
    u = nominal.C @ s + nominal.D @ y + extra
    after = jnp.concatenate(
        [
            nominal.A @ s + nominal.B @ y + nominal.Bu @ extra,
            response.push(model.T, extra.T).T,
            window[:past],
        ]
    )
    A, B, Bu = jnp.split(after, [size, size + dy], 1)
    C, D, _ = jnp.split(u, [size, size + dy], 1)
    return A, B, C, D, Bu, omega[:, :size]
