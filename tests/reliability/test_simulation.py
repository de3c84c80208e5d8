"""Seeded histories of the real tick and store, held against an independent model. TICKWORK_SEED=N replays one."""

import os
import re
from collections import Counter
from itertools import combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.simulation.model import Broken
from support.simulation.planted import FAULTS
from support.simulation.world import World

SOAK = bool(os.environ.get("TICKWORK_SOAK"))
REPLAY = os.environ.get("TICKWORK_SEED")
MOVES = 300
PARTS, SEEDS_IN_A_PART = (10, 100) if SOAK else (4, 5)
SEEDS = [range(part * SEEDS_IN_A_PART, (part + 1) * SEEDS_IN_A_PART) for part in range(PARTS)]
OTHER_SEEDS = range(10_000, 10_500)
"""For the tests that go on until they have seen something."""

KINDS = ("follower", "item", "follow-up", "reply", "copy")
CIRCUMSTANCES = ("in a capped group", "approved slot", "decided call", "edited", "worktree", "retried or resumed")
LIMITS = ("the day", "unpriced tokens", "a group's cap", "--max-cost-usd", "--max-tokens")
MEETINGS = [
    *combinations(CIRCUMSTANCES, 2),
    *(product(KINDS, CIRCUMSTANCES) if SOAK else product(KINDS, ["edited", "retried or resumed"])),
    *[(f"reached {limit}",) for limit in LIMITS],
    ("follow-up", "caused by an item", "in a capped group"),
    ("item", "reached a group's cap"),
    *product(["taken over"], [*KINDS, *CIRCUMSTANCES] if SOAK else ["edited", "retried or resumed", "worktree"]),
    *product(["in a batch"], ["item", "recurring", "in a capped group", "edited", "approved slot"]),
    *product(["case"], ["recurring", "reached a group's cap", "retried or resumed", "worktree"]),
    ("item", "recurring"),
    *product(["in a later round"], ["worktree", "recurring"]),
    ("join", "recurring"),
    ("follower", "revised input"),
]

pytestmark = pytest.mark.timeout(0 if SOAK else 600)
"""A search through seeds takes as long as the processor is slow."""


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")

    def simulate(seed, favoured=()):
        with TemporaryDirectory(dir=tmp_path) as directory:
            world = World(Path(directory), seed)
            try:
                world.run(MOVES, favoured)
            except Exception as error:
                error.add_note("\n".join(" ".join(map(str, step)) for step in world.trail))
                error.add_note(f"Replay: TICKWORK_SEED={seed} pytest tests/reliability/test_simulation.py -k promises")
                raise
        return world

    return simulate


@pytest.mark.parametrize("seeds", [[int(REPLAY)]] if REPLAY else SEEDS, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")
def test_promises_hold_in_every_history(simulate, seeds):
    tally = Counter()
    for seed in seeds:
        tally.update((world := simulate(seed)).tally)
        for wanted in MEETINGS:
            tally[f"turns: {', '.join(wanted)}"] += sum(n for traits, n in world.met.items() if traits >= set(wanted))
    print("", *(f"{count:>12,.0f} {what}" for what, count in sorted(tally.items())), sep="\n")


def test_features_meet_in_one_turn(simulate):
    unmet = [set(traits) for traits in MEETINGS]
    unseen = {"runs retried", "runs interrupted", "slots that outwaited a hold", "slots denied", "slots lapsed"}
    unseen |= {"calls made", "calls denied", "calls lost", "answers cut by an output limit", "approvals made void"}
    for seed in OTHER_SEEDS:
        world = simulate(seed)
        unmet = [wanted for wanted in unmet if not any(wanted <= traits for traits in world.met)]
        unseen -= set(+world.tally)
        if not unmet and not unseen:
            return
    pytest.fail(f"No history had these: {unmet} {unseen}")


def test_seed_gives_the_same_history_each_time(simulate):
    first, second = simulate(7), simulate(7)
    assert (first.tally, first.met) == (second.tally, second.met)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_planted_fault_is_caught(simulate, monkeypatch, fault):
    monkeypatch.setattr(fault.owner, fault.name, fault.spoil(getattr(fault.owner, fault.name)))
    for seed in OTHER_SEEDS:
        try:
            simulate(seed, fault.moves)
        except Broken as error:
            assert "TICKWORK_SEED=" in error.__notes__[-1]
            # A fault may also trip another check first.
            if re.match(f"({fault.promises}):", str(error)):
                return
    pytest.fail("No history caught it.")
