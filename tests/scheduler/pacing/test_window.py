"""Drains against a self-hosted server, in simulated time and from a cold start."""

from dataclasses import replace
from statistics import median

import pytest

from benchmarks.limits.queueing import Machine
from support.drains import QueuedDrain
from tickwork.common.records import Usage
from tickwork.scheduler.pacing.window import Window, opening_size
from tickwork.workers.protocol import Called
from tickwork.workers.specs import Agent

ALIKE = (110, 110)
ANSWERS = {
    "differ tenfold": ((20, 200), {}),
    "are alike": (ALIKE, {}),
    "have no usage": ((20, 200), {"reported": lambda tokens: tokens + 70}),
    "all report the same usage": ((20, 200), {"reported": lambda _: 20}),
}
SHARING = {
    "a GPU": Machine(64, halved_at=16),
    "a CPU that crowding slows": Machine(32, halved_at=2, crowded_at=4),
    "no limit on places": Machine(1000, halved_at=4, crowded_at=8),
}


def rows_for(machine, calls=60):
    """Enough for the time of so many calls."""
    return max(200, round(calls * machine.best_rate()))


def in_calls(drain, pick=max):
    return pick(drain.scheduled_ms) / 1000 / drain.server.machine.call_s


@pytest.mark.parametrize("answers", ANSWERS)
@pytest.mark.parametrize("places", [1, 4, 11, 64])
def test_a_server_is_kept_full_with_a_short_queue(places, answers):
    tokens, options = ANSWERS[answers]
    machine = Machine(places, tokens=tokens)
    drain = QueuedDrain(machine, places, **options)
    share = drain.run(rows := rows_for(machine), scheduled_every=rows // 20)
    assert share >= 0.9 * QueuedDrain(machine, places, fixed=2 * places).run(rows)
    assert in_calls(drain, median) <= 3


@pytest.mark.parametrize("seed", [0, 2])
def test_a_server_of_hundreds_of_places_is_filled_within_a_few_calls(seed):
    drain = QueuedDrain(Machine(256), seed)
    assert drain.run(256 * 30, scheduled_every=256) >= 0.9 * QueuedDrain(Machine(256), seed, fixed=300).run(256 * 30)
    assert in_calls(drain) <= 3


@pytest.mark.parametrize("places", [1, 4, 64])
def test_no_scheduled_task_takes_more_than_three_calls(places):
    drain = QueuedDrain(machine := Machine(places, tokens=ALIKE))
    drain.run(rows := rows_for(machine), scheduled_every=rows // 10)
    assert len(drain.scheduled_ms) == 10 and in_calls(drain) <= 3.1


@pytest.mark.parametrize("answers", list(ANSWERS)[:3])
@pytest.mark.parametrize("name", SHARING)
def test_calls_that_share_a_processor_get_nearly_its_best_rate(name, answers):
    tokens, options = ANSWERS[answers]
    machine = replace(SHARING[name], tokens=tokens)
    assert QueuedDrain(machine, **options).run(rows_for(machine, 300)) >= 0.9


@pytest.mark.parametrize("places", [4, 64])
def test_a_second_client_leaves_it_a_fair_share_and_a_short_queue(places):
    machine, others = Machine(places), places // 2
    drain = QueuedDrain(machine, others=others)
    share = drain.run(rows := rows_for(machine), scheduled_every=rows // 20)
    # With any more in flight, a scheduled task would take over three calls.
    assert share >= 0.9 * QueuedDrain(machine, fixed=2 * places + others, others=others).run(rows)
    assert in_calls(drain, median) <= 3


@pytest.mark.parametrize(("before", "after"), [(64, 4), (4, 64), (1, 16)])
def test_a_server_that_changes_is_followed(before, after):
    drain = QueuedDrain(Machine(before))
    drain.run(rows_for(drain.server.machine, 20))
    drain.server.machine = Machine(after)
    drain.run(20 * max(before, after))
    assert drain.run(60 * after, scheduled_every=6 * after) >= 0.9 and in_calls(drain, median) <= 3


@pytest.mark.parametrize("tokens", [(20, 200), ALIKE])
@pytest.mark.parametrize("places", [1, 4])
def test_a_time_limit_that_fits_one_call_is_enough(places, tokens):
    drain = QueuedDrain(machine := Machine(places, tokens=tokens), timeout_ms=round(machine.work_s(tokens[1]) * 1400))
    drain.run(200)
    assert drain.failed == 0


@pytest.mark.parametrize("places", [1, 2, 10, 64])
def test_the_limit_of_a_server_that_closes_connections_is_found(places):
    drain = QueuedDrain(machine := Machine(places, closes=True))
    assert drain.run(rows := rows_for(machine, 120)) >= 0.9
    assert drain.failed == 0 and drain.refused <= 0.1 * rows


def call(window, now, took_ms):
    window.end(window.start(0, 1000, now), Called(0, Usage(10, 10)), now + took_ms)


def test_a_quiet_time_teaches_nothing_and_a_long_one_is_a_new_start():
    drain = QueuedDrain(Machine(64))
    drain.run(1000)
    window = drain.endpoint.window
    size = window.size
    for second in range(500):
        call(window, drain.now + 1000 * second, 500)
    assert window.size == size > 64
    call(window, drain.now + 3_600_000, 500)
    assert window.size == 4


def test_a_server_that_stops_answering_earns_no_more_time():
    window = Window(4)
    call(window, 0, 100)
    first, second, *_ = (window.start(run, 1000, 100) for run in range(4))
    assert [(wait.run, wait.ms) for wait in window.waits(1000)] == [(1, 900), (2, 900), (3, 900)]
    window.end(first, Called(0, Usage(10, 0), lost=True), 1100)
    assert [wait.run for wait in window.waits(1100)] == [1, 2, 3]
    window.end(second, Called(1, Usage(10, 0), lost=True), 2100)
    assert not list(window.waits(2100)) and window.next_review_at() is None


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"url": "http://127.0.0.1:8080/v1"}, 4),
        ({"url": "https://llm.example.org/v1"}, 4),
        ({"url": "http://192.168.1.9:8000/v1", "api_key_env": "KEY"}, 4),
        ({"provider": "ollama"}, 4),
        ({"url": "https://llm.example.org/v1", "api_key_env": "KEY"}, 64),
        ({"url": "http://127.0.0.1:4000/v1", "input_usd_per_mtok": 1}, 64),
        ({"url": "http://127.0.0.1:8080/v1", "max_concurrent": 8}, None),
        ({"provider": "anthropic"}, None),
        ({"provider": "bedrock"}, None),
        ({"url": "https://api.openai.com/v1"}, None),
    ],
)
def test_only_a_server_that_may_be_self_hosted_has_a_window(settings, size):
    assert opening_size(Agent(model="m", **settings)) == size
