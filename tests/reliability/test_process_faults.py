"""Too few descriptors, too much memory, a blocked loop, and a log that nobody reads."""

import fcntl
import subprocess
import time

import pytest

from support.faults import GATED, SOAK, reminder, shell, wrap
from support.servers import eventually
from tickwork.scheduler import At, NewTask

AGENT = """
import asyncio, time

async def hoard(turn):
    held = b"x" * (300 << 20)
    await asyncio.sleep(600)

async def block(turn):
    (turn.workdir / "blocking").touch()
    while not (turn.workdir / "unblock").exists():
        time.sleep(0.02)
"""


@pytest.fixture
def unruly(deployment, configure):
    """Gives a task for one of the functions above."""
    (deployment.home / "unruly.py").write_text(AGENT)
    configure(agents={name: {"python": f"unruly:{name}"} for name in ("hoard", "block")})
    return lambda name, **fields: NewTask(user_message="go", agent=name, **fields)


def outcomes(scheduler, task):
    return [run.outcome for run in reversed(scheduler.runs(task.id).items)]


def test_low_limit_on_open_files_slows_a_drain_and_fails_no_task(deployment, scheduler, configure):
    configure(workers={"count": 1})
    scheduler.create_many([shell("sleep 0.05", max_attempts=1)] * 24)
    wrap(deployment, "ulimit -n 64; exec")
    assert deployment.task("run", "--all-pending")["completed"] == 24


def test_low_soft_limit_on_open_files_is_raised_for_turns(deployment, scheduler, configure):
    configure(workers={"count": 1})
    together = "echo >> ran; until [ $(wc -l < ran) = 24 ]; do sleep 0.1; done"
    scheduler.create_many([shell(together, max_attempts=1, timeout_ms=60_000)] * 24)
    wrap(deployment, "ulimit -S -n 64; exec")
    assert deployment.task("run", "--all-pending")["completed"] == 24


@pytest.mark.parametrize("limit", range(6, 30, 2) if SOAK else [9, 16])
def test_with_hardly_any_open_files_a_command_works_or_names_the_limit(deployment, scheduler, limit):
    task = scheduler.create(shell("echo >> ran"))
    wrap(deployment, f"exec prlimit --nofile={limit}")
    done = subprocess.run(
        [deployment.executable, "task", "run", task.id], env=deployment.env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 or "open files" in done.stderr
    assert "\nTraceback" not in f"\n{done.stderr}"
    if scheduler.get(task.id).status == "failed":
        scheduler.resume(task.id)
    assert scheduler.run(task.id).status == "completed"
    assert (deployment.home / "ran").read_text() == "\n"


def test_worker_past_its_memory_limit_fails_the_cause_and_spares_its_neighbour(
    deployment, scheduler, configure, unruly, reaches
):
    configure(workers={"count": 1, "memoryMb": 200})
    neighbour = scheduler.create(shell(GATED, max_attempts=1))
    hoarder = scheduler.create(unruly("hoard", max_attempts=1))
    with deployment.serving():
        eventually(lambda: "interrupted" in outcomes(scheduler, hoarder))
        (deployment.home / "go").touch()
        assert "workers.memoryMb (200)" in reaches(hoarder, "failed").last_error
        assert reaches(neighbour, "completed").attempts == 1


def test_tasks_go_round_a_worker_whose_loop_is_blocked(deployment, scheduler, configure, unruly, reaches):
    configure(workers={"count": 2})
    with deployment.serving():
        reaches(scheduler.create(reminder(session_id="pinned")), "completed")
        blocker = scheduler.create(unruly("block"))
        eventually((deployment.home / "blocking").exists)
        # A worker counts as blocked once it has missed its beats for 2.5 s, and the pool looks once a second.
        slot = At(int(time.time() * 1000) + 4500)
        for task in [scheduler.create(reminder(session_id=name, schedule=slot)) for name in ("new", "pinned")]:
            reaches(task, "completed")
        (deployment.home / "unblock").touch()
        assert reaches(blocker, "completed").attempts == 1


def test_command_that_ends_in_time_does_not_time_out_behind_a_blocked_loop(
    deployment, scheduler, configure, unruly, reaches
):
    configure(workers={"count": 1})
    (deployment.home / "unblock").touch()
    with deployment.serving():
        reaches(scheduler.create(unruly("block")), "completed")
        for name in ("unblock", "blocking"):
            (deployment.home / name).unlink()
        waits = shell("until [ -e blocking ]; do sleep 0.02; done", timeout_ms=3000)
        scheduler.create_many([waits, unruly("block")])
        eventually((deployment.home / "blocking").exists)
        time.sleep(3.2)  # the fault: a block that outlasts the neighbour's limit
        (deployment.home / "unblock").touch()
        reaches(scheduler.list(limit=2).items[1], "completed")


@pytest.mark.skipif(not SOAK, reason="a blocked worker gets ten seconds of grace, twice")
def test_blocked_loop_meets_its_time_limit_and_its_neighbour_runs_again_uncharged(scheduler, configure, unruly):
    configure(workers={"count": 1})
    neighbour = scheduler.create(shell("[ -e ran ] || { touch ran; sleep 600; }", max_attempts=1))
    blocker = scheduler.create(unruly("block", timeout_ms=5000))
    scheduler.drain()
    assert (scheduler.get(blocker.id).status, scheduler.get(blocker.id).last_error_category) == ("failed", "timeout")
    assert outcomes(scheduler, neighbour) == ["interrupted", "completed"]


@pytest.mark.parametrize("reader", ["stopped", "gone"] if SOAK else ["stopped"])
def test_log_that_nobody_reads_stops_neither_the_work_nor_the_shutdown(deployment, scheduler, reader):
    command = [deployment.executable, "serve", "--port", "0"]
    with subprocess.Popen(command, env=deployment.env, stderr=subprocess.PIPE) as server:
        try:
            if reader == "gone":
                server.stderr.close()
            else:
                fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
            for _ in range(2):
                scheduler.create_many([reminder()] * (30_000 if SOAK else 100))
                eventually(lambda: not scheduler.list(status=["pending", "running"], limit=1).items)
            server.terminate()
            assert server.wait(100) == 0
        finally:
            server.kill()
