"""When an agent is held, and how it is probed."""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from ...common.text import dollars
from ...store import holds
from ...store.database import Store
from ...store.holds import EVERY_AGENT, Hold, Reason, Scope
from ...store.queue import ReadyQueue
from ...store.rows import Row
from ...workers.protocol import Failure, Finished
from ..accounts.ledger import BACKLOG_SHARE, Today
from ..lifecycle import waits
from ..lifecycle.policies import LONGEST_ANNOUNCED_MS, backoff
from ..pacing.endpoint import Pause
from ..schedules.times import format_local, local_day
from ..settings.blocks import TaskSettings
from .events import Events

FAILURES_IN_A_ROW = 5
_SHORTEST_PROBE_MS = 100
_A_MOMENT_MS = 60_000
# A hold that nobody has probed for this long says nothing about now: the laptop slept, or no task was waiting.
_FORGOTTEN_MS = 300_000


class CurrentHolds:
    """The holds as one tick sees them. Each change goes to the store at once.

    `strikes` counts each agent's failures in a row.
    """

    def __init__(
        self, store: Store, settings: TaskSettings, today: Today, now: int, strikes: Counter[str], events: Events
    ) -> None:
        self._store = store
        self._settings = settings
        self._today = today
        self._now = now
        self._events = events
        self.strikes = strikes
        self.all = {(hold.agent, hold.scope): hold for hold in holds.current(store)}
        self.changed = False

    def blocker(self, task: Row | ReadyQueue) -> waits.Blocker | None:
        return waits.blocker(task, self.all.values()) if self.all else None

    def lift_ended(self, probing: set[str]) -> None:
        for hold in list(self.all.values()):
            probed = hold.reason == "pool" or self._now - hold.until <= _FORGOTTEN_MS or hold.agent in probing
            if waits.has_ended(hold, self._now, probed=probed):
                self._lift(hold)

    def pass_over_others_limits(self) -> None:
        self.all = {key: hold for key, hold in self.all.items() if waits.binds(hold, self._today)}

    def follow_pool(self, problem: str | None) -> None:
        hold = self.all.get((EVERY_AGENT, "all"))
        if problem and not (hold and hold.message == problem):
            self._put(Hold(EVERY_AGENT, "all", "pool", problem, hold.since if hold else self._now, self._now))
        elif hold and not problem:
            self._lift(hold)

    def follow_turn_cap(self) -> None:
        """Call this while a capped task is due."""
        if self._today.capped_turns_left <= 0 and (EVERY_AGENT, "capped") not in self.all:
            cap = self._today.limits.daily_caused_turns
            cause = f"Agents and webhooks have caused {cap} turns today, which is budget.dailyCausedTurns"
            self._hold_for_today(EVERY_AGENT, "capped", "turn_cap", cause)

    def answered(self, agent: str, *, probe: bool) -> None:
        """Only a probe lifts a hold: a turn that began before it proves nothing."""
        self.strikes.pop(agent, None)
        if probe and (hold := self.all.get((agent, "all"))) and not hold.daily and hold.until <= self._now:
            self._lift(hold)

    def after_turn(self, agent: str, turn: Finished, *, probe: bool) -> None:
        failure = turn.failure
        if not failure:
            if turn.end == "replied":
                self.answered(agent, probe=probe)
        elif failure.source != "agent" or failure.hold == "budget":
            return
        elif failure.category in ("transport", "auth") or failure.retry_after_ms is not None:
            self._hold_for_failure(agent, failure, probe)
        elif failure.category not in ("timeout", "crash"):
            self.answered(agent, probe=probe)

    def is_held(self, agent: str) -> bool:
        return (hold := self.all.get((agent, "all"))) is not None and not hold.daily

    def pause(self, agent: str, pause: Pause) -> None:
        """A limiter has found that its provider takes no calls for a while."""
        hold = self.all.get((agent, "all"))
        if pause.announced:
            self._announce(agent, pause.message, pause.until - self._now)
        elif not hold or (not hold.daily and hold.until <= self._now):
            self._probe_later(agent, "busy", pause.message, not_before=pause.until)

    def hold_for_limit(self, agent: str, *, tokens: bool) -> None:
        """A call was refused money. Hold its agent if that was for a daily limit, of dollars or of `tokens`."""
        today = self._today
        if tokens:
            left = partial(today.tokens_left, agent)
            cause = (
                f"The agent {agent} is paid for at no known price, and has used {today.unpriced_tokens(agent):,} "
                f"tokens of budget.dailyUnpricedTokens ({today.limits.daily_unpriced_tokens:,})"
            )
        else:
            left = partial(today.usd_left)
            cause = f"{dollars(today.spent_usd())} of budget.dailyUsd ({dollars(today.limits.daily_usd)}) is spent"
        reason: Reason = "token_cap" if tokens else "budget"
        if left(backlog=False) <= 0:
            self._hold_for_today(agent, "all", reason, cause)
        elif left(backlog=True) <= 0:
            cause = f"{cause}, and backlog stops at {BACKLOG_SHARE:.0%} to leave room for scheduled tasks"
            self._hold_for_today(agent, "backlog", reason, cause)

    def _hold_for_failure(self, agent: str, failure: Failure, probe: bool) -> None:
        self.strikes[agent] += 1
        hold = self.all.get((agent, "all"))
        at_once = failure.hold in ("unreachable", "busy")
        if failure.retry_after_ms is not None:
            self._announce(agent, failure.message, failure.retry_after_ms)
        elif hold and (hold.daily or not probe or (hold.announced and hold.until > self._now)):
            return
        elif hold or at_once or self.strikes[agent] >= FAILURES_IN_A_ROW:
            reason: Reason = "busy" if failure.hold == "busy" else "unreachable" if at_once else "failing"
            self._probe_later(agent, reason, failure.message)

    def _announce(self, agent: str, message: str, wait_ms: int) -> None:
        hold = self._present_or_new(agent)
        if not hold.daily:
            until = max(self._now + min(wait_ms, LONGEST_ANNOUNCED_MS), hold.until if hold.announced else 0)
            # A server that keeps saying "in a moment" has announced no end, so that counts toward tasks.holdMs.
            excused = until if wait_ms > min(_A_MOMENT_MS, self._settings.hold_ms) else hold.excused_until
            self._put(
                replace(
                    hold,
                    reason="rate_limit",
                    message=message,
                    until=until,
                    announced=True,
                    probes=hold.probes + (hold.until <= self._now),
                    excused_until=excused,
                )
            )

    def _probe_later(self, agent: str, reason: Reason, message: str, *, not_before: int = 0) -> None:
        hold = self._present_or_new(agent)
        probes = hold.probes + 1
        until = max(self._now + max(backoff(self._settings, probes), _SHORTEST_PROBE_MS), not_before)
        self._put(replace(hold, reason=reason, message=message, until=until, announced=False, probes=probes))

    def _present_or_new(self, agent: str) -> Hold:
        return self.all.get((agent, "all")) or Hold(agent, "all", "failing", "", self._now, self._now)

    def _hold_for_today(self, agent: str, scope: Scope, reason: Reason, cause: str) -> None:
        midnight = local_day(self._now)[1]
        message = f"{cause}. Such turns wait until {format_local(midnight)}, unless you raise the limit."
        self._put(Hold(agent, scope, reason, message, self._now, midnight, announced=True))

    def _put(self, hold: Hold) -> None:
        if (hold.agent, hold.scope) not in self.all:
            self._events.holds_placed.append(hold)
        self.all[hold.agent, hold.scope] = hold
        self.changed = True
        holds.put(self._store, hold)

    def _lift(self, hold: Hold) -> None:
        del self.all[hold.agent, hold.scope]
        self._events.holds_lifted.append(hold)
        holds.lift(self._store, hold)
