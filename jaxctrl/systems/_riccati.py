"""The discrete algebraic Riccati equation, by doubling: products and LU only, so any backend runs
it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._backend import (
    Square,
    WithDerivative,
    compiled,
    in_float64,
    inverse,
    per_lane,
    precise,
    select,
    solve,
)
from ..core._arrays import Values, as_array, as_matrix, divide, known, norm
from ..core._costs import expand_weight
from ..core._linalg import (
    check_symmetric,
    identity_like,
    solve_lyapunov,
    spectral_radius,
    symmetric,
)
from ..core._stages import dense
from ._plant import LinearSystem

Tall = Float[Array, "n m"]

_DOUBLINGS = 48
_PASSES = 4


def solve_dare(A: Values, B: Values, Q: Values, R: Values, S: Values | None = None) -> Square:
    """The stabilising X with A'XA - X - (A'XB + S)(R + B'XB)^-1 (B'XA + S') + Q = 0.

    With no stabilising solution it raises `ValueError`, or under a JAX transformation gives NaN.

    Args:
        A: A square matrix, which may be singular.
        B: A matrix with as many rows.
        Q: A scalar, a diagonal or a symmetric matrix, which may be indefinite.
        R: The same. It may be singular.
        S: The cross term, of the shape of B; by default zero.

    Returns:
        X.

    Examples:
        >>> round(jc.solve_dare(A=1.0, B=1.0, Q=1.0, R=2.0).item(), 4)
        2.0
    """
    plant = LinearSystem(A, B)
    weights = []
    for name, value, size in (("Q", Q, plant.dx), ("R", R, plant.du)):
        weight = as_array(value, name)
        if weight.ndim > 2 or weight.shape != (size,) * weight.ndim:
            raise ValueError(
                f"{name} must be a scalar, a diagonal or of shape ({size}, {size}), not "
                f"{weight.shape}"
            )
        if weight.ndim == 2:
            check_symmetric(weight, name, semidefinite=False)
        weights.append(weight)
    S = as_matrix(np.zeros(plant.B.shape) if S is None else S, "S", vector="column")
    if S.shape != plant.B.shape:
        raise ValueError(f"S must have the shape of B, {plant.B.shape}, but has shape {S.shape}")
    X = in_float64(_solve_expanded, plant.dtype, plant.dense().A, plant.B, *weights, S)
    if (values := known(X)) is not None and np.isnan(values).any():
        raise ValueError(
            "the Riccati equation has no stabilising solution: (A, B) is not stabilisable, "
            "or Q leaves a mode on the unit circle without cost"
        )
    return X


@compiled
def _solve_expanded(A: Square, B: Tall, Q: Array, R: Array, S: Tall) -> Square:
    return stabilising_solution(
        A, B, dense(expand_weight(Q, len(A), "Q")), dense(expand_weight(R, B.shape[1], "R")), S
    )


def optimal_gain(
    X: Square, A: Square, B: Tall, R: Array, S: Array | float = 0.0
) -> Float[Array, "m n"]:
    """F with u = +Fx."""
    return -inverse(R + B.T @ X @ B) @ (A.T @ X @ B + S).T


class _Doubling(NamedTuple):
    A: Square
    G: Square
    H: Square
    doublings: Int[Array, ""]
    moving: Bool[Array, ""]


def _double(A: Square, G: Square, H: Square) -> Square:
    """The limit of X <- A'X(I + GX)^-1 A + H from zero. Each iteration doubles the steps taken."""

    def step(last: _Doubling) -> _Doubling:
        A, G, H, count, _ = last
        solved = solve(identity_like(A) + G @ H, jnp.concatenate([A, G], 1))
        solved_A, solved_G = jnp.split(solved, 2, 1)
        change = symmetric(A.T @ H @ solved_A)
        moving = (norm(change) > jnp.finfo(A.dtype).eps * norm(H)) | (norm(A) > 0.1)
        G = symmetric(G + A @ solved_G @ A.T)
        return _Doubling(A @ solved_A, G, H + change, count + 1, moving)

    start = _Doubling(A, G, H, jnp.int32(0), jnp.bool_(True))
    return lax.while_loop(lambda last: last.moving & (last.doublings < _DOUBLINGS), step, start).H


def _solve(A: Square, B: Tall, Q: Square, R: Array, S: Tall) -> Square:
    eps = jnp.finfo(A.dtype).eps

    def shifted(X: Square) -> tuple[Square, Square, Square]:
        """The closed loop, input Gramian and residual at X: the data of the equation for the
        correction.
        """
        cross = A.T @ X @ B + S
        gain, spread = jnp.split(solve(R + B.T @ X @ B, jnp.concatenate([cross.T, B.T], 1)), 2, 1)
        return A - B @ gain, symmetric(B @ spread), symmetric(A.T @ X @ A - X + Q - cross @ gain)

    def correct(state: PyTree, _: None) -> tuple[PyTree, None]:
        X, equation, best, least = state
        X = X + _double(*equation)
        equation = shifted(X)
        error = norm(equation[2])
        return (X, equation, *select(error < least, (X, error), (best, least))), None

    # From a positive definite start, R + B'XB is invertible where R is not, and the iteration finds
    # the stabilising solution even where Q does not see an unstable mode. Later passes remove
    # round-off.
    size = norm(Q) + eps**0.5 * divide(norm(R), jnp.sum(B * B))
    start = jnp.where(size > 0, size, 1) * identity_like(A)
    initial = start, shifted(start), start * jnp.nan, jnp.full((), jnp.inf, A.dtype)
    X, error = lax.scan(correct, initial, length=_PASSES)[0][2:]
    stable = spectral_radius(shifted(X)[0]) < 1 - jnp.maximum(4 * eps, 2e-9)
    return jnp.where(
        stable & (error <= eps**0.4 * (norm(A.T @ X @ A) + norm(X) + norm(start))), X, jnp.nan
    )


@WithDerivative
def stabilising_solution(A: Square, B: Tall, Q: Square, R: Array, S: Tall) -> Square:
    """`solve_dare` on full matrices, with no checks."""
    return per_lane(precise(_solve))(A, B, Q, R, S)


@stabilising_solution.defjvp
def _implicit_rule(primals: PyTree, tangents: PyTree) -> tuple[Square, Square]:
    A, B, _, R, S = primals
    X = stabilising_solution(*primals)
    F = optimal_gain(X, A, B, R, S)

    def one_step(A: Square, B: Tall, Q: Square, R: Array, S: Tall) -> Square:
        # F is optimal, so its own change has no first-order effect.
        return (A + B @ F).T @ X @ (A + B @ F) + Q + F.T @ R @ F + 2 * symmetric(S @ F)

    return X, solve_lyapunov(A + B @ F, symmetric(jax.jvp(one_step, primals, tangents)[1]))
