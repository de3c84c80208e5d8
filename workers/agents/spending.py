"""The worker's meter: ask the leader before each model call, then price the call and report it."""

import asyncio
import math
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.records import Attachment, Usage
from ...common.stamps import now_ms
from .. import providers
from ..protocol import Called, Permit, PermitRequest
from ..providers import BYTES_PER_TOKEN
from ..specs import Agent
from ..turn import children, media
from ..turn.attempt import Attempt, exit_failure
from . import prices
from .prices import Rates
from .wires.rate_limits import read_quotas
from .wires.wire import Counts, Refusal, Request, Response

# The tokens that pydantic-ai's `thinking` setting lets a model think for, where a provider wants a number.
_THINKING_LEVELS = {True: 10_000, "minimal": 1024, "low": 2048, "medium": 10_000, "high": 16_384}
_THINKING_LEVELS |= dict.fromkeys(("xhigh", "max"), 32_768)
_THINKING_BUDGETS = ("budget_tokens", "thinking_budget", "max_tokens")
# How far a server's count of an answer's tokens may be from the limit that ended the answer.
_MISCOUNTED_TOKENS = 100
# A refusal of an output limit may have been about one long request, so it is not remembered for long.
_REFUSAL_KEPT_S = 600
_MINI_IMAGE_FACTOR = 12

_published: dict[tuple[str, str], tuple[Rates, float]] = {}
_looking_up = asyncio.Lock()
_refused_limits: dict[str, tuple[int, float]] = {}
"""By `Agent.pricing`: the lowest output limit that the server refuses, and when that entry expires."""


class Meter:
    """Meters one turn's model calls. `permit` is the latest that the leader gave."""

    def __init__(self, attempt: Attempt, agent: Agent) -> None:
        self._attempt = attempt
        self._agent = agent
        self._estimate = 0
        self.rates: Rates = ()
        self.permit = Permit(attempt.go.run)

    async def look_up(self, model: str | None = None) -> None:
        """Find the `rates`. `model` is the one that a coding program has chosen."""
        agent = replace(self._agent, model=model) if model else self._agent
        listing = prices.listing(agent)
        self.rates = prices.of_agent(agent, await _published_rates(self._attempt, listing) if listing else ())

    async def ask(self, request: PermitRequest) -> None:
        """Wait until the call may be made, or raise."""
        self.permit = await self._attempt.permit(request)

    def priced(self, counts: Counts, *, one_call: bool = True) -> Usage:
        """Price the tokens. A sum of several calls gets the rate for small calls, since their sizes are unknown."""
        used_in, cost = counts.input or 0, counts.cost_usd
        if self.rates and (cost is None or (self._agent.stated_prices and not self._agent.kind().coding)):
            cost = prices.rate_for(self.rates, used_in * one_call, counts.tier).cost(counts)
        return Usage(used_in, counts.output or 0, cost)

    # The calls that Tickwork makes itself. `coding/metering.py` follows those of a coding program.

    async def allow_call(self, request: Request, cut_at: int) -> int | None:
        """Wait for a permit, and return its output limit. `cut_at` is the limit that cut the last answer, or 0."""
        await self.ask(self.permit_request(request, cut_at))
        return self.permit.output_limit

    def permit_request(self, request: Request, cut_at: int, *, batch: bool = False) -> PermitRequest:
        agent, attached = self._agent, request.attachments
        self._estimate = math.ceil(request.size() / BYTES_PER_TOKEN) + sum(_tokens(each, agent) for each in attached)
        asking = PermitRequest(
            self._attempt.go.run,
            self._estimate,
            agent.output_limit,
            after_tool=request.steps[-1].role == "tool",
            thinking=_thinking_budget(agent.call_params),
            cut_at=cut_at,
            batch=batch,
            attached_bytes=sum(each.size for each in attached),
        )
        if self.rates:
            asking.billing = "free" if self.rates[0].free else "priced"
            tier = providers.BATCH_TIER if batch else agent.tier
            asking.price = prices.dearest(self.rates, self._estimate * BYTES_PER_TOKEN, tier)
        elif agent.reports_cost:
            asking.billing = "priced"
        if (refused := _refused_limits.get(agent.pricing)) and time.monotonic() < refused[1]:
            asking.refused_limit = refused[0]
        return asking

    def record(self, response: Response | None) -> None:
        """Tell the leader how the call went. With no response it was cut off, which a provider bills all the same."""
        called = Called(self._attempt.go.run, lost=True)
        refusal = response.outcome if response and isinstance(response.outcome, Refusal) else None
        if not response or (refusal and response.counts and not response.counts.known):
            called.usage = self.permit.most or Usage(self._estimate, 0, 0.0 if self.rates else None)
        else:
            called.lost = bool(refusal and refusal.failure.hold == "unreachable")
            called.usage = response.counts and self.priced(self._completed(response.counts, response))
            called.quotas = read_quotas(response.headers, self._agent.host, now_ms())
            self._note_refused_limit(response)
        if refusal and refusal.failure.hold == "busy":
            message = self._attempt.surroundings.storable(refusal.failure.message, limits.ERROR_CHARS)
            called.busy, called.status = replace(refusal.failure, message=message), refusal.status
        self._attempt.surroundings.send(called)

    def cut_at(self, response: Response) -> int:
        """The output limit that cut the answer, if Tickwork chose it. A full context ends an answer well before it."""
        limit, written = self.permit.output_limit, response.counts and response.counts.output
        if isinstance(response.outcome, Refusal) or not response.outcome.cut:
            return 0
        reached = limit and (not written or limit - written < max(limit / 2, _MISCOUNTED_TOKENS))
        return limit if limit and reached and limit != self._agent.output_limit else 0

    def _completed(self, counts: Counts, response: Response) -> Counts:
        """Where the server did not count, estimate, so that the limits still bind."""
        if counts.output is None:
            counts = counts._replace(
                output=self.cut_at(response) or math.ceil(response.received_bytes / BYTES_PER_TOKEN)
            )
        return counts._replace(input=self._estimate) if counts.input is None else counts

    def _note_refused_limit(self, response: Response) -> None:
        """Remember a refused output limit. A server that ignores limits counts as refusing all, so more is reserved."""
        limit, until = self.permit.output_limit, time.monotonic() + _REFUSAL_KEPT_S
        if limit and isinstance(response.outcome, Refusal) and response.outcome.remedy == "drop_limit":
            _refused_limits[self._agent.pricing] = limit, until
        elif limit and response.counts and (response.counts.output or 0) > limit + _MISCOUNTED_TOKENS:
            _refused_limits[self._agent.pricing] = 0, math.inf


def _tokens(attached: Attachment, agent: Agent) -> int:
    """GPT-4o mini counts up to 48,000 tokens for an image, so that one costs what it does with GPT-4o."""
    inflated = attached.media_type != media.TEXT and "gpt-4o-mini" in (agent.model or "")
    return attached.tokens * (_MINI_IMAGE_FACTOR if inflated else 1)


def _thinking_budget(params: dict[str, Any]) -> int:
    """The most tokens that the agent's `params` set aside for thinking. An output limit must be above that."""
    budgets = [0]
    for name, value in params.items():
        if isinstance(value, dict):
            budgets.append(_thinking_budget(value))
        elif name == "thinking" and isinstance(value, str | bool):
            budgets.append(_THINKING_LEVELS.get(value, 0))
        elif name in _THINKING_BUDGETS and isinstance(value, int):
            budgets.append(value)
    return max(budgets)


async def _published_rates(attempt: Attempt, listing: tuple[str, str]) -> Rates:
    if _is_stale(listing):
        async with _looking_up:
            if _is_stale(listing):
                _published[listing] = await _read_in_child(attempt, listing), time.time()
    return _published[listing][0]


def _is_stale(listing: tuple[str, str]) -> bool:
    return listing not in _published or abs(time.time() - _published[listing][1]) > limits.DAY_MS / 1000


async def _read_in_child(attempt: Attempt, listing: tuple[str, str]) -> Rates:
    ended = await children.call(prices.__name__, listing, env=attempt.secrets.environment(tool=True))
    if ended.code:
        error = exit_failure("The look-up of the model's price", ended)
        error.failure.source = "tickwork"
        raise error
    return msgspec.json.decode(ended.stdout, type=Rates)
