import signal
import socket
from contextlib import closing, contextmanager

import pytest

from support.api import KEY, Api, answer_on, serving
from support.model_server import status
from support.servers import eventually, listening
from tickwork.common import limits
from tickwork.common.errors import BadInput
from tickwork.interfaces import listener
from tickwork.interfaces.http.exchange import HttpContext
from tickwork.scheduler import Scheduler
from tickwork.scheduler.daemon import Daemon
from tickwork.scheduler.settings.access import api_key
from tickwork.store import run_requests
from tickwork.store.database import Store
from tickwork.workers import secrets

PERSISTENT = {"log": {"userMessageTemplate": "hi", "agent": "remind", "sessionMode": "persistent"}}


@contextmanager
def door_only(scheduler):
    """The HTTP side in this process, with no leader: nothing runs, so a wait never ends by itself."""
    server = Daemon(scheduler)
    with closing(server.log), listener.listening(HttpContext(server, KEY), "127.0.0.1", 0) as url:
        yield Api(url)


def test_key_is_generated_once_and_yields_to_a_variable(tmp_path, monkeypatch):
    key = api_key(tmp_path)
    assert len(key) > 40
    assert api_key(tmp_path) == key == secrets.read(tmp_path)["TICKWORK_API_KEY"]
    assert (tmp_path / "secrets.env").stat().st_mode & 0o777 == 0o600
    for name in ("ATOMIC_AGENT_API_KEY", "TICKWORK_API_KEY"):
        monkeypatch.setenv(name, f"from-{name}")
        assert api_key(tmp_path) == f"from-{name}"
    with pytest.raises(BadInput, match="empty"):
        api_key(tmp_path, "")


def test_key_given_by_flag_reaches_no_child_record_or_log(deployment, scheduler):
    (deployment.home / "file").write_text(KEY)
    command, log = [deployment.executable, "serve", "--port", "0", "--api-key", KEY], deployment.home / "serve.log"
    with listening(command, log, "/health", env=deployment.env | {"COPY": KEY}) as (_, url):
        task = scheduler.create({"userMessage": "env | tr a-z A-Z; cat file", "agent": "shell"})
        result = Api(url).reaches(task.id, "completed")["result"]
    assert KEY.upper() not in result
    assert result.endswith(secrets.REDACTED)
    assert KEY not in log.read_text()


def test_busy_port_is_one_clear_line(deployment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        (line,) = deployment.run("serve", "--port", port, code=1).stderr.splitlines()
    assert port in line
    assert "another --port" in line


def test_drain_follows_reloaded_settings_and_a_hold_ends_a_wait_honestly(deployment, configure, model):
    configure(tasks={"enabled": False})
    with serving(deployment) as api:
        by_id, _, _ = api.create("a"), api.create("b"), api.create("c")
        answer = api("POST", "/api/tasks/drain").json()
        assert (answer["drained"], answer["note"]) == (0, "tasks.enabled is off, so nothing was run.")
        assert api("POST", f"/api/tasks/{by_id['id']}/run").json()["task"]["status"] == "completed"

        tasks = {"schedulerEnabled": False, "runOnCreate": False}
        configure(tasks=tasks, budget={"dailyCausedTurns": 0}, webhooks={"hook": {"userMessageTemplate": "hi"}})
        api.process.send_signal(signal.SIGHUP)
        eventually(lambda: "settings_reloaded" in (deployment.home / "serve.log").read_text())
        counts = {"drained": 1, "completed": 1, "failed": 0, "blocked": 0, "cancelled": 0, "retried": 0}
        assert api("POST", "/api/tasks/drain?session=b").json() == counts
        assert api.tasks("c")[0]["status"] == "pending"

        held = api("POST", "/api/webhooks/hook").json(202)["taskId"]
        answer = api("POST", "/api/tasks/drain")
        assert (answer.error(409)["code"], answer.json(409)["counts"]) == ("still_queued", counts)
        assert api.task(held)["status"] == "pending"
    assert api.process.returncode == 0


def test_drain_finishes_the_other_work_before_an_approval_ends_its_wait(deployment, configure, model):
    configure(tasks={"schedulerEnabled": False, "runOnCreate": False, "backoffInitialMs": 500})
    model.script = [status(500), "ok"]
    with serving(deployment) as api:
        asks, _ = api.create("a", ask=["run"]), api.create("b", agent="default")
        answer = api("POST", "/api/tasks/drain")
        assert answer.error(409)["message"].endswith("1 task is still queued.")
        assert (answer.json(409)["counts"]["completed"], api.task(asks["id"])["waitingFor"]) == (1, "approval")


def test_health_is_503_with_the_cause_while_nothing_leads(scheduler):
    with door_only(scheduler) as api:
        assert api("GET", "/health").error(503)["message"] == "The scheduler is starting."


def test_metrics_need_the_key_unless_the_bind_is_loopback(scheduler, monkeypatch):
    # The socket stays on loopback; only the application is told otherwise.
    make_app = listener._make_app
    monkeypatch.setattr(listener, "_make_app", lambda context, _: make_app(context, None))
    with door_only(scheduler) as api:
        api("GET", "/metrics", key=False).error(401)
        assert b"tickwork_tasks" in api("GET", "/metrics", None, {"Host": "box.example"}).data


def test_persistent_session_survives_a_restart_and_the_settings_name_the_directory(scheduler, configure, tmp_path):
    configure(webhooks=PERSISTENT, api={"workdir": str(tmp_path)})
    sessions = set()
    for _ in range(2):
        with Scheduler(scheduler.state.directory) as restarted, door_only(restarted) as api:
            accepted = api("POST", "/api/webhooks/log").json(202)
            sessions.add(accepted["sessionId"])
            assert api.task(accepted["taskId"])["workdir"] == api.create("a")["workdir"] == str(tmp_path)
    assert sessions == {"webhook-log"}


def test_api_workdir_does_not_depend_on_where_serve_started(scheduler, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    configure(api={"workdir": "~/inbox"})
    assert scheduler.state.settings.api.workdir == str(tmp_path / "inbox")
    with pytest.raises(BadInput, match="full path"):
        configure(api={"workdir": "inbox"})


def test_wait_ends_when_its_client_leaves_or_the_server_stops_and_cancels_nothing(scheduler):
    store = scheduler.state.store
    with door_only(scheduler) as api:
        task = api.create("a")
        leaving, staying = (api.send("POST", f"/api/tasks/{task['id']}/run") for _ in range(2))
        eventually(lambda: len(run_requests.requests(store)) == 2)
        leaving.close()
        eventually(lambda: len(run_requests.requests(store)) == 1)
    assert answer_on(staying).error(409)["message"] == "The service is stopping. 1 task is still queued."
    assert scheduler.get(task["id"]).status == "pending"


def test_writers_that_wait_for_a_lock_starve_no_reader(scheduler):
    body = {"sessionId": "a", "userMessage": "hi"}
    with door_only(scheduler) as api:
        with scheduler.state.store.transaction():
            writers = [api.send("POST", "/api/tasks", body) for _ in range(10)]
            assert api.tasks("a") == []
            assert api("GET", "/metrics").status == 200
        assert [answer_on(writer).status for writer in writers] == [201] * 10


def test_store_that_stays_locked_is_a_503(scheduler):
    holder, scheduler.state.store = scheduler.state.store, Store(scheduler.state.directory, patience_s=0.01)
    with door_only(scheduler) as api, closing(holder), holder.transaction():
        error = api("POST", "/api/tasks", {"sessionId": "a", "userMessage": "hi"}).error(503)
    assert (error["code"], "locked" in error["message"]) == ("store_unavailable", True)


def test_slow_clients_are_dropped(scheduler, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_CLIENT_S", 1)
    with door_only(scheduler) as api, api.connect() as silent, api.connect() as in_headers:
        in_headers.sendall(b"GET /health HTTP/1.1\r\nHo")
        api("POST", "/api/tasks", b"{", {"Content-Length": "9"}).error(408)
        assert silent.recv(1) == in_headers.recv(1) == b""


def test_connections_past_the_limit_are_closed_until_there_is_room(scheduler, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 1)
    with door_only(scheduler) as api:
        with closing(api.send("GET", "/api/tasks")) as first:
            first.getresponse().read()
            with api.connect() as second:
                assert second.recv(1) == b""
        assert eventually(lambda: api("GET", "/api/tasks")).status == 200
