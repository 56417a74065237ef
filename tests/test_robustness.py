"""Changing disturbances and published plants, all with default settings."""

import jax
import numpy as np
import problems
import published
import pytest

import jaxctrl as jc


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("change", ["jump", "drift", "silence"])
@pytest.mark.slow
def test_forgetting_follows_a_changing_disturbance(change):
    t = np.arange(20_000)
    rate = np.interp(t, [0, 20_000], [0.1, 1.5]) if change == "drift" else np.where(t < 18_000, 0.2, 1.1)
    w = np.sin(np.cumsum(rate)) * ((t < 1000) | (t >= 18_000) | (change != "silence"))
    task = jc.Task(problems.plant(), problems.cost(), jc.Replay(w).through([0, 1]))
    rivals = (
        problems.controller(memory=2, forgetting=0.98),
        problems.controller(memory=2),
        problems.controller().nominal,
    )
    forgetful, plain, nominal = (np.asarray(jc.simulate(task, rival, steps=20_000).cost) for rival in rivals)
    assert forgetful.max() < 3 * nominal.max()
    assert forgetful[18_300:].sum() < min(
        nominal[18_300:].sum(), (1.01 if change == "silence" else 0.8) * plain[18_300:].sum()
    )


def published_outcomes(name):
    """By disturbance: cost over the best filter's, the same for the second half, cost over the
    nominal's, largest step cost over the nominal's, and float32's relative error.
    """

    def runs(w):
        plant, cost = published.plant_named(name), jc.Quadratic(1.0, 0.01)
        task, controller = (jc.Task(plant, cost, jc.Replay(w).through(plant.B)), jc.drc_ons(plant, cost))
        return task, controller, jc.simulate(task, controller, steps=5000)

    outcomes = {}
    for kind, w in published.input_disturbances(published.plant_named(name).du).items():
        task, controller, run = runs(w)
        best, nominal = (
            jc.best_in_hindsight(task, controller, run).rollout,
            jc.simulate(task, controller.nominal, steps=5000),
        )
        with jax.enable_x64(False):
            single = np.asarray(runs(w)[2].cost, float)
        own, best, nominal = (np.asarray(each.cost) for each in (run, best, nominal))
        ratios = (own.sum() / best.sum(), own[2500:].sum() / best[2500:].sum(), own.sum() / nominal.sum())
        outcomes[kind] = [*ratios, own.max() / nominal.max(), abs(single.sum() / own.sum() - 1)]
    jax.clear_caches()
    return outcomes


@pytest.mark.slow
@pytest.mark.timeout(1800)
@published.needs_data
def test_the_published_plants():
    table = np.array([list(published_outcomes(name).values()) for name in published.PLANTS])
    standard, every = table[:, :3].reshape(48, 5), table.reshape(-1, 5)
    print("48 runs", np.median(standard, 0), standard.max(0), "all", np.median(every, 0), every.max(0))
    assert np.median(standard[:, 0]) < 1.1
    assert (every.max(0)[1:] < [3, 1.02, 3, 0.01]).all()
