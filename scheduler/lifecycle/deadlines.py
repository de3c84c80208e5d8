"""`--by`: when a slot's result is due, how long its calls may wait for a batch, and what an edit does to them."""

from functools import lru_cache
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from ...common.errors import BadInput
from ...common.records import Cron, Record, Schedule
from ...store import batches, tasks
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import BatchAnswer, Go
from ...workers.specs import Agent
from ..schedules import times
from ..settings.blocks import Settings
from . import transitions

CANCEL_MS = 600_000
"""How long a provider may take to cancel a batch and hand over what it has answered."""
SHORTEST_MS = 300_000
"""A batch that would have less time than this is not sent."""
DOUBT_MS = 15_000
"""How long after its sender's death a batch may still appear at the provider."""
RETRY_MS = 30_000
"""The pause after a provider was too busy to take a batch."""
QUIET_MS = 1000
"""Calls are sent once no other has joined them for this long."""
LONGEST_POLL_MS = 60_000

# About the lowest limit that a paying account has: 50 calls a minute.
_GUESSED_PACE = 50 / 60_000
_GUESSED_CALL_MS = 10_000
_LAST_TURN_MS = 60_000
# A call may be refused or cut, and a turn may need another.
_MARGIN, _LEAST_MARGIN = 2, 1.25

_deadline = lru_cache(maxsize=64)(times.deadline)


def of(store: Store, row: Row) -> int | None:
    """The deadline of the task's current slot. An item has that of the slot that started it."""
    if not (by := row.options.by):
        return None
    each = tasks.get(store, row.item_of) if row.item_of else row
    schedule = (tasks.get(store, each.chain_root) if each.chain_root else each).schedule
    return read(by, batches.deadline_start(store, row if each.options.keeps_keys else each), schedule)


def read(by: str, start: int, schedule: Schedule | None) -> int | None:
    """The deadline that `by` means, counted from `start`.

    None if there is none, and the slot then makes ordinary calls.
    """
    try:
        return _deadline(by, start, schedule.tz if isinstance(schedule, Cron) else None)
    except BadInput:
        return None


def takes_batches(agent: Agent | None) -> bool:
    return bool(agent and agent.kind().paced and agent.known_provider and agent.known_provider.batches)


class Load(NamedTuple):
    """The number of `calls` that an agent must answer by some deadline. The oldest has waited `since` this time.

    `pace` is the provider's limit in calls a millisecond, if it is known, and `at_once` the most turns in flight.
    """

    calls: int = 0
    since: int = 0
    pace: float | None = None
    at_once: int = 1

    @property
    def least_ms(self) -> float:
        return self.calls / self.pace if self.pace else 0


def cut_off(deadline: int, load: Load) -> int:
    """When to give up on batches, so that ordinary calls can still finish the work.

    A guessed pace takes at most half of the available time from the batches. Only a known limit can take more.
    """
    guess = _MARGIN * load.calls / min(load.pace or _GUESSED_PACE, load.at_once / _GUESSED_CALL_MS)
    guess += 2 * LONGEST_POLL_MS + _LAST_TURN_MS  # The cut-off and the batch's end are each seen only at a poll.
    return deadline - CANCEL_MS - round(max(_LEAST_MARGIN * load.least_ms, min(guess, (deadline - load.since) / 2)))


def leaves_time(deadline: int, now: int, load: Load | None = None) -> bool:
    """Whether a batch that is sent now would have long enough."""
    return cut_off(deadline, load or Load(since=now)) - now >= SHORTEST_MS


def next_poll(since: int, now: int) -> int:
    return now + min(max((now - since) // 10, QUIET_MS), LONGEST_POLL_MS)


def plan(store: Store, settings: Settings, row: Row, call: batches.Call | None, go: Go, now: int) -> None:
    """Tell a starting turn how to make its calls. `call` is its next call, if that was left to a batch."""
    if call and call.state == "answered" and call.agent == row.agent:
        go.answer = msgpack.decode(batches.body_of(store, call.run), type=BatchAnswer)
    if takes_batches(settings.agents.get(row.agent)) and not (call and call.state == "ordinary"):
        go.defer = leaves_time(of(store, row) or now, now)


def note_answer(store: Store, row: Row) -> Row:
    """Set `answered` on a queued task whose next call a batch has answered, however the task entered the queue."""
    if row.position is None or row.wait_kind:
        return row
    call = batches.call_of(store, row)
    return replace(row, answered=bool(call and call.state == "answered"))


def warning(store: Store, row: Row, now: int) -> str | None:
    """The warning for a slot that ends now, if it is late."""
    deadline = of(store, row)
    return f"It was due by {times.format_local(deadline)}, and finished late." if deadline and now > deadline else None


def after_edit(store: Store, before: Row, after: Row, now: int) -> Row:
    """Apply an edit to the task's deferred call.

    A sent call stays, with the new deadline. An unsent one is made again.
    """
    if after.options.by:
        batches.restart_deadline(store, after, now)
    if after.revision == before.revision or not (call := batches.call_of(store, before)):
        return after
    if call.state not in ("sent", "answered"):
        batches.drop(store, [call.run])
        return transitions.wake(after, now) if after.wait_kind == "batch" else after
    if (deadline := of(store, after)) and deadline != call.deadline:
        batches.set_deadline(store, call.run, deadline)
        batches.look_again(store, [after.seq])
    return replace(after, turn=before.turn) if after.schedule_json == before.schedule_json else after


class Batched(Record):
    """An agent's calls that wait for a batch's answer. Calls not yet `sent` wait for money or for the provider.

    `deadline` is their earliest. `error` says why the provider could not be asked about a batch.
    """

    agent: str
    calls: int
    sent: int
    deadline: int
    error: str | None

    def sentence(self, now: int) -> str:
        unsent = f" ({self.calls - self.sent:,} not yet sent)" * (self.sent < self.calls)
        left = f"{times.format_duration(abs(self.deadline - now))} {'left' if now < self.deadline else 'late'}"
        calls = f"{self.calls:,} call{'s' * (self.calls != 1)} of {self.agent}{unsent}"
        return f"{calls}, due by {times.format_local(self.deadline)}: {left}" + f". {self.error}" * bool(self.error)


def batched(store: Store) -> list[Batched]:
    errors = {batch.agent: batch.error for batch in batches.all_batches(store) if batch.error}
    return [Batched(*each, errors.get(each[0])) for each in batches.waiting(store)]
