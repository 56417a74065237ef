"""`identify`, against responses that are known because the records were made from them."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import published
import pytest
import scipy.linalg
import scipy.signal
from identification_cases import filtered, free_run_miss, heater_log, random_case, true_error
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.systems._whitening import Whitener

U, NOISE, OTHER = np.random.default_rng(0).normal(size=(3, 1000))
LAG = np.r_[0, 0.2 * 0.8 ** np.arange(100)]
STEPS = np.repeat(U[:25], 40)


def output(response, u=U, noise=0.01):
    return scipy.signal.lfilter(response, 1, u) + noise * NOISE[: len(u)]


def check(response, u, y, most=0.05, **options):
    """The stated error covers the true one, and is under `most` of the response."""
    model = jc.identify(u, y, **options)
    assert true_error(model, response) <= model.error < most * abs(response).sum()
    return model


def loop(pole, dither, integral=0.0):
    """The inputs and outputs of x' = pole x + u / 2 + w under PI control."""
    u, y = np.zeros((2, len(U)))
    for t in range(len(U) - 1):
        u[t] = -0.8 * y[t] - integral * y[:t].sum() + dither * U[t]
        y[t + 1] = pole * y[t] + 0.5 * u[t] + 0.02 * NOISE[t]
    return u[:-1], y[:-1]


def with_values(signal, where, value):
    signal = signal.copy()
    signal[where] = value
    return signal


@pytest.mark.parametrize("taps", [np.r_[np.zeros(200), 1], np.r_[1, np.zeros(49), 1]], ids=["dead time", "echo"])
def test_late_responses(taps):
    response = np.convolve(taps, LAG)
    check(response, U, output(response), most=0.15)


def test_a_response_with_no_short_formula():
    response = np.r_[np.zeros(20), OTHER[:60] * np.exp(-np.arange(60) / 20)]
    check(response, U, output(response))


def test_a_slow_process_in_a_short_log_that_does_not_start_at_rest():
    response = np.r_[0, 0.01 * 0.99 ** np.arange(2000)]
    check(response, STEPS[600:], output(response, STEPS, 0.002)[600:], most=0.1)


def test_each_input_has_its_own_dead_time_and_each_channel_its_own_units():
    response = np.zeros((150, 2, 2))
    response[:101, :, 0] = np.outer(LAG, [1, -2])
    response[30:131, :, 1] = np.outer(LAG, [3, 1])
    u = np.c_[U, OTHER]
    units = np.array([1e-4, 1e4])
    model = jc.identify(u * units, (filtered(response, u) + 0.01 * NOISE[:, None]) * units)
    assert_allclose(np.asarray(model.markov)[:40] / units[:, None] * units, response[:40], atol=0.003)


FLAWS = {
    "an outlier": lambda y: (U, with_values(y, 500, 100)),
    "small outliers": lambda y: (U, y + 0.5 * (OTHER > 2)),
    "a run of error codes": lambda y: (U, with_values(y, slice(500, 520), -9999)),
    "an outlier in u": lambda y: (with_values(U, 500, 1e3), y),
    "gaps in y": lambda y: (U, with_values(y, OTHER > 0.5, np.nan)),
    "gaps in u": lambda y: (with_values(U, np.r_[100, 500:560], np.nan), y),
    "a loud tone": lambda y: (U, y + 10 * np.sin(0.2 * np.arange(1000))),
    "drift": lambda y: (U, y + 0.01 * np.cumsum(OTHER)),
    "records with their own offsets": lambda y: ([U[600:], U[:500]], [y[600:] + 5, y[:500]]),
    "lists of samples": lambda y: (list(U[:, None]), list(y[:, None])),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_flawed_logs(flaw):
    check(LAG, *FLAWS[flaw](output(LAG)), most=0.1)


def test_a_single_pulse_is_not_taken_for_an_outlier():
    pulse = 1.0 * (np.arange(300) == 20)
    check(LAG, pulse, output(LAG, pulse, 1e-4))


def test_feedback_with_excitation():
    check(np.r_[0, 0.5 * 0.9 ** np.arange(300)], *loop(0.9, dither=0.5), most=0.3)


def test_slight_feedthrough_counts_as_error():
    response = with_values(LAG, 0, 0.004)
    check(response, U, output(response, noise=0.001))


def test_what_the_horizon_cuts_off_counts_as_error():
    assert check(LAG, U, output(LAG), most=0.4, order=1, horizon=5).horizon == 5


@pytest.mark.slow
def test_taps_too_many_for_the_record_count_as_error():
    response = np.r_[0, OTHER[:300]]
    check(response, U[400:], output(response)[400:], most=10)


REFUSALS = {
    "feedthrough.*gains .0.(7|69)": lambda: (U, output(with_values(LAG, 0, 0.7))),
    "feedthrough.*gains .0.3": lambda: (STEPS, output(with_values(LAG, 0, 0.3), STEPS, 0.001)),
    "fixed feedback of y": lambda: loop(0.9, dither=0, integral=0.1),
    "unstable, with a pole of size 1.05": lambda: loop(1.05, dither=0.5),
    "no response": lambda: (U, NOISE),
    "same number of records": lambda: ([U, U], [U]),
    "1000 and 999 in record 1": lambda: ([U, U], [U, U[1:]]),
    "records of u must have the same channels": lambda: ([U, np.c_[U, U]], [U, U]),
    "y must be finite.*step 7": lambda: (U, with_values(U, 7, np.inf)),
    "channel 0 of y holds only NaN": lambda: (U, U * np.nan),
    "too many gaps": lambda: (with_values(U, slice(0, None, 2), np.nan), with_values(U, slice(1, None, 2), np.nan)),
    "records of under 12 steps": lambda: (np.split(U[:800, None], 100), np.split(U[:800, None], 100)),
    "u is too long": lambda: np.zeros((2, 500_001)),
    "u has 33 channels": lambda: (np.zeros((100, 33)), U[:100]),
    "u must be a rectangular array": lambda: (["on", "off"], U),
}


@pytest.mark.lenient
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        jc.identify(*REFUSALS[message]())


def test_the_whitener_gives_the_exact_gaussian_likelihood_despite_gaps():
    taps = np.poly([0.9, -0.5, 0.3])
    ringing = scipy.signal.lfilter([1], taps, np.arange(1000) == 0)
    missing = np.isin(np.arange(30), [1, 10, 11, 29])
    covariance = scipy.linalg.toeplitz(np.correlate(ringing, ringing, "full")[999:1029])[~missing][:, ~missing]
    whitener = Whitener(taps, missing)
    known = U[:30][~missing]
    assert_allclose(np.sum(whitener(U[None, :30]) ** 2), known @ np.linalg.solve(covariance, known))
    assert_allclose(whitener.opening_volume + whitener.gap_volume.sum(), np.linalg.slogdet(covariance)[1])


def impulse_response(plant, steps):
    A, B, C = (np.asarray(matrix, float) for matrix in (plant.A, plant.B, plant.C))
    responses = scipy.signal.dimpulse((A, B, C, np.zeros((len(C), B.shape[1])), 1), n=steps)[1]
    return np.stack(responses, -1)


@pytest.mark.usefixtures("float32")
def test_a_long_smooth_response_is_a_small_system():
    lags = np.arange(1500)
    taps = np.c_[0.996**lags - 0.9**lags, 1e-5 * 0.99**lags * np.sin(0.1 * lags)][:, :, None]
    plant = jc.IdentifiedModel(jnp.asarray(taps, "float32"), jnp.float32(1)).as_system()
    assert plant.dx == 4 and plant.dtype == np.float32
    assert (abs(impulse_response(plant, 1500) - taps).sum(0) < 1e-3 * abs(taps).sum(0)).all()


def test_a_rough_or_a_traced_response_is_a_delay_line():
    model = jc.IdentifiedModel(jnp.asarray(np.r_[0, U[:200]])[:, None, None], jnp.asarray(0.1))
    assert_allclose(impulse_response(model.as_system(), 201), model.markov)
    assert_allclose(jax.jit(lambda model: model.as_system().C)(model), U[None, :200])


@pytest.mark.slow
def test_a_simulated_heater_that_is_not_linear():
    u, y = heater_log(11)
    assert free_run_miss(jc.identify(u, y), u, y).max() < 0.15


@published.needs_data
def test_the_heater_under_a_sine():
    data = pd.read_csv(published.DATA / "records/tclab_sine.csv")
    model = jc.identify(data.Q1, data.T1)
    assert free_run_miss(model, data.Q1, data.T1) < 0.05
    assert model.markov.sum().item() == pytest.approx(0.76, abs=0.05)


@published.needs_data
def test_the_two_heaters():
    data = pd.read_csv(published.DATA / "records/tclab_two_heaters.csv").to_numpy()
    u, y = data[:, 1:3], data[:, 3:5]
    model = jc.identify(u, y)
    assert ((y - model.predict(u)).std(0) < 0.15 * y.std(0)).all()
    assert (np.diag(model.markov.sum(0)) > 0.2).all()


@pytest.mark.slow
def test_importing_does_not_load_scipys_signal_processing():
    script = "import sys, jaxctrl; assert not {'scipy.signal', 'scipy.ndimage'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_drc_ons_controls_a_slow_process_from_its_model():
    response = np.r_[0, 0.005 * 0.995 ** np.arange(4000)]
    model = jc.identify(STEPS, output(response, STEPS, 0.002))
    assert model.horizon > 1000 and model.as_system().dx == 1
    cost = jc.Quadratic(1.0, 1e-4)
    task = jc.Task(jc.LinearSystem(0.995, 0.005), cost, jc.Sinusoid(300))
    controller = jc.drc_ons(model, cost)
    learned, idle = (
        jc.simulate(task, each, steps=3000, key=0).cost[2000:].sum() for each in (controller, controller.nominal)
    )
    assert learned < 0.1 * idle


@pytest.mark.slow
def test_a_thousand_taps_in_a_long_record():
    u, noise = np.random.default_rng(1).normal(size=(2, 100_000))
    response = np.r_[np.zeros(30), OTHER * np.exp(-np.arange(1000) / 250)]
    check(response, u, scipy.signal.lfilter(response, 1, u) + 0.1 * noise, most=0.03)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("count", "share"), [(30, 0.9), pytest.param(200, 0.95, marks=pytest.mark.exhaustive)])
def test_the_error_covers_the_true_one_over_random_cases(count, share):
    ratios = []
    for seed in range(2000, 2000 + count):
        case = random_case(seed)
        try:
            model = jc.identify(case.u, case.y)
        except ValueError:
            ratios.append(0)  # A refusal counts as a miss.
        else:
            ratios.append(model.error / true_error(model, case.response))
    assert np.mean(np.array(ratios) >= 1) >= share and np.median(ratios) < 10
