"""The claims of the two papers, each as an experiment."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax
from jaxtyping import Array, PyTree
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..controllers._builders import drc_ons
from ..controllers._explore import drc_ons_unknown
from ..core._arrays import Values, as_count, norm
from ..core._controller import Controller
from ..core._costs import Quadratic, VaryingQuadratic
from ..core._signal import Seen
from ..core._sources import Adversary, Gaussian, Sinusoid
from ..domains._simple_sets import Ball, Box
from ..evaluation._hindsight import regret_curve
from ..evaluation._simulate import simulate
from ..evaluation._task import Task
from ..evaluation._theory import drc_ons_theorem
from ..experiments._compare import compare
from ..experiments._plots import draw_band
from ..experiments._summary import summary
from ..experiments._sweep import sweep
from ..learners._memory import movement_adversary, play
from ..learners._ons import OnlineNewtonStep
from ..learners._parameter_free import parameter_free
from ..systems._linear_controller import static_feedback
from ..systems._plant import LinearSystem
from ._report import Report, slope

_WAVE = 2 * math.pi / 0.3  # The period of sin(0.3 t).


def log_regret(steps: int = 30_000, seeds: int = 8) -> Report:
    """On a known plant regret grows like log T, whoever picks the disturbance, and stays under the
    theorem's bound.
    """
    steps = as_count(steps, "steps", least=100, most=10**7)
    plant = LinearSystem(0.8, 1.0)
    cost = Quadratic(1.0, 1.0)
    nominal = static_feedback(0.0)
    times = np.arange(steps)
    noisy = Sinusoid(_WAVE) + Gaussian(0.3)
    changing = VaryingQuadratic(1 + 0.5 * np.sin(times / 50), 1 + 0.5 * np.cos(times / 70))
    # |w| stays under 2.8 unless the noise passes six deviations, so |y| under the nominal stays
    # under 14.
    theorem = drc_ons_theorem(
        plant, cost, nominal, steps=steps, memory=4, radius=2.0, signal_bound=14.0
    )
    settings: dict[str, Any] = dict(
        horizon=theorem.horizon, step_size=theorem.step_size, regularizer=theorem.regularizer
    )
    learner = lambda cost: drc_ons(plant, cost, nominal=nominal, memory=4, domain=Ball(2.0))
    literal = drc_ons(
        plant, cost, nominal=nominal, memory=4, radius=2.0, weighted=False, **settings
    )
    cases = {
        "oblivious": (Task(plant, cost, noisy), learner(cost)),
        "adaptive": (
            Task(plant, cost, Sinusoid(_WAVE) + Gaussian(0.1) + Adversary(_push)),
            learner(cost),
        ),
        "changing costs": (Task(plant, changing, noisy), learner(changing)),
        "theorem's settings": (Task(plant, cost, noisy), literal),
    }
    horizons = np.geomspace(steps / 100, steps, 7).round().astype(int)

    def curve(case: tuple[Task, Controller[Any]], seed: Values) -> dict[str, Array]:
        task, controller = case
        return {
            "regret": regret_curve(
                task, controller, simulate(task, controller, steps=steps, key=seed), horizons
            )
        }

    results = (
        sweep(curve, case=cases, seed=seeds)
        .rename(regret_dim0="steps")
        .assign_coords(steps=horizons)
    )
    mean = results.regret.mean("seed")
    findings = {
        f"log-log slope, {name}": slope(horizons, mean.sel(case=name)) for name in list(cases)[:3]
    }
    findings["largest regret / the theorem's bound"] = float(results.regret[3].max()) / (
        theorem.bound or math.inf
    )

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        for name in cases:
            draw_band(
                right if name == "theorem's settings" else left,
                horizons,
                results.regret.sel(case=name),
                label=name,
            )
        right.axhline(
            theorem.bound, color="black", linestyle="--", label="the bound of Theorem 2.1"
        )
        _finish(
            left,
            xscale="log",
            xlabel="T",
            ylabel="regret",
            title="defaults: a straight line is log T",
        )
        _finish(right, xscale="log", yscale="log", xlabel="T", title="the theorem's settings")

    return Report(results, mean.to_pandas(), findings, draw)  # pyright: ignore[reportArgumentType]


def _push(seen: Seen) -> Array:
    """Push the way that the state is about to go."""
    return 0.3 * jnp.sign(0.8 * seen.x + seen.u)


def unknown_plant(steps: int = 160_000, seeds: int = 40) -> Report:
    """On an unknown plant, exploring for 4 sqrt(T) steps gives regret that grows like sqrt(T)."""
    steps = as_count(steps, "steps", least=10_000)
    cost = Quadratic(1.0, 1.0)
    nominal = static_feedback(0.0)
    task = Task(LinearSystem(0.5, 1.0), cost, Sinusoid(_WAVE))
    horizons = [steps // 4**power for power in range(5, -1, -1) if steps // 4**power >= 2500]
    regrets = []
    for length in horizons:
        settings: dict[str, Any] = dict(
            memory=4, horizon=12, domain=Ball(2.0), exploration_steps=round(4 * math.sqrt(length))
        )
        controller = drc_ons_unknown(nominal, cost, steps=length, estimator="paper", **settings)
        found = compare(task, {"DRC-ONS": controller}, steps=length, seeds=seeds)
        regrets.append(found[["total_regret", "failed"]].squeeze("controller", drop=True))
    results = xr.concat(regrets, "steps").assign_coords(steps=horizons)
    return _power_law(results, "steps", "total_regret", 1 / 2)


def model_error(steps: int = 50_000, seeds: int = 8) -> Report:
    """The regret that a wrong model adds grows as the square of its error."""
    plant = LinearSystem(0.5, 1.0)
    cost = Quadratic(1.0, 1.0)
    nominal = static_feedback(0.0)
    task = Task(plant, cost, Sinusoid(_WAVE) + Gaussian(0.3))

    def excess(error: Array, seed: Values) -> dict[str, Array]:
        def costs(model: LinearSystem) -> Array:
            return simulate(
                task,
                drc_ons(model, cost, nominal=nominal, memory=8),
                steps=steps,
                key=seed,
                save=(),
            ).cost

        # Either model's response is off by `error` in the l1-operator norm. The mean over the two
        # signs leaves out a first-order term, which has no fixed sign and is no part of the claim.
        wrong = jax.vmap(lambda sign: costs(LinearSystem(0.5, 1 + sign * error / 2)))(
            jnp.array([-1.0, 1.0])
        )
        return {"excess_regret": (wrong.mean(0) - costs(plant)).sum()}

    return _power_law(
        sweep(excess, error=np.geomspace(0.04, 0.32, 4), seed=seeds), "error", "excess_regret", 2
    )


def movement(steps: int = 32**3, seeds: int = 512) -> Report:
    """When moving costs too, tuned Online Newton Step meets the lower bound of T^(1/3)."""
    largest = round(as_count(steps, "steps", least=8**3) ** (1 / 3))

    def penalised(steps: Values, seed: Values) -> dict[str, Array]:
        problem = movement_adversary(seed, steps)
        eps = 1 / (4 * round(steps ** (1 / 3)))
        constants: dict[str, Any] = dict(
            lipschitz=2 * eps * (1 + eps), exp_concavity=1 / (2 * (1 + eps) ** 2), diameter=2.0
        )
        total = {}
        for name, weight in (("tuned", 1.0), ("tuned_for_regret_alone", 0.0)):
            learner = OnlineNewtonStep.tuned(
                **constants, dimension=1, steps=steps, movement_weight=weight
            )[0]
            run = play(learner, problem, Box(-1.0, 1.0))
            total[name] = run.unary_regret[-1] + run.movement[-1]
        return total

    results = sweep(penalised, steps=[(largest // part) ** 3 for part in (4, 2, 1)], seed=seeds)
    return _power_law(results, "steps", "tuned", 1 / 3, "tuned_for_regret_alone")


def rank(steps: int = 10_000, seeds: int = 8) -> Report:
    """At a fixed dimension, the full-matrix learner's regret follows the rank of the gradients."""
    size = 32
    geometries = ["full", "adagrad", "diagonal", "static"]

    def regret(geometry: str, rank: Values, seed: Values) -> dict[str, Array]:
        # Absolute-error regression. The features span `rank` directions of a random basis: a loud
        # one that does not matter, and faint ones that do.
        keys = jax.random.split(jax.random.key(seed), 4)
        index = jnp.arange(size)
        basis = jax.random.orthogonal(keys[0], size)
        faint = jnp.where((index > 0) & (index < rank), 0.1, 0)
        signs = jax.random.rademacher(keys[1], (as_count(steps, "steps", most=10**6), size), float)
        features = signs * faint.at[0].set(0.8)[None] @ basis
        target = faint * jax.random.normal(keys[2], (size,))
        target = 5 * target / norm(target) @ basis
        noise = 0.5 * jax.random.laplace(keys[3], (steps,))
        optimizer = parameter_free(geometry, lipschitz=1.0)

        def step(carry: PyTree, sample: tuple[Array, Array]) -> tuple[PyTree, Array]:
            w, state = carry
            row, noise = sample
            miss = row @ (w - target) + noise
            change, state = optimizer.update(jnp.sign(miss) * row, state, w)
            return (w + change, state), abs(miss) - abs(noise)

        start = jnp.zeros(size)
        return {
            "regret": lax.scan(step, (start, optimizer.init(start)), (features, noise))[1].sum()
        }

    results = sweep(regret, geometry=geometries, rank=[2, 4, 8, 16, 32], seed=seeds)
    mean = results.regret.mean("seed")

    def draw(figure: Figure) -> None:
        ax = figure.subplots()
        for name in geometries:
            draw_band(
                ax,
                results["rank"].values,
                results.regret.sel(geometry=name),
                label=name,
                marker="o",
            )
        _finish(
            ax,
            xscale="log",
            yscale="log",
            xlabel=f"rank of the gradients, in dimension {size}",
            ylabel="regret",
        )

    findings = {
        f"log-log slope, {name}": slope(results["rank"], mean.sel(geometry=name))
        for name in geometries
    }
    return Report(results, mean.to_pandas(), findings, draw)  # pyright: ignore[reportArgumentType]


def _power_law(results: xr.Dataset, axis: str, name: str, power: float, *others: str) -> Report:
    x = results[axis].values
    mean = results.mean("seed")

    def draw(figure: Figure) -> None:
        ax = figure.subplots()
        for curve in (name, *others):
            draw_band(ax, x, results[curve], label=curve.replace("_", " "), marker="o")
        ax.plot(x, float(mean[name][-1]) * (x / x[-1]) ** power, "k--", label=f"slope {power:.2g}")
        _finish(
            ax,
            xscale="log",
            yscale="log",
            xlabel=axis,
            ylabel="regret + movement" if others else "regret",
        )

    findings = {f"log-log slope, {curve}": slope(x, mean[curve]) for curve in (name, *others)}
    return Report(results, summary(results), findings, draw)


def _finish(ax: Axes, **settings: Any) -> None:
    ax.set(**settings)
    ax.legend()
