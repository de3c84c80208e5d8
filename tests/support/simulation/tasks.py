"""Users create, pause, resume, cancel, run and prune tasks. None is lost, and each slot has one recorded outcome."""

from collections import Counter

from support.simulated import at, cron, every
from support.simulation.feature import Feature, move
from support.simulation.model import DAY, ENDED, HOUR, MINUTE, SECOND, Task, require

_LIVE_TASKS = 14
# Each is a period and a phase in UTC, so that the model needs no cron of its own.
CRONS = {
    "* * * * *": (MINUTE, 0),
    "*/20 * * * *": (20 * MINUTE, 0),
    "30 * * * *": (HOUR, 30 * MINUTE),
    "0 9 * * *": (DAY, 9 * HOUR),
}


def draw_schedule(task, pick, now, kinds=("none", "none", "none", "at", "every", "cron")):
    """Puts a new schedule into `task`, and gives it as JSON."""
    task.period, task.anchor, task.next = None, 0, None
    kind = pick.choice(kinds)
    if kind == "at":
        task.next = now + pick.choice((-HOUR, 0, SECOND, 10 * MINUTE, DAY))
        return at(task.next)
    if kind == "every":
        task.period, task.phase, task.anchor = pick.choice((30 * SECOND, 7 * MINUTE, HOUR, DAY)), now, now
        return every(task.period)
    if kind == "cron":
        task.period, task.phase = CRONS[expression := pick.choice(list(CRONS))]
        return cron(expression)
    return None


def fields(task):
    """The task as a user gives it."""
    own = {"userMessage": task.message, "agent": task.agent, "schedule": task.schedule, "sessionId": task.session}
    return task.options | own


def new_task(world, agents=("default", "other", "priced", "priced", "program"), **given):
    """A task to which each feature has added what it wants."""
    name = world.new_name()
    task = Task(name, world.pick.choice(agents), name, {"workdir": str(world.directory)}, **given)
    world.tell("draw", task)
    return task


def plain_task(world, agent, **options):
    """For a move that sets up a meeting of features, which a task drawn at random would seldom reach."""
    name = world.new_name()
    return Task(name, agent, name, {"workdir": str(world.directory), "maxAttempts": 3, **options})


def create(world, task):
    world.add(task, (world.rig.webhook if task.caused else world.rig.scheduler).create(fields(task)).id)


def has_room(world):
    return len(world.model.live()) < _LIVE_TASKS


class Tasks(Feature):
    def draw(self, task):
        pick, options = self.pick, task.options
        task.session = pick.choice(("a", "a", "b", None, None, None))
        options["maxAttempts"] = pick.choice((1, 3, 4))
        if self.chance(0.3):
            options["noRepeat"] = True
        if not task.parents:
            task.schedule = draw_schedule(task, pick, self.now, *[("none", "none", "at")] * bool(task.group))
            options["catchUp"] = pick.choice((1, 1, 3))
            if self.chance(0.25):
                options["maxLateMs"] = 2 * MINUTE

    @move(3.5)
    def create(self):
        if has_room(self.world):
            create(self.world, new_task(self.world, caused=self.chance(0.2)))
        else:
            self.cancel()

    @move(1.5)
    def pause(self):
        if task := self.world.choose("pending", "paused"):
            self.scheduler.pause(task.id)
            self.model.pause(task)

    @move(4)
    def resume(self):
        if task := self.world.choose("paused", "failed", "blocked"):
            self.scheduler.resume(task.id)
            if not self.world.ask("forbids_resume", task):
                self.model.resume(task, self.now)
                self.tally["resumes"] += 1

    @move(1)
    def cancel(self, task=None):
        if task := task or self.world.choose("pending", "paused", "completed"):
            self.scheduler.cancel(task.id)
            self.world.tell("owner_cancelled", task)
            self.model.cancel(task, self.now)

    @move(2)
    def run_by_hand(self):
        if task := self.world.choose("pending", "paused", "failed", where=self._can_run):
            self.world.rig.run_now(task.id)
            self.model.run_now(task, self.now)
            self.world.tell("ran_by_hand")

    def _can_run(self, task):
        return not self.world.ask("forbids_run", task)

    @move(0.7)
    def prune(self):
        """All that has ended goes, unless a task that may still run needs it."""
        self.scheduler.prune(-DAY * 30)
        self.world.stored.refresh()
        tasks = self.model.tasks
        live = [task for task in tasks.values() if task.status not in ENDED or task.running]
        parents = {each for task in tasks.values() for parent in task.parents for each in _members(parent)}
        causes = {cause for parent in parents for cause in parent.causes()}
        replies = {task for task in tasks.values() if task.kind == "reply" and not causes.isdisjoint(task.causes())}
        tied = parents | replies | {cause for task in live for cause in task.causes()}
        for task in list(tasks.values()):
            if task.id in self.world.stored.tasks:
                require(
                    task in tied or task.kind == "item" or self.world.ask("needs", task),
                    "growth",
                    task,
                    "was not pruned",
                )
                continue
            followers = [each for each in live if each.status not in ENDED and task in each.parents]
            require(task not in live and not followers, "lost", task, "was pruned before", followers)
            del tasks[task.id]
            if task.group:
                task.group.members.remove(task)

    def follow_records(self):
        """Take in the slots that the tick has put on record as missed or skipped. Each needs a reason."""
        model, now, stored = self.model, self.now, self.world.stored
        passed, later = stored.passed(), {}
        for task in model.tasks.values():
            if task.parents or task.id not in stored.tasks or not (count := passed.get(task.number, 0) - task.passed):
                continue
            require(count > 0 and not task.running, "slots", task, "has", count, "more slots on record")
            self.tally["slots missed or skipped"] += count
            task.passed += count
            # Those that passed during a run went on record as it closed, before the leader took up any other task.
            if task.busy_until and task.next <= task.busy_until:
                overlapped = min((task.busy_until - task.next) // task.period + 1, count)
                model.pass_slots(task, overlapped, now)
                count -= overlapped
            later[task] = count
        for task, count in later.items():
            if count and not self.world.ask("skipped", task, count):
                model.pass_slots(task, count, now)

    def ticked(self, leader, started):
        for task in self.model.tasks.values():
            require(not task.busy_until or task.next > task.busy_until, "slots", task, "kept a slot of its own run")
            task.busy_until = 0

    def traits(self, task):
        return ["recurring"] * any(cause.recurs for cause in task.causes()) + ["retried or resumed"] * bool(
            task.slot.attempts or task.slot.cut_off
        )

    def check(self):
        stored, tasks = self.world.stored, self.model.tasks
        require(stored.tasks.keys() == tasks.keys(), "lost", "the store has other tasks")
        for row in stored.tasks.values():
            task = tasks[row.id]
            require(row.status == task.status, "status", task, "is stored as", row.status)
            require((row.place is None) == (task.slot is None), "status", task, "is queued or not as in", row)
            require(row.reply == task.reply, "result", task, "has", row.reply, "and not", task.reply)
            if task.slot:
                require(row.next == task.next, "slots", task, "has the next slot", row.next)
                require(row.attempts == task.slot.attempts, "bounds", task, "was charged", row.attempts)
        counted = Counter((row.status, row.kind) for row in stored.tasks.values())
        require(stored.status_totals() == counted, "counts", stored.status_totals(), "and not", counted)
        open_runs = {run.flight.go.run_id for run in self.world.runs.values()}
        require(stored.open_runs() == open_runs, "outcome", "the store has other open runs")

    def calm(self):
        for task in self.model.live():
            if task.period:
                self.cancel(task)


def _members(parent):
    return getattr(parent, "members", [parent])
