"""Online convex optimisation with affine memory (Simchowitz 2020, Section 2), with no plant."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import cast, compiled, in_float64, precise
from ..core._arrays import KeyLike, Values, as_array, as_count, as_key, as_positive, expect, norm
from ..core._cost import Cost, check_cost
from ..core._costs import Quadratic
from ..core._stages import each_cost
from ..core._status import Fault, Status, fault_if
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import check_dense
from ._learner import AffineLoss, Learner, Params, one_by_one
from ._offline import Expansion, Objective, expand_losses, minimise
from ._optax import as_learner

_MAX_ENTRIES = 2**29


class AffineMemory(eqx.Module):
    """Online convex optimisation in which a decision keeps costing for some rounds.

    Round t costs cost(offsets[t] + sum_i response[i] @ contexts[t - i] @ z[t - i]).

    Args:
        response: An array of shape (taps, p, k).
        contexts: An array of shape (steps, k, *shape), where `shape` is that of the parameters z.
        offsets: An array of shape (steps, p).
        cost: It takes the whole vector as its y, with an empty u. By default it is the squared
            length.
    """

    response: Float[Array, "taps p k"]
    contexts: Float[Array, "steps k *shape"]
    offsets: Float[Array, "steps p"]
    cost: Cost

    def __init__(
        self, response: Values, contexts: Values, offsets: Values, cost: Cost | None = None
    ) -> None:
        G = as_array(response, "response")
        Y = as_array(contexts, "contexts")
        v = as_array(offsets, "offsets")
        if G.ndim != 3 or not G.size:
            raise ValueError(f"response must have shape (taps, p, k), but has shape {G.shape}")
        if Y.ndim < 3 or Y.shape[1] != G.shape[2] or not Y.size:
            raise ValueError(
                f"contexts must have shape (steps, {G.shape[2]}, parameters), but has shape "
                f"{Y.shape}"
            )
        if v.shape != (len(Y), G.shape[1]):
            raise ValueError(
                f"offsets must have shape {len(Y), G.shape[1]}, but has shape {v.shape}"
            )
        as_count(v.size * Y[0, 0].size, "steps * p * parameters, from contexts,", most=_MAX_ENTRIES)
        cost = Quadratic(1.0, 1.0) if cost is None else cost
        check_cost(cost)
        cost.check(v.shape[1], len(v))
        self.response, self.contexts, self.offsets, self.cost = cast((G, Y, v, cost), Y.dtype)

    @precise
    def respond(self, inputs: Float[Array, "steps k n"]) -> Float[Array, "steps p n"]:
        """The inputs convolved with the response."""
        padding = [(len(self.response) - 1, 0)]
        return lax.conv_general_dilated(
            inputs, self.response[::-1], (1,), padding, dimension_numbers=("HCN", "HOI", "HCN")
        )

    def unary_losses(self) -> AffineLoss:
        """Each round's loss had the same parameters been played all along."""
        steps, p = self.offsets.shape
        k = self.contexts.shape[1]
        costs = self.cost.schedule(p, 0, self.offsets.dtype).over(
            jnp.arange(steps, dtype=jnp.int32)
        )
        return AffineLoss(costs, self.offsets, self.respond(self.contexts.reshape(steps, k, -1)))


class MemoryRun(NamedTuple):
    """Cumulative curves against `best`, the best fixed parameters for the exact losses, to within
    `gap`.
    """

    iterates: Float[Array, "steps *shape"]
    memory_regret: Float[Array, " steps"]
    unary_regret: Float[Array, " steps"]
    movement: Float[Array, " steps"]  # The sum of |z[t] - z[t - 1]|.
    best: Params
    gap: Float[Array, ""]
    status: Status


def play(
    learner: Learner[Any] | optax.GradientTransformation | None,
    problem: AffineMemory,
    domain: Domain | None = None,
    *,
    seen: AffineMemory | None = None,
    key: KeyLike = 0,
) -> MemoryRun:
    """Run a learner from zero, with no plant.

    Args:
        learner: A learner or an optax optimiser.
        problem: The losses that it is judged on.
        domain: The set of parameters. By default there is no constraint.
        seen: An approximation of the problem, to learn from in its place.
        key: For a learner that draws random numbers.

    Returns:
        The `iterates`; cumulative curves of `memory_regret`, `unary_regret` and `movement`; and the
        `best` fixed parameters, with their `gap`.

    Examples:
        >>> problem = jc.movement_adversary(key=0, steps=512)
        >>> run = jc.play(jc.GradientDescent(0.5), problem, jc.Box(-1.0, 1.0))
        >>> run.memory_regret.shape
        (512,)
    """
    expect(problem, AffineMemory, "problem", "an AffineMemory")
    seen = problem if seen is None else seen
    domain = Unconstrained() if domain is None else domain
    expect(seen, AffineMemory, "seen", "an AffineMemory")
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")
    if seen.contexts.shape != problem.contexts.shape:
        raise ValueError(
            f"seen has contexts of shape {seen.contexts.shape}, but problem has "
            f"{problem.contexts.shape}"
        )
    if not domain.bounded and not problem.cost.strongly_convex:
        raise ValueError(
            "the cost is not strongly convex, so certifying the best parameters needs a bounded "
            "domain"
        )
    domain.check(problem.contexts.shape[2:])
    check_dense(
        math.prod(problem.contexts.shape[2:]), "the best fixed point", "use smaller contexts"
    )
    run = _play(
        *cast((as_learner(learner), problem, seen, domain), problem.contexts.dtype), as_key(key)
    )
    run.status.throw()
    return run


class _UnaryCost(Objective):
    losses: AffineLoss

    def expand(self, z: Float[Array, " d"], softness: Float[Array, ""]) -> Expansion:
        return expand_losses(self.losses, jnp.ones(len(self.losses.offset), z.dtype), z, softness)


@compiled
def _play(
    learner: Learner[Any],
    problem: AffineMemory,
    seen: AffineMemory,
    domain: Domain,
    key: PRNGKeyArray,
) -> MemoryRun:
    start = domain.nearest(jnp.zeros_like(problem.contexts[0, 0])).point
    steps = len(problem.offsets)
    met = seen.unary_losses()
    if learner.is_random:
        met = dataclasses.replace(met, key=jax.random.split(key, steps))
    updates = one_by_one(learner, learner.init(start), start, met, domain)
    iterates = updates.played(start)
    faults = updates.info.fault
    flat = iterates.reshape(steps, -1)
    losses = problem.unary_losses()
    objective = _UnaryCost(
        domain=domain,
        shape=start.shape,
        count=jnp.int32(steps),
        strongly_convex=problem.cost.strongly_convex,
        kinked=problem.cost.kinked,
        single=start.dtype == jnp.float32,
        losses=losses,
    )
    solution = in_float64(minimise, start.dtype, objective)
    best = solution.params
    least = jax.vmap(lambda loss: loss(best))(losses)
    gap = solution.gap_of(lax.stop_gradient(least.sum()))
    unary = jax.vmap(AffineLoss.__call__)(losses, iterates)
    inputs = problem.contexts.reshape(*problem.contexts.shape[:2], -1) @ flat[:, :, None]
    real = each_cost(losses.cost, problem.offsets + problem.respond(inputs)[..., 0])
    moves = norm(jnp.diff(flat, axis=0, prepend=flat[:1]), 1)
    faults = jnp.where(faults > 0, faults, fault_if(~jnp.isfinite(real), Fault.DIVERGED))
    status = Status.fine().record(faults, jnp.arange(steps, dtype=jnp.int32))
    return MemoryRun(
        iterates,
        jnp.cumsum(real - least),
        jnp.cumsum(unary - least),
        jnp.cumsum(moves),
        best,
        gap,
        status,
    )


def movement_adversary(key: KeyLike, steps: int, movement_weight: Values = 1.0) -> AffineMemory:
    """The losses of the lower bound in Simchowitz (2020, Theorem 2.3).

    They are (v[t] - eps z)^2 on z in [-1, 1], where v holds a random sign for each epoch.

    Args:
        key: Draws the signs.
        steps: The number of rounds.
        movement_weight: The price of moving the parameters.

    Returns:
        A problem on which regret + movement_weight * movement must grow like steps^(1/3).
    """
    steps = as_count(steps, "steps")
    weight = float(as_positive(movement_weight, "movement_weight"))
    epoch = max(round((steps * weight**2) ** (1 / 3)), 1)
    if weight > 4 * epoch:
        raise ValueError(
            f"movement_weight is too large for {steps} steps: it must be at most {4 * epoch}"
        )
    signs = jax.random.rademacher(as_key(key), (math.ceil(steps / epoch), 1), float)
    contexts = jnp.full((steps, 1, 1), -weight / (4 * epoch), float)
    return AffineMemory([[[1.0]]], contexts, jnp.repeat(signs, epoch, 0)[:steps])
