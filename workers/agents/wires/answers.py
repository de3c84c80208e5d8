"""Read a chat completion, whole or streamed, as the different OpenAI-compatible servers write one."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ....common.records import ToolCall
from ....common.text import one_line
from ... import providers
from .wire import Completion, Counts

# Providers require the reasoning behind a tool call to be sent back with its result.
_REASONING = ("reasoning_content", "reasoning_details")
_STREAM_START = re.compile(r"\s*(data:|event:|:)")


class Garbled(Exception):
    """The body is not a usable answer. The message says how."""


def parse(body: str) -> dict[str, Any]:
    """The body as a JSON object, or an empty one. Unlike msgspec, `json` takes the lone surrogates that models emit."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    # Google's endpoint wraps an error in a list.
    return first(document) if isinstance(document, list) else as_object(document)


def error_in(document: dict[str, Any]) -> Any:
    """OpenRouter answers 200 before its provider does, so an error can stand beside the choices or inside one."""
    return document.get("error") or first(document.get("choices")).get("error")


def counts(document: dict[str, Any], headers: Mapping[str, str], asked_tier: str | None) -> Counts:
    """It knows the other APIs' names too, since a call is billed even if its answer is not in the expected form."""
    usage = as_object(document.get("usage") or document.get("usageMetadata"))

    def count(*names: str) -> int | None:
        return next((amount for name in names if (amount := _count(usage.get(name))) is not None), None)

    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    read = _count(details.get("cached_tokens")) or count("prompt_cache_hit_tokens", "cache_read_input_tokens") or 0
    written = _count(details.get("cache_write_tokens")) or count("cache_creation_input_tokens") or 0
    # Some servers fill in zeros where they did not count, and no prompt is empty.
    prompt = count("prompt_tokens", "input_tokens", "promptTokenCount") or None
    if prompt and "input_tokens" in usage and not details and "prompt_tokens" not in usage:
        prompt += read + written  # Anthropic's count leaves out the cache.
    output = count("completion_tokens", "output_tokens", "candidatesTokenCount")
    if prompt is None:
        output = output or None
    elif total := count("total_tokens", "totalTokenCount"):
        # Some leave reasoning out of the completion's count, and bill it all the same.
        output = max(output or 0, total - prompt)
    cost = _amount(usage.get("cost"))
    if cost is not None and usage.get("is_byok"):
        cost += _amount(as_object(usage.get("cost_details")).get("upstream_inference_cost")) or 0
    tier = served_tier(usage | document, asked_tier)
    return Counts(prompt, output, read, written, cost_usd=_cost_in(headers) if cost is None else cost, tier=tier)


def served_tier(fields: Mapping[str, Any], asked: str | None) -> str | None:
    """If the server names no tier, assume the one asked for, unless that would be a discount."""
    if named := [fields[name] for name in ("service_tier", "speed", "traffic_type") if fields.get(name)]:
        return providers.tier_in(*named)
    return None if asked == "flex" else asked


def _cost_in(headers: Mapping[str, str]) -> float | None:
    """What a LiteLLM gateway says that the call cost. A zero may only mean that it knows no price."""
    try:
        return _amount(float(headers.get("x-litellm-response-cost", ""))) or None
    except ValueError:
        return None


def completion(document: dict[str, Any]) -> Completion:
    """Its `echo` holds, as JSON text, the fields to send back: under "" the message's, under an id that call's."""
    choice = first(document.get("choices"))
    message = choice.get("message")
    if not isinstance(message, dict):
        raise Garbled("sent something that is not a chat completion")
    if message.get("refusal"):
        raise Garbled(f"gave no answer ({one_line(str(message['refusal']), 300)})")
    ending, model = choice.get("finish_reason"), document.get("model")
    ended = Completion("", (), str(ending) if ending else None, model if isinstance(model, str) else None)
    if ended.cut:
        return ended  # What there is of it may be half a tool call.
    listed = message.get("tool_calls") or []
    if not isinstance(listed, list):
        raise Garbled("sent tool calls that are not a list")
    calls, echo = [], {}
    for entry in map(as_object, listed):
        calls.append(call := _call(entry))
        if call.id and (fields := _as_json(entry, ("extra_content",))):
            echo[call.id] = fields
    if calls and (fields := _as_json(message, _REASONING)):
        echo[""] = fields
    text = _text(message.get("content"))
    thought = message.get("reasoning_content") or message.get("reasoning")
    blank = not text.strip() and (message.get("content") != "" or bool(thought))
    return ended._replace(text=text, calls=tuple(calls), echo=echo, blank=blank)


def _text(content: object) -> str:
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in map(as_object, content) if part.get("type") == "text")
    if not isinstance(content, str | None):
        raise Garbled("sent content that is not text")
    return content or ""


def _call(entry: dict[str, Any]) -> ToolCall:
    function = as_object(entry.get("function"))
    name, arguments, call_id = function.get("name"), function.get("arguments") or "{}", entry.get("id")
    if not name or not isinstance(name, str):
        raise Garbled("sent a tool call with no name")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call_id if isinstance(call_id, str) else "", name, text)


def _as_json(holder: dict[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    return {name: json.dumps(holder[name]) for name in names if holder.get(name) is not None}


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def first(value: object) -> dict[str, Any]:
    return as_object(value[0]) if isinstance(value, list) and value else {}


def _amount(value: object) -> float | None:
    sane = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 10**9
    return float(value) if sane else None  # type: ignore[arg-type]


def _count(value: object) -> int | None:
    amount = _amount(value)
    return None if amount is None else math.ceil(amount)


def read_body(body: str) -> dict[str, Any] | None:
    """Some gateways stream even when told not to. A stream is put together, or is None if it stops before its end."""
    if not _STREAM_START.match(body):
        return parse(body)
    document: dict[str, Any] = {}
    texts: dict[str, list[str]] = {"content": [], "reasoning_content": [], "refusal": []}
    calls: dict[str, dict[str, Any]] = {}
    ending, done = None, False
    for data in re.findall(r"^data: ?([^\r\n]*)", body, re.MULTILINE):
        done = done or data == "[DONE]"
        chunk = parse(data)
        if error_in(chunk):
            return document | chunk
        document |= {name: chunk[name] for name in ("model", "usage", "service_tier") if chunk.get(name)}
        choice = first(chunk.get("choices"))
        ending = choice.get("finish_reason") or ending
        delta = as_object(choice.get("delta"))
        for name, pieces in texts.items():
            if isinstance(delta.get(name), str):
                pieces.append(delta[name])
        if isinstance(delta.get("tool_calls"), list):
            for piece in map(as_object, delta["tool_calls"]):
                _add_to_call(calls, piece)
    if not ending and not done:
        return None
    for call in calls.values():
        call["function"]["arguments"] = "".join(call["function"]["arguments"])
    message = {name: "".join(pieces) for name, pieces in texts.items() if pieces}
    return document | {"choices": [{"finish_reason": ending, "message": {**message, "tool_calls": [*calls.values()]}}]}


def _add_to_call(calls: dict[str, dict[str, Any]], piece: dict[str, Any]) -> None:
    call = calls.setdefault(str(piece.get("index", piece.get("id"))), {"function": {"arguments": []}})
    call |= {name: piece[name] for name in ("id", "extra_content") if piece.get(name)}
    function = as_object(piece.get("function"))
    if function.get("name"):
        call["function"]["name"] = function["name"]
    if isinstance(function.get("arguments"), str):
        call["function"]["arguments"].append(function["arguments"])
