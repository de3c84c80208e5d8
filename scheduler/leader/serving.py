"""Fire all of a state directory's schedules: the duties of any process that does, and a program's `serving()`."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from ...common import cancellation
from ...common.errors import TickworkError
from ...common.installation import installed
from ...common.locks import SERVE, Lock
from ...store.queue import EVERYTHING, REQUESTED, Reach
from ..log import Log
from ..settings import config
from ..state import State
from . import housekeeping
from .loop import Leader
from .term import Term

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from ..reports.listener import Answer, Listener

WANTED = "serve-wanted"
"""The lock by which `serve` asks a program to give up the lock `SERVE`."""
_STANDBY_S = 0.25


class Serving(Leader):
    """A leader that also reloads the settings, tidies up and listens to Telegram.

    `answer` handles the owner's messages.
    """

    def __init__(self, state: State, log: Log, answer: "Answer | None", metrics: "Metrics | None" = None) -> None:
        super().__init__(state, log, metrics)
        self._answer = answer
        self._telegram: Listener | None = None
        self._stamp = state.settings.stamp
        self._calendars = housekeeping.Calendars(state)

    @property
    def reach(self) -> Reach:
        tasks = self.state.settings.tasks
        return EVERYTHING if tasks.enabled and tasks.scheduler_enabled else REQUESTED

    def _begin(self, term: Term, held: ExitStack) -> None:
        term.lock.publish(config.digest(self.state.settings))
        # Commands that are leading step down once they find us here.
        self.state.wake_leaders()
        held.callback(self._close_telegram)
        self._listen_to_telegram()
        held.enter_context(housekeeping.hourly(self.state, self.log))

    def _before_tick(self, term: Term) -> Reach:
        # Reload changed settings, since commands read them afresh and could accept a task whose agent or channel is
        # unknown here.
        stamp = config.stamp(self.state.directory)
        # An editor may take a file away for a moment as it saves.
        if stamp != self._stamp and stamp.keys() >= self._stamp.keys():
            self._reload(term, if_changed=True)
        self._calendars.look_ahead()
        return self.reach

    def _reload(self, term: Term, *, if_changed: bool = False) -> bool:
        """Read the settings again. True if new ones are now in force."""
        self._stamp = config.stamp(self.state.directory)
        try:
            settings = config.load(self.state.directory)
        except TickworkError as error:
            self.log.write("error", "reload_refused", error=f"{error} The earlier settings stay in force.")
            return False
        if if_changed and settings == self.state.settings:
            return False
        self.state.settings = settings
        self.log.lines.json = self.log.verbose and settings.log.format == "json"
        term.configure()
        term.lock.publish(config.digest(settings))
        self._listen_to_telegram()
        return True

    def _listen_to_telegram(self) -> None:
        """Once started, the listener follows the settings by itself. After an upgrade, the new version starts it."""
        if self._answer and not self._telegram and self.state.settings.telegram.listen and not installed.changed():
            from ..reports.listener import Listener

            self._telegram = Listener(self.state, self.log, self._answer)

    def _close_telegram(self) -> None:
        if self._telegram:
            self._telegram.close()
            self._telegram = None


class _Embedded(Serving):
    """Leads on a thread whenever no other process serves the directory, and stands by otherwise."""

    def __init__(self, state: State, answer: "Answer | None") -> None:
        super().__init__(state, Log(verbose=False), answer)
        self.started, self.ended = threading.Event(), threading.Event()
        self.failure: Exception | None = None
        self._stopped = threading.Event()

    def run(self) -> None:
        try:
            self.lead()
        except Exception as error:
            self.failure = error
            # The block may not end for weeks, so the error cannot wait until then to be seen.
            self.log.write("error", "serving_stopped", error=f"{error} This program fires no more tasks.")
        finally:
            self.log.close()
            self.started.set()
            self.ended.set()

    def stop(self, *, at_once: bool = False) -> float:
        grace_s = super().stop(at_once=at_once)
        self._stopped.set()
        return grace_s

    def _stand_by(self, held: ExitStack) -> bool:
        state = self.state
        while not self.stopping:
            free = not state.alive(WANTED) and not state.alive(SERVE)
            if free and (lock := Lock.take(state.directory, SERVE, patience_s=0.05)):
                self._lock = held.enter_context(lock)
                held.enter_context(closing(state.store))
                return True
            self.started.set()
            self._stopped.wait(_STANDBY_S)
        return False

    def _begin(self, term: Term, held: ExitStack) -> None:
        super()._begin(term, held)
        self.started.set()

    def _after_tick(self, term: Term) -> float:
        if self.state.alive(WANTED):
            term.claiming = False
            self._lock.release()
        return math.inf


@contextmanager
def serving(state: State, answer: "Answer | None") -> Iterator[None]:
    embedded = _Embedded(state, answer)
    threading.Thread(target=embedded.run, name="tickwork", daemon=True).start()
    cancellation.on_cancel(lambda: embedded.stop(at_once=True))
    interrupted = False
    try:
        embedded.started.wait()
        if not embedded.failure:
            yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        try:
            embedded.stop(at_once=interrupted)
            embedded.ended.wait()
        except BaseException:
            embedded.stop(at_once=True)
            embedded.ended.wait()
            raise
    if embedded.failure:
        raise embedded.failure
