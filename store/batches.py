"""Batches at providers, and the model calls that wait for one."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from ..common.limits import DAY_MS
from .database import Store, as_json
from .rows import Row

CallState = Literal["gathered", "sent", "answered", "ordinary"]
"""A call is `gathered` until a batch takes it. One that no batch will answer is to be made as an `ordinary` call."""


class Call(Struct, gc=False):
    """The model call at which `run` was suspended. It follows step number `step` of `turn`.

    `agent` and `revision` are the task's at the time of the call. `tokens` is an estimate of the input.
    """

    run: int
    task: int
    turn: str
    step: int
    revision: int
    agent: str
    group_id: str | None
    deadline: int
    created_at: int
    tokens: int
    permit_request: bytes
    state: CallState = "gathered"
    batch: int | None = None
    permit: bytes | None = None


class Batch(Struct):
    """A provider batch. It is stored before it is sent, and `label` finds it at the provider after a crash.

    sending    It is on its way, or the sender died and nobody has looked yet.
    doubtful   The provider cannot tell yet whether it arrived.
    open       It has a `provider_id`.
    collected  All its calls are settled, and only its files are left to delete.
    """

    seq: int
    label: str
    agent: str
    agent_json: str
    """The agent's address, model and prices when the batch was sent, since the settings may change meanwhile."""
    day: str
    size: int
    created_at: int
    look_at: int
    state: Literal["sending", "doubtful", "open", "collected"] = "sending"
    provider_id: str | None = None
    cancelled_at: int | None = None
    hurried: bool = False
    """Its cut-off has come, so the calls that it does not answer are made as ordinary ones."""
    owner: str | None = None
    """The leader whose `worker` is running an errand for this batch."""
    worker: str | None = None
    error: str | None = None
    """Why the latest errand failed."""


class Gathered(Struct):
    """Unsent calls that can share a batch: their earliest `deadline`, and when the first and the last arrived."""

    agent: str
    group_id: str | None
    count: int
    deadline: int
    first_at: int
    last_at: int


_CALL = ", ".join(Call.__struct_fields__)
_BATCH = ", ".join(Batch.__struct_fields__)
_THESE = "IN (SELECT value FROM json_each(?1))"


def exist(store: Store) -> bool:
    """Whether a leader has anything to send or to collect."""
    query = "SELECT 1 FROM batches UNION ALL SELECT 1 FROM batch_calls WHERE state = 'gathered' LIMIT 1"
    return bool(store.all(query))


# Calls


def _calls(store: Store, where: str, parameters: Sequence[object]) -> list[Call]:
    return [Call(*row) for row in store.all(f"SELECT {_CALL} FROM batch_calls WHERE {where}", parameters)]


def add_call(store: Store, call: Call, request: bytes) -> None:
    store.all(
        f"INSERT INTO batch_calls ({_CALL}, body) VALUES ({'?, ' * len(astuple(call))}?)", [*astuple(call), request]
    )


def call_of(store: Store, row: Row) -> Call | None:
    """The call that comes next in the task's turn, if it has been left to a batch."""
    where = "task = ?1 AND turn = ?2 AND step = (SELECT max(seq) FROM steps WHERE turn = ?2)"
    return next(iter(_calls(store, where, [row.seq, row.turn])), None) if row.turn else None


def calls_in(store: Store, batch: int, runs: Sequence[int] | None = None) -> list[Call]:
    """The batch's unanswered calls, or only those of the given runs."""
    if runs is None:
        return _calls(store, "batch = ?", [batch])
    return _calls(store, f"run {_THESE} AND +batch = ?2", [as_json(runs), batch])


def body_of(store: Store, run: int) -> bytes:
    body: bytes = store.value("SELECT body FROM batch_calls WHERE run = ?", [run])
    return body


def gathered(store: Store) -> list[Gathered]:
    """The sets of unsent calls, earliest deadline first."""
    rows = store.all(
        """SELECT agent, group_id, count(*), min(deadline), min(created_at), max(created_at) FROM batch_calls
        WHERE state = 'gathered' GROUP BY agent, group_id ORDER BY 4"""
    )
    return [Gathered(*row) for row in rows]


def first_of(store: Store, calls: Gathered, due_by: int, limit: int) -> list[Call]:
    where = (
        "state = 'gathered' AND agent = ? AND group_id IS ? AND deadline <= ? ORDER BY deadline, created_at LIMIT ? + 0"
    )
    return _calls(store, where, [calls.agent, calls.group_id, due_by, limit])


def unanswered(store: Store, agent: str, due_by: int, now: int) -> tuple[int, int]:
    """How many of an agent's calls must be answered by `due_by`, and their mean input tokens.

    Calls that are over a day late are left out, since their tasks may have stopped.
    """
    query = """SELECT count(*), avg(tokens) FROM batch_calls
        WHERE state != 'answered' AND agent = ? AND deadline BETWEEN ? AND ?"""
    count, tokens = store.all(query, [agent, min(due_by, now) - DAY_MS, due_by])[0]
    return count, round(tokens or 0)


def waiting(store: Store) -> list[tuple[str, int, int, int]]:
    """For each agent: the calls that wait for a batch's answer, how many are sent, and their first deadline."""
    return store.all(
        """SELECT agent, count(*), sum(state = 'sent'), min(deadline) FROM batch_calls INDEXED BY batch_calls_unanswered
        WHERE state != 'answered' AND state != 'ordinary' GROUP BY agent ORDER BY 4"""
    )


def send(store: Store, batch: int, permits: Sequence[tuple[int, bytes]]) -> None:
    query = "UPDATE batch_calls SET state = 'sent', batch = ?, permit = ? WHERE run = ?"
    store.each(query, [(batch, permit, run) for run, permit in permits])


def answer(store: Store, answers: Sequence[tuple[int, bytes]]) -> None:
    store.each("UPDATE batch_calls SET state = 'answered', batch = NULL, body = ?2 WHERE run = ?1", answers)


def take_back(store: Store, runs: Sequence[int], state: Literal["gathered", "ordinary"]) -> None:
    store.all(f"UPDATE batch_calls SET state = ?2, batch = NULL WHERE run {_THESE}", [as_json(runs), state])


def drop(store: Store, runs: Sequence[int]) -> None:
    store.all(f"DELETE FROM batch_calls WHERE run {_THESE}", [as_json(runs)])


def drop_unless_sent(store: Store, tasks: Sequence[int]) -> list[int]:
    """Delete these tasks' calls, and return their runs.

    A call that is in a batch stays, since it may still be billed.
    """
    return store.column(
        f"DELETE FROM batch_calls WHERE task {_THESE} AND +batch IS NULL RETURNING run", [as_json(tasks)]
    )


def set_deadline(store: Store, run: int, deadline: int) -> None:
    store.all("UPDATE batch_calls SET deadline = ? WHERE run = ?", [deadline, run])


def wanted_in(store: Store, batch: int) -> tuple[int, int, int]:
    """For the batch's calls that a live task still needs: their number, earliest deadline and earliest arrival."""
    count, deadline, since = store.all(
        """SELECT count(*), min(c.deadline), min(c.created_at) FROM batch_calls c CROSS JOIN tasks t ON t.seq = c.task
        WHERE c.batch = ? AND t.turn = c.turn AND t.completed_at IS NULL""",
        [batch],
    )[0]
    return count, deadline or 0, since or 0


def restart_deadline(store: Store, row: Row, now: int) -> None:
    """If an edit changes `by`, count the new deadline from now. Call this before the edit is written."""
    query = (
        "UPDATE tasks SET by_since = ? WHERE seq = ? AND iif(json_valid(options), options ->> '$.by', NULL) IS NOT ?"
    )
    store.all(query, [now, row.seq, row.options.by])


def deadline_start(store: Store, row: Row) -> int:
    since = None if row.recurring else store.value("SELECT by_since FROM tasks WHERE seq = ?", [row.seq])
    return max(row.slot, since or 0)


def channel_of(store: Store, row: Row) -> str | None:
    """The channel that gets the task's outcome: its own, its --each task's or its group's."""
    channel: str | None = store.value(
        """SELECT coalesce(t.options ->> '$.notify', g.notify) FROM tasks t LEFT JOIN groups g USING (group_id)
        WHERE t.seq = ? AND json_valid(t.options)""",
        [row.item_of or row.seq],
    )
    return channel


# Batches


def all_batches(store: Store) -> list[Batch]:
    return [Batch(*row) for row in store.all(f"SELECT {_BATCH} FROM batches ORDER BY look_at")]


def next_seq(store: Store) -> int:
    return int(store.value("SELECT coalesce(max(seq), 0) + 1 FROM batches"))


def put(store: Store, batch: Batch) -> None:
    store.all(
        f"INSERT OR REPLACE INTO batches ({_BATCH}) VALUES ({', '.join('?' * len(astuple(batch)))})", astuple(batch)
    )


def remove(store: Store, batch: int) -> None:
    store.all("DELETE FROM batches WHERE seq = ?", [batch])


def look_again(store: Store, tasks: Sequence[int]) -> None:
    """Make the leader check at once on the batches that hold calls of these tasks."""
    store.all(
        f"""UPDATE batches SET look_at = 0
        WHERE (state != 'sending' OR owner NOT NULL) AND seq IN (SELECT batch FROM batch_calls WHERE task {_THESE})""",
        [as_json(tasks)],
    )
