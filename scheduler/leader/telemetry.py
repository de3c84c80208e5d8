"""Tell the log and the metrics what a tick has committed, and fill in what a scrape reads from the store."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ...common.records import CATEGORIES, OUTCOMES
from ...metrics.snapshot import NAMED_TASKS, LimiterReading, NamedTask, Reading
from ...store import accounts, approvals, outbox, overview, views
from ..lifecycle.waits import describe, holds_in_force
from ..log import Entry, Log
from ..pacing import status
from ..schedules.times import local_day
from ..state import State
from .unit_of_work import UnitOfWork

if TYPE_CHECKING:
    from ...metrics.series import Metrics

PoolUsage = Callable[[], tuple[int, int, float]]


def new_metrics(state: State, pool_usage: PoolUsage = lambda: (0, 0, 0.0)) -> "Metrics":
    from ...metrics.series import Metrics

    return Metrics(
        agents=state.settings.agents,
        outcomes=[outcome for outcome in OUTCOMES if outcome != "running"],
        categories=CATEGORIES,
        snapshot=lambda: _reading(state, pool_usage),
    )


def _reading(state: State, pool_usage: PoolUsage) -> Reading:
    store, settings, now = state.store, state.settings, state.clock()
    backlog, oldest_slot = overview.backlog(store, now)
    pending, failed, oldest_report = outbox.totals(store)
    asked, oldest_approval = approvals.totals(store, now)
    workers, memory, cpu = pool_usage()
    return Reading(
        tasks={str(status): count for status, count in views.counts(store).items()},
        backlog=backlog,
        oldest_due_seconds=max(now - (oldest_slot or now), 0) / 1000,
        workers=workers,
        worker_memory_bytes=memory,
        worker_cpu_seconds=cpu,
        holds=sorted({(hold.agent or "pool", hold.reason) for hold in holds_in_force(state)}),
        outbox_pending=pending,
        outbox_failed=failed,
        outbox_oldest_seconds=max(now - (oldest_report or now), 0) / 1000,
        approvals=asked,
        approvals_oldest_seconds=max(now - (oldest_approval or now), 0) / 1000,
        spend_today_usd=accounts.on_day(store, local_day(now)[0])[0],
        budget_usd=settings.budget.daily_usd,
        tick_interval_seconds=settings.tasks.scheduler_tick_ms / 1000,
        limiters=_limiters(state),
        named=[NamedTask(*row) for row in overview.named_recurring(store, NAMED_TASKS)],
    )


def _limiters(state: State) -> dict[str, LimiterReading]:
    """One for each model agent, at work or not."""
    limiters = {name: LimiterReading() for name, agent in state.settings.agents.items() if agent.kind().paced}
    for each in status.current(state.directory):
        limiters |= dict.fromkeys(each.agents, LimiterReading(each.calls_per_second, each.in_flight, each.limit))
    return limiters


def count(metrics: "Metrics", work: UnitOfWork, took_s: float) -> None:
    metrics.ticked(took_s)
    for _ in work.events.errors:
        metrics.tick_failed()
    for active in work.events.started:
        if active.row.schedule_json and not active.row.begun and not active.row.manual:
            metrics.started((work.now - active.row.slot) / 1000 + took_s)
    for ended in work.events.ended:
        failure = ended.failure if ended.outcome != "interrupted" else None
        seconds = None if ended.took_ms is None else ended.took_ms / 1000
        metrics.ran(ended.row.agent, ended.outcome, failure.category if failure else None, seconds, ended.count)
    for agent, usage in work.events.used:
        metrics.used(agent, usage.input_tokens, usage.output_tokens, usage.cost_usd)
    for died in work.events.deaths:
        if died.reason != "stopped":
            metrics.worker_lost(died.reason)


def narrate(log: Log, work: UnitOfWork) -> None:
    for error in work.events.errors:
        log.write("error", "task_set_aside", error=error)
    if log.verbose:
        log.write_all(list(_entries(work)))


def _entries(work: UnitOfWork) -> Iterator[Entry]:
    with_text = work.settings.log.messages
    for died in work.events.deaths:
        if died.reason != "stopped":
            yield "warning", "worker_lost", {"worker": died.worker, "reason": died.reason, "cause": died.message}
    for ended in work.events.ended:
        active, failure = ended.active, ended.failure
        fields = {
            "task": ended.row.id,
            "session": active and active.session_id,
            "run": active and active.run.id,
            "ms": ended.took_ms,
            "count": None if active else ended.count,
        }
        if failure:
            # An error often quotes the message, or what a program printed.
            fields |= {"category": failure.category, "error": failure.message if with_text else None}
        yield "warning" if failure else "info", f"run_{ended.outcome}", fields
    for hold in work.events.holds_placed:
        cause = describe(hold) if with_text or hold.reason not in ("failing", "rate_limit", "busy") else None
        yield "warning", "hold_placed", {"agent": hold.agent or None, "reason": hold.reason, "cause": cause}
    for hold in work.events.holds_lifted:
        yield "info", "hold_lifted", {"agent": hold.agent or None, "reason": hold.reason}
    for active in work.events.started:
        fields = {
            "task": active.row.id,
            "session": active.session_id,
            "run": active.run.id,
            "agent": active.row.agent,
            "attempt": active.run.attempt,
            "worker": active.run.worker_pid,
            "message": active.row.message if with_text else None,
        }
        yield "info", "run_started", fields
