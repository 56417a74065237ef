"""Runs under `vmap` over an explicit mesh of two devices, which needs a process of its own."""

import contextlib

import jax
import numpy as np
import problems
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxctrl as jc


def regret(seed):
    task, controller = problems.task(), problems.controller(radius=0.5)
    run = jc.simulate(task, controller, steps=70, key=seed)
    return jc.regret(run, jc.best_in_hindsight(task, controller, run))[-1]


def designed(scale):
    plant = jc.LinearSystem(scale * problems.plant().A, [0.0, 1.0], [1.0, 0.0])
    task = jc.Task(plant, problems.cost(), jc.Sinusoid(9))
    return jc.simulate(task, jc.drc_ons(plant, task.cost, memory=2), steps=40, every=7).cost.sum()


jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("lanes",), (AxisType.Explicit,))
cases = ((regret, np.arange(4), jax.set_mesh), (jax.grad(designed), np.linspace(0.7, 1, 4), contextlib.nullcontext))
for function, lanes, context in cases:
    expected = jax.jit(jax.vmap(function))(lanes)
    with context(mesh):
        found = jax.jit(jax.vmap(function))(jax.device_put(lanes, NamedSharding(mesh, PartitionSpec("lanes"))))
    assert found.sharding.spec == PartitionSpec("lanes")
    np.testing.assert_allclose(found, expected, rtol=1e-3)
