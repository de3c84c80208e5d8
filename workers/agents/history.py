"""Turn a model's answer into a step, and stored steps into a conversation that every provider accepts."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ...common import limits
from ...common.records import Step, ToolCall
from ...common.text import clean, cut, one_line
from ..tools.tool import NAME_CHARS, spelled
from .wires.wire import Completion

_CALL_ID_CHARS = 9  # the only length that Mistral takes
_EMPTY_REPLY = "(no reply)"
_NO_RESULT = "The turn ended before this call had a result."
_LEAST_BUDGET = 200
# Some servers name no reason, so None counts as well.
_WHOLE = {
    *(None, "stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "completed"),
    *("tool_call", "tool_calls", "tool_use", "function_call"),
}
_CALL_TAG = "<tool_call>"
_UNREAD_CALL = re.compile(r"\[TOOL_CALLS\]|<function=|<function_calls>|<\|(python_tag|tool_call)|<｜tool▁call")
_FENCED = re.compile(r"```(?:json|tool_call)?\s(.*)```", re.DOTALL)


class Unusable(Exception):
    """An answer that cannot become a step. The message completes a sentence that starts with the model's name."""


def fit(history: Sequence[Sequence[Step]], budget: int) -> list[Step]:
    """The latest whole turns that fit `budget` characters. If the newest does not, keep its message and reply."""
    turns: list[list[Step]] = []
    for stored in reversed(history):
        if not stored:
            continue
        turn = _completed(stored)
        if size(turn) > budget:
            if turns or budget < _LEAST_BUDGET:
                break
            message = cut(turn[0].content, max(budget // 2, budget - len(turn[-1].content)))
            turn = [Step("user", message), Step("assistant", cut(turn[-1].content, budget - len(message)))]
        budget -= size(turn)
        turns.append(turn)
    return [step for turn in reversed(turns) for step in turn]


def sendable(steps: Sequence[Step], author: str, result_chars: int) -> list[Step]:
    """The steps as any provider takes them. Another model's steps lose their reasoning, and get new call ids."""
    sent: list[Step] = []
    ids: dict[str | None, str] = {}
    for step in steps:
        if step.role == "tool":
            text = cut(step.content, result_chars) or "(no output)"
            sent.append(Step("tool", text, tool_call_id=ids.get(step.tool_call_id, step.tool_call_id)))
            continue
        own = step.extra is not None and step.extra.get("model") == author
        ids = {call.id: call.id if own else _portable_id(len(sent), call.id) for call in step.tool_calls}
        calls = tuple(
            ToolCall(ids[call.id], spelled(call.name)[:NAME_CHARS], _object_or_empty(call.arguments))
            for call in step.tool_calls
        )
        sent.append(
            Step(step.role, step.content or ("" if calls else _EMPTY_REPLY), calls, extra=step.extra if own else None)
        )
    return sent


def _portable_id(position: int, call_id: str) -> str:
    """Some servers number their calls anew in each answer, and others want each id only once in a conversation."""
    return hashlib.sha256(f"{position} {call_id}".encode()).hexdigest()[:_CALL_ID_CHARS]


def _object_or_empty(arguments: str) -> str:
    """Servers parse the calls of earlier steps, and refuse the whole request over a malformed one."""
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return "{}"
    return arguments


def size(steps: Sequence[Step]) -> int:
    total = 0
    for step in steps:
        total += len(step.content)
        if step.tool_calls:
            total += sum(len(call.name) + len(call.arguments) for call in step.tool_calls)
        if step.extra:
            total += len(str(step.extra.get("echo") or ""))
    return total


def unanswered(steps: Sequence[Step]) -> Sequence[ToolCall]:
    """The calls of the latest answer that have no result yet. Results come in the order of their calls."""
    for results, step in enumerate(reversed(steps)):
        if step.role != "tool":
            return step.tool_calls[results:]
    return ()


def _completed(stored: Sequence[Step]) -> list[Step]:
    """A turn that failed may stop anywhere. Providers want a result for each call, and roles that alternate."""
    turn = [*stored, *(Step("tool", _NO_RESULT, tool_call_id=call.id) for call in unanswered(stored))]
    if turn[-1].role != "assistant":
        turn.append(Step("assistant", _EMPTY_REPLY))
    return turn


def usable(completion: Completion, is_tool: Callable[[str], bool]) -> Completion:
    """The answer without its thoughts, and with the calls that it wrote as text. Raises `Unusable`."""
    if completion.cut:
        raise Unusable("was cut off. Raise the agent's maxOutputTokens, or the server's context size.")
    if (completion.ending and completion.ending.lower()) not in _WHOLE:
        raise Unusable(f"gave no whole answer ({one_line(str(completion.ending), 100)}).")
    text, calls = _without_thoughts(completion.text.strip()), completion.calls
    if not calls:
        text, calls = _calls_in(text, is_tool)
    if len(calls) > limits.CALLS_PER_STEP:
        raise Unusable(f"sent {len(calls):,} tool calls, and a step takes at most {limits.CALLS_PER_STEP}.")
    blank = not text and not calls and (completion.blank or bool(completion.text.strip()))
    return completion._replace(text=text, calls=_tidied(calls), blank=blank)


def _without_thoughts(text: str) -> str:
    """Drop a leading `<think>` block. If the chat template opened it, the answer has only its closing tag."""
    thought, tag, answer = text.partition("</think>")
    if text.startswith("<think>"):
        return answer.strip()
    quoted = "<think>" in thought or thought.endswith("`") or _json(text) is not None
    return answer.strip() if tag and not quoted else text


def _calls_in(text: str, is_tool: Callable[[str], bool]) -> tuple[str, tuple[ToolCall, ...]]:
    """A server that does not know the model's template hands its calls over as text."""
    words, *blocks = text.split(_CALL_TAG)
    # A reply that goes on after the tag, or has it in code, is only quoting one.
    if blocks and not words.endswith("`") and words.count("```") % 2 == 0:
        last, _, after = blocks[-1].partition("</tool_call>")
        if not words or (not after and last.lstrip().startswith(("{", "<"))):
            calls = [_call(_json(block.partition("</tool_call>")[0])) for block in blocks]
            if not all(calls):
                raise Unusable(f"wrote a tool call that cannot be read: {one_line(text, 300)}")
            return words.strip(), tuple(filter(None, calls))
    if _UNREAD_CALL.match(text):
        raise Unusable(f"wrote a tool call as text. Check the server's chat template. It wrote: {one_line(text, 300)}")
    fenced = _FENCED.fullmatch(text)
    value = _json(fenced[1] if fenced else text)
    calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
    if calls and all(call and is_tool(call.name) for call in calls):
        return "", tuple(filter(None, calls))
    return text, ()


def _json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _call(value: Any) -> ToolCall | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    if set(value) - {"id", "type", "name", "arguments", "parameters"}:
        return None
    arguments = value.get("arguments") or value.get("parameters") or {}
    return ToolCall("", value["name"], arguments if isinstance(arguments, str) else json.dumps(arguments))


def _tidied(calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Each call gets an id of its own, and text that can be stored."""
    tidied: dict[str, ToolCall] = {}
    for call in calls:
        call_id = clean(call.id)
        if not call_id or call_id in tidied:
            call_id = os.urandom(5).hex()[:_CALL_ID_CHARS]
        tidied[call_id] = ToolCall(call_id, clean(call.name[: limits.NAME_CHARS]), clean(call.arguments))
    return tuple(tidied.values())
