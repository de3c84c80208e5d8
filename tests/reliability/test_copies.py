"""A copy of a state directory leaves the original's processes alone. A directory that has moved still ends its own."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from support.servers import eventually
from support.worker_process import is_alive
from tickwork.workers.protocol import WORKER_MARK
from tickwork.workers.reaping import HOME_MARK, reap

# The first attempt writes its process id and stays. Any later one ends at once.
STAY_ONCE = "[ -e pid ] && exit 0; echo $$ > pid; exec sleep 100"
MARK = "0123456789abcdef"


@contextmanager
def mid_turn(deployment):
    with deployment.serving() as (server, _):
        task = deployment.task("create", "--agent", "shell", "--message", STAY_ONCE, "--detach")["id"]
        child = psutil.Process(int(eventually((deployment.home / "pid").read_text)))
        worker = child.parent()
        try:
            yield SimpleNamespace(task=task, server=server, worker=worker, child=child)
        finally:
            for process in (server, worker, child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def orphan(turn):
    turn.worker.suspend()
    turn.server.kill()
    turn.server.wait()
    turn.worker.kill()


def run_in(deployment, directory, task):
    """It ends only once the leader of that directory has dealt with the open run."""
    assert deployment.task("run", task, "--state-dir", directory)["status"] == "completed"


def back_up(deployment, target):
    target.mkdir()
    deployment.run("backup", target / "tasks.sqlite")


def copy_all(deployment, target):
    subprocess.run(["cp", "-a", deployment.state_dir, target], check=True)


@pytest.mark.parametrize("copy", [back_up, copy_all])
@pytest.mark.parametrize("leader_lives", [True, False])
def test_a_copy_spares_the_processes_of_the_original(deployment, tmp_path, copy, leader_lives):
    with mid_turn(deployment) as turn:
        if not leader_lives:
            orphan(turn)
        copy(deployment, tmp_path / "copy")

        run_in(deployment, tmp_path / "copy", turn.task)

        assert is_alive(turn.child.pid)
        assert not leader_lives or is_alive(turn.worker.pid)
        assert [run["outcome"] for run in deployment.task("runs", turn.task, "--json")] == ["running"]


def rename(deployment, target):
    deployment.state_dir.rename(target)


def move_to_another_disk(deployment, target):
    copy_all(deployment, target)
    shutil.rmtree(deployment.state_dir)


@pytest.mark.parametrize("move", [rename, move_to_another_disk])
def test_a_moved_directory_ends_its_orphans(deployment, tmp_path, move):
    with mid_turn(deployment) as turn:
        orphan(turn)
        move(deployment, tmp_path / "moved")

        run_in(deployment, tmp_path / "moved", turn.task)

        assert not is_alive(turn.child.pid)


def test_an_orphan_that_closed_the_marked_file_is_still_ended_only_by_its_own_directory(deployment, tmp_path):
    with mid_turn(deployment) as turn:
        variables = turn.child.environ()
        orphan(turn)
        turn.child.kill()
    worker = f"{turn.worker.pid}:{variables[WORKER_MARK]}"
    copy_all(deployment, tmp_path / "copy")
    with subprocess.Popen(["sleep", "100"], env=variables) as stray:
        try:
            assert reap(worker, str(tmp_path / "copy"))
            assert stray.poll() is None
            rename(deployment, tmp_path / "moved")
            deployment.state_dir.mkdir()
            eventually(lambda: reap(worker, str(tmp_path / "moved")))
            assert not is_alive(stray.pid)
        finally:
            stray.kill()


def test_a_worker_of_the_first_release_is_ended_only_by_its_own_directory(deployment, tmp_path):
    """Such a worker has its mark and the locked file, and no word of its directory."""
    (deployment.state_dir / "run").mkdir()
    script = f"exec 9> run/{MARK}; flock 9; echo; exec sleep 100"
    variables = deployment.env | {WORKER_MARK: MARK}
    assert HOME_MARK not in variables
    with subprocess.Popen(
        ["sh", "-c", script], cwd=deployment.state_dir, env=variables, stdout=subprocess.PIPE, start_new_session=True
    ) as worker:
        try:
            worker.stdout.readline()
            copy_all(deployment, tmp_path / "copy")
            assert reap(f"{worker.pid}:{MARK}", str(tmp_path / "copy"))
            assert worker.poll() is None
            eventually(lambda: reap(f"{worker.pid}:{MARK}", str(deployment.state_dir)))
            assert not is_alive(worker.pid)
        finally:
            worker.kill()
