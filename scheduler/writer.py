"""The one way to change tasks. It saves rows and runs, keeps session heads right, and wakes whoever waits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count

from msgspec.structs import replace

from ..common.errors import BadInput
from ..common.records import Outcome, WaitKind
from ..store import accounts, batches, chains, inbox, queue, run_requests, runs, sessions, tasks, threads
from ..store.database import Store
from ..store.rows import Row, read_options
from ..store.tasks import Draft, Source
from ..workers.protocol import Failure
from .chains import parents
from .chains.progress import Chains
from .groups import reports
from .lifecycle import approvals, deadlines, notices, policies, transitions
from .lifecycle.policies import Verdict


class Writer:
    """Collects changes inside a transaction, and writes each kind with one statement at the end of a `with` block.

    `leader` names the leader that is writing, if any. Its own sessions are not flagged as changed.
    """

    def __init__(self, store: Store, now: int, leader: str | None = None) -> None:
        self.store = store
        self.now = now
        self._leader = leader
        self.chains = Chains(self)
        self.unrun: list[tuple[Row, runs.Passed, Failure | None]] = []
        """The slots that ended without a run, for the log and the metrics."""
        self.damage: list[str] = []
        """A log line for each damaged task that was blocked."""
        self._clear()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:
            self._write_runs()
            if self._relinked:
                self._link(self._relinked)
            self._write_rows()
            self._follow_chains()
            self._write_sessions()
            reports.review(self.store, self._group_ids, self.now)
            self._clear()

    # Tasks

    def insert(self, source: Source, drafts: Sequence[Draft], *, all_new: bool = False, accepted: bool = False) -> int:
        """Insert the drafts whose keys are new, and return their number.

        Drafts that were `accepted` earlier can no longer be refused, so any with invalid parents are stored as blocked.
        """
        inserted = tasks.insert(self.store, source, drafts, all_new=all_new)
        self.touch(inserted.sessions)
        self._group_ids.add(source.group_id)
        if inserted.joined:
            overtaken = queue.ready_after(self.store, source.created_at, inserted.joined)
            self.change(overtaken, lambda row: replace(row, position=source.created_at))
        if following := {text for text in {draft.options_json for draft in drafts} if read_options(text).after}:
            ids = [draft.id for draft in inserted.drafts if draft.options_json in following]
            (self._link_or_block if accepted else self.relink)(chains.seqs_of(self.store, ids))
        return len(inserted.drafts)

    def _link_or_block(self, seqs: list[int]) -> None:
        try:
            with self.store.transaction():
                self._link(seqs)
        except BadInput as error:
            for row in tasks.get_many(self.store, seqs):
                self.fail_unstarted(row, "blocked", Failure("tool", str(error)))

    def edit(self, before: Row, after: Row, draft: Draft) -> Row:
        """Store the definition that `transitions.edit` has given a task. Returns the row that the caller must save."""
        after = deadlines.after_edit(self.store, before, after, self.now)
        tasks.redefine(self.store, after, draft.name, draft.defaulted)
        return after if after.revision == before.revision else approvals.ask_again(self, after)

    def reconsider(self, seqs: Iterable[int]) -> None:
        """Decide again, from their parents, whether these followers run."""
        self.chains.reconsider(seqs)

    def relink(self, seqs: Sequence[int]) -> None:
        """Note that these tasks' parents or schedules have changed.

        They are validated together, at the end of the block.
        """
        self._relinked += seqs

    def _link(self, seqs: Sequence[int]) -> None:
        changed = parents.relink(self.store, seqs)
        self.touch(tasks.sessions_of(self.store, changed))
        self.chains.reconsider(changed)

    def conclude(
        self,
        row: Row,
        verdict: Verdict,
        attempt: int = 0,
        took_ms: int = 0,
        warnings: Sequence[str] = (),
        *,
        report: bool = True,
    ) -> None:
        """Apply a verdict: save the next row, record slots that did not run, queue the report and tell the chain."""
        self.save(verdict.row)
        if verdict.passed:
            for passed in filter(None, (verdict.passed, verdict.later)):
                self.record(verdict.row, passed)
                self.unrun.append((verdict.row, passed, verdict.failure if passed.category else None))
        if report and not row.item_of:
            notices.after_run(self.store, verdict, self.now, attempt, took_ms, warnings)
        if row.recurring:
            self.chains.note(row, verdict)

    def fail_unstarted(self, row: Row, outcome: Outcome, failure: Failure) -> None:
        self.conclude(row, policies.fail_unstarted(row, outcome, failure, self.now))

    def set_aside(self, row: Row, error: Exception) -> Verdict:
        """The verdict that blocks a damaged task. The caller must pass it to `conclude`."""
        verdict = policies.set_aside(row, error, self.now)
        self.damage.append(f"{row.id} is blocked. {verdict.row.last_error}")
        return verdict

    def save(self, row: Row) -> None:
        self._rows.append(row)

    def change(self, seqs: Sequence[int], transition: Callable[[Row], Row]) -> None:
        """Apply a transition to any number of stored tasks, a few at a time."""
        for part in tasks.parts(seqs):
            self._write_rows()
            self._rows += map(transition, tasks.get_many(self.store, part))

    def wake(self, kind: WaitKind, keys: Iterable[str]) -> None:
        self._write_rows()
        for part in tasks.parts(tasks.waiting_on(self.store, kind, keys)):
            self.end_waits(tasks.get_many(self.store, part))
            self._write_rows()

    def end_waits(self, rows: Sequence[Row]) -> None:
        """Wake these tasks. They rejoin their queues at the back, so their run requests are extended to reach them."""
        run_requests.pass_on(self.store, [(row, row.seq) for row in rows if row.phase == "waiting"], self.now)
        self._rows += [transitions.wake(row, self.now) for row in rows]

    def cap_group(self, group_id: str, max_total_usd: float | None) -> None:
        """Set a group's cap, and wake the tasks that waited at the old one. Each is checked again before it starts."""
        accounts.set_cap(self.store, group_id, max_total_usd)
        self.wake("budget", [group_id])

    # Runs

    def number_run(self) -> int:
        return next(self._numbers)

    def open_run(self, run: runs.Open) -> None:
        self._opened.append(run)

    def close_run(self, row: Row, run: runs.Closed) -> None:
        self._closed.append(run)
        self._held.append(row.session)
        if row.recurring:
            self._repeated.append((row.seq, run))

    def erase_run(self, run: runs.Open) -> bool:
        """Delete a run that never reached its agent, without freeing its number. False if it did reach the agent."""
        self._numbers  # noqa: B018 (reads the next number while the run is still there)
        return runs.erase(self.store, run.seq)

    def record(self, row: Row, passed: runs.Passed | None) -> None:
        """Record why slots did not run."""
        if passed:
            self._passed.append((self.number_run(), row, passed))

    # Sessions

    def remember(self, row: Row, reply: str) -> None:
        """Add a completed turn to its session's memory.

        A follower's steps are left out, since they hold one slot's input.
        """
        if not row.item_of:
            turn = None if row.turn and row.options.after else row.turn
            is_reply = bool(row.payer and threads.replied_to(self.store, row.seq))
            self._turns.append((row.session, turn, row.message, reply, is_reply))

    def release(self, session: int) -> None:
        """Give up a session that the leader had taken."""
        self._released.append(session)

    def request(self, request: str, bounds: Sequence[run_requests.Bound], due_by: int = queue.FOREVER) -> None:
        run_requests.add(self.store, request, bounds, due_by)
        self.touch(session for session, _, _ in bounds)

    def withdraw(self, request: str, *, only_done: bool = False) -> bool:
        """Remove a part of a run request. True if more may be left."""
        withdrawn = run_requests.withdraw(self.store, request, only_done=only_done)
        self.touch(withdrawn)
        return len(withdrawn) == run_requests.PART

    def delete_session(self, session: int) -> None:
        sessions.delete(self.store, session)
        self.touch([session])

    def touch(self, changed: Iterable[int]) -> None:
        """Recompute the heads of these sessions at the end of the block."""
        self._touched.update(changed)

    @cached_property
    def _numbers(self) -> Iterator[int]:
        return count(runs.next_seq(self.store))

    def _clear(self) -> None:
        self._rows: list[Row] = []
        self._relinked: list[int] = []
        self._opened: list[runs.Open] = []
        self._closed: list[runs.Closed] = []
        self._repeated: list[tuple[int, runs.Closed]] = []
        self._passed: list[tuple[int, Row, runs.Passed]] = []
        self._turns: list[tuple[int, str | None, str, str, bool]] = []
        self._released: list[int] = []
        self._held: list[int] = []
        """Sessions that this leader has taken. They are pointed at their heads only when they are released."""
        self._touched: set[int] = set()
        self._group_ids: set[str | None] = set()

    def _write_runs(self) -> None:
        store = self.store
        runs.close(store, self._closed)
        inbox.add(store, [run.seq for run in self._closed])
        for task, run in self._repeated:
            if run.outcome == "skipped":
                runs.merge_with_previous(store, task, run.seq)
        runs.start(store, self._opened)
        for seq, row, passed in self._passed:
            runs.record(store, seq, row, passed, self.now)
            inbox.add(store, [seq])
            if passed.outcome in ("skipped", "missed"):
                runs.merge_with_previous(store, row.seq, seq)
        for task in {task for task, _ in self._repeated} | {row.seq for _, row, _ in self._passed}:
            runs.trim(store, task)
        self._opened, self._closed, self._repeated, self._passed = [], [], [], []

    def _write_rows(self) -> None:
        while rows := self._rows:
            self._rows = []
            rows = [deadlines.note_answer(self.store, row) if row.turn else row for row in rows]
            tasks.save(self.store, rows, self.now)
            self._touched.update([row.session for row in rows])
            self._group_ids.update([row.group_id for row in rows])
            if cancelled := [row.seq for row in rows if row.turn and row.status == "cancelled"]:
                batches.drop_unless_sent(self.store, cancelled)
                batches.look_again(self.store, cancelled)
            self.chains.after_saving(rows)

    def _follow_chains(self) -> None:
        while self.chains.advance():
            self._write_rows()
        if self._passed:
            self._write_runs()

    def _write_sessions(self) -> None:
        store = self.store
        sessions.add_turns(store, self._turns)
        if self._released:
            sessions.trim_turns(store, self._released)
            queue.release(store, self._released, self.now)
        if others := self._touched.difference(self._released, self._held):
            queue.refresh(store, others, self.now, by=self._leader)


@contextmanager
def writing(store: Store, clock: Callable[[], int]) -> Iterator[Writer]:
    """A transaction with a writer. Its time is read once the write lock is held."""
    with store.transaction(), Writer(store, clock()) as writer:
        yield writer
