import pytest

from support.simulated import HOUR, at, failing
from tickwork.common.records import Usage
from tickwork.scheduler import BadInput, StoreError
from tickwork.scheduler.requests import loading

NOTIFY = {"notify": "telegram", "maxAttempts": 1}


def add(rig, *keys, group="g", defaults=NOTIFY, **fields):
    new = [{"userMessage": key, "key": key, **fields} for key in keys]
    return rig.scheduler.create_many(new, group=group, defaults=defaults)


def counts(rig):
    return [report.splitlines()[1] for report in rig.reports()]


def test_one_report_with_counts_and_cost_comes_in_the_commit_of_the_last_end(rig):
    add(rig, *"abc")
    first, second, last = rig.tick()
    last.reply(usage=Usage(10, 5, 0.25))
    first.fail("model")
    rig.tick()
    second.reply(usage=Usage(10, 5, 0.5))
    with rig.failing_commits(), pytest.raises(StoreError):
        rig.tick()
    assert rig.reports() == []
    rig.tick()
    assert rig.reports() == [
        "❌ Group ended: g\n3 tasks: 2 completed, 1 failed\nCost: $0.75\n\n"
        "First error, at key a [model]: A model error.\nTry again: tickwork task resume --group g\n"
        "Results: tickwork task results --group g --csv"
    ]


def test_cancel_that_ends_the_group_reports_once_though_its_turns_close_later(rig):
    add(rig, *"ab")
    rig.tick()
    rig.scheduler.cancel_group("g")
    assert counts(rig) == ["2 tasks: 2 cancelled"]
    rig.settle()
    assert len(rig.reports()) == 1


def test_report_comes_again_after_a_resume_or_an_addition_and_for_nothing_else(rig):
    add(rig, "a")
    rig.settle(failing("model"))
    rig.scheduler.edit_group("g", {"maxSteps": 3})
    add(rig, "a")
    rig.scheduler.resume_group("g")
    rig.settle()
    add(rig, "b", defaults={})
    rig.settle()
    assert counts(rig) == ["1 task: 1 failed", "1 task: 1 completed", "2 tasks: 2 completed"]


def test_paused_task_keeps_the_group_open(rig):
    add(rig, "a", paused=True)
    add(rig, "b")
    rig.settle()
    assert rig.reports() == []
    rig.scheduler.resume_group("g")
    rig.settle()
    assert counts(rig) == ["2 tasks: 2 completed"]


def test_group_has_not_ended_while_its_load_has_parts_left(rig, monkeypatch):
    monkeypatch.setattr(loading, "PART_TASKS", 2)
    monkeypatch.setattr(rig.store, "make_way", rig.settle)
    add(rig, *"abcde")
    rig.settle()
    assert counts(rig) == ["5 tasks: 5 completed"]


def test_task_with_a_schedule_reports_for_itself_and_holds_up_no_group(rig):
    add(rig, "later", schedule=at(rig.now + HOUR))
    add(rig, "now")
    rig.live(2 * HOUR)
    assert [report.splitlines()[0] for report in rig.reports()] == ["✅ Group ended: g", "✅ Scheduled task completed"]
    assert counts(rig)[0] == "1 task: 1 completed"


def test_lines_with_a_channel_of_their_own_keep_their_reports(rig):
    add(rig, *"ab", defaults={}, notify="telegram")
    rig.settle()
    assert ["Scheduled task" in report for report in rig.reports()] == [True, True]


def test_edit_gives_a_group_a_channel_or_takes_it_away(rig):
    add(rig, *"ab", defaults={})
    add(rig, *"ab", group="quiet")
    with pytest.raises(BadInput, match="no channel"):
        rig.scheduler.edit_group("g", {"notify": "pigeon"})
    rig.scheduler.edit_group("g", {"notify": "telegram"})
    rig.scheduler.edit_group("quiet", {"notify": None})
    rig.settle()
    assert [report.splitlines()[0] for report in rig.reports()] == ["✅ Group ended: g"]


def test_pruned_group_leaves_no_channel_to_a_later_one_of_its_name(rig):
    add(rig, "a")
    rig.settle()
    rig.scheduler.prune(0)
    add(rig, "a", defaults={})
    assert rig.scheduler.group("g").notify is None


def test_report_tells_of_the_warnings_and_the_nominal_cost_of_the_tasks(rig):
    add(rig, *"abc", defaults=NOTIFY | {"notifyOn": "failure"})
    clean, *warned = rig.tick()
    rig.store.all("UPDATE runs SET nominal_usd = 0.5")
    clean.reply()
    for turn in warned:
        turn.reply(warnings=("A tool was denied.",))
    rig.tick()
    (report,) = rig.reports()
    assert "Cost: $1.50, nominal, on a subscription\n" in report
    assert "\nTasks with warnings: 2. The first, at key b:\n⚠️ A tool was denied.\n" in report


def test_group_that_notifies_on_failure_tells_of_that_and_of_the_recovery_alone(rig):
    add(rig, "a", defaults=NOTIFY | {"notifyOn": "failure"})
    rig.settle()
    add(rig, "b", defaults=NOTIFY | {"notifyOn": "failure"})
    rig.settle(failing("model"))
    rig.scheduler.resume_group("g")
    rig.settle()
    add(rig, "c", defaults=NOTIFY | {"notifyOn": "failure"})
    rig.settle()
    assert counts(rig) == ["2 tasks: 1 completed, 1 failed", "2 tasks: 2 completed"]
    assert "Working again." in rig.reports()[1]


@pytest.mark.parametrize(("said", "reports"), [(" \n", 0), ("NO_REPLY", 0), ("Found one.", 1)])
def test_group_that_notifies_on_output_reports_if_any_task_had_some(rig, said, reports):
    add(rig, "a", "b", defaults=NOTIFY | {"notifyOn": "output"})
    for turn, reply in zip(rig.tick(), (said, ""), strict=True):
        turn.reply(reply)
    rig.tick()
    assert len(rig.reports()) == reports
