"""The limiter of one address, key and model, and the queue of turns that wait to call it. This module does no I/O."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...workers.protocol import Called, Failure, Permit, PermitRequest
from ...workers.providers import Quota, Unit
from .calls import FORGOTTEN_MS, AnnouncedLimit, Calls, KnownLimit, PacedCall, SteadyClock, Tokens
from .hidden_limits import HiddenLimit
from .window import Sent, Window

# A per-minute limit can refuse every call for a minute, so only a longer wait counts as an outage.
_LONGEST_WAIT_MS = 65_000
_LONGEST_ERRORS_MS = 5000


Label = Literal["none", "stated", "announced", "rate", "concurrency", "refused"]

# Retry-After is in whole seconds, so providers also send 1 for any shorter wait. That value pauses other calls only if
# the refusals continue.
_ROUNDED_UP_MS = 1000
_GUESSED_OUTPUT_TOKENS = 256
# How many spare turns wait for a permit: enough for this long at the current pace, or this many if there is none.
_SPARE_MS = 250
_SPARE_TURNS = 128


class Pace(NamedTuple):
    calls_per_second: float
    in_flight: int
    label: Label
    limiting: str
    """The limit that sets the pace, in words, or an empty string."""


class Outage(NamedTuple):
    until: int | None
    """When the outage ends, if the provider said."""


class Limiter:
    """In each method, `tokens` is the estimate of a call's input, and `max_output` is the call's output limit."""

    def __init__(self, requests_per_minute: int | None = None, tokens_per_minute: int | None = None) -> None:
        stated: dict[Unit, int | None] = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        self._announced: dict[tuple[Unit, int | None], AnnouncedLimit] = {}
        self._known = [KnownLimit(unit, limit) for unit, limit in stated.items() if limit]
        self._clock, self._calls = SteadyClock(), Calls()
        self._hidden, self._outages = HiddenLimit(self._calls), _Outages()
        self._usual: Tokens | None = None
        """A moving average of the tokens that calls used."""
        self._usual_guess = 0.0
        """A moving average of the input tokens that callers guessed for those calls."""
        self._last_end = 0

    @property
    def found_cap(self) -> bool:
        return self._hidden.cap is not None

    def next_at(self, now: int, tokens: int = 0, max_output: int | None = None) -> int:
        """When such a call may start: `now`, or later. Ask again after any call ends, which may bring it forward."""
        steady = self._clock.read(now)
        return self._clock.wall(max(steady, math.ceil(self._ready_at(self._estimate(tokens, max_output)))))

    def opens_at(self, now: int) -> int:
        """When a small call could start if no other were in flight."""
        steady, hidden = self._clock.read(now), self._hidden
        ready_at = max(hidden.paused_until, hidden.ready_at() if hidden.per_ms else 0, self._within_known(Tokens()))
        return self._clock.wall(max(steady, math.ceil(ready_at)))

    def start(self, now: int, tokens: int = 0, max_output: int | None = None) -> PacedCall:
        now, estimate = self._clock.read(now), self._estimate(tokens, max_output)
        if not self._calls.in_flight and now - max(self._last_end, self._hidden.paused_until) > FORGOTTEN_MS:
            self._hidden, self._outages = HiddenLimit(self._calls), _Outages()
        last = self._calls.last_start
        held_ms = min(now, max(last, self._ready_at(estimate))) - last
        call = self._calls.add(now, estimate)
        call.guess = tokens
        self._hidden.started(call, held_ms, now - last - held_ms)
        for known in self._known:
            known.spend(now, known.cost(estimate))
        return call

    def answered(self, call: PacedCall, now: int, used: Tokens | None = None, quotas: Sequence[Quota] = ()) -> None:
        """Record any response that is not a refusal. `used` is None if the response has no usage."""
        now = call.answered_at = self._end(call, now)
        if used:
            usual = self._usual or used
            self._usual_guess = 0.9 * (self._usual_guess if self._usual else call.guess) + 0.1 * call.guess
            self._usual = Tokens(0.9 * usual.input + 0.1 * used.input, 0.9 * usual.output + 0.1 * used.output)
            for known in self._known:
                known.spend(now, known.cost(used) - known.cost(call.tokens))
        if self._outages.down:
            self._hidden = HiddenLimit(self._calls)  # What an outage taught was no limit.
        self._outages.answered()
        self._hidden.answered(call)
        self._receive(call, quotas)

    def refused(
        self, call: PacedCall, now: int, status: int, retry_after_ms: int | None = None, quotas: Sequence[Quota] = ()
    ) -> None:
        """Record a 429 or a busy 5xx. The caller must make the refused call wait out its Retry-After."""
        now, hidden, wait_ms = self._end(call, now), self._hidden, retry_after_ms or 0
        self._calls.refuse(call, now)
        self._outages.refused(now, status, wait_ms, len(self._calls.in_flight))
        for known in self._announced.values():
            known.spend(now, -known.cost(call.tokens))
        self._receive(call, quotas)
        if wait_ms <= _LONGEST_WAIT_MS and hidden.noise.covers(now, status):
            return
        if wait_ms != _ROUNDED_UP_MS:
            hidden.pause(now + wait_ms)
        if self._is_bad_timing() or not hidden.is_news(now, call):
            return
        bursts = [self._announced_limit(quota).refused_a_burst(now, quota, call, self._calls) for quota in quotas]
        if any(bursts):
            hidden.pause(now + 1000)  # The burst spent this second's allowance.
        else:
            hidden.slow_down(now, call, wait_ms)

    def open_to(self, calls: int) -> None:
        self._hidden.open_to(calls)

    def lost(self, call: PacedCall) -> None:
        """Record a call that got no response. The provider may have counted it, so its cost is not refunded."""
        self._calls.in_flight.discard(call)

    def outage(self, now: int) -> Outage | None:
        """Whether to hold the agent, so that no turn waits on a worker. Ask after each refusal."""
        now = self._clock.read(now)
        if self._outages.retry_at - now > _LONGEST_WAIT_MS:
            return Outage(self._clock.wall(self._outages.retry_at))
        return Outage(None) if self._outages.down else None

    def turns_wanted(self) -> int:
        """How many turns should be in a call or waiting for a permit. Turns that are running tools come on top."""
        in_flight, usual = len(self._calls.in_flight), self._usual_call()
        if cap := self._hidden.cap:
            return cap + 2 + cap // 4
        paces = [known.calls_per_ms(usual) for known in self._pacing(self._clock.now)]
        pace = min([*paces, self._hidden.per_ms or math.inf])
        return in_flight + math.ceil(min(2 + pace * _SPARE_MS, max(_SPARE_TURNS, in_flight)))

    def known_pace(self, tokens: int) -> float | None:
        """Calls of this size per millisecond under the lowest stated, announced or inferred limit, if there is any."""
        paces = [known.calls_per_ms(self._estimate(tokens, None)) for known in self._known]
        return min(filter(None, [*paces, self._hidden.per_ms]), default=None)

    def status(self, now: int) -> Pace:
        now = self._clock.read(now)
        return Pace(self._calls.accepted_per_ms(now, 5000) * 1000, len(self._calls.in_flight), *self._limiting(now))

    def _limiting(self, now: int) -> tuple[Label, str]:
        hidden, usual = self._hidden, self._usual_call()
        if hidden.paused_until - now > 1000:
            return "refused", f"the provider refuses calls; the next is in {(hidden.paused_until - now) / 1000:,.0f} s"
        if not self._calls.in_flight and now - max(self._last_end, self._ready_at(usual)) > 5000:
            return "none", ""
        known = min(self._pacing(now), key=lambda each: each.calls_per_ms(usual), default=None)
        if hidden.cap and (not known or len(self._calls.in_flight) >= 0.9 * hidden.cap):
            return "concurrency", f"the provider takes {hidden.cap:,} at a time"
        if known and known.calls_per_ms(usual) <= (hidden.per_ms or math.inf):
            if isinstance(known, AnnouncedLimit):
                return "announced", f"the provider's limit of {known.words()}"
            return "stated", f"the agent's limit of {known.words()}"
        if hidden.per_ms:
            return "rate", f"the provider takes about {hidden.per_ms * 60_000:,.0f} calls a minute"
        return "none", ""

    def _pacing(self, now: int) -> list[KnownLimit]:
        """The known limits that set a pace: even ones, and those with no room for a few more calls."""
        usual = self._usual_call()
        return [
            known for known in self._known if known.even or known.ready_at(usual) + 2 / known.calls_per_ms(usual) > now
        ]

    def _is_bad_timing(self) -> bool:
        """Whether refusals are just bad timing at an announced limit. A few of those are no sign of a lower limit."""
        if self._hidden.cap or self._hidden.per_ms:
            return False
        return any(known.even for known in self._announced.values()) and self._calls.refused_of_last(64) <= 3

    def _ready_at(self, tokens: Tokens) -> float:
        return max(self._hidden.paused_until, self._hidden.ready_at(), self._within_known(tokens))

    def _within_known(self, tokens: Tokens) -> float:
        return max([known.ready_at(tokens) for known in self._known], default=0)

    def _estimate(self, tokens: int, max_output: int | None) -> Tokens:
        output = self._usual.output if self._usual else _GUESSED_OUTPUT_TOKENS
        # Providers count tokens in their own ways, so our guesses are scaled by how far off they have been.
        scale = self._usual.input / self._usual_guess if self._usual and self._usual_guess else 1
        return Tokens(tokens * scale, min(output, max_output or output))

    def _usual_call(self) -> Tokens:
        return self._usual or (self._calls.recent[-1].tokens if self._calls.recent else Tokens())

    def _end(self, call: PacedCall, now: int) -> int:
        self._calls.in_flight.discard(call)
        self._last_end = self._clock.read(now)
        return self._last_end

    def _receive(self, call: PacedCall, quotas: Sequence[Quota]) -> None:
        for quota in quotas:
            self._announced_limit(quota).receive(quota, call, self._calls)

    def _announced_limit(self, quota: Quota) -> AnnouncedLimit:
        key = quota.unit, quota.window_ms
        if key not in self._announced:
            self._announced[key] = AnnouncedLimit(quota)
            self._known.append(self._announced[key])
        return self._announced[key]


class _Outages:
    """Distinguishes an outage, which holds the agent, from a rate limit, which only makes calls wait."""

    def __init__(self) -> None:
        self.down = False
        """Whether the provider has done nothing but refuse for too long."""
        self.retry_at = 0
        self._since = self._refusals = 0

    def refused(self, now: int, status: int, wait_ms: int, in_flight: int) -> None:
        """A call in flight may be a slow success, and so counts against an outage."""
        self.retry_at = max(self.retry_at, now + wait_ms)
        if not self._refusals:
            self._since = now
        self._refusals += 1
        if status == 429:
            self.down = now - self._since >= _LONGEST_WAIT_MS and not in_flight
        else:
            self.down = now - self._since >= _LONGEST_ERRORS_MS and self._refusals > 2 * in_flight

    def answered(self) -> None:
        self.down, self._refusals = False, 0


# For a longer wait than this, turns give up their workers and the agent is held.
LONGEST_PAUSE_MS = 2000
_FIRST_RETRY_MS = 100
# Turns start this long before a call may, to have their requests ready.
_HEAD_START_MS = 1000
STRIKES = 5
_ANSWERS_PER_SUSPECT = 3
_REMEMBERED = 10_000


class Start(Struct):
    """A call's number, and how many calls had been answered when it began."""

    number: int
    answers: int


class _Refused(Struct):
    """A task whose calls are refused. `first` and `last` count the calls begun by its first and latest refusal."""

    start: Start
    first: int
    last: int
    strikes: int = 0
    lost_attempt: bool = False


class _Suspects:
    """Distinguishes one request that a server keeps refusing from a server that refuses every request.

    A refused task becomes a suspect once other calls succeed between its refusals.
    """

    def __init__(self) -> None:
        self._refused: dict[int, _Refused] = {}
        self._started = self._answers = self._latest_answered = 0
        self._since_answer: dict[int, bool] = {}
        """The tasks that were refused since the last answer, each with whether it is a suspect."""

    def start(self) -> Start:
        self._started += 1
        return Start(self._started, self._answers)

    def answered(self, task: int, start: Start) -> None:
        self._refused.pop(task, None)
        self._answers += 1
        self._latest_answered = max(self._latest_answered, start.number)
        self._since_answer.clear()

    def refused(self, task: int, start: Start, status: int) -> bool:
        """Whether this refusal is the request's own fault, as far as can be told."""
        if len(self._refused) > _REMEMBERED:
            self._refused.clear()
            self._since_answer.clear()
        refused = self._refused.setdefault(task, _Refused(start, self._started, self._started))
        if refused.lost_attempt:
            suspect = True
        elif status == 429:
            # A rate limit refuses any badly timed call, so a 429 counts only if a newer call has been answered.
            suspect = self._latest_answered > refused.last
        else:
            # Answers to earlier calls count only if they far outnumber the refusals. Otherwise this could be an outage
            # that has just begun.
            beside = self._answers - refused.start.answers
            refused_now = len(self._since_answer.keys() | {task})
            suspect = self._latest_answered > refused.first or beside >= _ANSWERS_PER_SUSPECT * refused_now
        refused.last, self._since_answer[task] = self._started, suspect
        refused.strikes += (at_fault := all(self._since_answer.values()))
        return at_fault

    def lose_attempt(self, task: int) -> bool:
        """Whether the task has enough strikes to lose its attempt. If so, its next attempt starts with none."""
        refused = self._refused.get(task)
        if not refused or refused.strikes < STRIKES:
            return False
        refused.strikes, refused.lost_attempt = 0, True
        return True

    def has_lost_attempt(self, task: int) -> bool:
        return task in self._refused and self._refused[task].lost_attempt


@dataclass(slots=True, eq=False)
class PacedTurn:
    run: int
    task: int
    agent: str
    worker: str
    backlog: bool
    timeout_ms: int
    request: PermitRequest | None = None
    permit: Permit | None = None
    call: tuple[PacedCall, Start] | None = None
    refusal: Failure | None = None
    refusals: int = 0
    not_before: int = 0
    sent: Sent | None = None


class Pause(NamedTuple):
    """A pause in all calls. `until` is the provider's word if `announced`, and otherwise the limiter's guess."""

    message: str
    until: int
    announced: bool


class PacedEndpoint:
    """A limiter with its window and its waiting turns. `opening` is the window's first size, or None for no window."""

    def __init__(self, stated: tuple[int | None, int | None], opening: int | None) -> None:
        self.stated, self.opening = stated, opening
        self.limiter = Limiter(*stated)
        self.window = Window(opening) if opening else None
        self._suspects = _Suspects()
        self._wanting: tuple[set[PacedTurn], set[PacedTurn]] = set(), set()
        """The turns that are in a call or about to be, indexed by `backlog`: first those that someone awaits."""
        self._waiting: list[tuple[bool, int, PacedTurn]] = []
        self._pausing: list[tuple[int, int, PacedTurn]] = []
        self._arrivals = count()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def room(self, now: int, *, backlog: bool) -> int:
        """How many more turns should start. Backlog does not crowd out the others, whose calls go first."""
        behind_backlog = not backlog and self._waiting and self._waiting[0][-1].backlog
        if self.limiter.opens_at(now) > now + _HEAD_START_MS and not behind_backlog:
            return 0
        wanted = self.limiter.turns_wanted()
        if self.window:
            wanted = min(wanted, round(1.25 * self.window.size) + 1)
        return wanted - len(self._wanting[False]) - len(self._wanting[True]) * backlog

    def begin(self, turn: PacedTurn) -> None:
        self._wanting[turn.backlog].add(turn)

    def end(self, turn: PacedTurn, now: int) -> None:
        if turn.call:
            self.limiter.lost(turn.call[0])
            self._end_call(turn, Called(turn.run), now)
        turn.request = None
        self._wanting[turn.backlog].discard(turn)

    def enqueue(self, turn: PacedTurn, request: PermitRequest, permit: Permit) -> None:
        turn.request, turn.permit = request, permit
        self.begin(turn)
        heapq.heappush(self._pausing, (turn.not_before, next(self._arrivals), turn))

    def permits(self, now: int) -> Iterator[tuple[PacedTurn, Permit]]:
        """Issue permits for the calls that may start now, and failures for requests that are at fault."""
        while self._pausing and (self._pausing[0][0] <= now or self._pausing[0][0] > now + 2 * LONGEST_PAUSE_MS):
            _, arrival, turn = heapq.heappop(self._pausing)
            heapq.heappush(self._waiting, (turn.backlog, arrival, turn))
        while self._waiting:
            turn = self._waiting[0][-1]
            if (request := turn.request) and turn.permit:
                if turn.refusal and self._suspects.lose_attempt(turn.task):
                    cause = f"{turn.refusal.message} Other requests succeed, so this one seems to be at fault."
                    yield turn, Permit(turn.run, failure=Failure("transport", cause, source="request"))
                elif self._fits_window(turn) and self.limiter.next_at(now, request.tokens, request.max_output) <= now:
                    yield turn, self._start(turn, request, turn.permit, now)
                else:
                    return
            turn.request = None
            heapq.heappop(self._waiting)

    def next_at(self, now: int) -> int | None:
        """When a waiting call may start, or else when more turns should."""
        times = [self._pausing[0][0]] if self._pausing else []
        if self.window and (review_at := self.window.next_review_at()):
            times.append(review_at)
        if self._waiting and (request := self._waiting[0][-1].request):
            if self._fits_window(self._waiting[0][-1]):
                times.append(self.limiter.next_at(now, request.tokens, request.max_output))
        elif (start_at := self.limiter.opens_at(now) - _HEAD_START_MS) > now:
            times.append(start_at)
        return min(times, default=None)

    def called(self, turn: PacedTurn, called: Called, now: int) -> Pause | None:
        if not turn.call:
            return None
        call, start = turn.call
        self._end_call(turn, called, now)
        if called.busy:
            return self._refused(turn, call, start, called, called.busy, now)
        turn.refusal, turn.refusals, turn.not_before = None, 0, 0
        self._wanting[turn.backlog].discard(turn)
        if called.lost:
            self.limiter.lost(call)
        else:
            used = Tokens(called.usage.input_tokens, called.usage.output_tokens) if called.usage else None
            self.limiter.answered(call, now, used, called.quotas)
            if used:
                self._suspects.answered(turn.task, start)
            if self.window:
                self.limiter.open_to(round(self.window.size))  # The window is a careful start of its own.
        return None

    def status(self, now: int) -> Pace:
        pace, window = self.limiter.status(now), self.window
        if pace.label == "none" and window and window.places and pace.in_flight >= 0.9 * round(window.size):
            limiting = f"the server's own speed, with {round(window.size):,} calls at a time"
            return pace._replace(label="concurrency", limiting=limiting)
        return pace

    def _fits_window(self, turn: PacedTurn) -> bool:
        """Whether the window has room for the call. For a turn that someone awaits, backlog calls do not count."""
        if not self.window or len(self.window.in_flight) < (size := round(self.window.size)):
            return True
        return not turn.backlog and sum(bool(other.call) for other in self._wanting[False]) < size

    def _start(self, turn: PacedTurn, request: PermitRequest, permit: Permit, now: int) -> Permit:
        call = self.limiter.start(now, request.tokens, request.max_output)
        turn.call = call, self._suspects.start()
        turn.sent = self.window.start(turn.run, turn.timeout_ms, now) if self.window else None
        return replace(permit, crowded=True) if call.beside or self.limiter.found_cap else permit

    def _end_call(self, turn: PacedTurn, called: Called, now: int) -> None:
        if called.quotas:
            self.window = None  # A server that announces a limit is a hosted provider's.
        elif self.window and turn.sent:
            self.window.end(turn.sent, called, now)
        turn.call = turn.sent = None

    def _refused(
        self, turn: PacedTurn, call: PacedCall, start: Start, called: Called, busy: Failure, now: int
    ) -> Pause | None:
        asked_ms = busy.retry_after_ms or 0
        turn.refusal, turn.refusals = busy, turn.refusals + 1
        turn.not_before = now + min(max(asked_ms, _FIRST_RETRY_MS << min(turn.refusals - 1, 10)), LONGEST_PAUSE_MS)
        at_fault = self._suspects.refused(turn.task, start, called.status)
        proven = self._suspects.has_lost_attempt(turn.task) or (turn.refusals > 1 and called.status != 429)
        if at_fault and proven and asked_ms <= LONGEST_PAUSE_MS:
            self.limiter.lost(call)  # It says nothing about a limit.
            return None
        self.limiter.refused(call, now, called.status, busy.retry_after_ms, called.quotas)
        outage, opens_at = self.limiter.outage(now), self.limiter.opens_at(now)
        if outage and outage.until:
            # The hold keeps calls back from here on. The owner may end it early, so reset the limiter's own pause.
            self.limiter = Limiter(*self.stated)
        if asked_ms > LONGEST_PAUSE_MS:
            return Pause(busy.message, now + asked_ms, announced=True)
        if outage or opens_at > now + LONGEST_PAUSE_MS:
            return Pause(busy.message, max(min(opens_at, now + 60_000), now + asked_ms), announced=bool(asked_ms))
        return None
