"""The pages of one task and of one of its slots."""

from itertools import accumulate, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common.errors import TickworkError
from ...common.records import Run, Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import logs, overview
from ...scheduler.requests.diffs import of_branch
from . import chains, diffs
from .fields import Fields
from .view import REFRESH_MS, View

_RUNS = 20
_REPLY_CHARS = 1000
"""More than a list of runs shows of each reply."""
_STARTING_MS = 500
_LOG_CHARS = 3_000_000


def task(scheduler: Scheduler, given: Fields) -> View:
    found, cursor = scheduler.get(given["id"]), given.get("cursor")
    runs = scheduler.stream_runs(found.id, limit=_RUNS, cursor=cursor)
    latest, asks = logs.latest(scheduler, found.id), found.waiting_for == "approval"
    context = {
        "summary": overview.summarize(scheduler, found),
        "runs": [replace(run, reply=run.reply and run.reply[:_REPLY_CHARS]) for run in runs.items],
        "cursor": cursor,
        "next_cursor": runs.next_cursor,
        "latest": latest,
        "log": _bounded(logs.read(scheduler, latest), _LOG_CHARS) if latest and latest.outcome == "running" else None,
        "may_reply": overview.may_reply(scheduler, found.id),
        "approvals": [each for each in scheduler.approvals() if each.task_id == found.id] if asks else [],
        "items": logs.unfinished_items(scheduler, found.id),
        "chain": chains.lay_out(scheduler.chain(found.id)),
    }
    # Once it runs, the page follows its output.
    soon = scheduler.state.clock() + REFRESH_MS
    starting = found.status == "pending" and not found.waiting_for and (found.scheduled_for or 0) < soon
    return View("task", context, _STARTING_MS if starting else REFRESH_MS)


def run(scheduler: Scheduler, given: Fields) -> View:
    """Any attempt at a slot shows them all."""
    found = scheduler.get(given["id"])
    attempts = overview.attempts(scheduler, found.id, given["run"])
    story = [_bounded(logs.read(scheduler, each), _LOG_CHARS // len(attempts)) for each in attempts]
    attempts = [log.run for log in story]
    last = attempts[-1]
    context = {
        "task": found,
        "story": story,
        "run": last,
        "spent": overview.spent_on(attempts),
        "warnings": dict.fromkeys(warning for each in attempts for warning in each.warnings),
        "may_reply": overview.may_reply(scheduler, found.id),
        # A task keeps only the items of its latest slot.
        "items": logs.unfinished_items(scheduler, found.id) if last == logs.latest(scheduler, found.id) else [],
        "plain": "plain" in given,
    }
    goes_on = logs.goes_on(last) and found.status in ("pending", "running")
    return View("run", context | _change(found, attempts), REFRESH_MS if goes_on else None)


def _bounded(log: logs.RunLog, chars: int) -> logs.RunLog:
    """The latest entries that fit. A long turn can have more than a browser can show."""
    sizes = accumulate(len(msgspec.json.encode(each)) for each in reversed(log.entries))
    kept = sum(1 for _ in takewhile(lambda size: size <= chars, sizes)) or 1
    if not (earlier := log.entries[:-kept]):
        return log
    note = f"{len(earlier):,} earlier steps do not fit on this page. `tickwork task logs` shows the latest slot whole."
    return replace(log, entries=[logs.Printed("note", note), *log.entries[-kept:]])


def _change(task: Task, attempts: list[Run]) -> dict[str, Any]:
    """The slot's branch, with its diff or with why there is none."""
    left = next((each for each in reversed(attempts) if each.branch), None)
    if not (left and left.branch):
        return {"left": None}
    try:
        patch = of_branch(task, left.branch)
    except TickworkError as error:
        return {"left": left, "diff": None, "no_diff": str(error)}
    return {"left": left, "diff": diffs.parse(patch)}


def more_output(scheduler: Scheduler, given: Fields) -> View:
    """What a run has added since `cursor`."""
    (found,) = overview.attempts(scheduler, given["id"], given["run"], limit=1)
    return View("more_output", {"log": logs.read(scheduler, found, given.get("cursor", ""))})
