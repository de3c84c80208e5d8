"""Wait for a run request. With no `serve`, this process leads meanwhile, and runs that request and nothing else."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ...common import cancellation, functions
from ...common.errors import TickworkError, Waiting
from ...common.installation import Changed, installed
from ...common.locks import SERVE
from ...common.records import Drain
from ...store.database import Locked
from ...store.queue import Reach
from ..lifecycle import waits
from ..pacing import status
from ..requests.run_request import LOOK_S, RunRequest
from ..state import State
from . import signals

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from .loop import Leader


class Standing(Struct):
    """How far a request has got. `limiting` says what sets the pace, or is empty."""

    done: int
    total: int
    cost_usd: float
    limiting: str


Progress = Callable[[Standing], None]

_FAILING_S = 5.0


class Foreground:
    """`note` hears that a stopped process holds the work up."""

    def __init__(self, request: RunRequest, note: Callable[[str], None] = lambda _: None) -> None:
        self.request = request
        self._note = note
        self._stalled: str | None = None
        self._abandoned = False
        self._leader: Leader | None = None

    def wait(
        self, *, timeout: float | None = None, progress: Progress | None = None, metrics: "Metrics | None" = None
    ) -> None:
        """Call it while the request stands. A timeout lets the turns that this process is running finish first."""
        request, look_at = self.request, 0.0
        deadline = None if timeout is None else time.monotonic() + timeout
        total = request.remaining() if progress else 0

        def done() -> bool:
            nonlocal look_at
            if (began := time.monotonic()) >= look_at:
                self._tell_if_stalled()
                if progress:
                    progress(Standing(max(total - request.remaining(), 0), total, request.cost_usd(), self._limiting()))
                # Counting a large request takes a while, which a process that leads takes from its ticks.
                look_at = began + max(LOOK_S, 20 * (time.monotonic() - began))
            if request.poll():
                return True
            if self._abandoned or (deadline is not None and time.monotonic() >= deadline):
                raise Waiting(f"The wait ended before the work did. {request.still_queued()}")
            return False

        pause = 0.001
        while not done():
            if request.state.alive(SERVE):
                time.sleep(pause := min(pause * 1.2, 0.05))
            else:
                self._lead(done, metrics)

    def abandon(self) -> None:
        """From another thread: end `wait` now. Turns that this process is running are queued again."""
        self._abandoned = True
        if self._leader:
            self._leader.stop(0)

    def _limiting(self) -> str:
        state = self.request.state
        if holds := waits.holds_in_force(state):
            return waits.describe(holds[0])
        for limiter in status.current(state.directory):
            most = state.settings.max_concurrent.get(limiter.agents[0], state.settings.workers.most_turns)
            if limiter.limiting or limiter.in_flight >= 0.75 * most:
                return limiter.limiting or f"{most:,} turns at a time (maxConcurrent or workers.concurrency)"
        return ""

    def _tell_if_stalled(self) -> None:
        before, self._stalled = self._stalled, self.request.stalled()
        if self._stalled and self._stalled != before:
            self._note(f"A task has to wait. {self._stalled}")

    def _lead(self, done: Callable[[], bool], metrics: "Metrics | None") -> None:
        if installed.changed():
            raise Changed
        from ..log import Log
        from .loop import Leader

        state, log = self.request.state, Log(verbose=False)
        self._leader = leader = Leader(state, log, metrics, self.request.agents())
        if self._abandoned:  # from another thread, while the leader was being made
            leader.stop(0)
        caught: list[signal.Signals] = []

        def stop(number: signal.Signals) -> None:
            leader.stop(0 if caught or number == signal.SIGINT else state.settings.tasks.stop_grace_ms / 1000)
            caught.append(number)

        def after_tick() -> float:
            if leader.failing and not isinstance(leader.failing, Locked) and leader.failing_for() > _FAILING_S:
                raise leader.failing
            try:
                if done() or state.alive(SERVE):
                    leader.step_down()
            except Waiting:
                if leader.pool.problem:
                    raise  # That hold ends with this leader, so `wait` would only lead again.
                # `wait` meets the same answer once the turns in flight have ended.
                leader.step_down()
            return LOOK_S

        reach = Reach(requested=True, request=self.request.name)
        stoppers = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if not signals.ignored(each)]
        try:
            with signals.handled(stoppers, stop), signals.stopping_between_writes():
                leader.run(lambda: reach, after_tick)
        finally:
            self._leader = None
            log.close()
        if caught:
            signal.raise_signal(caught[0])


def wait_for(
    request: RunRequest,
    note: Callable[[str], None],
    *,
    timeout: float | None = None,
    progress: Progress | None = None,
    metrics_file: str | Path | None = None,
) -> Drain:
    functions.refuse_during_import()
    foreground = Foreground(request, note)
    cancellation.on_cancel(foreground.abandon)
    with _metrics_in(metrics_file, request.state) as metrics, request:
        try:
            foreground.wait(timeout=timeout, progress=progress, metrics=metrics)
        except KeyboardInterrupt:
            note(f"Stopped waiting, and cancelled nothing. {request.still_queued()}")
            raise
        except Waiting as error:
            error.counts = request.counts()
            raise
        return request.counts()


@contextmanager
def _metrics_in(path: str | Path | None, state: State) -> Iterator["Metrics | None"]:
    """The file is written at the start too, so that a bad path is refused before any work is done."""
    if not path:
        yield None
        return
    from .telemetry import new_metrics

    metrics = new_metrics(state)
    _write_metrics(metrics, path)
    try:
        yield metrics
    finally:
        _write_metrics(metrics, path)


def _write_metrics(metrics: "Metrics", path: str | Path) -> None:
    try:
        metrics.write_textfile(path)
    except OSError as error:
        raise TickworkError(f"The metrics file {path} cannot be written: {error.strerror}.") from None
