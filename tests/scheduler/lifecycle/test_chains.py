"""Tasks that come after others."""

import pytest

from support.simulated import DAY, HOUR, MINUTE, START, at, every, failing, messages, slots
from tickwork import BadInput, Conflict, Forbidden, Scheduler, StoreError
from tickwork.common import limits
from tickwork.common.text import cut
from tickwork.scheduler.requests import loading, task_tools
from tickwork.scheduler.requests.rights import Caller
from tickwork.store import tasks, usage


def acting(**ways):
    """Turns reply with their message in capitals, but for those that `ways` names."""

    def act(flight):
        way = ways.get(flight.turn.message)
        if way in ("skipped", "hang"):
            return way == "skipped" and flight.end(way)
        return flight.fail(way) if way else flight.reply(flight.turn.message.upper())

    return act


def add(rig, name, *after, schedule=None, **fields):
    return rig.create(name, schedule, name=name, after=list(after), **fields)


def statuses(rig, *names):
    return [rig.task(name).status for name in names]


def handed(flight):
    return [(each.source, each.text, each.failed) for each in flight.go.inputs]


def test_join_waits_for_all_of_its_parents_holds_up_nobody_and_gets_their_replies_in_order(rig):
    add(rig, "a", schedule=at(START + HOUR))
    add(rig, "b")
    add(rig, "join", "a", "b", session="s")
    rig.create("behind", session="s")
    assert sorted(messages(rig.settle(acting()))) == ["b", "behind"]
    assert (rig.task("join").waiting_for, rig.task("join").waiting) == ("task", "It waits for a to end.")
    _, join = rig.live(HOUR, acting())
    assert handed(join) == [("a", "A", False), ("b", "B", False)]


def test_parents_outcome_and_its_followers_start_are_one_commit(rig):
    add(rig, "a")
    add(rig, "b", "a")
    rig.tick()[0].reply()
    with rig.failing_commits(), pytest.raises(StoreError):
        rig.tick()
    assert (rig.task("a").status, rig.task("b").waiting_for) == ("running", "task")
    assert messages(rig.tick()) == ["b"]


@pytest.mark.parametrize("recurs", [False, True])
@pytest.mark.parametrize(
    ("way", "ran"),
    [(None, {"success", "any"}), ("transport", {"failure", "any"}), ("tool", {"failure", "any"}), ("skipped", {"any"})],
)
def test_condition_is_judged_once_retries_are_over(rig, recurs, way, ran):
    add(rig, "root", schedule=every(HOUR) if recurs else None)
    for on in ("success", "failure", "any"):
        add(rig, on, "root", on=on, notify="telegram")
    started = messages(rig.live(HOUR + 10 * MINUTE, acting(root=way)))
    assert started[: started.count("root")] == ["root"] * (3 if way == "transport" else 1)
    assert set(started) == ran | {"root"}
    for on in {"success", "failure"} - ran:
        assert rig.outcomes(on) == ["skipped"]
    assert sum("skipped" in report for report in rig.reports()) == ("failure" in ran)


def test_missed_slot_is_a_failure_and_its_error_is_handed_on(rig):
    add(rig, "root", schedule=every(HOUR), maxLateMs=MINUTE)
    add(rig, "alarm", "root", on="failure")
    rig.jump(HOUR + 10 * MINUTE)
    (alarm,) = rig.settle()
    assert handed(alarm) == [("root", "It could not start within 1m of its slot.", True)]


def test_one_shots_left_behind_are_blocked_and_resuming_their_parent_revives_them(rig):
    add(rig, "a")
    add(rig, "b", "a")
    add(rig, "c", "b", notify="telegram")
    rig.settle(failing("gave_up"))
    assert statuses(rig, "a", "b", "c") == ["failed", "blocked", "blocked"]
    assert rig.task("c").last_error_category == "dependency" and "after a, which failed" in rig.reports()[0]
    assert rig.scheduler.resume("c").status == "blocked"
    rig.scheduler.resume("a")
    assert messages(rig.settle()) == ["a", "b", "c"] and len(rig.reports()) == 2


def test_long_chain_fails_in_one_commit_with_no_recursion(rig):
    last = add(rig, "first")
    for _ in range(1200):
        last = rig.create(after=[last])
    rig.settle(failing("gave_up"))
    assert rig.task(last).status == "blocked" and "after first" in rig.task(last).last_error


@pytest.mark.parametrize("schedule", [at(START + HOUR), every(HOUR)])
def test_cancelling_flows_down_and_fires_no_failure_task(rig, schedule):
    add(rig, "a", schedule=schedule)
    add(rig, "other")
    add(rig, "b", "other", "a", paused=True)
    add(rig, "alarm", "b", on="failure")
    rig.scheduler.cancel("a")
    assert statuses(rig, "b", "alarm") == ["cancelled"] * 2 and messages(rig.live(DAY)) == ["other"]


def test_followers_have_their_roots_slots_and_never_an_older_reply(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "middle", "root")
    add(rig, "last", "root", "middle", on="any")
    assert slots(rig.live(HOUR, acting())) == [START + HOUR] * 3 and rig.task("last").recurring
    *_, last = rig.live(HOUR, acting(middle="skipped"))
    assert (last.go.slot, handed(last)) == (START + 2 * HOUR, [("root", "ROOT", False), ("middle", "", False)])


def test_roots_slots_are_skipped_while_its_chain_runs_with_one_report(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "slow", "root", timeoutMs=DAY)
    add(rig, "digest", "slow", notify="telegram")
    assert messages(rig.play(4 * HOUR, acting(slow="hang"))) == ["root", "slow"]
    assert [(run.outcome, run.count) for run in rig.runs("digest")] == [("skipped", 3)]
    assert rig.outcomes("root") == ["completed", "skipped"] and len(rig.reports()) == 1
    assert messages(rig.live(HOUR, acting())) == ["digest", "root", "slow", "digest"]


def test_task_that_joins_or_is_paused_in_mid_slot_sits_that_slot_out_and_strands_nothing(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "slow", "root")
    add(rig, "paused", "slow")
    add(rig, "last", "paused")
    rig.play(HOUR, acting(slow="hang"))
    add(rig, "new", "root", "slow")
    rig.scheduler.pause("paused")
    assert rig.settle(acting()) == [] and rig.outcomes("paused") == rig.outcomes("last") == ["skipped"]
    rig.scheduler.resume("paused")
    assert sorted(messages(rig.live(HOUR, acting()))) == ["last", "new", "paused", "root", "slow"]


def test_pause_in_mid_slot_is_reported_once_and_the_slot_can_be_finished(rig):
    add(rig, "root", schedule=every(DAY))
    add(rig, "middle", "root")
    add(rig, "last", "middle", notify="telegram")
    add(rig, "alarm", "middle", on="failure")
    *_, middle = rig.play(DAY, acting(middle="hang"))
    rig.scheduler.pause("middle")
    middle.fail("transport")
    assert rig.settle(acting()) == [] and rig.outcomes("middle") == ["retried", "skipped"]
    (report,) = rig.reports()
    assert "Name: middle" in report and "paused in mid-slot" in report
    rig.scheduler.resume("middle")
    rig.run_now("middle")
    again = rig.settle(acting())
    assert (messages(again), slots(again)) == (["middle", "last"], [START + DAY] * 2)


def test_part_that_was_paused_before_the_slot_skips_it_quietly(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "middle", "root", notify="telegram")
    add(rig, "last", "middle", notify="telegram")
    rig.scheduler.pause("middle")
    assert messages(rig.live(2 * HOUR, acting())) == ["root", "root"] and rig.reports() == []
    assert [(run.outcome, run.count) for name in ("middle", "last") for run in rig.runs(name)] == [("skipped", 2)] * 2


def test_slots_that_a_paused_root_drops_are_recorded_all_the_way_down(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "middle", "root")
    add(rig, "last", "middle")
    rig.scheduler.pause("last")
    rig.play(HOUR, acting(root="transport"))
    rig.scheduler.pause("root")
    rig.live(2 * HOUR)
    rig.scheduler.resume("root")
    for name in ("root", "middle", "last"):
        assert (rig.runs(name)[-1].outcome, rig.runs(name)[-1].count) == ("skipped", 3)


def test_follower_that_is_run_by_hand_repeats_its_slot_and_revives_what_it_left_behind(rig):
    add(rig, "root", schedule=every(DAY))
    add(rig, "middle", "root")
    add(rig, "last", "middle")
    with pytest.raises(Conflict, match="Run root instead"):
        rig.run_now("middle")
    rig.live(DAY, acting(middle="gave_up"))
    rig.run_now("middle")
    again = rig.settle(acting())
    assert (messages(again), slots(again)) == (["middle", "last"], [START + DAY] * 2)


def test_follower_whose_failures_cost_money_is_slowed(rig):
    add(rig, "root", schedule=every(MINUTE))
    add(rig, "paid", "root", agent="program")
    assert messages(rig.live(2 * HOUR, acting(paid="tool"))).count("paid") == 4


def test_chain_follows_an_edit_of_its_roots_schedule_or_of_its_links(rig):
    add(rig, "root", schedule=at(START + DAY))
    add(rig, "next", "root")
    rig.scheduler.edit("root", {"schedule": every(HOUR)})
    assert messages(rig.live(2 * HOUR)) == ["root", "next"] * 2
    assert not rig.scheduler.edit("next", {"after": None}).recurring
    assert messages(rig.live(HOUR)) == ["next", "root"]


def test_task_after_a_group_waits_for_every_member_even_those_not_yet_inserted(rig, monkeypatch):
    monkeypatch.setattr(loading, "PART_TASKS", 2)
    with monkeypatch.context() as dying:
        dying.setattr(loading, "_insert_staged", lambda *_, **__: None)
        rig.scheduler.create_many([{"userMessage": f"m{n}"} for n in range(5)], group="g")
    add(rig, "sum", "group:g")
    for member in rig.scheduler.list(group="g").items:
        rig.scheduler.cancel(member.id)
    *members, last = rig.live(MINUTE, acting())
    assert (len(members), [text for _, text, _ in handed(last)]) == (3, ["M2", "M3", "M4"])


def test_group_with_a_failure_blocks_its_follower_and_a_cancelled_group_cancels_it(rig):
    rig.scheduler.create_many([{"userMessage": "a"}, {"userMessage": "b"}], group="g")
    add(rig, "sum", "group:g")
    rig.settle(acting(b="gave_up"))
    assert "1 of 2 failed" in rig.task("sum").last_error
    rig.scheduler.resume_group("g")
    assert rig.task("sum").status == "pending"
    rig.scheduler.cancel_group("g")
    assert rig.task("sum").status == "cancelled"


@pytest.mark.parametrize(
    ("reply", "limit", "cause"),
    [("x" * 500, 400, "the limit is 400"), (cut("x" * 300_000, limits.REPLY_CHARS), 10**7, "was cut at 200,000")],
    ids=["too large", "cut"],
)
def test_input_that_cannot_be_whole_fails_the_slot(rig, monkeypatch, reply, limit, cause):
    monkeypatch.setattr(limits, "INPUT_BYTES", limit)
    add(rig, "a")
    add(rig, "b", "a")
    assert messages(rig.settle(lambda flight: flight.reply(reply))) == ["a"]
    assert rig.task("b").status == "failed" and cause in rig.task("b").last_error


def test_pruning_keeps_a_parent_for_as_long_as_its_follower_may_run(rig):
    add(rig, "early")
    add(rig, "late", schedule=at(START + DAY))
    add(rig, "join", "early", "late")
    rig.settle(acting())
    assert rig.scheduler.prune(0) == 0
    assert handed(rig.live(DAY, acting())[-1])[0] == ("early", "EARLY", False)
    assert rig.scheduler.prune(0) == 3 and rig.store.all("SELECT * FROM links") == []


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda rig: add(rig, "x", "nobody"), BadInput, "no task .nobody. to come after"),
        (lambda rig: add(rig, "x", "group:none"), BadInput, "no group"),
        (lambda rig: add(rig, "x", "a", schedule=every(HOUR)), BadInput, "place of a schedule"),
        (lambda rig: add(rig, "x", "b", "other"), BadInput, "two schedules, those of a and other"),
        (lambda rig: add(rig, "x", on="failure"), BadInput, "Add --after"),
        (lambda rig: add(rig, "x", "a", "b", each=True), BadInput, "one task"),
        (lambda rig: add(rig, "x", "a", each=True, on="any"), BadInput, "needs a reply"),
        (lambda rig: rig.scheduler.edit("b", {"after": ["c"]}), BadInput, "cycle: b after c after b"),
        (lambda rig: rig.scheduler.edit("b", {"after": ["b"]}), BadInput, "cycle"),
        (lambda rig: rig.scheduler.edit("other", {"after": ["a"]}), BadInput, "place of a schedule"),
        (lambda rig: rig.scheduler.edit("once", {"schedule": every(HOUR)}), BadInput, "two schedules"),
        (
            lambda rig: rig.scheduler.create_many([{"userMessage": "x", "after": ["sum"], "key": "k"}], group="g"),
            BadInput,
            "cycle",
        ),
    ],
)
def test_chain_that_makes_no_sense_is_refused_with_the_cause_and_nothing_changes(rig, change, error, cause):
    add(rig, "a", schedule=every(HOUR))
    add(rig, "other", schedule=every(HOUR))
    add(rig, "once")
    add(rig, "b", "a")
    add(rig, "c", "b", "once")
    rig.scheduler.create_many([{"userMessage": "member"}], group="g")
    add(rig, "sum", "group:g")
    before = rig.scheduler.list().items
    with pytest.raises(error, match=cause):
        change(rig)
    assert rig.scheduler.list().items == before


def test_follower_has_its_own_rights_and_a_turn_cannot_cancel_one_with_more(rig):
    parent = add(rig, "parent", schedule=at(START + DAY), session="s")
    add(rig, "strong", "parent", allow=["shell"])
    weak = rig.create(after=["strong"], caller=Scheduler.on(rig.state, Caller(origin="http")))
    assert rig.task(weak).allow == ("read", "tasks")
    turn = tasks.get(rig.store, rig.scheduler.find(rig.create(session="s")))
    answer, _ = task_tools.answer(rig.state, turn, "tasks.cancel", f'{{"taskId": "{parent}"}}')
    assert "more rights" in answer and statuses(rig, "parent", "strong") == ["pending"] * 2


def test_turn_cannot_come_after_what_it_could_not_read(rig):
    rig.scheduler.create_many([{"userMessage": "member"}], group="g")
    turn = Caller(origin="agent", trigger="agent", parent=tasks.get(rig.store, rig.scheduler.find(rig.create())))
    for ref in (add(rig, "private"), "group:g"):
        with pytest.raises((BadInput, Forbidden)):
            rig.create(after=[ref], caller=Scheduler.on(rig.state, turn))


def test_command_with_no_serve_follows_its_own_chain_and_no_other(rig):
    for name, after in (("late", ()), ("root", ()), ("unrelated", ()), ("next", ["root"]), ("join", ["next", "late"])):
        add(rig, name, *after)
    rig.leader.reach = None
    with rig.ask_to_run("root") as request:
        rig.lead_request(request)
        assert sorted(messages(rig.settle())) == ["join", "late", "next", "root"]
        assert request.poll() and request.counts().completed == 4


def damage(rig, name):
    rig.store.all("UPDATE tasks SET options = '{' WHERE name = ?", [name])


def test_follower_of_a_group_does_not_wait_for_a_member_that_has_come_to_recur(rig):
    later = {"userMessage": "b", "name": "b", "schedule": at(START + DAY)}
    rig.scheduler.create_many([{"userMessage": "a"}, later], group="g")
    add(rig, "sum", "group:g")
    rig.settle()
    rig.scheduler.edit("b", {"schedule": every(DAY)})
    assert messages(rig.settle()) == ["sum"]


def test_root_that_cancels_itself_leaves_no_follower_waiting_for_a_slot(rig):
    root = add(rig, "root", schedule=every(HOUR))
    add(rig, "last", "root")
    rig.scheduler.pause(add(rig, "paused", "root"))
    rig.jump(HOUR)
    rig.tick()
    turn = tasks.get(rig.store, rig.scheduler.find(root))
    task_tools.answer(rig.state, turn, "tasks.cancel", f'{{"taskId": "{root}"}}')
    assert messages(rig.settle()) == ["last"]
    rig.scheduler.resume("paused")
    assert statuses(rig, "root", "last", "paused") == ["cancelled"] * 3


def test_damaged_follower_is_a_failure_in_each_slot_and_is_cancelled_with_its_chain(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "broken", "root")
    add(rig, "alarm", "broken", on="failure")
    damage(rig, "broken")
    assert "next slot of root" in rig.task("broken").waiting
    assert messages(rig.live(2 * HOUR)) == ["root", "alarm"] * 2
    rig.scheduler.cancel("root")
    assert statuses(rig, "broken", "alarm") == ["cancelled"] * 2


def test_damaged_follower_does_not_stop_an_edit_of_its_root(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "broken", "root")
    damage(rig, "broken")
    rig.scheduler.edit("root", {"schedule": every(MINUTE)})
    assert messages(rig.live(MINUTE)) == ["root"]


def test_task_that_is_given_a_parent_between_attempts_waits_for_it(rig):
    add(rig, "parent", schedule=at(START + DAY))
    add(rig, "late")
    rig.settle(failing("transport"))
    rig.scheduler.edit("late", {"after": ["parent"]})
    assert messages(rig.live(DAY)) == ["parent", "late"]


def test_retry_waits_for_a_parent_that_is_being_run_again(rig):
    add(rig, "root", schedule=every(DAY))
    add(rig, "middle", "root")
    add(rig, "last", "middle")
    rig.live(DAY, acting(last="transport"))
    rig.run_now("middle")
    (middle,) = rig.tick()
    rig.jump(HOUR)
    assert rig.tick() == []
    middle.reply("again")
    assert [handed(flight) for flight in rig.settle()] == [[("middle", "again", False)]]


def test_member_that_recurs_through_a_chain_does_not_keep_its_group_from_reporting(rig):
    add(rig, "root", schedule=every(HOUR))
    members = [{"userMessage": "once"}, {"userMessage": "again", "after": ["root"]}]
    rig.scheduler.create_many(members, group="g", defaults={"notify": "telegram"})
    rig.settle()
    (report,) = rig.reports()
    assert "1 task: 1 completed" in report


def test_member_that_recurs_through_a_chain_reports_its_own_failure(rig):
    add(rig, "root", schedule=every(HOUR))
    rig.scheduler.create_many([{"userMessage": "a", "after": ["root"]}], group="g", defaults={"notify": "telegram"})
    rig.live(HOUR, acting(a="tool"))
    (report,) = rig.reports()
    assert "A tool error." in report


def test_damaged_follower_of_a_busy_chain_does_not_stop_the_tick(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "slow", "root", ask=["run"], notify="telegram")
    add(rig, "broken", "slow")
    rig.live(HOUR)
    damage(rig, "broken")
    rig.live(HOUR)
    assert "still busy" in rig.reports()[-1]


def test_forecast_has_a_follower_once(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "next", "root")
    assert [task.label for task in usage.recurring(rig.store)] == ["root", "next"]


@pytest.mark.parametrize("ask", [lambda rig: rig.ask_to_run("a"), lambda rig: rig.scheduler.ask_to_drain()])
def test_command_follows_a_chain_that_got_ahead_of_it(rig, ask):
    for name, after in (("a", ()), ("b", ["a"]), ("c", ["b"])):
        add(rig, name, *after)
    request = ask(rig)
    select = request._select

    def select_slowly():
        bounds = select()
        rig.tick()[0].reply()
        assert messages(rig.tick()) == ["b"]
        return bounds

    request._select = select_slowly
    with request:
        assert not request.poll()
        rig.pool.flights[0].reply()
        assert messages(rig.tick()) == ["c"] and not request.poll()
        rig.settle()
        assert request.poll()


def test_pruning_keeps_the_parents_of_a_failed_task_that_it_keeps(rig):
    add(rig, "first")
    add(rig, "flaky", "first")
    add(rig, "later", schedule=at(START + DAY))
    add(rig, "last", "flaky", "later")
    rig.settle(acting(flaky="gave_up"))
    assert rig.scheduler.prune(0) == 0
    rig.scheduler.resume("flaky")
    assert messages(rig.live(DAY, acting())) == ["flaky", "later", "last"]


def test_follower_that_is_set_aside_is_logged(rig):
    add(rig, "root")
    broken = add(rig, "broken", "root")
    damage(rig, "broken")
    rig.tick()[0].reply()
    rig.tick()
    (line,) = rig.work.events.errors
    assert line.startswith(f"{broken} is blocked. Its stored schedule, options or steps cannot be used")


def test_running_a_root_whose_chain_is_busy_finishes_that_slot_and_does_not_wait_for_the_next(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "last", "root", ask=["run"])
    rig.live(HOUR)
    rig.scheduler.approve(rig.scheduler.approvals()[0].id)
    with rig.ask_to_run("root") as request:
        rig.lead_request(request)
        assert not request.poll()
        assert messages(rig.settle()) == ["last"]
        assert request.poll()


def test_report_of_a_skipped_part_counts_no_attempt(rig):
    add(rig, "root", schedule=every(HOUR))
    last = add(rig, "last", "root", notify="telegram")
    rig.live(HOUR, failing("tool"))
    (report,) = rig.reports()
    assert report.startswith(f"⏭ Scheduled task skipped\nTask: last (chain {last})\nName: last\n\nError [dependency]")


def test_running_a_root_whose_chain_cannot_go_on_says_so(rig):
    add(rig, "root", schedule=every(HOUR))
    add(rig, "setup", paused=True)
    add(rig, "last", "root", "setup")
    rig.live(HOUR)
    with pytest.raises(Conflict, match="root is still on its last slot"):
        rig.run_now("root")
