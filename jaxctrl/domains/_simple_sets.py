"""The Euclidean ball and the box."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from ..core._arrays import Values, as_array, as_positive, divide, known, norm
from ._convex_set import Jacobian, Point
from ._domain import Domain


class Ball(Domain):
    """A ball about zero.

    Args:
        radius: The largest Euclidean (Frobenius) norm of a member.
    """

    radius: Float[Array, ""]

    def __init__(self, radius: Values) -> None:
        self.radius = as_positive(radius, "radius")

    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        return jnp.sum(point * point) > self.radius**2

    def clip(self, point: Point) -> tuple[Point, PyTree]:
        length = norm(point)
        shrink = self.radius / jnp.maximum(length, self.radius)
        outward = jnp.where(length > self.radius, divide(point.ravel(), length), 0)
        return shrink * point, (shrink, outward)

    def jacobian(self, clipped: PyTree) -> Jacobian:
        shrink, outward = clipped
        return Jacobian(jnp.full((len(outward), 1, 1), shrink), jnp.sqrt(shrink) * outward)

    def drift(self, clipped: PyTree, change: PyTree) -> Float[Array, " d"]:
        return clipped[1] * change.radius

    def support(self, direction: Point) -> Float[Array, ""]:
        return self.radius * norm(direction)

    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        return 2 * self.radius

    def nearest_diagonal(self, point: Point, weights: Float[Array, " d"]) -> Point:
        def newton(nu: Array, point: Array, weights: Array, radius: Array) -> Array:
            # 1 / |w(nu)| is concave and increasing, so these steps rise to the root without
            # overshooting.
            w = weights * point / (weights + nu)
            slope = divide(jnp.sum(w * w / (weights + nu)), jnp.sum(w * w))
            return jnp.maximum(nu + divide(norm(w) / radius - 1, slope), 0)

        problem = point.ravel(), weights, self.radius
        frozen = lax.stop_gradient(problem)
        zero = jnp.zeros((), point.dtype)
        rising = lambda pair: pair[1] > pair[0] * (1 + 4 * jnp.finfo(point.dtype).eps)
        nu = lax.while_loop(
            rising, lambda pair: (pair[1], newton(pair[1], *frozen)), (zero - 1, zero)
        )[1]
        # At the root, one more step carries the implicit derivative, and another the next two.
        shrink = weights / (weights + newton(newton(nu, *problem), *problem))
        return jnp.where(self.may_exclude(point), shrink.reshape(point.shape) * point, point)


class Box(Domain):
    """Points whose entries lie between bounds.

    Args:
        lower: A number, or an array of the points' shape.
        upper: The same.
    """

    lower: Array
    upper: Array

    def __init__(self, lower: Values, upper: Values) -> None:
        self.lower = as_array(lower, "lower")
        self.upper = as_array(upper, "upper")
        if self.lower.ndim and self.upper.ndim and self.lower.shape != self.upper.shape:
            raise ValueError(
                f"lower has shape {self.lower.shape}, but upper has shape {self.upper.shape}"
            )
        low = known(self.lower)
        high = known(self.upper)
        if low is not None and high is not None and (low > high).any():
            raise ValueError(f"lower must not exceed upper, but they are {low} and {high}")

    def check(self, shape: tuple[int, ...]) -> None:
        for bound in (self.lower, self.upper):
            if bound.shape not in ((), shape):
                raise ValueError(
                    f"the Box's bounds have shape {bound.shape}, but its points have shape {shape}"
                )

    def may_exclude(self, point: Point) -> Bool[Array, ""]:
        return ((point < self.lower) | (point > self.upper)).any()

    def clip(self, point: Point) -> tuple[Point, PyTree]:
        below = point < self.lower
        above = point > self.upper
        return jnp.where(below, self.lower, jnp.where(above, self.upper, point)), (below, above)

    def jacobian(self, clipped: PyTree) -> Jacobian:
        return Jacobian.diagonal((~jnp.logical_or(*clipped)).astype(self.lower.dtype).ravel())

    def drift(self, clipped: PyTree, change: PyTree) -> Float[Array, " d"]:
        return (
            jnp.where(clipped[0], change.lower, 0) + jnp.where(clipped[1], change.upper, 0)
        ).ravel()

    def support(self, direction: Point) -> Float[Array, ""]:
        return jnp.sum(jnp.maximum(direction * self.lower, direction * self.upper))

    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        return norm(jnp.broadcast_to(self.upper - self.lower, shape))

    def nearest_diagonal(self, point: Point, weights: Float[Array, " d"]) -> Point:
        return self.clip(point)[0]
