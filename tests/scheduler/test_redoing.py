"""Which of a group's rows are redone after an edit, and how replies are compared in a trial."""

import io
from unittest.mock import Mock

import pytest

from support.simulated import DAY, HOUR, UNREACHABLE, every, failing, spending
from tickwork.scheduler import Conflict, Forbidden
from tickwork.scheduler.requests import redoing, trials
from tickwork.scheduler.settings import config


@pytest.fixture
def rows(rig):
    """The ids of a group's two rows, which have completed."""
    rig.scheduler.load(io.BytesIO(b"text\none\ntwo\n"), group="g", message="Say {{text}}")
    rig.settle(lambda flight: flight.reply("old"))
    return [each.id for each in rig.scheduler.results("g")]


def redo(rig):
    return len(redoing.redo(rig.state, rig.scheduler.caller, "g"))


def results(rig):
    return [(each.status, each.result) for each in rig.scheduler.results("g")]


@pytest.mark.parametrize(
    ("changes", "redone"),
    [
        ({"userMessage": "Shout {{text}}"}, 2),
        ({"agent": "other"}, 2),
        ({"schema": {"type": "string"}}, 2),
        ({"context": {"shop": 7}}, 2),
        ({"attach": ["scan.png"]}, 2),
        ({"userMessage": "Say {{text}}"}, 0),
        ({"maxAttempts": 9, "timeoutMs": 5000}, 0),
        ({"schedule": every(HOUR)}, 0),
    ],
    ids=str,
)
def test_edit_reaches_completed_rows_and_only_a_change_of_their_input_redoes_them(rig, rows, changes, redone):
    assert rig.scheduler.edit_group("g", changes) == 2
    assert not rig.live(2 * HOUR) and results(rig) == [("completed", "old")] * 2
    assert redo(rig) == len(rig.settle()) == redone
    assert redo(rig) == 0


def test_edit_that_was_taken_back_redoes_nothing(rig, rows):
    for agent in ("other", "default"):
        rig.scheduler.edit_group("g", {"agent": agent})
    assert redo(rig) == 0


@pytest.mark.parametrize(
    ("changes", "redone"),
    [
        ({}, 0),
        ({"maxAttempts": 9}, 0),
        ({"agent": "other", "fallback": None}, 0),
        ({"agent": "anthropic:claude-haiku-4-5"}, 1),
    ],
    ids=str,
)
def test_answer_of_a_fallback_is_redone_only_for_a_third_agent(rig, changes, redone):
    rig.scheduler.load([{"text": "one"}], group="g", message="Say {{text}}", defaults={"fallback": "other"})
    rig.settle(lambda flight: flight.reply() if flight.turn.agent == "other" else flight.fail(UNREACHABLE))
    assert rig.scheduler.runs().items[0].agent == "other" and results(rig) == [("completed", "done")]
    rig.scheduler.edit_group("g", changes)
    assert redo(rig) == redone


def test_row_keeps_its_result_until_it_has_a_new_one(rig, rows):
    rig.scheduler.edit_group("g", {"userMessage": "Shout {{text}}"})
    redo(rig)
    assert results(rig) == [("pending", "old")] * 2
    rig.settle(failing("gave_up"))
    assert results(rig) == [("failed", "old")] * 2
    assert redo(rig) == 2
    assert [(each.turn.message, each.go.history) for each in rig.settle()] == [("Shout one", ()), ("Shout two", ())]
    assert results(rig) == [("completed", "done")] * 2


def test_rows_that_are_cancelled_while_they_are_redone_keep_their_results(rig, rows):
    rig.scheduler.edit_group("g", {"agent": "other"})
    redo(rig)
    assert rig.tick() and rig.scheduler.cancel_group("g") == 2
    rig.tick()
    assert results(rig) == [("cancelled", "old")] * 2


@pytest.mark.parametrize(
    ("old", "header", "row"),
    [
        ("Good", "stars,why,result", ",,Good"),
        ('{"score":4}', "stars,why,result", ',,"{""score"":4}"'),
        ('{"stars":4}', "stars,why", "4,"),
    ],
)
def test_table_keeps_a_result_from_before_the_schema_was_edited(rig, old, header, row):
    rig.scheduler.load([{"text": "one"}], group="g", message="Say {{text}}")
    rig.settle(lambda flight: flight.reply(old))
    rig.scheduler.edit_group("g", {"schema": {"properties": {"stars": {}, "why": {}}}})
    lines = [f"text,status,{header},error,costUsd\r\n", f"one,completed,{row},,\r\n"]
    assert list(rig.scheduler.results_csv("g")) == lines


def test_property_named_result_does_not_share_a_column_with_whole_replies(rig, rows):
    rig.scheduler.edit_group("g", {"schema": {"properties": {"result": {}}}})
    assert next(rig.scheduler.results_csv("g")).startswith("text,status,result.result,result,")


def test_nothing_is_redone_if_serve_has_other_settings(rig, rows, monkeypatch):
    rig.scheduler.edit_group("g", {"agent": "other"})
    monkeypatch.setattr(config, "require_agreement", Mock(side_effect=Conflict("Nothing was run.")))
    with pytest.raises(Conflict):
        rig.scheduler.drain(group="g", again=True)
    assert results(rig) == [("completed", "old")] * 2


def test_result_of_a_turn_that_was_in_flight_during_the_edit_is_redone(rig):
    rig.scheduler.load(io.BytesIO(b"text\none\n"), group="g", message="Say {{text}}")
    (flight,) = rig.tick()
    rig.scheduler.edit_group("g", {"context": {"shop": 7}})
    flight.reply()
    rig.tick()
    assert redo(rig) == 1


def test_redone_row_needs_a_new_approval(rig):
    rig.scheduler.load(io.BytesIO(b"text\none\n"), group="g", message="Say {{text}}", defaults={"ask": ["run"]})
    rig.settle()
    rig.scheduler.approve(rig.scheduler.approvals()[0].id)
    assert rig.settle()
    rig.scheduler.edit_group("g", {"agent": "other"})
    assert not rig.scheduler.approvals() and redo(rig) == 1
    assert not rig.settle() and rig.scheduler.approvals()


def test_redone_rows_get_their_parents_reply_again_and_the_group_reports_again(rig):
    parent = rig.create("first")
    defaults = {"after": [parent], "notify": "telegram"}
    rig.scheduler.load(io.BytesIO(b"text\none\n"), group="g", message="Say {{text}}", defaults=defaults)
    follower = rig.create("last", after=["group:g"])
    rig.settle()
    rig.scheduler.edit_group("g", {"agent": "other"})
    assert not rig.settle() and len(rig.reports()) == 1 and redo(rig) == 1
    (flight,) = rig.settle()
    assert [each.text for each in flight.go.inputs] == ["done"]
    assert len(rig.reports()) == 2 and rig.outcomes(follower) == ["completed"]


def test_likely_cost_is_of_a_month_and_at_the_price_of_batches_for_a_task_with_a_deadline(rig):
    task = rig.create(schedule=every(DAY), agent="anthropic:claude-haiku-4-5", by="6h")
    with trials.running(rig.state, rig.scheduler.caller, task, None, trials.Plan(5, [], None, None, None)) as running:
        rig.play(1000, spending(0.02))
        (found,) = running.report().candidates
    assert (found.cost_usd, found.likely_cost_usd) == (0.02, 0.3)


@pytest.mark.parametrize(("field", "warned"), [("Text", False), ("stars", True)])
def test_trial_warns_if_the_expected_column_is_no_field_of_the_schema(rig, rows, field, warned):
    plan = trials.Plan(5, [], None, {"properties": {field: {}}}, "text")
    with trials.running(rig.state, rig.scheduler.caller, None, "g", plan) as running:
        assert bool(running.warning()) is warned


def test_drain_suggests_resuming_only_if_a_row_can_be_resumed(rig, rows):
    rig.scheduler.note = (notes := []).append
    rig.scheduler.ask_to_drain(group="g")
    rig.scheduler.create_many([{"userMessage": "later", "key": "k", "paused": True}], group="g")
    rig.scheduler.ask_to_drain(group="g")
    assert ["resume" in note for note in notes] == [False, True]


def test_one_completed_task_still_cannot_be_edited(rig, rows):
    with pytest.raises(Conflict):
        rig.scheduler.edit(rows[0], {"agent": "other"})


@pytest.mark.parametrize("interface", ["mcp", "http", "page"])
def test_only_the_owner_runs_a_trial(rig, rows, interface):
    with pytest.raises(Forbidden):
        rig.scheduler.acting_for(interface).trial(group="g")


@pytest.mark.parametrize(
    ("reply", "expected", "agreed"),
    [
        (" yes\n", "yes", True),
        ("Yes", "yes", False),
        ('"yes"', "yes", True),
        ('{"a": 1, "b": [2.0]}', '{"b":[2],"a":1}', True),
        ("true", "1", False),
        ("12345678901234567890", "12345678901234567891", False),
        ('{"label": "yes", "why": "no"}', "yes", True),
        ('{"label": "yes", "why": "no"}', "no", False),
        ('{"Label": 4}', "4.0", True),
    ],
)
def test_to_agree_is_to_be_equal_as_text_as_json_or_in_the_columns_field(reply, expected, agreed):
    assert trials.agrees(reply, expected, "label") is agreed


def test_interval_is_wilsons():
    assert [trials.wilson(*each) for each in ((0, 20), (45, 50), (20, 20))] == [(0, 0.161), (0.786, 0.957), (0.839, 1)]
