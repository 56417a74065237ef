"""Stored states: whose they are, and that all of them comes back."""

import dataclasses
import os
import stat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
import pytest
from numpy.testing import assert_array_equal

import jaxctrl as jc
from jaxctrl.controllers._settings import TABLE, settings_of

A, B, C = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([[0.0], [1.0]]), np.array([[1.0, 0.0]])


class Shrinking(jc.GradientDescent):
    factor: float

    def __init__(self, factor):
        super().__init__(0.1)
        self.factor = factor


class Slab(jc.Unconstrained):
    width: jax.Array


def ons(plant=None, cost=None, gain=0.0, **settings):
    return jc.drc_ons(
        plant or problems.plant(), cost or problems.cost(), nominal=jc.static_feedback(gain), memory=4, **settings
    )


def learning(learner, **settings):
    return dataclasses.replace(ons(**settings).core, learner=learner)


def tracking(period):
    features = dataclasses.replace(ons().core.features, reference=2 * jc.Sinusoid(period) + 1)
    return dataclasses.replace(ons().core, features=features)


def exploring(**settings):
    return jc.drc_ons_unknown(jc.static_feedback(0.0), problems.cost(), steps=1000, memory=2, **settings)


def norms(scale):
    return learning(jc.ParameterFree(jc.QuadraticNorms(lambda G, t: 1 + scale * jnp.diag(G))))


# The setting that a refusal names: a controller as a function of it, and two values.
PAIRS = {
    "model.B": (lambda sign: ons(jc.LinearSystem(A, sign * B, C)), 1, -1),
    "back_off": (lambda on: ons(back_off=on), True, False),
    "model.A": (lambda shift: ons(jc.LinearSystem(A + shift, B, C)), 0, 1e-7),
    "nominal.D": (lambda gain: ons(gain=gain), 0.0, -0.1),
    "reach": (lambda R: ons(cost=jc.Quadratic(1.0, R)), 0.1, 0.2),
    "bias": (lambda bias: ons(bias=bias), 1.0, 2.0),
    "reference.0.signal.period": (tracking, 30, 31),
    "domain.radius": (lambda radius: ons(radius=radius), 1.0, 2.0),
    "domain is Ball": (lambda kind: ons(domain=kind(1.0)), jc.Ball, jc.OperatorNormBall),
    "domain.width": (lambda width: ons(domain=Slab(jnp.array(width))), 1.0, 2.0),
    "learner.forgetting": (lambda forgetting: ons(forgetting=forgetting), None, 0.99),
    "learner.learning_rate": (lambda rate: learning(jc.Optax(optax.sgd, learning_rate=rate)), 0.1, 0.2),
    "learner.behaviour": (lambda rate: learning(jc.Optax(optax.adam(rate))), 0.1, 0.2),
    "learner.behaviour ": (norms, 1.0, 2.0),
    "learner.geometry is full": (lambda name: learning(jc.ParameterFree(name)), "full", "adagrad"),
    "learner.factor": (lambda factor: learning(Shrinking(factor)), 0.5, 0.6),
    "params": (lambda value: ons().frozen(np.full((4, 1, 1), value)), 0.0, 1.0),
    "exploration_std": (lambda std: exploring(exploration_std=std), 1.0, 2.0),
    "its D": (jc.static_feedback, 0.1, 0.2),
    "its step_size": (lambda size: jc.FilteredXLMS(problems.plant(), step_size=size), 0.1, 0.2),
    "process.0.factor": (lambda scale: jc.clairvoyant(problems.task(scale), steps=8), 1.0, 2.0),
}


@pytest.mark.parametrize("setting", PAIRS)
def test_a_state_loads_only_into_its_own_controller(setting, tmp_path):
    build, own, other = PAIRS[setting]
    state = dict(t=np.arange(3))
    jc.save_state(tmp_path / "state", state, controller=build(own))
    assert_array_equal(jc.load_state(tmp_path / "state", state, controller=build(own))["t"], state["t"])
    assert_array_equal(jc.load_state(tmp_path / "state", state)["t"], state["t"])
    with pytest.raises(ValueError, match=f"another controller's state: .*{setting}"):
        jc.load_state(tmp_path / "state", state, controller=build(other))
    words = [str(value) for value in settings_of(build(own)).values() if value.dtype.kind == "U"]
    assert not any(word.startswith("_") or "0x" in word or "jaxctrl" in word for word in words)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_no_difference_but_a_small_entry_counts(dtype, tmp_path):
    def loads(D):
        jc.load_state(tmp_path / "state", {}, controller=jc.static_feedback(np.array(D, dtype)))

    eps = np.finfo(dtype).eps
    jc.save_state(tmp_path / "state", {}, controller=jc.static_feedback(np.array([1, 1e-4, 0], dtype)))
    loads([1 + 4 * eps, 1e-4, eps / 2])
    with pytest.raises(ValueError, match="its D"):
        loads([1, 1.01e-4, 0])


def test_the_table_of_settings_keeps_up_with_the_classes():
    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}

    own = {kind for kind in descendants(eqx.Module) if kind.__module__.startswith("jaxctrl.")}
    assert TABLE.keys() <= {kind.__name__ for kind in own}
    stored = {kind for kind in own if issubclass(kind, jc.Controller | jc.Learner | jc.Domain)}
    named = {kind.__name__ for kind in stored if dataclasses.fields(kind)}
    assert named - TABLE.keys() == {"_Cutting"}, "only a domain that lives within one update needs no row"


def test_any_leaf_comes_back_as_it_was(tmp_path):
    def state(number, impl):
        return {
            "keys": jax.random.split(jax.random.key(number, impl=impl), 2),
            "odd": [jnp.full(2, number, dtype) for dtype in ("bfloat16", "float8_e5m2", "int4", "complex64")],
            "host": (np.full(2, number / 3), np.int64(number << 40), number / 7, number, bool(number)),
            "a.b": jnp.array(number),
            "a": {"b": jnp.array(2 * number), "b.npy": jnp.array(3 * number)},
        }

    with jax.enable_x64(False):
        saved = state(3, "unsafe_rbg")
        jc.save_state(tmp_path / "state", saved)
        for impl in ("unsafe_rbg", "rbg", "threefry2x32"):
            loaded = jc.load_state(tmp_path / "state", state(0, impl))
            for found, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
                assert type(found) is type(expected) and np.all(found == expected)
                assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
    with pytest.raises(ValueError, match=r"its \.f is a function"):
        jc.save_state(tmp_path / "state", {"f": lambda: 0})
    with pytest.raises(ValueError, match=r"its \.a\.b is int32\[\], but should be absent"):
        jc.load_state(tmp_path / "state", {})


def test_saving_keeps_the_mode_and_writes_through_links(tmp_path):
    target, link = tmp_path / "kept" / "state", tmp_path / "latest"
    link.symlink_to(target.relative_to(tmp_path))
    jc.save_state(link, 1)
    target.chmod(0o600)
    jc.save_state(link, 2)
    assert link.is_symlink() and jc.load_state(target, 0) == 2
    assert stat.S_IMODE(target.stat().st_mode) == 0o600 and os.listdir(target.parent) == ["state"]
    with pytest.raises(ValueError, match="must name a file"):
        jc.save_state(tmp_path, 3)
