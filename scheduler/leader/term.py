"""One term of a leader: its lock, its pool, its ticks, and their log lines and metrics."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ...common import locks
from ...common.errors import StoreError, TickworkError
from ...common.installation import installed
from ...common.locks import Lock, Wakeup
from ...common.records import CATEGORIES, OUTCOMES
from ...metrics.snapshot import NAMED_TASKS, LimiterReading, NamedTask, Reading
from ...store import accounts, approvals, outbox, overview, views
from ...store.database import Locked, Replaced, Store
from ...store.queue import Reach
from ...store.rows import Row
from ...workers.pool.cluster.link import Cluster
from ...workers.pool.pool import CannotBoot, Pool, Sizes
from ...workers.protocol import Setup, Stop
from ..lifecycle import deadlines
from ..lifecycle.waits import describe, holds_in_force
from ..log import Entry, Log
from ..pacing import status
from ..schedules import zones
from ..schedules.times import local_day
from ..state import State
from .housekeeping import Sweeper
from .tick import Ticker
from .unit_of_work import UnitOfWork

if TYPE_CHECKING:
    from ...metrics.series import Metrics
    from ..reports.courier import Courier

# Short, so that the leader asks for the write lock often enough to get it between the parts of a long job.
_LOCK_PATIENCE_S = 0.01
_LOCKED_IS_AN_ERROR_S = 2.0
_RETRY_S = 0.5
_STOPPING_S = 3.0
_PUBLISH_MS = 500
_REPORTS_S = 10.0


class Term:
    """One stretch of leading, with a name, a pool and a connection of its own.

    `expected` names the agents that are about to run, so that workers can preload their clients.
    """

    def __init__(self, state: State, log: Log, metrics: "Metrics | None", expected: Iterable[str]) -> None:
        self.failing: Exception | None = None
        self.failing_for_s = self._failing_since = 0.0
        self._logged_failure = ""
        self._shared = state
        self._state = replace(state, store=Store(state.directory, patience_s=_LOCK_PATIENCE_S))
        self._log = log
        self._metrics = metrics
        self._expected = tuple(expected)
        self.lock = Lock.new(state.directory, locks.LEADER_PREFIX)
        self.wakeup = Wakeup(state.directory, self.lock.name)
        self.claiming = True
        self._published: list[status.LimiterStatus] = []
        self._published_at = 0
        self._courier: Courier | None = None
        self.pool = Pool(*self._pool_settings())
        self._ticker = Ticker(self._state.store, state.settings, self.pool, self.lock.name, state.liveness, self._tool)
        self._sweeper = Sweeper(state, lambda cause: log.write("error", "checkout_kept", error=cause))
        locks.sweep(state.directory)

    def configure(self) -> None:
        """Apply the shared state's current settings."""
        self._state.settings = self._shared.settings
        self._ticker.configure(self._state.settings)
        self.pool.configure(*self._pool_settings())
        if self._metrics:
            self._metrics.know_agents(self._state.settings.agents)

    def sleep(self, seconds: float, tick_began: float, wake_at: float) -> None:
        if (rest_s := tick_began + self._ticker.pacer.least_gap_ms / 1000 - time.monotonic()) > 0:
            time.sleep(rest_s)
        self.pool.wait(min(seconds, wake_at - time.time()), self.wakeup.descriptor)

    def stop_turns(self) -> None:
        for active in self._ticker.active.values():
            self.pool.send({active.run.worker: [Stop(active.run.seq)]})

    @property
    def busy(self) -> bool:
        return bool(self._ticker.active) or self._ticker.batcher.on_errands

    @property
    def has_batch_work(self) -> bool:
        """Whether a provider batch needs work now, and not just at its next poll."""
        return self._ticker.batcher.on_errands or self._ticker.batcher.gathering

    @property
    def has_unrepeatable_turns(self) -> bool:
        kind_of = self._state.settings.kind_of
        return not all(kind_of(active.row.agent).repeatable for active in self._ticker.active.values())

    def tick(self, reach: Reach | None) -> float:
        """Run one tick. Returns the time, in epoch seconds, by which the next is due."""
        began = time.perf_counter()
        try:
            work = self._ticker.tick(self._state.clock(), reach)
        except (CannotBoot, Replaced):
            raise
        except Exception as error:
            self._tick_failed(error)
            return time.time() + (0 if isinstance(error, Locked) else _RETRY_S)
        if self._logged_failure:
            self._log.write("info", "tick_recovered")
        self.failing, self.failing_for_s, self._logged_failure = None, 0, ""
        if self._metrics:
            count(self._metrics, work, time.perf_counter() - began)
        narrate(self._log, work)
        if work.events.ended and (not reach or reach.request):
            # Another leader may be waiting for the room, or for one of these sessions.
            locks.wake(self._state.directory, but=self.lock.name)
        self._send_reports()
        self._sweeper.poke()
        self._publish_limiters(work)
        return time.time() + (work.wake_at - self._state.clock()) / 1000 - time.time() % 0.001

    def _tick_failed(self, error: Exception) -> None:
        if not self.failing:
            self._failing_since = time.monotonic()
        self.failing, self.failing_for_s = error, time.monotonic() - self._failing_since
        if isinstance(error, Locked) and (
            self.failing_for_s < _LOCKED_IS_AN_ERROR_S or self._logged_failure == str(error)
        ):
            return
        if self._metrics:
            self._metrics.tick_failed()
        if self._logged_failure != str(error):
            self._logged_failure = str(error)
            cause = str(error) if isinstance(error, TickworkError) else "".join(traceback.format_exception(error))
            self._log.write("error", "tick_failed", error=cause)

    def _publish_limiters(self, work: UnitOfWork) -> None:
        if not 0 <= work.now - self._published_at < _PUBLISH_MS:
            statuses = self._ticker.pacer.statuses(work.now)
            if statuses != self._published:
                status.publish(self._state.directory, self.lock.name, statuses)
            self._published, self._published_at = statuses, work.now
        if self._published or self._ticker.active:
            work.wake_by(work.now + 2 * _PUBLISH_MS)

    def _send_reports(self) -> None:
        try:
            if (self._courier or not installed.changed()) and outbox.has_pending(self._state.store):
                if not self._courier:
                    from ..reports.courier import Courier

                    self._courier = Courier(self._shared, self._log)
                self._courier.wake()
        except StoreError:
            pass
        except ImportError:
            if not installed.changed(thorough=True):
                raise

    def close(self, in_a_hurry: Callable[[], bool]) -> None:
        """Kill the workers, record what became of their turns, and send the last reports."""
        try:
            self.pool.close()
            deadline = time.monotonic() + _STOPPING_S
            while (self.busy or not self.pool.gone) and time.monotonic() < deadline:
                self.tick(None)
                time.sleep(0.001)
        finally:
            status.publish(self._state.directory, self.lock.name, [])
            self.wakeup.close()
            self.lock.release()
            self._state.wake_leaders()
            self._sweeper.finish()
            if self._courier:
                self._courier.close(_REPORTS_S, in_a_hurry)
            self._state.store.close()

    def _tool(self, caller: Row, tool: str, arguments: str) -> tuple[str, str | None]:
        from ..requests.task_tools import answer

        return answer(self._state, caller, tool, arguments)

    def _pool_settings(self) -> tuple[Setup, Sizes]:
        settings = self._state.settings
        try:
            zone = zones.resolve(None)
        except TickworkError:
            zone = f"UTC{time.strftime('%z')}"
        setup = Setup(
            state_dir=str(self._state.directory),
            tz=zone,
            beat_ms=max(min(settings.tasks.stale_after_ms // 4, 1000), 10),
            agents=settings.agents,
            mcp_servers=settings.mcp_servers,
            fetch=settings.fetch,
            task_tools=settings.tasks.agent_tools_enabled,
            secret_names=settings.secret_names,
            expected=self._expected,
            sandbox=settings.sandbox,
        )
        workers = settings.workers
        cluster = Cluster(workers.ray_address, workers.resources, workers.lease_ms) if workers.ray_address else None
        stale_s, idle_s = settings.tasks.stale_after_ms / 1000, workers.idle_ms / 1000
        return setup, Sizes(workers.most, workers.memory_mb << 20, stale_s, idle_s, cluster)


PoolUsage = Callable[[], tuple[int, int, float]]


def new_metrics(state: State, pool_usage: PoolUsage = lambda: (0, 0, 0.0)) -> "Metrics":
    from ...metrics.series import Metrics

    return Metrics(
        agents=state.settings.agents,
        outcomes=[outcome for outcome in OUTCOMES if outcome != "running"],
        categories=CATEGORIES,
        snapshot=lambda: _reading(state, pool_usage),
    )


def _reading(state: State, pool_usage: PoolUsage) -> Reading:
    store, settings, now = state.store, state.settings, state.clock()
    backlog, oldest_slot = overview.backlog(store, now)
    pending, failed, oldest_report = outbox.totals(store)
    asked, oldest_approval = approvals.totals(store, now)
    workers, memory, cpu = pool_usage()
    batched = deadlines.batched(store)
    return Reading(
        tasks={str(status): count for status, count in views.counts(store).items()},
        backlog=backlog,
        oldest_due_seconds=max(now - (oldest_slot or now), 0) / 1000,
        workers=workers,
        worker_memory_bytes=memory,
        worker_cpu_seconds=cpu,
        holds=sorted({(hold.agent or "pool", hold.reason) for hold in holds_in_force(state)}),
        outbox_pending=pending,
        outbox_failed=failed,
        outbox_oldest_seconds=max(now - (oldest_report or now), 0) / 1000,
        approvals=asked,
        approvals_oldest_seconds=max(now - (oldest_approval or now), 0) / 1000,
        batch_calls=sum(each.calls for each in batched),
        batch_time_left_seconds=(batched[0].deadline - now) / 1000 if batched else 0,
        spend_today_usd=accounts.on_day(store, local_day(now)[0])[0],
        budget_usd=settings.budget.daily_usd,
        tick_interval_seconds=settings.tasks.scheduler_tick_ms / 1000,
        limiters=_limiters(state),
        named=[NamedTask(*row) for row in overview.named_recurring(store, NAMED_TASKS)],
    )


def _limiters(state: State) -> dict[str, LimiterReading]:
    """A reading for each model agent, idle ones included."""
    limiters = {name: LimiterReading() for name, agent in state.settings.agents.items() if agent.kind().paced}
    for each in status.current(state.directory):
        limiters |= dict.fromkeys(each.agents, LimiterReading(each.calls_per_second, each.in_flight, each.limit))
    return limiters


def count(metrics: "Metrics", work: UnitOfWork, took_s: float) -> None:
    metrics.ticked(took_s)
    # The settings do not list the models that tasks name as PROVIDER:MODEL.
    agents = {active.row.agent for active in work.events.started}
    metrics.know_agents(name for name in agents if work.settings.kind_of(name).paced)
    for _ in work.events.errors:
        metrics.tick_failed()
    for active in work.events.started:
        if active.row.schedule_json and not active.row.begun and not active.row.manual:
            metrics.started((work.now - active.row.slot) / 1000 + took_s)
    for ended in work.events.ended:
        if ended.deferred:
            continue  # The run that resumes it takes its place.
        failure = ended.failure if ended.outcome != "interrupted" else None
        seconds = None if ended.took_ms is None else ended.took_ms / 1000
        metrics.ran(ended.row.agent, ended.outcome, failure.category if failure else None, seconds, ended.count)
    for agent, usage in work.events.used:
        metrics.used(agent, usage.input_tokens, usage.output_tokens, usage.cost_usd)
    for agent, usd in work.events.saved:
        metrics.saved(agent, usd)
    for died in work.events.deaths:
        if died.reason != "stopped":
            metrics.worker_lost(died.reason)


def narrate(log: Log, work: UnitOfWork) -> None:
    for error in work.events.errors:
        log.write("error", "task_set_aside", error=error)
    if log.verbose:
        log.write_all(list(_entries(work)))


def _entries(work: UnitOfWork) -> Iterator[Entry]:
    with_text = work.settings.log.messages
    for died in work.events.deaths:
        if died.reason != "stopped":
            yield "warning", "worker_lost", {"worker": died.worker, "reason": died.reason, "cause": died.message}
    for ended in work.events.ended:
        active, failure = ended.active, ended.failure
        fields = {
            "task": ended.row.id,
            "session": active and active.session_id,
            "run": active and active.run.id,
            "ms": ended.took_ms,
            "count": None if active else ended.count,
        }
        if failure:
            # An error often quotes the message, or what a program printed.
            fields |= {"category": failure.category, "error": failure.message if with_text else None}
        yield "warning" if failure else "info", f"run_{ended.outcome}", fields
    for hold in work.events.holds_placed:
        cause = describe(hold) if with_text or hold.reason not in ("failing", "rate_limit", "busy") else None
        yield "warning", "hold_placed", {"agent": hold.agent or None, "reason": hold.reason, "cause": cause}
    for hold in work.events.holds_lifted:
        yield "info", "hold_lifted", {"agent": hold.agent or None, "reason": hold.reason}
    for active in work.events.started:
        fields = {
            "task": active.row.id,
            "session": active.session_id,
            "run": active.run.id,
            "agent": active.row.agent,
            "attempt": active.run.attempt,
            "worker": active.run.worker_pid,
            "message": active.row.message if with_text else None,
        }
        yield "info", "run_started", fields
