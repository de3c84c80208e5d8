"""One step of the leader: take in results, recover from faults, claim what is due, commit, and send.

A tick never waits for a turn.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from ...common.locks import SERVE, Liveness
from ...store import queue, run_requests, runs, sessions, tasks
from ...store.database import Store
from ...store.queue import REQUESTED, Hold, Owned, Reach, ReadyQueue
from ...workers.pool.pool import Event
from ...workers.protocol import Failure
from ..groups import trials
from ..lifecycle import notices, policies, transitions, waits
from ..schedules.times import format_duration
from ..settings.blocks import Settings
from ..writer import Writer
from . import settlement
from .batches import Batcher
from .claims import Capacity, Claim
from .pacer import Pacer
from .unit_of_work import ActiveSession, Ended, Memory, UnitOfWork, WorkerPool

_MAINTENANCE_MS = 1000
_SOON_MS = 20
_SLEEP_MS = 60_000
_LOOK_AGAIN_MS = 1000
_DYING_MS = 20
REPORT_HOLD_AFTER_MS = 900_000
_AT_ONCE = 1000
# Half of the default number of turns in flight, so that the workers run one half while the leader stores the other.
_EVENTS_PER_TICK = 512


class Ticker:
    """`name` identifies this leader in the store. `liveness` tells whether the process with such a name is alive."""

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
        self.batcher = Batcher(pool, self.pacer)
        self._memory = Memory()
        self._store = store
        self._pool = pool
        self._name = name
        self._liveness = liveness
        self._tools = tools
        self._arrived: list[Event] = []
        self._inbox: list[Event] = []
        """The events that the next tick takes in. They stay here until it has committed."""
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
        """Run one tick.

        With no `reach` it starts nothing. If it raises, nothing was stored or sent, and no result is lost.
        """
        self._arrived += self._pool.receive()
        room = _EVENTS_PER_TICK - len(self._inbox)
        events, self._arrived = self._arrived[:room], self._arrived[room:]
        self._inbox += events
        self.pacer.receive(events, now)
        try:
            with self._store.transaction():
                work = self._decide(now, reach)
        except BaseException:
            self._maintain_at = self._reviewed_at = 0
            raise
        # Send only after the commit: a turn that is not in the store could run twice after a crash.
        self._memory, self._inbox, self._last_tick_at = work.memory, [], now
        self._reconsider = self._reconfigured = False
        if self._arrived:
            work.wake_by(now)
        self.pacer.permit(work)
        self._pool.send(work.messages)
        return work

    def _decide(self, now: int, reach: Reach | None) -> UnitOfWork:
        """The phases of a tick. Each sees all that those before it have written."""
        liveness = cache(self._liveness)
        self._follow_clock(now, reach)
        work = UnitOfWork(self._store, self._settings, now, self._name, self._memory)

        # Receive. Tools run before the check for changes, so that a task which a tool cancels is seen as cancelled.
        settlement.receive_calls(work, self._inbox)
        self._weigh_holds(work)
        settlement.answer_calls(work, self._inbox, self._tools)
        settlement.follow_changes(work)

        with work.writer:  # Settle
            settlement.settle(work, self._inbox)
            self.batcher.receive(work, self._inbox)
            elsewhere = rescue_sessions(work, liveness, self._pool.reap)

        with work.writer:  # Maintain
            settlement.fund(work)
            reach = reach if reach and self._maintain(work, reach, liveness) else None
            self.batcher.tend(work, reach, liveness)

        with work.writer:  # Claim
            capacity = Capacity(work, self._pool, self.pacer.endpoint, elsewhere)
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
            queue.reconsider_holds(self._store, now)
        if self._reconfigured:
            queue.reconsider_long_holds(self._store, now)
        if reach and (self._last_tick_at is None or now < self._last_tick_at):
            self._maintain_at = 0
            with Writer(self._store, now) as writer:
                if self._last_tick_at:
                    step_back(writer, self._last_tick_at - now)
            with writer:
                repair_future_times(writer)

    def _weigh_holds(self, work: UnitOfWork) -> None:
        if work.holds.all:
            # A probe that was in flight while the machine slept says nothing about its agent now.
            awake = work.now - (self._last_tick_at or work.now) <= self._settings.tasks.scheduler_tick_ms + _SLEEP_MS
            work.holds.lift_ended({active.row.agent for active in self.active.values() if active.probe and awake})
            work.holds.ignore_others_limits()
        for agent, pause in self.pacer.pauses:
            work.holds.pause(agent, pause)

    def _maintain(self, work: UnitOfWork, reach: Reach, liveness: Callable[[str], Liveness]) -> bool:
        """False if nothing may start yet, because the run requests of dead callers are still being removed."""
        now = work.now
        work.holds.follow_pool(self._pool.problem)
        for row in tasks.past_deadline(work.store, now, _AT_ONCE):
            assert row.wait_kind
            waits.WAITS[row.wait_kind].at_deadline(work.writer, row)
        if trials.wind_up_abandoned(work.writer, liveness):
            work.wake_by(now + _LOOK_AGAIN_MS)
        if now < self._maintain_at:
            return True
        stale = forget_dead_requests(work, liveness)
        more = finish_dead_loads(work, liveness) or stale
        self._maintain_at = now if stale else now + (_SOON_MS if more else _MAINTENANCE_MS)
        if more:
            work.wake_by(now + _SOON_MS)
        return not (stale and reach == REQUESTED)

    def _review(self, work: UnitOfWork, due: list[ReadyQueue]) -> None:
        now = work.now
        if (deadline := tasks.next_deadline(work.store)) is not None:
            work.wake_by(deadline)
        if any(ready.capped for ready in due):
            work.holds.follow_turn_cap()
        if not work.holds.all:
            return
        for hold in work.holds.all.values():
            overdue_at = max(hold.since, hold.excused_until) + self._settings.tasks.hold_ms
            for at in (hold.until, hold.since + waits.TAKEOVER_MS, overdue_at):
                if at > now:
                    work.wake_by(at)
        # The review reads the waiting tasks, so a busy leader does it at most once a second.
        if work.holds.changed or not 0 <= now - self._reviewed_at < _MAINTENANCE_MS:
            more = review_holds(work, due)
            self._reviewed_at = 0 if more else now
            if more:
                work.wake_by(now + _SOON_MS)
        else:
            work.wake_by(self._reviewed_at + _MAINTENANCE_MS)


def rescue_sessions(work: UnitOfWork, liveness: Callable[[str], Liveness], reap: Callable[[str], bool]) -> list[Owned]:
    """Take back the sessions of dead leaders. Returns the sessions that still take up room under other leaders."""
    elsewhere, reaped = [], cache(reap)
    for owned in queue.taken_by_others(work.store, work.leader):
        owner = liveness(owned.owner)
        if owner == "dead" and _rescue(work, owned, reaped):
            continue
        work.wake_by(work.now + (_DYING_MS if owner == "dead" else _LOOK_AGAIN_MS))
        # The turns of a leader that Ctrl-Z has stopped do not count against the limits on concurrency.
        if owner != "stopped":
            elsewhere.append(owned)
    return elsewhere


def _rescue(work: UnitOfWork, owned: Owned, reap: Callable[[str], bool]) -> bool:
    """Take back one session. False while the processes of its turn may still be alive."""
    run = runs.open_in(work.store, owned.session)
    if not run:
        work.writer.release(owned.session)
        return True
    if not reap(run.worker):
        return False
    stored = tasks.get(work.store, run.task)
    row = replace(stored, agent=run.agent)
    active = ActiveSession(sessions.id_of(work.store, owned.session), row, run, [])
    settlement.cut_off(work, active, "The scheduler that was running it ended.")
    return True


def forget_dead_requests(work: UnitOfWork, liveness: Callable[[str], Liveness]) -> bool:
    """Withdraw the run requests of callers that have died. True if more are left for the next tick."""
    more = False
    for request in run_requests.requests(work.store):
        # A live caller withdraws its own request. The request of `serve` has no caller, so its finished part is removed
        # here.
        if (dead := liveness(request) == "dead") or request == SERVE:
            more |= work.writer.withdraw(request, only_done=not dead)
    return more


def finish_dead_loads(work: UnitOfWork, liveness: Callable[[str], Liveness]) -> bool:
    """Insert the next part of a large load whose loader has died. True if more may be left."""
    loader = next((loader for loader in tasks.loaders(work.store) if liveness(loader) == "dead"), None)
    if part := loader and tasks.unstage(work.store, loader):
        work.writer.insert(*part, accepted=True)
    return bool(part)


def step_back(writer: Writer, by: int) -> None:
    """The clock went back `by` ms. Keep the remaining waits of retries and holds, and the order of ready tasks."""
    store, now = writer.store, writer.now
    writer.change(queue.retrying(store), lambda row: transitions.retry(row, max((row.due_at or 0) - by, 1)))
    writer.change(queue.ready_after(store, now), lambda row: replace(row, position=now))
    queue.shift_holds(store, by, now)


def repair_future_times(writer: Writer) -> None:
    """Repair times that lie in the future, in case the clock went back while no leader was running."""
    store, now = writer.store, writer.now
    # Backlog has no schedule, so it is due even if the time at which it was queued is still to come.
    for ready in queue.ready_queues(store):
        if ready.backlog:
            writer.touch(queue.joined_after(store, ready, now))
    # A task that last ran while the clock was far ahead would otherwise not fire until that date.
    for row in tasks.ran_after(store, now + policies.WRONG_CLOCK_MS, made_by=now):
        # A task whose schedule cannot be read is blocked when it comes due.
        with suppress(Exception):
            row = transitions.dequeue(replace(row, last_scheduled_at=None))
            writer.save(transitions.resume(row, now, policies.next_future_slot(row, now)))


def review_holds(work: UnitOfWork, due: list[ReadyQueue]) -> bool:
    """Report long holds, and fail the slots that have waited too long. True if more such slots are left."""
    more = False
    for hold in work.holds.all.values():
        held = [ready for ready in due if waits.covers(hold, ready)]
        # A hold whose probe is due may be over, as after a night's sleep.
        if hold.until > work.now or hold.reason == "pool":
            _report(work, hold, held)
            if hold.is_overdue(work.now, work.settings.tasks.hold_ms):
                # A queue fails only for its own agent's hold, never for a fallback's.
                more |= any([_expire(work, hold, ready) for ready in held if not ready.held])  # noqa: C419 (no early end)
    return more


def _report(work: UnitOfWork, hold: Hold, held: list[ReadyQueue]) -> None:
    usage_limit = hold.announced and work.settings.kind_of(hold.agent).coding
    if hold.daily:
        key = f"{hold.reason} {hold.scope} {work.today.day}" + f" {hold.agent}" * (hold.reason == "token_cap")
    elif max(work.now, hold.excused_until) - hold.since >= REPORT_HOLD_AFTER_MS or usage_limit:
        key = f"hold {hold.agent} {hold.since}"
    else:
        return
    channels = {channel for ready in held for channel in queue.channels_waiting(work.store, ready, work.now)}
    notices.about_hold(work.store, channels, key, waits.describe(hold), work.now)


def _expire(work: UnitOfWork, hold: Hold, ready: ReadyQueue) -> bool:
    longest, now = work.settings.tasks.hold_ms, work.now
    rows = queue.overdue(work.store, ready, since=now - longest, now=now, cause=hold.message, limit=_AT_ONCE)
    failure = Failure("transport", f"It waited {format_duration(longest)} for its agent. {hold.message}")
    for row in rows:
        try:
            verdict = policies.fail_unstarted(row, "failed", failure, now)
        except Exception as error:
            work.block(row, error)
        else:
            work.writer.conclude(row, verdict)
    if rows:
        # Tasks of other agents may have stood behind them.
        work.wake_by(now)
    return len(rows) == _AT_ONCE
