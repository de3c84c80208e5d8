"""Remove ended tasks, and all that only they needed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from peewee import SQL, fn

from . import batches, branches, database, groups, inbox, usage
from .database import Store, as_json, each_of
from .keys import FILE_SCOPE
from .models import Accounts, Links, Sessions, Tasks
from .tasks import CAUSED_TASKS

GENERATED_SESSION = "s-????????-????-4???-*"

# The parents of each task that may still run, including a failed task that is kept and could be resumed. Replies to
# those parents count too, since a follower with --ask run is handed the text that they revised.
_AWAITED = """WITH RECURSIVE awaited (parent) AS (
    SELECT l.parent FROM links l CROSS JOIN tasks c ON c.seq = l.child
    WHERE c.completed_at IS NULL OR c.status IN ('failed', 'blocked') AND c.completed_at > ?2
    UNION SELECT l.parent FROM awaited a CROSS JOIN tasks c ON c.id = a.parent OR c.group_id = a.parent
    CROSS JOIN links l ON l.child = c.seq WHERE +c.status IN ('failed', 'blocked')
    UNION SELECT r.id FROM awaited a CROSS JOIN tasks p ON p.id = a.parent
    CROSS JOIN tasks r ON r.payer = coalesce(p.payer, p.seq) AND r.parent NOT NULL AND +r.root IS NULL)
    SELECT parent FROM awaited"""
# The ids of the tasks whose limits a live follow-up or reply draws on.
_LIMITING = """SELECT value ->> 1 FROM tasks d INDEXED BY tasks_payer, json_each(d.accounts)
    WHERE d.payer NOT NULL AND d.completed_at IS NULL"""
# A call in a provider's batch may yet be billed to its task, or to the --each task of its item.
_IN_BATCHES = """SELECT value FROM batch_calls c CROSS JOIN tasks t ON t.seq = c.task,
    json_each(json_array(t.seq, t.item_of)) WHERE c.batch NOT NULL AND t.completed_at NOT NULL AND value NOT NULL"""
# An ended task stays while its turn is being stopped, and while live tasks that it caused are counted under it. It also
# stays while a task file lists it, or the next `apply` would run it again; and while one of its followers may still
# run. Items are deleted with their task.
_PRUNABLE = f"""status IN ('completed', 'failed', 'blocked', 'cancelled') AND completed_at <= ?2 AND phase = 'idle'
    AND item_of IS NULL AND NOT EXISTS (SELECT 1 FROM keys WHERE task = tasks.seq AND scope GLOB '{FILE_SCOPE}*')
    AND NOT EXISTS (SELECT 1 FROM tasks i WHERE i.item_of = tasks.seq AND i.phase != 'idle')
    AND id NOT IN ({_AWAITED}) AND coalesce(group_id, '') NOT IN ({_AWAITED})
    AND NOT EXISTS (SELECT 1 FROM tasks d WHERE d.root = tasks.seq AND +d.status IN ('pending', 'paused'))
    AND id NOT IN ({_LIMITING}) AND seq NOT IN ({_IN_BATCHES})
    AND NOT EXISTS (SELECT 1 FROM tasks d WHERE d.payer = tasks.seq AND +d.status IN ('pending', 'paused'))"""
# A session that a caller named keeps its memory for that caller's next task.
_DISPOSABLE = f"owner IS NULL AND (deleted OR id GLOB '{GENERATED_SESSION}')"
_THESE = "IN (SELECT value FROM json_each(?))"


class _History(NamedTuple):
    """A table in which one task may have many large rows. Rows that share a `key` are deleted together."""

    key: str
    texts: tuple[str, ...]
    removal: str = "DELETE FROM {}"
    belongs: str = "h.task = tasks.seq"
    held: str = "0"
    """SQL for the bytes in other tables that may be deleted with a row."""

    @property
    def size(self) -> str:
        """Removing even a small row may change a page."""
        return f"{database.PAGE_BYTES} + {database.size_of(*(f'h.{text}' for text in self.texts))} + {self.held}"


_CONTENTS = "(SELECT total(length(data)) FROM run_contents CROSS JOIN contents USING (digest) WHERE run = h.seq)"

_OF_TASK = {
    # Half a turn would be a broken conversation for the session that remembers it.
    "steps": _History("turn", ("body", "answer")),
    "output": _History("seq", ("text",)),
    "snapshots": _History("rowid", ("text",)),
    "runs": _History("seq", ("reply", "error"), held=_CONTENTS),
    "revisions": _History("rowid", ("message",)),
    "approvals": _History("seq", ("arguments",)),
    "outbox": _History("seq", ("text",), "UPDATE {} SET task = NULL"),
}
_OF_LAST_TASK = f"""h.session = (SELECT seq FROM sessions WHERE seq = tasks.session AND {_DISPOSABLE}
    AND NOT EXISTS (SELECT 1 FROM tasks later WHERE later.session = tasks.session AND later.seq > tasks.seq))"""
_HISTORY = _OF_TASK | {"transcripts": _History("seq", ("message", "reply"), belongs=_OF_LAST_TASK)}
_SIZE = " + ".join(
    [f"{database.PAGE_BYTES} * (1 + (SELECT count(*) FROM tasks i WHERE i.item_of = tasks.seq))", groups.SIZE_WITH_ROW]
    + [f"(SELECT total({rows.size}) FROM {table} h WHERE {rows.belongs})" for table, rows in _HISTORY.items()]
)


def prunable(store: Store, ended_by: int) -> list[int]:
    return store.column(f"SELECT seq FROM tasks WHERE {_PRUNABLE} ORDER BY seq", [None, ended_by])


def caused(store: Store, ended_by: int) -> list[int]:
    """The prunable tasks that a webhook or an agent made."""
    return sorted(store.column(f"SELECT seq FROM {CAUSED_TASKS} AND {_PRUNABLE}", [None, ended_by]))


def in_parts(store: Store, candidates: Sequence[int]) -> Iterator[Sequence[int]]:
    """Split tasks into parts that fit one transaction. A larger task comes alone, and needs `shorten` first."""
    return database.by_size(store, "tasks", _SIZE, candidates, lambda: database.part_bytes(store))


def shorten(store: Store, task: int, ended_by: int) -> bool:
    """Delete one transaction's worth of a task's history. False if the rest now fits in one, so nothing was deleted.

    The steps of its current turn stay, since the task could still be resumed.
    """
    found = store.all(
        f"""SELECT turn, NOT EXISTS (SELECT 1 FROM tasks o WHERE o.session = tasks.session AND o.seq != tasks.seq)
        FROM tasks WHERE seq = ? AND {_PRUNABLE}""",
        [task, ended_by],
    )
    if not found:
        return False
    ((turn, alone),) = found
    # GROUP BY would copy every text into memory to sort it.
    pieces: Counter[tuple[str, object]] = Counter()
    for table, rows in (_HISTORY if alone else _OF_TASK).items():
        query = f"SELECT h.{rows.key}, {rows.size} FROM tasks CROSS JOIN {table} h WHERE {rows.belongs}"
        for key, size in store.all(f"{query} AND tasks.seq = ?", [task]):
            pieces[table, key] += size
    del pieces["steps", turn]
    count = database.fitting(pieces.values(), database.part_bytes(store))
    if count >= len(pieces):
        return False
    for table, rows in _HISTORY.items():
        keys = [key for source, key in list(pieces)[:count] if source == table]
        store.all(f"{rows.removal.format(table)} WHERE {rows.key} {_THESE}", [as_json(keys)])
    return True


def remove(store: Store, candidates: Sequence[int], ended_by: int) -> tuple[int, list[str]]:
    """Delete the candidates that are still prunable. Returns their number, and the ids of the deleted sessions."""
    gone = store.column(f"SELECT seq FROM tasks WHERE seq {_THESE} AND +{_PRUNABLE}", [as_json(candidates), ended_by])
    items = store.column(f"SELECT seq FROM tasks WHERE item_of {_THESE}", [as_json(gone)])
    return len(gone), delete(store, [*gone, *items])


def remove_retired_items(store: Store, each: int) -> None:
    """Delete the items of earlier slots, unless a stopping turn, a batch or a follow-up still needs them."""
    retired = (
        f"item_of = ? AND gathered IS NULL AND +group_id IS NULL AND phase = 'idle' AND seq NOT IN ({_IN_BATCHES})"
    )
    delete(store, store.column(f"SELECT seq FROM tasks WHERE {retired} AND id NOT IN ({_LIMITING})", [each]))


def delete(store: Store, seqs: Sequence[int]) -> list[str]:
    """Delete tasks in any state, with all their data. Returns the ids of the sessions that were deleted too."""
    usage.keep_of_pruned(store, seqs)
    branches.keep_of_pruned(store, seqs)
    store.all(Accounts.delete().where(Accounts.owner.in_(Tasks.select(Tasks.id).where(Tasks.seq.in_(each_of(seqs))))))
    gone = store.all(f"DELETE FROM tasks WHERE seq {_THESE} RETURNING seq, session, group_id", [as_json(seqs)])
    tasks = each_of(seqs)
    # An ended follow-up may outlast its payer, and be resumed.
    store.all(Tasks.update(payer=Tasks.seq).where(Tasks.payer.in_(tasks)))
    batches.drop_unless_sent(store, seqs)
    store.all(Links.delete().where(Links.child.in_(tasks)))
    for table, rows in _OF_TASK.items():
        store.all(f"{rows.removal.format(table)} WHERE task {_THESE}", tasks.params)
    for table in ("spend", "repeats", "inputs", "chain_slots", "keys", "item_keys"):
        store.all(f"DELETE FROM {table} WHERE task {_THESE}", tasks.params)
    group_ids = {group_id for _, _, group_id in gone}
    groups.forget_empty(store, group_ids)
    inbox.forget(store, [task for task, _, _ in gone], group_ids)
    in_use = fn.EXISTS(Tasks.select(Tasks.seq).where(Tasks.session == Sessions.seq))
    left = Sessions.delete().where(Sessions.seq.in_(each_of(seq for _, seq, _ in gone)), SQL(_DISPOSABLE), ~in_use)
    sessions = dict(store.all(left.returning(Sessions.seq, Sessions.id)))
    for table in ("transcripts", "run_requests"):
        store.all(f"DELETE FROM {table} WHERE session {_THESE}", [as_json(list(sessions))])
    return list(sessions.values())
