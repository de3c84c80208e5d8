"""Tasks and runs as users see them. Nothing here writes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from ..common.records import STATUSES, Options, Outcome, Run, Status, Task
from . import database
from .database import Store, as_json, each_of
from .groups import sql_group_name, sql_is_named_group
from .models import Tasks
from .rows import decode_options, decode_schedule
from .runs import read_warnings

NEWEST = 2**62

_FROM = """tasks t CROSS JOIN sessions s ON s.seq = t.session
    LEFT JOIN runs r ON r.session = t.session AND r.outcome = 'running' AND +r.task = t.seq"""
_STATUS = "iif(t.status = 'pending' AND r.seq IS NOT NULL, 'running', t.status)"
_SKIPPED = "t.status = 'completed' AND t.result IS NULL"
_IN_GROUP = sql_is_named_group("t.group_id")
_EACH = "(SELECT coalesce(name, id) FROM tasks WHERE seq = t.item_of AND t.group_id NOT NULL)"
_FIELDS = {
    "id": "t.id",
    "name": "t.name",
    "session_id": "iif(s.created_at IS NULL, NULL, s.id)",
    "user_message": "t.message",
    "agent": "t.agent",
    "status": _STATUS,
    "schedule": "t.schedule",
    "scheduled_for": "iif(t.manual, t.scheduled_for, coalesce(t.due_at, t.scheduled_for))",
    "recurring": "coalesce(t.anchor, t.chain_root) IS NOT NULL",
    "attempts": "coalesce(r.attempt, t.attempts)",
    "result": "t.result",
    "last_error": "t.last_error",
    "last_error_category": "t.last_error_category",
    "origin": "t.origin",
    "trigger_source": "t.trigger_source",
    "created_at": "t.created_at",
    "updated_at": "max(t.updated_at, coalesce(r.started_at, 0))",
    "started_at": "coalesce(r.started_at, t.started_at)",
    "completed_at": "t.completed_at",
    "last_scheduled_at": "t.last_scheduled_at",
    "last_success_at": "t.last_success_at",
    "group": f"iif({_IN_GROUP}, {sql_group_name('t.group_id')}, {_EACH})",
    "key": "t.key",
}
_RUN = """r.id, t.id, s.id, r.slot, r.attempt, r.outcome, r.count, r.worker_pid, r.started_at, r.finished_at, r.reply,
    r.error, r.error_category, r.input_tokens, r.output_tokens, r.cost_usd,
    coalesce(r.agent, iif(r.attempt = 0, NULL, iif(r.revision = t.revision, t.agent, (
        SELECT agent FROM revisions WHERE task = r.task AND revision = r.revision)))), r.model,
    r.nominal_usd, r.branch, r.diffstat, r.warnings"""
_RUN_SIZE = database.size_of("reply", "error")
_SOME = Tasks.select(Tasks.seq).limit(6)


class Result(Struct, rename="camel"):
    """A member that completed with no reply was `skipped`, and `last_error` says why."""

    key: str
    id: str
    status: Status | Literal["skipped"]
    result: str | None
    last_error: str | None


def in_parts(store: Store, seqs: Sequence[int]) -> Iterator[Sequence[int]]:
    """Split tasks into parts that are safe to hold in memory."""
    return database.by_size(store, "tasks", database.TASK_SIZE, seqs)


def tasks(store: Store, seqs: Sequence[int], *, with_result: bool = False) -> list[Task]:
    """`result` is None unless it is asked for, as it may be large and few views show it."""
    fields = ", ".join((_FIELDS if with_result else _FIELDS | {"result": "NULL"}).values())
    rows = store.all(
        f"SELECT t.options, {fields} FROM json_each(?) j CROSS JOIN {_FROM} WHERE t.seq = j.value", [as_json(seqs)]
    )
    return [_task(*row) for row in rows]


def _task(options_json: str, *values: Any) -> Task:
    fields = dict(zip(_FIELDS, values, strict=True))
    fields["recurring"] = bool(fields["recurring"])
    try:
        options = decode_options(options_json)
        fields["schedule"] = fields["schedule"] and decode_schedule(fields["schedule"])
    except msgspec.DecodeError:
        # The leader blocks such a row with the cause; it must not hide every other task from a list.
        options, fields["schedule"] = Options(), None
    return Task(**asdict(options), **fields)


def find(store: Store, ref: str, *, exact: bool) -> list[int]:
    """The task with this id. Failing that, and unless `exact`, a few tasks with this name or this prefix of an id."""
    found = store.column("SELECT seq FROM tasks WHERE id = ?", [ref])
    if found or exact or not ref:
        return found
    start = ref if ref.startswith("t-") else f"t-{ref}"
    return named(store, ref) or store.column(_SOME.where(Tasks.id > start, Tasks.id < f"{start}\U0010ffff"))


def named(store: Store, name: str, *, live: bool = False) -> list[int]:
    """Some of the tasks with this name, newest first."""
    some = _SOME.where(Tasks.completed_at.is_null()) if live else _SOME
    return store.column(some.where(Tasks.name == name).order_by(Tasks.seq.desc()))


def names(store: Store, task_ids: Iterable[str]) -> dict[str, str | None]:
    return dict(store.all(Tasks.select(Tasks.id, Tasks.name).where(Tasks.id.in_(each_of(task_ids)))))


def newest_runs(
    store: Store, task: int | None, limit: int, before: int = NEWEST, outcomes: Sequence[Outcome] = ()
) -> list[int]:
    wanted = "(SELECT item_of IS NULL FROM tasks WHERE seq = runs.task)" if task is None else "task = :task"
    if outcomes:
        wanted = f"outcome IN (SELECT value FROM json_each(:outcomes)) AND {wanted}"
    return store.column(
        f"SELECT seq FROM runs WHERE seq < :before AND {wanted} ORDER BY seq DESC LIMIT :limit",
        {"task": task, "before": before, "limit": limit, "outcomes": as_json(outcomes)},
    )


def runs(store: Store, seqs: Sequence[int]) -> Iterator[list[Run]]:
    """The runs, in parts that are safe to hold in memory."""
    for part in database.by_size(store, "runs", _RUN_SIZE, seqs):
        rows = store.all(
            f"""SELECT {_RUN} FROM json_each(?) j CROSS JOIN runs r ON r.seq = j.value
            CROSS JOIN tasks t ON t.seq = r.task CROSS JOIN sessions s ON s.seq = r.session""",
            [as_json(part)],
        )
        yield [_run(*values) for values in rows]


def run(store: Store, seq: int) -> Run | None:
    return next(iter(next(runs(store, [seq]))), None)


def _run(*values: Any) -> Run:
    fields: list[Any] = [*values[:-1], read_warnings(values[-1])]
    return Run(*fields)


def results(store: Store, seqs: Sequence[int]) -> Iterator[Result]:
    for part in in_parts(store, seqs):
        for row in store.all(
            f"""SELECT t.key, t.id, iif({_SKIPPED}, 'skipped', {_STATUS}), t.result,
                iif({_SKIPPED}, (SELECT error FROM runs WHERE task = t.seq ORDER BY seq DESC LIMIT 1), t.last_error)
            FROM json_each(?) j CROSS JOIN {_FROM} WHERE t.seq = j.value""",
            [as_json(part)],
        ):
            yield Result(*row)


def counts(store: Store) -> dict[Status, int]:
    """Tasks by status, read from running totals, so the cost does not depend on their number."""
    found = dict(
        store.all(
            """SELECT status, sum(n) FROM counts WHERE kind != 'item' GROUP BY status
            UNION ALL SELECT 'running', count(*) FROM runs r CROSS JOIN tasks t ON t.seq = r.task
            WHERE r.outcome = 'running' AND t.status = 'pending' AND t.item_of IS NULL"""
        )
    )
    found["pending"] -= found["running"]
    return {status: found[status] for status in STATUSES}
