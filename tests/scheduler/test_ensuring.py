from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tickwork import At, BadInput, Cron, Every, NewTask


def plan(**fields):
    return NewTask(**{"user_message": "Plan", "agent": "remind", "key": "plan"} | fields)


def test_schedules_take_pythons_own_types(scheduler):
    instant = datetime(2030, 3, 4, 15, tzinfo=ZoneInfo("Asia/Tokyo"))
    assert scheduler.create(plan(schedule=At(instant))).scheduled_for == 1_898_834_400_000
    assert Every(timedelta(minutes=90)) == Every(5_400_000)
    assert [Cron("0 9 * * *", tz).tz for tz in (instant.tzinfo, UTC)] == ["Asia/Tokyo", "UTC"]
    with pytest.raises(BadInput, match="shortest interval"):
        scheduler.create(plan(schedule=Every(timedelta(0))))


def test_key_never_keeps_another_definition_in_silence(scheduler):
    first = scheduler.create(plan(schedule=Cron("0 9 * * *")))
    for schedule in (Cron("0 10 * * *"), Every(60_000), None):
        with pytest.warns(UserWarning, match=r"stays as it is.*ensure"):
            assert scheduler.create(plan(schedule=schedule)) == first
    with pytest.warns(UserWarning, match="stays as it is"):
        assert scheduler.create(plan(schedule=Cron("0 9 * * *"), user_message="Other")).user_message == "Plan"
    once = scheduler.create(plan(key="once", when="in 1 hour"))
    with pytest.warns(UserWarning, match="another time"):
        assert scheduler.create(plan(key="once", when="in 2 hours")).id == once.id
    assert [task.id for task in scheduler.list().items] == [once.id, first.id]


@pytest.mark.filterwarnings("error")
def test_same_definition_again_changes_nothing(scheduler):
    parent = scheduler.ensure(plan(schedule=Every(60_000), name="plan"))
    child = scheduler.ensure(plan(key="child", after=("plan",)))
    for again in (scheduler.ensure, scheduler.create):
        assert again(plan(schedule=Every(60_000), name="plan")) == parent
        assert again(plan(key="child", after=("plan",))) == child


def test_ensure_edits_in_place_and_keeps_the_history_and_a_pause(scheduler):
    first = scheduler.ensure(plan(schedule=Cron("0 9 * * *", "Asia/Tokyo"), name="old", max_attempts=7))
    scheduler.run(first.id)
    scheduler.pause(first.id)
    task = scheduler.ensure(plan(when="every 2 hours", user_message="New"))
    assert (task.id, task.status, task.schedule) == (first.id, "paused", Every(7_200_000))
    assert (task.user_message, task.name, task.max_attempts, task.workdir) == ("New", None, 3, first.workdir)
    assert [run.reply for run in scheduler.runs(task.id).items] == ["Plan"]
    with pytest.raises(BadInput, match="session"):
        scheduler.ensure(plan(session_id="other"))
    with pytest.raises(BadInput, match="key"):
        scheduler.ensure(plan(key=None))


def test_ensure_drops_a_variable_that_the_definition_no_longer_has(scheduler):
    scheduler.ensure(plan(agent="shell", schedule=Every(60_000), env={"A": "1", "B": "2"}))
    assert scheduler.ensure(plan(agent="shell", schedule=Every(60_000), env={"B": "3"})).env == {"B": "3"}


def test_ensure_repeats_no_finished_work_and_replaces_a_task_that_cannot_change(scheduler):
    done = scheduler.wait(scheduler.ensure(plan()).id)
    assert scheduler.ensure(plan()).id == done.id
    changed = scheduler.ensure(plan(schedule=Every(60_000)))
    scheduler.cancel(changed.id)
    again = scheduler.ensure(plan(schedule=Every(60_000)))
    assert len({done.id, changed.id, again.id}) == 3 and again.status == "pending"


def test_programs_that_start_together_ensure_one_task(scheduler):
    with ThreadPoolExecutor(8) as threads:
        made = threads.map(lambda hour: scheduler.ensure(plan(schedule=Cron(f"0 {hour} * * *"))).id, range(8))
        assert len(set(made)) == 1
