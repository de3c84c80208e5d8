"""Decide whether each model call may be made and how long its answer may be, and record what it used."""

import math
from collections.abc import Hashable, Sequence
from functools import cache

from msgspec.structs import replace

from ...common import limits
from ...common.records import Usage
from ...store import accounts, runs
from ...store.accounts import Account, Charge, Observed
from ...store.rows import Row
from ...workers.pool.pool import Event
from ...workers.protocol import Called, Failure, Permit, PermitRequest
from ...workers.specs import Agent, no_price
from ..accounts import bounds
from ..accounts.ledger import GROUP_CAP
from ..schedules.times import local_day
from .events import ActiveSession
from .unit_of_work import Funded, UnitOfWork

# How much of what is left may be in flight. A crash books all of that as spent.
_SHARE = 0.75
# The same, for backlog whose answers may all turn out too long for their limit, and be paid for twice.
_SHARE_OF_UNKNOWN_LENGTH = 0.25
_LOOK_AGAIN_MS = 200


def receive(work: UnitOfWork, events: Sequence[Event]) -> None:
    memory, used, answered = work.memory, [], []
    for event in events:
        if type(event) is PermitRequest and event.run in work.active:
            memory.unfunded[event.run] = memory.requests[event.run] = event
        elif type(event) is Called and (active := work.active.get(event.run)):
            # A call that was refused as busy is made again, with the same money.
            if (event.usage or not event.busy) and event.run in memory.reserved:
                del memory.reserved[event.run]
                accounts.unreserve(work.store, event.run)
            if event.nominal_usd is not None:
                runs.add_nominal(work.store, event.run, event.nominal_usd)
            if usage := event.usage:
                charge = Charge(usage.input_tokens, usage.output_tokens, usage.cost_usd, event.nominal_usd or 0)
                used.append((active, charge))
            if (event.within_plan or (usage and not event.lost)) and (request := memory.requests.get(event.run)):
                answered.append((active.row, request, event))
    _charge(work, used)
    _learn(work, answered)


def release(work: UnitOfWork, run: int) -> None:
    """The run has ended, with no call in flight."""
    if work.memory.requests.pop(run, None):
        work.memory.unfunded.pop(run, None)
        if work.memory.reserved.pop(run, None):
            accounts.unreserve(work.store, run)


def write_off(work: UnitOfWork, active: ActiveSession) -> None:
    """The run's worker or leader is gone, so what was set aside for its call counts as spent."""
    if most := accounts.unreserve(work.store, active.run.seq):
        _charge(work, [(active, most)])
        if most.nominal_usd:
            runs.add_nominal(work.store, active.run.seq, most.nominal_usd)


def fund(work: UnitOfWork) -> None:
    """Weigh the calls that wait, backlog last. One that lacks only what is set aside for others goes on waiting."""
    waiting = work.memory.unfunded
    if not waiting:
        return
    funder = _Funder(work)
    for run in sorted(waiting, key=lambda run: work.active[run].row.backlog):
        active = work.active[run]
        permit = work.memory.reserved.get(run) or funder.permit(active.row, waiting[run])
        if not permit:
            work.wake_by(work.now + _LOOK_AGAIN_MS)  # The calls that it waits for may be another leader's.
        elif permit.failure:
            del waiting[run]
            work.messages[active.run.worker].append(permit)
        else:
            work.funded.append(Funded(active, waiting.pop(run), permit))
    work.ledger.save()


class _Funder:
    def __init__(self, work: UnitOfWork) -> None:
        self._work = work
        self._ledger = work.ledger
        self._observed = cache(lambda name, pricing: accounts.observed(work.store, name, pricing))
        self._ample = cache(work.memory.lengths.ample)

    def permit(self, row: Row, request: PermitRequest) -> Permit | None:
        """None if the call must wait for calls in flight."""
        work, ledger = self._work, self._ledger
        agent = work.settings.agents.get(row.agent) or Agent()
        seen = self._observed(row.agent, _pricing(agent, request))
        # A server that has reported a cost has a price, and a subscription that is beyond its plan is paid for.
        if seen and seen.billed and request.billing != "free":
            request = replace(request, billing="priced")
        charged = self._accounts(row, agent, request, seen)
        if failure := self._refusal(row, request, charged):
            return Permit(request.run, failure=failure)
        if all(ledger.left(account, row.backlog) == math.inf for account in charged):
            return Permit(request.run, output_limit=request.max_output)
        coding = agent.kind().coding
        known = work.memory.lengths.are_known(_kind_of_call(row, request)) or coding
        share = _SHARE_OF_UNKNOWN_LENGTH if row.backlog and not known else _SHARE
        if not ledger.has_room(charged, share, backlog=row.backlog):
            return None

        price = None if request.billing == "unknown" else bounds.expected_price(request.price, seen)
        left_usd, left_tokens = (self._left_to_task(row, charged, kind) for kind in ("cost", "tokens"))
        if coding:  # A coding program takes no output limit, so its recent calls are all that there is to go by.
            permit = Permit(request.run, left_usd=left_usd if left_usd < math.inf else None)
            most = Charge(cost_usd=price.per_call if price else None)
        else:
            covered = min(left_tokens, 1e6 * left_usd / price.output if price and price.output else math.inf)
            ample = self._ample(_kind_of_call(row, request))
            # Only backlog gains by a low limit, which lets more of its calls be in flight.
            if not (row.backlog and known):
                ample = max(ample, request.max_output or bounds.FIRST_LIMIT)
            permit = Permit(request.run, output_limit=bounds.output_limit(request, ample, covered))
            most = bounds.most_used(request, permit.output_limit, price)
        permit.most = most.usage
        if request.billing == "subscription":
            most = replace(most, cost_usd=0.0, nominal_usd=most.cost_usd or 0)
        ledger.reserve(request.run, charged, most)
        work.memory.reserved[request.run] = permit
        return permit

    def _accounts(self, row: Row, agent: Agent, request: PermitRequest, seen: Observed | None) -> list[Account]:
        """Those that the call can take anything from."""
        charged = self._ledger.of_task(row)
        if request.billing == "free":
            return [account for account in charged if account.kind == "tokens"]
        if request.billing == "priced":
            charged.append(Account("day"))
        elif request.billing == "unknown" and agent.keyed:
            charged.append(Account("unpriced", row.agent))
        if request.billing == "unknown":
            may_cost = agent.keyed
        else:
            may_cost = any(each.owner != row.id and self._ledger.left(each, row.backlog) < math.inf for each in charged)
        # Until the cost of one call is known, any number of them could pass any limit.
        if may_cost and not request.price and not seen:
            charged.append(Account("first_call", row.agent))
        return charged

    def _refusal(self, row: Row, request: PermitRequest, charged: Sequence[Account]) -> Failure | None:
        """A slot's limit ends the run. At any other the task waits: `Gates` parks it, or its agent is held."""
        work, ledger = self._work, self._ledger
        for account in charged if request.billing == "unknown" else ():
            if account.kind in ("cost", "group") and ledger.limit(account) < math.inf:
                flag = "--max-cost-usd" if account.kind == "cost" else GROUP_CAP
                return Failure("budget", no_price(row.agent, flag))
        if not (spent := ledger.first_spent(charged, backlog=row.backlog)):
            return None
        if spent.kind in ("cost", "tokens"):
            return ledger.refusal(row, spent)
        if spent.kind != "group" and not ((blocker := work.holds.blocker(row)) and blocker.waiting_for == "budget"):
            work.holds.hold_for_limit(row.agent, tokens=spent.kind == "unpriced")
        return Failure("budget", "The budget is spent. See `tickwork status`.", hold="budget")

    def _left_to_task(self, row: Row, charged: Sequence[Account], kind: str) -> float:
        return min((self._ledger.left(each, row.backlog) for each in charged if each.kind == kind), default=math.inf)


def _charge(work: UnitOfWork, used: Sequence[tuple[ActiveSession, Charge]]) -> None:
    if not used:
        return
    # The ledger goes first, since it opens a slot's account with what the slot's runs have used so far.
    payers = work.ledger.charge([(active.row, charge) for active, charge in used])
    runs.add_usage(work.store, [(active.run.seq, charge.usage) for active, charge in used])
    work.events.used += [(active.row.agent, charge.usage) for active, charge in used]
    if any(active.row.recurring or active.row.item_of for active, _ in used):
        oldest_kept = local_day(work.now - limits.SPEND_DAYS_KEPT * limits.DAY_MS)[0]
        for payer in payers:
            accounts.forget_before(work.store, payer, oldest_kept)


def _learn(work: UnitOfWork, answered: Sequence[tuple[Row, PermitRequest, Called]]) -> None:
    """From each answer, how long the next may be and what it may cost."""
    prices: dict[tuple[str, str], Observed] = {}
    for row, request, called in answered:
        used, agent = called.usage or Usage(), work.settings.agents.get(row.agent)
        work.memory.lengths.add(_kind_of_call(row, request), used.output_tokens)
        if agent and request.billing != "free" and (used.cost_usd is not None or agent.keyed):
            key = row.agent, _pricing(agent, request)
            prices[key] = bounds.observe(prices.get(key) or accounts.observed(work.store, *key), request, called)
    for key, seen in prices.items():
        accounts.observe(work.store, *key, seen)


def _kind_of_call(row: Row, request: PermitRequest) -> Hashable:
    """Calls that are alike in these tend to have answers of like length."""
    return row.agent, row.group_id, request.after_tool


def _pricing(agent: Agent, request: PermitRequest) -> str:
    """What was observed of a coding program on a key says nothing of it on a subscription."""
    return f"{agent.pricing} {agent.cli} {request.billing}" if agent.kind().coding else agent.pricing
