"""Experiments that show the library at work."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ..controllers._builders import drc, drc_ons
from ..controllers._filtered_x import FilteredXLMS
from ..core._controller import Controller
from ..core._costs import Quadratic
from ..core._sources import Gaussian, Replay, Sinusoid
from ..evaluation._simulate import simulate
from ..evaluation._task import Task
from ..experiments._compare import compare
from ..experiments._gradients import tune, worst_disturbance
from ..experiments._plots import draw_band, plot_cost, plot_regret
from ..experiments._summary import summary
from ..systems._linear_controller import static_feedback
from ..systems._plant import LinearSystem
from . import plants
from ._report import Report


def _first_task() -> Task:
    plant = LinearSystem([[0.9, 0.2], [0.0, 0.8]], [0.0, 1.0], [1.0, 0.0])
    return Task(plant, Quadratic(1.0, 0.1), Sinusoid(30) + Gaussian(0.2), Gaussian(0.05))


def regret(steps: int = 8192, seeds: int = 64) -> Report:
    """DRC-ONS against first-order DRC and the nominal LQG controller, on a partially observed
    plant.
    """
    task = _first_task()
    ons, first_order = (build(task.plant, task.cost, radius=6.0) for build in (drc_ons, drc))
    rivals = {"DRC-ONS": ons, "first-order DRC": first_order, "nominal LQG": ons.nominal}
    results = compare(task, rivals, steps=steps, seeds=seeds, save=["projected"], progress=True)
    active = results.projected.sel(controller="DRC-ONS")

    def draw(figure: Figure) -> None:
        top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
        plot_regret(results, top).set(xscale="log", yscale="log", xlabel="")
        draw_band(bottom, results.time.values, active)
        bottom.set(xlabel="step", ylabel="share of steps\nat the radius")

    return Report(
        results,
        _with_speed(results),
        {"share of DRC-ONS steps at the radius": float(active.mean())},
        draw,
    )


def duct(steps: int = 8000, seeds: int = 16) -> Report:
    """Active noise control in a duct: DRC-ONS against filtered-x LMS at three step sizes."""
    plant, entry, cost, _ = plants.duct()
    fan = Sinusoid(20) + Sinusoid(10, 0.3) + Sinusoid(20 / 3, 0.1) + Gaussian(0.1)
    task = Task(plant, cost, fan.through(entry), Gaussian(0.01))
    silent = static_feedback(np.zeros((1, 2)))
    rivals: dict[str, Controller[Any]] = {
        "DRC-ONS": drc_ons(plant, cost, nominal=silent, memory=32),
        "no control": silent,
    }
    rivals |= {
        f"filtered-x LMS, step {size}": FilteredXLMS(plant, step_size=size)
        for size in (0.03, 0.1, 0.3)
    }
    results = compare(
        task, rivals, steps=steps, seeds=seeds, regret=False, every=max(steps // 200, 1)
    )
    late = results.cost.sel(time=slice(steps // 2, None)).mean(["seed", "time"])
    decibels = 10 * np.log10(late.sel(controller="no control") / late)
    findings = {
        f"dB removed in the second half, {name}": float(decibels.sel(controller=name))
        for name in rivals
        if name != "no control"
    }
    return Report(
        results,
        _with_speed(results),
        findings,
        lambda figure: plot_cost(results, figure.subplots()).set_yscale("log"),
    )


def tuning(steps: int = 500, seeds: int = 8) -> Report:
    """A poor step size and regulariser, tuned by gradient through the whole run and checked on
    unseen seeds.
    """
    task = _first_task()
    start = {"step_size": 0.2, "regularizer": 1000.0}
    tuned = tune(
        task,
        lambda **settings: drc_ons(task.plant, task.cost, **settings),
        start,
        steps=steps,
        seeds=seeds,
    )
    results = xr.Dataset(
        dict(
            history=("iteration", tuned.history),
            before=("seed", tuned.before),
            after=("seed", tuned.after),
        )
    )
    rows = {
        "before": start | {"unseen cost": tuned.before.mean()},
        "after": tuned.settings | {"unseen cost": tuned.after.mean()},
    }

    def draw(figure: Figure) -> None:
        ax = figure.subplots()
        ax.plot(tuned.history, label="training seeds")
        ax.plot(
            [0, len(tuned.history) - 1],
            [tuned.before.mean(), tuned.after.mean()],
            "o",
            label="unseen seeds",
        )
        ax.set(xlabel="iteration", ylabel="cost per step")
        ax.legend()

    findings = {
        "cost after / before, on unseen seeds": float(tuned.after.mean() / tuned.before.mean())
    }
    return Report(results, pd.DataFrame(rows).astype(float).T, findings, draw)


def worst_case(steps: int = 300, seeds: int = 1) -> Report:
    """The bounded disturbance that gives DRC-ONS the most regret, found by gradient from `seeds`
    random starts.
    """
    task = Task(LinearSystem(0.8, 1.0), Quadratic(1.0, 1.0))
    controller = drc_ons(
        task.plant, task.cost, nominal=static_feedback(0.0), memory=4, back_off=False
    )
    searches = [
        worst_disturbance(task, controller, steps=steps, bound=1.0, key=seed)
        for seed in range(seeds)
    ]
    worst = max(searches, key=lambda found: found.regret)
    run = simulate(Task(task.plant, task.cost, Replay(worst.w)), controller, steps=steps)
    results = xr.Dataset(
        dict(
            history=("iteration", worst.history), w=("time", worst.w[:, 0]), cost=("time", run.cost)
        )
    )

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        left.plot(worst.history)
        left.set(xlabel="iteration", ylabel="regret")
        right.plot(worst.w, linewidth=0.8)
        right.set(xlabel="step", ylabel="worst disturbance found")

    table = pd.DataFrame(
        {"regret": {"random disturbance": worst.history[0], "worst found": worst.regret}}
    )
    return Report(
        results,
        table,
        {"regret found / regret of a random disturbance": worst.regret / worst.history[0]},
        draw,
    )


def _with_speed(results: xr.Dataset) -> pd.DataFrame:
    return summary(results).assign(steps_per_second=results.attrs["steps_per_second"])
