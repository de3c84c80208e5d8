"""A group as a whole: its channel, whether it has ended, its totals, and the rows that it was made from."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct
from peewee import fn

from ..common.records import STATUSES, Status
from . import parts
from .database import Store, as_json
from .models import GroupCounts, Groups, Staged, Tasks, each_of
from .runs import read_warnings

SIZE_WITH_ROW = f"{parts.TASK_SIZE} + coalesce((SELECT octet_length(cells) FROM inputs WHERE task = tasks.seq), 0)"

_ONE_SHOT = "schedule IS NULL AND chain_root IS NULL"
"""A task that has a schedule, or follows one in a chain, is left out of its group's report."""


class Totals(Struct):
    """`cost_usd` is None if none of the tasks has a known cost. It leaves out `unpriced_tokens`."""

    counts: dict[Status, int]
    cost_usd: float | None
    unpriced_tokens: int


class Member(Struct):
    """`cells_json` is None for a task that was not made from a row."""

    seq: int
    key: str
    message: str
    options_json: str
    cells_json: str | None
    cost_usd: float | None


def channel(store: Store, keyspace: str) -> str | None:
    notify: str | None = store.value("SELECT notify FROM groups WHERE keyspace = ?", [keyspace])
    return notify


def set_channel(store: Store, keyspace: str, notify: str | None) -> None:
    store.all(Groups.insert(keyspace=keyspace).on_conflict_ignore())
    store.all(Groups.update(notify=notify).where(Groups.keyspace == keyspace))
    set_live_task(store, keyspace, find_live_task(store, keyspace, None) if notify else None)


def with_channels(store: Store, keyspaces: Sequence[str]) -> list[tuple[str, str, int | None]]:
    """Those that have a channel, each with that and its `live_task`."""
    return store.all(
        """SELECT keyspace, notify, live_task FROM groups
        WHERE keyspace IN (SELECT value FROM json_each(?)) AND notify IS NOT NULL""",
        [as_json(keyspaces)],
    )


def set_live_task(store: Store, keyspace: str, seq: int | None) -> None:
    store.all("UPDATE groups SET live_task = ? WHERE keyspace = ?", [seq, keyspace])


def find_live_task(store: Store, keyspace: str, last_found: int | None) -> int | None:
    """A task with no schedule that has not ended. Going back from the last one found spares reading the whole group."""
    for status in ("pending", "paused") if last_found else ():
        if seq := store.value(
            f"""SELECT seq FROM tasks INDEXED BY tasks_status
            WHERE status = ? AND seq <= ? AND keyspace = ? AND {_ONE_SHOT} ORDER BY seq DESC LIMIT 1""",
            [status, last_found, keyspace],
        ):
            return int(seq)
    newest: int | None = store.value(
        f"SELECT max(+seq) FROM tasks WHERE keyspace = ? AND completed_at IS NULL AND {_ONE_SHOT}", [keyspace]
    )
    return newest


def forget_empty(store: Store, keyspaces: Collection[str | None]) -> None:
    """A group's cap and channel go with its last task, and do not bind a later group of the same name."""
    empty = [~fn.EXISTS(each.select(each.seq).where(each.keyspace == Groups.keyspace)) for each in (Tasks, Staged)]
    store.all(Groups.delete().where(Groups.keyspace.in_(each_of(keyspaces)), *empty))
    store.all(GroupCounts.delete().where(GroupCounts.keyspace.in_(each_of(keyspaces)), GroupCounts.n == 0))


def counts(store: Store, keyspace: str) -> dict[Status, int]:
    """From running totals, so it costs the same for a group of any size. A running task counts as pending."""
    found = dict(store.all("SELECT status, n FROM group_counts WHERE keyspace = ? AND n", [keyspace]))
    return {status: found[status] for status in STATUSES if status in found}


def totals(store: Store, keyspace: str, *, with_scheduled: bool) -> Totals:
    members = "t.keyspace = ?" if with_scheduled else f"t.keyspace = ? AND {_ONE_SHOT}"
    counts = dict(store.all(f"SELECT status, count(*) FROM tasks t WHERE {members} GROUP BY +status", [keyspace]))
    ((cost, tokens, unpriced),) = store.all(
        f"""SELECT total(cost_usd), total(input_tokens + output_tokens), total(unpriced_tokens)
        FROM tasks t CROSS JOIN spend ON task = t.seq WHERE {members}""",
        [keyspace],
    )
    return Totals(counts, cost if cost or tokens > unpriced else None, int(unpriced))


def first_failure(store: Store, keyspace: str) -> tuple[str, str | None, str | None] | None:
    """The key, category and error of the first task with no schedule that is failed or blocked."""
    rows = store.all(
        f"""SELECT key, last_error_category, last_error FROM tasks
        WHERE keyspace = ? AND +status IN ('failed', 'blocked') AND {_ONE_SHOT} ORDER BY +seq LIMIT 1""",
        [keyspace],
    )
    return rows[0] if rows else None


def first_of_each_agent(store: Store, keyspace: str) -> dict[str, int]:
    """Among the tasks that may still run."""
    return dict(
        store.all(
            """SELECT agent, min(+seq) FROM tasks WHERE keyspace = ? AND +status NOT IN ('completed', 'cancelled')
            GROUP BY agent""",
            [keyspace],
        )
    )


def in_parts(store: Store, seqs: Sequence[int]) -> Iterator[Sequence[int]]:
    """Tasks with their rows, as many at a time as are safe to hold in memory."""
    return parts.by_size(store, "tasks", SIZE_WITH_ROW, seqs)


def inputs(store: Store, seqs: Sequence[int]) -> Iterator[Member]:
    for part in in_parts(store, seqs):
        for row in store.all(
            """SELECT t.seq, t.key, t.message, t.options, cells,
                (SELECT sum(cost_usd) FROM spend WHERE task = t.seq AND (cost_usd OR NOT unpriced_tokens))
            FROM json_each(?) j CROSS JOIN tasks t ON t.seq = j.value LEFT JOIN inputs ON task = t.seq""",
            [as_json(part)],
        ):
            yield Member(*row)


class GroupRuns(Struct):
    """`warned` counts the tasks whose latest run has warnings. `key` and `warnings` are those of the first."""

    nominal_usd: float
    warned: int
    key: str | None = None
    warnings: list[str] = []


def group_runs(store: Store, keyspace: str) -> GroupRuns:
    """Of the group's tasks that have no schedule."""
    warns = "r.warnings != '[]' AND r.seq = (SELECT max(seq) FROM runs WHERE task = t.seq)"
    ((nominal_usd, warned, first),) = store.all(
        f"""SELECT total(r.nominal_usd), count(*) FILTER (WHERE {warns}), min(r.seq) FILTER (WHERE {warns})
        FROM tasks t CROSS JOIN runs r ON r.task = t.seq WHERE t.keyspace = ?
            AND t.schedule IS NULL AND t.chain_root IS NULL""",
        [keyspace],
    )
    if not warned:
        return GroupRuns(nominal_usd, 0)
    query = "SELECT t.key, r.warnings FROM runs r JOIN tasks t ON t.seq = r.task WHERE r.seq = ?"
    ((key, warnings),) = store.all(query, [first])
    return GroupRuns(nominal_usd, warned, key, read_warnings(warnings))
