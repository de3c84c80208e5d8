"""What the interfaces show beside a task: what it has done and cost, what the caller may do, and what runs next."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from ...common.errors import Forbidden, NotFound
from ...common.limits import DAY_MS
from ...common.records import Cron, Every, Outcome, Record, Run, Schedule, Status, Task
from ...store import chains, groups, overview, runs, tasks, threads, usage, views
from ...store.branches import waiting
from ...store.groups import is_named_group, named_group
from ..lifecycle import notices
from ..lifecycle.branches import landed_by
from ..lifecycle.deadlines import Batched, batched
from ..requests import actions, lookup, rights
from ..requests.lookup import FAILED, Part
from ..requests.lookup import holiday_of as holiday_of
from ..schedules import holidays, schedules
from ..service import Scheduler
from ..validation.spelling import quote
from .usage import DaySpend, Waste, last_days, spend_by_day, waste

SPEND_DAYS = 30
_OUTCOMES_SHOWN = 12
_RELATIVES = 20
_RESULT_CHARS = 300
STRETCH_MS = DAY_MS // 96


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


class Spent(Struct):
    """`cost_usd` leaves out `unpriced_tokens`."""

    cost_usd: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0


class Summary(Struct):
    """A task as the web page lists it, with what it spent in the last `SPEND_DAYS`.

    `outcomes` has the id, outcome and start of its latest runs. `parents` has the name of each task that it follows, or
    None for an unnamed one. Only a member of a group has `start_of_result`, `input` and `warnings`.
    """

    task: Task
    outcomes: list[tuple[str, Outcome, int]]
    spent: Spent
    parents: list[str | None]
    is_landing: bool
    start_of_result: str | None = None
    input: str | None = None
    warnings: list[str] = []


def summarize(scheduler: Scheduler, task: Task) -> Summary:
    state, seq = scheduler.state, scheduler.find(task.id)
    by_agent = usage.by_agent(state.store, last_days(state, SPEND_DAYS)[0], seq).values()
    names = views.names(state.store, task.after) if task.after else {}
    summary = Summary(
        task,
        overview.outcomes(state.store, seq, _OUTCOMES_SHOWN),
        Spent(*map(sum, zip(*by_agent, strict=True))),
        [names.get(ref, ref) for ref in task.after or ()],
        is_landing(scheduler, task),
    )
    if task.group:
        summary.start_of_result = overview.start_of_result(state.store, seq, _RESULT_CHARS)
        summary.input = input_of(scheduler, task)
        summary.warnings = overview.latest_warnings(state.store, seq)
    return summary


def input_of(scheduler: Scheduler, task: Task) -> str | None:
    """The start of the row or item that the task was made from. It tells members apart better than their messages."""
    return task.group and overview.start_of_input(scheduler.state.store, scheduler.find(task.id), _RESULT_CHARS)


class Item(Record):
    """One item. `text` is its error, or the start of its reply. An item of a past slot has only its reply."""

    id: str | None
    input: str
    status: Status
    text: str


class Items(Record):
    """The items of one slot of an --each. `first` has the first few, with those that have not completed in front."""

    counts: dict[Status, int]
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
        text = item.last_error or overview.start_of_result(store, seq, _RESULT_CHARS) or ""
        first.append(Item(item.id, input_of(scheduler, item) or f"Item {item.key}", item.status, text))
    return Items(groups.counts(store, group_id), first)


def _items_in_reply(reply: str, limit: int) -> Items | None:
    try:
        replies = msgspec.json.decode(reply, type=list[str | None])
    except msgspec.DecodeError:
        return None
    first = [Item(None, f"Item {n}", "completed", text or "") for n, text in enumerate(replies[:limit], 1)]
    return Items({"completed": len(replies)}, first)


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


def why_not_now(scheduler: Scheduler, task: Task) -> str | None:
    """Why running the task by hand would start nothing."""
    state = scheduler.state
    row = tasks.get(state.store, scheduler.find(task.id))
    if task.status == "blocked":
        return task.waiting
    if row.wait_kind and not (row.chain_root and not chains.has_open_slot(state.store, row.seq)):
        return task.waiting
    if row.has_recurring_schedule and chains.open_slot(state.store, row.seq) is not None:
        return "The tasks that follow it are still busy with its last slot."
    return None


def each_task(scheduler: Scheduler, group: str) -> Task | None:
    """The --each task whose items the group is."""
    row = lookup.each_task(scheduler.state, group)
    return lookup.view(scheduler.state, row.seq, with_result=False) if row else None


def count_failing(scheduler: Scheduler, group: str | None = None) -> int:
    """How many live recurring tasks had their last run fail."""
    return overview.count_failing(scheduler.state.store, group and lookup.group(scheduler.state, group))


def spend_by_agent(scheduler: Scheduler) -> dict[str, Spent]:
    by_agent = usage.by_agent(scheduler.state.store, last_days(scheduler.state, SPEND_DAYS)[0])
    return {agent: Spent(*sums) for agent, sums in by_agent.items()}


def spending(scheduler: Scheduler) -> tuple[list[DaySpend], list[Waste]]:
    return spend_by_day(scheduler.state, SPEND_DAYS), waste(scheduler.state)


def batches(scheduler: Scheduler) -> list[Batched]:
    return batched(scheduler.state.store)


def next_up(scheduler: Scheduler, limit: int) -> list[Task]:
    return lookup.upcoming(scheduler.state.store, scheduler.now(), views.NEWEST, limit)


def without_result(scheduler: Scheduler, ref: str) -> Task:
    return lookup.view(scheduler.state, scheduler.find(ref), with_result=False)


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


def branch_of(scheduler: Scheduler, ref: str, name: str) -> tuple[Task, str]:
    """The task that a reply to this branch would answer. `ref` is any task in the branch's repository."""
    from ..requests import branches

    branch = branches.find(scheduler.state, scheduler.caller, ref, name)
    return scheduler.view(branches.to_answer(scheduler.state, branch).task or 0), branch.name


def diff_of(task: Task, branch: str) -> tuple[str, str]:
    """The branch's diff against its base, and the commit at its tip."""
    from ..requests import branches

    return branches.diff(task, branch)


def counted(count: int) -> str:
    """Format a count that stops at `MOST_COUNTED`, as those of the inbox and the timeline do: `10,000+`."""
    return f"{count:,}{'+' if count >= overview.MOST_COUNTED else ''}"


def attempts(scheduler: Scheduler, ref: str, run_id: str, limit: int = 20) -> list[Run]:
    """The attempts at this run's slot, oldest first. Past `limit`, those nearest to the run are kept."""
    store = scheduler.state.store
    if not (seqs := overview.attempts(store, scheduler.find(ref), run_id, limit)):
        raise NotFound(f"The task has no run {quote(run_id)}. Only its latest runs are kept.", "run")
    return [run for part in views.runs(store, seqs) for run in part]


def spent_on(runs: list[Run]) -> Spent:
    unpriced = [run for run in runs if run.cost_usd is None]
    return Spent(
        sum(run.cost_usd or 0 for run in runs),
        sum(run.input_tokens or 0 for run in runs),
        sum(run.output_tokens or 0 for run in runs),
        sum((run.input_tokens or 0) + (run.output_tokens or 0) for run in unpriced),
    )


def open_fields(scheduler: Scheduler, ref: str) -> frozenset[str] | None:
    """The only fields of the task that the caller may edit, or None for any."""
    state = scheduler.state
    row = tasks.get(state.store, scheduler.find(ref))
    return rights.open_fields(scheduler.caller, state.settings, row, actions.rights_in_session(state, row))


def may_reply(scheduler: Scheduler, ref: str) -> bool:
    """Whether the task has a conversation that the caller may continue."""
    state = scheduler.state
    row = tasks.get(state.store, scheduler.find(ref))
    try:
        rights.require_may_instruct(scheduler.caller, state.settings, row, actions.rights_in_session(state, row), "")
    except Forbidden:
        return False
    return state.settings.kind_of(row.agent).history


class Lane(Struct):
    """A task's row on the timeline. Each span is a first and a last slot: slots too close to draw apart share one."""

    task: Task
    count: int
    spans: list[tuple[int, int]]


class Timeline(Struct):
    """`tasks` counts those with a slot before `end`, up to `overview.MOST_COUNTED`. Only the soonest have lanes."""

    start: int
    end: int
    tasks: int
    lanes: list[Lane]


def next_day(scheduler: Scheduler, lanes: int) -> Timeline:
    store, now = scheduler.state.store, scheduler.now()
    end = now + DAY_MS
    found, soonest = [], lookup.upcoming(store, -1, end, lanes)
    for task in soonest:
        # A task that was paused or cancelled in mid-turn is still in the queue, but has no slots to come.
        if task.status in ("pending", "running") and (row := tasks.find(store, task.id)):
            found.append(_lane(task, row.anchor, now, end))
    beyond = overview.count_upcoming(store, end) - lanes if len(soonest) == lanes else 0
    return Timeline(now, end, len(found) + beyond, found)


def slots_if_saved(scheduler: Scheduler, schedule: Schedule, ref: str | None, count: int) -> list[int]:
    """The next slots under `schedule`. If the task `ref` already has that schedule, an interval keeps its phase."""
    now = scheduler.state.clock()
    row = tasks.get(scheduler.state.store, scheduler.find(ref)) if ref else None
    anchor = row.anchor if row and row.schedule == schedule else None
    return schedules.upcoming(schedule, anchor or now, now, count)


def _lane(task: Task, anchor: int | None, now: int, end: int) -> Lane:
    # The current slot may be off the schedule, if it is overdue or a retry.
    first = max(task.scheduled_for or now, now)
    lane, schedule = Lane(task, 1, [(first, first)]), task.schedule
    if anchor is None or not isinstance(schedule, Every | Cron):
        return lane
    for low, high in holidays.spans_between(task.except_holidays, schedule, first + 1, end):
        count, slots = schedules.slots_between(schedule, anchor, low, high, DAY_MS // STRETCH_MS)
        lane.spans += (
            [(slot, slot) for slot in slots] if count == len(slots) else _merged_spans(schedule, anchor, low - 1, high)
        )
        lane.count += count
    return lane


def _merged_spans(schedule: Every | Cron, anchor: int, after: int, end: int) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    while (slot := schedules.next_slot(schedule, anchor, after)) <= end:
        start = spans.pop()[0] if spans and slot - after < STRETCH_MS else slot
        after = min(slot + STRETCH_MS, end)
        spans.append((start, schedules.slots_between(schedule, anchor, slot, after, 1)[1][0]))
    return spans
