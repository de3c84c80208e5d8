import json
import re
import subprocess
import sys

import psutil
import pytest

from tickwork.common import limits
from tickwork.common.arguments import Malformed


def names(bench):
    return [entry["function"]["name"] for entry in bench.toolbox().definitions]


def test_definitions_are_flat_and_named_as_providers_require(bench):
    for entry in bench.toolbox().definitions:
        function = entry["function"]
        assert re.fullmatch("[a-z_]{1,64}", function["name"])
        assert set(function["parameters"]) <= {"type", "properties", "required"}
        assert function["parameters"]["properties"]
        for field in function["parameters"]["properties"].values():
            assert set(field) <= {"type", "description", "enum"}
            assert field["type"] in ("string", "integer", "number", "boolean")


def test_only_writing_and_the_shell_are_unsafe_to_repeat(bench):
    toolbox = bench.toolbox()
    assert list(filter(toolbox.changes, names(bench))) == ["files_write", "files_append", "files_edit", "shell"]
    assert toolbox.changes("mcp_mail_send")


def test_tool_that_was_not_granted_is_refused_at_once(bench):
    bench.grants = ("read", "tasks")
    assert "shell" not in names(bench)
    assert "needs --allow shell" in bench("shell", command="touch ran")
    assert not (bench.workdir / "ran").exists()


def test_unknown_tool_is_answered_with_the_real_ones(bench):
    assert re.search("no tool teleport.*files_read", bench("teleport", "{broken"))


def test_task_tools_that_are_off_are_neither_offered_nor_callable(bench):
    bench.setup.task_tools = False
    assert not [name for name in names(bench) if name.startswith("tasks")]
    assert "turned off" in bench("tasks.list")
    assert bench.forwarded == []


@pytest.mark.parametrize("name", ["tasks.schedule", "tasks_schedule"])
def test_null_and_empty_arguments_are_absent_and_numbers_may_be_strings(bench, name):
    answer = bench(name, userMessage="Stretch", inSeconds="3600", at="", cron=None, newSession="", other=None)
    assert answer == "from the leader"
    assert bench.forwarded == [("tasks.schedule", {"userMessage": "Stretch", "inSeconds": 3600})]


@pytest.mark.parametrize("at", [1798880000000, "2027-07-01T09:00"])
def test_at_is_text_or_a_number(bench, at):
    bench("tasks.schedule", userMessage="x", at=at)
    assert bench.forwarded[0][1]["at"] == at


@pytest.mark.parametrize("text", ["", " ", "null", "{}"])
def test_no_arguments_may_be_written_in_any_way(bench, text):
    assert bench("tasks_list", text) == "from the leader"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"taskId": ', "JSON object"),
        ("[1]", "JSON object"),
        pytest.param('{"taskId":' + "[" * 100_000, "JSON object", id="deep"),
        ('{"taskId": ""}', "missing required field `taskId`"),
        ('{"taskId": ["t"]}', "Expected `str`"),
        ('{"id": "t"}', "takes taskId"),
    ],
)
def test_arguments_that_do_not_fit_are_malformed(bench, text, cause):
    with pytest.raises(Malformed, match=cause):
        bench("tasks.show", text)
    assert bench.forwarded == []


def test_default_tools_load_no_heavy_library():
    code = "import sys, tickwork.workers.tools.toolbox; print({'aiohttp', 'mcp', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_shell_gives_the_code_and_both_outputs(bench):
    answer = bench("shell", command="pwd; echo $TICKWORK_TASK_ID; echo oops >&2; exit 3")
    assert answer == f"Exit code 3.\n{bench.workdir}\nt-1\nStandard error:\noops"


def test_model_key_reaches_neither_a_tool_nor_the_model(bench):
    bench.put("key.txt", bench.key + "\0")
    assert bench("shell", command='echo "<$MODEL_KEY>"; cat key.txt') == "Exit code 0.\n<>\n[redacted]\ufffd"


@pytest.mark.parametrize("count", [50_000, 1_000_000])
def test_long_shell_output_is_bounded_and_keeps_both_ends_and_its_errors(bench, count):
    answer = bench("shell", command=f"seq {count}; echo oops >&2")
    assert len(answer) <= limits.TOOL_OUTPUT_CHARS
    assert answer.startswith("Exit code 0.\n1\n2\n")
    assert answer.count("the middle is left out") == 1
    assert answer.endswith(f"{count}\nStandard error:\noops")


def test_shell_command_is_killed_at_its_limit(bench):
    before = psutil.Process().children(recursive=True)
    assert bench("shell", command="sleep 600", timeoutSeconds=0.05) == "Killed at the limit of 0.05 s."
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_failure_inside_a_tool_is_an_answer(bench):
    assert bench("shell", json.dumps({"command": "echo \0"})).startswith("Error: shell failed")
