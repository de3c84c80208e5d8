"""The tick's part in each model call: have money set aside for it, and charge what it used."""

from collections.abc import Sequence

from ...common import limits
from ...store import accounts, runs
from ...store.accounts import Account, Charge
from ...store.rows import Row
from ...workers.pool.pool import Event
from ...workers.protocol import Called, Failure, Permit, PermitRequest
from ..accounts.permits import Permits
from ..schedules.times import local_day
from .events import ActiveSession
from .unit_of_work import Funded, UnitOfWork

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
    if answered:
        _permits(work).learn(answered)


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
    permits, reserved = _permits(work), work.memory.reserved
    for run in sorted(waiting, key=lambda run: work.active[run].row.backlog):
        active = work.active[run]
        match reserved.get(run) or permits.decide(active.row, waiting[run]):
            case None:
                work.wake_by(work.now + _LOOK_AGAIN_MS)  # The calls that it waits for may be another leader's.
            case Permit() as permit:
                if permit.most:
                    reserved[run] = permit
                work.funded.append(Funded(active, waiting.pop(run), permit))
            case refusal:
                del waiting[run]
                failure = _stop_at(work, active.row, refusal) if isinstance(refusal, Account) else refusal
                work.messages[active.run.worker].append(Permit(run, failure=failure))
    work.ledger.save()


def _permits(work: UnitOfWork) -> Permits:
    return Permits(work.store, work.ledger, work.settings.agents, work.memory.lengths)


def _stop_at(work: UnitOfWork, row: Row, spent: Account) -> Failure:
    """A slot's limit ends the run. At any other the task waits: `Gates` parks it, or its agent is held."""
    if spent.kind in ("cost", "tokens"):
        return work.ledger.refusal(row, spent)
    if spent.kind != "group" and not ((blocker := work.holds.blocker(row)) and blocker.waiting_for == "budget"):
        work.holds.hold_for_limit(row.agent, tokens=spent.kind == "unpriced")
    return Failure("budget", "The budget is spent. See `tickwork status`.", hold="budget")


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
