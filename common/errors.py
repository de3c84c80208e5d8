"""Errors that are meant for a person or a model: each message gives the value, the cause and the fix."""

from .records import Drain


class TickworkError(Exception):
    """`param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BadInput(TickworkError):
    pass


class NotFound(TickworkError):
    pass


class Forbidden(TickworkError):
    """The caller lacks the rights."""


class Conflict(TickworkError):
    """The request does not fit the present state, such as an edit of a cancelled task."""


class Waiting(TickworkError):
    """The caller stopped waiting, and the work is still queued. `counts` has what was done until then."""

    counts = Drain()


class StoreError(TickworkError):
    """The database cannot be read or written."""
