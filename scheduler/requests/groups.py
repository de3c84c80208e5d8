"""Show and change a group as a whole, and give its results as a table."""

import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from ...common.errors import BadInput
from ...common.records import ENDED, Name, Record, Status
from ...common.templates import Spans, Template, as_text
from ...store import accounts, chains, groups, views
from ...store.database import Store
from ...store.rows import Row, read_options
from ..state import State
from ..validation import documents
from ..validation.spelling import quote
from ..writer import Writer, writing
from . import actions, costs, editing, loading, lookup
from .admission import DEFAULT_AGENT, check_channel
from .rights import Caller

_CAP = "maxTotalUsd"
_EDITABLE: tuple[Status, ...] = ("pending", "paused", "failed", "blocked")


class Group(Record):
    """`counts` has the tasks of each status, a running one as `pending`. `cost_usd` is null if none is known."""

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


def _change(state: State, caller: Caller, name: str, statuses: Sequence[Status], change: actions.Change) -> int:
    """Change the members that have these statuses, and give their number. Items change through their task."""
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
    """What comes after the group goes first, or it would run on the part that had completed."""
    followers = [child.seq for child in chains.children(state.store, [lookup.group(state, name)])]
    actions.apply(state, caller, followers, actions.cancel)
    cancelled = _change(state, caller, name, ["pending", "paused"], actions.cancel)
    # Last, since a member can make follow-ups until it is cancelled. So can a follow-up.
    while caused := accounts.caused_by_group(state.store, lookup.group(state, name)):
        cancelled += actions.apply(state, caller, caused, actions.cancel)
    return cancelled


def edit(state: State, caller: Caller, name: str, changes: Mapping[str, Any]) -> int:
    """Edit each task that may still run, and give their number. `notify` and `maxTotalUsd` are also the group's own."""
    store, group_id = state.store, lookup.group(state, name)
    given = {field: value for field, value in changes.items() if field != _CAP}
    fields = documents.decode(documents.encode(given), dict[str, Any])
    if lookup.each_task(state, name):
        fields |= {"maxCostUsd": changes[_CAP]} if _CAP in changes else {}
        return _change(state, caller, name, _EDITABLE, partial(editing.edit, fields))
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
    # One task of each agent goes in this commit, so a change that they refuse leaves the whole group as it was.
    with writing(store, state.clock) as writer:
        if _CAP in changes:
            writer.cap_group(group_id, cap)
        if notify := fields.get("notify"):
            check_channel(state, documents.convert(notify, Name, "notify"))
            groups.set_channel(store, group_id, notify)
        writer.change(firsts, lambda row: change(state, caller, row, writer))
    state.wake_leaders()
    actions.apply(state, caller, [seq for seq in seqs if seq not in firsts], change)
    # Last, or a task that ended during the edit would send a report of its own.
    if "notify" in fields and not notify:
        with store.transaction():
            groups.set_channel(store, group_id, None)
    return len(seqs)


def _edit_task(
    fields: Mapping[str, Any], template: Template | None, state: State, caller: Caller, row: Row, writer: Writer
) -> Row:
    if row.status not in _EDITABLE:
        return row
    if not template:
        return editing.edit(fields, state, caller, row, writer)
    message, outside = _fill(template, next(groups.inputs(state.store, [row.seq])))
    return editing.edit({**fields, "userMessage": message}, state, caller, row, writer, outside=outside)


def _fill(template: Template, task: groups.Member) -> tuple[str, Spans]:
    if task.cells_json:
        loading.require_placeholder(template, read_options(task.options_json))
    try:
        return loading.fill(template, msgspec.json.decode(task.cells_json or "{}"))
    except BadInput as error:
        raise BadInput(f"The row with the key {quote(task.key)}: {error} Nothing was changed.") from None


_OWN = ("status", "error", "costUsd")
_RESULT = "result"
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*+[-+=@＝＋－＠]")
_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def as_csv(store: Store, seqs: Sequence[int]) -> Iterator[str]:
    """The header and then each row, as a line of CSV with its line end."""
    import csv

    buffer = io.StringIO()
    plain, quoting = csv.writer(buffer), csv.writer(buffer, quoting=csv.QUOTE_ALL)
    for row in _table(store, seqs):
        # A spreadsheet may split at these too, and would take what follows one for the start of a cell.
        (quoting if any(";" in cell or "\t" in cell for cell in row) else plain).writerow(map(_inert, row))
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def _inert(cell: str) -> str:
    """An apostrophe makes a spreadsheet show as text what it would otherwise compute."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _table(store: Store, seqs: Sequence[int]) -> Iterator[list[str]]:
    given: dict[str, None] = {}
    answers: dict[str | None, None] = {}
    for task in groups.inputs(store, seqs):
        given.update(dict.fromkeys(_cells(task)))
        answers.update(dict.fromkeys(_properties(task.options_json) or [None]))
    yield _header(given, answers)
    for part in groups.in_parts(store, seqs):
        outcomes = {outcome.key: outcome for outcome in views.results(store, part)}
        for task in groups.inputs(store, part):
            cells, outcome = _cells(task), outcomes[task.key]
            answer = _answer(task, outcome.result)
            yield [
                *(as_text(cells.get(name)) for name in given),
                outcome.status,
                *(as_text(answer.get(name)) for name in answers),
                outcome.last_error or "",
                "" if task.cost_usd is None else f"{task.cost_usd:.10f}".rstrip("0").rstrip("."),
            ]


def _header(given: Collection[str], answers: Iterable[str | None]) -> list[str]:
    """No two columns share a name, since a program that reads the file would keep only one of them."""
    results = [_RESULT if name is None else f"{_RESULT}.{name}" if name in _OWN else name for name in answers]
    taken = {*results, *_OWN}
    inputs = []
    for name in given:
        renamed = name
        while renamed in taken or (renamed != name and renamed in given):
            renamed = f"input.{renamed}"
        inputs.append(renamed)
    return [*inputs, _OWN[0], *results, *_OWN[1:]]


def _cells(task: groups.Member) -> dict[str, Any]:
    if not task.cells_json:
        return {"key": task.key, "userMessage": task.message}
    cells = msgspec.json.decode(task.cells_json)
    return cells if isinstance(cells, dict) else {"item": cells}


@lru_cache(maxsize=256)
def _properties(options_json: str) -> tuple[str, ...]:
    with suppress(msgspec.DecodeError):
        return tuple((read_options(options_json).schema or {}).get("properties", ()))
    return ()


def _answer(task: groups.Member, reply: str | None) -> dict[str | None, Any]:
    """The reply by its properties or, under None, whole."""
    if reply and _properties(task.options_json):
        with suppress(msgspec.DecodeError):
            return dict(_decode_object(reply).items())
    return {None: reply}
