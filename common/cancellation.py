"""Let one thread end another's wait."""

import threading
from collections.abc import Callable
from contextvars import ContextVar


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[], object]] | None = []

    @property
    def cancelled(self) -> bool:
        return self._callbacks is None

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """It is called at once if the cancel came first."""
        with self._lock:
            if self._callbacks is None:
                callback()
            else:
                self._callbacks.append(callback)

    def cancel(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback()


current: ContextVar[Cancellation] = ContextVar("cancellation")


def on_cancel(callback: Callable[[], object]) -> None:
    """Does nothing unless the caller runs on behalf of something that can be cancelled."""
    if cancellation := current.get(None):
        cancellation.on_cancel(callback)
