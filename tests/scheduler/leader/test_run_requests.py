"""A leader that runs only what it was asked to, and what its caller is told."""

import pytest

from support.simulated import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    START,
    UNREACHABLE,
    at,
    every,
    failing,
    messages,
    settings,
)
from tickwork.common.errors import Waiting
from tickwork.common.locks import SERVE, Lock
from tickwork.common.records import Drain, Usage
from tickwork.scheduler.requests import run_request
from tickwork.scheduler.writer import writing
from tickwork.store import queue, run_requests
from tickwork.store.queue import REQUESTED


@pytest.fixture(autouse=True)
def _asked_only(rig, monkeypatch):
    monkeypatch.setattr(run_request, "LOOK_S", 0)
    rig.restart(REQUESTED)


def by_message(flight):
    flight.reply() if flight.turn.message == "work" else flight.fail(flight.turn.message)


def test_run_starts_the_task_and_those_ahead_of_it_and_no_other(rig):
    rig.create("elsewhere")
    rig.create("ahead", session="s")
    task = rig.create("wanted", session="s")
    rig.create("behind", session="s")
    assert rig.settle() == []
    with rig.ask_to_run(task) as wait:
        assert messages(rig.live(HOUR)) == ["ahead", "wanted"]
        assert wait.poll()


def test_run_waits_through_retries(rig):
    with rig.ask_to_run(rig.create()) as wait:
        rig.settle(failing("model"))
        assert not wait.poll()
        rig.live(MINUTE)
        assert wait.poll()
        assert wait.counts() == Drain(drained=1, completed=1, retried=1)


def test_drain_counts_each_task_once_by_its_outcome(rig):
    for message in ("work", "work", "model", "tool"):
        rig.create(message)
    rig.create(schedule=at(START), maxLateMs=1)
    rig.create(schedule=every(MINUTE))
    rig.jump(5 * MINUTE)
    cancelled = rig.create("crash")
    with rig.scheduler.ask_to_drain() as wait:
        rig.tick()
        rig.scheduler.cancel(cancelled)
        rig.live(HOUR, by_message)
        assert wait.poll()
        assert wait.counts() == Drain(drained=7, completed=3, failed=2, blocked=1, cancelled=1, retried=2)


@pytest.mark.parametrize("include_future", [False, True])
def test_drain_runs_tasks_for_later_only_if_told_to_and_then_once(rig, include_future):
    rig.create(schedule=at(START + HOUR))
    recurring = rig.create(schedule=every(HOUR))
    with rig.scheduler.ask_to_drain(include_future=include_future) as wait:
        assert len(rig.live(DAY)) == wait.counts().completed == 2 * include_future
        assert wait.poll()
    assert rig.task(recurring).scheduled_for == START + HOUR


def test_drain_that_begins_during_an_outage_counts_every_task(rig):
    rig.lead()
    for _ in range(3):
        rig.create()
    *refused, _ = rig.tick()
    for flight in refused:
        flight.fail(UNREACHABLE)
    rig.tick()
    with rig.scheduler.ask_to_drain() as wait:
        rig.live(MINUTE, failing(UNREACHABLE))
        rig.live(HOUR)
        assert wait.counts().completed == 3


def test_drain_of_a_session_or_group_leaves_the_rest(rig):
    rig.create("in the session", session="s")
    rig.scheduler.create_many([{"userMessage": "in the group"}], group="g")
    rig.create("neither")
    with rig.scheduler.ask_to_drain(session="s"):
        assert messages(rig.settle()) == ["in the session"]
    with rig.scheduler.ask_to_drain(group="g"):
        assert messages(rig.settle()) == ["in the group"]


def test_drain_leaves_tasks_that_are_created_after_it_began(rig):
    rig.create("before", session="s")
    with rig.scheduler.ask_to_drain():
        rig.create("after", session="s")
        assert messages(rig.settle()) == ["before"]


def test_withdrawn_request_starts_nothing_more_and_cancels_nothing(rig):
    _, second = rig.create(session="s"), rig.create(session="s")
    with rig.scheduler.ask_to_drain():
        (flight,) = rig.tick()
    assert rig.settle() == []
    assert (flight.stopped, rig.task(second).status) == (False, "pending")


@pytest.mark.parametrize("first_tick_fails", [False, True])
def test_request_of_a_dead_caller_is_not_run(rig, first_tick_fails):
    rig.tick()
    rig.create()
    rig.jump(MINUTE)
    with writing(rig.store, rig.clock) as writer:
        writer.request("dead", run_requests.due(rig.store, run_requests.Scope(), rig.now))
    if first_tick_fails:
        with rig.failing_commits(), pytest.raises(Exception, match="disk I/O"):
            rig.tick()
    assert rig.settle() == []


def test_run_on_create_starts_a_due_task_with_the_background_tick_off(rig):
    rig.configure(tasks={"schedulerEnabled": False})
    with Lock.take(rig.state.directory, SERVE):
        rig.create("due")
        rig.create("later", at(START + MINUTE))
        assert messages(rig.live(HOUR)) == ["due"]
        rig.tick()
        assert run_requests.requests(rig.store) == []


def test_wait_gives_up_with_the_cause_after_five_seconds_of_a_hold(rig):
    rig.configure(tasks={"backoffJitter": 0})
    task = rig.create()
    with rig.ask_to_run(task) as wait:
        rig.live(5 * SECOND - 1, failing(UNREACHABLE))
        assert not wait.poll()
        rig.jump(1)
        with pytest.raises(Waiting, match=r"cannot be reached.\n1 task is still queued"):
            wait.poll()
    assert rig.task(task).status == "pending"


def test_wait_outlasts_a_hold_with_an_announced_end(rig):
    with rig.ask_to_run(rig.create()) as wait:
        rig.live(MINUTE, failing("transport", retry_after_ms=2 * MINUTE))
        assert not wait.poll()
        rig.live(MINUTE)
        assert wait.poll()


def test_drain_runs_a_sessions_tasks_for_later_in_the_order_of_their_slots(rig):
    for hours in (3, 1, 2):
        rig.create(f"in {hours}", at(START + hours * HOUR), session="s")
    rig.create("due", session="s")
    with rig.scheduler.ask_to_drain(include_future=True) as request:
        assert messages(rig.settle()) == ["due", "in 1", "in 2", "in 3"]
        assert request.poll()


def test_starting_one_task_does_not_withdraw_those_behind_it(rig):
    rig.configure(tasks={"schedulerEnabled": False})
    with Lock.take(rig.state.directory, SERVE):
        _, second, _ = (rig.create(name, session="s") for name in "ABC")
        rig.scheduler.start(second)
        assert messages(rig.settle()) == ["A", "B", "C"]


def test_command_leaves_room_for_another_that_waits_for_one_task(rig):
    rig.configure(workers={"concurrency": 1})
    rig.leaders.clear()
    rig.scheduler.create_many({"userMessage": "backlog"} for _ in range(50))
    with rig.scheduler.ask_to_drain() as drain:
        draining = rig.lead_request(drain)
        (flight,) = rig.tick(draining)
        with rig.ask_to_run(rig.create("mine")) as mine:
            waiting = rig.lead_request(mine)
            assert rig.tick(waiting) == []
            flight.reply()
            assert (rig.tick(draining), messages(rig.tick(waiting))) == ([], ["mine"])


def test_commands_share_what_is_spent_and_each_keeps_its_own_limit(rig):
    rig.configure(budget={"dailyUsd": 1})
    rig.run_now(rig.create(agent="other"))
    rig.restart()
    rig.settle(lambda flight: flight.reply(usage=Usage(1, 1, 2)))
    with rig.ask_to_run(rig.create("rich", agent="other")) as rich, rig.ask_to_run(rig.create(agent="other")) as poor:
        rig.leaders.clear()
        poorer = rig.lead_request(poor)
        rig.state.settings = settings(budget={"dailyUsd": 25})
        richer = rig.lead_request(rich)
        richer.ticker._reconsider = False
        (flight,) = rig.tick(poorer)
        for _ in range(2):
            assert not flight.may_call(1)
            assert rig.tick(poorer) == []
        assert [hold.reason for hold in queue.holds(rig.store)] == ["budget"]
        assert not rich.poll()
        (flight,) = rig.tick(richer)
        flight.may_call(1)
        rig.tick(richer)
        assert flight.may_call(1)
