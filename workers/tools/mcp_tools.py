"""Offer the tools of MCP servers to a model."""

import asyncio
import hashlib
from contextlib import AsyncExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec

from ...common import limits
from ...common.arguments import Malformed, present
from ...common.text import clean, cut
from ..turn.children import imported
from .tool import NAME_CHARS, Refused, Tool, ToolContext, Unavailable, spelled
from .workspace import Workspace

if TYPE_CHECKING:
    from mcp import types

    from .mcp_connection import McpConnection

_DESCRIPTION_CHARS = 1024
SCHEMA_NODES = 5000
_SCALARS = {"integer": int, "number": float, "boolean": bool}


async def start(context: ToolContext, names: list[str], servers: AsyncExitStack) -> list[Tool]:
    """Start the servers concurrently, and return their tools. Closing `servers` stops them."""
    specs = context.setup.mcp_servers
    if unknown := [name for name in names if name not in specs]:
        raise Unavailable(f"The grant mcp:{unknown[0]} names no server. Add mcpServers.{unknown[0]} to config.json.")
    if problem := next(filter(None, (specs[name].problem(name) for name in names)), None):
        raise Unavailable(problem)
    if not (names := [name for name in names if not specs[name].disabled]):
        return []
    if find_spec("mcp") is None:
        raise Unavailable(f"The grant mcp:{names[0]} needs the package mcp. Run: pip install 'tickwork[mcp]'")
    await imported(f"{__package__}.mcp_connection")
    from .mcp_connection import TOOLS, McpConnection

    try:
        space = await asyncio.to_thread(Workspace, context)
    except Refused as error:
        raise Unavailable(str(error)) from None
    connections = [McpConnection(context, name, specs[name], space.root) for name in dict.fromkeys(names)]
    for connection in connections:
        servers.push_async_callback(connection.close)
    tools: dict[str, Tool] = {}
    for connection in connections:
        for listed in await connection.tools():
            name = _name(connection.name, listed.name, tools)
            tools[name] = _tool(name, connection, listed)
    if len(tools) > TOOLS:
        raise Unavailable(f"The granted MCP servers have {len(tools)} tools, and a turn takes {TOOLS}. Grant fewer.")
    return list(tools.values())


def _name(server: str, tool: str, taken: dict[str, Tool]) -> str:
    name = spelled(f"mcp_{server}_{tool}")
    if len(name) <= NAME_CHARS and name not in taken:
        return name
    return f"{name[: NAME_CHARS - 9]}_{hashlib.sha256(ascii((server, tool)).encode()).hexdigest()[:8]}"


def _tool(name: str, connection: "McpConnection", listed: "types.Tool") -> Tool:
    async def run(_: ToolContext, arguments: dict[str, Any]) -> str:
        result = await connection.call(listed.name, arguments)
        text = connection.secrets.redact(_text(result))
        if result.is_error:
            raise Refused(text)
        return text

    parameters: dict[str, Any] = {"properties": {}} | inline(listed.input_schema) | {"type": "object"}
    description = cut(clean(listed.description or listed.name), _DESCRIPTION_CHARS)
    hints = listed.annotations
    repeatable = hints is not None and (hints.read_only_hint or hints.idempotent_hint)
    return Tool(
        f"mcp:{connection.name}", name, description, parameters, partial(_decode, parameters), run, not repeatable
    )


def inline(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace each `$ref` by its target, since not every provider follows one. A cycle becomes an empty schema."""
    left = SCHEMA_NODES

    def walk(node: Any, trail: tuple[str, ...], depth: int) -> Any:
        nonlocal left
        left -= 1
        if not isinstance(node, dict | list):
            return node
        if depth > limits.NESTING:
            return type(node)()
        if isinstance(node, list):
            return [walk(item, trail, depth + 1) for item in node]
        if isinstance(reference := node.get("$ref"), str):
            target = _target(schema, reference) if reference not in trail and left > 0 else {}
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return walk(target | beside, (*trail, reference), depth + 1)
        kind = node.get("type")
        if kind == "array" or (isinstance(kind, list) and "array" in kind):
            node = {"items": {}} | node  # OpenAI and Gemini refuse the whole request over an array with no `items`.
        return {key: walk(value, trail, depth + 1) for key, value in node.items()}

    return dict(walk({k: v for k, v in schema.items() if k not in ("$schema", "$defs", "definitions")}, (), 0))


def _target(schema: dict[str, Any], reference: str) -> dict[str, Any]:
    """The part of the schema that a JSON pointer names, or an empty schema."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable

    with suppress(Unresolvable, ValueError, TypeError):
        found = Registry[Any]().resolver_with_root(Resource.opaque(schema)).lookup(reference).contents
        if isinstance(found, dict) and found is not schema:
            return found
    return {}


def _decode(parameters: dict[str, Any], text: str) -> dict[str, Any]:
    """Correct a model's common slips, such as a number in quotes. The server validates the rest."""
    required = parameters.get("required") or ()
    arguments = present(text, required)
    fields = parameters["properties"] or {}
    for name in required:
        if name not in arguments:
            if "null" not in _types(fields.get(name)):
                raise Malformed(f"The arguments do not fit: {name} is required.")
            arguments[name] = None
    for name, value in arguments.items():
        kinds = _types(fields.get(name))
        if isinstance(value, str) and "string" not in kinds:
            for kind in filter(kinds.__contains__, _SCALARS):
                with suppress(msgspec.ValidationError):
                    arguments[name] = msgspec.convert(value, _SCALARS[kind], strict=False)
                    break
    return arguments


def _types(field: Any) -> list[Any]:
    if not isinstance(field, dict):
        return []
    own = field.get("type")
    return (own if isinstance(own, list) else [own]) + [kind for one in field.get("anyOf", ()) for kind in _types(one)]


def _text(result: "types.CallToolResult") -> str:
    parts = []
    for block in result.content:
        text = getattr(getattr(block, "resource", block), "text", None)
        parts.append(getattr(block, "uri", f"[{block.type} left out]") if text is None else text)
    if not parts and result.structured_content is not None:
        parts.append(msgspec.json.encode(result.structured_content).decode())
    return "\n".join(parts) or "(no output)"
