import html
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.model_server import hang, reply, status, tool_call
from support.servers import eventually
from tickwork.common.limits import DAY_MS
from tickwork.common.records import OUTCOMES, STATUSES
from tickwork.interfaces.web import rendering
from tickwork.scheduler import Scheduler
from tickwork.scheduler.diagnostics import dashboard
from tickwork.scheduler.diagnostics.dashboard import STRETCH_MS, next_day
from tickwork.scheduler.lifecycle.waits import WAITS
from tickwork.scheduler.schedules import schedules
from tickwork.store import outbox, queue

LISTS = ["/", "/tasks", "/timeline", "/spend"]
MARKUP = '"><script>alert(1)</script>'


def every(ms):
    return {"userMessage": "tick", "agent": "remind", "schedule": {"kind": "every", "everyMs": ms}}


@pytest.mark.parametrize("path", [*LISTS, "/new"])
def test_page_loads_nothing_from_outside_and_has_no_inline_code(visitor, path):
    answer = visitor.get(path)
    assert answer.status == 200
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    assert not re.search(r"//|<style|style=|<script>", answer.html)
    assert {visitor.get(file).status for file in re.findall(r'"(/static/.*?)"', answer.html)} == {200}


def test_runs_show_their_steps_errors_and_unpriced_cost_all_as_text(visitor, scheduler, model):
    model.script = [tool_call("tasks_list", {"status": MARKUP}), reply(MARKUP), status(400, f"refused {MARKUP}")]
    task = scheduler.create(every(3_600_000) | {"agent": "default", "name": MARKUP, "userMessage": MARKUP})
    scheduler.run(task.id)
    scheduler.run(task.id)
    _, good = scheduler.runs(task.id).items
    page, run = f"/tasks/{task.id}", f"/tasks/{task.id}/runs/{good.id}"
    shown = {path: visitor.get(path) for path in [*LISTS, page, run]}
    assert not any("<script>" in answer.html for answer in shown.values())
    assert f"Plain text {MARKUP}" in shown[run].text
    assert "tasks_list" in shown[run].text
    assert all(f"refused {MARKUP}" in shown[path].text for path in ["/", "/tasks", page])
    assert "oldest first: completed, blocked" in shown["/tasks"].html
    for path in ["/", "/tasks", "/spend", page, run]:
        assert "unpriced" in shown[path].text
        assert "$0" not in shown[path].text


def test_every_status_and_outcome_has_a_shape_of_its_own(visitor, scheduler):
    task = scheduler.create(every(60_000))
    for outcome in OUTCOMES:
        scheduler.state.store.all(
            "INSERT INTO runs (id, task, session, slot, attempt, outcome, started_at) VALUES (?1, 1, 1, 0, 1, ?1, 0)",
            [outcome],
        )
    page = visitor.get(f"/tasks/{task.id}").html
    scheduler.create(every(60_000))
    scheduler.pause(task.id)
    shapes = dict(re.findall(r'class="mark (\w+)".*?d="(.*?)"', page + visitor.get("/tasks").html))
    assert len(set(shapes.values())) == len({*OUTCOMES, *STATUSES})


@pytest.mark.parametrize(
    ("spent", "words"),
    [((0, 0, 0, 0), ""), ((0, 9, 1, 0), "$0.00"), ((1e-6, 9, 1, 0), "<$0.0001"), ((2, 9, 1, 5), "$2.00 + unpriced")],
)
def test_cost_tells_free_from_cheap_from_unknown(spent, words):
    assert rendering.cost(dashboard.Spent(*spent)) == words


def test_task_says_why_it_waits_and_what_became_of_its_report(visitor, scheduler):
    task, state = scheduler.create({"userMessage": "hello"}), scheduler.state
    assert "Waiting. No scheduler is running" in visitor.get(f"/tasks/{task.id}").text
    until = state.clock() + DAY_MS
    queue.put_hold(state.store, queue.Hold("default", "all", "rate_limit", "it asked for a pause", 0, until, True))
    outbox.add(state.store, "telegram", "report", state.clock(), task=scheduler.find(task.id))
    assert re.search("The agent default is held until .*: it asked for a pause", visitor.get("/").text)
    assert "Waiting to go to telegram" in visitor.get(f"/tasks/{task.id}").text


def walk(visitor, path, way):
    """Each page from this one on, by the link to the `next` or the `prev`."""
    while path:
        yield path, (page := visitor.get(path).html)
        link = re.search(rf'rel="{way}" href="(.*?)"', page)
        path = link and path.partition("?")[0] + html.unescape(link[1])


@pytest.mark.parametrize(("query", "count"), [("", 111), ("?status=pending", 110), ("?search=tick&sort=name", 55)])
def test_paging_shows_each_task_that_matches_once_in_both_directions(visitor, scheduler, query, count):
    for new in [every(60_000), {"userMessage": "once"}] * 55:
        scheduler.create(new)
    scheduler.create({"userMessage": "later", "paused": True})
    forth = dict(walk(visitor, f"/tasks{query}", "next"))
    back = dict(walk(visitor, [*forth][-1], "prev"))
    ids, ids_back = ([re.findall(r'<tr id="(.*?)"', page) for page in way.values()] for way in (forth, back))
    assert sum(map(len, ids)) == len(set().union(*ids)) == count
    assert ids_back == ids[::-1]


def test_every_one_of_many_failures_can_be_found(visitor, scheduler):
    for number in range(62):
        scheduler.create({"agent": "shell", "userMessage": f"echo cause-{number} >&2; false"})
    scheduler.drain()
    for path in ("/", "/tasks?status=failed,blocked"):
        pages = "".join(page for _, page in walk(visitor, path, "next"))
        assert len(set(re.findall(r"1: (cause-\d+)<", pages))) == 62


def test_group_is_one_row_with_a_page_and_a_file_of_its_own(visitor, scheduler):
    name = "a/b & ü"
    scheduler.create_many([{"agent": "remind", "userMessage": f"=row {n}"} for n in range(250)], group=name)
    scheduler.drain()
    page = visitor.get("/tasks")
    assert page.html.count("<tr id=") == 1
    query = html.unescape(re.search(r'href="[^"]*/group(\?.*?)"', page.html)[1])
    assert "250 of 250 have ended" in visitor.get(f"/group{query}").text
    download = visitor.get(f"/group.csv{query}")
    assert download.html == "".join(scheduler.results_csv(name))
    assert download.headers.get_filename() == f"{name}.csv"
    assert visitor.get("/group.csv?group=other").status == 404


def test_each_task_lists_its_items_as_a_group_and_a_skipped_one_says_so(visitor, scheduler, tmp_path):
    scheduler.create({"userMessage": "a\nb", "agent": "remind", "name": "source"})
    each = {"after": ["source"], "each": True, "if": f"mkdir {tmp_path}/once"}
    task = scheduler.create({"userMessage": "{{item}}!", "agent": "remind", "name": "fan", **each})
    scheduler.drain()
    query = html.unescape(re.search(r'href="[^"]*/group.csv(\?.*?)"', visitor.get(f"/tasks/{task.id}").html)[1])
    for page in (visitor.get(f"/tasks/{task.id}").text, visitor.get(f"/group{query}").text):
        assert "2 of 2 have ended" in page and page.count("It was skipped.") == 1
    assert visitor.get(f"/group.csv{query}").html.count(",skipped,") == 1


def test_model_that_hangs_behind_a_server_that_answers_is_named(visitor, scheduler, model):
    model.script = [hang(until=(finish := threading.Event()))]
    task, clock = scheduler.create({"userMessage": "work"}), scheduler.state.clock
    with Scheduler(scheduler.state.directory) as other, ThreadPoolExecutor() as threads:
        threads.submit(other.run, task.id)
        try:
            model.wait_for(1)
            scheduler.state.clock = lambda: clock() + 300_000
            eventually(lambda: "no answer from the agent default in 5m" in visitor.get("/").text)
        finally:
            finish.set()
    assert "no answer" not in visitor.get("/").text


def test_turn_too_long_for_a_page_shows_its_end_and_says_so(visitor, scheduler, model, monkeypatch):
    monkeypatch.setattr("tickwork.interfaces.web.pages._LOG_CHARS", 1000)
    model.script = [*(tool_call("files_read", {"path": f"file-{number}-"}) for number in range(12)), "done"]
    task = scheduler.run(scheduler.create({"userMessage": "work"}).id)
    text = visitor.get(f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}").text
    assert "earlier steps do not fit" in text and "file-11-" in text and "file-0-" not in text


def test_failed_build_shows_its_last_words_in_lists_and_its_output_once(visitor, scheduler):
    build = {"agent": "shell", "name": "build", "userMessage": "seq -f 'line %g' 400; echo fatal: no $((1+1)); exit 3"}
    task = scheduler.run(scheduler.create(build).id)
    for path in ("/", "/tasks", f"/tasks/{task.id}"):
        text = visitor.get(path).text
        assert "fatal: no 2" in text and "line 352" not in text
    run = visitor.get(f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}").text
    assert run.count("line 352") == 1 and "exited with code 3" in run


def test_waste_is_pointed_out_with_its_fix(visitor, scheduler, model, configure):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 3, "outputUsdPerMtok": 15}})
    model.script = ["NO_REPLY"]
    task = scheduler.create(every(3_600_000) | {"agent": "default"})
    for _ in range(10):
        scheduler.run(task.id)
    assert all("--if-changed" in visitor.get(path).text for path in ("/", "/spend"))


@pytest.mark.parametrize(
    ("path", "code", "cause"),
    [
        ("/tasks?status=odd", 400, "not a status"),
        ("/tasks?cursor=x", 400, "not a cursor"),
        ("/tasks/x", 404, "no task"),
        ("/?page=0", 400, "not the number of a page"),
        ("/taks", 404, "no page at this address"),
        ("/seen", 405, "no page at this address"),
    ],
)
def test_bad_address_gets_a_page_with_the_cause(visitor, path, code, cause):
    answer = visitor.request("GET", path, headers={"Accept": "text/html"})
    assert (answer.status, answer.headers.get_content_type()) == (code, "text/html")
    assert cause in answer.text


def test_timeline_has_the_soonest_tasks_and_joins_slots_too_close_to_tell_apart(scheduler):
    now = scheduler.state.clock()
    scheduler.state.clock = lambda: now
    for ms in (2 * DAY_MS, DAY_MS, DAY_MS // 2, 1000):
        scheduler.create(every(ms))
    scheduler.pause(scheduler.create(every(2000)).id)
    timeline = next_day(scheduler, 2)
    assert timeline.tasks == 3
    assert [(lane.count, lane.spans) for lane in timeline.lanes] == [
        (86_400, [(now + 1000, now + 1000), (now + 2000, now + DAY_MS)]),
        (2, [(now + DAY_MS // 2,) * 2, (now + DAY_MS,) * 2]),
    ]


@pytest.mark.parametrize("expression", ["* 9,17 * * *", "*/5 8-18 * * *", "*/20 0 * * * *"])
def test_timeline_covers_every_slot_and_none_of_the_quiet_hours(scheduler, expression):
    task = scheduler.create({"userMessage": "tick", "schedule": {"kind": "cron", "expression": expression}})
    scheduler.state.clock = lambda: task.created_at
    (lane,) = next_day(scheduler, 1).lanes
    slots = schedules.upcoming(task.schedule, 0, task.created_at, lane.count + 1)
    assert slots[-2] <= task.created_at + DAY_MS < slots.pop()
    assert all(any(first <= slot <= last for first, last in lane.spans) for slot in slots)
    drawn = [ms for first, last in lane.spans for ms in range(first, last, 60_000)]
    assert all(min(abs(ms - slot) for slot in slots) <= STRETCH_MS for ms in drawn)


def test_failed_item_is_a_click_away_and_what_it_left_behind_offers_no_useless_run(visitor, scheduler):
    def shell(name, command, **more):
        return scheduler.create({"name": name, "userMessage": command, "agent": "shell", **more})

    shell("hosts", "seq 3", when="every 24 hours")
    ping = shell("ping", 'echo "no route to {{item}}" >&2; [ {{item}} != 2 ]', after=["hosts"], each=True)
    summary = shell("summary", "true", after=["ping"])
    for _ in range(2):
        scheduler.run("hosts")
    latest, earlier = (f"/tasks/{ping.id}/runs/{run.id}" for run in scheduler.runs("ping").items)
    for path in (f"/tasks/{ping.id}", latest):
        (item,) = re.findall(r'/tasks/([^"]*)"><bdi>2<', visitor.get(path).html)
        assert "no route to 2" in visitor.get(f"/tasks/{item}").text
    assert "<bdi>2<" not in visitor.get(earlier).html
    assert [f'/tasks/{task.id}/run"' in visitor.get("/").html for task in (ping, summary)] == [True, False]
    assert re.search("After ping .* For each item from hosts", visitor.get("/tasks").text)


@pytest.mark.parametrize("label", sorted({rule.label for rule in WAITS.values()}))
def test_chain_is_drawn_whatever_a_part_waits_for(visitor, scheduler, monkeypatch, label):
    first = scheduler.create(every(DAY_MS))
    scheduler.create({"userMessage": "tock", "agent": "remind", "name": "second", "after": [first.id]})
    parts = scheduler.chain(first.id)
    parts[-1].state = label
    monkeypatch.setattr(Scheduler, "chain", lambda *_: parts)
    assert f"second {label}" in visitor.get(f"/tasks/{first.id}").text
