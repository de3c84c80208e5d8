"""What holds for every command: help, the state directory, terminals, pipes and signals."""

import json
import os
import signal
import subprocess
import sys

import pytest
from rich.cells import cell_len

from support.command import Command
from support.servers import eventually
from support.terminal import on_terminal
from tickwork.interfaces.cli import commands

STEERING = "a\x1b[2J\x9b2J\u202e" + "語" * 200


def test_help_has_examples_and_neither_it_nor_preview_makes_a_state_directory(tmp_path):
    cli = Command(tmp_path / "unmade")
    for words in [(), ("task",), ("init",), ("session",), *(("task", name) for name in commands.TASK_COMMANDS)]:
        assert "Example" in cli(*words, "-h").stdout, words
    cli("task", "preview", "--cron", "@daily")
    assert cli("--version").stdout.startswith("tickwork 0.")
    assert not cli.state_dir.exists()


def test_state_dir_may_stand_after_any_word(cli, tmp_path):
    other = ["--state-dir", tmp_path / "other"]
    cli("task", *other, "create", "--agent", "remind", "--message", "hi", "--detach", "--session", "s")
    assert len(cli.task("list", "--json", *other)) == 1
    assert len(json.loads(cli("session", "list", "--json", *other).stdout)) == 1
    assert cli.task("list", "--json") == []


def test_subcommand_without_its_group_gets_a_suggestion(cli):
    assert "`tickwork task list`" in cli("list", code=1).stderr


def test_table_fits_a_terminal_is_whole_in_a_pipe_and_steers_neither(deployment, scheduler, cli):
    made = scheduler.create({"userMessage": STEERING, "agent": "remind"})
    shown, piped, as_json = on_terminal(deployment, "task", "list"), cli("task", "list"), cli("task", "show", made.id)
    assert max(map(cell_len, shown.splitlines())) == 80
    assert made.id in piped.stdout
    assert json.loads(as_json.stdout)["userMessage"] == STEERING
    assert not {"\x1b", "\x9b", "\u202e"} & set(shown + piped.stdout + as_json.stdout)


def test_drain_draws_a_bar_only_on_a_terminal(deployment, scheduler, cli):
    scheduler.create({"userMessage": "hi", "agent": "remind"})
    assert "0/1" in on_terminal(deployment, "task", "run", "--all-pending")
    assert cli("task", "run", "--all-pending").stderr == ""


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('PYTHONIOENCODING=latin-1 "$0" task list', ""),
        ('"$0" task results --group g | head -c 1', ""),
        ('"$0" task create --from - <&-', "Nothing was added"),
        ('"$0" task list > /dev/full', "Error: No space left on device."),
    ],
)
def test_awkward_stream_gives_no_traceback(deployment, scheduler, script, said):
    scheduler.create_many([{"userMessage": "語", "agent": "remind"}] * 2000, group="g")
    done = subprocess.run(["sh", "-c", script, deployment.executable], env=deployment.env, capture_output=True)
    assert said.encode() in done.stderr
    assert b"Traceback" not in done.stderr and b"Exception" not in done.stderr


def test_closed_pipe_ends_a_command_quietly_and_not_as_an_error_of_its_own(deployment):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [deployment.executable, "task", "list"]
        done = subprocess.run(command, env=deployment.env, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_ctrl_c_prints_the_task_and_leaves_it_queued(deployment):
    started = deployment.home / "started"
    command = [deployment.executable, "task", "create", "--agent", "shell", "--message", "touch started; sleep 100"]
    with subprocess.Popen(
        command,
        env=deployment.env,
        cwd=deployment.home,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(started.exists)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)["status"]) == (130, "pending")
    assert "1 task is still queued" in stderr and "Traceback" not in stderr


def test_quick_commands_import_no_heavy_library(deployment):
    heavy = {
        "aiohttp",
        "asyncio",
        "croniter",
        "dotenv",
        "jinja2",
        "jsonschema",
        "pydantic_ai",
        "multiprocess",
        "prometheus_client",
        "psutil",
        "rich",
        "shutil",
    }
    create = ["create", "--agent", "remind", "--message", "hi", "--name", "n", "--detach"]
    for arguments in (["task", *create], ["task", "list"], ["task", "show", "n"], ["inbox"]):
        command = [sys.executable, "-X", "importtime", deployment.executable, *arguments]
        done = subprocess.run(command, env=deployment.env, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "peewee" in imported and not heavy & imported


def test_bash_completes_names_and_ids_but_no_name_that_it_would_run(deployment, scheduler):
    ids = [scheduler.create({"userMessage": "a\nb", "name": name}).id for name in ("standup", "s$(date)")]
    script = """eval "$("$0" completion bash)"; COMP_WORDS=(tickwork task show ""); COMP_CWORD=3
        _tickwork_completion "$0"; echo "${COMPREPLY[@]}" """
    done = subprocess.run(["bash", "-c", script, deployment.executable], env=deployment.env, capture_output=True)
    assert done.stdout.decode().split() == [ids[1], "standup"]
