"""The connection to one MCP server, over HTTP or a child's pipes, for the length of a turn."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from ...common import limits
from ...common.text import one_line
from ..specs import MCP_VARIABLE, McpServer
from ..turn import children
from ..turn.children import despite_cancel, first_error
from .tool import Refused, ToolContext, Unavailable, Unreachable

MESSAGE_BYTES = 8 * limits.MIB
GRACE_S = 1.0
START_S = 60.0
CALL_S = 300.0
TOOLS = 110
"""With the built-in tools, this stays within the 128 that OpenAI takes."""
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS", re.IGNORECASE)
# The statuses with which an SSE-only server answers the first Streamable HTTP request.
_ONLY_SSE = (400, 404, 405)
_JOIN = 'exec <"$0/in" >"$0/out"; exec "$@"'


class _StdioServer:
    """A server in a child process, connected by two FIFOs. If the server ends the connection, `fault` says why."""

    def __init__(self, argv: list[str], cwd: Path, env: dict[str, str]) -> None:
        self._argv, self._cwd, self._env = argv, cwd, env
        self.fault: str | None = None

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            folder = TemporaryDirectory(prefix="tickwork-mcp-")
            stack.enter_context(folder)
            _, to_server = _fifo(Path(folder.name, "in"), stack)
            from_server, held_open = _fifo(Path(folder.name, "out"), stack)
            reader = asyncio.StreamReader(limit=MESSAGE_BYTES)
            incoming, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), from_server)
            stack.callback(incoming.close)
            outgoing, _ = await loop.connect_write_pipe(asyncio.Protocol, to_server)
            deliver, received = anyio.create_memory_object_stream[SessionMessage]()
            send, sent = anyio.create_memory_object_stream[SessionMessage]()
            for stream in (deliver, received, send, sent):
                stack.enter_context(stream)

            process = asyncio.create_task(self._run(folder.name))
            process.add_done_callback(lambda _: held_open.close())
            pumps = [
                asyncio.create_task(pump) for pump in (self._read(reader, deliver, folder), _write(sent, outgoing))
            ]
            try:
                yield received, send
            finally:
                for pump in pumps:
                    pump.cancel()
                if not outgoing.is_closing():
                    outgoing.abort()
                with anyio.CancelScope(shield=True):
                    try:
                        await asyncio.wait([process], timeout=GRACE_S)
                    finally:
                        process.cancel()
                        await asyncio.wait([process, *pumps])

    async def _run(self, folder: str) -> None:
        try:
            ended = await children.run(
                ["/bin/sh", "-c", _JOIN, folder, *self._argv], cwd=self._cwd, env=self._env, limit=1000
            )
        except (OSError, ValueError) as error:
            self.fault = str(error)
        else:
            errors = ended.stderr.replace(f"{folder}: ", "").strip()
            self.fault = self.fault or f"it exited with code {ended.code}{errors and ': '}{errors}"

    async def _read(
        self,
        reader: asyncio.StreamReader,
        deliver: MemoryObjectSendStream[SessionMessage],
        folder: TemporaryDirectory[str],
    ) -> None:
        with deliver, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            try:
                line = await reader.readline()
                # Both FIFOs are open by now, and a killed worker could not remove them later.
                folder.cleanup()
                while line:
                    with suppress(ValueError):  # servers print banners and logs here too
                        await deliver.send(SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False)))
                    await asyncio.sleep(0)
                    line = await reader.readline()
            except ValueError:
                self.fault = f"it sent a message of over {MESSAGE_BYTES // limits.MIB} MiB"


async def _write(sent: MemoryObjectReceiveStream[SessionMessage], pipe: asyncio.WriteTransport) -> None:
    async for each in sent:
        pipe.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


def _fifo(path: Path, stack: ExitStack) -> tuple[Any, Any]:
    os.mkfifo(path, 0o600)
    reading = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0))
    return reading, stack.enter_context(path.open("wb", 0))


class McpConnection:
    """One server's session. It runs in its own asyncio task, since a failure in the SDK cancels the entering task."""

    def __init__(self, context: ToolContext, name: str, spec: McpServer, cwd: Path) -> None:
        self.name = name
        self.secrets = context.secrets
        """The turn's secrets, and those that were substituted into this server's entry."""
        self._spec = spec
        self._workdir = cwd
        self._status: int | None = None
        self._environment = context.environment()
        self._stdio: _StdioServer | None = None
        self._error: BaseException = ConnectionError("the connection closed")
        self._busy_status: int | None = None
        self._client: Client | None = None
        self._listed: asyncio.Future[list[types.Tool]] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._task = asyncio.create_task(self._connect())

    async def tools(self) -> list[types.Tool]:
        either: list[asyncio.Future[Any]] = [self._listed, self._task]
        await asyncio.wait(either, timeout=START_S, return_when=asyncio.FIRST_COMPLETED)
        if self._listed.done():
            return self._listed.result()
        cause = self._cause() if self._task.done() else f"it did not answer within {START_S:g} s"
        if self._busy_status:
            raise Unreachable(f"The MCP server {self.name} did not start: it answered {self._busy_status}.")
        if self._status in (401, 403):
            cause = f"it answered {self._status}, so it needs a valid token in its headers"
        network = any(isinstance(error, httpx2.TransportError) for error in (self._error, self._error.__cause__))
        kind = Unreachable if network or not self._task.done() else Unavailable
        raise kind(f"The MCP server {self.name} did not start: {cause}. Check mcpServers.{self.name}.")

    async def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if self._client is None or self._task.done():
            raise Refused(f"The MCP server {self.name} is gone: {self._cause()}. Go on without it.")
        limit_s = self._spec.timeout_s or CALL_S
        try:
            async with asyncio.timeout(limit_s):
                return await self._client.call_tool(tool, arguments)
        except TimeoutError:
            raise Refused(f"{tool} did not answer within {limit_s:g} s. It may have done its work or not.") from None
        except Exception as error:
            raise Refused(f"{tool} failed: {self._cause(error)}.") from None

    async def close(self) -> None:
        """Returns once the server is dead, however often the caller is cancelled meanwhile."""
        self._closing.set()
        if not self._listed.done():
            self._task.cancel()
        await despite_cancel(self._task)

    async def _connect(self) -> None:
        """Clients differ on what a `url` with no `type` is, so both transports are tried, as the protocol advises."""
        kind = (self._spec.type or "").lower()
        await self._run_session(sse=kind == "sse")
        if not self._listed.done() and kind in ("", "remote") and self._status in _ONLY_SSE:
            await self._run_session(sse=True)

    async def _run_session(self, *, sse: bool) -> None:
        try:
            # Checking a result against the server's schema would run its regular expressions on our event loop.
            async with (
                asyncio.timeout(None) as deadline,
                Client(self._transport(sse=sse), cache=None, validate_tool_results=False) as self._client,
            ):
                self._listed.set_result(await _list(self._client, self._spec))
                await self._closing.wait()
                if not self._stdio:
                    deadline.reschedule(asyncio.get_running_loop().time() + GRACE_S)
        except Exception as error:
            self._error = first_error(error)

    @asynccontextmanager
    async def _transport(self, *, sse: bool) -> AsyncIterator[tuple[Any, Any]]:
        spec = self._spec
        async with AsyncExitStack() as stack:
            if spec.command:
                env = self._environment | {
                    name: self._expand(value, secret=bool(_SECRET.search(name)), bare=True)
                    for name, value in spec.env.items()
                }
                cwd = self._workdir / os.path.expanduser(self._expand(spec.cwd or ""))  # noqa: PTH111
                if not cwd.is_dir():
                    raise Unavailable(f"its cwd, {cwd}, is not a directory")
                self._stdio = _StdioServer([self._expand(part) for part in (spec.command, *spec.args)], cwd, env)
                yield await stack.enter_async_context(self._stdio.streams())
                return
            if not spec.url:
                raise Unavailable("it has neither a command nor a url")
            if not (url := self._expand(spec.url)).lower().startswith(("http://", "https://")):
                raise Unavailable("its url does not start with http:// or https://")
            headers = {name: self._expand(value, secret=True, bare=True) for name, value in spec.headers.items()}
            http = await asyncio.to_thread(_http_client, headers, self._note_status)
            if sse:
                events = sse_client(url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MESSAGE_BYTES)
                yield await stack.enter_async_context(events)
            else:
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    url, http_client=http, max_sse_event_size=MESSAGE_BYTES, keep_open_on_network_error=True
                )
                yield await stack.enter_async_context(transport)

    def _note_status(self, status: int) -> None:
        """Record each HTTP status, since the SDK's errors do not tell a temporary outage from a wrong setting."""
        self._status = status
        if status in (408, 429) or status >= 500:
            self._busy_status = status

    def _expand(self, text: str, *, secret: bool = False, bare: bool = False) -> str:
        places = {"workspaceFolder": str(self._workdir), "userHome": self._environment.get("HOME")}

        def value_of(match: re.Match[str]) -> str:
            name = match["braced"] or match["bare"]
            value = self._environment.get(name) or places.get(name) or match["default"]
            # Gemini CLI's `$NAME` counts only in env and headers. Among the arguments it may be meant for a shell.
            if match["bare"] and (value is None or not bare):
                return match[0]
            if value is None:
                raise Unavailable(
                    f"{match[0]} is not set, or is a key that no tool may have. Set one of its own in secrets.env"
                )
            if secret or _SECRET.search(name):
                self.secrets = self.secrets.including([value])
            return value

        return MCP_VARIABLE.sub(value_of, text)

    def _cause(self, error: Exception | None = None) -> str:
        first = first_error(error or self._error)
        cause = (self._stdio and self._stdio.fault) or str(first) or type(first).__name__
        return one_line(self.secrets.redact(cause), limits.ERROR_CHARS - 500).rstrip(".")


async def _list(client: Client, spec: McpServer) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(TOOLS + 1):
        page = await client.list_tools(cursor=cursor)
        tools += [tool for tool in page.tools if spec.offers(tool.name)]
        if len(tools) > TOOLS:
            break
        if not (cursor := page.next_cursor):
            return tools
    raise Unavailable(f"it lists more than {TOOLS} tools or pages, which is more than a model takes. Set includeTools")


class MessageTooLarge(httpx2.ReadError):
    """A separate class, because the SDK reports only the name of an error's class."""


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MESSAGE_BYTES:
                raise MessageTooLarge(f"it sent a message of over {MESSAGE_BYTES // limits.MIB} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def _http_client(headers: dict[str, str], note_status: Callable[[int], None]) -> httpx2.AsyncClient:
    async def bound(response: httpx2.Response) -> None:
        note_status(response.status_code)
        # The SDK bounds each event of a stream, but not a plain body.
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.stream = _Bounded(response.stream)

    return httpx2.AsyncClient(
        headers={"Accept-Encoding": "identity"} | headers,
        timeout=httpx2.Timeout(START_S, read=None),
        event_hooks={"response": [bound]},
    )
