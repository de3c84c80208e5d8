"""Pass a task's outcome on to its followers and its items, in the same commit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import DecodeError
from msgspec.structs import replace

from ...common.errors import Conflict
from ...common.records import ENDED, Wait
from ...store import chains, groups, queue, run_requests, runs, tasks, threads
from ...store.chains import Ending
from ...store.rows import Row
from ...store.runs import Passed
from ...workers.protocol import Failure, Listing
from ..groups import items as each
from ..groups import once
from ..lifecycle import notices, policies, transitions
from ..lifecycle.inputs import UnusableInput
from ..lifecycle.policies import Effects, Verdict
from . import parents

STILL_RUNNING = "The chain was still busy with an earlier slot."


class Chains:
    """The part of a `Writer` that advances chains. It uses a work list, so a long chain needs no recursion."""

    def __init__(self, writer: Effects) -> None:
        self._writer = writer
        self._store = writer.store
        self._unsettled: dict[int, None] = {}
        self._resumed: set[int] = set()
        self._verdicts: list[tuple[Row, Verdict]] = []
        self._listings: dict[int, Listing] = {}

    def reconsider(self, seqs: Iterable[int]) -> None:
        self._unsettled.update(dict.fromkeys(seqs))

    def resume(self, seq: int) -> None:
        """The task was resumed or edited. Restart its unfinished items, and the followers that its failure blocked."""
        if chains.exist(self._store):
            self._resumed.add(seq)
            self.reconsider([seq])

    def take_in(self, seq: int, listing: Listing) -> None:
        """Queue a watch's listing.

        It is applied once this tick's rows are written, since some of its items may end now.
        """
        self._listings[seq] = listing
        self.reconsider([seq])

    def repeat_slot(self, row: Row) -> None:
        """Rerun this task for the chain's latest slot, reusing its parents' replies."""
        store, root = self._store, tasks.get(self._store, row.chain_root or 0)
        if chains.has_open_slot(store, row.seq):
            return
        slot, ending = chains.latest_slot(store, row.seq)
        if slot is None or slot != chains.latest_slot(store, root.seq)[0] or root.begun or runs.is_running(store, root):
            name = tasks.label(store, root.seq)
            raise Conflict(f"{row.id} runs in the slots of {name}, and has no slot to repeat now. Run {name} instead.")
        if ending == "success":
            groups.retire_items(store, row)
        chains.begin_slot(store, [row.seq], root.seq, slot)
        self.resume(row.seq)
        if ending == "nothing":
            # The followers that were skipped along with this task get the slot again too.
            below = [seq for seq in chains.all_after(store, row.id) if chains.latest_slot(store, seq) == (slot, ending)]
            chains.begin_slot(store, below := chains.not_cancelled(store, below), root.seq, slot)
            self.reconsider(below)

    def drop(self, row: Row, passed: Passed | None) -> None:
        """Record slots that will never run, for the task and for any chain that it is the root of."""
        self._writer.record(row, passed)
        if passed and row.has_recurring_schedule and (below := chains.followers_of_root(self._store, row.seq)):
            self._skip_below(row, below, passed)

    def advance(self) -> bool:
        """Decide the next step of some tasks on the work list.

        Call it once all rows are written. False if the list was empty.
        """
        seqs = list(islice(self._unsettled, tasks.ROWS_AT_ONCE))
        for seq in seqs:
            del self._unsettled[seq]
        for row in tasks.get_many(self._store, seqs) if seqs else ():
            try:
                self._settle(row)
            except DecodeError as error:
                self._writer.conclude(row, policies.unstarted(row, self._writer.set_aside(row, error)))
        return bool(seqs)

    def may_start(self, row: Row) -> bool:
        """The tick's last check on a due task. A follower's parents may have changed since it was woken."""
        store = self._store
        if row.has_recurring_schedule and not row.begun and chains.open_slot(store, row.seq) is not None:
            self._writer.conclude(row, policies.skip(row, STILL_RUNNING, self._writer.now, reason="chain_busy"))
            return False
        slot = row.slot if row.chain_root else None
        # A begun turn continues if its steps already hold its input, or if it handles the failure of a parent that was
        # resumed since.
        goes_on = row.begun and (row.turn or row.options.on in ("failure", "any"))
        # An --each that has made its items has no more need of its parent.
        goes_on = goes_on or (row.options.each and groups.has_items(store, row))
        if goes_on or not row.options.after or parents.rule(store, row, slot).action == "run":
            return True
        if row.begun:
            self._writer.save(transitions.wait_for_next_slot(row))
        self.reconsider([row.seq])
        return False

    def cancel_below(self, row: Row) -> None:
        self._change(sorted(set(chains.all_after(self._store, row.id))), self._cancelled)

    def fan_out(self, row: Row, listing: Listing | None = None) -> None:
        if once.fan_out(self._writer, row, listing) if row.options.keeps_keys else each.fan_out(self._writer, row):
            self.reconsider([row.seq])

    # Called by the writer

    def note(self, row: Row, verdict: Verdict) -> None:
        """Remember a verdict on a recurring task, with its earlier row, until the new row has been written."""
        self._verdicts.append((row, verdict))

    def after_saving(self, rows: Sequence[Row]) -> None:
        store, verdicts = self._store, self._verdicts
        self._verdicts = []
        if not chains.exist(store):
            return
        for row, verdict in verdicts:
            self._after_verdict(row, verdict)
        self._stop_below([row for row in rows if row.status in ("paused", "cancelled")])
        if waiting := [row.id for row in rows if row.item_of and row.wait_kind]:
            # An item that has begun to wait may no longer hold its task's slot open.
            self.reconsider(seq for seq, _ in tasks.waiting_on_tasks(store, waiting))
        ended = [row for row in rows if row.completed_at or (row.chain_root and row.phase == "idle")]
        for row in ended:
            if row.chain_root and row.status == "paused":
                self._break_off(row)
            elif row.chain_root and row.phase == "idle":
                self._sit_out(row)
        self._after_ending(ended)

    def _sit_out(self, row: Row) -> None:
        """End the chain slot of a follower that is not pending, so that it does not hold up the others."""
        ending: Ending = "failure" if row.status == "blocked" else "nothing"
        if chains.end_slot(self._store, row.seq, ending, row.last_error if ending == "failure" else None):
            self._writer.record(row, Passed("skipped", row.slot, 1, f"The task was {row.status}."))

    def _break_off(self, row: Row) -> None:
        """End the slot of a follower that was paused in it, and tell the owner that the chain has lost that slot."""
        store, writer = self._store, self._writer
        if not chains.end_slot(store, row.seq, "nothing", None):
            return
        name = tasks.label(store, row.seq)
        cause = f"It was paused in mid-slot. To finish the slot, resume {name} and run it before the next one."
        if groups.has_items(store, row):
            each.break_off(writer, row, cause)
        else:
            writer.record(row, Passed("skipped", row.slot, 1, cause, "dependency"))
        notices.about_stall(store, row, f"paused {row.id} {row.slot}", cause, writer.now)

    def _after_verdict(self, row: Row, verdict: Verdict) -> None:
        """A follower's verdict ends its part of the slot. A root's gives the slot to every follower."""
        ending = _ending(verdict)
        unrun = [passed for passed in (verdict.passed, verdict.later) if passed]
        own = next((passed for passed in unrun if passed.slot == row.slot), None)
        cause = verdict.failure.message if verdict.failure else own.why if own else None
        if row.chain_root:
            if ending and chains.end_slot(self._store, row.seq, ending, cause):
                self._after_ending([row])
            return
        if not (below := chains.followers_of_root(self._store, row.seq)):
            return
        # A root's slot that was skipped before it could start, as on a holiday, starts nothing further down.
        never_ran = own and not verdict.failure
        if ending and not never_ran and chains.open_slot(self._store, row.seq) is None:
            chains.begin_slot(self._store, [row.seq, *below], row.seq, row.slot)
            chains.end_slot(self._store, row.seq, ending, cause)
            run_requests.pass_on(self._store, [(row, seq) for seq in below], self._writer.now)
            self.reconsider(below)
            unrun = [passed for passed in unrun if passed is not own]
        for passed in unrun:
            self._skip_below(row, below, passed)

    def _after_ending(self, rows: list[Row]) -> None:
        """These tasks' slots have ended.

        Stop any items that they still have, and reconsider the tasks that wait for them.
        """
        if not (ended := {row.id: row for row in rows}):
            return
        for paused, stop in ((True, self._stopped_after_turn), (False, self._cancelled)):
            seqs = [row.seq for row in rows if (row.status == "paused") == paused and not _keeps_items(row)]
            self._change(groups.live_items(self._store, seqs) if seqs else [], stop)
        if waiters := tasks.waiting_on_tasks(self._store, ended):
            run_requests.pass_on(self._store, [(ended[key], seq) for seq, key in waiters], self._writer.now)
            self.reconsider(seq for seq, _ in waiters)

    def _skip_below(self, root: Row, below: list[int], passed: Passed) -> None:
        """Record the root's skipped or missed slots as skipped for every follower."""
        # A busy watch loses nothing, since its next poll finds the same entries.
        store, busy = self._store, passed.reason in ("chain_busy", "overlap") and not root.is_watch
        cause = STILL_RUNNING if busy else f"{tasks.label(store, root.seq)} did not run. {passed.why}"
        rows = [row for row in tasks.get_many(store, below) if row.status != "cancelled"]
        skipped = Passed("skipped", passed.slot, passed.count, cause, "dependency" if busy else None)
        for row in rows:
            self._writer.record(row, skipped)
        if busy:
            key = f"busy {root.id} {chains.open_slot(store, root.seq) or root.slot}"
            notices.about_skips(store, [root, *rows], key, cause, self._writer.now)

    def _stop_below(self, stopped: list[Row]) -> None:
        """Cancel the followers of cancelled tasks, and pause the items of paused ones."""
        store = self._store
        # A task that cancels itself still has its last slot, which goes on down the chain.
        if cancelled := [row.id for row in stopped if row.status == "cancelled" and not row.last_slot]:
            children = chains.children(store, cancelled)
            # The followers of a denied task are judged by their --on instead.
            above = chains.parents(store, [child.parent for child in children])
            self._change([child.seq for child in children if not above[child.parent].denied], self._cancelled)
        if paused := [row.seq for row in stopped if row.status == "paused" and not (row.chain_root or row.manual)]:
            self._change(groups.live_items(store, paused), self._paused)

    def _change(self, seqs: list[int], transition: Callable[[Row], Row]) -> None:
        for part in tasks.parts(seqs):
            for row in tasks.get_many(self._store, part):
                # A blocked task in a recurring chain has not ended for good: its followers still get slots.
                if row.status not in ENDED or (row.chain_root and row.status == "blocked"):
                    self._writer.save(transition(row))

    def _cancelled(self, row: Row) -> Row:
        if running := runs.is_running(self._store, row):
            # Flag the session as changed, even if the leader that is running it is the one writing this.
            queue.refresh(self._store, [row.session], self._writer.now, by=None)
        return transitions.cancel(row, self._writer.now, running=running)

    def _stopped_after_turn(self, item: Row) -> Row:
        """For the items of a paused task: pause one that is running, so its turn can finish, and cancel any other."""
        return self._paused(item) if runs.is_running(self._store, item) else self._cancelled(item)

    def _paused(self, row: Row) -> Row:
        return transitions.pause(row, running=runs.is_running(self._store, row))

    # One task

    def _settle(self, row: Row) -> None:
        """Decide what a task does next: wait for its chain's next slot, for its items or for a parent, or go on."""
        store, writer, options = self._store, self._writer, row.options
        if listing := self._listings.pop(row.seq, None):
            self.fan_out(row, listing)
            return
        resumed = row.seq in self._resumed
        self._resumed.discard(row.seq)
        if resumed and row.status == "pending":
            self._revive_below(row)
            if options.keeps_keys:
                self._restart_items(row)
                return
        if options.watch and row.wait_kind == "task":
            once.await_items(writer, row)
            return
        if row.begun or row.wait_kind not in (None, "task") or runs.is_running(store, row):
            return
        if not options.after:
            if row.wait_kind:
                writer.save(transitions.wake(row, writer.now))
            return
        slot, ending = chains.latest_slot(store, row.seq) if row.chain_root else (None, None)
        if row.chain_root and (slot is None or ending):
            if row.status == "pending" and self._has_no_more_slots(row):
                writer.save(self._cancelled(row))
            elif (idle := transitions.wait_for_next_slot(row)) != row:
                writer.save(idle)
            else:
                writer.touch([row.session])  # A run request may have been passed on to it.
        elif row.status != "pending":
            if slot is not None:
                self._sit_out(row := _with_slot(row, slot, backlog=False))
                writer.save(row)  # Saving the row wakes the tasks that wait for it.
        elif options.each and (begun := groups.items_slot(store, row.seq)) is not None and slot in (None, begun):
            row = _with_slot(row, begun, backlog=row.backlog)
            awaited = tasks.seq_of(store, row.wait_key)
            # A task that waited for a reply to its parent must still ask the owner and restart its items.
            if resumed or row.phase == "ready" or (awaited and threads.replied_to(store, awaited)):
                self._start(row)
            else:
                (once if options.keeps_keys else each).await_items(writer, row)
        else:
            self._apply_ruling(row, slot, parents.rule(store, row, slot))

    def _restart_items(self, row: Row) -> None:
        try:
            once.restart(self._writer, row)
        except UnusableInput as error:
            self._writer.fail_unstarted(row, "failed", Failure("tool", str(error)))
        self.reconsider([row.seq])

    def _apply_ruling(self, stored: Row, slot: int | None, ruling: parents.Ruling) -> None:
        writer, now, by = self._writer, self._writer.now, ruling.by
        row = _with_slot(stored, slot or now, backlog=ruling.backlog and slot is None)
        if self._has_no_more_slots(row):
            row = replace(row, last_slot=True)
        if ruling.action == "wait":
            writer.save(transitions.wait(row, Wait("task", by.awaits, by.look_again_ms and now + by.look_again_ms)))
        elif ruling.action == "cancel":
            writer.save(transitions.cancel(row, now, running=False))
        elif ruling.action == "leave_behind":
            writer.conclude(row, policies.leave_behind(row, by.cause, now))
        elif ruling.action == "skip":
            writer.conclude(row, policies.skip(row, by.cause, now))
        elif row.tripped_at and now - (row.started_at or 0) < policies.HOUR_MS:
            writer.conclude(row, policies.leave_behind(row, policies.BREAKER, now), report=False)
        else:
            self._start(row)

    def _has_no_more_slots(self, row: Row) -> bool:
        return bool(row.chain_root and tasks.get(self._store, row.chain_root).status == "cancelled")

    def _start(self, row: Row) -> None:
        """Queue the task.

        An --each needs no worker, so it makes its items at once unless it must ask the owner first.
        """
        if row.options.each and not row.options.asks_to_start:
            self.fan_out(row)
        else:
            self._writer.save(transitions.wake(row, self._writer.now))

    def _revive_below(self, row: Row) -> None:
        """Make the followers that this task's failure blocked or skipped wait for it again, all the way down."""
        store, now = self._store, self._writer.now
        nodes = [row.id, *filter(groups.is_named_group, [row.group_id])]
        slot, ending = chains.latest_slot(store, row.seq)
        root = None if ending else row.chain_root
        for child in tasks.get_many(store, [link.seq for link in chains.children(store, filter(None, nodes))]):
            if child.status == "blocked" and child.last_error_category == "dependency":
                self._writer.save(transitions.resume(policies.with_error(child, None), now))
                self.resume(child.seq)
            elif root and slot and chains.latest_slot(store, child.seq) == (slot, "left_behind"):
                chains.begin_slot(store, [child.seq], root, slot)
                self.resume(child.seq)


def _keeps_items(row: Row) -> bool:
    """Whether the task's items outlive its slot."""
    with suppress(DecodeError):
        return row.status == "pending" and row.options.keeps_keys
    return False


def _ending(verdict: Verdict) -> Ending | None:
    """How the verdict ends the slot. None if the slot goes on, or if a later one takes its place."""
    if verdict.outcome == "completed":
        return "success"
    if verdict.outcome == "skipped":
        return "left_behind" if verdict.failure else "nothing"
    return "failure" if verdict.failure and verdict.outcome in ("failed", "blocked", "missed") else None


def _with_slot(row: Row, slot: int, *, backlog: bool) -> Row:
    """A follower's slot is its root's, or else the moment at which its parents had ended."""
    return replace(row, slot=slot, backlog=backlog, manual=False)
