"""One test for each interface, over every implementation and over the manual's own."""

import dataclasses
import inspect

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import problems
import pytest
import scenarios
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.learners._limited import Limited, Limits


def controller_and_task(name):
    plant = scenarios.PLANTS["observed, moving"]()
    if name == "the manual's":
        return manual.PI(0.3, 0.1), jc.Task(jc.LinearSystem(0.5, 1.0), problems.cost())
    if name == "filtered-x LMS":
        plant = problems.plant()
    task = jc.Task(plant, problems.cost(), jc.Sinusoid(9))
    return scenarios.CONTROLLERS[name](task, 50), task


# The others differ from these only in their learner or their settings.
CONTROLLERS = ["drc_ons", "drc_ons_unknown", "frozen", "lqg", "filtered-x LMS"]
CONTROLLERS += ["clairvoyant", "a user's", "the manual's"]

COSTS = {
    "Quadratic": lambda **extra: jc.Quadratic([[2.0, 0.5], [0.5, 1.0]], 0.1, **extra),
    "VaryingQuadratic": lambda **extra: jc.VaryingQuadratic(np.arange(1.0, 9), 0.1, **extra),
    "ConvexCost": lambda **extra: jc.ConvexCost(scenarios.wavy, (1.0, 2.2), **extra),
    "Huber": lambda **extra: jc.Huber([1.0, 2.0], 0.1, 0.5, **extra),
    "Absolute": lambda **extra: jc.Absolute(1.0, 0.1, **extra),
    "the manual's": lambda **extra: manual.Overshoot(4.0, **extra),
}

SOURCES = {
    "Constant": (lambda: jc.Constant([1.0, 2.0]), False),
    "Gaussian": (lambda: jc.Gaussian(0.5), True),
    "RandomWalk": (lambda: jc.RandomWalk(0.5), True),
    "Sinusoid": (lambda: jc.Sinusoid([7.0, 9.0]), False),
    "SquareWave": (lambda: jc.SquareWave(6), False),
    "Replay": (lambda: jc.Replay(np.arange(200.0).reshape(100, 2)), False),
    "Adversary": (lambda: jc.Adversary(lambda seen: jnp.cos(seen.x)), False),
    "through": (lambda: jc.Gaussian().through([1.0, 2.0]), True),
    "the manual's": (lambda: manual.Knocks(0.3), True),
}

PLANTS = {
    "LinearSystem": problems.plant,
    "NonlinearSystem": lambda: jc.NonlinearSystem(
        lambda x, u: 0.5 * jnp.sin(x) + u, lambda x: x[0] ** 3, x0=[1.0, 2.0], inputs=1
    ),
    "the manual's": lambda: manual.Wearing(jnp.ones(1), jnp.asarray(0.1)),
}


class Slabs(Limits):
    def __call__(self, params):
        return abs(params) / 0.79


LEARNERS = {
    "SemiONS": jc.SemiONS,
    "GradientDescent": jc.GradientDescent,
    "OnlineNewtonStep": lambda: jc.OnlineNewtonStep(2.0, 10.0),
    "ParameterFree": jc.ParameterFree,
    "Optax": lambda: jc.Optax(optax.adam, learning_rate=0.1),
    "Limited": lambda: Limited(jc.GradientDescent(), Slabs()),
    "the manual's": lambda: manual.SignDescent(0.03),
    "the manual's wrapper": lambda: manual.Counting(jc.GradientDescent()),
}

DOMAINS = {
    "Unconstrained": jc.Unconstrained,
    "Ball": lambda: jc.Ball(0.7),
    "Box": lambda: jc.Box(-0.2, 0.5),
    "OperatorNormBall": lambda: jc.OperatorNormBall(1.0),
    "the manual's": lambda: manual.Cube(0.3),
}


def test_every_public_implementation_is_listed_here():
    listed = {*COSTS, *SOURCES, *PLANTS, *LEARNERS, *DOMAINS, "LinearController", "FilteredXLMS"}
    bases = jc.Controller, jc.Cost, jc.Source, jc.Plant, jc.Learner, jc.Domain
    classes = [kind for kind in (getattr(jc, name) for name in jc.__all__) if inspect.isclass(kind)]
    found = {kind.__name__ for kind in classes if issubclass(kind, bases) and kind not in bases}
    assert found == listed & set(jc.__all__) | {"DRC"}


@pytest.mark.parametrize("name", problems.quick_only(CONTROLLERS, lambda name: name != "drc_ons_unknown"))
def test_controller(name, rng):
    controller, task = controller_and_task(name)
    dy, du = task.plant.dy, task.plant.du
    controller.check(dy, du, 50)
    live = jc.Live(controller, task.cost, key=3, listen=0)
    key = jax.random.key(3) if name == "clairvoyant" else jax.random.fold_in(jax.random.key(3), 2)
    state = first = controller.init(key)
    for t, y in enumerate(jnp.asarray(rng.normal(size=(4, dy)))):
        informed = controller.inform(state, jc.Context(jnp.int32(t), jnp.zeros(dy)))
        u, acted = controller.act(informed, y)
        chex.assert_shape(u, (du,))
        chex.assert_trees_all_equal(u, controller.act(informed, y)[0])
        assert_allclose(live.act(y), u, atol=1e-12)
        state, info = controller.update(acted, 0.5 * u, task.cost)
        live.update(0.5 * u)
        assert info is None or info.fault == 0
    chex.assert_trees_all_equal_shapes_and_dtypes(first, state, live.state)
    numbers = lambda state: eqx.filter(state, eqx.is_inexact_array)
    chex.assert_trees_all_close(numbers(live.state), numbers(state), atol=1e-12)


@pytest.mark.parametrize("name", COSTS)
def test_cost(name, rng):
    reference = rng.normal(size=(8, 2))
    cost, plain = COSTS[name](reference=reference), COSTS[name]()
    t, points = jnp.int32(5), jnp.asarray(rng.normal(size=(20, 3)))
    in_a_run = cost.schedule(2, 1, float).of_step(t)

    @jax.jit
    @jax.vmap
    def evaluate(v):
        y, u = v[:2], v[2:]
        hessian = jax.hessian(lambda v: cost(v[:2], v[2:], t))(v)
        penalty = cost.penalty(y - reference[5], u, jc.Context(t, jnp.asarray(reference[5])))
        return cost(y, u, t), [penalty, plain(y - reference[5], u, t), in_a_run(y, u)], hessian

    values, others, hessians = evaluate(points)
    assert_allclose(others, [values] * 3)
    assert (evaluate((points + points[::-1]) / 2)[0] <= (values + values[::-1]) / 2 + 1e-12).all()
    alpha, beta = in_a_run.at(t).curvature()
    curvatures = np.linalg.eigvalsh(hessians)
    assert alpha - 1e-9 <= curvatures.min() and curvatures.max() <= beta + 1e-9
    assert cost.strongly_convex == (alpha > 0) and cost.duration == 8
    with pytest.raises(ValueError, match="too short"):
        cost.check(2, 9)


@pytest.mark.parametrize("name", SOURCES)
def test_source(name):
    build, is_random = SOURCES[name]
    task, idle = jc.Task(problems.plant(), problems.cost(), build()), jc.static_feedback(0.0)
    run = lambda **start: jc.simulate(task, idle, steps=40, **start)
    first, other = run(key=0), run(key=1)
    assert task.is_random == is_random == (first.w != other.w).any()
    chex.assert_tree_all_finite(first.w)
    if is_random:
        with pytest.raises(ValueError, match="key is needed"):
            run()
    if not task.is_adaptive:
        doubled = dataclasses.replace(task, process=2 * task.process)
        whole = doubled.draw_from_start(jax.random.key(0), 80)[1]
        assert_allclose(2 * np.concatenate([first.w, run(start=first.final).w]), whole)


@pytest.mark.parametrize("name", PLANTS)
def test_plant(name):
    plant = PLANTS[name]()
    task = jc.Task(plant, problems.cost(), jc.Gaussian(0.1), jc.Gaussian(0.1))
    run = jc.simulate(task, jc.static_feedback(-0.1), steps=6, key=0)
    x = plant.x0
    for t, (y, u, w, e) in enumerate(zip(run.y, run.u, run.w, run.e, strict=True)):
        now = plant.at(jnp.int32(t))
        assert_allclose(y, now.observe(x) + e)
        x = now.advance(x, u) + w
    chex.assert_trees_all_equal_shapes_and_dtypes(x, plant.x0)
    assert_allclose(run.final.x, x)


@pytest.mark.parametrize("name", LEARNERS)
def test_learner(name, rng):
    learner, domain, z = LEARNERS[name](), jc.Ball(1.0), jnp.zeros(3)
    contexts = rng.normal(size=(96, 2, 3))
    losses = jc.AffineMemory(np.eye(2)[None], contexts, contexts @ [0.8, 0, 0.4]).unary_losses()
    losses = jax.tree.map(lambda leaf: leaf.reshape(12, 8, *leaf.shape[1:]), losses)

    def eight_rounds(carry, losses):
        def one(carry, loss):
            params, state, _ = learner.update(carry[1], carry[0], loss, domain)
            return (params, state), params

        together = learner.update_many(carry[1], carry[0], losses, domain)
        carry, path = jax.lax.scan(one, carry, losses)
        return carry, (path, jnp.where(together.exact, together.path, path), together.exact)

    path, quick, exact = jax.lax.scan(eight_rounds, (z, learner.init(z)), losses)[1]
    assert_allclose(quick, path, atol=1e-10)
    assert np.linalg.norm(path, axis=-1).max() <= 1 + 1e-8 and exact.any()
    assert np.linalg.norm(path[-1].mean(0) + np.array([0.8, 0, 0.4])) < 0.6  # From 0.89.


@pytest.mark.parametrize("name", DOMAINS)
def test_domain(name, rng):
    domain = DOMAINS[name]()
    points = jnp.asarray(rng.normal(size=(12, 2, 2, 3)) * np.geomspace(0.02, 3, 12)[:, None, None, None])
    direction = jnp.asarray(rng.normal(size=(2, 2, 3)))

    @jax.jit
    @jax.vmap
    def facts(point):
        member, clipped = domain.clip(point)
        slope = (domain.clip(point + 1e-7 * direction)[0] - member).ravel() / 1e-7
        slopes = slope, domain.jacobian(clipped).times(direction.ravel())
        return member, domain.may_exclude(point), slopes, domain.support(point - member)

    members, excluded, slopes, supports = facts(points)
    moved = (points != members).any((1, 2, 3))
    assert (excluded | ~moved).all() and moved.any() == domain.constrains
    assert_allclose(*slopes, atol=1e-5)
    assert np.isfinite(domain.diameter((2, 2, 3))) == domain.bounded
    if domain.bounded:  # The projection is the member that is furthest along its own normal.
        assert_allclose(supports, ((points - members) * members).sum((1, 2, 3)), atol=1e-9)
        distances = np.sqrt(((members[:, None] - members[None]) ** 2).sum((2, 3, 4)))
        assert distances.max() <= domain.diameter((2, 2, 3))
