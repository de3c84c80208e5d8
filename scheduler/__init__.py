"""Decide: schedules, policies, settings, the service, the leader and reports. The names here are the Python API."""

from typing import TYPE_CHECKING

from ..common.errors import BadInput, Conflict, Forbidden, NotFound, StoreError, TickworkError, Waiting
from ..common.records import Approval, At, Cron, Drain, Every, NewTask, Run, Session, Step, Task
from .requests.lookup import Page, Part
from .service import Created, Discarded, Scheduler

if TYPE_CHECKING:
    from .requests.trials import Candidate, Case, Trial
else:

    def __getattr__(name: str) -> object:
        """Load a trial's records on first use, so that quick commands do not import all that a trial needs."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .requests import trials

        return getattr(trials, name)


__all__ = [
    "Approval",
    "At",
    "BadInput",
    "Candidate",
    "Case",
    "Conflict",
    "Created",
    "Cron",
    "Discarded",
    "Drain",
    "Every",
    "Forbidden",
    "NewTask",
    "NotFound",
    "Page",
    "Part",
    "Run",
    "Scheduler",
    "Session",
    "Step",
    "StoreError",
    "Task",
    "TickworkError",
    "Trial",
    "Waiting",
]
