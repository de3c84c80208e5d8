"""One step of the leader: take in results, claim what is due, commit, and send. It never waits for a turn."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Protocol

from ...common.locks import Liveness
from ...store import holds
from ...store.database import Store
from ...store.queue import REQUESTED, Reach, ReadyQueue
from ...workers.pool.pool import Event
from ...workers.protocol import Down
from ..settings.blocks import Settings
from ..writer import Writer
from . import funding, maintenance, settlement
from .claims import Assigner, Capacity, Claim
from .events import ActiveSession, Ended
from .pacer import Pacer
from .unit_of_work import Memory, UnitOfWork

_MAINTENANCE_MS = 1000
_SOON_MS = 20
_SLEEP_MS = 60_000


class WorkerPool(Assigner, Protocol):
    problem: str | None

    def receive(self) -> list[Event]: ...
    def send(self, messages: Mapping[str, list[Down]]) -> None: ...
    def reap(self, worker: str) -> bool: ...


class Ticker:
    """`name` is this leader's in the store, and `liveness` tells how the process behind such a name is."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        pool: WorkerPool,
        name: str,
        liveness: Callable[[str], Liveness],
        tools: settlement.Tools,
    ) -> None:
        self.pacer = Pacer()
        self._memory = Memory()
        self._store = store
        self._pool = pool
        self._name = name
        self._liveness = liveness
        self._tools = tools
        self._inbox: list[Event] = []
        self._last_served: dict[str, int] = {}
        self._last_tick_at: int | None = None
        self._maintain_at = 0
        self._reviewed_at = 0
        self.configure(settings)
        self._reconfigured = False

    @property
    def active(self) -> dict[int, ActiveSession]:
        return self._memory.active

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._reconsider = self._reconfigured = True
        self.pacer.configure(settings)

    def tick(self, now: int, reach: Reach | None) -> UnitOfWork:
        """With no `reach` it starts nothing. If it raises, nothing was stored or sent, and no result is lost."""
        self._inbox += (events := self._pool.receive())
        self.pacer.receive(events, now)
        try:
            with self._store.transaction():
                work = self._decide(now, reach)
        except BaseException:
            self._maintain_at = self._reviewed_at = 0
            raise
        # Commit before sending: a turn that the store has not heard of could run twice after a crash.
        self._memory, self._inbox, self._last_tick_at = work.memory, [], now
        self._reconsider = self._reconfigured = False
        self.pacer.permit(work)
        self._pool.send(work.messages)
        return work

    def _decide(self, now: int, reach: Reach | None) -> UnitOfWork:
        """The phases of a tick. Each sees all that those before it have written."""
        liveness = cache(self._liveness)
        self._follow_clock(now, reach)
        work = UnitOfWork(self._store, self._settings, now, self._name, self._memory)

        # Receive. Tools come before the look for changes, so that a task that one of them cancels is seen as cancelled.
        funding.receive(work, self._inbox)
        self._weigh_holds(work)
        settlement.answer_calls(work, self._inbox, self._tools)
        settlement.follow_changes(work)

        with work.writer:  # Settle
            settlement.settle(work, self._inbox)
            elsewhere = maintenance.rescue_sessions(work, liveness, self._pool.reap)

        with work.writer:  # Maintain
            funding.fund(work)
            reach = reach if reach and self._maintain(work, reach, liveness) else None

        with work.writer:  # Claim
            capacity = Capacity(work, self._pool, self.pacer.endpoints, elsewhere)
            claim = reach and Claim(work, self._pool, reach, capacity, liveness, self._last_served)
            if claim:
                claim.start_turns()
            for active in work.between_turns:
                work.release(active)

        with work.writer:  # Review what has to wait
            if claim:
                self._review(work, claim.plan_next())
        work.events.ended += [
            Ended(row, passed.outcome, failure, count=passed.count) for row, passed, failure in work.writer.unrun
        ]
        return work

    def _follow_clock(self, now: int, reach: Reach | None) -> None:
        if self._reconsider:
            holds.reconsider(self._store, now)
        if self._reconfigured:
            holds.reconsider_long_waits(self._store, now)
        if reach and (self._last_tick_at is None or now < self._last_tick_at):
            self._maintain_at = 0
            with Writer(self._store, now) as writer:
                if self._last_tick_at:
                    maintenance.step_back(writer, self._last_tick_at - now)
            with writer:
                maintenance.leave_the_future(writer)

    def _weigh_holds(self, work: UnitOfWork) -> None:
        if work.holds.all:
            # A probe that was in flight while the machine slept has not been watching its agent.
            awake = work.now - (self._last_tick_at or work.now) <= self._settings.tasks.scheduler_tick_ms + _SLEEP_MS
            work.holds.lift_ended({active.row.agent for active in self.active.values() if active.probe and awake})
            work.holds.pass_over_others_limits()
        for agent, pause in self.pacer.pauses:
            work.holds.pause(agent, pause)

    def _maintain(self, work: UnitOfWork, reach: Reach, liveness: Callable[[str], Liveness]) -> bool:
        """False if nothing may start yet, because the run requests of dead callers are still being removed."""
        now = work.now
        work.holds.follow_pool(self._pool.problem)
        maintenance.end_expired_waits(work)
        if now < self._maintain_at:
            return True
        stale = maintenance.forget_dead_requests(work, liveness)
        more = maintenance.finish_dead_loads(work, liveness) or stale
        self._maintain_at = now if stale else now + (_SOON_MS if more else _MAINTENANCE_MS)
        if more:
            work.wake_by(now + _SOON_MS)
        return not (stale and reach == REQUESTED)

    def _review(self, work: UnitOfWork, due: list[ReadyQueue]) -> None:
        now = work.now
        maintenance.wake_for_next(work)
        if any(ready.capped for ready in due):
            work.holds.follow_turn_cap()
        if not work.holds.all:
            return
        for hold in work.holds.all.values():
            for at in (hold.until, max(hold.since, hold.excused_until) + self._settings.tasks.hold_ms):
                if at > now:
                    work.wake_by(at)
        # It reads the waiting tasks, so the ticks of a busy leader pass over it.
        if work.holds.changed or not 0 <= now - self._reviewed_at < _MAINTENANCE_MS:
            more = maintenance.review_holds(work, due)
            self._reviewed_at = 0 if more else now
            if more:
                work.wake_by(now + _SOON_MS)
        else:
            work.wake_by(self._reviewed_at + _MAINTENANCE_MS)
