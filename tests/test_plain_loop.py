"""Every way to run gives what the plain loop gives."""

import functools
import math
import sys
from unittest import mock

import jax
import numpy as np
import problems
import pytest
import scenarios
from numpy.testing import assert_allclose
from scenarios import Scenario

import jaxctrl as jc
from jaxctrl.evaluation import _loop, _plan
from jaxctrl.evaluation._plain_loop import plain_run
from jaxctrl.experiments import _study
from jaxctrl.systems._conditioning import Conditioning


def plain(task, controller, steps, seed):
    cost, record = jax.device_get(plain_run(task, controller, steps, jax.random.key(seed)))
    y, u = np.split(record.v, [task.plant.dy], 1)
    assert not record.info.fault.any() and np.isfinite(cost).all()
    return dict(cost=cost.astype(float), y=y, u=u, w=record.w, e=record.e)


class Truth:
    """The plain loop on a scenario's last seed, and how far from it rounding alone may lead."""

    def __init__(self, scenario):
        self.scenario, self.seed = scenario, scenario.seeds - 1
        with scenario.built() as built:
            self.signals = plain(*built, scenario.steps, self.seed)
        # A companion form amplifies round-off some 100,000 times, in the plain loop too.
        self.tolerance = 1e-6 if scenario.x64 else 1e-2 if scenario.plant == "companion" else 1e-3

    def thinned(self, name, every, begin=0):
        values = self.signals[name][begin:]
        starts = np.arange(0, len(values), every)
        return np.add.reduceat(values, starts) if name == "cost" else values[np.append(starts[1:], len(values)) - 1]

    def check(self, found, expected, name):
        # A few samples of a signal are judged by the size of all.
        floor = np.linalg.norm(self.signals[name]) * math.sqrt(np.size(expected) / self.signals[name].size)
        assert np.shape(found) == np.shape(expected), name
        error = np.linalg.norm(np.asarray(found, float) - expected)
        assert error <= self.tolerance * max(np.linalg.norm(expected), floor, 1e-3), name


def check_simulate(truth, task, controller):
    steps, every = truth.scenario.steps, truth.scenario.every
    run = jc.simulate(task, controller, steps=steps, key=truth.seed, every=every)
    for name in truth.signals:
        truth.check(getattr(run, name), truth.thinned(name, every), name)


def check_start(truth, task, controller):
    steps, every, at = truth.scenario.steps, truth.scenario.every, truth.scenario.resumed_at
    first = 32 * (steps // 64) if at == "a block" else int(at * steps)
    if first > 0:
        start = jc.simulate(task, controller, steps=first, key=truth.seed, save=()).final
        run = jc.simulate(task, controller, steps=steps - first, start=start, every=every)
        for name in truth.signals:
            truth.check(getattr(run, name), truth.thinned(name, every, first), name)


def check_compare(truth, task, controller):
    steps, every, seeds, batch_size = truth.scenario[1:5]
    options = dict(every=every, batch_size=batch_size, regret=False, save=("y", "u", "w", "e"))
    found = jc.compare(task, {"rival": controller}, steps=steps, seeds=seeds, **options)
    found = found.sel(controller="rival", seed=truth.seed)
    truth.check(found.total_cost.values[None], truth.thinned("cost", steps), "cost")
    truth.check(found.cost.values * np.diff(found.time, prepend=0), truth.thinned("cost", every), "cost")
    for name in "yuwe":
        truth.check(found[name].values, truth.thinned(name, every), name)


def check_sweep(truth, task, controller):
    steps, every, seeds, batch_size = truth.scenario[1:5]

    # As an axis, the matrices are traced, and only the run can choose its way.
    def run(problem, seed):
        rollout = jc.simulate(*problem, steps=steps, key=seed, every=every)
        return dict(run=rollout, u=rollout.u)

    found = jc.sweep(run, problem={"only": (task, controller)}, seed=seeds, batch_size=batch_size)
    found = found.sel(problem="only", seed=truth.seed)
    truth.check(found.run_total_cost.values[None], truth.thinned("cost", steps), "cost")
    truth.check(found.u.values, truth.thinned("u", every), "u")


def check_live(truth, task, controller):
    limits = None if task.input_limits is None else tuple(np.asarray(task.input_limits))
    live, inputs = jc.Live(controller, task.cost, input_limits=limits, key=truth.seed, listen=0), []
    for y, u in zip(truth.signals["y"], truth.signals["u"], strict=True):
        inputs.append(live.act(y))
        live.update(u)
    truth.check(inputs, truth.signals["u"], "u")


CHECKS = check_simulate, check_compare, check_start, check_sweep, check_live


def hold(scenario, checks=CHECKS):
    truth = Truth(scenario)
    with scenario.built() as (task, controller):
        for check in checks:
            check(truth, task, controller)


@pytest.mark.parametrize(("index", "scenario"), list(enumerate(scenarios.draw(0)))[::3], ids=str)
def test_some_controllers_through_one_interface(index, scenario):
    hold(scenario, [CHECKS[index % len(CHECKS)]])


@pytest.mark.slow
@pytest.mark.parametrize("scenario", scenarios.draw(2), ids=str)
@pytest.mark.parametrize(
    "checks", [CHECKS[2:], pytest.param(CHECKS[:2], marks=pytest.mark.exhaustive)], ids=["start, sweep, Live", "others"]
)
def test_each_controller_through_every_interface(scenario, checks):
    hold(scenario, checks)
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("index", "scenario"), list(enumerate(scenarios.draw(1))), ids=str)
def test_each_controller_as_users_compile_it(index, scenario):
    hold(scenario, [check_compare, (check_simulate, check_live, check_sweep, check_live)[index % 4]])
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "checks"),
    [
        (Scenario("held", 10_000, 100, 5, 3, plant="several channels", cost="matrix"), CHECKS[1:]),
        (Scenario("held", 1100, 7, 2, cost="convex", limited=True, x64=True), CHECKS[:3]),
        (Scenario("held, wrong model", 8193, 32, 5, plant="several channels", cost="reference"), CHECKS[1:3]),
        (Scenario("held, radius, forgetting", 1100, seeds=2, cost="changing", adversary=True), CHECKS[1::3]),
        (Scenario("held, large", 2100, seeds=2, resumed_at=0.1, plant="delay line", x64=True), CHECKS),
        (Scenario("held, large", 2100, seeds=2), CHECKS[1:3]),
        (Scenario("held, spectral", 513, plant="companion", x64=True), CHECKS[::4]),
        (Scenario("held, gradient descent", 1100, seeds=2, plant="lifted in pieces"), CHECKS[1::3]),
    ],
    ids=lambda value: str(value) if isinstance(value, Scenario) else "",
)
@pytest.mark.optimised
def test_held_filters(scenario, checks):
    hold(scenario, checks)
    jax.clear_caches()


def test_a_draw_holds_every_choice():
    drawn = [each for seed in (1, 2) for each in scenarios.draw(seed)]
    for name, options in scenarios.CHOICES.items():
        assert {getattr(scenario, name) for scenario in drawn} == set(options)


def test_the_plain_loop_is_the_loop_in_numpy():
    task, controller = problems.task(), problems.controller()
    truth = plain(task, controller, 70, 0)
    inputs, _ = problems.by_hand(task, controller, mock.Mock(w=truth["w"], e=truth["e"]))
    assert_allclose(truth["u"], inputs, atol=1e-10)
    assert_allclose(truth["cost"], truth["y"][:, 0] ** 2 + 0.1 * inputs[:, 0] ** 2, atol=1e-10)


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.slow
def test_the_size_of_a_block_changes_no_result(size, monkeypatch):
    scenario = Scenario("drc_ons", 300, resumed_at=0.1)
    truth = Truth(scenario)
    for name, module in sys.modules.items():
        if name.startswith("jaxctrl.") and hasattr(module, "BLOCK"):
            monkeypatch.setattr(module, "BLOCK", size)
    jax.clear_caches()
    with scenario.built() as built:
        check_start(truth, *built)
    jax.clear_caches()


def overrunning(task, controller, state, stop, plan):
    """A segment that goes on to the end of its last chunk."""
    length = _loop.equal_parts(plan.steps, 512)
    whole = plan._replace(steps=length * math.ceil(plan.steps / length))
    return _loop.advance(task, controller, state, stop, whole)


FAULTS = {
    "segments that overrun": (
        Scenario("lqg", 10_000, every=100, cost="reference"),
        check_compare,
        functools.partial(mock.patch.object, _study, "advance", overrunning),
    ),
    "blocks of a companion form": (
        Scenario("frozen", 1100, plant="companion"),
        check_simulate,
        functools.partial(mock.patch.object, _plan, "conditioning", lambda *_: Conditioning(True, np.float32(0))),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_checks_catch_a_fault_that_is_put_in(fault):
    scenario, check, faulty = FAULTS[fault]
    hold(scenario, [check])
    jax.clear_caches()
    with faulty(), pytest.raises(AssertionError, match=r"^cost"):
        hold(scenario, [check])
    jax.clear_caches()
