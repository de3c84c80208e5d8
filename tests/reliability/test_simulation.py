"""Seeded histories of the real tick and store, held against an independent model. TICKWORK_SEED=N replays one."""

import os
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from msgspec.structs import replace

from support.simulation.chain_world import ChainWorld
from support.simulation.model import Broken
from support.simulation.world import World
from tickwork.scheduler.chains import parents
from tickwork.scheduler.groups import items
from tickwork.scheduler.leader import funding, maintenance
from tickwork.scheduler.leader.tick import Ticker
from tickwork.scheduler.lifecycle import approvals, notices, policies, transitions
from tickwork.store import accounts, groups, queue, runs, tasks, transcripts
from tickwork.store import approvals as stored_approvals
from tickwork.store.queue import Reach

SOAK = bool(os.environ.get("TICKWORK_SOAK"))
REPLAY = os.environ.get("TICKWORK_SEED")
SEEDS = [int(REPLAY)] if REPLAY else range(1500 if SOAK else 30)
STEPS = 600


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")

    def simulate(seeds, kind=World):
        tally = Counter()
        for seed in seeds:
            with TemporaryDirectory(dir=tmp_path) as directory:
                world = kind(Path(directory), seed)
                try:
                    world.run(STEPS)
                except Exception as error:
                    error.add_note("\n".join(" ".join(map(str, step)) for step in world.trail))
                    error.add_note(
                        f"Replay: TICKWORK_SEED={seed} pytest tests/reliability/test_simulation.py -k promises"
                    )
                    raise
                tally.update(world.tally)
        return tally

    return simulate


def test_promises_hold_in_every_history(simulate):
    tally = simulate(SEEDS)
    print("", *(f"{count:>12,.0f} {what}" for what, count in sorted(tally.items())), sep="\n")
    if not REPLAY:
        assert tally["days"] >= (10_000 if SOAK else 200)
        assert tally["runs retried"] and tally["runs interrupted"] and tally["slots that outwaited a hold"]
        assert tally["suspensions"] and tally["turns that a command ran"]


def test_promises_of_chains_and_approvals_hold_in_every_history(simulate):
    tally = simulate(SEEDS[:500], ChainWorld)
    print("", *(f"{count:>12,.0f} {what}" for what, count in sorted(tally.items())), sep="\n")
    if not REPLAY:
        assert tally["faults"] >= 500
        assert tally["items"] and tally["joins"] and tally["approved calls"] and tally["resumes"]


def test_seed_gives_the_same_history_each_time(simulate):
    assert simulate([7]) == simulate([7])


def sends_before_the_commit(decide):
    def faulty(ticker, *arguments):
        work = decide(ticker, *arguments)
        ticker._pool.send(work.messages)
        work.messages.clear()
        return work

    return faulty


def loses_its_place(retry):
    return lambda row, at: replace(retry(row, at), phase="scheduled", position=at)


def counts_one_too_few(record):
    return lambda store, seq, row, passed, now: record(
        store, seq, row, replace(passed, count=max(passed.count - 1, 1)), now
    )


def does_not_wait_for_the_dead(recover):
    return lambda *arguments: recover(*arguments[:-1], lambda _: True)


def forgets_the_last_step(read):
    return lambda *arguments: read(*arguments)[:-1]


def waits_half_as_long(backoff):
    return lambda *arguments: backoff(*arguments) // 2


def reports_only_success(report):
    return lambda store, verdict, *rest: verdict.failure or report(store, verdict, *rest)


def forgets_a_head(refresh):
    return lambda store, sessions, now, by: refresh(store, sorted(sessions)[1:], now, by=by)


def runs_any_request(covers):
    return lambda reach, ready: bool(ready.requester) or covers(reach, ready)


def forgets_lost_calls(_write_off):
    return lambda work, active: accounts.unreserve(work.store, active.run.seq)


def overlooks_what_is_set_aside(_totals):
    return lambda _: []


def sleeps_through_a_decision(_find):
    return lambda *_: []


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Ticker, "_decide", sends_before_the_commit),
        (transitions, "retry", loses_its_place),
        (runs, "record", counts_one_too_few),
        (maintenance, "_rescue", does_not_wait_for_the_dead),
        (transcripts, "steps_of_turn", forgets_the_last_step),
        (policies, "backoff", waits_half_as_long),
        (queue, "refresh", forgets_a_head),
        (Reach, "covers", runs_any_request),
        (tasks, "on", sleeps_through_a_decision),
        (funding, "write_off", forgets_lost_calls),
        (accounts, "totals", overlooks_what_is_set_aside),
        (notices, "after_run", reports_only_success),
    ],
    ids=lambda value: value.__name__ if getattr(value, "__module__", None) == __name__ else "",
)
def test_planted_fault_is_caught(simulate, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(Broken) as caught:
        simulate(range(30))
    assert "TICKWORK_SEED=" in caught.value.__notes__[-1]


def loses_an_item(drafts):
    return lambda *arguments: (made := drafts(*arguments))[:-1] or made


def repeats_items_that_completed(_unfinished):
    return lambda store, task: dict(store.all("SELECT seq, key FROM tasks WHERE item_of = ? AND key NOT NULL", [task]))


def joins_after_one_parent(decide):
    return lambda standings, on: decide([each for each in standings if each.state != "live"] or standings, on)


def never_uses_up_an_approval(_use):
    return lambda *_: None


def takes_silence_for_approval(_may_start):
    return lambda *_: True


@pytest.mark.parametrize(
    ("owner", "name", "fault", "promise"),
    [
        (items, "drafts", loses_an_item, "status|lost|early"),
        (groups, "unfinished", repeats_items_that_completed, "doubled"),
        (parents, "_decide", joins_after_one_parent, "early|status"),
        (stored_approvals, "use", never_uses_up_an_approval, "approval"),
        (approvals, "may_start", takes_silence_for_approval, "approval|early"),
    ],
    ids=lambda value: value.__name__ if getattr(value, "__module__", None) == __name__ else "",
)
def test_planted_fault_in_a_chain_or_an_approval_is_caught(simulate, monkeypatch, owner, name, fault, promise):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(Broken, match=f"^({promise}):"):
        simulate(range(30), ChainWorld)
