"""The calls that a limiter has let start, and its clock. Times in this package are milliseconds on that clock."""

from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple


class SteadyClock:
    """A step forward looks like sleep, and counts as time that has passed: at worst a call goes early."""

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
    """As estimated at its start."""
    total: Tokens
    """The estimates of this call and all before it."""
    beside: int
    """How many others were in flight at its start."""
    guess: int = 0
    """Its input tokens, as the caller guessed them."""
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
        """The first start in each second, and how many calls were accepted before it."""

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
        """To the nearest second, if none has been accepted since."""
        return self.accepted - next((before for at, before in self._seconds if at > moment - 60_000), self.accepted)

    def accepted_per_ms(self, now: float, span_ms: float) -> float:
        calls = self.since(now - span_ms)
        if len(calls) == _REMEMBERED:
            span_ms = max(1, now - calls[-1].started)
        return sum(call.accepted and call.started <= now for call in calls) / span_ms
