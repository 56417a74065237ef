import jax
import numpy as np
import problems
import pytest
from numpy.testing import assert_allclose
from study import A, B, C, drive, explorer

import jaxctrl as jc


def test_limits_and_the_applied_input_give_what_simulate_gives():
    task = jc.Task(problems.plant(), problems.cost(), jc.Sinusoid(30), input_limits=(-1.0, 1.5))
    live = jc.Live(problems.controller(), task.cost, input_limits=(-1.0, np.inf), listen=0)
    inputs = drive(live, np.zeros(2), range(200), lambda u: np.minimum(u, 1.5))[1]
    assert (inputs.min(), inputs.max()) == (-1.0, 1.5)
    assert_allclose(inputs, jc.simulate(task, problems.controller(), steps=200).u, atol=1e-8)


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
def test_it_survives_bad_input_and_continues_exactly_from_a_file(tmp_path):
    first, second = (jc.Live(problems.controller(), problems.cost()) for _ in range(2))
    x = drive(first, np.zeros(2), range(100))[0]
    u = first.act(C @ x)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    with pytest.raises(ValueError, match="u_applied must be finite"):
        second.update(np.nan)
    for live in (first, second):
        live.update()
    for bad in (np.nan, np.inf, [1.0, 2.0], 1e300):
        with pytest.raises(ValueError, match="the measurement y"):
            second.act(bad)
    second.act(1e30)
    with pytest.raises(jc.RunError):
        second.update()
    x = A @ x + B @ u
    assert (drive(first, x, range(101, 300))[1] == drive(second, x, range(101, 300))[1]).all()

    other = jc.Live(problems.controller(memory=3), problems.cost())
    with pytest.raises(ValueError, match="another controller's state: its memory is 4, but should be 3"):
        other.load(tmp_path / "state")
    (tmp_path / "cut").write_bytes((tmp_path / "state").read_bytes()[:-50])
    with pytest.raises(ValueError, match="damaged"):
        first.load(tmp_path / "cut")
    np.savez(tmp_path / "later.npz", jaxctrl_format=3)
    with pytest.raises(ValueError, match="format 3"):
        first.load(tmp_path / "later.npz")


@pytest.mark.slow
def test_another_plants_state_is_refused_and_nothing_is_lost(tmp_path):
    live = jc.Live(problems.controller(), problems.cost())
    drive(live, np.zeros(2), range(10))
    before = live.state
    other = jc.drc_ons(jc.LinearSystem(A, -B, C), problems.cost(), memory=4)
    jc.Live(other, problems.cost()).save(tmp_path / "state")
    with pytest.raises(ValueError, match=r"its model\.B"):
        live.load(tmp_path / "state")
    assert live.steps == 10 and jax.tree.all(jax.tree.map(np.array_equal, live.state, before))


@pytest.mark.slow
def test_an_exploring_controller_saves_its_random_stream_too(tmp_path):
    live = explorer(jax.random.key(3, impl="rbg"))
    x = drive(live, np.zeros(2), range(300))[0]
    live.save(tmp_path / "state")
    first = drive(live, x, range(300, 600))[1]
    second = explorer(key=0)
    second.load(tmp_path / "state")
    assert (drive(second, x, range(300, 600))[1] == first).all() and first.any()


def test_step_is_update_and_then_act():
    one_call, two_calls = (jc.Live(jc.lqg(problems.plant(), problems.cost()), problems.cost()) for _ in range(2))
    with pytest.raises(RuntimeError, match="no step is unfinished"):
        one_call.step(0.0, u_applied=1.0)
    applied = None
    for t in range(6):
        assert one_call.step(np.cos(t), applied) == two_calls.act([np.cos(t)])
        for bad in (dict(y=np.nan), dict(y=[1.0, 2.0]), dict(y=0.0, u_applied=np.inf)):
            with pytest.raises(ValueError):
                one_call.step(**bad)
        applied = 0.3 if t % 2 else None
        two_calls.update(applied)
    assert (one_call.steps, two_calls.steps) == (5, 6)


def large_and_held(update_every):
    plant = jc.LinearSystem.from_impulse_response(0.8 ** np.arange(30) / 3, delay=2)
    controller = jc.drc_ons(plant, problems.cost(), memory=170, update_every=update_every, listen=40)
    # The loud spell restarts the learner in the middle of a block, and once over has it renewed.
    loudness = np.where(abs(np.arange(4000) - 700) < 150, 1e3, 1.0)
    noise = np.sin(0.2 * np.arange(4000)) + 0.1 * np.random.default_rng(0).normal(size=4000)
    return jc.Task(plant, problems.cost(), sensor=jc.Replay((loudness * noise)[:, None])), controller


@pytest.mark.slow
@pytest.mark.parametrize("update_every", ["auto", 75])
@pytest.mark.optimised
def test_learning_in_the_background_gives_what_simulate_gives(update_every, tmp_path):
    task, controller = large_and_held(update_every)
    run = jc.simulate(task, controller, steps=4000)
    assert run.final.controller.monitor.memory.renewals > 0 and run.cost[-500:].mean() < 0.1
    watched, unwatched = (jc.Live(controller, task.cost) for _ in range(2))
    inputs, applied = [], None
    for t, (y, u) in enumerate(zip(np.asarray(run.y), np.asarray(run.u), strict=True)):
        inputs.append(watched.step(y, applied))
        assert unwatched.step(y, applied) == inputs[-1]
        applied = u
        if t % 333 == 0:
            assert watched.state.core.t == t
        if t in (110, 1500, 1920):
            watched.save(tmp_path / "state")
            unwatched.load(tmp_path / "state")
    assert_allclose(inputs, run.u, rtol=1e-5, atol=1e-6)
    watched.update(applied)
    assert_allclose(watched.state.core.learner.iterate, run.final.controller.core.learner.iterate, atol=1e-7)


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
def test_a_fault_in_the_background_is_reported_once_and_learning_begins_anew():
    class Failing(jc.GradientDescent):
        def update(self, state, params, loss, domain):
            params, state, info = super().update(state, params, loss, domain)
            return jax.numpy.where(loss.time == 70, np.nan, params), state, info

    live = jc.Live(jc.drc(problems.plant(), problems.cost(), Failing(), memory=170, update_every=32), problems.cost())
    x, faults = np.zeros(2), []
    for t in range(400):
        try:
            u = live.step(C @ x)
        except jc.RunError as error:
            faults.append(error.step)
            u = live.step(C @ x)
        x = A @ x + B @ u + np.sin(0.2 * t)
    assert faults == [127] and np.isfinite(x).all() and live.state.params.any()


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
@pytest.mark.parametrize("update_every", [1, 32])
def test_no_wild_sample_jams_the_loop(update_every, tmp_path):
    cost = problems.cost()
    live = jc.Live(jc.drc_ons(jc.LinearSystem(0.8, 1.0), cost, update_every=update_every), cost, input_limits=3.0)
    live.save(tmp_path / "fresh")
    for wild in (1e16, 1e18, 1.5e19, 1e30):
        live.load(tmp_path / "fresh")
        y, dropped = 0.0, []
        for t in range(2000):
            u = live.act(wild if t == 500 else y)
            y = 0.8 * y + u.item() + np.sin(0.2 * t)
            try:
                live.update()
            except jc.RunError:
                dropped.append(t)
        assert dropped == [500] * (wild > 2e16)


def test_a_state_may_mark_empty_slots_with_nan():
    class Averaging(jc.Controller):
        def init(self, key=None):
            return jax.numpy.full(3, np.nan)

        def act(self, state, y):
            state = jax.numpy.concatenate([y, state[:-1]])
            return -jax.numpy.nanmean(state)[None], state

        def update(self, state, u_applied, cost):
            return state, None

    live = jc.Live(Averaging(), problems.cost())
    assert [live.step(y).item() for y in (1.0, 3.0, 5.0, 7.0)] == [-1, -2, -3, -5]
