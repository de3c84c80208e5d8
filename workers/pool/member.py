"""One worker as the pool sees it: its pipe, its turns in flight, and when it was last heard."""

import select
import socket
import time
from typing import Protocol

from msgspec.structs import replace

from ..protocol import Beat, Down, Finished, FromTurn, Go, Permit, PermitRequest, Reader, Ready, Setup, Stop, Up, frame
from .cluster.link import Cluster, RaySource
from .local import LocalSource

# A worker ends a turn itself. One that has not done so this long after the limit has a blocked loop.
STUCK_AFTER_S = 10.0
_BOOT_S = 60.0


class Link(Protocol):
    """A worker, wherever it is."""

    id: str
    pid: int
    host: str
    pipe: socket.socket
    lost: bool
    """Of a dead worker: it went with its node or the way there, so no turn of its is to blame."""

    @property
    def state_dir(self) -> str | None:
        """That of the worker's machine. None while it waits for one."""

    @property
    def code(self) -> int | None: ...

    def kill(self) -> bool:
        """True once the worker and its processes are known to be dead."""

    def usage(self) -> tuple[int, float]: ...


class WorkerSource(Protocol):
    """Where workers come from: this machine, or a cluster. `problem` says why one does not come."""

    problem: str | None
    most_turns: int | None
    starts_slowly: bool
    death_poll_s: float
    """How often to look whether a killed worker is dead."""

    def start(self, *, isolated: bool) -> Link | None: ...
    def receive(self, now: float) -> None: ...

    def watch(self, poll: "select.poll") -> float:
        """Add what is worth waking for, and give the longest sleep."""

    def close(self) -> None: ...


def open_source(cluster: Cluster | None, state_dir: str) -> WorkerSource:
    return RaySource(cluster) if cluster else LocalSource(state_dir)


class PoolWorker:
    """Times are on the monotonic clock, which stands still in suspend."""

    def __init__(self, link: Link, *, isolated: bool) -> None:
        self.link = link
        self.isolated = isolated
        self.arrived = False
        self.ready = False
        self.hung_up = False
        self.lagging = False
        self.assigned = 0
        self.running: dict[int, float] = {}
        """When each run's time limit is reached."""
        self.heard_at = time.monotonic()
        self._asking_since: dict[int, float] = {}
        self.unsent = bytearray()
        self._reader: Reader[Up] = Reader(list[Up])
        # Two ends that both wait to write to a full pipe would wait for ever.
        link.pipe.setblocking(False)

    @property
    def load(self) -> int:
        return len(self.running) + self.assigned

    def configure(self, setup: Setup) -> None:
        """A worker takes turns only after this, which does nothing while it waits for a machine."""
        if (state_dir := self.link.state_dir) is not None:
            self.arrived = True
            self.send([replace(setup, state_dir=state_dir)])

    def send(self, messages: list[Down]) -> None:
        now = time.monotonic()
        if self.ready and not self.running:
            self.heard_at = now
        for message in messages:
            if type(message) is Go:
                self.running[message.run] = now + message.timeout_ms / 1000
            elif type(message) is Permit and message.run in self._asking_since:
                self.running[message.run] += now - self._asking_since.pop(message.run)
            elif type(message) is Stop and message.run in self.running:
                self._asking_since.pop(message.run, None)
                self.running[message.run] = min(now, self.running[message.run])
        self.assigned = 0
        self.unsent += frame(messages)
        self._flush()

    def receive(self, now: float) -> list[FromTurn]:
        self._flush()
        events: list[FromTurn] = []
        while data := self._read():
            self.heard_at, self.lagging = now, False
            for message in self._reader.feed(data):
                if type(message) is Finished:
                    self.running.pop(message.run, None)
                    self._asking_since.pop(message.run, None)
                elif type(message) is PermitRequest and message.run in self.running:
                    self._asking_since[message.run] = now
                elif type(message) is Ready:
                    self.ready = True
                if not isinstance(message, Ready | Beat):
                    events.append(message)
        return events

    def is_silent(self, now: float, stale_s: float) -> bool:
        if not self.ready:
            return self.arrived and now - self.heard_at > max(stale_s, _BOOT_S)
        return bool(self.running) and now - self.heard_at > stale_s

    def is_stuck(self, now: float) -> bool:
        overdue = (run for run, deadline in self.running.items() if now > deadline + STUCK_AFTER_S)
        return self.ready and any(run not in self._asking_since for run in overdue)

    def is_idle(self, now: float, idle_s: float) -> bool:
        if not self.arrived:
            return now - self.heard_at > max(idle_s, _BOOT_S)
        return self.ready and not self.running and now - self.heard_at > idle_s

    def _read(self) -> bytes:
        try:
            data = self.link.pipe.recv(1 << 16)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.hung_up = not data
        return data

    def _flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.link.pipe.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()
