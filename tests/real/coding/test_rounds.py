"""Rounds at a check, and a chain on one branch, with each real program and with a model."""

import json
import threading
import time

import pytest

from support.coding_apis import Messages, Responses
from support.dialects import dialect
from support.model_server import hang
from support.servers import eventually

ALL = pytest.mark.parametrize("agent", ["claude", "codex", "model"], indirect=True)
CHECK = "test $(cat answer.txt) = 44"
JOB = ("--worktree", "--check", CHECK, "--rounds", "50")
CALL_USD = 0.006


def each_round(site, command):
    """The agent runs the command once in each round, and then replies."""

    def script(request):
        failed = json.dumps(request).count("failed its check")
        return site.api.say("Raise the answer") if len(site.api.results(request)) > failed else site.api.run(command)

    site.server.script = script
    return script


RAISE = "echo $(($(cat answer.txt) + 1)) > answer.txt"


@ALL
def test_agent_works_until_the_check_passes_with_its_steps_counted_by_round(site):
    each_round(site, RAISE)
    steps = () if site.agent == "codex" else ("--max-steps", "2")
    (run,) = site.runs(site.create(*JOB, *steps, "--max-cost-usd", "5"))
    assert (run["outcome"], run["warnings"], run["costUsd"]) == ("completed", [], pytest.approx(6 * CALL_USD))
    assert CHECK in json.dumps(site.server.requests[0])
    assert site.repo.git("log", "--format=%s", f"main..{run['branch']}") == "Raise the answer"


@ALL
def test_rounds_share_one_limit_on_cost(site):
    each_round(site, "echo more >> notes.txt")
    (run,) = site.runs(site.create(*JOB, "--max-cost-usd", "0.027", code=1))
    assert run["errorCategory"] == "budget" and run["branch"]
    assert 4 <= len(site.server.requests) <= 6


@ALL
def test_agent_that_undoes_and_redoes_its_change_is_stopped_and_the_report_says_why(site):
    each_round(site, "echo $((83 - $(cat answer.txt))) > answer.txt")
    site.create(*JOB, "--notify", "telegram", code=1)
    assert "3 rounds in a row" in site.bot.wait_for(1)[0]
    assert len(site.server.requests) == 8


@ALL
def test_kill_in_a_later_round_repeats_no_finished_one(site):
    script, cut = each_round(site, RAISE), threading.Event()

    def hanging(request):
        if json.dumps(request).count("failed its check") == 2 and not cut.is_set():
            cut.set()
            return hang()
        return script(request)

    def resumed(request):
        return site.api.say("Done.") if len(site.api.results(request)) > 2 else site.api.run(RAISE)

    site.server.script = hanging
    with site.deployment.serving() as (serve, _):
        task = site.create("--worktree", "--check", CHECK, "--rounds", "3", "--in", "1s")
        eventually(cut.is_set)
        serve.kill()
    site.server.script = resumed
    site.deployment.run("task", "run", task["id"])
    assert site.repo.git("show", f"{site.runs(task)[-1]['branch']}:answer.txt") == "44"
    assert len(site.server.requests) == 7


@pytest.mark.parametrize("agent", ["claude"], indirect=True)
def test_fallback_goes_on_in_the_same_round_and_is_told_what_the_check_said(site):
    claude, codex = site.api, Responses()
    scripts = {
        "messages": iter([claude.run(RAISE), claude.say("One."), claude.usage_limit(time.time() + 3600)]),
        "responses": iter([codex.run(RAISE), codex.say("Two.")]),
    }
    site.subscribe()
    site.server.script = lambda request: next(scripts[dialect(request)])
    task = site.create("--worktree", "--check", CHECK, "--rounds", "2", "--fallback", "codex", code=1)
    assert "failed its check twice" in task["lastError"]
    assert "failed its check" in json.dumps(site.server.requests[3])
    assert site.repo.git("show", f"{site.runs(task)[-1]['branch']}:answer.txt") == "43"


@pytest.mark.parametrize("agent", ["model"], indirect=True)
def test_git_works_in_the_sandbox_of_a_shared_clone(site):
    site.repo.git("clone", "--shared", ".", site.home / "clone")
    site.repo.path = site.home / "clone"
    site.in_steps(site.api.run("git show HEAD:answer.txt"), site.api.say("Read."))
    site.create("--worktree")
    assert site.results()[0].split()[-1] == "41"


@pytest.mark.parametrize("agent", ["claude"], indirect=True)
def test_plan_implement_review_and_address_end_on_one_branch(site):
    commands = {
        "Plan": "echo 42 > plan.txt",
        "Implement": "cp plan.txt answer.txt",
        "Review": "git diff main...HEAD",
        "Address": "echo reviewed >> notes.txt",
    }
    seen, apis = {}, {"claude": Messages(), "codex": Responses()}

    def script(request):
        api = apis["codex" if dialect(request) == "responses" else "claude"]
        stage = next(stage for stage in commands if f"{stage} the answer." in json.dumps(request))
        seen[stage] = api.results(request)
        return api.say(f"{stage} done") if seen[stage] else api.run(commands[stage])

    site.server.script = script
    start = ("--cron", "0 0 1 1 *")
    for stage, site.agent in zip(commands, ("claude", "codex", "claude", "codex"), strict=True):
        site.create("--name", stage, "--worktree", *start, message=f"{stage} the answer.")
        start = ("--after", stage)
    site.deployment.run("task", "run", "Plan")
    (branch,) = site.repo.branches()
    assert "-41\n+42" in seen["Review"][0]
    assert site.repo.git("diff", "--name-only", "main", branch).split() == ["answer.txt", "notes.txt", "plan.txt"]
    log = site.repo.git("log", "--format=%s by %(trailers:key=Tickwork-Agent,valueonly,separator=)", f"main..{branch}")
    assert log.split("\n") == ["Address done by codex", "Implement done by codex", "Plan done by claude"]
