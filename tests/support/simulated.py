"""The real tick and store, on a clock and a pool that a test moves by hand. Nothing here waits or starts a process."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import apsw
import msgspec

from tickwork.common.records import Step, Usage
from tickwork.scheduler import Scheduler
from tickwork.scheduler.leader.tick import Ticker
from tickwork.scheduler.requests.rights import Caller
from tickwork.scheduler.settings.blocks import Settings
from tickwork.store.queue import EVERYTHING, Reach
from tickwork.workers.pool.pool import Died
from tickwork.workers.protocol import (
    Answer,
    Batch,
    Called,
    Drop,
    Failure,
    Finished,
    Go,
    Permit,
    PermitRequest,
    Price,
    Question,
    Stepped,
    Stop,
    TurnSpec,
)

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MIDNIGHT = 1_799_020_800_000
"""Monday 2027-01-04, in UTC."""
START = MIDNIGHT + 8 * HOUR

UNREACHABLE = Failure("transport", "The model cannot be reached.", hold="unreachable")
_AGENTS = {
    "default": {"url": "http://model.invalid/v1"},
    "other": {"url": "http://other.invalid/v1"},
    "priced": {"url": "http://priced.invalid/v1", "inputUsdPerMtok": 1},
    "program": {"command": ["true"]},
    "remind": {},
    "shell": {},
}


def every(ms):
    return {"kind": "every", "everyMs": ms}


def at(ms):
    return {"kind": "at", "at": ms}


def cron(expression):
    return {"kind": "cron", "expression": expression, "tz": "UTC"}


def settings(**blocks):
    """Blocks of config.json, beside agents that nothing connects to."""
    agents = {name: agent | blocks.get("agents", {}).get(name, {}) for name, agent in _AGENTS.items()}
    return msgspec.convert(blocks | {"agents": agents, "telegram": {"ownerUserId": 1}}, Settings)


class Clock:
    def __init__(self):
        self.now = START

    def __call__(self):
        return self.now


@dataclass(eq=False)
class Flight:
    """A turn on a simulated worker. The leader hears of what it does at its next tick."""

    pool: "Pool"
    worker: str
    turn: TurnSpec
    go: Go
    started_at: int
    stopped: bool = False
    awaits_answer: bool = False
    permit: Permit | None = None
    answers: list[str] = field(default_factory=list)

    def may_call(self, cost=None, tokens=10, **fields):
        """Ask for a permit, and say whether it has come. If it is refused, the turn ends. `cost` is a flat price."""
        if self.permit and self.permit.failure:
            self.fail(self.permit.failure)
        elif not self.permit and not self.awaits_answer:
            self.awaits_answer = True
            flat = {"billing": "priced", "price": Price(per_call=cost)} if cost else {}
            self.pool.events.append(PermitRequest(self.go.run, tokens, **flat | fields))
        return bool(self.permit and not self.permit.failure)

    def called(self, usage=None, **more):
        self.permit = None
        self.pool.events.append(Called(self.go.run, usage, **more))

    def step(self, text, cost=None, **more):
        self.called(Usage(10, 5, cost))
        self.awaits_answer = True
        self.pool.events.append(Stepped(self.go.run, [Step("assistant", text)], **more))

    def ask(self, arguments='{"command":"rm -r old"}'):
        """The model calls a tool that needs an approval."""
        self.end("suspended", steps=(Step("assistant", "I will call a tool."),), question=Question("shell", arguments))

    def begin_call(self):
        self.awaits_answer = True
        self.pool.events.append(Stepped(self.go.run, []))

    def reply(self, text="done", **more):
        self.end("replied", reply=text, **more)

    def fail(self, failure, **more):
        """`failure` may be just a category."""
        self.end("failed", failure=Failure(failure, f"A {failure} error.", **more) if type(failure) is str else failure)

    def end(self, how, usage=None, **more):
        if usage:
            self.called(usage)
        self.pool.flights.remove(self)
        self.pool.events.append(Finished(self.go.run, self.started_at, self.pool.clock(), how, **more))


@dataclass(eq=False)
class Errand:
    """A worker's job on a provider's batch. `simulated_batches.Provider` does it."""

    pool: "Pool"
    worker: str
    go: Go
    awaits_answer: bool = False
    steps: object = None


class Pool:
    """`size` shared workers, and one for a turn that must be alone. It keeps batches as a real worker does."""

    def __init__(self, clock, name, size):
        self.clock = clock
        self.problem = None
        self.events = []
        self.flights = []
        self.errands = []
        self.started = []
        self.unreaped = set()
        """Workers of dead leaders whose processes have not ended yet."""
        self._names = (f"{name}/{number}" for number in itertools.count())
        self.workers = [next(self._names) for _ in range(size + 1)]
        self._batches = {}
        self._isolated_assigned = False

    @property
    def isolated_worker(self):
        return self.workers[-1]

    def receive(self):
        events, self.events, self._isolated_assigned = self.events, [], False
        return events

    def want_isolated(self):
        pass

    def room(self, *, isolated):
        if self.problem:
            return 0
        if isolated:
            return int(
                not self._isolated_assigned and all(flight.worker != self.isolated_worker for flight in self.flights)
            )
        return None

    def assign(self, session, *, urgent, isolated):
        self._isolated_assigned |= isolated
        return self.isolated_worker if isolated else self.workers[session % (len(self.workers) - 1)], None

    def send(self, messages):
        for worker, batch in messages.items():
            for message in batch if worker in self.workers else ():
                self._take(worker, message)

    def reap(self, worker):
        return worker not in self.unreaped

    def kill(self, worker, reason="exited", *, was_ready=True):
        """Another worker takes its place."""
        self.workers[self.workers.index(worker)] = next(self._names)
        self.flights = [flight for flight in self.flights if flight.worker != worker]
        self.errands = [errand for errand in self.errands if errand.worker != worker]
        self.events.append(Died(worker, reason, "The worker process died.", was_ready))

    def _take(self, worker, message):
        if type(message) is Batch:
            self._batches[worker, message.session] = list(message.turns)
        elif type(message) is Drop:
            self._batches.pop((worker, message.session), None)
        elif type(message) is Go and message.errand:
            self.errands.append(Errand(self, worker, message))
        elif errand := next((errand for errand in self.errands if errand.go.run == message.run), None):
            errand.awaits_answer = False
        elif type(message) is Go:
            turn = self._batches[worker, message.session].pop(0)
            self.flights.append(Flight(self, worker, turn, message, self.clock()))
            self.started.append(self.flights[-1])
        elif flight := next((flight for flight in self.flights if flight.go.run == message.run), None):
            if type(message) is Stop:
                flight.stopped = True
            elif type(message) is Answer:
                flight.awaits_answer = False
                flight.answers.append(message.text)
            elif type(message) is Permit:
                flight.awaits_answer, flight.permit = False, message


@dataclass(eq=False)
class Leader:
    name: str
    pool: Pool
    ticker: Ticker
    reach: Reach | None
    wake_at: int = 0
    stopped: bool = False


class Rig:
    """A state directory with one leader. Days end at midnight in the zone that `TZ` names."""

    def __init__(self, directory, pool=Pool, **blocks):
        self.clock = Clock()
        self._blocks = blocks
        self.scheduler = Scheduler(directory, settings=settings(**blocks), clock=self.clock)
        self.scheduler._cancel_batches = lambda: None  # It would lead, with real workers.
        self.state, self.store = self.scheduler.state, self.scheduler.state.store
        self.store.all("PRAGMA synchronous = off")
        (directory / "secrets.env").touch(0o600)
        (directory / "secrets.env").write_text("TELEGRAM_BOT_TOKEN=1:simulated\n")
        self.webhook = Scheduler.on(self.state, Caller(origin="webhook", trigger="webhook", owner=True))
        self.tools = lambda row, tool, arguments: ("", None)
        self.leaders = []
        self._new_pool = pool
        self._names = (f"leader{number}" for number in itertools.count())
        self.lead()

    def configure(self, **blocks):
        self._blocks |= {name: self._blocks.get(name, {}) | block for name, block in blocks.items()}
        self.state.settings = settings(**self._blocks)
        self.leader.ticker.configure(self.state.settings)

    @property
    def now(self):
        return self.clock.now

    @property
    def leader(self):
        return self.leaders[-1]

    @property
    def pool(self):
        return self.leader.pool

    def lead(self, reach=EVERYTHING, workers=1):
        """A new leader takes over. The one before it only sees its own turns to their end."""
        for leader in self.leaders:
            leader.reach = None
        return self.add_leader(reach, workers)

    def lead_request(self, request):
        """A waiting command, which leads beside any others."""
        return self.add_leader(Reach(requested=True, request=request.name))

    def add_leader(self, reach, workers=1):
        name = next(self._names)
        pool = self._new_pool(self.clock, name, workers)
        ticker = Ticker(self.store, self.state.settings, pool, name, self._liveness, lambda *call: self.tools(*call))
        self.leaders.append(Leader(name, pool, ticker, reach))
        return self.leader

    def restart(self, reach=EVERYTHING, workers=1):
        """Every leader dies, and a new one starts."""
        self.leaders.clear()
        self.lead(reach, workers)

    def tick(self, leader=None):
        """Gives the turns that the tick started."""
        leader = leader or self.leader
        before = len(leader.pool.started)
        self.work = leader.ticker.tick(self.now, leader.reach)
        leader.wake_at = self.work.wake_at
        return leader.pool.started[before:]

    def settle(self, act=Flight.reply):
        """Tick, with `act` ending each turn at once, until nothing more is due. Gives the turns."""
        turns = []
        for _ in range(10_000):
            turns += self.tick()
            flights = list(self.pool.flights)
            for flight in flights:
                if flight in self.pool.flights:
                    act(flight)
            if not flights and self.leader.wake_at > self.now:
                return turns
        raise AssertionError("The leader never comes to rest.")

    def play(self, ms, act):
        """As `live`, for turns that wait for permits or for time to pass. `act` is called on each at every tick."""
        end, turns = self.now + ms, []
        for _ in range(200_000):
            turns += self.tick()
            for flight in list(self.pool.flights):
                act(flight)
            if not self.pool.events:
                if self.leader.wake_at > end:
                    self.clock.now = end
                    return turns
                self.clock.now = max(self.now, self.leader.wake_at)
        raise AssertionError("The leader never comes to rest.")

    def live(self, ms, act=Flight.reply):
        """Let time pass, waking the leader only when it asked to be woken. Gives the turns."""
        end, turns = self.now + ms, self.settle(act)
        while self.leader.wake_at <= end:
            self.clock.now = self.leader.wake_at
            turns += self.settle(act)
        self.clock.now = end
        return turns

    def jump(self, ms):
        """The machine sleeps, or its clock is set."""
        self.clock.now += ms

    @contextmanager
    def failing_commits(self):
        with mock.patch.object(self.store.db, "commit", side_effect=apsw.IOError("disk I/O error")):
            yield

    def create(self, message="work", schedule=None, *, session=None, caller=None, **fields):
        """Gives the task's id."""
        new = {"userMessage": message, "schedule": schedule, "sessionId": session, **fields}
        return (caller or self.scheduler).create(new).id

    def ask_to_run(self, task):
        return self.scheduler.ask_to_run(self.scheduler.find(task))

    def run_now(self, task):
        with self.ask_to_run(task):
            pass

    def task(self, task):
        return self.scheduler.get(task)

    def runs(self, task):
        """Oldest first."""
        return self.scheduler.runs(task, limit=10_000).items[::-1]

    def outcomes(self, task):
        return [run.outcome for run in self.runs(task)]

    def reports(self):
        return self.store.column("SELECT text FROM outbox ORDER BY seq")

    def _liveness(self, name):
        for leader in self.leaders:
            if name in (leader.name, leader.reach and leader.reach.request):
                return "stopped" if leader.stopped else "running"
        return self.state.liveness(name)


def messages(flights):
    return [flight.turn.message for flight in flights]


def slots(flights):
    return [flight.go.slot for flight in flights]


def failing(failure, **more):
    """For `Rig.settle` and `Rig.live`."""
    return lambda flight: flight.fail(failure, **more)


def spending(cost):
    """Each turn makes one call, if it may."""
    return lambda flight: flight.may_call(cost) and flight.reply(usage=Usage(1, 1, cost))
