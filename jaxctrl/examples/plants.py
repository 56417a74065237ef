"""Example plants, each built from its physical equations."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ..core._arrays import as_array, as_count, as_positive
from ..core._costs import Quadratic
from ..systems._plant import LinearSystem


class Example(NamedTuple):
    """`signal.through(entry)` is the physical disturbance as a process disturbance.

    `dt` is in seconds.
    """

    plant: LinearSystem
    entry: Float[Array, "dx sources"]
    cost: Quadratic
    dt: float


def double_integrator(dt: float = 0.1) -> Example:
    """A unit mass pushed by a force (Newton's second law), with its position measured and a second
    force on it.

    Args:
        dt: The sample time, in seconds.

    Returns:
        The plant, how its disturbance enters, a cost, and the sample time.
    """
    return _sampled([[0, 1], [0, 0]], [[0], [1]], [[1, 0]], [[0], [1]], Quadratic(1.0, 0.01), dt)


def cart_pole(dt: float = 0.02) -> Example:
    """A pole upright on a cart, linearised, with the masses and length of Barto, Sutton and
    Anderson (1983).

    The state is position, angle and their rates; position and angle are measured. The input and the
    disturbance are forces on the cart.

    Args:
        dt: The sample time, in seconds.

    Returns:
        The plant, how its disturbance enters, a cost, and the sample time.
    """
    cart = 1.0
    pole = 0.1
    half_length = 0.5
    gravity = 9.8
    moment = pole * half_length
    inverse_mass = np.linalg.inv([[cart + pole, moment], [moment, 4 / 3 * moment * half_length]])
    A = np.eye(4, k=2)
    A[2:, 1] = inverse_mass[:, 1] * moment * gravity
    B = np.concatenate([np.zeros((2, 1)), inverse_mass[:, :1]])
    return _sampled(A, B, np.eye(2, 4), B, Quadratic([1.0, 10.0], 0.01), dt)


def quadruple_tank(minimum_phase: bool = True, dt: float = 5.0) -> Example:
    """Four tanks draining by Torricelli's law, at either operating point of Johansson (2000).

    Levels are in cm, and the pumps and the two lower tanks' sensors in volts. The disturbances are
    flows in cm^3/s into the two upper tanks.

    Args:
        minimum_phase: Which of the two operating points to take.
        dt: The sample time, in seconds.

    Returns:
        The plant, how its disturbance enters, a cost, and the sample time.
    """
    areas = np.array([28.0, 32.0, 28.0, 32.0])
    outlets = np.array([0.071, 0.057, 0.071, 0.057])
    if minimum_phase:
        levels = np.array([12.4, 12.7, 1.8, 1.4])
        pumps = np.array([3.33, 3.35])
        valves = (0.7, 0.6)
    else:
        levels = np.array([12.6, 13.0, 4.8, 4.9])
        pumps = np.array([3.14, 3.29])
        valves = (0.43, 0.34)
    draining = outlets * np.sqrt(981 / (2 * levels))
    A = (np.eye(4, k=2) - np.eye(4)) * draining / areas[:, None]
    split = np.array([[valves[0], 0], [0, valves[1]], [0, 1 - valves[1]], [1 - valves[0], 0]])
    entry = np.eye(4, 2, -2) / areas[:, None]
    return _sampled(
        A, split * pumps / areas[:, None], 0.5 * np.eye(2, 4), entry, Quadratic(1.0, 0.1), dt
    )


def building(storeys: int = 3, dt: float = 0.02) -> Example:
    """A shear building under ground acceleration in m/s^2, as in Chopra's Dynamics of Structures.

    Floors weigh 100 t, storeys have a stiffness of 100 MN/m, and damping is 2% in the first mode.
    The drifts between floors are measured in cm. The input is a force in MN on the first floor,
    from a tendon.

    Args:
        storeys: The number of floors.
        dt: The sample time, in seconds.

    Returns:
        The plant, how its disturbance enters, a cost, and the sample time.
    """
    n = as_count(storeys, "storeys", most=100)
    drifts = np.eye(n) - np.eye(n, k=-1)
    stiffness = 1000 * drifts.T @ drifts  # Per unit mass.
    damping = 2 * 0.02 / np.sqrt(np.linalg.eigvalsh(stiffness)[0]) * stiffness
    A = np.block([[np.zeros((n, n)), np.eye(n)], [-stiffness, -damping]])
    ground = np.repeat([[0.0], [-100.0]], n, 0)
    return _sampled(
        A,
        1000 * np.eye(2 * n, 1, -n),
        np.pad(drifts, ((0, 0), (0, n))),
        ground,
        Quadratic(1.0, 0.1),
        dt,
    )


def duct(reflection: float = 0.4) -> Example:
    """Plane sound waves in a 2.7 m duct sampled at 2 kHz, with the acoustic feedback that Bismor
    (2008) describes: a fan, a reference microphone, a loudspeaker and an error microphone, in that
    order.

    By d'Alembert's solution, a wave in each direction moves one 17 cm cell per step. The outputs
    are the pressures at the error and the reference microphone; only the first has a cost.

    Args:
        reflection: The share of a wave that each end sends back, from 0 to 1.

    Returns:
        The plant, how its disturbance enters, a cost, and the sample time.
    """
    if not as_positive(reflection, "reflection", or_zero=True) <= 1:
        raise ValueError(f"reflection must be from 0 to 1, but is {reflection}")
    cells = 16
    reference = 2
    speaker = 9
    error = 13
    A = np.zeros((2 * cells, 2 * cells))
    A[:cells, :cells] = np.eye(cells, k=-1)
    A[cells:, cells:] = np.eye(cells, k=1)
    A[0, cells], A[-1, cells - 1] = reflection, -reflection  # A closed end and an open one.
    pressure = np.tile(np.eye(cells), 2)
    plant = LinearSystem(0.99 * A, pressure[speaker], pressure[[error, reference]])
    return Example(
        plant, as_array(np.eye(2 * cells, 1), "entry"), Quadratic([1.0, 0.0], 1e-3), 1 / 2000
    )


def _sampled(A: object, B: object, C: object, entry: object, cost: Quadratic, dt: float) -> Example:
    held = LinearSystem.from_continuous(A, entry, dt=dt).B
    return Example(LinearSystem.from_continuous(A, B, C, dt=dt), held, cost, dt)
