import json
import shutil
import socket
from types import SimpleNamespace

import pytest

from support import model_server
from support.bot_api import BLOCKED, TOKEN, BotApi
from support.simulated import HOUR, UNREACHABLE, every, failing
from tickwork.common import locks
from tickwork.scheduler.diagnostics import checks, doctor
from tickwork.scheduler.settings import blocks
from tickwork.store import outbox


@pytest.fixture
def closed_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture
def examine(rig, closed_url, monkeypatch):
    """Gives the findings of one check, each as a line. No address is one that another program could have."""
    monkeypatch.setattr(blocks, "DEFAULT_URL", closed_url)

    def examine(check, unit=None, **blocks):
        if blocks:
            (rig.state.directory / "config.json").write_text(json.dumps(blocks))
        found = doctor.examine(rig.state.directory, unit, rig.clock)
        return "\n".join(f"{each.level}: {each.message} {each.fix}" for each in found if each.check == check)

    return examine


def test_default_agent_that_was_never_set_up_is_a_problem_only_once_a_task_needs_it(rig, examine):
    assert examine("agent default").startswith("advice")
    rig.create(schedule=every(HOUR))
    assert "problem" in examine("agent default")
    assert "cannot be reached" in examine("agent default")


def test_fallback_is_checked_before_it_is_needed(rig, examine, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    rig.create(schedule=every(HOUR), fallback="anthropic:claude-haiku-4-5")
    assert "ANTHROPIC_API_KEY, is not set" in examine("agent anthropic:claude-haiku-4-5")


def test_hosted_provider_that_is_out_of_reach_is_not_something_to_start(rig, examine, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setattr(checks.agents, "models", lambda *_: None)
    monkeypatch.setattr(checks, "http_get", lambda *_: (None, "no route"))
    rig.create(schedule=every(HOUR), agent="anthropic:claude-haiku-4-5")
    assert "Check the network" in examine("agent anthropic:claude-haiku-4-5")


def test_agent_whose_only_task_is_blocked_is_still_checked(rig, examine):
    rig.create(agent="other")
    rig.settle(failing("tool"))
    assert "the settings do not have it" in examine("agent other")


def test_model_is_checked_without_a_turn(examine):
    with model_server.ModelServer() as server:
        assert examine("agent m", agents={"m": {"url": server.url, "model": "scripted"}}).startswith("ok")
        assert "does not list other" in examine("agent m", agents={"m": {"url": server.url, "model": "other"}})
        assert server.requests == []


@pytest.mark.parametrize("provider", ["anthropic", "openai", "gemini"])
def test_provider_is_checked_with_its_usual_key_and_its_headers_variables(examine, monkeypatch, provider):
    monkeypatch.delenv(variable := f"{provider.upper()}_API_KEY", raising=False)
    with model_server.ModelServer() as server:
        agent = {"provider": provider, "url": server.url, "model": "scripted", "headers": {"X-Gate": "${GATE}"}}
        assert f"{variable}, is not set" in examine("agent m", agents={"m": agent})
        monkeypatch.setenv(variable, "secret-value")
        assert "GATE, is not set" in examine("agent m")
        monkeypatch.setenv("GATE", "secret-value")
        assert examine("agent m").startswith("ok")


def test_retired_model_is_named_with_its_replacement_and_is_a_problem_once_a_task_uses_it(rig, examine, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-value")
    with model_server.ModelServer() as server:
        agent = {"provider": "anthropic", "url": server.url, "model": "claude-1.0"}
        said = examine("agent default", agents={"default": agent})
        assert said.startswith("advice: claude-1.0 was retired on 2024-11-06. Set agents.default.model to claude-")
        rig.create(schedule=every(HOUR))
        assert examine("agent default").startswith("problem: claude-1.0 was retired")


def test_model_name_that_its_provider_cannot_have_is_a_problem(examine, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "secret-value")
    with model_server.ModelServer() as server:
        said = examine("agent m", agents={"m": {"provider": "openrouter", "url": server.url, "model": "gpt-4o"}})
    assert said.startswith("problem") and "openai/gpt-4o" in said


def test_key_that_is_missing_refused_or_unseen_by_the_service_is_a_problem(examine, monkeypatch):
    monkeypatch.setattr(model_server._Handler, "do_GET", lambda self: self.play(model_server.status(401)))
    with model_server.ModelServer() as server:
        assert "is not set" in examine("agent m", agents={"m": {"url": server.url, "apiKeyEnv": "SOME_KEY"}})
        monkeypatch.setenv("SOME_KEY", "secret-value")
        assert "refuses the key" in examine("agent m")
        assert "Only your shell has SOME_KEY" in examine("agent m", doctor.Unit("/bin", lingering=True))


def test_missing_lingering_and_a_program_off_the_units_path_are_problems(examine, tmp_path):
    assert examine("agent c", agents={"c": {"command": ["sh"]}}).startswith("ok")
    unit = doctor.Unit(str(tmp_path), lingering=False)
    assert "problem: Your shell finds sh, but the service's PATH does not" in examine("agent c", unit)
    assert "enable-linger" in examine("service", unit)


def test_python_agent_is_found_without_running_its_code(rig, examine):
    assert "not found" in examine("agent p", agents={"p": {"python": "my_own_agent:run"}})
    (rig.state.directory / "my_own_agent.py").write_text("raise SystemExit")
    assert examine("agent p").startswith("ok")


def test_blocked_bot_and_its_failed_delivery_are_reported_without_the_token(rig, examine):
    with BotApi() as bot:
        bot.set_up(rig.state.directory)
        assert examine("channel telegram", telegram=bot.settings).startswith("ok")
        bot.refuse = lambda _: BLOCKED
        with rig.store.transaction():
            outbox.add(rig.store, "telegram", "report", rig.now)
            outbox.end(rig.store, [1], BLOCKED[1], rig.now)
        said = examine("channel telegram")
        assert said.count("problem") == 2
        assert f"Delivery failed for 1 report: {BLOCKED[1]}" in said
        assert TOKEN not in said
        assert bot.calls == []


def test_overdue_blocked_held_and_stranded_tasks_are_named(rig, examine, tmp_path):
    assert examine("tasks").startswith("ok")
    blocked = rig.create()
    rig.settle(failing("steps"))
    (tmp_path / "gone").mkdir()
    overdue = rig.create(schedule=every(HOUR), agent="other", workdir=str(tmp_path / "gone"))
    (tmp_path / "gone").rmdir()
    rig.jump(2 * HOUR)
    said = examine("tasks")
    assert f"problem: {overdue} is 1h overdue. No scheduler is running" in said
    assert f"task resume {blocked}" in said
    assert "gone, which does not exist" in said
    assert "the settings do not have it" in examine("agent other")
    rig.settle(failing(UNREACHABLE))
    assert "The agent other is held" in examine("holds")


def test_broken_settings_and_database_are_reported_and_left_alone(rig, examine):
    rig.scheduler.close()
    assert "tasks.maxAttempts" in examine("settings", tasks={"maxAtempts": 1})
    assert examine("database").startswith("ok")
    whole = rig.store.path.read_bytes()
    for damaged in (whole[:-8192] + b"\xff" * 8192, b"not a database" * 100):
        rig.store.path.write_bytes(damaged)
        assert "damaged" in examine("database")
        assert examine("disk").startswith("ok")
        assert rig.store.path.read_bytes() == damaged


def test_open_secrets_full_disk_and_silent_leader_are_problems(rig, examine, closed_url, monkeypatch):
    (rig.state.directory / "secrets.env").chmod(0o644)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    assert "chmod 600" in examine("secrets")
    assert "problem: Only 1 MiB" in examine("disk")
    assert "problem: No scheduler is running" in examine("leader")
    with locks.Lock.take(rig.state.directory, locks.SERVE) as serving:
        serving.publish(closed_url)
        assert "problem: serve does not answer" in examine("leader")


def test_webhook_that_could_make_no_task_is_named(deployment, configure):
    configure(webhooks={"deploy": {"userMessageTemplate": "true", "agent": "shell", "maxTokens": 5}})
    assert "The webhook deploy cannot make tasks" in deployment.run("doctor", code=1).stdout
