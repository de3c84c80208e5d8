"""Script entries for `ModelServer` that answer in whichever provider's API they are asked in.

The shapes follow the types of each provider's SDK, which is what parses them in the tests.
"""

import itertools
import json
from dataclasses import dataclass, replace

from .model_server import events, status

ANSWERED_BY = "scripted-2"
SIGNATURE = "c2lnbmVkIGJ5IHRoZSBtb2RlbA=="
_numbers = itertools.count(1)


def dialect(request):
    path = request.path.partition("?")[0]
    ends = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages", "Content": "gemini"}
    return next(name for end, name in ends.items() if path.endswith(end))


@dataclass
class Say:
    """An answer of 100 tokens in, `cached` of them from the cache, which goes into the server's ledger.

    `ending` is whole, cut or broken. An output limit below `output` cuts it too.
    """

    text: str = ""
    calls: tuple = ()
    ending: str = "whole"
    thought: str | None = None
    cached: int = 0
    call_id: str | None = None
    output: int = 10
    tier: str | None = None
    commentary: str = ""
    """What an OpenAI model says before its final answer, in a message of its own."""

    def __call__(self, handler):
        calls = [(self.call_id or f"call{next(_numbers):05}", name, arguments) for name, arguments in self.calls]
        output = handler.bill(100, self.output, self.tier).output
        answer = replace(self, output=output, ending="cut") if output < self.output else self
        getattr(answer, f"_{dialect(handler.asked)}")(handler.asked, calls)(handler)

    def _ending(self, whole, cut, broken):
        return {"whole": whole, "cut": cut, "broken": broken}[self.ending]

    def _chat(self, request, calls):
        message = {"role": "assistant", "content": self.text or None}
        if self.thought:
            message["reasoning_content"] = self.thought
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                for id, name, arguments in calls
            ]
        cut = "length" if self.output == request.output_limit else "model_length"
        ending = self._ending("tool_calls" if calls else "stop", cut, "malformed_function_call")
        usage = {"prompt_tokens": 100, "completion_tokens": self.output, "total_tokens": 100 + self.output}
        return status(
            200,
            {
                "id": "c",
                "object": "chat.completion",
                "created": 1,
                "model": ANSWERED_BY,
                "service_tier": self.tier,
                "provider": "scripted",
                "choices": [{"index": 0, "finish_reason": ending, "message": message}],
                "usage": usage | {"prompt_tokens_details": {"cached_tokens": self.cached}},
            },
        )

    def _responses(self, request, calls):
        output = []
        if self.thought:
            summary = [{"type": "summary_text", "text": self.thought}]
            output.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE})
        for phase, text in (("commentary", self.commentary), ("final_answer", self.text)):
            message = {"type": "message", "id": f"msg_{phase}", "role": "assistant", "phase": phase}
            output += [message | {"content": [{"type": "output_text", "text": text, "annotations": []}]}] * bool(text)
        output += [
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
            for id, name, arguments in calls
        ]
        reason = self._ending(None, "max_output_tokens", "content_filter")
        usage = {"input_tokens": 100, "output_tokens": self.output, "total_tokens": 100 + self.output}
        return status(
            200,
            {
                "id": "resp_1",
                "object": "response",
                "created_at": 1,
                "model": ANSWERED_BY,
                "service_tier": self.tier,
                "output": output,
                "status": "incomplete" if reason else "completed",
                "incomplete_details": reason and {"reason": reason},
                "usage": usage | {"input_tokens_details": {"cached_tokens": self.cached}},
            },
        )

    def _messages(self, request, calls):
        blocks = [{"type": "thinking", "thinking": self.thought, "signature": SIGNATURE}] if self.thought else []
        blocks += [{"type": "text", "text": self.text}] if self.text else []
        blocks += [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in calls]
        ending = self._ending("tool_use" if calls else "end_turn", "max_tokens", "pause_turn")
        usage = {"input_tokens": 100 - self.cached, "cache_read_input_tokens": self.cached}
        usage |= {"output_tokens": self.output, "speed": "fast" if self.tier == "fast" else "standard"}
        message = {"id": "m", "type": "message", "role": "assistant", "model": ANSWERED_BY, "usage": usage}
        if not request.get("stream"):
            return status(200, message | {"content": blocks, "stop_reason": ending})
        sent = [{"type": "message_start", "message": message | {"content": []}}]
        for index, block in enumerate(blocks):
            start, deltas = _in_pieces(block)
            sent.append({"type": "content_block_start", "index": index, "content_block": start})
            sent += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            sent.append({"type": "content_block_stop", "index": index})
        last = {"type": "message_delta", "delta": {"stop_reason": ending}, "usage": {"output_tokens": self.output}}
        return events(*sent, last, {"type": "message_stop"})

    def _gemini(self, request, calls):
        parts = [{"text": self.text}] if self.text else []
        parts += [{"functionCall": {"id": id, "name": name, "args": arguments}} for id, name, arguments in calls]
        if self.thought:
            parts = [{"text": self.thought, "thought": True}, parts[0] | {"thoughtSignature": SIGNATURE}, *parts[1:]]
        ending = self._ending("STOP", "MAX_TOKENS", "MALFORMED_FUNCTION_CALL")
        usage = {"promptTokenCount": 100, "candidatesTokenCount": self.output, "cachedContentTokenCount": self.cached}
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": ending}
        body = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": ANSWERED_BY}
        return status(200, body, {"x-gemini-service-tier": self.tier or "standard"})


def _in_pieces(block):
    if block["type"] == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]
    return block | dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def call(name, arguments=None, **more):
    return Say(calls=((name, arguments or {}),), **more)


def refuse(code, message, headers=None, /, **fields):
    def send(handler):
        error = {"message": message, "type": "error", **fields}
        if dialect(handler.asked) == "gemini":
            error["code"] = code
        status(code, {"type": "error", "error": error}, headers)(handler)

    return send


def call_ids(request):
    """The ids of the tool calls in a request, and those that its tool results name."""
    calls, results = [], []
    for node in _objects(request.get("messages") or request.get("input") or request["contents"]):
        if node.get("type") in ("function", "tool_use", "function_call"):
            calls.append(node.get("call_id") or node["id"])
        elif "functionCall" in node:
            calls.append(node["functionCall"]["id"])
        elif "functionResponse" in node:
            results.append(node["functionResponse"]["id"])
        elif found := node.get("tool_call_id") or node.get("tool_use_id") or node.get("call_id"):
            results.append(found)
    return calls, results


def _objects(node):
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _objects(child)
