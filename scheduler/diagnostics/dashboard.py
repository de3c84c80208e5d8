"""What only the web page shows: a summary of each task, spend, what the visitor may do, and the timeline."""

from msgspec import Struct

from ...common.errors import Forbidden
from ...common.limits import DAY_MS
from ...common.records import Cron, Every, Outcome, Run, Schedule, Task
from ...store import chains, overview, tasks, usage, views
from ..lifecycle.deadlines import Batched, batched
from ..requests import actions, lookup, rights
from ..requests.lookup import holiday_of as holiday_of
from ..schedules import holidays, schedules
from ..service import Scheduler
from .overview import RESULT_CHARS, input_of, is_landing
from .usage import DaySpend, Waste, last_days, spend_by_day, waste

SPEND_DAYS = 30
STRETCH_MS = DAY_MS // 96
_OUTCOMES_SHOWN = 12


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
        summary.start_of_result = overview.start_of_result(state.store, seq, RESULT_CHARS)
        summary.input = input_of(scheduler, task)
        summary.warnings = overview.latest_warnings(state.store, seq)
    return summary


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


def branch_of(scheduler: Scheduler, ref: str, name: str) -> tuple[Task, str]:
    """The task that a reply to this branch would answer. `ref` is any task in the branch's repository."""
    from ..requests import branches

    branch = branches.find(scheduler.state, scheduler.caller, ref, name)
    return scheduler.view(branches.to_answer(scheduler.state, branch).task or 0), branch.name


def diff_of(task: Task, branch: str) -> tuple[str, str]:
    """The branch's diff against its base, and the commit at its tip."""
    from ..requests import branches

    return branches.diff(task, branch)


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
