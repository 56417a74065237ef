import jax.numpy as jnp
import numpy as np
import oracles
import problems
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxctrl as jc

STEPS, MEMORY, A, B = 120, 3, 0.8, 0.7
W = np.sin(0.3 * np.arange(STEPS)) + 0.3 * np.random.default_rng(0).normal(size=STEPS)
WEIGHTS = 1 + 0.5 * np.sin(np.arange(STEPS) / 5)


def signals(z):
    """y and u under a fixed filter, by direct simulation."""
    x = natural = 0.0
    recent, rows = np.zeros(MEMORY), []
    for w in W:
        recent = np.append(natural, recent[:-1])
        rows.append((x, z @ recent))
        x, natural = A * x + B * rows[-1][1] + w, A * natural + w
    return np.array(rows).T


def posed(cost, learner=None, **settings):
    plant = jc.LinearSystem(A, B)
    controller = jc.drc(plant, cost, learner, nominal=jc.static_feedback(0.0), memory=MEMORY, **settings)
    task = jc.Task(plant, cost, jc.Replay(W))
    return task, controller, jc.simulate(task, controller, steps=STEPS)


huber = lambda x: np.where(abs(x) < 0.5, x**2, abs(x) - 0.25)
COSTS = {
    "varying": (lambda: jc.VaryingQuadratic(WEIGHTS, 0.5), lambda y, u: WEIGHTS * y**2 + 0.5 * u**2, None),
    "convex": (
        lambda: jc.ConvexCost(lambda y, u: y @ y + u @ u + jnp.logaddexp(y, -y).sum(), (2.0, 3.0)),
        lambda y, u: y**2 + u**2 + np.logaddexp(y, -y),
        None,
    ),
    "huber": (lambda: jc.Huber(1.0, 0.5, 0.5), lambda y, u: huber(y) + 0.5 * huber(u), 0.4),
}


@pytest.mark.parametrize("name", problems.quick_only(COSTS, lambda name: name not in ("convex", "huber")))
def test_the_best_filter_agrees_with_scipy(name):
    make, formula, bound = COSTS[name]
    task, controller, run = posed(
        make(), jc.ParameterFree() if bound else jc.SemiONS(), domain=bound and jc.Box(-bound, bound)
    )
    assert_allclose(run.cost, formula(run.y[:, 0], run.u[:, 0]), atol=1e-12)
    total = lambda z: formula(*signals(z)).sum()
    bounds = bound and [(-bound, bound)] * MEMORY
    reference = scipy.optimize.minimize(total, np.zeros(MEMORY), method="L-BFGS-B", bounds=bounds, tol=1e-14)
    best = jc.best_in_hindsight(task, controller, run)
    assert_allclose(best.rollout.cost.sum(), reference.fun, rtol=1e-7)
    assert_allclose(best.rollout.cost.sum(), total(np.ravel(best.params)), rtol=1e-10)
    assert best.rollout.cost.sum() - best.gap <= reference.fun + 1e-9 and best.gap < 1e-6
    assert_allclose(jc.regret(run, best.rollout)[-1], run.cost.sum() - reference.fun, rtol=1e-5)
    assert run.cost[60:].sum() < formula(*signals(np.zeros(MEMORY)))[60:].sum()


def test_the_regret_curve_solves_again_at_each_horizon_on_the_untruncated_loop():
    task, controller, run = posed(jc.Quadratic(1.0, 1.0), radius=0.5, horizon=2)
    rest = signals(np.zeros(MEMORY))
    columns = np.stack([signals(unit) - rest for unit in np.eye(MEMORY)], -1)

    def regret_after(n):
        H, v = columns[:, :n].reshape(-1, MEMORY), rest[:, :n].ravel()
        return run.cost[:n].sum() - np.sum((v + H @ oracles.minimise_in_ball(H, -v, (MEMORY, 1, 1), 0.5)) ** 2)

    assert_allclose(
        jc.regret_curve(task, controller, run, [10, 50, 120]), list(map(regret_after, [10, 50, 120])), rtol=1e-5
    )


def test_a_cost_without_curvature_needs_a_radius():
    task, controller = (jc.Task(problems.plant(), jc.Huber(1.0, 1.0)), jc.drc(problems.plant(), jc.Huber(1.0, 1.0)))
    with pytest.raises(ValueError, match="needs a radius"):
        jc.compare(task, {"a": controller}, steps=10, seeds=1)


@pytest.mark.parametrize("quiet", [0, 41])
@pytest.mark.slow
def test_several_channels_agree_with_dense_least_squares_even_on_fewer_steps_than_lags(quiet):
    rng, steps, shape = np.random.default_rng(1), 45, (6, 2, 2)
    plant, Q = (jc.LinearSystem(*oracles.random_plant(rng, 3, 2, 2, 0.7)), np.array([[2.0, 0.5], [0.5, 1.0]]))
    task = jc.Task(
        plant, jc.Quadratic(Q, 0.3), jc.Replay(rng.normal(size=(steps, 3)) * (np.arange(steps) >= quiet)[:, None])
    )
    controller = jc.drc_ons(plant, task.cost, nominal=jc.static_feedback(np.zeros((2, 2))), memory=6)

    def weighted(z):
        run = jc.simulate(task, controller.frozen(z.reshape(shape)), steps=steps)
        return np.append(run.y @ np.linalg.cholesky(Q), np.sqrt(0.3) * run.u)

    rest = weighted(np.zeros(24))
    H = np.stack([weighted(unit) - rest for unit in np.eye(24)], -1)
    least = np.sum((rest + H @ np.linalg.lstsq(H, -rest)[0]) ** 2)
    best = jc.best_in_hindsight(task, controller, jc.simulate(task, controller, steps=steps))
    assert_allclose(best.rollout.cost.sum(), least, rtol=1e-8)
    assert least < 0.99 * rest @ rest and best.gap < 1e-7 * least
