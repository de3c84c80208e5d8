"""The leader's state at the moment of a scrape. This module does not import prometheus-client."""

from msgspec import Struct

NAMED_TASKS = 200


class NamedTask(Struct):
    """A recurring task that has a name. Times are epoch milliseconds."""

    name: str
    last_success_at: int | None
    next_slot: int | None


class LimiterReading(Struct):
    """One limiter's state. `limit` is the kind of limit that sets its pace, from a fixed set of labels."""

    calls_per_second: float = 0.0
    in_flight: int = 0
    limit: str = "none"


class Reading(Struct, kw_only=True):
    tasks: dict[str, int] = {}  # by status, zeros included
    backlog: int = 0
    oldest_due_seconds: float = 0.0
    workers: int = 0
    worker_memory_bytes: int = 0
    worker_cpu_seconds: float = 0.0  # may fall when a worker leaves
    holds: list[tuple[str, str]] = []  # an agent or "pool", and a reason from a fixed set
    outbox_pending: int = 0
    outbox_failed: int = 0
    outbox_oldest_seconds: float = 0.0
    approvals: int = 0
    approvals_oldest_seconds: float = 0.0
    batch_calls: int = 0
    batch_time_left_seconds: float = 0.0  # below zero once they are late
    spend_today_usd: float = 0.0
    budget_usd: float = 0.0
    tick_interval_seconds: float = 0.0
    limiters: dict[str, LimiterReading] = {}  # by agent
    named: list[NamedTask] = []
