"""Holds: outages, rate limits, the daily budget and the cap on caused turns."""

import pytest

from support.simulated import (
    DAY,
    HOUR,
    MIDNIGHT,
    MINUTE,
    SECOND,
    START,
    UNREACHABLE,
    at,
    cron,
    every,
    failing,
    messages,
    spending,
)
from tickwork.store import queue

DOWN = failing(UNREACHABLE)


def test_overdue_task_outwaits_a_network_that_is_slow_to_wake(rig):
    task = rig.create(schedule=cron("0 9 * * *"), notify="telegram", maxAttempts=1)
    rig.jump(3 * HOUR + 30 * MINUTE)
    rig.live(5 * MINUTE, DOWN)
    rig.live(MINUTE)
    assert rig.outcomes(task) == ["completed"]
    assert [report[0] for report in rig.reports()] == ["✅"]


def test_recurring_task_runs_again_by_itself_after_an_outage(rig):
    task = rig.create(schedule=every(MINUTE))
    rig.live(HOUR, DOWN)
    assert rig.live(2 * MINUTE)
    assert set(rig.outcomes(task)) == {"missed", "completed"}
    assert sum(run.count for run in rig.runs(task)) == 62


def test_retry_after_stops_every_call_and_the_waiting_tasks_spend_no_attempts(rig):
    rig.create()
    rig.settle(failing("transport", retry_after_ms=2 * MINUTE))
    rig.scheduler.create_many([{"userMessage": "waits"}] * 200)
    rig.restart()
    with rig.scheduler.ask_to_drain():
        assert rig.live(2 * MINUTE - 1) == []
    assert [turn.go.attempt for turn in rig.live(1) if turn.turn.message == "waits"] == [1] * 200


def test_held_agent_is_probed_by_one_turn_at_a_time_with_backoff(rig):
    rig.configure(tasks={"backoffJitter": 0})
    tasks = [rig.create() for _ in range(5)]
    assert len(rig.settle(DOWN)) == 5
    assert [turn.started_at - START for turn in rig.live(15 * SECOND, DOWN)] == [n * SECOND for n in (1, 3, 7, 15)]
    assert {rig.task(task).attempts for task in tasks} == {0}
    assert "cannot be reached" in rig.task(tasks[-1]).waiting
    rig.jump(MINUTE)
    (probe,) = rig.tick()
    rig.jump(9 * MINUTE)
    assert rig.tick() == []
    probe.step("the model answers")
    assert len(rig.tick()) == 4


def test_hold_stops_only_its_own_agent(rig):
    rig.create()
    rig.settle(DOWN)
    rig.create("held")
    rig.create("free", agent="other")
    assert messages(rig.tick()) == ["free"]


@pytest.mark.parametrize(("category", "held"), [("transport", True), ("auth", True), ("model", False), ("tool", False)])
def test_five_transport_or_auth_failures_in_a_row_hold_an_agent(rig, category, held):
    for _ in range(5):
        rig.create(maxAttempts=1)
        assert len(rig.settle(failing(category))) == 1
    rig.create()
    assert len(rig.tick()) == (not held)


def test_success_between_failures_keeps_an_agent_free(rig):
    for number in range(10):
        rig.create()
        assert len(rig.settle(failing("auth") if number % 5 else lambda flight: flight.reply())) == 1


def test_turn_that_began_before_a_hold_does_not_lift_it(rig):
    rig.create()
    rig.create()
    first, second = rig.tick()
    first.fail("transport", retry_after_ms=MINUTE)
    second.reply()
    rig.create()
    assert rig.live(MINUTE - 1) == []


def test_hold_sends_one_report_after_fifteen_minutes(rig):
    for _ in range(3):
        rig.create(notify="telegram")
    rig.live(15 * MINUTE - 1, DOWN)
    assert rig.reports() == []
    rig.live(MINUTE, DOWN)
    assert len(rig.reports()) == 1
    rig.restart()
    rig.live(20 * MINUTE, DOWN)
    (report,) = rig.reports()
    assert "cannot be reached" in report


def test_slot_fails_once_it_has_waited_hold_ms(rig):
    rig.configure(tasks={"holdMs": 10 * MINUTE})
    probe, waiter = rig.create(), rig.create()
    daily = rig.create(schedule=cron("0 8,9 * * *"))
    rig.live(10 * MINUTE - 1, DOWN)
    late = rig.create()
    assert rig.task(probe).status == "pending"
    rig.live(SECOND, DOWN)
    assert [rig.task(task).status for task in (probe, waiter, late)] == ["failed", "failed", "pending"]
    assert "cannot be reached" in rig.task(waiter).last_error
    rig.live(HOUR + MINUTE, DOWN)
    assert (rig.task(daily).status, rig.outcomes(daily)) == ("pending", ["failed"])


def test_task_starts_as_soon_as_the_one_ahead_of_it_has_outwaited_a_hold(rig):
    rig.configure(tasks={"holdMs": MINUTE})
    ahead = rig.create(session="s")
    rig.create(session="s", agent="other")
    turns = rig.live(HOUR, lambda flight: DOWN(flight) if flight.turn.agent == "default" else flight.reply())
    (failed_at,) = [run.finished_at for run in rig.runs(ahead)]
    assert [turn.started_at for turn in turns if turn.turn.agent == "other"] == [failed_at]


@pytest.mark.parametrize("how", ["resumed", "created overdue"])
def test_task_that_joins_a_long_hold_gets_its_own_wait(rig, how):
    rig.configure(tasks={"holdMs": 10 * MINUTE})
    task = rig.create()
    rig.live(10 * MINUTE + SECOND, DOWN)
    task = rig.scheduler.resume(task).id if how == "resumed" else rig.create(schedule=at(START))
    rig.jump(SECOND)
    rig.live(2 * MINUTE)
    assert rig.task(task).status == "completed"


@pytest.mark.parametrize("during_a_probe", [False, True])
def test_night_of_sleep_does_not_count_as_a_hold(rig, during_a_probe):
    rig.configure(tasks={"schedulerTickMs": 5 * SECOND})
    task = rig.create(notify="telegram")
    rig.settle(DOWN)
    if during_a_probe:
        rig.jump(SECOND)
        assert rig.tick()
    rig.jump(10 * HOUR)
    rig.live(MINUTE, DOWN)
    assert (rig.task(task).status, rig.reports()) == ("pending", [])


def test_run_by_hand_probes_at_once(rig):
    task = rig.create()
    rig.live(5 * MINUTE, DOWN)
    rig.run_now(task)
    assert len(rig.tick()) == 1


def test_tasks_wait_uncharged_while_no_worker_can_start(rig):
    rig.create()
    rig.pool.problem = "No worker can be started."
    assert rig.live(DAY) == []
    assert [hold.message for hold in queue.holds(rig.store)] == ["No worker can be started."]
    rig.pool.problem = None
    assert [turn.go.attempt for turn in rig.settle()] == [1]


def test_backlog_stops_at_four_fifths_of_the_budget_and_leaves_room_for_a_schedule(rig):
    rig.configure(budget={"dailyUsd": 10})
    backlog = [rig.create(session="s") for _ in range(12)]
    morning = rig.create(schedule=cron("0 9 * * *"))
    rig.live(2 * HOUR, spending(1))
    assert [rig.task(task).status for task in backlog] == ["completed"] * 8 + ["pending"] * 4
    assert rig.outcomes(morning) == ["completed"]


def test_spent_budget_holds_turns_until_midnight_with_one_report(rig):
    rig.configure(budget={"dailyUsd": 2})
    tasks = [rig.create(schedule=at(START), session="s", notify="telegram", maxAttempts=1) for _ in range(3)]
    rig.live(HOUR, spending(1))
    rig.restart()
    rig.live(15 * HOUR - 1, spending(1))
    assert [report[0] for report in rig.reports()] == ["✅", "✅", "⏸"]
    rig.live(1, spending(1))
    assert [(run.outcome, run.started_at) for run in rig.runs(tasks[2])] == [("completed", MIDNIGHT + DAY)]


def test_turns_in_flight_stop_at_the_budget_and_go_on_from_their_steps(rig):
    rig.configure(budget={"dailyUsd": 10})
    for _ in range(4):
        rig.create(schedule=at(START))
    rig.settle(lambda flight: flight.may_call(1) and flight.step("more", cost=1))
    assert sum(run.cost_usd for run in rig.scheduler.runs().items) == 10
    assert sum(len(turn.go.steps) for turn in rig.live(16 * HOUR)) == 10


def test_raised_budget_frees_held_turns_at_once(rig):
    rig.configure(budget={"dailyUsd": 0})
    task = rig.create()
    rig.settle(spending(1))
    rig.configure(budget={"dailyUsd": 5})
    rig.settle(spending(1))
    assert rig.outcomes(task) == ["completed"]


def test_caused_turns_stop_at_their_daily_cap_and_the_owners_go_on(rig):
    rig.configure(budget={"dailyCausedTurns": 3})
    for _ in range(5):
        rig.create("caused", caller=rig.webhook, notify="telegram")
    assert len(rig.live(HOUR)) == 3
    rig.create("the owner's")
    assert messages(rig.live(15 * HOUR - 1)) == ["the owner's"]
    assert sum("dailyCausedTurns" in report for report in rig.reports()) == 1
    assert messages(rig.live(1)) == ["caused"] * 2


@pytest.mark.parametrize("cut", ["worker", "leader"])
def test_caused_turn_that_is_cut_off_counts_against_the_cap(rig, cut):
    rig.configure(budget={"dailyCausedTurns": 1})
    rig.create(caller=rig.webhook)
    (flight,) = rig.tick()
    rig.pool.kill(flight.worker) if cut == "worker" else rig.restart()
    assert rig.live(HOUR) == []


def test_cap_counts_the_caused_turns_that_an_earlier_leader_still_runs(rig):
    rig.configure(budget={"dailyCausedTurns": 1})
    rig.create(caller=rig.webhook)
    rig.create(caller=rig.webhook)
    rig.tick()
    rig.lead()
    assert rig.tick() == []
