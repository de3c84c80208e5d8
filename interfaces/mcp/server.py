"""Serve the scheduler's tools to an MCP client, over standard input and output."""

import asyncio
import json
import os
import signal
from contextlib import closing
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
import msgspec
from mcp.server import Server
from mcp.server.stdio import stdio_server

from ...common import arguments, limits
from ...common.errors import BadInput, TickworkError
from ...common.text import cut
from ...scheduler import Scheduler
from ...scheduler.validation.spelling import quote
from ..awaitable import Threads
from .tools import TOOLS, McpTool

_INSTRUCTIONS = (
    "Tickwork runs reminders and agent work later, or on a schedule, after this conversation has ended. "
    "Pass on to the user any warning in an answer."
)


def serve(scheduler: Scheduler) -> None:
    """Serve until the client closes its end, or a signal comes."""

    def stop(number: int, _frame: object) -> None:
        tools.close()
        # Exit directly: the SDK reads its input on a thread that nothing can interrupt.
        os._exit(128 + number)

    async def run() -> None:
        async with stdio_server() as (incoming, outgoing):
            await tools.server.run(incoming, outgoing, tools.server.create_initialization_options())

    with closing(ToolServer(scheduler)) as tools:
        for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(each, stop)
        asyncio.run(run())


class ToolServer:
    def __init__(self, scheduler: Scheduler) -> None:
        self.server: Server[Any] = Server(
            "tickwork",
            version=version("tickwork"),
            instructions=_INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        self._scheduler = scheduler
        self._threads = Threads()

    def close(self) -> None:
        """End every wait, and requeue the turns that this process is running."""
        self._threads.close()

    async def _list_tools(self, _context: object, _parameters: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=tool.description,
                input_schema=self._schema(tool),
                annotations=types.ToolAnnotations(read_only_hint=tool.read_only),
            )
            for name, tool in TOOLS.items()
        ]
        return types.ListToolsResult(tools=tools)

    def _schema(self, tool: McpTool) -> dict[str, Any]:
        """The schema names the agents and grants that this client may give, so that a model need not guess."""
        choices = self._scheduler.permitted()
        schema = deepcopy(arguments.schema(tool.arguments))
        for name, field in schema["properties"].items():
            if name in choices:
                field["description"] += f" The user permits: {', '.join(choices[name]) or 'none'}."
            if name == "after" or field["type"] == "array":
                field |= {"type": "array", "items": {"type": "string"}}
        return schema

    async def _call_tool(self, _context: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        scheduler = self._scheduler
        try:
            if not (tool := TOOLS.get(call.name)):
                raise BadInput(f"There is no tool {quote(call.name)}. The tools are: {', '.join(TOOLS)}.")
            given = arguments.decode(json.dumps(call.arguments, ensure_ascii=False), tool.arguments)
            await self._threads.call(scheduler.reload_settings)
            work = partial(tool.answer, scheduler, given)
            answer = await (self._threads.wait(scheduler, work) if tool.waits else self._threads.call(work))
        except TickworkError as error:
            return _result({"error": cut(str(error), limits.ERROR_CHARS)}, is_error=True)
        return _result(answer, is_error=False)


def _result(answer: object, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=msgspec.json.encode(answer).decode())], is_error=is_error
    )
