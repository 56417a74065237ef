"""Quadratic norms |x|^2 = x' Lam x, held in the forms that learners maintain."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import cholesky, inverse, lower_inverse, precise, select
from ..core._linalg import identity_like

Factor = Float[Array, "d d"]

MAX_DENSE = 8192  # One such float32 matrix takes 256 MB, and a step holds a few.


class Diagonal(NamedTuple):
    """The metric Lam = diag(weights).

    Attributes:
        weights: Positive numbers, one per flattened parameter.
    """

    weights: Float[Array, " d"]

    def whiten(self, gradient: Float[Array, " d"]) -> Float[Array, " d"]:
        """A vector whose length is the gradient's dual norm."""
        return gradient / jnp.sqrt(self.weights)

    def solve(self, gradient: Float[Array, " d"]) -> Float[Array, " d"]:
        return gradient / self.weights

    def factored(self) -> "Factored":
        return Factored(jnp.diag(1 / jnp.sqrt(self.weights)))


class Factored(NamedTuple):
    """The metric Lam with Lam^-1 = VV'. Lam itself would soon turn indefinite in float32.

    Attributes:
        V: A square, invertible matrix.
    """

    V: Factor

    @precise
    def whiten(self, gradient: Float[Array, " d"]) -> Float[Array, " d"]:
        return gradient @ self.V

    @precise
    def solve(self, gradient: Float[Array, " d"]) -> Float[Array, " d"]:
        return self.V @ (gradient @ self.V)

    def factored(self) -> "Factored":
        return self

    def root(self) -> Factor:
        """S with Lam = S'S."""
        return inverse(self.V)


Metric = Diagonal | Factored


def factor(matrix: Float[Array, "d d"]) -> Factored:
    """The metric of a positive definite matrix, lifted a little if round-off has made it
    indefinite.
    """
    failed = jnp.isnan(cholesky(matrix)[0][-1, -1])
    lift = jnp.where(failed, 1e-7 * len(matrix), 0).astype(matrix.dtype)
    return Factored(cholesky(matrix + lift * jnp.diag(jnp.diag(matrix)))[1].T)


def add_diagonal(V: Factor, diagonal: Float[Array, " d"], keep: Array | float = 1.0) -> Factor:
    """The factor of keep * Lam + diag(diagonal). The diagonal may be negative."""
    inner = keep * identity_like(V) + V.T @ (diagonal[:, None] * V)
    # Errs towards a larger Lam, so that round-off cannot make a nearly singular `inner` indefinite.
    inner += 4 * jnp.finfo(V.dtype).eps * jnp.diag(jnp.diag(inner))
    changed = V @ cholesky(inner)[1].T
    return select(jnp.isfinite(changed).all(), changed, V)


class Added(NamedTuple):
    V: Factor  # Of Lam + rows' rows.
    lower: Float[Array, "n n"]  # L = cholesky(I + rows Lam^-1 rows')
    inverted: Float[Array, "n n"]  # L^-1
    gains: Float[Array, "d n"]  # Lam^-1 rows' L^-T


def add_rows(V: Factor, rows: Float[Array, "n d"]) -> Added:
    """Add rows' rows to the metric, at O(n d^2)."""
    if len(rows) == 1:  # The same in scalars, which vectorise across lanes where LAPACK does not.
        whitened = rows[0] @ V
        lower = jnp.sqrt(1 + whitened @ whitened).reshape(1, 1)
        gains = (V @ whitened)[:, None] / lower
        return Added(V - gains * (whitened[None] / (lower + 1)), lower, 1 / lower, gains)
    whitened = rows @ V
    gram = whitened @ whitened.T
    identity = identity_like(gram)
    lower, inverted = cholesky(identity + gram)
    gains = V @ (inverted @ whitened).T
    return Added(V - gains @ (lower_inverse(lower + identity) @ whitened), lower, inverted, gains)


def add_rows_in_turn(
    V: Factor, rows: Float[Array, "n d"]
) -> tuple[Factor, list[Float[Array, " d"]]]:
    """The same with no factorisation, and each row's Lam^-1 row once that row is in Lam.

    Each row takes an outer product off V. They are taken off together, so V is rounded once.
    """
    taken: list[tuple[Array, Array]] = []
    gains = []
    for row in rows:
        whitened = row @ V - sum((row @ left) * right for left, right in taken)
        solved = V @ whitened - sum((right @ whitened) * left for left, right in taken)
        length = jnp.sqrt(1 + whitened @ whitened)
        taken.append((solved / length, whitened / (length + 1)))
        gains.append(solved / length**2)
    return V - sum(left[:, None] * right[None] for left, right in taken), gains


def check_dense(size: int, name: str, advice: str) -> None:
    if size > MAX_DENSE:
        raise ValueError(
            f"{name} needs a full matrix over {size:,} parameters, past the limit of "
            f"{MAX_DENSE:,}: {advice}"
        )
