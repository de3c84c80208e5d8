import json
import socket

import pytest

from support.servers import eventually
from support.worker_process import SLOT, WorkerProcess, is_alive
from tickwork.common import limits
from tickwork.common.records import Options
from tickwork.workers import secrets
from tickwork.workers.protocol import Answer, Batch, Beat, Drop, Go, Stop, TurnSpec
from tickwork.workers.specs import Agent

HANG = "sleep 300 & echo $! > pid; wait"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    env = {"TICKWORK_API_KEY": "own-api-key", "MODEL_KEY": "the-model-key"}
    with WorkerProcess(tmp_path_factory.mktemp("state"), env) as process:
        yield process


def pid_in(directory):
    return int(eventually((directory / "pid").read_text))


def command(worker, script, **more):
    worker.configure(program=Agent(command=("sh", "-c", script), **more))


def test_batch_starts_in_order_and_only_on_a_go(worker):
    turns = [TurnSpec(f"t-{n}", "remind", f"message {n}", Options(workdir="/absent"), "user") for n in range(3)]
    worker.send(Batch(900, "s", turns), *(Go(900, run, "r", SLOT, 1, 1000) for run in (901, 902)))
    assert [(m.run, m.reply) for m in (worker.receive(), worker.receive())] == [(901, "message 0"), (902, "message 1")]
    worker.send(Drop(900), Stop(901), Answer(902), Go(900, 903, "r", SLOT, 1, 1000))
    assert worker.finish().failure.category == "crash"


def test_unknown_agent_fails_by_name(worker):
    assert "'gone'" in worker.run("gone", "hello").failure.message


def test_command_gets_exactly_the_message_and_its_variables(worker, tmp_path):
    command(worker, "cat > stdin; env")
    reply = worker.run("program", "héllo $(x)\n", workdir=str(tmp_path), context={"a": [1]}, go={"attempt": 2}).reply
    env = dict(line.split("=", 1) for line in reply.splitlines() if "=" in line)
    assert (tmp_path / "stdin").read_text() == "héllo $(x)\n"
    assert json.loads(env["TICKWORK_CONTEXT"]) == {"a": [1]}
    ids = [env[f"TICKWORK_{name}"] for name in ("TASK_ID", "SESSION_ID", "ATTEMPT", "SLOT")]
    assert ids == ["t-1", "s-1", "2", str(SLOT)]
    assert env["TICKWORK_RUN_ID"].startswith("r-")
    assert "TICKWORK_API_KEY" not in env
    assert env["MODEL_KEY"] == "[redacted]"


@pytest.mark.parametrize(
    ("ending", "category"),
    [("exit 1", "tool"), ("exit 75", "transport"), ("exit 9", "transport"), ("kill -9 $$", "crash")],
)
def test_commands_end_decides_the_category_and_its_last_words_are_kept(worker, ending, category):
    command(worker, f"seq 100000 >&2; echo bad key $MODEL_KEY >&2; {ending}", retry_on=(9,))
    failure = worker.run("program", "hello").failure
    assert failure.category == category
    assert failure.message.endswith("bad key [redacted]")
    assert len(failure.message) <= limits.ERROR_CHARS


def test_missing_program_and_directory_are_permanent_and_name_the_host(worker):
    worker.configure(program=Agent(command=("no-such-program",)))
    for outcome, name in [
        (worker.run("program", "hello"), "no-such-program"),
        (worker.run("shell", "true", workdir="/absent"), "/absent"),
    ]:
        assert outcome.failure.category == "tool"
        assert name in outcome.failure.message and socket.gethostname() in outcome.failure.message


def test_each_session_has_a_directory_of_its_own(worker):
    first, again, other = (worker.run("shell", "pwd", session_id=name).reply for name in ("../a", "../a", "b"))
    assert first == again != other
    assert first.startswith(f"{worker.state_dir}/work/")


def test_long_reply_is_cut(worker):
    assert len(worker.run("shell", "yes | head -c 5000000").reply) == limits.REPLY_CHARS


def test_key_added_to_the_file_reaches_the_next_command(worker):
    secrets.write(worker.state_dir, "SOME_TOKEN", "from the file")
    assert worker.run("shell", 'echo "$SOME_TOKEN" ${#SOME_TOKEN}').reply == "[redacted] 13"


def test_hung_turn_holds_up_no_other_and_stops_with_its_children(worker, tmp_path):
    run = worker.start("shell", HANG, workdir=str(tmp_path))
    child = pid_in(tmp_path)
    assert worker.run("shell", "echo other").reply == "other"
    worker.send(Stop(run), Stop(run))
    assert worker.finish().finished.end == "stopped"
    assert not is_alive(child)


def test_turn_ends_at_its_time_limit_with_its_children(worker, tmp_path):
    limit = 100
    while not (tmp_path / "pid").exists() or not (tmp_path / "pid").read_text():
        outcome = worker.run("shell", HANG, workdir=str(tmp_path), go={"timeout_ms": (limit := limit * 2)})
    assert outcome.failure.category == "timeout"
    assert not is_alive(pid_in(tmp_path))


def test_turn_stopped_before_it_begins_still_finishes(worker):
    turn = TurnSpec("t", "shell", "sleep 300", Options(), "user")
    worker.send(Batch(910, "s", [turn]), Go(910, 911, "r", SLOT, 1, 60_000), Stop(911))
    assert worker.finish().finished.end == "stopped"


def test_worker_beats_only_while_a_turn_is_in_flight(worker):
    worker.configure(beat_ms=1)
    run = worker.start("shell", "sleep 300")
    assert [worker.receive(), worker.receive()] == [Beat(), Beat()]
    worker.send(Stop(run))
    worker.finish()
    for _ in range(50):
        run = worker.start("remind", "hello")
        assert worker.receive().run == run
    worker.configure()


def test_worker_takes_its_children_with_it_when_the_leader_goes_though_its_loop_is_blocked(tmp_path):
    (tmp_path / "blocker.py").write_text(
        "import time\nasync def run(turn):\n    (turn.workdir / 'blocked').touch()\n    time.sleep(300)\n"
    )
    with WorkerProcess(tmp_path) as worker:
        worker.configure(blocker=Agent(python="blocker:run"))
        worker.start("shell", HANG, workdir=str(tmp_path))
        child = pid_in(tmp_path)
        worker.start("blocker", "hello", workdir=str(tmp_path))
        eventually((tmp_path / "blocked").exists)
    assert not worker.process.is_alive()
    assert not is_alive(child)


@pytest.mark.parametrize(("guard", "end"), [("true", "replied"), ("false", "skipped"), ("exit 2", "failed")])
def test_if_decides_whether_the_turn_runs(worker, tmp_path, guard, end):
    assert worker.run("shell", "touch ran", run_if=guard, workdir=str(tmp_path)).finished.end == end
    assert (tmp_path / "ran").exists() == (end == "replied")


def test_output_of_if_is_added_to_the_message(worker):
    assert worker.run("remind", "New mail:", run_if="echo two letters").reply == "New mail:\n\ntwo letters"


def test_shell_never_runs_text_from_a_guard_or_from_outside(worker, tmp_path):
    value = '"; touch ran; echo "$(touch ran)'
    message = f'echo "{value}"; cat'
    outside = {"outside": ((6, 6 + len(value)),)}
    outcome = worker.run("shell", message, run_if="echo touch ran", workdir=str(tmp_path), turn=outside)
    assert outcome.reply == f"{value}\ntouch ran"
    assert not (tmp_path / "ran").exists()


def test_if_changed_sees_a_change_beyond_what_is_kept_of_the_output(worker):
    def watch(last_line, digest):
        return worker.run("remind", "changed", if_changed=f"seq 100000; echo {last_line}", turn={"digest": digest})

    first = watch("a", None)
    assert first.reply == "changed"
    assert watch("a", first.finished.digest).finished.end == "skipped"
    assert watch("b", first.finished.digest).finished.digest != first.finished.digest
    assert "--if-changed" in worker.run("remind", "changed", if_changed="false").failure.message


def test_failed_check_gives_the_agent_its_reason_and_one_more_go(worker, tmp_path):
    command(worker, "echo go >> goes; cat")
    check = "grep -q banana || { echo say banana; exit 1; }"
    assert "say banana" in worker.run("program", "hello", check=check, workdir=str(tmp_path)).reply
    failure = worker.run("program", "hello", check="echo never; false", workdir=str(tmp_path)).failure
    assert failure.category == "check" and "never" in failure.message
    assert (tmp_path / "goes").read_text() == "go\n" * 4


def test_reminder_hides_a_secret_that_was_added_since_the_last_one(worker):
    key = "sk-0123456789abcdefXYZ"
    assert worker.run("remind", key).reply == key
    (worker.state_dir / "secrets.env").write_text(f"OPENAI_API_KEY={key}")
    assert worker.run("remind", key).reply == "[redacted]"
