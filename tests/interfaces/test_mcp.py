import json
import os
import subprocess
import sys
import threading

import pytest

from support.bot_api import BotApi
from support.mcp_client import in_process
from support.model_server import hang
from support.servers import eventually
from tickwork.scheduler.schedules.times import format_local

REMINDER = {"name": "Stretch", "scheduleType": "interval", "scheduleValue": "3600000", "prompt": "Stretch"}
LATER = {"kind": "every", "everyMs": 3_600_000}


@pytest.fixture
def mcp(scheduler):
    with in_process(scheduler) as client:
        yield client


def test_answer_says_when_where_and_what_is_missing(mcp, deployment):
    given = {"scheduleType": "once", "scheduleValue": "2030-03-04T15:00", "tz": "Asia/Tokyo", "context": {"a": [None]}}
    task = mcp.call("scheduleTask", **REMINDER | given)
    assert (task["taskId"], task["nextLocal"]) == (task["id"], format_local(1_898_834_400_000))
    assert (task["origin"], task["workdir"], task["context"]) == ("mcp", str(deployment.home), {"a": [None]})
    assert "No scheduler is running" in task["warning"] and "has no channel" in task["warning"]


def test_exact_repeat_gives_the_live_task_and_blanks_count_as_absent(mcp):
    first = mcp.call("scheduleTask", **REMINDER)["taskId"]
    assert mcp.call("scheduleTask", **REMINDER, context=None, tz="", agent="", notify=None)["taskId"] == first
    assert mcp.call("scheduleTask", **REMINDER | {"prompt": "Walk"})["taskId"] != first
    mcp.call("cancelTask", taskId=first)
    assert mcp.call("scheduleTask", **REMINDER)["taskId"] != first
    assert len(mcp.call("listTasks", status="")["tasks"]) == 2


def test_bad_arguments_get_their_cause_and_store_nothing(mcp, scheduler):
    deep = {"a": json.loads("[" * 40 + "]" * 40)}
    for change, cause in [
        ({"prompt": None}, "prompt"),
        ({"prompt": "x" * 16_001}, "prompt"),
        ({"scheduleType": "weekly"}, "scheduleType"),
        ({"scheduleValue": "soon"}, "Pass milliseconds"),
        ({"scheduleValue": 60}, "shortest interval"),
        ({"scheduleType": "weekly"}, "cron | interval | once"),
        ({"scheduleType": "once", "scheduleValue": "1583053200000"}, "it is now"),
        ({"scheduleType": "cron", "scheduleValue": "0 0 30 2 *"}, "never"),
        ({"context": deep}, "32 levels"),
        ({"notify": "pigeon"}, "no channel named"),
        ({"workdir": "/"}, "unknown field"),
        ({"check": "true"}, "unknown field"),
        ({"setup": "true"}, "unknown field"),
        ({"env": {"A": "1"}}, "unknown field"),
        ({"allow": ["shell"]}, "does not give the grant shell"),
        ({"ask": ["write"]}, "does not give the grant write"),
        ({"worktree": True}, "does not give the grant"),
        ({"maxSteps": 0}, "maxSteps must be at least 1"),
        ({"when": "daily at 9"}, "either when"),
        ({"scheduleType": None}, "either when"),
        ({"scheduleType": None, "scheduleValue": None}, "Say when it runs"),
        ({"scheduleType": None, "scheduleValue": None, "when": "whenever it rains"}, "whenever"),
        ({"scheduleType": "once", "scheduleValue": None, "when": "every day at 9"}, "scheduleType is once"),
        ({"scheduleType": "cron", "scheduleValue": None, "when": "tomorrow at 9"}, "scheduleType is cron"),
    ]:
        assert cause in mcp.refusal("scheduleTask", **REMINDER | change)
    assert "There is no task" in mcp.refusal("runTask", taskId="t-0")
    assert "There is no tool" in mcp.refusal("approve")
    assert scheduler.list().items == []


def test_rights_are_those_of_api_allow_as_it_now_stands(mcp, scheduler, configure):
    configure(agents={"default": {"command": ["cat"]}})
    assert "api.allow does not give the agent shell" in mcp.refusal("scheduleTask", **REMINDER, agent="shell")
    assert "api.allow does not give the agent default" in mcp.refusal("scheduleTask", **REMINDER)
    configure(agents={}, api={"allow": {"agents": ["shell", "default"], "grants": ["read"]}})
    assert mcp.call("scheduleTask", **REMINDER, agent="shell")["agent"] == "shell"
    assert mcp.call("scheduleTask", **REMINDER)["allow"] == ["read"]


@pytest.mark.parametrize("rights", [{"agent": "shell"}, {"allow": ["write"]}, {"check": "true"}])
def test_task_with_more_rights_can_be_stopped_but_not_started(mcp, scheduler, rights):
    task = scheduler.create({"userMessage": "true", "schedule": LATER, **rights}).id
    assert mcp.call("pauseTask", taskId=task)["status"] == "paused"
    assert [each["id"] for each in mcp.call("listTasks", status="paused")["tasks"]] == [task]
    assert "cannot be resumed from here" in mcp.refusal("resumeTask", taskId=task)
    assert "cannot be run from here" in mcp.refusal("runTask", taskId=task)
    assert mcp.call("cancelTask", taskId=task)["status"] == "cancelled"


def test_task_takes_plain_words_grants_and_limits(mcp, configure):
    configure(api={"allow": {"grants": ["read", "fetch", "write"]}})
    options = {"allow": ["fetch"], "ask": ["write"], "maxSteps": 4, "timeoutMs": 9000, "maxTokens": 500}
    task = mcp.call("scheduleTask", name="News", prompt="Read", when="weekdays at 9", tz="Asia/Tokyo", **options)
    assert task["schedule"] == {"kind": "cron", "expression": "0 9 * * 1-5", "tz": "Asia/Tokyo"}
    assert {name: task[name] for name in options} == options


def test_once_takes_a_delay_and_a_name_stands_for_its_live_task(mcp):
    soon = REMINDER | {"scheduleType": "once", "scheduleValue": "20m", "agent": "remind"}
    old = mcp.call("scheduleTask", **soon)
    assert 1_190_000 < old["scheduledFor"] - old["createdAt"] <= 1_200_000
    mcp.call("cancelTask", taskId="Stretch")
    live = mcp.call("scheduleTask", **soon)["taskId"]
    assert "There is no task" in mcp.refusal("cancelTask", taskId=live[:-1])
    other = mcp.call("scheduleTask", **soon | {"prompt": "Walk"})["taskId"]
    assert other in mcp.refusal("cancelTask", taskId="Stretch")
    mcp.call("cancelTask", taskId=other)
    ran = mcp.call("runTask", taskId="Stretch")
    assert (ran["taskId"], ran["result"]) == (live, "Stretch")


def test_chain_runs_to_its_end_and_its_runs_can_be_read(mcp):
    mcp.call("scheduleTask", name="list", prompt="a\nb", agent="remind", when="every 2 hours")
    mcp.call("scheduleTask", name="greet", prompt="Hi {{item}}", agent="remind", after="list", each=True)
    mcp.call("runTask", taskId="list")
    (run,) = mcp.call("listRuns", taskId="greet")["runs"]
    whole = mcp.call("getRun", taskId="greet", runId=run["runId"])
    assert (run["outcome"], json.loads(whole["reply"])) == ("completed", ["Hi a", "Hi b"])
    assert [task["name"] for task in mcp.call("listTasks")["tasks"]] == ["greet", "list"]

    alone = mcp.call("editTask", taskId="greet", when="daily at 7", prompt="Hi")
    assert (alone["after"], alone["each"], alone["schedule"]["expression"]) == (None, False, "0 7 * * *")
    assert mcp.call("editTask", taskId="greet", after=["list"])["schedule"] is None


def test_zone_alone_keeps_the_expression(mcp):
    mcp.call("scheduleTask", name="N", prompt="Old", when="daily at 9", tz="Asia/Tokyo")
    assert mcp.call("editTask", taskId="N", tz="UTC")["schedule"] == {
        "kind": "cron",
        "expression": "0 9 * * *",
        "tz": "UTC",
    }


def test_edit_changes_only_what_it_names_and_never_widens_rights(mcp, scheduler):
    made = mcp.call("scheduleTask", name="N", prompt="Old", when="daily at 9", tz="Asia/Tokyo", ask=["run"], maxSteps=3)
    edited = mcp.call("editTask", taskId="N", prompt="New", when="daily at 10", ask=[], context=None)
    assert (edited["id"], edited["userMessage"], edited["maxSteps"], edited["ask"]) == (made["id"], "New", 3, ["run"])
    assert edited["schedule"] == {"kind": "cron", "expression": "0 10 * * *", "tz": "Asia/Tokyo"}
    assert mcp.call("editTask", taskId="N", reset=["maxSteps"])["maxSteps"] == 25
    before = scheduler.get("N")
    for change, cause in [
        ({"reset": ["ask"]}, "approval of run"),
        ({"ask": ["read"]}, "approval of run"),
        ({"reset": ["workdir"]}, "cannot be reset"),
        ({"allow": ["shell"]}, "grant shell"),
        ({"agent": "shell"}, "agent shell"),
        ({"agent": "python:os:system"}, "does not give the agent"),
        ({}, "Nothing was given"),
    ]:
        assert cause in mcp.refusal("editTask", taskId="N", **change)
    assert scheduler.get("N") == before
    scheduler.create({"userMessage": "true", "agent": "shell", "name": "own", "schedule": LATER, "env": {"K": "s3"}})
    assert "cannot be edited from here" in mcp.refusal("editTask", taskId="own", prompt="id")
    assert mcp.call("getTask", taskId="own")["env"] == {"K": "[redacted]"}


def test_run_that_needs_approval_is_left_to_the_owner(mcp, scheduler):
    mcp.call("scheduleTask", **REMINDER, agent="remind", ask=["run"])
    task = mcp.call("runTask", taskId="Stretch")
    assert (task["waitingFor"], task["result"]) == ("approval", None) and "tickwork approve" in task["warning"]
    assert [each.state for each in scheduler.approvals()] == ["pending"]


def test_answers_stay_short_whatever_is_stored_and_a_long_reply_comes_in_parts(mcp, scheduler, configure):
    reply = "\x01😀" * 30_000
    configure(agents={"long": {"command": [sys.executable, "-c", "print('\\x01😀' * 30_000)"]}})
    large = {"userMessage": "\x01" * 16_000, "context": {"a": "😀" * 16_000}, "agent": "long", "name": "😀" * 200}
    task = scheduler.wait(scheduler.create(large).id).id
    for _ in range(25):
        scheduler.create(large | {"paused": True})
    scheduler.create_many([{"userMessage": "Row"}] * 300, group="rows")

    first = mcp.call("listTasks")
    assert first["groups"] == [{"group": "rows", "counts": {"pending": 300}}]
    rest = mcp.call("listTasks", cursor=first["nextCursor"])
    assert (len(first["tasks"] + rest["tasks"]), rest["nextCursor"]) == (26, None)
    parts = [mcp.call("getRun", taskId=task)]
    while offset := parts[-1]["nextOffset"]:
        parts.append(mcp.call("getRun", taskId=task, offset=offset))
    assert "".join(part["reply"] for part in parts) == reply
    answers = [first, *parts, mcp.call("getTask", taskId=task), mcp.call("listRuns", taskId=task)]
    assert max(len(json.dumps(answer, ensure_ascii=False).encode()) for answer in answers) < 32_000


def test_new_setting_gives_tasks_a_channel(mcp, deployment):
    with BotApi() as bot:
        bot.set_up(deployment.state_dir)
        deployment.configure({"telegram": bot.settings, "mcp": {"notify": "telegram"}})
        task = mcp.call("scheduleTask", **REMINDER, agent="remind")
        assert task["resultGoesTo"] == "the channel telegram" and "has no channel" not in task["warning"]
        assert mcp.call("runTask", taskId=task["id"])["result"] == "Stretch"
        assert bot.wait_for(1)[0].endswith("\n\nStretch")


def test_waiting_run_holds_up_neither_other_calls_nor_other_runs(mcp, scheduler, model):
    first_may_end, second_may_end = threading.Event(), threading.Event()
    model.script = [hang(first_may_end, "first"), hang(second_may_end, "second")]
    first, second = (scheduler.create({"userMessage": "Work"}).id for _ in range(2))
    leading = mcp.start("runTask", taskId=first)
    model.wait_for(1)
    following = mcp.start("runTask", taskId=second)
    model.wait_for(2)
    assert [task["status"] for task in mcp.call("listTasks", status="active")["tasks"]] == ["running"] * 2
    for may_end, run, result in ((first_may_end, leading, "first"), (second_may_end, following, "second")):
        may_end.set()
        assert json.loads(run.result().content[0].text)["result"] == result


def test_cancelled_request_queues_its_turn_again(mcp, scheduler, model):
    model.script = [hang()]
    task = scheduler.create({"userMessage": "Slow"}).id
    run = mcp.start("runTask", taskId=task)
    model.wait_for(1)
    run.cancel()
    eventually(lambda: scheduler.get(task).status == "pending")
    assert [run.outcome for run in scheduler.runs(task).items] == ["interrupted"]


def test_output_is_only_protocol_and_the_end_of_input_queues_a_run_again(deployment, scheduler, model):
    model.script = [hang()]
    task = scheduler.create({"userMessage": "Slow"}).id
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    requests = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
        {"id": 3, "method": "tools/call", "params": {"name": "runTask", "arguments": {"taskId": task}}},
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([deployment.executable, "mcp"], env=deployment.env, **pipes) as server:
        for request in requests:
            os.write(server.stdin.fileno(), json.dumps({"jsonrpc": "2.0", **request}).encode() + b"\n")
        model.wait_for(1)
        answers = {answer["id"]: answer for answer in map(json.loads, server.communicate()[0].splitlines())}
    assert server.returncode == 0 and [run.outcome for run in scheduler.runs(task).items] == ["interrupted"]
    tools, skill = answers[2]["result"]["tools"], deployment.run("mcp", "--skill").stdout
    assert len(tools) == 10 and all(f"`{tool['name']}`" in skill for tool in tools)
    schema = tools[0]["inputSchema"]
    assert schema["required"] == ["name", "prompt"]
    assert schema["properties"]["allow"]["description"].endswith("The user permits: read, tasks.")
    assert schema["properties"]["after"]["items"] == schema["properties"]["allow"]["items"] == {"type": "string"}


def test_missing_extra_is_named(deployment):
    program = "import sys; sys.modules['mcp_types'] = None; from tickwork.interfaces.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp"], env=deployment.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "Install the extra: tickwork[mcp]" in done.stderr
