import pytest

from support.simulated import DAY, Rig
from tickwork import NewTask


@pytest.fixture
def rig(tmp_path, add_database, monkeypatch):
    """Its leader has no idle ticks to fall back on, so it must ask to be woken for all that it does."""
    monkeypatch.setenv("TZ", "UTC")
    add_database(tmp_path / "state")
    rig = Rig(tmp_path / "state", tasks={"schedulerTickMs": DAY})
    with rig.scheduler:
        yield rig


@pytest.fixture
def create(scheduler, repo):
    """Makes a --worktree task in the `repo` that the test's file defines."""

    def create(message="true", **fields):
        fields = {"agent": "shell", "workdir": str(repo.path), "worktree": True} | fields
        return scheduler.create(NewTask(user_message=message, **fields))

    return create
