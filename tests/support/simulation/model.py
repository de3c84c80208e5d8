"""What each task should be, worked out from the documented rules alone. It imports nothing from Tickwork.

These are the rules of one task: its slots, its place in its session and its attempts. Each feature adds its own.
"""

from dataclasses import dataclass, field

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
ENDED = ("completed", "failed", "blocked", "cancelled")
RETRYABLE = ("transport", "model", "timeout", "crash")
_STATUSES = {
    "skipped": "completed",
    "left behind": "blocked",
    "denied": "cancelled",
    "lapsed": "failed",
    "too late": "failed",
}
"""What a one-shot becomes after a slot with this outcome."""


class Broken(AssertionError):
    """The first word of the message names the promise."""


def require(condition, promise, *details):
    if not condition:
        raise Broken(f"{promise}: {' '.join(map(str, details))}")


@dataclass(eq=False)
class Wait:
    """Keeps a begun slot from going on, until it is `over` or the `deadline` has come."""

    deadline: float = float("inf")
    over: bool = False


@dataclass(eq=False)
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
    wait: Wait | None = None
    attempts: int = 0
    steps: list[str] = field(default_factory=list)

    @property
    def starts_over(self):
        return self.restarts and not self.steps


@dataclass(eq=False)
class Task:
    """A recurring task's slots are `phase` plus multiples of `period`; `next` is the first with no outcome yet."""

    name: str
    agent: str
    message: str
    options: dict
    """What the user set, by the names of the JSON fields."""
    id: str = ""
    number: int = 0
    session: str | None = None
    caused: bool = False
    kind: str = "task"
    """Or how it was derived from its `source`: as an item, a follow-up, a reply or a copy."""
    source: "Task | None" = None
    group: "Group | None" = None
    parents: list = field(default_factory=list)
    """The tasks or the group that it comes after."""
    root: "Task | None" = None
    """Of a follower: the recurring task whose slots it has."""
    schedule: dict | None = None
    status: str = "pending"
    period: int | None = None
    phase: int = 0
    anchor: int = 0
    next: int | None = None
    slot: Slot | None = None
    parked: Slot | None = None
    """Its current slot while that waits outside the session's queue, in which case there is no `slot`."""
    shelved: Slot | None = None
    """Where a one-shot that has stopped will go on from."""
    reply: str | None = None
    outcome: str | None = None
    """The outcome of its last slot."""
    category: str | None = None
    """The category of the error that ended that slot."""
    rescheduled: bool = False
    running: bool = False
    started_as: tuple = ()
    last_ran: int = 0
    owed_until: int = 0
    streak: int = 0
    tripped_at: int | None = None
    passed: int = 0
    """Slots that are recorded as missed or skipped."""
    busy_until: int = 0
    """Set by the tick that closes a run: the slots up to here passed during it."""

    def __repr__(self):
        return self.name

    def describe(self):
        ties = {"of": self.source, "in": self.group, "after": self.parents, "next": self.next, "every": self.period}
        said = " ".join(f"{word} {value}" for word, value in ties.items() if value)
        return f"{self.name}: {self.status} {self.kind} for {self.agent} {said} {self.options} {self.current}"

    @property
    def current(self):
        return self.slot or self.parked

    @property
    def recurs(self):
        return bool(self.period or self.root)

    @property
    def outdated(self):
        """Its message or agent is no longer that of its latest turn."""
        return (self.message, self.agent) != self.started_as

    @property
    def asks_first(self):
        return "run" in self.options.get("ask", ())

    @property
    def max_attempts(self):
        return self.options["maxAttempts"]

    @property
    def catch_up(self):
        return self.options.get("catchUp", 1)

    @property
    def max_late(self):
        return self.options.get("maxLateMs")

    def causes(self):
        """The task, and each that caused it or one of those."""
        yield self
        if self.source:
            yield from self.source.causes()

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
        self.parked = None

    def park(self):
        self.slot, self.parked = None, self.slot

    def unpark(self, now):
        """It goes to the back of its session's queue. If the clock has stepped back, its time is still to come."""
        self.slot, self.parked = self.parked, None
        due = self.slot.at if self.next == self.slot.at > now else 0
        self.slot.place, self.slot.earliest, self.slot.latest = due or now, due, due

    def shelve(self):
        self.shelved, self.slot, self.parked = self.current or self.shelved, None, None

    def end(self, status):
        self.status, self.slot, self.parked = status, None, None


@dataclass(eq=False)
class Group:
    name: str
    cap: float | None
    members: list[Task] = field(default_factory=list)

    def __repr__(self):
        return f"group:{self.name}"


@dataclass
class Ending:
    """How a turn ended: replied, skipped, failed, stopped, suspended, held or unstarted."""

    how: str
    at: int = 0
    category: str | None = None
    retry_after: int = 0
    reply: str | None = None
    had_steps: bool = False
    wait: Wait | None = None


class Model:
    """`tell` calls a method of `Feature` on every feature."""

    def __init__(self, tell, backoff, most_interruptions):
        self.tasks = {}
        self._tell = tell
        self._backoff = backoff
        self._most_interruptions = most_interruptions

    def add(self, task, now):
        self.tasks[task.id] = task
        if task.period:
            task.next = task.slot_after(now)
        task.queue(now)
        self._tell("created", task)

    def live(self):
        return [task for task in self.tasks.values() if task.status not in ENDED]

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
        for task in self.tasks.values():
            if task.slot and (wait := task.slot.wait) and (wait.over or wait.deadline <= now):
                task.slot.wait = None

    def cancel(self, task, now):
        if task.status not in ENDED:
            task.passed += self.due_slots(task, now) if task.period else 0
            task.status, task.slot, task.parked = "cancelled", task.slot if task.running else None, None
            self._tell("cancelled", task)

    def pause(self, task):
        task.status = "paused"
        if task.running:
            task.slot.by_hand = task.slot.extra = False
        else:
            task.shelve()
        self._tell("paused", task)

    def resume(self, task, now):
        task.passed += self.due_slots(task, now) if task.period else 0
        was, task.status = task.status, "pending"
        task.streak, task.tripped_at, task.owed_until = 0, None, 0
        if task.period:
            task.next = task.future_slot(now)
        if not task.slot and not task.root:
            old = task.shelved
            task.queue(min(old.at, now) if old else now)
            if not task.period:
                task.slot.by_hand, task.slot.steps = was != "paused", old.steps if old else []
        self._tell("resumed", task)

    def run_now(self, task, now):
        if task.status in ENDED or task.running:
            return
        slot = task.current
        if slot and (task.parked or slot.begun or slot.place <= now or not slot.earliest):
            slot.earliest = slot.latest = 0
            slot.by_hand, slot.restarts = True, False
        elif task.period:
            if not slot:
                task.passed += self.due_slots(task, now)
                task.next = task.future_slot(now)
            task.slot = Slot(now, now, by_hand=True, extra=True)
        else:
            old = slot or task.shelved or Slot(0, 0)
            task.status, task.next = "pending", task.next and now
            task.slot = Slot(now, now, by_hand=True, attempts=old.attempts, steps=old.steps, alone=old.alone)
            task.slot.interruptions, task.slot.solo, task.slot.cut_off = old.interruptions, old.solo, old.cut_off
        task.current.uncapped = True

    def redefine(self, task, message, agent, options):
        if (message, agent, options) == (task.message, task.agent, task.options):
            return
        if (message, agent) != (task.message, task.agent):
            task.message, task.agent = message, agent
            if not task.running and (slot := task.current or task.shelved):
                slot.steps = []
        task.options = options
        self._tell("edited", task)

    def reschedule(self, task, now):
        """Call it with the new schedule in place."""
        task.owed_until, task.rescheduled = 0, True
        if task.period:
            task.next = task.future_slot(now)
        if task.running:
            task.slot.by_hand = task.slot.extra = False
        else:
            task.shelved = Slot(task.next or now, 0)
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
        self._tell("stepped_back", by)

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
            self.end_slot(task, "too late", now, "timeout")
            task.last_ran = last_ran
            return
        if slot and slot.starts_over and not slot.extra:
            require(count == 1 and task.max_late and now - slot.at > task.max_late, "slots", task, "was missed")
            task.next = task.slot_after(slot.at)
            task.queue(now)
            self._missed(task, slot.at, now)
            return
        require(slot and not slot.begun and not slot.extra, "slots", task, "passed over a current slot")
        last = task.next + (count - 1) * task.period
        if last > task.busy_until:
            kept = 1 if task.tripped_at else task.catch_up
            too_late = task.max_late and slot.earliest and now - last > task.max_late
            require(too_late or last + kept * task.period <= now, "slots", task, f"lost slot {last} at {now}")
            task.owed_until = 0
        first = slot.at
        slot.at = task.next = last + task.period
        if last > task.busy_until and not task.tripped_at:
            self._missed(task, first, now)
        if last <= task.busy_until or task.next > now:
            task.queue(now)
        elif slot.place <= task.busy_until:
            slot.place = task.slot_after(task.busy_until)

    def _missed(self, task, at, now):
        """A missed slot is a failure, unless a later slot runs in its place."""
        if task.next > now:
            self._tell("slot_ended", task, at, "missed")

    def admit(self, task, now):
        """The leader has taken up the task's slot: to run it, to ask about it, or to skip it for its chain's sake."""
        slot = task.slot
        require(slot and task.status in ("pending", "paused"), "stopped", task, "started")
        head = self.heads()[task.session]
        # A follower may be released in the very millisecond in which a later task was queued.
        tie = head.parents and head.order[:2] == task.order[:2] and not slot.begun
        require(head is task or tie, "order", task, "overtook", head)
        require(now >= slot.earliest, "early", task, "started at", now)
        require(not slot.wait, "wait", task, "started")
        asked_for = slot.extra if task.period and slot.begun else slot.by_hand
        # A pause and a resume during its turn leave a slot that was run by hand as due as it was.
        asked_for |= not slot.begun and not slot.earliest
        if task.next and (not slot.begun or slot.starts_over) and not asked_for:
            require(not task.max_late or now - slot.at <= task.max_late, "slots", task, "started too late, at", now)
        if task.period and not slot.begun and not slot.extra and slot.at > task.owed_until:
            later = (now - slot.at) // task.period
            require(later < (1 if task.tripped_at else task.catch_up), "slots", task, "ran a stale slot at", now)
            task.owed_until = slot.at + later * task.period if later > 0 else 0

    def start(self, task, at, attempt, steps, now):
        self.admit(task, now)
        slot = task.slot
        require(at == slot.at, "slots", task, "started slot", at)
        require(attempt == slot.attempts + 1 <= task.max_attempts, "bounds", task, "started attempt", attempt)
        require(steps == slot.steps, "steps", task, "resumed from", steps)
        task.running, task.started_as = True, (task.message, task.agent)

    def skip(self, task, outcome, count, ended, now):
        """The slot `ended` did not run. `count` are on record, with any that passed before or behind it."""
        if task.period and not task.slot.begun and not task.slot.extra and ended > task.next:
            count -= (missed := (ended - task.next) // task.period)
            self.pass_slots(task, missed, now)
        self.admit(task, now)
        self.end_slot(task, outcome, now, "timeout" if outcome == "lapsed" else None, busy_until=now)
        if count > 1:
            self.pass_slots(task, count - 1, now)

    def suspend(self, task, wait):
        """It keeps the head of its session while it waits."""
        slot = task.slot
        slot.begun, slot.restarts, slot.earliest, slot.latest, slot.wait = True, False, 0, 0, wait

    def finish(self, task, agent, turn, now):
        """`turn` is an `Ending`. Gives the run's outcome, or None if it leaves no record."""
        slot, task.running = task.slot, False
        if turn.how == "suspended" and task.outdated:
            turn.how = "stopped"
        if task.outdated:
            slot.steps = []
        unrepeatable = task.options.get("noRepeat") and agent == "program"
        if task.status == "cancelled" and turn.how != "replied":
            task.slot = None
            return None if turn.how == "unstarted" else "cancelled"
        if turn.how == "suspended":
            self.suspend(task, turn.wait)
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
        task.reply = turn.reply if turn.how == "replied" else task.reply
        self.end_slot(task, outcome, now, category, busy_until=min(turn.at, now), paid=slot.paid or agent == "program")
        return outcome

    def end_slot(self, task, outcome, now, category=None, *, busy_until=0, paid=False):
        """Besides a run's outcomes, there are those in `_STATUSES`, of slots that never came to a turn."""
        slot, task.outcome, task.category = task.current, outcome, category
        if task.status == "cancelled" or task.root:
            task.slot = task.parked = None
        elif task.period:
            self._rearm(task, outcome, now, busy_until, paid)
        elif task.next not in (None, slot.at):
            task.queue(now)
            task.shelved = None
        else:
            if category not in (*RETRYABLE, "auth"):
                slot.steps = []
            task.shelve()
            task.last_ran = task.next or 0
            task.end(_STATUSES.get(outcome, outcome))
        self._tell("slot_ended", task, slot.at, outcome)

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
            task.shelved = None
            task.passed += 1
            task.queue(now)
        elif task.status == "paused" and not task.slot.extra:
            task.shelve()
