"""What a person reads: the short form of a task, the inbox, the list and the runs."""

import json
import re
from pathlib import Path

import pytest

from support.model_server import tool_call
from support.repositories import Repo
from support.terminal import on_terminal
from tickwork.common.text import last_lines, last_words

BUILD = 'seq -f "compiling file %g" 400; echo "fatal: no libfoo"; exit 2'


def screen(deployment, *arguments):
    return re.sub(r"\x1b\[\d+m", "", on_terminal(deployment, *arguments)).replace("\r\n", "\n")


def test_terminal_gets_a_few_lines_and_the_reply_unless_json_is_asked_for(deployment):
    create = ("task", "create", "--agent", "remind", "Tea is\nready \x1b[2J")
    shown = screen(deployment, *create, "--name", "tea")
    assert shown.startswith("tea  completed  t-") and shown.endswith("\n\nTea is\nready \\u001b[2J\n")
    assert shown.count("\n") < 8
    for arguments in (create, *(("task", verb, "tea") for verb in ("show", "cancel"))):
        assert json.loads(screen(deployment, *arguments, "--json"))["status"] == "completed"


def test_short_form_has_the_schedule_in_words_and_what_a_task_waits_for(deployment, cli):
    cli.task("create", "x " * 200, "--agent", "remind", "--name", "plan", "--cron", "0 9 * * 1-5")
    cli.task("create", "next", "--agent", "remind", "--name", "child", "--after", "plan")
    shown = screen(deployment, "task", "show", "plan")
    assert "Monday through Friday" in shown and "Next run" in shown and "└─" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert re.search("Waiting .*plan", screen(deployment, "task", "show", "child"))
    assert "after plan" in cli("task", "list").stdout


def test_cost_and_warnings_are_shown(deployment, cli, model, configure):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1000, "outputUsdPerMtok": 1000}})
    model.script = [tool_call("files_read", {"path": "missing"}), "NO_REPLY"]
    cli.task("create", "Look", "--name", "look")
    (run,) = cli.task("runs", "--json")
    cost = f"${run['costUsd']:.2f}"
    for shown in (screen(deployment, "task", "show", "look"), cli("inbox").stdout):
        assert cost in shown and "Warning" in shown
    assert re.search(rf"look .* {re.escape(cost)}", cli("task", "runs").stdout)


def test_failure_shows_its_last_words_everywhere(deployment, cli):
    failed = cli("task", "create", BUILD, "--agent", "shell", "--name", "build", code=1)
    assert failed.stderr.endswith("fatal: no libfoo\n")
    for arguments in (("task", "runs"), ("inbox",), ("task", "show", "build")):
        assert re.search("fatal: no libfoo$", screen(deployment, *arguments), re.MULTILINE)


NODE = """/srv/sync.js:3
    throw error;
    ^

Error: ENOENT: no such file
    at Object.openSync (node:fs:573:18)
    at node:internal/main/run_main_module:28:49 {
  errno: -2,
  code: 'ENOENT',
  syscall: 'open',
  path: 'a.csv'
}

Node.js v20.20.2"""
MAKE = "a.c:3: \x1b[1;31m\x1b[Kerror:\x1b[m no x\n    3 | x;\n      | ^\nmake: *** [Makefile:2: a] Error 1"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("make exited with code 2: one\ntwo\n---\n", "Exit code 2: two"),
        (f"The command exited with code 1: {NODE}", "Exit code 1: Error: ENOENT: no such file"),
        (f"The command exited with code 2: {MAKE}", "Exit code 2: a.c:3: error: no x"),
        ("make exited with code 2: 3 tests failed\nmake: *** [test] Error 1", "Exit code 2: 3 tests failed"),
        ("The command exited with code 1: " + "x" * 99 + " the end", f"Exit code 1: …{'x' * 18} the end"),
        ("1 of 3 items failed. Item 2 (t-1): It exited with code 1: a\nb", "1 of 3 items failed. Exit code 1: b"),
        ("The command was killed by signal 9 (Killed): half", "Signal 9 (Killed): half"),
        ('The server said: {\n"error": "the model is not loaded"\n}', 'The server said: { "error": "the model …'),
    ],
    ids=lambda value: value[:20],
)
def test_last_words_are_a_programs_exit_code_and_cause_and_the_start_of_any_other_error(error, words):
    assert last_words(error, 40) == words


def test_last_lines_keep_the_cause_that_a_stack_would_push_out():
    assert last_lines(f"The command exited with code 1: {NODE}", 3).splitlines() == [
        "The command exited with code 1: …",
        "Error: ENOENT: no such file …",
        "  syscall: 'open',",
        "  path: 'a.csv'",
    ]


def test_exit_code_is_shown_and_colour_codes_are_not(cli):
    cli("task", "create", r"printf '\033[1;31mUploaded\033[0m'; exit 3", "--agent", "shell", "--name", "up", code=1)
    for arguments in (("task", "runs"), ("inbox",)):
        assert "code 3: Uploaded\n" in cli(*arguments).stdout


def test_inbox_shows_each_different_failure_and_items_by_their_input(cli, scheduler):
    cli.task("create", "cat cause; false", "--agent", "shell", "--name", "job", "--every", "24h")
    for cause in ("disk full", "no route", "no route"):
        Path("cause").write_text(cause)
        scheduler.run("job")
    cli.task("create", "oslo\nlima", "--agent", "remind", "--name", "cities")
    cli.task("create", "Sun in {{item}}", "--agent", "remind", "--after", "cities", "--each")
    scheduler.drain()
    shown = cli("inbox").stdout
    assert (shown.count("disk full"), shown.count("no route")) == (1, 1)
    assert "oslo: Sun in oslo\n" in shown and '["' not in shown


def test_inbox_lists_until_it_is_cleared(cli):
    reply = cli.task("create", "hi", "--agent", "remind")
    failed = cli.task("create", "exit 1", "--agent", "shell", code=1)
    for flags in ((), ("--clear",)):
        listed = json.loads(cli("inbox", "--json", *flags).stdout)
        assert [(each["kind"], each["taskId"]) for each in listed] == [("failed", failed["id"]), ("reply", reply["id"])]
    assert json.loads(cli("inbox", "--json").stdout) == []


def test_empty_inbox_says_that_the_budget_holds_a_task(cli, configure, model):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1000}}, budget={"dailyUsd": 0.01})
    cli("task", "create", "One.")
    cli("task", "create", "Two.", code=1)
    cli("inbox", "--clear")
    said = cli("inbox").stderr
    assert said.startswith("Nothing new.") and "budget.dailyUsd ($0.01) is spent" in said


def test_clearing_the_inbox_hides_no_failure_that_it_did_not_list(cli, scheduler):
    for message in ("exit 1", "exit 2", "exit 3", "echo a", "echo b"):
        scheduler.create({"agent": "shell", "userMessage": message})
    scheduler.drain()
    pages = [json.loads(cli("inbox", "--json", "--clear", "--limit", 2).stdout) for _ in range(3)]
    assert [[entry["kind"] for entry in page] for page in pages] == [["failed", "failed"], ["failed", "reply"], []]


def test_table_folds_a_group_and_json_does_not(cli, scheduler):
    cli.task("create", "Plan", "--agent", "remind", "--name", "standup", "--every", "1h")
    scheduler.create_many([{"userMessage": f"row {n}", "agent": "remind"} for n in range(150)], group="reviews")
    _, group, standing = cli("task", "list").stdout.splitlines()
    assert "150 tasks" in group and group.endswith("reviews") and standing.endswith("standup")
    assert [task["group"] for task in cli.task("list", "--json")] == ["reviews"] * 100
    assert len(cli("task", "list", "--group", "reviews").stdout.splitlines()) == 101
    assert [task["userMessage"] for task in cli.task("list", "--json", "--search", "ROW 150")] == ["row 149"]
    assert cli.task("list", "--json", "--sort", "oldest")[0]["name"] == "standup"


def test_runs_are_filtered_by_outcome(cli):
    cli.task("create", "exit 1", "--agent", "shell", code=1)
    cli.task("create", "true", "--agent", "shell")
    assert [run["outcome"] for run in cli.task("runs", "--json", "--outcome", "failed,blocked", "--limit", 1)] == [
        "blocked"
    ]
    assert "The outcomes are" in cli("task", "runs", "--outcome", "bad", code=1).stderr


def test_an_empty_list_and_an_ended_group_are_said_in_words(deployment, scheduler):
    assert screen(deployment, "task", "list") == "There are no tasks.\n"
    assert screen(deployment, "task", "runs") == "There are no runs.\n"
    scheduler.create_many([{"agent": "remind", "userMessage": "m"}], group="batch")
    assert screen(deployment, "task", "list", "--search", "nothing") == "No task matches.\n"
    assert "no pending task" not in deployment.run("task", "run", "--group", "batch").stderr
    assert "no pending task" in deployment.run("task", "run", "--group", "batch").stderr


def test_recurring_task_that_goes_on_is_not_shown_as_blocked(deployment, scheduler):
    scheduler.run(scheduler.create({"agent": "shell", "userMessage": "exit 127", "name": "job", "when": "daily"}).id)
    assert "Last run  failed" in screen(deployment, "task", "show", "job")


def test_list_on_a_terminal_spends_its_width_on_what_is_not_obvious(deployment, scheduler):
    deployment.env["TZ"] = "Europe/Berlin"
    for zone in ("Europe/Berlin", "Asia/Tokyo"):
        deployment.task("create", "m", "--agent", "remind", "--cron", "0 9 * * *", "--tz", zone)
    scheduler.create_many([{"agent": "shell", "userMessage": each} for each in ("true", "true", "false")], group="g")
    scheduler.drain()
    _, group, abroad, local, _ = screen(deployment, "task", "list").splitlines()
    assert "g: 1 blocked" in group and "* Asia" in abroad and "Europe" not in local
    assert "Europe/Berlin" in deployment.run("task", "list").stdout


def test_task_that_stops_to_ask_says_so_once(deployment, model):
    model.script = [tool_call("shell", {"command": "true"})]
    shown = screen(deployment, "task", "create", "Tidy", "--ask", "shell")
    assert shown.count("tickwork approve a-") == 1 and "suspended to ask" in shown
    assert shown.endswith("Error: 1 task is still queued.\n")


def test_make_that_only_signs_off_is_quoted_with_its_output_and_without_colours(scheduler):
    command = r"printf '\033[31m2 tests failed\033[0m\n'; echo 'make: *** [Makefile:2: test] Error 1' >&2; exit 2"
    error = scheduler.run(scheduler.create({"userMessage": command, "agent": "shell"}).id).last_error
    assert "code 2: 2 tests failed\n" in error and error.endswith("Error 1")


def test_task_shows_its_items_by_their_input_and_links_to_its_replies(deployment, cli):
    cli.task("create", "oslo\nlima", "--agent", "remind", "--name", "cities")
    cli.task("create", "Sun in {{item}}", "--agent", "remind", "--name", "sun", "--after", "cities", "--each")
    cli("task", "run", "--all-pending")
    assert "\noslo: Sun in oslo\nlima: Sun in lima\n" in screen(deployment, "task", "show", "sun")
    assert re.search("  lima$", screen(deployment, "task", "list", "--group", "sun"), re.MULTILINE)
    reply = cli.task("reply", "cities", "And Rome?")
    assert re.search(r"Replies +t-\w+  And Rome\?", screen(deployment, "task", "show", "cities"))
    assert re.search(r"Reply to +t-\w+  cities", screen(deployment, "task", "show", reply["id"]))


def test_name_of_a_live_task_is_pointed_out_at_creation(cli):
    create = ("create", "hello", "--agent", "remind", "--name", "news", "--every", "1h")
    first = cli.task(*create)
    assert f"is also that of {first['id']}" in cli("task", *create).stderr


def test_status_and_list_pass_over_a_slot_on_a_holiday(cli):
    cli.task("create", "hi", "--agent", "remind", "--cron", "0 12 25-27 12 *", "--except-holidays", "DE")
    for arguments in (("status",), ("task", "list")):
        assert "-12-27" in cli(*arguments).stdout


def test_result_that_is_shown_after_a_skipped_slot_is_called_an_earlier_one(deployment, cli):
    cli.task("create", "Hello", "--agent", "remind", "--name", "hi", "--every", "1d", "--if-changed", "echo same")
    first, second = (screen(deployment, "task", "run", "hi") for _ in range(2))
    assert first.endswith("\n\nHello\n") and second.endswith("earlier run:\nHello\n")


def test_task_lists_only_the_branches_that_await_review(deployment, scheduler):
    repo = Repo(deployment.home / "project", {"a": "a\n"})
    fields = {"agent": "shell", "workdir": str(repo.path), "worktree": True, "when": "every 24 hours"}
    task = scheduler.create({"userMessage": "echo new > b", **fields})
    scheduler.run(task.id)
    scheduler.discard(task.id)
    scheduler.edit(task.id, {"name": "renamed"})
    scheduler.run(task.id)
    assert set(re.findall(r"tickwork/\S+", screen(deployment, "task", "show", task.id))) == set(repo.branches())


def test_item_that_did_not_run_is_not_counted_as_completed(deployment, scheduler):
    source = scheduler.create({"agent": "remind", "userMessage": "a\nb"})
    each = {"after": [source.id], "each": True, "oncePer": "{{item}}", "if": 'test "{{item}}" = a'}
    task = scheduler.create({"agent": "remind", "userMessage": "Got {{item}}", **each})
    scheduler.drain()
    assert "Items: 1 completed, 1 skipped." in screen(deployment, "task", "show", task.id)
