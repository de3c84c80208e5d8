import json

import pytest

from support.model_server import ModelServer

SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/star"}, "$defs": {"star": {"type": "integer", "default": None}}}


@pytest.fixture
def schema(tmp_path):
    def write(content=SCHEMA):
        (path := tmp_path / "schema.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def run(cli, message, path, agent="remind", code=0):
    return cli.task("create", "--agent", agent, "--message", message, "--schema", path, code=code)


def test_reply_of_any_agent_is_checked_and_stored_bare(cli, schema):
    task = run(cli, "```json\n[1, 2]\n```", schema())
    assert (task["result"], task["schema"]) == ("[1, 2]", SCHEMA)
    assert run(cli, "grep -q 'does not fit' && echo '[3]' || echo three", schema(), "shell")["result"] == "[3]"
    task = run(cli, '["one"]', schema(), code=1)
    assert task["lastErrorCategory"] == "check" and "At $[0]: 'one' is not of type 'integer'" in task["lastError"]
    assert "NaN" in run(cli, "[NaN]", schema({}), code=1)["lastError"]


@pytest.mark.parametrize(("content", "said"), [({"pattern": "^(a+)+$"}, "took over"), ({"$ref": "#"}, "recursion")])
def test_check_that_would_never_end_is_stopped(cli, schema, content, said):
    assert said in run(cli, json.dumps("a" * 60 + "!"), schema(content), code=1)["lastError"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{oops", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({"type": "text"}, "at $.type"),
        ({"pattern": "("}, "at $.pattern"),
        ({"$schema": []}, "$schema must be"),
        ({"items": {"$ref": "#/$defs/missing"}}, "not a part of it"),
        ({"type": "array", "items": {"$ref": "#/type"}}, "not a part of it"),
        ({"name": "reply", "strict": True, "schema": {"type": "object"}}, 'only what is under "schema"'),
        ({"name": "rate", "description": "Rate it", "input_schema": {"type": "object"}}, 'under "input_schema"'),
        ({"name": "rate", "parameters": {"type": "object"}}, 'under "parameters"'),
        ({"type": "json_schema", "json_schema": {"name": "reply", "schema": {}}}, 'under "json_schema"'),
        ({"stars": "integer"}, "any JSON would fit"),
        ({"title": "string", "format": "string"}, "any JSON would fit"),
        ({"type": "object", "stars": {"type": "integer"}}, 'ignores "stars"'),
        ({"type": "array", "items": {"stars": "integer"}}, 'ignores "stars"'),
        ({"maximum": 10**30}, "too large"),
        ({"description": "x" * 70_000}, "larger than"),
    ],
)
def test_bad_schema_is_refused_and_nothing_is_stored(cli, schema, content, said):
    assert said in cli("task", "create", "--message", "hi", "--schema", schema(content), code=1).stderr
    assert cli.task("list", "--json") == []


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ({"name": "rate", "strict": True, "schema": SCHEMA}, 'under "schema"'),
        ({"stars": "integer"}, "any JSON would fit"),
        ({"type": "object", "stars": {"type": "integer"}}, 'outside "properties"'),
    ],
)
def test_stored_schema_that_any_reply_would_fit_fails_before_a_call(cli, scheduler, model, schema, stored, said):
    model.script = ['{"anything": 1}', "[1]"]
    scheduler.create({"name": "old", "userMessage": "Rate it"})
    with scheduler.state.store.transaction():
        query = "UPDATE tasks SET options = json_set(options, '$.schema', json(?))"
        scheduler.state.store.all(query, [json.dumps(stored)])
    error = cli.task("run", "old", code=1)["lastError"]
    assert said in error and "task edit --schema" in error and not model.requests
    cli("task", "edit", "old", "--schema", schema())
    cli("task", "resume", "old")
    assert cli.task("run", "old")["result"] == "[1]"


@pytest.mark.parametrize("root", [{}, {"id": "http://example.com/rating#"}, {"id": "#"}])
@pytest.mark.parametrize("name", ["#stars", "#/properties/stars", "http://example.com/rating#/properties/stars"])
def test_draft_4_schema_whose_ids_are_fragments_is_taken(cli, schema, root, name):
    draft = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "object", **root}
    path = schema(draft | {"properties": {"stars": {"id": name, "type": "integer"}}})
    assert "is not of type 'integer'" in run(cli, '{"stars": "4"}', path, code=1)["lastError"]


def test_one_fenced_answer_among_words_is_taken_and_two_are_not(cli, schema):
    assert run(cli, "Here they are:\n\n```json\n[1]\n```\nAsk if you need more.", schema())["result"] == "[1]"
    assert run(cli, '"Use ```[1]``` here"', schema({}))["result"] == '"Use ```[1]``` here"'
    assert "not JSON" in run(cli, "This:\n```\n[1]\n```\nor:\n```\n[2]\n```", schema(), code=1)["lastError"]


def test_reference_is_never_fetched(cli, schema):
    with ModelServer() as server:
        path = schema({"properties": {"a": {"$ref": f"{server.url}/models"}}})  # which would be a valid schema
        assert "none is ever fetched" in cli("task", "create", "--message", "hi", "--schema", path, code=1).stderr


def test_task_file_names_a_schema_beside_it_and_an_export_holds_it_whole(cli, schema, tmp_path):
    schema()
    (file := tmp_path / "tasks.toml").write_text('[tasks.a]\nmessage = "hi"\nevery = "1h"\nschema = "schema.json"\n')
    cli("apply", file)
    file.write_text(cli("export").stdout)
    assert cli.task("edit", "a", "--unset", "schema")["schema"] is None
    schema("gone")
    cli("apply", file)
    assert cli.task("show", "a")["schema"] == SCHEMA


@pytest.mark.parametrize("limit", ["--max-cost-usd", "--max-tokens"])
@pytest.mark.parametrize("agent", ["shell", "command", "python"])
def test_limit_that_a_program_cannot_keep_is_refused(cli, configure, agent, limit):
    configure(agents={"command": {"command": ["cat"]}, "python": {"python": "mine:run"}})
    refused = cli("task", "create", "--agent", agent, "--message", "hi", limit, "1", code=1)
    assert f"{limit} cannot be kept" in refused.stderr and cli.task("list", "--json") == []


def test_cost_limit_is_refused_where_the_model_has_no_known_price(cli, configure, model):
    create = ("task", "create", "--message", "hi", "--in", "1h")
    assert "no known price" in cli(*create, "--max-cost-usd", "1", code=1).stderr
    cli(*create, "--max-tokens", "100")
    configure(agents={"default": {"url": model.url, "apiKeyEnv": "GATEWAY_KEY", "model": "our-deployment"}})
    assert "no known price" in cli(*create, "--max-cost-usd", "1", code=1).stderr
    for more in ({"inputUsdPerMtok": 0}, {"apiKeyEnv": "GATEWAY_KEY", "model": "claude-sonnet-4-5"}):
        configure(agents={"default": {"url": model.url, **more}})
        cli(*create, "--max-cost-usd", "1")
    assert len(cli.task("list", "--json")) == 3
