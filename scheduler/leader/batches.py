"""The leader's part in `--by`: gather suspended calls into batches, and have workers send, poll and collect those.

A batch and its reservation are committed before a worker is told to send it. If that worker is cut off, another looks
for the batch at the provider, and its calls are sent again only if it is not there.
"""

from collections.abc import Callable, Sequence
from typing import Literal
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.locks import Liveness
from ...common.records import Usage
from ...store import accounts, batches, queue, runs, tasks
from ...store.accounts import Account, Charge
from ...store.batches import Batch, Call, Gathered
from ...store.database import as_json
from ...store.queue import Reach
from ...store.rows import Row
from ...workers.pool.pool import Died, Event
from ...workers.protocol import (
    Answer,
    BatchNews,
    Called,
    Content,
    Errand,
    Failure,
    Fetch,
    Finished,
    Go,
    Permit,
    PermitRequest,
)
from ...workers.specs import Agent, shown_url
from ..lifecycle import deadlines, notices, transitions
from ..lifecycle.deadlines import Load
from ..schedules.times import format_local
from . import settlement
from .pacer import Pacer
from .takeover import Takeovers
from .unit_of_work import UnitOfWork, WorkerPool

MOST_CALLS = 2000
_MOST_BYTES = 16 * limits.MIB
_FEWEST_CALLS = 10
_LONGEST_GATHERING_MS = 30_000
_ERRANDS = 4
_ERRAND_MS = 3_600_000
_LOOK_AGAIN_MS = 200
_WORTH_REPEATING_MS = 3_600_000
# Providers keep a batch's results for 29 or 30 days.
_KEPT_MS = 30 * limits.DAY_MS

_pack = msgspec.msgpack.encode
_read_request = msgspec.msgpack.Decoder(PermitRequest).decode
_read_permit = msgspec.msgpack.Decoder(Permit).decode


class Batcher:
    """Durable state is all in the store. An errand's run number is minus its batch's number, so it matches no run."""

    def __init__(self, pool: WorkerPool, pacer: Pacer) -> None:
        self._pool = pool
        self._pacer = pacer
        self._gather_at = 0
        self.on_errands = False
        self.gathering = False
        """A batch is about to be sent."""
        self._paused: dict[str, int] = {}
        """For each agent whose provider was busy, when it may be sent a batch again."""
        self._sizes: dict[str, int] = {}
        """A lower limit on a batch's calls, for each agent whose provider has refused a batch as too large."""
        self._denied: set[str] = set()
        """Agents whose key was refused for a batch. After a second refusal, their calls are made as ordinary ones."""

    def receive(self, work: UnitOfWork, events: Sequence[Event]) -> None:
        if not events or not batches.exist(work.store):
            return
        ours = {-batch.seq: batch for batch in batches.all_batches(work.store) if batch.owner == work.leader}
        for event in events:
            if type(event) is BatchNews and (batch := ours.get(event.run)):
                self._take_news(work, batch, event)
                batches.put(work.store, batch)
                work.messages[batch.worker or ""].append(Answer(event.run))
            elif type(event) is Fetch and (batch := ours.get(event.run)):
                data = runs.content(work.store, event.digest)
                work.messages[batch.worker or ""].append(Content(event.run, data=data))
            elif type(event) is Finished and (batch := ours.pop(event.run, None)):
                done = not event.failure and event.end != "stopped"
                self._end_errand(work, batch, event.failure.message if event.failure else None, done=done)
                if event.failure and event.failure.hold == "unreachable" and not batch.provider_id:
                    _leave_to_fallbacks(work, batch.agent, event)
            elif type(event) is Died:
                for number in [number for number, batch in ours.items() if batch.worker == event.worker]:
                    self._end_errand(work, ours.pop(number))

    def tend(self, work: UnitOfWork, reach: Reach | None, liveness: Callable[[str], Liveness]) -> None:
        """Start the errands that are due. With no `reach`, start none, and only note whether any are still running."""
        if not batches.exist(work.store):
            self.on_errands = self.gathering = False
            return
        now, stored = work.now, batches.all_batches(work.store)
        if any(ended.deferred for ended in work.events.ended):
            self._gather_soon(now)
        for batch in stored:
            if batch.owner not in (None, work.leader):
                if liveness(batch.owner or "") == "dead" and self._pool.reap(batch.worker or ""):
                    self._end_errand(work, batch)
                work.wake_by(now + deadlines.QUIET_MS)
        if reach and self._pool.room(isolated=False) != 0:
            for batch in stored:
                # A time that is too far ahead was set before the clock went back.
                due = not now < batch.look_at <= now + deadlines.LONGEST_POLL_MS
                if due and not batch.owner and sum(each.owner == work.leader for each in stored) < _ERRANDS:
                    self._check_on(work, batch, stored)
                elif not due:
                    work.wake_by(batch.look_at)
            if not now < self._gather_at <= now + deadlines.RETRY_MS:
                self._gather(work, reach, stored)
            work.wake_by(self._gather_at)
        self.on_errands = any(batch.owner == work.leader for batch in stored)

    # Sending

    def _gather(self, work: UnitOfWork, reach: Reach, stored: list[Batch]) -> None:
        self.gathering, self._gather_at = False, work.now + deadlines.RETRY_MS
        for calls in batches.gathered(work.store):
            again_ms = self._advance(work, reach, calls, stored)
            if again_ms is not None:
                self.gathering, self._gather_at = True, min(self._gather_at, work.now + again_ms)

    def _gather_soon(self, now: int) -> None:
        """Look at the unsent calls again soon: there are new ones, or money or a provider has become free."""
        self.gathering, self._gather_at = True, min(self._gather_at, now + _LOOK_AGAIN_MS)

    def _advance(self, work: UnitOfWork, reach: Reach, calls: Gathered, stored: list[Batch]) -> int | None:
        """Send the next batch of these calls if it is time.

        Returns the milliseconds until there is more to do, if known.
        """
        store, now, size = work.store, work.now, self._sizes.get(calls.agent, MOST_CALLS)
        agent = work.settings.agents.get(calls.agent)
        load = self._load(work, calls.agent, calls.deadline, calls.first_at)
        if not (agent and deadlines.takes_batches(agent) and deadlines.leaves_time(calls.deadline, now, load)):
            first = batches.first_of(store, calls, calls.deadline, tasks.ROWS_AT_ONCE)
            _report_if_late(work, first[0], calls.deadline, load)
            _take_back(work, first, "ordinary")
            return 0
        if (hold := work.holds.all.get((calls.agent, "all"))) and hold.reason == "failing":
            _start_afresh(work, batches.first_of(store, calls, queue.FOREVER, tasks.ROWS_AT_ONCE))
            return 0
        if now < self._paused.get(calls.agent, 0) <= now + deadlines.RETRY_MS:
            return None
        # Send one batch at a time, since Anthropic's batches can be told apart only by their time and size.
        if sending := next((each for each in stored if each.state == "sending" and each.agent == calls.agent), None):
            return deadlines.QUIET_MS if sending.owner else None
        quiet_at = min(calls.last_at + deadlines.QUIET_MS, calls.first_at + _LONGEST_GATHERING_MS)
        if calls.count < size and now < quiet_at <= now + deadlines.QUIET_MS:
            return quiet_at - now
        # A batch is cut off at the earliest of its deadlines, so those must be close.
        first = batches.first_of(store, calls, calls.deadline + (calls.deadline - now) // 10, size)
        waiting = _waiting(work, first)
        batches.drop(store, list({call.run for call in first} - {call.run for call, _ in waiting}))
        if not waiting:
            return 0
        # A command sends only its own tasks, since it has its own keys and limits.
        waiting = [(call, row) for call, row in waiting if reach.wants(queue.claimant(store, row.session)[1])]
        funded, stopped = _fund(work, waiting)
        if funded:
            stored.append(self._send(work, calls.agent, agent, funded))
        return 0 if stopped else None

    def _send(self, work: UnitOfWork, name: str, agent: Agent, funded: list[tuple[Permit, bytes]]) -> Batch:
        now, seq = work.now, batches.next_seq(work.store)
        batch = Batch(seq, uuid4().hex, name, as_json(_without_secrets(agent)), work.today.day, len(funded), now, now)
        batches.send(work.store, seq, [(permit.run, _pack(permit)) for permit, _ in funded])
        work.ledger.save(batch=seq)
        calls = [(permit.run, permit.output_limit, request) for permit, request in funded]
        self._start_errand(work, batch, Errand(agent, batch.label, calls=calls))
        return batch

    def _load(self, work: UnitOfWork, agent: str, deadline: int, since: int) -> Load:
        calls, tokens = batches.unanswered(work.store, agent, deadline, work.now)
        endpoint = self._pacer.endpoint(agent)
        at_once = work.settings.max_concurrent.get(agent, work.settings.workers.most_turns)
        return Load(calls, since, endpoint.limiter.known_pace(tokens) if endpoint else None, at_once)

    # Errands

    def _check_on(self, work: UnitOfWork, batch: Batch, stored: list[Batch]) -> None:
        """Have a worker find, poll, cancel or collect the batch."""
        store, now = work.store, work.now
        wanted, deadline, since = batches.wanted_in(store, batch.seq)
        if wanted:
            load = self._load(work, batch.agent, deadline, since)
            batch.hurried = now >= deadlines.cut_off(deadline, load)
            if batch.hurried:
                _report_if_late(work, batches.calls_in(store, batch.seq)[0], deadline, load)
        # Cancelling makes the calls that are still wanted queue again, so do it only at the cut-off or once half are
        # unwanted.
        if batch.state == "open" and not batch.cancelled_at and (batch.hurried or 2 * wanted <= batch.size):
            batch.cancelled_at = now
        agent = _as_sent(batch, work.settings.agents.get(batch.agent))
        errand = Errand(agent, batch.label, batch.provider_id, bool(batch.cancelled_at), batch.state == "collected")
        if batch.state in ("sending", "doubtful"):
            errand.since, errand.size = batch.created_at, batch.size
            errand.known = [each.provider_id for each in stored if each.provider_id]
            batch.state = "doubtful"
        self._start_errand(work, batch, errand)

    def _start_errand(self, work: UnitOfWork, batch: Batch, errand: Errand) -> None:
        batch.owner, (batch.worker, _) = work.leader, self._pool.assign(0, urgent=False, isolated=False)
        batch.look_at = deadlines.next_poll(batch.cancelled_at or batch.created_at, work.now)
        batches.put(work.store, batch)
        work.messages[batch.worker].append(Go(0, -batch.seq, batch.label, 0, 1, _ERRAND_MS, errand=errand))

    def _end_errand(self, work: UnitOfWork, batch: Batch, error: str | None = None, *, done: bool = False) -> None:
        batch.owner, batch.worker, batch.error = None, None, error
        if batch.state == "sending":
            batch.look_at = work.now + deadlines.DOUBT_MS
        if given_up := bool(error) and work.now - batch.created_at > _KEPT_MS:
            self._close(work, batch, BatchNews(0, end="lost"))
        if batch.state == "collected" and (done or given_up):
            batches.remove(work.store, batch.seq)
            batch.look_at = work.now + deadlines.LONGEST_POLL_MS
        else:
            batches.put(work.store, batch)
        if not batch.provider_id:
            self._gather_soon(work.now)

    def _take_news(self, work: UnitOfWork, batch: Batch, news: BatchNews) -> None:
        store = work.store
        if news.provider_id:
            batch.state, batch.provider_id = "open", news.provider_id
            self._gather_soon(work.now)
        _take_answers(work, batch, news)
        _take_back(work, batches.calls_in(store, batch.seq, news.refused), "ordinary")
        _take_back(work, batches.calls_in(store, batch.seq, news.left_out), "gathered")
        if batch.state == "sending":
            batch.size -= len(news.refused) + len(news.left_out)
        if news.end:
            self._close(work, batch, news)

    def _close(self, work: UnitOfWork, batch: Batch, news: BatchNews) -> None:
        """Close a batch that will give no more answers.

        Its remaining calls go into another batch, or become ordinary.
        """
        store, now, rest = work.store, work.now, batches.calls_in(work.store, batch.seq)
        again = news.end in ("unsent", "busy")
        if news.end == "ended":
            again = len(rest) < batch.size or bool(batch.cancelled_at) or now - batch.created_at >= _WORTH_REPEATING_MS
            self._denied.discard(batch.agent)
            if batch.agent in self._sizes:
                self._sizes[batch.agent] = min(self._sizes[batch.agent] * 5 // 4, MOST_CALLS)
        elif news.end == "busy":
            self._paused[batch.agent] = batch.look_at = now + deadlines.RETRY_MS
            if batch.provider_id:  # The provider accepted it, and then found it over the limit on queued tokens.
                self._sizes[batch.agent] = max(batch.size // 2, _FEWEST_CALLS)
        elif news.end == "denied" and batch.agent not in self._denied:
            again = True
            self._denied.add(batch.agent)
            work.holds.hold_at_once(batch.agent, Failure("auth", news.cause))
        elif news.end in ("denied", "rejected"):
            warning = f"Its batch was refused, so it made an ordinary call at full price. {news.cause}"
            runs.add_warning(store, [call.run for call in rest], warning)
        elif news.end == "lost":
            _charge(work, batch, [(call, row, None) for call, row in _rows(work, rest)])
        _take_back(work, rest, "gathered" if again and not batch.hurried else "ordinary")
        accounts.unreserve_batch(store, batch.seq)
        batch.state = "collected"
        self._gather_soon(now)


def _rows(work: UnitOfWork, calls: Sequence[Call]) -> list[tuple[Call, Row]]:
    rows = {row.seq: row for row in tasks.get_many(work.store, [call.task for call in calls])}
    return [(call, rows[call.task]) for call in calls]


def _waits_for(call: Call, row: Row) -> bool:
    return row.wait_kind == "batch" and row.turn == call.turn


def _waiting(work: UnitOfWork, calls: Sequence[Call]) -> list[tuple[Call, Row]]:
    return [(call, row) for call, row in _rows(work, calls) if _waits_for(call, row)]


def _start_afresh(work: UnitOfWork, calls: Sequence[Call]) -> None:
    """Drop these calls and requeue their tasks, which wait for the agent or the budget as usual and then call again."""
    batches.drop(work.store, [call.run for call in calls])
    work.writer.end_waits([row for _, row in _waiting(work, calls)])


def _leave_to_fallbacks(work: UnitOfWork, agent: str, errand: Finished) -> None:
    """The provider is unreachable, so hold its agent and requeue the unsent calls that a fallback can take over.

    The other calls wait for the next batch, since the probe that ends a hold would cost one of them its discount.
    """
    for group in batches.gathered(work.store):
        unsent = batches.first_of(work.store, group, queue.FOREVER, MOST_CALLS) if group.agent == agent else []
        if movable := [call for call, row in _waiting(work, unsent) if _has_next_agent(work, row, agent)]:
            work.holds.after_turn(agent, errand, probe=False)
            _start_afresh(work, movable)


def _has_next_agent(work: UnitOfWork, row: Row, agent: str) -> bool:
    """`agent` may itself be one of the task's fallbacks."""
    return [agent, *Takeovers(work).able(row)][-1] != agent


def _fund(work: UnitOfWork, waiting: list[tuple[Call, Row]]) -> tuple[list[tuple[Permit, bytes]], bool]:
    """Reserve money for as many calls as it covers.

    Returns their permits and requests, and whether a limit stopped any.
    """
    permits, funded, held, refused, size = settlement.permits(work), [], [], [], 0
    for call, row in waiting:
        asked = replace(row, agent=call.agent)
        decision = permits.decide(asked, asking := _read_request(call.permit_request))
        if isinstance(decision, Permit):
            funded.append((decision, request := batches.body_of(work.store, call.run)))
            if (size := size + len(request) + asking.attached_bytes) > _MOST_BYTES:
                break
        elif isinstance(decision, Account) and settlement.stop_at(work, asked, decision).hold:
            held.append(call)
        elif decision:
            refused.append(call)
    _start_afresh(work, held)
    _take_back(work, refused, "ordinary")  # The ordinary call is refused too, which ends the turn with the cause.
    return funded, bool(held or refused)


def _take_answers(work: UnitOfWork, batch: Batch, news: BatchNews) -> None:
    """Store and charge answers.

    A call leaves its batch in the same commit, so reading results twice charges nothing twice.
    """
    given = {answer.run: answer for answer in news.answers}
    found = _rows(work, batches.calls_in(work.store, batch.seq, list(given)))
    if not found:
        return
    answers = [(call, row, given[call.run]) for call, row in found]
    _charge(work, batch, [(call, row, answer.usage) for call, row, answer in answers])
    saved = sum(answer.saved_usd for _, _, answer in answers)
    accounts.add_saved(work.store, batch.day, batch.agent, saved)
    work.events.saved.append((batch.agent, saved))
    settlement.permits(work).learn(
        [
            (replace(row, agent=call.agent), _read_request(call.permit_request), Called(call.run, answer.usage))
            for call, row, answer in answers
            if answer.usage
        ]
    )
    for call, _, answer in answers:
        answer.output_limit = _read_permit(call.permit or b"").output_limit
    work.writer.end_waits([row for call, row in found if _waits_for(call, row)])
    batches.answer(work.store, [(call.run, _pack(answer)) for call, _, answer in answers])
    batches.drop(work.store, [call.run for call, row in found if row.turn != call.turn or row.completed_at])


def _charge(work: UnitOfWork, batch: Batch, calls: list[tuple[Call, Row, Usage | None]]) -> None:
    """A call whose usage is not known costs what was set aside for it."""
    used = []
    for call, row, known in calls:
        usage = known or _read_permit(call.permit or b"").most or Usage(call.tokens)
        charge = Charge(usage.input_tokens, usage.output_tokens, usage.cost_usd)
        used.append((replace(row, agent=batch.agent), call.run, charge))
    settlement.charge(work, used, batch.day)


def _take_back(work: UnitOfWork, calls: Sequence[Call], state: Literal["gathered", "ordinary"]) -> None:
    """Move calls to this state.

    A call whose task was edited or no longer waits is dropped, and its turn calls again.
    """
    if not calls:
        return
    kept, forgotten = [], []
    for call, row in _rows(work, calls):
        if _waits_for(call, row) and row.revision == call.revision:
            kept.append((call.run, row))
            continue
        forgotten.append(call.run)
        if row.turn == call.turn:
            turn = None if runs.is_outdated(work.store, call.task, call.revision) else row.turn
            edited = replace(row, turn=turn)
            work.writer.save(transitions.wake(edited, work.now) if _waits_for(call, row) else edited)
    batches.drop(work.store, forgotten)
    batches.take_back(work.store, [run for run, _ in kept], state)
    if state == "ordinary":
        queue.put_first(work.store, [row.session for _, row in kept])
        work.writer.end_waits([row for _, row in kept])


def _report_if_late(work: UnitOfWork, call: Call, deadline: int, load: Load) -> None:
    if work.now + load.least_ms <= deadline:
        return
    row = tasks.get(work.store, call.task)
    if channel := batches.channel_of(work.store, row):
        cause = f"It is due by {format_local(deadline)}, and {load.calls:,} of its calls have no answer yet."
        notices.about_lateness(work.store, channel, row, f"late {row.group_id or row.id} {deadline}", cause, work.now)


def _without_secrets(agent: Agent) -> Agent:
    """The agent without its secrets: its address may have a password, and its headers a key."""
    return replace(agent, url=agent.url and shown_url(agent.url), headers={}, params={}, system_prompt=None)


def _as_sent(batch: Batch, present: Agent | None) -> Agent:
    """The agent as it was when the batch was sent, with its present keys if it still has that address."""
    sent = msgspec.json.decode(batch.agent_json, type=Agent)
    if present and (present.provider, _without_secrets(present).url) == (sent.provider, sent.url):
        return replace(
            sent, url=present.url, headers=present.headers, params=present.params, api_key_env=present.api_key_env
        )
    return sent
