"""Infer an unannounced limit, on rate or on concurrency, from refusals. Random refusals are ignored."""

from collections import deque
from typing import NamedTuple

from .calls import MINUTE_MS, SLACK_MS, Calls, PacedCall

_SAMPLE = 32
_IN_A_ROW = 6
_CUTS = 10
_REMEMBERED_MS = 120_000


class _RandomRefusals:
    """Detects random refusals. A 5xx is presumed random, and a 429 only once slowing down has failed to end them."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._share = self._until = 0.0
        self._cuts = self._started = self._accepted = 0
        self._first_pace = self._last_pace = 0.0

    def covers(self, now: float, status: int) -> bool:
        """Whether refusals with this status are still rare enough to be random."""
        if status == 429 and now >= self._until:
            return False
        most = _SAMPLE * (1.5 * self._share + 0.12 if status == 429 else 0.5)
        return self._calls.refused_of_last(_IN_A_ROW) < _IN_A_ROW and self._calls.refused_of_last(_SAMPLE) < most

    def revealed_by(self, now: float, pace: float) -> bool:
        """Record the pace after a refusal. True if a few calls are still refused after many cuts, unlike at a limit."""
        calls = self._calls
        if pace >= self._last_pace:
            self._cuts, self._first_pace, self._started, self._accepted = 0, pace, calls.started, calls.accepted
        self._cuts, self._last_pace = self._cuts + 1, pace
        if self._cuts < _CUTS or pace > self._first_pace / 3:
            return False
        share = 1 - (calls.accepted - self._accepted) / max(1, calls.started - self._started)
        if share > 0.3:
            return False
        self._share, self._until, self._last_pace = share, now + _REMEMBERED_MS, 0
        return True


# A stage is the period for which the pace stays near the measured rate: this many calls, within these time bounds. Each
# further refusal in the same burst lengthens the first stage, which keeps refusals a small share of all calls.
_STAGE_CALLS = 45
_CALLS_PER_FURTHER_REFUSAL = 25
_MOST_STAGE_CALLS = 250
_SHORTEST_STAGE_MS = 1500
_LONGEST_STAGE_MS = 60_000
# Refusals that last this long mean that a minute's allowance was spent in a burst.
_LONG_WINDOW_MS = 15_000
# Until two refusals are far enough apart to measure between, the rate is a guess, and its stages are shorter.
_MEASURED_MS = 1000
_GUESSED_STAGE_MS = 900
_LOWEST_GUESS_PER_MS = 0.001
_LONGEST_GAP_MS = 20_000
# Once the pace has climbed to this multiple of the rate with no refusal, pacing stops.
_OUTGROWN = 50
# After this many stages with no refusal, assume that the limit has changed.
_FAR = 1.5
# This many refusals in quick succession suffice for a measurement. No refusal cuts the rate below `_DEEPEST_CUT` of it.
_MARKS = 5
_DEEPEST_CUT = 0.75


class _Mark(NamedTuple):
    """The running totals at the moment of a refusal."""

    busy_ms: float
    accepted: float


class _HiddenRate:
    """Estimates a rate limit. At a refusal no quota is left, so the calls accepted between two refusals give the rate.

    The pace starts just under that rate, stays near it for a while, and then climbs ever faster until the next refusal,
    as in TCP's CUBIC. A limit on tokens is found as the calls a second that it allows.
    """

    def __init__(self) -> None:
        self.per_ms: float | None = None
        """The current pace in calls, or None while calls are not paced."""
        self.ready_at = 0.0
        self._rate = self._stages = self._busy_ms = 0.0
        self._first_stage_calls = _STAGE_CALLS
        self._marks: deque[_Mark] = deque(maxlen=_MARKS)
        self._shortest_ms: float = _SHORTEST_STAGE_MS
        self._measured = False

    def started(self, now: float, held_ms: float, idle_ms: float, *, paced: bool) -> None:
        """Record a start. Since the previous one, calls were held back for `held_ms`, and none waited for `idle_ms`."""
        if self.per_ms is None:
            return
        # Idle time says nothing about the provider, beyond the one second in which its bucket refills.
        self._busy_ms += held_ms + min(idle_ms, 1000)
        if not paced:
            return
        gap_ms = 1 / self.per_ms
        self._stages += min(gap_ms / self._stage_ms(gap_ms), 0.25 if self._measured else 0.5)
        self.ready_at = max(self.ready_at, now - SLACK_MS) + gap_ms
        share = _share(self._stages)
        self.per_ms = self._rate * share if share < _OUTGROWN else None

    def refused(self, call: PacedCall, calls: Calls) -> None:
        """Re-estimate at the first refusal after an accepted call. Later calls may yet fail, so they do not count."""
        now = call.started
        later = sum(other.accepted for other in calls.since(now))
        here = _Mark(self._busy_ms - (calls.last_start - now), calls.accepted - later)
        lately = calls.accepted_per_ms(now, _MEASURED_MS)
        if self.per_ms is None:
            self._marks.clear()
            self._measured, rate = False, max(_LOWEST_GUESS_PER_MS, lately)
        elif (measured := self._rate_until(here)) is None:
            rate = self.per_ms * (0.85 if self._stages else 1)
        else:
            # The measurement is too low by any quota that went unused, which is a lot if the pace had to climb far.
            unused = 1 if self._stages > _FAR or not self._measured else 0.5 if self._stages > 1 else 0
            rate = min(self.per_ms, max(measured + unused * max(0, lately - measured), self._rate * _DEEPEST_CUT))
            # One early refusal may be left over from the burst, and must not fix a low guess in place.
            self._measured |= self._stages >= 1 or len(self._marks) > 1
            if self._stages > _FAR:
                self._marks.clear()
                self._marks.append(_Mark(here.busy_ms - _MEASURED_MS, here.accepted - rate * _MEASURED_MS))
        self._marks.append(here)
        self._first_stage_calls, self._shortest_ms = _STAGE_CALLS, _SHORTEST_STAGE_MS
        self._begin(rate)

    def refused_again(self) -> None:
        self._first_stage_calls = min(self._first_stage_calls + _CALLS_PER_FURTHER_REFUSAL, _MOST_STAGE_CALLS)

    def locked_out(self, since: float, until: float, calls: Calls) -> None:
        """Handle a long lockout: measure over a minute, and lengthen the stage so that the next lockout is far off."""
        if until - since >= _LONG_WINDOW_MS and self.per_ms:
            self._begin(calls.accepted_in_minute_before(since) / MINUTE_MS)
            self._measured = True
        if until - since >= _SHORTEST_STAGE_MS:
            self._shortest_ms = min(10 * (until - since), _LONGEST_STAGE_MS)

    def _rate_until(self, here: _Mark) -> float | None:
        """The accepted rate since the latest refusal that is far enough back, or since the oldest of a quick series."""
        for back, mark in enumerate(reversed(self._marks), 1):
            if here.busy_ms - mark.busy_ms >= (1 if back == self._marks.maxlen else _MEASURED_MS):
                return (here.accepted - mark.accepted) / (here.busy_ms - mark.busy_ms)
        return None

    def _begin(self, rate: float) -> None:
        self._rate, self._stages = max(rate, 1 / _LONGEST_GAP_MS), 0
        self.per_ms = self._rate * _share(0)

    def _stage_ms(self, gap_ms: float) -> float:
        if not self._measured:
            return _GUESSED_STAGE_MS
        if self._stages < 1:
            return min(max(gap_ms * self._first_stage_calls, self._shortest_ms), _LONGEST_STAGE_MS)
        # By now a refusal was due, so the limit may have risen.
        return _SHORTEST_STAGE_MS if self._stages > 1.3 else max(gap_ms * _STAGE_CALLS, _SHORTEST_STAGE_MS)


def _share(stages: float) -> float:
    """The pace as a share of the rate: 0.97 at first, 1.04 after one stage, 1.7 after two and 4.5 after three."""
    return 0.97 + 0.06 * stages + 0.28 * max(0.0, stages - 0.7) ** 3


_EVIDENCE = 3
_PASSES = 2
_UNREFUSED = 3
_CALLS_PER_PROBE = 60
_FIRST_PROBE_MS = 1000
_OVERTAKING_MS = 8
_LARGE_CAP = 50


class _HiddenConcurrency:
    """Estimates a concurrency limit, which refuses every call at one level and none below. A rate refuses at any level.

    Now and then a probe call exceeds the `cap`, and two that pass in a row remove it. If it is uncertain whether the
    probes really exceeded it, a few that are not refused raise it by one.
    """

    def __init__(self) -> None:
        self.cap: int | None = None
        self._levels: deque[int] = deque(maxlen=2)
        self._set_at = self._probe_at = self._wait_ms = 0.0
        self._calls = self._passed = self._probes = 0
        self._probe: PacedCall | None = None

    def ready_at(self, calls: Calls) -> float:
        if self.cap is None or len(calls.in_flight) < self.cap:
            return 0
        due_at = 0 if self._calls >= _CALLS_PER_PROBE and not self._probe else self._probe_at
        # Delay a probe slightly. If it overtook the previous call, that one would be refused though under the cap.
        return max(due_at, calls.last_start + _OVERTAKING_MS) if self.cap < _LARGE_CAP else due_at

    def started(self, call: PacedCall, calls: Calls, verdict_ms: float, per_ms: float | None) -> None:
        """Record a start. A refusal would come within `verdict_ms`. Probes keep the pace, to avoid any rate limit."""
        self._calls += 1
        if self.cap is None or call.beside < self.cap:
            return
        if self._probe and _level(self._probe, calls, verdict_ms) >= self.cap:
            self._passed += 1
        gap_ms = 1 / per_ms if per_ms else min((call.started - self._set_at) / self._calls, _FIRST_PROBE_MS)
        self._probe, self._probe_at = call, call.started + max(verdict_ms, gap_ms)
        self._probes += 1
        if self._passed == _PASSES:
            self.cap = None
        elif self._probes > _UNREFUSED:
            self.cap, self._probes = self.cap + 1, 1
            self._levels.clear()

    def confirmed_by(self, now: float, call: PacedCall, calls: Calls, *, alone: bool) -> bool:
        """Whether the cap explains this refusal. Levels are estimates, so a lone one may seem just under the cap."""
        if self.cap is None:
            return False
        level, tried = _refused_level(call, calls), self._levels or self._calls >= self.cap
        if level < self.cap - (self.cap // 5 if alone and tried else 0):
            return False
        self._levels.append(level)
        self._set(now, min(self._levels), self._wait_ms * 2)
        return True

    def reconsider(self, now: float, call: PacedCall, calls: Calls, verdict_ms: float, *, first: bool) -> None:
        """Handle a refusal that no cap explains. The `first` is presumed to show a cap, which later calls test."""
        cap = _refused_level(call, calls) if first else None if self.cap else _cap_shown_by(calls, verdict_ms)
        self._levels.clear()
        self._set(now, cap or None, _FIRST_PROBE_MS)

    def _set(self, now: float, cap: int | None, wait_ms: float) -> None:
        self.cap, self._set_at, self._wait_ms = cap, now, min(wait_ms, 60_000)
        self._probe_at, self._probe, self._calls, self._passed = now + self._wait_ms, None, 0, 0
        self._probes = 0


def _level(call: PacedCall, calls: Calls, trip_ms: float) -> int:
    """Estimate how many calls the provider was working on when this one reached it.

    That leaves out the calls that it was about to refuse, and those whose answers came back within a round trip.
    """
    gone = sum(
        (other.refused_at or 0) > call.started or 0 < (other.answered_at or 0) - call.started <= trip_ms
        for other in calls.recent
        if other.number < call.number
    )
    return max(0, call.beside - gone)


def _refused_level(call: PacedCall, calls: Calls) -> int:
    """The `_level` of a refused call. Round trips vary, so this errs high: a cap that is too low wastes capacity."""
    return _level(call, calls, 0.6 * ((call.refused_at or 0) - call.started))


def _cap_shown_by(calls: Calls, verdict_ms: float) -> int | None:
    """The lowest level among the last few separate refusals, unless a call was accepted at that level meanwhile."""
    refusals: list[PacedCall] = []
    for call in reversed(calls.recent):
        if call.refused_at is not None and (not refusals or call.refused_at <= refusals[-1].started):
            refusals.append(call)
    if len(refusals) < _EVIDENCE:
        return None
    level = min(_refused_level(call, calls) for call in refusals[:_EVIDENCE])
    accepted = [call for call in calls.recent if call.accepted and call.number < refusals[0].number]
    between = sum(call.number > refusals[_EVIDENCE - 1].number for call in accepted)
    suspects = (call for call in accepted[-between - _EVIDENCE :] if call.beside >= level)
    return level if accepted and all(_level(call, calls, verdict_ms) < level for call in suspects) else None


# While there is no pace, calls beyond this many in flight start a moment apart, so that a refusal arrives before
# many more are sent. Answers raise the number, as in TCP's slow start.
_OPENING_CALLS = 1
_OPENING_GAP_MS = 4
# The first refusals are slow to come back, while connections open and clients warm up. So the first calls go slower.
_FIRST_CALLS = 48
_FIRST_GAP_MS = 12
_PAUSE_GROWTH = 0.6
_LONGEST_PAUSE_MS = 4000
# A refusal that took longer than this was a timeout, or this machine was asleep.
_SLOWEST_REFUSAL_MS = 2000


class HiddenLimit:
    """Combines the estimates into a pace or a cap, and adds a pause that grows while every call is refused."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._rate, self._concurrency = _HiddenRate(), _HiddenConcurrency()
        self.noise = _RandomRefusals(calls)
        self._opening = _OPENING_CALLS
        self._refusal_ms: float | None = None
        self._next_number = 0
        """The number of the first call that started after the limiter last reacted to a refusal."""
        self._in_a_row = 0
        self._opening_at = self._refusing_since = self.paused_until = 0.0

    @property
    def cap(self) -> int | None:
        return self._concurrency.cap

    @property
    def per_ms(self) -> float | None:
        return None if self.cap else self._rate.per_ms

    @property
    def _verdict_ms(self) -> float:
        """A call that has not been refused in this time is accepted."""
        return 10 + 1.5 * (self._refusal_ms or 0)

    def ready_at(self) -> float:
        if self.per_ms:
            return self._rate.ready_at
        opening_at = self._opening_at if len(self._calls.in_flight) >= self._opening else 0
        return max(opening_at, self._concurrency.ready_at(self._calls))

    def pause(self, until: float) -> None:
        self.paused_until = max(self.paused_until, until)

    def started(self, call: PacedCall, held_ms: float, idle_ms: float) -> None:
        # Catch up if the leader woke slightly late, but give no credit for idle time.
        late = 0 <= call.started - self._opening_at <= SLACK_MS and call.beside >= self._opening
        gap_ms = _FIRST_GAP_MS if call.beside < _FIRST_CALLS else _OPENING_GAP_MS
        self._opening_at = (self._opening_at if late else call.started) + gap_ms
        self._rate.started(call.started, held_ms, idle_ms, paced=not self.cap)
        self._concurrency.started(call, self._calls, self._verdict_ms, self._rate.per_ms)
        if self._in_a_row > 1 and call.number == self._next_number:
            # The last calls were all refused, so wait to see whether this one is before starting the next.
            self.pause(call.started + self._verdict_ms)

    def answered(self, call: PacedCall) -> None:
        if not self.per_ms and self._opening < 2 * (call.beside + 1):
            self._opening += 1

    def open_to(self, calls: int) -> None:
        """Let this many calls start with no gap between them, unless a call has ever been refused."""
        if self._refusal_ms is None:
            self._opening = max(self._opening, calls)

    def is_news(self, now: float, call: PacedCall) -> bool:
        """Record a refusal. False if the call started before the last slowdown, and so cannot show its effect."""
        took_ms = min(now - call.started, _SLOWEST_REFUSAL_MS)
        self._refusal_ms = took_ms if self._refusal_ms is None else 0.75 * self._refusal_ms + 0.25 * took_ms
        if call.number < self._next_number:
            self._rate.refused_again()
            return False
        self._in_a_row = self._in_a_row + 1 if call.number == self._next_number else 1
        if self._in_a_row == 1:
            self._refusing_since = now
        self._next_number = self._calls.started
        return True

    def slow_down(self, now: float, call: PacedCall, least_pause_ms: float) -> None:
        """React to a refusal. `least_pause_ms` applies only once refusals have gone on for half that long."""
        if self._concurrency.confirmed_by(now, call, self._calls, alone=self._in_a_row == 1):
            if self._in_a_row == 1:
                self._rate = _HiddenRate()  # Calls up to the cap were accepted, so no rate was at fault.
            return
        self._opening = _OPENING_CALLS
        # A limit on concurrency does not ask for a long wait.
        first = self._rate.per_ms is None and self.paused_until - now < 2000
        if self.cap:
            self._rate = _HiddenRate()  # The cap was in force, so the pace has not been tried.
        self._concurrency.reconsider(now, call, self._calls, self._verdict_ms, first=first)
        if self._in_a_row > 1 and self._rate.per_ms:
            self._rate.refused_again()
        else:
            self._rate.refused(call, self._calls)
            if self.noise.revealed_by(now, self._rate.per_ms or 0):
                self._rate, self._concurrency = _HiddenRate(), _HiddenConcurrency()
        if self.per_ms:
            gap_ms, refusing_ms = 1 / self.per_ms, now - self._refusing_since
            longer_ms = min(_PAUSE_GROWTH * refusing_ms, max(_LONGEST_PAUSE_MS, 10 * gap_ms))
            self.pause(now + min(gap_ms + longer_ms, _LONGEST_GAP_MS))
            if refusing_ms >= least_pause_ms / 2:
                self.pause(now + least_pause_ms)
            self._rate.locked_out(self._refusing_since, self.paused_until - gap_ms, self._calls)
