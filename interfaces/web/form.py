"""The task form: its fields, the request that it becomes, and the preview of its slots."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from ...common.errors import BadInput, Conflict, TickworkError
from ...common.records import ASK_RUN, DEFAULT_GRANTS, At, Cron, Every, Schedule, Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import dashboard, listing
from ...scheduler.diagnostics.dashboard import slots_if_saved
from ...scheduler.schedules import holidays, schedules, times
from ...scheduler.service import key_of
from ...scheduler.validation.spelling import quote
from . import rendering
from .rendering import Fields, View

LABELS = {
    "userMessage": "Message",
    "name": "Name",
    "agent": "Agent",
    "when": "When",
    "tz": "Time zone",
    "exceptHolidays": "Skip holidays of",
    "after": "Follows",
    "on": "If that task",
    "each": "Run",
    "by": "Needed by",
    "fallback": "Fallback",
    "notify": "Report to",
    "notifyOn": "Report",
    "ask": "Ask me",
    "maxAttempts": "Attempts",
    "maxSteps": "Steps",
    "rounds": "Rounds",
    "timeoutMs": "Time limit",
    "maxCostUsd": "Cost limit",
    "sessionId": "Session",
}
_TIME = ("when", "tz")
_CHAIN = ("after", "on", "each")

_FIELD_OF = {"schedule": "when", "at": "when", "cron": "when", "every": "when", "everyMs": "when", "in": "when"}
_FLAG_OR_JSON_NAME = re.compile(r"""('[^']*'|"[^"]*"|`[^`]*`)|--([a-z-]+)|\b([a-z]+(?:[A-Z][a-z]+)+)\b""")
_ADVICE_FOR_A_TERMINAL = re.compile(r", or [a-z ]+ --[a-z-]+(?=\.)")
_FLAGS = {"timeout": "timeoutMs", "message": "userMessage", "session": "sessionId", **_FIELD_OF}
_PLAIN = [name for name in LABELS if name not in (*_TIME, *_CHAIN)]
_SLOTS = 5
_PARENTS = 100


def _whole_number(text: str, name: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise BadInput(f"{quote(text)} is not a whole number. Write one like 3.", name)
    return int(text)


def _dollars(text: str, name: str) -> float:
    if not (amount := re.fullmatch(r"\$? ?([0-9]{1,18}\.?[0-9]*|\.[0-9]+)", text)):
        raise BadInput(f"{quote(text)} is not an amount of dollars. Write one like 2 or 0.25.", name)
    return float(amount[1])


def _time_limit(text: str, name: str) -> int:
    if not (ms := times.parse_duration(text, name)):
        raise BadInput("It must be longer than zero.", name)
    return ms


def _list_of(text: str, _name: str) -> list[str]:
    """Split a list, which the form offers as a single tab-separated choice."""
    return text.split("\t")


_READERS: dict[str, Callable[[str, str], object]] = {
    "maxAttempts": _whole_number,
    "maxSteps": _whole_number,
    "rounds": _whole_number,
    "maxCostUsd": _dollars,
    "timeoutMs": _time_limit,
    "after": _list_of,
    "ask": _list_of,
    "each": lambda _text, _name: True,
}


def _value(fields: Fields, name: str) -> object:
    """The field's parsed value, or None if it is empty."""
    text = fields.get(name, "")
    if name == "userMessage":
        return typed(text)
    if not (text := text.strip()):
        return False if name == "each" else None
    return _READERS[name](text, name) if name in _READERS else text


def typed(text: str) -> str:
    """Normalize a text area's line breaks, which a browser sends as CRLF."""
    return text.replace("\r\n", "\n")


def _fields_of(task: Task) -> dict[str, str]:
    stored = msgspec.to_builtins(task) | {
        "timeoutMs": task.timeout_ms and times.format_duration(task.timeout_ms, exact=True),
        "maxCostUsd": task.max_cost_usd and f"{task.max_cost_usd:.12f}".rstrip("0").rstrip("."),
        "after": "\t".join(task.after or ()),
        "ask": "\t".join(task.ask or ()),
        "each": task.each and "yes",
    }
    match task.schedule:
        case At(at):
            stored["when"] = times.format_plain(at)
        case Every(every_ms):
            stored["when"] = f"every {times.format_duration(every_ms, exact=True)}"
        case Cron(expression, tz):
            stored |= {"when": expression, "tz": tz}
    return {name: str(stored.get(name) or "") for name in LABELS} | {"starts": "after" if task.after else "time"}


def _at_fault(param: str | None) -> str | None:
    """The form field that an error's `param` refers to."""
    name = re.split(r"[.\[]", param or "")[0]
    return name if name in LABELS else _FIELD_OF.get(name)


def in_form_words(message: str) -> str:
    """Replace the flags and JSON names in an error with the form's labels. Quoted text is left as it is."""

    def label(found: re.Match[str]) -> str:
        _, flag, json_name = found.groups("")
        name = _FLAGS.get(flag) or json_name or re.sub("-(.)", lambda letter: letter[1].upper(), flag)
        return f"“{LABELS[name]}”" if name in LABELS else found[0]

    return _ADVICE_FOR_A_TERMINAL.sub("", _FLAG_OR_JSON_NAME.sub(label, message))


def save(scheduler: Scheduler, fields: Fields) -> Task:
    """Create or edit the task. An edit sends only the changed fields, so it does not undo an edit made elsewhere."""
    if "id" not in fields:
        given = {name: _value(fields, name) for name in _PLAIN} | _start(scheduler, fields)
        # A form that is sent twice has the same key, and so makes one task.
        return scheduler.create(given | {"key": key_of(dict(fields))})
    changes = {name: _value(fields, name) for name in _PLAIN if _touched(fields, name)}
    if _touched(fields, "starts"):
        changes |= _start(scheduler, fields)
    elif _follows(fields):
        changes |= {name: _value(fields, name) for name in _CHAIN if _touched(fields, name)}
    elif _touched(fields, *_TIME):
        changes["schedule"] = _schedule_of(scheduler, fields)
    if "schedule" in changes and not _follows(fields) and "confirmed" not in fields:
        _ask_before_ending(scheduler.get(fields["id"]), changes["schedule"])
    return scheduler.edit(fields["id"], changes)


class Unconfirmed(Conflict):
    """The form is shown again with this question, and a box to tick."""


def _ask_before_ending(task: Task, schedule: object) -> None:
    if schedule is None and (task.schedule or task.after) and not task.watch:  # A watch has a time by default.
        raise Unconfirmed("With no time, the task runs once, right now, and then ends for good. Is that meant?", "when")
    if task.recurring and isinstance(schedule, At):
        raise Unconfirmed("With this time, the task no longer repeats, and ends after one run. Is that meant?", "when")


def _touched(fields: Fields, *names: str) -> bool:
    return any(name in fields and fields[name] != fields.get(f"was.{name}") for name in names)


def _follows(fields: Fields) -> bool:
    return fields.get("starts") == "after"


def _start(scheduler: Scheduler, fields: Fields) -> dict[str, Any]:
    """The fields that start the task, by the clock or after another task. Those of the other way are cleared."""
    if not _follows(fields):
        return {name: _value({}, name) for name in _CHAIN} | {"schedule": _schedule_of(scheduler, fields)}
    if not fields.get("after"):
        raise BadInput("Choose the task that this one follows.", "after")
    return {name: _value(fields, name) for name in _CHAIN} | {"schedule": None, "exceptHolidays": None}


def _schedule_of(scheduler: Scheduler, fields: Fields) -> Schedule | None:
    when, tz = _time_and_zone(scheduler, fields)
    return schedules.from_words(when=when, tz=tz, now=scheduler.now(), past="never") if when else None


def _time_and_zone(scheduler: Scheduler, fields: Fields) -> tuple[str | None, str | None]:
    """The form's When and Time zone. In an edit, an untouched one takes the task's current value."""
    stored = _fields_of(scheduler.get(fields["id"])) if "id" in fields else {}
    when, tz = ((fields if _touched(fields, name) else stored).get(name, "").strip() or None for name in _TIME)
    return when, tz


def blank_form(scheduler: Scheduler, given: Fields) -> View:
    """The form as first shown: empty, or filled in from the task whose id is `given`."""
    if "id" not in given:
        return form_page(scheduler, {"starts": "time", "agent": "default"})
    task = scheduler.get(given["id"])
    if task.status in ("completed", "cancelled"):
        raise Conflict(f"The task is {task.status}, and cannot be edited.")
    fields = _fields_of(task)
    return form_page(scheduler, {"id": task.id} | fields | {f"was.{name}": text for name, text in fields.items()})


def form_page(scheduler: Scheduler, fields: Fields, error: TickworkError | None = None) -> View:
    settings, permitted = scheduler.settings, scheduler.permitted()
    grants = [grant for grant in permitted["allow"] if grant not in DEFAULT_GRANTS]
    live = listing.browse(scheduler, status=("pending", "running", "paused"), limit=_PARENTS).items
    context = {
        "fields": fields,
        "LABELS": LABELS,
        "error": error and in_form_words(str(error)),
        "faulty": error and _at_fault(error.param),
        "unconfirmed": isinstance(error, Unconfirmed),
        "open_fields": dashboard.open_fields(scheduler, fields["id"]) if "id" in fields else None,
        "agents": {name: name for name in permitted["agent"]},
        "fallbacks": {name: name for name in permitted["agent"] if settings.kind_of(name).can_fall_back},
        "channels": [*(["telegram"] if settings.telegram.owner_user_id else []), *settings.channels],
        "asks": {ASK_RUN: "Before each run"} | {grant: f"Before each use of {grant}" for grant in grants},
        "parents": {t.id: rendering.title(t) for t in live if isinstance(t, Task) and t.id != fields.get("id")},
        "defaults": settings.tasks,
    }
    return View("form", context | _slots(scheduler, fields), refresh_ms=None)


def preview(scheduler: Scheduler, fields: Fields) -> View:
    return View("preview", _slots(scheduler, {**fields, "id": fields["task"]} if "task" in fields else fields))


def _slots(scheduler: Scheduler, fields: Fields) -> dict[str, Any]:
    task = scheduler.get(fields["id"]) if "id" in fields else None
    moved = _touched(fields, *_TIME, "starts")
    shown = {"problem": None, "follows": _follows(fields), "status": task and task.status, "moved": moved}
    if _follows(fields):
        return shown
    try:
        if task and not moved:
            schedule = task.schedule
        elif schedule := _schedule_of(scheduler, fields):
            schedule = schedules.check(schedule, scheduler.now(), scheduler.settings.tasks.min_interval_ms)
        slots = slots_if_saved(scheduler, schedule, task.id if task else None, _SLOTS) if schedule else []
        place = (given := fields.get("exceptHolidays", "").strip()) and holidays.resolve(given)
    except BadInput as error:
        return shown | {"problem": in_form_words(str(error))}
    tz = getattr(schedule, "tz", _time_and_zone(scheduler, fields)[1])
    skipped = {slot: holidays.name_of(place, schedule, slot) for slot in slots} if place and schedule else {}
    return shown | {"schedule": schedule, "slots": slots, "skipped": skipped, "tz": tz}
