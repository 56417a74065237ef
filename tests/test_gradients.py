import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.core._linalg import symmetric_root

STEPS = 72
rng = np.random.default_rng(0)
A, B, C = oracles.random_plant(rng, 2, 2, 2, 0.7)
W = np.sin(0.4 * np.arange(STEPS))[:, None] + 0.3 * rng.normal(size=(STEPS, 2))
POINT = dict(step_size=0.8, regularizer=3.0, radius=1.0, Q=np.array([1.0, 2.0]), R=0.3, A=A, B=B, C=C, w=W)


def as_arrays(point):
    return jax.tree.map(lambda value: jnp.asarray(value, np.float64), point)


def assert_matches_differences(function, point, forward):
    """Along a random direction in each argument."""
    point = as_arrays(point)
    gradient = jax.tree.map(np.asarray, function(point)[1])
    for name, value in point.items():
        direction = np.random.default_rng(1).normal(size=value.shape)
        up, down = (function(point | {name: value + size * direction})[0] for size in (1e-5, -1e-5))
        slope = np.sum(gradient[name] * direction)
        assert_allclose(slope, (up - down) / 2e-5, rtol=1e-5, atol=1e-7, err_msg=name)
        if forward is not None:
            tangent = jax.tree.map(jnp.zeros_like, point) | {name: jnp.asarray(direction)}
            assert_allclose(forward(point, tangent), slope, rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("both_modes", [True])
@pytest.mark.slow
def test_regret_through_the_projection_the_riccati_equations_and_hindsight(both_modes):
    def regret(p):
        plant, cost = jc.LinearSystem(p["A"], p["B"], p["C"]), jc.Quadratic(p["Q"], p["R"])
        controller = jc.drc_ons(
            plant, cost, memory=2, **{name: p[name] for name in ("step_size", "regularizer", "radius")}
        )
        task = jc.Task(plant, cost, jc.Replay(p["w"]))
        run = jc.simulate(task, controller, steps=STEPS)
        return jc.regret(run, jc.best_in_hindsight(task, controller, run))[-1]

    function = jax.jit(jax.value_and_grad(regret))
    forward = jax.jit(lambda point, tangent: jax.jvp(regret, (point,), (tangent,))[1]) if both_modes else None
    for radius, active in ((0.05, True), (100.0, False)):
        assert_matches_differences(function, POINT | dict(radius=radius), forward)
        assert (function(as_arrays(POINT | dict(radius=radius)))[1]["radius"] != 0) == active
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(function(as_arrays(POINT | dict(w=0 * W)))))


@pytest.mark.slow
def test_cost_under_the_default_rule_in_both_modes_with_the_model_held_fixed():
    def total(p):
        cost = jc.Quadratic(1.0, 0.3)
        controller = jc.drc_ons(jc.LinearSystem(A, B, C), cost, nominal=jc.static_feedback(p["K"]), memory=2)
        return jc.simulate(
            jc.Task(jc.LinearSystem(p["A"], B, C), cost, jc.Replay(p["w"])), controller, steps=STEPS
        ).cost.sum()

    function, point = jax.jit(jax.value_and_grad(total)), dict(K=0.02 * np.ones((2, 2)), A=A, w=W)
    assert_matches_differences(function, point, jax.jit(lambda point, tangent: jax.jvp(total, (point,), (tangent,))[1]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(function(as_arrays(point | dict(w=0 * W)))))


LEARNERS = {
    "adam": lambda x: jc.Optax(optax.adam, learning_rate=x),
    "gradient descent": lambda x: jc.GradientDescent(power=x),
    "ons": lambda x: jc.OnlineNewtonStep(x, 1.0),
    **{
        geometry: lambda x, geometry=geometry: jc.ParameterFree(geometry, initial_wealth=x)
        for geometry in oracles.NORMS
    },
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "adam" else pytest.mark.slow) for name in LEARNERS]
)
def test_every_learner_has_finite_derivatives_after_a_zero_gradient(name):
    def total(p):
        plant, cost = jc.LinearSystem(0.7, 1.0), problems.cost()
        controller = jc.drc(
            plant, cost, LEARNERS[name](p["x"]), nominal=jc.static_feedback(0.0), memory=2, back_off=False
        )
        return jc.simulate(jc.Task(plant, cost, jc.Replay(p["scale"] * W[:, 0])), controller, steps=32).cost.sum()

    function = jax.jit(jax.value_and_grad(total))
    assert_matches_differences(function, dict(x=0.1, scale=1.0), None)
    assert jax.tree.leaves(function(as_arrays(dict(x=0.1, scale=0.0)))) == [0, 0, 0]


@pytest.mark.slow
def test_the_gradient_of_a_batch_of_plants_is_the_batch_of_gradients():
    controller, (A, B, C) = problems.controller(memory=2), jax.tree.leaves(problems.plant())[:3]

    def total(scale):
        task = jc.Task(jc.LinearSystem(scale * A, B, C), problems.cost(), jc.Sinusoid(9))
        return jc.simulate(task, controller, steps=40).cost.sum()

    scales, totals = jnp.array([0.9, 1.0, 0.8]), jax.jit(jax.vmap(total))
    found = jax.grad(lambda scales: totals(scales).sum())(scales)
    assert_allclose(found, (totals(scales + 1e-6) - totals(scales - 1e-6)) / 2e-6, rtol=1e-5)


def run_of(learner=jc.SemiONS, cost=None, **settings):
    """The total cost on a plant and a setting that both move with x."""

    def total(x):
        plant, own = (jc.LinearSystem(x * A, B, C), jc.Quadratic(1.0, 0.3) if cost is None else cost(x))
        options = {name: make(x) for name, make in settings.items()}
        controller = jc.drc(plant, own, learner(x), memory=2, back_off=False, **options)
        return jc.simulate(jc.Task(plant, own, jc.Replay(W)), controller, steps=40, every=7).cost.sum()

    return total


def best_of(x, radius):
    plant, cost = jc.LinearSystem(x * A, B, C), jc.Quadratic(1.0, 0.3)
    task, family = jc.Task(plant, cost, jc.Replay(W)), jc.drc(plant, cost, memory=2, radius=radius)
    return jc.best_in_hindsight(task, family, jc.simulate(task, family.nominal, steps=40)).rollout.cost[:20].sum()


def played(x):
    problem = jc.AffineMemory([[[1.0]], [[0.5]]], W[:20, None], jnp.sin(x * W[:20, :1]))
    return jc.play(jc.OnlineNewtonStep(x, 1.0), problem, jc.Ball(0.1 * x)).memory_regret[10]


TILT = np.array([[0.3, 1.0], [1.0, -0.5]])
TWICE = {
    "step size": lambda x: jc.simulate(
        problems.task(), problems.controller(step_size=x, memory=2), steps=40, key=0
    ).cost.sum(),
    "roots at a tie": lambda x: jnp.sum(symmetric_root(np.eye(2) + (x - 0.9) * TILT, 2, 0.0) ** 3),
    "riccati": lambda x: jc.lqg(jc.LinearSystem(x * A, B, C), jc.Quadratic(1.0, x)).D.sum(),
    "projection": lambda x: jnp.sum(jc.Ball(x).project(x**2 * W[:3, 0] + 2, [1.0, 3.0, 9.0]).point ** 3),
    "plant": run_of(),
    "radius": run_of(radius=lambda x: 0.05 * x),
    "box": run_of(domain=lambda x: jc.Box(-0.02 * x, 0.02 * x)),
    "unweighted": run_of(
        lambda x: jc.SemiONS(None, 50.0, weighted=False), lambda x: jc.Quadratic(np.diag([1, 2]) + x**2 * TILT / 2, 3.0)
    ),
    "adagrad": run_of(lambda x: jc.ParameterFree("adagrad", initial_wealth=0.1 * x)),
    "adam": run_of(lambda x: jc.Optax(optax.adam, learning_rate=0.01 * x)),
    "hindsight": lambda x: best_of(x, None),
    "hindsight, radius": lambda x: best_of(x, 0.05 * x),
    "play": played,
}
QUICK = "roots at a tie", "riccati", "projection"
ALIKE = "box", "step size", "hindsight"  # Another case takes the same rules.


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK) + [pytest.mark.exhaustive] * (name in ALIKE))
        for name in TWICE
    ],
)
def test_second_derivatives(name):
    function = jax.jit(TWICE[name])
    below, at, above = (function(0.9 + change) for change in (-1e-4, 0, 1e-4))
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(function)))(0.9)
    assert_allclose(slope, (above - below) / 2e-4, rtol=1e-5)
    assert_allclose(curvature, (above - 2 * at + below) / 1e-8, rtol=1e-3)
    if name in ("riccati", "radius"):
        assert_allclose(jax.jit(jax.hessian(function))(0.9), curvature, rtol=1e-7)


def test_float32_designs_have_float64s_derivatives(float32):
    gain = lambda R: jc.lqg(problems.lags(4, 0.1), jc.Quadratic(1.0, R)).D.sum()
    found = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(gain))))(jnp.array([0.1, 0.2]))
    with jax.enable_x64(True):
        below, at, above = np.array([[gain(R + change) for R in (0.1, 0.2)] for change in (-1e-3, 0, 1e-3)])
    assert_allclose(found, [(above - below) / 2e-3, (above - 2 * at + below) / 1e-6], rtol=5e-3)
