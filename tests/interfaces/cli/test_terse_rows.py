"""What a model is sent for a row of a table."""

import json

import pytest

from support.dialects import Say
from support.model_server import ModelServer

ROWS = b"text\nGood\nNot bad at all\n"
SCHEMA = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}
MODELS = {None: "scripted", "anthropic": "claude-haiku-4-5", "openai": "gpt-6-luna", "gemini": "gemini-3.8-flash"}


def load(cli, *flags):
    cli("task", "create", "--from", "-", "--group", "g", *flags, "Rate: {{text}}", stdin=ROWS)


def sent(cli, model, *flags):
    load(cli, *flags)
    cli("task", "run", "--all-pending", "--group", "g")
    return model.requests


def test_row_gets_no_tools_and_the_same_few_words_as_every_other(cli, model):
    first, second = sent(cli, model)
    assert first.system == second.system and not first.tool_names
    assert len(first.system) + max(len(first.last), len(second.last)) - len("Rate: Not bad at all") < 150
    assert "NO_REPLY" not in first.system and "outside-data" in first.system


def test_row_still_gets_its_context_and_the_agents_own_prompt(cli, model, configure):
    configure(agents={"default": {"url": model.url, "systemPrompt": "Be stern."}})
    system = sent(cli, model, "--context", '{"shop": 7}')[0].system
    assert "Be stern." in system and '{"shop":7}' in system and "Local time" not in system


@pytest.mark.parametrize("flags", [("--allow", "read"), ("--ask", "read")], ids=" ".join)
def test_row_that_is_given_tools_has_only_those_and_the_whole_prompt(cli, model, flags):
    request = sent(cli, model, *flags)[0]
    assert "files_read" in request.tool_names and "tasks_schedule" not in request.tool_names
    assert "Local time now" in request.system


def test_scheduled_row_has_no_tools_but_is_told_the_time(cli, model):
    load(cli, "--every", "1h")
    cli("task", "run", cli.task("list", "--json")[0]["id"])
    assert not model.requests[0].tool_names and "Local time now" in model.requests[0].system


def test_whole_task_from_a_file_is_no_row(cli, model):
    lines = b'{"userMessage": "one"}\n{"userMessage": "two", "allow": []}'
    cli("task", "create", "--from", "-", "--group", "g", stdin=lines)
    cli("task", "run", "--all-pending", "--group", "g")
    assert {each.last: bool(each.tool_names) for each in model.requests} == {"one": True, "two": False}
    assert all("Local time now" in each.system for each in model.requests)


def test_row_that_an_edit_gives_to_a_model_has_no_tools(cli, model):
    load(cli, "--agent", "remind")
    cli("task", "edit", "--group", "g", "--agent", "default")
    assert [task["allow"] for task in cli.task("list", "--json")] == [[], []]


@pytest.mark.parametrize("provider", MODELS)
def test_row_with_a_schema_gets_no_tool_and_its_model_reads_the_schema_once(cli, configure, deployment, provider):
    (deployment.home / "schema.json").write_text(json.dumps(SCHEMA))
    (deployment.state_dir / "secrets.env").write_text("MODEL_KEY=sk-the-model-key-0123456789\n")
    with ModelServer([Say('{"stars": 4}')]) as server:
        agent = {"provider": provider, "url": server.url, "model": MODELS[provider], "apiKeyEnv": "MODEL_KEY"}
        configure(agents={"default": agent})
        request = sent(cli, server, "--schema", "schema.json")[0]
    prompt = json.dumps([request.get(name) for name in ("system", "instructions", "systemInstruction", "messages")])
    # A server of one's own only enforces a schema, while a provider also shows it to the model.
    assert not request.get("tools") and prompt.count("required") == (0 if provider else 1)
    assert "stars" in json.dumps(request)
