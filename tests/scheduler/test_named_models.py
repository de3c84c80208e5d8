"""Agents named PROVIDER:MODEL, and a turn that moves between providers, with real workers and SDKs."""

import json

import pytest

from support.dialects import Say, call, call_ids, refuse
from support.model_server import ModelServer

HAIKU, MINI = "anthropic:claude-haiku-4-5", "openai:gpt-4.1-mini"


@pytest.mark.parametrize(("first", "second"), [(HAIKU, MINI), (MINI, HAIKU)])
def test_turn_moves_to_another_provider_after_a_tool_call_and_the_tool_ran_once(deployment, first, second):
    deployment.env |= {"ANTHROPIC_API_KEY": "dummy-anthropic-key", "OPENAI_API_KEY": "dummy-openai-key"}
    ran = call("shell", {"command": "echo ran >> log.txt; echo $((6*7))"}, thought="Let me count.")
    with ModelServer([ran, refuse(429, "Slow down", {"retry-after": "3600"})]) as one, ModelServer([Say("42")]) as two:
        deployment.configure({"agents": {first: {"url": one.url}, second: {"url": two.url}}})
        task = deployment.task("create", "--agent", first, "--fallback", second, "--allow", "shell", "Count.")
    runs = deployment.task("runs", task["id"], "--json")
    assert (task["result"], (deployment.home / "log.txt").read_text()) == ("42", "ran\n")
    assert [(run["agent"], run["costUsd"] > 0) for run in runs] == [(second, True), (first, True)]
    (request,) = two.requests
    calls, results = call_ids(request)
    assert len(calls) == 1 and calls == results and "Let me count" not in json.dumps(request)
    assert request["model"] == second.partition(":")[2]


def test_model_needs_no_settings_and_its_key_is_kept_from_its_tools(deployment):
    """Only the provider's address is replaced, in each process as it starts."""
    with ModelServer([call("shell", {"command": "echo key=$HF_TOKEN; cat key.txt"}), Say("done")]) as server:
        (deployment.home / "key.txt").write_text("dummy0hugging0face0key")
        (deployment.home / "sitecustomize.py").write_text(
            "from msgspec.structs import replace\nfrom tickwork.workers.providers import PROVIDERS\n"
            f"PROVIDERS['huggingface'] = replace(PROVIDERS['huggingface'], url={server.url!r})\n"
        )
        deployment.env |= {"HF_TOKEN": "dummy0hugging0face0key", "PYTHONPATH": str(deployment.home)}
        task = deployment.task("create", "--agent", "huggingface:maker/small:fastest", "--allow", "shell", "Look.")
    assert (task["result"], server.requests[0]["model"]) == ("done", "maker/small:fastest")
    assert "key=\n[redacted]" in server.requests[1].messages[-1]["content"]
    assert not (deployment.state_dir / "config.json").exists()
