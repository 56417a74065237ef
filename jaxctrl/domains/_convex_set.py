"""What the projection in a metric needs to know of a convex set."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._backend import precise
from ..core._linalg import Scalar, Vector

Point = Float[Array, "*shape"]


class Jacobian(NamedTuple):
    """The derivative of a projection: the symmetric matrix blockdiag(blocks) - normal normal'.

    Attributes:
        blocks: Square blocks along the diagonal.
        normal: A vector over the flattened point.
    """

    blocks: Float[Array, "count k k"]
    normal: Vector

    @staticmethod
    def diagonal(entries: Vector) -> "Jacobian":
        """A diagonal matrix.

        Args:
            entries: Its diagonal.

        Returns:
            The matrix.
        """
        return Jacobian(entries[:, None, None], jnp.zeros_like(entries))

    @precise
    def times(self, array: Float[ArrayLike, "d *columns"]) -> Float[Array, "d *columns"]:
        """The matrix times a vector or a matrix."""
        array = jnp.asarray(array)
        columns = array.reshape(len(array), -1)
        by_blocks = self.blocks @ columns.reshape(*self.blocks.shape[:2], -1)
        along_normal = jnp.outer(self.normal, self.normal @ columns)
        return (by_blocks.reshape(columns.shape) - along_normal).reshape(array.shape)


class ConvexSet(eqx.Module):
    """A Euclidean projection, and its derivatives."""

    @abc.abstractmethod
    def clip(self, point: Point) -> tuple[Point, PyTree]:
        """Project in the Euclidean norm.

        Args:
            point: Any point.

        Returns:
            The nearest member, and whatever `jacobian` and `drift` need to know of it.
        """

    @abc.abstractmethod
    def jacobian(self, clipped: PyTree) -> Jacobian:
        """Differentiate `clip` with respect to the flattened point.

        Args:
            clipped: The second result of `clip`.

        Returns:
            The derivative there.
        """

    @abc.abstractmethod
    def drift(self, clipped: PyTree, change: PyTree) -> Vector:
        """Differentiate `clip` with respect to the set's own settings.

        Args:
            clipped: The second result of `clip`.
            change: A tangent of this module, with the same fields.

        Returns:
            The derivative of the flattened projection along `change`.
        """

    @abc.abstractmethod
    def diameter(self, shape: tuple[int, ...]) -> Scalar:
        """Measure the set.

        Args:
            shape: The shape of its points.

        Returns:
            The largest Euclidean distance between members.
        """
