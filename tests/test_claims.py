"""The named experiments: small by default, and at full size among the slow tests."""

import subprocess
import sys

import matplotlib.image
import numpy as np
import problems
import pytest
from matplotlib.figure import Figure

import jaxctrl as jc
from jaxctrl import cli

pytestmark = pytest.mark.usefixtures("float32")
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def findings(name, sizes):
    report = cli.EXPERIMENTS[name](**sizes)
    report.draw(figure := Figure())
    assert figure.axes[0].lines
    print(report.table, report.findings)
    return list(report.findings.values()), report.results


@pytest.mark.parametrize("sizes", [slow({})])
def test_regret_is_logarithmic_and_under_the_theorems_bound(sizes):
    (*slopes, share_of_bound), _ = findings("log-regret", sizes)
    assert max(slopes) < 0.2 and 0 < share_of_bound < 1


@pytest.mark.parametrize("sizes", [slow(dict(steps=640_000))])
def test_regret_on_an_unknown_plant_grows_like_the_square_root(sizes):
    assert 0.45 < findings("unknown-plant", sizes)[0][0] < 0.55


@pytest.mark.parametrize("sizes", [slow({})])
def test_excess_regret_is_quadratic_in_the_models_error(sizes):
    assert 1.8 < findings("model-error", sizes)[0][0] < 2.2


@pytest.mark.parametrize("sizes", [slow({})])
def test_regret_with_movement_grows_like_the_cube_root(sizes):
    tuned, untuned = findings("movement", sizes)[0]
    assert abs(tuned - 1 / 3) < 0.05 and untuned > 0.45


@pytest.mark.parametrize("sizes", [dict(steps=2000, seeds=2), slow({})])
def test_the_full_matrix_learner_gains_from_a_low_rank(sizes):
    regret = findings("rank", sizes)[1].regret.mean("seed")
    full, static = regret.sel(geometry="full"), regret.sel(geometry="static")
    assert full[0] < 0.8 * full[-1] and full[0] < 0.7 * static[0]


@pytest.mark.slow
@pytest.mark.optimised
def test_tuning_lowers_the_cost_on_unseen_seeds():
    build = lambda step_size: jc.drc(problems.plant(), problems.cost(), jc.GradientDescent(step_size), memory=2)
    tuned = jc.tune(problems.task(), build, {"step_size": 1e-3}, steps=128, seeds=2, iterations=30)
    assert (tuned.after < 0.7 * tuned.before).all() and tuned.settings["step_size"] > 1e-2
    unseen = jc.simulate(problems.task(), build(**tuned.settings), steps=128, key=2).cost.mean()
    np.testing.assert_allclose(tuned.after[0], unseen, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_worst_disturbance_is_bounded_and_has_the_regret_claimed():
    plant = jc.LinearSystem(0.8, 1.0)
    controller = jc.drc(plant, problems.cost(), nominal=jc.static_feedback(0.0), memory=2, back_off=False)
    worst = jc.worst_disturbance(jc.Task(plant, problems.cost()), controller, steps=64, bound=0.5, iterations=30)
    task = jc.Task(plant, problems.cost(), jc.Replay(worst.w))
    run = jc.simulate(task, controller, steps=64)
    np.testing.assert_allclose(worst.regret, jc.regret(run, jc.best_in_hindsight(task, controller, run))[-1], rtol=1e-3)
    assert abs(worst.w).max() <= 0.5 + 1e-6 and worst.regret > 2 * worst.history[0]


@pytest.mark.slow
@pytest.mark.optimised
def test_the_demonstrations():
    assert findings("tune", {})[0][0] < 0.5 and findings("worst-case", {})[0][0] > 3
    ours, *theirs = findings("duct", {})[0]
    assert ours > max(theirs) > 10


@pytest.mark.slow
@pytest.mark.optimised
def test_drc_ons_has_an_eighth_of_the_regret_of_the_best_gradient_descent():
    plant, cost = jc.LinearSystem(0.8, 1.0), jc.Quadratic(1.0, 1.0)
    learners = {f"{a}/sqrt(t)": jc.GradientDescent(a) for a in np.geomspace(1e-3, 0.064, 7)}
    for delay in (10, 300, 10_000):
        learners |= {f"{a}/(t+{delay})": jc.GradientDescent(a, power=1, delay=delay) for a in np.geomspace(0.1, 10, 5)}
    learners["DRC-ONS"] = jc.SemiONS()
    settings = dict(nominal=jc.static_feedback(0.0), memory=4, domain=jc.Ball(2.0))
    rivals = {name: jc.drc(plant, cost, learner, **settings) for name, learner in learners.items()}
    task = jc.Task(plant, cost, jc.Sinusoid(2 * np.pi / 0.3) + jc.Gaussian(0.3))
    regret = jc.compare(task, rivals, steps=100_000, seeds=40).total_regret.mean("seed")
    print(regret.to_series().sort_values().head(4))
    assert 0 < 8 * regret[-1] < regret[:-1].min()


@pytest.mark.slow
@pytest.mark.optimised
def test_the_command_prints_a_table_and_writes_a_figure(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "regret.png").write_text("earlier")
    command = [sys.executable, "-m", "jaxctrl", "run", "--steps", "2e3", "--seeds", "4"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert all(word in done.stdout for word in ("DRC-ONS", "total_regret", "steps_per_second"))
    assert matplotlib.image.imread(tmp_path / "results" / "regret-2.png").std() > 0
    assert (tmp_path / "results" / "regret.png").read_text() == "earlier"
    results = jc.load_results(tmp_path / "results" / "regret-2.nc")
    assert (np.diff(results.total_regret.mean("seed")) > 0).all() and 0 < results.projected[0].mean() < 0.9


def test_the_command_refuses_bad_flags(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", "--steps", "0"])
    (tmp_path / "file").touch()
    assert cli.main(["run", "--output", str(tmp_path / "file")]) == 2
    assert cli.main(["run", "movement", "--steps", "5", "--output", str(tmp_path)]) == 2
    assert "steps must be from 512" in capsys.readouterr().err
