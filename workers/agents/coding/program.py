"""What the coding programs have in common: how one is found and started, and what is learnt from its events."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ....common import limits
from ....common.records import Category, Step, ToolCall, ToolOutcome
from ....common.stamps import now_ms
from ...protocol import Failure
from ...reaping import signal_group
from ...secrets import Secrets
from ...specs import Agent, missing_program
from ...turn import children
from ...turn.attempt import Failed, failed
from ...turn.children import despite_cancel
from ...turn.media import File
from ...turn.sandbox import Sandbox
from ..wires import wire
from ..wires.wire import Counts

_ASK_S = 60
# Codex records a model call only in its log and sends no event, so the log is polled.
_POLL_S = 0.2
# A call at the very moment of a reset is refused again.
_AFTER_RESET_MS = 15_000
UNKNOWN_SHAPE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
"""The errors that an event of an unexpected shape can raise."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """`private` is a directory that no confined command can see. `servers` are the MCP addresses that take `token`."""

    workdir: Path
    private: Path
    closed: tuple[Path, ...]
    """Folders in the working directory that file tools must not open: the state directory, if it is there."""
    read_only: tuple[Path, ...]
    """Paths in the working directory that tools must not change."""
    grants: tuple[str, ...]
    sandbox: Sandbox | None
    variables: Mapping[str, str]
    """With `task_env`, the whole environment of the turn's commands."""
    task_env: Mapping[str, str]
    """The task's `--env`. The program itself must not get it, since it could change its settings, address or code."""
    servers: Mapping[str, str]
    token: str
    instructions: str

    @property
    def runs_commands(self) -> bool:
        return bool(self.sandbox) or "shell" in self.grants


class Allowance(NamedTuple):
    """What is left of a run's limits."""

    steps: int | None
    cost_usd: float | None


@dataclass
class Progress:
    """What one process has reported so far. Whoever records `steps`, `calls` and `rebilled` empties them."""

    conversation: str | None = None
    model: str | None = None
    steps: list[Step] = field(default_factory=list)
    calls: list[Counts] = field(default_factory=list)
    overage: bool = False
    """The subscription's plan is used up, so the account pays for the `calls`."""
    rebilled: list[Counts] = field(default_factory=list)
    """Calls that were taken from `calls` before the program said that they were overage."""
    goes_on: bool = True
    """Another model call is to come: there has been none yet, or the latest one asked for a tool."""
    in_tool: bool = False
    """A tool is running, so no model call is in flight."""
    totals: Counts | None = None
    """The usage of the whole conversation, earlier processes included."""
    denied: list[str] = field(default_factory=list)
    last_failed: str | None = None
    """The tool of the latest call, if that failed."""
    text: str = ""
    """What the model has said since its last tool call."""
    reply: str | None = None
    failure: Failure | None = None

    def add_call(self, call: ToolCall, result: str, outcome: ToolOutcome) -> None:
        """A call is kept once it has its result, so that the steps are a conversation that any model accepts."""
        if outcome == "denied":
            self.denied.append(call.name)
        self.steps += (Step("assistant", self.text, (call,)), Step("tool", result, (), call.id, outcome=outcome))
        self.text, self.last_failed = "", None if outcome == "ok" else call.name


class Program(ABC):
    """`environ` is the program's own environment, with its sign-in."""

    title: str
    sign_in: str
    help: tuple[str, ...]
    needed_flag: str
    """The newest flag that we need to confine it. A version whose `help` lacks it is too old."""
    keeps_totals: bool
    """Whether the totals of a conversation include what a killed process used."""
    takes_pdf: bool
    lost: str
    """What it prints on standard error when it no longer has the conversation to resume."""

    def __init__(self, path: str, agent: Agent, environ: dict[str, str]) -> None:
        self.path = path
        self.agent = agent
        self.environ = environ
        self.model = agent.model
        self.tier: str | None = None
        """The tier that its settings ask for."""

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run one of its quick commands, away from any project."""
        return subprocess.run(
            [self.path, *arguments],
            cwd="/",
            env=self.environ,
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASK_S,
        )

    def owns(self, variable: str) -> bool:
        """Whether the variable is for the program alone, as its sign-in and its address are."""
        return variable.startswith(("ANTHROPIC_", "CLAUDE_", "CODEX_", "OPENAI_"))

    def failure(self, said: str, category: Category = "tool", status: int | None = None) -> Failure:
        """Classify a failure from the program's message and the HTTP status that it received, if any."""
        if category == "auth":
            fix = f"Check its account, or sign in with `{self.sign_in}`."
            return Failure("auth", f"{self.title} said: {said.rstrip('.')}. {fix}", hold="refused")
        if status:
            return wire.read(f"The server of {self.title}", status, {}, said, said).failure
        return Failure(category, f"{self.title} said: {said}")

    def spent_quota(self, said: str) -> Failure:
        failure, fix = wire.spent_quota(said.lower())
        failure.message = f"{self.title} said: {said.rstrip('.')}. {fix}"
        return failure

    def unreachable(self, said: str) -> Failure:
        return Failure("transport", f"{self.title} said: {said}", hold="unreachable")

    def usage_limit(self, said: str, resets_at: int) -> Failure:
        wait_ms = min(max(resets_at - now_ms(), 0), limits.AHEAD_MS) + _AFTER_RESET_MS
        return Failure("transport", f"It has reached its usage limit. {self.title} said: {said}", wait_ms, hold="busy")

    def new_conversation(self) -> str | None:
        """An id for a new conversation, or None if the program chooses its own."""
        return None

    @abstractmethod
    def native(self, grants: tuple[str, ...]) -> tuple[str, ...]:
        """The grants that the program's own tools serve. It gets our tools for the rest."""

    @abstractmethod
    def billing(self) -> bool | None:
        """True on a key, False on a subscription, None if it is not signed in. This may run the program."""

    @abstractmethod
    def command(
        self, launch: Launch, left: Allowance, conversation: str | None, *, resume: bool
    ) -> tuple[list[str], dict[str, str]]:
        """The command line and the environment. The prompt goes to standard input."""

    def read_line(self, line: bytes, progress: Progress) -> None:
        with suppress(*UNKNOWN_SHAPE):
            self.read(json.loads(line), progress)

    @abstractmethod
    def attach(self, launch: Launch, argv: list[str], prompt: str, files: list[File]) -> str:
        """Pass images and PDFs with the prompt. This may add to `argv`, and returns the standard input."""

    @abstractmethod
    def read(self, event: dict[str, Any], progress: Progress) -> None:
        """Handle one event. An event of an unknown shape may raise, and is then ignored."""

    def read_files(self, progress: Progress, *, ended: bool) -> None:  # noqa: B027
        """Add what the program logs to its files and leaves out of its events. `ended` says that it has exited."""


def path_outside(env: Mapping[str, str], *writable: Path) -> str:
    """The PATH, without the folders in which a turn could have left a program."""
    folders = [Path(folder) for folder in os.get_exec_path(env) if Path(folder).is_absolute()]
    return os.pathsep.join(str(each) for each in folders if not any(map(each.resolve().is_relative_to, writable)))


def amount(value: Any) -> float:
    """A count of tokens, or a cost. A negative one would be a refund, and a huge one would fit no record."""
    if not 0 <= (number := float(value or 0)) < 1e12:
        raise ValueError(f"{number} is no amount")
    return number


def text_of(content: Any) -> str:
    """A tool's result, which is text or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(str(block.get("text", f"[{block.get('type')} left out]")) for block in content)
    return str(content or "")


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


class Brake:
    """Freeze a program's process group, since nothing else can make it wait before its next call."""

    _group: int | None = None

    def attach(self, group: int) -> None:
        self._group = group

    def apply(self) -> None:
        if self._group:
            signal_group(self._group, signal.SIGSTOP)

    def release(self) -> None:
        if self._group:
            signal_group(self._group, signal.SIGCONT)


async def run_program(
    program: Program,
    launch: Launch,
    command: tuple[list[str], dict[str, str]],
    prompt: str,
    progress: Progress,
    record: Callable[[Brake], Awaitable[None]],
) -> children.Exit:
    """`record` is called whenever there may be more to store. If it raises, the program is killed."""
    news, brake, unfinished = asyncio.Event(), Brake(), bytearray()

    def take(data: bytes) -> None:
        conversation = progress.conversation
        *line_ends, rest = data.split(b"\n")
        for end in line_ends:
            program.read_line(bytes(unfinished + end), progress)
            unfinished.clear()
        unfinished.extend(rest)
        if len(unfinished) > limits.MODEL_ANSWER_BYTES:
            unfinished.clear()  # The rest of this line will not parse, and so is passed over too.
        if progress.steps or progress.calls or progress.rebilled or progress.conversation != conversation:
            news.set()

    argv, env = command
    started = children.run(
        argv,
        cwd=launch.workdir,
        env=_guarded(env, launch),
        stdin=prompt.encode(),
        limit=limits.ERROR_CHARS,
        tap=take,
        started=brake.attach,
    )
    child = asyncio.ensure_future(started)
    child.add_done_callback(lambda _: news.set())
    try:
        while not child.done():
            news.clear()
            await record(brake)
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), _POLL_S)
        take(b"\n")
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
