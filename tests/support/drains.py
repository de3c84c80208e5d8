"""Drains against a scripted provider, in simulated time.

`Drain` has only a limiter, and is quick enough for many scenarios. `led_drain` has the real leader, and is far slower.
`QueuedDrain` has an endpoint, with its window, and a self-hosted server.
"""

import heapq
import itertools
import math
import random
from collections import deque

from benchmarks.limits.provider import OUTPUT_TOKENS, Provider
from benchmarks.limits.queueing import Queue
from tickwork.common.records import Usage
from tickwork.scheduler.pacing.calls import Tokens
from tickwork.scheduler.pacing.limiter import Limiter, PacedEndpoint, PacedTurn
from tickwork.workers.protocol import Called, Failure, Permit, PermitRequest
from tickwork.workers.providers import Quota

EPOCH = 1_800_000_000_000
# A worker's guess at a call's input is this much more than the provider counts.
_OVERESTIMATE = 1400


class Timeline:
    def __init__(self):
        self._events, self._order = [], itertools.count()

    def add(self, at, action, *arguments):
        heapq.heappush(self._events, (at, next(self._order), action, arguments))

    def play_until(self, now):
        while self._events and self._events[0][0] <= now:
            _, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def next_at(self, default):
        return self._events[0][0] if self._events else default


def _quotas(decision):
    said = decision.announcement
    return (Quota(said.unit, said.per_minute, said.remaining, round(said.reset_s * 1000)),) if said else ()


class Drain:
    """It keeps `turns_wanted` turns in flight, and a new turn takes a while to ask for its permit.

    `network_ms` is the way to the provider, or back. Each message between leader and worker adds 1 to 3 ms.
    """

    def __init__(self, scenario, seed=0, *, limiter=None, network_ms=0, rows=None):
        self.provider, self.limiter = Provider(scenario, seed), limiter or Limiter()
        self.random, self.network_ms, self.rows = random.Random(seed), network_ms, rows
        self.now = self.began = EPOCH + self.random.randrange(60_000)
        self.starts, self.waiting, self.turns = [], deque(), 0
        self._timeline = Timeline()

    def run(self, seconds):
        end = self.now + seconds * 1000
        while self.now < end:
            self._timeline.play_until(self.now)
            self._claim()
            wake = self._grant()
            self.now = min(end, wake or end, self._timeline.next_at(end))
        return self

    @property
    def used(self):
        return self.provider.share_of_limit(self.now / 1000)

    @property
    def refused(self):
        return self.provider.share_refused()

    def _claim(self):
        for _ in range(self.limiter.turns_wanted() - self.turns):
            if self.rows == 0:
                return
            self.turns, self.rows = self.turns + 1, self.rows and self.rows - 1
            self._after(10, self.waiting.append, self.random.randint(*self.provider.scenario.input_tokens))

    def _grant(self):
        while self.waiting:
            at = self.limiter.next_at(self.now, self.waiting[0])
            if at > self.now:
                return at
            tokens = self.waiting.popleft()
            self.starts.append(self.now - self.began)
            self._after(self._travel_ms(), self._arrive, self.limiter.start(self.now, tokens), tokens)
        return None

    def _arrive(self, call, tokens):
        decision = self.provider.call(self.now / 1000, tokens)
        self._after(round(decision.latency_s * 1000) + self._travel_ms(), self._report, call, tokens, decision)

    def _report(self, call, tokens, decision):
        quotas = _quotas(decision)
        if decision.status == 200:
            self.limiter.answered(call, self.now, Tokens(tokens, OUTPUT_TOKENS), quotas)
            self.turns -= 1
        else:
            retry_after_ms = decision.retry_after_s and decision.retry_after_s * 1000
            self.limiter.refused(call, self.now, decision.status, retry_after_ms, quotas)
            self._after(retry_after_ms or 1, self.waiting.appendleft, tokens)

    def _travel_ms(self):
        return self.random.randint(1, 3) + round(self.network_ms * self.random.uniform(0.8, 1.2))

    def _after(self, delay_ms, action, *arguments):
        self._timeline.add(self.now + delay_ms, action, *arguments)


class QueuedDrain:
    """`fixed` is a `maxConcurrent`. `others` are the calls that a second client keeps in flight.

    `reported` gives the output tokens that the worker reports for an answer of so many.
    """

    def __init__(self, machine, seed=0, *, fixed=None, others=0, timeout_ms=600_000, reported=lambda tokens: tokens):
        self.server, self.endpoint = Queue(machine), PacedEndpoint((None, None), None if fixed else 4)
        self.random, self.now = random.Random(seed), 0
        self._fixed, self._timeout_ms, self._reported = fixed or math.inf, timeout_ms, reported
        self._timeline, self._runs, self._arrival = Timeline(), itertools.count(1), 0
        self._deadlines, self._asked = {}, {}
        self.failed = self.refused = self.most_in_flight = 0
        self.scheduled_ms = []
        """How long each scheduled task took."""
        for _ in range(others):
            self._other_call()

    def run(self, rows, *, scheduled_every=None):
        """Gives the share of the server's best rate that the rows got. Scheduled tasks are of the mean length."""
        began, work_s, left = self.now, 0, rows
        while left or self._asked:
            self.server.advance(self.now / 1000)
            self._timeline.play_until(self.now)
            while left and len(self._asked) < self._fixed and self.endpoint.room(self.now, backlog=True) > 0:
                left -= 1
                work_s += self._begin(self.random.randint(*self.server.machine.tokens), backlog=True)
                if scheduled_every and (rows - left) % scheduled_every == 0:
                    work_s += self._begin(sum(self.server.machine.tokens) // 2, backlog=False)
            self._permit()
            server_at = min(self.server.next_end() * 1000, self.now + 1000)
            wake = min(self._timeline.next_at(math.inf), self.endpoint.next_at(self.now) or math.inf, server_at)
            self.now = max(self.now + 1, math.ceil(wake)) if self._asked else self.now
        return work_s * 1000 / (self.now - began) / self.server.machine.best_rate()

    def _begin(self, tokens, *, backlog):
        turn = PacedTurn(run := next(self._runs), run, "default", "worker", backlog, self._timeout_ms)
        self._asked[turn] = self.now, tokens
        self.endpoint.begin(turn)
        self._timeline.add(self.now + 5, self._ask, turn)
        return self.server.machine.work_s(tokens)

    def _ask(self, turn):
        self.endpoint.enqueue(turn, PermitRequest(turn.run, 300), Permit(turn.run))

    def _permit(self):
        for turn, permit in self.endpoint.permits(self.now):
            if permit.failure:
                self._end(turn, failed=True)
                continue
            self._deadlines[turn.run] = self.now + self._timeout_ms
            self._arrival = max(self._arrival, self.now + self.random.randint(1, 3))
            self._timeline.add(self._arrival, self._arrive, turn, permit)
        self.most_in_flight = max(self.most_in_flight, len(self._deadlines))
        for wait in self.endpoint.window.waits(self.now) if self.endpoint.window else ():
            if self._deadlines.get(wait.run, 0) >= self.now:
                self._deadlines[wait.run] += wait.ms

    def _arrive(self, turn, permit):
        work_s = self.server.machine.work_s(self._asked[turn][1]) * self.random.uniform(0.97, 1.03)
        if not self.server.add(work_s, lambda: self._timeline.add(self.now + 2, self._answer, turn)):
            self._timeline.add(self.now + 2, self._close, turn, permit)

    def _answer(self, turn):
        self.endpoint.called(turn, Called(turn.run, Usage(300, self._reported(self._asked[turn][1]))), self.now)
        self._end(turn, failed=self.now > self._deadlines.pop(turn.run))

    def _close(self, turn, permit):
        self.refused += 1
        del self._deadlines[turn.run]
        if not permit.crowded:
            return self._end(turn, failed=True)
        busy = Failure("transport", "Closed.", hold="busy")
        self.endpoint.called(turn, Called(turn.run, Usage(300, 0), lost=True, busy=busy, status=429), self.now)
        return self._ask(turn)

    def _end(self, turn, *, failed):
        self.endpoint.end(turn, self.now)
        began, _ = self._asked.pop(turn)
        self.failed += failed
        if not turn.backlog:
            self.scheduled_ms.append(self.now - began)

    def _other_call(self):
        work_s = self.server.machine.work_s(self.random.randint(*self.server.machine.tokens))
        self.server.add(work_s, lambda: self._timeline.add(self.now + 2, self._other_call))


def led_drain(rig, scenario, seconds):
    """Gives the provider. Each message between the worker and the provider takes 1 ms."""
    provider, chance, timeline, calling = Provider(scenario, 0), random.Random(0), Timeline(), set()
    rows = scenario.rows(seconds)
    rig.scheduler.create_many({"userMessage": str(chance.randint(*scenario.input_tokens))} for _ in range(rows))

    def arrive(flight):
        decision = provider.call(rig.now / 1000, int(flight.turn.message))
        timeline.add(rig.now + round(decision.latency_s * 1000) + 1, report, flight, decision)

    def report(flight, decision):
        calling.remove(flight)
        if decision.status == 200:
            flight.called(Usage(int(flight.turn.message), OUTPUT_TOKENS), quotas=_quotas(decision))
            flight.reply()
        else:
            wait_ms = decision.retry_after_s and decision.retry_after_s * 1000
            busy = Failure("transport", "Busy.", hold="busy", retry_after_ms=wait_ms)
            flight.called(busy=busy, status=decision.status, quotas=_quotas(decision))

    end = rig.now + 3000 * seconds
    while provider.accepted < rows and rig.now < end:
        timeline.play_until(rig.now)
        rig.tick()
        for flight in [flight for flight in rig.pool.flights if flight not in calling]:
            if flight.may_call(tokens=int(flight.turn.message) + _OVERESTIMATE):
                calling.add(flight)
                timeline.add(rig.now + 1, arrive, flight)
        if not rig.pool.events:
            rig.clock.now = max(rig.now + 1, min(rig.leader.wake_at, timeline.next_at(end)))
    assert provider.accepted == rows, "every row is answered"
    return provider
