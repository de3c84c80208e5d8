"""What a provider's error means. Its status alone often does not say, so some are told apart by their words."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ....common import limits
from ....common.stamps import now_ms
from ....common.text import one_line
from ... import rate_headers
from ...protocol import Failure
from ...specs import Agent
from .wire import Completion, Counts, Refusal, Remedy, Response

_BUSY = (429, 502, 503, 504, 529)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit balance|insufficient[ _](credits|balance|funds)|billing_hard_limit"
    r"|specified (\w+ )?api usage limit|spend(ing)?[ _](cap|limit)|blocked_api_access|budget has been exceeded"
)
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
_NO_SCHEMA = re.compile("schema|response_format|grammar")


def read(
    who: str, status: int, headers: Mapping[str, str], error: Any, body: str, optional: Collection[Remedy] = ()
) -> Refusal:
    """`error` is the body's error field. `optional` says whether the request had a schema or a limit to drop."""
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
    failure, fix, remedy = _classify(status, words, rate_headers.wait_ms(status, headers, body, now_ms()), optional)
    failure.message = f"{who} answered {status}: {said.rstrip('.')}. {fix}".rstrip()
    return Refusal(failure, remedy, status)


def _classify(
    status: int, words: str, wait_ms: int | None, optional: Collection[Remedy]
) -> tuple[Failure, str, Remedy | None]:
    # OpenRouter's 402 with Retry-After only means that too much is in flight.
    if (status == 402 and wait_ms is None) or _NO_CREDIT.search(words):
        return Failure("auth", "", hold="refused"), "Add credit to the account, or raise its limit.", None
    if status in (401, 407) or (status < 500 and _BAD_KEY.search(words)):
        return Failure("auth", "", hold="refused"), "Check the key, or set it again with `tickwork init`.", None
    # No wait helps one request that is larger than a whole minute's allowance.
    if status == 429 and "request too large" in words:
        return Failure("tool", ""), "Shorten the turn, or lower the agent's maxOutputTokens.", "shrink"
    if status in _BUSY or wait_ms is not None:
        return Failure("transport", "", wait_ms, hold="busy"), "", None
    if status == 403 and "flagged" not in words:
        return Failure("auth", ""), "Check what the key may do, or set another with `tickwork init`.", None
    if _BAD_SAMPLE.search(words):
        return Failure("model", ""), "", None
    failure = Failure("transport" if status in (408, 409) or status >= 500 else "tool", "")
    if "drop_limit" in optional and status in (400, 422) and _LIMIT_NAME.search(words):
        return failure, "", "drop_limit"
    if status == 413 or _TOO_LONG.search(words):
        fix = "The turn does not fit the model's context even with no history. Shorten it, or enlarge the context."
        return failure, fix if status < 500 else "", "shrink"
    # Servers refuse a schema in too many wordings to list, and one more refused call costs nothing.
    if "drop_schema" in optional and (status in (400, 422) or _NO_SCHEMA.search(words)):
        return failure, "", "drop_schema"
    if rejects_tools(words):
        return failure, "", "drop_tools"
    if status == 404 or 300 <= status < 400:
        return failure, "Check the agent's url and model, or run `tickwork init`.", None
    return failure, "", None


def droppable(agent: Agent, output_limit: int | None, *, schema_sent: bool) -> list[Remedy]:
    """The optional parts of a request. An output limit is one only if Tickwork chose it."""
    parts: dict[Remedy, bool] = {
        "drop_schema": schema_sent,
        "drop_limit": output_limit not in (None, agent.output_limit),
    }
    return [remedy for remedy, sent in parts.items() if sent]


def with_cut(response: Response, output_limit: int | None) -> Response:
    """Turn an error that only says that the answer reached its limit into a cut answer, which was paid for."""
    refusal = response.outcome
    if not (isinstance(refusal, Refusal) and refusal.status == 400 and _LIMIT_REACHED.search(refusal.failure.message)):
        return response
    counts = response.counts or Counts(output=output_limit)
    return response._replace(outcome=Completion("", (), "length", None), counts=counts)


def rejects_tools(words: str) -> bool:
    return _NO_TOOLS.search(words) is not None


def unreachable(who: str, cause: str) -> Response:
    fix = "Start it, or choose another with `tickwork init`."
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        fix = "If you trust its certificate, name the issuer's file in SSL_CERT_FILE, or for bedrock in AWS_CA_BUNDLE."
    return Response(Refusal(Failure("transport", f"{who} cannot be reached ({cause}). {fix}", hold="unreachable")))


def broke_off(who: str, cause: str) -> Response:
    """The call may have been paid for, like a `garbled` one."""
    return Response(Refusal(Failure("transport", f"{who} broke off: {cause}")), counts=Counts())


def garbled(who: str, how: str) -> Response:
    return Response(Refusal(Failure("model", f"{who} {how}")), counts=Counts())
