"""The owner lands a branch. A landing that fails its check has exactly one repair, and one that passes has none."""

from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from support.simulation import tasks
from support.simulation.derivation import grants, passed_on
from support.simulation.feature import Feature, move
from support.simulation.model import Task, require
from tickwork.common.errors import Conflict
from tickwork.scheduler.requests import branches
from tickwork.store import branches as stored
from tickwork.workers.protocol import Finished


class Landings(Feature):
    def __init__(self, world):
        super().__init__(world)
        world.settings["agents"]["remind"] = {}
        self._waiting = {}
        """The task that made each branch."""
        self._plans = {}
        """By landing: its branch, its checks, and its repair as the task was when the owner asked."""

    def heard(self, run, event):
        task = run.task
        if type(event) is Finished and event.branch:
            name, alone = event.branch[0], task.kind == "task" and not (task.group or task.parents or task.caused)
            if alone and not run.flight.go.branch:
                self._waiting[name] = task
            elif task.kind != "reply":
                self._waiting.pop(name, None)

    @move(2)
    def land(self):
        world = self.world
        able = [name for name, task in self._waiting.items() if task.id in self.model.tasks]
        if not able or not tasks.has_room(world):
            return
        source = self._waiting[name := self.pick.choice(able)]
        with self._without_git(), suppress(Conflict):  # A turn may be under way on it.
            made = self.scheduler.start_landing(source.id, branch=name)
            options = {"maxAttempts": source.max_attempts, "worktree": True}
            landing = Task(world.new_name(), "remind", made.user_message, options, kind="landing", source=source)
            landing.session, repair = "landings", None
            if source.agent != "program" and source.options.get("worktree") and grants(source) & {"write", "shell"}:
                repair = Task(world.new_name(), source.agent, "", passed_on(source, "reply"), kind="reply")
                repair.source, repair.session = source, source.session
            self._plans[landing] = name, [source.options["check"]] if "check" in source.options else [], repair
            world.add(landing, made.id)

    def _without_git(self):
        repository, stack = SimpleNamespace(top=Path(self.world.directory), current=lambda: "main"), ExitStack()
        repository.git = SimpleNamespace(tip_of=lambda _: "tip")
        stack.enter_context(mock.patch.object(branches, "_repository", lambda _: repository))
        stack.enter_context(mock.patch.object(branches, "git", mock.Mock()))
        return stack

    def started(self, run):
        if run.task in self._plans:
            (name, checks, _), landing = self._plans[run.task], run.flight.go.landing
            found = landing.branch, [check.options.check for check in landing.checks]
            require(found == (name, checks), "landing", run.task, "was given", landing)

    def act(self, run):
        if run.task not in self._plans:
            return False
        run.flight.reply("Landed.") if self.chance(0.4) else run.flight.fail(self.pick.choice(("check", "transport")))
        return True

    def slot_ended(self, task, at, outcome):
        if task not in self._plans:
            return
        name, _, repair = self._plans[task]
        made = self.scheduler.repair_of(task.id)
        wanted = repair and task.category == "check"
        require(bool(made) == bool(wanted), "landing", task, "ended as", outcome, "with the repair", made)
        self.tally[f"landings {outcome}"] += 1
        if made:
            repair.message = made.user_message
            self.world.add(repair, made.id)
        elif outcome == "completed":
            self._waiting.pop(name, None)
            require(stored.named(self.world.rig.store, name)[0].state == "landed", "landing", name, "still waits")

    def traits(self, task):
        return ["landing"] * (task in self._plans)
