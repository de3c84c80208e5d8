"""Limits that are known: stated in the settings, or announced by the provider."""

from ...common.limits import DAY_MS
from ...workers.rate_headers import Quota, Unit
from .calls import Calls, PacedCall, Tokens

MINUTE_MS = 60_000
SLACK_MS = 20
"""An even pace makes up for a call that started this late."""
_EVEN_SHARE = 0.98
# How long a provider that refused a burst is given an even pace.
_EVEN_MS = 3_600_000
_WINDOWS = {1000: "a second", MINUTE_MS: "a minute", 3_600_000: "an hour", DAY_MS: "a day"}


class KnownLimit:
    """An even pace, a little under a limit. A call is paid for after it starts, so one of any size gets its turn."""

    def __init__(self, unit: Unit, limit: int) -> None:
        self.unit, self.limit, self.window_ms = unit, limit, MINUTE_MS
        self.even = True
        self._even_at = self._credit = 0.0

    @property
    def per_ms(self) -> float:
        return self.limit / self.window_ms

    def cost(self, tokens: Tokens, calls: int = 1) -> float:
        if self.unit == "requests":
            return calls
        return tokens.input * (self.unit != "output-tokens") + tokens.output * (self.unit != "input-tokens")

    def calls_per_ms(self, tokens: Tokens) -> float:
        return self.per_ms / max(1, self.cost(tokens))

    def ready_at(self, tokens: Tokens) -> float:
        return self._even_at

    def spend(self, now: float, cost: float) -> None:
        """A cost below zero gives back. That comes off the next calls, up to a second's worth."""
        owed = cost - self._credit
        self._credit = min(max(-owed, 0), self.per_ms * 1000)
        self._even_at = max(self._even_at, now - SLACK_MS) + max(owed, 0) / (self.per_ms * _EVEN_SHARE)

    def words(self) -> str:
        window = _WINDOWS.get(self.window_ms, f"in {self.window_ms / 1000:,.0f} s")
        return f"{self.limit:,} {self.unit.replace('-', ' ')} {window}"


class AnnouncedLimit(KnownLimit):
    """Our copy of the provider's token bucket, set right by each answer.

    Many providers enforce a minute's limit second by second, and no header says so. So bursts are allowed until one is
    refused while the headers still show room, and the pace is even from then on.
    """

    def __init__(self, quota: Quota) -> None:
        super().__init__(quota.unit, quota.limit)
        self.even = False
        self._even_until = self._full_at = 0.0
        self._newest = -1
        self._longest_reset_ms = 0
        self._half_used = False

    def ready_at(self, tokens: Tokens) -> float:
        fits_at = self._full_at - max(0, self.limit - self.cost(tokens)) / self.per_ms
        return max(fits_at, self._even_at) if self.even else fits_at

    def spend(self, now: float, cost: float) -> None:
        self.even = now < self._even_until
        self._full_at = max(self._full_at, now) + cost / self.per_ms
        super().spend(now, cost)

    def receive(self, quota: Quota, call: PacedCall, calls: Calls) -> None:
        """The headers tell how things stood when `call` arrived, and later calls have spent more."""
        if call.number < self._newest:
            return
        self._newest, self.limit = call.number, quota.limit
        self.window_ms = quota.window_ms or self._guess_window(quota)
        if quota.remaining is not None:
            self._full_at = call.started + (quota.limit - quota.remaining + self.cost(*calls.after(call))) / self.per_ms

    def refused_a_burst(self, now: float, quota: Quota, call: PacedCall, calls: Calls) -> bool:
        """Whether a burst, of a tenth of a second's worth or more, explains this. If so, the pace becomes even."""
        has_room = quota.remaining is None or quota.remaining >= self.cost(call.tokens)
        if self.even or not has_room or self.window_ms > MINUTE_MS:
            return False
        if sum(self.cost(other.tokens) for other in calls.since(now - 10_000)) < self.per_ms * 100:
            return False
        self.even, self._even_until, self._even_at, self._credit = True, now + _EVEN_MS, now, 0
        return True

    def _guess_window(self, quota: Quota) -> int:
        """A minute by custom, unless the resets show otherwise."""
        if quota.reset_ms is not None and quota.remaining is not None:
            self._longest_reset_ms = max(self._longest_reset_ms, quota.reset_ms)
            self._half_used |= quota.remaining < quota.limit / 2
        if self._half_used and self._longest_reset_ms <= 1000:
            return 1000
        return self._longest_reset_ms if self._longest_reset_ms > 2 * MINUTE_MS else MINUTE_MS
