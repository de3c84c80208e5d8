import random

import pytest

from tickwork.scheduler.pacing.calls import Tokens
from tickwork.scheduler.pacing.limiter import Limiter, Outage
from tickwork.workers.providers import Quota

NOW, HOUR = 1_800_000_000_000, 3_600_000


def refuse_until_outage(limiter, status):
    """How long it took, and how many calls."""
    now = NOW
    for calls in range(1, 100):
        now = limiter.next_at(now)
        limiter.refused(limiter.start(now), now := now + 5, status)
        if limiter.outage(now):
            return now - NOW, calls
    raise AssertionError("no outage")


def test_a_clock_that_steps_back_does_not_lengthen_a_wait():
    limiter = Limiter(requests_per_minute=60)
    limiter.start(NOW)
    wait = limiter.next_at(NOW) - NOW
    due = limiter.next_at(NOW - HOUR)
    assert due == NOW - HOUR + wait and wait >= 1000
    assert limiter.next_at(due) == due


def test_a_leader_that_wakes_late_still_starts_a_hundred_calls_in_a_second():
    limiter, started = Limiter(), 0
    for now in range(NOW, NOW + 850, 15):
        while limiter.next_at(now) <= now:
            limiter.start(now)
            started += 1
    assert 100 <= started <= 130


def test_the_known_pace_is_that_of_the_lowest_limit_for_calls_of_that_size():
    limiter = Limiter(requests_per_minute=600, tokens_per_minute=600_000)
    assert (limiter.known_pace(10), limiter.known_pace(9744)) == (0.01, 0.001)
    assert Limiter().known_pace(10) is None


def test_sleep_saves_up_no_burst():
    limiter = Limiter(requests_per_minute=60)
    limiter.lost(limiter.start(NOW))
    assert limiter.next_at(NOW + HOUR) == NOW + HOUR
    limiter.start(NOW + HOUR)
    assert limiter.next_at(NOW + HOUR) >= NOW + HOUR + 1000


@pytest.mark.parametrize("wait_ms", [300, 2000, 60_000])
def test_retry_after_stops_every_call_and_is_no_outage(wait_ms):
    limiter = Limiter()
    limiter.refused(limiter.start(NOW), NOW, 429, wait_ms)
    assert limiter.next_at(NOW) >= NOW + wait_ms
    assert limiter.outage(NOW) is None


@pytest.mark.parametrize("status", [429, 503])
def test_a_long_retry_after_is_an_outage_with_an_end(status):
    limiter = Limiter()
    limiter.refused(limiter.start(NOW), NOW, status, HOUR)
    assert limiter.outage(NOW) == Outage(NOW + HOUR)
    assert limiter.status(NOW).label == "refused"
    assert limiter.outage(NOW + HOUR) is None and limiter.next_at(NOW + HOUR) == NOW + HOUR


@pytest.mark.parametrize(("status", "least_ms", "most_ms"), [(503, 5000, 12_000), (429, 65_000, 90_000)])
def test_nothing_but_refusals_is_an_outage_and_one_answer_ends_it(status, least_ms, most_ms):
    limiter = Limiter()
    took_ms, calls = refuse_until_outage(limiter, status)
    assert least_ms <= took_ms <= most_ms and calls < 20
    now = limiter.next_at(NOW + took_ms)
    limiter.answered(limiter.start(now), now + 100)
    assert limiter.outage(now + 100) is None and limiter.status(now + 100).label == "none"


def test_refusals_beside_a_slow_call_are_no_outage():
    limiter = Limiter()
    limiter.start(NOW)
    for now in range(NOW + 10, NOW + 300_000, 30_000):
        limiter.refused(limiter.start(now), now + 5, 429)
        assert limiter.outage(now + 5) is None


def test_a_lost_call_frees_its_place_under_a_cap():
    limiter = Limiter()
    calls = [limiter.start(NOW + 10 * n) for n in range(4)]
    limiter.refused(calls[3], NOW + 35, 429)
    assert limiter.next_at(NOW + 50) > NOW + 50
    limiter.lost(calls[0])
    assert limiter.next_at(NOW + 60) == NOW + 60


def test_a_call_waits_only_for_the_announced_tokens_that_it_lacks():
    limiter = Limiter()
    limiter.answered(limiter.start(NOW), NOW, Tokens(10, 0), [Quota("input-tokens", 60_000, 1000, 59_000, 60_000)])
    assert limiter.next_at(NOW, 1000) == NOW
    assert limiter.next_at(NOW, 6000) == NOW + 5000
    assert limiter.next_at(NOW, 10**6) == NOW + 59_000


def test_a_limit_for_a_day_is_not_spread_over_the_day():
    limiter = Limiter()
    for n in range(50):
        assert limiter.next_at(NOW + n) == NOW + n
        limiter.answered(limiter.start(NOW + n), NOW + n, quotas=[Quota("requests", 1000, 999 - n, None, 24 * HOUR)])


def test_tokens_used_beyond_the_estimate_delay_the_next_call():
    limiter = Limiter(tokens_per_minute=60_000)
    limiter.answered(limiter.start(NOW, 100), NOW + 10, Tokens(100, 4900))
    assert limiter.next_at(NOW + 10) - NOW == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_no_run_of_events_breaks_it_or_stops_it_for_good(seed):
    pick, limiter, now, calls = random.Random(seed), Limiter(), NOW, []
    for _ in range(1000):
        now += pick.choice([0, 0, 1, 5, 50, 900, 900, 20_000, -HOUR if pick.random() < 0.1 else 0])
        quotas = [Quota("requests", 60, pick.choice([None, 0, 59]), pick.choice([None, 0, 900]))][: seed % 2]
        if not calls or pick.random() < 0.5:
            now = limiter.next_at(now)
            calls.append(limiter.start(now))
        elif pick.random() < 0.6:
            limiter.answered(calls.pop(pick.randrange(len(calls))), now, Tokens(), quotas)
        else:
            status, wait_ms = pick.choice([429, 503]), pick.choice([None, 1000, 30_000])
            limiter.refused(calls.pop(pick.randrange(len(calls))), now, status, wait_ms, quotas)
        assert limiter.turns_wanted() >= 2 and limiter.status(now).in_flight == len(calls)
        assert 0 <= limiter.next_at(now) - now <= 65_000
