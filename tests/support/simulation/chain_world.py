"""One seed's history of chains, items and approvals, under crashes. Every commit is held against the model."""

import json
import random
from collections import Counter, deque
from contextlib import nullcontext
from unittest import mock

from support.simulated import DAY, HOUR, MINUTE, Pool, Rig, every
from support.simulation.chain_model import ChainModel, Part, Question
from support.simulation.model import require
from tickwork.common.errors import StoreError
from tickwork.scheduler.lifecycle import policies
from tickwork.workers.protocol import Finished, Stepped

APPROVAL_MS = HOUR
WEIGHTS = {
    "tick": 30,
    "turn": 40,
    "wait": 4,
    "create": 2,
    "decide": 6,
    "resume": 2,
    "cancel": 0.3,
    "prune": 0.5,
    "restart": 1.5,
    "worker_death": 1.5,
    "failed_commit": 2,
}
_STATUSES = {"success": "completed", "nothing": "completed", "failure": "failed", "left behind": "blocked"}


class ChainWorld:
    def __init__(self, directory, seed):
        self.tally = Counter()
        self.trail = deque(maxlen=30)
        self._random = pick = random.Random(seed)
        self._failure_rate = pick.choice((0.03, 0.15))
        self._heard = []
        world = self

        class HeardPool(Pool):
            def receive(self):
                world._heard += (events := super().receive())
                return events

        tasks = {"schedulerTickMs": DAY, "approvalMs": APPROVAL_MS, "backoffInitialMs": 0, "maxAttempts": 1000}
        self._rig = Rig(directory, HeardPool, tasks=tasks, workers={"concurrency": pick.choice((2, 64))})
        self._model = ChainModel()
        self._runs = {}
        """The part, job and flight of each run that the store has as open."""
        self._asked = set()

    def run(self, steps):
        with mock.patch.object(policies, "MOST_INTERRUPTIONS", 10**6), self._rig.scheduler:
            for action in self._random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps):
                self.trail.append([self._rig.now, action])
                getattr(self, f"_{action}")()
                self._check_store()
            self._calm_down()

    def _calm_down(self):
        """Once nothing goes wrong any more and time stands still, every current slot comes to its end."""
        self._failure_rate = 0
        self._restart()
        for _ in range(500):
            self._tick()
            self._check_store()
            if not (left := [part for part in self._model.parts if part.in_hand]):
                return
            self._decide()
            self._rig.jump(1)
            for flight in list(self._rig.pool.flights):
                self._turn(flight)
        require(False, "lost", "these never ended:", left)

    # The leader and its workers

    def _tick(self, *, commits=True):
        rig = self._rig
        try:
            with nullcontext() if commits else rig.failing_commits():
                started = rig.tick()
        except StoreError:
            self.tally["faults"] += 1
            return
        for event in self._heard:
            if type(event) in (Stepped, Finished) and event.run in self._runs:
                self._hear(event, *self._runs[event.run])
        self._heard.clear()
        self._model.settle()
        self._follow_slot_approvals()
        self._runs = {number: run for number, run in self._runs.items() if run[2] in rig.pool.flights}
        for flight in started:
            self._start(flight)

    def _failed_commit(self):
        self._tick(commits=False)

    def _restart(self):
        self._rig.restart()
        self._heard.clear()
        self.tally["faults"] += 1

    def _worker_death(self):
        self._rig.pool.kill(self._random.choice(self._rig.pool.workers))
        self.tally["faults"] += 1

    def _wait(self):
        self._rig.jump(self._random.choice((1, MINUTE, 20 * MINUTE, 2 * HOUR)))

    def _hear(self, event, part, job, _flight):
        if type(event) is Stepped:
            require(job.call.state == "approved", "approval", part, "began a call that is", job.call.state)
            job.call.state = "used"
            self.tally["approved calls"] += 1
        elif event.question:
            job.call = Question(self._rig.now + APPROVAL_MS)
        elif not part.cancelled:
            ending = {"replied": "success", "skipped": "nothing", "failed": "failure"}[event.end]
            self._model.end(part, job, ending, event.reply)

    def _follow_slot_approvals(self):
        """When a slot is asked about, skipped or fanned out is the leader's choice. Whether it may be is not."""
        store, now, parts = self._rig.store, self._rig.now, {part.id: part for part in self._model.parts}
        skips = (
            "SELECT r.seq, t.id FROM runs r JOIN tasks t ON t.seq = task WHERE error GLOB '*denied*' AND NOT attempt"
        )
        asks = "SELECT a.id, t.id, t.slot FROM approvals a JOIN tasks t ON t.seq = task WHERE step IS NULL"
        for part in parts.values():
            approved = part.question and part.question.state == "approved"
            if part.in_hand and part.each and approved and self._has_gone_on(part):
                part.question.state = "used"
                self._model.fan_out(part)
        for _, task in store.all(f"{skips} AND r.finished_at = ?", [now]):
            part = parts[task]
            if part.in_hand and part.question and part.question.at(now) == "denied" and self._has_gone_on(part):
                self._model.deny(part)
        self._model.settle()
        for approval, task, slot in [each for each in store.all(asks) if each[0] not in self._asked]:
            self._asked.add(approval)
            part = parts[task]
            if part.root is part:
                self._model.begin_root(part, slot)
            require(part.in_hand and (part.job.begun or part.verdict() == "run"), "early", part, "was asked about")
            part.question, part.job.begun = Question(now + APPROVAL_MS), True

    def _has_gone_on(self, part):
        return self._rig.store.value("SELECT phase NOT IN ('resuming', 'suspended') FROM tasks WHERE id = ?", [part.id])

    def _start(self, flight):
        name, _, item = flight.turn.message.partition(" ")
        (part,) = [part for part in self._model.parts if part.name == name]
        go, now = flight.go, self._rig.now
        if part.root is part and (part.slot != go.slot or part.job.ending):
            self._model.begin_root(part, go.slot)
        require(not part.cancelled, "stopped", part, "started")
        require(not part.root or go.slot == part.slot, "slots", part, "started slot", go.slot)
        require(not part.each or item in (part.items or ()), "early", part, "started the item", item)
        job = part.items[item] if part.each else part.job
        require(not job.ending, "doubled", part, item, "started again")
        require(all(job is not other for _, other, _ in self._runs.values()), "doubled", part, item, "runs twice")
        if part.parents and not part.each and not job.begun:
            require(part.verdict() == "run", "early", part, "started after", part.parents)
        if part.parents and not part.each and part.verdict() == "run":
            for handed, parent in zip(go.inputs, part.parents, strict=True):
                self._check_input(part, parent, handed)
        allowed = part.question and part.question.state in ("approved", "used")
        require(allowed or not part.asks_first, "approval", part, "started without one")
        told = go.decision and go.decision.state
        require(told == (job.call and job.call.at(now)), "approval", part, "was told", told, "of", job.call)
        self._runs[go.run], job.begun = (part, job, flight), True
        self.tally["items" if part.each else "joins" if part.parents else "roots"] += 1

    def _check_input(self, part, parent, handed):
        if parent.job.ending == "success":
            same = json.loads(handed.text) == json.loads(parent.job.text)
        else:
            same = bool(handed.text) == handed.failed == (parent.job.ending != "nothing")
        require(same, "inputs", part, "was handed", handed, "by", parent)

    def _turn(self, flight=None):
        pick = self._random
        ready = [each for each in self._rig.pool.flights if not each.awaits_answer]
        if not (flight := flight or pick.choice(ready or [None])) or flight.awaits_answer:
            return
        part, job, _ = self._runs[flight.go.run]
        decision = flight.go.decision
        if decision and decision.state == "approved" and not flight.answers:
            flight.begin_call()
        elif not job.call and pick.random() < 0.15:
            flight.ask()
        elif pick.random() < self._failure_rate:
            flight.fail("gave_up")
        elif pick.random() < self._failure_rate and not part.each:
            flight.end("skipped")
        else:
            flight.reply(json.dumps([f"i{pick.random()}" for _ in range(pick.choice((0, 1, 3, 3, 6)))]))

    # The owner

    def _create(self):
        """A whole chain, before any of it can start."""
        pick, parts = self._random, []
        if sum(part.in_hand or (part.root is part and not part.cancelled) for part in self._model.parts) > 8:
            return
        recurs = pick.random() < 0.5
        for _ in range(pick.randint(2, 6)):
            self.tally["parts"] += 1
            parents = pick.sample(parts, min(len(parts), pick.choice((1, 1, 2, 3))))
            each = len(parents) == 1 and not parents[0].each and pick.random() < 0.5
            on = "success" if each or not parents else pick.choice(("success", "success", "failure", "any"))
            part = Part(f"p{self.tally['parts']}", parents, on, each, pick.random() < 0.15)
            part.root = (parts[0] if parts else part) if recurs else None
            part.id = self._rig.create(
                part.name + " {{item}}" * each,
                every(pick.choice((30 * MINUTE, 3 * HOUR))) if part.root is part else None,
                session=pick.choice(("a", None, None, None)),
                after=[parent.id for parent in parents],
                on=on if parents else None,
                each=each,
                ask=["shell", "run"] if part.asks_first else ["shell"],
            )
            parts.append(part)
        self._model.parts += parts

    def _decide(self):
        scheduler, store = self._rig.scheduler, self._rig.store
        if not (approval := self._random.choice(scheduler.approvals() or [None])):
            return
        (part,) = [part for part in self._model.parts if part.id == approval.task_id]
        message = store.value("SELECT message FROM tasks WHERE wait_key = ?", [approval.id])
        job = part.items[message.split()[1]] if part.each and approval.tool != "run" else part.job
        question = part.question if approval.tool == "run" else job.call
        require(question.at(self._rig.now) == "open", "approval", part, "is listed though it is", question)
        question.state = "approved" if self._random.random() < 0.8 else "denied"
        (scheduler.approve if question.state == "approved" else scheduler.deny)(approval.id)

    def _resume(self):
        def can(part):
            idle = not part.root or (part.each and not part.root.in_hand and part.root.slot == part.slot)
            return idle and part.job.ending == "failure" and not part.cancelled and not self._is_begun(part.root)

        if part := self._random.choice([part for part in self._model.parts if can(part)] or [None]):
            self.trail[-1].append(part)
            self._rig.scheduler.resume(part.id)
            self._model.resume(part)
            self._model.settle()
            self.tally["resumes"] += 1

    def _is_begun(self, root):
        return root and self._rig.task(root.id).status != "pending"

    def _cancel(self):
        if part := self._random.choice([part for part in self._model.parts if part.root or part.in_hand] or [None]):
            self.trail[-1].append(part)
            self._rig.scheduler.cancel(part.id)
            self._model.cancel(part)

    def _prune(self):
        """Nothing that may still run loses a parent."""
        self._rig.scheduler.prune(0)
        stored = set(self._rig.store.column("SELECT id FROM tasks"))
        for part in self._model.parts:
            lost = [each for each in (part, *part.parents) if each.id not in stored]
            require(not lost or part.cancelled or (part.job.ending and not part.root), "lost", part, "lost", lost)
        self._model.parts = [part for part in self._model.parts if part.id in stored]

    def _check_store(self):
        stored = {row[0]: row[1:] for row in self._rig.store.all("SELECT id, status, result FROM tasks")}
        for part in self._model.parts:
            status, result = stored[part.id]
            expected = "pending" if part.root else _STATUSES.get(part.job.ending, "pending")
            require(status == ("cancelled" if part.cancelled else expected), "status", part, "is stored as", status)
            if part.job.ending == "success" and not part.cancelled:
                require(json.loads(result or "0") == json.loads(part.job.text), "result", part, "has", result)
        kept = self._rig.store.value(
            "SELECT max(n) FROM (SELECT count(*) AS n FROM tasks WHERE item_of GROUP BY item_of)"
        )
        require((kept or 0) <= 6, "growth", "an --each keeps", kept, "items")
