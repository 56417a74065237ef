"""The guard's decisions: how large the extra input may be, when to pause, and whom to blame.

A wrong model lets the filter feed on its own output. The nominal controller's cost, as the model
estimates it, then grows along with the real one, so it is no yardstick. The yardstick is a trusted
*level*, which rises only in ways that an instability cannot cause or keep up with. When the signals
pass it the filter pauses, which shows whether it or the world was the cause.

docs/guard.md states the rules. Their constants are in `_tolerances.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import detached, rarely, switch
from ..core._arrays import divide, safe_sqrt
from ..core._linalg import Scalar
from ..core._status import GuardStatus, Phase
from . import _tolerances as rules
from ._tolerances import TOLERANCES, WINDOW, Tolerance, Trust

Count = Int[Array, ""]
Flag = Bool[Array, ""]


class Sizes(NamedTuple):
    """Some steps' signals, each in the units of a quadratic cost."""

    real: Float[Array, " n"]
    natural: Float[Array, " n"]  # The nominal controller's, by the model's account.
    wanted: Float[Array, " n"]  # The filter's output.
    extra: Float[Array, " n"]  # What the plant received of it.
    unasked: Float[Array, " n"]  # What input limits took off, or put on.


class Window(NamedTuple):
    """Sums and peaks over some steps."""

    steps: Scalar
    real: Scalar
    natural: Scalar
    real_peak: Scalar
    natural_peak: Scalar
    extra_peak: Scalar
    unasked_peak: Scalar

    @staticmethod
    def empty(dtype: DTypeLike) -> "Window":
        return Window(*(jnp.zeros((), dtype) for _ in Window._fields))

    def adding(self, sizes: Sizes) -> "Window":
        return Window(
            steps=self.steps + len(sizes.real),
            real=self.real + sizes.real.sum(),
            natural=self.natural + sizes.natural.sum(),
            real_peak=jnp.maximum(self.real_peak, sizes.real.max()),
            natural_peak=jnp.maximum(self.natural_peak, sizes.natural.max()),
            extra_peak=jnp.maximum(self.extra_peak, sizes.extra.max()),
            unasked_peak=jnp.maximum(self.unasked_peak, sizes.unasked.max()),
        )


class Memory(NamedTuple):
    """How long the signals have been far fainter than they once were."""

    loudest: Scalar
    staleness: Scalar
    renewals: Count
    due: Flag  # The learner is to start afresh before the next step.


class Monitor(NamedTuple):
    """The guard's state. `GuardStatus` describes the first six fields."""

    phase: Count
    gain: Scalar
    level: Scalar
    cap: Scalar
    alarms: Count
    strikes: Count
    usual: Scalar  # The nominal controller's mean step cost, trusted as the level is.
    debt: Scalar  # Up to the start of this window. A knock makes it negative.
    outstanding: Count  # The alarms that have not been forgiven.
    listened: Flag
    elapsed: Count  # Since the start, the last alarm, the last engaging or the last pardon.
    span: Count  # How long to listen, to fade in, or to wait before judging a pause.
    age: Count  # Steps outside pauses, since the start or the last knock.
    window: Window
    last: Window  # The one before.
    trigger: Window  # What raised the last alarm; while listening, the quietest window.
    memory: Memory

    @staticmethod
    def initial(listen: int, dtype: DTypeLike) -> "Monitor":
        zero = jnp.zeros((), dtype)
        none = jnp.int32(0)
        empty = Window.empty(dtype)
        return Monitor(
            phase=jnp.int32(Phase.LISTENING if listen else Phase.ACTIVE),
            gain=zero if listen else zero + 1,
            level=zero,
            cap=zero,
            alarms=none,
            strikes=none,
            usual=zero,
            debt=zero,
            outstanding=none,
            listened=jnp.bool_(listen > 0),
            elapsed=none,
            span=jnp.int32(listen),
            age=none,
            window=empty,
            last=empty,
            trigger=empty,
            memory=Memory(zero, zero, none, jnp.bool_(False)),
        )

    @property
    def status(self) -> GuardStatus:
        return GuardStatus(self.phase, self.gain, self.level, self.cap, self.alarms, self.strikes)

    def gains(self, wanted: Float[Array, " n"], capped: bool) -> Float[Array, " n"]:
        """What to multiply outputs of these sizes by."""
        share = self._real(self.elapsed + 1) / self._real(jnp.maximum(self.span, 1))
        faded = jnp.where(self._is(Phase.ENGAGING), share, self._real(self._is(Phase.ACTIVE)))
        if not capped:
            return jnp.broadcast_to(faded, wanted.shape)
        over = faded**2 * wanted > self.cap
        return jnp.where(over, safe_sqrt(divide(self.cap, jnp.where(over, wanted, 0))), faded)

    def observe(self, sizes: Sizes, t: Count, slowness: Scalar | None) -> tuple["Monitor", Flag]:
        """Take in some steps of one window, the last of which is at the time t.

        Also says whether they were calm. If not, they must come one at a time. With no `slowness`
        it only listens and engages.
        """
        count = len(sizes.real)
        loudest = jnp.maximum(self.memory.loudest, detached(sizes.natural.max()))
        noted = self._replace(
            window=self.window.adding(sizes),
            elapsed=self.elapsed + count,
            age=self.age + jnp.where(self._is(Phase.PAUSED), 0, count).astype(jnp.int32),
            memory=self.memory._replace(loudest=loudest, due=jnp.bool_(False)),
        )
        if slowness is None:
            calm = self._is(Phase.ACTIVE)
            return noted._listening_or_engaging(), calm

        calm = self._is_calm(sizes, slowness)
        turning = (t + 1) % WINDOW == 0
        if count > 1:
            return switch(turning, noted._turned(slowness), noted), calm

        decided = lambda: _after_event(noted, self, sizes, slowness, turning)
        return rarely(turning | ~calm, decided, noted), jnp.bool_(True)

    def _is_calm(self, sizes: Sizes, slowness: Scalar) -> Flag:
        """Whether `_decided` is sure to change nothing in these steps."""
        allowed = self._tolerance
        owed = jnp.maximum(sizes.real - jnp.minimum(self.usual, rules.HARM * sizes.natural), 0)
        # Input limits may have raised the allowance, so this debt is the most that it can be.
        debt = self.debt + self.window.real - self._allowance(limited=False) + owed.sum()
        events = (
            self._is_knock(sizes.natural)
            | (self._unexplained(sizes.natural) > 0)
            | (sizes.wanted > self.cap)
            | (sizes.real > allowed.real * self.level)
            | (sizes.natural > allowed.natural * self.level)
        )
        in_debt = debt > allowed.debt * slowness * self.level
        return self._is(Phase.ACTIVE) & (self.age >= rules.ONSET) & ~events.any() & ~in_debt

    def _decided(self, before: "Monitor", step: Sizes, slowness: Scalar) -> "Monitor":
        """Every transition, once a step has been noted."""
        playing = self._following(before, step.natural)._loosened(step, slowness)
        playing = switch(playing._is_alarmed(step, slowness), playing._paused(slowness), playing)
        after = switch(self._is(Phase.PAUSED), self._waiting(), switch(self._plays, playing, self))
        return switch(self._is(Phase.PAUSED), after, after._listening_or_engaging())

    # Listening and engaging.

    def _listening_or_engaging(self) -> "Monitor":
        over = self.elapsed >= self.span
        listening = self._is(Phase.LISTENING)
        heard = self._heard()
        vetted = heard._vetted()
        after = switch(listening & (self.window.steps >= WINDOW), heard, self)
        after = switch(
            listening & over, vetted._engaging(jnp.int32(WINDOW), vetted._first_cap), after
        )
        engaged = over & self._is(Phase.ENGAGING)
        return after._replace(phase=jnp.where(engaged, jnp.int32(Phase.ACTIVE), after.phase))

    def _heard(self) -> "Monitor":
        """With this window added to the level and the usual cost. `trigger` keeps the quietest."""
        window = self.window
        excess = window.real - window.steps * self.usual
        # The first may hold only the start from rest.
        counts = (window.steps >= WINDOW) & (self.elapsed > WINDOW)
        quietest = (self.trigger.steps == 0) | (window.real_peak < self.trigger.real_peak)
        return self._next_window()._replace(
            level=jnp.maximum(self.level, window.real_peak),
            usual=self.usual + divide(excess, self._real(self.elapsed)),
            trigger=switch(counts & quietest, window, self.trigger),
        )

    def _vetted(self) -> "Monitor":
        """A wild sample or a knock while listening must not excuse harm afterwards."""
        quiet = self.trigger
        uneven = (quiet.steps > 0) & (self.level > rules.UNEVEN * quiet.real_peak)
        return switch(uneven, self._measured(quiet), self)

    def _measured(self, window: Window) -> "Monitor":
        """With what a window in which nothing was added says of the nominal controller."""
        usual = divide(window.real, window.steps)
        return self._replace(level=window.real_peak, usual=usual, debt=jnp.zeros_like(self.debt))

    def _engaging(self, steps: Count, cap: Scalar) -> "Monitor":
        phase = jnp.int32(Phase.ENGAGING)
        return self._replace(phase=phase, elapsed=jnp.int32(0), span=steps, cap=cap)

    # Playing.

    def _following(self, before: "Monitor", natural: Scalar) -> "Monitor":
        """The level rises to what the filter cannot have caused."""
        # This step's extra input counts too, so a filter that is already large is suspected.
        before = before._replace(window=before.window._replace(extra_peak=self.window.extra_peak))
        knock = before._is_knock(natural)
        age = jnp.where(knock, 1, self.age)
        onset = age <= rules.ONSET
        growth = (self._real(age) / self._real(jnp.maximum(age - 1, 1))) ** rules.ONSET_POWER
        followed = jnp.where(onset, jnp.minimum(natural, growth * self.level), 0)
        level = jnp.maximum(jnp.maximum(followed, before._unexplained(natural)), self.level)
        level = jnp.where(knock, natural, level)

        guessed = self._trust == Trust.GUESSED.value
        elapsed = jnp.where(guessed & knock & (self.level == 0), 1, self.elapsed)
        risen = level > self.level
        beginning = guessed & (elapsed <= rules.ONSET)
        credit = jnp.minimum(self.debt, -rules.KNOCK_CREDIT * level)
        after = self._replace(
            level=level,
            age=age,
            elapsed=elapsed,
            usual=jnp.where(beginning, rules.USUAL_SHARE * level, self.usual),
            debt=jnp.where(risen & onset & ~beginning, credit, self.debt),
        )
        return after._replace(cap=jnp.maximum(self.cap, jnp.where(risen, after._first_cap, 0)))

    def _is_knock(self, natural: Float[Array, "*steps"]) -> Bool[Array, "*steps"]:
        recent = self._recent
        usual_size = jnp.maximum(recent.natural_peak, recent.extra_peak)
        return natural > jnp.maximum(self.level, rules.KNOCK * usual_size)

    def _unexplained(self, natural: Float[Array, "*steps"]) -> Float[Array, "*steps"]:
        """The size that no mismatch could give the extra input, or zero if it is near the level."""
        amplitude = safe_sqrt(natural) - rules.MISMATCH * safe_sqrt(self._recent.extra_peak)
        size = jnp.maximum(amplitude, 0) ** 2
        return jnp.where(size > 2 * self.level, size, 0)

    def _loosened(self, step: Sizes, slowness: Scalar) -> "Monitor":
        grows = (step.wanted > self.cap) & (step.real < rules.ROOM_TO_GROW * self.level)
        growth = jnp.where(grows, self._tolerance.growth / slowness, 0)
        return self._replace(cap=self.cap * (1 + growth))

    def _is_alarmed(self, step: Sizes, slowness: Scalar) -> Flag:
        allowed = self._tolerance
        has_usual = (self._trust != Trust.GUESSED.value) | (self.elapsed > rules.ONSET)
        return (
            (step.real > allowed.real * self.level)
            | (step.natural > allowed.natural * self.level)
            | (has_usual & (self._debt_now > allowed.debt * slowness * self.level))
        )

    @property
    def _debt_now(self) -> Scalar:
        recent = self._recent
        limited = recent.unasked_peak > rules.LIMITED * recent.real_peak
        return self.debt + self.window.real - self._allowance(limited)

    def _allowance(self, limited: Flag | bool) -> Scalar:
        """What this window may cost. The model's nominal controller knows of no input limits."""
        usual = self.usual * self.window.steps
        return jnp.where(limited, usual, jnp.minimum(usual, rules.HARM * self.window.natural))

    def _turned(self, slowness: Scalar) -> "Monitor":
        """At the end of a window in which the filter played."""
        # Good windows pay a debt off, but earn no credit.
        debt = jnp.maximum(self._debt_now, jnp.minimum(self.debt, 0))
        tight = rules.HEADROOM * self.window.extra_peak > self.cap
        growth = jnp.where(tight, self._tolerance.growth / slowness, 0)
        cap = self.cap * (1 + growth) ** rules.HEADROOM_STEPS
        # A careful guard does not let a loud spell that is over excuse slow harm.
        peak = self._recent.natural_peak
        hushed = self.listened & (self.level > rules.FAINT * peak)
        usual = jnp.where(hushed, jnp.minimum(self.usual, peak), self.usual)
        after = self._replace(debt=debt, cap=cap, usual=usual)._swollen()._pardoned()._forgetting()
        fading = jnp.maximum(self.window.extra_peak, rules.EXTRA_FADING * self.last.extra_peak)
        after = after._next_window()
        return after._replace(last=after.last._replace(extra_peak=fading))

    def _swollen(self) -> "Monitor":
        window = self.window
        excellent = (window.real < rules.EXCELLENT * window.natural) & (self.strikes == 0)
        growth = (1 + WINDOW / self._real(jnp.maximum(self.age, WINDOW))) ** rules.SWELL_POWER
        rise = jnp.clip(divide(window.natural_peak, self.level), 1, growth)
        rise = jnp.where(excellent, rise, 1)
        return self._replace(level=rise * self.level, usual=rise * self.usual)

    def _pardoned(self) -> "Monitor":
        served = self.elapsed >> self.outstanding > rules.PROBATION
        pardoned = self._replace(
            elapsed=jnp.int32(0),
            outstanding=self.outstanding - 1,
            strikes=jnp.maximum(self.strikes - 1, 0),
        )
        return switch(served & (self.outstanding > 0), pardoned, self)

    def _forgetting(self) -> "Monitor":
        """A loud spell that is long over would otherwise drown all that the learner meets."""
        memory = self.memory
        peak = self.window.natural_peak
        share = jnp.maximum(divide(detached(peak), memory.loudest), 10**-rules.MOST_DECADES)
        stale = memory.loudest > rules.FAINT * peak
        staleness = jnp.where(stale, memory.staleness - jnp.log10(share), 0)
        due = staleness > rules.STALENESS * jnp.exp2(self._real(memory.renewals))

        drop = jnp.minimum(divide(peak, self.level), 1)
        renewed = self._replace(
            level=drop * self.level,
            cap=drop * self.cap,
            usual=jnp.minimum(self.usual, divide(self.window.natural, self.window.steps)),
            debt=jnp.zeros_like(self.debt),
            memory=Memory(detached(peak), 0 * staleness, memory.renewals + 1, jnp.bool_(True)),
        )
        return switch(due, renewed, self._replace(memory=memory._replace(staleness=staleness)))

    # Pausing.

    def _paused(self, slowness: Scalar) -> "Monitor":
        first = self._real(jnp.where(self.listened, rules.CAREFUL_SPAN, rules.FIRST_SPAN))
        span = first * rules.SPAN_GROWTH ** self._real(self.outstanding)
        span = jnp.minimum(jnp.round(span * detached(jnp.sqrt(slowness))), rules.MOST_SPAN)
        return self._next_window()._replace(
            phase=jnp.int32(Phase.PAUSED),
            alarms=self.alarms + 1,
            outstanding=self.outstanding + 1,
            elapsed=jnp.int32(0),
            span=span.astype(jnp.int32),
            trigger=self._recent,
        )

    def _waiting(self) -> "Monitor":
        """A pause lasts until the cost has stopped falling, and its new level can be believed."""
        window = self.window
        elapsed = self._real(self.elapsed)
        first = window.steps >= elapsed
        falling = window.real_peak < self.last.real_peak
        believable = window.real_peak * jnp.exp2(-elapsed / rules.STEPS_PER_DOUBLING) <= self.level
        own_doing = jnp.maximum(
            rules.STILL_RISING * self.trigger.natural_peak,
            rules.PAST_RELEASE * self.trigger.extra_peak,
        )
        rising = (window.natural_peak > own_doing) & ~self.listened
        over = ~first & ~falling & (believable | rising)

        span = jnp.where(first | (self.span >= rules.LONG_SPAN), self.span, 2 * self.span)
        judged = switch(over, self._resumed(), self._next_window()._replace(span=span))
        return switch(window.steps >= self._real(self.span), judged, self)

    def _resumed(self) -> "Monitor":
        measured = self._measured(self.window)
        fell = self.window.natural_peak < rules.FELL * self.trigger.natural_peak
        louder = (measured.level > rules.LOUDER * self.level) | (
            measured.usual > rules.LOUDER * self.usual
        )
        at_fault = fell | ~louder
        strikes = jnp.where(at_fault, self.strikes + 1, jnp.maximum(self.strikes - 1, 0))
        judged = measured._next_window()._replace(strikes=strikes)
        caps = jnp.stack([judged._first_cap, self.cap])
        cap = jnp.where(at_fault, caps.min(), caps.max())
        return judged._engaging(jnp.clip(self.elapsed // rules.FADE_IN, 1, WINDOW), cap)

    # What the rules read.

    @property
    def _trust(self) -> Count:
        trust = jnp.where(self.alarms > 0, Trust.MEASURED.value, Trust.GUESSED.value)
        trust = jnp.where(self.listened, Trust.LISTENED.value, trust)
        return jnp.where(self.strikes > 0, Trust.STRUCK.value, trust).astype(jnp.int32)

    @property
    def _tolerance(self) -> Tolerance:
        table = jnp.array([TOLERANCES[trust] for trust in Trust], self.level.dtype)
        row = Tolerance(*table[self._trust])
        cut = rules.STRIKE ** self._real(self.strikes)
        return row._replace(cap=cut * row.cap, growth=cut * row.growth)

    @property
    def _first_cap(self) -> Scalar:
        return self.level * self._tolerance.cap

    @property
    def _recent(self) -> Window:
        """Its peaks are those of this window and the last."""
        return jax.tree.map(jnp.maximum, self.window, self.last)

    @property
    def _plays(self) -> Flag:
        return self._is(Phase.ENGAGING) | self._is(Phase.ACTIVE)

    def _is(self, phase: Phase) -> Flag:
        return self.phase == phase.value

    def _real(self, count: Array) -> Scalar:
        return count.astype(self.level.dtype)

    def _next_window(self) -> "Monitor":
        return self._replace(last=self.window, window=Window.empty(self.level.dtype))


@jax.jit  # So that it is traced once, however many programs hold it.
def _after_event(
    noted: Monitor, before: Monitor, step: Sizes, slowness: Scalar, turning: Flag
) -> Monitor:
    """For one step that may not have been calm, or that ends a window."""
    after = noted._decided(before, jax.tree.map(jnp.squeeze, step), slowness)
    return switch(turning & before._plays & after._plays, after._turned(slowness), after)


def slowness_of(lag: Scalar) -> Scalar:
    """How many times longer than usual the guard must wait to see what an input has done."""
    return jnp.maximum(lag / rules.PROMPT_LAG, 1)
