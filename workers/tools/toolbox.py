"""The tools of one turn."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from ...common import limits
from ...common.arguments import TASK_TOOLS, Malformed
from ...common.text import clean, cut, one_line
from ..protocol import Question, Setup
from ..secrets import Secrets
from ..turn.sandbox import Sandbox
from . import fetch, files, git, shell
from .tool import Refused, Tool, ToolContext, built_in, spelled

_GRANTS: dict[str, tuple[Tool, ...]] = {
    "read": files.READ_TOOLS + git.TOOLS,
    "write": files.WRITE_TOOLS,
    "shell": shell.TOOLS,
    "fetch": fetch.TOOLS,
    "tasks": tuple(built_in(name, description, shape, None) for name, (shape, description) in TASK_TOOLS.items()),
}
_BUILT_IN = {spelled(tool.name): (grant, tool) for grant, tools in _GRANTS.items() for tool in tools}
# Exit code 1 with nothing printed is how grep and test say "none".
_COMMAND_WORKED = re.compile(r"Exit code (0\.|1\.\Z)")


class ToolResult(NamedTuple):
    """`text` is for the model. `denial` is for the owner, if the task lacks the right to the tool."""

    text: str
    failed: bool = False
    denial: str | None = None


@lru_cache(maxsize=256)
def _granted(grants: tuple[str, ...], task_tools: bool) -> tuple[dict[str, Tool], list[dict[str, Any]]]:
    tools = {
        name: tool for name, (grant, tool) in _BUILT_IN.items() if grant in grants and (task_tools or grant != "tasks")
    }
    return tools, [tool.definition() for tool in tools.values()]


class Toolbox:
    """Entering starts the granted MCP servers, or raises `Unavailable`. Turns share the entries of `definitions`."""

    def __init__(
        self,
        *,
        grants: tuple[str, ...],
        workdir: Path,
        setup: Setup,
        secrets: Secrets,
        env: dict[str, str],
        call_leader: Callable[[str, str], Awaitable[str]],
        sandbox: Sandbox | None = None,
        task_env: dict[str, str] | None = None,
        ask: tuple[str, ...] = (),
    ) -> None:
        self._context = ToolContext(workdir, setup, secrets, env, sandbox, task_env)
        # With a sandbox, the same tool runs there.
        grants = (*grants, "shell") if sandbox else grants
        self._grants = grants
        self._ask = {"shell" if grant in ("sandbox", "net") else grant for grant in ask}
        self._call_leader = call_leader
        self._servers: AsyncExitStack | None = None
        self._tools, definitions = _granted(grants, setup.task_tools)
        self.definitions = definitions.copy()

    async def __aenter__(self) -> Self:
        if names := [grant.removeprefix("mcp:") for grant in self._grants if grant.startswith("mcp:")]:
            from .mcp_tools import start

            async with AsyncExitStack() as servers:
                tools = await start(self._context, names, servers)
                self._tools = self._tools | {tool.name: tool for tool in tools}
                self.definitions += [tool.definition() for tool in tools]
                self._servers = servers.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._servers:
            await self._servers.aclose()

    def changes(self, name: str) -> bool:
        """Whether running it twice is unsafe. An earlier attempt may have had a tool that this one lacks."""
        name = spelled(name)
        if name in _BUILT_IN:
            return _BUILT_IN[name][1].changes
        return self._tools[name].changes if name in self._tools else name.startswith("mcp_")

    def asks(self, name: str) -> bool:
        """Whether each call of this tool needs the owner's approval."""
        if not self._ask or not (tool := self._tools.get(spelled(name))):
            return False
        return (tool.grant or _BUILT_IN[spelled(name)][0]) in self._ask

    def question(self, name: str, arguments: str) -> Question:
        """What the owner is shown is what the tool would be given, however the model spelled that."""
        tool = self._tools[spelled(name)]
        given = msgspec.to_builtins(self._decode(tool, arguments))
        shown = {field: value for field, value in given.items() if value is not None}
        return Question(spelled(tool.name), msgspec.json.encode(shown).decode())

    def knows(self, name: str) -> bool:
        """Whether there is such a tool, granted or not."""
        return spelled(name) in self._tools or spelled(name) in _BUILT_IN

    async def call(self, name: str, arguments: str) -> ToolResult:
        """Raises `Malformed` for arguments that do not fit."""
        tool = self._tools.get(spelled(name))
        result = await self._run(tool, arguments) if tool else self._absent(name)
        return result._replace(text=cut(clean(self._context.secrets.redact(result.text)), limits.TOOL_OUTPUT_CHARS))

    def _decode(self, tool: Tool, text: str) -> Any:
        try:
            return tool.decode(text)
        except Malformed as error:
            raise Malformed(self._context.secrets.redact(f"{spelled(tool.name)}: {error}")) from None

    async def _run(self, tool: Tool, text: str) -> ToolResult:
        arguments = self._decode(tool, text)
        if tool.run is None:
            answer = await self._call_leader(tool.name, msgspec.json.encode(arguments).decode())
            return ToolResult(answer, failed=answer.startswith("Error:"))
        try:
            output = await tool.run(self._context, arguments)
            return ToolResult(output, failed=tool in shell.TOOLS and not _COMMAND_WORKED.match(output))
        except Refused as error:
            cause = str(error)
        except OSError as error:
            subject = f": {error.filename}" if isinstance(error.filename, str) else ""
            cause = f"{spelled(tool.name)} failed: {error.strerror or error}{subject}."
        except Exception as error:
            cause = f"{spelled(tool.name)} failed: {str(error) or type(error).__name__}"
        return ToolResult(f"Error: {cause}", failed=True)

    def _absent(self, name: str) -> ToolResult:
        if (known := _BUILT_IN.get(spelled(name))) is None:
            cause, denial = f"there is no tool {one_line(name, 100)} in this turn", None
        elif known[0] in self._grants:
            cause = f"{name} is turned off in the settings"
            denial = f"The model was denied {name}, which is turned off in the settings."
        else:
            cause = f"{name} was not granted to this task (it needs --allow {known[0]}), and nobody can approve it now"
            denial = f"The model was denied {name}, which needs --allow {known[0]}."
        offer = f"Your tools are {', '.join(self._tools)}" if self._tools else "You have no tools"
        text = f"Error: {cause}. {offer}. Go on without it, or say in your reply what you could not do."
        return ToolResult(text, failed=not denial, denial=denial)
