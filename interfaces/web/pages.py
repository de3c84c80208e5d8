"""The pages that are about many tasks."""

from typing import Any

from ...common.errors import BadInput
from ...common.records import Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import inbox, listing, overview, usage
from ...scheduler.diagnostics.overview import next_day
from ...scheduler.requests import lookup
from ...scheduler.validation.spelling import quote
from ...store import views
from .fields import Fields
from .view import REFRESH_MS, View

_ENTRIES = 25
_TASKS = 50
_ASIDE = 5


def front_page(scheduler: Scheduler, given: Fields) -> View:
    state, page = scheduler.state, given.get("page", "1")
    if not (page.isdecimal() and len(page) < 9 and int(page)):
        raise BadInput(f"{quote(page)} is not the number of a page.")
    unseen = inbox.read(scheduler, limit=_ENTRIES, offset=(int(page) - 1) * _ENTRIES)
    task_ids = {entry.task_id for entry in unseen.entries}
    about = {each: lookup.view(state, scheduler.find(each), with_result=False) for each in task_ids}
    context = {
        "inbox": unseen,
        "page": int(page),
        "about": about,
        "may_reply": {task_id for task_id in about if overview.may_reply(scheduler, task_id)},
        "counts": views.counts(state.store),
        "running": scheduler.stream_tasks(status=["running"], limit=_ASIDE, with_result=False).whole().items,
        "next_up": overview.next_up(state, _ASIDE),
    }
    return View("inbox", context | _spending(scheduler))


def tasks(scheduler: Scheduler, given: Fields) -> View:
    context = _listed(scheduler, given) | {"counts": views.counts(scheduler.state.store)}
    return View("tasks", context, None if given.get("thorough") else REFRESH_MS)


def group(scheduler: Scheduler, given: Fields) -> View:
    found = scheduler.group(given.get("group", ""))
    # Its cost is added up afresh each time, so a large group is refreshed more rarely.
    refresh_ms = None if given.get("thorough") else REFRESH_MS + sum(found.counts.values()) // 20
    return View("group", _listed(scheduler, given) | {"group": found, "counts": found.counts}, refresh_ms)


def _listed(scheduler: Scheduler, given: Fields) -> dict[str, Any]:
    asked = {name: given.get(name, "") for name in ("group", "search", "sort", "status", "thorough")}
    found = listing.browse(
        scheduler.state,
        text=asked["search"],
        sort=asked["sort"] or "newest",
        status=asked["status"].split(",") if asked["status"] else (),
        group=asked["group"] or None,
        limit=_TASKS,
        cursor=given.get("cursor"),
        thorough=bool(asked["thorough"]),
    )
    rows = [overview.summarize(scheduler, item) if isinstance(item, Task) else item for item in found.items]
    return {"asked": asked, "listing": found, "rows": rows}


def timeline(scheduler: Scheduler, _given: Fields) -> View:
    return View("timeline", {"timeline": next_day(scheduler.state, _TASKS)})


def spend(scheduler: Scheduler, _given: Fields) -> View:
    return View("spend", _spending(scheduler) | {"agents": overview.spend_by_agent(scheduler.state)})


def _spending(scheduler: Scheduler) -> dict[str, Any]:
    state = scheduler.state
    days = usage.spend_by_day(state, overview.SPEND_DAYS)
    return {"days": days, "budget": state.settings.budget.daily_usd, "waste": usage.waste(state)}
