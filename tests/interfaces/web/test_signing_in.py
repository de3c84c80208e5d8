import os
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest

from support.model_server import hang
from support.servers import eventually
from tickwork.scheduler.settings import access


def test_signed_out_browser_learns_only_how_to_sign_in(site, visit, visitor, scheduler):
    task = scheduler.create({"userMessage": "private words"})
    stranger = visit(site)
    paths = ["/", "/tasks", "/spend", "/new", "/tasks/none", f"/tasks/{task.id}"]
    assert all(visitor.root not in stranger.get(path).html for path in paths)
    answers = [*map(stranger.get, paths)]
    for stranger.root in (visitor.root, f"/p{'0' * 24}"):
        answers += [*map(stranger.get, [*paths, "/group.csv"]), stranger.request("POST", f"/tasks/{task.id}/cancel")]
    ((status, page),) = {(answer.status, answer.text) for answer in answers}
    assert status == 401
    assert "tickwork open" in page
    assert "private" not in page
    assert scheduler.get(task.id).status == "pending"


def test_link_works_once_and_a_link_checker_does_not_use_it_up(site, visit, link):
    path, first, second = link(), visit(site), visit(site)
    first.request("HEAD", path)
    assert first.get(path).status == 303
    assert first.get("/").status == 200
    assert "has been used" in second.get(path).text
    assert second.get("/").status == 401


def test_link_lapses_and_is_then_cleared_away(site, visit, link, scheduler):
    assert visit(site).get(link(age_ms=access.LINK_MS)).status == 401
    link(age_ms=access.LINK_MS)
    link()
    assert len(list((scheduler.state.directory / "passes").iterdir())) == 1


def test_cookie_is_hidden_from_scripts_kept_to_the_root_and_no_key_to_the_api(site, visit, link):
    visitor = visit(site)
    cookie = visitor.get(link()).headers["Set-Cookie"]
    assert len(visitor.root) > 20
    assert "HttpOnly" in cookie
    assert "SameSite=Lax" in cookie
    assert visitor.get("/api/tasks").status == 401
    assert visit(site).get(f"/sign-in?pass={visitor.cookie.partition('=')[2]}").status == 401


def test_api_key_opens_no_page_even_at_the_root(site, visit, visitor):
    program = visit(site)
    program.root = visitor.root
    assert program.request("GET", "/", headers={"Authorization": "Bearer the-key"}).status == 401


def test_signing_out_ends_the_cookie_on_the_server(visitor):
    cookie = visitor.cookie
    visitor.post("/sign-out")
    visitor.cookie = cookie
    assert visitor.get("/").status == 401


def test_visit_outlasts_a_restart_but_not_a_new_key_or_its_time(tmp_path):
    secret = access.visits(tmp_path, "old").issue(0)
    assert access.visits(tmp_path, "old").valid(secret, 1)
    assert not access.visits(tmp_path, "new").valid(secret, 1)
    assert not access.visits(tmp_path, "old").valid(secret, access.VISIT_MS)


@pytest.mark.parametrize(
    "forged", [{"token": ""}, {"token": "é"}, {"headers": {"Sec-Fetch-Site": "same-site"}}], ids=str
)
def test_form_from_another_origin_changes_nothing(visitor, scheduler, forged):
    assert visitor.post("/new", userMessage="hello", **forged).status == 403
    assert scheduler.list().items == []


def test_open_says_how_to_start_the_service(deployment):
    assert "tickwork serve" in deployment.run("open", code=1).stderr


def test_open_signs_in_without_the_key_and_run_answers_before_the_turn_ends(
    deployment, scheduler, configure, model, visit
):
    configure(tasks={"schedulerEnabled": False})
    model.script = [hang(until=(finish := threading.Event()), then="all done")]
    task = scheduler.create({"userMessage": "work", "schedule": {"kind": "every", "everyMs": 3_600_000}})
    with deployment.serving(TICKWORK_API_KEY="known-only-to-the-service") as (_, url):
        deployment.env["BROWSER"] = "echo browser %s"
        printed, opened = deployment.run("open").stdout.splitlines()
        assert opened == f"browser {printed}"
        visitor = visit(url)
        visitor.get(printed.removeprefix(url))
        assert visitor.post(f"/tasks/{task.id}/run").status == 303
        eventually(lambda: "Running started" in visitor.get(f"/tasks/{task.id}").text)
        finish.set()
        eventually(lambda: "all done" in visitor.get(f"/tasks/{task.id}").text)
    assert scheduler.get(task.id).scheduled_for == task.scheduled_for


@pytest.mark.skipif(os.getuid() != 0, reason="it connects as another user")
def test_link_in_a_browsers_arguments_is_of_no_use_to_another_user_of_the_machine(deployment):
    def status(link, user):
        get = (
            "import http.client, os, sys; c = http.client.HTTPConnection(sys.argv[1], sys.argv[2]); 'a'.encode('idna')"
        )
        code = f"{get}; os.setuid({user}); c.request('GET', sys.argv[3]); print(c.getresponse().status)"
        parts = urlsplit(link)
        command = [sys.executable, "-c", code, parts.hostname, str(parts.port), f"{parts.path}?{parts.query}"]
        return int(subprocess.check_output(command))

    with deployment.serving():
        deployment.env["BROWSER"] = "true %s"
        opened, printed = (deployment.run("open", *flags).stdout.strip() for flags in ([], ["--no-browser"]))
        assert [status(opened, 65534), status(opened, 0), status(printed, 65534)] == [401, 303, 303]
