"""One round's cost as a function of one vector, with what learners need of its curvature."""

import abc
import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import precise
from ._arrays import divide, safe_sqrt
from ._context import Context
from ._linalg import Scalar, eigenvalues

Stacked = Float[Array, " p"]  # v = [y; u]
Weight = Float[Array, " p"] | Float[Array, "p p"]  # A diagonal or a symmetric matrix.


@precise
def weigh(weight: Weight, array: Float[Array, "p ..."]) -> Float[Array, "p ..."]:
    if weight.ndim == 2:
        return jnp.tensordot(weight, array, 1)
    return weight.reshape(-1, *(1,) * (array.ndim - 1)) * array


def quadratic_form(weight: Array, vector: Array) -> Scalar:
    return jnp.sum(vector * weigh(weight, vector))


def dense(weight: Weight) -> Float[Array, "p p"]:
    return weight if weight.ndim == 2 else jnp.diag(weight)


class Stage(eqx.Module):
    """A convex function whose Hessian lies between W and `spread` * W, where W = root @ root."""

    root: eqx.AbstractVar[Weight]
    target: eqx.AbstractVar[Stacked]

    @abc.abstractmethod
    def __call__(self, v: Stacked) -> Scalar: ...

    def size(self, v: Stacked) -> Scalar:
        """The quadratic whose Hessian is W: a quadratic stage's value, and a yardstick for any."""
        return jnp.sum(weigh(self.root, v - self.target) ** 2) / 2

    def given(self, context: Context) -> "Stage":
        """The stage of one step, from one that a cost holds for all."""
        return self

    def whitened_gradient(self, offset: Stacked, effect: Stacked) -> Stacked:
        """root^-1 times the gradient at offset + root^-1 effect, for a diagonal root."""
        return jax.grad(self)(offset + effect / self.root) / self.root

    @abc.abstractmethod
    def curvature(self) -> tuple[Scalar, Scalar]:
        """Bounds (alpha, beta) on the Hessian's eigenvalues."""

    def spread(self) -> Scalar:
        return jnp.ones((), self.root.dtype)

    def smoothed(self, softness: Scalar) -> "Stage":
        """A convex function without kinks that is nowhere higher, and about `softness` lower at
        most.
        """
        return self

    def excess(self, v: Stacked, gradient: Stacked) -> Scalar:
        """How far the function at v is above its tangent of this gradient, which a smoothed form
        has at v.
        """
        return jnp.zeros((), v.dtype)

    def root_at(self, v: Stacked) -> Weight:
        """The root of a curvature to damp a Newton step from v with."""
        return self.root


class QuadraticStage(Stage):
    """(v - target)' weight (v - target)."""

    root: Weight
    target: Stacked
    weight: Weight

    @precise
    def __call__(self, v: Stacked) -> Scalar:
        return quadratic_form(self.weight, v - self.target)

    def whitened_gradient(self, offset: Stacked, effect: Stacked) -> Stacked:
        return weigh(self.root, offset - self.target) + effect

    def curvature(self) -> tuple[Scalar, Scalar]:
        values = self.weight if self.weight.ndim == 1 else eigenvalues(self.weight)
        return 2 * values.min(), 2 * values.max()


class ConvexStage(Stage):
    """function(v - target). Without strong convexity, `root` only sets the units of the signals."""

    root: Stacked
    target: Stacked
    function: Callable[..., Array]  # Of the context too, until that is `given`.
    alpha: Scalar
    beta: Scalar

    @precise
    def __call__(self, v: Stacked) -> Scalar:
        return self.function(v - self.target)

    def given(self, context: Context) -> Stage:
        return dataclasses.replace(self, function=eqx.Partial(self.function, context))

    def curvature(self) -> tuple[Scalar, Scalar]:
        return self.alpha, self.beta

    def spread(self) -> Scalar:
        return jnp.where(self.alpha > 0, self.beta / jnp.where(self.alpha > 0, self.alpha, 1), 1)


class HuberStage(Stage):
    """sum_i slope_i |v_i - target_i|, with each corner rounded off over `width`.

    `root` sets the signals' units.
    """

    root: Stacked
    target: Stacked
    slope: Stacked
    width: Stacked

    @precise
    def __call__(self, v: Stacked) -> Scalar:
        miss = v - self.target
        size = jnp.sign(miss) * miss  # Unlike abs, this has the subgradient 0 at rest.
        rounded = divide(miss * miss, 2 * self.width)
        return self.slope @ jnp.where(size < self.width, rounded, size - self.width / 2)

    def curvature(self) -> tuple[Scalar, Scalar]:
        return jnp.zeros((), self.root.dtype), self.root.max() ** 2

    def smoothed(self, softness: Scalar) -> Stage:
        return HuberStage(
            self.root,
            self.target,
            self.slope,
            jnp.maximum(self.width, divide(softness, self.slope)),
        )

    def excess(self, v: Stacked, gradient: Stacked) -> Scalar:
        conjugate = self.width @ divide(gradient * gradient, 2 * self.slope)
        return self(v) - gradient @ (v - self.target) + conjugate

    def root_at(self, v: Stacked) -> Weight:
        """That of the parabola which touches the function at v and lies above it."""
        return safe_sqrt(divide(self.slope, jnp.maximum(abs(v - self.target), self.width)))


def each_cost(stages: Stage, v: Float[Array, "n p"]) -> Float[Array, " n"]:
    """A stack of stages, each at its own point."""
    return jax.vmap(lambda stage, v: stage(v))(stages, v)
