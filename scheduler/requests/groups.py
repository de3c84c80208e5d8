"""Show and change a group as a whole."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from ...common.errors import BadInput
from ...common.records import ENDED, Name, Record, Status
from ...common.templates import Spans, Template
from ...store import accounts, chains, groups
from ...store.rows import Row, read_options
from ..state import State
from ..validation import documents
from ..validation.spelling import quote
from ..writer import Writer, writing
from . import actions, costs, editing, lookup
from .admission import DEFAULT_AGENT, check_channel
from .rights import Caller

_CAP = "maxTotalUsd"
_EDITABLE: tuple[Status, ...] = ("pending", "paused", "failed", "blocked", "completed")


class Group(Record):
    """`counts` is by status, with running tasks under `pending`. `cost_usd` is null if no cost is known."""

    name: str
    counts: dict[Status, int]
    cost_usd: float | None
    max_total_usd: float | None
    notify: str | None


def view(state: State, name: str) -> Group:
    store, group_id = state.store, lookup.group(state, name)
    if each := lookup.each_task(state, name):
        options, cost = each.options, groups.items_cost(store, each.seq)
        return Group(name, groups.counts(store, group_id), cost, options.max_cost_usd, options.notify)
    totals, cap = groups.totals(store, group_id, with_scheduled=True), accounts.cap_of(store, group_id)
    return Group(name, totals.counts, totals.cost_usd, cap, groups.channel(store, group_id))


def why_idle(state: State, name: str) -> str | None:
    """None if the group has a pending task. A pending --each task counts, since it may be about to make its items."""
    each = lookup.each_task(state, name)
    statuses = {each.status} if each else set(groups.counts(state.store, lookup.group(state, name)))
    if "pending" in statuses:
        return None
    fix = " `tickwork task resume --group` revives paused and failed ones."
    return "The group has no pending task." + fix * bool(statuses - {"completed", "cancelled"})


def _change(state: State, caller: Caller, name: str, statuses: Sequence[Status], change: actions.Change) -> int:
    """Change the members with these statuses, and return their count. Items change through their --each task."""
    members = lookup.members(state, name, *statuses)
    if each := lookup.each_task(state, name):
        actions.apply(state, caller, [each.seq], change)
        return len(members)
    return actions.apply(state, caller, members, change)


def pause(state: State, caller: Caller, name: str) -> int:
    def unless_ended(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
        return row if row.status in ENDED else actions.pause(state, caller, row, writer)

    return _change(state, caller, name, ["pending"], unless_ended)


def resume(state: State, caller: Caller, name: str) -> int:
    def unless_over(state: State, caller: Caller, row: Row, writer: Writer) -> Row:
        return row if row.status in ("completed", "cancelled") else actions.resume(state, caller, row, writer)

    return _change(state, caller, name, ["paused", "failed", "blocked"], unless_over)


def cancel(state: State, caller: Caller, name: str) -> int:
    """Cancel the group's followers first, or they would run on the members that have completed."""
    followers = [child.seq for child in chains.children(state.store, [lookup.group(state, name)])]
    actions.apply(state, caller, followers, actions.cancel)
    cancelled = _change(state, caller, name, ["pending", "paused"], actions.cancel)
    # Follow-ups go last, in a loop, since a member or a follow-up can create more until it is cancelled.
    while caused := accounts.caused_by_group(state.store, lookup.group(state, name)):
        cancelled += actions.apply(state, caller, caused, actions.cancel)
    return cancelled


def edit(state: State, caller: Caller, name: str, changes: Mapping[str, Any]) -> int:
    """Edit all members but cancelled ones, and return their count. `notify` and `maxTotalUsd` also set the group's."""
    store, group_id = state.store, lookup.group(state, name)
    given = {field: value for field, value in changes.items() if field != _CAP}
    fields = documents.decode(documents.encode(given), dict[str, Any])
    if lookup.each_task(state, name):
        fields |= {"maxCostUsd": changes[_CAP]} if _CAP in changes else {}
        return _change(state, caller, name, _EDITABLE, partial(editing.edit, fields, of_group=True))
    seqs = lookup.members(state, name, *_EDITABLE) if fields else []
    leading = groups.first_of_each_agent(store, group_id)
    if cap := costs.read_cap(changes.get(_CAP)):
        agents = [str(fields["agent"] or DEFAULT_AGENT)] if "agent" in fields else list(leading)
        costs.require_known(state.settings, agents)
    template = Template(message) if isinstance(message := fields.get("userMessage"), str) else None
    if template:
        for task in groups.inputs(store, seqs):
            _fill(template, task)
    change = partial(_edit_task, fields, template)
    firsts = list(leading.values()) if fields else []
    # This commit edits one task of each agent, so a change that is refused leaves the whole group as it was.
    with writing(store, state.clock) as writer:
        if _CAP in changes:
            writer.cap_group(group_id, cap)
        if notify := fields.get("notify"):
            check_channel(state, documents.convert(notify, Name, "notify"))
            groups.set_channel(store, group_id, notify)
        writer.change(firsts, lambda row: change(state, caller, row, writer))
    state.wake_leaders()
    actions.apply(state, caller, [seq for seq in seqs if seq not in firsts], change)
    # Clear the group's channel last, or a task that ended during the edit would send a report of its own.
    if "notify" in fields and not notify:
        with store.transaction():
            groups.set_channel(store, group_id, None)
    return len(seqs)


def about_deadlines(state: State, name: str) -> list[str]:
    if each := lookup.each_task(state, name):
        return costs.about_stored_deadlines(state, [each.seq])
    group_id = lookup.group(state, name)
    return costs.about_stored_deadlines(state, groups.members(state.store, group_id, ["pending", "paused"]), group_id)


def _edit_task(
    fields: Mapping[str, Any], template: Template | None, state: State, caller: Caller, row: Row, writer: Writer
) -> Row:
    if row.status not in _EDITABLE:
        return row
    if not template:
        return editing.edit(fields, state, caller, row, writer, of_group=True)
    message, outside = _fill(template, next(groups.inputs(state.store, [row.seq])))
    return editing.edit({**fields, "userMessage": message}, state, caller, row, writer, outside=outside, of_group=True)


def _fill(template: Template, task: groups.Member) -> tuple[str, Spans]:
    from . import loading

    if task.cells_json:
        loading.require_placeholder(template, read_options(task.options_json))
    try:
        return loading.fill(template, msgspec.json.decode(task.cells_json or "{}"))
    except BadInput as error:
        raise BadInput(f"The row with the key {quote(task.key)}: {error} Nothing was changed.") from None
