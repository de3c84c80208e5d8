"""Create a reply to a task, or a copy of one."""

from functools import partial

from msgspec.structs import replace

from ...common.errors import BadInput, Forbidden
from ...common.records import ASK_RUN, TASK_FAILED, At, NewTask
from ...common.templates import marked, replace_spans
from ...store import accounts, branches, chains, groups, search, sessions, tasks, threads, views
from ...store.branches import Written
from ...store.rows import Row
from ..lifecycle import approvals, deadlines, placeholders
from ..lifecycle.branches import landed_by
from ..state import State
from ..validation import documents
from ..writer import Writer, writing
from . import actions, creation, lookup, rights
from .rights import Caller


def reply(state: State, caller: Caller, seq: int, text: str, key: str | None, about: Written | None = None) -> int:
    """Store a one-shot that replies to the task, or to its work on the branch `about`. Returns its seq."""
    store = state.store
    asked = row = tasks.get(store, seq)
    row = tasks.get(store, row.item_of) if row.item_of else row
    _require_no_landing(state, row)
    if state.settings.kind_of(row.agent).runs_message:
        raise BadInput(f"{row.id} is a shell task, so a reply would be run as a command. Create a task instead.")
    if not caller.owner:
        rights.require_may_instruct(caller, state.settings, row, actions.rights_in_session(state, row), "replied to")
    if not about and row.options.each and row.options.worktree:
        about = _only_branch(state, asked)
    new = creation.derived(store, row, "reply", text, session_id=sessions.id_of(store, row.session), key=key)
    new = documents.decode(documents.encode(new), NewTask)
    with writing(store, state.clock) as writer:
        values = about.values if about else placeholders.values(store, row)
        made, is_new = creation.create(state, _with_rights_of(row, caller), new, values=values, replies_to=row)
        if is_new:
            accounts.inherit(store, made, row, fresh=caller.owner or caller.signed_in)
            writer.change([made], lambda each: actions.hurry(state, caller, each, writer))
            introduce(writer, made, row, about.name if about else None, asked)
    state.wake_leaders()
    return made


def _require_no_landing(state: State, row: Row) -> None:
    if branch := landed_by(state.store, row.seq):
        raise BadInput(f"{row.id} is a landing, and has no agent of its own. Reply to {branch}, or land it again.")


def _only_branch(state: State, row: Row) -> Written | None:
    """The one branch of an --each task or an item that awaits review, if any. Several are an error."""
    from .branches import of_task, which

    if (waiting := of_task(state, row))[1:]:
        raise which(row.id, waiting)
    if not waiting and placeholders.under(row.options, "item"):
        raise BadInput(
            f"{row.id} has no branch that awaits review, so its commands have no item. Create a task instead."
        )
    return next(iter(waiting), None)


def introduce(writer: Writer, made: int, row: Row, branch: str | None = None, asked: Row | None = None) -> None:
    """Put what a new reply answers into its session's history, and withdraw the followers' pending approvals.

    `asked` is the task that the owner named, which may be one of the items of `row`.
    """
    store = writer.store
    if branch:
        branches.assign(store, made, branch)
    items = tasks.get_many(store, branches.items_on(store, row.seq, branch)) if branch else []
    if not items and asked and asked.item_of and (asked.result or asked.last_error):
        items = [asked]
    for item in items:
        message = replace_spans(item.message, item.outside, marked)
        writer.remember(replace(row, turn=None, message=message), item.result or f"{TASK_FAILED}: {item.last_error}")
    if not items:
        _remember_outcome(writer, row)
    _withdraw_questions(writer, row)


def _withdraw_questions(writer: Writer, row: Row) -> None:
    """Withdraw the followers' --ask run approvals. They wait for the reply, and then ask about its result."""
    store = writer.store
    children = chains.children(store, [each.id for each in tasks.get_many(store, threads.members(store, row.seq))])
    asking = [child.seq for child in children if ASK_RUN in (tasks.get(store, child.seq).options.ask or ())]
    writer.change(asking, partial(approvals.ask_again, writer))


def _remember_outcome(writer: Writer, row: Row) -> None:
    """Add a failure, or the items' replies, to the session's history, which otherwise has only completed turns."""
    if row.last_error and not row.begun:
        writer.remember(row, f"{TASK_FAILED}: {row.last_error}")
    elif row.options.each and (result := views.tasks(writer.store, [row.seq], with_result=True)[0].result):
        writer.remember(row, result)


def copy(state: State, caller: Caller, seq: int) -> int:
    """Store a one-shot with the task's message, agent and options, but not its name. Returns its seq."""
    if not (caller.owner or caller.signed_in):
        raise Forbidden("Only the owner can copy a task.")
    store = state.store
    row = tasks.get(store, seq)
    _require_no_landing(state, row)
    session_id = sessions.id_of(store, row.session)
    # If the task was the first of a generated session, it ran with no history, so its copy gets a new session.
    began_own = lookup.is_generated(session_id) and not search.newest(
        store, search.Query(session=row.session, limit=1), seq
    )
    new = creation.derived(store, row, "copy", row.message, session_id=None if began_own else session_id)
    now = state.clock()
    if new.watch:
        new.schedule = At(now)  # A watch with no schedule would get the default one, and poll for ever.
    if new.by and (deadlines.read(new.by, now, None) or now) <= now:
        new.by = None  # Admission refuses a deadline that has passed.
    with store.transaction():
        values, folder = placeholders.values(store, row), groups.listed_folder(store, seq)
        giver = _with_rights_of(row, caller)
        made, _ = creation.create(state, giver, new, outside=row.outside, values=values, folder=folder)
        if any(account.kind == "group" for account in accounts.shared(store, row)):
            accounts.inherit(store, made, row, fresh=True)
    state.wake_leaders()
    return made


def _with_rights_of(source: Row, caller: Caller) -> Caller:
    """A caller that can pass on the source's rights. It has the source's workdir, so none is gained."""
    return replace(caller, owner=True, workdir=source.options.workdir)
