import json

import pytest

from tickwork.common.errors import BadInput
from tickwork.common.text import CUT_MARK, cut
from tickwork.workers import secrets
from tickwork.workers.secrets import Secrets

OWN = {
    "TICKWORK_API_KEY": "own-api-key-1",
    "ATOMIC_AGENT_API_KEY": "own-api-key-2",
    "TELEGRAM_BOT_TOKEN": "123456:bot-token",
    "TICKWORK_CHANNELS_OPS": "json://channel-secret",
    "TICKWORK_WEBHOOKS_CI_SECRET": "webhook-secret",
}


@pytest.mark.parametrize(
    "saved",
    [b"A=x${B}\n", b"\xef\xbb\xbfA=x${B}", b"\r\n# note\r\nA=x${B}\r\n\r\n", b'export A = "x${B}"\n', b"A='x${B}' \n"],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "secrets.env").write_bytes(saved)
    assert secrets.read(tmp_path) == {"A": "x${B}"}


def test_file_in_another_encoding_is_named_and_does_not_stop_redaction(tmp_path):
    (tmp_path / "secrets.env").write_text("A=1", encoding="utf-16")
    found = Secrets(tmp_path, environ=OWN)
    assert found.redact("own-api-key-1") == "[redacted]"
    with pytest.raises(BadInput, match=r"secrets\.env is not UTF-8"):
        found.get("A")


@pytest.mark.parametrize("value", ["plain", "two words", "it's", 'a"b', "#x", "end\\", "a \\", "${HOME}", "ключ"])
def test_written_value_is_private_and_keeps_the_other_lines(tmp_path, value):
    path = tmp_path / "secrets.env"
    path.write_text("# mine\nA=old\nB=kept")
    secrets.write(tmp_path, "A", value)
    secrets.write(tmp_path, "C", "la st")
    assert secrets.read(tmp_path) == {"A": value, "B": "kept", "C": "la st"}
    assert path.read_text().startswith("# mine\n")
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_value_cannot_add_a_line(tmp_path):
    with pytest.raises(BadInput, match="line break"):
        secrets.write(tmp_path, "A", "x\nB=y")
    assert secrets.read(tmp_path) == {}


def test_environment_wins_and_a_changed_file_is_noticed(tmp_path):
    found = Secrets(tmp_path, ["KEY"], environ={"A": "from the environment"})
    assert found.get("KEY") is None
    secrets.write(tmp_path, "A", "from the file")
    secrets.write(tmp_path, "KEY", "first-model-key")
    assert (found.get("A"), found.get("KEY")) == ("from the environment", "first-model-key")
    secrets.write(tmp_path, "KEY", "second-model-key")
    assert found.redact("first-model-key second-model-key") == "[redacted] [redacted]"


def test_every_secret_is_redacted_but_a_placeholder_is_not(tmp_path):
    found = Secrets(tmp_path, ["KEY"], environ={**OWN, "KEY": "ollama"})
    assert found.redact(" ".join([*OWN.values(), "123456%3Abot-token", "ollama"])) == "[redacted] " * 6 + "ollama"


def test_exported_variable_is_a_secret_only_by_the_end_of_its_name(tmp_path):
    hidden = {"GH_TOKEN": "only-words-here", "PGPASSWORD": "correct horse", "AWS_SECRET_ACCESS_KEY": "some-more-words"}
    plain = {"PWD": "/tmp", "AWS_CREDENTIAL_PROFILE": "production", "BUILD": "d0mmy7Tok3nF0rTests9"}
    found = Secrets(tmp_path, environ=hidden | plain)
    assert [found.redact(value) for value in (hidden | plain).values()] == ["[redacted]"] * 3 + list(plain.values())


def test_children_get_no_own_secret_and_tools_no_model_key(tmp_path):
    secrets.write(tmp_path, "KEY", "the-model-key")
    secrets.write(tmp_path, "GH_TOKEN", "for-commands")
    keys = {"OPENAI_API_KEY": "another-key", "ALIAS": "the-model-key"}
    found = Secrets(tmp_path, ["KEY"], environ={**OWN, **keys, "TICKWORK_WORKER": "1"})
    shared = {"TICKWORK_WORKER": "1", "GH_TOKEN": "for-commands"}
    assert found.environment(tool=True) == shared
    assert found.environment(tool=False) == {**shared, **keys, "KEY": "the-model-key"}


TOKEN = "d0mmy7Tok3nF0rTests9"


@pytest.mark.parametrize(
    "placeholder", ["lm-studio", "not-needed", "sk-no-key-required", "YOUR_API_KEY", "token-abc123"]
)
def test_placeholder_key_is_no_secret(tmp_path, placeholder):
    found = Secrets(tmp_path, ["KEY"], environ={"KEY": placeholder, "BACKEND": placeholder})
    assert found.redact(f"Start {placeholder}") == f"Start {placeholder}"
    assert found.environment(tool=True) == {"BACKEND": placeholder}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("GH_TOKEN", "only-words-here", "[redacted]"),
        ("PGPASSWORD", "correct horse", "[redacted]"),
        ("DB_PASS", "12345678", "[redacted]"),
        ("DB_PASS", "hunter2", "[redacted]"),
        ("DB_PASS", "p@sswd", "[redacted]"),
        ("DB_PASS", "x7#q", "[redacted]"),
        ("TICKWORK_WEBHOOKS_CI_SECRET", "s3cr3", "[redacted]"),
        ("TRACKER", TOKEN, "[redacted]"),
        ("GH", "ghp_onlylettersinthisone", "[redacted]"),
        ("AWS_SECRET_ACCESS_KEY", "/dummy/" + "aB3" * 11, "[redacted]"),
        ("SLACK_WEBHOOK_URL", "https://hooks.example.com/a/b", "[redacted]"),
        ("DATABASE_URL", "postgres://app:open%40sesame@db/main", "postgres://app:[redacted]@db/main"),
        ("DATABASE_URL", "postgres://postgres:postgres@db/main", "postgres://[redacted]@db/main"),
        (
            "FEED_URL",
            "https://example.com/?page=1&api_key=only-words",
            "https://example.com/?page=1&api_key=[redacted]",
        ),
        ("DATABASE", "Server=db;Password=open-sesame", "Server=db;Password=[redacted]"),
        ("TICKWORK_AGENTS_A_HEADERS_AUTHORIZATION", "Bearer only-words", "Bearer [redacted]"),
    ],
)
def test_every_token_of_the_file_is_redacted(tmp_path, name, value, shown):
    secrets.write(tmp_path, name, value)
    assert Secrets(tmp_path, environ={}).redact(value) == shown


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("DB_PASSWORD", "tiger", "DB_PASSWORD=tiger"),
        ("DB_PASSWORD", "4821", 'declare -x DB_PASSWORD="4821"'),
        ("TICKWORK_API_KEY", "abc", '{"TICKWORK_API_KEY": "abc"}'),
        ("DATABASE", "Server=db;Password=tiger", "Login failed: Password=tiger"),
        ("FEED_URL", "https://example.com/?key=abc", "GET /?key=abc"),
        ("AUTHORIZATION", "Bearer tiger", "> Authorization: Bearer tiger"),
    ],
)
def test_short_word_or_number_is_hidden_after_its_name_and_nowhere_else(tmp_path, name, value, printed):
    secrets.write(tmp_path, name, value)
    found, prose = Secrets(tmp_path, environ={}), "A tiger taught a monkey abc in 4821 days."
    assert not any(word in found.redact(printed) for word in ("tiger", "4821", "abc"))
    assert found.redact(prose) == prose


@pytest.mark.parametrize("line", ["OPENAI_API_KEY=none", "OPENAI_API_KEY=x", "USE_TOKEN=true"])
def test_placeholder_or_switch_is_shown_even_after_its_name(tmp_path, line):
    secrets.write(tmp_path, *line.split("="))
    assert Secrets(tmp_path, environ={}).redact(line) == line


def test_ordinary_values_of_the_file_are_left_alone(tmp_path):
    ordinary = {
        "PORT": "8080",
        "USE_TOKEN": "enabled",
        "CACHE_KEY": "100000",
        "MAX_TOKENS": "10000000",
        "TOKEN_LIMIT": "20000000",
        "PROFILE": "production",
        "HOTKEY": "control-space",
        "AWS_REGION": "eu-central-1",
        "LLM": "claude-sonnet-4-5-20250929",
        "LOCAL": "Qwen/Qwen2.5-Coder-32B-Instruct",
        "DATA": "/srv/reports2027/out",
        "DEPLOY_KEY": "~/keys/deploy",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/google/app.json",
        "DB": "main.c9akciq32xyz.example.com",
        "TOKEN_URL": "https://example.com/oauth/token",
        "TICKWORK_AGENTS_A_API_KEY_ENV": "SOME_MODEL_KEY",
        "TICKWORK_TASKS_TIMEOUT_MS": "86400000",
    }
    for name, value in ordinary.items():
        secrets.write(tmp_path, name, value)
    text = " ".join(ordinary.values())
    assert Secrets(tmp_path, environ={}).redact(text) == text


@pytest.mark.parametrize(
    ("settings", "secret"),
    [
        ({"channels": {"ops": "ntfy://my-topic"}}, "ntfy://my-topic"),
        ({"channels": {"ops": f"slack://{TOKEN}/general"}}, TOKEN),
        ({"channels": {"ops": "mailto://me:open%40sesame@example.com"}}, "open@sesame"),
        ({"webhooks": {"ci": {"secret": "only-words"}}}, "only-words"),
        ({"mcpServers": {"a": {"env": {"NOTES_TOKEN": "only-words"}}}}, "only-words"),
        ({"mcpServers": {"a": {"env": {"NOTES": TOKEN}}}}, TOKEN),
        ({"mcpServers": {"a": {"env": {"NOTES_KEY": "${EXPORTED}"}}}}, "from-the-environment"),
        ({"mcpServers": {"a": {"args": ["--api-key", "only-words"]}}}, "only-words"),
        ({"mcpServers": {"a": {"args": ["--token=only-words"]}}}, "only-words"),
        ({"mcpServers": {"a": {"args": ["--header", "Authorization: Bearer only-words"]}}}, "only-words"),
        ({"mcpServers": {"a": {"url": f"https://example.com/s/{TOKEN}/mcp"}}}, TOKEN),
        ({"mcpServers": {"a": {"headers": {"Cookie": "a=1; session=only-words"}}}}, "only-words"),
        ({"agents": {"a": {"headers": {"Authorization": "Bearer ${EXPORTED}"}}}}, "from-the-environment"),
        ({"agents": {"a": {"headers": {"X-Gateway": "only-words"}}}}, "only-words"),
        ({"agents": {"a": {"url": "https://me:open-sesame@example.com/v1"}}}, "open-sesame"),
    ],
)
def test_every_secret_of_the_settings_is_redacted(tmp_path, settings, secret):
    environ = {"EXPORTED": "from-the-environment"}
    assert Secrets(tmp_path, environ=environ, settings=settings).redact(secret) == "[redacted]"
    found = Secrets(tmp_path, environ=environ)
    assert found.redact(secret) == secret
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert found.redact(f"<{secret}>") == "<[redacted]>"
    (tmp_path / "config.json").write_text("{half saved")
    assert found.redact(secret) == "[redacted]"


def test_ordinary_settings_are_left_alone(tmp_path):
    headers = {"Accept": "application/json", "anthropic-version": "2023-06-01", "X-Stage": "production"}
    env = {"LOG_LEVEL": "critical", "ROOT": "/srv/notes"}
    agent = {"url": "http://127.0.0.1:8080/v1", "apiKeyEnv": "SOME_MODEL_KEY", "headers": headers}
    text = json.dumps({"agents": {"a": agent}, "mcpServers": {"b": {"env": env, "args": ["--root", "/srv/notes"]}}})
    (tmp_path / "config.json").write_text(text)
    assert Secrets(tmp_path, environ={}).redact(text) == text


def test_secret_is_redacted_in_json_and_where_a_cut_split_it(tmp_path):
    secrets.write(tmp_path, "PASSWORD", 'é "quoted" and long')
    found = Secrets(tmp_path, environ={"OPENAI_API_KEY": TOKEN})
    assert found.redact(json.dumps('é "quoted" and long')) == '"[redacted]"'
    assert found.redact(cut(f"Use {TOKEN} to sign in today", 30)) == f"Use [redacted]{CUT_MARK}"
