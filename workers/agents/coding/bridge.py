"""Serve a turn's toolbox to a coding program over MCP, so that a grant means for it what it means for a model."""

import hmac
import secrets
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from ....common import limits
from ....common.arguments import Malformed
from ....common.errors import BadInput
from ...tools.tool import Tool, ToolResult, spelled
from ...tools.toolbox import Toolbox
from ...turn import media

_OWN = "tickwork"
_VERSION = "2025-06-18"
_NO_SUCH_METHOD = {"code": -32601, "message": "Method not found"}


def _block(file: media.File) -> dict[str, str]:
    if file.media_type == media.TEXT:
        return {"type": "text", "text": file.as_outside_text()}
    return {"type": "image", "mimeType": file.media_type, "data": b64encode(file.data).decode()}


@asynccontextmanager
async def serving(toolbox: Toolbox) -> AsyncIterator[tuple[dict[str, str], str]]:
    """Listen on loopback for the length of the turn, if there is a tool to serve.

    Gives each server's address and their token. A granted MCP server keeps its name, and the built-in tools share one.
    """
    offered: dict[str, dict[str, Tool]] = {}
    for name, tool in toolbox.tools.items():
        server = spelled(tool.grant.removeprefix("mcp:")) if tool.grant.startswith("mcp:") else _OWN
        offered.setdefault(server, {})[name.removeprefix(f"mcp_{server}_")] = tool
    if not offered:
        yield {}, ""
        return
    from aiohttp import web

    token = secrets.token_hex(32)

    async def answer(request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {token}".encode()):
            return web.Response(status=403)
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        tools, params = offered[request.match_info["server"]], message.get("params") or {}
        body: dict[str, Any]
        match message["method"]:
            case "initialize":
                about = {"name": _OWN, "version": "1"}
                body = {"result": {"protocolVersion": _VERSION, "capabilities": {"tools": {}}, "serverInfo": about}}
            case "ping":
                body = {"result": {}}
            case "tools/list":
                listed = [
                    {"name": name, "description": tool.description, "inputSchema": tool.parameters}
                    for name, tool in tools.items()
                ]
                body = {"result": {"tools": listed}}
            case "tools/call" if params.get("name") in tools:
                arguments = msgspec.json.encode(params.get("arguments") or {}).decode()
                try:
                    result = await toolbox.call(tools[params["name"]].name, arguments)
                    files = (await media.without_pdf(result.file))[0] if result.file else []
                except (Malformed, BadInput) as error:
                    result, files = ToolResult.error(error), []
                content = [{"type": "text", "text": result.text}, *map(_block, files)]
                body = {"result": {"content": content, "isError": result.outcome == "error"}}
            case _:
                body = {"error": _NO_SUCH_METHOD}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], **body})

    app = web.Application(client_max_size=limits.MODEL_ANSWER_BYTES)
    app.router.add_post("/{server}", answer)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield {name: f"http://127.0.0.1:{runner.addresses[0][1]}/{name}" for name in offered}, token
    finally:
        await runner.cleanup()
