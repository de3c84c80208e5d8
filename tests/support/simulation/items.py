"""An --each runs once for each item of its parent's reply. No item is lost or repeated, and the result has them all."""

import json

from support.simulation.chains import Chains, beside_errors
from support.simulation.derivation import differences, passed_on
from support.simulation.feature import Feature, move
from support.simulation.model import ENDED, Task, Wait, require


def make_each(task):
    task.options["each"], task.message = True, task.message + " {{item}}"


class _ForItems(Wait):
    """An --each waits for its items."""


class Items(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._items = {}
        """Of each --each, by their values: those of its latest slot."""
        self._slots = {}

    def draw(self, task):
        if len(task.parents) != 1 or "on" in task.options or type(parent := task.parents[0]) is not Task:
            return
        if "each" not in parent.options and self.chance(0.6):
            make_each(task)

    @move(1)
    def repeat_failed_items(self):
        """In a recurring chain, whose parts stay pending."""
        chains = self.world[Chains]

        def can_repeat(task):
            root = task.root
            if not (root and "each" in task.options and chains.endings.get(task) == "failure"):
                return False
            return chains.slots[task] == chains.slots[root] and not (root.running or (root.slot and root.slot.begun))

        if task := self.world.choose("pending", where=can_repeat):
            self.scheduler.resume(task.id)
            chains.reopen(task)

    def of(self, task):
        return self._items.get(task, {}).values()

    def has_begun(self, task):
        return task in self._items and self._slots[task] == (task.current.at if task.root else None)

    def released(self, task):
        if "each" in task.options and not task.asks_first:
            self._fan_out(task)

    def held_back(self, task):
        """One that has to ask first goes through the queue."""
        stored = self.world.stored.tasks[task.id]
        if "each" not in task.options or stored.place is not None or stored.wait == "budget":
            return False
        if not self.world.ask("approved", task):
            return False
        self.model.admit(task, self.now)
        self._fan_out(task)
        return True

    def starting(self, task, flight):
        """In the tick in which an edit of its task reaches it, an item may start as it was or as it now is."""
        if task.kind == "item" and task.source.slot:
            each, turn, (handed,) = task.source, flight.turn, flight.go.inputs
            options = dict.fromkeys(task.options) | passed_on(each, "item")
            same = turn.message == each.message.replace("{{item}}", handed.text)
            if same and not differences(options, turn.options):
                self.held_back(each)

    def _fan_out(self, task):
        """If the slot has its items already, those that have not completed go on, as the task is now."""
        world = self.world
        if not self.has_begun(task):
            (reply,) = world[Chains].inputs(task)
            self._items[task] = dict.fromkeys(json.loads("[]" if reply == "NO_REPLY" else reply))
            self._slots[task] = task.slot.at if task.root else None
            self._forget_old(task)
        if not (items := self._items[task]):
            del self._items[task]
            self.model.end_slot(task, "skipped", self.now)
            return
        rows = world.stored.tasks.values()
        new = [row.id for row in rows if row.item_of == task.number and row.id not in self.model.tasks]
        require(len(new) == list(items.values()).count(None), "lost", task, "has", len(new), "new items of", items)
        for value, item in items.items():
            message, options = task.message.replace("{{item}}", value), passed_on(task, "item")
            if not item:
                items[value] = item = Task(world.new_name(), task.agent, message, options, kind="item", source=task)
                world.add(item, new.pop(0))
                item.slot.at = world.stored.tasks[item.id].slot
            elif item.status != "completed":
                self.model.redefine(item, message, task.agent, options)
                if item.status != "pending":
                    self.model.resume(item, self.now)
        task.park()
        task.parked.begun, task.parked.wait = False, _ForItems()

    def _forget_old(self, task):
        for item in [each for each in self.model.tasks.values() if each.kind == "item" and each.source is task]:
            if item.id not in self.world.stored.tasks:
                require(item.status != "pending" and not item.running, "lost", item, "was removed")
                del self.model.tasks[item.id]
            else:
                needed = item.running or any(item in each.causes() for each in self.model.live())
                require(needed, "growth", task, "keeps", item)

    def _live(self, task):
        return [item for item in self._items.get(task, {}).values() if item.status not in ENDED]

    def _awaits_items(self, task):
        return task.parked and type(task.parked.wait) is _ForItems

    def edited(self, task):
        if task in self._items and self._awaits_items(task):
            task.parked.wait = None

    def paused(self, task):
        """In a recurring chain that ends the slot, but running items finish."""
        for item in self._live(task):
            if task.root and not item.running:
                self.model.cancel(item, self.now)
            else:
                self.model.pause(item)

    def cancelled(self, task):
        for item in self._live(task):
            self.model.cancel(item, self.now)

    def slot_ended(self, task, at, outcome):
        self.cancelled(task)

    def settle(self):
        for item in self.model.tasks.values():
            # One that was left to finish, and was cut off, is cancelled sooner or later.
            left_over = item.status == "paused" and item.kind == "item" and item.source.root
            if left_over and (stored := self.world.stored.tasks.get(item.id)) and stored.status == "cancelled":
                require(not item.running or item.source.status != "paused", "stopped", item, "was killed by a pause")
                self.model.cancel(item, self.now)
        done = [task for task in self._items if self._awaits_items(task) and not self._live(task)]
        for task in done:
            items = self._items[task].values()
            if failed := [item for item in items if item.status != "completed"]:
                self.model.end_slot(task, "failed", self.now, failed[0].category)
            elif all(item.reply is None for item in items):
                self.model.end_slot(task, "skipped", self.now)
            else:
                task.reply = json.dumps([item.reply for item in items], separators=(",", ":"))
                self.model.end_slot(task, "completed", self.now)
        return bool(done)

    def started(self, run):
        task = run.task
        require("each" not in task.options, "doubled", task, "ran a turn of its own")
        if task.kind == "item":
            handed = [each.text for each in run.flight.go.inputs]
            require(self._items[task.source].get(*handed) is task, "inputs", task, "was handed", handed)
        for good in beside_errors(run.flight.go.inputs):
            replies = [[i.reply for i in items.values() if i.status == "completed"] for items in self._items.values()]
            is_good = json.loads(good.text) in [[reply for reply in each if reply is not None] for each in replies]
            require(is_good and task.options.get("on") == "any", "inputs", task, "was handed", good)
            self.tally["good replies handed on beside errors"] += 1

    def moved(self):
        for task in self.model.tasks.values():
            if task.kind == "item" and task.slot and not task.slot.begun:
                stored = self.world.stored.tasks[task.id]
                task.slot.at, task.slot.place = stored.slot, stored.place or 0

    def traits(self, task):
        return ["item"] * (task.kind == "item") + ["caused by an item"] * any(
            cause.kind == "item" and cause is not task for cause in task.causes()
        )
