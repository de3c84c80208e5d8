"""`python -m benchmarks.limits.self_hosted SYSTEM DIRECTORY SECONDS HOST`: one system drains rows from each server.

The servers queue what they cannot work on, and each has rows for SECONDS. It prints their figures as JSON.
"""

import asyncio
import json
import math
import re
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tickwork import At, NewTask

from ..checks import wait_until
from ..table import Figures
from ..tickwork_system import Tickwork
from .drains import peer
from .queueing import MEAN_TOKENS, Machine, Queue
from .server import completion, http, listening

SHARE, FAILED = "Share of the best, %", "Rows failed"
SCHEDULED, SLOWEST = "Scheduled task, calls", "The slowest, calls"

_CALL_S = 0.75
# Each has its places, and the calls that a second client keeps in flight.
_SERVERS = {
    "1 place": (1, 0),
    "4 places": (4, 0),
    "64 places": (64, 0),
    "64 places, second client": (64, 32),
    "256 places": (256, 0),
}
_SCHEDULED_TASKS = 9
_PATIENCE = 1.35
_ROW = re.compile(r"(row|scheduled) (\d+)")
_starting = threading.Lock()


def _keep_calling(queue: Queue, rows: Iterator[int], on_answer: Callable[[], object] = lambda: None) -> None:
    """One call in flight, for as long as there are rows."""

    def answered() -> None:
        on_answer()
        _keep_calling(queue, rows, on_answer)

    if (row := next(rows, None)) is not None:
        queue.add(queue.machine.work_s(queue.machine.length(row)), answered)


def _second_client(queue: Queue, calls: int) -> None:
    rows = count(10**6)
    for _ in range(calls):
        _keep_calling(queue, rows)


def _best_rate(machine: Machine, others: int, rows: int) -> float:
    """Work done in a second at the best fixed setting, in simulated time and so with no delay between calls.

    A higher setting gains only what it takes from a second client, and makes a scheduled task take over three calls.
    """
    queue, unsent, answered, now = Queue(machine), iter(range(rows)), list[None](), 0.0
    _second_client(queue, others)
    for _ in range(3 * machine.places - others):
        _keep_calling(queue, unsent, lambda: answered.append(None))
    while len(answered) < rows:
        queue.advance(now := queue.next_end())
    return sum(machine.work_s(machine.length(row)) for row in range(rows)) / now


class _Server:
    """A `Queue` in real time. A scheduled task's answer is of the mean length."""

    def __init__(self, machine: Machine, others: int) -> None:
        self._queue, self._others = Queue(machine), others
        self._timer: asyncio.TimerHandle | None = None
        self.first = self.last = 0.0
        """When the first row came, and when the last was answered."""
        self.answered: dict[str, tuple[float, float]] = {}
        """When each row or scheduled task was answered, and its work. An answer that nobody awaited is left out."""

    async def respond(self, _: bytes, request: dict[str, Any], gone: Callable[[], bool]) -> bytes:
        if not (found := _ROW.search(json.dumps(request.get("messages", [])[-1:]))):
            return http(400, {"error": {"message": "There is no row."}}, {})
        queue, done, is_row = self._queue, asyncio.Event(), found[1] == "row"
        tokens = queue.machine.length(int(found[2])) if is_row else MEAN_TOKENS
        self._advance()
        if not self.first:
            self.first = time.monotonic()
            _second_client(queue, self._others)
        queue.add(work_s := queue.machine.work_s(tokens), done.set, gone)
        self._advance()
        await done.wait()
        if not gone():
            self.answered[found[0]] = time.monotonic(), work_s
            self.last = time.monotonic() if is_row else self.last
        return http(200, completion(request["model"], 10, tokens), {})

    def rate(self, until: float) -> float:
        return sum(work_s for at, work_s in [*self.answered.values()] if at <= until) / (until - self.first)

    def _advance(self) -> None:
        self._queue.advance(time.monotonic())
        if self._timer:
            self._timer.cancel()
        if (end := self._queue.next_end()) < math.inf:
            self._timer = asyncio.get_running_loop().call_at(end, self._advance)


class _Drain(NamedTuple):
    has_ended: Callable[[], bool]
    completed: Callable[[], int]
    """The rows, once it has ended."""
    scheduled: Callable[[int, float], float]
    """Runs the scheduled task of this number at this epoch time, and gives how many seconds later it was answered."""


@contextmanager
def _tickwork(directory: Path, address: str, prompts: list[str]) -> Iterator[_Drain]:
    rows = directory / "rows.csv"
    rows.write_text("\n".join(["text", *prompts]))
    agent = {"url": f"http://{address}/v1", "model": "bench"}
    with closing(Tickwork(directory, settings={"agents": {"default": agent}})) as system:
        scheduler, lock = system.scheduler, threading.Lock()

        def rows_that_are(*statuses: str, limit: int) -> int:
            with lock:
                return len(scheduler.list(group="rows", status=statuses, limit=limit).items)

        def scheduled(number: int, at: float) -> float:
            with lock:
                task = scheduler.create(NewTask(user_message=f"scheduled {number}", schedule=At(round(at * 1000))))

            def answered_at() -> int:
                with lock:
                    runs = scheduler.runs(task.id).items
                return max((run.finished_at or 0 for run in runs if run.outcome == "completed"), default=0)

            time.sleep(max(0, at - time.time()))
            wait_until(answered_at, "a scheduled task is answered", every_s=0.5)
            return answered_at() / 1000 - at

        system.run("task", "create", "--from", rows, "--group", "rows", "--message", "{{text}}")
        system.start()
        yield _Drain(
            lambda: not rows_that_are("pending", "running", limit=1),
            lambda: rows_that_are("completed", limit=len(prompts)),
            scheduled,
        )


@contextmanager
def _peer(name: str, directory: Path, address: str, prompts: list[str]) -> Iterator[_Drain]:
    """A peer schedules nothing, so its scheduled task is a call from another program."""

    def scheduled(number: int, at: float) -> float:
        time.sleep(max(0, at - time.time()))
        body = {"model": "bench", "messages": [{"role": "user", "content": f"scheduled {number}"}]}
        urllib.request.urlopen(f"http://{address}/v1/chat/completions", json.dumps(body).encode()).close()
        return time.time() - at

    with peer(name, directory, address, prompts) as (process, completed):
        yield _Drain(lambda: process.poll() is not None, completed, scheduled)


def _trial(system: str, directory: Path, seconds: float, host: str, places: int, others: int) -> Figures:
    """A drain that is stopped for taking too long is scored on its pace until then, and has no count of failures."""
    directory.mkdir()
    machine = Machine(places, _CALL_S)
    server, start = _Server(machine, others), _tickwork if system == "tickwork" else partial(_peer, system)
    rows = math.ceil(seconds / _CALL_S * (places - others / 3))
    with listening(server.respond, host) as address, ThreadPoolExecutor(_SCHEDULED_TASKS) as threads:
        with ExitStack() as running:
            with _starting:
                drain = running.enter_context(start(directory, address, [f"row {n}" for n in range(rows)]))
                wait_until(lambda: server.first or drain.has_ended(), f"{system} makes a call", every_s=0.25)
            gap_s, stop_at = seconds / (_SCHEDULED_TASKS + 2), server.first + seconds * _PATIENCE + 4 * _CALL_S
            tasks = [threads.submit(drain.scheduled, n, time.time() + (n + 1) * gap_s) for n in range(_SCHEDULED_TASKS)]
            wait_until(lambda: drain.has_ended() or time.monotonic() > stop_at, "the drain ends", every_s=0.5)
            figures = {FAILED: rows - drain.completed()} if drain.has_ended() else {}
            rate = server.rate(server.last if figures else time.monotonic())
            if system == "tickwork":  # A peer's queue empties sooner once it is stopped, which flatters it.
                wait(tasks)
        took = [task.result() / _CALL_S for task in tasks]
    share = 100 * rate / _best_rate(machine, others, rows)
    return {SHARE: share, **figures, SCHEDULED: statistics.median(took), SLOWEST: max(took)}


if __name__ == "__main__":
    name, root, length, served_at = sys.argv[1:]
    with ThreadPoolExecutor(len(_SERVERS)) as pool:
        trials = {
            label: pool.submit(_trial, name, Path(root, str(n)), float(length), served_at, *server)
            for n, (label, server) in enumerate(_SERVERS.items())
        }
    print(json.dumps({label: trial.result() for label, trial in trials.items()}))
