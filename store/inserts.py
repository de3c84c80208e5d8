"""Insert tasks, and stage a large load so that it is stored whole or not at all."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apsw
import msgspec
from msgspec import Struct

from ..common.errors import StoreError
from ..common.records import Trigger
from ..common.stamps import new_id
from . import keys, sessions
from .database import Store, as_json
from .rows import is_caused


class Draft(Struct, array_like=True, gc=False):
    """A checked task. `slot` is its first slot, if it has a schedule. `cells_json` is the row that it came from."""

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
    """Add the drafts, except those whose keys their group has. `all_new` spares that look-up."""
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
        "INSERT INTO inputs VALUES (?, ?)", [(seq, d.cells_json) for seq, d in enumerate(drafts, first) if d.cells_json]
    )
    return Inserted(drafts, list(seqs.values()), [seqs[name] for name in named])


def loaded_as(store: Store, group_id: str, keys: Sequence[str]) -> dict[str, int | str | None]:
    """The checksum under each of these keys that is in use. A task of format 1 has only its message, until an edit."""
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


def in_use(store: Store, group_id: str) -> bool:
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
    """Take out a loader's next part, to be inserted in the same transaction. None when it has no part left."""
    body = store.value(
        "DELETE FROM staged WHERE seq = (SELECT min(seq) FROM staged WHERE loader = ?) RETURNING body", [loader]
    )
    return None if body is None else unpack(body)


class Spool:
    """A temporary database. SQLite unlinks its file as it makes it, so not even a crash leaves it behind."""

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
