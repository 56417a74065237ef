"""Each input either works as a user would expect, or raises a ValueError that names the argument
and the cause.
"""

import control
import jax.numpy as jnp
import numpy as np
import pandas as pd
import problems
import pytest
from numpy.testing import assert_allclose
from problems import controller, cost, plant, task

import jaxctrl as jc

pytestmark = pytest.mark.lenient

NOISE = np.random.default_rng(0).normal(size=(2, 500))
ZERO = lambda: jc.static_feedback(0.0)
UNREACHABLE = lambda: jc.LinearSystem(np.diag([2.0, 0.5]), [0.0, 1.0], [1.0, 1.0])
driven = lambda signal, steps=10: jc.simulate(jc.Task(plant(), cost(), signal), ZERO(), steps=steps)

REFUSED = {
    "A must be square": lambda: jc.LinearSystem(np.ones((2, 3)), np.ones((2, 1))),
    "B must have shape": lambda: jc.LinearSystem(np.eye(2), np.ones((1, 2))),
    "C must have shape": lambda: jc.LinearSystem(np.eye(2), np.ones((2, 1)), np.ones((2, 1))),
    "A must be finite": lambda: jc.LinearSystem(np.nan, 1.0),
    "A must be a rectangular array": lambda: jc.LinearSystem([[1, 2], [3]], [1, 1]),
    "B must be a rectangular array of real": lambda: jc.LinearSystem(1.0, 1j),
    "x0 must have shape": lambda: jc.LinearSystem(1.0, 1.0, x0=[1, 2]),
    "dt must be positive": lambda: jc.LinearSystem.from_continuous(1.0, 1.0, dt=0),
    "continuous in time: pass dt": lambda: jc.LinearSystem.from_statespace(control.ss(1, 1, 1, 0)),
    "direct feedthrough": lambda: jc.LinearSystem.from_statespace(control.ss(1, 1, 1, 1, 0.1)),
    "sys must be a state-space": lambda: jc.LinearSystem.from_statespace(control.tf(1, [1, 1])),
    "dynamics must return": lambda: jc.NonlinearSystem(lambda x, u: u, x0=[0, 0], inputs=1),
    "Q must be positive semidefinite": lambda: jc.Quadratic([[1, 2], [2, 1]], 1),
    "R must be positive semidefinite": lambda: jc.Quadratic(1, -1),
    "Q must be symmetric": lambda: jc.Quadratic([[1, 1], [0, 1]], 1),
    "Q has shape": lambda: jc.Task(plant(), jc.Quadratic(np.eye(2), 1)),
    "Q is too short": lambda: jc.simulate(jc.Task(plant(), jc.VaryingQuadratic(np.ones(5), 1)), ZERO(), steps=6),
    "wrap a function in ConvexCost": lambda: jc.Task(plant(), lambda y, u: y @ y),
    "curvature must have alpha <= beta": lambda: jc.ConvexCost(lambda y, u: y @ y, (2, 1)),
    "reference must be known": lambda: jc.Task(problems.plant(), jc.Quadratic(1, 1, reference=jc.Gaussian())),
    "std must be zero or positive": lambda: jc.Gaussian(-1),
    "period must be positive": lambda: jc.Sinusoid(0),
    "process's std has 3 channels": lambda: driven(jc.Gaussian([1, 1, 1])),
    "process must be a signal": lambda: driven(np.ones((10, 2))),
    "process is too short": lambda: driven(jc.Replay(np.ones((9, 2)))),
    "looks transposed": lambda: driven(jc.Replay(np.ones((2, 10)))),
    r"process replays values of shape \(10, 1\)": lambda: driven(jc.Replay(np.ones(10))),
    "values must be finite": lambda: jc.Replay(pd.Series([1.0, None])),
    "values must be a rectangular array of real": lambda: jc.Replay(pd.Series(["1", "MISSING"])),
    "policy must return shape": lambda: driven(jc.Adversary(lambda seen: seen.y)),
    "key is needed": lambda: driven(jc.Gaussian()),
    "steps must be from 1": lambda: driven(None, 0),
    "steps must be a whole number": lambda: driven(None, 2.5),
    "steps would save": lambda: driven(None, 10**9),
    "input_limits must have lower <= upper": lambda: jc.Task(plant(), cost(), input_limits=(1, -1)),
    "controller has the wrong shape": lambda: jc.simulate(task(), jc.static_feedback([1, 1]), steps=5, key=0),
    "save must name": lambda: jc.simulate(task(), ZERO(), steps=5, key=0, save=["x"]),
    "measurement y must have shape": lambda: jc.static_feedback([1, 1]).act(None, 1.0),
    "nominal controller does not stabilise": lambda: controller(nominal=jc.static_feedback(1.0)),
    "not stabilisable": lambda: jc.drc_ons(UNREACHABLE(), cost()),
    "not detectable": lambda: jc.lqg(jc.LinearSystem(np.diag([2.0, 0.5]), [1.0, 1.0], [0.0, 1.0]), cost()),
    "lqr needs the whole state": lambda: jc.lqr(plant(), cost()),
    "gpc needs": lambda: jc.gpc(plant(), cost()),
    "memory must be from 1": lambda: controller(memory=0),
    "memory is too large": lambda: jc.drc_ons(jc.LinearSystem(np.eye(20) / 2, np.eye(20)), cost(), memory=100),
    "horizon must be from": lambda: controller(horizon=10**9),
    "radius must be positive": lambda: controller(radius=-1),
    "step_size must be finite": lambda: controller(step_size=np.nan),
    "forgetting must be from": lambda: controller(forgetting=1.5),
    "not both": lambda: controller(radius=1, domain=jc.Ball(1)),
    "not strongly convex": lambda: jc.drc_ons(plant(), jc.Absolute(1, 1)),
    "singular weight": lambda: jc.drc_ons(plant(), jc.Quadratic(1, 0), weighted=False),
    "metric must have shape": lambda: jc.Ball(1).project(np.ones(3), np.eye(2)),
    "metric must be positive": lambda: jc.Ball(1).project(np.ones(2), [[1, 2], [2, 1]]),
    "memory, inputs, outputs": lambda: jc.OperatorNormBall(1).project(np.ones(3)),
    "lower must not exceed": lambda: jc.Box(1, 0),
    "S must have the shape": lambda: jc.solve_dare(1, 1, 1, 1, [1, 1]),
    "u has shape.*transposed": lambda: jc.identify(NOISE, NOISE.T),
    "same number of steps": lambda: jc.identify(NOISE[0], NOISE[1, :-1]),
    "u and y are too short": lambda: jc.identify(NOISE[0, :20], NOISE[1, :20]),
    "u is poorly exciting: it supports a model of order 2": lambda: jc.identify(np.sin(np.arange(500)), NOISE[0]),
    "u is poorly exciting: it supports a model of order 0": lambda: jc.identify(np.ones(500), NOISE[0]),
    "fixed feedback of y": lambda: jc.identify(-0.5 * NOISE[0], NOISE[0]),
    "y shows no response": lambda: jc.identify(NOISE[0], np.zeros(500)),
    "does not decay": lambda: jc.identify(NOISE[0, 1:], np.cumsum(NOISE[0])[:-1]),
    "steps is too small": lambda: jc.drc_ons_unknown(ZERO(), cost(), steps=100),
    "estimator must be": lambda: jc.drc_ons_unknown(ZERO(), cost(), steps=10_000, estimator="fir"),
    "controllers must be a non-empty dict": lambda: jc.compare(task(), [ZERO()], steps=5, seeds=1),
    "seeds must be from 1": lambda: jc.compare(task(), {"a": ZERO()}, steps=5, seeds=0),
    "results would take": lambda: jc.compare(task(), {"a": ZERO()}, steps=10**6, seeds=10**7, regret=False),
    "axis x must be a non-empty": lambda: jc.sweep(lambda x: x, x=[]),
    "axis x must be finite": lambda: jc.sweep(lambda x: x, x=[1.0, np.nan]),
    "number of points": lambda: jc.sweep(lambda x, y: x + y, x=range(10**5), y=range(10**5)),
    "fn must return": lambda: jc.sweep(lambda x: None, x=[1.0]),
    "geometry must be one of": lambda: jc.parameter_free("dense"),
    "params must hold real floating": lambda: jc.parameter_free("full").init(jnp.arange(3)),
    "distance is needed": lambda: jc.parameter_free_bound("full", NOISE.T, [1, 1]),
    "offsets must have shape": lambda: jc.AffineMemory(np.ones((1, 1, 1)), np.ones((5, 1, 1)), np.ones((4, 1))),
    "response must have shape": lambda: jc.decay(np.eye(2)),
    "nominal must be a static gain": lambda: jc.as_drc_filter(plant(), jc.LinearController(0, 0, 0, 0), ZERO(), 3),
    "planned for 5": lambda: jc.simulate(task(), jc.clairvoyant(task(), steps=5), steps=6, key=0),
    "bound must be positive": lambda: jc.worst_disturbance(task(), controller(), steps=5, bound=0),
    "run must be a Rollout": lambda: jc.regret(np.ones(3), np.ones(3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_integers_lists_pandas_and_mixed_dtypes_give_the_same_run():
    w = np.random.default_rng(0).integers(-3, 4, 64)

    def inputs(A, B, Q, w, steps):
        plant, cost = jc.LinearSystem(A, B), jc.Quadratic(Q, Q)
        return jc.simulate(jc.Task(plant, cost, jc.Replay(w)), jc.drc_ons(plant, cost, memory=2), steps=steps).u

    expected = inputs(np.array([[2.0]]), np.array([[1.0]]), 1.0, w[:, None].astype(float), 64)
    assert_allclose(inputs(2, [1], 1, list(w), 64.0), expected)
    assert_allclose(
        inputs(pd.DataFrame([[2]]), np.float32(1), np.int8(1), pd.Series(w, dtype="Int64"), np.int64(64)), expected
    )


def test_a_weight_with_round_off_asymmetry_is_accepted():
    G = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)
    weight, y = G @ np.float32([[2, 0.3], [0.3, 1]]) @ G.T, np.arange(6.0)
    assert (weight != weight.T).any()
    assert_allclose(jc.Quadratic(weight, 1)(y, 0), y @ weight @ y, rtol=1e-6)


def test_singular_weights_work():
    free = jc.Quadratic(1.0, 0.0)
    task, controller = jc.Task(plant(), free, jc.Sinusoid(30)), jc.drc_ons(plant(), free, memory=4)
    run = jc.simulate(task, controller, steps=512)
    assert run.cost[-50:].sum() < 1e-3 * jc.simulate(task, controller.nominal, steps=512).cost[-50:].sum()


def test_an_input_is_not_subtracted_from_the_same_steps_output():
    """Whatever is played, the recovered signal is the output of the plant left alone."""
    blind = problems.controller(nominal=ZERO(), memory=2)
    state, x = blind.init(), np.zeros(2)
    for u in NOISE[0, :5]:
        state = blind.update(blind.act(state, x[0])[1], u, cost())[0]
        x = np.asarray(plant().A) @ x + [0, u]
        assert_allclose(state.core.history, 0, atol=1e-14)
