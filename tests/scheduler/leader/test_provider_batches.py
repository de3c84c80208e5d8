"""`--by` on the real tick and store, with the worker's real errands against a provider that the test moves by hand."""

import json

import pytest

from support.simulated import DAY, HOUR, MINUTE, SECOND, START, UNREACHABLE, cron
from support.simulated_batches import AGENT, PRICE, Provider, defer
from tickwork.common.errors import Waiting
from tickwork.common.records import Step, Usage
from tickwork.scheduler.diagnostics import status
from tickwork.scheduler.leader import batches, term
from tickwork.scheduler.lifecycle import deadlines
from tickwork.workers.agents import batching
from tickwork.workers.agents.wires.batches import BatchError
from tickwork.workers.protocol import Failure

BAD_KEY = Failure("auth", "The key is not valid.", hold="refused")
BATCHED, ORDINARY = 0.000225, 0.00045
"""What the provider's usual call costs."""


class Desk:
    """The rig with a provider. A turn makes one call, named by its message."""

    def __init__(self, rig, provider):
        self.rig, self.provider, self.scheduler = rig, provider, rig.scheduler
        self.ordinary = []
        self.cancels_end = True

    def load(self, count, group="g", cap=None, **defaults):
        rows = [{"userMessage": f"{group}{number}"} for number in range(count)]
        defaults = {"agent": "default", "by": "6h"} | defaults
        self.scheduler.create_many(rows, group=group, defaults=defaults, max_total_usd=cap)
        return self.rig.store.column("SELECT id FROM tasks WHERE group_id = ? ORDER BY seq", [f"group:{group}"])

    def act(self, flight):
        go, name = flight.go, flight.turn.message
        if go.answer:
            flight.reply(f"batch: {go.answer.body.decode()}")
        elif go.defer:
            defer(flight, name, steps=() if go.steps else (Step("user", name),))
        elif flight.may_call(tokens=100, billing="priced", price=PRICE):
            self.ordinary.append(name)
            flight.reply(f"ordinary: {name}", usage=Usage(100, 10, ORDINARY))

    def play(self, ms, until=lambda: False):
        """The leader is woken only when it asks to be, or a worker has news."""
        rig, end = self.rig, self.rig.now + ms
        for _ in range(100_000):
            rig.tick()
            if until():
                return
            for flight in list(rig.pool.flights):
                self.act(flight)
            self.provider.serve(rig.pool)
            for batch in self.provider.running:
                batch.ended = batch.cancelled and self.cancels_end
            if not rig.pool.events:
                if rig.leader.wake_at > end:
                    rig.clock.now = end
                    return
                rig.clock.now = max(rig.now, rig.leader.wake_at)
        raise AssertionError("The leader never comes to rest.")

    def finish(self, rounds=1):
        for _ in range(rounds):
            self.provider.finish()
            self.play(2 * MINUTE)

    def results(self, tasks):
        return [self.rig.task(task).result for task in tasks]

    def assert_settled(self):
        """Nothing is left here or there, nothing was paid twice, and the books agree with the provider's."""
        paid = [name for name, _ in self.provider.ledger] + self.ordinary
        assert len(paid) == len(set(paid))
        assert all(batch.deleted for batch in self.provider.batches.values() if batch.label)
        for table in ("batches", "batch_calls", "batch_reservations", "reservations"):
            assert not self.rig.store.all(f"SELECT * FROM {table}")
        booked = self.rig.store.value("SELECT total(cost_usd) FROM spend WHERE task = 0")
        assert booked == pytest.approx(self.provider.usd + ORDINARY * len(self.ordinary))


@pytest.fixture
def desk(rig):
    rig.configure(agents={"default": AGENT})
    with Provider().installed() as provider:
        yield Desk(rig, provider)


def test_task_waits_on_no_worker_and_ends_as_one_run_at_half_price(desk, rig):
    tasks = desk.load(3, timeoutMs=MINUTE)
    desk.play(3 * HOUR)
    assert {(rig.task(each).status, rig.task(each).waiting_for) for each in tasks} == {("pending", "batch")}
    assert [batch.size for batch in desk.provider.running] == [3]
    assert not rig.leader.ticker.active

    desk.finish()

    assert desk.results(tasks) == ["batch: g0", "batch: g1", "batch: g2"]
    (run,) = rig.runs(tasks[0])
    assert (run.outcome, run.attempt, run.cost_usd, run.warnings) == ("completed", 1, BATCHED, [])
    desk.assert_settled()


def test_task_keeps_the_head_of_its_session_and_is_never_too_late(desk, rig):
    first = rig.create("first", cron("0 9 * * *"), session="s", by="6h", maxLateMs=MINUTE)
    desk.play(HOUR + MINUTE)
    second = rig.create("second", session="s")
    desk.play(4 * HOUR)
    assert not desk.ordinary

    desk.finish()

    assert desk.results([first, second]) == ["batch: first", "ordinary: second"]


def test_each_step_of_a_turn_goes_in_a_batch(desk, rig):
    def act(flight):
        steps = len(flight.go.steps)
        assert flight.go.defer
        assert (flight.go.answer and flight.go.answer.body.decode()) == (f"call {steps}" if steps else None)
        if steps < 3:
            defer(flight, f"call {steps + 1}", steps=(Step("tool" if steps else "user", "text"),))
        else:
            flight.reply()

    desk.act, task = act, rig.create(by="6h")
    desk.finish(rounds=4)

    (run,) = rig.runs(task)
    assert (run.outcome, run.cost_usd) == ("completed", pytest.approx(3 * BATCHED))
    assert rig.store.column("SELECT count(*) FROM steps GROUP BY run") == [3]
    desk.assert_settled()


def test_large_group_goes_in_batches_of_bounded_size(desk, monkeypatch):
    monkeypatch.setattr(batches, "MOST_CALLS", 20)
    monkeypatch.setattr(batching, "_PART_ANSWERS", 7)
    tasks = desk.load(50)
    desk.play(MINUTE)
    assert [batch.size for batch in desk.provider.running] == [20, 20, 10]
    desk.finish()
    assert all(desk.results(tasks))
    desk.assert_settled()


def test_calls_that_cannot_share_a_batch_go_in_another(desk, rig):
    tasks = [rig.create(name, by="6h") for name in ("a", "b#other", "c")]
    desk.play(MINUTE)
    assert sorted(batch.size for batch in desk.provider.running) == [1, 2]
    desk.finish()
    assert desk.results(tasks) == ["batch: a", "batch: b#other", "batch: c"]
    desk.assert_settled()


@pytest.mark.parametrize("fields", [{"by": "10m"}, {"by": "6h", "agent": "priced"}], ids=["no time", "no batch API"])
def test_ordinary_calls_are_made_at_once_where_no_batch_can_be(desk, rig, fields):
    with pytest.warns(UserWarning, match="makes ordinary calls"):
        task = rig.create(**fields)
    desk.play(0)
    assert desk.results([task]) == ["ordinary: work"]


# Deadlines


def test_lone_call_meets_its_deadline_when_the_cancel_takes_as_long_as_it_may(desk, rig):
    (task,), desk.cancels_end = desk.load(1, by="1h"), False
    desk.play(HOUR, until=lambda: any(batch.cancelled for batch in desk.provider.running))
    desk.play(deadlines.CANCEL_MS)
    desk.cancels_end = True
    desk.play(max(START + HOUR - MINUTE // 2 - rig.now, 0))
    assert desk.results([task]) == ["ordinary: g0"]
    assert not rig.runs(task)[0].warnings


@pytest.mark.parametrize("answered", [0, 70])
def test_deadline_is_met_at_the_providers_limit_when_a_batch_never_ends(desk, rig, answered):
    rig.configure(agents={"default": AGENT | {"requestsPerMinute": 2}})
    tasks, desk.cancels_end = desk.load(100), False
    desk.play(4 * HOUR)
    (batch,) = desk.provider.running
    desk.provider.answer(batch, answered)
    assert not batch.cancelled

    desk.play(HOUR, until=lambda: batch.cancelled)
    desk.play(deadlines.CANCEL_MS)
    assert not desk.ordinary
    desk.cancels_end = True
    desk.play(START + 6 * HOUR - rig.now)

    assert all(desk.results(tasks))
    assert len(desk.ordinary) == 100 - answered
    assert not any(run.warnings for task in tasks for run in rig.runs(task))
    desk.assert_settled()


def test_rest_of_a_batch_goes_ahead_of_other_backlog(desk, rig):
    rig.configure(agents={"default": AGENT | {"requestsPerMinute": 1}})
    (task,) = desk.load(1, by="1h")
    desk.load(90, group="other", by=None)
    desk.play(HOUR)
    assert desk.results([task]) == ["ordinary: g0"]


@pytest.mark.parametrize(
    ("calls", "a_minute", "at_once", "minutes"),
    [
        (500, None, 1000, 23),
        (20_000, None, 1000, 180),
        (20_000, 1000, 1000, 43),
        (20_000, 1000, 4, 180),
        (20_000, 100, 1000, 250),
    ],
)
def test_only_a_known_limit_takes_more_than_half_of_the_time_from_batches(calls, a_minute, at_once, minutes):
    load = deadlines.Load(calls, 0, a_minute and a_minute / MINUTE, at_once)
    assert deadlines.cut_off(6 * HOUR, load) == 6 * HOUR - deadlines.CANCEL_MS - minutes * MINUTE


def test_deadline_counts_from_each_slot_in_the_schedules_zone(desk, rig):
    rig.create("daily", cron("0 22 * * *") | {"tz": "Asia/Tokyo"}, by="06:00")
    for day in range(2):
        desk.play(START + day * DAY + 6 * HOUR - rig.now)
        assert status.look(desk.scheduler).batches[0].deadline == START + day * DAY + 13 * HOUR
        desk.finish()


def test_items_have_the_deadline_of_their_slot(desk, rig):
    parent = rig.create("list", cron("0 9 * * *"), agent="program")
    each = rig.create("do {{item}}", after=[parent], each=True, by="6h")
    rig.jump(HOUR)
    (listing,) = rig.tick()
    rig.jump(HOUR)
    listing.reply(json.dumps(["a", "b"]))
    desk.play(MINUTE)
    assert [(each.calls, each.deadline) for each in status.look(desk.scheduler).batches] == [(2, START + 7 * HOUR)]
    desk.finish()
    assert rig.outcomes(each) == ["completed"]
    assert rig.runs(each)[0].cost_usd == pytest.approx(2 * BATCHED)


def test_late_work_is_reported_once_and_still_done(desk, rig):
    tasks, desk.cancels_end = desk.load(3, by="1h", notify="telegram"), False
    desk.play(3 * HOUR)
    (report,) = rig.reports()
    assert "will be late" in report
    assert "2h late" in status.look(desk.scheduler).batches[0].sentence(rig.now)

    desk.cancels_end = True
    desk.play(2 * MINUTE)

    assert all(desk.results(tasks))
    assert "finished late" in rig.runs(tasks[0])[-1].warnings[0]


# What the provider may do


def test_rejected_batch_loses_no_row_and_leaves_a_warning(desk, rig):
    desk.provider.errors["create"] = BatchError(Failure("tool", "This model takes no batches."))
    tasks = desk.load(2)
    desk.play(MINUTE)
    assert desk.results(tasks) == ["ordinary: g0", "ordinary: g1"]
    (run,) = rig.runs(tasks[0])
    assert "This model takes no batches." in run.warnings[0]
    desk.assert_settled()


def test_busy_provider_is_sent_the_batch_later(desk):
    desk.provider.errors["create"] = BatchError(UNREACHABLE)
    tasks = desk.load(2)
    desk.play(deadlines.RETRY_MS)
    assert not desk.provider.batches
    assert status.look(desk.scheduler).batches[0].error == UNREACHABLE.message
    desk.finish(rounds=2)
    assert desk.results(tasks) == ["batch: g0", "batch: g1"]
    desk.assert_settled()


def test_fallback_takes_over_at_once_from_a_provider_that_cannot_be_sent_a_batch(desk, rig):
    def unreachable(flight):
        return flight.fail(UNREACHABLE) if flight.turn.agent == "default" and flight.go.steps else act(flight)

    desk.provider.errors["create"] = BatchError(UNREACHABLE)
    tasks, others = desk.load(2, fallback="priced"), desk.load(1, group="alone")
    act, desk.act = desk.act, unreachable
    desk.play(10 * SECOND)
    assert [rig.runs(task)[-1].agent for task in tasks if rig.task(task).result] == ["priced"] * 2

    desk.act = act
    desk.finish(rounds=2)
    assert desk.results(others) == ["batch: alone0"]


def test_bad_key_holds_the_agent_and_the_rest_go_in_a_batch_once_it_is_mended(desk, rig):
    def refuse(flight):
        return act(flight) if flight.go.defer else flight.fail(BAD_KEY)

    desk.provider.errors["create"] = BatchError(BAD_KEY)
    tasks, act, desk.act = desk.load(4, notify="telegram"), desk.act, refuse
    desk.play(HOUR)
    assert {rig.task(task).waiting_for for task in tasks} == {"agent"}
    assert BAD_KEY.message in rig.reports()[0]

    desk.act = act
    desk.play(10 * MINUTE)
    desk.finish()

    assert all(desk.results(tasks))
    assert len(desk.ordinary) == 1
    desk.assert_settled()


def test_key_that_is_good_only_for_ordinary_calls_makes_those(desk):
    async def refuse(*_):
        raise BatchError(BAD_KEY)

    desk.provider.create, tasks = refuse, desk.load(4)
    desk.play(MINUTE)
    assert all(desk.results(tasks))
    desk.assert_settled()


def test_batch_that_passes_the_limit_on_queued_tokens_is_sent_in_smaller_parts(desk):
    def limit(batch):
        if batch.size > 15:
            batch.ended, batch.rejection = True, Failure("transport", "Too many tokens are queued.", hold="busy")

    desk.provider.on_create, tasks = limit, desk.load(50)
    desk.finish(rounds=3)
    assert all(desk.results(tasks))
    assert not desk.ordinary


def test_calls_that_a_batch_left_out_go_in_another_and_refused_ones_are_ordinary(desk):
    tasks = desk.load(3)
    desk.play(MINUTE)
    (batch,) = desk.provider.running
    desk.provider.answer(batch, 1)
    desk.provider.answer(batch, 1, refused=True)
    batch.ended = True
    desk.finish(rounds=2)
    assert desk.results(tasks) == ["batch: g0", "ordinary: g1", "batch: g2"]
    desk.assert_settled()


def test_provider_that_ends_each_batch_with_no_answer_is_not_sent_more(desk):
    desk.provider.on_create = lambda batch: setattr(batch, "ended", True)
    tasks = desk.load(2)
    desk.play(MINUTE)
    assert all(desk.results(tasks))
    assert len(desk.provider.batches) == 1


def test_batch_that_the_provider_forgot_is_booked_at_its_most_once_its_calls_are_needed(desk, rig):
    async def gone(*_):
        raise BatchError(Failure("tool", "No such batch."), status=404)

    (task,) = desk.load(1)
    desk.play(MINUTE)
    desk.provider.poll = gone
    desk.play(5 * HOUR)
    assert status.look(desk.scheduler).batches[0].error == "No such batch."
    desk.play(HOUR)
    assert desk.results([task]) == ["ordinary: g0"]
    assert rig.runs(task)[0].cost_usd > 100 * ORDINARY


# Crashes


def _stop_at(desk, point):
    """Play until a worker is about to get to this point."""
    reached, reach = [], desk.provider._reach

    async def watched(name):
        if name == point and not reached:
            reached.append(desk.rig.pool.errands[0])
            reached[0].awaits_answer = True
        await reach(name)

    desk.provider._reach = watched
    desk.play(MINUTE, until=lambda: reached)
    if point.startswith("cancel"):
        desk.provider.answer(desk.provider.running[0], 2)
    elif not reached:
        desk.provider.finish()
    desk.play(6 * HOUR, until=lambda: reached)
    return reached[0]


@pytest.mark.parametrize("death", ["leader", "worker"])
@pytest.mark.parametrize("point", ["create", "created", "poll", "cancel", "cancelled", "results", "delete", "deleted"])
def test_no_crash_sends_a_call_twice_or_leaves_a_batch(desk, rig, point, death):
    tasks = desk.load(3)
    errand = _stop_at(desk, point)
    rig.restart() if death == "leader" else rig.pool.kill(errand.worker)
    desk.play(3 * MINUTE)
    desk.finish()
    assert all(desk.results(tasks))
    assert len(desk.provider.batches) == 1
    desk.assert_settled()


def test_batch_that_may_be_another_programs_is_waited_for_and_never_cancelled(desk, rig):
    tasks, theirs = desk.load(2), desk.provider.add(None, {1: None, 2: None})
    _stop_at(desk, "create")
    rig.restart()
    desk.play(7 * HOUR)
    assert not (theirs.cancelled or desk.ordinary or desk.provider.running)

    theirs.ended = True
    desk.play(2 * MINUTE)

    assert all(desk.results(tasks))
    desk.assert_settled()


def test_sender_of_a_dead_leader_is_dead_before_its_batch_is_looked_for(desk, rig):
    desk.load(1)
    sender = _stop_at(desk, "create")
    rig.restart()
    rig.pool.unreaped.add(sender.worker)
    desk.play(MINUTE)
    sender.awaits_answer = False
    desk.provider.serve(sender.pool)
    rig.pool.unreaped.clear()
    desk.finish(rounds=2)
    assert len(desk.provider.batches) == 1
    desk.assert_settled()


@pytest.mark.parametrize("death", ["leader", "worker"])
def test_answer_outlasts_a_crash_of_the_turn_that_has_it(desk, rig, death):
    (task,) = desk.load(1)
    desk.play(MINUTE)
    desk.provider.finish()
    desk.play(MINUTE, until=lambda: rig.pool.flights)
    rig.restart() if death == "leader" else rig.pool.kill(rig.pool.flights[0].worker)
    desk.play(2 * MINUTE)
    assert desk.results([task]) == ["batch: g0"]
    desk.assert_settled()


def test_batch_is_collected_at_the_price_that_it_was_sent_at_after_its_agent_has_changed(desk, rig):
    desk.load(1)
    desk.play(MINUTE)
    rig.configure(agents={"default": {"inputUsdPerMtok": 50}})
    desk.finish()
    desk.assert_settled()


# Money


def test_waves_keep_a_cap_and_each_paid_answer_completes_its_row(desk, rig):
    desk.provider._use = lambda name, limit: (400, min(limit or 8192, 8192))
    tasks = desk.load(30, cap=0.5)
    desk.finish(rounds=12)

    assert 0.5 <= desk.provider.usd <= 0.5 + desk.provider.ledger[-1][1].cost_usd
    assert len(desk.provider.batches) > 1
    assert sum(map(bool, desk.results(tasks))) == len(desk.provider.ledger)
    assert {rig.task(task).waiting_for for task in tasks} == {None, "budget"}

    desk.scheduler.edit_group("g", {"maxTotalUsd": 5})
    desk.finish(rounds=6)
    assert all(desk.results(tasks))
    assert not desk.ordinary
    desk.assert_settled()


def test_batch_is_charged_to_the_day_on_which_it_was_sent(desk, rig):
    rig.configure(budget={"dailyUsd": 0.1})
    tasks = desk.load(2, by="3d")
    desk.play(MINUTE)
    assert [batch.size for batch in desk.provider.running] == [1]
    rig.jump(DAY)
    desk.play(MINUTE)
    assert len(desk.provider.running) == 2
    desk.finish()
    assert all(desk.results(tasks))
    days = status.spending(desk.scheduler, 2).days
    assert [(day.cost_usd, day.saved_usd) for day in days] == [pytest.approx((BATCHED, BATCHED))] * 2


def test_rest_waits_for_the_next_days_budget_and_still_goes_at_half_price(desk, rig):
    rig.configure(budget={"dailyUsd": 0.1})
    desk.provider._use = lambda name, limit: (400, min(limit or 8192, 8192))
    tasks = desk.load(4, by="3d")
    desk.finish(rounds=4)
    assert [rig.task(task).waiting_for for task in tasks] == [None, None, "budget", "budget"]
    rig.jump(DAY)
    desk.finish(rounds=4)
    assert all(desk.results(tasks))
    assert not desk.ordinary


def test_turn_that_has_spent_its_own_limit_ends_with_the_cause(desk, rig):
    def act(flight):
        if flight.go.defer:
            defer(flight, f"call {len(flight.go.steps)}", steps=(Step("user", "text"),))
        else:
            flight.may_call(billing="priced", price=PRICE)

    desk.act, task = act, rig.create(by="6h", maxTokens=150)
    desk.finish(rounds=4)
    (run,) = rig.runs(task)
    assert (run.outcome, run.error) == ("blocked", "The run used 220 tokens with no reply; --max-tokens is 150.")
    desk.assert_settled()


def test_ordinary_calls_go_on_beside_a_wave_that_took_all_that_it_may(desk, rig):
    rig.configure(budget={"dailyUsd": 1})
    desk.load(50)
    desk.play(MINUTE)
    task = rig.create("beside")
    desk.play(SECOND)
    assert desk.results([task]) == ["ordinary: beside"]


@pytest.mark.parametrize("meanwhile", ["nothing", "pause", "crash"])
def test_answers_are_used_while_the_agent_is_held_and_no_fallback_takes_them(desk, rig, meanwhile):
    tasks = desk.load(2, fallback="priced")
    desk.play(MINUTE)
    rig.create("refused")
    rig.tick()[0].fail("transport", retry_after_ms=DAY)
    desk.provider.finish()
    if meanwhile == "pause":
        desk.scheduler.pause_group("g")
        desk.finish()
        desk.scheduler.resume_group("g")
    elif meanwhile == "crash":
        desk.play(MINUTE, until=lambda: any(flight.go.answer for flight in rig.pool.flights))
        rig.restart()
    desk.finish()
    assert desk.results(tasks) == ["batch: g0", "batch: g1"]
    assert rig.runs(tasks[0])[0].agent == "default"


def test_fallback_goes_on_with_the_answer_that_it_was_given(desk, rig):
    rig.create("refused", agent="priced")
    rig.tick()[0].fail("transport", retry_after_ms=DAY)
    with pytest.warns(UserWarning, match="no batch API"):
        task = rig.create(agent="priced", fallback="default", by="6h")
    desk.finish(rounds=2)
    (run,) = rig.runs(task)
    assert (run.reply, run.agent, len(run.warnings)) == ("batch: work", "default", 1)


# What the owner does meanwhile


def test_cancel_reaches_the_provider_at_once_and_what_was_billed_is_recorded(desk, rig):
    desk.load(3)
    kept, desk.cancels_end = desk.load(1, group="kept"), False
    desk.play(HOUR)
    ours, others = sorted(desk.provider.running, key=lambda batch: -batch.size)
    desk.provider.answer(ours, 2)

    desk.scheduler.cancel_group("g")
    desk.play(0)

    assert (ours.cancelled, others.cancelled) == (True, False)
    assert desk.scheduler.prune(0) == 0
    ours.ended = True
    desk.finish()
    assert all(desk.results(kept))
    assert desk.scheduler.prune(0) == 4
    desk.assert_settled()


def test_cancel_of_one_row_leaves_the_others_their_place(desk):
    first, *rest = desk.load(3)
    desk.play(MINUTE)
    desk.scheduler.cancel(first)
    desk.play(MINUTE)
    desk.finish()
    assert desk.results([first, *rest]) == [None, "batch: g1", "batch: g2"]
    assert len(desk.provider.batches) == 1
    desk.assert_settled()


@pytest.mark.parametrize("early", [False, True], ids=["resumed after the answer", "resumed before it"])
def test_pause_still_collects(desk, rig, early):
    (task,) = desk.load(1)
    desk.play(MINUTE)
    desk.scheduler.pause(task)
    desk.play(HOUR)
    if not early:
        desk.finish()
        assert (rig.task(task).status, rig.runs(task)[0].cost_usd) == ("paused", BATCHED)
    desk.scheduler.resume(task)
    desk.play(MINUTE)
    desk.finish()
    assert desk.results([task]) == ["batch: g0"]
    desk.assert_settled()


@pytest.mark.parametrize("stop", ["pause", "cancel"])
def test_call_is_not_sent_once_its_task_has_stopped(desk, stop):
    (task,) = desk.load(1)
    desk.play(0)
    getattr(desk.scheduler, stop)(task)
    desk.play(MINUTE)
    assert not desk.provider.batches
    desk.assert_settled()


@pytest.mark.parametrize("changes", [{"userMessage": "new"}, {"userMessage": "new", "agent": "priced"}])
def test_edit_reaches_only_calls_that_are_not_yet_sent(desk, rig, changes):
    sent = rig.create("sent", by="6h")
    desk.play(MINUTE)
    unsent = rig.create("unsent", by="6h")
    desk.play(0)
    for task in (sent, unsent):
        desk.scheduler.edit(task, changes)
    desk.finish(rounds=2)
    assert desk.results([sent, unsent]) == ["batch: sent", "ordinary: new" if "agent" in changes else "batch: new"]
    assert rig.runs(sent)[0].agent == "default"
    desk.assert_settled()


@pytest.mark.parametrize("paused", [False, True])
def test_edit_reaches_a_call_that_its_batch_did_not_answer(desk, rig, paused):
    task = rig.create("old", by="6h")
    desk.play(MINUTE)
    desk.scheduler.edit(task, {"userMessage": "new"})
    if paused:
        desk.scheduler.pause(task)
        desk.play(6 * HOUR)
        desk.scheduler.resume(task)
    desk.play(6 * HOUR, until=lambda: rig.pool.flights)
    assert [(flight.turn.message, flight.go.steps) for flight in rig.pool.flights] == [("new", ())]


def test_edited_deadline_counts_from_the_edit_and_reaches_a_batch_that_is_out(desk, rig):
    tasks = desk.load(2)
    desk.play(5 * HOUR)
    desk.scheduler.edit_group("g", {"by": "4h"})
    desk.play(3 * HOUR)
    assert not desk.ordinary

    desk.scheduler.edit_group("g", {"by": "5m"})
    desk.play(5 * SECOND)

    assert all(desk.results(tasks))
    assert not rig.runs(tasks[0])[-1].warnings
    desk.assert_settled()


def test_command_waits_for_a_batch_and_gives_up_only_at_a_spent_cap(desk, rig):
    desk.provider._use = lambda name, limit: (400, min(limit or 8192, 8192))
    desk.load(3, cap=0.05)
    with desk.scheduler.ask_to_drain(group="g") as request:
        rig.leaders.clear()
        rig.lead_request(request)
        desk.play(HOUR)
        assert not request.poll()
        desk.finish()
        request._looked_at = 0
        with pytest.raises(Waiting, match="max-total-usd"):
            request.poll()


def test_command_sends_no_call_that_it_did_not_ask_for(desk, rig):
    desk.load(1)
    desk.play(0)
    with rig.ask_to_run(rig.create("own")) as request:
        rig.leaders.clear()
        rig.lead_request(request)
        desk.play(MINUTE)
    assert (desk.ordinary, desk.provider.batches) == (["own"], {})


def test_status_usage_and_metrics_show_what_waits_the_time_left_and_the_money_saved(desk, rig):
    desk.load(2)
    desk.play(HOUR)
    seen, scraped = status.look(desk.scheduler), term.new_metrics(rig.state).render().decode()
    assert [each.sentence(rig.now) for each in seen.batches] == [
        "2 calls of default, due by Mon 2027-01-04 14:00 UTC: 5h left"
    ]
    assert (seen.backlog, status.spending(desk.scheduler, 1).batches) == (0, seen.batches)
    assert "tickwork_batch_calls 2.0" in scraped
    assert "tickwork_batch_time_left_seconds 18000.0" in scraped

    desk.provider.finish()
    desk.play(MINUTE, until=lambda: rig.work.events.saved)
    term.count(metrics := term.new_metrics(rig.state), rig.work, 0)

    assert 'tickwork_batch_saved_usd_total{agent="default"} 0.00045' in metrics.render().decode()
    seen = status.look(desk.scheduler)
    assert (seen.batches, seen.today.saved_usd) == ([], pytest.approx(2 * BATCHED))


@pytest.mark.parametrize(
    ("settings", "given", "said"),
    [
        ({}, {}, None),
        ({}, {"cap": 0.1}, "will not fit in the $0.10 that the group's --max-total-usd leaves before"),
        ({}, {"cap": 0.5}, "at full price, and will not fit in the $0.50 that the group's"),
        ({"budget": {"dailyUsd": 0.25}}, {}, "will not fit in the $0.20 that budget.dailyUsd leaves before"),
        ({"budget": {"dailyUsd": 0.25}}, {"by": "3d"}, "at full price, and will not fit in the $0.20 that budget"),
        ({"agents": {"default": AGENT | {"requestsPerMinute": 1}}}, {"by": "2h"}, "too little time for a batch"),
        ({"agents": {"default": AGENT | {"requestsPerMinute": 1}}}, {"by": "1h"}, "will be late"),
    ],
)
def test_creation_says_if_the_work_will_not_fit(desk, rig, settings, given, said):
    rig.configure(**settings)
    desk.scheduler.note = (notes := []).append
    desk.load(100, **given)
    assert said in notes[-1] if said else not notes
