"""The best fixed point for a sum of affine losses, with a certified gap."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._backend import WithDerivative, compiled, jvp_of_arrays, select, transposed
from ..core._arrays import Values, divide, norm
from ..core._linalg import Scalar, Vector
from ..core._stages import QuadraticStage, weigh
from ..domains._domain import Domain
from ..domains._metrics import Factored, factor
from ._learner import AffineLoss, Params

Matrix = Float[Array, "d d"]

# Float32 signals carry round-off, which a solver in float64 would cancel with huge parameters that
# then fail in float32. Each parameter is charged as if its signal had this much noise, in power.
FLOAT32_NOISE = 5e-12
_AFFORDABLE = 0.006  # The share of the cost that this may give up.
_LESSENING = 32.0
# A damped metric understates the faintest directions, by up to a third on published plants.
_GAP_MARGIN = 1.6

_MOST_ROUNDS = 300
_KINKED_GAP = 1e-5  # The share of the cost that smoothing may add to the gap in the end.
_SHARPENING = 3.0


class Expansion(NamedTuple):
    """The total loss near a point. `value` and its derivatives are those with any kinks smoothed.

    The plane with that gradient lies under the true loss, if it is put `excess` below `cost` at the
    point. `bound` is sum H'WH, where W is the stage's `root_at` squared. For a quadratic cost it is
    the Hessian too.
    """

    cost: Scalar
    excess: Scalar
    value: Scalar
    gradient: Vector
    bound: Matrix
    hessian: Matrix | None


class Objective(eqx.Module):
    """A sum of `count` affine losses of parameters of this `shape`.

    `single`: their data were rounded to float32.
    """

    domain: Domain
    shape: tuple[int, ...] = eqx.field(static=True)
    count: Int[Array, ""]
    strongly_convex: bool = eqx.field(static=True)
    kinked: bool = eqx.field(static=True)
    single: bool = eqx.field(static=True)

    @abc.abstractmethod
    def expand(self, z: Vector, softness: Scalar) -> Expansion:
        """One pass over the losses, each `smoothed` by `softness`."""


class Solution(NamedTuple):
    """`params` cost `cost`, and no member of the domain costs less by more than `gap`."""

    params: Params
    cost: Scalar
    gap: Scalar
    softness: Scalar
    ridge: Vector

    def gap_of(self, total: Values) -> Values:
        """The gap of a total that was measured by playing `params`, and so has round-off of its
        own.
        """
        return self.gap + abs(total - self.cost)


def expand_losses(
    losses: AffineLoss, counted: Float[Array, " n"], z: Vector, softness: Scalar, skipped: int = 0
) -> Expansion:
    """The sum of a stack of losses, each counted once or not at all.

    `bound` lacks its first `skipped` rows.
    """
    v = losses.offset + losses.matrix @ z
    H = counted[:, None, None] * losses.matrix
    stages = jax.vmap(lambda stage: stage.smoothed(softness))(losses.cost)
    values, slopes = jax.vmap(lambda stage, v: jax.value_and_grad(stage)(v))(stages, v)
    costs, excess = jax.vmap(lambda stage, v, slope: (stage(v), stage.excess(v, slope)))(
        losses.cost, v, slopes
    )

    def gram(left: Array, right: Array) -> Array:
        return transposed(left.reshape(-1, left.shape[-1])) @ right.reshape(-1, len(z))

    rows = jax.vmap(lambda stage, v, H: weigh(stage.root_at(v), H))(stages, v, H)
    hessian = None
    if not isinstance(stages, QuadraticStage):
        hessian = gram(H, jax.vmap(lambda stage, v: jax.hessian(stage)(v))(stages, v) @ H)
    gradient = slopes.ravel() @ H.reshape(-1, len(z))
    bound = gram(rows[..., skipped:], rows)
    return Expansion(counted @ costs, counted @ excess, counted @ values, gradient, bound, hessian)


def _moved(at: Expansion, move: Vector) -> Expansion:
    """The expansion of a quadratic at another point."""
    gradient = at.gradient + at.bound @ move
    value = at.value + (at.gradient + gradient) @ move / 2
    return at._replace(cost=value, value=value, gradient=gradient)


class _Point(NamedTuple):
    z: Vector
    at: Expansion
    merit: Scalar  # What the search lowers: the smoothed loss and the ridge's charge.
    gap: Scalar  # How much lower the merit can be.


class _Progress(NamedTuple):
    point: _Point
    floor: Scalar  # No member of the domain costs less.
    softness: Scalar
    damping: Scalar
    multiplier: Vector
    misses: Int[Array, ""]
    rounds: Int[Array, ""]


class _Search:
    """Damped Newton steps, each a projection in the Hessian's metric.

    Kinks are smoothed less and less.
    """

    def __init__(self, objective: Objective, start: Vector, softness: Scalar) -> None:
        self.objective = objective
        self.start = start
        self.first = objective.expand(start, softness)
        self.quadratic = self.first.hessian is None
        self.free = not objective.domain.bounded
        self.eps = float(jnp.finfo(start.dtype).eps)

        bound = self.first.bound
        powers = jnp.where(jnp.diag(bound) > 0, jnp.diag(bound), 1)
        # Below this, the sums cannot tell a direction from one that no signal excites.
        self.least_damping = (64 if start.dtype == jnp.float64 else 8) * self.eps
        self.exact_metric = factor(bound + jnp.diag(self.least_damping * powers))
        self.ridge = 0 * powers
        self.merit_metric = self.exact_metric
        if objective.single:
            self.ridge, self.merit_metric = self.affordable_ridge(powers)
        self.scales = powers
        if (
            not self.free
        ):  # A projection is easier in a metric that is damped alike in all directions.
            diameter = objective.domain.diameter(objective.shape).astype(start.dtype)
            size = jnp.trace(bound) + divide(norm(self.first.gradient), diameter)
            self.scales = jnp.full_like(powers, jnp.where(size > 0, size, 1))
            self.least_damping = max(1e-12, self.eps)

    def affordable_ridge(self, powers: Vector) -> tuple[Vector, Factored]:
        """The ridge for float32's noise, lessened while it gives up more than fitting that noise
        could gain.
        """
        first, powers, exact_metric = lax.stop_gradient((self.first, powers, self.exact_metric))
        affordable = _AFFORDABLE + 0.02 * len(powers) / self.objective.count.astype(powers.dtype)

        def metric_with(noise: Scalar) -> Factored:
            return factor(first.bound + jnp.diag((self.least_damping + noise) * powers))

        def too_dear(noise: Scalar) -> Bool[Array, ""]:
            least = _moved(first, -metric_with(noise).solve(first.gradient))
            given_up = jnp.sum(exact_metric.whiten(least.gradient) ** 2) / 2
            return (given_up > affordable * least.value) & (noise > self.eps)

        def lessened(last: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            noise = last[0] / _LESSENING
            return noise, too_dear(noise)

        noise = jnp.asarray(FLOAT32_NOISE, powers.dtype)
        if self.quadratic:  # Carrying the metric along would keep two more copies of it.
            start = _LESSENING * noise, jnp.bool_(True)
            noise, _ = lax.while_loop(lambda last: last[1], lessened, start)
        return noise * powers, metric_with(noise)

    def expand(self, z: Vector, softness: Scalar) -> Expansion:
        if not self.quadratic:
            return self.objective.expand(z, softness)
        return self.light(_moved(self.first, z - self.start))

    def light(self, at: Expansion) -> Expansion:
        """Without a quadratic's constant Hessian, which the search would otherwise copy."""
        return at._replace(bound=at.bound[:0]) if self.quadratic else at

    def gap(self, z: Vector, gradient: Vector, metric: Factored) -> Scalar:
        """The smaller of the bounds from the domain's extent and from strong convexity."""
        gap = gradient @ z + self.objective.domain.support(-gradient.reshape(self.objective.shape))
        if self.objective.strongly_convex:
            gap = jnp.minimum(gap, jnp.sum(metric.whiten(gradient) ** 2) / 2)
        return jnp.maximum(gap, 0)

    def point(self, z: Vector, at: Expansion) -> _Point:
        gap = self.gap(z, at.gradient + self.ridge * z, self.merit_metric)
        return _Point(z, at, at.value + self.ridge @ z**2 / 2, gap)

    def floor(self, point: _Point) -> Scalar:
        return (
            point.at.cost
            - point.at.excess
            - _GAP_MARGIN * self.gap(point.z, point.at.gradient, self.exact_metric)
        )

    def metric(self, at: Expansion, damping: Scalar | float, ridge: Vector) -> Factored:
        if at.hessian is None:
            return factor(self.first.bound + jnp.diag(damping * self.scales + ridge))
        # Far from the minimum, the Hessian may vanish along the very direction to take.
        isotropic = jnp.maximum(1e-6 * jnp.minimum(damping, 1), self.least_damping)
        return factor(at.hessian + damping * at.bound + jnp.diag(isotropic * self.scales + ridge))

    def begin(self, softness: Scalar) -> _Progress:
        point = self.point(self.start, self.light(self.first))
        if (
            self.quadratic
        ):  # Where the unconstrained minimiser is allowed, it is usually the answer already.
            z = self.start - self.merit_metric.solve(self.first.gradient + self.ridge * self.start)
            minimiser = self.point(z, self.expand(z, softness))
            allowed = ~self.objective.domain.may_exclude(z.reshape(self.objective.shape))
            point = select(allowed & (minimiser.merit < point.merit), minimiser, point)
        damping = 1.0 if not self.quadratic else self.least_damping if self.free else 1e-3
        zero = jnp.int32(0)
        damping = jnp.asarray(damping, softness.dtype)
        return _Progress(point, self.floor(point), softness, damping, 0 * self.start, zero, zero)

    def step(self, last: _Progress) -> _Progress:
        old = last.point
        metric = self.metric(old.at, last.damping, self.ridge)
        gradient = old.at.gradient + self.ridge * old.z
        target = (old.z - metric.solve(gradient)).reshape(self.objective.shape)
        params, report = self.objective.domain.nearest(target, metric, last.multiplier)

        # Once a step promises far less than the smoothing hides, lessen that instead. Merits then
        # do not compare.
        settled = (gradient @ (old.z - params.ravel()) < 1e-3 * old.at.excess) & (
            last.damping < 0.5
        )
        sharpening = self.is_too_soft(old) & (settled | self.is_stuck(last))
        softness = jnp.where(sharpening, last.softness / _SHARPENING, last.softness)
        z = jnp.where(sharpening, old.z, params.ravel())
        new = self.point(z, self.expand(z, softness))

        noise = 16 * self.eps * abs(self.first.value)
        better = (new.merit < old.merit - noise) | (
            (new.merit <= old.merit + noise) & (new.gap < old.gap)
        )
        damping = jnp.maximum(
            last.damping * jnp.where(better, 0.1, 10).astype(z.dtype), self.least_damping
        )
        if not self.quadratic:
            damping = jnp.where(better, damping, jnp.maximum(damping, 1e-5))
            damping = jnp.where(sharpening, jnp.clip(last.damping, 1e-3, 1), damping)
        accepted = better | sharpening
        return _Progress(
            point=select(accepted, new, old),
            floor=jnp.fmax(last.floor, self.floor(new)),
            softness=softness,
            damping=damping,
            multiplier=report.multiplier,
            misses=jnp.where(accepted, 0, last.misses + 1),
            rounds=last.rounds + 1,
        )

    def is_too_soft(self, point: _Point) -> Bool[Array, ""]:
        return point.at.excess > jnp.maximum(
            _KINKED_GAP * point.at.cost, 64 * self.eps * self.first.cost
        )

    def is_stuck(self, progress: _Progress) -> Bool[Array, ""]:
        return progress.misses >= (3 if self.quadratic else 12)

    def unfinished(self, progress: _Progress) -> Bool[Array, ""]:
        point = progress.point
        tolerance = (1e-11 if point.z.dtype == jnp.float64 else 1e-7) * abs(point.at.cost)
        close = (point.gap <= jnp.maximum(tolerance, point.at.excess)) | self.is_stuck(progress)
        return (
            (~close | self.is_too_soft(point))
            & jnp.isfinite(point.gap)
            & (progress.rounds < _MOST_ROUNDS)
        )


@compiled
def minimise(objective: Objective) -> Solution:
    """Call it through `in_float64`."""
    return _minimise(objective)


@WithDerivative
def _minimise(objective: Objective) -> Solution:
    start = objective.domain.nearest(jnp.zeros(objective.shape, float)).point.ravel()
    softness = jnp.zeros((), start.dtype)
    if objective.kinked:
        softness = (
            0.1 * objective.expand(start, softness).value / objective.count.astype(start.dtype)
        )
    search = _Search(objective, start, softness)
    end = lax.while_loop(search.unfinished, search.step, search.begin(softness))
    z = end.point.z
    at = end.point.at
    gap = jnp.maximum(at.cost - end.floor, 0)
    gap += (
        objective.single * float(jnp.finfo(jnp.float32).eps) * abs(at.cost)
    )  # The costs will be rounded.
    return Solution(z.reshape(objective.shape), at.cost, gap, end.softness, search.ridge)


@_minimise.defjvp
def _implicit_rule(primals: tuple[Objective], tangents: PyTree) -> tuple[Solution, Solution]:
    """The optimum is a fixed point of an exact projected Newton step, which forgets its starting
    error.
    """
    solution = _minimise(*primals)
    z = solution.params.ravel()
    softness = solution.softness
    ridge = solution.ridge
    search = _Search(primals[0], z, softness)
    metric = search.metric(search.first, search.least_damping, ridge)

    def newton_step(objective: Objective) -> Params:
        target = z - metric.solve(objective.expand(z, softness).gradient + ridge * z)
        return objective.domain.nearest(target.reshape(solution.params.shape), metric).point

    still = jax.tree.map(jnp.zeros_like, solution)
    return solution, still._replace(params=jvp_of_arrays(newton_step, primals, tangents)[1])
