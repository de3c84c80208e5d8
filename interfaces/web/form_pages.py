"""The task form, and the preview of its slots."""

import os
from typing import Any

from ...common.errors import BadInput, Conflict, TickworkError
from ...common.records import ASK_RUN, DEFAULT_GRANTS, Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import listing, overview
from ...scheduler.diagnostics.overview import slots_if_saved
from ...scheduler.requests import rights
from ...scheduler.schedules import holidays, schedules
from . import forms, wording
from .fields import TIME, Fields, at_fault, in_form_words, of_task
from .view import View

_SLOTS = 5
_PARENTS = 100


def blank_form(scheduler: Scheduler, given: Fields) -> View:
    """For a new task, or to edit the one that is `given`."""
    if "id" not in given:
        return form(scheduler, {"starts": "time", "agent": "default", "nonce": os.urandom(8).hex()})
    task = scheduler.get(given["id"])
    if task.status in ("completed", "cancelled"):
        raise Conflict(f"The task is {task.status}, and cannot be edited.")
    fields = of_task(task)
    return form(scheduler, {"id": task.id} | fields | {f"was.{name}": text for name, text in fields.items()})


def form(scheduler: Scheduler, fields: Fields, error: TickworkError | None = None) -> View:
    settings, caller = scheduler.state.settings, scheduler.caller
    grants = [grant for grant in rights.grants_open_to(caller, settings) if grant not in DEFAULT_GRANTS]
    live = listing.browse(scheduler.state, status=("pending", "running", "paused"), limit=_PARENTS).items
    context = {
        "fields": fields,
        "error": error and in_form_words(str(error)),
        "faulty": error and at_fault(error.param),
        "open_fields": overview.open_fields(scheduler, fields["id"]) if "id" in fields else None,
        "agents": {name: name for name in rights.agents_open_to(caller, settings)},
        "channels": [*(["telegram"] if settings.telegram.owner_user_id else []), *settings.channels],
        "asks": {ASK_RUN: "Before each run"} | {grant: f"Before each use of {grant}" for grant in grants},
        "parents": {t.id: wording.title(t) for t in live if isinstance(t, Task) and t.id != fields.get("id")},
        "defaults": settings.tasks,
    }
    return View("form", context | _slots(scheduler, fields), refresh_ms=None)


def preview(scheduler: Scheduler, fields: Fields) -> View:
    return View("preview", _slots(scheduler, {**fields, "id": fields["task"]} if "task" in fields else fields))


def _slots(scheduler: Scheduler, fields: Fields) -> dict[str, Any]:
    state = scheduler.state
    task = scheduler.get(fields["id"]) if "id" in fields else None
    moved = forms.touched(fields, *TIME, "starts")
    shown = {"problem": None, "follows": forms.follows(fields), "status": task and task.status, "moved": moved}
    if forms.follows(fields):
        return shown
    try:
        if task and not moved:
            schedule = task.schedule
        elif schedule := forms.schedule_of(scheduler, fields):
            schedule = schedules.check(schedule, state.clock(), state.settings.tasks.min_interval_ms)
        slots = slots_if_saved(scheduler, schedule, task.id if task else None, _SLOTS) if schedule else []
        place = (typed := fields.get("exceptHolidays", "").strip()) and holidays.resolve(typed)
    except BadInput as error:
        return shown | {"problem": in_form_words(str(error))}
    tz = getattr(schedule, "tz", forms.time_and_zone(scheduler, fields)[1])
    skipped = {slot: holidays.name_of(place, schedule, slot) for slot in slots} if place and schedule else {}
    return shown | {"schedule": schedule, "slots": slots, "skipped": skipped, "tz": tz}
