"""Plants: x' = f(x, u) + w and y = g(x) + e."""

import abc
from collections.abc import Callable
from typing import Any, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import expm
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .._backend import cast, compiled, float64_now, in_float64, is_traced, precise
from ..core._arrays import (
    Values,
    as_array,
    as_callable,
    as_count,
    as_matrix,
    as_numpy,
    as_positive,
    as_vector,
    expect,
    overrides,
)
from ..core._linalg import balancing_units
from ._delay_line import Shift, later_taps
from ._rounding import RoundOff, lost_in, restored, round_off_of

MAX_STATES = 2048

State = Float[Array, " dx"]


class Plant(eqx.Module):
    """A discrete-time plant. Subclass it, give the attributes, and define `advance` and `observe`.

    Attributes:
        x0: The first state, a floating-point vector. Its dtype is that of every run on the plant.
        dy: The number of outputs.
        du: The number of inputs.

    Examples:
        >>> class Tank(jc.Plant):
        ...     x0: jax.Array
        ...     dy = 1
        ...     du = 1
        ...
        ...     def advance(self, x, u):
        ...         return jnp.maximum(0.9 * x + u, 0)
        ...
        ...     def observe(self, x):
        ...         return x
        >>> task = jc.Task(Tank(jnp.ones(1)), jc.Quadratic(1.0, 1.0))
    """

    x0: eqx.AbstractVar[State]
    dy: eqx.AbstractVar[int]
    du: eqx.AbstractVar[int]

    @abc.abstractmethod
    def advance(self, x: State, u: Float[Array, " du"]) -> State:
        """Take one step.

        Args:
            x: The state.
            u: The input.

        Returns:
            The next state, before the process disturbance is added.
        """

    @abc.abstractmethod
    def observe(self, x: State) -> Float[Array, " dy"]:
        """Measure.

        Args:
            x: The state.

        Returns:
            The output, before the sensor disturbance is added.
        """

    def at(self, t: Int[Array, ""]) -> "Plant":
        """Override this for a plant that changes with time.

        Args:
            t: The step.

        Returns:
            The plant whose `observe` and `advance` apply at that step; by default this one.
        """
        return self

    @property
    def dx(self) -> int:
        """The number of states."""
        return self.x0.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The precision of its runs."""
        if isinstance(self.x0, np.ndarray):  # JAX may narrow it on the way in.
            return np.dtype(jax.dtypes.canonicalize_dtype(self.x0.dtype))
        return self.x0.dtype


def check_plant(plant: Plant) -> None:
    expect(plant, Plant, "plant", "a LinearSystem, a NonlinearSystem or another Plant")
    if not eqx.is_inexact_array(plant.x0) or plant.x0.ndim != 1:
        raise ValueError(f"the plant's x0 must be a floating-point vector, but is {plant.x0!r}")


class LinearSystem(Plant):
    """x' = Ax + Bu + w and y = Cx + e. Its dtype is that of every run on it.

    Args:
        A: The dynamics.
        B: How the inputs enter. A vector is one input.
        C: What is measured. A vector is one output. By default it is the whole state.
        x0: The first state; by default zero.

    Examples:
        >>> plant = jc.LinearSystem([[0.9, 0.2], [0.0, 0.8]], B=[0.0, 1.0], C=[1.0, 0.0])
        >>> plant.dx, plant.du, plant.dy
        (2, 1, 1)
    """

    A: Any  # Float[Array, "dx dx"], or a `Shift` that acts as one on vectors.
    B: Float[Array, "dx du"]
    C: Float[Array, "dy dx"]
    x0: State
    round_off: RoundOff | None = eqx.field(default=None, kw_only=True, repr=False)

    def __init__(
        self, A: Values, B: Values, C: Values | None = None, *, x0: Values | None = None
    ) -> None:
        given = A, B, C
        B = as_matrix(B, "B", vector="column")
        if isinstance(A, Shift):
            dx = A.size
        else:
            A = as_matrix(A, "A")
            dx = as_count(len(A), "the number of states in A", most=MAX_STATES)
        dynamics = B if isinstance(A, Shift) else A
        if A.shape != (dx, dx):
            raise ValueError(f"A must be square, but has shape {A.shape}")
        if len(B) != dx:
            raise ValueError(
                f"B must have shape ({dx}, inputs) to match A, but has shape {B.shape}"
            )
        C = as_matrix(np.eye(dx, dtype=dynamics.dtype) if C is None else C, "C")
        if C.shape[1] != dx:
            raise ValueError(
                f"C must have shape (outputs, {dx}) to match A, but has shape {C.shape}"
            )
        dtype = max(dynamics.dtype, B.dtype, C.dtype, key=lambda dtype: dtype.itemsize)
        x0 = as_array(as_vector(np.zeros(dx) if x0 is None else x0, dx, "x0", dtype), "x0")
        self.A, self.B, self.C, self.x0 = cast((A, B, C, x0), dtype)
        stored = _matrices(self)
        self.round_off = round_off_of(given[-len(stored) :], stored)

    @classmethod
    def from_impulse_response(cls, taps: Values, *, delay: int = 0) -> "LinearSystem":
        """Make the plant y[t] = sum_i taps[i] u[t - delay - i]. A step costs as much as the taps.

        Args:
            taps: Coefficients of z^0, z^-1 and so on, as in `scipy.signal.lfilter`; or an array of
                shape (lags, outputs, inputs). The first must be zero unless there is a delay.
            delay: In steps.

        Returns:
            A plant whose state is what past inputs will add to y, now and in each step to come.
            Its `A` shifts that, and is held as no matrix.

        Examples:
            >>> plant = jc.LinearSystem.from_impulse_response([1.0, 0.5], delay=2)
            >>> jc.markov_parameters(plant, jc.static_feedback(0.0), 4)[:, 0, 0].tolist()
            [0.0, 0.0, 1.0, 0.5, 0.0]
        """
        later = later_taps(taps, delay)
        lags, dy, du = later.shape
        C = np.eye(dy, lags * dy, dtype=np.float32)
        return cls(Shift(lags * dy, dy), later.reshape(lags * dy, du), C)

    @classmethod
    def from_continuous(
        cls, A: Values, B: Values, C: Values | None = None, *, dt: Values, x0: Values | None = None
    ) -> "LinearSystem":
        """Sample dx/dt = Ax + Bu with a zero-order hold.

        Args:
            A: The dynamics, per unit of time.
            B: How the inputs enter.
            C: What is measured.
            dt: The sample time.
            x0: The first state.

        Returns:
            The sampled plant.
        """
        period = as_positive(dt, "dt")
        if is_traced(A, B, C, dt, x0):
            rates = LinearSystem(A, B, C, x0=x0)
            A, B, round_off = in_float64(_hold, rates.dtype, rates, period, rates.dtype)
            return eqx.tree_at(
                lambda plant: plant.round_off, cls(A, B, rates.C, x0=rates.x0), round_off
            )
        # The rates of a fast filter can overflow float32, and would lose digits that the sampled
        # plant keeps.
        with float64_now():
            rates = LinearSystem(A, B, C, x0=x0)
        held = in_float64(_hold, np.float64, rates, as_numpy(dt, "dt"), rates.dtype)
        A, B = (np.asarray(matrix, rates.dtype) for matrix in held[:2])
        if not np.isfinite(A).all():
            raise ValueError(f"dt = {dt} is too long for this A: the sampled matrix overflows")
        return cls(A, B, np.asarray(rates.C), x0=np.asarray(rates.x0))

    @classmethod
    def from_statespace(
        cls, sys: Any, *, dt: Values | None = None, x0: Values | None = None
    ) -> "LinearSystem":
        """Convert another library's system.

        Args:
            sys: A python-control or SciPy state-space system, with no direct feedthrough.
            dt: The sample time, if it is continuous.
            x0: The first state.

        Returns:
            The plant, in the same coordinates.
        """
        if not all(hasattr(sys, name) for name in ("A", "B", "C", "D", "dt")):
            raise ValueError(
                f"sys must be a state-space system, but is of type {type(sys).__name__}: "
                "convert it with control.ss(sys) or sys.to_ss()"
            )
        if as_numpy(sys.D, "sys.D").any():
            raise ValueError(
                "sys has direct feedthrough (D is not zero), but y must not depend on the same "
                "step's u: subtract D @ u from the measurement, or delay the input by one step"
            )
        # In SciPy this means continuous, but python-control leaves it open.
        if sys.dt is None and hasattr(sys, "isctime"):
            raise ValueError(
                "sys has no timebase (dt is None): build it with dt=0 if continuous, or its "
                "sample time"
            )
        if not sys.dt:
            if dt is None:
                raise ValueError(
                    "sys is continuous in time: pass dt, the sample time, as in "
                    "from_statespace(sys, dt=0.1)"
                )
            return cls.from_continuous(sys.A, sys.B, sys.C, dt=dt, x0=x0)
        if dt is not None and sys.dt is not True and not np.isclose(dt, sys.dt):
            raise ValueError(f"dt is {dt}, but sys is already sampled every {sys.dt}: leave dt out")
        return cls(sys.A, sys.B, sys.C, x0=x0)

    @property
    def dy(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.C.shape[-2]

    @property
    def du(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.B.shape[-1]

    @precise
    def advance(self, x: State, u: Float[Array, " du"]) -> State:
        return self.A @ x + self.B @ u

    @precise
    def observe(self, x: State) -> Float[Array, " dy"]:
        return self.C @ x

    def unrounded(self) -> "LinearSystem":
        """The plant as it was given. Cast it to float64 first."""
        return eqx.tree_at(_matrices, self, restored(_matrices(self), self.round_off))

    @property
    def is_delay_line(self) -> bool:
        """Whether it is from `from_impulse_response`."""
        return isinstance(self.A, Shift)

    def dense(self) -> "LinearSystem":
        """The same plant with `A` as a matrix, which Riccati designs and pole finding need."""
        if not self.is_delay_line:
            return self
        as_count(self.dx, "the number of the plant's taps times its outputs", most=MAX_STATES)
        A = jnp.eye(self.dx, k=self.A.step, dtype=self.dtype)
        round_off = None if self.round_off is None else jnp.pad(self.round_off, (A.size, 0))
        parts = lambda plant: (plant.A, plant.round_off)
        return eqx.tree_at(parts, self, (A, round_off), is_leaf=lambda leaf: leaf is None)


def _matrices(plant: LinearSystem) -> list[Any]:
    return [plant.B, plant.C] if plant.is_delay_line else [plant.A, plant.B, plant.C]


def has_matrices(plant: object) -> TypeGuard[LinearSystem]:
    return is_linear(plant) and not plant.is_delay_line


def is_linear(plant: object) -> TypeGuard[LinearSystem]:
    """Whether the matrices tell all, which they do not for a subclass with dynamics of its own."""
    return isinstance(plant, LinearSystem) and not overrides(
        plant, LinearSystem, "advance", "observe", "at"
    )


@compiled
def _hold(rates: LinearSystem, dt: Array, dtype: DTypeLike) -> tuple[Array, Array, RoundOff]:
    """The sampled A and B, and what `dtype` will take from them."""
    rates, dx = rates.unrounded(), rates.dx
    joint = jnp.pad(jnp.concatenate([rates.A, rates.B], 1) * dt, ((0, rates.du), (0, 0)))
    units = balancing_units(joint)
    ratios = units[None] / units[:, None]
    sampled = expm(joint * ratios, max_squarings=40) / ratios
    A = sampled[:dx, :dx]
    B = sampled[:dx, dx:]
    return A, B, lost_in(dtype, (A, B, rates.C))


class NonlinearSystem(Plant):
    """x' = dynamics(x, u) + w and y = output(x) + e.

    Args:
        dynamics: A JAX function of the state and the input.
        output: A JAX function of the state. By default the whole state is measured.
        x0: The first state.
        inputs: The number of inputs.

    Examples:
        >>> plant = jc.NonlinearSystem(lambda x, u: 0.5 * jnp.sin(x) + u, x0=[0.0], inputs=1)
        >>> plant.linearize().A.tolist()
        [[0.5]]
    """

    dynamics: Callable[[Array, Array], Array]
    output: Callable[[Array], Array]
    x0: State
    du: int = eqx.field(static=True)
    dy: int = eqx.field(static=True)

    def __init__(
        self,
        dynamics: Callable[[Array, Array], Array],
        output: Callable[[Array], Array] | None = None,
        *,
        x0: Values,
        inputs: int,
    ) -> None:
        self.dynamics = as_callable(dynamics, "dynamics")
        self.output = as_callable(jnp.asarray if output is None else output, "output")
        self.x0 = jnp.atleast_1d(as_array(x0, "x0"))
        self.du = as_count(inputs, "inputs")
        if self.x0.ndim != 1:
            raise ValueError(f"x0 must be a vector, but has shape {self.x0.shape}")
        after = jax.eval_shape(
            lambda x: jnp.asarray(self.dynamics(x, jnp.zeros(self.du, x.dtype))), self.x0
        )
        if after.shape != self.x0.shape:
            raise ValueError(
                f"dynamics must return the shape of x0, {self.x0.shape}, but returns {after.shape}"
            )
        self.dy = jax.eval_shape(lambda x: jnp.asarray(self.output(x)), self.x0).size

    @classmethod
    def from_continuous(
        cls,
        derivative: Callable[[Array, Array], Array],
        output: Callable[[Array], Array] | None = None,
        *,
        x0: Values,
        inputs: int,
        dt: Values,
        substeps: int = 1,
    ) -> "NonlinearSystem":
        """Sample dx/dt = derivative(x, u) by fourth-order Runge-Kutta steps.

        Args:
            derivative: A JAX function of the state and the input.
            output: A JAX function of the state.
            x0: The first state.
            inputs: The number of inputs.
            dt: The sample time.
            substeps: Runge-Kutta steps per sample.

        Returns:
            The sampled plant.
        """
        sampled = _RungeKutta(
            as_callable(derivative, "derivative"),
            as_positive(dt, "dt"),
            as_count(substeps, "substeps"),
        )
        return cls(sampled, output, x0=x0, inputs=inputs)

    @precise
    def advance(self, x: State, u: Float[Array, " du"]) -> State:
        return jnp.asarray(self.dynamics(x, u), x.dtype)

    @precise
    def observe(self, x: State) -> Float[Array, " dy"]:
        return jnp.asarray(self.output(x), x.dtype).ravel()

    def around(self, x: Values, u: Values) -> "NonlinearSystem":
        """Move the origin to an operating point, which is what a controller expects.

        Args:
            x: The state there.
            u: The input there.

        Returns:
            The same plant in deviations from that point.
        """
        x = as_vector(x, self.dx, "x", self.dtype)
        u = as_vector(u, self.du, "u", self.dtype)
        shifted = _Shifted(self, jnp.asarray(x), jnp.asarray(u))
        return NonlinearSystem(shifted.advance, shifted.observe, x0=self.x0 - x, inputs=self.du)

    def linearize(self) -> LinearSystem:
        """Linearise at x = 0 and u = 0. Use `around` first for another operating point.

        Returns:
            The linear model.
        """
        x = jnp.zeros_like(self.x0)
        u = jnp.zeros(self.du, self.dtype)
        A, B = jax.jacfwd(self.advance, (0, 1))(x, u)
        return LinearSystem(A, B, jax.jacfwd(self.observe)(x), x0=self.x0)


class _RungeKutta(eqx.Module):
    derivative: Callable[[Array, Array], Array]
    dt: Float[Array, ""]
    substeps: int = eqx.field(static=True)

    def __call__(self, x: State, u: Float[Array, " du"]) -> State:
        h = self.dt.astype(x.dtype) / self.substeps
        slope = lambda x: jnp.asarray(self.derivative(x, u), x.dtype)

        def step(x: State, _: None) -> tuple[State, None]:
            a = slope(x)
            b = slope(x + h / 2 * a)
            c = slope(x + h / 2 * b)
            return x + h / 6 * (a + 2 * b + 2 * c + slope(x + h * c)), None

        return jax.lax.scan(step, x, length=self.substeps)[0]


class _Shifted(eqx.Module):
    plant: NonlinearSystem
    x: State
    u: Float[Array, " du"]

    def advance(self, x: State, u: Float[Array, " du"]) -> State:
        return self.plant.advance(self.x + x, self.u + u) - self.x

    def observe(self, x: State) -> Float[Array, " dy"]:
        return self.plant.observe(self.x + x) - self.plant.observe(self.x)
