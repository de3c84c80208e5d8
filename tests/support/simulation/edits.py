"""Users edit tasks and groups. An edit changes what it names, and loses nothing else that the user set."""

from support.simulation import tasks
from support.simulation.agents import AGENTS
from support.simulation.chains import Chains
from support.simulation.derivation import check_options
from support.simulation.feature import Feature, move
from support.simulation.groups import Groups
from support.simulation.model import require
from tickwork.common.errors import BadInput

_EDITABLE = ("pending", "paused", "failed", "blocked")


class Edits(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._edited = set()

    @move(3.5)
    def edit(self, task=None):
        if not (task := task or self.world.choose(*_EDITABLE)):
            return
        self.world.note(task, changes := self.pick.choice(self._changes(task)))
        try:
            self.scheduler.edit(task.id, changes)
        except BadInput as refusal:
            # Another agent, or a fallback, may be unable to keep a grant or a limit.
            require("agent" in changes or refusal.param == "fallback", "edit", task, "refused", changes, refusal)
            self.tally["edits refused"] += 1
        else:
            self._apply(task, changes)

    def _changes(self, task):
        pick, text = self.pick, f"edit {self.pick.getrandbits(32)}"
        changes = [
            {"userMessage": task.message if self.chance(0.2) else text + " {{item}}" * ("each" in task.options)},
            {"agent": pick.choice([agent for agent in (*AGENTS, "coder", "coder") if agent != task.agent])},
            {"env": {pick.choice(("TARGET", "TARGET", "REGION")): text}},
            {"worktree": None if "worktree" in task.options else True},
        ]
        limits = [("maxTokens", (900, 9000)), ("maxSteps", (12, 40))] * (task.agent != "program")
        limits += [("maxCostUsd", (0.03, 0.3))] * (task.agent == "priced")
        if limits:
            name, values = pick.choice(limits)
            # Taking away a limit that equals the default would change nothing.
            unset = [None] * (task.options.get(name, 25) != 25)
            changes.append({name: pick.choice([each for each in values if each != task.options.get(name)] + unset)})
        return changes

    @move(0.3)
    def edit_group(self):
        if group := self.world[Groups].choose():
            changes = {"env": {"REGION": f"edit {self.pick.getrandbits(32)}"}}
            self.scheduler.edit_group(group.name, changes)
            for task in [task for task in group.members if task.status != "cancelled"]:
                self._apply(task, changes)

    def _apply(self, task, changes):
        options = task.options | changes
        message, agent = options.pop("userMessage", task.message), options.pop("agent", task.agent)
        if "env" in changes:
            options["env"] = task.options.get("env", {}) | changes["env"]
        if agent == "program":
            options["allow"] = None  # Grants cannot bind one.
        self.model.redefine(task, message, agent, {name: value for name, value in options.items() if value is not None})
        check_options(task, self.scheduler.get(task.id), "edit")
        self.tally["edits"] += 1

    @move(1.5)
    def reschedule(self):
        def is_alone(task):
            # A root whose followers were pruned is still busy while a cancelled part further down ends its turn.
            chains = self.world[Chains]
            return not (task.parents or task.group or chains.below(task) or chains.is_busy(task))

        if not (task := self.world.choose(*_EDITABLE, where=is_alone)):
            return
        due = self.model.due_slots(task, self.now)
        before = task.period, task.phase, task.anchor, task.next
        self.world.note(schedule := tasks.draw_schedule(task, self.pick, self.now))
        if schedule == task.schedule:
            task.period, task.phase, task.anchor, task.next = before
        else:
            task.schedule = schedule
            task.passed += due
            self.model.reschedule(task, self.now)
            if task.status in ("failed", "blocked"):
                self.model.revive(task, self.now)
        check_options(task, self.scheduler.edit(task.id, {"schedule": schedule}), "edit")
        self.tally["edits"] += 1

    def edited(self, task):
        self._edited.add(task)

    def traits(self, task):
        return ["edited"] * (task in self._edited)
