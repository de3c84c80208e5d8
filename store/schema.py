"""Bring a database to the present format, and refuse one that is not ours to change."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import apsw

from ..common import disk, locks
from ..common.errors import StoreError
from .connection import Connection

APPLICATION_ID = int.from_bytes(b"Tick")
MIGRATIONS = Path(__file__).with_name("migrations")
# It lets `prune` give space back. In a file that has tables it takes effect at the next VACUUM.
_INCREMENTAL_VACUUM = "PRAGMA auto_vacuum = INCREMENTAL"
_PATIENCE_S = 30
_PROGRESS_S = 2
_LARGE_BYTES = 50 * 2**20


def prepare(path: Path, migrations: Path = MIGRATIONS, note: Callable[[str], None] = lambda _: None) -> int:
    """Create or upgrade the database if need be, and return its format."""
    scripts = sorted(script for script in migrations.iterdir() if script.suffix == ".sql")
    latest = len(scripts)
    if path.exists() and _version(path, latest) == latest:
        return latest
    with disk.locked(path.parent):
        if not path.exists():
            _sync_parents(path.parent)
            path.touch(mode=0o600)
        if (version := _version(path, latest)) < latest:
            script = "".join(each.read_text("utf-8") for each in scripts[version:])
            script += f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {latest};"
            if version:
                _upgrade(path, script, version, note)
            else:
                _create(path, script)
    return latest


def copy(db: apsw.Connection, target: Path) -> None:
    """Write the database, as of one instant, to a new file that only its owner can read, and sync that."""
    target.touch(mode=0o600)
    # Unlike VACUUM INTO, this keeps WAL mode, so the copy can take the place of the original as it is.
    with closing(apsw.Connection(str(target))) as copied, copied.backup("main", db, "main") as backup:
        backup.step()
    disk.sync(target)


def _sync_parents(state_dir: Path) -> None:
    """A power cut could otherwise take a new directory away, with all that was synced inside it."""
    for parent in state_dir.resolve().parents:
        with suppress(OSError):  # A directory that we cannot read is not one that we just created.
            disk.sync(parent)


def _read_only(path: Path) -> apsw.Connection:
    db = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READONLY)
    db.set_busy_timeout(_PATIENCE_S * 1000)
    return db


def _version(path: Path, latest: int) -> int:
    # Read-only: the file may be another program's, and closing a writable connection would checkpoint it.
    with closing(_read_only(path)) as db:
        application, version, objects = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).get
    if application != APPLICATION_ID and (application or version or objects):
        raise StoreError(
            f"{path} belongs to another program, and was left as it is. Choose another --state-dir; "
            "`tickwork import atomic-agent DIR` copies Atomic Agent's tasks."
        )
    if version > latest:
        raise StoreError(
            f"{path} is from a newer Tickwork (format {version}; this one reads up to {latest}). Upgrade Tickwork."
        )
    return int(version)


def _create(path: Path, script: str) -> None:
    with closing(apsw.Connection(str(path))) as db:
        db.set_busy_timeout(_PATIENCE_S * 1000)
        if not path.stat().st_size:
            # A kill at this moment could leave a rollback journal, which `_version` cannot recover on its read-only
            # connection.
            db.pragma("journal_mode", "MEMORY")
        db.execute(f"{_INCREMENTAL_VACUUM}; PRAGMA journal_mode = WAL").fetchall()
    with closing(Connection(path, _PATIENCE_S)) as db:
        db.execute(f"BEGIN IMMEDIATE; {script} COMMIT").fetchall()


def _upgrade(path: Path, script: str, version: int, note: Callable[[str], None]) -> None:
    """Copy the old file, and then run the script in one transaction."""
    state_dir, kept = path.parent, path.with_suffix(f".format-{version}.sqlite")
    # Holding the lock of `serve` keeps an older one from starting meanwhile.
    serve = locks.Lock.take(state_dir, locks.SERVE, patience_s=0.3) or _refuse(path)
    with serve, closing(Connection(path, _PATIENCE_S)) as db:
        # Indexes are sorted, and VACUUM's copy is made, on disk: they may be larger than memory.
        db.execute(f"{_INCREMENTAL_VACUUM}; PRAGMA cache_size = -64000; PRAGMA temp_store = DEFAULT").fetchall()
        db.execute("BEGIN IMMEDIATE")
        owners = db.execute("SELECT DISTINCT owner FROM sessions WHERE owner IS NOT NULL").fetchall()
        if any(locks.alive(state_dir, str(owner)) for (owner,) in owners):
            _refuse(path)
        progress = _Progress(note, path)
        db.set_progress_handler(progress.show, 100_000)
        progress.begin(f"copying it to {kept.name}")
        _keep_copy(path, kept)
        progress.begin("converting its tasks")
        db.execute(f"{script} COMMIT").fetchall()
        progress.begin("compacting it")
        # The upgrade is complete without this, which only gives back the space of the old tables.
        with suppress(apsw.Error):
            db.execute("VACUUM")
    note(f"Upgraded {path} from format {version}. The old database is kept as {kept.name}; delete it once all is well.")


def _keep_copy(path: Path, kept: Path) -> None:
    partial = kept.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    try:
        # A connection that holds the write lock cannot be the source of a copy.
        with closing(_read_only(path)) as source:
            copy(source, partial)
        partial.replace(kept)
        disk.sync(kept.parent)
    finally:
        partial.unlink(missing_ok=True)


def _refuse(path: Path) -> NoReturn:
    locks.wake(path.parent)  # so that a `serve` that can restart itself does
    raise StoreError(
        f"{path} must be upgraded, but an older Tickwork is still running on it, so it was left as it is. "
        "Stop that one, or run `systemctl --user restart tickwork`, and try again."
    )


class _Progress:
    """Reports an upgrade's progress every few seconds. A quick upgrade reports nothing."""

    def __init__(self, note: Callable[[str], None], path: Path) -> None:
        self._note, self._path = note, path
        self._began = self._shown_at = time.monotonic()
        self._step, self._doing = 0, ""

    def begin(self, doing: str) -> None:
        self._step, self._doing = self._step + 1, doing
        self.show(force=self._path.stat().st_size > _LARGE_BYTES)

    def show(self, *, force: bool = False) -> bool:
        """This is also SQLite's progress handler, which must return False to let the statement go on."""
        if force or time.monotonic() - self._shown_at >= _PROGRESS_S:
            self._shown_at = time.monotonic()
            took = self._shown_at - self._began
            self._note(f"Upgrading {self._path.name}, step {self._step} of 3: {self._doing} ({took:.0f} s)")
        return False
