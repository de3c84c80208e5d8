"""Which branch a reply goes on with. The agent is a command that adds its message to a file."""

import pytest

from support.repositories import Repo


@pytest.fixture
def repo(deployment):
    return Repo(deployment.home / "project", {"log": ""})


@pytest.fixture
def task(scheduler, configure, repo):
    configure(agents={"scribe": {"command": ["sh", "-c", "grep -v nothing >> log; true"]}})
    fields = {"agent": "scribe", "workdir": str(repo.path), "worktree": True, "userMessage": "job"}
    return scheduler.run(scheduler.create({**fields, "schedule": {"kind": "every", "everyMs": 3_600_000}}).id)


@pytest.fixture
def reply(scheduler, repo):
    """Gives the reply's run, and the file on its branch."""

    def reply(ref, text):
        (run,) = scheduler.runs(scheduler.wait(scheduler.reply(ref, text).id).id).items
        return run, run.branch and repo.git("show", f"{run.branch}:log").split()

    return reply


def test_replies_to_a_task_and_to_each_other_share_its_branch(task, reply, repo):
    first, _ = reply(task.id, "nothing")
    reply(first.task_id, "one")
    last, words = reply(task.id, "two")
    assert (words, [last.branch], last.warnings) == (["job", "one", "two"], repo.branches(), [])
    assert last.diffstat == "1 file changed, 3 insertions(+)"


def test_reply_goes_on_from_the_latest_slot_and_an_older_thread_keeps_its_branch(task, reply, scheduler):
    older, _ = reply(task.id, "old")
    scheduler.run(task.id)
    assert reply(task.id, "new")[1] == ["job", "new"]
    assert reply(older.task_id, "again")[1] == ["job", "old", "again"]


def test_reply_starts_from_the_base_with_a_warning_once_the_branch_is_gone(task, reply, repo):
    (gone,) = repo.branches()
    repo.git("branch", "-D", gone)
    run, words = reply(task.id, "one")
    assert (words, run.warnings) == (["one"], [f"The branch {gone} is gone, so this reply started again from main."])
    run, words = reply(task.id, "two")
    assert (words, run.warnings) == (["one", "two"], [])


def test_branch_that_the_owner_has_checked_out_is_built_on_and_not_moved(task, reply, repo):
    (branch,) = repo.branches()
    repo.git("switch", branch)
    repo.commit({"log": "job\nowner\n"})
    run, words = reply(task.id, "one")
    assert (run.branch, words) == (f"{branch}-2", ["job", "owner", "one"])
    assert f"so the work is on {branch}-2" in run.warnings[0]
    assert repo.git("show", f"{branch}:log") == "job\nowner"


def test_reply_that_breaks_the_check_is_no_success(task, scheduler):
    scheduler.edit(task.id, {"check": "! grep -q broken log"})
    reply = scheduler.wait(scheduler.reply(task.id, "broken").id)
    assert (reply.status, reply.last_error_category) == ("blocked", "check")
