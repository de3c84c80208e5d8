"""A cancellation token, with which one thread can end another thread's blocking wait."""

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
        """Register a callback. If the token is already cancelled, the callback runs at once."""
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
    """Register a callback with the current context's token. Without a token, this does nothing."""
    if cancellation := current.get(None):
        cancellation.on_cancel(callback)
