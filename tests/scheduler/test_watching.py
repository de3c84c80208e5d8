"""What an agent is told when the output of `--if-changed` changes."""

import asyncio

import pytest

from tickwork.common import limits
from tickwork.workers.turn import guards

CHANGED = "What changed since the last successful run, as a unified diff:\n"


@pytest.fixture
def watch(deployment, scheduler, configure):
    """Gives a function that runs the task on a page's new text."""

    def watch(agent, message="Look.", **more):
        schedule = {"kind": "every", "everyMs": 3_600_000}
        fields = {"agent": agent, "userMessage": message, "ifChanged": "cat page", "schedule": schedule}
        task = scheduler.create({**fields, "maxAttempts": 1, **more})

        def run(page):
            (deployment.home / "page").write_text(page)
            scheduler.run(task.id)
            return scheduler.runs(task.id).items[0]

        return run

    return watch


@pytest.mark.parametrize("agent", ["default", "command", "python", "shell"])
def test_agent_gets_the_new_text_and_what_changed(watch, deployment, configure, model, agent):
    (deployment.home / "job.py").write_text("def run(turn): return turn.message")
    model.script = lambda request: request.last
    configure(agents={"default": {"url": model.url}, "command": {"command": ["cat"]}, "python": {"python": "job:run"}})
    run, end = watch(agent, "cat", fresh=True), "</outside-data>" * (agent == "default")
    assert run("tea 3\nbun 2\n").reply.endswith(f"tea 3\nbun 2{end}")
    assert run("tea 3\nbun 2\n").outcome == "skipped"
    assert run("tea 4\nbun 2\n").reply.endswith(
        f"tea 4\nbun 2\n\n{CHANGED}@@ -1,2 +1,2 @@\n-tea 3\n+tea 4\n bun 2{end}"
    )


def test_change_is_counted_from_the_last_success_and_two_texts_are_kept(watch, scheduler):
    run = watch("shell", "! grep -q bad page && cat")
    run("one")
    assert [run(f"bad {number}").outcome for number in range(3)] == ["blocked"] * 3
    assert run("two").reply.endswith("-one\n+two")
    assert scheduler.state.store.value("SELECT count(*) FROM snapshots") == 2


def test_change_late_in_a_long_text_is_in_the_diff_and_one_past_the_kept_text_is_admitted(watch):
    run, shown, kept = watch("shell", "tail"), "x\n" * limits.TOOL_OUTPUT_CHARS, "x\n" * limits.SNAPSHOT_CHARS
    run(f"{shown}old")
    assert run(f"{shown}new").reply.endswith("-old\n+new")
    run(f"{kept}old")
    assert run(f"{kept}new").reply.endswith("the difference cannot be shown.")


def test_task_that_follows_a_recurring_one_is_skipped_or_told_what_changed(watch, scheduler):
    run = watch("shell", "cat page", name="root", ifChanged=None)
    follower = scheduler.create({"agent": "shell", "userMessage": "cat", "after": ["root"], "ifChanged": "cat"})
    for page in ("one", "one", "two"):
        run(page)
    changed, same, _ = scheduler.runs(follower.id).items
    assert (same.outcome, changed.reply[-9:]) == ("skipped", "-one\n+two")


def test_kept_text_has_no_secret(watch, deployment, scheduler):
    (deployment.state_dir / "secrets.env").write_text("GH_TOKEN=dummy-4f9Zq81LmX\n")
    watch("shell", "true")("token dummy-4f9Zq81LmX")
    assert scheduler.state.store.column("SELECT text FROM snapshots") == ["token [redacted]"]


def test_reminder_keeps_its_own_words(watch):
    assert watch("remind")("new").reply == "Look."


def test_comparison_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(guards, "COMPARE_S", 0)
    assert "cannot be shown" in asyncio.run(guards._describe_changes("a", "b"))
