"""Offer the tasks of a held agent to their fallbacks.

Each task has its own fallbacks. The leader notes them once on each waiting session, which sorts the sessions into
separate ready queues. That way a tick still never reads past tasks that it may not start.
"""

import json
from collections.abc import Sequence
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ...store import queue
from ...store.queue import NAMES_FALLBACK, ReadyQueue
from ...store.rows import Row
from ..lifecycle import waits
from ..requests.abilities import able_fallbacks
from .unit_of_work import UnitOfWork

_AT_ONCE = 500


class Takeovers:
    """Decides on takeovers for the length of one tick."""

    def __init__(self, work: UnitOfWork) -> None:
        self._work = work

    def sort(self, queues: Sequence[ReadyQueue]) -> None:
        """Note the fallbacks of the first sessions in each queue that lacks them."""
        work = self._work
        for ready in filter(self.is_unsorted, queues):
            stamp, heads = self._stamp(ready), queue.due_heads(work.store, ready, work.now, _AT_ONCE)
            queue.note_fallbacks(work.store, [(json.dumps([stamp, *self.able(row)]), row.session) for row in heads])

    def is_unsorted(self, ready: ReadyQueue) -> bool:
        work = self._work
        if not (ready.fallbacks or work.settings.fallbacks(ready.agent)):
            return False
        due = max(ready.ready_at, waits.takeover_at(ready, work.holds.all.values())) <= work.now
        return due and self._noted(ready) is None

    def offers(self, ready: ReadyQueue) -> list[ReadyQueue]:
        """A copy of the queue for each fallback that may serve it now."""
        work = self._work
        names = waits.takers(ready, self._noted(ready) or (), work.holds.all.values(), work.settings, work.now)
        return [replace(ready, agent=name, held=ready.agent) for name in names]

    def may_be_served(self, ready: ReadyQueue) -> bool:
        """Whether a fallback is serving the queue, or still may.

        If so, its slots do not fail for having waited too long.
        """
        work = self._work
        return self.is_unsorted(ready) or any(
            not any(
                waits.covers(hold, offer) and hold.is_overdue(work.now, work.settings.tasks.hold_ms)
                for hold in work.holds.all.values()
            )
            for offer in self.offers(ready)
        )

    def able(self, row: Row) -> list[str]:
        try:
            return able_fallbacks(self._work.store, self._work.settings, row)
        except msgspec.DecodeError:
            return []  # The task is blocked as damaged once its own agent is free.

    def _noted(self, ready: ReadyQueue) -> list[str] | None:
        if ready.fallbacks in ("", NAMES_FALLBACK):
            return None
        stamp, *names = json.loads(ready.fallbacks)
        return names if stamp == self._stamp(ready) else None

    def _stamp(self, ready: ReadyQueue) -> int:
        """A checksum that makes a note stale when the settings change or another hold begins."""
        settings, holds = self._work.settings, self._work.holds.all.values()
        began = [hold.since for hold in holds if waits.covers(hold, ready)]
        return crc32(msgspec.json.encode([dict(settings.agents), settings.api.allow, sorted(began)]))
