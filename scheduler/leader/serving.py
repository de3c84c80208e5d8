"""Fire a state directory's schedules, from `tickwork serve` or from a thread of the user's own program."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ...common import cancellation, locks
from ...common.errors import TickworkError
from ...common.installation import Changed, installed
from ...common.locks import SERVE, Lock
from ...store.queue import EVERYTHING, REQUESTED, Reach
from ..log import Log
from ..settings import agreement, config
from ..state import State
from . import housekeeping
from .housekeeping import Calendars
from .loop import Leader

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from ..reports.listener import Answer, Listener

_WANTED = "serve-wanted"
_GLANCE_S = 0.3
_HANDOVER_S = 3.0


def take_over(state: State) -> Lock | None:
    """For `serve`. None if another `serve` is running."""
    if not (wanted := Lock.take(state.directory, _WANTED, patience_s=_GLANCE_S)):
        return None
    with wanted:
        state.wake_leaders()
        # Only `serve` publishes an address, and it gives way to nobody.
        patience_s = _GLANCE_S if locks.published(state.directory, SERVE) else _HANDOVER_S
        return Lock.take(state.directory, SERVE, patience_s=patience_s)


def take_if_free(state: State) -> Lock | None:
    """For a program. It must let go once the lock `is_wanted`."""
    if is_wanted(state) or state.alive(SERVE):
        return None
    return Lock.take(state.directory, SERVE, patience_s=0.05)


def is_wanted(state: State) -> bool:
    return state.alive(_WANTED)


class Serving:
    """For the process that holds the `SERVE` lock.

    `answer` acts on what the owner sends in Telegram. `on_reload` is called once new settings are in force.
    """

    def __init__(
        self,
        state: State,
        log: Log,
        answer: "Answer | None",
        metrics: "Metrics | None" = None,
        on_reload: Callable[[], None] = lambda: None,
    ) -> None:
        self._state = state
        self._log = log
        self._answer = answer
        self._telegram: Listener | None = None
        self._on_reload = on_reload
        self._stamp = state.settings.stamp
        self._calendars = Calendars(state)
        self.leader = Leader(state, log, metrics)
        self.leader.lock.publish(agreement.digest(state.settings))
        # Commands that are leading step down once they find us here.
        state.wake_leaders()

    def run(self, after_tick: Callable[[], float]) -> None:
        self._listen_to_telegram()
        try:
            with housekeeping.hourly(self._state, self._tidying_failed):
                self.leader.run(self._before_tick, after_tick)
        finally:
            if self._telegram:
                self._telegram.close()

    @property
    def reach(self) -> Reach:
        tasks = self._state.settings.tasks
        return EVERYTHING if tasks.enabled and tasks.scheduler_enabled else REQUESTED

    def reload(self, *, if_changed: bool = False) -> None:
        state = self._state
        self._stamp = config.stamp(state.directory)
        try:
            settings = config.load(state.directory)
        except TickworkError as error:
            self._log.write("error", "reload_refused", error=f"{error} The earlier settings stay in force.")
            return
        if if_changed and settings == state.settings:
            return
        state.settings = settings
        self.leader.configure()
        self.leader.lock.publish(agreement.digest(settings))
        self._on_reload()
        self._listen_to_telegram()

    def _listen_to_telegram(self) -> None:
        """Once started, the listener follows the settings by itself. After an upgrade, the new version starts it."""
        if self._answer and not self._telegram and self._state.settings.telegram.listen and not installed.changed():
            from ..reports.listener import Listener

            self._telegram = Listener(self._state, self._log, self._answer)

    def _tidying_failed(self, error: Exception) -> None:
        self._log.write("error", "housekeeping_failed", error=str(error))

    def _before_tick(self) -> Reach:
        # Commands read the files afresh, and would accept a task for an agent or a channel that we had not heard of.
        stamp = config.stamp(self._state.directory)
        # An editor may take a file away for a moment as it saves.
        if stamp != self._stamp and stamp.keys() >= self._stamp.keys():
            self.reload(if_changed=True)
        self._calendars.look_ahead()
        return self.reach


_STANDBY_S = 0.25
# The chat is an interface, built on `Scheduler`, so this layer can only name it.
_TELEGRAM_ANSWER = "tickwork.interfaces.telegram:answer"


@contextmanager
def serving(state: State, answer: "Answer | None" = None) -> Iterator[None]:
    embedded = _Embedded(state, answer)
    thread = threading.Thread(target=embedded.run, name="tickwork", daemon=True)
    thread.start()
    cancellation.on_cancel(lambda: embedded.stop(0))
    patient = True
    try:
        embedded.started.wait()
        embedded.raise_failure()
        yield
    except KeyboardInterrupt:
        patient = False
        raise
    finally:
        try:
            embedded.stop(state.settings.tasks.stop_grace_ms / 1000 if patient else 0)
            embedded.ended.wait()
        except BaseException:
            embedded.stop(0)
            embedded.ended.wait()
            raise
    embedded.raise_failure()


class _Embedded:
    """Leads whenever no other process serves the directory, and stands by otherwise."""

    def __init__(self, state: State, answer: "Answer | None") -> None:
        self._answer = answer
        self.started = threading.Event()
        self.ended = threading.Event()
        self._state = state
        self._log = Log(verbose=False)
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._leader: Leader | None = None

    def run(self) -> None:
        try:
            while not self._stopping.is_set():
                if lock := take_if_free(self._state):
                    with lock, closing(self._state.store):
                        self._lead(lock)
                self.started.set()
                self._stopping.wait(_STANDBY_S)
        except Exception as error:
            self._failure = error
            # The block may not end for weeks, so the error cannot wait until then to be seen.
            self._log.write("error", "serving_stopped", error=f"{error} This program fires no more tasks.")
        finally:
            self._log.close()
            self.started.set()
            self.ended.set()

    def stop(self, grace_s: float) -> None:
        self._stopping.set()
        if leader := self._leader:
            leader.stop(grace_s)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _lead(self, lock: Lock) -> None:
        state = self._state
        serving = Serving(state, self._log, self._answer or resolve_name(_TELEGRAM_ANSWER))
        self._leader = leader = serving.leader
        if self._stopping.is_set():
            leader.stop(0)

        def after_tick() -> float:
            if is_wanted(state):
                leader.step_down()
                lock.release()
            return math.inf

        self.started.set()
        try:
            serving.run(after_tick)
        finally:
            self._leader = None
        if installed.changed() and not self._stopping.is_set():
            raise Changed
