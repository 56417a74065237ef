"""Increasing sequences of quadratic norms x' N(G) x, where G sums the outer products of the
gradients.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._backend import rarely
from ..core._arrays import as_callable
from ..core._linalg import Vector, identity_like, symmetric_root
from ..domains._metrics import (
    Diagonal,
    Factor,
    Factored,
    Metric,
    add_diagonal,
    add_rows,
    check_dense,
    factor,
)

_ADVICE = 'use the "diagonal" geometry'


class Geometry(eqx.Module):
    """Keeps N(G) up to date, for gradients of length at most 1."""

    @abc.abstractmethod
    def init(self, like: Vector) -> PyTree:
        """The state for G = 0."""

    @abc.abstractmethod
    def update(self, state: PyTree, gradient: Vector, shrink: Float[Array, ""]) -> PyTree:
        """The state for shrink^2 (G + gradient gradient').

        `shrink` is below 1 only when the scale rises.
        """

    @abc.abstractmethod
    def metric(self, state: PyTree) -> Metric: ...


class _Static(Geometry):
    """N = I."""

    def init(self, like: Vector) -> Vector:
        return jnp.ones_like(like)

    def update(self, state: Vector, gradient: Vector, shrink: Array) -> Vector:
        return state

    def metric(self, state: Vector) -> Metric:
        return Diagonal(state)


class _Diagonal(Geometry):
    """N = diag(sqrt(1 + G_ii))."""

    def init(self, like: Vector) -> Vector:
        return jnp.zeros_like(like)

    def update(self, state: Vector, gradient: Vector, shrink: Array) -> Vector:
        return shrink**2 * (state + gradient**2)

    def metric(self, state: Vector) -> Metric:
        return Diagonal(jnp.sqrt(1 + state))


class _Full(Geometry):
    """N = 2I + G, held as a square root of its inverse."""

    def init(self, like: Vector) -> Factor:
        check_dense(len(like), 'the "full" geometry', _ADVICE)
        return jnp.eye(len(like), dtype=like.dtype) / 2**0.5

    def update(self, state: Factor, gradient: Vector, shrink: Array) -> Factor:
        V = add_rows(state, gradient[None]).V
        return rarely(
            shrink < 1, lambda: add_diagonal(V, jnp.full(len(V), 2 * (1 - shrink**2)), shrink**2), V
        )

    def metric(self, state: Factor) -> Metric:
        return Factored(state)


class SumState(NamedTuple):
    G: Float[Array, "d d"]
    rounds: Int[Array, ""]
    metric: Metric


class _FromSum(Geometry):
    """A norm computed afresh from G in every round."""

    @abc.abstractmethod
    def norm_of(self, G: Float[Array, "d d"], rounds: Array) -> Metric: ...

    def init(self, like: Vector) -> SumState:
        check_dense(len(like), "this geometry", _ADVICE)
        G = jnp.zeros((len(like), len(like)), like.dtype)
        return SumState(G, jnp.int32(0), self.norm_of(G, jnp.int32(0)))

    def update(self, state: SumState, gradient: Vector, shrink: Array) -> SumState:
        G = shrink**2 * (state.G + jnp.outer(gradient, gradient))
        return SumState(G, state.rounds + 1, self.norm_of(G, state.rounds + 1))

    def metric(self, state: SumState) -> Metric:
        return state.metric


class _AdaGrad(_FromSum):
    """N = (I + G)^(1/2)."""

    def norm_of(self, G: Float[Array, "d d"], rounds: Array) -> Metric:
        return Factored(symmetric_root(identity_like(G) + G, -4, 1.0))


class QuadraticNorms(_FromSum):
    """Norms of your own, as the geometry of `ParameterFree`.

    Args:
        function: `function(G, t)` gives the matrix, or its diagonal, after t rounds whose
            gradients' outer products sum to G. It must be positive definite, and must not shrink
            in the semidefinite order as G and t grow.
    """

    function: Callable[[Array, Array], Array]

    def __init__(self, function: Callable[[Array, Array], Array]) -> None:
        self.function = as_callable(function, "function")

    def norm_of(self, G: Float[Array, "d d"], rounds: Array) -> Metric:
        norm = jnp.asarray(self.function(G, rounds), G.dtype)
        if norm.shape not in (G.shape, G.shape[:1]):
            raise ValueError(
                f"function must return shape {G.shape} or {G.shape[:1]}, but returns {norm.shape}"
            )
        return Diagonal(norm) if norm.ndim == 1 else factor(norm)


_NAMED = {"full": _Full(), "adagrad": _AdaGrad(), "diagonal": _Diagonal(), "static": _Static()}


def as_geometry(geometry: str | Geometry) -> Geometry:
    if isinstance(geometry, Geometry):
        return geometry
    if not isinstance(geometry, str) or geometry not in _NAMED:
        raise ValueError(
            f"geometry must be one of {list(_NAMED)} or a QuadraticNorms, but is {geometry!r}"
        )
    return _NAMED[geometry]
