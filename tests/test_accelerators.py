"""The program that a GPU or TPU gets differs from a CPU's. These tests need neither."""

import contextlib
import re
import subprocess
import sys
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl._backend import _primitives


@contextlib.contextmanager
def tuned_for(backend):
    jax.clear_caches()
    with mock.patch.object(jax, "default_backend", return_value=backend):
        yield
    jax.clear_caches()


def check_program(module, platform):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
    assert products and [line for line in products if "HIGHEST" not in line] == []
    assert "@lapack" not in module and ("f64>" in module) == (platform != "tpu")


def regrets(A, radius, memory, seeds):
    def regret(seed):
        plant = jc.LinearSystem(A, [0.0, 1.0], [1.0, 0.0])
        task = jc.Task(plant, problems.cost(), jc.Gaussian())
        controller = jc.drc_ons(plant, problems.cost(), radius=radius, memory=memory)
        run = jc.simulate(task, controller, steps=100, key=seed)
        return jc.regret(run, jc.best_in_hindsight(task, controller, run))[-1], run.projected.mean()

    return jax.vmap(regret)(np.arange(seeds))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_a_whole_experiment_lowers_for_accelerators_at_full_precision(platform, backend):
    with tuned_for(backend):
        experiment = jax.jit(lambda A: regrets(A, 1.0, 4, seeds=3))
        module = jax.export.export(experiment, platforms=[platform])(problems.plant().A).mlir_module()
    check_program(module, platform)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_program_for_accelerators_gives_the_cpus_results():
    def results(backend):
        with tuned_for(backend):
            # One lane, since on a CPU that program's batched LAPACK calls could deadlock.
            experiment = jax.jit(lambda radius: regrets(problems.plant().A, radius, 33, seeds=1))
            return np.array([experiment(1.0), experiment(1e3)])[..., 0].T

    (expected, projected), (found, _) = results("cpu"), results("gpu")
    assert projected[0] and not projected[1]
    assert_allclose(found, expected, rtol=1e-6)


def entry_points():
    """Functions of a number, which between them call everything public that multiplies."""
    A, square, v = problems.plant().A, np.array([[2.0, 0.5], [0.5, 1.0]]), jnp.ones(2)
    plant = lambda x: jc.LinearSystem(x * A, np.eye(2), square)
    cost = lambda x: jc.Quadratic(x * square, square)
    nominal = lambda x: jc.LinearController(0.1 * x * square, square, 0.1 * square, 0.1 * square)
    pendulum = lambda x: jc.NonlinearSystem.from_continuous(lambda s, u: x * A @ s + u, x0=v, inputs=2, dt=0.1)
    problem = lambda x: jc.AffineMemory(
        x * np.ones((2, 2, 2)), np.ones((5, 2, 3)), np.ones((5, 2)), jc.Quadratic(x * square, 1.0)
    )
    loss = lambda x: jax.tree.map(lambda leaf: leaf[0], problem(x).unary_losses())
    metric = lambda x: jc.Factored(x * square)

    def stepped(controller):
        u, state = controller.act(controller.init(), v)
        return u, controller.update(state, u, cost(1.0))

    def learned(learner, x):
        z = jnp.ones(3)
        one = learner.update(learner.init(z), z, loss(x), jc.Ball(1.0))
        return one, learner.update_many(learner.init(z), z, problem(x).unary_losses(), jc.Ball(1.0))

    def optimised(x):
        optimiser = jc.parameter_free("adagrad", domain=jc.Ball(1.0))
        return optimiser.update(x * v, optimiser.init(x * v))

    learners = [jc.SemiONS(), jc.GradientDescent(), jc.OnlineNewtonStep(1.0, 1.0), jc.ParameterFree()]
    return {
        "plants": lambda x: (
            [(each.advance(v, v), each.observe(v)) for each in (plant(x), pendulum(x), pendulum(x).around(v, v))],
            pendulum(x).linearize(),
            jc.LinearSystem.from_continuous(x * A, v, dt=0.1),
        ),
        "costs and signals": lambda x: (
            [each(v, v) for each in (cost(x), jc.Huber(x, x), jc.ConvexCost(lambda y, u: x * y @ u, (0.0, 1.0)))],
            jc.Constant(x).through(square).at(jnp.arange(3), v),
        ),
        "designs": lambda x: (
            [design(plant(x), cost(x)) for design in (jc.lqr, jc.lqg, jc.h_infinity)],
            jc.solve_dare(x * A, v, 1.0, 1.0),
            jc.as_drc_filter(plant(x), jc.static_feedback(0 * square), nominal(x), 3),
        ),
        "controllers": lambda x: (
            [stepped(each) for each in (jc.gpc(jc.LinearSystem(x * A, square), cost(x), memory=2), nominal(x))],
            stepped(jc.drc_ons_unknown(nominal(x), cost(x), steps=1000, memory=2, horizon=20)),
            stepped(jc.clairvoyant(jc.Task(plant(x), cost(x), jc.Constant(x)), steps=3)),
            (nominal(x).feedback(v, v), nominal(x).omega(v, v), nominal(x).advance(v, v, v)),
        ),
        "learners": lambda x: (
            [learned(learner, x) for learner in (*learners, jc.Optax(optax.sgd, learning_rate=0.1))],
            (loss(x)(jnp.ones(3)), loss(x).whitened(), optimised(x), jc.play(jc.SemiONS(), problem(x))),
            jc.VaryingNormFTRL.start(v).update(v, metric(x)).play(metric(x)),
        ),
        "domains": lambda x: (
            jc.OperatorNormBall(x).project(jnp.ones((2, 4, 4)), x * np.eye(32)),
            jc.Box(-x, x).nearest(v, metric(x)),
            jc.Jacobian.diagonal(x * v).times(square),
        ),
    }


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("name", "differentiated"),
    [pytest.param(name, False) for name in ("plants", "costs and signals", "designs", "controllers", "learners")]
    + [pytest.param(name, True, marks=pytest.mark.slow) for name in ("plants", "designs", "learners")]
    + [pytest.param("domains", True)],
)
def test_every_entry_point_multiplies_at_full_precision_and_in_types_that_a_tpu_has(name, differentiated):
    function = entry_points()[name]
    total = lambda x: sum(leaf.sum() for leaf in jax.tree.leaves(function(x)) if eqx.is_inexact_array(leaf))
    with tuned_for("tpu"):
        exported = jax.export.export(jax.jit(jax.value_and_grad(total) if differentiated else total), platforms=["tpu"])
        check_program(exported(0.5).mlir_module(), "tpu")


@pytest.mark.usefixtures("float32")
def test_beside_a_tpu_the_host_does_what_needs_float64():
    devices, cast = set(), _primitives.cast

    def noting_the_device(tree, dtype):
        devices.add(jax.default_device.value)
        return cast(tree, dtype)

    u = np.random.default_rng(0).normal(size=300)
    with tuned_for("tpu"), mock.patch.object(_primitives, "cast", noting_the_device):
        plant = jc.LinearSystem.from_continuous(-1.0, 1.0, dt=0.1)
        found = (jc.lqr(plant, problems.cost()).D, jc.identify(u, np.roll(u, 1) + 0.01 * u[::-1]).markov[1])
    assert devices == {"cpu"}
    assert_allclose(found, [jc.lqr(plant, problems.cost()).D, [[1.0]]], rtol=0.01)


def test_one_export_serves_platforms_with_and_without_float64(float32):
    design = jax.jit(lambda R: jc.lqg(problems.lags(4, 0.1), jc.Quadratic(1.0, R)).D)
    assert_allclose(jax.export.export(design, platforms=["cpu", "tpu"])(0.1).call(0.1), design(0.1), rtol=1e-6)


@pytest.mark.slow
def test_lanes_may_be_sharded_over_an_explicit_mesh():
    assert subprocess.run([sys.executable, "-W", "error", problems.HERE / "sharded.py"]).returncode == 0
