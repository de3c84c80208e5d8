"""What a checkout and the sandbox add to a turn that runs one command, and how long its branch takes to land."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

from tickwork import NewTask

from ..checks import require
from ..rig import Rig, flush_disk, timed_ms
from ..table import Figures, Table
from ..tickwork_system import Tickwork

_WAYS: dict[str, dict[str, Any]] = {
    "Neither, ms": {"allow": ("shell",)},
    "Sandbox, ms": {"allow": ("sandbox",)},
    "Worktree, ms": {"allow": ("shell",), "worktree": True},
    "Both, ms": {"allow": ("sandbox",), "worktree": True},
}
_TURNS = 3
_FILE_BYTES = 4000


def coding(rig: Rig) -> Table:
    table = Table("A model turn that changes one file with one command")
    for files in (rig.size(200), rig.size(20_000)):
        for _ in range(rig.runs):
            with rig.directory() as directory, _model() as address, closing(Tickwork(directory, address)) as system:
                repository = _repository(directory / "project", files)
                system.start()
                system.url()
                _turn_ms(system, repository, _WAYS["Sandbox, ms"])
                line = f"{files:,} files, {files * _FILE_BYTES / 1e6:g} MB"
                for column, options in _WAYS.items():
                    table.add(line, {column: median(_turn_ms(system, repository, options) for _ in range(_TURNS))})
                table.add(line, _landing_ms(system, repository))
    return table


def _turn_ms(system: Tickwork, repository: Path, options: dict[str, Any]) -> float:
    flush_disk()
    scheduler = system.scheduler
    task = scheduler.create(NewTask(user_message="Edit.", agent="model", workdir=str(repository), **options))
    scheduler.wait(task.id)
    run = scheduler.runs(task.id).items[0]
    require(run.reply == "Exit code 0." and bool(run.branch) == ("worktree" in options), f"the edit is made: {run}")
    return (run.finished_at or 0) - run.started_at


def _landing_ms(system: Tickwork, repository: Path) -> Figures:
    """Each interface lands a branch of its own, on the base that is checked out."""
    scheduler = system.scheduler
    subprocess.run(["git", "checkout", "--", "."], cwd=repository, check=True)
    edit = NewTask(user_message="Edit.", agent="model", workdir=str(repository), check="true", **_WAYS["Both, ms"])
    took = {}
    for column, land in {
        "`task land`, ms": partial(system.run, "task", "land"),
        "`land()`, ms": scheduler.land,
    }.items():
        task = scheduler.wait(scheduler.create(edit).id)
        flush_disk()
        took[column] = timed_ms(partial(land, task.id))
    edited = (repository / "package0" / "module0.py").read_text()
    require(edited.endswith("\n1\n1\n"), "both edits are in the owner's files")
    return took


def _repository(path: Path, files: int) -> Path:
    for number in range(files):
        file = path / f"package{number // 100}" / f"module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"name_{number:06} = {line:05}\n" for line in range(_FILE_BYTES // 20)))
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
    for command in (("init",), ("add", "--all"), ("commit", "--message", "Start"), ("gc",)):
        subprocess.run(["git", *identity, *command], cwd=path, check=True, capture_output=True)
    return path


class _OneCommand(BaseHTTPRequestHandler):
    """Asks for the command, then replies with its result."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        function = {"name": "shell", "arguments": json.dumps({"command": "echo 1 >> package0/module0.py"})}
        call = {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        message = {"content": last["content"]} if last["role"] == "tool" else call
        body = json.dumps({"choices": [{"message": {"role": "assistant", **message}}]}).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


@contextmanager
def _model() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _OneCommand) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
