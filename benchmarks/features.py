"""Everything other than whole runs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from textbook import WORKLOADS, random_plant
from workloads import controller_of, row, task_of

import jaxctrl as jc


def gradient():
    for name, steps in (("small", 100_000), ("medium", 100_000)):
        task = task_of(size := WORKLOADS[name])

        def total(rate, task=task, size=size, steps=steps):
            controller = controller_of(task, size, learner=jc.SemiONS(rate))
            return jc.simulate(task, controller, steps=steps, key=0, save=()).cost.sum()

        forward, backward = (
            jax.tree_util.Partial(jax.jit(function), 1.0) for function in (total, jax.grad(total))
        )
        yield row(name, backward, steps, against="forward run", rival=forward)
        buffers = backward.func.lower(1.0).compile().memory_analysis().temp_size_in_bytes
        yield dict(case=name, value=buffers / 1e9, unit="GB, buffers")


def python_loop():
    for name, size in WORKLOADS.items():
        task, measurements = task_of(size), np.random.default_rng(0).normal(size=(500, size.dy))
        controller = controller_of(task, size)
        live = jc.Live(controller, task.cost)
        start = controller.init()

        def functional(task=task, controller=controller, measurements=measurements, start=start):
            state = start
            for y in measurements:
                u, state = controller.act(state, y)
                state, _ = controller.update(state, np.asarray(u), task.cost)
            return state

        def stateful(live=live, measurements=measurements):
            for y in measurements:
                live.step(y)

        yield row(f"{name}, act and update", functional, len(measurements))
        yield row(f"{name}, Live", stateful, len(measurements))


def hindsight():
    for name, size in WORKLOADS.items():
        task = task_of(size)
        arguments = task, controller_of(task, size)
        arguments += (jc.simulate(*arguments, steps=size.steps, key=0),)
        yield row(name, lambda arguments=arguments: jc.best_in_hindsight(*arguments), size.steps)


def unknown_plant():
    for name, size in WORKLOADS.items():
        task, nominal = task_of(size), jc.static_feedback(np.zeros((size.du, size.dy)))
        explored = jc.simulate(
            task,
            jc.drc_ons_unknown(nominal, task.cost, steps=5000, exploration_steps=4999),
            steps=5000,
            key=0,
        )
        yield row(
            f"{name}, identify on 5000 samples",
            lambda run=explored: jc.identify(run.u, run.y),
            1,
            "ms",
        )
        arguments = task, jc.drc_ons_unknown(nominal, task.cost, steps=5000, memory=size.memory)
        yield row(
            f"{name}, drc_ons_unknown",
            lambda pair=arguments: jc.simulate(*pair, steps=5000, key=0),
            5000,
        )


def riccati():
    for x64, states in itertools.product((False, True), (4, 32, 128)):
        A, B, _ = random_plant(WORKLOADS["small"]._replace(dx=states, du=states // 4))
        problem = 1.3 * A, B, np.eye(states), np.eye(states // 4)
        scipy_call = lambda problem=problem: scipy.linalg.solve_discrete_are(*problem)
        with jax.enable_x64(x64):
            case = f"{states} states, float{32 + 32 * x64}"
            yield row(
                case, lambda problem=problem: jc.solve_dare(*problem), 1, "ms", "SciPy", scipy_call
            )
            if states == 4:
                call = jax.tree_util.Partial(
                    jax.jit(jax.vmap(jc.solve_dare)), *(jnp.stack([part] * 256) for part in problem)
                )
                yield row(f"{case}, jit and vmap", call, 256, "ms", "SciPy", scipy_call, 1)


def parameter_free():
    sizes = dict(full=(10, 1000), adagrad=(10, 100), diagonal=(10, 100_000), static=(10, 100_000))
    for x64, geometry in itertools.product((False, True), sizes):
        for size in sizes[geometry]:
            optimizer = jc.parameter_free(geometry)

            def step(carry, gradient, optimizer=optimizer):
                change, state = optimizer.update(gradient, carry[1], carry[0])
                return (carry[0] + change, state), None

            with jax.enable_x64(x64):
                start, gradients = (
                    jnp.zeros(size),
                    jax.random.normal(jax.random.key(0), (200, size)),
                )
                run = jax.jit(
                    lambda carry, gradients, step=step: jax.lax.scan(step, carry, gradients)[0][0]
                )
                call = jax.tree_util.Partial(run, (start, optimizer.init(start)), gradients)
                yield row(f"{geometry}, d={size}, float{32 + 32 * x64}", call, 200)


SECTIONS = gradient, python_loop, hindsight, unknown_plant, riccati, parameter_free
