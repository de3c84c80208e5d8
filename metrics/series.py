"""Every Prometheus series, and the text that Prometheus reads."""

from collections.abc import Callable, Iterable, Iterator
from os import PathLike, fspath
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
    write_to_textfile,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .snapshot import NAMED_TASKS, Reading

OTHER = "other"
WORKER_LOSSES = ("exited", "silent", "memory", "stuck", "lost")
TICK_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)
LATENESS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60, 300, 1800, 3600, 21600)
TURN_BUCKETS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class _Gauges(Collector):
    def __init__(self, snapshot: Callable[[], Reading]) -> None:
        self._snapshot = snapshot
        self._cpu_seen = 0.0
        self._cpu_total = 0.0

    def collect(self) -> Iterator[Metric]:
        now = self._snapshot()
        for name, text, value in (
            ("backlog_tasks", "Tasks that are due and have not started.", now.backlog),
            ("backlog_oldest_seconds", "How long the oldest due task has waited.", now.oldest_due_seconds),
            ("workers", "Worker processes.", now.workers),
            ("worker_memory_bytes", "Resident memory of all workers.", now.worker_memory_bytes),
            ("outbox_oldest_seconds", "How long the oldest unsent report has waited.", now.outbox_oldest_seconds),
            ("approvals_pending", "Approvals that wait for the owner.", now.approvals),
            ("approvals_oldest_seconds", "How long the oldest approval has waited.", now.approvals_oldest_seconds),
            ("batch_calls", "Model calls that wait for the answer of a provider's batch.", now.batch_calls),
            ("batch_time_left_seconds", "Time to the first deadline of those calls.", now.batch_time_left_seconds),
            ("spend_today_usd", "Today's spend in US dollars.", now.spend_today_usd),
            ("budget_usd", "The daily budget in US dollars.", now.budget_usd),
            ("tick_interval_seconds", "The longest time between ticks.", now.tick_interval_seconds),
        ):
            yield GaugeMetricFamily(f"tickwork_{name}", text, value=value)

        yield _gauge("tasks", "Tasks by status.", "status", now.tasks.items())
        outbox = [("pending", now.outbox_pending), ("failed", now.outbox_failed)]
        yield _gauge("outbox_reports", "Reports that wait to be sent, or were given up.", "status", outbox)

        yield GaugeMetricFamily("tickwork_holds", "Holds in force.", value=len(now.holds))
        held = GaugeMetricFamily("tickwork_held", "1 while an agent or the pool is held.", labels=["scope", "reason"])
        for hold in dict.fromkeys(now.holds):
            held.add_metric(hold, 1)
        yield held

        limiters = now.limiters.items()
        rates = [(agent, each.calls_per_second) for agent, each in limiters]
        yield _gauge("limiter_calls_per_second", "Model calls that the provider accepts.", "agent", rates)
        calls = [(agent, each.in_flight) for agent, each in limiters]
        yield _gauge("limiter_calls_in_flight", "Model calls that await their answer.", "agent", calls)
        limited = GaugeMetricFamily("tickwork_limited", "1 while a limit sets the pace.", labels=["agent", "limit"])
        for agent, each in limiters:
            limited.add_metric([agent, each.limit], int(each.limit != "none"))
        yield limited

        named = now.named[:NAMED_TASKS]
        last = [(task.name, task.last_success_at / 1000) for task in named if task.last_success_at is not None]
        upcoming = [(task.name, task.next_slot / 1000) for task in named if task.next_slot is not None]
        yield _gauge("task_last_success_timestamp_seconds", "When a named recurring task last succeeded.", "task", last)
        yield _gauge("task_next_slot_timestamp_seconds", "When a named recurring task fires next.", "task", upcoming)

        # The sum falls when a worker exits, which Prometheus would read as a counter reset. So add only the rises.
        self._cpu_total += max(0.0, now.worker_cpu_seconds - self._cpu_seen)
        self._cpu_seen = now.worker_cpu_seconds
        yield CounterMetricFamily("tickwork_worker_cpu_seconds", "CPU time of all workers.", value=self._cpu_total)


def _gauge(name: str, text: str, label: str, values: Iterable[tuple[str, float]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"tickwork_{name}", text, labels=[label])
    for key, value in values:
        family.add_metric([key], value)
    return family


class _AgentSeries(NamedTuple):
    """One agent's series, cached because `labels()` costs more than the counting does."""

    runs: dict[str, Counter]
    duration: Histogram
    input_tokens: Counter
    output_tokens: Counter
    cost: Counter
    saved: Counter


class _Registry(CollectorRegistry):
    """Leaves out each counter's `_created` series. The library's own switch would affect the whole process."""

    def collect(self) -> Iterator[Metric]:
        for family in super().collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family


class Metrics:
    """An agent, outcome, category or reason that was not declared counts as `other`, so labels stay bounded."""

    def __init__(
        self,
        *,
        agents: Iterable[str],
        outcomes: Iterable[str],
        categories: Iterable[str],
        snapshot: Callable[[], Reading],
    ) -> None:
        self._registry = registry = _Registry()
        registry.register(_Gauges(snapshot))
        # Under the plain `process_` names, a textfile would collide with the node exporter's own series.
        ProcessCollector(namespace="tickwork", registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tickwork_{name}_total", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"tickwork_{name}_seconds", text, labels, buckets=buckets, registry=registry)

        self._tick = histogram("tick_duration", "How long a tick took.", TICK_BUCKETS)
        self._tick_errors = counter("tick_errors", "Errors inside a tick.")
        self._last_tick = Gauge(
            "tickwork_last_tick_timestamp_seconds", "When a tick last succeeded.", registry=registry
        )
        self._last_tick.set_to_current_time()
        self._lateness = histogram("fire_lateness", "How long after its slot a run started.", LATENESS_BUCKETS)
        self._runs = _at_zero(counter("runs", "Runs by outcome.", "outcome"), outcomes)
        self._errors = _at_zero(counter("turn_errors", "Errors of turns by category.", "category"), categories)
        self._losses = _at_zero(counter("worker_restarts", "Workers lost, by reason.", "reason"), WORKER_LOSSES)

        self._agent_runs = counter("agent_runs", "Runs by agent and outcome.", "agent", "outcome")
        self._duration = histogram("turn_duration", "How long a turn took.", TURN_BUCKETS, "agent")
        self._tokens = counter("tokens", "Tokens that models read and wrote.", "agent", "direction")
        self._cost = counter("cost_usd", "Spend in US dollars.", "agent")
        self._saved = counter("batch_saved_usd", "US dollars that batches saved.", "agent")
        self._agents: dict[str, _AgentSeries] = {}
        self.know_agents([*agents, OTHER])

    def know_agents(self, names: Iterable[str]) -> None:
        """Add series for new agents. A removed agent keeps its series, since its turns may still be running."""
        for name in [name for name in names if name not in self._agents]:
            self._agents[name] = _AgentSeries(
                {outcome: self._agent_runs.labels(name, outcome) for outcome in self._runs},
                self._duration.labels(name),
                self._tokens.labels(name, "input"),
                self._tokens.labels(name, "output"),
                self._cost.labels(name),
                self._saved.labels(name),
            )

    def ticked(self, seconds: float) -> None:
        self._tick.observe(seconds)
        self._last_tick.set_to_current_time()

    def tick_failed(self) -> None:
        self._tick_errors.inc()

    def started(self, lateness_s: float) -> None:
        self._lateness.observe(max(0.0, lateness_s))

    def ran(self, agent: str, outcome: str, category: str | None, seconds: float | None, count: int = 1) -> None:
        """`seconds` is None where no turn ran. `count` is the number of slots in a skipped or missed run."""
        series = self._agents.get(agent) or self._agents[OTHER]
        if outcome not in self._runs:
            outcome = OTHER
        self._runs[outcome].inc(count)
        series.runs[outcome].inc(count)
        if category is not None:
            self._errors[category if category in self._errors else OTHER].inc(count)
        if seconds is not None:
            # The wall clock can step back during a turn, and a histogram's sum must never fall.
            series.duration.observe(max(0.0, seconds))

    def used(self, agent: str, input_tokens: int, output_tokens: int, cost_usd: float | None) -> None:
        """Count a call's usage. A server may report a negative number, on which a counter would raise."""
        series = self._agents.get(agent) or self._agents[OTHER]
        series.input_tokens.inc(max(0, input_tokens))
        series.output_tokens.inc(max(0, output_tokens))
        series.cost.inc(max(0.0, cost_usd or 0.0))

    def saved(self, agent: str, usd: float) -> None:
        (self._agents.get(agent) or self._agents[OTHER]).saved.inc(max(0.0, usd))

    def worker_lost(self, reason: str) -> None:
        self._losses[reason if reason in self._losses else OTHER].inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def write_textfile(self, path: str | PathLike[str]) -> None:
        """Replaces the file atomically, so the node exporter never reads half of it."""
        write_to_textfile(fspath(path), self._registry)


def _at_zero(counter: Counter, values: Iterable[str]) -> dict[str, Counter]:
    return {value: counter.labels(value) for value in (*values, OTHER)}
