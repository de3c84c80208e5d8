"""Both ends of a worker's connection through Ray: the actor on its node, and the relay in the gateway."""

import asyncio
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....common.disk import state_dir
from ... import reaping
from ..local import LocalWorker
from .keeper import Keeper
from .link import Arrived, ClusterProblem, Gone, News, cause

# Ray sends up to 100 KB within a call. Anything larger would go through its object store, and perhaps to disk.
CHUNK = 64 * 1024
# The share of a lease after which the node kills the worker. The rest leaves time for it to die.
KEPT_SHARE = 0.8


class Started(NamedTuple):
    node: str
    host: str
    worker: str
    pid: int
    state_dir: str
    stamp: float


class _Hosted(NamedTuple):
    worker: LocalWorker
    keeper: Keeper
    kept_s: float


class Actor:
    def __init__(self) -> None:
        self._hosted: dict[str, _Hosted] = {}

    async def start(self, mark: str, lease_s: float, leader_version: str) -> Started:
        host = socket.gethostname()
        if (ours := version("tickwork")) != leader_version:
            raise RuntimeError(f"{host} has Tickwork {ours}, and the leader has {leader_version}. Install the same.")
        directory = str(state_dir(None))
        # The worker's mark file goes in `run`. A node has no leader to create that directory.
        with suppress(OSError):
            Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(directory, "run").mkdir(exist_ok=True)
        # With the cluster's token, a turn could run anything on any node.
        worker = LocalWorker(directory, withheld=("RAY_AUTH_TOKEN",))
        worker.pipe.setblocking(False)
        hosted = self._hosted[mark] = _Hosted(worker, Keeper(worker), lease_s * KEPT_SHARE)
        stamp = time.monotonic()
        hosted.keeper.extend(stamp + hosted.kept_s)
        return Started(ray.get_runtime_context().get_node_id(), host, worker.id, worker.pid, directory, stamp)

    async def renew(self, mark: str, stamp: float) -> tuple[float, tuple[int, float]]:
        worker, keeper, kept_s = self._hosted[mark]
        keeper.extend(stamp + kept_s)
        return time.monotonic(), worker.usage()

    async def write(self, mark: str, data: bytes) -> None:
        worker, keeper, _ = self._hosted[mark]
        # After the node was frozen, delayed messages must not start turns that have since run elsewhere.
        keeper.require_time_left()
        # `read` reports the worker's death.
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(worker.pipe, data)

    async def read(self, mark: str) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self._hosted[mark].worker.pipe, CHUNK)
        except ConnectionError:
            return b""

    async def stop(self, mark: str) -> int | None:
        """Kill the worker and its processes, and return its exit code."""
        if not (hosted := self._hosted.get(mark)):
            return None
        while not hosted.worker.kill():
            await asyncio.sleep(0.005)
        hosted.keeper.close()
        self._hosted.pop(mark, None)
        return hosted.worker.code


_RENEWALS_PER_LEASE = 10
_RETRY_S = 0.2

_actor: Any = ray.remote(Actor)
_reap_on_node = ray.remote(reaping.reap)


class Reservation:
    """An actor, which holds `workers.resources` on some node for as long as a worker uses it."""

    def __init__(self, resources: dict[str, float]) -> None:
        named = dict(resources)
        self.users = 0
        self.actor = _actor.options(
            num_cpus=named.pop("CPU", 0),
            num_gpus=named.pop("GPU", 0),
            memory=named.pop("memory", None),
            resources=named,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        ).remote()


class Relay:
    def __init__(
        self, mark: str, pipe: socket.socket, reservation: Reservation, lease_s: float, tell: Callable[[News], None]
    ):
        self.mark = mark
        self.reservation = reservation
        self.serving = False
        self.used = 0, 0.0
        self._pipe = pipe
        self._actor = reservation.actor
        self._lease_s = lease_s
        self._tell = tell
        self._loop = asyncio.get_running_loop()
        self._started: Started | None = None
        self._kept_until = 0.0
        """The earliest time at which the node may kill the worker."""
        self._dead_by = 0.0
        """The time by which the node has certainly killed the worker."""
        pipe.setblocking(False)
        reservation.users += 1

    async def run(self) -> None:
        try:
            ended_itself = await self._relay()
            dismissed = self._dismissed()
            # The leader must learn at once that this worker takes no more turns.
            self._pipe.close()
            if self._started:
                gone = await self._confirm_death(self._started, ended_itself=ended_itself, dismissed=dismissed)
                if ended_itself and not self.serving:
                    where = f"{self._started.host} (exit code {gone.code})"
                    self._tell(
                        ClusterProblem(f"cannot start a worker on {where}. Ray's logs on that node have its error.")
                    )
                self._tell(gone)
        finally:
            self._pipe.close()
            self.reservation.users -= 1
            if not self.reservation.users:
                await asyncio.to_thread(ray.kill, self._actor)

    def _dismissed(self) -> bool:
        """Whether the leader has hung up, or is dead."""
        events = select.poll()
        events.register(self._pipe, select.POLLHUP)
        return bool(events.poll(0))

    async def _relay(self) -> bool:
        """Relay until the leader hangs up, the lease ends, Ray fails or the worker exits. True if the worker exited."""
        down, up = asyncio.create_task(self._down()), asyncio.create_task(self._start_and_up())
        done, _ = await asyncio.wait([down, up], return_when=asyncio.FIRST_COMPLETED)
        down.cancel()
        up.cancel()
        ends = await asyncio.gather(down, up, return_exceptions=True)
        if isinstance(ends[1], Exception) and not self._started:
            self._tell(ClusterProblem(f"cannot start a worker: {cause(ends[1])}"))
        return up in done and ends[1] is True

    async def _down(self) -> None:
        while data := await self._loop.sock_recv(self._pipe, CHUNK):
            await self._actor.write.remote(self.mark, data)

    async def _start_and_up(self) -> bool:
        started: Started = await self._actor.start.remote(self.mark, self._lease_s, version("tickwork"))
        self._started = started
        self._kept_until = time.monotonic() + self._lease_s * KEPT_SHARE
        self._dead_by = time.monotonic() + self._lease_s
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._renew(started.stamp))
            while data := await self._actor.read.remote(self.mark):
                await self._loop.sock_sendall(self._pipe, data)
                if not self.serving:
                    self.serving = True
                    self._tell(Arrived(self.mark, started.host, started.pid, started.state_dir))
            renewing.cancel()
        return True

    async def _renew(self, stamp: float) -> None:
        """Renew the lease. It counts from `stamp`, on the node's own clock, so a network delay cannot lengthen it."""
        stamped_after = time.monotonic()
        while not self._dismissed():
            asked_at = time.monotonic()
            self._dead_by = asked_at + self._lease_s
            async with asyncio.timeout_at(self._kept_until):
                stamp, self.used = await self._actor.renew.remote(self.mark, stamp)
            self._kept_until, stamped_after = stamped_after + self._lease_s * KEPT_SHARE, asked_at
            await asyncio.sleep(min(self._lease_s / _RENEWALS_PER_LEASE, 1))
        raise ConnectionResetError

    async def _confirm_death(self, started: Started, *, ended_itself: bool, dismissed: bool) -> Gone:
        """Wait for the worker's death. Unless its node confirms that, the worker is `lost` and no turn is blamed."""
        in_lease = time.monotonic() < self._kept_until
        on_node = _reap_on_node.options(
            num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(started.node, soft=False)
        )
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._dead_by):
                code, ended_itself = await self._stop(ended_itself=ended_itself)
                while ended_itself:
                    with suppress(RayError):
                        if await on_node.remote(started.worker, started.state_dir):
                            break
                    await asyncio.sleep(_RETRY_S)
                return Gone(self.mark, not (in_lease and (ended_itself or dismissed)), code)
        return Gone(self.mark, True, None)

    async def _stop(self, *, ended_itself: bool) -> tuple[int | None, bool]:
        while True:
            try:
                return await self._actor.stop.remote(self.mark), ended_itself
            except ActorDiedError:
                return None, True
            except RayError:
                await asyncio.sleep(_RETRY_S)
