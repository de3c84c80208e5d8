"""What each ending of a turn does to its task: retries, the breaker, and deaths of workers and leaders."""

from itertools import pairwise

import pytest

from support.simulated import DAY, HOUR, MINUTE, SECOND, START, every, failing, messages, slots
from tickwork.common.records import Usage
from tickwork.workers.protocol import TaskToolCall

RETRYABLE = ["transport", "model", "timeout", "crash"]
PERMANENT = ["grammar", "auth", "steps", "budget", "check", "session", "tool"]


def gaps(turns):
    return [later.started_at - earlier.started_at for earlier, later in pairwise(turns)]


def test_success_completes_a_one_shot(rig):
    task = rig.create()
    (flight,) = rig.tick()
    assert rig.task(task).status == "running"
    flight.reply("the answer")
    rig.tick()
    done = rig.task(task)
    assert (done.status, done.result, done.attempts, done.completed_at) == ("completed", "the answer", 1, START)


def test_success_rearms_a_recurring_task_with_attempts_and_error_cleared(rig):
    task = rig.create(schedule=every(HOUR))
    rig.live(HOUR, failing("model"))
    assert (rig.task(task).attempts, rig.task(task).last_error_category) == (1, "model")
    rig.live(MINUTE)
    armed = rig.task(task)
    assert (armed.status, armed.scheduled_for) == ("pending", START + 2 * HOUR)
    assert (armed.attempts, armed.last_error, armed.last_error_category) == (0, None, None)


@pytest.mark.parametrize("category", RETRYABLE)
def test_retryable_error_fails_a_one_shot_after_its_attempts_with_one_report(rig, category):
    task = rig.create(notify="telegram")
    turns = rig.live(HOUR, failing(category))
    assert [turn.go.attempt for turn in turns] == [1, 2, 3]
    assert rig.outcomes(task) == ["retried", "retried", "failed"]
    assert (rig.task(task).status, rig.task(task).last_error) == ("failed", f"A {category} error.")
    assert len(rig.reports()) == 1


@pytest.mark.parametrize("category", PERMANENT)
def test_permanent_error_blocks_a_one_shot_with_no_retry(rig, category):
    task = rig.create()
    rig.live(HOUR, failing(category))
    assert (rig.task(task).status, rig.outcomes(task)) == ("blocked", ["blocked"])
    assert rig.task(task).last_error_category == category


@pytest.mark.parametrize(("category", "outcomes"), [("model", ["retried", "retried", "failed"]), ("tool", ["blocked"])])
def test_recurring_task_goes_on_after_a_bad_slot(rig, category, outcomes):
    task = rig.create(schedule=every(HOUR))
    rig.live(HOUR + MINUTE, failing(category))
    assert (rig.task(task).status, rig.outcomes(task)) == ("pending", outcomes)
    (turn,) = rig.live(HOUR)
    assert (turn.go.slot, turn.go.attempt) == (START + 2 * HOUR, 1)


def test_backoff_doubles_up_to_its_maximum(rig):
    rig.configure(tasks={"backoffJitter": 0})
    rig.create(maxAttempts=9)
    assert gaps(rig.live(HOUR, failing("model"))) == [n * SECOND for n in (1, 2, 4, 8, 16, 32, 60, 60)]


def test_jitter_spreads_retries_and_only_shortens_them(rig):
    for _ in range(40):
        rig.create()
    rig.settle(failing("model"))
    waits = [turn.started_at - START for turn in rig.live(MINUTE)]
    assert len(waits) == 40
    assert 800 <= min(waits) < max(waits) <= 1000


@pytest.mark.parametrize(("asked", "wait"), [(10, SECOND), (2 * MINUTE, 2 * MINUTE), (30 * DAY, 8 * DAY)])
def test_retry_after_is_honoured_if_longer_than_the_backoff_up_to_eight_days(rig, asked, wait):
    rig.configure(tasks={"backoffJitter": 0})
    rig.create(maxAttempts=2)
    assert gaps(rig.live(9 * DAY, failing("transport", retry_after_ms=asked))) == [wait]


def test_retry_continues_from_the_committed_steps(rig):
    rig.create()
    (first,) = rig.tick()
    first.step("sent the email")
    rig.tick()
    first.fail("transport")
    (second,) = rig.live(MINUTE)
    assert [step.content for step in second.go.steps] == ["sent the email"]
    assert second.go.spent.input_tokens == 10


def test_next_slot_starts_with_no_steps(rig):
    rig.create(schedule=every(HOUR), maxAttempts=1)
    turns = rig.live(2 * HOUR, lambda flight: (flight.step("one"), flight.fail("model")))
    assert [(turn.go.steps, turn.go.spent) for turn in turns] == [((), None)] * 2


def test_command_that_times_out_is_not_retried(rig):
    task = rig.create(agent="program")
    rig.live(HOUR, failing("timeout"))
    assert rig.outcomes(task) == ["failed"]


def paying_and_failing(category):
    return lambda flight: flight.may_call(0.01) and (flight.called(Usage(1, 1, 0.01)), flight.fail(category))


def test_breaker_slows_a_task_to_hourly_and_blocks_it_after_a_day(rig):
    task = rig.create(schedule=every(MINUTE), notify="telegram")
    turns = rig.live(2 * DAY, paying_and_failing("tool"))
    assert gaps(turns) == [MINUTE] * 2 + [HOUR] * 24
    assert rig.task(task).status == "blocked"
    assert sum(run.count for run in rig.runs(task)) == 3 + 24 * 60
    assert "at most hourly" in rig.reports()[1]
    assert [report[0] for report in rig.reports()] == ["❌"] * 4 + ["⛔"]
    assert f"tickwork task resume {task}" in rig.reports()[-1]


@pytest.mark.parametrize("category", ["model", "gave_up"])
def test_any_failure_that_costs_money_slows_a_task_but_only_a_permanent_one_blocks_it(rig, category):
    task = rig.create(schedule=every(MINUTE), maxAttempts=1)
    assert gaps(rig.live(2 * DAY, paying_and_failing(category)))[:30] == [MINUTE] * 2 + [HOUR] * 28
    assert (rig.task(task).status, rig.task(task).last_error_category) == ("pending", category)


@pytest.mark.parametrize("agent", ["shell", "default"])
def test_failure_that_costs_nothing_keeps_its_pace(rig, agent):
    rig.create(schedule=every(MINUTE), agent=agent, notify="telegram")
    assert gaps(rig.live(10 * MINUTE, failing("tool"))) == [MINUTE] * 9
    rig.live(MINUTE)
    assert [report.splitlines()[0] for report in rig.reports()] == [
        *["❌ Scheduled task failed"] * 2,
        "✅ Scheduled task completed",
    ]


def test_success_resets_the_breaker(rig):
    rig.create(schedule=every(MINUTE))
    rig.live(3 * MINUTE, paying_and_failing("tool"))
    assert gaps(rig.live(HOUR + MINUTE)) == [MINUTE]
    assert len(rig.live(10 * MINUTE, paying_and_failing("tool"))) == 3


def test_turn_that_is_cut_off_for_good_counts_toward_the_breaker(rig):
    rig.create(schedule=every(MINUTE), agent="program", noRepeat=True)
    assert gaps(rig.live(HOUR + 5 * MINUTE, lambda flight: flight.end("stopped"))) == [MINUTE, MINUTE, HOUR]


def test_agent_that_gives_up_is_not_asked_again(rig):
    task = rig.create()
    assert len(rig.live(HOUR, failing("gave_up"))) == 1
    assert (rig.task(task).status, rig.outcomes(task)) == ("failed", ["failed"])


def test_run_keeps_who_answered_and_its_warnings_are_reported_though_it_asked_for_silence(rig):
    task = rig.create(notify="telegram")
    rig.settle(lambda flight: flight.reply("NO_REPLY", model="small-2", warnings=("The last tool call failed.",)))
    (run,) = rig.runs(task)
    assert (run.agent, run.model, run.warnings) == ("default", "small-2", ["The last tool call failed."])
    assert rig.reports()[0].endswith("(no reply)\n\n⚠️ The last tool call failed.")


def test_warning_of_a_tool_call_outlives_the_attempt_that_made_it(rig):
    rig.tools = lambda *_: ("Cancelled.", "It cancelled another task.")
    task = rig.create(notify="telegram")
    (first,) = rig.tick()
    first.step("I will cancel it.")
    rig.pool.events.append(TaskToolCall(first.go.run, "tasks.cancel", "{}"))
    rig.tick()
    rig.restart()
    rig.settle(lambda flight: flight.reply("NO_REPLY"))
    assert rig.runs(task)[-1].warnings == ["It cancelled another task."]
    assert "⚠️ It cancelled another task." in rig.reports()[0]


@pytest.mark.parametrize(("max_late", "reported"), [(MINUTE, ["❌ Scheduled task missed"]), (None, [])])
def test_missed_slot_is_reported_unless_a_later_one_runs_in_its_place(rig, max_late, reported):
    task = rig.create(schedule=every(HOUR), notify="telegram", maxLateMs=max_late)
    rig.jump(3 * HOUR + 30 * MINUTE)
    rig.settle(lambda flight: flight.reply("NO_REPLY"))
    assert "missed" in rig.outcomes(task)
    assert [report.splitlines()[0] for report in rig.reports()] == reported


@pytest.mark.parametrize("agent", ["default", "program"])
def test_death_of_the_leader_costs_no_attempt(rig, agent):
    task = rig.create(agent=agent, maxAttempts=1)
    rig.tick()
    rig.restart()
    assert [turn.go.attempt for turn in rig.settle()] == [1]
    assert rig.outcomes(task) == ["interrupted", "completed"]


def test_retry_waits_until_the_dead_leaders_worker_is_known_to_be_dead(rig):
    rig.create(agent="program")
    (orphan,) = rig.tick()
    rig.restart()
    rig.pool.unreaped.add(orphan.worker)
    assert rig.live(SECOND) == []
    rig.pool.unreaped.clear()
    assert len(rig.live(SECOND)) == 1


def test_slots_that_pass_while_the_leader_is_dead_are_overdue(rig):
    rig.create(schedule=every(HOUR))
    rig.jump(HOUR)
    rig.tick()
    rig.restart()
    rig.jump(5 * HOUR)
    assert slots(rig.settle()) == [START + HOUR, START + 6 * HOUR]


def test_new_leader_leaves_the_turns_of_a_living_one_alone(rig):
    rig.create("first", session="s")
    rig.create("second", session="s")
    old, (flight,) = rig.leader, rig.tick()
    rig.lead()
    assert rig.live(5 * SECOND) == []
    flight.reply()
    assert rig.tick(old) == []
    assert messages(rig.settle()) == ["second"]


@pytest.mark.parametrize("cut", ["leader", "worker", "shutdown"])
@pytest.mark.parametrize("no_repeat", [False, True])
def test_command_that_was_cut_off_runs_again_unless_it_has_no_repeat(rig, cut, no_repeat):
    task = rig.create(agent="program", noRepeat=no_repeat)
    (flight,) = rig.tick()
    if cut == "leader":
        rig.restart()
    elif cut == "worker":
        rig.pool.kill(flight.worker)
    else:
        flight.end("stopped")
    assert len(rig.live(MINUTE)) == (not no_repeat)
    assert rig.task(task).status == ("failed" if no_repeat else "completed")
    assert ("outcome is unknown" in (rig.task(task).last_error or "")) == no_repeat


def test_task_that_kills_its_worker_fails_and_its_neighbours_complete_uncharged(rig):
    killer = rig.create("killer")
    neighbours = [rig.create(maxAttempts=1) for _ in range(3)]
    turns = rig.live(HOUR, lambda f: rig.pool.kill(f.worker) if f.turn.message == "killer" else f.reply())
    assert rig.outcomes(killer) == ["interrupted", "retried", "retried", "failed"]
    assert rig.task(killer).last_error_category == "crash"
    assert [rig.outcomes(task) for task in neighbours] == [["interrupted", "completed"]] * 3
    assert len(turns) == 10


def test_turns_of_a_dead_worker_are_tried_again_one_at_a_time(rig):
    rig.create()
    rig.create()
    rig.pool.kill(rig.tick()[0].worker)
    assert [flight.worker for flight in rig.tick()] == [rig.pool.isolated_worker]


def test_worker_that_never_started_leaves_no_run(rig):
    task = rig.create(agent="program", noRepeat=True)
    rig.pool.kill(rig.tick()[0].worker, was_ready=False)
    rig.settle()
    assert rig.outcomes(task) == ["completed"]
