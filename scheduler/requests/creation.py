"""Store one new task, at most once for each idempotency key."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from ...common import limits
from ...common.errors import BadInput, Forbidden, TickworkError
from ...common.locks import SERVE
from ...common.records import ENDED, NewTask, Task
from ...common.templates import Template, as_text
from ...store import keys, tasks
from ...store.database import Store, as_json
from ...store.rows import Row, read_options
from ...store.tasks import Draft, Source
from ..lifecycle import derivation, placeholders
from ..lifecycle.derivation import Derived
from ..schedules.times import format_local
from ..state import State
from ..validation import documents
from ..validation.spelling import quote
from ..writer import Writer
from . import costs, lookup, rights
from .admission import Admission
from .rights import Caller


def create(
    state: State,
    caller: Caller,
    new: NewTask,
    *,
    scope: str | None = None,
    while_live: bool = False,
    outside: Sequence[tuple[int, int]] = (),
    values: Mapping[str, str] = {},
    folder: str | None = None,
    start: bool = True,
    replies_to: Row | None = None,
    note: Callable[[str], None] = lambda _: None,
) -> tuple[int, bool]:
    """Store the task, and return its seq and whether it is new. If `scope` has `new.key` already, return that task.

    With `while_live`, a task that has ended gives up its key. `outside` marks the outside data in the message. `values`
    fill the placeholders in the task's commands, and `folder` is the listed folder that their paths come from. Without
    `start`, a `serve` whose background tick is off leaves the task alone. `note` is told if the earlier task differs
    from the request, or if an option seems to be missing.
    """
    store, settings, now = state.store, state.settings.tasks, state.clock()
    model = caller.parent or replies_to
    draft = Admission(state, caller, now).draft(new, kept=model.options if model else None, outside=outside)
    draft.cells_json, draft.folder = as_json(values) if values else None, folder
    source = Source(now, caller.origin, caller.trigger, key_scope=draft.key and (scope or scope_of(caller)))
    source.parent = replies_to.seq if replies_to else None
    due = draft.slot is None or draft.slot <= now
    with store.transaction(), Writer(store, now) as writer:
        if source.key_scope and draft.key and (known := keys.find(store, source.key_scope, [draft.key])):
            earlier = tasks.get(store, known[draft.key])
            if not (while_live and earlier.status in ENDED):
                if not scope:
                    _compare(earlier, draft, note)
                return earlier.seq, False
            keys.free(store, earlier.seq)
        if caller.parent:
            _descend(state, source, caller.parent.seq)
        elif caller.trigger == "webhook" and tasks.waiting_deliveries(store) >= limits.DELIVERIES_WAITING:
            raise TickworkError(
                f"{limits.DELIVERIES_WAITING:,} deliveries are waiting to run, which is the limit. Try again later."
            )
        writer.insert(source, [draft])
        row = tasks.find(store, draft.id)
        assert row
        starts = due and start and not draft.paused
        if starts and settings.run_on_create and settings.enabled and not settings.scheduler_enabled:
            writer.request(SERVE, [(row.session, now, row.seq)])
    _note_omissions(new, note)
    if settings.run_on_create or not due:
        state.wake_leaders()
    return row.seq, True


def preview_watch(state: State, caller: Caller, new: NewTask) -> costs.Preview:
    """Estimate a watch's first slot. No file is read, so files with the same content are each counted."""
    from ...workers.agents import watch

    if not new.watch:
        raise BadInput("The task has no watch, so there is nothing to list.", "watch")
    draft = Admission(state, caller, state.clock()).draft(new)
    options = read_options(draft.options_json)
    template, of_items = Template(draft.message, "item"), as_json(derivation.options_for("item", options))

    def item(entry: object) -> Draft:
        found = placeholders.of_item(template.names, entry)
        message, _ = template.fill([as_text(found[name]) for name in template.names])
        return replace(draft, message=message, options_json=of_items)

    return costs.preview(state, map(item, watch.look(options, state.settings.fetch)), group_id="")


def derived(store: Store, source: Row, kind: Derived, message: str, **own: Any) -> NewTask:
    """A new task with the source's agent and the options that this `kind` inherits. `own` sets other fields."""
    options = derivation.options_for(kind, source.options)
    if "maxSteps" in tasks.defaulted(store, source.item_of or source.seq):
        options.max_steps = None  # Keep it a default, which a fallback need not enforce.
    return NewTask(user_message=message, agent=source.agent, **own, **asdict(options))


def scope_of(caller: Caller) -> str:
    return f"key:{caller.origin}"


def _compare(earlier: Row, draft: Draft, note: Callable[[str], None]) -> None:
    asked = draft.agent, draft.message, draft.options_json, draft.schedule_json
    if asked != (earlier.agent, earlier.message, earlier.options_json, earlier.schedule_json):
        note(
            f"The key {quote(draft.key or '')} belongs to {earlier.id}, which has another time, message or options, "
            "and stays as it is. Edit that task, or use another key. In Python, `ensure` changes it to match."
        )


def _note_omissions(new: NewTask, note: Callable[[str], None]) -> None:
    """These are warnings and not errors: the braces may be literal text, and a channel may be added later."""
    if new.after and not new.each and Template(new.user_message, "item").names:
        note("{{item}} is filled in only with --each. Without it, the task runs once and gets those very words.")
    if new.notify_on and not new.notify:
        note("--notify-on sends nothing by itself. Name a channel with --notify.")


def _descend(state: State, source: Source, parent: int) -> None:
    settings = state.settings.tasks
    root, depth = tasks.lineage(state.store, parent)
    if depth >= settings.agent_max_chain:
        raise Forbidden(
            f"This task ends a chain of {depth} that each made the next, and no longer chain is allowed. "
            "Finish the work now, and say in your reply what is left."
        )
    if tasks.live_descendants(state.store, root) >= settings.agent_max_descendants:
        raise Forbidden(
            f"This work already has {settings.agent_max_descendants} live follow-up tasks, which is the limit. "
            "Cancel one that is no longer needed, or do the work now."
        )
    source.parent, source.root, source.depth = parent, root, depth + 1


def key_of(*call: object) -> str:
    """An idempotency key that is the same for a call and for its exact repeat."""
    return hashlib.sha256(msgspec.json.encode(call, order="sorted")).hexdigest()


def create_once(
    state: State, caller: Caller, new: NewTask, scope: str, outside: Sequence[tuple[int, int]] = ()
) -> tuple[Task, str | None]:
    """Create the task, unless a live one has `new.key`. In that case, return it with a note that says so."""
    checked = documents.decode(as_json(new), NewTask)
    seq, created = create(state, caller, checked, scope=scope, while_live=True, outside=outside)
    task = rights.shown_to(state, caller, lookup.view(state, seq))
    return task, None if created else "The same call made this task earlier. No second one was made."


def next_local(task: Task, tz: str | None = None) -> str | None:
    """The task's next slot as text, in the task's own zone, or else in `tz` or the machine's zone."""
    if task.status != "pending" or task.scheduled_for is None:
        return None
    return format_local(task.scheduled_for, getattr(task.schedule, "tz", tz))
