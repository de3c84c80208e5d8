"""What a caller can do to a stored task. Each `Change` returns the task's next row, and `apply` stores it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, Conflict, Forbidden, NotFound
from ...common.limits import MIB
from ...common.locks import SERVE
from ...common.records import ENDED, Approval
from ...common.text import clean, one_line
from ...store import approvals, chains, database, queue, runs, sessions, tasks
from ...store.database import Store
from ...store.rows import Row
from ..chains import parents
from ..lifecycle import policies, transitions
from ..schedules.times import format_local
from ..state import State
from ..validation.spelling import quote
from ..writer import Writer, writing
from . import rights
from .rights import Caller

Change = Callable[[State, Caller, Row, Writer], Row]
_PART_BYTES = 4 * MIB


def apply(state: State, caller: Caller, seqs: Sequence[int], change: Change) -> int:
    """Apply `change` to these tasks, one part in each transaction. Returns how many of them still exist."""
    count = 0
    for number, part in enumerate(
        database.by_size(state.store, "tasks", database.TASK_SIZE, seqs, lambda: _PART_BYTES)
    ):
        if number:
            state.store.make_way()
        with writing(state.store, state.clock) as writer:
            for row in tasks.get_many(state.store, part):
                count += 1
                if row.item_of:
                    owner = tasks.label(state.store, row.item_of)
                    raise Conflict(f"{row.id} is an item of {owner}, and goes where that task goes. Name that one.")
                if (changed := change(state, caller, row, writer)) is not row:
                    writer.save(changed)
        state.wake_leaders()
    return count


def cancel(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
    if row.status in ENDED:
        # Owners stop a chain by the name of its first task, which has often ended already.
        if not caller.parent:
            writer.chains.cancel_below(row)
        return row
    if caller.parent and caller.parent.seq == row.seq:
        return replace(row, last_slot=True)
    running = runs.is_running(state.store, row)
    if row.has_recurring_schedule:
        record_dropped(writer, row, "The task was cancelled.", running=running)
    return transitions.cancel(row, writer.now, running=running)


def pause(state: State, _caller: Caller, row: Row, _writer: Writer) -> Row:
    if row.status in ENDED:
        raise Conflict(f"{row.id} is {row.status}, so there is nothing to pause.")
    return transitions.pause(row, running=runs.is_running(state.store, row))


def resume(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
    rights.require_may_run(caller, state.settings, row, "resumed")
    if row.status in ("completed", "cancelled"):
        raise Conflict(f"{row.id} is {row.status}, and cannot be resumed. Create a new task.")
    if row.status == "pending":
        if row.options.keeps_keys:
            writer.chains.resume(row.seq)  # Its items run now, and the next slot hands their replies on.
        elif row.chain_root and row.options.each and chains.latest_slot(state.store, row.seq)[1] == "failure":
            writer.chains.repeat_slot(row)
        return row
    if parents.is_left_behind(state.store, row):
        return row  # Its parent failed, and resuming the parent will revive it.
    writer.chains.resume(row.seq)
    if row.phase == "idle" and row.last_error_category == "session":
        sessions.revive(state.store, row.session)
    return transitions.resume(row, writer.now, _skip_to_future(row, writer) if row.has_recurring_schedule else None)


def make_due(state: State, caller: Caller, row: Row, writer: Writer, *, rank: int = 0) -> Row:
    rights.require_may_run(caller, state.settings, row, "run")
    if row.status in ENDED or runs.is_running(state.store, row):
        return row
    if row.options.after and row.phase in ("idle", "waiting"):
        return _make_follower_due(state, caller, row, writer)
    if row.has_recurring_schedule and chains.open_slot(state.store, row.seq) is not None:
        return row  # Its chain is still on the current slot, so the caller waits for that slot.
    if row.has_recurring_schedule and row.phase == "idle":
        row = replace(row, scheduled_for=_skip_to_future(row, writer))
    return transitions.run_now(row, writer.now, rank=rank)


def _make_follower_due(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
    """A follower that is run by hand still waits for its parents."""
    if row.chain_root and row.status == "paused":
        raise Conflict(f"{row.id} is paused, and runs only in its chain. Resume it first.")
    if row.chain_root:
        writer.chains.repeat_slot(row)
    return resume(state, caller, row, writer) if row.status == "paused" else row


def run_now(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
    due = make_due(state, caller, row, writer)
    queue.reconsider_long_holds(state.store, writer.now)
    return row if due is row else hurry(state, caller, due, writer)


def hurry(state: State, _caller: Caller, row: Row, writer: Writer) -> Row:
    """A caller is waiting for this task, so take it and the tasks ahead of it in its session out of the backlog."""
    if row.position is None:
        return row
    writer.change(queue.backlog_ahead_of(state.store, row), lambda ahead: replace(ahead, backlog=False))
    return replace(row, backlog=False)


def _skip_to_future(row: Row, writer: Writer) -> int:
    """Record the slots that passed while a recurring task was paused or blocked, and return its next slot."""
    try:
        slot = policies.next_future_slot(row, writer.now)
    except (ValueError, msgspec.DecodeError):
        raise Conflict(f"The schedule of {row.id} cannot be read. Give it a new one with `task edit`.") from None
    record_dropped(writer, row, "", running=runs.is_running(writer.store, row))
    return slot


def record_dropped(writer: Writer, row: Row, why: str, *, running: bool) -> None:
    why = why if row.status == "pending" else f"The task was {row.status}."
    writer.chains.drop(row, policies.dropped_slots(row, writer.now, why, running=running))


def rights_in_session(state: State, row: Row) -> list[str]:
    return sessions.rights_in(state.store, sessions.id_of(state.store, row.session))


_NAMED = 5


@contextmanager
def noting_followers(store: Store, parent: str, note: Callable[[str], None]) -> Iterator[None]:
    """Wrap the cancelling of `parent`, a task or group id, and tell `note` which followers were cancelled too."""
    before = chains.not_cancelled(store, chains.all_after(store, parent))
    yield
    if lost := sorted(set(before) - set(chains.not_cancelled(store, before))):
        note(f"Also cancelled, further down the chain: {_names(store, lost)}.")


def _names(store: Store, seqs: list[int]) -> str:
    names = ", ".join(one_line(tasks.label(store, seq), 60) for seq in seqs[:_NAMED])
    return f"{names} and {len(seqs) - _NAMED:,} more" if seqs[_NAMED:] else names


def find_approval(state: State, ref: str) -> Approval:
    """Find an approval by its id, or by a prefix of its id."""
    start = clean(ref.strip()).removeprefix("a-")
    found = approvals.find(state.store, f"a-{start}", state.clock()) if start else []
    if not found:
        raise NotFound(f"There is no approval {quote(ref)}. `tickwork approvals` lists those that wait.", "id")
    if found[1:]:
        raise BadInput(f"{quote(ref)} matches several approvals. Give more of the id.", "id")
    return found[0]


def decide(state: State, caller: Caller, ref: str, *, approve: bool, reason: str | None = None) -> Approval:
    if not caller.in_person:
        raise Forbidden("Only the owner can decide an approval: in a terminal, on the page or in Telegram.")
    if reason and len(reason) > limits.ERROR_CHARS // 2:
        raise BadInput(f"The reason is longer than {limits.ERROR_CHARS // 2:,} characters. Shorten it.", "reason")
    store, settings = state.store, state.settings.tasks
    with writing(store, state.clock) as writer:
        approval = find_approval(state, ref)
        if approval.state != "pending":
            raise Conflict(f"{approval.id} {_too_late(approval)}. Nothing was changed.")
        approvals.decide(store, approval.id, "approved" if approve else "denied", clean(reason or "").strip() or None)
        writer.wake("approval", [approval.id])
        if settings.enabled and not settings.scheduler_enabled:
            row = tasks.get(store, approvals.get(store, approval.id).task)
            writer.request(SERVE, [(row.session, row.slot, row.seq)])
    state.wake_leaders()
    return find_approval(state, approval.id)


def _too_late(approval: Approval) -> str:
    if approval.state == "expired":
        return f"expired at {format_local(approval.expires_at)}, and so counts as denied"
    if approval.state == "withdrawn":
        return "no longer waits, because its task was edited, paused or cancelled"
    return f"was {approval.state} already"
