import json
import os
import shutil
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import problems
import pytest
import study
import xarray as xr
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.experiments._batches import run_batches


def test_a_sweep_equals_a_loop_and_traces_once_per_shape():
    traces = []

    def run(plant, gain, seed):
        traces.append(plant.dx)
        return jc.simulate(jc.Task(plant, problems.cost(), jc.Gaussian()), jc.static_feedback(gain), steps=64, key=seed)

    plants = {"slow": jc.LinearSystem(0.9, 1.0), "second order": problems.plant(), "fast": jc.LinearSystem(0.1, 1.0)}
    results = jc.sweep(run, plant=plants, gain=[0.0, -0.1, 9.0], seed=[5, 2], batch_size=5)
    assert sorted(traces) == [1, 2]
    for name, plant in plants.items():
        assert_allclose(results.total_cost.sel(plant=name, gain=-0.1, seed=2), run(plant, -0.1, 2).cost.sum())
    assert (results.failed == (results.gain == 9)).all() and jc.summary(results).failed.sum() == 6
    assert np.isposinf(results.total_cost.mean("seed").sel(gain=9.0)).all()
    ax = jc.plot_sweep(results, "gain", "plant")
    assert_allclose(ax.images[0].get_array()[:, :2], results.total_cost.mean("seed")[:, :2])
    assert [text.get_text() for text in ax.texts] == ["2 failed"] * 3
    plt.close("all")


@pytest.mark.lenient
def test_sizes_strings_arrays_and_keys_are_axes_too():
    def fn(size, power, kind, vector, key):
        total = getattr(jnp, kind)(jnp.arange(size)) ** power
        return {"total": total, "noisy": vector + jax.random.normal(key)}

    keys = jax.random.split(jax.random.key(0), 2)
    results = jc.sweep(fn, size=range(2, 5), power=[1, 2], kind=["sum", "max"], vector=np.eye(2), key=keys)
    assert results.total.sel(size=4, power=2)[:, 0, 0].values.tolist() == [36, 9]
    assert_allclose(results.noisy[0, 0, 0, 1, 1], np.array([0, 1]) + jax.random.normal(keys[1]))


@pytest.mark.timeout(120)
def test_a_function_that_calls_lapack_does_not_deadlock():
    def fn(seed):
        matrices = jnp.sin(jax.random.normal(jax.random.key(seed), (2, 64, 64)))
        return jnp.linalg.qr(matrices[0])[0].std() + jnp.linalg.qr(matrices[1])[0].std()

    assert_allclose(jc.sweep(fn, seed=512).value, 2 / 8, rtol=1e-2)


def test_a_folder_refuses_another_experiment(tmp_path):
    scaled = lambda weights: lambda x: x * weights.sum()
    first = jc.sweep(scaled(jnp.ones(3000)), x=[1.0, 2.0], folder=tmp_path / "sweep")
    xr.testing.assert_equal(jc.sweep(scaled(jnp.ones(3000)), x=[1.0, 2.0], folder=tmp_path / "sweep"), first)
    for fn, x in ((scaled(jnp.ones(3000).at[1500].set(2)), [1.0, 2.0]), (scaled(jnp.ones(3000)), [1.0, 3.0])):
        with pytest.raises(ValueError, match="different experiment"):
            jc.sweep(fn, x=x, folder=tmp_path / "sweep")
    with pytest.raises(ValueError, match="other files"):
        jc.sweep(lambda x: x, x=[1.0], folder=tmp_path)
    xr.testing.assert_equal(jc.load_results(tmp_path / "sweep" / "results.nc"), first)


def test_progress_shows_the_time_left(capsys):
    jc.sweep(lambda x: x, x=np.arange(10.0), progress=True)
    assert "100%" in (shown := capsys.readouterr().err) and "<00:00" in shown


@pytest.mark.parametrize(
    ("setting", "value"), [(jax.default_prng_impl, "rbg"), (jax.threefry_partitionable, False)], ids=["rbg", "threefry"]
)
def test_a_sweep_draws_the_callers_random_numbers(setting, value):
    def fn(seed):
        return jax.random.key_data(jax.random.split(jax.random.key(seed)))

    with setting(value):
        assert (jc.sweep(fn, seed=4, batch_size=1).value == np.stack([fn(seed) for seed in range(4)])).all()


def test_workers_have_the_callers_settings():
    def settings():
        return dict(jax.config.values), jax.sharding.get_mesh()

    def work(batch, tick):
        seen.append(settings())
        return {}

    seen = []
    with (
        jax.default_matmul_precision("bfloat16"),
        jax.numpy_rank_promotion("warn"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.default_device(jax.devices()[0]),
        jax.transfer_guard_device_to_host("log"),
        jax.set_mesh(jax.make_mesh((1,), ("x",))),
    ):
        run_batches(work, np.arange(2), 1, lambda _: None, lambda *_: None)
        assert seen == [settings()] * 2


def start(*arguments, **environment):
    command = [sys.executable, problems.HERE / "study.py", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment)


@pytest.mark.slow
def test_a_killed_sweep_resumes(tmp_path):
    process = start("stall", tmp_path)
    try:
        while len(list(tmp_path.glob("batch-*"))) < 3:
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()
    kept = set(tmp_path.glob("batch-*"))
    (tmp_path / ".half-written.partial").write_bytes(b"PK")
    assert not (tmp_path / "results.nc").exists() and start("resume", tmp_path).wait() == 0
    xr.testing.assert_allclose(jc.load_results(tmp_path / "results.nc"), study.swept(), rtol=1e-10)
    assert kept < (batches := set(tmp_path.glob("batch-*"))) and len(batches) == 7


@pytest.mark.slow
@pytest.mark.parametrize("devices", [(1, 1), (2, 3)], ids=["cores", "devices"])
def test_unequal_processes_give_the_same_results_and_refuse_together(devices, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shutil.copytree(problems.HERE / "stored" / "sweep-format-1", tmp_path / "old")
    machines = [dict(JAX_NUM_CPU_DEVICES=str(devices[rank]), LOKY_MAX_CPU_COUNT=str(rank + 1)) for rank in range(2)]
    processes = [start("distributed", tmp_path, port, rank, **machines[rank]) for rank in range(2)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected = dict(sweep=study.swept(), resumed=study.swept(), compare=study.compared())
    expected["single"] = jc.sweep(lambda x: x, x=[1.0])
    causes = dict(
        function="different experiments",
        axes="different experiments",
        argument="must be a non-empty",
        folder="holds other files",
        comparison="different experiments",
        seeds="number of seeds",
        batch="the disk is full",
    )
    for rank in range(2):
        for name, results in expected.items():
            xr.testing.assert_allclose(jc.load_results(tmp_path / f"{name}-{rank}.nc"), results, rtol=1e-8, atol=1e-8)
        errors = json.loads((tmp_path / f"errors-{rank}.json").read_text())
        assert all(cause in errors[name] for name, cause in causes.items()), errors
    assert not (tmp_path / "unused").exists()


@pytest.mark.slow
def test_a_mesh_or_a_default_device_changes_no_result(tmp_path):
    assert start("meshes", tmp_path, JAX_NUM_CPU_DEVICES="4").wait() == 0
    for name, expected in dict(sweep=study.swept(), compare=study.compared()).items():
        for path in tmp_path.glob(f"{name}-*.nc"):
            xr.testing.assert_allclose(jc.load_results(path), expected, rtol=1e-8, atol=1e-8)
