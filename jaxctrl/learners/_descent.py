"""Newton steps in a metric that grows by rows that are known in advance: Semi-ONS's inner loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from .._backend import (
    fold_rounds,
    is_skipping,
    kernel_or_else,
    map_lanes,
    prefers_a_kernel,
    prefers_rows,
    transposed,
    when_batched,
)
from ..core._arrays import divide
from ..core._linalg import Vector
from ..core._stages import Stage
from ..domains._metrics import Added, Factor, add_rows, add_rows_in_turn

_MOST_ROWS = 16  # Taken one at a time, each adds to the time to compile.

Rows = Float[Array, "rounds p d"]
Descent = tuple[Factor, Float[Array, "rounds d"]]  # The last factor, and each round's iterate.


class Residual(eqx.Module):
    """A round's step is -Lam^-1 rows' residual(rows @ z)."""

    cost: Stage
    offset: Float[Array, "*rounds p"]
    weight: Float[Array, "*rounds"]  # What the rows have been multiplied by.
    step: Float[Array, "*rounds"]
    weighted: bool = eqx.field(static=True)
    least_squares: bool = eqx.field(static=True)  # The residual is then rows @ z plus a constant.

    def __call__(self, prediction: Float[Array, " p"]) -> Float[Array, " p"]:
        if self.least_squares:
            at_zero = self.cost.whitened_gradient(self.offset, jnp.zeros_like(prediction))
            return self.weight * at_zero + prediction
        effect = divide(prediction, self.weight)
        if self.weighted:
            return self.step * self.weight * self.cost.whitened_gradient(self.offset, effect)
        return self.step * self.weight * jax.grad(self.cost)(self.offset + effect)


def descend(V: Factor, z: Vector, rows: Rows, residuals: Residual) -> Descent:
    """In each round, add its rows to the metric and step."""
    _, p, d = rows.shape
    if is_skipping() and p <= _MOST_ROWS:  # A step that is to be one kernel cannot factor a matrix.
        return _by_rows(V, z, rows, residuals)
    if prefers_rows(p, d):
        return when_batched(_lane_by_lane, jax.vmap(_by_rows))(V, z, rows, residuals)
    return _lane_by_lane(V, z, rows, residuals)


def _lane_by_lane(V: Factor, z: Vector, rows: Rows, residuals: Residual) -> Descent:
    by_folds = lambda: when_batched(_by_folds, map_lanes(_by_folds))(V, z, rows, residuals)
    if not prefers_a_kernel(*rows.shape):
        return by_folds()
    return kernel_or_else(lambda: _by_rows(V, z, rows, residuals), by_folds)


def _by_rows(V: Factor, z: Vector, rows: Rows, residuals: Residual) -> Descent:
    """Recursive least squares, one row at a time."""

    def step(carry: tuple[Factor, Vector], inputs: tuple[Array, Residual]) -> tuple[PyTree, Vector]:
        V, z = carry
        rows, residual = inputs
        misses = residual(rows @ z)
        V, gains = add_rows_in_turn(V, rows)
        move = jnp.zeros_like(z)  # Kept apart from z, which would round each row's share.
        for row, miss, gain in zip(rows, misses, gains, strict=True):
            move = move - (miss + row @ move) * gain
        return (V, z + move), z + move

    (V, _), path = lax.scan(step, (V, z), (rows, residuals))
    return V, path


def _by_folds(V: Factor, z: Vector, rows: Rows, residuals: Residual) -> Descent:
    """The same, with several rounds in each fold."""
    count, p, d = rows.shape
    size = fold_rounds(count, p, d)
    if size == count:
        return _fold(V, z, rows, residuals)

    def step(carry: tuple[Factor, Vector], fold: tuple[Array, Residual]) -> tuple[PyTree, Array]:
        V, path = _fold(*carry, *fold)
        return (V, path[-1]), path

    in_folds = lambda leaf: leaf.reshape(count // size, size, *leaf.shape[1:])
    (V, _), path = lax.scan(step, (V, z), jax.tree.map(in_folds, (rows, residuals)))
    return V, path.reshape(count, d)


def _fold(V: Factor, z: Vector, rows: Rows, residuals: Residual) -> Descent:
    """Rounds from one Cholesky factor. The rows do not depend on z, so nor do the gains."""
    count, p, d = rows.shape
    added = add_rows(V, rows.reshape(count * p, d))
    innovations = _innovations(added, rows @ z, residuals)
    taken_by = jnp.tri(count, dtype=z.dtype).T  # Whether round i is taken by the end of round j.
    so_far = (taken_by[:, None] * innovations[:, :, None]).reshape(count * p, count)
    return added.V, z[None] - transposed(added.gains @ so_far)


def _innovations(
    added: Added, predictions: Float[Array, "rounds p"], residuals: Residual
) -> Float[Array, "rounds p"]:
    """Each round's residual at its own iterate, whitened. `predictions` are at the first."""
    count, p = predictions.shape
    if residuals.least_squares or count == 1:
        at_first = jax.vmap(Residual.__call__)(residuals, predictions)
        return (added.inverted @ at_first.ravel()).reshape(count, p)

    def step(predictions: Array, inputs: PyTree) -> tuple[Array, Array]:
        index, residual, column, diagonal = inputs
        innovation = diagonal @ residual(predictions[index])
        return predictions - column @ innovation, innovation

    index = jnp.arange(count)
    columns = added.lower.reshape(count, p, count, p).transpose(2, 0, 1, 3)
    diagonals = added.inverted.reshape(count, p, count, p)[index, :, index]
    return lax.scan(step, predictions, (index, residuals, columns, diagonals))[1]
