"""Each press acts once, shows what it did, and loses nothing. Every test runs on a desktop and on a phone."""

import re

from support.browser import refresh, twice
from support.servers import eventually

REMINDER = {"userMessage": "hello", "agent": "remind"}


def test_decided_card_keeps_its_place_so_a_second_tap_approves_nothing(screens, expect, scheduler, daily):
    for page in screens:
        for count, name in enumerate(("first", "second", "third"), 1):
            scheduler.start(daily("true", agent="shell", name=name, ask=["run"]).id)
            eventually(lambda count=count: len(scheduler.approvals()) == count)
        page.reload()
        place = page.card("third").bounding_box()
        twice(page, page.button("Approve").first)
        _, third = eventually(lambda: len(waiting := scheduler.approvals()) == 2 and waiting)
        scheduler.deny(scheduler.approvals()[0].id)
        refresh(page)
        expect(page.locator(".gone")).to_have_text(["Approved.", "It no longer waits here."])
        assert (page.card("third").bounding_box(), scheduler.approvals()) == (place, [third])
        page.button("Deny").click()
        refresh(page)
        expect(page.card("third")).to_contain_text("Denied.")


def test_second_tap_marks_no_other_entry_as_seen(screens, expect, scheduler):
    for name in ("one", "two", "three"):
        scheduler.run(scheduler.create(REMINDER | {"name": name}).id)
    for page, left in zip(screens, (["two", "one"], ["one"]), strict=True):
        page.reload()
        twice(page, page.button("Mark as seen").first)
        expect(page.get_by_role("status")).to_have_text("Marked as seen.")
        refresh(page)
        expect(page.locator(".entry h3")).to_have_text(left)


def test_run_again_leads_to_its_one_copy(screens, expect, scheduler):
    task = scheduler.run(scheduler.create(REMINDER).id)
    for copies, page in enumerate(screens, 1):
        page.open(f"/tasks/{task.id}")
        twice(page, page.button("Run again"))
        expect(page).not_to_have_url(re.compile(task.id))
        expect(page.locator("#reply")).to_contain_text("hello")
        assert len(scheduler.list().items) == 1 + copies


def test_reply_whose_answer_was_lost_is_made_once_though_it_is_sent_again(screens, expect, scheduler, daily):
    task = scheduler.run(daily("report").id)
    for replies, page in enumerate(screens, 1):
        page.open(f"/tasks/{task.id}")
        page.locator("summary", has_text="Reply").click()
        page.get_by_label("Your reply").fill("Why?")
        page.route("**/reply", lambda route: (route.fetch(), route.abort()), times=1)
        page.button("Send").click()
        expect(page.locator("#refused")).to_contain_text("did not answer")
        refresh(page)
        page.button("Send").click()
        expect(page.locator("h1")).to_have_text("Why?")
        assert len(scheduler.list().items) == 1 + replies


def test_edit_that_would_end_a_recurring_task_asks_first(screens, expect, scheduler, daily):
    for page, when in zip(screens, ("", "in 2 hours"), strict=True):
        task = daily("hello", agent="remind")
        page.open(f"/tasks/{task.id}/edit")
        page.get_by_label("When", exact=True).fill(when)
        page.button("Save").click()
        expect(page.locator("#error")).to_contain_text("Is that meant?")
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        assert scheduler.get(task.id).recurring
        page.get_by_label("Yes, run it once").check()
        page.button("Save").click()
        expect(page.locator(".lede")).to_contain_text("Once")


def test_run_now_asks_before_it_uses_up_a_one_shots_slot(screens, expect, scheduler):
    task = scheduler.create(REMINDER | {"when": "in 2 hours"})
    for page, choice, status in zip(screens, ("Run a copy", "Run it now"), ("pending", "completed"), strict=True):
        page.open(f"/tasks/{task.id}")
        page.get_by_text("Run now").click()
        refresh(page)
        expect(page.get_by_text("it will not run at its time")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name=choice).click()
        expect(page.locator("#reply")).to_contain_text("hello")
        assert scheduler.get(task.id).status == status


def test_follower_of_a_failure_says_what_to_resume_instead(screens, expect, scheduler):
    scheduler.create({"userMessage": "false", "agent": "shell", "name": "build"})
    scheduler.create(REMINDER | {"name": "test", "after": ["build"]})
    last = scheduler.create(REMINDER | {"after": ["test"]})
    eventually(lambda: scheduler.get(last.id).status == "blocked")
    for page, button in zip(screens, ("Resume", "Run now"), strict=True):
        page.open(f"/tasks/{last.id}")
        page.button(button).click()
        expect(page.locator("#refused")).to_contain_text("Resume build, and this goes on after it")
    assert "Resume build" in scheduler.resume(last.id).waiting


def test_cause_of_a_refusal_is_on_screen_beside_its_field(screens, expect):
    for page in screens:
        page.set_viewport_size({"width": page.viewport_size["width"], "height": 500})
        page.open("/new")
        page.get_by_label("Message").fill("long thought")
        page.get_by_text("Limits").click()
        page.get_by_label("Cost limit").fill("lots")
        page.button("Create the task").click()
        expect(page.locator("[aria-invalid]")).to_be_focused()
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        assert 0 < page.locator("#error").bounding_box()["y"] - page.get_by_label("Cost limit").bounding_box()["y"] < 80


def test_form_keeps_its_text_while_the_service_is_down(screens, expect, service):
    for page in screens:
        page.open("/new")
        page.get_by_label("Message").fill("long thought")
    service[0].terminate()
    service[0].wait()
    for page in screens:
        page.button("Create the task").click()
        expect(page.locator("#refused")).to_contain_text("Nothing here is lost")
        expect(page.get_by_label("Message")).to_have_value("long thought")


def test_half_written_reply_outlasts_its_entry(screens, expect, scheduler, daily, deployment):
    scheduler.run(daily("report", name="news").id)
    for page in screens:
        page.reload()
        page.locator("summary", has_text="Reply").click()
        page.get_by_label("Your reply").fill("half")
    deployment.run("inbox", "--clear")
    for page in screens:
        refresh(page)
        expect(page.card("news")).to_contain_text("no longer listed")
        expect(page.get_by_label("Your reply")).to_have_value("half")
    screens[0].get_by_label("Your reply").clear()
    expect(screens[0].locator(".entry")).to_have_count(0)
    screens[1].button("Send").click()
    expect(screens[1].locator("h1")).to_have_text("half")


def test_failures_on_later_pages_are_not_cleared_unasked(screens, expect, scheduler):
    for _ in range(52):
        scheduler.create({"userMessage": "false", "agent": "shell"})
    scheduler.drain()
    for page, left in zip(screens, (27, 2), strict=True):
        refresh(page)
        page.get_by_text("Mark as seen…").click()
        expect(page.button("Mark all as seen")).to_be_in_viewport(ratio=1)
        page.button("Mark this page as seen").click()
        expect(page.locator(".entries h2")).to_have_text(f"Went wrong {left}")
