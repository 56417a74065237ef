import jax
import numpy as np
import oracles
import pandas as pd
import problems
import published
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc

A, B, C = oracles.random_plant(np.random.default_rng(3), 4, 2, 2, 0.9)


def record(steps, noise, seed=0):
    rng = np.random.default_rng(seed)
    u, w = (
        rng.normal(size=(steps, 2)),
        noise * (rng.normal(size=(steps, 4)) + 5 * np.sin(0.2 * np.arange(steps))[:, None]),
    )
    return u, scipy.signal.dlsim((A, np.hstack([B, np.eye(4)]), C, np.zeros((2, 6)), 1), np.hstack([u, w]))[1]


def true_error(model):
    exact = np.array([np.zeros((2, 2))] + [C @ np.linalg.matrix_power(A, i) @ B for i in range(1100)])
    exact[: model.horizon + 1] -= model.markov
    return np.linalg.norm(exact, 2, (1, 2)).sum()


def test_identification_is_exact_without_noise_and_ignores_offsets():
    u, y = record(2000, 0.0)
    assert true_error(jc.identify(u + 5, y - 100)) < 1e-6


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_error_estimate_has_the_right_size(seed):
    model = jc.identify(*record(2000, 0.1, seed))
    assert model.error / 10 < true_error(model) < model.error < 0.15 * jc.l1_operator_norm(model.markov)


def test_drc_ons_takes_a_model_in_place_of_the_plant():
    task = jc.Task(jc.LinearSystem(A, B, C), problems.cost(), jc.Sinusoid(30) + jc.Gaussian(0.1))
    controller = jc.drc_ons(jc.identify(*record(2000, 0.1)), problems.cost(), memory=4)
    learned, nominal = (
        jc.simulate(task, rival, steps=1024, key=0).cost[512:].sum() for rival in (controller, controller.nominal)
    )
    assert learned < 0.3 * nominal


@published.needs_data
def test_a_model_of_the_recorded_robot_arm_predicts_its_output():
    data = pd.read_csv(published.DATA / "records/flexible_robot_arm.csv")
    model = jc.identify(data.u[:768], data.y[:768])
    # The sweep is periodic, so repeating it brings the model to the recorded steady state.
    predicted = model.predict(np.tile(data.u, 3))[-256:, 0]
    assert np.std(predicted - data.y[768:]) < 0.2 * np.std(data.y[768:])


@pytest.mark.parametrize("static", [True, False])
def test_the_papers_estimator_is_plain_least_squares(static):
    plant = jc.LinearSystem(A / 2, B, C)
    nominal = jc.static_feedback(0.03 * np.ones((2, 2))) if static else jc.lqg(plant, problems.cost())
    controller = jc.drc_ons_unknown(
        nominal, problems.cost(), steps=400, estimator="paper", horizon=8, exploration_steps=200, memory=2, radius=1.0
    )
    run = jc.simulate(jc.Task(plant, problems.cost(), jc.Sinusoid(30, 0.1)), controller, steps=400, key=0)
    c, s, rows = jax.tree.map(np.asarray, nominal), np.zeros(len(nominal.A)), []
    for y, u in zip(np.asarray(run.y[:200]), np.asarray(run.u), strict=False):
        feedback = c.C @ s + c.D @ y
        rows.append(np.concatenate([u - feedback, y, feedback, c.Cw @ s + y]))
        s = c.A @ s + c.B @ y + c.Bu @ (u - feedback)
    extra, targets = np.hsplit(np.array(rows), [2])
    fit = np.linalg.lstsq(np.hstack([extra[8 - lag : 200 - lag] for lag in range(1, 9)]), targets[8:])[0]
    taps = run.final.controller.model.taps
    assert_allclose(taps[1:], fit.reshape(8, 2, 6).mT, atol=1e-10)
    assert_allclose(taps[0], np.eye(6, 2, -2))
    assert abs(extra.std() - 1) < 0.15 and run.params.any()


def random_outcome(seed):
    """The share of the best filter's saving that the defaults capture, and their cost over the
    nominal's.
    """
    rng = np.random.default_rng(seed)
    dx, du, dy = rng.integers(1, 9), *rng.integers(1, 4, 2)
    A, B, C = oracles.random_plant(rng, dx, du, dy, rng.choice([0.5, 0.7, 0.9, 0.95, 0.98]))
    # Idle states pad every plant to eight, so that plants share compiled programs.
    plant = jc.LinearSystem(np.pad(A, (0, 8 - dx)), np.pad(B, ((0, 8 - dx), (0, 0))), np.pad(C, ((0, 0), (0, 8 - dx))))
    process = (jc.Sinusoid(rng.uniform(6, 100), phase=rng.uniform(0, 7, 8)) + jc.Gaussian(0.1)) * 10 ** rng.uniform(
        -3, 3
    )
    task, nominal = jc.Task(plant, problems.cost(), process), jc.static_feedback(np.zeros((du, dy)))
    controller = jc.drc_ons_unknown(nominal, problems.cost(), steps=20_000)
    run, idle = (jc.simulate(task, rival, steps=20_000, key=seed) for rival in (controller, nominal))
    best = jc.best_in_hindsight(task, controller, run).rollout
    return float(jc.regret(idle, run)[-1] / jc.regret(idle, best)[-1]), float(run.cost.sum() / idle.cost.sum())


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.optimised
@pytest.mark.parametrize("count", [12, pytest.param(60, marks=pytest.mark.exhaustive)])
def test_the_defaults_capture_most_of_the_saving_on_random_plants(count):
    """The defaults were chosen on seeds below 100."""
    captured, relative = np.array([random_outcome(seed) for seed in range(1000, 1000 + count)]).T
    print(f"median share {np.median(captured):.3f}, least {captured.min():.3f}, worst cost {relative.max():.3f}")
    assert np.median(captured) > 0.75 and relative.max() < 1.25


def test_the_defaults_wait_for_a_disturbance_and_work_under_a_dynamic_nominal():
    plant = jc.LinearSystem(1.2 * A, B, C)
    nominal, t = jc.lqg(plant, problems.cost()), np.arange(4096)[:, None]
    w = (np.sin(0.2 * t + np.arange(4)) + 0.1 * np.random.default_rng(0).normal(size=(4096, 4))) * (t > 500)
    task = jc.Task(plant, problems.cost(), jc.Replay(w))
    run = jc.simulate(task, jc.drc_ons_unknown(nominal, problems.cost(), steps=4096, memory=4), steps=4096)
    assert not run.u[:500].any()
    assert run.cost[3000:].sum() < 0.5 * jc.simulate(task, nominal, steps=4096).cost[3000:].sum()
