"""What keeps a task from going on, until when, and how to say so. The tick, commands and pages all ask here."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common import locks
from ...common.locks import SERVE
from ...common.records import ENDED, POLL_AGENT, WaitingFor, WaitKind
from ...store import chains, groups, queue, run_requests, runs, tasks, threads
from ...store.groups import group_name
from ...store.queue import EVERY_AGENT, Hold, ReadyQueue
from ...store.rows import Row
from ..accounts.ledger import Today
from ..schedules.times import format_local
from ..settings.blocks import Settings
from ..state import State
from . import approvals
from .policies import BREAKER, Effects


class WaitRule(Struct, frozen=True, kw_only=True):
    """All that differs between kinds of stored wait. `Writer.wake` ends a wait of any kind."""

    sentence: str
    """Tells the owner what the task waits for. `{key}` is the wait's key."""
    label: str = "waiting"
    """The task's state in the drawing of a chain."""
    ended_by: Literal["scheduler", "owner"]
    awaited: Literal["always", "under_serve", "never"]
    """When a command such as `task run` sits through this wait. Otherwise it prints the sentence and exits."""
    at_deadline: Callable[[Effects, Row], None] = lambda writer, row: writer.end_waits([row])


WAITS: dict[WaitKind, WaitRule] = {
    "task": WaitRule(
        sentence="It waits for {key} to end.",
        ended_by="scheduler",
        awaited="under_serve",
        at_deadline=lambda writer, row: writer.reconsider([row.seq]),
    ),
    "approval": WaitRule(
        sentence="It waits for the owner: `tickwork approvals` shows what for. To allow it:\ntickwork approve {key}",
        label="needs approval",
        ended_by="owner",
        awaited="under_serve",
        at_deadline=approvals.after_deadline,
    ),
    "budget": WaitRule(
        sentence="The group {key} has spent its --max-total-usd. `tickwork task edit --group {key}` can raise that.",
        ended_by="owner",
        awaited="never",
    ),
    "batch": WaitRule(
        sentence="Its call goes to the agent {key} in a batch, at half price. `tickwork status` shows the time left.",
        label="in a batch",
        ended_by="scheduler",
        awaited="always",
    ),
}
ENDED_BY_OWNER = [kind for kind, rule in WAITS.items() if rule.ended_by == "owner"]


class Blocker(Struct, frozen=True):
    """`until` is infinite if no end is known. Once it has passed, one turn at a time may probe the agent."""

    waiting_for: WaitingFor
    until: float
    cause: Hold | Row

    @property
    def sentence(self) -> str:
        cause = self.cause
        if isinstance(cause, Hold):
            return describe(cause)
        assert cause.wait_kind and cause.wait_key
        return WAITS[cause.wait_kind].sentence.format(key=group_name(cause.wait_key))


def blocker(task: Row | ReadyQueue, in_force: Iterable[Hold]) -> Blocker | None:
    """The task's own stored wait, or else the longest of the holds that cover it."""
    if isinstance(task, Row) and task.wait_kind:
        return Blocker(task.wait_kind, task.wait_until or math.inf, task)
    found = [
        Blocker("budget" if hold.daily else "agent", math.inf if hold.reason == "pool" else hold.until, hold)
        for hold in in_force
        if covers(hold, task)
    ]
    return max(found, key=lambda each: each.until, default=None)


def covers(hold: Hold, task: Row | ReadyQueue) -> bool:
    in_scope = hold.scope == "all" or bool(getattr(task, hold.scope))
    agent = POLL_AGENT if isinstance(task, Row) and task.is_watch else task.agent
    return hold.agent in (agent, EVERY_AGENT) and in_scope and not task.answered


TAKEOVER_MS = 60_000


def takeover_at(task: Row | ReadyQueue, in_force: Iterable[Hold]) -> float:
    """The time from which a fallback may take over the task. A hold on every agent never allows that."""
    times = [
        hold.since
        if hold.reason == "unreachable" or (hold.announced and hold.until > hold.since + TAKEOVER_MS)
        else hold.since + TAKEOVER_MS
        for hold in in_force
        if hold.agent == task.agent and covers(hold, task)
    ]
    return min(times, default=math.inf)


def takers(
    task: Row | ReadyQueue, fallbacks: Iterable[str], in_force: Collection[Hold], settings: Settings, now: int
) -> list[str]:
    """The task's `fallbacks` that may run it now. All but the last are held themselves, so they only get probes."""
    found: list[str] = []
    only_free = False
    for name in fallbacks:
        if takeover_at(task, in_force) > now:
            break
        only_free |= any(hold.daily and covers(hold, task) for hold in in_force)
        if not only_free or settings.agents[name].free:
            found.append(name)
            task = replace(task, agent=name)
    return found


def has_ended(hold: Hold, now: int, *, probed: bool) -> bool:
    """Whether a hold is over. An outage's hold lasts past `until` only while a leader is probing the agent."""
    return hold.until <= now and (hold.daily or not probed)


def binds(hold: Hold, today: Today) -> bool:
    """Whether a hold applies under these limits.

    Commands share spend but not limits, so it may be another command's.
    """
    if hold.reason == "budget":
        return today.usd_left(backlog=hold.scope == "backlog") <= 0
    if hold.reason == "token_cap":
        return today.tokens_left(hold.agent, backlog=hold.scope == "backlog") <= 0
    return hold.reason != "turn_cap" or today.capped_turns_left <= 0


def holds_in_force(state: State) -> list[Hold]:
    """The current holds, for callers outside the tick. While `serve` runs, its limits apply, not this process's."""
    if not (stored := queue.holds(state.store)):
        return []
    now, serving = state.clock(), state.alive(locks.SERVE)
    probed, today = serving or bool(locks.leaders(state.directory)), Today(state.store, state.settings.budget, now)
    return [hold for hold in stored if not has_ended(hold, now, probed=probed) and (serving or binds(hold, today))]


def describe(hold: Hold) -> str:
    if hold.daily or hold.reason == "pool":
        return hold.message
    until = f" until {format_local(hold.until)}" if hold.announced else ""
    return f"The agent {hold.agent} is held{until}: {hold.message}"


NO_SCHEDULER = "No scheduler is running. Start one with `tickwork serve`, or `tickwork service install` to keep it on."


def nobody_fires(state: State) -> str | None:
    """Why a task would not fire by itself, if it would not."""
    settings = state.settings.tasks
    if not settings.enabled or not settings.scheduler_enabled:
        return f"tasks.{'schedulerEnabled' if settings.enabled else 'enabled'} is off, so no task fires by itself."
    return None if state.alive(SERVE) else NO_SCHEDULER


def stalled(state: State, session: int) -> str | None:
    """A sentence about the stopped process that holds the session or, with no `serve`, is next to run it."""
    owner, requester = queue.claimant(state.store, session)
    name = owner or (requester if requester and not state.alive(SERVE) else None)
    if name and (holder := locks.holder(state.directory, name)) and holder.is_stopped():
        return f"Its session is stalled. {_about_stopped(holder)}"
    return None


def stopped_leaders(state: State) -> list[str]:
    stopped = [leader for leader in locks.leaders(state.directory) if leader.is_stopped()]
    return [f"Some sessions are stalled. {_about_stopped(leader)}" for leader in stopped]


def _about_stopped(holder: locks.Holder) -> str:
    return f"Tickwork's process {holder.pid} is stopped, as by Ctrl-Z. Resume it with `fg`, or end it."


def why_waiting(state: State, row: Row, blocker: Blocker | None) -> str | None:
    store, now = state.store, state.clock()
    if row.phase == "idle":
        return None
    if row.phase == "scheduled" and not row.is_due(now):
        return BREAKER if row.tripped_at else None
    if (cause := stalled(state, row.session)) or runs.is_running(store, row):
        return cause
    if blocker:
        return about_chain(state, row) if blocker.waiting_for == "task" else blocker.sentence
    if (cause := nobody_fires(state)) and not (run_requests.covers(store, row) and locks.leaders(state.directory)):
        return cause
    if row.due_at and row.due_at > now:
        return f"It will be tried again at {format_local(row.due_at)}."
    run = runs.open_in(store, row.session)
    first = tasks.get(store, run.task) if run else queue.head(store, row.session)
    if first and first.seq != row.seq:
        return f"Its session runs one task at a time, and {first.id} is ahead of it."
    limit = state.settings.max_concurrent.get(row.agent)
    own = f"{limit} turns of the agent {row.agent} (maxConcurrent) and " if limit else ""
    return f"It takes the next free place: at most {own}{state.settings.workers.most_turns} turns in all run at once."


def about_chain(state: State, row: Row) -> str:
    store, key = state.store, row.wait_key or ""
    if row.item_of:
        return "Too many branches of its task await review. Once fewer do, it runs at the next slot."
    after = chains.parents_of(store, [row.seq])
    if row.chain_root and not chains.has_open_slot(store, row.seq):
        return f"It waits for the next slot of {tasks.label(store, row.chain_root)}."
    if key in after and not groups.is_named_group(key):
        return f"It waits for {next((each.label for each in chains.parents(store, [key]).values()), key)} to end."
    if (reply := tasks.seq_of(store, key)) and threads.replied_to(store, reply):
        return f"It waits for {key}, a reply to the task before it, and then asks again."
    if counts := groups.counts(store, groups.of_items(row)):
        left = sum(count for status, count in counts.items() if status not in ENDED)
        sentence = f"It waits for {left:,} of its {sum(counts.values()):,} items."
        awaited = tasks.find(store, key)
        held = awaited and blocker(awaited, holds_in_force(state))
        return f"{sentence} {held.sentence}" if held else sentence
    return f"It waits for {' and '.join(filter(groups.is_named_group, after))} to end."
