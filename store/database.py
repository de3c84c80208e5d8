"""The store: durable transactions, errors that say what to do, and long jobs done in parts of a bounded size."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, TypeVar

import apsw
import msgspec
import peewee
from playhouse.apsw_ext import APSWDatabase

from ..common.errors import StoreError
from ..common.limits import MIB
from . import schema
from .connection import Connection

FILE_NAME = "tasks.sqlite"
T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any]
Query = str | peewee.Node
"""A query built from the models, or SQL written out. The tick uses SQL: building a query costs more than running it."""

writing_threads: set[int] = set()
"""The threads of this process that are inside a transaction."""

_DAMAGED = "is damaged or is not a database, and was left as it is. Restore a backup, or move it aside."
_UNWRITABLE = (
    "cannot be opened for writing. Check that its directory is yours and not read-only, and the limit on open files."
)
_ADVICE = {
    apsw.SQLITE_BUSY: "is locked by another process. Try again when that has finished.",
    apsw.SQLITE_FULL: "cannot grow: the disk is full. Free some space; nothing already stored is lost.",
    apsw.SQLITE_IOERR: "could not be read or written. Check the disk and its free space.",
    apsw.SQLITE_CORRUPT: _DAMAGED,
    apsw.SQLITE_NOTADB: _DAMAGED,
    apsw.SQLITE_READONLY: _UNWRITABLE,
    apsw.SQLITE_CANTOPEN: _UNWRITABLE,
}
_FAULTS = (apsw.Error, peewee.PeeweeException, UnicodeDecodeError)


class Locked(StoreError):
    """Another connection holds the write lock."""


class Replaced(StoreError):
    """The file was moved away, or a newer Tickwork has migrated it, so this process must not write to it."""


class _Database(APSWDatabase):  # type: ignore[misc]
    def _connect(self) -> Connection:
        try:
            return Connection(Path(self.database), self._timeout)
        except OSError as error:
            raise StoreError(f"{self.database} {_UNWRITABLE}") from error


class Store:
    """Each thread that uses a store gets a connection of its own. `note` is given a migration's progress."""

    def __init__(
        self, state_dir: Path, *, patience_s: float = 30, note: Callable[[str], None] = lambda _: None
    ) -> None:
        self.path = state_dir / FILE_NAME
        try:
            self._format = schema.prepare(self.path, note=note)
            self._inode = self.path.stat().st_ino
        except apsw.Error as error:
            raise self._explain(error) from error
        except OSError as error:
            raise StoreError(f"Cannot use {state_dir}: {error.strerror}. Choose another --state-dir.") from error
        self.db: Any = _Database(str(self.path), timeout=patience_s)
        self._connection: Callable[[], Connection] = self.db.connection

    def close(self) -> None:
        self.db.close()

    def all(self, sql: Query, parameters: Parameters = ()) -> list[Any]:
        if not isinstance(sql, str):
            # The models are bound to no database, since one process may have several stores open.
            text, parameters = self.db.get_sql_context().sql(sql).query()
            sql = str(text)
        try:
            if (connection := self._connection()).writing:
                return connection.execute(sql, parameters).fetchall()
            with connection.reading():
                return connection.execute(sql, parameters).fetchall()
        except _FAULTS as error:
            raise self._explain(error) from error

    def column(self, sql: Query, parameters: Parameters = ()) -> list[Any]:
        return [row[0] for row in self.all(sql, parameters)]

    def value(self, sql: Query, parameters: Parameters = ()) -> Any:
        rows = self.all(sql, parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def cursor(self, sql: str, parameters: Parameters) -> Iterator[Iterator[Any]]:
        """Iterate over rows, perhaps not to the end. The block holds a read transaction, so keep it short."""
        try:
            with self._connection().reading() as connection, closing(connection.execute(sql, parameters)) as rows:
                yield rows
        except _FAULTS as error:
            raise self._explain(error) from error

    def each(self, sql: str, rows: Iterable[Parameters]) -> None:
        """Run one statement for each row. Call it inside a transaction."""
        if rows:
            self._connection().executemany(sql, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Take the write lock, and commit durably at the end. Inside another transaction, this is a savepoint."""
        self._require_in_place()
        nested = (thread := threading.get_ident()) in writing_threads
        try:
            writing_threads.add(thread)
            if (connection := self._connection()).writing:
                with connection:
                    yield
                return
            with connection.write_lock():
                if self.value("PRAGMA user_version") != self._format:
                    raise Replaced(f"A newer Tickwork has upgraded {self.path}. Start this program again.")
                yield
                self.db.commit()
        except (apsw.Error, peewee.PeeweeException) as error:
            raise self._explain(error) from error
        finally:
            if not nested:
                writing_threads.discard(thread)

    def checkpoint(self, *, truncate: bool = False) -> int:
        """Move the WAL into the database. Returns how many pages remain in the WAL because a reader needs them."""
        try:
            return self._connection().checkpoint(truncate=truncate)
        except _FAULTS as error:
            raise self._explain(error) from error

    def cache_little(self) -> None:
        """Shrink this thread's page cache. Each long-lived thread would otherwise grow a full cache of its own."""
        self.all("PRAGMA cache_size = -1000")

    def make_way(self) -> None:
        """Pause between the parts of a long job, for long enough that a waiting leader gets the write lock."""
        time.sleep(0.015)

    def in_parts(self, items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
        for start in range(0, len(items), size):
            if start:
                self.make_way()
            yield items[start : start + size]

    def _require_in_place(self) -> None:
        with suppress(OSError):
            if self.path.stat().st_ino == self._inode:
                return
        raise Replaced(f"{self.path} was moved, replaced or deleted while in use. Start Tickwork again.")

    def _explain(self, error: Exception) -> Exception:
        # SQLite rolls back by itself on a full disk, so the failed rollback hides the error that matters.
        cause: BaseException | None = error
        while cause:
            code = getattr(cause, "result", 0) & 0xFF
            if code in _ADVICE:
                return (Locked if code == apsw.SQLITE_BUSY else StoreError)(f"{self.path} {_ADVICE[code]}")
            cause = cause.__context__
        return StoreError(f"{self.path}: {error}")


def as_json(value: object) -> str:
    """For a JSON column, or to pass a list as one parameter to `json_each`."""
    return msgspec.json.encode(value).decode()


def each_of(values: Iterable[object]) -> peewee.SQL:
    """For `in_`, as one parameter however many values there are."""
    return peewee.SQL("(SELECT value FROM json_each(?))", [as_json(list(values))])


_MOST_ROWS = 2000


def size_of(*columns: str) -> str:
    """SQL for the total bytes of these columns. `octet_length` reads only a row's header, however long the text is."""
    return " + ".join(f"coalesce(octet_length({column}), 0)" for column in columns)


TASK_SIZE = size_of("message", "options", "outside", "last_error", "result")


def fitting(sizes: Iterable[int], most_bytes: int) -> int:
    """How many of the leading sizes fit in `most_bytes` together. At least 1, so an oversized row goes alone."""
    return len(list(takewhile(lambda total: total <= most_bytes, accumulate(sizes)))) or 1


def by_size(
    store: Store, table: str, size: str, seqs: Sequence[int], most_bytes: Callable[[], int] = lambda: MIB
) -> Iterator[Sequence[int]]:
    """Split rows into parts of bounded size. Each is measured only when it is needed, as rows may grow meanwhile."""
    query = f"SELECT coalesce({size}, 0) FROM json_each(?) j LEFT JOIN {table} ON {table}.seq = j.value"
    start = 0
    while part := seqs[start : start + _MOST_ROWS]:
        if len(part) > 1:
            with store.cursor(query, [as_json(part)]) as rows:
                part = part[: fitting((row[0] for row in rows), most_bytes())]
        start += len(part)
        yield part


PAGE_BYTES = 4096
_PART_BYTES = 32 * MIB
_VACUUM_PAGES = 2000
_VACUUM_STEP_PAGES = 50
_VACUUM_S = 0.1
_READER_PATIENCE_S = 30


def part_bytes(store: Store) -> int:
    """How much one transaction may change. Even a deletion needs room, as each page it changes goes to the log."""
    from shutil import disk_usage

    room = disk_usage(store.path.parent).free
    with suppress(FileNotFoundError):
        room += Path(f"{store.path}-wal").stat().st_size
    return min(_PART_BYTES, room // 4)


def checkpoint(store: Store) -> None:
    """Checkpoint, so that the next part reuses the WAL's space. Waits for readers that prevent this."""
    deadline = time.monotonic() + _READER_PATIENCE_S
    while True:
        if store.checkpoint() * PAGE_BYTES <= part_bytes(store):
            return
        if time.monotonic() > deadline:
            raise StoreError(
                f"Another program, such as a backup, keeps reading {store.path}, so its log would grow without end. "
                "Prune again when that has finished."
            )
        store.make_way()


def unused_pages(store: Store) -> int:
    """The number of free pages that `give_back` can remove."""
    return int(store.value("PRAGMA freelist_count")) if store.value("PRAGMA auto_vacuum") else 0


def give_back(store: Store) -> None:
    """Shorten the file by its unused pages, and empty the log."""
    # The pages are counted once, so that this ends even while a leader frees more.
    unused = unused_pages(store)
    while unused > 0:
        with store.transaction():
            unused -= _vacuum(store, min(unused, _VACUUM_PAGES, part_bytes(store) // PAGE_BYTES or 1))
        checkpoint(store)
        if unused:
            store.make_way()
    store.checkpoint(truncate=True)


def _vacuum(store: Store, pages: int) -> int:
    """Remove free pages until time is up, and return how many. Each page costs a search of the free list."""
    done, deadline = 0, time.monotonic() + _VACUUM_S
    while done < pages and time.monotonic() < deadline:
        step = min(_VACUUM_STEP_PAGES, pages - done)
        store.all(f"PRAGMA incremental_vacuum({step})")
        done += step
    return done
