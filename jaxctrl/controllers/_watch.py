"""Noticing that a learned filter makes things worse, as it can when the model is wrong, and reining
it in.

A wrong model lets the filter feed on its own output, so the cost of doing nothing, as the model
estimates it, grows along with the real one. The yardstick is therefore a ceiling on past costs that
may rise only polynomially with time. When the real cost passes it, the filter pauses, which shows
whether it or the world was the cause.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import select

WINDOW = 32  # Steps in a page, over which costs are summed.

_ACUTE = 16.0  # Times the ceiling that one page may cost.
_HARMFUL = (
    1.5  # The same, while the filter costs this many times the nominal even by the model's account.
)
_CHRONIC = 3.0  # Times the ceiling that pages may cost on average.
_SUDDEN = 16.0  # No instability grows this much in one step, so such a jump comes from outside.
_FADING = 0.998  # Per page, so that an early peak does not excuse trouble for ever.
_PROBATION = 16  # Quiet pages before a strike is forgiven; it doubles with every alarm.


class Watch(NamedTuple):
    """Costs are sums over a page. `gain` multiplies the filter's output."""

    gain: Float[Array, ""]
    spent: Float[Array, ""]  # The real cost of this page so far.
    felt: Float[Array, ""]  # The estimated cost of the nominal controller on it.
    peak: Float[Array, ""]
    ceiling: Float[Array, ""]
    average: Float[Array, ""]
    trigger: Float[Array, ""]  # The cost that raised the last alarm.
    strikes: Float[Array, ""]
    age: Int[Array, ""]  # Pages since the ceiling was set.
    alarms: Int[Array, ""]
    wait: Int[Array, ""]  # Pages left of the pause, or of probation.

    @staticmethod
    def rested(dtype: DTypeLike) -> "Watch":
        zero = jnp.zeros((), dtype)
        count = jnp.int32(0)
        return Watch(zero + 1, zero, zero, zero, zero, zero, zero, zero, count, count, count)

    def observe(
        self, t: Int[Array, ""], costs: Float[Array, " n"], nominal: Float[Array, " n"]
    ) -> tuple["Watch", Bool[Array, ""]]:
        """Take in steps t to t + n - 1, within one page.

        Also says whether they must be taken one at a time.
        """
        spent, felt = lax.stop_gradient((costs.sum(), nominal.sum()))
        watch = self._replace(spent=self.spent + spent, felt=self.felt + felt)
        suspect = (self.gain > 0) & (self.ceiling > 0) & (watch.spent > _HARMFUL * self.ceiling)
        if len(costs) == 1:
            harmful = watch.spent > _HARMFUL * watch.felt
            sudden = ~harmful & (self.alarms == 0) & (spent > _SUDDEN * (self.spent + self.ceiling))
            restarted = watch._replace(ceiling=_SUDDEN * WINDOW * spent, age=jnp.int32(0))
            alarm = suspect & (harmful | (watch.spent > _ACUTE * self.ceiling))
            watch = select(alarm, select(sudden, restarted, watch._paused(watch.spent)), watch)
        return select((t + len(costs)) % WINDOW == 0, watch._turned(), watch), suspect

    def _paused(self, trigger: Array) -> "Watch":
        pages = 1 + (1 << jnp.minimum(2 * self.strikes, 20).astype(jnp.int32))
        return self._replace(
            gain=jnp.zeros_like(trigger), trigger=trigger, alarms=self.alarms + 1, wait=pages
        )

    def _turned(self) -> "Watch":
        """The state at the start of the next page."""
        paused = self.gain == 0
        dtype = self.gain.dtype
        # A pause lasts until the loop has calmed down. Meanwhile `average` is the page before.
        calming = paused & (self.spent < 0.8 * self.average)
        due = (self.wait == 1) & ~calming
        peak = jnp.maximum(jnp.minimum(self.spent, self.felt), _FADING * self.peak)
        fresh = self.ceiling == 0
        age = jnp.where(fresh, 1, self.age + 1)
        growth = jnp.where(paused | (self.spent > self.felt), 1, (1 + 1 / age.astype(dtype)) ** 4)
        ceiling = jnp.where(fresh, peak, jnp.minimum(peak, growth * self.ceiling))
        average = jnp.where(paused, self.spent, 0.875 * self.average + 0.125 * self.spent)
        # A cost that stayed high through the pause was probably the world's doing.
        verdict = jnp.where(self.spent < self.trigger / 2, 1, 0.5).astype(dtype)
        strikes = jnp.where(
            due, jnp.maximum(self.strikes + jnp.where(paused, verdict, -1), 0), self.strikes
        )
        gain = jnp.where(due, jnp.exp2(-jnp.floor(jnp.minimum(strikes, 40))), self.gain)
        wait = jnp.where(
            due,
            _PROBATION << jnp.minimum(self.alarms, 20),
            self.wait - (self.wait > 1).astype(jnp.int32),
        )
        measured = jnp.clip(self.ceiling, self.spent, 4 * self.spent)
        peak, ceiling = select(paused & due, (measured, measured), (peak, ceiling))
        zero = jnp.zeros((), dtype)
        turned = Watch(
            gain, zero, zero, peak, ceiling, average, self.trigger, strikes, age, self.alarms, wait
        )
        return select(
            ~paused & (age > 8) & (average > _CHRONIC * ceiling), turned._paused(average), turned
        )
