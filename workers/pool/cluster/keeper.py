"""A process beside each worker on a node, which kills the worker and its turns when the lease or the actor ends.

The actor cannot do this, since it may hang or be killed. Nor can the worker: when an actor exits, Ray kills the actor's
children but leaves their descendants running.
"""

import os
import select
import struct
import subprocess
import time

from ...reaping import kill_session, reap
from ..local import LocalWorker

_WORKER_VARIABLE = "TICKWORK_KEPT"
_DEADLINE = struct.Struct("d")


class Keeper:
    """Starts the keeper process and sends it deadlines, which are on the node's monotonic clock."""

    def __init__(self, worker: LocalWorker) -> None:
        from ...turn.children import module_argv

        self._deadline = float("inf")
        theirs, ours = os.pipe()
        self._pipe = os.fdopen(ours, "wb", buffering=0)
        # The shell exits at once, so the keeper is not the actor's child.
        argv = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", *module_argv(__name__)]
        with os.fdopen(theirs, "rb") as deadlines:
            env = {**os.environ, _WORKER_VARIABLE: f"{worker.pid} {worker.id} {worker.state_dir}"}
            subprocess.run(argv, stdin=deadlines, env=env, start_new_session=True, check=True)

    def extend(self, deadline: float) -> None:
        """Raises OSError if the lease has ended or the keeper is dead."""
        self.require_time_left()
        self._deadline = deadline
        self._pipe.write(_DEADLINE.pack(deadline))

    def require_time_left(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("The lease has ended.")

    def close(self) -> None:
        self._pipe.close()


def main() -> None:
    left: float | None = None
    while select.select([0], [], [], left)[0] and (data := os.read(0, _DEADLINE.size)):
        left = max(_DEADLINE.unpack(data)[0] - time.monotonic(), 0)
    pid, worker, state_dir = os.environ[_WORKER_VARIABLE].split(" ", 2)
    while not (kill_session(int(pid)) and reap(worker, state_dir)):
        time.sleep(0.005)
