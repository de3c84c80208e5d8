"""Set money aside before each model call, and record what the call used."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from ...common import limits
from ...common.records import Usage
from ...store import accounts, runs
from ...store.rows import Row
from ...workers.pool.pool import Event
from ...workers.protocol import Called, Failure, Permit, PermitRequest
from ...workers.specs import self_hosted
from ..schedules.times import local_day
from .events import ActiveSession
from .unit_of_work import Funded, UnitOfWork

_LOOK_AGAIN_MS = 200


def receive(work: UnitOfWork, events: Sequence[Event]) -> None:
    used, answered = [], []
    for event in events:
        if type(event) is PermitRequest and event.run in work.active:
            work.memory.unfunded[event.run] = event
        elif type(event) is Called and (active := work.active.get(event.run)):
            # A call that was refused as busy is made again, with the same money.
            if event.usage or not event.busy:
                release(work, event.run)
            if usage := event.usage:
                used.append((active, usage))
                if event.nominal_usd is not None:
                    runs.add_nominal(work.store, event.run, event.nominal_usd)
                    if active.row.item_of and active.row.group_id:  # Its cap is --max-cost-usd, which counts this too.
                        accounts.charge_caps(work.store, [(active.row.group_id, event.nominal_usd)])
                agent = work.settings.agents.get(active.row.agent)
                if agent and not event.lost and (usage.cost_usd is not None or agent.keyed):
                    answered.append((active.row.agent, agent.pricing, usage.output_tokens, usage.cost_usd))
    _record(work, used)
    accounts.note_answered(work.store, answered)


def release(work: UnitOfWork, run: int) -> None:
    work.memory.unfunded.pop(run, None)
    if work.memory.reserved.pop(run, None):
        accounts.unreserve(work.store, run)


def write_off(work: UnitOfWork, active: ActiveSession) -> None:
    """The run's worker or leader is gone, so what was set aside for its call counts as spent."""
    if likely := accounts.unreserve(work.store, active.run.seq):
        _record(work, [(active, likely)])


def fund(work: UnitOfWork) -> None:
    """Weigh the calls that wait, backlog last. One that lacks only what is set aside for others goes on waiting."""
    waiting, reserved = work.memory.unfunded, work.memory.reserved
    if not waiting:
        return
    purse, new = _Purse(work), []
    for run in sorted(waiting, key=lambda run: work.active[run].row.backlog):
        active, ask = work.active[run], waiting[run]
        if run not in reserved and (likely := purse.likely(active.row, ask)):
            if purse.is_spent(active.row, likely):
                del waiting[run]
                if not (blocker := work.holds.blocker(active.row)) or blocker.waiting_for != "budget":
                    work.holds.hold_for_limit(active.row.agent, tokens=likely.cost_usd is None)
                failure = Failure("budget", "The budget is spent. See `tickwork status`.", hold="budget")
                work.messages[active.run.worker].append(Permit(run, failure=failure))
                continue
            if not purse.set_aside(active.row, likely):
                # The calls that it waits for may be another leader's.
                work.wake_by(work.now + _LOOK_AGAIN_MS)
                continue
            reserved[run] = likely
            new.append((run, active.row, likely))
        work.funded.append(Funded(active, waiting.pop(run), reserved.get(run)))
    accounts.reserve(work.store, new)


def _record(work: UnitOfWork, used: Sequence[tuple[ActiveSession, Usage]]) -> None:
    if not used:
        return
    store = work.store
    runs.add_usage(store, [(active.run.seq, usage) for active, usage in used])
    accounts.add_spend(store, work.today.day, [(_payer(active.row), active.row.agent, usage) for active, usage in used])
    accounts.charge_caps(store, [(a.row.group_id, u.cost_usd) for a, u in used if a.row.group_id and u.cost_usd])
    work.events.used += [(active.row.agent, usage) for active, usage in used]
    for task in {_payer(active.row) for active, _ in used if active.row.recurring or active.row.item_of}:
        accounts.forget_before(store, task, local_day(work.now - limits.SPEND_DAYS_KEPT * limits.DAY_MS)[0])


def _payer(row: Row) -> int:
    return row.item_of or row.seq


class _Purse:
    """The limits that calls draw on in one tick: the day's dollars, a group's dollars, and an agent's tokens.

    A call starts while anything is left of each, so calls of like size pass a limit by one call at most.
    """

    def __init__(self, work: UnitOfWork) -> None:
        self._work = work
        self._usual = cache(self._read_usual)
        self._left = cache(self._read_left)
        self._set_aside: dict[tuple[str, str], float] | None = None

    def likely(self, row: Row, ask: PermitRequest) -> Usage | None:
        """What to set aside. A price is known once the agent's server has reported a cost."""
        agent, usual = self._work.settings.agents.get(row.agent), self._usual(row.agent) or Usage()
        if ask.price == "priced" or (ask.price == "unknown" and usual.cost_usd):
            return Usage(ask.tokens, usual.output_tokens, max(ask.input_usd, usual.cost_usd or 0))
        return Usage(ask.tokens, usual.output_tokens) if ask.price == "unknown" and agent and agent.keyed else None

    def is_spent(self, row: Row, likely: Usage) -> bool:
        return any(self._left(limit, row.backlog) <= 0 for limit in _draws(row.agent, row.group_id, likely))

    def set_aside(self, row: Row, likely: Usage) -> bool:
        """False if the call must wait for calls in flight."""
        aside, draws = self._aside(), _draws(row.agent, row.group_id, likely)
        agent = self._work.settings.agents.get(row.agent)
        may_bill = likely.cost_usd is not None or (agent and not self_hosted(agent.address))
        # Until the cost of one call is known, any number of them could pass any limit.
        if may_bill and not self._usual(row.agent) and aside["calls", row.agent]:
            return False
        if any(round(self._left(limit, row.backlog) - aside[limit], 9) <= 0 for limit in draws):
            return False
        self._add(draws | {("calls", row.agent): 1})
        return True

    def _aside(self) -> dict[tuple[str, str], float]:
        if self._set_aside is None:
            self._set_aside = defaultdict(float)
            for each in accounts.reserved(self._work.store):
                self._add(_draws(each.agent, each.group_id, Usage(cost_usd=each.cost_usd)))
                self._add({("tokens", each.agent): each.unpriced_tokens, ("calls", each.agent): each.calls})
        return self._set_aside

    def _add(self, amounts: dict[tuple[str, str], float]) -> None:
        for limit, amount in amounts.items():
            self._aside()[limit] += amount

    def _read_usual(self, name: str) -> Usage | None:
        agent = self._work.settings.agents.get(name)
        return accounts.usual(self._work.store, name, agent.pricing) if agent else None

    def _read_left(self, limit: tuple[str, str], backlog: bool) -> float:
        kind, name = limit
        if kind == "day":
            return self._work.today.usd_left(backlog=backlog)
        if kind == "tokens":
            return self._work.today.tokens_left(name, backlog=backlog)
        cap = accounts.cap_of(self._work.store, name)
        return cap.left if cap else math.inf


def _draws(agent: str, group_id: str | None, likely: Usage) -> dict[tuple[str, str], float]:
    """How much a call takes from each limit."""
    if likely.cost_usd is None:
        return {("tokens", agent): likely.input_tokens + likely.output_tokens}
    return dict.fromkeys([("day", ""), *([("group", group_id)] if group_id else [])], likely.cost_usd)
