"""Replies revise a task's work. A follower with --ask run waits for them, and then asks about what they have left."""

import itertools
import json
from dataclasses import dataclass

from support.simulation.feature import Feature
from support.simulation.items import Items
from support.simulation.model import ENDED, Task, Wait, require
from tickwork.workers.protocol import Finished


@dataclass(eq=False)
class _ForReply(Wait):
    """It lasts while the reply stands as it did."""

    reply: Task | None = None
    standing: tuple = ()


def _standing(reply):
    return reply.status in ENDED, reply.status in ENDED and reply.running


class Threads(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._commits = {}
        """By branch: its latest commit, and the task that made it."""
        self._branches = {}
        self._moments = itertools.count()
        self._ran_at = {}
        self._said = {}
        """By task: when its latest turn that had something to say began, and what it said."""

    def thread(self, task):
        """The task that began it and the replies, as far as pruning has left them linked."""
        tasks = self.model.tasks
        while task.kind == "reply" and task.id in tasks:
            task = task.source
        thread = [task]
        for member in thread:
            thread += [each for each in tasks.values() if each.kind == "reply" and each.source is member]
        return thread

    def _replies(self, parent):
        if type(parent) is not Task or parent.id not in self.model.tasks:
            return []
        return [reply for reply in self.thread(parent)[1:] if reply is not parent]

    def live_replies(self, task):
        replies = [reply for parent in task.parents for reply in self._replies(parent)]
        return [reply for reply in replies if reply.status not in ENDED or reply.running]

    def revision(self, task, parent):
        if not task.asks_first:
            return None
        said = [self._said[reply] for reply in self._replies(parent) if reply in self._said]
        latest = max([(self._ran_at.get(parent, -1), None), *said])[1]
        return latest and (self._revised_items(parent) or latest)

    def _revised_items(self, parent):
        """A reply that names an item's branch replaces only that item's reply."""
        stored, since = self.world.stored.tasks, self._ran_at.get(parent, -1)
        said = sorted((self._said[r], stored[r.id].on_branch) for r in self._replies(parent) if r in self._said)
        by_branch = {branch: text for (at, text), branch in said if branch and at > since}
        if not (by_branch and "each" in parent.options):
            return None
        replies = [by_branch.get(self._branches.get(item), item.reply) for item in self.world[Items].of(parent)]
        return json.dumps(replies, separators=(",", ":"))

    def is_latest(self, branch, commit):
        """A commit may be forgotten once the task that made it has been pruned."""
        latest, maker = self._commits.get(branch, (commit, None))
        return latest == commit or maker.id not in self.model.tasks

    def created(self, task):
        """A new follower cannot be told of a commit whose task had been pruned before."""
        if task.parents:
            self._commits = {name: made for name, made in self._commits.items() if made[1].id in self.model.tasks}

    def started(self, run):
        run.notes["began"] = next(self._moments)

    def heard(self, run, event):
        if type(event) is Finished and event.branch:
            self._commits[event.branch[0]] = event.branch[-1], run.task
            self._branches[run.task] = event.branch[0]

    def run_ended(self, run, ending):
        if ending.how not in ("held", "unstarted") or run.steps:
            self._ran_at[run.task] = run.notes["began"]
        if ending.reply not in (None, "NO_REPLY"):
            self._said[run.task] = run.notes["began"], ending.reply

    def slot_ended(self, task, at, outcome):
        if "each" in task.options and outcome in ("completed", "failed"):
            self._ran_at[task] = next(self._moments)

    def held_back(self, task):
        stored = self.world.stored.tasks[task.id]
        reply = self.model.tasks.get(stored.wait_key)
        if not (task.asks_first and reply and reply.kind == "reply"):
            return False
        require(reply in self.live_replies(task), "idle", task, "waits for", reply)
        task.park()
        task.parked.begun, task.parked.wait = False, _ForReply(reply=reply, standing=_standing(reply))
        self.tally["waits for a reply"] += 1
        return True

    def edited(self, task):
        if task.parked and type(task.parked.wait) is _ForReply:
            task.parked.wait = None

    def settle(self):
        for task in self.model.tasks.values():
            wait = task.parked and task.parked.wait
            if type(wait) is _ForReply and _standing(wait.reply) != wait.standing:
                task.parked.wait = None
                return True
        return False

    def traits(self, task):
        return ["revised input"] * any(self.revision(task, parent) for parent in task.parents)
