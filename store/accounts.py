"""Accounts: what each has spent, what is set aside for calls in flight, and which accounts a task's calls charge."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from ..common.records import Usage
from . import runs, tasks
from .database import Store, as_json
from .groups import is_named_group
from .models import Groups
from .rows import Row

TOTAL = 0
"""In `spend`, the task number under which each day's totals are kept."""
PRUNED = -1
"""In `spend`, the task number under which the spend of pruned tasks is kept."""

AccountKind = Literal["day", "unpriced", "group", "cost", "tokens", "first_call"]
"""Which limit an account keeps, and who owns it.

day         budget.dailyUsd
unpriced    budget.dailyUnpricedTokens, of one agent
group       --max-total-usd, of one group
cost        --max-cost-usd, of one slot of a task
tokens      --max-tokens, of one slot of a task
first_call  One call at a time, of an agent whose price is not known yet
"""


class Account(NamedTuple):
    """Identifies one limit.

    A slot that is resumed after its end gets new accounts: `after_run` is the run that ended it.
    """

    kind: AccountKind
    owner: str = ""
    slot: int = 0
    after_run: int = 0


class Charge(Struct, frozen=True, gc=False):
    """What a call used, or the most that it may use. `nominal_usd` is its cost on a subscription, which is not paid."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    nominal_usd: float = 0.0

    @property
    def usage(self) -> Usage:
        return Usage(self.input_tokens, self.output_tokens, self.cost_usd)

    def against(self, kind: AccountKind) -> float:
        """The amount that this charge takes from an account of the given kind."""
        tokens = self.input_tokens + self.output_tokens
        match kind:
            case "day":
                return self.cost_usd or 0
            case "unpriced":
                return tokens if self.cost_usd is None else 0
            case "group" | "cost":
                return (self.cost_usd or 0) + self.nominal_usd
            case "tokens":
                return tokens
            case "first_call":
                return 1


_decode_accounts = msgspec.json.Decoder(list[Account]).decode


# Which accounts a task charges


def shared(store: Store, row: Row) -> list[Account]:
    """The accounts that this task shares with others: its group's, and those of the task that caused it."""
    if row.item_of:
        each = tasks.get(store, row.item_of)
        return shared(store, each) + _of_slot(store, each, ["cost"])
    if row.payer:
        return _decode_accounts(store.value("SELECT accounts FROM tasks WHERE seq = ?", [row.seq]))
    return [Account("group", row.group_id)] if row.group_id and is_named_group(row.group_id) else []


def own(store: Store, row: Row) -> list[Account]:
    """The accounts of the task's current slot. Items share their --each task's cost limit, but not its token limit."""
    return _of_slot(store, row, ["tokens"] if row.item_of else ["cost", "tokens"])


def payer(store: Store, row: Row) -> int:
    """The task that this one's spend is reported under: the first in its line of causes, or else the task itself."""
    if row.item_of:
        return int(store.value("SELECT coalesce(payer, seq) FROM tasks WHERE seq = ?", [row.item_of]))
    return row.payer or row.seq


def inherit(store: Store, task: int, source: Row, *, fresh: bool) -> None:
    """Make a new follow-up or reply charge its source's accounts. With `fresh`, it inherits only the group's."""
    inherited = shared(store, source)
    if fresh:
        inherited = [account for account in inherited if account.kind == "group"]
    else:
        # The source may have ended, and a reply must not find its limits renewed.
        latest = "SELECT kind, owner, slot, after_run FROM accounts WHERE owner = ? ORDER BY slot, after_run"
        ended = [] if runs.is_running(store, source) else [Account(*row) for row in store.all(latest, [source.id])]
        slots = ended or own(store, source)
        inherited += {account.kind: account for account in slots}.values()
    query = "UPDATE tasks SET payer = ?, accounts = ? WHERE seq = ?"
    store.all(query, [payer(store, source), as_json(inherited), task])


def count_under(store: Store, task: int, source: Row) -> None:
    """Set the payer of a task that spends nothing. It gets no accounts, so no spent limit can stop it."""
    store.all("UPDATE tasks SET payer = ?, accounts = '[]' WHERE seq = ?", [payer(store, source), task])


def caused_by_group(store: Store, group_id: str) -> list[int]:
    """The live follow-ups and replies that a group's members have caused, directly or not. Items act as their task."""
    return store.column(
        """SELECT t.seq FROM tasks t INDEXED BY tasks_payer CROSS JOIN tasks p ON p.seq = t.payer
        WHERE t.payer NOT NULL AND t.completed_at IS NULL AND ? IN (p.group_id, 'items:' || p.id) ORDER BY t.seq""",
        [group_id],
    )


def _of_slot(store: Store, row: Row, kinds: Iterable[AccountKind]) -> list[Account]:
    """The current slot's accounts, for the limits that the task has. They are opened on first use."""
    limited = [kind for kind in kinds if slot_limit(row, kind)]
    if not limited:
        return []
    # A one-shot has one slot, though its time moves when it is paused and run by hand.
    slot = row.slot if row.recurring else 0
    found = [Account(kind, row.id, slot, runs.last_ending(store, row)) for kind in limited]
    for account in found:
        if store.value(_SPENT, account) is None:
            _open(store, row, account)
    return found


def slot_limit(row: Row, kind: AccountKind) -> float | None:
    return row.options.max_cost_usd if kind == "cost" else row.options.max_tokens


def _open(store: Store, row: Row, account: Account) -> None:
    """Create a slot's account. Delete those of earlier slots, unless a follow-up may still charge them."""
    store.all(
        """DELETE FROM accounts WHERE kind = ? AND owner = ? AND json_array(kind, owner, slot, after_run) NOT IN (
            SELECT value FROM tasks, json_each(accounts) WHERE payer = ? AND +status != 'cancelled')""",
        [account.kind, account.owner, payer(store, row)],
    )
    # The slot may have had attempts before an edit gave it this limit.
    used = runs.spent_on(store, row) or Usage()
    earlier = Charge(used.input_tokens, used.output_tokens, used.cost_usd)
    add_spent(store, {account: earlier.against(account.kind)})


# What is spent. The daily accounts are the totals in `spend`, and the others have rows in `accounts`.

_SPENT = "SELECT spent FROM accounts WHERE kind = ? AND owner = ? AND slot = ? AND after_run = ?"


def spent(store: Store, account: Account) -> float:
    return store.value(_SPENT, account) or 0


def add_spent(store: Store, amounts: Mapping[Account, float]) -> None:
    store.each(
        "INSERT INTO accounts VALUES (?, ?, ?, ?, ?5) ON CONFLICT DO UPDATE SET spent = spent + ?5",
        [(*account, amount) for account, amount in amounts.items()],
    )


def add_spend(store: Store, day: str, used: Iterable[tuple[int, str, Charge]]) -> None:
    """Add to the daily spend. Each entry has a payer, an agent and what one call used."""
    rows = [
        (task, day, agent, *astuple(charge), charge.against("unpriced"))
        for seq, agent, charge in used
        for task in (seq, TOTAL)
    ]
    store.each(
        """INSERT INTO spend (task, day, agent, input_tokens, output_tokens, cost_usd, nominal_usd, unpriced_tokens)
        VALUES (?, ?, ?, ?4, ?5, coalesce(?6, 0), ?7, ?8)
        ON CONFLICT DO UPDATE SET input_tokens = input_tokens + ?4, output_tokens = output_tokens + ?5,
            cost_usd = cost_usd + excluded.cost_usd, nominal_usd = nominal_usd + ?7,
            unpriced_tokens = unpriced_tokens + ?8""",
        rows,
    )


def add_saved(store: Store, day: str, agent: str, usd: float) -> None:
    """Add what a provider batch saved to the day's totals. Call this after `add_spend`, which creates the row."""
    query = "UPDATE spend SET saved_usd = saved_usd + ? WHERE task = ? AND day = ? AND agent = ?"
    store.all(query, [usd, TOTAL, day, agent])


def count_caused_turn(store: Store, day: str, agent: str) -> None:
    store.all(
        """INSERT INTO spend (task, day, agent, caused_turns) VALUES (?, ?, ?, 1)
        ON CONFLICT DO UPDATE SET caused_turns = caused_turns + 1""",
        [TOTAL, day, agent],
    )


def on_day(store: Store, day: str) -> tuple[float, int]:
    """The day's total cost in dollars, and its number of turns that an agent or a webhook caused."""
    cost, turns = store.all(
        "SELECT total(cost_usd), total(caused_turns) FROM spend WHERE task = ? AND day = ?", [TOTAL, day]
    )[0]
    return cost, int(turns)


def unpriced_tokens(store: Store, day: str, agent: str) -> int:
    query = "SELECT unpriced_tokens FROM spend WHERE task = ? AND day = ? AND agent = ?"
    return store.value(query, [TOTAL, day, agent]) or 0


def forget_before(store: Store, task: int, day: str) -> None:
    """Delete spend from before this day: the task's own, the daily totals and that of pruned tasks."""
    store.all("DELETE FROM spend WHERE task IN (?, ?, ?) AND day < ?", [task, TOTAL, PRUNED, day])


def cap_of(store: Store, group_id: str) -> float | None:
    cap: float | None = store.value("SELECT max_total_usd FROM groups WHERE group_id = ?", [group_id])
    return cap


def set_cap(store: Store, group_id: str, max_total_usd: float | None) -> None:
    """What the group has spent so far counts against a new cap."""
    store.all(Groups.insert(group_id=group_id).on_conflict_ignore())
    store.all(Groups.update(max_total_usd=max_total_usd).where(Groups.group_id == group_id))


# What is set aside


def reserve(store: Store, reserved: Sequence[tuple[int, Sequence[Account], Charge]]) -> None:
    """Each entry has a run, the accounts that its next call charges, and the most that the call can use."""
    rows = [(run, as_json(charged), *astuple(most)) for run, charged, most in reserved]
    store.each("INSERT INTO reservations VALUES (?, ?, ?, ?, ?, ?)", rows)


def unreserve(store: Store, run: int) -> Charge | None:
    query = "DELETE FROM reservations WHERE run = ? RETURNING input_tokens, output_tokens, cost_usd, nominal_usd"
    return next((Charge(*row) for row in store.all(query, [run])), None)


def reserved(store: Store) -> list[tuple[list[Account], Charge]]:
    """What all leaders have set aside, summed for each list of accounts."""
    rows = store.all(
        """SELECT accounts, sum(input_tokens), sum(output_tokens), sum(cost_usd), total(nominal_usd)
        FROM reservations GROUP BY accounts"""
    )
    return [(_decode_accounts(charged), Charge(*sums)) for charged, *sums in rows]


def reserve_for_batch(store: Store, batch: int, reserved: Sequence[tuple[int, Sequence[Account], Charge]]) -> None:
    """Like `reserve`, but summed by account, so a large batch costs a tick no more to read than a small one."""
    store.each(
        "INSERT INTO batch_reservations VALUES (?, ?, ?, ?, ?, ?6) ON CONFLICT DO UPDATE SET amount = amount + ?6",
        [(*account, batch, most.against(account.kind)) for _, charged, most in reserved for account in charged],
    )


def unreserve_batch(store: Store, batch: int) -> None:
    store.all("DELETE FROM batch_reservations WHERE batch = ?", [batch])


def in_batches(store: Store, account: Account, day: str) -> float:
    """A batch counts against the daily limits of the day on which it was sent."""
    query = """SELECT total(amount) FROM batch_reservations r CROSS JOIN batches b ON b.seq = r.batch
        WHERE (kind, r.owner, slot, after_run) = (?, ?, ?, ?) AND (kind NOT IN ('day', 'unpriced') OR day = ?)"""
    return float(store.value(query, [*account, day]))


class Observed(Struct, frozen=True):
    """What an agent's calls have cost, where that is more than its listed price or it has none.

    `input` and `output` are dollars for a million tokens. `billed` says that its latest call cost real money.
    """

    input: float = 0.0
    output: float = 0.0
    per_call: float = 0.0
    billed: bool = False


def observed(store: Store, agent: str, pricing: str) -> Observed | None:
    """None until a call has been answered under this `pricing`, which names the model and its stated prices."""
    query = "SELECT input, output, per_call, billed FROM observed_prices WHERE agent = ? AND pricing = ?"
    return next((Observed(*row) for row in store.all(query, [agent, pricing])), None)


def observe(store: Store, agent: str, pricing: str, seen: Observed) -> None:
    store.all("INSERT OR REPLACE INTO observed_prices VALUES (?, ?, ?, ?, ?, ?)", [agent, pricing, *astuple(seen)])
