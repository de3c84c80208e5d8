import asyncio
import json
import os
import re
import socket
import sys
from pathlib import Path

import psutil
import pytest
import uvicorn
from mcp.server import MCPServer

from support.model_server import ModelServer, status
from tickwork.common.arguments import Malformed
from tickwork.workers.specs import McpServer
from tickwork.workers.tools import mcp_connection, mcp_tools
from tickwork.workers.tools.tool import Unavailable, Unreachable

SCRIPT = str(Path(__file__).with_name("scripted_mcp_server.py"))


def grant(bench, *arguments, **spec):
    spec = (
        spec
        if {"url", "command"} & set(spec)
        else {"command": sys.executable, "args": ("-S", SCRIPT, *arguments)} | spec
    )
    bench.grants = ("mcp:demo",)
    bench.setup.mcp_servers = {"demo": McpServer(**spec)}


async def started(bench):
    path = bench.workdir / "pids"
    while not (path.exists() and path.read_text().endswith("\n")):
        await asyncio.sleep(0.005)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def assert_dead(processes):
    for process in processes:
        try:
            assert process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            continue


def test_server_offers_all_its_pages_and_is_dead_after_the_turn(bench):
    grant(bench, env={"GIVEN": "${DEMO_TOKEN}", "PLAIN": "${UNSET:-fallback}"})
    bench.environ["DEMO_TOKEN"] = "token-for-the-demo"

    async def turn():
        async with bench.toolbox() as toolbox:
            processes = await started(bench)
            assert os.getsid(processes[0].pid) == os.getsid(0)
            functions = [entry["function"] for entry in toolbox.definitions]
            names = [function["name"] for function in functions]
            assert len(set(names)) == 7
            assert all(re.fullmatch("mcp_demo_[a-z0-9_]{1,55}", name) for name in names)
            assert functions[0]["parameters"]["properties"]["label"] == {"type": "string"}
            assert [toolbox.changes(name) for name in names[:2]] == [False, True]
            assert (
                await toolbox.call("mcp.demo.say.it", '{"count": "3", "label": ""}')
            ).text == '["say.it", {"count": 3}]'
            assert (await toolbox.call(names[1], "")).text == '["say_it", {}]'
            assert (await toolbox.call("mcp_demo_env", "")).text == "[redacted] fallback None"
            with pytest.raises(Malformed, match="count is required"):
                await toolbox.call(names[0], '{"count": null}')
        assert_dead(processes)

    asyncio.run(turn())
    assert bench.toolbox().definitions == []


@pytest.mark.parametrize("habit", ["mute", "hang"])
@pytest.mark.parametrize("cancels", ["once", "again and again"])
def test_cancelled_turn_leaves_no_process(bench, monkeypatch, habit, cancels):
    monkeypatch.setattr(mcp_connection, "GRACE_S", 0.02)
    grant(bench, habit)
    entered = asyncio.Event()

    async def turn():
        async with bench.toolbox() as toolbox:
            entered.set()
            await toolbox.call("mcp_demo_hang", "")

    async def cancel():
        task = asyncio.create_task(turn())
        processes = await started(bench)
        if habit == "hang":
            await entered.wait()
        while task.cancel():
            await asyncio.wait([task], timeout=None if cancels == "once" else 0.001)
        assert task.cancelled()
        assert_dead(processes)

    asyncio.run(cancel())


@pytest.mark.parametrize(("tool", "cause"), [("die", "out of cheese"), ("flood", "over 8 MiB"), ("hang", "within")])
def test_server_that_fails_in_a_call_gives_an_answer(bench, monkeypatch, tool, cause):
    monkeypatch.setattr(mcp_connection, "GRACE_S", 0.02)
    monkeypatch.setattr(mcp_connection, "CALL_S", 0.02 if tool == "hang" else 60)
    grant(bench)
    assert re.match(f"Error: .*{cause}", bench(f"mcp_demo_{tool}"))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"command": "no-such-program"}, "no-such-program.*not found"),
        ({"command": "sh", "args": ("-c", "echo bad token >&2; exit 2")}, "code 2: bad token"),
        ({"command": "true", "env": {"A": "${UNSET}"}}, "UNSET} is not set"),
        ({"command": "true", "env": {"A": "${MODEL_KEY}"}}, "no tool may have"),
        ({"command": "true", "env": {"A": "${input:api-key}"}}, "api-key} is not set"),
        ({"command": "true", "cwd": "nowhere"}, "nowhere, is not a directory"),
        ({"command": None}, "neither a command nor a url"),
    ],
)
def test_server_that_cannot_start_is_named_with_the_cause(bench, spec, cause):
    grant(bench, **spec)
    with pytest.raises(Unavailable, match=f"server demo did not start: .*{cause}.*mcpServers.demo"):
        bench("anything")


def test_entry_sets_the_directory_the_tools_and_the_time_limit(bench, monkeypatch):
    monkeypatch.setattr(mcp_connection, "GRACE_S", 0.02)
    (bench.workdir / "inner").mkdir()
    bench.environ["GIVEN_HERE"] = "given"
    tools = {"include_tools": ("say*", "env", "hang"), "exclude_tools": ("say.it",)}
    grant(bench, cwd="${workspaceFolder}/inner", timeout=0.5, env={"GIVEN": "$GIVEN_HERE", "PLAIN": "$UNSET"}, **tools)

    async def turn():
        async with bench.toolbox() as toolbox:
            names = [entry["function"]["name"] for entry in toolbox.definitions]
            assert names == ["mcp_demo_say_it", "mcp_demo_env", "mcp_demo_hang"]
            assert (await toolbox.call("mcp_demo_say_it", "")).text == '["say_it", {}]'
            assert (await toolbox.call("mcp_demo_env", "")).text == "given $UNSET None"
            assert "within 0.5 s" in (await toolbox.call("mcp_demo_hang", "")).text

    asyncio.run(turn())
    assert (bench.workdir / "inner" / "pids").exists()


def test_server_that_is_disabled_or_has_a_key_that_cannot_be_kept_is_never_started(bench):
    async def offered():
        async with bench.toolbox() as toolbox:
            return toolbox.definitions

    grant(bench, disabled=True)
    assert asyncio.run(offered()) == []
    grant(bench, unsupported=("sandboxEnabled",))
    with pytest.raises(Unavailable, match="has sandboxEnabled, which Tickwork cannot honour"):
        asyncio.run(offered())
    assert not (bench.workdir / "pids").exists()


def test_run_that_lacks_a_disabled_server_says_so(scheduler, configure, model):
    configure(mcpServers={"notes": {"command": "false", "disabled": True, "autoApprove": ["x"]}})
    model.script = ["ok"]
    task = scheduler.wait(scheduler.create({"userMessage": "Look", "allow": ["mcp:notes"]}).id)
    assert task.result == "ok" and "notes is disabled" in scheduler.runs(task.id).items[0].warnings[0]


def test_unknown_server_and_missing_package_name_the_fix(bench, monkeypatch):
    bench.grants = ("mcp:demo",)
    with pytest.raises(Unavailable, match=r"Add mcpServers\.demo"):
        bench("anything")
    grant(bench)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(Unavailable, match=r"tickwork\[mcp\]"):
        bench("anything")


@pytest.mark.parametrize(("kind", "named"), [("http", "http"), ("sse", "sse"), ("sse", None)])
def test_official_server_is_reached_by_url_with_its_headers(bench, monkeypatch, kind, named):
    server = MCPServer("sums", log_level="ERROR")
    keys = set()

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    inner = server.sse_app(sse_path="/mcp") if kind == "sse" else server.streamable_http_app(json_response=True)

    async def app(scope, receive, send):
        if scope["type"] == "http":
            keys.add(dict(scope["headers"]).get(b"authorization"))
        await inner(scope, receive, send)

    async def turn(listener):
        web = uvicorn.Server(uvicorn.Config(app, log_config=None))
        serving = asyncio.create_task(web.serve([listener]))
        try:
            async with bench.toolbox() as toolbox:
                assert (await toolbox.call("mcp_demo_add", '{"a": 2, "b": "3"}')).text == "5"
                assert (await toolbox.call("mcp_demo_add", '{"a": 2, "b": "x"}')).outcome == "error"
                if kind == "http":
                    monkeypatch.setattr(mcp_connection, "MESSAGE_BYTES", 10)
                    assert "MessageTooLarge" in (await toolbox.call("mcp_demo_add", '{"a": 2, "b": 3}')).text
        finally:
            web.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        bench.environ["DEMO"] = "token"
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        grant(bench, type=named, url=url, headers={"Authorization": "Bearer ${DEMO}"})
        asyncio.run(turn(listener))
    assert keys == {b"Bearer token"}


def test_url_that_refuses_connections_may_be_tried_again(bench):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        grant(bench, url=f"http://127.0.0.1:{reserved.getsockname()[1]}/mcp")
        with pytest.raises(Unreachable, match=r"did not start: .*onnect"):
            bench("anything")


@pytest.mark.parametrize(("code", "passing"), [(503, True), (429, True), (401, False)])
def test_server_that_is_busy_may_be_tried_again(bench, code, passing):
    with ModelServer([status(code)]) as server, pytest.raises(Unreachable if passing else Unavailable):
        grant(bench, url=server.url)
        bench("anything")


def test_refused_token_and_url_with_no_scheme_are_named_and_not_retried(bench):
    with ModelServer(lambda _: status(401)) as server:
        for url, cause in ((server.url, "answered 401"), (server.url.removeprefix("http://"), "start with http://")):
            grant(bench, url=url)
            with pytest.raises(Unavailable, match=cause):
                bench("anything")


def test_array_with_no_items_gets_them():
    listed = {"type": "array", "items": {"type": "string"}}
    given = {"properties": {"a": {"anyOf": [{"type": ["array", "null"]}]}, "b": listed}}
    assert mcp_tools.inline(given)["properties"] == {
        "a": {"anyOf": [{"type": ["array", "null"], "items": {}}]},
        "b": listed,
    }


def test_schema_that_refers_to_itself_or_explodes_stays_small():
    levels = {f"L{n}": {"anyOf": [{"$ref": f"#/$defs/L{(n + 1) % 9}"}] * 9} for n in range(9)}
    text = json.dumps(mcp_tools.inline({"properties": {"a": {"$ref": "#/$defs/L0"}}, "$defs": levels}))
    assert "$ref" not in text
    assert len(text) < 100_000


def test_reference_is_followed_through_a_list_and_an_escaped_name():
    pointers = {"b": "#/properties/a/anyOf/0", "c": "#/$defs/Page%5Bint%5D~1v2", "d": "#/properties/a/anyOf/x"}
    fields = {"a": {"anyOf": [{"type": "string"}]}} | {name: {"$ref": pointer} for name, pointer in pointers.items()}
    found = mcp_tools.inline({"properties": fields, "$defs": {"Page[int]/v2": {"type": "integer"}}})["properties"]
    assert [found[name] for name in "bcd"] == [{"type": "string"}, {"type": "integer"}, {}]
