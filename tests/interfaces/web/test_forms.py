import re

import pytest

from tickwork.common.records import Cron, Every
from tickwork.scheduler.schedules.times import format_local

HOURLY = {"userMessage": "first\nsecond", "agent": "remind", "schedule": {"kind": "every", "everyMs": 3_600_000}}


def edit(visitor, task, **typed):
    path = f"/tasks/{task.id}/edit"
    return visitor.post(path, **visitor.get(path).fields() | typed)


def test_form_creates_one_task_however_often_it_is_sent(visitor, scheduler):
    fields = visitor.get("/new").fields() | {"userMessage": "a\r\nb", "maxCostUsd": "$.5", "timeoutMs": "2m"}
    fields |= {"agent": "remind", "when": "every day at 9", "tz": "asia/tokyo", "after": "left over"}
    fields |= {"ask": "run", "notifyOn": "failure", "exceptHolidays": "JP"}
    places = {visitor.post("/new", **fields).headers["Location"].removesuffix("?saved") for _ in range(2)}
    (task,) = scheduler.list().items
    assert places == {f"{visitor.root}/tasks/{task.id}"}
    assert (task.user_message, task.schedule) == ("a\nb", Cron("0 9 * * *", "Asia/Tokyo"))
    assert (task.max_cost_usd, task.timeout_ms, task.origin) == (0.5, 120_000, "http")
    assert (task.ask, task.notify_on, task.except_holidays, task.after) == (("run",), "failure", "JP", None)


@pytest.mark.parametrize(
    ("wrong", "status", "cause"),
    [
        ({"when": "0 0 30 2 *"}, 400, "never fires"),
        ({"when": "2020-01-01 09:00"}, 400, "in the past"),
        ({"when": "whenever"}, 400, "'whenever'"),
        ({"when": "every 1ms"}, 400, "too close"),
        ({"tz": "Mars/Olympus", "when": "every day at 9"}, 400, "Time zone"),
        ({"after": "", "starts": "after"}, 400, "Choose the task"),
        ({"exceptHolidays": "Narnia", "when": "every day at 9"}, 400, "Narnia"),
        ({"maxSteps": "1.5"}, 400, "'1.5' is not a whole number"),
        ({"maxAttempts": "0"}, 400, "“Attempts” must be at least 1"),
        ({"maxCostUsd": "nan"}, 400, "'nan' is not an amount"),
        ({"maxCostUsd": "0"}, 400, "“Cost limit” must be more than 0"),
        ({"maxCostUsd": "1"}, 400, "price"),
        ({"timeoutMs": "0"}, 400, "longer than zero"),
        ({"by": "whenever"}, 400, "'whenever'"),
        ({"fallback": "remind"}, 400, "Only models and coding agents"),
        ({"name": "n" * 201}, 400, "the most is 200"),
        ({"agent": "shell"}, 403, "api.allow does not give the agent shell"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refused_form_marks_the_field_says_why_in_its_own_words_and_keeps_the_text(
    visitor, scheduler, wrong, status, cause
):
    answer = visitor.post("/new", userMessage="\r\nmy </textarea> words", **wrong)
    assert answer.status == status
    error = answer._replace(html=re.search('<p id="error".*?</p>', answer.html, re.S)[0]).text
    assert cause in error
    assert not re.search(r"--[a-z]|max[A-Z]|timeoutMs|everyMs|exceptHolidays|The task:", error)
    assert re.findall(r'name="(\w+)"[^>]*aria-invalid', answer.html) == [next(iter(wrong))]
    assert answer.fields()["userMessage"] == "\r\nmy </textarea> words"
    assert scheduler.list().items == []


def test_slots_can_be_previewed_with_no_script(visitor, scheduler):
    answer = visitor.post("/new", when="weekdays at 9", tz="Asia/Tokyo", preview="1")
    assert "Monday through Friday" in answer.text
    assert answer.text.count("09:00 JST") == 5
    assert scheduler.list().items == []


def test_preview_names_the_holiday_on_which_a_slot_is_skipped(visitor):
    assert visitor.get("/preview?when=0+9+25+12+*&exceptHolidays=us").text.count("skipped: Christmas Day") == 5


def test_edit_changes_only_what_was_touched(visitor, scheduler):
    task = scheduler.create(HOURLY | {"maxCostUsd": 0.00001, "ask": ["run"]})
    path = f"/tasks/{task.id}/edit"
    fields = visitor.get(path).fields()
    scheduler.edit(task.id, {"userMessage": "changed elsewhere"})
    assert visitor.post(path, **fields | {"name": "named"}).status == 303
    edited = scheduler.get(task.id)
    assert (edited.name, edited.user_message, edited.ask) == ("named", "changed elsewhere", ("run",))
    assert (edited.scheduled_for, edited.max_cost_usd) == (task.scheduled_for, 0.00001)
    visitor.post(path, **fields | {"when": "every 2 hours"})
    assert scheduler.get(task.id).schedule == Every(7_200_000)
    assert visitor.post(path, **fields | {"ask": ""}).status == 403


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ({"when": "0 11 * * *"}, Cron("0 11 * * *", "Asia/Tokyo")),
        ({"tz": "Asia/Seoul"}, Cron("0 10 * * *", "Asia/Seoul")),
    ],
)
def test_edit_of_time_or_zone_keeps_the_other_as_it_was_changed_elsewhere(visitor, scheduler, typed, stored):
    task = scheduler.create(HOURLY | {"schedule": Cron("0 9 * * *", "Europe/Berlin")})
    fields = visitor.get(path := f"/tasks/{task.id}/edit").fields()
    scheduler.edit(task.id, {"schedule": Cron("0 10 * * *", "Asia/Tokyo")})
    visitor.post(path, **fields | typed)
    assert scheduler.get(task.id).schedule == stored


def test_task_is_put_after_another_and_back_on_the_clock(visitor, scheduler):
    parent, task = scheduler.create(HOURLY), scheduler.create(HOURLY)
    assert edit(visitor, task, starts="after", after=parent.id, on="failure").status == 303
    assert edit(visitor, task, on="", each="yes").status == 303
    edited = scheduler.get(task.id)
    assert (edited.after, edited.on, edited.each, edited.schedule) == ((parent.id,), None, True, None)
    assert edit(visitor, task, starts="time", when="every 2 hours").status == 303
    edited = scheduler.get(task.id)
    assert (edited.after, edited.each, edited.schedule) == (None, False, Every(7_200_000))


def test_preview_of_an_unchanged_interval_keeps_its_phase(visitor, scheduler):
    task = scheduler.create(HOURLY)
    scheduler.state.clock = lambda: task.created_at + 600_000
    assert format_local(task.scheduled_for) in visitor.get(f"/tasks/{task.id}/edit").text


def test_command_can_be_renamed_and_moved_but_not_rewritten(visitor, scheduler):
    task = scheduler.create(HOURLY | {"agent": "shell"})
    assert "tickwork task edit" in visitor.get(f"/tasks/{task.id}/edit").text
    assert edit(visitor, task, name="moved", when="every 2 hours").status == 303
    assert edit(visitor, task, userMessage="other").status == 403
    assert visitor.post(f"/tasks/{task.id}/reply", userMessage="other").status in (400, 403)
    (stored,) = scheduler.list().items
    assert (stored.name, stored.schedule, stored.user_message) == ("moved", Every(7_200_000), task.user_message)


def test_deadline_and_fallback_are_set_shown_and_removed(visitor, scheduler, model, configure):
    configure(agents={"default": {"url": model.url}, "spare": {"url": model.url}})
    choices = re.search('name="fallback".*?</select>', visitor.get("/new").html, re.S)[0]
    assert re.findall('value="(.*?)"', choices) == ["", "default", "spare"]
    visitor.post("/new", userMessage="hello", when="every day at 02:00", by="08:00", fallback="spare")
    (task,) = scheduler.list().items
    assert "Fallback spare Needed by 08:00" in visitor.get(f"/tasks/{task.id}").text
    edit(visitor, task, by="", fallback="")
    assert (scheduler.get(task.id).by, scheduler.get(task.id).fallback) == (None, None)


def test_what_the_scheduler_remarks_at_creation_is_on_the_page_that_follows(visitor):
    place = visitor.post("/new", userMessage="hello", notifyOn="failure").headers["Location"]
    assert "“Report” sends nothing by itself" in visitor.get(place.removeprefix(visitor.root)).text


def test_watch_with_no_time_goes_back_to_its_default_unasked(visitor, scheduler):
    watch = scheduler.create(HOURLY | {"watch": "."})
    assert edit(visitor, watch, when="").status == 303
    assert scheduler.get(watch.id).schedule == Every(60_000)
