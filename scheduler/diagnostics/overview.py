"""What the interfaces show beside a task: its latest slot, its items, its relatives and its attempts."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from ...common.errors import NotFound
from ...common.records import Record, Run, Status, Task
from ...store import groups, overview, runs, tasks, threads, views
from ...store.branches import waiting
from ...store.groups import is_named_group, named_group
from ..lifecycle import notices
from ..lifecycle.branches import author, landed_by
from ..requests.lookup import FAILED, Part
from ..service import Scheduler
from ..validation.spelling import quote

_RELATIVES = 20
RESULT_CHARS = 300
ItemStatus = Literal[Status, "skipped"]
_NO_REPLY = "It was denied, or a guard skipped it."


class LatestSlot(Struct):
    """`run` is the latest run. If it was skipped or missed, `warnings` and `left` come from the last turn that ran."""

    run: Run
    outcome: str
    warnings: list[str]
    left: runs.Yield
    answered_by: str | None


def latest_slot(scheduler: Scheduler, task: Task) -> LatestSlot | None:
    store, seq = scheduler.state.store, scheduler.find(task.id)
    latest = scheduler.runs(task.id, limit=3).items
    if not latest:
        return None
    warnings = next((run.warnings for run in latest if run.attempt), [])
    outcome = notices.outcome_in_words(latest[0].outcome, task.status)
    answered_by = None if is_landing(scheduler, task) else latest[0].model or latest[0].agent
    return LatestSlot(latest[0], outcome, warnings, runs.latest_yield(store, seq), answered_by)


def input_of(scheduler: Scheduler, task: Task) -> str | None:
    """The start of the row or item that the task was made from. It tells members apart better than their messages."""
    return task.group and overview.start_of_input(scheduler.state.store, scheduler.find(task.id), RESULT_CHARS)


class Item(Record):
    """One item. `text` is its error, or the start of its reply. An item of a past slot has only its reply."""

    id: str | None
    input: str
    status: ItemStatus
    text: str


class Items(Record):
    """The items of one slot of an --each. `first` has the first few, with those that have not completed in front."""

    counts: dict[ItemStatus, int]
    first: list[Item]


def items_of(scheduler: Scheduler, task: Task, run: Run, limit: int) -> Items | None:
    """The items of this run of an --each. None if it had none, or if they are no longer kept."""
    if not (task.each and run.attempt):
        return None
    store = scheduler.state.store
    row = tasks.get(store, scheduler.find(task.id))
    is_latest = runs.seq_of(store, row.seq, run.id) == runs.latest_attempt(store, row.seq)
    if not is_latest or row.options.keeps_keys or groups.items_slot(store, row.seq) != run.slot:
        return _items_in_reply(run.reply or "", limit)
    group_id, first = groups.of_items(row), []
    seqs = sorted(groups.unfinished(store, row.seq))[:limit] + groups.members(store, group_id, ["completed"])[:limit]
    for seq, item in zip(seqs, views.tasks(store, seqs[:limit]), strict=False):
        text = item.last_error or overview.start_of_result(store, seq, RESULT_CHARS) or ""
        first.append(Item(item.id, input_of(scheduler, item) or f"Item {item.key}", item.status, text))
    return Items(dict(groups.counts(store, group_id).items()), first)


def _items_in_reply(reply: str, limit: int) -> Items | None:
    try:
        replies = msgspec.json.decode(reply, type=list[str | None])
    except msgspec.DecodeError:
        return None
    items = [
        Item(None, f"Item {n}", "skipped", _NO_REPLY) if text is None else Item(None, f"Item {n}", "completed", text)
        for n, text in enumerate(replies, 1)
    ]
    return Items(dict(Counter(item.status for item in items)), items[:limit])


class Relatives(Struct):
    """`cause` is the task that this one replies to, follows up or is an item of."""

    cause: Task | None
    is_reply: bool
    replies: list[Task]
    follow_ups: list[Task]
    branches: list[threads.Left]
    older_branches: list[str]
    """Branches that await review, from runs too old to be in `branches`."""


def relatives(scheduler: Scheduler, task: Task) -> Relatives:
    """The task's latest relatives of each kind. `replies` are the later tasks of its thread."""
    store, seq = scheduler.state.store, scheduler.find(task.id)
    cause = views.tasks(store, [threads.cause(store, seq) or 0])
    later = sorted(each for each in threads.members(store, seq) if each > seq)
    return Relatives(
        cause[0] if cause else None,
        bool(threads.replied_to(store, seq)),
        views.tasks(store, later[-_RELATIVES:]),
        views.tasks(store, threads.follow_ups(store, seq, _RELATIVES)),
        left := threads.branches(store, seq, _RELATIVES) if task.worktree else [],
        [each.name for each in waiting(store, task=seq) if each.name not in {run.branch for run in left}],
    )


def unreviewed_branches(scheduler: Scheduler, task: Task) -> list[str]:
    """The branches of the task, its thread and its items that still exist and have not been landed."""
    if not task.worktree:
        return []
    from ..requests.branches import awaiting_review

    store = scheduler.state.store
    found = awaiting_review(store, task=author(store, tasks.get(store, scheduler.find(task.id))))
    return list(dict.fromkeys(each.name for each in found))


def name_clash(scheduler: Scheduler, task: Task) -> str | None:
    """A warning if another live task has the same name, which makes that name ambiguous in commands."""
    store = scheduler.state.store
    live = views.tasks(store, views.named(store, task.name, live=True)) if task.name else []
    # No warning is needed if a later task has reused the name of one that had ended.
    others = [each.id for each in live if each.id != task.id and each.created_at <= (task.completed_at or views.NEWEST)]
    if not others:
        return None
    fix = "so give a command the id to be sure of the task, or rename one of them."
    return f"The name {quote(task.name or '')} is also that of {', '.join(others)}, {fix}"


def was_denied(scheduler: Scheduler, ref: str) -> bool:
    """Whether the task is a one-shot that the owner denied. Its status is `cancelled`, as after a plain cancel."""
    return overview.was_denied(scheduler.state.store, scheduler.find(ref))


def denied_since(scheduler: Scheduler, since: int) -> int:
    return overview.denied_since(scheduler.state.store, since)


def failed_follower(scheduler: Scheduler, chain: Sequence[Part], task: Task) -> Part | None:
    """The first part of the task's chain that comes after it, or after its group, and has failed or was denied."""
    below = {task.id, named_group(task.group)} if task.group else {task.id}
    for part in chain:
        if below.intersection(part.after):
            below.add(part.id)
            denied = part.state == "cancelled" and not is_named_group(part.id) and was_denied(scheduler, part.id)
            if denied or part.state in FAILED:
                return part
    return None


def is_landing(scheduler: Scheduler, task: Task) -> bool:
    """A landing runs no agent, so interfaces do not show the one that it is stored with."""
    return task.worktree and bool(landed_by(scheduler.state.store, scheduler.find(task.id)))


def counted(count: int) -> str:
    """Format a count that stops at `MOST_COUNTED`, as those of the inbox and the timeline do: `10,000+`."""
    return f"{count:,}{'+' if count >= overview.MOST_COUNTED else ''}"


def attempts(scheduler: Scheduler, ref: str, run_id: str, limit: int = 20) -> list[Run]:
    """The attempts at this run's slot, oldest first. Past `limit`, those nearest to the run are kept."""
    store = scheduler.state.store
    if not (seqs := overview.attempts(store, scheduler.find(ref), run_id, limit)):
        raise NotFound(f"The task has no run {quote(run_id)}. Only its latest runs are kept.", "run")
    return [run for part in views.runs(store, seqs) for run in part]
