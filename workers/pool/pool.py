"""The leader's side of the workers: how many there are, which session goes where, and when one is given up."""

import math
import select
import signal
import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import TickworkError
from ...common.installation import installed
from .. import reaping
from ..protocol import (
    Beat,
    Down,
    Finished,
    FromTurn,
    Go,
    Permit,
    PermitRequest,
    Queued,
    Reader,
    Ready,
    Setup,
    Stepped,
    Stop,
    Up,
    frame,
)
from .cluster.link import Cluster, RaySource, RayWorker
from .local import LocalSource, LocalWorker

# Workers enforce time limits themselves. A worker that is this late in doing so has a blocked event loop.
STUCK_AFTER_S = 10.0
_BOOT_S = 60.0
PINS_KEPT = 20_000
BOOT_FAILURES = 3
# Backlog goes to a worker that is still starting only once the others each have this many more turns.
_BOOT_HANDICAP = 4
# Any other signal came from outside, so it does not suggest that the next start will fail too.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGSEGV)
_ISOLATED_IDLE_S = 1.0

Loss = Literal["exited", "silent", "memory", "stuck", "stopped", "lost"]


class Died(Struct):
    """A worker and all its processes are known to be dead. A worker that was never ready started no turn."""

    worker: str
    reason: Loss
    message: str
    was_ready: bool = True


class Sizes(Struct):
    count: int
    memory_bytes: int
    stale_s: float
    idle_s: float
    cluster: Cluster | None = None


Event = FromTurn | Died


class CannotBoot(TickworkError):
    """New workers keep dying, so the leader must end."""


class Pool:
    """Nothing here blocks. `problem` says why no turn can be assigned, while that lasts."""

    def __init__(self, setup: Setup, sizes: Sizes) -> None:
        self.problem: str | None = None
        self._setup = setup
        self._sizes = sizes
        self._members: dict[str, _Member] = {}
        self._dying: list[tuple[_Member, Died]] = []
        self._wants_more = False
        self._closed = False
        self._failed_boots: list[int] = []
        self._review_at = 0.0
        self._choose_source()

    def configure(self, setup: Setup, sizes: Sizes) -> None:
        """Apply new settings. A change of cluster takes effect once no turn is in flight."""
        self._setup, self._sizes, self._review_at = setup, sizes, 0.0
        for member in self._members.values():
            member.configure(setup)

    def receive(self) -> list[Event]:
        """Read the workers' messages, and then start and kill workers as needed."""
        if len(self._failed_boots) >= BOOT_FAILURES and not self._closed and not installed.changed(thorough=True):
            code = self._failed_boots[-1]
            raise CannotBoot(f"Workers keep dying as they start (exit code {code}). Their error is printed above.")
        now = time.monotonic()
        self._source.receive(now)
        events: list[Event] = []
        for member in list(self._members.values()):
            if not member.arrived:
                member.configure(self._setup)
                if member.arrived:
                    self._pins.worker_arrived()
            member.assigned = 0
            events += _excuse_upgrade(member, member.receive(now))
            if member.hung_up:
                self._give_up(member, "exited", "The worker process died")
        if now >= self._review_at:
            self._review_at = now + self._setup.beat_ms / 1000
            self._review(now)
        for member, died in list(self._dying):
            if member.link.kill():
                self._dying.remove((member, died))
                events += (
                    [*_excuse_upgrade(member, member.receive(now)), self._describe_death(member, died)]
                    if member.arrived
                    else []
                )
                member.link.pipe.close()
        self._keep_one_warm()
        self.problem = None if self._usable() else self._source.problem
        return events

    def want_isolated(self) -> None:
        """Start an isolated worker, unless one is free or on its way, or there are as many as allowed."""
        isolated = [member for member in self._members.values() if member.isolated]
        if self._usable() and all(member.load for member in isolated) and len(isolated) < self._sizes.count:
            self._start(isolated=True)

    def room(self, *, isolated: bool) -> int | None:
        """How many more turns can be assigned. None is any number."""
        if not self._usable():
            return 0
        if isolated:
            return len(self._free_isolated())
        # Counted over the pool, since pins could bring every turn to one worker.
        most = self._source.most_turns
        return None if most is None else max(most - sum(member.load for member in self._shared()), 0)

    def assign(self, session: int, *, urgent: bool, isolated: bool) -> tuple[str, int | None]:
        """The id and process id of the worker for a session's next turn. Ask `room` first."""
        if isolated:
            member = self._free_isolated()[0]
        elif (pinned := self._members.get(self._pins.get(session))) and not pinned.lagging:
            member = pinned
        else:
            member = self._least_loaded(urgent)
            short = member.load > 0 and len(self._usable()) < self._sizes.count
            self._pins.put(session, member.link.id, provisional=short and self._source.starts_slowly)
        member.assigned += 1
        return member.link.id, member.link.pid

    def send(self, messages: Mapping[str, list[Down]]) -> None:
        for worker, batch in messages.items():
            if member := self._members.get(worker):
                member.send(batch)
        if self._wants_more:
            self._wants_more = False
            self._grow()

    def reap(self, worker: str) -> bool:
        """True once a dead leader's worker is known to be dead too, with all that it started."""
        return reaping.reap(worker, self._setup.state_dir)

    def wait(self, seconds: float, wakeup: int | None) -> None:
        """Sleep until a worker or `wakeup` is readable, or the pool's next check is due."""
        poll = select.poll()
        if wakeup is not None:
            poll.register(wakeup, select.POLLIN)
        seconds = min(seconds, self._source.watch(poll))
        for member in self._members.values():
            poll.register(member.link.pipe, select.POLLIN | (select.POLLOUT if member.unsent else 0))
            if member.running:
                seconds = min(seconds, self._review_at - time.monotonic())
        if self._dying:
            seconds = min(seconds, self._source.death_poll_s)
        # `poll` would round up to a whole millisecond, and start a task that much late.
        until = time.monotonic() + seconds
        if not poll.poll(int(max(seconds, 0) * 1000)) and (rest_s := until - time.monotonic()) > 0:
            time.sleep(rest_s)

    def usage(self) -> tuple[int, int, float]:
        """The number of workers, their resident bytes and their CPU seconds. It is safe to call from any thread."""
        used = [member.link.usage() for member in list(self._members.values()) if member.arrived]
        return len(used), sum(memory for memory, _ in used), sum(cpu for _, cpu in used)

    def close(self) -> None:
        """Kill every worker. Keep calling `receive`, which reports each death, until `gone` is true."""
        self._closed = True
        for member in list(self._members.values()):
            self._give_up(member, "stopped", "The scheduler stopped")
        self._keep_one_warm()

    @property
    def gone(self) -> bool:
        return not self._members and not self._dying

    def _choose_source(self) -> None:
        self._cluster = self._sizes.cluster
        self._source = RaySource(self._cluster) if self._cluster else LocalSource(self._setup.state_dir)
        self._pins = _Pins()

    def _keep_one_warm(self) -> None:
        """Keep at least one worker, locally or on the cluster. A closed pool disconnects from its cluster."""
        if self._closed or self._cluster != self._sizes.cluster:
            if not any(member.running for member in self._members.values()):
                for member in list(self._members.values()):
                    self._give_up(member, "stopped", "The settings changed")
            if not self.gone:
                return
            self._source.close()
            self._choose_source()
        if not self._closed and not self._shared():
            self._start(isolated=False)

    def _shared(self) -> list["_Member"]:
        return [member for member in self._members.values() if not member.isolated]

    def _usable(self) -> list["_Member"]:
        return [member for member in self._members.values() if member.arrived and not member.isolated]

    def _free_isolated(self) -> list["_Member"]:
        return [member for member in self._members.values() if member.isolated and member.arrived and not member.load]

    def _least_loaded(self, urgent: bool) -> "_Member":
        if all(member.load for member in self._usable()):
            # An urgent turn should not wait for a process to start, so the pool grows after the turn is sent. If every
            # worker's loop is blocked, though, a new worker is the quicker way.
            if urgent and not all(member.lagging for member in self._usable()):
                self._wants_more = True
            else:
                self._grow()
        handicap = math.inf if urgent else _BOOT_HANDICAP
        return min(
            self._usable(), key=lambda each: (each.lagging, _rounded(each.load) + (0 if each.ready else handicap))
        )

    def _grow(self) -> None:
        if len(self._shared()) < self._sizes.count:
            self._start(isolated=False)

    def _start(self, *, isolated: bool) -> None:
        # After an upgrade, a new worker would be of another version than its leader.
        if not installed.changed() and (link := self._source.start(isolated=isolated)):
            self._members[link.id] = member = _Member(link, isolated=isolated)
            member.configure(self._setup)

    def _review(self, now: float) -> None:
        sizes = self._sizes
        for member in list(self._members.values()):
            member.lagging = bool(member.running) and now - member.active_at > 2.5 * self._setup.beat_ms / 1000
            if member.ready:
                self._failed_boots.clear()
            if member.is_silent(now, sizes.stale_s):
                self._give_up(member, "silent", f"The worker was silent for {sizes.stale_s:g} s and was killed")
            elif member.is_stuck(now):
                self._give_up(member, "stuck", "The turn passed its time limit and would not stop")
            elif member.ready and member.link.usage()[0] > sizes.memory_bytes:
                self._give_up(member, "memory", f"The worker passed workers.memoryMb ({sizes.memory_bytes >> 20})")
            elif member.is_idle(now, _ISOLATED_IDLE_S if member.isolated else sizes.idle_s) and self._is_spare(member):
                self._give_up(member, "stopped", "The worker was idle")
        # Provisional pins await a worker that failed to start. Request it again, since no new session may come to do
        # that.
        if self._pins.await_worker and all(member.running for member in self._shared()):
            self._wants_more = not self._closed

    def _is_spare(self, member: "_Member") -> bool:
        others = [other for other in self._usable() if other is not member]
        if not member.arrived:
            return any(not other.running for other in others)
        return member.isolated or bool(others)

    def _give_up(self, member: "_Member", reason: Loss, message: str) -> None:
        del self._members[member.link.id]
        self._dying.append((member, Died(member.link.id, reason, message)))

    def _describe_death(self, member: "_Member", died: Died) -> Died:
        link, reason, message = member.link, died.reason, died.message
        if link.lost and reason != "stopped":
            reason, message = "lost", "The scheduler lost touch with the worker"
        if link.host:
            message += f" on {link.host}"
        if reason == "exited" and (code := link.code) is not None:
            message += f" (signal {-code})" if code < 0 else f" (exit code {code})"
            if not member.ready and (code >= 0 or -code in _CRASHES):
                self._failed_boots.append(code)
        return Died(link.id, reason, f"{message}.", member.ready)


class _Member:
    """One worker as the pool sees it. Times are on the monotonic clock, which stands still in suspend."""

    def __init__(self, link: LocalWorker | RayWorker, *, isolated: bool) -> None:
        self.link = link
        self.isolated = isolated
        self.arrived = False
        """The worker has been placed on a machine. On a cluster that may take long."""
        self.ready = False
        self.hung_up = False
        self.lagging = False
        self.assigned = 0
        self.running: dict[int, float] = {}
        """When each run's time limit is reached."""
        self.active_at = time.monotonic()
        self._permit_requested_at: dict[int, float] = {}
        self._timeouts_s: dict[int, float] = {}
        self.unsent = bytearray()
        self._reader: Reader[Up] = Reader(list[Up])
        # Two ends that both wait to write to a full pipe would wait for ever.
        link.pipe.setblocking(False)

    @property
    def load(self) -> int:
        return len(self.running) + self.assigned

    def configure(self, setup: Setup) -> None:
        """Send the settings, without which a worker takes no turn. Does nothing while it waits for a machine."""
        if (state_dir := self.link.state_dir) is not None:
            self.arrived = True
            self.send([replace(setup, state_dir=state_dir)])

    def send(self, messages: list[Down]) -> None:
        now = time.monotonic()
        if self.ready and not self.running:
            self.active_at = now
        for message in messages:
            if type(message) is Go:
                self._timeouts_s[message.run] = message.timeout_ms / 1000
                self.running[message.run] = now + message.timeout_ms / 1000
            elif type(message) is Permit and message.run in self._permit_requested_at:
                self.running[message.run] += now - self._permit_requested_at.pop(message.run)
            elif type(message) is Queued and message.run in self.running:
                self.running[message.run] += message.ms / 1000
            elif type(message) is Stop and message.run in self.running:
                self._permit_requested_at.pop(message.run, None)
                self._timeouts_s.pop(message.run, None)
                self.running[message.run] = min(now, self.running[message.run])
        self.assigned = 0
        self.unsent += frame(messages)
        self._flush()

    def receive(self, now: float) -> list[FromTurn]:
        self._flush()
        events: list[FromTurn] = []
        while data := self._read():
            self.active_at, self.lagging = now, False
            for message in self._reader.feed(data):
                if type(message) is Finished:
                    self.running.pop(message.run, None)
                    self._timeouts_s.pop(message.run, None)
                    self._permit_requested_at.pop(message.run, None)
                elif isinstance(message, Ready | Beat):
                    self.ready |= type(message) is Ready
                    continue
                elif type(message) is PermitRequest and message.run in self.running:
                    self._permit_requested_at[message.run] = now
                elif type(message) is Stepped and message.run in self._timeouts_s and _begins_round(message):
                    self.running[message.run] = now + self._timeouts_s[message.run]
                events.append(message)
        return events

    def is_silent(self, now: float, stale_s: float) -> bool:
        if not self.ready:
            return self.arrived and now - self.active_at > max(stale_s, _BOOT_S)
        return bool(self.running) and now - self.active_at > stale_s

    def is_stuck(self, now: float) -> bool:
        overdue = (run for run, deadline in self.running.items() if now > deadline + STUCK_AFTER_S)
        return self.ready and any(run not in self._permit_requested_at for run in overdue)

    def is_idle(self, now: float, idle_s: float) -> bool:
        if not self.arrived:
            return now - self.active_at > max(idle_s, _BOOT_S)
        return self.ready and not self.running and now - self.active_at > idle_s

    def _read(self) -> bytes:
        try:
            data = self.link.pipe.recv(1 << 16)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.hung_up = not data
        return data

    def _flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.link.pipe.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()


def _begins_round(stepped: Stepped) -> bool:
    """Whether the steps begin a new round. With --rounds, each round has the whole time limit."""
    return any(step.objection for step in stepped.steps)


class _Pins:
    """The worker that each session is pinned to, for the most recently used sessions.

    A cluster takes seconds to add a worker, and by then every session would be pinned to the first one. So a pin that
    is made while the pool is short of workers is provisional: it lapses when the next worker arrives.
    """

    def __init__(self) -> None:
        self.await_worker = False
        self._arrivals = 0
        self._pins: OrderedDict[int, tuple[str, int | None]] = OrderedDict()

    def worker_arrived(self) -> None:
        self._arrivals += 1
        self.await_worker = False

    def get(self, session: int) -> str:
        """Empty if the session has no pin."""
        if not (pin := self._pins.get(session)):
            return ""
        self._pins.move_to_end(session)
        worker, made_at = pin
        return worker if made_at in (None, self._arrivals) else ""

    def put(self, session: int, worker: str, *, provisional: bool) -> None:
        self._pins[session] = worker, self._arrivals if provisional else None
        self.await_worker |= provisional
        if len(self._pins) > PINS_KEPT:
            self._pins.popitem(last=False)


def _rounded(load: int) -> int:
    """Loads within an eighth of each other count as equal, and those below 16 are exact.

    Neighbouring sessions then go to one worker and finish together, so each commit writes fewer pages.
    """
    step = 1 << max(load.bit_length() - 4, 0)
    return load - load % step


def _excuse_upgrade(member: "_Member", events: list[FromTurn]) -> list[FromTurn]:
    """The worker's events. If Tickwork was just upgraded, each failure that this may have caused gets a free retry."""
    if not any(map(_may_be_upgrade, events)) or not installed.changed(thorough=True):
        return events
    excused: list[FromTurn] = []
    for event in events:
        if not _may_be_upgrade(event):
            excused.append(event)
        elif type(event) is Finished and event.failure:
            # A hold costs no attempt, and since the source is not the agent, the agent is not held.
            message = f"Tickwork was being upgraded. {event.failure.message}"
            excused.append(replace(event, failure=replace(event.failure, message=message, hold="unreachable")))
        else:
            # The model would take the error for the tool's answer. The turn resumes from before it instead.
            member.send([Stop(event.run)])
    return excused


def _may_be_upgrade(event: FromTurn) -> bool:
    """Whether an upgrade may have caused this failure. The user's own code never counts, so it is not repeated."""
    if type(event) is Finished:
        return event.failure is not None and event.failure.source == "tickwork"
    if type(event) is Stepped:
        return [step.outcome for step in event.steps] == ["error"]
    return False
