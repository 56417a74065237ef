"""The best fixed filter in hindsight, and regret against it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import cast, compiled, in_float64
from ..controllers._drc import DRC, Filter, PlainDRC
from ..core._arrays import Values, as_count, expect
from ..core._controller import Controller, as_controller
from ..core._sources import Replay
from ..domains._metrics import check_dense
from ..learners._offline import Solution, minimise
from ..systems._design import check_stabilises
from ..systems._plant import is_linear
from ..systems._rounding import unrounded
from ._best_filter import FilterCost
from ._loop import SIGNALS, advance, initial_state
from ._plan import Plan
from ._records import LoopState, Signals
from ._simulate import Rollout
from ._task import Task


class Hindsight(NamedTuple):
    """The best fixed filter on a run's disturbances.

    Attributes:
        params: The filter.
        rollout: Its run.
        gap: No filter of the class costs less than `rollout` by more than this.
    """

    params: Filter
    rollout: Rollout
    gap: Float[Array, ""]


def best_in_hindsight(task: Task, controller: Controller[Any], run: Rollout) -> Hindsight:
    """The best fixed filter of the controller's class on the disturbances that `run` met.

    It plays on the task's true plant, untruncated and without input limits. An adversary's
    disturbances are replayed; it does not react again.

    Args:
        task: The run's task, with a linear plant.
        controller: A DRC controller, whose nominal controller, features and domain set the class.
        run: A run from the start, with `w` and `e` saved at every step.

    Returns:
        The filter, its run, and a bound on how far it is from the best.

    Examples:
        >>> task = jc.Task(jc.LinearSystem(0.8, 1.0), jc.Quadratic(1.0, 0.1), jc.Sinusoid(30))
        >>> controller = jc.drc_ons(task.plant, task.cost)
        >>> run = jc.simulate(task, controller, steps=1000)
        >>> best = jc.best_in_hindsight(task, controller, run)
        >>> bool(0 < jc.regret(run, best)[-1] < 50)
        True
    """
    filters = comparator_filters(task, controller)
    replayed = replay(task, run)
    steps = len(run.cost)
    objective = FilterCost(replayed, filters, run.final.key, steps)
    params, gap, final, signals = in_float64(_best_run, task.plant.dtype, objective)
    final.status.throw()
    return Hindsight(params, Rollout(final, **signals, every=1, resumed=False), gap)


def regret(run: Rollout, reference: Rollout | Hindsight) -> Float[Array, "*lanes steps"]:
    """Compare two runs on the same disturbances.

    Args:
        run: The run to judge.
        reference: Another over the same steps, or what `best_in_hindsight` found.

    Returns:
        The cumulative cost of `run` less that of `reference`, after each step.
    """
    reference = reference.rollout if isinstance(reference, Hindsight) else reference
    expect(run, Rollout, "run", "a Rollout from simulate")
    expect(reference, Rollout, "reference", "a Rollout from simulate")
    if (run.cost.shape, run.every) != (reference.cost.shape, reference.every):
        raise ValueError(
            f"run and reference must cover the same steps, but have shapes {run.cost.shape} and "
            f"{reference.cost.shape}, saved every {run.every} and {reference.every}"
        )
    # Summing differences keeps float32 accurate.
    return jnp.cumsum(run.cost - reference.cost, axis=-1)


def regret_curve(
    task: Task, controller: Controller[Any], run: Rollout, horizons: Values
) -> Float[Array, " horizons"]:
    """Measure regret at several horizons, each against the best filter for those steps alone.

    Args:
        task: The run's task, with a linear plant.
        controller: A DRC controller, which sets the class of filters.
        run: A run from the start, with `w` and `e` saved at every step.
        horizons: Numbers of steps.

    Returns:
        The regret after each.
    """
    filters = comparator_filters(task, controller)
    replayed = replay(task, run)
    steps = len(run.cost)
    counts = [
        as_count(horizon, "each of horizons", most=steps) for horizon in np.ravel(horizons).tolist()
    ]
    if not counts:
        raise ValueError("horizons must not be empty")
    objective = FilterCost(replayed, filters, run.final.key, steps)
    return in_float64(_regrets, task.plant.dtype, objective, np.asarray(counts, np.int32), run.cost)


def comparator_filters(task: Task, controller: object) -> PlainDRC:
    """The fixed filters that the controller competes with, on the task's plant."""
    expect(task, Task, "task", "a Task")
    plant = task.plant
    if not is_linear(plant):
        raise ValueError(
            "the best filter in hindsight needs a linear plant: pass regret=False, or compare costs"
        )
    drc = as_controller(controller).comparator_class()
    if not isinstance(drc, DRC):
        kind = type(controller).__name__
        raise ValueError(
            f"controller must be a DRC controller, to define the filters, not a {kind}"
        )
    filters = cast(drc.core, plant.dtype).fixed_filters(plant)
    check_stabilises(plant, filters.nominal)
    check_dense(
        int(np.prod(filters.shape)),
        "the best filter in hindsight",
        "lower memory, or pass regret=False",
    )
    if not filters.domain.bounded and not task.cost.strongly_convex:
        raise ValueError(
            "the cost is not strongly convex, so certifying the best filter needs a radius: set one"
        )
    return filters


def replay(task: Task, run: Rollout) -> Task:
    """The task with the run's own disturbances, and no input limits."""
    expect(run, Rollout, "run", "a Rollout from simulate")
    if run.w is None or run.e is None or run.every > 1 or run.resumed:
        raise ValueError(
            "run must hold w and e at every step from the start: simulate it with the default save"
        )
    run.status.throw()
    return Task(task.plant, task.cost, Replay(run.w), Replay(run.e))


def without_limits(task: Task) -> Task:
    return eqx.tree_at(
        lambda task: task.input_limits, task, None, is_leaf=lambda leaf: leaf is None
    )


def _play_best(objective: FilterCost, save: tuple[str, ...]) -> tuple[Solution, LoopState, Signals]:
    objective = unrounded(objective)
    solution = minimise(objective)
    task = objective.task
    best = objective.filters.frozen(solution.params)
    plan = Plan(objective.steps, objective.route, save)
    return solution, *advance(
        task, best, initial_state(task, best, objective.key), objective.count, plan
    )


@compiled
def _best_run(objective: FilterCost) -> tuple[Filter, Float[Array, ""], LoopState, Signals]:
    solution, final, signals = _play_best(objective, SIGNALS)
    return (
        solution.params,
        solution.gap_of(lax.stop_gradient(signals["cost"].sum())),
        final._replace(audit=None),
        signals,
    )


@compiled
def _regrets(
    objective: FilterCost, horizons: Int[Array, " n"], costs: Float[Array, " steps"]
) -> Float[Array, " n"]:
    def at(horizon: Int[Array, ""]) -> Float[Array, ""]:
        shortened = eqx.tree_at(lambda objective: objective.count, objective, horizon)
        least = _play_best(shortened, ("cost",))[2]["cost"]
        return jnp.where(
            jnp.arange(objective.steps, dtype=jnp.int32) < horizon, costs - least, 0
        ).sum()

    return lax.map(at, horizons)
