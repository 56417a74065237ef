"""In float32 a run is within 1% of float64's, or asks for float64."""

import equinox as eqx
import jax
import numpy as np
import problems
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.evaluation._plain_loop import plain_run

pytestmark = pytest.mark.usefixtures("float32")

IDLE = lambda task: jc.static_feedback(0.0)


def pushed(plant):
    return jc.Task(plant, jc.Quadratic(1.0, 0.01), (jc.Constant(1.0) + jc.Sinusoid(200)).through(plant.B))


def smoothed_gain(order, cutoff):
    """Negative feedback through a Butterworth filter in companion form."""
    A, B, C, D = scipy.signal.tf2ss(*scipy.signal.butter(order, cutoff))
    return lambda task: jc.LinearController(A, B, -0.1 * C, -0.1 * D)


def tracking(plant):
    return jc.Task(plant, jc.Quadratic(1.0, 0.01, reference=jc.Sinusoid(300) + 1.0))


def outcome(task_of, controller_of, steps=2000, simulate=jc.simulate):
    """The run's fault, and the relative errors in total cost of it and of plain steps."""

    def total(run):
        return np.asarray(run, float).sum()

    with jax.enable_x64(True):
        task = task_of()
        exact = total(plain_run(task, controller_of(task), steps, jax.random.key(0))[0])
    task = task_of()
    run = simulate(task, controller_of(task), steps=steps, throw=False)
    stepped = total(plain_run(task, controller_of(task), steps, jax.random.key(0))[0])
    return jc.Fault(run.status.fault), abs(total(run.cost) / exact - 1), abs(stepped / exact - 1)


def is_right(fault, error, stepped):
    if fault == jc.Fault.NONE:
        return error < 0.01
    return fault == jc.Fault.NEEDS_FLOAT64 and not stepped < 0.003


def test_four_lags_settle_at_their_gain():
    plant = problems.lags(4, 0.1)
    task = jc.Task(plant, problems.cost(), jc.Constant(1.0).through(plant.B))
    assert_allclose(jc.simulate(task, IDLE(task), steps=2000).y[-1], 1, rtol=0.01)


@pytest.mark.parametrize("traced", [False, True])
def test_companion_forms_are_right_or_ask_for_float64(traced):
    simulate = eqx.filter_jit(jc.simulate) if traced else jc.simulate
    found = [
        outcome(lambda dt=dt: pushed(problems.lags(4, dt)), IDLE, simulate=simulate)
        for dt in np.geomspace(0.5, 0.005, 15)
    ]
    assert [each for each in found if not is_right(*each)] == []
    assert {fault for fault, _, _ in found} == {jc.Fault.NONE, jc.Fault.NEEDS_FLOAT64}


def test_so_is_a_nominal_controller_in_companion_form():
    found = [outcome(lambda: pushed(problems.plant()), smoothed_gain(4, cutoff)) for cutoff in (0.2, 0.03, 0.02, 0.006)]
    assert [each for each in found if not is_right(*each)] == []
    assert (found[1][0], found[-1][0]) == (jc.Fault.NONE, jc.Fault.NEEDS_FLOAT64)


@pytest.mark.slow
@pytest.mark.parametrize("order", [pytest.param(3, marks=pytest.mark.exhaustive), 4, 5])
@pytest.mark.parametrize("pose", [pushed, tracking])
def test_so_are_designed_and_learning_controllers(order, pose):
    builders = (
        lambda task: jc.lqg(task.plant, task.cost),
        lambda task: jc.drc_ons(task.plant, task.cost),
        lambda task: jc.drc_ons(task.plant, task.cost, nominal=IDLE(task)),
    )
    wrong = []
    for dt in (0.3, 0.1, 0.03):
        for index, build in enumerate(builders):
            try:
                found = outcome(lambda dt=dt: pose(problems.lags(order, dt)), build)
            except ValueError as refusal:
                assert "float64" in str(refusal) and order >= 5
            else:
                wrong += [] if is_right(*found) else [(dt, index, *found)]
    assert wrong == []


def test_a_slow_pole_that_rounding_moves_asks_for_float64_in_every_interface():
    task = pushed(jc.LinearSystem(1 - 1e-6, 1.0))
    whole = jc.simulate(task, IDLE(task), steps=2_000_000, save=(), every=10**5, throw=False).status
    assert whole.fault == jc.Fault.NEEDS_FLOAT64 and whole.step > 10**5
    found = jc.compare(task, {"idle": IDLE(task)}, steps=2_000_000, seeds=1, regret=False)
    assert found.fault == jc.Fault.NEEDS_FLOAT64
    assert_allclose(found.fault_step, whole.step, rtol=0.1)


def test_many_short_runs_are_audited_as_one():
    task = pushed(problems.lags(4, 0.02))
    state = jc.simulate(task, IDLE(task), steps=5).final
    with pytest.raises(jc.RunError, match="needs float64"):
        for _ in range(200):
            state = jc.simulate(task, IDLE(task), steps=5, start=state).final


def test_a_loop_that_only_rounding_makes_unstable_is_not_called_so():
    plant = problems.lags(6, 0.02)
    assert abs(np.linalg.eigvals(np.asarray(plant.A, float))).max() > 1
    with pytest.raises(ValueError, match="needs float64"):
        jc.drc_ons(plant, problems.cost(), nominal=jc.static_feedback(0.0))
    with pytest.raises(jc.RunError, match="needs float64"):
        jc.simulate(pushed(plant), jc.static_feedback(0.0), steps=2000)


def test_a_users_feedback_on_an_integrator_is_not_audited_as_if_it_were_absent():
    class Damper(jc.Controller):
        def init(self, key=None):
            return ()

        def act(self, state, y):
            return -y.sum(keepdims=True), state

        def update(self, state, u_applied, cost):
            return state, None

    assert jc.simulate(pushed(jc.LinearSystem([[1, 0.1], [0, 1]], [0, 0.1])), Damper(), steps=50_000).status.ok


def test_live_refuses_a_controller_that_rounding_has_changed():
    with pytest.raises(ValueError, match="needs float64"):
        jc.Live(smoothed_gain(4, 0.006)(None), problems.cost())
    assert jc.Live(smoothed_gain(4, 0.05)(None), problems.cost()).act(1.0) < 0


def test_designs_are_the_same_with_and_without_jit():
    def designs(plant):
        observed, cost = jc.LinearSystem(plant.A, plant.B), problems.cost()
        controller = jc.drc_ons(plant, cost)
        gains = jc.lqr(observed, cost).D, jc.h_infinity(observed, cost).D, controller.nominal.C
        return *gains, controller.core.reach, jc.solve_dare(plant.A, plant.B, 1.0, 1.0)

    plant = problems.lags(4, 0.1)
    for compiled, eager in zip(jax.jit(designs)(plant), designs(plant), strict=True):
        assert_allclose(compiled, eager, rtol=1e-5)


@pytest.mark.parametrize("order", [6, 12])
@pytest.mark.parametrize("x64", [False, True])
def test_a_fast_analogue_filter_keeps_its_poles_and_gain_when_sampled(order, x64):
    analogue = scipy.signal.StateSpace(*scipy.signal.tf2ss(*scipy.signal.butter(order, 6283.0, analog=True)))
    with jax.enable_x64(x64):
        if order == 12 and not x64:
            with pytest.raises(ValueError, match="float64"):
                jc.LinearSystem.from_statespace(analogue, dt=2e-5)
            return
        plant = jc.LinearSystem.from_statespace(analogue, dt=2e-5)
    A, B, C = (np.asarray(matrix, float) for matrix in (plant.A, plant.B, plant.C))
    slowest = np.exp(-6283 * 2e-5 * np.sin(np.pi / (2 * order)))
    assert_allclose(abs(np.linalg.eigvals(A)).max(), slowest, rtol=1e-8 if x64 else 1e-5)
    assert_allclose(scipy.signal.dlsim((A, B, C, 0, 1), np.ones(3000))[1][-1], 1, rtol=1e-6 if x64 else 1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_long_interval_is_summed_accurately_and_in_little_memory():
    task, steps = (jc.Task(jc.LinearSystem(0.0, 1.0, x0=0.3), problems.cost(), jc.Constant(0.3)), 30_000_003)
    run = jax.jit(lambda: jc.simulate(task, IDLE(task), steps=steps, every=10_000_001).cost).lower().compile()
    assert run.memory_analysis().temp_size_in_bytes < 1e6
    assert_allclose(run(), 0.09 * 10_000_001, rtol=1e-6)


def test_the_clairvoyant_plan_of_a_companion_form_is_float64s():
    fault, error, _ = outcome(lambda: pushed(problems.lags(4, 0.1)), lambda task: jc.clairvoyant(task, steps=300), 300)
    assert fault == jc.Fault.NONE and error < 0.01


def test_float64_serves_a_plant_that_asked_for_it():
    with jax.enable_x64(True):
        plant = problems.lags(6, 0.02)
        task = jc.Task(plant, problems.cost(), jc.Constant(1.0).through(plant.B))
        assert_allclose(jc.simulate(task, IDLE(task), steps=2000).y[-1], 1, rtol=0.01)


@pytest.mark.parametrize(("order", "dt"), [(4, 0.1), (5, 0.05), (6, 0.05)])
def test_the_learner_knows_an_inputs_effect_on_a_companion_form(order, dt):
    with jax.enable_x64(True):
        plant, idle = problems.lags(order, dt), jc.static_feedback(0.0)
        reach = jc.drc_ons(plant, jc.Quadratic(0.5, 0.5), nominal=idle).core.reach.weighted
        assert_allclose(reach, np.sum(jc.markov_parameters(plant, idle, 5000) ** 2), rtol=1e-3)


def around(a, level, w, gain=0.0, noise=0.0):
    """A scalar plant at an operating point, which the reference takes out or, under feedback, the
    sensor does.
    """
    cost = jc.Quadratic(1.0, 0.0, reference=None if gain else level)
    sensor = jc.Constant(-level if gain else 0.0)
    pushes = np.random.default_rng(0).normal(w, noise, 6000)
    return lambda: jc.Task(jc.LinearSystem(a, 1.0, x0=level), cost, jc.Replay(pushes), sensor)


def test_a_drift_that_an_operating_point_swallows_asks_for_float64():
    for settings in ((0.9999, 293.0, 0.0294), (1.0, 1000.0, 1e-5), (1.0, 1000.0, 1e-4, -0.001), (0.9, 1000.0, 100.002)):
        gain = settings[3] if len(settings) > 3 else 0.0
        fault, _, stepped = outcome(around(*settings), lambda task, gain=gain: jc.static_feedback(gain), 6000)
        assert fault == jc.Fault.NEEDS_FLOAT64 and stepped > 0.01


def test_an_operating_point_that_steps_can_hold_is_held():
    fault, error, _ = outcome(around(1.0, 1000.0, 0.0, -0.001, 0.01), lambda task: jc.static_feedback(-0.001), 6000)
    assert fault == jc.Fault.NONE and error < 0.01


def test_a_huber_cost_far_past_its_corner_is_no_reason_for_float64():
    task = jc.Task(jc.LinearSystem(0.8, 1.0), jc.Huber(1.0, 0.0, 1e-6), jc.Gaussian(1e5))
    assert jc.simulate(task, IDLE(task), steps=100, key=0).status.ok


@pytest.mark.slow
def test_a_learner_that_feeds_on_round_off_asks_for_float64_in_a_batch_too():
    def status(dt):
        task = tracking(problems.lags(3, dt))
        run = lambda size: jc.simulate(task, jc.drc_ons(task.plant, task.cost, step_size=size), steps=2000).status
        return jax.vmap(run)(np.ones(2)).fault.tolist()

    assert status(0.03) == [jc.Fault.NEEDS_FLOAT64] * 2
