"""What each page shows. These functions read the store, so they run off the event loop."""

from collections.abc import Sequence
from itertools import accumulate, count, takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import BadInput, TickworkError
from ...common.records import OUTCOMES, STATUSES, Status, Task
from ...common.text import cut
from ...scheduler import Part, Scheduler
from ...scheduler.diagnostics import dashboard, inbox, listing, logs, overview
from ...scheduler.diagnostics.dashboard import next_day
from ...scheduler.validation.spelling import quote
from .rendering import REFRESH_MS, Fields, View

_ENTRIES = 25
_TASKS = 50
_ASIDE = 5
_RUNS = 20
_REPLY_CHARS = 1000
"""How much of each reply a list of runs is given. It shows less than this."""
_STARTING_MS = 500
_LOG_CHARS = 3_000_000
MOST_LINES = 3000
_LINE_CHARS = 500
LineKind = Literal["added", "removed", "hunk", "same"]
_KINDS: dict[str, LineKind] = {"+": "added", "-": "removed", " ": "same"}
_CHAIN_MARKS = {"needs approval": "approval", "retrying": "retried", "pruned": "cancelled"}


def front_page(scheduler: Scheduler, given: Fields) -> View:
    page = given.get("page", "1")
    if not (page.isdecimal() and len(page) < 9 and int(page)):
        raise BadInput(f"{quote(page)} is not the number of a page.")
    unseen = inbox.read(scheduler, limit=_ENTRIES, offset=(int(page) - 1) * _ENTRIES)
    task_ids = {entry.task_id for entry in unseen.entries}
    about = {each: dashboard.without_result(scheduler, each) for each in task_ids}
    context = {
        "inbox": unseen,
        "page": int(page),
        "about": about,
        "may_reply": {task_id for task_id in about if dashboard.may_reply(scheduler, task_id)},
        "counts": scheduler.counts(),
        "running": scheduler.stream_tasks(status=["running"], limit=_ASIDE, with_result=False).whole().items,
        "next_up": dashboard.next_up(scheduler, _ASIDE),
    }
    return View("inbox", context | _spending(scheduler))


def list_page(scheduler: Scheduler, given: Fields) -> View:
    context = _listed(scheduler, given, scheduler.counts())
    return View("tasks", context, None if given.get("thorough") else REFRESH_MS)


def group_page(scheduler: Scheduler, given: Fields) -> View:
    found = scheduler.group(given.get("group", ""))
    # Each refresh sums the group's cost, so a large group is refreshed less often.
    refresh_ms = None if given.get("thorough") else REFRESH_MS + sum(found.counts.values()) // 20
    context = {"group": found, "each": dashboard.each_task(scheduler, found.name)}
    return View("group", _listed(scheduler, given, found.counts) | context, refresh_ms)


def _listed(scheduler: Scheduler, given: Fields, counts: dict[Status, int]) -> dict[str, Any]:
    asked = {name: given.get(name, "") for name in ("group", "search", "sort", "status", "thorough")}
    found = listing.browse(
        scheduler,
        text=asked["search"],
        sort=asked["sort"] or "newest",
        status=asked["status"].split(",") if asked["status"] else (),
        group=asked["group"] or None,
        limit=_TASKS,
        cursor=given.get("cursor"),
        thorough=bool(asked["thorough"]),
    )
    rows = [dashboard.summarize(scheduler, item) if isinstance(item, Task) else item for item in found.items]
    failing = dashboard.count_failing(scheduler, asked["group"] or None)
    filters = {status: counts.get(status, 0) + failing * (status == "failed") for status in STATUSES}
    return {"asked": asked, "listing": found, "rows": rows, "counts": counts, "filters": filters}


def notices(_scheduler: Scheduler, _given: Fields) -> View:
    """The banner of obstacles alone, for a page that is not refreshed as a whole."""
    return View("obstacles", {})


def timeline_page(scheduler: Scheduler, _given: Fields) -> View:
    return View("timeline", {"timeline": next_day(scheduler, _TASKS)})


def spend_page(scheduler: Scheduler, _given: Fields) -> View:
    return View("spend", _spending(scheduler) | {"agents": dashboard.spend_by_agent(scheduler)})


def _spending(scheduler: Scheduler) -> dict[str, Any]:
    days, waste = dashboard.spending(scheduler)
    return {
        "days": days,
        "budget": scheduler.settings.budget.daily_usd,
        "waste": waste,
        "batches": dashboard.batches(scheduler),
    }


def task_page(scheduler: Scheduler, given: Fields) -> View:
    found, cursor = scheduler.get(given["id"]), given.get("older")
    outcome = given.get("outcome", "")
    runs = scheduler.stream_runs(found.id, limit=_RUNS, cursor=cursor, outcome=outcome.split(",") if outcome else ())
    latest, asks = logs.latest(scheduler, found.id), found.waiting_for == "approval"
    context: dict[str, Any] = {
        "summary": dashboard.summarize(scheduler, found),
        "runs": [replace(run, reply=run.reply and run.reply[:_REPLY_CHARS]) for run in runs.items],
        "cursor": cursor,
        "outcome": outcome,
        "next_cursor": runs.next_cursor,
        "latest": latest,
        "log": _bounded(logs.read(scheduler, latest), _LOG_CHARS) if latest and latest.outcome == "running" else None,
        "may_reply": dashboard.may_reply(scheduler, found.id),
        "approvals": [each for each in scheduler.approvals() if each.task_id == found.id] if asks else [],
        "name_clash": overview.name_clash(scheduler, found),
        "repair": scheduler.repair_of(found.id),
        "relatives": overview.relatives(scheduler, found),
        "unreviewed": overview.unreviewed_branches(scheduler, found),
        "chain": lay_out(scheduler.chain(found.id)),
        "group": (group := scheduler.group(found.id) if found.each else None),
    }
    if group:
        context |= _listed(scheduler, {**given, "group": found.id}, group.counts)
    # Refresh quickly while the task is about to start, so that the page can follow its output from the beginning.
    soon = scheduler.now() + REFRESH_MS
    starting = found.status == "pending" and not found.waiting_for and (found.scheduled_for or 0) < soon
    return View("task", context, _STARTING_MS if starting else REFRESH_MS)


def run_page(scheduler: Scheduler, given: Fields) -> View:
    """The page of a slot, with all of its attempts. The URL may name any one of them."""
    found = scheduler.get(given["id"])
    attempts = overview.attempts(scheduler, found.id, given["run"])
    story = [_bounded(logs.read(scheduler, each), _LOG_CHARS // len(attempts)) for each in attempts]
    attempts = [log.run for log in story]
    last = attempts[-1]
    context = {
        "task": found,
        "story": story,
        "run": last,
        "agent": None if overview.is_landing(scheduler, found) else last.agent,
        "spent": dashboard.spent_on(attempts),
        "warnings": dict.fromkeys(warning for each in attempts for warning in each.warnings),
        "may_reply": dashboard.may_reply(scheduler, found.id),
        "items": overview.items_of(scheduler, found, last, _TASKS),
        "plain": "plain" in given,
    }
    left = next((each for each in reversed(attempts) if each.branch), last)
    context |= {"change": left.branch and _change(found, left.branch), "diffstat": left.diffstat}
    is_live = logs.slot_is_open(last) and found.status in ("pending", "running")
    return View("run", context, REFRESH_MS if is_live else None)


def _bounded(log: logs.RunLog, chars: int) -> logs.RunLog:
    """Keep the latest entries that fit in `chars`, since a long turn can have more than a browser can show."""
    sizes = accumulate(len(msgspec.json.encode(each)) for each in reversed(log.entries))
    kept = sum(1 for _ in takewhile(lambda size: size <= chars, sizes)) or 1
    if not (earlier := log.entries[:-kept]):
        return log
    note = f"{len(earlier):,} earlier steps do not fit on this page. `tickwork task logs` shows the latest slot whole."
    return replace(log, entries=[logs.Printed("note", note), *log.entries[-kept:]])


class BranchDiff(Struct):
    """A branch with its diff and the commit at its tip, or with the `problem` that keeps them from being read."""

    name: str
    diff: "Patch | None" = None
    commit: str = ""
    problem: str = ""


def _change(task: Task, branch: str) -> BranchDiff:
    try:
        patch, commit = dashboard.diff_of(task, branch)
    except TickworkError as error:
        return BranchDiff(branch, problem=str(error))
    return BranchDiff(branch, parse_patch(patch), commit)


def branch_page(scheduler: Scheduler, given: Fields) -> View:
    """A branch on a page of its own, since it may outlast the run or the item that left it."""
    task, name = dashboard.branch_of(scheduler, given["id"], given.get("name", ""))
    context = {"task": task, "change": _change(task, name), "may_reply": dashboard.may_reply(scheduler, task.id)}
    return View("branch", context, None)


def more_output(scheduler: Scheduler, given: Fields) -> View:
    """What a run has added since `cursor`."""
    (found,) = overview.attempts(scheduler, given["id"], given["run"], limit=1)
    return View("more_output", {"log": logs.read(scheduler, found, given.get("cursor", ""))})


class ChainRow(Struct):
    """A row of a chain's graph. Lines from the lanes `joined` end at this part, and those of `passing` go past it."""

    part: Part
    lane: int
    joined: list[int]
    passing: list[int]
    has_children: bool

    @property
    def mark(self) -> str:
        """The icon for the part's state. Any kind of wait that has no icon of its own gets that of `pending`."""
        state = self.part.state
        return state if state in (*STATUSES, *OUTCOMES) else _CHAIN_MARKS.get(state, "pending")


def lay_out(parts: Sequence[Part]) -> list[ChainRow]:
    """Assign each part a lane, as `git log --graph` does. Parents must come before their followers."""
    last_child = {parent: part.id for part in parts for parent in part.after}
    lanes: dict[str, int] = {}
    rows = []
    for part in parts:
        joined = [lanes[parent] for parent in part.after]
        lanes = {parent: lane for parent, lane in lanes.items() if last_child[parent] != part.id}
        passing = list(lanes.values())
        lane = next(each for each in count() if each not in passing)
        if part.id in last_child:
            lanes[part.id] = lane
        rows.append(ChainRow(part, lane, joined, passing, part.id in last_child))
    return rows


class PatchFile(Struct):
    name: str
    lines: list[tuple[LineKind, str]] = []

    def count(self, kind: LineKind) -> int:
        return sum(each == kind for each, _ in self.lines)


class Patch(Struct):
    """A parsed diff. If it is not `whole`, it has only the first `MOST_LINES`."""

    files: list[PatchFile]
    whole: bool


def parse_patch(patch: str) -> Patch:
    lines = patch.split("\n", MOST_LINES)
    files: list[PatchFile] = []
    in_header = False
    for line in lines[:MOST_LINES]:
        if line.startswith("diff --git "):
            # The line names the file twice, and a name may hold spaces.
            names = line.removeprefix("diff --git ")
            before, after = names[: len(names) // 2], names[len(names) // 2 + 1 :]
            files.append(PatchFile(after[2:] if before[2:] == after[2:] else names))
            in_header = True
        elif files:
            in_header &= not line.startswith("@@")
            if not (in_header and line.startswith(("index ", "--- ", "+++ "))):
                files[-1].lines.append((_KINDS.get(line[:1], "hunk"), cut(line.removesuffix("\r"), _LINE_CHARS)))
    return Patch(files, len(lines) <= MOST_LINES)
