"""The chain that a task is in, with how each part stands."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

from ...common.records import ENDED, Record, Status
from ...store import chains, groups, runs, tasks
from ...store.database import Store
from ...store.rows import Row
from ..lifecycle.waits import WAITS
from ..state import State
from . import lookup

MOST_PARTS = 200
FAILED = ("failed", "blocked")
_WORDS = {"success": "completed", "failure": "failed", "left_behind": "skipped", "nothing": "skipped"}


class Part(Record):
    """A task or, with an id such as `group:NAME`, a group. `depth` is the longest way to it from the chain's start.

    In a recurring chain, `state` is that of the latest slot. `items` counts an --each's items, or a group's tasks.
    """

    id: str
    name: str | None
    depth: int
    after: list[str]
    on: str
    state: str
    detail: str | None
    items: dict[Status, int] | None


def chain(state: State, seq: int) -> Sequence[Part]:
    """Parents come first. Of a very large chain, it has the parts nearest to the task."""
    store = state.store
    row = tasks.get(store, seq)
    start = tasks.get(store, row.item_of) if row.item_of else row
    parents_of = _graph(store, start)
    if len(parents_of) < 2:
        return []
    parts: dict[str, Part] = {}
    for node in TopologicalSorter(parents_of).static_order():
        after = parents_of[node]
        part = Part(
            node, None, max((parts[each].depth + 1 for each in after), default=0), after, "success", "", None, None
        )
        parts[node] = _fill_group(store, part) if groups.is_named_group(node) else _fill_task(state, part)
    return list(parts.values())


def _graph(store: Store, start: Row) -> dict[str, list[str]]:
    """The tasks of a group are one part, unless another task comes after one of them by name."""
    own = not groups.is_named_group(start.group_id) or chains.has_children(store, start.id)
    todo, parents_of = [start.id if own else start.group_id or ""], dict[str, list[str]]()
    while todo and len(parents_of) < MOST_PARTS:
        if (node := todo.pop(0)) not in parents_of:
            parents_of[node] = _parents(store, node)
            todo += [*parents_of[node], *chains.child_parts(store, node, MOST_PARTS)]
    return {node: [each for each in after if each in parents_of] for node, after in parents_of.items()}


def _parents(store: Store, node: str) -> list[str]:
    if groups.is_named_group(node):
        return chains.parents_of_group(store, node)
    return chains.parents_of(store, chains.seqs_of(store, [node]))


def _fill_group(store: Store, part: Part) -> Part:
    part.items = counts = groups.counts(store, part.id)
    worst = next((status for status in ("pending", "paused", *FAILED, "completed") if status in counts), "cancelled")
    part.state = worst if counts else "pruned"
    return part


def _fill_task(state: State, part: Part) -> Part:
    store = state.store
    if not (row := tasks.find(store, part.id)):
        part.state = "pruned"
        return part
    task = lookup.view(state, row.seq, with_result=False)
    part.name, part.on = task.name, task.on or "success"
    part.items = _item_counts(store, row) if task.each else None
    part.state, part.detail = task.status, task.waiting or task.last_error
    if task.status == "pending":
        part.state = _pending(row)
        if row.recurring and (ending := _latest_ending(store, row)):
            part.state, part.detail = _WORDS[ending], chains.slot_cause(store, row.seq)
        elif part.items and any(status not in ENDED for status in part.items) and row.wait_kind == "task":
            part.state = "running"
    elif task.status == "completed" and row.result is None:
        part.state, part.detail = "skipped", runs.latest_error(store, row.seq)
    return part


def _item_counts(store: Store, row: Row) -> dict[Status, int] | None:
    """The items of an earlier slot are kept until there are new ones, and say nothing of this slot."""
    if row.chain_root and groups.items_slot(store, row.seq) != chains.latest_slot(store, row.seq)[0]:
        return None
    return groups.counts_with_running(store, groups.of_items(row)) or None


def _pending(row: Row) -> str:
    if row.wait_kind:
        return WAITS[row.wait_kind].label
    return "retrying" if row.phase == "retrying" else "scheduled" if row.phase == "scheduled" else "queued"


def _latest_ending(store: Store, row: Row) -> chains.Ending | None:
    """None once the root has begun another slot, whose outcome is then the one that matters."""
    root = tasks.get(store, row.chain_root) if row.chain_root else row
    if root.begun or root.phase == "ready" or runs.is_running(store, root):
        return None
    return chains.latest_slot(store, row.seq)[1]


def members(store: Store, row: Row) -> list[int]:
    """The task, all that comes after it, and all that any of those waits for."""
    seqs = {row.seq, *(child.seq for child in chains.below(store, [row.id]))}
    level, seen = seqs.copy(), set[str]()
    while parents := set(chains.parents_of(store, level)) - seen:
        seen |= parents
        level = set(chains.seqs_of(store, parents)) | set(
            chains.live_members(store, filter(groups.is_named_group, parents))
        )
        seqs |= level
    return sorted(seqs)
