"""A wrapper for an unknown plant: explore, estimate its response, then run DRC on the estimate."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._backend import cast, if_any_lane, in_float64, rarely, standard_normal
from ..core._arrays import Values, as_array, as_count, as_key, as_optional_positive, expect
from ..core._context import Context
from ..core._controller import Controller, Signature, compiled_act, compiled_update
from ..core._cost import Cost, Schedule, check_cost, check_sizes
from ..core._linalg import Scalar
from ..core._status import Fault, GuardStatus, StepInfo, fault_if
from ..domains._domain import Domain
from ..domains._operator_norm import OperatorNormBall
from ..learners._cadence import cadence_of
from ..learners._held import held
from ..learners._learner import Setting
from ..learners._optax import as_learner
from ..learners._semi_ons import SemiONS
from ..systems._estimation import fit_loop, fit_taps
from ..systems._linear_controller import LinearController
from ..systems._response import Markov
from ._builders import AnyLearner, curvature_ratio, has_shifts, make_domain, make_features
from ._drc import DRC, Filter, PlainDRC, Reach, reach_of
from ._guard import Guard
from ._probe import RAMP_STEPS, Probe

# A radius of 1 / error guarantees stability, but on slow plants it gives up most of the saving.
# The guard covers the rest of the way.
_LEEWAY = 100.0
_SETTLING = 16.0  # What the learner is told of a loop that has not been seen yet.
_ORDER = 12
_HORIZON = 256
_MAX_RECORD = 2**26
_INNER_STREAM = 2**31 - 1  # The probe's keys are numbered by its steps, which are fewer.


class Model(NamedTuple):
    """Markov parameters from uex to [y; u; omega], and the error of omega's."""

    taps: Float[Array, "taps q du"]
    error: Scalar
    reach: Reach


class ExplorerState(NamedTuple):
    inner: Any
    key: Array
    probe: Probe
    model: Model

    @property
    def params(self) -> Filter:
        return self.inner.params


class Explorer(Controller[ExplorerState]):
    """Explore, then commit. Build one with `drc_ons_unknown`.

    In the model of `inner`, inputs only cost. Order 0 is the paper's estimator.
    """

    inner: DRC[Any]
    exploration_std: Scalar | None
    exploration_steps: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def init(self, key: PRNGKeyArray | None = None) -> ExplorerState:
        dy, du, dtype = self.signature
        key = as_key(0 if key is None else key)
        zero = jnp.zeros((), dtype)
        std = jnp.full(du, zero if self.exploration_std is None else self.exploration_std, dtype)
        record = jnp.zeros((self.exploration_steps, 2 * (dy + du)), dtype)
        return ExplorerState(
            inner=self.inner.init(jax.random.fold_in(key, _INNER_STREAM)),
            key=key,
            probe=Probe(jnp.int32(0), std, zero, zero, record),
            model=Model(self._blank_taps, zero, self.inner.core.reach),
        )

    def inform(self, state: ExplorerState, context: Context) -> ExplorerState:
        return state._replace(inner=self.inner.inform(state.inner, context))

    @compiled_act
    def act(self, state: ExplorerState, y: Values) -> tuple[Float[Array, " du"], ExplorerState]:
        u, inner = self._committed(state.model).act(state.inner, y)

        def noise() -> Array:
            key = jax.random.fold_in(state.key, state.probe.clock)
            return state.probe.std * standard_normal(key, u.shape).astype(u.dtype)

        probing = rarely(self._is_exploring(state), noise, jnp.zeros_like(u))
        return u + probing, state._replace(inner=inner)

    @compiled_update
    def update(
        self, state: ExplorerState, u_applied: Values, cost: Values
    ) -> tuple[ExplorerState, StepInfo]:
        exploring = self._is_exploring(state)
        control = lambda: self._committed(state.model).update(state.inner, u_applied, cost)
        inner, info = if_any_lane(~exploring, control, (state.inner, StepInfo.quiet()))
        controlled = state._replace(inner=inner), info
        return rarely(exploring, lambda: self._explore(state, u_applied, cost), controlled)

    def _is_exploring(self, state: ExplorerState) -> Bool[Array, ""]:
        return state.probe.clock < self.exploration_steps

    def _committed(self, model: Model) -> DRC[Any]:
        """The inner controller on this model."""
        core = self.inner.core
        domain = core.domain
        if not domain.constrains:
            domain = OperatorNormBall(_LEEWAY / jnp.maximum(model.error, 1e-12))
        parts = lambda inner: (inner.core.model, inner.core.reach, inner.core.domain)
        return eqx.tree_at(parts, self.inner, (Markov(model.taps), model.reach, domain))

    def _explore(
        self, state: ExplorerState, u: Float[Array, " du"], cost: Schedule
    ) -> tuple[ExplorerState, StepInfo]:
        core = state.inner.core
        played = self.inner.core.played(core, u)
        omega = self.nominal.omega(core.nominal, core.y)
        probe = state.probe.noting(jnp.concatenate([played.v[0], omega, played.extra[0]]))
        if self.exploration_std is None:
            probe = probe.resized(cost.at(cost.clock(core.t)), played.v[0])
        # The probe stays in the history of extra inputs; the features start afresh with the model.
        core = core._replace(t=core.t + 1, nominal=played.nominal, response=played.response)

        finished = self._is_exploring(state) & (probe.clock == self.exploration_steps)
        model = rarely(finished, lambda: self._estimate(probe.record, cost), state.model)
        sound = jnp.isfinite(model.error) & jnp.isfinite(model.reach.weighted).all()
        fault = fault_if(finished & ~sound, Fault.IDENTIFICATION_FAILED)
        after = ExplorerState(state.inner.with_core(core), state.key, probe, model)
        return after, StepInfo(fault, jnp.bool_(False))

    def _estimate(self, record: Array, cost: Schedule) -> Model:
        dy, du, _ = self.signature
        blank = self._blank_taps
        horizon = len(blank) - 1
        extra = record[:, -du:]
        omega = slice(-dy, None)
        if not self.order:
            estimate = fit_taps(extra, record[:, :-du] - extra @ blank[0].T, horizon)
            taps = estimate.taps + blank
            return Model(taps, estimate.errors(omega).sum(), reach_of(Markov(taps), cost))

        y, u = jnp.split(record[:, : dy + du], [dy], 1)
        orders = jnp.arange(1, self.order + 1)
        estimate = fit_loop(u, y, extra, self.nominal, self.order, orders, 2 * horizon)
        estimate = estimate.decaying(slice(dy))
        taps, last = estimate.trusted(horizon, slice(dy))
        error = estimate.error_up_to(last, omega)
        # With no usable model, the one in which inputs only cost keeps the filter at zero.
        usable = error < 10 * abs(taps[:, omega]).sum() + jnp.finfo(taps.dtype).tiny
        taps = jnp.where(usable, taps, blank)
        return Model(taps, jnp.where(usable, error, 0), reach_of(Markov(taps), cost))

    @property
    def _blank_taps(self) -> Float[Array, "taps q du"]:
        model = self.inner.core.model
        assert isinstance(model, Markov)
        return model.taps

    # The rest is the inner controller's.

    @property
    def nominal(self) -> LinearController:
        return self.inner.nominal

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.inner.shape

    @property
    def signature(self) -> Signature:
        return self.inner.signature

    def check(self, dy: int, du: int, steps: int) -> None:
        self.inner.check(dy, du, steps)

    def linear_part(self) -> LinearController | None:
        return self.inner.linear_part()

    def linear_state(self, state: ExplorerState) -> Float[Array, " ds"]:
        return self.inner.linear_state(state.inner)

    def guard_status(self, state: ExplorerState) -> GuardStatus | None:
        return self.inner.guard_status(state.inner)

    def comparator_class(self) -> PlainDRC:
        return self.inner.comparator_class()


def drc_ons_unknown(
    nominal: LinearController,
    cost: Cost,
    *,
    steps: int,
    learner: AnyLearner = None,
    memory: int = 10,
    horizon: int | None = None,
    radius: Values | None = None,
    domain: Domain | None = None,
    basis: Values | None = None,
    bias: Values | None = None,
    exploration_steps: int | None = None,
    exploration_std: Values | None = None,
    estimator: str = "arx",
    step_size: Values | None = None,
    regularizer: Values | None = None,
    weighted: bool = True,
    back_off: bool | None = None,
    update_every: int | str = 1,
) -> Explorer:
    """Build DRC-ONS for a plant that it never sees (Simchowitz 2020, Algorithms 3 and 5).

    Args:
        nominal: A linear controller that stabilises the plant.
        cost: The cost that it is to lower.
        steps: The length of the run, which sets how long to explore.
        learner: Any `Learner` or optax optimiser, in place of Semi-ONS.
        memory: The number of taps of the filter.
        horizon: The longest lag of the estimated response.
        radius: Bounds the sum of the taps' operator norms. By default it is set from the
            estimate's error.
        domain: Any other constraint on the filter.
        basis: As for `drc`.
        bias: As for `drc`.
        exploration_steps: By default about 288 + 4 sqrt(steps * inputs). It must be at least
            16 (inputs + outputs), and 288 more unless `exploration_std` is given.
        exploration_std: By default it adapts, so that exploring about doubles the nominal cost.
        estimator: "arx" regresses on past outputs too, and picks the model's order and length from
            the data. "paper" regresses on `horizon` past inputs, by default of unit variance.
        step_size: As for `drc_ons`.
        regularizer: As for `drc_ons`.
        weighted: As for `drc_ons`.
        back_off: As for `drc`. By default it is on, unless the filter is bounded by you or the
            estimator is "paper".
        update_every: As for `drc`.

    Returns:
        The controller.

    Examples:
        >>> cost = jc.Quadratic(1.0, 0.1)
        >>> controller = jc.drc_ons_unknown(jc.static_feedback(0.0), cost, steps=5000)
        >>> controller.exploration_steps
        571
    """
    expect(nominal, LinearController, "nominal", "a linear controller, such as static_feedback(K)")
    if not nominal.is_linear:
        raise ValueError(
            "nominal must be a linear controller, but its class overrides how it steps"
        )
    if estimator not in ("arx", "paper"):
        raise ValueError(f'estimator must be "arx" or "paper", but is {estimator!r}')
    if learner is None:
        learner = SemiONS(step_size, regularizer, weighted=weighted)
    elif step_size is not None or regularizer is not None or not weighted:
        raise ValueError("step_size, regularizer and weighted are Semi-ONS's: give them to learner")
    dy, du, dtype = nominal.signature
    steps = as_count(steps, "steps")
    paper = estimator == "paper"
    check_cost(cost)
    check_sizes(cost, dy, du)
    features = make_features(cost, memory, basis, bias)
    shape = features.memory, du, features.channels(dy)
    domain = make_domain(radius, domain, shape)
    ratio = in_float64(curvature_ratio, dtype, cost, dy, du)
    units = as_array(np.ones(shape[1:]), "units")
    settling = as_array(_SETTLING, "settling")
    cadence = cadence_of(update_every, math.prod(shape))
    shifted = has_shifts(cost, features, dy, du)
    setting = Setting(shape, cost.strongly_convex, ratio, settling, units, cadence, shifted)
    learner = held(as_learner(learner).adapted(setting), cadence)

    if horizon is None:
        horizon = math.ceil(3 * math.log(steps + 1)) if paper else _HORIZON
    horizon = as_count(horizon, "horizon", most=4096)
    if paper and exploration_std is None:
        exploration_std = 1.0
    std = as_optional_positive(exploration_std, "exploration_std")
    ramp = RAMP_STEPS if std is None else 0
    exploring = _exploration_steps(exploration_steps, steps, ramp, horizon * paper, dy, du)
    order = 0 if paper else min(_ORDER, (exploring - ramp) // (4 * (dy + du)))

    taps = np.zeros((horizon + 1, 2 * dy + du, du))
    taps[0, dy : dy + du] = np.eye(du)
    ones = as_array(np.ones(du), "reach")
    blank = Markov(as_array(taps, "taps"))
    inner = PlainDRC(blank, nominal, features, domain, learner, Reach(ones, ones))
    if back_off is None:
        back_off = not domain.bounded and not paper
    if back_off:  # It has watched the loop while exploring, so `Live` need not make it listen.
        inner = Guard(inner, slowness=as_array(1.0, "slowness"), listen=0)
    return cast(Explorer(inner, std, exploring, order), dtype)


def _exploration_steps(
    asked: int | None, steps: int, ramp: int, lags: int, dy: int, du: int
) -> int:
    """`lags` is the horizon of the paper's estimator, and zero for the other."""
    least = ramp + (lags * (2 * du + 1) if lags else 16 * (dy + du))
    most = _MAX_RECORD // (dy + du) // max(lags, _ORDER)
    if asked is None:
        asked = max(least, min(ramp + math.ceil(4 * math.sqrt(steps * du)), steps // 2))
    count = as_count(asked, "exploration_steps", least=least, most=most)
    if count >= steps:
        raise ValueError(f"steps is too small: it is {steps}, but exploring takes {count}")
    return count
