"""Read and write task rows, and find those that wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec.structs import astuple

from ..common.records import Status, WaitKind
from .database import Store, as_json
from .rows import COLUMNS, SELECT, Row

ROWS_AT_ONCE = 500
# These repeat the conditions of partial indexes, which SQLite uses only if a query has them as literals.
CAUSED_TASKS = "tasks INDEXED BY tasks_caused WHERE trigger_source IN ('webhook', 'agent')"
RECURS = "coalesce(anchor, chain_root) IS NOT NULL"
RECURRING_TASKS = f"tasks INDEXED BY tasks_recurring WHERE {RECURS} AND status != 'cancelled'"
_definition = attrgetter("revision", "agent", "message", "outside_json", "options_json", "schedule_json", "anchor")
_FIRST_CHANGING = COLUMNS.index("status")
# OR FAIL spares SQLite a journal for each statement; the transaction around it is rolled back whole.
_SAVE = f"UPDATE OR FAIL tasks SET updated_at = ?, {' = ?, '.join(COLUMNS[_FIRST_CHANGING:])} = ? WHERE seq = ?"


def select(store: Store, where: str, parameters: Sequence[object] = ()) -> list[Row]:
    return [Row(*values) for values in store.all(f"SELECT {SELECT} FROM tasks t WHERE {where}", parameters)]


def get(store: Store, seq: int) -> Row:
    return select(store, "seq = ?", [seq])[0]


def find(store: Store, task_id: str) -> Row | None:
    return next(iter(select(store, "id = ?", [task_id])), None)


def seq_of(store: Store, task_id: str | None) -> int | None:
    seq: int | None = store.value("SELECT seq FROM tasks WHERE id = ?", [task_id])
    return seq


def id_of(store: Store, seq: int) -> str:
    return str(store.value("SELECT id FROM tasks WHERE seq = ?", [seq]))


def save(store: Store, rows: Sequence[Row], now: int) -> None:
    """Write what transitions changed."""
    by_status = defaultdict(list)
    for seq, status in {row.seq: row.status for row in rows}.items():
        by_status[status].append(seq)
    for status, seqs in by_status.items():
        _recount(store, seqs, status)
    store.each(_SAVE, [(now, *astuple(row)[_FIRST_CHANGING:], row.seq) for row in rows])


def _recount(store: Store, seqs: list[int], status: Status) -> None:
    """Move these tasks to a new status in the running totals. Call it before their rows are written."""
    for old_status, kind, group_id, count, oldest, newest in store.all(
        """SELECT status, iif(item_of, 'item', iif(schedule IS NULL, 'unscheduled', 'scheduled')), group_id,
            count(*), min(seq), max(seq)
        FROM json_each(?) j CROSS JOIN tasks ON seq = j.value WHERE +status != ? GROUP BY 1, 2, 3""",
        [as_json(seqs), status],
    ):
        moves = (-count, old_status), (count, status)
        store.each("UPDATE counts SET n = n + ? WHERE status = ? AND kind = ?", [(*move, kind) for move in moves])
        if group_id:
            store.each(
                """INSERT INTO group_counts (n, status, group_id, oldest, newest) VALUES (?1, ?2, ?3, ?4, ?5)
                ON CONFLICT DO UPDATE SET n = n + ?1, oldest = min(oldest, ?4), newest = max(newest, ?5)""",
                [(*move, group_id, oldest, newest) for move in moves],
            )


def redefine(store: Store, row: Row, name: str | None, defaulted: str | None) -> None:
    """Write what an edit changed. The definition that it replaces is kept if a run has used it."""
    store.all(
        """INSERT INTO revisions SELECT seq, revision, agent, message, options FROM tasks t
        WHERE seq = ?1 AND revision != ?2
        AND revision = (SELECT revision FROM runs WHERE task = ?1 ORDER BY seq DESC LIMIT 1)""",
        [row.seq, row.revision],
    )
    store.all(
        """UPDATE tasks SET revision = ?, agent = ?, message = ?, outside = ?, options = ?, schedule = ?, anchor = ?,
        name = ?, defaulted = ? WHERE seq = ?""",
        [*_definition(row), name, defaulted, row.seq],
    )


def defaulted(store: Store, seq: int) -> list[str]:
    """The options that the user did not set, by their JSON names. In a task of an older format, all count as set."""
    return (store.value("SELECT defaulted FROM tasks WHERE seq = ?", [seq]) or "").split()


def ran_after(store: Store, slot: int, *, made_by: int) -> list[Row]:
    """Idle recurring tasks that have run for a later slot than this, on schedules set by `made_by`."""
    return select(
        store,
        f"""seq IN (SELECT seq FROM {RECURRING_TASKS} AND last_scheduled_at > ? AND anchor <= ?)
        AND +status = 'pending' AND phase IN ('scheduled', 'retrying')
        AND (SELECT owner IS NULL FROM sessions WHERE seq = t.session)""",
        [slot, made_by],
    )


def lineage(store: Store, seq: int) -> tuple[int, int]:
    """The task at the start of a task's chain, and how many steps lead back to it."""
    root, depth = store.all("SELECT coalesce(root, seq), depth FROM tasks WHERE seq = ?", [seq])[0]
    return root, depth


def live_descendants(store: Store, root: int) -> int:
    return int(store.value("SELECT count(*) FROM tasks WHERE root = ? AND +status IN ('pending', 'paused')", [root]))


def waiting_deliveries(store: Store) -> int:
    return int(
        store.value(f"SELECT count(*) FROM {CAUSED_TASKS} AND status = 'pending' AND trigger_source = 'webhook'")
    )


def made_by(store: Store, seq: int, parent: int) -> bool:
    return bool(store.value("SELECT parent = ? FROM tasks WHERE seq = ?", [parent, seq]))


def get_many(store: Store, seqs: Sequence[int]) -> list[Row]:
    return select(store, "seq IN (SELECT value FROM json_each(?)) ORDER BY seq", [as_json(seqs)])


def parts(seqs: Sequence[int]) -> Iterator[Sequence[int]]:
    """Split any number of tasks into parts whose rows are few enough to hold in memory."""
    return (seqs[start : start + ROWS_AT_ONCE] for start in range(0, len(seqs), ROWS_AT_ONCE))


def name_of(store: Store, seq: int) -> str | None:
    """An item goes by the name of its task."""
    query = "SELECT name FROM tasks WHERE seq = (SELECT coalesce(item_of, seq) FROM tasks WHERE seq = ?)"
    name: str | None = store.value(query, [seq])
    return name


def label(store: Store, seq: int) -> str:
    return str(store.value("SELECT coalesce(name, id) FROM tasks WHERE seq = ?", [seq]))


def sessions_of(store: Store, seqs: Sequence[int]) -> list[int]:
    return store.column("SELECT session FROM tasks WHERE seq IN (SELECT value FROM json_each(?))", [as_json(seqs)])


def holiday_places(store: Store, seqs: Sequence[int]) -> list[str]:
    """The values of --except-holidays among these tasks."""
    query = """SELECT DISTINCT iif(json_valid(options), options ->> '$.exceptHolidays', NULL) AS place FROM tasks
        WHERE seq IN (SELECT value FROM json_each(?)) AND place NOT NULL"""
    return store.column(query, [as_json(seqs)])


_KEYS = "wait_key IN (SELECT value FROM json_each(?2))"


def any_waits(store: Store) -> bool:
    return bool(store.all("SELECT 1 FROM tasks WHERE wait_kind IS NOT NULL LIMIT 1"))


def waiting_on(store: Store, kind: WaitKind, keys: Iterable[str]) -> list[int]:
    return store.column(f"SELECT seq FROM tasks WHERE wait_kind = ?1 AND {_KEYS}", [kind, as_json(list(keys))])


def waiting_on_tasks(store: Store, ids: Iterable[str]) -> list[tuple[int, str]]:
    """The tasks that wait for one of these, each with the id that it waits for."""
    return store.all(f"SELECT seq, wait_key FROM tasks WHERE wait_kind = ?1 AND {_KEYS}", ["task", as_json(list(ids))])


def past_deadline(store: Store, now: int, limit: int) -> list[Row]:
    return select(store, "wait_until <= ? ORDER BY wait_until LIMIT ? + 0", [now, limit])


def next_deadline(store: Store) -> int | None:
    deadline: int | None = store.value("SELECT min(wait_until) FROM tasks WHERE wait_until IS NOT NULL")
    return deadline


def waiting_for(store: Store, kinds: Sequence[WaitKind], limit: int) -> list[tuple[int, int]]:
    """For each thing of these kinds that tasks wait for, one of those tasks and their number."""
    query = """SELECT min(seq), count(*) FROM tasks WHERE wait_kind IN (SELECT value FROM json_each(?))
        GROUP BY wait_kind, wait_key LIMIT ?"""
    return store.all(query, [as_json(kinds), limit])
