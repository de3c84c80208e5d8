"""The leader behind `tickwork serve`: its signals, systemd's watchdog, and what it does about an upgrade.

After an upgrade `serve` replaces itself with the new version, but not under a turn that would then start over. Until
such turns have ended, a child process of the new version, the stand-in, fires the slots. `serve` keeps its process
id, its port, its lock and the watchdog meanwhile.
"""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import TYPE_CHECKING

from ...common import locks
from ...common.errors import Conflict
from ...common.installation import Changed, Package, installed
from ...common.locks import SERVE, Lock
from ...store.queue import REQUESTED
from ..log import Log
from ..state import State
from . import loop, term
from .serving import WANTED, Serving
from .term import Term

if TYPE_CHECKING:
    from ..reports.listener import Answer

_LOOK_S = 0.2
_GLANCE_S = 0.3
_HANDOVER_S = 3.0
# How long a tick may keep failing before the service calls itself unhealthy.
_UNHEALTHY_AFTER_S = 2.0
# The new version may have a large database to migrate before it can feed the watchdog.
_RESTART_S = 600
# An installer replaces one package after another, and the installation can look complete for a moment in between.
_STILL_S = 2.0
_OVERDUE_S = 30.0

# The old version and the new one communicate through these, so they must never change.
_STANDS_IN_FOR = "TICKWORK_STANDS_IN_FOR"
_STAND_INS = "TICKWORK_STAND_INS"
_STEP_DOWN = signal.SIGUSR1


class Server(Serving):
    def __init__(self, state: State, answer: "Answer | None" = None) -> None:
        self.metrics = term.new_metrics(state, lambda: self.term.pool.usage() if self.term else (0, 0, 0.0))
        super().__init__(state, Log(verbose=True, json=state.settings.log.format == "json"), answer, self.metrics)
        self._url = ""
        self._signals: list[signal.Signals] = []
        self._told_to_stop = False
        self._upgrade = _Upgrade(state, self.log)
        self._watchdog_s = watchdog_seconds()
        self._fed_at = 0.0

    def run(self, listener: Callable[[], AbstractContextManager[str]]) -> str | None:
        """Lead until SIGTERM or SIGINT. `listener` keeps the HTTP server open meanwhile, and gives its address.

        An upgrade also ends it. It then returns that address, at which the caller must start the new version.
        """
        if parent := os.environ.pop(_STANDS_IN_FOR, None):
            _StandIn(self.state, self.log, int(parent)).run()
            return None
        # Requests are answered on other threads, and the tick must not wait 5 ms for the interpreter each time.
        sys.setswitchinterval(0.0005)
        with (
            closing(self.log),
            self._take_over() as lock,
            loop.handling_signals((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), self._on_signal),
        ):
            with closing(self._upgrade), listener() as self._url:
                lock.publish(self._url)
                with suppress(Changed):
                    self.lead()
                while self._upgrade.has_stand_ins() if self._told_to_stop else not self._upgrade.is_installed():
                    self._feed_watchdog()
                    time.sleep(_LOOK_S)
            if self._told_to_stop:
                self.log.write("info", "stopped")
                return None
            self.log.write("info", "restarting")
            self._set_watchdog(_RESTART_S)
            return self._url

    def trouble(self) -> str | None:
        """Why the scheduler cannot do its work just now, if it cannot."""
        if self._upgrade.pause:
            return self._upgrade.pause
        if not (term := self.term):
            return "The scheduler is stopping." if self.stopping else "The scheduler is starting."
        return f"Ticks are failing: {term.failing}" if term.failing_for_s >= _UNHEALTHY_AFTER_S else term.pool.problem

    def _take_over(self) -> Lock:
        directory = self.state.directory
        if wanted := Lock.take(directory, WANTED, patience_s=_GLANCE_S):
            with wanted:
                self.state.wake_leaders()
                # Only a real `serve` publishes an address, and it never hands over the lock, so there is no point in
                # waiting.
                patience_s = _GLANCE_S if locks.published(directory, SERVE) else _HANDOVER_S
                if lock := Lock.take(directory, SERVE, patience_s=patience_s):
                    return lock
        where = locks.published(directory, SERVE)
        raise Conflict(f"`tickwork serve` is already running on {directory}{f', at {where}' if where else ''}.")

    def _stand_by(self, held: ExitStack) -> bool:
        return not self.stopping

    def _begin(self, term: Term, held: ExitStack) -> None:
        super()._begin(term, held)
        self.log.write("info", "serving", url=self._url, state=str(self.state.directory), pid=os.getpid())
        self._warn_if_off()
        notify("READY=1")
        self._set_watchdog(self._watchdog_s)

    def _after_tick(self, term: Term) -> float:
        sleep_s = 0 if self._signals else math.inf
        while self._signals:
            if self._signals.pop(0) == signal.SIGHUP:
                self._reload(term)
            else:
                self.log.write("info", "stopping", grace_s=self.stop())
                notify("STOPPING=1")
        self._upgrade.has_stand_ins()
        if installed.changed() and not self.stopping:
            sleep_s = min(sleep_s, _LOOK_S)
            # Turns are cut short only once the new version can start, and never one that would then start over.
            if self._upgrade.is_installed():
                if term.has_unrepeatable_turns:
                    self._upgrade.keep_stand_in()
                else:
                    self.stop()
        return min(sleep_s, self._feed_watchdog())

    def _reload(self, term: Term, *, if_changed: bool = False) -> bool:
        if reloaded := super()._reload(term, if_changed=if_changed):
            self.log.write("info", "settings_reloaded")
            self._warn_if_off()
        return reloaded

    def _on_signal(self, number: signal.Signals) -> None:
        self._signals.append(number)
        if number != signal.SIGHUP:
            self._told_to_stop = True
            self._upgrade.signal_stand_ins(signal.SIGTERM)
        self.state.wake_leaders()

    def _warn_if_off(self) -> None:
        if self.reach == REQUESTED:
            setting = "schedulerEnabled" if self.state.settings.tasks.enabled else "enabled"
            self.log.write("warning", "no_background_tick", cause=f"tasks.{setting} is off")

    def _feed_watchdog(self) -> float:
        """Tell systemd that this process is alive, if that is due. Returns the longest sleep before the next call."""
        if not self._watchdog_s:
            return math.inf
        if time.monotonic() - self._fed_at >= self._watchdog_s / 8:
            self._fed_at = time.monotonic()
            notify("WATCHDOG=1")
        return self._watchdog_s / 4

    def _set_watchdog(self, seconds: float | None) -> None:
        if self._watchdog_s and seconds:
            notify(f"WATCHDOG_USEC={round(seconds * 1e6)}")


class _Upgrade:
    """Watches the installer, and looks after the stand-ins. `pause` says why no turn starts, while that is so."""

    def __init__(self, state: State, log: Log) -> None:
        self.pause = ""
        self._directory = state.directory
        self._log = log
        self._lock: Lock | None = None
        self._packages: dict[str, Package] | None = None
        self._still_since = 0.0
        self._complained = False
        # Stand-ins from before a restart are still our children, and may have long turns of their own.
        self._stand_ins = [int(pid) for pid in os.environ.pop(_STAND_INS, "").split()]
        self._current: int | None = None
        self._start_after = 0.0

    def is_installed(self) -> bool:
        """Whether the new version can start. Call it often once the installation has changed."""
        now, packages, missing = time.monotonic(), installed.packages(), installed.missing()
        if self._packages is None:
            self._log.write("warning", "installation_changed", note="No turn starts until the new version runs.")
            self._lock = Lock.take(self._directory, locks.PAUSED, patience_s=_GLANCE_S)
        if packages != self._packages:
            self._packages, self._still_since, self._complained = packages, now, False
            self._current, self._start_after = None, 0
            self.signal_stand_ins(_STEP_DOWN)
        pause = self._explain(missing)
        if self._lock and pause != self.pause:
            self._lock.publish(pause)
        self.pause = pause
        if missing and now - self._still_since >= _OVERDUE_S and not self._complained:
            self._complained = True
            self._log.write("error", "installation_incomplete", error=pause)
        return not missing and now - self._still_since >= _STILL_S

    def keep_stand_in(self) -> None:
        if self._current not in self._stand_ins and time.monotonic() >= self._start_after:
            self._start_after = time.monotonic() + _OVERDUE_S
            self._current = 0
            argv, env = [sys.executable, *sys.orig_argv[1:]], {**os.environ, _STANDS_IN_FOR: str(os.getpid())}
            try:
                # Start it in its own session, so that it gets a Ctrl-C only once, from this process.
                self._current = os.posix_spawn(sys.executable, argv, env, setsid=True)
                self._stand_ins.append(self._current)
            except OSError as error:
                self._log.write("error", "stand_in_failed", error=error.strerror)

    def has_stand_ins(self) -> bool:
        """Whether any stand-in is still running. This also reaps those that have exited."""
        for pid in list(self._stand_ins):
            with suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            self._stand_ins.remove(pid)
        return bool(self._stand_ins)

    def signal_stand_ins(self, number: int) -> None:
        for pid in self._stand_ins:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self) -> None:
        """Let the stand-ins finish their turns, and pass their ids to the version that replaces this process."""
        if self.has_stand_ins():
            self.signal_stand_ins(_STEP_DOWN)
            os.environ[_STAND_INS] = " ".join(map(str, self._stand_ins))
        if self._lock:
            self._lock.release()

    def _explain(self, missing: str | None) -> str:
        if missing:
            return f"Tickwork's installation lacks {missing}. Tasks wait until it is installed again."
        if self._current is not None and self._current not in self._stand_ins:
            return (
                "Tickwork was upgraded, and the new version cannot run beside the old one; the log of `serve` says "
                "why. Tasks wait until the running turns have ended."
            )
        if self._current and any(leader.pid == self._current for leader in locks.leaders(self._directory)):
            return ""
        return "Tickwork or a dependency was installed again. Tasks wait until the new version has started."


class _StandIn(Serving):
    """Leads for one term, beside the `serve` that started it. That `serve` keeps the port and Telegram."""

    def __init__(self, state: State, log: Log, parent: int) -> None:
        super().__init__(state, log, None)
        self._parent = parent
        self._dismissed = False

    def run(self) -> None:
        with (
            closing(self.log),
            suppress(Changed),
            loop.handling_signals((signal.SIGTERM, _STEP_DOWN), self._on_signal),
        ):
            self.lead()

    def _on_signal(self, number: signal.Signals) -> None:
        if number == _STEP_DOWN:
            self._dismissed = True
            self.state.wake_leaders()
        else:
            self.stop()

    def _stand_by(self, held: ExitStack) -> bool:
        return not self._dismissed and not self.stopping

    def _begin(self, term: Term, held: ExitStack) -> None:
        super()._begin(term, held)
        self.log.write("info", "standing_in", pid=os.getpid())

    def _after_tick(self, term: Term) -> float:
        if os.getppid() != self._parent and not self.stopping:
            self.stop(at_once=True)
        term.claiming = term.claiming and not self._dismissed
        return _LOOK_S


def notify(state: str) -> None:
    """Sends `READY=1` or the like. It never waits and never raises: a tick must not depend on systemd."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def watchdog_seconds() -> float | None:
    """How long systemd waits for `WATCHDOG=1` before it kills this process. Send one at least twice as often."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = str(os.getpid())
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", ours) != ours:
        return None
    return int(microseconds) / 1e6 or None
