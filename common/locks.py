"""Liveness and wake-ups between processes. A process holds a named file lock, which the OS frees when it dies."""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

from .disk import try_lock
from .errors import StoreError

SERVE = "serve"
PAUSED = "paused"
"""Held by `serve` while an upgrade keeps it from starting turns. The lock's published text is the cause."""
LEADER_PREFIX = "leader-"
Liveness = Literal["running", "stopped", "dead"]

# Matches the names from `Lock.new` and the marks of workers, whose files are deleted after use.
_TEMPORARY = re.compile(rf"({LEADER_PREFIX})?[0-9a-f]{{16}}")


def path_of(state_dir: Path, name: str) -> Path:
    return state_dir / "run" / name


class Lock:
    """A named lock that this process holds. Its file has the process id, and then any published text."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.name = path.name
        self._path = path
        self._descriptor: int | None = descriptor
        self.publish("")

    @classmethod
    def take(cls, state_dir: Path, name: str, *, patience_s: float = 0) -> Self | None:
        """None if the lock is taken. `holder` also takes it for an instant, which `patience_s` can wait out."""
        path = path_of(state_dir, name)
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StoreError(f"Cannot write to {path.parent}: {error.strerror}.") from error
        deadline = time.monotonic() + patience_s
        while not try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.005)
        os.ftruncate(descriptor, 0)
        return cls(path, descriptor)

    @classmethod
    def new(cls, state_dir: Path, prefix: str = "") -> Self:
        """Take a lock under a new, unique name. Later names sort after earlier ones."""
        while not (lock := cls.take(state_dir, f"{prefix}{time.time_ns():016x}")):
            pass
        return lock

    def publish(self, text: str) -> None:
        """Store text that other processes can read with `published`. On a full disk, nothing is written."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.ftruncate(self._descriptor, os.pwrite(self._descriptor, f"{os.getpid()}\n{text}".encode(), 0))

    def release(self) -> None:
        if self._descriptor is not None:
            # A fixed name keeps its file. Otherwise one process could lock the removed file, and another a new one.
            if _TEMPORARY.fullmatch(self.name):
                self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Holder(NamedTuple):
    pid: int | None
    published: str

    def is_stopped(self) -> bool:
        """Whether Ctrl-Z or SIGSTOP has suspended the process."""
        if self.pid in (None, os.getpid()):
            return False
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False


def holder(state_dir: Path, name: str) -> Holder | None:
    try:
        with path_of(state_dir, name).open() as file:
            if try_lock(file.fileno(), fcntl.LOCK_SH):
                return None
            pid, _, text = file.read().partition("\n")
    except FileNotFoundError:
        return None
    return Holder(int(pid) if pid.isdecimal() else None, text)


def published(state_dir: Path, name: str) -> str | None:
    """The text that the lock's holder has published, or None if the lock is free."""
    found = holder(state_dir, name)
    return found.published if found else None


def alive(state_dir: Path, name: str) -> bool:
    return holder(state_dir, name) is not None


def liveness(state_dir: Path, name: str) -> Liveness:
    found = holder(state_dir, name)
    return "dead" if not found else "stopped" if found.is_stopped() else "running"


def leaders(state_dir: Path) -> list[Holder]:
    """`serve` and the commands that run turns, oldest first."""
    names = sorted(path.name for path in path_of(state_dir, "").glob(LEADER_PREFIX + "?" * 16))
    return [found for name in names if (found := holder(state_dir, name))]


def sweep(state_dir: Path) -> None:
    """Remove the files of dead holders. A recent file is kept, since its creator may be about to lock it."""
    for path in path_of(state_dir, "").glob("*"):
        with suppress(FileNotFoundError):
            old = _TEMPORARY.fullmatch(path.stem) and path.stat().st_mtime < time.time() - 60
            if old and not alive(state_dir, path.stem):
                path.unlink()


_SUFFIX = ".wakeup"


class Wakeup:
    """The named pipe, beside a leader's lock, through which other processes wake that leader."""

    def __init__(self, state_dir: Path, leader: str) -> None:
        self._path = path_of(state_dir, leader + _SUFFIX)
        os.mkfifo(self._path, 0o600)
        self.descriptor = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 65536)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self.descriptor)


def wake(state_dir: Path, *, but: str = "") -> None:
    """Wake every leader except the one named `but`. A lost wake-up only delays work until the next tick."""
    with suppress(OSError), os.scandir(path_of(state_dir, "")) as entries:
        for entry in entries:
            if entry.name.endswith(_SUFFIX) and entry.name != but + _SUFFIX:
                with suppress(OSError):
                    descriptor = os.open(entry.path, os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        os.write(descriptor, b"!")
                    finally:
                        os.close(descriptor)
