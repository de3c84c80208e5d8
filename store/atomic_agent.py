"""Read Atomic Agent's task store without touching it, and write what only an import sets."""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..common.errors import BadInput, Conflict
from .database import Store
from .schema import APPLICATION_ID

FILE_NAME = "tasks.sqlite"
_NEEDED = ("id", "user_message", "status", "created_at")
_WAL_HEADER_BYTES = 32
_TRIES = 10


@contextmanager
def reading(directory: Path, part_size: int) -> Iterator[Iterator[list[dict[str, Any]]]]:
    """Its rows in parts, oldest first. They come from a copy, as even a reader of a WAL database writes beside it."""
    path = directory / FILE_NAME
    with TemporaryDirectory(prefix="tickwork-import-") as folder:
        copy = Path(folder, FILE_NAME)
        try:
            _copy(path.resolve(), copy)
        except OSError as error:
            raise BadInput(f"{path} cannot be read: {error.strerror}. Name Atomic Agent's state directory.") from None
        try:
            with closing(sqlite3.connect(copy)) as db:
                db.text_factory = lambda data: data.decode(errors="replace")
                _check(db, path)
                cursor = db.execute("SELECT * FROM tasks ORDER BY created_at, rowid")
                names = [column[0] for column in cursor.description]
                parts = iter(lambda: cursor.fetchmany(part_size), [])
                yield ([dict(zip(names, values, strict=True)) for values in part] for part in parts)
        except sqlite3.Error as error:
            raise BadInput(f"{path} cannot be read: {error}.") from None


def _copy(path: Path, copy: Path) -> None:
    """Copy the file and its log. They fit together if no checkpoint ran and the log did not restart meanwhile."""
    log, copied_log = Path(f"{path}-wal"), Path(f"{copy}-wal")

    def stamp() -> tuple[int, int, bytes]:
        status = path.stat()
        try:
            with log.open("rb") as file:
                return status.st_mtime_ns, status.st_size, file.read(_WAL_HEADER_BYTES)
        except FileNotFoundError:
            return status.st_mtime_ns, status.st_size, b""

    for _ in range(_TRIES):
        before = stamp()
        shutil.copyfile(path, copy)
        try:
            shutil.copyfile(log, copied_log)
        except FileNotFoundError:
            copied_log.unlink(missing_ok=True)
        if stamp() == before:
            return
    raise Conflict(f"{path} keeps changing while it is read. Stop Atomic Agent, and import again.")


def _check(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID:
        raise BadInput(f"{path} is Tickwork's own database. Name Atomic Agent's state directory.")
    columns = {name for (name,) in db.execute("SELECT name FROM pragma_table_info('tasks')")}
    if missing := [name for name in _NEEDED if name not in columns]:
        lacking = f"column tasks.{missing[0]}" if columns else "table of tasks"
        raise BadInput(f"{path} has no {lacking}, so it is not Atomic Agent's task store.")
    if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise BadInput(f"{path} is damaged, so nothing was imported. Import from a backup of it.")


def set_past(store: Store, rows: Sequence[tuple[int, int, str, str, str]]) -> None:
    """Each is when a task was created and updated, its origin, its trigger and its id."""
    store.each("UPDATE tasks SET created_at = ?, updated_at = ?, origin = ?, trigger_source = ? WHERE id = ?", rows)
