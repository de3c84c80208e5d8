"""Leaders tick, hand over and die, workers die, commits fail and the clock steps. Nothing is sent before its commit."""

from support.simulation.feature import Feature, move
from support.simulation.model import DAY, HOUR, MINUTE, SECOND, require
from tickwork.workers.protocol import Answer, Go


def serve_of(world):
    """The leader that runs everything, if there is one."""
    return next((leader for leader in world.rig.leaders if leader.reach and not leader.reach.request), None)


def kill(world, leader):
    world.rig.leaders.remove(leader)
    orphans = [run.flight.worker for run in world.runs.values() if run.leader is leader]
    orphans += [errand.worker for errand in leader.pool.errands]
    world.unreaped.update(worker for worker in orphans if world.pick.random() < 0.5)
    world.tally["leader deaths"] += 1


class Faults(Feature):
    @move(14)
    def tick(self, *, commits=True):
        if awake := [leader for leader in self.world.rig.leaders if not leader.stopped]:
            self.world.tick(self.pick.choice(awake), commits=commits)

    @move(2)
    def failed_commit(self):
        for _ in range(self.pick.choice((1, 1, 4))):
            self.tick(commits=False)

    @move(0.7)
    def restart(self):
        for leader in list(self.world.rig.leaders):
            kill(self.world, leader)
        self.world.tell("machine_restarted")
        self.world.rig.lead(workers=self.pick.choice((1, 2)))

    @move(1)
    def hand_over(self):
        self.world.rig.lead(workers=self.pick.choice((1, 2)))
        self.tally["hand-overs"] += 1

    @move(0.5)
    def serve_ends(self):
        if serve := serve_of(self.world):
            kill(self.world, serve)

    @move(1.5)
    def worker_death(self):
        world = self.world
        if not world.rig.leaders:
            return
        pool = self.pick.choice(world.rig.leaders).pool
        worker = self.pick.choice([flight.worker for flight in pool.flights] or pool.workers)
        has_worked = any(run.notes.get("acted") for run in world.runs.values()) or pool.events + world.unheard[pool]
        reason = self.pick.choice(("exited", "silent", "memory", "stuck"))
        pool.kill(worker, reason, was_ready=bool(has_worked) or self.chance(0.8))
        self.tally["worker deaths"] += 1

    @move(0.2)
    def no_workers(self):
        for leader in self.world.claiming()[:1]:
            leader.pool.problem = "No worker can be started."
            self.world.tick(leader)
            leader.pool.problem = None

    @move(10)
    def wait(self):
        """Until the leader wants to be woken, or a millisecond less, or a little while."""
        world = self.world
        left = max(world.wake_at() - self.now, 0)
        short = self.pick.choice((1, 100, 5 * SECOND, 3 * MINUTE))
        world.rig.jump(min(left, short) if world.runs else self.pick.choice((left, left, max(left - 1, 0))))
        for leader in world.claiming()[:1]:
            world.tick(leader)

    @move(2)
    def sleep(self):
        self.world.rig.jump(self.pick.randrange(self.pick.choice((10 * MINUTE, 5 * HOUR, 3 * DAY))))
        self.tally["sleeps and steps forward"] += 1

    @move(0.7)
    def clock_back(self):
        """The leader ticks on both sides of the step, so that it and the model agree on its size."""
        if serve := serve_of(self.world):
            self.world.note(by := self.pick.choice((1, 2 * SECOND, HOUR, 5 * HOUR)))
            self.world.tick(serve)
            self.world.rig.jump(-by)
            self.model.step_back(by, self.now)
            self.world.tick(serve)
            self.tally["steps back"] += 1

    def sending(self, message):
        stored = self.world.stored
        if type(message) is Go:
            found = stored.run(message.run)
            require(found == (message.run_id, "running"), "commit", "a turn was sent before its run was stored")
        elif type(message) is Answer:
            run = self.world.runs[message.run]
            unheard = [event for event in self.world.unheard[run.leader.pool] if getattr(event, "run", 0) == run.number]
            sent = run.steps + sum(len(getattr(event, "steps", ())) for event in unheard)
            require(stored.steps(run.number) >= sent, "commit", "a step of", run.task, "was answered and not stored")

    def started(self, run):
        on_its_own = run.flight.worker == run.leader.pool.isolated_worker
        require(on_its_own == run.task.slot.alone, "alone", run.task, "is on", run.flight.worker)

    def ticked(self, leader, started):
        for run in self.world.runs.values():
            if run.leader is leader and run.flight in leader.pool.flights:
                # What a tick itself cancels, the next one stops.
                must, may = run.notes.get("cancelled", False), run.task.status == "cancelled"
                require(must <= run.flight.stopped <= may, "stopped", run.task, "and its turn")

    def check(self):
        for run in self.world.runs.values():
            run.notes["cancelled"] = run.task.status == "cancelled"

    def calm(self):
        self.world.unreaped.clear()
