import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

STEPS = 300


@pytest.mark.parametrize("settings", [{}, dict(radius=2.0), dict(forgetting=0.98), dict(horizon=20)], ids=str)
def test_stepping_by_hand_equals_simulate(settings):
    task, controller = problems.task(), problems.controller(**settings)
    run = jc.simulate(task, controller, steps=STEPS, key=0)
    inputs, state = problems.by_hand(task, controller, run)
    assert_allclose(run.u, inputs, atol=1e-7)
    assert_allclose(run.params, state.params, atol=1e-6)
    assert_allclose(run.cost, run.y[:, 0] ** 2 + 0.1 * run.u[:, 0] ** 2)
    assert run.cost[100:].sum() < 0.8 * jc.simulate(task, controller.nominal, steps=STEPS, key=0).cost[100:].sum()


@pytest.mark.slow
def test_vmap_over_seeds_step_sizes_and_plants_equals_a_loop():
    rng = np.random.default_rng(0)
    plants = [oracles.random_plant(rng, 3, 2, 2, radius) for radius in (0.5, 0.9, 1.1)]

    def costs(seed, step_size, A, B, C):
        plant = jc.LinearSystem(A, B, C)
        controller = jc.drc_ons(plant, problems.cost(), memory=3, step_size=step_size, radius=0.4)
        return jc.simulate(
            jc.Task(plant, problems.cost(), jc.Sinusoid(20) + jc.Gaussian(0.3)), controller, steps=100, key=seed
        ).cost

    lanes = np.arange(3), np.array([0.5, 1.0, 0.1]), *map(np.stack, zip(*plants, strict=True))
    assert_allclose(
        jax.jit(jax.vmap(costs))(*lanes), [costs(*lane) for lane in zip(*lanes, strict=True)], rtol=1e-6, atol=1e-9
    )


def test_new_real_settings_do_not_trace_again():
    traces = []

    def counted(y, u):
        traces.append(1)
        return y @ y + u @ u

    cost = jc.ConvexCost(counted, (2.0, 2.0))
    task = jc.Task(problems.plant(), cost, jc.Sinusoid(30))
    rivals = [jc.drc_ons(task.plant, cost, memory=2, step_size=x, regularizer=x, radius=x) for x in (1.0, 0.3)]
    first, count = jc.simulate(task, rivals[0], steps=40), len(traces)
    second = jc.simulate(task, rivals[1], steps=40)
    assert len(traces) == count and abs(first.u - second.u).max() > 0.01


def test_a_resumed_run_continues_the_same_noise(tmp_path):
    task = jc.Task(problems.plant(), problems.cost(), jc.RandomWalk(0.1) + jc.SquareWave(14), jc.Gaussian(0.1))
    controller = jc.lqg(task.plant, task.cost)
    whole, first = (jc.simulate(task, controller, steps=steps, key=3) for steps in (700, 45))
    jc.save_state(tmp_path / "run.npz", first.final)
    second = jc.simulate(task, controller, steps=655, start=jc.load_state(tmp_path / "run.npz", whole.final))
    assert_allclose(np.concatenate([first.u, second.u]), whole.u, atol=1e-10)
    thinned = jc.simulate(task, controller, steps=700, key=3, every=150, save=["y"])
    assert_allclose(thinned.cost, np.add.reduceat(np.asarray(whole.cost), np.arange(0, 700, 150)))
    assert_allclose(thinned.y, np.asarray(whole.y)[[149, 299, 449, 599, 699]])
    assert thinned.u is None


def test_signals_have_their_stated_values():
    plant, t = jc.LinearSystem(0.5 * np.eye(2), [1.0, 0.0]), np.arange(4000)[:, None]
    record = np.random.default_rng(0).normal(size=4000)
    drawn = lambda signal: np.asarray(
        jc.simulate(jc.Task(plant, problems.cost(), signal), jc.static_feedback([0, 0]), steps=4000, key=0).w
    )
    signal = 2 * jc.Sinusoid([30, 7.5], [1, 3], 0.5) - jc.SquareWave(8) / 2 + 1.5 + jc.Replay(record).through([1, 2])
    expected = np.array([2, 6]) * np.sin(2 * np.pi * t / [30, 7.5] + 0.5) - np.where(t % 8 < 4, 0.5, -0.5) + 1.5
    assert_allclose(drawn(signal), expected + record[:, None] * [1, 2], atol=1e-10)
    assert_allclose(np.cov(drawn(jc.Gaussian([1, 2]) + jc.Gaussian(1)).T), np.diag([2, 5]), atol=0.3)
    assert_allclose(np.diff(drawn(jc.RandomWalk(0.5)), axis=0).std(), 0.5, rtol=0.05)


def test_an_adversary_sees_the_loop():
    task = jc.Task(jc.LinearSystem(0.5, 1.0), problems.cost(), jc.Adversary(lambda seen: jnp.cos(seen.y + seen.u)))
    run = jc.simulate(task, jc.static_feedback(-0.2), steps=40)
    assert_allclose(run.w, np.cos(run.y + run.u))


def test_the_learner_uses_the_input_that_was_applied():
    task = jc.Task(problems.plant(), problems.cost(), jc.Sinusoid(30), input_limits=1.0)
    controller = problems.controller()
    run = jc.simulate(task, controller, steps=STEPS)
    assert abs(run.u).max() == 1.0
    assert_allclose(run.u, problems.by_hand(task, controller, run)[0], atol=1e-8)
    # The innovations do not depend on the inputs, unless saturation corrupts them.
    free = jc.simulate(jc.Task(task.plant, task.cost, task.process), controller, steps=STEPS)
    assert_allclose(run.final.controller.core.history, free.final.controller.core.history, atol=1e-9)


@pytest.mark.slow
def test_a_reference_is_tracked_on_a_quiet_plant():
    cost = jc.Quadratic(1.0, 1e-4, reference=jc.Sinusoid(40) + 2.0)
    run = jc.simulate(jc.Task(problems.plant(), cost), jc.drc_ons(problems.plant(), cost, memory=4), steps=1024)
    error = run.y[:, 0] - 2 - np.sin(2 * np.pi * np.arange(1024) / 40)
    assert_allclose(run.cost, error**2 + 1e-4 * run.u[:, 0] ** 2, atol=1e-12)
    assert abs(error[-40:]).max() < 0.15


def test_an_unstable_plant_that_no_static_gain_stabilises():
    plant = jc.LinearSystem([[1.1, 1.0], [0.0, 1.1]], [0.0, 1.0], [1.0, 0.0])
    assert min(max(abs(np.linalg.eigvals([[1.1, 1], [k, 1.1]]))) for k in np.linspace(-5, 5, 1001)) > 1
    task, controller = (
        eqx.tree_at(lambda task: task.plant, problems.task(), plant),
        jc.drc_ons(plant, problems.cost(), memory=4),
    )
    learned, nominal = (
        jc.simulate(task, rival, steps=STEPS, key=0).cost[150:].sum() for rival in (controller, controller.nominal)
    )
    assert learned < 0.5 * nominal


def test_divergence_is_reported_with_its_step_and_spares_other_lanes():
    task = jc.Task(jc.LinearSystem(0.5, 1.0), problems.cost(), jc.Constant(1.0))
    with pytest.raises(jc.RunError, match="diverged at step 34") as error:
        jc.simulate(task, jc.static_feedback(1.5), steps=100)  # y = 2^t - 1
    assert error.value.fault == jc.Fault.DIVERGED
    runs = jax.vmap(lambda K: jc.simulate(task, jc.static_feedback(K), steps=100))(jnp.array([0.0, 1.5]))
    assert runs.status.step.tolist() == [-1, 34]
    assert (
        np.isfinite(runs.cost[0]).all() and np.isfinite(runs.cost[1, :34]).all() and np.isnan(runs.cost[1, 34:]).all()
    )


@pytest.mark.usefixtures("float32")
class TestFloat32:
    def test_scaling_every_disturbance_changes_nothing(self):
        cost = lambda scale: (
            float(jc.simulate(problems.task(scale), problems.controller(), steps=3000, key=0).cost.sum()) / scale**2
        )
        assert_allclose([cost(1e-6), cost(1e6)], cost(1.0), rtol=1e-3)
        assert not jc.simulate(problems.task(0.0), problems.controller(), steps=3000, key=0).cost.any()

    @pytest.mark.slow
    @pytest.mark.optimised
    def test_a_million_steps_of_a_sinusoid_match_float64(self):
        def total():
            task = jc.Task(problems.plant(), problems.cost(), jc.Sinusoid(30))
            run = jc.simulate(task, problems.controller(memory=10), steps=10**6, save=(), every=1000)
            return np.asarray(run.cost, float).sum()

        single = total()
        with jax.enable_x64(True):
            assert_allclose(single, total(), rtol=1e-3)

    def test_a_failed_projection_is_reported(self):
        controller = problems.controller(radius=1e-6, step_size=1e4, regularizer=1e-3)
        with pytest.raises(jc.RunError, match="projection failed to converge at step"):
            jc.simulate(problems.task(), controller, steps=64, key=0)

    def test_an_output_lost_in_round_off_asks_for_float64(self):
        plant = jc.LinearSystem(0.5 * np.eye(2), [1.0, 0.0], [1.0, -1.0])
        task = jc.Task(plant, problems.cost(), jc.Constant(1e6) + jc.Gaussian(0.1))
        with pytest.raises(jc.RunError, match="needs float64"):
            jc.simulate(task, jc.static_feedback(0.0), steps=100, key=0)


def test_the_compilers_options_change_no_result_and_stay_out_of_a_users_jit():
    jax.config.update("jax_disable_most_optimizations", False)
    task, controller = problems.task(), problems.controller(memory=2, radius=1.0)
    run = jc.simulate(task, controller, steps=70, key=0)
    assert run.projected.any()
    assert_allclose(jax.jit(lambda: jc.simulate(task, controller, steps=70, key=0).u)(), run.u, atol=1e-8)


@pytest.mark.lenient
def test_jit_takes_static_arguments_and_composes_with_other_transformations():
    jax.config.update("jax_disable_most_optimizations", False)
    power = jc.jit(lambda x, copies: jnp.full(copies, x).prod(), static_argnames="copies")
    assert power(2.0, 3) == jax.jit(lambda x: power(x, copies=3))(2.0) == 8
    assert jax.grad(power)(2.0, 3) == power.lower(12.0, copies=1).compile()(12.0) == 12
    with pytest.raises(ValueError, match="function must be"):
        jc.jit(3.0)


def test_a_plant_too_large_to_lift_by_whole_pages_equals_stepping():
    plant = jc.LinearSystem(*oracles.random_plant(np.random.default_rng(0), 40, 5, 1, 0.9))
    task = jc.Task(plant, problems.cost(), jc.Gaussian(1.0), jc.Gaussian(0.1))
    controller = jc.drc_ons(plant, task.cost, memory=2)
    run = jc.simulate(task, controller, steps=96, key=0)
    assert_allclose(run.u, problems.by_hand(task, controller, run)[0], atol=1e-8)


def test_act_and_update_are_pytrees_that_cross_jit():
    controller, y = problems.controller(), np.ones(1)

    def step(act, update, state):
        u, state = act(state, y)
        return update(state, u, problems.cost())[0]

    eager = compiled = controller.init()
    for _ in range(5):
        eager = step(controller.act, controller.update, eager)
        compiled = jax.jit(step)(controller.act, controller.update, compiled)
    assert eager.params.any()
    assert_allclose(compiled.params, eager.params)


class TestResuming:
    @pytest.mark.slow
    def test_a_frozen_controller_plays_its_own_filter(self):
        task, controller = problems.task(), problems.controller()
        start = jc.simulate(task, controller, steps=64, key=0).final
        for size in (0.0, 0.3):
            frozen = controller.frozen(np.full(controller.shape, size))
            run = jc.simulate(task, frozen, steps=64, start=start)
            fresh = jc.simulate(task, frozen, steps=128, key=0)
            start_again = jc.simulate(task, controller.frozen(np.ones(controller.shape)), steps=64, key=0).final
            again = jc.simulate(task, frozen, steps=64, start=start_again)
            for resumed in (run, again):  # The first part's effect has died away.
                assert_allclose(resumed.u[-5:], fresh.u[-5:], atol=1e-6)
                assert (resumed.params == size).all()

    @pytest.mark.parametrize("other", [dict(memory=3), dict(back_off=False), dict(nominal=jc.static_feedback(0.0))])
    @pytest.mark.slow
    def test_another_controllers_state_is_refused(self, other):
        start = jc.simulate(problems.task(), problems.controller(), steps=64, key=0).final
        with pytest.raises(ValueError, match="start holds the state of another"):
            jc.simulate(problems.task(), problems.controller(**other), steps=9, start=start)

    @pytest.mark.slow
    def test_a_recording_that_ends_is_a_fault_where_it_cannot_be_refused(self):
        cost = jc.VaryingQuadratic(np.ones(50), 1.0)
        task, controller = (jc.Task(problems.plant(), cost, jc.Replay(np.ones((45, 2)))), problems.controller())
        start = jc.simulate(task, controller.nominal, steps=40).final
        status = jax.jit(lambda start: jc.simulate(task, controller.nominal, steps=9, start=start).status)(start)
        assert (status.fault, status.step) == (jc.Fault.OUT_OF_DATA, 45)
        late = controller.inform(controller.init(), jc.Context(jnp.int32(50), jnp.zeros(1)))
        assert controller.update(late, np.zeros(1), cost)[1].fault == jc.Fault.OUT_OF_DATA


class TestSubclasses:
    def test_a_plant_keeps_its_own_dynamics(self):
        class Clipped(jc.LinearSystem):
            def advance(self, x, u):
                return jnp.clip(super().advance(x, u), -0.1, 0.1)

        task = jc.Task(Clipped(0.5, 1.0), problems.cost(), jc.Constant(1.0))
        for controller in (jc.static_feedback(0.0), jc.drc_ons(task.plant, task.cost, memory=1)):
            run = jc.simulate(task, controller, steps=64)
            assert_allclose(run.y[1:], np.clip(0.5 * run.y + run.u, -0.1, 0.1)[:-1] + 1)
        with pytest.raises(ValueError, match="needs a linear plant"):
            jc.best_in_hindsight(task, controller, run)

    def test_a_controller_keeps_its_own_steps(self):
        class Relay(jc.LinearController):
            def act(self, state, y):
                u, state = super().act(state, y)
                return jnp.sign(u), state

        relay = Relay(np.zeros((0, 0)), None, None, -1.0)
        run = jc.simulate(problems.task(), relay, steps=64, key=0)
        assert (run.u == -np.sign(run.y)).all()
        assert jc.Live(relay, problems.cost()).act([0.3]) == -1
        with pytest.raises(ValueError, match="overrides"):
            problems.controller(nominal=relay)

    @pytest.mark.parametrize("base", [jc.SemiONS, jc.GradientDescent])
    @pytest.mark.slow
    def test_a_learner_keeps_its_own_update(self, base):
        class Stubborn(base):
            def update(self, state, params, loss, domain):
                return params, *super().update(state, params, loss, domain)[1:]

        controller = jc.drc(problems.plant(), problems.cost(), Stubborn(), memory=1)
        assert not jc.simulate(problems.task(), controller, steps=64, key=0).params.any()


def test_a_pair_of_limits_has_one_meaning_or_is_refused():
    plant = jc.LinearSystem(0.5 * np.eye(2), np.eye(2))
    limits = lambda given: jc.Task(plant, problems.cost(), input_limits=given).input_limits.tolist()
    assert limits((0, 5)) == limits(np.array([[0, 0], [5, 5]])) == [[0, 0], [5, 5]]
    assert limits([-1, 5]) == limits(np.array([-1, 5])) == [[-1, -1], [5, 5]]
    for ambiguous in ([0, 5], np.array([1.0, 5.0])):
        with pytest.raises(ValueError, match="pass a tuple"):
            limits(ambiguous)
