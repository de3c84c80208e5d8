"""One tick's view of the leader's memory and of the holds on agents, and its record of what it did.

The tick works on a copy of the memory, which replaces the original only if the commit succeeds.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from ...common.installation import installed
from ...common.records import Outcome, Usage
from ...common.text import dollars
from ...store import queue, runs
from ...store.database import Store
from ...store.queue import EVERY_AGENT, Hold, HoldReason, HoldScope, ReadyQueue
from ...store.rows import Row
from ...workers.pool.pool import Died, Event
from ...workers.protocol import Down, Drop, Failure, Finished, Permit, PermitRequest
from ..accounts.ledger import BACKLOG_SHARE, Ledger, Today
from ..accounts.permits import AnswerLengths
from ..lifecycle import policies, waits
from ..lifecycle.policies import LONGEST_ANNOUNCED_MS, Verdict, backoff
from ..pacing.limiter import Pause
from ..schedules.times import format_local, local_day
from ..settings.blocks import Settings, TaskSettings
from ..writer import Writer


class WorkerPool(Protocol):
    """The pool as a tick sees it."""

    problem: str | None

    def receive(self) -> list[Event]: ...
    def send(self, messages: Mapping[str, list[Down]]) -> None: ...
    def room(self, *, isolated: bool) -> int | None: ...
    def want_isolated(self) -> None: ...
    def assign(self, session: int, *, urgent: bool, isolated: bool) -> tuple[str, int | None]: ...
    def reap(self, worker: str) -> bool: ...


class ActiveSession(Struct, frozen=True, gc=False):
    """A session that this leader is running: the turn in flight, and the rest of the batch that its worker holds."""

    session_id: str
    row: Row
    run: runs.Open
    rest: list[Row]
    ran_ms: int = 0
    """How long the earlier turns of the batch took."""
    probe: bool = False
    deleted: bool = False
    spawns: bool = False
    """The turn may start processes."""
    warnings: tuple[str, ...] = ()
    own_agent: str | None = None
    """The task's own agent, if a fallback has taken over. `row.agent` is then the fallback."""
    batched: bool = False
    """The turn resumed at a call that it had left to a provider's batch."""


class Ended(Struct, gc=False):
    """A run that was closed, or `count` slots that were recorded with no run."""

    row: Row
    outcome: Outcome
    failure: Failure | None
    active: ActiveSession | None = None
    took_ms: int | None = None
    count: int = 1
    deferred: bool = False
    """The turn has left a call to a provider's batch."""


class Events(Struct):
    started: list[ActiveSession] = []
    ended: list[Ended] = []
    used: list[tuple[str, Usage]] = []
    saved: list[tuple[str, float]] = []
    errors: list[str] = []
    deaths: list[Died] = []
    holds_placed: list[Hold] = []
    holds_lifted: list[Hold] = []


FAILURES_IN_A_ROW = 5
_SHORTEST_PROBE_MS = 100
_A_MOMENT_MS = 60_000
# A hold that nobody has probed for this long is stale: the laptop slept, or no task was waiting.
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
        self.all = {(hold.agent, hold.scope): hold for hold in queue.holds(store)}
        self.changed = False

    def blocker(self, task: Row | ReadyQueue) -> waits.Blocker | None:
        return waits.blocker(task, self.all.values()) if self.all else None

    def lift_ended(self, probing: set[str]) -> None:
        for hold in list(self.all.values()):
            probed = hold.reason == "pool" or self._now - hold.until <= _FORGOTTEN_MS or hold.agent in probing
            if waits.has_ended(hold, self._now, probed=probed):
                self._lift(hold)

    def ignore_others_limits(self) -> None:
        self.all = {key: hold for key, hold in self.all.items() if waits.binds(hold, self._today)}

    def follow_pool(self, problem: str | None) -> None:
        hold = self.all.get((EVERY_AGENT, "all"))
        if problem and not (hold and hold.message == problem):
            self._put(Hold(EVERY_AGENT, "all", "pool", problem, hold.since if hold else self._now, self._now))
        elif hold and not problem:
            self._lift(hold)

    def follow_turn_cap(self) -> None:
        """Hold capped tasks if the day's limit on caused turns is reached. Call this while such a task is due."""
        if self._today.capped_turns_left <= 0 and (EVERY_AGENT, "capped") not in self.all:
            cap = self._today.limits.daily_caused_turns
            cause = f"Agents and webhooks have caused {cap} turns today, which is budget.dailyCausedTurns"
            self._hold_for_today(EVERY_AGENT, "capped", "turn_cap", cause)

    def answered(self, agent: str, *, probe: bool) -> None:
        """The agent has answered.

        Only a probe lifts its hold, since a turn that began before the hold proves nothing.
        """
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

    def hold_at_once(self, agent: str, failure: Failure) -> None:
        self._probe_later(agent, "failing", failure.message)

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
        """A call was refused by a daily limit, of dollars or of `tokens`.

        Hold its agent, or only the agent's backlog.
        """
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
        reason: HoldReason = "token_cap" if tokens else "budget"
        if left(backlog=False) <= 0:
            self._hold_for_today(agent, "all", reason, cause)
        elif left(backlog=True) <= 0:
            cause = f"{cause}, and backlog stops at {BACKLOG_SHARE:.0%} to leave room for scheduled tasks"
            self._hold_for_today(agent, "backlog", reason, cause)

    def _hold_for_failure(self, agent: str, failure: Failure, probe: bool) -> None:
        self.strikes[agent] += 1
        hold = self.all.get((agent, "all"))
        at_once = failure.hold in ("unreachable", "busy", "quota")
        if failure.retry_after_ms is not None:
            self._announce(agent, failure.message, failure.retry_after_ms)
        elif hold and (hold.daily or not probe or (hold.announced and hold.until > self._now)):
            return
        elif hold or at_once or self.strikes[agent] >= FAILURES_IN_A_ROW:
            reason: HoldReason = failure.hold if failure.hold in ("busy", "unreachable") else "failing"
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

    def _probe_later(self, agent: str, reason: HoldReason, message: str, *, not_before: int = 0) -> None:
        hold = self._present_or_new(agent)
        probes = hold.probes + 1
        until = max(self._now + max(backoff(self._settings, probes), _SHORTEST_PROBE_MS), not_before)
        self._put(replace(hold, reason=reason, message=message, until=until, announced=False, probes=probes))

    def _present_or_new(self, agent: str) -> Hold:
        return self.all.get((agent, "all")) or Hold(agent, "all", "failing", "", self._now, self._now)

    def _hold_for_today(self, agent: str, scope: HoldScope, reason: HoldReason, cause: str) -> None:
        midnight = local_day(self._now)[1]
        message = f"{cause}. Such turns wait until {format_local(midnight)}, unless you raise the limit."
        self._put(Hold(agent, scope, reason, message, self._now, midnight, announced=True))

    def _put(self, hold: Hold) -> None:
        if (hold.agent, hold.scope) not in self.all:
            self._events.holds_placed.append(hold)
        self.all[hold.agent, hold.scope] = hold
        self.changed = True
        queue.put_hold(self._store, hold)

    def _lift(self, hold: Hold) -> None:
        del self.all[hold.agent, hold.scope]
        self._events.holds_lifted.append(hold)
        queue.lift_hold(self._store, hold)


class Funded(NamedTuple):
    """A call whose money is reserved. It may still have to wait for its limiter."""

    active: ActiveSession
    request: PermitRequest
    permit: Permit


class Memory(Struct):
    """What a leader carries from one tick to the next. Runs are known by their numbers."""

    active: dict[int, ActiveSession] = {}
    strikes: Counter[str] = field(default_factory=Counter)
    requests: dict[int, PermitRequest] = {}
    """Each run's latest request for a permit."""
    unfunded: dict[int, PermitRequest] = {}
    """Model calls that wait for money to be set aside."""
    reserved: dict[int, Permit] = {}
    """The calls for which money is set aside."""
    lengths: AnswerLengths = field(default_factory=AnswerLengths)
    """Not copied, since an answer that a failed tick counts twice does no harm."""

    def copy(self) -> "Memory":
        return Memory(
            self.active.copy(),
            self.strikes.copy(),
            self.requests.copy(),
            self.unfunded.copy(),
            self.reserved.copy(),
            self.lengths,
        )


class UnitOfWork:
    """`writer` takes what goes to the store, `messages` what goes to each worker, and `events` what goes to the log."""

    def __init__(self, store: Store, settings: Settings, now: int, leader: str, memory: Memory) -> None:
        self.store = store
        self.settings = settings
        self.now = now
        self.leader = leader
        self.memory = memory = memory.copy()
        self.active = memory.active
        self.writer = Writer(store, now, leader)
        self.messages: dict[str, list[Down]] = defaultdict(list)
        self.events = Events(errors=self.writer.damage)
        self.today = Today(store, settings.budget, now)
        self.holds = CurrentHolds(store, settings.tasks, self.today, now, memory.strikes, self.events)
        self.funded: list[Funded] = []
        self.between_turns: list[ActiveSession] = []
        self.wake_at = now + settings.tasks.scheduler_tick_ms

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.store, self.today)

    def wake_by(self, at: int) -> None:
        self.wake_at = min(self.wake_at, at)

    def release(self, active: ActiveSession) -> None:
        self.writer.release(active.row.session)
        if active.rest:
            self.messages[active.run.worker].append(Drop(active.row.session))

    def block(self, row: Row, error: Exception) -> None:
        """For a task that cannot be decided, and has no run open."""
        self.writer.conclude(row, policies.unstarted(row, self.set_aside(row, error)))

    def set_aside(self, row: Row, error: Exception) -> Verdict:
        if installed.changed(thorough=True):
            raise error  # An import that an upgrade broke is no fault of the task's.
        return self.writer.set_aside(row, error)
