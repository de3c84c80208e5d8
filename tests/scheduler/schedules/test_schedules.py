import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwork.common.errors import BadInput
from tickwork.common.limits import AHEAD_MS
from tickwork.common.records import At, Cron, Every, Interval
from tickwork.scheduler.schedules import schedules

NOW = 1_798_880_400_000
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ({}, None),
        ({"delay": "20m"}, At(NOW + 1_200_000)),
        ({"at": "2027-01-02 11:00", "tz": "Europe/Berlin"}, At(NOW + 3_600_000)),
        ({"every": "3600"}, Every(3_600_000)),
        ({"cron": "@daily", "tz": "asia/tokyo"}, Cron("@daily", "Asia/Tokyo")),
    ],
)
def test_flags_make_a_schedule(flags, schedule):
    assert schedules.from_words(**flags, now=NOW) == schedule


@pytest.mark.parametrize(
    ("flags", "param"),
    [
        ({"delay": "1h", "cron": "@daily"}, "schedule"),
        ({"at": ""}, "at"),
        ({"delay": "soon"}, "in"),
        ({"every": "0"}, "every"),
        ({"every": "1h", "tz": "Mars"}, "tz"),
    ],
)
def test_a_bad_flag_is_named(flags, param):
    with pytest.raises(BadInput) as refusal:
        schedules.from_words(**flags, now=NOW)
    assert refusal.value.param == param


def test_interval_is_stored_as_every():
    assert schedules.check(Interval(1000), NOW, 1000) == Every(1000)


def test_cron_keeps_the_zone_that_the_machine_had_at_creation(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    stored = schedules.check(Cron("0 9 * * *"), NOW, 1000)
    monkeypatch.setenv("TZ", "America/Lima")
    assert stored.tz == "Asia/Tokyo"
    assert schedules.next_slot(stored, NOW, NOW) == NOW + 15 * 3_600_000


@pytest.mark.parametrize("schedule", [Every(999), Interval(-1), Every(AHEAD_MS + 1), At(NOW + AHEAD_MS + 1), At(5)])
def test_a_schedule_past_its_bounds_is_refused(schedule):
    with pytest.raises(BadInput):
        schedules.check(schedule, NOW, 1000)


@seeded
@given(st.integers(1, 50), st.integers(-50, 200), st.integers(-50, 200), st.integers(0, 5))
def test_an_interval_keeps_the_phase_of_its_anchor(every, first, until, latest):
    slots = range(7 + every, 1000, every)
    within = [slot for slot in slots if first <= slot <= until]
    assert schedules.next_slot(Every(every), 7, first) == min(slot for slot in slots if slot > first)
    assert schedules.slots_between(Every(every), 7, first, until, latest) == (len(within), within[::-1][:latest][::-1])


def test_a_one_shot_is_upcoming_only_until_its_time():
    assert schedules.upcoming(At(NOW), 0, NOW - 1, 5) == [NOW]
    assert schedules.upcoming(At(NOW), 0, NOW, 5) == []


@pytest.mark.parametrize(
    ("schedule", "words", "cell"),
    [
        (None, "Once, as soon as possible", "-"),
        (At(NOW), "Once, at Sat 2027-01-02 10:00 CET", "once"),
        (Every(5_401_500), "Every 1h 30m 1s 500ms", "every 1h 30m 1s 500ms"),
        (Cron("0 9 * * 1-5", "Etc/GMT-3"), "At 09:00, Monday through Friday (UTC+3)", "cron 0 9 * * 1-5 UTC+3"),
        (Cron("15,45 2 * * *", "UTC"), "At 02:15 and 02:45 (UTC)", "cron 15,45 2 * * * UTC"),
        (Cron("*/45 * * * *"), "At minutes 0 and 45 of every hour (Europe/Berlin)", "cron */45 * * * *"),
        (
            Cron("0 8 */30 * 1"),
            "At 08:00 on the first and the 31st day of month if it's on Monday (Europe/Berlin)",
            "cron 0 8 */30 * 1",
        ),
        (Cron("*/10 * * * * *", "UTC"), "Every 10th second of every minute (UTC)", "cron */10 * * * * * UTC"),
        (
            Cron("0 8 13 * 5", "UTC"),
            "At 08:00 on the 13th day of month and also on Friday (UTC)",
            "cron 0 8 13 * 5 UTC",
        ),
    ],
)
def test_a_schedule_is_put_in_words(schedule, words, cell, monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Berlin")
    assert (schedules.describe(schedule), schedules.short(schedule)) == (words, cell)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("@weekly", "At 00:00 on Sunday"),
        ("30 15 9 * * ?", "At 09:15:30"),
        ("0 9 L feb *", "At 09:00 on the last day of February"),
        ("0 9 22,L * *", "At 09:00 on the last and the 22nd day of month"),
        ("0 9 * * friL,mon#2", "At 09:00 on the last Friday of the month and the second Monday of the month"),
        ("0 9 * * fri-mon", "At 09:00 on Sunday, Monday, Friday, and Saturday"),
        ("0 9 * nov-jan 7", "At 09:00 on Sunday in January, November, and December"),
        ("0 22-1 * * *", "At 00:00, 01:00, 22:00, and 23:00"),
        ("*/15 9-17 * * mon-fri", "Every 15th minute from 09:00 through 17:59, Monday through Friday"),
        ("0 9 1-31 * mon", "At 09:00"),
        ("0 9 13 * 0-6", "At 09:00"),
    ],
)
def test_each_form_of_cron_is_put_in_true_words(expression, words):
    assert schedules.describe(Cron(expression, "UTC")) == f"{words} (UTC)"


ATOM = st.sampled_from(
    ["*", "?", "L", "0", "1", "2", "7", "12", "31", "59", "60", "mon", "sun", "feb", "1#5", "5l", "٣"]
)
FIELD = st.just("*") | ATOM | st.builds("{}{}{}".format, ATOM, st.sampled_from("-,/"), ATOM)


@settings(seeded, max_examples=300)
@given(st.lists(FIELD, min_size=5, max_size=6).map(" ".join) | st.text(max_size=20))
def test_any_text_is_a_working_expression_or_a_clear_refusal(expression):
    try:
        schedule = schedules.check(Cron(expression, "Europe/Berlin"), NOW, 1000)
    except BadInput as refusal:
        assert refusal.param == "cron"
        return
    first, second = schedules.upcoming(schedule, NOW, NOW, 2)
    assert schedules.slots_between(schedule, NOW, NOW + 1, second, 5) == (2, [first, second])
    assert schedules.describe(schedule).endswith("(Europe/Berlin)")


def test_a_table_cell_imports_nothing_heavy():
    program = """
import sys
from tickwork.scheduler.settings import config
from tickwork.scheduler.schedules import schedules
schedules.short(schedules.Cron("0 9 * * 1-5", "Europe/Berlin"))
print(sorted({"croniter", "cronsim", "tzlocal", "platformdirs", "difflib"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
