"""Which session runs next, and the holds that stop many at once.

Each session row describes the head of its queue, and a leader takes a session to run it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from ..common.records import POLL_AGENT
from .database import Store, as_json
from .rows import IS_WATCH, SELECT, Isolation, Row

FOREVER = 2**62
NAMES_FALLBACK = "?"

# If several run requests cover a task, pick the one that ends earliest in the queue. On a tie, pick the newest.
_REQUESTER = """coalesce((SELECT r.request FROM run_requests r WHERE r.session = t.session
    AND (r.position, r.task) >= (t.position, t.seq) AND r.due_by >= coalesce(t.due_at, 0)
    ORDER BY r.position, r.task, r.request DESC LIMIT 1), '')"""
_KEY = "agent, backlog, capped, isolation, answered, requester, fallbacks"
# Backlog is ready from the moment that its session joined the queue, so that sessions take turns.
_POINT_AT_HEAD = f"""({_KEY}, ready_at) = (
    SELECT iif({IS_WATCH}, '{POLL_AGENT}', t.agent), t.backlog, t.capped, t.isolation, t.answered, {_REQUESTER},
        iif(instr(t.options, '"fallback":'), '{NAMES_FALLBACK}', ''), iif(t.phase = 'suspended', NULL,
        max(coalesce(t.due_at, 0), t.backlog * min(coalesce(sessions.ready_at, :now), :now)))
    FROM tasks t WHERE t.session = sessions.seq AND t.position IS NOT NULL ORDER BY t.position, t.seq LIMIT 1)"""
_THESE = "seq IN (SELECT value FROM json_each(:sessions))"
IN_QUEUE = """(s.agent, s.backlog, s.capped, s.isolation, s.answered, s.requester, s.fallbacks)
    = (?1, ?2, ?3, ?4, ?5, ?6, ?7)"""
"""A condition on the sessions `s`, whose parameters are a `ReadyQueue.key`."""


class ReadyQueue(Struct, gc=False):
    """Sessions whose first tasks share an agent and all else that could block them. `ready_at` is the earliest.

    A hold or a lack of room stops a whole queue, so a tick never reads past tasks that it may not start.
    """

    agent: str
    backlog: bool
    capped: bool
    isolation: Isolation
    answered: bool
    requester: str
    fallbacks: str
    """The agents that may take over, as a leader has noted them. Until then, `NAMES_FALLBACK` or ''."""
    ready_at: int
    held: str | None = None
    """On a copy of the queue that is offered to a fallback, the tasks' own agent. `agent` is then the fallback."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.held or self.agent, *astuple(self)[1:-2]


class Taken(Struct, gc=False):
    session: int
    session_id: str
    deleted: bool
    rows: list[Row]


class Owned(Struct, gc=False):
    """A session that a leader has taken, with the traits that its head had at the time."""

    session: int
    owner: str
    agent: str
    capped: bool
    isolation: Isolation


def refresh(store: Store, sessions: Iterable[int], now: int, *, by: str | None) -> None:
    """Point each session at its head. If a leader other than `by` has taken the session, flag it as changed instead."""
    parameters = {"sessions": as_json(list(sessions)), "now": now, "by": by}
    store.all(f"UPDATE sessions SET {_POINT_AT_HEAD} WHERE {_THESE} AND +owner IS NULL", parameters)
    store.all(f"UPDATE sessions SET changed = 1 WHERE {_THESE} AND +owner != coalesce(:by, '')", parameters)


def release(store: Store, sessions: Sequence[int], now: int) -> None:
    store.all(
        f"UPDATE sessions SET owner = NULL, changed = 0, {_POINT_AT_HEAD} WHERE {_THESE}",
        {"sessions": as_json(sessions), "now": now},
    )


def ready_queues(store: Store) -> list[ReadyQueue]:
    """All ready queues. This costs one index look-up for each, however long the queue is."""
    found: list[ReadyQueue] = []
    key: tuple[object, ...] = ("", -1, -1, "", -1, "", "")
    while rows := store.all(
        f"""SELECT {_KEY}, ready_at FROM sessions WHERE ready_at IS NOT NULL
        AND ({_KEY}, ready_at) > (?, ?, ?, ?, ?, ?, ?, {FOREVER}) ORDER BY {_KEY}, ready_at LIMIT 1""",
        key,
    ):
        found.append(ReadyQueue(*rows[0]))
        key = rows[0][:-1]
    return found


def take(
    store: Store, queue: ReadyQueue, owner: str, now: int, *, sessions: int, tasks: int, requested: bool, skip: int = 0
) -> list[Taken]:
    """Claim a queue's first ready sessions with their next tasks. With `requested`, only the tasks of its request."""
    # With a bare parameter as its LIMIT, SQLite would compile a statement again each time. Hence `+ 0`.
    taken = {
        seq: Taken(seq, session_id, bool(deleted), [])
        for seq, session_id, deleted in store.all(
            f"SELECT seq, id, deleted FROM sessions s WHERE {IN_QUEUE} AND ready_at <= ?8 ORDER BY ready_at"
            " LIMIT ?9 + 0 OFFSET ?10 + 0",
            [*queue.key, now, sessions, skip],
        )
    }
    parameters = {"sessions": as_json(list(taken)), "owner": owner, "now": now, "tasks": tasks}
    store.all(
        f"""UPDATE sessions SET owner = :owner, agent = :agent, ready_at = NULL,
            created_at = coalesce(created_at, :now) WHERE {_THESE}""",
        parameters | {"agent": queue.agent},
    )
    for values in store.all(
        f"""SELECT {SELECT} FROM json_each(:sessions) s CROSS JOIN tasks t ON t.seq IN (
            SELECT seq FROM tasks WHERE session = s.value AND position IS NOT NULL ORDER BY position, seq
            LIMIT :tasks + 0)
        WHERE :requester IS NULL OR {_REQUESTER} = :requester""",
        parameters | {"requester": queue.requester if requested else None},
    ):
        row = Row(*values)
        taken[row.session].rows.append(row)
    for session in taken.values():
        session.rows.sort(key=lambda row: (row.position, row.seq))
    return list(taken.values())


def due_heads(store: Store, queue: ReadyQueue, now: int, limit: int) -> list[Row]:
    """The first task of each of a queue's first ready sessions."""
    query = f"""SELECT {SELECT} FROM sessions s CROSS JOIN tasks t ON t.seq = (
            SELECT seq FROM tasks WHERE session = s.seq AND position IS NOT NULL ORDER BY position, seq LIMIT 1)
        WHERE {IN_QUEUE} AND s.ready_at <= ?8 ORDER BY s.ready_at LIMIT ?9 + 0"""
    return [Row(*values) for values in store.all(query, [*queue.key, now, limit])]


def note_fallbacks(store: Store, noted: Sequence[tuple[str, int]]) -> None:
    """Each entry has a `ReadyQueue.fallbacks` and a session. The note lasts until the session's next `refresh`."""
    store.each("UPDATE sessions SET fallbacks = ? WHERE seq = ?", noted)


def put_first(store: Store, sessions: Sequence[int]) -> None:
    """Send these sessions to the front of the backlog, not the back. Call this just before waking their heads."""
    store.all(f"UPDATE sessions SET ready_at = 0 WHERE {_THESE} AND +owner IS NULL", {"sessions": as_json(sessions)})


def count_due(store: Store, queue: ReadyQueue, now: int, most: int) -> int:
    query = f"SELECT count(*) FROM (SELECT 1 FROM sessions s WHERE {IN_QUEUE} AND ready_at <= ?8 LIMIT ?9)"
    return int(store.value(query, [*queue.key, now, most]))


def take_changes(store: Store, owner: str) -> list[tuple[int, bool]]:
    """This leader's sessions that others have changed since it last asked, and whether each is deleted."""
    return store.all("UPDATE sessions SET changed = 0 WHERE owner = ? AND changed = 1 RETURNING seq, deleted", [owner])


def taken_by_others(store: Store, owner: str) -> list[Owned]:
    select = "SELECT seq, owner, agent, capped, isolation FROM sessions WHERE"
    return [Owned(*row) for row in store.all(f"{select} owner < ?1 UNION ALL {select} owner > ?1", [owner])]


def claimant(store: Store, session: int) -> tuple[str | None, str | None]:
    """The leader that has taken a session, and the run request that wants its head."""
    owner, requester = store.all("SELECT owner, requester FROM sessions WHERE seq = ?", [session])[0]
    return owner, requester


def overdue(store: Store, queue: ReadyQueue, *, since: int, now: int, cause: str, limit: int) -> list[Row]:
    """Tasks in a queue's sessions whose slots came before `since`.

    A one-shot that was changed after `since` gets more time, unless the change was a probe that failed with `cause`.
    """
    return [
        Row(*values)
        for values in store.all(
            f"""SELECT {SELECT} FROM sessions s CROSS JOIN tasks t ON t.session = s.seq
            WHERE {IN_QUEUE} AND s.ready_at <= ?8
                AND t.position <= ?9 AND t.slot <= ?9 AND coalesce(t.due_at, 0) <= ?8 AND t.agent = ?1
                AND (t.anchor IS NOT NULL OR t.updated_at <= ?9 OR t.created_at <= ?9 AND t.last_error = ?10)
            LIMIT ?11""",
            [*queue.key, now, since, cause, limit],
        )
    ]


def joined_after(store: Store, queue: ReadyQueue, now: int) -> list[int]:
    return store.column(f"SELECT seq FROM sessions s WHERE {IN_QUEUE} AND ready_at > ?8", [*queue.key, now])


def ready_after(store: Store, now: int, sessions: Iterable[int] | None = None) -> list[int]:
    """Ready tasks whose position is later than `now`, as after the clock has stepped back."""
    if sessions is None:
        return store.column("SELECT seq FROM tasks WHERE position > ? AND phase = 'ready'", [now])
    # A drain that runs tasks early gives them positions just after its own time, to keep their order.
    return store.column(
        """SELECT seq FROM tasks WHERE session IN (SELECT value FROM json_each(?))
        AND position > ? AND phase = 'ready' AND NOT manual""",
        [as_json(list(sessions)), now],
    )


def retrying(store: Store) -> list[int]:
    return store.column("SELECT seq FROM tasks WHERE position = 0 AND phase = 'retrying'")


def backlog_ahead_of(store: Store, row: Row) -> list[int]:
    ahead = "SELECT seq FROM tasks WHERE session = ? AND (position, seq) < (?, ?) AND backlog"
    return store.column(ahead, [row.session, row.position, row.seq])


def channels_waiting(store: Store, queue: ReadyQueue, now: int) -> list[str]:
    """Where the tasks at the front of a queue send their reports."""
    return store.column(
        f"""SELECT DISTINCT json_extract(options, '$.notify') AS channel FROM (
            SELECT t.options FROM sessions s CROSS JOIN tasks t ON t.session = s.seq
            WHERE {IN_QUEUE} AND s.ready_at <= ?8 AND t.position <= ?8 LIMIT 5000)
        WHERE json_valid(options) AND channel IS NOT NULL""",
        [*queue.key, now],
    )


def head(store: Store, session: int) -> Row | None:
    rows = store.all(
        f"SELECT {SELECT} FROM tasks t WHERE session = ? AND position IS NOT NULL ORDER BY position, seq LIMIT 1",
        [session],
    )
    return Row(*rows[0]) if rows else None


class Reach(Struct, frozen=True):
    """Which tasks a leader may start.

    `serve` starts all, or only `requested` ones if its tick is off. A waiting command starts only its own `request`.
    """

    requested: bool = False
    request: str | None = None

    def covers(self, queue: ReadyQueue) -> bool:
        return self.wants(queue.requester)

    def wants(self, requester: str | None) -> bool:
        return requester == self.request if self.request else bool(requester) or not self.requested


EVERYTHING = Reach()
REQUESTED = Reach(requested=True)


_LONG_MS = 3_600_000
EVERY_AGENT = ""
HoldReason = Literal["unreachable", "rate_limit", "busy", "failing", "budget", "token_cap", "turn_cap", "pool"]
HoldScope = Literal["all", "backlog", "capped"]


class Hold(Struct, frozen=True):
    """Stops an agent's tasks, or only those in its `scope`. `until` is its announced end, or its next probe."""

    agent: str
    scope: HoldScope
    reason: HoldReason
    message: str
    since: int
    until: int
    announced: bool = False
    probes: int = 0
    excused_until: int = 0
    """A long wait that the provider announced ends here. It does not count toward `tasks.holdMs`."""

    @property
    def busy(self) -> bool:
        """The server is up, and has only asked for a wait."""
        return self.reason in ("busy", "rate_limit")

    def is_overdue(self, now: int, longest_ms: int) -> bool:
        """Whether the hold has lasted so long that the slots which wait for it fail."""
        return not self.daily and self.reason != "pool" and now - max(self.since, self.excused_until) >= longest_ms

    @property
    def daily(self) -> bool:
        return self.reason in ("budget", "token_cap", "turn_cap")


def holds(store: Store) -> list[Hold]:
    return [Hold(*row) for row in store.all(f"SELECT {', '.join(Hold.__struct_fields__)} FROM holds")]


def put_hold(store: Store, hold: Hold) -> None:
    store.all("INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(hold))


def lift_hold(store: Store, hold: Hold) -> None:
    store.all("DELETE FROM holds WHERE agent = ? AND scope = ?", [hold.agent, hold.scope])


def reconsider_holds(store: Store, now: int) -> None:
    """Probe at once, and check the daily limits again, since the owner may have fixed the cause."""
    store.all("UPDATE holds SET until = ?1 WHERE until > ?1 AND reason != 'rate_limit'", [now])
    store.all("UPDATE holds SET since = ?1 WHERE since > ?1", [now])  # The clock was set back.


def reconsider_long_holds(store: Store, now: int) -> None:
    """Probe even where a provider said to wait for hours: the owner may have changed the key or the plan."""
    store.all("UPDATE holds SET until = ? WHERE reason = 'rate_limit' AND until > ?", [now, now + _LONG_MS])


def shift_holds(store: Store, by: int, now: int) -> None:
    """The clock was set back, which must not lengthen a hold."""
    store.all("UPDATE holds SET until = until - ? WHERE reason = 'rate_limit'", [by])
    reconsider_holds(store, now)
