"""A worker process: it reads the leader's messages, keeps many turns in flight, and answers each `Go` once."""

import asyncio
import gc
import os
import resource
import select
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol, cast

import msgspec
import multiprocess

from .. import reaping
from ..protocol import (
    Answer,
    Batch,
    Beat,
    Called,
    Down,
    Drop,
    Go,
    OutputStored,
    Permit,
    Reader,
    Ready,
    Setup,
    Stop,
    TurnSpec,
    Up,
    frame,
)
from ..secrets import Secrets, is_own, marks_parent_agent
from ..turn.attempt import Attempt, Surroundings
from .flight import Flight, finish_at_once, preload, without_turn

# macOS refuses a higher one.
_AMPLE = 10_240
_FOR_THE_WORKER = 32
_FOR_A_TURN = 4


def raise_limit() -> None:
    """The usual soft limits, 256 and 1,024, are too low for a worker full of commands."""
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] in range(wanted := _within_reach()):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def most_turns() -> int | None:
    """How many turns one worker has descriptors for. None if that is thousands."""
    limit = _within_reach()
    return max((limit - _FOR_THE_WORKER) // _FOR_A_TURN, 1) if limit < _AMPLE else None


def _within_reach() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return _AMPLE if hard == resource.RLIM_INFINITY else min(hard, _AMPLE)


_COALESCE_S = 0.002
# At Python's default, a tenth of a busy worker's time goes into scanning the turns in flight for garbage.
_OBJECTS_PER_COLLECTION = 10_000


class Connection(Protocol):
    def fileno(self) -> int: ...


def main(connection: Connection) -> None:
    os.setsid()
    raise_limit()
    # Standard output is the leader's, where it carries JSON or MCP. An agent's `print` must not land there.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(connection.fileno(), False)
    stream = socket.socket(fileno=os.dup(connection.fileno()))
    environ = dict(os.environ)
    # An async Python agent starts processes without the runner, and they inherit this environment.
    for name in (*filter(is_own, environ), *filter(marks_parent_agent, environ)):
        del os.environ[name]
    threading.Thread(target=_watch, args=(stream,), daemon=True).start()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(loop.create_unix_connection(lambda: Worker(environ), sock=stream))
        loop.run_forever()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        _leave(1)


def _watch(stream: socket.socket) -> None:
    """Notice the leader's end even while an agent blocks the loop."""
    events = select.poll()
    events.register(stream, select.POLLHUP)
    if parent := multiprocess.parent_process():
        events.register(parent.sentinel, select.POLLIN)
    events.poll()
    _leave(0)


_leaving = threading.Lock()


def _leave(code: int) -> NoReturn:
    with _leaving:
        try:
            from ..reaping import kill_session

            # What outlasts this is stuck in the kernel. The next leader waits for it.
            deadline = time.monotonic() + 5
            while not kill_session(os.getpid()) and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            os._exit(code)


class Worker(asyncio.Protocol):
    _transport: asyncio.WriteTransport
    _surroundings: Surroundings

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._loop = asyncio.get_running_loop()
        self._reader: Reader[Down] = Reader(list[Down])
        self._outbox: list[Up] = []
        self._batches: dict[int, Batch] = {}
        self._flights: dict[int, Flight] = {}
        self._beat: asyncio.TimerHandle | None = None
        self._ready = self._flushing = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._send(Beat())  # On a cluster, the leader sends `Setup` only once it has heard from the worker.

    def connection_lost(self, exc: Exception | None) -> None:
        _leave(1 if exc else 0)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if type(message) is Go:
                self._start(message)
            elif type(message) is Batch:
                message.turns.reverse()
                self._batches[message.session] = message
            elif type(message) is Drop:
                self._batches.pop(message.session, None)
            elif type(message) is Setup:
                self._set_up(message)
            elif isinstance(message, Answer | Permit) and message.run in self._flights:
                self._flights[message.run].attempt.answered(message)
            elif type(message) is OutputStored and message.run in self._flights:
                self._flights[message.run].attempt.output.confirmed()
            elif type(message) is Stop and message.run in self._flights:
                self._flights[message.run].stop()
        self._flush()

    def _set_up(self, setup: Setup) -> None:
        reaping.hold(setup.state_dir)
        in_force = msgspec.to_builtins({"agents": setup.agents, "mcpServers": setup.mcp_servers})
        secrets = Secrets(Path(setup.state_dir), setup.secret_names, self._environ, in_force)
        self._surroundings = Surroundings(setup, secrets, self._send)
        if not self._ready:
            preload(setup)
            gc.freeze()
            self._ready = True
            # At once: the leader takes it that a worker which was never ready started no turn.
            self._send(Ready(os.getpid()))
            self._flush()

    def _start(self, go: Go) -> None:
        batch = self._batches.get(go.session)
        if not batch or not batch.turns:
            self._send(without_turn(go))
            return
        turn: TurnSpec = batch.turns.pop()
        if not batch.turns:
            del self._batches[go.session]
        if finished := finish_at_once(self._surroundings, turn, go):
            self._send(finished)
            return
        attempt = Attempt(self._surroundings, batch.session_id, turn, go)
        self._flights[go.run] = Flight(attempt, self._turn_ended, give_up=lambda: _leave(1))
        if not self._beat:
            self._await_beat()

    def _turn_ended(self, run: int) -> None:
        del self._flights[run]
        if self._beat and not self._flights:
            self._beat.cancel()
            self._beat = None

    def _await_beat(self) -> None:
        self._beat = self._loop.call_later(self._surroundings.setup.beat_ms / 1000, self._send_beat)

    def _send_beat(self) -> None:
        self._send(Beat())
        self._await_beat()

    def _send(self, message: Up) -> None:
        self._outbox.append(message)
        if self._flushing:
            return
        if type(message) is Called and message.usage:
            # The turn's next message usually follows at once. Wait for it, so that both share one commit.
            self._loop.call_later(_COALESCE_S, self._flush)
        else:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing = False
        if self._outbox:
            messages, self._outbox = self._outbox, []
            self._transport.write(frame(messages))
