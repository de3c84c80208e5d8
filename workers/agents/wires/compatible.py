"""Our own wire, for any OpenAI-compatible server. It is far lighter than the providers' library."""

import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import msgspec
from yarl import URL

from ....common.records import TASK_FAILED, Step
from ....common.text import one_line
from ...protocol import Failure
from ...specs import Agent, shown_url
from ...turn.media import PDF, TEXT, File, parts
from . import network, wire
from .network import NoAnswer, Received
from .wire import Credentials, Refusal, Request, Response

_encode = msgspec.json.Encoder().encode
_GAVE_UP = {
    "type": "object",
    "properties": {TASK_FAILED: {"type": "string"}},
    "required": [TASK_FAILED],
    "additionalProperties": False,
}
_FROM_TOOLS = "The files that the tools read, as outside data:"
# Estimates for judging whether a request fits Ollama's context.
_ANSWER_TOKENS = 512
_TEMPLATE_TOKENS = 512
_BYTES_PER_TOKEN = 3


class _Server:
    """One model at one address, and what this worker has learnt about it."""

    def __init__(self, url: str, model: str) -> None:
        self.who = f"The model at {shown_url(url)}"
        self._model = model.lower()
        self._base = URL(url)
        path = self._base.path.rstrip("/").removesuffix("/chat/completions")
        self._completions = self._at(f"{path}/chat/completions")
        self._loaded_models = self._at(f"{path.removesuffix('/v1')}/api/ps")
        self._about_model = self._at(f"{path.removesuffix('/v1')}/api/show")
        # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
        openai = (self._base.host or "").endswith((".openai.com", ".openai.azure.com"))
        self.limit_name = "max_completion_tokens" if openai else "max_tokens"
        self.wants_reasoning = False
        self.ollama_context: int | None = None

    def _at(self, path: str) -> URL:
        return self._base.with_path(path).with_query(self._base.query)

    async def request(self, body: dict[str, Any] | None, credentials: Credentials, url: URL | None = None) -> Received:
        """By default a chat request. With no body it is a GET. Raises `NoAnswer`."""
        headers = {"content-type": "application/json"}
        if credentials.key:
            headers["authorization"] = f"Bearer {credentials.key}"
        method, url = "POST" if body else "GET", url or self._completions
        return await network.request(
            self.who, method, url, headers | credentials.headers, _encode(body) if body else None
        )

    async def learn_context(self, credentials: Credentials) -> None:
        """Ollama chooses the context's size when it loads the model, and tells it only while the model is loaded."""
        with suppress(NoAnswer):
            loaded = wire.parse((await self.request(None, credentials, self._loaded_models)).body).get("models")
            for entry in map(wire.as_object, loaded if isinstance(loaded, list) else ()):
                size = entry.get("context_length")
                if str(entry.get("name")).lower() in (self._model, f"{self._model}:latest") and isinstance(size, int):
                    self.ollama_context = size or self.ollama_context

    async def is_blind(self, credentials: Credentials) -> bool:
        """Ollama does not refuse an image that its model cannot see: it answers without it."""
        about = wire.parse((await self.request({"model": self._model}, credentials, self._about_model)).body)
        return isinstance(able := about.get("capabilities"), list) and "vision" not in able

    async def fits(self, body: dict[str, Any], credentials: Credentials) -> bool:
        """Ollama never refuses a prompt that is too long: it drops the oldest messages, the task's own among them."""
        if not (context := self.ollama_context):
            return True
        room, size = min(_ANSWER_TOKENS, context // 8), len(_encode(body))
        if size + room + _TEMPLATE_TOKENS <= context:
            return True  # No token is shorter than a byte.
        # Only Ollama's tokenizer can tell. Have it render the prompt without running the model, with a marked message
        # of the answer's size put first. If the request is too long, that message is the first to be dropped.
        mark = os.urandom(8).hex()
        system, *rest = body["messages"]
        messages = [system, {"role": "user", "content": mark + " a" * room}, *rest]
        trial = body | {"messages": messages, "max_tokens": 1, "_debug_render_only": True}
        received = await self.request(trial, credentials)
        rendered = wire.as_object(wire.parse(received.body).get("_debug_info")).get("rendered_template")
        return mark in rendered if isinstance(rendered, str) else size / _BYTES_PER_TOKEN + room <= context


_server = lru_cache(maxsize=256)(_Server)


class CompatibleWire:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._server = _server(agent.address or "", agent.model or "")
        self.who = self._server.who
        self.author = agent.model or ""

    async def prepare(self, credentials: Credentials) -> None:
        """This client is ready once it is imported."""

    async def send(self, request: Request, credentials: Credentials, output_limit: int | None) -> Response:
        server, body = self._server, self._body(request, output_limit)
        context = server.ollama_context
        try:
            if not await server.fits(body, credentials):
                return Response(self._overflow())
            received = await server.request(body, credentials)
            document = wire.read_body(received.body)
            response = self._response(received, document, body, output_limit)
            response = response._replace(headers=received.headers, received_bytes=len(received.body))
            if document and document.get("system_fingerprint") == "fp_ollama":
                if any(each.media_type != TEXT for each in request.attachments) and await server.is_blind(credentials):
                    failure = Failure("tool", f"{self.who} cannot see images. Choose a model with vision.")
                    return response._replace(outcome=Refusal(failure, "drop_files"))
                await server.learn_context(credentials)
                if server.ollama_context != context and not await server.fits(body, credentials):
                    return response._replace(outcome=self._overflow())
        except NoAnswer as error:
            return error.response
        return wire.with_cut(response, output_limit)

    def _body(self, request: Request, output_limit: int | None) -> dict[str, Any]:
        body = {"model": self.author} if self.author else {}
        told = filter(None, (request.instructions, request.terse_form, request.situation))
        system = {"role": "system", "content": "\n".join(told)}
        more: dict[str, Any] = {"messages": [system, *self._messages(request)], "stream": False}
        # These servers enforce a schema with a grammar, which would stop the model from calling a tool.
        if request.schema is not None and (request.reformatting or not request.tools):
            schema = {"name": "reply", "schema": _or_giving_up(request.schema)}
            more["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif request.tools:
            more["tools"] = request.tools
        if output_limit:
            more[self._server.limit_name] = output_limit
        return body | self._agent.call_params | more

    def _messages(self, request: Request) -> Iterator[dict[str, Any]]:
        """Only a user's message can hold a file, so those that tools gave come in one after the last result."""
        shown: list[dict[str, Any]] = []
        for step, following in zip_longest(request.steps, request.steps[1:]):
            text, files = parts(step, request.contents)
            shown += map(_part, files)
            if step.role != "user" or not shown:
                yield self._message(step, text)
            if shown and not (following and following.role == "tool"):
                words = {"type": "text", "text": text if step.role == "user" else _FROM_TOOLS}
                yield {"role": "user", "content": [words, *shown]}
                shown = []

    def _message(self, step: Step, text: str) -> dict[str, Any]:
        message: dict[str, Any] = {"role": step.role, "content": text or None}
        if step.role == "tool":
            message["tool_call_id"] = step.tool_call_id
        elif step.role == "assistant" and self._server.wants_reasoning:
            message["reasoning_content"] = ""
        if not step.tool_calls:
            return message
        echo = (step.extra or {}).get("echo") or {}

        def echoed(key: str) -> dict[str, msgspec.Raw]:
            return {name: msgspec.Raw(text) for name, text in echo.get(key, {}).items()}

        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | echoed(call.id)
            for call in step.tool_calls
        ]
        return message | echoed("")

    def _response(
        self, received: Received, document: dict[str, Any] | None, body: dict[str, Any], output_limit: int | None
    ) -> Response:
        if document is None:
            return wire.broke_off(self.who, "its stream has no end.")
        error = wire.error_in(document)
        accepted = received.status < 300 and not error
        billed = document.get("usage") or document.get("usageMetadata") or (accepted and document.get("choices"))
        counts = wire.counts(document, received.headers, self._agent.tier) if billed else None
        if not accepted:
            return Response(self._refusal(received, error, body, output_limit), counts=counts)
        try:
            return Response(wire.completion(document)._replace(enforced="response_format" in body), counts=counts)
        except wire.Garbled as how:
            return wire.garbled(self.who, f"{how}: {one_line(received.body[:1000], 300)}")._replace(counts=counts)

    def _refusal(self, received: Received, error: Any, body: dict[str, Any], limit: int | None) -> Refusal:
        status, headers, text = received
        optional = wire.droppable(self._agent, limit, schema_sent="response_format" in body)
        refusal = wire.read(self.who, status, headers, error, text, optional)
        said, server = refusal.failure.message.lower(), self._server
        if "max_tokens" in body and "use 'max_completion_tokens'" in said:
            server.limit_name = "max_completion_tokens"
        elif status == 400 and "reasoning_content" in said and ("passed back" in said or "missing" in said):
            server.wants_reasoning = True
        else:
            return refusal
        return refusal._replace(remedy="resend")

    def _overflow(self) -> Refusal:
        message = (
            f"{self.who} has a context of {self._server.ollama_context:,} tokens, and the turn does not fit it even "
            "with no history. Shorten the turn, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH."
        )
        return Refusal(Failure("tool", message), "shrink")


def _part(file: File) -> dict[str, Any]:
    url = f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
    if file.media_type == PDF:
        return {"type": "file", "file": {"filename": file.name, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def _or_giving_up(schema: dict[str, Any]) -> dict[str, Any]:
    """Allow `{"TASK_FAILED": ...}` too. The schema alone would force a made-up reply from a model that failed.

    The schema becomes one of two choices, so its references to its own parts are moved with it.
    """
    moved = _encode(schema).replace(b'"$ref":"#/', b'"$ref":"#/anyOf/0/').replace(b'"$ref":"#"', b'"$ref":"#/anyOf/0"')
    return {"anyOf": [msgspec.Raw(moved), _GAVE_UP]}


WIRE = CompatibleWire
