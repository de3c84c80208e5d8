"""A backlog of issues, from a polled command to the base, with no raw git."""

import json
import re

import pytest

# 1 and 2 conflict. 3 and 4 merge cleanly, and fail the check together.
WORK = {1: "echo one > answer.txt", 2: "echo two > answer.txt", 3: "touch left", 4: "touch right"}
REPAIRS = {2: "grep '<<<<<<<' answer.txt && echo both > answer.txt", 4: "test -e left && mv right centre"}
CHECK = 'test "$(cat issue)" = "{{item.number}}" && ! touch /etc/outside && ! { test -e left && test -e right; }'


@pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
def test_ten_issues_land_and_the_agent_mends_those_that_clash(site):
    api, repo, run = site.api, site.repo, site.deployment.run

    def script(request):
        said = json.dumps(request.get("input") or request.messages)
        number, is_repair = int(re.search(r"Issue\D+?(\d+)", said)[1]), "could not be landed" in said
        if len(api.results(request)) > is_repair:
            return api.say(f"{'Mend' if is_repair else 'Resolve'} issue {number}")
        return api.run(REPAIRS[number] if is_repair else WORK.get(number, f"touch file-{number}"))

    site.server.script = script
    listing = f"echo '{json.dumps([{'number': number} for number in range(1, 11)])}'"
    run("task", "create", "--name", "issues", "--agent", "shell", "--when", "yearly", listing)
    each = ("--name", "fix", "--after", "issues", "--each", "--once-per", "{{item.number}}", "--worktree")
    site.create(*each, "--setup", 'echo "{{item.number}}" > issue', "--check", CHECK, message="Issue {{item.number}}")
    with site.deployment.serving():
        run("task", "run", "issues")
        assert sorted(repo.branches()) == sorted(f"tickwork/fix-{number}" for number in range(1, 11))
        for number in range(1, 11):
            if number in REPAIRS:
                before = repo.git("rev-parse", "main")
                assert "land it again" in run("task", "land", f"tickwork/fix-{number}", code=1).stderr
                assert repo.git("rev-parse", "main") == before
            run("task", "land", f"tickwork/fix-{number}")
        calls = len(site.server.requests)
        run("task", "run", "issues")
    assert (repo.branches(), len(site.server.requests), repo.git("status", "--porcelain")) == ([], calls, "")
    assert repo.git("log", "--reverse", "--format=%s").split("\n")[1:] == [f"Resolve issue {n}" for n in range(1, 11)]
    assert (repo.path / "answer.txt").read_text() == "both\n"
    assert not any("right" in repo.files(commit) for commit in repo.git("rev-list", "main").split())
    (line,) = (report := json.loads(run("usage", "--json").stdout))["branches"]
    assert (line["landed"], line["costPerLandedUsd"]) == (10, pytest.approx(report["today"]["costUsd"] / 10))
