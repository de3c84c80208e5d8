"""The long-running leader behind `tickwork serve`: its signals, systemd's watchdog, and restarts after upgrades."""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from ...common import locks
from ...common.errors import Conflict
from ...common.installation import Changed, Package, installed
from ...common.locks import SERVE
from ...store.queue import REQUESTED
from ..log import Log
from ..state import State
from . import serving, signals, telemetry
from .loop import Leader
from .serving import Serving

if TYPE_CHECKING:
    from ..reports.listener import Answer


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


LOOK_S = 0.2
# An installer replaces one package after another, and all is whole for a moment between two of them.
_STILL_S = 2.0
_OVERDUE_S = 30.0


class Upgrade:
    """`trouble` says why no turn starts, from the first call of `is_done` on."""

    def __init__(self, log: Log) -> None:
        self.trouble: str | None = None
        self._log = log
        self._packages: dict[str, Package] | None = None
        self._still_since = 0.0
        self._complained = False

    def is_done(self) -> bool:
        now, packages, missing = time.monotonic(), installed.packages(), installed.missing()
        if self._packages is None:
            self._log.write("warning", "installation_changed", note="No turn starts until `serve` has restarted.")
        if packages != self._packages:
            self._packages, self._still_since, self._complained = packages, now, False
        if not missing:
            self.trouble = "Tickwork was upgraded. It restarts once its running turns have ended."
            return now - self._still_since >= _STILL_S
        self.trouble = f"Tickwork's installation lacks {missing}. Tasks wait until it is installed again."
        if now - self._still_since >= _OVERDUE_S and not self._complained:
            self._complained = True
            self._log.write("error", "installation_incomplete", error=self.trouble)
        return False


# How long a tick may keep failing before the service calls itself unhealthy.
_UNHEALTHY_AFTER_S = 2.0
# The new version may have a large database to migrate before it can feed the watchdog.
_RESTART_S = 600


class Server:
    """`answer` is the interface to the owner's Telegram chat."""

    def __init__(self, state: State, answer: "Answer | None" = None) -> None:
        self.state = state
        self.log = Log(verbose=True, json=state.settings.log.format == "json")
        self.metrics = telemetry.new_metrics(state, self.pool_usage)
        self._serving: Serving | None = None
        self._answer = answer
        self._signals: list[signal.Signals] = []
        self._told_to_stop = False
        self._stops = 0
        self._upgrade = Upgrade(self.log)
        self._watchdog_s = watchdog_seconds()
        self._fed_at = 0.0

    def run(self, listener: Callable[[], AbstractContextManager[str]]) -> str | None:
        """Lead until SIGTERM or SIGINT. `listener` keeps the HTTP server open meanwhile, and gives its address.

        An upgrade ends it too. It then gives that address, at which the caller must start the new version.
        """
        directory = self.state.directory
        lock = serving.take_over(self.state)
        if not lock:
            where = locks.published(directory, SERVE)
            raise Conflict(f"`tickwork serve` is already running on {directory}{f', at {where}' if where else ''}.")
        # Requests are answered on other threads, and the tick must not wait 5 ms for the interpreter each time.
        sys.setswitchinterval(0.0005)
        try:
            with (
                lock,
                signals.handled((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), self._note_signal),
                listener() as url,
            ):
                lock.publish(url)
                with suppress(Changed):
                    self._lead(url)
                while not self._told_to_stop and not self._upgrade.is_done():
                    self._feed_watchdog()
                    time.sleep(LOOK_S)
            if self._told_to_stop:
                self.log.write("info", "stopped")
                return None
            self.log.write("info", "restarting")
            self._set_watchdog(_RESTART_S)
            return url
        finally:
            self.log.close()

    def trouble(self) -> str | None:
        """Why the scheduler cannot do its work just now, if it cannot."""
        if self._upgrade.trouble:
            return self._upgrade.trouble
        if not self._serving:
            return "The scheduler is starting."
        leader = self._serving.leader
        if leader.failing_for() >= _UNHEALTHY_AFTER_S:
            return f"Ticks are failing: {leader.failing}"
        return leader.pool.problem

    def pool_usage(self) -> tuple[int, int, float]:
        return self._serving.leader.pool.usage() if self._serving else (0, 0, 0.0)

    def _lead(self, url: str) -> None:
        self._serving = serving = Serving(self.state, self.log, self._answer, self.metrics, self._after_reload)
        self.log.write("info", "serving", url=url, state=str(self.state.directory), pid=os.getpid())
        self._warn_if_off()
        notify("READY=1")
        self._set_watchdog(self._watchdog_s)
        serving.run(lambda: self._after_tick(serving))

    def _note_signal(self, number: signal.Signals) -> None:
        self._signals.append(number)
        self._told_to_stop |= number != signal.SIGHUP
        self.state.wake_leaders()

    def _warn_if_off(self) -> None:
        if self._serving and self._serving.reach == REQUESTED:
            setting = "schedulerEnabled" if self.state.settings.tasks.enabled else "enabled"
            self.log.write("warning", "no_background_tick", cause=f"tasks.{setting} is off")

    def _after_tick(self, serving: Serving) -> float:
        leader, sleep = serving.leader, 0 if self._signals else math.inf
        while self._signals:
            if self._signals.pop(0) == signal.SIGHUP:
                serving.reload()
            else:
                self._stop(leader)
        if installed.changed() and not leader.stopping:
            sleep = min(sleep, LOOK_S)
            # Turns are cut short only once the new version can start, and never one that would then start over.
            if self._upgrade.is_done() and not leader.has_unrepeatable_turns:
                leader.stop(self.state.settings.tasks.stop_grace_ms / 1000)
        return min(sleep, self._feed_watchdog())

    def _feed_watchdog(self) -> float:
        """Gives the longest sleep before the next call."""
        if not self._watchdog_s:
            return math.inf
        if time.monotonic() - self._fed_at >= self._watchdog_s / 8:
            self._fed_at = time.monotonic()
            notify("WATCHDOG=1")
        return self._watchdog_s / 4

    def _set_watchdog(self, seconds: float | None) -> None:
        if self._watchdog_s and seconds:
            notify(f"WATCHDOG_USEC={round(seconds * 1e6)}")

    def _stop(self, leader: Leader) -> None:
        """A second signal cuts the grace short."""
        grace_s = 0 if self._stops else self.state.settings.tasks.stop_grace_ms / 1000
        self._stops += 1
        self.log.write("info", "stopping", grace_s=grace_s)
        notify("STOPPING=1")
        leader.stop(grace_s)

    def _after_reload(self) -> None:
        self.log.json = self.state.settings.log.format == "json"
        self.log.write("info", "settings_reloaded")
        self._warn_if_off()
