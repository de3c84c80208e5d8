"""A dependency is installed again under a real `serve`, while a long command runs."""

import shutil
from contextlib import contextmanager

import psutil
import pytest

from support.servers import PATIENCE_SECONDS, eventually, get
from support.worker_process import is_alive
from tickwork.common import locks


class Machine:
    """A `serve` that finds a package's record, and nothing else of it, first on its import path."""

    def __init__(self, deployment, scheduler):
        self.deployment, self.scheduler = deployment, scheduler
        self.record = deployment.home / "site" / "platformdirs-99.dist-info"
        self.install()

    def install(self, *, whole=True):
        shutil.rmtree(self.record, ignore_errors=True)
        self.record.mkdir(parents=True)
        if whole:
            (self.record / "INSTALLER").touch()

    @contextmanager
    def serving(self):
        with self.deployment.serving(PYTHONPATH=str(self.record.parent)) as (self.server, self.url):
            yield self

    def start(self, name):
        """A command that runs until `release`. Gives its task once it has begun."""
        message = f"echo $$ >> {name}.began; until [ -e {name}.gate ]; do sleep 0.05; done; echo whole"
        task = self.scheduler.create({"userMessage": message, "agent": "shell", "workdir": str(self.deployment.home)})
        eventually(lambda: self.starts(name))
        return task

    def starts(self, name):
        return list(map(int, (self.deployment.home / f"{name}.began").read_text().split()))

    def release(self, name):
        (self.deployment.home / f"{name}.gate").touch()

    def await_result(self, task):
        return eventually(lambda: self.scheduler.get(task.id).result)

    def await_log(self, event, times=1):
        eventually(lambda: (self.deployment.home / "serve.log").read_text().count(f" {event}") >= times)

    def pause(self):
        return locks.published(self.deployment.state_dir, locks.PAUSED)


@pytest.fixture
def machine(deployment, scheduler):
    with Machine(deployment, scheduler).serving() as machine:
        machine.first = machine.start("first")
        yield machine
        machine.release("first")


def test_slots_fire_and_each_command_runs_once_through_the_restart(machine, scheduler):
    ticking = scheduler.create(
        {"userMessage": "tick", "agent": "remind", "schedule": {"kind": "interval", "everyMs": 1000}}
    )
    machine.install()
    machine.await_log("standing_in")
    fired = len(scheduler.runs(ticking.id).items)
    second = machine.start("second")
    eventually(lambda: len(scheduler.runs(ticking.id).items) > fired and not machine.pause())
    assert get(f"{machine.url}/health")

    machine.release("first")
    machine.await_log("serving", 2)
    assert machine.await_result(scheduler.create({"userMessage": "after", "agent": "remind"})) == "after"
    machine.release("second")
    assert [machine.await_result(task) for task in (machine.first, second)] == ["whole", "whole"]
    assert [len(machine.starts(name)) for name in ("first", "second")] == [1, 1]
    slots = [run.slot for run in scheduler.runs(ticking.id).items]
    assert len(set(slots)) == len(slots)
    assert get(f"{machine.url}/health")
    eventually(lambda: len(locks.leaders(scheduler.state.directory)) == 1)
    eventually(
        lambda: psutil.STATUS_ZOMBIE not in [each.status() for each in psutil.Process(machine.server.pid).children()]
    )


def test_status_says_why_nothing_starts_while_the_installation_is_incomplete(machine, deployment):
    machine.install(whole=False)
    eventually(machine.pause)
    assert "lacks a part of the package platformdirs" in deployment.run("status").stderr


def test_status_says_so_if_the_new_version_cannot_run_beside_the_old(machine):
    breaker = "import os\nif 'TICKWORK_STANDS_IN_FOR' in os.environ: os._exit(1)"
    (machine.record.parent / "sitecustomize.py").write_text(breaker)
    machine.install()
    eventually(lambda: "cannot run beside" in (machine.pause() or ""))
    machine.release("first")
    machine.await_log("serving", 2)
    assert not machine.pause()


def test_stop_gives_the_turns_of_the_stand_in_their_grace(machine):
    machine.install()
    machine.await_log("standing_in")
    second = machine.start("second")
    machine.release("first")
    machine.await_log("serving", 2)
    machine.server.terminate()
    machine.await_log("stopping")
    machine.release("second")
    assert machine.server.wait(PATIENCE_SECONDS) == 0
    assert machine.scheduler.get(second.id).result == "whole"
    assert not locks.leaders(machine.deployment.state_dir)


def test_stand_in_and_its_turns_end_when_serve_is_killed(machine):
    machine.install()
    machine.await_log("standing_in")
    machine.start("second")
    machine.server.kill()
    eventually(lambda: not locks.leaders(machine.deployment.state_dir))
    assert not is_alive(machine.starts("second")[0])
