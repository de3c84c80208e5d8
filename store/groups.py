"""Groups: tasks that belong together, each with a key that is unique in its group.

A group's id says where its members come from. `group:NAME` has the tasks that were loaded under that name, and is also
how `after` names them. `items:TASK_ID` has the items of that --each task's current slot, keyed by position from 1.
If the task keeps keys, it has those of all slots instead: see `item_keys`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct, json
from peewee import fn

from ..common.records import ENDED, NO_REPLY, STATUSES, Category, Status
from . import database, runs
from .database import Store, as_json, each_of
from .models import Accounts, GroupCounts, Groups, Staged, Tasks
from .rows import Row
from .runs import read_warnings

_GROUP = "group:"


def named_group(group: str) -> str:
    return f"{_GROUP}{group}"


def is_named_group(group_id: str | None) -> bool:
    return group_id is not None and group_id.startswith(_GROUP)


def of_items(each: Row) -> str:
    """The id of the group of an --each task's items."""
    return f"items:{each.id}"


def group_name(group_id: str) -> str:
    return group_id.removeprefix(_GROUP)


def sql_is_named_group(column: str) -> str:
    return f"{column} GLOB '{_GROUP}*'"


def sql_group_name(column: str) -> str:
    return f"substr({column}, {len(_GROUP) + 1})"


SIZE_WITH_ROW = f"{database.TASK_SIZE} + coalesce((SELECT octet_length(cells) FROM inputs WHERE task = tasks.seq), 0)"

DENIED = """(t.status = 'cancelled' AND t.anchor IS NULL AND t.chain_root IS NULL
    AND (SELECT reason FROM runs WHERE task = t.seq ORDER BY seq DESC LIMIT 1) IS 'denied')"""
"""A condition on the task `t`: it is a one-shot that the owner denied."""
_NOT_RECURRING = "anchor IS NULL AND chain_root IS NULL"
_UNSCHEDULED = "schedule IS NULL AND chain_root IS NULL"
"""A task that has a schedule, or follows one in a chain, is left out of its group's report."""


class Totals(Struct):
    """`cost_usd` is None if no task has a known cost. `unpriced_tokens` are not part of that cost."""

    counts: dict[Status, int]
    cost_usd: float | None
    unpriced_tokens: int


class FailedMember(Struct):
    key: str
    id: str
    category: Category | None
    error: str | None


class Member(Struct):
    """`cells_json` is None for a task that was not made from a row."""

    seq: int
    key: str
    message: str
    options_json: str
    cells_json: str | None
    originals_json: str | None
    branch: str | None
    cost_usd: float | None


def channel(store: Store, group_id: str) -> str | None:
    notify: str | None = store.value("SELECT notify FROM groups WHERE group_id = ?", [group_id])
    return notify


def set_channel(store: Store, group_id: str, notify: str | None) -> None:
    store.all(Groups.insert(group_id=group_id).on_conflict_ignore())
    store.all(Groups.update(notify=notify).where(Groups.group_id == group_id))
    set_live_task(store, group_id, live_member(store, group_id, None, with_scheduled=False) if notify else None)


def with_channels(store: Store, group_ids: Sequence[str]) -> list[tuple[str, str, int | None]]:
    """The id, channel and `live_task` of each of these groups that has a channel."""
    return store.all(
        """SELECT group_id, notify, live_task FROM groups
        WHERE group_id IN (SELECT value FROM json_each(?)) AND notify IS NOT NULL""",
        [as_json(group_ids)],
    )


def set_live_task(store: Store, group_id: str, seq: int | None) -> None:
    store.all("UPDATE groups SET live_task = ? WHERE group_id = ?", [seq, group_id])


def has_live(store: Store, group_id: str) -> bool:
    return any(status not in ENDED for status in counts(store, group_id))


def live_member(store: Store, group_id: str, last_found: int | None, *, with_scheduled: bool = True) -> int | None:
    """The newest one-shot that has not ended, which is likely to end last.

    The search goes back from the member that was `last_found`, to avoid reading the whole group.
    """
    live = "SELECT status, oldest FROM group_counts WHERE group_id = ? AND n AND status IN ('pending', 'paused')"
    if not (spans := store.all(live, [group_id])):
        return None
    wanted = f"group_id = ? AND {_NOT_RECURRING if with_scheduled else _UNSCHEDULED}"
    for status, oldest in spans if last_found else ():
        if seq := store.value(
            f"""SELECT seq FROM tasks INDEXED BY tasks_status WHERE status = ? AND seq BETWEEN ? AND ? AND {wanted}
            ORDER BY seq DESC LIMIT 1""",
            [status, oldest, last_found, group_id],
        ):
            return int(seq)
    newest: int | None = store.value(f"SELECT max(+seq) FROM tasks WHERE {wanted} AND completed_at IS NULL", [group_id])
    return newest


def members(store: Store, group_id: str, statuses: Sequence[Status] = STATUSES) -> list[int]:
    """The members with these statuses, in the order in which they were loaded."""
    return store.column(
        "SELECT seq FROM tasks WHERE group_id = ? AND +status IN (SELECT value FROM json_each(?)) ORDER BY +seq",
        [group_id, as_json(statuses)],
    )


def first_with(store: Store, group_id: str, statuses: Sequence[Status]) -> FailedMember | None:
    """The first member with no schedule that has one of these statuses."""
    rows = store.all(
        f"""SELECT key, id, last_error_category, last_error FROM tasks
        WHERE group_id = ? AND +status IN (SELECT value FROM json_each(?)) AND {_UNSCHEDULED} ORDER BY +seq LIMIT 1""",
        [group_id, as_json(statuses)],
    )
    return FailedMember(*rows[0]) if rows else None


def any_output(store: Store, group_id: str) -> bool:
    query = "SELECT 1 FROM tasks WHERE group_id = ? AND trim(result, ?) NOT IN ('', ?) LIMIT 1"
    return bool(store.all(query, [group_id, " \t\r\n", NO_REPLY]))


def any_denied(store: Store, group_id: str) -> bool:
    return bool(store.all(f"SELECT 1 FROM tasks t WHERE group_id = ? AND {DENIED} LIMIT 1", [group_id]))


def any_replied(store: Store, group_id: str) -> bool:
    """False if a guard skipped every member that completed."""
    return bool(store.all("SELECT 1 FROM tasks WHERE group_id = ? AND result NOT NULL LIMIT 1", [group_id]))


def has_recurring(store: Store, group_id: str) -> bool:
    query = f"SELECT 1 FROM tasks WHERE group_id = ? AND NOT ({_NOT_RECURRING}) AND +status != 'cancelled' LIMIT 1"
    return bool(store.all(query, [group_id]))


def forget_empty(store: Store, group_ids: Collection[str | None]) -> None:
    """Delete the cap, spend and channel of empty groups, so that a later group of the same name starts clean."""
    for column in (Groups.group_id, Accounts.owner):
        empty = [~fn.EXISTS(each.select(each.seq).where(each.group_id == column)) for each in (Tasks, Staged)]
        store.all(column.model.delete().where(column.in_(each_of(group_ids)), *empty))
    store.all(GroupCounts.delete().where(GroupCounts.group_id.in_(each_of(group_ids)), GroupCounts.n == 0))


def counts_with_running(store: Store, group_id: str) -> dict[Status, int]:
    query = """SELECT count(*) FROM runs r CROSS JOIN tasks t ON t.seq = r.task
        WHERE r.outcome = 'running' AND +t.group_id = ? AND +t.status = 'pending'"""
    found, running = counts(store, group_id), store.value(query, [group_id])
    found |= {"pending": found.get("pending", 0) - running, "running": running}
    return {status: found[status] for status in STATUSES if found.get(status, 0) > 0}


def counts(store: Store, group_id: str) -> dict[Status, int]:
    """Members by status, read from running totals at a fixed cost. A running task counts as pending."""
    found = dict(store.all("SELECT status, n FROM group_counts WHERE group_id = ? AND n", [group_id]))
    return {status: found[status] for status in STATUSES if status in found}


def totals(store: Store, group_id: str, *, with_scheduled: bool) -> Totals:
    wanted = "t.group_id = ?" if with_scheduled else f"t.group_id = ? AND {_UNSCHEDULED}"
    counts = dict(store.all(f"SELECT status, count(*) FROM tasks t WHERE {wanted} GROUP BY +status", [group_id]))
    ((cost, tokens, unpriced),) = store.all(
        f"""SELECT total(cost_usd), total(input_tokens + output_tokens), total(unpriced_tokens)
        FROM tasks t CROSS JOIN spend ON task = t.seq WHERE {wanted}""",
        [group_id],
    )
    return Totals(counts, cost if cost or tokens > unpriced else None, int(unpriced))


def first_of_each_agent(store: Store, group_id: str) -> dict[str, int]:
    """For each agent, the group's first task that uses it and is not cancelled."""
    return dict(
        store.all(
            """SELECT agent, min(+seq) FROM tasks WHERE group_id = ? AND +status != 'cancelled'
            GROUP BY agent""",
            [group_id],
        )
    )


def in_parts(store: Store, seqs: Sequence[int]) -> Iterator[Sequence[int]]:
    """Split tasks into parts that are safe to hold in memory, together with their input rows."""
    return database.by_size(store, "tasks", SIZE_WITH_ROW, seqs)


def inputs(store: Store, seqs: Sequence[int]) -> Iterator[Member]:
    for part in in_parts(store, seqs):
        for row in store.all(
            """SELECT t.seq, t.key, t.message, t.options, cells, originals,
                (SELECT branch FROM runs WHERE task = t.seq AND branch NOT NULL ORDER BY seq DESC LIMIT 1),
                iif(t.item_of, (SELECT sum(cost_usd) FROM runs WHERE task = t.seq),
                    (SELECT sum(cost_usd) FROM spend WHERE task = t.seq AND (cost_usd OR NOT unpriced_tokens)))
            FROM json_each(?) j CROSS JOIN tasks t ON t.seq = j.value LEFT JOIN inputs ON task = t.seq""",
            [as_json(part)],
        ):
            yield Member(*row)


class Measured(Struct):
    """What the average task of a sample used, over all of its attempts. `by_deadline` is whether most had --by."""

    tasks: int
    message_bytes: float
    input_tokens: float
    output_tokens: float
    cost_usd: float | None
    by_deadline: bool


def measured(store: Store, agent: str, group_id: str | None, opening: str = "") -> Measured | None:
    """Average the latest 1,000 completed tasks of a group, or of all groups, whose message starts with `opening`."""
    among = "group_id = ?3" if group_id else "+group_id IS NOT ?3"
    ((count, *averages),) = store.all(
        f"""SELECT count(*), avg(size), avg(sent), avg(received), avg(cost), avg(due) > 0.5 FROM (
            SELECT octet_length(t.message) AS size, total(input_tokens) AS sent, total(output_tokens) AS received,
                sum(cost_usd) AS cost, t.options ->> '$.by' NOT NULL AS due
            FROM (SELECT * FROM tasks WHERE status = 'completed' AND {among} ORDER BY seq DESC LIMIT 1000) t
            CROSS JOIN runs r ON r.task = t.seq AND r.revision = t.revision AND coalesce(r.agent, t.agent) = ?1
            WHERE t.schedule IS NULL AND t.chain_root IS NULL AND substr(t.message, 1, length(?2)) = ?2
            GROUP BY t.seq HAVING sent)""",
        [agent, opening, group_id],
    )
    return Measured(count, *averages) if count else None


class GroupRuns(Struct):
    """`warned` counts the tasks whose latest run has warnings. `key` and `warnings` are those of the first."""

    nominal_usd: float
    warned: int
    key: str | None = None
    warnings: list[str] = []


def group_runs(store: Store, group_id: str) -> GroupRuns:
    """Sum up the runs of the group's tasks that have no schedule."""
    warns = "r.warnings != '[]' AND r.seq = (SELECT max(seq) FROM runs WHERE task = t.seq)"
    ((nominal_usd, warned, first),) = store.all(
        f"""SELECT total(r.nominal_usd), count(*) FILTER (WHERE {warns}), min(r.seq) FILTER (WHERE {warns})
        FROM tasks t CROSS JOIN runs r ON r.task = t.seq WHERE t.group_id = ?
            AND t.schedule IS NULL AND t.chain_root IS NULL""",
        [group_id],
    )
    if not warned:
        return GroupRuns(nominal_usd, 0)
    query = "SELECT t.key, r.warnings FROM runs r JOIN tasks t ON t.seq = r.task WHERE r.seq = ?"
    ((key, warnings),) = store.all(query, [first])
    return GroupRuns(nominal_usd, warned, key, read_warnings(warnings))


_CURRENT = "item_of = ?1 AND +group_id IS NOT NULL AND gathered IS (SELECT max(gathered) FROM tasks WHERE item_of = ?1)"
"""A condition for the items of task `?1`'s latest slot.

If the task keeps keys, these are the items that it gathered last.
"""


class Used(Struct):
    """What the items' runs have used since the last run of their --each task."""

    started_at: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    nominal_usd: float | None
    model: str | None
    agent: str | None
    """An agent that answered, which may be a fallback."""


def items_slot(store: Store, task: int) -> int | None:
    """The slot that a task's present items are for."""
    made = f"SELECT created_at FROM tasks WHERE {_CURRENT} ORDER BY seq DESC LIMIT 1"
    slot: int | None = store.value(f"SELECT coalesce(listed_slot, ({made})) FROM tasks WHERE seq = ?1", [task])
    return slot


def has_items(store: Store, each: Row) -> bool:
    """Whether the task's current slot has made its items."""
    return items_slot(store, each.seq) == each.slot


def unfinished(store: Store, task: int) -> dict[int, str]:
    """The key of each item that has not completed, by its number."""
    return dict(store.all(f"SELECT seq, key FROM tasks WHERE {_CURRENT} AND +status != 'completed'", [task]))


def live_items(store: Store, tasks: Iterable[int]) -> list[int]:
    query = "SELECT seq FROM tasks WHERE item_of IN (SELECT value FROM json_each(?)) AND completed_at IS NULL"
    return store.column(query, [as_json(list(tasks))])


def reply_bytes(store: Store, task: int) -> int:
    return int(store.value(f"SELECT total(octet_length(result)) FROM tasks WHERE {_CURRENT}", [task]))


def replies(store: Store, task: int) -> list[str | None]:
    return [reply for _, reply in sorted(store.all(f"SELECT seq, result FROM tasks WHERE {_CURRENT}", [task]))]


def replies_and_branches(store: Store, task: int) -> list[tuple[str | None, str | None]]:
    branch = "SELECT branch FROM runs WHERE task = tasks.seq AND branch NOT NULL ORDER BY seq DESC LIMIT 1"
    return store.all(f"SELECT result, ({branch}) FROM tasks WHERE {_CURRENT} ORDER BY +seq", [task])


def tally(store: Store, task: int) -> tuple[int, int]:
    """How many current items there are, and how many of them have a reply."""
    count, replied = store.all(f"SELECT count(*), count(result) FROM tasks WHERE {_CURRENT}", [task])[0]
    return count, replied


def failed_items(store: Store, task: int) -> list[FailedMember]:
    """The current items that did not complete, except those that the owner denied."""
    query = f"""SELECT key, id, last_error_category, last_error FROM tasks t
        WHERE {_CURRENT} AND +status != 'completed' AND NOT {DENIED} ORDER BY seq"""
    return [FailedMember(*row) for row in store.all(query, [task])]


def failed_by_items(store: Store, each: Row, slot: int) -> bool:
    """Whether the task's latest run is that of this slot, and gathered the latest items."""
    query = f"""SELECT attempt > 0 AND worker IS NULL AND outcome = 'failed' AND (slot = ?2 OR NOT ?3)
        AND EXISTS (SELECT 1 FROM tasks WHERE {_CURRENT} AND coalesce(gathered, runs.seq) = runs.seq)
        FROM runs WHERE task = ?1 AND (attempt > 0 OR outcome = 'failed') ORDER BY seq DESC LIMIT 1"""
    return bool(store.value(query, [each.seq, slot, each.recurring]))


_RUNS = f"runs WHERE task IN (SELECT seq FROM tasks WHERE {_CURRENT})"
_RUNS_OF_GROUP = "runs WHERE task IN (SELECT seq FROM tasks WHERE item_of = ?1 AND +group_id NOT NULL {})"


def items_used(store: Store, task: int) -> Used:
    since = "coalesce((SELECT max(seq) FROM runs WHERE task = ?1 AND attempt > 0), 0)"
    sums = "min(started_at), sum(input_tokens), sum(output_tokens), sum(cost_usd), sum(nominal_usd), max(model)"
    ungathered = _RUNS_OF_GROUP.format("AND gathered IS NULL")
    agent = "max(agent) FILTER (WHERE outcome = 'completed')"
    return Used(*store.all(f"SELECT {sums}, {agent} FROM {ungathered} AND +seq > {since}", [task])[0])


def items_cost(store: Store, task: int) -> float | None:
    cost: float | None = store.value(f"SELECT sum(cost_usd) FROM {_RUNS_OF_GROUP.format('')}", [task])
    return cost


def any_item_redacted(store: Store, task: int) -> bool:
    return bool(store.value(f"SELECT 1 FROM {_RUNS} AND +outcome = 'completed' AND redacted LIMIT 1", [task]))


def item_warnings(store: Store, task: int) -> Iterator[str]:
    for stored in store.column(f"SELECT DISTINCT warnings FROM {_RUNS} AND +outcome = 'completed'", [task]):
        yield from runs.read_warnings(stored)


def item_branches(store: Store, task: int) -> list[str]:
    return store.column(f"SELECT DISTINCT branch FROM {_RUNS} AND branch IS NOT NULL", [task])


def item_value(store: Store, item: int) -> object:
    return json.decode(store.value("SELECT cells FROM inputs WHERE task = ?", [item]))


def cells(store: Store, task: int) -> dict[str, object] | None:
    """The row that a task was made from, or the values that its commands took from a delivery or another task."""
    stored = store.value("SELECT cells FROM inputs WHERE task = ?", [task])
    return json.decode(stored, type=dict[str, object]) if stored else None


def is_table_row(store: Store, row: Row) -> bool:
    return is_named_group(row.group_id or "") and bool(store.all("SELECT 1 FROM inputs WHERE task = ?", [row.seq]))


def listed_folder(store: Store, task: int) -> str | None:
    folder: str | None = store.value("SELECT folder FROM inputs WHERE task = ?", [task])
    return folder


def item_values(store: Store, task: int) -> list[object]:
    """The list from which the present items were made."""
    cells = "SELECT cells FROM inputs WHERE task = tasks.seq"
    found = store.all(f"SELECT seq, ({cells}) FROM tasks WHERE {_CURRENT}", [task])
    return [json.decode(value) for _, value in sorted(found)]


def retire_items(store: Store, each: Row) -> None:
    """Empty an --each task's group. Its items stay until `pruning.remove_retired_items` removes them."""
    if not each.options.keeps_keys:
        retire(store, each, members(store, of_items(each)))


def retire(store: Store, each: Row, items: Sequence[int]) -> None:
    group_id = of_items(each)
    query = (
        "UPDATE tasks SET group_id = NULL, key = NULL, gathered = NULL WHERE seq IN (SELECT value FROM json_each(?))"
    )
    left = Counter(store.column(f"{query} RETURNING status", [as_json(items)]))
    query = "UPDATE group_counts SET n = n - ? WHERE group_id = ? AND status = ?"
    store.each(query, [(count, group_id, status) for status, count in left.items()])
    store.all("DELETE FROM group_counts WHERE group_id = ? AND NOT n", [group_id])
