"""Money that is set aside before each model call."""

from functools import partial

import pytest

from support.simulated import DAY, HOUR, START, at, spending
from tickwork.common.records import Usage
from tickwork.scheduler import Waiting
from tickwork.scheduler.requests import lookup, task_tools
from tickwork.scheduler.writer import writing
from tickwork.workers.protocol import Price, TaskToolCall

PRICED = {"billing": "priced", "price": Price(1, 5)}


def spent(rig):
    return sum(run.cost_usd or 0 for run in rig.scheduler.runs(limit=10_000).items)


def calling(rig, cost=None, **request):
    """Let every turn ask for a call, and give those that may make it."""
    rig.play(10_000, lambda flight: flight.may_call(cost, **request))
    return [flight for flight in rig.pool.flights if flight.permit]


def test_agent_with_no_listed_price_makes_one_call_until_its_server_has_reported_a_cost(rig):
    rig.configure(agents={"default": {"maxConcurrent": 100}})
    for _ in range(10):
        rig.create(schedule=at(START))
    (first,) = calling(rig, billing="priced")
    first.reply(usage=Usage(1000, 100, 0.0015))
    others = calling(rig, billing="priced", tokens=1000)
    assert len(others) == 9
    # That cost fits $1 and $5 a million, among other prices.
    assert all(each.permit.most.cost_usd >= Price(1, 5).of(40, each.permit.output_limit) for each in others)


def test_only_a_share_of_what_is_left_is_in_flight_and_the_last_call_may_pass_the_limit(rig):
    rig.configure(budget={"dailyUsd": 20}, agents={"default": {"maxConcurrent": 100}})
    for _ in range(100):
        rig.create(schedule=at(START))
    assert len(calling(rig, 1.05)) == 15
    rig.play(HOUR, spending(1.05))
    assert spent(rig) == pytest.approx(21)
    assert rig.task(rig.scheduler.list(status="pending").items[0].id).waiting_for == "budget"


def test_output_limit_of_backlog_follows_the_length_of_its_answers(rig):
    def limits_given(output):
        def answer(flight):
            if flight.may_call(**PRICED):
                given.append(flight.permit.output_limit)
                flight.reply(usage=Usage(10, min(output, given[-1]), 0.0001))

        given = []
        for _ in range(40):
            rig.create()
        rig.play(HOUR, answer)
        return given[0], given[-1]

    rig.configure(agents={"default": {"maxConcurrent": 4}})
    assert limits_given(20) == (8192, 1024)
    assert limits_given(3000) == (1024, 6000)


def test_call_that_may_cost_more_than_is_left_goes_alone(rig):
    rig.configure(budget={"dailyUsd": 0.5})
    for _ in range(3):
        rig.create(schedule=at(START))
    (alone,) = calling(rig, refused_limit=0, **PRICED)
    assert alone.permit.output_limit is None


def test_turn_that_lacks_only_what_is_set_aside_waits_for_those_calls(rig):
    rig.configure(budget={"dailyUsd": 3})
    tasks = [rig.create(schedule=at(START), notify="telegram") for _ in range(6)]
    calling(rig, 1)[0].reply(usage=Usage(1, 1, 1))
    assert len(calling(rig, 1)) == 2
    rig.play(HOUR, lambda flight: flight.may_call(1) and flight.reply(usage=Usage(1, 1, 0.1)))
    assert [rig.outcomes(task) for task in tasks] == [["completed"]] * 6
    assert {report[0] for report in rig.reports()} == {"✅"}


@pytest.mark.parametrize("dies", ["worker", "leader"])
def test_call_whose_answer_is_lost_counts_at_the_most_that_it_could_cost(rig, dies):
    for _ in range(3):
        rig.create()
    assert len(calling(rig, tokens=1000, **PRICED)) == 3
    rig.restart() if dies == "leader" else rig.pool.kill(rig.pool.workers[0])
    rig.tick()
    assert spent(rig) == pytest.approx(3 * (4000 + 8192 * 5) / 1e6)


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


def test_pause_and_run_by_hand_do_not_renew_the_limit_of_a_one_shot(rig):
    task = rig.create(agent="priced", maxCostUsd=0.10)
    (flight,) = calling(rig, 0.09)
    flight.step("half done", 0.09)
    rig.scheduler.pause(task)
    flight.end("stopped")
    rig.live(HOUR)
    rig.run_now(task)
    (flight,) = calling(rig, **PRICED)
    assert flight.permit.output_limit == pytest.approx(2000, abs=1), "what the last cent pays for"


def test_limit_of_a_follow_up_holds_its_own_follow_ups_through_a_prune(rig):
    def follow_up(flight, seconds):
        arguments = f'{{"userMessage": "more", "inSeconds": {seconds}}}'
        rig.pool.events.append(TaskToolCall(flight.go.run, "tasks.schedule", arguments))
        rig.tick()
        return rig.scheduler.list().items[0].id

    rig.tools = partial(task_tools.answer, rig.state)
    rig.create(maxTokens=1_000_000)
    (flight,) = rig.tick()
    middle = follow_up(flight, 5)
    flight.reply()
    rig.scheduler.edit(middle, {"maxTokens": 9000})
    (flight,) = calling(rig)
    last = follow_up(flight, 600)
    rig.scheduler.edit(last, {"maxTokens": 50_000})
    flight.reply(usage=Usage(5000, 4000))
    rig.tick()
    rig.scheduler.prune(0)
    assert rig.live(HOUR) == [] and f"The run of {middle}" in rig.task(last).last_error
