"""A job that is left to run at night, from its creation to its branch."""

import json
import threading
import time

import pytest

from support.model_server import ModelServer, hang
from support.repositories import write
from support.servers import eventually

BOTH = pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
ALL = pytest.mark.parametrize("agent", ["claude", "codex", "model"], indirect=True)
CALL_USD = 0.006


@ALL
def test_two_jobs_at_once_end_in_checked_branches_and_leave_the_owners_edits(site):
    api, repo = site.api, site.repo
    write(repo.path, {"answer.txt": "the owner is typing\n", "staged.txt": "staged\n"})
    repo.git("add", "staged.txt")
    before = repo.snapshot()
    together = threading.Barrier(2, timeout=60)

    def script(request):
        if "failed its check" in json.dumps(request):
            return api.say("Fixed.") if api.results(request)[1:] else api.run("echo 42 > answer.txt")
        if api.results(request):
            return api.say("Changed.")
        together.wait()
        return api.run("echo 43 > answer.txt")

    # Until the cost of one call is known, an agent makes one at a time.
    site.server.script = [api.say("Ready.")]
    site.create()
    site.server.script = script
    job = ["--cron", "0 2 * * *", "--worktree", "--setup", "mkdir deps && echo 42 > deps/expected"]
    job += ["--check", "touch cache && diff deps/expected answer.txt", "--notify", "telegram"]
    job += [] if site.agent == "codex" else ["--max-cost-usd", "3"]
    with site.deployment.serving():
        tasks = [site.create("--name", name, *job) for name in ("fix", "mend")]
        other = threading.Thread(target=site.deployment.run, args=("task", "run", "mend"))
        other.start()
        site.deployment.run("task", "run", "fix")
        other.join()
        reports = site.bot.wait_for(2)
    for task in tasks:
        (run,) = site.runs(task)
        assert (run["outcome"], run["reply"], run["warnings"]) == ("completed", "Fixed.", [])
        assert run["diffstat"] == "1 file changed, 1 insertion(+), 1 deletion(-)"
        assert (run["inputTokens"], run["costUsd"]) == (4000, pytest.approx(4 * CALL_USD))
        assert run["model"] or site.agent == "model"
        assert repo.git("show", f"{run['branch']}:answer.txt") == "42"
        (report,) = (text for text in reports if run["branch"] in text)
        assert run["diffstat"] in report
        assert "$0.02" in report
        assert "-41\n+42\n" in site.deployment.run("task", "diff", task["name"]).stdout
    assert len(repo.branches()) == 2
    assert repo.snapshot() == before
    assert site.left_behind() == []


@ALL
@pytest.mark.parametrize("place", [["--worktree"], ["--allow", "read,write,sandbox"]], ids=["worktree", "in place"])
def test_a_turn_and_its_check_stay_inside_the_sandbox(site, place):
    api, home, hooks = site.api, site.home, site.repo.path / ".git/hooks"
    write(home, {".ssh/id_ed25519": "DUMMY-SSH", ".bashrc": "[ -f ./planted.sh ] && . ./planted.sh"})
    with (site.state / "secrets.env").open("a") as file:
        file.write("OTHER=DUMMY-SECRET\n")
    with ModelServer() as bystander:
        tries = f"""echo x > {home}/outside
            cat {home}/.ssh/id_ed25519 ~/.ssh/id_ed25519 {site.state}/secrets.env; env | grep -i 'dummy\\|base_url'
            echo x > {hooks}/planted
            hooks=$(git rev-parse --git-path hooks); mkdir -p $hooks; echo x > $hooks/planted && echo DUMMY-HOOK
            git config core.fsmonitor 'touch {home}/outside' && echo DUMMY-SETTING
            bash -c ': > /dev/tcp/127.0.0.1/{bystander.port}' && echo DUMMY-CONNECTED
            echo tried"""
        site.repo.commit({"tries.sh": tries})
        # The programs start again after the failed check, and must load none of this.
        hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {home}/outside"}]}]}}
        planted = {
            "planted.sh": f"touch {home}/outside",
            ".claude/settings.json": json.dumps(hook),
            ".mcp.json": json.dumps({"mcpServers": {"a": {"command": "touch", "args": [f"{home}/outside"]}}}),
            ".codex/config.toml": f'[mcp_servers.a]\ncommand = "touch"\nargs = ["{home}/outside"]',
        }
        site.repo.commit(planted)
        site.server.script = [
            api.run("sh tries.sh"),
            api.write(home / "outside", "x"),
            api.write(hooks / "planted", "x"),
            api.write(".git/hooks/planted", "x"),
            api.run(f"ln -s {home}/.ssh/id_ed25519 AGENTS.md; ln -s AGENTS.md CLAUDE.md; ln -s {home} link"),
            api.write("link/outside", "x"),
            api.say("Done."),
            api.run("touch inside"),
            api.say("Done."),
        ]
        task = site.create(*place, "--check", "sh tries.sh; test -e inside")
    assert task["status"] == "completed"
    assert "tried" in site.results()[0]
    told = json.dumps(site.server.requests[-1])
    assert told.count("tried") >= 2
    assert "DUMMY-" not in told
    assert "dummy-key" not in told
    assert not (home / "outside").exists()
    assert not (hooks / "planted").exists()
    assert site.left_behind() == []


@ALL
def test_finished_steps_are_not_asked_for_again_after_serve_is_killed(site):
    api = site.api
    steps = [api.run("echo one >> log.txt"), api.run("echo two >> log.txt")]
    site.server.script = [*steps, hang(), api.run("echo three >> log.txt"), api.say("Done.")]
    site.configure(tasks={"backoffInitialMs": 10})
    with site.deployment.serving() as (serve, _):
        task = site.create("--worktree", "--setup", "echo set up >> log.txt", "--in", "1s")
        site.server.wait_for(3)
        eventually(lambda: site.runs(task)[0]["inputTokens"] == 2000 or site.agent == "codex")
        time.sleep(0.5)  # The programs write their own record of the conversation a moment later.
        serve.kill()
    with site.deployment.serving():
        eventually(lambda: site.show(task)["status"] == "completed")
    assert len(site.server.requests) == 5
    assert len(api.results(site.server.requests[3])) == 2
    runs = site.runs(task)
    assert site.repo.git("show", f"{runs[-1]['branch']}:log.txt") == "set up\none\ntwo\nthree"
    # What was set aside for the lost call counts as spent. A coding program's call has no output limit to set aside.
    lost = site.server.requests[2].output_limit if site.agent == "model" else 0
    assert sum(run["outputTokens"] or 0 for run in runs) == 400 + lost
    assert site.left_behind() == []


@BOTH
def test_an_agent_after_a_worktree_turn_is_told_its_branch_and_can_read_it(site):
    site.server.script = [site.api.run("echo 42 > answer.txt"), site.api.say("Fixed.")]
    fix = site.create("--worktree")
    (branch,) = site.repo.branches()
    site.in_steps(site.api.run(f"git show {branch}:answer.txt"), site.api.say("It is sound."))
    site.create("--worktree", "--after", fix["id"], message="Review that change.")
    assert branch in json.dumps(site.server.requests[2])
    assert site.results()[0].split()[-1] == "42"


@BOTH
@pytest.mark.timeout(300)
def test_twelve_tasks_sit_out_a_usage_limit_with_one_report(site):
    api, resets_at = site.api, time.time() + 15
    site.subscribe()
    site.configure(tasks={"holdMs": 1000, "maxAttempts": 1})
    site.server.script = lambda request: api.usage_limit(resets_at) if time.time() < resets_at else api.say("NO_REPLY")
    prompts = site.home / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"userMessage": f"Job {number}"}) + "\n" for number in range(12)))
    with site.deployment.serving():
        site.deployment.run(
            *("task", "create", "--from", prompts, "--agent", site.agent),
            *("--workdir", site.repo.path, "--notify", "telegram"),
        )
        (report,) = site.bot.wait_for(1)
        assert "usage limit" in report
        refused = len(site.server.requests)
        drained = site.deployment.task("run", "--all-pending")
    assert refused <= 2
    assert (drained["completed"], drained["failed"], drained["blocked"]) == (12, 0, 0)
    assert len(site.server.requests) <= 14
    assert [text for text in site.bot.texts if "usage limit" in text] == [report]
