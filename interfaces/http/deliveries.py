"""The route that webhooks are delivered to."""

import time
from urllib.parse import parse_qs

from aiohttp import web

from ...common import limits
from ...common.errors import BadInput, TickworkError
from ...common.records import Record
from ...scheduler import webhooks
from ...scheduler.validation import documents
from ...scheduler.webhooks import DeliveryRate
from .answers import Refusal
from .gate import require_key
from .operation import Call, Operation

RATE = web.AppKey("rate", DeliveryRate)
FORM = "application/x-www-form-urlencoded"


class Accepted(Record, omit_defaults=True):
    """`ignored` says why the delivery made no task."""

    task_id: str | None
    session_id: str | None
    ignored: str | None = None


async def deliver(call: Call) -> Accepted:
    """Make a task from a delivery. A webhook that has a secret takes a proof of that, and not the API key."""
    context, request, state = call.context, call.request, call.context.server.state
    name = request.match_info["name"]
    webhook = webhooks.find(state, name)
    headers = {header.lower(): value for header, value in request.headers.items()}
    data = await request.read()
    if not webhook.secret:
        # The gate has asked for it too, unless the secret was removed while the body was arriving.
        require_key(context, request)
    elif cause := webhooks.objection(webhook.secret, headers, data, state.clock()):
        raise Refusal(401, "invalid_secret", cause)

    def store() -> Accepted:
        body = _body(data, request.content_type)
        # Before the count, so that events which nobody wants cannot crowd out those that are wanted.
        if reason := webhooks.reason_to_ignore(name, webhook, body, headers):
            context.server.log.write("info", "delivery_ignored", webhook=name, cause=reason)
            return Accepted(None, None, reason)
        if wait_s := request.app[RATE].take(name, webhook.per_minute, time.monotonic()):
            message = f"This webhook takes {webhook.per_minute} deliveries a minute. Try again in {wait_s} s."
            # GitHub does not try again, so the log may be the only trace.
            context.server.log.write("warning", "delivery_refused", webhook=name, error=message)
            raise Refusal(429, "rate_limited", message, {"Retry-After": str(wait_s)})
        task = context.scheduler.view(webhooks.deliver(state, name, webhook, body, headers))
        return Accepted(task.id, task.session_id)

    try:
        return await context.call(store)
    except TickworkError as error:
        # Few senders show the answer to anyone.
        context.server.log.write("warning", "delivery_refused", webhook=name, error=str(error))
        raise


def _body(data: bytes, content_type: str) -> object:
    if not data.strip():
        return {}
    # `curl -d` calls JSON a form.
    if content_type != FORM or data.lstrip().startswith((b"{", b"[")):
        return documents.parse_json(data, "The body")
    try:
        form = parse_qs(data.decode(errors="replace"), keep_blank_values=True, max_num_fields=limits.FORM_FIELDS)
    except ValueError:
        raise BadInput(f"The form has more than {limits.FORM_FIELDS:,} fields. Send JSON.") from None
    if list(form) == ["payload"] and form["payload"][0].lstrip().startswith(("{", "[")):
        return documents.parse_json(form["payload"][0], "The form's payload")
    return {field: values if values[1:] else values[0] for field, values in form.items()}


DELIVER = Operation(
    "POST",
    "/api/webhooks/{name}",
    deliver,
    Accepted,
    status=202,
    query=None,
    headers=webhooks.DELIVERY_HEADERS,
    errors=(404, 429),
)
