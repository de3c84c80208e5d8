"""Seeded histories of landings on simulated workers, among dead workers, dead leaders and failed commits."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from support.repositories import Repo
from support.simulated import Flight
from tickwork import Conflict, StoreError
from tickwork.scheduler.diagnostics import usage
from tickwork.scheduler.requests import redoing

MINUTE = 60_000


@pytest.mark.parametrize("seed", range(4))
def test_each_landing_ends_once_as_landed_or_with_one_repair(rig, tmp_path, seed):
    pick, repo, scheduler = random.Random(seed), Repo(tmp_path / "project", {"a": ""}), rig.scheduler
    rig.configure(agents={"default": {"url": "https://model.example/v1", "model": "m"}})
    commit = repo.git("commit-tree", "-mWork", "-p", "main", "4b825dc642cb6eb9a060e54bf8d69288fbee4904")
    fields = {"workdir": str(repo.path), "worktree": True, "allow": ["write"], "maxAttempts": 100}
    for name in (names := [f"tickwork/{number}" for number in range(5)]):
        rig.create(name, check=f"check {name}", **fields)
        repo.git("branch", name, commit)
    rig.settle(lambda flight: flight.reply(branch=(flight.turn.message, "", commit)))
    landings, landed = {}, set()

    def end(flight: Flight):
        landing = flight.go.landing
        if landing.is_repair:
            assert (flight.go.branch, flight.turn.options.check) == (landing.branch, f"check {landing.branch}")
            flight.reply(branch=(landing.branch, "", commit))
            return
        assert [check.options.check for check in landing.checks] == [f"check {landing.branch}"]
        # Once the base has moved, a landing that is run again finds nothing left to check.
        if landing.branch in landed or pick.random() < 0.4:
            landed.add(landing.branch)
            flight.reply()
        else:
            flight.fail("check")

    def land():
        if waiting := [name for name in names if name not in landed]:
            name = pick.choice(waiting)
            with suppress(Conflict):
                landings[scheduler.start_landing(name).id] = name

    def fail_commit():
        with rig.failing_commits(), suppress(StoreError):
            rig.tick()

    def tick():
        rig.jump(MINUTE)
        rig.tick()

    for _ in range(120):
        flights = rig.pool.flights
        on_a_turn = [lambda: end(pick.choice(flights))] * 4 + [lambda: rig.pool.kill(pick.choice(flights).worker)]  # noqa: B023
        pick.choice([land, land, tick, tick, tick, tick, fail_commit, rig.restart, *(on_a_turn if flights else [])])()
        assert sum(not flight.go.landing.is_repair for flight in rig.pool.flights) <= 1
        assert max(Counter(flight.go.landing.branch for flight in rig.pool.flights).values(), default=1) == 1
    rig.live(60 * MINUTE, end)

    outcomes = [(rig.task(each).status, scheduler.repair_of(each)) for each in landings]
    assert {(status, repair and repair.status) for status, repair in outcomes} == {
        ("completed", None),
        ("blocked", "completed"),
    }
    assert len(scheduler.list(limit=1000).items) == len(names) + len(landings) + sum(bool(each) for _, each in outcomes)
    assert Counter(name for each, name in landings.items() if rig.task(each).result) == Counter(landed)
    assert sum(line.landed for line in usage.report(rig.state, 7).branches) == len(landed)


def test_row_that_a_reply_has_completed_is_redone_after_an_edit(rig, tmp_path):
    scheduler, branch = rig.scheduler, ("tickwork/g-1", "", "aaaa")
    fields = {"workdir": str(Repo(tmp_path / "project", {"a": ""}).path), "worktree": True, "allow": ["write"]}
    scheduler.create_many([{"userMessage": "old", "name": "row", "check": "make", **fields}], group="g")
    rig.settle(lambda flight: flight.fail("check"))
    scheduler.reply("row", "Mend it.")
    rig.settle(lambda flight: flight.reply(branch=branch))
    assert rig.task("row").status == "completed"

    scheduler.edit_group("g", {"userMessage": "new"})
    redoing.redo(rig.state, scheduler.caller, "g")

    assert [flight.turn.message for flight in rig.settle()] == ["new"]
