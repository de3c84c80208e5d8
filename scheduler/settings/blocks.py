"""Every setting, with its default and its bounds."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, field

from ...common.records import DEFAULT_GRANTS, POLL_AGENT, Count, Duration, Message, Name, Options, Record
from ...workers.providers import PROVIDERS
from ...workers.specs import (
    POLL,
    UNKNOWN,
    Agent,
    ByAgent,
    Dollars,
    FetchSettings,
    Kind,
    McpServer,
    Positive,
    SandboxSettings,
    named_agents,
    with_implied,
)
from ..validation.spelling import nearest, quote

DEFAULT_URL = "http://127.0.0.1:8080/v1"
CODING_CONCURRENCY = 2
CODING_TIMEOUT_MS = 3_600_000

Scalar = str | int | float | bool | None


class TaskSettings(Record, kw_only=True):
    enabled: bool = True
    scheduler_enabled: bool = True
    scheduler_tick_ms: Duration = 5000
    scheduler_batch: Positive | None = None
    max_attempts: Count = 3
    backoff_initial_ms: Annotated[int, Meta(ge=0, le=10**12)] = 1000
    backoff_max_ms: Annotated[int, Meta(ge=0, le=10**12)] = 60_000
    backoff_jitter: Annotated[float, Meta(ge=0, le=1)] = 0.2
    run_on_create: bool = True
    min_interval_ms: Duration = 1000
    stale_after_ms: Duration = 300_000
    timeout_ms: Duration = 600_000
    hold_ms: Duration = 21_600_000
    approval_ms: Duration = 86_400_000
    stop_grace_ms: Annotated[int, Meta(ge=0, le=86_400_000)] = 20_000
    agent_tools_enabled: bool = True
    agent_min_interval_ms: Duration = 60_000
    agent_max_descendants: Positive = 50
    agent_max_chain: Positive = 24


class WorkerSettings(Record, kw_only=True):
    count: Count | None = None
    concurrency: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    memory_mb: Positive = 2048
    idle_ms: Duration = 60_000
    ray_address: str | None = None
    resources: dict[str, Annotated[float, Meta(ge=0, le=10**15)]] = field(default_factory=lambda: {"CPU": 1})
    lease_ms: Annotated[int, Meta(ge=3000, le=3_600_000)] = 20_000

    @property
    def most_turns(self) -> int:
        return self.concurrency or 1024

    @property
    def most_spawning_turns(self) -> int:
        """The limit on turns that start processes, which cost far more than waiting for a model."""
        return self.concurrency or 64

    @property
    def most(self) -> int:
        return self.count or min(os.cpu_count() or 1, 4)


class BudgetSettings(Record, kw_only=True):
    daily_usd: Dollars = 25.0
    daily_unpriced_tokens: Annotated[int, Meta(ge=0, le=10**15)] = 10_000_000
    daily_caused_turns: Annotated[int, Meta(ge=0, le=10**12)] = 500


class Allow(Record, kw_only=True):
    """If `agents` is unset, callers may use `remind` and the configured models."""

    agents: tuple[str, ...] | None = None
    grants: tuple[str, ...] = DEFAULT_GRANTS


class Api(Record, kw_only=True):
    allow: Allow = field(default_factory=Allow)
    workdir: str | None = None


class Webhook(Options, kw_only=True):
    user_message_template: Message
    secret: str | None = None
    session_mode: Literal["ephemeral", "persistent", "named"] = "ephemeral"
    session_id: Name | None = None
    agent: Name | None = None
    per_minute: Positive = 120
    when: dict[str, Scalar | tuple[Scalar, ...]] | None = None

    def __post_init__(self) -> None:
        if name := "attach" if self.attach else self.watch and "watch":
            raise ValueError(f"A webhook cannot have {name}. Only the command line, task files and Python set it")


class Telegram(Record, kw_only=True):
    owner_user_id: int | None = None
    api_url: str = "https://api.telegram.org"
    listen: bool = False


class Reports(Record, kw_only=True):
    quiet_hours: str | None = None


class Mcp(Record, kw_only=True):
    notify: Name | None = None


class LogSettings(Record, kw_only=True):
    format: Literal["text", "json"] = "text"
    messages: bool = False


def other_providers(unknown: str) -> str:
    guess = nearest(unknown, PROVIDERS)
    return f"The nearest is {guess}" if guess else f"The providers are: {', '.join(sorted(PROVIDERS))}"


def built_in_agents() -> dict[str, Agent]:
    return {"default": Agent(url=DEFAULT_URL)} | named_agents()


class Settings(Record, kw_only=True, dict=True):
    tasks: TaskSettings = field(default_factory=TaskSettings)
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    agents: dict[str, Agent] = field(default_factory=built_in_agents)
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    api: Api = field(default_factory=Api)
    webhooks: dict[str, Webhook] = {}
    telegram: Telegram = field(default_factory=Telegram)
    channels: dict[str, str] = {}
    reports: Reports = field(default_factory=Reports)
    mcp: Mcp = field(default_factory=Mcp)
    mcp_servers: dict[str, McpServer] = {}
    fetch: FetchSettings = field(default_factory=FetchSettings)
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)
    log: LogSettings = field(default_factory=LogSettings)

    def __post_init__(self) -> None:
        self.agents = with_implied(self.agents)

    @cached_property
    def stamp(self) -> dict[str, tuple[int, int]]:
        """The `config.stamp` of the files when these settings were read from them."""
        return {}

    @cached_property
    def variables(self) -> dict[str, tuple[str, ...]]:
        """Map each environment variable that changed these settings to the key that it set."""
        return {}

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return ByAgent({name: agent.kind(name) for name, agent in self.agents.items()}, Agent.kind)

    @cached_property
    def secret_names(self) -> tuple[str, ...]:
        return tuple(name for agent in self.agents.values() for name in agent.secret_names)

    def kind_of(self, agent: str) -> Kind:
        try:
            return self.kinds[agent]
        except KeyError:
            return POLL if agent == POLL_AGENT else UNKNOWN

    def fallbacks(self, agent: str, first: str | None = None) -> list[str]:
        """The agent's fallbacks, in order. `first` is a task's own --fallback. A cycle ends at the first repeat."""
        names = [agent]
        while name := first or (names[-1] in self.agents and self.agents[names[-1]].fallback):
            names, first = [*names, name], None
            if name in names[:-1]:
                break
        return names[1:]

    def fault_in_fallbacks(self, agent: str, first: str | None = None) -> str | None:
        names = [agent, *self.fallbacks(agent, first)]
        for name in names if names[1:] else ():
            if name not in self.agents:
                return self.no_such_agent(name, self.agents)
            if not self.kinds[name].can_fall_back:
                return f"Only models and coding agents have or are fallbacks, and {name} is neither."
        return f"The fallbacks make a cycle: {' → '.join(names)}." if names[-1] in names[:-1] else None

    @staticmethod
    def no_such_agent(name: str, known: Iterable[str]) -> str:
        provider, colon, _ = name.partition(":")
        if not colon or provider == "python":
            return f"There is no agent named {quote(name)}. The agents are: {', '.join(known)}."
        if provider in PROVIDERS:
            return f"{quote(name)} names no model. Write it like anthropic:claude-haiku-4-5, with no spaces."
        return f"{quote(provider)} in {quote(name)} is not a provider. {other_providers(provider)}."

    def timeout_ms(self, kind: Kind) -> int:
        """The time limit of a task that sets none."""
        return max(self.tasks.timeout_ms, CODING_TIMEOUT_MS) if kind.coding else self.tasks.timeout_ms

    @cached_property
    def max_concurrent(self) -> dict[str, int]:
        """The limit on running turns, for each agent that has one."""
        coding = {name: CODING_CONCURRENCY for name, kind in self.kinds.items() if kind.coding}
        return coding | {name: agent.max_concurrent for name, agent in self.agents.items() if agent.max_concurrent}
