"""Commands wait for work, lead while there is no `serve`, are suspended and die. Each runs only what it asked for."""

from dataclasses import dataclass

from support.simulated import Leader
from support.simulation.faults import kill, serve_of
from support.simulation.feature import Feature, move
from support.simulation.model import require
from tickwork.common.errors import Waiting


def _standing(task):
    """Where a queued task is in its session."""
    return 0 if task.slot.begun else task.slot.place, task.number


@dataclass(eq=False)
class Command:
    """A waiting command.

    It wants each session in `bounds` run up to that place, and has a `leader` while no `serve` runs.
    """

    request: object
    bounds: dict
    open: set
    leader: Leader | None = None

    def wants(self, task):
        return task.session in self.bounds and _standing(task) <= self.bounds[task.session]


def _bounds_of_one(task):
    return {task.session: (max(_standing(task)[0], task.slot.at), task.number)} if task.slot else {}


def _bounds_of_drain(tasks, now):
    bounds = {}
    for task in tasks:
        if task.slot and (_standing(task)[0] <= now or not task.slot.earliest):
            reach = max(_standing(task)[0], now if task.period else task.slot.at), task.number
            bounds[task.session] = tuple(map(max, reach, bounds.get(task.session, reach)))
    return bounds


class Commands(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._waiting = []
        self._known = []
        """Oldest first. One that was killed stays until the store has forgotten it."""

    def runner(self, task):
        """The command that runs a task: the one whose request ends earliest in the queue. On a tie, the newest."""
        wanting = [command for command in reversed(self._known) if command.wants(task)]
        return min(wanting, key=lambda command: command.bounds[task.session], default=None)

    @move(2)
    def command(self):
        """`task run`, the wait of `task create`, or a drain."""
        world, kind = self.world, self.pick.choice(("run", "wait", "drain"))
        if kind == "drain":
            request, bounds = self.scheduler.ask_to_drain(), _bounds_of_drain(self.model.tasks.values(), self.now)
        elif task := world.choose("pending", "paused", where=lambda task: not world.ask("forbids_run", task)):
            seq = self.scheduler.find(task.id)
            request = self.scheduler.ask_to_run(seq) if kind == "run" else self.scheduler.ask_to_wait(seq)
            if kind == "run":
                self.model.run_now(task, self.now)
                world.tell("ran_by_hand")
            bounds = _bounds_of_one(task)
        else:
            return
        world.note(kind, bounds)
        command = Command(request.__enter__(), bounds, set(bounds))
        self._waiting.append(command)
        self._known.append(command)
        self.tally["waiting commands"] += 1

    @move(0.7)
    def command_ends(self):
        if self._waiting:
            self._end(self.pick.choice(self._waiting), killed=self.chance(0.5))

    @move(0.5)
    def ctrl_z(self):
        """Stops a command, or resumes one."""
        if leaders := [leader for leader in self.world.rig.leaders if leader is not serve_of(self.world)]:
            leader = self.pick.choice(leaders)
            leader.stopped = not leader.stopped

    def machine_restarted(self):
        for command in list(self._waiting):
            command.leader = None
            self._end(command, killed=True)

    def _end(self, command, *, killed=False):
        self._waiting.remove(command)
        if killed:
            command.request._lock.release()
            if command.leader:
                kill(self.world, command.leader)
        else:
            command.request.__exit__()
            if command.leader:
                command.leader.reach, command.leader.stopped = None, False
        command.leader = None

    def settle(self):
        """A command follows a chain, and a task that waited at a cap. So it may want more of a session with either."""
        stored = self.world.stored
        self._known = [command for command in self._known if command.request.name in stored.requests]
        if not self._known:
            return
        tasks = self.model.tasks.values()
        chained = {task for task in tasks if task.parents or task.kind == "item" or any(c.group for c in task.causes())}
        chained |= {
            each for task in chained for parent in task.parents for each in getattr(parent, "members", [parent])
        }
        sessions = {stored.tasks[task.id].session: task.session for task in chained if task.id in stored.tasks}
        for command in self._known:
            for number, bound in stored.requests[command.request.name].items():
                if session := sessions.get(number):
                    command.bounds[session] = max(bound, command.bounds.get(session, bound))

    def started(self, run):
        if run.leader.reach.request:
            command = self.runner(run.task)
            require(command and command.leader is run.leader, "commands", run.task, "was run by another command")

    def traits(self, task):
        return ["run by a command"] * (not serve_of(self.world))

    def check(self):
        self._check_heads()
        serving = serve_of(self.world)
        for command in list(self._waiting):
            command.leader = None if serving else command.leader or self.world.rig.lead_request(command.request)
            if not (command.leader and command.leader.stopped):
                self._poll(command)

    def _poll(self, command):
        """A command ends when all that it wants is done, and never before."""
        wanted = {task.session for task in self.model.heads().values() if command.wants(task)}
        # A session that was done is not looked at again, so new work in it need not be waited for.
        command.open &= wanted
        try:
            done = command.request.poll()
        except Waiting:
            self.tally["commands that met a hold or a wait"] += 1
            self._end(command)
            return
        require(not (done and command.open), "commands", "one ended before its work in", command.open)
        require(done or wanted, "commands", "one waits for nothing")
        if done:
            self._end(command)

    def _check_heads(self):
        """Each session that no leader has taken describes the head that the model gives it."""
        heads = {task.id: task for task in self.model.heads().values()}
        for *described, ready_at, task_id, backlog, due_at in self.world.stored.heads():
            require(task_id in heads, "heads", "a session is headed by", self.model.tasks.get(task_id), described)
            task = heads[task_id]
            slot, command = task.slot, self.runner(task)
            isolation = "solo" if slot.solo else "worker" if slot.alone else "none"
            requester = command.request.name if command else ""
            expected = [task.agent, backlog, task.caused and not slot.uncapped, isolation, requester]
            require(described == expected, "heads", task, "is described as", described, "and not", expected)
            on_time = ready_at is None if slot.wait else ready_at is not None and (backlog or ready_at == (due_at or 0))
            require(on_time, "heads", task, "is ready at", ready_at)

    def close(self):
        for command in self._waiting:
            command.request.__exit__()
