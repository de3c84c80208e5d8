"""`tickwork serve` as its HTTP server sees it: the leader's log, metrics and health, and deliveries to webhooks."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from ..common.errors import StoreError, TickworkError
from ..common.records import Task
from . import webhooks
from .diagnostics import obstacles
from .diagnostics.checks import ServerChecks
from .diagnostics.obstacles import Obstacle
from .leader.server import Server
from .service import Scheduler
from .settings.blocks import Webhook

if TYPE_CHECKING:
    from .reports.listener import Answer


class TooFrequent(TickworkError):
    def __init__(self, per_minute: int, wait_s: int) -> None:
        super().__init__(f"This webhook takes {per_minute} deliveries a minute. Try again in {wait_s} s.")
        self.wait_s = wait_s


class Daemon:
    """`answer` handles what the owner sends in Telegram."""

    def __init__(self, scheduler: Scheduler, answer: "Answer | None" = None) -> None:
        self.scheduler = scheduler.acting_for("http")
        self._state = scheduler.state
        server = Server(self._state, answer)
        self.run, self.trouble, self.log, self.metrics = server.run, server.trouble, server.log, server.metrics
        self._servers = ServerChecks(self._state)
        self._rate = webhooks.DeliveryRate()

    def log_broken_webhooks(self) -> None:
        """Log unusable webhooks. `serve` starts all the same, since refusing would stop every other task."""
        for problem in webhooks.problems(self._state):
            self.log.write("error", "webhook_unusable", error=problem)

    def keep_thread_light(self) -> None:
        """Give this thread's connection to the store a small cache."""
        self._state.store.cache_little()

    def obstacles(self) -> list[Obstacle]:
        """The store's obstacles, plus those that only this process knows. A broken store leaves just the latter."""
        found = [Obstacle("leader", trouble)] if (trouble := self.trouble()) else []
        with suppress(StoreError):
            found += obstacles.current(self.scheduler, self._servers.latest())
        return list({each.text: each for each in found}.values())

    def webhook(self, name: str) -> Webhook:
        return webhooks.find(self._state, name)

    def deliver(
        self, name: str, webhook: Webhook, headers: Mapping[str, str], parse: Callable[[], object]
    ) -> Task | str:
        """Create the task for an authenticated delivery, or return why it is ignored. `parse` returns its body."""
        try:
            body = parse()
            # Filter before the rate limit, so that unwanted events cannot crowd out wanted ones.
            if reason := webhooks.reason_to_ignore(name, webhook, body, headers):
                self.log.write("info", "delivery_ignored", webhook=name, cause=reason)
                return reason
            if wait_s := self._rate.take(name, webhook.per_minute, time.monotonic()):
                raise TooFrequent(webhook.per_minute, wait_s)
            return self.scheduler.view(webhooks.deliver(self._state, name, webhook, body, headers))
        except TickworkError as error:
            # Few senders show the answer to anyone, and GitHub does not try again, so this may be the only trace.
            self.log.write("warning", "delivery_refused", webhook=name, error=str(error))
            raise
