"""Run requests: the work that callers are waiting for. With no `serve`, each command runs its own request's work."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ..common.records import Drain, WaitKind
from .database import Store, as_json
from .queue import FOREVER
from .rows import CASE, Row

PART = 10_000
Bound = tuple[int, int, int]
"""A session, and the position and task at which the wanted part of its queue ends."""

# If a request already covers more of a session, it keeps that bound.
_WANT_MORE = """ON CONFLICT DO UPDATE SET position = excluded.position, task = excluded.task
    WHERE (excluded.position, excluded.task) > (position, task)"""
_HEAD = "FROM tasks t WHERE t.session = a.session AND t.position IS NOT NULL ORDER BY t.position, t.seq LIMIT 1"
_OPEN = f"(SELECT (t.position, t.seq) <= (a.position, a.task) AND coalesce(t.due_at, 0) <= a.due_by {_HEAD})"


class Scope(Struct):
    session: int | None = None
    group_id: str | None = None
    task: int | None = None

    def where(self, tasks: str = "position IS NOT NULL") -> str:
        """A condition on tasks, for the `parameters`."""
        return (
            tasks
            + (_with_items("session") if self.session is not None else "")
            + (_with_items("group_id") if self.group_id else "")
            + (" AND seq = :task" if self.task else "")
        )

    def parameters(self, now: int) -> dict[str, object]:
        return {"session": self.session, "group_id": self.group_id, "task": self.task, "now": now}


def _with_items(column: str) -> str:
    """Match items by their --each task, since an item has a session and a group of its own."""
    return f" AND ({column} = :{column} OR item_of IN (SELECT seq FROM tasks WHERE {column} = :{column}))"


class Mark(Struct):
    """A point in the history of runs: the number of the next one, and the runs that were open then."""

    first: int
    open: list[int]


def due(store: Store, scope: Scope, now: int, limit: int | None = None) -> list[Bound]:
    """The bounds of the due tasks in a scope. With a limit, only the first that can start now, in a leader's order."""
    tasks = f"""SELECT session, seq, slot, position, anchor, backlog, coalesce(due_at, 0) AS due_at FROM tasks
        WHERE {scope.where()} AND (position <= :now OR due_at IS NULL)"""
    if limit is not None:
        tasks = f"""SELECT * FROM (
            SELECT *, max(backlog) OVER ahead AS behind_backlog, max(due_at) OVER ahead AS ready_at FROM ({tasks})
            WINDOW ahead AS (PARTITION BY session ORDER BY position, seq))
        WHERE ready_at <= :now ORDER BY behind_backlog, position, seq LIMIT :limit"""
    return store.all(
        f"""SELECT session, max(max(position, iif(anchor IS NULL, slot, :now))), max(seq)
        FROM ({tasks}) GROUP BY session""",
        scope.parameters(now) | {"limit": limit},
    )


def of_tasks(store: Store, seqs: Sequence[int], now: int) -> list[Bound]:
    """The bounds that cover these tasks and their items, where they are due."""
    return store.all(
        """SELECT session, max(max(coalesce(position, 0), slot)), max(seq) FROM tasks t
        WHERE (seq IN (SELECT value FROM json_each(?1)) OR item_of IN (SELECT value FROM json_each(?1)))
            AND (position <= ?2 OR phase = 'ready') GROUP BY session""",
        [as_json(seqs), now],
    )


def agents(store: Store, scope: Scope) -> list[str]:
    return store.column(f"SELECT DISTINCT agent FROM tasks WHERE {scope.where()}", scope.parameters(0))


def for_later(store: Store, scope: Scope, now: int) -> dict[int, int]:
    """The tasks that are not due yet, soonest first, each with its rank among those of its session."""
    return dict(
        store.all(
            f"""SELECT seq, row_number() OVER (PARTITION BY session ORDER BY position, seq) FROM tasks
            WHERE {scope.where()} AND position > :now AND phase = 'scheduled' ORDER BY position, seq""",
            scope.parameters(now),
        )
    )


def add(store: Store, request: str, bounds: Sequence[Bound], due_by: int) -> None:
    store.each(
        f"INSERT INTO run_requests (request, session, position, task, due_by) VALUES (?, ?, ?, ?, ?) {_WANT_MORE}",
        [(request, *bound, due_by) for bound in bounds],
    )


def pass_on(store: Store, handovers: Sequence[tuple[Row, int]], now: int) -> None:
    """Each entry has a task and a follower or item that it releases. Extend the task's requests to cover that too."""
    if not requests(store):
        return
    store.each(
        f"""INSERT INTO run_requests SELECT request, t.session, ?4, t.seq, due_by
        FROM run_requests a CROSS JOIN tasks t ON t.seq = ?3
        WHERE a.session = ?1 AND a.position >= ?2 AND due_by = {FOREVER} {_WANT_MORE}""",
        [(row.session, row.slot, seq, now) for row, seq in handovers],
    )


def withdraw(store: Store, request: str, *, only_done: bool) -> list[int]:
    """Remove up to `PART` sessions from a request, and return them."""
    return store.column(
        f"""DELETE FROM run_requests WHERE request = ?1 AND session IN (
            SELECT session FROM run_requests a WHERE request = ?1 AND NOT (?2 AND coalesce({_OPEN}, 0)) LIMIT {PART})
        RETURNING session""",
        [request, only_done],
    )


def covers(store: Store, row: Row) -> bool:
    """Whether some request wants this task."""
    wanted = "SELECT 1 FROM run_requests WHERE session = ? AND (position, task) >= (?, ?) LIMIT 1"
    return bool(store.value(wanted, [row.session, row.position, row.seq]))


def requests(store: Store) -> list[str]:
    found = [""]
    while request := store.value("SELECT min(request) FROM run_requests WHERE request > ?", [found[-1]]):
        found.append(request)
    return found[1:]


def first_open(store: Store, request: str, start: int) -> int | None:
    """The first session, from `start` on, that still has wanted work."""
    session: int | None = store.value(
        f"SELECT session FROM run_requests a WHERE request = ? AND session >= ? AND {_OPEN} ORDER BY session LIMIT 1",
        [request, start],
    )
    return session


def open_heads(store: Store, request: str) -> list[tuple[int, bool]]:
    """A sample task from each ready queue that still has requested work, and whether a leader is running it."""
    return store.all(
        f"""SELECT (SELECT t.seq {_HEAD}), s.owner IS NOT NULL
        FROM run_requests a CROSS JOIN sessions s ON s.seq = a.session WHERE a.request = ? AND {_OPEN}
        GROUP BY s.agent, s.backlog, s.capped, s.answered, s.requester, s.fallbacks, s.owner,
            (SELECT t.wait_kind {_HEAD})""",
        [request],
    )


def remaining(store: Store, request: str) -> int:
    return int(
        store.value(
            "SELECT count(*) FROM run_requests a CROSS JOIN tasks t ON t.session = a.session"
            " WHERE a.request = ? AND t.position <= a.position AND (t.position, t.seq) <= (a.position, a.task)",
            [request],
        )
    )


def cost(store: Store, request: str, since: Mark) -> float:
    return float(
        store.value(
            """SELECT total(cost_usd) FROM runs r WHERE r.seq >= ? AND cost_usd AND worker IS NOT NULL
            AND EXISTS (SELECT 1 FROM run_requests WHERE request = ? AND session = r.session)""",
            [since.first, request],
        )
    )


def parked(store: Store, scope: Scope, kinds: Sequence[WaitKind]) -> tuple[int | None, int]:
    """A sample and a count of the scope's tasks that have left the queue for a wait of these kinds."""
    waiting = scope.where("wait_kind IN (SELECT value FROM json_each(:kinds)) AND phase = 'waiting'")
    query = f"SELECT min(seq), count(*) FROM tasks INDEXED BY tasks_waits WHERE {waiting}"
    first, count = store.all(query, scope.parameters(0) | {"kinds": as_json(kinds)})[0]
    return first, count


def mark(store: Store) -> Mark:
    # Open runs and a trial's runs may still be deleted, and their numbers used again. So start after the last run that
    # will stay.
    lasting = f"outcome != 'running' AND (SELECT item_of FROM tasks WHERE seq = task) IS NOT {CASE}"
    closed = store.value(f"SELECT seq FROM runs WHERE {lasting} ORDER BY seq DESC LIMIT 1") or 0
    return Mark(closed + 1, store.column("SELECT seq FROM runs WHERE outcome = 'running'"))


def have_run(store: Store, request: str, since: Mark) -> list[str]:
    """The ids of the tasks in a request's sessions that have run since the mark. An item is listed as its task."""
    return store.column(
        """SELECT DISTINCT (SELECT id FROM tasks WHERE seq = coalesce(t.item_of, t.seq))
        FROM runs r CROSS JOIN run_requests a ON a.session = r.session AND a.request = ?
        CROSS JOIN tasks t ON t.seq = r.task WHERE r.seq >= ? OR r.seq IN (SELECT value FROM json_each(?))""",
        [request, since.first, as_json(since.open)],
    )


# The status that a run gave its slot. A one-shot may also end with a record of why it did not run.
_VERDICT = """CASE WHEN outcome IN ('retried', 'interrupted') THEN NULL
    WHEN r.error_category IS 'dependency' THEN 'blocked'
    WHEN r.reason IS 'denied' THEN 'cancelled'
    WHEN outcome = 'missed' OR outcome = 'skipped' AND r.error_category IS 'timeout' THEN 'failed'
    WHEN outcome = 'skipped' THEN 'completed' ELSE outcome END"""


def tally(store: Store, request: str, since: Mark) -> Drain:
    """Count each task once, by the first of its runs that ended a slot. An --each counts, and not its items."""
    counts: Counter[str] = Counter()
    for verdict, tasks, retries in store.all(
        f"""SELECT substr(verdict, 21), count(*), sum(retries) FROM (
            SELECT min(printf('%20d', r.seq) || {_VERDICT}) AS verdict, sum(outcome = 'retried') AS retries
            FROM runs r CROSS JOIN run_requests a ON a.session = r.session AND a.request = ?
            WHERE (r.seq >= ? OR r.seq IN (SELECT value FROM json_each(?)))
                AND (r.slot <= a.position OR r.task = a.task)
                AND outcome != 'running' AND (outcome NOT IN ('skipped', 'missed') OR worker IS NOT NULL
                    OR {_VERDICT} != 'completed'
                        AND (SELECT NOT coalesce(anchor, chain_root, 0) FROM tasks WHERE seq = r.task))
                AND r.task NOT IN (SELECT seq FROM tasks WHERE item_of IS NOT NULL)
            GROUP BY +r.task)
        GROUP BY 1""",
        [request, since.first, as_json(since.open)],
    ):
        counts["drained"] += tasks
        counts["retried"] += retries
        if verdict:
            counts[verdict] += tasks
    return Drain(**counts)
