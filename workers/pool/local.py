"""Start workers on this machine, and kill them with all that they started."""

import gc
import math
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from multiprocess import context, popen_spawn_posix, reduction, spawn, util
from multiprocess.process import ORIGINAL_DIR

from .. import reaping
from ..protocol import WORKER_MARK

_RETRY_S = 1.0
# At Python's default, a tenth of a worker's time goes into scanning its modules and turns for garbage.
_OBJECTS_PER_COLLECTION = 10_000
_FILES_FOR_THE_WORKER = 32
_FILES_FOR_A_TURN = 4


class _Launch(popen_spawn_posix.Popen):  # type: ignore[misc]
    """multiprocess's `spawn`, for a leader that may be a thread of someone else's program.

    The child gets an environment of its own, and does not run that program's `__main__` again. No resource tracker is
    started: it is one more Python process, which cleans up after semaphores, and workers make none.
    """

    def _launch(self, process: Any) -> None:
        # Not `spawn.get_preparation_data`, which fails once the leader's working directory has been removed.
        path = [entry or ORIGINAL_DIR for entry in sys.path if entry or ORIGINAL_DIR]
        preparation = {"sys_path": path, "sys_argv": sys.argv}
        env = vars(process).pop("env")
        context.set_spawning_popen(self)
        try:
            pickles = b"".join([reduction.ForkingPickler.dumps(each) for each in (preparation, process)])
        finally:
            context.set_spawning_popen(None)
        # The child reads the pickles from this socket. After that, each side sees the other's death on it.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.setblocking(True)  # whatever default timeout the program has set
            python, *arguments = spawn.get_command_line(pipe_handle=theirs.fileno())
            # Without -P, a `random.py` in the current directory would be imported.
            flags = ["-P"]
            if sys.getfilesystemencoding() == "ascii":
                flags.append("-Xutf8")  # Otherwise a turn's commands, variables and paths must be ASCII.
            child = subprocess.Popen([python, *flags, *arguments], pass_fds=[*self._fds, theirs.fileno()], env=env)
            child.returncode = 0  # Keeps `subprocess` from collecting the exit code that multiprocess waits for.
            ours.sendall(pickles)
            self.pid, self.sentinel = child.pid, ours.detach()
        self.finalizer = util.Finalize(self, os.close, [self.sentinel])


class _Process(context.SpawnProcess):  # type: ignore[misc]
    _Popen = _Launch

    def __init__(self, pipe: socket.socket, env: Mapping[str, str]) -> None:
        super().__init__(name="tickwork-worker")
        self.pipe, self.env = pipe, env

    def run(self) -> None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        from ..process import main

        main(self.pipe)


class LocalWorker:
    """`id` is stored with each run, so that a later leader can find what is left of the worker."""

    host = ""
    lost = False
    """Whether a dead worker was lost with its node or the network, so that none of its turns is to blame."""

    def __init__(self, state_dir: str, withheld: Sequence[str] = ()) -> None:
        self.state_dir = state_dir
        self._mark = os.urandom(8).hex()
        variables = {**os.environ, **dict.fromkeys(withheld), WORKER_MARK: self._mark}
        # A task that runs `tickwork`, or opens a `Scheduler`, reaches the state directory that it belongs to.
        variables |= {"TICKWORK_STATE_DIR": state_dir, reaping.HOME_MARK: reaping.home_mark(state_dir)}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = _Process(theirs, {name: value for name, value in variables.items() if value is not None})
            self._process.start()
            self.pipe = ours.dup()
        self.pid: int = self._process.pid
        self.id = f"{self.pid}:{self._mark}"
        # Import it now, since the worker must be measured and killed even after an installer has removed psutil.
        import psutil  # noqa: F401

    def kill(self) -> bool:
        """Kill the worker and its processes. Call it again until it returns True, when all are known to be dead."""
        self._process.kill()
        return (
            reaping.kill_session(self.pid)
            and not self._process.is_alive()
            and reaping.kill_strays(self.state_dir, self._mark)
        )

    @property
    def code(self) -> int | None:
        code: int | None = self._process.exitcode
        return code

    def usage(self) -> tuple[int, float]:
        """Resident bytes and CPU seconds."""
        import psutil

        try:
            process = psutil.Process(self.pid)
            return process.memory_info().rss, sum(process.cpu_times()[:2])
        except psutil.Error:
            return 0, 0.0


class LocalSource:
    """Starts workers. `problem` says why it cannot. The pool uses a cluster's `RaySource` in the same way."""

    starts_slowly = False
    death_poll_s = 0.005
    """How often to check whether a killed worker is dead."""

    def __init__(self, state_dir: str) -> None:
        self.problem: str | None = None
        files = reaping.open_files_limit()
        most = max((files - _FILES_FOR_THE_WORKER) // _FILES_FOR_A_TURN, 1)
        self.most_turns = most if files < reaping.AMPLE_FILES else None
        self._state_dir = state_dir
        self._start_after = 0.0

    def start(self, *, isolated: bool) -> LocalWorker | None:
        if time.monotonic() < self._start_after:
            return None
        try:
            worker = LocalWorker(self._state_dir)
        except OSError as error:
            self._start_after = time.monotonic() + _RETRY_S
            self.problem = f"No worker can be started: {error.strerror}. Raise the limit, or free some memory."
            return None
        self.problem = None
        return worker

    def receive(self, now: float) -> None:
        pass

    def watch(self, poll: "select.poll") -> float:
        """Register the descriptors that should wake the leader, and return the longest that it may sleep."""
        return _RETRY_S if self.problem else math.inf

    def close(self) -> None:
        pass
