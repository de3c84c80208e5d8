"""What each task should be, worked out from the documented rules alone. It imports nothing from Tickwork."""

from dataclasses import dataclass, field

HOUR = 3_600_000
DAY = 24 * HOUR
ENDED = ("completed", "failed", "blocked", "cancelled")
RETRYABLE = ("transport", "model", "timeout", "crash")


class Broken(AssertionError):
    """The first word of the message names the promise."""


def require(condition, promise, *details):
    if not condition:
        raise Broken(f"{promise}: {' '.join(map(str, details))}")


@dataclass
class Approval:
    """`state` is open, approved or denied. A turn waits while it is open, until the `deadline`."""

    deadline: int
    state: str = "open"


@dataclass
class Slot:
    """The current slot. `place` orders it in its session; it is due between `earliest` and `latest`."""

    at: int
    place: int
    earliest: int = 0
    latest: int = 0
    by_hand: bool = False
    extra: bool = False
    """It is not one of a recurring task's own slots."""
    uncapped: bool = False
    """Its owner ran it, so it is not a turn that a webhook caused."""
    begun: bool = False
    cut_off: bool = False
    alone: bool = False
    restarts: bool = False
    """Its last run was cut off, and nobody has run it by hand since."""
    interruptions: int = 0
    solo: bool = False
    paid: bool = False
    wait: "Approval | None" = None
    attempts: int = 0
    steps: list[str] = field(default_factory=list)

    @property
    def starts_over(self):
        return self.restarts and not self.steps


@dataclass(eq=False)
class Task:
    """A recurring task's slots are `phase` plus multiples of `period`; `next` is the first with no outcome yet."""

    id: str
    number: int
    session: str
    agent: str
    message: str
    max_attempts: int
    catch_up: int
    max_late: int | None
    no_repeat: bool
    notify: bool
    caused: bool
    schedule: dict | None = None
    status: str = "pending"
    period: int | None = None
    phase: int = 0
    anchor: int = 0
    next: int | None = None
    slot: Slot | None = None
    running: bool = False
    outdated: bool = False
    """Its message or agent changed during the run in flight."""
    last_ran: int = 0
    owed_until: int = 0
    streak: int = 0
    tripped_at: int | None = None
    failing: bool = False
    passed: int = 0
    """Slots that are recorded as missed or skipped."""
    busy_until: int = 0
    """Set by the tick that closes a run: the slots up to here passed during it."""

    def __repr__(self):
        return f"task {self.number} ({self.status}, next {self.next}, every {self.period}, {self.slot})"

    @property
    def order(self):
        return not self.slot.begun, 0 if self.slot.begun else self.slot.place, self.number

    def slot_after(self, instant):
        instant = max(instant, self.anchor)
        return instant + self.period - (instant - self.phase) % self.period

    def future_slot(self, now):
        return self.slot_after(self.last_ran if 0 < self.last_ran - now <= DAY else now)

    def queue(self, now, not_before=0):
        """Take the next current slot, unless the task is stopped."""
        due = max(self.next or 0, not_before)
        self.slot = Slot(self.next or now, due or now, due, due) if self.status == "pending" else None

    def end(self, status):
        self.status, self.slot = status, None


class Model:
    def __init__(self, backoff_ms, backoff_max_ms, jitter, most_interruptions):
        self.tasks = {}
        self.asked_after = {}
        """The latest approval that was asked for after each step."""
        self._most_interruptions = most_interruptions
        self.reports = []
        """Since they were last checked: a task, an outcome, and whether the report must be there or only may be."""
        self._backoff = backoff_ms, backoff_max_ms, jitter
        self._shelved = {}

    def add(self, task, now):
        self.tasks[task.id] = task
        task.queue(now)

    def heads(self):
        """The first task of each session."""
        heads = {}
        for task in self.tasks.values():
            if task.slot and (task.session not in heads or task.order < heads[task.session].order):
                heads[task.session] = task
        return heads

    def due_slots(self, task, now):
        """How many slots would be lost if the task now went on to a future one."""
        first = task.next
        if not task.period:
            return int(bool(first) and first <= now and not task.running and task.status not in ENDED)
        if task.running and not task.slot.extra and first <= task.slot.at:
            first = task.slot_after(task.slot.at)
        return max((now - first) // task.period + 1, 0)

    def end_waits(self, now):
        """A wait is over once its approval is decided, or has expired."""
        for task in self.tasks.values():
            if task.slot and (wait := task.slot.wait) and (wait.state != "open" or wait.deadline <= now):
                task.slot.wait = None

    def cancel(self, task, now):
        if task.status not in ENDED:
            task.passed += self.due_slots(task, now) if task.period else 0
            task.status, task.slot = "cancelled", task.slot if task.running else None

    def pause(self, task):
        task.status = "paused"
        if task.running:
            task.slot.by_hand = task.slot.extra = False
        else:
            self._shelve(task)

    def resume(self, task, now):
        task.passed += self.due_slots(task, now) if task.period else 0
        was, task.status = task.status, "pending"
        task.streak, task.tripped_at, task.owed_until = 0, None, 0
        if task.period:
            task.next = task.future_slot(now)
        if not task.slot:
            old = self._shelved.get(task)
            task.queue(min(old.at, now) if old else now)
            if not task.period:
                task.slot.by_hand, task.slot.steps = was != "paused", old.steps if old else []

    def run_now(self, task, now):
        if task.status in ENDED or task.running:
            return
        slot = task.slot
        if slot and (slot.begun or slot.place <= now or not slot.earliest):
            slot.earliest = slot.latest = 0
            slot.by_hand, slot.restarts = True, False
        elif task.period:
            if not slot:
                task.passed += self.due_slots(task, now)
                task.next = task.future_slot(now)
            task.slot = Slot(now, now, by_hand=True, extra=True)
        else:
            old = slot or self._shelved.get(task) or Slot(0, 0)
            task.status, task.next = "pending", task.next and now
            task.slot = Slot(now, now, by_hand=True, attempts=old.attempts, steps=old.steps, alone=old.alone)
            task.slot.interruptions, task.slot.solo, task.slot.cut_off = old.interruptions, old.solo, old.cut_off
        task.slot.uncapped = True

    def redefine(self, task, message, agent):
        if (message, agent) != (task.message, task.agent):
            task.message, task.agent, task.outdated = message, agent, task.running
            if not task.running and (slot := task.slot or self._shelved.get(task)):
                slot.steps, slot.wait = [], None

    def reschedule(self, task, now):
        """Call it with the new schedule in place."""
        task.owed_until = 0
        if task.period:
            task.next = task.future_slot(now)
        if task.running:
            task.slot.by_hand = task.slot.extra = False
        else:
            self._shelved[task] = Slot(task.next or now, 0)
            task.queue(now)

    def revive(self, task, now):
        """A task that had failed was given a new time, and so runs then."""
        self.resume(task, now)
        task.slot.by_hand = False

    def step_back(self, by, now):
        for task in self.tasks.values():
            if (slot := task.slot) and slot.begun and slot.earliest:
                slot.earliest, slot.latest = slot.earliest - by, slot.latest - by
            elif slot and not slot.earliest:
                slot.place = min(slot.place, now)

    def pass_slots(self, task, count, now):
        """The store says that `count` more slots did not run. Each needs a reason."""
        slot = task.slot
        if not task.period:
            late = slot and task.max_late and task.next and now - slot.at > task.max_late
            require(
                count == 1 and late and (not slot.begun or slot.starts_over) and not slot.by_hand,
                "slots",
                task,
                "was missed",
            )
            last_ran = task.last_ran
            self.end_slot(task, "failed", now, "timeout")
            task.last_ran = last_ran
            return
        if slot and slot.starts_over and not slot.extra:
            require(count == 1 and task.max_late and now - slot.at > task.max_late, "slots", task, "was missed")
            task.next = task.slot_after(slot.at)
            task.queue(now)
            self._report_missed(task, now)
            return
        require(slot and not slot.begun and not slot.extra, "slots", task, "passed over a current slot")
        last = task.next + (count - 1) * task.period
        if last > task.busy_until:
            kept = 1 if task.tripped_at else task.catch_up
            too_late = task.max_late and slot.earliest and now - last > task.max_late
            require(too_late or last + kept * task.period <= now, "slots", task, f"lost slot {last} at {now}")
            task.owed_until = 0
        slot.at = task.next = last + task.period
        if last > task.busy_until and not task.tripped_at:
            self._report_missed(task, now)
        if last <= task.busy_until or task.next > now:
            task.queue(now)
        elif slot.place <= task.busy_until:
            slot.place = task.slot_after(task.busy_until)

    def _report_missed(self, task, now):
        """Unless a later slot runs in its place."""
        if task.notify and task.next > now:
            self.reports.append((task.id, "missed", not task.failing))
            task.failing = True

    def start(self, task, at, attempt, steps, now):
        slot = task.slot
        require(slot and task.status in ("pending", "paused"), "stopped", task, "started")
        require(at == slot.at, "slots", task, "started slot", at)
        require(now >= slot.earliest, "early", task, "started at", now)
        require(attempt == slot.attempts + 1 <= task.max_attempts, "bounds", task, "started attempt", attempt)
        require(steps == slot.steps, "steps", task, "resumed from", steps)
        require(not slot.wait, "wait", task, "started")
        asked_for = slot.extra if task.period and slot.begun else slot.by_hand
        # A pause and a resume during its turn leave a slot that was run by hand as due as it was.
        asked_for |= not slot.begun and not slot.earliest
        if task.next and (not slot.begun or slot.starts_over) and not asked_for:
            require(not task.max_late or now - at <= task.max_late, "slots", task, "started too late, at", now)
        if task.period and not slot.begun and not slot.extra and at > task.owed_until:
            later = (now - at) // task.period
            require(later < (1 if task.tripped_at else task.catch_up), "slots", task, "ran a stale slot at", now)
            task.owed_until = at + later * task.period if later > 0 else 0
        task.running = True

    def finish(self, task, agent, turn, now):
        """`turn` is an `Ending`. Gives the run's outcome, or None if it leaves no record."""
        slot, task.running = task.slot, False
        if turn.how == "suspended" and task.outdated:
            turn.how = "stopped"
        if turn.how == "suspended":
            self.asked_after[slot.steps[-1]] = turn.wait
        if task.outdated:
            slot.steps, task.outdated = [], False
        unrepeatable = task.no_repeat and agent == "program"
        if task.status == "cancelled" and turn.how != "replied":
            task.slot = None
            return None if turn.how == "unstarted" else "cancelled"
        if turn.how == "suspended":
            slot.begun, slot.restarts, slot.earliest, slot.latest, slot.wait = True, False, 0, 0, turn.wait
            self._requeue(task, now)
            return "interrupted"
        if turn.how == "stopped" and not unrepeatable:
            slot.interruptions += 1
            if slot.interruptions >= self._most_interruptions - 1:
                slot.solo = slot.alone = True
            if slot.interruptions >= self._most_interruptions:
                slot.attempts, slot.cut_off = slot.attempts + 1, True
                self.end_slot(task, "failed", now, "crash", paid=slot.paid or agent == "program")
                return "failed"
        if turn.how in ("held", "unstarted") or (turn.how == "stopped" and not unrepeatable):
            if turn.how == "stopped" or (turn.how == "held" and turn.had_steps):
                slot.begun, slot.cut_off, slot.restarts, slot.earliest, slot.latest = True, True, True, 0, 0
            self._requeue(task, now)
            return "interrupted" if turn.how == "stopped" else None
        slot.attempts += 1
        category = "crash" if turn.how == "stopped" else turn.category
        final = (category == "crash" and unrepeatable) or (category == "timeout" and agent == "program")
        if category in RETRYABLE and slot.attempts < task.max_attempts and not final:
            first, longest, jitter = self._backoff
            wait, asked = min(first * 2 ** (slot.attempts - 1), longest), min(turn.retry_after, 8 * DAY)
            slot.begun, slot.restarts = True, False
            slot.earliest, slot.latest = now + max(int(wait * (1 - jitter)), asked), now + max(wait, asked)
            self._requeue(task, now)
            return "retried"
        bad = "failed" if category in (*RETRYABLE, "gave_up") else "blocked"
        outcome = {"replied": "completed", "skipped": "skipped"}.get(turn.how, bad)
        self.end_slot(
            task,
            outcome,
            now,
            category,
            busy_until=min(turn.at, now),
            silent=turn.silent,
            paid=slot.paid or agent == "program",
        )
        return outcome

    def end_slot(self, task, outcome, now, category, *, busy_until=0, silent=False, paid=False):
        slot = task.slot
        if task.status == "cancelled":
            task.slot = None
            return
        if task.period:
            self._rearm(task, outcome, now, busy_until, paid)
        elif task.next not in (None, slot.at):
            task.queue(now)
            self._shelved.pop(task, None)
        else:
            if category not in (*RETRYABLE, "auth"):
                slot.steps = []
            self._shelve(task)
            task.last_ran = task.next or 0
            task.end("completed" if outcome == "skipped" else outcome)
        if task.notify and outcome != "skipped":
            failed = outcome != "completed"
            # Whoever heard of a failure hears of its end, even if the task has become a one-shot.
            repeat = task.failing and (task.period or not failed)
            if failed or not silent or repeat:
                certain = task.status == "blocked" or not repeat if failed else not silent
                told = "failed" if outcome == "blocked" != task.status else outcome
                self.reports.append((task.id, told, certain or task.streak == 3))
            task.failing = failed and bool(task.period)

    def _rearm(self, task, outcome, now, busy_until, paid):
        slot = task.slot
        task.streak = task.streak + 1 if paid and outcome in ("blocked", "failed") else 0
        task.tripped_at = (task.tripped_at or now) if task.streak >= 3 else None
        if not slot.extra:
            task.last_ran = slot.at
            task.next = task.next if task.next > slot.at else task.slot_after(slot.at)
        if task.status == "paused":
            task.slot = None
        elif outcome == "blocked" and task.tripped_at and now - task.tripped_at >= DAY:
            task.end("blocked")
        elif task.tripped_at:
            task.queue(now, task.slot_after(slot.at + HOUR - 1))
        else:
            task.queue(now)
            task.busy_until = 0 if slot.cut_off or task.next <= task.owed_until else busy_until

    def _requeue(self, task, now):
        if task.next not in (None, task.slot.at) and not (task.period and task.slot.extra):
            self._shelved.pop(task, None)
            task.passed += 1
            task.queue(now)
        elif task.status == "paused" and not task.slot.extra:
            self._shelve(task)

    def _shelve(self, task):
        """A one-shot that is taken up again goes on from where it was."""
        if task.slot:
            self._shelved[task], task.slot = task.slot, None


@dataclass
class Ending:
    """How a turn ended: replied, skipped, failed, stopped, suspended, held or unstarted."""

    how: str
    at: int = 0
    category: str | None = None
    retry_after: int = 0
    silent: bool = False
    had_steps: bool = False
    wait: Approval | None = None
