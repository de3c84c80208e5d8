"""The cases of trials, and the past runs that a trial replays or a group redoes."""

from collections.abc import Sequence

from msgspec import Struct

from ..common.records import Options, Outcome
from . import pruning
from .accounts import Account
from .database import Store, as_json
from .rows import CASE, TRIAL, Row, decode_options


class Past(Struct):
    """A run that reached its agent and ended its slot. `turn` names its steps, if it kept any."""

    seq: int
    id: str
    slot: int
    outcome: Outcome
    started_at: int
    reply: str | None
    message: str | None
    turn: str | None
    last_success_at: int | None


def past_runs(store: Store, task: int, limit: int, *, completed_first: bool = False) -> list[Past]:
    """The task's latest runs that a trial can replay, newest first."""
    rows = store.all(
        """SELECT seq, id, slot, outcome, started_at, reply, message,
            (SELECT turn FROM steps WHERE task = ?1 AND run = r.seq),
            (SELECT max(finished_at) FROM runs WHERE task = ?1 AND seq < r.seq AND +outcome = 'completed')
        FROM runs r WHERE task = ?1 AND attempt > 0 AND (+outcome = 'completed'
            OR +outcome IN ('failed', 'blocked') AND coalesce(input_tokens, message) NOT NULL)
        ORDER BY ?3 AND outcome = 'completed' DESC, seq DESC LIMIT ?2""",
        [task, limit, completed_first],
    )
    return [Past(*row) for row in rows]


def made_with(store: Store, row: Row) -> tuple[str | None, str | None, Options | None] | None:
    """The agent, message and options behind a task's result. None if it is of format 1, and was never edited.

    A fallback's answer counts as that of the agent which it stood in for, unless the fallback is now the task's agent.
    """
    for revision, agent, known, *earlier in store.all(
        """SELECT r.revision, r.agent, v.task, v.agent, v.message, v.options FROM runs r
        LEFT JOIN revisions v USING (task, revision)
        WHERE r.task = ? AND (+outcome = 'completed' OR ? AND +outcome IN ('failed', 'blocked'))
        ORDER BY outcome = 'completed' DESC, seq DESC LIMIT 1""",
        # A row that a reply has completed has a result, and only failed runs of its own.
        [row.seq, row.result is not None],
    ):
        if revision == row.revision:
            return row.agent, row.message, row.options
        if known or row.revision > 1:
            return agent if agent == row.agent else earlier[0], earlier[1], earlier[2] and decode_options(earlier[2])
    return None


def triable(store: Store, group_id: str) -> list[int]:
    """A group's members, except those that were cancelled or that a guard skipped."""
    query = (
        "SELECT seq FROM tasks WHERE group_id = ? AND (result NOT NULL OR +status NOT IN ('completed', 'cancelled'))"
    )
    return store.column(query, [group_id])


def add(store: Store, cases: Sequence[tuple[int, int, Sequence[Account], bytes]]) -> None:
    """Each entry has a newly inserted task, its payer, the accounts that it inherits, and its replay."""
    query = "UPDATE tasks SET payer = ?, accounts = ?, backlog = FALSE WHERE seq = ?"
    store.each(query, [(payer, as_json(charged), seq) for seq, payer, charged, _ in cases])
    store.each("INSERT INTO replays VALUES (?, ?)", [(seq, replay) for seq, _, _, replay in cases])


def replay(store: Store, case: int) -> bytes:
    return bytes(store.value("SELECT body FROM replays WHERE task = ?", [case]))


def stored(store: Store) -> list[str]:
    """The group of each trial that still has cases."""
    return store.column(f"SELECT DISTINCT group_id FROM group_counts WHERE group_id GLOB '{TRIAL}*'")


def remove_ended(store: Store, group_id: str) -> None:
    """Delete a trial's ended cases, except those whose turn is still being stopped."""
    gone = store.column(
        f"""SELECT seq FROM tasks t WHERE group_id = ? AND +item_of = {CASE} AND phase = 'idle'
        AND (SELECT owner FROM sessions WHERE seq = t.session) IS NULL""",
        [group_id],
    )
    store.all("DELETE FROM replays WHERE task IN (SELECT value FROM json_each(?))", [as_json(gone)])
    pruning.delete(store, gone)
