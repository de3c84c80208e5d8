"""A task as the store keeps it."""

from contextlib import suppress
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct

from ..common.records import Category, Options, Schedule, Status, Trigger, WaitKind

Phase = Literal["idle", "scheduled", "ready", "waiting", "retrying", "interrupted", "resuming", "suspended"]
"""Where the task's current slot stands. `docs/architecture.md` has the diagram.

idle         It has no current slot: it is paused or has ended.
scheduled    It is in its session's queue, and due at `due_at`.
ready        It is in the queue, and due whatever the clock says.
waiting      It is out of the queue until its wait is over.
retrying     It has begun, so it keeps the head of the queue. It is due at `due_at`.
interrupted  It has begun and was cut off. It is due now.
resuming     It has begun, and its wait is over or someone ran it by hand. It is due now, and is never too late.
suspended    It has begun, and keeps the head of the queue until its wait is over.

A turn in flight changes no phase. It is an open run.
"""
BEGUN: frozenset[Phase] = frozenset(("retrying", "interrupted", "resuming", "suspended"))

Isolation = Literal["none", "worker", "solo"]
"""A suspect in a worker's death gets a `worker` of its own. Suspects in a leader's also run `solo`, one at a time."""

TRIAL = "trial:"
"""The id of a trial's group is this and the name of its caller's lock."""
CASE = -1
"""The stored `item_of` of a trial's case. It names no task, but makes every list hide the case as it hides items."""


class Row(Struct, frozen=True, gc=False):
    """Only the functions of `scheduler/lifecycle/transitions.py` make one row from another."""

    seq: int
    id: str
    session: int
    revision: int
    agent: str
    message: str
    options_json: str
    schedule_json: str | None
    anchor: int | None
    trigger: Trigger
    outside_json: str | None
    group_id: str | None
    chain_root: int | None
    """The recurring task whose slots it follows."""
    item_of: int | None
    """For an item, its --each task."""
    payer: int | None
    """For a follow-up or a reply, the first task in its line of causes. Its spend is reported under that task."""
    # `tasks.save` writes the fields from here on.
    status: Status
    phase: Phase
    slot: int
    """The current slot."""
    position: int | None
    due_at: int | None
    scheduled_for: int | None
    """The schedule's earliest slot that has no outcome yet."""
    owed_until: int | None
    """Slots up to this one are being caught up."""
    backlog: bool
    """It has no schedule and nobody is waiting for it, so other tasks go first."""
    capped: bool
    """An agent or a webhook made it, so it counts against the daily cap on such turns."""
    isolation: Isolation
    manual: bool
    """The current slot was asked for by hand, and is not one of the schedule's."""
    cut_off: bool
    """The current slot was interrupted, so slots that passed since are overdue rather than skipped."""
    last_slot: bool
    """It cancelled itself in its own turn, so it ends once the current slot has its outcome."""
    attempts: int
    """The attempts charged to the current slot."""
    interruptions: int
    """How often the current slot was cut off since it last committed a step."""
    wait_kind: WaitKind | None
    wait_key: str | None
    wait_until: int | None
    turn: str | None
    """The id of the stored steps from which the next attempt resumes."""
    streak: int
    """Consecutive slots that failed and may have cost money. Too many trip the breaker."""
    tripped_at: int | None
    digest: str | None
    started_at: int | None
    completed_at: int | None
    last_scheduled_at: int | None
    last_success_at: int | None
    last_error_category: Category | None
    last_error: str | None
    result: str | None
    answered: bool
    """It resumes with the answer that a provider's batch gave, so no hold or spent limit stops it."""

    @property
    def options(self) -> Options:
        return read_options(self.options_json)

    @property
    def schedule(self) -> Schedule | None:
        return read_schedule(self.schedule_json) if self.schedule_json else None

    @property
    def outside(self) -> tuple[tuple[int, int], ...]:
        """The start and end of each part of the message that came from outside."""
        return _read_spans(self.outside_json) if self.outside_json else ()

    @property
    def has_recurring_schedule(self) -> bool:
        """The task has a repeating schedule of its own."""
        return self.anchor is not None

    @property
    def recurring(self) -> bool:
        """The task repeats, on its own schedule or on that of its chain's root."""
        return self.anchor is not None or self.chain_root is not None

    @property
    def is_watch(self) -> bool:
        """False if the options are damaged. `IS_WATCH` is the same condition in SQL."""
        with suppress(msgspec.DecodeError):
            return '"watch":' in self.options_json and bool(self.options.watch)
        return False

    @property
    def is_case(self) -> bool:
        """It is one case of a trial."""
        return self.group_id is not None and self.group_id.startswith(TRIAL)

    @property
    def begun(self) -> bool:
        return self.phase in BEGUN

    def is_due(self, now: int) -> bool:
        """Whether it could start, if it were the head of its session and nothing blocked it."""
        return self.position is not None and not self.wait_kind and (self.due_at or 0) <= now


def is_caused(trigger: Trigger) -> bool:
    return trigger in ("agent", "webhook")


_read_spans = msgspec.json.Decoder(tuple[tuple[int, int], ...]).decode
decode_options = msgspec.json.Decoder(Options).decode
decode_schedule = msgspec.json.Decoder(Schedule).decode
# These cache their results, which must therefore never be changed or passed to a caller of the API.
read_options = lru_cache(maxsize=256)(decode_options)
read_schedule = lru_cache(maxsize=256)(decode_schedule)

IS_WATCH = """instr(t.options, '"watch":') AND json_valid(t.options) AND t.options ->> '$.watch' NOT NULL"""
_RENAMED = {"trigger": "trigger_source"}
COLUMNS = [_RENAMED.get(name, name.removesuffix("_json")) for name in Row.__struct_fields__]
SELECT = ", ".join(f"nullif(t.item_of, {CASE})" if column == "item_of" else f"t.{column}" for column in COLUMNS)
