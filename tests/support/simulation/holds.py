"""No turn starts past a limit on turns, and none waits without one: places, holds and the cap on caused turns."""

from collections import Counter

from support.simulation.commands import Commands
from support.simulation.fallbacks import Fallbacks
from support.simulation.feature import Feature
from support.simulation.model import DAY, HOUR, MINUTE, require
from support.simulation.spending import Spending
from tickwork.workers.protocol import Finished


class Holds(Feature):
    def __init__(self, world):
        super().__init__(world)
        pick, settings = self.pick, world.settings
        self._hold_ms = settings["tasks"]["holdMs"] = pick.choice((2 * MINUTE, 6 * HOUR))
        self._concurrency = settings["workers"]["concurrency"] = pick.choice((1, 3, 64, 64))
        self._cap = settings["budget"]["dailyCausedTurns"] = pick.choice((2, 500, 500))
        settings["tasks"]["schedulerBatch"] = pick.choice((None, None, 2))
        settings["agents"]["default"]["maxConcurrent"] = pick.choice((None, 2))
        self._caused = Counter()
        self._strikes = Counter()
        self._quiet_until = Counter()
        self._may_be_held = set()
        self._must_be_held = set()
        self._held_since = {}
        self._probes = set()
        self._charged_to_cap = set()

    def ran_by_hand(self):
        """That ends the waits of more than an hour that providers asked for."""
        for agent, until in self._quiet_until.items():
            self._quiet_until[agent] = 0 if until > self.now + HOUR else until

    def stepped_back(self, by):
        for agent in self._quiet_until:
            self._quiet_until[agent] -= by

    def heard(self, run, event):
        failure = event.failure if type(event) is Finished else None
        if not failure or failure.hold == "budget" or failure.source != "agent":
            return
        if failure.retry_after_ms:
            until = self.now + min(failure.retry_after_ms, 8 * DAY)
            self._quiet_until[run.agent] = max(self._quiet_until[run.agent], until)
        self._strikes[run.agent] += failure.category in ("transport", "auth")
        if failure.hold or failure.retry_after_ms:
            self._must_be_held.add(run.agent)
        if failure.hold or failure.retry_after_ms or self._strikes[run.agent] >= 5:
            self._may_be_held.add(run.agent)

    def run_ended(self, run, ending):
        if run in self._charged_to_cap and ending.how not in ("held", "skipped", "unstarted", "suspended"):
            self._caused[self.now // DAY] += 1
        self._probes.discard(run)
        self._charged_to_cap.discard(run)

    def started(self, run):
        task = run.task
        require(len(self._live_runs()) <= self._concurrency, "bounds", "the pool is over its concurrency")
        require(self._room(run.agent) >= 0, "bounds", run.agent, "is over its maxConcurrent")
        require(not run.solo or self._solo_runs() == 1, "bounds", task, "runs beside another suspect")
        require(
            run.flight.go.answer or self.now >= self._quiet_until[run.agent],
            "hold",
            task,
            "started before Retry-After had passed",
        )
        if task.caused and not task.slot.uncapped:
            self._charged_to_cap.add(run)
            require(self._caused_left() >= 0, "bounds", task, "is over the cap on caused turns")

    def explains(self, task, outcome, category):
        if (outcome, category) != ("failed", "transport"):
            return False
        since = self._held_since.get(task.agent, self.now)
        require(self.now - max(since, task.slot.at) >= self._hold_ms, "hold", task, "failed under a hold since", since)
        self.tally["slots that outwaited a hold"] += 1
        return True

    def ticked(self, leader, started):
        now, holds = self.now, self.world.stored.holds()
        outages = {agent: until for agent, reason, until in holds if reason in ("unreachable", "rate_limit", "failing")}
        budgeted = {agent for agent, reason, _ in holds if reason in ("budget", "token_cap")}
        require(outages.keys() <= self._held_since.keys() | self._may_be_held, "hold", "no cause for", holds)
        require(self._must_be_held <= outages.keys() | budgeted, "hold", "none for", self._must_be_held)
        self._held_since = {agent: min(self._held_since.get(agent, now), now) for agent in outages}
        self._may_be_held.clear()
        self._must_be_held.clear()
        for agent, until in outages.items():
            require(until - now <= 8 * DAY, "bounds", agent, "is held until", until)
        for run in started:
            if run.agent in outages and not run.flight.go.answer:
                require(outages[run.agent] <= now and not self._probing(leader, run.agent), "hold", run.task, "began")
                self._probes.add(run)
        if leader.reach and not leader.pool.problem:
            self._check_idle(leader, outages, budgeted)

    def _check_idle(self, leader, outages, budgeted):
        """A task that could start has started, or the leader has asked to be woken by the time that it can."""
        busy = {run.task.session for run in self.world.runs.values()}
        heads = list(self._heads_for(leader))
        takeovers = [(task, *found) for task in heads if (found := self.world[Fallbacks].first_taker(task))]
        for task, agent, since in [(task, task.agent, 0) for task in heads] + takeovers:
            slot = task.slot
            wanted = max(slot.latest, slot.wait.deadline if slot.wait else 0, outages.get(agent, 0), since, self.now)
            excused = (
                task.session in busy
                or len(self._live_runs()) >= self._concurrency
                or self._room(agent) <= 0
                or self._window_is_full(leader, agent)
                or (slot.solo and self._solo_runs())
                or (slot.alone and not leader.pool.room(isolated=True))
                or (task.caused and not slot.uncapped and self._caused_left() <= 0)
                or (agent in outages and self._probing(leader, agent))
                or (agent in budgeted and self.world[Spending].day_is_spent(agent))
            )
            require(excused or leader.wake_at <= wanted, "idle", task, f"waits at {self.now} until", leader.wake_at)

    def _heads_for(self, leader):
        heads = self.model.heads().values()
        if not leader.reach.request:
            return heads
        runners = {task: self.world[Commands].runner(task) for task in heads if not task.running and not task.slot.wait}
        # Room may be left for another command, which is awake to take it.
        if any(each and each.leader not in (None, leader) and not each.leader.stopped for each in runners.values()):
            return []
        return [task for task, each in runners.items() if each and each.leader is leader]

    def _live_runs(self):
        """The turns of a command that is stopped take up no room."""
        leaders = self.world.rig.leaders
        return [run for run in self.world.runs.values() if not (run.leader.stopped and run.leader in leaders)]

    def _solo_runs(self):
        return sum(run.solo for run in self._live_runs())

    def _room(self, agent):
        limit = self.world.settings["agents"][agent].get("maxConcurrent") or 1000
        return limit - sum(run.agent == agent for run in self._live_runs())

    def _window_is_full(self, leader, agent):
        """How many calls a self-hosted server is given is the product's choice, which has tests of its own."""
        endpoint = leader.ticker.pacer.endpoint(agent)
        return bool(endpoint and endpoint.window) and endpoint.room(self.now, backlog=True) <= 0

    def _caused_left(self):
        return self._cap - self._caused[self.now // DAY] - len(self._charged_to_cap & set(self._live_runs()))

    def _probing(self, leader, agent):
        return any(run.leader is leader and run.agent == agent for run in self._probes)
