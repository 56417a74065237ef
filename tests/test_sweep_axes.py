"""What a sweep's axes and outputs mean."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc


def in_a_loop(k):
    return jax.lax.scan(lambda total, _: (total + 1.0 * (k * k), None), 0.0, length=2)[0]


def in_a_while(k):
    return jax.lax.while_loop(lambda total: total < 1, lambda total: total + 1.0 * (k * k), 0.0)


def in_a_branch(k):
    return jax.lax.cond(k > 0, lambda: 1.0 * (k * k), lambda: 0.0)


ARITHMETIC = {
    "negative power": (lambda k: 1.0 * 10**k, [-2, 1]),
    "large power": (lambda k: 10**k, [2, 12, 25]),
    "exponent past six bits": (lambda k: 1.0 * 2**k, [1, 65]),
    "power of the axis": (lambda k: k**5 / 7, [3, 10**5]),
    "inverse": (lambda k: k**-1, [2, 4]),
    "square": (lambda k: k * k, [3, 10**5]),
    "overflow on the way": (lambda k: (k * k * k * k) // 1000 % 997, [3, 10**5]),
    "comparison": (lambda k: k * k * k * k > 0, [3, 2**16]),
    "shift": (lambda k: 1.0 * (1 << k), [3, 31, 70]),
    "unsigned": (lambda k: 5 - k, [3, 2**31]),
    "unsigned and negative": (lambda k: -1 // k, [3, 2**31]),
    "negated": (lambda k: abs(k), [-(2**31), 1]),
    "wide literal": (lambda k: k + 2**40, [1, 2]),
    "wide axis": (lambda k: k / 4, [1, 2**40]),
    "rounding down": (lambda k: k // 3 * 10 + k % -4, [-7, 7]),
    "loop": (in_a_loop, [3, 10**5]),
    "while": (in_a_while, [3, 10**5]),
    "branch": (in_a_branch, [3, 10**5]),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", ARITHMETIC)
def test_whole_numbers_compute_as_in_python(case, x64):
    fn, values = ARITHMETIC[case]
    with jax.enable_x64(x64):
        assert_allclose(jc.sweep(fn, k=values).value, [float(fn(k)) for k in values], rtol=1e-14 if x64 else 1e-6)


def test_whole_numbers_take_the_precision_of_what_they_meet():
    found = jc.sweep(lambda k: {"third": k / 3, "narrow": k / 3 * jnp.float32(1)}, k=[1, 2])
    assert_allclose(found.third, [1 / 3, 2 / 3], rtol=1e-15)
    assert found.narrow.dtype == np.float32


@pytest.mark.usefixtures("float32")
def test_safe_arithmetic_shares_one_program():
    def fn(k, seed):
        traces.append(k)
        keys = jax.random.key(seed * 1000 + 1), jax.random.key(seed * 1_000_000_007)
        whole = (
            2**k + (-1) ** seed + (seed % 7) * (seed // 3) + (seed << 2 ^ k) + jax.random.randint(keys[0], (), 0, k + 1)
        )
        return {"whole": whole, "noise": jax.random.normal(keys[1])}

    traces = []
    found = jc.sweep(fn, k=range(20), seed=1000)
    assert len(traces) == 1
    for name, expected in fn(19, 999).items():
        assert_allclose(found[name][-1, -1], expected, rtol=1e-6)


@pytest.mark.usefixtures("float32")
@pytest.mark.lenient
def test_only_the_axis_that_overflows_is_compiled_value_by_value():
    def fn(k, seed):
        traces.append(k)
        return 1.0 * 10**k * seed

    traces = []
    assert_allclose(jc.sweep(fn, k=[-1, 12], seed=50).value, np.outer([0.1, 1e12], range(50)), rtol=1e-6)
    assert len(traces) == 3
    with pytest.raises(ValueError, match="axis k could overflow"):
        jc.sweep(lambda k: k * k, k=range(10**5))
    for divide in (lambda k: 6 // k, lambda k: 6 % k):
        with pytest.raises(ZeroDivisionError):
            jc.sweep(divide, k=range(2))


def test_only_a_real_status_is_a_fault():
    def fn(seed):
        return {"sensor_fault": 1, "fault": 2.0, "run": jc.Status(jnp.int32(seed == 1), jnp.int32(-1))}

    found = jc.sweep(fn, seed=3)
    assert_array_equal(found.failed, [False, True, False])
    roles = {name: values.attrs["jaxctrl_role"] for name, values in found.items() if values.attrs}
    assert roles == {"run_fault": "fault", "run_fault_step": "fault_step"}


REFUSED = {
    "both called 'a_b'": lambda: jc.sweep(lambda x: {"a": {"b": x}, "a_b": x}, x=[1.0]),
    "both called 'a_fault'": lambda: jc.sweep(lambda x: {"a": jc.Status.fine(), "a_fault": x}, x=[1.0]),
    "'v_dim0' would name both an output": lambda: jc.sweep(lambda x: {"v": jnp.ones(2), "v_dim0": x}, x=[1.0]),
    "'value_dim0' would name both an axis": lambda: jc.sweep(lambda value_dim0: jnp.ones(2), value_dim0=[1.0]),
    "'failed' would name": lambda: jc.sweep(lambda failed: failed, failed=[1.0]),
    "'x' would name": lambda: jc.sweep(lambda x: {"x": x}, x=[1.0]),
    "random key as 'value'": lambda: jc.sweep(lambda seed: jax.random.key(seed), seed=2),
    "must differ as text": lambda: jc.sweep(lambda x: x, x={1: 1.0, "1": 2.0}),
    "at most 64 bits": lambda: jc.sweep(lambda x: x, x=[10**30]),
    "batch_size must be": lambda: jc.sweep(lambda x: x, x=[1.0], batch_size=0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    "axes", [dict(seed=10**9), dict(x=range(10**9)), dict(x=range(10**30)), dict(x=range(10**7), seed=10**7)]
)
def test_too_many_points_are_refused_before_any_is_listed(axes):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="number of points"):
            jc.sweep(lambda **point: 0.0, **axes)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
