"""Choose what starts now: count the free room, make the last checks on each task, and open its run."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...common import limits
from ...common.errors import StoreError
from ...common.locks import Liveness
from ...common.records import POLL_AGENT, Cron, Options, Step, Wait
from ...common.stamps import new_id
from ...common.text import one_line
from ...store import accounts, batches, groups, queue, runs, sessions, tasks, threads, trials
from ...store.database import as_json
from ...store.queue import Owned, Reach, ReadyQueue, Taken
from ...store.rows import Isolation, Row, read_options
from ...workers.protocol import Batch, Drop, Failure, Go, Input, TurnSpec
from ...workers.specs import POLL, Kind
from ..groups import once
from ..lifecycle import approvals, deadlines, inputs, notices, placeholders, policies, transitions, waits
from ..pacing.limiter import PacedEndpoint
from ..requests import abilities, lookup
from ..settings.blocks import Settings
from . import branches
from .takeover import Takeovers
from .unit_of_work import ActiveSession, UnitOfWork, WorkerPool

_UNLIMITED = 2**31
_POLL_MS = 600_000
_SIBLING_MS = 1000
_LIGHT_GRANTS = {"read", "write", "tasks", "fetch"}
_likeness = attrgetter("agent", "backlog", "capped", "isolation")
"""Tasks that are alike in these wait in one ready queue."""
_traits = attrgetter("row.agent", "row.capped", "row.isolation", "probe", "spawns")


class Capacity:
    """Counts the turns in flight, to tell how many more may start. `elsewhere` are those of other leaders."""

    def __init__(
        self,
        work: UnitOfWork,
        pool: WorkerPool,
        endpoint: Callable[[str], PacedEndpoint | None],
        elsewhere: Sequence[Owned],
    ) -> None:
        self._work = work
        self._pool = pool
        self._endpoint = cache(endpoint)
        self._started: Counter[PacedEndpoint | None] = Counter()
        self.in_flight: Counter[str] = Counter()
        self._spawning: Counter[str] = Counter()
        self._probing: set[str] = set()
        self._capped = self._solo = 0
        # Hundreds may be in flight at every tick, so those that are alike are counted together.
        for traits, turns in Counter(map(_traits, work.active.values())).items():
            self._add(turns, *traits)
        for each in elsewhere:
            self._add(1, each.agent, each.capped, each.isolation, False, not work.settings.kind_of(each.agent).confined)
        free = work.settings.workers.most_turns - self.in_flight.total()
        self.free = min(free, work.settings.tasks.scheduler_batch or free)
        self.more_next_tick = self.free < free

    def room(self, task: Row | ReadyQueue) -> int:
        """How many more turns of tasks like this one may start."""
        work = self._work
        room = min(self.free, work.settings.max_concurrent.get(task.agent, _UNLIMITED) - self.in_flight[task.agent])
        # Whether a queued task starts processes is unknown until it is read, so judge by the agent's turns in flight.
        if self._spawning[task.agent] or not work.settings.kind_of(task.agent).confined:
            room = min(room, work.settings.workers.most_spawning_turns - self._spawning.total())
        if not task.answered and (endpoint := self._endpoint(task.agent)):
            room = min(room, endpoint.room(work.now, backlog=task.backlog) - self._started[endpoint])
        if task.capped:
            room = min(room, work.today.capped_turns_left - self._capped)
        if task.isolation == "solo":
            room = min(room, 1 - self._solo)
        if blocker := work.holds.blocker(task):
            room = min(room, blocker.until <= work.now and task.agent not in self._probing)
        if room > 0 and (on_workers := self._pool.room(isolated=task.isolation != "none")) is not None:
            room = min(room, on_workers)
        return room

    def count(self, task: Row | ReadyQueue, *, probe: bool = False, spawns: bool = False) -> None:
        self.free -= 1
        self._started[self._endpoint(task.agent)] += 1
        self._add(1, task.agent, task.capped, task.isolation, probe, spawns)

    def _add(self, turns: int, agent: str, capped: bool, isolation: Isolation, probe: bool, spawns: bool) -> None:
        self.in_flight[agent] += turns
        if capped:
            self._capped += turns
        if isolation == "solo":
            self._solo += turns
        if spawns:
            self._spawning[agent] += turns
        if probe:
            self._probing.add(agent)


class _Plan(Struct, gc=False):
    """How the tasks with one agent and one set of options are run. A backlog's tasks mostly share theirs."""

    kind: Kind
    options: Options
    timeout_ms: int
    spawns: bool
    """The turn may start processes, for its agent, a guard or a tool.

    Reading attachments counts too, as it is as heavy.
    """


def _plan(settings: Settings, agent: str, options_json: str) -> _Plan:
    kind, options = settings.kind_of(agent), read_options(options_json)
    if kind is POLL:
        return _Plan(kind, Options(), _POLL_MS, False)
    guarded = options.run_if or options.if_changed or options.check or options.worktree
    spawns = (
        not kind.confined or kind.coding or guarded or options.attach or not _LIGHT_GRANTS.issuperset(options.grants)
    )
    return _Plan(kind, options, options.timeout_ms or settings.timeout_ms(kind), bool(spawns))


class Takeover(NamedTuple):
    own_agent: str
    warnings: tuple[str, ...]


class Admitted(Struct, gc=False):
    """A task that may start, with the steps that earlier attempts at its slot committed, and its inputs."""

    row: Row
    steps: tuple[Step, ...]
    inputs: tuple[Input, ...]
    call: batches.Call | None
    """The turn's next call, if it had been left to a provider's batch."""
    values: dict[str, str]
    takeover: Takeover | None = None


class Gates:
    def __init__(self, work: UnitOfWork) -> None:
        self._work = work
        self._spent: dict[tuple[object, ...], accounts.Account | None] = {}

    def admit(self, row: Row, *, deleted: bool) -> Admitted | None:
        """Make the last checks on a task. None if it does not start. `deleted` says that its session was deleted."""
        work = self._work
        if deleted and row.recurring:
            sessions.revive(work.store, row.session)
        elif deleted:
            cause = f"session_not_found: {sessions.id_of(work.store, row.session)}"
            work.writer.fail_unstarted(row, "blocked", Failure("session", cause))
            return None
        # Nothing is charged while tasks are claimed, so one answer serves all members of a group.
        if (sharing := (row.group_id, row.payer and row.seq, row.backlog)) not in self._spent:
            self._spent[sharing] = work.ledger.first_spent(work.ledger.shared_by(row), backlog=row.backlog)
        if not row.answered and (spent := self._spent[sharing]):
            self._stop_at_limit(row, spent)
            return None
        try:
            return self._admit(row)
        except StoreError:
            raise
        except inputs.UnusableInput as error:
            work.writer.fail_unstarted(row, "failed", Failure("tool", str(error)))
        except Exception as error:
            work.block(row, error)
        return None

    def _admit(self, row: Row) -> Admitted | None:
        work, writer, options = self._work, self._work.writer, row.options
        if (call := batches.call_of(work.store, row) if row.turn else None) and call.state in ("gathered", "sent"):
            # It was paused and resumed while its call waited.
            writer.save(transitions.suspend(row, Wait("batch", call.agent)))
            return None
        verdict = policies.choose_slot(row, work.now) if row.schedule_json else None
        # Read here, since steps that cannot be read would otherwise fail this tick and every later one.
        steps = sessions.steps_of_turn(work.store, row.turn) if row.turn else ()
        if verdict:
            writer.conclude(row, verdict)
            if verdict.outcome != "running":
                return None
            row = verdict.row
        if (options.after or row.has_recurring_schedule) and not writer.chains.may_start(row):
            return None
        handed = inputs.of(work.store, row) if options.after or row.item_of else ()
        if options.asks_to_start and not approvals.may_start(writer, row, handed, work.settings.tasks.approval_ms):
            return None
        if options.after and branches.must_wait_for_sibling(work, row):
            writer.save(transitions.retry(row, work.now + _SIBLING_MS))
            return None
        if options.watch:
            return Admitted(row, (), (), None, {})
        if options.each:
            writer.chains.fan_out(row)
            return None
        return Admitted(row, steps, handed, call, placeholders.values(work.store, row))

    def _stop_at_limit(self, row: Row, spent: accounts.Account) -> None:
        """At a group's cap, the task waits for a higher one. At the limit of the task that caused it, it is blocked."""
        work = self._work
        if spent.kind != "group":
            work.writer.fail_unstarted(row, "blocked", work.ledger.refusal(row, spent))
            return
        work.writer.save(parked := transitions.park(row, Wait("budget", spent.owner)))
        if (channel := row.options.notify) and (blocker := waits.blocker(parked, ())):
            key = f"cap {work.ledger.limit(spent)} {spent.owner}"
            notices.about_hold(work.store, [channel], key, blocker.sentence, work.now)


BATCH = 16
# A session keeps its room in the pool until its turns have taken this long. Then it queues behind the others.
TIME_SLICE_MS = 250


class Claim:
    """Starts one tick's turns. `last_served` lasts from tick to tick, so that agents are served in rotation."""

    def __init__(
        self,
        work: UnitOfWork,
        pool: WorkerPool,
        reach: Reach,
        capacity: Capacity,
        liveness: Callable[[str], Liveness],
        last_served: dict[str, int],
    ) -> None:
        self._work = work
        self._pool = pool
        self._reach = reach
        self._liveness = liveness
        self._last_served = last_served
        self._capacity = capacity
        self._skip: dict[str, int] = {}
        self._session_id_of = cache(partial(sessions.id_of_task, work.store))
        self._task = cache(partial(tasks.get, work.store))
        self._plan = cache(partial(_plan, work.settings))
        self._admit = Gates(work).admit
        self._takeovers = Takeovers(work)

    def start_turns(self) -> None:
        """Tasks that someone awaits go first, then sessions that are part-way through a batch, then backlog."""
        work = self._work
        if work.holds.all:
            self._takeovers.sort(list(filter(self._reach.covers, queue.ready_queues(work.store))))
        due = [each for each in self._queues() if each.ready_at <= work.now and self._competes(each)]
        due = self._choose_probes(due) if work.holds.all else due
        self._serve([each for each in due if not each.backlog])
        self._continue_batches(work.between_turns)
        work.between_turns = []
        self._serve([each for each in due if each.backlog])

    def plan_next(self) -> list[ReadyQueue]:
        """Set the next wake-up, and return the due queues that may be stuck. Call this once the claims are written."""
        work, capacity = self._work, self._capacity
        ours = list(filter(self._reach.covers, self._queues()))
        for each in ours:
            if each.ready_at > work.now or capacity.room(each) > 0:
                work.wake_by(each.ready_at)
        if capacity.more_next_tick and not capacity.free:
            work.wake_by(work.now)
        due = [each for each in ours if each.ready_at <= work.now]
        if not work.holds.all:
            return due
        if any(not each.held and self._takeovers.is_unsorted(each) for each in due):
            work.wake_by(work.now)
        return [each for each in due if each.held or not self._takeovers.may_be_served(each)]

    def _queues(self) -> list[ReadyQueue]:
        """All ready queues. A held agent's queue is listed again for each fallback that may serve it."""
        own = queue.ready_queues(self._work.store)
        return own + [offer for each in own for offer in self._takeovers.offers(each)] if self._work.holds.all else own

    def _choose_probes(self, due: list[ReadyQueue]) -> list[ReadyQueue]:
        """Use a different task for each probe, so that one task that is always refused cannot prolong a hold."""
        work = self._work
        for hold in work.holds.all.values():
            held = [each for each in due if each.agent == hold.agent and not each.answered and self._reach.covers(each)]
            if not hold.daily and (able := [each for each in held if self._capacity.room(each) > 0]):
                turn, number = divmod(hold.probes, len(able))
                due = [each for each in due if each is able[number] or each not in able]
                # Backlog rotates by itself: a session that has had its turn goes to the back.
                if not able[number].backlog:
                    self._skip[hold.agent] = turn % queue.count_due(work.store, able[number], work.now, turn + 1)
        return due

    def _competes(self, ready: ReadyQueue) -> bool:
        """Whether a queue gets a share of the room. Waiting commands share it, so their queues count too."""
        if self._reach.covers(ready):
            return True
        return bool(self._reach.request and ready.requester) and self._liveness(ready.requester) == "running"

    def _serve(self, queues: list[ReadyQueue]) -> None:
        """Share the free room between queues, starting with the agent that has the fewest turns in flight."""
        work, capacity, last_served = self._work, self._capacity, self._last_served
        while queues and capacity.free > 0:
            queues.sort(
                key=lambda each: (
                    not work.holds.blocker(each),  # A probe goes first, or a fallback could take its only task.
                    capacity.in_flight[each.agent],
                    last_served.get(each.agent, 0),
                    each.ready_at,
                )
            )
            ready = queues.pop(0)
            ours, isolated = self._reach.covers(ready), ready.isolation != "none"
            if ours and isolated:
                self._pool.want_isolated()
            share = min(capacity.room(ready), -(-capacity.free // (len(queues) + 1)))
            if share <= 0:
                continue
            last_served[ready.agent] = max(last_served.values(), default=0) + 1
            if not ours:
                capacity.count(ready)  # left free for the other command
                continue
            taken = queue.take(
                work.store,
                ready,
                work.leader,
                work.now,
                sessions=share,
                tasks=1 if isolated or ready.held else BATCH,
                requested=self._reach.requested,
                skip=self._skip.pop(ready.agent, 0),
            )
            free = capacity.free
            for session in taken:
                self._begin(session, ready.agent if ready.held else None)
            # Slots that end without a turn take no room, so they would otherwise keep this tick going without end.
            if len(taken) == share == free - capacity.free:
                ready.ready_at = work.now
                queues.append(ready)

    def _begin(self, session: Taken, fallback: str | None) -> None:
        session.rows = [replace(row, agent=POLL_AGENT) if row.is_watch else row for row in session.rows]
        work, turns = self._work, self._batch(session.rows)
        may_run = turns and self._may_run(session.rows[0], fallback)
        if not (may_run and (admitted := self._admit(session.rows[0], deleted=session.deleted))):
            work.writer.release(session.session)
            return
        if admitted.call and admitted.call.state == "answered":
            self._resume_as_asked(admitted, turns[0], admitted.call)
        elif fallback:
            self._hand_over(admitted, turns[0], fallback)
        worker, pid = self._assign(admitted.row)
        # An item runs in a session of its own only so that it can run beside the others.
        owner = admitted.row.item_of
        session_id = self._session_id_of(owner) if owner else session.session_id
        work.messages[worker].append(Batch(session.session, session_id, turns))
        self._start(session_id, admitted, session.rows[1 : len(turns)], 0, worker, pid)

    def _may_run(self, row: Row, fallback: str | None) -> bool:
        """Check the task again. The note of its fallbacks may be stale, as after a new cap on its group."""
        if fallback:
            return fallback in self._takeovers.able(row) and not self._lacks_room(replace(row, agent=fallback))
        return not self._lacks_room(row)

    def _hand_over(self, admitted: Admitted, turn: TurnSpec, fallback: str) -> None:
        """Give the turn to a fallback. Only this run's copy of the row names it: the stored task keeps its agent."""
        work, row = self._work, admitted.row
        blocker = work.holds.blocker(row)
        assert blocker
        warning = one_line(f"{fallback} took over from {row.agent}. {blocker.sentence}", limits.WARNING_CHARS)
        turn.agent, turn.options = fallback, abilities.options_under(work.store, work.settings, row, fallback)
        admitted.row, admitted.takeover = replace(row, agent=fallback), Takeover(row.agent, (warning,))

    def _resume_as_asked(self, admitted: Admitted, turn: TurnSpec, call: batches.Call) -> None:
        """Resume with the agent and the revision that the batch answered for, even if the task was edited since."""
        row = admitted.row
        admitted.row = replace(row, agent=call.agent, revision=call.revision)
        if call.agent != row.agent:
            turn.agent, admitted.takeover = call.agent, Takeover(row.agent, ())

    def _lacks_room(self, row: Row) -> bool:
        """Check the limit on turns that start processes, which could not be applied before the task was read."""
        plan = self._plan(row.agent, row.options_json)
        return plan.spawns and plan.kind.confined and self._capacity.room(row) <= 0

    def _batch(self, rows: list[Row]) -> list[TurnSpec]:
        """The turns of the leading rows that are due and belong to the same ready queue."""
        turns: list[TurnSpec] = []
        like, now = rows and _likeness(rows[0]), self._work.now
        for row in rows:
            if turns and not (_likeness(row) == like and row.is_due(now)):
                break
            try:
                turns.append(_turn(row))
            except Exception as error:
                if not turns:
                    self._work.block(row, error)
                break
        return turns

    def _continue_batches(self, between_turns: list[ActiveSession]) -> None:
        """Start the next turn of each batch that has time and room for it."""
        work = self._work
        alike: dict[tuple[object, ...], list[ActiveSession]] = defaultdict(list)
        for active in between_turns:
            if active.rest and active.ran_ms < TIME_SLICE_MS:
                alike[_likeness(active.rest[0])].append(active)
            else:
                work.release(active)
        for group in sorted(alike.values(), key=lambda group: group[0].rest[0].backlog):
            room = self._capacity.room(group[0].rest[0])
            for number, active in enumerate(group):
                row = active.rest[0]
                if number < room and not self._lacks_room(row) and (admitted := self._admit(row, deleted=False)):
                    self._continue(active, admitted)
                else:
                    work.release(active)

    def _continue(self, active: ActiveSession, admitted: Admitted) -> None:
        work, row = self._work, admitted.row
        worker, pid = self._assign(row)
        if worker != active.run.worker:
            work.messages[active.run.worker].append(Drop(row.session))
            work.messages[worker].append(Batch(row.session, active.session_id, [_turn(each) for each in active.rest]))
        self._start(active.session_id, admitted, active.rest[1:], active.ran_ms, worker, pid)

    def _assign(self, row: Row) -> tuple[str, int | None]:
        return self._pool.assign(row.session, urgent=not row.backlog, isolated=row.isolation != "none")

    def _start(
        self, session_id: str, admitted: Admitted, rest: list[Row], ran_ms: int, worker: str, pid: int | None
    ) -> None:
        row, steps, handed = admitted.row, admitted.steps, admitted.inputs
        work, plan = self._work, self._plan(row.agent, row.options_json)
        kind, options = plan.kind, plan.options
        number, attempt = work.writer.number_run(), row.attempts + 1
        run = runs.Open(
            number, new_id("r"), row.seq, row.session, row.slot, attempt, row.revision, worker, pid, work.now, row.agent
        )
        work.writer.open_run(run)
        go = Go(row.session, number, run.id, row.slot, attempt, plan.timeout_ms)
        # A row that is redone must not be shown its own earlier answer.
        redone = row.result is not None and not row.recurring and row.group_id and lookup.is_generated(session_id)
        if kind.history and not (options.fresh or redone):
            chars = work.settings.agents[row.agent].history_chars
            go.history = sessions.history(work.store, row.session, chars, keep=row.recurring)
        if (kind.resumes or options.rounds) and (row.turn or row.begun):
            go.steps, go.spent = steps, runs.spent_on(work.store, row)
            go.decision = approvals.decision_on_call(work.store, row, work.now)
        if handed:
            go.inputs = handed
        if admitted.values:
            go.values, go.folder = admitted.values, groups.listed_folder(work.store, row.seq)
        if row.item_of and not steps and row.result is None:
            go.watched_file = once.watched_file(work.store, self._task(row.item_of), row)
        if kind.paced and not (options.grants or row.schedule_json or row.chain_root):
            go.terse = groups.is_table_row(work.store, row)
        if options.after:
            run.inputs = runs.keep_inputs(work.store, number, as_json(handed))
            go.parent_branch = "\n".join(branch.name for branch in inputs.branches(work.store, row)) or None
        if options.if_changed:
            go.snapshot = sessions.last_snapshot(work.store, row)
        if options.worktree:
            branches.plan(work.store, row, go)
        if options.check and row.group_id:
            go.first_of_group = not groups.counts(work.store, row.group_id).get("completed")
        if kind.coding and not steps:
            go.conversation = threads.conversation(work.store, row.seq, kind.name)
        if row.is_case:
            go.replay = trials.replay(work.store, row.seq)
        if admitted.call or options.by:
            deadlines.plan(work.store, work.settings, row, admitted.call, go, work.now)
            go.defer = go.defer and not work.holds.blocker(row)  # Only an ordinary call can probe a held agent.
        work.messages[worker].append(go)

        probe = work.holds.blocker(row) is not None
        active = ActiveSession(
            session_id, row, run, rest, ran_ms, probe, spawns=plan.spawns, batched=bool(admitted.call)
        )
        if row.turn and (inherited := runs.warnings_before(work.store, row)):
            active = replace(active, warnings=tuple(inherited))
        if takeover := admitted.takeover:
            active = replace(active, own_agent=takeover.own_agent, warnings=(*active.warnings, *takeover.warnings))
        work.active[number] = active
        work.events.started.append(active)
        self._capacity.count(row, probe=probe, spawns=active.spawns)


def _turn(row: Row) -> TurnSpec:
    turn = TurnSpec(row.id, row.agent, row.message, row.options, row.trigger, digest=row.digest)
    if row.schedule_json:
        schedule = row.schedule
        turn.scheduled, turn.last_success_at = True, row.last_success_at
        turn.tz = schedule.tz if isinstance(schedule, Cron) else None
    if row.outside_json:
        turn.outside = row.outside
    return turn
