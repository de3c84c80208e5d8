"""A real Ollama and a real llama-server, each with a small model."""

import json
import os
import subprocess

import pytest

from support.documents import image
from support.model_server import ModelServer, status
from support.outside import program
from support.servers import complete, get, get_json, listening
from support.smol_model import at_a_fixed_time, model_file
from support.worker_process import WorkerProcess
from tickwork.common.records import Step, ToolCall
from tickwork.workers.specs import Agent

MESSAGE = "Which word comes up most often in the log?"
MODELFILE = '''FROM {}
PARAMETER num_thread 1
PARAMETER temperature 0
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}{{{{ range .ToolCalls }}}}<tool_call>{{{{ .Function.Name }}}}</tool_call>{{{{ end }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """What matters is the prompt that Ollama builds, and a schema dictates the reply, so one layer will do."""
    home, command = tmp_path_factory.mktemp("ollama"), program("ollama")
    env = {"PATH": os.defpath, "HOME": str(home), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": "127.0.0.1:0"}
    (home / "Modelfile").write_text(MODELFILE.format(model_file(layers=1)))
    with listening([command, "serve"], home / "log", "/api/version", env=env) as (_, url):
        subprocess.run([command, "create", "smol"], cwd=home, env=env | {"OLLAMA_HOST": url}, check=True)
        yield url


@pytest.mark.timeout(900)
def test_ollama_at_its_default_context_still_sees_the_message_after_a_long_tool_result(ollama, tmp_path):
    def seen_by_the_model(request):
        return complete(ollama, request | {"_debug_render_only": True})["_debug_info"]["rendered_template"]

    log = "".join(f"{number} backup done\n" for number in range(10_000, 12_000))[:30_000]
    call = ToolCall("c", "files_read", '{"path": "log"}')
    steps = (Step("user", MESSAGE), Step("assistant", tool_calls=(call,)), Step("tool", log, tool_call_id="c"))
    relay = ModelServer(
        lambda request: status(200, complete(ollama, at_a_fixed_time(request))),
        get=lambda path: get(ollama + path).encode(),
    )
    with relay, WorkerProcess(tmp_path) as worker:
        worker.patience_s = 800
        worker.configure(model=Agent(url=relay.url, model="smol"))
        finished = worker.run(
            "model", MESSAGE, allow=(), schema={"enum": ["backup", "done"]}, go={"steps": steps, "timeout_ms": 800_000}
        ).finished
    assert finished.end == "replied", finished.failure
    assert "only the start of a tool's result" in finished.warnings[0]
    assert get_json(f"{ollama}/api/ps")["models"][0]["context_length"] == 4096
    assert MESSAGE not in seen_by_the_model(relay.requests[0])
    answered = relay.requests[-1]
    assert "_debug_render_only" not in answered and MESSAGE in seen_by_the_model(answered)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["scan.png", "scan.pdf", "long.txt"])
def test_ollama_is_never_left_to_answer_without_all_of_a_file(ollama, deployment, name):
    (deployment.home / "scan.png").write_bytes(image())
    (deployment.home / "scan.pdf").write_bytes(image(kind="PDF"))
    (deployment.home / "long.txt").write_text("".join(f"{number} backup done\n" for number in range(2000)))
    deployment.configure({"agents": {"default": {"url": f"{ollama}/v1", "model": "smol", "maxOutputTokens": 5}}})
    (deployment.home / "schema.json").write_text('{"enum": [1]}')
    task = deployment.task("create", "--attach", name, "--allow", "none", "--schema", "schema.json", MESSAGE, code=1)
    assert task["attempts"] == 1 and name in task["lastError"]
    assert ("does not fit" if name == "long.txt" else "cannot see images") in task["lastError"]


def test_llama_server_gives_a_reply_that_fits_a_schema(llama_server, deployment):
    schema = {
        "type": "object",
        "properties": {"capital": {"$ref": "#/$defs/name"}},
        "required": ["capital"],
        "additionalProperties": False,
        "$defs": {"name": {"type": "string", "maxLength": 20}},
    }
    (deployment.home / "schema.json").write_text(json.dumps(schema))
    deployment.configure({"agents": {"default": {"url": llama_server, "maxOutputTokens": 200}}})
    task = deployment.task(
        "create", "--message", "What is the capital of France?", "--schema", "schema.json", "--allow", "none"
    )
    assert json.loads(task["result"]) == {"capital": "Paris"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [("What is the capital of Italy?", "Rome"), ("Say hello in five words or fewer.", "ello")],
)
def test_markers_in_the_prompt_do_not_tempt_a_small_model_to_skip_the_work(llama_server, deployment, message, expected):
    deployment.configure({"agents": {"default": {"url": llama_server, "maxOutputTokens": 200}}})
    assert expected in deployment.task("create", "--message", message, "--allow", "none")["result"]


def test_small_model_gives_rows_that_fit_their_schema_and_gives_up_on_none(llama_server, deployment):
    countries = ["France", "Italy", "Japan", "Spain"]
    properties = {"capital": {"type": "string", "maxLength": 20}}
    schema = {"type": "object", "properties": properties, "required": ["capital"], "additionalProperties": False}
    (deployment.home / "schema.json").write_text(json.dumps(schema))
    (deployment.home / "rows.csv").write_text("\n".join(["country", *countries]))
    deployment.configure({"agents": {"default": {"url": llama_server, "maxOutputTokens": 200}}})
    load = ("create", "--from", "rows.csv", "--group", "g", "--schema", "schema.json")
    deployment.task(*load, "What is the capital of {{country}}?")
    assert deployment.task("run", "--all-pending", "--group", "g")["completed"] == len(countries)
