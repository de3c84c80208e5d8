import subprocess
import sys
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwork.common.errors import BadInput
from tickwork.common.records import At, Cron, Every
from tickwork.scheduler.schedules import schedules

BERLIN = "Europe/Berlin"
HOUR = 3_600_000


def winter(text):
    return int(datetime.fromisoformat(f"{text}+01:00").timestamp()) * 1000


WEDNESDAY = winter("2027-01-06 10:00")


def read(phrase):
    return schedules.from_words(when=phrase, tz=BERLIN, now=WEDNESDAY)


RECURRING = {
    "weekdays at 9": "0 9 * * 1-5",
    "Every day at 7:30 A.M.": "30 7 * * *",
    "mondays and thursdays at 18:00": "0 18 * * 1,4",
    "Mon/Wed/Fri 7am": "0 7 * * 1,3,5",
    "at 9 and 17 every day except sunday": "0 9,17 * * 1-6",
    "every evening at seven": "0 19 * * *",
    "every 15 minutes on weekdays between 9 and 17": "*/15 9-16 * * 1-5",
    "every hour from 9am to 5pm": "0 9-17 * * *",
    "every 2 hours 22:00-04:00": "0 0,2,4,22 * * *",
    "every 10 seconds on weekends": "*/10 * * * * 0,6",
    "every hour at :15": "15 * * * *",
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "first of the month": "0 0 1 * *",
    "on the 1st and 15th at noon": "0 12 1,15 * *",
    "last day of every quarter": "0 0 l 3,6,9,12 *",
    "last friday of each month": "0 0 * * 5l",
    "second tuesday of the month at 10": "0 10 * * 2#2",
    "every year on march 15": "0 0 15 3 *",
    "saturdays from june to august at 8": "0 8 * 6-8 6",
    "every day at 9 CET": "0 9 * * *",
    "mondays and fridays at 04:30": "30 4 * * 1,5",
    "every afternoon at 4:30": "30 16 * * *",
    "daily at 4h30": "30 4 * * *",
    "0 9 * * 1-5": "0 9 * * 1-5",
}


@pytest.mark.parametrize(("phrase", "expression"), RECURRING.items())
def test_a_phrase_that_follows_the_calendar_is_stored_as_cron(phrase, expression):
    assert read(phrase) == Cron(expression, BERLIN)


@pytest.mark.parametrize(
    ("phrase", "hours"), [("every 2 hours", 2), ("every half hour", 0.5), ("every 1h30m", 1.5), ("every third day", 72)]
)
def test_a_bare_interval_is_stored_as_one(phrase, hours):
    assert read(phrase) == Every(int(hours * HOUR))


@pytest.mark.parametrize("flag", ["when", "at"])
@pytest.mark.parametrize(
    ("phrase", "meant"),
    [
        ("15.01.2030 09:00", "2030-01-15 09:00"),
        ("01/15/2030 9am", "2030-01-15 09:00"),
        ("2030-01-15 4:30", "2030-01-15 04:30"),
        ("2030-01-15 4:30 pm", "2030-01-15 16:30"),
        ("tomorrow 8am Pacific", "2027-01-07 17:00"),
        ("9am tomorrow", "2027-01-07 09:00"),
        ("noon", "2027-01-06 12:00"),
        ("monday 9am", "2027-01-11 09:00"),
        ("wednesday 9am", "2027-01-13 09:00"),
        ("wednesday 11am", "2027-01-06 11:00"),
        ("next monday 14:00", "2027-01-11 14:00"),
        ("friday next week at 9", "2027-01-15 09:00"),
        ("tonight at 8", "2027-01-06 20:00"),
        ("tonight at midnight", "2027-01-07 00:00"),
        ("in 2 weeks", "2027-01-20 10:00"),
        ("in 2 days at 9", "2027-01-08 09:00"),
        ("the 3rd of February at 17:00", "2027-02-03 17:00"),
        ("jan 6 at 17:00", "2027-01-06 17:00"),
        ("tomorrow 9am tokyo time", "2027-01-07 01:00"),
    ],
)
def test_one_moment_is_read_as_it_was_meant(flag, phrase, meant):
    assert schedules.from_words(**{flag: phrase}, tz=BERLIN, now=WEDNESDAY) == At(winter(meant))


@pytest.mark.parametrize("zone", ["America/New_York", "in New York", "(america/new_york)", "New York time"])
def test_a_zone_in_the_phrase_wins(zone):
    assert read(f"weekdays at 9 {zone}") == Cron("0 9 * * 1-5", "America/New_York")


@pytest.mark.parametrize(
    ("words", "zone"),
    [
        ("Pacific", "America/Los_Angeles"),
        ("(Pacific Time)", "America/Los_Angeles"),
        ("US Eastern", "America/New_York"),
        ("Central time", "America/Chicago"),
        ("MT", "America/Denver"),
        ("Pacific/Auckland", "Pacific/Auckland"),
    ],
)
def test_a_zone_may_have_its_north_american_name(words, zone):
    assert read(f"every day at 8am {words}") == Cron("0 8 * * *", zone)


@pytest.mark.parametrize(
    ("phrase", "cause"),
    [
        ("every day at 9 until friday", "'until friday', which was not understood"),
        ("tomorrow 9am sharpish", "'sharpish' was not understood"),
        ("tomorrow 9:00-10:00", "'-10:00' was not understood"),
        ("1 july 2027 9:00-11:00", "is not a time"),
        ("every day from monday at 9", "'from monday at 9', which was not understood"),
        ("every day from march", "'from march', which was not understood"),
        ("once on monday and friday", "says once"),
        ("in a few minutes", "'in a few minutes' was not understood"),
        ("every january", "which day of the month"),
        ("every hour from 11 to 3am", "am or pm after 11"),
        ("every hour from 8pm to 12", "am or pm after 12"),
        ("daily at 9,15", "not understood"),
        ("1st and 15th of march", "not understood"),
        ("every other monday", "cannot be stored"),
        ("every 3 days at 9", "cannot be stored"),
        ("every 45 minutes on weekdays", "cannot be stored"),
        ("every day at 9:00 and 17:30", "Create a task for each"),
        ("fridays on the 13th", "two ways"),
        ("every hour on fridays from 22 to 06", "next day"),
        ("every 2nd monday", "of each month"),
        ("weekly at 9", "which day of the week"),
        ("every morning", "at what time"),
        ("every hour between 9 and 6", "am or pm"),
        ("tomorrow at 3", "03:00 or 15:00"),
        ("mondays and fridays at 4:30", "04:30 or 16:30"),
        ("tomorrow 2:15", "02:15 or 14:15"),
        ("daily at 9 central european time", "not understood"),
        ("next friday", "2027-01-08 or 2027-01-15"),
        ("friday at midnight", "night before"),
        ("03/04/2027 9am", "2027-03-04 or 2027-04-03"),
        ("july 2027", "one day and one month"),
        ("31 june", "not on the calendar"),
        ("20m", "'in 20m' or 'every 20m'"),
        ("every 2M", "minutes or months"),
        ("daily at 9am EST", "America/New_York"),
        ("daily at 9 Europe/Berln", "Did you mean Europe/Berlin"),
        ("every february 30", "never fires"),
        ("every day " * 100, "the most is"),
    ],
)
def test_what_is_not_wholly_understood_is_refused_with_the_cause(phrase, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read(phrase)
    assert refusal.value.param == "when"


WORDS = sorted({word for phrase in RECURRING for word in phrase.split()} | {"next", "in", "9999", "tonight", "0", "²"})


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=6))
def test_any_words_are_a_schedule_or_are_refused_and_none_is_passed_over(words):
    try:
        schedules.check(read(" ".join(words)), WEDNESDAY, 1)
    except BadInput:
        return
    for position in range(len(words) + 1):
        with pytest.raises(BadInput):
            read(" ".join([*words[:position], "banana", *words[position:]]))


def test_plain_times_and_the_tick_load_no_heavy_library():
    script = f"""
import sys
import tickwork.scheduler.leader.tick
from tickwork.scheduler.schedules.schedules import from_words
for when in ("2027-07-01T09:00Z", "1814425200000", "tomorrow 9am", "1 July 2027", "weekdays at 9"):
    from_words(when=when, now={WEDNESDAY})
print("holidays" in sys.modules)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said == "False\n"


def test_a_new_task_takes_a_phrase_in_place_of_a_schedule(scheduler):
    task = scheduler.create({"agent": "remind", "userMessage": "Tea", "when": "weekdays at 9 Asia/Tokyo"})
    assert task.schedule == Cron("0 9 * * 1-5", "Asia/Tokyo")
    with pytest.raises(BadInput, match="Keep one"):
        scheduler.create({"agent": "remind", "userMessage": "Tea", "when": "daily", "schedule": Every(HOUR)})
