"""The tasks that a task file speaks of. Those that it looks after have keys in its scope."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from peewee import SQL, fn

from .database import Store
from .models import Keys, Sessions, Tasks, each_of
from .rows import COLUMNS, Row


class FileTask(Struct, gc=False):
    row: Row
    name: str | None
    origin: str
    scope: str | None
    """The scope of its key, or else its group. A file takes over no task that something else has made."""
    key: str | None
    session_id: str


def candidates(store: Store, scope: str, ids: Iterable[str], names: Iterable[str]) -> list[FileTask]:
    """The file's own tasks, and those with one of these ids or names. Newest first."""
    own = Keys.select(Keys.task).where(Keys.scope == scope)
    return _select(store, Tasks.seq.in_(own) | Tasks.id.in_(each_of(ids)) | Tasks.name.in_(each_of(names)))


def standing(store: Store) -> list[FileTask]:
    """Tasks with a name or a schedule that may run again. Text from a webhook would lose its marks in a file."""
    live = Tasks.status.in_(["pending", "paused"]) | ((Tasks.status == "blocked") & Tasks.anchor.is_null(False))
    defined = Tasks.schedule.is_null(False) | Tasks.name.is_null(False) | Tasks.chain_root.is_null(False)
    # Their rows are only shown, never saved, so they can do without their results.
    return _select(store, live & defined & Tasks.outside.is_null(), ["NULL" if c == "result" else c for c in COLUMNS])


def _select(store: Store, where: Any, columns: Sequence[str] = COLUMNS) -> list[FileTask]:
    session_id = Sessions.select(Sessions.id).where(Sessions.seq == Tasks.session)
    scope = fn.coalesce(Keys.scope, Tasks.group_id)
    query = Tasks.select(*map(SQL, columns), Tasks.name, Tasks.origin, scope, Keys.key, session_id)
    query = query.left_outer_join(Keys, on=Keys.task == Tasks.seq)
    rows, width = store.all(query.where(where)), len(COLUMNS)
    return [FileTask(Row(*values[:width]), *values[width:]) for values in sorted(rows, reverse=True)]
