"""Landing and discarding branches in a real repository. Shell tasks write most of them, and a scripted model mends."""

import json
import os
import shutil
import subprocess

import psutil
import pytest

from support.model_server import tool_call
from support.repositories import Repo, write
from support.servers import eventually
from tickwork import BadInput, Conflict, Cron, Forbidden, NotFound
from tickwork.scheduler.diagnostics import inbox, usage

YEARLY = Cron("0 0 1 1 *")
GIT = shutil.which("git")


@pytest.fixture
def repo(deployment):
    return Repo(deployment.home / "project", {"a": "a\n", "b": "b\n"})


@pytest.fixture
def branch(scheduler, create):
    """Runs a new task, and gives its branch."""
    return lambda message, **fields: scheduler.runs(scheduler.run(create(message, **fields).id).id).items[0].branch


@pytest.fixture
def writer(model):
    """The model writes the file `a`, with whatever is in this dict when it is asked."""
    wanted = {"text": "agent\n"}

    def script(request):
        if request["messages"][-1]["role"] == "tool" or not wanted["text"]:
            return "Change a"
        return tool_call("files_write", {"path": "a", "content": wanted["text"]})

    model.script = script
    return wanted


def prompt_of(model):
    return json.dumps(model.requests[-1]["messages"])


def refused(scheduler, repo, act, *args, match, error=Conflict, **more):
    before = repo.git("for-each-ref"), repo.git("status", "--porcelain"), repo.git("diff")
    with pytest.raises(error, match=match):
        act(*args, **more)
    assert (repo.git("for-each-ref"), repo.git("status", "--porcelain"), repo.git("diff")) == before


def test_branch_becomes_one_commit_on_a_base_that_has_moved_and_uncommitted_work_stays(deployment, repo, branch):
    name = branch("echo new > a; echo Mend a", check="grep new a && touch by-product", name="fix")
    repo.commit({"c": "c\n"})
    moved = repo.git("rev-parse", "main")
    write(repo.path, {"b": "mine\n", "notes": "mine\n"})
    assert f"Landed {name} on main" in deployment.run("task", "land", "fix").stdout
    assert repo.git("log", "-1", "--format=%P %s") == f"{moved} Mend a"
    assert (repo.path / "a").read_text() == "new\n"
    assert repo.git("status", "--porcelain").split("\n") == ["M b", "?? notes"]
    assert (repo.branches(), list(deployment.state_dir.glob("worktrees/*"))) == ([], [])


def test_branches_that_fail_only_together_do_not_both_land(scheduler, repo, branch):
    check = "! { test -e x && test -e y; }"
    first, second = branch("touch x", check=check), branch("touch y", check=check)
    scheduler.land(first)
    refused(scheduler, repo, scheduler.land, second, match="fails `! {")


def test_each_task_that_wrote_to_the_branch_has_its_check_run(scheduler, repo, create):
    first = create("touch x", check="test -e made && ! test -e z", setup="touch made")
    second = create("touch y", after=(first.id,), check="true")
    scheduler.drain()
    (name,) = repo.branches()
    repo.commit({"z": ""})
    refused(scheduler, repo, scheduler.land, second.id, match="test -e made")
    repo.git("rm", "z")
    repo.commit({})
    scheduler.land(name)
    assert repo.files("main") == ["a", "b", "x", "y"]


def test_check_runs_in_the_subfolder_and_with_the_variables_of_its_task(scheduler, repo, branch):
    repo.commit({"part/c": ""})
    scheduler.land(branch("touch x", workdir=str(repo.path / "part"), env={"FILE": "x"}, check='ls "$FILE"'))
    assert "part/x" in repo.files("main")


def test_landing_is_neither_copied_nor_answered(scheduler, branch):
    landing = scheduler.start_landing(branch("touch x"))
    for act in (scheduler.copy, lambda ref: scheduler.reply(ref, "Again.")):
        with pytest.raises(BadInput, match="is a landing"):
            act(landing.id)


def test_remote_base_lands_on_the_branch_that_tracks_it_and_nothing_is_pushed(deployment, scheduler, repo, branch):
    origin = Repo(deployment.home / "origin")
    origin.git("pull", str(repo.path), "main")
    repo.git("remote", "add", "origin", str(origin.path))
    repo.git("fetch", "origin")
    name = branch("touch x", base="origin/main")
    refused(scheduler, repo, scheduler.land, name, match="none tracks it")
    repo.git("branch", "--set-upstream-to=origin/main")
    repo.git("switch", "-c", "other")
    origin.commit({"theirs": ""})
    scheduler.land(name)
    assert repo.git("rev-parse", "main^") == origin.git("rev-parse", "main")
    assert (repo.files("main"), repo.git("status", "--porcelain")) == (["a", "b", "theirs", "x"], "")
    assert not (repo.path / "x").exists()


@pytest.mark.parametrize(
    "mine", ["echo mine > a", "rm a", "echo mine > x", "echo mine > x; echo x > .git/info/exclude"]
)
def test_uncommitted_work_in_the_way_is_refused(scheduler, repo, branch, mine):
    name = branch("echo new | tee a > x")
    subprocess.run(["sh", "-c", mine], cwd=repo.path, check=True)
    refused(scheduler, repo, scheduler.land, name, match="in the way|would be overwritten")
    assert [file for file in "ax" if (repo.path / file).exists() and "new" in (repo.path / file).read_text()] == []


def test_base_that_moves_during_the_check_is_left_alone(scheduler, repo, branch):
    commit = f"git -C {repo.path} -c user.name=O -c user.email=o@example.com commit --allow-empty -m Meanwhile"
    name = branch("touch x", check=commit)
    with pytest.raises(Conflict, match="main moved while"):
        scheduler.land(name)
    assert (repo.files("main"), repo.branches()) == (["a", "b"], [name])


@pytest.mark.parametrize("verb", ["land", "discard"])
def test_only_the_owner_acts_and_only_on_a_free_branch_that_a_task_made(scheduler, repo, create, branch, verb):
    task, act = create("echo $TICKWORK_RUN_ID > x", schedule=YEARLY), getattr(scheduler, verb)
    refused(scheduler, repo, act, task.id, match="has no branch", error=NotFound)
    scheduler.run(task.id), scheduler.run(task.id)
    first, second = repo.branches()
    refused(scheduler, repo, act, task.id, match=f"Name the one you mean:\n{first}\n{second}", error=BadInput)
    repo.git("branch", "tickwork/mine", first)
    for foreign in ("tickwork/mine", "main"):
        refused(scheduler, repo, act, foreign, match="a branch that a task made", error=NotFound)
    refused(scheduler, repo, act, first, commit=repo.git("rev-parse", second), match="has moved")
    for caller in ("mcp", "http"):
        refused(scheduler, repo, getattr(scheduler.acting_for(caller), verb), first, match="owner", error=Forbidden)
    scheduler.start_landing(second)
    refused(scheduler, repo, act, second, match="turn under way")
    repo.git("switch", first)
    refused(scheduler, repo, act, first, match="is checked out")


def test_agent_mends_a_conflict_and_markers_that_it_leaves_never_land(
    deployment, scheduler, repo, branch, model, writer
):
    name = branch("Change a", agent="default", allow=("write",))
    repo.commit({"a": "owner\n"})
    base, writer["text"] = repo.git("rev-parse", "main"), None
    with pytest.raises(Conflict, match="conflicts with main in a"):
        scheduler.land(name)
    assert "conflicts with main in a" in prompt_of(model)
    assert "<<<<<<<" in repo.git("show", f"{name}:a")

    writer["text"] = "both\n"
    assert "land it again" in deployment.run("task", "land", name, code=1).stderr
    assert repo.git("rev-parse", "main") == base
    assert "-owner\n+both" in scheduler.diff(name)
    scheduler.land(name)
    assert (repo.git("rev-parse", "main^"), (repo.path / "a").read_text()) == (base, "both\n")
    assert "failed" not in inbox.read(scheduler).counts


def test_next_slot_hears_what_waits_and_why_a_branch_was_discarded(deployment, scheduler, repo, create, model, writer):
    task = create("Change a", agent="default", allow=("write",), schedule=YEARLY, fresh=True)
    for writer["text"] in "123":
        scheduler.run(task.id)
    gone, merged, waiting = repo.branches()
    tip = repo.git("rev-parse", gone)
    assert f"git branch {gone} {tip}" in deployment.run("task", "discard", gone, "--reason", "Too bold.").stdout
    repo.git("merge", "--squash", merged)
    repo.commit({})
    scheduler.run(task.id)
    waits, _, discards = prompt_of(model).partition("The owner discarded")
    assert f"- {waiting} " in waits and merged not in prompt_of(model)
    assert f"- {gone} " in discards and "reason: Too bold." in discards


def test_usage_and_the_inbox_follow_branches_however_they_end(deployment, scheduler, repo, create):
    listing = create("seq 5", worktree=False)
    each = create("touch {{item}}", after=(listing.id,), each=True, name="fix")
    scheduler.drain()

    def listed():
        return [(entry.count, entry.branches) for entry in inbox.read(scheduler).entries if entry.kind == "branch"]

    landed, merged, discarded, deleted, waiting = names = repo.branches()
    assert [(count, sorted(found)) for count, found in listed()] == [(5, names)]
    scheduler.land(landed)
    repo.git("merge", merged)
    repo.git("branch", "-d", merged)
    scheduler.discard(discarded)
    repo.git("branch", "-D", deleted)
    assert listed() == [(1, [waiting])]
    (line,) = usage.report(scheduler.state, 7).branches
    assert (line.id, line.landed, line.discarded, line.waiting) == (each.id, 2, 2, 1)
    assert "COST PER LANDED" in deployment.run("usage").stdout
    scheduler.land("fix")
    assert listed() == []


def test_inbox_counts_only_the_waiting_branches_of_a_group(scheduler, repo):
    shared = {"agent": "shell", "workdir": str(repo.path), "worktree": True}
    scheduler.create_many([{"userMessage": f"touch {n}", "key": n} for n in "xy"], group="rows", defaults=shared)
    scheduler.drain()
    for left in (2, 1):
        (entry,) = inbox.read(scheduler).entries
        assert (entry.counts, sorted(entry.branches)) == ({"branch": left}, repo.branches())
        scheduler.discard(repo.branches()[0])
    assert (inbox.read(scheduler).entries, inbox.read(scheduler).counts) == ([], {})


@pytest.fixture
def scribe(configure):
    configure(agents={"scribe": {"command": ["sh", "-c", "head -1 >> log; echo Noted"]}})


def test_reply_to_an_each_goes_on_with_one_branch_and_has_that_items_values(scheduler, repo, create, scribe):
    listing = create("seq 2", worktree=False, schedule=YEARLY)
    commands = {"setup": "echo {{item}} > wanted", "check": "grep -x {{item}} wanted && grep -x {{item}} log"}
    each = create("{{item}}", agent="scribe", after=(listing.id,), each=True, **commands)
    scheduler.run(listing.id)
    second = repo.branches()[1]
    with pytest.raises(BadInput, match=f"Name the one you mean(?s:.*){second}"):
        scheduler.reply(each.id, "more")
    scheduler.edit(listing.id, {"userMessage": "echo 3"})
    scheduler.run(listing.id)  # The earlier items go.
    assert scheduler.wait(scheduler.reply(second, "more").id).status == "completed"
    assert repo.git("show", f"{second}:log").split() == ["2", "more"]
    scheduler.land(second)
    assert repo.git("show", "main:log").split() == ["2", "more"]


@pytest.mark.parametrize("member", ["row", "item"])
def test_reply_that_mends_a_failed_member_completes_it(scheduler, repo, create, scribe, member):
    shared = {"agent": "scribe", "workdir": str(repo.path), "worktree": True, "check": "grep mended log"}
    if member == "row":
        group = scheduler.create_many([{"userMessage": "try"}], defaults=shared).group
    else:
        group = create("{{item}}", after=(create("echo try", worktree=False).id,), each=True, **shared).id
    scheduler.drain()
    (name,) = repo.branches()
    for text, status in (("not yet", "blocked"), ("mended", "completed")):
        scheduler.wait(scheduler.reply(name, text).id)
        assert [row.status for row in scheduler.results(group)] == [status]


@pytest.mark.parametrize(
    ("word", "when"),
    [("commit-tree", "after"), ("read-tree", "after"), ("merge", "before"), ("-d", "before"), ("-d", "after")],
)
def test_kill_leaves_the_base_whole_and_the_landing_then_ends(deployment, scheduler, repo, branch, word, when):
    """A stand-in for git stops at one command, until the scheduler is dead and its worker has killed all it can."""
    name, old = branch("echo new | tee a > x", check="test -e x"), repo.git("rev-parse", "main")
    write(repo.path, {"b": "mine\n"})
    reached, go = deployment.home / "reached", deployment.home / "go"
    wait = f"until test -e {go}; do echo $$ > {reached}.new; mv {reached}.new {reached}; sleep 0.02; done"
    pause = f'case " $* " in *" {word} "*) {wait};; esac'
    steps = [pause, f'{GIT} "$@"; code=$?'][:: 1 if when == "before" else -1]
    replace_git(deployment, *steps, "exit $code")
    landing = scheduler.start_landing(name)
    try:
        with deployment.serving() as (serve, _):
            eventually(reached.exists)
            worker = scheduler.runs(landing.id).items[0].worker_pid
            serve.kill()
            eventually(lambda: not is_alive(worker))
    finally:
        go.touch()
    eventually(lambda: not is_alive(int(reached.read_text())))
    landed = word in ("merge", "-d")
    assert (repo.git("rev-parse", "main") != old, (repo.path / "x").exists()) == (landed, landed)
    assert repo.git("status", "--porcelain") == "M b"
    assert landed or repo.branches() == [name]
    assert scheduler.wait(landing.id).status == "completed"
    assert (repo.git("rev-parse", "main^"), repo.branches(), repo.git("status", "--porcelain")) == (old, [], "M b")
    assert usage.report(scheduler.state, 1).branches[0].landed == 1


def test_git_that_is_too_old_is_named(deployment, repo, branch):
    name = branch("touch x")
    replace_git(deployment, 'case "$*" in *" version") echo git version 2.37.1; exit;; esac', f'exec {GIT} "$@"')
    assert "needs git 2.38 or later, and this is git 2.37.1" in deployment.run("task", "land", name, code=1).stderr
    assert repo.branches() == [name]


def test_git_that_is_killed_while_it_writes_the_files_leaves_them_as_they_were(deployment, repo, branch):
    """Git writes files in the order of their names, and the filter of `m` kills it."""
    repo.commit({"gone": "gone\n", "m": "m\n", "z": "z\n", ".gitattributes": "m filter=fatal\n"})
    name, armed = branch("rm gone; mkdir d; echo new | tee a d/new m > z; ln -s a link"), deployment.home / "armed"
    write(repo.path, {"b": "mine\n"})
    replace_git(deployment, f'case " $* " in *" merge "*) echo $$ > {armed};; esac', f'exec {GIT} "$@"')
    repo.git("config", "filter.fatal.smudge", f"if test -e {armed}; then kill $(cat {armed}); rm {armed}; fi; cat")
    assert "git merge failed" in deployment.run("task", "land", name, code=1).stderr
    assert (repo.git("status", "--porcelain"), (repo.path / "d").exists()) == ("M b", False)
    repo.git("config", "--unset", "filter.fatal.smudge")
    deployment.run("task", "land", name)
    assert (repo.git("status", "--porcelain"), (repo.path / "z").read_text()) == ("M b", "new\n")


@pytest.mark.parametrize("since", ["nothing", "edited", "indexed"])
def test_next_landing_undoes_what_a_power_cut_left_but_keeps_later_edits(scheduler, repo, branch, since):
    name = branch("echo new | tee a b > x")
    write(repo.path, {".git/tickwork-landing": f"{repo.git('rev-parse', 'main^{tree}')} {name} {repo.path}"})
    if since == "indexed":
        repo.git("read-tree", "-m", "-u", "main", name)
    else:
        write(repo.path, {"a": "mine\n" if since == "edited" else "new\n", "b": "ne"})
    if since == "edited":
        with pytest.raises(Conflict, match=r"in the way: a\."):
            scheduler.land(name)
        assert (repo.git("status", "--porcelain"), (repo.path / "a").read_text()) == ("M a", "mine\n")
    else:
        scheduler.land(name)
        assert (repo.git("status", "--porcelain"), (repo.path / "b").read_text()) == ("", "new\n")


def replace_git(deployment, *lines):
    write(folder := deployment.home / "bin", {"git": "\n".join(["#!/bin/sh", *lines, ""])})
    (folder / "git").chmod(0o755)
    deployment.env["PATH"] = f"{folder}{os.pathsep}{deployment.env['PATH']}"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_landing_a_group_lists_its_branches(scheduler, repo):
    defaults = {"agent": "shell", "workdir": str(repo.path), "worktree": True}
    scheduler.create_many([{"userMessage": "echo new > a"}], group="code", defaults=defaults)
    scheduler.drain(group="code")
    with pytest.raises(BadInput, match=r"The group 'code' has a branch that awaits review.*\ntickwork/"):
        scheduler.land("code")
