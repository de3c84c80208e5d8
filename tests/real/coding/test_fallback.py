"""One agent takes over another's turn, in the same checkout."""

import json
import time

import pytest

from support.coding_apis import Chat, Messages, Responses
from support.dialects import dialect

APIS = {"claude": Messages(), "codex": Responses(), "model": Chat()}
SPEAKER = {"messages": "claude", "responses": "codex", "chat": "model"}


@pytest.mark.parametrize(
    ("agent", "fallback"), [("claude", "codex"), ("codex", "claude"), ("claude", "model")], indirect=["agent"]
)
def test_fallback_finishes_on_the_same_branch_after_a_usage_limit_in_mid_turn(site, fallback):
    first, second = APIS[site.agent], APIS[fallback]
    scripts = {
        site.agent: iter(
            [first.run("echo one >> log.txt; echo wrote-$((40+1))"), first.usage_limit(time.time() + 3600)]
        ),
        fallback: iter([second.run("echo two >> log.txt"), second.say("Done."), second.say("It was.")]),
    }
    site.subscribe()
    site.server.script = lambda request: next(scripts[SPEAKER[dialect(request)]])
    task = site.create("--worktree", "--fallback", fallback, "--setup", "echo set up >> log.txt", "--check", "true")

    cut_off, finished = site.runs(task)
    assert (task["status"], task["agent"], task["attempts"]) == ("completed", site.agent, 1)
    assert (cut_off["agent"], finished["agent"]) == (site.agent, fallback)
    assert "usage limit" in finished["warnings"][0]
    assert site.repo.branches() == [finished["branch"]]
    assert site.repo.git("show", f"{finished['branch']}:log.txt") == "set up\none\ntwo"
    told = json.dumps(next(each for each in site.server.requests if SPEAKER[dialect(each)] == fallback))
    assert "Fix the answer." in told and "echo one" in told and "wrote-41" in told
    assert [run["outputTokens"] for run in (cut_off, finished)] == [100, 200]

    reply = site.deployment.task("reply", task["id"], "Was it hard?")
    assert (reply["result"], site.runs(reply)[-1]["agent"]) == ("It was.", fallback)
    assert "Done." in json.dumps(site.server.requests[-1])
    assert site.left_behind() == []
