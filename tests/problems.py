"""Small problems that many tests share, so that they share compiled programs too."""

import json
from pathlib import Path

import numpy as np
import optax
import pytest
import scipy.signal

import jaxctrl as jc

HERE = Path(__file__).parent


def cases(name):
    return json.loads((HERE / "cases" / f"{name}.json").read_text())


def plant():
    return jc.LinearSystem([[0.9, 0.2], [0.0, 0.8]], [[0.0], [1.0]], [[1.0, 0.0]])


def lags(order, dt):
    """1 / (s + 1)^order, sampled, in companion form."""
    numerator, denominator, _ = scipy.signal.cont2discrete(([1.0], np.poly([-1.0] * order)), dt)
    A = np.vstack([-denominator[1:], np.eye(order - 1, order)])
    return jc.LinearSystem(A, np.eye(order, 1), numerator[0, 1:])


def cost():
    return jc.Quadratic(1.0, 0.1)


def task(scale=1.0):
    return jc.Task(plant(), cost(), scale * (jc.Sinusoid(30) + jc.Gaussian(0.1)), scale * jc.Gaussian(0.05))


def controller(**settings):
    return jc.drc_ons(plant(), cost(), **(dict(memory=4) | settings))


def one_of_each():
    """A controller for each kind of state."""
    learners = {name: jc.ParameterFree(name) for name in ("full", "adagrad", "diagonal", "static")}
    learners |= dict(descent=jc.GradientDescent(), newton=jc.OnlineNewtonStep(0.5, 100.0), adam=optax.adam(1e-3))
    return {name: jc.drc(plant(), cost(), learner, memory=2) for name, learner in learners.items()} | dict(
        lqg=jc.lqg(plant(), cost()),
        frozen=controller().frozen(np.full((4, 1, 1), 0.1)),
        lms=jc.FilteredXLMS(plant(), taps=3),
        clairvoyant=jc.clairvoyant(jc.Task(plant(), cost(), jc.Sinusoid(9)), steps=9),
    )


def stepped(controller, steps=5):
    state = controller.init()
    for t in range(steps):
        u, state = controller.act(state, [np.cos(t)])
        state, _ = controller.update(state, u, cost())
    return state


def by_hand(task, controller, run, key=None):
    """The inputs from stepping `act` and `update` in NumPy on a run's disturbances, and the last
    state.
    """
    A, B, C, x = (np.asarray(part) for part in (task.plant.A, task.plant.B, task.plant.C, task.plant.x0))
    state, inputs = controller.init(key), []
    for w, e in zip(np.asarray(run.w), np.asarray(run.e), strict=True):
        u, state = controller.act(state, C @ x + e)
        u = np.asarray(u) if task.input_limits is None else np.clip(u, *np.asarray(task.input_limits))
        state, _ = controller.update(state, u, task.cost)
        x = A @ x + B @ u + w
        inputs.append(u)
    return np.array(inputs), state


def quick_only(cases, is_quick, unpacked=False):
    """Test parameters, of which the others run with the slow tests."""
    marks = [pytest.mark.slow]
    return [pytest.param(*(case if unpacked else [case]), marks=[] if is_quick(case) else marks) for case in cases]
