"""Memory does not follow the count of large replies, and what is streamed is what would be sent whole."""

import re
import sys
import tracemalloc
from contextlib import closing, contextmanager, redirect_stdout
from http.client import IncompleteRead
from pathlib import Path

import msgspec
import pytest

from support.api import serving
from support.faults import fill_with_replies
from support.servers import eventually
from tickwork.common.arguments import ListArguments
from tickwork.common.limits import MIB, REPLY_CHARS
from tickwork.interfaces.cli import terminal
from tickwork.interfaces.cli.main import main
from tickwork.interfaces.mcp import tools as mcp_tools
from tickwork.interfaces.web import pages
from tickwork.scheduler.files import task_file
from tickwork.scheduler.requests import task_tools
from tickwork.store import tasks

REPLY = "word " * (REPLY_CHARS // 5)
COUNT = 150
"""Their replies are 30 MB."""


@contextmanager
def little_memory(most=8 * MIB):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "command, replies",
    [
        ("task results --group g", COUNT),
        ("task list --limit 500", 0),
        ("task list --limit 500 --json", COUNT),
        ("task runs --limit 500", 0),
        ("task runs --limit 500 --json", COUNT),
        ("task runs --limit 500 --json --steps", 2 * COUNT),
    ],
)
def test_command_prints_every_reply_and_holds_few(deployment, scheduler, monkeypatch, command, replies):
    fill_with_replies(scheduler, COUNT, REPLY)
    assert printed(deployment, monkeypatch, command).count(REPLY) == replies


@pytest.mark.parametrize("flag", ["", "--json"])
def test_session_is_shown_a_turn_at_a_time(deployment, scheduler, monkeypatch, flag):
    fill_with_replies(scheduler, 1, REPLY, turns=50, session_id="mine")
    assert printed(deployment, monkeypatch, f"session show mine {flag}").count(REPLY.strip()) == 100


def printed(deployment, monkeypatch, command):
    path = deployment.home / "printed"
    monkeypatch.setenv("TICKWORK_STATE_DIR", str(deployment.state_dir))
    monkeypatch.setattr(sys, "argv", ["tickwork", *command.split()])
    with path.open("w") as file, redirect_stdout(file), little_memory(), pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code
    return path.read_text()


def test_lists_for_models_pages_export_and_group_actions_hold_few_replies(scheduler):
    fill_with_replies(scheduler, COUNT, REPLY, name="n")
    state = scheduler.state
    state.store.all("UPDATE tasks SET status = 'failed', last_error = 'no', parent = 1, root = 1")
    parent = tasks.get(state.store, 1)
    with little_memory():
        assert len(mcp_tools._list_tasks(scheduler, mcp_tools.ListTasks(group="g"))["tasks"]) == 20
        assert len(task_tools._list(state, parent, ListArguments(limit=500))["tasks"]) > 100
        assert len(pages.group_page(scheduler, {"group": "g"}).context["rows"]) == 50
    with little_memory(16 * MIB):
        assert scheduler.resume_group("g") == COUNT
    with little_memory():
        assert len(task_file.export(scheduler)) == COUNT
    assert {task.result for task in scheduler.list().items} == {REPLY}


def test_list_that_is_half_read_holds_no_transaction_and_passes_over_pruned_tasks(scheduler):
    fill_with_replies(scheduler, 30, REPLY)
    lists = [
        scheduler.stream_tasks(limit=30).items,
        scheduler.stream_runs(None, limit=30).items,
        scheduler.results("g"),
    ]
    for each in lists:
        next(each)
    assert scheduler.state.store.all("PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
    scheduler.prune(0)
    assert all(len(list(each)) < 10 for each in lists)


@pytest.mark.parametrize("values", [[], [None], [{"a": [], "b": ["null\n", {}]}, [], "\x1b"]])
@pytest.mark.parametrize("within", [lambda found: found, lambda found: {"id": "null", "no": None, "all": found}])
def test_list_is_printed_as_it_would_be_whole(capsys, values, within):
    terminal.print_json(within(values))
    whole = capsys.readouterr().out
    terminal.print_json_list(iter(values), within)
    assert capsys.readouterr().out == whole


def test_large_http_page_is_whole_and_waits_for_its_client_outside_any_transaction(deployment, scheduler):
    fill_with_replies(scheduler, 1, REPLY, turns=20)
    (first,) = scheduler.list().items
    scheduler.create_many([{"userMessage": "x", "agent": "remind"}] * 300)
    scheduler.drain()
    store = scheduler.state.store
    store.all("UPDATE tasks SET result = ?", [REPLY])
    with serving(deployment) as api:
        runs = api("GET", f"/api/tasks/{first.id}/runs").json()
        assert runs == {"runs": msgspec.to_builtins(scheduler.runs(first.id).items), "nextCursor": None}
        assert api("HEAD", "/api/tasks")[::2] == (200, b"")
        before = peak_bytes(api.process)
        with closing(api.send("GET", "/api/tasks?limit=300")) as connection:
            response = connection.getresponse()
            start = response.read(MIB)
            store.all("UPDATE counts SET n = n")
            assert eventually(lambda: truncate_log(store)) == [(0, 0, 0)]
            page = scheduler.list(limit=300)
            assert start + response.read() == msgspec.json.encode({"tasks": page.items, "nextCursor": page.next_cursor})
        assert peak_bytes(api.process) - before < 30 * MIB

        with closing(api.send("GET", "/api/tasks?limit=300")) as connection:
            response = connection.getresponse()
            store.all("UPDATE tasks SET message = CAST(x'ff' AS TEXT) WHERE seq = 2")
            with pytest.raises(IncompleteRead):
                response.read()
        assert api("GET", "/api/tasks?limit=1").status == 200
    assert "Traceback" not in (deployment.home / "serve.log").read_text()


def truncate_log(store):
    """What SQLite says to that, or None if another process is making a checkpoint just now."""
    answer = store.all("PRAGMA wal_checkpoint(TRUNCATE)")
    return None if answer == [(1, -1, -1)] else answer


def peak_bytes(process):
    """Zero on a system without /proc."""
    status = Path(f"/proc/{process.pid}/status")
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024 if status.exists() else 0
