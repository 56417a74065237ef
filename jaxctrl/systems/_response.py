"""Response models: how the extra input uex moves the stacked signals [y; u; omega]."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend import in_one_kernel, lifting_steps, product, rarely, transposed
from ..core._arrays import divide
from ..core._linalg import identity_like, solve_lyapunov, spectral_radius, squares_badly
from ..core._stages import Weight, weigh

STEPPED_LAGS = 2**15  # Float64 cannot hold a companion form whose response is much longer.


class Response(eqx.Module):
    """A stable linear filter with m inputs and q outputs.

    A subclass gives one step, in which states and inputs may have leading axes.
    """

    @property
    @abc.abstractmethod
    def direct(self) -> Float[Array, "q m"]:
        """The first Markov parameter."""

    @abc.abstractmethod
    def zero_state(self, *leading: int) -> Array: ...

    @abc.abstractmethod
    def output(self, state: Array) -> Float[Array, "*leading q"]:
        """The output due to past inputs."""

    @abc.abstractmethod
    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        """The next state."""

    @abc.abstractmethod
    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        """G[0], ..., G[horizon]."""

    @abc.abstractmethod
    def moments(self, root: Weight) -> Float[Array, "2 m"]:
        """For each input, the sums over i of e[i] and i e[i].

        e[i] is |root G[i]|^2 over the first len(root) outputs.
        """

    @abc.abstractmethod
    def settling(self) -> Float[Array, ""]:
        """The time constant in steps."""

    def energy(self, root: Weight) -> Float[Array, " m"]:
        return self.moments(root)[0]

    def lag(self, root: Weight) -> Float[Array, ""]:
        """How late the energy comes on average, for the slowest input."""
        energy, moment = self.moments(root)
        return divide(moment, energy).max()

    def free(self, state: Array, steps: int) -> Float[Array, "steps q"]:
        """The next outputs, if there are no more inputs."""
        if steps == 1:
            return self.output(state)[None]
        return self.run(state, jnp.zeros((steps, self.direct.shape[1]), state.dtype))[1]

    def run(self, state: Array, inputs: Float[Array, "steps *leading m"]) -> tuple[Array, Array]:
        """The state after these inputs, and the outputs (steps, *leading, q)."""

        def step(state: Array, inputs: Array) -> tuple[Array, Array]:
            return self.push(state, inputs), self.output(state) + product(inputs, self.direct.T)

        if len(inputs) > 1:
            return lax.scan(step, state, inputs)
        state, outputs = step(state, inputs[0])
        return state, outputs[None]

    def run_each(
        self, states: Float[Array, "m c n"], signals: Float[Array, "steps c"]
    ) -> tuple[Float[Array, "m c n"], Float[Array, "steps q m c"]]:
        """`run`, with every signal fed to every input alone."""
        alone = jnp.eye(len(states), dtype=signals.dtype)
        states, outputs = self.run(states, signals[:, None, :, None] * alone[None, :, None])
        return states, outputs.transpose(0, 3, 1, 2)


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

    def zero_state(self, *leading: int) -> Array:
        return jnp.zeros((*leading, len(self.A)), self.A.dtype)

    def output(self, state: Array) -> Float[Array, "*leading q"]:
        return product(state, self.C.T)

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        return product(state, self.A.T) + product(inputs, self.B.T)

    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        step = lambda reached, _: (self.A @ reached, self.C @ reached)
        of_input = lambda first: in_one_kernel(lambda: lax.scan(step, first, length=horizon)[1])
        later = jax.vmap(of_input, 1, 2)(self.B)
        return jnp.concatenate([self.D[None], later])

    def moments(self, root: Weight) -> Float[Array, "2 m"]:
        C = weigh(root, self.C[: len(root)])
        D = weigh(root, self.D[: len(root)])
        lost = squares_badly(self.A)
        A = jnp.where(lost, 0, self.A)
        gramian = solve_lyapunov(A, C.T @ C)
        gramians = jnp.stack([gramian, solve_lyapunov(A, gramian)])
        by_doubling = abs(jnp.sum(self.B[None] * (gramians @ self.B), 1))

        def by_steps() -> Float[Array, "2 m"]:
            step = lambda reached, _: (self.A @ reached, jnp.sum((C @ reached) ** 2, 0))
            return _moments(lax.scan(step, self.B, length=STEPPED_LAGS)[1], first_lag=1)

        return rarely(lost, by_steps, by_doubling).at[0].add(jnp.sum(D * D, 0))

    def settling(self) -> Float[Array, ""]:
        return 1 / jnp.maximum(1 - spectral_radius(self.A), 1e-6)


class Markov(Response):
    """A finite response G[0], ..., G[h]. Its state is the last h inputs, newest first."""

    taps: Float[Array, "taps q m"]

    @property
    def direct(self) -> Float[Array, "q m"]:
        return self.taps[0]

    def zero_state(self, *leading: int) -> Array:
        return jnp.zeros((*leading, (len(self.taps) - 1) * self.taps.shape[2]), self.taps.dtype)

    def output(self, state: Array) -> Float[Array, "*leading q"]:
        past = self._by_input(state)
        each = self._filtered(jnp.zeros((*past.shape[:-1], 1), state.dtype), past)
        return jnp.stack([each[..., j, :, j] for j in range(self.taps.shape[2])]).sum(0)

    def run_each(
        self, states: Float[Array, "m c n"], signals: Float[Array, "steps c"]
    ) -> tuple[Float[Array, "m c n"], Float[Array, "steps q m c"]]:
        """Every input has had the same past, so the first one's serves for all."""
        alone = jnp.eye(len(states), dtype=signals.dtype)

        def step(states: Array, signal: Float[Array, " c"]) -> tuple[Array, Array]:
            outputs = self._filtered(signal[:, None], self._by_input(states[0])[:, 0])
            pushed = self.push(states, signal[None, :, None] * alone[:, None])
            return pushed, jnp.moveaxis(outputs, 0, -1)

        if len(signals) > 1:
            return lax.scan(step, states, signals)
        states, outputs = step(states, signals[0])
        return states, outputs[None]

    def _by_input(self, state: Array) -> Float[Array, "*leading m lags"]:
        lags, _, m = self.taps.shape
        return state.reshape(*state.shape[:-1], lags - 1, m).mT

    def _filtered(
        self, now: Float[Array, "*leading 1"], past: Float[Array, "*leading lags"]
    ) -> Float[Array, "*leading q m"]:
        """What each input would give if it were this signal."""
        filtered = product(jnp.concatenate([now, past], -1), self.taps.reshape(len(self.taps), -1))
        return filtered.reshape(*past.shape[:-1], *self.taps.shape[1:])

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        return jnp.concatenate([inputs, state], -1)[..., : state.shape[-1]]

    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        return jnp.pad(self.taps, ((0, horizon), (0, 0), (0, 0)))[: horizon + 1]

    def moments(self, root: Weight) -> Float[Array, "2 m"]:
        weighted = weigh(root, self.taps[:, : len(root)].swapaxes(0, 1))
        return _moments(jnp.sum(weighted**2, 0), first_lag=0)

    def settling(self) -> Float[Array, ""]:
        energies = jnp.sum(self.taps**2, (1, 2))
        # A pole with time constant T spreads its energy around lag T / 2.
        return 2 * jnp.arange(len(energies), dtype=energies.dtype) @ energies / energies.sum()


def _moments(energies: Float[Array, "lags m"], first_lag: int) -> Float[Array, "2 m"]:
    lags = first_lag + jnp.arange(len(energies), dtype=energies.dtype)
    return jnp.stack([energies.sum(0), lags @ energies])


class Lifted(StateSpace):
    """A `StateSpace` that takes `steps` steps in one product, and so only multiples of that.

    To save work, `run` and `run_each` give only the first `outputs` outputs.
    """

    power: Float[Array, "n n"]
    observability: Float[Array, "steps q n"]
    controllability: Float[Array, "n m steps"]
    toeplitz: Float[Array, "steps outputs m steps"]
    whole: Float[Array, "before after"]  # From [state; inputs] to [state; outputs].

    def __init__(self, system: StateSpace, steps: int, outputs: int) -> None:
        self.A = system.A
        self.B = system.B
        self.C = system.C
        self.D = system.D

        def step(power: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            return system.A @ power, (system.C @ power, power @ system.B)

        self.power, (seen, reached) = lax.scan(step, identity_like(system.A), length=steps)
        self.observability = seen
        self.controllability = reached[::-1].transpose(1, 2, 0)

        seen = seen[:, :outputs]
        taps = jnp.concatenate([(seen @ system.B)[-2::-1], system.D[None, :outputs]])
        padded = jnp.pad(taps.transpose(1, 2, 0), ((0, 0), (0, 0), (0, steps - 1)))
        shifted = jax.vmap(lambda start: lax.dynamic_slice_in_dim(padded, start, steps, 2))
        self.toeplitz = shifted(np.arange(steps, dtype=np.int32)[::-1])

        to_state = [self.power, self.controllability.reshape(len(self.power), -1)]
        to_outputs = [part.reshape(steps * outputs, -1) for part in (seen, self.toeplitz)]
        self.whole = transposed(jnp.block([to_state, to_outputs]))

    @staticmethod
    def in_pieces(system: StateSpace, outputs: int) -> "Lifted":
        """For `run` on whole blocks, in pieces of the quickest length."""
        states, inputs = system.B.shape
        return Lifted(system, lifting_steps(states, inputs, outputs), outputs)

    def free(self, state: Array, steps: int) -> Float[Array, "steps q"]:
        return self.observability @ state

    def run(self, state: Array, inputs: Float[Array, "steps m"]) -> tuple[Array, Array]:
        def piece(state: Array, inputs: Array) -> tuple[Array, Array]:
            after = jnp.concatenate([state, inputs.T.ravel()]) @ self.whole
            return after[: len(state)], after[len(state) :]

        pieces = inputs.reshape(-1, len(self.toeplitz), inputs.shape[1])
        state, outputs = lax.scan(piece, state, pieces)
        return state, outputs.reshape(len(inputs), -1)

    def run_each(
        self, states: Float[Array, "m c n"], signals: Float[Array, "steps c"]
    ) -> tuple[Float[Array, "m c n"], Float[Array, "steps q m c"]]:
        seen = self.observability[:, : self.toeplitz.shape[1]]
        outputs = jnp.tensordot(seen, states, (2, 2)) + self.toeplitz @ signals
        return states @ self.power.T + (self.controllability @ signals).transpose(1, 2, 0), outputs
