"""Apply a task file: find the task that each entry means, and decide what becomes of it."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import BadInput, Conflict
from ...common.records import At, Status
from ...common.text import clean
from ...store import keys
from ...store.database import as_json
from ...store.keys import FILE_SCOPE, KeyedTask
from ...store.rows import read_options, read_schedule
from ...store.tasks import Draft
from ..requests import costs, editing, lookup, reconciler, rights
from ..requests.admission import Admission
from ..requests.reconciler import FINAL, Change, pair
from ..schedules import schedules, times
from ..service import Scheduler
from ..state import State
from ..validation.spelling import quote
from . import task_file
from .task_file import FileEntry, blaming

_OWNER = rights.Caller(origin="file", owner=True)
# Only tasks from these origins are matched by name. Otherwise a caller with fewer rights could take a name first, and
# the file would put its rights into that caller's session.
_OWNERS = ("file", "cli", "python", "tui")
# A key starts with one of these, so that dropping `paused` resumes only a task that the file itself paused.
_PAUSED, _UNPAUSED = "paused:", "task:"


class Applied(Struct, gc=False):
    """What `apply` did to one task, or would do."""

    action: Literal["create", "update", "keep", "cancel", "unlisted"]
    label: str
    when: str = ""
    """The schedule of a new task, in short words."""
    status: Status | None = None
    """The status of a stored task, before any change."""
    turned: str | None = None
    """`paused` or `resumed`, if the file did either."""
    listed_paused: bool = False
    differences: list[tuple[str, Any, Any]] = []
    made_by_file: bool = False


class _Listed(Change, kw_only=True):
    entry: FileEntry
    draft: Draft


def apply(scheduler: Scheduler, path: Path, *, dry_run: bool = False, prune: bool = False) -> list[Applied]:
    """Make the stored tasks match the file. Reading and checking are slow, so they happen before the write lock."""
    state, now, place = scheduler.state, scheduler.state.clock(), Path(os.path.realpath(path))
    entries, scope = task_file.read(path, now), FILE_SCOPE + os.fsencode(place).decode(errors="backslashreplace")
    ids, names = {entry.id for entry in entries if entry.id}, {entry.task.name for entry in entries if entry.task.name}
    admission, current = Admission(state, _OWNER, now, ids | names), rights.owner(_OWNER.origin).workdir
    listed_in = cache(lambda other: _identities_in(other, now))

    def check(entry: FileEntry) -> Draft:
        new = entry.task
        if new.workdir:
            new.workdir = str(place.parent / os.path.expanduser(clean(new.workdir)))  # noqa: PTH111
        elif "workdir" not in entry.given:
            new.workdir = current
        try:
            return admission.draft(new)
        except BadInput as error:
            if error.param not in ("maxCostUsd", "maxTokens", "env", "by", "exceptHolidays"):
                raise
        # As in an edit, these options are refused only if they differ from the stored task's: a deadline may have
        # passed since, for example. A masked secret stands for the stored one.
        bare = replace(new, max_cost_usd=None, max_tokens=None, env=None, by=None, except_holidays=None)
        alone = _Listed(entry=entry, draft=admission.draft(bare))
        near = keys.keyed_tasks(state.store, scope, key=_key(entry), ids=[entry.id or ""], names=[new.name or ""])
        _pair([alone], near, scope, now)
        kept = lookup.view(state, alone.task.row.seq) if alone.task else None
        return Admission(state, _OWNER, now, ids | names).draft(new, kept=kept)

    def plan() -> list[Change]:
        listed = [_Listed(entry=entry, draft=draft) for entry, draft in zip(entries, drafts, strict=True)]
        left = _pair(listed, keys.keyed_tasks(state.store, scope, ids=ids, names=names), scope, now)
        _link_parents(listed)
        for change in listed:
            with blaming(change.entry.where):
                _decide(change, scope, listed_in, now)
        return [*listed, *(_unlisted(task, prune) for task in left if task.scope == scope)]

    drafts = []
    for entry in entries:
        with blaming(entry.where):
            drafts.append(draft := check(entry))
        draft.id = entry.id or draft.id
    changes = reconciler.reconcile(state, _OWNER, scope, plan, dry_run=dry_run)
    written = (change.draft for change in changes if change.draft and (change.edit or not change.task))
    for sentence in costs.about_deadlines(state, written, now):
        scheduler.note(sentence)
    return [_applied(state, change) for change in changes if change.draft or change.key or change.status]


def _key(entry: FileEntry) -> str:
    return (_PAUSED if entry.paused else _UNPAUSED) + entry.identity


def _identity(task: KeyedTask) -> str:
    return (task.key or "").partition(":")[2]


def _pair(listed: list[_Listed], stored: list[KeyedTask], scope: str, now: int) -> list[KeyedTask]:
    """Pair entries with tasks by id, then by this file's keys, then by name. Returns the tasks left over.

    Last, an entry that differs only in name from a task that has left the file is a rename, or both would fire.
    """

    def choose(change: _Listed, tasks: list[KeyedTask]) -> KeyedTask | None:
        fitting = [task for task in reversed(tasks) if _stands_for(task, change.draft, now)]
        live = [task for task in fitting if task.row.status in ("pending", "paused")]
        if live[1:]:
            ids = ", ".join(task.row.id for task in live[:5])
            with blaming(change.entry.where):
                raise BadInput(
                    f'{len(live)} live tasks have this name: {ids}. Add id = "…" to choose one, or rename it.'
                )
        return next(iter(live or fitting), None)

    uses = Counter(change.draft.name for change in listed)
    left = pair(listed, stored, lambda c: c.entry.id, lambda t: t.row.id)
    left = pair(listed, left, lambda c: c.entry.identity, lambda t: t.scope == scope and _identity(t), choose)
    left = pair(
        listed,
        left,
        lambda c: uses[c.draft.name] == 1 and c.draft.name,
        lambda t: t.origin in _OWNERS and t.row.status != "cancelled" and t.name,
        choose,
    )
    return pair(
        listed,
        left,
        lambda c: not c.entry.id and (c.draft.agent, c.draft.message, c.draft.schedule_json),
        lambda t: t.scope == scope and (t.row.agent, t.row.message, t.row.schedule_json),
        lambda change, tasks: next((task for task in tasks if _is_renamed(task, change)), None),
    )


def _is_renamed(task: KeyedTask, change: _Listed) -> bool:
    """Parents are left out of the comparison, since they may have been renamed too."""
    draft, old = change.draft, editing.readable(task.row.options_json)
    if not old or task.row.status not in ("pending", "paused") or draft.session_id not in (None, task.session_id):
        return False
    new = read_options(_in_place(draft.agent, draft.options_json, task.row.options_json, _unnamed(change.entry))[0])
    return replace(old, after=None) == replace(new, after=None) and bool(old.after) == bool(new.after)


def _unnamed(entry: FileEntry) -> tuple[str, ...]:
    return tuple(word for word in ("workdir", "base") if word not in entry.given)


def _stands_for(task: KeyedTask, draft: Draft, now: int) -> bool:
    """Whether the task is still this entry's. An ended one-shot is, until the entry gets a new time or message."""
    row = task.row
    if row.status in ("pending", "paused") or (row.recurring and row.status not in FINAL):
        return True
    passed = draft.slot is not None and draft.slot <= now
    return not row.recurring and row.schedule_json == draft.schedule_json and (passed or row.message == draft.message)


def _link_parents(listed: list[_Listed]) -> None:
    """Put an id wherever `after` names a task of the file."""
    ids: dict[str | None, list[str]] = defaultdict(list)
    for change in listed:
        for ref in {change.entry.id, change.draft.name}:
            ids[ref].append(change.task.row.id if change.task else change.draft.id)
    for change in listed:
        if change.entry.task.after and (options := read_options(change.draft.options_json)).after:
            if ref := next((ref for ref in options.after if ids[ref][1:]), None):
                with blaming(change.entry.where):
                    raise BadInput(
                        f"{len(ids[ref])} tasks of this file are named {quote(ref)}. Give the id of one.", "after"
                    )
            after = tuple(dict.fromkeys(ids[ref][0] if ids[ref] else ref for ref in options.after))
            change.draft = replace(change.draft, options_json=as_json(replace(options, after=after)))


def _identities_in(scope: str, now: int) -> set[str] | None:
    """The ids and names that another task file lists now. None if the file exists but cannot be read."""
    path = Path(scope.removeprefix(FILE_SCOPE))
    try:
        return {entry.identity for entry in task_file.read(path, now)} if os.path.isfile(path) else set()  # noqa: PTH113
    except BadInput:
        return None


def _decide(change: _Listed, scope: str, listed_in: Callable[[str], set[str] | None], now: int) -> None:
    entry, draft, task = change.entry, change.draft, change.task
    change.key = _key(entry)
    if not task:
        change.status = "paused" if entry.paused else None
        _refuse_past(entry, now)
        return
    row, home, in_other_file = task.row, task.scope or scope, False
    if home != scope and home.startswith(FILE_SCOPE):
        in_other_file = (listed := listed_in(home)) is None or _identity(task) in listed
    # A task has only one key. It keeps a key by which a caller, an import or another file still finds it.
    if in_other_file or not home.startswith(FILE_SCOPE):
        change.key = None
    if row.status in FINAL:
        return
    if unnamed := _unnamed(entry):
        options_json, rights_line = _in_place(draft.agent, draft.options_json, row.options_json, unnamed)
        draft = change.draft = replace(draft, options_json=options_json, rights=rights_line)
    change.edit = draft if reconciler.differs(task, draft) else None
    paused_by_file = change.key and (task.key or "").startswith(_PAUSED)
    if row.status == "pending" and entry.paused:
        change.status = "paused"
    elif row.status == "paused" and (entry.paused is False or (paused_by_file and not entry.paused)):
        change.status = "resumed"
    if draft.schedule_json != row.schedule_json:
        _refuse_past(entry, now)
    if draft.session_id not in (None, task.session_id):
        raise Conflict(f"{row.id} has another session, which cannot change. Cancel it first.", "sessionId")
    if in_other_file and (change.edit or change.status) and not entry.id:
        other = home.removeprefix(FILE_SCOPE)
        raise Conflict(f"{other} has a different task of this name. Rename one, or take it out of that file.")


@lru_cache(maxsize=256)
def _in_place(agent: str, options_json: str, stored_json: str, unnamed: tuple[str, ...]) -> tuple[str, str]:
    """If the entry names no workdir or base, keep the stored one, so it does not matter where `apply` is run."""
    options = read_options(options_json)
    stored = editing.readable(stored_json) or options
    if "workdir" in unnamed:
        options = replace(options, workdir=stored.workdir)
    if "base" in unnamed and options.worktree and stored.base and options.workdir == stored.workdir:
        options = replace(options, base=stored.base)
    return as_json(options), rights.rights_of(agent, options).line()


def _refuse_past(entry: FileEntry, now: int) -> None:
    """Refuse a written date in the past. Epoch milliseconds pass, since `export` uses them for an overdue task."""
    schedule = entry.task.schedule
    if isinstance(schedule, At) and str(entry.given.get("at")).strip() != str(schedule.at):
        times.check_instant(schedule.at, now, past="never")


def _unlisted(task: KeyedTask, prune: bool) -> Change:
    """A task that has left the file loses its key once it can fire no more."""
    row = task.row
    if row.status in FINAL or (row.status in ("failed", "blocked") and not row.recurring):
        return Change(task=task)
    return Change(task=task, status="cancelled") if prune and task.origin == "file" else Change(task=task, key=task.key)


def _applied(state: State, change: Change) -> Applied:
    task, draft = change.task, change.draft
    if not task:
        assert draft
        unscheduled = "in a chain" if read_options(draft.options_json).after else "now"
        when = schedules.short(read_schedule(draft.schedule_json)) if draft.schedule_json else unscheduled
        return Applied("create", draft.name or draft.id, when, turned=change.status)
    applied = Applied("keep", task.name or task.row.id, status=task.row.status, made_by_file=task.origin == "file")
    if not isinstance(change, _Listed):
        return replace(applied, action="cancel" if change.status else "unlisted")
    if change.edit or change.status:
        applied.action, applied.differences = "update", task_file.differences(state, task, change.draft)
    return replace(applied, turned=change.status, listed_paused=bool(change.entry.paused))
