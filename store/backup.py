"""A copy of the database as of one instant, taken while others go on writing."""

import os
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import apsw

from ..common import disk
from ..common.errors import BadInput, Conflict, StoreError
from . import schema
from .database import Store


def write(store: Store, target: Path, *, replace: bool = False) -> None:
    """`target` appears whole and synced, or not at all."""
    try:
        _check(store, target, replace)
        with TemporaryDirectory(dir=target.parent, prefix=".tickwork-backup-") as folder:
            copy = Path(folder, "partial")
            _copy(store, copy)
            _check(store, target, replace)
            copy.replace(target)
        disk.sync(target.parent)
    except OSError as error:
        raise BadInput(f"{target} cannot be written: {error.strerror}. Choose another place.") from None
    except apsw.Error as error:
        raise StoreError(f"{store.path} could not be copied to {target}: {error}. No backup was made.") from None


def _check(store: Store, target: Path, replace: bool) -> None:
    if target.is_dir():
        raise BadInput(f"{target} is a directory. Name a file, such as {target / 'tickwork.sqlite'}.")
    if str(target.resolve()) in [f"{store.path.resolve()}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]:
        raise BadInput(f"{target} is part of the live database. Choose another file.")
    if os.path.lexists(target) and not replace:
        raise Conflict(f"{target} exists. Choose another name, or pass --force to replace it.")
    if os.path.lexists(target) and not target.is_file():
        raise BadInput(f"{target} is not a regular file. Choose another.")
    # SQLite would replay another database's log onto the copy.
    log = Path(f"{target}-wal")
    if log.exists() and log.stat().st_size:
        raise Conflict(f"{log} belongs to a database that is open, or was not closed. Choose another name.")


def _copy(store: Store, path: Path) -> None:
    with store.db.connection().reading() as source:
        schema.copy(source, path)
    with closing(apsw.Connection(str(path))) as copy:
        if copy.execute("PRAGMA quick_check(1)").get != "ok":
            raise StoreError(f"{store.path} is damaged, so no backup was made. Restore an earlier one.")
