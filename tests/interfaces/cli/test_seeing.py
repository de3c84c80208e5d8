"""What a person reads: the short form of a task, the inbox, the list and the runs."""

import json
import re

import pytest

from support.model_server import tool_call
from support.terminal import on_terminal
from tickwork.common.text import last_words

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


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("make exited with code 2: one\ntwo\n---\n", "two"),
        ("The command exited with code 1: " + "x" * 99 + " the end", "…xxxxxxxxxxx the end"),
        ("1 of 3 items failed. Item 2 (t-1): The command exited with code 1: a\nb", "1 of 3 items failed. b"),
        ("The command was killed by signal 9 (Killed): half", "half"),
        ('The server said: {\n"error": "no"\n}', "The server said: { …"),
    ],
)
def test_last_words_are_a_programs_last_line_and_the_start_of_any_other_error(error, words):
    assert last_words(error, 20) == words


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
