"""What a page says stays true while it is left open. Every test runs on a desktop and on a phone."""

import re
from datetime import UTC, datetime

from support.batch_api import BatchApi
from support.browser import refresh
from support.model_server import tool_call
from support.outside import program
from support.servers import eventually
from tickwork.common.records import Cron


def test_reply_with_a_warning_stays_beside_a_later_one_without(screens, expect, scheduler, daily, model):
    model.script = [tool_call("files_read", {"path": "absent"}), "Warned.", "Plain."]
    task = daily("report")
    for _ in range(2):
        scheduler.run(task.id)
    for page in screens:
        for _ in range(2):
            refresh(page)
            expect(page.locator(".entry .markdown")).to_have_text(["Warned.", "Plain."])
            expect(page.locator(".entry .notice")).to_have_count(1)


def test_notices_on_a_finished_run_and_a_form_follow_the_model_server(screens, expect, scheduler, daily, model):
    task = scheduler.run(daily("report").id)
    paths = [f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}", "/new"]
    for page, path in zip(screens, paths, strict=True):
        page.open(path)
    screens[1].get_by_label("Message").fill("typed")
    model.stop()
    for page in screens:
        expect(page.locator("#obstacles")).to_contain_text("cannot be reached")
    model.start()
    for page in screens:
        expect(page.locator("#obstacles")).to_be_hidden()
    expect(screens[1].get_by_label("Message")).to_have_value("typed")


def test_what_was_said_of_a_lost_network_goes_when_it_is_back(screens, expect):
    for page in screens:
        page.open("/new")
        page.context.set_offline(True)
        page.get_by_label("Message").fill("typed")
        page.get_by_label("When", exact=True).fill("every 3 hours")
        page.button("Create the task").click()
    for page in screens:
        expect(page.get_by_role("alert")).to_contain_text(["out of date", "did not answer"])
        expect(page.locator("#preview")).to_contain_text("no preview")
        page.context.set_offline(False)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("#preview")).to_contain_text("Every 3h")


def test_failure_has_its_exit_code_and_its_cause_and_no_colour_codes(screens, expect, scheduler, deployment):
    (deployment.home / "Makefile").write_text("all:\n\t@echo 'a.c:3: error: no x' >&2; false\n")
    (deployment.home / "sync.js").write_text("require('fs').readFileSync('absent.csv')")
    failures = {
        "node": (f"{program('node')} sync.js", "code 1:.*Error: ENOENT"),
        "make": (program("make"), "code 2:.*error: no x"),
        "upload": ("echo Uploaded; exit 3", "code 3: Uploaded"),
        "colours": (r"printf '\033[1;31mno disk\033[0m\n'; exit 4", "code 4: no disk"),
    }
    for name, (command, _) in failures.items():
        task = scheduler.run(scheduler.create({"name": name, "userMessage": command, "agent": "shell"}).id)
    for page in screens:
        for path, rows in (("/", ".entry"), ("/tasks", "tbody tr")):
            page.open(path)
            expect(page.locator(rows)).to_contain_text([re.compile(said, re.S) for _, said in failures.values()][::-1])
        page.open(f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}")
        expect(page.locator("samp")).to_have_text("no disk")
        assert "u001b" not in page.content()


def test_slot_on_a_holiday_is_in_no_list(screens, expect, scheduler, deployment):
    christmas = Cron("0 12 25-27 12 *", "UTC")
    fields = {"userMessage": "hi", "agent": "remind", "name": "shop", "schedule": christmas, "exceptHolidays": "DE"}
    scheduler.create(fields)
    for page in screens:
        for path, place in (("/", ".coming"), ("/tasks", ".next")):
            page.open(path)
            refresh(page)
            expect(page.locator(f"{place} [title]")).to_have_attribute("title", re.compile("12-27|27 Dec|Dec 27"))
    assert datetime.fromtimestamp(scheduler.get("shop").scheduled_for / 1000, UTC).day == 27


def test_group_stops_being_failed_once_its_rows_have_completed(screens, expect, scheduler, deployment):
    scheduler.create_many([{"userMessage": f"cat mended # {n}", "agent": "shell"} for n in range(7)], group="rows")
    scheduler.drain()
    for page in screens:
        refresh(page)
        expect(page.card("rows")).to_contain_text("7 failed")
    (deployment.home / "mended").write_text("fine")
    scheduler.resume_group("rows")
    scheduler.drain()
    for page in screens:
        refresh(page)
        expect(page.card("rows")).to_contain_text("A group: 7 replied.")
        expect(page.locator(".entries h2")).to_have_text(["Replies 1"])
    assert "failed" not in deployment.run("inbox").stdout


def test_group_at_its_cap_is_named_until_that_is_raised(screens, expect, configure, model, scheduler, deployment):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1000, "outputUsdPerMtok": 0}})
    scheduler.create_many([{"userMessage": f"row {n}"} for n in range(8)], group="rows", max_total_usd=0.25)
    for page in screens:
        expect(page.locator("#obstacles")).to_contain_text("The group rows has spent")
    assert "The group rows has spent" in deployment.run("inbox").stderr
    scheduler.edit_group("rows", {"maxTotalUsd": 20})
    for page in screens:
        refresh(page)
        expect(page.locator("#obstacles")).to_be_hidden()


def test_items_read_as_a_group_each_by_its_input(screens, expect, scheduler):
    def each(name, hosts, command):
        source = scheduler.create({"userMessage": "\n".join(hosts), "agent": "remind"})
        fields = {"userMessage": f": {'long ' * 30}; {command}", "agent": "shell", "each": True, "name": name}
        return scheduler.wait(scheduler.create(fields | {"after": [source.id]}).id)

    hosts = [f"host-{n}" for n in range(60)]
    bad, good = each("bad", hosts, 'echo "no {{item}}"; false'), each("good", ["oslo", "lima"], 'echo "up {{item}}"')
    for page in screens:
        refresh(page)
        expect(page.card("good").locator(".items li")).to_have_text(["oslo up oslo", "lima up lima"])
        page.get_by_role("link", name="All 60 items").click()
        expect(page.locator("#totals")).to_contain_text("60 of 60 have ended")
        names = page.locator("tbody .name").all_inner_texts()
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tbody tr")).to_have_count(10)
        assert sorted(names + page.locator("tbody .name").all_inner_texts()) == sorted(hosts)
        assert bad.id in page.url
        for path in (f"/tasks/{good.id}/runs/{scheduler.runs(good.id).items[0].id}", f"/tasks/{good.id}"):
            page.open(path)
            expect(page.locator("#items")).to_contain_text("up lima")
            assert '["' not in page.locator("main").inner_text()


def test_very_name_is_found_first_and_failed_takes_in_recurring_tasks(screens, expect, scheduler, daily):
    scheduler.run(daily("exit 75", agent="shell", name="backup", maxAttempts=1).id)
    for number in range(60):
        daily("Check the backup", name=f"backup {number}")
    for page in screens:
        page.open("/tasks?search=backup")
        refresh(page)
        expect(page.locator("tbody .name").first).to_have_text("backup")
        page.open("/tasks")
        page.get_by_role("link", name="Failed 1").click()
        expect(page.locator("tbody .name")).to_have_text(["backup"])


def test_each_of_a_cards_different_failures_can_be_reached(screens, expect, scheduler, daily, deployment):
    task = daily("cat cause; false", agent="shell", name="sync")
    for cause in ("disk full", "no route", "bad key"):
        (deployment.home / "cause").write_text(cause)
        scheduler.run(task.id)
    for page in screens:
        refresh(page)
        expect(page.locator(".entry .cause, .earlier li")).to_contain_text(["bad key", "no route", "disk full"])
        page.locator(".earlier a").last.click()
        expect(page.locator("#error")).to_contain_text("disk full")


def test_wide_table_keeps_its_phrases_and_a_bare_address_is_a_link(screens, expect, scheduler, daily, model):
    address = "https://example.com/a_b?c=1&d=2"
    row = "| 412 | Retry card payments once | It has no bound, so an outage would charge twice | Add a new test | Low |"
    model.script = [f"| PR | Change | Note | Next | Risk |\n|-|-|-|-|-|\n{row}\n\nSee {address}, and setup.py."]
    scheduler.run(daily("Summarize").id)
    scheduler.run(daily(f"<b>Open</b> *{address}", agent="remind").id)
    for page in screens:
        refresh(page)
        expect(page.locator(".entry [target]")).to_have_text([address] * 2)
        expect(page.locator(".entry .text")).to_have_text(f"<b>Open</b> *{address}")
        assert page.locator(".markdown tbody tr").bounding_box()["height"] < 80
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_task_and_its_replies_link_to_each_other(screens, expect, scheduler, daily):
    task = scheduler.run(daily("report", name="news").id)
    for page in screens:
        page.open(f"/tasks/{task.id}")
    scheduler.reply(scheduler.wait(scheduler.reply(task.id, "Why?").id).id, "And then?")
    for page in screens:
        refresh(page)
        expect(page.locator("#replies .name")).to_have_text(["Why?", "And then?"])
        page.get_by_role("link", name="Why?").click()
        page.locator("#origin").get_by_role("link", name="news").click()
        expect(page.locator("h1")).to_have_text("news")


def test_name_of_a_live_task_is_pointed_out_at_creation(screens, expect, scheduler, daily):
    for page in screens:
        first = daily("hello", name=(name := f"news {page.viewport_size['width']}"))
        page.open("/new")
        page.get_by_label("Message").fill("hello")
        page.get_by_label("Name").fill(name)
        page.get_by_label("When", exact=True).fill("in 2 hours")
        page.button("Create the task").click()
        expect(page.locator("#notices")).to_contain_text(f"is also that of {first.id}")
        scheduler.cancel(first.id)
        refresh(page)
        expect(page.locator("#notices")).to_be_hidden()


def test_batch_is_shown_with_its_time_left_and_then_with_what_it_saved(screens, expect, configure, deployment):
    with BatchApi() as api:
        api.finishes = 0
        (deployment.state_dir / "secrets.env").write_text("MODEL_KEY=sk-the-model-key-0123456789\n")
        configure(agents={"hosted": api.agent("anthropic")})
        page = screens[1]
        eventually(lambda: page.open("/new") and page.locator("[value=hosted]").count())
        page.get_by_label("Agent").select_option("hosted")
        page.get_by_label("Message").fill("Rate this")
        page.get_by_text("Deadline and fallback").click()
        page.get_by_label("Needed by").fill("6h")
        page.button("Create the task").click()
        expect(page.locator("#notices")).to_contain_text("in a batch")
        page.open("/")
        for page in screens:
            expect(page.locator("#batches")).to_contain_text(re.compile("1 call of hosted, due by .* 5h 59m.* left"))
        eventually(lambda: api.running)
        api.finish()
        for page in screens:
            expect(page.locator("#today")).to_contain_text("Batches saved")
            expect(page.locator("#batches")).to_have_count(0)
        page.open("/spend")
        expect(page.locator(".lede")).to_contain_text("Batches saved")
