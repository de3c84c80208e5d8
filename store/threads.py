"""A thread is a task with the replies to it. A reply goes on from the branch and the conversation before it."""

from collections.abc import Iterator
from typing import NamedTuple

from ..common.records import NO_REPLY
from .database import Store, as_json
from .runs import Branch, latest_attempt
from .views import NEWEST


class _Earlier(NamedTuple):
    run: int
    task: int
    slot: int
    branch: str | None


class Revised(NamedTuple):
    """A task's latest slot as the owner's replies have revised it.

    `live_reply` is the id of a reply that has not ended.
    """

    live_reply: str | None
    text: str | None
    branch: Branch | None
    redacted: bool
    by_branch: dict[str, tuple[str, bool]]
    """The latest answer to a reply that named each branch, and whether it was redacted."""


class Left(NamedTuple):
    """A branch, and the latest run that wrote to it."""

    branch: str
    diffstat: str | None
    task_id: str
    run_id: str


def members(store: Store, task: int) -> list[int]:
    """The thread that a task is in. The task that began it comes first, and may have been pruned."""
    first = task
    while parent := replied_to(store, first):
        first = parent
    return store.column(
        """WITH RECURSIVE thread (seq) AS (SELECT ?1 UNION SELECT t.seq FROM thread CROSS JOIN tasks t
            ON t.session = (SELECT session FROM tasks WHERE seq = ?2) AND t.parent = thread.seq AND t.root IS NULL)
        SELECT seq FROM thread""",
        [first, task],
    )


def revised(store: Store, task: int) -> Revised:
    replies = as_json([seq for seq in members(store, task)[1:] if seq != task])
    live = store.value(
        """SELECT id FROM tasks WHERE seq IN (SELECT value FROM json_each(?))
        AND (phase != 'idle' OR +status = 'paused')""",
        [replies],
    )
    later_runs = store.all(
        """SELECT iif(outcome = 'completed', reply, NULL), redacted, (SELECT on_branch FROM tasks WHERE seq = task),
            branch, commit_id FROM runs
        WHERE task IN (SELECT value FROM json_each(?)) AND +seq > ? ORDER BY +seq DESC""",
        [replies, latest_attempt(store, task)],
    )
    said = [run[:3] for run in later_runs if (run[0] or "").strip() not in ("", NO_REPLY)]
    text, redacted, _ = said[0] if said else (None, False, None)
    latest = next((Branch(name, commit) for *_, name, commit in later_runs if name), None)
    by_branch = {named: (reply, bool(was_redacted)) for reply, was_redacted, named in reversed(said) if named}
    return Revised(live, text, latest, bool(redacted), by_branch)


def replied_to(store: Store, task: int) -> int | None:
    """The task that this one replies to, if any. A follow-up has a `parent` too, but only a follow-up has a `root`."""
    parent: int | None = store.value("SELECT parent FROM tasks WHERE seq = ? AND root IS NULL", [task])
    return parent


def cause(store: Store, task: int) -> int | None:
    """The task that this one replies to, follows up or is an item of."""
    found: int | None = store.value("SELECT coalesce(parent, item_of) FROM tasks WHERE seq = ?", [task])
    return found


def follow_ups(store: Store, task: int, limit: int) -> list[int]:
    """The latest tasks that this one's turns made, oldest first."""
    query = """SELECT seq FROM tasks WHERE root = (SELECT coalesce(root, seq) FROM tasks WHERE seq = ?1) AND parent = ?1
        ORDER BY seq DESC LIMIT ?2"""
    return store.column(query, [task, limit])[::-1]


def branches(store: Store, task: int, limit: int) -> list[Left]:
    """Those that the task's thread and its items have left, the latest first."""
    found = store.all(
        """SELECT r.branch, r.diffstat, t.id, r.id, max(r.seq) AS latest
        FROM runs r CROSS JOIN tasks t ON t.seq = r.task WHERE r.branch NOT NULL AND r.task IN (
            SELECT value FROM json_each(?) UNION ALL SELECT seq FROM tasks WHERE item_of = ?)
        GROUP BY r.branch ORDER BY latest DESC LIMIT ?""",
        [as_json(members(store, task)), task, limit],
    )
    return [Left(*row[:-1]) for row in found]


def branch(store: Store, task: int) -> str | None:
    """The branch that a reply continues."""
    left = (earlier.branch for earlier in _before(store, task) if earlier.branch)
    return _named_branch(store, task) or next(left, None)


def _named_branch(store: Store, task: int) -> str | None:
    name: str | None = store.value("SELECT on_branch FROM tasks WHERE seq = ?", [task])
    return name


def conversation(store: Store, task: int, program: str | None) -> str | None:
    """The id of the conversation that a reply resumes. None if it is another program's, as after a takeover."""
    query = """SELECT body ->> '$.extra.conversation' AS id, body ->> '$.extra.program' FROM steps
        WHERE task = ?1 AND json_valid(body) AND run IN (SELECT seq FROM runs WHERE task = ?1 AND slot = ?2)
        AND id NOT NULL ORDER BY seq DESC LIMIT 1"""
    found = (row for earlier in _before(store, task) for row in store.all(query, [earlier.task, earlier.slot]))
    conversation, whose = next(found, (None, None))
    return conversation if whose in (None, program) else None


def _before(store: Store, task: int) -> Iterator[_Earlier]:
    """The runs that lead up to a reply, newest first, back to the thread's first task. Empty if the task is no reply.

    Other replies to the same task count, so that answering one report twice is one conversation. For a reply to a
    branch, these are the runs on that branch.
    """
    before = NEWEST
    while parent := replied_to(store, task):
        if name := _named_branch(store, task):
            query = """SELECT seq, task, slot, branch FROM runs WHERE branch = ? AND +seq < ? AND task IN (
                SELECT value FROM json_each(?) UNION ALL SELECT seq FROM tasks WHERE item_of = ?) ORDER BY +seq DESC"""
            thread = members(store, task)
            yield from (_Earlier(*row) for row in store.all(query, [name, before, as_json(thread), thread[0]]))
            return
        found = store.all(
            """SELECT seq, task, slot, branch FROM runs WHERE task IN (
                SELECT seq FROM tasks WHERE session = (SELECT session FROM tasks WHERE seq = ?1)
                AND (seq = ?1 OR parent = ?1 AND root IS NULL))
            AND +seq < ?2 AND attempt > 0 AND outcome NOT IN ('running', 'skipped') ORDER BY +seq DESC LIMIT 1""",
            [parent, before],
        )
        if not found:
            return
        yield (earlier := _Earlier(*found[0]))
        task, before = earlier.task, earlier.run
