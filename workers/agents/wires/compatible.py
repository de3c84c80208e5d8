"""Our own wire, for any OpenAI-compatible server. It is far lighter than the providers' library."""

import os
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import msgspec
from yarl import URL

from ....common.records import TASK_FAILED, Step
from ....common.text import one_line
from ...protocol import Failure
from ...specs import Agent, shown_url
from . import answers, network, refusals
from .network import NoAnswer, Received
from .wire import Completion, Counts, Credentials, Refusal, Request, Response


class _Routes:
    def __init__(self, base: str, who: str) -> None:
        self._base = URL(base)
        self._path = self._base.path.rstrip("/").removesuffix("/chat/completions")
        self._who = who
        self.completions = self._at(f"{self._path}/chat/completions")

    def beside(self, route: str) -> URL:
        """A route of the server's own API, which lies next to /v1."""
        return self._at(self._path.removesuffix("/v1") + route)

    def _at(self, path: str) -> URL:
        return self._base.with_path(path).with_query(self._base.query)

    async def request(self, url: URL, body: bytes | None, credentials: Credentials) -> Received:
        """A POST, or with no body a GET. Raises `NoAnswer`."""
        headers = {"content-type": "application/json"}
        if credentials.key:
            headers["authorization"] = f"Bearer {credentials.key}"
        return await network.request(self._who, "POST" if body else "GET", url, headers | credentials.headers, body)


_ANSWER_TOKENS = 512
_TEMPLATE_TOKENS = 512
_BYTES_PER_TOKEN = 3


def _is_from_ollama(document: dict[str, Any]) -> bool:
    return document.get("system_fingerprint") == "fp_ollama"


async def _ollama_context(endpoint: _Routes, model: str, credentials: Credentials) -> int | None:
    """In tokens. Ollama chooses it when it loads the model, and tells it only while the model is loaded."""
    try:
        received = await endpoint.request(endpoint.beside("/api/ps"), None, credentials)
    except NoAnswer:
        return None  # The answer in hand is still good.
    loaded = answers.parse(received.body).get("models")
    for entry in map(answers.as_object, loaded if isinstance(loaded, list) else ()):
        size = entry.get("context_length")
        if str(entry.get("name")).lower() in (model.lower(), f"{model.lower()}:latest") and isinstance(size, int):
            return size
    return None


async def _fits_ollama(endpoint: _Routes, body: dict[str, Any], context: int, credentials: Credentials) -> bool:
    """Whether the model would see the whole request, and have room to answer."""
    room = min(_ANSWER_TOKENS, context // 8)
    size = len(msgspec.json.encode(body))
    if size + room + _TEMPLATE_TOKENS <= context:
        return True  # No token is shorter than a byte.
    # Only Ollama's tokenizer can tell. It is asked to render the prompt without running the model, with a message
    # of the answer's size put first. That message is the first to be dropped.
    mark = os.urandom(8).hex()
    system, *rest = body["messages"]
    messages = [system, {"role": "user", "content": mark + " a" * room}, *rest]
    trial = body | {"messages": messages, "max_tokens": 1, "_debug_render_only": True}
    received = await endpoint.request(endpoint.completions, msgspec.json.encode(trial), credentials)
    rendered = answers.as_object(answers.parse(received.body).get("_debug_info")).get("rendered_template")
    return mark in rendered if isinstance(rendered, str) else size / _BYTES_PER_TOKEN + room <= context


_encode = msgspec.json.Encoder().encode
_GAVE_UP = {
    "type": "object",
    "properties": {TASK_FAILED: {"type": "string"}},
    "required": [TASK_FAILED],
    "additionalProperties": False,
}


class _Server:
    """What a worker has learnt about one model at one address."""

    def __init__(self, url: str) -> None:
        self.who = f"The model at {shown_url(url)}"
        self.endpoint = _Routes(url, self.who)
        # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
        openai = (urlsplit(url).hostname or "").endswith((".openai.com", ".openai.azure.com"))
        self.limit_name = "max_completion_tokens" if openai else "max_tokens"
        self.wants_reasoning = False
        self.ollama_context: int | None = None


@lru_cache(maxsize=256)
def _server(url: str, model: str | None) -> _Server:
    return _Server(url)


class CompatibleWire:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._server = _server(agent.address or "", agent.model)
        self.who = self._server.who
        self.author = agent.model or ""

    async def prepare(self, credentials: Credentials) -> None:
        """This client is ready once it is imported."""

    async def send(self, request: Request, credentials: Credentials, output_limit: int | None) -> Response:
        server, endpoint = self._server, self._server.endpoint
        body, context = self._body(request, output_limit), server.ollama_context
        try:
            if context and not await _fits_ollama(endpoint, body, context, credentials):
                return Response(self._overflow(context))
            received = await endpoint.request(endpoint.completions, _encode(body), credentials)
            document = (answers.assemble if answers.is_stream(received.body) else answers.parse)(received.body)
            response = refusals.with_cut(self._response(received, document, body), output_limit)
            if document and _is_from_ollama(document):
                found = await _ollama_context(endpoint, self.author, credentials)
                server.ollama_context = found or context
                if found and found != context and not await _fits_ollama(endpoint, body, found, credentials):
                    return response._replace(outcome=self._overflow(found))
        except NoAnswer as error:
            return error.response
        return response

    def _body(self, request: Request, output_limit: int | None) -> dict[str, Any]:
        body = {"model": self.author} if self.author else {}
        system = {"role": "system", "content": f"{request.instructions}\n{request.situation}"}
        more: dict[str, Any] = {"messages": [system, *map(self._message, request.steps)], "stream": False}
        # These servers keep to a schema with a grammar, under which the model could not call a tool.
        if request.schema is not None and (request.reformatting or not request.tools):
            schema = {"name": "reply", "schema": _or_giving_up(request.schema)}
            more["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif request.tools:
            more["tools"] = request.tools
        if output_limit:
            more[self._server.limit_name] = output_limit
        return body | self._agent.call_params | more

    def _message(self, step: Step) -> dict[str, Any]:
        message: dict[str, Any] = {"role": step.role, "content": step.content or None}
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

    def _response(self, received: Received, document: dict[str, Any] | None, body: dict[str, Any]) -> Response:
        size = len(received.body)
        if document is None:
            return Response(refusals.broke_off(self.who, "its stream has no end."), received.headers, Counts(), size)
        error = answers.error_in(document)
        accepted = received.status < 300 and not error
        billed = document.get("usage") or document.get("usageMetadata") or (accepted and document.get("choices"))
        counts = answers.counts(document, received.headers, self._agent.tier) if billed else None
        outcome = self._completion(document, received) if accepted else self._refusal(received, error, body)
        return Response(outcome, received.headers, counts, size)

    def _completion(self, document: dict[str, Any], received: Received) -> Completion | Refusal:
        try:
            return answers.completion(document)
        except answers.Garbled as error:
            return refusals.garbled(self.who, f"{error}: {one_line(received.body[:1000], 300)}")

    def _refusal(self, received: Received, error: Any, body: dict[str, Any]) -> Refusal:
        status, headers, text = received
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        optional = refusals.droppable(self._agent, limit, schema_sent="response_format" in body)
        refusal = refusals.read(self.who, status, headers, error, text, optional)
        said, server = refusal.failure.message.lower(), self._server
        if "max_tokens" in body and "use 'max_completion_tokens'" in said:
            server.limit_name = "max_completion_tokens"
        elif status == 400 and "reasoning_content" in said and ("passed back" in said or "missing" in said):
            server.wants_reasoning = True
        else:
            return refusal
        return refusal._replace(remedy="resend")

    def _overflow(self, context: int) -> Refusal:
        message = (
            f"{self.who} has a context of {context:,} tokens, and the turn does not fit it even with no history. "
            "Shorten the turn, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH."
        )
        return Refusal(Failure("tool", message), "shrink")


def _or_giving_up(schema: dict[str, Any]) -> dict[str, Any]:
    """A grammar for the schema alone would force a made-up reply from a model that could not do the task.

    The schema becomes one of two choices, so its references to its own parts are moved with it.
    """
    moved = _encode(schema).replace(b'"$ref":"#/', b'"$ref":"#/anyOf/0/').replace(b'"$ref":"#"', b'"$ref":"#/anyOf/0"')
    return {"anyOf": [msgspec.Raw(moved), _GAVE_UP]}


connect = CompatibleWire
