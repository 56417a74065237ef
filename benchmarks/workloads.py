"""The baseline's workloads, posed through jaxctrl's public interface, and how they are timed."""

import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from textbook import NOISE, PERIOD, Workload, experiment, random_plant

import jaxctrl as jc

# Not `ru_maxrss`, which starts at the parent process's peak.
PEAK_MEMORY = """
kilobytes = Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]
print(int(kilobytes) * 1024 / 1e9)"""


def task_of(size: Workload, seed: int = 0) -> jc.Task:
    process = jc.Sinusoid(PERIOD, phase=np.arange(size.dx)) + jc.Gaussian(NOISE)
    return jc.Task(jc.LinearSystem(*random_plant(size, seed)), jc.Quadratic(1.0, 1.0), process)


def controller_of(task: jc.Task, size: Workload, radius=1000.0, learner=None):
    """DRC with K = 0 and, unless told otherwise, Semi-ONS at its defaults."""
    nominal = jc.static_feedback(np.zeros((size.du, size.dy)))
    learner = jc.SemiONS() if learner is None else learner
    return jc.drc(
        task.plant, task.cost, learner, nominal=nominal, memory=size.memory, radius=radius
    )


def seeds_of(size: Workload) -> int:
    return size.cpu_seeds if jax.default_backend() == "cpu" else size.gpu_seeds


def baseline_of(size: Workload, seeds: int, plant_seed: int = 0):
    run, keys = experiment(size, plant_seed), jax.random.split(jax.random.key(0), seeds)
    return jax.default_matmul_precision("highest")(lambda: run(keys))


def seconds(*calls, repeats: int = 9, budget: float = 8.0) -> list[float]:
    """Each call's median time, after a first run that compiles.

    Slow calls are repeated less, but three times.

    The calls take turns, so that a change in the machine's load reaches all of them.
    """

    def once(call) -> float:
        started = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - started

    for call in calls:
        once(call)
    rounds = []
    while len(rounds) < 3 or (len(rounds) < repeats and np.sum(rounds) < budget):
        rounds.append([once(call) for call in calls])
    return np.median(rounds, 0).tolist()


def row(
    case: str,
    call,
    count: float,
    unit: str = "us/step",
    against: str = "",
    rival=None,
    rival_count=None,
) -> dict:
    """A timing per `count` units, beside a `rival` call on as many or on `rival_count`; `speedup`
    is their ratio.
    """
    scale = dict(us=1e6, ms=1e3)[unit[:2]]
    times = seconds(call) if rival is None else seconds(call, rival)
    found = dict(case=case, value=times[0] * scale / count, unit=unit)
    if rival is None:
        return found
    theirs = times[1] * scale / (rival_count or count)
    return found | dict(against=against, theirs=theirs, speedup=theirs / found["value"])


def in_fresh_process(script: str) -> float:
    """The number that a script prints, with these names, the baseline's workloads and no compiled
    programs.
    """
    preamble = "from workloads import *; from textbook import WORKLOADS\n"
    preamble += "jax.config.update('jax_enable_compilation_cache', False)\n"
    done = subprocess.run(
        [sys.executable, "-c", preamble + script],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        check=True,
    )
    return float(done.stdout)
