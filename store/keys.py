"""Idempotency keys, which let a repeated request find the task that it made before.

A key is used once within its scope: a caller, a webhook, a task file or an import. A task has at most one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from peewee import SQL, fn

from .database import Store, as_json, each_of
from .models import Keys, Runs, Sessions, Tasks
from .rows import COLUMNS, Row

FILE_SCOPE = "file:"
"""The start of a task file's scope. The file's path follows."""


def find(store: Store, scope: str, keys: Sequence[str]) -> dict[str, int]:
    """The task that holds each of these keys, for the keys that are in use."""
    query = "SELECT key, task FROM keys WHERE scope = ? AND key IN (SELECT value FROM json_each(?))"
    return dict(store.all(query, [scope, as_json(keys)]))


def add(store: Store, scope: str, keys: Sequence[tuple[int, str | None]]) -> None:
    """Each entry is a task that has no key yet, and the key to give it, if any."""
    store.each("INSERT INTO keys VALUES (?, ?, ?)", [(task, scope, key) for task, key in keys if key])


def assign(store: Store, scope: str, keys: Sequence[tuple[int, str | None]]) -> None:
    """Replace these tasks' keys. All old keys go first, since two tasks may be swapping theirs."""
    store.all(Keys.delete().where(Keys.task.in_(each_of(task for task, _ in keys))))
    add(store, scope, keys)


def free(store: Store, task: int) -> None:
    store.all(Keys.delete().where(Keys.task == task))


class KeyedTask(Struct, gc=False):
    """`scope` and `key` are None if the task has no key."""

    row: Row
    name: str | None
    origin: str
    scope: str | None
    key: str | None
    defaulted: str | None
    session_id: str
    has_run: bool

    @property
    def paused_by_import(self) -> bool:
        """An import leaves its tasks paused. A paused task that has run since then was paused by its owner."""
        return self.row.status == "paused" and not self.has_run


def keyed_tasks(
    store: Store, scope: str, *, key: str | None = None, ids: Iterable[str] = (), names: Iterable[str] = ()
) -> list[KeyedTask]:
    """A scope's tasks (only the one with `key`, if given), plus any task with one of these ids or names.

    Newest first.
    """
    own = Keys.select(Keys.task).where(Keys.scope == scope, True if key is None else Keys.key == key)
    return _select(store, Tasks.seq.in_(own) | Tasks.id.in_(each_of(ids)) | Tasks.name.in_(each_of(names)))


def member(store: Store, group_id: str, key: str) -> KeyedTask:
    """The member of a group that has this key."""
    return _select(store, (Tasks.group_id == group_id) & (Tasks.key == key))[0]


def exportable(store: Store) -> list[KeyedTask]:
    """The named or scheduled tasks that may run again. Tasks with outside text are left out: a file cannot mark it."""
    live = Tasks.status.in_(["pending", "paused"]) | ((Tasks.status == "blocked") & Tasks.anchor.is_null(False))
    defined = Tasks.schedule.is_null(False) | Tasks.name.is_null(False) | Tasks.chain_root.is_null(False)
    # These rows are never saved, so their results need not be read.
    return _select(store, live & defined & Tasks.outside.is_null(), ["NULL" if c == "result" else c for c in COLUMNS])


def set_past(store: Store, rows: Sequence[tuple[int, int, str, str, str]]) -> None:
    """Write what only an import sets. Each row has the times of creation and update, the origin, trigger and id."""
    store.each("UPDATE tasks SET created_at = ?, updated_at = ?, origin = ?, trigger_source = ? WHERE id = ?", rows)


def _select(store: Store, where: Any, columns: Sequence[str] = COLUMNS) -> list[KeyedTask]:
    session_id = Sessions.select(Sessions.id).where(Sessions.seq == Tasks.session)
    has_run = fn.EXISTS(Runs.select(Runs.seq).where(Runs.task == Tasks.seq))
    more = Tasks.name, Tasks.origin, Keys.scope, Keys.key, Tasks.defaulted, session_id, has_run
    query = Tasks.select(*map(SQL, columns), *more)
    rows, width = store.all(query.left_outer_join(Keys, on=Keys.task == Tasks.seq).where(where)), len(COLUMNS)
    return [KeyedTask(Row(*values[:width]), *values[width:]) for values in sorted(rows, reverse=True)]
