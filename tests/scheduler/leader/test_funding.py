"""Money that is set aside before each model call."""

import pytest

from support.simulated import DAY, HOUR, START, at, spending
from tickwork.common.records import Usage
from tickwork.scheduler import Waiting
from tickwork.scheduler.requests import lookup
from tickwork.scheduler.writer import writing


def spent(rig):
    return sum(run.cost_usd or 0 for run in rig.scheduler.runs(limit=10_000).items)


def calling(rig, cost):
    """Let every turn ask for a call, and give those that may make it."""
    rig.play(10_000, lambda flight: flight.may_call(cost))
    return [flight for flight in rig.pool.flights if flight.permit]


def test_priced_agent_makes_one_call_until_its_cost_is_known_and_then_as_many_as_the_budget_covers(rig):
    rig.configure(budget={"dailyUsd": 20})
    for _ in range(100):
        rig.create(schedule=at(START))
    (first,) = calling(rig, 0.01)
    first.reply(usage=Usage(10, 1000, 1.05))
    others = calling(rig, 0.01)
    assert len(others) == 19
    for flight in others:
        flight.reply(usage=Usage(10, 1000, 1.05))
    assert calling(rig, 0.01) == []
    assert spent(rig) == pytest.approx(21)
    assert rig.task(rig.scheduler.list(status="pending").items[0].id).waiting_for == "budget"


def test_turn_that_lacks_only_what_is_set_aside_waits_for_those_calls(rig):
    rig.configure(budget={"dailyUsd": 3})
    tasks = [rig.create(schedule=at(START), notify="telegram") for _ in range(6)]
    calling(rig, 1)[0].reply(usage=Usage(1, 1, 1))
    assert len(calling(rig, 1)) == 2
    rig.play(HOUR, lambda flight: flight.may_call(1) and flight.reply(usage=Usage(1, 1, 0.1)))
    assert [rig.outcomes(task) for task in tasks] == [["completed"]] * 6
    assert {report[0] for report in rig.reports()} == {"✅"}


@pytest.mark.parametrize("dies", ["worker", "leader"])
def test_call_whose_answer_is_lost_counts_at_its_likely_cost(rig, dies):
    for _ in range(4):
        rig.create()
    calling(rig, 0.01)[0].reply(usage=Usage(1, 1, 2))
    assert len(calling(rig, 0.01)) == 3
    rig.restart() if dies == "leader" else rig.pool.kill(rig.pool.workers[0])
    rig.tick()
    assert spent(rig) == 8


def test_cost_that_only_the_server_knows_is_held_to_the_budget_by_later_leaders(rig):
    rig.configure(budget={"dailyUsd": 25})
    for _ in range(6):
        rig.restart()
        rig.create(schedule=at(START))
        rig.play(1000, lambda flight: flight.may_call() and flight.reply(usage=Usage(1, 1, 10)))
    assert spent(rig) == 30


@pytest.mark.parametrize(("key", "done"), [("KEY", 3), (None, 5)])
def test_unpriced_agent_is_bound_in_tokens_if_it_has_a_key(rig, key, done):
    rig.configure(agents={"default": {"apiKeyEnv": key}}, budget={"dailyUnpricedTokens": 3000})
    for _ in range(5):
        rig.create(schedule=at(START))

    def answer(flight):
        return flight.may_call(tokens=900) and flight.reply(usage=Usage(900, 100))

    rig.play(HOUR, answer)
    assert len(rig.scheduler.list(status="completed").items) == done
    rig.play(DAY, answer)
    assert len(rig.scheduler.list(status="completed").items) == 5


def test_group_waits_at_its_cap_past_midnight_and_goes_on_when_that_is_raised(rig):
    def cap(usd):
        with writing(rig.store, rig.clock) as writer:
            writer.cap_group(lookup.group(rig.state, "g"), usd)

    rig.scheduler.create_many([{"userMessage": "row"}] * 10, group="g")
    other = rig.create()
    cap(3)
    with rig.scheduler.ask_to_drain(group="g") as drain:
        rig.play(2 * DAY, spending(1))
        with pytest.raises(Waiting, match=r"spent its --max-total-usd.*\n7 tasks are still queued"):
            drain.poll()
    assert (spent(rig), rig.task(other).status) == (4, "completed")
    assert {task.waiting_for for task in rig.scheduler.list(status="pending").items} == {"budget"}
    cap(100)
    rig.play(HOUR, spending(1))
    assert len(rig.scheduler.list(status="completed").items) == 11
