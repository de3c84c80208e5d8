"""What each button does. Each function gives the page that comes next."""

from collections.abc import Callable
from functools import partial
from urllib.parse import urlencode

from ...common.errors import BadInput
from ...scheduler import Scheduler
from ...scheduler.diagnostics import inbox
from ...scheduler.requests import replies
from ...scheduler.requests.creation import key_of
from .fields import Fields, typed

Button = Callable[[Scheduler, Fields], str]


def _on_task(action: Callable[[Scheduler, str], object], scheduler: Scheduler, given: Fields) -> str:
    action(scheduler, given["id"])
    return f"/tasks/{given['id']}"


def _on_group(action: Callable[[Scheduler, str], object], scheduler: Scheduler, given: Fields) -> str:
    action(scheduler, name := given.get("group", ""))
    return f"/group?{urlencode({'group': name})}"


def _reply(scheduler: Scheduler, given: Fields) -> str:
    if not (text := typed(given.get("userMessage", ""))).strip():
        raise BadInput("The reply is empty. Write what the agent should do next.")
    return f"/tasks/{scheduler.reply(given['id'], text, key=key_of(dict(given))).id}"


def _approve(scheduler: Scheduler, given: Fields) -> str:
    scheduler.approve(given["approval"])
    return _after_decision(scheduler, given)


def _deny(scheduler: Scheduler, given: Fields) -> str:
    scheduler.deny(given["approval"], given.get("reason", "").strip() or None)
    return _after_decision(scheduler, given)


def _after_decision(scheduler: Scheduler, given: Fields) -> str:
    """Not the inbox, where the next approval's button would be under the second click of a double one."""
    return f"/tasks/{scheduler.approval(given['approval']).task_id}"


def _run_now(scheduler: Scheduler, ref: str) -> None:
    task = scheduler.get(ref)
    if task.status in ("failed", "blocked"):
        scheduler.resume(ref)
    scheduler.start(ref)


def _run_copy(scheduler: Scheduler, given: Fields) -> str:
    copy = scheduler.view(replies.copy(scheduler.state, scheduler.caller, scheduler.find(given["id"])))
    return f"/tasks/{scheduler.start(copy.id).id}"


def press(button: Button, scheduler: Scheduler, given: Fields) -> str:
    """Whoever acts on an entry of the inbox has seen it."""
    place = button(scheduler, given)
    if "mark" in given:
        inbox.mark_seen(scheduler.state, given["mark"])
    return place


BUTTONS: dict[str, Button] = {
    "/seen": lambda _scheduler, _given: "/",
    "/approvals/{approval}/approve": _approve,
    "/approvals/{approval}/deny": _deny,
    "/tasks/{id}/reply": _reply,
    "/tasks/{id}/run": partial(_on_task, _run_now),
    "/tasks/{id}/again": _run_copy,
    "/tasks/{id}/pause": partial(_on_task, Scheduler.pause),
    "/tasks/{id}/resume": partial(_on_task, Scheduler.resume),
    "/tasks/{id}/cancel": partial(_on_task, Scheduler.cancel),
    "/group/pause": partial(_on_group, Scheduler.pause_group),
    "/group/resume": partial(_on_group, Scheduler.resume_group),
    "/group/cancel": partial(_on_group, Scheduler.cancel_group),
}
