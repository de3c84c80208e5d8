"""Make the task that has a key match a definition, whatever was stored under that key before."""

from functools import partial

import msgspec

from ...common.errors import BadInput
from ...common.records import NewTask
from ...store import keys, sessions, tasks
from ...store.inserts import Draft
from ...store.rows import Row
from ..state import State
from . import actions, creation
from .admission import Admission
from .rights import Caller


def ensure(state: State, caller: Caller, new: NewTask) -> int:
    if new.key is None:
        raise BadInput('`ensure` finds its task by a key. Give it one, such as key="daily-report".', "key")
    store, scope = state.store, creation.scope_of(caller)
    draft = Admission(state, caller, state.clock()).draft(new)
    assert draft.key
    with store.transaction():
        seq = keys.find(store, scope, [draft.key]).get(draft.key)
        row = tasks.get(store, seq) if seq else None
        same = row is not None and _matches(state, row, draft)
        if not row or row.status == "cancelled" or (row.status == "completed" and not same):
            seq, _ = creation.create(state, caller, new, while_live=True)
        elif new.session_id and new.session_id != sessions.id_of(store, row.session):
            raise BadInput(f"{row.id} has this key, and its session cannot be changed. Cancel it first.", "sessionId")
        elif not same:
            actions.apply(state, caller, [row.seq], partial(actions.edit, _every_field(new, draft, caller)))
    state.wake_leaders()
    assert seq
    return seq


def _matches(state: State, row: Row, draft: Draft) -> bool:
    stored = row.agent, row.message, row.options_json, row.schedule_json, tasks.name_of(state.store, row.seq)
    return stored == (draft.agent, draft.message, draft.options_json, draft.schedule_json, draft.name)


def _every_field(new: NewTask, draft: Draft, caller: Caller) -> dict[str, object]:
    """As an edit, in which what the definition leaves out goes back to its default."""
    given = {"workdir": caller.workdir} | msgspec.to_builtins(new)
    given["schedule"] = msgspec.json.decode(draft.schedule_json or "null")
    return {name: given.get(name) for name in actions.EDITABLE}
