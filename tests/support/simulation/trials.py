"""Owners try changes, stop waiting and are killed. A trial changes nothing but spend.

Its cases are tasks of the model, so the other features hold them to their source's options and limits. Those features
also know of nothing that a case may do to another task, and so fail if the store shows any.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

from support.simulation import tasks
from support.simulation.agents import MODELS, Agents
from support.simulation.derivation import passed_on
from support.simulation.faults import serve_of
from support.simulation.feature import Feature, move
from support.simulation.groups import Groups
from support.simulation.model import ENDED, Task, require
from support.simulation.spending import Spending
from tickwork.common.errors import BadInput
from tickwork.common.locks import Lock
from tickwork.scheduler.requests import trials

_DROPPED = ("after", "on", "each", "check", "notify", "notifyOn", "fallback", "by")


@dataclass(eq=False)
class Trial:
    running: trials.Running
    cases: list[Task]
    lock: Lock
    stack: ExitStack


class Trials(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._open = []
        self._abandoned = []
        """Cases whose caller has gone, while the store has them."""
        self._dead = []
        """What a killed caller would have done on leaving. It is done once the history is over."""

    @move(2)
    def trial(self):
        world = self.world
        group = world[Groups].choose() if self.chance(0.6) else None
        sources = group.members if group else [world.choose("pending", "paused", *ENDED)]
        if self._open[1:] or not tasks.has_room(world) or not all(map(_is_plain, sources)):
            return
        agents = self.pick.choice(([], [], ["priced"], ["priced", "default"]))
        plan, stack, before = trials.Plan(3, agents, None, None, None), ExitStack(), self._seen()
        named = (None, group.name) if group else (sources[0].id, None)
        lock = Lock.new(world.rig.state.directory)
        try:
            with mock.patch.object(trials, "random", self.pick), mock.patch.object(Lock, "new", lambda _: lock):
                running = stack.enter_context(trials.running(world.rig.state, self.scheduler.caller, *named, plan))
        except BadInput as refusal:
            world.note(refusal)  # As for a candidate that cannot keep a limit.
            lock.release()
        else:
            self._open.append(Trial(running, self._take_in(running, agents), lock, stack))
            self.tally["trials"] += 1
        require(self._seen() == before, "trial", "its start can be seen")
        world.step(world[Agents].busy_spell)

    def _take_in(self, running, agents):
        world, cases = self.world, []
        world.stored.refresh()
        ids = {row.number: row.id for row in world.stored.tasks.values()}
        for subject, *numbers in zip(running.subjects, *running.cases, strict=True):
            source = self.model.tasks[subject.row.id]
            options = {name: value for name, value in passed_on(source, "copy").items() if name not in _DROPPED}
            options["ask"] = [grant for grant in options.get("ask", ()) if grant != "run"]
            for agent, number in zip(agents or [source.agent], numbers, strict=True):
                cases.append(case := Task(world.new_name(), agent, source.message, options, kind="case", source=source))
                world.add(case, ids[number])
                world[Spending].share_limits(case, source)
        return cases

    @move(1.5)
    def trial_ends(self):
        if self._open:
            self._end(self.pick.choice(self._open), killed=self.chance(0.5))

    def machine_restarted(self):
        for trial in list(self._open):
            self._end(trial, killed=True)

    def _end(self, trial, *, killed):
        self._open.remove(trial)
        self._abandoned += trial.cases
        if killed:
            trial.lock.release()
            self._dead.append(trial.stack)
            self.tally["trials killed"] += 1
            return
        reported = [case.reply for each in trial.running.report().candidates for case in each.cases]
        require(sorted(map(str, reported)) == sorted(str(case.reply) for case in trial.cases), "trial", reported)
        before = self._seen()
        trial.stack.close()
        require(self._seen() == before, "trial", "its end can be seen")
        for case in trial.cases:
            self.model.cancel(case, self.now)

    def answered(self, run):
        """A worker runs no call that asks or acts for a case."""
        if run.task.kind == "case":
            self.world[Agents].end(run)
        return run.task.kind == "case"

    def traits(self, task):
        return ["case"] * (task.kind == "case")

    def needs(self, task):
        return task.kind == "case"

    def starting(self, task, flight):
        require(task not in self._abandoned, "trial", task, "started after its caller had gone")
        require(bool(flight.go.replay) == (task.kind == "case"), "trial", task, "is replayed or not")

    def settle(self):
        """A leader cancels the cases of a dead caller, and removes those that are not running."""
        stored, changed = self.world.stored.tasks, False
        for case in list(self._abandoned):
            if case.status not in ENDED and (case.id not in stored or stored[case.id].status == "cancelled"):
                self.model.cancel(case, self.now)
                changed = True
            if case.id not in stored:
                require(not case.running, "trial", case, "was removed while it ran")
                self._abandoned.remove(case)
                del self.model.tasks[case.id]
        return changed

    def ticked(self, leader, started):
        if leader is serve_of(self.world):
            live = [case for case in self._abandoned if case.status not in ENDED]
            require(not live, "trial", live, "outlive their caller")

    def check(self):
        if ids := [case.id for trial in self._open for case in trial.cases]:
            seen = str(self._seen())
            require(not any(each in seen for each in ids), "trial", "a case can be seen")

    def _seen(self):
        """What the owner's lists show."""
        scheduler = self.scheduler
        return (
            scheduler.list().items,
            scheduler.runs().items,
            scheduler.sessions(),
            scheduler.approvals(),
            scheduler.counts(),
            self.world.stored.inbox(),
        )

    def calm(self):
        for trial in list(self._open):
            self._end(trial, killed=False)

    def close(self):
        for stack in (*self._dead, *(trial.stack for trial in self._open)):
            stack.close()


def _is_plain(task):
    return task and task.agent in MODELS and "each" not in task.options
