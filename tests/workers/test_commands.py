"""What a turn's commands may leave behind, and the text that they can be given."""

import json
import shlex
import sys

import pytest

from support.model_server import ModelServer, tool_call
from support.worker_process import WorkerProcess, is_alive
from tickwork.workers.specs import Agent

# It leaves the session and closes every descriptor, so no pipe shows that it is there.
DAEMON = """from subprocess import DEVNULL as null, Popen
print(Popen(["sleep", "300"], stdin=null, stdout=null, stderr=null, start_new_session=True).pid)"""
START_DAEMON = shlex.join([sys.executable, "-c", DAEMON])


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    (state_dir := tmp_path_factory.mktemp("state")).joinpath("run").mkdir()
    with WorkerProcess(state_dir) as worker:
        yield worker


@pytest.mark.parametrize("script", ["sleep 300 & echo $!", "setsid sleep 300 >/dev/null 2>&1 & echo $!", START_DAEMON])
def test_run_whose_leftover_processes_were_killed_has_a_warning(worker, script):
    done = worker.run("shell", script)
    assert not is_alive(int(done.reply))
    assert "left processes running, and they were killed" in done.finished.warnings[0]


def test_guards_and_the_shell_tool_warn_of_their_leftovers_by_name(worker):
    assert "killed: sleep." in worker.run("remind", "Tea", run_if=START_DAEMON).finished.warnings[0]
    with ModelServer([tool_call("shell", {"command": START_DAEMON}), "It runs."]) as server:
        worker.configure(model=Agent(url=server.url))
        done = worker.run("model", "Start it.", allow=("shell",))
    assert "killed: sleep." in done.finished.warnings[0]
    assert "killed: sleep." in done.committed[-1].content


def test_command_that_waits_for_its_children_has_no_warning(worker):
    assert not worker.run("shell", "true & echo a | cat & wait").finished.warnings


def test_accents_reach_commands_and_functions_in_an_ascii_locale(deployment):
    deployment.configure({"agents": {"mine": {"python": "mine:run"}}})
    (deployment.state_dir / "secrets.env").write_bytes("PLACE=café\n".encode())
    (deployment.state_dir / "mine.py").write_text("import os\ndef run(turn): return os.environ['PLACE']")
    tasks = [{"agent": "shell", "userMessage": 'echo "$PLACE" € "$A"', "env": {"A": "ü"}}, {"agent": "mine"}]
    (deployment.home / "tasks.jsonl").write_text("\n".join(json.dumps({"userMessage": "Go"} | each) for each in tasks))
    deployment.env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    deployment.run("task", "create", "--from", "tasks.jsonl", "--group", "g")
    deployment.run("task", "run", "--group", "g")
    results = deployment.run("task", "results", "--group", "g").stdout.splitlines()
    assert [json.loads(line)["result"] for line in results] == ["café € ü", "café"]
