"""How many calls to keep in flight at a server that queues what it cannot work on, and never refuses.

Latency alone cannot tell, since a long answer looks like a queue. Two other things can:

- The order of answers. A server takes calls as they come, so when it answers one it has begun all earlier ones. That
  shows how many places it has. The window is a little over twice that, which leaves a short queue.
- Tokens a second. Calls that share a processor all have places, and only slow each other down. So the window stays
  below any number of calls that was measured to gain nothing.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from ...common.records import Usage
from ...workers import providers
from ...workers.protocol import Called, Queued
from ...workers.specs import Agent, self_hosted
from .calls import FORGOTTEN_MS, SteadyClock

_OPENING = 4
_HOSTED_OPENING = 64
_CALLS_PER_PLACE = 2.5
_MOST_CALLS_PER_PLACE = 10
# Processing a prompt token takes about this share of the work of generating a token.
_INPUT_WEIGHT = 1 / 16
# Calls are alike if their work strays from the mean by less than this share.
_ALIKE = 0.25
# Measurements expire after this many rounds. A round is as many answers as the window has calls.
_PLACES_ROUNDS = 2
_LEVEL_ROUNDS = 100
_RECENT = 32
_LEAST_ANSWERS = 8
_FADING = 0.99
# More calls are worthwhile if tokens a second rise by at least this power of their number: 7% for twice as many.
_WORTHWHILE = 0.1


def opening_size(agent: Agent) -> int | None:
    """None if the agent needs no window: it has `maxConcurrent`, or its calls go straight to a hosted provider."""
    if agent.max_concurrent or not agent.address or providers.at(agent.address):
        return None
    paid = any(agent.stated_prices or ()) or (agent.keyed and not self_hosted(agent.address))
    return _HOSTED_OPENING if paid else _OPENING


@dataclass(slots=True, eq=False)
class Sent:
    run: int
    number: int
    at: int
    total_ms: int
    """The summed in-flight time of all calls when this one was sent."""
    step_ms: int
    """Time in the server's queue is added to the turn's time limit in steps of at least this length."""
    given_ms: int = 0


class _Places:
    """Estimates the server's places: the most calls that it was recently seen to work on at once."""

    def __init__(self) -> None:
        self.count = 0
        self._shown: deque[tuple[int, int]] = deque()
        """Each observed count and its expiry, the largest first."""
        self._answers: deque[tuple[int, int]] = deque(maxlen=1024)
        """When each recent call was answered, and its number, the latest first."""
        self._likely: deque[int] = deque(maxlen=4)

    def shown_by(self, call: Sent, now: int, overtaken: int, least_ms: float) -> int:
        """How many places this answer proves: its own, those of the calls that it overtook, and of some just ended.

        Calls of equal length never overtake, so an earlier call also counts if it ended while this one was being
        served. That is certain within a small part of `least_ms`. Over the whole it is a guess, so several answers must
        agree.
        """

        def at_once(span_ms: float) -> int:
            since = takewhile(lambda answer: now - answer[0] < span_ms, self._answers)
            return 1 + overtaken + sum(number < call.number for _, number in since)

        self._likely.append(at_once(0.9 * least_ms) if self.count > 1 else 1)
        shown = max(at_once(0.08 * least_ms), min(self._likely))
        self._answers.appendleft((now, call.number))
        return shown

    def add(self, shown: int, answers: int, expires: int) -> None:
        while self._shown and self._shown[-1][0] <= shown:
            self._shown.pop()
        self._shown.append((shown, expires))
        while self._shown[0][1] < answers:
            self._shown.popleft()
        self.count = self._shown[0][0]


class _Level:
    """The throughput at about `calls` in flight. `low` and `high` bound its log, less a penalty for more calls."""

    def __init__(self) -> None:
        self.calls = self.low = self.high = 0.0
        self.answers = self.expires = 0
        self._sums = [0.0] * 7

    def add(self, calls: float, work: float, took_ms: float) -> None:
        own_ms = took_ms / calls
        terms = 1, calls, work, own_ms, work * work, work * own_ms, own_ms * own_ms
        self._sums = [_FADING * total + term for total, term in zip(self._sums, terms, strict=True)]
        count, calls, work, own_ms, work_squares, products, ms_squares = self._sums
        rate = work / own_ms
        # The relative standard error of a ratio of sums.
        error = math.sqrt(max(0, work_squares - 2 * rate * products + rate * rate * ms_squares)) / work
        self.answers, self.calls = self.answers + 1, calls / count
        worth = math.log(rate) - _WORTHWHILE * math.log(self.calls)
        self.low, self.high = worth - 2 * error, worth + 2 * error


class Window:
    """`size` is how many calls should be in flight. It starts at `opening`, and the answers adjust it."""

    def __init__(self, opening: int) -> None:
        self._opening = opening
        self.in_flight: list[Sent] = []
        self._clock = SteadyClock()
        self._sent = self._total_ms = self._last_end = self._review_at = 0
        self._placed: list[Sent] = []
        """The calls that have just left the server's queue."""
        self._forget()

    def _forget(self) -> None:
        self.size: float = self._opening
        self._places = _Places()
        self._levels: dict[int, _Level] = {}
        """A level for each power of two of the calls in flight."""
        self._answers = self._cut_off_in_a_row = 0
        self._quickest_ms = math.inf
        """The shortest time seen for one unit of work, which is one output token."""
        self._usual_work = self._spread = 0.0

    @property
    def places(self) -> int:
        """How many calls the server works on at once, or 0 until its first answer."""
        return self._places.count

    def start(self, run: int, timeout_ms: int, now: int) -> Sent:
        if (now := self._advance(now)) - self._last_end > FORGOTTEN_MS and not self.in_flight:
            self._forget()
        self._sent += 1
        self.in_flight.append(call := Sent(run, self._sent, now, self._total_ms, max(1, timeout_ms // 10)))
        self._review_at = min(self._review_at, now + call.step_ms)
        return call

    def end(self, call: Sent, called: Called, now: int) -> None:
        now, earlier = self._advance(now), bisect_left(self.in_flight, call.number, key=attrgetter("number"))
        del self.in_flight[earlier]
        self._last_end = now
        if called.busy or not called.usage:
            return
        if called.lost:  # Too many calls may have slowed it until its time ran out.
            self._cut_off_in_a_row += 1
            self.size = min(self.size, max(self.size / 2, _OPENING))
        else:
            self._cut_off_in_a_row = 0
            self._learn(call, now, earlier, called.usage)
        if earlier < self.places and self._is_working():
            self._placed += self.in_flight[self.places - 1 : self.places]

    def waits(self, now: int) -> Iterator[Queued]:
        """Each call's estimated time in the server's queue that has not yet been added to its turn's time limit."""
        now, waited, self._placed = self._advance(now), self._placed, []
        if now >= self._review_at:
            waited += self.in_flight[self.places :] if self._is_working() else ()
            self._review_at = now + min((call.step_ms for call in self.in_flight), default=FORGOTTEN_MS)
        for call in waited:
            if (owed_ms := now - call.at - call.given_ms) >= call.step_ms:
                call.given_ms += owed_ms
                yield Queued(call.run, owed_ms)

    def next_review_at(self) -> int | None:
        return self._clock.wall(self._review_at) if self._is_working() and len(self.in_flight) > self.places else None

    def _is_working(self) -> bool:
        """Whether the server is answering. If it is not, time in its queue does count against time limits."""
        return self.places > 0 and self._cut_off_in_a_row < 2

    def _learn(self, call: Sent, now: int, overtaken: int, used: Usage) -> None:
        work, took_ms = max(1, used.output_tokens + _INPUT_WEIGHT * used.input_tokens), max(1, now - call.at)
        calls = max(1, (self._total_ms - call.total_ms) / took_ms)
        self._quickest_ms = min(self._quickest_ms, took_ms / work)
        least_ms = work * self._quickest_ms
        shown = self._places.shown_by(call, now, overtaken, least_ms)
        self._places.add(shown, self._answers, self._answers + round(_PLACES_ROUNDS * max(self.size, _RECENT)))
        if calls < min(self.places + 0.5, self.size / 2):
            return  # The server had little to do, so this says nothing of how much it can.
        self._answers += 1
        weight = 1 / min(self._answers, _RECENT)
        self._usual_work += weight * (work - self._usual_work)
        self._spread += weight * (abs(work - self._usual_work) - self._spread)
        level = self._levels.setdefault(round(math.log2(calls)), _Level())
        level.add(calls, work, took_ms)
        level.expires = self._answers + round(min(level.answers, _LEVEL_ROUNDS) * self.size)
        # An answer at full speed widens the window by eight calls. A slowed one adds far less, leaving time to measure.
        speed = least_ms / took_ms
        self.size = min(self.size + 2 * speed + 6 * speed**3, self._best_size(self.places))

    def _best_size(self, places: int) -> float:
        self._levels = {key: level for key, level in self._levels.items() if level.expires > self._answers}
        levels = [level for _, level in sorted(self._levels.items()) if level.answers >= _LEAST_ANSWERS]
        size = _CALLS_PER_PLACE * places
        if places == 1 or self._answers > _RECENT:
            size = max(2 * places, size - 2)  # Where places are few, each call in the queue is a long wait.
        if not levels:
            return size
        best = max(levels, key=lambda level: level.low)
        if self._spread < _ALIKE * self._usual_work:
            # Calls of like size look queued even when they share a processor, so keep growing while throughput rises.
            full = next((level for level in levels if level.calls >= 1.1 * places), best)
            if full.calls < best.calls < best.answers / 2 and full.high + _WORTHWHILE < best.low:
                size = min(max(size, 2 * best.calls), _MOST_CALLS_PER_PLACE * places)
        wasteful = next((level for level in levels if level.calls > best.calls and level.high < best.low), None)
        if not wasteful or wasteful.calls >= size:
            return size
        if best is levels[0] and best.calls > 1.5 * _OPENING:
            return best.calls / 2  # Fewer may be better still.
        return math.sqrt(best.calls * wasteful.calls)

    def _advance(self, now: int) -> int:
        before = self._clock.now
        self._total_ms += len(self.in_flight) * (self._clock.read(now) - before)
        return self._clock.now
