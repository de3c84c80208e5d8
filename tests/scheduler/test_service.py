"""The Python API, with this process leading."""

import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tickwork.common.locks import LEADER_PREFIX, Lock
from tickwork.scheduler import At, BadInput, Conflict, Cron, Drain, Every, NewTask, NotFound, Waiting
from tickwork.scheduler.requests import loading
from tickwork.store import tasks


def remind(message="hello", **fields):
    return NewTask(user_message=message, agent="remind", **fields)


def in_an_hour():
    return At(int(time.time() * 1000) + 3_600_000)


def test_wait_runs_only_the_task_and_those_ahead_of_it(scheduler):
    ahead, wanted, behind = (scheduler.create(remind(word, session_id="s")) for word in ("a", "b", "c"))
    elsewhere = scheduler.create(remind())
    assert scheduler.wait(wanted.id).result == "b"
    assert [scheduler.get(task.id).status for task in (ahead, behind, elsewhere)] == ["completed", "pending", "pending"]
    assert scheduler.get(elsewhere.id).session_id is None


def test_drain_completes_20000_tasks_once_each_in_order_on_several_workers(scheduler, configure):
    configure(workers={"count": 2})
    group = scheduler.create_many(remind(str(n), session_id=f"s{n % 1000}") for n in range(20_000)).group
    assert scheduler.drain() == Drain(drained=20_000, completed=20_000)
    results = list(scheduler.results(group))
    assert [result.result for result in results] == [str(n) for n in range(20_000)]
    runs = scheduler.runs(limit=30_000).items[::-1]
    assert len(runs) == 20_000
    sessions = {}
    for run in runs:
        sessions.setdefault(run.session_id, []).append(run)
    for turns in sessions.values():
        assert [int(run.reply) for run in turns] == sorted(int(run.reply) for run in turns)
        assert all(a.finished_at <= b.started_at for a, b in pairwise(turns))
        assert len({run.worker_pid for run in turns}) == 1
    assert len({run.worker_pid for run in runs}) == 2


def test_threads_that_wait_at_once_share_one_leader(scheduler):
    tasks = [scheduler.create(remind(str(n))) for n in range(6)]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda task: scheduler.wait(task.id).result, tasks)) == list("012345")
    assert len(scheduler.runs().items) == 6


def test_script_without_a_main_guard_is_not_run_again_by_workers(deployment, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from tickwork.scheduler import Scheduler\n"
        "scheduler = Scheduler()\n"
        "print(scheduler.wait(scheduler.create({'userMessage': 'once', 'agent': 'remind'}).id).result)\n"
    )
    done = subprocess.run([sys.executable, script], env=deployment.env, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("once\n", "")


def test_worker_does_not_import_from_the_current_directory(deployment):
    (deployment.home / "random.py").write_text("raise SystemExit('not the standard library')")
    task = deployment.task("create", "--agent", "shell", "--message", 'echo "[$PYTHONSAFEPATH]"')
    assert task["result"].strip() == "[]"


def test_wait_that_times_out_leaves_the_task_queued(scheduler):
    task = scheduler.create(remind(schedule=in_an_hour()))
    with pytest.raises(Waiting, match="1 task is still queued"):
        scheduler.wait(task.id, timeout=0)
    assert scheduler.get(task.id).status == "pending"


def test_repeated_key_gives_the_first_task(scheduler):
    first = scheduler.create(remind("first", key="k"))
    with pytest.warns(UserWarning, match="stays as it is"):
        assert scheduler.create(remind("second", key="k")).id == first.id
    assert len(scheduler.list().items) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"userMessage": ""}, "userMessage"),
        ({"userMessage": " \n"}, "blank"),
        ({"userMessage": "x" * 16_001}, "16,?000"),
        ({"sessionId": "a\nb"}, "cannot be printed"),
        ({"agent": "nobody"}, "no agent named"),
        ({"notify": "telegram"}, "telegram pair"),
        ({"notify": "pigeon"}, "no channel named"),
        ({"workdir": "missing"}, "does not exist"),
        ({"allow": ["root"]}, "not a grant"),
        ({"agent": "shell", "allow": ["read"]}, "grants cannot bind"),
        ({"schedule": {"kind": "every", "everyMs": 10}}, "shortest interval"),
        ({"schedule": {"kind": "at", "at": 1798880000}}, r"Pass milliseconds \(1798880000000\)\.$"),
        ({"context": {"a": "x" * 70_000}}, "context is larger"),
        ({"context": {"a": object()}}, "only what JSON can"),
        ({"maxAttempt": 2}, "maxAttempts"),
    ],
)
def test_bad_task_is_refused_with_its_cause_and_nothing_is_written(scheduler, fields, cause):
    with pytest.raises(BadInput, match=cause):
        scheduler.create({"userMessage": "hello", "sessionId": "s", **fields})
    assert scheduler.list().items == []
    assert scheduler.sessions() == []


def test_text_that_sqlite_cannot_hold_is_replaced(scheduler):
    assert scheduler.create(remind("a\0b\ud800c", name="\0")).user_message == "a\ufffdb\ufffdc"


def test_load_is_all_or_nothing_and_names_the_line(scheduler, monkeypatch):
    monkeypatch.setattr(loading, "PART_TASKS", 2)
    with pytest.raises(BadInput, match=r"Line 7: .*Nothing was stored"):
        scheduler.load(io.BytesIO(b'{"userMessage": "a"}\n' * 5 + b'\n{"userMessage": 5}\n'))
    assert scheduler.list().items == []


def test_line_that_turns_a_switch_off_wins_over_the_default(scheduler):
    lines = b'{"userMessage": "a", "fresh": false}\n{"userMessage": "b", "noRepeat": false}\n'
    scheduler.load(io.BytesIO(lines), defaults={"fresh": True, "noRepeat": True})
    assert [(task.fresh, task.no_repeat) for task in scheduler.list().items] == [(True, False), (False, True)]


def test_second_load_into_a_group_adds_only_new_keys(scheduler):
    scheduler.create_many([remind("a"), remind("b", key="b")], group="g")
    assert scheduler.create_many([remind("a"), remind("b", key="b"), remind("c")], group="g").created == 1
    assert [result.key for result in scheduler.results("g")] == ["1", "b", "3"]
    with pytest.raises(BadInput, match="Task 2: task 1 has the key"):
        scheduler.create_many([remind(key="same"), remind(key="same")])


def test_accepted_load_is_finished_though_its_loader_died(scheduler, monkeypatch):
    monkeypatch.setattr(loading, "PART_TASKS", 2)
    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr(tasks, "unstage", lambda *_: sys.exit())
        scheduler.create_many((remind(str(n), session_id="s") for n in range(7)), group="g")
    assert scheduler.drain().completed == 7
    assert [run.reply for run in scheduler.runs().items] == list("6543210")


def test_name_that_is_used_again_means_the_live_task(scheduler):
    live = scheduler.create(remind(name="plan"))
    for _ in range(7):
        scheduler.cancel(scheduler.create(remind(name="plan")).id)
    assert scheduler.get("plan").id == live.id
    scheduler.cancel("plan")
    with pytest.raises(BadInput, match="several tasks"):
        scheduler.get("plan")


def test_task_is_found_by_id_prefix_or_name_and_an_ambiguous_name_lists_its_matches(scheduler):
    one, two, other = (scheduler.create(remind(name=name)) for name in ("twin", "twin", "other"))
    assert {scheduler.get(ref).id for ref in (other.id, other.id[:12], other.id[2:12], "other")} == {other.id}
    with pytest.raises(BadInput, match=f"{two.id}.*{one.id}"):
        scheduler.get("twin")
    with pytest.raises(NotFound):
        scheduler.get("")


def test_pages_of_a_filtered_list_hold_each_match_once_newest_first(scheduler):
    tasks = [scheduler.create(remind(session_id=f"s{n % 2}")) for n in range(12)]
    for task in tasks[::3]:
        scheduler.pause(task.id)
    scheduler.cancel(tasks[2].id)
    found, cursor = [], None
    while not found or cursor:
        page = scheduler.list(status=["paused", "Pending"], session="s0", limit=2, cursor=cursor)
        found, cursor = found + page.items, page.next_cursor
    assert [task.id for task in found] == [tasks[n].id for n in (10, 8, 6, 4, 0)]
    assert scheduler.list(session="unknown").items == []


def test_edit_keeps_what_it_does_not_name_and_null_restores_a_default(scheduler):
    task = scheduler.create(remind(schedule=Cron("0 9 * * *", "UTC"), max_attempts=7, context={"a": 1}))
    edited = scheduler.edit(task.id, {"userMessage": "new", "maxAttempts": None})
    assert (edited.user_message, edited.max_attempts, edited.context) == ("new", 3, {"a": 1})
    assert (edited.schedule, edited.scheduled_for) == (task.schedule, task.scheduled_for)
    scheduler.cancel(task.id)
    with pytest.raises(Conflict):
        scheduler.edit(task.id, {"name": "late"})


def test_prune_removes_ended_tasks_and_leaves_live_ones_and_named_sessions(scheduler):
    scheduler.create_many([remind(), remind("kept", session_id="chat")])
    live = scheduler.create(remind(schedule=Every(3_600_000)))
    scheduler.drain()
    assert scheduler.prune(3_600_000) == 0
    assert scheduler.prune(0) == 2
    assert [task.id for task in scheduler.list().items] == [live.id]
    assert scheduler.runs().items == []
    assert {session.id for session in scheduler.sessions()} == {"chat", live.session_id}
    assert [step.content for step in scheduler.session("chat")[1][0]] == ["kept", "kept"]


def test_waiting_task_says_why(scheduler):
    assert "No scheduler is running" in scheduler.create(remind()).waiting
    assert scheduler.create(remind(schedule=in_an_hour())).waiting is None
    asked = scheduler.create(remind()).id
    with scheduler.ask_to_run(scheduler.find(asked)), Lock.new(scheduler.state.directory, LEADER_PREFIX):
        assert "next free place" in scheduler.get(asked).waiting


def test_changing_a_returned_task_changes_nothing_that_is_stored_or_run(scheduler):
    new = NewTask(user_message="echo $TICKWORK_CONTEXT", agent="shell", context={"a": 1}, schedule=in_an_hour())
    task = scheduler.create(new)
    task.context["a"], task.schedule.at = 2, 5
    assert scheduler.get(task.id).schedule == new.schedule
    assert scheduler.run(task.id).result == '{"a":1}'


def test_old_run_shows_the_message_that_it_ran(scheduler):
    task = scheduler.create(NewTask(user_message="first", agent="remind", schedule=Every(3_600_000))).id
    for message in ("second", "third"):
        scheduler.run(task)
        scheduler.edit(task, {"userMessage": "never run"})
        scheduler.edit(task, {"userMessage": message})
    scheduler.run(task)
    said = [[step.content for step in scheduler.steps(run)] for run in scheduler.runs(task).items]
    assert said == [["third"] * 2, ["second"] * 2, ["first"] * 2]


def test_package_exports_the_api_without_loading_it_for_workers():
    program = """
import sys, tickwork.workers.process
assert "peewee" not in sys.modules
import tickwork.scheduler
from tickwork import *
assert all(issubclass(globals()[name], getattr(tickwork.scheduler, name)) for name in tickwork.scheduler.__all__)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
