"""Which of a program's words are its reply."""

import pytest

BOTH = pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
CLAUDE = pytest.mark.parametrize("agent", ["claude"], indirect=True)
CODEX = pytest.mark.parametrize("agent", ["codex"], indirect=True)
REPORT = "The answer was off by one, so I raised it to 42."


@BOTH
def test_no_words_and_no_tool_is_a_model_error_and_the_next_attempt_goes_on(site):
    site.server.script = [site.api.say("")]
    task = site.create("--max-attempts", "1", code=1)
    assert task["lastErrorCategory"] == "model"
    site.server.script = [site.api.say("Done.")]
    site.deployment.task("resume", task["id"])
    assert site.deployment.task("run", task["id"])["result"] == "Done."


@BOTH
def test_a_report_beside_the_last_call_reaches_the_owner_and_the_commit(site):
    site.in_steps(site.api.run("echo 42 > answer.txt", saying=[REPORT, "Saving it."]), site.api.say("See above."))
    task = site.create("--worktree")
    assert task["result"] == f"{REPORT}\n\nSaving it.\n\nSee above."
    assert REPORT in site.repo.git("log", "-1", site.runs(task)[0]["branch"])


@BOTH
def test_a_report_from_before_a_failed_check_reaches_the_owner_and_the_commit(site):
    api = site.api
    site.server.script = [api.say(REPORT), api.run("echo 42 > answer.txt"), api.say("Oops, fixed.")]
    task = site.create("--worktree", "--check", "grep -q 42 answer.txt")
    assert task["result"] == f"{REPORT}\n\nOops, fixed."
    assert REPORT in site.repo.git("log", "-1", site.runs(task)[0]["branch"])


@CLAUDE
def test_a_last_message_in_several_blocks_counts_whole(site):
    site.server.script = [site.api.say("TASK_FAILED: There is no such file.", "I looked everywhere.")]
    assert site.create(code=1)["lastErrorCategory"] == "gave_up"


@CODEX
def test_the_final_answer_alone_counts(site):
    site.server.script = [site.api.say("NO_REPLY", saying=["I will look."])]
    assert site.create()["result"] == "NO_REPLY"


@CODEX
def test_the_final_answer_counts_though_a_command_is_still_running(site):
    site.in_steps(site.api.run("sleep 100", wait_ms=250), site.api.say("TASK_FAILED: It hangs."))
    assert site.create("--allow", "sandbox", code=1)["lastErrorCategory"] == "gave_up"
