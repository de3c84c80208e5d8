import pytest

from support.model_server import ModelServer
from support.servers import eventually
from tickwork.common import locks
from tickwork.scheduler.diagnostics import obstacles, status
from tickwork.scheduler.diagnostics.checks import Checked, ServerChecks
from tickwork.store import queue


@pytest.mark.parametrize("later", [{"when": "in 8 hours"}, {"after": ["first"]}], ids=str)
def test_server_is_asked_only_if_a_task_needs_it_and_not_at_each_look(scheduler, configure, later):
    scheduler.create({"userMessage": "true", "agent": "shell", "name": "first", "when": "every 8 hours"})
    asked = []
    with ModelServer(get=lambda path: asked.append(path) or {"data": []}) as server:
        configure(agents={"default": {"url": server.url}})
        checks, now = ServerChecks(scheduler.state), scheduler.state.clock()
        scheduler.state.clock = lambda: now
        assert checks.latest() == {}
        scheduler.create({"userMessage": "work"} | later)
        assert eventually(checks.latest) == checks.latest() == {"default": Checked(None, now)}
        assert asked == ["/v1/models"]
        server.stop()
        now += 3_600_000
        assert "cannot be reached" in eventually(checks.latest)["default"].problem


@pytest.mark.parametrize(
    ("reason", "probe_in_ms", "checked", "told"),
    [
        ("unreachable", 1000, None, ["is held"]),
        ("unreachable", 1000, "answers", []),
        ("unreachable", 1000, "is off", ["is off"]),
        ("busy", 1000, "answers", ["is held"]),
        ("busy", -60_000, "answers", []),
    ],
)
def test_outage_is_told_once_and_only_while_it_is_known_to_last(
    scheduler, monkeypatch, reason, probe_in_ms, checked, told
):
    state, now = scheduler.state, scheduler.state.clock()
    monkeypatch.setattr(type(state), "alive", lambda *_: True)
    queue.put_hold(state.store, queue.Hold("default", "all", reason, "no luck", now - 100_000, now + probe_in_ms))
    servers = {"default": Checked(None if checked == "answers" else checked, now)} if checked else {}
    found = obstacles.current(scheduler, servers)
    assert len(found) == len(told)
    assert all(words in each.text and (each.checked_at or each.try_at) for words, each in zip(told, found, strict=True))


def test_status_and_the_banner_say_why_serve_starts_no_turn(scheduler):
    directory = scheduler.directory
    with locks.Lock.take(directory, locks.SERVE), locks.Lock.take(directory, locks.PAUSED) as paused:
        assert status.look(scheduler).warning is None
        paused.publish("It is being upgraded.")
        assert status.look(scheduler).warning == "It is being upgraded."
        assert [each.text for each in obstacles.current(scheduler)] == ["It is being upgraded."]
