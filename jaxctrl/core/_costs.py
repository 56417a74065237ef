"""The usual costs. Those with a closed form give it as their stages, for speed and accuracy."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from .._backend import is_traced, stack_of_one
from ._arrays import (
    Values,
    as_array,
    as_callable,
    as_positive,
    known,
    overrides,
    safe_sqrt,
    shortest,
)
from ._context import Context
from ._cost import Cost, as_curvature
from ._linalg import Scalar, check_symmetric, symmetric, symmetric_root
from ._signal import Signal
from ._stages import HuberStage, QuadraticStage, Stage, Weight, dense, quadratic_form

Error = Float[Array, " dy"]
Input = Float[Array, " du"]


class Quadratic(Cost):
    """(y - r)'Q(y - r) + u'Ru.

    Args:
        Q: The weight on the outputs: a scalar, a diagonal or a positive semidefinite matrix.
        R: The same for the inputs.
        reference: r: a constant, a (steps, dy) array, or a signal that is neither random nor
            adaptive.

    Examples:
        >>> float(jc.Quadratic(Q=[1.0, 2.0], R=0.5)(y=[1.0, 1.0], u=[2.0]))
        5.0
    """

    Q: Array
    R: Array

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q = as_weight(Q, "Q")
        self.R = as_weight(R, "R")
        self.reference = reference

    def penalty(self, error: Error, u: Input, context: Context) -> Scalar:
        return _quadratic_penalty(self.Q, self.R, error, u)

    @property
    def strongly_convex(self) -> bool:
        """A quadratic counts even with a singular weight, since it is its own curvature bound."""
        return _is_plain(self, Quadratic) or super().strongly_convex

    def stages(self, dy: int, du: int) -> Stage:
        if not _is_plain(self, Quadratic):
            return super().stages(dy, du)
        return _quadratic_stages(self.Q[None], self.R[None], dy, du)


class VaryingQuadratic(Cost):
    """A `Quadratic` whose weights change with time.

    Args:
        Q: The weights on the outputs, with a leading time axis. A plain number stays constant.
        R: The same for the inputs.
        reference: As for `Quadratic`.
    """

    Q: Array
    R: Array

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q = as_weight(Q, "Q", timed=True)
        self.R = as_weight(R, "R", timed=True)
        self.reference = reference
        if self.Q.ndim and self.R.ndim and len(self.Q) != len(self.R):
            raise ValueError(
                f"Q has {len(self.Q)} steps and R has {len(self.R)}; time is the first axis of both"
            )

    def penalty(self, error: Error, u: Input, context: Context) -> Scalar:
        Q, R = (weight[context.t] if weight.ndim else weight for weight in (self.Q, self.R))
        return _quadratic_penalty(Q, R, error, u)

    @property
    def duration(self) -> int | None:
        lengths = [len(weight) for weight in (self.Q, self.R) if weight.ndim]
        return shortest([super().duration, *lengths])

    @property
    def strongly_convex(self) -> bool:
        return _is_plain(self, VaryingQuadratic) or super().strongly_convex

    def check(self, dy: int, steps: int) -> None:
        for name, weight in (("Q", self.Q), ("R", self.R)):
            if weight.ndim and len(weight) < steps:
                raise ValueError(
                    f"{name} is too short: it has {len(weight)} steps, but {steps} are needed"
                )
        super().check(dy, steps)

    def stages(self, dy: int, du: int) -> Stage:
        if not _is_plain(self, VaryingQuadratic):
            return super().stages(dy, du)
        weights = jnp.atleast_1d(self.Q, self.R)
        steps = max(map(len, weights))
        Q, R = (jnp.broadcast_to(weight, (steps, *weight.shape[1:])) for weight in weights)
        return _quadratic_stages(Q, R, dy, du)


class ConvexCost(Cost):
    """Any differentiable convex function, as a cost.

    Args:
        function: `function(y - r, u)`, in JAX operations.
        curvature: Bounds (alpha, beta) on its Hessian's eigenvalues. Semi-ONS needs alpha > 0.
        time_varying: Whether it is `function(y - r, u, t)` instead.
        reference: As for `Quadratic`.

    Examples:
        >>> cost = jc.ConvexCost(lambda y, u: y @ y + 2 * u @ u, curvature=(2.0, 4.0))
        >>> float(cost(y=[1.0], u=[1.0]))
        3.0
    """

    function: Callable[..., Array]
    alpha: Scalar
    beta: Scalar
    time_varying: bool = eqx.field(static=True)
    curved: bool = eqx.field(static=True)  # Settled while alpha is known.

    def __init__(
        self,
        function: Callable[..., Array],
        curvature: tuple[Values, Values],
        *,
        time_varying: bool = False,
        reference: Signal | Values | None = None,
    ) -> None:
        self.alpha, self.beta = as_curvature(curvature)
        self.function = as_callable(function, "function")
        self.time_varying = time_varying
        self.reference = reference
        self.curved = is_traced(self.alpha) or float(self.alpha) > 0

    def penalty(self, error: Error, u: Input, context: Context) -> Values:
        return self.function(error, u, context.t) if self.time_varying else self.function(error, u)

    @property
    def curvature(self) -> tuple[Values, Values]:
        return self.alpha, self.beta

    @property
    def strongly_convex(self) -> bool:
        return self.curved


class _Kinked(Cost):
    """A weighted sum of absolute values, with the corners rounded off or not."""

    Q: Array
    R: Array

    @abc.abstractmethod
    def _slope_and_width(self) -> tuple[Scalar | float, Scalar | float]: ...

    def penalty(self, error: Error, u: Input, context: Context) -> Scalar:
        return self._stage(len(error), len(u))(jnp.concatenate([error, u]))

    @property
    def kinked(self) -> bool:
        return _is_plain(self, _Kinked)

    def stages(self, dy: int, du: int) -> Stage:
        return stack_of_one(self._stage(dy, du)) if self.kinked else super().stages(dy, du)

    def _stage(self, dy: int, du: int) -> Stage:
        slope, width = self._slope_and_width()
        weight = jnp.concatenate([expand_weight(self.Q, dy, "Q"), expand_weight(self.R, du, "R")])
        zeros = jnp.zeros_like(weight)
        return HuberStage(safe_sqrt(2 * weight), zeros, slope * weight, zeros + width)


class Huber(_Kinked):
    """sum_i Q_i h(y_i - r_i) + sum_j R_j h(u_j), where h(x) is x^2 near zero and linear beyond.

    It is not strongly convex: learn with `ParameterFree`.

    Args:
        Q: The weights on the outputs: a scalar or a diagonal.
        R: The same for the inputs.
        delta: The size of x at which h turns linear.
        reference: As for `Quadratic`.
    """

    delta: Scalar

    def __init__(
        self, Q: Values, R: Values, delta: Values = 1.0, *, reference: Signal | Values | None = None
    ) -> None:
        self.Q = _as_diagonal(Q, "Q")
        self.R = _as_diagonal(R, "R")
        self.delta = as_positive(delta, "delta")
        self.reference = reference

    def _slope_and_width(self) -> tuple[Scalar, Scalar]:
        return 2 * self.delta, self.delta


class Absolute(_Kinked):
    """sum_i Q_i |y_i - r_i| + sum_j R_j |u_j|.

    It is not strongly convex: learn with `ParameterFree`.

    Args:
        Q: The weights on the outputs: a scalar or a diagonal.
        R: The same for the inputs.
        reference: As for `Quadratic`.
    """

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q = _as_diagonal(Q, "Q")
        self.R = _as_diagonal(R, "R")
        self.reference = reference

    def _slope_and_width(self) -> tuple[float, float]:
        return 1.0, 0.0


def is_quadratic(cost: Cost) -> bool:
    kinds = Quadratic, VaryingQuadratic
    return any(isinstance(cost, kind) and _is_plain(cost, kind) for kind in kinds)


def _is_plain(cost: Cost, kind: type[Cost]) -> bool:
    """Whether the closed form holds, which it does not for a subclass with its own penalty."""
    return not overrides(cost, kind, "penalty")


def as_weight(value: Values, name: str, *, timed: bool = False) -> Array:
    """A positive semidefinite scalar, diagonal or matrix, behind a time axis if `timed`."""
    weight = as_array(value, name)
    rank = weight.ndim - timed
    if rank > 2 or weight.size == 0 or (rank == 2 and weight.shape[-1] != weight.shape[-2]):
        raise ValueError(
            f"{name} must be a scalar, a diagonal or a square matrix, but has shape {weight.shape}"
        )
    if rank == 2:
        check_symmetric(weight, name, semidefinite=True)
    elif (values := known(weight)) is not None and (values < 0).any():
        raise ValueError(
            f"{name} must be positive semidefinite, but is indefinite, with entry {values.min():g}"
        )
    return weight


def expand_weight(weight: Array, size: int, name: str) -> Weight:
    if weight.ndim and len(weight) != size:
        raise ValueError(
            f"{name} has shape {weight.shape}, but the signal it weighs has size {size}"
        )
    return symmetric(weight) if weight.ndim == 2 else jnp.broadcast_to(weight, size)


def _quadratic_penalty(Q: Array, R: Array, error: Error, u: Input) -> Scalar:
    on_error = quadratic_form(expand_weight(Q, len(error), "Q"), error)
    return on_error + quadratic_form(expand_weight(R, len(u), "R"), u)


def _quadratic_stages(Q: Array, R: Array, dy: int, du: int) -> Stage:
    def root(weight: Array) -> Array:
        return symmetric_root(2 * weight, 2, 0.0) if weight.ndim == 2 else safe_sqrt(2 * weight)

    def joined(on_y: Array, on_u: Array) -> Array:
        if on_y.ndim == on_u.ndim == 1:
            return jnp.concatenate([on_y, on_u])
        return block_diag(dense(on_y), dense(on_u))

    def stage(Q: Array, R: Array) -> Stage:
        Q = expand_weight(Q, dy, "Q")
        R = expand_weight(R, du, "R")
        return QuadraticStage(joined(root(Q), root(R)), jnp.zeros(dy + du, Q.dtype), joined(Q, R))

    return jax.vmap(stage)(Q, R)


def _as_diagonal(value: Values, name: str) -> Array:
    return as_positive(value, name, or_zero=True, max_ndim=1)
