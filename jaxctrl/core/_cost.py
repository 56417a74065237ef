"""What a cost must supply, and the form in which runs and learners use it."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .._backend import Packed, cast, is_traced, pack, precise, stack_of_one
from ._arrays import Values, as_array, as_callable, as_positive, as_vector, expect, known, overrides
from ._context import Context
from ._linalg import Scalar
from ._signal import Constant, Signal
from ._sources import Replay
from ._stages import ConvexStage, QuadraticStage, Stage


def as_reference(reference: Signal | Values | None) -> Signal | None:
    if reference is None or isinstance(reference, Signal):
        return reference
    values = as_array(reference, "reference")
    return Replay(values) if values.ndim == 2 else Constant(values)


class Cost(eqx.Module):
    """A convex cost of the output y and the input u. Subclass it and define `penalty`.

    Define `curvature` too, to learn with Semi-ONS.

    Attributes:
        reference: What y should follow, given by keyword: a constant, a (steps, dy) array, or a
            signal that is neither random nor adaptive.

    Examples:
        >>> class Quartic(jc.Cost):
        ...     def penalty(self, error, u, context):
        ...         return jnp.sum(error**4) + u @ u
        >>> float(Quartic(reference=1.0)(y=[3.0], u=[1.0]))
        17.0
    """

    reference: Signal | None = eqx.field(default=None, kw_only=True, converter=as_reference)

    @abc.abstractmethod
    def penalty(
        self, error: Float[Array, " dy"], u: Float[Array, " du"], context: Context
    ) -> Scalar:
        """The cost of one step, in JAX operations.

        Args:
            error: y less the reference.
            u: The input.
            context: The step's time and set-point.

        Returns:
            One number, convex in `error` and `u`.
        """

    @property
    def curvature(self) -> tuple[Values, Values] | None:
        """Bounds (alpha, beta) on the eigenvalues of the Hessian in [error; u], if known."""
        return None

    @property
    def duration(self) -> int | None:
        """How many steps it has, if it ends. A longer run is refused."""
        return None if self.reference is None else self.reference.duration

    @property
    def strongly_convex(self) -> bool:
        """Whether Semi-ONS applies. A traced alpha is taken to be positive."""
        if self.curvature is None:
            return False
        alpha = known(self.curvature[0])
        return alpha is None or bool(alpha > 0)

    @precise
    def __call__(self, y: Values, u: Values, t: Values = 0) -> Scalar:
        """Evaluate the cost.

        Args:
            y: The output.
            u: The input.
            t: The step.

        Returns:
            The cost of that step.
        """
        y = jnp.atleast_1d(as_array(y, "y"))
        u = jnp.atleast_1d(as_array(u, "u")).astype(y.dtype)
        self.check(len(y), 0)
        own = cast(self, y.dtype)
        context = _context(own.reference, jnp.asarray(t, jnp.int32), y)
        return _Penalty(own.penalty, len(y))(context, jnp.concatenate([y - context.reference, u]))

    def check(self, dy: int, steps: int) -> None:
        """Raise `ValueError` for a run that this cost cannot serve.

        Args:
            dy: The number of outputs.
            steps: The length of the run.
        """
        if self.reference is not None:
            self.reference.check("the cost's reference", dy, steps)
            if self.reference.is_adaptive or self.reference.is_random(dy):
                raise ValueError(
                    "reference must be known in advance: draw a random one first and pass it as "
                    "a Replay"
                )
        if self.duration is not None and self.duration < steps:
            raise ValueError(
                f"cost is too short: it has {self.duration} steps, but {steps} are needed"
            )

    # The rest is the library's own.

    @property
    def kinked(self) -> bool:
        """Whether its stages can round off their own kinks."""
        return False

    def stages(self, dy: int, du: int) -> Stage:
        """The stage with a zero target. Each leaf has a time axis, of length 1 if constant."""
        alpha, beta = (0.0, 2.0) if self.curvature is None else as_curvature(self.curvature)
        alpha = jnp.asarray(alpha)
        beta = jnp.asarray(beta, alpha.dtype)
        root = jnp.full(dy + du, jnp.sqrt(jnp.where(alpha > 0, alpha, beta)))
        function = _Penalty(as_callable(self.penalty, "penalty"), dy)
        return stack_of_one(ConvexStage(root, 0 * root, function, alpha, beta))

    def schedule(self, dy: int, du: int, dtype: DTypeLike) -> "Schedule":
        """This cost for given sizes, with its factorisations done once."""
        self.check(dy, 0)
        own = cast(self, dtype)
        return Schedule(cast(own.stages(dy, du), dtype), own.reference, dy, self.duration)


class Schedule(eqx.Module):
    """A cost fitted to a plant's sizes: one `Stage` of v = [y; u] for each time.

    A loop hands it to a controller with `now` set, as that step's cost.
    """

    stages: Stage
    reference: Signal | None
    dy: int = eqx.field(static=True)
    duration: int | None = eqx.field(static=True)
    now: Int[Array, ""] | None = None

    def __call__(self, y: Values, u: Values, t: Values | None = None) -> Scalar:
        dtype = self.stages.target.dtype
        du = self.stages.target.shape[-1] - self.dy
        v = jnp.concatenate([as_vector(y, self.dy, "y", dtype), as_vector(u, du, "u", dtype)])
        return self.at(self.clock(jnp.int32(0)) if t is None else jnp.asarray(t, jnp.int32))(v)

    def schedule(self, dy: int, du: int, dtype: DTypeLike) -> "Schedule":
        return self

    def of_step(self, t: Int[Array, ""]) -> "Schedule":
        return dataclasses.replace(self, now=t)

    def clock(self, own: Int[Array, ""]) -> Int[Array, ""]:
        """The loop's time, or a controller's own where no loop has set one."""
        return own if self.now is None else self.now

    @property
    def is_quadratic(self) -> bool:
        return isinstance(self.stages, QuadraticStage)

    def context(self, t: Int[Array, ""]) -> Context:
        return _context(self.reference, t, self.stages.target[0, : self.dy])

    def at(self, t: Int[Array, ""]) -> Stage:
        def current(leaf: Array) -> Array:
            return leaf[0] if len(leaf) == 1 else leaf[jnp.minimum(t, len(leaf) - 1)]

        context = self.context(t)
        stage = jax.tree.map(current, self.stages).given(context)
        if self.reference is None:
            return stage
        target = jnp.concatenate([context.reference, stage.target[self.dy :]])
        return eqx.tree_at(lambda stage: stage.target, stage, target)

    def over(self, times: Int[Array, " n"]) -> Stage:
        return jax.vmap(self.at)(times)

    def evaluate(self, times: Int[Array, " n"], v: Float[Array, "n p"]) -> Float[Array, " n"]:
        return jax.vmap(lambda t, v: self.at(t)(v))(times, v)


class _Penalty(eqx.Module):
    """A cost's `penalty`, of one stacked vector."""

    function: Callable[..., Array]
    dy: int = eqx.field(static=True)

    def __call__(self, context: Context, miss: Float[Array, " p"]) -> Scalar:
        value = jnp.asarray(self.function(miss[: self.dy], miss[self.dy :], context))
        if value.size != 1:
            raise ValueError(f"a cost must return one number, but returns shape {value.shape}")
        return value.reshape(()).astype(miss.dtype)


def _context(reference: Signal | None, t: Int[Array, ""], like: Float[Array, " dy"]) -> Context:
    return Context(t, jnp.zeros_like(like) if reference is None else reference.at(t[None], like)[0])


def as_curvature(curvature: object) -> tuple[Scalar, Scalar]:
    if not isinstance(curvature, tuple | list) or len(curvature) != 2:
        raise ValueError(f"curvature must be a pair (alpha, beta), but is {curvature!r}")
    alpha = as_positive(curvature[0], "curvature's alpha", or_zero=True)
    beta = as_positive(curvature[1], "curvature's beta")
    if not is_traced(alpha, beta) and float(alpha) > float(beta):
        raise ValueError(f"curvature must have alpha <= beta, but is ({alpha}, {beta})")
    return alpha, beta


def check_cost(cost: object) -> None:
    example = "a cost such as Quadratic(Q, R); wrap a function in ConvexCost"
    expect(cost, Cost | Schedule, "cost", example)
    if isinstance(cost, Cost) and overrides(cost, Cost, "__call__"):
        raise ValueError(
            "cost overrides __call__, which runs do not use: override "
            "penalty(self, error, u, context) instead"
        )


def check_sizes(cost: Cost, dy: int, du: int) -> None:
    """Refuse a cost that does not fit these sizes, without computing anything."""
    cost.check(dy, 0)
    if cost.curvature is not None:
        as_curvature(cost.curvature)
    _evaluate_at_rest.eval_shape(pack(cost), dy, du)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _evaluate_at_rest(cost: Packed[Cost], dy: int, du: int) -> Scalar:
    return cost.unpack().schedule(dy, du, float).at(jnp.int32(0))(jnp.zeros(dy + du))
