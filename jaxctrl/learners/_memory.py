"""Online convex optimisation with affine memory (Simchowitz 2020, Section 2), with no plant."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._arrays import Values, as_array, as_count, as_key, as_positive, cast, expect, norm
from .._compiled import compiled, precise
from .._costs import Cost, Quadratic, check_cost
from .._primitives import in_float64
from .._status import Fault, Status, fault_if
from ..domains._domain import Domain, Unconstrained
from ..domains._metrics import check_dense
from ._first_order import as_learner
from ._learner import AffineLoss, Learner, Params
from ._offline import Expansion, Objective, expand_losses, minimise

_MAX_ENTRIES = 2**29


class AffineMemory(eqx.Module):
    """Round t costs cost(offsets[t] + sum_i response[i] @ contexts[t - i] @ z[t - i]).

    The cost takes that whole vector as its y, with an empty u; by default it is the squared length.
    `contexts` is (steps, k, *shape), where `shape` is that of the parameters z.
    """

    response: Float[Array, "taps p k"]
    contexts: Float[Array, "steps k *shape"]
    offsets: Float[Array, "steps p"]
    cost: Cost

    def __init__(self, response: Values, contexts: Values, offsets: Values, cost: Cost | None = None) -> None:
        G, Y, v = as_array(response, "response"), as_array(contexts, "contexts"), as_array(offsets, "offsets")
        if G.ndim != 3 or not G.size:
            raise ValueError(f"response must have shape (taps, p, k), but has shape {G.shape}")
        if Y.ndim < 3 or Y.shape[1] != G.shape[2] or not Y.size:
            raise ValueError(f"contexts must have shape (steps, {G.shape[2]}, parameters), but has shape {Y.shape}")
        if v.shape != (len(Y), G.shape[1]):
            raise ValueError(f"offsets must have shape {len(Y), G.shape[1]}, but has shape {v.shape}")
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
        (steps, p), k = self.offsets.shape, self.contexts.shape[1]
        costs = self.cost.schedule(p, 0, self.offsets.dtype).over(jnp.arange(steps, dtype=jnp.int32))
        return AffineLoss(costs, self.offsets, self.respond(self.contexts.reshape(steps, k, -1)))


class MemoryRun(NamedTuple):
    """Cumulative curves against `best`, the best fixed parameters for the exact losses, to within `gap`."""

    iterates: Float[Array, "steps *shape"]
    memory_regret: Float[Array, " steps"]
    unary_regret: Float[Array, " steps"]
    movement: Float[Array, " steps"]  # The sum of |z[t] - z[t - 1]|.
    best: Params
    gap: Float[Array, ""]
    status: Status


def play(
    learner: Any, problem: AffineMemory, domain: Domain | None = None, *, seen: AffineMemory | None = None
) -> MemoryRun:
    """Run a learner from zero. With `seen`, it learns from that approximation and is judged on `problem`."""
    expect(problem, AffineMemory, "problem", "an AffineMemory")
    seen, domain = problem if seen is None else seen, Unconstrained() if domain is None else domain
    expect(seen, AffineMemory, "seen", "an AffineMemory")
    expect(domain, Domain, "domain", "a set such as Ball(1.0)")
    if seen.contexts.shape != problem.contexts.shape:
        raise ValueError(f"seen has contexts of shape {seen.contexts.shape}, but problem has {problem.contexts.shape}")
    if isinstance(domain, Unconstrained) and not problem.cost.strongly_convex:
        raise ValueError("the cost is not strongly convex, so certifying the best parameters needs a bounded domain")
    domain.check(problem.contexts.shape[2:])
    check_dense(math.prod(problem.contexts.shape[2:]), "the best fixed point", "use smaller contexts")
    run = _play(*cast((as_learner(learner), problem, seen, domain), problem.contexts.dtype))
    run.status.throw()
    return run


class _UnaryCost(Objective):
    losses: AffineLoss

    def expand(self, z: Float[Array, " d"], softness: Float[Array, ""]) -> Expansion:
        return expand_losses(self.losses, jnp.ones(len(self.losses.offset), z.dtype), z, softness)


@compiled
def _play(learner: Learner, problem: AffineMemory, seen: AffineMemory, domain: Domain) -> MemoryRun:
    start, steps = domain.nearest(jnp.zeros_like(problem.contexts[0, 0])).point, len(problem.offsets)

    def step(carry: tuple[Params, Any], loss: AffineLoss) -> tuple[Any, tuple[Params, Array]]:
        params, state, info = learner.update(carry[1], carry[0], loss, domain)
        return (params, state), (carry[0], info.fault)

    iterates, faults = lax.scan(step, (start, learner.init(start)), seen.unary_losses())[1]
    losses, flat = problem.unary_losses(), iterates.reshape(steps, -1)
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
    real = jax.vmap(lambda cost, v: cost(v))(losses.cost, problem.offsets + problem.respond(inputs)[..., 0])
    moves = norm(jnp.diff(flat, axis=0, prepend=flat[:1]), 1)
    faults = jnp.where(faults > 0, faults, fault_if(~jnp.isfinite(real), Fault.DIVERGED))
    status = Status.fine().record(faults, jnp.arange(steps, dtype=jnp.int32))
    return MemoryRun(
        iterates, jnp.cumsum(real - least), jnp.cumsum(unary - least), jnp.cumsum(moves), best, gap, status
    )


def movement_adversary(key: Any, steps: int, movement_weight: float = 1.0) -> AffineMemory:
    """The losses (v[t] - eps z)^2 on z in [-1, 1] that force regret + movement_weight * movement to grow like
    steps^(1/3) (Simchowitz 2020, Theorem 2.3). v holds a random sign for each epoch."""
    steps, weight = as_count(steps, "steps"), float(as_positive(movement_weight, "movement_weight"))
    epoch = max(round((steps * weight**2) ** (1 / 3)), 1)
    if weight > 4 * epoch:
        raise ValueError(f"movement_weight is too large for {steps} steps: it must be at most {4 * epoch}")
    signs = jax.random.rademacher(as_key(key), (math.ceil(steps / epoch), 1), float)
    contexts = jnp.full((steps, 1, 1), -weight / (4 * epoch), float)
    return AffineMemory([[[1.0]]], contexts, jnp.repeat(signs, epoch, 0)[:steps])
