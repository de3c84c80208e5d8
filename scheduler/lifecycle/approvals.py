"""Ask the owner before a tool call or a slot, and act on the answer."""

from collections.abc import Sequence

import msgspec

from ...common.records import ASK_RUN, Wait
from ...common.stamps import new_id
from ...store import approvals, groups, sessions
from ...store import branches as stored_branches
from ...store.approvals import StoredApproval
from ...store.database import Store, as_json
from ...store.rows import Row
from ...store.runs import Branch
from ...workers.protocol import Decision, Input, Question
from ..schedules.schedules import next_slot
from ..schedules.times import format_duration
from . import inputs, notices, placeholders, policies, transitions
from .policies import Effects

# The options that an approval shows, beside the agent, message and input. Only the names in `env` are shown, as its
# values may be secrets.
_SHOWN = ("fallback", "workdir", "allow", "context", "attach", "if", "ifChanged", "setup", "check", "base")


def ask(store: Store, row: Row, question: Question, now: int, patience_ms: int) -> Wait:
    """Store a question, and send it to the task's channel. The task must be suspended on the wait in this commit."""
    step = None if question.tool == ASK_RUN else sessions.last_step(store, row.turn)
    new = StoredApproval(new_id("a"), row.seq, step, now, now + patience_ms, question.tool, question.arguments)
    approvals.add(store, new)
    if row.status == "pending":
        (approval,) = approvals.find(store, new.id, now)
        notices.about_approval(store, row, msgspec.structs.replace(approval, state="pending"), now)
    # Wake once before the approval expires, when the task's next slot comes, to report that slots are being skipped.
    lost_at = next_slot(*policies.repeating(row), max(row.slot, now)) if row.has_recurring_schedule else new.expires_at
    return Wait("approval", new.id, min(new.expires_at, lost_at))


def after_deadline(writer: Effects, row: Row) -> None:
    """The approval has expired, or the task's next slot has come while it waits."""
    asked = approvals.get(writer.store, row.wait_key or "")
    if asked.expires_at <= writer.now:
        writer.end_waits([row])
        return
    cause = f"Its slots are skipped while it waits for an approval: tickwork approve {asked.id}"
    notices.about_skips(writer.store, [row], f"behind {asked.id}", cause, writer.now)
    writer.save(msgspec.structs.replace(row, wait_until=asked.expires_at))


def ask_again(writer: Effects, row: Row) -> Row:
    """Void the approvals of a task whose work has changed, and wake it to ask again. Returns its next row."""
    approvals.void(writer.store, row.seq)
    return transitions.wake(row, writer.now) if row.wait_kind == "approval" else row


def decision_on_call(store: Store, row: Row, now: int) -> Decision | None:
    """The owner's decision on the first call that a resumed turn would make, if they were asked about it."""
    step = sessions.last_step(store, row.turn)
    if not step or not (asked := approvals.latest(store, row.seq, step)):
        return None
    question = Question(asked.tool, asked.arguments)
    if asked.void and not asked.used:
        return Decision(question, "open")
    if denial := _denial(asked, now):
        return Decision(question, "denied", denial)
    return Decision(question, "used" if asked.used else "approved" if asked.decision else "open")


def may_start(writer: Effects, row: Row, handed: Sequence[Input], patience_ms: int) -> bool:
    """Whether a task with --ask run may start. If not, ask, wait or end its slot.

    One approval covers every attempt at a slot, as long as what the slot would do stays the same.
    """
    store, now = writer.store, writer.now
    question = Question(ASK_RUN, _about_slot(store, row, handed))
    asked = approvals.latest(store, row.seq, None) if row.begun else None
    if asked and (asked.void or asked.arguments != question.arguments):
        asked = None
    if asked and (denial := _denial(asked, now)):
        writer.conclude(row, (policies.deny if asked.decision else policies.lapse)(row, denial, now))
        if row.recurring and not asked.decision:
            notices.about_stall(store, row, f"expired {asked.id}", denial, now)
    elif reply := next(filter(None, (each.live_reply for each in inputs.revised(store, row).values())), None):
        # The reply may still change the input, or add a commit that the owner has not read.
        writer.save(transitions.wait(row, Wait("task", reply)))
    elif asked and asked.decision == "approved":
        return True
    else:
        writer.save(transitions.suspend(row, ask(store, row, question, now, patience_ms)))
    return False


def _about_slot(store: Store, row: Row, handed: Sequence[Input]) -> str:
    options = msgspec.to_builtins(row.options)
    shown = {name: options.get(name) for name in _SHOWN}
    shown |= {"env": list(row.options.env or ()), "input": [each.text for each in handed]}
    if row.options.each and groups.has_items(store, row):
        # A resumed --each goes on with the items that it has, whatever its parent has said since.
        shown["input"] = [as_json(groups.item_values(store, row.seq))]
    shown["values"] = placeholders.values(store, row)
    branches = inputs.branches(store, row)
    shown["branch"] = "\n".join(branch.name for branch in branches)
    shown["commit"] = "\n".join(filter(None, (_tip(store, branch) for branch in branches)))
    return as_json({"agent": row.agent, "message": row.message} | {name: each for name, each in shown.items() if each})


def _tip(store: Store, branch: Branch) -> str | None:
    """The branch's latest commit. Another follower may have continued it since the parent left it."""
    tips = [each.commit for each in stored_branches.named(store, branch.name) if each.state == "waiting"]
    return tips[-1] if tips and branch.commit not in tips else branch.commit


def _denial(asked: StoredApproval, now: int) -> str | None:
    if asked.decision == "denied":
        return f"The owner denied it: {asked.reason}" if asked.reason else "The owner denied it."
    if not asked.decision and asked.expires_at <= now:
        return f"Nobody approved it within {format_duration(asked.expires_at - asked.created_at)}, so it was denied."
    return None
