import gc
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support.deployment import Deployment
from support.model_server import ModelServer
from tickwork.scheduler import Scheduler
from tickwork.scheduler.settings import config
from tickwork.store.database import Store

pytest.register_assert_rewrite("support.pool_suite")
# A shell starts a background job with SIGINT ignored. The commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, so the garbage collector need never search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """No test sees the developer's settings or keys."""
    for name in list(os.environ):
        if name.startswith(("TICKWORK_", "ATOMIC_AGENT_", "TELEGRAM_")) and name != "TICKWORK_SOAK":
            monkeypatch.delenv(name)


@pytest.fixture
def deployment(tmp_path):
    """The `tickwork` command, with a state directory of its own."""
    return Deployment(Path(sys.executable).with_name("tickwork"), tmp_path / "home")


@pytest.fixture(scope="session")
def add_database(tmp_path_factory):
    """Gives a state directory an empty database, if it has none. A copy is far quicker than the migrations."""
    template = tmp_path_factory.mktemp("template")
    Store(template).close()

    def add_database(state_dir):
        state_dir.mkdir(mode=0o700, exist_ok=True)
        if not (state_dir / "tasks.sqlite").exists():
            shutil.copy(template / "tasks.sqlite", state_dir)

    return add_database


@pytest.fixture
def scheduler(deployment, add_database, monkeypatch):
    """The Python API on the deployment's state directory."""
    monkeypatch.chdir(deployment.home)
    add_database(deployment.state_dir)
    with Scheduler(deployment.state_dir) as scheduler:
        yield scheduler


@pytest.fixture
def configure(deployment, scheduler):
    """Sets blocks of config.json, for commands that start later and for `scheduler`."""

    def configure(**blocks):
        path = deployment.state_dir / "config.json"
        deployment.configure((json.loads(path.read_text()) if path.exists() else {}) | blocks)
        scheduler.state.settings = config.load(deployment.state_dir)

    return configure


@pytest.fixture
def model(configure):
    """A scripted server behind the `default` agent. Set its `script`."""
    with ModelServer() as server:
        configure(agents={"default": {"url": server.url}})
        yield server
