"""What becomes of a task before and after a turn. Each decision is a function of a row and the time."""

import random
from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ...common.limits import DAY_MS
from ...common.records import ENDED, RETRYABLE, Category, Cron, Every, Outcome, Status, Wait
from ...common.text import one_line
from ...store.database import Store
from ...store.rows import Row
from ...store.runs import Passed, Reason
from ...store.tasks import Draft, Source
from ...workers.protocol import Failure, Finished
from ..schedules import holidays
from ..schedules.schedules import next_slot, slots_between
from ..schedules.times import format_duration
from ..settings.blocks import TaskSettings
from . import transitions

HOUR_MS = 3_600_000
BREAKER_STREAK = 3
SOLO_AFTER_INTERRUPTIONS = 5
MOST_INTERRUPTIONS = 10
LONGEST_ANNOUNCED_MS = 8 * DAY_MS
WRONG_CLOCK_MS = DAY_MS

OVERLAP = "The task was still busy with an earlier slot."
BREAKER = f"After {BREAKER_STREAK} failures in a row that may have cost money, the task runs at most hourly."
OVERDUE = "A later slot was already due when the task could start."
NOTHING_TO_DO = "Its condition said that there was nothing to do."
RESCHEDULED = "The task was given a new time."


class Verdict(Struct, gc=False):
    """The task's next row, the outcome of its run or slot, and the slots that did not run.

    A `free` run cost no attempt, because its agent was unavailable. `later` has slots that were skipped after `passed`.
    """

    row: Row
    outcome: Outcome
    failure: Failure | None = None
    passed: Passed | None = None
    free: bool = False
    later: Passed | None = None


def backoff(settings: TaskSettings, retry: int) -> int:
    wait = min(settings.backoff_initial_ms << min(retry - 1, 40), settings.backoff_max_ms)
    return round(wait * (1 - settings.backoff_jitter * random.random()))


def choose_slot(row: Row, now: int) -> Verdict | None:
    """Choose which slot a scheduled task runs.

    None means its current slot, and the outcome `running` means a later one.
    """
    starts_over = row.phase == "interrupted" and not row.turn
    if row.manual or (row.begun and not starts_over):
        return None
    options = row.options
    if options.except_holidays and not starts_over and (holiday := _on_holiday(row, options.except_holidays, now)):
        return holiday
    # A task with a schedule is `ready` only if someone ran it by hand, and is then never too late.
    oldest = now - options.max_late_ms if options.max_late_ms and row.phase != "ready" else 0
    if starts_over or not row.has_recurring_schedule:
        return None if row.slot >= oldest else _miss(row, now)
    schedule, anchor = repeating(row)
    following = next_slot(schedule, anchor, row.slot)
    if row.slot >= oldest and (following > now or row.slot <= (row.owed_until or 0)):
        return None
    wanted = 1 if row.tripped_at else options.catch_up or 1
    # Decide only the slots before the next holiday. Overdue slots after it count toward --catch-up; its own do not.
    (_, until), *spans = holidays.spans_between(options.except_holidays, schedule, row.slot, max(now, row.slot))
    later, latest = slots_between(schedule, anchor, following, until, wanted)
    beyond = [slot for span in spans for slot in slots_between(schedule, anchor, *span, wanted)[1]]
    slots = [slot for slot in [row.slot, *latest, *beyond][-wanted:] if slot >= oldest]
    lost = 1 + later - sum(slot <= until for slot in slots)
    outcome: Outcome = "skipped" if row.tripped_at else "missed"
    passed = Passed(outcome, row.slot, lost, BREAKER if row.tripped_at else OVERDUE if slots else _too_late(row))
    if lost > later:
        armed = transitions.schedule(row, next_slot(schedule, anchor, until), now)
        reported = outcome == "missed" and not beyond
        return Verdict(armed, outcome, Failure("timeout", passed.why) if reported else None, passed)
    owed = [*slots, now] if until < now else slots
    # The task keeps its position, and moves to the first of these overdue slots. The rest are caught up later.
    row = replace(row, slot=owed[0], scheduled_for=owed[0], owed_until=owed[-1] if owed[1:] else None)
    return Verdict(row, "running", passed=passed if lost else None)


def _on_holiday(row: Row, place: str, now: int) -> Verdict | None:
    """If the current slot is on a holiday, skip it, with the later ones of that day that are due."""
    if not row.schedule or not (name := holidays.name_of(place, row.schedule, row.slot)):
        return None
    why = f"{name} is a public holiday in {place}."
    if not row.has_recurring_schedule:
        return None if row.phase == "ready" else skip(row, why, now)
    until = max(min(now, holidays.end_of_day(row.schedule, row.slot)), row.slot)
    count, _ = slots_between(*repeating(row), row.slot + 1, until, 0)
    armed = transitions.schedule(row, next_slot(*repeating(row), until), now)
    return Verdict(armed, "skipped", None, Passed("skipped", row.slot, 1 + count, why))


def _miss(row: Row, now: int) -> Verdict:
    """The current slot is too late to start."""
    passed = Passed("missed", row.slot, 1, why := _too_late(row))
    if row.has_recurring_schedule:
        armed = transitions.schedule(row, next_slot(*repeating(row), row.slot), now)
        # If a later slot is already due, report nothing: that slot either runs or gets its own report.
        return Verdict(armed, "missed", None if armed.is_due(now) else Failure("timeout", why), passed)
    failure = Failure("timeout", why)
    return Verdict(transitions.end(with_error(row, failure), "failed", now), "failed", failure, passed)


def _too_late(row: Row) -> str:
    return f"It could not start within {format_duration(row.options.max_late_ms or 0)} of its slot."


def after_turn(
    row: Row,
    turn: Finished,
    now: int,
    settings: TaskSettings,
    *,
    repeatable: bool,
    paid: bool,
    wait: Wait | None = None,
) -> Verdict:
    """Decide what follows a turn.

    `repeatable` says that this kind of agent can be retried without repeating any effect.

    `paid` says that the current slot may have cost money. `wait` is what a suspended turn waits for.
    """
    failure = turn.failure
    if row.status == "cancelled" and turn.end != "replied":
        return Verdict(transitions.dequeue(replace(row, started_at=turn.started_at)), "cancelled")
    if failure and failure.hold:
        return _wait_for_agent(row, failure)
    if turn.end == "replied":
        row = succeeded(row, turn.reply or "", turn.digest, turn.started_at, turn.finished_at)
        return end_slot(row, "completed", None, now, busy_until=turn.finished_at)
    row = replace(row, started_at=turn.started_at)
    if wait:
        return requeue(transitions.suspend(row, wait), "interrupted")
    once_only = not repeatable and row.options.no_repeat
    if turn.end == "stopped" and not once_only:
        return _after_interruption(row, failure, now, paid)
    row = replace(row, attempts=row.attempts + 1)
    if turn.end == "skipped":
        return end_slot(with_error(row, None), "skipped", None, now, busy_until=turn.finished_at)
    failure = failure or Failure("crash", "The scheduler stopped during the turn.")
    outcome: Outcome = "failed"
    if failure.category == "crash" and once_only:
        failure = Failure("crash", f"{failure.message} Its outcome is unknown, and the task has --no-repeat.")
    elif failure.category not in RETRYABLE:
        outcome = "failed" if failure.category == "gave_up" else "blocked"
    elif row.attempts < (row.options.max_attempts or 1) and (repeatable or failure.category != "timeout"):
        pause = max(backoff(settings, row.attempts), min(failure.retry_after_ms or 0, LONGEST_ANNOUNCED_MS), 1)
        row = transitions.retry(with_error(row, failure), now + pause)
        return requeue(row, "retried", failure)
    return end_slot(row, outcome, failure, now, busy_until=turn.finished_at, paid=paid)


def succeeded(row: Row, reply: str, digest: str | None, started_at: int, finished_at: int) -> Row:
    """The row after an attempt that gave this reply."""
    return replace(
        row,
        attempts=row.attempts + 1,
        started_at=started_at,
        result=reply,
        digest=digest,
        last_success_at=finished_at,
        last_error=None,
        last_error_category=None,
    )


def with_error(row: Row, failure: Failure | None) -> Row:
    """The row with this as its last error, or with none."""
    return replace(row, last_error=failure and failure.message, last_error_category=failure and failure.category)


def _after_interruption(row: Row, failure: Failure | None, now: int, paid: bool) -> Verdict:
    """Requeue an interrupted turn.

    This costs no attempt, so it is bounded, in case the turn is what kills the scheduler.
    """
    count = row.interruptions + 1
    isolation = "solo" if count >= SOLO_AFTER_INTERRUPTIONS else row.isolation
    row = replace(transitions.interrupt(row), interruptions=count, isolation=isolation)
    if count < MOST_INTERRUPTIONS:
        return requeue(row, "interrupted", failure)
    cause = f"The turn was interrupted {count} times in a row. It may be what stops the scheduler."
    return end_slot(replace(row, attempts=row.attempts + 1), "failed", Failure("crash", cause), now, paid=paid)


def _wait_for_agent(row: Row, failure: Failure) -> Verdict:
    if row.turn:
        row = transitions.interrupt(row)
    if failure.hold == "budget":
        return requeue(row, "interrupted", failure, free=True)
    return requeue(with_error(row, failure), "retried", failure, free=True)


def requeue(row: Row, outcome: Outcome, failure: Failure | None = None, *, free: bool = False) -> Verdict:
    """The run has ended, but its slot has not.

    If the task was rescheduled meanwhile, it waits for the new time instead.
    """
    passed = None
    if row.status == "cancelled":
        row = transitions.dequeue(row)
    elif row.scheduled_for not in (None, row.slot) and not (row.has_recurring_schedule and row.manual):
        passed = Passed("skipped", row.slot, 1, RESCHEDULED)
        row = transitions.schedule(row, row.scheduled_for, 0)
    elif row.status == "paused" and not row.manual:
        row = transitions.dequeue(row)
    return Verdict(row, outcome, failure, passed, free)


def end_slot(
    row: Row, outcome: Outcome, failure: Failure | None, now: int, *, busy_until: int = 0, paid: bool = False
) -> Verdict:
    """The current slot has its outcome. Later slots up to `busy_until` passed while the task was running."""
    if failure:
        row = with_error(row, failure)
    if row.status == "cancelled":
        return Verdict(transitions.dequeue(row), outcome, failure)
    if row.last_slot and row.recurring:
        return Verdict(transitions.end(row, "cancelled", now), outcome, failure)
    if row.chain_root:
        if outcome != "skipped":
            row = _count_streak(row, now, paid_failure=paid and failure is not None)
        return Verdict(transitions.wait_for_next_slot(replace(row, last_scheduled_at=row.slot)), outcome, failure)
    if row.has_recurring_schedule:
        row = _count_streak(row, now, paid_failure=paid and failure is not None)
        row, passed = _rearm(row, outcome, now, min(busy_until, now))
        return Verdict(row, outcome, failure, passed)
    if row.scheduled_for not in (None, row.slot):
        # It was given a new time while it ran.
        return Verdict(transitions.schedule(row, row.scheduled_for, now), outcome, failure)
    status: Status = "failed" if outcome == "failed" else "blocked" if outcome == "blocked" else "completed"
    if row.last_scheduled_at != row.scheduled_for:
        row = replace(row, last_scheduled_at=row.scheduled_for)
    return Verdict(transitions.end(row, status, now), outcome, failure)


def leave_behind(row: Row, cause: str, now: int) -> Verdict:
    """Skip a follower's slot because a task before it failed.

    A one-shot is blocked until the failed task is resumed.
    """
    failure = Failure("dependency", cause)
    ended = end_slot(row, "skipped" if row.chain_root else "blocked", failure, now).row
    return Verdict(ended, "skipped", failure, Passed("skipped", row.slot, 1, cause, failure.category))


def skip(row: Row, cause: str, now: int, category: Category | None = None, reason: Reason | None = None) -> Verdict:
    """Skip a slot in which there is nothing to do, or that was not allowed to start."""
    verdict = end_slot(with_error(row, None), "skipped", None, now, busy_until=now)
    return Verdict(
        verdict.row, "skipped", None, Passed("skipped", row.slot, 1, cause, category, reason), later=verdict.passed
    )


def deny(row: Row, cause: str, now: int) -> Verdict:
    """The owner has denied the slot. A recurring task skips it, and a one-shot is cancelled."""
    if row.recurring:
        return skip(row, cause, now, reason="denied")
    row = transitions.cancel(replace(row, last_error=cause, last_error_category=None), now, running=False)
    return Verdict(row, "cancelled", None, Passed("skipped", row.slot, 1, cause, reason="denied"))


def lapse(row: Row, cause: str, now: int) -> Verdict:
    """Nobody approved the slot in time. A recurring task skips it, and a one-shot fails. Both go into the inbox."""
    if row.recurring:
        return skip(row, cause, now, "timeout")
    verdict = end_slot(row, "failed", Failure("timeout", cause), now)
    return replace(verdict, passed=Passed("skipped", row.slot, 1, cause, "timeout"))


def fail_unstarted(row: Row, outcome: Outcome, failure: Failure, now: int) -> Verdict:
    return unstarted(row, end_slot(row, outcome, failure, now))


def unstarted(row: Row, verdict: Verdict) -> Verdict:
    """Add a record of the failure to a verdict on a slot that had no run."""
    assert verdict.failure
    passed = Passed(verdict.outcome, row.slot, 1, verdict.failure.message, verdict.failure.category)
    return replace(verdict, passed=passed)


def set_aside(row: Row, error: Exception, now: int) -> Verdict:
    """Block a task whose stored data cannot be used, so that it holds up no other task."""
    cause = one_line(f"Its stored schedule, options or steps cannot be used: {error}", 500)
    failure = Failure("tool", f"{cause} Mend it with `tickwork task edit`, then resume it.")
    blocked = transitions.end(with_error(row, failure), "blocked", now)
    return Verdict(transitions.dequeue(row) if row.status == "cancelled" else blocked, "blocked", failure)


def dropped_slots(row: Row, now: int, why: str, *, running: bool) -> Passed | None:
    """The slots that have come due and will never run, if the task now goes on to a future one."""
    first = row.scheduled_for
    if first is None or first > now:
        return None
    if not row.has_recurring_schedule:
        return None if running or row.status in ENDED else Passed("skipped", first, 1, why)
    try:
        schedule, anchor = repeating(row)
        # A run in flight gives its own slot an outcome.
        if running and not row.manual and first <= row.slot:
            first = next_slot(schedule, anchor, row.slot)
        count, _ = slots_between(schedule, anchor, first, now, 0)
    except Exception:
        return None  # A damaged schedule must not stop the edit that mends it.
    return Passed("skipped", first, count, why) if count else None


def _count_streak(row: Row, now: int, *, paid_failure: bool) -> Row:
    """Count failures toward the breaker.

    Free failures do not count: slowing them saves nothing, and delays the recovery.
    """
    if not paid_failure:
        return replace(row, streak=0, tripped_at=None)
    streak = row.streak + 1
    return replace(row, streak=streak, tripped_at=row.tripped_at or (now if streak >= BREAKER_STREAK else None))


def _rearm(row: Row, outcome: Outcome, now: int, busy_until: int) -> tuple[Row, Passed | None]:
    schedule, anchor = repeating(row)
    first = row.scheduled_for or 0
    if not row.manual:
        row = replace(row, last_scheduled_at=row.slot)
        if first <= row.slot:
            first = next_slot(schedule, anchor, row.slot)
    if row.tripped_at and row.status != "paused":
        if outcome == "blocked" and now - row.tripped_at >= DAY_MS:
            return transitions.end(replace(row, scheduled_for=first), "blocked", now), None
        in_an_hour = next_slot(schedule, anchor, row.slot + HOUR_MS - 1)
        return transitions.schedule(row, first, now, not_before=in_an_hour), None
    # The slots of a paused task are recorded when it is resumed.
    if first > busy_until or row.cut_off or first <= (row.owed_until or 0) or row.status == "paused":
        return transitions.schedule(row, first, now), None
    count, _ = slots_between(schedule, anchor, first, busy_until, 1)
    passed = Passed("skipped", first, count, OVERLAP, reason="overlap")
    return transitions.schedule(row, next_slot(schedule, anchor, busy_until), now), passed


def next_future_slot(row: Row, now: int) -> int:
    """The task's next slot.

    If the clock was set back, no slot runs twice, unless the clock had been over a day ahead.
    """
    ran = row.last_scheduled_at or 0
    return next_slot(*repeating(row), ran if now < ran <= now + WRONG_CLOCK_MS else now)


def repeating(row: Row) -> tuple[Every | Cron, int]:
    schedule = row.schedule
    if row.anchor is None or not isinstance(schedule, Every | Cron):
        raise ValueError(f"{row.schedule_json} is not a recurring schedule")
    return schedule, row.anchor


class Effects(Protocol):
    """The `Writer` as chains, groups and approvals see it. It imports them, so they cannot import it."""

    store: Store
    now: int

    def save(self, row: Row) -> None: ...
    def edit(self, before: Row, after: Row, draft: Draft) -> Row: ...
    def end_waits(self, rows: Sequence[Row]) -> None: ...
    def reconsider(self, seqs: Iterable[int]) -> None: ...
    def touch(self, changed: Iterable[int]) -> None: ...
    def insert(self, source: Source, drafts: Sequence[Draft]) -> int: ...
    def number_run(self) -> int: ...
    def record(self, row: Row, passed: Passed | None) -> None: ...
    def conclude(self, row: Row, verdict: Verdict, *, report: bool = True) -> None: ...
    def fail_unstarted(self, row: Row, outcome: Outcome, failure: Failure) -> None: ...
    def set_aside(self, row: Row, error: Exception) -> Verdict: ...
