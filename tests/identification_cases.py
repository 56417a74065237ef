"""Random identification problems whose true response is known."""

from typing import NamedTuple

import numpy as np
import scipy.signal

LAGS = 6000
PLANTS = ("modal", "dead time", "echo", "slow", "room")
INPUTS = ("white", "coloured", "steps", "closed loop")
NOISES = ("white", "coloured", "tonal", "drift")
FLAWS = ("none", "outliers", "gaps", "records")


class Case(NamedTuple):
    u: object
    y: object
    response: np.ndarray
    kinds: tuple


def true_error(model, response):
    """The sum over all lags of the operator norm of the model's error."""
    markov = np.asarray(model.markov, float)
    response = np.reshape(response, (-1, *markov.shape[1:]))
    miss = np.zeros((max(len(markov), len(response)), *markov.shape[1:]))
    miss[: len(response)] = response
    miss[: len(markov)] -= markov
    return np.linalg.norm(miss, 2, (1, 2)).sum()


def filtered(response, u):
    return scipy.signal.fftconvolve(u[:, None], response, axes=0)[: len(u)].sum(-1)


def random_response(rng, kind, dy, du):
    lags = np.arange(LAGS)
    response = np.zeros((LAGS, dy, du))
    if kind == "room":
        taps = rng.integers(30, 400 // du)
        response[:taps] = rng.normal(size=(taps, dy, du)) * np.exp(-5 * lags[:taps] / taps)[:, None, None]
    elif kind == "slow":
        slowest = rng.uniform(20, 150)
        for i, j in np.ndindex(dy, du):
            poles = np.exp(-1 / (slowest * np.r_[1, rng.uniform(0.03, 0.5, rng.integers(3))]))
            gain = rng.uniform(0.3, 1) * np.prod(1 - poles)
            response[:, i, j] = scipy.signal.lfilter([gain], np.poly(poles), lags == 0)
    else:
        for _ in range(rng.integers(1, 5)):
            pole = (1 - 10 ** rng.uniform(-1.8, -0.3)) * np.exp(1j * rng.choice([0, rng.uniform(0, 2.5)]))
            left, right = (rng.normal(size=n) + 1j * rng.normal(size=n) for n in (dy, du))
            response += np.sqrt(1 - abs(pole)) * (pole ** lags[:, None, None] * np.outer(left, right)).real
    for j in range(du):
        most = {"dead time": 150, "slow": 30, "room": 30}.get(kind, 1)
        response[:, :, j] = delayed(response[:, :, j], rng.integers(1, most + 1))
    if kind == "echo":
        response += rng.uniform(0.2, 1) * delayed(response, rng.integers(20, 200))
    return response


def delayed(signal, steps):
    return np.concatenate([np.zeros_like(signal[:steps]), signal[:-steps]])


def random_noise(rng, kind, steps, channels):
    noise = rng.normal(size=(steps, channels))
    if kind == "coloured":
        noise = scipy.signal.lfilter([1, rng.uniform(-0.5, 0.9)], [1, -rng.uniform(0.5, 0.97)], noise, axis=0)
    if kind == "drift":
        noise += 0.2 * scipy.signal.lfilter([1], [1, -0.998], rng.normal(size=noise.shape), axis=0)
    noise /= noise.std(0)
    for _ in range(rng.integers(1, 4) * (kind == "tonal")):
        phases = rng.uniform(0.03, 2) * np.arange(steps)[:, None] + rng.uniform(0, 7, channels)
        noise += rng.uniform(1, 8) * np.sin(phases)
    return noise


def closed_loop(response, gain, probe, noise):
    """The inputs under u = probe - gain y, found in the frequency domain."""
    size = 4 * len(probe)
    plant, probes, noises = (np.fft.rfft(part, size, axis=0) for part in (response, probe, noise))
    loop = np.eye(len(gain)) + gain @ plant
    return np.fft.irfft(np.linalg.solve(loop, (probes - noises @ gain.T)[..., None])[..., 0], axis=0)[: len(probe)]


def random_case(seed):
    rng = np.random.default_rng(seed)
    kinds = plant, drive, noise, flaw = tuple(str(rng.choice(each)) for each in (PLANTS, INPUTS, NOISES, FLAWS))
    dy, du = rng.choice([1, 1, 2]), rng.choice([1, 1, 1, 2, 2, 3])
    response = random_response(rng, plant, dy, du)
    before = 1500  # Steps that are not recorded, so that no record starts at rest.
    steps = before + rng.integers(1500, 5000)
    if plant == "slow":
        steps = before + (steps - before) // 5

    u = rng.normal(size=(steps, du))
    if drive == "coloured":
        u = scipy.signal.lfilter([1], [1, -rng.uniform(0.5, 0.95)], u, axis=0)
    if drive == "steps":
        changes = np.cumsum(rng.random(u.shape) < 1 / rng.uniform(4, 40), 0)
        u = np.take_along_axis(u, changes, 0)
    level = 10 ** rng.uniform(-2.3, -0.4) * filtered(response, u).std(0)
    disturbance = level * random_noise(rng, noise, steps, dy)
    if drive == "closed loop":
        gain = rng.normal(size=(du, dy))
        gain *= 0.7 / np.linalg.norm(gain @ np.fft.rfft(response, axis=0), 2, (1, 2)).max()
        u = closed_loop(response, gain, u, disturbance)
    y = (filtered(response, u) + disturbance)[before:] + 10 * rng.normal(size=dy)
    u = u[before:] + rng.normal(size=du)

    if flaw == "outliers":
        wild = rng.random(y.shape) < 10 ** rng.uniform(-3, -1.7)
        y += wild * y.std(0) * rng.normal(size=y.shape) * 10 ** rng.uniform(0, 2)
    if flaw == "gaps":
        y[rng.random(y.shape) < rng.uniform(0, 0.05)] = np.nan
        u[rng.random(u.shape) < 0.001] = np.nan
        for signal in (u, y):
            start = rng.integers(len(y))
            signal[start : start + rng.integers(len(y) // 30)] = np.nan
    if flaw == "records":
        cuts = (len(u) * np.array([rng.uniform(0.2, 0.4), rng.uniform(0.6, 0.8)])).astype(int)
        u = [part[20:] for part in np.split(u, cuts)][::-1]
        y = [part[20:] + rng.normal(size=dy) for part in np.split(y, cuts)][::-1]
    return Case(u, y, response, kinds)


def heater_log(seed):
    """A short log of two coupled heaters that radiate, in a draughty room, with coarse sensors."""
    rng = np.random.default_rng(seed)
    steps = rng.integers(400, 1200)
    changes = np.cumsum(rng.random((steps, 2)) < 1 / rng.uniform(40, 120), 0)
    u = np.take_along_axis(rng.uniform(0, 100, (steps, 2)), changes, 0)
    u[: rng.integers(20)] = 0
    draught = scipy.signal.lfilter([0.05], [1, -0.99], rng.normal(size=(steps, 2)), axis=0)
    heater = sensor = np.full(2, 295.0 + rng.choice([0, 15]))
    y = np.zeros((steps, 2))
    for t in range(steps):
        y[t] = sensor
        loss = 0.005 * (heater - 295 - draught[t]) + 2.5e-11 * (heater**4 - 295.0**4)
        sensor = sensor + (heater - sensor) / 18
        heater = heater + [0.005, 0.003] * u[t] - loss + 0.002 * (heater[::-1] - heater)
    return u, 0.32 * np.round((y + 0.1 * rng.normal(size=y.shape)) / 0.32)


def free_run_miss(model, u, y):
    """Each output's RMS miss over its standard deviation, with a fitted offset and initial state.

    The state is that which any constant input leaves. A delay line's full state could fit anything.
    """
    u, y = (np.reshape(np.asarray(signal, float), (len(signal), -1)) for signal in (u, y))
    response = np.asarray(model.markov, float)
    miss = y - filtered(response, u)
    steps = np.stack([filtered(response, np.ones(u.shape) * unit) for unit in np.eye(u.shape[1])])
    for channel in range(y.shape[1]):
        free = np.column_stack([np.ones(len(y)), *steps[:, :, channel]])
        miss[:, channel] -= free @ np.linalg.lstsq(free, miss[:, channel])[0]
    return miss.std(0) / y.std(0)
