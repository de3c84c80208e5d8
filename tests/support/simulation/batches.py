"""Tasks with --by leave their calls to a provider's batches, and workers run the real errands, a step at a time.

No call is paid for twice, no batch is left behind, and another program's batch is never cancelled.
"""

from dataclasses import dataclass

from support.simulated_batches import Provider, defer
from support.simulation import tasks
from support.simulation.agents import MODELS, Agents, new_step
from support.simulation.feature import Feature, move
from support.simulation.groups import Groups
from support.simulation.model import MINUTE, Slot, Task, Wait, require
from support.simulation.spending import SIZES, Spending
from tickwork.workers.agents.wires.batches import BatchError
from tickwork.workers.protocol import BatchNews, Failure

_POINTS = ("create", "created", "find", "poll", "cancel", "results", "delete")


@dataclass(eq=False)
class Call(Wait):
    """A deferred call, named for the step before it.

    It is `sent` from the leader's commit until its end is received.
    """

    name: str = ""
    run: int = 0
    task: Task | None = None
    slot: Slot | None = None
    steps: tuple = ()
    asked_as: tuple = ()
    tokens: int = 0
    sent: int | None = None
    """The errand that has it."""
    permitted: object = None
    answered: bool = False
    used: bool = False


class Batches(Feature):
    def __init__(self, world):
        super().__init__(world)
        self.provider = Provider(self._use)
        self.provider.on_create, self.provider.on_answer = self._created, self._billed
        self._calls = {}
        self._of_run = {}
        self._leaving = []

    def needs(self, task):
        return any(call.sent and task in (call.task, call.task.source) for call in self._calls.values())

    def draw(self, task):
        if task.agent in MODELS and self.chance(0.4 if task.agent == "priced" else 0.2):
            task.options["by"] = self.pick.choice(("20m", "6h", "3d"))

    # Moves

    @move(0.8)
    def load(self):
        """Rows that are alike, so that they go in waves as a limit comes near."""
        world = self.world
        if tasks.has_room(world):
            members = [tasks.plain_task(world, "priced", by="6h") for _ in range(6)]
            world[Groups].load(world[Groups].new(self.pick.choice((None, 0.1, 0.3))), members)
            world.step(world[Agents].busy_spell)

    @move(3)
    def run_errand(self):
        for errand in self.pick.sample(errands := self._errands(), min(len(errands), 1)):
            self.provider.advance(errand)

    @move(2)
    def provider_works(self):
        for batch in self.provider.batches.values():
            if not batch.ended and self.chance(0.5):
                if batch.label:
                    self.provider.answer(batch, self.pick.choice((0, 1, None, None)), refused=self.chance(0.1))
                batch.ended = batch.cancelled or not batch.waiting or self.chance(0.2)

    @move(0.5)
    def provider_fails(self):
        point, hold = self.pick.choice(_POINTS), self.pick.choice((None, "busy"))
        in_doubt = point == "created" or (point == "create" and self.chance(0.5))
        self.provider.errors[point] = BatchError(Failure("transport", "It broke off.", hold=hold), in_doubt)

    @move(0.5)
    def other_program(self):
        self.provider.add(None, dict.fromkeys(range(self.pick.choice((1, 1, 2)))))

    def attend(self):
        for errand in self._errands():
            for _ in range(self.pick.choice((1, 4, 20))):
                if errand in self._errands():
                    self.provider.advance(errand)
        if self.provider.running and self.chance(0.3):
            self.provider_works()

    def _errands(self):
        return [each for leader in self.world.rig.leaders for each in leader.pool.errands if not each.awaits_answer]

    # Turns

    def act(self, run):
        go, task = run.flight.go, run.task
        if go.answer and not run.notes.get("took its answer"):
            run.notes["took its answer"] = run.notes["has an answer"] = True
        elif go.defer:
            step, tokens = new_step(self.pick, "user"), self.pick.choice(SIZES)
            call = Call(name=step.content, run=run.number, task=task, slot=task.slot, tokens=tokens)
            run.notes["wait"] = self._calls[call.name] = self._of_run[run.number] = call
            defer(run.flight, call.name, tokens, (step,))
            return True
        return False

    def _next_call(self, slot):
        return self._calls.get(slot.steps[-1]) if slot.steps else None

    def starting(self, task, flight):
        call, answer = self._next_call(task.slot), flight.go.answer
        require(not (call and call.sent), "twice", task, "went on while its call was in a batch")
        expected = call.name.encode() if call and call.answered and not call.used else None
        require((answer and answer.body) == expected or (call and call.used), "twice", task, "has", answer)
        require(not flight.go.defer or flight.turn.options.by, "deadline", task, "has none, and waits for a batch")

    def started(self, run):
        if run.flight.go.answer:
            require(run.agent == "priced", "edit", run.task, "goes on with", run.agent, "which was not asked")
            run.task.started_as = self._next_call(run.task.slot).asked_as
            self.tally["turns resumed with a batch's answer"] += 1

    def run_ended(self, run, ending):
        if type(call := run.notes.get("wait")) is Call:
            call.asked_as, call.steps = run.task.started_as, tuple(run.task.slot.steps)
        if (answer := run.flight.go.answer) and not run.notes["lost"] and ending.how not in ("stopped", "unstarted"):
            self._calls[answer.body.decode()].used = True

    def traits(self, task):
        return ["in a batch"] * bool(self._next_call(task.slot))

    def edited(self, task):
        """A call that has been sent stands, with the steps before it."""
        slot = task.current or task.shelved
        for call in self._calls.values():
            stands = call.task is task and (call.sent or call.answered) and not (call.used or task.running)
            if stands and slot and not slot.steps and self.world.stored.last_step(task.id) == call.name:
                slot.steps = list(call.steps)

    def held_back(self, task):
        """A task that was paused and resumed goes back to waiting for its call."""
        if task.slot.wait or self.world.stored.tasks[task.id].wait != "batch":
            return False
        require(call := self._next_call(task.slot), "wait", task, "waits for no call")
        self.model.suspend(task, call)
        return True

    def settle(self):
        """When a wait ends is the leader's choice. If that is too soon, the turn that starts shows it."""
        woken = False
        for task in self.model.tasks.values():
            if (slot := task.slot) and type(call := slot.wait) is Call:
                if self.world.stored.tasks[task.id].wait == "batch":
                    require(not call.answered, "idle", task, "waits for an answer that has come")
                    continue
                slot.wait, woken = None, True
                if not (call.answered or call.sent) and call.asked_as != (task.message, task.agent):
                    slot.steps = []
        return woken

    # The leader and the provider

    def sending_errand(self, go):
        require(go.run_id in self.world.stored.batches(), "commit", "an errand was sent before its batch was stored")
        self._leaving += [(self._of_run[run], go.run) for run, _, _ in go.errand.calls]

    def heard_errand(self, event):
        if type(event) is not BatchNews:
            return
        answers = {answer.run: answer for answer in event.answers}
        for call in self._calls.values():
            if call.sent != event.run:
                continue
            if call.run in answers:
                call.sent, call.answered = None, True
                self.world[Spending].book_batched(call.task, call.permitted, answers[call.run].usage)
            elif event.end or call.run in event.refused:
                call.sent, slot = None, call.task.current or call.task.shelved
                if slot and self._next_call(slot) is call and call.asked_as != (call.task.message, call.task.agent):
                    slot.steps = []
                self.tally["calls that a batch did not answer"] += 1

    def ticked(self, leader, started):
        for call, errand in self._leaving:
            require(call.task.slot and call.task.slot.wait is call, "stopped", call.task, "had its call sent")
            require(call.asked_as == (call.task.message, call.task.agent), "edit", call.task, "had an old call sent")
            call.sent, call.permitted = errand, self.world[Spending].permit(call.task, "priced")
        self._leaving.clear()

    def _created(self, batch):
        self.tally["batches"] += 1
        elsewhere = [
            name for other in self.provider.running if other is not batch for name, _ in other.waiting.values()
        ]
        paid = [name for name, _ in self.provider.ledger]
        for name, _ in batch.waiting.values():
            require(name not in elsewhere + paid, "twice", self._calls[name].task, "had its call sent again")

    def _use(self, name, limit):
        return self._calls[name].tokens * self.pick.choice((1, 3)), min(self.pick.choice(SIZES), limit or SIZES[-1])

    def _billed(self, name, usage):
        call = self._calls[name]
        self.world[Spending].bill(call.task, call.permitted, usage)

    def check(self):
        stored = self.world.stored.batches()
        for batch in self.provider.batches.values():
            require(batch.label or not batch.cancelled, "foreign", "another program's batch was cancelled")
            require(not batch.label or batch.deleted or batch.label in stored, "left", "nobody will collect", batch.id)

    def calm(self):
        self.provider.errors.clear()
        self.provider.finish()
        for batch in self.provider.batches.values():
            batch.ended = True
        for leader in self.world.rig.leaders:
            self.provider.serve(leader.pool)

    def has_work_left(self):
        if busy := bool(self.world.stored.batches()):
            require(self.world.wake_at() <= self.now + MINUTE or self.world.rig.pool.errands, "left", "no poll is due")
        return busy
