"""One tick's work. It starts from a copy of the leader's memory, and counts only if the commit succeeds."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field

from ...common.installation import installed
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import Down, Drop, Permit, PermitRequest
from ..accounts.ledger import Ledger, Today
from ..accounts.permits import AnswerLengths
from ..lifecycle import policies
from ..lifecycle.policies import Verdict
from ..settings.blocks import Settings
from ..writer import Writer
from .events import ActiveSession, Events
from .holds import CurrentHolds


class Funded(NamedTuple):
    """A call that may be made as far as money goes."""

    active: ActiveSession
    request: PermitRequest
    permit: Permit


class Memory(Struct):
    """What a leader carries from one tick to the next. Runs are known by their numbers."""

    active: dict[int, ActiveSession] = {}
    strikes: Counter[str] = field(default_factory=Counter)
    requests: dict[int, PermitRequest] = {}
    """The latest of each run."""
    unfunded: dict[int, PermitRequest] = {}
    """Model calls that wait for money to be set aside."""
    reserved: dict[int, Permit] = {}
    """The calls for which money is set aside."""
    lengths: AnswerLengths = field(default_factory=AnswerLengths)
    """Not copied, since an answer that a failed tick counts twice does no harm."""

    def copy(self) -> "Memory":
        return Memory(
            self.active.copy(),
            self.strikes.copy(),
            self.requests.copy(),
            self.unfunded.copy(),
            self.reserved.copy(),
            self.lengths,
        )


class UnitOfWork:
    """`writer` takes what goes to the store, `messages` what goes to each worker, and `events` what goes to the log."""

    def __init__(self, store: Store, settings: Settings, now: int, leader: str, memory: Memory) -> None:
        self.store = store
        self.settings = settings
        self.now = now
        self.leader = leader
        self.memory = memory = memory.copy()
        self.active = memory.active
        self.writer = Writer(store, now, leader)
        self.messages: dict[str, list[Down]] = defaultdict(list)
        self.events = Events(errors=self.writer.damage)
        self.today = Today(store, settings.budget, now)
        self.holds = CurrentHolds(store, settings.tasks, self.today, now, memory.strikes, self.events)
        self.funded: list[Funded] = []
        self.between_turns: list[ActiveSession] = []
        self.wake_at = now + settings.tasks.scheduler_tick_ms

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.store, self.today)

    def wake_by(self, at: int) -> None:
        self.wake_at = min(self.wake_at, at)

    def release(self, active: ActiveSession) -> None:
        self.writer.release(active.row.session)
        if active.rest:
            self.messages[active.run.worker].append(Drop(active.row.session))

    def block(self, row: Row, error: Exception) -> None:
        """For a task that cannot be decided, and has no run open."""
        self.writer.conclude(row, policies.unstarted(row, self.set_aside(row, error)))

    def set_aside(self, row: Row, error: Exception) -> Verdict:
        if installed.changed(thorough=True):
            raise error  # An import that an upgrade broke is no fault of the task's.
        return self.writer.set_aside(row, error)
