"""Costs of outputs and inputs, which may change with time and track a reference."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ._arrays import Values, as_array, as_callable, as_positive, cast, expect, known, overrides, safe_sqrt, shortest
from ._compiled import precise
from ._linalg import check_symmetric, symmetric, symmetric_root
from ._signals import Constant, Replay, Signal
from ._stages import ConvexStage, HuberStage, QuadraticStage, Stage, Weight, dense


class Cost(eqx.Module):
    """A convex cost of the output y, less an optional reference, and the input u."""

    reference: eqx.AbstractVar[Signal | None]

    @abc.abstractmethod
    def _stages(self, dy: int, du: int) -> Stage:
        """The stage with a zero target, each leaf with a leading time axis (of length 1 if constant)."""

    @property
    def strongly_convex(self) -> bool:
        """Whether Semi-ONS applies. A quadratic counts, since it is its own curvature bound."""
        return True

    @property
    def kinked(self) -> bool:
        """Whether its slope jumps, or may nearly do so."""
        return isinstance(self, Huber | Absolute)

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends."""
        return None if self.reference is None else self.reference.duration

    def check(self, dy: int, steps: int) -> None:
        """Refuse a cost that ends before `steps`."""
        if self.reference is not None:
            self.reference.check("the cost's reference", dy, steps)

    def check_sizes(self, dy: int, du: int) -> None:
        """Refuse a cost that does not fit these sizes, without computing anything."""
        _evaluate_at_rest.eval_shape(self, dy, du)

    def schedule(self, dy: int, du: int, dtype: Any) -> "Schedule":
        """This cost for given sizes, with its factorisations done once."""
        self.check(dy, 0)
        own = cast(self, dtype)
        return Schedule(cast(own._stages(dy, du), dtype), own.reference, dy, self.duration)

    @precise
    def __call__(self, y: Values, u: Values, t: Any = 0) -> Float[Array, ""]:
        y, u = jnp.atleast_1d(as_array(y, "y")), jnp.atleast_1d(as_array(u, "u"))
        v = jnp.concatenate([y, u.astype(y.dtype)])
        return self.schedule(len(y), len(u), v.dtype).at(jnp.asarray(t, jnp.int32))(v)


class Schedule(eqx.Module):
    """A cost fitted to a plant's sizes: one `Stage` of v = [y; u] for each time."""

    stages: Stage
    reference: Signal | None
    dy: int = eqx.field(static=True)
    duration: int | None = eqx.field(static=True)

    def schedule(self, dy: int, du: int, dtype: Any) -> "Schedule":
        return self

    @property
    def is_quadratic(self) -> bool:
        return isinstance(self.stages, QuadraticStage)

    def at(self, t: Int[Array, ""]) -> Stage:
        pick = lambda leaf: leaf[0] if len(leaf) == 1 else leaf[jnp.minimum(t, len(leaf) - 1)]
        stage: Any = jax.tree.map(pick, self.stages)
        if isinstance(stage, ConvexStage):
            stage = eqx.tree_at(lambda s: s.function, stage, Partial(stage.function, t))
        if self.reference is None:
            return stage
        target = self.reference.at(t[None], stage.target[: self.dy])[0]
        return eqx.tree_at(lambda s: s.target, stage, stage.target.at[: self.dy].set(target))

    def over(self, times: Int[Array, " n"]) -> Stage:
        return jax.vmap(self.at)(times)

    def evaluate(self, times: Int[Array, " n"], v: Float[Array, "n p"]) -> Float[Array, " n"]:
        return jax.vmap(lambda t, v: self.at(t)(v))(times, v)


class Quadratic(Cost):
    """(y - r)'Q(y - r) + u'Ru. Each weight is a scalar, a diagonal or a positive semidefinite matrix.

    The reference r is a constant, a (steps, dy) array, or a signal that is neither random nor adaptive.
    """

    Q: Array
    R: Array
    reference: Signal | None

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q, self.R = as_weight(Q, "Q"), as_weight(R, "R")
        self.reference = _as_reference(reference)

    def _stages(self, dy: int, du: int) -> Stage:
        return _quadratic_stages(self.Q[None], self.R[None], dy, du)


class VaryingQuadratic(Cost):
    """A `Quadratic` whose weights have a leading time axis. A plain number stays constant."""

    Q: Array
    R: Array
    reference: Signal | None

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q, self.R = as_weight(Q, "Q", timed=True), as_weight(R, "R", timed=True)
        if self.Q.ndim and self.R.ndim and len(self.Q) != len(self.R):
            raise ValueError(f"Q has {len(self.Q)} steps and R has {len(self.R)}; time is the first axis of both")
        self.reference = _as_reference(reference)

    @property
    def duration(self) -> int | None:
        return shortest([super().duration, *(len(weight) for weight in (self.Q, self.R) if weight.ndim)])

    def check(self, dy: int, steps: int) -> None:
        super().check(dy, steps)
        for name, weight in (("Q", self.Q), ("R", self.R)):
            if weight.ndim and len(weight) < steps:
                raise ValueError(f"{name} is too short: it has {len(weight)} steps, but {steps} are needed")

    def _stages(self, dy: int, du: int) -> Stage:
        Q, R = jnp.atleast_1d(self.Q), jnp.atleast_1d(self.R)
        Q, R = (jnp.broadcast_to(weight, (max(len(Q), len(R)), *weight.shape[1:])) for weight in (Q, R))
        return _quadratic_stages(Q, R, dy, du)


class ConvexCost(Cost):
    """`function(y - r, u)`, or `function(y - r, u, t)` if `time_varying`: any differentiable convex function.

    `curvature` = (alpha, beta) bounds its Hessian's eigenvalues. Semi-ONS needs alpha > 0.
    """

    function: Callable[..., Array]
    alpha: Float[Array, ""]
    beta: Float[Array, ""]
    reference: Signal | None
    time_varying: bool = eqx.field(static=True)
    curved: bool = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[..., Array],
        curvature: tuple[Values, Values],
        *,
        time_varying: bool = False,
        reference: Signal | Values | None = None,
    ) -> None:
        if not isinstance(curvature, tuple | list) or len(curvature) != 2:
            raise ValueError(f"curvature must be a pair (alpha, beta), but is {curvature!r}")
        self.function = as_callable(function, "function")
        self.alpha = as_positive(curvature[0], "curvature's alpha", or_zero=True)
        self.beta = as_positive(curvature[1], "curvature's beta")
        alpha, beta = known(self.alpha), known(self.beta)
        if alpha is not None and beta is not None and alpha > beta:
            raise ValueError(f"curvature must have alpha <= beta, but is ({alpha}, {beta})")
        self.reference, self.time_varying = _as_reference(reference), time_varying
        self.curved = alpha is None or bool(alpha > 0)

    @property
    def strongly_convex(self) -> bool:
        return self.curved

    def _stages(self, dy: int, du: int) -> Stage:
        root = jnp.full(dy + du, jnp.sqrt(self.alpha if self.curved else self.beta))
        function = _Split(self.function, dy, self.time_varying)
        return _constant(ConvexStage(root, 0 * root, function, self.alpha, self.beta))  # pyright: ignore[reportArgumentType]


class Huber(Cost):
    """sum_i Q_i h(y_i - r_i) + sum_j R_j h(u_j), where h(x) = x^2 up to |x| = delta and is linear beyond.

    The weights are scalars or diagonals. It is not strongly convex: learn with `ParameterFree`.
    """

    Q: Array
    R: Array
    delta: Float[Array, ""]
    reference: Signal | None

    def __init__(self, Q: Values, R: Values, delta: Values = 1.0, *, reference: Signal | Values | None = None):
        self.Q, self.R = _as_diagonal(Q, "Q"), _as_diagonal(R, "R")
        self.delta, self.reference = as_positive(delta, "delta"), _as_reference(reference)

    @property
    def strongly_convex(self) -> bool:
        return False

    def _stages(self, dy: int, du: int) -> Stage:
        return _huber_stages(self.Q, self.R, dy, du, 2 * self.delta, self.delta)


class Absolute(Cost):
    """sum_i Q_i |y_i - r_i| + sum_j R_j |u_j|. It is not strongly convex: learn with `ParameterFree`."""

    Q: Array
    R: Array
    reference: Signal | None

    def __init__(self, Q: Values, R: Values, *, reference: Signal | Values | None = None) -> None:
        self.Q, self.R = _as_diagonal(Q, "Q"), _as_diagonal(R, "R")
        self.reference = _as_reference(reference)

    @property
    def strongly_convex(self) -> bool:
        return False

    def _stages(self, dy: int, du: int) -> Stage:
        return _huber_stages(self.Q, self.R, dy, du, 1.0, 0.0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _evaluate_at_rest(cost: Cost, dy: int, du: int) -> Float[Array, ""]:
    return cost.schedule(dy, du, float).at(jnp.int32(0))(jnp.zeros(dy + du))


def check_cost(cost: Any) -> None:
    expect(cost, Cost | Schedule, "cost", "a cost such as Quadratic(Q, R); wrap a function in ConvexCost")
    if isinstance(cost, Cost) and overrides(cost, Cost, "__call__"):
        raise ValueError("cost overrides __call__, which runs do not use: wrap the function in ConvexCost")


def as_weight(value: Values, name: str, *, timed: bool = False) -> Array:
    """A positive semidefinite scalar, diagonal or matrix, behind a time axis if `timed`."""
    weight = as_array(value, name)
    rank = weight.ndim - timed
    if rank > 2 or weight.size == 0 or (rank == 2 and weight.shape[-1] != weight.shape[-2]):
        raise ValueError(f"{name} must be a scalar, a diagonal or a square matrix, but has shape {weight.shape}")
    if rank == 2:
        check_symmetric(weight, name, semidefinite=True)
    elif (values := known(weight)) is not None and (values < 0).any():
        raise ValueError(f"{name} must be positive semidefinite, but is indefinite, with entry {np.min(values):g}")
    return weight


def expand_weight(weight: Array, size: int, name: str) -> Weight:
    if weight.ndim and len(weight) != size:
        raise ValueError(f"{name} has shape {weight.shape}, but the signal it weighs has size {size}")
    return symmetric(weight) if weight.ndim == 2 else jnp.broadcast_to(weight, size)


def _quadratic_stages(Q: Array, R: Array, dy: int, du: int) -> Stage:
    def stage(Q: Array, R: Array) -> Stage:
        blocks = expand_weight(Q, dy, "Q"), expand_weight(R, du, "R")
        roots = [symmetric_root(2 * block, 2, 0.0) if block.ndim == 2 else safe_sqrt(2 * block) for block in blocks]
        diagonal = Q.ndim < 2 and R.ndim < 2
        join = lambda parts: jnp.concatenate(parts) if diagonal else block_diag(*map(dense, parts))
        return QuadraticStage(join(roots), jnp.zeros(dy + du, Q.dtype), join(blocks))

    return jax.vmap(stage)(Q, R)


def _huber_stages(Q: Array, R: Array, dy: int, du: int, slope: Array | float, width: Array | float) -> Stage:
    weight = jnp.concatenate([expand_weight(Q, dy, "Q"), expand_weight(R, du, "R")])
    zeros = jnp.zeros_like(weight)
    return _constant(HuberStage(safe_sqrt(2 * weight), zeros, slope * weight, zeros + width))


class _Split(eqx.Module):
    function: Callable[..., Array]
    dy: int = eqx.field(static=True)
    time_varying: bool = eqx.field(static=True)

    def __call__(self, t: Array, v: Array) -> Array:
        value = jnp.asarray(self.function(v[: self.dy], v[self.dy :], *([t] if self.time_varying else [])))
        if value.size != 1:
            raise ValueError(f"a ConvexCost's function must return one number, but returns shape {value.shape}")
        return value.reshape(()).astype(v.dtype)


def _constant(stage: Stage) -> Stage:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], stage)


def _as_diagonal(value: Values, name: str) -> Array:
    return as_positive(value, name, or_zero=True, max_ndim=1)


def _as_reference(reference: Signal | Values | None) -> Signal | None:
    if reference is None:
        return None
    if not isinstance(reference, Signal):
        values = as_array(reference, "reference")
        return Replay(values) if values.ndim == 2 else Constant(values)
    if reference.is_random or reference.is_adaptive:
        raise ValueError("reference must be known in advance: draw a random one first and pass it as a Replay")
    return reference
