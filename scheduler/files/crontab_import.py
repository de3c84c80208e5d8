"""Make the stored tasks match a crontab, in one transaction. No job is doubled, and none stops unannounced."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from msgspec import Struct, to_builtins

from ...common import limits
from ...common.errors import BadInput, TickworkError
from ...common.records import NewTask
from ...common.text import one_line
from ...store import file_tasks
from ...store.file_tasks import FileTask
from ...store.inserts import Draft, Source
from ...store.rows import Row
from ..requests import actions, rights
from ..requests.admission import Admission
from ..requests.creation import key_of
from ..state import State
from ..validation import documents
from ..writer import Writer, writing
from . import activation, crontab
from .activation import ORIGIN


class Mark(NamedTuple):
    """What a task's key remembers of its line. `job` stands for the times and the command.

    `file` is empty once the crontab has dropped the line.
    """

    job: str
    variables: str = ""
    file: str = ""
    line: str = "0"

    @classmethod
    def of(cls, task: FileTask) -> "Mark":
        return cls(*(task.key or "").split(" "))

    @property
    def key(self) -> str:
        return " ".join(self)


class Line(Struct):
    """`task` is the stored one that it means. `may_replace` are active ones of which it could be a rewrite."""

    mark: Mark
    new: NewTask
    draft: Draft
    task: FileTask | None = None
    may_replace: Sequence[FileTask] = ()

    @property
    def number(self) -> int:
        return int(self.mark.line)


class Unlisted(NamedTuple):
    """Live tasks with no line. `removed` were taken out of this crontab, and `in_doubt` may have been."""

    removed: list[FileTask]
    in_doubt: list[FileTask]


def pair(lines: Sequence[Line], stored: Sequence[FileTask], file: str) -> Unlisted:
    """Fill in the `task` or the `may_replace` of each line.

    A file is an edit of an earlier one if it has the same path and still has one of its jobs. With only one of these
    signs, it may as well hold other jobs: `crontab -l` no longer lists those that were moved here.
    """
    by_job = {Mark.of(task).job: task for task in stored}
    for line in lines:
        line.task = by_job.pop(line.mark.job, None)
    free = [task for task in by_job.values() if task.row.status not in ("completed", "cancelled")]
    own = [task for task in free if Mark.of(task).file == file]
    own = _match(lines, own, lambda each, _: each.message)
    own = _match(lines, own, lambda _, name: name)
    continued = {Mark.of(line.task).file for line in lines if line.task} - {""}
    if file in continued:
        _match(lines, own, lambda each, _: each.schedule_json)
    taken = {line.task.row.seq for line in lines if line.task}
    unlisted, alike = Unlisted([], []), defaultdict[Hashable, list[FileTask]](list)
    for task in (task for task in free if task.row.seq not in taken):
        home, active = Mark.of(task).file, task.row.status != "paused"
        if home == file and (file in continued or not active):
            unlisted.removed.append(task)
        elif active and (home == file or home in continued):
            unlisted.in_doubt.append(task)
        elif active:
            for sign in _signs(task.row):
                alike[sign].append(task)
    for line in lines:
        if not line.task:
            line.may_replace = unlisted.in_doubt or next(filter(None, map(alike.get, _signs(line.draft))), ())
    return unlisted


def _match(
    lines: Sequence[Line], tasks: list[FileTask], shared: Callable[[Draft | Row, str | None], str | None]
) -> list[FileTask]:
    """Give each line that has no task one with which it has `shared` in common. Returns the tasks that are left."""
    waiting = defaultdict[str | None, list[FileTask]](list)
    for task in tasks:
        waiting[shared(task.row, task.name)].append(task)
    for line in lines:
        if not line.task and (value := shared(line.draft, line.draft.name)) and waiting[value]:
            line.task = waiting[value].pop()
    return [task for left in waiting.values() for task in left]


def _signs(job: Draft | Row) -> tuple[Hashable, ...]:
    """That a job of another file may be the same one: its command, or its times and its program."""
    return job.message, (job.schedule_json, job.message.split()[0])


_KEYSPACE = "import:crontab"
_OWNER = rights.Caller(origin=ORIGIN, owner=True)
_IDS_SHOWN = 3


class Imported(Struct):
    """Each entry of a list starts with its line's number. `notes` say what may surprise."""

    new: list[tuple[int, Draft]]
    known: int
    activated: int
    refused: list[tuple[int, str]]
    notes: list[tuple[int, str]]


class _Plan(Struct):
    """What becomes of the tasks that are here already, by their numbers."""

    edits: dict[int, dict[str, object]] = {}
    pausing: list[int] = []
    waking: set[int] = set()
    keys: list[tuple[int, str | None]] = []


def from_crontab(
    state: State,
    file: IO[bytes],
    path: Path,
    *,
    system: bool | None = None,
    dry_run: bool = False,
    activate: bool = False,
) -> Imported:
    """`system` says whether the file has a column of users, if the caller knows."""
    if len(data := file.read(limits.TASK_FILE_BYTES + 1)) > limits.TASK_FILE_BYTES:
        raise BadInput(f"The crontab is larger than {limits.TASK_FILE_BYTES:,} bytes. Split it.")
    table = crontab.parse(documents.as_text(data, "The crontab"))
    if system is None and crontab.has_user_column(table.jobs, path):
        system = True
    done = Imported([], 0, 0, table.unread, table.notes)
    # The name of standard input is no path, so it is the same file in every directory.
    file_id = key_of(b"-" if path.name in ("-", "<stdin>") else os.fsencode(os.path.normpath(path)))[:16]
    lines = _lines(state, table.jobs, path, file_id, system, done)
    # Pairing is under the write lock, so that two imports at once cannot both take a line for new.
    with writing(state.store, state.clock) as writer:
        stored = file_tasks.candidates(state.store, _KEYSPACE, [], filter(None, (line.draft.name for line in lines)))
        unlisted = pair(lines, [task for task in stored if task.row.keyspace == _KEYSPACE], file_id)
        plan = _Plan()
        _plan_new(lines, done, activate)
        _plan_known(state, lines, plan, done, activate, in_doubt=bool(unlisted.in_doubt))
        _plan_unlisted(unlisted, plan, done, activate)
        _number_names([draft for _, draft in done.new], stored)
        if not dry_run:
            _write(state, writer, plan, [draft for _, draft in done.new])
    state.wake_leaders()
    done.refused.sort()
    return done


def _plan_new(lines: Sequence[Line], done: Imported, activate: bool) -> None:
    for line in lines:
        if line.may_replace:
            ids = ", ".join(task.row.id for task in line.may_replace[:_IDS_SHOWN])
            cause = f"It may be a rewrite of {ids}{', …' * (len(line.may_replace) > _IDS_SHOWN)}, and would run twice."
            if all(Mark.of(task).file == line.mark.file for task in line.may_replace):
                other = "import it from a file of another name"
            else:
                other = "pause that task while you import"
            fix = f"If it is, cancel the old task and import again. If it is another job, {other}."
            done.refused.append((line.number, f"{cause} {fix}"))
        elif not line.task:
            line.draft.key, line.draft.paused = line.mark.key, not activate
            done.new.append((line.number, line.draft))


def _plan_known(
    state: State, lines: Sequence[Line], plan: _Plan, done: Imported, activate: bool, *, in_doubt: bool
) -> None:
    """While a task is `in_doubt`, the others stay with their old file, so that the next import sees the doubt too."""
    known = [(line, line.task) for line in lines if line.task]
    never_activated = activation.paused_by_import(state, [task.row for _, task in known])
    for line, task in known:
        row, old = task.row, Mark.of(task)
        if row.status in ("completed", "cancelled"):
            done.notes.append((line.number, f"Its task {row.id} is {row.status}, so it does not run here."))
        elif changes := _changes(line, old):
            if row.status != "paused" and not activate:
                done.refused.append((line.number, f"It changes {row.id}, which is active. Import with --activate."))
                continue
            plan.edits[row.seq] = changes
            done.notes.append((line.number, f"It has changed, and replaces the old line of {row.id}."))
        if activate and row.status == "paused":
            if row.seq in never_activated or not old.file:
                plan.waking.add(row.seq)
            else:
                done.notes.append((line.number, f"Its task {row.id} was paused by hand, and stays paused."))
        # Only an import that resumes a dropped task may forget that it was dropped.
        keeps_file = in_doubt or not (old.file or activate)
        if (mark := line.mark._replace(file=old.file) if keeps_file else line.mark) != old:
            plan.keys.append((row.seq, mark.key))
        done.known += 1
    done.activated = len(plan.waking)


def _changes(line: Line, old: Mark) -> dict[str, object]:
    """Only what the crontab has changed, so that the owner's other edits stay."""
    changes: dict[str, object] = {}
    if line.mark.job != old.job:
        changes |= {"userMessage": line.new.user_message, "schedule": to_builtins(line.new.schedule)}
    if line.mark.variables != old.variables:
        changes |= {"env": line.new.env, "workdir": line.new.workdir}
    return changes


def _plan_unlisted(unlisted: Unlisted, plan: _Plan, done: Imported, activate: bool) -> None:
    """A dropped task is paused and not cancelled, so that a slip in the file can be undone."""

    def tell(task: FileTask, outcome: str) -> None:
        label = f"{task.row.id} ({task.name or one_line(task.row.message, 60)})"
        done.notes.append((int(Mark.of(task).line), f"The job that was here, {label}, is gone. {outcome}"))

    for task in unlisted.in_doubt:
        tell(task, "It still fires, since this may be another crontab. Cancel it if it should not.")
    for task in unlisted.removed:
        if task.row.status != "paused" and not activate:
            tell(task, "It still fires, until you import with --activate.")
            continue
        tell(task, "Its task is left paused, for you to cancel or resume.")
        plan.pausing += [task.row.seq] if task.row.status == "pending" else []
        plan.keys.append((task.row.seq, Mark.of(task)._replace(file="").key))


def _write(state: State, writer: Writer, plan: _Plan, new: list[Draft]) -> None:
    file_tasks.set_keys(state.store, _KEYSPACE, plan.keys)
    writer.change(list(plan.edits), lambda row: actions.edit(plan.edits[row.seq], state, _OWNER, row, writer))
    activation.resume(state, writer, plan.waking)
    writer.change(plan.pausing, lambda row: actions.pause(state, _OWNER, row, writer))
    writer.insert(Source(writer.now, ORIGIN, "user", _KEYSPACE), new)


def _lines(
    state: State, jobs: list[crontab.Job], path: Path, file_id: str, system: bool | None, done: Imported
) -> list[Line]:
    """A job is known by its times and its command. One that is listed twice runs twice, as it does in cron."""
    admission, seen, lines = Admission(state, rights.owner(ORIGIN), state.clock()), Counter[str](), []
    for job in jobs:
        try:
            command = crontab.command_of(job, system=system, path=path)
            task = crontab.task_of(job, command)
            task.name = job.name
            seen[key := key_of(job.times.lower(), job.variables.get("CRON_TZ"), command)] += 1
            mark = Mark(f"{key}:{seen[key]}", key_of(job.variables)[:16], file_id, str(job.line))
            lines.append(Line(mark, task, admission.draft(task)))
            if crontab.has_input(command):
                done.notes.append(
                    (job.line, "As in cron, the first bare % ends the command, and the rest is its input.")
                )
        except TickworkError as error:
            done.refused.append((job.line, str(error)))
    return lines


def _number_names(drafts: list[Draft], stored: list[FileTask]) -> None:
    """A name that two tasks share would find neither."""
    taken, numbers = {task.name for task in stored}, defaultdict[str, Iterator[int]](lambda: count(2))
    for draft in drafts:
        name = draft.name
        while name and draft.name in taken:
            draft.name = f"{name}-{next(numbers[name])}"
        taken.add(draft.name)
