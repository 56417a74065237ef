import numpy as np
import optax
import oracles
import problems
import pytest
import scipy.linalg as la
from numpy.testing import assert_allclose

import jaxctrl as jc


def test_gpc_is_gradient_descent_on_past_disturbances():
    A, B, _ = oracles.random_plant(np.random.default_rng(0), 2, 1, 1, 1.1)
    plant, cost = jc.LinearSystem(A, B), jc.Quadratic(1.0, 0.5)
    controller = jc.gpc(plant, cost, jc.Optax(optax.sgd, learning_rate=0.002), memory=3)
    run = jc.simulate(jc.Task(plant, cost, jc.Sinusoid(15) + jc.Gaussian(0.2)), controller, steps=70, key=0)
    K, w = np.asarray(jc.lqr(plant, cost).D), np.asarray(run.w)
    M, x, natural, sensitivity, recent = (np.zeros(6), np.zeros(2), np.zeros(2), np.zeros((2, 6)), np.zeros(6))
    for t in range(70):
        u = K @ x + M @ recent
        assert_allclose(run.u[t], u, atol=1e-10)
        ideal = natural + sensitivity @ M
        M = M - 0.002 * (2 * ideal @ sensitivity + (K @ ideal + M @ recent) @ (K @ sensitivity + recent))
        x, natural = A @ x + B @ u + w[t], (A + B @ K) @ natural + w[t]
        sensitivity, recent = (A + B @ K) @ sensitivity + B * recent, np.append(w[t], recent[:-2])


def test_first_order_drc_needs_no_tuning_at_any_scale():
    controller = jc.drc(problems.plant(), problems.cost())
    cost = lambda rival, scale: jc.simulate(problems.task(scale), rival, steps=2048, key=0).cost.sum() / scale**2
    assert_allclose([cost(controller, 1e-6), cost(controller, 1e6)], cost(controller, 1.0))
    assert cost(controller, 1.0) < 0.5 * cost(controller.nominal, 1.0)


@pytest.mark.slow
def test_spectral_features_and_a_bias_act_as_stated():
    basis = np.asarray(jc.spectral_basis(4, 24))
    entries = [2 / (n**3 - n) for n in range(2, 49)]
    hankel = la.hankel(entries[:24], entries[23:])
    assert_allclose(basis @ hankel @ basis.T, np.diag(la.eigvalsh(hankel)[::-1][:4]), atol=1e-12)
    task, zero = (jc.Task(problems.plant(), problems.cost(), jc.Gaussian(0.3) + 1.0), jc.static_feedback(0.0))
    controller = jc.drc_ons(task.plant, task.cost, nominal=zero, basis=basis, bias=2.0)
    run, idle = (jc.simulate(task, rival, steps=512, key=0) for rival in (controller, zero))
    assert abs(run.y[256:].mean()) < 0.01 * idle.y[256:].mean()
    taps = basis.T @ np.asarray(run.params[:, 0])
    expected = np.convolve(idle.y[:, 0], taps[:, 0])[:512] + np.convolve(np.full(512, 2.0), taps[:, 1])[:512]
    assert_allclose(jc.simulate(task, controller.frozen(run.params), steps=512, key=0).u[:, 0], expected, atol=1e-8)


def test_the_clairvoyant_inputs_solve_the_whole_least_squares_problem():
    A, B, C = oracles.random_plant(np.random.default_rng(0), 3, 2, 2, 1.1)
    weights, target, steps = np.linspace(1, 2, 40), np.array([1.0, -1.0]), 40
    cost = jc.VaryingQuadratic(weights, 0.3, reference=target)
    task = jc.Task(jc.LinearSystem(A, B, C, x0=[1, 2, 3]), cost, jc.Gaussian(1.0), jc.Gaussian(0.3))
    run = jc.simulate(task, jc.clairvoyant(task, steps=steps), steps=steps, key=5)

    def residuals(u):
        x, rows = np.array([1.0, 2, 3]), []
        for t, (w, e) in enumerate(zip(np.asarray(run.w), np.asarray(run.e), strict=True)):
            rows += [weights[t] ** 0.5 * (C @ x + e - target), 0.3**0.5 * u[t]]
            x = A @ x + B @ u[t] + w
        return np.concatenate(rows)

    rest = residuals(np.zeros((steps, 2)))
    matrix = np.array([residuals(unit.reshape(steps, 2)) - rest for unit in np.eye(2 * steps)]).T
    assert_allclose(run.u.ravel(), np.linalg.lstsq(matrix, -rest)[0], atol=1e-8)


@pytest.mark.usefixtures("float32")
def test_filtered_x_lms_silences_a_tone_in_the_duct():
    plant, entry, cost, _ = jc.plants.duct()
    run = jc.simulate(jc.Task(plant, cost, jc.Sinusoid(20).through(entry)), jc.FilteredXLMS(plant), steps=4000)
    assert run.y[-100:, 0].std() < 0.01 * run.y[20:60, 0].std()
