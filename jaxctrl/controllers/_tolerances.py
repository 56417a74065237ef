"""The guard's constants.

They were fitted on wrong models and on exact ones together, and trade the size of a wrong model's
transient against false alarms. After changing one, run the slow tests of `test_guard.py`.
"""

import enum
from typing import NamedTuple

from jax.typing import ArrayLike

WINDOW = 32  # Steps over which signals are summed, while the filter plays.


class Trust(enum.IntEnum):
    """What the guard knows of the level, which sets what it tolerates."""

    GUESSED = 0  # From the first steps, with the filter playing.
    MEASURED = 1  # In a pause that cleared the filter.
    LISTENED = 2  # Before the filter first played. The user has asked for care.
    STRUCK = 3  # In a pause that found the filter at fault.


class Tolerance(NamedTuple):
    """All but `growth` are multiples of the level."""

    cap: ArrayLike  # Where the cap starts.
    growth: ArrayLike  # Of the cap, in a step on which it binds.
    real: ArrayLike  # The real cost of one step that raises an alarm.
    natural: ArrayLike  # The same for the nominal's estimated cost, which shows hidden energy.
    debt: ArrayLike  # The same for the sum of the real cost's excess over the usual.


TOLERANCES = {
    Trust.GUESSED: Tolerance(cap=5.0, growth=0.32, real=6.5, natural=36.0, debt=13.0),
    Trust.MEASURED: Tolerance(cap=2.5, growth=0.15, real=8.0, natural=80.0, debt=40.0),
    Trust.LISTENED: Tolerance(cap=0.025, growth=0.125, real=2.5, natural=7.0, debt=50.0),
    Trust.STRUCK: Tolerance(cap=5.0, growth=0.12, real=4.0, natural=8.0, debt=3.7),
}
STRIKE = 0.25  # Each strike multiplies `cap` and `growth` by this.
ROOM_TO_GROW = 6.0  # The cap grows only while the real cost is under this many levels.
HEADROOM = 4.0  # A cap that is under this many times a window's extra inputs grows too,
HEADROOM_STEPS = 4  # as if it had bound for this many steps.
HARM = 1.1  # A real cost of more than this times the estimated nominal's adds to the debt too.
LIMITED = 1e-3  # Input limits that did this share of the real cost may be to blame instead.

# How the level is set, and how it rises.
UNEVEN = 16.0  # If listening finds a peak this far above a window's, that window is believed.
KNOCK = 32.0  # No instability multiplies the signals' size by this in one step.
KNOCK_CREDIT = 128.0  # The debt, in levels, that a knock is forgiven.
ONSET = 8  # After the start or a knock, the level follows for this many steps,
ONSET_POWER = 3.2  # but no faster than this power of the time.
USUAL_SHARE = 0.75  # The usual cost over the level, until both are measured.
MISMATCH = 14.0  # The most that an extra input can do, in amplitude, over what the model says.
EXTRA_FADING = 0.25  # What is left of an extra input's size after a window.
EXCELLENT = 0.004  # While the real cost is under this share of the nominal's, the level follows
SWELL_POWER = 2.0  # a swell, but no faster than this power of the time.

# Pauses.
FIRST_SPAN = 4  # The first pause is judged after each this many steps,
CAREFUL_SPAN = 32  # or this many if the guard has listened.
SPAN_GROWTH = 4.0  # With each alarm that has not been forgiven.
LONG_SPAN = 64  # Shorter spans double for as long as the pause goes on.
MOST_SPAN = 2**20
STEPS_PER_DOUBLING = 6.6  # A level takes this long to be believed, for each doubling,
STILL_RISING = 4.0  # unless it rose by this factor in the pause,
PAST_RELEASE = 12.0  # and to this many times the extra input, whose energy a pause may release.
FELL = 0.8  # The filter is at fault if the estimated nominal cost falls below this share,
LOUDER = 1.125  # or if neither the level nor the usual cost has risen by this factor.
FADE_IN = 8  # The filter fades in over one step for each this many of the pause, up to a window.
PROBATION = 512  # Steps without an alarm that forgive one, doubled for each alarm outstanding.

# Forgetting a loud spell that has ended.
FAINT = 100.0  # A window whose peak is this many times below the loudest step is stale.
STALENESS = 128.0  # The sum of their decades below it that renews the learner, doubled each time.
MOST_DECADES = 8.0

# Slow loops, in which an input's effect shows late and builds up.
PROMPT_LAG = 5.0  # A loop's slowness is its lag over this, and at least 1.
BUILDUP_POWER = 1.25  # An extra input's size is multiplied by this power of the slowness.
