"""Scripted answers in the streamed forms that Claude Code and Codex ask for. They are entries for a `ModelServer`."""

import itertools
import json

from .model_server import events, reply, status, tool_call

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 100
_numbers = itertools.count(1)


class Messages:
    """Anthropic's Messages API, for Claude Code. A test may add to each answer's `usage` and `headers`."""

    def __init__(self):
        self.model, self.usage, self.headers = "claude-sonnet-4-5", {}, {}

    def use_overage(self, resets_at):
        """From now on the plan is used up, and the account pays for each call."""
        self.headers = _plan_used_up(resets_at) | {"anthropic-ratelimit-unified-overage-status": "allowed"}

    def say(self, *texts):
        return self._answer(map(_text_block, texts), "end_turn")

    def call(self, name, arguments, saying=()):
        block = {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return self._answer([*map(_text_block, saying), (block, delta)], "tool_use")

    def run(self, command, saying=()):
        return self.call("Bash", {"command": command}, saying)

    def write(self, path, text):
        return self.call("Write", {"file_path": str(path), "content": text})

    def bridged(self, server, name, arguments):
        return self.call(f"mcp__{server}__{name}", arguments)

    def usage_limit(self, resets_at):
        return self.error(429, "rate_limit_error", "Rate limited", _plan_used_up(resets_at))

    def error(self, code, kind, message, headers=None, **fields):
        body = {"type": "error", "error": {"type": kind, "message": message, **fields}}
        return status(code, body, {"x-should-retry": "false", **(headers or {})})

    def results(self, request):
        """What the tools have answered so far in the request's conversation."""
        blocks = [block for message in request.messages for block in message["content"] if isinstance(block, dict)]
        return [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]

    def _answer(self, blocks, stop_reason):
        message = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant", "content": []}
        message |= {"model": self.model, "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 1, **self.usage}}
        return events(
            {"type": "message_start", "message": message},
            *(
                {"type": f"content_block_{kind}", "index": index, **fields}
                for index, (block, delta) in enumerate(blocks)
                for kind, fields in (("start", {"content_block": block}), ("delta", {"delta": delta}), ("stop", {}))
            ),
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": OUTPUT_TOKENS}},
            {"type": "message_stop"},
            headers=self.headers,
        )


class Responses:
    """OpenAI's Responses API, for Codex. A test may add to each answer's `usage`."""

    def __init__(self):
        self.usage = {}

    def say(self, text, saying=()):
        """`saying` is the commentary before it."""
        return self._answer(saying, **_message(text, "final_answer"))

    def call(self, name, arguments, **more):
        call_id = f"call_{next(_numbers)}"
        return self._answer(type="function_call", call_id=call_id, name=name, arguments=json.dumps(arguments), **more)

    def run(self, command, saying=(), wait_ms=30_000):
        return self.call("exec_command", {"cmd": command, "yield_time_ms": wait_ms}, saying=saying)

    def write(self, path, text):
        lines = "".join(f"+{line}\n" for line in text.splitlines())
        patch = f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"
        return self._answer(type="custom_tool_call", call_id=f"call_{next(_numbers)}", name="apply_patch", input=patch)

    def bridged(self, server, name, arguments):
        return self.call(name, arguments, namespace=f"mcp__{server}")

    def usage_limit(self, resets_at):
        return status(429, {"error": {"type": "usage_limit_reached", "resets_at": int(resets_at)}})

    def error(self, code, kind, message):
        return status(code, {"error": {"type": kind, "code": kind, "message": message}})

    def fail(self, code, message):
        """An error inside a stream that has begun."""
        return events({"type": "response.failed", "response": {"id": "r", "error": {"code": code, "message": message}}})

    def workspace_limit(self, kind):
        return status(429, {"error": {"type": "usage_limit_reached"}}, {"x-codex-rate-limit-reached-type": kind})

    def results(self, request):
        return [_text(item["output"]) for item in request["input"] if item.get("type", "").endswith("call_output")]

    def _answer(self, saying=(), **item):
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, **self.usage}
        usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
        response = {"id": f"resp_{next(_numbers)}"}
        return events(
            {"type": "response.created", "response": response},
            *(
                {"type": "response.output_item.done", "item": {"id": f"item_{next(_numbers)}", **each}}
                for each in (*(_message(text, "commentary") for text in saying), item)
            ),
            {"type": "response.completed", "response": response | {"usage": usage}},
        )


class Chat:
    """The same script for the built-in loop."""

    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}

    def say(self, text):
        return reply(text, usage=self.usage)

    def run(self, command):
        return tool_call("shell", {"command": command}, usage=self.usage)

    def write(self, path, text):
        return tool_call("files_write", {"path": str(path), "content": text}, usage=self.usage)

    def results(self, request):
        return [message["content"] for message in request.messages if message["role"] == "tool"]


def _text_block(text):
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": text}


def _message(text, phase):
    return {"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]}


def _text(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _plan_used_up(resets_at):
    return {"anthropic-ratelimit-unified-status": "rejected", "anthropic-ratelimit-unified-reset": int(resets_at)}


def calls_paid_for(site, runs):
    """Each run's cost, in calls. Until Claude Code reports a cost, a call has the price of the model that answered."""
    call_usd = {"claude": 0.0045, "codex": 0.006}[site.agent]
    return [round((run["costUsd"] or 0) / call_usd, 3) for run in runs]
