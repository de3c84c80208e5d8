"""A self-hosted server that has so many places, and queues the rest. Times are seconds, real or simulated."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

MEAN_TOKENS = 110


@dataclass(frozen=True)
class Machine:
    """A call of the mean length takes `call_s` when it has the machine to itself."""

    places: int
    call_s: float = 0.5
    tokens: tuple[int, int] = (20, 200)
    """The shortest answer and the longest."""
    halved_at: float = math.inf
    """Calls share a processor, and each runs at half speed beside this many others."""
    crowded_at: float = math.inf
    """Beyond this many calls, each doubling of their number also wastes a tenth of the processor."""
    closes: bool = False
    """It has no queue, and closes the connection of a call that finds no place."""

    def speed(self, calls: int) -> float:
        return 0.9 ** math.log2(max(1, calls / self.crowded_at)) / (1 + (calls - 1) / self.halved_at)

    def best_rate(self) -> float:
        """Seconds of work in a second, at the best number of calls in flight."""
        return max(calls * self.speed(calls) for calls in range(1, self.places + 1))

    def length(self, row: int) -> int:
        """A row's answer is as long whoever asks, and in whatever order."""
        return random.Random(row).randint(*self.tokens)

    def work_s(self, tokens: float) -> float:
        return self.call_s * tokens / MEAN_TOKENS


class Queue:
    """Call `advance` before `add`, and at `next_end`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._waiting: deque[tuple[float, Callable[[], object], Callable[[], bool]]] = deque()
        self._running: list[tuple[float, int, Callable[[], object]]] = []
        self._now = self._progress = 0.0
        self._numbers = count()

    def add(self, work_s: float, answer: Callable[[], object], gone: Callable[[], bool] = lambda: False) -> bool:
        """Whether the call was taken. It is dropped if its caller has `gone` by its turn."""
        if self.machine.closes and len(self._running) >= self.machine.places:
            return False
        self._waiting.append((work_s, answer, gone))
        self._fill()
        return True

    def next_end(self) -> float:
        if not self._running:
            return math.inf
        return self._now + (self._running[0][0] - self._progress) / self.machine.speed(len(self._running))

    def advance(self, now: float) -> None:
        while (end := self.next_end()) <= now:
            self._now, (self._progress, _, answer) = end, heapq.heappop(self._running)
            answer()
            self._fill()
        if self._running:
            self._progress += (now - self._now) * self.machine.speed(len(self._running))
        self._now = now

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self.machine.places:
            work_s, answer, gone = self._waiting.popleft()
            if not gone():
                heapq.heappush(self._running, (self._progress + work_s, next(self._numbers), answer))
