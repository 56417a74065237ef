"""The parameter-free learners untuned, beside optax's untuned optimisers and AdaGrad and Adam at
their best rate.

python benchmarks/learners.py
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.optimize
from workloads import seconds

import jaxctrl as jc

STEPS, SEEDS, SIZE, RATES = 20_000, 5, 20, np.geomspace(1e-4, 100, 13)
GEOMETRIES = ["full", "adagrad", "diagonal", "static"]
UNTUNED = dict(cocob=optax.contrib.cocob, dog=optax.contrib.dog, prodigy=optax.contrib.prodigy)
TUNED = dict(AdaGrad=optax.adagrad, Adam=optax.adam)


def samples(seed, condition):
    """Features whose covariance has this condition number, in a random basis, and a linear signal
    to which every direction adds alike.
    """
    rng = np.random.default_rng(seed)
    white, basis = rng.normal(size=(STEPS, SIZE)), np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    return (
        white * np.geomspace(1, condition**-0.5, SIZE) @ basis,
        white @ rng.normal(size=SIZE) / SIZE**0.5,
        rng,
    )


def regression(condition, seed):
    x, signal, rng = samples(seed, condition)
    y = signal + 0.1 * rng.normal(size=STEPS)
    return x, y, np.linalg.lstsq(x, y)[1][0]


def classification(seed):
    x, signal, rng = samples(seed, 10)
    y = np.sign(3 * signal + rng.logistic(size=STEPS))
    return (
        x,
        y,
        scipy.optimize.minimize(lambda w: np.logaddexp(0, -y * (x @ w)).sum(), np.zeros(SIZE)).fun,
    )


def online(loss, make_data):
    """Given a function from a rate to an optimiser: a call that returns the mean loss and regret at
    a rate.
    """
    x, y, least = (
        jnp.asarray(np.stack(part)) for part in zip(*map(make_data, range(SEEDS)), strict=True)
    )

    def prepare(make, _):
        def total(rate, x, y):
            optimizer = make(rate)

            def step(carry, sample):
                value, gradient = jax.value_and_grad(lambda w: loss(sample[0] @ w, sample[1]))(
                    carry[0]
                )
                change, state = optimizer.update(gradient, carry[1], carry[0])
                return (carry[0] + change, state), value

            return jax.lax.scan(step, (jnp.zeros(SIZE), optimizer.init(jnp.zeros(SIZE))), (x, y))[
                1
            ].sum()

        run = jax.jit(jax.vmap(total, (None, 0, 0)))
        return lambda rate: ((totals := run(rate, x, y)).mean() / STEPS, (totals - least).mean())

    return prepare


def huber_control():
    plant, cost = (
        jc.LinearSystem([[0.9, 0.2], [0.0, 0.8]], [0.0, 1.0], [1.0, 0.0]),
        jc.Huber(1.0, 0.1, 0.5),
    )
    task, nominal = jc.Task(plant, cost, jc.Sinusoid(30) + jc.Gaussian(0.2)), jc.lqg(plant, cost)
    build = lambda learner: jc.drc(plant, cost, learner, nominal=nominal, domain=jc.Ball(10.0))
    found = jc.compare(task, {"nominal": nominal}, steps=STEPS, seeds=SEEDS, comparator=build(None))
    least = (found.total_cost - found.total_regret).values[0]

    def prepare(make, geometry):
        def total(rate, seed):
            learner = jc.ParameterFree(geometry) if geometry else make(rate)
            return jc.simulate(task, build(learner), steps=STEPS, key=seed, save=()).cost.sum()

        run = jax.jit(jax.vmap(total, (None, 0)))
        return lambda rate: (
            (totals := run(rate, jnp.arange(SEEDS))).mean() / STEPS,
            (totals - least).mean(),
        )

    return prepare


def measure(problem, prepare):
    entrants = [
        (f"parameter_free({name})", lambda _, name=name: jc.parameter_free(name), name, [0.0])
        for name in GEOMETRIES
    ]
    entrants += [(name, lambda _, make=make: make(), None, [0.0]) for name, make in UNTUNED.items()]
    entrants += [(f"{name}, best rate", make, None, RATES.tolist()) for name, make in TUNED.items()]
    for name, make, geometry, rates in entrants:
        run = prepare(make, geometry)
        rate = min(rates, key=lambda rate, run=run: np.nan_to_num(float(run(rate)[1]), nan=np.inf))
        loss, regret = map(float, run(rate))
        micros = seconds(lambda run=run, rate=rate: run(rate), repeats=3)[0] / STEPS / SEEDS * 1e6
        yield dict(
            problem=problem,
            learner=name,
            rate=rate or None,
            loss=loss,
            regret=regret,
            us_per_step=micros,
        )


if __name__ == "__main__":
    squared = lambda guess, y: (guess - y) ** 2
    rows = [
        *measure("regression, condition 1e4", online(squared, functools.partial(regression, 1e4))),
        *measure(
            "logistic regression",
            online(lambda guess, y: jnp.logaddexp(0, -y * guess), classification),
        ),
        *measure("control, Huber cost", huber_control()),
    ]
    print(
        pd.DataFrame(rows).to_string(
            index=False, na_rep="", float_format=lambda value: f"{value:.4g}"
        )
    )
    Path("results").mkdir(exist_ok=True)
    Path("results/learners.json").write_text(json.dumps(rows, indent=1))
