"""Check that an agent can enforce a task's limits and restrictions, as the task's own agent or as a fallback."""

from collections.abc import Callable

from msgspec.structs import replace

from ...common.errors import BadInput
from ...common.records import ASK_RUN, Options
from ...store import accounts, tasks
from ...store.database import Store
from ...store.rows import Row
from ...workers import providers
from ...workers.specs import Agent, missing_program, no_price
from ..settings.blocks import Settings
from . import costs, rights

LacksPrice = Callable[[Agent], bool]


def require_limits(settings: Settings, agent: str, options: Options, lacks_price: LacksPrice) -> None:
    """Refuse a limit that the agent cannot enforce, since the owner would rely on it."""
    kind = settings.kinds[agent]
    if not kind.run_limits:
        for flag, field, limit in (
            ("--max-tokens", "maxTokens", options.max_tokens),
            ("--max-steps", "maxSteps", options.max_steps),
        ):
            if limit:
                cause = f"{flag} cannot be kept, because the agent {agent} takes no such limit."
                raise BadInput(f"{cause} Leave the limit out, or bound the turn with --timeout.", field)
    if kind.cost == "metered":
        if options.max_cost_usd and lacks_price(settings.agents[agent]):
            raise BadInput(no_price(agent), "maxCostUsd")
    elif not kind.confined and (options.max_cost_usd or options.max_tokens):
        flag, field = ("--max-cost-usd", "maxCostUsd") if options.max_cost_usd else ("--max-tokens", "maxTokens")
        raise BadInput(
            f"{flag} cannot be kept, because the agent {agent} is a program, and what it spends is not seen. "
            "Leave the limit out, or bound the turn with --timeout.",
            field,
        )


def require_asks(settings: Settings, agent: str, options: Options) -> None:
    """Refuse --ask for single tool calls, unless the agent is a model: only the built-in loop can pause for one."""
    kind = settings.kinds[agent]
    if set(options.ask or ()) - {ASK_RUN} and (kind.coding or not kind.tools):
        raise BadInput(f"The agent {agent} cannot ask about single calls. Use --ask run, to approve each slot.", "ask")


def require_installed(settings: Settings, name: str) -> None:
    if settings.workers.ray_address:
        return  # Only the Ray nodes know what is installed on them.
    if (kind := settings.kinds[name]).coding and kind.name:
        from shutil import which

        if not which(kind.name):
            raise BadInput(missing_program(kind.name), "agent")
    if (agent := settings.agents[name]).known_provider and (cause := providers.lack(agent.known_provider, agent.url)):
        raise BadInput(cause, "agent")


def require_all(settings: Settings, agent: str, options: Options, lacks_price: LacksPrice) -> None:
    require_asks(settings, agent, options)
    require_limits(settings, agent, options, lacks_price)
    require_installed(settings, agent)


def options_under(store: Store, settings: Settings, row: Row, fallback: str) -> Options:
    """The task's options while `fallback` runs it. The default step limit does not apply to a coding agent."""
    if settings.kinds[fallback].coding and "maxSteps" in tasks.defaulted(store, row.item_of or row.seq):
        return replace(row.options, max_steps=None)
    return row.options


def able_fallbacks(store: Store, settings: Settings, row: Row) -> list[str]:
    """The agents that may take over the task, in order. Each can enforce all of the task's restrictions."""
    if row.is_case or not settings.kind_of(row.agent).can_fall_back:
        return []
    names = settings.fallbacks(row.agent, row.options.fallback)
    return [name for name in names if name != row.agent and _may_take_over(store, settings, row, name)]


def _may_take_over(store: Store, settings: Settings, row: Row, name: str) -> bool:
    if not settings.kind_of(name).can_fall_back:
        return False
    # The task's own --fallback was checked against the caller's rights when it was set.
    open_to_api = name == row.options.fallback or name in rights.agents_open_to_api(settings)
    if not open_to_api and tasks.made_through_api(store, accounts.payer(store, row)):
        return False
    try:
        require_all(settings, name, options_under(store, settings, row, name), lambda agent: not costs.is_priced(agent))
        if is_capped(store, row):
            costs.require_known(settings, [name])
    except BadInput:
        return False
    return True


def is_capped(store: Store, row: Row) -> bool:
    """Whether a group's --max-total-usd applies to the task."""
    return any(accounts.cap_of(store, account.owner) for account in accounts.shared(store, row))
