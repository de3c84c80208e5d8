"""What the loop gives to a wire and gets back, and how both wires read a server's answers and refusals."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol
from zoneinfo import ZoneInfo

import msgspec

from ....common import limits
from ....common.records import Attachment, Step, ToolCall
from ....common.stamps import now_ms
from ....common.text import one_line
from ... import providers
from ...protocol import Failure
from ...secrets import Secrets
from ...specs import HEADER_VARIABLE, Agent
from . import rate_limits

GIVE_UP_TOOL = "task_failed"
"""Offered where a provider's structured output leaves the model no way to write `TASK_FAILED:`."""
_CUT_ENDINGS = {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}


class Request(NamedTuple):
    """The system prompt is `instructions`, which many turns share, and then `situation`, which is this turn's own."""

    instructions: str
    situation: str
    steps: Sequence[Step]
    tools: Sequence[dict[str, Any]]
    schema: dict[str, Any] | None = None
    """For the server's own structured output. The instructions state it as well."""
    reformatting: bool = False
    """The work is done, and only the form of the reply is left to correct."""
    altered: bool = False
    """The prompt has changed since the model wrote some of the steps, so their reasoning may no longer be valid."""
    terse_form: str = ""
    """For a table's row, the reply's format, which follows the instructions. Such a request has no tools."""
    contents: Mapping[str, bytes] = {}
    """The bytes of the steps' attachments, by digest. They are filled in just before it is sent."""

    @property
    def attachments(self) -> list[Attachment]:
        return [each for step in self.steps for each in step.attachments]

    def size(self) -> int:
        return len(msgspec.json.encode(self))


class Credentials(NamedTuple):
    key: str | None
    headers: dict[str, str]
    sign_in: tuple[tuple[str, str | None], ...] = ()
    """The name of each variable that a cloud's SDK reads, and its value if it is set."""


class Counts(NamedTuple):
    """What the server says that a call used, or None where it does not say.

    `input` includes the cache's reads and writes, `cache_write` includes `cache_write_1h`, and `output` includes
    reasoning.
    """

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    cost_usd: float | None = None
    tier: str | None = None
    """One of `providers.TIERS`, or None for the standard price."""

    @property
    def known(self) -> bool:
        return bool(self.input or self.output or self.cost_usd)


class Completion(NamedTuple):
    """An answer as the model gave it. The loop judges whether it is whole."""

    text: str
    calls: tuple[ToolCall, ...]
    ending: str | None
    """The server's word for why the model stopped."""
    model: str | None
    echo: Any = None
    """What the same model needs sent back with this step, such as its reasoning. Only its own wire reads this."""
    enforced: bool = False
    """The server was asked to enforce a schema."""

    @property
    def cut(self) -> bool:
        """The output limit or the model's context ended it."""
        return (self.ending or "").lower() in _CUT_ENDINGS


Remedy = Literal["shrink", "drop_tools", "drop_schema", "drop_files", "drop_limit", "resend", "wait"]


class Refusal(NamedTuple):
    """`remedy` is the change after which the request may pass. With `resend`, the wire has already made the change."""

    failure: Failure
    remedy: Remedy | None = None
    status: int = 0


class Response(NamedTuple):
    outcome: Completion | Refusal
    headers: Mapping[str, str] = {}
    """The HTTP response's headers, if there was one. Look names up in lower case."""
    counts: Counts | None = None
    """None if the call cost nothing."""
    received_bytes: int = 0


class Wire(Protocol):
    who: str
    """How an error names the model."""
    author: str
    """Names the model on the steps that it writes. Only their call ids and `echo` are sent back to it."""

    async def prepare(self, credentials: Credentials) -> None:
        """Do any slow set-up before a permit is asked for, or the calls permitted meanwhile would go in a burst."""

    async def send(self, request: Request, credentials: Credentials, output_limit: int | None) -> Response:
        """Make at most one paid call."""


def credentials_of(agent: Agent, secrets: Secrets) -> Credentials:
    """Read the agent's key and headers. This is done for each call, so that a new key applies at once."""

    def value_of(name: str) -> str:
        value = secrets.get(name)
        if not value or not (value.isascii() and value.isprintable()):
            from ...turn.attempt import Failed  # It loads asyncio, which the look-up of prices does not need.

            fault = "holds a character that no key has" if value else "is not set"
            fix = f"Export it, or put it in {secrets.path}, as `tickwork init` does."
            raise Failed(Failure("auth", f"{name} {fault}. {fix}", hold="refused"))
        return value

    headers = {
        name.lower(): HEADER_VARIABLE.sub(lambda found: value_of(found[1]), value).strip()
        for name, value in agent.headers.items()
    }
    variable = agent.key_variable
    sign_in = tuple((name, secrets.get(name)) for name in agent.sign_in_names)
    return Credentials(value_of(variable) if variable else None, headers, sign_in)


# Groq answers 498 when its flex tier is full.
_BUSY = (429, 498, 502, 503, 504, 529)
_DAILY_QUOTA = re.compile(r"quotaid\W+\w*perday")
QUOTA_SPENT = re.compile(
    r"insufficient[ _](quota|credits|balance|funds)|credit[ _]balance|out of credits|no credits remaining"
    r"|billing_(hard_limit|not_active|error)|exceeded_current_quota|blocked_api_access|budget has been exceeded"
    rf"|api usage limit|usage_limit_(reached|exceeded)|spend(ing)?[ _](cap|limit)|{_DAILY_QUOTA.pattern}"
)
_REGAINED = re.compile(r"regain access on (\d{4}-\d\d-\d\d)(?: at (\d\d:\d\d) utc)?")
_ALLOWANCE = re.compile(r"limit:? (\d{1,12}), requested:? ~?(\d{1,12})")
_BAD_KEY = re.compile(
    r"api[ _-]?key[ _](is )?(not valid|invalid|expired)|(invalid|incorrect)[ _](x-)?api[ _-]?key"
    r"|security token.{0,30} is (invalid|expired)"
)
_BAD_SAMPLE = re.compile(r"tool_use_failed|json_validate_failed|output_parse_failed|error parsing tool call")
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|prompt is too long|input is too long|maximum prompt length"
    r"|input token count.{0,40}exceeds|request[ _]too[ _]large"
)
_NO_TOOLS = re.compile(
    r"(not support|unsupported|unrecognized|unknown (field|param)).{0,40}\b(tools?|function calling)\b"
    r"|\b(tools?|function calling)\b.{0,60}(not supported|not enabled|requires --)"
    r"|no endpoints found that support tool"
)
_LIMIT_NAME = re.compile(r"max_?(completion_?|output_?|new_)?tokens|maximum tokens you requested|in the completion\)")
# OpenAI and Groq report an answer that their output limit ended as an error.
_LIMIT_REACHED = re.compile(r"output limit was reached|max completion tokens reached")
_NO_FILES = re.compile(
    r"image input|failed to (load|decode) image|not a multimodal|content\[\]\.type|invalid message format"
    r"|unknown (part type|variant .(file|image_url))"
    r"|(not support|unsupported).{0,40}\b(images?|vision|multimodal|pdf)\b"
)
_NO_SCHEMA = re.compile("schema|response_format|grammar")


class Droppable(NamedTuple):
    """The optional parts of a request. An output limit is one only if Tickwork chose it."""

    schema: bool = False
    output_limit: int | None = None


def droppable(agent: Agent, output_limit: int | None, *, schema_sent: bool) -> Droppable:
    return Droppable(schema_sent, None if output_limit == agent.output_limit else output_limit)


def read(
    who: str,
    status: int,
    headers: Mapping[str, str],
    error: Any,
    body: str,
    optional: Droppable = Droppable(),  # noqa: B008 (a tuple)
    *,
    spent: bool = False,
) -> Refusal:
    """Classify a refusal. `error` is the body's error field, and `spent` says that the SDK saw a spent quota."""
    fields = error if isinstance(error, dict) else {"message": error}
    said = str(fields.get("message") or body.strip() or "no reason given")
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
        said += f" ({metadata['raw']})"
    if 300 <= status < 400:
        said = f"a redirect to {headers.get('location')}, which is not followed"
    elif status < 300:
        code = str(fields.get("code"))
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 500
    said = one_line(said, limits.ERROR_CHARS - 500)
    words = f"{fields.get('type')} {fields.get('code')} {said}"[: limits.ERROR_CHARS].lower()
    wait_ms, remedy = rate_limits.wait_ms(status, headers, body, now_ms()), None
    detailed = f"{words} {fields.get('details')}".lower()
    # OpenRouter's 402 with Retry-After only means that too much is in flight.
    if QUOTA_SPENT.search(detailed) or (wait_ms is None if status == 402 else spent):
        failure, fix = spent_quota(detailed, wait_ms)
    else:
        failure, fix, remedy = _classify(status, words, wait_ms, optional)
    failure.message = f"{who} answered {status}: {said.rstrip('.')}. {fix}".rstrip()
    return Refusal(failure, remedy, status)


def spent_quota(words: str, wait_ms: int | None = None) -> tuple[Failure, str]:
    """The failure, with the quota's end if that is known, and the fix. `words` are the server's, in lower case."""
    now, fix = now_ms(), "Add credit to the account, or raise its limit."
    if end := _quota_end(words, now):
        wait_ms = math.ceil(end.timestamp() * 1000) - now
    # Providers name a wait of seconds beside a spent quota too, and that is not its end.
    if not wait_ms or wait_ms <= (0 if end else 60_000):
        return Failure("auth", "", hold="quota"), fix
    return Failure("auth", "", wait_ms, hold="quota"), f"{fix} Then `tickwork task run ID` ends the wait early."


def _quota_end(words: str, now: int) -> datetime | None:
    """Gemini's days end at midnight Pacific time, and Anthropic's months at midnight UTC."""
    if found := _REGAINED.search(words):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{found[1]} {found[2] or '00:00'}Z")
    # A limit of 0 is that of a model which the account's plan lacks.
    if _DAILY_QUOTA.search(words) and "limit: 0" not in words:
        tomorrow = datetime.fromtimestamp(now / 1000, ZoneInfo("America/Los_Angeles")) + timedelta(days=1)
        return tomorrow.replace(hour=0, minute=0, second=0, microsecond=0)
    if "enforced_spend_limit_reached" in words:
        today = datetime.fromtimestamp(now / 1000, UTC)
        return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
    return None


def _classify(status: int, words: str, wait_ms: int | None, optional: Droppable) -> tuple[Failure, str, Remedy | None]:
    if status in (401, 407) or (status < 500 and _BAD_KEY.search(words)):
        return Failure("auth", "", hold="refused"), "Check the key, or set it again with `tickwork init`.", None
    # No wait helps one request that is larger than a whole minute's allowance.
    if status == 413 or (status == 429 and "request too large" in words):
        # Some count the output limit as part of the request, which may fit without it.
        found, limit = _ALLOWANCE.search(words), optional.output_limit
        fits = found and limit and 0 < int(found[2]) - limit < int(found[1])
        fix = "Shorten the turn, or lower the agent's maxOutputTokens."
        return Failure("tool", ""), fix, "drop_limit" if fits else "shrink"
    if status in _BUSY or (wait_ms is not None and not _TOO_LONG.search(words)):
        return Failure("transport", "", wait_ms, hold="busy"), "", None
    if status == 403 and "flagged" not in words:
        return Failure("auth", ""), "Check what the key may do, or set another with `tickwork init`.", None
    if _BAD_SAMPLE.search(words):
        return Failure("model", ""), "", None
    failure = Failure("transport" if status in (408, 409) or status >= 500 else "tool", "")
    if optional.output_limit and status in (400, 422) and _LIMIT_NAME.search(words):
        return failure, "", "drop_limit"
    if _TOO_LONG.search(words):
        fix = "The turn does not fit the model's context even with no history. Shorten it, or enlarge the context."
        return failure, fix if status < 500 else "", "shrink"
    if _NO_FILES.search(words):  # llama.cpp and Ollama say this with a 500.
        return Failure("tool", ""), "", "drop_files"
    # Servers refuse a schema in too many wordings to list, and one more refused call costs nothing.
    if optional.schema and (status in (400, 422) or _NO_SCHEMA.search(words)):
        return failure, "", "drop_schema"
    if rejects_tools(words):
        return failure, "", "drop_tools"
    if status == 404 or 300 <= status < 400:
        return failure, "Check the agent's url and model, or run `tickwork init`.", None
    return failure, "", None


def with_cut(response: Response, output_limit: int | None) -> Response:
    """Turn an error that only says that the answer reached its limit into a cut answer, which was paid for."""
    refusal = response.outcome
    if not (isinstance(refusal, Refusal) and refusal.status == 400 and _LIMIT_REACHED.search(refusal.failure.message)):
        return response
    counts = response.counts or Counts(output=output_limit)
    return response._replace(outcome=Completion("", (), "length", None), counts=counts)


def rejects_tools(words: str) -> bool:
    return _NO_TOOLS.search(words) is not None


def unreachable(who: str, cause: str, *, refused: bool = False) -> Response:
    """`refused` says that the host refused the connection."""
    fix = "Check the network and the agent's url."
    if refused:
        cause, fix = "nothing listens there", "Start it, or choose another with `tickwork init`."
    elif "CERTIFICATE_VERIFY_FAILED" in cause:
        fix = "If you trust its certificate, name the issuer's file in SSL_CERT_FILE, or for bedrock in AWS_CA_BUNDLE."
    return Response(Refusal(Failure("transport", f"{who} cannot be reached ({cause}). {fix}", hold="unreachable")))


def broke_off(who: str, cause: str) -> Response:
    """A call whose connection broke. It may have been billed."""
    return Response(Refusal(Failure("transport", f"{who} broke off: {cause}")), counts=Counts())


def closed_at_once(who: str, cause: str) -> Response:
    """A connection that the server closed at once. Some servers refuse excess calls that way: see `as_busy`."""
    return Response(Refusal(Failure("transport", f"{who} broke off: {cause}"), "wait"), counts=Counts())


def as_busy(response: Response) -> Response:
    """For a crowded server, treat a connection that it closed at once as a 429. Other responses are unchanged."""
    if isinstance(refusal := response.outcome, Refusal) and refusal.remedy == "wait":
        return response._replace(outcome=Refusal(msgspec.structs.replace(refusal.failure, hold="busy"), status=429))
    return response


def garbled(who: str, how: str) -> Response:
    return Response(Refusal(Failure("model", f"{who} {how}")), counts=Counts())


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
    """Read the usage under any API's field names, since a call is billed even if its answer has the wrong form."""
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
    # Some leave reasoning out of the completion's count, and bill it all the same. A gateway's total may lack it too.
    parts = as_object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    if output is not None and (reasoning := _count(parts.get("reasoning_tokens")) or 0) > output:
        output += reasoning
    if prompt is None:
        output = output or None
    elif total := count("total_tokens", "totalTokenCount"):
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
    """Read a chat completion. `echo` has the fields to send back: the message's under "", and a call's under its id."""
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
    return ended._replace(text=_text(message.get("content")), calls=tuple(calls), echo=echo)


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
