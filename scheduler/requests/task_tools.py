"""The leader's half of the `tasks.*` tools. Each call runs inside a tick, so it is quick and its answer is short."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...common import limits
from ...common.arguments import (
    TASK_TOOLS,
    CancelArguments,
    CronArguments,
    ListArguments,
    ScheduleArguments,
    ShowArguments,
    decode,
)
from ...common.errors import BadInput, Conflict, Forbidden, StoreError, TickworkError
from ...common.records import ENDED, Cron, Every, Schedule, Task
from ...common.text import cut, one_line
from ...store import accounts, chains, keys, sessions, tasks
from ...store.database import as_json
from ...store.rows import Row
from ..schedules import schedules
from ..schedules.times import format_local
from ..state import State
from ..validation.spelling import quote
from . import actions, lookup, rights
from .creation import create_once, derived, key_of, next_local

Answer = dict[str, object]

_WARNING = "forTheOwner"
_MADE = "madeTask"
_SCOPE = "call:turn"
# The options in a call's idempotency key. Keys are stored, so changing this list would make repeats create twice.
_KEYED = ("allow", "notify", "max_cost_usd", "max_tokens", "max_steps", "max_attempts", "timeout_ms")
_BRIEF_CHARS = 200
_LONG_CHARS = 6000
# A shorter line of outside data could match the model's own words by chance.
_SHORTEST_QUOTE = 12


def answer(state: State, caller: Row, tool: str, arguments: str) -> tuple[str, str | None]:
    """Run a tool call. Returns the JSON answer, which has `error` if the call failed, and any warning for the owner.

    Only a `StoreError` is raised. A call that fails changes nothing.
    """
    try:
        with state.store.transaction():
            # Its owner may have cancelled or edited the task since the turn began.
            parent = calling = tasks.get(state.store, caller.seq)
            _require_tools(state, parent, tool)
            if parent.item_of:
                # An item acts as its --each task, so that all items share that task's limits and its --ask.
                parent = replace(
                    tasks.get(state.store, parent.item_of), message=parent.message, outside_json=parent.outside_json
                )
                _require_tools(state, parent, tool)
            given = decode(arguments, TASK_TOOLS[tool][0])
            answer = _TOOLS[tool](state, parent, given)
            if isinstance(made := answer.pop(_MADE, None), int):
                accounts.inherit(state.store, made, calling, fresh=False)
            warning = answer.pop(_WARNING, None)
            return as_json(answer), str(warning) if warning else None
    except StoreError:
        raise
    except TickworkError as error:
        cause = str(error)
    except Exception as error:
        cause = f"{tool} failed, and changed nothing: {one_line(repr(error), 300)}. Say so in your reply."
    return as_json({"error": cause}), None


def _require_tools(state: State, parent: Row, tool: str) -> None:
    if not state.settings.tasks.agent_tools_enabled:
        raise Forbidden(f"{tool} is turned off in the settings. Go on without it.")
    if "tasks" not in parent.options.grants:
        raise Forbidden(f"{tool} was not granted to this task. Go on without it.")
    if parent.status == "cancelled":
        raise Conflict("This task has been cancelled. Stop here.")


def _schedule(state: State, parent: Row, given: ScheduleArguments) -> Answer:
    if given.notify not in (None, channel := parent.options.notify):
        only = f"reports only to {channel}" if channel else "has no channel"
        raise Forbidden(f"This task {only}, so it cannot give {quote(given.notify or '')}. Leave out notify.")
    session_id = None if given.new_session else sessions.id_of(state.store, parent.session)
    keyed = {name: getattr(parent.options, name) for name in _KEYED}
    key = key_of(given, session_id or parent.id, parent.agent, parent.options.workdir, keyed)
    schedule = _timing(given, _zone(parent, given.tz), state.clock())
    new = derived(
        state.store,
        parent,
        "follow-up",
        given.user_message,
        name=given.name,
        schedule=schedule,
        session_id=session_id,
        key=key,
    )
    if keys.find(state.store, _SCOPE, [key]).get(key) == parent.seq:
        if parent.has_recurring_schedule:
            raise Conflict("That is the task that is running now, and it repeats by itself. Do its work, and reply.")
        # An identical call created the running task, which is about to end. Free its key, so this makes a successor.
        keys.free(state.store, parent.seq)
    task, repeat = create_once(state, rights.in_turn(parent), new, _SCOPE, _quoted(parent, given.user_message))
    made = None if repeat else tasks.seq_of(state.store, task.id)
    return {"note": repeat or "Scheduled.", **_brief(task, parent), _MADE: made}


def _quoted(parent: Row, message: str) -> list[tuple[int, int]]:
    """The spans in which a follow-up's message repeats a line of its parent's outside data. They stay marked."""
    lines = {line.strip() for start, end in parent.outside for line in parent.message[start:end].splitlines()}
    spans = []
    for line in lines:
        end = 0
        while len(line) >= _SHORTEST_QUOTE and (start := message.find(line, end)) >= 0:
            spans.append((start, end := start + len(line)))
    return sorted(spans)


def _zone(parent: Row, given: str | None) -> str | None:
    """Default to the task's zone, since that is the zone in which the model was told the time."""
    return given or (parent.schedule.tz if isinstance(parent.schedule, Cron) else None)


def _timing(given: ScheduleArguments, tz: str | None, now: int) -> Schedule | None:
    if sum(each is not None for each in (given.at, given.in_seconds, given.every_seconds, given.cron)) != 1:
        raise BadInput(f"Set exactly one of at, inSeconds, everySeconds and cron. It is now {format_local(now, tz)}.")
    if given.every_seconds is not None:
        return Every(given.every_seconds * 1000)
    at, delay = (None if each is None else str(each) for each in (given.at, given.in_seconds))
    return schedules.from_words(at=at, delay=delay, cron=given.cron, tz=tz, now=now, past="never")


def _cron(state: State, parent: Row, given: CronArguments) -> Answer:
    now, tz = state.clock(), _zone(parent, given.tz)
    schedule = schedules.from_words(cron=given.expression, tz=tz, now=now)
    assert schedule
    # Bound the search, since it runs inside the tick.
    slots = schedules.upcoming(schedule, now, now, given.count, until=now + limits.AHEAD_MS)
    note = {"note": "The rest are more than 10 years ahead."} if len(slots) < given.count else {}
    return {"description": schedules.describe(schedule), "slots": [format_local(at, tz) for at in slots], **note}


def _list(state: State, parent: Row, given: ListArguments) -> Answer:
    page = lookup.page(
        state,
        rights.in_turn(parent),
        given.status or (),
        lookup.scope(state, given.session_id, None),
        given.limit,
        None,
    )
    shown, room = [], limits.TOOL_OUTPUT_CHARS - _BRIEF_CHARS
    for task in page.items:
        brief = _brief(task, parent)
        if (room := room - len(as_json(brief)) - 1) < 0:
            break
        shown.append(brief)
    if page.next_cursor or room < 0:
        return {"tasks": shown, "note": "These are the newest, and there are more. Filter by status to see others."}
    return {"tasks": shown}


def _show(state: State, parent: Row, given: ShowArguments) -> Answer:
    task = lookup.view(state, lookup.task(state, rights.in_turn(parent), given.task_id))
    texts = {"userMessage": task.user_message, "result": task.result, "lastError": task.last_error}
    return _brief(task, parent) | {name: cut(text, _LONG_CHARS) for name, text in texts.items() if text}


def _cancel(state: State, parent: Row, given: CancelArguments) -> Answer:
    caller = rights.in_turn(parent)
    seq = lookup.task(state, caller, given.task_id)
    row = tasks.get(state.store, seq)
    if not (ended := row.status in ENDED):
        below = tasks.get_many(state.store, [child.seq for child in chains.below(state.store, [row.id])])
        for each in (row, *(child for child in below if child.status not in ENDED)):
            rights.require_no_more_than(parent, each, state.settings, f"{each.id} cannot be cancelled from here")
    actions.apply(state, caller, [seq], actions.cancel)
    task = lookup.view(state, seq)
    note = "It had already ended." if ended else "Cancelled."
    if task.id == parent.id:
        note = "Cancelled: this run is its last. Finish now with your reply."
    elif not ended:
        label = one_line(task.name or task.user_message, 60)
        return {"note": note, **_brief(task, parent), _WARNING: f"It cancelled the task {task.id} ({label})."}
    return {"note": note, **_brief(task, parent)}


def _brief(task: Task, parent: Row) -> Answer:
    fields = {
        "taskId": task.id,
        "thisTask": task.id == parent.id,
        "name": task.name,
        "status": task.status,
        "schedule": task.schedule and schedules.short(task.schedule),
        "next": next_local(task, _zone(parent, None)),
        "sessionId": task.session_id,
        "notify": task.notify,
        "userMessage": one_line(task.user_message, _BRIEF_CHARS),
    }
    return {name: value for name, value in fields.items() if value}


_TOOLS: dict[str, Callable[[State, Row, Any], Answer]] = {
    "tasks.schedule": _schedule,
    "tasks.cron": _cron,
    "tasks.list": _list,
    "tasks.show": _show,
    "tasks.cancel": _cancel,
}
