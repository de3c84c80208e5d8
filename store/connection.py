"""A connection whose locks survive whatever else its process does with the database's files.

SQLite takes POSIX locks, and a process loses all of those on a file when it closes any descriptor of that file. A host
program does so when it copies the state directory, or closes a `sqlite3` connection. So each lock that matters is also
held here as an open file description (OFD) lock, which belongs to one descriptor. Every copy of SQLite respects those,
in this process too. The bytes are those of https://sqlite.org/walformat.html.
"""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Self

import apsw

# Byte ranges in the database file: SQLite's SHARED lock, and the next byte, which orders our processes' opens and
# closes.
_SHARED, _IN_USE = (0x4000_0002, 510), (0x4000_0200, 1)
# Byte ranges in the -shm file. A process that finds `_ATTACHED` unlocked treats the file as stale, and rebuilds it.
_WRITE, _READ_0, _READ_1, _ATTACHED = (120, 1), (123, 1), (124, 1), (128, 1)
# Our writers lock the byte before `_WRITE` too, so one can lend `_WRITE` to SQLite and still keep the others out.
_OUR_WRITE = (119, 2)
_OPEN_PATIENCE_S = 30
_HEADER_BYTES = 96
_MACOS = sys.platform == "darwin"
_F_OFD_SETLK = 90 if _MACOS else 37

_PRAGMAS = {
    "journal_mode": "wal",  # a copy made with VACUUM INTO has lost it
    "synchronous": "full",
    "fullfsync": "on",
    "temp_store": "memory",
    "cache_size": -12_000,
    "wal_autocheckpoint": 3000,  # A drain writes the same index pages at each tick, and a checkpoint copies them once.
    "journal_size_limit": 32 * 2**20,
}


@cache
def _flock_struct(kind: int, span: tuple[int, int]) -> bytes:
    return struct.pack("qqihh", *span, 0, kind, 0) if _MACOS else struct.pack("hhqqi4x", kind, 0, *span, 0)


def _lock(descriptor: int, kind: int, span: tuple[int, int]) -> bool:
    """Take or release an OFD lock. False if someone else holds the bytes. A descriptor of -1 always succeeds."""
    try:
        if descriptor >= 0:
            fcntl.fcntl(descriptor, _F_OFD_SETLK, _flock_struct(kind, span))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _has_ofd_locks(directory: Path) -> bool:
    """Test on the directory, since closing a descriptor of the database would drop this process's POSIX locks."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        return _lock(descriptor, fcntl.F_RDLCK, (0, 1))
    except OSError:
        return False
    finally:
        os.close(descriptor)


class _Locks:
    """One process's OFD locks on one database. If OFD locks are unavailable, both descriptors stay at -1."""

    def __init__(self, path: Path) -> None:
        self.database = self.index = -1
        self.connections = 0
        self.readers: set[object] = set()
        self.has_writer = False
        self._path = path
        self._usable = os.access(path, os.W_OK) and _has_ofd_locks(path.parent)

    def announce(self) -> bool:
        """Mark the database as in use, before connecting. False while another process closes the last connection."""
        with _mutex:
            if self._usable and self.database < 0:
                self.database = os.open(self._path, os.O_RDWR)
        return _lock(self.database, fcntl.F_RDLCK, _IN_USE)

    def attach(self) -> bool:
        """Take the shared locks. Call this after SQLite's first read, or SQLite would trust a stale -shm file."""
        with _mutex:
            if self._usable and self.index < 0:
                self.index = os.open(f"{self._path}-shm", os.O_RDWR)
        return _lock(self.database, fcntl.F_RDLCK, _SHARED) and _lock(self.index, fcntl.F_RDLCK, _ATTACHED)

    def header(self) -> bytes:
        """The header of the -shm file, which changes with every commit."""
        return os.pread(self.index, _HEADER_BYTES, 0) if self.index >= 0 else b""

    def has_other_user(self) -> bool:
        """Whether this process has the -shm file open a third time, beside our descriptor and that of our SQLite."""
        count = 0
        with suppress(OSError):
            index = os.fstat(self.index)
            for entry in Path("/dev/fd").iterdir():
                with suppress(OSError):
                    count += os.path.samestat(os.fstat(int(entry.name)), index)
        return count > 2

    def detach(self) -> None:
        """If no other process uses the database, let SQLite move the log into it and delete the log as it closes."""
        if _lock(self.database, fcntl.F_WRLCK, _IN_USE):
            _lock(self.database, fcntl.F_UNLCK, _SHARED)
            _lock(self.index, fcntl.F_UNLCK, _ATTACHED)

    def close(self) -> None:
        for descriptor in {self.database, self.index} - {-1}:
            os.close(descriptor)
        self.database = self.index = -1


_locks_by_file: dict[tuple[int, int], _Locks] = {}
_mutex = threading.RLock()


def _after_fork() -> None:
    """A child takes locks of its own, or it would keep the write lock of a parent that was killed."""
    global _mutex
    _mutex = threading.RLock()
    for locks in list(_locks_by_file.values()):
        locks.close()
        locks.readers, locks.has_writer = set(), False
        with suppress(OSError):
            if locks.announce():
                locks.attach()


os.register_at_fork(after_in_child=_after_fork)


class Connection(apsw.Connection):
    """For one thread at a time. `patience_s` is how long it waits for the write lock."""

    writing = False
    _open = False

    def __init__(self, path: Path, patience_s: float) -> None:
        self._patience_s, status = patience_s, path.stat()
        with _mutex:
            self._file = key = status.st_dev, status.st_ino
            self._locks = _locks_by_file.get(key) or _locks_by_file.setdefault(key, _Locks(path.resolve()))
            self._locks.connections += 1
            self._open = True
        try:
            _wait_for(self._locks.announce, _OPEN_PATIENCE_S)
            super().__init__(str(path), statementcachesize=256)
            self.set_busy_timeout(int(patience_s * 1000))
            for name, value in _PRAGMAS.items():
                self.pragma(name, value)
            self.pragma("user_version")
            _wait_for(self._locks.attach, _OPEN_PATIENCE_S)
        except BaseException:
            self.close()
            raise

    def close(self, force: bool = False) -> None:
        with _mutex:
            if not self._open:
                return
            locks, self._open = self._locks, False
            locks.connections -= 1
            # If the host program has a `sqlite3` connection open, this close drops its POSIX locks, so our OFD locks
            # stay to protect it.
            if last := not locks.connections and not locks.has_other_user():
                del _locks_by_file[self._file]
                locks.detach()
            try:
                super().close(force)
            finally:
                if last:
                    locks.close()

    __del__ = close

    @contextmanager
    def reading(self) -> Iterator[Self]:
        """Keep checkpoints from overwriting what the block reads.

        Locking `_READ_0` blocks checkpoints. If a running checkpoint holds it, `_READ_1` keeps the next one from
        passing this reader.
        """
        locks, reader = self._locks, object()
        try:
            with _mutex:
                locks.readers.add(reader)
                if not _lock(locks.index, fcntl.F_RDLCK, _READ_0):
                    _lock(locks.index, fcntl.F_RDLCK, _READ_1)
            yield self
        finally:
            with _mutex:
                locks.readers.discard(reader)
                if not locks.readers:
                    _lock(locks.index, fcntl.F_UNLCK, (_READ_0[0], 2))

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Begin a transaction, which is rolled back unless the block commits it.

        The lock lasts to the end of the block, so it also covers the checkpoint that may follow a commit.
        """
        try:
            # An attempt that had to wait for another writer always fails, so make a second one at once.
            _wait_for(lambda: self._begin() or self._begin(), self._patience_s)
            yield
        finally:
            try:
                if self.in_transaction:
                    self.execute("ROLLBACK")
            finally:
                if self.writing:
                    self._end_write()

    def checkpoint(self, *, truncate: bool = False) -> int:
        """Move the WAL into the database. Returns how many pages remain in the WAL because a reader needs them."""
        with self.write_lock():
            self.execute("COMMIT")  # SQLite checkpoints only outside a transaction.
            if truncate:
                _lock(self._locks.index, fcntl.F_UNLCK, _WRITE)
            # Other writers wait meanwhile, so this must not wait for readers.
            self.set_busy_timeout(0)
            try:
                _, logged, moved = self.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if truncate else 'PASSIVE'})").get
            finally:
                self.set_busy_timeout(int(self._patience_s * 1000))
        return int(logged - moved)

    def _begin(self) -> bool:
        """Exchange SQLite's write lock for ours. False if another writer got in between, or has committed meanwhile."""
        locks = self._locks
        header = locks.header()
        self.execute("BEGIN IMMEDIATE")
        if not locks.has_writer:
            self.writing = locks.has_writer = True
            if locks.index >= 0:
                fcntl.lockf(locks.index, fcntl.LOCK_UN, 1, _WRITE[0])
            if _lock(locks.index, fcntl.F_WRLCK, _OUR_WRITE) and locks.header() == header:
                return True
            self._end_write()
        self.execute("COMMIT")  # The transaction is empty. A rollback would alter the -shm file under the other writer.
        return False

    def _end_write(self) -> None:
        _lock(self._locks.index, fcntl.F_UNLCK, _OUR_WRITE)
        self.writing = self._locks.has_writer = False


def _wait_for(attempt: Callable[[], bool], patience_s: float) -> None:
    deadline = time.monotonic() + patience_s
    while not attempt():
        if time.monotonic() > deadline:
            raise apsw.exception_for(apsw.SQLITE_BUSY)
        time.sleep(0.001)
