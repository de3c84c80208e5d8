"""A round that fails is committed as a step, even by a program. The next attempt is told of each, whoever makes it."""

from support.simulation.agents import commit_step, new_step
from support.simulation.feature import Feature
from support.simulation.model import require
from tickwork.common.records import Step
from tickwork.workers.protocol import Stepped


class Rounds(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._objections = {}
        self._resumed = None

    def draw(self, task):
        if not task.caused and self.chance(0.4):
            task.options |= {"check": "make test", "rounds": self.pick.choice((3, 20))}

    def act(self, run):
        """A model has its rounds between answers, so that the other features see each of its calls."""
        return run.agent == "program" and self.answered(run)

    def answered(self, run):
        if not run.flight.turn.options.rounds or self.chance(0.5):
            return False
        tree = f"{self.pick.getrandbits(32):x}"
        objection = Step("user", f"objection {tree}", objection="check", extra={"tree": tree})
        self._objections[objection.content] = objection
        commit_step(run, objection)
        run.flight.pool.events[-1].steps.insert(0, new_step(self.pick))
        return True

    def heard(self, run, event):
        if type(event) is Stepped:
            self.tally["rounds that failed"] += sum(step.content in self._objections for step in event.steps)

    def started(self, run):
        finished = [self._objections[step] for step in run.task.slot.steps if step in self._objections]
        told = [step for step in run.flight.go.steps if step.objection]
        require(told == finished, "rounds", run.task, "was told of", told, "and not of", finished)
        self._resumed = run.task if finished else None

    def traits(self, task):
        return ["in a later round"] * (self._resumed is task)
