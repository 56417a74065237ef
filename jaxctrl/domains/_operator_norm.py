"""The ball of the sum of operator norms, which is the constraint set of Simchowitz (2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._backend import precise, sum_of_outer_products
from ..core._arrays import Values, as_positive, divide, norm
from ._convex_set import Jacobian
from ._domain import Domain

Filter = Float[Array, "memory inputs outputs"]
Blocks = Float[Array, "memory r c"]  # Transposed if need be, so that r <= c.


class _Clipped(NamedTuple):
    """Blocks as U diag(s) right, and their singular values after clipping.

    `template` records the layout.
    """

    U: Float[Array, "memory r r"]
    s: Float[Array, "memory r"]
    right: Blocks
    level: Float[Array, " memory"]
    cut: Bool[Array, "memory r"]
    active: Bool[Array, ""]
    template: Float[Array, "0 inputs outputs"]


class OperatorNormBall(Domain):
    """Filters M of shape (memory, inputs, outputs), as the `radius` of `drc_ons` constrains them.

    Args:
        radius: The largest sum of the operator norms of the taps M[i].
    """

    radius: Float[Array, ""]

    def __init__(self, radius: Values) -> None:
        self.radius = as_positive(radius, "radius")

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 3 or 0 in shape:
            raise ValueError(
                f"an OperatorNormBall holds arrays of shape (memory, inputs, outputs), not {shape}"
            )

    def inradius(self, shape: tuple[int, ...]) -> Array | float:
        return self.radius / shape[0] ** 0.5

    def may_exclude(self, point: Filter) -> Bool[Array, ""]:
        # The Gram matrix's mean eigenvalue and their spread bound the largest one, exactly if r <=
        # 2.
        blocks = _wide(point, point)
        r = blocks.shape[1]
        if r == 1:
            return norm(blocks, (1, 2)).sum() > self.radius
        gram = jnp.sum(blocks[:, :, None] * blocks[:, None], -1)
        mean = jnp.sum(blocks * blocks, (1, 2)) / r
        spread = norm(gram - mean[:, None, None] * jnp.eye(r, dtype=point.dtype)[None], (1, 2))
        return jnp.sqrt(mean + ((r - 1) / r) ** 0.5 * spread).sum() > self.radius

    def clip(self, point: Filter) -> tuple[Filter, _Clipped]:
        U, rows = _orthogonalise(_wide(point, point))
        s = norm(rows, -1)
        level, cut, active = _water_levels(s, self.radius)
        kept = _kept_fraction(s, level, cut)[:, :, None] * rows
        result = _wide(jnp.sum(U[..., None] * kept[:, None], 2), point)
        clipped = _Clipped(U, s, divide(rows, s[..., None]), level, cut, active, point[:0])
        return jnp.where(active, result, point), clipped

    @precise
    def jacobian(self, clipped: _Clipped) -> Jacobian:
        U, s, right, level, cut, active, template = clipped
        memory, r, c = right.shape
        dtype = s.dtype
        kept = _kept_fraction(s, level, cut)
        p = kept * s
        pair = lambda x: (x[:, :, None], x[:, None, :])
        sa, sb = pair(s)
        pa, pb = pair(p)
        cut_a, cut_b = pair(cut)
        slope = jnp.clip(divide(abs(pa - pb), abs(sa - sb)), 0, 1)
        even = jnp.where(cut_a & cut_b, 0, jnp.where(cut_a | cut_b, slope, 1))
        odd = jnp.where(cut_a | cut_b, divide(pa + pb, sa + sb), 1)

        # dyads[i, a, b] is u_a v_b' of block i, flattened in the filter's own layout.
        dyads = _wide(U.mT[:, :, None, :, None] * right[:, None, :, None, :], template).reshape(
            memory, r, r, -1
        )
        mixed = ((even + odd) / 2 - kept[:, :, None])[..., None] * dyads
        mixed += ((even - odd) / 2)[..., None] * dyads.swapaxes(1, 2)
        left = jnp.sum(U[:, :, None] * (U * kept[:, None])[:, None], -1)
        scaling = left[:, :, None, :, None] * jnp.eye(c, dtype=dtype)[None, None, :, None, :]
        if _is_tall(template):
            scaling = scaling.transpose(0, 2, 1, 4, 3)
        normals, shares = _normals(clipped)
        pairs = [part.reshape(memory, r * r, -1) for part in (dyads, mixed)]
        blocks = scaling.reshape(memory, r * c, r * c) + sum_of_outer_products(*pairs)
        blocks += shares[:, None, None] * normals[:, :, None] * normals[:, None]
        blocks = jnp.where(level[:, None, None] > 0, blocks, 0)
        normal = divide(normals * shares[:, None], jnp.sqrt(shares.sum())).ravel()
        return Jacobian(
            jnp.where(active, blocks, jnp.eye(r * c, dtype=dtype)[None]),
            jnp.where(active, normal, 0),
        )

    def drift(self, clipped: _Clipped, change: PyTree) -> Float[Array, " d"]:
        normals, shares = _normals(clipped)
        return (
            jnp.where(clipped.active, divide(normals * shares[:, None], shares.sum()), 0).ravel()
            * change.radius
        )

    def support(self, direction: Filter) -> Float[Array, ""]:
        return self.radius * singular_values(direction).sum(-1).max()

    def diameter(self, shape: tuple[int, ...]) -> Float[Array, ""]:
        return 2 * self.radius * min(shape[1:]) ** 0.5


def singular_values(blocks: Filter) -> Float[Array, "memory r"]:
    """Each block's singular values, unsorted."""
    return norm(_orthogonalise(_wide(blocks, blocks))[1], -1)


def _is_tall(template: Array) -> bool:
    return template.shape[1] > template.shape[2]


def _wide(blocks: Array, template: Array) -> Array:
    """Transpose to or from r <= c."""
    return blocks.mT if _is_tall(template) else blocks


def _kept_fraction(s: Array, level: Array, cut: Array) -> Float[Array, "memory r"]:
    return jnp.where(cut, jnp.minimum(divide(level[:, None], s), 1), 1)


def _normals(clipped: _Clipped) -> tuple[Float[Array, "memory k"], Float[Array, " memory"]]:
    """Each block's sum of clipped dyads, and one over their number (zero for a block that
    vanished).
    """
    cut = clipped.cut.astype(clipped.s.dtype)
    normals = jnp.sum(clipped.U[..., None] * (cut[..., None] * clipped.right)[:, None], 2)
    return _wide(normals, clipped.template).reshape(len(cut), -1), jnp.where(
        clipped.level > 0, 1 / cut.sum(-1), 0
    )


def _water_levels(s: Float[Array, "memory r"], radius: Array) -> tuple[Array, Array, Array]:
    """Cut the same mass from the top of every block until the levels sum to the radius.

    The sum of levels is convex and piecewise linear in that mass, so its root is the largest root
    of its pieces, which takes no sort and no loop.
    """
    above = jnp.maximum(s[:, None, :] - s[:, :, None], 0).sum(-1)
    totals = s.sum(-1)

    def piece(mass: Array) -> tuple[Array, Array, Array]:
        cut = above <= mass
        return cut, cut.sum(-1).astype(s.dtype), jnp.where(cut, s, 0).sum(-1)

    def root(mass: Array) -> Array:
        _, count, top = piece(mass)
        share = jnp.where(totals > mass, 1 / count, 0)
        return divide(jnp.sum(top * share) - radius, share.sum())

    corners = jnp.concatenate([totals, above.ravel() if s.shape[1] > 1 else jnp.zeros(1, s.dtype)])
    mass = jnp.maximum(jax.vmap(root)(corners).max(), 0)
    cut, count, top = piece(mass)
    level = jnp.maximum(top - mass, 0) / count
    # The rescaling keeps the result feasible in spite of cancellation.
    return level * jnp.minimum(1, divide(radius, level.sum())), cut, mass > 0


def _orthogonalise(blocks: Blocks) -> tuple[Float[Array, "memory r r"], Blocks]:
    """blocks = U rows, with orthogonal rows, by Jacobi rotations: several times quicker than LAPACK
    here.
    """
    memory, r, c = blocks.shape
    identity = jnp.broadcast_to(jnp.eye(r, dtype=blocks.dtype), (memory, r, r))
    if r == 1:
        return identity, blocks

    def rotate(joined: Array, partner: Array | np.ndarray) -> tuple[Array, None]:
        other = joined[:, partner]
        own = joined[..., :c]
        theirs = other[..., :c]
        order = jnp.sign(partner - np.arange(r, dtype=np.int32)).astype(blocks.dtype)[None]
        inner = 2 * jnp.sum(own * theirs, -1) * abs(order)
        gap = jnp.sum((theirs - own) * (theirs + own), -1)
        tangent = divide(
            jnp.where(gap == 0, order, jnp.sign(gap)) * inner, abs(gap) + jnp.hypot(gap, inner)
        )
        return lax.rsqrt(1 + tangent**2)[..., None] * (joined - tangent[..., None] * other), None

    joined = jnp.concatenate([blocks, identity], -1)
    rounds = _round_robin(r)
    if r == 2:
        joined = rotate(joined, rounds[0])[0]
    else:
        sweeps = int(np.ceil(np.log2(r))) + (3 if blocks.dtype == jnp.float64 else 2) + (r > 4)
        joined = lax.scan(rotate, joined, np.tile(rounds, (sweeps, 1)))[0]
    return joined[..., c:].mT, joined[..., :c]


def _round_robin(r: int) -> np.ndarray:
    """Row k gives each index's partner in round k; every pair meets once.

    An idle index partners itself.
    """
    odd = r - 1 + r % 2
    rounds = (2 * np.arange(odd)[:, None] - np.arange(odd)) % odd
    if r % 2 == 0:
        np.fill_diagonal(rounds, odd)
        rounds = np.column_stack([rounds, np.arange(odd)])
    return rounds.astype(np.int32)
