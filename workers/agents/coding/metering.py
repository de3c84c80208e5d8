"""Count what a coding program uses, and stop it at its limits.

Each program tells each call's tokens as it goes, so those are counted at once. When a process ends, its totals correct
the sum. A call that is cut off counts as what was set aside for it.
"""

from ....common.records import Usage
from ...protocol import Called, PermitRequest
from ...specs import Agent
from ...turn.attempt import Attempt, failed
from .. import prices, spending
from ..wires.wire import Counts
from .program import Allowance, Progress


class Meter:
    """`paid` says that the program is on a key. On a subscription its cost is nominal, and binds only the run."""

    def __init__(self, attempt: Attempt, agent: Agent, *, paid: bool) -> None:
        self._attempt = attempt
        self._agent = agent
        self._paid = paid
        self._total = attempt.go.spent or Usage()
        self._before: Usage | None = Usage()
        """The conversation's totals when this process started, if they are known."""
        self._seen = Usage()
        """What has been counted of this process."""
        self._likely: Usage | None = None
        """What was last set aside for a call."""

    def follow(self, before: Usage | None) -> None:
        """Count a conversation that has used this much."""
        self._before = before

    def left(self, steps_taken: int) -> Allowance:
        """Raises if nothing is."""
        options = self._attempt.turn.options
        spending.check_limits(options, self._total)
        if options.max_steps and steps_taken >= options.max_steps:
            raise failed("steps", f"The agent took {options.max_steps} steps with no reply. See --max-steps.")
        return Allowance(
            options.max_steps and options.max_steps - steps_taken,
            options.max_cost_usd and options.max_cost_usd - (self._total.cost_usd or 0),
        )

    async def permit(self, model: str | None) -> None:
        if self._paid:
            priced = not model or await self.rates(model)
            ask = PermitRequest(self._attempt.go.run, 0, price="priced" if priced else "unknown")
            self._likely = await self._attempt.permit(ask)

    async def rates(self, model: str | None) -> prices.Rates:
        return await spending.rates_of(self._attempt, self._agent, model)

    def count_calls(self, progress: Progress, rates: prices.Rates) -> None:
        calls, progress.calls = progress.calls, []
        for counts in calls:
            cost = prices.rate_for(rates, counts.input or 0).cost(counts) if rates else None
            self._count(Usage(counts.input or 0, counts.output or 0, cost), typical=bool(rates))

    def settle(self, progress: Progress, rates: prices.Rates, *, cut_off: bool) -> None:
        """The process has ended, or was `cut_off` by a limit, a cancel or a shutdown."""
        self.count_calls(progress, rates)
        seen, before = self._seen, self._before
        totals = progress.totals and priced(progress.totals, rates)
        rest = None
        if totals and before:
            used = _less(totals, before)
            rest = _less(used, seen) if used.output_tokens >= seen.output_tokens else None
        elif totals and totals.cost_usd and seen.cost_usd is None:
            share = (seen.input_tokens + seen.output_tokens) / max(totals.input_tokens + totals.output_tokens, 1)
            rest = Usage(cost_usd=totals.cost_usd * min(share, 1))
        if cut_off and self._likely and progress.goes_on and not progress.in_tool:
            self._count(self._likely, typical=False)  # A provider bills it all the same.
        if rest and (rest.input_tokens or rest.output_tokens or rest.cost_usd):
            self._count(rest, typical=seen.cost_usd is None)
        else:
            self._attempt.surroundings.send(Called(self._attempt.go.run))  # frees what was set aside
        self._before, self._seen = totals, Usage()

    def _count(self, usage: Usage, *, typical: bool) -> None:
        """The leader learns from a `typical` one how much to set aside for the next."""
        self._total, self._seen = spending.added(self._total, usage), spending.added(self._seen, usage)
        called = Called(self._attempt.go.run, usage, lost=not (typical and self._paid))
        if not self._paid:
            called.usage, called.nominal_usd = Usage(usage.input_tokens, usage.output_tokens, 0.0), usage.cost_usd
        self._attempt.surroundings.send(called)


def priced(totals: Counts, rates: prices.Rates) -> Usage:
    """A sum of calls has no one size, so it gets the rate for small ones."""
    cost = rates[0].cost(totals) if rates and totals.cost_usd is None else totals.cost_usd
    return Usage(totals.input or 0, totals.output or 0, cost)


def _less(whole: Usage, part: Usage) -> Usage:
    """The cost is negative where an estimate was too high."""
    cost = None if whole.cost_usd is None else round(whole.cost_usd - (part.cost_usd or 0), 9)
    return Usage(max(whole.input_tokens - part.input_tokens, 0), max(whole.output_tokens - part.output_tokens, 0), cost)
