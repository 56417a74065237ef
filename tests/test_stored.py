"""Every file in tests/stored, of every format, opens whole and continues as if the work had never
stopped.
"""

import shutil

import chex
import jax
import numpy as np
import problems
import pytest
import study
import xarray as xr
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.core._files import FORMAT

STORED = problems.HERE / "stored"
FORMATS = range(1, FORMAT + 1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def swept():
    return study.swept(batch_size=3)


@pytest.mark.parametrize("number", FORMATS)
def test_results(number):
    path = STORED / f"results-format-{number}.nc"
    results = jc.load_results(path)
    xr.testing.assert_equal(results, xr.load_dataset(path))
    assert results.attrs["jaxctrl_format"] == number
    assert_allclose((results.cost.values * np.diff(results.time, prepend=0)[None, None]).sum(-1), results.total_cost)
    if number == 1:
        assert [results[name].attrs["jaxctrl_role"] for name in ("fault", "fault_step")] == ["fault", "fault_step"]
    else:
        run = jc.simulate(problems.task(), problems.controller(memory=2), steps=64, key=4)
        assert_allclose(results.cost[0, 4], run.cost, rtol=1e-6, atol=1e-6)


def as_stored(number):
    """Format 1's guard never acted in the stored runs, where today's may."""
    return dict(back_off=False) if number == 1 else {}


@pytest.mark.parametrize(
    ("kind", "number"),
    problems.quick_only(
        [(kind, number) for kind in study.LIVE for number in FORMATS if (kind, number) != ("held", 1)],
        lambda case: case[0] == "live",
        unpacked=True,
    ),
)
def test_live_states(kind, number):
    build, steps = study.LIVE[kind]
    unbroken = build(**as_stored(number)) if kind == "live" else build()
    x = study.drive(unbroken, np.zeros(2), range(steps))[0]
    expected = study.drive(unbroken, x, range(steps, 2 * steps))[1]
    live = build() if number == 1 else unbroken
    live.load(STORED / f"{kind}-format-{number}.npz")
    assert live.steps == steps
    assert_allclose(study.drive(live, x, range(steps, 2 * steps))[1], expected, atol=1e-6)


@pytest.mark.slow
def test_every_kind_of_controllers_state():
    controllers = problems.one_of_each()
    like = {name: controller.init() for name, controller in controllers.items()}
    for number in FORMATS:
        found = jc.load_state(STORED / f"each-kind-format-{number}.npz", like)
        for name, controller in controllers.items():
            if number == 1 and isinstance(controller, jc.DRC):
                chex.assert_trees_all_close(found[name].core, problems.stepped(controller.core), atol=1e-9)
            else:
                chex.assert_trees_all_close(found[name], problems.stepped(controller), atol=1e-9)


def check_continues(path, number, tolerance):
    task, controller = problems.task(), problems.controller()
    like = jc.simulate(task, controller, steps=100, key=1).final
    stored = jc.load_state(path, like, controller=controller)
    expected = jc.simulate(task, problems.controller(**as_stored(number)), steps=200, key=0).u[100:]
    assert stored.t == 100
    assert_allclose(jc.simulate(task, controller, steps=100, start=stored).u, expected, atol=tolerance)


@pytest.mark.parametrize("number", FORMATS)
def test_a_runs_final_state(number):
    check_continues(STORED / f"run-format-{number}.npz", number, 1e-6)


@pytest.mark.parametrize("number", FORMATS)
def test_an_unfinished_sweep(number, swept, tmp_path):
    folder = shutil.copytree(STORED / f"sweep-format-{number}", tmp_path / "sweep")
    before = contents(folder)
    found = jc.load_sweep(folder, **(study.AXES if number == 1 else {}))
    assert np.flatnonzero(found.finished).tolist() == study.STORED_POINTS
    xr.testing.assert_allclose(found.total_cost, swept.total_cost.where(found.finished), rtol=1e-7)
    assert found.fault.attrs["jaxctrl_role"] == "fault"

    xr.testing.assert_allclose(study.swept(folder=folder, batch_size=3), swept, rtol=1e-7)
    assert before.items() < contents(folder).items() and len(list(folder.glob("batch-*"))) == 7
    assert jc.load_sweep(folder).finished.all()


def test_a_sweep_in_format_1_refuses_another_experiment(swept, tmp_path):
    def recorded(gain, seed):
        """The stored experiment's numbers from a table, which compiles at once."""
        row = jax.numpy.round(-10 * gain).astype(int)
        return {"total_cost": jax.numpy.asarray(swept.total_cost.values.tolist())[row, seed], "": jc.Status.fine()}

    folder = shutil.copytree(STORED / "sweep-format-1", tmp_path / "sweep")
    before = contents(folder)
    refused = {
        "total_cost at gain=-0.1, seed=3": (recorded, dict(gain=[0.0, -0.1, -0.2], seed=6)),
        "total_cost at gain=-0.2, seed=2": (recorded, dict(gain=[0.0, -0.2, -0.1], seed=7)),
        "only 14 points": (recorded, dict(gain=[0.0, -0.1], seed=7)),
        "its outputs": (lambda gain, seed: gain, study.AXES),
    }
    for message, (fn, axes) in refused.items():
        with pytest.raises(ValueError, match=message):
            jc.sweep(fn, folder=folder, **axes)
    with jax.enable_x64(False), pytest.raises(ValueError, match="is float64, not float32"):
        jc.sweep(recorded, folder=folder, **study.AXES)
    with pytest.raises(ValueError, match="pass the axes"):
        jc.load_sweep(folder)
    with pytest.raises(ValueError, match="does not fit these axes"):
        jc.load_sweep(folder, gain=[0.0], seed=7)
    assert contents(folder) == before

    jc.save_results(swept, folder / "results.nc")
    with pytest.raises(ValueError, match=r"results\.nc has other axes"):
        jc.sweep(recorded, folder=folder, gain=[0.0, -0.1, -0.2, 0.0], seed=7)
    xr.testing.assert_allclose(jc.sweep(recorded, folder=folder, **study.AXES), swept)


@pytest.mark.slow
@pytest.mark.parametrize("number", FORMATS)
def test_a_float32_run_continues_with_or_without_a_stored_audit(number, float32):
    check_continues(STORED / f"run-float32-format-{number}.npz", number, 1e-3)
