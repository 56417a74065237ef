import numpy as np
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

A, B, C = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([[0.0], [1.0]]), np.array([[1.0, 0.0]])


def drive(live, x, times, actuator=lambda u: u):
    inputs = []
    for t in times:
        inputs.append(actuator(live.act(C @ x)))
        live.update(inputs[-1])
        x = A @ x + B @ inputs[-1] + np.sin(2 * np.pi * t / 30)
    return x, np.array(inputs)


def test_limits_and_the_applied_input_give_what_simulate_gives():
    task = jc.Task(problems.plant(), problems.cost(), jc.Sinusoid(30), input_limits=(-1.0, 1.5))
    live = jc.Live(problems.controller(), task.cost, input_limits=(-1.0, np.inf))
    inputs = drive(live, np.zeros(2), range(200), lambda u: np.minimum(u, 1.5))[1]
    assert (inputs.min(), inputs.max()) == (-1.0, 1.5)
    assert_allclose(inputs, jc.simulate(task, problems.controller(), steps=200).u, atol=1e-8)


@pytest.mark.usefixtures("float32")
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
    with pytest.raises(ValueError, match="another controller's state"):
        other.load(tmp_path / "state")
    (tmp_path / "cut").write_bytes((tmp_path / "state").read_bytes()[:-50])
    with pytest.raises(ValueError, match="damaged"):
        first.load(tmp_path / "cut")
    np.savez(tmp_path / "later.npz", jaxctrl_format=2)
    with pytest.raises(ValueError, match="format 2"):
        first.load(tmp_path / "later.npz")


def test_a_state_in_the_first_format_continues():
    live, fresh = (jc.Live(problems.controller(), problems.cost()) for _ in range(2))
    live.load(problems.HERE / "stored" / "live-format-1.npz")
    x = drive(fresh, np.zeros(2), range(100))[0]
    assert live.steps == 100
    assert_allclose(drive(live, x, range(100, 150))[1], drive(fresh, x, range(100, 150))[1], atol=1e-7)


def test_an_exploring_controller_saves_its_random_stream_too(tmp_path):
    controller = jc.drc_ons_unknown(jc.static_feedback(0.0), problems.cost(), steps=1000, memory=2)
    live = jc.Live(controller, problems.cost(), key=3)
    x = drive(live, np.zeros(2), range(300))[0]
    live.save(tmp_path / "state")
    first = drive(live, x, range(300, 600))[1]
    live.load(tmp_path / "state")
    assert (drive(live, x, range(300, 600))[1] == first).all() and first.any()
