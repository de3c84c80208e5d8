"""The one service object. Every interface calls it, and it is the Python API."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from msgspec import Struct
from msgspec.structs import replace

from ..common import functions
from ..common.errors import Conflict, NotFound, Waiting
from ..common.locks import SERVE
from ..common.records import Approval, Drain, NewTask, Run, Session, Status, Step, Task
from ..common.stamps import now_ms
from ..store import approvals, pruning, run_requests, runs, sessions, tasks, views
from ..store.database import FILE_NAME, Store
from .leader.foreground import Progress, Standing, cancel_batches, wait_for
from .leader.loop import stopping_between_writes
from .lifecycle import waits
from .lifecycle.branches import plan_of
from .lifecycle.notices import request as request_in_words
from .lifecycle.notices import task_named_in
from .lifecycle.waits import NO_SCHEDULER
from .requests import actions, costs, creation, editing, groups, lookup, reconciler, replies, rights
from .requests.admission import DEFAULT_AGENT
from .requests.costs import REPLY_TOKENS, Preview
from .requests.creation import key_of, next_local
from .requests.editing import EDITABLE
from .requests.groups import Group
from .requests.lookup import Page, Part, Stream
from .requests.rights import Caller
from .requests.run_request import RunRequest, leave_to_serve, select_due, select_task
from .settings import config
from .settings.blocks import Settings
from .state import State
from .validation import documents
from .writer import writing

# The modules for loads, results, trials and branches are imported where they are used, to keep quick commands quick.
if TYPE_CHECKING:
    from .reports.listener import Answer
    from .reports.telegram import Update
    from .requests.loading import FileOptions, Load
    from .requests.trials import Trial
    from .validation.sources import Source

SAMPLE = 20
"""The default size of a trial."""

# Besides the Python API, the interfaces may use these.
__all__ = [
    "EDITABLE",
    "NO_SCHEDULER",
    "REPLY_TOKENS",
    "SAMPLE",
    "Created",
    "Preview",
    "RunRequest",
    "Scheduler",
    "Standing",
    "Stream",
    "back_up",
    "chat_handler",
    "key_of",
    "next_local",
    "request_in_words",
    "stopping_between_writes",
    "task_named_in",
]


class Created(Struct):
    created: int
    group: str


class Discarded(Struct):
    branch: str
    commit: str


class Scheduler:
    """The tasks of one state directory. It may be shared between threads.

    A `ref` is a task's id, the start of one, or its name. Errors are subclasses of `TickworkError`. `note` is called
    with remarks for a person that are not results, such as how many tasks a drain left for later.
    """

    _answer: "Answer | None" = None
    """Handles the owner's Telegram chat during `serving()`. The subclass in `interfaces/python.py` sets it."""

    def __init__(
        self,
        state_dir: str | Path | None = None,
        *,
        caller: Caller | None = None,
        note: Callable[[str], None] = lambda _: None,
        settings: Settings | None = None,
        clock: Callable[[], int] = now_ms,
    ) -> None:
        directory = config.state_dir(state_dir)
        self.state = State(directory, settings or config.load(directory), Store(directory, note=note), clock)
        self.caller = caller or rights.owner("python")
        self.note = note

    @classmethod
    def on(cls, state: State, caller: Caller, note: Callable[[str], None] = lambda _: None) -> Self:
        """A scheduler on the same state, with the rights of another caller."""
        scheduler = cls.__new__(cls)
        scheduler.state, scheduler.caller, scheduler.note = state, caller, note
        return scheduler

    def close(self) -> None:
        self.state.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self, task: NewTask | Mapping[str, Any], *, start: bool = True) -> Task:
        """Store a task and return at once. If its `key` was used before, return the earlier task instead.

        It warns if the earlier task differs from the one asked for.
        """
        new, notes = _checked(task), list[str]()
        seq, is_new = creation.create(self.state, self.caller, new, start=start, note=notes.append)
        if is_new and new.by:
            notes += costs.about_stored_deadlines(self.state, [seq])
        self._warn(notes)
        return self.view(seq)

    def ensure(self, task: NewTask | Mapping[str, Any]) -> Task:
        """Make the task with this `key` match the definition: create it, edit it, or leave it as it is."""
        seq, changed = reconciler.ensure(self.state, self.caller, _checked(task))
        if changed:
            self._warn(costs.about_stored_deadlines(self.state, [seq]))
        return self.view(seq)

    @contextmanager
    def serving(self) -> Iterator[Self]:
        """Fire schedules from a thread of this program while the block lasts, unless `tickwork serve` does."""
        from .leader import serving

        functions.refuse_during_import()
        with serving.serving(self.state, self._answer):
            yield self

    def create_many(
        self,
        new: Iterable[NewTask | Mapping[str, Any]],
        *,
        group: str | None = None,
        defaults: Mapping[str, Any] = {},
        max_total_usd: float | None = None,
    ) -> Created:
        """Store all of the tasks or none, as a group. A task whose key the group has already is skipped.

        `defaults` gives fields to the tasks that lack them. With `notify` among them, the group sends one report.
        """
        from .requests import loading

        entries = enumerate(map(documents.encode, new), 1)
        return self._load(loading.of_entries(entries, "Task", group, defaults, max_total_usd))

    def load(self, file: "Source", **how: "Unpack[FileOptions]") -> Created:
        """`create_many` from a path, an open file or dicts. `message` is a template that each row fills in."""
        from .requests import loading

        with loading.from_source(self.state, file, self.note, **how) as given:
            return self._load(given)

    def dry_run(self, file: "Source", **how: "Unpack[FileOptions]") -> Preview:
        """What `load` would add, and its likely cost. Nothing is stored."""
        from .requests import loading

        with loading.from_source(self.state, file, self.note, **how) as given:
            return loading.preview(self.state, self.caller, given, self.note)

    def dry_run_watch(self, task: NewTask | Mapping[str, Any]) -> Preview:
        """What the first slot of a task with `watch` would do, and its likely cost. Nothing is stored."""
        return creation.preview_watch(self.state, self.caller, _checked(task))

    def get(self, ref: str) -> Task:
        """One task. Unlike `list`, it also fills in `waiting`, and the `delivery` of the task's last report."""
        return self.view(self.find(ref))

    def list(
        self,
        *,
        status: Iterable[str] = (),
        session: str | None = None,
        group: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Task]:
        return self.stream_tasks(status=status, session=session, group=group, limit=limit, cursor=cursor).whole()

    def runs(self, ref: str | None = None, *, limit: int = 100, cursor: str | None = None) -> Page[Run]:
        return self.stream_runs(ref, limit=limit, cursor=cursor).whole()

    def steps(self, run: Run) -> Sequence[Step]:
        """The messages of a run. A retry that resumed an earlier attempt has only the steps that it added."""
        seq = self.find(run.task_id)
        steps = sessions.steps_of_run(self.state.store, seq, run.id)
        if steps or run.reply is None:
            return steps
        return [Step("user", runs.given(self.state.store, seq, run.id).message), Step("assistant", run.reply)]

    def chain(self, ref: str) -> Sequence[Part]:
        """The parts of the task's chain, parents first, each with its state. Empty if the task is in no chain."""
        return lookup.chain(self.state, self.find(ref))

    def reply(self, ref: str, text: str, *, key: str | None = None, branch: str | None = None) -> Task:
        """Store a one-shot that continues the task's conversation, with its agent, rights and limits.

        `ref` may also be a branch, and `branch` picks one of a task's.
        """
        if branch or lookup.is_branch(self.state, ref):
            from .requests import branches

            about = branches.to_answer(self.state, branches.find(self.state, self.caller, ref, branch))
            return self.view(replies.reply(self.state, self.caller, about.task or 0, text, key, about))
        return self.view(replies.reply(self.state, self.caller, self.find(ref), text, key))

    def approvals(self) -> Sequence[Approval]:
        """The approvals that wait for a decision, oldest first."""
        return approvals.pending(self.state.store, self.state.clock())

    def approval(self, approval_id: str) -> Approval:
        return actions.find_approval(self.state, approval_id)

    def approve(self, approval_id: str) -> Approval:
        return actions.decide(self.state, self.caller, approval_id, approve=True)

    def deny(self, approval_id: str, reason: str | None = None) -> Approval:
        """Deny an approval. If a model asked for it, the model is told the reason."""
        return actions.decide(self.state, self.caller, approval_id, approve=False, reason=reason)

    def diff(self, ref: str) -> str:
        """The change on a branch, or on the task's latest one."""
        from .requests import branches

        if not lookup.is_branch(self.state, ref):
            return branches.latest_diff(self.state, self.find(ref))
        return branches.diff(branches.find(self.state, self.caller, ref).written[0].options, ref)[0]

    def land(self, ref: str, *, commit: str | None = None, timeout: float | None = None) -> Task:
        """Add a branch, or a task's only branch, to its base. With `commit`, it is refused if the branch has moved.

        Returns the landing's task. If nothing lands, it raises `Conflict` after the agent has tried to mend the branch.
        """
        task = self.wait(self.start_landing(ref, commit=commit).id, timeout=timeout)
        if task.status == "completed":
            return task
        cause = task.last_error or f"The landing is {task.status}."
        if repair := self.repair_of(task.id):
            self.note(f"The branch cannot land as it is, so {repair.agent} is mending it, as the task {repair.id}.")
            repair = self.wait(repair.id, timeout=timeout)
            mended = "The agent has worked on the branch. Read it with `tickwork task diff`, and land it again."
            cause += "\n" + (mended if repair.status == "completed" else f"Its repair failed. {repair.last_error}")
        raise Conflict(f"Nothing landed. {cause}")

    def discard(
        self, ref: str, reason: str | None = None, *, branch: str | None = None, commit: str | None = None
    ) -> Discarded:
        """Delete a branch, or a task's only one. The task's next slots are told the reason."""
        from .requests import branches

        found = branches.find(self.state, self.caller, ref, branch)
        branches.discard(self.state, self.caller, found, reason, commit)
        return Discarded(found.name, found.tip)

    def results(self, group: str) -> Iterator[views.Result]:
        """The result of each task of the group, in the order in which the tasks were loaded."""
        return views.results(self.state.store, lookup.members(self.state, group))

    def results_csv(self, group: str) -> Iterator[str]:
        """The input's columns and each task's outcome: the header and then each row, as text with its line end."""
        from .requests import results

        return results.as_csv(*results.table(self.state.store, lookup.members(self.state, group)), self.note)

    def write_results(self, group: str, path: str | Path) -> int:
        """Write the table of `results_csv` as .csv, .xlsx, .jsonl or .parquet. Returns the number of rows."""
        from .requests import results

        members = lookup.members(self.state, group)
        results.write(self.state.store, members, Path(path), self.note)
        return len(members)

    def group(self, name: str) -> Group:
        return groups.view(self.state, name)

    def edit(self, ref: str, changes: Mapping[str, Any]) -> Task:
        """Change the named fields. Null resets a field to its default. The next slot moves only with the schedule."""
        parsed = documents.decode(documents.encode(changes), dict[str, Any])
        editing.preload(parsed)
        task = self._change(ref, partial(editing.edit, parsed))
        if task.by and parsed.keys() & editing.AFFECTS_DEADLINE:
            self._warn(costs.about_stored_deadlines(self.state, [self.find(task.id)]))
        return task

    def cancel(self, ref: str) -> Task:
        """Cancel a task and its followers. `note` is told which followers."""
        store = self.state.store
        row = tasks.get(store, self.find(ref))
        with actions.noting_followers(store, row.id, self.note):
            task = self._change(row.id, actions.cancel)
        if task.worktree and not self.state.alive(SERVE):
            from .leader.housekeeping import Sweeper

            Sweeper(self.state, self.note).finish()
        self._cancel_batches()
        return task

    def _cancel_batches(self) -> None:
        cancel_batches(self.state, self.note)

    def pause(self, ref: str) -> Task:
        return self._change(ref, actions.pause)

    def resume(self, ref: str) -> Task:
        return self._change(ref, actions.resume)

    def edit_group(self, group: str, changes: Mapping[str, Any]) -> int:
        """Edit each task but those cancelled. `maxTotalUsd` sets the cap, and a message is a template for the rows."""
        editing.preload(changes)
        count = groups.edit(self.state, self.caller, group, changes)
        if changes.keys() & editing.AFFECTS_DEADLINE:
            self._warn(groups.about_deadlines(self.state, group))
        return count

    def pause_group(self, group: str) -> int:
        return groups.pause(self.state, self.caller, group)

    def cancel_group(self, group: str) -> int:
        with actions.noting_followers(self.state.store, lookup.group(self.state, group), self.note):
            count = groups.cancel(self.state, self.caller, group)
        self._cancel_batches()
        return count

    def resume_group(self, group: str) -> int:
        return groups.resume(self.state, self.caller, group)

    def run(self, ref: str, *, timeout: float | None = None) -> Task:
        """Make the task due now and wait for its outcome. With no scheduler running, this process runs it."""
        seq = self.find(ref)
        wait_for(self.ask_to_run(seq), self.note, timeout=timeout)
        return self.view(seq)

    def start(self, ref: str) -> Task:
        """Make the task due now, and leave it to `serve`, which runs it even with its background tick off."""
        seq = self.find(ref)
        leave_to_serve(self.state, select_task(self.state, self.caller, seq, actions.run_now))
        return self.view(seq)

    def wait(self, ref: str, *, timeout: float | None = None) -> Task:
        """Wait until the task's next slot has its outcome. With no scheduler running, this process runs it."""
        seq = self.find(ref)
        wait_for(self.ask_to_wait(seq), self.note, timeout=timeout)
        return self.view(seq)

    def drain(
        self,
        *,
        session: str | None = None,
        group: str | None = None,
        include_future: bool = False,
        again: bool = False,
        progress: Progress | None = None,
        metrics_file: str | Path | None = None,
    ) -> Drain:
        """Run all that is due, retries included, and wait for it. `again` also redoes the group's outdated results."""
        redone = []
        if again:
            from .requests import redoing

            redone = redoing.redo(self.state, self.caller, group)
            self.note(redoing.in_words(len(redone)))
        request = self.ask_to_drain(session=session, group=group, include_future=include_future)
        counts = wait_for(request, self.note, progress=progress, metrics_file=metrics_file)
        return redoing.tally(self.state.store, redone) if redone and not counts.drained else counts

    def trial(
        self,
        ref: str | None = None,
        *,
        group: str | None = None,
        sample: int = SAMPLE,
        agents: Sequence[str] = (),
        message: str | None = None,
        schema: Any = None,
        expect: str | None = None,
        progress: Progress | None = None,
    ) -> "Trial":
        """Try a change on a task's latest runs or on a sample of a group's rows. It changes nothing but spend."""
        from .requests import trials

        plan = {"sample": sample, "agents": agents, "message": message, "schema": schema, "expect": expect}
        checked = documents.decode(documents.encode(plan), trials.Plan)
        with trials.running(self.state, self.caller, ref, group, checked) as running:
            if warning := running.warning():
                self.note(warning)
            try:
                wait_for(running.request, self.note, progress=progress, interrupted="The trial is cancelled.")
            except Waiting as error:
                return running.report(str(error))
            return running.report()

    def tick(self, *, limit: int | None = None) -> Drain:
        """Give each task that is due now one attempt, and wait for those."""
        limit = limit or self.state.settings.tasks.scheduler_batch
        find = partial(select_due, self.state, self.caller, self.note, run_requests.Scope(), limit=limit)
        return wait_for(RunRequest(self.state, run_requests.Scope(), find, one_pass=True), self.note)

    def prune(self, older_than_ms: int) -> int:
        """Remove tasks that ended at least this long ago, with their runs."""
        from .leader.housekeeping import prune

        ended_by = self.state.clock() - older_than_ms
        return prune(self.state, pruning.prunable(self.state.store, ended_by), ended_by)

    def sessions(self, *, limit: int = 100) -> Sequence[Session]:
        return sessions.latest(self.state.store, lookup.one_more(limit) - 1)

    def session(self, ref: str) -> tuple[Session, Sequence[Sequence[Step]]]:
        """A session and the turns that it remembers, oldest first."""
        session, turns = self.stream_session(ref)
        return session, tuple(turns)

    def delete_session(self, ref: str) -> Session:
        """Delete a session's history. Its recurring tasks start afresh, and its one-shots are blocked."""
        store = self.state.store
        with writing(store, self.state.clock) as writer:
            seq = lookup.session(self.state, ref)
            session = sessions.get(store, seq)
            writer.delete_session(seq)
        return session

    # What follows is for Tickwork's own interfaces, which never touch `state`. It is not part of the Python API.

    @property
    def directory(self) -> Path:
        return self.state.directory

    @property
    def settings(self) -> Settings:
        return self.state.settings

    def now(self) -> int:
        return self.state.clock()

    def why_nothing_fires(self) -> str | None:
        """Why no task would fire by itself, or None if tasks do."""
        return waits.nobody_fires(self.state)

    def acting_for(self, interface: Literal["cli", "mcp", "http", "page"]) -> Self:
        """The same tasks, with the rights of whoever calls through that interface."""
        if interface in ("cli", "mcp"):
            caller = replace(rights.owner(interface), owner=interface == "cli")
        else:
            caller = Caller(origin="http", workdir=self.settings.api.workdir, signed_in=interface == "page")
        return self.on(self.state, caller)

    def noting(self, note: Callable[[str], None]) -> Self:
        return self.on(self.state, self.caller, note)

    def reload_settings(self) -> None:
        self.state.settings = config.load(self.directory)

    def permitted(self) -> dict[str, Sequence[str]]:
        """The values that the caller may give to `agent` and to `allow`."""
        caller, settings = self.caller, self.settings
        return {"agent": rights.agents_open_to(caller, settings), "allow": rights.grants_open_to(caller, settings)}

    def runs_on_create(self) -> bool:
        """Whether a command that creates a due task also waits for it."""
        return self.settings.tasks.run_on_create and self.settings.tasks.enabled

    def require_same_settings(self, agent: str | None) -> None:
        """Refuse if `serve` would run this agent with other settings than this process's variables ask for."""
        config.require_agreement(self.directory, self.settings, lambda: [agent or DEFAULT_AGENT])

    def require_whole_session_id(self, typed: str) -> None:
        lookup.require_no_near_miss(self.state, typed)

    def create_once(self, task: Mapping[str, Any]) -> tuple[Task, str | None]:
        """For a model, which may repeat a call. If a live task has this `key`, return that task with a note."""
        return creation.create_once(self.state, self.caller, documents.convert(task, NewTask), "call:mcp")

    def copy(self, ref: str) -> Task:
        """Store a one-shot with the task's message, agent and options."""
        return self.view(replies.copy(self.state, self.caller, self.find(ref)))

    def start_landing(self, ref: str, *, branch: str | None = None, commit: str | None = None) -> Task:
        """Store the one-shot that `land` waits for."""
        from .requests import branches

        return self.view(
            branches.land(self.state, self.caller, branches.find(self.state, self.caller, ref, branch), commit)
        )

    def repair_of(self, landing: str) -> Task | None:
        """The reply that mends the branch of a landing that failed."""
        plan = plan_of(self.state.store, self.find(landing))
        return self.get(plan.repair_id) if plan and plan.repair_id else None

    def id_of(self, ref: str) -> str:
        """Resolve a name to an id, for a caller that is not the owner and so must otherwise give whole ids."""
        return lookup.id_of(self.state, ref)

    def names(self, task_ids: Iterable[str]) -> dict[str, str | None]:
        return views.names(self.state.store, task_ids)

    def counts(self) -> dict[Status, int]:
        return views.counts(self.state.store)

    # These three are `list`, `runs` and `session` in parts, so that memory does not grow with what is shown.

    def stream_tasks(
        self,
        *,
        status: Iterable[str] = (),
        session: str | None = None,
        group: str | None = None,
        limit: int,
        cursor: str | None = None,
        with_result: bool = True,
    ) -> Stream[Task]:
        among = lookup.scope(self.state, session, group)
        return lookup.page(self.state, self.caller, status, among, limit, cursor, with_result=with_result)

    def stream_runs(
        self, ref: str | None, *, limit: int, cursor: str | None = None, outcome: Iterable[str] = ()
    ) -> Stream[Run]:
        return lookup.run_page(self.state, None if ref is None else self.find(ref), limit, cursor, outcome)

    def stream_session(self, ref: str) -> tuple[Session, Iterator[Sequence[Step]]]:
        seq = lookup.session(self.state, ref)
        return sessions.get(self.state.store, seq), sessions.turns(self.state.store, seq)

    # These let an interface wait without blocking. `seq` is the task's row number, which `find` returns.

    def ask_to_run(self, seq: int) -> RunRequest:
        return self._ask_for(seq, actions.run_now)

    def ask_to_wait(self, seq: int) -> RunRequest:
        return self._ask_for(seq, actions.hurry)

    def ask_to_drain(
        self, *, session: str | None = None, group: str | None = None, include_future: bool = False
    ) -> RunRequest:
        if group is not None and (idle := groups.why_idle(self.state, group)):
            self.note(idle)
        scope = lookup.scope(self.state, session, group)
        select = partial(select_due, self.state, self.caller, self.note, scope, later=include_future)
        return RunRequest(self.state, scope, select)

    def find(self, ref: str) -> int:
        return lookup.task(self.state, self.caller, ref)

    def view(self, seq: int) -> Task:
        return rights.shown_to(self.state, self.caller, lookup.view(self.state, seq))

    def _warn(self, notes: Iterable[str]) -> None:
        """A Python program also gets each note as a warning, since few programs pass `note`."""
        for note in notes:
            if self.caller.origin == "python":
                warnings.warn(note, stacklevel=3)
            self.note(note)

    def _load(self, given: "Load") -> Created:
        from .requests import loading

        functions.refuse_during_import()
        return Created(loading.load(self.state, self.caller, given, self.note), given.group)

    def _change(self, ref: str, change: actions.Change) -> Task:
        seq = self.find(ref)
        actions.apply(self.state, self.caller, [seq], change)
        return self.view(seq)

    def _ask_for(self, seq: int, change: actions.Change) -> RunRequest:
        select = partial(select_task, self.state, self.caller, seq, change)
        return RunRequest(self.state, run_requests.Scope(task=seq), select)


def chat_handler(handle: Callable[[Scheduler, "Update"], str]) -> "Answer":
    """Adapt `handle` to Telegram's listener, which passes on only the owner's updates."""
    owner = Caller(origin="telegram", owner=True, signed_in=True)
    return lambda state, update: handle(Scheduler.on(state, owner), update)


def back_up(directory: Path, file: Path, *, force: bool) -> None:
    """Write a backup of the database. No settings are read, so a mistake in them cannot stop a nightly backup."""
    from ..store import backup

    if not (directory / FILE_NAME).exists():
        raise NotFound(f"There is no database in {directory}, so there is nothing to back up. Check --state-dir.")
    with closing(Store(directory)) as store:
        backup.write(store, file, replace=force)


def _checked(task: NewTask | Mapping[str, Any]) -> NewTask:
    functions.refuse_during_import()
    return documents.decode(documents.encode(task), NewTask)
