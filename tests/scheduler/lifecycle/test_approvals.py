"""Approvals of calls and of slots, and what a task says that it waits for."""

import pytest

from support.simulated import DAY, HOUR, MINUTE, START, UNREACHABLE, at, every, failing, messages, spending
from tickwork import BadInput, Conflict, Forbidden, NotFound, Scheduler, Waiting
from tickwork.common.records import Usage
from tickwork.scheduler.diagnostics import inbox
from tickwork.scheduler.requests.rights import Caller, in_turn
from tickwork.store import overview, tasks
from tickwork.workers.protocol import Question


def ask(rig):
    """The one turn that is due asks about a call. Gives the approval."""
    (flight,) = rig.tick()
    flight.ask()
    assert rig.tick() == []
    (approval,) = rig.scheduler.approvals()
    return approval


def waiting_for(rig, task):
    (listed,) = [each for each in rig.scheduler.list().items if each.id == task]
    assert listed.waiting_for == rig.task(task).waiting_for
    return listed.waiting_for


def test_asking_turn_keeps_its_session_and_steps_through_a_restart_and_costs_no_attempt(rig):
    task = rig.create("first", session="s", timeoutMs=1000, ask=["shell"], notify="telegram")
    behind = rig.create("second", session="s")
    approval = ask(rig)
    assert (approval.task_id, approval.tool, approval.arguments) == (task, "shell", {"command": "rm -r old"})
    (request,) = rig.reports()
    assert "rm -r old" in request and f"tickwork approve {approval.id}" in request
    assert overview.backlog(rig.store, rig.now)[0] == 1, "only the task behind it is due"
    rig.restart()
    assert rig.live(HOUR) == []
    assert (rig.task(task).status, waiting_for(rig, task), waiting_for(rig, behind)) == ("pending", "approval", None)
    assert f"tickwork approve {approval.id}" in rig.task(task).waiting
    assert rig.scheduler.approve(approval.id[:10]).state == "approved"
    resumed, second = rig.settle()
    assert (resumed.go.attempt, resumed.go.timeout_ms, resumed.go.decision.state) == (1, 1000, "approved")
    assert resumed.go.decision.question == Question("shell", '{"command":"rm -r old"}')
    assert (second.turn.message, rig.outcomes(task)) == ("second", ["interrupted", "completed"])


@pytest.mark.parametrize("began", [False, True])
def test_crash_neither_loses_nor_repeats_an_approval(rig, began):
    rig.create(ask=["shell"])
    rig.scheduler.approve(ask(rig).id)
    (flight,) = rig.tick()
    if began:
        flight.begin_call()
        rig.tick()
    rig.restart()
    assert [again.go.decision.state for again in rig.settle()] == ["used" if began else "approved"]


def test_denial_reaches_the_turn_with_its_reason(rig):
    rig.create(ask=["shell"])
    rig.scheduler.deny(ask(rig).id, "Keep the logs.")
    (flight,) = rig.settle()
    assert flight.go.decision.state == "denied" and "Keep the logs." in flight.go.decision.reason


def test_approval_that_nobody_decides_counts_as_denied_after_a_day(rig):
    rig.create(ask=["shell"])
    approval = ask(rig)
    (flight,) = rig.live(2 * DAY)
    assert (flight.started_at, flight.go.decision.state) == (START + DAY, "denied")
    with pytest.raises(Conflict, match="expired"):
        rig.scheduler.approve(approval.id)


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (lambda rig, approval: rig.scheduler.approve(approval.id), "approved already"),
        (lambda rig, approval: rig.scheduler.deny(approval.id), "denied already"),
        (lambda rig, approval: rig.jump(DAY), "expired"),
        (lambda rig, approval: rig.scheduler.cancel(approval.task_id), "no longer waits"),
        (lambda rig, approval: rig.scheduler.pause(approval.task_id), "no longer waits"),
        (lambda rig, approval: rig.scheduler.edit(approval.task_id, {"workdir": "/"}), "no longer waits"),
    ],
)
def test_late_decision_says_so_and_changes_nothing(rig, before, cause):
    rig.create(ask=["shell"])
    before(rig, approval := ask(rig))
    was = rig.scheduler.approval(approval.id)
    for decide in (rig.scheduler.approve, rig.scheduler.deny):
        with pytest.raises(Conflict, match=cause):
            decide(approval.id)
    assert (rig.scheduler.approval(approval.id), rig.scheduler.approvals()) == (was, [])


def test_only_the_owner_in_person_decides(rig):
    task = rig.create(ask=["shell"])
    approval = ask(rig)
    turn = in_turn(tasks.get(rig.store, rig.scheduler.find(task)))
    for caller in (Caller(origin="http"), Caller(origin="mcp"), turn, rig.webhook.caller):
        with pytest.raises(Forbidden):
            Scheduler.on(rig.state, caller).approve(approval.id)
    with pytest.raises(NotFound):
        rig.scheduler.approve("")
    assert Scheduler.on(rig.state, Caller(origin="web", signed_in=True)).approve(approval.id).state == "approved"


def test_each_slot_is_asked_about_once_however_often_it_is_tried(rig):
    task = rig.create("rm -r old", every(HOUR), agent="shell", ask=["run"])
    for _ in range(2):
        assert rig.live(HOUR) == []
        (approval,) = rig.scheduler.approvals()
        assert (approval.tool, approval.arguments["message"]) == ("run", "rm -r old")
        rig.scheduler.approve(approval.id)
        rig.live(MINUTE, lambda flight: flight.fail("transport") if flight.go.attempt == 1 else flight.reply())
    assert rig.outcomes(task) == ["retried", "completed"] * 2


def test_approved_slot_is_asked_about_again_if_its_message_changes(rig):
    task = rig.create("ls", agent="shell", ask=["run"])
    rig.settle()
    rig.scheduler.approve(rig.scheduler.approvals()[0].id)
    rig.scheduler.edit(task, {"userMessage": "rm -r ~"})
    assert rig.settle() == []
    assert [each.arguments["message"] for each in rig.scheduler.approvals()] == ["rm -r ~"]


def test_denied_slot_is_skipped_and_the_slots_lost_behind_it_are_reported_once(rig):
    task = rig.create("work", every(MINUTE), ask=["run"], notify="telegram")
    assert rig.live(HOUR) == []
    rig.scheduler.deny(rig.scheduler.approvals()[0].id, "Not today.")
    assert rig.settle() == []
    assert [(run.outcome, run.count) for run in rig.runs(task)] == [("skipped", 1), ("skipped", 59)]
    assert "Not today." in rig.runs(task)[0].error
    request, skips = rig.reports()
    assert "tickwork approve" in request and "skipped" in skips


def test_slot_whose_approval_expires_is_reported(rig):
    task = rig.create(ask=["run"], notify="telegram")
    assert rig.live(2 * DAY) == []
    assert rig.outcomes(task) == ["skipped"] and "Nobody approved it within 1d" in rig.reports()[-1]


def test_slot_whose_approval_expires_stays_in_the_inbox_and_one_that_is_denied_does_not(rig):
    expiring, denied = rig.create(ask=["run"]), rig.create(ask=["run"])
    rig.tick()
    rig.scheduler.deny(next(each.id for each in rig.scheduler.approvals() if each.task_id == denied))
    assert rig.live(2 * DAY) == []
    (entry,) = inbox.read(rig.scheduler).entries
    assert (entry.kind, entry.task_id) == ("missed", expiring) and "Nobody approved it" in entry.text


def test_command_with_no_serve_does_not_wait_for_an_approval(rig):
    with rig.ask_to_run(rig.create(ask=["shell"])) as request:
        approval = ask(rig)
        with pytest.raises(Waiting, match=f"tickwork approve {approval.id}"):
            request.poll()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"agent": "shell", "ask": ["write"]}, "Use --ask run"),
        ({"agent": "remind", "ask": ["shell"]}, "Use --ask run"),
        ({"ask": ["everything"]}, "is not a grant"),
    ],
)
def test_question_that_cannot_be_asked_is_refused(rig, fields, cause):
    with pytest.raises(BadInput, match=cause):
        rig.create(**fields)


def test_grant_that_is_asked_for_counts_as_a_grant_and_cannot_be_dropped_by_others(rig):
    http = Scheduler.on(rig.state, Caller(origin="http"))
    with pytest.raises(Forbidden, match="shell"):
        rig.create(ask=["shell"], caller=http)
    with pytest.raises(Forbidden, match="approval"):
        http.edit(rig.create(ask=["run"], caller=http), {"ask": None})


def test_reply_continues_the_session_with_the_tasks_rights_and_limits(rig):
    given = {"ask": ["shell"], "allow": ["write"], "maxTokens": 900, "notify": "telegram", "agent": "other"}
    task = rig.create("Plan it.", every(HOUR), fresh=True, notifyOn="failure", check="true", **given)
    rig.live(HOUR, lambda flight: flight.reply("The plan."))
    reply, first = rig.scheduler.reply(task, "Shorter."), rig.task(task)
    for name in ("session_id", "agent", "ask", "allow", "max_tokens", "notify", "workdir"):
        assert getattr(reply, name) == getattr(first, name)
    assert (reply.schedule, reply.check, reply.notify_on) == (None, None, None)
    (flight,) = rig.settle()
    assert [step.content for step in flight.go.history[-1]] == ["Plan it.", "The plan."]


def test_reply_to_a_failure_knows_what_failed(rig):
    task = rig.create("Plan it.")
    rig.settle(failing("gave_up"))
    rig.scheduler.reply(task, "Try without the network.")
    (flight,) = rig.settle()
    assert [step.content for step in flight.go.history[-1]] == ["Plan it.", "TASK_FAILED: A gave_up error."]


def test_reply_with_a_key_is_stored_once_and_one_to_a_shell_task_never(rig):
    task = rig.create()
    assert rig.scheduler.reply(task, "More.", key="k").id == rig.scheduler.reply(task, "More.", key="k").id
    with pytest.raises(BadInput, match="shell task"):
        rig.scheduler.reply(rig.create("true", agent="shell"), "rm -r ~")
    assert sorted(messages(rig.settle())) == ["More.", "true", "work"]


def test_held_task_says_whether_it_waits_for_its_agent_or_for_budget(rig):
    rig.configure(budget={"dailyUsd": 1})
    rig.create(agent="other")
    rig.settle(lambda flight: flight.reply(usage=Usage(1, 1, 2)))
    poor, later = rig.create(agent="other"), rig.create(schedule=at(START + DAY), agent="other")
    rig.settle(spending(1))
    down = rig.create()
    rig.settle(failing(UNREACHABLE))
    assert [waiting_for(rig, task) for task in (poor, down, later)] == ["budget", "agent", None]


def test_task_that_is_damaged_while_it_waits_stops_no_other(rig):
    rig.create("asks", every(HOUR), ask=["run"])
    rig.live(HOUR)
    rig.store.all("UPDATE tasks SET options = '{'")
    rig.create("other", at(START + 3 * HOUR))
    assert messages(rig.live(2 * HOUR)) == ["other"]


def test_condition_on_the_task_before_spares_the_owner_a_question(rig):
    check = rig.create("Full:", every(HOUR), agent="remind", **{"if": "./is-full.sh"})
    rig.create("Tidy up.", after=[check], ask=["run"], notify="telegram")
    rig.live(HOUR, lambda flight: flight.end("skipped"))
    assert (rig.scheduler.approvals(), rig.reports()) == ([], [])
    rig.live(HOUR, lambda flight: flight.reply("Full: /var"))
    assert [each.arguments["input"] for each in rig.scheduler.approvals()] == [["Full: /var"]]


@pytest.mark.parametrize("schedule", [None, every(7 * DAY)])
def test_approval_that_expires_in_a_chain_is_reported_to_the_channel_at_its_end(rig, schedule):
    rig.create("fetch", schedule, name="fetch", ask=["run"])
    rig.create("digest", after=["fetch"], notify="telegram")
    assert rig.live(9 * DAY) == []
    (report,) = rig.reports()
    assert ("Name: fetch" if schedule else "after fetch") in report and "Nobody approved it within 1d" in report
