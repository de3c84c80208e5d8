"""The part of a tick that no caller asks for: recover from dead processes and clock steps, and end overdue waits."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from ...common.locks import SERVE, Liveness
from ...store import holds, inserts, queue, run_requests, runs, sessions, tasks
from ...store.holds import Hold
from ...store.queue import Owned, ReadyQueue
from ...workers.protocol import Failure
from ..lifecycle import notices, policies, transitions, waits
from ..schedules.times import format_duration
from ..writer import Writer
from . import settlement
from .events import ActiveSession
from .unit_of_work import UnitOfWork

_LOOK_AGAIN_MS = 1000
_DYING_MS = 20


def rescue_sessions(work: UnitOfWork, liveness: Callable[[str], Liveness], reap: Callable[[str], bool]) -> list[Owned]:
    """Take back the sessions of dead leaders. Gives those that still take up room under other leaders."""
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
        # A caller withdraws its own request. Those of `serve` have no caller, so their finished part goes here.
        if (dead := liveness(request) == "dead") or request == SERVE:
            more |= work.writer.withdraw(request, only_done=not dead)
    return more


def finish_dead_loads(work: UnitOfWork, liveness: Callable[[str], Liveness]) -> bool:
    """Insert the next part of a large load whose loader has died. True if more may be left."""
    loader = next((loader for loader in inserts.loaders(work.store) if liveness(loader) == "dead"), None)
    if part := loader and inserts.unstage(work.store, loader):
        work.writer.insert(*part, accepted=True)
    return bool(part)


def step_back(writer: Writer, by: int) -> None:
    """The clock went back `by` ms. Keep the remaining waits of retries and holds, and the order of ready tasks."""
    store, now = writer.store, writer.now
    writer.change(queue.retrying(store), lambda row: transitions.retry(row, max((row.due_at or 0) - by, 1)))
    writer.change(queue.ready_after(store, now), lambda row: replace(row, position=now))
    holds.step_back(store, by, now)


def leave_the_future(writer: Writer) -> None:
    """Repair times that lie in the future, in case the clock went back while no leader was running."""
    store, now = writer.store, writer.now
    # Backlog has no schedule, so it is due even if the time at which it was queued is still to come.
    for ready in queue.ready_queues(store):
        if ready.backlog:
            writer.touch(queue.joined_after(store, ready, now))
    # A task that last ran while the clock was far ahead would otherwise not fire until that date.
    for row in tasks.ran_after(store, now + policies.WRONG_CLOCK_MS, made_by=now):
        # One whose schedule cannot be read is set aside when it is due.
        with suppress(Exception):
            row = transitions.dequeue(replace(row, last_scheduled_at=None))
            writer.save(transitions.resume(row, now, policies.next_future_slot(row, now)))


REPORT_HOLD_AFTER_MS = 900_000
_AT_ONCE = 1000


def end_expired_waits(work: UnitOfWork) -> None:
    for row in tasks.past_deadline(work.store, work.now, _AT_ONCE):
        assert row.wait_kind
        waits.WAITS[row.wait_kind].at_deadline(work.writer, row)


def wake_for_next(work: UnitOfWork) -> None:
    if (deadline := tasks.next_deadline(work.store)) is not None:
        work.wake_by(deadline)


def review_holds(work: UnitOfWork, due: list[ReadyQueue]) -> bool:
    """Report holds that last, and fail the slots that have waited too long. True if there are more of those."""
    more = False
    for hold in work.holds.all.values():
        held = [ready for ready in due if waits.covers(hold, ready)]
        # A hold whose probe is due may be over, as after a night's sleep.
        if hold.until > work.now or hold.reason == "pool":
            _report(work, hold, held)
            if not hold.daily and hold.reason != "pool":
                more |= any([_expire(work, hold, ready) for ready in held])  # noqa: C419 (each queue has its turn)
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
    if now - max(hold.since, hold.excused_until) < longest:
        return False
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
