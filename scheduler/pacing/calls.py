"""A limiter's record of its calls, and the limits that the settings state or a provider's headers announce.

Times in this package are milliseconds on a clock that never steps back.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from ...common.limits import DAY_MS
from ...workers.providers import Quota, Unit


class SteadyClock:
    """Wall time without its steps back. A step forward counts as elapsed time, so at worst a call starts early."""

    def __init__(self) -> None:
        self.now = 0
        self._offset = 0

    def read(self, wall: int) -> int:
        self._offset = max(self._offset, self.now - wall)
        self.now = wall + self._offset
        return self.now

    def wall(self, steady: int) -> int:
        return steady - self._offset


_REMEMBERED = 256


class Tokens(NamedTuple):
    input: float = 0
    output: float = 0


@dataclass(slots=True, eq=False)
class PacedCall:
    number: int
    started: float
    tokens: Tokens
    """The call's tokens, as estimated when it started."""
    total: Tokens
    """The sum of the estimates of this call and of all earlier calls."""
    beside: int
    """How many other calls were in flight when this one started."""
    guess: int = 0
    """The caller's own guess of the input tokens, before the limiter scaled it."""
    refused_at: float | None = None
    answered_at: float | None = None

    @property
    def accepted(self) -> bool:
        """A refusal comes quickly and an answer slowly, so a call counts as accepted until it is refused."""
        return self.refused_at is None


class Calls:
    def __init__(self) -> None:
        self.in_flight: set[PacedCall] = set()
        self.recent: deque[PacedCall] = deque(maxlen=_REMEMBERED)
        self.started = self.accepted = 0
        self.last_start = 0.0
        self._total = Tokens()
        self._seconds: deque[tuple[float, int]] = deque(maxlen=120)
        """For each recent second: when its first call started, and how many calls had been accepted by then."""

    def add(self, now: float, tokens: Tokens) -> PacedCall:
        self._total = Tokens(self._total.input + tokens.input, self._total.output + tokens.output)
        call = PacedCall(self.started, now, tokens, self._total, len(self.in_flight))
        if not self._seconds or now - self._seconds[-1][0] >= 1000:
            self._seconds.append((now, self.accepted))
        self.in_flight.add(call)
        self.recent.append(call)
        self.started, self.accepted, self.last_start = self.started + 1, self.accepted + 1, now
        return call

    def refuse(self, call: PacedCall, now: float) -> None:
        call.refused_at = now
        self.accepted -= 1

    def after(self, call: PacedCall) -> tuple[Tokens, int]:
        """The tokens and the number of the calls that started after this one."""
        tokens = Tokens(self._total.input - call.total.input, self._total.output - call.total.output)
        return tokens, self.started - call.number - 1

    def since(self, moment: float) -> list[PacedCall]:
        return list(takewhile(lambda call: call.started > moment, reversed(self.recent)))

    def refused_of_last(self, count: int) -> int:
        return sum(not call.accepted for call in islice(reversed(self.recent), count))

    def accepted_in_minute_before(self, moment: float) -> int:
        """Accurate to a second, provided that no call has been accepted since `moment`."""
        return self.accepted - next((before for at, before in self._seconds if at > moment - 60_000), self.accepted)

    def accepted_per_ms(self, now: float, span_ms: float) -> float:
        calls = self.since(now - span_ms)
        if len(calls) == _REMEMBERED:
            span_ms = max(1, now - calls[-1].started)
        return sum(call.accepted and call.started <= now for call in calls) / span_ms


MINUTE_MS = 60_000
FORGOTTEN_MS = 600_000
"""After this long with no call, a limiter forgets what it has learnt about its server."""
SLACK_MS = 20
"""If a call starts late by up to this much, the next calls catch up."""
_EVEN_SHARE = 0.98
# How long calls stay evenly spaced after the provider has refused a burst.
_EVEN_MS = 3_600_000
_WINDOWS = {1000: "a second", MINUTE_MS: "a minute", 3_600_000: "an hour", DAY_MS: "a day"}


class KnownLimit:
    """Spaces calls evenly, just under a limit. A call's cost delays only later calls, so any size of call can start."""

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
        """Charge a call. A negative cost is a refund, which is credited to the next calls, up to a second's worth."""
        owed = cost - self._credit
        self._credit = min(max(-owed, 0), self.per_ms * 1000)
        self._even_at = max(self._even_at, now - SLACK_MS) + max(owed, 0) / (self.per_ms * _EVEN_SHARE)

    def words(self) -> str:
        window = _WINDOWS.get(self.window_ms, f"in {self.window_ms / 1000:,.0f} s")
        return f"{self.limit:,} {self.unit.replace('-', ' ')} {window}"


class AnnouncedLimit(KnownLimit):
    """A local copy of the provider's token bucket, corrected by the headers of each response.

    Many providers enforce a per-minute limit second by second, and no header says so. So bursts are allowed until one
    is refused while the headers still show room. After that, calls are spaced evenly.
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
        """Correct the bucket. The headers date from when `call` arrived, so add what later calls have spent."""
        if call.number < self._newest:
            return
        self._newest, self.limit = call.number, quota.limit
        self.window_ms = quota.window_ms or self._guess_window(quota)
        if quota.remaining is not None:
            self._full_at = call.started + (quota.limit - quota.remaining + self.cost(*calls.after(call))) / self.per_ms

    def refused_a_burst(self, now: float, quota: Quota, call: PacedCall, calls: Calls) -> bool:
        """Whether a burst of at least 0.1 s of quota explains this refusal. If so, switch to an even pace."""
        has_room = quota.remaining is None or quota.remaining >= self.cost(call.tokens)
        if self.even or not has_room or self.window_ms > MINUTE_MS:
            return False
        if sum(self.cost(other.tokens) for other in calls.since(now - 10_000)) < self.per_ms * 100:
            return False
        self.even, self._even_until, self._even_at, self._credit = True, now + _EVEN_MS, now, 0
        return True

    def _guess_window(self, quota: Quota) -> int:
        """Guess the quota's period: a minute, unless the reset times in the headers show otherwise."""
        if quota.reset_ms is not None and quota.remaining is not None:
            self._longest_reset_ms = max(self._longest_reset_ms, quota.reset_ms)
            self._half_used |= quota.remaining < quota.limit / 2
        if self._half_used and self._longest_reset_ms <= 1000:
            return 1000
        return self._longest_reset_ms if self._longest_reset_ms > 2 * MINUTE_MS else MINUTE_MS
