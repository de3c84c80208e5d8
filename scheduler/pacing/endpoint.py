"""The turns that share one address, key and model, and the order in which their calls may start."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msgspec import Struct

from ...workers.protocol import Called, Failure, Permit, PermitRequest
from .calls import PacedCall, Tokens
from .limiter import Limiter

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
    """`first` and `last` are how many calls had begun at the task's first and latest refusal."""

    start: Start
    first: int
    last: int
    strikes: int = 0
    lost_attempt: bool = False


class _Suspects:
    """Tells a request that a server keeps refusing from a server that refuses everyone.

    A refused task is a suspect once other calls are seen to succeed meanwhile.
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
            # A limit refuses whoever comes at the wrong moment, so each refusal needs an answer since the one before.
            suspect = self._latest_answered > refused.last
        else:
            # Answers to calls that began earlier count only if they far outnumber the refused, or an outage that
            # began at that moment would look the same.
            beside = self._answers - refused.start.answers
            refused_now = len(self._since_answer.keys() | {task})
            suspect = self._latest_answered > refused.first or beside >= _ANSWERS_PER_SUSPECT * refused_now
        refused.last, self._since_answer[task] = self._started, suspect
        refused.strikes += (at_fault := all(self._since_answer.values()))
        return at_fault

    def lose_attempt(self, task: int) -> bool:
        """Whether the task has had enough strikes for that. Its next attempt then starts with none."""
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
    request: PermitRequest | None = None
    permit: Permit | None = None
    call: tuple[PacedCall, Start] | None = None
    refusal: Failure | None = None
    refusals: int = 0
    not_before: int = 0


class Pause(NamedTuple):
    """The provider takes no calls until then. It `announced` that, or else it is the limiter's guess."""

    message: str
    until: int
    announced: bool


class PacedEndpoint:
    def __init__(self, stated: tuple[int | None, int | None]) -> None:
        self.stated = stated
        self.limiter = Limiter(*stated)
        self._suspects = _Suspects()
        self._wanting: tuple[set[PacedTurn], set[PacedTurn]] = set(), set()
        """Turns that are in a call or on their way to one: those that someone awaits, and backlog."""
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
        return self.limiter.turns_wanted() - len(self._wanting[False]) - len(self._wanting[True]) * backlog

    def begin(self, turn: PacedTurn) -> None:
        self._wanting[turn.backlog].add(turn)

    def end(self, turn: PacedTurn) -> None:
        if turn.call:
            self.limiter.lost(turn.call[0])
        turn.request = turn.call = None
        self._wanting[turn.backlog].discard(turn)

    def enqueue(self, turn: PacedTurn, request: PermitRequest, permit: Permit) -> None:
        turn.request, turn.permit = request, permit
        self.begin(turn)
        heapq.heappush(self._pausing, (turn.not_before, next(self._arrivals), turn))

    def permits(self, now: int) -> Iterator[tuple[PacedTurn, Permit]]:
        """For the calls that may start now."""
        while self._pausing and (self._pausing[0][0] <= now or self._pausing[0][0] > now + 2 * LONGEST_PAUSE_MS):
            _, arrival, turn = heapq.heappop(self._pausing)
            heapq.heappush(self._waiting, (turn.backlog, arrival, turn))
        while self._waiting:
            turn = self._waiting[0][-1]
            if (request := turn.request) and turn.permit:
                if turn.refusal and self._suspects.lose_attempt(turn.task):
                    cause = f"{turn.refusal.message} Other requests succeed, so this one seems to be at fault."
                    yield turn, Permit(turn.run, failure=Failure("transport", cause, source="request"))
                elif self.limiter.next_at(now, request.tokens, request.max_output) <= now:
                    turn.call = self.limiter.start(now, request.tokens, request.max_output), self._suspects.start()
                    yield turn, turn.permit
                else:
                    return
            turn.request = None
            heapq.heappop(self._waiting)

    def next_at(self, now: int) -> int | None:
        """When a waiting call may start, or else when more turns should."""
        times = [self._pausing[0][0]] if self._pausing else []
        if self._waiting and (request := self._waiting[0][-1].request):
            times.append(self.limiter.next_at(now, request.tokens, request.max_output))
        elif (start_at := self.limiter.opens_at(now) - _HEAD_START_MS) > now:
            times.append(start_at)
        return min(times, default=None)

    def called(self, turn: PacedTurn, called: Called, now: int) -> Pause | None:
        if not turn.call:
            return None
        (call, start), turn.call = turn.call, None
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
        return None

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
            # From here the hold keeps calls back. The owner may end it early, so the limiter must not insist.
            self.limiter = Limiter(*self.stated)
        if asked_ms > LONGEST_PAUSE_MS:
            return Pause(busy.message, now + asked_ms, announced=True)
        if outage or opens_at > now + LONGEST_PAUSE_MS:
            return Pause(busy.message, max(min(opens_at, now + 60_000), now + asked_ms), announced=bool(asked_ms))
        return None
