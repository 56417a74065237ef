"""Dense linear algebra whose derivatives are finite at ties and whose batches cannot deadlock."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ._arrays import divide, known
from ._compiled import on_cpu
from ._lanes import per_lane
from ._primitives import WithDerivative

Square = Float[Array, "n n"]

_DOUBLINGS = 32  # Covers 2^32 steps of a response.
_BALANCING_SWEEPS = 256


def identity_like(matrix: Square) -> Square:
    return jnp.eye(len(matrix), dtype=matrix.dtype)


def symmetric(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    return (matrix + matrix.mT) / 2


def transposed(matrix: Float[Array, "a b"]) -> Float[Array, "b a"]:
    """A transpose that is really carried out, for use in a product.

    XLA folds a plain transpose into the product, and on a CPU such a product wakes the thread pool, which
    takes several times longer than the arithmetic.
    """
    return lax.optimization_barrier(lax.optimization_barrier(matrix).T)


def stored(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The array, computed once. XLA would rather repeat cheap work for each reader, but not a division."""
    return array / (1 + jnp.isnan(array).astype(array.dtype))


def sum_taps(array: Float[Array, "*rows taps groups"]) -> Float[Array, "*rows groups"]:
    """The sum over the last axis but one; as a product if the last is too short for a reduction to vectorise."""
    *rows, taps, groups = array.shape
    if groups == 1 or groups > 32:
        return array.sum(-2)
    return array.reshape(*rows, -1) @ np.tile(np.eye(groups, dtype=array.dtype), (taps, 1))


def check_symmetric(matrix: Array, name: str, *, semidefinite: bool) -> None:
    """Refuse asymmetry or a negative eigenvalue beyond the round-off of a float32 product like G W G'."""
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
                f"{name} must be positive semidefinite, but is indefinite, with eigenvalue {smallest.min():.3g}"
            )


def solve(matrix: Square, right: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """matrix^-1 right, for code that runs one lane at a time and is not differentiated.

    Factoring both sides together permutes `right` inside LAPACK. `jnp.linalg.solve` does that in a loop that,
    on a CPU, takes several times longer than the factorisation.
    """
    factors, size = lax.linalg.lu(jnp.concatenate([matrix.T, right.T]).T)[0], len(matrix)
    width = _unthreaded_width(size) or right.shape[1]
    parts = [factors[:, start : start + width] for start in range(size, factors.shape[1], width)]
    upper = factors[:, :size]
    return jnp.concatenate([lax.linalg.triangular_solve(upper, part, left_side=True) for part in parts], 1)


def _unthreaded_width(size: int) -> int | None:
    """How many columns a triangular solve should take at once, if not all.

    OpenBLAS wakes its threads for 1024 entries or more, at a loss until there are far more.
    """
    return 1023 // size if on_cpu() and 32 <= size <= 64 else None


def _inverse_with_rule(invert: Any) -> Any:
    function = WithDerivative(lambda matrix: per_lane(invert)(matrix))

    @function.defjvp
    def _rule(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
        result = function(*primals)
        return result, -result @ tangents[0] @ result

    return function


def _invert_lower(lower: Square) -> Square:
    size = len(lower)
    width = _unthreaded_width(size) or size
    first = lax.linalg.triangular_solve(lower, jnp.eye(size, width, dtype=lower.dtype), left_side=True, lower=True)
    if width == size:
        return first
    return jnp.concatenate([first, jnp.pad(_invert_lower(lower[width:, width:]), ((width, 0), (0, 0)))], 1)


inverse = _inverse_with_rule(lambda matrix: solve(matrix, identity_like(matrix)))
lower_inverse = _inverse_with_rule(_invert_lower)


@WithDerivative
def cholesky(matrix: Square) -> tuple[Square, Square]:
    """The lower factor of a positive definite matrix, and that factor's inverse. NaN if there is none."""
    lower = per_lane(functools.partial(lax.linalg.cholesky, symmetrize_input=False))(matrix.T)  # LAPACK's layout.
    return lower, lower_inverse(lower)


@cholesky.defjvp
def _cholesky_rule(primals: tuple[Square], tangents: tuple[Square]) -> Any:
    lower, inverted = cholesky(*primals)
    half_lower = jnp.tri(len(lower), dtype=lower.dtype) - identity_like(lower) / 2
    relative = half_lower * (inverted @ symmetric(tangents[0]) @ inverted.T)
    return (lower, inverted), (lower @ relative, -relative @ inverted)


def _eigh(matrix: Square) -> tuple[Float[Array, " n"], Square]:
    return per_lane(lambda matrix: tuple(jnp.linalg.eigh(matrix)))(lax.stop_gradient(matrix))  # pyright: ignore


def eigenvalues(matrix: Square) -> Float[Array, " n"]:
    """Ascending eigenvalues of a symmetric matrix."""
    values, vectors = _eigh(matrix)
    # The perturbation series about the present matrix carries the first two derivatives.
    change = vectors.T @ (matrix - lax.stop_gradient(matrix)) @ vectors
    gaps = values[:, None] - values[None]
    apart = abs(gaps) > jnp.finfo(values.dtype).eps ** 0.5 * abs(values).max()
    repulsion = jnp.where(apart, change**2 / jnp.where(apart, gaps, 1), 0).sum(1)
    return values + jnp.diag(change) + repulsion


@functools.partial(WithDerivative, nondiff_argnums=(1, 2))
def symmetric_root(matrix: Square, degree: int, floor: float) -> Square:
    """matrix^(1 / degree), for a symmetric matrix whose eigenvalues, but for round-off, are at least `floor`."""
    values, vectors = _eigh(matrix)
    return (vectors * jnp.maximum(values, floor)[None] ** (1 / degree)) @ vectors.T


@symmetric_root.defjvp
def _root_rule(degree: int, floor: float, primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    """Differentiate root^n = matrix. Unlike the eigenvectors, that equation is smooth where eigenvalues tie."""
    result, n = symmetric_root(primals[0], degree, floor), abs(degree)
    root = result if degree > 0 else symmetric_root(primals[0], n, floor)
    powers = [jnp.linalg.matrix_power(root, power) for power in range(n)]
    values, vectors = _eigh(primals[0])
    roots = jnp.maximum(values, floor) ** (1 / n)
    gains = jnp.stack([jnp.outer(roots**power, roots ** (n - 1 - power)) for power in range(n)]).sum(0)

    def effect(change: Square) -> Square:
        return jnp.stack([left @ change @ right for left, right in zip(powers, powers[::-1], strict=True)]).sum(0)

    def cause(_: Any, change: Square) -> Square:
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
    """About the spectral radius that the matrix would have if none of its entries cancelled, in any units."""
    return jnp.sqrt(jnp.sum(abs(matrix * matrix.T), 1).max())


def squares_badly(A: Square) -> Bool[Array, ""]:
    """Whether repeated squaring loses A even in float64, as it does a companion matrix with clustered poles."""

    def square(power: Square, _: None) -> tuple[Square, Array]:
        squared = power @ power
        # Where an unstable matrix overflows, both sides do, and this is false.
        return squared, cancellation(power) ** 2 > 1e3 * jnp.maximum(cancellation(squared), 1)

    return lax.scan(square, lax.stop_gradient(A), length=14)[1].any()


def balancing_units(matrix: Square) -> Float[Array, " n"]:
    """Powers of two d for which the rows and columns of diag(d)^-1 matrix diag(d) have like sizes.

    These are Osborne's steps, damped so that all states can take them at once. A state that nothing feeds, or
    that feeds nothing, gets entries no larger than 1.
    """
    sizes = abs(lax.stop_gradient(matrix)) * (1 - identity_like(matrix))

    def sweep(units: Array, _: None) -> tuple[Array, None]:
        rows = jnp.maximum(sizes @ units / units, 1)
        columns = jnp.maximum((1 / units) @ sizes * units, 1)
        return units * (rows / columns) ** 0.25, None

    units = lax.scan(sweep, jnp.ones_like(matrix[0]), length=_BALANCING_SWEEPS)[0]
    return jnp.ldexp(jnp.ones_like(units), jnp.frexp(units)[1] - 1)


def windows(history: Float[Array, "past ..."], new: Float[Array, "b ..."], axis: int = 1) -> tuple[Array, Array]:
    """Append samples to a history (oldest first). Return it at its old length, and each new sample's
    window of past + 1 samples, newest first along `axis`."""
    lags, count = len(history) + 1, len(new)
    joined = jnp.concatenate([history, new])
    backwards = jnp.moveaxis(joined[::-1], 0, axis - 1)
    if count == 1:
        return joined[1:], backwards[None]
    # Laid out so, each window is one run of memory, and copying it vectorises.
    leading, trailing = new.shape[1:axis], new.shape[axis:]
    flat, width = stored(backwards.reshape(*leading, -1)), math.prod(trailing)
    starts = width * np.arange(count, dtype=np.int32)[::-1]
    lagged = jax.vmap(lambda start: lax.dynamic_slice_in_dim(flat, start, lags * width, -1))(starts)
    # With this second reader, XLA stores `flat` rather than gather each entry through the steps that made it.
    recent = flat[..., : (lags - 1) * width].reshape(*leading, lags - 1, *trailing)
    return jnp.moveaxis(recent, axis - 1, 0)[::-1], lagged.reshape(count, *leading, lags, *trailing)
