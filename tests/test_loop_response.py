"""Frequency responses and margins, against python-control, eigenvalues and simulation."""

import control
import jax
import matplotlib.pyplot as plt
import numpy as np
import oracles
import problems
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.controllers._as_linear import as_linear_controller
from jaxctrl.systems._frequency import Transfer, resolving_grid, share_seen


def random_plant(seed, du=1, dy=1, radius=0.9):
    return jc.LinearSystem(*oracles.random_plant(np.random.default_rng(seed), 4, du, dy, radius))


def open_loop(plant, controller, broken_at="output"):
    P = control.ss(*map(np.asarray, (plant.A, plant.B, plant.C)), 0, dt=1)
    K = control.ss(*map(np.asarray, (controller.A, controller.B, controller.C, controller.D)), dt=1)
    return -(P * K if broken_at == "output" else K * P)


def radius_with(loop, factors):
    """Of the closed loop, with each channel multiplied by a complex factor."""
    return abs(np.linalg.eigvals(loop.A - loop.B * factors @ loop.C)).max()


@pytest.mark.parametrize("seed", range(6))
def test_no_peak_hides_between_the_points_of_a_grid(seed):
    rng = np.random.default_rng(seed)
    widths = 10.0 ** rng.uniform(-7, -1, 4)
    angles = rng.uniform(0, np.pi, 4)
    rotation = lambda angle: np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    A = scipy.linalg.block_diag(*[(1 - width) * rotation(angle) for width, angle in zip(widths, angles, strict=True)])
    system = Transfer.of(A, rng.normal(size=(8, 1)) * widths.repeat(2)[:, None], rng.normal(size=(1, 8)), [[0.0]])
    taps = rng.normal(size=10)
    peak = lambda grid: abs(system.at(grid)[:, 0, 0] * np.polyval(taps, np.exp(-1j * grid))).max()

    around_poles = angles + np.outer(np.linspace(-10, 10, 2001), widths)
    true = peak(np.concatenate([around_poles.ravel(), np.linspace(0, np.pi, 10_000)]))
    grid = resolving_grid([system.poles], 9, 1.0)
    assert len(grid) < 70 and share_seen(1.0) * true <= peak(grid)


DESIGNS = {
    "observer": lambda plant: jc.drc_ons(plant, problems.cost(), memory=3),
    "truncated, basis": lambda plant: jc.drc_ons(plant, problems.cost(), basis=jc.spectral_basis(2, 5), horizon=6),
    "one tap, bias": lambda plant: jc.drc_ons(
        plant, problems.cost(), nominal=jc.static_feedback(np.zeros((2, 3))), memory=1, bias=True
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_a_fixed_filter_as_a_linear_controller_gives_the_same_inputs_under_limits(design):
    model = random_plant(1, 2, 3)
    controller = DESIGNS[design](model)
    params = 0.05 * np.random.default_rng(0).normal(size=controller.shape)
    params[:, :, 3:] = 0
    plant = jc.LinearSystem(0.95 * model.A, 1.1 * model.B, model.C)
    task = jc.Task(plant, problems.cost(), jc.Gaussian(1.0), input_limits=0.2)
    expected = jc.simulate(task, controller.frozen(params), steps=30, key=0).u
    assert 0 < (abs(np.asarray(expected)) == 0.2).mean() < 1
    assert_allclose(
        jc.simulate(task, as_linear_controller(controller, params), steps=30, key=0).u, expected, atol=1e-10
    )


@pytest.mark.parametrize("seed", range(6))
def test_classical_margins_are_python_controls_and_are_exact(seed):
    plant = random_plant(seed, radius=1.2 if seed % 2 else 0.9)
    controller = jc.lqg(plant, problems.cost())
    loop = open_loop(plant, controller)
    found = jc.loop_response(plant, controller)
    assert found.stable and found.margins == "classical"
    assert_allclose(found.loop[:, 0, 0], loop(np.exp(1j * found.frequencies)), rtol=1e-7)
    assert_allclose(found.sensitivity, 1 / (1 + found.loop), rtol=1e-7)

    sampled = control.frd(loop, np.linspace(1e-4, np.pi - 1e-4, 1000))
    phases = control.stability_margins(sampled, returnall=True)[1]
    assert found.phase_margin == pytest.approx(abs(phases).min(initial=np.inf), rel=1e-3)
    peak = abs(1 / (1 + loop(np.exp(1j * np.linspace(0, np.pi, 4000))))).max()
    assert found.peak_sensitivity == pytest.approx(peak, rel=1e-4)
    lower, upper = found.gain_margin
    assert (lower > 0) == bool(seed % 2)
    assert max(radius_with(loop, gain) for gain in np.linspace(1.001 * lower, 0.999 * upper, 50)) < 1
    assert_allclose([radius_with(loop, gain) for gain in (lower, upper) if gain], 1, atol=1e-7)


def test_integrators_and_an_idle_loop():
    integrator = jc.loop_response(jc.LinearSystem(1.0, 1.0), jc.static_feedback(-0.5), frequencies=[0, np.pi])
    assert_allclose(integrator.gain_margin, (0, 4), atol=1e-12)
    assert_allclose(integrator.sensitivity[:, 0, 0], [0, 4 / 3], atol=1e-12)
    assert integrator.phase_margin == pytest.approx(np.degrees(np.arccos(0.25)))
    idle = jc.loop_response(jc.LinearSystem(0.5, 1.0), jc.static_feedback(0.0))
    assert (idle.gain_margin, idle.phase_margin, idle.peak_sensitivity_db) == ((0, np.inf), np.inf, 0)
    for pole in (1.0, 1.5):
        unstable = jc.loop_response(jc.LinearSystem(pole, 1.0), jc.static_feedback(0.0))
        assert not unstable.stable and unstable.spectral_radius == pole
        assert (unstable.gain_margin, unstable.phase_margin, unstable.peak_sensitivity) == ((1, 1), 0, np.inf)


@pytest.mark.parametrize("broken_at", ["output", "input"])
def test_disk_margins_hold_for_all_channels_at_once(broken_at):
    plant = random_plant(1, 2, 3)
    controller = jc.lqg(plant, problems.cost())
    loop = open_loop(plant, controller, broken_at)
    found = jc.loop_response(plant, controller, broken_at=broken_at)
    assert found.margins == "disk" and found.phase_margin > 5
    assert_allclose(found.loop, loop(np.exp(1j * found.frequencies)).transpose(2, 0, 1), atol=1e-9)
    assert_allclose(found.sensitivity, np.linalg.inv(np.eye(loop.ninputs) + found.loop), atol=1e-9)
    extremes = [*found.gain_margin, *np.exp(1j * np.radians([found.phase_margin, -found.phase_margin]))]
    changes = np.random.default_rng(0).choice(extremes, (100, 1, loop.ninputs))
    assert max(radius_with(loop, factors) for factors in changes) < 1


def test_disk_margins_of_separate_loops_are_python_controls():
    both = jc.loop_response(jc.LinearSystem(np.diag([0.9, 0.5]), np.eye(2)), jc.static_feedback(np.diag([-0.8, -0.1])))
    _, decibels, degrees = control.disk_margins(control.tf([0.8], [1, -0.9], dt=1), np.linspace(0, np.pi, 100))
    assert_allclose([20 * np.log10(both.gain_margin[1]), both.phase_margin], [decibels, degrees], rtol=5e-3)


def test_one_input_and_several_outputs_have_classical_margins():
    found = jc.loop_response(jc.LinearSystem(np.diag([0.9, 0.5]), [1, 1]), jc.static_feedback([-0.3, -0.1]))
    assert (found.broken_at, found.margins) == ("input", "classical")


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_a_learned_loop_answers_a_tone_as_its_sensitivity_says(x64):
    with jax.enable_x64(x64):
        controller = problems.controller(bias=True)
        run = jc.simulate(problems.task(), controller, steps=100, key=0)
        model = problems.plant()
        plant = jc.LinearSystem(model.A, 1.1 * model.B, model.C)
        found = jc.loop_response(plant, controller, run, frequencies=2 * np.pi / 20)
        frozen = controller.frozen(run.params)
        assert jc.loop_response(plant, frozen).gain_margin == found.gain_margin
        tone = jc.simulate(jc.Task(plant, problems.cost(), sensor=jc.Sinusoid(20)), frozen, steps=600)
    y, e = (np.fft.rfft(np.asarray(signal)[-20:, 0])[1] for signal in (tone.y, tone.e))
    assert_allclose(y / e, found.sensitivity.item(), rtol=1e-3)


def test_the_plot_gives_each_loops_margins():
    loops = {gain: jc.loop_response(jc.LinearSystem(1.0, 1.0), jc.static_feedback(-gain)) for gain in (0.5, 3.0)}
    ax = jc.plot_sensitivity(loops, dt=0.01)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["0.5: peak 2.5 dB, gain 0.00 to 4.00, phase 76°", "3.0: unstable"]
    assert_allclose(ax.lines[0].get_xydata()[-1], [50, 20 * np.log10(4 / 3)])
    assert len(jc.plot_sensitivity(loops[0.5], ax=ax).lines) == 3
    plt.close(ax.figure)


def test_the_plot_sorts_frequencies_and_leaves_out_an_integrators_tail():
    loop = jc.loop_response(jc.LinearSystem(1.0, 1.0), jc.static_feedback(-0.5), frequencies=[1, 0, 1e-6, 0.1])
    ax = jc.plot_sensitivity(loop)
    assert_allclose(ax.lines[0].get_xdata(), [0.1, 1])
    plt.close(ax.figure)


@pytest.mark.lenient
def test_bad_input_is_refused_by_name():
    plant, idle, learning = problems.plant(), jc.static_feedback(0.0), problems.controller(bias=True)
    calls = {
        "plant must be a LinearSystem": lambda: jc.loop_response("plant", idle),
        "controller must be a LinearController": lambda: jc.loop_response(plant, jc.FilteredXLMS(plant, taps=2)),
        "params is needed": lambda: jc.loop_response(plant, learning),
        "params is for a DRC": lambda: jc.loop_response(plant, idle, np.zeros((1, 1, 1))),
        "params must have shape": lambda: jc.loop_response(plant, learning, np.zeros(3)),
        "broken_at must be": lambda: jc.loop_response(plant, idle, broken_at="middle"),
        "radians per step": lambda: jc.loop_response(plant, idle, frequencies=[50.0]),
        "plant is traced": lambda: jax.jit(lambda plant: jc.loop_response(plant, idle))(plant),
        "taps on the reference or the bias": lambda: as_linear_controller(learning, np.ones(learning.shape)),
        "responses must be": lambda: jc.plot_sensitivity([1.0]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
