"""The manual's recipes that poll GitHub, run as they are printed. `gh` is scripted, and `claude` is a command."""

import json
import os
import re
import subprocess

import pytest

from support.deployment import ROOT
from support.outside import program
from support.repositories import Repo, write

GH = """#!/bin/sh
echo "$*" >> "$HOME/gh.log"
case "$*" in
"issue list --label agent --state open --limit 100 --json number,title,body") cat "$HOME/listing.json" ;;
"run list --branch main --limit 1 --json databaseId,conclusion --jq "*) shift 9; jq -c "$1" "$HOME/listing.json" ;;
"run view 42 --log-failed") echo "FAILED test_answer" ;;
"pr create --head tickwork/"*" --draft --fill") echo https://example.com/pull/1 ;;
*) exit 2 ;;
esac
"""


@pytest.fixture
def origin(deployment):
    return Repo(deployment.home / "origin", {"README": "\n"})


@pytest.fixture
def repo(deployment, origin):
    origin.git("clone", ".", "../project")
    return Repo(deployment.home / "project")


@pytest.fixture
def follow(deployment, repo):
    """Runs the commands under a heading. Gives a function that polls, with what GitHub lists then."""
    home = deployment.home
    write(home / "bin", {"gh": GH, "make": "#!/bin/sh\ntest -s asked\n"})
    for script in (home / "bin").iterdir():
        script.chmod(0o755)
    (home / "bin/tickwork").symlink_to(deployment.executable)
    deployment.env["PATH"] = f"{home / 'bin'}{os.pathsep}{deployment.env['PATH']}"
    deployment.configure({"agents": {"coder": {"command": ["sh", "-c", "cat > asked; echo Mend it"]}}})

    def poll(name, listing):
        (home / "listing.json").write_text(json.dumps(listing))
        deployment.run("task", "run", name)

    def follow(heading):
        commands = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)[1]
        commands = re.sub(r" --notify(-on)? \w+| --max-cost-usd \d+", "", commands).replace("claude", "coder")
        subprocess.run(["sh", "-ec", commands], cwd=repo.path, env=deployment.env, check=True)
        return poll

    return follow


def test_each_labelled_issue_becomes_one_draft_pull_request(deployment, origin, follow):
    poll = follow("Labelled issues to draft pull requests")
    issues = [{"number": number, "title": f"Title {number}", "body": "$(false)"} for number in (7, 8, 9)]
    for listed in ([], issues[:2], issues, issues):
        poll("issues", listed)
    branches = [f"tickwork/issue-{number}" for number in (7, 8, 9)]
    assert origin.branches() == re.findall(r"pr create --head (\S+)", (deployment.home / "gh.log").read_text())
    assert origin.branches() == branches
    assert "#8: Title 8 $(false)" in origin.git("show", "tickwork/issue-8:asked")


def test_failed_run_becomes_one_fix_that_lands(deployment, repo, follow):
    program("jq")
    poll = follow("A failed CI run to a fix")
    for run, conclusion in ((41, "success"), (42, ""), (42, "failure"), (42, "failure")):
        poll("failures", [{"databaseId": run, "conclusion": conclusion}])
    assert repo.branches() == ["tickwork/mend-42"]
    deployment.run("task", "land", "mend")
    assert "FAILED test_answer" in (repo.path / "asked").read_text()
