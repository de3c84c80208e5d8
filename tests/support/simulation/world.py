"""One seed's history. The features move at random, and after each move they hold the store against the model."""

import random
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import msgspec

from support.simulated import Flight, Leader, Pool, Rig
from support.simulation.agents import AGENTS, Agents
from support.simulation.approvals import Approvals
from support.simulation.batches import Batches
from support.simulation.chains import Chains
from support.simulation.commands import Commands
from support.simulation.derivation import Derivation
from support.simulation.edits import Edits
from support.simulation.fallbacks import Fallbacks
from support.simulation.faults import Faults
from support.simulation.feature import Feature
from support.simulation.groups import Groups
from support.simulation.holds import Holds
from support.simulation.items import Items
from support.simulation.landings import Landings
from support.simulation.model import DAY, HOUR, MINUTE, SECOND, Ending, Model, Task, require
from support.simulation.reports import Reports
from support.simulation.rounds import Rounds
from support.simulation.spending import Spending
from support.simulation.stored import Stored
from support.simulation.tasks import Tasks
from support.simulation.threads import Threads
from support.simulation.trials import Trials
from support.simulation.watches import Watches
from tickwork.common.errors import StoreError
from tickwork.scheduler.lifecycle import policies
from tickwork.scheduler.requests import admission, costs, run_request, task_tools
from tickwork.scheduler.settings.blocks import Settings
from tickwork.workers.pool.pool import Died
from tickwork.workers.protocol import Finished, Go, Stepped

FEATURES = (
    Tasks,
    Landings,
    Trials,
    Chains,
    Threads,
    Items,
    Groups,
    Approvals,
    Derivation,
    Edits,
    Batches,
    Spending,
    Fallbacks,
    Rounds,
    Agents,
    Commands,
    Holds,
    Reports,
    Watches,
    Faults,
)
"""Each is told of an event in this order."""
_LEANINGS = (0.3, 1, 1, 2)


@dataclass(eq=False)
class Run:
    """A run that the store has as open."""

    leader: Leader
    flight: Flight
    task: Task
    solo: bool
    steps: int = 0
    """How many of its steps are committed."""
    notes: dict = field(default_factory=dict)
    """What features remember of it."""

    @property
    def agent(self):
        return self.flight.turn.agent

    @property
    def number(self):
        return self.flight.go.run


class World:
    def __init__(self, directory, seed):
        self.pick = pick = random.Random(seed)
        self.tally = Counter()
        self.met = Counter()
        """How many turns had each set of traits."""
        self.trail = deque(maxlen=40)
        self.directory = directory
        self.runs = {}
        """By number."""
        self.unreaped = set()
        """Workers of dead leaders whose processes have not ended yet."""
        self.unheard = defaultdict(list)
        """What each pool's leader has received since its last commit."""
        self.settings = defaultdict(dict, agents={name: dict(agent) for name, agent in AGENTS.items()})
        backoff = pick.choice((SECOND, 20 * SECOND)), MINUTE, pick.choice((0, 0.2))
        self.settings["tasks"] = dict(zip(("backoffInitialMs", "backoffMaxMs", "backoffJitter"), backoff, strict=True))
        self.settings["tasks"]["schedulerTickMs"] = DAY
        self._most_interruptions = pick.choice((3, 10))
        self.model = Model(self.tell, backoff, self._most_interruptions)
        self.features = {kind: kind(self) for kind in FEATURES}
        self._listeners = {}
        self.rig = self._open()
        self.stored = Stored(self.rig.store.path)

    def __getitem__(self, kind):
        return self.features[kind]

    def run(self, count, favoured=()):
        """Make this many moves. Those that are `favoured`, by name, come more often."""
        methods = [getattr(each, name) for each in self.features.values() for name in vars(type(each))]
        moves = [method for method in methods if hasattr(method, "weight")]
        # Each seed leans its own way, as an even mix would never build a long outage or a deep queue.
        weights = [each.weight * (6 if each.__name__ in favoured else self.pick.choice(_LEANINGS)) for each in moves]
        began = self.rig.now
        with self._scripted(), self.rig.scheduler:
            try:
                for move in self.pick.choices(moves, weights, k=count):
                    self.step(move)
                self._calm_down()
            finally:
                self.tell("close")
                self.stored.close()
        self.tally.update(moves=count, days=(self.rig.now - began) / DAY)

    def step(self, move, *arguments):
        self.trail.append([self.rig.now, move.__name__])
        move(*arguments)
        self.stored.refresh()
        self.settle()
        self.tell("moved")
        self.tell("check")

    def note(self, *details):
        self.trail[-1] += map(str, details)

    def tell(self, event, *arguments):
        for listener in self._listening(event):
            listener(*arguments)

    def ask(self, event, *arguments):
        """The first answer that a feature gives. The rest are not asked."""
        for listener in self._listening(event):
            if answer := listener(*arguments):
                return answer
        return None

    def settle(self):
        while self.ask("settle"):
            pass

    def add(self, task, task_id):
        """The store has a new task, which the model takes in."""
        self.stored.refresh()
        task.id, task.number = task_id, self.stored.tasks[task_id].number
        task.session = task.session or f"of {task.name}"
        self.model.add(task, self.rig.now)
        self.tally[f"tasks of the kind {task.kind}"] += 1
        self.note(task.describe())

    def add_trait(self, run, trait):
        self.met[run.notes["traits"]] -= 1
        run.notes["traits"] |= {trait}
        self.met[run.notes["traits"]] += 1

    def new_name(self):
        self.tally["tasks"] += 1
        return f"t{self.tally['tasks']}"

    def choose(self, *statuses, where=lambda _: True):
        """A task that a user can name. Those that are running are favoured."""
        named = (task for task in self.model.tasks.values() if task.kind not in ("item", "case", "landing"))
        tasks = [task for task in named if task.status in statuses and where(task)]
        running = [task for task in tasks if task.running]
        task = self.pick.choice(running if running and self.pick.random() < 0.4 else tasks or [None])
        self.note(task)
        return task

    def claiming(self):
        """The leaders that may start turns, the next to wake first."""
        leaders = [leader for leader in self.rig.leaders if leader.reach and not leader.stopped]
        return sorted(leaders, key=lambda leader: leader.wake_at)

    def wake_at(self):
        return min((leader.wake_at for leader in self.claiming()), default=self.rig.now + HOUR)

    def tick(self, leader, *, commits=True):
        if leader.stopped:
            return
        first_run = self.stored.next_run()
        try:
            with nullcontext() if commits else self.rig.failing_commits():
                flights = self.rig.tick(leader)
        except StoreError:
            if commits:
                raise
            self.tally["failed commits"] += 1
            return
        self.tally["ticks"] += 1
        self.stored.refresh()
        self.note(leader.name)
        self._follow_results(leader)
        started = self._follow_claims(leader, flights, first_run)
        self.tell("ticked", leader, started)
        if leader.pool.unreaped and self.pick.random() < 0.3:
            leader.pool.unreaped.clear()
        if not leader.reach and not leader.ticker.active and not leader.ticker.batcher.on_errands:
            self.rig.leaders.remove(leader)

    def _follow_results(self, leader):
        now = self.rig.now
        for event in self.unheard.pop(leader.pool, ()):
            if type(event) is Died:
                self._after_death(event)
            elif event.run < 0:
                self.tell("heard_errand", event)
            elif run := self.runs.get(event.run):
                self._hear(run, event)
        for run in list(self.runs.values()):
            if run.leader not in self.rig.leaders and run.flight.worker not in self.unreaped:
                self._close(run, Ending("stopped", now), lost=True)
        self.settle()
        self.model.end_waits(now if leader.reach else 0)

    def _hear(self, run, event):
        self.note(run.task, event)
        self.tell("heard", run, event)
        if type(event) in (Stepped, Finished) and event.steps:
            run.steps += len(event.steps)
            run.task.slot.steps += [step.content for step in event.steps]
            run.task.slot.interruptions = 0
            self.tally["committed steps"] += len(event.steps)
        if type(event) is Finished:
            ending = Ending(event.end, event.finished_at, reply=event.reply, wait=run.notes.get("wait"))
            if failure := event.failure:
                ending.category, ending.retry_after = failure.category, failure.retry_after_ms or 0
                if failure.hold:
                    ending.how, ending.had_steps = "held", bool(run.steps or run.flight.go.steps)
            self._close(run, ending)

    def _after_death(self, died):
        self.note(died)
        runs = [run for run in self.runs.values() if run.flight.worker == died.worker]
        for run in runs:
            if died.was_ready:
                run.task.slot.alone = True
                category = "timeout" if died.reason == "stuck" else "crash"
                self._close(run, Ending("stopped" if runs[1:] else "failed", self.rig.now, category), lost=True)
            else:
                self._close(run, Ending("unstarted"))

    def _close(self, run, ending, *, lost=False):
        del self.runs[run.number]
        run.notes["lost"] = lost
        self.tell("run_ended", run, ending)
        outcome = self.model.finish(run.task, run.agent, ending, self.rig.now)
        run.task.passed += outcome == "skipped"
        self.tally[f"runs {outcome or 'held or never started'}"] += 1
        found = self.stored.run(run.number)
        # The case of a dead caller's trial is removed as soon as it ends.
        outcome = outcome if found or run.task.kind != "case" else None
        require(not outcome or found == (run.flight.go.run_id, outcome), "outcome", run.task, outcome, "is", found)

    def _follow_claims(self, leader, flights, first_run):
        """When a slot is skipped, asked about or made to wait is the leader's choice. Whether it may be is not."""
        self[Tasks].follow_records()
        first = self.model.heads()
        # A task that was queued in the same millisecond as a follower may have been asked about ahead of it.
        asked = [task for task in self.model.tasks.values() if task.slot and self._is_newly_asked(task)]
        heads = [*(task for task in asked if task is not first[task.session]), *first.values()]
        started = [self._start(leader, flight) for flight in flights]
        failures = self.stored.ended_with_no_turn(first_run)
        for task in heads:
            if task.slot and not task.running and task.id not in [task_id for task_id, *_ in failures]:
                self.ask("held_back", task)
        for task_id, at, outcome, category in failures:
            self.settle()
            task = self.model.tasks[task_id]
            require(task.slot and self.ask("explains", task, outcome, category), "slots", task, outcome, category)
            require(at == task.slot.at or task.parents, "slots", task, "failed its slot", at)
            self.model.end_slot(task, outcome, self.rig.now, category)
        self.settle()
        return started

    def _is_newly_asked(self, task):
        stored = self.stored.tasks.get(task.id)
        return stored and stored.wait == "approval" and task.asks_first and not task.slot.wait

    def _start(self, leader, flight):
        task, go = self.model.tasks.get(flight.turn.task_id), flight.go
        require(task, "doubled", flight.turn.message, "started, and should not exist")
        self.note("starts", task)
        busy = [run.task for run in self.runs.values() if run.task.session == task.session]
        require(not busy, "overlap", task, "started beside", busy)
        require(task.slot, "early" if task.parked else "doubled" if task.status == "completed" else "stopped", task)
        self.tell("starting", task, flight)
        self.model.start(task, go.slot, go.attempt, [step.content for step in go.steps], self.rig.now)
        self.runs[go.run] = run = Run(leader, flight, task, task.slot.solo)
        self.tell("started", run)
        run.notes["traits"] = frozenset(trait for each in self._listening("traits") for trait in each(task))
        self.met[run.notes["traits"]] += 1
        self.tally["runs"] += 1
        return run

    def _calm_down(self):
        """Once nothing goes wrong any more, every one-shot that is not stopped comes to an end."""
        self.step(self[Faults].restart)
        for _ in range(1000):
            self.step(self._calm_round)
            self.step(self.tick, self.rig.leader)
            if not any(task.slot for task in self.model.tasks.values()) and not self.ask("has_work_left"):
                return
            for flight in list(self.rig.pool.flights):
                flight.reply("[]")
            if not (self.rig.pool.events or self.rig.pool.errands) and not self.rig.scheduler.approvals():
                self.rig.clock.now = max(self.rig.now, self.wake_at())
        require(False, "lost", "these never ran:", [task for task in self.model.tasks.values() if task.slot])

    def _calm_round(self):
        self.tell("calm")

    def _listening(self, event):
        if event not in self._listeners:
            default = getattr(Feature, event)
            self._listeners[event] = [
                getattr(each, event) for kind, each in self.features.items() if getattr(kind, event) is not default
            ]
        return self._listeners[event]

    def _open(self):
        world = self

        class WatchedPool(Pool):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.unreaped = world.unreaped

            def receive(self):
                world.unheard[self] += (events := super().receive())
                return events

            def send(self, messages):
                for batch in messages.values():
                    for message in batch:
                        if getattr(message, "run", 0) >= 0:
                            world.tell("sending", message)
                        elif type(message) is Go:
                            world.tell("sending_errand", message)
                super().send(messages)

        (state_dir := self.directory / "state").mkdir(0o700)
        rig = Rig(state_dir, WatchedPool)
        rig.state.settings = msgspec.convert(dict(self.settings), Settings)
        rig.tools = lambda *call: task_tools.answer(rig.state, *call)
        rig.restart()
        return rig

    def _scripted(self):
        """Make the product repeatable and quick: it draws from the seed, and looks for no git, sandbox or program."""
        stack, jitter, most = ExitStack(), random.Random(self.pick.random()), self._most_interruptions
        for patch in (
            mock.patch.multiple(policies, random=jitter, MOST_INTERRUPTIONS=most, SOLO_AFTER_INTERRUPTIONS=most - 1),
            mock.patch.object(run_request, "LOOK_S", 0),
            mock.patch.object(admission, "_base", lambda options: options.base or "main"),
            mock.patch.multiple("tickwork.workers.turn.sandbox", bubblewrap=str, check_workdir=lambda *_: None),
            mock.patch("shutil.which", str),
            mock.patch.object(costs, "about_deadlines", lambda *_: ()),
            self[Batches].provider.installed(),
        ):
            stack.enter_context(patch)
        return stack
