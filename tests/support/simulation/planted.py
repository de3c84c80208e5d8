"""Faults to plant in the product. The simulation must catch each, which shows that its checks can fail."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from support.simulation.model import DAY
from tickwork.common.records import DEFAULT_GRANTS
from tickwork.scheduler.accounts import ledger, permits
from tickwork.scheduler.chains import parents
from tickwork.scheduler.groups import items, trials
from tickwork.scheduler.leader import landings, settlement, tick
from tickwork.scheduler.leader.batches import Batcher
from tickwork.scheduler.leader.takeover import Takeovers
from tickwork.scheduler.leader.tick import Ticker
from tickwork.scheduler.lifecycle import approvals, derivation, notices, policies, transitions, waits
from tickwork.scheduler.requests import abilities
from tickwork.scheduler.writer import Writer
from tickwork.store import accounts, batches, groups, item_keys, queue, runs, sessions, tasks, threads
from tickwork.store import approvals as stored_approvals
from tickwork.store import trials as stored_trials
from tickwork.store.accounts import Charge
from tickwork.store.queue import Reach
from tickwork.store.rows import CASE
from tickwork.workers.agents import batching, listing


class Fault(NamedTuple):
    """`spoil` takes `owner.name` and gives a faulty one. It breaks one of `promises`, soonest through these `moves`."""

    owner: object
    name: str
    spoil: Callable
    promises: str
    moves: tuple[str, ...]


FAULTS = {}


def fault(owner, name, promises, *moves):
    def register(spoil):
        FAULTS[spoil.__name__] = Fault(owner, name, spoil, promises, moves)

    return register


# Slots, sessions and crashes


@fault(Ticker, "_decide", "commit")
def sends_before_the_commit(decide):
    def faulty(ticker, *arguments):
        work = decide(ticker, *arguments)
        ticker._pool.send(work.messages)
        work.messages.clear()
        return work

    return faulty


@fault(transitions, "retry", "heads|order|slots", "create")
def loses_its_place(retry):
    return lambda row, at: replace(retry(row, at), phase="scheduled", position=at)


@fault(runs, "record", "slots")
def counts_one_too_few(record):
    return lambda store, seq, row, passed, now: record(
        store, seq, row, replace(passed, count=max(passed.count - 1, 1)), now
    )


@fault(tick, "_rescue", "overlap|outcome")
def does_not_wait_for_the_dead(rescue):
    return lambda *arguments: rescue(*arguments[:-1], lambda _: True)


@fault(sessions, "steps_of_turn", "steps")
def forgets_the_last_step(read):
    return lambda *arguments: read(*arguments)[:-1]


@fault(sessions, "steps_of_turn", "rounds")
def forgets_the_trees_of_finished_rounds(read):
    return lambda *arguments: tuple(replace(step, extra=None) if step.objection else step for step in read(*arguments))


@fault(policies, "backoff", "early")
def waits_half_as_long(backoff):
    return lambda *arguments: backoff(*arguments) // 2


@fault(queue, "refresh", "heads")
def forgets_a_head(refresh):
    return lambda store, sessions, now, by: refresh(store, sorted(sessions)[1:], now, by=by)


@fault(Reach, "covers", "commands", "command", "serve_ends")
def runs_any_request(covers):
    return lambda reach, ready: bool(ready.requester) or covers(reach, ready)


@fault(notices, "after_run", "reports")
def reports_only_success(report):
    return lambda store, verdict, *rest: verdict.failure or report(store, verdict, *rest)


# Chains and items


@fault(items, "drafts", "lost")
def loses_an_item(drafts):
    return lambda *arguments: (made := drafts(*arguments))[:-1] or made


@fault(groups, "unfinished", "status|doubled", "drain", "resume")
def repeats_items_that_completed(_unfinished):
    query = "SELECT seq, key FROM tasks WHERE item_of = ? AND key NOT NULL"
    return lambda store, task: dict(store.all(query, [task]))


@fault(parents, "_decide", "early|status", "create_chain")
def joins_after_one_parent(decide):
    return lambda standings, on: decide([each for each in standings if each.state != "live"] or standings, on)


# Approvals


@fault(tasks, "waiting_on", "heads")
def sleeps_through_a_decision(_find):
    return lambda *_: []


@fault(stored_approvals, "use", "approval", "drain", "decide")
def never_uses_up_an_approval(_use):
    return lambda *_: None


@fault(approvals, "may_start", "approval")
def takes_silence_for_approval(_may_start):
    return lambda *_: True


@fault(stored_approvals, "void", "approval", "review")
def keeps_an_approval_through_an_edit(_void):
    return lambda *_: None


@fault(threads, "revised", "approval|inputs", "review")
def hands_on_the_draft_that_a_reply_revised(revised):
    return lambda *arguments: revised(*arguments)._replace(text=None)


@fault(approvals, "_tip", "approval", "review")
def runs_on_a_commit_that_was_not_shown(tip):
    first = {}
    return lambda store, branch: first.setdefault((store, branch.name), tip(store, branch))


@fault(threads, "revised", "approval", "review")
def does_not_wait_for_a_reply(revised):
    return lambda *arguments: revised(*arguments)._replace(live_reply=None)


# Money


@fault(settlement, "write_off", "bounds")
def forgets_lost_calls(_write_off):
    return lambda work, active: accounts.unreserve(work.store, active.run.seq)


@fault(accounts, "reserved", "limit", "rush")
def overlooks_what_is_set_aside(_reserved):
    return lambda _: []


@fault(ledger.Ledger, "reserve", "limit", "rush")
def sets_aside_the_cost_of_a_usual_call(reserve):
    return lambda self, run, charged, most: reserve(self, run, charged, Charge(200, 200, most.cost_usd and 0.0036))


@fault(permits, "BYTES_PER_TOKEN", "limit", "rush")
def trusts_the_estimate_of_the_input(_bytes_per_token):
    return 1


@fault(accounts, "shared", "limit", "drain")
def lets_items_pass_the_cap_of_their_group(shared):
    return lambda store, row: [each for each in shared(store, row) if not (row.item_of and each.kind == "group")]


@fault(accounts, "shared", "limit", "drain")
def lets_follow_ups_pass_the_limits_of_their_cause(shared):
    return lambda store, row: [] if row.trigger == "agent" else shared(store, row)


@fault(accounts, "caused_by_group", "status", "drain", "cancel_group")
def cancels_a_group_without_its_follow_ups(_caused):
    return lambda *_: []


# Fallbacks


@fault(waits, "TAKEOVER_MS", "fallback", "outage_with_work")
def takes_over_too_soon(_takeover_ms):
    return 0


@fault(abilities, "_may_take_over", "fallback", "outage_with_work", "drain")
def hands_a_task_to_an_agent_that_cannot_keep_it(_may_take_over):
    return lambda *_: True


@fault(Takeovers, "offers", "idle", "outage_with_work")
def never_takes_over(_offers):
    return lambda *_: []


# Providers' batches


@fault(batching._Errand, "_find", "twice|left", "load", "provider_fails")
def sends_again_without_looking(_find):
    return lambda errand: errand._end("unsent")


@fault(batching._Errand, "_find", "foreign|left", "load", "provider_fails", "other_program")
def takes_any_batch_for_its_own(find):
    async def faulty(errand):
        others = [each for each in errand._wire.batches.values() if not (each.label or each.ended)]
        return await (errand._wire.poll(None, others[0].id) if others else find(errand))

    return faulty


@fault(Batcher, "_end_errand", "left", "load", "cancel_group")
def forgets_a_batch_that_was_cancelled(end_errand):
    def faulty(batcher, work, batch, *arguments, **more):
        end_errand(batcher, work, batch, *arguments, **more)
        if batch.cancelled_at:
            batches.remove(work.store, batch.seq)

    return faulty


@fault(accounts, "in_batches", "limit", "load", "provider_works")
def overlooks_what_batches_have_set_aside(_in_batches):
    return lambda *_: 0


@fault(settlement, "_keeps_its_call", "twice", "load", "worker_death")
def loses_an_answer_with_its_worker(_keeps):
    return lambda *_: False


# Only what is new


@fault(item_keys, "forget_unlisted", "doubled", "watch_spell")
def forgets_a_key_as_soon_as_it_is_not_listed(forget):
    return lambda store, each, now: forget(store, each, now + 90 * DAY)


@fault(item_keys, "undone", "lost", "watch_spell")
def takes_a_failed_item_for_done(_undone):
    return lambda *_: []


@fault(item_keys, "undone", "bounds", "watch_spell")
def never_gives_an_item_up(undone):
    return lambda store, each, _most: undone(store, each, 1000)


@fault(item_keys, "gather", "inputs", "watch_spell")
def hands_old_replies_on_again(gather):
    def faulty(store, task, run):
        store.all("UPDATE tasks SET gathered = NULL WHERE item_of = ?", [task])
        gather(store, task, run)

    return faulty


@fault(listing, "changes", "lost", "watch_spell")
def trusts_that_the_last_listing_was_committed(changes):
    sent = {}

    def faulty(request):
        sent[request.cache] = (found := changes(replace(request, since=sent.get(request.cache)))).digest
        return found

    return faulty


# What is passed on, and what an edit keeps


@fault(derivation, "options_for", "derived", "review", "reply")
def drops_the_check_from_a_reply(options_for):
    return lambda kind, source: options_for(kind, replace(source, check=None) if kind == "reply" else source)


@fault(tasks, "defaulted", "edit", "edit")
def takes_the_usual_grants_for_a_default(defaulted):
    return lambda store, seq: (
        defaulted(store, seq) + ["allow"] * (tasks.get(store, seq).options.allow == DEFAULT_GRANTS)
    )


@fault(tasks, "defaulted", "edit", "edit", "create")
def takes_the_usual_step_limit_for_a_default(defaulted):
    return lambda store, seq: defaulted(store, seq) + ["maxSteps"] * (tasks.get(store, seq).options.max_steps == 25)


# Trials


@fault(derivation, "options_for", "reports", "trial")
def reports_on_a_case(derive):
    return lambda kind, source: replace(derive(kind, source), notify=source.notify)


@fault(stored_trials, "add", "limit|bounds", "trial", "drain")
def tries_beyond_the_cap(add):
    return lambda store, cases: add(store, [(seq, payer, [], replay) for seq, payer, _, replay in cases])


@fault(trials, "wind_up_abandoned", "trial", "trial", "trial_ends")
def goes_on_for_a_dead_caller(_):
    return lambda *_: False


@fault(tasks, "insert", "trial", "trial")
def lists_a_case(insert):
    def faulty(store, source, drafts, **how):
        return insert(store, replace(source, item_of=None) if source.item_of == CASE else source, drafts, **how)

    return faulty


@fault(Writer, "remember", "result", "trial")
def keeps_a_cases_reply(remember):
    def faulty(writer, row, reply):
        remember(writer, row, reply)
        if row.is_case:
            writer.store.all("UPDATE tasks SET result = ? WHERE seq = ?", [reply, row.payer])

    return faulty


# Landings


@fault(landings, "_start_repair", "landing", "land")
def repairs_nothing(_start_repair):
    return lambda *_: None
