"""A `Provider` on loopback, which speaks OpenAI's chat completions and Anthropic's messages, without streaming.

    with serving(Provider(SCENARIOS["10 at a time"])) as address:
        ...  # http://ADDRESS/v1/chat/completions, http://ADDRESS/v1/messages

A call's input is a token for every four characters of its last message.
"""

import asyncio
import json
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any

from .provider import OUTPUT_TOKENS, Announcement, Decision, Provider

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_ERRORS = {
    400: ("invalid_request_error", "There are no messages."),
    429: ("rate_limit_error", "Rate limit reached."),
    503: ("api_error", "The service is unavailable."),
}


Respond = Callable[[bytes, dict[str, Any], Callable[[], bool]], Awaitable[bytes]]
"""Gives the HTTP response, from the request's first line, its body, and a test of whether the caller has gone."""


def serving(provider: Provider) -> AbstractContextManager[str]:
    """Gives its HOST:PORT. It runs on `time.monotonic`."""
    return listening(lambda line, request, _: _respond(provider, b"/messages" in line, request))


@contextmanager
def listening(respond: Respond, host: str = "127.0.0.1") -> Iterator[str]:
    """Gives its HOST:PORT. It runs in a thread."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = _LENGTH.search(head)
                request = json.loads(await reader.readexactly(int(length[1]))) if length else {}
                writer.write(await respond(head.partition(b"\r\n")[0], request, reader.at_eof))
        writer.close()

    stop = asyncio.Event()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        server = loop.run_until_complete(asyncio.start_server(converse, host, 0, backlog=2048))
        thread = threading.Thread(target=loop.run_until_complete, args=(stop.wait(),))
        thread.start()
        try:
            yield f"{host}:{server.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            server.close()


async def _respond(provider: Provider, anthropic: bool, request: dict[str, Any]) -> bytes:
    tokens = 0
    if messages := request.get("messages"):
        content = messages[-1]["content"]
        tokens = len(content if isinstance(content, str) else "".join(part["text"] for part in content)) // 4
        decision = provider.call(time.monotonic(), tokens)
    else:  # Curator reads the limits off an empty request.
        decision = Decision(400, announcement=provider.announcement(time.monotonic()))
    await asyncio.sleep(decision.latency_s)
    if decision.status == 200:
        answer = (_message if anthropic else completion)(request["model"], tokens)
    else:
        kind, message = _ERRORS[decision.status]
        answer = {"type": "error", "error": {"type": kind, "message": message}}
    headers: dict[str, object] = {}
    if decision.retry_after_s:
        headers["retry-after"] = decision.retry_after_s
    if decision.announcement:
        headers |= (_anthropic_headers if anthropic else _openai_headers)(decision.announcement)
    return http(decision.status, answer, headers)


def http(status: int, answer: dict[str, Any], headers: dict[str, object]) -> bytes:
    body = json.dumps(answer)
    headers = {"content-type": "application/json", "content-length": len(body), **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}\r\n{body}".encode()


def completion(model: str, tokens: int, output: int = OUTPUT_TOKENS) -> dict[str, Any]:
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
    usage = {"prompt_tokens": tokens, "completion_tokens": output, "total_tokens": tokens + output}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage}


def _message(model: str, tokens: int) -> dict[str, Any]:
    return {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [{"type": "text", "text": "ok"}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": tokens, "output_tokens": OUTPUT_TOKENS},
    }


def _openai_headers(said: Announcement) -> dict[str, object]:
    """OpenAI always names both limits, and Curator assumes a low one for any that is missing."""
    return {
        "x-ratelimit-limit-requests": 30_000,
        "x-ratelimit-limit-tokens": 150_000_000,
        f"x-ratelimit-limit-{said.unit}": said.per_minute,
        f"x-ratelimit-remaining-{said.unit}": said.remaining,
        f"x-ratelimit-reset-{said.unit}": f"{said.reset_s:.3f}s",
    }


def _anthropic_headers(said: Announcement) -> dict[str, object]:
    reset = datetime.now(UTC) + timedelta(seconds=said.reset_s + 1)
    return {
        f"anthropic-ratelimit-{said.unit}-limit": said.per_minute,
        f"anthropic-ratelimit-{said.unit}-remaining": said.remaining,
        f"anthropic-ratelimit-{said.unit}-reset": f"{reset:%Y-%m-%dT%H:%M:%SZ}",
    }
