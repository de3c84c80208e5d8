"""Make sure that a worker is dead, with all that it started, wherever those processes have gone."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from ..common.disk import try_lock
from ..common.locks import path_of
from .protocol import WORKER_MARK

if TYPE_CHECKING:
    import psutil

CHILD_MARK = "TICKWORK_CHILD"
"""In the environment of a child, to recognise descendants that left its group and lost their parent."""

HOME_MARK = "TICKWORK_WORKER_HOME"
"""Beside the worker's mark: the inode and path of the state directory that started the worker."""

held_mark: list[int] = []
"""The descriptor that this worker's children inherit, once it has one."""


def hold(state_dir: str) -> None:
    """Lock this worker's mark file. If a full disk prevents that, its children are known by the variable alone."""
    if not held_mark and (mark := os.environ.get(WORKER_MARK)):
        with suppress(OSError):
            held_mark.append(os.open(path_of(Path(state_dir), mark), os.O_RDONLY | os.O_CREAT, 0o600))
            fcntl.flock(held_mark[0], fcntl.LOCK_EX)


def home_mark(state_dir: str) -> str | None:
    try:
        return f"{Path(state_dir).stat().st_ino}:{Path(state_dir).absolute()}"
    except OSError:
        return None


def belong_elsewhere(processes: list["psutil.Process"], state_dir: str, mark: str) -> bool:
    """Whether a worker's processes are another state directory's. A copy knows the marks of the original's workers.

    The locked file decides, since it moves with its directory and a copy of it is not locked. Where no process has it
    open, the variable does. Processes whose directory is gone, as after a move to another disk, belong to its copy.
    """
    import psutil

    if _is_held(path_of(Path(state_dir), mark)):
        return False
    for process in processes:
        with suppress(psutil.Error, OSError):
            if any(Path(file.path).name == mark and _is_held(Path(file.path)) for file in process.open_files()):
                return True
            variables = process.environ()
            if variables.get(WORKER_MARK) == mark and (home := variables.get(HOME_MARK)):
                directory = home.partition(":")[2]
                if home_mark(directory) == home and not Path(directory).samefile(state_dir):
                    return True
    return False


def marked_processes(state_dir: str, mark: str) -> list["psutil.Process"]:
    import psutil

    path = path_of(Path(state_dir), mark).resolve()
    held, found = _is_held(path), []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            variables = process.environ()
            by_variable = variables.get(WORKER_MARK) == mark and CHILD_MARK in variables
            if by_variable or (held and _has_inherited(process, path)):
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def discard(state_dir: str, mark: str) -> None:
    with suppress(OSError):
        path_of(Path(state_dir), mark).unlink()


def _has_inherited(process: "psutil.Process", path: Path) -> bool:
    """A process that only looks at the file, as another leader may, opened it to be closed on exec."""
    return any(file.path == str(path) and not getattr(file, "flags", 0) & os.O_CLOEXEC for file in process.open_files())


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


LEASED = "ray:"
"""Begins the id of a worker on a cluster. Its lease follows, in ms: its node kills it that long after its leader."""
_lease_ends: dict[str, float] = {}


def reap(worker_id: str, state_dir: str) -> bool:
    """Kill what is left of another leader's worker. True once nothing is that belongs to this state directory."""
    if worker_id.startswith(LEASED):
        now = time.monotonic()
        return now >= _lease_ends.setdefault(worker_id, now + int(worker_id.split(":")[1]) / 1000)
    number, _, mark = worker_id.partition(":")
    members = _members(int(number))
    marked = marked_processes(state_dir, mark)
    if belong_elsewhere(members + marked, state_dir, mark):
        return True
    # Process ids are used again, so only the mark shows that these are the worker's.
    if any(_has_mark(member, mark) for member in members) or set(members) & set(marked):
        _kill(members)
        return False
    return kill_strays(state_dir, mark)


def kill_strays(state_dir: str, mark: str) -> bool:
    """Kill the descendants that have left the worker's session. True once none is left."""
    if strays := marked_processes(state_dir, mark):
        _kill(strays)
    else:
        discard(state_dir, mark)
    return not strays


def kill_session(pid: int) -> bool:
    """Kill the processes of a worker's session and their descendants, except the caller. True once none is left."""
    members = _members(pid)
    _kill(members)
    return not members


def _members(session: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            # A worker that is still starting has not made its session yet.
            if pid == session or os.getsid(pid) == session:
                members.append(psutil.Process(pid))
    pids = {member.pid for member in members}
    for member in list(members):
        with suppress(psutil.Error):
            if member.ppid() not in pids:
                members += member.children(recursive=True)
    living = [member for member in set(members) if member.pid != os.getpid() and _lives(member)]
    # The worker comes first: if it saw a child killed, it would report that as the turn's failure.
    return sorted(living, key=lambda member: member.pid != session)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _has_mark(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(WORKER_MARK) == mark
    except psutil.Error:
        return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
