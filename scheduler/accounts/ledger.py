"""The accounts as one tick sees them: what is left of each, what calls set aside, and what they are charged.

A call may start only while the calls in flight cannot use up what is left. So when the last call starts, all the others
are covered, and only that call can pass the limit.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from ...common.text import dollars
from ...store import accounts, batches, tasks
from ...store.accounts import Account, Charge
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import Failure
from ..schedules.times import local_day
from ..settings.blocks import BudgetSettings

BACKLOG_SHARE = 0.8
"""Backlog gets only this much of each daily limit, so that it leaves room for scheduled tasks."""
GROUP_CAP = "The group's --max-total-usd"


class Today:
    """What the daily limits still allow."""

    def __init__(self, store: Store, limits: BudgetSettings, now: int) -> None:
        self.limits = limits
        self._store = store
        self._now = now

    @cached_property
    def day(self) -> str:
        return local_day(self._now)[0]

    @cached_property
    def capped_turns_left(self) -> int:
        return self.limits.daily_caused_turns - accounts.on_day(self._store, self.day)[1]

    def count_capped_turn(self, agent: str) -> None:
        left = self.capped_turns_left
        accounts.count_caused_turn(self._store, self.day, agent)
        self.capped_turns_left = left - 1

    def spent_usd(self) -> float:
        return accounts.on_day(self._store, self.day)[0]

    def usd_left(self, *, backlog: bool) -> float:
        # Rounded, or a floating-point remainder could pay for one more call.
        return round(self.limits.daily_usd * (BACKLOG_SHARE if backlog else 1) - self.spent_usd(), 9)

    def unpriced_tokens(self, agent: str) -> int:
        return accounts.unpriced_tokens(self._store, self.day, agent)

    def tokens_left(self, agent: str, *, backlog: bool) -> float:
        """The day's remaining tokens, for an agent that has a key and no known price."""
        limit = self.limits.daily_unpriced_tokens * (BACKLOG_SHARE if backlog else 1)
        return limit - self.unpriced_tokens(agent)


class Ledger:
    """Each balance is read once and cached, so a tick must make its charges before it asks what is left."""

    def __init__(self, store: Store, today: Today) -> None:
        self._store = store
        self._today = today
        self._shared: dict[object, list[Account]] = {}
        self.full: set[Account] = set()
        """The accounts for which a call is waiting in this tick."""
        self._new: list[tuple[int, Sequence[Account], Charge]] = []
        self.limit = cache(self._read_limit)
        self.left = cache(self._read_left)
        self._in_batches = cache(self._read_in_batches)

    def shared_by(self, row: Row) -> list[Account]:
        """The task's shared accounts, read once for all members of a group."""
        key = row.item_of, row.group_id, row.payer and row.seq
        if key not in self._shared:
            self._shared[key] = accounts.shared(self._store, row)
        return self._shared[key]

    def first_spent(self, charged: Sequence[Account], *, backlog: bool) -> Account | None:
        return next((account for account in charged if self.left(account, backlog) <= 0), None)

    def has_room(self, charged: Sequence[Account], share: float, *, backlog: bool, batch: bool) -> bool:
        """Whether less than `share` of what is left is reserved.

        Once one call must wait, later calls on that account do too.

        Batches take hours, so an ordinary call is judged by its share of what the batches leave.
        """
        for account in charged:
            in_batches = self._in_batches(account) * (1 if batch else share)
            if self._reserved[account] + in_batches >= share * self.left(account, backlog):
                self.full.add(account)
        return self.full.isdisjoint(charged)

    def reserve(self, run: int, charged: Sequence[Account], most: Charge) -> None:
        """Set money aside for a call. Other leaders see the reservation only after `save`."""
        self._new.append((run, charged, most))
        for account in charged:
            self._reserved[account] += most.against(account.kind)

    def save(self, batch: int | None = None) -> None:
        if batch:
            accounts.reserve_for_batch(self._store, batch, self._new)
        else:
            accounts.reserve(self._store, self._new)
        self._new = []

    def charge(self, calls: Sequence[tuple[Row, Charge]], day: str) -> set[int]:
        """Charge these calls to their accounts and to the day's spend.

        Returns the tasks that they are counted under.
        """
        amounts: dict[Account, float] = defaultdict(float)
        spend = []
        for row, used in calls:
            spend.append((accounts.payer(self._store, row), row.agent, used))
            for account in accounts.own(self._store, row) + self.shared_by(row):
                amounts[account] += used.against(account.kind)
        accounts.add_spent(self._store, {account: amount for account, amount in amounts.items() if amount})
        accounts.add_spend(self._store, day, spend)
        return {payer for payer, _, _ in spend}

    def refusal(self, row: Row, account: Account) -> Failure:
        """The failure of a task whose slot has spent this account."""
        spent, limit = accounts.spent(self._store, account), self.limit(account)
        if account.kind == "tokens":
            used, cause = f"used {spent:.0f} tokens", f"--max-tokens is {limit}."
        else:
            used, cause = f"cost ${spent:g}", f"--max-cost-usd is {limit:g}."
        if account.owner == row.id:
            return Failure("budget", f"The run {used} with no reply; {cause}")
        if row.item_of and account.kind == "cost":
            cause = f"and the limit is {dollars(limit)}. See --max-cost-usd."
            return Failure("budget", f"The items have cost {dollars(spent)}, {cause}")
        return Failure("budget", f"The run of {account.owner} and the tasks that it caused have {used}; its {cause}")

    @cached_property
    def _reserved(self) -> dict[Account, float]:
        sums: dict[Account, float] = defaultdict(float)
        for charged, most in accounts.reserved(self._store):
            for account in charged:
                sums[account] += most.against(account.kind)
        return sums

    @cached_property
    def _has_batches(self) -> bool:
        return batches.exist(self._store)

    def _read_in_batches(self, account: Account) -> float:
        return accounts.in_batches(self._store, account, self._today.day) if self._has_batches else 0

    def _read_limit(self, account: Account) -> float:
        """The limit of a group or a slot.

        It is read from the owner, so an edit affects every task that charges the account.
        """
        if account.kind == "group":
            return accounts.cap_of(self._store, account.owner) or math.inf
        owner = tasks.find(self._store, account.owner)
        return (owner and accounts.slot_limit(owner, account.kind)) or math.inf

    def _read_left(self, account: Account, backlog: bool) -> float:
        match account.kind:
            case "day":
                return self._today.usd_left(backlog=backlog)
            case "unpriced":
                return self._today.tokens_left(account.owner, backlog=backlog)
            case "first_call":
                return 1
            case _:
                return round(self.limit(account) - accounts.spent(self._store, account), 9)
