"""What tasks have spent, and what their schedules will spend in the coming month."""

from collections import Counter, defaultdict
from datetime import date, datetime, timedelta
from functools import cache, partial
from typing import Literal

import msgspec

from ...common.errors import BadInput
from ...common.limits import DAY_MS
from ...common.records import At, Record
from ...common.text import dollars
from ...store import branches, usage, views
from ...store.rows import read_schedule
from ..lifecycle.deadlines import Batched, batched
from ..schedules.schedules import slots_between
from ..schedules.times import local_day
from ..state import State

FORECAST_DAYS = 30
RECENT_RUNS = 100
WASTE_RUNS = 10
WASTE_SHARE = 0.9
_ADD_GUARD = "Run it less often, or only when the output of a command changes.", "--if-changed COMMAND"
_RUN_LESS = "Have its --if-changed command print only what matters, or run it less often.", "--every DURATION"


class DaySpend(Record):
    """`cost_usd` leaves out `unpriced_tokens`, which a model with no known price used.

    `saved_usd` is how much more the day's batches would have cost as ordinary calls.
    """

    day: str
    cost_usd: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    saved_usd: float = 0.0


class TaskSpend(Record):
    """The spend of one task and all that it caused, or of a group's one-shots. The task may have been pruned.

    `cost_usd` is null if all of its usage is unpriced. `nominal_usd` is what its runs on a subscription would have
    cost, and is not part of any other sum.
    """

    id: str | None
    label: str
    group: str | None
    tasks: int
    cost_usd: float | None
    input_tokens: int
    output_tokens: int
    unpriced_tokens: int
    nominal_usd: float = 0.0


class Forecast(Record):
    """`basis` is `unknown` if no turn has run yet, and `unpriced` if some of the task's usage has no known price."""

    id: str
    label: str
    slots: int
    basis: Literal["priced", "unpriced", "unknown"]
    cost_usd: float | None = None


class Waste(Record):
    """A recurring task whose paid runs nearly always say nothing. `forecast_usd` is what the quiet ones will cost."""

    id: str
    label: str
    paid_runs: int
    quiet_runs: int
    forecast_usd: float
    message: str
    fix: str
    command: str


class BranchCount(Record):
    """What became of a task's or a group's branches in the report's days, and how many wait now."""

    id: str | None
    label: str
    group: str | None
    landed: int
    discarded: int
    waiting: int
    cost_per_landed_usd: float | None


class UsageReport(Record):
    """`unmetered_agents` are programs, which do not report what they spend."""

    budget_usd: float
    today: DaySpend
    days: list[DaySpend]
    tasks: list[TaskSpend]
    nominal_usd: float
    forecast_days: int
    forecast_usd: float
    forecast: list[Forecast]
    waste: list[Waste]
    unmetered_agents: list[str]
    batches: list[Batched]
    saved_usd: float
    branches: list[BranchCount]


def last_days(state: State, days: int) -> list[str]:
    """Local days, oldest first and ending today."""
    today = date.fromisoformat(local_day(state.clock())[0])
    return [(today - timedelta(days=ago)).isoformat() for ago in reversed(range(days))]


def spend_by_day(state: State, days: int) -> list[DaySpend]:
    """The spend on each of the last `days`, including days with none."""
    wanted = last_days(state, days)
    found = usage.by_day(state.store, min(wanted, default=""))
    return [DaySpend(day, *found.get(day, ())) for day in wanted]


def report(state: State, days: int) -> UsageReport:
    by_day = spend_by_day(state, days)
    by_task = [TaskSpend(*row) for row in usage.by_task(state.store, by_day[0].day)]
    for task in by_task:
        if task.unpriced_tokens and not task.cost_usd:
            task.cost_usd = None
    ahead = forecast(state)
    return UsageReport(
        budget_usd=state.settings.budget.daily_usd,
        today=by_day[-1],
        days=by_day,
        tasks=sorted(by_task, key=lambda task: (-(task.cost_usd or 0), -task.nominal_usd, -task.unpriced_tokens)),
        nominal_usd=usage.nominal(state.store, by_day[0].day),
        forecast_days=FORECAST_DAYS,
        forecast_usd=sum(each.cost_usd or 0.0 for each in ahead),
        forecast=sorted(ahead, key=lambda each: (-(each.cost_usd or 0), each.basis == "priced")),
        waste=waste(state),
        unmetered_agents=[name for name, kind in state.settings.kinds.items() if kind.cost == "unknown"],
        batches=batched(state.store),
        saved_usd=sum(day.saved_usd for day in by_day),
        branches=_count_branches(state, by_day[0].day, by_task),
    )


def _count_branches(state: State, first_day: str, spent: list[TaskSpend]) -> list[BranchCount]:
    if branches.waiting(state.store):
        from ..requests.branches import reconcile

        reconcile(state)
    lines: dict[tuple[str | None, str, str | None], Counter[str]] = defaultdict(Counter)
    for task_id, label, group, fate in usage.branches(
        state.store, int(datetime.fromisoformat(first_day).timestamp() * 1000)
    ):
        lines[task_id, label, group][fate] += 1
    costs, found = {(each.id, each.group): each.cost_usd for each in spent}, []
    for (task_id, label, group), count in lines.items():
        cost, landed = costs.get((task_id, group)), count["landed"]
        each = cost / landed if cost and landed else None
        found.append(BranchCount(task_id, label, group, landed, count["discarded"], count["waiting"], each))
    return found


def forecast(state: State) -> list[Forecast]:
    """Each recurring task's slots in the coming days, times the average cost of its recent slots."""
    now, found = state.clock(), []
    slots_ahead = cache(partial(_slots_ahead, now=now))  # All parts of a chain have their root's.
    for task in usage.recurring(state.store):
        slots, kind = slots_ahead(task.schedule_json, task.anchor), state.settings.kind_of(task.agent)
        if kind.cost == "free":
            found.append(Forecast(task.id, task.label, slots, "priced", 0.0))
            continue
        recent = _recent(state, task)
        cost = recent.cost_usd / max(recent.turns + recent.skips, 1) * slots
        if kind.cost == "unknown" or recent.unpriced_tokens:
            found.append(Forecast(task.id, task.label, slots, "unpriced", cost or None))
        elif recent.turns:
            found.append(Forecast(task.id, task.label, slots, "priced", cost))
        else:
            found.append(Forecast(task.id, task.label, slots, "unknown"))
    return found


def waste(state: State) -> list[Waste]:
    """The recurring tasks whose paid runs nearly always say nothing, the most expensive first."""
    found = []
    for task in usage.recurring(state.store, last_days(state, FORECAST_DAYS)[0]):
        guarded = any(each.if_changed for each in views.tasks(state.store, [task.seq]))
        runs = usage.quiet(state.store, task.seq, RECENT_RUNS, guarded=guarded)
        if runs.paid < WASTE_RUNS or runs.quiet < WASTE_SHARE * runs.paid:
            continue
        recent = _recent(state, task)
        cost = (
            runs.cost_usd
            / max(recent.turns + recent.skips, 1)
            * _slots_ahead(task.schedule_json, task.anchor, state.clock())
        )
        message = (
            f"{runs.quiet} of its last {runs.paid} paid runs had nothing to say. "
            f"Such runs will cost about {dollars(cost)} in the next {FORECAST_DAYS} days."
        )
        # A follower has no interval of its own to lengthen.
        fix, flags = _RUN_LESS if guarded and not task.follows else _ADD_GUARD
        command = f"tickwork task edit {task.id} {flags}"
        found.append(Waste(task.id, task.label, runs.paid, runs.quiet, cost, message, fix, command))
    return sorted(found, key=lambda each: -each.forecast_usd)


def _recent(state: State, task: usage.Recurring) -> usage.Recent:
    """The task's recent turns, and the kinds of skip that will recur. For a follower, every kind will."""
    return usage.recent(state.store, task.seq, RECENT_RUNS, None if task.follows else ("guard", "overlap"))


def _slots_ahead(schedule_json: str, anchor: int, now: int) -> int:
    try:
        schedule = read_schedule(schedule_json)
        assert not isinstance(schedule, At)
        return slots_between(schedule, anchor, now + 1, now + FORECAST_DAYS * DAY_MS, 0)[0]
    except (msgspec.DecodeError, BadInput):
        return 0  # The leader blocks such a task at its next slot.
