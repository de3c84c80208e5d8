"""Take in what has happened since the last tick: what model calls used, the steps and ends of turns, and edits."""

from collections.abc import Callable, Sequence

from msgspec import msgpack
from msgspec.structs import astuple, replace

from ...common import limits
from ...common.records import Step, Wait
from ...store import accounts, batches, groups, item_keys, queue, runs, sessions, tasks
from ...store import approvals as stored_approvals
from ...store.accounts import Account, Charge
from ...store.batches import Call
from ...store.rows import Row
from ...workers.pool.pool import Died, Event
from ...workers.protocol import (
    Answer,
    Called,
    Content,
    Deferred,
    Drop,
    Failure,
    Fetch,
    FileKey,
    Finished,
    Keep,
    Listing,
    Output,
    OutputStored,
    Permit,
    PermitRequest,
    Snapshot,
    Stepped,
    Stop,
    TaskToolCall,
)
from ..accounts.permits import Permits
from ..lifecycle import approvals, deadlines, notices, policies, transitions
from ..lifecycle.branches import record
from ..lifecycle.policies import Verdict
from ..requests import abilities
from ..schedules.times import local_day
from . import landings
from .unit_of_work import ActiveSession, Ended, Funded, UnitOfWork

_LOOK_AGAIN_MS = 200


def receive_calls(work: UnitOfWork, events: Sequence[Event]) -> None:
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
                cost = Charge(usage.input_tokens, usage.output_tokens, usage.cost_usd, event.nominal_usd or 0)
                used.append((active.row, event.run, cost))
            if (event.within_plan or (usage and not event.lost)) and (request := memory.requests.get(event.run)):
                answered.append((active.row, request, event))
    charge(work, used)
    if answered:
        permits(work).learn(answered)


def release_reservation(work: UnitOfWork, run: int) -> None:
    """Free what was set aside for a run that has ended with no call in flight."""
    if work.memory.requests.pop(run, None):
        work.memory.unfunded.pop(run, None)
        if work.memory.reserved.pop(run, None):
            accounts.unreserve(work.store, run)


def write_off(work: UnitOfWork, active: ActiveSession) -> None:
    """The run's worker or leader is gone, so what was set aside for its call counts as spent."""
    if most := accounts.unreserve(work.store, active.run.seq):
        charge(work, [(active.row, active.run.seq, most)])
        if most.nominal_usd:
            runs.add_nominal(work.store, active.run.seq, most.nominal_usd)


def fund(work: UnitOfWork) -> None:
    """Decide on the calls that wait for money, backlog last.

    A call blocked only by others' reservations keeps waiting.
    """
    waiting = work.memory.unfunded
    if not waiting:
        return
    decide, reserved = permits(work).decide, work.memory.reserved
    for run in sorted(waiting, key=lambda run: work.active[run].row.backlog):
        active = work.active[run]
        match reserved.get(run) or decide(active.row, waiting[run]):
            case None:
                work.wake_by(work.now + _LOOK_AGAIN_MS)  # The calls that it waits for may be another leader's.
            case Permit() as permit:
                if permit.most:
                    reserved[run] = permit
                work.funded.append(Funded(active, waiting.pop(run), permit))
            case refusal:
                del waiting[run]
                failure = stop_at(work, active.row, refusal) if isinstance(refusal, Account) else refusal
                work.messages[active.run.worker].append(Permit(run, failure=failure))
    work.ledger.save()


def permits(work: UnitOfWork) -> Permits:
    return Permits(work.store, work.ledger, work.settings.agents, work.memory.lengths)


def stop_at(work: UnitOfWork, row: Row, spent: Account) -> Failure:
    """The failure for a spent account. A slot's limit ends the run. At any other limit, the task is parked or held."""
    if spent.kind in ("cost", "tokens"):
        return work.ledger.refusal(row, spent)
    if spent.kind != "group" and not ((blocker := work.holds.blocker(row)) and blocker.waiting_for == "budget"):
        work.holds.hold_for_limit(row.agent, tokens=spent.kind == "unpriced")
    return Failure("budget", "The budget is spent. See `tickwork status`.", hold="budget")


def charge(work: UnitOfWork, used: Sequence[tuple[Row, int, Charge]], day: str | None = None) -> None:
    """Each entry has a task, its run and what a call used. The calls are charged to `day`, or else to today."""
    if not used:
        return
    # The ledger goes first, since it opens a slot's account with what the slot's runs have used so far.
    payers = work.ledger.charge([(row, cost) for row, _, cost in used], day or work.today.day)
    runs.add_usage(work.store, [(run, cost.usage) for _, run, cost in used])
    work.events.used += [(row.agent, cost.usage) for row, _, cost in used]
    if any(row.recurring or row.item_of for row, _, _ in used):
        oldest_kept = local_day(work.now - limits.SPEND_DAYS_KEPT * limits.DAY_MS)[0]
        for payer in payers:
            accounts.forget_before(work.store, payer, oldest_kept)


Tools = Callable[[Row, str, str], tuple[str, str | None]]
"""Takes a calling task, a `tasks.*` tool and its arguments. Returns the answer, and perhaps a warning for the owner."""


def answer_calls(work: UnitOfWork, events: Sequence[Event], tools: Tools) -> None:
    """Run `tasks.*` tool calls.

    Each answer is committed with the call's effect, so a resumed turn does not repeat it.
    """
    for event in events:
        if type(event) is TaskToolCall and (active := work.active.get(event.run)):
            text = sessions.next_answer(work.store, active.row.turn)
            if text is None:
                text, warning = tools(active.row, event.tool, event.arguments)
                work.active[event.run] = _with_warnings(work, active, [warning] if warning else [])
                sessions.note_next_answer(work.store, active.row.turn, text)
            work.messages[active.run.worker].append(Answer(event.run, text))


def follow_changes(work: UnitOfWork) -> None:
    """Reload the running tasks whose sessions another writer has changed, and drop the rest of their batches."""
    changed = dict(queue.take_changes(work.store, work.leader))
    if not changed:
        return
    for number, active in work.active.items():
        if (session := active.row.session) in changed:
            # An edit does not change what a turn in flight was told, or which agent answers for it.
            row = replace(tasks.get(work.store, active.row.seq), agent=active.row.agent, message=active.row.message)
            work.active[number] = replace(active, row=row, rest=[], deleted=bool(changed[session]))
            work.messages[active.run.worker].append(Drop(session))
            if row.status == "cancelled":
                work.messages[active.run.worker].append(Stop(number))


def settle(work: UnitOfWork, events: Sequence[Event]) -> None:
    for event in events:
        if type(event) is Finished and (active := work.active.pop(event.run, None)):
            work.holds.after_turn(active.row.agent, event, probe=active.probe)
            if event.failure and event.failure.hold == "refused" and not work.holds.is_held(active.row.agent):
                # The first few tasks to meet a bad key are blocked, so that it is noticed. The rest wait.
                if active.own_agent or abilities.able_fallbacks(work.store, work.settings, active.row):
                    work.holds.hold_at_once(active.row.agent, event.failure)  # The takeover's warning tells the owner.
                else:
                    event = replace(event, failure=replace(event.failure, hold=None))
            _close(work, active, event)
        elif type(event) is Stepped and (active := work.active.get(event.run)):
            work.active[event.run] = active = _with_warnings(work, active, event.warnings)
            if event.steps:
                work.active[event.run] = _with_steps(work, active, event.steps)
                # A coding agent commits its message before it has had any answer.
                if event.steps[-1].role != "user":
                    work.holds.answered(active.row.agent, probe=active.probe)
            else:
                # No steps means that a tool call begins now. Use up its approval, since a crash would leave its outcome
                # unknown.
                sessions.note_next_answer(work.store, active.row.turn, None)
                stored_approvals.use(work.store, active.row.seq, sessions.last_step(work.store, active.row.turn))
            work.messages[active.run.worker].append(Answer(event.run))
        elif type(event) is Output and (active := work.active.get(event.run)):
            sessions.add_output(work.store, active.row.seq, event.run, [astuple(piece) for piece in event.pieces])
            work.messages[active.run.worker].append(OutputStored(event.run))
        elif type(event) is Snapshot and (active := work.active.get(event.run)):
            sessions.add_snapshot(work.store, active.row, event.digest, event.text)
        elif type(event) is FileKey and (active := work.active.get(event.run)):
            item_keys.follow_content(work.store, active.row, event.key, work.now)
        elif type(event) is Keep and (active := work.active.get(event.run)):
            stored = runs.keep(work.store, event.run, event.digest, event.data)
            work.messages[active.run.worker].append(Content(event.run, stored))
        elif type(event) is Fetch and (active := work.active.get(event.run)):
            work.messages[active.run.worker].append(Content(event.run, data=runs.content(work.store, event.digest)))
        elif type(event) is Died:
            work.events.deaths.append(event)
            _after_death(work, event)


def cut_off(work: UnitOfWork, active: ActiveSession, cause: str) -> None:
    write_off(work, active)
    failure = Failure("crash", cause, source="tickwork")
    _close(
        work,
        replace(active, rest=[]),
        Finished(active.run.seq, active.run.started_at, work.now, "stopped", failure=failure),
    )


def _with_warnings(work: UnitOfWork, active: ActiveSession, warnings: Sequence[str]) -> ActiveSession:
    """Add warnings to the run. It starts with those of the earlier attempts at its turn."""
    if not warnings and not active.warnings:
        return active
    merged = tuple(dict.fromkeys((*active.warnings, *warnings)))[: limits.WARNINGS_PER_RUN]
    runs.set_warnings(work.store, active.run.seq, merged)
    return replace(active, warnings=merged)


def _with_steps(work: UnitOfWork, active: ActiveSession, steps: Sequence[Step]) -> ActiveSession:
    row, turn = active.row, active.row.turn or active.run.id
    sessions.add_steps(work.store, row.seq, active.run.seq, turn, steps)
    if row.turn and not row.interruptions:
        return active
    work.writer.save(row := replace(row, turn=turn, interruptions=0))
    return replace(active, row=row)


def _after_death(work: UnitOfWork, died: Died) -> None:
    work.between_turns = [
        replace(active, rest=[]) if active.run.worker == died.worker else active for active in work.between_turns
    ]
    lost = [work.active.pop(n) for n, active in list(work.active.items()) if active.run.worker == died.worker]
    for active in lost:
        isolation = "worker" if active.row.isolation == "none" else active.row.isolation
        suspect = replace(active, row=replace(active.row, isolation=isolation), rest=[])
        if not died.was_ready:
            release_reservation(work, active.run.seq)
            verdict = policies.requeue(active.row, "interrupted")
            work.writer.conclude(active.row, _start_over(verdict) if _is_outdated(work, active) else verdict)
            work.writer.erase_run(active.run)
            work.release(active)
        elif died.reason in ("stopped", "lost"):
            cut_off(work, active, died.message)
        elif len(lost) > 1:
            cut_off(work, suspect, died.message)
        else:
            write_off(work, active)
            failure = Failure("timeout" if died.reason == "stuck" else "crash", died.message, source="tickwork")
            _close(work, suspect, Finished(active.run.seq, active.run.started_at, work.now, "failed", failure=failure))


def _close(work: UnitOfWork, active: ActiveSession, turn: Finished) -> None:
    release_reservation(work, turn.run)
    if turn.listing:
        _after_poll(work, active, turn.listing)
        return
    if turn.skip_cause and active.row.item_of:
        each = tasks.get(work.store, active.row.item_of)
        if each.recurring and active.row.status == "pending":
            _await_review(work, active, each, turn.skip_cause)
            return
        # A skipped item would count as done.
        turn = replace(turn, end="failed", failure=Failure("tool", turn.skip_cause, source="guard"), skip_cause=None)
    if turn.steps:
        active = _with_steps(work, active, turn.steps)
    if turn.reply is not None and (late := deadlines.warning(work.store, active.row, work.now)):
        turn = replace(turn, warnings=(late, *turn.warnings))
    if turn.warnings or active.warnings:
        active = _with_warnings(work, active, turn.warnings)
    row, run, now = active.row, active.run, work.now
    if turn.branch:
        record(work.store, row, run.slot, *turn.branch)
    elif turn.skip_cause:
        notices.about_stall(work.store, row, f"review {row.id} {row.last_success_at}", turn.skip_cause, now)
    if row.capped and turn.end not in ("skipped", "suspended") and not (turn.failure and turn.failure.hold):
        work.today.count_capped_turn(row.agent)
    # If the message was edited during the turn, its question or deferred call is obsolete.
    outdated = _is_outdated(work, active)
    if outdated and turn.end == "suspended":
        turn = replace(turn, end="stopped")
    try:
        verdict = policies.after_turn(
            row,
            turn,
            now,
            work.settings.tasks,
            repeatable=work.settings.kind_of(row.agent).repeatable,
            paid=turn.end in ("failed", "stopped") and _may_have_cost(work, row),
            wait=_wait(work, row, turn) if turn.end == "suspended" else None,
        )
    except Exception as error:
        verdict = work.set_aside(row, error)
    outcome, failure, took_ms = verdict.outcome, verdict.failure, max(turn.finished_at - turn.started_at, 0)
    deferred = turn.deferred if verdict.row.wait_kind == "batch" else None
    work.events.ended.append(Ended(row, outcome, failure, active, took_ms, deferred=deferred is not None))
    # Probes of an outage would otherwise push a task's real history out of the runs that it keeps.
    if not (verdict.free and not turn.steps and work.writer.erase_run(run)):
        category = failure.category if failure else None
        closed = runs.Closed(
            run.seq,
            outcome,
            turn.started_at,
            turn.finished_at,
            turn.reply,
            _cause(verdict, turn),
            category,
            turn.model,
            turn.message,
            "guard" if outcome == "skipped" and not turn.skip_cause else None,
            turn.redacted,
        )
        work.writer.close_run(row, closed)
        if active.batched and (outdated or not _keeps_its_call(work, row, turn)):
            runs.absorb(work.store, run, batches.drop_unless_sent(work.store, [row.seq]))
    if deferred:
        _gather(work, active, deferred)
    if outcome == "completed" and not active.deleted:
        work.writer.remember(row, turn.reply or "")
    # If the agent never answered, an attachment may be the cause, so the next run reads the files again.
    if outcome in ("failed", "blocked") and row.options.attach and row.turn:
        outdated |= all(step.role == "user" for step in sessions.steps_of_turn(work.store, row.turn))
    work.writer.conclude(row, _start_over(verdict) if outdated else verdict, run.attempt, took_ms, active.warnings)
    if row.payer and row.options.worktree:
        landings.after_turn(work, verdict, turn)
    if turn.failure and turn.failure.stops_group:
        _stop_group(work, row, turn.failure)
        work.release(active)
    elif active.rest and verdict.row.phase == "idle":
        work.between_turns.append(replace(active, ran_ms=active.ran_ms + took_ms))
    else:
        work.release(active)


def _stop_group(work: UnitOfWork, row: Row, failure: Failure) -> None:
    """Block the unstarted members that have the same broken check, before each of them pays for a turn."""
    stopped = replace(failure, message=f"It did not run, as the check of {row.id} could not. {failure.message}")
    batched = {each.seq for active in (*work.active.values(), *work.between_turns) for each in active.rest}
    for part in tasks.parts(groups.members(work.store, row.group_id or "", ["pending"])):
        for member in tasks.get_many(work.store, part):
            is_queued = member.phase == "ready" and member.seq not in batched and not member.recurring
            if is_queued and member.options.check == row.options.check and not runs.is_running(work.store, member):
                work.writer.fail_unstarted(member, "blocked", stopped)


def _keeps_its_call(work: UnitOfWork, row: Row, turn: Finished) -> bool:
    """Whether to keep a batch's answer for the next attempt, as this one was cut off before storing it as a step."""
    cut = turn.end == "stopped" or (turn.failure is not None and turn.failure.source == "tickwork")
    return cut and row.status != "cancelled" and batches.call_of(work.store, row) is not None


def _after_poll(work: UnitOfWork, active: ActiveSession, listing: Listing) -> None:
    """Pass on a watch's listing. The poll leaves no run: like any --each, the slot gets one when it ends."""
    row = active.row
    work.writer.erase_run(active.run)
    work.release(active)
    if row.revision == active.run.revision and (row.status == "pending" or (row.status == "paused" and row.manual)):
        work.writer.chains.take_in(row.seq, listing)
    else:
        work.writer.conclude(row, policies.requeue(row, "interrupted"))


def _await_review(work: UnitOfWork, active: ActiveSession, each: Row, cause: str) -> None:
    """Park an item that did not run because too many branches await review. Its task's next slot wakes it."""
    work.writer.erase_run(active.run)
    work.release(active)
    work.writer.save(transitions.wait(active.row, Wait("task", "review")))
    notices.about_stall(work.store, each, f"review {each.id} {each.last_success_at}", cause, work.now)


def _wait(work: UnitOfWork, row: Row, turn: Finished) -> Wait:
    if turn.question:
        return approvals.ask(work.store, row, turn.question, work.now, work.settings.tasks.approval_ms)
    return Wait("batch", row.agent)


def _gather(work: UnitOfWork, active: ActiveSession, deferred: Deferred) -> None:
    """Store a suspended turn's call for the next batch. If an edit has removed its deadline, the call is due now."""
    store, row, run, request = work.store, active.row, active.run, deferred.permit_request
    step, deadline = sessions.last_step(store, row.turn), deadlines.of(store, row) or work.now
    assert row.turn and step
    asked = run.seq, row.seq, row.turn, step, run.revision, row.agent, row.group_id
    batches.drop_unless_sent(store, [row.seq])
    batches.add_call(store, Call(*asked, deadline, work.now, request.tokens, msgpack.encode(request)), deferred.request)


def _may_have_cost(work: UnitOfWork, row: Row) -> bool:
    """Whether the current slot of a recurring task may have cost money."""
    cost = work.settings.kind_of(row.agent).cost
    if not row.recurring or cost != "metered":
        return cost == "unknown"
    agents = work.settings.agents
    return any(known or (name in agents and agents[name].keyed) for name, known in runs.paid_agents(work.store, row))


def _cause(verdict: Verdict, turn: Finished) -> str | None:
    """Why a run has no reply."""
    if verdict.failure:
        return verdict.failure.message
    if turn.question:
        return f"The turn was suspended to ask the owner about a call of {turn.question.tool}."
    if turn.deferred:
        return "The turn was suspended to make its next call in a batch."
    return turn.skip_cause or policies.NOTHING_TO_DO if verdict.outcome == "skipped" else None


def _is_outdated(work: UnitOfWork, active: ActiveSession) -> bool:
    edited = active.row.revision != active.run.revision or active.batched
    return edited and runs.is_outdated(work.store, active.run.task, active.run.revision)


def _start_over(verdict: Verdict) -> Verdict:
    """Drop the turn's steps, so that the next attempt does not build on work for another agent or message."""
    return replace(verdict, row=replace(verdict.row, turn=None))
