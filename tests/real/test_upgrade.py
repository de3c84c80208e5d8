"""A real installer replaces Tickwork under a running `serve`, and under a command that waits."""

import re
import shutil
import subprocess
import sys
import threading
from urllib.error import HTTPError

import pytest
from real.test_install import repository, run, uv, wheel  # noqa: F401
from real.test_systemd import hear, systemd  # noqa: F401

from support.deployment import ROOT, Deployment
from support.model_server import ModelServer, hang, tool_call
from support.servers import PATIENCE_SECONDS, eventually, get

pytestmark = pytest.mark.timeout(600)

GREETING = "This is the next version."
AWAIT_GATE = "echo >> began; until [ -e gate ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def next_wheel(repository, tmp_path_factory):  # noqa: F811
    copy = shutil.copytree(repository, tmp_path_factory.mktemp("next") / "source")
    project = copy / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*"', 'version = "99"', project.read_text()))
    with (copy / "interfaces" / "cli" / "servers.py").open("a") as source:
        source.write(f"print({GREETING!r}, flush=True)\n")
    uv("build", "--wheel", "--python", sys.executable, cwd=copy)
    return next((copy / "dist").glob("tickwork-99-*.whl"))


@pytest.fixture
def tickwork(wheel, tmp_path):  # noqa: F811
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    uv("pip", "install", "--python", "venv", "--constraints", ROOT / "requirements.lock", wheel, cwd=tmp_path)
    return Deployment(tmp_path / "venv" / "bin" / "tickwork", tmp_path / "home")


def with_pip(tickwork, verb, *arguments):
    python = tickwork.executable.with_name("python")
    run(sys.executable, "-m", "pip", "--quiet", "--python", python, verb, *arguments, cwd=tickwork.home)


def with_uv(tickwork, verb, *arguments):
    uv("pip", verb, "--python", tickwork.executable.with_name("python"), *arguments, cwd=tickwork.home)


def start(tickwork, message, *options, agent="shell"):
    return tickwork.task("create", "--detach", "--agent", agent, "--message", message, *options)["id"]


def await_turns(tickwork, count):
    eventually(lambda: len((tickwork.home / "began").read_text()) == count)


def ended(tickwork, task):
    return eventually(lambda: (shown := tickwork.task("show", task))["status"] not in ("pending", "running") and shown)


def log(tickwork):
    return (tickwork.home / "serve.log").read_text()


@pytest.mark.parametrize("installer", [with_pip, with_uv])
def test_serve_lets_its_turns_end_and_becomes_the_new_version(tickwork, next_wheel, systemd, installer):  # noqa: F811
    bound, variables = systemd
    tickwork.configure({"tasks": {"stopGraceMs": 1}})
    with tickwork.serving(**variables) as (server, url):
        hear(bound, "READY=1")
        once = start(tickwork, f"{AWAIT_GATE}; echo whole")
        failing = start(tickwork, f"{AWAIT_GATE}; exit 3", "--no-repeat")
        await_turns(tickwork, 2)

        installer(tickwork, "install", "--upgrade", "--no-deps", "--no-index", next_wheel)
        later = start(tickwork, f"grep -c '{GREETING}' serve.log")
        eventually(lambda: "installation_changed" in log(tickwork))
        for _ in range(30):  # Longer than the grace, and than the installation must be still.
            hear(bound, "WATCHDOG=1")
        assert ended(tickwork, later)["result"] == "1"
        (tickwork.home / "gate").touch()
        hear(bound, "READY=1")
        hear(bound, f"WATCHDOG_USEC={variables['WATCHDOG_USEC']}")

        assert log(tickwork).count(GREETING) == 2
        assert ended(tickwork, once)["result"] == "whole"
        assert "exited with code 3" in ended(tickwork, failing)["lastError"]
        await_turns(tickwork, 2)
        assert get(f"{url}/health")
        assert server.poll() is None
    assert server.returncode == 0


def test_turns_that_meet_missing_files_use_no_attempt_and_serve_says_what_it_lacks(tickwork, next_wheel):
    removed = threading.Event()
    search = tool_call("files_search", {"pattern": "needle"})
    (tickwork.home / "hay").write_text("needle")
    (tickwork.home / "mine.py").write_text("def run(turn): return 'ran'")

    def script(request):
        return request.last if request.messages[-1]["role"] == "tool" else hang(removed, search)

    with ModelServer(script) as model:
        tickwork.configure({"agents": {"default": {"url": model.url}, "mine": {"python": "mine:run"}}})
        with tickwork.serving() as (server, url):
            importing = start(tickwork, "go", "--if", AWAIT_GATE, "--max-attempts", "1", "--no-repeat", agent="mine")
            searching = start(tickwork, "go", "--max-attempts", "1", agent="default")
            await_turns(tickwork, 1)
            eventually(lambda: model.requests)

            with_uv(tickwork, "uninstall", "tickwork")
            (tickwork.home / "gate").touch()
            removed.set()
            eventually(lambda: all(event in log(tickwork) for event in ("run_retried", "run_interrupted")))
            with pytest.raises(HTTPError) as unhealthy:
                get(f"{url}/health")
            assert "lacks the package tickwork" in unhealthy.value.read().decode()
            with_uv(tickwork, "install", "--no-deps", next_wheel)

            for task, result in ((importing, "ran"), (searching, "hay:1:needle")):
                shown = ended(tickwork, task)
                assert (shown["status"], shown["result"], shown["attempts"]) == ("completed", result, 1)
            assert server.poll() is None


def test_a_child_that_cannot_import_tickwork_is_excused_and_a_function_that_dies_is_not(tickwork, next_wheel):
    dying = f"import os\ndef run(turn):\n    os.system({AWAIT_GATE!r})\n    os._exit(1)"
    (tickwork.home / "dying.py").write_text(dying)
    (tickwork.home / "mine.py").write_text("def run(turn): return 'ran'")
    agents = {name: {"python": f"{name}:run"} for name in ("mine", "dying")}
    tickwork.configure({"agents": agents, "workers": {"count": 1}})
    with tickwork.serving():
        died = start(tickwork, "go", "--max-attempts", "1", agent="dying")
        excused = start(tickwork, "go", "--if", AWAIT_GATE, "--max-attempts", "1", agent="mine")
        await_turns(tickwork, 2)
        with_uv(tickwork, "uninstall", "tickwork")
        (tickwork.home / "gate").touch()
        eventually(lambda: len(re.findall("run_failed|run_retried", log(tickwork))) == 2)
        with_uv(tickwork, "install", "--no-deps", next_wheel)

        assert [ended(tickwork, task)["status"] for task in (died, excused)] == ["failed", "completed"]
        assert len(tickwork.task("runs", died, "--json")) == 1
        await_turns(tickwork, 3)


def test_serve_can_be_stopped_while_it_waits_for_its_files(tickwork):
    with tickwork.serving() as (server, _):
        with_uv(tickwork, "uninstall", "psutil")
        eventually(lambda: "installation_changed" in log(tickwork))
        server.terminate()
        assert server.wait(PATIENCE_SECONDS) == 0
    assert "restarting" not in log(tickwork)


def test_a_waiting_command_finishes_its_turn_and_leaves_the_rest_queued(tickwork, next_wheel):
    first, second = (start(tickwork, message, "--session", "s-one") for message in (AWAIT_GATE, "true"))
    command = [tickwork.executable, "task", "run", second]
    with subprocess.Popen(command, env=tickwork.env, stderr=subprocess.PIPE, text=True) as waiting:
        try:
            await_turns(tickwork, 1)
            with_uv(tickwork, "install", "--no-deps", next_wheel)
            tickwork.task("show", first)
        finally:
            (tickwork.home / "gate").touch()
        said = waiting.communicate(timeout=PATIENCE_SECONDS)[1]

    assert waiting.returncode == 1
    assert "was upgraded" in said
    assert [tickwork.task("show", task)["status"] for task in (first, second)] == ["completed", "pending"]
    assert tickwork.task("run", second)["status"] == "completed"
