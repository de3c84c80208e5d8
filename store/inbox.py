"""The runs that the owner has not seen. The migration explains the table `inbox` and the view `news`."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict

from .approvals import PENDING
from .database import Store, as_json, each_of
from .groups import sql_is_named_group
from .models import Inbox
from .overview import MOST_COUNTED
from .runs import read_warnings
from .tasks import RECURRING_TASKS

Kind = Literal["failed", "missed", "warning", "branch", "reply"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""The most urgent kind first."""
_CLEARED_AT_ONCE = 10_000
_RUNS_COMPARED = 1000
_STILL_FAILED = """(SELECT coalesce(sum(n), 0) FROM group_counts
    WHERE group_id = subject AND status IN ('failed', 'blocked'))"""
# A group's failures count only while its rows are still failed. A recurring member's failures stay, like any other
# task's.
_COUNT = f"""iif(kind = 'failed' AND {sql_is_named_group("subject")} AND {_STILL_FAILED} < arrived - seen
    AND NOT EXISTS (SELECT 1 FROM {RECURRING_TASKS} AND +group_id = subject), {_STILL_FAILED}, arrived - seen)"""
# A group is listed once, under the most urgent of its kinds.
_LISTED = f"""inbox i WHERE kind = :kind AND (NOT {sql_is_named_group("subject")} OR {_COUNT} AND NOT EXISTS (
    SELECT 1 FROM inbox WHERE subject = i.subject AND kind IN (SELECT value FROM json_each(:ahead)) AND {_COUNT}))"""


class Unseen(Struct):
    """A row of `inbox`. `task`, `run` and `at` describe the latest run, and `count` is the number of unseen runs."""

    seq: int
    subject: str
    kind: Kind
    arrived: int
    since: int | None
    task: int
    run: int
    at: int
    count: int


class Earlier(Struct, rename="camel"):
    """An unseen run whose error, warnings or branch differ from those of the later runs in its entry."""

    id: str
    at: int
    error: str | None
    warnings: list[str]
    branch: str | None


_COLUMNS = f"seq, subject, kind, arrived, since, task, run, at, {_COUNT}"


def _of_kind(kind: Kind) -> dict[str, str]:
    return {"kind": kind, "ahead": as_json(KINDS[: KINDS.index(kind)])}


def add(store: Store, runs: Sequence[int]) -> None:
    """Add runs that have just closed. The runs of one group are inserted as one row, which keeps a drain fast."""
    if runs:
        store.all(
            """INSERT INTO news SELECT max(run), task, sum(count), at, subject, kind
            FROM json_each(?) j CROSS JOIN news ON run = j.value GROUP BY subject, kind ORDER BY 1""",
            [as_json(runs)],
        )


def latest_arrival(store: Store) -> int:
    return int(store.value("SELECT latest FROM arrivals"))


def count(store: Store, kind: Kind, most: int = MOST_COUNTED) -> int:
    query = f"SELECT count(*) FROM (SELECT 1 FROM {_LISTED} LIMIT :most)"
    return int(store.value(query, _of_kind(kind) | {"most": most}))


def listed(store: Store, offset: int, limit: int) -> list[Unseen]:
    """A page of the inbox, sorted by kind and then latest first."""
    query = f"SELECT {_COLUMNS} FROM {_LISTED} ORDER BY arrival DESC LIMIT :limit OFFSET :offset"
    found: list[Unseen] = []
    for kind in KINDS:
        rows = store.all(query, _of_kind(kind) | {"limit": limit - len(found), "offset": offset})
        found += [Unseen(*row) for row in rows]
        offset -= count(store, kind, offset)
    return found


def of_subject(store: Store, subject: str) -> list[Unseen]:
    return [Unseen(*row) for row in store.all(f"SELECT {_COLUMNS} FROM inbox WHERE subject = ?", [subject])]


def earlier(store: Store, row: Unseen, limit: int) -> list[Earlier]:
    """The distinct earlier runs behind one task's entry, latest first."""
    found = store.all(
        f"""SELECT r.id, n.at, r.error, r.warnings, r.branch, max(n.run) AS latest FROM (
            SELECT run, at FROM news WHERE task = :task AND kind = :kind AND run <= :run AND at >= :since
            ORDER BY run DESC LIMIT min(:count, {_RUNS_COMPARED})) n
        CROSS JOIN runs r ON r.seq = n.run GROUP BY r.error, r.warnings, r.branch
        HAVING latest != :run ORDER BY latest DESC LIMIT :limit""",
        asdict(row) | {"since": row.since or 0, "limit": limit},
    )
    return [Earlier(run, at, error, read_warnings(warnings), branch) for run, at, error, warnings, branch, _ in found]


def mark_seen(store: Store, shown: Sequence[tuple[int, int]]) -> None:
    """`shown` has each row's `seq`, and its `arrived` count when it was shown. Later arrivals stay unseen."""
    with store.transaction():
        store.each("DELETE FROM inbox WHERE seq = ? AND arrived <= ?", shown)
        store.each("UPDATE inbox SET seen = ?2, since = NULL WHERE seq = ?1 AND seen < ?2", shown)


def clear(store: Store, arrival: int) -> None:
    """Remove the rows to which nothing has been added after this arrival."""
    query = """DELETE FROM inbox WHERE seq IN (SELECT seq FROM inbox WHERE seq <= ?1 AND arrival <= ?1 LIMIT ?2)
        RETURNING 1"""
    while True:
        with store.transaction():
            if len(store.all(query, [arrival, _CLEARED_AT_ONCE])) < _CLEARED_AT_ONCE:
                return
        store.make_way()


def forget(store: Store, tasks: Sequence[int], group_ids: Iterable[str | None]) -> None:
    """Remove the entries whose latest run is of one of these tasks, including their groups' entries."""
    subjects = each_of([*map(str, tasks), *group_ids])
    store.all(Inbox.delete().where(Inbox.subject.in_(subjects), Inbox.task.in_(each_of(tasks))))


def approvals(store: Store, now: int) -> list[tuple[str, int]]:
    """For each task or group, its oldest pending approval and its number of them. Oldest first."""
    found = store.all(
        f"""SELECT a.id, count(*), min(a.seq) {PENDING}
        GROUP BY iif({sql_is_named_group("t.group_id")}, t.group_id, coalesce(t.item_of, t.seq)) ORDER BY 3""",
        {"now": now},
    )
    return [row[:2] for row in found]


def skipped_with_branches(store: Store) -> list[tuple[int, int]]:
    """Each live task that has left branches and whose latest slot was skipped, with the run that says so."""
    return store.all(
        """SELECT t.seq, r.seq FROM (SELECT DISTINCT task FROM runs INDEXED BY runs_branches WHERE branch NOT NULL) b
        CROSS JOIN tasks t ON t.seq = b.task AND t.completed_at IS NULL AND t.item_of IS NULL
        CROSS JOIN runs r ON r.seq = (
            SELECT seq FROM runs WHERE task = t.seq AND outcome NOT IN ('running', 'missed') ORDER BY seq DESC LIMIT 1)
        WHERE r.outcome = 'skipped'"""
    )
