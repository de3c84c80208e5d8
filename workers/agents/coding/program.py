"""What a coding program is started with, and what is learnt from its events."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ....common.records import Category, Step, ToolCall, ToolOutcome
from ...specs import Agent
from ...turn.sandbox import Sandbox
from ..wires.wire import Counts

_ASK_S = 60


@dataclass(frozen=True, kw_only=True)
class Launch:
    """`private` is a directory that no confined command can see. `servers` are the MCP addresses that take `token`."""

    workdir: Path
    private: Path
    closed: tuple[Path, ...]
    """What the working directory holds that its file tools must not open: the state directory."""
    grants: tuple[str, ...]
    sandbox: Sandbox | None
    variables: Mapping[str, str]
    """With `task_env`, the whole environment of the turn's commands."""
    task_env: Mapping[str, str]
    """The program itself must not obey these, since they could change its settings, its address or its code."""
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


class ProgramError(NamedTuple):
    """Why a program stopped: a category, or the HTTP status that it was given. `resets_at` ends a usage limit."""

    said: str
    category: Category | None = None
    status: int | None = None
    resets_at: int | None = None
    unreachable: bool = False


@dataclass
class Progress:
    """What one process has told so far. Whoever records `steps` and `calls` empties them."""

    conversation: str | None = None
    model: str | None = None
    steps: list[Step] = field(default_factory=list)
    calls: list[Counts] = field(default_factory=list)
    overage: bool = False
    """The subscription's plan is used up, so the account pays for the `calls`."""
    rebilled: list[Counts] = field(default_factory=list)
    """Calls that were taken from `calls` before the program said that they were overage."""
    goes_on: bool = True
    """A call is still to come: the first, or one after the tool that the latest asked for."""
    in_tool: bool = False
    """A tool is running, so no call of the model is."""
    totals: Counts | None = None
    """Of the whole conversation, earlier processes included."""
    denied: list[str] = field(default_factory=list)
    last_failed: str | None = None
    """The tool of the latest call, if that failed."""
    text: str = ""
    """What the model has said since its last tool call."""
    reply: str | None = None
    trouble: ProgramError | None = None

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
    """The newest flag that confining it takes, which `help` should list."""
    keeps_totals: bool
    """Whether the totals of a conversation include what a killed process used."""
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

    def new_conversation(self) -> str | None:
        """An id, if the program takes ours."""
        return None

    @abstractmethod
    def native(self, grants: tuple[str, ...]) -> tuple[str, ...]:
        """The grants that its own tools serve. It gets ours for the rest."""

    @abstractmethod
    def billing(self) -> bool | None:
        """True on a key, False on a subscription, None if it is not signed in. This may run the program."""

    @abstractmethod
    def command(
        self, launch: Launch, left: Allowance, conversation: str | None, *, resume: bool
    ) -> tuple[list[str], dict[str, str]]:
        """The command line and the environment. The prompt goes to standard input."""

    @abstractmethod
    def read(self, event: dict[str, Any], progress: Progress) -> None:
        """Take in one event. One of an unknown shape may raise, and is passed over."""

    def read_files(self, progress: Progress, *, ended: bool) -> None:  # noqa: B027
        """Add what the events leave out and the program has written down since. `ended` says that it is not running."""


def path_outside(env: Mapping[str, str], *writable: Path) -> str:
    """The PATH, without the folders in which a turn could have left a program."""
    folders = [Path(folder) for folder in os.get_exec_path(env) if Path(folder).is_absolute()]
    return os.pathsep.join(str(each) for each in folders if not any(map(each.resolve().is_relative_to, writable)))


def text_of(content: Any) -> str:
    """A tool's result, which is text or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(str(block.get("text", f"[{block.get('type')} left out]")) for block in content)
    return str(content or "")
