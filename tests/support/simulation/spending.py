"""A provider bills each call in a ledger of its own. By that ledger, no limit is passed by more than one call."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from support.simulated import at
from support.simulation import tasks
from support.simulation.agents import MODELS, Agents
from support.simulation.chains import choose_list, follow
from support.simulation.derivation import Derivation
from support.simulation.feature import Feature, move
from support.simulation.groups import Groups
from support.simulation.items import make_each
from support.simulation.model import DAY, Task, Wait, require
from tickwork.common.errors import Forbidden
from tickwork.common.records import Usage
from tickwork.scheduler import Scheduler
from tickwork.scheduler.requests.rights import Caller
from tickwork.workers.protocol import Called, Permit, Price

_INPUT_USD, _OUTPUT_USD = 3, 15
"""Of the agent `priced`, for a million tokens."""
SIZES = (20, 200, 2000, 20_000)
_FLAGS = {"maxCostUsd": "--max-cost-usd", "maxTokens": "--max-tokens"}
_BACKLOG_SHARE = 0.8
_ROUNDING = 1e-6


@dataclass(eq=False)
class Call:
    """Moments are counted in ticks. `caps` has each limit that the call draws on, with its cap at the permit."""

    permitted_at: int
    day: int
    caps: dict
    usage: Usage | None = None
    heard_at: float = math.inf

    def has_higher_cap_than(self, earlier, limit):
        """A cap may be raised, and more spent, in the hours for which a batch is out."""
        return self.permitted_at > earlier.permitted_at and (self.caps[limit] or math.inf) > earlier.caps[limit]


@dataclass(eq=False)
class Limit:
    """`calls` are by the provider's ledger. `booked` is what the product should have on record, lost calls included."""

    name: str
    in_dollars: bool
    read_cap: Callable[[], float | None]
    task: Task | None = None
    calls: list[Call] = field(default_factory=list)
    booked: float = 0

    @property
    def cap(self):
        return self.read_cap()

    def amount(self, usage):
        return (usage.cost_usd or 0) if self.in_dollars else usage.input_tokens + usage.output_tokens

    def is_spent(self, share=1):
        return self.cap is not None and self.booked >= share * self.cap - _ROUNDING


class Spending(Feature):
    def __init__(self, world):
        super().__init__(world)
        budget = world.settings["budget"]
        budget["dailyUsd"] = self.pick.choice((0.2, 1, 25))
        budget["dailyUnpricedTokens"] = self.pick.choice((30_000, 200_000, 10_000_000))
        self._days = defaultdict(lambda: Limit("the day", True, lambda: budget["dailyUsd"]))
        self._unpriced = defaultdict(lambda: Limit("unpriced tokens", False, lambda: budget["dailyUnpricedTokens"]))
        self._of_group = {}
        self._of_slot = {}
        self._inherited = {}
        self._of_only_run = {}
        """The limits of each one-shot that has ended once, and has never been edited."""
        self._reserved = {}
        self._heavy = set()
        """Groups in which every call is of the largest size."""

    def day_is_spent(self, agent):
        return any(limit.is_spent(_BACKLOG_SHARE) for limit in self._daily(agent))

    # Which limits a call draws on

    def _daily(self, agent):
        return {"priced": [self._days[self.now // DAY]], "other": [self._unpriced[self.now // DAY]]}.get(agent, [])

    def _of_groups(self, task):
        return [self._of_group[cause.group] for cause in task.causes() if cause.group]

    def _own(self, task, option):
        """Each slot has its own. Where a slot is dropped or moved before it ends, the limit may be renewed or not."""
        limits = self._of_slot.setdefault((task, option), {})
        slot = task.current.at if task.recurs and task.current else repr(task.schedule)
        if slot not in limits:
            limits[slot] = Limit(_FLAGS[option], option == "maxCostUsd", lambda: task.options.get(option), task)
            limits[slot].booked = max(limit.booked for limit in limits.values())
        return limits[slot]

    def _of_run(self, task):
        """--max-cost-usd is for all items together, and --max-tokens for each."""
        each = task.source if task.kind == "item" else task
        return [self._own(each, "maxCostUsd"), self._own(task, "maxTokens"), *self._inherited.get(each, ())]

    def _limits(self, task, agent):
        return [*self._daily(agent), *self._of_groups(task), *self._of_run(task)]

    def permit(self, task, agent):
        return Call(self.tally["ticks"], self.now // DAY, {each: each.cap for each in self._limits(task, agent)})

    def created(self, task):
        if task.group:
            self._of_group.setdefault(task.group, Limit("a group's cap", True, lambda: task.group.cap))
        if task.kind == "follow-up":
            self._inherited[task] = [limit for limit in self._of_run(task.source) if limit.cap]

    def share_limits(self, case, source):
        self._inherited[case] = self._inherited.get(source, [])

    def slot_ended(self, task, at, outcome):
        first = (
            task not in self._of_only_run and not task.recurs and not task.rescheduled and "each" not in task.options
        )
        limits = [limit for limit in self._of_run(task) if limit.cap]
        self._of_only_run[task] = limits if first and all(limit.calls for limit in limits) else []
        for option in _FLAGS:
            if (limits := self._of_slot.pop((task, option), None)) and outcome not in (
                "completed",
                "failed",
                "blocked",
            ):
                self._of_slot[task, option] = {"ended with no run": max(limits.values(), key=lambda each: each.booked)}

    def edited(self, task):
        self._of_only_run[task] = []

    def resumed(self, task):
        """A limit goes with its task, which is kept only while something that it caused is live."""
        kept = [each for each in self._inherited.get(task, ()) if each.task.id in self.model.tasks]
        self._inherited[task] = kept

    # Moves

    def draw(self, task):
        if task.agent == "priced" and self.chance(0.35):
            task.options["maxCostUsd"] = self.pick.choice((0.01, 0.1, 0.5))
        if task.agent in MODELS and self.chance(0.2):
            task.options["maxTokens"] = self.pick.choice((500, 20_000))

    @move(1)
    def drain(self):
        """Rows or items that are alike, so that many calls are in flight as a limit comes near."""
        world, agent = self.world, self.pick.choice(("priced", "priced", "priced", "other"))
        if not tasks.has_room(world):
            return
        limit = {"maxCostUsd": 0.3} if agent == "priced" else {"maxTokens": 50_000}
        options, parent = self.pick.choice(({}, {}, limit, {"ask": ["shell"]})), self.chance(0.7) and choose_list(world)
        members = [tasks.plain_task(world, agent, **options) for _ in range(2 if parent else 8)]
        for task in members if parent else ():
            follow(task, [parent], "success")
            make_each(task)
        world[Groups].load(
            world[Groups].new(self.pick.choice((None, 0.2, 0.5)) if agent == "priced" else None), members
        )
        world.step(world[Agents].busy_spell)

    @move(0.4)
    def rush(self):
        """The worst case: every call is of the largest size, and has a time, so it is not held back as backlog is."""
        world = self.world
        if tasks.has_room(world):
            members = [tasks.plain_task(world, "priced") for _ in range(8)]
            for task in members:
                task.next, task.schedule = self.now, at(self.now)
            self._heavy.add(group := world[Groups].new(self.pick.choice((0.8, 1))))
            world[Groups].load(group, members)
            world.step(world[Agents].busy_spell)

    @move(1)
    def reply_over_http(self):
        """Unlike the owner's, such a reply gets only what the run that it answers has left of its limits."""
        world = self.world
        if source := tasks.has_room(world) and world.choose("completed", "blocked", where=self._of_only_run.get):
            client = Scheduler.on(world.rig.state, Caller(origin="http", workdir=str(world.directory)))
            with suppress(Forbidden):
                if reply := world[Derivation].reply(source, client):
                    self._inherited[reply] = self._of_only_run[source]
                    self.tally["replies that are not the owner's"] += 1

    @move(0.5)
    def change_cap(self):
        group = self.world[Groups].choose()
        if group and all(member.agent == "priced" for member in group.members):
            self._set_cap(group, self.pick.choice((None, 0.1, 0.5, 2)))

    def calm(self):
        for group in [group for group in self._of_group if group.cap and group.members]:
            self._set_cap(group, None)

    def _set_cap(self, group, cap):
        self.world.note(cap)
        self.scheduler.edit_group(group.name, {"maxTotalUsd": cap})
        group.cap = cap

    # The worker and the provider

    def act(self, run):
        """Ask for a permit, and then call. Once an answer is whole, the other features say what comes of it."""
        if run.agent not in MODELS or run.notes.pop("has an answer", False):
            return False
        flight, priced = run.flight, run.agent == "priced"
        heavy = any(cause.group in self._heavy for cause in run.task.causes())
        tokens, wanted = run.notes.setdefault("sizes", self.pick.choices(SIZES[-1:] if heavy else SIZES, k=2))
        billing = {"billing": "priced", "price": Price(_INPUT_USD, _OUTPUT_USD)} if priced else {}
        if not flight.may_call(tokens=tokens, cut_at=run.notes.pop("cut at", 0), **billing):
            return True
        limit = flight.permit.output_limit
        used_in, used_out = tokens * (3 if heavy else self.pick.choice((1, 3))), min(wanted, limit or wanted)
        usage = Usage(used_in, used_out, (used_in * _INPUT_USD + used_out * _OUTPUT_USD) / 1e6 if priced else None)
        run.notes.setdefault("unheard", []).append(call := run.notes.pop("permitted"))
        for name in self.bill(run.task, call, usage):
            self.world.add_trait(run, f"reached {name}")
        if self.chance(0.02):
            flight.pool.kill(flight.worker)
            return True
        flight.called(usage)
        if used_out < wanted:
            self.tally["answers cut by an output limit"] += 1
            run.notes["cut at"] = limit
            return self.act(run)
        del run.notes["sizes"]
        return False

    def bill(self, task, call, usage):
        """Gives the names of the limits that the call has reached."""
        call.usage, reached = usage, []
        self.tally["model calls"] += 1
        for limit, cap in call.caps.items():
            # A limit that an edit gives to a slot is not held to what was in flight before.
            if cap is not None or limit.name not in _FLAGS.values():
                limit.calls.append(call)
            if cap is None or not limit.amount(usage):
                continue
            # The one call that may pass it is any whose cost was not known when this one was permitted.
            calls = [each for each in limit.calls if not each.has_higher_cap_than(call, limit)]
            total = sum(limit.amount(each.usage) for each in calls)
            last = max(limit.amount(each.usage) for each in calls if each.heard_at > call.permitted_at)
            require(total - last <= cap + _ROUNDING, "limit", f"{task} took {limit.name} to {total:g} of {cap:g}")
            if total - limit.amount(usage) < cap <= total:
                reached.append(limit.name)
        return reached

    # What the leader has on record

    def sending(self, message):
        if type(message) is Permit and message.most:
            reserved = self.world.stored.reserved()
            require(message.run in reserved, "commit", "a call was permitted before its money was set aside")

    def heard(self, run, event):
        if type(event) is Called:
            call = run.notes["unheard"].pop(0)
            call.heard_at = self.tally["ticks"]
            if call.day != self.now // DAY:  # The manual does not say which day a call over midnight belongs to.
                for limit in (self._days[call.day], self._unpriced[call.day]):
                    limit.calls = [each for each in limit.calls if each is not call]
            self._reserved.pop(run.number, None)
            self._book(run, event.usage)

    def run_ended(self, run, ending):
        if (usage := self._reserved.pop(run.number, None)) and run.notes["lost"]:
            self.tally["calls lost"] += 1
            self._book(run, usage)

    def _book(self, run, usage):
        for limit in self._limits(run.task, run.agent):
            limit.booked += limit.amount(usage)
        run.task.slot.paid |= bool(usage.cost_usd) or run.agent == "other"

    def book_batched(self, task, call, usage):
        """It counts on the day on which it was sent."""
        call.heard_at = self.tally["ticks"]
        for limit in (self._days[call.day], *self._of_groups(task), *self._of_run(task)):
            limit.booked += limit.amount(usage)
        if task.current:
            task.current.paid = True

    def held_back(self, task):
        if task.slot.wait or self.world.stored.tasks[task.id].wait != "budget":
            return False
        self._check_wait(task)
        if task.slot.begun or task.status == "paused":
            self.model.suspend(task, AtCap())
        else:
            task.slot.wait = AtCap()
            task.park()
        self.tally["waits at a group's cap"] += 1
        return True

    def _check_wait(self, task):
        spent = [cause.group for cause in task.causes() if cause.group and self._of_group[cause.group].is_spent()]
        require(spent, "idle", task, "waits for money that is there")
        require(spent[0].members, "lost", task, "waits at the cap of", spent[0], "which was pruned")

    def explains(self, task, outcome, category):
        return (outcome, category) == ("blocked", "budget") and any(each.is_spent() for each in self._of_run(task))

    def settle(self):
        woken = False
        for task in self.model.tasks.values():
            if (slot := task.current) and type(slot.wait) is AtCap:
                if self.world.stored.tasks[task.id].wait == "budget":
                    self._check_wait(task)
                    continue
                slot.wait, woken = None, True
                if task.parked:
                    task.unpark(self.now)
        return woken

    def ticked(self, leader, started):
        runs, stored = self.world.runs, self.world.stored
        self._reserved = {run: Usage(*amounts) for run, amounts in stored.reserved().items()}
        require(self._reserved.keys() <= runs.keys(), "bounds", "money is set aside for no run")
        booked = sum(limit.booked for limit in self._days.values())
        require(abs(stored.spent() - booked) < _ROUNDING, "bounds", f"${stored.spent()} is on record, of ${booked}")
        for run in runs.values():
            permit = run.flight.permit
            if not permit or permit is run.notes.get("permit"):
                continue
            run.notes["permit"], limits = permit, self._limits(run.task, run.agent)
            if not permit.failure:
                run.notes["permitted"] = self.permit(run.task, run.agent)
            elif permit.failure.category == "budget":
                spent = self.day_is_spent(run.agent) or any(limit.is_spent() for limit in limits)
                unkeepable = run.agent != "priced" and any(limit.in_dollars and limit.cap for limit in limits)
                require(spent or unkeepable, "bounds", run.task, "was refused:", permit.failure.message)


class AtCap(Wait):
    """A task waits for its group's cap to be raised."""
