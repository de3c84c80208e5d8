"""Figures about the whole store, for `status`, the pages, the metrics and `doctor`."""

from typing import Any

from peewee import SQL, fn

from ..common.records import Outcome
from . import queue
from .database import Store
from .groups import DENIED
from .models import Runs, Tasks
from .rows import CASE, TRIAL
from .runs import read_warnings
from .tasks import RECURRING_TASKS, RECURS

MOST_COUNTED = 10_000
_WAITS_READ = 1000

_UPCOMING = "tasks INDEXED BY tasks_upcoming WHERE position IS NOT NULL AND schedule IS NOT NULL"
_DUE = "coalesce(due_at, 0)"
FAILING = f"SELECT seq FROM {RECURRING_TASKS} AND +status IN ('pending', 'paused') AND last_error NOT NULL"
"""Recurring tasks that have not ended, and whose last run had an error."""
# A literal, since SQLite uses a partial index only where it can see the value.
_OPEN = Runs.outcome == SQL("'running'")


def upcoming(store: Store, after: int, until: int, limit: int) -> list[int]:
    """Scheduled tasks that come due in (after, until], soonest first."""
    query = f"SELECT seq FROM {_UPCOMING} AND {_DUE} > ? AND {_DUE} <= ? ORDER BY {_DUE} LIMIT ?"
    return store.column(query, [after, until, limit])


def count_upcoming(store: Store, until: int) -> int:
    query = f"SELECT count(*) FROM (SELECT 1 FROM {_UPCOMING} AND {_DUE} <= ? LIMIT {MOST_COUNTED})"
    return int(store.value(query, [until]))


def has_work(store: Store, agent: str) -> bool:
    """Whether one of the agent's tasks is next in its session, now or for later, or is running, or waits."""
    query = """SELECT EXISTS (SELECT 1 FROM sessions WHERE agent = ?1 AND ready_at IS NOT NULL) OR EXISTS (
        SELECT 1 FROM runs r CROSS JOIN tasks t ON t.seq = r.task WHERE r.outcome = 'running' AND t.agent = ?1)
        OR ?1 IN (SELECT agent FROM tasks INDEXED BY tasks_waits WHERE wait_kind IS NOT NULL LIMIT ?2)"""
    return bool(store.value(query, [agent, _WAITS_READ]))


def longest_unanswered(store: Store, agent: str) -> int | None:
    """The start of the agent's oldest open run that no model has answered yet."""
    query = """SELECT min(r.started_at) FROM runs r CROSS JOIN tasks t ON t.seq = r.task
        WHERE r.outcome = 'running' AND t.agent = ? AND r.input_tokens IS NULL"""
    since: int | None = store.value(query, [agent])
    return since


def outcomes(store: Store, task: int, limit: int) -> list[tuple[str, Outcome, int]]:
    """The id, outcome and start of a task's latest runs, oldest first."""
    query = "SELECT id, outcome, started_at FROM runs WHERE task = ? ORDER BY seq DESC LIMIT ?"
    return store.all(query, [task, limit])[::-1]


def start_of_result(store: Store, task: int, chars: int) -> str | None:
    start: str | None = store.value("SELECT substr(result, 1, ?) FROM tasks WHERE seq = ?", [chars, task])
    return start


def start_of_input(store: Store, task: int, chars: int) -> str | None:
    """The start of the row or item that a task was made from. A row is shown as its values, without column names."""
    query = """SELECT substr(iif(json_type(cells) = 'object',
        (SELECT group_concat(value, ' · ') FROM json_each(cells) WHERE value != ''), cells ->> '$'), 1, ?)
        FROM inputs WHERE task = ? AND json_valid(cells)"""
    start: str | None = store.value(query, [chars, task])
    return start


def latest_warnings(store: Store, task: int) -> list[str]:
    stored = store.value("SELECT warnings FROM runs WHERE task = ? ORDER BY seq DESC LIMIT 1", [task])
    return read_warnings(stored) if stored else []


def count_failing(store: Store, group_id: str | None) -> int:
    query = f"SELECT count(*) FROM ({FAILING} AND (?1 IS NULL OR +group_id = ?1))"
    return int(store.value(query, [group_id]))


def groups_at_cap(store: Store, limit: int) -> list[int]:
    """One waiting task of each group that has spent its cap."""
    query = """SELECT (SELECT seq FROM tasks WHERE wait_kind = 'budget' AND wait_key = g.group_id) AS task
        FROM groups g WHERE max_total_usd NOT NULL AND task NOT NULL LIMIT ?"""
    return store.column(query, [limit])


def with_holidays(store: Store) -> list[int]:
    """Pending recurring tasks that have --except-holidays."""
    return store.column(
        f"""SELECT seq FROM {RECURRING_TASKS} AND +status = 'pending'
        AND iif(json_valid(options), options ->> '$.exceptHolidays', NULL) NOT NULL"""
    )


def attempts(store: Store, task: int, run_id: str, limit: int) -> list[int]:
    """A run and the other attempts at its slot, oldest first. If there are over `limit`, the nearest are kept."""
    query = """SELECT r.seq FROM runs given CROSS JOIN runs r ON r.task = given.task
        WHERE given.task = ? AND given.id = ?
        AND (r.seq = given.seq OR r.slot = given.slot AND r.attempt > 0 AND given.attempt > 0)
        ORDER BY abs(r.seq - given.seq) LIMIT ?"""
    return sorted(store.column(query, [task, run_id, limit]))


def was_denied(store: Store, task: int) -> bool:
    return bool(store.all(f"SELECT 1 FROM tasks t WHERE {DENIED} AND t.seq = ?", [task]))


def denied_since(store: Store, since: int) -> int:
    return int(store.value(f"SELECT count(*) FROM tasks t WHERE {DENIED} AND t.completed_at >= ?", [since]))


def backlog(store: Store, now: int) -> tuple[int, int | None]:
    """The number of due tasks that wait, and the oldest slot at the front of a queue.

    Scheduled tasks are counted only up to 10,000, and the cases of trials not at all.
    """
    waiting: int = store.value(
        f"""SELECT sum(n)
            - (SELECT coalesce(sum(n), 0) FROM group_counts WHERE group_id GLOB '{TRIAL}*' AND status = 'pending')
            - (SELECT count(*) FROM tasks WHERE wait_kind IN ('task', 'approval', 'batch') AND schedule IS NULL)
            - (SELECT count(*) FROM runs r CROSS JOIN tasks t ON t.seq = r.task
                WHERE r.outcome = 'running' AND t.status = 'pending' AND t.schedule IS NULL AND t.item_of IS NOT {CASE})
        FROM counts WHERE status = 'pending' AND kind != 'scheduled'"""
    )
    slots = []
    for ready in queue.ready_queues(store):
        front = f"""FROM sessions s CROSS JOIN tasks t ON t.session = s.seq
            WHERE {queue.IN_QUEUE} AND s.ready_at <= ?8 AND t.position <= ?8 AND t.item_of IS NOT {CASE}"""
        parameters = [*ready.key, now]
        slots += store.column(
            f"SELECT max(t.slot, coalesce(t.due_at, 0)) {front} ORDER BY s.ready_at LIMIT 1", parameters
        )
        if not ready.backlog:
            waiting += store.value(
                f"SELECT count(schedule) FROM (SELECT t.schedule {front} LIMIT {MOST_COUNTED})", parameters
            )
    return waiting, min(slots, default=None)


def busy_workers(store: Store) -> int:
    return int(store.value("SELECT count(DISTINCT worker) FROM runs WHERE outcome = 'running'"))


def named_recurring(store: Store, limit: int) -> list[tuple[str, int | None, int | None]]:
    """The name, last success and next slot of each named recurring task. If tasks share a name, the newest is used."""
    rows = store.all(
        f"""SELECT name, last_success_at,
            iif(status = 'pending', max(coalesce(due_at, 0), scheduled_for), NULL), max(seq)
        FROM {RECURRING_TASKS} AND name IS NOT NULL GROUP BY name LIMIT ?""",
        [limit],
    )
    return [row[:3] for row in rows]


def damage(store: Store) -> list[str]:
    return [line for line in store.column("PRAGMA integrity_check(3)") if line != "ok"]


def needs(store: Store, since: int) -> list[tuple[str, str | None, str | None, str | None]]:
    """Each agent, fallback, directory and channel that a task needs. Blocked tasks count, since they may be resumed."""
    options = [fn.json_extract(Tasks.options, f"$.{name}") for name in ("fallback", "workdir", "notify")]
    query = Tasks.select(Tasks.agent, *options).where(_in_use(since), fn.json_valid(Tasks.options))
    return store.all(query.distinct())


def needs_sandbox(store: Store, since: int) -> bool:
    granted = fn.json_extract(Tasks.options, "$.allow", "$.ask").contains('"sandbox"')
    query = Tasks.select(Tasks.seq).where(_in_use(since), fn.json_valid(Tasks.options), granted)
    return bool(store.all(query.limit(1)))


def overdue(store: Store, due_by: int) -> list[int]:
    """Scheduled tasks that were due by then, and are not running."""
    waiting = Tasks.seq.not_in(Runs.select(Runs.task).where(_OPEN))
    late = fn.max(Tasks.slot, fn.coalesce(Tasks.due_at, 0)) <= due_by
    return _newest(store, Tasks.status == "pending", Tasks.schedule.is_null(False), late, waiting)


def blocked(store: Store, one_shots_since: int) -> list[int]:
    return _newest(store, _blocked(one_shots_since), Tasks.item_of.is_null())


def failing(store: Store) -> list[int]:
    """Pending recurring tasks whose last run had an error."""
    return _newest(store, Tasks.status == "pending", SQL(RECURS), Tasks.last_error.is_null(False))


def _blocked(one_shots_since: int) -> Any:
    return (Tasks.status == "blocked") & (Tasks.anchor.is_null(False) | (Tasks.completed_at >= one_shots_since))


def _in_use(blocked_since: int) -> Any:
    return (Tasks.status == "pending") | _blocked(blocked_since)


def _newest(store: Store, *conditions: Any) -> list[int]:
    return store.column(Tasks.select(Tasks.seq).where(*conditions).order_by(Tasks.seq.desc()))
