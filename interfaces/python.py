"""The `Scheduler` that programs import. It joins the service to the Telegram chat, which is built on the service."""

from ..scheduler import service
from .telegram import answer


class Scheduler(service.Scheduler):
    __doc__ = service.Scheduler.__doc__
    _answer = staticmethod(answer)
