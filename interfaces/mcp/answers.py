"""What `tickwork mcp` answers. A client refuses a long answer, so each has a bound that no stored text can pass."""

from typing import Any

import msgspec

from ...common.records import ENDED, Run, Task
from ...common.text import CUT_MARK
from ...scheduler import Scheduler
from ...scheduler.lifecycle import waits
from ...scheduler.requests.creation import next_local
from ...scheduler.schedules import schedules
from ...scheduler.schedules.times import format_local
from ...store.database import as_json

Answer = dict[str, Any]

_LISTED_BYTES = 200
_FIELD_BYTES = 2_000
_PART_BYTES = 16_000
_LISTED_FIELDS = ("taskId", "id", "name", "status", "agent", "schedule", "nextLocal", "waitingFor", "group")
_NO_CHANNEL = (
    "This task has no channel, so its result is only stored and nobody is told. To get it sent, the user can run "
    "`tickwork telegram pair` and set mcp.notify to telegram in config.json."
)


def whole_task(scheduler: Scheduler, task: Task, notice: str | None = None) -> Answer:
    """The message is whole unless it is very long, since a client that edits it must first read it."""
    in_words = schedules.describe(task.schedule, task.except_holidays) if task.schedule else None
    fields = _fields(task) | {"scheduleInWords": in_words}
    room = {"userMessage": _PART_BYTES + 2_000, "result": _PART_BYTES // 2}
    short = {name: _short(value, room.get(name, _FIELD_BYTES)) for name, value in fields.items()}
    cut = [name for name in fields if short[name] is not fields[name]]
    notices = [notice, f"Too long, and cut here: {', '.join(cut)}." if cut else None]
    if "result" in cut:
        notices.append("getRun gives the whole reply.")
    if task.status not in ENDED:
        notices += [waits.nobody_fires(scheduler.state), None if task.notify else _NO_CHANNEL]
    return short | warning(*notices)


def listed_task(task: Task) -> Answer:
    fields = _fields(task)
    return _listed({name: fields[name] for name in (*_LISTED_FIELDS, "userMessage", "result", "lastError")})


def listed_run(run: Run) -> Answer:
    fields = _run_fields(run)
    kept = ("runId", "outcome", "startedLocal", "attempt", "costUsd", "branch", "reply", "error", "warnings")
    return _listed({name: fields[name] for name in kept} | ({"count": run.count} if run.count > 1 else {}))


def whole_run(run: Run, offset: int) -> Answer:
    reply = run.reply or ""
    part = _start_of(reply[offset:], _PART_BYTES)
    end = offset + len(part)
    fields = {name: _short(value, _FIELD_BYTES) for name, value in _run_fields(run).items()}
    return fields | {"reply": run.reply and part, "nextOffset": end if end < len(reply) else None}


def warning(*notices: str | None) -> Answer:
    return {"warning": " ".join(filter(None, notices))} if any(notices) else {}


def _fields(task: Task) -> Answer:
    goes_to = f"the channel {task.notify}" if task.notify else "the task's record only"
    fields = {"taskId": task.id, "nextLocal": next_local(task), "resultGoesTo": goes_to, **msgspec.to_builtins(task)}
    # The values may be keys, and an answer goes on to the client's provider.
    return fields | {"env": task.env and dict.fromkeys(task.env, "[hidden]")}


def _run_fields(run: Run) -> Answer:
    return {"runId": run.id, "startedLocal": format_local(run.started_at), **msgspec.to_builtins(run)}


def _listed(fields: Answer) -> Answer:
    return {name: _short(value, _LISTED_BYTES) for name, value in fields.items() if value not in (None, [])}


def _short(value: object, size: int) -> object:
    """The value itself if its JSON fits. Otherwise the start of its text."""
    text = value if isinstance(value, str) else as_json(value)
    start = _start_of(text, size)
    return value if len(start) == len(text) else start + CUT_MARK


def _start_of(text: str, size: int) -> str:
    """As much as takes `size` bytes in JSON, where one character may take six."""
    text = text[:size]
    while (excess := len(msgspec.json.encode(text)) - 2 - size) > 0:
        text = text[: -max(excess // 6, 1)]
    return text
