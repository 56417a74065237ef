"""Two uses of gradients through a whole experiment: tuning a controller, and attacking one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._backend import compiled, precise
from ..core._arrays import (
    KeyLike,
    Values,
    as_callable,
    as_count,
    as_key,
    as_positive,
    divide,
    expect,
    norm,
)
from ..core._controller import Controller, as_controller
from ..core._sources import Replay
from ..evaluation._hindsight import best_in_hindsight, comparator_filters, regret
from ..evaluation._simulate import check_run, check_saved_size, simulate
from ..evaluation._task import Task
from ._batches import progress_bar

Builder = Callable[..., Controller[Any]]


class Tuned(NamedTuple):
    """`history` is the training cost by iteration.

    `before` and `after` are costs on seeds not trained on.
    """

    settings: dict[str, Array]
    history: Float[np.ndarray, " iterations"]
    before: Float[Array, " seeds"]
    after: Float[Array, " seeds"]


class WorstCase(NamedTuple):
    """`history` is the regret by iteration, starting with that of a random disturbance of the same
    bound.
    """

    w: Float[Array, "steps dx"]
    regret: float
    history: Float[np.ndarray, " iterations"]


def tune(
    task: Task,
    build: Builder,
    settings: Mapping[str, Values],
    *,
    steps: int,
    seeds: int = 8,
    iterations: int = 40,
    optimizer: optax.GradientTransformation | None = None,
    progress: bool | None = None,
) -> Tuned:
    """Lower the mean cost of the controller `build(**settings)` by gradient steps on the settings'
    logarithms.

    Args:
        task: The task to tune on.
        build: A function from the settings, by name, to a controller.
        settings: Their first values: positive numbers or vectors.
        steps: The length of each run.
        seeds: It trains on this many seeds, and checks on as many others.
        iterations: The number of gradient steps.
        optimizer: An optax optimiser; by default Adam.
        progress: Whether to show a progress bar; by default in a terminal or notebook.

    Returns:
        The best `settings`, the training cost's `history`, and the costs `before` and `after` on
        the seeds that were not trained on.
    """
    expect(settings, Mapping, "settings", 'a dict such as {"step_size": 0.1}')
    logs = {name: jnp.log(as_positive(value, name, max_ndim=1)) for name, value in settings.items()}
    steps = as_count(steps, "steps")
    seeds = as_count(seeds, "seeds", most=2**16)
    build = as_callable(build, "build")
    check_run(task, as_controller(build(**settings)), steps)
    training, unseen = np.arange(2 * seeds, dtype=np.uint32).reshape(2, -1)
    objective = lambda logs: _value_and_gradient(_log_cost, logs, task, build, steps, training)
    best, history = _descend(
        objective, logs, optimizer or optax.adam(0.2), lambda logs: logs, iterations, progress
    )
    before, after = (_costs(point, task, build, steps, unseen) for point in (logs, best))
    return Tuned(jax.tree.map(jnp.exp, best), np.exp(history), before, after)


def worst_disturbance(
    task: Task,
    controller: Controller[Any],
    *,
    steps: int,
    bound: Values,
    iterations: int = 100,
    key: KeyLike = 0,
    optimizer: optax.GradientTransformation | None = None,
    progress: bool | None = None,
) -> WorstCase:
    """Seek the process disturbance, with |w[t]| <= bound, that gives a DRC controller the most
    regret.

    It replaces the task's own. The search is local, so the regret found is a lower bound on the
    worst.

    Args:
        task: A task with a linear plant.
        controller: A DRC controller.
        steps: The length of the run.
        bound: The largest norm of w at any step.
        iterations: The number of gradient steps.
        key: Draws the first disturbance, and the task's sensor noise.
        optimizer: An optax optimiser; by default Adam.
        progress: Whether to show a progress bar; by default in a terminal or notebook.

    Returns:
        The disturbance `w`, its `regret`, and the regret's `history` from a random start.
    """
    controller = as_controller(controller)
    steps = as_count(steps, "steps")
    bound = as_positive(bound, "bound")
    key = as_key(key)
    comparator_filters(task, controller)
    check_run(task, controller, steps)
    check_saved_size(task, ("w", "e"), 16 * steps)
    clip = lambda w: w / jnp.maximum(norm(w, 1), 1)[:, None]
    start = clip(jax.random.normal(key, (steps, task.plant.dx), task.plant.dtype))
    objective = lambda w: _value_and_gradient(
        _lost_regret, w, task, controller, bound.astype(w.dtype), key
    )
    best, history = _descend(
        objective, start, optimizer or optax.adam(0.3), clip, iterations, progress
    )
    regrets = -history * float(bound) ** 2
    return WorstCase(bound.astype(best.dtype) * best, float(np.nanmax(regrets)), regrets)


@precise
def _descend(
    objective: Callable[[PyTree], tuple[Array, PyTree]],
    point: PyTree,
    optimizer: optax.GradientTransformation,
    project: Callable[[PyTree], PyTree],
    iterations: int,
    progress: bool | None,
) -> tuple[PyTree, np.ndarray]:
    """The best point met, and the value at each iteration.

    After a run that diverges it steps halfway back.
    """
    iterations = as_count(iterations, "iterations")
    state = optimizer.init(point)
    best = point
    history = np.full(iterations, np.inf)
    with progress_bar(iterations, "iteration", progress) as tick:
        for iteration in range(iterations):
            value, gradient = objective(point)
            size = optax.tree.norm(gradient)
            if not np.isfinite([value, size]).all():
                if iteration == 0:
                    raise ValueError("the run fails at the starting point: simulate it to see why")
                point = jax.tree.map(lambda a, b: (a + b) / 2, point, best)
            else:
                best = point if value < history.min() else best
                history[iteration] = value
                # Only the direction is used, so that the cost's units do not matter.
                change, state = optimizer.update(
                    optax.tree.scale(divide(1.0, size), gradient), state, point
                )
                point = project(optax.apply_updates(point, change))
            tick(1)
    return best, history


@compiled
def _costs(
    logs: dict[str, Array], task: Task, build: Builder, steps: int, seeds: ArrayLike
) -> Float[Array, " seeds"]:
    controller = build(**jax.tree.map(jnp.exp, logs))
    return jax.vmap(
        lambda seed: simulate(task, controller, steps=steps, key=seed, save=()).cost.mean()
    )(seeds)


@compiled
def _value_and_gradient(function: Callable[..., Array], *args: PyTree) -> tuple[Array, PyTree]:
    return jax.value_and_grad(lambda first: function(first, *args[1:]))(args[0])


def _log_cost(
    logs: dict[str, Array], task: Task, build: Builder, steps: int, seeds: ArrayLike
) -> Float[Array, ""]:
    return jnp.log(
        _costs(logs, task, build, steps, seeds).mean() + jnp.finfo(task.plant.dtype).tiny
    )


def _lost_regret(
    w: Array, task: Task, controller: Controller[Any], bound: Array, key: Array
) -> Float[Array, ""]:
    task = eqx.tree_at(lambda task: task.process, task, Replay(bound * w))
    run = simulate(task, controller, steps=len(w), key=key)
    return -regret(run, best_in_hindsight(task, controller, run))[-1] / bound**2
