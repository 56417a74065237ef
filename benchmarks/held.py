"""Held filters, and the runs that go step by step. All have the default guard."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from rollouts import MEDIUM, NEARBY, compared, simulated
from textbook import WORKLOADS
from workloads import PEAK_MEMORY, baseline_of, in_fresh_process, row, seeds_of, task_of

import jaxctrl as jc

LONGER = 8
SAMPLE_RATE = 16_000


def no_feedback(size):
    return jc.static_feedback(np.zeros((size.du, size.dy)))


def guarded(task, size, error=0.0, **settings):
    """`drc_ons` with K = 0, on a model whose gain is off by `error`."""
    plant = task.plant
    model = jc.LinearSystem(plant.A, (1 + error) * plant.B, plant.C) if error else plant
    return jc.drc_ons(model, task.cost, nominal=no_feedback(size), memory=size.memory, **settings)


def beside_baseline(case, task, controller, size, longer=1, plant_seed=0):
    seeds, steps = seeds_of(size), longer * size.steps
    return row(
        case,
        compared(task, controller, steps, seeds),
        steps * seeds,
        against="baseline",
        rival=baseline_of(size, seeds, plant_seed),
        rival_count=size.steps * seeds,
    )


def with_adversary(task):
    pushing = jc.Adversary(lambda seen: 0.01 * jnp.tanh(seen.x))
    return jc.Task(task.plant, task.cost, task.process + pushing)


def every_step():
    for name, size in WORKLOADS.items():
        task = task_of(size)
        yield beside_baseline(f"{name}, exact model", task, guarded(task, size), size)
    task = task_of(MEDIUM)
    yield beside_baseline("medium, wrong model", task, guarded(task, MEDIUM, 0.01), MEDIUM)
    yield beside_baseline("medium, adversary", with_adversary(task), guarded(task, MEDIUM), MEDIUM)
    for name in ("small", "medium"):
        task = task_of(size := WORKLOADS[name])
        unknown = jc.drc_ons_unknown(
            no_feedback(size), task.cost, steps=size.steps, memory=size.memory
        )
        yield beside_baseline(f"{name}, drc_ons_unknown", task, unknown, size)


def held():
    for plant_seed, sizes in enumerate((WORKLOADS, NEARBY)):
        for name, size in sizes.items():
            task = task_of(size, plant_seed)
            controller = guarded(task, size, update_every="auto")
            case = f"{name}, {LONGER} times as long"
            yield beside_baseline(case, task, controller, size, LONGER, plant_seed)


def held_slow_paths():
    task = task_of(MEDIUM)
    auto = lambda **settings: guarded(task, MEDIUM, update_every="auto", **settings)
    yield beside_baseline("medium, wrong model", task, auto(error=0.01), MEDIUM)
    yield beside_baseline("medium, adversary", with_adversary(task), auto(), MEDIUM)
    yield beside_baseline("medium, radius 0.2", task, auto(radius=0.2), MEDIUM)
    steps = LONGER * MEDIUM.steps
    yield row(
        f"medium, one seed, {LONGER} times as long",
        simulated(task, auto(), steps),
        steps,
        against="baseline",
        rival=baseline_of(MEDIUM, 1),
        rival_count=MEDIUM.steps,
    )


def room(taps: int) -> np.ndarray:
    """An impulse response that dies away, after a step's delay."""
    lags = np.arange(taps)
    return (lags > 0) * np.random.default_rng(0).normal(size=taps) * np.exp(-5 * lags / taps) / 8


def long_filter():
    if sys.platform != "linux":
        return
    script = """
from held import room
plant, cost = jc.LinearSystem.from_impulse_response(room(1000)), jc.Quadratic(1.0, 0.01)
task = jc.Task(plant, cost, (jc.Sinusoid(37) + jc.Gaussian()).through(plant.B), jc.Gaussian(0.01))
controller = jc.drc_ons(plant, cost, memory=4096, update_every="auto")
assert not jc.compare(task, {"": controller}, steps=100_000, seeds=1).failed.any()"""
    started = time.perf_counter()
    peak = in_fresh_process(script + PEAK_MEMORY)
    case = "4,096 parameters, 1,000 taps, 100,000 steps, with regret"
    yield dict(case=case, value=peak, unit="GB, whole process")
    yield dict(case=case, value=time.perf_counter() - started, unit="s, whole process")


def call_times(step, taps: np.ndarray, steps: int, period: float) -> np.ndarray:
    """Each call's microseconds, in a loop around this plant that waits for each `period` to end."""
    noise = np.sin(np.arange(steps) / 6) + 0.1 * np.random.default_rng(1).normal(size=steps)
    inputs, backwards = np.zeros(len(taps) + steps), taps[:0:-1].copy()
    times, y, begun = np.zeros(steps), np.zeros(1, np.float32), time.perf_counter()
    for t in range(steps):
        y[0] = noise[t] + backwards @ inputs[t : t + len(backwards)]
        while (started := time.perf_counter()) < begun + t * period:
            pass
        u = step(y)
        times[t] = time.perf_counter() - started
        inputs[t + len(backwards)] = u[0]
    return 1e6 * times


def live_step():
    taps, cost, steps = room(400), jc.Quadratic(1.0, 0.01), 4 * SAMPLE_RATE
    plant = jc.LinearSystem.from_impulse_response(taps)
    controller = jc.drc_ons(plant, cost, memory=512, update_every="auto")
    smallest = jax.jit(lambda y: 0 * y)
    for pace, period in (("flat out", 0), ("at 16 kHz", 1 / SAMPLE_RATE)):
        theirs = np.median(call_times(lambda y: np.asarray(smallest(y)), taps, steps, period))
        times = call_times(jc.Live(controller, cost).step, taps, steps, period)
        percentiles = {f"{share}th percentile": np.percentile(times, share) for share in (99, 99.9)}
        for name, value in (dict(median=np.median(times), mean=times.mean()) | percentiles).items():
            yield dict(
                case=f"512 held taps, {pace}, {name}",
                value=value,
                unit="us/step",
                against="smallest jitted call",
                theirs=theirs,
                speedup=theirs / value,
            )


SECTIONS = every_step, held, held_slow_paths, long_filter, live_step
