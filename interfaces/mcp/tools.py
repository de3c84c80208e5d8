"""The tools of `tickwork mcp`: their arguments, their translation onto the service, and their answers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ...common import limits
from ...common.arguments import Arguments, about
from ...common.errors import BadInput, NotFound, Waiting
from ...common.records import ENDED, STATUSES, At, Every, Run, Schedule, Task
from ...common.text import CUT_MARK
from ...scheduler import Scheduler
from ...scheduler.diagnostics import listing
from ...scheduler.schedules import schedules, times
from ...scheduler.schedules.times import format_local
from ...scheduler.service import key_of, next_local
from ...scheduler.validation.spelling import quote

Answer = dict[str, Any]

_PAGE = 20
_STATUSES: dict[str | None, list[str]] = {
    None: [status for status in STATUSES if status != "cancelled"],
    "active": ["pending", "running"],
    "paused": ["paused"],
    "completed": ["completed"],
    "failed": ["failed", "blocked"],
}

Label = Annotated[str, about("A short label.", max_length=limits.NAME_CHARS)]
Prompt = Annotated[
    str,
    about(
        "What to do at each run, without the timing. Its reader has not seen this conversation.",
        max_length=limits.MESSAGE_CHARS,
    ),
]
TaskRef = Annotated[str, about("The task's id, or its name.", max_length=limits.NAME_CHARS)]
Cursor = Annotated[str | None, about("The nextCursor of the answer before.")]
_TIMING = ("when", "scheduleType", "scheduleValue", "tz")
_LISTED_BYTES = 200
_FIELD_BYTES = 2_000
_PART_BYTES = 16_000
_LISTED_FIELDS = ("taskId", "id", "name", "status", "agent", "schedule", "nextLocal", "waitingFor", "group")
_NO_CHANNEL = (
    "This task has no channel, so its result is only stored and nobody is told. To get it sent, the user can run "
    "`tickwork telegram pair` and set mcp.notify to telegram in config.json."
)


class Definition(Arguments, kw_only=True):
    """The arguments of both `scheduleTask` and `editTask`. Each after `tz` is the task option of the same name."""

    when: Annotated[
        str | None,
        about("When to run, in plain words: weekdays at 9, every 2 hours, tomorrow 14:00, in 20 minutes."),
    ] = None
    schedule_type: Annotated[
        Literal["cron", "interval", "once"] | None, about("With scheduleValue, in place of when.")
    ] = None
    schedule_value: Annotated[
        str | int | None,
        about("cron: an expression (0 9 * * 1-5). interval: 1h, or milliseconds. once: an ISO 8601 time, or 20m."),
    ] = None
    tz: Annotated[str | None, about("IANA time zone. Default: the user's.")] = None
    after: Annotated[
        list[str] | str | None, about("In place of a time: the ids or names of tasks to follow. It gets their replies.")
    ] = None
    on: Annotated[
        Literal["success", "failure", "any"] | None, about("The outcome of those that it follows. Default: success.")
    ] = None
    each: Annotated[
        bool | None, about("Run once for each line or JSON item of the one task before. {{item}} inserts it.")
    ] = None
    once_per: Annotated[str | None, about("With each: do each key only once, such as {{item.id}}.")] = None
    context: Annotated[dict[str, Any] | None, about("Data that is shown to the agent at each run.")] = None
    agent: Annotated[str | None, about("remind sends the prompt itself, with no model. Default: a model.")] = None
    fallback: Annotated[str | None, about("The agent that takes over while that one is unavailable.")] = None
    by: Annotated[str | None, about("When the result is needed (08:00, 6h), if it can wait for half price.")] = None
    allow: Annotated[list[str] | None, about("The grants that it needs, such as read, fetch or write.")] = None
    ask: Annotated[
        list[str] | None, about("Grants whose every use the user must approve, or run to approve each run.")
    ] = None
    worktree: Annotated[bool | None, about("Work on a new git branch, in a checkout of its own.")] = None
    notify: Annotated[str | None, about("The channel that gets each result. Default: the user's setting.")] = None
    notify_on: Annotated[Literal["always", "output", "failure"] | None, about("Default: always.")] = None
    max_cost_usd: Annotated[float | None, about("The most that one run may cost.")] = None
    max_tokens: Annotated[int | None, about("The most tokens that one run may use.")] = None
    max_steps: Annotated[int | None, about("The most model calls in one run.")] = None
    rounds: Annotated[int | None, about("How many tries the agent has to pass the task's check or schema.")] = None
    max_attempts: Annotated[int | None, about("How often a run is tried.")] = None
    timeout_ms: Annotated[int | None, about("The time that one attempt may take.")] = None


class ScheduleTask(Definition, kw_only=True):
    name: Label
    prompt: Prompt


class EditTask(Definition, kw_only=True):
    task_id: TaskRef
    name: Label | None = None
    prompt: Prompt | None = None
    reset: Annotated[list[str] | None, about("Arguments to put back to their defaults, such as maxCostUsd.")] = None


class ListTasks(Arguments):
    status: Literal["active", "paused", "completed", "failed"] | None = None
    search: Annotated[str, about("Text to find in a name or a prompt.", max_length=limits.NAME_CHARS)] | None = None
    group: Annotated[str | None, about("List the tasks of this group.")] = None
    cursor: Cursor = None


class NamesTask(Arguments):
    task_id: TaskRef


class ListRuns(NamesTask):
    cursor: Cursor = None


class GetRun(NamesTask):
    run_id: Annotated[str | None, about("Default: the latest run that has a reply.")] = None
    offset: Annotated[int, about("The nextOffset of the answer before.", ge=0)] = 0


_OPTIONS = [name for name in Definition.__struct_encode_fields__ if name not in _TIMING]


def _schedule_task(scheduler: Scheduler, given: ScheduleTask) -> Answer:
    fields = {"notify": scheduler.settings.mcp.notify} | _task_fields(scheduler, given, given.tz)
    if not (fields.get("schedule") or fields.get("after")):
        raise BadInput("Say when it runs: give when, or scheduleType and scheduleValue, or after.")
    key = key_of(given, fields["notify"], scheduler.caller.workdir)
    return _whole_task(scheduler, *scheduler.create_once(fields | {"key": key}))


def _edit_task(scheduler: Scheduler, given: EditTask) -> Answer:
    task = scheduler.get(scheduler.id_of(given.task_id))
    if unknown := [name for name in given.reset or () if name not in _OPTIONS]:
        raise BadInput(f"{quote(unknown[0])} cannot be reset. These can: {', '.join(_OPTIONS)}.")
    fields = _task_fields(scheduler, given, given.tz or getattr(task.schedule, "tz", None))
    if given.tz and "schedule" not in fields:
        fields["tz"] = given.tz
    # A task runs either at a time or after others.
    if "after" in fields:
        fields.setdefault("schedule", None)
    elif "schedule" in fields and task.after:
        fields = dict.fromkeys(("after", "on", "each")) | fields
    if not (changes := dict.fromkeys(given.reset or ()) | fields):
        raise BadInput("Nothing was given to change.")
    return _whole_task(scheduler, scheduler.edit(task.id, changes))


def _task_fields(scheduler: Scheduler, given: ScheduleTask | EditTask, tz: str | None) -> dict[str, Any]:
    """The given fields, by their JSON names. An empty `allow` means no grants; any other empty list is absent."""
    arguments = msgspec.to_builtins(given)
    after = [given.after] if isinstance(given.after, str) else given.after or []
    fields = {name: arguments.get(name) for name in _OPTIONS} | {
        "name": given.name,
        "userMessage": given.prompt,
        "schedule": msgspec.to_builtins(_schedule(given, tz, scheduler.now())),
        "after": [ref if ref.startswith("group:") else scheduler.id_of(ref) for ref in after] or None,
        "ask": given.ask or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _schedule(given: Definition, tz: str | None, now: int) -> Schedule | None:
    if given.schedule_value is None and (given.when or not given.schedule_type):
        schedule = schedules.from_words(when=given.when, tz=tz, now=now, past="never")
        if given.schedule_type and isinstance(schedule, At) != (given.schedule_type == "once"):
            meaning = schedules.describe(schedule)
            raise BadInput(f"scheduleType is {given.schedule_type}, but when means: {meaning}. Give only when.")
        return schedule
    if given.when or given.schedule_value is None or not given.schedule_type:
        raise BadInput("Give either when, or both scheduleType and scheduleValue.")
    value = str(given.schedule_value).strip()
    if given.schedule_type == "cron":
        return schedules.from_words(cron=value, tz=tz, now=now)
    if given.schedule_type == "once":
        if value[-1:].isalpha():
            with suppress(BadInput):
                return schedules.from_words(delay=value, now=now)
        return schedules.from_words(at=value, tz=tz, now=now, past="never")
    try:
        # Here a bare number means milliseconds, while `parse_duration` would read it as seconds.
        return Every(times.parse_duration(value if value[-1:].isalpha() else f"{value}ms"))
    except BadInput:
        raise BadInput(f"{quote(value)} is not an interval. Pass milliseconds (3600000), up to 10 years.") from None


def _list_tasks(scheduler: Scheduler, given: ListTasks) -> Answer:
    text, status = given.search or "", _STATUSES[given.status]
    page = listing.browse(scheduler, text=text, status=status, group=given.group, limit=_PAGE, cursor=given.cursor)
    # A listing has no results, so read each task again.
    tasks = [_listed_task(scheduler.get(each.id)) for each in page.items if isinstance(each, Task)]
    groups = [{"group": each.name, "counts": each.counts} for each in page.items if not isinstance(each, Task)]
    answer = {"tasks": tasks, "groups": groups, "nextCursor": page.next_cursor}
    return answer | _warning(page.partial, scheduler.why_nothing_fires())


def _list_runs(scheduler: Scheduler, given: ListRuns) -> Answer:
    page = scheduler.stream_runs(scheduler.id_of(given.task_id), limit=_PAGE, cursor=given.cursor)
    return {"runs": list(map(_listed_run, page.items)), "nextCursor": page.next_cursor}


def _get_run(scheduler: Scheduler, given: GetRun) -> Answer:
    task_id = scheduler.id_of(given.task_id)
    for run in scheduler.stream_runs(task_id, limit=2 * limits.RUNS_KEPT).items:
        if run.id == given.run_id or (not given.run_id and run.reply is not None):
            return _whole_run(run, given.offset)
    which = quote(given.run_id) if given.run_id else "with a reply"
    raise NotFound(f"{task_id} has no run {which}. listRuns shows its runs.")


def _run_task(scheduler: Scheduler, given: NamesTask) -> Answer:
    before = scheduler.get(scheduler.id_of(given.task_id))
    notice = f"It was already {before.status}, so it did not run." if before.status in ENDED else None
    try:
        scheduler.run(before.id)
    except Waiting as error:
        notice = str(error)
    return _whole_task(scheduler, scheduler.get(before.id), notice)


def _cancel_task(scheduler: Scheduler, given: NamesTask) -> Answer:
    notes: list[str] = []
    task = scheduler.noting(notes.append).cancel(scheduler.id_of(given.task_id))
    return _whole_task(scheduler, task, " ".join(notes))


def _on_task(verb: Callable[[Scheduler, str], Task]) -> Callable[[Scheduler, NamesTask], Answer]:
    return lambda scheduler, given: _whole_task(scheduler, verb(scheduler, scheduler.id_of(given.task_id)))


class McpTool(NamedTuple):
    arguments: type[Arguments]
    answer: Callable[[Scheduler, Any], Answer]
    description: str
    read_only: bool = False
    waits: bool = False


TOOLS = {
    "scheduleTask": McpTool(
        ScheduleTask,
        _schedule_task,
        "Schedule a reminder or agent work for later, once or repeatedly. It outlasts this conversation. Give when, "
        "or scheduleType and scheduleValue, or after. Tell the user the answer's nextLocal, and any warning.",
    ),
    "editTask": McpTool(EditTask, _edit_task, "Change a task. What is not given stays, and so does its history."),
    "listTasks": McpTool(
        ListTasks,
        _list_tasks,
        f"List tasks, newest first and {_PAGE} at a time, without cancelled ones. A group is one entry of groups.",
        read_only=True,
    ),
    "getTask": McpTool(
        NamesTask,
        _on_task(Scheduler.get),
        "Show a task with its status, next slot, last result and last error.",
        read_only=True,
    ),
    "listRuns": McpTool(
        ListRuns, _list_runs, "List a task's runs, newest first, with outcome and cost.", read_only=True
    ),
    "getRun": McpTool(GetRun, _get_run, "Read one run's whole reply, a part at a time.", read_only=True),
    "cancelTask": McpTool(
        NamesTask, _cancel_task, "Cancel a task and its followers for good. A running turn is stopped."
    ),
    "pauseTask": McpTool(NamesTask, _on_task(Scheduler.pause), "Keep a task from firing until it is resumed."),
    "resumeTask": McpTool(NamesTask, _on_task(Scheduler.resume), "Resume a paused, failed or blocked task."),
    "runTask": McpTool(
        NamesTask,
        _run_task,
        "Run a task now and wait for its result. A recurring task keeps its next slot.",
        waits=True,
    ),
}


def _whole_task(scheduler: Scheduler, task: Task, notice: str | None = None) -> Answer:
    """A task in full, with long fields cut. The message gets the most room, since a client reads it to edit it."""
    in_words = schedules.describe(task.schedule, task.except_holidays) if task.schedule else None
    fields = _fields(task) | {"scheduleInWords": in_words}
    room = {"userMessage": _PART_BYTES + 2_000, "result": _PART_BYTES // 2}
    short = {name: _short(value, room.get(name, _FIELD_BYTES)) for name, value in fields.items()}
    cut = [name for name in fields if short[name] is not fields[name]]
    notices = [notice, f"Too long, and cut here: {', '.join(cut)}." if cut else None]
    if "result" in cut:
        notices.append("getRun gives the whole reply.")
    if task.status not in ENDED:
        notices += [scheduler.why_nothing_fires(), None if task.notify else _NO_CHANNEL]
    return short | _warning(*notices)


def _listed_task(task: Task) -> Answer:
    fields = _fields(task)
    return _listed({name: fields[name] for name in (*_LISTED_FIELDS, "userMessage", "result", "lastError")})


def _listed_run(run: Run) -> Answer:
    fields = _run_fields(run)
    kept = ("runId", "outcome", "startedLocal", "attempt", "costUsd", "branch", "reply", "error", "warnings")
    return _listed({name: fields[name] for name in kept} | ({"count": run.count} if run.count > 1 else {}))


def _whole_run(run: Run, offset: int) -> Answer:
    reply = run.reply or ""
    part = _start_of(reply[offset:], _PART_BYTES)
    end = offset + len(part)
    fields = {name: _short(value, _FIELD_BYTES) for name, value in _run_fields(run).items()}
    return fields | {"reply": run.reply and part, "nextOffset": end if end < len(reply) else None}


def _warning(*notices: str | None) -> Answer:
    return {"warning": " ".join(filter(None, notices))} if any(notices) else {}


def _fields(task: Task) -> Answer:
    goes_to = f"the channel {task.notify}" if task.notify else "the task's record only"
    return {"taskId": task.id, "nextLocal": next_local(task), "resultGoesTo": goes_to, **msgspec.to_builtins(task)}


def _run_fields(run: Run) -> Answer:
    return {"runId": run.id, "startedLocal": format_local(run.started_at), **msgspec.to_builtins(run)}


def _listed(fields: Answer) -> Answer:
    return {name: _short(value, _LISTED_BYTES) for name, value in fields.items() if value not in (None, [])}


def _short(value: object, size: int) -> object:
    """The value itself if its JSON fits in `size` bytes, or else its truncated text."""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    start = _start_of(text, size)
    return value if len(start) == len(text) else start + CUT_MARK


def _start_of(text: str, size: int) -> str:
    """The longest start of `text` that fits in `size` bytes of JSON, where one character may take six."""
    text = text[:size]
    while (excess := len(msgspec.json.encode(text)) - 2 - size) > 0:
        text = text[: -max(excess // 6, 1)]
    return text
