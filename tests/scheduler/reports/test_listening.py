"""From the owner's chat to a task and back, through a real `serve`."""

import json
import subprocess
import time
from itertools import count

import pytest

from support.bot_api import OWNER, SECOND_READER, WEBHOOK
from support.model_server import tool_call
from support.servers import eventually
from tickwork.common.errors import StoreError
from tickwork.common.limits import DAY_MS
from tickwork.interfaces.telegram import answer
from tickwork.scheduler.log import Log
from tickwork.scheduler.reports import listener

STRANGER = 7


@pytest.fixture
def bot(bot, configure):
    configure(telegram=bot.settings | {"listen": True})
    return bot


@pytest.fixture
def listening(scheduler, monkeypatch):
    """Starts a listener alone, with no leader and no courier."""
    monkeypatch.setattr(listener, "_PAUSE_S", 0.02)
    log, started = Log(verbose=False), []
    yield lambda answer=answer: started.append(listener.Listener(scheduler.state, log, answer))
    for each in started:
        each.close()
    log.close()


def said(bot, start):
    """The first message of the bot's that starts so."""
    return eventually(lambda: next((each for each in bot.chat if each.get("text", "").startswith(start)), None), start)


def all_read(bot):
    eventually(lambda: not bot.unconfirmed, "the updates to be confirmed")


def answers(store):
    return store.column("SELECT text FROM outbox WHERE task IS NULL ORDER BY seq")


def ask_to_run(scheduler, **fields):
    new = {"userMessage": "echo ran >> ran.txt", "agent": "shell", "ask": ["run"], "notify": "telegram"}
    return scheduler.create(new | fields)


def test_button_approves_a_call_once_through_a_kill_and_a_strangers_does_nothing(deployment, scheduler, bot, model):
    command = "echo '**a**' >> ran.txt # \u202e\u200b\x1b é"
    model.script = [tool_call("shell", {"command": command}), "Done."]
    scheduler.create({"userMessage": "Tidy", "name": "tidy", "ask": ["shell"], "notify": "telegram"})
    with deployment.serving() as (process, _):
        request = said(bot, "❓ Approval needed")
        bot.press(request, "Approve", user=STRANGER)
        all_read(bot)
        process.kill()
    (approval,) = scheduler.approvals()
    assert "\"echo '**a**' >> ran.txt # \\u202e\\u200b\\u001b é\"" in request["text"] and "entities" not in request
    assert request["text"].endswith(f"\ntickwork approve {approval.id}\ntickwork deny {approval.id}")
    bot.press(request, "Approve"), bot.press(request, "Deny")
    with deployment.serving():
        said(bot, "✅ Scheduled task completed"), said(bot, f"{approval.id} was approved already. Nothing was changed.")
        all_read(bot)
    assert (deployment.home / "ran.txt").read_text() == "**a**\n"
    assert bot.toasts[0] == "Approved: tidy may call shell." and "reply_markup" not in bot.chat[0]


def test_denied_slot_is_skipped_and_a_press_on_an_expired_approval_says_so(deployment, scheduler, bot, store):
    denied = ask_to_run(scheduler)
    with deployment.serving():
        bot.press(said(bot, "❓"), "Deny")
        eventually(lambda: [run.outcome for run in scheduler.runs(denied.id).items] == ["skipped"])
        said(bot, "Denied")
        bot.chat.clear()
        ask_to_run(scheduler)
        request, (approval,) = said(bot, "❓"), scheduler.approvals()
        store.all("UPDATE approvals SET expires_at = 1000 WHERE id = ?", [approval.id])
        bot.press(request, "Approve")
        said(bot, f"{approval.id} expired at")
    assert scheduler.approval(approval.id).state == "expired" and not (deployment.home / "ran.txt").exists()


def test_reply_continues_the_task_once_though_serve_dies_before_telegram_hears_so(deployment, scheduler, bot, model):
    model.script = ["Three commits. " * 300, "The second one."]
    task = scheduler.create({"userMessage": "Summarize", "notify": "telegram"})
    with deployment.serving() as (process, _):
        report = said(bot, "✅")
        eventually(lambda: scheduler.get(task.id).delivery.state == "sent")
        bot.on_poll = lambda arguments: arguments["offset"] and (502, "Bad Gateway")
        bot.receive("Which is risky?", reply_to_message=bot.chat[1])
        eventually(lambda: bot.texts[-1].endswith("The second one.") and len(bot.texts) == 3)
        process.kill()
    assert bot.unconfirmed and "caption" in bot.chat[1]
    bot.on_poll = lambda _: None
    with deployment.serving():
        all_read(bot)
        model.script = ["No."]
        bot.receive("Any other?", reply_to_message=report)
        eventually(lambda: bot.texts[-1].endswith("\n\nNo.") or bot.texts[-2].endswith("\n\nNo."))
    tasks = scheduler.list().items
    assert [each.user_message for each in tasks] == ["Any other?", "Which is risky?", "Summarize"]
    assert len({each.session_id for each in tasks}) == 1 and len(model.requests) == 3


def test_only_the_owners_own_words_in_their_private_chat_are_heard(scheduler, bot, answered, deliver, listening, store):
    answered("Done."), deliver()
    (report,) = bot.chat
    listening()
    for text, more in (("/status", {}), ("Go on", {"reply_to_message": report})):
        bot.receive(text, chat=STRANGER, **more)
        bot.receive(text, chat=-100, kind="supergroup", **{"from": {"id": OWNER}}, **more)
        bot.receive(text, forward_origin={"type": "hidden_user"}, **more)
        bot.receive(text, via_bot={"id": 9}, **more)
        bot.update(edited_message={"message_id": 1, "chat": report["chat"], "text": text, **more})
    bot.update(message={"chat": "of a shape to come"})
    all_read(bot)
    assert answers(store) == []
    bot.receive("Go on", reply_to_message=report | {"from": {"id": OWNER}})
    bot.receive("Hello")
    all_read(bot)
    assert [text.split()[0] for text in answers(store)] == ["That", "Reply"] and len(scheduler.list().items) == 1


def test_reply_to_a_shell_task_is_refused_with_the_cause(scheduler, bot, answered, deliver, listening, store):
    answered("ok", agent="shell"), deliver()
    listening()
    bot.receive("Thanks", reply_to_message=bot.chat[0])
    all_read(bot)
    assert "is a shell task" in answers(store)[0] and len(scheduler.list().items) == 1


def test_reply_to_the_report_of_a_pruned_task_says_so(scheduler, bot, listening, store):
    task = scheduler.create({"userMessage": "Hello", "agent": "remind", "notify": "telegram"})
    scheduler.run(task.id)
    assert scheduler.prune(0) == 1
    bot.receive("More.", reply_to_message=said(bot, "✅"))
    listening()
    all_read(bot)
    assert answers(store)[-1].startswith("That task has been pruned")


def test_update_whose_commit_fails_is_read_again_and_one_that_raises_is_passed(scheduler, bot, listening, store):
    errors = [StoreError("The disk is full."), None, ZeroDivisionError()]

    def create_a_task(state, update):
        scheduler.create({"userMessage": update.message.text})
        if error := errors.pop(0):
            raise error
        return "Made."

    bot.receive("first"), bot.receive("second")
    listening(create_a_task)
    all_read(bot)
    assert [task.user_message for task in scheduler.list().items] == ["first"]
    assert [text.split()[0] for text in answers(store)] == ["Made.", "That"]


@pytest.mark.parametrize("change", ["a quiet week", "another bot"])
def test_updates_that_are_numbered_afresh_are_heard(deployment, scheduler, bot, listening, store, change):
    bot.update_ids = count(5000)
    listening()
    bot.receive("/status")
    all_read(bot)
    if change == "another bot":
        bot.token = "654321:another-test-token"
        bot.set_up(deployment.state_dir)
    else:
        clock = scheduler.state.clock
        scheduler.state.clock = lambda: clock() + 7 * DAY_MS
    eventually(lambda: bot.polls[-1]["offset"] == 0)
    bot.update_ids = count(12)
    bot.receive("/status")
    eventually(lambda: len(answers(store)) == 2)


def test_serve_reads_only_while_the_settings_say_so_and_offers_buttons_only_then(deployment, scheduler, configure, bot):
    configure(telegram=bot.settings)
    scheduler.create({"userMessage": "Stretch", "agent": "remind", "schedule": {"kind": "every", "everyMs": DAY_MS}})
    ask_to_run(scheduler, name="backup")
    bot.receive("/status")
    with deployment.serving():
        assert "reply_markup" not in said(bot, "❓") and not bot.polls
        configure(telegram=bot.settings | {"listen": True})
        scheduler.state.wake_leaders()
        status = said(bot, "Tasks: 2 pending")["text"]
        assert "❓ backup asks to start a run" in status and status.endswith(", Stretch")
        configure(telegram=bot.settings)
        scheduler.state.wake_leaders()
        eventually(lambda: (deployment.home / "serve.log").read_text().count("settings_reloaded") == 2)
        bot.receive("/status")
        time.sleep(1.5)
    assert len(bot.texts) == 2 and bot.unconfirmed


@pytest.mark.parametrize("refusal", [SECOND_READER, WEBHOOK], ids=["reader", "webhook"])
def test_doctor_names_another_reader_and_reports_still_go_out(deployment, scheduler, bot, refusal):
    def doctor():
        found = json.loads(deployment.run("doctor", "--json", code=None).stdout)["findings"]
        return [each["message"] for each in found if each["check"] == "channel telegram" and each["level"] != "ok"]

    bot.on_poll = lambda _: refusal
    with deployment.serving():
        (problem,) = eventually(doctor)
        assert f"409: {refusal[1]}" in problem and "Another program or a webhook" in problem
        scheduler.create({"userMessage": "Stretch", "agent": "remind", "notify": "telegram"})
        said(bot, "✅")
        bot.on_poll = lambda _: None
        eventually(lambda: not doctor())


def test_pairing_works_while_serve_listens_and_the_former_owner_is_then_a_stranger(deployment, configure, bot):
    configure(telegram=bot.settings | {"listen": True, "ownerUserId": STRANGER})
    command = [deployment.executable, "telegram", "pair", "--timeout", "60"]
    with deployment.serving():
        eventually(lambda: bot.polls)
        with subprocess.Popen(command, env=deployment.env, text=True, stdout=subprocess.PIPE) as pairing:
            bot.receive(pairing.stdout.readline().split()[-1])
            assert f"({OWNER})" in pairing.communicate()[0] and pairing.returncode == 0
        eventually(lambda: "settings_reloaded" in (deployment.home / "serve.log").read_text())
        bot.receive("/status", chat=STRANGER), bot.receive("/status")
        said(bot, "Tasks: none")
        all_read(bot)
    assert len(bot.texts) == 2 and "telegram_unheard" not in (deployment.home / "serve.log").read_text()


def test_pairing_with_no_serve_acts_once_on_what_the_owner_sent_before_the_code(
    deployment, scheduler, bot, answered, deliver, store
):
    answered("Done."), deliver()
    bot.receive("Tell me more", reply_to_message=bot.chat[0])
    bot.receive("And me", chat=STRANGER, reply_to_message=bot.chat[0])
    command = [deployment.executable, "telegram", "pair", "--timeout", "60"]
    for _ in range(2):
        with subprocess.Popen(command, env=deployment.env, text=True, stdout=subprocess.PIPE) as pairing:
            bot.receive(pairing.stdout.readline().split()[-1])
            assert f"({OWNER})" in pairing.communicate()[0]
    assert [task.user_message for task in scheduler.list().items][:-1] == ["Tell me more"]
    assert [text.split()[0] for text in answers(store)] == ["Passed"]


def test_long_arguments_come_whole_as_a_file_ahead_of_other_reports(deployment, scheduler, bot, ops, post):
    post("earlier", task=99)
    message = "echo " + "é*" * 4000
    for channel in ("telegram", "ops"):
        deployment.run("task", "run", ask_to_run(scheduler, userMessage=message, notify=channel).id, code=1)
    assert json.loads(bot.files[0]["document"])["message"] == message and bot.files[0]["file_name"] == "arguments.json"
    for text, approval in zip((bot.texts[0], bot.hooks[0]["message"]), scheduler.approvals(), strict=True):
        assert "… [truncated]\n\nRead the rest" in text and text.endswith(f"tickwork deny {approval.id}")
    assert bot.texts[1] == "earlier" and bot.hooks[1]["attachments"]


def test_request_that_was_decided_before_it_could_be_sent_is_not_sent(deployment, scheduler, bot, deliver, store):
    bot.refuse = lambda _: (502, "Bad Gateway")
    deployment.run("task", "run", ask_to_run(scheduler).id, code=1)
    scheduler.deny(scheduler.approvals()[0].id)
    bot.refuse = lambda _: None
    with store.transaction():
        store.all("UPDATE outbox SET due_at = 0")  # A courier that is closing does not wait out a third backoff.
    deliver()
    assert bot.calls and not bot.texts and store.value("SELECT count(*) FROM outbox") == 0


def test_serve_that_does_not_listen_loads_nothing_of_telegram(deployment, configure, bot):
    configure(telegram=bot.settings)
    with deployment.serving(PYTHONPROFILEIMPORTTIME="1"):
        pass
    imported = (deployment.home / "serve.log").read_text()
    assert "tickwork.scheduler.leader.server" in imported
    assert "tickwork.scheduler.reports" not in imported and "telegramify" not in imported
