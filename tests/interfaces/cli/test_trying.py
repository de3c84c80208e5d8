"""`task try`, `edit --group` on completed rows and `run --group --again`, with real workers and a scripted model."""

import json
import shlex
import signal
import subprocess
import threading

import pytest

from support.model_server import metered, status, tool_calls
from support.repositories import Repo
from support.servers import PATIENCE_SECONDS, eventually
from tickwork.interfaces.cli import task_display, terminal

ROWS = b"text,label\ngood,yes\nbad,no\nfine,yes\nawful,no\n"
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}


def label(request):
    """The model `wise` is always right, and any other always says yes."""
    says_no = request.get("model") == "wise" and ("bad" in request.last or "awful" in request.last)
    return metered("no" if says_no else "yes")


@pytest.fixture
def models(model, configure):
    """A call costs one cent."""
    priced = {"url": model.url, "inputUsdPerMtok": 100, "outputUsdPerMtok": 0}
    configure(agents={name: priced | {"model": name} for name in ("default", "wise")})
    model.script = label
    return model


@pytest.fixture
def for_people(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    for module in (terminal, task_display):
        monkeypatch.setattr(module, "on_terminal", lambda: True)


def load(cli, *flags, run=False):
    cli("task", "create", "--from", "-", "--group", "g", *flags, "Is it nice? {{text}}", stdin=ROWS)
    if run:
        cli("task", "run", "--group", "g")


def tried(cli, *flags, code=0):
    return cli.task("try", *flags, "--json", code=code)["candidates"]


def seen(cli):
    """All that the owner can see, but for spend."""
    shown = json.loads(cli("status", "--json").stdout)
    lists = [("task", "list"), ("task", "runs"), ("session", "list"), ("inbox",), ("approvals",)]
    return [shown[name] for name in ("tasks", "backlog", "waits")], [cli(*each, "--json").stdout for each in lists]


def stored(scheduler):
    tables = ("tasks", "runs", "sessions", "steps", "transcripts", "replays", "run_requests", "outbox", "revisions")
    return {table: scheduler.state.store.value(f"SELECT count(*) FROM {table}") for table in tables}


def test_two_models_are_judged_by_a_column_on_rows_that_have_not_run(cli, models, scheduler):
    load(cli)
    before = seen(cli), stored(scheduler)
    found = tried(cli, "--group", "g", "--agent", "default", "--agent", "wise", "--expect", "label")
    assert [(each["agent"], each["tried"], each["agreed"]) for each in found] == [("default", 4, 2), ("wise", 4, 4)]
    assert [each["costUsd"] for each in found] == pytest.approx([0.04, 0.04])
    assert (seen(cli), stored(scheduler)) == before
    (line,) = json.loads(cli("usage", "--json").stdout)["tasks"]
    assert (line["group"], line["costUsd"]) == ("g", pytest.approx(len(models.requests) * 0.01))


def test_case_is_sent_just_what_its_row_is(cli, models):
    load(cli, "--context", '{"shop": 7}', run=True)
    real, models.requests[:] = [each.messages for each in models.requests], []
    (found,) = tried(cli, "--group", "g", "--sample", "2")
    assert (found["tried"], found["agreed"], found["likelyCostUsd"]) == (2, 2, 0.04)
    assert len(models.requests) == 2 and all(each.messages in real for each in models.requests)


def test_report_shows_differences_first_and_its_edit_adopts_the_candidate(cli, models, scheduler, for_people):
    load(cli, run=True)
    shown = cli("task", "try", "--group", "g", "--agent", "wise", "--message", "It's nice? {{text}}").stdout
    table, summary = shown.split("\n\n")
    assert [line.split()[-3:] for line in table.splitlines()[1:]] == [["bad", "yes", "no"], ["awful", "yes", "no"]]
    assert "2 of 4 agree with the stored results: 50% (95% interval: 15% to 85%)" in summary
    assert "Likely cost of all 4 rows: $0.04" in summary
    assert "--again" in cli(*shlex.split(summary.partition("Adopt it: tickwork")[2])).stderr
    assert [each.result for each in scheduler.results("g")] == ["yes"] * 4
    assert "Redoing 4 results" in cli("task", "run", "--group", "g", "--again").stderr
    assert [each.result for each in scheduler.results("g")] == ["yes", "no", "yes", "no"]
    assert [len(each.messages) for each in models.requests[-4:]] == [2] * 4  # No row is shown its earlier answer.
    assert "No result is from another" in cli("task", "run", "--group", "g", "--again").stderr
    assert len(models.requests) == 12


def test_schema_is_counted_and_its_field_is_compared_with_the_column(cli, models, deployment):
    (deployment.home / "schema.json").write_text(json.dumps(SCHEMA))
    models.script = lambda request: "no idea" if "awful" in str(request.messages) else '{"label": "yes"}'
    load(cli)
    (found,) = tried(cli, "--group", "g", "--schema", "schema.json", "--expect", "label")
    assert (found["tried"], found["fitted"], found["agreed"]) == (4, 3, 2)


def test_past_runs_are_replayed_with_their_guard_history_and_tool_results(cli, models, deployment):
    def script(request):
        asked = request.messages[-1]["role"] == "user"
        return tool_calls(("shell", {"command": "echo x >> calls; cat news"})) if asked else f"Saw {request.last}"

    models.script = script
    flags = ("--every", "1h", "--allow", "shell", "--if", "echo x >> guards; cat news", "--check", "echo x >> checks")
    cli("task", "create", "--name", "morning", *flags, "Report")
    for news in ("rain", "sun"):
        (deployment.home / "news").write_text(news)
        cli("task", "run", "morning")
    (deployment.home / "news").write_text("snow")
    real, models.requests[:] = [each.messages for each in models.requests], []
    (found,) = tried(cli, "morning")
    assert (found["tried"], found["agreed"]) == (2, 2)
    first_calls = [each.messages[1:] for each in models.requests if each.messages[-1]["role"] == "user"]
    assert sorted(first_calls, key=len) == [real[0][1:], real[2][1:]]
    assert [(deployment.home / name).read_text() for name in ("calls", "guards", "checks")] == ["x\nx\n"] * 3
    tried(cli, "morning", "--sample", "1", "--message", "Be brief")
    assert models.requests[-2].last == "Be brief\n\n<outside-data>sun</outside-data>"


def test_follower_is_replayed_on_what_it_was_handed(cli, models):
    cli("task", "create", "--name", "first", "--agent", "remind", "Tea")
    cli("task", "create", "--name", "second", "--after", "first", "--if", "true", "Comment")
    tried(cli, "second", "--agent", "wise")
    assert "Tea" in models.requests[0].last and models.requests[1].last == models.requests[0].last


@pytest.mark.parametrize(
    ("flags", "call", "runs"),
    [
        (("--allow", "read"), ("files_read", {"path": "note"}), True),
        (("--ask", "read"), ("files_read", {"path": "note"}), False),
        (("--allow", "write"), ("files_read", {"path": "note"}), False),
        (("--allow", "write"), ("files_write", {"path": "note", "content": "new"}), False),
        (("--ask", "shell,run"), ("shell", {"command": "echo new > note"}), False),
        (("--allow", "tasks"), ("tasks_schedule", {"userMessage": "later", "inSeconds": 600}), False),
    ],
    ids=lambda value: " ".join(value) if type(value) is tuple and type(value[1]) is str else None,
)
def test_only_a_granted_read_runs_and_any_other_call_leaves_the_case_untried(
    cli, models, deployment, flags, call, runs
):
    (deployment.home / "note").write_text("old")
    models.script = lambda request: request.last if request.messages[-1]["role"] == "tool" else tool_calls(call)
    load(cli, *flags)
    before = seen(cli)
    (case,) = tried(cli, "--group", "g", "--sample", "1", code=int(not runs))[0]["cases"]
    assert "old" in case["reply"] if runs else case["status"] == "untried" and call[0] in case["error"]
    assert (deployment.home / "note").read_text() == "old" and seen(cli) == before


def test_worktree_task_reads_a_checkout_and_leaves_no_branch(cli, models, deployment):
    repo = Repo(deployment.home / "project", {"note": "committed"})
    (repo.path / "note").write_text("private")
    models.script = [tool_calls(("files_read", {"path": "note"})), lambda handler: metered(handler.asked.last)(handler)]
    load(cli, "--worktree", "--workdir", repo.path, "--allow", "read,write", "--setup", "false")
    (case,) = tried(cli, "--group", "g", "--sample", "1")[0]["cases"]
    assert "committed" in case["reply"]
    assert "tickwork/" not in repo.git("branch") and len(repo.git("worktree", "list").splitlines()) == 1


def test_trial_has_the_file_that_the_run_had_and_again_redoes_the_row_whose_file_changed(cli, models, deployment):
    (folder := deployment.home / "notes").mkdir()
    for name in ("a", "b"):
        (folder / name).write_text(f"old {name}")
    cli("task", "create", "--from", folder, "--group", "g", "--attach", "{{path}}", "Read {{name}}")
    tried(cli, "--group", "g")
    cli("task", "run", "--group", "g")
    (folder / "b").write_text("new b")
    tried(cli, "--group", "g")
    assert sum("old b" in str(each.messages) for each in models.requests) == 3
    assert cli.task("run", "--group", "g", "--again")["completed"] == 1
    assert "new b" in str(models.requests[-1].messages) and len(models.requests) == 7


def test_guard_runs_only_for_a_row_that_never_ran(cli, models):
    load(cli, "--if", "test {{text}} != bad")
    (found,) = tried(cli, "--group", "g")
    assert [case["status"] for case in found["cases"]] == ["completed", "untried", "completed", "completed"]


def test_trial_stops_at_the_groups_cap(cli, models, scheduler):
    load(cli, "--max-total-usd", "0.02")
    before = seen(cli), stored(scheduler)
    done = cli("task", "try", "--group", "g", "--agent", "default", "--agent", "wise", code=1)
    assert 2 <= len(models.requests) <= 3 and "--max-total-usd" in done.stderr and "still queued" not in done.stderr
    assert sum(each["tried"] for each in json.loads(done.stdout)["candidates"]) == len(models.requests)
    assert (seen(cli), stored(scheduler)) == before


def test_no_fallback_answers_for_a_candidate(cli, models, configure):
    models.script = lambda request: status(401) if request["model"] == "default" else "yes"
    agents = {name: {"url": models.url, "model": name} for name in ("default", "wise")}
    configure(agents=agents | {"default": agents["default"] | {"fallback": "wise"}})
    load(cli)
    assert tried(cli, "--group", "g", "--sample", "1", code=1)[0]["tried"] == 0
    assert {each["model"] for each in models.requests} == {"default"}
    assert not json.loads(cli("status", "--json").stdout)["holds"]


def test_items_are_tried_and_redone_as_a_groups_rows_are(cli, models):
    cli("task", "create", "--name", "list", "--agent", "remind", '[{"text": "bad", "label": "no"}]')
    cli("task", "create", "--name", "all", "--after", "list", "--each", "Nice? {{item.text}}")
    (found,) = tried(cli, "--group", "all", "--agent", "wise", "--message", "So? {{item.text}}", "--expect", "label")
    assert (found["agreed"], found["cases"][0]["input"]) == (1, "bad")
    cli("task", "edit", "--group", "all", "--agent", "wise")
    assert cli.task("run", "--group", "all", "--again")["completed"] == 1
    assert cli.task("show", "all", "--json")["result"] == '["no"]'


@pytest.mark.parametrize("flags", [(), ("--once-per", "{{item}}")], ids=["each", "once-per"])
def test_items_of_a_recurring_task_are_redone_and_a_failure_is_not_called_a_success(cli, models, scheduler, flags):
    cli("task", "create", "--name", "list", "--every", "1d", "--agent", "remind", "good\nbad")
    cli("task", "create", "--name", "all", "--after", "list", "--each", *flags, "Nice? {{item}}")
    cli("task", "run", "list")
    assert tried(cli, "all", "--agent", "wise")[0]["agreed"] == 1
    cli("task", "edit", "all", "--agent", "wise")
    models.script = lambda request: "TASK_FAILED: no" if "good" in request.last else "no"
    counts = cli.task("run", "--group", "all", "--again", code=1)
    assert (counts["completed"], counts["failed"]) == (1, 1)
    assert [(each.status, each.result) for each in scheduler.results("all")] == [("failed", "yes"), ("completed", "no")]
    models.script = label
    cli("task", "run", "list")
    assert [each.result for each in scheduler.results("all")] == ["yes", "no"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--agent", "shell"), "Only a model"),
        (("--agent", "nobody"), "no agent"),
        (("--expect", "stars"), "no column"),
        (("--message", "{{stars}}"), "no column"),
        (("--message", "The same"), "no placeholder"),
        (("--sample", "0"), "--sample"),
    ],
    ids=str,
)
def test_bad_trial_is_refused_before_any_call(cli, models, flags, cause):
    load(cli)
    assert cause in cli("task", "try", "--group", "g", *flags, code=1).stderr and not models.requests


@pytest.fixture
def stuck(cli, models, deployment):
    """Starts a trial in another process, and gives that once its model has every case and has answered one."""
    release, started = threading.Event(), []
    models.script = lambda request: "yes" if "good" in request.last or release.wait(PATIENCE_SECONDS * 2) else "late"

    def start():
        command = [deployment.executable, "task", "try", "--group", "g"]
        started.append(subprocess.Popen(command, env=deployment.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        eventually(lambda: len(models.requests) == 4)
        return started[0]

    yield start, release
    release.set()
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_stopped_trial_leaves_nothing_to_see_or_to_run(cli, models, scheduler, stuck, configure, stop):
    start, release = stuck
    configure(agents={"default": {"url": models.url, "maxConcurrent": 4}})
    load(cli)
    before, process = seen(cli), start()
    process.send_signal(stop)
    assert b"still queued" not in process.communicate()[1]
    assert seen(cli) == before
    release.set()
    assert cli.task("run", "--all-pending")["completed"] == 4
    assert len(models.requests) == 8 and stored(scheduler)["tasks"] == 4


def test_serve_runs_a_trial_and_removes_one_whose_caller_was_killed(
    cli, models, scheduler, stuck, configure, deployment
):
    start, release = stuck
    configure(agents={"default": {"url": models.url, "maxConcurrent": 4}}, tasks={"schedulerTickMs": 100})
    load(cli, "--paused")
    before = seen(cli), stored(scheduler)
    with deployment.serving():
        start().kill()
        eventually(lambda: stored(scheduler) == before[1])
        release.set()
        assert tried(cli, "--group", "g")[0]["tried"] == 4
    assert (seen(cli), stored(scheduler)) == before


def test_cancelling_the_group_ends_its_trial(cli, models, stuck, configure):
    configure(agents={"default": {"url": models.url, "maxConcurrent": 4}})
    load(cli)
    process = stuck[0]()
    cli("task", "cancel", "--group", "g")
    (found,) = json.loads(process.communicate()[0])["candidates"]
    assert [case["status"] for case in found["cases"][1:]] == ["untried"] * 3


def test_edit_that_adopts_the_fallback_is_accepted(cli, models, scheduler, for_people):
    load(cli, "--fallback", "wise")
    shown = cli("task", "try", "--group", "g", "--agent", "wise", "--sample", "1").stdout
    cli(*shlex.split(shown.partition("Adopt it: tickwork")[2]))
    assert {(task.agent, task.fallback) for task in scheduler.list().items} == {("wise", None)}
