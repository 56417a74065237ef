"""Response models: how the extra input uex moves the stacked signals [y; u; omega]."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._compiled import on_cpu
from .._lanes import rarely
from .._linalg import identity_like, solve_lyapunov, spectral_radius, squares_badly, transposed
from .._stages import Weight, weigh

_DISPATCH = 30_000  # The multiplications that take as long as one more turn of a loop on a CPU.
_STEPPED_LAGS = 2**15  # Float64 cannot hold a companion form whose response is much longer.


class Response(eqx.Module):
    """A stable linear filter. States and inputs may have leading axes, to filter many signals at once."""

    @property
    @abc.abstractmethod
    def direct(self) -> Float[Array, "q m"]:
        """The first Markov parameter."""

    @abc.abstractmethod
    def rest(self, *leading: int) -> Array:
        """The zero state."""

    @abc.abstractmethod
    def free(self, state: Array) -> Float[Array, "*leading q"]:
        """The output due to past inputs."""

    @abc.abstractmethod
    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        """The next state."""

    @abc.abstractmethod
    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        """G[0], ..., G[horizon]."""

    @abc.abstractmethod
    def energy(self, root: Weight) -> Float[Array, " m"]:
        """For each input, sum_i |root G[i]|^2 over the first len(root) outputs."""

    @abc.abstractmethod
    def settling(self) -> Float[Array, ""]:
        """The time constant in steps."""


class StateSpace(Response):
    """G[0] = D and G[i] = C A^(i-1) B, with no truncation."""

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "q n"]
    D: Float[Array, "q m"]

    @property
    def direct(self) -> Float[Array, "q m"]:
        return self.D

    def part(self, outputs: slice = slice(None), inputs: slice = slice(None)) -> "StateSpace":
        return StateSpace(self.A, self.B[:, inputs], self.C[outputs], self.D[outputs, inputs])

    def rest(self, *leading: int) -> Array:
        return jnp.zeros((*leading, len(self.A)), self.A.dtype)

    def free(self, state: Array) -> Float[Array, "*leading q"]:
        return state @ self.C.T

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        return state @ self.A.T + inputs @ self.B.T

    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        later = lax.scan(lambda reached, _: (self.A @ reached, self.C @ reached), self.B, length=horizon)[1]
        return jnp.concatenate([self.D[None], later])

    def energy(self, root: Weight) -> Float[Array, " m"]:
        C, D = weigh(root, self.C[: len(root)]), weigh(root, self.D[: len(root)])
        lost = squares_badly(self.A)
        gramian = solve_lyapunov(jnp.where(lost, 0, self.A), C.T @ C)
        by_doubling = abs(jnp.sum(self.B * (gramian @ self.B), 0))

        def by_steps() -> Float[Array, " m"]:
            step = lambda reached, _: (self.A @ reached, jnp.sum((C @ reached) ** 2, 0))
            return lax.scan(step, self.B, length=_STEPPED_LAGS)[1].sum(0)

        return jnp.sum(D * D, 0) + rarely(lost, by_steps, by_doubling)

    def settling(self) -> Float[Array, ""]:
        return 1 / jnp.maximum(1 - spectral_radius(self.A), 1e-6)


class Markov(Response):
    """A finite response G[0], ..., G[h]. Its state is the last h inputs, newest first."""

    taps: Float[Array, "taps q m"]

    @property
    def direct(self) -> Float[Array, "q m"]:
        return self.taps[0]

    def rest(self, *leading: int) -> Array:
        return jnp.zeros((*leading, (len(self.taps) - 1) * self.taps.shape[2]), self.taps.dtype)

    def free(self, state: Array) -> Float[Array, "*leading q"]:
        return state @ self.taps[1:].mT.reshape(-1, self.taps.shape[1])

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        return jnp.concatenate([inputs, state], -1)[..., : state.shape[-1]]

    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        return jnp.pad(self.taps, ((0, horizon), (0, 0), (0, 0)))[: horizon + 1]

    def energy(self, root: Weight) -> Float[Array, " m"]:
        return jnp.sum(weigh(root, self.taps[:, : len(root)].swapaxes(0, 1)) ** 2, (0, 1))

    def settling(self) -> Float[Array, ""]:
        energies = jnp.sum(self.taps**2, (1, 2))
        # A pole with time constant T spreads its energy around lag T / 2.
        return 2 * jnp.arange(len(energies), dtype=energies.dtype) @ energies / energies.sum()


class Lifted(eqx.Module):
    """Several steps of a `StateSpace` as matrix products."""

    observe: Float[Array, "steps q n"]
    toeplitz: Float[Array, "steps q m steps"]
    reach: Float[Array, "n m steps"]
    power: Float[Array, "n n"]
    whole: Float[Array, "n+m*steps n+steps*q"]  # The four together, from the state and inputs.

    def __init__(self, system: StateSpace, steps: int) -> None:
        def step(power: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            return system.A @ power, (system.C @ power, power @ system.B)

        self.power, (self.observe, reached) = lax.scan(step, identity_like(system.A), length=steps)
        self.reach = reached[::-1].transpose(1, 2, 0)
        taps = jnp.concatenate([(self.observe @ system.B)[-2::-1], system.D[None]]).transpose(1, 2, 0)
        padded = jnp.pad(taps, ((0, 0), (0, 0), (0, steps - 1)))
        shifted = jax.vmap(lambda start: lax.dynamic_slice_in_dim(padded, start, steps, 2))
        self.toeplitz = shifted(np.arange(steps, dtype=np.int32)[::-1])
        flat = lambda array, axis: array.reshape(math.prod(array.shape[:axis]), -1)
        blocks = [[self.power, flat(self.reach, 1)], [flat(self.observe, 2), flat(self.toeplitz, 2)]]
        self.whole = transposed(jnp.block(blocks))

    @staticmethod
    def within(system: StateSpace, steps: int) -> "Lifted":
        """For calls on `steps` steps, a power of two. Shorter pieces take less arithmetic but more dispatching."""
        if not on_cpu():  # Each piece would be another kernel launch.
            return Lifted(system, steps)
        (q, n), m = system.C.shape, system.B.shape[1]
        work = lambda piece: ((n + m * piece) * (n + q * piece) + _DISPATCH) / piece
        return Lifted(system, min((2**power for power in range(steps.bit_length())), key=work))

    def __call__(self, state: Float[Array, " n"], inputs: Float[Array, "steps m"]) -> tuple[Array, Array]:
        """The state after any whole number of pieces, and the outputs (steps, q)."""

        def piece(state: Array, inputs: Array) -> tuple[Array, Array]:
            after = jnp.concatenate([state, inputs.T.ravel()]) @ self.whole
            return after[: len(state)], after[len(state) :]

        state, outputs = lax.scan(piece, state, inputs.reshape(-1, len(self.observe), inputs.shape[1]))
        return state, outputs.reshape(len(inputs), -1)

    def each(self, states: Float[Array, "m c n"], signals: Float[Array, "steps c"]) -> tuple[Array, Array]:
        """The same with every signal fed to every input alone: states (m, c, n) and outputs (steps, q, m, c)."""

        def piece(states: Array, signals: Array) -> tuple[Array, Array]:
            outputs = jnp.tensordot(self.observe, states, (2, 2)) + self.toeplitz @ signals
            return states @ self.power.T + (self.reach @ signals).transpose(1, 2, 0), outputs

        if len(signals) == len(self.observe):
            return piece(states, signals)
        states, outputs = lax.scan(piece, states, signals.reshape(-1, len(self.observe), signals.shape[1]))
        return states, outputs.reshape(len(signals), *outputs.shape[2:])
