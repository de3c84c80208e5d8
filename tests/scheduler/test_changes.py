"""Cancel, pause, resume, run and edit, at each point in the life of a task."""

import pytest

from support.simulated import DAY, HOUR, MINUTE, START, UNREACHABLE, at, cron, every, failing, messages, slots


def running(rig, schedule=None, **fields):
    task = rig.create(schedule=schedule, **fields)
    rig.jump(HOUR)
    (flight,) = rig.tick()
    return task, flight


def test_cancel_stops_a_running_turn_before_the_next_of_its_session_starts(rig):
    task, flight = running(rig, session="s", notify="telegram")
    rig.create("next", session="s")
    assert rig.scheduler.cancel(task).status == "cancelled"
    assert rig.tick() == []
    assert flight.stopped
    flight.end("stopped")
    assert messages(rig.settle()) == ["next"]
    assert (rig.outcomes(task), rig.reports()) == (["cancelled"], [])


def test_cancel_changes_nothing_on_an_ended_task(rig):
    cancelled, completed = rig.scheduler.cancel(rig.create()), rig.create()
    rig.live(MINUTE)
    assert rig.scheduler.cancel(cancelled.id) == cancelled
    assert rig.task(completed) == rig.scheduler.cancel(completed)
    assert rig.task(completed).status == "completed"


@pytest.mark.parametrize(("verb", "status"), [("cancel", "cancelled"), ("pause", "paused")])
@pytest.mark.parametrize("ending", ["replied", "failed", "stopped"])
def test_recurring_task_stopped_during_its_run_is_not_rearmed(rig, verb, status, ending):
    task, flight = running(rig, every(HOUR))
    getattr(rig.scheduler, verb)(task)
    flight.fail("model") if ending == "failed" else flight.end(ending)
    assert rig.live(DAY) == []
    assert rig.task(task).status == status


def test_pause_lets_a_one_shot_finish(rig):
    task, flight = running(rig)
    rig.scheduler.pause(task)
    rig.tick()
    assert not flight.stopped
    rig.settle()
    assert rig.task(task).status == "completed"


def test_change_reaches_a_turn_that_a_worker_holds_in_its_batch(rig):
    _, cancelled, paused, edited = [rig.create(session="s") for _ in range(4)]
    rig.tick()
    rig.scheduler.cancel(cancelled)
    rig.scheduler.pause(paused)
    rig.scheduler.edit(edited, {"userMessage": "edited"})
    assert messages(rig.settle()) == ["edited"]


@pytest.mark.parametrize("category", ["model", "tool"])
def test_resume_revives_an_ended_task_with_fresh_attempts(rig, category):
    task = rig.create()
    rig.live(MINUTE, failing(category))
    assert rig.scheduler.resume(task).attempts == 0
    assert [turn.go.attempt for turn in rig.live(MINUTE, failing("model"))] == [1, 2, 3]


def test_resumed_recurring_task_goes_on_from_its_next_future_slot(rig):
    task = rig.create(schedule=every(HOUR), catchUp=5)
    rig.scheduler.pause(task)
    assert rig.live(3 * HOUR + MINUTE) == []
    rig.scheduler.resume(task)
    assert slots(rig.live(HOUR)) == [START + 4 * HOUR]


def test_pause_keeps_the_committed_steps_of_a_task_that_was_once_blocked(rig):
    task = rig.create()
    rig.settle(lambda flight: (flight.step("went wrong"), flight.fail("tool")))
    rig.scheduler.resume(task)
    (flight,) = rig.tick()
    assert flight.go.steps == ()
    flight.step("sent the email")
    rig.tick()
    rig.scheduler.pause(task)
    rig.restart()
    rig.tick()
    rig.scheduler.resume(task)
    assert [step.content for step in rig.tick()[0].go.steps] == ["sent the email"]


def test_run_makes_a_one_shot_due_now(rig):
    task = rig.create(schedule=at(START + DAY))
    rig.run_now(task)
    assert [turn.started_at for turn in rig.live(2 * DAY)] == [START]


def test_run_keeps_the_next_slot_of_a_recurring_task(rig):
    task = rig.create(schedule=every(HOUR))
    rig.jump(MINUTE)
    rig.run_now(task)
    assert slots(rig.live(HOUR)) == [START + MINUTE, START + HOUR]


def test_run_leaves_a_paused_recurring_task_paused_through_its_retries(rig):
    task = rig.scheduler.pause(rig.create(schedule=every(HOUR))).id
    rig.run_now(task)
    assert len(rig.live(DAY, failing("model"))) == 3
    assert rig.task(task).status == "paused"


def test_run_of_a_paused_recurring_task_owes_nothing_to_the_slot_that_the_pause_dropped(rig):
    task, flight = running(rig, every(HOUR))
    rig.scheduler.pause(task)
    rig.pool.kill(flight.worker)
    rig.tick()
    rig.run_now(task)
    (flight,) = rig.tick()
    assert (flight.go.attempt, flight.worker) == (1, rig.pool.workers[0])


def test_run_waits_for_a_running_task_and_does_not_run_it_again(rig):
    task, _ = running(rig, every(HOUR))
    with rig.ask_to_run(task) as wait:
        assert not wait.poll()
        assert rig.settle() == []
        assert wait.poll()


def test_run_changes_nothing_on_an_ended_task(rig):
    task = rig.create()
    rig.live(MINUTE, failing("tool"))
    before = rig.task(task)
    assert rig.scheduler.run(task) == before


@pytest.mark.parametrize("schedule", [every(DAY), cron("0 9 * * *"), at(START + DAY)])
def test_edit_of_the_message_keeps_the_next_slot(rig, schedule):
    task = rig.create(schedule=schedule)
    slot = rig.task(task).scheduled_for
    rig.jump(MINUTE)
    assert rig.scheduler.edit(task, {"userMessage": "edited"}).scheduled_for == slot
    assert [(turn.turn.message, turn.started_at) for turn in rig.live(DAY)] == [("edited", slot)]


def test_edit_of_the_schedule_during_a_run_takes_effect_after_it(rig):
    task, _ = running(rig, every(HOUR))
    rig.scheduler.edit(task, {"schedule": every(5 * HOUR)})
    assert slots(rig.live(6 * HOUR)) == [START + 6 * HOUR]


@pytest.mark.parametrize("failure", ["model", UNREACHABLE])
@pytest.mark.parametrize("schedule", [at(START + 5 * HOUR), cron("0 13 * * *")])
def test_task_that_is_moved_during_a_run_is_not_retried_before_its_new_time(rig, failure, schedule):
    task, flight = running(rig)
    rig.scheduler.edit(task, {"schedule": schedule})
    flight.fail(failure)
    assert [turn.started_at for turn in rig.live(5 * HOUR)] == [START + 5 * HOUR]


def test_failure_of_a_turn_is_not_blamed_on_the_agent_that_an_edit_gave_its_task(rig):
    task, flight = running(rig)
    rig.scheduler.edit(task, {"agent": "other"})
    flight.fail(UNREACHABLE)
    assert [turn.turn.agent for turn in rig.tick()] == ["other"]


def test_edit_of_the_agent_does_not_make_a_cut_off_command_repeatable(rig):
    task, _ = running(rig, agent="program", noRepeat=True)
    rig.scheduler.edit(task, {"agent": "default"})
    rig.restart()
    assert rig.settle() == []
    assert rig.task(task).status == "failed"


def test_session_remembers_the_message_that_a_turn_was_given(rig):
    task, _ = running(rig, session="s")
    rig.scheduler.edit(task, {"userMessage": "edited"})
    rig.settle()
    assert rig.scheduler.session("s")[1][0][0].content == "work"


@pytest.mark.parametrize("during_the_run", [False, True])
def test_retry_of_an_edited_message_drops_the_steps_of_the_old_one(rig, during_the_run):
    task, flight = running(rig)
    flight.step("about the old message")
    flight.fail("model")
    if not during_the_run:
        rig.tick()
    rig.scheduler.edit(task, {"userMessage": "edited"})
    assert [(turn.turn.message, turn.go.steps) for turn in rig.live(MINUTE)] == [("edited", ())]


def test_name_means_its_live_task_however_many_newer_ones_have_ended(rig):
    live = rig.create(name="report")
    for _ in range(7):
        rig.scheduler.cancel(rig.create(name="report"))
    assert rig.scheduler.acting_for("mcp").id_of("report") == live
