"""Open, close and trim runs."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from ..common import limits
from ..common.records import Category, Options, Outcome, Usage
from ..common.stamps import new_id
from . import sessions
from .database import Store, as_json
from .rows import Row, decode_options

Reason = Literal["guard", "overlap", "chain_busy", "denied"]
"""Why a slot did not run, for the causes that code acts on. The run's error says it in words."""


class Open(Struct, gc=False):
    seq: int
    id: str
    task: int
    session: int
    slot: int
    attempt: int
    revision: int
    worker: str
    worker_pid: int | None
    started_at: int
    agent: str
    inputs: str | None = None
    """The digest of what a follower was handed. See `keep_inputs`."""


class Closed(Struct, gc=False):
    seq: int
    outcome: Outcome
    started_at: int
    finished_at: int
    reply: str | None = None
    error: str | None = None
    error_category: Category | None = None
    model: str | None = None
    message: str | None = None
    reason: Reason | None = None
    redacted: bool = False


class Passed(Struct, gc=False):
    """`count` slots, from `slot` on, that did not run."""

    outcome: Outcome
    slot: int
    count: int
    why: str
    category: Category | None = None
    reason: Reason | None = None


class Branch(Struct):
    """`commit` is None if format 2 stored the run."""

    name: str
    commit: str | None


class Given(Struct):
    """What a run was given. `options` is None if format 2 stored the run, and the task has been edited since."""

    message: str
    options: Options | None
    inputs_json: str | None


# The parameters are a task, its slot and whether it recurs. A one-shot has one slot, so all of its runs match.
_OF_SLOT = "task = ?1 AND (slot = ?2 OR NOT ?3)"
_OPEN_COLUMNS = ", ".join(Open.__struct_fields__)


def next_seq(store: Store) -> int:
    return int(store.value("SELECT coalesce(max(seq), 0) + 1 FROM runs"))


def start(store: Store, runs: Sequence[Open]) -> None:
    store.each(
        f"INSERT OR FAIL INTO runs ({_OPEN_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [astuple(run) for run in runs],
    )


def close(store: Store, runs: Sequence[Closed]) -> None:
    store.each(
        "UPDATE OR FAIL runs SET outcome = ?2, started_at = ?3, finished_at = ?4, reply = ?5, error = ?6,"
        " error_category = ?7, model = ?8, message = ?9, reason = ?10, redacted = ?11"
        " WHERE seq = ?1 AND outcome = 'running'",
        [astuple(run) for run in runs],
    )


def open_in(store: Store, session: int) -> Open | None:
    rows = store.all(f"SELECT {_OPEN_COLUMNS} FROM runs WHERE session = ? AND outcome = 'running'", [session])
    return Open(*rows[0]) if rows else None


def is_running(store: Store, row: Row) -> bool:
    run = open_in(store, row.session)
    return run is not None and run.task == row.seq


def seq_of(store: Store, task: int, run_id: str) -> int:
    """The number of the run with this id. Like the next two functions, it returns 0 if there is no such run."""
    return store.value("SELECT seq FROM runs WHERE task = ? AND id = ? ORDER BY seq DESC LIMIT 1", [task, run_id]) or 0


def latest_attempt(store: Store, task: int) -> int:
    return store.value("SELECT max(seq) FROM runs WHERE task = ? AND attempt > 0", [task]) or 0


def next_after(store: Store, task: int, seq: int) -> int:
    return store.value("SELECT min(seq) FROM runs WHERE task = ? AND seq > ?", [task, seq]) or 0


def erase(store: Store, seq: int) -> bool:
    """Delete a run that never reached its agent. False if it did reach it, and is kept."""
    query = """DELETE FROM runs WHERE seq = ? AND input_tokens IS NULL
        AND NOT EXISTS (SELECT 1 FROM steps WHERE task = runs.task AND run = runs.seq) RETURNING task"""
    if task := store.value(query, [seq]):
        sessions.forget_output(store, task, seq)
    return bool(task)


def record(store: Store, seq: int, row: Row, passed: Passed, now: int) -> None:
    store.all(
        "INSERT INTO runs (seq, id, task, session, revision, attempt, started_at, finished_at, outcome, slot, count,"
        " error, error_category, reason) VALUES (?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ?, ?)",
        [seq, new_id("r"), row.seq, row.session, row.revision, now, now, *astuple(passed)],
    )


def merge_with_previous(store: Store, task: int, seq: int) -> None:
    """Merge consecutive slots that did not run for the same reason into one record, which keeps the first slot."""
    previous = store.all(
        """DELETE FROM runs WHERE seq = (SELECT max(seq) FROM runs WHERE task = ?1 AND seq < ?2)
        AND (outcome, error) = (SELECT outcome, error FROM runs WHERE seq = ?2) RETURNING seq, slot, count""",
        [task, seq],
    )
    for merged, slot, count in previous:
        sessions.forget_output(store, task, merged)
        store.all("UPDATE runs SET slot = ?, count = count + ? WHERE seq = ?", [slot, count, seq])


def add_usage(store: Store, used: Sequence[tuple[int, Usage]]) -> None:
    store.each(
        "UPDATE runs SET input_tokens = coalesce(input_tokens, 0) + ?2,"
        " output_tokens = coalesce(output_tokens, 0) + ?3,"
        " cost_usd = coalesce(cost_usd + ?4, cost_usd, ?4) WHERE seq = ?1",
        [(seq, *astuple(usage)) for seq, usage in used],
    )


def add_nominal(store: Store, seq: int, usd: float) -> None:
    store.all("UPDATE runs SET nominal_usd = coalesce(nominal_usd, 0) + ? WHERE seq = ?", [usd, seq])


def set_branch(store: Store, task: int, slot: int, branch: str, diffstat: str, commit: str) -> None:
    """Record a branch on the latest attempt at the slot."""
    query = "UPDATE runs SET branch = ?, diffstat = ?, commit_id = ? WHERE seq = ?"
    store.all(query, [branch, diffstat, commit, latest_at(store, task, slot)])


def latest_at(store: Store, task: int, slot: int) -> int:
    """The latest attempt at the slot, or 0."""
    return store.value("SELECT max(seq) FROM runs WHERE task = ? AND slot = ? AND attempt > 0", [task, slot]) or 0


def latest_error(store: Store, task: int) -> str | None:
    error: str | None = store.value("SELECT error FROM runs WHERE task = ? ORDER BY seq DESC LIMIT 1", [task])
    return error


def latest_branch(store: Store, task: int) -> str | None:
    query = "SELECT branch FROM runs WHERE task = ? AND branch NOT NULL ORDER BY seq DESC LIMIT 1"
    branch: str | None = store.value(query, [task])
    return branch


class Yield(Struct):
    """A slot's cost, and the branch that its latest attempt left."""

    branch: str | None
    diffstat: str | None
    cost_usd: float | None
    nominal_usd: float | None


def latest_yield(store: Store, task: int) -> Yield:
    values = store.all(
        """SELECT branch, diffstat, sum(cost_usd), sum(nominal_usd), max(seq) FROM runs WHERE task = ?1
        AND slot = (SELECT slot FROM runs WHERE task = ?1 AND attempt > 0 ORDER BY seq DESC LIMIT 1)""",
        [task],
    )[0]
    return Yield(*values[:4])


def warnings_before(store: Store, row: Row) -> list[str]:
    """The warnings of the earlier attempts at the turn that the next attempt resumes."""
    query = """SELECT warnings FROM runs WHERE task = ?1 AND warnings IS NOT NULL
        AND seq >= (SELECT min(run) FROM steps WHERE turn = ?2) ORDER BY seq DESC LIMIT 1"""
    return read_warnings(store.value(query, [row.seq, row.turn]))


def read_warnings(stored: str | None) -> list[str]:
    return msgspec.json.decode(stored, type=list[str]) if stored else []


def warnings_of(store: Store, seq: int) -> list[str]:
    return read_warnings(store.value("SELECT warnings FROM runs WHERE seq = ?", [seq]))


def set_warnings(store: Store, seq: int, warnings: Sequence[str]) -> None:
    store.all("UPDATE runs SET warnings = ? WHERE seq = ?", [as_json(warnings), seq])


def add_warning(store: Store, seqs: Sequence[int], warning: str) -> None:
    query = "UPDATE runs SET warnings = json_insert(coalesce(warnings, '[]'), '$[#]', ?) WHERE seq = ?"
    store.each(query, [(warning, seq) for seq in seqs])


def absorb(store: Store, run: Open, earlier: Sequence[int]) -> None:
    """Merge earlier runs of the same turn into this one: their steps, output and usage.

    It already has their warnings.
    """
    for seq in earlier:
        for table in ("steps", "output"):
            store.all(f"UPDATE {table} SET run = ? WHERE task = ? AND run = ?", [run.seq, run.task, seq])
        store.all("UPDATE OR IGNORE run_contents SET run = ? WHERE run = ?", [run.seq, seq])
        query = "DELETE FROM runs WHERE seq = ? RETURNING input_tokens, output_tokens, cost_usd"
        add_usage(store, [(run.seq, Usage(*used)) for used in store.all(query, [seq]) if used[0] is not None])


def last_ending(store: Store, row: Row) -> int:
    """If the current slot has ended before and was resumed or repeated, the run that ended it. Otherwise 0."""
    query = f"""SELECT seq FROM runs WHERE {_OF_SLOT} AND outcome IN ('completed', 'failed', 'blocked')
        ORDER BY seq DESC LIMIT 1"""
    return store.value(query, [row.seq, row.slot, row.recurring]) or 0


def spent_on(store: Store, row: Row) -> Usage | None:
    """What the earlier attempts at the current slot used."""
    values = store.all(
        f"""SELECT sum(input_tokens), sum(output_tokens), sum(cost_usd + coalesce(nominal_usd, 0))
        FROM runs WHERE {_OF_SLOT} AND seq > ?4""",
        [row.seq, row.slot, row.recurring, last_ending(store, row)],
    )[0]
    return None if values[0] is None else Usage(*values)


def paid_agents(store: Store, row: Row) -> list[tuple[str, bool]]:
    """Each agent that may have been paid in the current slot, and whether its cost is known."""
    return store.all(
        f"""SELECT coalesce(agent, ?5), cost_usd NOT NULL FROM runs WHERE {_OF_SLOT} AND seq > ?4
        AND input_tokens NOT NULL AND coalesce(cost_usd + coalesce(nominal_usd, 0), 1) > 0""",
        [row.seq, row.slot, row.recurring, last_ending(store, row), row.agent],
    )


def trim(store: Store, task: int) -> None:
    last = store.value(
        "SELECT seq FROM runs WHERE task = ? ORDER BY seq DESC LIMIT 1 OFFSET ?", [task, limits.RUNS_KEPT]
    )
    if last:
        # Keep runs that are in the inbox, or a thousand quiet runs would push out one unseen failure.
        spared = "(SELECT run FROM inbox WHERE subject = CAST(?1 AS TEXT))"
        store.all(
            f"DELETE FROM runs WHERE task = ?1 AND seq <= ?2 AND outcome != 'running' AND seq NOT IN {spared}",
            [task, last],
        )
        for table in ("steps", "output"):
            store.all(f"DELETE FROM {table} WHERE task = ?1 AND run <= ?2 AND run NOT IN {spared}", [task, last])
        store.all(
            "DELETE FROM revisions WHERE task = ?1"
            " AND revision < (SELECT revision FROM runs WHERE task = ?1 ORDER BY seq LIMIT 1)",
            [task],
        )


def keep(store: Store, run: int, digest: str, data: bytes | None) -> bool:
    """Keep content for as long as this run exists. False if the content is not stored and no `data` was given."""
    if not store.all("SELECT 1 FROM contents WHERE digest = ?", [digest]):
        if data is None:
            return False
        store.all("INSERT INTO contents VALUES (?, ?)", [digest, data])
    store.all("INSERT OR IGNORE INTO run_contents VALUES (?, ?)", [run, digest])
    return True


def content(store: Store, digest: str) -> bytes | None:
    data: bytes | None = store.value("SELECT data FROM contents WHERE digest = ?", [digest])
    return data


def keep_inputs(store: Store, run: int, inputs_json: str) -> str:
    """Store the inputs that a run is handed, and return their digest."""
    from hashlib import sha256

    keep(store, run, digest := sha256(data := inputs_json.encode()).hexdigest(), data)
    return digest


def given(store: Store, task: int, run_id: str) -> Given:
    ((message, options, inputs_json),) = store.all(
        """SELECT coalesce(r.message, v.message, t.message), iif(r.revision = t.revision, t.options, v.options),
        CAST(c.data AS TEXT)
        FROM tasks t LEFT JOIN runs r ON r.task = t.seq AND r.id = ?2 LEFT JOIN contents c ON c.digest = r.inputs
        LEFT JOIN revisions v ON (v.task, v.revision) = (t.seq, r.revision) WHERE t.seq = ?1""",
        [task, run_id],
    )
    return Given(message, options and decode_options(options), inputs_json)


def is_outdated(store: Store, task: int, revision: int) -> bool:
    """Whether the task has had its agent, message or --attach edited since a run of this revision began."""
    query = """SELECT 1 FROM tasks t LEFT JOIN revisions v ON (v.task, v.revision) = (t.seq, ?2)
        WHERE t.seq = ?1 AND t.revision != ?2
        AND (t.agent, t.message, t.options -> 'attach') IS NOT (v.agent, v.message, v.options -> 'attach')"""
    return bool(store.all(query, [task, revision]))


def add_summary(store: Store, row: Row, run: Closed, used: Sequence[object], warnings: Sequence[str]) -> None:
    """Insert the run of an --each task's slot.

    `used` has the items' tokens in and out, cost, nominal cost and agent.
    """
    store.all(
        "INSERT INTO runs (seq, outcome, started_at, finished_at, reply, error, error_category, model, message, reason,"
        " redacted, id, task, session, slot, attempt, revision, warnings, input_tokens, output_tokens, cost_usd,"
        f" nominal_usd, agent) VALUES ({', '.join('?' * 23)})",
        [
            *astuple(run),
            *(new_id("r"), row.seq, row.session, row.slot, row.attempts, row.revision),
            as_json(warnings) if warnings else None,
            *used,
        ],
    )
    trim(store, row.seq)
