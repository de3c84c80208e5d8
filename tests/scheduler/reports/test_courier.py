import threading
import time
from types import SimpleNamespace

import pytest

from support.bot_api import BLOCKED, DOWN, TOKEN, BotApi, flood
from support.servers import eventually
from tickwork.common import limits
from tickwork.common.limits import DAY_MS
from tickwork.scheduler.lifecycle import notices
from tickwork.scheduler.log import Log
from tickwork.scheduler.reports import channels, courier
from tickwork.scheduler.setup import pairing
from tickwork.store import outbox

DROPPED = "\n\nOther reports that had to be dropped: {}. `tickwork task runs` has their results."


def test_reports_arrive_in_order_through_a_failure(bot, post, deliver, store):
    bot.refuse = lambda _: DOWN if len(bot.calls) == 2 else None
    post("a", "b", "c")
    deliver()
    assert bot.texts == ["a", "b", "c"]
    assert store.all("SELECT state, attempts, error, text FROM outbox")[1] == ("sent", 2, None, "")


def test_overlapping_leaders_send_each_report_once(bot, post, delivering):
    texts = [str(number) for number in range(20)]
    post(*texts)
    with delivering(), delivering():
        pass
    assert bot.texts == texts


def test_long_retry_after_is_honoured_and_not_sat_out(scheduler, bot, post, deliver, capfd):
    bot.refuse = lambda _: flood(600) if len(bot.calls) == 1 else None
    post("a", "b")
    deliver(), deliver()
    assert len(bot.calls) == 1 and "reports_waiting" in capfd.readouterr().err
    clock = scheduler.state.clock
    scheduler.state.clock = lambda: clock() + 600_000
    deliver()
    assert bot.texts == ["a", "b"]


def test_telegram_gets_a_short_burst_and_then_a_steady_pace(bot, post, deliver, monkeypatch):
    monkeypatch.setattr(courier, "SPACING_S", 0.1)
    post(*"abcde")
    began = time.monotonic()
    deliver()
    assert len(bot.texts) == 5 and time.monotonic() - began >= 0.2


def test_blocked_bot_is_tried_once_and_doctor_can_say_why(scheduler, bot, post, deliver, store):
    assert channels.check(scheduler.state, "telegram") is None
    bot.refuse = lambda _: BLOCKED
    post("a", "b")
    deliver()
    ((channel, error, count),) = outbox.recent_failures(store)
    assert (channel, count, len(bot.calls), outbox.latest(store, 1).state) == ("telegram", 2, 2, "failed")
    assert "blocked by the user" in error and channels.check(scheduler.state, "telegram") == error
    bot.refuse = lambda _: None
    post("c")
    deliver()
    assert bot.texts == ["c"] and outbox.recent_failures(store) == []


def test_message_sent_by_hand_clears_a_channels_failures_for_good(scheduler, deployment, bot, post, deliver, store):
    bot.refuse = lambda _: BLOCKED
    post("a")
    deliver()
    deployment.run("notify", "test", "telegram", code=1)
    assert outbox.recent_failures(store)
    bot.refuse = lambda _: None
    deployment.run("notify", "test", "telegram")
    outbox.end(store, [], None, scheduler.state.clock() + 30 * DAY_MS)
    assert outbox.recent_failures(store) == []


def test_message_sent_by_hand_hides_no_report_that_still_waits(scheduler, bot, post, deliver, store):
    bot.refuse = lambda _: flood(600) if len(bot.calls) == 1 else None
    post("a")
    deliver()
    pairing.send_test(scheduler, "telegram")
    assert len(bot.texts) == len(outbox.recent_failures(store)) == 1


def test_token_for_a_bot_server_on_this_machine_goes_through_no_proxy(deployment, bot):
    with BotApi() as proxy:
        deployment.env |= {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        deployment.run("notify", "test", "telegram")
    assert len(bot.texts) == 1


@pytest.mark.parametrize("way", ["echoed", "malformed"])
def test_no_error_or_log_shows_the_token(bot, configure, post, deliver, store, capfd, way):
    bot.refuse = lambda _: (400, f"No route to /bot{TOKEN}/sendMessage")
    if way == "malformed":
        configure(telegram=bot.settings | {"apiUrl": f"{bot.url}/a b"})
    post("a")
    deliver()
    said = capfd.readouterr().err + outbox.latest(store, 1).error
    assert said.count("/bot[redacted]/sendMessage") >= 2 and TOKEN.partition(":")[2] not in said


def test_report_does_not_carry_the_token(bot, post, deliver):
    post(f"The token is {TOKEN}")
    deliver()
    assert bot.texts == ["The token is [redacted]"]


def test_old_reports_are_given_up_only_after_many_attempts(scheduler, bot, post, deliver, store):
    bot.refuse = lambda _: DOWN
    post("old", "old too")
    now = scheduler.state.clock() + 4 * DAY_MS
    scheduler.state.clock = lambda: now
    post("new", task=2)
    store.all("UPDATE outbox SET attempts = ? WHERE seq = 1", [courier.LEAST_ATTEMPTS - 2])
    deliver()
    assert outbox.latest(store, 1).state == "pending"
    now += 60_000
    bot.refuse = lambda arguments: DOWN if arguments["text"] == "old" else None
    deliver()
    assert outbox.latest(store, 1).error.startswith("Given up after 3d. Telegram answered 502")
    assert bot.texts == ["new" + DROPPED.format(2)]


def test_chatty_task_loses_its_own_oldest_reports_and_the_channel_is_told(bot, post, deliver, store, monkeypatch):
    monkeypatch.setattr(limits, "REPORTS_PER_TASK", 2)
    post("first"), post("quiet", task=2), post(*"123456")
    deliver()
    assert bot.texts[1:] == ["quiet", "5", "6"] and "had to be dropped: 4." in bot.texts[0]
    assert store.value("SELECT count(*) FROM outbox WHERE task = 1") == 2


def test_channel_keeps_a_bounded_number_waiting(bot, post, deliver, monkeypatch):
    monkeypatch.setattr(limits, "REPORTS_PER_CHANNEL", 2)
    for task in range(1, 7):
        post(str(task), task=task)
    deliver()
    assert bot.texts == ["1" + DROPPED.format(3), "5", "6"]


def test_row_of_a_hold_outlasts_the_hold_and_then_goes(scheduler, bot, post, deliver, store):
    now = scheduler.state.clock()
    scheduler.state.clock = lambda: now
    for holding in (True, True, True, False):
        if holding:
            notices.about_hold(store, ["telegram"], "hold", "Held.", now)
        post("other")
        deliver()
        assert store.value("SELECT count(*) FROM outbox WHERE key = 'hold'") == holding
        now += 8 * DAY_MS
    assert sum("Held." in text for text in bot.texts) == 1


def test_channel_that_was_set_up_after_the_start_is_found(scheduler, bot, post, deliver):
    scheduler.state.settings.telegram.owner_user_id = None
    post("a")
    deliver()
    assert bot.texts == ["a"]


def test_apprise_channel_sends_text_hides_its_url_and_waits_for_no_other(
    bot, configure, post, delivering, store, capfd
):
    configure(channels={"ops": f"{bot.url.replace('http', 'json')}/hook/s3cret"})
    hooks_done = threading.Event()

    def refuse(arguments):
        if "chat_id" in arguments:
            hooks_done.wait(60)
        return (404, "No hook at /hook/s3cret") if arguments.get("message") == "refused" else None

    bot.refuse = refuse
    post("stuck"), post("<b>_a_ *b*</b>", "refused", channel="ops", task=2)
    with delivering():
        eventually(lambda: outbox.latest(store, 2).state == "failed")
        assert bot.texts == []
        hooks_done.set()
    assert [hook["message"] for hook in bot.hooks] == ["<b>_a_ *b*</b>", "refused"] and bot.texts == ["stuck"]
    said = capfd.readouterr().err + outbox.latest(store, 2).error
    assert "its service answered 404" in said and "s3cret" not in said


def test_command_keeps_sending_past_its_patience_unless_told_to_stop(scheduler, bot, post, monkeypatch):
    monkeypatch.setattr(courier, "SPACING_S", 0)
    now = 0
    monkeypatch.setattr(courier, "time", SimpleNamespace(monotonic=lambda: now))

    def take_6_seconds(_):
        nonlocal now
        looked.clear()
        looked.wait(60)
        now += 6

    def stopping():
        looked.set()
        return told

    looked, bot.refuse, log = threading.Event(), take_6_seconds, Log(verbose=False)
    for told, all_sent in ((False, True), (True, False)):  # noqa: B007 (`stopping` reads it)
        post(*"abcde")
        courier.Courier(scheduler.state, log).close(15, stopping)
        assert outbox.has_pending(scheduler.state.store) != all_sent
    looked.set()
    log.close()


def test_controls_in_a_report_are_made_visible_and_it_still_fits(bot, post, deliver):
    post("a\x1b[2J\u202eb\r\tשלום 👩\u200d💻\n" + "\x07" * 3000)
    deliver()
    (text,) = bot.texts
    assert text.startswith("a\\u001b[2J\\u202eb\\u000d\tשלום 👩\u200d💻\n\\u0007")
    assert len(text.encode("utf-16-le")) <= 2 * 4096
