"""A leader's slow work, done on threads: prune old tasks, finish abandoned checkouts, and load holiday calendars."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...common import disk, limits, locks
from ...common.disk import checkouts_directory, histories_directory, scratch_directory, session_directory
from ...common.errors import StoreError, TickworkError
from ...common.records import At
from ...common.text import clean, one_line
from ...store import accounts, branches, database, overview, pruning, runs, tasks
from ...store.database import Store
from ...store.rows import Row
from ..lifecycle.branches import record
from ..log import Log
from ..schedules import holidays
from ..schedules.times import local_day
from ..state import State

_SWEEP_EVERY_S = 1
_AFTER_A_FAULT_S = 3600
_FAULTS = (TickworkError, OSError, ValueError)
_LOOK_MS = 1000
_AHEAD_MS = 60_000
_MOST_TASKS = 500
_TIDY_EVERY_S = 3600
_HISTORY_KEPT_S = 35 * 86_400
_MOST_UNUSED_PAGES = 100_000
"""The time to shrink the file grows with the square of its unused pages, so a very large prune does it as it goes."""


def prune(state: State, candidates: Sequence[int], ended_by: int) -> int:
    """Delete tasks in parts, each of which fits on the disk and holds the write lock only briefly."""
    store, removed = state.store, 0
    database.checkpoint(store)
    for number, part in enumerate(pruning.in_parts(store, candidates)):
        if number:
            store.make_way()
        if len(part) == 1:
            _shorten(store, part[0], ended_by)
        with store.transaction():
            count, sessions = pruning.remove(store, part, ended_by)
        removed += count
        for session in sessions:
            shutil.rmtree(session_directory(state.directory, session), ignore_errors=True)
        database.checkpoint(store)
        if database.unused_pages(store) > _MOST_UNUSED_PAGES:
            store.make_way()
            database.give_back(store)
    database.give_back(store)
    return removed


def _shorten(store: Store, task: int, ended_by: int) -> None:
    """Remove in several commits the history of a task that is too large for one."""
    while True:
        with store.transaction():
            if not pruning.shorten(store, task, ended_by):
                return
        database.checkpoint(store)
        store.make_way()


def tidy(state: State) -> None:
    """Delete old data, and old tasks that agents or webhooks made. The owner's own tasks are left for `prune`."""
    store, now = state.store, state.clock()
    ended_by = now - limits.CAUSED_DAYS_KEPT * limits.DAY_MS
    prune(state, pruning.caused(store, ended_by), ended_by)
    with store.transaction():
        accounts.forget_before(store, accounts.TOTAL, local_day(now - limits.SPEND_DAYS_KEPT * limits.DAY_MS)[0])
        branches.forget_before(store, now - limits.SPEND_DAYS_KEPT * limits.DAY_MS)
    if branches.waiting(store):
        from ..requests.branches import reconcile

        reconcile(state)
    locks.sweep(state.directory)
    for cache in disk.listings_directory(state.directory).glob("t-*"):
        if not (watch := tasks.find(store, cache.name)) or watch.status == "cancelled":
            cache.unlink(missing_ok=True)
    for cache in histories_directory(state.directory).glob("*"):
        with disk.held_folder(cache, create=False) as unused:
            if unused and time.time() - cache.stat().st_mtime > _HISTORY_KEPT_S:
                disk.remove(cache)


@contextmanager
def hourly(state: State, log: Log) -> Iterator[None]:
    """Run `tidy` on a thread, since a directory may take long to remove. It is safe to kill at any point."""
    stopping = threading.Event()

    def keep_tidy() -> None:
        while not stopping.is_set():
            try:
                tidy(state)
            except (StoreError, OSError) as error:
                log.write("error", "housekeeping_failed", error=str(error))
            state.store.close()
            stopping.wait(_TIDY_EVERY_S)

    threading.Thread(target=keep_tidy, name="cleaner", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def _task_and_slot(state: State, checkout: Path) -> tuple[Row | None, int]:
    """The task and slot that a checkout belongs to. The task is None if it was pruned."""
    task_id, _, slot = checkout.name.rpartition("@")
    return tasks.find(state.store, task_id), int(slot)


def _is_over(state: State, checkout: Path) -> bool:
    row, slot = _task_and_slot(state, checkout)
    return not row or row.slot != slot or row.phase == "idle"


def _finish(state: State, folder: Path) -> None:
    from ...workers.worktrees.checkout import Checkout

    checkout, (row, slot) = Checkout(folder), _task_and_slot(state, folder)
    saved = checkout.save()
    if row and (saved or checkout.warnings):
        with state.store.transaction():
            if saved:
                record(state.store, row, slot, *saved)
            _warn(state, runs.latest_at(state.store, row.seq, slot), checkout.warnings)
    checkout.remove()


def _clear_scratch(state: State, folder: Path) -> None:
    """Finish protecting the owner's directory after a killed turn.

    Waits for its run to close, as its processes may live.
    """
    from ...workers.turn.protection import Protection

    if protection := Protection.read(folder):
        row, store = tasks.find(state.store, protection.task_id), state.store
        if row and (run := runs.open_in(store, row.session)) and run.id == protection.run_id:
            return
        protection.finish(folder)
        if row and protection.warnings:
            with store.transaction():
                _warn(state, runs.seq_of(store, row.seq, protection.run_id), protection.warnings)
    disk.remove(folder)


def _warn(state: State, run: int, warnings: list[str]) -> None:
    lines = [one_line(clean(warning), limits.WARNING_CHARS) for warning in warnings]
    if lines:
        together = dict.fromkeys([*runs.warnings_of(state.store, run), *lines])
        runs.set_warnings(state.store, run, list(together)[: limits.WARNINGS_PER_RUN])


class Sweeper:
    """Saves and removes the checkouts and scratch folders that no turn will use again, on a thread."""

    def __init__(self, state: State, log: Callable[[str], None]) -> None:
        self._state = state
        self._log = log
        self._folders = checkouts_directory(state.directory), scratch_directory(state.directory)
        self._thread: threading.Thread | None = None
        self._next_at = 0.0
        self._faults: dict[Path, float] = {}

    def poke(self) -> None:
        """Call this after each tick."""
        if (now := time.monotonic()) < self._next_at or (self._thread and self._thread.is_alive()):
            return
        self._next_at = now + _SWEEP_EVERY_S
        found = [path for folder in self._folders for path in folder.glob("*") if self._faults.get(path, 0) <= now]
        if paths := list(filter(self._may_be_left, found)):
            self._thread = threading.Thread(target=self._sweep, args=(paths,), name="checkouts", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Sweep now and wait for it, so that a command leaves nothing behind."""
        self._wait()
        self._next_at = 0
        self.poke()
        self._wait()

    def _may_be_left(self, path: Path) -> bool:
        """A quick test of whether a folder is abandoned.

        The sweep tests again under the lock, and reports any fault.
        """
        try:
            with disk.held_folder(path, create=False) as unused:
                return unused and (self._is_scratch(path) or _is_over(self._state, path))
        except _FAULTS:
            return True

    def _is_scratch(self, path: Path) -> bool:
        return path.parent == scratch_directory(self._state.directory)

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _sweep(self, paths: list[Path]) -> None:
        """Finish these folders. A checkout that cannot be committed is kept, so that no work is lost."""
        for path in paths:
            try:
                with disk.held_folder(path, create=False) as unused:
                    if unused and self._is_scratch(path):
                        _clear_scratch(self._state, path)
                    elif unused and _is_over(self._state, path):
                        _finish(self._state, path)
            except _FAULTS as error:
                self._faults[path] = time.monotonic() + _AFTER_A_FAULT_S
                self._log(f"{path} is kept, because it cannot be finished: {error}")
        self._state.store.close()


class Calendars:
    """Loads a holiday calendar just before a task needs it, so no tick waits and an idle `serve` stays light."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._looked_at = 0
        self._loaded: set[str] = set()

    def look_ahead(self) -> None:
        state, now = self._state, self._state.clock()
        if 0 <= now - self._looked_at < _LOOK_MS:
            return
        self._looked_at = now
        until = now + state.settings.tasks.scheduler_tick_ms + _AHEAD_MS
        with suppress(StoreError):
            coming = overview.upcoming(state.store, now, until, _MOST_TASKS)
            if places := set(tasks.holiday_places(state.store, coming)) - self._loaded:
                self._loaded |= places
                threading.Thread(target=_load, args=[places, now], name="holidays", daemon=True).start()


def _load(places: set[str], now: int) -> None:
    for place in places:
        # The tick would meet the same error, and report it.
        with suppress(Exception):
            holidays.name_of(place, At(now), now)
