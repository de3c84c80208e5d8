"""Read a line of a file that was written for OpenAI's batch API, as a row with its own message."""

from typing import Any, NamedTuple

from msgspec import Struct

from ...common.errors import BadInput
from ...common.text import clean
from . import documents
from .cells import Cells
from .spelling import quote

_ENDPOINTS = ("/completions", "/responses")
_FOLLOWED = {"model", "messages", "input", "prompt", "instructions", "response_format", "text"}


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: str
    content: str | list[_Part]


class _Schema(Struct):
    schema: dict[str, Any] | None = None


class _Format(_Schema):
    type: str = "text"
    json_schema: _Schema | None = None


class _Text(Struct):
    format: _Format | None = None


class _Body(Struct):
    model: str
    messages: list[_Message] = []
    input: str | list[_Message] = ""
    prompt: str = ""
    instructions: str | None = None
    response_format: _Format | None = None
    text: _Text | None = None
    tools: list[Any] | None = None


class _Line(Struct):
    body: _Body


class Request(NamedTuple):
    """`left_out` names the fields that a task does not have, such as `temperature`."""

    model: str
    message: str
    schema: dict[str, Any] | None
    left_out: set[str]


def is_request(line: bytes) -> bool:
    return b'"custom_id"' in line and b'"body"' in line and b'"userMessage"' not in line


def read(cells: Cells) -> Request:
    """A task has one message, so the system prompt and any earlier turns are joined into it, in order."""
    if "response" in cells:
        raise BadInput("This is a batch's output. Load its input, or give a --message that uses these lines.")
    if not (url := str(cells.get("url", _ENDPOINTS[0]))).endswith(_ENDPOINTS):
        raise BadInput(f"{quote(url)} gives no reply in words. Only chat completions and responses can be tasks.")
    if (body := documents.convert(cells, _Line).body).tools:
        raise BadInput("It has tools of its own, which a task cannot call. Remove them; --allow grants Tickwork's.")
    said = body.messages or body.input or body.prompt
    messages = [_Message("user", said)] if isinstance(said, str) else said
    has_turns = any(each.role == "assistant" for each in messages)
    texts = [f"{each.role.capitalize()}: " * has_turns + _text(each.content) for each in messages]
    form = body.response_format or (body.text and body.text.format) or _Format()
    schema = {"type": "object"} if form.type == "json_object" else (form.json_schema or form).schema
    message = clean("\n\n".join(filter(None, [body.instructions, *texts])))
    return Request(body.model, message, schema, cells["body"].keys() - _FOLLOWED)


def _text(content: str | list[_Part]) -> str:
    if isinstance(content, str):
        return content
    if other := next((part.type for part in content if part.text is None), None):
        raise BadInput(f"A message has a part of the type {quote(other)}, and only text is read. Use --attach.")
    return "\n".join(part.text or "" for part in content)
