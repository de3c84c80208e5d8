import json
from datetime import UTC, datetime

import pytest

from support.simulated import DAY, HOUR, at, cron
from tickwork.common.errors import BadInput

GOOD_FRIDAY = "Good Friday is a public holiday in DE-BE."
EASTER_MONDAY = "Easter Monday is a public holiday in DE-BE."


def march(day, hour=0):
    """In 2027, Good Friday is the 26th and Easter Monday the 29th."""
    return int(datetime(2027, 3, day, hour, tzinfo=UTC).timestamp()) * 1000


def create(rig, schedule, **more):
    rig.clock.now = march(24)
    fields = {"agent": "remind", "userMessage": "m", "schedule": schedule, "exceptHolidays": "de-be", **more}
    return rig.scheduler.create(fields)


def history(rig, task):
    runs = sorted(rig.scheduler.runs(task.id).items, key=lambda run: run.slot)
    return [((run.slot - march(1)) // DAY + 1, run.outcome, run.count) for run in runs]


def test_a_holiday_is_skipped_by_name_and_nothing_follows_or_reports(rig):
    task = create(rig, cron("0 9 * * 1-5"), name="root", notify="telegram")
    follower = rig.scheduler.create({"agent": "remind", "userMessage": "m", "after": ["root"], "notify": "telegram"})
    rig.live(2 * DAY)
    reports = rig.store.value("SELECT count(*) FROM outbox")
    assert not rig.live(4 * DAY)
    assert rig.store.value("SELECT count(*) FROM outbox") == reports > 0
    assert [run.error for run in rig.scheduler.runs(task.id).items[:2]] == [EASTER_MONDAY, GOOD_FRIDAY]
    assert [flight.turn.task_id for flight in rig.live(DAY)] == [task.id, follower.id]


def test_the_date_is_that_of_the_tasks_zone(rig):
    task = create(rig, cron("0 8 * * *") | {"tz": "Asia/Tokyo"})
    rig.live(2 * DAY)
    assert [(run.slot, run.outcome) for run in rig.scheduler.runs(task.id).items] == [
        (march(25, 23), "skipped"),
        (march(24, 23), "completed"),
    ]


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ({}, [(24, "missed", 2), (26, "skipped", 1), (27, "missed", 1), (28, "completed", 1)]),
        (
            {"catchUp": 3},
            [(24, "missed", 1), (25, "completed", 1), (26, "skipped", 1), (27, "completed", 1), (28, "completed", 1)],
        ),
        ({"maxLateMs": 5 * HOUR}, [(24, "missed", 2), (26, "skipped", 1), (27, "missed", 2)]),
    ],
)
def test_after_downtime_holidays_are_neither_missed_nor_caught_up(rig, options, outcomes):
    task = create(rig, cron("0 9 * * *"), notify="telegram", notifyOn="failure", **options)
    rig.clock.now = march(29, 12)
    rig.settle()
    assert history(rig, task) == [*outcomes, (29, "skipped", 1)]
    assert rig.scheduler.runs(task.id).items[0].error == EASTER_MONDAY
    assert rig.scheduler.get(task.id).scheduled_for == march(30, 9)


def test_the_slots_of_one_holiday_share_a_record(rig):
    task = create(rig, cron("0 * 26 * *"))
    assert not rig.live(4 * DAY)
    assert history(rig, task) == [(26, "skipped", 24)]


@pytest.mark.parametrize("schedule", [cron("0 9 26 * *"), at(march(26, 9))])
def test_a_run_by_hand_is_not_skipped(rig, schedule):
    task = create(rig, schedule)
    rig.clock.now = march(26, 8)
    rig.scheduler.start(task.id)
    assert len(rig.settle()) == 1


def test_a_one_shot_on_a_holiday_is_skipped(rig):
    task = create(rig, at(march(26, 9)))
    assert not rig.live(3 * DAY)
    assert history(rig, task) == [(26, "skipped", 1)]


@pytest.mark.parametrize(
    ("place", "fix"),
    [
        ("Germany", "mean DE\\?"),
        ("Berlin", "mean DE-BE"),
        ("DE-Bayern", "mean DE-BY"),
        ("DE-XX", "BB, BE"),
        ("ZZ", "ISO"),
    ],
)
def test_an_unknown_place_is_refused_with_near_matches(rig, place, fix):
    with pytest.raises(BadInput, match=fix):
        create(rig, cron("0 9 * * *"), exceptHolidays=place)


@pytest.mark.parametrize(
    ("place", "cause"),
    [("GB", "differ by region.*GB-ENG"), ("uk", "GB-SCT"), ("CA", "CA-ON"), ("BV", "no known public")],
)
def test_a_place_whose_holidays_would_be_missed_is_refused(rig, place, cause):
    with pytest.raises(BadInput, match=cause):
        create(rig, cron("0 9 * * *"), exceptHolidays=place)


def test_a_task_that_has_a_whole_country_from_before_can_still_be_edited(rig):
    task = create(rig, cron("0 9 * * *"), exceptHolidays="GB-ENG")
    with rig.store.transaction():
        rig.store.all("UPDATE tasks SET options = replace(options, 'GB-ENG', 'GB')")
    assert rig.scheduler.edit(task.id, {"maxAttempts": 2}).except_holidays == "GB"


def test_holidays_need_a_schedule(rig):
    root = create(rig, cron("0 9 * * *"), exceptHolidays=None)
    for more in ({}, {"after": [root.id]}):
        with pytest.raises(BadInput, match="this task has none"):
            create(rig, None, **more)
    assert rig.scheduler.edit(root.id, {"exceptHolidays": "usa"}).except_holidays == "US"


def test_preview_marks_the_holidays(deployment):
    flags = ["task", "preview", "--when", "weekdays at 9 UTC", "--from", "2027-03-25", "--except-holidays", "DE-BE"]
    assert "Fri 2027-03-26 09:00 UTC  skipped: Good Friday\n" in deployment.run(*flags).stdout
    assert json.loads(deployment.run(*flags, "--json").stdout)["holidays"][str(march(29, 9))] == "Easter Monday"


def test_schedule_is_said_back_with_its_holidays(deployment):
    flags = ["--agent", "remind", "--when", "weekdays at 9", "--except-holidays", "usa"]
    assert "except on public holidays in US" in deployment.run("task", "create", "m", *flags).stderr
