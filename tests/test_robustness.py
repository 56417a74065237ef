"""Wrong models, changing disturbances and published plants, all with default settings."""

import jax
import numpy as np
import oracles
import problems
import published
import pytest

import jaxctrl as jc


def wrong_model_outcomes(count, seed):
    """Cost over the nominal's, with the guard and without, and the typical late step's with it, on
    plants that the nominal controller holds stable.
    """
    rng, cost, outcomes = np.random.default_rng(seed), jc.Quadratic(1.0, 0.01), []
    while len(outcomes) < count:
        true, error = (oracles.random_plant(rng, 4, 2, 2, rng.uniform(0.8, 1.1)), rng.uniform(0.1, 0.3))
        model = jc.LinearSystem(*(matrix * (1 + error * rng.choice([-1, 1], matrix.shape)) for matrix in true))
        task = jc.Task(jc.LinearSystem(*true), cost, jc.Sinusoid(rng.uniform(5, 60)) + jc.Gaussian(0.1))
        guarded, bare = (jc.drc_ons(model, cost, back_off=guard) for guard in (None, False))
        costs = lambda rival, task=task: np.asarray(jc.simulate(task, rival, steps=16_384, key=0, throw=False).cost)
        c = jax.tree.map(np.asarray, guarded.nominal)
        loop = np.block([[true[0] + true[1] @ c.D @ true[2], true[1] @ c.C], [c.B @ true[2], c.A]])
        if max(abs(np.linalg.eigvals(loop))) < 0.995:
            own, unguarded, nominal = map(costs, (guarded, bare, guarded.nominal))
            late = np.median(own[8192:]) / np.median(nominal[8192:])
            outcomes.append([own.sum() / nominal.sum(), unguarded.sum() / nominal.sum(), late])
    return np.array(outcomes).T


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_a_wrong_model_never_makes_a_stable_loop_diverge(count):
    guarded, bare, late = wrong_model_outcomes(count, 3)
    print(
        np.median(guarded), guarded[guarded > 1].round(1), (~(bare < 1e3)).sum(), "diverge unguarded; late", late.max()
    )
    assert not (bare < 1e3).all(), "these plants must include some that need the guard"
    assert np.isfinite(guarded).all() and np.median(guarded) < 0.2 and late.max() < 3


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("change", ["jump", "drift", "silence"])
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
