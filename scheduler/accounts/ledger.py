"""The accounts as one tick sees them: what is left of each, what calls set aside, and what they are charged.

A call is let in only while the most that the calls in flight can use is less than what is left. So when the last call
starts, all the others are covered, and a limit is passed by that call at most.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from ...common.text import dollars
from ...store import accounts, tasks
from ...store.accounts import Account, Charge
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import Failure
from .daily import Today

GROUP_CAP = "The group's --max-total-usd"


class Ledger:
    """It reads each balance once, so a tick charges before it asks what is left."""

    def __init__(self, store: Store, today: Today) -> None:
        self._store = store
        self._today = today
        self._shared: dict[object, tuple[int | None, list[Account]]] = {}
        self._full: set[Account] = set()
        self._new: list[tuple[int, Sequence[Account], Charge]] = []
        self.limit = cache(self._read_limit)
        self.left = cache(self._read_left)

    def of_task(self, row: Row) -> list[Account]:
        """Those that the task's calls charge, beside the day's."""
        return accounts.own(self._store, row) + self.shared_by(row)

    def shared_by(self, row: Row) -> list[Account]:
        return self._payer_and_shared(row)[1]

    def first_spent(self, charged: Sequence[Account], *, backlog: bool) -> Account | None:
        return next((account for account in charged if self.left(account, backlog) <= 0), None)

    def has_room(self, charged: Sequence[Account], share: float, *, backlog: bool) -> bool:
        """Whether less than a `share` of what is left is in flight. Once a call must wait, so must those behind it."""
        self._full.update(each for each in charged if self._reserved[each] >= share * self.left(each, backlog))
        return self._full.isdisjoint(charged)

    def reserve(self, run: int, charged: Sequence[Account], most: Charge) -> None:
        """Other leaders see it once `save` has been called."""
        self._new.append((run, charged, most))
        for account in charged:
            self._reserved[account] += most.against(account.kind)

    def save(self) -> None:
        accounts.reserve(self._store, self._new)
        self._new = []

    def charge(self, calls: Sequence[tuple[Row, Charge]]) -> set[int]:
        """Gives the payers."""
        amounts: dict[Account, float] = defaultdict(float)
        spend = []
        for row, used in calls:
            spend.append((self._payer_and_shared(row)[0] or row.payer or row.seq, row.agent, used))
            for account in self.of_task(row):
                amounts[account] += used.against(account.kind)
        accounts.add_spent(self._store, {account: amount for account, amount in amounts.items() if amount})
        accounts.add_spend(self._store, self._today.day, spend)
        return {payer for payer, _, _ in spend}

    def refusal(self, row: Row, account: Account) -> Failure:
        """Why a task may not go on, given the spent account of a slot."""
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

    def _payer_and_shared(self, row: Row) -> tuple[int | None, list[Account]]:
        """Read once for all members of a group. The payer is given only for items."""
        key = row.item_of, row.group_id, row.payer and row.seq
        if key not in self._shared:
            payer = accounts.payer(self._store, row) if row.item_of else None
            self._shared[key] = payer, accounts.shared(self._store, row)
        return self._shared[key]

    @cached_property
    def _reserved(self) -> dict[Account, float]:
        sums: dict[Account, float] = defaultdict(float)
        for charged, most in accounts.reserved(self._store):
            for account in charged:
                sums[account] += most.against(account.kind)
        return sums

    def _read_limit(self, account: Account) -> float:
        """Of a group or a slot. It is read from its owner, so an edit reaches all that charge the account."""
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
