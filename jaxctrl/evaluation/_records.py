"""What the quick loop carries, and what it hands to its review."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core._status import GuardStatus, Status, StepInfo
from ._audit import Audit
from ._task import Levels

Signals = dict[str, Array]


class LoopState(NamedTuple):
    """Everything needed to resume a run."""

    t: Int[Array, ""]
    key: Array
    x: Float[Array, " dx"]
    controller: PyTree  # Its state.
    v: Float[Array, " p"]  # The last [y; u].
    levels: Levels  # The random walks at the start of the current draw.
    scale: Float[Array, ""]  # The largest disturbance so far, in the units of y.
    spent: Float[Array, ""]  # The total cost, roughly.
    status: Status
    audit: Audit | None  # For linear plants in float32.


class Steps(NamedTuple):
    """What drives some steps. Only the `active` ones are taken."""

    times: Int[Array, " n"]
    w: Float[Array, "n dx"]
    e: Float[Array, "n dy"]
    active: Bool[Array, " n"]


class Outcome(NamedTuple):
    """What came of them. A part that no one reads is None."""

    v: Float[Array, "n p"]
    info: StepInfo
    met: tuple[Array, Array] | None  # w and e, where an adversary adds to those drawn.
    extra: Float[Array, "n du"] | None  # u less the linear part's, for the audit.
    guard: GuardStatus | None
