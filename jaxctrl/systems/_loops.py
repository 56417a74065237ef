"""The nominal loop's responses, in the form that suits the plant: matrices, or a delay line."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend import in_one_kernel
from ..core._arrays import divide, norm
from ..core._stages import Weight
from ._linear_controller import LinearController, disturbance_response, input_response
from ._plant import LinearSystem
from ._response import STEPPED_LAGS, Markov, Response

_LAPS = 16  # A loop's response is followed for at least this many lengths of its delay line.


def driven_loop(plant: LinearSystem, nominal: LinearController) -> Response:
    """`input_response`, with no matrix for a delay line."""
    return DrivenLine(plant, nominal) if plant.is_delay_line else input_response(plant, nominal)


def disturbed_loop(plant: LinearSystem, nominal: LinearController) -> Response:
    """`disturbance_response`, with no matrix for a delay line."""
    if plant.is_delay_line:
        return _DisturbedLine(plant, nominal)
    return disturbance_response(plant, nominal)


class _Line(Response):
    """A delay line under a nominal controller. Its state is [x; s], and x begins with y."""

    plant: LinearSystem
    nominal: LinearController

    def zero_state(self, *leading: int) -> Array:
        return jnp.zeros((*leading, self.plant.dx + len(self.nominal.A)), self.plant.dtype)

    def output(self, state: Array) -> Float[Array, "*leading q"]:
        y = state[..., : self.plant.dy]
        s = state[..., self.plant.dx :]
        omega = _times(self.nominal.Cw, s) + y
        return jnp.concatenate([y, self._feedback(s, y), omega], -1)

    def run(self, state: Array, inputs: Float[Array, "steps *leading m"]) -> tuple[Array, Array]:
        def step(state: Array, inputs: Array) -> tuple[Array, Array]:
            return self.push(state, inputs), self.output(state) + _times(self.direct, inputs)

        return in_one_kernel(lambda: lax.scan(step, state, inputs))

    def markov(self, horizon: int) -> Float[Array, "taps q m"]:
        count = self.direct.shape[1]
        impulses = jnp.eye(count, dtype=self.plant.dtype)[None]
        inputs = jnp.pad(impulses, ((0, horizon), (0, 0), (0, 0)))
        return self.run(self.zero_state(count), inputs)[1].mT

    def moments(self, root: Weight) -> Float[Array, "2 m"]:
        return Markov(self.markov(self._horizon)).moments(root)

    def settling(self) -> Float[Array, ""]:
        return Markov(self.markov(self._horizon)).settling()

    @property
    def _horizon(self) -> int:
        return max(STEPPED_LAGS, _LAPS * self.plant.dx // self.plant.dy)

    def _feedback(self, s: Array, y: Array) -> Array:
        return _times(self.nominal.C, s) + _times(self.nominal.D, y)

    def _advanced(self, state: Array, y: Array, extra: Array) -> tuple[Array, Array]:
        """The next x and s, once y has been measured and `extra` added to the feedback."""
        nominal = self.nominal
        x, s = jnp.split(state, [self.plant.dx], -1)
        shifted = jnp.moveaxis(self.plant.A @ jnp.moveaxis(x, -1, 0), 0, -1)
        x = shifted + _times(self.plant.B, self._feedback(s, y) + extra)
        return x, _times(nominal.A, s) + _times(nominal.B, y) + _times(nominal.Bu, extra)


class DrivenLine(_Line):
    @property
    def direct(self) -> Float[Array, "q m"]:
        plant = self.plant
        return jnp.eye(2 * plant.dy + plant.du, plant.du, -plant.dy, dtype=plant.dtype)

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        return jnp.concatenate(self._advanced(state, state[..., : self.plant.dy], inputs), -1)

    def spectral_radius(self) -> Float[Array, ""]:
        """How fast a state of no particular shape grows in the long run, to about 1e-4."""
        idle = jnp.zeros(self.plant.du, self.plant.dtype)

        def step(state: Array, _: None) -> tuple[Array, Array]:
            after = self.push(state, idle)
            return divide(after, norm(after)), norm(after)

        start = jnp.asarray(
            np.random.default_rng(0).normal(size=len(self.zero_state())), idle.dtype
        )
        _, growths = in_one_kernel(lambda: lax.scan(step, start, length=2 * self._horizon))
        return jnp.exp(jnp.log(growths[self._horizon :]).mean())


class _DisturbedLine(_Line):
    @property
    def direct(self) -> Float[Array, "q m"]:
        identity = jnp.eye(self.plant.dy, dtype=self.plant.dtype)
        from_sensor = jnp.concatenate([identity, self.nominal.D, identity])
        return jnp.pad(from_sensor, ((0, 0), (self.plant.dx, 0)))

    def push(self, state: Array, inputs: Float[Array, "*leading m"]) -> Array:
        w, e = jnp.split(inputs, [self.plant.dx], -1)
        none_added = jnp.zeros((*e.shape[:-1], self.plant.du), e.dtype)
        x, s = self._advanced(state, state[..., : self.plant.dy] + e, none_added)
        return jnp.concatenate([x + w, s], -1)


def _times(matrix: Float[Array, "a b"], vectors: Float[Array, "*leading b"]) -> Array:
    """Written as a sum, it fits a kernel however many vectors there are."""
    leading = (1,) * (vectors.ndim - 1)
    return jnp.sum(matrix.reshape(*leading, *matrix.shape) * vectors[..., None, :], -1)
