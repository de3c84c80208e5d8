"""Wait for a run request. With no `serve`, this process leads meanwhile, and runs that request and nothing else."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ...common import cancellation, functions
from ...common.errors import TickworkError, Waiting
from ...common.locks import SERVE
from ...common.records import Drain
from ...store import batches
from ...store.database import Locked
from ...store.queue import Reach
from ...store.run_requests import Scope
from ..lifecycle import deadlines, waits
from ..log import Log
from ..pacing import status
from ..requests.run_request import LOOK_S, RunRequest
from ..state import State
from . import loop
from .loop import Leader

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from .term import Term


class Standing(Struct):
    """A run request's progress. `limiting` says what sets the pace, or is empty."""

    done: int
    total: int
    cost_usd: float
    limiting: str


Progress = Callable[[Standing], None]

_FAILING_S = 5.0


class _Foreground(Leader):
    """The leader of a waiting command. `note` is told when a stopped process holds up the work.

    After a timeout, the turns that this process is running finish first.
    """

    def __init__(
        self,
        request: RunRequest,
        note: Callable[[str], None],
        timeout: float | None,
        progress: Progress | None,
        metrics: "Metrics | None",
    ) -> None:
        super().__init__(request.state, Log(verbose=False), metrics)
        self._request, self._note, self._progress = request, note, progress
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._total = request.remaining() if progress else 0
        self._look_at = 0.0
        self._has_led = False
        self._stalled: str | None = None
        self._caught: list[signal.Signals] = []

    def abandon(self) -> None:
        """From another thread: end the wait now. Turns that this process is running are queued again."""
        self._deadline = 0
        self.stop(at_once=True)

    def _stand_by(self, held: ExitStack) -> bool:
        if self._caught:
            # The program's own handler gets the signal now. If that returns, the wait goes on.
            number, self._caught, self._stop_at = self._caught[0], [], None
            signal.raise_signal(number)
        pause_s = 0.001
        while not self._is_done():
            if not self.state.alive(SERVE):
                return True
            time.sleep(pause_s := min(pause_s * 1.2, 0.05))
        return False

    def _expected_agents(self) -> Iterable[str]:
        return self._request.agents()

    def _begin(self, term: "Term", held: ExitStack) -> None:
        self._has_led = True
        stoppers = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if not loop.is_ignored(each)]
        held.enter_context(loop.handling_signals(stoppers, self._on_signal))
        held.enter_context(loop.stopping_between_writes())

    def _before_tick(self, term: "Term") -> Reach:
        return Reach(requested=True, request=self._request.name)

    def _after_tick(self, term: "Term") -> float:
        if term.failing and not isinstance(term.failing, Locked) and term.failing_for_s > _FAILING_S:
            raise term.failing
        try:
            if self._is_done() or self.state.alive(SERVE):
                term.claiming = False
        except Waiting:
            if term.pool.problem:
                raise  # The pool's hold ends with this term, so another term would begin at once.
            term.claiming = False  # `_stand_by` raises the same once the turns in flight have ended.
        return LOOK_S

    def _on_signal(self, number: signal.Signals) -> None:
        self._caught.append(number)
        self.stop(at_once=number == signal.SIGINT)

    def _is_done(self) -> bool:
        request = self._request
        if (began := time.monotonic()) >= self._look_at:
            before, self._stalled = self._stalled, request.stalled()
            if self._stalled and self._stalled != before:
                self._note(f"A task has to wait. {self._stalled}")
            if self._progress:
                done = max(self._total - request.remaining(), 0)
                self._progress(Standing(done, self._total, request.cost_usd(), _limiting(self.state)))
            # Counting a large request is slow, and would take that time from the ticks.
            self._look_at = began + max(LOOK_S, 20 * (time.monotonic() - began))
        if request.poll() and not self._owes_batches():
            return True
        if time.monotonic() >= self._deadline:
            raise Waiting(f"The wait ended before the work did. {request.still_queued()}")
        return False

    def _owes_batches(self) -> bool:
        """Whether batches need sending, cancelling or collecting before this leader exits.

        The next may be hours away.
        """
        if self.term:
            return self.term.claiming and self.term.has_batch_work
        return not self._has_led and batches.exist(self.state.store) and not self.state.alive(SERVE)


def _limiting(state: State) -> str:
    if holds := waits.holds_in_force(state):
        return waits.describe(holds[0])
    for limiter in status.current(state.directory):
        most = state.settings.max_concurrent.get(limiter.agents[0], state.settings.workers.most_turns)
        if limiter.limiting or limiter.in_flight >= 0.75 * most:
            return limiter.limiting or f"{most:,} turns at a time (maxConcurrent or workers.concurrency)"
    return next((f"batches: {each.sentence(state.clock())}" for each in deadlines.batched(state.store)), "")


def wait_for(
    request: RunRequest,
    note: Callable[[str], None],
    *,
    timeout: float | None = None,
    progress: Progress | None = None,
    metrics_file: str | Path | None = None,
    interrupted: str | None = None,
) -> Drain:
    """Wait for a run request to finish.

    `interrupted` replaces the note at Ctrl-C, for a caller that cancels the work.
    """
    functions.refuse_during_import()
    with _metrics_in(metrics_file, request.state) as metrics, request:
        try:
            foreground = _Foreground(request, note, timeout, progress, metrics)
            cancellation.on_cancel(foreground.abandon)
            with closing(foreground.log):
                foreground.lead()
        except KeyboardInterrupt:
            note(interrupted or f"Stopped waiting, and cancelled nothing. {request.still_queued()}")
            raise
        except Waiting as error:
            error.counts = request.counts()
            raise
        return request.counts()


def cancel_batches(state: State, note: Callable[[str], None]) -> None:
    """With no `serve`, lead just long enough to cancel the batches of tasks that have been cancelled."""
    if state.alive(SERVE) or all(batch.look_at for batch in batches.all_batches(state.store)):
        return
    wait_for(RunRequest(state, Scope(task=-1), list), note)
    for batch in batches.all_batches(state.store):
        if batch.cancelled_at and batch.error:
            note(f"A batch is still at its provider, and the next scheduler will try again. {batch.error}")


@contextmanager
def _metrics_in(path: str | Path | None, state: State) -> Iterator["Metrics | None"]:
    """The file is written at the start too, so that a bad path is refused before any work is done."""
    if not path:
        yield None
        return
    from .term import new_metrics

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
