"""The public `Scheduler`: the service plus the Telegram handler, which the service itself may not import."""

from ..scheduler import service
from .telegram import answer


class Scheduler(service.Scheduler):
    __doc__ = service.Scheduler.__doc__
    _answer = staticmethod(answer)
