import jax
import jax.numpy as jnp
import numpy as np
import oracles
import problems
import pytest
import scipy.linalg as la
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxctrl as jc

CASES = problems.cases("projection")
seeds = st.integers(0, 2**31)


def random_metric(rng, size, condition=1e4):
    basis = la.qr(rng.normal(size=(size, size)))[0]
    return basis @ np.diag(np.geomspace(1, condition, size)) @ basis.T


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_stored_projections(case, x64):
    metric, exact = np.array(case["Lam"]), np.ravel(case["z_star"])
    with jax.enable_x64(x64):
        point, report = jc.OperatorNormBall(case["radius"]).project(np.reshape(case["z0"], case["shape"]), metric)
    error = np.asarray(point, float).ravel() - exact
    tolerance = 1e-6 if x64 else 1e-2 if case["name"].startswith("far") else 1e-4
    assert report.converged and point.dtype == (np.float64 if x64 else np.float32)
    assert error @ metric @ error <= tolerance**2 * (exact @ metric @ exact)
    assert jc.l1_operator_norm(point) <= case["radius"] * (1 + (1e-12 if x64 else 1e-6))


@given(seeds)
def test_the_operator_norm_ball_agrees_with_a_conic_solver(seed):
    rng = np.random.default_rng(seed)
    point, metric = rng.normal(size=(3, 3, 2)), random_metric(rng, 18, 100)
    for given_metric, root in ((metric, la.cholesky(metric)), (None, np.eye(18))):
        found, report = jc.OperatorNormBall(1.5).project(point, given_metric)
        assert_allclose(
            found.ravel(), oracles.minimise_in_ball(root, root @ point.ravel(), point.shape, 1.5), atol=2e-4
        )
        assert report.active and report.certificate < 1e-6


@given(seeds, st.booleans())
def test_ball_and_box_agree_with_scipy(seed, diagonal):
    rng = np.random.default_rng(seed)
    point, metric = 2 * rng.normal(size=6), random_metric(rng, 6)
    given_metric, metric = (np.diag(metric), np.diag(np.diag(metric))) if diagonal else (metric, metric)
    assert_allclose(
        jc.Ball(1.0).project(point, given_metric).point, oracles.project_on_ball(point, metric, 1), atol=1e-7
    )
    root = la.cholesky(metric)
    boxed = scipy.optimize.lsq_linear(root, root @ point, (-0.5, 1.0), "bvls", 1e-14).x
    assert_allclose(jc.Box(-0.5, 1.0).project(point, given_metric).point, boxed, atol=1e-7)


def test_a_point_inside_is_left_alone():
    point = np.random.default_rng(0).normal(size=(3, 3, 2))
    found, report = jc.OperatorNormBall(1.001 * jc.l1_operator_norm(point)).project(
        point, random_metric(np.random.default_rng(1), 18)
    )
    assert (found == point).all() and not report.active


def test_a_batch_equals_a_loop():
    rng = np.random.default_rng(0)
    points, metric = (rng.normal(size=(4, 3, 3, 2)) * np.reshape([1, 0.01, 3, 1], (4, 1, 1, 1)), random_metric(rng, 18))
    project = lambda point: jc.OperatorNormBall(1.5).project(point, metric).point
    assert_allclose(jax.vmap(project)(points), [project(point) for point in points], atol=1e-9)


def test_derivatives_match_differences_also_at_tied_singular_values():
    rng = np.random.default_rng(0)
    direction, weights, bend = (rng.normal(size=(2, 2, 2)), rng.normal(size=(2, 2, 2)), random_metric(rng, 8, 10))

    @jax.jit
    @jax.value_and_grad
    def value(s, point, metric):
        return jnp.sum(weights * jc.OperatorNormBall(1 + s).project(point + s * direction, metric + s * bend).point)

    for point, metric in (
        (rng.normal(size=(2, 2, 2)), random_metric(rng, 8, 100)),
        (np.stack([2 * np.eye(2), 0 * np.eye(2)]), np.eye(8)),
    ):
        difference = (value(1e-6, point, metric)[0] - value(-1e-6, point, metric)[0]) / 2e-6
        assert_allclose(value(0.0, point, metric)[1], difference, rtol=1e-5)
