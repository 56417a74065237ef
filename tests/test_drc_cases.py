"""DRC-ONS against stored runs and a dense transcription."""

import numpy as np
import oracles
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

CASES = {case["name"]: case for case in problems.cases("drc_ons")}


def posed(case):
    plant, cost = (jc.LinearSystem(case["A"], case["B"], case["C"]), jc.Quadratic(case["Q"], case["R"]))
    nominal = jc.static_feedback(case["K"]) if case["nominal"] == "static" else jc.lqg(plant, cost)
    settings = {name: case[name] for name in ("memory", "radius", "weighted", "step_size", "regularizer", "horizon")}
    task = jc.Task(plant, cost, jc.Replay(case["w"]), jc.Replay(case["e"]))
    return task, jc.drc_ons(plant, cost, nominal=nominal, **settings)


def assert_same_run(found, expected, case):
    for name, values in found.items():
        tolerance = 1e-8 if case["radius"] is None else 1e-3 * np.abs(expected[name]).max()
        assert_allclose(values, expected[name], atol=tolerance, rtol=0, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_the_oracle_reproduces_the_stored_runs(name):
    assert_same_run(oracles.drc_ons(CASES[name], peak_rule=True), CASES[name]["expected"], CASES[name])


@pytest.mark.parametrize("name", problems.quick_only(CASES, lambda name: "lqg" not in name))
def test_stored_cases(name):
    """Where the regulariser is the default, the expected run is the oracle's under the documented
    rule.
    """
    case, stored = CASES[name], CASES[name]["expected"]
    task, controller = posed(case)
    run = jc.simulate(task, controller, steps=80)
    expected = oracles.drc_ons(case) if case["regularizer"] is None else stored
    assert_same_run(dict(u=run.u, cost=run.cost, final_filter=run.params), expected, case)
    assert bool(run.projected.any()) == (case["radius"] is not None)

    best = jc.best_in_hindsight(task, controller, run)
    assert_allclose(best.rollout.cost.sum(), stored["hindsight_total"], rtol=1e-8 if case["radius"] is None else 1e-6)
    assert 0 <= best.gap < 1e-7 * stored["hindsight_total"]
    assert_allclose(jc.simulate(task, controller.nominal, steps=80).cost.sum(), stored["nominal_total"], rtol=1e-8)


def test_the_default_rule_through_both_drops_and_a_jump():
    rng = np.random.default_rng(0)
    w = (np.sin(0.3 * np.arange(700))[:, None] + rng.normal(size=(700, 5))) * np.repeat([0, 1, 8], [5, 345, 350])[
        :, None
    ]
    case = CASES["default_static"] | dict(w=w, e=np.zeros((700, 2)))
    task, controller = posed(case)
    controller = jc.drc_ons(task.plant, task.cost, nominal=controller.nominal, memory=4, back_off=False)
    expected = oracles.drc_ons(case)["u"]
    assert_allclose(jc.simulate(task, controller, steps=700).u, expected, atol=1e-7 * abs(expected).max())
