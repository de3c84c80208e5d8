"""Workers on this machine: start one, and make sure that one is dead with all that it started."""

import math
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from ..process import boot, worker
from ..protocol import WORKER_MARK
from ..reaping import HOME_MARK, home_mark, kill_session, kill_strays

_starting = threading.Lock()


def start(process: Any, env: Mapping[str, str]) -> None:
    from multiprocess import resource_tracker, spawn, util

    def without_main(usual: Any, name: str) -> dict[str, Any]:
        """Spawn would run the caller's script again in the new process."""
        return {key: value for key, value in usual(name).items() if not key.startswith("init_main_")}

    def with_env(_usual: Any, path: str, argv: Sequence[str], descriptors: Sequence[int]) -> int:
        started = subprocess.Popen(argv, executable=path, pass_fds=descriptors, env=env)
        started.returncode = 0  # or `subprocess` would collect the exit code, which multiprocess waits for
        return started.pid

    with (
        _starting,
        Path(os.devnull).open("wb") as nowhere,
        # The tracker is one more Python process, of 10 MiB, that cleans up after semaphores. Workers make none.
        _replaced(resource_tracker, "getfd", lambda _usual: nowhere.fileno()),
        _replaced(spawn, "get_preparation_data", without_main),
        _replaced(util, "spawnv_passfds", with_env),
    ):
        process.start()


@contextmanager
def _replaced(module: object, name: str, function: Any) -> Iterator[None]:
    """For this thread only. `function` is given the usual one before its arguments."""
    usual, ours = getattr(module, name), threading.get_ident()
    setattr(module, name, lambda *given: function(usual, *given) if threading.get_ident() == ours else usual(*given))
    try:
        yield
    finally:
        setattr(module, name, usual)


_RETRY_S = 1.0
_SAFE_PATH = os.environ.get("PYTHONSAFEPATH")


class LocalWorker:
    """`id` is stored with each run, so that a later leader can find what is left of the worker."""

    host = ""
    lost = False

    def __init__(self, state_dir: str, withheld: Sequence[str] = ()) -> None:
        import multiprocess

        self.state_dir = state_dir
        context = multiprocess.get_context("spawn")
        ours, theirs = context.Pipe()
        self._mark = mark = os.urandom(8).hex()
        self._process = context.Process(target=boot.serve, args=(theirs, _SAFE_PATH), name="tickwork-worker")
        # Spawn runs `python -c`, which would import a `random.py` that lies in the current directory.
        variables = {**os.environ, **dict.fromkeys(withheld), "PYTHONSAFEPATH": "1"}
        variables |= {WORKER_MARK: mark, HOME_MARK: home_mark(state_dir)}
        env = {name: value for name, value in variables.items() if value is not None}
        with ours, theirs:
            start(self._process, env)
            self.pipe = socket.socket(fileno=os.dup(ours.fileno()))
        self.pid: int = self._process.pid
        self.id = f"{self.pid}:{mark}"

    def kill(self) -> bool:
        """True once the worker and its processes are known to be dead."""
        self._process.kill()
        return kill_session(self.pid) and not self._process.is_alive() and kill_strays(self.state_dir, self._mark)

    @property
    def code(self) -> int | None:
        code: int | None = self._process.exitcode
        return code

    def usage(self) -> tuple[int, float]:
        """Resident bytes and CPU seconds."""
        try:
            process = psutil.Process(self.pid)
            return process.memory_info().rss, sum(process.cpu_times()[:2])
        except psutil.Error:
            return 0, 0.0


class LocalSource:
    starts_slowly = False
    death_poll_s = 0.005

    def __init__(self, state_dir: str) -> None:
        self.problem: str | None = None
        self.most_turns = worker.most_turns()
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
        return _RETRY_S if self.problem else math.inf

    def close(self) -> None:
        pass
