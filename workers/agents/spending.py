"""Count what a turn uses, and stop it at its limits."""

import asyncio
import math
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.records import Options, Usage
from ...common.stamps import now_ms
from .. import rate_headers
from ..protocol import Called, PermitRequest
from ..providers import BYTES_PER_TOKEN
from ..specs import Agent, no_price
from ..turn import children
from ..turn.attempt import Attempt, exit_failure, failed
from . import prices
from .prices import Rates
from .wires.wire import Counts, Refusal, Request, Response

# Models refuse an output limit above their own maximum, and every model's maximum is at least this.
_SAFE_OUTPUT_LIMIT = 4096

_published: dict[tuple[str, str], tuple[Rates, float]] = {}
_looking_up = asyncio.Lock()
_reported_cost: set[str] = set()
"""Each `Agent.pricing` whose server has given a cost. A gateway may give one for only some of its models."""


async def rates_of(attempt: Attempt, agent: Agent, model: str | None = None) -> Rates:
    """`model` is the one that a coding program has chosen."""
    agent = replace(agent, model=model) if model else agent
    if given := agent.stated_prices:
        listed = await _published_rates(attempt, agent) if (agent.known_provider or agent.cli) and given[0] else ()
        return prices.stated(*given, listed)
    return () if agent.unpriced else await _published_rates(attempt, agent)


async def _published_rates(attempt: Attempt, agent: Agent) -> Rates:
    if not agent.model:
        return ()
    key = agent.listed_at, agent.model
    if _is_stale(key):
        async with _looking_up:
            if _is_stale(key):
                _published[key] = await _look_up(attempt, key), time.time()
    return _published[key][0]


def _is_stale(key: tuple[str, str]) -> bool:
    return key not in _published or abs(time.time() - _published[key][1]) > limits.DAY_MS / 1000


async def _look_up(attempt: Attempt, key: tuple[str, str]) -> Rates:
    ended = await children.run(
        children.module_argv(prices.__name__),
        cwd=Path("/"),
        env=attempt.secrets.environment(tool=True),
        stdin=msgspec.json.encode(key),
        limit=limits.TOOL_OUTPUT_CHARS,
    )
    if ended.code:
        error = exit_failure("The look-up of the model's price", ended)
        error.failure.source = "tickwork"
        raise error
    return msgspec.json.decode(ended.stdout, type=Rates)


def check_limits(options: Options, total: Usage) -> None:
    tokens, cost = total.input_tokens + total.output_tokens, total.cost_usd or 0
    if options.max_tokens and tokens >= options.max_tokens:
        raise failed("budget", f"The run used {tokens} tokens with no reply; --max-tokens is {options.max_tokens}.")
    if options.max_cost_usd and cost >= options.max_cost_usd:
        raise failed("budget", f"The run cost ${cost:g} with no reply; --max-cost-usd is {options.max_cost_usd:g}.")


class Meter:
    def __init__(self, attempt: Attempt, agent: Agent, rates: Rates) -> None:
        self._attempt = attempt
        self._agent = agent
        self._rates = rates
        self._likely = Usage()
        self._total = attempt.go.spent or Usage()
        if attempt.turn.options.max_cost_usd and not rates and not self._reports_cost():
            raise failed("budget", no_price(attempt.turn.agent))

    def check_run(self) -> None:
        check_limits(self._attempt.turn.options, self._total)

    async def allow_call(self, request: Request) -> int | None:
        """Wait until the call may be made, or raise. Gives the most output tokens to ask for, if there is a bound."""
        self.check_run()
        attempt, rates, output_limit = self._attempt, self._rates, self._output_limit()
        ask = PermitRequest(attempt.go.run, math.ceil(request.size() / BYTES_PER_TOKEN), output_limit)
        if rates:
            ask.price = "free" if rates[0].free else "priced"
            ask.input_usd = prices.rate_for(rates, ask.tokens).cost(Counts(ask.tokens, 0))
        elif self._reports_cost():
            ask.price = "priced"
        self._likely = await attempt.permit(ask) or Usage(ask.tokens, 0, 0.0 if rates else None)
        return output_limit

    def record(self, response: Response | None) -> None:
        """Tell the leader how the call went. With no response it was cut off, which a provider bills all the same."""
        called = Called(self._attempt.go.run, lost=True)
        refusal = response.outcome if response and isinstance(response.outcome, Refusal) else None
        if not response or (refusal and response.counts == Counts()):
            called.usage = self._likely
        else:
            called.lost = bool(refusal and refusal.failure.hold == "unreachable")
            called.usage = None if response.counts is None else self._used(response.counts, response.received_bytes)
            called.quotas = rate_headers.read(response.headers, self._agent.host, now_ms())
        if refusal and refusal.failure.hold == "busy":
            message = self._attempt.surroundings.storable(refusal.failure.message, limits.ERROR_CHARS)
            called.busy, called.status = replace(refusal.failure, message=message), refusal.status
        if called.usage:
            self._total = added(self._total, called.usage)
        self._attempt.surroundings.send(called)

    def _reports_cost(self) -> bool:
        return self._agent.reports_cost or self._agent.pricing in _reported_cost

    def _output_limit(self) -> int | None:
        options, total, rates = self._attempt.turn.options, self._total, self._rates
        left = math.inf
        if options.max_tokens:
            left = options.max_tokens - total.input_tokens - total.output_tokens
        if options.max_cost_usd and rates and rates[0].output:
            left = min(left, (options.max_cost_usd - (total.cost_usd or 0)) * 1e6 / rates[0].output)
        own = self._agent.output_limit
        return math.ceil(left) if left <= (own or _SAFE_OUTPUT_LIMIT) else own

    def _used(self, counts: Counts, received_bytes: int) -> Usage:
        """Where the server did not count, estimate, so that the limits still bind."""
        used_in = self._likely.input_tokens if counts.input is None else counts.input
        used_out = math.ceil(received_bytes / BYTES_PER_TOKEN) if counts.output is None else counts.output
        cost = None
        agent = self._agent
        if counts.cost_usd is not None and not agent.stated_prices:
            cost = counts.cost_usd
            if cost:
                _reported_cost.add(agent.pricing)
        elif self._rates:
            cost = prices.rate_for(self._rates, used_in).cost(counts._replace(input=used_in, output=used_out))
        return Usage(used_in, used_out, cost)


def added(first: Usage, second: Usage) -> Usage:
    cost = second.cost_usd if first.cost_usd is None else first.cost_usd + (second.cost_usd or 0)
    return Usage(first.input_tokens + second.input_tokens, first.output_tokens + second.output_tokens, cost)
