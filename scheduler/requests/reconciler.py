"""Make stored tasks match a list of definitions, so that giving the same list again doubles no job.

A source (a task file, an import or `ensure`) plans one `Change` for each task, and `reconcile` writes them all or none.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import BadInput
from ...common.records import ENDED, NewTask, Options
from ...store import keys
from ...store.keys import KeyedTask
from ...store.rows import Row, read_options
from ...store.tasks import Draft, Source
from ..lifecycle import transitions
from ..state import State
from ..writer import Writer, writing
from . import actions, creation, editing
from .admission import Admission
from .editing import readable
from .rights import Caller

FINAL = ("completed", "cancelled")
"""The statuses in which a task can be neither edited nor resumed."""
_definition = attrgetter("agent", "message", "schedule_json")


class Change(Struct, kw_only=True, gc=False):
    """What happens to one task. A `draft` with no stored `task` is created."""

    draft: Draft | None = None
    task: KeyedTask | None = None
    key: str | None = None
    """The task's new key in the source's scope. None frees its key in that scope, and leaves any other alone."""
    edit: Draft | Mapping[str, object] | None = None
    """A whole new definition, or only these fields, by their JSON names."""
    status: Literal["paused", "resumed", "cancelled"] | None = None


C = TypeVar("C", bound=Change)


class _DryRun(Exception):
    pass


def pair(
    changes: Sequence[C],
    stored: Sequence[KeyedTask],
    wanted: Callable[[C], Hashable],
    offered: Callable[[KeyedTask], Hashable],
    choose: Callable[[C, list[KeyedTask]], KeyedTask | None] = lambda _, tasks: tasks[0],
) -> list[KeyedTask]:
    """Match each unpaired change with a stored task where `wanted(change) == offered(task)`. Returns the tasks left.

    `choose` picks among several matches, which it gets oldest first. A falsy value matches nothing.
    """
    offers = defaultdict[Hashable, list[KeyedTask]](list)
    for task in reversed(stored):
        offers[offered(task)].append(task)
    for change in changes:
        tasks = offers.get(wanted(change) or object())
        if tasks and not change.task and (chosen := choose(change, tasks)):
            tasks.remove(chosen)
            change.task = chosen
    taken = {change.task.row.seq for change in changes if change.task}
    return [task for task in stored if task.row.seq not in taken]


def differs(task: KeyedTask, draft: Draft) -> bool:
    row = task.row
    return (task.name, _definition(row)) != (draft.name, _definition(draft)) or (
        row.options_json != draft.options_json and readable(row.options_json) != read_options(draft.options_json)
    )


def reconcile(
    state: State,
    caller: Caller,
    scope: str,
    plan: Callable[[], list[C]],
    *,
    dry_run: bool = False,
    finish: Callable[[list[C]], None] = lambda _: None,
) -> list[C]:
    """Write the changes that `plan` returns, then call `finish`, in one transaction. `plan` must not write.

    The first plan is made without the write lock, which is not taken if there is nothing to do. The plan is made again
    under the lock, so that two processes cannot both create the same task.
    """
    changes = plan()
    needed = any(c.edit or c.status or _is_rekeyed(c, scope) if c.task else c.draft for c in changes)
    # A cycle or two roots show only once the links are written, so a dry run of a chain is written and rolled back.
    if needed and (not dry_run or any(c.draft and read_options(c.draft.options_json).after for c in changes)):
        with suppress(_DryRun), state.store.transaction():
            with writing(state.store, state.clock) as writer:
                _write(state, caller, scope, changes := plan(), writer)
            finish(changes)
            if dry_run:
                raise _DryRun
        state.wake_leaders()
    return changes


def _is_rekeyed(change: Change, scope: str) -> bool:
    task = change.task
    return task is not None and change.key != (task.key if task.scope == scope else None)


def _write(state: State, caller: Caller, scope: str, changes: Sequence[Change], writer: Writer) -> None:
    def save(changed: Iterable[Change]) -> None:
        for change in changed:
            if change.task and (change.edit or change.status):
                writer.save(_changed(state, caller, change, change.task.row, writer))

    keys.assign(state.store, scope, [(c.task.row.seq, c.key) for c in changes if c.task and _is_rekeyed(c, scope)])
    save(change for change in changes if change.status != "cancelled")
    new = [replace(c.draft, key=c.key, paused=c.status == "paused") for c in changes if c.draft and not c.task]
    writer.insert(Source(writer.now, caller.origin, "user", key_scope=scope), new)
    # Last, so that a task which has just been given another parent is not cancelled with its old one.
    save(change for change in changes if change.status == "cancelled")


def _changed(state: State, caller: Caller, change: Change, row: Row, writer: Writer) -> Row:
    if isinstance(change.edit, Draft):
        row = editing.redefine(writer, row, change.edit, with_schedule=True)
    elif change.edit:
        row = editing.edit(change.edit, state, caller, row, writer, whole_env=True)
    if change.status == "cancelled" and row.status in ENDED:
        return transitions.cancel(row, writer.now, running=False)  # a blocked recurring task
    verbs = {"paused": actions.pause, "resumed": actions.resume, "cancelled": actions.cancel}
    return verbs[change.status](state, caller, row, writer) if change.status else row


def ensure(state: State, caller: Caller, new: NewTask) -> tuple[int, bool]:
    """Make the task with `new.key` match this definition. Returns its seq, and whether anything changed."""
    if new.key is None:
        raise BadInput('`ensure` finds its task by a key. Give it one, such as key="daily-report".', "key")
    # The stored task's deadline may have passed. A new deadline is checked by the creation or the edit below.
    scope = creation.scope_of(caller)
    draft = Admission(state, caller, state.clock()).draft(new, kept=Options(by=new.by))
    with state.store.transaction():
        task = next(iter(keys.keyed_tasks(state.store, scope, key=draft.key)), None)
        if not task or task.row.status == "cancelled" or (task.row.status == "completed" and differs(task, draft)):
            seq, changed = creation.create(state, caller, new, while_live=True)
        elif new.session_id and new.session_id != task.session_id:
            cause = f"{task.row.id} has this key, and its session cannot be changed."
            raise BadInput(f"{cause} Cancel it first.", "sessionId")
        else:
            # Every field is given, so that those which the definition leaves out go back to their defaults.
            given = {"workdir": caller.workdir} | msgspec.to_builtins(new)
            given["schedule"] = msgspec.json.decode(draft.schedule_json or "null")
            edit = {name: given.get(name) for name in editing.EDITABLE} if differs(task, draft) else None
            seq, changed = task.row.seq, edit is not None
            reconcile(state, caller, scope, lambda: [Change(task=task, key=task.key, edit=edit)])
    state.wake_leaders()
    return seq, changed
