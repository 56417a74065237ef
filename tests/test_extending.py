"""What users' own classes are promised."""

import equinox as eqx
import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import problems
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc

IDLE = jc.static_feedback(0.0)


class PassThrough(jc.Learner):
    inner: jc.Learner

    def init(self, params):
        return self.inner.init(params)

    def update(self, state, params, loss, domain):
        return self.inner.update(state, params, loss, domain)


class Jitter(jc.Learner):
    is_random = True

    def init(self, params):
        return ()

    def update(self, state, params, loss, domain):
        return 0.01 * jax.random.normal(loss.key, params.shape), state, jc.StepInfo(0, False)


class Dither(jc.Controller):
    """Plays what it draws, in each way that users derive keys. It has plain Python fields."""

    size: int
    way: str

    def init(self, key=None):
        streams = jax.random.split(key, 3) if self.way == "split" else key[None]
        page = lambda stream: jax.random.fold_in(jax.random.fold_in(stream, 0), 0)
        return jax.random.normal(page(streams[0]), (32,), jnp.float32), 0

    def act(self, state, y):
        return jnp.full(self.size, state[0][state[1]]), state

    def update(self, state, u_applied, cost):
        return (state[0], state[1] + 1), None


class Paying(jc.Controller):
    """Plays the cost of its last step."""

    def init(self, key=None):
        return dict(y=jnp.zeros(1), paid=0.0)

    def act(self, state, y):
        return 0.01 * state["paid"][None], state | dict(y=y)

    def update(self, state, u_applied, cost):
        return state | dict(paid=cost(state["y"], u_applied)), jc.StepInfo.quiet()


class Forwarding(jc.Controller):
    inner: jc.Controller

    def init(self, key=None):
        return self.inner.init(key)

    def act(self, state, y):
        return self.inner.act(state, y)

    def update(self, state, u_applied, cost):
        return self.inner.update(state, u_applied, cost)


@pytest.mark.parametrize(
    "build",
    [
        jc.SemiONS,
        pytest.param(lambda: jc.SemiONS(weighted=False), marks=pytest.mark.slow),
        pytest.param(jc.GradientDescent, marks=pytest.mark.slow),
        pytest.param(jc.ParameterFree, marks=pytest.mark.slow),
    ],
)
def test_a_wrapper_that_passes_calls_through_changes_nothing(build):
    task = problems.task()
    bare, wrapped = (
        jc.drc(task.plant, task.cost, learner, memory=4) for learner in (build(), PassThrough(PassThrough(build())))
    )
    assert type(bare) is type(wrapped)
    runs = [jc.simulate(task, each, steps=300, key=0) for each in (bare, wrapped)]
    assert_allclose(runs[1].u, runs[0].u, atol=1e-8)


def test_a_wrapped_learner_still_refuses_what_it_cannot_learn():
    with pytest.raises(ValueError, match="not strongly convex"):
        jc.drc(problems.plant(), jc.Absolute(1.0, 1.0), PassThrough(jc.SemiONS()), nominal=IDLE)
    with pytest.raises(ValueError, match="give them to learner"):
        jc.drc_ons_unknown(IDLE, problems.cost(), steps=999, learner=jc.SemiONS(), step_size=1.0)


@pytest.mark.parametrize(
    "build",
    [
        jc.GradientDescent,
        pytest.param(jc.ParameterFree, marks=pytest.mark.slow),
        pytest.param(lambda: optax.adam(1e-3), marks=pytest.mark.slow),
        pytest.param(lambda: manual.SignDescent(1e-3), marks=pytest.mark.slow),
        pytest.param(lambda: PassThrough(jc.SemiONS()), marks=pytest.mark.slow),
    ],
)
def test_any_learner_works_on_an_unknown_plant(build):
    task = jc.Task(jc.LinearSystem(0.5, 1.0), problems.cost(), jc.Sinusoid(30) + jc.Gaussian(0.05))
    controller = jc.drc_ons_unknown(IDLE, task.cost, steps=4000, learner=build(), memory=3)
    own, nominal = (jc.simulate(task, each, steps=4000, key=0) for each in (controller, IDLE))
    assert own.cost[3000:].sum() < 0.3 * nominal.cost[3000:].sum()


def test_a_random_learner_has_a_new_key_in_every_round_and_for_every_seed():
    task = jc.Task(problems.plant(), problems.cost(), jc.Constant(1.0))
    controller = jc.drc(task.plant, task.cost, PassThrough(Jitter()), nominal=IDLE, memory=1)
    first, other = (jc.simulate(task, controller, steps=70, key=key) for key in (0, 1))
    assert len(np.unique(np.round(first.u[10:], 9))) == 60 and (first.u[10:] != other.u[10:]).all()
    key = jax.random.fold_in(jax.random.key(0), 2)
    assert_allclose(problems.by_hand(task, controller, first, key)[0], first.u, atol=1e-10)


@pytest.mark.parametrize("way", ["split", "direct"])
def test_a_controllers_key_is_independent_of_the_disturbances(way):
    task = jc.Task(jc.LinearSystem(0.5, 1.0), problems.cost(), jc.Gaussian(), jc.Gaussian())
    found = jc.compare(task, {"": Dither(1, way)}, steps=32, seeds=20, regret=False, save=[*"uwe"])
    correlations = np.corrcoef([found[name].values.ravel() for name in "uwe"])
    assert abs(correlations[0, 1:]).max() < 0.15


def test_update_receives_the_cost_of_its_own_step(tmp_path):
    cost = jc.VaryingQuadratic(np.arange(1.0, 41), 0.1, reference=jc.Sinusoid(7))
    run = jc.simulate(jc.Task(jc.LinearSystem(0.5, 1.0), cost), Paying(), steps=40)
    assert_allclose(run.u[1:, 0], 0.01 * run.cost[:-1])

    live, successor = jc.Live(Paying(), cost), jc.Live(Paying(), cost)
    live.save(tmp_path / "unused")
    for t in range(40):
        if t == 20:
            live.save(tmp_path / "state")
            successor.load(tmp_path / "state")
            live = successor
        assert_allclose(live.act(run.y[t]), run.u[t])
        live.update()
    live.load(tmp_path / "unused")
    assert live.steps == 0 and live.act([1.0]) == 0


@pytest.mark.slow
def test_a_wrapped_controller_plays_as_it_does_alone():
    cost = jc.Quadratic(1.0, 0.1, reference=jc.Sinusoid(50))
    task = jc.Task(problems.plant(), cost, jc.Gaussian(0.1))
    for inner in (jc.drc_ons(task.plant, cost, memory=2), jc.clairvoyant(task, steps=70)):
        alone, wrapped = (jc.simulate(task, c, steps=70, key=5) for c in (inner, Forwarding(inner)))
        assert_allclose(wrapped.u, alone.u, atol=1e-8)


class Named(jc.Cost):
    norm: str
    power: int

    def penalty(self, error, u, context):
        return sum(jnp.sum(part**self.power) for part in (error, u)[: len(self.norm)])

    @property
    def curvature(self):
        return 2, 2


class Harmonics(jc.Source):
    periods: np.ndarray
    count: int

    def values(self, key, times, like):
        phases = times[:, None].astype(like.dtype) / self.periods[None, : self.count]
        return jnp.sin(2 * jnp.pi * phases).sum(1, keepdims=True)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.optimised
def test_plain_python_fields_work_in_every_kind_of_class():
    def totals(cost, process, domain):
        task = jc.Task(problems.plant(), cost, process)
        controller = jc.drc(task.plant, cost, manual.Counting(jc.SemiONS()), memory=2, domain=domain)
        found = jc.compare(task, {"": controller}, steps=100, seeds=2)
        run = jc.simulate(task, controller, steps=100)
        assert_allclose(problems.by_hand(task, controller, run)[0], run.u, atol=1e-3)

        def regret(scale):
            scaled = eqx.tree_at(lambda task: task.process, task, scale * process)
            run = jc.simulate(scaled, controller, steps=40)
            return jc.regret(run, jc.best_in_hindsight(scaled, controller, run))[-1]

        return found.total_cost[0, 0], found.total_regret[0, 0], jax.grad(regret)(1.0)

    own = totals(Named("yu", 2), Harmonics(np.array([30.0, 11.0, 5.0]), 2), manual.Cube(0.2))
    usual = totals(jc.Quadratic(1.0, 1.0), jc.Sinusoid(30) + jc.Sinusoid(11), jc.Box(-0.2, 0.2))
    assert_allclose(own, usual, rtol=5e-3)


def test_a_subclass_of_a_cost_keeps_its_own_penalty():
    class Shifted(jc.Quadratic):
        def penalty(self, error, u, context):
            return super().penalty(error - 1, u, context)

    task = jc.Task(jc.LinearSystem(0.5, 1.0), Shifted(1.0, 1.0))
    assert jc.simulate(task, IDLE, steps=40).cost.tolist() == [1.0] * 40
    with pytest.raises(ValueError, match="must be quadratic"):
        jc.clairvoyant(task, steps=4)


@pytest.mark.lenient
def test_common_slips_are_named():
    class Flat(jc.Source):
        def values(self, key, times, like):
            return times.astype(like.dtype)

    class Growing(Paying):
        def update(self, state, u_applied, cost):
            return state | dict(more=u_applied), None

    class Called(jc.Quadratic):
        def __call__(self, y, u):
            return 0.0

    wide = jc.LinearSystem(0.5 * np.eye(32), np.ones(32))
    slips = {
        r"Flat.values must .* times\[:, None\]": lambda: jc.Task(wide, problems.cost(), Flat()),
        "state must keep": lambda: jc.simulate(problems.task(), Growing(), steps=2, key=0),
        "override penalty": lambda: jc.Task(wide, Called(1.0, 1.0)),
        "known in advance": lambda: jc.Task(wide, jc.Quadratic(1, 1, reference=manual.Knocks(0.5))),
        "x0 must be a floating": lambda: jc.Task(manual.Wearing([0.0], 1.0), problems.cost()),
    }
    for message, slip in slips.items():
        with pytest.raises(ValueError, match=message):
            slip()


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "optimiser",
    [optax.contrib.prodigy(0.1), optax.polyak_sgd(1e-3)],
    ids=["divides by its gradients", "needs the value"],
)
def test_any_optax_optimiser_learns(optimiser):
    task = problems.task()
    controller = jc.drc(task.plant, task.cost, optimiser, radius=3.0)
    runs = [jc.simulate(task, c, steps=3000, key=0) for c in (controller, controller.nominal)]
    assert runs[0].cost[2000:].sum() < 0.9 * runs[1].cost[2000:].sum()


def test_first_order_learners_take_a_plain_loss():
    @jax.jit
    def step(target):
        z, loss = jnp.ones(2), lambda z: jnp.sum((z - target) ** 2)
        learners = jc.GradientDescent(0.1), jc.Optax(optax.sgd(0.1)), jc.Optax(optax.lbfgs())
        return [each.update(each.init(z), z, loss, jc.Unconstrained())[0] for each in learners]

    descended, by_optax, searched = step(0.0)
    assert_allclose([descended, by_optax], 0.8)
    assert abs(searched).max() < 0.5
    with pytest.raises(ValueError, match="step_size is needed"):
        learner, z = jc.GradientDescent(), jnp.ones(2)
        learner.update(learner.init(z), z, jnp.sum, jc.Unconstrained())


def test_parameter_free_is_an_ordinary_transformation():
    optimiser, params = jc.parameter_free("full"), jnp.zeros(3)
    step = jax.jit(lambda p, s: optimiser.update(p - 1, s, p, value=1.0), donate_argnums=(0, 1))
    assert np.isfinite(step(params, optimiser.init(params))[0]).all()


class Weighted(jc.Cost):
    weight: jax.Array
    curvature = 0.2, 8.0

    def penalty(self, error, u, context):
        return self.weight * error @ error + 0.1 * u @ u


@pytest.mark.slow
def test_a_cost_may_hold_arrays():
    def total(cost):
        task = eqx.tree_at(lambda task: task.cost, problems.task(), cost)
        controller = jc.drc_ons(task.plant, cost, nominal=IDLE, memory=2)
        return jc.simulate(task, controller, steps=70, key=0).cost.sum()

    plain = jc.ConvexCost(lambda y, u: 3 * y @ y + 0.1 * u @ u, Weighted.curvature)
    assert_allclose(total(Weighted(jnp.asarray(3.0))), total(plain), rtol=1e-10)


def test_an_optimiser_may_close_over_a_traced_rate():
    task = problems.task()

    def total(rate):
        controller = jc.drc(task.plant, task.cost, optax.sgd(rate), nominal=IDLE, memory=2)
        return jc.simulate(task, controller, steps=8, key=0).cost.sum()

    assert_allclose(jax.vmap(total)(jnp.array([1e-3, 1e-4]))[1], total(1e-4), rtol=1e-10)
    with pytest.raises(ValueError, match="closed over"):
        jax.grad(total)(1e-4)
