"""What a tool is, and what it is given."""

import asyncio
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...common import limits
from ...common.arguments import A, decode, schema
from ...common.errors import TickworkError
from ...common.records import Attachment, ToolOutcome
from ..protocol import Failure, Setup
from ..secrets import Secrets
from ..turn import attempt, children
from ..turn.media import File
from ..turn.sandbox import Sandbox

PAGE_CHARS = limits.TOOL_OUTPUT_CHARS - 1000
"""The most content that a tool returns. The rest of the limit is for a closing note, such as where to go on."""
NAME_CHARS = 64
"""The longest name of a tool that every provider accepts."""
ERROR_LABEL = "Error: "
_SCRIPT_KIB = 512 * 1024


class Refused(TickworkError):
    """A tool did not do its work. The model is given the message as the result."""


class Unavailable(TickworkError):
    """A granted MCP server cannot be used, so the turn cannot begin."""


class Unreachable(attempt.Failed):
    """A granted MCP server was silent or the network failed, so a later attempt may work."""

    def __init__(self, message: str) -> None:
        super().__init__(Failure("transport", message, source="tool"))


class ToolResult(NamedTuple):
    """`text` is for the model. `denial` is a warning for the owner that the task was not allowed to make the call."""

    text: str
    outcome: ToolOutcome = "ok"
    denial: str | None = None
    warning: str | None = None
    file: File | None = None
    """An image or a PDF, which the model is shown after the text."""
    stored: tuple[Attachment, ...] = ()
    """The stored attachments, in place of `file`, if the result is replayed from a past run."""

    @classmethod
    def error(cls, cause: object, denial: str | None = None) -> Self:
        return cls(f"{ERROR_LABEL}{cause}", "denied" if denial else "error", denial)


@dataclass(slots=True)
class ToolContext:
    workdir: Path
    setup: Setup
    secrets: Secrets
    env: dict[str, str]
    sandbox: Sandbox | None = None
    task_env: dict[str, str] = field(default_factory=dict)
    """The task's `--env`. It is for commands alone, since it could steer git or an MCP server."""

    @classmethod
    def of(cls, turn: attempt.Attempt, workdir: Path) -> Self:
        return cls(workdir, turn.setup, turn.secrets, turn.variables(), turn.sandbox, turn.env)

    def environment(self) -> dict[str, str]:
        return self.secrets.environment(tool=True) | self.env

    def zone_name(self) -> str:
        """The task's zone, or else the scheduler's."""
        if variable := self.env.get("TZ"):
            with suppress(KeyError, ValueError, OSError):
                # TZ reverses the sign of an offset, so converting it once more gives the zone's name back.
                return attempt.tz_variable(variable)
        return self.setup.tz


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool with no `run` is executed by the leader. `changes` says that running the tool twice is unsafe."""

    grant: str
    name: str
    description: str
    parameters: dict[str, Any]
    decode: Callable[[str], Any]
    run: Callable[[ToolContext, Any], Awaitable[str | ToolResult]] | None
    changes: bool = False

    def definition(self) -> dict[str, Any]:
        function = {"name": spelled(self.name), "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def built_in(
    grant: str,
    name: str,
    description: str,
    shape: type[A],
    run: Callable[[ToolContext, A], Awaitable[str | ToolResult]] | None,
    changes: bool = False,
) -> Tool:
    return Tool(grant, name, description, schema(shape), partial(decode, shape=shape), run, changes)


def threaded(work: Callable[[ToolContext, A], str]) -> Callable[[ToolContext, A], Awaitable[str]]:
    return lambda context, arguments: asyncio.to_thread(work, context, arguments)


def spelled(name: str) -> str:
    """The name in the characters that every provider accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


async def run_script(name: str, *arguments: str, stdin: bytes, limit: int, timeout_s: float) -> children.Exit:
    """Run one of this folder's scripts. Unlike a thread, a process can be killed if outside text makes it spin."""
    argv = [sys.executable, "-I", "-S", "-X", "utf8", str(Path(__file__).with_name(name)), *arguments]
    bounded = ["/bin/sh", "-c", f'ulimit -v {_SCRIPT_KIB} 2>/dev/null; exec "$@"', "sh", *argv]
    return await children.run(bounded, cwd=Path("/"), env={}, stdin=stdin, limit=limit, timeout_s=timeout_s)
