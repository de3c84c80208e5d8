"""Turns make follow-ups, and users make replies and copies. None gains a right or loses a restriction.

A derived task's `options` are its source's, less what the manual says that its kind drops. So one check serves for
derived tasks and for edited ones: whenever a task is stored or runs, it has all of its `options`, and no other grant.
"""

import json

import msgspec

from support.simulation import tasks
from support.simulation.agents import commit_step, new_step
from support.simulation.feature import Feature, move
from support.simulation.model import ENDED, HOUR, MINUTE, SECOND, Task, require
from tickwork.common.errors import BadInput
from tickwork.workers.protocol import Answer, TaskToolCall

_OWNERS_ONLY = {"worktree": True, "check": "make test", "env": {"TARGET": "staging"}}
_TIMING = ("catchUp", "maxLateMs")
_CHAIN = ("after", "on", "each")
_DROPPED = {
    "item": (*_TIMING, *_CHAIN),
    "follow-up": (*_TIMING, *_CHAIN, "check", "rounds", "env", "by"),
    "reply": (*_TIMING, *_CHAIN, "check", "rounds", "by"),
    "copy": _TIMING,
}


def passed_on(source, kind):
    """The options of a task of this kind."""
    options = {name: value for name, value in source.options.items() if name not in _DROPPED[kind]}
    if source.agent != "program":
        options["allow"] = _allowed(source)
    if kind == "reply" and options.get("worktree"):
        options |= {name: source.options[name] for name in ("check", "rounds") if name in source.options}
    if kind == "item" and (ask := [each for each in options.pop("ask", ()) if each != "run"]):
        options["ask"] = ask
    return options


def _allowed(task):
    default = ["read", "write", "sandbox"] if task.options.get("worktree") else ["read", "tasks"]
    return task.options.get("allow", [] if task.agent == "program" else default)


def grants(task):
    return {*_allowed(task), *task.options.get("ask", ())} - {"run"}


def differences(options, found):
    """Where a record of the product's has other values than these."""
    has = json.loads(msgspec.json.encode(found))
    return {name: has.get(name) for name, value in options.items() if (has.get(name) or None) != (value or None)}


def check_options(task, found, promise):
    lost = differences(task.options, found)
    require(not lost, promise, task, "has", lost, "and not", {name: task.options[name] for name in lost})
    require(set(found.grants) <= grants(task), promise, task, "has the grants", found.grants)


class Derivation(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._answers = {}

    def draw(self, task):
        pick, options = self.pick, task.options
        if task.agent != "program" and self.chance(0.4):
            options["allow"] = pick.choice((["read", "tasks"], ["tasks"], ["read"], ["read", "write", "sandbox"]))
        if task.agent != "program" and self.chance(0.4):
            options["maxSteps"] = pick.choice((25, 25, 7))
        if self.chance(0.2):
            options["timeoutMs"] = 5 * MINUTE
        if not task.caused:
            options |= {name: value for name, value in _OWNERS_ONLY.items() if self.chance(0.3)}

    @move(2)
    def reply(self, source=None, scheduler=None):
        if source := source or (tasks.has_room(self.world) and self.world.choose("pending", *ENDED)):
            task = self._derive(source, "reply", session=source.session)
            try:
                made = (scheduler or self.scheduler).reply(source.id, task.message)
            except BadInput:
                require({"each", "worktree"} <= source.options.keys(), "derived", source, "refused a reply")
                return None  # It has several branches.
            self.world.add(task, made.id)
            return task
        return None

    @move(1)
    def copy(self):
        def can_follow(task):
            """The product refuses a new follower of a task that is cancelled or gone."""
            return all(type(p) is Task and p.status != "cancelled" and p.id in self.model.tasks for p in task.parents)

        if (source := self.world.choose(*ENDED, where=can_follow)) and tasks.has_room(self.world):
            made = self.scheduler.copy(source.id)
            self.world.stored.refresh()
            shared = len({self.world.stored.tasks[each.id].session for each in (made, source)}) == 1
            task = self._derive(source, "copy", parents=source.parents, session=source.session if shared else None)
            task.message = source.message
            self.world.add(task, made.id)

    def _derive(self, source, kind, **given):
        name = self.world.new_name()
        return Task(name, source.agent, name, passed_on(source, kind), kind=kind, source=source, **given)

    # Follow-ups

    def answered(self, run):
        if "tasks" not in run.flight.turn.options.grants:
            return False
        if not self.chance(0.4 if run.task.kind == "item" else 0.2 if run.task.group else 0.1):
            return False
        if sum(task.kind == "follow-up" for task in self.model.live()) >= 5:
            return False
        commit_step(run, new_step(self.pick))
        when = self.pick.choice(({"inSeconds": 1}, {"inSeconds": 1}, {"inSeconds": 600}, {"everySeconds": 3600}))
        run.notes["tool call"] = when | {"userMessage": self.world.new_name(), "newSession": self.chance(0.5)}
        return True

    def act(self, run):
        """The step with the call is committed, then the call is made, and then its answer is committed."""
        if call := run.notes.pop("tool call", None):
            run.notes["tool called"] = run.flight.awaits_answer = True
            run.flight.pool.events.append(TaskToolCall(run.number, "tasks.schedule", json.dumps(call)))
        elif run.notes.pop("tool called", None):
            commit_step(run, new_step(self.pick, "tool"))
        else:
            return False
        return True

    def sending(self, message):
        if type(message) is Answer:
            self._answers[message.run] = message.text

    def heard(self, run, event):
        if type(event) is not TaskToolCall or "taskId" not in (answer := self._answers.pop(run.number)):
            return
        # An item acts as its task.
        call, acting = json.loads(event.arguments), run.task.source if run.task.kind == "item" else run.task
        require("tasks" in grants(acting), "rights", acting, "made a follow-up")
        name, options = call["userMessage"], passed_on(acting, "follow-up")
        task = Task(name, acting.agent, name, options, caused=True, kind="follow-up", source=run.task)
        task.session = None if call["newSession"] else acting.session
        if "inSeconds" in call:
            task.next = self.now + call["inSeconds"] * SECOND
            task.schedule = {"kind": "at", "at": task.next}
        else:
            task.period, task.phase, task.anchor = HOUR, self.now, self.now
            task.schedule = {"kind": "every", "everyMs": HOUR}
        self.world.add(task, json.loads(answer)["taskId"])

    # Checks

    def created(self, task):
        if task.source:
            check_options(task, self.scheduler.get(task.id), "derived")

    def started(self, run):
        task, turn = run.task, run.flight.turn
        require(turn.message == task.message, "edit", task, "runs as", turn)
        check_options(task, turn.options, "derived" if task.source else "edit")

    def traits(self, task):
        return [task.kind] * (task.kind in ("follow-up", "reply", "copy")) + ["worktree"] * ("worktree" in task.options)
