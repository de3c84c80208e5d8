import shutil
from contextlib import closing

import pytest

from support.atomic_agent import CREATED, AtomicAgent
from support.simulated import DAY, HOUR, MINUTE, START, messages, slots
from tickwork.common.errors import BadInput
from tickwork.common.records import At, Cron
from tickwork.scheduler.files import atomic_import


@pytest.fixture
def old(tmp_path):
    with closing(AtomicAgent(tmp_path / "atomic")) as made:
        yield made


@pytest.fixture
def bring(rig, old, monkeypatch):
    monkeypatch.setattr(atomic_import, "_PART", 2)
    return lambda **how: atomic_import.from_atomic_agent(rig.scheduler, old.directory, **how)


@pytest.mark.parametrize("in_use", [True, False])
def test_source_stays_byte_for_byte(old, bring, in_use):
    old.add()
    if not in_use:
        old.close()
    before = old.files()
    assert bring().live == 1
    assert old.files() == before


def test_copy_that_a_checkpoint_overtook_is_taken_again(old, bring, monkeypatch):
    old.add()
    copy, pending = shutil.copyfile, ["PRAGMA wal_checkpoint(TRUNCATE)"]

    def overtaken(source, target):
        copy(source, target)
        if pending:
            old.db.execute(pending.pop())

    monkeypatch.setattr(shutil, "copyfile", overtaken)
    assert bring().live == 1


def test_live_tasks_arrive_paused_and_a_second_import_adds_nothing(rig, old, bring):
    ids = [old.add(), old.add(status="running"), old.add("interval", {"everyMs": HOUR})]
    assert bring(dry_run=True).live == 3
    assert rig.scheduler.list().items == []
    bring()
    first = rig.scheduler.list().items
    assert [(task.id, task.status) for task in first[::-1]] == [(each, "paused") for each in ids]
    assert rig.live(DAY) == []
    assert bring() == atomic_import.AtomicImport(known=3, blocks=[])
    assert rig.scheduler.list().items == first


def test_later_activation_skips_what_has_ended_there_or_was_paused_here(rig, old, bring):
    waiting, done_there, paused_here = old.add(), old.add(), old.add("interval", {"everyMs": HOUR})
    bring()
    rig.run_now(paused_here)
    rig.settle()
    old.db.execute("UPDATE tasks SET status = 'completed' WHERE id = ?", [done_there])
    assert bring(activate=True).activated == 1
    assert [rig.task(each).status for each in (waiting, done_there, paused_here)] == ["pending", "paused", "paused"]


def test_activated_tasks_keep_their_times_phase_and_order(rig, old, bring):
    old.add(user_message="second", session_id="chat", created_at=CREATED + 50)
    old.add(user_message="first", session_id="chat")
    old.add("interval", {"everyMs": HOUR}, scheduled_for=START + 7 * MINUTE)
    old.add("at", {"at": START + 30 * MINUTE})
    daily = old.add("cron", {"expression": "0 9 * * *"}, scheduled_for=START + HOUR)
    bring(activate=True)
    assert messages(rig.settle()) == ["first", "second"]
    assert slots(rig.live(70 * MINUTE)) == [START + minutes * MINUTE for minutes in (7, 30, 60, 67)]
    assert rig.task(daily).schedule == Cron("0 9 * * *", "UTC")


def test_ended_tasks_keep_their_record_and_never_run(rig, old, bring):
    failure = {"last_error": "refused", "last_error_cat": "transport", "attempts": 3, "completed_at": CREATED + 9}
    failed = old.add(status="failed", origin="http", session_id="chat", notify="gone", **failure)
    misread = old.add("at", {"at": 2027}, status="completed")
    old.add("cron", {"expression": "* * * * *"}, status="cancelled")
    assert bring(activate=True).ended == 3
    assert rig.live(HOUR) == []
    task = rig.task(failed)
    assert (task.status, task.origin, task.session_id, task.notify) == ("failed", "http", "chat", "gone")
    assert (task.last_error, task.last_error_category, task.attempts) == ("refused", "transport", 3)
    assert (task.created_at, task.updated_at, task.completed_at) == (CREATED + 1, CREATED + 1000, CREATED + 9)
    assert rig.task(misread).schedule == At(2027)


def test_task_from_outside_gains_no_directory(rig, old, bring):
    typed, remote, hooked = old.add(), old.add(origin="http"), old.add(origin="http", trigger_source="webhook")
    bring()
    assert rig.task(typed).workdir
    assert (rig.task(remote).workdir, rig.task(hooked).workdir, rig.task(hooked).allow) == (None, None, ("read",))


def test_each_bad_row_is_listed_with_its_cause_and_the_rest_arrive(rig, old, bring):
    causes = {
        old.add("cron", {"expression": "0 0 30 2 *"}): "never fires",
        old.add("interval", schedule_value="{"): "not valid JSON",
        old.add("interval", {"everyMs": 1}): "too close",
        old.add("weekly"): "schedule_kind",
        old.add(status="dozing"): "status",
        old.add(user_message="x" * 16_001): "16,000",
        old.add(user_message=b"\xff"): "user_message",
        old.add(created_at="yesterday"): "created_at",
        old.add(id="7"): "Its id",
    }
    good = old.add()
    refused = dict(bring().refused)
    assert refused.keys() == causes.keys()
    assert [task_id for task_id, cause in causes.items() if cause not in refused[task_id]] == []
    assert [task.id for task in rig.scheduler.list().items] == [good]


def test_task_whose_channel_is_not_set_up_waits_for_a_later_import(rig, old, bring):
    task, secrets = old.add(notify="telegram"), rig.state.directory / "secrets.env"
    kept = secrets.read_text()
    secrets.unlink()
    assert "telegram pair" in dict(bring().refused)[task]
    secrets.write_text(kept)
    bring()
    assert rig.task(task).notify == "telegram"


def test_ended_task_does_not_vouch_for_the_channel_of_a_live_one(rig, old, bring):
    (rig.state.directory / "secrets.env").unlink()
    old.add(notify="telegram", status="completed")
    live = old.add(notify="telegram")
    assert list(dict(bring().refused)) == [live]


def test_what_is_not_its_store_is_refused(rig, old, bring, tmp_path):
    old.db.execute("DROP TABLE tasks")
    with pytest.raises(BadInput, match="no table of tasks"):
        bring()
    with pytest.raises(BadInput, match="Tickwork's own"):
        atomic_import.from_atomic_agent(rig.scheduler, rig.state.directory)
    with pytest.raises(BadInput, match="No such file"):
        atomic_import.from_atomic_agent(rig.scheduler, tmp_path)
    (tmp_path / "tasks.sqlite").write_text("words " * 100)
    with pytest.raises(BadInput, match="not a database"):
        atomic_import.from_atomic_agent(rig.scheduler, tmp_path)
