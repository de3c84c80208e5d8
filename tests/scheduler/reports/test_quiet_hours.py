from datetime import datetime

import pytest

from support.servers import eventually
from tickwork.common import limits
from tickwork.scheduler.diagnostics import doctor
from tickwork.scheduler.reports import messages
from tickwork.scheduler.settings.blocks import Reports, Settings
from tickwork.store import outbox
from tickwork.store.outbox import Extras


def at(text):
    return text and int(datetime.fromisoformat(text).timestamp() * 1000)


NIGHT, MORNING = at("2027-01-05T23:00+01:00"), at("2027-01-06T07:00+01:00")


@pytest.fixture(autouse=True)
def _in_berlin(monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Berlin")


@pytest.fixture
def night(scheduler, configure, ops):
    configure(reports={"quietHours": "22:00-07:00"})
    scheduler.state.clock = lambda: NIGHT


@pytest.mark.parametrize(
    "hours, now, end",
    [
        ("22:00-07:00", "2027-01-05T21:59:59+01:00", None),
        ("22:00-07:00", "2027-01-05T22:00+01:00", "2027-01-06T07:00+01:00"),
        ("22:00-07:00", "2027-01-06T06:59:59+01:00", "2027-01-06T07:00+01:00"),
        ("22:00-07:00", "2027-01-06T07:00+01:00", None),
        ("12:00-13:30", "2027-01-06T13:00+01:00", "2027-01-06T13:30+01:00"),
        ("12:00-13:30", "2027-01-06T23:00+01:00", None),
        ("22:00-07:00", "2027-03-27T23:00+01:00", "2027-03-28T07:00+02:00"),
        ("22:00-02:30", "2027-03-27T23:00+01:00", "2027-03-28T03:00+02:00"),
        ("22:00-07:00", "2027-10-30T23:00+02:00", "2027-10-31T07:00+01:00"),
        ("22:00-02:30", "2027-10-31T02:10+01:00", None),
        ("02:30-07:00", "2027-10-31T02:10+01:00", "2027-10-31T07:00+01:00"),
    ],
)
def test_quiet_hours_follow_the_local_clock(hours, now, end):
    assert messages.quiet_hours_end(Settings(reports=Reports(quiet_hours=hours)), at(now)) == at(end)


def test_telegram_arrives_without_a_sound_only_at_night(scheduler, bot, night, answered, deliver):
    answered("r" * 4000)
    deliver()
    scheduler.state.clock = lambda: MORNING
    answered("Day")
    deliver()
    assert [call.get("disable_notification") for call in bot.calls] == [True, True, None]


def test_other_channels_wait_and_are_neither_late_nor_failing_nor_too_many(
    scheduler, bot, night, post, deliver, store, monkeypatch, capfd
):
    monkeypatch.setattr(limits, "REPORTS_PER_TASK", 2)
    post(*"abcde", channel="ops")
    deliver()
    assert bot.hooks == [] and outbox.totals(store) == (5, 0, MORNING) and " error " not in capfd.readouterr().err
    (found,) = [each for each in doctor.examine(scheduler.state.directory, None, lambda: NIGHT) if "ops" in each.check]
    assert found.level == "ok" and "07:00" in found.message
    scheduler.state.clock = lambda: MORNING
    deliver()
    assert [hook["message"] for hook in bot.hooks] == list("abcde")


def test_reports_that_wait_for_the_morning_are_bounded(bot, night, post, deliver, store, monkeypatch):
    monkeypatch.setattr(limits, "REPORTS_PER_CHANNEL", 2)
    post(*"abcde", channel="ops")
    deliver()
    assert store.column("SELECT text FROM outbox WHERE state = 'pending'") == ["a", "d", "e"]


def test_reports_go_once_quiet_hours_are_taken_out_of_the_settings(bot, configure, night, post, delivering, store):
    post("a", channel="ops")
    with delivering():
        eventually(lambda: outbox.is_postponed(store, "ops", MORNING))
        configure(reports={})
        eventually(lambda: bot.hooks)


def test_approval_waits_only_if_there_will_be_time_to_decide_it(bot, night, post, deliver):
    post("report", channel="ops")
    for text, expires_at in (("soon", MORNING + 60_000), ("tomorrow", NIGHT + limits.DAY_MS)):
        post(text, channel="ops", urgent=True, extras=Extras(expires_at=expires_at))
    deliver()
    assert [hook["message"] for hook in bot.hooks] == ["soon"]
