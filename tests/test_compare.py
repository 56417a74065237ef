import json

import jax
import matplotlib.pyplot as plt
import numpy as np
import problems
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxctrl as jc

STEPS = 300


@pytest.fixture(scope="module")
def results():
    controller = problems.controller()
    rivals = {"$1 or $2": controller, "_nominal": controller.nominal, "unstable": jc.static_feedback(5.0)}
    return jc.compare(problems.task(), rivals, steps=STEPS, seeds=[7, 1, 4], every=70, batch_size=2, save=["u"])


def test_compare_equals_single_runs_on_the_same_noise(results):
    task, controller = problems.task(), problems.controller()
    for seed in (7, 1, 4):
        run, found = (jc.simulate(task, controller, steps=STEPS, key=jax.random.key(seed)), results.sel(seed=seed))
        best = jc.best_in_hindsight(task, controller, run)
        ends = np.array([70, 140, 210, 280, 300])
        assert_allclose(found.total_cost[0], run.cost.sum())
        assert_allclose(found.regret[0], jc.regret(run, best)[ends - 1], rtol=1e-6)
        assert_allclose(found.u[0], run.u[ends - 1], atol=1e-9)
        assert_allclose(found.cost[0, -1], run.cost[280:].mean())
        assert_allclose(
            found.total_regret[1], jc.regret(jc.simulate(task, controller.nominal, steps=STEPS, key=seed), best)[-1]
        )
    assert "4-tap" in results.attrs["comparator"]


def test_a_diverging_rival_is_counted_and_cannot_vanish_from_a_mean(results):
    table = jc.summary(results)
    assert table.failed.tolist() == [0, 0, 3] and (results.fault_step[2] > 0).all()
    assert np.isposinf(results.total_cost.mean("seed")[2]) and np.isposinf(table.total_regret.iloc[2])
    assert_allclose(table.total_cost_stderr.iloc[0], results.total_cost[0].std(ddof=1) / 3**0.5)


def test_results_open_with_plain_xarray_and_say_how_they_were_made(results, tmp_path):
    jc.save_results(results, tmp_path / "new" / "results.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "new" / "results.nc"), results)
    assert json.loads(results.attrs["experiment"])["task"]["plant"]["A"] == [[0.9, 0.2], [0.0, 0.8]]
    (tmp_path / "cut.nc").write_bytes((tmp_path / "new" / "results.nc").read_bytes()[:2000])
    with pytest.raises(ValueError, match="not a whole netCDF file"):
        jc.load_results(tmp_path / "cut.nc")
    results.assign_attrs(jaxctrl_format=3).to_netcdf(tmp_path / "later.nc")
    with pytest.raises(ValueError, match="format 3"):
        jc.load_results(tmp_path / "later.nc")


def test_results_in_the_first_format_open_whole(results):
    stored = jc.load_results(problems.HERE / "stored" / "results-format-1.nc")
    unguarded = dict(controller=slice(1, None))  # The guard has changed since.
    expected = results.drop_vars("regret_uncertain")
    xr.testing.assert_allclose(stored[unguarded], expected[unguarded], rtol=1e-6, atol=1e-6)
    assert stored.sizes == expected.sizes
    assert stored.attrs["jaxctrl_format"] == 1 and stored.attrs.keys() == results.attrs.keys()


def test_plots_draw_the_data_and_keep_names_as_text(results):
    _, axes = plt.subplots(2, 2)
    assert jc.plot_regret(results, axes[0, 0]) is axes[0, 0]
    assert_allclose(axes[0, 0].lines[0].get_ydata(), results.regret[0].mean("seed"))
    labels = [text.get_text() for text in axes[0, 0].get_legend().get_texts()]
    assert labels == [r"\$1 or \$2", "_nominal", "unstable (3 failed)"]
    assert_allclose(jc.plot_cost(results.isel(seed=0), axes[0, 1]).lines[1].get_ydata(), results.cost[1, 0])
    run = jc.simulate(problems.task(), problems.controller(), steps=STEPS, key=0)
    assert_allclose(jc.plot_trajectory(run, "u", axes[1, 0]).lines[0].get_ydata(), run.u[:, 0])
    assert_allclose(jc.plot_filter(run, axes[1, 1]).lines[0].get_ydata(), run.params.ravel())
    axes[0, 0].figure.canvas.draw()
    plt.close("all")


@pytest.mark.slow
def test_an_adversarys_disturbances_are_replayed_for_each_rival():
    task = jc.Task(
        problems.plant(), problems.cost(), jc.Gaussian(0.1) + jc.Adversary(lambda seen: jax.numpy.cos(seen.x))
    )
    nominal, comparator = problems.controller().nominal, problems.controller(memory=2)
    found = jc.compare(task, {"nominal": nominal}, steps=64, seeds=2, comparator=comparator)
    run = jc.simulate(task, nominal, steps=64, key=1)
    assert_allclose(
        found.total_regret[0, 1], jc.regret(run, jc.best_in_hindsight(task, comparator, run))[-1], rtol=1e-7
    )


@pytest.mark.usefixtures("float32")
def test_long_float32_sums_stay_accurate():
    task = jc.Task(jc.LinearSystem(0.0, 1.0), problems.cost(), jc.Constant(0.3))
    found = jc.compare(task, {"idle": jc.static_feedback(0.0)}, steps=3_000_001, seeds=1, regret=False)
    assert_allclose(found.total_cost, 0.09 * 3_000_000, rtol=2e-6)


@pytest.mark.slow
def test_a_long_tracking_run_costs_what_simulate_says(float32):
    cost = jc.Quadratic(1.0, 0.01, reference=jc.Sinusoid(50))
    task, controller = (jc.Task(problems.plant(), cost, jc.Gaussian(0.01)), jc.drc_ons(problems.plant(), cost))
    found = jc.compare(task, {"": controller}, steps=10_000, seeds=1, regret=False)
    assert_allclose(found.total_cost, jc.simulate(task, controller, steps=10_000, key=0).cost.sum(), rtol=1e-3)


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(seeds=10**9), "seeds"),
        (dict(seeds=range(10**12)), "seeds"),
        (dict(seeds=10**8), "raise every"),
        (dict(steps=10**9, every=1), "raise every"),
        (dict(controllers={1: jc.static_feedback(0.0), "1": jc.static_feedback(0.0)}), "differ as text"),
        (dict(controllers={"a\0": jc.static_feedback(0.0)}), "cannot hold"),
        (dict(comparator="absent"), "comparator must be"),
    ],
)
def test_what_cannot_be_run_or_stored_is_refused_first(arguments, message):
    with pytest.raises(ValueError, match=message):
        jc.compare(problems.task(), **(dict(controllers={"a": jc.static_feedback(0.0)}, steps=99, seeds=2) | arguments))


def test_a_summary_reads_no_meaning_into_the_names_of_a_sweeps_outputs():
    names = "default", "gap", "sensor_fault", "runs", "x", "x_stderr"
    table = jc.summary(jc.sweep(lambda seed: {name: 1.0 * seed + len(name) for name in names}, seed=3))
    assert [table[name].item() for name in names] == [1 + len(name) for name in names]
    assert (table.runs_.item(), table.failed.item()) == (3, 0)
