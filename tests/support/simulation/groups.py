"""Users load groups, give them followers, and pause, resume and cancel them whole."""

from support.simulation import tasks
from support.simulation.agents import Agents
from support.simulation.chains import Chains, choose_list
from support.simulation.feature import Feature, move
from support.simulation.model import Group


class Groups(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._groups = []

    def choose(self):
        self._groups = [group for group in self._groups if group.members]
        group = self.pick.choice(self._groups[-3:] or [None])
        self.world.note(group)
        return group

    def new(self, cap):
        self.tally["groups"] += 1
        self._groups.append(Group(f"g{self.tally['groups']}", cap))
        return self._groups[-1]

    def load(self, group, members):
        for member in members:
            member.group = group
        group.members += members
        self.scheduler.create_many(map(tasks.fields, members), group=group.name, max_total_usd=group.cap)
        for member, result in zip(members, self.scheduler.results(group.name), strict=True):
            self.world.add(member, result.id)
        self.world.settle()

    @move(1.2)
    def load_group(self):
        """Some of its members come after a task outside it, and may have items."""
        world, pick = self.world, self.pick
        if not tasks.has_room(world):
            return
        group = self.new(pick.choice((None, 0.05, 0.25, 0.5)))
        agents = {"agents": ("priced",)} if group.cap else {}
        parent = choose_list(world)
        parents = [[parent] if parent and self.chance(0.6) else [] for _ in range(pick.randint(1, 4))]
        self.load(group, [tasks.new_task(world, group=group, parents=each, **agents) for each in parents])
        if self.chance(0.4):
            tasks.create(world, tasks.new_task(world, parents=[group]))
        world.step(world[Agents].busy_spell)

    @move(0.3)
    def pause_group(self):
        if group := self.choose():
            self.scheduler.pause_group(group.name)
            for task in [task for task in group.members if task.status == "pending"]:
                self.model.pause(task)

    @move(0.7)
    def resume_group(self):
        if group := self.choose():
            self.scheduler.resume_group(group.name)
            stopped = [task for task in group.members if task.status in ("paused", "failed", "blocked")]
            for task in [task for task in stopped if not self.world.ask("forbids_resume", task)]:
                self.model.resume(task, self.now)

    @move(0.3)
    def cancel_group(self):
        """That reaches all that the group has caused."""
        if group := self.choose():
            self.scheduler.cancel_group(group.name)
            for task in self.world[Chains].below(group):
                self.world.tell("owner_cancelled", task)
                self.model.cancel(task, self.now)
            for task in self.model.live():
                if any(cause.group is group for cause in task.causes()):
                    self.model.cancel(task, self.now)

    def traits(self, task):
        groups = [cause.group for cause in task.causes() if cause.group]
        return ["in a group"] * bool(groups) + ["in a capped group"] * any(group.cap for group in groups)
