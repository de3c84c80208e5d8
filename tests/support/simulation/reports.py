"""Each report is queued in the commit of its outcome, once."""

import json
import re
from collections import Counter

from support.simulation.feature import Feature
from support.simulation.model import require

_WORDS = {"left behind": "skipped", "lapsed": "failed", "too late": "failed"}


class Reports(Feature):
    def __init__(self, world):
        super().__init__(world)
        world.settings["telegram"]["ownerUserId"] = 1
        self._expected = []
        """Since the last check: a task, an outcome, and whether the report must be there or only may be."""
        self._failing = set()
        self._has_news = set()
        """Tasks that may report with no reply, since they have left a branch or had a warning."""
        self._last = 0

    def draw(self, task):
        if self.chance(0.5):
            task.options["notify"] = "telegram"

    def started(self, run):
        if run.flight.turn.options.worktree or run.agent != run.task.agent or run.flight.turn.options.by:
            self._has_news.add(run.task.source if run.task.kind == "item" else run.task)

    def slot_ended(self, task, at, outcome):
        if not task.options.get("notify") or task.kind == "item" or task.status == "cancelled":
            return
        if outcome in ("skipped", "busy", "denied") or (outcome == "lapsed" and task.recurs):
            return
        failed = outcome != "completed"
        said = json.loads(task.reply) if "each" in task.options and not failed else [task.reply]
        silent = not failed and set(said) <= {"NO_REPLY", None} and task.kind != "reply"
        # Whoever heard of a failure hears of its end, even if the task has become a one-shot.
        repeat = task in self._failing and (task.recurs or not failed)
        if failed or not silent or repeat or task in self._has_news:
            certain = task.status == "blocked" or not repeat if failed else not silent
            told = "failed" if outcome == "blocked" != task.status else _WORDS.get(outcome, outcome)
            self._expected.append((task.id, told, certain or (task.streak == 3 and outcome != "missed")))
        (self._failing.add if failed and task.recurs else self._failing.discard)(task)

    def check(self):
        found = self.world.stored.reports(self._last)
        if not found and not self._expected:
            return
        self._last = max((number for number, _ in found), default=self._last)
        queued = Counter(re.search(r"task (\w+)\n.* (t-\S+)\)\n", text).group(2, 1) for _, text in found)
        due = Counter((task, outcome) for task, outcome, certain in self._expected if certain)
        allowed = Counter((task, outcome) for task, outcome, _ in self._expected)
        require(due <= queued <= allowed, "reports", "queued", found, "for", self._expected)
        self.tally["reports"] += len(found)
        self._expected.clear()
