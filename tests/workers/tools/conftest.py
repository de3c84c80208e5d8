import asyncio
import json
import os

import pytest

from tickwork.workers.protocol import Setup
from tickwork.workers.secrets import Secrets
from tickwork.workers.specs import FetchSettings
from tickwork.workers.tools.tool import ToolContext
from tickwork.workers.tools.toolbox import Toolbox


class Bench:
    """A working directory with a private file beside it, and toolboxes for it."""

    key = "sk-model-key-0123456789"
    calls = {
        "files.list": {},
        "files.read": {},
        "files.search": {"pattern": "PRIVATE"},
        "files.write": {"content": "x"},
        "files.append": {"content": "x"},
        "files.edit": {"old": "PRIVATE", "new": "x"},
        "git.log": {},
        "git.diff": {},
        "git.status": {},
    }
    """Each tool that takes a path, with its other arguments."""

    def __init__(self, home):
        self.home = home
        self.workdir = home / "project"
        self.workdir.mkdir()
        (home / "outside.txt").write_text("PRIVATE\n")
        self.grants = ("read", "tasks", "write", "shell", "fetch")
        self.setup = Setup(str(home / "state"), "Europe/Berlin", 1000, {}, {}, FetchSettings(), True, ("MODEL_KEY",))
        self.environ = {"PATH": os.environ["PATH"], "HOME": str(home), "MODEL_KEY": self.key}
        self.variables = {"TICKWORK_TASK_ID": "t-1"}
        self.forwarded = []

    def toolbox(self):
        async def call_leader(name, arguments):
            self.forwarded.append((name, json.loads(arguments)))
            return "from the leader"

        secrets = Secrets(self.home / "state", self.setup.secret_names, self.environ)
        return Toolbox(ToolContext(self.workdir, self.setup, secrets, self.variables), self.grants, call_leader)

    def __call__(self, tool, text=None, /, **arguments):
        async def call():
            async with self.toolbox() as toolbox:
                return (await toolbox.call(tool, json.dumps(arguments) if text is None else text)).text

        return asyncio.run(call())

    def put(self, name, content="PRIVATE\n"):
        path = self.workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
