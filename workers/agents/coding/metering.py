"""Meter a coding program's model calls.

A program reports each call's tokens as it goes, and those are counted at once. When its process ends, its totals
correct the sum. A call that is cut off is charged its reservation.
"""

from ....common.records import Usage
from ...protocol import Called, PermitRequest
from ...turn.attempt import Attempt, failed
from ..spending import Meter
from .program import Allowance, Program, Progress


class Tally:
    """`on_key` says that the program's calls are paid for. On a subscription, only those beyond the plan are."""

    def __init__(self, attempt: Attempt, program: Program, *, on_key: bool) -> None:
        self._attempt = attempt
        self._reports_cost = program.agent.kind().reports_cost
        self._meter = Meter(attempt, program.agent)
        self._on_key = on_key
        self._before: Usage | None = Usage()
        """The conversation's totals when this process started, if they are known."""
        self._seen = Usage()
        """What has been counted of this process."""

    def follow(self, before: Usage | None) -> None:
        """Start counting a conversation that has already used `before`."""
        self._before = before

    async def permit(self, model: str | None) -> None:
        """Wait until the next call may be made, or raise. The model may be known only from the first call on."""
        request = PermitRequest(self._attempt.go.run, 0)
        if model:
            await self._meter.look_up(model)
        if self._reports_cost or not model or self._meter.rates:
            request.billing = "priced" if self._on_key else "subscription"
        await self._meter.ask(request)

    def left(self, steps_taken: int) -> Allowance:
        """What is left of the limits, as of the latest permit. Raises if no step is left."""
        most = self._attempt.turn.options.max_steps
        if most and steps_taken >= most:
            raise failed("steps", f"The agent took {most} steps with no reply. See --max-steps.")
        return Allowance(most and most - steps_taken, self._meter.permit.left_usd)

    async def totals(self, progress: Progress) -> Usage | None:
        await self._meter.look_up(progress.model)
        return progress.totals and self._meter.priced(progress.totals, one_call=False)

    async def count_calls(self, progress: Progress) -> None:
        if progress.calls or progress.rebilled:
            await self._meter.look_up(progress.model)
        calls, progress.calls, rebilled, progress.rebilled = progress.calls, [], progress.rebilled, []
        for counts in rebilled:
            cost = self._meter.priced(counts).cost_usd or 0
            self._attempt.surroundings.send(Called(self._attempt.go.run, Usage(0, 0, cost), nominal_usd=-cost))
        for counts in calls:
            self._count(progress, self._meter.priced(counts), typical=bool(self._meter.rates))

    async def settle(self, progress: Progress, *, cut_off: bool) -> None:
        """Make the final count when the process ends, or is `cut_off` by a limit, a cancel or a shutdown."""
        await self.count_calls(progress)
        seen, before, totals = self._seen, self._before, await self.totals(progress)
        rest = None
        if totals and before:
            used = _less(totals, before)
            rest = _less(used, seen) if used.output_tokens >= seen.output_tokens else None
        elif totals and totals.cost_usd and seen.cost_usd is None:
            share = (seen.input_tokens + seen.output_tokens) / max(totals.input_tokens + totals.output_tokens, 1)
            rest = Usage(cost_usd=totals.cost_usd * min(share, 1))
        if cut_off and (most := self._meter.permit.most) and progress.goes_on and not progress.in_tool:
            self._count(progress, most, typical=False)  # A provider bills it all the same.
        if rest and (rest.input_tokens or rest.output_tokens or rest.cost_usd):
            self._count(progress, rest, typical=seen.cost_usd is None)
        # This also releases the reservation.
        within_plan = bool(seen.output_tokens) and not (self._on_key or progress.overage or cut_off)
        self._attempt.surroundings.send(Called(self._attempt.go.run, within_plan=within_plan))
        self._before, self._seen = totals, Usage()

    def _count(self, progress: Progress, usage: Usage, *, typical: bool) -> None:
        """Report usage to the leader, which sizes its next reservation from `typical` calls."""
        self._seen = added(self._seen, usage)
        called = Called(self._attempt.go.run, usage, lost=not typical)
        if not (self._on_key or progress.overage):
            called.usage, called.nominal_usd = Usage(usage.input_tokens, usage.output_tokens, 0.0), usage.cost_usd
        self._attempt.surroundings.send(called)


def added(first: Usage, second: Usage) -> Usage:
    cost = second.cost_usd if first.cost_usd is None else first.cost_usd + (second.cost_usd or 0)
    return Usage(first.input_tokens + second.input_tokens, first.output_tokens + second.output_tokens, cost)


def _less(whole: Usage, part: Usage) -> Usage:
    """The cost is negative where an estimate was too high."""
    cost = None if whole.cost_usd is None else round(whole.cost_usd - (part.cost_usd or 0), 9)
    return Usage(max(whole.input_tokens - part.input_tokens, 0), max(whole.output_tokens - part.output_tokens, 0), cost)
