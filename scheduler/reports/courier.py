"""Deliver the outbox. Each channel's reports go in order on their own thread, so a stuck channel blocks no other."""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache, partial

from ...common import limits
from ...common.errors import StoreError, TickworkError
from ...common.locks import SERVE, Lock
from ...store import approvals, outbox
from ...store.outbox import Report
from ..lifecycle import notices
from ..lifecycle.policies import backoff
from ..log import Level, Log
from ..schedules.times import format_duration, format_local
from ..state import State
from . import channels, messages
from .messages import Undelivered
from .telegram import Bot

# Telegram asks for at most one message a second in a chat, and allows short bursts.
SPACING_S = 1.0
_BURST = 3
# An old report is given up only after this many attempts: the machine may have just woken, with no network yet.
LEAST_ATTEMPTS = 60
# A file that its service will not take must not hold up the reports behind it for days.
FILE_ATTEMPTS = 10

_CHECK_EVERY_S = 0.05
_RETRY_S = 1.0
_DROP_EVERY_S = 1.0
_LEAST_BACKOFF_MS = 100
_ATTEMPTS_AT_EXIT = 3
_CROWDED = "Dropped: reports were made faster than the channel took them."


class Courier:
    """Delivers at least once: a report is marked as sent afterwards, so a crash in between sends it twice."""

    def __init__(self, state: State, log: Log) -> None:
        self._state = state
        self._log = log
        self._secrets = channels.secrets_of(state)
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._busy: set[str] = set()
        self._patience_ms: float | None = None
        self._sent_at = -math.inf
        self._paced_until = 0.0
        self._thread = threading.Thread(target=self._dispatch, name="courier", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def close(self, patience_s: float, stopping: Callable[[], bool] = lambda: False) -> None:
        """Send what is due, and stop. Each delivery restarts the `patience_s` timeout, unless `stopping` is true."""
        deadline = time.monotonic() + patience_s
        self._patience_ms = patience_s * 1000
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(_CHECK_EVERY_S)
            if not stopping():
                deadline = max(deadline, self._sent_at + patience_s)
        self._closed.set()
        self._wake.set()
        # A command prints only errors. Unsent reports count as an error, unless a running `serve` will send them.
        level: Level = "info" if self._state.alive(SERVE) else "error"
        with suppress(StoreError):
            for report in outbox.heads(self._state.store):
                if until := self._quiet_until(report.channel):
                    self._log.write("info", "reports_postponed", channel=report.channel, until=format_local(until))
                    continue
                fate = "The next scheduler to run sends them."
                self._log.write(level, "reports_waiting", channel=report.channel, error=report.error, note=fate)

    def _dispatch(self) -> None:
        with closing(self._state.store):
            while not self._closed.is_set():
                self._wake.clear()
                patience_ms = self._patience_ms
                try:
                    waiting = outbox.heads(self._state.store)
                    for report in waiting:
                        self._postpone(report.channel)
                except StoreError:
                    self._closed.wait(_RETRY_S)
                    continue
                if patience_ms is not None:
                    waiting = [report for report in waiting if self._worth_waiting_for(report, patience_ms)]
                    if not waiting and not self._busy:
                        return
                for report in waiting:
                    if report.channel not in self._busy and not self._due_in(report):
                        self._busy.add(report.channel)
                        threading.Thread(target=self._serve, args=[report.channel], name="channel", daemon=True).start()
                soonest = min(filter(None, map(self._due_in, waiting)), default=math.inf) / 1000
                # A busy leader wakes this thread after every tick, so pause first to keep it from spinning.
                self._closed.wait(_CHECK_EVERY_S)
                self._wake.wait(min(soonest - _CHECK_EVERY_S, _RETRY_S) if waiting else None)

    def _due_in(self, report: Report) -> int:
        now = self._state.clock()
        # Recompute the quiet hours, since the settings may have changed after the report was postponed.
        if (until := self._quiet_until(report.channel)) and messages.can_wait(report, until):
            return max(until - now, 1)
        stepped_back = now < report.updated_at
        return 0 if stepped_back or not report.attempts else max(report.due_at - now, 0)

    def _quiet_until(self, name: str) -> int | None:
        """When the channel's quiet hours end, or None. Telegram has none, since it can deliver silently."""
        settings = self._state.settings
        return None if channels.is_telegram(settings, name) else messages.quiet_hours_end(settings, self._state.clock())

    def _postpone(self, name: str) -> None:
        store = self._state.store
        if (until := self._quiet_until(name)) and not outbox.is_postponed(store, name, until):
            with store.transaction():
                outbox.postpone(store, name, until)
            self._drop_surplus(name)

    def _worth_waiting_for(self, report: Report, patience_ms: float) -> bool:
        wait = self._due_in(report)
        return not wait or (wait < patience_ms and report.attempts < _ATTEMPTS_AT_EXIT)

    def _serve(self, name: str) -> None:
        """Send a channel's due reports, under a lock because two leaders may overlap."""
        lock_name = f"courier-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        try:
            if lock := Lock.take(self._state.directory, lock_name):
                with lock, closing(self._state.store):
                    self._send_due(name)
        except Exception as error:
            self._log.write("error", "courier_failed", channel=name, error=self._secrets.redact(str(error)))
            self._closed.wait(10 * _RETRY_S)
        finally:
            self._busy.discard(name)
            self._wake.set()

    def _send_due(self, name: str) -> None:
        store, dropped_at = self._state.store, -math.inf
        with ExitStack() as opened:
            connect = cache(lambda: opened.enter_context(closing(channels.connect(self._state, name))))
            while not self._closed.is_set():
                if time.monotonic() - dropped_at >= _DROP_EVERY_S:
                    self._drop_surplus(name)
                    dropped_at = time.monotonic()
                report = outbox.head(store, name)
                if not report or self._due_in(report):
                    return
                if self._is_obsolete(report):
                    with store.transaction():
                        outbox.withdraw(store, report)
                    continue
                try:
                    channel = connect()
                    if isinstance(channel, Bot) and not self._wait_for_rate_limit():
                        return
                    message = messages.message(self._state, self._secrets, report, with_styles=isinstance(channel, Bot))
                    record = partial(self._record_sent, report, channel.send(message), message.uncut)
                    self._sent_at = time.monotonic()
                except (TickworkError, OSError) as error:
                    refusal = error if isinstance(error, Undelivered) else Undelivered(str(error))
                    record = partial(self._record_refusal, report, refusal)
                self._commit(record)

    def _is_obsolete(self, report: Report) -> bool:
        """Whether the report asks for an approval that is no longer pending."""
        if not (asked := report.extras.approval):
            return False
        return all(each.state != "pending" for each in approvals.find(self._state.store, asked, self._state.clock()))

    def _wait_for_rate_limit(self) -> bool:
        """Wait until Telegram's rate limit allows a message. False if the courier was closed meanwhile."""
        now = time.monotonic()
        self._paced_until = max(self._paced_until, now) + SPACING_S
        return not self._closed.wait(self._paced_until - _BURST * SPACING_S - now)

    def _drop_surplus(self, name: str) -> None:
        """Drop the oldest reports and files of a channel that has more waiting than its limits allow."""
        store, now = self._state.store, self._state.clock()
        surplus = outbox.surplus(store, name)
        for part in store.in_parts(surplus, 2000):
            with store.transaction():
                outbox.drop(store, name, part, _CROWDED, now)
        if surplus:
            self._log.write("warning", "reports_dropped", channel=name, count=len(surplus), error=_CROWDED)
        if count := outbox.drop_surplus_files(store, name, f"\n\n{notices.NO_FILE}"):
            self._log.write("warning", "report_files_dropped", channel=name, count=count, error=_CROWDED)

    def _commit(self, record: Callable[[], None]) -> None:
        """Retry until the delivery's outcome is stored. Otherwise the same report would be sent again and again."""
        while True:
            with suppress(StoreError):
                with self._state.store.transaction():
                    record()
                return
            if self._closed.wait(_RETRY_S):
                return

    def _record_sent(self, report: Report, message_id: int, uncut: str | None) -> None:
        store, now = self._state.store, self._state.clock()
        outbox.note_attempt(store, report.seq, None, now)
        if report.message_id is not None or not outbox.note_text_sent(store, report.seq, message_id, uncut):
            outbox.end(store, [report.seq], None, now)
            self._log.write("info", "report_sent", channel=report.channel)

    def _record_refusal(self, report: Report, refusal: Undelivered) -> None:
        store, now, name, attempts = self._state.store, self._state.clock(), report.channel, report.attempts + 1
        error, oldest, give_up = str(refusal), now - limits.REPORT_RETRY_MS, refusal.permanent
        if report.message_id is not None:
            error = f"The report arrived, but not its file. {error}"
            give_up |= attempts >= FILE_ATTEMPTS and not refusal.wait_ms and outbox.count_waiting(store, name) > 1
        if give_up:
            outbox.note_attempt(store, report.seq, error, now)
            outbox.end(store, [report.seq], error, now)
            self._log.write("error", "report_failed", channel=name, error=error)
            return
        asked = min(refusal.wait_ms, limits.DAY_MS)
        wait = max(backoff(self._state.settings.tasks, attempts), asked, _LEAST_BACKOFF_MS)
        outbox.note_attempt(store, report.seq, error, now, due_at=now + wait)
        if report.created_at <= oldest and attempts >= LEAST_ATTEMPTS:
            stale = outbox.made_by(store, name, oldest)
            error = f"Given up after {format_duration(limits.REPORT_RETRY_MS)}. {error}"
            outbox.drop(store, name, stale, error, now)
            self._log.write("error", "reports_dropped", channel=name, count=len(stale), error=error)
        elif attempts.bit_count() == 1:
            self._log.write("warning", "report_delayed", channel=name, attempts=attempts, error=error)
