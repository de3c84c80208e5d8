"""A run's steps and output, in order and as they are committed."""

import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from msgspec import Struct

from ...common.errors import BadInput, NotFound
from ...common.records import Run, Step, Task
from ...store import groups, runs, sessions, tasks, views
from ..schedules.times import format_local
from ..service import Scheduler
from . import overview

SOON_MS = 10_000
_POLL_S = 0.1
MOST_ITEMS = 20
_CURSOR = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})")
_END = "end"


class Printed(Struct):
    """Output. `source` is `command`, `python`, a flag such as `--check`, or `reply` if no step or output shows it."""

    source: str
    text: str


class Dropped(Struct):
    chars: int

    @property
    def sentence(self) -> str:
        return f"… {self.chars:,} characters of output were dropped here …"


Entry = Step | Printed | Dropped


class RunLog(Struct):
    """A part of a run's log. `run` was read before the entries, so if it has ended, they are the last."""

    run: Run
    entries: list[Entry]
    cursor: str


def latest(scheduler: Scheduler, ref: str) -> Run | None:
    store = scheduler.state.store
    return views.run(store, runs.latest_attempt(store, scheduler.find(ref)))


def read(scheduler: Scheduler, run: Run, cursor: str = "") -> RunLog:
    """The run's entries after the `cursor` of an earlier read, or all of them."""
    store, task = scheduler.state.store, scheduler.find(run.task_id)
    seq = runs.seq_of(store, task, run.id)
    if not (current := views.run(store, seq)):
        raise NotFound(f"The run {run.id} is no longer kept.", "run")
    if cursor == _END:
        return RunLog(current, [], _END)
    if not (position := _CURSOR.fullmatch(cursor or "0.0")):
        raise BadInput("That is not a cursor. Pass the one that the last read gave, or none.", "cursor")
    step, offset = map(int, position.groups())
    entries: list[Entry] = []
    for found in sessions.steps_and_output(store, task, seq, step, offset):
        if not isinstance(found, sessions.StoredOutput):
            step = found[0]
            entries.append(found[1])
            continue
        if found.start > offset:
            entries.append(Dropped(found.start - offset))
        if entries and isinstance(last := entries[-1], Printed) and last.source == found.source:
            last.text += found.text
        else:
            entries.append(Printed(found.source, found.text))
        offset = found.start + len(found.text)
    if current.outcome == "running":
        return RunLog(current, entries, f"{step}.{offset}")
    if current.reply and not sessions.shows_reply(store, task, seq):
        entries.append(Printed("reply", f"{current.reply}\n"))
    return RunLog(current, entries, _END)


def earlier_attempts(scheduler: Scheduler, run: Run) -> Iterator[RunLog]:
    """The logs of the slot's earlier attempts. A resumed retry has only its new steps, so these have the rest."""
    for attempt in overview.attempts(scheduler, run.task_id, run.id):
        if attempt.id == run.id:
            return
        yield read(scheduler, attempt)


def unfinished_items(scheduler: Scheduler, ref: str) -> list[Task]:
    """The first items of an --each task that have not completed. Each has a log of its own."""
    store = scheduler.state.store
    return views.tasks(store, sorted(groups.unfinished(store, scheduler.find(ref)))[:MOST_ITEMS])


def follow(scheduler: Scheduler, ref: str, note: Callable[[str], None]) -> Iterator[RunLog]:
    """Stream the log of each attempt at the running or imminent slot, or else of the latest slot, until it ends.

    If the task has never run, this waits for its first run, and passes the reason for the wait to `note`.
    """
    store, task = scheduler.state.store, scheduler.find(ref)
    last = views.run(store, seen := runs.latest_attempt(store, task))
    if last and (slot_is_open(last) or not _will_run(scheduler, task, has_run=True)):
        seen -= 1
    else:
        seen = max(views.newest_runs(store, task, 1), default=0)
    told, begun = None, False
    while True:
        # Check this before looking for a run, since a whole slot could begin and end between the two reads.
        coming = _will_run(scheduler, task, has_run=last is not None)
        if run := views.run(store, seq := runs.next_after(store, task, seen)):
            if run.attempt and not begun:
                begun = True
                with suppress(NotFound):
                    yield from earlier_attempts(scheduler, run)
            # A run that never reached its agent is deleted, and its number may be reused, so `seen` stays.
            if ended := (yield from _until_ended(scheduler, run)):
                seen, last = seq, ended
                if ended.attempt and not slot_is_open(ended):
                    return
        elif not coming:
            return
        else:
            if (waiting := _why_not_yet(scheduler.view(task))) and waiting != told:
                note(told := waiting)
            time.sleep(_POLL_S)


def _until_ended(scheduler: Scheduler, run: Run) -> Generator[RunLog, None, Run | None]:
    cursor = ""
    while True:
        try:
            log = read(scheduler, run, cursor)
        except NotFound:
            return None
        yield log
        if log.run.outcome != "running":
            return log.run
        cursor = log.cursor
        time.sleep(_POLL_S)


def _why_not_yet(task: Task) -> str | None:
    return task.waiting or (f"It is due at {format_local(task.scheduled_for)}." if task.scheduled_for else None)


def slot_is_open(run: Run) -> bool:
    """Whether the run's slot still has no outcome."""
    return run.outcome in ("running", "retried", "interrupted")


def _will_run(scheduler: Scheduler, task: int, *, has_run: bool) -> bool:
    state = scheduler.state
    row = next(iter(tasks.get_many(state.store, [task])), None)
    if not row or row.phase == "idle":
        return False
    soon = row.begun or row.is_due(state.clock() + SOON_MS)
    return not has_run or soon or bool(groups.live_items(state.store, [task]))
