"""Whole runs, beside the textbook baseline."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from textbook import WORKLOADS, Workload
from workloads import (
    PEAK_MEMORY,
    baseline_of,
    controller_of,
    in_fresh_process,
    row,
    seconds,
    seeds_of,
    task_of,
)

import jaxctrl as jc

MEDIUM = WORKLOADS["medium"]
JITS = {"jax.jit": jax.jit, "jc.jit": jc.jit}
# Other sizes and plants, which nothing was tuned on.
NEARBY = {
    "d=24": Workload(6, 2, 2, 6, 16, 3000, 100, 16384),
    "d=72": Workload(12, 2, 3, 12, 20, 1500, 48, 4096),
    "d=180": Workload(24, 5, 3, 12, 32, 700, 12, 1024),
}


def compared(task, controller, steps, seeds, regret=False):
    return lambda: jc.compare(
        task, {"": controller}, steps=steps, seeds=seeds, regret=regret, progress=False
    )


def simulated(task, controller, steps):
    return lambda: jc.simulate(task, controller, steps=steps, key=0)


def batches(workloads, plant_seed=0):
    for name, size in workloads.items():
        task, seeds = task_of(size, plant_seed), seeds_of(size)
        run = compared(task, controller_of(task, size), size.steps, seeds)
        yield row(
            name,
            run,
            size.steps * seeds,
            against="baseline",
            rival=baseline_of(size, seeds, plant_seed),
        )


def batch():
    yield from batches(WORKLOADS)


def nearby():
    yield from batches(NEARBY, plant_seed=1)


def float64():
    with jax.enable_x64(True):
        yield from batches(WORKLOADS)


def single():
    for name, size in WORKLOADS.items():
        run = simulated(task := task_of(size), controller_of(task, size), size.steps)
        yield row(name, run, size.steps, against="baseline", rival=baseline_of(size, 1))


def first_order():
    task, seeds = task_of(MEDIUM), seeds_of(MEDIUM)
    run = compared(
        task, controller_of(task, MEDIUM, learner=jc.GradientDescent()), MEDIUM.steps, seeds
    )
    yield row(
        "medium", run, MEDIUM.steps * seeds, against="baseline", rival=baseline_of(MEDIUM, seeds)
    )


def with_regret():
    for name, size in WORKLOADS.items():
        task = task_of(size)
        arguments = task, controller_of(task, size), size.steps, seeds_of(size)
        yield row(
            name,
            compared(*arguments, True),
            size.steps * seeds_of(size),
            against="no regret",
            rival=compared(*arguments),
        )


def active_radius():
    task, steps = task_of(MEDIUM), MEDIUM.steps
    controller = controller_of(task, MEDIUM, 0.2)
    one = row(
        "medium, one seed",
        simulated(task, controller, steps),
        steps,
        against="baseline",
        rival=baseline_of(MEDIUM, 1),
    )
    yield one
    yield row(
        "medium, 8 seeds",
        compared(task, controller, steps, 8),
        8 * steps,
        against="baseline",
        rival=baseline_of(MEDIUM, 8),
    )

    # One projection of the same size, in the metric and from near the point that the run ends with.
    final = simulated(task, controller, steps)().final.controller
    blocks, root, target = (
        [cp.Variable((2, 3)) for _ in range(10)],
        cp.Parameter((60, 60)),
        cp.Parameter(60),
    )
    distance = cp.sum_squares(
        root @ cp.hstack([cp.vec(block, order="C") for block in blocks]) - target
    )
    problem = cp.Problem(cp.Minimize(distance), [sum(map(cp.sigma_max, blocks)) <= 0.2])
    root.value = np.linalg.inv(np.asarray(final.core.learner.V, float))
    target.value = root.value @ (
        np.ravel(final.params) + 1e-3 * np.random.default_rng(0).normal(size=60)
    )
    theirs = 1e6 * seconds(lambda: problem.solve("CLARABEL"))[0]
    yield one | dict(against="cvxpy's projection", theirs=theirs, speedup=theirs / one["value"])


def swept():
    for name in ("small", "medium"):
        size = WORKLOADS[name]
        task, seeds = task_of(size), seeds_of(size)

        def run(radius, seed, task=task, size=size):
            return jc.simulate(
                task, controller_of(task, size, radius), steps=size.steps, key=seed, save=()
            )

        call = lambda run=run, seeds=seeds: jc.sweep(
            run, radius=[1e3, 2e3], seed=seeds // 2, progress=False
        )
        yield row(
            name, call, size.steps * seeds, against="baseline", rival=baseline_of(size, seeds)
        )


def own_jit():
    task, seeds = task_of(MEDIUM), seeds_of(MEDIUM)
    total = lambda seed: jc.simulate(
        task, controller_of(task, MEDIUM), steps=MEDIUM.steps, key=seed
    ).cost.sum()
    for name, jit in JITS.items():
        call = jax.tree_util.Partial(jit(jax.vmap(total)), jnp.arange(seeds))
        yield row(
            f"medium, {name}",
            call,
            MEDIUM.steps * seeds,
            against="baseline",
            rival=baseline_of(MEDIUM, seeds),
        )


def scaling():
    task = task_of(size := WORKLOADS["small"])
    run = lambda steps, seeds: compared(task, controller_of(task, size), steps, seeds, True)
    base = dict(against="small", rival=run(size.steps, 256), rival_count=size.steps * 256)
    for case, steps, seeds in (
        ("10 times the steps", 10 * size.steps, 256),
        ("10 times the seeds", size.steps, 2560),
    ):
        yield row(case, run(steps, seeds), steps * seeds, **base)


def startup():
    script = """
task = task_of(size := WORKLOADS["medium"])
controller, started = controller_of(task, size, {radius}), time.perf_counter()
{call}
print(time.perf_counter() - started)"""
    calls = {
        "simulate": "jc.simulate(task, controller, steps=size.steps, key=0)",
        "compare": "jc.compare(task, {'': controller}, steps=size.steps, seeds=64, regret=False)",
        "compare with regret": "jc.compare(task, {'': controller}, steps=size.steps, seeds=64)",
    }
    for name, call in calls.items():
        for radius in (1000.0, None):
            first = in_fresh_process(script.format(radius=radius, call=call))
            yield dict(case=f"first {name}, medium, radius {radius}", value=first, unit="s")


def first_plot():
    """Whole processes, from starting Python."""
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = readme.split("```python")[1].split("```")[0]
    scripts = {"import jax": "import jax", "import jaxctrl": "import jaxctrl", "README": example}
    with tempfile.TemporaryDirectory() as folder:
        cached = dict(
            JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )

        def run(script, **settings):
            command, env = [sys.executable, "-c", script], os.environ | settings
            return lambda: (
                subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
                and None
            )

        uncached = dict(JAX_ENABLE_COMPILATION_CACHE="false")
        for case, script in scripts.items():
            yield dict(case=case, value=seconds(run(script, **uncached))[0], unit="s")
        yield dict(case="README, cached", value=seconds(run(example, **cached))[0], unit="s")


def memory():
    if sys.platform != "linux":
        return
    gradient = """
task = task_of(size := WORKLOADS["medium"])
build = lambda rate: controller_of(task, size, learner=jc.SemiONS(rate))
total = lambda rate: jc.simulate(task, build(rate), steps=10**5, key=0).cost.sum()
float({jit}(jax.grad(total))(1.0))"""
    study = """
task = task_of(size := WORKLOADS["small"])
jc.compare(task, {"": controller_of(task, size)}, steps=10**6, seeds=1000)"""
    scripts = {f"gradient, medium, 1e5 steps, {jit}": gradient.format(jit=jit) for jit in JITS}
    scripts["compare with regret, small, 1000 seeds of 1e6 steps"] = study
    for case, script in scripts.items():
        yield dict(
            case=case, value=in_fresh_process(script + PEAK_MEMORY), unit="GB, whole process"
        )


def floors():
    """The least time per step that this device's matrix products and memory allow."""
    square, long = jnp.ones((2048, 2048)), jnp.ones(2**26)
    product, shift = (
        jax.jit(lambda x: jnp.matmul(x, x, precision="highest")),
        jax.jit(lambda x: x + 1),
    )
    times = seconds(lambda: product(square), lambda: shift(long))
    flops, bytes_moved = 2 * 2048**3 / times[0], 2 * long.nbytes / times[1]
    for name, size in WORKLOADS.items():
        d, p = size.memory * size.du * size.dy, size.dy + size.du
        yield dict(case=f"{name}, 6 d^2 p flops", value=6e6 * d * d * p / flops, unit="us/step")
        yield dict(
            case=f"{name}, H written and read, V once in 32 steps",
            value=8e6 * (d * p + d * d / 32) / bytes_moved,
            unit="us/step",
        )


SECTIONS = (
    batch,
    single,
    nearby,
    float64,
    first_order,
    with_regret,
    active_radius,
    swept,
    own_jit,
    scaling,
    startup,
    first_plot,
    memory,
    floors,
)
