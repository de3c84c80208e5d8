"""Find and kill all that a worker or a command has started, wherever those processes have gone.

psutil is imported on first use, so that a worker starts without it.
"""

import fcntl
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.disk import try_lock
from ..common.locks import path_of
from .protocol import WORKER_MARK

if TYPE_CHECKING:
    from psutil import Process

CHILD_MARK = "TICKWORK_CHILD"
"""In the environment of a child, to recognise descendants that left its group and lost their parent."""
HOME_MARK = "TICKWORK_WORKER_HOME"
"""The variable with the inode and path of the state directory that started the worker."""
LEASED = "ray:"
"""The prefix of a cluster worker's id. The lease follows, in ms: the longest that the worker can outlive its leader."""
AMPLE_FILES = 10_240
"""Open files enough for thousands of turns. macOS refuses a higher limit."""

# A process that outlasts SIGKILL for this long is stuck in the kernel, and will run none of its own code again.
_DYING_S = 10

held_mark: list[int] = []
"""The descriptor of this worker's locked mark file, which its children inherit. Empty until the file is locked."""
exit_callbacks: list[Callable[[], object]] = []
_lease_ends: dict[str, float] = {}


def open_files_limit() -> int:
    """The limit on open files that a worker sets. The usual 256 or 1,024 is too low for many commands at once."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return AMPLE_FILES if hard == resource.RLIM_INFINITY else min(hard, AMPLE_FILES)


def hold_mark(state_dir: str) -> None:
    """Lock this worker's mark file. If a full disk prevents that, its children are known by the variable alone."""
    if not held_mark and (mark := os.environ.get(WORKER_MARK)):
        with suppress(OSError):
            low = os.open(path_of(Path(state_dir), mark), os.O_RDONLY | os.O_CREAT, 0o600)
            try:
                # Scripts take descriptors up to 9 for themselves, as in `exec 9> lock`, which would close the mark.
                held_mark.append(fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, 10))
            finally:
                os.close(low)
            fcntl.flock(held_mark[0], fcntl.LOCK_EX)


def home_mark(state_dir: str) -> str | None:
    try:
        return f"{Path(state_dir).stat().st_ino}:{Path(state_dir).absolute()}"
    except OSError:
        return None


def reap(worker_id: str, state_dir: str) -> bool:
    """Kill what is left of another leader's worker. True once nothing that belongs to this state directory is left."""
    if worker_id.startswith(LEASED):
        now = time.monotonic()
        return now >= _lease_ends.setdefault(worker_id, now + int(worker_id.split(":")[1]) / 1000)
    number, _, mark = worker_id.partition(":")
    members, marked = _session(int(number)), _marked(state_dir, mark)
    if _belong_elsewhere(members + marked, state_dir, mark):
        return True
    # Process ids are used again, so only the mark shows that these are the worker's.
    if _where(lambda member: member in marked or member.environ().get(WORKER_MARK) == mark, members):
        _kill(members)
        return False
    return kill_strays(state_dir, mark)


def kill_session(pid: int) -> bool:
    """Kill the processes of a worker's session and their descendants, except the caller. True once none is left."""
    _kill(members := _session(pid))
    return not members


def kill_strays(state_dir: str, mark: str) -> bool:
    """Kill the descendants that have left the worker's session. True once none is left."""
    _kill(strays := _marked(state_dir, mark))
    if not strays:
        with suppress(OSError):
            path_of(Path(state_dir), mark).unlink()
    return not strays


def left_a_daemon(pid: int, mark: str) -> bool:
    """Whether a finished command left a process in another session. For speed, only higher process ids are checked."""
    session = os.getsid(0)
    # A lack of descriptors must not fail a command that has done its work.
    with suppress(OSError):
        import psutil

        for later in (each for each in psutil.pids() if each > pid):
            with suppress(psutil.Error, OSError):
                if os.getsid(later) != session and psutil.Process(later).environ().get(CHILD_MARK) == mark:
                    return True
    return False


def kill_command(group: int, mark: str) -> set[str]:
    """Kill a command's process group, the processes that carry its mark, and their descendants.

    Waits until they are dead, and returns their names.
    """
    import psutil

    worker_began, dying, names = psutil.Process().create_time(), list["Process"](), set[str]()

    def belongs(process: "Process") -> bool:
        if process.create_time() < worker_began:
            return False
        return process in dying or os.getpgid(process.pid) == group or process.environ().get(CHILD_MARK) == mark

    def kill_all() -> bool:
        found = _find(belongs, descendants=True)
        _where(lambda process: names.add(process.name()), found)
        dying[:] = _kill(found)
        return not dying

    # While the group is frozen, no parent in it can exit and hide its children from the search.
    signal_group(group, signal.SIGSTOP)
    try:
        until_dead(kill_all)
    finally:
        signal_group(group, signal.SIGKILL)
    return names


@contextmanager
def on_exit(callback: Callable[[], object]) -> Iterator[None]:
    """If the worker loses its leader within this block, call `callback` after its processes are killed."""
    exit_callbacks.append(callback)
    try:
        yield
    finally:
        exit_callbacks.remove(callback)


def until_dead(kill: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _DYING_S
    while not kill() and time.monotonic() < deadline:
        time.sleep(0.002)


def signal_group(group: int, number: int) -> bool:
    """False if the group is gone, or has become another user's, as under sudo."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _session(pid: int) -> list["Process"]:
    # A worker that is still starting has not made its session yet.
    members = _find(lambda each: pid in (each.pid, os.getsid(each.pid)), descendants=True)
    # The worker comes first: if it saw a child killed, it would report that as the turn's failure.
    return sorted(members, key=lambda member: member.pid != pid)


def _marked(state_dir: str, mark: str) -> list["Process"]:
    """The children that have a worker's mark as a variable, or have inherited its locked file."""
    path = path_of(Path(state_dir), mark).resolve()
    held = _is_held(path)

    def has_mark(process: "Process") -> bool:
        if (variables := process.environ()).get(WORKER_MARK) == mark and CHILD_MARK in variables:
            return True
        # A process that only looks at the file, as another leader may, opened it to be closed on exec.
        files = process.open_files() if held else []
        return any(file.path == str(path) and not getattr(file, "flags", 0) & os.O_CLOEXEC for file in files)

    return _find(has_mark)


def _belong_elsewhere(processes: list["Process"], state_dir: str, mark: str) -> bool:
    """Whether the processes belong to another state directory. A copied directory lists the original's workers too.

    The locked mark file decides, since it moves with its directory and a copy of it is not locked. If no process has
    the file open, `HOME_MARK` decides. If their directory is gone, as after a move to another disk, the processes
    belong to the copy.
    """

    def is_foreign(process: "Process") -> bool:
        if any(Path(file.path).name == mark and _is_held(Path(file.path)) for file in process.open_files()):
            return True
        variables = process.environ()
        home = variables.get(HOME_MARK, "") if variables.get(WORKER_MARK) == mark else ""
        directory = home.partition(":")[2]
        return home_mark(directory) == home and not Path(directory).samefile(state_dir)

    return not _is_held(path_of(Path(state_dir), mark)) and bool(_where(is_foreign, processes))


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _find(belongs: Callable[["Process"], bool], *, descendants: bool = False) -> list["Process"]:
    """The living processes that pass the test, except the caller."""
    import psutil

    found: list[Process] = []
    children: dict[int, list[Process]] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            with process.oneshot():
                if process.status() != psutil.STATUS_ZOMBIE:
                    if descendants:
                        children.setdefault(process.ppid(), []).append(process)
                    if belongs(process):
                        found.append(process)
    for process in found:
        found += children.pop(process.pid, ())
    return [process for process in set(found) if process.pid != os.getpid()]


def _where(test: Callable[["Process"], object], processes: list["Process"]) -> list["Process"]:
    """The processes that pass the test. A process that has ended meanwhile, or is another user's, fails it."""
    import psutil

    passed = []
    for process in processes:
        with suppress(psutil.Error, OSError):
            if test(process):
                passed.append(process)
    return passed


def _kill(processes: list["Process"]) -> list["Process"]:
    """Returns the processes that the signal reached."""
    return _where(lambda process: process.kill() is None, processes)  # type: ignore[func-returns-value]
