"""Edit a stored task. Every interface, group edit, task file and import goes through here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common.errors import BadInput, Conflict
from ...common.records import COMMANDS, Cron, NewTask, Options, Schedule, Task
from ...common.templates import Spans
from ...store import chains, groups, item_keys, runs, sessions, tasks, views
from ...store.rows import Row, read_options
from ...store.tasks import Draft
from ..lifecycle import placeholders, policies, transitions
from ..schedules import holidays, schedules
from ..state import State
from ..validation import documents
from ..writer import Writer
from . import abilities, actions, admission, costs, rights
from .admission import DEFAULT_AGENT, Admission
from .rights import Caller

_FIXED = ("sessionId", "key")
_TIMING = frozenset(("schedule", "when", "tz"))
_WHEN_IT_RUNS = (*_TIMING, "exceptHolidays", "after", "on", "each")
EDITABLE = [name for name in NewTask.__struct_encode_fields__ if name not in (*_FIXED, "paused", "when")]
AFFECTS_DEADLINE = _TIMING | {"by", "agent"}
"""An edit of these fields gets the same warnings about --by as a new task."""


def preload(changes: Mapping[str, object]) -> None:
    """Import the slow libraries that these changes need before the write lock is taken. `edit` reports any error."""
    with suppress(BadInput):
        if isinstance(place := changes.get("exceptHolidays"), str):
            holidays.resolve(place)
    if changes.get("schema"):
        from ...workers.turn import schemas  # noqa: F401


def edit(
    changes: Mapping[str, object],
    state: State,
    caller: Caller,
    row: Row,
    writer: Writer,
    *,
    outside: Spans | None = None,
    whole_env: bool = False,
    of_group: bool = False,
) -> Row:
    """Return the edited row. `changes` uses the JSON names of `NewTask`, and null resets a field to its default.

    `env` is merged into the stored variables, unless `whole_env` is set. `tz` is the zone of the schedule. `outside`
    marks the outside data in a new message. With `of_group`, a completed task can be edited too.
    """
    editor = rights.for_edit(caller, state.settings, row, actions.rights_in_session(state, row), changes)
    if row.status == "completed" and of_group:
        changes = {name: value for name, value in changes.items() if name not in _WHEN_IT_RUNS}
    elif row.status in ("completed", "cancelled"):
        raise Conflict(f"{row.id} is {row.status}, and cannot be edited. Create a new task.")
    for name in _FIXED:
        if name in changes:
            raise BadInput(f"A task's {name} cannot be changed. Create a new task.", name)
    if "paused" in changes:
        raise BadInput("An edit does not pause or resume a task. Use `pause` or `resume`.", "paused")
    (task,) = views.tasks(state.store, [row.seq])
    # A task with no directory must not gain the caller's.
    giver = editor if "workdir" in changes else replace(editor, workdir=task.workdir)
    defaulted = [name for name in tasks.defaulted(state.store, row.seq) if name not in changes]
    refill, of_table = _to_refill(state, task, changes, defaulted), groups.is_table_row(state.store, row)
    if of_table and "agent" in changes and "allow" in defaulted:
        refill.append("allow")  # A row's default is no tools for a model, but some for a coding agent.
    new = _merged(state, task, changes, refill, whole_env=whole_env, from_row=outside is not None)
    spans = row.outside if new.user_message == row.message else outside or ()
    draft = Admission(state, giver, writer.now).draft(new, kept=task, outside=spans, row=of_table)
    draft.defaulted = " ".join(sorted({*defaulted, *(draft.defaulted or "").split()})) or None
    options, refusal = read_options(draft.options_json), f"{row.id} cannot be changed so"
    rights.require(editor, state.settings, rights.rights_of(draft.agent, options), refusal)
    if (
        changes.keys() & {*COMMANDS.values(), "attach"}
        and not row.item_of
        and (cells := groups.cells(state.store, row.seq))
    ):
        placeholders.check_row(options, cells)
    rights.require_asks_kept(caller, task, options, refusal)
    added = {draft.agent, options.fallback} - {row.agent, task.fallback}
    if added and abilities.is_capped(state.store, row):
        costs.require_known(state.settings, filter(None, added))
    edited = redefine(writer, row, draft, with_schedule=not _TIMING.isdisjoint(changes))
    if edited.schedule_json != row.schedule_json and row.status in ("failed", "blocked"):
        # A new time means that the owner wants the failed task to run again.
        return replace(actions.resume(state, caller, edited, writer), manual=False)
    return edited


def _merged(
    state: State, task: Task, changes: Mapping[str, Any], refill: list[str], *, whole_env: bool, from_row: bool
) -> NewTask:
    """The task with the changes applied. The result has a schedule only if the changes give one."""
    stored = msgspec.to_builtins(task)
    fields = {name: stored[name] for name in EDITABLE} | dict.fromkeys(["schedule", *refill]) | dict(changes)
    if isinstance(env := changes.get("env"), dict) and not whole_env:
        fields["env"] = {name: value for name, value in ((task.env or {}) | env).items() if value is not None}
    tz = (zone := fields.pop("tz", None)) and documents.convert(zone, str, "tz")
    # A stored message, or one filled from a row, is checked already and may exceed the limit on typed messages.
    checked = fields["userMessage"] if from_row or fields["userMessage"] == task.user_message else None
    given = {k: v for k, v in fields.items() if v is not None or k not in EDITABLE}
    new = documents.convert(given | {"userMessage": "-"} if checked else given, NewTask)
    new.user_message = checked or new.user_message
    return _in_zone(new, task.schedule, tz, state.clock())


def _in_zone(new: NewTask, present: Schedule | None, tz: str | None, now: int) -> NewTask:
    """Read a new time in the task's own zone, unless `tz` names another. A `tz` alone keeps the cron expression."""
    zone = tz or (present.tz if isinstance(present, Cron) else None)
    if new.when and not new.schedule:
        return replace(new, when=None, schedule=schedules.from_words(when=new.when, tz=zone, now=now))
    if isinstance(new.schedule, Cron):
        new.schedule.tz = new.schedule.tz or zone
    elif tz and not new.schedule:
        if not isinstance(present, Cron):
            raise BadInput("--tz is the zone of a schedule, and there is none. Add --when, --cron or --at.", "tz")
        new.schedule = Cron(present.expression, tz)
    return new


def _to_refill(state: State, task: Task, changes: Mapping[str, Any], defaulted: list[str]) -> list[str]:
    """The options whose defaults must be recomputed, because an option that they depend on changes."""
    stored = msgspec.to_builtins(task)
    changed = {name for name, value in changes.items() if (value or None) != (stored.get(name) or None)}
    # A default maxSteps is always cleared, or it would look like a limit that the fallback has to enforce.
    refill = [name for name in defaulted if admission.DEFAULT_DEPENDS_ON[name] in changed or name == "maxSteps"]
    if "worktree" in changed:
        refill += ["base", "setup"]
    if "each" in changed and not changes["each"] and not changes.get("watch", task.watch):
        refill.append("oncePer")
    if "agent" in changed:
        old, new = state.settings.kind_of(task.agent), state.settings.kind_of(str(changes["agent"] or DEFAULT_AGENT))
        # Grants do not apply to a program, and the empty list of a task that had no tools was not the owner's choice.
        if not (new.confined and ((old.tools and new.tools) or (task.allow and "allow" not in defaulted))):
            refill.append("allow")
    elif not state.settings.kind_of(task.agent).confined:
        refill.append("allow")
    return refill


def redefine(writer: Writer, row: Row, draft: Draft, *, with_schedule: bool) -> Row:
    """Give a task the definition in a checked draft. Returns the row to save."""
    store, now, running = writer.store, writer.now, runs.is_running(writer.store, row)
    edited = transitions.edit(row, draft, running=running)
    # A task that becomes a watch gets the default schedule, even if the edit names none.
    if rescheduled := (with_schedule or not row.schedule_json) and draft.schedule_json != row.schedule_json:
        actions.record_dropped(writer, row, policies.RESCHEDULED, running=running)
        edited = replace(edited, schedule_json=draft.schedule_json, anchor=draft.anchor, owed_until=None, manual=False)
        slot = policies.next_future_slot(edited, now) if edited.has_recurring_schedule else draft.slot
        edited = replace(edited, scheduled_for=slot) if running else transitions.schedule(edited, slot, now)
    if (by := edited.options.by) and (rescheduled or by != (readable(row.options_json) or Options()).by):
        # Admission checks only a new deadline, and does not see a schedule that the edit leaves alone.
        admission.check_deadline(by, edited.schedule, max(edited.scheduled_for or 0, now))
    edited = writer.edit(row, edited, draft)
    sessions.note_rights(store, row.session, draft.rights)
    _rechain(writer, row, edited, rescheduled=rescheduled)
    if edited.revision != row.revision and (edited.options.after or edited.options.watch):
        writer.chains.resume(row.seq)
    return edited


def readable(options_json: str) -> Options | None:
    """None if the stored options are damaged. A new definition can still replace them."""
    with suppress(msgspec.DecodeError):
        return read_options(options_json)
    return None


def _rechain(writer: Writer, row: Row, edited: Row, *, rescheduled: bool) -> None:
    store, options = writer.store, edited.options
    if options.after and edited.schedule_json:
        raise BadInput(admission.TWO_WAYS, "after")
    relinked = set(options.after or ()) != set(chains.parents_of(store, [row.seq]))
    kept_keys = item_keys.listed_slot(store, row.seq) is not None
    # Retire items that no longer fit. Those of a watch or --once-per survive a new parent, but never mix with others.
    if kept_keys != options.keeps_keys or not (kept_keys or (options.each and not relinked)):
        if groups.has_live(store, groups.of_items(row)):
            raise Conflict(f"{row.id} has items that have not ended. Change --after or --each once they have.", "after")
        if items := groups.members(store, groups.of_items(row)):
            groups.retire(store, row, items)
        if kept_keys:
            item_keys.set_listed_slot(store, row.seq, None)
    if relinked or (rescheduled and chains.exist(store)):
        writer.relink([row.seq])
