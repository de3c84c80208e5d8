"""Make a task from another, for its owner: a reply or a copy."""

from msgspec.structs import asdict, replace

from ...common.errors import BadInput, Forbidden
from ...common.records import TASK_FAILED, NewTask, Options
from ...store import sessions, tasks, views
from ...store.rows import Row
from ...workers.kinds import SHELL
from ..state import State
from ..validation import documents
from ..writer import Writer, writing
from . import actions, creation, lookup, rights
from .rights import Caller

# These say when the task's own work runs and what it must give. All else, each right and limit, passes on.
_OF_THE_JOB = (
    "after", "on", "each", "catch_up", "max_late_ms", "except_holidays", "run_if", "if_changed", "check", "schema",
    "fresh", "notify_on",
)  # fmt: skip


def inherited(options: Options) -> dict[str, object]:
    """What a reply or a follow-up takes from its task, so that a new restriction cannot be forgotten."""
    return {name: value for name, value in asdict(options).items() if name not in _OF_THE_JOB}


def reply(state: State, caller: Caller, seq: int, text: str, key: str | None) -> int:
    """Store the one-shot that answers a task, and give its number."""
    store = state.store
    row = tasks.get(store, seq)
    row = tasks.get(store, row.item_of) if row.item_of else row
    if state.settings.kind_of(row.agent) is SHELL:
        raise BadInput(f"{row.id} is a shell task, so a reply would be run as a command. Create a task instead.")
    if not caller.owner:
        rights.require_may_instruct(caller, state.settings, row, actions.rights_in_session(state, row), "replied to")
    fields = inherited(row.options) | {"user_message": text, "agent": row.agent, "key": key}
    new = NewTask(session_id=sessions.id_of(store, row.session), **fields)  # type: ignore[arg-type]
    new = documents.decode(documents.encode(new), NewTask)
    # It only copies the task's own rights, and a task with no directory must not gain the caller's.
    giver = replace(caller, owner=True, workdir=row.options.workdir)
    with writing(store, state.clock) as writer:
        made, is_new = creation.create(state, giver, new, replies_to=row)
        if is_new:
            writer.change([made], lambda each: actions.hurry(state, caller, each, writer))
            _remember_outcome(writer, row)
    state.wake_leaders()
    return made


def _remember_outcome(writer: Writer, row: Row) -> None:
    """A session remembers only turns that completed, and the reply may be about one that did not, or about items."""
    if row.last_error and not row.begun:
        writer.remember(row, f"{TASK_FAILED}: {row.last_error}")
    elif row.options.each and (result := views.tasks(writer.store, [row.seq], with_result=True)[0].result):
        writer.remember(row, result)


def copy(state: State, caller: Caller, seq: int) -> int:
    """Store a one-shot with the task's message, agent and options, and give its number. The name stays behind."""
    if not (caller.owner or caller.signed_in):
        raise Forbidden("Only the owner can copy a task.")
    store = state.store
    row = tasks.get(store, seq)
    session_id = sessions.id_of(store, row.session)
    # A task that began a conversation of its own did so with no history, and so does its copy.
    began_own = lookup.is_generated(session_id) and not views.newest(store, views.Filter(session=row.session), 1, seq)
    options = replace(row.options, catch_up=None, max_late_ms=None, except_holidays=None)
    new = NewTask(user_message=row.message, agent=row.agent, session_id=None if began_own else session_id)
    # It only copies the task's own rights, and a task with no directory must not gain the caller's.
    giver = replace(caller, owner=True, workdir=options.workdir)
    return creation.create(state, giver, replace(new, **asdict(options)), outside=row.outside)[0]
