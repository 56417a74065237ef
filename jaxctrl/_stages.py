"""The cost of a single round as a function of one vector, with what learners need of its curvature."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._arrays import divide, safe_sqrt
from ._compiled import precise
from ._linalg import eigenvalues

Vector = Float[Array, " p"]
Weight = Float[Array, " p"] | Float[Array, "p p"]  # A diagonal or a symmetric matrix.


@precise
def weigh(weight: Weight, array: Float[Array, "p ..."]) -> Float[Array, "p ..."]:
    if weight.ndim == 2:
        return jnp.tensordot(weight, array, 1)
    return weight.reshape(-1, *(1,) * (array.ndim - 1)) * array


def dense(weight: Weight) -> Float[Array, "p p"]:
    return weight if weight.ndim == 2 else jnp.diag(weight)


class Stage(eqx.Module):
    """A convex function whose Hessian lies between W and `spread` * W, where W = root @ root."""

    root: eqx.AbstractVar[Weight]
    target: eqx.AbstractVar[Vector]

    @abc.abstractmethod
    def __call__(self, v: Vector) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def whitened_gradient(self, offset: Vector, effect: Vector) -> Vector:
        """root^-1 times the gradient at offset + root^-1 effect."""

    @abc.abstractmethod
    def curvature(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Bounds (alpha, beta) on the Hessian's eigenvalues."""

    @abc.abstractmethod
    def spread(self) -> Float[Array, ""]: ...

    def smoothed(self, softness: Float[Array, ""]) -> "Stage":
        """A convex function without kinks that is nowhere higher, and about `softness` lower at most."""
        return self

    def excess(self, v: Vector, gradient: Vector) -> Float[Array, ""]:
        """How far the function at v is above its tangent of this gradient, which a smoothed form has at v."""
        return jnp.zeros((), v.dtype)

    def root_at(self, v: Vector) -> Weight:
        """The root of a curvature to damp a Newton step from v with."""
        return self.root


class QuadraticStage(Stage):
    """(v - target)' weight (v - target)."""

    root: Weight
    target: Vector
    weight: Weight

    @precise
    def __call__(self, v: Vector) -> Float[Array, ""]:
        return jnp.sum((v - self.target) * weigh(self.weight, v - self.target))

    def whitened_gradient(self, offset: Vector, effect: Vector) -> Vector:
        return weigh(self.root, offset - self.target) + effect

    def curvature(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        values = self.weight if self.weight.ndim == 1 else eigenvalues(self.weight)
        return 2 * values.min(), 2 * values.max()

    def spread(self) -> Float[Array, ""]:
        return jnp.ones((), self.root.dtype)


class ConvexStage(Stage):
    """function(v - target). Without strong convexity, `root` only sets the units of the signals."""

    root: Vector
    target: Vector
    function: Callable[[Vector], Array]
    alpha: Float[Array, ""]
    beta: Float[Array, ""]

    @precise
    def __call__(self, v: Vector) -> Float[Array, ""]:
        return self.function(v - self.target)

    def whitened_gradient(self, offset: Vector, effect: Vector) -> Vector:
        return jax.grad(self)(offset + effect / self.root) / self.root

    def curvature(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return self.alpha, self.beta

    def spread(self) -> Float[Array, ""]:
        return jnp.where(self.alpha > 0, self.beta / jnp.where(self.alpha > 0, self.alpha, 1), 1)


class HuberStage(Stage):
    """sum_i slope_i |v_i - target_i|, with each corner rounded off over `width`. `root` sets the signals' units."""

    root: Vector
    target: Vector
    slope: Vector
    width: Vector

    @precise
    def __call__(self, v: Vector) -> Float[Array, ""]:
        miss = v - self.target
        size = jnp.sign(miss) * miss  # Unlike abs, this has the subgradient 0 at rest.
        return self.slope @ jnp.where(size < self.width, divide(miss * miss, 2 * self.width), size - self.width / 2)

    def whitened_gradient(self, offset: Vector, effect: Vector) -> Vector:
        return jax.grad(self)(offset + effect / self.root) / self.root

    def curvature(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return jnp.zeros((), self.root.dtype), self.root.max() ** 2

    def spread(self) -> Float[Array, ""]:
        return jnp.ones((), self.root.dtype)

    def smoothed(self, softness: Float[Array, ""]) -> Stage:
        return HuberStage(self.root, self.target, self.slope, jnp.maximum(self.width, divide(softness, self.slope)))

    def excess(self, v: Vector, gradient: Vector) -> Float[Array, ""]:
        conjugate = self.width @ divide(gradient * gradient, 2 * self.slope)
        return self(v) - gradient @ (v - self.target) + conjugate

    def root_at(self, v: Vector) -> Weight:
        """That of the parabola which touches the function at v and lies above it."""
        return safe_sqrt(divide(self.slope, jnp.maximum(abs(v - self.target), self.width)))
