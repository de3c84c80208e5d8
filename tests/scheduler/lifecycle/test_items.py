"""A task that runs once for each item of its parent's reply."""

import json

import pytest

from support.simulated import DAY, HOUR, UNREACHABLE, at, every, failing, messages, spending
from tickwork import Conflict
from tickwork.common import limits
from tickwork.common.records import Usage
from tickwork.common.text import cut
from tickwork.scheduler.groups import items as each
from tickwork.scheduler.lifecycle.inputs import UnusableInput
from tickwork.scheduler.requests import task_tools
from tickwork.store import tasks
from tickwork.workers.protocol import TaskToolCall


@pytest.mark.parametrize(
    ("reply", "items"),
    [
        ('["a", {"b": 1}, 2]', ["a", {"b": 1}, 2]),
        ('```json\n["a",\n "b"]\n```', ["a", "b"]),
        ('Here they are:\r\n```\r\n["a"]\r\n```\r\nEnjoy!', ["a"]),
        ("```\na\nb\n```", ["a", "b"]),
        ("a\r\n\r\n  b c  \n", ["a", "b c"]),
        ("a\rb", ["a", "b"]),
        ("\ufeffa\nb", ["a", "b"]),
        ('\ufeff["a"]', ["a"]),
        ("[INFO] a\n[WARN] b", ["[INFO] a", "[WARN] b"]),
        ('["a"]\n["b"]', ['["a"]', '["b"]']),
        ('Here are the links:\n[\n  "a",\n  "b",\n  "c"\n]', ["a", "b", "c"]),
        ('I found these\r\n["a", "b"]', ["a", "b"]),
        ('I looked.\n\n**Links:**\n[{"b": [1]}]\n\nAnything else?', [{"b": [1]}]),
        ('Here are the links: ["a", "b"].', ["a", "b"]),
        ("[1, 2]\nThat is all.", [1, 2]),
        ("Nothing is new today:\n[]", []),
        ("a\n[1]\nb", ["a", "[1]", "b"]),
        ("a\n[\nb", ["a", "[", "b"]),
        ('tags: ["a"]', ['tags: ["a"]']),
        ("Do these:\n[x] a [b]", ["Do these:", "[x] a [b]"]),
        ("[]", []),
        ("", []),
        ("NO_REPLY", []),
    ],
)
def test_reply_is_a_json_array_or_else_lines(reply, items):
    assert each.split(reply) == items


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ('[\n "a",\n "b",\n]', "not valid JSON"),
        ("['a', 'b']", "not valid JSON"),
        ('```json\n{\n "urls": ["a"]\n}\n```', "one JSON object"),
        ('Here they are:\n[\n "a",\n "b",\n]', "not as one array"),
        ('Here they are:\n{\n "urls": ["a"]\n}', "not as one array"),
        ("[" * 10_000, "nests"),
        ("x\n" * 10_001, "10,001 items"),
    ],
    ids=["broken", "python", "object", "broken after prose", "object after prose", "deep", "many"],
)
def test_reply_that_is_no_usable_list_is_refused(reply, cause):
    with pytest.raises(UnusableInput, match=cause):
        each.split(reply)


def chain(rig, reply, message="Read {{item}}", schedule=None, **fields):
    """The parent has replied, and that is committed."""
    rig.create("list", schedule, name="list")
    rig.create(message, name="read", after=["list"], each=True, **fields)
    rig.create("digest", name="digest", after=["read"])
    rig.jump(HOUR if schedule else 0)
    rig.tick()[0].reply(reply)
    return rig.tick()


def echo(flight):
    flight.reply(flight.turn.message.upper())


def test_items_run_side_by_side_as_one_task_with_one_report_and_their_replies_in_order(rig):
    flights = chain(rig, "a\nb\nc", notify="telegram")
    assert sorted(messages(flights)) == ["Read a", "Read b", "Read c"]
    assert all(flight.turn.outside == ((5, 6),) and not flight.go.history for flight in flights)
    assert rig.task("read").waiting == "It waits for 3 of its 3 items."
    for flight in reversed(flights):
        flight.reply(flight.turn.message.upper(), usage=Usage(1, 1, 0.5))
        started = rig.tick()
    assert (
        json.loads(rig.task("read").result)
        == json.loads(started[0].go.inputs[0].text)
        == ["READ A", "READ B", "READ C"]
    )
    assert [task.name for task in rig.scheduler.list().items] == ["digest", "read", "list"]
    assert (len(rig.scheduler.runs().items), len(rig.scheduler.sessions())) == (3, 2)
    assert [(run.outcome, run.cost_usd) for run in rig.runs("read")] == [("completed", 1.5)]
    (report,) = rig.reports()
    assert "READ A\n\nREAD B" in report


def test_fields_come_from_objects_and_from_lines_of_json(rig):
    flights = chain(rig, '{"url": "u", "tags": ["t"]}\n{"url": "v"}', "{{item.url}} {{item.tags.0}} {{other}}")
    assert sorted(messages(flights)) == ["u t {{other}}", "v  {{other}}"]


@pytest.mark.parametrize(
    ("reply", "message", "cause"),
    [("x\n" * 10_001, "{{item}}", "10,001 items"), ('[{"url": "u"}]', "{{item.link}}", "No item has {{item.link}}")],
    ids=["too many", "no such field"],
)
def test_items_that_cannot_run_fail_the_slot_and_start_none(rig, reply, message, cause):
    assert chain(rig, reply, message) == []
    assert (rig.task("read").status, rig.task("digest").status) == ("failed", "blocked")
    assert cause in rig.task("read").last_error


def test_no_items_is_nothing_to_do(rig):
    assert chain(rig, "[]", notify="telegram") == []
    assert (rig.outcomes("read"), rig.outcomes("digest"), rig.reports()) == (["skipped"], ["skipped"], [])


def test_result_is_not_cut_at_the_size_of_a_reply(rig):
    chain(rig, "a\nb\nc")
    *_, digest = rig.settle(lambda flight: flight.reply("x" * 150_000))
    assert json.loads(digest.go.inputs[0].text) == ["x" * 150_000] * 3
    assert len(rig.runs("read")[0].reply) == limits.REPLY_CHARS


@pytest.mark.parametrize("schedule", [None, every(HOUR)])
def test_failed_item_fails_the_task_and_resume_repeats_only_that_one_as_edited(rig, schedule):
    chain(rig, "a\nb\nc", schedule=schedule)
    rig.settle(lambda flight: flight.fail("tool") if flight.turn.message == "Read b" else echo(flight))
    assert rig.task("read").last_error.startswith("1 of 3 items failed. Item 2 (t-")
    assert (rig.outcomes("read"), rig.outcomes("digest")) == (["failed"], ["skipped"])
    rig.scheduler.edit("read", {"userMessage": "Skim {{item}}"})
    rig.scheduler.resume("read")
    assert messages(rig.settle(echo)) == ["Skim b", "digest"]
    assert json.loads(rig.task("read").result) == ["READ A", "SKIM B", "READ C"]


def test_cost_limit_is_for_all_items_together(rig):
    rig.configure(agents={"other": {"inputUsdPerMtok": 1, "outputUsdPerMtok": 1}})
    chain(rig, "x\n" * 20, agent="other", maxCostUsd=3)
    rig.play(HOUR, spending(1))
    (run,) = rig.runs("read")
    assert (run.outcome, run.error_category, run.cost_usd) == ("failed", "budget", 3)
    assert run.error.startswith("17 of 20 items failed")


def test_pausing_and_cancelling_reach_the_items(rig):
    rig.configure(workers={"concurrency": 1})
    (first,) = chain(rig, "a\nb\nc")
    rig.scheduler.pause("read")
    assert rig.settle(echo) == []
    rig.scheduler.resume("read")
    (second,) = rig.tick()
    with pytest.raises(Conflict, match="item of read"):
        rig.scheduler.cancel(second.turn.task_id)
    rig.scheduler.cancel("read")
    assert rig.tick() == [] and second.stopped and second.turn.message != first.turn.message
    assert rig.settle(lambda flight: flight.end("stopped")) == [] and rig.task("digest").status == "cancelled"


def test_items_give_way_to_other_work(rig):
    rig.configure(workers={"concurrency": 1})
    chain(rig, "a\nb\nc")
    rig.run_now(rig.create("urgent"))
    assert messages(rig.settle())[0] == "urgent"


def test_recurring_each_keeps_only_its_latest_items_and_pruning_takes_them_with_it(rig):
    chain(rig, "a\nb", schedule=every(HOUR))
    rig.live(DAY, lambda flight: flight.reply("a\nb"))
    tables = "SELECT (SELECT count(*) FROM tasks), (SELECT count(*) FROM sessions), (SELECT count(*) FROM inputs)"
    assert rig.store.all(tables) == [(5, 5, 2)] and len(rig.runs("read")) == 25
    rig.scheduler.cancel("list")
    assert rig.scheduler.prune(0) == 3 and rig.store.all(tables) == [(0, 0, 0)]


def test_slot_is_approved_once_and_each_call_of_an_item_is_asked_for_the_task(rig):
    assert chain(rig, "a\nb", ask=["run", "shell"]) == []
    (approval,) = rig.scheduler.approvals()
    assert approval.arguments["input"] == ["a\nb"]
    rig.scheduler.approve(approval.id)
    assert len(rig.settle(lambda flight: flight.ask())) == 2
    assert [(each.task_id, each.tool) for each in rig.scheduler.approvals()] == [(rig.task("read").id, "shell")] * 2
    assert "tickwork approve" in rig.task("read").waiting


def test_resume_keeps_to_its_own_items_though_the_parent_has_given_others_since(rig):
    rig.create("root", every(HOUR), name="root")
    rig.create("list", name="list", after=["root"])
    rig.create("{{item}}", name="read", after=["list"], each=True)
    rig.live(HOUR, lambda flight: flight.fail("tool") if flight.turn.message == "c" else flight.reply("a\nb\nc"))
    rig.run_now("list")
    rig.settle(lambda flight: flight.reply("x"))
    rig.scheduler.resume("read")
    assert messages(rig.settle()) == ["c"]


@pytest.mark.parametrize("schedule", [None, every(HOUR)])
def test_items_do_not_outlive_a_slot_that_an_edit_has_failed(rig, schedule):
    rig.configure(workers={"concurrency": 1})
    (first,) = chain(rig, "a\nb\nc", schedule=schedule)
    rig.scheduler.edit("read", {"userMessage": "{{item.typo}}"})
    assert rig.settle(lambda flight: flight.end("stopped")) == [] and first.stopped
    rig.scheduler.edit("read", {"userMessage": "{{item}}"})
    rig.scheduler.resume("read")
    assert sorted(messages(rig.settle())) == ["a", "b", "c", "digest"]


def test_denial_of_an_edited_slot_stops_its_items(rig):
    chain(rig, "a\nb", ask=["run"])
    rig.scheduler.approve(rig.scheduler.approvals()[0].id)
    flights = rig.tick() + rig.tick()
    rig.scheduler.edit("read", {"userMessage": "Skim {{item}}"})
    rig.tick()
    rig.scheduler.deny(rig.scheduler.approvals()[0].id)
    assert rig.tick() + rig.tick() == [] and [flight.stopped for flight in flights] == [True, True]


def test_slot_that_was_paused_leaves_none_of_its_cost_to_the_next(rig):
    rig.configure(agents={"other": {"inputUsdPerMtok": 1, "outputUsdPerMtok": 1}})
    first, _ = chain(rig, "a\nb", schedule=every(HOUR), agent="other", maxCostUsd=2)
    first.reply(usage=Usage(1, 1, 1.5))
    rig.tick()
    rig.scheduler.pause("read")
    rig.settle(lambda flight: flight.end("stopped"))
    rig.scheduler.resume("read")
    rig.play(HOUR, lambda flight: spending(1)(flight) if flight.turn.agent == "other" else flight.reply("c\nd"))
    assert [(run.outcome, run.cost_usd) for run in rig.runs("read")] == [("skipped", 1.5), ("completed", 2)]


def test_slot_that_was_paused_goes_on_with_its_unfinished_items(rig):
    first, second = chain(rig, "a\nb", schedule=every(HOUR))
    first.reply()
    rig.tick()
    rig.scheduler.pause("read")
    rig.settle(lambda flight: flight.end("stopped"))
    rig.scheduler.resume("read")
    rig.run_now("read")
    assert messages(rig.settle()) == [second.turn.message, "digest"]


def test_slot_whose_items_all_had_nothing_to_do_sends_no_digest(rig):
    chain(rig, "a\nb", notify="telegram")
    assert rig.settle(lambda flight: flight.end("skipped")) == []
    assert (rig.outcomes("read"), rig.outcomes("digest"), rig.reports()) == (["skipped"], ["skipped"], [])


def test_reply_of_an_item_that_was_cut_is_not_handed_on(rig):
    skipped, long = chain(rig, "a\nb")
    skipped.end("skipped")
    long.reply(cut("x" * 300_000, limits.REPLY_CHARS))
    assert rig.settle() == [] and "an item of read was cut" in rig.task("digest").last_error


def test_items_share_their_tasks_limit_on_follow_ups_and_pass_on_its_ask(rig):
    rig.configure(tasks={"agentMaxDescendants": 2})
    rig.tools = lambda *call: task_tools.answer(rig.state, *call)
    chain(rig, "a\nb\nc", ask=["run"])
    rig.scheduler.approve(rig.scheduler.approvals()[0].id)
    for flight in rig.tick() + rig.tick():
        arguments = json.dumps({"userMessage": f"{flight.turn.message} again", "inSeconds": 60})
        rig.pool.events.append(TaskToolCall(flight.go.run, "tasks.schedule", arguments))
    rig.tick()
    assert [task.ask for task in rig.scheduler.list().items if task.schedule] == [("run",)] * 2


def test_each_whose_root_no_longer_recurs_does_not_pass_off_its_old_items_as_new(rig):
    chain(rig, "old", schedule=every(HOUR))
    rig.settle(echo)
    rig.scheduler.edit("list", {"schedule": at(rig.now + HOUR)})
    assert messages(rig.live(HOUR, lambda flight: flight.reply("new"))) == ["list", "Read new", "digest"]


def test_reply_to_an_each_knows_what_its_items_said(rig):
    chain(rig, "a\nb")
    rig.settle(echo)
    rig.scheduler.reply("read", "Tell me more about the second.")
    assert "READ B" in str(rig.tick()[0].go.history)


def test_items_sit_out_an_outage_and_a_spent_budget_and_the_task_says_so(rig):
    rig.configure(budget={"dailyUsd": 5})
    chain(rig, "x\n" * 6, agent="other")
    rig.live(HOUR, failing(UNREACHABLE))
    assert "cannot be reached" in rig.task("read").waiting
    rig.play(HOUR, spending(1))
    assert rig.task("read").status == "pending" and "budget" in rig.task("read").waiting
    rig.play(DAY, spending(1))
    assert [(run.outcome, run.cost_usd) for run in rig.runs("read")] == [("completed", 6)]


def test_slot_that_made_no_items_is_not_drawn_with_those_of_the_slot_before(rig):
    chain(rig, "a\nb", schedule=every(HOUR))
    rig.settle(echo)
    assert rig.scheduler.chain("list")[1].items == {"completed": 2}
    rig.live(HOUR, failing("tool"))
    read = rig.scheduler.chain("list")[1]
    assert (read.state, read.items) == ("skipped", None)


@pytest.mark.parametrize(("fields", "missing"), [({"after": ["list"]}, "--each"), ({"notifyOn": "failure"}, "channel")])
def test_owner_is_told_of_an_option_that_they_seem_to_have_left_out(rig, recwarn, fields, missing):
    rig.create("list", name="list")
    rig.create("Read {{item}}", after=["list"], each=True, notifyOn="failure", notify="telegram")
    rig.create("Read {{item}}", **fields)
    assert [missing in str(each.message) for each in recwarn.list if each.category is UserWarning] == [True]


def test_running_item_loses_the_task_tools_with_its_task(rig):
    each = rig.create("Do {{item}}", after=[rig.create("list")], each=True)
    rig.tick()[0].reply("one")
    (item,) = rig.tick()
    rig.scheduler.edit(each, {"allow": ["read"]})
    row = tasks.get(rig.store, rig.scheduler.find(item.turn.task_id))
    answer, _ = task_tools.answer(rig.state, row, "tasks.schedule", '{"userMessage": "later", "inSeconds": 3600}')
    assert list(json.loads(answer)) == ["error"]
