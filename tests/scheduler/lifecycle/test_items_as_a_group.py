"""The items of an --each are a group under its name, and a run keeps what it was given."""

import json
import tracemalloc

import pytest

from support.simulated import HOUR, every, messages
from tickwork import NotFound
from tickwork.store import runs


def fan_out(rig, items=("a", "b", "c"), schedule=None, message="Read {{item}}"):
    """Gives the items' turns."""
    root = rig.create("list", schedule, name="list")
    rig.create(message, name="read", after=[root], each=True)
    rig.run_now(root)
    rig.tick()[0].reply(json.dumps(items))
    return rig.tick()


def test_items_are_listed_and_exported_under_the_name_of_their_task(rig):
    first, second = fan_out(rig, [{"url": "a"}, {"url": "b"}], message="Read {{item.url}}")
    first.reply("one")
    second.fail("tool")
    rig.settle()
    assert [(task.group, task.key) for task in rig.scheduler.list(group="read").items] == [("read", "2"), ("read", "1")]
    assert rig.scheduler.group("read").counts == {"completed": 1, "blocked": 1}
    header, row, _ = rig.scheduler.results_csv("read")
    assert (header.strip(), row.strip()) == ("url,status,result,error,costUsd", "a,completed,one,,")
    assert len(rig.scheduler.list().items) == 2
    with pytest.raises(NotFound):
        rig.scheduler.group("list")


def test_group_commands_reach_the_items_through_their_task(rig):
    first, *rest = fan_out(rig)
    first.reply()
    for flight in rest:
        flight.fail("tool")
    rig.settle()
    assert rig.scheduler.edit_group("read", {"userMessage": "Skim {{item}}"}) == 3
    assert rig.scheduler.resume_group("read") == 2
    assert rig.scheduler.pause_group("read") == 2 and rig.settle() == []
    assert rig.scheduler.resume_group("read") == 2
    assert messages(rig.tick()) == ["Skim b", "Skim c"]
    assert rig.scheduler.cancel_group("read") == 2
    assert (rig.task("read").status, rig.scheduler.group("read").counts) == (
        "cancelled",
        {"completed": 1, "cancelled": 2},
    )


def test_pause_of_a_recurring_each_lets_running_items_finish(rig):
    rig.configure(workers={"concurrency": 2})
    running = fan_out(rig, schedule=every(HOUR))
    rig.scheduler.pause("read")
    assert len(running) == 2 and rig.tick() == []
    for flight in running:
        assert not flight.stopped
        flight.reply("read")
    assert rig.settle() == []
    assert [row.status for row in rig.scheduler.results("read")] == ["completed", "completed", "cancelled"]
    rig.scheduler.resume("read")
    rig.run_now("read")
    assert messages(rig.settle()) == ["Read c"] and rig.task("read").result == '["read","read","done"]'


@pytest.mark.parametrize("item", ["x" * 150_000, {"text": "x" * 150_000}], ids=["text", "object"])
def test_message_that_would_be_too_large_is_refused_before_it_is_built(rig, item):
    tracemalloc.start()
    try:
        assert fan_out(rig, [item], message="{{item}}" * 2000) == []
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "The items' messages come to more than" in rig.task("read").last_error and peak < 20 * 2**20


def test_run_keeps_its_agent_options_and_input_and_the_input_is_stored_once(rig):
    parent = rig.create("list")
    followers = [rig.create("read", after=[parent], maxSteps=5, maxAttempts=1) for _ in range(2)]
    rig.tick()[0].reply("news")
    for flight in rig.tick():
        assert rig.runs(flight.turn.task_id)[0].agent == "default"
        flight.fail("model")
    rig.settle()
    rig.scheduler.edit(followers[0], {"maxSteps": 6})
    rig.scheduler.edit(followers[0], {"userMessage": "skim"})
    given = runs.given(rig.store, rig.scheduler.find(followers[0]), rig.runs(followers[0])[0].id)
    assert (given.message, given.options.max_steps, json.loads(given.inputs_json)) == (
        "read",
        5,
        [[parent, "news", False]],
    )
    assert rig.store.value("SELECT count(*) FROM contents") == 1
    rig.scheduler.prune(0)
    assert rig.store.value("SELECT count(*) FROM contents") == 0


def test_task_after_the_group_of_an_each_comes_after_that_task(rig):
    each = rig.create("{{item}}", name="all", after=[rig.create()], each=True)
    follower = rig.create(after=["group:all"])
    rig.settle()
    assert (rig.task(follower).after, rig.task(follower).status) == ((each,), "completed")
