import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args, get_origin

import pytest

from tickwork.common.errors import BadInput
from tickwork.common.limits import BODY_BYTES
from tickwork.scheduler.settings import config
from tickwork.scheduler.settings.blocks import DEFAULT_URL, Settings
from tickwork.scheduler.validation.documents import fields, is_struct
from tickwork.workers.specs import CLAUDE, CODEX, MODEL, PYTHON, REMIND, SHELL

URL = "http://models.invalid/v1"
SECRET = "sk-very-secret"


@pytest.fixture
def load(tmp_path):
    def load(document=None, **environ):
        if document is not None:
            (tmp_path / "config.json").write_bytes(
                document if isinstance(document, bytes) else json.dumps(document).encode()
            )
        return config.load(tmp_path, environ)

    return load


def test_the_state_directory_is_the_flag_then_the_variable_then_the_platforms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("TICKWORK_STATE_DIR", "~/set")
    assert config.state_dir("given") == tmp_path / "given"
    assert config.state_dir(None) == tmp_path / "set"
    monkeypatch.setenv("TICKWORK_STATE_DIR", "")
    assert config.state_dir(None).name == "tickwork"
    assert config.state_dir(None).is_relative_to(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("document", [None, b"\xef\xbb\xbf{\r\n}\r\n"])
def test_nothing_set_gives_the_defaults(load, document):
    assert load(document, TICKWORK_API_KEY="k", TICKWORK_TASK_ID="t", TICKWORK_TASKS_ENABLED="") == Settings()


def test_a_broken_link_does_not_pass_for_no_settings(load, tmp_path):
    (tmp_path / "config.json").symlink_to("gone.json")
    with pytest.raises(BadInput, match="missing"):
        load()


def test_each_source_overrides_the_one_before(load, tmp_path):
    assert load({"tasks": {"maxAttempts": 4}}).tasks.max_attempts == 4
    assert load(ATOMIC_AGENT_TASKS_MAX_ATTEMPTS="5").tasks.max_attempts == 5
    (tmp_path / "secrets.env").write_text("TICKWORK_TASKS_MAX_ATTEMPTS=6\n")
    assert load(ATOMIC_AGENT_TASKS_MAX_ATTEMPTS="5").tasks.max_attempts == 6
    assert load(TICKWORK_TASKS_MAX_ATTEMPTS="7").tasks.max_attempts == 7


def test_variables_reach_every_kind_of_key(load):
    settings = load(
        {"agents": {"my-Bot": {"url": URL}}, "webhooks": {"github": {"userMessageTemplate": "hi"}}},
        TICKWORK_TASKS_RUN_ON_CREATE="No",
        TICKWORK_TASKS_BACKOFF_JITTER="0",
        TICKWORK_TELEGRAM_OWNER_USER_ID="42",
        TICKWORK_API_ALLOW_GRANTS='["read"]',
        TICKWORK_AGENTS_MY_BOT_MODEL="7",
        TICKWORK_AGENTS_NEW_MODEL_URL=URL,
        TICKWORK_AGENTS_NEW_MODEL_API_KEY_ENV="KEY",
        TICKWORK_CHANNELS_OPS_TEAM="json://ops.invalid",
        TICKWORK_WEBHOOKS_GITHUB_SECRET="123",
        TICKWORK_MCP_NOTIFY="ops_team",
        TICKWORK_MCP_SERVERS_FILES_COMMAND="serve",
        TICKWORK_MCP_SERVERS_FILES_ENV_MY_TOKEN="t",
    )
    assert (settings.tasks.run_on_create, settings.tasks.backoff_jitter) == (False, 0)
    assert (settings.telegram.owner_user_id, settings.api.allow.grants) == (42, ("read",))
    assert (settings.agents["my-Bot"].model, settings.agents["new_model"].api_key_env) == ("7", "KEY")
    assert (settings.channels, settings.mcp.notify) == ({"ops_team": "json://ops.invalid"}, "ops_team")
    assert settings.webhooks["github"].secret == "123"
    assert settings.mcp_servers["files"].env == {"MY_TOKEN": "t"}


def test_built_in_agents_stay_beside_others(load):
    settings = load(
        {"agents": {"mine": {"python": "a.b:run"}, "default": {"model": "m"}, "shell": {"maxConcurrent": 2}}}
    )
    assert settings.kinds == {
        "default": MODEL,
        "remind": REMIND,
        "shell": SHELL,
        "claude": CLAUDE,
        "codex": CODEX,
        "mine": PYTHON,
    }
    assert settings.agents["default"].url == DEFAULT_URL


def test_a_later_shape_replaces_the_earlier_one(load):
    assert load({"agents": {"default": {"command": ["cat"]}}}).agents["default"].url is None
    assert load(TICKWORK_AGENTS_DEFAULT_URL=URL).kinds["default"] is MODEL


def test_blocks_of_another_program_are_left_alone(load):
    assert load({"version": 3, "agent": {"maxSteps": 9}, "llm": {}, "memory": {}, "$schema": ""}) == Settings()


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"tasks": {"maxAtempts": 1}}, "tasks.maxAtempts is an unknown field. The nearest is tasks.maxAttempts"),
        ({"agents": {"a": {"url": URL, "apiKey": SECRET}}}, "The nearest is agents.a.apiKeyEnv"),
        ({"agents": {"a": {"url": URL, "apiKeyEnv": SECRET}}}, "agents.a.apiKeyEnv takes the name"),
        ({"agents": {"a": {"url": URL, "command": ["x"]}}}, "agents.a needs exactly one .* url and command"),
        ({"agents": {"a": {"model": "m"}}}, "agents.a needs exactly one .* none"),
        ({"agents": {"a": {"provider": "opnai", "model": "m"}}}, "not a provider. The nearest is openai"),
        ({"agents": {"a": {"provider": "openai"}}}, "agents.a.model is required"),
        ({"agents": {"a": {"provider": "openai", "command": ["x"]}}}, "has provider and command"),
        ({"agents": {"a": {"url": URL, "params": {"stream": True}}}}, "agents.a.params.stream is set by Tickwork"),
        ({"agents": {"a": {"url": URL, "params": {"max_tokens": "9"}}}}, "max_tokens must be a whole number"),
        ({"agents": {"a": {"url": URL, "params": {"seed": 2**70}}}}, "params has a whole number that is too large"),
        ({"agents": {"a": {"url": URL, "headers": {"a b": "c"}}}}, "which no header can have"),
        ({"agents": {"a": {"url": URL, "headers": {"a": f"{SECRET}\nb: c"}}}}, "headers.a must be one line"),
        ({"agents": {"a": {"command": []}}}, "agents.a.command names no program"),
        ({"agents": {"a": {"command": "claude -p"}}}, "agents.a.command must be a list"),
        ({"agents": {"a": {"python": "a.run"}}}, "agents.a.python must name"),
        ({"agents": {"a": {"url": f"me:{SECRET}@host"}}}, "agents.a.url must be an address"),
        ({"webhooks": {"w": {"userMessageTemplate": "x", "sessionMode": "named"}}}, "webhooks.w.sessionId is required"),
        ({"webhooks": {"w": {"userMessageTemplate": "x", "sessionMode": SECRET}}}, "one of ephemeral, persistent"),
        ({"webhooks": {"w": {"userMessageTemplate": "x", "secret": ""}}}, "webhooks.w.secret is empty"),
        ({"mcpServers": {"m": {}}}, "mcpServers.m needs exactly one"),
        ({"channels": {"ops": [SECRET]}}, "channels.ops must be a string"),
        ({"Tasks": {}}, r"Did you mean tasks\?"),
        ({"agent": {"a": {"url": URL}}}, r"Did you mean agents\?"),
        ({"tasks.enabled": False}, 'Did you mean "tasks": {"enabled"'),
        ({"maxAttempts": 1}, 'Did you mean "tasks": {"maxAttempts"'),
        (b"", "it is empty"),
        ([], "must be an object"),
        (f'{{\n"channels": {{"a": "{SECRET}" "b"}}}}'.encode(), "line 2"),
        pytest.param(b" " * (BODY_BYTES + 1), "larger than", id="huge"),
    ],
)
def test_a_bad_file_is_named_with_its_key_and_no_secret(load, document, words):
    with pytest.raises(BadInput, match=rf"config\.json.*{words}") as refusal:
        load(document)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("variable", "text", "words"),
    [
        ("TICKWORK_TASKS_MAX_ATTEMPT", "1", "The nearest is TICKWORK_TASKS_MAX_ATTEMPTS"),
        ("ATOMIC_AGENT_TASKS_ENABLE", "1", "The nearest is ATOMIC_AGENT_TASKS_ENABLED"),
        ("TICKWORK_AGENTS_DEFAULT_API_KEY", SECRET, "The nearest is TICKWORK_AGENTS_DEFAULT_API_KEY_ENV"),
        ("TICKWORK_CHANNELS_", SECRET, "is not a setting"),
        ("TICKWORK_TASKS_MAX_ATTEMPTS", "0", "at least 1"),
        ("TICKWORK_TASKS_TIMEOUT_MS", "5s", "whole number"),
        ("TICKWORK_TASKS_BACKOFF_JITTER", "nan", "at most 1"),
        ("TICKWORK_TASKS_ENABLED", SECRET, "true or false"),
        ("TICKWORK_AGENTS_DEFAULT_URL", SECRET, "http://"),
        ("TICKWORK_AGENTS_A_MODEL", "m", "exactly one"),
        ("TICKWORK_WEBHOOKS_W_SECRET", SECRET, "userMessageTemplate is required"),
    ],
)
def test_a_bad_variable_is_named_and_its_value_is_not(load, variable, text, words):
    with pytest.raises(BadInput, match=f"^{variable}.*{words}") as refusal:
        load(**{variable: text})
    assert SECRET not in str(refusal.value)


def test_update_changes_one_key_of_a_private_file(load, tmp_path):
    load({"other": {"é": 1}, "tasks": {"maxAttempts": 4, "enabled": False}})
    config.update(tmp_path, "agents.gpt", {"url": URL})
    config.update(tmp_path, "agents.gpt.model", "m")
    config.update(tmp_path, "tasks.enabled", True)
    (path,) = tmp_path.iterdir()
    assert json.loads(path.read_bytes()) == {
        "other": {"é": 1},
        "tasks": {"maxAttempts": 4, "enabled": True},
        "agents": {"gpt": {"url": URL, "model": "m"}},
    }
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("key", "value"), [("tasks.maxAttempts", 0), ("tasks.nope", 1), ("task.a", 1), ("agents.a", {})]
)
def test_a_refused_update_writes_nothing(load, tmp_path, monkeypatch, key, value):
    monkeypatch.setenv("TICKWORK_TASKS_MAX_ATTEMPTS", "2")
    load(b'{"tasks": {}}')
    with pytest.raises(BadInput):
        config.update(tmp_path, key, value)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b'{"tasks": {}}']


def test_updates_at_the_same_time_all_land(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: config.update(tmp_path / "new", f"channels.c{n}", "json://ops.invalid"), range(8)))
    assert len(config.load(tmp_path / "new", {}).channels) == 8
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def test_every_setting_is_documented():
    def keys(kind, path):
        if is_struct(kind):
            for name, child in fields(kind).items():
                yield from keys(child, (*path, name))
        elif get_origin(kind) is dict and len(path) == 1:
            yield from keys(get_args(kind)[1], (*path, "NAME"))
        else:
            yield path

    page = (Path(__file__).parents[3] / "docs/settings.md").read_text(encoding="utf-8")
    # An entry's keys are listed by their own names, under its heading.
    sections = {section.split("\n")[0]: section for section in page.split("\n## ")}
    missing = [
        ".".join(path)
        for path in keys(Settings, ())
        if f"`{'.'.join(path)}`" not in page and f"`{path[-1]}`" not in sections.get(f"`{path[0]}.NAME`", "")
    ]
    assert missing == ["mcpServers.NAME.unsupported"]  # which Tickwork fills in
