"""Optimisation with memory, without a plant, and the contract that every learner keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

STEPS = 400
rng = np.random.default_rng(0)
G, Y = (rng.normal(size=(3, 2, 2)) * np.reshape([1, 0.3, 0.1], (3, 1, 1)), rng.normal(size=(STEPS, 2, 3)))
H = np.array([sum(G[i] @ Y[t - i] for i in range(min(t + 1, 3))) for t in range(STEPS)])
V = -H @ [1.0, -0.5, 0.5] + 0.1 * rng.normal(size=(STEPS, 2))

LEARNERS = {
    "semi-ons": lambda: jc.SemiONS(),
    "paper's semi-ons": lambda: jc.SemiONS(weighted=False, regularizer=5.0),
    "ons": lambda: jc.OnlineNewtonStep(2.0, 10.0),
    "gradient descent": lambda: jc.GradientDescent(),
    "adam": lambda: jc.Optax(optax.adam, learning_rate=0.03),
    "parameter-free": lambda: jc.ParameterFree("adagrad"),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_learns_within_its_domain_and_is_scored_exactly(name):
    run = jc.play(LEARNERS[name](), jc.AffineMemory(G, Y, V), jc.Ball(1.0))
    z, hessian = np.asarray(run.iterates), np.einsum("tpi,tpj->ij", H, H)
    best = oracles.project_on_ball(np.linalg.solve(hessian, -np.einsum("tpi,tp->i", H, V)), hessian, 1.0)
    least = np.sum((V + H @ best) ** 2)
    real = V + np.array([sum(G[i] @ Y[t - i] @ z[t - i] for i in range(min(t + 1, 3))) for t in range(STEPS)])
    assert_allclose(run.best, best, atol=1e-6)
    assert_allclose(run.memory_regret[-1], np.sum(real**2) - least, rtol=1e-6)
    assert_allclose(run.unary_regret[-1], np.sum((V + np.einsum("tpd,td->tp", H, z)) ** 2) - least, rtol=1e-6)
    assert_allclose(run.movement[-1], np.linalg.norm(np.diff(z, axis=0), axis=1).sum())
    assert np.linalg.norm(z, axis=1).max() <= 1 + 1e-9
    assert run.memory_regret[-1] < 0.15 * (np.sum(V**2) - least)


def test_online_newton_step_agrees_with_a_dense_transcription():
    z, metric, path = np.zeros(3), 10 * np.eye(3), []
    for matrix, offset in zip(H, V, strict=True):
        path.append(z)
        gradient = 2 * matrix.T @ (offset + matrix @ z)
        metric = metric + np.outer(gradient, gradient)
        z = oracles.project_on_ball(z - 2 * np.linalg.solve(metric, gradient), metric, 1.0)
    assert_allclose(jc.play(LEARNERS["ons"](), jc.AffineMemory(G, Y, V), jc.Ball(1.0)).iterates, path, atol=1e-7)


def test_the_theorem_holds_and_approximate_losses_cost_more():
    problem, domain = jc.AffineMemory(G, Y, V), jc.Ball(1.0)
    theorem = jc.semi_ons_theorem(problem, domain)
    gain, context = np.linalg.norm(G, 2, (1, 2)).sum(), np.linalg.norm(Y, 2, (1, 2)).max()
    assert_allclose([theorem.step_size, theorem.regularizer], [0.5, 6 * 2 * (gain * context) ** 2])
    assert_allclose(jc.semi_ons_theorem(problem, domain, model_error=0.1)[:2], [1.5, STEPS * 0.01 + 2 * gain**2])
    assert 0 < jc.play(jc.SemiONS(*theorem[:2], weighted=False), problem, domain).memory_regret[-1] < theorem.bound
    exact, wrong = (jc.play(jc.SemiONS(), problem, domain, seen=jc.AffineMemory(size * G, Y, V)) for size in (1, 2))
    assert wrong.memory_regret[-1] > 2 * exact.memory_regret[-1]
    assert_allclose(wrong.best, exact.best)


def test_the_control_theorems_settings():
    arguments = jc.LinearSystem(0.5, 1.0), jc.Quadratic(1.0, 1.0), jc.static_feedback(0.0)
    sizes = dict(steps=10_000, memory=4, radius=2.0, signal_bound=3.0)
    # R_G = 3, and the tail after lag h is 2^(1 - h), which is first under 3 / 100 at h = 7.
    lipschitz = 2 * (3 + 3 * 2 * 3)
    bound = 3 * 2 * 7 * (4 * 3 * 6) ** 2 + 3 * 4 * (7 * lipschitz) ** 2 * 3 * np.log(10_001) / 2
    assert_allclose(jc.drc_ons_theorem(*arguments, **sizes)[:4], [0.5, 6 * 7 * (6 * 3) ** 2, 7, bound])
    unknown = jc.drc_ons_theorem(*arguments, **sizes, failure_probability=1e-5)
    assert (unknown.step_size, unknown.horizon, unknown.exploration_steps) == (1.5, 13, 13**2 * 100 * 2)
    assert jc.policy_class(1000, 2.0, 0.5, 1.0) == (14, 8.0)


def test_the_adversary_forces_its_lower_bound_and_tuned_ons_keeps_its_upper_one():
    n, eps = 8, 1 / 32
    learner, bound = jc.OnlineNewtonStep.tuned(
        lipschitz=2 * eps * (1 + eps),
        exp_concavity=0.5 / (1 + eps) ** 2,
        diameter=2,
        dimension=1,
        steps=n**3,
        movement_weight=1,
    )
    runs = jax.vmap(lambda seed: jc.play(learner, jc.movement_adversary(seed, n**3), jc.Box(-1, 1)))(jnp.arange(1000))
    penalised = runs.unary_regret[:, -1] + runs.movement[:, -1]
    assert 0.29 * n < penalised.mean() < 0.6 * n and penalised.max() < bound
