"""Hold each tick against the model. It reads the database through a connection of its own, so it sees only commits."""

import re
from collections import Counter
from dataclasses import dataclass

import apsw

from support.simulated import Flight, Leader
from support.simulation import commands
from support.simulation.limits import Limits
from support.simulation.model import Approval, Ending, Task, require
from tickwork.workers.pool.pool import Died
from tickwork.workers.protocol import Answer, Called, Go, Permit, PermitRequest, Stepped


@dataclass(eq=False)
class Run:
    """A run that the store has as open."""

    leader: Leader
    flight: Flight
    task: Task
    solo: bool
    steps: int = 0

    @property
    def agent(self):
        return self.flight.turn.agent


class Audit:
    def __init__(self, rig, model, tally):
        self.db = apsw.Connection(str(rig.store.path))
        self.commands = []
        """Oldest first. One that was killed stays until the store has forgotten it."""
        self.runs = {}
        """By the id of the run."""
        self.limits = Limits(rig, self.runs, self.db)
        self._rig = rig
        self._model = model
        self._tally = tally
        self._outcomes = {}
        self._first_new_run = self._first_new_report = 0

    def before_sending(self, messages):
        for message in messages:
            if type(message) is Go:
                found = self.db.execute("SELECT id, outcome FROM runs WHERE seq = ?", [message.run]).fetchone()
                require(found == (message.run_id, "running"), "commit", "a turn was sent before its run was stored")
            elif type(message) is Permit and message.likely:
                found = self.db.execute("SELECT 1 FROM reservations WHERE run = ?", [message.run]).fetchone()
                require(found, "commit", "a call was permitted before its money was set aside")
            elif type(message) is Answer:
                (run,) = [run for run in self.runs.values() if run.flight.go.run == message.run]
                (stored,) = self.db.execute("SELECT count(*) FROM steps WHERE run = ?", [message.run]).fetchone()
                require(stored == run.steps + 1, "commit", "a step was answered, and the store has", stored)

    def after_tick(self, leader, events, started):
        """`events` is what the leader has heard since its last commit."""
        now = self._rig.now
        for event in events:
            if type(event) is Died:
                self._after_death(event)
            elif run := next((r for r in self.runs.values() if r.flight.go.run == event.run), None):
                self._heard(run, event)
        for run in list(self.runs.values()):
            if run.leader not in self._rig.leaders and run.flight.worker not in leader.pool.unreaped:
                self.limits.lost(run)
                self._close(run, Ending("stopped", now))
        self._check_outcomes()
        self._model.end_waits(now if leader.reach else 0)
        stored = {name for (name,) in self.db.execute("SELECT DISTINCT request FROM run_requests")}
        known = [command for command in self.commands if command.request.name in stored]
        self._follow_records(now)
        for flight in started:
            self._start(leader, flight, now, known)
        self._follow_expiries(now)
        self.limits.after_tick(leader, started, self._model.heads(), known)
        self._check_reports()
        for run in self.runs.values():
            if run.leader is leader and run.flight in leader.pool.flights:
                require(run.flight.stopped == (run.task.status == "cancelled"), "stopped", run.task, "and its turn")
        for task in self._model.tasks.values():
            task.busy_until = 0

    def check_store(self):
        rows = self.db.execute("SELECT id, status, scheduled_for, schedule IS NULL, attempts FROM tasks").fetchall()
        require({row[0] for row in rows} == self._model.tasks.keys(), "lost", "the store has other tasks")
        for task_id, status, next_slot, _, attempts in rows:
            task = self._model.tasks[task_id]
            require(status == task.status, "status", task, "is stored as", status)
            if task.slot:
                require(next_slot == task.next, "slots", task, "has the next slot", next_slot)
                require(attempts == task.slot.attempts, "bounds", task, "was charged", attempts)
        counts = self.db.execute("SELECT status, kind = 'unscheduled', n FROM counts WHERE n").fetchall()
        require({row[:2]: row[2] for row in counts} == Counter((row[1], row[3]) for row in rows), "counts", counts)
        still_open = {run_id for (run_id,) in self.db.execute("SELECT id FROM runs WHERE outcome = 'running'")}
        require(still_open == self.runs.keys(), "outcome", "the store has other open runs")
        commands.check_heads(self.db, self.commands, self._model.heads())

    def _heard(self, run, event):
        if type(event) is Called:
            self.limits.called(run, event.usage)
        if type(event) in (PermitRequest, Called):
            return
        self.limits.heard(run, event)
        run.steps += len(event.steps)
        run.task.slot.steps += [step.content for step in event.steps]
        if event.steps:
            run.task.slot.interruptions = 0
        if type(event) is Stepped:
            self._tally["committed steps"] += 1
            return
        ending = Ending(event.end, event.finished_at, silent=event.reply == "NO_REPLY")
        if event.question:
            ending.wait = Approval(self._rig.now + self._rig.state.settings.tasks.approval_ms)
        if failure := event.failure:
            ending.category, ending.retry_after = failure.category, failure.retry_after_ms or 0
            if failure.hold:
                ending.how, ending.had_steps = "held", bool(run.steps or run.flight.go.steps)
        self._close(run, ending)

    def _after_death(self, died):
        runs = [run for run in self.runs.values() if run.flight.worker == died.worker]
        for run in runs:
            if not died.was_ready:
                self._close(run, Ending("unstarted"))
                continue
            run.task.slot.alone = True
            self.limits.lost(run)
            category = "timeout" if died.reason == "stuck" else "crash"
            self._close(run, Ending("stopped" if runs[1:] else "failed", self._rig.now, category))

    def _close(self, run, ending):
        del self.runs[run.flight.go.run_id]
        self.limits.closed(run, ending)
        outcome = self._model.finish(run.task, run.agent, ending, self._rig.now)
        run.task.passed += outcome == "skipped"
        self._tally[f"runs {outcome or 'held or never started'}"] += 1
        self._tally["suspensions"] += ending.how == "suspended"
        if outcome:
            self._outcomes[run.flight.go.run_id] = run.flight.go.run, outcome

    def _check_outcomes(self):
        while self._outcomes:
            run_id, (number, outcome) = self._outcomes.popitem()
            found = self.db.execute("SELECT id, outcome FROM runs WHERE seq = ?", [number]).fetchone()
            require(found == (run_id, outcome), "outcome", f"run {number} should be {outcome}, and is", found)

    def _follow_records(self, now):
        for task_id, total in self.db.execute(
            "SELECT t.id, sum(count) FROM runs r JOIN tasks t ON t.seq = r.task"
            " WHERE outcome IN ('missed', 'skipped') GROUP BY r.task"
        ).fetchall():
            task = self._model.tasks[task_id]
            if count := total - task.passed:
                require(count > 0 and not task.running, "slots", task, "has", count, "more slots on record")
                self._tally["slots missed or skipped"] += count
                task.passed = total
                self._model.pass_slots(task, count, now)
        for task in self._model.tasks.values():
            require(not task.busy_until or task.next > task.busy_until, "slots", task, "kept a slot of its own run")

    def _follow_expiries(self, now):
        """The only other way in which a slot ends here with no turn is a hold that lasts."""
        for task_id, slot, outcome in self.db.execute(
            "SELECT t.id, r.slot, outcome FROM runs r JOIN tasks t ON t.seq = r.task"
            " WHERE r.attempt = 0 AND outcome NOT IN ('missed', 'skipped') AND r.seq >= ? ORDER BY r.seq",
            [self._first_new_run],
        ).fetchall():
            task = self._model.tasks[task_id]
            require(outcome == "failed" and task.slot and slot == task.slot.at, "slots", task, outcome, slot)
            self.limits.check_expiry(task)
            self._model.end_slot(task, "failed", now, "transport")
            self._tally["slots that outwaited a hold"] += 1

    def before_tick(self):
        self._first_new_run, self._first_new_report = self.db.execute(
            "SELECT (SELECT coalesce(max(seq), 0) + 1 FROM runs), (SELECT coalesce(max(seq), 0) + 1 FROM outbox)"
        ).fetchone()

    def _start(self, leader, flight, now, known):
        task, go = self._model.tasks[flight.turn.task_id], flight.go
        busy = [run.task for run in self.runs.values() if run.task.session == task.session]
        require(not busy, "overlap", task, "started beside", busy)
        require(task.slot, "stopped", task, "started")
        head = self._model.heads()[task.session]
        require(head is task, "order", task, "overtook", head)
        require((flight.turn.message, flight.turn.agent) == (task.message, task.agent), "edit", task, flight.turn)
        require(
            (flight.worker == leader.pool.isolated_worker) == task.slot.alone, "alone", task, "is on", flight.worker
        )
        if leader.reach.request:
            command = commands.runner(known, task)
            require(command and command.leader is leader, "commands", task, "was run by another command")
            self._tally["turns that a command ran"] += 1
        asked = self._model.asked_after.get(go.steps[-1].content) if go.steps else None
        expected = asked and ("denied" if asked.state == "open" and asked.deadline <= now else asked.state)
        require((go.decision and go.decision.state) == expected, "approval", task, "was told", go.decision)
        self._model.start(task, go.slot, go.attempt, [step.content for step in go.steps], now)
        self.runs[go.run_id] = run = Run(leader, flight, task, task.slot.solo)
        self.limits.started(run)

    def _check_reports(self):
        query = "SELECT text FROM outbox WHERE seq >= ? AND key IS NULL"
        texts = [text for (text,) in self.db.execute(query, [self._first_new_report])]
        queued = Counter(re.search(r"task (\w+)\n.* (t-\S+)\)\n", text).group(2, 1) for text in texts)
        due = Counter((task, outcome) for task, outcome, certain in self._model.reports if certain)
        allowed = Counter((task, outcome) for task, outcome, _ in self._model.reports)
        require(due <= queued <= allowed, "reports", "queued", texts, "for", self._model.reports)
        self._tally["reports"] += len(texts)
        self._model.reports.clear()
