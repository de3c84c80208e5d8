"""The leader's side of a Ray cluster, and the messages that its gateway sends it. Nothing here imports Ray."""

import os
import select
import socket
import subprocess
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from ...protocol import Message, Reader
from ...reaping import LEASED

CLUSTER_VARIABLE = "TICKWORK_CLUSTER"
"""The variable that passes the `Cluster` to the gateway, as JSON."""

MARK_CHARS = 16
"""A request for a worker is the worker's mark and one byte for `isolated`, sent with the worker's end of a socket."""

_CAUSE_CHARS = 600


class Cluster(Struct):
    address: str
    resources: dict[str, float]
    lease_ms: int


class Arrived(Message):
    """The worker has a node, and has booted there."""

    mark: str
    host: str
    pid: int
    state_dir: str


class Gone(Message):
    """The worker and its processes are dead. `lost` and `code` mean the same as on `LocalWorker`."""

    mark: str
    lost: bool
    code: int | None


class ClusterStatus(Message):
    """Sent every second while the cluster answers. `usage` has resident bytes and CPU seconds, by mark."""

    usage: dict[str, tuple[int, float]]
    fits: bool
    """Whether any live node is large enough for a worker."""


class ClusterProblem(Message):
    """Why a requested worker has not arrived. `text` completes a sentence that begins with the cluster's name."""

    text: str


News = Arrived | Gone | ClusterStatus | ClusterProblem


def cause(error: BaseException) -> str:
    """The last line of Ray's error message, which names the underlying exception."""
    while error.__cause__:
        error = error.__cause__
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return lines[-1][:_CAUSE_CHARS] if lines else type(error).__name__


_RETRY_S = 3.0
_CONNECT_S = 90.0
# A worker that takes this long to start is reported as a problem, even if no cause is known.
_PATIENCE_S = 20.0
_POLL_S = 1.0


class RayWorker:
    """The leader's handle on a remote worker. The gateway renews its lease only while our end of `pipe` is open."""

    def __init__(self, pipe: socket.socket, lease_ms: int) -> None:
        self.pipe = pipe
        self.mark = os.urandom(MARK_CHARS // 2).hex()
        self.id = f"{LEASED}{lease_ms}:{self.mark}"
        self.pid = 0
        self.host = ""
        self.state_dir: str | None = None
        self.lost = True
        self.code: int | None = None
        self.used = 0, 0.0
        self.dead = False
        self._lease_s = lease_ms / 1000
        self._dead_by: float | None = None

    def kill(self) -> bool:
        if self._dead_by is None:
            with suppress(OSError):
                self.pipe.shutdown(socket.SHUT_RDWR)
            # A worker that has not arrived was given no turn, so there is no lease to wait out.
            self._dead_by = time.monotonic() + (0 if self.state_dir is None else self._lease_s)
        self.dead = self.dead or time.monotonic() >= self._dead_by
        return self.dead

    def usage(self) -> tuple[int, float]:
        return self.used


class RaySource:
    """Starts the gateway when a worker is wanted, and replaces one that ends or falls silent."""

    most_turns: int | None = None
    starts_slowly = True
    death_poll_s = _POLL_S

    def __init__(self, cluster: Cluster) -> None:
        self.problem: str | None = None
        self._cluster = cluster
        self._name = f"The Ray cluster at {cluster.address}"
        self._gateway: _Gateway | None = None
        self._links: dict[str, RayWorker] = {}
        self._start_after = 0.0
        self._wanted_since: float | None = None

    def start(self, *, isolated: bool) -> RayWorker | None:
        now = time.monotonic()
        if now < self._start_after:
            return None
        try:
            self._gateway = self._gateway or _Gateway(self._cluster)
            ours, theirs = socket.socketpair()
        except OSError as error:
            self._apply(ClusterProblem(f"cannot be joined: {error.strerror}."), now)
            return None
        link = RayWorker(ours, self._cluster.lease_ms)
        # If the send fails, the pipe hangs up, and the pool sees a worker that failed to start.
        with theirs, suppress(OSError):
            socket.send_fds(self._gateway.control, [link.mark.encode() + bytes([isolated])], [theirs.fileno()])
        self._links[link.mark] = link
        return link

    def receive(self, now: float) -> None:
        self._links = {mark: link for mark, link in self._links.items() if not link.dead}
        if any(link.state_dir is not None for link in self._links.values()):
            self._wanted_since = None
        elif self._wanted_since is None:
            self._wanted_since = now
        if not (gateway := self._gateway):
            return
        for news in gateway.receive(now):
            self._apply(news, now)
        if gateway.hung_up or now > gateway.due_by:
            if not gateway.reported_problem:
                self.problem = f"{self._name} has stopped answering. Tasks wait until it is back."
            self.close()
            self._start_after = now + _RETRY_S
        elif not self.problem and self._waited(now):
            self.problem = f"{self._name} is slow to answer. Tasks wait until it does."

    def watch(self, poll: "select.poll") -> float:
        if self._gateway:
            poll.register(self._gateway.control, select.POLLIN)
        return _POLL_S

    def close(self) -> None:
        if self._gateway:
            self._gateway.close()
            self._gateway = None

    def _waited(self, now: float) -> bool:
        return self._wanted_since is not None and now - self._wanted_since > _PATIENCE_S

    def _apply(self, news: News, now: float) -> None:
        if type(news) is ClusterProblem:
            self.problem, self._start_after = f"{self._name} {news.text}", now + _RETRY_S
        elif type(news) is ClusterStatus:
            for mark in news.usage.keys() & self._links.keys():
                self._links[mark].used = news.usage[mark]
            self._explain(fits=news.fits, now=now)
        elif type(news) is Arrived and (link := self._links.get(news.mark)):
            link.host, link.pid, link.state_dir = news.host, news.pid, news.state_dir
            self.problem = self._wanted_since = None
        elif type(news) is Gone and (link := self._links.get(news.mark)):
            link.lost, link.code, link.dead = news.lost, news.code, True

    def _explain(self, *, fits: bool, now: float) -> None:
        assert self._gateway
        wanted = f"workers.resources ({msgspec.json.encode(self._cluster.resources).decode()})"
        if not fits:
            self.problem = f"{self._name} has no live node with {wanted}. Start one, or ask for less."
        elif self._waited(now) and not self._gateway.reported_problem:
            self.problem = f"{self._name} has not started a worker. `ray status` shows whether {wanted} are free."


class _Gateway:
    def __init__(self, cluster: Cluster) -> None:
        from ...turn.children import module_argv

        self.hung_up = False
        self.reported_problem = False
        self._joined = False
        self.due_by = time.monotonic() + _CONNECT_S
        self._lease_s = cluster.lease_ms / 1000
        self._reader: Reader[News] = Reader(list[News])
        settings = {
            CLUSTER_VARIABLE: msgspec.json.encode(cluster).decode(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Under `uv run`, Ray would upload the working directory.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        self.control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_argv(f"{__package__}.gateway"),
                env={"RAY_AUTH_MODE": "token", **os.environ, **settings},
                # Ray puts this directory on the import path of each actor.
                cwd="/",
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.control.setblocking(False)

    def receive(self, now: float) -> list[News]:
        received: list[News] = []
        try:
            while data := self.control.recv(1 << 16):
                received += self._reader.feed(data)
            self.hung_up = True
        except OSError as error:
            self.hung_up = not isinstance(error, BlockingIOError)
        for news in received:
            if type(news) is ClusterProblem:
                self.reported_problem = True
            elif type(news) is Arrived or not self._joined:
                self.reported_problem, self._joined = False, True
            self.due_by = now + (_CONNECT_S if type(news) is ClusterProblem else self._lease_s)
        return received

    def close(self) -> None:
        self.control.close()
        self._process.kill()
        self._process.wait()
