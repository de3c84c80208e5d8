"""Claude Code as a client of `tickwork mcp`, added by the manual's command."""

import json
import subprocess

import pytest

from tickwork import Scheduler

pytestmark = pytest.mark.parametrize("agent", ["claude"], indirect=True)


def test_claude_code_builds_runs_edits_and_reads_a_chain_in_a_full_store(site):
    def claude(*arguments):
        options = {"env": site.deployment.env, "cwd": site.repo.path, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.run(["claude", *arguments], check=True, capture_output=True, **options).stdout

    with Scheduler(site.state) as scheduler:
        scheduler.create_many({"userMessage": "Row " * 500, "agent": "remind"} for _ in range(2000))
        for _ in range(30):
            scheduler.create({"userMessage": "Long " * 3000, "agent": "remind", "paused": True})
    calls = [
        ("scheduleTask", {"name": "list", "prompt": "a\nb", "agent": "remind", "when": "weekdays at 9"}),
        ("scheduleTask", {"name": "hi", "prompt": "{{item}}", "agent": "remind", "after": ["list"], "each": True}),
        ("editTask", {"taskId": "hi", "prompt": "Hi {{item}}", "timeoutMs": 60_000}),
        ("runTask", {"taskId": "list"}),
        ("listRuns", {"taskId": "hi"}),
        ("getRun", {"taskId": "hi"}),
        ("listTasks", {}),
        ("scheduleTask", {"name": "wide", "prompt": "x", "agent": "model", "when": "in 1 hour", "allow": ["shell"]}),
    ]
    site.in_steps(*(site.api.bridged("tickwork", *call) for call in calls), site.api.say("All set."))

    # On a busy machine, Claude Code would begin its turn before the server has started.
    site.deployment.env["CLAUDE_CODE_MCP_STARTUP_WAIT_MS"] = "100000"
    claude("mcp", "add", "--scope", "user", "tickwork", "--", str(site.deployment.executable), "mcp")
    assert claude("-p", "Plan my week.", "--allowedTools", "mcp__tickwork").strip() == "All set."

    decoder = json.JSONDecoder()
    root, _, edited, _, runs, run, listed, refused = (decoder.raw_decode(text)[0] for text in site.results())
    assert (root["schedule"]["expression"], root["workdir"]) == ("0 9 * * 1-5", str(site.repo.path))
    assert (edited["after"], edited["timeoutMs"]) == ([root["taskId"]], 60_000)
    assert ([each["outcome"] for each in runs["runs"]], json.loads(run["reply"])) == (["completed"], ["Hi a", "Hi b"])
    assert len(listed["tasks"]) == 20 and listed["nextCursor"]
    assert "does not give the grant shell" in refused["error"]
