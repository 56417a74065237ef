"""Plants that are given by their impulse response."""

import jax
import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc

TAPS = np.random.default_rng(0).normal(size=(7, 2, 2)) * 0.7 ** np.arange(7)[:, None, None] / 4
COST = jc.Quadratic(1.0, 0.1)


def as_matrices(plant):
    return jc.LinearSystem(np.asarray(plant.A), plant.B, plant.C)


def smoothing_feedback():
    return jc.LinearController(0.5 * np.eye(2), np.eye(2), -0.1 * np.eye(2), [[-0.2, 0.1], [0.0, -0.1]])


@pytest.mark.parametrize(("taps", "delay"), [([0.0, 1.0, -0.5, 0.25], 0), ([2.0], 1), ([1.0, -0.5], 4)])
def test_it_is_lfilter(taps, delay, rng):
    plant = jc.LinearSystem.from_impulse_response(taps, delay=delay)
    inputs, x, outputs = rng.normal(size=12), plant.x0, []
    for u in inputs:
        outputs.append(plant.observe(x).item())
        x = plant.advance(x, jax.numpy.array([u]))
    assert_allclose(outputs, scipy.signal.lfilter(np.r_[np.zeros(delay), taps], 1, inputs), atol=1e-12)


def test_its_loop_is_that_of_its_matrices():
    plant = jc.LinearSystem.from_impulse_response(TAPS, delay=2)
    found, expected = (jc.markov_parameters(each, smoothing_feedback(), 40) for each in (plant, as_matrices(plant)))
    assert_allclose(found, expected, atol=1e-12)
    assert_allclose(jc.markov_parameters(plant, jc.static_feedback(np.zeros((2, 2))), 8)[2:, :2], TAPS, atol=1e-12)


@pytest.mark.slow
def test_runs_regret_and_designs_are_those_of_its_matrices():
    def results(plant):
        task = jc.Task(plant, COST, jc.Gaussian(0.1) + jc.Sinusoid(20).through(plant.B), jc.Gaussian(0.05))
        # The default regulariser would differ, as it goes by the slowest pole.
        controller = jc.drc_ons(plant, COST, nominal=smoothing_feedback(), memory=3, regularizer=9.0)
        run = jc.simulate(task, controller, steps=300, key=0)
        return run.u, jc.best_in_hindsight(task, controller, run).params, jc.lqg(plant, COST).D

    plant = jc.LinearSystem.from_impulse_response(TAPS, delay=2)
    for found, expected in zip(results(plant), results(as_matrices(plant)), strict=True):
        assert_allclose(found, expected, atol=1e-7)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_response_too_long_for_a_matrix_runs_with_regret():
    taps = 0.999 ** np.arange(20_000) * np.cos(0.5 * np.arange(20_000)) / 100 + np.eye(1, 20_000)[0]
    plant = jc.LinearSystem.from_impulse_response(taps, delay=1)
    controller = jc.drc_ons(plant, COST, memory=4, update_every="auto")
    results = jc.compare(jc.Task(plant, COST, sensor=jc.Sinusoid(40)), {"held": controller}, steps=2000, seeds=1)
    assert 0 < results.total_regret.item() < 0.1 * 1000  # Doing nothing costs 1000.
    with pytest.raises(ValueError, match="taps times its outputs must be from 1 to the limit of 2,048"):
        jc.lqg(plant, COST)


@pytest.mark.parametrize(("gain", "stable"), [(0.99, True), (1.01, False)])
def test_an_unstable_nominal_loop_is_refused(gain, stable):
    plant = jc.LinearSystem.from_impulse_response([1.0], delay=9)
    if stable:
        assert jc.markov_parameters(plant, jc.static_feedback(gain), 18)[18, 0, 0] == pytest.approx(gain)
    else:
        with pytest.raises(ValueError, match=r"does not stabilise.*1\.001"):
            jc.drc_ons(plant, COST, nominal=jc.static_feedback(gain))


@pytest.mark.parametrize(
    ("taps", "delay", "cause"),
    [
        ([1.0, 0.5], 0, "direct feedthrough.*delay=1"),
        ([0.0], 0, "no entry after its first"),
        (np.ones((3, 2)), 1, r"taps must have shape"),
        ([], 1, r"taps must have shape"),
        ([np.nan], 1, "taps must be finite"),
        ([1.0], -1, "delay"),
        (np.ones(10**5), 1, "limit of 65,536"),
    ],
)
def test_bad_taps_are_refused(taps, delay, cause):
    with pytest.raises(ValueError, match=cause):
        jc.LinearSystem.from_impulse_response(taps, delay=delay)
