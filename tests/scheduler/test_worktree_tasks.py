"""Tasks with --worktree, through the command. The `shell` agent needs no sandbox."""

import json
from unittest.mock import patch

import pytest

from support.bot_api import BotApi
from support.model_server import tool_call
from support.repositories import Repo
from support.servers import eventually
from tickwork import Cron, NewTask
from tickwork.common import disk
from tickwork.common.errors import BadInput, Forbidden
from tickwork.scheduler import Scheduler
from tickwork.scheduler.leader.housekeeping import Sweeper
from tickwork.scheduler.requests.rights import Caller

YEARLY = Cron("0 0 1 1 *")


@pytest.fixture
def repo(deployment):
    return Repo(deployment.home / "project", {"a.txt": "a\n"})


@pytest.fixture
def bot(deployment, configure):
    with BotApi() as bot:
        bot.set_up(deployment.state_dir)
        configure(telegram=bot.settings)
        yield bot


def checkouts(deployment):
    return list(deployment.state_dir.glob("worktrees/*"))


def test_a_retry_goes_on_in_the_same_checkout_and_a_failed_slot_keeps_its_branch(
    deployment, scheduler, repo, create, bot
):
    message = "cat ready >> tries; exit 75"
    task = create(message, setup="echo ready >> ready", max_attempts=2, notify="telegram")
    assert scheduler.wait(task.id).status == "failed"
    last = scheduler.runs(task.id).items[0]
    assert repo.git("show", f"{last.branch}:tries") == "ready\nready"
    assert last.diffstat == "1 file changed, 2 insertions(+)"
    assert last.branch in bot.wait_for(1)[0]
    assert "+ready" in deployment.run("task", "diff", task.id).stdout
    assert checkouts(deployment) == []


def test_with_no_change_there_is_no_branch_and_the_report_says_so(deployment, scheduler, repo, create, bot):
    task = scheduler.wait(create("echo fine", notify="telegram").id)
    assert "no branch" in bot.wait_for(1)[0]
    assert repo.branches() == []
    assert "has no branch" in deployment.run("task", "diff", task.id, code=None).stderr


def test_a_failed_setup_runs_no_turn_and_leaves_nothing(deployment, scheduler, repo, create):
    task = scheduler.wait(create("touch ran", setup="touch half; echo no lock file >&2; exit 2").id)
    assert task.last_error == "The --setup command exited with code 2: no lock file"
    assert (repo.branches(), checkouts(deployment)) == ([], [])


@pytest.mark.parametrize("ending", ["killed", "cancelled"])
def test_the_work_of_a_turn_that_is_cut_off_for_good_is_kept(deployment, scheduler, repo, create, ending):
    with deployment.serving() as (serve, _):
        task = create("echo 1 > begun; sleep 100", no_repeat=True)
        eventually(lambda: list(deployment.state_dir.glob("worktrees/*/files/*/begun")))
        serve.kill() if ending == "killed" else scheduler.cancel(task.id)
    with deployment.serving():
        eventually(lambda: not checkouts(deployment))
    assert "begun" in repo.files(scheduler.runs(task.id).items[0].branch)


def test_a_checkout_that_the_leader_finishes_says_what_it_left_out(deployment, scheduler, repo, create):
    repo.commit({".gitattributes": "*.secret filter=locked\n"})
    repo.git("config", "filter.locked.required", "true")
    with deployment.serving() as (serve, _):
        task = create("echo 1 > a.secret; echo 1 > begun; sleep 100", no_repeat=True)
        eventually(lambda: list(deployment.state_dir.glob("worktrees/*/files/*/begun")))
        serve.kill()
    with deployment.serving():
        eventually(lambda: not checkouts(deployment))
    run = scheduler.runs(task.id).items[0]
    assert repo.git("diff", "--name-only", "main", run.branch) == "begun"
    assert any("a.secret is not on the branch" in warning for warning in run.warnings)


def test_cancelling_between_attempts_removes_the_checkout_with_no_scheduler(deployment, scheduler, create, configure):
    configure(tasks={"backoffInitialMs": 600_000, "backoffMaxMs": 600_000})
    task = create("touch begun; exit 75")
    deployment.run("task", "tick", code=None)
    assert checkouts(deployment)
    scheduler.cancel(task.id)
    assert checkouts(deployment) == []


def test_slots_are_skipped_with_one_report_while_ten_branches_await_review(scheduler, repo, create, bot):
    task = create("echo $TICKWORK_RUN_ID > new", schedule=YEARLY, notify="telegram")
    scheduler.run(task.id)
    (first,) = repo.branches()
    for number in range(9):
        repo.git("branch", f"tickwork/older-{number}-{task.id[-8:]}", first)
    for _ in range(2):
        scheduler.run(task.id)
    skipped = scheduler.runs(task.id).items[0]
    assert (skipped.outcome, skipped.count) == ("skipped", 2)
    assert "10 branches" in skipped.error
    repo.git("merge", "--squash", first)
    repo.commit({})
    scheduler.run(task.id)
    assert scheduler.runs(task.id).items[0].branch
    assert ["await review" in text for text in bot.wait_for(3)] == [False, True, False]


def test_a_channel_further_down_the_chain_hears_that_branches_await_review(scheduler, repo, create, bot):
    task = create("touch new", name="fix", schedule=YEARLY)
    create(after=(task.id,), worktree=False, notify="telegram", notify_on="failure")
    scheduler.run(task.id)
    for number in range(9):
        repo.git("branch", f"tickwork/older-{number}-{task.id[-8:]}", repo.branches()[0])
    for _ in range(2):
        scheduler.run(task.id)
    (report,) = bot.texts
    assert "Name: fix" in report and "10 branches" in report


def test_items_all_get_branches_and_those_of_earlier_slots_count_against_their_task(scheduler, repo, create):
    root = create("seq 11", schedule=YEARLY, worktree=False)
    task = create("echo {{item}} > new", name="fix", after=(root.id,), each=True)
    for _ in range(2):
        scheduler.run(root.id)
    second, first = scheduler.runs(task.id).items
    assert (first.outcome, second.outcome) == ("completed", "failed")
    assert "11 branches of this task await review" in second.error
    assert [branch.startswith("tickwork/fix-") for branch in repo.branches()] == [True] * 11


@pytest.mark.parametrize("ending", ["echo NO_REPLY", "test {{item}} = 1"], ids=["silent", "one fails"])
def test_the_report_and_the_diff_of_an_each_have_its_items_branches(scheduler, repo, create, bot, ending):
    root = create("seq 2", schedule=YEARLY, worktree=False)
    task = create("echo item {{item}} > new; " + ending, after=(root.id,), each=True, notify="telegram")
    scheduler.run(root.id)
    (report,), (first, second) = bot.wait_for(1), repo.branches()
    assert first in report and second in report and "no branch" not in report
    assert all(text in scheduler.diff(task.id) for text in (first, second, "+item 1", "+item 2"))
    repo.git("branch", "-D", first)
    assert scheduler.diff(task.id).count("+item") == 1


def test_a_command_after_an_each_gets_the_branches_of_that_slots_items(scheduler, repo, create):
    root = create("test -e done || seq 3; touch done", schedule=YEARLY, worktree=False)
    fix = create("test {{item}} = 2 || touch new", after=(root.id,), each=True)
    push = create('echo "$TICKWORK_BRANCH"', after=(fix.id,), on="any", worktree=False)
    for _ in range(2):
        scheduler.run(root.id)
    with_no_items, with_items = scheduler.runs(push.id).items
    assert len(repo.branches()) == 2
    assert (sorted(with_items.reply.split("\n")), with_no_items.reply) == (repo.branches(), "")


def test_no_thread_is_started_for_a_checkout_that_is_in_use_or_awaits_a_retry(deployment, scheduler, create):
    task, parent = create(schedule=YEARLY), deployment.state_dir / "worktrees"
    (parent / f"{task.id}@{task.scheduled_for}").mkdir(parents=True)
    with disk.held_folder(parent / "t-other@1"), patch("threading.Thread") as thread:
        Sweeper(scheduler.state, print).finish()
    assert not thread.called
    Sweeper(scheduler.state, print).finish()
    assert [path.name for path in checkouts(deployment)] == [f"{task.id}@{task.scheduled_for}"]


def test_a_models_tools_work_in_the_checkout_and_its_follow_ups_get_one(scheduler, repo, create, model):
    model.script = [
        tool_call("files_write", {"path": "b.txt", "content": "b\n"}),
        tool_call("git_status"),
        tool_call("tasks_schedule", {"userMessage": "More.", "inSeconds": 600, "name": "more"}),
        "Done.",
    ]
    task = scheduler.wait(create(agent="default", allow=("read", "write", "tasks"), setup="true").id)
    assert "?? b.txt" in model.requests[2].last
    assert "b.txt" in repo.files(scheduler.runs(task.id).items[0].branch)
    assert not (repo.path / "b.txt").exists()
    follow_up = scheduler.get("more")
    assert (follow_up.worktree, follow_up.base, follow_up.setup) == (True, "main", None)


def test_the_base_stays_the_branch_that_was_current_at_creation(deployment, scheduler, repo):
    file = deployment.home / "tasks.toml"
    file.write_text(
        '[[task]]\nname = "t"\nagent = "shell"\nmessage = "ls"\nevery = "1d"\nworktree = true\nworkdir = "project"\n'
    )
    deployment.run("apply", file)
    repo.git("switch", "--create", "other")
    repo.commit({"other.txt": "other\n"})
    deployment.run("apply", file)
    assert scheduler.run("t").result == "a.txt"
    assert scheduler.edit("t", {"worktree": False}).base is None


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"workdir": "/"}, "git init"),
        ({"base": "mian"}, "--base, such as main"),
        ({"worktree": False, "setup": "true"}, "Add --worktree"),
        ({"agent": "default", "allow": ("net",)}, "Add sandbox"),
        ({"agent": "codex", "max_tokens": 3000}, "--timeout"),
    ],
)
def test_what_cannot_work_is_refused_at_creation(scheduler, create, fields, fix):
    with pytest.raises(BadInput, match=fix):
        create(**fields)
    assert scheduler.list().items == []


def test_a_missing_program_or_sandbox_is_refused_at_creation(deployment):
    deployment.env["PATH"] = str(deployment.home)
    for flags, fix in ((("--agent", "claude"), "npm install"), (("--allow", "sandbox"), "install bubblewrap")):
        assert fix in deployment.run("task", "create", "--message", "x", *flags, code=None).stderr
    assert json.loads(deployment.run("task", "list", "--json").stdout) == []


@pytest.mark.parametrize(
    "fields", [{"agent": "claude"}, {"worktree": True}, {"worktree": True, "allow": ("read",), "setup": "true"}]
)
def test_rights_do_not_grow_through_an_interface(scheduler, repo, fields):
    remote = Scheduler.on(scheduler.state, Caller(origin="http", workdir=str(repo.path)))
    with pytest.raises(Forbidden):
        remote.create(NewTask(user_message="x", **fields))


def test_commands_do_not_inherit_the_marks_of_a_parent_coding_agent(deployment):
    deployment.env |= {"CLAUDECODE": "1", "CODEX_THREAD_ID": "1", "CODEX_HOME": "kept"}
    message = "echo $CLAUDECODE$CODEX_THREAD_ID$CODEX_HOME"
    assert deployment.task("create", "--agent", "shell", "--message", message)["result"] == "kept"
