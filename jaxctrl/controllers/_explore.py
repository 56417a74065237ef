"""Control of an unknown plant: explore, estimate its response, then run DRC on the estimate."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Values, as_count, as_key, as_optional_positive, cast, divide, expect, safe_sqrt, select
from .._controller import CompiledController
from .._costs import Cost, Schedule
from .._lanes import any_lane, rarely
from .._stages import Stage, dense
from .._status import Fault, StepInfo, fault_if
from ..domains._domain import Domain, Unconstrained
from ..domains._operator_norm import OperatorNormBall
from ..learners._semi_ons import SemiONS
from ..systems._estimation import fit_loop, fit_taps
from ..systems._linear_controller import LinearController
from ..systems._plant import LinearSystem
from ..systems._response import Markov
from ._builders import check_learner, make_domain, make_features, reach_of
from ._drc import DRC, DRCState, Filter

_BLOCK = 32  # Steps between changes to the size of the exploration.
_QUIET_BLOCKS = 4  # Their mean cost is the yardstick; the exploration is still too faint to add to it.
_RAMP_BLOCKS = 9  # The variance starts at 4^-9 of what would double the cost through the inputs alone.
# A radius of 1 / error guarantees stability, but on slow plants it gives up most of the saving. Backing off
# covers the rest of the way.
_LEEWAY = 100.0
_ORDER, _HORIZON, _MAX_RECORD = 12, 256, 2**26


class Model(NamedTuple):
    """What exploration found: Markov parameters from uex to [y; u; omega], and the error of omega's."""

    taps: Float[Array, "taps q du"]
    error: Float[Array, ""]
    reach: Float[Array, " du"]


class Probe(NamedTuple):
    clock: Int[Array, ""]  # Steps explored. It waits while there is no disturbance to set their size by.
    std: Float[Array, " du"]
    spent: Float[Array, ""]  # The cost of this block so far.
    usual: Float[Array, ""]  # The cost of a quiet block.
    record: Float[Array, "exploration 2*p"]  # Rows of [y; u; omega; uex].


class ExplorerState(NamedTuple):
    inner: DRCState
    key: Array
    probe: Probe
    model: Model

    @property
    def params(self) -> Filter:
        return self.inner.params


class Explorer(CompiledController):
    """Explore-then-commit DRC-ONS. Build one with `drc_ons_unknown`.

    `blank` is the DRC controller that lacks a model. Order 0 is the paper's estimator.
    """

    blank: DRC
    exploration_std: Float[Array, ""] | None
    exploration_steps: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @property
    def signature(self) -> tuple[int, int, Any]:
        return self.blank.signature

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.blank.shape

    def family(self, plant: LinearSystem) -> DRC:
        return self.blank.family(plant)

    def check(self, dy: int, du: int, steps: int) -> None:
        self.blank.check(dy, du, steps)

    def linear_part(self) -> LinearController:
        return self.blank.nominal

    def linear_state(self, state: ExplorerState) -> Float[Array, " ds"]:
        return state.inner.nominal

    def init(self, key: Array | None = None) -> ExplorerState:
        dy, du, dtype = self.signature
        zero, response = jnp.zeros((), dtype), self.blank.response
        std = jnp.full(du, zero if self.exploration_std is None else self.exploration_std, dtype)
        probe = Probe(jnp.int32(0), std, zero, zero, jnp.zeros((self.exploration_steps, 2 * (dy + du)), dtype))
        # Streams 0 and 1 are the task's.
        key = jax.random.fold_in(as_key(0 if key is None else key), 2)
        return ExplorerState(self.blank.init(), key, probe, Model(response.taps, zero, self.blank.reach))  # pyright: ignore

    def _committed(self, model: Model) -> DRC:
        domain, learner, response = self.blank.domain, self.blank.learner, Markov(model.taps)
        if isinstance(domain, Unconstrained):
            domain = OperatorNormBall(_LEEWAY / jnp.maximum(model.error, 1e-12))
        assert isinstance(learner, SemiONS)
        learner = learner.wary_of(jnp.full((), 16, model.error.dtype))
        return dataclasses.replace(self.blank, model=response, reach=model.reach, domain=domain, learner=learner)

    def _act(self, state: ExplorerState, y: Array) -> tuple[Array, dict[str, Any]]:
        u, changes = self._committed(state.model)._act(state.inner, y)
        key, probe = jax.random.fold_in(state.key, state.probe.clock), state.probe
        noise = lambda: probe.std * jax.random.normal(key, u.shape, jnp.float32).astype(u.dtype)
        u += rarely(probe.clock < self.exploration_steps, noise, jnp.zeros_like(u))
        return u, {"inner": state.inner._replace(**changes)}

    def _update(self, state: ExplorerState, u: Array, cost: Schedule) -> tuple[ExplorerState, StepInfo]:
        exploring = state.probe.clock < self.exploration_steps

        def control() -> tuple[DRCState, StepInfo]:
            return self._committed(state.model)._update(state.inner, u, cost)

        inner, info = lax.cond(any_lane(~exploring), control, lambda: (state.inner, StepInfo.quiet()))
        return rarely(exploring, lambda: self._explore(state, u, cost), (state._replace(inner=inner), info))

    def _explore(self, state: ExplorerState, u: Array, cost: Schedule) -> tuple[ExplorerState, StepInfo]:
        inner, nominal, probe = state.inner, self.blank.nominal, state.probe
        v, extra = jnp.concatenate([inner.y, u]), u - nominal.feedback(inner.nominal, inner.y)
        row = jnp.concatenate([v, nominal.omega(inner.nominal, inner.y), extra])
        probe = probe._replace(clock=probe.clock + 1, record=probe.record.at[probe.clock].set(row))
        if self.exploration_std is None:
            probe = _resized(probe, cost.at(inner.t), v, len(u))
        # The exploration stays in the history of extra inputs; the features start afresh with the model.
        inner = inner._replace(
            t=inner.t + 1,
            nominal=nominal.advance(inner.nominal, inner.y, extra),
            own=self.blank.response.push(inner.own, extra),
        )
        finished = (probe.clock == self.exploration_steps) & (state.probe.clock < probe.clock)
        model = rarely(finished, lambda: self._estimate(probe.record, cost), state.model)
        failed = finished & ~(jnp.isfinite(model.error) & jnp.isfinite(model.reach).all())
        info = StepInfo(fault_if(failed, Fault.IDENTIFICATION_FAILED), jnp.bool_(False))
        return ExplorerState(inner, state.key, probe, model), info

    def _estimate(self, record: Array, cost: Schedule) -> Model:
        (dy, du, _), blank = self.signature, self.blank.response.taps  # pyright: ignore[reportAttributeAccessIssue]
        horizon, extra, omega = len(blank) - 1, record[:, -du:], slice(-dy, None)
        if self.order:
            y, u = record[:, :dy], record[:, dy : dy + du]
            estimate = fit_loop(u, y, extra, self.blank.nominal, self.order, jnp.arange(1, self.order + 1), 2 * horizon)
            estimate = estimate.decaying(slice(dy))
            taps, last = estimate.trusted(horizon, slice(dy))
            error = estimate.error_up_to(last, omega)
            # With no usable model, the one in which inputs only cost keeps the filter at zero.
            usable = error < 10 * abs(taps[:, omega]).sum() + jnp.finfo(taps.dtype).tiny
            taps, error = select(usable, (taps, error), (blank, jnp.zeros_like(error)))
        else:
            estimate = fit_taps(extra, record[:, :-du] - extra @ blank[0].T, horizon)
            taps, error = estimate.taps + blank, estimate.errors(omega).sum()
        weighted = self.blank.learner.weighted  # pyright: ignore
        return Model(taps, error, reach_of(Markov(taps), cost, dy, weighted))


def _resized(probe: Probe, cost: Stage, v: Array, du: int) -> Probe:
    """Steer the size of the exploration towards doubling the cost."""
    spent, blocks = probe.spent + cost(v), probe.clock // _BLOCK
    usual = jnp.where(
        blocks <= _QUIET_BLOCKS,
        probe.usual + (spent - probe.usual) / jnp.maximum(blocks, 1).astype(v.dtype),
        probe.usual,
    )
    weights = jnp.sum(dense(cost.root) ** 2, 0) / 2
    # An input that costs nothing is sized as if it had the units of the output.
    weights = jnp.where(weights[-du:] > 0, weights[-du:], weights.max())
    faint = safe_sqrt(divide(usual / (_BLOCK * du), weights)) * jnp.exp2((blocks - _RAMP_BLOCKS).astype(v.dtype))
    steered = probe.std * jnp.clip(divide(2 * usual, spent), 0.25, 2)
    std = jnp.where((blocks <= _QUIET_BLOCKS) & ((blocks == 1) | (spent < 8 * probe.usual)), faint, steered)
    std, spent, usual = select(probe.clock % _BLOCK == 0, (std, 0 * spent, usual), (probe.std, spent, probe.usual))
    return Probe(jnp.where((spent == 0) & (usual == 0), 0, probe.clock), std, spent, usual, probe.record)


def drc_ons_unknown(
    nominal: LinearController,
    cost: Cost,
    *,
    steps: int,
    memory: int = 10,
    horizon: int | None = None,
    radius: Values | None = None,
    domain: Domain | None = None,
    exploration_steps: int | None = None,
    exploration_std: Values | None = None,
    estimator: str = "arx",
    step_size: Values | None = None,
    regularizer: Values | None = None,
    weighted: bool = True,
    back_off: bool | None = None,
) -> Explorer:
    """DRC-ONS for a plant that it never sees (Simchowitz 2020, Algorithms 3 and 5).

    Args:
        nominal: A linear controller that stabilises the plant.
        steps: The length of the run, which sets how long to explore.
        horizon: The longest lag of the estimated response.
        radius: By default it is set from the estimate's error, and the controller backs off if need be.
        exploration_std: By default it adapts, so that exploring about doubles the nominal controller's cost.
        estimator: "arx" regresses on past outputs too, and picks the model's order and length from the data.
            "paper" regresses on `horizon` past inputs, of unit variance unless `exploration_std` is given.

    The other arguments are those of `drc_ons`.
    """
    expect(nominal, LinearController, "nominal", "a linear controller, such as static_feedback(K)")
    if not nominal.is_linear:
        raise ValueError("nominal must be a linear controller, but its class overrides how it steps")
    if estimator not in ("arx", "paper"):
        raise ValueError(f'estimator must be "arx" or "paper", but is {estimator!r}')
    (dy, du, dtype), steps, paper = nominal.signature, as_count(steps, "steps"), estimator == "paper"
    features, domain = make_features(cost, memory), make_domain(radius, domain)
    cost.check_sizes(dy, du)
    shape = features.memory, du, features.channels(dy)
    domain.check(shape)
    learner = SemiONS(step_size, regularizer, weighted=weighted)
    check_learner(learner, cost, math.prod(shape), dy, du)
    std = as_optional_positive(1.0 if paper and exploration_std is None else exploration_std, "exploration_std")
    horizon = (math.ceil(3 * math.log(steps + 1)) if paper else _HORIZON) if horizon is None else horizon
    horizon = as_count(horizon, "horizon", most=4096)

    ramp = 0 if std is not None else _BLOCK * _RAMP_BLOCKS
    least = ramp + (horizon * (2 * du + 1) if paper else 16 * (dy + du))
    if exploration_steps is None:
        exploration_steps = max(least, min(ramp + math.ceil(4 * math.sqrt(steps * du)), steps // 2))
    exploration_steps = as_count(
        exploration_steps,
        "exploration_steps",
        least=least,
        most=_MAX_RECORD // (dy + du) // max(horizon if paper else 0, _ORDER),
    )
    if exploration_steps >= steps:
        raise ValueError(f"steps is too small: it is {steps}, but exploring takes {exploration_steps}")
    order = 0 if paper else min(_ORDER, (exploration_steps - ramp) // (4 * (dy + du)))

    taps = jnp.zeros((horizon + 1, 2 * dy + du, du), dtype).at[0, dy : dy + du].set(jnp.eye(du, dtype=dtype))
    guarded = isinstance(domain, Unconstrained) and not paper if back_off is None else bool(back_off)
    blank = DRC(Markov(taps), nominal, features, domain, learner, jnp.ones(du, dtype), guarded)
    return cast(Explorer(blank, std, exploration_steps, order), dtype)
