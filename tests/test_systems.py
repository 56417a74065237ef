import json

import control
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import published
import pytest
import scipy.linalg as la
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxctrl as jc

seeds = st.integers(0, 2**31)
A, B, C = oracles.random_plant(np.random.default_rng(1), 4, 2, 3, 1.2)


def riccati_residual(X, A, B, Q, R, S):
    cross = A.T @ X @ B + S
    return la.norm(A.T @ X @ A - X - cross @ np.linalg.solve(R + B.T @ X @ B, cross.T) + Q) / max(1, la.norm(X))


@given(seeds, st.floats(0.1, 2))
def test_solve_dare_agrees_with_scipy(seed, radius):
    rng = np.random.default_rng(seed)
    A, B, _ = oracles.random_plant(rng, 4, 2, 1, radius)
    root = rng.normal(size=(6, 8))
    (Q, S), (_, R) = (np.hsplit(half, [4]) for half in np.vsplit(root @ root.T, [4]))
    X = la.solve_discrete_are(A, B, Q, R, s=S)
    assert_allclose(jc.solve_dare(A, B, Q, R, S), X, atol=1e-9 * la.norm(X))


@published.needs_data
def test_solve_dare_on_the_published_benchmarks():
    for case in json.loads((published.DATA / "riccati.json").read_text()):
        problem = [np.array(case[name], float) for name in "ABQRS"]
        X = np.asarray(jc.solve_dare(*problem))
        assert riccati_residual(X, *problem) <= max(10 * case["scipy_relative_residual"], 1e-12), case["name"]
        assert_allclose(X, case["X"], atol=1e-6 * max(1, la.norm(case["X"])), err_msg=case["name"])


def test_solve_dare_batches_and_reports_a_missing_solution():
    with pytest.raises(ValueError, match="no stabilising solution"):
        jc.solve_dare(np.diag([2.0, 0.5]), [0.0, 1.0], 1.0, 1.0)
    X = jax.jit(jax.vmap(lambda b: jc.solve_dare(2.0, b, 1.0, 1.0)))(jnp.array([1.0, 0.0]))
    assert_allclose(X[0], 2 + 5**0.5)
    assert np.isnan(X[1]).all()


@pytest.mark.parametrize("A", [[[0, 1], [0, 0]], [[0, 0], [0, 0]], [[2, 2], [1, 1]]])
def test_a_singular_or_nilpotent_A_is_solved(A):
    B = np.array([[0.0], [1.0]])
    assert_allclose(jc.solve_dare(A, B, 1, 1), la.solve_discrete_are(A, B, np.eye(2), np.eye(1)), atol=1e-10)


def test_lqr_has_the_opposite_sign_to_python_control():
    assert_allclose(
        jc.lqr(jc.LinearSystem(A, B), jc.Quadratic([1, 2, 3, 4], 0.1)).D,
        -control.dlqr(A, B, np.diag([1, 2, 3, 4.0]), 0.1 * np.eye(2))[0],
    )


def test_lqg_uses_the_filter_gain_and_not_the_predictor_gain():
    controller = jc.lqg(jc.LinearSystem(A, B, C), jc.Quadratic(1.0, 0.1), process_cov=2.0, sensor_cov=[1, 2, 3])
    F = -control.dlqr(A, B, C.T @ C, 0.1 * np.eye(2))[0]
    predictor = control.dlqe(A, np.eye(4), C, 2 * np.eye(4), np.diag([1.0, 2, 3]))[0]
    assert_allclose(controller.D, F @ la.solve(A, predictor), atol=1e-9)
    assert_allclose(controller.B - B @ controller.D, predictor, atol=1e-9)


def test_h_infinity_meets_its_level_and_beats_lqr_in_the_worst_case():
    plant, cost = jc.LinearSystem(A, B), jc.Quadratic(1.0, 1.0)

    def worst_gain(controller):
        K, points = (np.asarray(controller.D), np.exp(1j * np.linspace(0, np.pi, 2000))[:, None, None])
        assert max(abs(la.eigvals(A + B @ K))) < 1
        return np.linalg.norm(
            np.vstack([np.eye(4), K]) @ np.linalg.inv(points * np.eye(4) - A - B @ K), 2, (1, 2)
        ).max()

    reached = worst_gain(jc.h_infinity(plant, cost))
    assert reached < worst_gain(jc.lqr(plant, cost))
    assert worst_gain(jc.h_infinity(plant, cost, 1.2 * reached)) < 1.2 * reached
    with pytest.raises(ValueError, match="gamma is too small"):
        jc.h_infinity(plant, cost, reached / 1.06)


def test_sampling_keeps_the_steady_gain_and_converts_from_both_libraries():
    stable, D = A - 2 * np.eye(4), np.zeros((3, 2))
    reference = control.c2d(control.ss(stable, B, C, D), 0.3)
    for plant in (
        jc.LinearSystem.from_continuous(stable, B, C, dt=0.3),
        jc.LinearSystem.from_statespace(control.ss(stable, B, C, D), dt=0.3),
        jc.LinearSystem.from_statespace(scipy.signal.StateSpace(stable, B, C, D), dt=0.3),
        jc.LinearSystem.from_statespace(scipy.signal.StateSpace(reference.A, reference.B, C, D, dt=0.3)),
        jc.LinearSystem.from_statespace(reference),
    ):
        assert_allclose(plant.A, reference.A, atol=1e-12)
        assert_allclose(C @ la.solve(np.eye(4) - plant.A, plant.B), -C @ la.solve(stable, B))


def test_norms_decay_and_modulus_agree_with_a_toeplitz_matrix():
    plant = jc.LinearSystem(A / 2, B, C)
    K = 0.05 * np.ones((2, 3))
    G = jc.markov_parameters(plant, jc.static_feedback(K))
    assert_allclose(G[3], np.vstack([C, K @ C]) @ np.linalg.matrix_power(A / 2 + B @ K @ C, 2) @ B)
    toeplitz = sum(np.kron(np.eye(300 + len(G), 300, -lag), tap) for lag, tap in enumerate(G / 10))
    values = la.svdvals(toeplitz)
    assert_allclose(
        [jc.h_infinity_norm(G / 10), jc.invertibility_modulus(G / 10)], [values[0], values[-1] ** 2], rtol=2e-3
    )
    assert jc.invertibility_modulus(G) >= 1 / (1 + la.norm(K, 2) ** 2)
    assert_allclose(jc.decay([1.0, -0.5, 0.25]), [1.75, 0.75, 0.25])


@pytest.mark.parametrize("nominal", ["static", "lqg"])
@pytest.mark.parametrize("target", ["static", "lqg"])
def test_a_converted_filter_gives_the_trajectory_of_its_controller(nominal, target):
    plant, cost = jc.LinearSystem(A / 2, B, C, x0=[1, 0, -1, 2]), jc.Quadratic(1.0, 0.1)
    build = lambda kind, size: (
        jc.static_feedback(size * np.ones((2, 3))) if kind == "static" else jc.lqg(plant, cost, 100 * abs(size))
    )
    nominal, target = build(nominal, 0.02), build(target, -0.05)
    task = jc.Task(plant, cost, jc.Gaussian(1.0), jc.Gaussian(0.5))
    frozen = jc.drc(plant, cost, nominal=nominal, memory=32).frozen(jc.as_drc_filter(plant, nominal, target, 32))
    assert_allclose(
        jc.simulate(task, frozen, steps=32, key=0).u, jc.simulate(task, target, steps=32, key=0).u, atol=1e-10
    )


def test_a_nonlinear_plant_runs_under_a_controller_for_its_linearisation():
    swing = lambda x, u: jnp.array([x[1], -9.8 * jnp.sin(x[0]) - 0.1 * x[1] + u[0]])
    pendulum = jc.NonlinearSystem.from_continuous(swing, lambda x: x[0], x0=[np.pi + 0.1, 0], inputs=1, dt=0.05)
    upright, cost = pendulum.around([np.pi, 0], 0), jc.Quadratic(1.0, 1e-4)
    model = upright.linearize()
    assert_allclose(model.A, la.expm(0.05 * np.array([[0, 1], [9.8, -0.1]])), atol=1e-5)
    task, controller = (
        jc.Task(upright, cost, (jc.Sinusoid(40, 3) + jc.Gaussian(0.1)).through(model.B)),
        jc.drc_ons(model, cost),
    )
    learned, nominal = (
        jc.simulate(task, rival, steps=1024, key=0).cost[512:].sum() for rival in (controller, controller.nominal)
    )
    assert learned < 0.5 * nominal


def test_the_example_plants_have_their_physical_properties():
    rates = lambda example: np.log(la.eigvals(example.plant.A)) / example.dt
    assert_allclose(jc.plants.double_integrator(0.1).plant.B[:, 0], [0.005, 0.1])
    assert_allclose(rates(jc.plants.cart_pole()).real.max(), np.sqrt(9.8 / (0.5 * (4 / 3 - 0.1 / 1.1))))
    assert_allclose(abs(rates(jc.plants.building(3))).min(), 2 * np.sqrt(1000) * np.sin(np.pi / 14))
    for minimum_phase, times in ((True, [23.9, 30.0, 62.7, 90.3]), (False, [39.0, 56.1, 63.2, 91.4])):
        tank = jc.plants.quadruple_tank(minimum_phase)
        assert_allclose(np.sort(-1 / rates(tank).real), times, atol=0.06)
        system = control.ss(*map(np.asarray, (tank.plant.A, tank.plant.B, tank.plant.C)), 0, tank.dt)
        assert (abs(system.zeros()).max() < 1) == minimum_phase
    sound = jc.markov_parameters(jc.plants.duct().plant, jc.static_feedback([0, 0]))[:, :2, 0]
    assert (sound != 0).argmax(0).tolist() == [5, 8]  # Four cells downstream and seven upstream.


def test_a_system_with_no_timebase_is_refused():
    with pytest.raises(ValueError, match="no timebase"):
        jc.LinearSystem.from_statespace(control.ss(0.5, 1, 1, 0, None), dt=0.1)
