"""The most that a model call can use: the output limit to send with it, and the price to expect."""

import math
from collections import deque
from collections.abc import Hashable

from ...common.records import Usage
from ...store.accounts import Charge, Observed
from ...workers.protocol import Called, PermitRequest, Price
from ...workers.providers import BYTES_PER_TOKEN

FIRST_LIMIT = 8192
"""The output limit until answers of the same kind have been seen. It is above nearly any ordinary answer."""
_LOWEST_LIMIT = 1024
# Models refuse a limit above their own maximum, and every model's maximum is at least this.
_SAFE_LIMIT = 4096
# What a call that has no limit is taken to write at most. No limit this large is sent.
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
    """The output tokens of recent answers, for each kind of call. The caller says which calls are of one kind."""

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
        """Twice the 99th percentile."""
        recent = sorted(self._recent.get(kind) or [0])
        return max(2 * recent[-1 - len(recent) // 100], _LOWEST_LIMIT)


def output_limit(request: PermitRequest, ample: int, covered: float) -> int | None:
    """`ample` is enough for the expected answer, and `covered` is how many tokens the task's own limits pay for."""
    limit: float = request.thinking + ample
    if request.cut_at:
        limit = max(limit, _GROWTH_AFTER_CUT * request.cut_at, FIRST_LIMIT)
    # A limit that is sure to cut would only waste the call. This one may then pass the task's limit.
    if covered > max(request.cut_at, request.thinking):
        limit = min(limit, covered)
    if request.refused_limit is not None and limit >= request.refused_limit:
        limit = _SAFE_LIMIT if max(request.cut_at, request.thinking) < _SAFE_LIMIT < request.refused_limit else math.inf
    if request.max_output and limit >= request.max_output:
        return request.max_output
    return math.ceil(limit) if limit < _UNLIMITED_OUTPUT else None


def most_used(request: PermitRequest, limit: int | None, price: Price | None) -> Charge:
    """The input is estimated from its bytes, and no token is shorter than a byte."""
    tokens = request.tokens * BYTES_PER_TOKEN, limit or _UNLIMITED_OUTPUT
    return Charge(*tokens, price.of(*tokens) if price else None)


def expected_price(listed: Price | None, seen: Observed | None) -> Price:
    listed, seen = listed or Price(), seen or Observed()
    return Price(max(listed.input, seen.input), max(listed.output, seen.output), max(listed.per_call, seen.per_call))


def observe(before: Observed | None, request: PermitRequest, called: Called) -> Observed:
    """Learn from what a call cost."""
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
    return Observed(*expected_price(shown, faded), billed)
