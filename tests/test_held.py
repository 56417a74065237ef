"""A filter that is held between updates."""

import dataclasses

import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import oracles
import problems
import published
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.learners._cadence import cadence_of
from jaxctrl.learners._shifts import from_last_lag


def filters(controller, steps, scale=lambda t: 1.0, cost=None):
    """The filter after each step of a loop around the example plant."""
    plant, cost = problems.plant(), problems.cost() if cost is None else cost
    noise = np.random.default_rng(0).normal(size=steps)
    w = np.array([scale(t) * (np.sin(0.3 * t) + 0.3 * noise[t]) for t in range(steps)])

    def step(carry, w):
        x, state = carry
        u, state = controller.act(state, plant.C @ x)
        state, _ = controller.update(state, u, cost)
        return (plant.advance(x, u) + w, state), state.params

    return np.asarray(jax.lax.scan(step, (plant.x0, controller.init()), jnp.asarray(w))[1])


def changes(path):
    """The numbers of steps after which the filter is another."""
    moved = np.diff(path, axis=0, prepend=0 * path[:1]).reshape(len(path), -1).any(1)
    return (1 + np.flatnonzero(moved)).tolist()


def unguarded(**settings):
    return problems.controller(back_off=False, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        pytest.param(dict(basis=np.random.default_rng(0).normal(size=(3, 7))), marks=pytest.mark.slow),
        pytest.param(dict(bias=True, horizon=30), marks=pytest.mark.slow),
    ],
    ids=lambda settings: "-".join(settings) or "lags",
)
def test_each_update_lands_where_an_update_in_every_step_would(settings):
    every_step = filters(unguarded(regularizer=5.0, **settings), 70)
    held = filters(unguarded(regularizer=5.0, update_every=7, **settings), 70)
    if "horizon" not in settings:  # Otherwise what is played changes what is recovered.
        assert_allclose(held[6::7], every_step[6::7], rtol=1e-8, atol=1e-12)
    assert_allclose(held[6::7], every_step[6::7], atol=1e-2)
    assert changes(held) == list(range(7, 71, 7))


@pytest.mark.parametrize("forgetting", [1.0, 0.9])
def test_the_sum_from_its_last_lag(forgetting, rng):
    taps, k, p, steps = 4, 3, 2, 11
    signal = np.concatenate([np.zeros((taps - 1, p, k)), rng.normal(size=(steps, p, k))])
    H = [np.concatenate(signal[t : t + taps][::-1], 1) for t in range(steps)]
    whole = sum(forgetting ** (steps - 1 - t) * each.T @ each for t, each in enumerate(H))
    found = from_last_lag(jnp.asarray(whole[-k:]), jnp.asarray(H[-1]), forgetting)
    assert_allclose(np.tril(found), np.tril(whole), atol=1e-12)


@pytest.mark.parametrize("cost", ["changing", "convex"])
@pytest.mark.parametrize("forgetting", [None, 0.95])
@pytest.mark.slow
def test_an_update_is_one_projected_newton_step(cost, forgetting, rng):
    """Against dense NumPy, on losses that are handed to the learner itself."""
    steps, every, taps, ridge = 24, 6, 3, 2.0
    if cost == "changing":
        cost, spread = jc.VaryingQuadratic(rng.uniform(0.2, 3, steps), 0.1), 1.0
    else:
        cost, spread = jc.ConvexCost(lambda y, u: y @ y + u @ u + jnp.logaddexp(y, -y).sum(), (2.0, 3.0)), 1.5
    settings = dict(memory=taps, regularizer=ridge, forgetting=forgetting, update_every=every)
    learner = jc.drc_ons(problems.plant(), cost, **settings).learner
    schedule, box = cost.schedule(1, 1, float), jc.Box(-0.1, 0.2)
    signal = np.concatenate([np.zeros((taps - 1, 2)), rng.normal(size=(steps, 2))])
    update = jax.jit(lambda state, params, loss: learner.update(state, params, loss, box))

    params = jnp.zeros((taps, 1, 1))
    state, z, fading = learner.init(params), np.zeros(taps), forgetting or 1.0
    older, recent, gradient = np.zeros((taps, taps)), np.zeros((taps, taps)), np.zeros(taps)
    for t in range(steps):
        H, offset, stage = signal[t : t + taps][::-1].T, 3 * rng.normal(size=2), schedule.at(jnp.int32(t))
        loss = jc.AffineLoss(stage, jnp.asarray(offset), jnp.asarray(H), time=jnp.int32(t))
        params, state, _ = update(state, params, loss)
        rows = np.asarray(stage.root)[:, None] * H
        older, recent = fading * older, fading * recent + rows.T @ rows
        gradient = fading * gradient + H.T @ jax.grad(stage)(offset + H @ z)
        if (t + 1) % every == 0:
            metric = older + spread * recent + ridge * np.eye(taps)
            if spread > 1:  # The recent rounds' sum is that of a signal at rest one window earlier.
                first = t + 1 - every
                lead = np.concatenate([np.zeros((taps - 1, 2)), signal[first : first + taps - 1]])
                for early in range(taps - 1):
                    rows = np.asarray(stage.root)[:, None] * lead[early : early + taps][::-1].T
                    metric += (spread - 1) * fading ** (every + taps - 2 - early) * rows.T @ rows
            z = oracles.nearest_in_a_box(z - np.linalg.solve(metric, gradient), metric, -0.1, 0.2)
            older, recent, gradient = older + recent, 0 * recent, 0 * gradient
        assert_allclose(params.ravel(), z, atol=1e-7)


def test_auto_waits_about_an_eighth_and_a_restart_shortens_that():
    path = filters(unguarded(update_every="auto"), 1400, scale=lambda t: 1.0 if t < 1100 else 100.0)
    times = np.array(changes(path))
    shares = (np.diff(times) / times[1:])[(times[1:] > 16) & (times[1:] < 1100)]
    assert shares.min() > 1 / 13 and shares.max() < 1 / 5
    assert set(range(1106, 1112)) <= set(times) and np.diff(times)[-1] == 32


@pytest.mark.slow
def test_forgetting_caps_the_interval():
    assert set(np.diff(changes(filters(unguarded(update_every="auto", forgetting=0.99), 1500))[-20:])) == {32}


def test_the_latency_grows_with_the_square_of_a_large_filters_size():
    sizes = 1, 160, 161, 256, 512, 1024, 2048, 8192
    assert [cadence_of("auto", size).latency for size in sizes] == [0, 0, 32, 64, 256, 1024, 4096, 4096]


@pytest.mark.parametrize(("every", "first"), [(5, 32), (50, 50)])
@pytest.mark.slow
def test_a_large_filter_is_played_after_its_latency(every, first):
    every_step = filters(unguarded(memory=161, regularizer=50.0), 200)
    held = filters(unguarded(memory=161, regularizer=50.0, update_every=every), 200)
    assert changes(held) == list(range(first + 32, 201, first))
    assert_allclose(held[first + 31 :: first], every_step[first - 1 : -32 : first], atol=1e-9)


class Halving(jc.Learner):
    """It moves the parameters by itself, so it does not hold them."""

    inner: jc.Learner
    holds = False

    def init(self, params):
        return self.inner.init(params), params

    def update(self, state, params, loss, domain):
        own, inner, info = self.inner.update(*state, loss, domain)
        return (params + own) / 2, (inner, own), info


OTHERS = {
    "gradient descent": jc.GradientDescent,
    "parameter-free": lambda: jc.ParameterFree(initial_wealth=0.1),
    "optax": lambda: optax.adam(1e-2),
}


@pytest.mark.parametrize("name", problems.quick_only(OTHERS, lambda name: name == "gradient descent"))
def test_any_other_learner_goes_on_learning_while_its_filter_is_held(name):
    build = lambda every: jc.drc(problems.plant(), problems.cost(), OTHERS[name](), radius=2.0, update_every=every)
    held = filters(build(9), 45)
    assert_allclose(held[8::9], filters(build(1), 45)[8::9], atol=1e-9)
    assert changes(held) == [9, 18, 27, 36, 45]


@pytest.mark.slow
def test_wrappers():
    path = lambda learner: filters(jc.drc(problems.plant(), problems.cost(), learner, update_every=8), 40)
    assert_allclose(path(manual.Counting(jc.SemiONS())), path(jc.SemiONS()), atol=1e-12)
    assert changes(path(Halving(jc.SemiONS()))) == [8, 16, 24, 32, 40]


def test_a_loss_without_its_time_is_refused():
    class Forgetful(manual.Counting):
        def update(self, state, params, loss, domain):
            return super().update(state, params, dataclasses.replace(loss, time=None), domain)

    with pytest.raises(ValueError, match="update_every needs each loss's time"):
        problems.stepped(jc.drc(problems.plant(), problems.cost(), Forgetful(jc.SemiONS()), update_every=8))


@pytest.mark.parametrize("bad", [0, -3, 2.5, "often", None, True])
@pytest.mark.lenient
def test_a_bad_interval_is_refused(bad):
    with pytest.raises(ValueError, match="update_every"):
        problems.controller(update_every=bad)


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
def test_it_learns_at_any_scale_after_a_silence_and_from_one_tone():
    """One tone leaves most directions of a long filter with nothing but round-off."""
    steps = 30_000
    tone = np.sin(0.2 * np.arange(steps)) * (np.arange(steps) > 700)
    controller = problems.controller(memory=40, update_every="auto")
    shares = []
    for scale in (1e-12, 1.0, 1e12):
        task = jc.Task(problems.plant(), problems.cost(), jc.Replay(scale * tone[:, None]).through([0, 1]))
        own, nominal = (jc.simulate(task, each, steps=steps, save=()).cost for each in (controller, controller.nominal))
        shares.append(np.asarray(own, float)[1000:].sum() / np.asarray(nominal, float)[1000:].sum())
    per_step = jc.simulate(task, problems.controller(memory=40), steps=steps, save=()).cost
    assert_allclose(
        shares, np.asarray(per_step, float)[1000:].sum() / np.asarray(nominal, float)[1000:].sum(), rtol=0.02
    )


@pytest.mark.parametrize("error", [0.0, 0.05])
@pytest.mark.slow
def test_gradients_match_differences(error):
    plant = problems.plant()
    model = jc.LinearSystem(plant.A, (1 + error) * plant.B, plant.C)

    def total(point):
        cost = jc.Quadratic(1.0, point[0])
        settings = dict(memory=3, radius=point[1], forgetting=point[2], update_every=16 if error == 0 else 32)
        controller = jc.drc_ons(model, cost, nominal=jc.static_feedback(0.0), **settings)
        task = jc.Task(plant, cost, jc.Sinusoid(30, point[3]) + jc.Gaussian(0.3))
        return jc.simulate(task, controller, steps=100, key=0, save=()).cost.sum()

    both, point = jax.jit(jax.value_and_grad(total)), np.array([0.1, 0.7, 0.98, 1.0])
    differences = [(both(point + step)[0] - both(point - step)[0]) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert_allclose(both(point)[1], differences, rtol=1e-4)


@pytest.mark.slow
def test_an_unknown_plant_and_variants():
    task, plant = problems.task(), problems.plant()
    idle, stronger = jc.static_feedback(0.0), jc.LinearSystem(plant.A, 1.3 * plant.B, plant.C)
    builders = (
        lambda every: jc.drc_ons_unknown(idle, task.cost, steps=4000, memory=4, update_every=every),
        lambda every: problems.controller(nominal=idle, variants=[stronger], update_every=every),
    )
    for build in builders:
        held, every_step = (jc.simulate(task, build(every), steps=4000, key=0, save=()) for every in ("auto", 1))
        assert held.cost[2000:].sum() < 1.1 * every_step.cost[2000:].sum()
    assert jc.loop_response(stronger, build("auto").frozen(held.params)).stable


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("float32")
@published.needs_data
def test_holding_costs_little_on_the_published_plants():
    ratios = []
    for name in published.PLANTS:
        plant, cost = published.plant_named(name), jc.Quadratic(1.0, 0.01)
        rivals = [jc.drc_ons(plant, cost, update_every=every) for every in ("auto", 1)]
        for w in published.input_disturbances(plant.du).values():
            task = jc.Task(plant, cost, jc.Replay(w).through(plant.B))
            held, every_step = (np.asarray(jc.simulate(task, each, steps=5000).cost, float) for each in rivals)
            ratios.append(held.sum() / every_step.sum())
        jax.clear_caches()
    standard = np.reshape(ratios, (-1, 5))[:, :3]
    print("48 runs", np.median(standard), standard.max(), "all", np.median(ratios), max(ratios))
    assert np.median(standard) < 1.02 and standard.max() < 1.25
