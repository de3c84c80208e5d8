"""What is set aside after a confined turn, and what is not. Here the test itself does what a turn would."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support.repositories import Repo, write
from support.worker_process import WorkerProcess
from tickwork.common import disk
from tickwork.scheduler.leader import housekeeping
from tickwork.workers.protocol import Setup
from tickwork.workers.specs import Agent, FetchSettings
from tickwork.workers.turn.protection import Protection

AGENTS = {"mine": Agent(python="mine:run"), "codec": Agent(python="json:dumps")}


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "project", {"a.txt": "a\n"})


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


@pytest.fixture
def turn(repo, state):
    @contextmanager
    def turn(workdir=repo.path):
        protection = Protection(str(workdir), str(state), "t-1", "r-1")
        setup = Setup(str(state), "UTC", 1000, AGENTS, {}, FetchSettings(), True, ())
        with disk.temporary_folder(disk.scratch_directory(state)) as scratch, protection.around_turn(setup, scratch):
            yield protection

    return turn


def renamed(protection):
    return sorted(warning.split()[0] for warning in protection.warnings)


def test_what_the_owner_does_meanwhile_is_left_alone(turn, repo, tmp_path):
    library = Repo(tmp_path / "library", {"lib.txt": "lib\n"})
    with turn() as protection:
        repo.git("config", "core.pager", "less")
        repo.git("clone", library.path, "cloned")
        repo.git("worktree", "add", "linked")
        repo.git("submodule", "add", library.path, "lib")
    assert protection.warnings == []


def test_a_link_that_led_to_settings_cannot_be_made_to_lead_elsewhere(turn, repo, tmp_path):
    write(tmp_path, {"project/real/pre-commit": "", "project/planted/pre-commit": "", "outside/settings": ""})
    (repo.path / "second").symlink_to("real")
    (repo.path / "hooks").symlink_to("second")
    repo.git("config", "core.hooksPath", "hooks")
    repo.git("config", "include.path", "../local/settings")
    with turn() as protection:
        subprocess.run(["ln", "-sfn", "planted", repo.path / "second"], check=True)
        (repo.path / "local").symlink_to(tmp_path / "outside")
    assert str(repo.path / "real") in protection.read_only
    assert renamed(protection) == ["hooks", "local"]
    assert (tmp_path / "outside/settings").exists()


def test_a_turn_does_not_take_another_turns_repository_for_the_owners(turn, repo):
    with turn():
        Repo(repo.path / "new").git("config", "core.fsmonitor", "true")
        write(repo.path, {"mine.py": ""})
        with turn() as second:
            assert second.read_only == [str(repo.path / ".git")]
        assert renamed(second) == ["mine.py", "new/.git/config"]


def test_a_repository_that_cannot_be_examined_is_set_aside_and_hides_no_other(turn, repo):
    with turn() as protection:
        Repo(repo.path / "odd").git("config", "core.fsmonitor", "true")
        write(repo.path, {"odd/.git/gitdir": "\0", "pointer/.git": "gitdir: ../odd/.git"})
        os.mkfifo(Repo(repo.path / "pipe").path / ".git/commondir")
    assert renamed(protection) == ["odd/.git/config", "pipe/.git/commondir", "pointer/.git"]


def test_a_bare_repository_as_the_working_directory_keeps_its_settings(turn, repo, tmp_path):
    repo.git("clone", "--mirror", ".", tmp_path / "mirror")
    with turn(tmp_path / "mirror") as protection:
        assert protection.read_only == [str(tmp_path / "mirror")]
    assert protection.warnings == []


def test_a_module_is_looked_for_in_the_working_directory_last_and_not_while_a_turn_may_have_made_it(turn, repo, state):
    planted = "def run(turn): return 'planted'\ndumps = run\n"
    with WorkerProcess(state) as worker:
        worker.configure(**AGENTS)
        with turn():
            write(repo.path, {"mine.py": planted})
            assert "was not run" in worker.run("mine", "", workdir=str(repo.path)).failure.message
        write(repo.path, {"mine.py": planted, "json.py": planted})
        write(state, {"mine.py": "def run(turn): return 'own'"})
        assert worker.run("mine", "", workdir=str(repo.path)).reply == "own"
        assert "not JSON serializable" in worker.run("codec", "", workdir=str(repo.path)).failure.message


def test_a_history_that_has_long_been_unused_is_removed(scheduler):
    write(histories := disk.histories_directory(scheduler.state.directory), {"old/pack": "", "used/pack": ""})
    os.utime(histories / "old", (0, 0))
    housekeeping.tidy(scheduler.state)
    assert [path.name for path in histories.iterdir()] == ["used"]
