import shutil
from pathlib import Path

import pytest

from support.repositories import Repo
from support.simulated import DAY, HOUR, MINUTE, START, at, every, failing
from tickwork.common import limits
from tickwork.common.errors import BadInput
from tickwork.scheduler import Scheduler
from tickwork.scheduler.diagnostics import inbox, listing
from tickwork.store import runs


def read(rig, **page):
    return inbox.read(rig.scheduler, **page)


def entries(rig):
    return [(entry.kind, entry.label, entry.count) for entry in read(rig).entries]


def saying(text, **more):
    return lambda flight: flight.reply(text, **more)


def test_failure_stays_with_its_time_and_cause_after_a_success_and_a_pause(rig):
    task = rig.create(name="nightly", schedule=every(HOUR))
    rig.live(HOUR, failing("gave_up"))
    rig.live(HOUR, saying("All well."))
    rig.scheduler.pause(task)
    assert [(each.kind, each.task_id, each.at, each.text) for each in read(rig).entries] == [
        ("failed", task, START + HOUR, "A gave_up error."),
        ("reply", task, START + 2 * HOUR, "All well."),
    ]


def test_missed_slots_are_counted_though_a_later_one_ran(rig):
    rig.create(name="hourly", schedule=every(HOUR))
    rig.create(name="once", schedule=at(START + HOUR), maxLateMs=MINUTE)
    rig.jump(4 * HOUR)
    rig.settle(saying("NO_REPLY"))
    assert sorted(entries(rig)) == [("missed", "hourly", 3), ("missed", "once", 1)]


def test_retries_skips_and_silence_are_no_news_but_a_warning_is(rig):
    rig.create(name="watch", schedule=every(HOUR))
    rig.live(HOUR, failing("model"))
    for act in (saying("NO_REPLY"), saying(" \n"), lambda flight: flight.end("skipped")):
        rig.live(HOUR, act)
    assert entries(rig) == []
    rig.live(HOUR, saying("NO_REPLY", warnings=["A tool was denied."]))
    rig.live(HOUR)
    assert [(entry.kind, entry.text, entry.run.warnings) for entry in read(rig).entries] == [
        ("reply", "", ["A tool was denied."]),
        ("reply", "done", []),
    ]


def test_one_failure_outlasts_the_quiet_runs_that_push_it_out_of_the_history(rig, monkeypatch):
    monkeypatch.setattr(limits, "RUNS_KEPT", 5)
    rig.create(schedule=every(MINUTE))
    rig.live(MINUTE, failing("tool"))
    rig.live(20 * MINUTE, saying("NO_REPLY"))
    assert [entry.text for entry in read(rig).entries] == ["A tool error."]


def test_job_that_fires_every_minute_is_one_entry(rig):
    rig.create(name="digest")
    rig.create(name="ping", schedule=every(MINUTE))
    rig.live(HOUR)
    assert entries(rig) == [("reply", "ping", 60), ("reply", "digest", 1)]
    assert (read(rig).entries[0].since, read(rig).entries[0].at) == (START + MINUTE, START + HOUR)


def test_group_is_one_entry_under_its_failures(rig):
    rig.scheduler.create_many([{"userMessage": str(n)} for n in range(30)], group="reviews")
    rig.settle(lambda flight: flight.fail("tool") if flight.turn.message in "34" else flight.reply())
    (entry,) = read(rig).entries
    assert (entry.kind, entry.group, entry.counts) == ("failed", "reviews", {"failed": 2, "reply": 28})
    assert read(rig).counts == {"failed": 1}
    inbox.mark_seen(rig.scheduler, entry.mark)
    assert entries(rig) == []


def test_branch_is_an_entry_even_with_no_reply(rig):
    rig.create(name="fix")
    rig.settle(saying("NO_REPLY", branch=("tickwork/fix", "1 file changed", "c0ffee")))
    assert [(entry.kind, entry.run.branch) for entry in read(rig).entries] == [("branch", "tickwork/fix")]


def test_branch_that_is_saved_after_its_run_was_cancelled_is_an_entry(rig):
    task = rig.create(name="fix")
    (flight,) = rig.tick()
    rig.scheduler.cancel(task)
    flight.end("stopped")
    rig.settle()
    assert entries(rig) == []
    runs.set_branch(rig.store, rig.scheduler.find(task), flight.go.slot, "tickwork/fix", "1 file changed", "c0ffee")
    assert entries(rig) == [("branch", "fix", 1)]


@pytest.mark.parametrize("mark_of", [lambda page: page.mark, lambda page: page.entries[0].mark], ids=["all", "one"])
def test_marking_spares_what_came_after_the_reading_and_a_run_that_was_open(rig, mark_of):
    rig.create(name="slow")
    (slow,) = rig.tick()
    rig.create(name="ping", schedule=every(MINUTE))
    others = lambda flight: flight is slow or flight.reply()  # noqa: E731
    rig.play(3 * MINUTE, others)
    mark = mark_of(read(rig))
    rig.play(2 * MINUTE, others)
    rig.settle()
    for _ in range(2):
        inbox.mark_seen(rig.scheduler, mark)
        assert entries(rig) == [("reply", "slow", 1), ("reply", "ping", 2)]


def test_old_mark_covers_nothing_new_after_the_inbox_was_emptied_or_pruned(rig):
    rig.create()
    rig.settle()
    old = read(rig)
    assert rig.scheduler.prune(0) == 1
    assert entries(rig) == []
    rig.create(name="new")
    rig.settle()
    for mark in (old.mark, old.entries[0].mark):
        inbox.mark_seen(rig.scheduler, mark)
    assert entries(rig) == [("reply", "new", 1)]


def test_every_failure_is_on_some_page_and_all_pages_can_be_cleared(rig):
    failed = [rig.create() for _ in range(62)]
    rig.settle(failing("tool"))
    replied = [rig.create() for _ in range(20)]
    rig.settle()
    pages = [read(rig, limit=25, offset=offset) for offset in range(0, 100, 25)]
    found = [entry.task_id for page in pages for entry in page.entries]
    assert (sorted(found[:62]), sorted(found[62:])) == (sorted(failed), sorted(replied))
    assert [page.more for page in pages] == [True, True, True, False]
    assert pages[0].counts == {"failed": 62, "reply": 20}
    inbox.mark_seen(rig.scheduler, pages[0].mark)
    assert entries(rig) == []


def test_approvals_come_first_and_stay_until_they_are_decided(rig):
    rig.create(name="note")
    task = rig.create(name="deploy", ask=["run"])
    rig.scheduler.create_many([{"userMessage": "x", "ask": ["run"]}] * 3, group="batch")
    rig.settle()
    assert entries(rig) == [("approval", "deploy", 1), ("approval", "batch", 3), ("reply", "note", 1)]
    assert [read(rig, limit=1, offset=n).entries[0].label for n in range(3)] == ["deploy", "batch", "note"]
    inbox.mark_seen(rig.scheduler, read(rig).mark)
    first = read(rig).entries[0]
    assert (first.task_id, len(entries(rig))) == (task, 2)
    rig.scheduler.deny(first.approval.id)
    assert entries(rig) == [("approval", "batch", 3)]


def test_each_is_one_entry_and_its_items_are_in_no_list(rig):
    feed = rig.create("feed", name="feed")
    rig.create("Read {{item}}", name="read", after=[feed], each=True)
    rig.settle(lambda flight: flight.reply("a\nb\nc"))
    assert entries(rig) == [("reply", "read", 1), ("reply", "feed", 1)]
    for text in ("", "read"):
        assert {task.name for task in listing.browse(rig.scheduler, text=text).items} <= {"feed", "read"}


def test_slot_that_a_failed_parent_left_behind_is_a_failure(rig):
    rig.create(name="child", after=[rig.create(name="root", schedule=every(HOUR))])
    rig.live(HOUR, failing("tool"))
    assert sorted(entries(rig)) == [("failed", "child", 1), ("failed", "root", 1)]


def test_review_stays_through_a_clearing_and_goes_once_a_branch_is_merged(deployment, scheduler):
    repo = Repo(deployment.home / "project", {"a.txt": "a\n"})
    fields = {"agent": "shell", "workdir": str(repo.path), "worktree": True, "schedule": every(DAY)}
    task = scheduler.create({"userMessage": "echo new > new", **fields})
    scheduler.run(task.id)
    (first,) = repo.branches()
    for number in range(9):
        repo.git("branch", f"tickwork/older-{number}-{task.id[-8:]}", first)
    scheduler.run(task.id)
    page = inbox.read(scheduler)
    assert [entry.kind for entry in page.entries] == ["review", "branch"]
    inbox.mark_seen(scheduler, page.mark)
    (entry,) = inbox.read(scheduler).entries
    assert (entry.task_id, "10 branches await review" in entry.text) == (task.id, True)
    repo.git("merge", "--squash", first)
    repo.commit({})
    assert inbox.read(scheduler).entries == []


def test_store_of_format_1_shows_what_went_wrong_and_none_of_its_replies(deployment):
    shutil.copy(Path(__file__).parents[2] / "reliability/stored/format-1.sqlite", deployment.state_dir / "tasks.sqlite")
    with Scheduler(deployment.state_dir) as scheduler:
        found = inbox.read(scheduler).entries
        (group,) = (item for item in listing.browse(scheduler).items if isinstance(item, listing.Folded))
        assert group.total == len(scheduler.list(group=group.name).items) > 0
    assert {"blocked", "failed", "failing"} <= {entry.name for entry in found}
    assert {entry.kind for entry in found} <= {"failed", "missed"}


def test_inbox_and_list_read_no_more_as_a_group_grows(rig):
    def instructions(count):
        rig.scheduler.create_many([{"userMessage": "x", "key": f"{count} {n}"} for n in range(count)], group="g")
        rig.settle()
        counted = []
        rig.store.db.connection().set_progress_handler(lambda: bool(counted.append(1)), 10)
        assert len(read(rig).entries) == len(listing.browse(rig.scheduler).items) == 1
        return len(counted)

    small = instructions(10)
    assert instructions(1000) < 1.5 * small


@pytest.mark.parametrize("mark", ["", "all", "1-2", "1-2.3.4", "9" * 30, "١"])
def test_bad_mark_is_refused(rig, mark):
    with pytest.raises(BadInput, match="not a mark"):
        inbox.mark_seen(rig.scheduler, mark)


def test_later_runs_hide_no_other_error_warning_or_branch(rig):
    rig.create(schedule=every(HOUR))
    for category in ("tool", "gave_up", "tool", "check"):
        rig.live(HOUR, failing(category))
    for warning in ("one", "two", "two"):
        rig.live(HOUR, saying("ok", warnings=[warning]))
    for name in ("a", "b"):
        rig.live(HOUR, saying("ok", branch=(name, "1 file changed", "c0ffee")))
    failed, warned, branched = read(rig).entries
    assert [each.error for each in failed.earlier] == ["A tool error.", "A gave_up error."]
    assert (warned.warnings, [each.warnings for each in warned.earlier]) == (["two"], [["one"]])
    assert [each.branch for each in branched.earlier] == ["a"]
    inbox.mark_seen(rig.scheduler, read(rig, limit=2).safe_mark)
    assert [entry.kind for entry in read(rig).entries] == ["branch"]


def test_group_counts_and_quotes_only_the_rows_that_are_still_failed(rig):
    rig.scheduler.create_many([{"userMessage": cause} for cause in ("tool", "gave_up", "check")], group="g")
    rig.settle(lambda flight: flight.fail(flight.turn.message))
    (entry,) = read(rig).entries
    rig.scheduler.resume(entry.task_id)
    rig.settle()
    (later,) = read(rig).entries
    assert later.counts == {"failed": 2, "reply": 1} and later.text != entry.text
    rig.scheduler.resume_group("g")
    rig.settle(saying("ok", warnings=["A tool was denied."]))
    (entry,) = read(rig).entries
    assert (entry.kind, entry.counts, entry.warnings) == ("reply", {"reply": 3}, ["A tool was denied."])
    assert read(rig).counts == {"reply": 1}
