"""Regret is against the true best filter of one class, or says that it may not be."""

from unittest import mock

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import problems
import published
import pytest
import scipy.optimize
import xarray as xr
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.experiments._comparators import comparators_for
from jaxctrl.learners import _offline

HARDEST = "j100_jet_engine", "b767_flutter", "drum_boiler", "triple_inverted_pendulum"


def total(values):
    return np.asarray(values, float).sum()


def best_by_every_route(task, controller, steps, every=True):
    """Pairs of the comparator's cost and its gap, where the route gives one."""

    def found(task):
        run = jc.simulate(task, controller.nominal, steps=steps)
        best = jc.best_in_hindsight(task, controller, run)
        return best.rollout.cost, best.gap

    best = jc.best_in_hindsight(task, controller, jc.simulate(task, controller.nominal, steps=steps))
    # The nominal run's regret may be 100,000 times the best cost, which its float32 digits would then lose.
    run = best.rollout
    direct = {"best_in_hindsight": (total(run.cost), total(best.gap))}
    if not every:
        return direct
    compared = jc.compare(task, {"nominal": controller.nominal}, steps=steps, seeds=1, comparator=controller).squeeze()
    assert not compared.regret_uncertain
    return direct | {
        "under jit": tuple(map(total, jax.jit(found)(task))),
        "compare": (total(compared.total_cost - compared.total_regret), total(compared.gap)),
        "regret_curve": (total(run.cost) - total(jc.regret_curve(task, controller, run, [steps])), np.inf),
    }


@pytest.mark.slow
def test_in_float32_the_best_filter_of_dependent_features_is_the_best_and_can_be_played(float32):
    plant = jc.LinearSystem([[0.9, 0.2, 0], [0, 0.8, 0.3], [0, 0, 0.7]], [[0], [0], [1.0]])
    w = np.sin(0.13 * np.arange(4096))[:, None] + 0.05 * np.random.default_rng(0).normal(size=(4096, 1))
    task = jc.Task(plant, jc.Quadratic(1.0, 0.01), jc.Replay(w).through(plant.B))
    controller, least = jc.drc_ons(plant, task.cost), 37.3385  # Float64's.
    for route, (cost, gap) in best_by_every_route(task, controller, 4096).items():
        assert cost == pytest.approx(least, rel=1e-3), route
        assert cost - gap < least + 1e-4, route
    params = jc.best_in_hindsight(task, controller, jc.simulate(task, controller.nominal, steps=4096)).params
    assert_allclose(jc.simulate(task, controller.frozen(params), steps=4096).cost.sum(), least, rtol=1e-3)


@pytest.mark.slow
@published.needs_data
@pytest.mark.parametrize("name", published.PLANTS)
def test_so_it_is_on_the_published_plants(name, float32):
    def posed(w):
        plant, cost = published.plant_named(name), jc.Quadratic(1.0, 0.01)
        return jc.Task(plant, cost, jc.Replay(w).through(plant.B)), jc.drc_ons(plant, cost)

    for kind, w in published.input_disturbances(published.plant_named(name).du).items():
        with jax.enable_x64(True):
            task, controller = posed(w)
            run = jc.simulate(task, controller.nominal, steps=5000)
            least = total(jc.best_in_hindsight(task, controller, run).rollout.cost)
        for route, (cost, gap) in best_by_every_route(*posed(w), 5000, name in HARDEST).items():
            print(f"{name}, {kind}, {route}: {cost / least - 1:.1e} over float64's, gap {gap / cost:.1e}")
            assert abs(cost / least - 1) < 0.01 and cost - gap < 1.0001 * least
    jax.clear_caches()


def test_play_finds_the_best_point_in_float32(float32):
    rng = np.random.default_rng(0)
    contexts = np.vander(rng.uniform(1, 2, 400), 5)[:, None]
    offsets = np.cos(3 * contexts[:, :, -2]) + 0.01 * rng.normal(size=(400, 1))
    run = jc.play(jc.GradientDescent(), jc.AffineMemory([[[1.0]]], contexts, offsets))
    least = np.linalg.lstsq(contexts[:, 0], -offsets[:, 0])[1].item()
    found = np.sum((contexts @ np.asarray(run.best, float) + offsets) ** 2)
    assert found == pytest.approx(least, rel=1e-3) and run.gap < 0.01 * least


@pytest.mark.slow
def test_the_comparator_meets_the_noise_that_a_users_source_drew_in_float32(float32):
    class Uniform(jc.Source):
        def values(self, key, times, like):
            return jax.random.uniform(key, (len(times), len(like)))

        def draws_noise(self):
            return True

    task, controller = jc.Task(problems.plant(), problems.cost(), Uniform()), problems.controller()
    run = jc.simulate(task, controller.nominal, steps=64, key=0)
    found = jc.compare(task, {"nominal": controller.nominal}, steps=64, seeds=1, comparator=controller)
    assert_allclose(found.total_regret, jc.regret(run, jc.best_in_hindsight(task, controller, run))[-1], rtol=1e-5)


@pytest.mark.parametrize(("bound", "scale"), [(0.3, 1.0), (1000.0, 1e-5)])
def test_an_absolute_cost_gets_the_linear_programs_optimum_and_a_small_gap(bound, scale):
    steps, cost = 200, jc.Absolute(1.0, 0.1)
    task = jc.Task(problems.plant(), cost, scale * (jc.Sinusoid(30) + jc.Gaussian(0.1)))
    family = jc.drc(task.plant, cost, memory=4, domain=jc.Box(-bound, bound))
    run_of = lambda z: jc.simulate(task, family.frozen(z.reshape(4, 1, 1)), steps=steps, key=0)
    weighted = lambda run: np.append(run.y, 0.1 * run.u) / scale
    rest = weighted(run_of(np.zeros(4)))
    H, slack = np.stack([weighted(run_of(unit)) - rest for unit in np.eye(4)], 1), np.eye(2 * steps)
    least = scipy.optimize.linprog(
        np.r_[np.zeros(4), np.ones(2 * steps)],
        np.block([[H, -slack], [-H, -slack]]),
        np.r_[-rest, rest],
        bounds=[(-bound, bound)] * 4 + [(0, None)] * (2 * steps),
    ).fun
    best = jc.best_in_hindsight(task, family, run_of(np.zeros(4)))
    found, gap = total(best.rollout.cost) / scale, best.gap / scale
    assert found - gap <= least * (1 + 1e-9) and least * (1 - 1e-9) <= found and gap < 1e-4 * least


@pytest.mark.parametrize("adversary", [False, True])
@pytest.mark.slow
def test_the_comparator_is_the_best_class_in_any_order(adversary):
    task = problems.task()
    if adversary:
        task = jc.Task(task.plant, task.cost, task.process + jc.Adversary(lambda seen: 0.1 * jnp.cos(seen.x)))
    weak, strong = (problems.controller(memory=1, nominal=jc.static_feedback(0.0)), problems.controller())
    compared = lambda comparator=None, **rivals: jc.compare(task, rivals, steps=96, seeds=2, comparator=comparator)
    found = compared(weak=weak, strong=strong)
    xr.testing.assert_allclose(found, compared(strong=strong, weak=weak).sel(controller=found.controller))
    xr.testing.assert_allclose(found, compared("strong", weak=weak, strong=strong))
    name = "best 4-tap filter, unconstrained, on a dynamic nominal controller"
    assert found.comparator == jc.summary(found).attrs["comparator"] == name
    assert name in str(jc.summary(found)) and name in jc.plot_regret(found).get_title()
    plt.close("all")


def test_classes_are_named_for_what_they_are():

    task, idle = problems.task(), jc.static_feedback(0.0)
    rivals = {
        "a": problems.controller(nominal=idle, basis=jc.spectral_basis(3, 20), bias=True, radius=2.0),
        "b": problems.controller(),
        "c": problems.controller(nominal=jc.lqg(task.plant, task.cost, 5.0)),
        "b again": jc.drc(task.plant, task.cost, memory=4),
    }
    assert sorted(comparator.name for comparator in comparators_for(task, rivals, None)) == [
        "best 4-tap filter, unconstrained, on a dynamic nominal controller, as in b",
        "best 4-tap filter, unconstrained, on a dynamic nominal controller, as in c",
        "best filter of 3 mixtures of 20 lags with a bias, OperatorNormBall of radius 2, with no nominal feedback",
    ]


@pytest.mark.slow
def test_a_comparator_in_doubt_is_named_beside_the_regret_and_the_costs_stay():
    cost = jc.Absolute(1.0, 0.1)
    task, rivals = (jc.Task(problems.plant(), cost, jc.Sinusoid(30)), {"idle": jc.static_feedback(0.0)})
    with mock.patch.object(_offline, "_MOST_ROUNDS", 1):
        found = jc.compare(task, rivals, steps=50, seeds=2, comparator=jc.drc(task.plant, cost, memory=2, radius=9.0))
    assert found.regret_uncertain.all() and not found.failed.any()
    assert_allclose(found.total_cost, jc.simulate(task, rivals["idle"], steps=50).cost.sum())
    table = jc.summary(found)
    assert table.regret_uncertain.item() == 2 and "uncertain: the comparator" in str(table)
    assert jc.plot_regret(found).get_legend().get_texts()[0].get_text() == "idle (2 uncertain)"
    plt.close("all")


@pytest.mark.slow
def test_a_comparator_that_fails_does_not_fail_the_rivals():
    cost = jc.ConvexCost(lambda y, u: y @ y + jnp.where(u.any(), jnp.nan, u @ u), (2.0, 2.0))
    task = jc.Task(problems.plant(), cost, jc.Sinusoid(30))
    found = jc.compare(task, {"idle": jc.static_feedback(0.0)}, steps=50, seeds=1)
    assert found.regret_uncertain and np.isfinite(found.total_cost) and not found.failed


def test_a_printed_summary_hides_no_column():
    lanes = "controller", "seed"
    values = {name: (lanes, [[1234.5, 2345.5]]) for name in ("total_cost", "total_regret")}
    results = xr.Dataset(values | dict(failed=(lanes, [[False, False]])), dict(controller=["first-order DRC" * 3]))
    printed = str(jc.summary(results).round(1))
    assert "..." not in printed and "total_regret " in printed and printed.count("1790.0") == 2


@pytest.mark.parametrize("R", [1e-4, 1e-7])
@pytest.mark.slow
def test_in_float32_a_slow_tone_is_cancelled_as_deeply_as_in_float64(R):
    def best(x64):
        with jax.enable_x64(x64):
            task = jc.Task(problems.plant(), jc.Quadratic(1.0, R), jc.Sinusoid(3000))
            family = jc.drc(task.plant, task.cost, nominal=jc.static_feedback(0.0), memory=4)
            found = jc.best_in_hindsight(task, family, jc.simulate(task, family.nominal, steps=400))
            return total(found.rollout.cost), float(found.gap)

    (cost, gap), (least, _) = best(False), best(True)
    assert cost == pytest.approx(least, rel=0.01) and cost - gap < 1.001 * least
