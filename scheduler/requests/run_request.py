"""A caller's request that some tasks be run: which tasks it covers, and how far they have got."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from ...common.errors import Conflict, StoreError, Waiting
from ...common.locks import SERVE, Lock
from ...common.records import Drain
from ...store import chains as stored_chains
from ...store import queue, run_requests, tasks
from ...store.queue import FOREVER, Hold
from ...store.rows import Row
from ...store.run_requests import Bound
from ..lifecycle import waits
from ..settings import config
from ..state import State
from ..writer import Writer, writing
from . import abilities, actions, lookup
from .rights import Caller

HOLD_PATIENCE_MS = 5000
BUSY_PATIENCE_MS = 300_000
LOOK_S = 0.2
# A follower joins a request when its parent ends. Tasks in any other kind of wait must be looked up.
_PARKING = [kind for kind in waits.WAITS if kind != "task"]


class RunRequest:
    """Stored for the length of a `with` block. Leaving the block cancels no task.

    `select` picks the tasks in `scope`. With `one_pass`, the request does not wait for retries.
    """

    def __init__(
        self, state: State, scope: run_requests.Scope, select: Callable[[], Sequence[Bound]], *, one_pass: bool = False
    ) -> None:
        self.state = state
        self._scope = scope
        self._select = select
        self._one_pass = one_pass
        self._cursor = 0
        self._looked_at = 0.0

    def __enter__(self) -> Self:
        state, store = self.state, self.state.store
        self._lock = Lock.new(state.directory)
        self.name = self._lock.name
        try:
            self._mark = run_requests.mark(store)
            bounds = self._select()
            self._began = state.clock()
            for part in store.in_parts(bounds, run_requests.PART):
                with writing(store, lambda: self._began) as writer:
                    writer.request(self.name, part, self._began if self._one_pass else FOREVER)
                    queue.reconsider_holds(store, self._began)
                state.wake_leaders()
            if stored_chains.exist(store) and not self._one_pass:
                self._catch_up_with_chains()
        except BaseException:
            self._lock.release()
            raise
        return self

    def _catch_up_with_chains(self) -> None:
        """Add the followers of tasks that ended while the request was being stored. Later ones join as they end."""
        store = self.state.store
        with writing(store, self.state.clock) as writer:
            below = stored_chains.below(store, run_requests.have_run(store, self.name, self._mark))
            writer.request(self.name, run_requests.of_tasks(store, [child.seq for child in below], writer.now))
        self.state.wake_leaders()

    def __exit__(self, *_: object) -> None:
        state = self.state
        # If the store fails here, the next leader removes the request.
        with self._lock, suppress(StoreError):
            while self.name in run_requests.requests(state.store):
                with writing(state.store, state.clock) as writer:
                    more = writer.withdraw(self.name)
                if more:
                    state.store.make_way()

    def poll(self) -> bool:
        """Whether the work is done. Raises `Waiting` if all that is left will be blocked for a long time."""
        store = self.state.store
        session = run_requests.first_open(store, self.name, self._cursor)
        if session is None and self._cursor and stored_chains.exist(store):
            session = run_requests.first_open(store, self.name, 0)  # A chain may have gone back to an earlier one.
        if session is None:
            return not self._awaits_parked()
        self._cursor = session
        if time.monotonic() - self._looked_at < LOOK_S:
            return False
        if self._blocked():
            return True
        self._looked_at = time.monotonic()
        return False

    def stalled(self) -> str | None:
        """A sentence on the stopped process, approval or provider batch that holds up the work, if any."""
        state = self.state
        head = queue.head(state.store, self._cursor)
        # A drain shows its batches in its progress line, so only a single task's batch is named here.
        worth_telling = [*waits.ENDED_BY_OWNER, *["batch"] * bool(self._scope.task)]
        if head and head.wait_kind in worth_telling and self._awaits(head) and (blocker := waits.blocker(head, ())):
            return blocker.sentence
        return waits.stalled(state, self._cursor) if self._cursor else None

    def agents(self) -> set[str]:
        """The agents of the tasks that are next in this request."""
        return {ready.agent for ready in queue.ready_queues(self.state.store) if ready.requester == self.name}

    def counts(self) -> Drain:
        return run_requests.tally(self.state.store, self.name, self._mark)

    def remaining(self) -> int:
        store = self.state.store
        return run_requests.remaining(store, self.name) + run_requests.parked(store, self._scope, _PARKING)[1]

    def cost_usd(self) -> float:
        return run_requests.cost(self.state.store, self.name, self._mark)

    def still_queued(self) -> str:
        count = self.remaining()
        return "1 task is still queued." if count == 1 else f"{count:,} tasks are still queued."

    def _awaits_parked(self) -> bool:
        """Whether any task is waiting outside the queue. Raises `Waiting` if the command should not wait for it."""
        store = self.state.store
        first, _ = run_requests.parked(store, self._scope, _PARKING)
        if first and (blocker := waits.blocker(parked := tasks.get(store, first), ())):
            if self._awaits(parked):
                return True
            raise Waiting(f"{blocker.sentence}\n{self.still_queued()}")
        for row in tasks.get_many(store, [self._scope.task or 0]):
            if row.wait_kind == "task" and (not row.chain_root or stored_chains.open_slot(store, row.chain_root)):
                raise Waiting(f"{waits.about_chain(self.state, row)} Nothing before it is due.")
        return False

    def _blocked(self) -> bool:
        """Raise `Waiting` if every session is blocked and one is blocked for long.

        Returns True if this is one pass, and it is left only with tasks that wait outside a hold or for a busy server.
        """
        state, now = self.state, self.state.clock()
        in_force, first = waits.holds_in_force(state), queue.head(state.store, self._cursor)
        # If the first session can go on, there is no need to read the others.
        if not first or not waits.blocker(first, in_force) or (first.wait_kind == "batch" and not self._one_pass):
            return False
        found = []
        for head, running in run_requests.open_heads(state.store, self.name):
            blocker = None if running else waits.blocker(row := tasks.get(state.store, head), in_force)
            if not blocker or blocker.until <= now or self._has_fallback(row, in_force):
                return False
            found.append(blocker)
        for blocker in found:
            if self._gives_up_on(blocker, now):
                raise Waiting(f"{blocker.sentence}\n{self.still_queued()}")
        return self._one_pass and all(not isinstance(each.cause, Hold) or each.cause.busy for each in found)

    def _has_fallback(self, row: Row, in_force: list[Hold]) -> bool:
        """Whether a fallback that is worth waiting for takes the task over, now or after the takeover delay."""
        state, now = self.state, self.state.clock()
        able = [] if row.wait_kind else abilities.able_fallbacks(state.store, state.settings, row)
        takers = waits.takers(row, able, in_force, state.settings, now + waits.TAKEOVER_MS)
        blockers = [waits.blocker(replace(row, agent=name), in_force) for name in takers]
        return any(not each or not self._gives_up_on(each, now) for each in blockers)

    def _awaits(self, row: Row) -> bool:
        awaited = row.wait_kind and waits.WAITS[row.wait_kind].awaited
        return awaited == "always" or (awaited == "under_serve" and self.state.alive(SERVE))

    def _gives_up_on(self, blocker: waits.Blocker, now: int) -> bool:
        if not isinstance(hold := blocker.cause, Hold):
            return not self._awaits(hold)
        stuck_since = max(hold.since, self._began)
        if hold.busy:
            # If the provider has announced a wait that is too long, give up at once.
            return not self._one_pass and (hold.until if hold.announced else now) - stuck_since >= BUSY_PATIENCE_MS
        return hold.daily or now - stuck_since >= HOLD_PATIENCE_MS


def select_task(state: State, caller: Caller, seq: int, change: actions.Change) -> Sequence[run_requests.Bound]:
    config.require_agreement(
        state.directory, state.settings, lambda: [row.agent for row in tasks.get_many(state.store, [seq])]
    )
    bounds = []

    def change_and_note(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
        row = change(state, caller, row, writer)
        if row.position is not None and not _is_between_slots(state, row):
            bounds.append((row.session, max(row.position, row.slot), row.seq))
        return row

    actions.apply(state, caller, [seq], change_and_note)
    store = state.store
    for row in tasks.get_many(store, [seq]) if stored_chains.exist(store) else ():
        # Followers that become due later join the request when their parents end.
        bounds += run_requests.of_tasks(store, lookup.chain_members(store, row), state.clock())
        if not bounds and _is_between_slots(state, row):
            name = tasks.label(store, seq)
            cause = f"The chain of {name} is still on its last slot, and waits for a task that is not due."
            raise Conflict(f"{cause} `tickwork task show {row.id}` draws it.")
    return bounds


def _is_between_slots(state: State, row: Row) -> bool:
    """Whether this root's last slot is still going through its chain. The caller then waits for that slot."""
    return row.phase == "scheduled" and stored_chains.open_slot(state.store, row.seq) is not None


def select_due(
    state: State,
    caller: Caller,
    note: Callable[[str], None],
    scope: run_requests.Scope,
    *,
    limit: int | None = None,
    later: bool | None = None,
) -> Sequence[run_requests.Bound]:
    """Select the due tasks. Future tasks are run too if `later` is true, and counted in a note if it is false."""
    if not state.settings.tasks.enabled:
        note("tasks.enabled is off, so nothing was run.")
        return []
    if scope.session == 0:
        note("There is no such session. `tickwork session list` shows them.")
    config.require_agreement(state.directory, state.settings, lambda: run_requests.agents(state.store, scope))
    if tasks.loaders(state.store):
        from .loading import finish_dead_loads

        finish_dead_loads(state)
    future = {} if later is None else run_requests.for_later(state.store, scope, state.clock())

    def make_due(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
        return actions.make_due(state, caller, row, writer, rank=future[row.seq])

    if later:
        actions.apply(state, caller, list(future), make_due)
    elif future:
        note(f"Left alone: {len(future):,} for later. --include-future runs them too.")
    return run_requests.due(state.store, scope, state.clock(), limit)


def leave_to_serve(state: State, bounds: Sequence[run_requests.Bound]) -> None:
    """Leave the work to `serve`, with nobody waiting for it."""
    with writing(state.store, state.clock) as writer:
        writer.request(SERVE, bounds)
        queue.reconsider_holds(state.store, writer.now)
    state.wake_leaders()
