"""From a run to the chat, through real leaders and workers."""

import json
import subprocess

import pytest

from support.bot_api import BLOCKED, DOWN, OWNER, TOKEN
from support.model_server import drop, reply, tool_call
from support.servers import eventually
from tickwork.scheduler import Waiting
from tickwork.scheduler.leader import tick
from tickwork.scheduler.requests import run_request


def test_follow_up_fires_and_its_report_arrives_as_text(deployment, scheduler, bot, model):
    follow_up = tool_call("tasks_schedule", {"userMessage": "Look at the build again", "inSeconds": 0})
    model.script = [follow_up, reply("NO_REPLY"), reply("<b>_green_ *now*</b> \ud83d")]
    scheduler.create({"userMessage": "Watch the build", "notify": "telegram"})
    with deployment.serving():
        (report,) = bot.wait_for(1)
    child = scheduler.list().items[0]
    assert report.startswith(f"✅ Scheduled task completed\nTask: Look at the build again (one-shot {child.id})\n")
    assert report.endswith("\n\n<b>_green_ *now*</b> \ufffd")
    assert bot.calls == [{"chat_id": OWNER, "text": report, "link_preview_options": {"is_disabled": True}}]


def test_task_that_cancels_itself_finishes_its_turn_and_is_reported(scheduler, bot, model):
    hourly = {"kind": "every", "everyMs": 3_600_000}
    task = scheduler.create({"userMessage": "Tell me, then stop", "schedule": hourly, "notify": "telegram"})
    model.script = [tool_call("tasks_cancel", {"taskId": task.id}), drop(), "It is done."]
    task = scheduler.run(task.id)
    assert (task.status, task.result) == ("cancelled", "It is done.")
    assert [run.outcome for run in scheduler.runs(task.id).items] == ["completed", "retried"]
    (report,) = bot.texts
    assert report.endswith("\n\nIt is done.\n\nThe task cancelled itself, and will not run again.")
    assert scheduler.drain(include_future=True).drained == 0


def test_report_outlives_an_outage_and_a_crash_and_the_turn_is_not_repeated(deployment, scheduler, bot):
    bot.refuse = lambda _: DOWN
    task = scheduler.create({"userMessage": "Stretch", "agent": "remind", "notify": "telegram"})
    with deployment.serving() as (process, _):
        eventually(lambda: (delivery := scheduler.get(task.id).delivery) and delivery.error)
        process.kill()
    bot.refuse = lambda _: None
    with deployment.serving():
        eventually(lambda: scheduler.get(task.id).delivery.state == "sent")
    assert bot.texts[-1].endswith("\n\nStretch")
    assert [run.outcome for run in scheduler.runs(task.id).items] == ["completed"]


def test_command_delivers_before_it_exits_and_shows_a_refusal(deployment, bot):
    bot.refuse = lambda _: BLOCKED
    done = deployment.run("task", "create", "--agent", "remind", "--message", "Hi", "--notify", "telegram")
    task = json.loads(done.stdout)
    assert (task["status"], task["delivery"]["state"], len(bot.calls)) == ("completed", "failed", 1)
    assert "blocked by the user" in task["delivery"]["error"] and "blocked by the user" in done.stderr


def test_hold_of_15_minutes_sends_one_report(scheduler, configure, bot, model, monkeypatch):
    configure(tasks={"backoffInitialMs": 60_000})
    monkeypatch.setattr(run_request, "HOLD_PATIENCE_MS", 0)
    model.stop()
    scheduler.create_many({"userMessage": "Work", "notify": "telegram"} for _ in range(2))
    for age, reports in ((0, 0), (tick.REPORT_HOLD_AFTER_MS, 1), (0, 1)):
        scheduler.state.store.all("UPDATE holds SET since = since - ?", [age])
        with pytest.raises(Waiting):
            scheduler.drain()
        assert len(bot.texts) == reports
    assert "The agent default is held" in bot.texts[0]


def test_pairing_keeps_the_token_and_takes_the_code_only_from_a_private_chat(deployment, configure, bot):
    configure(telegram={"apiUrl": bot.url})
    (deployment.state_dir / "secrets.env").unlink()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [deployment.executable, "telegram", "pair", "--timeout", "60"]
    with subprocess.Popen(command, env=deployment.env, text=True, **pipes) as pairing:
        print(f" {TOKEN}\r", file=pairing.stdin, flush=True)
        code = pairing.stdout.readline().split()[-1]
        bot.receive(code, chat=-100, kind="supergroup")
        bot.receive("hello", chat=7)
        bot.receive(f"/start {code.lower()}")
        said = "".join(pairing.communicate())
    assert pairing.returncode == 0 and TOKEN not in said
    assert json.loads((deployment.state_dir / "config.json").read_text())["telegram"] == bot.settings | {"listen": True}
    deployment.run("notify", "test", "telegram")
    assert [text.split()[0] for text in bot.texts] == ["Paired.", "This"]


def test_pairing_times_out_and_changes_no_owner(deployment, bot):
    before = (deployment.state_dir / "config.json").read_text()
    assert "No private chat sent the code" in deployment.run("telegram", "pair", "--timeout", "0", code=1).stderr
    assert (deployment.state_dir / "config.json").read_text() == before


def test_secret_of_the_settings_reaches_no_step_reply_or_report(deployment, scheduler, configure, bot, model):
    configure(webhooks={"ci": {"userMessageTemplate": "Look", "secret": "dummy-hook-secret"}})
    (deployment.home / "notes.txt").write_text("It is dummy-hook-secret")
    model.script = [tool_call("files_read", {"path": "notes.txt"}), reply("Found dummy-hook-secret")]
    task = scheduler.run(scheduler.create({"userMessage": "Seek dummy-hook-secret", "notify": "telegram"}).id)
    assert (model.requests[-1].last, task.result) == ("It is [redacted]", "Found [redacted]")
    (report,) = bot.texts
    assert report.count("[redacted]") == 2 and "dummy-hook" not in report
