"""Whether a model call may be made, how long its answer may be, and the most that it can then cost."""

import math
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from ...common.records import Usage
from ...store import accounts
from ...store.accounts import Account, Charge, Observed
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import Called, Failure, Permit, PermitRequest, Price
from ...workers.providers import BYTES_PER_TOKEN
from ...workers.specs import Agent, no_price
from .ledger import GROUP_CAP, Ledger

# The share of an account's remainder that may be reserved at once. A crash counts all of that as spent.
_SHARE = 0.75
# The share for backlog whose answer length is not known yet. Every answer could be cut, and so be paid for twice.
_SHARE_OF_UNKNOWN_LENGTH = 0.25

# The output limit until answers of the same kind have been seen. It is above nearly any ordinary answer.
_FIRST_LIMIT = 8192
_LOWEST_LIMIT = 1024
# Models refuse a limit above their own maximum, and every model's maximum is at least this.
_SAFE_LIMIT = 4096
# The most output that a call with no limit is assumed to write. A limit this large is never sent.
_UNLIMITED_OUTPUT = 131_072
_GROWTH_AFTER_CUT = 4

_ANSWERS_KEPT = 256
_ANSWERS_TO_TRUST = 16
_KINDS_KEPT = 1000

# No model's output costs more than this many times its input.
_OUTPUT_PRICE_RATIO = 10
# An observed price rises at once, and falls by this factor with each cheaper call.
_PRICE_DECAY = 0.95


class AnswerLengths:
    """The output tokens of recent answers, for each kind of call."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, deque[int]] = {}

    def add(self, kind: Hashable, tokens: int) -> None:
        recent = self._recent.pop(kind, None) or deque(maxlen=_ANSWERS_KEPT)
        recent.append(tokens)
        self._recent[kind] = recent
        if len(self._recent) > _KINDS_KEPT:
            del self._recent[next(iter(self._recent))]

    def are_known(self, kind: Hashable) -> bool:
        return len(self._recent.get(kind, ())) >= _ANSWERS_TO_TRUST

    def ample(self, kind: Hashable) -> int:
        """An output limit that nearly every answer fits: twice the 99th percentile."""
        recent = sorted(self._recent.get(kind) or [0])
        return max(2 * recent[-1 - len(recent) // 100], _LOWEST_LIMIT)


class Permits:
    """Decides on model calls for the length of one tick."""

    def __init__(self, store: Store, ledger: Ledger, agents: Mapping[str, Agent], lengths: AnswerLengths) -> None:
        self._store = store
        self._ledger = ledger
        self._agents = agents
        self._lengths = lengths
        self._observed = cache(lambda name, pricing: accounts.observed(store, name, pricing))
        self._ample = cache(lengths.ample)

    def decide(self, row: Row, request: PermitRequest) -> Permit | Account | Failure | None:
        """Returns a permit with its money reserved, or the account that is spent, or why a limit cannot be enforced.

        Returns None if the call must wait for calls in flight to end.
        """
        ledger, agent = self._ledger, self._agents.get(row.agent) or Agent()
        seen = self._observed(row.agent, _pricing(agent, request))
        # A server that has reported a cost has a price, and a subscription that is beyond its plan is paid for.
        if seen and seen.billed and request.billing != "free":
            request = replace(request, billing="priced")
        charged = self._shared_accounts(
            row, agent, request, first_call=not (seen or request.price or request.billing == "free")
        )
        if not ledger.full.isdisjoint(charged):
            return None
        charged = _affected(accounts.own(self._store, row), request) + charged
        binding = [each for each in charged if ledger.left(each, row.backlog) < math.inf]
        if not binding:
            return Permit(request.run, output_limit=request.max_output)
        for account in binding if request.billing == "unknown" else ():
            if account.kind in ("cost", "group"):
                return Failure("budget", no_price(row.agent, "--max-cost-usd" if account.kind == "cost" else GROUP_CAP))
        if spent := ledger.first_spent(binding, backlog=row.backlog):
            return spent
        known = agent.kind().coding or self._lengths.are_known(_kind_of_call(row, request))
        share = _SHARE_OF_UNKNOWN_LENGTH if row.backlog and not (known or request.batch) else _SHARE
        if not ledger.has_room(binding, share, backlog=row.backlog, batch=request.batch):
            return None
        price = None if request.billing == "unknown" else _expected_price(request.price, seen)
        return self._grant(row, agent, request, charged, price)

    def learn(self, answered: Sequence[tuple[Row, PermitRequest, Called]]) -> None:
        """Update the expected length and price of the next calls from these answers."""
        prices: dict[tuple[str, str], Observed] = {}
        for row, request, called in answered:
            used, agent = called.usage or Usage(), self._agents.get(row.agent)
            self._lengths.add(_kind_of_call(row, request), used.output_tokens)
            if agent and request.billing != "free" and (used.cost_usd is not None or agent.keyed):
                key = row.agent, _pricing(agent, request)
                prices[key] = _observe(prices.get(key) or self._observed(*key), request, called)
        for key, seen in prices.items():
            accounts.observe(self._store, *key, seen)

    def _shared_accounts(self, row: Row, agent: Agent, request: PermitRequest, *, first_call: bool) -> list[Account]:
        shared = _affected(self._ledger.shared_by(row), request)
        if request.billing == "priced":
            shared = [*shared, Account("day")]
        elif request.billing == "unknown" and agent.keyed:
            shared = [*shared, Account("unpriced", row.agent)]
        # Until the cost of one call is known, any number of them could pass any limit.
        if first_call and any(self._ledger.left(account, row.backlog) < math.inf for account in shared):
            return [*shared, Account("first_call", row.agent)]
        return shared

    def _grant(
        self, row: Row, agent: Agent, request: PermitRequest, charged: Sequence[Account], price: Price | None
    ) -> Permit:
        left_usd, left_tokens = (
            min((self._ledger.left(each, row.backlog) for each in charged if each.kind == kind), default=math.inf)
            for kind in ("cost", "tokens")
        )
        permit = Permit(request.run, left_usd=left_usd if left_usd < math.inf else None)
        if agent.kind().coding:  # A coding program takes no output limit, so assume the cost of its recent calls.
            most = Charge(cost_usd=price.per_call if price else None)
        else:
            ample = self._ample(kind := _kind_of_call(row, request))
            # Only backlog and batches gain by a low limit, which lets more of their calls be in flight.
            if not ((row.backlog or request.batch) and self._lengths.are_known(kind)):
                ample = max(ample, request.max_output or _FIRST_LIMIT)
            covered = min(left_tokens, 1e6 * left_usd / price.output if price and price.output else math.inf)
            permit.output_limit = _output_limit(request, ample, covered)
            # The input is estimated from its bytes, and no token is shorter than a byte.
            tokens = request.tokens * BYTES_PER_TOKEN, permit.output_limit or _UNLIMITED_OUTPUT
            most = Charge(*tokens, price.of(*tokens) if price else None)
        permit.most = most.usage
        if request.billing == "subscription":
            most = replace(most, cost_usd=0.0, nominal_usd=most.cost_usd or 0)
        self._ledger.reserve(request.run, charged, most)
        return permit


def _affected(charged: list[Account], request: PermitRequest) -> list[Account]:
    return [account for account in charged if account.kind == "tokens"] if request.billing == "free" else charged


def _kind_of_call(row: Row, request: PermitRequest) -> Hashable:
    """Calls that are alike in these tend to have answers of like length."""
    return row.agent, row.group_id, request.after_tool


def _pricing(agent: Agent, request: PermitRequest) -> str:
    """The key of an agent's observed prices. A coding program's prices on an API key say nothing of a subscription."""
    return f"{agent.pricing} {agent.cli} {request.billing}" if agent.kind().coding else agent.pricing


def _output_limit(request: PermitRequest, ample: int, covered: float) -> int | None:
    """`ample` is enough for the expected answer, and `covered` is how many tokens the task's own limits pay for."""
    limit: float = request.thinking + ample
    if request.cut_at:
        limit = max(limit, _GROWTH_AFTER_CUT * request.cut_at, _FIRST_LIMIT)
    # A limit that is sure to cut the answer would waste the call. Without one, this call may pass the task's limit.
    if covered > max(request.cut_at, request.thinking):
        limit = min(limit, covered)
    if request.refused_limit is not None and limit >= request.refused_limit:
        limit = _SAFE_LIMIT if max(request.cut_at, request.thinking) < _SAFE_LIMIT < request.refused_limit else math.inf
    if request.max_output and limit >= request.max_output:
        return request.max_output
    return math.ceil(limit) if limit < _UNLIMITED_OUTPUT else None


def _expected_price(listed: Price | None, seen: Observed | None) -> Price:
    listed, seen = listed or Price(), seen or Observed()
    return Price(max(listed.input, seen.input), max(listed.output, seen.output), max(listed.per_call, seen.per_call))


def _observe(before: Observed | None, request: PermitRequest, called: Called) -> Observed:
    """The agent's observed prices, updated with what this call cost."""
    before, used, listed, shown = before or Observed(), called.usage or Usage(), request.price, Price()
    cost = (used.cost_usd or 0) + (called.nominal_usd or 0)
    foreseen = listed.of(used.input_tokens, used.output_tokens) if listed else 0
    if not request.tokens:  # A coding program does not say how large its next call is.
        shown = Price(per_call=cost)
    elif not listed or not foreseen:
        # The highest prices that could have given this cost.
        tokens, weighted = (max(used.input_tokens + n * used.output_tokens, 1) for n in (1, _OUTPUT_PRICE_RATIO))
        shown = Price(1e6 * cost / tokens, 1e6 * cost * _OUTPUT_PRICE_RATIO / weighted)
    elif round(cost - foreseen, 9) > 0:
        shown = Price(*(part * cost / foreseen for part in listed))
    faded = Observed(before.input * _PRICE_DECAY, before.output * _PRICE_DECAY, before.per_call * _PRICE_DECAY)
    # Claude Code says only after a call that it was beyond the plan, so one nominal call proves nothing.
    billed = bool(used.cost_usd) or (before.billed and request.billing == "subscription" and not called.within_plan)
    return Observed(*_expected_price(shown, faded), billed)
