"""The owner answers a coding agent's report."""

import json
import shutil

import pytest

from support.coding_apis import calls_paid_for
from support.model_server import hang

BOTH = pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
CLAUDE = pytest.mark.parametrize("agent", ["claude"], indirect=True)
CALL_USD = 0.006


def reply(site, task, text):
    return site.deployment.task("reply", task["id"], text)


@BOTH
def test_replies_resume_the_conversation_on_its_branch_and_pay_only_for_their_own_calls(site):
    api, words = site.api, ("one", "two", "three")
    site.server.script = [each for word in words for each in (api.run(f"echo {word} | tee -a log"), api.say("Done."))]
    first = site.create("--worktree")
    second = reply(site, first, "/also two")
    third = reply(site, second, "And three.")
    assert [result.split()[-1] for result in site.results()] == list(words)
    assert "/also two" in json.dumps(site.server.requests[2])
    (branch,) = site.repo.branches()
    assert site.repo.git("show", f"{branch}:log").split() == list(words)
    for (run,) in map(site.runs, (first, second, third)):
        assert (run["branch"], run["warnings"], run["inputTokens"]) == (branch, [], 2000)
        assert CALL_USD < run["costUsd"] < 2.1 * CALL_USD
    assert site.left_behind() == []


@BOTH
def test_retry_of_a_reply_counts_each_call_once(site):
    api = site.api
    site.configure(tasks={"backoffInitialMs": 10})
    site.server.script = [api.say("Ready."), api.run("true"), hang(), api.say("Done.")]
    answer = reply(site, site.create("--allow", "sandbox", "--timeout", "15s"), "Go on.")
    assert calls_paid_for(site, site.runs(answer)) == [2, 1]
    assert len(site.results()) == 1


@CLAUDE
def test_reply_has_the_whole_of_the_tasks_cost_limit(site):
    site.server.script = [site.api.run("true"), site.api.say("Done.")] * 2
    task = site.create("--allow", "sandbox", "--max-cost-usd", str(2.5 * CALL_USD))
    assert reply(site, task, "Again.")["result"] == "Done."


@BOTH
def test_reply_to_a_conversation_that_is_lost_is_shown_the_sessions_turns_and_warns(site):
    site.server.script = [site.api.say("The word is heron."), site.api.say("Heron.")]
    task = site.create()
    shutil.rmtree(site.home / (".claude/projects" if site.agent == "claude" else ".codex/sessions"))
    (run,) = site.runs(reply(site, task, "Which word?"))
    assert "started again" in run["warnings"][0]
    assert "The word is heron." in json.dumps(site.server.requests[-1])
    assert run["outputTokens"] == 100
