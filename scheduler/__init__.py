"""Decide: schedules, policies, settings, the service, the leader and reports. The names here are the Python API."""

from ..common.errors import BadInput, Conflict, Forbidden, NotFound, StoreError, TickworkError, Waiting
from ..common.records import Approval, At, Cron, Drain, Every, NewTask, Run, Session, Step, Task
from .requests.lookup import Page, Part
from .requests.trials import Candidate, Case, Trial
from .service import Created, Discarded, Scheduler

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
