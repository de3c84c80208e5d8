"""What the daily limits still allow. Backlog gets only a share of each, so that it leaves room for scheduled tasks."""

from functools import cached_property

from ...store import accounts
from ...store.database import Store
from ..schedules.times import local_day
from ..settings.blocks import BudgetSettings

BACKLOG_SHARE = 0.8


class Today:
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
        # Rounded, or the dust of adding up cents could pay for one more call.
        return round(self.limits.daily_usd * (BACKLOG_SHARE if backlog else 1) - self.spent_usd(), 9)

    def unpriced_tokens(self, agent: str) -> int:
        return accounts.unpriced_tokens(self._store, self.day, agent)

    def tokens_left(self, agent: str, *, backlog: bool) -> float:
        """For an agent that has a key and no known price."""
        limit = self.limits.daily_unpriced_tokens * (BACKLOG_SHARE if backlog else 1)
        return limit - self.unpriced_tokens(agent)
