"""Tasks come after tasks and groups. None starts before its parents have ended, and each is handed what they left."""

from itertools import pairwise

from support.simulation import tasks
from support.simulation.agents import Agents
from support.simulation.feature import Feature, move
from support.simulation.model import ENDED, HOUR, Group, Slot, require

_FAILED = ("failure", "left behind")
_ENDINGS = {"completed": "success", "skipped": "nothing", "denied": "nothing", "lapsed": "nothing"}


def follow(task, parents, on):
    """Make a new task a follower."""
    task.parents = parents
    task.options["after"] = [repr(parent) if type(parent) is Group else parent.id for parent in parents]
    if on != "success":
        task.options["on"] = on


def choose_list(world):
    """A task that has replied with several items, if there is one."""
    return world.choose(
        "completed", where=lambda t: _can_lead(t) and "each" not in t.options and "," in (t.reply or "")
    )


def _root_of(parent):
    return None if type(parent) is Group else parent if parent.period else parent.root


class Chains(Feature):
    def __init__(self, world):
        super().__init__(world)
        self.slots = {}
        """The latest slot of each part of a recurring chain."""
        self.endings = {}
        """How each ended that slot. None while it has not."""
        self._failures = {}
        self._missed = {}

    def below(self, parent):
        return [task for task in self.model.tasks.values() if parent in task.parents]

    def is_busy(self, root):
        return any(task.root is root and not self.endings[task] for task in self.slots)

    def ending(self, parent, task):
        """How a parent has ended, as its follower sees it. None if it has not."""
        if type(parent) is Group:
            return self._ending_of_group(parent, task)
        if parent.recurs and self.slots.get(parent, 0) == self.slots.get(task) and self.endings[parent]:
            return self.endings[parent]
        if parent.id not in self.model.tasks:
            return "failure"
        if parent.status == "cancelled":
            return "denied" if parent.outcome == "denied" and not parent.recurs else "cancelled"
        if parent.recurs:
            return None if self.slots.get(parent, 0) == self.slots.get(task) else "nothing"
        if parent.status == "completed":
            return "nothing" if parent.reply is None else "success"
        return "failure" if parent.status in ENDED else None

    def _ending_of_group(self, group, task):
        endings = {self.ending(member, task) for member in group.members}
        order = (None, "failure", "denied", "success", "nothing", "cancelled")
        return next((ending for ending in order if ending in endings), "failure")

    def ruling(self, task):
        """What its parents make of a follower's slot: wait, run, skipped, left behind or cancelled."""
        endings, on = [self.ending(parent, task) for parent in task.parents], task.options.get("on")
        if "cancelled" in endings:
            return "cancelled"
        if None in endings:
            return "wait"
        failed = any(ending in _FAILED for ending in endings)
        if on:
            return "run" if failed or on == "any" else "skipped"
        if "denied" in endings:
            return "cancelled"
        return "left behind" if failed else "skipped" if "nothing" in endings else "run"

    # Moves

    @move(2.5)
    def create_chain(self):
        """A whole chain, before any of it can start, or more parts for one that is under way."""
        world, pick = self.world, self.pick
        if not tasks.has_room(world):
            return
        if not (first := self.chance(0.3) and world.choose("pending", "completed", "failed", where=_can_lead)):
            tasks.create(world, first := tasks.new_task(world))
        parts = [first]
        for _ in range(pick.randint(1, 4)):
            parents = pick.sample(parts, min(len(parts), pick.choice((1, 2, 3))))
            tasks.create(world, task := tasks.new_task(world, parents=parents))
            parts += [task] * (task.status != "cancelled")
            world.settle()
        world.step(world[Agents].busy_spell)

    def draw(self, task):
        if task.parents:
            follow(task, task.parents, self.pick.choice(("success", "success", "success", "failure", "any")))

    def forbids_run(self, task):
        return not task.slot if task.parents else self.is_busy(task)

    def forbids_resume(self, task):
        """It is the parent that has to be resumed."""
        return task.parents and _was_left_behind(task) and self.ruling(task) == "left behind"

    # Rules

    def created(self, task):
        if task.parents:
            task.root = next(filter(None, map(_root_of, task.parents)), None)
            task.slot, task.parked = None, None if task.root else task.slot

    def resumed(self, task):
        if task.parents and task.slot and not task.running:
            task.park()
        self._revive_below(task)

    def edited(self, task):
        if task.parents and task.status == "pending":
            self._revive_below(task)

    def reopen(self, task):
        """A part of a recurring chain takes the latest slot again."""
        self.endings[task], task.parked = None, Slot(self.slots[task], 0)
        self._revive_below(task)

    def _revive_below(self, task):
        for child in self.below(task) + self.below(task.group):
            if _was_left_behind(child):
                self.model.resume(child, self.now)
            elif task.root and self.endings.get(task, "") is None and self.endings.get(child) == "left behind":
                self.reopen(child)

    def cancelled(self, task):
        for child in self.below(task):
            self.model.cancel(child, self.now)

    def owner_cancelled(self, task):
        """Cancelling the first part stops the rest, even if that part has ended."""
        if task.status in ENDED:
            self.cancel_all_below(task)

    def cancel_all_below(self, parent):
        for child in self.below(parent):
            self.model.cancel(child, self.now)
            self.cancel_all_below(child)
            if child.group:
                self.cancel_all_below(child.group)

    def slot_ended(self, task, at, outcome):
        ending = _ENDINGS.get(outcome, outcome if outcome == "left behind" else "failure")
        if task.root:
            self.endings[task] = self.endings[task] or ending
            if outcome in ("completed", "failed", "blocked"):
                self._failures[task] = 0 if outcome == "completed" else self._failures.get(task, 0) + 1
        elif not task.period or outcome in ("busy", "denied", "lapsed"):
            return  # A root's slot that was not allowed to start starts nothing further down.
        elif not self.is_busy(task):
            self._begin_slot(task, at, ending)
        elif outcome == "missed":
            self._missed[task] = at

    def _parts(self, root):
        return [task for task in self.model.tasks.values() if task.root is root and task.status != "cancelled"]

    def _begin_slot(self, root, at, ending):
        for part in self._parts(root):
            self.slots[root], self.endings[root] = at, ending
            self.slots[part], self.endings[part], part.parked = at, None, Slot(at, 0)

    def ticked(self, leader, started):
        self._missed.clear()

    def settle(self):
        # A slot that is missed in the very tick in which the last one ends may go down the chain or not.
        for root, at in list(self._missed.items()):
            stored = self.world.stored.tasks
            if not self.is_busy(root) and any(stored[part.id].slot == at for part in self._parts(root)):
                self._begin_slot(root, self._missed.pop(root), "failure")
        followers = [task for task in self.model.tasks.values() if task.parents and not task.running]
        return sum(map(self._settle, followers))

    def _settle(self, task):
        if task.status != "pending":
            if task.root and self.endings.get(task, "") is None:
                self.endings[task], task.parked = "nothing", None
                return True
            return False
        if not task.parked or task.parked.wait:
            return False
        goes_on = self.world.ask("has_begun", task)
        if (ruling := "run" if goes_on else self.ruling(task)) == "wait":
            return False
        task.parked.at = task.parked.at if task.root else self.now
        if ruling == "cancelled":
            self.model.cancel(task, self.now)
        elif ruling != "run":
            self.model.end_slot(task, ruling, self.now, "dependency" if ruling == "left behind" else None)
        elif not goes_on and self._is_slowed(task):
            require(self._failures.get(task, 0) >= 3, "slots", task, "is slowed by the breaker")
            self.endings[task], task.parked = "left behind", None
        else:
            task.unpark(self.now)
            self.world.tell("released", task)
        return True

    def _is_slowed(self, task):
        """Whether the breaker holds the task back. It lets a follower that keeps failing start at most hourly."""
        rows = self.world.stored.tasks
        stored = rows[task.id]
        if not stored.tripped or self.now - stored.started_at >= HOUR:
            return False
        return not any(row.place is not None for row in rows.values() if task.number in (row.number, row.item_of))

    def skipped(self, task, count):
        """One slot goes through a chain at a time, so meanwhile the root's later ones are skipped."""
        ended = self.world.stored.tasks[task.id].last_ran
        if not (task.period and not task.slot.begun and self.is_busy(task)):
            return False
        if not task.slot.extra and (ended or 0) == task.last_ran:
            return False
        self.model.skip(task, "busy", count, ended, self.now)
        return True

    def held_back(self, task):
        """A follower whose parent has been resumed leaves the queue again, at the latest when its turn comes."""
        if not task.parents or self.world.stored.tasks[task.id].place is not None:
            return False
        if _goes_on(task) or self.world.ask("has_begun", task) or self.ruling(task) == "run":
            return False
        task.park()
        if task.parked.begun:
            task.parked = Slot(task.parked.at, 0)
        return True

    # Checks

    def starting(self, task, flight):
        if task.parents and not task.root:
            task.slot.at = flight.go.slot  # A one-shot's is the moment at which the leader last judged its parents.

    def started(self, run):
        task, go = run.task, run.flight.go
        require(task.slot.begun or not self.is_busy(task), "overlap", task, "began a slot while its chain was busy")
        if not task.parents:
            return
        require(not task.root or go.slot == self.slots[task], "slots", task, "started slot", go.slot)
        if self.ruling(task) != "run":
            require(_goes_on(task), "early", task, "after", task.parents)
            return
        expected = self.inputs(task)
        beside = beside_errors(go.inputs)  # `Items` checks these.
        handed = [None if each.failed and each.text else each.text for each in go.inputs if each not in beside]
        require(handed == expected, "inputs", task, "was handed", go.inputs, "and not", expected)

    def inputs(self, task):
        """What each parent hands on. None stands for an error."""
        inputs = []
        for parent in task.parents:
            if type(parent) is Group:
                inputs += [self._input(task, member) for member in parent.members if member.status != "cancelled"]
            elif parent.id in self.model.tasks:
                said = self._input(task, parent)
                inputs.append(said if said is None else self.world.ask("revision", task, parent) or said)
        return inputs

    def _input(self, task, parent):
        return {"success": parent.reply, "nothing": ""}.get(self.ending(parent, task))

    def traits(self, task):
        return ["follower"] * bool(task.parents) + ["join"] * (len(task.parents) > 1)

    def moved(self):
        for task in list(self.model.tasks.values()):
            if task.slot and not task.running:
                self.held_back(task)
        self.world.settle()
        for task in self.model.tasks.values():
            stored = self.world.stored.tasks.get(task.id)
            if task.parents and task.slot and not task.slot.begun and stored.place is not None:
                # The manual does not say where in its session's queue a follower that is resumed goes.
                require(stored.place <= max(self.now, task.slot.place), "order", task, "is queued for", stored.place)
                task.slot.place, task.slot.at = stored.place, task.slot.at if task.root else stored.slot


def _can_lead(task):
    """The simulation gives no new schedule to a part of a chain, and no follower to a task that has had one."""
    return not task.rescheduled


def _goes_on(task):
    """Whether a turn goes on though its parent was resumed: its steps hold its input, or it handles the failure."""
    return task.slot.begun and (task.slot.steps or "on" in task.options)


def _was_left_behind(task):
    return task.status == "blocked" and task.category == "dependency"


def beside_errors(inputs):
    """The good replies of each --each whose error follows them."""
    return [
        good for good, error in pairwise(inputs) if error.failed and not good.failed and good.source == error.source
    ]
