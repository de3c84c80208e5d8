"""Only an agent that the owner named takes over, from one that is held, and if it can keep the task's rules."""

from support.simulation.agents import MODELS, Agents
from support.simulation.feature import Feature, move
from support.simulation.model import MINUTE, require


class Fallbacks(Feature):
    def __init__(self, world):
        super().__init__(world)
        # An agent falls back only to a later one, so there is no cycle.
        self._order = self.pick.sample([*MODELS, "coder"], 4)
        self._share = self.pick.choice((0, 0.4, 0.8))
        self._taken_over = None
        for agent in self._order[:-1]:
            if self.chance(self._share):
                world.settings["agents"][agent]["fallback"] = self.pick.choice(self._after(agent))

    def _after(self, agent):
        return self._order[self._order.index(agent) + 1 :] if agent in self._order else []

    def draw(self, task):
        able = [name for name in self._after(task.agent) if self._can_keep(name, task)]
        if able and self.chance(self._share):
            task.options["fallback"] = self.pick.choice(able)

    @move(0.7)
    def outage_with_work(self):
        world = self.world
        if agents := [task.agent for task in self.model.live() if task.agent in MODELS and self._named(task)]:
            world[Agents].outage(self.pick.choice(agents))
            world.step(world[Agents].busy_spell)
            world.step(world[Agents].busy_spell)
            world[Agents].outage()

    def _can_keep(self, agent, task):
        if agent == "coder":
            return "shell" not in task.options.get("ask", ())
        capped = any(cause.group and cause.group.cap for cause in task.causes())
        return agent == "priced" or not (capped or "maxCostUsd" in task.options)

    def _named(self, task):
        agents, names = self.world.settings["agents"], []
        name = task.options.get("fallback") or agents[task.agent].get("fallback")
        while name and name not in names and task.kind != "case":
            names.append(name)
            name = agents[name].get("fallback")
        return names

    def _takeover_at(self, agent):
        """None if it is not held, or only for money: no agent here is free."""
        holds = self.world.stored.holds_of(agent)
        if not holds or any(reason in ("budget", "token_cap") for reason, *_ in holds):
            return None
        ((reason, since, until, announced),) = holds
        return since if reason == "unreachable" or (announced and until > since + MINUTE) else since + MINUTE

    def first_taker(self, task):
        """The agent that must take the task over, and from when. None where the rules leave a doubt."""
        name, at = next(iter(self._named(task)), None), self._takeover_at(task.agent)
        in_group = any(cause.group for cause in task.causes())  # A note from before a change of its cap may stand.
        sure = name and at is not None and self._can_keep(name, task) and (name == "priced" or not in_group)
        return (name, at) if sure and name != task.agent else None

    def started(self, run):
        task = run.task
        if run.agent == task.agent or run.flight.go.answer:
            return
        require(run.agent in self._named(task), "fallback", task, "went to", run.agent, "which nobody named")
        require(self._can_keep(run.agent, task), "fallback", task, "has rules that", run.agent, "cannot keep")
        outages = [each for each in self.world.stored.holds_of(task.agent) if each[0] not in ("budget", "token_cap")]
        require(outages, "fallback", task, "was moved with no outage")
        ((reason, since, until, announced),) = outages
        due = reason == "unreachable" or max(self.now, until * announced) >= since + MINUTE
        require(due, "fallback", task, "was moved too soon")
        self._taken_over = task

    def traits(self, task):
        taken_over, self._taken_over = self._taken_over, None
        return ["taken over"] * (taken_over is task)
