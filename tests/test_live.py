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
@pytest.mark.unoptimised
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
@pytest.mark.unoptimised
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
