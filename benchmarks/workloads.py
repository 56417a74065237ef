"""The baseline's workloads, posed through jaxctrl's public interface."""

import time

import jax
import numpy as np
from textbook import NOISE, PERIOD, Workload, experiment, random_plant

import jaxctrl as jc


def task_of(size: Workload, seed: int = 0) -> jc.Task:
    process = jc.Sinusoid(PERIOD, phase=np.arange(size.dx)) + jc.Gaussian(NOISE)
    return jc.Task(jc.LinearSystem(*random_plant(size, seed)), jc.Quadratic(1.0, 1.0), process)


def controller_of(task: jc.Task, size: Workload, radius=1000.0, learner=None):
    """DRC with K = 0 and, unless told otherwise, Semi-ONS at its defaults."""
    nominal = jc.static_feedback(np.zeros((size.du, size.dy)))
    learner = jc.SemiONS() if learner is None else learner
    return jc.drc(task.plant, task.cost, learner, nominal=nominal, memory=size.memory, radius=radius)


def seeds_of(size: Workload) -> int:
    return size.cpu_seeds if jax.default_backend() == "cpu" else size.gpu_seeds


def seconds(call, repeats: int = 5, budget: float = 3.0) -> float:
    """The median time of a call after a first one that compiles. Slow calls are repeated less."""
    jax.block_until_ready(call())
    times = []
    while len(times) < repeats and sum(times) < budget:
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def baseline_seconds(size: Workload, seeds: int, plant_seed: int = 0) -> float:
    with jax.default_matmul_precision("highest"):
        run, keys = experiment(size, plant_seed), jax.random.split(jax.random.key(0), seeds)
        return seconds(lambda: run(keys))
