"""Dense linear algebra whose derivatives are finite at ties."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import Square, WithDerivative, eigh
from ._arrays import divide, known

Scalar = Float[Array, ""]
Vector = Float[Array, " d"]

_DOUBLINGS = 32  # Covers 2^32 steps of a response.
_BALANCING_SWEEPS = 256


def identity_like(matrix: Square) -> Square:
    return jnp.eye(len(matrix), dtype=matrix.dtype)


def symmetric(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    return (matrix + matrix.mT) / 2


def check_symmetric(matrix: Array | np.ndarray, name: str, *, semidefinite: bool) -> None:
    """Refuse asymmetry or a negative eigenvalue beyond the round-off of a float32 product like G W
    G'.
    """
    values = known(matrix)
    if values is None:
        return
    size = np.abs(values).max(axis=(-2, -1))
    if (np.abs(values - values.mT).max(axis=(-2, -1)) > 1e-4 * size).any():
        raise ValueError(f"{name} must be symmetric")
    if semidefinite:
        smallest = np.linalg.eigvalsh((values + values.mT).astype(float) / 2)[..., 0]
        negative_diagonal = (np.diagonal(values, axis1=-2, axis2=-1).min(-1) < -1e-12 * size).any()
        if negative_diagonal or (smallest < -2e-7 * values.shape[-1] * size).any():
            raise ValueError(
                f"{name} must be positive semidefinite, but is indefinite, with eigenvalue "
                f"{smallest.min():.3g}"
            )


def eigenvalues(matrix: Square) -> Float[Array, " n"]:
    """Ascending eigenvalues of a symmetric matrix."""
    values, vectors = eigh(matrix)
    # The perturbation series about the present matrix carries the first two derivatives.
    change = vectors.T @ (matrix - lax.stop_gradient(matrix)) @ vectors
    gaps = values[:, None] - values[None]
    apart = abs(gaps) > jnp.finfo(values.dtype).eps ** 0.5 * abs(values).max()
    repulsion = jnp.where(apart, change**2 / jnp.where(apart, gaps, 1), 0).sum(1)
    return values + jnp.diag(change) + repulsion


@WithDerivative
def symmetric_root(matrix: Square, degree: int, floor: float) -> Square:
    """matrix^(1 / degree), for a symmetric matrix whose eigenvalues, but for round-off, are at
    least `floor`.
    """
    values, vectors = eigh(matrix)
    return (vectors * jnp.maximum(values, floor)[None] ** (1 / degree)) @ vectors.T


@symmetric_root.defjvp
def _root_rule(
    primals: tuple[Square, int, float], tangents: tuple[Square, int, float]
) -> tuple[Square, Square]:
    """Differentiate root^n = matrix, which unlike the eigenvectors is smooth at a tie."""
    matrix, degree, floor = primals
    n = abs(degree)
    result = symmetric_root(matrix, degree, floor)
    root = result if degree > 0 else symmetric_root(matrix, n, floor)
    powers = [jnp.linalg.matrix_power(root, power) for power in range(n)]
    values, vectors = eigh(matrix)
    roots = jnp.maximum(values, floor) ** (1 / n)
    gains = jnp.stack(
        [jnp.outer(roots**power, roots ** (n - 1 - power)) for power in range(n)]
    ).sum(0)

    def effect(change: Square) -> Square:
        return jnp.stack(
            [left @ change @ right for left, right in zip(powers, powers[::-1], strict=True)]
        ).sum(0)

    def cause(_: object, change: Square) -> Square:
        return vectors @ (divide(1.0, gains) * (vectors.T @ change @ vectors)) @ vectors.T

    change = lax.custom_linear_solve(effect, symmetric(tangents[0]), cause, symmetric=True)
    return result, change if degree > 0 else -result @ change @ result


def solve_lyapunov(A: Square, Q: Square) -> Square:
    """X = A'XA + Q for a stable A, by doubling."""

    def double(state: tuple[Square, Square], _: None) -> tuple[tuple[Square, Square], None]:
        power, total = state
        return (power @ power, total + power.T @ total @ power), None

    return lax.scan(double, (A, Q), length=_DOUBLINGS)[0][1]


def spectral_radius(A: Square) -> Float[Array, ""]:
    """Gelfand's formula by repeated squaring, since not every backend has a general eigensolver."""

    def square(power: Square, weight: Array) -> tuple[Square, Array]:
        size = lax.stop_gradient(jnp.abs(power).max())
        power = divide(power, size)
        return power @ power, weight * jnp.log(size)

    weights = 0.5 ** jnp.arange(_DOUBLINGS, dtype=A.dtype)
    power, logs = lax.scan(square, A, weights)
    last = jnp.abs(power).max()
    return jnp.exp(logs.sum() + weights[-1] / 2 * jnp.log(jnp.where(last > 0, last, 1)))


def cancellation(matrix: Square) -> Float[Array, ""]:
    """About the spectral radius that the matrix would have if none of its entries cancelled, in any
    units.
    """
    return jnp.sqrt(jnp.sum(abs(matrix * matrix.T), 1).max())


def squares_badly(A: Square) -> Bool[Array, ""]:
    """Whether repeated squaring loses A even in float64, as it does a companion matrix with
    clustered poles.
    """

    def square(power: Square, _: None) -> tuple[Square, Array]:
        squared = power @ power
        # Where an unstable matrix overflows, both sides do, and this is false.
        return squared, cancellation(power) ** 2 > 1e3 * jnp.maximum(cancellation(squared), 1)

    return lax.scan(square, lax.stop_gradient(A), length=14)[1].any()


def balancing_units(matrix: Square) -> Float[Array, " n"]:
    """Powers of two d for which the rows and columns of diag(d)^-1 matrix diag(d) have like sizes.

    These are Osborne's steps, damped so that all states can take them at once. A state that nothing
    feeds, or that feeds nothing, gets entries no larger than 1.
    """
    sizes = abs(lax.stop_gradient(matrix)) * (1 - identity_like(matrix))

    def sweep(units: Array, _: None) -> tuple[Array, None]:
        rows = jnp.maximum(sizes @ units / units, 1)
        columns = jnp.maximum((1 / units) @ sizes * units, 1)
        return units * (rows / columns) ** 0.25, None

    units = lax.scan(sweep, jnp.ones_like(matrix[0]), length=_BALANCING_SWEEPS)[0]
    return jnp.ldexp(jnp.ones_like(units), jnp.frexp(units)[1] - 1)
