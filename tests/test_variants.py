"""With `variants`, every filter that is played keeps each of them stable with a margin."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import oracles
import problems
import published
import pytest
import scenarios
import scipy.linalg
import test_plain_loop
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.controllers._variants import LOOP_GAIN
from jaxctrl.systems._linear_controller import input_response

GRID = np.linspace(0, np.pi, 1500)


def stronger(plant, factor):
    return jc.LinearSystem(plant.A, factor * np.asarray(plant.B), plant.C)


def lagging(plant, pole=0.3):
    """With a lag before each input, and so more states."""
    A, B, C = (np.asarray(matrix) for matrix in (plant.A, plant.B, plant.C))
    identity = np.eye(plant.du)
    A = np.block([[A, pole * B], [np.zeros(B.T.shape), pole * identity]])
    return jc.LinearSystem(A, (1 - pole) * np.vstack([B, identity]), np.pad(C, ((0, 0), (0, plant.du))))


def variants_of(plant):
    return [stronger(plant, 1.5), lagging(plant)]


def to_omega(system, dy, grid):
    A, B, C = (np.asarray(matrix, float) for matrix in (system.A, system.B, system.C))
    return C[-dy:] @ np.linalg.solve(np.exp(1j * grid)[:, None, None] * np.eye(len(A)) - A, B[None])


def loop_gains(controller, variant, filters, grid=GRID):
    """For each filter, the largest eigenvalue of D M at any frequency."""
    dy = variant.dy
    core = controller.core
    delays = lambda count: np.exp(-1j * np.outer(grid, np.arange(count)))
    if isinstance(core.model, jc.LinearSystem):
        modelled = to_omega(core.response, dy, grid)
    else:
        modelled = np.tensordot(delays(len(core.model.taps)), np.asarray(core.model.taps)[:, -dy:], 1)
    D = to_omega(input_response(variant, controller.nominal), dy, grid) - modelled
    features = delays(core.features.lags)
    if core.features.basis is not None:
        features = features @ np.asarray(core.features.basis).T
    loops = D @ np.einsum("fl,nluy->nfuy", features, np.asarray(filters, float)[..., :dy])
    return abs(loops if dy == 1 else np.linalg.eigvals(loops)).reshape(len(filters), -1).max(1)


def played_filters(task, controller, steps):
    def one(state, _):
        run = jc.simulate(task, controller, steps=1, start=state, save=())
        return run.final, run.params

    first = jc.simulate(task, controller, steps=1, key=0, save=()).final
    return jax.lax.scan(one, first, length=steps)[1]


class Reckless(jc.Learner):
    """It ignores its domain."""

    def init(self, params):
        return jnp.zeros((), params.dtype)

    def update(self, state, params, loss, domain):
        ramp = jnp.arange(params.size, dtype=params.dtype).reshape(params.shape)
        return 100 * jnp.cos(state * ramp), state + 1, None


WIDE = lambda du, dy: jc.LinearSystem(*oracles.random_plant(np.random.default_rng(1), 4, du, dy, 0.7))
CASES = {
    "Semi-ONS": (problems.plant, jc.SemiONS, {}),
    "reckless": (functools.partial(WIDE, 2, 3), Reckless, dict(basis=jc.spectral_basis(3, 9), bias=True, horizon=5)),
    "more inputs": (functools.partial(WIDE, 3, 2), jc.SemiONS, {}),
    "square": (functools.partial(WIDE, 2, 2), jc.SemiONS, {}),
    "radius": (problems.plant, jc.SemiONS, dict(radius=0.5)),
    "forgetting, horizon": (problems.plant, lambda: jc.SemiONS(forgetting=0.95), dict(horizon=8)),
    "gradient descent": (problems.plant, jc.GradientDescent, dict(bias=True)),
    "Newton": (problems.plant, lambda: jc.OnlineNewtonStep(5.0, 1.0), dict(radius=0.8)),
    "parameter-free": (problems.plant, jc.ParameterFree, {}),
    "optax": (problems.plant, lambda: optax.adam(0.1), {}),
    "wrapped": (problems.plant, lambda: manual.Counting(jc.SemiONS()), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "x64"), [*((case, False) for case in CASES), ("Semi-ONS", True), ("reckless", True)])
def test_every_filter_keeps_the_margin(case, x64):
    make_plant, make_learner, settings = CASES[case]
    with jax.enable_x64(x64):
        plant = make_plant()
        variants = variants_of(plant)
        cost = jc.Quadratic(1.0, 0.01, reference=jc.Sinusoid(50))
        idle = jc.static_feedback(np.zeros((plant.du, plant.dy)))
        settings = dict(nominal=idle, memory=4, variants=variants, back_off=False) | settings
        controller = jc.drc(plant, cost, make_learner(), **settings)
        task = jc.Task(variants[1], cost, sensor=jc.Sinusoid(30) + jc.Gaussian(0.1))
        filters = played_filters(task, controller, 20 if case == "reckless" else 100)
        worst = max(loop_gains(controller, each, filters, GRID[::3]).max() for each in [plant, *variants])
    # With several channels, eigenvalues may lie well under the singular values that are bounded.
    assert LOOP_GAIN / 3 < worst <= LOOP_GAIN
    if "radius" in settings:
        assert max(map(jc.l1_operator_norm, filters)) <= settings["radius"] * 1.0001


def test_a_resonance_too_sharp_for_an_even_grid_is_seen():
    width, angle = 1e-6, 1.2345
    mode = (1 - width) * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    A = np.block([[0.5, np.zeros((1, 2))], [np.zeros((2, 1)), mode]])
    variant = jc.LinearSystem(A, [1, 0, 100 * width], [1, 1, 0])
    settings = dict(nominal=jc.static_feedback(0.0), memory=3, variants=[variant])
    controller = jc.drc(jc.LinearSystem(0.5, 1.0), problems.cost(), Reckless(), **settings)
    params = problems.stepped(controller, 1).core.params
    gain = loop_gains(controller, variant, params[None], angle + width * np.linspace(-5, 5, 1001)).item()
    assert 0.96 * LOOP_GAIN < gain <= LOOP_GAIN


@pytest.mark.slow
@pytest.mark.parametrize(("du", "dy"), [(1, 1), (2, 2), (2, 3), (3, 2)])
def test_the_loop_is_stable_at_three_times_the_difference(du, dy):
    """With no nominal feedback, the model plus k times the difference is a plant of its own."""
    model = WIDE(du, dy)
    variant = lagging(model)
    settings = dict(nominal=jc.static_feedback(np.zeros((du, dy))), memory=3, variants=[variant])
    controller = jc.drc(model, problems.cost(), Reckless(), **settings)
    params = jc.simulate(jc.Task(model, problems.cost()), controller, steps=2).params
    A = scipy.linalg.block_diag(model.A, variant.A)
    B = np.vstack([model.B, variant.B])
    at = lambda k: jc.LinearSystem(A, B, np.hstack([(1 - k) * model.C, k * variant.C]))
    assert all(jc.loop_response(at(k), controller, params).stable for k in (-2.99, 1, 2.99))
    assert not all(jc.loop_response(at(k), controller, params).stable for k in (-30, 30))


@pytest.mark.slow
def test_it_holds_a_loop_that_would_diverge_and_still_learns():
    model = jc.LinearSystem(0.8, 1.0)
    late = jc.LinearSystem([[0.8, 1.0], [0.0, 0.0]], [0.0, 1.0], [1.0, 0.0])
    cost = jc.Quadratic(1.0, 0.01)
    task = jc.Task(late, cost, (jc.Sinusoid(60) + jc.Gaussian(0.1)).through(late.B))
    build = functools.partial(jc.drc_ons, model, cost, nominal=jc.static_feedback(0.0), back_off=False)
    total = lambda controller: jc.simulate(task, controller, steps=3000, key=0, throw=False).cost.sum()
    nominal = total(jc.static_feedback(0.0))
    assert not total(build()) < nominal
    assert total(build(variants=[late])) < 0.1 * nominal


@pytest.mark.slow
def test_semi_ons_finds_nearly_the_best_filter_that_has_the_margin():
    import cvxpy as cp

    plant, cost, idle = problems.plant(), problems.cost(), jc.static_feedback(0.0)
    task = problems.task()
    variant = lagging(plant, 0.6)
    controller = jc.drc_ons(plant, cost, nominal=idle, memory=6, variants=[variant])
    frozen = lambda params: jc.simulate(task, controller.frozen(params), steps=4000, key=0)
    stacked = lambda run: np.concatenate([run.y[:, 0], 0.1**0.5 * run.u[:, 0]])
    offset = stacked(frozen(np.zeros((6, 1, 1))))
    effects = np.stack([stacked(frozen(tap.reshape(6, 1, 1))) - offset for tap in np.eye(6)], 1)
    D = np.subtract(*[to_omega(input_response(each, idle), 1, GRID[::5])[:, 0] for each in (variant, plant)])
    taps = cp.Variable(6)
    margin = cp.abs(D * np.exp(-1j * np.outer(GRID[::5], np.arange(6))) @ taps) <= LOOP_GAIN
    reduced = np.linalg.qr(np.c_[effects, offset] / 100, "r")  # The same norm from seven rows, in a size that suits.
    best = (100 * cp.Problem(cp.Minimize(cp.norm(reduced @ cp.hstack([taps, 1]))), [margin]).solve("CLARABEL")) ** 2
    run = jc.simulate(task, controller, steps=4000, key=0)
    assert run.projected.any() and best <= frozen(run.params).cost.sum() < 1.25 * best


@pytest.mark.slow
def test_variants_that_never_bind_change_nothing():
    run = lambda **extra: jc.simulate(problems.task(), problems.controller(**extra), steps=300, key=0)
    held = run(variants=[problems.plant(), stronger(problems.plant(), 1.001)])
    assert not held.projected.any()
    assert_allclose(held.u, run().u, atol=1e-9)


@pytest.mark.slow
def test_a_margin_that_binds_does_not_amplify_rounding(monkeypatch):
    monkeypatch.setattr(scenarios, "CONTROLLERS", LIMITED)
    with scenarios.Scenario("Semi-ONS", 3000, x64=True).built() as (task, controller):
        nudged = eqx.tree_at(lambda own: own.core.reach.weighted, controller, replace_fn=lambda x: x * (1 + 1e-10))
        first, second = (jc.simulate(task, each, steps=3000, key=0) for each in (controller, nudged))
    assert first.projected.mean() > 0.5
    assert_allclose(first.u, second.u, atol=1e-8)


@pytest.mark.slow
def test_the_units_of_the_inputs_do_not_matter():
    def bounds(units):
        rescaled = lambda plant: jc.LinearSystem(plant.A, plant.B * units[None], plant.C)
        plant = WIDE(2, 2)
        settings = dict(nominal=jc.static_feedback(np.zeros((2, 2))), memory=2)
        controller = jc.drc(rescaled(plant), problems.cost(), variants=[rescaled(lagging(plant))], **settings)
        return controller.core.learner.limits(jnp.asarray(np.arange(8.0).reshape(2, 2, 2) / units[:, None]))

    assert_allclose(bounds(np.array([1e-4, 1e3])), bounds(np.ones(2)), rtol=1e-6, atol=1e-10)


def limited(learner, **settings):
    def build(task, steps):
        variants = [stronger(task.plant, 0.6), lagging(task.plant, 0.1)]
        return jc.drc(task.plant, task.cost, learner(), memory=4, variants=variants, **settings)

    return build


LIMITED = {
    "Semi-ONS": limited(jc.SemiONS),
    "radius": limited(jc.SemiONS, radius=1.0),
    "auto": limited(jc.SemiONS, update_every="auto"),
    "gradient descent": limited(jc.GradientDescent, bias=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "checks"),
    [
        (scenarios.Scenario("Semi-ONS", 1100, seeds=2), test_plain_loop.CHECKS),
        (scenarios.Scenario("auto", 1100, seeds=2, plant="several channels", x64=True), test_plain_loop.CHECKS[1::3]),
        (scenarios.Scenario("radius", 257, cost="reference", limited=True, x64=True), test_plain_loop.CHECKS[::2]),
        (scenarios.Scenario("gradient descent", 2100, 7, plant="several channels"), test_plain_loop.CHECKS[1::3]),
    ],
    ids=lambda value: str(value) if isinstance(value, scenarios.Scenario) else "",
)
def test_every_way_to_run_gives_the_plain_loop(scenario, checks, monkeypatch):
    monkeypatch.setattr(scenarios, "CONTROLLERS", LIMITED)
    test_plain_loop.hold(scenario, checks)
    with scenario.built() as built:
        assert jc.simulate(*built, steps=scenario.steps, key=scenario.seeds - 1).projected.any()


@pytest.mark.slow
def test_other_settings_may_be_traced_and_differentiated():
    plant = scenarios.PLANTS["observed, moving"]()
    task = jc.Task(plant, problems.cost(), jc.Sinusoid(30))
    variants = [stronger(plant, 1.4)]

    @jax.jit
    def run(step_size):
        controller = jc.gpc(plant, task.cost, jc.GradientDescent(step_size), memory=3, variants=variants, radius=50.0)
        return jc.simulate(task, controller, steps=60)

    total = lambda step_size: run(step_size).cost.sum()
    assert run(0.05).projected.any()
    assert jax.grad(total)(0.05) == pytest.approx((total(0.05 + 1e-7) - total(0.05 - 1e-7)) / 2e-7, rel=1e-3)


@pytest.mark.slow
def test_identified_models_serve_as_model_and_as_variants():
    identified = lambda *taps: jc.IdentifiedModel(jnp.array([0.0, *taps]).reshape(-1, 1, 1), jnp.zeros(()))
    variant = identified(0.5, 1.0, 0.2)
    controller = jc.drc(identified(1.0, 0.5), problems.cost(), Reckless(), memory=3, variants=[variant])
    params = problems.stepped(controller).core.params
    assert 0.96 * LOOP_GAIN < loop_gains(controller, variant.as_system(), params[None]).item() <= LOOP_GAIN
    assert jc.loop_response(variant, controller, params).stable


@pytest.mark.slow
def test_a_stored_state_is_refused_under_other_variants(tmp_path):
    build = lambda factor: problems.controller(variants=[stronger(problems.plant(), factor)])
    path, controller = tmp_path / "state.npz", build(1.2)
    jc.save_state(path, controller.init(), controller=controller)
    jc.load_state(path, controller.init(), controller=build(1.2))
    for other in (build(1.3), problems.controller()):
        with pytest.raises(ValueError, match=r"another controller's state: its learner\.variants\.0"):
            jc.load_state(path, other.init(), controller=other)


@pytest.mark.lenient
def test_bad_variants_are_refused_by_name():
    plant = problems.plant()
    cases = {
        "variants must be a list": dict(variants=plant),
        "the number of variants": dict(variants=[]),
        r"variants\[1\] must be a LinearSystem": dict(variants=[plant, "hot"]),
        r"variants\[0\] must have the model's 1 outputs": dict(variants=[WIDE(1, 2)]),
        r"on variants\[1\], the nominal controller does not": dict(variants=[plant, stronger(plant, -9)]),
        "domain must hold the zero filter": dict(variants=[plant], domain=jc.Box(0.1, 1.0)),
        "past the limit": dict(variants=[plant], memory=1024, horizon=8000),
    }
    for message, settings in cases.items():
        with pytest.raises(ValueError, match=message):
            problems.controller(**settings)
    with pytest.raises(ValueError, match="values of variants, which is traced"):
        jax.jit(lambda variant: problems.controller(variants=[variant]))(plant)


@functools.cache
def disk_drive():
    return dict(np.load(published.DATA / "hdd.npz"))


@functools.cache
def nominal_loops():
    """For each case, the benchmark's sensitivity and its response to the extra input, by NumPy alone."""
    data = disk_drive()
    response = lambda A, B, C: np.stack([C @ np.linalg.solve(z * np.eye(len(A)) - A, B) for z in np.exp(1j * GRID[1:])])
    P = np.stack([response(*matrices) for matrices in zip(data["A"], data["B"], data["C"], strict=True)])
    K = response(data["KA"], data["KB"], data["KC"]) + data["KD"]
    S = 1 / (1 - P @ K)
    return S, S * P


@pytest.mark.slow
@published.needs_data
@pytest.mark.parametrize(("case", "row", "back_off"), [*((case, 0, None) for case in range(9)), (5, 1, False)])
@pytest.mark.optimised
def test_the_disk_drive(case, row, back_off, float32):
    data = disk_drive()
    plants = [jc.LinearSystem(*matrices) for matrices in zip(data["A"], data["B"], data["C"], strict=True)]
    nominal = jc.LinearController(data["KA"], data["KB"], data["KC"], data["KD"])
    cost = jc.Quadratic(1.0, [1e-4, 1e-3])
    controller = jc.drc_ons(plants[1], cost, nominal=nominal, memory=32, variants=plants, back_off=back_off)
    process = jc.Replay(data["vibration"][row]).through(data["entry"])
    task = jc.Task(plants[case], cost, process, jc.Replay(data["fan"][row] - data["runout"]))
    run = jc.simulate(task, controller, steps=len(data["runout"]), save="y")

    position = 100 * (np.asarray(run.y)[:, 0] + data["runout"]) / data["track"]
    score = 3 * position[len(position) // 2 :].std()
    loops = [jc.loop_response(plant, controller, run) for plant in plants]
    peaks = [loop.peak_sensitivity_db for loop in loops]
    print(f"\ncase {case + 1}: {score:.2f}%, at most {abs(position).max():.1f}% off, peak {max(peaks):.2f} dB")
    print(f"gain margin {min(loop.gain_margin[1] for loop in loops):.2f}", end=", ")
    print(f"phase margin {min(loop.phase_margin for loop in loops):.1f}")
    assert score < 7 and abs(position).max() < 25 and max(peaks) < 12

    S, G = nominal_loops()
    M = np.tensordot(np.exp(-1j * np.outer(GRID[1:], np.arange(32))), np.asarray(run.params, float), 1)
    mismatch = (G - G[1]) @ M
    assert abs(mismatch).max() <= LOOP_GAIN
    assert_allclose(peaks, 20 * np.log10(abs(S * (1 + G[1] @ M) / (1 - mismatch)).max((1, 2, 3))), atol=0.1)
