import os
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
def test_two_processes_of_two_devices_give_the_same_results(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [start("distributed", tmp_path, port, rank, JAX_NUM_CPU_DEVICES="2") for rank in range(2)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        for name, expected in zip(("sweep", "compare"), (study.swept(), study.compared()), strict=True):
            xr.testing.assert_allclose(jc.load_results(tmp_path / f"{name}-{rank}.nc"), expected, rtol=1e-8, atol=1e-8)
