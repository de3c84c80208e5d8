"""The tick as one transaction: commits that fail, rows that cannot be read, and growth."""

import os

import pytest

from support.simulated import HOUR, MINUTE, SECOND, at, every, messages
from tickwork.common import limits
from tickwork.common.errors import StoreError
from tickwork.common.records import Step, Usage
from tickwork.workers.protocol import TaskToolCall


def fail_ticks(rig, count=1):
    for _ in range(count):
        with rig.failing_commits(), pytest.raises(StoreError):
            rig.tick()


def test_tick_whose_commit_fails_sends_nothing(rig):
    task = rig.create()
    fail_ticks(rig)
    assert (rig.pool.started, rig.runs(task)) == ([], [])
    assert len(rig.settle()) == 1


def test_results_outlast_failed_commits_and_count_once(rig):
    task = rig.create(session="s", notify="telegram")
    rig.create("next", session="s")
    (flight,) = rig.tick()
    flight.step("one", cost=1)
    fail_ticks(rig, 2)
    assert flight.awaits_answer
    rig.tick()
    flight.reply()
    fail_ticks(rig, 2)
    assert messages(rig.settle()) == ["next"]
    (run,) = rig.runs(task)
    assert (run.outcome, run.cost_usd, len(rig.scheduler.steps(run)), len(rig.reports())) == ("completed", 1, 1, 1)


def test_failed_commits_do_not_turn_one_failure_into_five(rig):
    rig.create()
    rig.tick()[0].fail("transport")
    fail_ticks(rig, 5)
    rig.create("next")
    assert messages(rig.tick()) == ["next"]


def test_cancel_reaches_its_turn_after_a_failed_commit(rig):
    task = rig.create()
    (flight,) = rig.tick()
    rig.scheduler.cancel(task)
    fail_ticks(rig)
    rig.tick()
    assert flight.stopped


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("schedule", '{"kind":"cron","expression":"0 9 * *","tz":"UTC"}'),
        ("schedule", '{"kind":"cron","expression":"0 9 * * *","tz":"Mars/Olympus"}'),
        ("schedule", '{"kind":"every","everyMs":0}'),
        ("schedule", "{"),
        ("options", '{"maxAttempts":"many"}'),
    ],
)
def test_row_that_cannot_be_read_is_blocked_and_the_others_run(rig, column, value):
    rig.create("before", at(rig.now), session="s")
    bad = rig.create(schedule=every(HOUR), session="s")
    rig.create("after", at(rig.now + HOUR), session="s")
    rig.store.all(f"UPDATE tasks SET {column} = ? WHERE id = ?", [value, bad])
    rig.jump(HOUR)
    assert messages(rig.settle()) == ["before", "after"]
    assert rig.task(bad).status == "blocked"
    assert "cannot be used" in rig.task(bad).last_error
    rig.scheduler.edit(bad, {"schedule": every(MINUTE)})
    rig.scheduler.resume(bad)
    assert len(rig.live(MINUTE)) == 1


@pytest.mark.parametrize("in_history", [False, True])
def test_step_that_cannot_be_read_stops_no_other_task(rig, in_history):
    first = rig.create(session="s")
    rig.settle(lambda flight: (flight.step("one"), flight.reply() if in_history else flight.fail("model")))
    rig.store.all("UPDATE steps SET body = '{'")
    rig.create("next", session="s")
    assert messages(rig.live(MINUTE)) == ["next"]
    assert rig.task(first).status == ("completed" if in_history else "blocked")


def test_database_and_history_stop_growing_under_a_recurring_task(rig, monkeypatch):
    kept = limits.RUNS_KEPT if os.environ.get("TICKWORK_SOAK") else 40
    monkeypatch.setattr(limits, "RUNS_KEPT", kept)
    monkeypatch.setattr(limits, "TURNS_KEPT", kept)
    rig.configure(agents={"default": {"historyChars": 2000}})
    rig.create(schedule=every(SECOND))
    tables = rig.store.column("SELECT name FROM sqlite_schema WHERE type = 'table'")

    def answer(flight):
        flight.reply(steps=(Step("user", "work"), Step("assistant", "x" * 100)), usage=Usage(1, 1, 0))

    def size_after(fires):
        history = rig.live(fires * SECOND, answer)[-1].go.history
        return len(history), {table: rig.store.value(f"SELECT count(*) FROM {table}") for table in tables}

    early = size_after(2 * kept)
    assert early[1]["runs"] == kept
    assert 0 < early[0] < 20
    assert size_after(8 * kept) == early


def test_call_that_a_dead_worker_never_heard_answered_is_not_made_again(rig):
    made = []
    rig.tools = lambda row, tool, arguments: made.append(tool) or (f"made {len(made)}", None)
    rig.create()

    def call(flight):
        rig.pool.events.append(TaskToolCall(flight.go.run, "tasks.schedule", "{}"))
        rig.tick()
        return flight.answers[-1]

    (flight,) = rig.tick()
    flight.step("calls the tool")
    rig.tick()
    assert call(flight) == "made 1"
    rig.restart()
    (again,) = rig.tick()
    assert call(again) == "made 1"
    again.step("calls it once more")
    rig.tick()
    assert call(again) == "made 2"
