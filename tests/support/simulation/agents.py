"""Turns reply, commit steps, go away and fail in each category."""

import json

from support.simulated import UNREACHABLE
from support.simulated_batches import AGENT
from support.simulation.feature import Feature, move
from support.simulation.model import DAY, HOUR, MINUTE
from tickwork.common.records import CATEGORIES, Step
from tickwork.workers.protocol import Failure, Stepped

AGENTS = {
    "default": {"url": "http://model.invalid/v1"},
    "other": {"url": "http://other.invalid/v1", "apiKeyEnv": "OTHER_KEY"},
    "priced": AGENT,
    "coder": {"cli": "claude", "maxConcurrent": 2},
    "program": {"command": ["true"]},
}
_NO_CREDIT = Failure("auth", "The account has no credit.", hold="quota")
MODELS = ("default", "other", "priced")


def new_step(pick, role="assistant"):
    return Step(role, f"step {pick.getrandbits(32)}")


def commit_step(run, step):
    run.notes["last step"] = step
    run.flight.awaits_answer = True
    run.flight.pool.events.append(Stepped(run.number, [step]))


class Agents(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._failure_rate = self.pick.choice((0.03, 0.1, 0.1, 0.4, 0.9))
        self._categories = self.pick.sample(CATEGORIES, self.pick.choice((2, 5, len(CATEGORIES))))
        self._down, self._outage = set(), UNREACHABLE

    @move(0.7)
    def outage(self, agent=None):
        self._down = {agent or self.pick.choice(MODELS)} if agent or self.chance(0.4) else set()
        self._outage = self.pick.choice((UNREACHABLE, _NO_CREDIT))

    @move(16)
    def turn(self):
        if runs := self._able():
            self._advance(self.pick.choice(runs))

    @move(5)
    def busy_spell(self, until=lambda: False):
        """All turns go on for a while with no fault, which lets work get deep into chains and up to limits."""
        world = self.world
        for _ in range(self.pick.choice((3, 8, 20))):
            for leader in world.claiming():
                world.step(world.tick, leader)
            if until():
                return
            world.tell("attend")
            if not (runs := self._able()):
                if not world.claiming() or (left := world.wake_at() - self.now) > 20 * MINUTE:
                    return
                world.rig.jump(max(left, 0))
            for run in runs:
                if run.flight in run.leader.pool.flights:
                    self._advance(run)

    def _able(self):
        runs, leaders = self.world.runs.values(), self.world.rig.leaders
        return [
            r for r in runs if r.leader in leaders and r.flight in r.leader.pool.flights and not r.flight.awaits_answer
        ]

    def _advance(self, run):
        """The other features come first. One of them has a model make its call, and then leaves the rest to this."""
        run.notes["acted"] = True
        if run.flight.stopped and self.chance(0.8):
            run.flight.end("stopped")
        elif run.agent in self._down and run.flight.permit and not run.flight.permit.failure:
            run.flight.fail(self._outage)
        elif not self.world.ask("act", run) and not (run.agent in MODELS and self.world.ask("answered", run)):
            self.end(run)

    def answered(self, run):
        if self.chance(0.25):
            commit_step(run, new_step(self.pick))
            return True
        return False

    def end(self, run):
        pick, flight = self.pick, run.flight
        if self.chance(self._failure_rate):
            if run.agent == "default" and self.chance(0.15):
                flight.fail("transport", retry_after_ms=pick.choice((100, 2 * MINUTE, 5 * HOUR, 30 * DAY)))
            else:
                flight.fail(pick.choice(self._categories), source=pick.choice(("agent", "agent", "guard")))
        elif self.chance(0.08):
            flight.end(pick.choice(("skipped", "stopped")))
        else:
            items = [f"i{pick.getrandbits(32)}" for _ in range(pick.choice((0, 1, 2, 3, 5)))]
            steps = () if run.agent == "program" else (new_step(pick),)
            flight.reply("NO_REPLY" if self.chance(0.1) else json.dumps(items), steps=steps, branch=self._commit(run))

    def _commit(self, run):
        """The name, diffstat and new commit of the branch that a turn in a worktree leaves."""
        if not run.flight.turn.options.worktree:
            return None
        if run.task.kind == "reply" and any(each.group or "each" in each.options for each in run.task.causes()):
            return None  # It would complete a row or an item that has failed, which has tests of its own.
        name = run.flight.go.branch or f"{run.task.name}/{run.flight.go.slot}"
        return name, "1 file", f"{self.pick.getrandbits(32):x}"
