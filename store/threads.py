"""A thread is a task with the replies to it. A reply goes on from the branch and the conversation before it."""

from collections.abc import Iterator
from typing import NamedTuple

from ..common.records import NO_REPLY
from .database import Store
from .runs import Branch
from .views import NEWEST


class _Earlier(NamedTuple):
    run: int
    task: int
    slot: int
    branch: str | None


class Revised(NamedTuple):
    """What replies have made of a task's latest slot. `live_reply` is the id of one that has not ended."""

    live_reply: str | None
    text: str | None
    branch: Branch | None


def revised(store: Store, task_id: str) -> Revised:
    replies = """WITH RECURSIVE thread (seq, session) AS (SELECT seq, session FROM tasks WHERE id = ?1 UNION
        SELECT t.seq, t.session FROM thread CROSS JOIN tasks t
        ON t.session = thread.session AND t.parent = thread.seq AND t.root IS NULL)"""
    live = store.value(
        f"""{replies} SELECT id FROM thread JOIN tasks USING (seq)
        WHERE id != ?1 AND (phase != 'idle' OR status = 'paused')""",
        [task_id],
    )
    later_runs = store.all(
        f"""{replies} SELECT iif(outcome = 'completed', reply, NULL), branch, commit_id FROM runs
        WHERE task IN (SELECT seq FROM thread) AND +seq > (
            SELECT max(seq) FROM runs WHERE task = (SELECT seq FROM tasks WHERE id = ?1) AND attempt > 0)
        ORDER BY seq DESC""",
        [task_id],
    )
    text = next((reply for reply, _, _ in later_runs if (reply or "").strip() not in ("", NO_REPLY)), None)
    return Revised(live, text, next((Branch(name, commit) for _, name, commit in later_runs if name), None))


def first_of(store: Store, task: int) -> int:
    """The task that began the thread."""
    while parent := replied_to(store, task):
        task = parent
    return task


def replied_to(store: Store, task: int) -> int | None:
    """The task that this one replies to, if any. A follow-up has a `parent` too, but only a follow-up has a `root`."""
    parent: int | None = store.value("SELECT parent FROM tasks WHERE seq = ? AND root IS NULL", [task])
    return parent


def branch(store: Store, task: int) -> str | None:
    return next((earlier.branch for earlier in _before(store, task) if earlier.branch), None)


def conversation(store: Store, task: int) -> str | None:
    """The coding agent's id of the conversation that a reply resumes."""
    query = """SELECT body ->> '$.extra.conversation' AS id FROM steps WHERE task = ?1 AND json_valid(body)
        AND run IN (SELECT seq FROM runs WHERE task = ?1 AND slot = ?2) AND id NOT NULL ORDER BY seq DESC LIMIT 1"""
    found = (store.value(query, [earlier.task, earlier.slot]) for earlier in _before(store, task))
    return next(filter(None, found), None)


def _before(store: Store, task: int) -> Iterator[_Earlier]:
    """Newest first, back to the latest slot of the task that began the thread. Nothing if the task is not a reply.

    Other replies to the same task count, so that answering one report twice is one conversation.
    """
    before = NEWEST
    while parent := replied_to(store, task):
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
