"""The scheduler at a glance. It costs the same however many tasks there are."""

from pathlib import Path

from ...common import locks
from ...common.records import Record, Schedule, Status
from ...common.text import one_line
from ...store import outbox, overview, tasks, views
from ..lifecycle import waits
from ..lifecycle.deadlines import Batched, batched
from ..pacing.status import LimiterStatus, current
from ..requests import lookup
from ..service import Scheduler
from ..state import State
from . import obstacles
from .usage import DaySpend, UsageReport, report, spend_by_day

NEXT_SLOTS = 5
_WAITS_SHOWN = 10


class LeaderStatus(Record):
    """The current leader: `serve`, or else a command that runs only its own tasks."""

    pid: int | None
    serve: bool
    url: str | None


class HoldStatus(Record):
    agent: str | None
    reason: str
    message: str
    since: int


class WaitStatus(Record):
    tasks: int
    message: str


class Slot(Record):
    at: int | None
    id: str
    label: str
    schedule: Schedule | None


class Overview(Record):
    """`warning` says why no task will fire by itself, if none will. `stalled` names each suspended leader."""

    state_dir: str
    leader: LeaderStatus | None
    warning: str | None
    busy_workers: int
    max_workers: int
    tasks: dict[Status, int]
    backlog: int
    oldest_due_at: int | None
    holds: list[HoldStatus]
    waits: list[WaitStatus]
    batches: list[Batched]
    limiters: list[LimiterStatus]
    stalled: list[str]
    pending_reports: int
    failed_reports: int
    next_slots: list[Slot]
    today: DaySpend
    budget_usd: float


def leading(directory: Path) -> LeaderStatus | None:
    if serve := locks.holder(directory, locks.SERVE):
        return LeaderStatus(serve.pid, True, serve.published or None)
    return next((LeaderStatus(command.pid, False, None) for command in locks.leaders(directory)), None)


def _waits(state: State) -> list[WaitStatus]:
    groups = tasks.waiting_for(state.store, waits.ENDED_BY_OWNER, _WAITS_SHOWN)
    blockers = ((count, waits.blocker(tasks.get(state.store, seq), ())) for seq, count in groups)
    return [WaitStatus(count, why.sentence) for count, why in blockers if why]


def look(scheduler: Scheduler) -> Overview:
    state, store, now = scheduler.state, scheduler.state.store, scheduler.now()
    found = list(obstacles.find(state))
    backlog, oldest = overview.backlog(store, now)
    pending_reports, failed_reports, _ = outbox.totals(store)
    coming = lookup.upcoming(store, now, views.NEWEST, NEXT_SLOTS)
    return Overview(
        state_dir=str(state.directory),
        leader=leading(state.directory),
        warning=next((each.text for each in found if each.kind == "leader"), None),
        busy_workers=overview.busy_workers(store),
        max_workers=state.settings.workers.most,
        tasks=views.counts(store),
        backlog=backlog,
        oldest_due_at=oldest,
        holds=[
            HoldStatus(hold.agent or None, hold.reason, each.text, hold.since) for each in found if (hold := each.hold)
        ],
        waits=_waits(state),
        batches=batched(store),
        limiters=current(state.directory),
        stalled=[each.text for each in found if each.kind == "stalled"],
        pending_reports=pending_reports,
        failed_reports=failed_reports,
        next_slots=[Slot(t.scheduled_for, t.id, one_line(t.name or t.user_message, 60), t.schedule) for t in coming],
        today=spend_by_day(state, 1)[0],
        budget_usd=state.settings.budget.daily_usd,
    )


def spending(scheduler: Scheduler, days: int) -> UsageReport:
    return report(scheduler.state, days)
