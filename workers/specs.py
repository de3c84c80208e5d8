"""The kinds of agent, and the settings that a worker needs. Settings name keys, and never hold one.

Each kind is one record. Code elsewhere reads its fields, and never tests which kind it has.
"""

import os
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import replace

from ..common import functions
from ..common.records import Name, Record
from . import providers


class Kind(Struct, frozen=True, kw_only=True):
    runner: str
    """The `module:function` in `workers/agents` that runs a turn. It is imported on first use."""
    setting: str | None = None
    """The key of `agents.NAME` that chooses this kind."""
    name: str | None = None
    """The built-in agent of this kind, which needs no settings."""
    resumes: bool = False
    """It commits each step, and a later attempt goes on from the last one."""
    history: bool = False
    """It is shown the session's earlier turns."""
    tools: bool = False
    """It gets tools by the task's grants."""
    confined: bool = False
    """The agent can do nothing beyond the task's grants."""
    paced: bool = False
    """Tickwork makes its model calls, so they go through a limiter."""
    runs_message: bool = False
    """Its message is a shell command, so no outside text or reply may become part of it."""
    echoes: bool = False
    """Its reply is its message."""
    package: str | None = None
    """The npm package of a coding agent. Its program has the kind's `name`, and its own sign-in."""
    run_limits: bool = True
    """A metered agent of this kind can be stopped in mid-turn at a limit on steps or tokens."""
    reports_cost: bool = False
    """Its program says what a turn has cost, so its model needs no known price."""
    cost: Literal["free", "metered", "unknown"] = "unknown"

    @property
    def coding(self) -> bool:
        """It is a vendor's program, whose turns are long and heavy."""
        return self.package is not None

    @property
    def can_fall_back(self) -> bool:
        """It resumes from stored steps, so it can hand a turn to another agent, or take one over."""
        return self.resumes

    @property
    def built_in(self) -> bool:
        """It is a built-in agent that has no settings."""
        return self.name is not None and self.setting is None

    @property
    def open_to_callers(self) -> bool:
        """Whether callers other than the owner may use it when the settings list no agents for them."""
        return self.confined and not self.coding

    @property
    def repeatable(self) -> bool:
        """Whether another attempt is sure to do nothing twice."""
        return self.resumes or (self.confined and not self.tools)


_TOOL_LOOP = Kind(runner="", resumes=True, history=True, tools=True, confined=True, cost="metered")
MODEL = replace(_TOOL_LOOP, runner="model:converse", setting="url", paced=True)
_CODING = replace(_TOOL_LOOP, runner="coding.conversation:converse", setting="cli")
CLAUDE = replace(_CODING, name="claude", package="@anthropic-ai/claude-code", reports_cost=True)
CODEX = replace(_CODING, name="codex", package="@openai/codex", run_limits=False)
COMMAND = Kind(runner="programs:command", setting="command")
PYTHON = Kind(runner="programs:function", setting="python", history=True)
SHELL = Kind(runner="programs:shell", name="shell", runs_message=True, cost="free")
REMIND = Kind(runner="programs:remind", name="remind", echoes=True, confined=True, cost="free")
POLL = Kind(runner="", confined=True, cost="free")
UNKNOWN = Kind(runner="")
"""Stands for an agent that a task names and the settings no longer have."""

_ALL = (MODEL, REMIND, SHELL, CLAUDE, CODEX, COMMAND, PYTHON)
BY_NAME = {kind.name: kind for kind in _ALL if kind.name}
BY_SETTING = {"provider": MODEL} | {kind.setting: kind for kind in _ALL if kind.setting}
"""Each agent's settings have exactly one of these keys. The value of `cli` is a name in `BY_NAME`."""


T = TypeVar("T")

Positive = Annotated[int, Meta(ge=1, le=10**15)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]

HEADER_VARIABLE = re.compile(r"\$\{(\w+)\}")
MCP_VARIABLE = re.compile(
    r"\$\{(?:env:)?(?P<braced>input:[\w.-]+|\w+)(?::-(?P<default>[^}]*))?\}|(?<!\S)\$(?P<bare>[A-Z_][A-Z0-9_]+)(?!\S)"
)
_MODEL = re.compile(r"[!-~]+")
OUTPUT_LIMIT_PARAMS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
CODING_PROGRAMS = [name for name, kind in BY_NAME.items() if kind.coding]
if TYPE_CHECKING:
    _Cli = str
else:
    _Cli = Literal[*CODING_PROGRAMS]


class Agent(Record, kw_only=True):
    """`agents.NAME`. Prices are dollars for a million tokens; `history_chars` bounds the earlier turns that it sees."""

    provider: str | None = None
    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    input_usd_per_mtok: Dollars | None = None
    output_usd_per_mtok: Dollars | None = None
    max_output_tokens: Positive | None = None
    history_chars: Annotated[int, Meta(ge=0, le=4_000_000)] = 48_000
    params: dict[str, Any] = {}
    system_prompt: Annotated[str, Meta(max_length=100_000)] | None = None
    headers: dict[str, str] = {}
    command: tuple[str, ...] | None = None
    retry_on: tuple[int, ...] = ()
    python: str | None = None
    cli: _Cli | None = None
    args: tuple[str, ...] = ()
    fallback: Name | None = None
    max_concurrent: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None

    def kind(self, name: str = "") -> Kind:
        """`name` is the agent's name. Only a built-in agent needs it, having no settings that show its kind."""
        for setting, kind in BY_SETTING.items():
            if value := getattr(self, setting):
                return BY_NAME[value] if kind.name else kind
        return BY_NAME.get(name, REMIND)

    @property
    def known_provider(self) -> providers.Provider | None:
        """The provider that it names, or else the one whose host is in its url."""
        if self.provider:
            return providers.PROVIDERS[self.provider]
        return providers.at(self.url) if self.url and self.model else None

    @property
    def address(self) -> str | None:
        return self.url or (providers.PROVIDERS[self.provider].url if self.provider else None)

    @property
    def host(self) -> str:
        return urlsplit(self.address or "").hostname or ""

    @property
    def reports_cost(self) -> bool:
        """Whether its server is known to give each call's cost, before any call is made."""
        return self.host == providers.REPORTS_COST

    @property
    def key_variable(self) -> str | None:
        return self.api_key_env or (provider.key_variable if (provider := self.known_provider) else None)

    @property
    def sign_in_names(self) -> tuple[str, ...]:
        return provider.sign_in if (provider := self.known_provider) else ()

    @property
    def secret_names(self) -> list[str]:
        """The variables whose values its calls carry."""
        in_headers = [name for value in self.headers.values() for name in HEADER_VARIABLE.findall(value)]
        return list(filter(None, (self.key_variable, *in_headers)))

    @property
    def output_limit(self) -> int | None:
        """A limit among the `params` counts as `maxOutputTokens`, so that it cannot lift a run's own limit."""
        return min(filter(None, (self.max_output_tokens, *map(self.params.get, OUTPUT_LIMIT_PARAMS))), default=None)

    @property
    def call_params(self) -> dict[str, Any]:
        return {name: value for name, value in self.params.items() if name not in OUTPUT_LIMIT_PARAMS}

    @property
    def tier(self) -> str | None:
        """The tier that its `params` ask for."""
        return providers.tier_in(*(value for name, value in self.params.items() if name.endswith(("_tier", "speed"))))

    @property
    def stated_prices(self) -> tuple[float, float] | None:
        """The owner's prices for input and output. If only one is set, it applies to both."""
        given = [price for price in (self.input_usd_per_mtok, self.output_usd_per_mtok) if price is not None]
        return (given[0], given[-1]) if given else None

    @property
    def listed_at(self) -> str:
        """The address under which its prices are published. A provider's prices hold behind a proxy too."""
        if self.url and providers.at(self.url):
            return shown_url(self.url)  # The host decides, even if the agent uses another provider's API there.
        provider = self.known_provider
        return shown_url((provider and (provider.listed_at or provider.url)) or self.address or "")

    @property
    def unpriced(self) -> bool:
        """Whether it certainly has no price. A self-hosted server with a key may be a gateway to a paid model."""
        return not self.stated_prices and self_hosted(self.address) and not self.keyed

    @property
    def free(self) -> bool:
        """Whether it is a model whose calls certainly cost nothing."""
        return self.kind().paced and (self.unpriced or self.stated_prices == (0, 0))

    @property
    def keyed(self) -> bool:
        """Whether its calls are made on an account. A coding program or a cloud's SDK has a sign-in of its own."""
        provider = self.known_provider
        in_url = self.url and urlsplit(self.url).username
        return bool(
            self.api_key_env or self.headers or in_url or self.kind().coding or (provider and not provider.free)
        )

    @property
    def pricing(self) -> str:
        """A cache key for what is learnt about the model's costs. It changes with the address, model or prices."""
        return f"{shown_url(self.address or '')} {self.model} {self.input_usd_per_mtok} {self.output_usd_per_mtok}"


@lru_cache(maxsize=256)
def implied(name: str) -> Agent | None:
    """The agent that a name alone describes: a Python function, or PROVIDER:MODEL."""
    if target := functions.target_of(name):
        return Agent(python=target)
    provider, _, model = name.partition(":")
    return (
        Agent(provider=provider, model=model) if provider in providers.PROVIDERS and _MODEL.fullmatch(model) else None
    )


class ByAgent(dict[str, T]):
    """A dict by agent name. It iterates over the configured agents, but look-ups also work for `implied` ones."""

    def __init__(self, listed: Mapping[str, T], of_implied: Callable[[Agent], T]) -> None:
        super().__init__(listed)
        self._of_implied = of_implied

    def __missing__(self, name: str) -> T:
        if agent := implied(name):
            return self._of_implied(agent)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and bool(implied(name)))

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def named_agents() -> dict[str, Agent]:
    """The built-in agent of each kind that has one."""
    return {name: Agent(cli=name) if kind.coding else Agent() for name, kind in BY_NAME.items()}


def with_implied(agents: Mapping[str, Agent]) -> dict[str, Agent]:
    return ByAgent(agents, lambda agent: agent)


def no_price(agent: str, limit: str = "--max-cost-usd") -> str:
    return (
        f"{limit} cannot be kept, because the model of agent {agent} has no known price. "
        f"Set agents.{agent}.inputUsdPerMtok and outputUsdPerMtok, or use --max-tokens."
    )


def missing_program(cli: str) -> str:
    return (
        f"The program {cli} is not on the PATH ({os.environ.get('PATH', '')}). "
        f"Install it: npm install --global {BY_NAME[cli].package}"
    )


class SandboxSettings(Record, kw_only=True):
    """`read` lists more paths that sandboxed commands may read."""

    read: tuple[str, ...] = ()


class McpServer(Record, kw_only=True):
    """`mcpServers.NAME`, in the format that MCP clients share. `unsupported` lists the keys that Tickwork rejects."""

    type: str | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    timeout: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    disabled: bool = False
    include_tools: tuple[str, ...] | None = None
    exclude_tools: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()

    @property
    def timeout_s(self) -> float | None:
        """Cline and Roo Code count seconds, up to 3,600. Claude Code and Gemini CLI count milliseconds."""
        return self.timeout / 1000 if self.timeout and self.timeout > 3600 else self.timeout

    def offers(self, tool: str) -> bool:
        included = self.include_tools is None or any(fnmatchcase(tool, each) for each in self.include_tools)
        return included and not any(fnmatchcase(tool, each) for each in self.exclude_tools)

    def problem(self, name: str) -> str | None:
        """Why the server must not be started, or None."""
        if not self.unsupported or self.disabled:
            return None
        return (
            f"mcpServers.{name} has {', '.join(self.unsupported)}, which Tickwork cannot honour, so the server is not "
            "used. Remove that from the entry. Variables can go in env or secrets.env, and a token in headers."
        )


class FetchSettings(Record, kw_only=True):
    """`allow_private` lists the host names, addresses and networks that `fetch` may reach though they are private."""

    allow_private: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def shown_url(url: str) -> str:
    """The URL without its password and query, which may be secrets."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


@lru_cache(maxsize=256)
def self_hosted(url: str | None) -> bool:
    if not (host := urlsplit(url or "").hostname):
        return False
    try:
        return not ip_address(host).is_global
    except ValueError:
        return on_loopback(url) or "." not in host or host.endswith((".local", ".lan", ".internal"))


def on_loopback(url: str | None) -> bool:
    host = urlsplit(url or "").hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+)+", host))
    return address.is_loopback or address.is_unspecified
