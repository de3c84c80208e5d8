"""Each change in the life of a task, as a function from its row to its next row. Nothing else makes a row."""

from msgspec.structs import replace

from ...common.records import RETRYABLE, Category, Status, Trigger, Wait
from ...store.inserts import Draft
from ...store.rows import Phase, Row, is_caused

HEAD = 0
"""The position of a task that has begun its slot, so that nothing in its session overtakes it."""
SOLO_AFTER_INTERRUPTIONS = 5


def _enter(row: Row, phase: Phase, position: int | None = None, due_at: int | None = None) -> Row:
    return replace(row, phase=phase, position=position, due_at=due_at, wait_kind=None, wait_key=None, wait_until=None)


def _require_queued(row: Row, event: str) -> None:
    if row.position is None or row.wait_kind:
        raise ValueError(f"{row.id} is {row.phase}, so it cannot {event}")


# Which slot is in hand


def arm(row: Row, slot: int | None, now: int, *, not_before: int = 0) -> Row:
    """Take a new current slot, with fresh attempts. Without a slot it is due now. Only a pending task is queued."""
    row = replace(
        _afresh(row),
        slot=now if slot is None else slot,
        scheduled_for=slot,
        backlog=row.schedule_json is None,
        capped=is_caused(row.trigger),
        manual=False,
    )
    if row.status != "pending":
        return shelve(row)
    due_at = max(slot or 0, not_before)
    return _enter(row, "scheduled", due_at, due_at) if due_at else _enter(row, "ready", now)


def _afresh(row: Row) -> Row:
    return replace(row, attempts=0, interruptions=0, turn=None, isolation="none", cut_off=False, last_slot=False)


def catch_up(row: Row, slots: list[int]) -> Row:
    """Go on to the first of these overdue slots, in the same position. The rest are owed."""
    return replace(row, slot=slots[0], scheduled_for=slots[0], owed_until=slots[-1] if slots[1:] else None)


def plan(row: Row, slot: int | None) -> Row:
    """Set the schedule's next slot, and leave the current slot alone."""
    return replace(row, scheduled_for=slot)


def shelve(row: Row) -> Row:
    """Leave the queue, for a task that is no longer pending."""
    return _enter(row, "idle")


# What a turn did


def note_start(row: Row, at: int | None) -> Row:
    return replace(row, started_at=at)


def note_step(row: Row, turn: str) -> Row:
    return replace(row, turn=turn, interruptions=0)


def start_over(row: Row) -> Row:
    return replace(row, turn=None)


def charge(row: Row) -> Row:
    return replace(row, attempts=row.attempts + 1)


def succeed(row: Row, reply: str | None, digest: str | None, at: int) -> Row:
    return replace(row, result=reply, digest=digest, last_success_at=at, last_error=None, last_error_category=None)


def show(row: Row, reply: str | None) -> Row:
    """For a report, which may word a result otherwise than it is stored."""
    return replace(row, result=reply)


def fail(row: Row, category: Category | None, error: str | None) -> Row:
    return replace(row, last_error=error, last_error_category=category)


def retry(row: Row, at: int) -> Row:
    _require_queued(row, "be retried")
    return _enter(row, "retrying", HEAD, at)


def defer(row: Row) -> Row:
    """Its turn stopped part-way, through no fault of its own."""
    _require_queued(row, "be interrupted")
    return replace(_enter(row, "interrupted", HEAD), cut_off=True)


def interrupt(row: Row) -> Row:
    """Its worker or leader went away, which the turn may have caused."""
    count = row.interruptions + 1
    return replace(
        defer(row), interruptions=count, isolation="solo" if count >= SOLO_AFTER_INTERRUPTIONS else row.isolation
    )


def isolate(row: Row) -> Row:
    return replace(row, isolation="worker") if row.isolation == "none" else row


def count_streak(row: Row, streak: int, tripped_at: int | None) -> Row:
    return replace(row, streak=streak, tripped_at=tripped_at)


def note_slot_done(row: Row, slot: int | None) -> Row:
    return replace(row, last_scheduled_at=slot)


def end(row: Row, status: Status, now: int) -> Row:
    return replace(shelve(row), status=status, completed_at=now)


# The stored wait


def park(row: Row, wait: Wait) -> Row:
    """Wait outside the queue, holding up nobody. A turn that has begun is suspended instead."""
    _require_queued(row, "wait")
    return suspend(row, wait) if row.begun else _await(_enter(row, "waiting"), wait)


def suspend(row: Row, wait: Wait) -> Row:
    """Wait at the head of the session, on no worker."""
    _require_queued(row, "be suspended")
    return _await(_enter(row, "suspended", HEAD), wait)


def await_task(row: Row, key: str, deadline: int | None = None) -> Row:
    """Wait outside the queue for a parent or an item. A task that is not pending just leaves the queue."""
    return _await(_enter(row, "waiting"), Wait("task", key, deadline)) if row.status == "pending" else shelve(row)


def await_next_slot(row: Row) -> Row:
    """For a follower in a recurring chain, whose slots its parents give it."""
    return await_task(_afresh(row), (row.options.after or (row.id,))[0])


def take_slot(row: Row, slot: int, *, backlog: bool) -> Row:
    """A follower's slot is its root's, or else the moment at which its parents had ended."""
    return replace(row, slot=slot, backlog=backlog, manual=False)


def release(row: Row, now: int) -> Row:
    """A follower's parents have ended as it wanted."""
    return row if row.phase == "ready" else _enter(row, "ready", now)


def extend_wait(row: Row, deadline: int) -> Row:
    return replace(row, wait_until=deadline)


def _await(row: Row, wait: Wait) -> Row:
    return replace(row, wait_kind=wait.kind, wait_key=wait.key, wait_until=wait.deadline)


def wake(row: Row, now: int) -> Row:
    if row.phase == "suspended":
        return _enter(row, "resuming", HEAD)
    if row.phase == "waiting":
        early = row.scheduled_for == row.slot and row.slot > now
        return _enter(row, "scheduled", row.slot, row.slot) if early else _enter(row, "ready", now)
    return row


# What a caller asks for. A task that is `running` keeps its current slot until its run has closed.


def pause(row: Row, *, running: bool) -> Row:
    return replace(row if running else shelve(row), status="paused", manual=False)


def cancel(row: Row, now: int, *, running: bool) -> Row:
    return replace(row if running else shelve(row), status="cancelled", completed_at=now, last_slot=False)


def end_after_slot(row: Row) -> Row:
    return replace(row, last_slot=True)


def resume(row: Row, slot: int | None, now: int, *, keep_steps: bool = False) -> Row:
    """Make it pending, with `slot` next. A one-shot that had failed is run by hand, so it is never too late."""
    pending = replace(row, status="pending", completed_at=None, streak=0, tripped_at=None, owed_until=None)
    if row.phase != "idle":
        return plan(pending, slot)
    manual = not row.has_recurring_schedule and row.status != "paused"
    return replace(arm(pending, slot, min(row.slot, now)), manual=manual, turn=row.turn if keep_steps else None)


def resume_one_shot(row: Row, now: int) -> Row:
    """Steps that were done stay done, unless it was they that ended the turn."""
    sound = row.status == "paused" or row.last_error_category in (*RETRYABLE, "auth")
    return resume(row, row.scheduled_for, now, keep_steps=sound)


def hurry(row: Row) -> Row:
    return replace(row, backlog=False)


def run_now(row: Row, now: int, *, rank: int = 0) -> Row:
    """A recurring task gets a slot outside its schedule, unless one of its own is already in hand.

    `rank` orders the tasks of one session that are made due together. A stored wait stays as it is.
    """
    row = replace(row, backlog=False, capped=False, manual=row.manual or not row.has_recurring_schedule)
    if row.wait_kind:
        return row
    if row.begun:
        return _enter(row, "resuming", HEAD)
    if row.is_due(now):
        return _enter(row, "ready", row.position)
    if row.has_recurring_schedule:
        row = replace(_afresh(row), manual=True)
    else:
        row = replace(row, status="pending", scheduled_for=row.scheduled_for and now)
    return _enter(replace(row, slot=now), "ready", now + rank)


def redefine(row: Row, draft: Draft, *, running: bool) -> Row:
    """With another agent or message, the next attempt does not build on the steps so far."""
    edited = replace(row, options_json=draft.options_json)
    if (draft.agent, draft.message) == (row.agent, row.message):
        return edited
    outside = row.outside_json if draft.message == row.message else draft.outside_json
    edited = replace(edited, revision=row.revision + 1, agent=draft.agent, message=draft.message, outside_json=outside)
    return edited if running else start_over(edited)


def set_schedule(row: Row, draft: Draft) -> Row:
    return replace(row, schedule_json=draft.schedule_json, anchor=draft.anchor, owed_until=None, manual=False)


def as_started(row: Row, agent: str, message: str) -> Row:
    """For a turn in flight: an edit does not change what it was told, or which agent answers for it."""
    return replace(row, agent=agent, message=message)


def in_item(row: Row, item: Row) -> Row:
    """For the `tasks.*` tools. An item acts as its task, so that all items share its limits and its --ask."""
    return replace(row, message=item.message, outside_json=item.outside_json)


def take_over(row: Row, trigger: Trigger, attempts: int, created_at: int) -> Row:
    """For a task that was just inserted in the place of another scheduler's."""
    row = replace(row, capped=is_caused(trigger), attempts=attempts)
    return row if row.schedule_json else replace(row, slot=created_at, position=created_at)


# When the clock steps back


def pull_forward(row: Row, now: int) -> Row:
    """Move a ready task's position back to `now`, so that new tasks queue behind it."""
    return replace(row, position=now) if row.phase == "ready" else row


def shorten_backoff(row: Row, by: int) -> Row:
    return retry(row, max((row.due_at or 0) - by, 1)) if row.phase == "retrying" else row
