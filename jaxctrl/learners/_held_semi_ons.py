"""Semi-ONS that only adds up its metric and its gradients, and takes one Newton step an update.

With a quadratic cost, a fixed regulariser and no constraint, that step lands where a step in every
round would have: on the least-squares fit to all rounds so far. docs/held.md states the rules.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import (
    cast,
    cholesky,
    entry,
    if_any_lane,
    in_few_lanes,
    precise,
    select,
    solve_definite,
    stack_of_one,
    sum_over_rows,
)
from ..core._linalg import Scalar, Vector
from ..core._stages import weigh
from ..core._status import StepInfo
from ..domains._domain import Domain, Projection, Unconstrained
from ..domains._metrics import Factored
from ._cadence import Cadence
from ._held import held_path, steps_done
from ._learner import AffineLoss, Learner, Params, Setting, Updates
from ._regularizer import Groups, Regularizer, refined_level
from ._shifts import from_last_lag

_REMEMBERED = 2.0  # With forgetting, "auto" counts at most this many time constants of rounds.
_DAMPING = 4.0  # The metric's diagonal grows by this many times the round-off of its sums,
_MORE_DAMPING = 16.0  # and by this factor more whenever it cannot be factored.


class Sums(NamedTuple):
    """The last k rows of the sum of H'WH; one lag's are enough where the lags are shifts."""

    older: Float[Array, "k d"]  # Up to the last update.
    recent: Float[Array, "k d"]
    gradient: Vector  # Since the last update, at the held parameters.


class Fit(NamedTuple):
    """What only an update changes."""

    ceiling: Groups  # An energy above it restarts the sums.
    damping: Scalar
    multiplier: Vector  # The last projection's outward normal.


class HeldSemiONSState(NamedTuple):
    sums: Sums
    fit: Fit
    peak: Groups  # The largest energy so far.
    age: Int[Array, ""]  # Rounds since the last restart.


class _Last(NamedTuple):
    """What an update needs of the round that it follows."""

    rows: Float[Array, "p d"]  # W^(1/2) H
    spread: Scalar


class HeldSemiONS(Learner[HeldSemiONSState]):
    """`SemiONS.adapted` makes one. `rounding` is the precision that the controller was built in."""

    step_size: Scalar | None
    regularizer: Regularizer
    weighted: bool = eqx.field(static=True)
    cadence: Cadence
    shifted: bool = eqx.field(static=True)
    rounding: float = eqx.field(static=True)

    @property
    def self_tuning(self) -> bool:
        return self.regularizer.value is None and self.step_size is None

    @property
    def holds(self) -> bool:
        return True

    def adapted(self, setting: Setting) -> "HeldSemiONS":
        raise ValueError("learner belongs to a held controller already: give a new SemiONS()")

    def init(self, params: Params) -> HeldSemiONSState:
        d = params.size
        groups = d // len(params)
        zeros = lambda *shape: jnp.zeros(shape, params.dtype)
        rows = zeros(groups if self.shifted else d, d)
        fit = self._unfitted(groups, d, params.dtype)
        sums = Sums(rows, rows, zeros(d))
        return HeldSemiONSState(sums, fit, zeros(groups), jnp.int32(0))

    def _unfitted(self, groups: int, d: int, dtype: DTypeLike) -> Fit:
        damping = jnp.asarray(_DAMPING * self.rounding * d**0.5, dtype)
        ceiling = jnp.full(groups, jnp.inf, dtype)
        return Fit(ceiling, damping, jnp.zeros(d, dtype))

    def update(
        self, state: HeldSemiONSState, params: Params, loss: AffineLoss, domain: Domain
    ) -> tuple[Params, HeldSemiONSState, StepInfo]:
        updates = self.update_many(state, params, stack_of_one(loss), domain)
        return updates.path[0], updates.state, entry(updates.info, 0)

    @precise
    def update_many(
        self, state: HeldSemiONSState, params: Params, losses: AffineLoss, domain: Domain
    ) -> Updates:
        own = cast(self, params.dtype)
        done = steps_done(losses)
        state, ages, restarts_later = own._watched(state, params, losses)
        state = state._replace(sums=own._added(state.sums, params, losses))
        due = self.cadence.is_update(done, own._remembered(ages)) & (ages > 0)

        def updated() -> tuple[Params, HeldSemiONSState, StepInfo]:
            last = own._last(entry(losses, -1))
            unchanged = params, state.fit, jnp.bool_(False), StepInfo.quiet()
            arguments = own, state, params, last, domain
            point, fit, taken, info = in_few_lanes(due[-1], _newton_step, unchanged, *arguments)
            older, recent, gradient = state.sums
            emptied = Sums(older + recent, jnp.zeros_like(recent), jnp.zeros_like(gradient))
            return point, state._replace(sums=select(taken, emptied, state.sums), fit=fit), info

        point, state, info = if_any_lane(due[-1], updated, (params, state, StepInfo.quiet()))
        is_last = done == done[-1]
        infos = StepInfo(jnp.where(is_last, info.fault, 0), is_last & info.projected)
        exact = ~(restarts_later | due[:-1].any())
        return Updates(held_path(params, point, len(done)), state, infos, exact)

    def _watched(
        self, state: HeldSemiONSState, params: Params, losses: AffineLoss
    ) -> tuple[HeldSemiONSState, Int[Array, " rounds"], Bool[Array, ""]]:
        """Follow the signals' energy, and restart if the first round calls for it.

        Also gives the age after each round, and whether a later one calls for a restart.
        """
        counts = jnp.arange(1, len(losses.offset) + 1, dtype=jnp.int32)
        energy = losses.energy if self.weighted else losses.unweighted_energy
        if self.regularizer.value is not None:
            ages = state.age + counts
            return state._replace(age=ages[-1]), ages, jnp.bool_(False)

        assert energy is not None  # A controller gives it along with the time.
        first_peak, peak = self.regularizer.first_and_last_peaks(state.peak, energy)
        silent = self.regularizer.total(first_peak) == 0
        restart = (energy[0] > state.fit.ceiling).any() | silent
        fresh = self.init(params)._replace(peak=state.peak)
        state = select(restart, fresh, state)

        jumps_later = (energy[1:] > state.fit.ceiling[None]).any()
        changes_later = silent != (self.regularizer.total(peak) == 0)
        ages = jnp.where(silent, 0, state.age + counts)
        return state._replace(peak=peak, age=ages[-1]), ages, jumps_later | changes_later

    def _added(self, sums: Sums, params: Params, losses: AffineLoss) -> Sums:
        count, p, d = losses.matrix.shape
        k = len(sums.recent)
        H = losses.matrix.reshape(count * p, d)
        v = losses.offset + (H @ params.ravel()).reshape(count, p)

        def factors(loss: AffineLoss, v: Float[Array, " p"]) -> Float[Array, "p columns"]:
            """What H is multiplied by, for the metric's rows and for the gradient."""
            columns = loss.matrix[:, d - k :]
            if self.weighted:
                columns = weigh(loss.cost.root, weigh(loss.cost.root, columns))
            return jnp.concatenate([columns, self._step(loss) * jax.grad(loss.cost)(v)[:, None]], 1)

        left = jax.vmap(factors)(losses, v)
        if self.regularizer.forgetting is not None:
            remaining = self.regularizer.fading(count)
            left = left * jnp.append(remaining[-2::-1][: count - 1], 1)[:, None, None]
            sums = Sums(*(remaining[-1] * part for part in sums))
        added = sum_over_rows(left.reshape(count * p, k + 1), H)
        return Sums(sums.older, sums.recent + added[:k], sums.gradient + added[k])

    def _step(self, loss: AffineLoss) -> Scalar | float:
        if self.step_size is not None:
            return self.step_size
        return 1.0 if self.weighted else 1 / loss.cost.curvature()[0]

    def _last(self, loss: AffineLoss) -> _Last:
        if self.weighted:
            return _Last(loss.whitened(), loss.cost.spread())
        alpha, beta = loss.cost.curvature()
        return _Last(loss.matrix, beta / alpha)

    def _remembered(self, ages: Int[Array, " rounds"]) -> Float[Array, " rounds"]:
        rounds = ages.astype(self.regularizer.caution.dtype)
        forgetting = self.regularizer.forgetting
        if forgetting is None:
            return rounds
        time_constants = rounds * (1 - jax.lax.stop_gradient(forgetting))
        return rounds / jnp.maximum(time_constants / _REMEMBERED, 1)


def _newton_step(
    learner: HeldSemiONS, state: HeldSemiONSState, params: Params, last: _Last, domain: Domain
) -> tuple[Params, Fit, Bool[Array, ""], StepInfo]:
    """The new parameters and fit, and whether the metric allowed the step."""
    regularizer = learner.regularizer
    sums = state.sums
    fit = state.fit
    z = params.ravel()
    per_parameter = lambda groups: jnp.tile(groups, len(params))

    # The Hessian of the recent rounds may be `spread` times their metric, and would overshoot.
    bottom = sums.older + last.spread * sums.recent
    forgetting = 1.0 if regularizer.forgetting is None else regularizer.forgetting
    gram = from_last_lag(bottom, jnp.sqrt(last.spread) * last.rows, forgetting)
    squares = jnp.sum(last.rows**2, 0).reshape(len(params), -1).sum(0)
    peak = jnp.maximum(state.peak, squares)
    ridge, ceiling = regularizer.at_age(state.age, peak, len(z), refined_level(domain))
    metric = gram + jnp.diag(per_parameter(ridge) + fit.damping * jnp.diagonal(gram))

    move, solved = solve_definite(metric, sums.gradient)
    target = (z - move).reshape(params.shape)

    def project() -> Projection:
        definite = jnp.where(solved, metric, jnp.eye(len(z), dtype=z.dtype))
        whole = jnp.tril(definite) + jnp.tril(definite, -1).T
        return domain.nearest(target, Factored(cholesky(whole)[1].T), fit.multiplier)

    projection = Unconstrained().nearest(target)
    if domain.constrains:
        projection = if_any_lane(domain.may_exclude(target), project, projection)
    fitted = Fit(ceiling, fit.damping, projection.report.multiplier)
    damped = fit._replace(damping=jnp.minimum(_MORE_DAMPING * fit.damping, 1))
    return projection.point, select(solved, fitted, damped), solved, projection.info
