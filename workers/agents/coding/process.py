"""Find a coding program, and run it once while reading its events."""

import asyncio
import json
import os
import shutil
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ....common import limits
from ...protocol import Failure
from ...secrets import Secrets
from ...specs import Agent, missing_program
from ...turn import children
from ...turn.attempt import Failed, failed
from ...turn.awaiting import despite_cancel
from .program import Launch, Program, Progress, path_outside

# Codex tells of a model call only in its log, so no event says when to look there.
_LOOK_S = 0.2


def find(agent: Agent, secrets: Secrets) -> Program:
    """Each program's class is the `PROGRAM` of the module of its name."""
    cli, environ = agent.cli or "", secrets.inherited()
    if not (path := shutil.which(cli, path=environ.get("PATH"))):
        raise failed("tool", missing_program(cli), "tickwork")
    key = secrets.get(agent.api_key_env) if agent.api_key_env else None
    if agent.api_key_env and not key:
        raise Failed(Failure("auth", f"{agent.api_key_env} is not set. Add it to secrets.env.", hold="refused"))
    program: Program = import_module(f"{__package__}.{cli}").PROGRAM(str(Path(path).absolute()), agent, environ, key)
    return program


def signed_in(agent: Agent, secrets: Secrets) -> tuple[Program, bool]:
    """The program, and whether it is on a key. If it is not signed in, it says so itself when it runs."""
    program = find(agent, secrets)
    return program, program.billing() is not False


class Brake:
    """Freeze a program's process group, since nothing else can make it wait before its next call."""

    def __init__(self) -> None:
        self._group: int | None = None

    def attach(self, group: int) -> None:
        self._group = group

    def apply(self) -> None:
        self._send(signal.SIGSTOP)

    def release(self) -> None:
        self._send(signal.SIGCONT)

    def _send(self, number: int) -> None:
        if self._group:
            with suppress(ProcessLookupError):
                os.killpg(self._group, number)


async def run(
    program: Program,
    launch: Launch,
    command: tuple[list[str], dict[str, str]],
    prompt: str,
    progress: Progress,
    record: Callable[[Brake], Awaitable[None]],
) -> children.Exit:
    """`record` is called whenever there may be more to store. If it raises, the program is killed."""
    news = asyncio.Event()

    def take(line: bytes) -> None:
        conversation = progress.conversation
        with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            program.read(json.loads(line), progress)
        if progress.steps or progress.calls or progress.rebilled or progress.conversation != conversation:
            news.set()

    argv, env = command
    lines, brake = _Lines(take), Brake()
    started = children.run(
        argv,
        cwd=launch.workdir,
        env=_guarded(env, launch),
        stdin=prompt.encode(),
        limit=limits.ERROR_CHARS,
        tap=lines,
        started=brake.attach,
    )
    child = asyncio.ensure_future(started)
    child.add_done_callback(lambda _: news.set())
    try:
        while not child.done():
            news.clear()
            await record(brake)
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), _LOOK_S)
        lines(b"\n")
        return child.result()
    finally:
        child.cancel()
        await despite_cancel(child)


def _guarded(env: dict[str, str], launch: Launch) -> dict[str, str]:
    """The program itself is not confined, so it must start nothing that its turn could have written."""
    guarded = env | {"PWD": str(launch.workdir)}
    for name in ("NO_PROXY", "no_proxy") if launch.servers else ():
        guarded[name] = ",".join(filter(None, (env.get(name) or env.get(name.swapcase()), "127.0.0.1")))
    if "shell" in launch.grants:
        return guarded
    # Its own `git status` would obey the settings of a repository that the turn has made.
    return guarded | {"PATH": path_outside(env, launch.workdir), "GIT_DIR": os.devnull}


class _Lines:
    """Cut a stream into lines. One that is too long loses its start, and so is no event."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take
        self._line = bytearray()

    def __call__(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._take(bytes(self._line + end))
            self._line.clear()
        self._line += rest
        if len(self._line) > limits.MODEL_ANSWER_BYTES:
            self._line.clear()
