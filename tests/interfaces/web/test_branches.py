"""Landing, discarding and answering a branch on the page."""

import pytest

from support.repositories import Repo
from support.terminal import on_terminal


@pytest.fixture
def repo(deployment):
    return Repo(deployment.home / "project", {"a": "a\n"})


@pytest.fixture
def shown(scheduler, repo, visitor):
    """Runs an --each, and gives its path and the fields of the page to which the inbox links for its branch."""
    listing = scheduler.create({"agent": "shell", "userMessage": "echo x"})
    fields = {"agent": "shell", "workdir": str(repo.path), "worktree": True, "after": [listing.id], "each": True}
    path = "/tasks/" + scheduler.create({"userMessage": "echo new > {{item}}", **fields}).id
    scheduler.drain()
    link = f"{path}/branch?name={repo.branches()[0].replace('/', '%2F')}"
    assert link in visitor.get("/").html
    page = visitor.get(link)
    assert "+new" in page.text
    return path, {name: page.fields()[name] for name in ("branch", "commit")}


def test_landing_is_of_the_commit_that_was_shown(scheduler, repo, visitor, shown):
    path, fields = shown
    repo.git(
        "branch", "--force", fields["branch"], repo.git("commit-tree", "-mNext", "-p", fields["commit"], "main^{tree}")
    )
    for verb in ("land", "discard"):
        assert "has moved since you read it" in visitor.post(f"{path}/{verb}", **fields).text
    repo.git("branch", "--force", fields["branch"], fields["commit"])
    assert visitor.post(f"{path}/land", branch=fields["branch"]).status == 409
    landing = visitor.post(f"{path}/land", **fields).headers["Location"].rpartition("/")[2]
    scheduler.wait(landing)
    assert "Landed" in visitor.get(f"/tasks/{landing}").text
    assert (repo.files("main"), repo.branches()) == (["a", "x"], [])


def test_landing_is_shown_with_no_agent(scheduler, deployment, visitor, shown):
    landing = scheduler.land(shown[1]["branch"])
    path = f"/tasks/{landing.id}"
    pages = [
        visitor.get(each).text for each in ("/tasks", path, f"{path}/runs/{scheduler.runs(landing.id).items[0].id}")
    ]
    for text in (*pages, on_terminal(deployment, "task", "show", landing.id)):
        assert landing.user_message in text and landing.agent not in text


def test_discarded_branch_leaves_the_repository_and_the_inbox(repo, visitor, shown):
    path, fields = shown
    assert "Landed or discarded" not in visitor.get(path).text
    assert visitor.post(f"{path}/discard", reason="No.", **fields).status == 303
    assert f"{fields['branch']} Landed or discarded" in visitor.get(path).text
    assert (repo.files("main"), repo.branches()) == (["a"], [])
    assert fields["branch"] not in visitor.get("/").text
