from unittest import mock

import apsw
import pytest

from support.simulated import DAY, HOUR, MINUTE, START, Rig, at, cron, every, failing
from tickwork.common.errors import TickworkError
from tickwork.scheduler.files import applying, task_file
from tickwork.store import queue

HOURLY = '[[task]]\nname = "hourly"\nmessage = "look"\nevery = "1h"\n'
DAILY = '[tasks.daily]\nmessage = "sum up"\ncron = "0 9 * * *"\n'
ONCE = '[[task]]\nname = "once"\nmessage = "ring"\nat = 2027-01-04 09:00:00\n'
NOW = '[[task]]\nname = "now"\nmessage = "go"\n'


@pytest.fixture
def apply(rig, tmp_path, monkeypatch):
    """Gives what was done to each task."""
    monkeypatch.chdir(tmp_path)

    def apply(text, name="tasks.toml", **how):
        (tmp_path / name).write_text(text)
        return [change.action for change in applying.apply(rig.scheduler, tmp_path / name, **how)]

    return apply


def everything(rig):
    return rig.scheduler.list().items


def test_applying_twice_changes_nothing_and_a_dry_run_nothing_at_all(rig, apply):
    assert apply(HOURLY + DAILY, dry_run=True) == ["create", "create"]
    assert everything(rig) == []
    apply(HOURLY + DAILY)
    before = everything(rig)
    rig.jump(MINUTE)
    assert apply(HOURLY + DAILY) == ["keep", "keep"]
    assert everything(rig) == before


@pytest.mark.parametrize("prune", [False, True])
def test_a_new_name_alone_renames_the_task_and_doubles_nothing(rig, apply, prune):
    chain = HOURLY + '[[task]]\nname = "hourly-mail"\nmessage = "send"\nafter = "hourly"\n'
    apply(chain)
    ids = [task.id for task in everything(rig)]
    for done in ("update", "keep"):
        assert apply(chain.replace('"hourly', '"watch'), prune=prune) == [done, done]
    assert [(task.id, task.name) for task in everything(rig)] == list(zip(ids, ["watch-mail", "watch"], strict=True))


@pytest.mark.parametrize("more", ['env = {DISK = "/home"}', 'workdir = "/"', 'session = "other"'])
def test_a_like_job_under_another_name_does_not_take_over_a_task(apply, more):
    apply(HOURLY)
    assert apply(HOURLY.replace("hourly", "other") + more) == ["create", "unlisted"]


def test_stored_limit_that_cannot_be_kept_stops_neither_its_file_nor_an_export(rig, apply):
    job = HOURLY + 'agent = "shell"\n'
    apply(job)
    with rig.state.store.transaction():
        rig.state.store.all("UPDATE tasks SET options = json_set(options, '$.maxTokens', 5)")
    job += "max-tokens = 5\n"
    assert apply(job + DAILY) == ["keep", "create"]
    assert apply("\n".join(task_file.export(rig.scheduler)), name="all.toml") == ["keep", "keep"]
    for changed in (job.replace("= 5", "= 6"), job + job.replace("hourly", "another")):
        with pytest.raises(TickworkError, match="cannot be kept"):
            apply(changed)


def test_update_keeps_id_history_and_phase(rig, apply):
    apply(HOURLY)
    rig.live(HOUR + 20 * MINUTE)
    assert apply(HOURLY.replace("look", "look again") + 'timeout = "2m"\n') == ["update"]
    (task,) = everything(rig)
    assert (task.user_message, task.timeout_ms, task.scheduled_for) == ("look again", 2 * MINUTE, START + 2 * HOUR)
    assert rig.outcomes(task.id) == ["completed"]
    apply(HOURLY.replace("1h", "1d"))
    assert (rig.task(task.id).timeout_ms, rig.task(task.id).scheduled_for) == (None, rig.now + DAY)


def test_one_shot_runs_once_whether_overdue_completed_pruned_or_moved(rig, apply, tmp_path):
    apply(ONCE + NOW)
    rig.jump(DAY)
    assert apply(ONCE + NOW) == ["keep", "keep"]
    assert len(rig.settle()) == 2
    rig.scheduler.prune(0)
    assert apply(ONCE.replace("ring", "ring twice") + NOW) == ["keep", "keep"]
    (tmp_path / "tasks.toml").unlink()
    assert apply(ONCE + NOW, "moved.toml") == ["keep", "keep"]
    assert apply(ONCE.replace("01-04", "02-01") + NOW, "moved.toml") == ["create", "keep"]
    assert rig.scheduler.prune(0) == 1


def test_prune_cancels_only_what_this_file_made(rig, apply):
    rig.create(name="hourly", schedule=every(HOUR))
    apply(DAILY, "other.toml")
    assert apply(HOURLY + ONCE) == ["update", "create"]
    assert apply("") == ["unlisted", "unlisted"]
    apply("", prune=True)
    assert {t.name: t.status for t in everything(rig)} == {"hourly": "pending", "daily": "pending", "once": "cancelled"}
    assert apply(HOURLY + ONCE) == ["keep", "create"]


def test_moved_file_takes_its_tasks_along(rig, apply, tmp_path):
    apply(HOURLY + DAILY)
    (tmp_path / "tasks.toml").unlink()
    assert apply(HOURLY + DAILY, "moved.toml") == ["keep", "keep"]
    assert apply(HOURLY, "moved.toml", prune=True) == ["keep", "cancel"]


def test_two_files_cannot_fight_over_a_name_but_may_hand_a_task_over(rig, apply, tmp_path):
    apply(HOURLY)
    assert apply(HOURLY, "copy.toml") == ["keep"]
    assert apply("", "copy.toml", prune=True) == []
    with pytest.raises(TickworkError, match=r"tasks\.toml has a different task of this name"):
        apply(HOURLY.replace("look", "other"), "copy.toml")
    (tmp_path / "tasks.toml").write_text(DAILY)
    assert apply(HOURLY.replace("look", "other"), "copy.toml") == ["update"]
    assert apply(DAILY, prune=True) == ["create"]


def test_name_never_selects_a_task_of_a_caller_with_fewer_rights(rig, apply):
    theirs = rig.create("theirs", every(HOUR), name="hourly", caller=rig.webhook)
    assert apply(HOURLY) == ["create"]
    assert rig.task(theirs).user_message == "theirs"


def test_ambiguous_name_is_refused(rig, apply):
    ids = [rig.create(name="hourly", schedule=every(HOUR)) for _ in range(2)]
    with pytest.raises(TickworkError, match=ids[0]):
        apply(HOURLY)
    assert apply(HOURLY + f'id = "{ids[1]}"') == ["update"]


def test_file_undoes_its_own_pause_and_not_the_owners(rig, apply):
    apply(HOURLY + "paused = true\n")
    assert rig.live(2 * HOUR) == []
    assert apply(HOURLY) == ["update"]
    assert len(rig.live(HOUR)) == 1
    rig.scheduler.pause("hourly")
    assert apply(HOURLY) == ["keep"]
    assert apply(HOURLY + "paused = false\n") == ["update"]
    assert rig.task("hourly").status == "pending"


def test_member_of_a_group_stays_in_it_while_a_file_looks_after_it(rig, apply):
    rig.scheduler.create_many([{"userMessage": "look", "name": "hourly", "schedule": every(HOUR)}], group="g")
    assert apply(HOURLY + "paused = true\n") == ["update"]
    assert apply(HOURLY) == ["update"]
    assert apply("", prune=True) == ["unlisted"]
    assert [(task.group, task.status) for task in everything(rig)] == [("g", "pending")]


def test_chain_that_a_file_creates_paused_runs_once_it_is_resumed(rig, apply):
    chain = HOURLY + '{0}[[task]]\nname = "next"\nmessage = "then"\nafter = "hourly"\n{0}'
    apply(chain.format("paused = true\n"))
    assert rig.live(2 * HOUR) == []
    assert apply(chain.format("")) == ["update", "update"]
    assert len(rig.live(HOUR)) == 2


def test_prune_during_a_run_stops_it(rig, apply):
    apply(HOURLY)
    rig.jump(HOUR)
    (flight,) = rig.tick()
    apply("", prune=True)
    rig.tick()
    assert flight.stopped


def test_blocked_one_shot_is_mended_in_place(rig, apply):
    apply(NOW)
    rig.settle(failing("steps"))
    assert apply(NOW + "max-steps = 50\n") == ["update"]
    assert [(task.status, task.max_steps) for task in everything(rig)] == [("blocked", 50)]


def test_workdir_is_relative_to_the_file_and_stays_when_apply_runs_elsewhere(rig, apply, tmp_path, monkeypatch):
    (tmp_path / "project" / "src").mkdir(parents=True)
    text = HOURLY + 'workdir = "src"\n' + DAILY
    apply(text, "project/tasks.toml")
    assert [task.workdir for task in everything(rig)] == [str(tmp_path), str(tmp_path / "project" / "src")]
    monkeypatch.chdir("/")
    assert apply(text, "project/tasks.toml") == ["keep", "keep"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (DAILY + 'agent = "nobody"', "task 'daily': agent: There is no agent"),
        (DAILY + 'workdir = "missing"', "task 'daily': workdir: "),
        (DAILY + 'notify = "pigeon"', "task 'daily': notify: "),
        (ONCE.replace("2027", "2026"), "task 'once': at: .* is in the past"),
        (NOW + 'every = "1ms"', "task 'now': every: "),
        ('session = "another"', "task 'hourly': session: "),
    ],
)
def test_error_in_one_task_changes_none(rig, apply, bad, cause):
    apply(HOURLY)
    before = everything(rig)
    with pytest.raises(TickworkError, match=cause):
        apply(HOURLY.replace("look", "changed") + bad)
    assert everything(rig) == before


def test_failed_write_changes_none(rig, apply):
    with mock.patch.object(queue, "refresh", side_effect=apsw.IOError("disk")), pytest.raises(TickworkError):
        apply(HOURLY)
    assert everything(rig) == []


def varied_tasks(rig):
    rig.create("unnamed", every(90 * MINUTE), context={"a": None}, timeoutMs=1500, allow=[], fresh=True)
    rig.create("twin\r\none", cron("0 9 * * *"), name="twin", session="shared", context={"a": {"b": [1]}})
    rig.create('twin """\ntwo', at(START + HOUR + 1), name="twin", session="shared", agent="program", **{"if": "true"})
    rig.create("overdue", at(START - DAY), notify="telegram", agent="priced", maxCostUsd=0.5)
    rig.create("remote", every(HOUR), caller=rig.webhook)
    rig.scheduler.create_many([{"userMessage": "grouped", "schedule": every(DAY)}], group="g")
    rig.scheduler.pause(rig.create("resting", every(HOUR)))


def test_export_then_apply_never_doubles_a_job(rig, apply):
    varied_tasks(rig)
    text, before = "\n".join(task_file.export(rig.scheduler)), everything(rig)
    assert apply(text) == ["keep"] * len(before)
    assert everything(rig) == before
    rig.live(2 * HOUR)
    rig.scheduler.edit(before[-1].id, {"name": "renamed"})
    assert "create" not in apply(text, "again.toml")


def test_export_keeps_a_limit_that_was_set_to_its_default_value(rig):
    rig.create(name="unset", schedule=every(HOUR))
    rig.create(name="set", schedule=every(HOUR), maxSteps=25)
    assert ["max-steps" in table for table in task_file.export(rig.scheduler)] == [False, True]


def test_export_makes_the_same_tasks_on_another_machine(rig, tmp_path):
    varied_tasks(rig)
    tables = task_file.export(rig.scheduler)
    (tmp_path / "tasks.toml").write_text("\n".join(tables))
    other = Rig(tmp_path / "other")
    with other.scheduler:
        applying.apply(other.scheduler, tmp_path / "tasks.toml")
        assert task_file.export(other.scheduler) == tables
        assert len(other.scheduler.list(session="shared").items) == 2


def test_stored_place_of_holidays_is_not_judged_again(rig, apply):
    text = DAILY + 'except-holidays = "GB"\n'
    with pytest.raises(TickworkError, match="ambiguous"):
        apply(text)
    with mock.patch("tickwork.scheduler.schedules.holidays.resolve", str):
        apply(text)
    assert apply(text) == ["keep"]
