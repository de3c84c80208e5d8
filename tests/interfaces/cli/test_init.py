import json
import stat
import sys

import pytest

from support.dialects import Say, call
from support.model_server import ModelServer, status
from tickwork.common import locks
from tickwork.interfaces.cli import setup
from tickwork.scheduler.setup import agents
from tickwork.workers import secrets
from tickwork.workers.specs import Agent

KEY = "sk-a-key-for-this-test"


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """An empty PATH and no real address or key, so that `init` finds only what a test sets up."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(agents, "LOCAL_SERVERS", {})
    for name in secrets.PROVIDER_KEYS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("getpass.getpass", lambda *_: sys.stdin.readline())
    return folder


@pytest.fixture
def server():
    with ModelServer([Say("Hello there")]) as server:
        yield server


def saved(cli):
    return json.loads((cli.state_dir / "config.json").read_text())["agents"]["default"]


def install(folder, name):
    (folder / name).write_text("#!/bin/sh\necho hello\n")
    (folder / name).chmod(0o755)


def test_flags_save_a_tried_agent_and_its_key_and_leave_no_task(cli, server):
    done = cli("init", "--url", server.url.removesuffix("/v1"), "--api-key-stdin", stdin=f"{KEY}\r\n".encode())
    variable = f"API_KEY_127_0_0_1_{server.port}"
    assert saved(cli) == {"url": server.url, "model": "scripted", "apiKeyEnv": variable}
    assert [request.headers["Authorization"] for request in server.requests] == [f"Bearer {KEY}"]
    assert secrets.read(cli.state_dir) == {variable: KEY}
    assert stat.S_IMODE((cli.state_dir / "secrets.env").stat().st_mode) == 0o600
    assert "Hello there" in done.stderr and KEY not in done.stdout + done.stderr
    assert cli.task("list", "--json") == []


@pytest.mark.parametrize("provider", ["anthropic", "openai", "gemini"])
def test_provider_is_tried_with_a_tool_and_saved_by_name(cli, server, monkeypatch, provider):
    monkeypatch.setenv(variable := f"{provider.upper()}_API_KEY", KEY)
    server.script = [call("files_list"), Say("Hello there")]
    done = cli("init", "--provider", provider, "--url", server.url)
    assert saved(cli) == {"provider": provider, "url": server.url, "model": "scripted", "apiKeyEnv": variable}
    assert "hello.txt" in str(server.requests[1]) and "may not work" not in done.stderr


@pytest.mark.parametrize("script", [[status(400, "It does not support tools"), "Hello"], ["TASK_FAILED: I cannot."]])
def test_model_that_uses_no_tool_is_saved_with_a_notice(cli, server, script):
    server.script = script
    assert "Tasks that need tools may not work" in cli("init", "--url", server.url).stderr
    assert saved(cli)["url"] == server.url


def test_failed_trial_writes_nothing_and_hides_the_key(cli, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server.script = [status(401, f"{KEY} is wrong")]
    done = cli("init", "--url", server.url, "--api-key-env", "MY_KEY", code=1)
    assert "is wrong" in done.stderr and KEY not in done.stderr
    assert list(cli.state_dir.iterdir()) == []


def test_questions_offer_what_is_found_and_then_the_service(cli, server, programs, monkeypatch):
    installed = []
    monkeypatch.setattr(setup, "_install_unit", installed.append)
    monkeypatch.setitem(
        agents.PROVIDERS, "openai", Agent(provider="openai", url=server.url, api_key_env="OPENAI_API_KEY")
    )
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for name in ("claude", "systemctl"):
        install(programs, name)
    with ModelServer() as closed:
        closed.stop()
        done = cli("init", "--probe", closed.url, "--probe", server.url, stdin=b"2\ny\n")
    assert [line[2:] for line in done.stderr.splitlines()[1:4]] == [
        f"1. The server at {server.url}",
        "2. openai, with the key in OPENAI_API_KEY",
        "3. The coding agent claude",
    ]
    assert (secrets.read(cli.state_dir), installed) == ({"OPENAI_API_KEY": KEY}, [cli.state_dir])


def test_typed_address_gets_the_typed_key_and_not_an_earlier_one(cli, server, monkeypatch):
    secrets.write(cli.state_dir, agents.key_variable(server.url), "sk-an-earlier-key")
    monkeypatch.setattr(agents, "models", lambda *_: ["small", "large"])
    cli("init", stdin=f"1\n{server.url}\n{KEY}\n2\n".encode())
    assert (server.requests[0].headers["Authorization"], saved(cli)["model"]) == (f"Bearer {KEY}", "large")


def test_choosing_the_same_agent_keeps_its_limits_and_does_not_advise_a_second_serve(cli, configure):
    configure(agents={"default": {"command": ["claude", "-p"], "maxConcurrent": 2}})
    with locks.Lock.take(cli.state_dir, locks.SERVE):
        assert "serve" not in cli("init", "--command", "claude -p", "--no-try").stderr
    assert saved(cli) == {"command": ["claude", "-p"], "maxConcurrent": 2}


def test_relative_program_is_saved_with_its_whole_path(cli, deployment):
    install(deployment.home, "agent")
    assert "It replied: hello" in cli("init", "--command", "./agent 'a b'").stderr
    assert saved(cli) == {"command": [str(deployment.home / "agent"), "a b"]}


def test_variable_that_wins_over_the_saved_agent_is_named(cli, server, monkeypatch):
    monkeypatch.setenv("TICKWORK_AGENTS_DEFAULT_MODEL", "another")
    assert "TICKWORK_AGENTS_DEFAULT_" in cli("init", "--url", server.url, "--no-try").stderr


def test_model_of_a_gateway_on_this_machine_is_not_picked_unasked(cli, server, monkeypatch):
    monkeypatch.setattr(agents, "models", lambda *_: ["small", "large"])
    assert "Name one with --model" in cli("init", "--provider", "litellm", "--url", server.url, code=1).stderr


@pytest.mark.parametrize(
    ("provider", "model", "said"), [("litellm", "prod-chat", True), ("litellm", "gpt-4o", False), ("vllm", "m", False)]
)
def test_paid_model_that_the_daily_dollars_do_not_cover_is_pointed_out(cli, server, provider, model, said):
    done = cli("init", "--provider", provider, "--url", server.url, "--model", model)
    assert ("no known price" in done.stderr) == said


def test_remote_model_is_not_picked_unasked(cli, server, monkeypatch):
    monkeypatch.setattr(agents, "on_loopback", lambda _: False)
    monkeypatch.setattr(agents, "models", lambda *_: ["small", "large"])
    assert "small, large. Name one with --model" in cli("init", "--url", server.url, code=1).stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Nobody is there to answer"),
        (["--url", "nowhere"], "--url must be an address"),
        (["--command", "'open"], "--command cannot be split"),
        (["--command", "cat", "--url", "nowhere"], "only one of"),
        (["--provider", "openai"], "OPENAI_API_KEY is not set"),
        (["--provider", "antropic"], "The nearest is anthropic"),
        (["--provider", "azure"], "needs your account's address"),
        (["--provider", "google-cloud"], "has no list of models to choose from"),
        (["--provider", "cohere"], "pydantic-ai-slim[cohere]"),
        (["--provider", "openai", "--api-key-env", KEY], "--api-key-env takes the name"),
    ],
)
def test_bad_flags_write_nothing(cli, flags, said):
    done = cli("init", *flags, code=1)
    assert said in done.stderr and KEY not in done.stderr
    assert list(cli.state_dir.iterdir()) == []
