"""The task form as a request to the scheduler."""

from typing import Any

from ...common.errors import BadInput
from ...common.records import Schedule, Task
from ...scheduler import Scheduler
from ...scheduler.requests.creation import key_of
from ...scheduler.schedules import schedules
from .fields import CHAIN, LABELS, TIME, Fields, of_task, value

_PLAIN = [name for name in LABELS if name not in (*TIME, *CHAIN)]


def save(scheduler: Scheduler, fields: Fields) -> Task:
    """An edit has only what differs from the form as it was shown, so that one made elsewhere is not undone."""
    if "id" not in fields:
        given = {name: value(fields, name) for name in _PLAIN} | _start(scheduler, fields)
        # A form that is sent twice has the same key, and so makes one task.
        return scheduler.create(given | {"key": key_of(dict(fields))})
    changes = {name: value(fields, name) for name in _PLAIN if touched(fields, name)}
    if touched(fields, "starts"):
        changes |= _start(scheduler, fields)
    elif follows(fields):
        changes |= {name: value(fields, name) for name in CHAIN if touched(fields, name)}
    elif touched(fields, *TIME):
        changes["schedule"] = schedule_of(scheduler, fields)
    return scheduler.edit(fields["id"], changes)


def touched(fields: Fields, *names: str) -> bool:
    return any(name in fields and fields[name] != fields.get(f"was.{name}") for name in names)


def follows(fields: Fields) -> bool:
    return fields.get("starts") == "after"


def _start(scheduler: Scheduler, fields: Fields) -> dict[str, Any]:
    """Only the fields of the chosen way to start count. The others keep what was typed into them."""
    if not follows(fields):
        return {name: value({}, name) for name in CHAIN} | {"schedule": schedule_of(scheduler, fields)}
    if not fields.get("after"):
        raise BadInput("Choose the task that this one follows.", "after")
    return {name: value(fields, name) for name in CHAIN} | {"schedule": None, "exceptHolidays": None}


def schedule_of(scheduler: Scheduler, fields: Fields) -> Schedule | None:
    when, tz = time_and_zone(scheduler, fields)
    return schedules.from_words(when=when, tz=tz, now=scheduler.state.clock(), past="never") if when else None


def time_and_zone(scheduler: Scheduler, fields: Fields) -> tuple[str | None, str | None]:
    """In an edit, the one that was left alone is as the task has it now."""
    stored = of_task(scheduler.get(fields["id"])) if "id" in fields else {}
    when, tz = ((fields if touched(fields, name) else stored).get(name, "").strip() or None for name in TIME)
    return when, tz
