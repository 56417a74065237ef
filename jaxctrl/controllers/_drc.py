"""Disturbance response control: a learned filter of what the loop would have measured without it."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import as_array, cast, overrides, shortest
from .._compiled import precise
from .._controller import STEP_METHODS, CompiledController, Leap, Shortcut
from .._costs import Schedule
from .._linalg import sum_taps
from .._signals import PAGE
from .._stages import Stage
from .._status import StepInfo
from ..domains._domain import Domain
from ..learners._learner import AffineLoss, Learner
from ..systems._linear_controller import LinearController, disturbance_response, input_response
from ..systems._plant import LinearSystem
from ..systems._response import Lifted, Response
from ._back_off import Watch
from ._features import Features

Filter = Float[Array, "memory du channels"]


class Regressors(NamedTuple):
    """H is the features filtered by the response, and a lag of it is an earlier value of it.

    So only one signal per pair of channel and input is filtered, and its recent values are kept.
    """

    filtering: Float[Array, "du channels n"]
    history: Float[Array, "past p du channels"]


class DRCState(NamedTuple):
    params: Filter
    learner: Any
    t: Int[Array, ""]
    nominal: Float[Array, " ds"]
    own: Float[Array, " n"]  # The response model's state under the extra inputs so far.
    history: Float[Array, "past channels"]
    regressors: Regressors | None
    watch: Watch | None
    y: Float[Array, " dy"]


class DRC(CompiledController):
    """u = nominal(y) + sum_i M[i] omega_nat[t - i]. Build one with `drc_ons`, `drc` or `gpc`.

    `model` is the plant, or the nominal loop's response to the extra input. With no `learner`, M stays at
    `initial`. `reach` is each input's total effect on the cost, which tells the learner the signals' scale.
    """

    model: LinearSystem | Response
    nominal: LinearController
    features: Features
    domain: Domain
    learner: Learner | None
    reach: Float[Array, " du"]
    back_off: bool = eqx.field(static=True, default=False)
    initial: Filter | None = None

    @property
    def signature(self) -> tuple[int, int, Any]:
        return self.nominal.signature

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the filter M."""
        dy, du, _ = self.signature
        return self.features.memory, du, self.features.channels(dy)

    @property
    @precise
    def response(self) -> Response:
        return self.model if isinstance(self.model, Response) else input_response(self.model, self.nominal)

    def frozen(self, params: Filter) -> "DRC":
        """The controller that always plays the filter `params`."""
        params = as_array(params, "params")
        if params.shape != self.shape:
            raise ValueError(f"params must have shape {self.shape}, but has shape {params.shape}")
        return dataclasses.replace(self, learner=None, back_off=False, initial=cast(params, self.reach.dtype))

    def family(self, plant: LinearSystem) -> "DRC":
        """The class of fixed filters that regret is measured against, on the true plant."""
        return dataclasses.replace(self, model=plant, learner=None, back_off=False, initial=None)

    def check(self, dy: int, du: int, steps: int) -> None:
        super().check(dy, du, steps)
        if self.features.reference is not None:
            self.features.reference.check("the controller's reference", dy, steps)

    def resumed(self, state: Any, key: Array | None = None) -> Any:
        """A fixed filter is the controller's own, and needs nothing of a learner's state."""
        if self.learner is not None or not isinstance(state, DRCState):
            return state
        return state._replace(params=self._initial_params(), learner=None, regressors=None, watch=None)

    def linear_part(self) -> LinearController | None:
        return None if overrides(self, DRC, *STEP_METHODS) else self.nominal

    def linear_state(self, state: DRCState) -> Float[Array, " ds"]:
        return state.nominal

    def _initial_params(self) -> Filter:
        return jnp.zeros(self.shape, self.signature[2]) if self.initial is None else self.initial

    @precise
    def init(self, key: Array | None = None) -> DRCState:
        (dy, _, dtype), past, response = self.signature, self.features.lags - 1, self.response
        params = self._initial_params()
        return DRCState(
            params=params,
            learner=None if self.learner is None else self.learner.init(params),
            t=jnp.int32(0),
            nominal=self.nominal.init().s,
            own=response.rest(),
            history=jnp.zeros((past, self.shape[2]), dtype),
            regressors=None if self.learner is None else self.rested_regressors(),
            watch=Watch.rested(dtype) if self.back_off else None,
            y=jnp.zeros(dy, dtype),
        )

    def rested_regressors(self) -> Regressors:
        (dy, du, dtype), channels = self.signature, self.shape[2]
        history = jnp.zeros((self.features.lags - 1, dy + du, du, channels), dtype)
        return Regressors(self.response.rest(du, channels), history)

    def losses(self, costs: Stage, natural: Array, features: Array, filtered: Array) -> AffineLoss:
        """A stack of losses from v_nat (n, p), the features (n, *shape) and H (n, p, memory, ...)."""
        energy = jnp.repeat(self.reach, self.shape[2])[None] * sum_taps(features.reshape(*features.shape[:2], -1) ** 2)
        return AffineLoss(costs, natural, filtered.reshape(*natural.shape, -1), energy)

    def _recover(self, state: DRCState, y: Array, own: Array) -> tuple[Array, Array, Array]:
        """This step's signals (1, channels), their history and the features, given the extra inputs' effect."""
        omega = self.nominal.omega(state.nominal, y) - own[-len(y) :]
        signals = self.features.signals(omega[None], state.t[None])
        return signals, *self._window(state.history, signals)

    def _window(self, history: Array, signals: Float[Array, "n channels"]) -> tuple[Array, Array]:
        """The new history, and each step's features in the filter's own shape, so that their product vectorises."""
        per_input = lambda samples: jnp.broadcast_to(samples[:, None], (len(samples), *self.shape[1:]))
        history, features = self.features.window(per_input(history), per_input(signals))
        return history[:, 0], features

    def _act(self, state: DRCState, y: Array) -> tuple[Array, dict[str, Any]]:
        state = self.resumed(state)
        features = self._recover(state, y, self.response.free(state.own))[2]
        extra = _play(state.params[None], features, state.watch)[0]
        return self.nominal.feedback(state.nominal, y) + extra, {"y": y}

    def _update(self, state: DRCState, u: Array, cost: Schedule) -> tuple[DRCState, StepInfo]:
        state = self.resumed(state)
        response, y, p = self.response, state.y, len(state.y) + len(u)
        own, feedback = response.free(state.own), self.nominal.feedback(state.nominal, y)
        signals, history, features = self._recover(state, y, own)
        after = state._replace(
            t=state.t + 1,
            nominal=self.nominal.advance(state.nominal, y, u - feedback),
            own=response.push(state.own, u - feedback),
            history=history,
        )
        if self.learner is None or state.regressors is None:
            return after, StepInfo.quiet().ending_at(self._duration(cost), state.t)

        inputs = signals[:, :, None] * jnp.eye(len(u), dtype=u.dtype)[:, None]
        newest = (response.free(state.regressors.filtering) + inputs @ response.direct.T)[..., :p]
        lagged, filtered = self.features.window(state.regressors.history, newest.transpose(2, 0, 1)[None], 2)
        natural, costs = (jnp.concatenate([y, feedback]) - own[:p])[None], cost.over(state.t[None])
        loss = jax.tree.map(lambda leaf: leaf[0], self.losses(costs, natural, features, filtered))
        params, learner, info = self.learner.update(state.learner, state.params, loss, self.domain)
        info = info.ending_at(self._duration(cost), state.t)
        watch, _ = self._watch(state, costs, jnp.concatenate([y, u])[None], natural)
        regressors = Regressors(response.push(state.regressors.filtering, inputs), lagged)
        return after._replace(params=params, learner=learner, regressors=regressors, watch=watch), info

    def _duration(self, cost: Schedule) -> int | None:
        reference = self.features.reference
        return shortest([cost.duration, None if reference is None else reference.duration])

    def _watch(self, state: DRCState, costs: Stage, v: Array, natural: Array) -> tuple[Watch | None, Array]:
        if state.watch is None:
            return None, jnp.bool_(False)
        evaluate = jax.vmap(lambda cost, v: cost(v))
        return state.watch.observe(state.t, evaluate(costs, v), evaluate(costs, natural))

    def shortcut_model(self, plant: LinearSystem) -> LinearSystem | None:
        return self.model if isinstance(self.model, LinearSystem) and self.linear_part() is not None else None

    def shortcut(self, plant: LinearSystem) -> Shortcut:
        """With an exact model, the natural signals do not depend on the filter, so a page of them comes
        first, then all its updates, then the inputs' effect."""
        paged = PagedLoop(self, plant)

        def leap(state: DRCState, x: Array, w: Array, e: Array, times: Array, cost: Schedule) -> Leap:
            resting = jnp.concatenate([x, state.nominal]) - state.own
            resting, natural, signals = paged.natural(resting, w, e, times)
            history, features = self._window(state.history, signals)
            after, costs = state._replace(t=state.t + PAGE, history=history), cost.over(times)
            played, info, exact = state.params[None], StepInfo.quiet(PAGE), state.t == times[0]
            if self.learner is not None and state.regressors is not None:
                regressors, filtered = paged.filtered(state.regressors, signals)
                losses = self.losses(costs, natural, features, filtered)
                path, learner, info, whole = self.learner.update_many(state.learner, state.params, losses, self.domain)
                played, exact = jnp.concatenate([played, path[:-1]]), exact & whole
                after = after._replace(params=path[-1], learner=learner, regressors=regressors)
            extra = _play(played, features, state.watch)
            own, effect = paged.inputs(state.own, extra)
            joint, v = resting + own, natural + effect
            watch, alarmed = self._watch(state, costs, v, natural)
            after = after._replace(nominal=joint[len(x) :], own=own, watch=watch, y=v[-1, : plant.dy])
            info = info.ending_at(self._duration(cost), times)
            return Leap(after, joint[: len(x)], v, extra, info, exact & ~alarmed)

        return leap


class PagedLoop(eqx.Module):
    """The nominal loop of a known plant, a page of steps at a time."""

    features: Features
    disturbances: Lifted
    inputs: Lifted

    def __init__(self, controller: DRC, plant: LinearSystem, liftable: bool = True) -> None:
        steps = PAGE if liftable else 1
        self.features = controller.features
        self.disturbances = Lifted.within(disturbance_response(plant, controller.nominal), steps)
        self.inputs = Lifted(input_response(plant, controller.nominal).part(slice(plant.dy + plant.du)), steps)

    def natural(self, state: Array, w: Array, e: Array, times: Array) -> tuple[Array, Array, Array]:
        """With no extra input: the state [x; s] after the page, v_nat, and the features' signals."""
        state, outputs = self.disturbances(state, jnp.concatenate([w, e], 1))
        p = outputs.shape[1] - e.shape[1]
        return state, outputs[:, :p], self.features.signals(outputs[:, p:], times)

    def filtered(self, regressors: Regressors, signals: Float[Array, "page channels"]) -> tuple[Regressors, Array]:
        filtering, newest = self.inputs.each(regressors.filtering, signals)
        history, filtered = self.features.window(regressors.history, newest, 2)
        return Regressors(filtering, history), filtered


def _play(params: Array, features: Float[Array, "n memory du channels"], watch: Watch | None) -> Float[Array, "n du"]:
    (memory, du, channels), count = params.shape[1:], len(features)
    terms = sum_taps(
        (params.reshape(len(params), -1) * features.reshape(count, -1)).reshape(count, memory, -1)
    ).reshape(count, du, channels)
    extra = (
        sum((terms[..., channel] for channel in range(1, channels)), terms[..., 0]) if channels <= 8 else terms.sum(-1)
    )
    return extra if watch is None else watch.gain * extra
