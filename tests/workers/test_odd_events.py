"""Events of the coding programs that have a known type and an odd value."""

import json

import pytest

from tickwork.workers.agents.coding import claude, codex
from tickwork.workers.agents.coding.program import Progress
from tickwork.workers.specs import Agent


@pytest.fixture
def read(tmp_path):
    def read(kind, event):
        environ = dict.fromkeys(("CLAUDE_CONFIG_DIR", "CODEX_HOME"), str(tmp_path))
        program, progress = kind("program", Agent(), environ, None), Progress()
        program.read_line(json.dumps(event).encode(), progress)
        program.read_files(progress, ended=True)
        return progress

    return read


@pytest.mark.parametrize("value", [7, -1, 1e30, float("nan")])
def test_an_impossible_count_or_cost_is_not_booked(read, value):
    delta = {"type": "message_delta", "usage": {"output_tokens": value}}
    booked = [
        read(claude.Claude, {"type": "stream_event", "event": delta}).calls,
        read(claude.Claude, {"type": "result", "total_cost_usd": value}).totals,
        read(codex.Codex, {"type": "turn.completed", "usage": {"output_tokens": value}}).totals,
    ]
    assert list(map(bool, booked)) == [value == 7] * 3


@pytest.mark.parametrize("thread", ["*", "--last", "../x"])
def test_a_threads_id_is_never_a_pattern_a_flag_or_a_path(read, thread):
    assert read(codex.Codex, {"type": "thread.started", "thread_id": thread}).conversation is None


def test_names_are_text_whatever_the_program_sent(read):
    assert read(claude.Claude, {"type": "assistant", "message": {"model": 5, "content": []}}).model == "5"
    item = {"type": "mcp_tool_call", "id": "c", "tool": 5, "arguments": {}, "status": "completed"}
    assert read(codex.Codex, {"type": "item.completed", "item": item}).steps[0].tool_calls[0].name == "5"
