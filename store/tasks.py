"""Insert, read and write task rows. A large load is staged, so that it is stored whole or not at all."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import apsw
import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from ..common.errors import StoreError
from ..common.records import Status, Trigger, WaitKind
from ..common.stamps import new_id
from . import keys, sessions
from .database import Store, as_json
from .rows import COLUMNS, SELECT, Row, is_caused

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
        name = ?, defaulted = ?, turn = ? WHERE seq = ?""",
        [*_definition(row), name, defaulted, row.turn, row.seq],
    )


def defaulted(store: Store, seq: int) -> list[str]:
    """The options that the user did not set, by their JSON names. In a task of an older format, all count as set."""
    return (store.value("SELECT defaulted FROM tasks WHERE seq = ?", [seq]) or "").split()


def made_through_api(store: Store, seq: int) -> bool:
    """Whether the task's creator was limited by `api.allow`.

    A webhook's task is the owner's, as the settings define it.
    """
    query = "SELECT origin IN ('http', 'mcp') AND trigger_source != 'webhook' FROM tasks WHERE seq = ?"
    return bool(store.value(query, [seq]))


def ran_after(store: Store, slot: int, *, made_by: int) -> list[Row]:
    """Recurring tasks, not running now, that have run for a slot after `slot` on a schedule set by `made_by`."""
    return select(
        store,
        f"""seq IN (SELECT seq FROM {RECURRING_TASKS} AND last_scheduled_at > ? AND anchor <= ?)
        AND +status = 'pending' AND phase IN ('scheduled', 'retrying')
        AND (SELECT owner IS NULL FROM sessions WHERE seq = t.session)""",
        [slot, made_by],
    )


def lineage(store: Store, seq: int) -> tuple[int, int]:
    """The task that began this one's line of follow-ups, and this one's depth in that line."""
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
    """The task's name. For an item, that of its --each task."""
    query = "SELECT name FROM tasks WHERE seq = (SELECT coalesce(item_of, seq) FROM tasks WHERE seq = ?)"
    name: str | None = store.value(query, [seq])
    return name


def key_of(store: Store, seq: int) -> str | None:
    key: str | None = store.value("SELECT key FROM tasks WHERE seq = ?", [seq])
    return key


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
    """The tasks that wait for any of these tasks, each with the id that it waits for."""
    return store.all(f"SELECT seq, wait_key FROM tasks WHERE wait_kind = ?1 AND {_KEYS}", ["task", as_json(list(ids))])


def past_deadline(store: Store, now: int, limit: int) -> list[Row]:
    return select(store, "wait_until <= ? ORDER BY wait_until LIMIT ? + 0", [now, limit])


def next_deadline(store: Store) -> int | None:
    deadline: int | None = store.value("SELECT min(wait_until) FROM tasks WHERE wait_until IS NOT NULL")
    return deadline


def waiting_for(store: Store, kinds: Sequence[WaitKind], limit: int) -> list[tuple[int, int]]:
    """For each distinct wait of these kinds, a sample task and the number of tasks that share it."""
    query = """SELECT min(seq), count(*) FROM tasks WHERE wait_kind IN (SELECT value FROM json_each(?))
        GROUP BY wait_kind, wait_key LIMIT ?"""
    return store.all(query, [as_json(kinds), limit])


class Draft(Struct, array_like=True, gc=False):
    """A validated task, ready to insert.

    `slot` is its first slot, if it has a schedule, and `cells_json` its input row.
    """

    id: str
    key: str | None
    session_id: str | None
    name: str | None
    agent: str
    message: str
    options_json: str
    rights: str
    schedule_json: str | None
    slot: int | None
    anchor: int | None
    outside_json: str | None = None
    paused: bool = False
    checksum: int | None = None
    cells_json: str | None = None
    defaulted: str | None = None
    """The JSON names of the options that the user did not set, where that matters to an edit."""
    folder: str | None = None
    """The absolute path of the folder whose listing gave `cells_json`. A placeholder of --attach may lead there."""
    originals_json: str | None = None
    """The typed values of cells that `cells_json` has only as displayed text, such as dates."""


class Source(Struct, array_like=True):
    """What the tasks of one insert share. A draft's key is unique in the group, or else in the `key_scope`."""

    created_at: int
    origin: str
    trigger: Trigger
    group_id: str | None = None
    parent: int | None = None
    root: int | None = None
    depth: int = 0
    item_of: int | None = None
    key_scope: str | None = None


class Inserted(Struct):
    """`sessions` has all of the new tasks' sessions. `joined` has those that may have had tasks already."""

    drafts: Sequence[Draft]
    sessions: list[int]
    joined: list[int]


def insert(store: Store, source: Source, drafts: Sequence[Draft], *, all_new: bool = False) -> Inserted:
    """Insert the drafts, except those whose keys their group already has. `all_new` skips that look-up."""
    if source.group_id and not all_new:
        known = loaded_as(store, source.group_id, [draft.key for draft in drafts if draft.key])
        drafts = [draft for draft in drafts if draft.key not in known]
    now = source.created_at
    named: dict[str, set[str]] = defaultdict(set)
    unnamed: dict[str, str] = {}
    session_ids = []
    # Random ids go into their index much faster in order.
    for draft, fresh in zip(drafts, sorted([new_id("s") for _ in drafts]), strict=True):
        session_ids.append(session_id := draft.session_id or fresh)
        if draft.session_id or draft.anchor is not None:
            named[session_id].add(draft.rights)
        else:
            unnamed[session_id] = draft.rights
    seqs = sessions.ensure(store, named, now) | sessions.add(store, unnamed, None)
    lineage = source.parent, source.root, source.depth, source.item_of
    shared = now, source.origin, source.trigger, source.group_id, *lineage, is_caused(source.trigger)
    first = last_seq(store) + 1
    store.each(
        """INSERT OR FAIL INTO tasks (
            created_at, origin, trigger_source, group_id, parent, root, depth, item_of, capped, session, id, key, name,
            agent, message, options, schedule, scheduled_for, anchor, outside, checksum, status, phase, backlog,
            slot, position, due_at, updated_at, defaulted)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21,
            iif(?22, 'paused', 'pending'), iif(?22, 'idle', iif(?18 IS NULL, 'ready', 'scheduled')), ?18 IS NULL,
            coalesce(?18, ?1), iif(?22, NULL, coalesce(?18, ?1)), iif(?22, NULL, ?18), ?1, ?23)""",
        (
            (
                *shared,
                seqs[session_id],
                d.id,
                source.group_id and d.key,
                d.name,
                d.agent,
                d.message,
                d.options_json,
                d.schedule_json,
                d.slot,
                d.anchor,
                d.outside_json,
                d.checksum,
                d.paused,
                d.defaulted,
            )
            for d, session_id in zip(drafts, session_ids, strict=True)
        ),
    )
    if source.key_scope:
        keys.add(store, source.key_scope, [(seq, draft.key) for seq, draft in enumerate(drafts, first)])
    if source.group_id:
        store.all(
            """INSERT INTO group_counts SELECT group_id, status, count(*), min(seq), max(seq) FROM tasks
            WHERE seq >= ? GROUP BY +status ON CONFLICT DO UPDATE
            SET n = n + excluded.n, oldest = min(oldest, excluded.oldest), newest = max(newest, excluded.newest)""",
            [first],
        )
    store.each(
        "INSERT INTO inputs VALUES (?, ?, ?, ?)",
        [(seq, d.cells_json, d.folder, d.originals_json) for seq, d in enumerate(drafts, first) if d.cells_json],
    )
    return Inserted(drafts, list(seqs.values()), [seqs[name] for name in named])


def loaded_as(store: Store, group_id: str, keys: Sequence[str]) -> dict[str, int | str | None]:
    """The checksum of each of these keys that the group has. For an unedited task of format 1, its message instead."""
    return dict(
        store.all(
            """SELECT key, coalesce(checksum, iif(revision > 1, NULL, message)) FROM tasks
            WHERE group_id = ? AND key IN (SELECT value FROM json_each(?))""",
            [group_id, as_json(keys)],
        )
    )


def last_seq(store: Store) -> int:
    return int(store.value("SELECT coalesce(max(seq), 0) FROM tasks"))


def added_since(store: Store, group_id: str, seq: int) -> bool:
    return bool(store.all("SELECT 1 FROM tasks WHERE seq > ? AND +group_id = ? LIMIT 1", [seq, group_id]))


def group_in_use(store: Store, group_id: str) -> bool:
    return bool(store.all("SELECT 1 FROM tasks WHERE group_id = ? LIMIT 1", [group_id]))


def pack(source: Source, drafts: Sequence[Draft]) -> bytes:
    # Stored data: a change to Source or Draft must still read the parts that an earlier release staged.
    return zlib.compress(msgspec.msgpack.encode((source, drafts)), 1)


def unpack(part: bytes) -> tuple[Source, list[Draft]]:
    return msgspec.msgpack.decode(zlib.decompress(part), type=tuple[Source, list[Draft]])


def stage(store: Store, loader: str, group_id: str, parts: Iterable[bytes]) -> None:
    for part in parts:
        store.all("INSERT INTO staged (loader, group_id, body) VALUES (?, ?, ?)", [loader, group_id, part])


def loader_of(store: Store, group_id: str) -> str | None:
    """A loader that has parts left for this group. Parts of format 1 do not say which they are for."""
    loader: str | None = store.value("SELECT loader FROM staged WHERE coalesce(group_id, ?1) = ?1 LIMIT 1", [group_id])
    return loader


def loaders(store: Store) -> list[str]:
    return store.column("SELECT loader FROM staged GROUP BY loader ORDER BY min(seq)")


def unstage(store: Store, loader: str) -> tuple[Source, list[Draft]] | None:
    """Remove and return a loader's next part, to be inserted in the same transaction. None if no part is left."""
    body = store.value(
        "DELETE FROM staged WHERE seq = (SELECT min(seq) FROM staged WHERE loader = ?) RETURNING body", [loader]
    )
    return None if body is None else unpack(body)


class Spool:
    """Holds a large load while it is validated.

    SQLite unlinks this temporary file at once, so no crash leaves it behind.
    """

    def __init__(self) -> None:
        self._db = apsw.Connection("")
        self._all("PRAGMA journal_mode = off; CREATE TABLE parts (lines TEXT NOT NULL, body BLOB)")

    def close(self) -> None:
        self._db.close()

    def add(self, lines: Mapping[str, int], body: bytes | None) -> None:
        """`lines` gives the line of each key in the part. A part that stays in memory has no `body`."""
        self._all("INSERT INTO parts VALUES (?, ?)", as_json(lines), body)

    def bodies(self) -> Iterator[bytes]:
        for (part,) in self._all("SELECT rowid FROM parts WHERE body IS NOT NULL ORDER BY rowid"):
            yield self._all("SELECT body FROM parts WHERE rowid = ?", part)[0][0]

    def line_of(self, key: str) -> int:
        return int(self._all("SELECT value FROM parts, json_each(lines) WHERE key = ? LIMIT 1", key)[0][0])

    def repeated_key(self) -> tuple[str, int, int] | None:
        """A key that several parts have, with its first line and its last."""
        rows = self._all(
            "SELECT key, min(value), max(value) FROM parts, json_each(lines) GROUP BY key HAVING count(*) > 1 LIMIT 1"
        )
        return rows[0] if rows else None

    def _all(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self._db.execute(sql, parameters).fetchall()
        except apsw.Error as error:
            raise StoreError(
                f"The tasks cannot be kept in a temporary file while they are checked: {error}. "
                "Free some space, or set TMPDIR to a larger disk. Nothing was stored."
            ) from error
