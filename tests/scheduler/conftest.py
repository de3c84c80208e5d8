import pytest

from support.simulated import DAY, Rig


@pytest.fixture
def rig(tmp_path, add_database, monkeypatch):
    """Its leader has no idle ticks to fall back on, so it must ask to be woken for all that it does."""
    monkeypatch.setenv("TZ", "UTC")
    add_database(tmp_path / "state")
    rig = Rig(tmp_path / "state", tasks={"schedulerTickMs": DAY})
    with rig.scheduler:
        yield rig
