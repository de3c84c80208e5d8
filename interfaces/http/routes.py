"""The routes under /api: tasks, and deliveries to webhooks."""

from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qs

from aiohttp import web
from msgspec import Meta, structs

from ...common import limits
from ...common.errors import BadInput
from ...common.records import STATUSES, Drain, Name, NewTask, Record, Run, Task
from ...common.text import clean
from ...scheduler.daemon import TooFrequent
from ...scheduler.validation import documents
from ...scheduler.webhooks import DELIVERY_HEADERS, objection
from .exchange import ApiCall, HttpError, Operation, answer_page, require_key

_KEY_HEADER = "Idempotency-Key"
Changes = dict[str, Any]
"""A PATCH body. `Scheduler.edit` validates it, by applying it to the stored task's fields."""
FORM = "application/x-www-form-urlencoded"


class TaskRequest(NewTask, kw_only=True):
    """A null field takes its default. `api.allow` bounds `agent` and `allow`, and commands are refused."""

    session_id: Name


class Paging(Record):
    limit: Annotated[int, Meta(ge=1, description=f"More than {limits.PAGE_ITEMS} counts as that many.")] = 50
    cursor: Annotated[str, Meta(description="The nextCursor of the page before.")] = ""


class DrainQuery(Record):
    session: Name | None = None


class TaskQuery(Paging):
    status: Annotated[str, Meta(description=f"Any of {', '.join(STATUSES)}, with commas between.")] = ""
    session: Name | None = None
    group: Name | None = None


# The names of these records are those of the OpenAPI schemas, which generated clients use.
class Tasks(Record):
    tasks: list[Task]
    next_cursor: str | None


class Runs(Record):
    runs: list[Run]
    next_cursor: str | None


class OneTask(Record):
    task: Task


class NotedDrain(Drain):
    """`note` says why a drain did nothing."""

    note: str = ""


async def create_task(call: ApiCall) -> Task:
    """Store a task. A repeated Idempotency-Key gives the first task again."""
    new: TaskRequest = call.body
    if header := call.request.headers.get(_KEY_HEADER):
        key = documents.convert(clean(header), Name, _KEY_HEADER)
        if new.key is not None and str(new.key) != key:
            raise BadInput(f"The body's key differs from the {_KEY_HEADER} header. Give only one.", "key")
        new.key = key
    return await call.context.call(call.context.scheduler.create, new)


async def list_tasks(call: ApiCall) -> web.Response:
    """List tasks, newest first."""
    query: TaskQuery = call.query
    find = partial(
        call.context.scheduler.stream_tasks,
        status=filter(None, query.status.split(",")),
        session=query.session,
        group=query.group,
        limit=min(query.limit, limits.PAGE_ITEMS),
        cursor=query.cursor,
    )
    return await answer_page(call.context, find, Tasks)


async def get_task(call: ApiCall) -> Task:
    """Show a task."""
    return await call.context.call(call.context.scheduler.get, call.id)


async def edit_task(call: ApiCall) -> Task:
    """Change the fields that are given. Null puts one back to its default."""
    return await call.context.call(call.context.scheduler.edit, call.id, call.body)


async def cancel_task(call: ApiCall) -> Task:
    """Cancel a task, and stop its turn. One that has ended stays as it is."""
    return await call.context.call(call.context.scheduler.cancel, call.id)


async def pause_task(call: ApiCall) -> OneTask:
    """Pause a task. A running turn finishes."""
    return OneTask(await call.context.call(call.context.scheduler.pause, call.id))


async def resume_task(call: ApiCall) -> OneTask:
    """Revive a paused, failed or blocked task."""
    return OneTask(await call.context.call(call.context.scheduler.resume, call.id))


async def run_task(call: ApiCall) -> OneTask:
    """Run a task now, and wait for its outcome."""
    context, scheduler = call.context, call.context.scheduler
    seq = await context.call(scheduler.find, call.id)
    await context.wait(scheduler.ask_to_run(seq))
    return OneTask(await context.call(scheduler.view, seq))


async def list_runs(call: ApiCall) -> web.Response:
    """List a task's runs, newest first."""
    limit = min(call.query.limit, limits.PAGE_ITEMS)
    find = partial(call.context.scheduler.stream_runs, call.id, limit=limit, cursor=call.query.cursor)
    return await answer_page(call.context, find, Runs)


async def drain_tasks(call: ApiCall) -> Drain:
    """Run all that is due, retries included, and wait for it."""
    context = call.context
    notes: list[str] = []
    scheduler = context.scheduler.noting(notes.append)
    counts = await context.wait(await context.call(scheduler.ask_to_drain, session=call.query.session))
    # While tasks are enabled, the only note is advice about a flag of the command line.
    return counts if scheduler.settings.tasks.enabled else NotedDrain(**structs.asdict(counts), note=" ".join(notes))


TASK_OPERATIONS = (
    Operation("POST", "/api/tasks", create_task, Task, status=201, body=TaskRequest, headers=(_KEY_HEADER,)),
    Operation("GET", "/api/tasks", list_tasks, Tasks, query=TaskQuery),
    Operation("POST", "/api/tasks/drain", drain_tasks, NotedDrain, query=DrainQuery, errors=(409,)),
    Operation("GET", "/api/tasks/{id}", get_task, Task, errors=(404,)),
    Operation("PATCH", "/api/tasks/{id}", edit_task, Task, body=Changes, errors=(404, 409)),
    Operation("DELETE", "/api/tasks/{id}", cancel_task, Task, errors=(404,)),
    Operation("POST", "/api/tasks/{id}/run", run_task, OneTask, errors=(404, 409)),
    Operation("POST", "/api/tasks/{id}/pause", pause_task, OneTask, errors=(404, 409)),
    Operation("POST", "/api/tasks/{id}/resume", resume_task, OneTask, errors=(404, 409)),
    Operation("GET", "/api/tasks/{id}/runs", list_runs, Runs, query=Paging, errors=(404,)),
)


class Accepted(Record, omit_defaults=True):
    """`ignored` says why the delivery made no task."""

    task_id: str | None
    session_id: str | None
    ignored: str | None = None


async def deliver(call: ApiCall) -> Accepted:
    """Make a task from a delivery. A webhook that has a secret takes a proof of that, and not the API key."""
    context, request, name = call.context, call.request, call.request.match_info["name"]
    webhook = context.daemon.webhook(name)
    headers = {header.lower(): value for header, value in request.headers.items()}
    data = await request.read()
    if not webhook.secret:
        # The middleware has checked the key, unless the secret was removed while the body was arriving.
        require_key(context, request)
    elif cause := objection(webhook.secret, headers, data, context.scheduler.now()):
        raise HttpError(401, "invalid_secret", cause)
    try:
        parse = partial(_body, data, request.content_type)
        made = await context.call(context.daemon.deliver, name, webhook, headers, parse)
    except TooFrequent as error:
        raise HttpError(429, "rate_limited", str(error), {"Retry-After": str(error.wait_s)}) from None
    return Accepted(None, None, made) if isinstance(made, str) else Accepted(made.id, made.session_id)


def _body(data: bytes, content_type: str) -> object:
    if not data.strip():
        return {}
    # `curl -d` labels a JSON body as a form.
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
    "POST", "/api/webhooks/{name}", deliver, Accepted, 202, query=None, headers=DELIVERY_HEADERS, errors=(404, 429)
)
