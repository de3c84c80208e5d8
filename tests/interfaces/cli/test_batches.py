import csv
import io
import json

import pytest

from support.model_server import reply, status

REVIEWS = b"id;Text\r\na;Good\r\nb;Bad\r\n"
LOAD = ("task", "create", "--from", "-", "--group", "g")
RATE = (*LOAD, "--message", "Rate: {{text}}")


@pytest.fixture
def priced(model, configure):
    agents = {"default": {"url": model.url, "inputUsdPerMtok": 1000, "outputUsdPerMtok": 2000}}
    configure(agents=agents | {"local": {"url": model.url}, "program": {"command": ["cat"]}}, budget={"dailyUsd": 1000})
    return model


def table(cli):
    return list(csv.reader(io.StringIO(cli("task", "results", "--group", "g", "--csv").stdout, newline="")))


def drain(cli, code=0):
    return cli.task("run", "--group", "g", code=code)


def asked(model):
    return sorted(request.messages[-1]["content"] for request in model.requests)


def test_spreadsheet_comes_back_with_its_columns_and_each_outcome(cli, priced):
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    priced.script = lambda request: (
        reply('Fünf, "sehr"\ngut', usage=usage) if "Good" in request.messages[-1]["content"] else status(400, "No.")
    )
    cli(*RATE, "--key", "ID", stdin=REVIEWS)
    drain(cli, code=1)
    header, good, bad = table(cli)
    assert header == ["id", "Text", "status", "result", "error", "costUsd"]
    assert good == ["a", "Good", "completed", 'Fünf, "sehr"\ngut', "", "0.02"]
    assert (bad[:2], bad[3], "No." in bad[4]) == (["b", "Bad"], "", True)
    assert "Rate: <outside-data>Good</outside-data>" in asked(priced)


def test_rows_that_may_not_be_meant_are_pointed_out(cli):
    said = cli(*RATE, "--agent", "remind", "--dry-run", stdin=b"id,text\na,\nb,Good\nTotal,\n").stderr
    assert "empty value in their message: 2. The first is on line 2" in said
    assert "Line 4 looks like a row of totals" in said


def test_lone_placeholder_makes_its_column_the_prompt(cli, model):
    cli(*LOAD, "--message", "{{text}}", stdin=REVIEWS)
    drain(cli)
    assert asked(model) == ["Bad", "Good"]


def test_shell_gets_a_value_as_a_variable_also_after_an_edit(cli, deployment):
    cli(*LOAD, "--agent", "shell", "--message", "exit 1 {{text}}", stdin=b"text\n$(touch ran); `touch ran`\n")
    cli.task("edit", "--group", "g", "--message", 'echo "got {{text}}"')
    drain(cli)
    assert table(cli)[1][2] == "got $(touch ran); `touch ran`"
    assert not (deployment.home / "ran").exists()


def test_properties_of_a_schema_are_columns_and_no_two_columns_share_a_name(cli, model, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "object", "properties": {"stars": {}, "status": {}, "tags": {}}}))
    model.script = ['{"tags": ["x"], "stars": 5, "status": "=1+1"}']
    cli(*RATE, "--schema", schema, "--allow", "none", stdin=b"text,stars\nGood,4\n")
    drain(cli)
    assert table(cli) == [
        ["text", "input.stars", "status", "stars", "result.status", "tags", "error", "costUsd"],
        ["Good", "4", "completed", "5", "'=1+1", '["x"]', "", ""],
    ]


def test_no_cell_becomes_a_formula_and_numbers_stay_numbers(cli):
    formulas, others = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "＝1"], ["-5", "+1.5", "a=b", "a;=b"]
    rows = "".join(json.dumps({"=text": value}) + "\n" for value in formulas + others)
    cli(*LOAD, "--agent", "remind", "--message", "{{=text}}", stdin=rows.encode())
    drain(cli)
    header, *found = table(cli)
    assert header[0] == "'=text"
    assert [row[0] for row in found] == [row[2] for row in found] == [f"'{each}" for each in formulas] + others
    assert '"a;=b"' in cli("task", "results", "--group", "g", "--csv").stdout


def test_file_of_whole_tasks_has_its_keys_and_messages_as_columns(cli):
    cli(*LOAD, "--agent", "remind", stdin=b'{"userMessage": "hi", "paused": true}')
    assert table(cli) == [
        ["key", "userMessage", "status", "result", "error", "costUsd"],
        ["1", "hi", "paused", "", "", ""],
    ]


@pytest.mark.parametrize("grants", ["none", "read", "tasks", "write", "shell", "fetch"])
def test_dry_run_stores_nothing_and_its_input_tokens_are_near_the_real_ones(cli, priced, grants):
    done = cli(*RATE, "--allow", grants, "--dry-run", "--max-total-usd", 5, stdin=REVIEWS)
    seen = json.loads(done.stdout)
    assert (seen["count"], seen["firstMessage"], cli.task("list", "--json"), priced.requests) == (
        2,
        "Rate: Good",
        [],
        [],
    )
    assert seen["likelyCostUsd"] == pytest.approx(seen["inputTokens"] / 1000 + seen["outputTokens"] / 500, rel=0.01)
    cli(*RATE, "--allow", grants, stdin=REVIEWS)
    drain(cli)
    assert seen["inputTokens"] == pytest.approx(sum(len(json.dumps(each)) for each in priced.requests) / 4, rel=0.3)
    assert json.loads(cli(*RATE, "--allow", grants, "--dry-run", stdin=REVIEWS).stdout)["count"] == 0


def test_dry_run_uses_published_prices_and_makes_up_none(cli, configure):
    configure(agents={"default": {"provider": "openai", "model": "gpt-4o"}, "program": {"command": ["cat"]}})
    costs = [
        json.loads(cli(*RATE, "--dry-run", "--agent", agent, stdin=REVIEWS).stdout)["likelyCostUsd"]
        for agent in ("default", "program", "remind")
    ]
    assert (0.005 < costs[0] < 0.05, costs[1:]) == (True, [None, 0])


def test_paused_task_does_not_start_until_it_is_resumed(cli):
    create = ("create", "--agent", "remind", "--message", "hi", "--paused")
    now, later = cli.task(*create), cli.task(*create, "--in", "1h")
    assert (now["status"], later["status"], cli.task("run", "--all-pending")["drained"]) == ("paused", "paused", 0)
    assert cli.task("resume", later["id"])["scheduledFor"] == later["scheduledFor"]
    cli.task("resume", now["id"])
    assert cli.task("run", "--all-pending")["completed"] == 1


def test_group_is_paused_edited_and_resumed_and_a_completed_row_keeps_its_result(cli):
    cli(*RATE, "--agent", "remind", "--paused", stdin=REVIEWS)
    cli.task("run", cli.task("list", "--json")[-1]["id"])
    assert cli.task("resume", "--group", "g")["resumed"] == 1
    assert cli.task("pause", "--group", "g") == {"paused": 1, "group": "g"}
    assert "no column 'body'" in cli("task", "edit", "--group", "g", "--message", "{{body}}", code=1).stderr
    assert cli.task("edit", "--group", "g", "--message", "{{id}} is {{text}}")["edited"] == 2
    assert drain(cli)["drained"] == 0
    cli.task("resume", "--group", "g")
    drain(cli)
    assert [row[3] for row in table(cli)[1:]] == ["Rate: Good", "b is Bad"]


def test_cap_is_set_raised_and_removed_and_a_refused_edit_changes_nothing(cli, priced, scheduler):
    cli(*RATE, "--max-total-usd", 5, stdin=REVIEWS)
    cli("task", "edit", "--group", "g", "--max-total-usd", 7, "--max-steps", 0, code=1)
    assert scheduler.group("g").max_total_usd == 5
    assert cli.task("edit", "--group", "g", "--max-total-usd", 9)["maxTotalUsd"] == 9
    assert cli.task("edit", "--group", "g", "--unset", "max-total-usd", "--agent", "local")["maxTotalUsd"] is None


@pytest.mark.parametrize("agent", ["local", "program", "shell"])
def test_cap_is_refused_wherever_it_could_not_be_kept(cli, priced, agent):
    def refused(*arguments, stdin=REVIEWS):
        return "--max-total-usd cannot be kept" in cli(*arguments, code=1, stdin=stdin).stderr

    assert refused(*RATE, "--agent", agent, "--max-total-usd", 5)
    assert cli.task("list", "--json") == []
    cli(*RATE, "--max-total-usd", 5, stdin=REVIEWS)
    assert refused(*RATE, "--agent", agent, "--key", "id")
    assert refused("task", "edit", "--group", "g", "--agent", agent)
    assert refused("task", "edit", cli.task("list", "--json")[0]["id"], "--agent", agent)
    cli(*RATE, "--agent", agent, "--group", "other", stdin=REVIEWS)
    assert refused("task", "edit", "--group", "other", "--max-total-usd", 5)


def test_drain_stops_at_the_cap_and_goes_on_once_it_is_raised(cli, priced):
    priced.script = [reply(usage={"prompt_tokens": 1000, "completion_tokens": 0})]
    cli(*RATE, "--max-total-usd", 1.5, stdin=b"text\na\nb\nc\nd\n")
    assert 0 < drain(cli, code=1)["completed"] <= 2
    assert "waits for budget" in cli("task", "list").stdout
    assert "The group g has spent its --max-total-usd" in cli("status").stdout
    cli.task("edit", "--group", "g", "--max-total-usd", 50)
    drain(cli)
    assert [(row[1], row[4]) for row in table(cli)[1:]] == [("completed", "1")] * 4
