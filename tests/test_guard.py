"""The guard: each transition on made-up signals, then whole loops."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import problems
import published
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.controllers._monitor import Monitor, Sizes
from jaxctrl.evaluation._plain_loop import plain_run

LISTENING, ENGAGING, ACTIVE, PAUSED = map(int, jc.Phase)
IDLE = jc.static_feedback(0.0)
TIMES = np.arange(4096)


@jax.jit
def _watch(monitor, real, natural, wanted, unasked, echo):
    def step(monitor, inputs):
        t, real, natural, wanted, unasked, echo = inputs
        gain = monitor.gains(wanted[None], capped=True)
        added = jnp.where(gain > 0, echo, 0)
        sizes = Sizes(real + added, natural + added, wanted[None], gain**2 * wanted, unasked[None])
        monitor = monitor.observe(sizes, t, jnp.ones(()))[0]._replace(gain=gain[0])
        return monitor, monitor

    return jax.lax.scan(step, monitor, (TIMES.astype(np.int32), real, natural, wanted, unasked, echo))[1]


def watched(*, listen=0, real=0.5, natural=1.0, wanted=1.0, unasked=0.0, echo=0.0):
    """The monitor after each step. `echo` is added to both costs only while the filter plays."""
    signals = (np.broadcast_to(signal, TIMES.shape).astype(float) for signal in (real, natural, wanted, unasked, echo))
    return jax.device_get(_watch(Monitor.initial(listen, float), *signals))


def phases(monitor):
    """Each phase, with the step after which it began."""
    return [(int(monitor.phase[t]), int(t)) for t in np.flatnonzero(np.diff(monitor.phase, prepend=-1))]


def swell(factor, start=500, steps=20):
    return factor ** np.clip((TIMES - start) / steps, 0, 1)


class TestTransitions:
    def test_a_filter_that_helps_is_left_alone(self):
        monitor = watched()
        assert phases(monitor) == [(ACTIVE, 0)] and (monitor.gain[1:] == 1).all() and monitor.level[-1] == 1

    def test_listening_measures_and_then_fades_in(self):
        monitor = watched(listen=100, real=np.where(TIMES < 100, 2.0, 0.5), natural=2.0, wanted=0.01)
        assert phases(monitor) == [(LISTENING, 0), (ENGAGING, 99), (ACTIVE, 131)]
        assert_allclose(monitor.gain[:200], np.clip((TIMES[:200] - 99) / 32, 0, 1))
        assert monitor.level[-1] == monitor.usual[-1] == 2

    @pytest.mark.parametrize("at", [0, 50, 127])
    def test_a_wild_sample_while_listening_is_not_believed(self, at):
        wild = np.where(at == TIMES, 1e6, 1.0)
        monitor = watched(listen=128, real=wild, natural=wild)
        assert monitor.level[127] == monitor.usual[127] == 1 and monitor.cap[127] == 0.025

    def test_a_loud_spell_that_is_over_does_not_excuse_slow_harm(self):
        signal = np.where(TIMES < 320, 1.0, np.where(TIMES < 480, 1e-3, 0.25))
        assert watched(listen=128, real=signal, natural=signal).alarms[[479, 700]].tolist() == [0, 1]

    def test_the_cap_holds_from_the_first_step_and_grows_by_a_share(self):
        monitor = watched(wanted=1e6)
        assert_allclose(1e6 * monitor.gain[:20] ** 2, np.r_[0, 5 * 1.32 ** np.arange(1, 20)])
        assert monitor.gain[-1] == 1

    @pytest.mark.parametrize("listen", [0, 128])
    def test_harm_that_ends_with_the_pause_is_a_strike(self, listen):
        monitor = watched(listen=listen, real=np.where(listen > TIMES, 1.0, 0.7), echo=swell(1e3) - 1)
        (_, alarm), (_, resumed) = phases(monitor)[3 if listen else 1 :][:2]
        assert 500 < alarm < 510 and monitor.phase[[alarm, resumed]].tolist() == [PAUSED, ENGAGING]
        assert not monitor.gain[alarm + 1 : resumed + 1].any()
        assert monitor.strikes[resumed] == 1 and monitor.cap[resumed] <= 1.25 * monitor.level[resumed]
        assert (monitor.phase == PAUSED)[600:].mean() > 0.8, "pauses must lengthen"

    def test_a_louder_world_clears_the_filter(self):
        monitor = watched(real=0.5 * swell(20, steps=8), natural=swell(20, steps=8))
        assert [phase for phase, _ in phases(monitor)] == [ACTIVE, PAUSED, ENGAGING, ACTIVE]
        assert not monitor.strikes.any() and monitor.level[-1] >= 10

    def test_a_pause_waits_for_the_cost_to_stop_falling(self):
        ringing = 1 + (swell(100, steps=10) - 1) * 0.99 ** np.clip(TIMES - 510, 0, 300)
        monitor = watched(real=0.5 * ringing, natural=ringing)
        assert (monitor.phase[510:810] == PAUSED).all() and monitor.strikes[1000] == 1

    def test_an_alarm_can_end_engaging(self):
        monitor = watched(listen=100, real=1.0, echo=5.0 * (TIMES > 110))
        assert phases(monitor)[:3] == [(LISTENING, 0), (ENGAGING, 99), (PAUSED, 111)]

    def test_hidden_energy_is_an_alarm_though_the_real_cost_is_low(self):
        assert watched(natural=swell(50, steps=200), wanted=swell(50, steps=200)).alarms[700] > 0

    def test_slight_harm_runs_up_a_debt(self):
        monitor = watched(listen=100, real=1.0, echo=0.25)
        assert phases(monitor)[3] == (PAUSED, 300)

    def test_harm_by_the_models_account_is_an_alarm_unless_the_input_was_limited(self):
        signals = dict(real=0.7, natural=np.where(TIMES < 100, 1.0, 0.1))
        assert watched(**signals).alarms[200] > 0 and watched(**signals, unasked=0.1).alarms[-1] == 0

    def test_a_knock_is_no_alarm(self):
        knock = 1 + 1e3 * (TIMES >= 500) * 0.9 ** np.maximum(TIMES - 500, 0)
        monitor = watched(real=0.5 * knock, natural=knock)
        assert monitor.alarms[-1] == 0 and monitor.level[500] == 1001

    def test_good_conduct_is_pardoned(self):
        monitor = watched(echo=10.0 * (TIMES == 100))
        assert monitor.strikes[[200, 1100, 1200]].tolist() == [1, 1, 0] and monitor.alarms[-1] == 1

    def test_a_loud_spell_is_forgotten_once(self):
        loud = np.where(TIMES < 320, 1e4, 1.0)
        monitor = watched(real=0.5 * loud, natural=loud, wanted=loud)
        assert np.flatnonzero(monitor.memory.due).tolist() == [320 + 33 * 32 - 1]
        assert monitor.level[-1] == pytest.approx(1)


def swelling_task(steps, **options):
    """An exact model, on which the guard must cap, pause and resume."""
    t = np.arange(steps)
    tone = np.sin(0.2 * t) * np.exp(np.clip(t - 200, 0, 100) / 20)
    process = jc.Replay(tone).through([0, 1]) + jc.Gaussian(0.3)
    return jc.Task(problems.plant(), problems.cost(), process, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "listen"), [(False, 0), (True, 70)])
@pytest.mark.optimised
def test_it_acts_alike_in_every_interface(x64, listen):
    with jax.enable_x64(x64):
        task, controller = swelling_task(600), problems.controller(memory=2, listen=listen)
        y, u = np.split(plain_run(task, controller, 600, jax.random.key(2))[1].v, 2, 1)
        close = lambda found: assert_allclose(found, u, atol=1e-4 * abs(u).max())

        run = jc.simulate(task, controller, steps=600, key=2, save=("u", *jc.GuardStatus._fields))
        assert {ENGAGING, ACTIVE, PAUSED} <= set(run.phase.tolist())
        close(run.u)
        batch = jc.compare(task, {"c": controller}, steps=600, seeds=6, every=1, save=["u"], regret=False)
        close(batch.u[0, 2])

        live = jc.Live(controller, task.cost)
        inputs, statuses = [], []
        for t in range(600):
            inputs.append(live.act(y[t]))
            live.update(u[t])
            statuses.append(live.guard if t % 50 == 0 else None)
        close(np.array(inputs))
        for name in jc.GuardStatus._fields:
            assert_allclose([getattr(status, name) for status in statuses[::50]], getattr(run, name)[::50], rtol=1e-2)


@pytest.mark.slow
def test_compare_saves_the_guard_beside_a_rival_with_none():
    task, controller = swelling_task(600), problems.controller(memory=2)
    rivals = dict(guarded=controller, idle=IDLE)
    found = jc.compare(task, rivals, steps=600, seeds=3, every=50, save=["alarms", "gain"], regret=False)
    run = jc.simulate(task, controller, steps=600, key=1, save=["alarms", "gain"])
    assert_allclose(found.alarms.sel(controller="guarded", seed=1), run.alarms[49::50])
    assert run.alarms[-1] > 0 and (found.gain.sel(controller="idle") == 1).all()


def drive(live, steps, start=0):
    inputs = []
    for t in range(start, start + steps):
        inputs.append(live.act([np.sin(0.2 * t)])[0])
        live.update([0.0])
    return np.array(inputs)


def test_live_listens_once(tmp_path):
    live = jc.Live(problems.controller(memory=2, nominal=IDLE), problems.cost())
    fresh = live.state
    inputs = drive(live, 170)
    assert not inputs[:128].any() and 0 < abs(inputs[128]) < abs(inputs).max() / 20
    live.save(tmp_path / "live.npz")
    expected = drive(live, 5, 170)
    live.load(tmp_path / "live.npz")
    assert fresh.monitor.phase == LISTENING and live.guard.phase == ACTIVE
    assert_allclose(drive(live, 5, 170), expected)


@pytest.mark.slow
def test_an_unguarded_controller_listens_only_if_asked():
    settings = dict(memory=2, nominal=IDLE, radius=5.0)
    bare = drive(jc.Live(problems.controller(**settings), problems.cost()), 60)
    by_live = jc.Live(problems.controller(**settings), problems.cost(), listen=10)
    by_builder = jc.Live(problems.controller(**settings, listen=10), problems.cost())
    for live in by_live, by_builder:
        assert_allclose(drive(live, 60), bare * np.clip((np.arange(60) - 9) / 32, 0, 1), atol=1e-12)
    assert bare[:10].any()


@pytest.mark.lenient
def test_bad_listening_is_refused():
    for bad in -1, 1.5, True:
        with pytest.raises(ValueError, match="listen must be"):
            problems.controller(listen=bad)
    with pytest.raises(ValueError, match="listen needs a DRC"):
        jc.Live(IDLE, problems.cost(), listen=5)


def costs(task, controller, steps):
    return np.asarray(jc.simulate(task, controller, steps=steps, key=0, save=(), throw=False).cost, float)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
class TestItStaysOutOfTheWay:
    def guarded_over_bare(self, task, steps):
        guarded, bare = (costs(task, problems.controller(back_off=on), steps).sum() for on in (None, False))
        return guarded / bare

    def test_repeated_knocks(self):
        t = np.arange(50_000)
        w = jc.Replay(np.sin(t / 5) + 100 * (t % 1000 == 999)) + jc.Gaussian(0.1)
        assert self.guarded_over_bare(jc.Task(problems.plant(), problems.cost(), w.through([0, 1])), len(t)) < 1.1

    @pytest.mark.parametrize("limit", [0.3, 0.7, 1.0])
    def test_saturation(self, limit):
        w = (jc.Sinusoid(30) + jc.Gaussian(0.1)).through([0, 1])
        task = jc.Task(problems.plant(), problems.cost(), w, input_limits=limit)
        assert self.guarded_over_bare(task, 20_000) < 1.1

    @pytest.mark.parametrize("at", [3, 5000])
    def test_a_wild_sample_is_forgotten(self, at):
        clean = problems.task()
        hit = jc.Task(clean.plant, clean.cost, clean.process, jc.Replay(65535.0 * (np.arange(12_000) == at)))
        clean = jc.Task(clean.plant, clean.cost, clean.process)
        late = [costs(task, problems.controller(), 12_000)[7000:].sum() for task in (hit, clean)]
        assert late[0] < 1.1 * late[1]

    def test_a_faint_tone_after_a_loud_one(self):
        t = np.arange(20_000)
        w = np.where(t < 5000, np.sin(t / 5), 0.01 * np.sin(0.9 * t))
        tasks = [jc.Task(problems.plant(), problems.cost(), jc.Replay(part).through([0, 1])) for part in (w, w[5000:])]
        late = [costs(task, problems.controller(), task.duration)[-5000:].sum() for task in tasks]
        assert late[0] < 1.1 * late[1]

    @pytest.mark.parametrize("pole", [0.99, 0.999, 0.9995])
    def test_a_very_slow_plant(self, pole):
        plant = jc.LinearSystem([[pole, 0.01], [0, pole]], [0.0, 1.0], [1.0, 0.0])
        task = jc.Task(plant, problems.cost(), jc.Sinusoid(30) + jc.Gaussian(0.1))
        own, nominal = (costs(task, c, 16_384).sum() for c in (jc.drc_ons(plant, task.cost, nominal=IDLE), IDLE))
        assert own < 1.1 * nominal

    @pytest.mark.parametrize("side", ["outputs", "inputs"])
    def test_units(self, side):
        def total(unit):
            outputs, inputs = (np.array([1 / unit, unit]) ** (side == each) for each in ("outputs", "inputs"))
            plant = jc.LinearSystem([[0.9, 0.2], [0, 0.8]], np.diag(inputs), np.diag(outputs))
            cost = jc.Quadratic(outputs**-2, 0.1 * inputs**2)
            controller = jc.drc_ons(plant, cost, nominal=jc.static_feedback(np.zeros((2, 2))))
            return costs(jc.Task(plant, cost, jc.Sinusoid([30, 11]) + jc.Gaussian(0.1)), controller, 8000).sum()

        assert total(1e5) == pytest.approx(total(1.0), rel=0.05)

    @published.needs_data
    @pytest.mark.timeout(1200)
    def test_the_published_plants(self):
        ratios = []
        for name in published.PLANTS:
            plant, cost = published.plant_named(name), jc.Quadratic(1.0, 0.01)
            rivals = [jc.drc_ons(plant, cost, back_off=on) for on in (None, False)]
            for w in published.input_disturbances(plant.du).values():
                task = jc.Task(plant, cost, jc.Replay(w).through(plant.B))
                guarded, bare = (jc.simulate(task, rival, steps=5000).cost.sum() for rival in rivals)
                ratios.append(guarded / bare)
            jax.clear_caches()
        print("median", np.median(ratios), "largest", np.sort(ratios)[-4:])
        assert np.median(ratios) < 1.02 and max(ratios) < 1.5


def wrong_plant(rng, kind, A, B, C):
    if kind == "entries":
        error = rng.uniform(0.1, 0.3)
        return [matrix * (1 + error * rng.choice([-1, 1], matrix.shape)) for matrix in (A, B, C)]
    if kind == "gain":
        return A, B * rng.choice([-1, 0.3, 2, 3]), C
    if kind == "delay":
        late = np.block([[A, B], [np.zeros((2, 6))]])
        return late, np.eye(6)[:, 4:], np.c_[C, np.zeros((2, 2))]
    angle = rng.uniform(0.5, 2.8)
    mode = 0.98 * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    into, out_of = 0.3 * rng.normal(size=(2, 2, 2))
    return scipy.linalg.block_diag(A, mode), np.r_[B, into], np.c_[C, out_of]


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.optimised
def test_wrong_models():
    rng, cost, outcomes = np.random.default_rng(7), jc.Quadratic(1.0, 0.01), []
    kinds = ["entries", "gain", "entries", "delay", "entries", "resonance"]
    while len(outcomes) < 72:
        matrices = oracles.random_plant(rng, 4, 2, 2, rng.uniform(0.6, 1.05))
        plant = jc.LinearSystem(*wrong_plant(rng, kinds[len(outcomes) % 6], *matrices))
        model = jc.LinearSystem(*matrices)
        nominal = jc.lqg(model, cost)
        p, c = jax.device_get((plant, nominal))
        loop = np.block([[p.A + p.B @ c.D @ p.C, p.B @ c.C], [c.B @ p.C, c.A]])
        if max(abs(np.linalg.eigvals(loop))) >= 0.995:
            continue
        process = (jc.Sinusoid(rng.uniform(5, 60)) + jc.Gaussian(0.1)).through(np.eye(plant.dx, 4))
        task = jc.Task(plant, cost, process)
        alone = costs(task, nominal, 8192)
        settings = {}, dict(listen=128), dict(back_off=False), dict(update_every="auto")
        runs = [costs(task, jc.drc_ons(model, cost, nominal=nominal, **each), 8192) for each in settings]
        outcomes.append([[run.sum() / alone.sum(), run.max() / alone.max()] for run in runs])
    default, listening, bare, held = np.transpose(outcomes, (1, 2, 0))
    print("median", np.median(default[0]), "worst", default.max(1), listening.max(1))
    assert not (bare[0] < 1e3).all(), "these plants must include some that need the guard"
    assert np.median(default[0]) < 0.2 and np.quantile(default[0], 0.95) < 1.15
    assert (default.max(1) < [10, 500]).all() and (listening.max(1) < [2, 50]).all()
    assert np.median(held[0]) < 0.2 and (held.max(1) < [10, 500]).all()
