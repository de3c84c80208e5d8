"""What a turn is told of its task's branches, and what the end of a turn or of a landing means for them."""

import msgspec
from msgspec import Struct

from ...common import limits
from ...store import branches, runs, tasks, threads
from ...store.database import Store
from ...store.rows import Row
from ...store.tasks import Draft
from ...workers.protocol import EarlierBranch, Landing
from . import placeholders

_DISCARDS_TOLD = 5


class Plan(Struct):
    """Stored with a landing, or with its repair. `written` has the numbers of the branch's rows in the store.

    If the landing fails, `repair` is inserted as a reply to the task `mender`, and `repair_id` gets its id.
    """

    landing: Landing
    written: list[int] = []
    repair: Draft | None = None
    mender: str | None = None
    repair_id: str | None = None


def plan_of(store: Store, task: int) -> Plan | None:
    stored = branches.plan_of(store, task)
    return msgspec.json.decode(stored, type=Plan) if stored else None


def landed_by(store: Store, task: int) -> str | None:
    """The branch, if the task is a landing."""
    plan = plan_of(store, task)
    return plan.landing.branch if plan and not plan.landing.is_repair else None


def author(store: Store, row: Row) -> int:
    """The task that a turn's branch counts for: an item's --each task, or the first unpruned task of a thread."""
    thread = [row.item_of] if row.item_of else threads.members(store, row.seq)
    return min(each.seq for each in tasks.get_many(store, thread))


def record(store: Store, row: Row, slot: int, name: str, diffstat: str, commit: str) -> None:
    """Record that the slot has left its work on this branch."""
    runs.set_branch(store, row.seq, slot, name, diffstat, commit)
    run = runs.latest_at(store, row.seq, slot)
    branches.add(store, name, author(store, row), run, commit, placeholders.values(store, row))


def earlier(store: Store, row: Row, continued: str | None) -> list[EarlierBranch]:
    """The task's unreviewed and discarded branches, except the one that this slot works on. A reply has none."""
    task = row.item_of or row.seq
    found = branches.latest(store, task, "waiting", 2 * limits.BRANCHES_UNREVIEWED)
    own = continued, branches.left_by(store, row.seq, row.slot)
    found = [each for each in found if each.name not in own]
    found += branches.latest(store, task, "discarded", _DISCARDS_TOLD)
    return [EarlierBranch(each.name, each.commit, each.state == "discarded", each.reason) for each in found]
