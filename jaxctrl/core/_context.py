"""What is known of a step before its input is chosen."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Context(NamedTuple):
    """What a cost and a controller are told of a step. Read it by name, since it may gain fields.

    Attributes:
        t: The step, counting from 0.
        reference: The set-point for y at this step, which is zero if the cost has none.
    """

    t: Int[Array, ""]
    reference: Float[Array, " dy"]
