"""What the owner has not seen, in this order: approvals and reviews, failures, branches and replies."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ...common.errors import BadInput, TickworkError
from ...common.limits import BRANCHES_UNREVIEWED
from ...common.records import NO_REPLY, Approval, Record, Run, Task
from ...common.text import one_line
from ...store import inbox, search, tasks, views
from ...store.database import Store
from ...store.groups import is_named_group
from ...store.inbox import Earlier, Unseen
from ..lifecycle import notices
from ..lifecycle.branches import author
from ..requests.lookup import FAILED, one_more
from ..service import Scheduler
from ..state import State
from ..validation.spelling import quote
from .overview import Items, items_of

Kind = Literal["approval", "review", "failed", "missed", "branch", "reply"]
MOST_EARLIER = 10
_ITEMS = 5
_MARK = re.compile(r"\d{1,18}(-\d{1,18}\.\d{1,18})*", re.ASCII)


class InboxEntry(Record, kw_only=True):
    """A task's unseen runs of one kind, or all the unseen runs of a group.

    `task_id`, `at`, `run` and `text` (the error or reply) come from the latest run. A group's `kind` is its most urgent
    one, and `counts` has every kind. `warnings` are those of `run` or, for a group, of its latest run with any.

    `id` is stable while the entry is listed. Pass `mark` to `mark_seen`. An `approval` or a `review` has no mark, since
    it stays until it is resolved. `approval` is the oldest one that waits. `earlier` has the runs before the latest,
    `fate` says what has become of a task that failed, and `branches` are those that await review.
    """

    id: str
    kind: Kind
    task_id: str
    name: str | None
    label: str
    group: str | None = None
    count: int = 1
    counts: dict[Kind, int] = {}
    since: int | None = None
    at: int
    text: str
    mark: str | None = None
    run: Run | None = None
    approval: Approval | None = None
    warnings: list[str] = []
    earlier: list[Earlier] = []
    items: Items | None = None
    fate: str | None = None
    branches: list[str] = []


class InboxPage(Record):
    """One page of entries. `counts` covers all pages, up to 10,000 of each kind.

    `mark` marks all pages as seen. So does `safe_mark`, but only this page if later ones have more than plain replies.
    """

    entries: list[InboxEntry]
    counts: dict[Kind, int]
    more: bool
    mark: str
    safe_mark: str


def read(scheduler: Scheduler, *, limit: int = 50, offset: int = 0) -> InboxPage:
    state, store = scheduler.state, scheduler.state.store
    wanted, offset = one_more(limit), min(max(offset, 0), views.NEWEST)
    # Read first, so that the mark cannot cover what arrives while the rest is read.
    arrival = inbox.latest_arrival(store)
    asked, reviews = inbox.approvals(store, state.clock()), list(_reviews(state))
    entries = [_approval(scheduler, *each) for each in asked[offset:][:wanted]]
    entries += reviews[max(offset - len(asked), 0) :]
    rows = inbox.listed(store, max(offset - len(asked) - len(reviews), 0), max(wanted - len(entries), 0))
    more, entries = len(entries) + len(rows) > limit, entries[:limit]
    shown: list[Unseen] = []
    counts: Counter[Kind] = Counter({"approval": len(asked), "review": len(reviews)})
    for row in (listed := rows[: limit - len(entries)]):
        if found := _entry_of_row(scheduler, row):
            shown += found[1]
            counts[_public(row.kind)] -= 1
            if found[0].count:
                entries.append(found[0])
                counts[found[0].kind] += 1
    for kind in inbox.KINDS:
        counts[_public(kind)] += inbox.count(store, kind)
    only_replies_left = not more or any(row.kind == "reply" for row in listed)
    return InboxPage(entries, dict(+counts), more, _mark(arrival, shown), _mark(arrival * only_replies_left, shown))


def mark_seen(scheduler: Scheduler, mark: str) -> None:
    """Mark an entry or a page as seen, by its `mark`. Runs that arrived after it was read stay unseen."""
    if not _MARK.fullmatch(mark):
        raise BadInput(f"{quote(mark)} is not a mark. Pass the mark of an entry, or of the inbox.", "mark")
    arrival, *numbers = map(int, re.split("[-.]", mark))
    inbox.mark_seen(scheduler.state.store, list(zip(numbers[::2], numbers[1::2], strict=True)))
    if arrival:
        inbox.clear(scheduler.state.store, arrival)


def _mark(arrival: int, shown: list[Unseen]) -> str:
    """Encode a mark: it covers every row up to `arrival`, and as many runs of each shown row as it has now."""
    return "-".join([str(arrival), *(f"{row.seq}.{row.arrived}" for row in shown)])


def _public(kind: inbox.Kind) -> Kind:
    """The store keeps replies with warnings as a kind of their own, only so that later replies do not hide them."""
    return "reply" if kind == "warning" else kind


def _entry_of_row(scheduler: Scheduler, row: Unseen) -> tuple[InboxEntry, list[Unseen]] | None:
    """Build the row's entry, and list the stored rows that it covers. None if the task has just been pruned."""
    store, of_group = scheduler.state.store, is_named_group(row.subject)
    if not (found := views.tasks(store, [row.task])):
        return None
    task, run = found[0], views.run(store, row.run)
    if of_group and row.kind == "failed" and not task.recurring and task.status not in FAILED:
        task, run = _still_failed(store, row.subject) or (task, run)
    rows = inbox.of_subject(store, row.subject) if of_group else [row]
    counts: Counter[Kind] = Counter()
    for each in rows:
        counts[_public(each.kind)] += each.count
    entry = _entry(f"{row.kind}-{row.seq}", _public(row.kind), task, row.at, _text(run))
    entry.count, entry.counts, entry.run, entry.mark = counts.total(), dict(+counts), run, _mark(0, rows)
    entry.since = min(each.since or 0 for each in rows) or None
    warned = next((views.run(store, each.run) for each in rows if of_group and each.kind == "warning"), run)
    entry.warnings = warned.warnings if warned else []
    if not of_group:
        entry.earlier = inbox.earlier(store, row, MOST_EARLIER) if row.count > 1 and row.kind != "reply" else []
        entry.items = items_of(scheduler, task, run, _ITEMS) if run else None
        entry.fate = _fate(task, row.at) if row.kind in ("failed", "missed") else None
    if task.worktree:
        _add_branches(store, entry, row)
    return entry, rows


def _add_branches(store: Store, entry: InboxEntry, row: Unseen) -> None:
    """Keep only the branches that await review. If all were landed, merged or deleted, the count may fall to 0."""
    from ..requests.branches import awaiting_review

    if is_named_group(row.subject):
        waiting = awaiting_review(store, group_id=row.subject)
    else:
        waiting = awaiting_review(store, task=author(store, tasks.get(store, row.task)))
    names = list(dict.fromkeys(each.name for each in waiting))
    if entry.items and names and entry.kind == "reply":
        entry.kind, entry.count, entry.counts = "branch", len(names), {"branch": len(names)}
    elif "branch" in entry.counts:
        left = {entry.run and entry.run.branch, *(each.branch for each in entry.earlier)}
        count = len(names) if entry.group or entry.earlier[MOST_EARLIER - 1 :] else len(left.intersection(names))
        entry.counts["branch"] = min(count, entry.counts["branch"])
        entry.counts = dict(+Counter(entry.counts))
        entry.count = sum(entry.counts.values())
        entry.earlier = [each for each in entry.earlier if each.branch in names]
    entry.branches = names


def _still_failed(store: Store, group_id: str) -> tuple[Task, Run | None] | None:
    """A member of the group that is still failed or blocked, with its latest run."""
    for seq in search.newest(store, search.Query(limit=1, statuses=("failed", "blocked"), group_id=group_id)):
        for task in views.tasks(store, [seq]):
            return task, views.run(store, max(views.newest_runs(store, seq, 1), default=0))
    return None


def _fate(task: Task, failed_at: int) -> str | None:
    if (task.last_success_at or 0) > failed_at:
        return "It has succeeded since."
    return f"It is {task.status}." if task.status in ("paused", "running", "cancelled") else None


def _text(run: Run | None) -> str:
    if not run:
        return "The run is no longer kept."
    reply = run.reply or ""
    return run.error or ("" if reply.strip() == NO_REPLY else reply)


def _approval(scheduler: Scheduler, approval_id: str, count: int) -> InboxEntry:
    approval = scheduler.approval(approval_id)
    (task,) = views.tasks(scheduler.state.store, [scheduler.find(approval.task_id)])
    entry = _entry(approval.id, "approval", task, approval.created_at, f"It asks to {notices.request(approval)}.")
    return replace(entry, count=count, counts={"approval": count}, approval=approval)


def _entry(entry_id: str, kind: Kind, task: Task, at: int, text: str) -> InboxEntry:
    label = task.group or task.name or one_line(task.user_message, 80, "…")
    return InboxEntry(
        id=entry_id,
        kind=kind,
        task_id=task.id,
        name=task.name,
        label=label,
        group=task.group,
        counts={kind: 1},
        at=at,
        text=text,
    )


def _reviews(state: State) -> Iterator[InboxEntry]:
    """An entry for each task whose slots are skipped because too many of its branches await review."""
    for seq, skipped in inbox.skipped_with_branches(state.store):
        for task in views.tasks(state.store, [seq]):
            if (run := views.run(state.store, skipped)) and (sentence := _review_notice(task)):
                yield _entry(f"review-{task.id}", "review", task, run.started_at, sentence)


def _review_notice(task: Task) -> str | None:
    from ...workers.worktrees.repository import Repository

    if not task.worktree or not task.workdir:
        return None
    try:
        repository = Repository(Path(task.workdir))
        tips = repository.git("for-each-ref", "--format=%(objectname) %(refname)") + repository.current()
        waiting = _unreviewed(repository.top, task.id, task.base or "HEAD", hash(tips))
    except (TickworkError, OSError):
        return None  # Its next slot fails with the cause, which reaches the inbox that way.
    if len(waiting) < BRANCHES_UNREVIEWED:
        return None
    where = f"{len(waiting)} branches await review in {repository.top}"
    return f"{where}, and slots are skipped until you merge or delete one: {', '.join(waiting)}"


@lru_cache(maxsize=256)
def _unreviewed(top: Path, task_id: str, base: str, _tips: int) -> list[str]:
    """Finding squash-merged branches takes many git calls, so the result is cached until `_tips` shows a moved ref."""
    from ...workers.worktrees.repository import Repository

    return Repository(top).unreviewed(task_id, base, at_least=BRANCHES_UNREVIEWED)
