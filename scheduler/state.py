"""What every part of the scheduler works on: a state directory, its settings, its store and a clock."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..common import locks
from ..store.database import Store
from .settings.blocks import Settings


@dataclass
class State:
    """`settings` is replaced when `serve` reloads them, so read it afresh for each request."""

    directory: Path
    settings: Settings
    store: Store
    clock: Callable[[], int]

    def alive(self, name: str) -> bool:
        return locks.alive(self.directory, name)

    def liveness(self, name: str) -> locks.Liveness:
        return locks.liveness(self.directory, name)

    def wake_leaders(self) -> None:
        locks.wake(self.directory)
