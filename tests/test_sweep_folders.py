"""A sweep's folder: who may resume it, across upgrades too, and what can be read from it."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl.experiments._resume import SAMPLE, spread_sample

X = np.arange(1.0, 9.0)


def double(x):
    return 2 * x


def rewritten(x):
    """What an upgrade does to a function: another program, and the same numbers within rounding."""
    return (x + x) * (1 + 1e-13)


def differs_late(x):
    return jnp.where(x > 4, 0, 2 * x)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(folder, keep):
    """Leave the batches whose first point `keep` accepts."""
    (folder / "results.nc").unlink()
    for path in folder.glob("batch-*"):
        with np.load(path) as batch:
            first = batch["points"][0]
        if not keep(first):
            path.unlink()


def assert_refused(folder, message, fn, **axes):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        jc.sweep(fn, folder=folder, batch_size=2, **axes)
    assert contents(folder) == before


@pytest.fixture
def half(tmp_path):
    jc.sweep(double, x=X, folder=tmp_path / "half", batch_size=2)
    interrupt(tmp_path / "half", lambda point: point < 4)
    return tmp_path / "half"


@pytest.fixture
def upgrade(monkeypatch):
    return lambda version="99": monkeypatch.setattr(jax, "__version__", version)


def test_the_same_versions_allow_only_the_same_program(half):
    assert_refused(half, "its function", differs_late, x=X)
    assert_refused(half, "its function", rewritten, x=X)


def test_an_upgrade_resumes_what_agrees_and_keeps_the_stored_points(half, upgrade):
    upgrade()
    assert_refused(half, r"value at x=1.0 is 2.0, but fn now gives 2.00001", lambda x: 2.00001 * x, x=X)
    assert_refused(half, "its axes", double, x=np.append(X[:-1], 9))
    assert_refused(half, "its outputs", lambda x: {"other": 2 * x}, x=X)
    with jax.enable_x64(False):
        assert_refused(half, "precision", double, x=X)
    results = jc.sweep(rewritten, x=X, folder=half, batch_size=2)
    assert_array_equal(results.value[:4], 2 * X[:4])
    assert_allclose(results.value[4:], 2 * X[4:])
    assert len(list(half.glob("batch-*"))) == 4


def test_only_one_experiment_adopts_a_folder(half, upgrade):
    upgrade()
    jc.sweep(rewritten, x=X, folder=half, batch_size=2)
    interrupt(half, lambda point: point < 4)
    assert_refused(half, "its function", differs_late, x=X)


def test_another_programs_batches_are_checked_on_every_resume(half, upgrade, monkeypatch):
    upgrade()
    jc.sweep(differs_late, x=X, folder=half, batch_size=2)
    interrupt(half, lambda point: point < 6)
    monkeypatch.undo()
    assert_refused(half, "value at x=5.0", double, x=X)


def test_finished_results_are_not_replaced_by_another_experiments(half, upgrade):
    jc.sweep(double, x=X, folder=half, batch_size=2)
    for path in half.glob("batch-*"):
        path.unlink()
    upgrade()
    assert_refused(half, "value at x=5.0", differs_late, x=X)


def test_faults_and_infinities_must_be_equal(tmp_path, upgrade):
    def outcome(limit, fault):
        return lambda x: {"cost": jnp.where(x > limit, jnp.nan, x), "run": jc.Status(jnp.int32(fault), jnp.int32(3))}

    jc.sweep(outcome(4, 1), x=X, folder=tmp_path)
    upgrade()
    assert_refused(tmp_path, "cost at x=5.0 is inf", outcome(5, 1), x=X)
    assert_refused(tmp_path, "run_fault", outcome(4, 2), x=X)
    assert jc.sweep(outcome(4.5, 1), x=X, folder=tmp_path).failed.all()


def test_checking_computes_a_bounded_sample(tmp_path, upgrade):
    seen = set()

    def watched(a, b):
        jax.debug.callback(lambda a, b: seen.add((int(a), int(b))), a, b)
        return a * b

    axes = dict(a=range(30), b=range(40))
    jc.sweep(lambda a, b: a * b, folder=tmp_path, **axes)
    upgrade()
    jc.sweep(watched, folder=tmp_path, **axes)
    assert len(seen) == SAMPLE
    assert {a for a, _ in seen} == set(range(30)) and {b for _, b in seen} == set(range(40))


def test_the_sample_reaches_rare_values_and_both_ends_of_a_long_axis():
    points = np.append(np.arange(100_000), 250_000)
    short, long = np.unravel_index(spread_sample(points, (3, 100_000)), (3, 100_000))
    assert len(short) == SAMPLE and set(short) == {0, 2}
    assert long.min() < 2000 and np.diff(np.sort(long)).max() < 4000 and long.max() > 96_000


@pytest.mark.parametrize("upgraded", [False, True])
def test_of_two_racing_experiments_one_wins(half, upgrade, upgraded):
    if upgraded:
        upgrade()
    for trial in range(4):
        folder = half.with_name(str(trial))
        if upgraded:
            shutil.copytree(half, folder)
        together = threading.Barrier(2)

        def start(fn, folder=folder, together=together):
            together.wait()
            with contextlib.suppress(ValueError):
                return jc.sweep(fn, x=X, folder=folder, batch_size=2)

        with ThreadPoolExecutor(2) as pool:
            winners = [found for found in pool.map(start, [rewritten, differs_late]) if found is not None]
        assert len(winners) == 1
        (folder / "results.nc").unlink()
        xr.testing.assert_equal(jc.load_sweep(folder).value, winners[0].value)


def test_unfinished_points_never_look_like_results(tmp_path):
    def fn(kind, seed):
        return {"finished": seed + len(kind), "pair": jnp.array([1.0, jnp.nan]) * seed, "run": jc.Status.fine()}

    whole = jc.sweep(fn, kind=["a", "bb"], seed=4, folder=tmp_path, batch_size=2)
    xr.testing.assert_identical(jc.load_sweep(tmp_path).drop_vars("finished_"), whole)
    interrupt(tmp_path, lambda point: point != 2)
    before = contents(tmp_path)
    found = jc.load_sweep(tmp_path)
    assert contents(tmp_path) == before
    assert found.finished_.values.tolist() == [[True, True, False, False], [True] * 4]
    assert found.finished_.attrs == {"jaxctrl_role": "finished"} and found.run_fault.attrs["jaxctrl_role"] == "fault"
    for name in ("finished", "pair", "run_fault", "run_fault_step"):
        xr.testing.assert_equal(found[name], whole[name].where(found.finished_))
    with pytest.raises(ValueError, match="axes differ"):
        jc.load_sweep(tmp_path, kind=["a", "bb"], seed=5)
    with pytest.raises(ValueError, match="load_sweep"):
        jc.load_results(tmp_path)
    with pytest.raises(ValueError, match="holds no sweep"):
        jc.load_sweep(tmp_path / "absent")


def test_every_batch_says_whose_it_is(half, tmp_path):
    first, second = sorted(half.glob("batch-*"))
    with np.load(first) as batch:
        record = json.loads(batch["record"].item())
    assert record == {
        name: value for name, value in json.loads((half / "sweep.json").read_text()).items() if value != {}
    }
    assert (
        record["axes"] == [dict(name="x", size=8, values=X.tolist())] and record["versions"]["jax"] == jax.__version__
    )

    jc.sweep(differs_late, x=X, folder=tmp_path / "other")
    stray = shutil.copy(next((tmp_path / "other").glob("batch-*")), half / "batch-stray.npz")
    assert_refused(half, "its function", double, x=X)
    with pytest.raises(ValueError, match="mixes experiments"):
        jc.load_sweep(half)

    stray.unlink()
    (half / "sweep.json").unlink()
    second.write_bytes(second.read_bytes()[:-50])
    with pytest.warns(UserWarning, match="damaged"):
        found = jc.load_sweep(half)
    assert found.finished.sum() == 2 and (found.value == 2 * found.x).sum() == 2


@pytest.mark.parametrize("x", [range(5, 9000, 3), np.geomspace(1, 2, 3000)], ids=["even", "irregular"])
def test_batches_stay_small_on_a_long_axis(tmp_path, x):
    whole = jc.sweep(double, x=x, folder=tmp_path, batch_size=500)
    interrupt(tmp_path, lambda point: True)
    assert max(path.stat().st_size for path in tmp_path.glob("batch-*")) < 12_000
    xr.testing.assert_equal(jc.load_sweep(tmp_path).value, whole.value)


UNSTORABLE = {
    "name 'cost/step'": (lambda x: {"cost/step": x}, dict(x=X)),
    r"name 'a\\x00b'": (lambda x: {"a\0b": x}, dict(x=X)),
    r"name '\.'": (lambda x: {".": x}, dict(x=X)),
    "name 'm/s'": (lambda **point: point["m/s"], {"m/s": X}),
    "labels of 'x'": (double, dict(x={"fine": 1.0, "a\0b": 2.0})),
}


@pytest.mark.parametrize("message", UNSTORABLE)
def test_what_cannot_be_stored_is_refused_before_any_work(message, tmp_path):
    fn, axes = UNSTORABLE[message]
    assert_refused(tmp_path, message, fn, **axes)
    results = jc.sweep(fn, **axes)
    with pytest.raises(ValueError, match=message):
        jc.save_results(results, tmp_path / "results.nc")
    assert not contents(tmp_path)


def test_odd_names_and_dtypes_come_back(tmp_path):
    dtypes = ["bfloat16", "float16", "float8_e4m3fn", "int4", "uint8", "bool", "complex64"]

    def fn(x, label):
        return {"x.npy": x, "π r²": 3 * x, "π r².npy": 4 * x, "none": jnp.zeros(0), "points": x} | {
            name: x.astype(name) for name in dtypes
        }

    axes = dict(x=np.float16([1, 2]), label=["", "a/b"])
    whole = jc.sweep(fn, folder=tmp_path, **axes)
    assert all((whole[name] == np.minimum(whole.x, 1 if name == "bool" else 2)).all() for name in dtypes)
    xr.testing.assert_equal(jc.load_results(tmp_path / "results.nc"), whole)
    interrupt(tmp_path, lambda point: True)
    xr.testing.assert_equal(jc.load_sweep(tmp_path).drop_vars("finished"), whole)
    xr.testing.assert_equal(jc.sweep(fn, folder=tmp_path, **axes), whole)
