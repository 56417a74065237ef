"""The program that a GPU or TPU gets differs from a CPU's. These tests need neither."""

import contextlib
from unittest import mock

import jax
import numpy as np
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc


@contextlib.contextmanager
def tuned_for(backend):
    jax.clear_caches()
    with mock.patch.object(jax, "default_backend", return_value=backend):
        yield
    jax.clear_caches()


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
def test_a_whole_experiment_lowers_for_accelerators_at_full_precision(platform, backend):
    with tuned_for(backend):
        experiment = jax.jit(lambda A: regrets(A, 1.0, 4, seeds=3))
        module = jax.export.export(experiment, platforms=[platform])(problems.plant().A).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert "lapack" not in module and products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_the_program_for_accelerators_gives_the_cpus_results():
    def results(backend):
        with tuned_for(backend):
            # One lane, since on a CPU that program's batched LAPACK calls could deadlock.
            experiment = jax.jit(lambda radius: regrets(problems.plant().A, radius, 33, seeds=1))
            return np.array([experiment(1.0), experiment(1e3)])[..., 0].T

    (expected, projected), (found, _) = results("cpu"), results("gpu")
    assert projected[0] and not projected[1]
    assert_allclose(found, expected, rtol=1e-6)
