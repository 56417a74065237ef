"""Rival controllers on one task, over many seeds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import xarray as xr

from .._backend import compile_together
from ..core._arrays import Values, as_count, as_host
from ..core._controller import Controller, as_controller
from ..core._status import Fault, GuardStatus
from ..evaluation._plain_loop import plain_run
from ..evaluation._simulate import as_saved, check_run, check_saved_size, saved_width
from ..evaluation._task import Task
from ._batches import Arrays, check_result_size, progress_bar
from ._comparators import comparators_for
from ._processes import in_every_process, require_same_experiment
from ._storage import provenance, role_attrs, unskippable
from ._study import Outcome, Seeds, Study
from ._summary import UNCERTAIN

_MOST_SEEDS = 10**8
_TRUSTED_GAP = 0.01  # As a share of the comparator's cost.
_CURVE_POINTS = 1024
_CHANNELS = {"y": "output", "u": "input", "w": "state", "e": "output"}


def compare(
    task: Task,
    controllers: Mapping[str, Controller[Any]],
    *,
    steps: int,
    seeds: int | Sequence[int],
    regret: bool = True,
    comparator: Controller[Any] | str | None = None,
    every: int | None = None,
    save: Sequence[str] = (),
    batch_size: int | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run every controller on every seed, on all cores and devices.

    Seed i is `jax.random.key(i)` for all.

    Args:
        task: The plant, the cost and the disturbances.
        controllers: The rivals, by name.
        steps: The length of each run.
        seeds: How many, or which.
        regret: Whether to find each seed's best filter in hindsight.
        comparator: A DRC controller, or a rival's name, whose class all regret is against. By
            default, of the rivals' classes, the one whose best filters cost least in the mean.
        every: Steps per point of the curves; by default a power of two that gives at most 1024
            points.
        save: More curves to keep, from "y", "u", "w", "e", "projected" and the fields of
            `GuardStatus`.
        batch_size: Seeds per compiled call; by default what fits.
        progress: Whether to show a progress bar; by default in a terminal or notebook.

    Returns:
        `total_cost`, `failed`, `fault` and `fault_step` over controller and seed; `cost` (the mean
        over each interval) and `regret` (cumulative) over time too; `total_regret`, and the
        comparator's certified `gap`. A failed run's cost is infinite from its fault on, so that no
        mean can skip it. `regret_uncertain` marks a run whose comparator failed, or has a gap of
        over 1% of its cost.

    Examples:
        >>> plant = jc.LinearSystem(0.8, 1.0)
        >>> cost = jc.Quadratic(1.0, 0.1)
        >>> task = jc.Task(plant, cost, jc.Sinusoid(30) + jc.Gaussian(0.1))
        >>> rivals = {"DRC-ONS": jc.drc_ons(plant, cost), "LQR": jc.lqr(plant, cost)}
        >>> results = jc.compare(task, rivals, steps=1000, seeds=4)
        >>> jc.summary(results).total_regret.idxmin()
        'DRC-ONS'
    """
    request = _Request(task, controllers, steps, seeds, regret, comparator, every, save)
    # Whatever can fail in one process alone happens where the others hear of it.
    in_every_process(request.check)
    require_same_experiment(request.identity)
    steps = request.steps
    seed_values = request.seeds
    comparators = request.comparators
    interval: int = request.every

    # Without an adversary all rivals meet the same disturbances, and share their comparators.
    classes = [comparator.filters for comparator in comparators]
    shared, each = ([], classes) if task.is_adaptive else (classes, [])
    with progress_bar(
        steps * len(seed_values) * (len(controllers) + len(shared)), "step", progress
    ) as tick:
        study = Study(task, steps, interval, seed_values, batch_size, tick)
        rivals = [
            study.prepare(rival, request.save, each) for rival in request.controllers.values()
        ]
        hindsight = [study.prepare(None, ("cost",), [filters]) for filters in shared]
        compile_together([program for job in (*rivals, *hindsight) for program in job.programs])
        outcomes = [study.run(job) for job in rivals]
        if shared:
            best = [study.run(job).best[0] for job in hindsight]
            outcomes = [outcome._replace(best=best) for outcome in outcomes]

    runs = {
        name: np.stack([outcome.rival[name] for outcome in outcomes]) for name in outcomes[0].rival
    }
    attrs = provenance(dict(task=task, controllers=dict(controllers), steps=steps, every=interval))
    attrs["steps_per_second"] = np.array(
        [steps * len(seed_values) / outcome.seconds for outcome in outcomes]
    )
    if comparators:
        chosen = min(
            range(len(comparators)), key=lambda index: _standing(outcomes, index, task.is_adaptive)
        )
        runs["best"] = np.stack([outcome.best[chosen]["cost"] for outcome in outcomes])
        runs["gap"] = np.stack([outcome.best[chosen]["gap"] for outcome in outcomes])
        attrs["comparator"] = comparators[chosen].name
    return _dataset(runs, request.names, seed_values, steps, interval).assign_attrs(attrs)


@dataclasses.dataclass
class _Request:
    """The arguments of `compare`. `check` puts them in their plain forms."""

    task: Task
    controllers: Mapping[str, Any]
    steps: int
    seeds: Values
    regret: bool
    comparator: object
    every: Values
    save: Values

    def check(self) -> None:
        task = self.task
        steps = as_count(self.steps, "steps")
        seed_count = _count_seeds(self.seeds)
        self.steps = steps
        self.save = as_saved(self.save)
        self.names = _names_of(self.controllers)
        self.controllers = {name: as_controller(rival) for name, rival in self.controllers.items()}
        for controller in self.controllers.values():
            check_run(task, controller, steps)
        automatic: int = 2 ** max(0, math.ceil(math.log2(steps / _CURVE_POINTS)))
        self.every = min(automatic if self.every is None else as_count(self.every, "every"), steps)
        self.comparators = (
            comparators_for(task, self.controllers, self.comparator) if self.regret else []
        )
        if self.comparators and task.is_adaptive:
            check_saved_size(task, ("w", "e"), steps)
        points = len(self.names) * seed_count * math.ceil(steps / self.every)
        curves = saved_width(task, self.save) + 1 + (1 + len(self.comparators)) * bool(self.regret)
        check_result_size(8 * points * curves, "raise every, or lower seeds")
        self.seeds = _as_seeds(self.seeds, seed_count)

    def identity(self) -> bytes:
        """Every number and setting. The programs of a step hold those that functions close over."""
        players = [
            *self.controllers.values(),
            *(comparator.filters for comparator in self.comparators),
        ]
        lower = plain_run.lower  # pyright: ignore[reportFunctionMemberAccess]
        programs = [lower(self.task, player, 1, jax.random.key(0)).as_text() for player in players]
        arrays = jax.tree.leaves(eqx.filter((self.task, players, self.seeds), eqx.is_array))
        settings = repr((self.names, self.steps, self.every, self.save, programs))
        return settings.encode() + b"".join(as_host(array).tobytes() for array in arrays)


def _standing(outcomes: list[Outcome], index: int, adaptive: bool) -> tuple[int, float]:
    """How often a class's best filter failed, and its total cost on the other runs.

    Lower is better.
    """
    totals = np.concatenate([outcome.best[index]["cost"].sum(1) for outcome in outcomes])
    if adaptive:  # What an adversary did to a rival that failed says nothing about a class.
        totals = totals[
            np.concatenate([outcome.rival["fault"] == Fault.NONE for outcome in outcomes])
        ]
    finite = np.isfinite(totals)
    return int((~finite).sum()), math.fsum(totals[finite])


def _names_of(controllers: object) -> list[str]:
    if not isinstance(controllers, Mapping) or not controllers:
        raise ValueError(
            'controllers must be a non-empty dict of them by name, such as {"LQG": lqg(...)}'
        )
    names = [str(name) for name in controllers]
    if len(set(names)) < len(names):
        raise ValueError(
            f"controllers must have names that differ as text, but has {list(controllers)}"
        )
    for name in names:
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in name):
            raise ValueError(f"controllers has the name {name!r}, which a results file cannot hold")
    return names


def _count_seeds(seeds: Values) -> int:
    listed = hasattr(seeds, "__len__") and getattr(seeds, "ndim", 1) > 0
    if isinstance(seeds, range):
        seeds = seeds[: _MOST_SEEDS + 1]  # `len` fails on a range past 64 bits.
    return as_count(len(seeds) if listed else seeds, "the number of seeds", most=_MOST_SEEDS)


def _as_seeds(seeds: Values, count: int) -> Seeds:
    values = np.asarray(seeds)
    if values.ndim == 0:
        return np.arange(count, dtype=np.uint32)
    if (
        values.ndim != 1
        or values.dtype.kind not in "iu"
        or not 0 <= values.min() <= values.max() < 2**32
    ):
        raise ValueError(
            "seeds must be a count, or a non-empty list of integers from 0 to 2^32 - 1"
        )
    if len(np.unique(values)) < len(values):
        raise ValueError("seeds must not repeat")
    return values.astype(np.uint32)


def _dataset(
    runs: Arrays, names: list[str], seeds: np.ndarray, steps: int, every: int
) -> xr.Dataset:
    lanes = ("controller", "seed")
    curve = ("controller", "seed", "time")
    times = np.minimum(np.arange(every, steps + every, every), steps)
    lengths = np.diff(times, prepend=0)
    cost = unskippable(runs["cost"])
    variables: dict[str, tuple[object, ...]] = dict(
        total_cost=(lanes, cost.sum(-1)),
        cost=(curve, cost / lengths),
        failed=(lanes, runs["fault"] != Fault.NONE),
        fault=(lanes, runs["fault"], role_attrs("fault")),
        fault_step=(lanes, runs["fault_step"], role_attrs("fault_step")),
    )
    if "best" in runs:
        regret = unskippable(np.cumsum(cost - runs["best"], -1))
        trusted = runs["gap"] <= _TRUSTED_GAP * abs(runs["best"].sum(-1))  # False for NaN.
        variables |= dict(regret=(curve, regret), total_regret=(lanes, regret[..., -1]))
        variables |= {UNCERTAIN: (lanes, ~trusted), "gap": (lanes, unskippable(runs["gap"]))}
    if "projected" in runs:
        variables["projected"] = curve, runs["projected"] / lengths
    variables |= {name: (curve, runs[name]) for name in GuardStatus._fields if name in runs}
    variables |= {
        name: ((*curve, channel), runs[name]) for name, channel in _CHANNELS.items() if name in runs
    }
    return xr.Dataset(variables, dict(controller=names, seed=seeds.astype(np.int64), time=times))
