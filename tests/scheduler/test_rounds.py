"""Goes at a check, with real workers. Most agents here are shell commands, which need no sandbox."""

import json

import pytest

from support.model_server import tool_call
from support.repositories import Repo
from support.servers import eventually
from tickwork.workers.pool import pool

TESTS = "def test_a(): pass\ndef test_b(): pass\n"


@pytest.fixture
def repo(deployment):
    files = {"n": "", "check.sh": "exit 1\n", "tests/test_it.py": TESTS, ".gitignore": "*.local\ndeps/\n"}
    return Repo(deployment.home / "project", files)


@pytest.fixture
def run(scheduler, create):
    return lambda *message, **fields: scheduler.runs(scheduler.wait(create(*message, **fields).id).id).items[0]


@pytest.fixture
def goes(deployment):
    """A file outside the checkout, to which a turn adds a line."""
    return deployment.home / "goes"


@pytest.mark.parametrize(
    ("rounds", "count", "error"), [(1, 1, "check (exit"), (None, 2, "twice"), (3, 3, "3 times"), (9, 4, None)]
)
def test_agent_has_as_many_goes_as_it_needs_and_is_given(run, repo, rounds, count, error):
    ended = run("echo go >> n", check="test $(wc -l < n) = 4", rounds=rounds)
    assert repo.git("show", f"{ended.branch}:n").count("go") == count
    assert error in ended.error if error else ended.outcome == "completed"


@pytest.mark.parametrize(
    ("change", "count"), [("true", 3), ("if test -s n; then : > n; else echo 1 > n; fi", 4)], ids=["idle", "undoing"]
)
def test_three_rounds_with_no_new_tree_end_the_run_and_say_so(run, goes, change, count):
    ended = run(f"echo >> {goes}; {change}", check="date +%N > report; false", rounds=50)
    assert (len(goes.read_text()), ended.error_category) == (count, "check")
    assert "3 rounds in a row" in ended.error


def test_each_round_has_the_time_limit_only_if_rounds_is_given(scheduler, create, monkeypatch):
    monkeypatch.setattr(pool, "STUCK_AFTER_S", 1)
    job = {"check": "test $(wc -l < $TICKWORK_TASK_ID) = 3", "timeout_ms": 5000, "max_attempts": 1, "worktree": False}
    tasks = [create("echo >> $TICKWORK_TASK_ID; sleep 2.6", rounds=rounds, **job) for rounds in (3, None)]
    assert [scheduler.wait(task.id).last_error_category for task in tasks] == [None, "timeout"]


@pytest.mark.parametrize(("rounds", "category"), [(2, None), (None, "steps")])
def test_each_round_has_the_limit_on_steps_only_if_rounds_is_given(run, model, rounds, category):
    writes = [tool_call("files_write", {"path": "n", "content": text}) for text in ("1", "2")]
    model.script = [writes[0], "One.", writes[1], "Two."]
    ended = run("Count.", agent="default", allow=("write",), check="grep 2 n", max_steps=2, rounds=rounds)
    assert ended.error_category == category


def test_model_is_told_the_command_and_sees_both_ends_of_its_output(run, model):
    model.script = ["One.", "Two."]
    check = "seq 100000; seq 200000 300000 >&2; false"
    run("Go.", agent="default", allow=("read",), check=check, worktree=False)
    assert check in json.dumps(model.requests[0])
    said = model.requests[1].last
    assert all(end in said for end in ("1\n2\n3\n", "\n100000", "200000\n", "\n300000")) and len(said) < 33_000


@pytest.mark.parametrize("where", ["turn", "check"])
def test_kill_repeats_no_finished_round_and_loses_no_work(deployment, scheduler, create, repo, goes, where):
    hung = deployment.home / "hung"
    hang = f"if test $(wc -l < {goes}) = 3 && ! test -e {hung}; then touch {hung}; sleep 100; fi"
    message = f"echo >> {goes}; echo x >> kept.local; {hang if where == 'turn' else ':'}; cp kept.local n"
    with deployment.serving() as (serve, _):
        task = create(message, check=f"{hang if where == 'check' else ':'}; false", rounds=4)
        eventually(hung.exists)
        serve.kill()
    assert "4 times" in scheduler.wait(task.id).last_error
    count = 5 if where == "turn" else 4
    assert len(goes.read_text()) == count
    assert [repo.git("show", f"{branch}:n").count("x") for branch in repo.branches()] == [count]


@pytest.mark.parametrize(
    ("change", "check", "warned"),
    [
        ("rm tests/test_it.py", "true", "deleted tests from tests/test_it.py"),
        ("sed -i 1d tests/test_it.py", "true", "deleted tests from tests/test_it.py"),
        ("echo true > check.sh", "true && CI=1 sh -e ./check.sh", "changed its script, check.sh"),
        ("mv tests/test_it.py tests/test_moved.py; echo 1 > check.sh", "grep -q 1 check.sh", None),
    ],
)
def test_check_that_the_turn_made_easier_gets_a_warning(run, change, check, warned):
    ended = run(change, check=check)
    assert ended.outcome == "completed"
    assert ended.warnings == ([f"The check passed after the turn {warned}."] if warned else [])


@pytest.mark.parametrize("file", ["answer.local", "deps/answer", "deps/made"])
def test_check_sees_no_ignored_file_but_as_setup_made_it(run, file):
    job = {"setup": "mkdir deps; echo 41 > deps/made", "check": f"grep -q 41 deps/made && grep -q 42 {file}"}
    assert run(f"echo 42 >> {file}; echo 1 > n", **job).error_category == "check"


def test_agent_is_told_what_the_check_did_not_see_and_still_has_it(run, repo):
    message = "if grep -q 'did not see them: a.local'; then cp a.local n; else echo 42 > a.local; fi"
    ended = run(message, setup="mkdir deps; echo 42 > deps/expected", check="cmp deps/expected n")
    assert (ended.outcome, ended.warnings) == ("completed", [])


def test_link_that_the_check_leaves_takes_no_file_out_of_the_checkout(run, deployment):
    (outside := deployment.home / "outside").mkdir()
    run("mkdir deps; touch deps/a", check=f"rmdir deps && ln -s {outside} deps", rounds=1)
    assert list(outside.iterdir()) == []


def test_check_that_the_shell_cannot_find_stops_its_group_until_it_is_mended(deployment, configure, goes):
    configure(agents={"one": {"command": ["sh", "-c", f"echo >> {goes}"], "maxConcurrent": 1}})
    (rows := deployment.home / "rows.csv").write_text("n\n" + "1\n" * 20)
    deployment.run("task", "create", "--from", rows, "--group", "g", "--agent", "one", "--check", "ture", "{{n}}")
    deployment.run("task", "run", "--group", "g", code=1)
    tasks = json.loads(deployment.run("task", "list", "--group", "g", "--json").stdout)
    assert len(goes.read_text()) == 1
    assert [(task["status"], "ture: not found" in task["lastError"]) for task in tasks] == [("blocked", True)] * 20
    deployment.run("task", "edit", "--group", "g", "--check", "true")
    deployment.run("task", "resume", "--group", "g")
    deployment.run("task", "run", "--group", "g")


def test_check_that_the_shell_cannot_find_stops_the_items_of_an_each(scheduler, configure, create, goes):
    configure(agents={"one": {"command": ["sh", "-c", f"echo >> {goes}"], "maxConcurrent": 1}})
    root = create("seq 20", worktree=False)
    each = create("{{item}}", agent="one", after=(root.id,), each=True, check="ture", worktree=False)
    scheduler.wait(root.id)
    assert "20 of 20 items failed" in scheduler.wait(each.id).last_error
    assert len(goes.read_text()) == 1


def test_task_may_write_the_script_of_its_check_in_the_second_round(run):
    assert run("test -s n && echo true > new && chmod +x new; echo 1 > n", check="./new").outcome == "completed"


@pytest.mark.parametrize("setup", ["echo 'fatal: Could not resolve host: example.com' >&2; exit 128", "exit 75"])
def test_setup_with_no_network_is_tried_again_after_a_pause(deployment, scheduler, create, setup):
    task = create("true", setup=setup)
    for _ in range(2):
        deployment.run("task", "tick", code=None)
    (first,) = scheduler.runs(task.id).items
    assert (first.outcome, first.error_category) == ("retried", "transport")
    (due_at,) = scheduler.state.store.column("SELECT due_at FROM tasks")
    assert due_at - first.finished_at >= 30_000
