"""Make the stored tasks match a task file, in one transaction. No job is ever made a second time."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Literal

from msgspec import DecodeError, Struct
from msgspec.structs import replace

from ...common.errors import BadInput, Conflict
from ...common.records import ENDED, At, Options, Task
from ...store import file_tasks, keys
from ...store.database import as_json
from ...store.file_tasks import FileTask
from ...store.inserts import Draft, Source
from ...store.rows import Row, read_options
from ..lifecycle import transitions
from ..requests import actions, lookup, rights
from ..requests.admission import Admission
from ..schedules import times
from ..state import State
from ..validation.spelling import quote
from ..writer import Writer
from . import task_file
from .task_file import FileEntry, blaming

ORIGIN = "file"
FINAL = ("completed", "cancelled")
# A caller with fewer rights could otherwise take a name first, and have the file's rights put into its session.
_OWNERS = (ORIGIN, "cli", "python", "tui")
_PAUSED, _UNPAUSED = "paused:", "task:"


def key_of(entry: FileEntry) -> str:
    """The key remembers that the file paused a task, so that dropping the line resumes it and no other."""
    return (_PAUSED if entry.paused else _UNPAUSED) + entry.identity


def says_paused(key: str | None) -> bool:
    return (key or "").startswith(_PAUSED)


def identity_of(task: FileTask) -> str:
    return (task.key or "").partition(":")[2]


def pair(
    entries: Sequence[FileEntry], drafts: Sequence[Draft], stored: Sequence[FileTask], scope: str, now: int
) -> list[FileTask | None]:
    """By id; else what this file knew under that name; else the owner's task of that name. None means a new one."""
    by_id = {task.row.id: task for task in stored}
    own = {identity_of(task): task for task in stored if task.scope == scope}
    found = [by_id.get(entry.id or "") for entry in entries]
    taken = {task.row.seq for task in found if task}
    for index, (entry, draft) in enumerate(zip(entries, drafts, strict=True)):
        task = own.get(entry.identity)
        if not found[index] and task and task.row.seq not in taken and _stands_for(task, draft, now):
            found[index] = task
            taken.add(task.row.seq)
    named: dict[str | None, list[FileTask]] = defaultdict(list)
    for task in stored:
        if task.row.seq not in taken and task.origin in _OWNERS and task.row.status != "cancelled":
            named[task.name].append(task)
    uses = Counter(draft.name for draft in drafts)
    for index, (entry, draft) in enumerate(zip(entries, drafts, strict=True)):
        if not found[index] and draft.name and uses[draft.name] == 1 and named.get(draft.name):
            with blaming(entry.where):
                found[index] = _only([task for task in named[draft.name] if _stands_for(task, draft, now)])
    return found


def with_parents(
    entries: Sequence[FileEntry], drafts: Sequence[Draft], paired: Sequence[FileTask | None]
) -> list[Draft]:
    """The drafts, with an id wherever `after` names a task of the file."""
    ids: dict[str | None, list[str]] = defaultdict(list)
    for entry, draft, task in zip(entries, drafts, paired, strict=True):
        for ref in {entry.id, draft.name}:
            ids[ref].append(task.row.id if task else draft.id)
    linked = list(drafts)
    for index, (entry, draft) in enumerate(zip(entries, drafts, strict=True)):
        if entry.task.after:
            options = read_options(draft.options_json)
            with blaming(entry.where):
                after = tuple(dict.fromkeys(_one_id(ref, ids.get(ref, [ref])) for ref in options.after or ()))
            linked[index] = replace(draft, options_json=as_json(replace(options, after=after)))
    return linked


def _one_id(ref: str, ids: list[str]) -> str:
    if ids[1:]:
        raise BadInput(f"{len(ids)} tasks of this file are named {quote(ref)}. Give the id of one.", "after")
    return ids[0]


def _stands_for(task: FileTask, draft: Draft, now: int) -> bool:
    """A one-shot that has ended still stands for its entry, until that is given a new time or new work."""
    row = task.row
    if row.status in ("pending", "paused") or (row.recurring and row.status not in FINAL):
        return True
    passed = draft.slot is not None and draft.slot <= now
    return not row.recurring and row.schedule_json == draft.schedule_json and (passed or row.message == draft.message)


def _only(tasks: list[FileTask]) -> FileTask | None:
    live = [task for task in tasks if task.row.status in ("pending", "paused")]
    if live[1:]:
        ids = ", ".join(task.row.id for task in live[:5])
        raise BadInput(f'{len(live)} live tasks have this name: {ids}. Add id = "…" to choose one, or rename it.')
    return next(iter(live or tasks), None)


Action = Literal["create", "update", "keep", "cancel", "unlisted"]
_definition = attrgetter("agent", "message", "schedule_json")
_OWNER = rights.Caller(origin=ORIGIN, owner=True)


class Change(Struct, gc=False):
    """What becomes of one task. `before` is the task as it was, and `draft` what the file asks for."""

    action: Action
    before: FileTask | None
    draft: Draft | None = None
    status: Literal["paused", "resumed"] | None = None
    key: str | None = None

    @property
    def listed_paused(self) -> bool:
        return self.draft is not None and says_paused(self.draft.key)


class _DryRun(Exception):
    pass


def apply(state: State, path: Path, *, dry_run: bool = False, prune: bool = False) -> list[Change]:
    """Reading and checking, which take most of the time, come before the write lock."""
    entries = task_file.read(path, state.clock())
    now, store, place = state.clock(), state.store, Path(os.path.realpath(path))
    scope, drafts = _scope(place), _drafts(state, entries, place, now)
    listed_in = cache(lambda other: _listed(other, now))

    def plan() -> list[Change]:
        stored = _candidates(state, entries, drafts, scope)
        paired = pair(entries, drafts, stored, scope, now)
        linked = with_parents(entries, drafts, paired)
        changes = [_decide(*each, scope, listed_in, now) for each in zip(entries, linked, paired, strict=True)]
        seqs = {task.row.seq for task in paired if task}
        return changes + [_unlisted(t, prune) for t in stored if t.scope == scope and t.row.seq not in seqs]

    changes = plan()
    needed = any(change.action not in ("keep", "unlisted") or _rekeyed(change, scope) for change in changes)
    # A cycle or two roots show only once the links are written, so a dry run of a chain is rolled back.
    if needed and (not dry_run or any(entry.task.after for entry in entries)):
        with suppress(_DryRun), store.transaction():
            with Writer(store, now) as writer:
                changes = plan()
                _write(state, changes, scope, writer)
            if dry_run:
                raise _DryRun
        state.wake_leaders()
    return [change for change in changes if change.draft or (change.before and change.before.row.status not in FINAL)]


def _scope(path: Path) -> str:
    return keys.FILE_SCOPE + os.fsencode(path).decode(errors="backslashreplace")


def _candidates(state: State, entries: list[FileEntry], drafts: list[Draft], scope: str) -> list[FileTask]:
    ids, names = filter(None, (entry.id for entry in entries)), filter(None, (draft.name for draft in drafts))
    return file_tasks.candidates(state.store, scope, ids, names)


def _drafts(state: State, entries: list[FileEntry], place: Path, now: int) -> list[Draft]:
    """As in an edit, a spending limit that cannot be kept is refused only if the entry's task does not have it yet."""
    listed = {ref for entry in entries for ref in (entry.id, entry.task.name) if ref}
    new_admission = partial(Admission, state, _OWNER, now, listed)
    admission, scope = new_admission(), _scope(place)
    draft = partial(_draft, folder=place.parent, current=rights.owner(ORIGIN).workdir)
    try:
        return [draft(admission, entry) for entry in entries]
    except BadInput as error:
        if error.param not in ("maxCostUsd", "maxTokens"):
            raise
    # Pairing needs drafts, so it gets some without the limits.
    unlimited = [replace(entry, task=replace(entry.task, max_cost_usd=None, max_tokens=None)) for entry in entries]
    drafts = [draft(admission, entry) for entry in unlimited]
    paired = pair(entries, drafts, _candidates(state, entries, drafts, scope), scope, now)
    # An admission remembers what it has passed, so each entry gets its own.
    return [
        draft(new_admission(), entry, kept=lookup.view(state, task.row.seq) if task else None)
        for entry, task in zip(entries, paired, strict=True)
    ]


def _draft(
    admission: Admission, entry: FileEntry, folder: Path, current: str | None, kept: Task | None = None
) -> Draft:
    new = entry.task
    if new.workdir:
        new.workdir = str(folder / os.path.expanduser(new.workdir.replace("\0", "\ufffd")))  # noqa: PTH111
    elif "workdir" not in entry.given:
        new.workdir = current
    with blaming(entry.where):
        draft = admission.draft(new, kept=kept)
    draft.id, draft.key = entry.id or draft.id, key_of(entry)
    return draft


def _listed(scope: str, now: int) -> set[str] | None:
    """What another file lists today. None if it is there but cannot be read, so that it may list anything."""
    path = Path(scope.removeprefix(keys.FILE_SCOPE))
    try:
        return {entry.identity for entry in task_file.read(path, now)} if os.path.isfile(path) else set()  # noqa: PTH113
    except BadInput:
        return None


def _decide(
    entry: FileEntry,
    draft: Draft,
    task: FileTask | None,
    scope: str,
    listed_in: Callable[[str], set[str] | None],
    now: int,
) -> Change:
    if not task:
        _refuse_past(entry, now)
        return Change("create", None, draft, "paused" if entry.paused else None)
    row, home = task.row, task.scope or scope
    in_other_file = False
    if home != scope and home.startswith(keys.FILE_SCOPE):
        listed = listed_in(home)
        in_other_file = listed is None or identity_of(task) in listed
    # A task keeps a key that guards it against another interface's repeats, such as its key in a group.
    key = draft.key if home.startswith(keys.FILE_SCOPE) and not in_other_file else None
    if row.status in FINAL:
        return Change("keep", task, draft, key=key)
    if unnamed := tuple(word for word in ("workdir", "base") if word not in entry.given):
        options_json, rights_line = _in_place(draft.agent, draft.options_json, row.options_json, unnamed)
        draft = replace(draft, options_json=options_json, rights=rights_line)
    change = Change("keep", task, draft, key=key)
    if row.status == "pending" and entry.paused:
        change.status = "paused"
    elif row.status == "paused" and (entry.paused is False or (key and not entry.paused and says_paused(task.key))):
        change.status = "resumed"
    if change.status or differs(task, draft):
        change.action = "update"
    if draft.schedule_json != row.schedule_json:
        _refuse_past(entry, now)
    if draft.session_id not in (None, task.session_id):
        with blaming(entry.where):
            raise Conflict(f"{row.id} has another session, which cannot change. Cancel it first.", "sessionId")
    if in_other_file and change.action == "update" and not entry.id:
        with blaming(entry.where):
            other = home.removeprefix(keys.FILE_SCOPE)
            raise Conflict(f"{other} has a different task of this name. Rename one, or take it out of that file.")
    return change


def differs(task: FileTask, draft: Draft) -> bool:
    row = task.row
    return (task.name, _definition(row)) != (draft.name, _definition(draft)) or (
        row.options_json != draft.options_json and _readable(row.options_json) != read_options(draft.options_json)
    )


@lru_cache(maxsize=256)
def _in_place(agent: str, options_json: str, stored_json: str, unnamed: tuple[str, ...]) -> tuple[str, str]:
    """A task whose entry names no directory or base keeps its own, wherever and whenever `apply` is run."""
    options = read_options(options_json)
    stored = _readable(stored_json) or options
    if "workdir" in unnamed:
        options = replace(options, workdir=stored.workdir)
    if "base" in unnamed and options.worktree and stored.base and options.workdir == stored.workdir:
        options = replace(options, base=stored.base)
    return as_json(options), rights.rights_of(agent, options).line()


def _readable(options_json: str) -> Options | None:
    """None if they are damaged. The file's then take their place."""
    try:
        return read_options(options_json)
    except DecodeError:
        return None


def _refuse_past(entry: FileEntry, now: int) -> None:
    schedule = entry.task.schedule
    if isinstance(schedule, At) and str(entry.given.get("at")).strip() != str(schedule.at):
        with blaming(entry.where):
            times.check_instant(schedule.at, now, past="never")


def _unlisted(task: FileTask, prune: bool) -> Change:
    if task.row.status in ENDED and not (task.row.recurring and task.row.status not in FINAL):
        return Change("keep", task)
    if prune and task.origin == ORIGIN:
        return Change("cancel", task)
    return Change("unlisted", task, key=task.key)


def _rekeyed(change: Change, scope: str) -> bool:
    task = change.before
    return task is not None and change.key != (task.key if task.scope == scope else None)


def _write(state: State, changes: list[Change], scope: str, writer: Writer) -> None:
    store = state.store
    keys.assign(store, scope, [(c.before.row.seq, c.key) for c in changes if c.before and _rekeyed(c, scope)])
    for change in changes:
        if change.before and change.action == "update":
            writer.save(_changed(state, change, change.before, writer))
    created = [(change.draft, change.status) for change in changes if change.draft and change.action == "create"]
    writer.insert(Source(writer.now, ORIGIN, "user", key_scope=scope), [draft for draft, _ in created])
    paused = keys.find(store, scope, [draft.key for draft, status in created if status and draft.key])
    writer.change(list(paused.values()), lambda row: transitions.pause(row, running=False))
    # Last, so that a task which the file has given another parent is not cancelled with its old one.
    for change in changes:
        if change.before and change.action == "cancel":
            writer.save(_changed(state, change, change.before, writer))


def _changed(state: State, change: Change, task: FileTask, writer: Writer) -> Row:
    row, caller = task.row, _OWNER
    if not change.draft:
        return (
            transitions.cancel(row, writer.now, running=False)
            if row.status in ENDED
            else actions.cancel(state, caller, row, writer)
        )
    if differs(task, change.draft):
        row = actions.redefine(writer, row, change.draft, with_schedule=True)
    if change.status:
        row = (actions.pause if change.status == "paused" else actions.resume)(state, caller, row, writer)
    return row
