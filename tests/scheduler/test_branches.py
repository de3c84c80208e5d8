"""What a branch is named, what its commit says, and where it starts. The `shell` agent needs no sandbox."""

import re
from unittest.mock import patch

import pytest

from support.repositories import Repo
from tickwork import Cron
from tickwork.common.errors import BadInput
from tickwork.workers.worktrees.repository import Git, Repository

YEARLY = Cron("0 0 1 1 *")
DAY = r"\d{4}-\d\d-\d\d"


@pytest.fixture
def repo(deployment):
    return Repo(deployment.home / "project", {"a.txt": "a\n", "src/b.txt": "b\n"})


@pytest.fixture
def run(scheduler, create):
    return lambda *message, **fields: scheduler.runs(scheduler.wait(create(*message, **fields).id).id).items[0]


def clone(repo, *options):
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", *options, repo.path.as_uri(), repo.path.with_name("clone"))
    return Repo(repo.path.with_name("clone"))


def test_each_slot_of_a_day_has_its_own_branch_and_no_name_is_used_again(scheduler, repo, create):
    task = create("ls; touch new", name="fix", schedule=YEARLY)
    replies = [scheduler.run(task.id).result for _ in range(2)]
    first, second = repo.branches()
    assert re.fullmatch(f"tickwork/fix-{DAY}", first) and second == f"{first}-2"
    assert "new" not in replies[1]
    repo.git("branch", "-D", first, second)
    scheduler.run(task.id)
    assert repo.branches() == [f"{first}-3"]


def test_items_and_rows_are_named_for_their_keys(deployment, scheduler, repo, create):
    root = create("printf '103\\n../A b.lock\\nA b lock\\n'", schedule=YEARLY, worktree=False)
    create("touch new", name="backlog", after=(root.id,), each=True, once_per="{{item}}")
    scheduler.run(root.id)
    (rows := deployment.home / "rows.csv").write_text("id\n7\n")
    flags = ["--group", "bugs", "--key", "id", "--agent", "shell", "--worktree", "--workdir", repo.path]
    deployment.run("task", "create", "--from", rows, *flags, "touch {{id}}")
    deployment.run("task", "run", "--group", "bugs")
    names = ["backlog-103", "backlog-a-b-lock", "backlog-a-b-lock-2", "bugs-7"]
    assert repo.branches() == [f"tickwork/{name}" for name in names]


def test_commit_has_the_summary_and_trailers_for_the_agent_and_the_run(run, repo):
    ended = run("touch new; printf '## Add a file\\n\\nIt was missing.'")
    subject, body, trailers = repo.git("log", "-1", "--format=%s%x00%b%x00%(trailers)", ended.branch).split("\0")
    assert (subject, body.split("\n")[0]) == ("Add a file", "It was missing.")
    assert trailers.startswith(f"Tickwork-Agent: shell\nTickwork-Run: {ended.id}\n")


def test_resumed_task_goes_on_with_the_branch_of_its_failed_run(scheduler, repo, run):
    failed = run("echo go >> n; test $(wc -l < n) = 2")
    scheduler.resume(failed.task_id)
    assert scheduler.wait(failed.task_id).status == "completed"
    assert repo.branches() == [failed.branch]


def test_followers_continue_their_parents_branch_unless_they_name_a_base(scheduler, repo, create):
    plan = create("echo plan > work", schedule=YEARLY)
    review = create("cat work", after=(plan.id,))
    address = create("echo address >> work", after=(review.id,))
    apart = create("ls", after=(plan.id,), base="main")
    elsewhere = create("ls", after=(plan.id,), workdir=str(Repo(repo.path.with_name("other"), {"o": ""}).path))
    scheduler.run(plan.id)
    (branch,) = repo.branches()
    assert repo.git("show", f"{branch}:work") == "plan\naddress"
    runs = [scheduler.runs(task.id).items[0] for task in (review, address, apart, elsewhere)]
    assert [(run.reply, run.warnings) for run in runs] == [("plan", []), ("", []), ("a.txt\nsrc", []), ("o", [])]
    assert [run.branch for run in runs] == [branch, branch, None, None]


def test_remote_base_is_fetched_first_and_a_failed_fetch_is_a_warning(repo, run):
    local = clone(repo)
    repo.commit({"a.txt": "newer\n"})
    job = {"workdir": str(local.path), "base": "origin/main"}
    fetched = run("cat a.txt", **job)
    assert (fetched.reply, fetched.warnings, local.git("show", "main:a.txt")) == ("newer", [], "a")
    repo.path.rename(repo.path.with_name("gone"))
    stale = run("cat a.txt", **job)
    assert (stale.reply, stale.outcome) == ("newer", "completed")
    assert "origin/main could not be fetched" in stale.warnings[0]


def test_sparse_clone_with_no_blobs_is_checked_out_whole(repo, run):
    local = clone(repo, "--filter=blob:none", "--sparse")
    ended = run("echo more >> src/b.txt", workdir=str(local.path))
    assert local.git("show", f"{ended.branch}:src/b.txt") == "b\nmore"
    assert not (local.path / "src").exists()


def test_branch_named_tickwork_and_a_base_that_cannot_move_are_refused_with_the_fix(repo, create):
    repo.git("switch", "--detach")
    root = create(schedule=YEARLY, base="main")
    for start in ({"schedule": YEARLY}, {"after": (root.id,)}):
        with pytest.raises(BadInput, match="--base"):
            create(**start)
    assert create().base == repo.git("rev-parse", "HEAD")
    repo.git("branch", "tickwork")
    with pytest.raises(BadInput, match="git branch -m"):
        create()


def test_files_of_a_repository_that_the_turn_made_and_committed_are_kept(repo, run):
    inner = (
        "git init -q lib; touch lib/work; git -C lib add .; git -C lib -c user.name=A -c user.email=a@b commit -qm A"
    )
    assert "lib/work" in repo.files(run(f"{inner}; git add lib; git commit -qm Outer").branch)


@pytest.mark.parametrize("how", ["git switch -qc side; git commit -qm Side; git switch -q -", "git stash -q"])
def test_work_that_the_turn_left_on_another_ref_is_kept_with_a_warning(repo, run, how):
    ended = run(f"touch work; git add work; {how}")
    (side,) = repo.branches()
    assert "work" in repo.files(side) and side in ended.warnings[0]


def test_each_waiting_branch_is_judged_once_however_many_items_ask(repo):
    for number in range(12):
        repo.git("switch", "--create", f"tickwork/fix-{number}", "main")
        (repo.path / "a.txt").write_text(str(number))
        repo.git("commit", "--all", "--message", f"Fix\n\nTickwork-Task: t-1\nTickwork-Slot: t-{number}@5")
    repository = Repository(repo.path)
    assert len(repository.unreviewed("t-1", "main", but_slot=6)) == 12
    with patch.object(Git, "__call__", autospec=True, side_effect=Git.__call__) as git:
        assert len(repository.unreviewed("t-1", "main", but_slot=6)) == 12
    assert git.call_count < 12
    assert repository.unreviewed("t-1", "main", but_slot=5) == []
