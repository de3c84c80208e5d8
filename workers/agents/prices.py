"""What a model charges. genai-prices is slow to load and large, so a child reads it and hands back the rates."""

import gc
import re
import sys
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import Any

import msgspec
from msgspec import Struct

from ..protocol import Price
from ..providers import BATCH_TIER, TIERS
from ..specs import Agent
from .wires.wire import Counts

# Anyone may run these, and a host can charge several times what their maker does.
_OPEN_WEIGHTS = re.compile(r"deepseek-[rv]\d|gpt-oss|gemma|llama|qwen\d|kimi|glm|minimax|mixtral|\db\b", re.IGNORECASE)


class Rate(Struct, frozen=True):
    """Dollars for a million tokens, in a call with more than `above` input tokens that this `tier` served."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    per_call: float = 0
    above: int = -1
    tier: str | None = None

    def cost(self, counts: Counts) -> float:
        total = counts.input or 0
        read = min(counts.cache_read, total)
        written = min(counts.cache_write, total - read)
        for_an_hour = min(counts.cache_write_1h, written)
        millionths = (
            (total - read - written) * self.input
            + read * self.cache_read
            + (written - for_an_hour) * self.cache_write
            + for_an_hour * self.cache_write_1h
            + (counts.output or 0) * self.output
        )
        return millionths / 1e6 + self.per_call

    def halved(self) -> "Rate":
        parts = (self.input, self.output, self.cache_read, self.cache_write, self.cache_write_1h)
        input, output, read, written, for_an_hour = (part / 2 for part in parts)
        return Rate(input, output, read, written, for_an_hour, self.per_call, self.above, BATCH_TIER)

    @property
    def free(self) -> bool:
        return not (self.input or self.output or self.per_call)


Rates = tuple[Rate, ...]
"""A model's rates: the standard tier's first, and each tier's in order of `above`. Empty if the price is unknown."""


def rate_for(rates: Rates, input_tokens: int, tier: str | None = None) -> Rate:
    """A tier with no listed price has the standard one."""
    return next(rate for rate in reversed(rates) if input_tokens > rate.above and rate.tier in (tier, None))


def dearest(rates: Rates, most_input: int, tier: str | None) -> Price:
    """The highest price that a call can have.

    All of the input may be written to the cache. A call that asks for a `tier` may get the standard one, unless it is
    in a batch.
    """
    tiers = (tier,) if tier == BATCH_TIER and any(rate.tier == tier for rate in rates) else (tier, None)
    possible = [rate for rate in rates if most_input > rate.above and rate.tier in tiers]
    return Price(
        max(max(rate.input, rate.cache_write) for rate in possible),
        max(rate.output for rate in possible),
        max(rate.per_call for rate in possible),
    )


def listing(agent: Agent) -> tuple[str, str] | None:
    """The arguments for `published`, if the agent's rates depend on it."""
    given = agent.stated_prices
    needed = given[0] and (agent.known_provider or agent.kind().coding) if given else not agent.unpriced
    return (agent.listed_at, agent.model) if needed and agent.model else None


def of_agent(agent: Agent, listed: Rates) -> Rates:
    """The agent's rates. A batch API halves every model's price, though the price list does not always say so."""
    rates = _stated_or_listed(agent, listed)
    if agent.known_provider and agent.known_provider.batches and all(rate.tier != BATCH_TIER for rate in rates):
        return rates + tuple(rate.halved() for rate in rates if rate.tier is None)
    return rates


def _stated_or_listed(agent: Agent, listed: Rates) -> Rates:
    """The owner's prices come first. With those, cached tokens keep their `listed` proportion to plain input."""
    if not agent.stated_prices:
        return listed
    input, output = agent.stated_prices
    if not listed or not (known := listed[0]).input:
        return (Rate(input, output, input, input, input),)
    scale = input / known.input
    return (Rate(input, output, known.cache_read * scale, known.cache_write * scale, known.cache_write_1h * scale),)


def published(url: str | None, model: str) -> Rates:
    """The bundled prices, with no network. Where they vary over the coming day, the highest."""
    import genai_prices
    from genai_prices.types import TieredPrices

    usage = genai_prices.Usage(input_tokens=0, output_tokens=0)
    # A gateway's address says nothing, but the model's name may. It can have a prefix: `models/`, or its maker's.
    for address, name in product((url, None), (model, model.rpartition("/")[2])):
        try:
            found = genai_prices.calc_price(usage, name, provider_api_url=address)
        except LookupError:
            continue
        hosts_own = address is not None and found.model in found.provider.models
        if hosts_own or not _OPEN_WEIGHTS.search(name):
            break
    else:
        return ()

    def at(price: Any, above: int) -> float:
        if isinstance(price, TieredPrices):
            price = next((step.price for step in reversed(price.tiers) if above >= step.start), price.base)
        return float(price or 0)

    def rates(price: Any, tier: str | None) -> Rates:
        if price.input_mtok is None:
            return ()
        cached = price.input_mtok if price.cache_read_mtok is None else price.cache_read_mtok
        written = price.cache_write_mtok or price.input_mtok
        parts = {
            "input": price.input_mtok,
            "output": price.output_mtok,
            "cache_read": cached,
            "cache_write": written,
            "cache_write_1h": price.cache_write_1h_mtok or written,
        }
        starts = {step.start for part in parts.values() if isinstance(part, TieredPrices) for step in part.tiers}
        per_call = at(price.requests_kcount, 0) / 1000
        return tuple(
            Rate(**{name: at(part, above) for name, part in parts.items()}, per_call=per_call, above=above, tier=tier)
            for above in sorted({-1, *starts})
        )

    def of_tier(tier: str | None) -> Rates:
        now, context = datetime.now(UTC), dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else None
        hourly = (rates(found.model.get_prices(now + timedelta(hours=hour), context), tier) for hour in range(25))
        return max(hourly, key=lambda each: each[0].input + each[0].output if each else -1)

    # Another host's tiers say nothing of this one's.
    variants = found.model.price_variants if found.model in found.provider.models else None
    listed = {word for variant in variants or () for word in variant.when.values()}
    return tuple(rate for tier in (None, *TIERS, BATCH_TIER) if not tier or tier in listed for rate in of_tier(tier))


def main() -> None:
    # Garbage collection, while loading and at exit, would take a third of this short process's time.
    gc.disable()
    sys.stdout.buffer.write(msgspec.json.encode(published(*msgspec.json.decode(sys.stdin.buffer.read()))))
    gc.freeze()
