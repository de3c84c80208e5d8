"""Store which task comes after which, and decide from a follower's parents whether its slot runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from msgspec import Struct

from ...common.errors import BadInput
from ...common.text import last_words
from ...store import chains, groups, tasks
from ...store.chains import Ending, Parent
from ...store.database import Store
from ...store.rows import Row

_CAUSE_CHARS = 400
_LOADING_MS = 1000


Progress = Ending | Literal["live", "cancelled", "denied"]


class ParentState(Struct, gc=False):
    """The state of one parent. `awaits` is the id of the task or group that is still `live`, or that has failed."""

    state: Progress
    cause: str = ""
    awaits: str = ""
    backlog: bool = True
    look_again_ms: int | None = None


class Ruling(Struct, gc=False):
    """What becomes of the follower's slot, and the parent that decided it."""

    action: Literal["wait", "run", "skip", "leave_behind", "cancel"]
    by: ParentState
    backlog: bool = True


def rule(store: Store, row: Row, slot: int | None) -> Ruling:
    """Decide a follower's slot from its parents. `slot` is the chain's current slot, or None if it does not recur."""
    options = row.options
    after = options.after or ()
    found = chains.parents(store, after)
    standings = [
        _of_group(store, parent, row.wait_key)
        if groups.is_named_group(parent)
        else _of_task(found.get(parent), parent, slot)
        for parent in after
    ]
    ruling = _decide(standings, options.on or "success")
    # A --once-per task runs even if its parent has nothing new, since it may have items to retry or to gather.
    return Ruling("run", ruling.by) if ruling.action == "skip" and options.keeps_keys else ruling


def is_left_behind(store: Store, row: Row) -> bool:
    """Whether a parent's failure has blocked the task and still stands, so that resuming the task would be useless."""
    blocked = row.status == "blocked" and row.last_error_category == "dependency" and bool(row.options.after)
    return blocked and rule(store, row, None).action == "leave_behind"


def _decide(standings: list[ParentState], on: str) -> Ruling:
    # Keep the last parent in each state. It is likely to end last, so waiting for it wakes the follower least often.
    by_state = {standing.state: standing for standing in standings}
    backlog = all(standing.backlog for standing in standings)
    if cancelled := by_state.get("cancelled"):
        return Ruling("cancel", cancelled)
    if live := by_state.get("live"):
        return Ruling("wait", live)
    failed = by_state.get("failure") or by_state.get("left_behind")
    if on == "any" or (on == "failure" and failed):
        return Ruling("run", standings[0], backlog)
    if on == "failure":
        return Ruling("skip", ParentState("nothing", "Nothing before it failed."))
    if denied := by_state.get("denied"):
        return Ruling("cancel", denied)
    if failed:
        return Ruling("leave_behind", failed)
    if idle := by_state.get("nothing"):
        return Ruling("skip", idle)
    return Ruling("run", standings[0], backlog)


def _of_task(parent: Parent | None, task_id: str, slot: int | None) -> ParentState:
    if not parent:
        return ParentState("failure", f"It comes after {task_id}, which has been pruned.")
    state, cause = _state(parent, slot)
    if state == "failure":
        cause = f"It comes after {parent.label}, which failed: {last_words(cause or '', _CAUSE_CHARS)}"
    elif state == "nothing":
        cause = f"It comes after {parent.label}, which was skipped."
    # A task that was left behind passes its cause on as it is, so that the first failure is the one that is named.
    return ParentState(state, cause or "", parent.id, parent.backlog)


def _state(parent: Parent, slot: int | None) -> tuple[Progress, str | None]:
    if parent.root and parent.slot == slot and parent.ending:
        return parent.ending, parent.cause
    if parent.status == "cancelled":
        return "denied" if parent.denied else "cancelled", None
    if parent.root:
        # A parent that joined the chain after this slot began takes no part in the slot.
        return "live" if parent.slot == slot else "nothing", None
    if parent.status in ("failed", "blocked"):
        return "left_behind" if parent.category == "dependency" else "failure", parent.error
    if parent.status == "completed":
        return "success" if parent.replied else "nothing", None
    return "live", None


def _of_group(store: Store, group_id: str, last_awaited: str | None) -> ParentState:
    """The state of a group as a parent. Cancelled members are ignored, unless all are cancelled or one was denied."""
    if member := groups.live_member(store, group_id, tasks.seq_of(store, last_awaited)):
        return ParentState("live", awaits=tasks.id_of(store, member))
    if tasks.loader_of(store, group_id):
        return ParentState("live", awaits=group_id, look_again_ms=_LOADING_MS)
    counts = groups.counts(store, group_id)
    if not counts:
        return ParentState("failure", f"It comes after {group_id}, which has been pruned.")
    if failed := counts.get("failed", 0) + counts.get("blocked", 0):
        cause = f"It comes after {group_id}, in which {failed:,} of {sum(counts.values()):,} failed."
        return ParentState("failure", cause, group_id)
    if "cancelled" in counts and groups.any_denied(store, group_id):
        return ParentState("denied")
    if "completed" not in counts:
        return ParentState("cancelled")
    if not groups.any_replied(store, group_id):
        return ParentState("nothing", f"It comes after {group_id}, in which every task was skipped.")
    return ParentState("success")


_NAMES_SHOWN = 8


def relink(store: Store, seqs: Sequence[int]) -> list[int]:
    """Update links and roots after these tasks' `after` or schedule was written. Refuses a cycle, or two roots.

    Returns the tasks to reconsider: these, those whose root has changed, and the followers of their groups.
    """
    nodes: dict[str, set[str]] = defaultdict(set)
    for part in tasks.parts(seqs):
        rows = tasks.get_many(store, part)
        chains.set_parents(store, [(row, row.options.after or ()) for row in rows])
        chains.forget_slots(store, [row.seq for row in rows if not row.recurring])
        for row in rows:
            nodes[row.id] = set()
            if row.group_id and groups.is_named_group(row.group_id):
                nodes[row.group_id].add(row.id)
    changed = dict.fromkeys(seqs)
    for child in chains.below(store, list(nodes)):
        nodes[child.id].add(child.parent)
        if groups.is_named_group(child.parent):
            changed[child.seq] = None  # The member that it waits for may recur now, and so never end.
        if child.group:
            nodes[child.group].add(child.id)
    return list(changed | dict.fromkeys(_update_roots(store, _in_order(store, nodes))))


def _update_roots(store: Store, ids: list[str]) -> Iterator[int]:
    """Yields the tasks whose root has changed. `ids` has parents first, so each root is final when it is read."""

    @cache
    def roots_of(parents: tuple[str, ...]) -> list[int]:
        return sorted({parent.root for parent in chains.parents(store, parents).values() if parent.root})

    for seq, old_root, parents in chains.of_tasks(store, ids):
        if len(roots := roots_of(tuple(parents))) > 1:
            raise _two_roots(store, seq, roots)
        if (root := roots[0] if roots else None) != old_root:
            chains.set_root(store, seq, root)
            chains.forget_slots(store, [seq])
            if not groups.has_live(store, groups.of_items(row := tasks.get(store, seq))):
                groups.retire_items(store, row)  # They were for a slot of the old root.
            yield seq


def _in_order(store: Store, parents_of: dict[str, set[str]]) -> list[str]:
    try:
        return list(TopologicalSorter(parents_of).static_order())
    except CycleError as error:
        cycle: list[str] = error.args[1][::-1]
        found = chains.parents(store, cycle[:_NAMES_SHOWN])
        names = [found[node].label if node in found else node for node in cycle[:_NAMES_SHOWN]]
        path = " after ".join(names) + " …" * bool(cycle[_NAMES_SHOWN:])
        raise BadInput(f"That would be a cycle: {path}. Take one of these links out.", "after") from None


def _two_roots(store: Store, seq: int, roots: list[int]) -> BadInput:
    names = " and ".join(tasks.label(store, root) for root in roots[:2])
    return BadInput(
        f"{tasks.label(store, seq)} would follow two schedules, those of {names}, and so would have no one "
        "slot to join on. Put one of them after the other, or both after one root.",
        "after",
    )
