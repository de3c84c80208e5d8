"""An approval is for what was shown, and a one-shot that was not approved is no success."""

import json

import pytest

from support.repositories import Repo
from support.simulated import DAY, HOUR, MINUTE, every, failing, messages
from tickwork import Waiting


def pending(rig):
    assert rig.settle() == []
    (approval,) = rig.scheduler.approvals()
    return approval


def saying(text, **more):
    return lambda flight: flight.reply(text, **more)


def test_edit_of_a_value_after_the_approval_asks_again(rig):
    task = rig.create("deploy", agent="shell", ask=["run"], env={"TARGET": "staging"})
    rig.scheduler.approve(pending(rig).id)
    rig.scheduler.edit(task, {"env": {"TARGET": "production"}})
    rig.scheduler.approve(pending(rig).id)
    assert [flight.turn.options.env for flight in rig.settle()] == [{"TARGET": "production"}]


def test_edit_after_the_approval_of_a_call_asks_again(rig):
    task = rig.create(ask=["shell"], env={"TARGET": "staging"})
    rig.tick()[0].ask()
    rig.scheduler.approve(pending(rig).id)
    rig.scheduler.edit(task, {"env": {"TARGET": "production"}})
    assert [flight.go.decision.state for flight in rig.tick()] == ["open"]


def test_edit_of_the_name_alone_keeps_the_approval(rig):
    task = rig.create(ask=["run"])
    rig.scheduler.approve(pending(rig).id)
    rig.scheduler.edit(task, {"name": "deploy"})
    assert len(rig.settle()) == 1


@pytest.mark.parametrize("approved_first", [False, True])
@pytest.mark.parametrize("schedule", [None, every(DAY)])
def test_reply_that_revises_the_draft_asks_again_with_the_new_one(rig, approved_first, schedule):
    draft = rig.create("draft", schedule, session="both")
    post = rig.create("post", after=[draft], ask=["run"], session="both")
    rig.run_now(draft)
    rig.settle(saying("old"))
    first = pending(rig)
    assert first.arguments["input"] == ["old"]
    if approved_first:
        rig.scheduler.approve(first.id)
    reply = rig.scheduler.reply(draft, "Shorter, please.")
    assert rig.scheduler.approvals() == []
    (revising,) = rig.tick() or rig.tick()
    assert (revising.turn.task_id, rig.tick()) == (reply.id, [])
    assert f"{reply.id}, a reply" in rig.task(post).waiting
    revising.reply("new")
    second = pending(rig)
    assert second.arguments["input"] == ["new"]
    rig.scheduler.approve(second.id)
    assert [[each.text for each in flight.go.inputs] for flight in rig.settle()] == [["new"]]


def test_reply_that_adds_a_commit_asks_again_and_shows_that_commit(scheduler, configure, deployment):
    repo = Repo(deployment.home / "project", {"log": ""})
    configure(agents={"scribe": {"command": ["sh", "-c", "cat >> log"]}})
    fix = scheduler.create({"userMessage": "job", "agent": "scribe", "workdir": str(repo.path), "worktree": True})
    command = 'git rev-parse "$TICKWORK_BRANCH"'
    fields = {"agent": "shell", "workdir": str(repo.path), "after": [fix.id], "ask": ["run"]}
    push = scheduler.create({"userMessage": command, **fields})

    def shown():
        with pytest.raises(Waiting):
            scheduler.drain()
        (approval,) = scheduler.approvals()
        assert approval.arguments["commit"] == repo.git("rev-parse", approval.arguments["branch"])
        return approval

    first = shown()
    scheduler.approve(first.id)
    scheduler.reply(fix.id, "more")
    second = shown()
    assert second.arguments["commit"] != first.arguments["commit"]
    scheduler.approve(second.id)
    assert scheduler.wait(push.id).result.strip() == second.arguments["commit"]


@pytest.mark.parametrize("parent", ["task", "group:rows"])
@pytest.mark.parametrize(
    ("denied", "status", "ran"), [(True, "cancelled", ["any"]), (False, "failed", ["any", "failure"])]
)
def test_denied_or_lapsed_one_shot_stops_a_follower_that_wants_success(rig, parent, denied, status, ran):
    rig.scheduler.create_many(
        [{"userMessage": "a", "name": "task", "ask": ["run"]}, {"userMessage": "b"}], group="rows"
    )
    followers = {on: rig.create(on, after=[parent], on=on) for on in ("success", "failure", "any")}
    assert messages(rig.settle()) == ["b"]
    if denied:
        rig.scheduler.deny(pending(rig).id, "Not today.")
    assert sorted(messages(rig.live(DAY + HOUR))) == ran
    assert rig.task(followers["success"]).status == ("cancelled" if denied else "blocked")
    row, _ = rig.scheduler.results("rows")
    assert row.status == status and ("Not today." if denied else "Nobody approved") in row.last_error


def test_rows_that_a_guard_skips_say_so_and_skip_the_follower_of_their_group(rig):
    rig.scheduler.create_many([{"userMessage": "a"}, {"userMessage": "b"}], group="rows", defaults={"if": "false"})
    follower = rig.create("after", after=["group:rows"])
    assert messages(rig.settle(lambda flight: flight.end("skipped"))) == ["a", "b"]
    assert {(row.status, row.last_error) for row in rig.scheduler.results("rows")} == {
        ("skipped", "Its condition said that there was nothing to do.")
    }
    assert rig.outcomes(follower) == ["skipped"]


def test_prune_keeps_the_reply_that_a_waiting_follower_asks_about(rig):
    draft = rig.create("draft")
    rig.create("post", after=[draft], ask=["run"])
    rig.settle(saying("old"))
    rig.scheduler.reply(draft, "Shorter, please.")
    rig.settle(saying("new"))
    assert rig.scheduler.prune(0) == 0
    rig.scheduler.approve(pending(rig).id)
    assert [each.text for flight in rig.settle() for each in flight.go.inputs] == ["new"]


def test_each_that_was_resumed_restarts_its_items_once_a_reply_to_its_parent_has_ended(rig):
    parent = rig.create("list")
    each = rig.create("Read {{item}}", after=[parent], each=True, ask=["run"])
    rig.settle(saying("a"))
    rig.scheduler.approve(pending(rig).id)
    rig.settle(failing("tool"))
    rig.scheduler.resume(each)
    rig.scheduler.reply(parent, "Is that all?")
    rig.settle(saying("NO_REPLY"))
    rig.scheduler.approve(pending(rig).id)
    assert messages(rig.settle()) == ["Read a"] and rig.task(each).status == "completed"


def test_each_that_was_resumed_shows_the_items_that_it_keeps_though_a_reply_has_revised_the_list(rig):
    parent = rig.create("list")
    each = rig.create("Delete {{item}}", after=[parent], each=True, ask=["run"])
    rig.settle(saying("old"))
    rig.scheduler.approve(pending(rig).id)
    rig.settle(failing("tool"))
    rig.scheduler.reply(parent, "Not that one.")
    rig.settle(saying("new"))
    rig.scheduler.resume(each)
    approval = pending(rig)
    assert approval.arguments["input"] == ['["old"]']
    rig.scheduler.approve(approval.id)
    assert messages(rig.settle()) == ["Delete old"]


def test_cancel_of_a_recurring_task_whose_slot_was_denied_reaches_its_followers(rig):
    asking = rig.create(after=[rig.create("root", every(HOUR))], ask=["run"])
    last = rig.create(after=[asking])
    rig.live(HOUR)
    rig.scheduler.deny(pending(rig).id)
    rig.settle()
    rig.scheduler.cancel(asking)
    assert rig.task(last).status == "cancelled"


def test_follower_of_a_reply_is_asked_about_what_a_later_reply_in_the_thread_leaves(rig):
    draft = rig.create("draft")
    first = rig.scheduler.reply(draft, "Shorter, please.")
    rig.create("post", after=[first.id], ask=["run"])
    rig.settle(saying("short"))
    rig.scheduler.approve(pending(rig).id)
    rig.scheduler.reply(draft, "No, longer.")
    assert messages(rig.settle(saying("long"))) == ["No, longer."]
    assert pending(rig).arguments["input"] == ["long"]


@pytest.fixture
def siblings(rig, tmp_path):
    """A follower that asks to push its parent's branch, and a paused one that would continue that branch."""
    place = {"workdir": str(Repo(tmp_path / "project", {"a": ""}).path), "worktree": True, "allow": ["write"]}
    fix = rig.create("fix", **place)
    rig.create("git push", agent="shell", after=[fix], ask=["run"])
    polish = rig.create("polish", after=[fix], paused=True, **place)
    rig.settle(saying("fixed", branch=("tickwork/fix", "1 file", "aaaa")))
    return polish


@pytest.mark.parametrize("approved_meanwhile", [False, True])
def test_follower_that_continues_the_branch_makes_its_sibling_ask_again(rig, siblings, approved_meanwhile):
    read = pending(rig)
    rig.scheduler.resume(siblings)
    (polishing,) = rig.tick()
    if approved_meanwhile:
        rig.scheduler.approve(read.id)
        assert rig.tick() == []
    polishing.reply("polished", branch=("tickwork/fix", "2 files", "bbbb"))
    assert rig.live(MINUTE) == []
    if not approved_meanwhile:
        rig.scheduler.approve(read.id)
    assert (read.arguments["commit"], pending(rig).arguments["commit"]) == ("aaaa", "bbbb")


@pytest.mark.parametrize("same_tick", [False, True])
def test_sibling_does_not_commit_to_the_branch_while_an_approved_follower_runs(rig, siblings, same_tick):
    rig.scheduler.approve(pending(rig).id)
    started = [] if same_tick else rig.tick()
    rig.scheduler.resume(siblings)
    (first,) = started + rig.tick()
    rig.jump(MINUTE)
    assert rig.tick() == []
    first.reply()
    assert sorted(messages([first, *rig.live(HOUR)])) == ["git push", "polish"]


def test_reply_to_the_branch_of_one_item_revises_only_its_entry(scheduler, configure, deployment):
    repo = Repo(deployment.home / "project", {"log": ""})
    configure(agents={"scribe": {"command": ["sh", "-c", "echo x >> log; grep -o -m 1 'one\\|two\\|more' | head -1"]}})
    scheduler.create({"name": "list", "agent": "remind", "userMessage": "one\ntwo"})
    place = {"agent": "scribe", "workdir": str(repo.path), "worktree": True}
    fix = scheduler.create({"userMessage": "{{item}}", "after": ["list"], "each": True, **place})
    scheduler.create({"userMessage": "true", "agent": "shell", "after": [fix.id], "ask": ["run"]})

    def shown():
        with pytest.raises(Waiting):
            scheduler.drain()
        (approval,) = scheduler.approvals()
        return [reply.strip() for reply in json.loads(*approval.arguments["input"])], approval.arguments["branch"]

    replies, branches = shown()
    assert replies == ["one", "two"]
    scheduler.reply(branches.split()[0], "more")
    assert shown()[0] == ["more", "two"]
