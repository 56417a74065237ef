"""Steps that are compiled as one kernel, which XLA can do only for some operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl._backend import rarely, scan_in_one_kernel

pytestmark = [pytest.mark.optimised, pytest.mark.skipif(jax.default_backend() != "cpu", reason="for a CPU")]

MATRIX = np.random.default_rng(0).normal(size=(64, 64)) / 16
FIT = {
    "a product with a vector": lambda x, empty, unused: MATRIX @ x,
    "a long sum": lambda x, empty, unused: jnp.tanh(x[:, None] * x[None]).sum(0) / 64,
    "an empty operand": lambda x, empty, unused: x + empty.sum(),
    "an operand that is not needed": lambda x, empty, unused: (x, jnp.sin(unused))[0],
}
UNFIT = {
    "a product of matrices": lambda x, empty, unused: (jnp.outer(x, x) @ MATRIX)[0] / 64,
    "a sort": lambda x, empty, unused: jnp.sort(x),
    "a scatter": lambda x, empty, unused: x.at[jnp.array([1, 5])].add(unused[:2]),
    "complex numbers": lambda x, empty, unused: jnp.exp(1j * x.astype(complex)).real,
}


@pytest.mark.parametrize("name", [*FIT, *UNFIT])
def test_a_scan_gives_the_same_and_is_a_kernel_where_it_fits(name, rng):
    def run(scan):
        def lane(x, empty):
            step = lambda x, push: (jnp.tanh((FIT | UNFIT)[name](x, empty, constant) + push), x[0])
            constant = jnp.arange(64.0)
            return scan(step, x, jnp.arange(4.0) / 4)

        return jax.vmap(lane)

    arguments = jnp.asarray(rng.normal(size=(3, 64))), jnp.zeros((3, 0))
    program = jc.jit(run(scan_in_one_kernel))
    assert ("xla_cpu_small_call" in program.lower(*arguments).as_text()) == (name in FIT)
    for found, expected in zip(program(*arguments), jax.jit(run(jax.lax.scan))(*arguments), strict=True):
        assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("needed", [False, True])
def test_rare_work_that_is_left_out_is_done_when_needed_and_has_its_derivative(needed):
    def total(scan, x, threshold):
        step = lambda x, t: (1.1 * rarely(t > threshold, lambda: jnp.sort(x), x), x[0] ** 2)
        return scan(step, x, jnp.arange(4.0))[1].sum()

    arguments = jnp.array([[3.0, 1.0, 2.0], [5.0, 6.0, 4.0]]), jnp.array([9.0, 1.0 if needed else 9.0])
    for transform in (lambda function: function, jax.grad):
        found, expected = (
            jc.jit(jax.vmap(transform(lambda *values, scan=scan: total(scan, *values))))(*arguments)
            for scan in (scan_in_one_kernel, jax.lax.scan)
        )
        assert_allclose(found, expected, rtol=1e-12)
