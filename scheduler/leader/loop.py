"""The life cycle of every leader: stand by, tick for a term, and step down or stop without losing a turn.

A waiting command (foreground.py), a program's `serving()` (serving.py) and `serve` (server.py) differ only in when
they may lead, what they may start, and what they do between ticks.
"""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from ...common.installation import Changed, installed
from ...store.database import writing_threads
from ...store.queue import Reach
from ..log import Log
from ..state import State

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from .term import Term


@contextmanager
def handling_signals(signals: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Only the main thread may have handlers; in any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        signals = ()
    before = {each: signal.signal(each, lambda number, _: handler(signal.Signals(number))) for each in signals}
    try:
        yield
    finally:
        for each, previous in before.items():
            signal.signal(each, previous)


def is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def stopping_between_writes() -> AbstractContextManager[None]:
    """Put off Ctrl-Z until no transaction is open, since a stopped process would keep SQLite's one write lock."""

    def stop(number: signal.Signals) -> None:
        if writing_threads:
            again = threading.Timer(0.001, os.kill, (os.getpid(), number))
            again.daemon = True
            again.start()
        else:
            ours = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, ours)

    return handling_signals([signal.SIGTSTP] if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL else [], stop)


# How long a turn has to obey its `Stop`, before its worker is killed.
_KILL_AFTER_S = 3.0
_WINDING_DOWN_POLL_S = 0.1


class Leader(ABC):
    """Several leaders may run at once, but a session has one at a time. `term` is set while this one leads."""

    def __init__(self, state: State, log: Log, metrics: "Metrics | None" = None) -> None:
        self.state = state
        self.log = log
        self.term: Term | None = None
        self._metrics = metrics
        self._stop_at: float | None = None

    def lead(self) -> None:
        """Lead until stopped or no longer needed. Raises `Changed` if a new term would begin after an upgrade."""
        while True:
            with ExitStack() as held:
                if not self._stand_by(held):
                    return
                if installed.changed():
                    raise Changed
                # Imported late, so that a command which only waits for `serve` does not load the tick.
                from .term import Term

                self.term = term = Term(self.state, self.log, self._metrics, self._expected_agents())
                try:
                    self._begin(term, held)
                    self._keep_ticking(term)
                finally:
                    self.term = None
                    term.close(lambda: self.stopping)

    def stop(self, *, at_once: bool = False) -> float:
        """Start no more turns, and requeue those that outlast the grace period. Returns that period, in seconds.

        A second call ends the grace period. This is safe in a signal handler and from another thread.
        """
        grace_s = 0 if at_once or self.stopping else self.state.settings.tasks.stop_grace_ms / 1000
        self._stop_at = min(time.monotonic() + grace_s, self._stop_at or float("inf"))
        self.state.wake_leaders()
        return grace_s

    @property
    def stopping(self) -> bool:
        return self._stop_at is not None

    @abstractmethod
    def _stand_by(self, held: ExitStack) -> bool:
        """Wait until this process may lead, or return False to quit. `held` is closed when the term ends."""

    @abstractmethod
    def _begin(self, term: "Term", held: ExitStack) -> None: ...

    @abstractmethod
    def _before_tick(self, term: "Term") -> Reach:
        """Returns what the tick may start. It is not called once the leader has stepped down."""

    @abstractmethod
    def _after_tick(self, term: "Term") -> float:
        """Returns the longest sleep, in seconds.

        Clear `term.claiming` to step down once the running turns have ended.
        """

    def _expected_agents(self) -> Iterable[str]:
        return ()

    def _keep_ticking(self, term: "Term") -> None:
        while term.busy or term.claiming:
            term.claiming = term.claiming and not self.stopping and not installed.changed()
            term.wakeup.clear()
            began = time.monotonic()
            wake_at = term.tick(self._before_tick(term) if term.claiming else None)
            sleep_s = self._after_tick(term)
            if self._stop_at is not None and (late_s := time.monotonic() - self._stop_at) >= 0:
                term.stop_turns()
                if late_s >= _KILL_AFTER_S:
                    return
            if not term.claiming:
                sleep_s = min(sleep_s, _WINDING_DOWN_POLL_S) if term.busy else 0
            term.sleep(sleep_s, began, wake_at)
