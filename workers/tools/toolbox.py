"""The tools of one turn."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import lru_cache
from typing import Any, Self

import msgspec

from ...common import limits
from ...common.arguments import TASK_TOOLS, Malformed
from ...common.text import clean, cut, one_line
from ..protocol import Question
from ..turn.attempt import Skipped
from ..turn.replay import Replay, key_of
from . import fetch, files, git, shell
from .tool import Refused, Tool, ToolContext, ToolResult, built_in, spelled

_TASK_TOOLS = (built_in("tasks", name, description, shape, None) for name, (shape, description) in TASK_TOOLS.items())
_ALL = (*files.READ_TOOLS, *git.TOOLS, *files.WRITE_TOOLS, shell.TOOL, fetch.TOOL, *_TASK_TOOLS)
_BUILT_IN = {spelled(tool.name): tool for tool in _ALL}


@lru_cache(maxsize=256)
def _granted(grants: tuple[str, ...], task_tools: bool) -> tuple[dict[str, Tool], list[dict[str, Any]]]:
    offered = set(grants) if task_tools else set(grants) - {"tasks"}
    tools = {name: tool for name, tool in _BUILT_IN.items() if tool.grant in offered}
    return tools, [tool.definition() for tool in tools.values()]


class Toolbox:
    """Entering it starts the granted MCP servers. `tools` and `definitions` are shared by turns: do not mutate them."""

    def __init__(
        self,
        context: ToolContext,
        grants: tuple[str, ...],
        call_leader: Callable[[str, str], Awaitable[str]],
        ask: tuple[str, ...] = (),
        replay: Replay | None = None,
    ) -> None:
        self._context = context
        # The `sandbox` grant gives the shell tool too, which then runs in the sandbox.
        self._grants = (*grants, "shell") if "sandbox" in grants and context.sandbox else grants
        self._ask = {"shell" if grant in ("sandbox", "net") else grant for grant in ask}
        self._call_leader = call_leader
        self._recorded = replay.results() if replay else None
        self._servers = AsyncExitStack()
        self.tools, self.definitions = _granted(self._grants, context.setup.task_tools)

    async def __aenter__(self) -> Self:
        if names := [grant.removeprefix("mcp:") for grant in self._grants if grant.startswith("mcp:")]:
            from .mcp_tools import start

            async with AsyncExitStack() as servers:
                tools = await start(self._context, names, servers)
                self.tools = self.tools | {tool.name: tool for tool in tools}
                self.definitions = self.definitions + [tool.definition() for tool in tools]
                self._servers = servers.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._servers.aclose()

    def changes(self, name: str) -> bool:
        """Whether running the tool twice is unsafe. An earlier attempt may have had an MCP tool that this one lacks."""
        if self._recorded is not None:
            return False
        tool = self.tools.get(spelled(name)) or _BUILT_IN.get(spelled(name))
        return tool.changes if tool else spelled(name).startswith("mcp_")

    def asks(self, name: str) -> bool:
        """Whether each call of this tool needs the owner's approval."""
        tool = self.tools.get(spelled(name))
        return tool is not None and tool.grant in self._ask and self._recorded is None

    def question(self, name: str, arguments: str) -> Question:
        """The call as the owner sees it, with the decoded arguments that the tool would get."""
        tool = self.tools[spelled(name)]
        given = msgspec.to_builtins(self._decode(tool, arguments))
        shown = {field: value for field, value in given.items() if value is not None}
        return Question(spelled(tool.name), msgspec.json.encode(shown).decode())

    def knows(self, name: str) -> bool:
        """Whether there is such a tool, granted or not."""
        return spelled(name) in self.tools or spelled(name) in _BUILT_IN

    async def call(self, name: str, arguments: str) -> ToolResult:
        """Raises `Malformed` for arguments that do not fit. In a trial, raises `Skipped` for a call that cannot run."""
        tool = self.tools.get(spelled(name))
        if self._recorded is not None:
            if steps := self._recorded.get(key_of(name, arguments)):
                # If the model repeats a call more often than the past run did, it gets the last result again.
                step = steps.pop(0) if steps[1:] else steps[0]
                return ToolResult(step.content, step.outcome or "ok", stored=step.attachments)
            if not tool or tool.grant != "read" or "read" in self._ask:
                called = one_line(f"{name} {arguments}", 200)
                raise Skipped(f"The model made a call that no past run made, and a trial does not run it: {called}")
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
            with suppress(msgspec.DecodeError, KeyError):
                return ToolResult.error(msgspec.json.decode(answer, type=dict)["error"])
            return ToolResult(answer)
        try:
            output = await tool.run(self._context, arguments)
            return ToolResult(output) if isinstance(output, str) else output
        except Refused as error:
            cause = str(error)
        except OSError as error:
            subject = f": {error.filename}" if isinstance(error.filename, str) else ""
            cause = f"{spelled(tool.name)} failed: {error.strerror or error}{subject}."
        except Exception as error:
            cause = f"{spelled(tool.name)} failed: {str(error) or type(error).__name__}"
        return ToolResult.error(cause)

    def _absent(self, name: str) -> ToolResult:
        if (known := _BUILT_IN.get(spelled(name))) is None:
            cause, denial = f"there is no tool {one_line(name, 100)} in this turn", None
        elif known.grant in self._grants:
            cause = f"{name} is turned off in the settings"
            denial = f"The model was denied {name}, which is turned off in the settings."
        else:
            cause = (
                f"{name} was not granted to this task (it needs --allow {known.grant}), and nobody can approve it now"
            )
            denial = f"The model was denied {name}, which needs --allow {known.grant}."
        offer = f"Your tools are {', '.join(self.tools)}" if self.tools else "You have no tools"
        return ToolResult.error(
            f"{cause}. {offer}. Go on without it, or say in your reply what you could not do.", denial
        )
