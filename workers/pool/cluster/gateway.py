"""The Ray driver process of one leader. Its standard input is the control socket, and it exits when that closes."""

import asyncio
import os
import select
import socket
import threading
import time
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec

from ...protocol import frame
from .link import CLUSTER_VARIABLE, MARK_CHARS, Cluster, ClusterProblem, ClusterStatus, News, cause

if TYPE_CHECKING:
    from .relay import Relay

_STATUS_S = 1.0
_PROBE_S = 3.0


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    threading.Thread(target=_end_with, args=(control,), daemon=True).start()
    gateway = Gateway(control, msgspec.json.decode(os.environ[CLUSTER_VARIABLE], type=Cluster))
    try:
        if not find_spec("ray"):
            gateway.tell(ClusterProblem("cannot be used without Ray. Install Tickwork with its `ray` extra."))
        else:
            gateway.connect()
            asyncio.new_event_loop().run_until_complete(gateway.serve())
    except Exception as error:
        gateway.tell(ClusterProblem(f"cannot be joined: {cause(error)}"))
    finally:
        # Ray's own exit waits for a cluster that may be gone.
        os._exit(1)


def _end_with(control: socket.socket) -> None:
    events = select.poll()
    events.register(control, select.POLLHUP)
    events.poll()
    os._exit(0)


class Gateway:
    def __init__(self, control: socket.socket, cluster: Cluster) -> None:
        self._control = control
        self._cluster = cluster
        self._relays: dict[asyncio.Task[None], Relay] = {}

    def tell(self, news: News) -> None:
        self._control.sendall(frame([news]))

    def connect(self) -> None:
        # Ray would try a closed port for minutes before it said anything.
        while failure := self._probe():
            self.tell(ClusterProblem(f"cannot be reached: {failure}. Start it, or correct workers.rayAddress."))
            time.sleep(_STATUS_S)
        import ray

        ray.init(self._cluster.address, log_to_driver=False)

    async def serve(self) -> None:
        """Start relays on request and report the cluster's status, until this machine leaves the cluster."""
        import ray

        asyncio.get_running_loop().add_reader(self._control, self._start_relay)
        here, wanted = ray.get_runtime_context().get_node_id(), self._cluster.resources.items()
        while True:
            nodes = {node["NodeID"]: node["Resources"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]}
            if here not in nodes:
                return
            fits = any(all(has.get(name, 0) >= amount for name, amount in wanted) for has in nodes.values())
            self.tell(ClusterStatus({relay.mark: relay.used for relay in self._relays.values()}, fits))
            await asyncio.sleep(_STATUS_S)

    def _probe(self) -> str | None:
        """Why the head's port takes no connection, or None if it does."""
        host, _, port = self._cluster.address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _PROBE_S).close()
        except OSError as error:
            return error.strerror or "No answer"
        return None

    def _start_relay(self) -> None:
        from .relay import Relay, Reservation

        request, descriptors, _, _ = socket.recv_fds(self._control, MARK_CHARS + 1, 1)
        if not descriptors:
            return
        # Other workers may hold all the resources that there are, so an isolated worker shares a reservation.
        held = [relay.reservation for relay in self._relays.values() if relay.serving and request[-1]]
        reservation = min(held, key=lambda each: each.users) if held else Reservation(self._cluster.resources)
        pipe = socket.socket(fileno=descriptors[0])
        relay = Relay(request[:-1].decode(), pipe, reservation, self._cluster.lease_ms / 1000, self.tell)
        task = asyncio.create_task(relay.run())
        self._relays[task] = relay
        task.add_done_callback(self._relays.pop)
