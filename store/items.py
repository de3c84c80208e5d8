"""The items of an --each task. Each is a task of its own, which lists leave out.

Those of the current slot share a keyspace, in which their keys are their positions, from 1.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct, json

from ..common.records import Category, Status
from . import runs
from .database import Store, as_json
from .rows import Row

_CURRENT = "item_of = ?1 AND +keyspace IS NOT NULL"


class FailedItem(Struct):
    key: str
    id: str
    category: Category | None
    error: str | None


class Used(Struct):
    """What the items' runs have used and left since their task's last run."""

    started_at: int | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    nominal_usd: float | None
    model: str | None


def keyspace(row: Row) -> str:
    return f"items:{row.id}"


def slot_of(store: Store, task: int) -> int | None:
    """The slot that a task's present items are for."""
    slot: int | None = store.value(f"SELECT created_at FROM tasks WHERE {_CURRENT} ORDER BY seq DESC LIMIT 1", [task])
    return slot


def last_live(store: Store, task: int) -> str | None:
    """Items run in order, so the last is the one to wait for."""
    query = f"SELECT id FROM tasks WHERE {_CURRENT} AND completed_at IS NULL ORDER BY seq DESC LIMIT 1"
    found: str | None = store.value(query, [task])
    return found


def unfinished(store: Store, task: int) -> dict[int, str]:
    """The key of each item that has not completed, by its number."""
    return dict(store.all(f"SELECT seq, key FROM tasks WHERE {_CURRENT} AND +status != 'completed'", [task]))


def live_of(store: Store, tasks: Iterable[int]) -> list[int]:
    query = "SELECT seq FROM tasks WHERE item_of IN (SELECT value FROM json_each(?)) AND completed_at IS NULL"
    return store.column(query, [as_json(list(tasks))])


def counts(store: Store, task: int) -> dict[Status, int]:
    return dict(
        store.all(
            f"""SELECT iif(status = 'pending' AND seq IN (SELECT task FROM runs WHERE outcome = 'running'), 'running',
            status), count(*) FROM tasks WHERE {_CURRENT} GROUP BY 1""",
            [task],
        )
    )


def first_failed(store: Store, task: int) -> FailedItem | None:
    columns = "key, id, last_error_category, last_error"
    found = store.all(f"SELECT {columns} FROM tasks WHERE {_CURRENT} AND +status != 'completed' LIMIT 1", [task])
    return FailedItem(*found[0]) if found else None


def all_skipped(store: Store, task: int) -> bool:
    query = f"SELECT 1 FROM tasks WHERE {_CURRENT} AND (+status != 'completed' OR result IS NOT NULL) LIMIT 1"
    return not store.all(query, [task])


def reply_bytes(store: Store, task: int) -> int:
    return int(store.value(f"SELECT total(octet_length(result)) FROM tasks WHERE {_CURRENT}", [task]))


def replies(store: Store, task: int) -> list[str | None]:
    found = store.all(f"SELECT CAST(key AS INTEGER), result FROM tasks WHERE {_CURRENT}", [task])
    return [reply for _, reply in sorted(found)]


_RUNS = f"runs WHERE task IN (SELECT seq FROM tasks WHERE {_CURRENT})"


def used(store: Store, task: int) -> Used:
    since = "coalesce((SELECT max(seq) FROM runs WHERE task = ?1 AND attempt > 0), 0)"
    sums = "min(started_at), sum(input_tokens), sum(output_tokens), sum(cost_usd), sum(nominal_usd), max(model)"
    return Used(*store.all(f"SELECT {sums} FROM {_RUNS} AND +seq > {since}", [task])[0])


def warnings(store: Store, task: int) -> Iterator[str]:
    for stored in store.column(f"SELECT DISTINCT warnings FROM {_RUNS} AND +outcome = 'completed'", [task]):
        yield from runs.read_warnings(stored)


def branches(store: Store, task: int) -> list[str]:
    return store.column(f"SELECT DISTINCT branch FROM {_RUNS} AND branch IS NOT NULL", [task])


def value_of(store: Store, item: int) -> object:
    return json.decode(store.value("SELECT cells FROM inputs WHERE task = ?", [item]))


def values(store: Store, task: int) -> list[object]:
    """The list from which the present items were made."""
    cells = "SELECT cells FROM inputs WHERE task = tasks.seq"
    found = store.all(f"SELECT CAST(key AS INTEGER), ({cells}) FROM tasks WHERE {_CURRENT}", [task])
    return [json.decode(value) for _, value in sorted(found)]


def retire(store: Store, task: int) -> None:
    """The task's items so far no longer count as those of its current slot."""
    store.all(f"UPDATE tasks SET keyspace = NULL, key = NULL WHERE {_CURRENT}", [task])


def removable(store: Store, task: int) -> list[int]:
    """Retired items, but for any whose turn is still being stopped."""
    return store.column("SELECT seq FROM tasks WHERE item_of = ? AND +keyspace IS NULL AND phase = 'idle'", [task])
