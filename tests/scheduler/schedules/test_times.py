import time
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwork.common.errors import BadInput
from tickwork.common.limits import AHEAD_MS
from tickwork.scheduler.schedules import times, zones

BERLIN = "Europe/Berlin"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


NOW = ms("2027-01-02T09:00Z")


@pytest.fixture
def machine_in():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: patch.setenv("TZ", name)
    time.tzset()


@pytest.mark.parametrize(
    "typed",
    [
        "2027-07-01 09:00",
        " 2027-07-01t09:00:00.000 ",
        "2027-07-01T09",
        "2027-07-01T07:00Z",
        "2027-07-01 07:00 UTC",
        "2027-07-01T12:30:00+05:30",
        "2027-07-01 02:00 -0500",
        "2027-07-01 10:00 UTC+3",
        "2027-07-01 03:00 America/New_York",
        "20270701T070000Z",
        "2027/7/1 9:00",
        "2027-07-01 9am",
        "2027-07-01 9:00\N{NARROW NO-BREAK SPACE}A.M.",
        "1 July 2027 09:00",
        "Jul 1st, 2027 at 9 am",
        "Thu, 01 Jul 2027 07:00:00 GMT",
        "Thu 2027-07-01 09:00 CEST",
        "1814425200000",
    ],
)
def test_a_time_is_read_with_the_offset_of_its_own_date(typed):
    assert times.parse_instant(typed, BERLIN, NOW) == ms("2027-07-01T07:00Z")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2027-07-01", "2027-07-01T00:00+02:00"),
        ("2027-07-01 12am", "2027-07-01T00:00+02:00"),
        ("2027-07-01 12pm", "2027-07-01T12:00+02:00"),
        ("2027-07-01 09:00:01.25", "2027-07-01T09:00:01.250+02:00"),
        ("2027-03-28 02:30", "2027-03-28T03:00+02:00"),
        ("2027-10-31 02:30", "2027-10-31T02:30+02:00"),
        ("2027-10-31 02:30 CET", "2027-10-31T02:30+01:00"),
        ("17:30", "2027-01-02T17:30+01:00"),
        ("9am", "2027-01-03T09:00+01:00"),
        ("Tomorrow 17:30", "2027-01-03T17:30+01:00"),
        ("now", "2027-01-02T09:00Z"),
    ],
)
def test_edges_of_the_day_and_of_clock_changes(typed, meant):
    assert times.parse_instant(typed, BERLIN, NOW) == ms(meant)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("2027", "looks like a year"),
        ("1798880000", r"looks like seconds. Pass milliseconds \(1798880000000\)"),
        ("12abc", "is not a time"),
        ("03/04/2027", "is ambiguous"),
        ("03.04.2027 09:00", "is ambiguous"),
        ("202707010900", "no separators"),
        ("-5", "too small"),
        ("1798880000000000", "too large"),
        ("2027-02-30", "not on the calendar"),
        ("2027-07-01 25:00", "not on the calendar"),
        ("2027-07-01 13:00 pm", "24-hour"),
        ("2027-07-01+02:00", "is not a time"),
        ("2027-07-01 09:00 +25:00", "not a time zone"),
        ("2027-07-01 09:00 PST", "the zone in use has CEST"),
        ("Mon 2027-07-01 09:00", "is a Thursday"),
        ("2038-01-01", "more than 10 years"),
        ("0001-01-01", "outside the years"),
        ("", "is not a time"),
    ],
)
def test_a_bad_time_is_refused_with_its_own_cause(typed, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        times.parse_instant(typed, BERLIN, NOW)
    assert refusal.value.param == "at"


@pytest.mark.parametrize(
    ("typed", "past"), [("2026-07-01", "epoch"), ("2026-07-01", "never"), (str(NOW - 60_001), "never")]
)
def test_refusing_the_past_tells_the_current_local_time(typed, past):
    with pytest.raises(BadInput, match="in the past: it is now Sat 2027-01-02 10:00 CET"):
        times.parse_instant(typed, BERLIN, NOW, past=past)


def test_the_past_is_taken_where_it_is_meant():
    assert times.parse_instant(str(NOW - 10**9), None, NOW) == NOW - 10**9
    assert times.parse_instant("2027-01-02T08:59Z", None, NOW, past="never") == NOW - 60_000
    assert times.parse_instant("1999-01-01", "UTC", NOW, past="any") == ms("1999-01-01T00:00Z")
    assert times.parse_instant("2099-01-01", "UTC", NOW, past="any") == ms("2099-01-01T00:00Z")


@pytest.mark.parametrize("name", [BERLIN, ":Europe/Berlin", "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_without_a_zone_the_machines_is_used(name, machine_in):
    machine_in(name)
    assert times.parse_instant("2027-07-01 09:00", None, NOW) == ms("2027-07-01T07:00Z")
    assert times.parse_instant("2027-03-28 02:30", None, NOW) == ms("2027-03-28T01:00Z")
    assert times.format_local(NOW + 5000) == "Sat 2027-01-02 10:00:05 CET"
    assert times.local_day(ms("2027-03-27T23:00Z")) == ("2027-03-28", ms("2027-03-28T22:00Z"))


def test_a_day_ends_even_where_midnight_is_skipped(machine_in):
    machine_in("America/Santiago")
    assert times.local_day(ms("2027-09-04T12:00-04:00")) == ("2027-09-04", ms("2027-09-05T01:00-03:00"))


@pytest.mark.parametrize(
    ("typed", "name", "hours"),
    [
        ("UTC+3", "Etc/GMT-3", 3),
        ("gmt-03:00", "Etc/GMT+3", -3),
        ("+05:30", "UTC+05:30", 5.5),
        ("-0330", "UTC-03:30", -3.5),
        ("utc", "UTC", 0),
        ("europe/berlin", BERLIN, 1),
        (" America/New York ", "America/New_York", -5),
    ],
)
def test_a_zone_is_what_its_writer_meant(typed, name, hours):
    assert zones.resolve(typed) == zones.resolve(name) == name
    assert zones.offset(NOW // 1000, zones.zone(name)) == hours * 3600


@pytest.mark.parametrize(
    ("typed", "fix"),
    [
        ("Berlin", BERLIN + r"\?"),
        ("Europe/Berln", BERLIN + r"\?"),
        ("new york", "America/New_York"),
        ("PST", "America/Los_Angeles"),
        ("UTC+15", "UTC-12 to"),
        ("../etc/localtime", "such as"),
        ("", "such as"),
    ],
)
def test_an_unknown_zone_is_refused_with_a_suggestion(typed, fix):
    with pytest.raises(BadInput, match=fix):
        zones.resolve(typed)


@pytest.mark.parametrize(("variable", "name"), [(":Asia/Tokyo", "Asia/Tokyo"), ("MSK-3", "Etc/GMT-3"), ("", "UTC")])
def test_the_machines_zone_honours_tz(variable, name, machine_in):
    machine_in(variable)
    assert zones.resolve(None) == name


def test_a_machine_zone_with_no_name_is_not_guessed(machine_in):
    machine_in("CET-1CEST,M3.5.0,M10.5.0/3")
    with pytest.raises(BadInput, match="--tz"):
        zones.resolve(None)


@pytest.mark.parametrize(
    "typed",
    ["5400", "1h30m", "1H30M", "1.5h", "90 min", " 1 hour, 30 minutes ", "1 hr and 30 mins", "PT1H30M", "5400000ms"],
)
def test_spellings_of_a_duration_agree(typed):
    assert times.parse_duration(typed) == 5_400_000


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "not a duration"),
        ("1h30", "not a duration"),
        ("1,5h", "not a duration"),
        ("1:30", "not a duration"),
        ("1e3", "not a duration"),
        ("P1M", "not a duration"),
        ("-5m", "negative"),
        ("2M", "minutes or months"),
        ("1 month", "no fixed length"),
        ("12abc", "unknown unit"),
        ("1m 1min", "twice"),
        ("600w", "more than 10 years"),
    ],
)
def test_a_bad_duration_is_refused_with_its_cause(typed, cause):
    with pytest.raises(BadInput, match=cause):
        times.parse_duration(typed)


def test_a_duration_is_shown_to_two_units():
    shown = [times.format_duration(each) for each in (0, 250, 1999, 72_400, 3_605_000, 90_061_000)]
    assert shown == ["0s", "250ms", "1s", "1m 12s", "1h", "1d 1h"]


@seeded
@given(st.integers(0, AHEAD_MS))
def test_an_exact_duration_reads_back(duration):
    assert times.parse_duration(times.format_duration(duration, exact=True)) == duration


@seeded
@given(st.integers(0, AHEAD_MS // 1000), st.sampled_from([BERLIN, "Asia/Kathmandu", "America/Santiago", "UTC+05:30"]))
def test_a_shown_time_reads_back(ahead, tz):
    instant = NOW + ahead * 1000
    assert times.parse_instant(times.format_local(instant, tz), tz, NOW) == instant
    assert times.parse_instant(zones.moment(instant // 1000, zones.zone(tz)).isoformat(), "UTC", NOW) == instant


PIECES = [
    "2027-07-01",
    "9999",
    "0",
    "12",
    "31",
    "09:00",
    "24:00",
    "july",
    "pm",
    "utc",
    "p",
    "h",
    "٣",
    "²",
    "\ud800",
    *"-+:/., TZ",
]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join) | st.text(max_size=30))
def test_any_text_is_read_within_bounds_or_refused(text):
    for read, allowed in (
        (lambda: times.parse_instant(text, BERLIN, NOW, past="never") - NOW, range(-60_000, AHEAD_MS + 1)),
        (lambda: times.parse_duration(text), range(AHEAD_MS + 1)),
        (lambda: zones.offset(NOW // 1000, zones.zone(text)), range(-12 * 3600, 14 * 3600 + 1)),
    ):
        try:
            assert read() in allowed
        except BadInput as refusal:
            assert str(refusal).isprintable()


def test_a_bare_number_as_a_deadline_is_refused_with_spellings_that_work():
    with pytest.raises(BadInput, match="Write 03:00 or 3h"):
        times.deadline("3", NOW, "UTC")

    assert times.deadline("03:00", NOW, "UTC") == ms("2027-01-03T03:00Z")
    assert times.deadline("3h", NOW, "UTC") == ms("2027-01-02T12:00Z")
