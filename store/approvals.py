"""What the owner was asked, and what they decided."""

import msgspec
from msgspec import Struct

from ..common import limits
from ..common.records import Approval
from .database import Store
from .models import Approvals

_STATE = """coalesce(a.decision,
    iif(a.expires_at <= :now, 'expired', iif(t.wait_key IS a.id, 'pending', 'withdrawn')))"""
_SELECT = f"""SELECT a.id, coalesce((SELECT id FROM tasks WHERE seq = t.item_of), t.id), a.tool, a.arguments,
    a.created_at, a.expires_at, {_STATE}, a.reason"""
PENDING = """FROM tasks t INDEXED BY tasks_waits CROSS JOIN approvals a ON a.id = t.wait_key
    WHERE t.wait_kind = 'approval' AND a.expires_at > :now"""


class StoredApproval(Struct):
    """`arguments` is JSON. `step` is the step before the tool call, or None if the approval is for a whole slot."""

    id: str
    task: int
    step: int | None
    created_at: int
    expires_at: int
    tool: str
    arguments: str
    decision: str | None = None
    reason: str | None = None
    used: bool = False
    void: bool = False
    """The task has been edited since, so the owner has to be asked again."""


_STORED = Approvals.select(*(getattr(Approvals, name) for name in StoredApproval.__struct_fields__))


def add(store: Store, new: StoredApproval) -> None:
    store.all(Approvals.insert(**msgspec.structs.asdict(new)))
    # Approvals of calls and of slots are trimmed separately, so that many calls cannot push out their slot's approval.
    store.all(
        """DELETE FROM approvals WHERE task = ?1 AND (step IS NULL) = ?2 AND seq <= (
            SELECT seq FROM approvals WHERE task = ?1 AND (step IS NULL) = ?2 ORDER BY seq DESC LIMIT 1 OFFSET ?3)""",
        [new.task, new.step is None, limits.APPROVALS_KEPT],
    )


def latest(store: Store, task: int, step: int | None) -> StoredApproval | None:
    found = store.all(
        _STORED.where(Approvals.task == task, Approvals.step == step).order_by(Approvals.seq.desc()).limit(1)
    )
    return StoredApproval(*found[0]) if found else None


def get(store: Store, approval_id: str) -> StoredApproval:
    return StoredApproval(*store.all(_STORED.where(Approvals.id == approval_id))[0])


def decide(store: Store, approval_id: str, decision: str, reason: str | None) -> None:
    store.all(Approvals.update(decision=decision, reason=reason).where(Approvals.id == approval_id))


def void(store: Store, task: int) -> None:
    """Make the task's approvals void, except denials and those whose call has already begun."""
    store.all("UPDATE approvals SET void = 1 WHERE task = ? AND NOT used AND decision IS NOT 'denied'", [task])


def use(store: Store, task: int, step: int | None) -> None:
    store.all("UPDATE approvals SET used = 1 WHERE task = ? AND step = ? AND decision = 'approved'", [task, step])


def find(store: Store, start: str, now: int) -> list[Approval]:
    """Up to two approvals whose ids have this prefix, which is enough to tell if it is ambiguous."""
    return _read(
        store,
        """FROM approvals a CROSS JOIN tasks t ON t.seq = a.task
        WHERE a.id >= :start AND a.id < :start || char(1114111) LIMIT 2""",
        {"start": start, "now": now},
    )


def pending(store: Store, now: int) -> list[Approval]:
    """Oldest first."""
    return _read(store, f"{PENDING} ORDER BY a.seq", {"now": now})


def totals(store: Store, now: int) -> tuple[int, int | None]:
    """The number of pending approvals, and when the oldest was created."""
    count, oldest = store.all(f"SELECT count(*), min(a.created_at) {PENDING}", {"now": now})[0]
    return count, oldest


def _read(store: Store, source: str, parameters: dict[str, object]) -> list[Approval]:
    return [
        Approval(approval_id, task_id, tool, msgspec.json.decode(arguments), *rest)
        for approval_id, task_id, tool, arguments, *rest in store.all(f"{_SELECT} {source}", parameters)
    ]
