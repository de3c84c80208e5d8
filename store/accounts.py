"""What was spent, what is set aside for calls in flight, and the caps on groups."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import astuple
from peewee import fn

from ..common.records import Usage
from .database import Store
from .models import Groups, Spend, Tasks
from .rows import Row

TOTAL = 0


def add_spend(store: Store, day: str, used: Iterable[tuple[int, str, Usage]]) -> None:
    """Each is a task, its agent and what it used."""
    rows = [
        (task, day, agent, u.input_tokens, u.output_tokens, u.cost_usd, 0)
        for seq, agent, u in used
        for task in (seq, TOTAL)
    ]
    _add(store, rows)


def count_caused_turn(store: Store, day: str, agent: str) -> None:
    _add(store, [(TOTAL, day, agent, 0, 0, None, 1)])


def _add(store: Store, rows: list[tuple[int, str, str, int, int, float | None, int]]) -> None:
    store.each(
        """INSERT INTO spend VALUES (?1, ?2, ?3, ?4, ?5, iif(?6 IS NULL, ?4 + ?5, 0), coalesce(?6, 0), ?7)
        ON CONFLICT DO UPDATE SET input_tokens = input_tokens + ?4, output_tokens = output_tokens + ?5,
            unpriced_tokens = unpriced_tokens + excluded.unpriced_tokens, cost_usd = cost_usd + excluded.cost_usd,
            caused_turns = caused_turns + ?7""",
        rows,
    )


def on_day(store: Store, day: str) -> tuple[float, int]:
    """Dollars, and turns that an agent or a webhook caused."""
    cost, turns = store.all(
        "SELECT total(cost_usd), total(caused_turns) FROM spend WHERE task = ? AND day = ?", [TOTAL, day]
    )[0]
    return cost, int(turns)


def unpriced_tokens(store: Store, day: str, agent: str) -> int:
    query = "SELECT unpriced_tokens FROM spend WHERE task = ? AND day = ? AND agent = ?"
    return store.value(query, [TOTAL, day, agent]) or 0


def forget_before(store: Store, task: int, day: str) -> None:
    store.all("DELETE FROM spend WHERE task IN (?, ?) AND day < ?", [task, TOTAL, day])


class SetAside(Struct):
    """For the calls of one agent in one group. `unpriced_tokens` are those of calls with no known cost."""

    agent: str
    group_id: str | None
    calls: int
    cost_usd: float
    unpriced_tokens: int


def reserve(store: Store, reserved: Sequence[tuple[int, Row, Usage]]) -> None:
    """Each is a run, its task and what its next call will likely use."""
    rows = [(run, row.agent, row.group_id, *astuple(likely)) for run, row, likely in reserved]
    store.each("INSERT INTO reservations VALUES (?, ?, ?, ?, ?, ?)", rows)


def unreserve(store: Store, run: int) -> Usage | None:
    found = store.all("DELETE FROM reservations WHERE run = ? RETURNING input_tokens, output_tokens, cost_usd", [run])
    return Usage(*found[0]) if found else None


def reserved(store: Store) -> list[SetAside]:
    rows = store.all(
        """SELECT agent, group_id, count(*), total(cost_usd),
            sum(iif(cost_usd IS NULL, input_tokens + output_tokens, 0)) FROM reservations GROUP BY agent, group_id"""
    )
    return [SetAside(*row) for row in rows]


def usual(store: Store, agent: str, pricing: str) -> Usage | None:
    """None until a call has been answered at this pricing."""
    found = store.all(
        "SELECT 0, output_tokens, cost_usd FROM usual_calls WHERE agent = ? AND pricing = ?", [agent, pricing]
    )
    return Usage(*found[0]) if found else None


def note_answered(store: Store, calls: Sequence[tuple[str, str, int, float | None]]) -> None:
    """Each is an agent, its pricing, and a call's output and cost. The usual rises at once and falls slowly."""
    store.each(
        """INSERT INTO usual_calls VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET pricing = ?2,
            output_tokens = iif(pricing = ?2, max(?3, (9 * output_tokens + ?3) / 10), ?3),
            cost_usd = iif(pricing = ?2, max(?4, 0.9 * coalesce(cost_usd, 0) + 0.1 * ?4), ?4)""",
        calls,
    )


class Cap(Struct):
    max_total_usd: float
    spent_usd: float

    @property
    def left(self) -> float:
        return round(self.max_total_usd - self.spent_usd, 9)


def cap_of(store: Store, group_id: str) -> Cap | None:
    query = "SELECT max_total_usd, spent_usd FROM groups WHERE group_id = ? AND max_total_usd IS NOT NULL"
    return next((Cap(*row) for row in store.all(query, [group_id])), None)


def set_cap(store: Store, group_id: str, max_total_usd: float | None) -> None:
    """What the group's tasks have spent so far counts against a new cap."""
    store.all(Groups.insert(group_id=group_id).on_conflict_ignore())
    spent = (
        Spend.select(fn.total(Spend.cost_usd)).join(Tasks, on=Tasks.seq == Spend.task).where(Tasks.group_id == group_id)
    )
    first = {} if cap_of(store, group_id) else {"spent_usd": spent}
    store.all(Groups.update(max_total_usd=max_total_usd, **first).where(Groups.group_id == group_id))


def charge_caps(store: Store, spent: Iterable[tuple[str, float]]) -> None:
    store.each("UPDATE groups SET spent_usd = spent_usd + ?2 WHERE group_id = ?1", list(spent))


def remove_cap(store: Store, group_id: str) -> None:
    store.all("DELETE FROM groups WHERE group_id = ?", [group_id])
