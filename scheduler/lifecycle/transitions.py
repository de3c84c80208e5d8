"""The life cycle of a task. Each verb takes a row and returns the next one.

Only these change a row's status, its phase or its place in the queue. `policies` decides which verb applies.
"""

from contextlib import suppress
from typing import Any

from msgspec import DecodeError
from msgspec.structs import replace

from ...common.records import RETRYABLE, Status, Wait
from ...store.rows import Phase, Row, is_caused
from ...store.tasks import Draft

HEAD = 0
"""The position of a task that has begun its slot, so that nothing in its session overtakes it."""

_NEW_SLOT: dict[str, Any] = {
    "attempts": 0,
    "interruptions": 0,
    "turn": None,
    "isolation": "none",
    "cut_off": False,
    "last_slot": False,
}


# What the scheduler does


def schedule(row: Row, slot: int | None, now: int, *, not_before: int = 0) -> Row:
    """Make `slot` the current slot, with fresh attempts. With no slot it is due now. Only a pending task is queued."""
    row = replace(
        row,
        **_NEW_SLOT,
        slot=now if slot is None else slot,
        scheduled_for=slot,
        backlog=row.schedule_json is None,
        capped=is_caused(row.trigger),
        manual=False,
    )
    if row.status != "pending":
        return dequeue(row)
    due_at = max(slot or 0, not_before)
    return _enter(row, "scheduled", due_at, due_at) if due_at else _enter(row, "ready", now)


def retry(row: Row, at: int) -> Row:
    """Try the slot again at this time. The task keeps the head of its session meanwhile."""
    _require_queued(row, "be retried")
    return _enter(row, "retrying", HEAD, at)


def interrupt(row: Row) -> Row:
    """The turn stopped part-way, at no cost of an attempt. It goes on as soon as it can."""
    _require_queued(row, "be interrupted")
    return replace(_enter(row, "interrupted", HEAD), cut_off=True)


def end(row: Row, status: Status, now: int) -> Row:
    return replace(_enter(row, "idle"), status=status, completed_at=now)


def dequeue(row: Row) -> Row:
    """Take a task that is no longer pending out of the queue."""
    return _enter(row, "idle")


# Waiting


def wait(row: Row, until: Wait) -> Row:
    """Wait outside the queue, where the task holds up nobody."""
    return _waiting_for(until, _enter(row, "waiting")) if row.status == "pending" else dequeue(row)


def wait_for_next_slot(row: Row) -> Row:
    """For a follower in a recurring chain, which gets its slots from its parents."""
    return wait(replace(row, **_NEW_SLOT), Wait("task", (row.options.after or (row.id,))[0]))


def suspend(row: Row, until: Wait) -> Row:
    """Wait at the head of the session, on no worker."""
    _require_queued(row, "be suspended")
    return _waiting_for(until, _enter(row, "suspended", HEAD))


def park(row: Row, until: Wait) -> Row:
    """Make a queued task wait. It keeps its place only if it has begun, or is paused and was run by hand."""
    _require_queued(row, "wait")
    return suspend(row, until) if row.begun or row.status != "pending" else wait(row, until)


def wake(row: Row, now: int) -> Row:
    if row.phase == "suspended":
        return _enter(row, "resuming", HEAD)
    if row.phase == "waiting":
        early = row.scheduled_for == row.slot and row.slot > now
        return _enter(row, "scheduled", row.slot, row.slot) if early else _enter(row, "ready", now)
    return row


# What a caller asks for. A task that is `running` keeps its current slot until its run has closed.


def pause(row: Row, *, running: bool) -> Row:
    return replace(row if running else dequeue(row), status="paused", manual=False)


def cancel(row: Row, now: int, *, running: bool) -> Row:
    return replace(row if running else dequeue(row), status="cancelled", completed_at=now, last_slot=False)


def resume(row: Row, now: int, next_slot: int | None = None) -> Row:
    """Make the task pending again. A recurring task needs its `next_slot`.

    A one-shot keeps its finished steps, unless they caused its failure. One that had failed is never too late.
    """
    one_shot = not row.has_recurring_schedule
    slot = row.scheduled_for if one_shot else next_slot
    pending = replace(row, status="pending", completed_at=None, streak=0, tripped_at=None, owed_until=None)
    if row.phase != "idle":
        return replace(pending, scheduled_for=slot)
    keeps_steps = one_shot and (row.status == "paused" or row.last_error_category in (*RETRYABLE, "auth"))
    return replace(
        schedule(pending, slot, min(row.slot, now)),
        manual=one_shot and row.status != "paused",
        turn=row.turn if keeps_steps else None,
    )


def redo(row: Row, now: int) -> Row:
    """Rerun an ended one-shot from the start. It keeps its result until it has a new one."""
    return replace(resume(replace(row, slot=now, scheduled_for=row.scheduled_for and now), now), turn=None, digest=None)


def run_now(row: Row, now: int, *, rank: int = 0) -> Row:
    """Make the task due. A recurring task gets an extra slot, unless one of its own is due or has begun.

    `rank` orders the tasks of one session that are made due together. A task that waits goes on waiting.
    """
    row = replace(row, backlog=False, capped=False, manual=row.manual or not row.has_recurring_schedule)
    if row.wait_kind:
        return row
    if row.begun:
        return _enter(row, "resuming", HEAD)
    if row.is_due(now):
        return _enter(row, "ready", row.position)
    if row.has_recurring_schedule:
        row = replace(row, **_NEW_SLOT, manual=True)
    else:
        row = replace(row, status="pending", scheduled_for=row.scheduled_for and now)
    return _enter(replace(row, slot=now), "ready", now + rank)


def edit(row: Row, draft: Draft, *, running: bool) -> Row:
    """Take the draft's agent, message and options. Another agent, message or --attach drops the steps so far."""
    if (draft.agent, draft.message, draft.options_json) == (row.agent, row.message, row.options_json):
        return row
    edited = replace(row, revision=row.revision + 1, options_json=draft.options_json)
    with suppress(DecodeError):  # The edit may be what mends options that cannot be read.
        if (draft.agent, draft.message, edited.options.attach) == (row.agent, row.message, row.options.attach):
            return edited
    outside = row.outside_json if draft.message == row.message else draft.outside_json
    turn = row.turn if running else None
    return replace(edited, agent=draft.agent, message=draft.message, outside_json=outside, turn=turn)


def _enter(row: Row, phase: Phase, position: int | None = None, due_at: int | None = None) -> Row:
    return replace(
        row,
        phase=phase,
        position=position,
        due_at=due_at,
        wait_kind=None,
        wait_key=None,
        wait_until=None,
        answered=False,
    )


def _waiting_for(until: Wait, row: Row) -> Row:
    return replace(row, wait_kind=until.kind, wait_key=until.key, wait_until=until.deadline)


def _require_queued(row: Row, event: str) -> None:
    if row.position is None or row.wait_kind:
        raise ValueError(f"{row.id} is {row.phase}, so it cannot {event}")
