import re
from concurrent.futures import ThreadPoolExecutor

from tickwork.scheduler import Scheduler
from tickwork.scheduler.diagnostics import inbox

HOURLY = {"userMessage": "true", "agent": "shell", "schedule": {"kind": "every", "everyMs": 3_600_000}}


def test_buttons_pause_resume_and_cancel(visitor, scheduler):
    task = scheduler.create(HOURLY)
    for action, status in [("pause", "paused"), ("resume", "pending"), ("pause", "paused"), ("cancel", "cancelled")]:
        assert f'/tasks/{task.id}/{action}"' in visitor.get(f"/tasks/{task.id}").html
        visitor.post(f"/tasks/{task.id}/{action}")
        assert scheduler.get(task.id).status == status
    assert "cannot be resumed" in visitor.post(f"/tasks/{task.id}/resume").text


def test_completed_task_is_run_again_as_a_copy_with_its_rights(visitor, scheduler):
    task = scheduler.run(scheduler.create({"userMessage": "true", "agent": "shell", "env": {"A": "secret"}}).id)
    assert f'/tasks/{task.id}/again"' in visitor.get(f"/tasks/{task.id}").html
    visitor.post(f"/tasks/{task.id}/again")
    copy, original = scheduler.list().items
    assert (copy.status, original.status, original.id) == ("pending", "completed", task.id)
    assert (copy.agent, copy.user_message, copy.env, copy.workdir) == ("shell", "true", task.env, task.workdir)


def test_group_is_paused_resumed_and_cancelled_whole(visitor, scheduler):
    scheduler.create_many([{"userMessage": "true", "agent": "shell"}] * 3, group="batch")
    for action, status in [("pause", "paused"), ("resume", "pending"), ("cancel", "cancelled")]:
        visitor.post(f"/group/{action}", group="batch")
        assert scheduler.group("batch").counts == {status: 3}


def test_form_that_is_sent_twice_at_once_acts_once(visitor, scheduler, monkeypatch):
    monkeypatch.setattr("tickwork.interfaces.web.routes.DOUBLE_CLICK_S", 0)
    started, start = [], Scheduler.start
    monkeypatch.setattr(Scheduler, "start", lambda self, ref: started.append(start(self, ref)))
    task = scheduler.create(HOURLY)
    press = lambda nonce: visitor.post(f"/tasks/{task.id}/run", nonce=nonce).status  # noqa: E731
    with ThreadPoolExecutor() as clicks:
        assert set(clicks.map(press, ["first"] * 3)) == {303}
    assert len(started) == 1
    press("second")
    monkeypatch.setattr("tickwork.interfaces.web.routes.DOUBLE_CLICK_S", 60)
    press("the next page's")
    assert len(started) == 2


def test_marking_all_as_seen_leaves_what_came_after_the_page_was_shown(visitor, scheduler):
    scheduler.run(scheduler.create({"agent": "remind", "userMessage": "shown"}).id)
    mark = re.search(r'name="mark" value="(.*?)"', visitor.get("/").html)[1]
    scheduler.run(scheduler.create({"agent": "remind", "userMessage": "later"}).id)
    visitor.post("/seen", mark=mark)
    assert [entry.text for entry in inbox.read(scheduler).entries] == ["later"]


def test_refused_reply_gives_the_text_back(visitor, scheduler):
    task = scheduler.run(scheduler.create({"userMessage": "hello"}).id)
    answer = visitor.post(f"/tasks/{task.id}/reply", userMessage="long " * 4000)
    assert answer.status == 400
    assert answer.fields()["userMessage"] == "long " * 4000
