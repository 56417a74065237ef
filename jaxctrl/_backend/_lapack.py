"""Factorisations whose batches cannot deadlock, with derivative rules of their own."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, PyTree

from ._compiler import on_cpu
from ._lanes import per_lane
from ._primitives import WithDerivative

Square = Float[Array, "n n"]


def solve(matrix: Square, right: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """matrix^-1 right, for code that runs one lane at a time and is not differentiated.

    Factoring both sides together permutes `right` inside LAPACK. `jnp.linalg.solve` does that in
    a loop that, on a CPU, takes longer than the factorisation.
    """
    size = len(matrix)
    factors, _, _ = lax.linalg.lu(jnp.concatenate([matrix.T, right.T]).T)
    upper = factors[:, :size]
    width = _unthreaded_width(size) or right.shape[1]
    parts = [factors[:, start : start + width] for start in range(size, factors.shape[1], width)]
    solved = [lax.linalg.triangular_solve(upper, part, left_side=True) for part in parts]
    return jnp.concatenate(solved, 1)


def _unthreaded_width(size: int) -> int | None:
    """How many columns a triangular solve should take at once, if not all.

    OpenBLAS wakes its threads for 1024 entries or more, at a loss until there are far more.
    """
    return 1023 // size if on_cpu() and 32 <= size <= 64 else None


def _with_inverse_rule(invert: Callable[[Square], Square]) -> Callable[[Square], Square]:
    function = WithDerivative(lambda matrix: per_lane(invert)(matrix))

    @function.defjvp
    def _rule(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
        result = function(*primals)
        return result, -result @ tangents[0] @ result

    return function


def _invert(matrix: Square) -> Square:
    return solve(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


def _invert_lower(lower: Square) -> Square:
    size = len(lower)
    width = _unthreaded_width(size) or size
    columns = jnp.eye(size, width, dtype=lower.dtype)
    first = lax.linalg.triangular_solve(lower, columns, left_side=True, lower=True)
    if width == size:
        return first
    rest = jnp.pad(_invert_lower(lower[width:, width:]), ((width, 0), (0, 0)))
    return jnp.concatenate([first, rest], 1)


inverse = _with_inverse_rule(_invert)
lower_inverse = _with_inverse_rule(_invert_lower)


@WithDerivative
def cholesky(matrix: Square) -> tuple[Square, Square]:
    """The lower factor of a positive definite matrix, and its inverse. NaN if there is none."""
    lower = per_lane(functools.partial(lax.linalg.cholesky, symmetrize_input=False))(matrix)
    return lower, lower_inverse(lower)


@cholesky.defjvp
def _cholesky_rule(
    primals: tuple[Square], tangents: tuple[Square]
) -> tuple[tuple[Square, Square], tuple[Square, Square]]:
    lower, inverted = cholesky(*primals)
    change = (tangents[0] + tangents[0].T) / 2
    half_lower = jnp.tri(len(lower), dtype=lower.dtype) - jnp.eye(len(lower), dtype=lower.dtype) / 2
    relative = half_lower * (inverted @ change @ inverted.T)
    return (lower, inverted), (lower @ relative, -relative @ inverted)


@WithDerivative
def solve_definite(
    matrix: Square, right: Float[Array, " n"]
) -> tuple[Float[Array, " n"], Bool[Array, ""]]:
    """matrix^-1 right, from the lower triangle of a matrix, and whether it is positive definite.

    If it is not, the result is zero.
    """
    lower, definite = _definite_factor(matrix)
    return jnp.where(definite, _solve_factored(lower, right), 0), definite


@solve_definite.defjvp
def _definite_rule(primals: tuple[Square, Array], tangents: tuple[Square, Array]) -> PyTree:
    solution, definite = solve_definite(*primals)
    whole = lambda matrix: jnp.tril(matrix) + jnp.tril(matrix, -1).T
    identity = jnp.eye(len(solution), dtype=solution.dtype)
    _, inverted = cholesky(jnp.where(definite, whole(primals[0]), identity))
    change = (inverted @ (tangents[1] - whole(tangents[0]) @ solution)) @ inverted
    return (solution, definite), (jnp.where(definite, change, 0), np.zeros((), jax.dtypes.float0))


def _definite_factor(matrix: Square) -> tuple[Square, Bool[Array, ""]]:
    lower = per_lane(functools.partial(lax.linalg.cholesky, symmetrize_input=False))(matrix)
    return lower, jnp.isfinite(lower[-1, -1])


def _solve_factored(lower: Square, right: Float[Array, " n"]) -> Float[Array, " n"]:
    return per_lane(lambda lower, right: cho_solve((lower, True), right))(lower, right)


def eigh(matrix: Square) -> tuple[Float[Array, " n"], Square]:
    """Ascending eigenvalues and their vectors, as constants for derivatives."""
    values, vectors = per_lane(lambda matrix: jnp.linalg.eigh(matrix))(lax.stop_gradient(matrix))
    return values, vectors
