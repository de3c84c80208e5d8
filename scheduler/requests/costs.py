"""What tasks are likely to cost, and whether a cap on their cost can be kept."""

from collections.abc import Iterable
from functools import cache
from math import ceil
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from ...common.errors import BadInput
from ...common.records import Options, Record
from ...store.database import as_json
from ...store.rows import read_options
from ...store.tasks import Draft
from ...workers.providers import BYTES_PER_TOKEN
from ...workers.specs import Agent, no_price
from ..accounts.ledger import GROUP_CAP
from ..settings.blocks import Settings
from ..validation import documents

if TYPE_CHECKING:
    from ...workers.agents.prices import Rates

REPLY_TOKENS = 300
# What a call carries besides the message. A test holds these to the real requests.
_INSTRUCTION_TOKENS = 250
_TOOL_TOKENS = {"read": 450, "tasks": 550, "write": 250, "shell": 100, "fetch": 100}


class Preview(Record):
    """The tasks that a load would add. Each is taken to make one model call, with a reply of `REPLY_TOKENS`.

    `likely_cost_usd` is null if one of them has an agent whose cost is not known.
    """

    count: int = 0
    first_message: str | None = None
    likely_cost_usd: float | None = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


class _Cap(Record):
    max_total_usd: Annotated[float, Meta(gt=0, le=1e6)] | None


def preview(settings: Settings, drafts: Iterable[Draft]) -> Preview:
    from ...workers.agents.prices import rate_for
    from ...workers.agents.wires.wire import Counts

    found, cost, known = Preview(), 0.0, True
    rates_of = cache(lambda name: _rates(settings.agents[name]))
    for draft in drafts:
        found.count += 1
        found.first_message = found.first_message or draft.message
        # A coding turn makes any number of calls.
        if (kind := settings.kinds[draft.agent]).cost != "metered" or kind.coding:
            known &= kind.cost == "free"
            continue
        sent, received = _tokens(settings.agents[draft.agent], read_options(draft.options_json), draft.message)
        found.input_tokens += sent
        found.output_tokens += received
        if rates := rates_of(draft.agent):
            cost += rate_for(rates, sent).cost(Counts(input=sent, output=received))
        else:
            known = False
    found.likely_cost_usd = float(f"{cost:.3g}") if known else None
    return found


def read_cap(given: object) -> float | None:
    return documents.convert({"maxTotalUsd": given}, _Cap).max_total_usd


def require_known(settings: Settings, agents: Iterable[str]) -> None:
    """Refuse a group's cap that these agents could spend past unseen."""
    for name in sorted(agents):
        kind, agent = settings.kind_of(name), settings.agents.get(name)
        if not agent or (kind.confined and kind.cost == "free"):
            continue
        if kind.cost != "metered":
            cause = f"the agent {name} is a program, and what it spends is not seen. Use a model agent, or no cap."
            raise BadInput(f"{GROUP_CAP} cannot be kept, because {cause}", "maxTotalUsd")
        if not is_priced(agent):
            raise BadInput(no_price(name, GROUP_CAP), "maxTotalUsd")


def is_priced(agent: Agent) -> bool:
    """Whether a model's calls are known to have a cost before any is made. It may load the list of prices.

    Claude Code reports its cost. Codex may choose its own model, and then the price is checked once that is known.
    """
    if (kind := agent.kind()).reports_cost or (kind.coding and not agent.model):
        return True
    return agent.reports_cost or bool(_rates(agent))


def _tokens(agent: Agent, options: Options, message: str) -> tuple[int, int]:
    attached = [as_json(each) for each in (options.context, options.schema) if each]
    text = "".join([message, agent.system_prompt or "", *attached])
    tools = sum(_TOOL_TOKENS.get(grant, 0) for grant in options.grants)
    sent = ceil(len(text.encode()) / BYTES_PER_TOKEN) + _INSTRUCTION_TOKENS + tools
    return sent, min(filter(None, (REPLY_TOKENS, agent.output_limit, options.max_tokens)))


@cache
def _published(listing: tuple[str, str]) -> "Rates":
    from ...workers.agents import prices

    return prices.published(*listing)


def _rates(agent: Agent) -> "Rates":
    """The published list is slow to load, and is not needed for the uncached tokens of an agent with stated prices."""
    from ...workers.agents import prices

    listing = not agent.stated_prices and prices.listing(agent)
    return prices.of_agent(agent, _published(listing) if listing else ())
