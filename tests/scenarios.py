"""Seeded draws of everything that a quick way to run might get wrong."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import problems

import jaxctrl as jc

PLANTS = {
    "small": problems.plant,
    "several channels": lambda: jc.LinearSystem(*oracles.random_plant(np.random.default_rng(1), 4, 2, 3, 0.9)),
    "lifted in pieces": lambda: jc.LinearSystem(*oracles.random_plant(np.random.default_rng(2), 40, 1, 2, 0.9)),
    "observed, moving": lambda: jc.LinearSystem([[0.95, 0.3], [-0.3, 0.9]], [0.3, 1.0], x0=[1.0, -2.0]),
    "companion": lambda: problems.lags(4, 0.1),
}
DELAY_LINE = {"delay line": lambda: jc.LinearSystem.from_impulse_response(0.8 ** np.arange(50) / 3, delay=3)}


def wavy(y, u):
    return y @ y + 0.5 * u @ u + 0.2 * jnp.logaddexp(y, -y).sum()


def _weights(steps):
    return 1 + 0.5 * np.sin(np.arange(steps) / 40)


COSTS = {
    "constant": lambda dy, steps: jc.Quadratic(1.0, 0.1),
    "matrix": lambda dy, steps: jc.Quadratic(np.eye(dy) + 0.3, 0.1),
    "changing": lambda dy, steps: jc.VaryingQuadratic(_weights(steps), 0.1),
    "reference": lambda dy, steps: jc.Quadratic(1.0, 0.1, reference=jc.Sinusoid(50)),
    "recorded reference": lambda dy, steps: jc.Quadratic(1.0, 0.1, reference=np.outer(_weights(steps), np.ones(dy))),
    "convex": lambda dy, steps: jc.ConvexCost(wavy, (1.0, 2.2)),
}


class Integrator(jc.Controller):
    """A user's own."""

    gain: jax.Array

    def init(self, key=None):
        return jnp.zeros(len(self.gain), self.gain.dtype)

    def act(self, state, y):
        state = 0.9 * state - self.gain @ y
        return state, state

    def update(self, state, u_applied, cost):
        return state, None


def _idle(plant):
    return jc.static_feedback(np.zeros((plant.du, plant.dy)))


def _drc(learner, **settings):
    return lambda task, steps: jc.drc(task.plant, task.cost, learner(), **(dict(memory=3) | settings))


def _wrong_model(task, steps, **settings):
    plant = task.plant
    return jc.drc_ons(jc.LinearSystem(plant.A, 1.05 * plant.B, plant.C), task.cost, memory=3, **settings)


def _frozen(task, steps):
    controller = jc.drc_ons(task.plant, task.cost, memory=3)
    return controller.frozen(0.1 * np.random.default_rng(0).normal(size=controller.shape))


CONTROLLERS = {
    "drc_ons": lambda task, steps: jc.drc_ons(task.plant, task.cost, memory=4),
    "drc_ons, many parameters": lambda task, steps: jc.drc_ons(task.plant, task.cost, memory=34, bias=True),
    "drc_ons, radius": _drc(jc.SemiONS, radius=1.0),
    "drc_ons, forgetting": _drc(lambda: jc.SemiONS(forgetting=0.99)),
    "drc_ons, as in the paper": _drc(lambda: jc.SemiONS(0.5, 100.0, weighted=False), horizon=60),
    "drc_ons, wrong model": _wrong_model,
    "drc_ons_unknown": lambda task, steps: jc.drc_ons_unknown(
        _idle(task.plant), task.cost, steps=10**4, memory=2, horizon=40, exploration_steps=400
    ),
    "gradient descent, spectral": lambda task, steps: jc.drc(task.plant, task.cost, basis=jc.spectral_basis(3, 40)),
    "online Newton step": _drc(lambda: jc.OnlineNewtonStep(0.5, 100.0), domain=jc.Ball(1.0)),
    "optax": _drc(lambda: jc.Optax(optax.adam, learning_rate=1e-3), domain=jc.Box(-0.3, 0.3)),
    **{
        f"parameter-free, {geometry}": _drc(lambda geometry=geometry: jc.ParameterFree(geometry, initial_wealth=0.1))
        for geometry in ("full", "adagrad", "diagonal", "static")
    },
    "gpc": lambda task, steps: jc.gpc(task.plant, task.cost, memory=3),
    "frozen": _frozen,
    "lqg": lambda task, steps: jc.lqg(task.plant, task.cost),
    "h_infinity": lambda task, steps: jc.h_infinity(task.plant, task.cost),
    "filtered-x LMS": lambda task, steps: jc.FilteredXLMS(task.plant, taps=4, step_size=0.002),
    "clairvoyant": lambda task, steps: jc.clairvoyant(task, steps=steps),
    "a user's": lambda task, steps: Integrator(jnp.full((task.plant.du, task.plant.dy), 1e-3)),
}

HELD = {
    "held": _drc(jc.SemiONS, update_every="auto"),
    "held, wrong model": lambda task, steps: _wrong_model(task, steps, update_every="auto"),
    "held, radius, forgetting": _drc(lambda: jc.SemiONS(forgetting=0.995), radius=1.0, update_every=48),
    "held, large": _drc(jc.SemiONS, memory=170, update_every="auto"),
    "held, spectral": _drc(jc.SemiONS, basis=np.eye(3, 9) + 0.1, update_every=64),
    "held, gradient descent": _drc(jc.GradientDescent, update_every="auto"),
}

# Either side of a block (32), the regulariser's drops (64, 256), a chunk (512) and compare's
# segments (8192).
CHOICES = dict(
    steps=[1, 31, 32, 33, 65, 255, 257, 511, 512, 513, 1100, 8191, 8192, 8193, 10_000, 16_500],
    every=[1, 7, 32, 100, 256, 600, 9001],
    seeds=[1, 2, 5],
    batch_size=[None, 1, 2, 3],
    resumed_at=[0.1, 0.5, 0.9, "a block"],
    plant=list(PLANTS),
    cost=list(COSTS),
    limited=[False, False, True],
    adversary=[False, False, True],
    x64=[False, True],
)

# What a controller cannot be built for.
FIXED = {
    "gpc": dict(plant="observed, moving"),
    "h_infinity": dict(plant="observed, moving"),
    "filtered-x LMS": dict(plant="lifted in pieces"),
    "clairvoyant": dict(cost="changing", limited=False, adversary=False),
}


class Scenario(NamedTuple):
    controller: str
    steps: int
    every: int = 1
    seeds: int = 1
    batch_size: int | None = None
    resumed_at: float | str = 0.5
    plant: str = "small"
    cost: str = "constant"
    limited: bool = False
    adversary: bool = False
    x64: bool = False

    def __str__(self):
        return f"{self.controller}-{self.steps}-{self.plant}-{self.cost}-float{64 if self.x64 else 32}"

    @contextlib.contextmanager
    def built(self, x64=None):
        """The task and the controller, in the scenario's precision unless another is asked for."""
        with jax.enable_x64(self.x64 if x64 is None else x64):
            plant = (PLANTS | DELAY_LINE)[self.plant]()
            process = (jc.Sinusoid(70) + jc.Gaussian(0.2) + jc.RandomWalk(0.003) + 0.5).through(plant.B)
            sensor = jc.Gaussian(0.02)
            if self.adversary:
                process += jc.Adversary(lambda seen: 0.1 * plant.B @ jnp.cos(seen.u))
                sensor += jc.Adversary(lambda seen: 0.02 * jnp.sin(seen.y + 0.1 * seen.t.astype(seen.y.dtype)))
            cost = COSTS[self.cost](plant.dy, self.steps)
            task = jc.Task(plant, cost, process, sensor, input_limits=(-1.2, 0.8) if self.limited else None)
            yield task, (CONTROLLERS | HELD)[self.controller](task, self.steps)


def draw(seed):
    """One scenario for each controller. Every choice is dealt out before any comes again."""
    rng, count = np.random.default_rng(seed), len(CONTROLLERS)
    dealt = {
        name: [options[index] for index in rng.permutation(np.resize(rng.permutation(len(options)), count))]
        for name, options in CHOICES.items()
    }
    return [
        Scenario(controller, **({name: values[index] for name, values in dealt.items()} | FIXED.get(controller, {})))
        for index, controller in enumerate(CONTROLLERS)
    ]
