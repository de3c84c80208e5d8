"""Tickwork's Python API: `from tickwork import Scheduler, NewTask`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .interfaces.awaitable import AsyncScheduler as AsyncScheduler
    from .interfaces.python import Scheduler as Scheduler
    from .scheduler import *  # type: ignore[assignment]  # noqa: F403
    from .workers.agents.python import *  # noqa: F403
else:
    _ELSEWHERE = {
        "AsyncScheduler": ".interfaces.awaitable",
        "Scheduler": ".interfaces.python",
        **dict.fromkeys(("Exchange", "RetryableError", "Turn"), ".workers.agents.python"),
    }

    def __getattr__(name: str) -> object:
        """Loads the API on first use, since every worker imports this package and needs none of it."""
        if name == "__all__":
            return sorted({*import_module(".scheduler", __name__).__all__, *_ELSEWHERE})
        if name[0].isupper():
            return getattr(import_module(_ELSEWHERE.get(name, ".scheduler"), __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
