"""Which task comes after which, and where the latest slot of each recurring chain stands.

A parent is named by a task's id or a group's id.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, json

from ..common.records import Category, Status
from .database import Store, as_json, each_of
from .groups import DENIED, is_named_group, sql_is_named_group
from .models import Links, Tasks
from .rows import Row
from .runs import Branch

_THESE = "IN (SELECT value FROM json_each(?))"

Ending = Literal["success", "failure", "left_behind", "nothing"]
"""How a chain's task ended a slot. `left_behind` is a skip after a parent failed, and `nothing` is any other skip."""


def begin_slot(store: Store, seqs: Iterable[int], root: int, slot: int) -> None:
    store.each("REPLACE INTO chain_slots VALUES (?, ?, ?, NULL, NULL)", [(seq, root, slot) for seq in seqs])


def end_slot(store: Store, seq: int, ending: Ending, cause: str | None) -> bool:
    """False if the task had no current slot."""
    query = "UPDATE chain_slots SET ending = ?, cause = ? WHERE task = ? AND ending IS NULL RETURNING task"
    return bool(store.all(query, [ending, cause, seq]))


def latest_slot(store: Store, seq: int) -> tuple[int | None, Ending | None]:
    found = store.all("SELECT slot, ending FROM chain_slots WHERE task = ?", [seq])
    return found[0] if found else (None, None)


def has_open_slot(store: Store, seq: int) -> bool:
    """Whether the task has been given a slot of its chain and has not ended it yet."""
    return bool(store.all("SELECT 1 FROM chain_slots WHERE task = ? AND ending IS NULL", [seq]))


def slot_cause(store: Store, seq: int) -> str | None:
    found: str | None = store.value("SELECT cause FROM chain_slots WHERE task = ?", [seq])
    return found


def open_slot(store: Store, root: int) -> int | None:
    """The slot that is going through a chain, if one is."""
    slot: int | None = store.value("SELECT slot FROM chain_slots WHERE root = ? AND ending IS NULL LIMIT 1", [root])
    return slot


def forget_slots(store: Store, seqs: Iterable[int]) -> None:
    store.all(f"DELETE FROM chain_slots WHERE task {_THESE}", [as_json(list(seqs))])


class Parent(Struct, gc=False):
    """What a follower needs to know of a task. `slot`, `ending` and `cause` are those of `chain_slots`."""

    seq: int
    id: str
    label: str
    status: Status
    root: int | None
    """The recurring task that gives this one its slots, which may be the task itself."""
    backlog: bool
    replied: bool
    denied: bool
    category: Category | None
    error: str | None
    slot: int | None
    ending: Ending | None
    cause: str | None


class Child(Struct, gc=False):
    parent: str
    seq: int
    id: str
    group: str | None


def exist(store: Store) -> bool:
    """Whether the store has any chain. A watch has no links, but counts from its first poll."""
    return bool(store.value("SELECT EXISTS (SELECT 1 FROM links) OR EXISTS (SELECT 1 FROM item_keys)"))


def set_parents(store: Store, rows: Sequence[tuple[Row, Sequence[str]]]) -> None:
    """Replace each task's parents."""
    store.each("DELETE FROM links WHERE child = ?", [(row.seq,) for row, _ in rows])
    store.each(
        "INSERT INTO links VALUES (?, ?, ?)",
        [
            (parent, row.seq, row.group_id if is_named_group(row.group_id) else None)
            for row, after in rows
            for parent in after
        ],
    )


def parents(store: Store, ids: Sequence[str]) -> dict[str, Parent]:
    found = store.all(
        f"""SELECT t.seq, t.id, coalesce(t.name, t.id), t.status, iif(t.anchor IS NULL, t.chain_root, t.seq), t.backlog,
            t.result IS NOT NULL, {DENIED}, t.last_error_category, t.last_error, c.slot, c.ending, c.cause
        FROM tasks t LEFT JOIN chain_slots c ON c.task = t.seq WHERE t.id {_THESE}""",
        [as_json(ids)],
    )
    return {values[1]: Parent(*values) for values in found}


def children(store: Store, of: Iterable[str]) -> list[Child]:
    query = (
        f"SELECT l.parent, child, id, child_group FROM links l CROSS JOIN tasks ON seq = child WHERE l.parent {_THESE}"
    )
    return [Child(*values) for values in store.all(query, [as_json(list(of))])]


def below(store: Store, starts: Iterable[str]) -> list[Child]:
    """Every link below these tasks or groups. A follower of a group counts as following each of its members."""
    found: list[Child] = []
    seen = level = set(starts)
    while level:
        found += (reached := children(store, level))
        level = {node for child in reached for node in (child.id, child.group) if node} - seen
        seen |= level
    return found


def has_children(store: Store, parent: str) -> bool:
    return bool(store.all("SELECT 1 FROM links WHERE parent = ? LIMIT 1", [parent]))


def child_parts(store: Store, parent: str, limit: int) -> list[str]:
    """The ids of this parent's followers. Followers that belong to a group are listed once, by the group's id."""
    return store.column(
        """SELECT DISTINCT coalesce(child_group, (SELECT id FROM tasks WHERE seq = child)) FROM links
        WHERE parent = ? LIMIT ?""",
        [parent, limit],
    )


def parents_of(store: Store, children: Iterable[int]) -> list[str]:
    return store.column(f"SELECT DISTINCT parent FROM links WHERE child {_THESE}", [as_json(list(children))])


def of_tasks(store: Store, ids: Sequence[str]) -> list[tuple[int, int | None, list[str]]]:
    """The number, root and parents of each of these tasks that may still run, in the order of `ids`."""
    found = store.all(
        """SELECT seq, chain_root, (SELECT json_group_array(l.parent) FROM links l WHERE child = seq)
        FROM json_each(?) j CROSS JOIN tasks t ON t.id = j.value
        WHERE +status NOT IN ('completed', 'cancelled') ORDER BY j.key""",
        [as_json(ids)],
    )
    return [(seq, root, json.decode(parents)) for seq, root, parents in found]


def parents_of_group(store: Store, group_id: str) -> list[str]:
    return store.column(Links.select(Links.parent).where(Links.child_group == group_id).distinct())


def seqs_of(store: Store, ids: Iterable[str]) -> list[int]:
    return store.column(Tasks.select(Tasks.seq).where(Tasks.id.in_(each_of(ids))).order_by(Tasks.seq))


def set_root(store: Store, seq: int, root: int | None) -> None:
    store.all("UPDATE tasks SET chain_root = ? WHERE seq = ?", [root, seq])


def followers_of_root(store: Store, root: int) -> list[int]:
    """The tasks that get a slot whenever this root has one."""
    return store.column("SELECT seq FROM tasks WHERE chain_root = ? AND +status != 'cancelled'", [root])


def live_members(store: Store, group_ids: Iterable[str]) -> list[int]:
    query = f"SELECT seq FROM tasks WHERE group_id {_THESE} AND completed_at IS NULL"
    return store.column(query, [as_json(list(group_ids))])


class Said(Struct, gc=False):
    """What a parent has to hand on: its reply, or else its error. A `gathered` reply is that of an --each."""

    id: str
    label: str
    failed: bool
    gathered: bool
    text: str
    redacted: bool


# A recurring task keeps its last reply through later slots, so only `chain_slots` tells what one slot produced. A
# parent that has not ended must have failed, and been resumed after its follower began.
_ENDING = """iif(coalesce(t.anchor, t.chain_root), iif(c.slot IS :slot, coalesce(c.ending, 'failure'), 'nothing'),
    iif(t.status = 'completed', 'success', 'failure'))"""
_TEXT = f"""coalesce(CASE {_ENDING} WHEN 'success' THEN t.result WHEN 'nothing' THEN NULL
    ELSE coalesce(c.cause, t.last_error) END, '')"""
_REDACTED = "SELECT redacted FROM runs WHERE task = t.seq AND +outcome = 'completed' ORDER BY seq DESC LIMIT 1"
_SAYING = """FROM tasks t LEFT JOIN chain_slots c ON c.task = t.seq WHERE t.id IN (SELECT value FROM json_each(:after))
    OR t.group_id IN (SELECT value FROM json_each(:after)) AND +t.status != 'cancelled'"""


def said_bytes(store: Store, after: Sequence[str], slot: int, overhead: int) -> int:
    query = f"SELECT total(octet_length({_TEXT}) + :overhead) {_SAYING}"
    return int(store.value(query, {"after": as_json(after), "slot": slot, "overhead": overhead}))


def said(store: Store, after: Sequence[str], slot: int) -> list[Said]:
    """What each parent hands on, in the order of `after`. A group's members are in their own order."""
    found = store.all(
        f"""SELECT t.group_id, t.seq, t.id, coalesce(t.name, iif({sql_is_named_group("t.group_id")}, t.key, t.id)),
            {_ENDING} IN ('failure', 'left_behind'), EXISTS (SELECT 1 FROM tasks WHERE item_of = t.seq), {_TEXT},
            {_ENDING} = 'success' AND t.result NOT NULL AND coalesce(({_REDACTED}), FALSE)
        {_SAYING}""",
        {"after": as_json(after), "slot": slot},
    )
    position = {parent: number for number, parent in enumerate(after)}
    found.sort(key=lambda values: (position.get(values[2], position.get(values[0])), values[1]))
    return [Said(*values[2:]) for values in found]


def branches(store: Store, parent: str) -> list[Branch]:
    """The branch that a task's latest slot left, or else those of that slot's items."""
    found = store.all("SELECT seq, c.slot FROM tasks LEFT JOIN chain_slots c ON c.task = seq WHERE id = ?", [parent])
    for task_and_slot in found:
        own = """SELECT max(seq) FROM runs WHERE task = ?1 AND attempt > 0 AND slot = coalesce(?2, slot)"""
        of_items = f"""SELECT (SELECT max(seq) FROM runs WHERE task = i.seq) FROM tasks i
            WHERE item_of = ?1 AND +group_id NOT NULL AND iif((SELECT listed_slot FROM tasks WHERE seq = ?1),
                gathered = ({own}), +created_at = coalesce(?2, created_at))"""
        query = f"""SELECT branch, commit_id FROM runs WHERE seq IN ({own} UNION ALL {of_items})
            AND +branch NOT NULL ORDER BY task"""
        return [Branch(*row) for row in store.all(query, task_and_slot)]
    return []


def all_after(store: Store, parent: str) -> list[int]:
    """All tasks below a parent. For a group, this includes its members' followers, but not the members themselves."""
    query = "SELECT DISTINCT l.parent FROM links l CROSS JOIN tasks t ON t.id = l.parent WHERE t.group_id = ?"
    members = store.column(query, [parent]) if is_named_group(parent) else []
    return [child.seq for child in below(store, [parent, *members]) if child.group != parent]


def not_cancelled(store: Store, seqs: Sequence[int]) -> list[int]:
    query = "SELECT seq FROM tasks WHERE seq IN (SELECT value FROM json_each(?)) AND +status != 'cancelled'"
    return store.column(query, [as_json(seqs)])
