"""The owner approves slots and calls, denies them or lets them lapse. Only what was shown and approved runs."""

from dataclasses import dataclass
from itertools import permutations, zip_longest

from support.simulation import tasks
from support.simulation.agents import MODELS, Agents, commit_step, new_step
from support.simulation.chains import Chains, follow
from support.simulation.derivation import Derivation
from support.simulation.edits import Edits
from support.simulation.feature import Feature, move
from support.simulation.model import HOUR, MINUTE, SECOND, Task, Wait, require
from support.simulation.threads import Threads
from tickwork.workers.protocol import Finished, Question, Stepped


@dataclass(eq=False)
class Approval(Wait):
    """`state` is open, approved, denied, used or void.

    Of a slot, `shown` is all that it would have run with, and `arguments` is what the product showed of that.
    """

    state: str = "open"
    shown: tuple = ()
    arguments: dict | None = None

    def state_at(self, now):
        return "lapsed" if self.state == "open" and now >= self.deadline else self.state


class Approvals(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._patience = world.settings["tasks"]["approvalMs"] = self.pick.choice((MINUTE, HOUR, 24 * HOUR))
        self._of_slot = {}
        self._begun_with = {}
        self._of_call = {}
        """The latest that was asked for after each step."""

    def draw(self, task):
        ask = ["run"] * self.chance(0.35 if task.parents else 0.15)
        ask += ["shell"] * (task.agent in MODELS and self.chance(0.3))
        if ask:
            task.options["ask"] = ask

    @move(3)
    def decide(self):
        if waiting := self._waiting():
            self._decide(task := self.pick.choice(waiting), approve=self.chance(0.8))
            if self.chance(0.25):
                self._meddle(task)

    @move(1)
    def review(self):
        """A task's work is to be published once the owner has seen it. The owner has second thoughts."""
        world = self.world
        if not tasks.has_room(world):
            return
        tasks.create(world, draft := tasks.plain_task(world, "default", worktree=True, check="make test"))
        publish = tasks.plain_task(world, self.pick.choice(("default", "program")), ask=["run"], env={"TARGET": "test"})
        follow(publish, [draft], "success")
        tasks.create(world, publish)
        world.step(world[Agents].busy_spell, lambda: publish in self._waiting())
        if publish in self._waiting():
            if self.chance(0.6):
                world.step(self._decide, publish, True)
            self._meddle(publish)
            world.step(world[Agents].busy_spell)

    def _meddle(self, task):
        """Change what a task would do, between its question and its start."""
        world, parent = self.world, self.pick.choice(task.parents or [None])
        if type(parent) is Task and parent.id in self.model.tasks and self.chance(0.5):
            world.step(world[Derivation].reply, parent)
        elif task.kind != "item":
            world.step(world[Edits].edit, task)

    def attend(self):
        if self.chance(0.5) and any(task.slot and task.slot.wait for task in self.model.tasks.values()):
            self.world.step(self.decide)

    def calm(self):
        for task in self._waiting():
            self._decide(task, approve=True)

    def _waiting(self):
        stored, queued = self.world.stored.tasks, [task for task in self.model.tasks.values() if task.slot]
        waiting = [task for task in queued if type(task.slot.wait) is Approval and task.slot.wait.deadline > self.now]
        expected = {(stored[t.id].wait_key, (t.source if t.kind == "item" else t).id) for t in waiting}
        listed = self.scheduler.approvals()
        require({(each.id, each.task_id) for each in listed} == expected, "approval", listed, "are not of", waiting)
        return waiting

    def _decide(self, task, approve):
        approval, task.slot.wait = task.slot.wait, None
        self.world.note(task, "approved" if approve else "denied")
        (self.scheduler.approve if approve else self.scheduler.deny)(self.world.stored.tasks[task.id].wait_key)
        approval.state = "approved" if approve else "denied"
        self.world.stored.refresh()

    def edited(self, task):
        self._ask_again(task)

    def created(self, task):
        thread = self.world[Threads].thread(task) if task.kind == "reply" else ()
        for follower in [each for member in thread for each in self.world[Chains].below(member)]:
            if follower.asks_first:
                self._ask_again(follower)

    def _ask_again(self, task):
        """A denial stands, and so does the record of a call that has begun."""
        if not (slot := task.current or task.shelved):
            return
        if type(slot.wait) is Approval:
            slot.wait = None
        for approval in (self._of_slot.get(slot), slot.steps and self._of_call.get(slot.steps[-1])):
            if approval and approval.state in ("open", "approved"):
                self.tally["approvals made void"] += approval.state == "approved"
                approval.state = "void"

    # Slots

    def _would_run(self, task):
        return task.agent, task.message, task.options, self.world[Chains].inputs(task)

    def held_back(self, task):
        stored, earlier = self.world.stored.tasks[task.id], self._of_slot.get(task.slot)
        if self._waits_for_sibling(task, stored):
            slot = task.slot
            slot.begun, slot.restarts, slot.earliest, slot.latest = True, False, stored.due_at, stored.due_at
            self.tally["waits for a sibling"] += 1
            return True
        if not task.asks_first or task.slot.wait:
            return False
        if stored.wait == "approval":
            self._ask(task, self.scheduler.approval(stored.wait_key), earlier)
            return True
        has_ended = stored.place is None or (task.root and stored.slot != task.slot.at)
        return task.parents and has_ended and self.skipped(task, 1)

    def _waits_for_sibling(self, task, stored):
        """A follower that was approved and one that commits do not run at once. The later tries again each second."""
        if not task.parents or stored.due_at != self.now + SECOND or task.slot.earliest > self.now:
            return False
        pairs = [
            pair for run in self.world.runs.values() if run.task.parents for pair in permutations((task, run.task))
        ]
        return any(approved.asks_first and "worktree" in author.options for approved, author in pairs)

    def _ask(self, task, asked, earlier):
        shown, arguments = self._would_run(task), asked.arguments
        stands = earlier and task.slot.begun and earlier.state == "approved" and earlier.arguments == arguments
        require(not stands, "approval", task, "was asked about twice")
        under_way = task.slot.begun or self.world.ask("has_begun", task)
        require(under_way or self.world[Chains].ruling(task) == "run", "early", task, "was asked about")
        require((arguments["agent"], arguments["message"]) == shown[:2], "approval", task, "was shown as", arguments)
        require(not self.world[Threads].live_replies(task), "approval", task, "was asked about before a reply")
        require(under_way or not self.world[Chains].is_busy(task), "overlap", task, "asked while its chain was busy")
        self.model.admit(task, self.now)
        self._of_slot[task.slot] = approval = Approval(self.now + self._patience, shown=shown, arguments=arguments)
        self.model.suspend(task, approval)
        self.tally["slots asked about again" if earlier else "slots asked about"] += 1

    def skipped(self, task, count):
        approval = self._of_slot.get(task.slot)
        if not approval or not task.slot.begun or (state := approval.state_at(self.now)) not in ("denied", "lapsed"):
            return False
        self.model.skip(task, state, count, task.slot.at, self.now)
        self.tally[f"slots {state}"] += 1
        return True

    def approved(self, task):
        approval = self._of_slot.get(task.slot)
        if not approval or approval.state != "approved":
            return False
        now, threads, arguments = self._would_run(task), self.world[Threads], approval.arguments
        require(now == approval.shown, "approval", task, "was approved as", approval.shown, "and ran as", now)
        require(not threads.live_replies(task), "approval", task, "ran beside", threads.live_replies(task))
        for branch, commit in zip_longest(arguments.get("branch", "").split(), arguments.get("commit", "").split()):
            require(
                threads.is_latest(branch, commit), "approval", task, "was shown", commit, "and", branch, "has moved"
            )
        return True

    def started(self, run):
        task, go = run.task, run.flight.go
        if task.asks_first:
            if go.answer and task in self._begun_with:  # A pause has not ended a turn whose call was in a batch.
                self._of_slot.setdefault(task.slot, self._begun_with[task])
            require(self.approved(task), "approval", task, "ran without one")
            self._begun_with[task] = self._of_slot[task.slot]
            shown = self._of_slot[task.slot].arguments
            handed = [each.text for each in go.inputs], go.parent_branch or ""
            require(handed == (shown.get("input", []), shown.get("branch", "")), "approval", task, "was handed", handed)
        run.notes["call"] = call = self._of_call.get(go.steps[-1].content) if go.steps else None
        state, told = call and call.state_at(self.now), go.decision and go.decision.state
        allowed = {"lapsed": ["denied"], "void": [None, "open"]}.get(state, [state])
        require(told in allowed, "approval", task, "was told", told, "of a call that is", state)

    # Calls

    def act(self, run):
        """A turn that was told a decision acts on it, before it calls its model again."""
        flight = run.flight
        decision = flight.go.decision
        if not decision or "last step" in run.notes:
            return False
        if decision.state == "open":
            flight.end("suspended", question=decision.question)
        elif decision.state == "approved" and not flight.answers:
            flight.begin_call()
        elif decision.state == "approved" and self.chance(0.4):
            flight.end("stopped")
        else:
            self.tally[f"calls {'made' if decision.state == 'approved' else decision.state}"] += 1
            commit_step(run, new_step(self.pick, "tool"))
        return True

    def answered(self, run):
        if "shell" in (run.flight.turn.options.ask or ()) and self.chance(0.35):
            run.flight.end("suspended", steps=(new_step(self.pick),), question=Question("shell", "{}"))
            return True
        return False

    def heard(self, run, event):
        if type(event) is Stepped and not event.steps:
            # An edit that came after the turn had started does not reach it.
            call = run.notes["call"]
            require(call.state in ("approved", "void"), "approval", run.task, "began a call that is", call.state)
            call.state = "used"
        elif type(event) is Finished and event.question and not run.task.outdated:
            step = (event.steps or run.flight.go.steps)[-1].content
            self._of_call[step] = run.notes["wait"] = Approval(self.now + self._patience)
            self.tally["calls asked about"] += 1

    def traits(self, task):
        asked = (task.source if task.kind == "item" else task).asks_first
        return ["approved slot"] * asked + ["decided call"] * any(
            step in self._of_call for step in task.slot.steps[-1:]
        )
