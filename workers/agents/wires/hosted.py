"""The wire for a provider's own API, through pydantic-ai's direct model calls. Import it in a thread."""

import asyncio
import gc
import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai.direct import model_request
from pydantic_ai.messages import (
    BinaryContent,
    InstructionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from yarl import URL

from ....common.records import Step, ToolCall
from ....common.text import one_line
from ...protocol import Failure
from ...providers import Provider
from ...specs import Agent, shown_url
from ...turn import media
from . import network, wire
from .network import NoAnswer, Received
from .wire import GIVE_UP_TOOL, Completion, Counts, Credentials, Droppable, Refusal, Request, Response

_GIVE_UP = ToolDefinition(
    name=GIVE_UP_TOOL,
    description="Call this, in place of a reply, only if you tried and could not do the task.",
    parameters_json_schema={"type": "object", "properties": {"reason": {"type": "string"}}, "required": ["reason"]},
    strict=False,
)
# These providers show the model a structured output's schema. Others may only enforce it with a grammar.
_SHOW_THE_SCHEMA = ("anthropic", "openai", "azure", "google")
_SAMPLING = {"temperature", "top_p", "top_k"}
_NEVER_CONNECTED = {
    "ConnectError",
    "ConnectTimeout",
    "ProxyError",
    "EndpointConnectionError",
    "SSLCertVerificationError",
}
_NOT_SIGNED_IN = {
    *("ModelAuthenticationError", "DefaultCredentialsError"),
    *("NoCredentialsError", "PartialCredentialsError", "SSOError", "TokenRetrievalError"),
}
# Claude refuses reasoning whose prompt has changed. Once an answer has these details, the library has it dropped.
_STALE_REASONING = {"input_transformations": [{"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}]}
_ABOUT_ENCODING = ("content-encoding", "content-length", "transfer-encoding")
_AWS_READ_S = 3600
_importing = threading.Lock()


@dataclass
class _HttpCall:
    """One call at the level of HTTP: the owner's headers to send, and the response. Errors name the model as `who`."""

    who: str
    own_headers: Mapping[str, str]
    received: Received = Received(0, {}, "")  # noqa: RUF009 (a tuple)


_current_call: ContextVar[_HttpCall] = ContextVar("current_call")


@lru_cache(maxsize=64)
def _making(
    provider: Provider, name: str, url: str | None, key: str | None, sign_in: tuple[tuple[str, str | None], ...]
) -> asyncio.Future[Model]:
    # A cloud's SDK looks in the process's environment, which lacks what `secrets.env` holds.
    for variable, value in sign_in:
        if value:
            os.environ[variable] = value
        else:
            os.environ.pop(variable, None)
    return asyncio.get_running_loop().run_in_executor(None, _make, provider, name, url, key)


def _make(provider: Provider, name: str, url: str | None, key: str | None) -> Model:
    with _importing:
        client = provider.http and _http_client(provider.http)
        given = {provider.key_argument: key, provider.url_argument: url, "http_client": client}
        arguments = {name: value for name, value in given.items() if value}
        made = infer_model(f"{provider.library_name}:{name}", partial(_provider, arguments))
        _freeze_once(provider)
        return made


@cache
def _freeze_once(provider: Provider) -> None:
    """Exempt the SDK's many objects from garbage collection, which would stall every call for a tenth of a second.

    Do it only once, or the models that later sign-ins make would never be freed.
    """
    gc.freeze()


def _provider(arguments: dict[str, Any], name: str) -> Any:
    if name == "anthropic":
        from anthropic import DEFAULT_TIMEOUT

        # Only with its own timeout does the SDK insist on streaming a long answer. Our transport ignores timeouts.
        (made := infer_provider_class(name)(**arguments)).client.timeout = DEFAULT_TIMEOUT
        return made
    if name != "bedrock":
        return infer_provider_class(name)(**arguments)
    # The AWS SDK takes no client of ours. By itself it would give up a long call, and pay for it again unseen.
    arguments = arguments | {"aws_connect_timeout": network.CONNECT_S, "aws_read_timeout": _AWS_READ_S}
    # Unlike AWS's other tools, it would not read AWS_REGION.
    arguments["region_name"] = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
    made = infer_provider_class(name)(**arguments)
    made.client.meta.events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")
    return made


@cache
def _http_client(package: str) -> Any:
    """A client that sends through aiohttp. httpx and httpx2 have the same interface, and each SDK insists on one.

    Their own transport looks at every open connection for each request, which is slow with hundreds in flight.
    """
    http = import_module(package)

    class Transport(http.AsyncBaseTransport):  # type: ignore[name-defined,misc]
        async def handle_async_request(self, request: Any) -> Any:
            status, headers, body = await _send(request)
            # The body is decoded by now, so the headers about its encoding no longer hold.
            kept = [
                (name, text) for name, text in headers.items() if text.isascii() and name.lower() not in _ABOUT_ENCODING
            ]
            return http.Response(status, headers=kept, content=body.encode())

    return http.AsyncClient(transport=Transport(), timeout=None)


async def _send(request: Any) -> Received:
    seen = _current_call.get()
    # Set the owner's headers here too: an SDK may add them beside its own of that name, and not replace those.
    request.headers.update(seen.own_headers)
    request.headers.pop("accept-encoding", None)  # The client that decodes the answer says what it can take.
    # A password in the address is in a header by now.
    url = URL(str(request.url), encoded=True).with_user(None)
    seen.received = await network.request(seen.who, request.method, url, request.headers, await request.aread())
    if 300 <= seen.received.status < 400:
        raise ConnectionError("A redirect would take the key elsewhere.")  # Some SDKs would follow it.
    return seen.received


def _messages(request: Request) -> list[ModelMessage]:
    made: list[ModelMessage] = []
    names: dict[str | None, str] = {}
    for step in request.steps:
        if step.role == "assistant":
            names = {call.id: call.name for call in step.tool_calls}
            made.append(_as_response(step, altered=request.altered))
            continue
        text, files = media.parts(step, request.contents)
        shown = [BinaryContent(file.data, media_type=file.media_type) for file in files]
        content: str | list[str | BinaryContent] = [text, *shown] if shown else text
        if step.role == "user":
            made.append(ModelRequest([UserPromptPart(content)]))
        else:
            result = ToolReturnPart(names.get(step.tool_call_id, ""), content, step.tool_call_id or "")
            # Providers want the results of one answer's calls in one message.
            earlier = made.pop().parts if isinstance(made[-1], ModelRequest) else ()
            made.append(ModelRequest([*earlier, result]))
    return made


def _as_response(step: Step, *, altered: bool) -> ModelResponse:
    """Rebuild the model's answer with its parts in their original order, which a signature may cover."""
    echo = json.loads((step.extra or {}).get("echo") or "{}")
    provider, text, calls = echo.get("provider"), step.content, list(step.tool_calls)
    parts: list[ModelResponsePart] = []
    for part in echo.get("parts", ()):
        marks: dict[str, Any] = {"id": part["id"], "provider_name": provider, "provider_details": part["details"]}
        if part["kind"] == "thought":
            parts.append(ThinkingPart(part["text"], signature=part["signature"], **marks))
        elif part["kind"] == "text" and text:
            parts.append(TextPart(text, **marks))
            text = ""
        elif part["kind"] == "call" and calls:
            call = calls.pop(0)
            parts.append(ToolCallPart(call.name, call.arguments, call.id, **marks))
    if text:
        parts.append(TextPart(text))
    parts += [ToolCallPart(call.name, call.arguments, call.id) for call in calls]
    details = _STALE_REASONING if altered and any(isinstance(part, ThinkingPart) for part in parts) else None
    return ModelResponse(parts, provider_name=provider, model_name=echo.get("model"), provider_details=details)


def _completion(response: ModelResponse, *, enforced: bool) -> Completion:
    """The `echo` is JSON text, with the model's reasoning and the provider's metadata for each part."""
    messages: dict[str | None, str] = {}
    calls, kept = [], []
    # OpenAI's models comment on their work in messages of their own, which are no part of a reply.
    phases = [(part.provider_details or {}).get("phase") for part in response.parts]
    for part, phase in zip(response.parts, phases, strict=True):
        entry: dict[str, Any]
        if isinstance(part, ThinkingPart):
            entry = {"kind": "thought", "text": part.content, "signature": part.signature}
        elif isinstance(part, TextPart) and (phase != "commentary" or response.tool_calls):
            entry = {"kind": "text"}
            messages[part.id] = messages.get(part.id, "") + part.content
        elif isinstance(part, ToolCallPart):
            entry = {"kind": "call"}
            arguments = part.args if isinstance(part.args, str) else json.dumps(part.args or {}, ensure_ascii=False)
            calls.append(ToolCall(part.tool_call_id, part.tool_name, arguments or "{}"))
        else:
            continue
        kept.append(entry | {"id": part.id, "details": part.provider_details})
    echo = json.dumps({"provider": response.provider_name, "model": response.model_name, "parts": kept}, default=str)
    completion = Completion(
        "\n\n".join(messages.values()), tuple(calls), _ending(response), response.model_name, echo, enforced
    )
    unfinished = "commentary" in phases and not (messages or completion.cut)
    return completion._replace(ending="commentary alone") if unfinished else completion


def _ending(response: ModelResponse) -> str:
    """The provider's own finish reason, which is more exact, unless the library says that the answer was cut."""
    own = (response.provider_details or {}).get("finish_reason")
    return "length" if response.finish_reason == "length" else str(own or response.finish_reason or "no stated end")


def _counts(response: ModelResponse, asked_tier: str | None) -> Counts:
    usage = response.usage
    reported = usage.cost is not None and "cost" in (response.provider_details or {})
    return Counts(
        usage.input_tokens or None,
        usage.output_tokens if usage.input_tokens else usage.output_tokens or None,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.cache_write_1h_tokens,
        float(usage.cost or 0) if reported else None,
        wire.served_tier(response.provider_details or {}, asked_tier),
    )


class HostedWire:
    def __init__(self, agent: Agent) -> None:
        assert agent.known_provider
        self._agent = agent
        self._provider = provider = agent.known_provider
        self._name = (agent.model or "").removeprefix("models/")
        self.who = f"The model at {shown_url(agent.address) if agent.address else agent.provider}"
        self.author = f"{provider.library_name}:{self._name}"

    async def prepare(self, credentials: Credentials) -> None:
        with suppress(Exception):  # `send` meets the same error, and explains it.
            await self._model(credentials)

    async def _model(self, credentials: Credentials) -> Model:
        """The model object, which turns share. It is made in a thread, since the first one imports an SDK."""
        url = self._provider.base(self._agent.url)
        try:
            return await asyncio.shield(_making(self._provider, self._name, url, credentials.key, credentials.sign_in))
        except Exception:
            _making.cache_clear()
            raise

    async def send(self, request: Request, credentials: Credentials, output_limit: int | None) -> Response:
        seen, native = self._begin_call(credentials.headers), False
        try:
            model = await self._model(credentials)
            messages, settings, parameters = self._converted(model, request, credentials, output_limit)
            native = parameters.output_mode == "native"
            answer = await model_request(
                model, messages, model_settings=settings, model_request_parameters=parameters, instrument=False
            )
        except Exception as error:
            return self._failed(error, seen.received, output_limit, schema_sent=native)
        return self._answered(answer, seen.received, schema_sent=native)

    def _begin_call(self, headers: Mapping[str, str]) -> _HttpCall:
        _current_call.set(seen := _HttpCall(self.who, headers))
        return seen

    def _converted(
        self, model: Model, request: Request, credentials: Credentials, output_limit: int | None
    ) -> tuple[list[ModelMessage], ModelSettings, ModelRequestParameters]:
        shows_schema = (self._provider.library_name or "").startswith(_SHOW_THE_SCHEMA)
        parameters = _parameters(request, native=_can_enforce(model, request.schema), shows_schema=shows_schema)
        return _messages(request), self._settings(model, request, credentials, output_limit), parameters

    def _answered(self, answer: ModelResponse, received: Received, *, schema_sent: bool) -> Response:
        # The library records Anthropic's speed only when it is fast.
        asked_tier = None if self._provider.library_name == "anthropic" else self._agent.tier
        completion = _completion(answer, enforced=schema_sent)
        return self._completed(Response(completion, counts=_counts(answer, asked_tier)), received)

    def _failed(self, error: Exception, received: Received, output_limit: int | None, *, schema_sent: bool) -> Response:
        if no_answer := next((each for each in _causes(error) if isinstance(each, NoAnswer)), None):
            return no_answer.response
        refused = self._refused(error, received, wire.droppable(self._agent, output_limit, schema_sent=schema_sent))
        outcome = refused.outcome
        if self._provider.sign_in and isinstance(outcome, Refusal) and outcome.failure.hold == "refused":
            _making.cache_clear()  # The next call signs in afresh. An SDK reads its files of credentials only once.
        return wire.with_cut(self._completed(refused, received), output_limit)

    def _completed(self, response: Response, received: Received) -> Response:
        """Add what the library does not pass on: the headers, the size, and any usage that it failed to read."""
        counts, in_body = response.counts, wire.counts(wire.parse(received.body), received.headers, self._agent.tier)
        if not (counts and counts.known):
            counts = in_body if in_body.known else counts
        elif (in_body.output or 0) > (counts.output or 0):
            counts = counts._replace(output=in_body.output)
        return response._replace(counts=counts, headers=received.headers, received_bytes=len(received.body))

    def _settings(self, model: Model, request: Request, credentials: Credentials, limit: int | None) -> ModelSettings:
        # A write to the cache costs more than plain input, and with no tools no later call would read the messages.
        settings: dict[str, Any] = {"cache": True if request.tools else {"messages": False}}
        if self._provider.library_name == "openai":
            settings["openai_store"] = False  # Responses would keep each turn on OpenAI's side.
        own = (f"{self._provider.library_name}_", f"{model.system}_", "openai_")
        for name, value in self._agent.call_params.items():
            if name in ModelSettings.__annotations__ or name.startswith(own):
                settings[name] = value
            else:
                settings["extra_body"] = {**settings.get("extra_body", {}), name: value}
        headers = dict(credentials.headers)
        if self._provider.library_name == "anthropic" and not _SAMPLING.isdisjoint(settings):
            headers.setdefault("anthropic-version", "2023-06-01")  # Later versions lose the sampling settings.
        if headers:
            settings["extra_headers"] = headers
        if limit:
            settings["max_tokens"] = limit
        # The scheduler decides when to try again, and must see each call that is paid for.
        if self._provider.http:
            settings["max_retries"] = 0
        return cast(ModelSettings, settings)

    def _refused(self, error: Exception, seen: Received, optional: Droppable) -> Response:
        """What the error means. It has `counts` if the call may have been paid for."""
        who, causes = self.who, list(_causes(error))
        cause = one_line(str(causes[-1]) or type(causes[-1]).__name__, 1000)
        spent = isinstance(error, exceptions.ModelQuotaExceededError)
        if (said := wire.error_in(wire.parse(seen.body))) or seen.status >= 300:
            return Response(wire.read(who, seen.status, seen.headers, said, seen.body, optional, spent=spent))
        if isinstance(error, exceptions.ModelHTTPError):
            # The error came inside a stream, or through an SDK that takes no client of ours.
            body, headers = json.dumps(error.body, default=str), seen.headers or error.headers or {}
            said = wire.error_in(wire.parse(body)) or error.body
            refusal = wire.read(who, error.status_code, headers, said, body, optional, spent=spent)
            return Response(refusal, counts=Counts() if seen.status else None)
        kinds = {kind.__name__ for each in causes for kind in type(each).__mro__}
        if kinds & _NOT_SIGNED_IN or "Could not find credentials" in cause:
            fix = "Sign in again, or put the cloud's variables in secrets.env."
            return Response(Refusal(Failure("auth", f"{who} has no valid sign-in ({cause}). {fix}", hold="refused")))
        # An SDK that uses our client opens its own connections only to sign in, so the call was not made yet.
        broken = kinds & {"TransportError", "ModelConnectionError"}
        if kinds & _NEVER_CONNECTED or (broken and self._provider.http and not seen.status):
            return wire.unreachable(who, cause, refused="ConnectionRefusedError" in kinds)
        if broken:
            return wire.broke_off(who, cause)
        if seen.status or isinstance(error, exceptions.UnexpectedModelBehavior) or "ParserError" in kinds:
            return wire.garbled(who, f"gave no usable answer: {one_line(str(error) or cause, 1000)}")
        if "NoRegionError" in kinds:
            return Response(Refusal(Failure("tool", f"{who} needs a region. Set AWS_REGION in secrets.env.")))
        failure = Failure("tool", f"{who} cannot be asked: {str(error).rstrip('.')}. Check the agent's settings.")
        if optional.schema:
            return Response(Refusal(failure, "drop_schema"))
        return Response(Refusal(failure, "drop_tools" if wire.rejects_tools(str(error).lower()) else None))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _parameters(request: Request, *, native: bool, shows_schema: bool) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"], strict=False
        )
        for tool in (definition["function"] for definition in request.tools)
    ]
    form = "" if native and shows_schema else request.terse_form
    told = (
        InstructionPart(request.instructions),
        InstructionPart(form),
        InstructionPart(request.situation, dynamic=True),
    )
    parameters = ModelRequestParameters(
        function_tools=[*tools, _GIVE_UP] if native and not request.terse_form else tools,
        instruction_parts=[part for part in told if part.content],
    )
    if native:
        parameters.output_mode = "native"
        parameters.output_object = OutputObjectDefinition(request.schema or {}, name="reply")
        parameters.prompted_output_template = False
    return parameters


def _can_enforce(model: Model, schema: dict[str, Any] | None) -> bool:
    if not schema or not model.profile.get("supports_json_schema_output"):
        return False
    return schema.get("type") == "object" and not _has_open_object(schema)


def _has_open_object(node: Any) -> bool:
    """Providers allow only the keys that a schema lists, so an object that takes other keys would lose them."""
    if isinstance(node, list):
        return any(map(_has_open_object, node))
    if not isinstance(node, dict):
        return False
    kind = node.get("type")
    if (kind == "object" or (isinstance(kind, list) and "object" in kind)) and (
        not node.get("properties") or node.get("additionalProperties") or node.get("patternProperties")
    ):
        return True
    return any(map(_has_open_object, node.values()))


WIRE = HostedWire
