"""Events and endings that the real programs cannot be made to give. `tests/real/coding` has the rest."""

import json
import os
from datetime import datetime

import pytest

from tickwork.workers.agents.coding import claude, codex
from tickwork.workers.agents.coding.program import Progress
from tickwork.workers.specs import Agent

CLAUDE_DONE = {"type": "result", "subtype": "success", "is_error": False, "result": "Done."}
CODEX_DONE = [
    {"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}},
    {"type": "turn.completed", "usage": {"input_tokens": 1, "output_tokens": 1}},
]
UNKNOWN = [
    "not JSON",
    [1],
    {"type": "novelty"},
    {"type": "assistant", "message": {"content": [7, {"type": "tool_use"}]}},
]


@pytest.fixture
def run(deployment):
    def run(name, events, code=0):
        lines = [event if isinstance(event, str) else json.dumps(event) for event in events]
        (deployment.home / "events").write_text("\n".join(lines))
        (deployment.home / name).write_text(f"#!/bin/sh\ncat {deployment.home}/events; exit {code}\n")
        (deployment.home / name).chmod(0o755)
        (deployment.home / "work").mkdir()
        deployment.env["PATH"] = f"{deployment.home}{os.pathsep}/usr/bin:/bin"
        return deployment.task("create", "--agent", name, "--message", "Work.", "--workdir", "work", code=None)

    return run


@pytest.mark.parametrize(("name", "ending"), [("claude", [CLAUDE_DONE]), ("codex", CODEX_DONE)])
def test_an_unknown_event_is_passed_over(run, name, ending):
    assert run(name, [*UNKNOWN, *ending])["result"] == "Done."


@pytest.mark.parametrize(
    ("name", "events", "code"),
    [
        ("claude", [], 0),
        ("claude", [CLAUDE_DONE | {"subtype": "paused"}], 0),
        ("claude", [CLAUDE_DONE], 3),
        ("codex", [CODEX_DONE[0], {"type": "turn.abandoned"}], 0),
    ],
)
def test_an_unknown_ending_is_no_success(run, name, events, code):
    assert run(name, events, code)["lastErrorCategory"] == "tool"


@pytest.mark.parametrize(
    ("words", "reset"),
    [
        ("Try again at 1:42 PM.", datetime(2027, 1, 2, 13, 43)),
        ("Upgrade to Pro, or try again at Jan 5th, 2027 12:05 AM.", datetime(2027, 1, 5, 0, 6)),
        ("Try again later.", datetime(2027, 1, 2, 10, 30)),
    ],
)
def test_the_reset_of_codexs_usage_limit_is_read_from_its_prose(words, reset):
    resets_at = codex.reset_time(f"You’ve hit your usage limit. {words}", datetime(2027, 1, 2, 10))
    assert resets_at == reset.timestamp() * 1000


@pytest.mark.parametrize("counted", [False, True])
def test_the_call_before_the_news_of_overage_is_billed_once(tmp_path, counted):
    program, progress = claude.Claude("claude", Agent(), {"CLAUDE_CONFIG_DIR": str(tmp_path)}, None), Progress()
    ending = {"type": "message_delta", "usage": {"output_tokens": 7}, "delta": {"stop_reason": "tool_use"}}
    program.read({"type": "stream_event", "event": ending}, progress)
    if counted:
        progress.calls.clear()
    for _ in range(2):
        info = {"status": "rejected", "resetsAt": 1, "isUsingOverage": True}
        program.read({"type": "rate_limit_event", "rate_limit_info": info}, progress)
    assert progress.overage and [call.output for call in (*progress.calls, *progress.rebilled)] == [7]
