"""A worker process: it reads the leader's messages, keeps many turns in flight, and answers each `Go` once."""

import asyncio
import errno
import gc
import os
import resource
import select
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn, cast

import msgspec
import multiprocess

from ..common import limits
from ..common.errors import TickworkError
from ..common.records import NO_REPLY, Options, is_sandboxed
from ..common.stamps import now_ms
from . import agents, reaping
from .protocol import (
    Answer,
    Batch,
    Beat,
    Called,
    Content,
    Deferred,
    Down,
    Drop,
    Failure,
    Finished,
    Go,
    Listing,
    OutputStored,
    Permit,
    Queued,
    Reader,
    Ready,
    Setup,
    Stop,
    TurnSpec,
    Up,
    frame,
)
from .secrets import REDACTED, Secrets, is_own, marks_parent_agent
from .turn import guards
from .turn.attempt import Attempt, Failed, Skipped, Surroundings, Suspended, failed
from .turn.children import first_error, imported, in_thread

_COALESCE_S = 0.002
_CANCEL_AGAIN_S = 3
_CANCELS = 5
_BLOCKED_S = 0.1
_SHORTEST_EXTENSION_S = 0.01
_CATCH_UP_S = 3
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)
_exiting = threading.Lock()


def main(stream: socket.socket) -> None:
    os.setsid()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft in range(wanted := reaping.open_files_limit()):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    # Standard output is the leader's, where it carries JSON or MCP. An agent's `print` must not land there.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    stream.set_inheritable(False)
    environ = dict(os.environ)
    # An async Python agent starts processes without the runner, and they inherit this environment.
    for name in (*filter(is_own, environ), *filter(marks_parent_agent, environ)):
        del os.environ[name]
    threading.Thread(target=_watch, args=(stream,), daemon=True).start()
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(loop.create_unix_connection(lambda: _Worker(environ), sock=stream))
        loop.run_forever()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        _exit(1)


def _watch(stream: socket.socket) -> None:
    """Exit when the leader dies. This runs in a thread, since an agent may be blocking the event loop."""
    events = select.poll()
    events.register(stream, select.POLLHUP)
    if parent := multiprocess.parent_process():
        events.register(parent.sentinel, select.POLLIN)
    events.poll()
    _exit(0)


def _exit(code: int) -> NoReturn:
    with _exiting:
        try:
            # The next leader kills any process that survives this.
            reaping.until_dead(lambda: reaping.kill_session(os.getpid()))
            for callback in list(reaping.exit_callbacks):
                callback()
        finally:
            os._exit(code)


class _Worker(asyncio.Protocol):
    _transport: asyncio.WriteTransport
    _surroundings: Surroundings

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._loop = asyncio.get_running_loop()
        self._reader: Reader[Down] = Reader(list[Down])
        self._outbox: list[Up] = []
        self._batches: dict[int, Batch] = {}
        self._flights: dict[int, _Flight] = {}
        self._beat: asyncio.TimerHandle | None = None
        self._ready = self._flushing = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._send(Beat())  # On a cluster, the leader waits for this before it sends `Setup`.

    def connection_lost(self, exc: Exception | None) -> None:
        _exit(1 if exc else 0)

    def data_received(self, data: bytes) -> None:
        self._secrets_stale = True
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
            elif isinstance(message, Answer | Content | Permit) and message.run in self._flights:
                self._flights[message.run].attempt.answered(message)
            elif type(message) is Queued and message.run in self._flights:
                self._flights[message.run].extend(message.ms / 1000)
            elif type(message) is OutputStored and message.run in self._flights:
                self._flights[message.run].attempt.output.confirmed()
            elif type(message) is Stop and message.run in self._flights:
                self._flights[message.run].stop()
        self._flush()

    def _set_up(self, setup: Setup) -> None:
        reaping.hold_mark(setup.state_dir)
        in_force = msgspec.to_builtins({"agents": setup.agents, "mcpServers": setup.mcp_servers})
        secrets = Secrets(Path(setup.state_dir), setup.secret_names, self._environ, in_force)
        self._surroundings = Surroundings(setup, secrets, self._send)
        self._secrets_stale = True
        self._reminders = {name for name, agent in setup.agents.items() if agent.kind(name).echoes}
        if not self._ready:
            _preload(setup)
            gc.freeze()
            self._ready = True
            # Flush now: the leader assumes that a worker which never sent `Ready` started no turn.
            self._send(Ready(os.getpid()))
            self._flush()

    def _start(self, go: Go) -> None:
        if go.errand:
            self._launch(Attempt(self._surroundings, "", TurnSpec("", "", "", Options(), "scheduler"), go))
            return
        batch = self._batches.get(go.session)
        if not batch or not batch.turns:
            failure = Failure("crash", "The worker was not sent the turn to start.", source="tickwork")
            self._send(Finished(go.run, now := now_ms(), now, "failed", failure=failure))
            return
        turn: TurnSpec = batch.turns.pop()
        if not batch.turns:
            del self._batches[go.session]
        options = turn.options
        guarded = options.run_if or options.if_changed or options.check or options.worktree
        if turn.agent in self._reminders and not guarded and options.schema is None:
            # A plain reminder needs no asyncio task. Reminders that arrive together share one check of the secrets.
            reply, now = _reply(self._surroundings, turn.message, refresh=self._secrets_stale), now_ms()
            self._secrets_stale = False
            redacted = reply.count(REDACTED) > turn.message.count(REDACTED)
            self._outbox.append(Finished(go.run, now, now, "replied", reply, redacted=redacted))
            return
        self._launch(Attempt(self._surroundings, batch.session_id, turn, go))

    def _launch(self, attempt: Attempt) -> None:
        self._flights[attempt.go.run] = _Flight(attempt, self._turn_ended)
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


def _preload(setup: Setup) -> None:
    """Import the HTTP clients that the expected turns need. The turns themselves report a failed import."""
    for name in setup.expected:
        if (agent := setup.agents.get(name)) and agent.kind().paced:
            with suppress(Exception):
                from .agents.model import wire_module

                import_module(wire_module(agent))


def _reply(surroundings: Surroundings, text: str, *, refresh: bool = True) -> str:
    """The leader recognises `NO_REPLY` only with no white space around it."""
    return NO_REPLY if text.strip() == NO_REPLY else surroundings.storable(text, limits.REPLY_CHARS, refresh=refresh)


class _Flight:
    """A turn in flight: enforces its time limit, handles `Stop`, and sends exactly one `Finished`."""

    def __init__(self, attempt: Attempt, on_end: Callable[[int], None]) -> None:
        self.attempt = attempt
        self._on_end = on_end
        self._started_at = now_ms()
        self._cancels = 0
        self._timed_out = False
        self._extended_s = self._queued_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(attempt.go.timeout_ms / 1000, self._reach_limit)
        attempt.restart_clock = self._restart_clock
        self._task = self._loop.create_task(_execute(attempt))
        self._task.add_done_callback(self._finish)

    def stop(self) -> None:
        if not self._cancels:
            self._cancel()

    def extend(self, seconds: float) -> None:
        self._queued_s += seconds

    def _restart_clock(self) -> None:
        if not self._cancels:
            self._timer.cancel()
            self._extended_s = self.attempt.waited_s() + self._queued_s
            self._timer = self._loop.call_later(self.attempt.go.timeout_ms / 1000, self._reach_limit)

    def _reach_limit(self) -> None:
        if (owed := self.attempt.waited_s() + self._queued_s - self._extended_s) > 0:
            # Waiting for a permit, or in the server's queue, uses none of the time limit.
            self._extended_s += (more := max(owed, _SHORTEST_EXTENSION_S))
            self._timer = self._loop.call_later(more, self._reach_limit)
        # If another turn was blocking the loop, this one may have ended in time. Give it a moment to report that.
        elif self._loop.time() - self._timer.when() > _BLOCKED_S:
            self._timer = self._loop.call_later(_CATCH_UP_S, self._time_out)
        else:
            self._time_out()

    def _time_out(self) -> None:
        self._timed_out = True
        self._cancel()

    def _cancel(self) -> None:
        if not self._task.cancel():
            return
        if self._cancels == _CANCELS:
            _exit(1)  # A turn that ignores cancellation can only be ended with its worker.
        self._cancels += 1
        self._timer.cancel()
        self._timer = self._loop.call_later(_CANCEL_AGAIN_S, self._cancel)

    def _finish(self, task: asyncio.Task[str | Listing | None]) -> None:
        self._timer.cancel()
        attempt = self.attempt
        storable = attempt.surroundings.storable
        finished = Finished(attempt.go.run, self._started_at, max(self._started_at, now_ms()), "failed")
        finished.digest, finished.warnings, finished.branch = attempt.digest, attempt.warnings, attempt.branch
        finished.model = attempt.model and storable(attempt.model, limits.NAME_CHARS)
        finished.message = attempt.given_message and storable(attempt.given_message, limits.REPLY_CHARS)
        # A message that got no answer is not kept, so the next attempt runs its guards again.
        if attempt.unsent_steps and attempt.unsent_steps[-1].role != "user":
            finished.steps = tuple(attempt.unsent_steps)
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if self._cancels and self._timed_out:
            limit = attempt.go.timeout_ms / 1000
            said = f" Its last words: {attempt.cut_off_words}" if attempt.cut_off_words else ""
            finished.failure = Failure(
                "timeout", f"The turn passed its time limit of {limit:g} s. See --timeout.{said}"
            )
        elif self._cancels:
            finished.end = "stopped"
        elif isinstance(error, Suspended):
            finished.end = "suspended"
            if isinstance(error.until, Deferred):
                # The batch will answer this exact message, so the message is kept too.
                finished.deferred, finished.steps = error.until, tuple(attempt.unsent_steps)
            else:
                finished.question = error.until
        elif isinstance(error, Skipped):
            finished.end, finished.skip_cause = "skipped", storable(str(error), limits.ERROR_CHARS)
        elif error:
            finished.failure = _failure(error)
            finished.failure.message = storable(finished.failure.message, limits.ERROR_CHARS)
        elif not isinstance(reply := task.result(), str):
            finished.end, finished.listing = "skipped", reply
        else:
            finished.end, finished.reply = "replied", _reply(attempt.surroundings, reply)
            finished.redacted = attempt.was_redacted(finished.reply)
        attempt.output.finish(finished.reply)
        attempt.surroundings.send(finished)
        self._on_end(attempt.go.run)


def _failure(error: BaseException) -> Failure:
    error = first_error(error)
    if isinstance(error, Failed):
        return error.failure
    if isinstance(error, TickworkError):
        return Failure("tool", str(error), source="tickwork")
    passing = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)
    return Failure("crash" if passing else "tool", f"{type(error).__name__}: {error}", source="tickwork")


async def _execute(attempt: Attempt) -> str | Listing | None:
    """Run the turn. Returns its reply, a watch's listing, or None for an errand or a slot that a guard skips."""
    if errand := attempt.go.errand:
        await (await imported(f"{agents.__name__}.batching")).run_errand(attempt, errand)
        return None
    if attempt.turn.options.watch:
        listing: Listing = await (await imported(f"{agents.__name__}.watch")).poll(attempt)
        return listing
    if (landing := attempt.go.landing) and not landing.is_repair:
        landed: str = await (await imported(f"{guards.__package__}.landing")).land(attempt, landing)
        return landed
    name = attempt.turn.agent
    agent = attempt.setup.agents.get(name)
    if not agent:
        raise failed(
            "tool", f"There is no agent named {name!r} here. Add it to config.json, or edit the task.", "tickwork"
        )
    kind = agent.kind(name)
    for server, spec in attempt.setup.mcp_servers.items():
        if spec.disabled and f"mcp:{server}" in attempt.turn.options.grants:
            attempt.warn(f"The MCP server {server} is disabled in the settings, so its tools were not offered.")
    if file := attempt.go.watched_file:
        await (await imported(f"{agents.__name__}.watch")).report_key(attempt, Path(file))
    guards.fill_placeholders(attempt)
    resumed = kind.resumes and attempt.go.steps
    if not resumed and not await guards.allow(attempt):
        return None
    if landing or (attempt.go.earlier and kind.tools):
        await in_thread((await imported(f"{guards.__package__}.landing")).prepare, attempt)
    if attempt.guard_output:
        attempt.given_message = attempt.message()
    module, _, function = kind.runner.partition(":")
    work = partial(getattr(await imported(f"{agents.__name__}.{module}"), function), attempt, agent)
    grants = attempt.turn.options.grants
    if attempt.turn.options.worktree or is_sandboxed(grants) or (kind.coding and "write" in grants):
        work = partial((await imported(f"{guards.__package__}.workplace")).run, attempt, work)
    reply: str = await work()
    return reply
