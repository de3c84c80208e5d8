from datetime import datetime

import pytest

from tickwork.common.errors import BadInput
from tickwork.common.records import Cron
from tickwork.scheduler.schedules import cron, schedules

# Expression, zone, start, and the slots that follow it in 2027.
WORKED = {
    "weekdays_keep_their_hour": (
        "0 9 * * 1-5",
        "Europe/Berlin",
        "2027-03-26T00:00Z",
        "03-26T09:00+01:00 03-29T09:00+02:00 03-30T09:00+02:00 03-31T09:00+02:00",
    ),
    "repeated_time_fires_once": (
        "30 1 * * *",
        "America/New_York",
        "2027-11-06T12:00Z",
        "11-07T01:30-04:00 11-08T01:30-05:00 11-09T01:30-05:00 11-10T01:30-05:00",
    ),
    "skipped_time_fires_as_the_gap_ends": (
        "30 2 * * *",
        "America/New_York",
        "2027-03-13T12:00Z",
        "03-14T03:00-04:00 03-15T02:30-04:00 03-16T02:30-04:00 03-17T02:30-04:00",
    ),
    "asked_between_two_passes": (
        "30 2 * * *",
        "Europe/Berlin",
        "2027-10-31T00:30Z",
        "11-01T02:30+01:00 11-02T02:30+01:00 11-03T02:30+01:00 11-04T02:30+01:00",
    ),
    "asked_in_the_second_pass": (
        "30 2 * * *",
        "Europe/Berlin",
        "2027-10-31T01:10Z",
        "11-01T02:30+01:00 11-02T02:30+01:00 11-03T02:30+01:00 11-04T02:30+01:00",
    ),
    "two_skipped_times_merge": (
        "15,45 2 * * *",
        "Europe/Berlin",
        "2027-03-27T12:00Z",
        "03-28T03:00+02:00 03-29T02:15+02:00 03-29T02:45+02:00 03-30T02:15+02:00",
    ),
    "every_minute_in_the_second_pass": (
        "* * * * *",
        "America/New_York",
        "2027-11-07T06:30:15Z",
        "11-07T01:31-05:00 11-07T01:32-05:00 11-07T01:33-05:00 11-07T01:34-05:00",
    ),
    "wildcard_fires_in_both_passes": (
        "*/30 * * * *",
        "Australia/Melbourne",
        "2027-04-03T14:45Z",
        "04-04T02:00+11:00 04-04T02:30+11:00 04-04T02:00+10:00 04-04T02:30+10:00",
    ),
    "wildcard_loses_a_skipped_hour": (
        "0 */2 * * *",
        "Europe/Berlin",
        "2027-03-27T22:30Z",
        "03-28T00:00+01:00 03-28T04:00+02:00 03-28T06:00+02:00 03-28T08:00+02:00",
    ),
    "skipped_midnight": (
        "0 0 * * *",
        "America/Santiago",
        "2027-09-03T12:00Z",
        "09-04T00:00-04:00 09-05T01:00-03:00 09-06T00:00-03:00 09-07T00:00-03:00",
    ),
    "half_hour_change": (
        "15 2 * * *",
        "Australia/Lord_Howe",
        "2027-10-01T12:00Z",
        "10-02T02:15+10:30 10-03T02:30+11:00 10-04T02:15+11:00 10-05T02:15+11:00",
    ),
    "quarter_hour_offset": (
        "0 9 * * *",
        "Asia/Kathmandu",
        "2027-06-01T00:00Z",
        "06-01T09:00+05:45 06-02T09:00+05:45 06-03T09:00+05:45 06-04T09:00+05:45",
    ),
    "range_of_one_value": (
        "0 9-9 * * *",
        "UTC",
        "2027-06-01T00:00Z",
        "06-01T09:00+00:00 06-02T09:00+00:00 06-03T09:00+00:00 06-04T09:00+00:00",
    ),
    "day_or_weekday": (
        "0 8 13 * 5",
        "UTC",
        "2027-04-01T00:00Z",
        "04-02T08:00+00:00 04-09T08:00+00:00 04-13T08:00+00:00 04-16T08:00+00:00",
    ),
    "starred_day_and_weekday": (
        "0 8 */2 * 1",
        "UTC",
        "2027-04-01T00:00Z",
        "04-05T08:00+00:00 04-19T08:00+00:00 05-03T08:00+00:00 05-17T08:00+00:00",
    ),
    "seven_is_sunday": (
        "0 8 * * 7",
        "UTC",
        "2027-04-01T00:00Z",
        "04-04T08:00+00:00 04-11T08:00+00:00 04-18T08:00+00:00 04-25T08:00+00:00",
    ),
    "range_up_to_sunday": (
        "0 8 * * 5-7",
        "UTC",
        "2027-04-01T00:00Z",
        "04-02T08:00+00:00 04-03T08:00+00:00 04-04T08:00+00:00 04-09T08:00+00:00",
    ),
    "short_months_are_passed_over": (
        "0 0 31 * *",
        "UTC",
        "2027-01-31T00:00Z",
        "03-31T00:00+00:00 05-31T00:00+00:00 07-31T00:00+00:00 08-31T00:00+00:00",
    ),
    "last_day": ("0 0 L * *", "UTC", "2027-01-31T00:00Z", "02-28T00:00Z 03-31T00:00Z 04-30T00:00Z"),
    "second_monday": ("0 0 * * mon#2", "UTC", "2027-01-01T00:00Z", "01-11T00:00Z 02-08T00:00Z 03-08T00:00Z"),
    "last_friday": ("0 0 ? * 5L", "UTC", "2027-01-01T00:00Z", "01-29T00:00Z 02-26T00:00Z 03-26T00:00Z"),
    "seconds_come_first": ("15,45 0 9 * * *", "UTC", "2027-01-01T09:00:15Z", "01-01T09:00:45Z 01-02T09:00:15Z"),
    "range_over_midnight": ("0 23-1 * * *", "UTC", "2027-01-01T00:00Z", "01-01T01:00Z 01-01T23:00Z 01-02T00:00Z"),
    "weekday_saves_a_missing_date": ("0 0 30 2 1", "UTC", "2027-01-01T00:00Z", "02-01T00:00Z 02-08T00:00Z"),
    "every_date_or_a_weekday": ("0 0 1-31 * 1", "UTC", "2027-01-01T00:00Z", "01-02T00:00Z 01-03T00:00Z"),
    "date_or_second_friday": ("0 0 13 * 5#2", "UTC", "2027-01-01T00:00Z", "01-08T00:00Z 01-13T00:00Z 02-12T00:00Z"),
    "starred_date_and_last_friday": ("0 0 */2 * 5L", "UTC", "2027-01-01T00:00Z", "01-29T00:00Z 06-25T00:00Z"),
    "weekly_and_monthly_weekdays_mix": (
        "0 0 * * 1,5#1,7L",
        "UTC",
        "2027-01-20T00:00Z",
        "01-25T00:00Z 01-31T00:00Z 02-01T00:00Z 02-05T00:00Z 02-08T00:00Z",
    ),
    "last_day_does_not_stand_for_the_first": ("0 0 2-31,L * *", "UTC", "2027-01-31T00:00Z", "02-02T00:00Z"),
    "last_day_or_a_weekday": ("0 0 2-31,L * 5", "UTC", "2027-01-31T00:00Z", "02-02T00:00Z"),
    "last_day_beside_a_missing_date": ("0 0 30,L * *", "UTC", "2027-01-31T00:00Z", "02-28T00:00Z 03-30T00:00Z"),
    "first_pass_is_found_from_the_winter_before": (
        "*/30 2 31 10 *",
        "Europe/Berlin",
        "2027-01-01T00:00Z",
        "10-31T02:00+02:00 10-31T02:30+02:00 10-31T02:00+01:00",
    ),
}


def ms(text):
    return int(datetime.fromisoformat(text).timestamp()) * 1000


NOW = ms("2027-01-02T09:00Z")


def checked(expression, tz="UTC", least=1000):
    return schedules.check(Cron(expression, tz), NOW, least)


@pytest.mark.parametrize(("expression", "tz", "start", "slots"), WORKED.values(), ids=WORKED)
def test_cron_fires_at_the_worked_slots(expression, tz, start, slots):
    expected = [ms(f"2027-{slot}") for slot in slots.split()]
    schedule = checked(expression, tz)
    assert schedules.upcoming(schedule, 0, ms(start), len(expected)) == expected
    assert schedules.slots_between(schedule, 0, ms(start) + 1, expected[-1], 9) == (len(expected), expected)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (" 0  9 * * MON-FRI ", "0 9 * * 1-5"),
        ("0 9 * * mon,wed", "0 9 * * 1,3"),
        ("0\t9\t* * *\r\n", "0 9 * * *"),
        ("00\N{NO-BREAK SPACE}09 * * *", "0 9 * * *"),
        ("0 9 * January,SEPT Monday", "0 9 * 1,9 1"),
        ("0 9 * * sat-sun", "0 9 * * 0,6"),
        ("0 9 * * fri-mon", "0 9 * * 0,1,5,6"),
        ("0 9 * * mon-sun/2", "0 9 * * 0,1,3,5"),
        ("0 9 * * 1-7/3", "0 9 * * 0,1,4"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 30-2 * *", "0 9 1,2,30,31 * *"),
        ("0 9 * nov-feb *", "0 9 * 1,2,11,12 *"),
        ("5/20 * * * *", "5,25,45 * * * *"),
        ("*/60 */24 * * *", "0 0 * * *"),
        ("@DAILY", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@midnight", "0 0 * * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@annually", "0 0 1 1 *"),
    ],
)
def test_other_spellings_fire_like_the_plain_one(typed, plain):
    assert schedules.upcoming(checked(typed), 0, NOW, 80) == schedules.upcoming(checked(plain), 0, NOW, 80)


def test_the_stored_expression_is_tidy():
    assert checked(" 0  9\t* * MON-FRI ", "europe/berlin") == Cron("0 9 * * mon-fri", "Europe/Berlin")


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("0 0 30 2 *", "never fires: none of its months"),
        ("0 0 31 4,6 */2", "never fires: none of its months"),
        ("* 2 25-31 3 */7", "never fires: clocks in Europe/Berlin skip"),
        ("*/90 * * * *", "step 90 does not fit the minute field"),
        ("0 */25 * * *", "step 25 does not fit the hour field"),
        ("*/0 * * * *", "step 0"),
        ("60 * * * *", "minute field takes 0 to 59"),
        ("0 0 0 * *", "day of month field takes 1 to 31"),
        ("0 0 * * 8", "0 to 7 or sun to sat"),
        ("0 22-4/2 * * *", "backward range"),
        ("R * * * *", "not 'r'"),
        ("0 0 15W * *", "not '15w'"),
        ("1,,2 * * * *", "is not a value"),
        ("0 9 * *", "has 4"),
        ("0 0 9 * * * 2027", "seventh field"),
        ("", "has 0"),
        ("@reboot", "@hourly"),
        ("1," * 100 + "1 * * * *", "the most is 200"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        checked(expression, "Europe/Berlin")
    assert refusal.value.param == "cron"


def test_the_rarest_date_is_found():
    assert schedules.next_slot(checked("0 0 29 2 */7"), 0, ms("2088-03-01T00:00Z")) == ms("2128-02-29T00:00Z")


@pytest.mark.parametrize(("weekday", "year"), list(enumerate([2032, 2044, 2028, 2040, 2052, 2036, 2048])))
def test_a_leap_day_on_a_given_weekday_is_found(weekday, year):
    schedule = checked(f"0 0 */28 2 {weekday}#5")
    assert schedules.next_slot(schedule, 0, NOW) == ms(f"{year}-02-29T00:00Z")


def test_slots_past_the_calendar_are_refused():
    with pytest.raises(BadInput, match="calendar ends"):
        schedules.next_slot(checked("0 0 29 2 */7"), 0, ms("9892-03-01T00:00Z"))


def test_a_skipped_day_fires_once_as_it_ends():
    slots = schedules.upcoming(checked("0 9,21 * * *", "Pacific/Apia"), 0, ms("2011-12-29T22:00-10:00"), 2)
    assert slots == [ms("2011-12-31T00:00+14:00"), ms("2011-12-31T09:00+14:00")]


def test_a_slot_is_next_until_its_very_millisecond():
    daily = checked("0 9 * * *")
    assert schedules.next_slot(daily, 0, NOW - 1) == NOW
    assert schedules.next_slot(daily, 0, NOW) == NOW + 86_400_000


def test_a_year_of_seconds_is_counted_exactly():
    until = ms("2028-01-02T09:00Z")
    found = schedules.slots_between(checked("* * * * * *", "Europe/Berlin"), 0, NOW, until + 999, 2)
    assert found == (365 * 86_400 + 1, [until - 1000, until])


@pytest.mark.parametrize(
    ("expression", "gap"), [("* * * * * *", 1), ("0,50 * * * * *", 10), ("*/7 * * * *", 240), ("0 1,23 * * *", 7200)]
)
def test_the_shortest_interval_binds_cron_too(expression, gap):
    assert cron.parse(expression).shortest_gap() == gap
    assert checked(expression, least=gap * 1000).expression == expression
    with pytest.raises(BadInput, match="too close"):
        checked(expression, least=gap * 1000 + 1)
