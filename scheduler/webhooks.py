"""Turn a webhook's delivery into a task: check its signature, its rate and its filter, and fill in the message.

`headers` always has its names in lower case.
"""

import base64
import hmac
import math
import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256

from msgspec import structs

from ..common import limits
from ..common.errors import BadInput, NotFound, TickworkError
from ..common.limits import MESSAGE_CHARS
from ..common.records import NewTask, Options
from ..common.stamps import new_id
from ..common.templates import Spans, Template, as_text, look_up
from ..common.text import CUT_MARK, clean, cut
from .lifecycle import placeholders
from .requests import creation
from .requests.admission import DEFAULT_AGENT, Admission
from .requests.rights import Caller
from .settings.blocks import Webhook
from .state import State
from .validation.spelling import quote

_TOLERANCE_S = 300
PROOFS = {
    "webhookSecret": "X-Webhook-Secret",
    "gitlabToken": "X-Gitlab-Token",
    "githubSignature": "X-Hub-Signature-256",
    "standardSignature": "webhook-signature",
    "svixSignature": "svix-signature",
}

_WINDOW_S = 60

_ROOTS = ("body", "header")
_SECRET_HEADER = re.compile("auth|cookie|token|secret|signature|hmac|passw|credential|jwt|key")
# Bitbucket names its event in X-Event-Key.
_NOT_SECRET = ("idempotency-key", "x-event-key")

_UNSIGNED_IDS = ("X-GitHub-Delivery", "Idempotency-Key")
DELIVERY_HEADERS = ("webhook-id", "svix-id", *_UNSIGNED_IDS)
_LIMITS = {"maxCostUsd": "max_cost_usd", "maxTokens": "max_tokens"}


def same(given: str, expected: str) -> bool:
    """Compare two secrets in constant time."""
    return hmac.compare_digest(_bytes(given), _bytes(expected))


def objection(secret: str, headers: Mapping[str, str], body: bytes, now_ms: int) -> str | None:
    """Why the delivery fails authentication. None if one of its proofs holds."""
    cause = f"The delivery has no proof of the secret. Send one of {', '.join(PROOFS.values())}."
    for name in (PROOFS["webhookSecret"], PROOFS["gitlabToken"]):
        if name.lower() in headers:
            if same(headers[name.lower()], secret):
                return None
            cause = f"{name} is not this webhook's secret."
    if "x-hub-signature-256" in headers:
        if same(headers["x-hub-signature-256"].lower(), f"sha256={hmac.digest(_bytes(secret), body, 'sha256').hex()}"):
            return None
        cause = "X-Hub-Signature-256 does not match. Check the secret, and that no proxy changes the body."
    return _standard_objection(secret, headers, body, now_ms) if f"{_prefix(headers)}-signature" in headers else cause


def _prefix(headers: Mapping[str, str]) -> str:
    """Svix sends the three Standard Webhooks headers with the prefix `svix`. Only one of the two sets is read."""
    return "svix" if "svix-signature" in headers and "webhook-signature" not in headers else "webhook"


def _standard_objection(secret: str, headers: Mapping[str, str], body: bytes, now_ms: int) -> str | None:
    name = _prefix(headers)
    delivery, timestamp = headers.get(f"{name}-id"), headers.get(f"{name}-timestamp", "")
    if not (delivery and re.fullmatch("[0-9]{1,18}", timestamp)):
        return f"{name}-signature needs {name}-id, and {name}-timestamp in seconds since 1970."
    if abs(int(timestamp) - now_ms // 1000) > _TOLERANCE_S:
        return f"{name}-timestamp is more than {_TOLERANCE_S} s from this machine's time. Check both clocks."
    signed = _bytes(f"{delivery}.{timestamp}.") + body
    expected = f"v1,{base64.b64encode(hmac.digest(_standard_key(secret), signed, 'sha256')).decode()}"
    # A sender that is changing its secret signs with both.
    if any(same(each, expected) for each in headers[f"{name}-signature"].split()):
        return None
    return f"{name}-signature does not match. Check the secret, and that no proxy changes the body."


def _standard_key(secret: str) -> bytes:
    """Standard Webhooks writes its key in base64. A secret that is not base64 is the key itself."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return key
    return _bytes(secret)


def _bytes(text: str) -> bytes:
    """A header that is not UTF-8 arrives with surrogate escapes, which this turns back into its bytes."""
    return text.encode(errors="surrogateescape")


class DeliveryRate:
    def __init__(self) -> None:
        self._taken: dict[str, deque[float]] = defaultdict(deque)
        self._lock = threading.Lock()

    def take(self, name: str, per_minute: int, now_s: float) -> int:
        """Count one delivery and return 0. Over the limit, count nothing and return the seconds until there is room."""
        with self._lock:
            taken = self._taken[name]
            while taken and taken[0] <= now_s - _WINDOW_S:
                taken.popleft()
            if len(taken) >= per_minute:
                return math.ceil(taken[-per_minute] + _WINDOW_S - now_s)
            taken.append(now_s)
            return 0


def reason_to_ignore(name: str, webhook: Webhook, body: object, headers: Mapping[str, str]) -> str | None:
    """Why the webhook's `when` rejects a delivery. Values are compared as text: forms and headers have no numbers."""
    if headers.get("x-github-event") == "ping":
        return "GitHub's ping only tests the address."
    when = webhook.when or {}
    # Every path is read first, so that a forbidden one is an error whatever the delivery holds.
    with _blaming_settings(name):
        values = {path: _text_at(path, body, headers) for path in when}
    for path, wanted in when.items():
        if values[path] not in map(as_text, wanted if isinstance(wanted, tuple) else [wanted]):
            return f"{path} is not a value that the webhook's `when` asks for."
    return None


def _text_at(name: str, body: object, headers: Mapping[str, str]) -> str:
    """The value at `body`, `body.a.b` or `header.NAME`, as text. A missing or null value is empty."""
    root, _, header = name.partition(".")
    if root == "body":
        return as_text(look_up(body, name.split(".")[1:]))
    if not header:
        raise BadInput("{{header}} names no header. Write it like {{header.X-GitHub-Event}}.")
    if _SECRET_HEADER.search(header.lower()) and header.lower() not in _NOT_SECRET:
        raise BadInput(f"The header {quote(header)} may carry a secret, so it cannot be read. Remove it.")
    return headers.get(header.lower(), "")


def render(
    text: str, body: object, limit: int = MESSAGE_CHARS, *, headers: Mapping[str, str] = {}
) -> tuple[str, Spans]:
    """Fill in a webhook's message, and cut it to `limit`, since nobody is there to shorten a delivery.

    Only values are cut, the longest first. The owner's words stay whole, since they may end with the instruction, or
    with the end of a script.
    """

    @cache
    def value_at(name: str) -> str:
        return clean(_text_at(name, body, headers)[: limit + 1])

    template = Template(text, *_ROOTS)
    values = [value_at(name) for name in template.names]
    share = _share(sorted(map(len, values)), limit - sum(map(len, template.words)))
    mark = CUT_MARK if share >= len(CUT_MARK) else CUT_MARK[0]
    return template.fill([cut(value, max(share, 1), mark) for value in values])


def _share(lengths: list[int], room: int) -> int:
    """The most characters that one value may keep, if all are to fit. `lengths` is in rising order."""
    for done, length in enumerate(lengths):
        if length > (share := room // (len(lengths) - done)):
            return share
        room -= length
    return max(lengths, default=0)


def find(state: State, name: str) -> Webhook:
    if not (webhook := state.settings.webhooks.get(name)):
        raise NotFound(f"There is no webhook {quote(name)}. Add it to `webhooks` in config.json.", "name")
    return webhook


def deliver(state: State, name: str, webhook: Webhook, body: object, headers: Mapping[str, str]) -> int:
    """Create the delivery's task and return its seq. A repeated delivery returns the task of the first."""
    # A sender may put the secret in a header of any name.
    readable = {header: value for header, value in headers.items() if not (webhook.secret and webhook.secret in value)}
    # A model's input costs money, and a model understands the cut mark. A program would not, so it gets far more.
    limit = MESSAGE_CHARS if state.settings.kind_of(webhook.agent or DEFAULT_AGENT).confined else limits.INPUT_BYTES
    with _blaming_settings(name):
        message, spans = render(webhook.user_message_template, body, limit, headers=readable)
    if not message.strip():
        raise BadInput("The message would be blank: the delivery has none of the values that the template asks for.")
    new = _task(name, webhook, message)
    # The signed id comes first, so that a replay cannot pass for new by adding one of the others.
    names = (f"{_prefix(headers)}-id", *_UNSIGNED_IDS)
    if key := next(filter(None, (headers.get(each.lower()) for each in names)), None):
        new.key = _within_a_name(clean(key))
    with _blaming_settings(name):
        _drop_unkept_limits(state, new)
        values = _values(new, body, readable)
        return creation.create(state, _caller(state), new, scope=f"webhook:{name}", outside=spans, values=values)[0]


def _values(new: NewTask, body: object, headers: Mapping[str, str]) -> dict[str, str]:
    return {name: clean(_text_at(name, body, headers)) for name in placeholders.under(new, *_ROOTS)}


def problems(state: State) -> Iterator[str]:
    """What is wrong in each webhook's settings, such as an agent or a channel that is not set up."""
    admission = Admission(state, _caller(state), state.clock())
    for name, webhook in state.settings.webhooks.items():
        try:
            reason_to_ignore(name, webhook, {}, {})
            with _blaming_settings(name):
                render(webhook.user_message_template, {})
                template = Template(webhook.user_message_template, *_ROOTS)
                message, spans = template.fill(["x"] * len(template.names))
                new = _task(name, webhook, message)
                for error in _drop_unkept_limits(state, new):
                    yield f"The webhook {name} cannot make tasks with {error.param}, so it leaves that out. {error}"
                _values(new, {}, {})
                admission.draft(new, outside=spans)
        except TickworkError as problem:
            yield str(problem)


def _drop_unkept_limits(state: State, new: NewTask) -> list[BadInput]:
    """Remove each spending limit that cannot be enforced on a program or a free model, and return the errors.

    Other callers are refused such a limit, but a refused delivery may never be sent again. A coding agent's limits are
    never dropped, since it would then spend without any.
    """
    causes: list[BadInput] = []
    while (new.max_cost_usd or new.max_tokens) and not state.settings.kind_of(new.agent or DEFAULT_AGENT).coding:
        try:
            Admission(state, _caller(state), state.clock()).draft(new)
            break
        except BadInput as error:
            if error.param not in _LIMITS:
                raise
            setattr(new, _LIMITS[error.param], None)
            causes.append(error)
    return causes


@contextmanager
def _blaming_settings(name: str) -> Iterator[None]:
    """Turn a BadInput into a server error, so that the sender retries and succeeds once the settings are fixed."""
    try:
        yield
    except BadInput as error:
        raise TickworkError(f"The webhook {name} cannot make tasks. {error}") from None


def _caller(state: State) -> Caller:
    """The owner wrote the webhook's settings, so `api.allow` does not limit its tasks."""
    return Caller(origin="http", trigger="webhook", owner=True, grants=("read",), workdir=state.settings.api.workdir)


def _task(name: str, webhook: Webhook, message: str) -> NewTask:
    sessions = {"ephemeral": new_id("s"), "persistent": _within_a_name(f"webhook-{name}"), "named": webhook.session_id}
    options = {field: value for field, value in structs.asdict(webhook).items() if field in Options.__struct_fields__}
    return NewTask(user_message=message, session_id=sessions[webhook.session_mode], agent=webhook.agent, **options)


def _within_a_name(text: str) -> str:
    return text if len(text) <= limits.NAME_CHARS else sha256(text.encode()).hexdigest()
