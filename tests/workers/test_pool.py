import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from multiprocess import resource_tracker, spawn, util

from support.pool_suite import Driver, PoolSuite
from support.servers import eventually
from support.worker_process import is_alive
from tickwork import Scheduler
from tickwork.common.errors import BadInput
from tickwork.scheduler.settings import config
from tickwork.workers.pool import local


class TestLocalPool(PoolSuite):
    @pytest.fixture
    def cluster(self):
        return None

    @pytest.fixture
    def python_path(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return tmp_path

    def test_another_leader_buries_a_worker_but_spares_a_stranger_with_its_number(self, driver, tmp_path):
        turn = driver.hang(1)
        os.kill(turn.pid, signal.SIGSTOP)
        with Driver(tmp_path, None) as later:
            assert later.pool.reap(f"{turn.pid}:0123456789abcdef")
            assert is_alive(turn.pid)
            eventually(lambda: later.pool.reap(turn.worker))
        assert not is_alive(turn.pid)
        assert not is_alive(turn.child)

    def test_leader_without_a_cluster_still_waits_out_the_lease_of_a_worker_on_one(self, driver):
        driver.pool.close()
        began = time.monotonic()
        eventually(lambda: driver.pool.reap("ray:100:0123456789abcdef"))
        assert time.monotonic() - began >= 0.1

    def test_machine_that_can_start_no_process_is_a_problem_until_it_can(self, driver, monkeypatch):
        def refuse(_):
            raise OSError(errno.EMFILE, "Too many open files")

        monkeypatch.setattr(local, "_RETRY_S", 0)
        with monkeypatch.context() as patch:
            patch.setattr(local, "LocalWorker", refuse)
            assert "Too many open files" in driver.until(lambda: driver.pool.problem)
            assert driver.pool.room(isolated=False) == 0
        driver.run(1)
        assert driver.pool.problem is None


def test_starting_a_worker_changes_nothing_that_the_programs_other_threads_can_see(tmp_path, monkeypatch):
    seen, popen = [], subprocess.Popen

    def look(*given, **more):
        seen.append((sys.modules["__main__"], dict(os.environ)))
        return popen(*given, **more)

    monkeypatch.setattr(subprocess, "Popen", look)
    with Driver(tmp_path, None) as driver:
        driver.until(lambda: seen)
    assert seen[0] == (sys.modules["__main__"], dict(os.environ))


def test_starting_a_worker_patches_nothing_in_multiprocess_and_starts_no_other_process(tmp_path, monkeypatch):
    def functions():
        return [{name: value for name, value in vars(each).items() if callable(value)} for each in modules]

    modules, seen, popen = (resource_tracker, spawn, util), [], subprocess.Popen
    before = psutil.Process().children()
    monkeypatch.setattr(subprocess, "Popen", lambda *given, **more: seen.append(functions()) or popen(*given, **more))
    with Driver(tmp_path, None) as driver:
        driver.run(1)
        assert len(set(psutil.Process().children()) - set(before)) == 1
    assert seen == [functions()]


def test_task_that_creates_a_task_reaches_the_state_directory_that_serve_was_given(deployment, tmp_path):
    other = ["--state-dir", tmp_path / "other"]
    create = f"{deployment.executable} task create --agent remind --message inner"
    with subprocess.Popen([deployment.executable, *other, "serve", "--port", "0"], env=deployment.env) as server:
        try:
            with Scheduler(tmp_path / "other") as scheduler:
                scheduler.create({"userMessage": create, "agent": "shell"})
                eventually(lambda: "inner" in [task.result for task in scheduler.list().items])
        finally:
            server.terminate()


def test_without_a_cluster_nothing_imports_ray(deployment, tmp_path):
    (tmp_path / "ray.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    script = "from tickwork.scheduler import Scheduler as S; s = S(); print(s.run(s.create({task}).id).result)"
    argv = [sys.executable, "-c", script.format(task={"userMessage": "echo ran", "agent": "shell"})]
    assert subprocess.check_output(argv, env=deployment.env | {"PYTHONPATH": str(tmp_path)}, text=True) == "ran\n"
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("workers", "fix"),
    [
        *(({"rayAddress": address}, "host and port") for address in ("", "local", "ray://head:10001", "head:99999")),
        ({"resources": {"gpu": 1}}, "Write GPU"),
        ({"resources": {"CPU": 1.5}}, "whole number"),
        ({"leaseMs": 20}, "at least"),
    ],
)
def test_cluster_settings_that_could_never_work_are_refused(deployment, workers, fix):
    deployment.configure({"workers": workers})
    with pytest.raises(BadInput, match=fix):
        config.load(deployment.state_dir)


def test_command_with_sandbox_paths_of_its_own_is_refused_since_serve_would_ignore_them(deployment):
    with deployment.serving():
        task = deployment.task("create", "--detach", "--agent", "remind", "--in", "1h", "--message", "Hello")
        deployment.env["TICKWORK_SANDBOX_READ"] = '["/srv"]'
        assert "differ from TICKWORK_SANDBOX_READ" in deployment.run("task", "run", task["id"], code=1).stderr


def test_worker_starts_after_the_leaders_directory_is_removed(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    with Scheduler(tmp_path / "state") as scheduler:
        task = scheduler.create({"userMessage": "echo hi", "agent": "shell", "workdir": str(tmp_path)})
        monkeypatch.chdir(gone)
        gone.rmdir()
        assert scheduler.wait(task.id).result == "hi"
