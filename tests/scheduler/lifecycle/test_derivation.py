"""What an item, a follow-up, a reply, a copy and a trial take from their source, option by option."""

import json

import msgspec
import pytest

from support.repositories import Repo
from support.simulated import HOUR, every
from tickwork.common.records import Options
from tickwork.scheduler.requests import creation, replies, task_tools
from tickwork.store import tasks

VALUES = {
    "context": {"floor": 3},
    "maxAttempts": 7,
    "maxSteps": 9,
    "timeoutMs": 5000,
    "notify": "telegram",
    "notifyOn": "failure",
    "allow": ["tasks"],
    "ask": ["shell"],
    "catchUp": 2,
    "maxLateMs": HOUR,
    "noRepeat": True,
    "fresh": True,
    "maxCostUsd": 0.5,
    "maxTokens": 1000,
    "if": "true",
    "ifChanged": "date",
    "check": "make test",
    "schema": {"type": "object"},
    "worktree": True,
    "base": "main",
    "setup": "make",
    "env": {"TARGET": "staging"},
    "exceptHolidays": "US",
    "on": "success",
    "each": True,
    "fallback": "anthropic:claude-haiku-4-5",
    "by": "6h",
    "oncePer": "{{item}}",
    "attach": ["scan.png"],
    "rounds": 5,
}
# `+` is passed on and `-` is dropped. `.` marks an option that an --each cannot have.
TABLE = """
                item  follow-up  reply  copy  trial
context         +     -          +      +     +
maxAttempts     +     +          +      +     +
maxSteps        +     +          +      +     +
timeoutMs       +     +          +      +     +
notify          +     +          +      +     -
notifyOn        +     -          -      +     -
workdir         +     +          +      +     +
allow           +     +          +      +     +
ask             +     +          +      +     +
catchUp         -     -          -      -     -
maxLateMs       -     -          -      -     -
noRepeat        +     +          +      +     +
fresh           +     -          -      +     +
maxCostUsd      +     +          +      +     +
maxTokens       +     +          +      +     +
if              +     -          -      +     +
ifChanged       .     -          -      +     +
check           +     -          +      +     -
schema          +     -          -      +     +
worktree        +     +          +      +     +
base            +     +          +      +     +
setup           +     -          +      +     -
env             +     -          +      +     +
exceptHolidays  .     -          -      -     -
after           -     -          -      +     -
on              -     -          -      +     -
each            -     -          -      +     -
fallback        +     +          +      +     -
by              +     -          -      +     -
oncePer         -     -          -      +     -
watch           .     -          -      +     -
attach          +     -          -      +     +
rounds          +     -          +      +     +
"""
KINDS, *ROWS = (line.split() for line in TABLE.strip().splitlines())


def item(rig, source):
    for flight in rig.tick():
        flight.reply('["one"]')
    (flight,) = rig.tick()
    return flight.turn.task_id


def follow_up(rig, source):
    row = tasks.get(rig.store, rig.scheduler.find(source))
    answer = task_tools.answer(rig.state, row, "tasks.schedule", '{"userMessage": "later", "inSeconds": 3600}')
    return json.loads(answer[0])["taskId"]


def reply(rig, source):
    return rig.scheduler.reply(source, "And then?").id


def copy(rig, source):
    return rig.scheduler.view(replies.copy(rig.state, rig.scheduler.caller, rig.scheduler.find(source))).id


def trial(rig, source):
    """A case lasts only as long as its trial, so this stores a task with the same definition."""
    row = tasks.get(rig.store, rig.scheduler.find(source))
    return rig.scheduler.create(creation.derived(rig.store, row, "trial", row.message)).id


DERIVE = {"item": item, "follow-up": follow_up, "reply": reply, "copy": copy, "trial": trial}


@pytest.fixture
def everything(deployment):
    return VALUES | {"agent": "priced", "workdir": str(Repo(deployment.home / "project", {"a": ""}).path)}


def options(rig, task):
    return msgspec.to_builtins(tasks.get(rig.store, rig.scheduler.find(task)).options)


def test_table_has_every_option():
    assert [name for name, *_ in ROWS] == list(Options.__struct_encode_fields__)


@pytest.mark.parametrize("kind", KINDS)
def test_derived_task_has_what_the_table_says(rig, everything, kind):
    # No one task can have every option, so one has a schedule and the other a parent.
    shapes = [{"after": [rig.create("list")], "ifChanged": None, "exceptHolidays": None}]
    if kind != "item":
        shapes.append({"schedule": every(HOUR), "on": None, "each": False, "oncePer": None})
        shapes.append({"watch": ".", "on": None, "ifChanged": None})
    found = {}
    for shape in shapes:
        source = rig.create("Do {{item}}", **everything | shape)
        derived = options(rig, DERIVE[kind](rig, source))
        for name, value in options(rig, source).items():
            found[name] = "+" if derived.get(name) == value else derived.get(name, "-")
    assert {name: found.get(name, ".") for name, *_ in ROWS} == {row[0]: row[1 + KINDS.index(kind)] for row in ROWS}


def test_reply_drops_a_check_that_has_no_branch_to_guard(rig):
    assert rig.task(reply(rig, rig.create(check="test -s report.md"))).check is None


@pytest.mark.parametrize("kind", ["follow-up", "reply", "copy"])
def test_each_slot_of_a_derived_task_still_needs_its_approval(rig, kind):
    assert rig.task(DERIVE[kind](rig, rig.create(ask=["run"]))).ask == ("run",)
