"""A real worker process, driven over its pipe as a leader would drive it."""

import itertools
import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from unittest import mock

import multiprocess
import psutil

from tickwork.common.records import Options, Usage
from tickwork.workers.process import main
from tickwork.workers.protocol import (
    Answer,
    Batch,
    Beat,
    Called,
    Finished,
    Go,
    Permit,
    PermitRequest,
    Reader,
    Ready,
    Setup,
    Stepped,
    TaskToolCall,
    TurnSpec,
    Up,
    frame,
)
from tickwork.workers.specs import Agent, FetchSettings

SLOT = 1_782_889_200_000  # 2026-07-01 07:00 UTC


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Outcome:
    finished: Finished
    stepped: list[Stepped] = field(default_factory=list)
    calls: list[TaskToolCall] = field(default_factory=list)
    called: list[Called] = field(default_factory=list)

    @property
    def usage(self):
        """Of all its model calls."""
        used = [each.usage for each in self.called if each.usage]
        costs = [each.cost_usd for each in used if each.cost_usd is not None]
        tokens = sum(each.input_tokens for each in used), sum(each.output_tokens for each in used)
        return Usage(*tokens, sum(costs) if costs else None) if used else None

    @property
    def reply(self):
        assert self.finished.end == "replied", self.finished
        return self.finished.reply

    @property
    def failure(self):
        assert self.finished.end == "failed", self.finished
        return self.finished.failure

    @property
    def committed(self):
        return tuple(step for message in self.stepped for step in message.steps)


class WorkerProcess:
    def __init__(self, state_dir, env=None):
        self.state_dir = state_dir
        self._numbers = itertools.count(1)
        self._inbox = SimpleQueue()
        self._sending = threading.Lock()
        self.patience_s = 60
        self._called = []
        self.refusal = None
        context = multiprocess.get_context("spawn")
        self.stream, theirs = socket.socketpair()
        self.process = context.Process(target=main, args=(theirs,))
        with mock.patch.dict(os.environ, env or {}):
            self.process.start()
        theirs.close()
        threading.Thread(target=self._listen, daemon=True).start()
        assert self.receive() == Beat()
        self.configure()
        assert self.receive() == Ready(self.process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.stream, suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)
        self.process.join(60)

    def configure(self, beat_ms=60_000, **agents):
        agents = {"remind": Agent(), "shell": Agent(), **agents}
        self.send(
            Setup(str(self.state_dir), "Europe/Berlin", beat_ms, agents, {}, FetchSettings(), True, ("MODEL_KEY",))
        )

    def send(self, *messages):
        with self._sending:
            self.stream.sendall(frame(list(messages)))

    def receive(self):
        """The next message that is not about a permit."""
        message = self._inbox.get(timeout=self.patience_s)
        assert message, "the worker has gone"
        return message

    def _listen(self):
        reader = Reader(list[Up])
        with suppress(OSError):
            while data := self.stream.recv(1 << 20):
                for message in reader.feed(data):
                    {PermitRequest: self._permit, Called: self._called.append}.get(type(message), self._inbox.put)(
                        message
                    )
        self._inbox.put(None)

    def _permit(self, ask):
        """Every call may start, but for one that a busy server has refused, or a priced one after `refusal` is set."""
        busy = next((each.busy for each in reversed(self._called) if each.run == ask.run), None)
        priced = ask.billing == "priced"
        most = Usage(ask.tokens, 0, ask.price.of(ask.tokens, 0) if ask.price else 0) if priced else None
        self.send(Permit(ask.run, most, ask.max_output, failure=busy or (self.refusal if priced else None)))

    def start(self, agent, message, *, session_id="s-1", turn=None, go=None, **options):
        """`turn` and `go` hold further fields of those messages; other keywords are the task's options."""
        run = next(self._numbers)
        options = Options(**{"max_steps": 25, "allow": ("read", "tasks"), **options})
        fields = {"run_id": f"r-{run}", "slot": SLOT, "attempt": 1, "timeout_ms": 60_000, **(go or {})}
        turns = [TurnSpec("t-1", agent, message, options, **{"trigger": "user", **(turn or {})})]
        self.send(Batch(run, session_id, turns), Go(run, run, **fields))
        return run

    def finish(self):
        """Answer the turn in flight until it ends."""
        stepped, calls = [], []
        while not isinstance(message := self.receive(), Finished):
            if isinstance(message, Stepped | TaskToolCall):
                (stepped if isinstance(message, Stepped) else calls).append(message)
                self.send(Answer(message.run, "from the leader"))
        return Outcome(message, stepped, calls, [each for each in self._called if each.run == message.run])

    def run(self, agent, message, **more):
        self.start(agent, message, **more)
        return self.finish()
