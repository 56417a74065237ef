import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxctrl as jc

GEOMETRIES = list(oracles.NORMS)
ROUNDS, SIZE = 150, 4


@eqx.filter_jit
def played(geometry, gradients, lipschitz=None, radius=None, wealth=1.0, adaptive=0.0):
    """Each round's iterate before and after, and its gradient, which may push against it."""
    domain = None if radius is None else jc.Ball(radius)
    optimizer = jc.parameter_free(geometry, initial_wealth=wealth, lipschitz=lipschitz, domain=domain)

    def step(carry, gradient):
        w, state = carry
        gradient = jnp.where((adaptive > 0) & (gradient @ w < 0), -gradient, gradient)
        change, state = optimizer.update(gradient, state, w)
        return (w + change, state), (w, w + change, gradient)

    start = jnp.zeros_like(gradients[0])
    return jax.lax.scan(step, (start, optimizer.init(start)), gradients)[1]


def sequence(kind, seed):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(ROUNDS, SIZE)) + 0.4 * rng.normal(size=SIZE)
    if kind == "low-rank":
        gradients = gradients[:, :1] * rng.normal(size=SIZE)
    if kind == "ill-conditioned":
        gradients = gradients * np.geomspace(1, 1e-3, SIZE) @ np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    if kind == "growing":
        gradients *= np.geomspace(1e-3, 1, ROUNDS)[:, None] * (np.arange(ROUNDS) > 2)[:, None]
    return gradients / np.linalg.norm(gradients, axis=1).max() / (1 + 1e-12)


def test_the_worked_bets():
    bettor, bets = jc.CoinBettor.start(1.0), []
    for gradient in (1, -0.5, 1):
        bettor = bettor.update(gradient)
        bets.append(bettor.bet)
    assert_allclose(bets, [-0.16666667, -0.06616360, -0.19022311], atol=1e-8)


def test_the_worked_constrained_iterates():
    path = played("adagrad", np.array([[1, 0], [0.6, 0.8], [1, 0], [0, 1]]), 1.0, 0.1, 10.0)[1]
    assert_allclose(
        path, [[0, 0], [-0.03873809, -0.01936905], [-0.09524771, -0.03046103], [-0.01029217, -0.01163583]], atol=1e-8
    )


@pytest.mark.parametrize("radius", [None, 0.3])
@pytest.mark.parametrize("lipschitz", [None, 1.0])
@pytest.mark.parametrize("geometry", GEOMETRIES)
class TestEveryVariant:
    def test_agrees_with_the_dense_transcription(self, geometry, lipschitz, radius):
        for gradients in (sequence("random", 0), 50 * sequence("growing", 1)):
            expected = oracles.parameter_free(oracles.NORMS[geometry], gradients, 1.0, lipschitz or 0.0, radius)
            assert_allclose(
                played(geometry, gradients, lipschitz, radius)[1], expected, atol=1e-8 * max(1, abs(expected).max())
            )

    def test_regret_stays_under_the_bound(self, geometry, lipschitz, radius):
        @given(
            st.sampled_from(["random", "low-rank", "ill-conditioned", "growing", "adaptive"]),
            st.integers(0, 2**31),
            st.floats(0, 1),
        )
        def check(kind, seed, fraction):
            arguments = (1.0, 1.0) if kind == "adaptive" else ()
            w, _, gradients = map(np.asarray, played(geometry, sequence(kind, seed), lipschitz, radius, *arguments))
            assert radius is None or np.linalg.norm(w, axis=1).max() <= radius * (1 + 1e-9)
            comparator = -gradients.sum(0) / np.linalg.norm(gradients.sum(0)) * fraction * (radius or 100)
            distance = np.linalg.norm(w - comparator, axis=1).max()
            bound = jc.parameter_free_bound(
                geometry, gradients, comparator, lipschitz=lipschitz, constrained=bool(radius), distance=distance
            )
            assert np.sum(gradients * (w - comparator)) <= bound

        check()


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_bound_has_its_stated_constants(geometry):
    gradients, u = sequence("ill-conditioned", 0), np.array([3.0, -1, 0, 2])
    norms = [oracles.NORMS[geometry](gradients[:t].T @ gradients[:t]) for t in range(ROUNDS)]
    S, r = (sum(g @ np.linalg.solve(A, g) for g, A in zip(gradients, norms, strict=True)), np.sqrt(u @ norms[-1] @ u))
    L = np.log(np.e + r * (7 + 4 * S) / 2)
    expected = 2 + 2 * r * max(np.sqrt((3 + 3 * S) * L), 2 * L) + r * np.sqrt(2 * (1 + S))
    assert_allclose(jc.parameter_free_bound(geometry, gradients, u, initial_wealth=2, lipschitz=1), expected)
    assert jc.energy_bound(geometry, gradients) >= S


@pytest.mark.lenient
def test_the_parts_keep_their_own_bounds():
    gradients, metric = sequence("random", 2), jc.Diagonal(jnp.ones(SIZE))
    leader, bettor, lost, bet = (jc.VaryingNormFTRL.start(jnp.zeros(SIZE)), jc.CoinBettor.start(), 0.0, 0.0)
    for gradient in gradients:
        lost, bet = lost + gradient @ leader.play(metric), bet + gradient[0] * bettor.bet
        leader, bettor = leader.update(gradient, metric), bettor.update(gradient[0])
    assert 0 < lost + np.linalg.norm(gradients.sum(0)) <= jc.ftrl_bound(1, np.sum(gradients**2))
    assert 0 < bet + 5 * abs(gradients[:, 0].sum()) <= jc.coin_bound(5, np.sum(gradients[:, 0] ** 2))


def test_the_constrained_bound_needs_its_factor_of_two():
    w, _, gradients = played("static", np.ones((1000, 1)), 1.0, 10.0, 1.0, 1.0)
    regret = np.sum(w * gradients)
    assert_allclose(regret, 1.604, atol=1e-3)
    assert jc.reduction_bound(0, 1000) < regret < jc.reduction_bound(0, 1000, constrained=True)


def test_a_users_norms():
    gradients = sequence("random", 0)
    norms = jc.QuadraticNorms(lambda G, t: 3 * jnp.eye(SIZE) + G / 2)
    assert_allclose(
        played(norms, gradients, 1.0)[1],
        oracles.parameter_free(lambda G: 3 * np.eye(SIZE) + G / 2, gradients, 1, 1),
        atol=1e-8,
    )


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_float32_is_scale_free_and_never_overflows(geometry):
    gradients = np.tile(sequence("growing", 0), (10, 1)).astype(np.float32) * np.repeat([1, 0], [ROUNDS, 9 * ROUNDS])[
        :, None
    ].astype(np.float32)
    path = played(geometry, gradients)[1]
    for scale in (1e-25, 1e25):
        assert_allclose(played(geometry, gradients * np.float32(scale))[1], path, atol=1e-3 * abs(path).max())
    runaway = played(geometry, np.ones_like(gradients))[1]
    assert np.isfinite(runaway).all() and (runaway[-1] < -1).all()


@pytest.mark.usefixtures("float32")
@pytest.mark.lenient
def test_it_trains_an_equinox_model_in_a_chain_and_keeps_dtypes():
    model = eqx.nn.MLP(2, "scalar", 8, 1, key=jax.random.key(0))
    model = eqx.tree_at(lambda model: model.layers[0].bias, model, replace_fn=lambda bias: bias.astype(jnp.bfloat16))
    x = jax.random.normal(jax.random.key(1), (64, 2))
    optimizer = optax.chain(optax.clip_by_global_norm(10.0), jc.parameter_free("diagonal"))

    @eqx.filter_jit
    def step(model, state):
        loss, gradients = eqx.filter_value_and_grad(lambda model: jnp.mean((jax.vmap(model)(x) - abs(x[:, 0])) ** 2))(
            model
        )
        updates, state = optimizer.update(gradients, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    trained, state, first = step(model, optimizer.init(eqx.filter(model, eqx.is_array)))
    assert eqx.tree_equal(trained, model)  # The first gradient only sets the scale.
    for _ in range(400):
        trained, state, loss = step(trained, state)
    assert loss < first / 20 and trained.layers[0].bias.dtype == jnp.bfloat16


def test_a_full_matrix_over_too_many_parameters_is_refused():
    with pytest.raises(ValueError, match="diagonal"):
        jc.parameter_free("full").init(jnp.zeros(100_000))
